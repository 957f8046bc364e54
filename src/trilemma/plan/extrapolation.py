"""Whether a simulated run stays within what its twin has seen."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trilemma.analysis.sample import RequestSample
from trilemma.errors import InputError
from trilemma.plan.nearby_errors import NearbyErrors, Place
from trilemma.records.manifest import Notice
from trilemma.records.table import Floats
from trilemma.twin.stored import Fitted, Seen
from trilemma.units import format_number

OUTSIDE = "outside_range"
NEAR = 1.2  # a load up to this many times what was seen counts as seen
_FAR, _SAME_LENGTH = 2.0, 1.5
_MOMENTS, _PARTS, _PART_S = 20, 10, 30.0
Count = int | Floats  # of replicas, or their number in each second


class Doubt(NamedTuple):
    notice: Notice
    is_far: bool = False  # no range can be trusted
    only_slower: bool = False  # so a miss stands


class PassedLimit(NamedTuple):
    setting: str
    what: str
    load: float
    seen: float


def batch_of(sample: RequestSample, replicas: Count) -> tuple[float, float]:
    """A replica's running requests and their KV tokens, on average in the busiest tenth of the window.

    Where their number changes, a burst can swamp the first few, so there it is the busiest half minute.
    """
    table, rows, (first, last) = sample.table, sample.succeeded, sample.window_s
    parts = _PARTS if isinstance(replicas, int) else max(_PARTS, int((last - first) / _PART_S))
    moments = np.linspace(first, last, parts * _MOMENTS, endpoint=False)
    sharing = replicas if isinstance(replicas, int) else np.interp(moments, np.arange(len(replicas)), replicas)
    began = (table["start_s"] + np.nan_to_num(table["ttft_ms"]) / 1000)[rows]
    tokens = (table["input_tokens"] + table["output_tokens"] / 2)[rows]

    def peak(weights: np.typing.NDArray[np.float64] | None) -> float:
        ins, outs = (
            np.bincount(np.searchsorted(moments, at), weights, len(moments) + 1) for at in (began, sample.end_s[rows])
        )
        return float((np.cumsum(ins - outs)[:-1] / np.maximum(1, sharing)).reshape(parts, -1).mean(axis=1).max())

    return peak(None), peak(tokens)


def errors_at(fitted: Fitted, sample: RequestSample, replicas: Count) -> NearbyErrors | None:
    if fitted.held_out is None or not sample.ok.any():
        return None
    given, made = (float(sample.table[f"{side}_tokens"][sample.ok].mean()) for side in ("input", "output"))
    return NearbyErrors(fitted.held_out, Place(given, max(1.0, made), max(1.0, batch_of(sample, replicas)[0])))


def unknown_limits_passed(fitted: Fitted, sample: RequestSample, replicas: Count) -> Iterator[PassedLimit]:
    """Yields each limit that the twin does not know, if this run goes clearly beyond the most that it has seen."""
    seen = fitted.seen
    twin = fitted.engine
    if seen is None:
        return
    sequences, kv_tokens = batch_of(sample, replicas)
    running = min(sequences, twin.max_sequences or sequences)  # replies that are not streamed hide their waiting
    if running <= 1.5:
        return
    kv_tokens *= running / sequences
    if twin.max_sequences is None and running > NEAR * seen.sequences:
        yield PassedLimit("max_sequences", "requests at once", running, seen.sequences)
    if twin.max_kv_tokens is None and kv_tokens > NEAR * seen.kv_tokens:
        yield PassedLimit("max_kv_tokens", "tokens in KV memory", kv_tokens, seen.kv_tokens)


def doubts(fitted: Fitted, sample: RequestSample, replicas: Count) -> Iterator[Doubt]:
    seen = fitted.seen
    if seen is None or fitted.held_out is None:
        message = (
            "This twin was not fitted, so its error is unknown and no range includes it. `trilemma fit` makes one."
        )
        yield Doubt(Notice("twin_unchecked", message))
    if seen is None or not sample.ok.any():
        return
    yield from _of_lengths(seen, sample, generates=fitted.server.generates)
    for limit in unknown_limits_passed(fitted, sample, replicas):
        message = (
            f"A replica holds {format_number(limit.load)} {limit.what} here, and the twin has seen "
            f"{format_number(limit.seen)}. A limit that it does not know would make the server slower. "
            "Add a run at this load to the fit."
        )
        yield Doubt(Notice(OUTSIDE, message), limit.load > _FAR * limit.seen, only_slower=not isinstance(replicas, int))
    if fitted.server.output_share < 1 / NEAR:
        yield Doubt(
            Notice(
                "output_length",
                f"The server's replies ran to {fitted.server.output_share:.0%} of their limit, and here each runs to "
                "all of it. Give the lengths that replies really have.",
            )
        )


def _of_lengths(seen: Seen, sample: RequestSample, *, generates: bool) -> Iterator[Doubt]:
    spans = {"input": seen.input_tokens, "output": seen.output_tokens}
    for number, (side, (low, high)) in enumerate(list(spans.items())[: 1 + generates]):
        lengths = sample.table[f"{side}_tokens"][sample.ok]
        mean, long = float(lengths.mean()), float(np.quantile(lengths, 0.95))
        if seen.only_lengths and not 1 / _SAME_LENGTH < mean / max(1, seen.only_lengths[number]) < _SAME_LENGTH:
            raise InputError(
                f"this twin has seen only {side}s of about {seen.only_lengths[number]:,.0f} tokens, and these have "
                f"{mean:,.0f}. Add runs with --{side}-tokens {mean:.0f} at a low and a high load, and fit again"
            )
        if long > NEAR * high or mean < low / _FAR:
            reach = f"reach {long:,.0f}" if long > high else f"average {mean:,.0f}"
            yield Doubt(
                Notice(
                    OUTSIDE,
                    f"The {side}s here {reach} tokens, and the twin has seen {low:,.0f} to {high:,.0f}. Its error is "
                    f"unknown out there. Fit a run with --{side}-tokens {long if long > high else mean:.0f} too.",
                ),
                long > _FAR * high * (1 if side == "input" else 2),
            )
