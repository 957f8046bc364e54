"""Defines a twin, which is the settings of one simulated replica, and the settings of `fit` and `sim`.

A twin has the time of an engine step, the delays outside the engine, and the scheduler's limits. With B decoding
requests, a step takes:

    step_ms + decode_ms * B + batch_ms * (sqrt(B) - 1) + context_ms * (the context tokens of those requests)
    + prefill_ms * max(0, B + prefilled tokens - free_tokens)
    + prefill_step_ms (if it prefills) + attention_ms * (the pairs of a prefilled token and one before it)
"""

from enum import StrEnum
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec

from trilemma import units
from trilemma.config import values
from trilemma.config.schema import Option, Section, Settings, all_fields
from trilemma.config.values import DURATION, FLAG, NAME, PATH, SEED, SHARE, SWITCH, Count, Number, ValueType
from trilemma.errors import InputError
from trilemma.files.tables import normalize_name
from trilemma.pricing.settings import MAX_REPLICAS
from trilemma.records.manifest import DisclosedFact

if TYPE_CHECKING:
    from trilemma.records.table import Floats

MAX_TIME_MS = 1e7
MAX_LIMIT = 10**9

STEP_TIMES = ("step_ms", "decode_ms", "batch_ms", "context_ms", "prefill_ms", "prefill_step_ms", "attention_ms")
DELAYS = ("ttft_offset_ms", "ttft_token_ms", "ttft_request_ms", "ttft_steps")

# A twin is fitted to these statistics of these latencies, and states its error for each.
METRICS = ("ttft", "tpot", "e2e")
STATISTICS = ("mean", "p50", "p90", "p95", "p99")

Amount = TypeVar("Amount", float, "Floats")  # one number, or one for each request

_Time = Annotated[float, msgspec.Meta(ge=0, le=MAX_TIME_MS)]
_Size = Annotated[int, msgspec.Meta(ge=1, le=MAX_LIMIT)]
_Ratio = Annotated[float, msgspec.Meta(gt=0, le=100)]


class Batching(StrEnum):
    """The way in which a scheduler forms its batches."""

    CONTINUOUS = "continuous"  # requests join and leave between steps
    DYNAMIC = "dynamic"  # a batch starts when it is full or has waited long enough, and runs to its end
    STATIC = "static"  # a batch starts only when it is full


class Twin(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The times and limits of one replica. The defaults are made up, on the scale of a small model on one GPU.

    None means unknown. The engine runs without a limit or a prefix cache that is unknown, and `fitted` finds out
    what else they could mean for a prediction.
    """

    # The terms of a step's time.
    step_ms: _Time = 7.0  # the fixed time of a step
    decode_ms: _Time = 0.02  # for each decoding request in a step
    batch_ms: _Time = 0.0  # times the square root of the number of decoding requests, less 1
    context_ms: _Time = 0.00004  # for each context token of the decoding requests
    prefill_ms: _Time = 0.03  # for each token in a step beyond `free_tokens`
    free_tokens: _Time = 0.0  # the tokens whose arithmetic hides behind the reading of the weights
    prefill_step_ms: _Time = 0.0  # added to a step that prefills
    attention_ms: _Time = 0.000001  # for each pair of a prefilled token and one before it

    # The delays outside the engine.
    ttft_offset_ms: _Time = 10.0  # the delay before a request reaches the engine
    ttft_token_ms: _Time = 0.0  # added to TTFT for each input token
    ttft_request_ms: _Time = 0.0  # added to TTFT for each request that is decoding when it starts
    ttft_steps: _Time = 0.0  # added to TTFT, in multiples of the step before the request's first
    ttft_jitter_ms: _Time = 0.0  # the mean of a random delay that is added to TTFT
    turnaround_ms: _Time = 0.0  # how long a slot stays taken after its request has ended

    # The scheduler.
    max_sequences: _Size | None = 256  # the most requests that run at once; null if unknown
    max_batch_tokens: _Size | None = 8192  # the most tokens in one step; null if unknown
    max_kv_tokens: _Size | None = 400_000  # the tokens that the KV cache holds; null if unknown
    max_context_tokens: _Size | None = None  # the most in one request, input and output together; null if unknown
    block_tokens: _Size = 1  # the size of the blocks in which KV memory is allocated and cached
    chunked_prefill: bool = True  # a long prompt is split over several steps
    prefix_cache: bool | None = False  # null if unknown
    batching: Batching = Batching.CONTINUOUS
    batch_wait_ms: _Time = 0.0  # how long a dynamic batch waits to fill

    def __post_init__(self) -> None:
        if self.batching is Batching.STATIC and self.max_sequences is None:
            raise ValueError("static batching needs max_sequences, which is the size of a batch")

    def slowed(self, factor: float) -> "Twin":
        """Returns a twin in which every step, and the turnaround of a slot, takes this many times as long."""
        times = {name: getattr(self, name) * factor for name in (*STEP_TIMES, "turnaround_ms")}
        return msgspec.structs.replace(self, **times)

    def request_delay_ms(self, input_tokens: Amount, jitter: Amount) -> Amount:
        """Returns the delay outside the engine that differs between requests. `jitter` is a draw with a mean of 1.

        The engine adds the part that depends on how busy it is.
        """
        return self.ttft_token_ms * input_tokens + self.ttft_jitter_ms * jitter

    @property
    def longest_request(self) -> float:
        """The most tokens that a request may have, input and output together."""
        return min(self.max_kv_tokens or inf, self.max_context_tokens or inf)

    @property
    def length_limit(self) -> str:
        """The limit behind `longest_request`, in words for a message."""
        name = "context length" if self.longest_request == self.max_context_tokens else "KV memory"
        return f"{name} of {self.longest_request:,} tokens"

    def holds(self, tokens: int) -> bool:
        """Returns whether a request of this many tokens, input and output together, can be served at all."""
        return tokens <= self.longest_request


class ServerProfile(msgspec.Struct, kw_only=True):
    """What the measured server was, and how it counts tokens.

    It counts `token_ratio` times the tokens that were requested, plus `template_tokens`. For the user's prompts, whose
    length is estimated from their bytes, `text_ratio` replaces `token_ratio`.
    """

    model: str | None = None
    executor: dict[str, DisclosedFact] = {}  # its disclosed facts, such as `precision` and `accelerator`
    simulated: bool = False  # it was `trilemma sim`
    streams: bool = True  # its replies were streamed
    generates: bool = True  # it writes text; false for embeddings
    # The input tokens that it adds to each request, as a chat template does.
    template_tokens: Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)] = 0.0
    token_ratio: _Ratio = 1.0  # the input tokens that it counts for each one that was asked for
    text_ratio: _Ratio | None = None  # the same for your own prompts, whose length is estimated
    # The share of their length limit that replies used.
    output_share: Annotated[float, msgspec.Meta(ge=0, le=1e12)] = 1.0

    def counts(self, requested_tokens: int, ratio: float | None = None) -> int:
        """Returns the input tokens that the server counts for a prompt of the requested length."""
        return max(1, round(requested_tokens * (ratio or self.token_ratio) + self.template_tokens))


# The settings of the commands

TwinOverrides = dict[str, Any]  # keyword arguments of `Twin`


def _parse_milliseconds(text: str) -> float:
    return units.parse_number(text.removesuffix("ms"))


def parse_column_names(text: str) -> tuple[tuple[str, str], ...]:
    """Parses pairs of a column that `fit` reads and a table's name for it, such as `input_mean=prompt`."""
    pairs = []
    for part in text.split(","):
        column, equals, name = part.partition("=")
        if not equals or not normalize_name(name):
            raise InputError(f"expected pairs such as 'input_mean=prompt,ttft_mean_ms=first', not {part[:60]!r}")
        pairs.append((column.strip(), name.strip()))
    return tuple(pairs)


_MILLISECONDS = Number("MS", _parse_milliseconds, 0, MAX_TIME_MS, "milliseconds up to 10M")
_LIMIT = Count(1, MAX_LIMIT)


class TwinOverrideSettings(Settings, frozen=True):
    """Settings that have the names of a twin's fields, and replace those for which they are not None."""

    def overrides(self) -> TwinOverrides:
        """Returns the values that were given."""
        given = {setting.attribute: getattr(self, setting.attribute) for setting in all_fields(type(self))}
        return {name: value for name, value in given.items() if value is not None}


class StepTimeSettings(TwinOverrideSettings, frozen=True):
    """The speed of a simulated engine."""

    section = Section(title="the engine's speed")

    step_ms: Annotated[float | None, Option(_MILLISECONDS, "The fixed time of a step.")] = None
    prefill_ms: Annotated[float | None, Option(_MILLISECONDS, "The time for each prompt token in a step.")] = None
    decode_ms: Annotated[float | None, Option(_MILLISECONDS, "The time for each decoding request in a step.")] = None
    context_ms: Annotated[
        float | None, Option(_MILLISECONDS, "The time for each context token of the decoding requests.")
    ] = None
    attention_ms: Annotated[
        float | None, Option(_MILLISECONDS, "The time for each pair of a prompt token and one before it.")
    ] = None
    ttft_offset_ms: Annotated[float | None, Option(_MILLISECONDS, "The delay before a request reaches the engine.")] = (
        None
    )


class SchedulerSettings(TwinOverrideSettings, frozen=True):
    """An engine's limits and batching, which `sim` serves and `fit` takes as known."""

    section = Section(title="the engine's scheduler")

    max_sequences: Annotated[
        int | None, Option(_LIMIT, "The most requests that run at once.", peer_flags=("--max-num-seqs",))
    ] = None
    max_batch_tokens: Annotated[
        int | None, Option(_LIMIT, "The most tokens in one step.", peer_flags=("--max-num-batched-tokens",))
    ] = None
    max_kv_tokens: Annotated[int | None, Option(_LIMIT, "The tokens that the KV cache holds.")] = None
    max_context_tokens: Annotated[
        int | None,
        Option(_LIMIT, "The most tokens in one request, input and output together.", peer_flags=("--max-model-len",)),
    ] = None
    block_tokens: Annotated[
        int | None, Option(_LIMIT, "The tokens in one block of the KV cache.", peer_flags=("--block-size",))
    ] = None
    batching: Annotated[
        Batching | None,
        Option(values.enum_choice("KIND", Batching), "How batches are formed: continuous, dynamic or static."),
    ] = None
    batch_wait_ms: Annotated[float | None, Option(_MILLISECONDS, "How long a dynamic batch waits to fill.")] = None
    chunked_prefill: Annotated[bool | None, Option(SWITCH, "Whether a long prompt is split over several steps.")] = None
    prefix_cache: Annotated[
        bool | None,
        Option(SWITCH, "Whether the engine caches prompts' prefixes.", peer_flags=("--enable-prefix-caching",)),
    ] = None


class LevelTableSettings(Settings, frozen=True):
    """How to read a summary table, which has a row for each load."""

    section = Section(title="a summary table")

    only: Annotated[
        tuple[tuple[str, str], ...],
        Option(ValueType("COLUMN=VALUE", values.parse_pair), "Use only the rows that have this value.", repeated=True),
    ] = ()
    columns: Annotated[
        tuple[tuple[str, str], ...],
        Option(
            ValueType("OURS=NAME,...", parse_column_names),
            "The table's names for the columns that are read, as in input_mean=prompt,ttft_mean_ms=first.",
        ),
    ] = ()
    time_unit: Annotated[
        str | None,
        Option(values.choice("UNIT", "s", "ms", "us"), "The unit of latencies whose names have none: s, ms or us."),
    ] = None
    decimal: Annotated[
        str | None,
        Option(
            values.choice("MARK", "point", "comma"),
            "Say point or comma if the table's numbers could have either decimal mark.",
        ),
    ] = None


class FitSettings(Settings, frozen=True):
    """What the user says about the measurements that a twin is fitted to, and about their server."""

    section = Section(title="the measurements")

    replicas: Annotated[
        int | None,
        Option(
            Count(1, MAX_REPLICAS),
            "The number of replicas that shared the measured load.",
            default="what a sweep recorded, or else 1",
        ),
    ] = None
    route: Annotated[str | None, Option(NAME, "The pool, backend or route to fit, in a gateway's runs.")] = None
    one_length: Annotated[
        bool, Option(FLAG, "Accept runs of one prompt length, for a twin that predicts no other.")
    ] = False
    table: LevelTableSettings = LevelTableSettings()
    scheduler: SchedulerSettings = SchedulerSettings()


class FaultSettings(Settings, frozen=True):
    """The faults that a simulated server injects."""

    section = Section(title="faults")

    errors: Annotated[float, Option(SHARE, "The share of requests that get HTTP 500.")] = 0.0
    throttles: Annotated[float, Option(SHARE, "The share of requests that get HTTP 429 and rate limit headers.")] = 0.0
    stream_errors: Annotated[float, Option(SHARE, "The share of replies that an error event ends halfway.")] = 0.0
    cuts: Annotated[float, Option(SHARE, "The share of replies whose connection is cut halfway.")] = 0.0
    stall_every_s: Annotated[
        float | None, Option(DURATION, "Freeze the whole engine each time that it has run for this long.")
    ] = None
    stall_for_s: Annotated[float, Option(DURATION, "How long each freeze lasts.")] = 1.0
    seed: Annotated[int, Option(SEED, "The seed that decides which requests fail.")] = 0

    def validate(self) -> None:
        """Refuses a stall that never happens, and more faults than requests."""
        self.require([FaultSettings.stall_for_s], needs=[FaultSettings.stall_every_s])
        if round(self.errors + self.throttles + self.stream_errors + self.cuts, 9) > 1:
            raise InputError("the shares of the faults add up to more than 100%; lower them")


class SimSettings(Settings, frozen=True):
    """All the settings of a simulated server."""

    section = Section(title="the server")

    host: Annotated[str, Option(ValueType("HOST", str), "The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Option(Count(0, 65535, "PORT"), "The port to listen on. 0 takes a free one.")] = 8000
    log: Annotated[Path | None, Option(PATH, "Append a JSON line for each request to this file.")] = None
    twin: Annotated[Path | None, Option(PATH, "Serve this twin. An engine flag replaces that setting of it.")] = None
    speed: StepTimeSettings = StepTimeSettings()
    scheduler: SchedulerSettings = SchedulerSettings()
    faults: FaultSettings = FaultSettings()
