"""Which prices apply to a run: the user's, a named provider's, those of the URL's provider, or none."""

import time

from trilemma.jobs.endpoint import Endpoint
from trilemma.jobs.settings import Settings
from trilemma.prices.rates import Prices


def own_prices(settings: Settings) -> Prices | None:
    if settings["price_input"] is None:
        return None
    return Prices.flat(settings["price_input"], settings["price_output"], settings["price_cached"])


def prices_for(settings: Settings, endpoint: Endpoint, model: str | None) -> Prices | None:
    hosted = endpoint.url.secure and not endpoint.url.is_loopback
    if (own := own_prices(settings)) or model is None or not (hosted or settings["price_provider"]):
        return own
    from trilemma.prices.catalog import list_prices

    tier = endpoint.fields.get("service_tier")
    return list_prices(
        model,
        url=endpoint.url.origin + endpoint.url.path,
        provider=settings["price_provider"],
        at_unix=time.time(),
        service_tier=tier if isinstance(tier, str) else None,
    )
