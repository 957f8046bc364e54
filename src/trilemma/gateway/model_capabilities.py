"""Looks up what a pool's backends accept for a model, from the pool's settings."""

from trilemma.gateway.setup import ANY_MODEL, Pool
from trilemma.protocols.translation.capabilities import Capabilities, OutputTraits, identify_model


def pool_capabilities(pool: Pool, model: str) -> Capabilities:
    """Returns the capability table's rows for `model`, which is the backend's name for it."""
    backend = pool.backends[0]
    chat_routes = backend.routes.get("chat")
    return identify_model(
        model,
        dialect=pool.dialect,
        provider=pool.provider,
        host=backend.url.host,
        chat_path=chat_routes[0].path if chat_routes else "",
        stated_family=pool.families.get(model) or pool.families.get(ANY_MODEL),
        priced_as=pool.list_prices.model if pool.list_prices else None,
        is_paid_api=pool.kind == "api",
        is_listed=model in pool.models.values(),
    )


def pool_output_traits(pool: Pool, model: str) -> OutputTraits:
    """Returns what a budget needs to know of `model`, which is the backend's name for it."""
    return pool_capabilities(pool, model).output_traits(is_paid_api=pool.kind == "api")
