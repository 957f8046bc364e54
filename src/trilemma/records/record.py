"""One request, as every part of the product writes and reads it. docs/runs.md describes each field.

Times named `_s` count from the start of the run. Times named `_ms` count from the request's own start.
What is unknown is None, never 0.
"""

from enum import StrEnum
from typing import Annotated

import msgspec

LARGEST_COUNT = 2**40
# Checked when a record is read, so that a damaged file cannot give a figure.
Time = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
Count = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_COUNT)]


class Phase(StrEnum):
    WARMUP = "warmup"
    MEASURE = "measure"
    COOLDOWN = "cooldown"  # keeps the load up while the last measured requests finish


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
    GENERATOR = "generator"  # this machine ran out of files or ports
    CANCELLED = "cancelled"  # the run ended first: neither a success nor the server's failure


class Record(msgspec.Struct, kw_only=True, gc=False):
    index: int
    phase: Phase = Phase.MEASURE
    start_s: Time
    send_lag_ms: Time = 0.0
    held_ms: Time = 0.0
    connect_ms: Time | None = None
    tls_ms: Time | None = None
    ttft_ms: Time | None = None
    first_answer_ms: Time | None = None
    e2e_ms: Time
    status: int | None = None
    error: Failure | None = None
    error_message: str | None = None
    finish_reason: str | None = None
    asked_input_tokens: Count | None = None
    asked_output_tokens: Count | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cached_tokens: Count | None = None
    cache_write_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    hidden_tokens: Count = 0
    unexplained_tokens: Count = 0
    tokens_estimated: bool = False
    retries: Count = 0
    throttled: Count = 0
    limit_headers: str | None = None
    reconnected: bool = False
    worker: int = 0
    blurred_events: Count = 0
    blur_ms: Time = 0.0
    ttft_blur_ms: Time = 0.0
    gaps_us: list[Count] = []
