"""The request record: one request, as every part of Trilemma writes and reads it.

The times of one streamed request lie as follows. `start_s` counts from the start of the run, and the latencies count
from `start_s`.

    due            start_s             first output event                           end
     |-send_lag_ms-|------ttft_ms------|-gaps_us[0]-|-gaps_us[1]-| ...               |
                   |------------------------------e2e_ms-----------------------------|

A wait for a concurrency slot (`held_ms`) and the time to connect (`connect_ms`, `tls_ms`) are part of the latencies.
The load generator's lateness (`send_lag_ms`) is not.

Load workers and gateway workers import this module, so it must not import NumPy.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from enum import StrEnum
from itertools import repeat
from typing import Annotated, Any, TypeVar

import msgspec

from trilemma.text import quote

MAX_COUNT = 2**40
TEMPLATE_TOKENS = 64  # the most that a chat template is expected to add to the requested input length

# These bounds are checked when a record is read, so that a damaged file cannot produce a figure.
Time = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Signed = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
T = TypeVar("T")


class Phase(StrEnum):
    """The part of a run that a request belongs to. Only MEASURE counts towards latency."""

    WARMUP = "warmup"
    MEASURE = "measure"
    COOLDOWN = "cooldown"  # keeps the load up while the last measured requests finish
    COLD = "cold"  # a cold-start probe, sent alone after an idle period once the load is over
    UNROUTED = "unrouted"  # a gateway rejected it as malformed, or for a model that the caller may not use
    INNER = "inner"  # a model call made by an assistant, whose request has a record too, with the cost of all its calls


class Failure(StrEnum):
    """Why a request did not succeed."""

    CONNECT = "connect"  # no connection could be made
    TLS = "tls"  # the TLS handshake failed
    PROXY = "proxy"  # the proxy did not open a tunnel
    AUTH = "auth"  # HTTP 401 or 403
    NOT_FOUND = "not_found"  # HTTP 404, 405 or a redirect
    REJECTED = "rejected"  # any other HTTP 4xx
    QUOTA = "quota"  # HTTP 429 or 402
    SERVER_ERROR = "server_error"  # HTTP 5xx
    STREAM_ERROR = "stream_error"  # an error event inside a 200 reply
    CUT = "cut"  # the reply stopped before its end
    EMPTY = "empty"  # the reply ended without any output
    MALFORMED = "malformed"  # the reply was not in this API's format
    TOO_LARGE = "too_large"  # the reply exceeded a size limit
    TIMEOUT = "timeout"  # the reply exceeded a time limit, or the server sent HTTP 408
    RAISED = "raised"  # a measured Python function raised an exception
    GENERATOR = "generator"  # the load generator's machine ran out of files or ports
    SHED = "shed"  # a gateway or a simulated deployment rejected it to protect other requests
    LOST = "lost"  # its simulated replica died, or a gateway worker stopped
    CANCELLED = "cancelled"  # the run ended first, or the client left: neither a success nor the server's failure
    TENANT_LIMIT = "tenant_limit"  # only in a gateway's records: its tenant's quota or budget rejected or ended it


class QualityCheck(StrEnum):
    """A kind of check that an answer can fail."""

    EXACT = "exact"
    CONTAINS = "contains"
    REGEX = "regex"
    NUMBER = "number"
    SCHEMA = "schema"
    CITES = "cites"
    AVOID = "avoid"
    SCORER = "scorer"
    JUDGE = "judge"


class AssistantOutcome(StrEnum):
    """How an assistant answered a request."""

    ANSWERED = "answered"  # by its only model
    SMALL = "small"  # by the small model
    LARGE = "large"  # by the large model
    ESCALATED = "escalated"  # by the large model, after the small one
    SENSITIVE = "sensitive"  # by the model for sensitive requests
    CACHED = "cached"  # from the cache, by an exact match
    SIMILAR = "similar"  # from the cache, by a semantic match
    SHARED = "shared"  # with the answer to an identical request that was in flight
    BLOCKED = "blocked"
    UNANSWERED = "unanswered"


class BilledIteration(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One of several model calls that a provider made, and billed, for a single request."""

    model: str | None = None  # set only if it differs from the reply's model
    input_tokens: Count = 0
    output_tokens: Count = 0
    cached_tokens: Count = 0
    cache_write_tokens: Count = 0
    reasoning_tokens: Count = 0
    cache_write_1h_tokens: Count = 0


class Billing(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What a reply reports about its bill, beyond the token counts that every record has."""

    model: str | None = None  # set only if it differs from the requested model
    tiers: tuple[str, ...] = ()  # the service tier, the speed and the region
    units: dict[str, _Amount] | None = None  # counts of what is billed apart from text tokens, such as `web_searches`
    unknown: dict[str, _Amount] | None = None  # usage fields that Trilemma does not know
    iterations: tuple[BilledIteration, ...] = ()  # if there are any, they are billed in place of the record's tokens
    usd: _Amount | None = None  # the charge, if the reply stated one

    @property
    def names_a_tier(self) -> bool:
        """Whether `tiers` holds a service tier or a speed, and not only a region."""
        return any(not name.startswith(REGION_PREFIX) for name in self.tiers)


def _always(default: T) -> T:
    """Declares a default that is always written out. msgspec never omits a default that a custom factory makes."""
    return msgspec.field(default_factory=repeat(default).__next__)


class Record(msgspec.Struct, kw_only=True, gc=False, omit_defaults=True):
    """One request, stored as one line of requests.jsonl.

    The fields down to `rtt_ms`, and `gaps_us`, are in every line. The others are written only where they apply, which
    keeps a plain run quick to read. The order of the fields is part of the format.
    """

    index: Count  # its number within the run; all calls of one task share a number
    # Only `measure` counts towards latency; `cold` is a cold-start probe, `unrouted` a request that a gateway could not
    # use, and `inner` an assistant's call to a model.
    phase: Phase = _always(Phase.MEASURE)

    # Timings.
    start_s: Time  # when the request's clock started, counted from the run's `started_unix`
    send_lag_ms: Time = _always(0.0)  # how late the load generator was: the request was due this long before `start_s`
    held_ms: Time = _always(0.0)  # the wait for --max-in-flight, or in a gateway's queue
    connect_ms: Time | None = _always(None)  # the time to open a connection, with any proxy tunnel; null if reused
    tls_ms: Time | None = _always(None)  # the time of the TLS handshake
    ttft_ms: Time | None = _always(None)  # time to first token: text, reasoning, a tool call or a refusal
    first_answer_ms: Time | None = _always(None)  # time to the first output that is not reasoning
    e2e_ms: Time  # time to the end of the reply, or to the failure

    # How it ended.
    status: int | None = _always(None)  # the HTTP status
    error: Failure | None = _always(None)  # null for a success
    error_message: str | None = _always(None)  # may quote the server, shortened and without secrets
    finish_reason: str | None = _always(None)  # as the server gave it

    # Tokens.
    asked_input_tokens: Count | None = _always(None)  # the length that the workload requested
    asked_output_tokens: Count | None = _always(None)  # the length that the workload requested
    input_tokens: Count | None = _always(None)  # the server's count, including cached tokens
    output_tokens: Count | None = _always(None)  # the server's count, including reasoning tokens
    cached_tokens: Count | None = _always(None)  # input tokens read from the prefix cache
    cache_write_tokens: Count | None = _always(None)  # input tokens written to the prefix cache
    reasoning_tokens: Count | None = _always(None)
    hidden_tokens: Count = _always(0)  # reasoning tokens that were not streamed
    unexplained_tokens: Count = _always(0)  # in the server's total but not its input or output; only 1.0 wrote any
    tokens_estimated: bool = _always(False)  # the server sent no counts, so these are estimates

    # Retries and the connection.
    retries: Count = _always(0)  # attempts after the first
    throttled: Count = _always(0)  # attempts that hit a rate limit
    limit_headers: str | None = _always(None)  # the rate-limit headers of the last such attempt
    reconnected: bool = _always(False)  # it first met a connection that the server had just closed
    worker: int = _always(0)  # the process that sent it

    # Measurement error, from a load generator that read the reply late.
    blurred_events: Count = _always(0)  # output events that may have been timed late
    blur_ms: Time = _always(0.0)  # the most by which any event, or the end, may have been timed late
    ttft_blur_ms: Time = _always(0.0)  # the most that this may have added to the TTFT
    rtt_ms: Time | None = _always(None)  # the round-trip time of its connection

    # Durations that the server reported, on the server's clock.
    server_queue_ms: Time | None = None  # the server's own figure for its queue
    server_load_ms: Time | None = None  # its figure for loading the model
    server_prefill_ms: Time | None = None  # its figure for prefill
    server_decode_ms: Time | None = None  # its figure for decoding
    server_total_ms: Time | None = None  # its figure for the whole request
    server_timing: dict[str, Time] | None = None  # milliseconds for each name in its Server-Timing header

    cache_write_1h_tokens: Count | None = None  # the part of `cache_write_tokens` that is kept for an hour
    segment: str | None = None  # the part of a mixed workload that it belongs to
    tenant: str | None = None  # without it, the tenant is that of its segment or its run
    tpot_ms: Time | None = None  # time per output token, stored only where `gaps_us` is unknown
    batch_size: Count | None = None  # the number of texts in its batch
    shared_tokens: Count | None = None  # the length of the prefix that it was meant to share with other prompts
    repeated: bool = False  # the whole prompt had been sent before

    # Its place in a task: a conversation has turns, a turn has steps, and a step has parallel branches. Each is from 1.
    turn: Count | None = None  # its turn in a conversation, from 1
    turns: Count | None = None  # the turns planned for the task
    step: Count | None = None  # its step in that turn, from 1
    branch: Count | None = None  # its place among that step's parallel calls, from 1
    turn_calls: Count | None = None  # the calls planned for the turn
    continues: bool = False  # more records of this task follow

    # Routing and cost. All but `billing` and `degraded` are written only by a gateway.
    request_id: str | None = None  # a gateway's id for it
    route: str | None = None  # its last attempt's backend and model, as a key of `gateway.routes` in run.json
    billing: Billing | None = None
    cost_usd: Time | None = None  # what a gateway charged for it
    unpriced: tuple[str, ...] | None = None  # what had no price, and so is missing from `cost_usd`
    replica_usd: Time | None = None  # its share of a replica's time, which budgets count and `cost_usd` leaves out
    degraded: str | None = None  # the degradation steps that were applied, separated by commas
    client_fault: bool = False  # the backend rejected it as invalid, which is not the service's failure

    # Written only by an assistant.
    outcome: AssistantOutcome | None = None  # how an assistant answered it
    stages: dict[str, tuple[Time, Time]] | None = None  # each assistant stage's start and duration, in ms
    # By an assistant's technique: ms added, ms saved, dollars added and dollars saved.
    effects: dict[str, tuple[_Signed | None, ...]] | None = None
    sampled: bool = False  # it was drawn for scoring
    score: Share | None = None  # from 0 to 1, if it was scored
    missed: QualityCheck | None = None  # the check that the answer failed

    # The inter-token latencies in microseconds. Output event k arrived at `ttft_ms` plus the first k gaps.
    gaps_us: list[Count] = msgspec.field(default_factory=lambda: [])  # noqa: PIE807 (`list` would omit an empty one)


_FILTER_REASON = re.compile("filter|safety|refusal|guardrail|recitation|prohibited|blocklist|spii", re.IGNORECASE)


def is_filtered(finish_reason: str | None) -> bool:
    """Returns whether a finish reason, in any API's spelling, means that a content filter ended the reply."""
    return bool(finish_reason and _FILTER_REASON.search(finish_reason))


# Billing units and tiers.

NO_BILLING = Billing()
STANDARD_TIER = "standard"
REGION_PREFIX = "geo-"  # marks a region in `Billing.tiers`

# These units are parts of the input, output, cached or cache-write tokens that may have a separate price.
INPUT_AUDIO = "input_audio_tokens"
INPUT_IMAGE = "input_image_tokens"
INPUT_VIDEO = "input_video_tokens"
CACHED_AUDIO = "cached_audio_tokens"
CACHED_IMAGE = "cached_image_tokens"
CACHED_VIDEO = "cached_video_tokens"
OUTPUT_AUDIO = "output_audio_tokens"
OUTPUT_IMAGE = "output_image_tokens"
OUTPUT_VIDEO = "output_video_tokens"
CACHE_WRITE_1H = "cache_write_1h_tokens"
CACHE_WRITE_12H = "cache_write_12h_tokens"

# These units are billed on top of the tokens.
WEB_SEARCHES = "web_searches"
FILE_SEARCHES = "file_searches"
CODE_EXECUTIONS = "code_executions"
CITATION_TOKENS = "citation_tokens"

_TIER_SPELLINGS = {
    "default": STANDARD_TIER,
    "on_demand": STANDARD_TIER,
    "standard_only": STANDARD_TIER,
    "on_demand_priority": "priority",
    "on_demand_flex": "flex",
    "on_demand_offpeak": "offpeak",
    "provisioned_throughput": "provisioned",
}
_UNSPECIFIED_TIERS = ("", "auto", "unspecified", "traffic_type_unspecified", "service_tier_unspecified")
_MAX_NAME_LENGTH = 100
_UNSAFE_CHARACTERS = re.compile(r"[^\w.:/@-]", re.ASCII)


def normalize_tier(spelling: object) -> str | None:
    """Returns Trilemma's name for a tier or speed as an API spells it, or None if the value leaves the choice open."""
    if not isinstance(spelling, str):
        return None
    spelling = spelling.lower()
    if spelling in _UNSPECIFIED_TIERS:
        return None
    return _TIER_SPELLINGS.get(spelling) or sanitize_name(spelling)


def requested_tier(body: Mapping[str, Any]) -> str | None:
    """Returns the tier or speed that a request body asks for, in any API. Any other wins over the standard tier."""
    tier = None
    for field in ("speed", "service_tier", "serviceTier"):
        value = body.get(field)
        name = normalize_tier(value.get("type") if isinstance(value, dict) else value)
        if name == STANDARD_TIER:
            tier = name
        elif name:
            return name
    return tier


def merge_billings(billings: Sequence[Billing]) -> Billing | None:
    """Sums the billing units of a request's several calls, and takes the tiers of the last call."""
    units = Counter[str]()
    unknown = Counter[str]()
    for billing in billings:
        units.update(billing.units or {})
        unknown.update(billing.unknown or {})
    tiers = billings[-1].tiers if billings else ()
    total = Billing(tiers=tiers, units=dict(units) or None, unknown=dict(unknown) or None)
    return None if total == NO_BILLING else total


def sanitize_name(text: str) -> str:
    """Makes a name from a reply safe for a record, a log line and a metric label."""
    return _UNSAFE_CHARACTERS.sub("_", text[:_MAX_NAME_LENGTH])


# The link between a record and the server's view of the same request.

_MAX_TIMING_LENGTH = 8192
_MAX_TIMING_METRICS = 32
_MAX_TIMING_MS = 1e9
_QUOTED_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_TIMING_METRIC = re.compile(
    r"\s*([\w!#$%&'*+.^`|~-]{1,64})\s*(?:;.*?)?;\s*dur\s*=\s*\"?([0-9.]+(?:e-?\d)?)\"?\s*(?:;.*)?", re.IGNORECASE
)


def trace_ids(salt: str, record: Record, *, cold: bool = False) -> tuple[str, str]:
    """Returns the trace id and the span id for a request's `traceparent` header.

    They are derived from the run's salt and the request's place in the run, so no record has to store them.
    """
    place = f"{salt}:{record.index}:{record.turn or 0}:{record.step or 0}:{record.branch or 0}"
    if cold:
        place += ":cold"
    digest = hashlib.blake2b(place.encode(), digest_size=24).hexdigest()
    return digest[:32], digest[32:]


def parse_server_timing(header: str, secrets: Sequence[str] = ()) -> dict[str, float] | None:
    """Returns the milliseconds of each metric in a Server-Timing header, summed where a name is repeated.

    Descriptions are dropped, because they may hold any text.
    """
    # A quoted description may hold the separators of the header, so those are blanked before it is split.
    header = _QUOTED_STRING.sub(lambda quoted: re.sub("[,;]", " ", quoted[0]), header[:_MAX_TIMING_LENGTH])
    durations_ms: dict[str, float] = {}
    for entry in header.split(",")[:_MAX_TIMING_METRICS]:
        metric = _TIMING_METRIC.fullmatch(entry)
        if metric is None:
            continue
        name, duration = metric.groups()
        is_number = duration.count(".") < 2 and duration.strip(".")[:1].isdigit()
        if is_number and float(duration) < _MAX_TIMING_MS:
            name = quote(name, secrets)
            durations_ms[name] = durations_ms.get(name, 0.0) + float(duration)
    return durations_ms or None
