# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.sweeps.stages import MIN_DEFAULT_BUDGET_S as SHORTEST_DEFAULT_S  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.sweeps.stages import MIN_STAGE_OVERHEAD_S as START_S  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.sweeps.stages import MAX_DEFAULT_BUDGET_S as LONGEST_DEFAULT_S  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.sweeps.stages import SweepGoal as Aim  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.sweeps.stages import default_budget_s as default_budget_s  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'SHORTEST_DEFAULT_S': ('trilemma.sweeps.stages', 'MIN_DEFAULT_BUDGET_S'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'START_S': ('trilemma.sweeps.stages', 'MIN_STAGE_OVERHEAD_S'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'LONGEST_DEFAULT_S': ('trilemma.sweeps.stages', 'MAX_DEFAULT_BUDGET_S'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Aim': ('trilemma.sweeps.stages', 'SweepGoal'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'default_budget_s': ('trilemma.sweeps.stages', 'default_budget_s'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
