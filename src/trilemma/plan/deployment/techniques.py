# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.capacity.simulator.spec import Technique as Technique  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.spec import apply_changes as reshaped  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.spec import combine_changes as reshaping_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Technique': ('trilemma.capacity.simulator.spec', 'Technique'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'reshaped': ('trilemma.capacity.simulator.spec', 'apply_changes'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'reshaping_of': ('trilemma.capacity.simulator.spec', 'combine_changes'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
