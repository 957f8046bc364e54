# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.records.storage import sweep_folder as sweep_folder  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import SWEEP_FILE as SWEEP  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import read_sweep as read_sweep  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import SweepStageKind as Kind  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import SweepEnding as SweepEnding  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import StageEntry as StageEntry  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import SweepFile as SweepFile  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import write_sweep as write_sweep  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import MeanLengths as MeanLengths  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'sweep_folder': ('trilemma.records.storage', 'sweep_folder'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'SWEEP': ('trilemma.records.storage', 'SWEEP_FILE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'read_sweep': ('trilemma.records.storage', 'read_sweep'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Kind': ('trilemma.records.storage', 'SweepStageKind'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'SweepEnding': ('trilemma.records.storage', 'SweepEnding'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'StageEntry': ('trilemma.records.storage', 'StageEntry'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'SweepFile': ('trilemma.records.storage', 'SweepFile'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'write_sweep': ('trilemma.records.storage', 'write_sweep'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'MeanLengths': ('trilemma.records.storage', 'MeanLengths'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
