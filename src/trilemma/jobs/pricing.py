"""Which prices apply to a segment: the user's, a named provider's, those of the URL's provider, or none."""

import time

from trilemma.errors import InputError
from trilemma.jobs.settings import Settings
from trilemma.net.url import Url
from trilemma.prices.rates import Prices


def own_prices(settings: Settings, *, generates: bool = True) -> Prices | None:
    if settings["price_input"] is None:
        return None
    if generates and settings["price_output"] is None:
        raise InputError(f"{settings.place('price_input')} needs --price-output too")
    return Prices.flat(
        settings["price_input"],
        settings["price_output"] or 0.0,
        settings["price_cached"],
        settings["price_cache_write"],
    )


def prices_for(settings: Settings, url: Url | None, model: str | None, *, generates: bool = True) -> Prices | None:
    hosted = url is not None and url.secure and not url.is_loopback
    if (
        (own := own_prices(settings, generates=generates))
        or model is None
        or not (hosted or settings["price_provider"])
    ):
        return own
    from trilemma.prices.catalog import list_prices

    tier = next((fields["service_tier"] for fields in reversed(settings["body"]) if "service_tier" in fields), None)
    return list_prices(
        model,
        url=url.origin + url.path if url else "",
        provider=settings["price_provider"],
        at_unix=time.time(),
        service_tier=tier if isinstance(tier, str) else None,
    )
