# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.pricing.price_lists import Prices as Prices  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.price_lists import BilledTokens as Tokens  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.price_lists import ExtraPrices as Extras  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.price_lists import StatedTier as Tier  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.price_lists import PRICED_TOKENS as PRICED_TOKENS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.price_lists import TokenRates as Rates  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.price_lists import Amounts as Amounts  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.price_lists import itemise as itemise  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.price_lists import CatalogQuery as Listed  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Prices': ('trilemma.pricing.price_lists', 'Prices'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Tokens': ('trilemma.pricing.price_lists', 'BilledTokens'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Extras': ('trilemma.pricing.price_lists', 'ExtraPrices'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Tier': ('trilemma.pricing.price_lists', 'StatedTier'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'PRICED_TOKENS': ('trilemma.pricing.price_lists', 'PRICED_TOKENS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Rates': ('trilemma.pricing.price_lists', 'TokenRates'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Amounts': ('trilemma.pricing.price_lists', 'Amounts'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'itemise': ('trilemma.pricing.price_lists', 'itemise'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Listed': ('trilemma.pricing.price_lists', 'CatalogQuery'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
