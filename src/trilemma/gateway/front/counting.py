# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.gateway.proxy.routes import ESTIMATED_HEADER as ESTIMATED_HEADER  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.proxy.routes import MAX_OPEN_COUNTS as MAX_OPEN_COUNTS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'ESTIMATED_HEADER': ('trilemma.gateway.proxy.routes', 'ESTIMATED_HEADER'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'MAX_OPEN_COUNTS': ('trilemma.gateway.proxy.routes', 'MAX_OPEN_COUNTS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
