# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.workload.traffic import requested_output_lengths as asked_output_lengths  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.traffic import mean_lengths as mean_lengths  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'asked_output_lengths': ('trilemma.workload.traffic', 'requested_output_lengths'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'mean_lengths': ('trilemma.workload.traffic', 'mean_lengths'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
