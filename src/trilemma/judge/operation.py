"""A deployment's own figures: lag, missed time, shed and degraded requests, losses, idle cost and what limits it."""

import math
from collections.abc import Iterator

import msgspec
import numpy as np

from trilemma.judge.bursts import Span
from trilemma.judge.parts import Part
from trilemma.judge.sample import Sample
from trilemma.records.course import ANSWER_CACHE, Component, Course, Kind, Lag
from trilemma.records.record import Failure
from trilemma.records.table import Floats, Mask

_PEAK_S, _REACH_S = 10, 5.0


class Usage(msgspec.Struct, kw_only=True):
    """Of a pool or a tier. `peak_use` is the work in hand over the room for it, in its worst ten seconds.

    It is infinite, and in JSON null, where there was work and no room at all.
    """

    kind: Kind
    served: int | None
    fewest: int | None
    mean: float | None
    most: int | None
    peak_use: float
    lag_s: float | None
    lag_starting_s: float | None  # the part of that lag after the order
    refused: int
    cold_starts: int
    month_usd: float | None
    idle_month_usd: float | None


class Failover(msgspec.Struct, kw_only=True):
    """`recovery_s` lasts until new requests met the targets again, and `restored_s` until the replicas were back."""

    outage: str
    at_s: float
    lost: int
    retried: int
    recovery_s: float | None
    restored_s: float | None


class Operation(msgspec.Struct, kw_only=True):
    """Times count from the start of the window. `degraded` are successes that a rung of the ladder changed."""

    lag_s: float | None
    missed_s: float | None
    missed: list[Span]
    shed: int
    degraded: int
    reliefs: dict[str, int]
    month_usd: float | None
    idle_month_usd: float | None
    limited_by: str | None
    components: dict[str, Usage]
    failovers: list[Failover]
    assumed: list[str] = []


def operation_of(run: Part, course: Course) -> Operation:
    sample, reliefs = run.calls, run.calls.table["reliefs"][run.calls.ok].astype(np.int64)
    usages = {own.name: _usage(sample, course, number) for number, own in enumerate(course.components)}
    month = None if sample.cost is None else sample.spending.monthly(sample.cost)
    idle = [own.idle_month_usd or 0.0 for own in usages.values()]
    return Operation(
        lag_s=max((own.lag_s for own in usages.values() if own.lag_s is not None), default=None),
        missed_s=missed_seconds(run),
        missed=run.missed or [],
        shed=int((shed(sample) & sample.sent).sum()),
        degraded=int(np.count_nonzero(reliefs)),
        reliefs={name: int((reliefs >> bit & 1).sum()) for bit, name in enumerate(course.reliefs) if name != "shed"},
        month_usd=month and round(month, 2),
        idle_month_usd=None if course.unpriced else round(sum(idle), 2),
        limited_by=_limit(sample, course),
        components=usages,
        failovers=list(_failovers(run, course)),
    )


def shed(sample: Sample) -> Mask:
    return sample.table.ended_with(Failure.SHED)


def missed_seconds(part: Part) -> float | None:
    return None if part.missed is None else round(sum(last - first for first, last in part.missed), 3)


def in_window(sample: Sample, series: Floats) -> Floats:
    first, last = sample.window_s
    return series[min(len(series) - 1, math.ceil(first)) : max(math.ceil(first), int(last)) + 1]


def _peak_use(sample: Sample, component: Component) -> float:
    use = in_window(sample, component.use)
    span = min(_PEAK_S, len(use))
    return round(float(np.convolve(use, np.ones(span) / span, "valid").max()), 3)


def _usage(sample: Sample, course: Course, number: int) -> Usage:
    own = course.components[number]
    lags = own.lags + [Lag(own.unanswered_s, 0.0)] * bool(own.unanswered_s)
    ready, lag = in_window(sample, own.ready), max(lags, default=None)
    tokens = f"{own.name} tokens"
    by_token = sample.spending.monthly(sample.table[tokens]) if tokens in course.token_usd else None
    month = own.month_usd if by_token is None else by_token
    return Usage(
        kind=own.kind,
        served=None if own.kind == "tier" else int((sample.ok & (sample.table["pool"] == number)).sum()),
        fewest=None if own.kind == "api" else int(ready.min()),
        mean=own.mean_replicas and round(own.mean_replicas, 3),
        most=None if own.kind == "api" else int(ready.max()),
        peak_use=_peak_use(sample, own),
        lag_s=round(lag.total_s, 3) if lag else None,
        lag_starting_s=round(min(lag), 3) if lag else None,
        refused=own.refused,
        cold_starts=own.cold_starts,
        month_usd=month and round(month, 2),
        idle_month_usd=own.month_usd and own.idle_share and round(own.month_usd * own.idle_share, 2),
    )


def _limit(sample: Sample, course: Course) -> str | None:
    """One that holds calls while the model answers fills up whenever anything after it is slow, so that comes first.

    Among pools the first is named, since the others only get what it cannot take.
    """
    uses = {own.name: _peak_use(sample, own) for own in course.components}
    over = [own for own in course.components if uses[own.name] > 1 and not own.waits_on_others]
    return max(over or course.components, key=lambda own: uses[own.name]).name if any(uses.values()) else None


def _failovers(run: Part, course: Course) -> Iterator[Failover]:
    sample = run.calls
    origin_s, end_s = sample.window_s[0], float(sample.table["start_s"][sample.sent].max(initial=0.0))
    unserved = ~np.any([own.ready for own in course.components if own.kind != "tier" and own.name != ANSWER_CACHE], 0)
    on_demand = any(own.kind == "serverless" for own in course.components)
    blocked = np.any(
        [unserved & (not on_demand), *(own.ready == 0 for own in course.components if own.kind == "tier")], 0
    )
    seconds = np.arange(len(blocked))
    missed = [(origin_s + first, origin_s + last) for first, last in run.missed or ()]
    for loss in course.losses:
        held_s, reach_s = loss.noticed_s if loss.lost or loss.retried else loss.at_s, loss.restored_s or end_s
        down = blocked & (seconds >= loss.at_s) & (seconds < (loss.restored_s or loss.noticed_s))
        stalled = np.flatnonzero(down | (unserved & (course.waiting > 0)))
        for first, last in sorted([*missed, *((second, second + 1.0) for second in stalled.tolist())]):
            if last > loss.at_s and first <= max(held_s, loss.noticed_s, reach_s) + _REACH_S:
                held_s = max(held_s, last)
        yield Failover(
            outage=loss.text,
            at_s=round(loss.at_s - origin_s, 3),
            lost=max(loss.lost, _failed_between(sample, loss.at_s, max(held_s, reach_s))),
            retried=loss.retried,
            recovery_s=round(held_s - loss.at_s, 3) if run.missed is not None and held_s < end_s - 1 else None,
            restored_s=loss.restored_s and round(loss.restored_s - loss.at_s, 3),
        )


def _failed_between(sample: Sample, first_s: float, last_s: float) -> int:
    """Beyond the share that failed before."""
    during = sample.sent & (sample.end_s >= first_s) & (sample.table["start_s"] <= last_s)
    before = sample.failed[sample.sent & (sample.end_s < first_s)]
    return round(
        int((during & sample.failed).sum()) - (float(before.mean()) if len(before) else 0.0) * int(during.sum())
    )
