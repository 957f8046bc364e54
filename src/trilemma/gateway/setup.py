"""A gateway's settings, checked and resolved. They hold secrets, so they go only to its own workers."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from trilemma.errors import InputError
from trilemma.net.url import Url
from trilemma.pipeline.settings import Settings as Assistant
from trilemma.policy.allowance import Terms
from trilemma.policy.balancing import Balancer
from trilemma.policy.ladder import Degradation
from trilemma.prices.rates import Extras, Prices

SERVED_APIS = ("chat", "completions", "embeddings", "responses", "anthropic")
ANY_MODEL = "*"
ANY_POOL = "*"
MODEL_MARK = "%7Bmodel%7D"  # in a route
NOBODY = ""  # the tenant of a gateway without keys
USUAL_METRICS_PATH = "/metrics"
Dialect = Literal["openai", "anthropic", "gemini", "vertex", "bedrock"]


class Backend(msgspec.Struct, frozen=True, kw_only=True):
    """`routes` has each API's URL for a whole reply, and for a stream."""

    name: str
    url: Url
    routes: dict[str, tuple[Url, Url]]
    proxy: Url | None = None
    listing: Url | None = None
    health: Url | None = None
    metrics: Url | None = None


class Listing(msgspec.Struct, frozen=True, kw_only=True):
    """How a pool's list prices are looked up."""

    provider: str | None = None
    model: str | None = None
    discount: float = 0.0
    extras: Extras | None = None

    def look_up(self, url: Url, model: str, now_unix: float, span_s: float) -> Prices | None:
        from trilemma.prices.catalog import list_prices

        name, place = self.model or model, url.origin + url.path
        try:
            found = list_prices(name, url=place, provider=self.provider, at_unix=now_unix, span_s=span_s)
        except InputError:
            return None
        if found and self.model:  # the operator named the model, so the reply's does not count
            found = msgspec.structs.replace(found, listed=None)
        return found and found.with_extras(self.extras).discounted(self.discount)


class Pool(msgspec.Struct, frozen=True, kw_only=True):
    """`models` leads from the name that clients use to the back end's own. `slots` are each back end's."""

    name: str
    backends: list[Backend]
    kind: Literal["replicas", "api"] = "replicas"
    dialect: Dialect = "openai"
    models: dict[str, str] = msgspec.field(default_factory=lambda: {ANY_MODEL: ANY_MODEL})
    rank: int = 1
    standby: bool = False
    region: str | None = None
    slots: int | None = None
    adapts: bool = False
    reserved: float = 0.0
    balancer: Balancer = Balancer.LEAST_LOADED
    terms: Terms = Terms()
    prices: Prices | None = None
    list_prices: Listing | None = None
    replica_hour: float | None = None
    body: dict[str, Any] = {}
    drop: list[str] = []
    provider: str | None = None  # whose host or routes it has
    families: dict[str, str] = {}  # from a backend's name for a model, or ANY_MODEL, to a name that tells its family
    length_field: str = "max_tokens"
    salt_field: str | None = "cache_salt"  # the request field that carries a tenant's prefix-cache salt
    ca: str | None = None
    first_output_s: float | None = None
    stall_s: float = 60.0
    health_s: float = 2.0
    scale_target: float = 0.7
    min_replicas: int = 1
    max_replicas: int = 10_000


class Access(msgspec.Struct, frozen=True, kw_only=True):
    """A pool's headers and keys, which change when they are renewed. `aws` is a key id, secret, token and region."""

    headers: dict[str, str] = {}
    aws: tuple[str, str, str | None, str] | None = None
    secrets: list[str] = []


class LatencyLimits(msgspec.Struct, frozen=True, kw_only=True):
    """The tightest targets on a request. `miss_share` of the requests may miss them."""

    ttft_s: float | None = None
    e2e_s: float | None = None
    tpot_s: float | None = None
    itl_s: float | None = None
    miss_share: float = 0.05

    @property
    def has_pace(self) -> bool:
        """Says whether a target depends on how fast tokens come."""
        return bool(self.tpot_s or self.itl_s or self.e2e_s)


class Tenant(msgspec.Struct, frozen=True, kw_only=True):
    """`ttft_s` and `e2e_s` are the limits of its tightest targets on those."""

    name: str
    models: tuple[str, ...] = (ANY_MODEL,)
    regions: list[str] = []
    groups: list[str] = []
    default_groups: list[str] = []  # for a request that names none
    priority: int = 0
    weight: float = 1.0
    exempt: bool = False
    terms: Terms = Terms()
    stored_responses: bool = True
    stored_ids: dict[str, list[str]] = {}  # the ids granted to it, by pool name or ANY_POOL
    shared_cache: str | None = None  # tenants with the same name here share a prefix-cache salt
    max_output: int | None = None
    max_wait_s: float | None = None
    ttft_s: float | None = None
    e2e_s: float | None = None
    latency_limits: dict[str, LatencyLimits] = msgspec.field(default_factory=lambda: {ANY_MODEL: LatencyLimits()})

    def limits_for(self, model: str) -> LatencyLimits:
        return self.latency_limits.get(model) or self.latency_limits[ANY_MODEL]

    def may_use(self, model: str) -> bool:
        return any(own == model or (own.endswith("*") and model.startswith(own[:-1])) for own in self.models)


class Model(msgspec.Struct, frozen=True, kw_only=True):
    """What the ladder puts in its place."""

    smaller: str | None = None
    short_prompt: str | None = None


class Server(msgspec.Struct, frozen=True, kw_only=True):
    """What only a restart can change."""

    host: str = "127.0.0.1"
    port: int = 8080
    workers: int = 1
    tls_cert: str | None = None
    tls_key: str | None = None
    budgets: str | None = None

    @property
    def is_loopback(self) -> bool:
        return Url(False, self.host, self.port).is_loopback and self.host.strip("0.:") != ""


class Bounds(msgspec.Struct, frozen=True, kw_only=True):
    max_body: int = 16 * 10**6
    max_buffered: int = 512 * 10**6
    max_reply: int = 64 * 10**6
    max_connections: int = 10_000
    read_timeout_s: float = 10.0
    write_timeout_s: float = 30.0
    idle_timeout_s: float = 75.0
    timeout_s: float = 600.0
    drain_s: float = 30.0
    drain_delay_s: float = 0.0


class Recording(msgspec.Struct, frozen=True, kw_only=True):
    folder: str
    rotate_s: float = 3600.0
    keep_s: float | None = None


class Tracing(msgspec.Struct, frozen=True, kw_only=True):
    url: str | None = None
    headers: dict[str, str] = {}
    record: bool = False
    sample: float = 1.0
    service: str = "trilemma-gateway"


class Sharing(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    password: str | None = None
    ca: str | None = None
    prefix: str = "trilemma"
    gateways: int = 1
    timeout_s: float = 0.5
    when_down: Literal["share", "refuse"] = "share"


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    """Without keys, its one tenant is NOBODY."""

    pools: list[Pool]
    tenants: dict[str, Tenant] = msgspec.field(default_factory=lambda: {NOBODY: Tenant(name=NOBODY)})
    models: dict[str, Model] = {}
    assistants: dict[str, Assistant] = {}
    targets: list[str] = []
    server: Server = Server()
    bounds: Bounds = Bounds()
    origins: list[str] = []
    keys: str | None = None
    is_private: bool = False
    queue_size: int = 1000
    attempts: int | None = None
    assumed_output: int = 1024
    degradation: Degradation = msgspec.field(default_factory=Degradation)
    recording: Recording | None = None
    tracing: Tracing | None = None
    sharing: Sharing | None = None

    @property
    def needs_keys(self) -> bool:
        return NOBODY not in self.tenants

    @property
    def model_names(self) -> list[str]:
        names = (*self.assistants, *(name for pool in self.pools for name in pool.models))
        return list(dict.fromkeys(name for name in names if name != ANY_MODEL))

    def assistant_of(self, model: str, api: str) -> Assistant | None:
        """The one for any model leaves other APIs alone, unless they would be a way around its guards."""
        if own := self.assistants.get(model) if model != ANY_MODEL else None:
            return own
        own = self.assistants.get(ANY_MODEL)
        return own if own and (api == "chat" or own.guards) else None

    def pools_of(self, model: str) -> list[tuple[Pool, str]]:
        """Each with its own name for the model. A pool for any model takes only those that no pool lists."""
        listed = [(pool, pool.models[model]) for pool in self.pools if model in pool.models and model != ANY_MODEL]
        return listed or [(pool, model) for pool in self.pools if ANY_MODEL in pool.models]


class Loaded(NamedTuple):
    """Each pool's `access` gives its keys as they stand, and never waits."""

    setup: Setup
    access: Mapping[str, Callable[[], Access]]
