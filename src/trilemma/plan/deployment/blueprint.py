# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.capacity.simulator.spec import DeploymentSpec as Blueprint  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.spec import OutageSpec as Outage  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.spec import PoolSpec as Pool  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.spec import SegmentPolicy as Standing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.spec import StatedSpeed as StatedSpeed  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.spec import TierSpec as Tier  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.spec import RequestChanges as Reshaping  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.spec import ScalingConfig as Supply  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.spec import TechniqueBasis as Applied  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Blueprint': ('trilemma.capacity.simulator.spec', 'DeploymentSpec'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Outage': ('trilemma.capacity.simulator.spec', 'OutageSpec'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Pool': ('trilemma.capacity.simulator.spec', 'PoolSpec'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Standing': ('trilemma.capacity.simulator.spec', 'SegmentPolicy'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'StatedSpeed': ('trilemma.capacity.simulator.spec', 'StatedSpeed'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Tier': ('trilemma.capacity.simulator.spec', 'TierSpec'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Reshaping': ('trilemma.capacity.simulator.spec', 'RequestChanges'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Supply': ('trilemma.capacity.simulator.spec', 'ScalingConfig'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Applied': ('trilemma.capacity.simulator.spec', 'TechniqueBasis'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
