# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.net.listener import LISTEN_BACKLOG as BACKLOG  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.proxy.worker import build_server_tls as server_context  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'BACKLOG': ('trilemma.net.listener', 'LISTEN_BACKLOG'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'server_context': ('trilemma.gateway.proxy.worker', 'build_server_tls'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
