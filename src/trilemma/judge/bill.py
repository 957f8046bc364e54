# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.pricing.monthly import build_bill as bill_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.monthly import unit_cost as per  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.monthly import round_cost as rounded  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.monthly import MonthlyBill as MonthlyBill  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.sections import CostSummary as Cost  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'bill_of': ('trilemma.pricing.monthly', 'build_bill'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'per': ('trilemma.pricing.monthly', 'unit_cost'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'rounded': ('trilemma.pricing.monthly', 'round_cost'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'MonthlyBill': ('trilemma.pricing.monthly', 'MonthlyBill'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Cost': ('trilemma.analysis.sections', 'CostSummary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
