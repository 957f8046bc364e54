"""One request, as every part of the product writes and reads it. docs/runs.md describes each field.

Times named `_s` count from the start of the run. Times named `_ms` count from the request's own start.
What is unknown is None, never 0.
"""

import re
from enum import StrEnum
from itertools import repeat
from typing import Annotated, TypeVar

import msgspec

from trilemma.records.billing import Billing

LARGEST_COUNT = 2**40
TEMPLATE_TOKENS = 64  # what a chat template may add to the input that was asked for
# Checked when a record is read, so that a damaged file cannot give a figure.
Time = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
Count = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_COUNT)]
Signed = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]
T = TypeVar("T")
_FILTERS = re.compile("filter|safety|refusal|guardrail|recitation|prohibited|blocklist|spii", re.IGNORECASE)


class Phase(StrEnum):
    WARMUP = "warmup"
    MEASURE = "measure"
    COOLDOWN = "cooldown"  # keeps the load up while the last measured requests finish
    COLD = "cold"  # sent alone after an idle period, once the load is over
    UNROUTED = "unrouted"  # a gateway refused it as malformed, or for a model that it may not have
    INNER = "inner"  # an assistant's own call to a model; its request has a record too, with the cost of all its calls


class Failure(StrEnum):
    CONNECT = "connect"
    TLS = "tls"
    PROXY = "proxy"
    AUTH = "auth"
    NOT_FOUND = "not_found"
    REJECTED = "rejected"
    QUOTA = "quota"
    SERVER_ERROR = "server_error"
    STREAM_ERROR = "stream_error"
    CUT = "cut"
    EMPTY = "empty"
    MALFORMED = "malformed"
    TOO_LARGE = "too_large"
    TIMEOUT = "timeout"
    RAISED = "raised"  # a measured function raised an exception
    GENERATOR = "generator"  # this machine ran out of files or ports
    SHED = "shed"  # a gateway or a simulated deployment refused it to protect the others
    LOST = "lost"  # its simulated replica died, or a gateway's worker stopped
    CANCELLED = "cancelled"  # the run ended first, or the client left: neither a success nor the server's failure
    TENANT_LIMIT = "tenant_limit"  # in a gateway's own records: its tenant's quota or budget refused or ended it


class Check(StrEnum):
    EXACT = "exact"
    CONTAINS = "contains"
    REGEX = "regex"
    NUMBER = "number"
    SCHEMA = "schema"
    CITES = "cites"
    AVOID = "avoid"
    SCORER = "scorer"
    JUDGE = "judge"


class Outcome(StrEnum):
    """How an assistant answered."""

    ANSWERED = "answered"  # by its one model
    SMALL = "small"
    LARGE = "large"
    ESCALATED = "escalated"  # by the large model, after the small one
    SENSITIVE = "sensitive"
    CACHED = "cached"
    SIMILAR = "similar"  # from the cache, by meaning
    SHARED = "shared"  # with an identical request in flight
    BLOCKED = "blocked"
    UNANSWERED = "unanswered"


def is_filtered(finish_reason: str | None) -> bool:
    return bool(finish_reason and _FILTERS.search(finish_reason))


def _always(default: T) -> T:
    """A default that is written out all the same: msgspec omits none that comes from a factory of ours."""
    return msgspec.field(default_factory=repeat(default).__next__)


class Record(msgspec.Struct, kw_only=True, gc=False, omit_defaults=True):
    index: Count
    phase: Phase = _always(Phase.MEASURE)
    start_s: Time
    send_lag_ms: Time = _always(0.0)
    held_ms: Time = _always(0.0)
    connect_ms: Time | None = _always(None)
    tls_ms: Time | None = _always(None)
    ttft_ms: Time | None = _always(None)
    first_answer_ms: Time | None = _always(None)
    e2e_ms: Time
    status: int | None = _always(None)
    error: Failure | None = _always(None)
    error_message: str | None = _always(None)
    finish_reason: str | None = _always(None)
    asked_input_tokens: Count | None = _always(None)
    asked_output_tokens: Count | None = _always(None)
    input_tokens: Count | None = _always(None)
    output_tokens: Count | None = _always(None)
    cached_tokens: Count | None = _always(None)
    cache_write_tokens: Count | None = _always(None)
    reasoning_tokens: Count | None = _always(None)
    hidden_tokens: Count = _always(0)
    unexplained_tokens: Count = _always(0)
    tokens_estimated: bool = _always(False)
    retries: Count = _always(0)
    throttled: Count = _always(0)
    limit_headers: str | None = _always(None)
    reconnected: bool = _always(False)
    worker: int = _always(0)
    blurred_events: Count = _always(0)
    blur_ms: Time = _always(0.0)
    ttft_blur_ms: Time = _always(0.0)
    rtt_ms: Time | None = _always(None)
    # These are written only where they apply, which keeps a plain run quick to read.
    server_queue_ms: Time | None = None
    server_load_ms: Time | None = None
    server_prefill_ms: Time | None = None
    server_decode_ms: Time | None = None
    server_total_ms: Time | None = None
    server_timing: dict[str, Time] | None = None
    cache_write_1h_tokens: Count | None = None
    segment: str | None = None
    tenant: str | None = None
    tpot_ms: Time | None = None  # only where the gaps are unknown
    batch_size: Count | None = None
    shared_tokens: Count | None = None
    repeated: bool = False
    turn: Count | None = None
    turns: Count | None = None
    step: Count | None = None
    branch: Count | None = None
    turn_calls: Count | None = None
    continues: bool = False
    request_id: str | None = None
    route: str | None = None
    billing: Billing | None = None
    cost_usd: Time | None = None
    unpriced: tuple[str, ...] | None = None  # what a gateway could not price, so `cost_usd` lacks it
    replica_usd: Time | None = None  # its share of a replica's time, which budgets count and `cost_usd` leaves out
    degraded: str | None = None  # the ladder's steps, with commas between them
    client_fault: bool = False  # a gateway's backend rejected it as invalid, which is not the service's failure
    outcome: Outcome | None = None
    stages: dict[str, tuple[Time, Time]] | None = None  # each one's start and length, in ms
    effects: dict[str, tuple[Signed | None, ...]] | None = None  # ms added and saved, and dollars added and saved
    sampled: bool = False  # for scoring
    score: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    missed: Check | None = None
    gaps_us: list[Count] = msgspec.field(default_factory=lambda: [])  # noqa: PIE807
