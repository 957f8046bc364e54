# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.loadgen.plan import find_shortfalls as find_shortfalls  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.plan import RunForecast as RunForecast  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.plan import forecast_run as forecast_run  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.plan import RequestsAndCost as RequestsAndCost  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.plan import TargetRequirement as TargetRequirement  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.plan import SweepForecast as SweepForecast  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'find_shortfalls': ('trilemma.loadgen.plan', 'find_shortfalls'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'RunForecast': ('trilemma.loadgen.plan', 'RunForecast'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'forecast_run': ('trilemma.loadgen.plan', 'forecast_run'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'RequestsAndCost': ('trilemma.loadgen.plan', 'RequestsAndCost'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'TargetRequirement': ('trilemma.loadgen.plan', 'TargetRequirement'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'SweepForecast': ('trilemma.loadgen.plan', 'SweepForecast'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
