# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.net.url import NetError as NetError  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.net.url import ServerRoute as Route  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.net.url import basic_auth as basic_login  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'NetError': ('trilemma.net.url', 'NetError'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Route': ('trilemma.net.url', 'ServerRoute'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'basic_login': ('trilemma.net.url', 'basic_auth'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
