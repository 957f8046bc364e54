# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.capacity.simulator.scenario import Scenario as Scenario  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.scenario import is_overloaded as is_overloaded  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.scenario import TwinSample as Served  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Scenario': ('trilemma.capacity.simulator.scenario', 'Scenario'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'is_overloaded': ('trilemma.capacity.simulator.scenario', 'is_overloaded'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Served': ('trilemma.capacity.simulator.scenario', 'TwinSample'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
