# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.policy.backends import Balancer as Balancer  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.policy.backends import MAX_REPLICAS as MOST_REPLICAS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.policy.backends import LoadBalancer as Chooser  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Balancer': ('trilemma.policy.backends', 'Balancer'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'MOST_REPLICAS': ('trilemma.policy.backends', 'MAX_REPLICAS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Chooser': ('trilemma.policy.backends', 'LoadBalancer'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
