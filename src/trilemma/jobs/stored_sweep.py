# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.sweeps.summary import recompute_sweep as recompute_sweep  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.sweeps.summary import read_stages as read_stages  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'recompute_sweep': ('trilemma.sweeps.summary', 'recompute_sweep'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'read_stages': ('trilemma.sweeps.summary', 'read_stages'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
