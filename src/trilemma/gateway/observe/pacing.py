# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.gateway.telemetry.metrics import SharedResult as SharedResult  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.telemetry.metrics import SLICE_S as SLICE_S  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.telemetry.metrics import T as T  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.telemetry.metrics import in_slices as in_slices  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'SharedResult': ('trilemma.gateway.telemetry.metrics', 'SharedResult'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'SLICE_S': ('trilemma.gateway.telemetry.metrics', 'SLICE_S'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'T': ('trilemma.gateway.telemetry.metrics', 'T'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'in_slices': ('trilemma.gateway.telemetry.metrics', 'in_slices'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
