"""Latency that moves during a load that does not: a queue that keeps growing, or drift."""

import itertools
from typing import NamedTuple

import numpy as np

from trilemma.judge.sample import Sample
from trilemma.records.record import Failure
from trilemma.records.table import Floats, Mask

_GROWTH_PARTS, _FEWEST_FOR_GROWTH = 5, 20
_LEAST_GROWTH, _LEAST_SLOPE, _LEAST_RANK_CORRELATION = 1.5, 0.005, 0.7
_DRIFT_PARTS, _FEWEST_FOR_DRIFT = 12, 60
_LEAST_DRIFT, _LEAST_DRIFT_MS = 1.2, 2.0


class Trend(NamedTuple):
    """Medians near the start and near the end."""

    metric: str
    first_ms: float
    last_ms: float


def growing_queue(sample: Sample) -> Trend | None:
    """Only an open loop can outrun its server. Latency that rises and then levels off is a batch filling up."""
    settings, imported = sample.manifest.settings, sample.manifest.source == "imported"
    if settings.get("concurrency") or not sample.is_timed or (imported and not settings.get("rate")):
        return None
    table = sample.table
    rows = _alike(sample) & (sample.ok | (sample.sent & table.ended_with(Failure.TIMEOUT)))
    if rows.sum() < _FEWEST_FOR_GROWTH:
        return None
    streamed = not np.isnan(table["ttft_ms"][rows]).all()
    waits = {"ttft": np.fmin(table["ttft_ms"], table["e2e_ms"])} if streamed else {}
    times = _medians(table["start_s"][rows], _GROWTH_PARTS)
    for metric, values in (waits | {"e2e": table["e2e_ms"]}).items():
        medians = _medians(values[rows], _GROWTH_PARTS)
        first, middle, last = medians[0], medians[2], medians[-1]
        steadily = all(a < b for a, b in itertools.pairwise(medians)) and last - middle > 0.25 * (last - first)
        steeply = last > _LEAST_GROWTH * first and (last - first) / 1000 > _LEAST_SLOPE * (times[-1] - times[0])
        if steadily and steeply and _rank_correlation(values[rows]) > _LEAST_RANK_CORRELATION:
            return Trend(metric, first, last)
    return None


def drift(sample: Sample) -> Trend | None:
    """Every part of the last third lies beyond every part of the first third, and not by a little."""
    streamed = not np.isnan(sample.table["ttft_ms"][sample.ok]).all()
    for metric in (("ttft", "tpot") if streamed else ("e2e",)) if sample.is_timed else ():
        values = sample.per_request(metric)[sample.ok & _alike(sample)]
        if len(values := values[~np.isnan(values)]) < _FEWEST_FOR_DRIFT:
            continue
        medians = _medians(values, _DRIFT_PARTS)
        early, late = medians[: _DRIFT_PARTS // 3], medians[-_DRIFT_PARTS // 3 :]
        first, _, last = _medians(values, 3)
        apart = max(early) < min(late) or max(late) < min(early)
        if apart and max(first, last) > _LEAST_DRIFT * min(first, last) and abs(last - first) > _LEAST_DRIFT_MS:
            return Trend(metric, first, last)
    return None


def _alike(sample: Sample) -> Mask:
    """A task's later calls are longer, and come later, for reasons of their own."""
    return ~(sample.table["turn"] > 1) & ~(sample.table["step"] > 1)


def _medians(values: Floats, parts: int) -> list[float]:
    return [float(np.median(part)) for part in np.array_split(values, parts)]


def _rank_correlation(values: Floats) -> float:
    return float(np.corrcoef(np.argsort(values, kind="stable"), np.arange(len(values)))[0, 1])
