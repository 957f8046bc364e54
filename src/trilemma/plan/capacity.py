# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.capacity.simulator.rating import saturation_rate as capacity  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.rating import max_batch_size as slots_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.rating import build_work_estimator as work_on  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'capacity': ('trilemma.capacity.simulator.rating', 'saturation_rate'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'slots_of': ('trilemma.capacity.simulator.rating', 'max_batch_size'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'work_on': ('trilemma.capacity.simulator.rating', 'build_work_estimator'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
