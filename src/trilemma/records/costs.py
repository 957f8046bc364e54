# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.records.manifest import Costs as Costs  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.manifest import ReplicaChange as ReplicaChange  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.manifest import Charge as Charge  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.manifest import PayFor as PayFor  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.manifest import merge_costs as joined_costs  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Costs': ('trilemma.records.manifest', 'Costs'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ReplicaChange': ('trilemma.records.manifest', 'ReplicaChange'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Charge': ('trilemma.records.manifest', 'Charge'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'PayFor': ('trilemma.records.manifest', 'PayFor'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'joined_costs': ('trilemma.records.manifest', 'merge_costs'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
