# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.policy.overload import DegradationStep as Relief  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.policy.overload import Rung as Rung  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.policy.overload import LadderConfig as Degradation  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.policy.overload import Ladder as Ladder  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.policy.overload import compute_pressure as pressure_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Relief': ('trilemma.policy.overload', 'DegradationStep'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Rung': ('trilemma.policy.overload', 'Rung'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Degradation': ('trilemma.policy.overload', 'LadderConfig'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Ladder': ('trilemma.policy.overload', 'Ladder'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'pressure_of': ('trilemma.policy.overload', 'compute_pressure'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
