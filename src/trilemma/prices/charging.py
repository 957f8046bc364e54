# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.pricing.charging import pricing_advice as how_to_price  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.charging import STATED_CHARGES as STATED  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.charging import RowCosts as PricedRows  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.charging import price_rows as price_of_rows  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.charging import price_record as price_of_record  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.charging import Floats as Floats  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.charging import ReplyCost as Priced  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.charging import price_reply as price_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'how_to_price': ('trilemma.pricing.charging', 'pricing_advice'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'STATED': ('trilemma.pricing.charging', 'STATED_CHARGES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'PricedRows': ('trilemma.pricing.charging', 'RowCosts'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'price_of_rows': ('trilemma.pricing.charging', 'price_rows'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'price_of_record': ('trilemma.pricing.charging', 'price_record'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Floats': ('trilemma.pricing.charging', 'Floats'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Priced': ('trilemma.pricing.charging', 'ReplyCost'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'price_of': ('trilemma.pricing.charging', 'price_reply'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
