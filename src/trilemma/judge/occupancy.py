"""Reads from a run's records how many requests the server served at once, and fits the least capable queue to them.

A server that was never seen to serve more than `n` requests at once may have exactly `n` slots. So the queue has only
the slots that the run demonstrated, and a demand at the upper end of what the measured service times allow.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trilemma.judge.queueing import Queue
from trilemma.judge.sample import Sample
from trilemma.judge.service_demand import demand_of
from trilemma.judge.sharing import sharing_of
from trilemma.records.table import Floats, Mask

_ROUNDING_S = 1e-5
_LEAST_PEAKEDNESS = 0.01
_MODEL_ERROR = 0.01  # Erlang's chance of a wait is a little too high for services of equal length
_UNRELATED = 0.05
_LOOSELY_RELATED = 0.5
_ENGINE_ERROR = 0.04  # an engine that works in steps has somewhat larger batches than the queue gives it


class Occupancy(NamedTuple):
    """`likely` has the measured demand, and `best` and `worst` have the ends of its interval."""

    likely: Queue
    best: Queue
    worst: Queue
    peak_in_flight: int
    slowdown: float  # how many times slower tokens come in the worst queue than they did in the run

    def after_a_longer_run(self, times: float) -> "Occupancy":
        """What a run that is so many times as long would show, if its demand and its slots stayed the same."""
        kept = 1 / math.sqrt(times)

        def nearer(queue: Queue) -> Queue:
            service_s = kept * queue.service_s + (1 - kept) * self.likely.service_s
            slowdown_s = kept * queue.slowdown_s + (1 - kept) * self.likely.slowdown_s
            return replace(queue, service_s=service_s, slowdown_s=slowdown_s)

        slowdown = 1 + kept * (self.slowdown - 1)
        return self._replace(best=nearer(self.best), worst=nearer(self.worst), slowdown=slowdown)


class _Levels(NamedTuple):
    """Step functions of time. Each level holds from its moment to the next."""

    moments_s: Floats
    in_flight: Floats
    served: Floats


def occupancy_of(calls: Sample, rate: float) -> Occupancy:
    """`rate` is the calls a second that were asked for, which chance may have moved the run's own away from."""
    table = calls.table
    ok = calls.ok
    served_from_s = _served_from_s(calls)
    levels = _levels(table["start_s"], served_from_s, calls.end_s)
    service_s = np.maximum(calls.end_s - served_from_s, 1e-6)[ok]

    mean_s = float(service_s.mean())
    slots = _slots_shown(levels, calls.window_s[1], mean_s)
    mean_served = _mean_batch(calls, service_s, slots)
    sharing = sharing_of(calls, _mean_served(levels, served_from_s[ok], service_s), service_s, mean_served)
    demands_s = service_s / sharing.stretches
    scale = max(1.0, 1 / slots)  # under one slot, part of each service was taken for a wait
    arrival_variation = _arrival_variation(calls)
    asked_tokens = table["asked_output_tokens"][ok]
    demand = demand_of(demands_s / demands_s.mean(), asked_tokens, calls.manifest.asked_output_tokens, calls.tail)
    peakedness = _peakedness(arrival_variation, demands_s)

    def queue_with(shared: float, factor: float, variation: float) -> Queue:
        return Queue(
            rate=rate * float(ok.sum() / calls.sent.sum()),
            slots=slots * scale,
            service_s=factor * scale * mean_s * (1 - shared),
            slowdown_s=factor * mean_s * shared / mean_served,
            arrival_variation=arrival_variation,
            service_variation=variation,
            peakedness=peakedness,
        )

    model_error = _MODEL_ERROR * (1 + sharing.share)
    likely = queue_with(sharing.share, demand.likely, demand.variation)
    best = queue_with(sharing.share, demand.least * (1 - model_error), demand.variation)
    worst = queue_with(sharing.most, demand.most * (1 + _ENGINE_ERROR * sharing.share), demand.cautious_variation)
    slowdown = max(1.0, 1 + sharing.most * (worst.mean_batch / mean_served - 1))
    return Occupancy(likely, best, worst, int(levels.in_flight.max()), slowdown)


def _served_from_s(calls: Sample) -> Floats:
    """When each request's service began: before its first output, by the time that one takes without any wait.

    A reply that came whole does not show its wait, so all of its time counts. One that failed without output had none.
    """
    table = calls.table
    first_s = table["start_s"] + table["ttft_ms"] / 1000
    streamed = ~np.isnan(first_s)
    from_s = np.where(calls.succeeded, table["start_s"] + table["held_ms"] / 1000, calls.end_s)
    if not streamed.any():
        return from_s
    began = np.arange(1, streamed.sum() + 1)
    ended = np.searchsorted(np.sort(calls.end_s[streamed]), np.sort(first_s[streamed]) + _ROUNDING_S)
    found_a_slot = calls.ok & (calls.in_flight < max(1, (began - ended).max()))
    for name in table.segments:
        rows = streamed & table.in_segment(name)
        if not rows.any():
            continue
        unqueued_ms, is_load_related = _unqueued_ttfts_ms(calls, rows, found_a_slot)
        if is_load_related:
            from_s[rows] = first_s[rows] - unqueued_ms.mean() / 1000
        else:  # the time is each request's own, but a few may still have waited, also outside the window
            from_s[rows] = np.maximum(from_s[rows], first_s[rows] - unqueued_ms.max() / 1000)
    return from_s


def _unqueued_ttfts_ms(calls: Sample, rows: Mask, found_a_slot: Mask) -> tuple[Floats, bool]:
    """The times to a first output of the requests that did not wait, and whether that time rises with the load."""
    ttft_ms = calls.table["ttft_ms"]
    measured = rows & calls.ok
    unqueued = rows & found_a_slot
    is_load_related = True
    if measured.any() and np.ptp(ttft_ms[measured]) and np.ptp(calls.in_flight[measured]):
        correlation = np.corrcoef(calls.in_flight[measured], ttft_ms[measured])[0, 1]
        is_load_related = bool(correlation >= _UNRELATED + 1 / math.sqrt(measured.sum()))
        if not is_load_related or correlation < _LOOSELY_RELATED:  # as with hidden reasoning
            unqueued |= measured & (calls.in_flight <= np.quantile(calls.in_flight[measured], 0.25))
    if unqueued.any():
        return ttft_ms[unqueued], is_load_related
    return ttft_ms[rows].min(keepdims=True), is_load_related


def _levels(starts_s: Floats, served_from_s: Floats, ends_s: Floats) -> _Levels:
    count = len(starts_s)
    moments_s = np.concatenate([starts_s, served_from_s, ends_s])
    order = np.argsort(moments_s, kind="stable")
    kinds = order // count
    in_flight = np.cumsum(np.array([1.0, 0.0, -1.0])[kinds])
    served = np.cumsum(np.array([0.0, 1.0, -1.0])[kinds])
    return _Levels(moments_s[order], in_flight, served)


def _mean_served(levels: _Levels, from_s: Floats, service_s: Floats) -> Floats:
    """For each request, the mean number that were served while it was, itself included."""
    areas = np.concatenate([[0.0], np.cumsum(levels.served[:-1] * np.diff(levels.moments_s))])
    area = np.interp(from_s + service_s, levels.moments_s, areas) - np.interp(from_s, levels.moments_s, areas)
    means: Floats = np.maximum(1.0, area / service_s)
    return means


def _mean_batch(calls: Sample, service_s: Floats, slots: float) -> float:
    """The mean batch that a request joins: those being served (Little's law), and itself if it finds a slot."""
    starts_s = calls.table["start_s"][calls.ok]
    span_s = max(float(np.ptp(starts_s)), float(service_s.mean()))
    served = float(service_s.sum()) / span_s
    return max(1.0, min(slots, served + float(np.mean(calls.in_flight[calls.ok] < round(slots)))))


def _slots_shown(levels: _Levels, until_s: float, service_s: float) -> float:
    """The most that were served at once, as a mean over the time with at least as many in flight.

    The start of a service is only estimated, so a plain maximum would count some overlap that never was. Where the
    server spent long with more in flight than it ever served, the mean over that time is its limit.
    """
    lengths_s = np.diff(np.minimum(levels.moments_s, until_s))
    in_flight = levels.in_flight[:-1].astype(np.int64)
    time_s = np.cumsum(np.bincount(in_flight, lengths_s)[::-1])[::-1]
    served_s = np.cumsum(np.bincount(in_flight, lengths_s * levels.served[:-1])[::-1])[::-1]
    seen = time_s > 0
    shown = np.minimum(np.flatnonzero(seen), served_s[seen] / time_s[seen])
    queueing_level = int(levels.served[:-1][lengths_s > _ROUNDING_S].max(initial=0)) + 1
    if queueing_level < len(shown) and time_s[queueing_level] > service_s:
        return max(0.01, float(shown[queueing_level]))
    return max(0.01, float(shown.max(initial=0.0)))


def _arrival_variation(calls: Sample) -> float:
    """That of Poisson arrivals is known. Of any others, the gaps between the measured calls show it."""
    settings = calls.manifest.settings
    if settings.get("arrival") == "poisson" and np.isnan(calls.table["turn"]).all():
        return 1.0
    gaps_s = np.diff(calls.table["start_s"][calls.in_window])
    if not gaps_s.any():
        return 1.0
    return float(gaps_s.var() / gaps_s.mean() ** 2)


def _peakedness(arrival_variation: float, service_s: Floats) -> float:
    """In heavy traffic it is 1 + (arrival variation - 1) E[the shorter of two services] / E[a service]."""
    count = len(service_s)
    chances = (2 * (count - np.arange(count)) - 1) / count**2
    overlap = float(chances @ np.sort(service_s) / service_s.mean())
    return max(_LEAST_PEAKEDNESS, 1 + (arrival_variation - 1) * overlap)
