# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.records.gateway_runs import find_gateway_runs as served_runs  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.gateway_runs import read_runs_as_one as read_runs_as_one  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'served_runs': ('trilemma.records.gateway_runs', 'find_gateway_runs'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'read_runs_as_one': ('trilemma.records.gateway_runs', 'read_runs_as_one'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
