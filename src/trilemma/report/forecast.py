# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.loadgen.forecast import find_shortfalls as shortfalls  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.forecast import RunForecast as Forecast  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.forecast import forecast_run as forecast  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.forecast import RequestsAndCost as Outlay  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.forecast import TargetRequirement as Need  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'shortfalls': ('trilemma.loadgen.forecast', 'find_shortfalls'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Forecast': ('trilemma.loadgen.forecast', 'RunForecast'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'forecast': ('trilemma.loadgen.forecast', 'forecast_run'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Outlay': ('trilemma.loadgen.forecast', 'RequestsAndCost'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Need': ('trilemma.loadgen.forecast', 'TargetRequirement'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
