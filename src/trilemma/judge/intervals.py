# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.statistics import Interval as Interval  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.statistics import mean_interval as mean_interval  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.statistics import percentile_interval as percentile_interval  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.statistics import share_interval as share_interval  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.statistics import binomial_interval as exact_share  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.statistics import rate_interval as rate_interval  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Interval': ('trilemma.analysis.statistics', 'Interval'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'mean_interval': ('trilemma.analysis.statistics', 'mean_interval'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'percentile_interval': ('trilemma.analysis.statistics', 'percentile_interval'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'share_interval': ('trilemma.analysis.statistics', 'share_interval'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'exact_share': ('trilemma.analysis.statistics', 'binomial_interval'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'rate_interval': ('trilemma.analysis.statistics', 'rate_interval'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
