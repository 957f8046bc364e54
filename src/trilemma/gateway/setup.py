"""What a running gateway knows: its settings, with all that follows from them.

`Pool`, `Tenant` and `GatewaySetup` extend the structs of `settings.py`, and add only what `resolve.py` derives. They
hold secrets, so they go only to the gateway's own workers, and never into a message or a stored run.
"""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import msgspec

from trilemma.assistant.settings import ANY_MODEL, AssistantSettings
from trilemma.errors import InputError
from trilemma.gateway.settings import (
    GatewayWideSettings,
    PoolKind,
    PoolSettings,
    RecordingSettings,
    TenantSettings,
    TracingSettings,
    ValkeySettings,
)
from trilemma.net.url import Url
from trilemma.policy.admission import LatencyLimits
from trilemma.policy.limits import Limits
from trilemma.policy.overload import LadderConfig
from trilemma.pricing.price_lists import ExtraPrices, Prices, list_prices
from trilemma.protocols.translation.capabilities import Capabilities, OutputTraits, identify_model

SERVED_APIS = ("chat", "completions", "embeddings", "responses", "anthropic")
MODEL_PLACEHOLDER = "%7Bmodel%7D"  # in a route
ANONYMOUS_TENANT = ""  # the one tenant of a gateway without keys
DEFAULT_METRICS_PATH = "/metrics"

BackendDialect = Literal["openai", "anthropic", "gemini", "vertex", "bedrock"]


class Backend(msgspec.Struct, frozen=True, kw_only=True):
    """One server of a pool, with the URL of everything that the gateway asks of it."""

    name: str
    url: Url
    routes: dict[str, tuple[Url, Url]]  # by API: the URL for a whole reply, and the URL for a stream
    proxy: Url | None = None
    models_url: Url | None = None  # its list of models
    health_url: Url | None = None
    metrics_url: Url | None = None


class ListPriceLookup(msgspec.Struct, frozen=True, kw_only=True):
    """How a pool's list prices are looked up."""

    provider: str | None = None
    model: str | None = None
    discount: float = 0.0
    extras: ExtraPrices | None = None

    def look_up(self, url: Url, model: str, now_unix: float, span_s: float) -> Prices | None:
        """Returns a model's list prices at a backend for the next `span_s`, or None if they are unknown."""
        try:
            prices = list_prices(
                self.model or model, url=url.origin + url.path, provider=self.provider, at_unix=now_unix, span_s=span_s
            )
        except InputError:
            return None
        if prices is None:
            return None
        if self.model:  # the operator named the model, so the one that a reply names does not count
            prices = msgspec.structs.replace(prices, listed=None)
        return prices.with_extras(self.extras).discounted(self.discount)


class Pool(PoolSettings, frozen=True, kw_only=True):
    """A pool's settings with their defaults worked out, and its backends, limits and prices."""

    name: str
    backends: list[Backend]
    dialect: BackendDialect = "openai"
    provider: str | None = None  # whose host or routes it has
    length_field: str = "max_tokens"  # the request field that limits the output
    is_adaptive: bool = False  # its slots are adaptive
    limits: Limits = Limits()
    prices: Prices | None = None
    list_prices: ListPriceLookup | None = None

    # These settings have a narrower type once they are resolved.
    kind: PoolKind = "replicas"
    rank: int = 1
    slots: int | None = None  # None if they are adaptive or unlimited


class PoolCredentials(msgspec.Struct, frozen=True, kw_only=True):
    """A pool's headers and keys, which change when they are renewed."""

    headers: dict[str, str] = {}
    aws: tuple[str, str, str | None, str] | None = None  # the key id, the secret, the session token and the region
    secrets: list[str] = []  # the strings to hide in a backend's errors


class Tenant(TenantSettings, frozen=True, kw_only=True):
    """A tenant's settings, with the limits that follow from them and from the targets."""

    name: str
    limits: Limits = Limits()
    ttft_s: float | None = None  # the limit of its tightest TTFT target
    e2e_s: float | None = None  # the limit of its tightest E2E target
    latency_limits: dict[str, LatencyLimits] = msgspec.field(default_factory=lambda: {ANY_MODEL: LatencyLimits()})

    def latency_limits_for(self, model: str) -> LatencyLimits:
        """Returns the latency that this tenant's requests for a model are held to."""
        return self.latency_limits.get(model) or self.latency_limits[ANY_MODEL]

    def may_use(self, model: str) -> bool:
        """Returns whether the tenant may ask for a model."""
        return any(name == model or (name.endswith("*") and model.startswith(name[:-1])) for name in self.models)


class GatewaySetup(GatewayWideSettings, frozen=True, kw_only=True):
    """A gateway's checked and resolved settings. A feature that is turned off is None."""

    pools: list[Pool]
    tenants: dict[str, Tenant] = msgspec.field(
        default_factory=lambda: {ANONYMOUS_TENANT: Tenant(name=ANONYMOUS_TENANT)}
    )
    targets: list[str] = []  # the gateway's and its tenants'
    ladder: LadderConfig = msgspec.field(default_factory=LadderConfig)
    records: RecordingSettings | None = None
    tracing: TracingSettings | None = None
    valkey: ValkeySettings | None = None

    @property
    def needs_keys(self) -> bool:
        """Whether every request needs an API key, as it does once there is a tenant."""
        return ANONYMOUS_TENANT not in self.tenants

    @property
    def model_names(self) -> list[str]:
        """The assistants and the models that the settings name."""
        names = (*self.assistants, *(name for pool in self.pools for name in pool.models))
        return list(dict.fromkeys(name for name in names if name != ANY_MODEL))

    def find_assistant(self, model: str, api: str) -> AssistantSettings | None:
        """Returns the assistant that takes a request, if any.

        The assistant for any model takes only chat, unless another API would be a way around its guards.
        """
        if model != ANY_MODEL and model in self.assistants:
            return self.assistants[model]
        catch_all = self.assistants.get(ANY_MODEL)
        return catch_all if catch_all and (api == "chat" or catch_all.guards) else None

    def find_pools(self, model: str) -> list[tuple[Pool, str]]:
        """Returns the pools that serve a model, each with its backends' name for it.

        A pool for any model takes only the models that no pool lists.
        """
        listed = [(pool, pool.models[model]) for pool in self.pools if model in pool.models and model != ANY_MODEL]
        return listed or [(pool, model) for pool in self.pools if ANY_MODEL in pool.models]


class LoadedGateway(NamedTuple):
    """A gateway's setup, and for each pool a function that returns its current credentials without waiting."""

    setup: GatewaySetup
    credential_sources: Mapping[str, Callable[[], PoolCredentials]]


def pool_capabilities(pool: Pool, model: str) -> Capabilities:
    """Returns what a pool's backends accept for `model`, which is their name for it."""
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
    """Returns what a budget needs to know of `model`, which is the backends' name for it."""
    return pool_capabilities(pool, model).output_traits(is_paid_api=pool.kind == "api")
