"""Declares every key of a gateway's TOML file. The flags of `trilemma serve` are some of the same fields.

To add a setting, add one field to its table's struct here, and read it where it is used, as in `pool.stall_s`,
`tenant.priority` or `setup.connections.timeout_s`. Nothing has to copy it, since the structs of `setup.py` inherit
these fields. A key of [admission] belongs in `GatewayWideSettings`, and a check within one table in its `validate`.
`resolve.py` has the checks across tables, and works out each default that depends on another setting.

`serve --help` imports this module, so it must stay light.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec

from trilemma import units
from trilemma.analysis.targets import Target
from trilemma.assistant.settings import ANY_MODEL, HEADERS, AssistantSettings, parse_served_model
from trilemma.config import values
from trilemma.config.loading import NamedTables, Subtable, as_table, read_toml, read_value
from trilemma.config.schema import Option, Section, Setting, Settings, get_field
from trilemma.config.values import (
    DELAY,
    DURATION,
    FLAG,
    MAX_BODY_DEPTH,
    NAME,
    SHARE,
    SWITCH,
    USD_PER_MILLION_TOKENS,
    CommaList,
    Count,
    Duration,
    FileName,
    InlineTable,
    Number,
    Switch,
    ValueSource,
    ValueType,
    as_text,
)
from trilemma.errors import InputError
from trilemma.files.text import json_depth
from trilemma.net.url import Url
from trilemma.policy.backends import MAX_REPLICAS, Balancer
from trilemma.policy.limits import Period, RateLimit
from trilemma.policy.overload import DegradationStep, Rung
from trilemma.policy.settings import TOKEN_COUNT, LadderThresholds, parse_ladder
from trilemma.pricing.settings import parse_tier_factor, parse_usage_price
from trilemma.protocols.translation.capabilities import NO_FAMILY, is_family

ANY_POOL = "*"
ANY_GROUP = "*"
OFF = "none"  # turns off a pool's health check, metrics or cache salt
DIALECTS = ("openai", "anthropic", "gemini", "vertex", "bedrock")
DEFAULT_KEYS_FILE = "gateway-keys.json"
DEFAULT_BUDGETS_FILE = "gateway-budgets.jsonl"

PoolKind = Literal["replicas", "api"]
Slots = int | Literal["adaptive", "unlimited"]
Budgets = tuple[tuple[Period, float], ...]

_PERIODS: dict[str, Period] = {"day": "day", "d": "day", "month": "month", "mo": "month"}
_RESERVED_BODY_FIELDS = {"model", "stream", "messages"}


def read_gateway_file(file: Path) -> tuple[dict[str, Any], ValueSource]:
    """Returns the contents of a gateway's file, and the source that its values will name."""
    if not file.exists():
        raise InputError(f"{file} does not exist; `trilemma init --gateway` writes one, or give --upstream URL")
    document, source = read_toml(file)
    if "endpoint" in document or "traffic" in document:
        raise InputError(f"{file} holds the settings of a load test; `trilemma init --gateway` writes a gateway's")
    return document, source


def read_key_settings(file: Path) -> tuple[Path, list[str]]:
    """Returns a gateway's keys file and its tenants' names.

    It reads no other setting, so that keys can be managed where the backends' secrets are not set.
    """
    document, source = read_gateway_file(file)
    keys_file = file.parent / DEFAULT_KEYS_FILE
    server = as_table(document.get("server", {}), source.child("server"))
    field = get_field(GatewaySettings.keys)
    if field.key in server:
        keys_file = Path(read_value(field, server[field.key], source.child(field.toml_path), _FILE))
    return keys_file, list(as_table(document.get("tenants", {}), source.child("tenants")))


# Kinds of value


def _parse_origin(text: str) -> str:
    return text if text == "*" else Url.parse(text).origin


def _parse_target_text(text: str) -> str:
    """Checks a target, and keeps it as text, which can be sent to a worker."""
    Target.parse(text)
    return text


def _parse_quota(text: str) -> RateLimit:
    """Parses a rate limit such as `600/min`. The whole amount may come at once."""
    rate = units.parse_rate(text, unit_required=True)
    window_s = units.SECONDS_IN[text.partition("/")[2].strip().lower()]
    amount = round(rate * window_s, 6)
    if not 1 <= amount <= 1e13 or window_s < 1:
        raise InputError(f"expected 1 or more in a second, minute, hour or day, such as 600/min, not {text[:60]!r}")
    return RateLimit(amount, window_s)


def _parse_budget(text: str) -> tuple[Period, float]:
    amount, _, period_name = text.partition("/")
    period = _PERIODS.get(period_name.strip().lower())
    if period is None or units.parse_usd(amount) > 1e12:
        raise InputError(f"expected an amount for a day or a month, such as 500usd/month, not {text[:60]!r}")
    return period, units.parse_usd(amount)


def _parse_slots(text: str) -> Slots:
    if text == "adaptive":
        return "adaptive"
    if text == "unlimited":
        return "unlimited"
    try:
        return Count(1, 10**6).parse(text)
    except InputError:
        expected = 'a number from 1 to 1,000,000, "adaptive" or "unlimited"'
        raise InputError(f"expected {expected}, not {text[:60]!r}") from None


def _parse_family(text: str) -> str:
    if text != NO_FAMILY and not is_family(text):
        examples = '"gpt-5.4" or "claude-haiku-4-5"'
        raise InputError(f'expected the name of a known model, such as {examples}, or "none", not {text[:60]!r}')
    return text


def _parse_stored_id(text: str) -> str:
    if not text or not text.isprintable() or "*" in text[:-1]:
        raise InputError(f'expected an id such as "vs_123", which may end in *, not {text[:60]!r}')
    return text


def _parse_gateway_ladder(text: str) -> tuple[Rung, ...]:
    """Parses a ladder in which `cached-answers` needs no share, since a real cache knows what it holds."""
    steps = []
    for step in text.split(","):
        lacks_share = step.strip().replace("_", "-") == DegradationStep.CACHED_ANSWERS
        steps.append(f"{step.strip()} 100%" if lacks_share else step)
    return parse_ladder(",".join(steps))


def _parse_collector_url(text: str) -> str:
    """Returns the URL that spans are sent to. A URL without a path gets OTLP's usual one."""
    url = Url.parse(text)
    return url.origin + (url.target if url.path.strip("/") else "/v1/traces")


def _parse_valkey_url(text: str) -> str:
    try:
        parts = urlsplit(text)
        database = parts.path.strip("/") or "0"
        is_well_formed = parts.port != 0 and not parts.query and database.isdigit()
    except ValueError:
        raise InputError("its host or port is not valid") from None
    if parts.password:
        raise InputError("keep the password out of this file, and name its variable with password_env")
    if parts.scheme not in ("valkey", "valkeys", "redis", "rediss") or not parts.hostname or not is_well_formed:
        raise InputError('expected one like "valkey://10.0.0.5:6379/0", or valkeys:// for TLS')
    return text


def _read_variable(name: str) -> str:
    """Returns an environment variable's value. The error does not repeat the name, which may be a pasted secret."""
    value = os.environ.get(name, "").strip()
    if not value:
        raise InputError("no such environment variable is set; give the variable's name, not its value")
    return value


def _backend_path(example: str) -> ValueType[str]:
    """Returns the type of a path on a backend's own host, or "none"."""

    def parse(text: str) -> str:
        is_path = text.startswith("/") and text.isascii() and text.isprintable() and " " not in text
        if text != OFF and not is_path:
            raise InputError(f'expected a path such as "{example}", or "none"')
        return text

    return ValueType("PATH", parse)


class _TableOrShorthand(ValueType[dict[str, Any]]):
    """A table, which has a shorter form for the usual case. Each function reads one of the two forms."""

    def __init__(
        self,
        metavar: str,
        read_table: Callable[[dict[str, Any]], dict[str, Any]],
        read_shorthand: Callable[[Any], dict[str, Any]],
    ) -> None:
        super().__init__(metavar, read_shorthand)
        self._read_table = read_table
        self._read_shorthand = read_shorthand

    def read(self, value: object, source: ValueSource) -> dict[str, Any]:
        """Returns the table that either form stands for."""
        return self._read_table(value) if isinstance(value, dict) else self._read_shorthand(value)


def _read_list(value: object, parse: Callable[[str], str]) -> list[str]:
    """Reads a list of texts. One value stands for a list of one."""
    items = value if isinstance(value, list) else [value]
    return [parse(as_text(item)) for item in items]


def _read_model_table(table: dict[str, Any]) -> dict[str, str]:
    models = {}
    for name, backend_name in table.items():
        if isinstance(backend_name, dict):  # TOML reads llama-3.1 = "x" as a table called llama-3
            raise InputError(f'put a name that has a dot in quotes, as in "{name[:60]}.1" = "..."')
        models[parse_served_model(name)] = parse_served_model(as_text(backend_name))
    if not models or models.get(ANY_MODEL, ANY_MODEL) != ANY_MODEL:
        raise InputError('expected names, as in { chat = "llama-8b" }; "*" can lead only to "*"')
    return models


def _read_stored_id_list(value: object) -> dict[str, list[str]]:
    ids = _read_list(value, _parse_stored_id)
    return {ANY_POOL: ids} if ids else {}


def _read_body_field(name: str, value: object) -> tuple[str, object]:
    """Checks one field that a pool adds to its requests, and returns it as JSON would hold it."""
    if name in _RESERVED_BODY_FIELDS or json_depth({name: value}) > MAX_BODY_DEPTH:
        raise InputError(f"it may be nested {MAX_BODY_DEPTH} deep, and cannot set model, stream or messages")
    return name, msgspec.json.decode(msgspec.json.encode(value))


_FILE = FileName()
_URL = ValueType("URL", Url.parse)
_MODEL = ValueType("MODEL", parse_served_model)
_SIZE = values.byte_size(1000, 10**11, "a size from 1kB to 100GB")
_QUOTA = ValueType("N/TIME", _parse_quota)
_BUDGET = ValueType("USD/PERIOD", _parse_budget)
_POOL_MODELS = _TableOrShorthand(
    "MODELS",
    read_table=_read_model_table,
    read_shorthand=lambda names: {name: name for name in _read_list(names, parse_served_model)},
)
_FAMILIES = _TableOrShorthand(
    "MODEL",
    read_table=lambda table: {model: _parse_family(as_text(family)) for model, family in table.items()},
    read_shorthand=lambda family: {ANY_MODEL: _parse_family(as_text(family))},
)
_STORED_IDS = _TableOrShorthand(
    "IDS",
    read_table=lambda table: {pool: _read_list(ids, _parse_stored_id) for pool, ids in table.items()},
    read_shorthand=_read_stored_id_list,
)


# The tables


class ListenerSettings(Settings, frozen=True):
    """The keys of [server] that only a restart can change."""

    section = Section("server", "server")

    host: Annotated[str, Option(ValueType("HOST", values.parse_name), "The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Option(Count(0, 65535, "PORT"), "The port to listen on. 0 takes a free one.")] = 8080
    workers: Annotated[int, Option(Count(1, 256), "The number of processes that relay requests.")] = 1
    tls_cert: Annotated[
        str | None, Option(_FILE, "Serve HTTPS with this PEM certificate, which may hold its key too.")
    ] = None
    tls_key: Annotated[str | None, Option(_FILE, "The PEM file with the certificate's private key.")] = None
    budgets: Annotated[
        str | None, Option(_FILE, "The file that keeps spending across restarts.", default=DEFAULT_BUDGETS_FILE)
    ] = None

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can reach the gateway."""
        is_wildcard = self.host.strip("0.:") == ""
        return Url(False, self.host, self.port).is_loopback and not is_wildcard

    def validate(self) -> None:
        """Checks that a private key comes with its certificate."""
        if self.tls_key and not self.tls_cert:
            raise self.error(ListenerSettings.tls_key, "it needs tls_cert too")


class ConnectionSettings(Settings, frozen=True):
    """The keys of [server] that limit the size and the time of requests and connections."""

    section = Section("server")

    max_body: Annotated[int, Option(_SIZE, "The largest request body.")] = 16 * 10**6
    max_reply: Annotated[int, Option(_SIZE, "The largest reply from a backend.")] = 64 * 10**6
    max_buffered: Annotated[
        int,
        Option(_SIZE, "The request bodies that a worker holds until output begins. One tenant of several gets half."),
    ] = 512 * 10**6
    max_connections: Annotated[int, Option(Count(1, 10**6), "The most client connections for each worker.")] = 10_000
    read_timeout_s: Annotated[float, Option(DURATION, "The timeout for a client that is slow to send.")] = 10.0
    write_timeout_s: Annotated[float, Option(DURATION, "The timeout for a client that is slow to read.")] = 30.0
    idle_timeout_s: Annotated[float, Option(DURATION, "Close a connection that is idle for this long.")] = 75.0
    timeout_s: Annotated[float, Option(DURATION, "The timeout for a whole request.")] = 600.0
    drain_delay_s: Annotated[float, Option(DELAY, "After SIGTERM, go on taking requests for this long.")] = 0.0
    drain_s: Annotated[float, Option(DELAY, "After the drain delay, give requests this long to finish.")] = 30.0

    def validate(self) -> None:
        """Checks that the largest body fits in the buffer."""
        if self.max_body > self.max_buffered:
            raise self.error(ConnectionSettings.max_body, "it is above max_buffered")


class AccountSettings(Settings, frozen=True):
    """The rate limits that both a pool and a tenant can have."""

    quota_requests: Annotated[
        RateLimit | None, Option(_QUOTA, "The most requests in a second, minute, hour or day.", example="600/min")
    ] = None
    quota_tokens: Annotated[
        RateLimit | None, Option(_QUOTA, "The most tokens in a second, minute, hour or day.", example="1M/min")
    ] = None

    def _check_budgets(self, setting: Budgets) -> None:
        budgets = self.value(setting)
        if len(dict(budgets)) < len(budgets):
            raise self.error(setting, "expected at most one for a day, and one for a month")


class PoolSettings(AccountSettings, frozen=True):
    """[pools.NAME]: backends that serve the same models, and share their keys, limits and prices."""

    section = Section(title="one backend, in place of a file")

    url: Annotated[
        tuple[Url, ...],
        Option(
            _URL,
            "The URL of a backend. It may be Azure's, Vertex AI's or Bedrock's.",
            flag="--upstream",
            example="http://localhost:8000",
            repeated=True,
        ),
    ] = ()
    urls: Annotated[tuple[Url, ...], Option(_URL, "The URLs of several replicas.", repeated=True)] = ()
    api: Annotated[
        str | None,
        Option(
            values.choice("API", *DIALECTS, "chat"),
            "The backend's API: openai, anthropic, gemini, vertex or bedrock.",
            default="by the URL",
        ),
    ] = None
    apis: Annotated[
        tuple[str, ...],
        Option(
            ValueType("API", str),
            "Which of chat, completions, embeddings, responses and anthropic the pool is sent.",
            default="all that it could serve",
            repeated=True,
        ),
    ] = ()
    models: Annotated[
        dict[str, str],
        Option(
            _POOL_MODELS,
            "The models that it serves, as a list, or as a table from clients' names to the backend's. "
            '"*" takes each name that no pool lists.',
            default="any",
            example={"assistant": "meta-llama/Llama-3.1-8B-Instruct"},
        ),
    ] = {}
    families: Annotated[
        dict[str, str],
        Option(
            _FAMILIES,
            'The known model behind a deployment or an alias, or "none". A table gives one for each backend\'s name.',
            default="by the model's name",
            example="gpt-5.4",
            key="family",
        ),
    ] = {}
    kind: Annotated[
        PoolKind | None,
        Option(
            values.choice("KIND", "replicas", "api"),
            "Whether these are your own replicas or a hosted api. It sets the defaults of rank, slots, health and "
            "metrics.",
            default="api for a provider's host, else replicas",
        ),
    ] = None
    rank: Annotated[
        int | None,
        Option(Count(1, 100), "A request goes to the lowest rank that has a free slot.", default="1, or 2 for an api"),
    ] = None
    standby: Annotated[bool, Option(SWITCH, "Use this pool only while all the others are down.")] = False
    region: Annotated[str | None, Option(NAME, "The pool's region, which a tenant's regions may name.")] = None
    slots: Annotated[
        Slots | None,
        Option(
            ValueType("N", _parse_slots),
            "The most requests that each backend is sent at once, or adaptive, or unlimited.",
            default="adaptive for replicas if there is a target on latency, else unlimited",
        ),
    ] = None
    sweep: Annotated[
        str | None,
        Option(
            FileName("FOLDER"),
            "Take the slots from this folder, where `trilemma sweep` measured a backend.",
            example="runs/my-sweep",
        ),
    ] = None
    metrics: Annotated[
        str | None,
        Option(
            _backend_path("/metrics"),
            'The path at which adaptive slots read a backend\'s load, or "none".',
            default="/metrics beside /v1, or none for an api",
        ),
    ] = None
    reserved: Annotated[
        float,
        Option(
            values.share(0, 0.95, "a share from 0% to 95%"),
            "The share of the slots that only the tenants of the highest priority may use.",
        ),
    ] = 0.0
    balancer: Annotated[
        Balancer,
        Option(values.enum_choice("POLICY", Balancer), f"How a backend is chosen: {', '.join(Balancer)}."),
    ] = Balancer.LEAST_LOADED
    health: Annotated[
        str | None,
        Option(
            _backend_path("/health"),
            'The path of the health check, or "none". No answer, 500, 502, 503 or 504 is a failed check.',
            default="the list of models, or none for an api",
        ),
    ] = None
    health_s: Annotated[
        float,
        Option(Duration(0.05, 3600, "a time from 50ms to 1h"), "The time between health checks.", key="health_every"),
    ] = 2.0
    first_output_s: Annotated[
        float | None,
        Option(
            DURATION,
            "How long a backend may show no sign of life before its first output.",
            default="by the kind of reply",
            key="first_output_timeout",
        ),
    ] = None
    stall_s: Annotated[
        float,
        Option(DURATION, "End a stream that is silent for this long after its output began.", key="stall_timeout"),
    ] = 60.0
    spend_cap: Annotated[
        Budgets,
        Option(_BUDGET, "The most that the pool may cost in a day or a month.", example="50usd/day", repeated=True),
    ] = ()
    price_input: Annotated[
        float | None,
        Option(USD_PER_MILLION_TOKENS, "The price of a million input tokens.", default="a provider's list price"),
    ] = None
    price_output: Annotated[
        float | None,
        Option(USD_PER_MILLION_TOKENS, "The price of a million output tokens.", default="a provider's list price"),
    ] = None
    price_cached: Annotated[
        float | None,
        Option(USD_PER_MILLION_TOKENS, "The price of a million tokens read from a cache.", default="price_input"),
    ] = None
    price_cache_write: Annotated[
        float | None,
        Option(USD_PER_MILLION_TOKENS, "The price of a million tokens written to a cache.", default="price_input"),
    ] = None
    price_reasoning: Annotated[
        float | None,
        Option(USD_PER_MILLION_TOKENS, "The price of a million reasoning tokens.", default="price_output"),
    ] = None
    price_discount: Annotated[float, Option(SHARE, "Take this discount off every token price.")] = 0.0
    price_provider: Annotated[str | None, Option(NAME, "Use this provider's list prices, whatever the URL is.")] = None
    price_model: Annotated[
        str | None, Option(NAME, "Use this model's list prices.", default="the model that is called")
    ] = None
    price_tier_factor: Annotated[
        tuple[tuple[str, float], ...],
        Option(
            ValueType("TIER=FACTOR", parse_tier_factor),
            "What tokens cost in a service tier that a reply names, as a multiple of their standard price.",
            example=["priority=2"],
            repeated=True,
        ),
    ] = ()
    price_usage: Annotated[
        tuple[tuple[str, float], ...],
        Option(
            ValueType("NAME=USD", parse_usage_price),
            "The price of one tool call, or of a million tokens of another kind, such as audio.",
            example=["web_searches=0.01"],
            repeated=True,
        ),
    ] = ()
    replica_hour: Annotated[
        float | None,
        Option(
            values.USD_PER_HOUR,
            "What one replica costs an hour, in place of token prices. Budgets and the spend cap count it.",
            key="price_replica_hour",
        ),
    ] = None
    api_key_env: Annotated[
        str | None,
        Option(
            values.VARIABLE,
            "The environment variable that holds the backends' API key.",
            default="the provider's usual variable, for its own host",
        ),
    ] = None
    api_key_file: Annotated[
        str | None, Option(_FILE, "A file with a key or a token that something else renews. It is read twice a second.")
    ] = None
    headers: Annotated[dict[str, str], Option(HEADERS, "Headers to add. A value may hold ${VARIABLE}.")] = {}
    ca: Annotated[str | None, Option(_FILE, "Trust these PEM certificates in place of the system's.")] = None
    body: Annotated[dict[str, Any], Option(InlineTable(_read_body_field), "Fields to add to each request.")] = {}
    drop: Annotated[
        tuple[str, ...],
        Option(NAME, "Fields to take out of each request.", example=["stream_options"], repeated=True),
    ] = ()
    salt_field: Annotated[
        str | None,
        Option(
            values.choice("FIELD", "cache_salt", "prompt_cache_key", "prompt_cache_isolation_key", OFF),
            "The request field for a tenant's prefix-cache salt: cache_salt, prompt_cache_key, "
            "prompt_cache_isolation_key or none.",
            default="by the URL",
        ),
    ] = None
    scale_target: Annotated[
        float,
        Option(
            values.share(0.01, 1, "a share from 1% to 100%"),
            "The share of the slots in use that the metric of desired replicas aims for.",
        ),
    ] = 0.7
    min_replicas: Annotated[int, Option(Count(0, MAX_REPLICAS), "The fewest desired replicas.")] = 1
    max_replicas: Annotated[int, Option(Count(1, MAX_REPLICAS), "The most desired replicas.")] = MAX_REPLICAS

    def validate(self) -> None:
        """Checks the keys that exclude or need each other."""
        cls = PoolSettings
        self._check_exclusive(cls.sweep, cls.slots)
        self._check_exclusive(cls.api_key_file, cls.api_key_env)
        self._check_exclusive(cls.price_input, cls.replica_hour, cls.price_provider)
        self._check_budgets(cls.spend_cap)
        token_prices = [cls.price_input, cls.price_output, cls.price_cached, cls.price_cache_write, cls.price_reasoning]
        if self.first_set(token_prices) and (self.price_input is None or self.price_output is None):
            raise self.error(cls.price_input, "it and price_output are both needed, with any other price of tokens")
        if self.min_replicas > self.max_replicas:
            raise self.error(cls.min_replicas, "it is above max_replicas")

    def _check_exclusive(self, *settings: Setting) -> None:
        stated = [get_field(setting) for setting in settings if self.is_set(setting)]
        if len(stated) > 1:
            raise self.error(stated[0], f"it and {stated[1].key} exclude each other; remove one")


class TenantSettings(AccountSettings, frozen=True):
    """[tenants.NAME]: a team or a customer, with its own keys, limits and targets."""

    models: Annotated[
        tuple[str, ...],
        Option(_MODEL, "The models that it may use. A name may end in *.", default="any", repeated=True),
    ] = (ANY_MODEL,)
    regions: Annotated[
        tuple[str, ...], Option(NAME, "Only pools in these regions serve it.", default="any", repeated=True)
    ] = ()
    groups: Annotated[
        tuple[str, ...], Option(NAME, 'The groups of readers that its requests may name, or "*".', repeated=True)
    ] = ()
    default_groups: Annotated[
        tuple[str, ...], Option(NAME, "The groups of a request that names none.", repeated=True)
    ] = ()
    priority: Annotated[int, Option(Count(0, 100), "A higher priority, up to 100, is served first.")] = 0
    weight: Annotated[
        float,
        Option(
            Number("X", units.parse_factor, 0.001, 1000, "a weight from 0.001 to 1000"),
            "Its share of the slots, among the tenants of its priority.",
        ),
    ] = 1.0
    targets: Annotated[
        tuple[str, ...],
        Option(
            ValueType("TARGET", _parse_target_text),
            "SLO targets for this tenant alone.",
            example=["ttft.p95<500ms"],
            repeated=True,
        ),
    ] = ()
    max_wait_s: Annotated[
        float | None,
        Option(
            DELAY,
            "The longest that its requests may queue.",
            default="from its own TTFT target, or else as under [admission]",
        ),
    ] = None
    max_in_flight: Annotated[int | None, Option(Count(1, 10**7), "The most requests that it may have at once.")] = None
    budget: Annotated[
        Budgets,
        Option(_BUDGET, "The most that it may spend in a day or a month.", example="500usd/month", repeated=True),
    ] = ()
    max_output: Annotated[int | None, Option(TOKEN_COUNT, "A limit on output tokens, set on every request.")] = None
    exempt: Annotated[bool, Option(SWITCH, "The ladder never degrades or sheds its requests.")] = False
    stored_responses: Annotated[
        bool, Option(SWITCH, "It may use previous_response_id and conversation, for its own ids and granted ones.")
    ] = True
    stored_ids: Annotated[
        dict[str, list[str]],
        Option(
            _STORED_IDS,
            "The ids of stored things that it is granted, as a list, or as a table with a list for each pool.",
            example=["vs_123"],
        ),
    ] = {}
    shared_cache: Annotated[str | None, Option(NAME, "Tenants with the same name here share a prefix cache.")] = None

    def validate(self) -> None:
        """Checks the models, the default groups and the budgets."""
        cls = TenantSettings
        if not self.models:
            raise self.error(cls.models, "it is empty; leave it out to allow every model")
        if ANY_GROUP in self.default_groups:
            raise self.error(cls.default_groups, f'name each group; "{ANY_GROUP}" is only for groups')
        for group in self.default_groups:
            if group not in self.groups and ANY_GROUP not in self.groups:
                raise self.error(cls.default_groups, f"{group!r} is not among this tenant's groups")
        self._check_budgets(cls.budget)


class ModelSettings(Settings, frozen=True):
    """[models.NAME]: what the ladder uses in place of a model, or of its system prompt."""

    smaller: Annotated[str | None, Option(_MODEL, "The model that the step smaller-model uses instead.")] = None
    short_prompt: Annotated[
        str | None,
        Option(ValueType("TEXT", lambda text: text or None), "The system prompt that the step shorter-prompt uses."),
    ] = None


class GatewayLadderSettings(LadderThresholds, frozen=True):
    """[ladder]: the steps by which the gateway degrades requests under overload, and when it takes them."""

    steps: Annotated[
        tuple[Rung, ...],
        Option(
            CommaList("STEP,STEP,...", _parse_gateway_ladder),
            f"The degradations to use under overload, in order. They are {', '.join(DegradationStep)}.",
            example=["shorter-prompt 30%", "cap-output 256", "shed"],
        ),
    ] = ()

    def validate(self) -> None:
        """Checks the order of the thresholds."""
        if self.low >= self.high:
            raise self.error(LadderThresholds.low, "it must be below high")


class RecordingSettings(Settings, frozen=True):
    """[records]: the runs in which the gateway keeps a record of each request."""

    section = Section("records", "records")

    enabled: Annotated[
        bool, Option(Switch(flag_sets=False), "Keep a record of each request, without its text.", flag="--no-record")
    ] = True
    folder: Annotated[str, Option(FileName("FOLDER"), "Keep the runs in this folder.", flag="--out")] = "runs/gateway"
    rotate_s: Annotated[float, Option(values.whole_seconds(1, 31 * 86_400), "Start a new run this often.")] = 3600.0
    keep_s: Annotated[
        float | None,
        Option(
            Duration(1, 1e9, "a time of 1s or more, such as 30d"),
            "Delete a run at this age.",
            default="never",
            example="30d",
        ),
    ] = None


class TracingSettings(Settings, frozen=True):
    """[tracing]: OpenTelemetry spans for each request. They are off without `url` or `record`."""

    section = Section("tracing")

    url: Annotated[
        str | None,
        Option(
            ValueType("URL", _parse_collector_url),
            "Send spans to this collector, as OTLP over HTTP.",
            example="http://localhost:4318",
        ),
    ] = None
    headers: Annotated[dict[str, str], Option(HEADERS, "Headers for the collector. A value may hold ${VARIABLE}.")] = {}
    record: Annotated[bool, Option(SWITCH, "Keep spans in the run folders.")] = False
    sample: Annotated[
        float, Option(SHARE, "The share of requests to trace. A caller's traceparent decides in its place.")
    ] = 1.0
    service: Annotated[str, Option(NAME, "The service.name of the spans.")] = "trilemma-gateway"


class ValkeySettings(Settings, frozen=True):
    """[valkey]: the store through which several gateways share their limits and budgets."""

    url: Annotated[
        str,
        Option(
            ValueType("URL", _parse_valkey_url),
            "The store, as valkey:// or redis://, or for TLS as valkeys:// or rediss://.",
            example="valkey://10.0.0.5:6379",
        ),
    ] = ""
    password: Annotated[
        str | None,
        Option(
            ValueType("VARIABLE", _read_variable),
            "The environment variable that holds its password.",
            name="password_env",
            key="password_env",
        ),
    ] = None
    ca: Annotated[str | None, Option(_FILE, "Trust these PEM certificates in place of the system's.")] = None
    prefix: Annotated[str, Option(NAME, "Gateways with the same prefix share their limits.")] = "trilemma"
    timeout_s: Annotated[float, Option(DURATION, "The store counts as down if it takes this long to answer.")] = 0.5
    when_down: Annotated[
        Literal["share", "refuse"],
        Option(
            values.choice("WHAT", "share", "refuse"),
            "While the store is down: share keeps each gateway to its part of the limits, and refuse turns away "
            "limited requests.",
        ),
    ] = "share"
    gateways: Annotated[
        int, Option(Count(1, 10_000), "The number of gateways that divide the limits while the store is down.")
    ] = 1

    def validate(self) -> None:
        """Checks that a table that is not empty has a URL."""
        if self.sources and not self.url:
            raise self.error(ValkeySettings.url, 'it is needed, as in "valkey://10.0.0.5:6379"')


class GatewayWideSettings(Settings, frozen=True):
    """The settings that have the same form in the file (`GatewaySettings`) and while it runs (`GatewaySetup`)."""

    section = Section(title="server")

    server: ListenerSettings = ListenerSettings()
    connections: ConnectionSettings = ConnectionSettings()
    allow_open: Annotated[
        bool, Option(FLAG, "Listen beyond loopback without tenants, so without keys.", section="server")
    ] = False
    is_private: Annotated[
        bool,
        Option(SWITCH, "Status and metrics need an operator's key on loopback too.", section="server", key="private"),
    ] = False
    origins: Annotated[
        tuple[str, ...],
        Option(
            ValueType("URL", _parse_origin),
            'The origins of the web pages that may call the gateway, or "*".',
            section="server",
            repeated=True,
        ),
    ] = ()
    keys: Annotated[
        str | None,
        Option(_FILE, "The file with the hashes of the API keys.", default=DEFAULT_KEYS_FILE, section="server"),
    ] = None
    queue_size: Annotated[
        int, Option(Count(0, 10**6), "The most requests that may wait for a slot.", section="admission")
    ] = 1000
    max_wait_s: Annotated[
        float | None,
        Option(
            DELAY,
            "The longest that a request may queue, unless its tenant has a max_wait or a TTFT target.",
            default="from the targets on latency, or else 10s",
            example="2s",
            section="admission",
        ),
    ] = None
    attempts: Annotated[
        int | None,
        Option(
            Count(1, 100),
            "The most attempts for a request, on all backends together.",
            default="each backend once",
            section="admission",
        ),
    ] = None
    assumed_output: Annotated[
        int,
        Option(
            TOKEN_COUNT, "The output tokens that a request without a limit reserves of a quota.", section="admission"
        ),
    ] = 1024
    models: Annotated[
        dict[str, ModelSettings], Option(NamedTables(ModelSettings, str), "What the ladder uses in a model's place.")
    ] = {}
    assistants: Annotated[
        dict[str, AssistantSettings],
        Option(
            NamedTables(AssistantSettings, parse_served_model),
            'Assistants, which clients ask for as models. The name "*" takes chat for every other model.',
        ),
    ] = {}


class GatewaySettings(GatewayWideSettings, frozen=True):
    """A gateway's whole file, as it was written."""

    section = Section()

    targets: Annotated[
        tuple[Target, ...],
        Option(
            ValueType("TARGET", Target.parse),
            "An SLO target for all traffic, or with 'MODEL:' for one model. One on latency is held under overload.",
            flag="--target",
            example=["ttft.p95<1.5s", "errors<1%"],
            repeated=True,
        ),
    ] = ()
    pools: Annotated[dict[str, PoolSettings], Option(NamedTables(PoolSettings), "The backends, in pools.")] = {}
    tenants: Annotated[
        dict[str, TenantSettings],
        Option(NamedTables(TenantSettings), "Teams or customers. With a tenant, every request needs an API key."),
    ] = {}
    ladder: GatewayLadderSettings = GatewayLadderSettings()
    records: RecordingSettings = RecordingSettings()
    tracing: TracingSettings = TracingSettings()
    valkey: Annotated[
        ValkeySettings | None, Option(Subtable(ValkeySettings), "Share limits and budgets between machines.")
    ] = None

    def validate(self) -> None:
        """Checks each section, and that spans are not kept without records."""
        super().validate()
        if self.tracing.record and not self.records.enabled:
            raise self.error(TracingSettings.record, "spans are kept beside the records, and those are turned off")
