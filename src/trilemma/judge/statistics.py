# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.statistics import percentile as percentile  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.statistics import trimmed_mean as trimmed_mean  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.statistics import rank as rank  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.statistics import Distribution as Spread  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.statistics import describe_sorted as spread_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.statistics import PERCENTILES as PERCENTILES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.statistics import SortedValues as Ordered  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.statistics import CountedValues as Repeated  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.statistics import TRIMMED_MEANS as TRIMMED  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.statistics import Series as Series  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'percentile': ('trilemma.analysis.statistics', 'percentile'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'trimmed_mean': ('trilemma.analysis.statistics', 'trimmed_mean'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'rank': ('trilemma.analysis.statistics', 'rank'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Spread': ('trilemma.analysis.statistics', 'Distribution'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'spread_of': ('trilemma.analysis.statistics', 'describe_sorted'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'PERCENTILES': ('trilemma.analysis.statistics', 'PERCENTILES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Ordered': ('trilemma.analysis.statistics', 'SortedValues'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Repeated': ('trilemma.analysis.statistics', 'CountedValues'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'TRIMMED': ('trilemma.analysis.statistics', 'TRIMMED_MEANS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Series': ('trilemma.analysis.statistics', 'Series'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
