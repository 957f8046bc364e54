"""Reads and writes a fitted twin, and says how far a prediction can trust it. There are three reasons for doubt.

1. The twin has an error. `LocalErrors` estimates it for one load from the held-out stages, and a stage counts more the
   more it resembles that load. A server that stalls only at high rates thus widens the ranges only there.
2. The load may lie outside what the twin has seen. `find_twin_warnings` says so.
3. A setting may be unknown. The engine runs without a prefix cache or a limit that it does not know, so a load that
   depends on one is simulated again under the other assumption, which `find_alternatives` gives. The ranges then cover
   both runs, and a verdict stands only if both give it.
"""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from scipy import special

from trilemma.analysis.sample import RequestSample
from trilemma.analysis.verdict import Judgment, Verdict
from trilemma.errors import InputError
from trilemma.records.manifest import Notice
from trilemma.records.storage import read_document, write_document
from trilemma.records.table import Floats
from trilemma.twin.demand import Demand
from trilemma.twin.settings import ServerProfile, Twin
from trilemma.units import format_number, format_share

TWIN_FORMAT = "trilemma-twin"
TWIN_FORMAT_VERSION = 1

CACHE_NOT_SHOWN = "No stage shared prefixes, so whether there is a prefix cache is unknown (--prefix-cache)."
# Some stored twins have `prefix_cache` false with this sentence, which also means that it is unknown.
_CACHE_ASSUMED_ABSENT = "No stage shared prefixes, so the twin has no prefix cache (--prefix-cache)."

OUTSIDE_RANGE = "outside_range"  # the code of a warning

ReplicaCount = int | Floats  # a fixed number of replicas, or their number in each second

_MIN_STAGE_WEIGHT = 0.01  # every stage counts this much, so far from all of them the error is the overall one
_MIN_BOUND = 0.02
_MAX_BOUND = 4.0
_NOVELTY_PER_DISTANCE = 0.7  # how much the bounds widen with the logarithmic distance from the nearest stage's lengths
_MAX_DISTANCE = 1.5
_UNCHECKED_FACTOR = 2.0  # widens the bounds of a tail that was never held out
_NEAREST_STATISTIC = {"p999": "p99", "max": "p99", "tm50": "p50", "tm90": "mean", "tm99": "mean"}
_NEAREST_METRIC = {"first_answer": "ttft", "itl": "tpot"}
_TAILS = ("p90", "p95", "p99", "p999", "max")
_FAR_TAILS = ("p999", "max")

_NEAR = 1.2  # a load up to this many times what was seen counts as seen
_FAR = 2.0  # beyond this many times, no range can be trusted
_SAME_LENGTH = 1.5
_WINDOW_PARTS = 10
_SCALING_PART_S = 30.0
_MOMENTS_PER_PART = 20

_SHORTEST_CONTEXT = 2048  # no model in service has less
_NEGLIGIBLE_REPEATS = 0.01  # of the input

_Quantity = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
_Share = Annotated[float, msgspec.Meta(ge=0, lt=1)]
_RelativeError = Annotated[float, msgspec.Meta(ge=0, le=100)]


# The twin's file


class SeenRange(msgspec.Struct, kw_only=True):
    """The lengths and loads that a twin was fitted to. Beyond them, it extrapolates.

    The lengths are the lowest and highest that were common in any stage. The loads are the highest mean of any stage,
    on one replica.
    """

    input_tokens: tuple[_Quantity, _Quantity]  # the lowest and the highest
    output_tokens: tuple[_Quantity, _Quantity]  # the lowest and the highest
    sequences: _Quantity  # the most running requests on one replica
    kv_tokens: _Quantity  # the most tokens in one replica's KV cache
    saturation: bool  # requests queued in some stage
    prefix_sharing: bool  # prompts shared prefixes in some stage
    only_lengths: tuple[_Quantity, _Quantity] | None = None  # the mean input and output, if there were no others
    always_repeated: _Share = 0.0  # the largest share of its input that a stage repeated, if all repeated theirs


class ErrorSummary(msgspec.Struct):
    """The mean and the worst error of one statistic over the held-out stages, as shares of what was measured."""

    stages: int
    mean: _RelativeError
    worst: _RelativeError


class HeldOutStage(msgspec.Struct):
    """One stage's mean lengths and running requests, and the errors of a twin that was fitted without it.

    An error is the prediction divided by the measurement, minus 1.
    """

    name: str
    input_tokens: _Quantity
    output_tokens: _Quantity
    sequences: _Quantity
    # By figure: the prediction over the measurement, less 1.
    errors: dict[str, Annotated[float, msgspec.Meta(gt=-1, le=100)]]


class HeldOut(msgspec.Struct, kw_only=True):
    """A twin's cross-validation. `speed` is how much slower or faster than the twin's the server's steps may be."""

    speed: _RelativeError  # as a share
    statistics: dict[str, ErrorSummary]  # by figure, such as `ttft.p95`
    stages: list[HeldOutStage]


class FittedTwin(msgspec.Struct, kw_only=True):
    """A twin's file: the twin, what it was fitted to, and its error. A handwritten one needs only `engine`."""

    format: str = TWIN_FORMAT  # `trilemma-twin`
    format_version: int = TWIN_FORMAT_VERSION
    trilemma_version: str | None = None
    engine: Twin
    server: ServerProfile = msgspec.field(default_factory=ServerProfile)
    seen: SeenRange | None = None
    held_out: HeldOut | None = None
    replicas: int = 1  # the number that shared the measured load
    sources: list[str] = []  # the runs and files that it was fitted to
    published: list[str] = []  # the engine's settings that the server published, or that its counters proved
    assumed: list[str] = []  # the assumptions, as sentences


def read_twin(path: Path) -> FittedTwin:
    """Reads a twin's file."""
    if path.is_dir():
        raise InputError(f"expected a twin's file, and {path} is a folder; `trilemma fit` makes a twin of runs")
    if not path.is_file():
        raise InputError(f"expected a twin's file, and {path} is missing; `trilemma fit` writes one")
    fitted = read_document(path, FittedTwin, TWIN_FORMAT, TWIN_FORMAT_VERSION)
    if fitted.engine.prefix_cache is False and _CACHE_ASSUMED_ABSENT in fitted.assumed:
        fitted.engine = msgspec.structs.replace(fitted.engine, prefix_cache=None)
        fitted.assumed[fitted.assumed.index(_CACHE_ASSUMED_ABSENT)] = CACHE_NOT_SHOWN
    return fitted


def check_replaceable(path: Path) -> None:
    """Raises InputError unless a twin may be written here. It replaces only a twin, which can be fitted again."""
    if not path.exists():
        if not path.parent.is_dir():
            raise InputError(f"cannot write the twin to {path}: there is no folder {path.parent}")
        return
    try:
        read_twin(path)
    except InputError:
        raise InputError(f"{path} exists and is not a twin, so it is left as it is; name another file") from None


def write_twin(path: Path, fitted: FittedTwin) -> None:
    """Writes a twin's file."""
    check_replaceable(path)
    write_document(path, fitted)


# The twin's error


class OperatingPoint(NamedTuple):
    """A load's mean lengths, and its running requests on one replica."""

    input_tokens: float
    output_tokens: float
    sequences: float


class ErrorBounds(NamedTuple):
    """How far the truth may lie below and above a prediction, as logarithms of its ratio to the prediction."""

    down: float
    up: float

    def scaled(self, factor: float) -> "ErrorBounds":
        """Returns bounds that are this many times as wide."""
        return ErrorBounds(self.down * factor, self.up * factor)


class LocalErrors:
    """A twin's error bounds at one operating point. `speed` is the bound of its steps' time, as a logarithm."""

    def __init__(self, held_out: HeldOut, point: OperatingPoint) -> None:
        stages = held_out.stages
        points = np.array([(stage.input_tokens, stage.output_tokens, stage.sequences) for stage in stages])
        offsets = np.log1p(points.reshape(-1, 3)) - np.log1p(point)
        weights = np.exp(-(offsets**2).sum(axis=1) / 2) + _MIN_STAGE_WEIGHT
        # A stage is held out beside others of its own lengths, which says less about lengths that no stage had.
        distance = np.linalg.norm(offsets[:, :2], axis=1).min(initial=_MAX_DISTANCE)
        novelty = 1 + _NOVELTY_PER_DISTANCE * float(distance)
        self.speed = min(_MAX_BOUND, math.log1p(held_out.speed) * math.sqrt(novelty))
        self._bounds: dict[str, ErrorBounds] = {}
        for key in dict.fromkeys(key for stage in stages for key in stage.errors):
            log_errors = -np.log1p([stage.errors.get(key, np.nan) for stage in stages])
            is_known = ~np.isnan(log_errors)
            self._bounds[key] = estimate_bounds(log_errors[is_known], weights[is_known]).scaled(novelty)

    def bounds(self, metric: str, statistic: str) -> ErrorBounds:
        """Returns the bounds of one statistic. If it was never held out, it gets those of the nearest that was."""
        is_tail = statistic in _TAILS
        if metric == "itl" and is_tail:  # no fit checks the tail of the steps, which is as uncertain as a prefill
            return _widest([self.bounds("ttft", statistic), self.bounds("tpot", statistic)])
        metric = _NEAREST_METRIC.get(metric, metric)
        nearest = self._bounds.get(f"{metric}.{_NEAREST_STATISTIC.get(statistic, statistic)}")
        if nearest:
            return nearest.scaled(_UNCHECKED_FACTOR) if statistic in _FAR_TAILS else nearest
        related = [bounds for key, bounds in self._bounds.items() if key.startswith(metric)] or self._bounds.values()
        widest = _widest([*related, ErrorBounds(self.speed, self.speed)])
        return widest.scaled(_UNCHECKED_FACTOR) if is_tail else widest


def estimate_bounds(log_errors: Floats, weights: Floats) -> ErrorBounds:
    """Returns the 95% prediction interval of one more error, if they are normal. Only half of their bias counts."""
    shares = weights / weights.sum()
    effective_count = 1 / float(shares @ shares)
    bias = float(shares @ log_errors) / 2
    deviation = math.sqrt(float(shares @ (log_errors - bias) ** 2))
    half_width = float(special.stdtrit(effective_count, 0.975)) * deviation
    return ErrorBounds(
        down=min(_MAX_BOUND, max(_MIN_BOUND, half_width - bias)),
        up=min(_MAX_BOUND, max(_MIN_BOUND, half_width + bias)),
    )


def local_errors(fitted: FittedTwin, sample: RequestSample, replicas: ReplicaCount) -> LocalErrors | None:
    """Returns the twin's errors at the load of a simulated run, or None if it has no held-out stages."""
    if fitted.held_out is None or not sample.ok.any():
        return None
    input_tokens = float(sample.table["input_tokens"][sample.ok].mean())
    output_tokens = float(sample.table["output_tokens"][sample.ok].mean())
    sequences, _ = peak_batch(sample, replicas)
    return LocalErrors(fitted.held_out, OperatingPoint(input_tokens, max(1.0, output_tokens), max(1.0, sequences)))


def peak_batch(sample: RequestSample, replicas: ReplicaCount) -> tuple[float, float]:
    """Returns a replica's running requests and their KV tokens, on average over the busiest tenth of the window.

    If the number of replicas changes, a burst can swamp the first few, so it takes the busiest half minute instead.
    """
    table = sample.table
    start_s, end_s = sample.window_s
    parts = _WINDOW_PARTS
    if not isinstance(replicas, int):
        parts = max(_WINDOW_PARTS, int((end_s - start_s) / _SCALING_PART_S))
    moments_s = np.linspace(start_s, end_s, parts * _MOMENTS_PER_PART, endpoint=False)
    if not isinstance(replicas, int):
        replicas = np.interp(moments_s, np.arange(len(replicas)), replicas)
    first_token_s = table["start_s"] + np.nan_to_num(table["ttft_ms"]) / 1000
    first_moments = np.searchsorted(moments_s, first_token_s[sample.succeeded])
    end_moments = np.searchsorted(moments_s, sample.end_s[sample.succeeded])

    def busiest_mean(weights: Floats | None) -> float:
        started = np.bincount(first_moments, weights, len(moments_s) + 1)
        ended = np.bincount(end_moments, weights, len(moments_s) + 1)
        per_replica = np.cumsum(started - ended)[:-1] / np.maximum(1, replicas)
        return float(per_replica.reshape(parts, -1).mean(axis=1).max())

    context_tokens = table["input_tokens"] + table["output_tokens"] / 2
    return busiest_mean(None), busiest_mean(context_tokens[sample.succeeded])


def _widest(candidates: list[ErrorBounds]) -> ErrorBounds:
    return ErrorBounds(max(bounds.down for bounds in candidates), max(bounds.up for bounds in candidates))


# Extrapolation


class TwinWarning(NamedTuple):
    """A reason to trust a prediction less than its ranges say."""

    notice: Notice
    is_far: bool = False  # so far outside what the twin has seen that no range can be trusted
    only_slower: bool = False  # the server can only be slower than predicted, so a failed target stands


class _UnseenLoad(NamedTuple):
    """A load that is clearly above the most that a twin has seen, where it does not know the server's limit."""

    limit: str  # the twin's field
    unit: str
    load: float
    seen: float


def find_twin_warnings(fitted: FittedTwin, sample: RequestSample, replicas: ReplicaCount) -> Iterator[TwinWarning]:
    """Yields each way in which a simulated run goes beyond what its twin has seen.

    Raises InputError if the twin has seen only one length, and the run has another.
    """
    if fitted.seen is None or fitted.held_out is None:
        message = (
            "This twin was not fitted, so its error is unknown and no range includes it. `trilemma fit` makes one."
        )
        yield TwinWarning(Notice("twin_unchecked", message))
    if fitted.seen is None or not sample.ok.any():
        return
    yield from _check_lengths(fitted.seen, sample, generates=fitted.server.generates)
    for unseen in _find_unseen_loads(fitted, sample, replicas):
        message = (
            f"A replica holds {format_number(unseen.load)} {unseen.unit} here, and the twin has seen "
            f"{format_number(unseen.seen)}. A limit that it does not know would make the server slower. "
            "Add a run at this load to the fit."
        )
        is_far = unseen.load > _FAR * unseen.seen
        yield TwinWarning(Notice(OUTSIDE_RANGE, message), is_far, only_slower=not isinstance(replicas, int))
    if fitted.server.output_share < 1 / _NEAR:
        message = (
            f"The server's replies ran to {fitted.server.output_share:.0%} of their limit, and here each runs to "
            "all of it. Give the lengths that replies really have."
        )
        yield TwinWarning(Notice("output_length", message))


def _check_lengths(seen: SeenRange, sample: RequestSample, *, generates: bool) -> Iterator[TwinWarning]:
    only_input, only_output = seen.only_lengths or (None, None)
    sides = [("input", seen.input_tokens, only_input, _FAR)]
    if generates:
        sides.append(("output", seen.output_tokens, only_output, 2 * _FAR))
    for side, (shortest, longest), only_length, far_factor in sides:
        lengths = sample.table[f"{side}_tokens"][sample.ok]
        mean = float(lengths.mean())
        p95 = float(np.quantile(lengths, 0.95))
        if only_length is not None and not 1 / _SAME_LENGTH < mean / max(1, only_length) < _SAME_LENGTH:
            raise InputError(
                f"this twin has seen only {side}s of about {only_length:,.0f} tokens, and these have "
                f"{mean:,.0f}. Add runs with --{side}-tokens {mean:.0f} at a low and a high load, and fit again"
            )
        if p95 > _NEAR * longest or mean < shortest / _FAR:
            verb, length = ("reach", p95) if p95 > longest else ("average", mean)
            message = (
                f"The {side}s here {verb} {length:,.0f} tokens, and the twin has seen {shortest:,.0f} to "
                f"{longest:,.0f}. Its error is unknown out there. Fit a run with --{side}-tokens {length:.0f} too."
            )
            yield TwinWarning(Notice(OUTSIDE_RANGE, message), is_far=p95 > far_factor * longest)


def _find_unseen_loads(fitted: FittedTwin, sample: RequestSample, replicas: ReplicaCount) -> Iterator[_UnseenLoad]:
    seen = fitted.seen
    twin = fitted.engine
    if seen is None:
        return
    sequences, kv_tokens = peak_batch(sample, replicas)
    running = min(sequences, twin.max_sequences or sequences)  # replies that are not streamed hide their waiting
    if running <= 1.5:
        return
    kv_tokens *= running / sequences
    if twin.max_sequences is None and running > _NEAR * seen.sequences:
        yield _UnseenLoad("max_sequences", "requests at once", running, seen.sequences)
    if twin.max_kv_tokens is None and kv_tokens > _NEAR * seen.kv_tokens:
        yield _UnseenLoad("max_kv_tokens", "tokens in KV memory", kv_tokens, seen.kv_tokens)


# Unknown settings


class AlternativeTwin(NamedTuple):
    """An engine that explains a twin's measurements as well as the twin itself does."""

    engine: Twin
    unknown: str  # ends the sentence "it depends on ..."
    notice: Notice | None = None


def find_alternatives(
    fitted: FittedTwin, demand: Demand, sample: RequestSample, replicas: ReplicaCount
) -> Iterator[AlternativeTwin]:
    """Yields an engine for each unknown that this load depends on. `sample` is its run on the twin as it is."""
    if not sample.ok.any():
        return
    candidates = [
        _assume_prefix_cache(fitted, demand, sample),
        _assume_limits_near_seen(fitted, sample, replicas),
        _assume_short_context(fitted, sample),
    ]
    yield from filter(None, candidates)


def depends_on_prefix_cache(fitted: FittedTwin, demand: Demand, sample: RequestSample) -> bool:
    """Returns whether the twin's prefix cache is unknown, and matters to this load."""
    return bool(sample.ok.any()) and _assume_prefix_cache(fitted, demand, sample) is not None


def with_prefix_cache(fitted: FittedTwin) -> Twin:
    """Returns the engine as it would be if the server has a prefix cache.

    If every stage of the fit repeated some of its input, that cache made prefill look quicker than it is.
    """
    twin = fitted.engine
    fresh_share = 1 - (fitted.seen.always_repeated if fitted.seen else 0.0)
    return replace(
        twin, prefix_cache=True, prefill_ms=twin.prefill_ms / fresh_share, attention_ms=twin.attention_ms / fresh_share
    )


def widen_to_alternative(judgment: Judgment, other: Judgment, unknown: str) -> None:
    """Widens a target's range to cover what it is under an alternative, and withholds a verdict that differs there."""
    if judgment.low is not None and other.low is not None:
        judgment.low = min(judgment.low, other.low)
    if judgment.high is not None and other.high is not None:
        judgment.high = max(judgment.high, other.high)
    is_withheld = judgment.verdict is Verdict.UNDECIDED and judgment.note
    if other.verdict is not judgment.verdict and not is_withheld:
        judgment.withhold(f"it depends on {unknown}")


def _assume_prefix_cache(fitted: FittedTwin, demand: Demand, sample: RequestSample) -> AlternativeTwin | None:
    if fitted.engine.prefix_cache is not None:
        return None
    repeated = _repeated_share(demand, sample)
    if repeated > _NEGLIGIBLE_REPEATS:
        cause = f"{format_share(repeated, 2)} of the input repeats"
    elif fitted.seen and fitted.seen.always_repeated > _NEGLIGIBLE_REPEATS:
        cause = f"Every stage of the fit repeated up to {format_share(fitted.seen.always_repeated, 2)} of its input"
    else:
        return None
    message = (
        f"{cause}, and whether the server has a prefix cache is unknown. The figures assume none, and the ranges "
        "cover both. Fit runs with and without --shared-prefix, or give `fit` --prefix-cache or --no-prefix-cache."
    )
    notice = Notice("prefix_cache_unknown", message)
    return AlternativeTwin(with_prefix_cache(fitted), "whether the server has a prefix cache", notice)


def _repeated_share(demand: Demand, sample: RequestSample) -> float:
    """Returns the share of the input that a cache could hold: shared prefixes, histories and prompts that recur."""
    table = sample.table
    share = float(np.nansum(table["shared_tokens"][sample.ok]) / table["input_tokens"][sample.ok].sum())
    recurring = 0
    if any(segment.prompts for segment in demand.traffic.segments):
        requests = itertools.islice(demand.requests(), len(table))
        prompts = [tuple(request.prompts) for request in requests if request.prompts and not request.salted]
        recurring = len(prompts) - len(set(prompts))
    return min(1.0, max(share, recurring / len(table)))


def _assume_limits_near_seen(
    fitted: FittedTwin, sample: RequestSample, replicas: ReplicaCount
) -> AlternativeTwin | None:
    """Puts each unknown limit just above the most that was seen. `find_twin_warnings` has the warning for that."""
    unseen_loads = list(_find_unseen_loads(fitted, sample, replicas))
    if not unseen_loads:
        return None
    longest_request = int(np.nanmax(sample.table["input_tokens"] + sample.table["output_tokens"]))
    lowest = {"max_sequences": 1, "max_kv_tokens": longest_request}
    limits = {unseen.limit: max(lowest[unseen.limit], math.ceil(_NEAR * unseen.seen)) for unseen in unseen_loads}
    units = " and ".join(unseen.unit for unseen in unseen_loads)
    return AlternativeTwin(replace(fitted.engine, **limits), f"how many {units} a replica can hold")


def _assume_short_context(fitted: FittedTwin, sample: RequestSample) -> AlternativeTwin | None:
    seen = fitted.seen
    if seen is None or fitted.engine.max_context_tokens is not None:
        return None
    safe_tokens = max(_SHORTEST_CONTEXT, math.ceil(_NEAR * (seen.input_tokens[1] + seen.output_tokens[1])))
    lengths = (sample.table["input_tokens"] + sample.table["output_tokens"])[sample.ok]
    if lengths.max() <= safe_tokens:
        return None
    longer_share = format_share(float((lengths > safe_tokens).mean()), 2)
    message = (
        f"{longer_share} of the requests have over {safe_tokens:,} tokens, and the server's context length is "
        "unknown, so it may refuse them. Give `fit` --max-context-tokens."
    )
    engine = replace(fitted.engine, max_context_tokens=safe_tokens)
    return AlternativeTwin(engine, "the server's context length", Notice("context_length_unknown", message))
