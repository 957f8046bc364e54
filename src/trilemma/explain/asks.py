# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.traces.syntax import StageChange as Change  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.syntax import expand_stage_target as with_its_metric  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.syntax import TRACE_ENDS as UNTIL  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.traces.syntax import StageDistribution as StageTimes  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Change': ('trilemma.traces.syntax', 'StageChange'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'with_its_metric': ('trilemma.traces.syntax', 'expand_stage_target'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'UNTIL': ('trilemma.traces.syntax', 'TRACE_ENDS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'StageTimes': ('trilemma.traces.syntax', 'StageDistribution'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
