# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.sweeps.summary import SweepSummary as SweepSummary  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.sweeps.summary import summarise_sweep as summarise_sweep  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.sweeps.summary import PerReplicaRates as PerReplica  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.sweeps.summary import is_searched as is_searched  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.sweeps.summary import judge_stage as judge_stage  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'SweepSummary': ('trilemma.sweeps.summary', 'SweepSummary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'summarise_sweep': ('trilemma.sweeps.summary', 'summarise_sweep'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'PerReplica': ('trilemma.sweeps.summary', 'PerReplicaRates'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'is_searched': ('trilemma.sweeps.summary', 'is_searched'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'judge_stage': ('trilemma.sweeps.summary', 'judge_stage'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
