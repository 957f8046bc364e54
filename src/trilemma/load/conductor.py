# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.loadgen.coordinator import RunStatus as Pulse  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.coordinator import WorkerConfig as Staffing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.coordinator import Coordinator as Conductor  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Pulse': ('trilemma.loadgen.coordinator', 'RunStatus'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Staffing': ('trilemma.loadgen.coordinator', 'WorkerConfig'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Conductor': ('trilemma.loadgen.coordinator', 'Coordinator'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
