"""Which prices apply to the calls in traces."""

import contextlib
from collections.abc import Sequence

import msgspec

from trilemma.errors import InputError
from trilemma.explain.forest import matching
from trilemma.explain.usage import Pricing
from trilemma.jobs.pricing import extra_prices, own_prices, prices_for
from trilemma.jobs.settings import Settings
from trilemma.prices.rates import Prices, Tier
from trilemma.records.manifest import Manifest

_PROVIDERS = {  # the instrumentations' names, where the price list has another
    **dict.fromkeys(("gcp.gemini", "gcp.vertex_ai", "gcp.gen_ai", "gemini", "vertex_ai", "vertexai"), "google"),
    **dict.fromkeys(("azure.ai.openai", "az.ai.openai"), "azure"),
    **dict.fromkeys(("mistral_ai", "mistralai"), "mistral"),
    **dict.fromkeys(("x_ai", "xai"), "x-ai"),
    **dict.fromkeys(("google_vertexai", "google_genai"), "google"),
    "azure_openai": "azure",
    **dict.fromkeys(("aws.bedrock", "amazon-bedrock", "amazon_bedrock", "bedrock"), "aws"),
}


def _provider_of(written: str) -> str:
    """Vercel's SDK adds the API to the name, as in openai.chat."""
    name = written.lower()
    company = name.partition(".")[0]
    return _PROVIDERS.get(name) or _PROVIDERS.get(company, company)


def pricing_for(settings: Settings, runs: Sequence[Manifest]) -> Pricing:
    """A run's own prices serve for the model that it called. A model's name alone never decides its provider."""
    general = own_prices(settings)
    stored = {run.settings.get("model") or "": run.prices for run in runs if run.prices}
    for run in runs:
        stored |= {
            own.settings.get("model") or run.settings.get("model") or "": own.prices
            for own in run.segments
            if own.prices
        }

    def own(model: str) -> Prices | None:
        stated = (numbers for pattern, numbers in reversed(settings["model_price"]) if matching([model], [pattern])[0])
        if (numbers := next(stated, None)) is None:
            return general
        prices = (
            Prices.stated([Tier(-1, *numbers)])
            .with_extras(extra_prices(settings))
            .discounted(settings["price_discount"])
        )
        return msgspec.structs.replace(prices, entry=f"{model}, {prices.entry}")

    def listed(provider: str, model: str, first_unix: float, last_unix: float) -> Prices | None:
        provider = settings["price_provider"] or _provider_of(provider)
        with contextlib.suppress(InputError, msgspec.ValidationError):
            if model in stored and not settings["price_provider"]:
                return msgspec.convert(stored[model], Prices).with_extras(extra_prices(settings))
            named = settings.changed(price_provider=provider or None)
            return prices_for(named, None, model or None, span_unix=(first_unix, last_unix))
        return None

    return Pricing(own, listed)
