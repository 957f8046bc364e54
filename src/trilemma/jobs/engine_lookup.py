# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.loadgen.engine_info import fetch_server_info as ask_server  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.engine_info import ServerInfo as ServerInfo  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.engine_info import is_self_hosted as is_self_hosted  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.engine_info import metrics_path as metrics_path  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'ask_server': ('trilemma.loadgen.engine_info', 'fetch_server_info'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ServerInfo': ('trilemma.loadgen.engine_info', 'ServerInfo'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'is_self_hosted': ('trilemma.loadgen.engine_info', 'is_self_hosted'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'metrics_path': ('trilemma.loadgen.engine_info', 'metrics_path'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
