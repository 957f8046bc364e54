# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.capacity.simulator.scenario import ScenarioOptions as Setup  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.simulation import simulate as simulate  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Setup': ('trilemma.capacity.simulator.scenario', 'ScenarioOptions'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'simulate': ('trilemma.capacity.simulator.simulation', 'simulate'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
