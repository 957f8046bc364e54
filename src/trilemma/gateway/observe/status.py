# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.gateway.telemetry.metrics import StatusSnapshot as Snapshot  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.telemetry.metrics import render_status_pages as pages_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.telemetry.metrics import read_snapshot as read_snapshot  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.telemetry.metrics import write_pages as write_pages  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Snapshot': ('trilemma.gateway.telemetry.metrics', 'StatusSnapshot'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'pages_of': ('trilemma.gateway.telemetry.metrics', 'render_status_pages'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'read_snapshot': ('trilemma.gateway.telemetry.metrics', 'read_snapshot'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'write_pages': ('trilemma.gateway.telemetry.metrics', 'write_pages'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
