"""Whether the generator kept up, judged from the records alone, so that `report` agrees with `bench`.

Being late now and then happens on any machine, and only widens intervals. A run has no verdict if the load was not
delivered. Delays that may have moved a figure of the latency table get a warning.
"""

from typing import NamedTuple

import numpy as np

from trilemma.judge.sample import Sample
from trilemma.judge.statistics import percentile, rank
from trilemma.records.record import Failure
from trilemma.units import counted, format_ms, format_share

TOLERANCE_MS, TOLERANCE_SHARE = 1.0, 0.01
LAG_LIMITS_MS = {0.95: 10.0, 0.99: 100.0}
_WATCHED = (0.5, 0.9, 0.99)
_FEWEST_LATE = 10  # fewer than this is one hiccup
_MOST_BLURRED = 0.05
_MOST_UNDELIVERED = 0.05
_BATCH = 20_000


class Findings(NamedTuple):
    """What shows that the load was not delivered, and what shows that the generator was late."""

    undelivered: list[str]
    late: list[str]


def findings_of(sample: Sample) -> Findings:
    undelivered = (_out_of_sockets(sample), _fell_behind(sample))
    late = (_late_sends(sample), _late_first_reads(sample), _late_reads(sample))
    return Findings([sign for sign in undelivered if sign], [sign for sign in late if sign])


def _fell_behind(sample: Sample) -> str | None:
    """A closed loop loses the time that its clients stand idle. An open one loses what it never catches up on."""
    table = sample.table
    lags_ms = table["send_lag_ms"][sample.in_window]
    if not _late_sends(sample):
        return None
    if sample.manifest.settings.get("concurrency"):
        lost = float(lags_ms.sum() / (lags_ms.sum() + table["e2e_ms"][sample.in_window].sum()))
    else:
        start_s, end_s = sample.window_s
        behind_ms = percentile(np.sort(lags_ms), 0.95)
        lost = min(1.0, behind_ms / max(1.0, (end_s - start_s) * 1000))
    if lost <= _MOST_UNDELIVERED:
        return None
    return f"it fell {format_share(lost, 2)} short of the load that was asked for"


def _tolerance(value_ms: float) -> float:
    return max(TOLERANCE_MS, TOLERANCE_SHARE * value_ms)


def _out_of_sockets(sample: Sample) -> str | None:
    count = int((sample.table.ended_with(Failure.GENERATOR) & sample.sent).sum())
    return f"it had no file or port left for {counted(count, 'request')} (see ulimit -n)" if count else None


def _late_sends(sample: Sample) -> str | None:
    lags = np.sort(sample.table["send_lag_ms"][sample.in_window])
    for share, limit in LAG_LIMITS_MS.items():
        if (lags > limit).sum() >= _FEWEST_LATE and percentile(lags, share) > limit:
            return f"{1 - share:.0%} of the requests left at least {format_ms(percentile(lags, share))} late"
    return None


def _late_first_reads(sample: Sample) -> str | None:
    table = sample.table
    blur = table["ttft_blur_ms"][sample.ok]
    if np.count_nonzero(blur) < _FEWEST_LATE:
        return None
    seen = np.fmin(table["ttft_ms"], table["e2e_ms"])[sample.ok]
    latest, earliest = np.sort(seen), np.sort(np.maximum(0, seen - blur))
    for share in _WATCHED:
        if (doubt := percentile(latest, share) - percentile(earliest, share)) > _tolerance(percentile(latest, share)):
            return f"up to {format_ms(doubt)} of the p{share * 100:.0f} time to first output may be its own delay"
    return None


def _late_reads(sample: Sample) -> str | None:
    table = sample.table
    touched = np.flatnonzero(sample.ok & (table["blurred_events"] > 0))
    if len(touched) < _FEWEST_LATE or not len(gaps := sample.ordered("itl")):
        return None
    blurred = float(table["blurred_events"][touched].sum())
    sign = f"it read {format_share(min(1.0, blurred / len(gaps)), 2)} of the tokens too late to time them"
    if blurred > _MOST_BLURRED * len(gaps):
        return sign
    for share in _WATCHED:
        # The true percentile is within tolerance if enough gaps would be above this floor even without our delay.
        seen_ms = percentile(gaps, share) / 1000
        floor_us = np.float32((seen_ms - _tolerance(seen_ms)) * 1000)
        spare = rank(len(gaps), share) - 1 - int(gaps.searchsorted(floor_us))
        if floor_us > 0 and spare < blurred and spare < _lifted_over(sample, touched, float(floor_us)):
            return sign
    return None


def _lifted_over(sample: Sample, touched: "np.typing.NDArray[np.intp]", floor_us: float) -> int:
    """How many gaps may be above the floor only because a read was late."""
    table, lifted = sample.table, 0
    for first in range(0, len(touched), _BATCH):
        rows = np.zeros(len(table), np.bool_)
        rows[touched[first : first + _BATCH]] = True
        owner = np.repeat(np.arange(rows.sum()), table["gap_count"][rows].astype(np.int64))
        gaps = table.gaps_of(rows)
        doubtful = (gaps >= floor_us) & (gaps - table["blur_ms"][rows][owner] * 1000 < floor_us)
        counts = np.bincount(owner[doubtful], minlength=int(rows.sum()))
        lifted += int(np.minimum(counts, table["blurred_events"][rows]).sum())
    return lifted
