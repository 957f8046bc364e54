# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.gateway.setup import pool_output_traits as pool_output_traits  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.setup import pool_capabilities as pool_capabilities  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'pool_output_traits': ('trilemma.gateway.setup', 'pool_output_traits'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'pool_capabilities': ('trilemma.gateway.setup', 'pool_capabilities'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
