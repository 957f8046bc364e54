# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.summary import GroupSummary as Group  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.summary import TaskSummary as Tasks  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.summary import TurnSummary as Turns  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.summary import TenantSummary as Tenant  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.summary import StageSummary as StageSummary  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.summary import ColdStartSummary as ColdStarts  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.statistics import describe_column as known_spread  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Group': ('trilemma.analysis.summary', 'GroupSummary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Tasks': ('trilemma.analysis.summary', 'TaskSummary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Turns': ('trilemma.analysis.summary', 'TurnSummary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Tenant': ('trilemma.analysis.summary', 'TenantSummary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'StageSummary': ('trilemma.analysis.summary', 'StageSummary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ColdStarts': ('trilemma.analysis.summary', 'ColdStartSummary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'known_spread': ('trilemma.analysis.statistics', 'describe_column'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
