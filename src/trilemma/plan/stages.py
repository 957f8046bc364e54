# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.sweeps.stages import SweepStage as Stage  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.sweeps.stages import StageRun as StageRun  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.sweeps.stages import STEADY_REPLIES as STEADY_REPLIES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.sweeps.stages import SweepStep as Step  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.sweeps.stages import StagePace as Pace  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Stage': ('trilemma.sweeps.stages', 'SweepStage'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'StageRun': ('trilemma.sweeps.stages', 'StageRun'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'STEADY_REPLIES': ('trilemma.sweeps.stages', 'STEADY_REPLIES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Step': ('trilemma.sweeps.stages', 'SweepStep'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Pace': ('trilemma.sweeps.stages', 'StagePace'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
