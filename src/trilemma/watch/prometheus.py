# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.loadgen.engine_metrics import LOAD_LINE as LOAD_LINE  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.engine_metrics import MetricsPage as MetricsPage  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.engine_metrics import ENGINES_BY_PREFIX as ENGINES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.engine_metrics import MetricSeries as Series  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'LOAD_LINE': ('trilemma.loadgen.engine_metrics', 'LOAD_LINE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'MetricsPage': ('trilemma.loadgen.engine_metrics', 'MetricsPage'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ENGINES': ('trilemma.loadgen.engine_metrics', 'ENGINES_BY_PREFIX'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Series': ('trilemma.loadgen.engine_metrics', 'MetricSeries'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
