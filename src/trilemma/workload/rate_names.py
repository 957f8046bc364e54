# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.workload.trace_layout import parse_rate_unit as parse_rate_unit  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.trace_layout import RateUnit as RateUnit  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.trace_layout import PER_INTERVAL as PER_INTERVAL  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.trace_layout import RUNNING_TOTAL as RUNNING_TOTAL  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'parse_rate_unit': ('trilemma.workload.trace_layout', 'parse_rate_unit'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'RateUnit': ('trilemma.workload.trace_layout', 'RateUnit'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'PER_INTERVAL': ('trilemma.workload.trace_layout', 'PER_INTERVAL'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'RUNNING_TOTAL': ('trilemma.workload.trace_layout', 'RUNNING_TOTAL'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
