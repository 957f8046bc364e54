"""The sequential test by which a run sizes itself: when its warm-up ends, and when it has measured enough.

Looking at a verdict again and again would sooner or later find a lucky one. So the interim looks are fixed before the
run, at lengths that grow by a constant factor, and together they spend one tail of error (Bonferroni). A run goes on to
its time budget unless a look decides every target at that stricter level. That look's window is stored, and judged like
any other. A wrong verdict needs a wrong look or a wrong interval at the budget's end, so its probability is at most two
tails, which is 5%.

The rule is told the time, and does no I/O.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import msgspec
import numpy as np

from trilemma.analysis.evaluation import judge_view
from trilemma.analysis.generator import check_generator
from trilemma.analysis.measures import golden_set_size
from trilemma.analysis.run_view import RunView
from trilemma.analysis.sample import RequestSample, arrival_times_s
from trilemma.analysis.statistics import normal_quantile, share_interval
from trilemma.analysis.steady_state import MIN_INDEPENDENT_PERIODS, build_up_time_s, depends_on_load
from trilemma.analysis.summary import build_view
from trilemma.analysis.targets import Statistic, Target
from trilemma.analysis.verdict import (
    DEFAULT_WINDOW_S,
    TAIL_PROBABILITY,
    TOLERATED_FAILURES,
    Judgment,
    Verdict,
    is_judged_as_observed,
    max_warmup_s,
)
from trilemma.records.manifest import Manifest, RunEnding, Window
from trilemma.records.reading import Timeline
from trilemma.records.record import Phase
from trilemma.records.table import Floats, Table, column_code

_MIN_WARMUP_S = 5.0
_MIN_WINDOW_S = 15.0
_WARMUP_GROWTH = 1.2
_WINDOW_GROWTH = 1.4
_MIN_ENDED_REQUESTS = 3
_MIN_VALUES_FOR_DIRECTION = 15
_MIN_CHANGE_RATIO = 1.2
_STILL_FALLING_RATIO = 1.1
_PERIODS_MARGIN = 1.1  # the requests that are still open will change a period's length a little


class RunPosition(NamedTuple):
    """Where a run stands. Every request or task that began before `finished_until_s` has its records."""

    now_s: float
    finished_until_s: float
    in_flight: int


class StoppingRule:
    """Decides a run's length. The caller polls `is_due`, calls `look`, and moves the window when that returns True."""

    def __init__(self, targets: Sequence[Target], budget_s: float, warmup_s: float | None = None) -> None:
        """Plans the looks. If a warm-up is given, the rule keeps it."""
        self.undecided_targets: list[Judgment] = []
        self.decided_window: Window | None = None
        self._targets = targets
        self._budget_s = budget_s
        self._is_warm = warmup_s is not None
        self._next_warmup_look_s = min(_MIN_WARMUP_S, max_warmup_s(budget_s) / 2)
        self._looks_taken = 0
        self._lengths_s = [min(_MIN_WINDOW_S, budget_s / 4)]
        while self._lengths_s[-1] * _WINDOW_GROWTH < budget_s:
            self._lengths_s.append(round(self._lengths_s[-1] * _WINDOW_GROWTH, 6))
        self._tail = TAIL_PROBABILITY / len(self._lengths_s)

    def is_due(self, position: RunPosition, window: Window) -> bool:
        """Returns whether it is time for a look."""
        if self.decided_window is not None or position.now_s >= self._budget_s:
            return False
        if self.is_warming_up(position, window):
            return position.now_s >= self._next_warmup_look_s
        return self._count_ready_looks(position, window) > self._looks_taken

    def look(self, position: RunPosition, table: Table, manifest: Manifest, timeline: Timeline | None = None) -> bool:
        """Returns whether the warm-up should end now, or after that whether the run should, with `decided_window`."""
        if self.is_warming_up(position, manifest.window):
            self._next_warmup_look_s = position.now_s * _WARMUP_GROWTH
            self._is_warm = _has_warmed_up(RequestSample(table, manifest), position)
            return self._is_warm
        self._looks_taken = self._count_ready_looks(position, manifest.window)
        window = Window(manifest.window.warmup_s, self._lengths_s[self._looks_taken - 1])
        run = build_view(
            _end_window_early(table, window),
            msgspec.structs.replace(manifest, window=window, ending=RunEnding.COMPLETE, records=None),
            self._targets,
            timeline,
            tail=self._tail,
            recorded_until_s=position.finished_until_s,
        )
        self.undecided_targets = _find_open_targets(run)
        if not self.undecided_targets:
            self.decided_window = window
        return not self.undecided_targets

    def is_warming_up(self, position: RunPosition, window: Window) -> bool:
        """Returns whether the rule has yet to end the warm-up."""
        return not self._is_warm and position.now_s < window.warmup_s

    def _count_ready_looks(self, position: RunPosition, window: Window) -> int:
        """Counts the looks whose requests have all ended."""
        return sum(1 for length_s in self._lengths_s if window.warmup_s + length_s <= position.finished_until_s)


class _LatencyDirection(Enum):
    """How a latency moves during the warm-up."""

    FALLING = auto()
    LEVEL = auto()
    RISING = auto()


def _has_warmed_up(warmup: RequestSample, position: RunPosition) -> bool:
    """Returns whether the load has built up and latency has stopped falling. Once it rises, waiting will not help."""
    ended = ~warmup.cancelled
    if ended.sum() < _MIN_ENDED_REQUESTS:
        return False
    tpot_ms = warmup.per_request("tpot")[warmup.succeeded]
    ttft_direction = _find_direction(warmup.first_output_ms[warmup.succeeded])
    if _LatencyDirection.FALLING in (ttft_direction, _find_direction(tpot_ms[~np.isnan(tpot_ms)])):
        return False
    if ended.sum() < position.in_flight:
        return ttft_direction is _LatencyDirection.RISING
    # Requests that last longer than the run so far cannot have been seen, so it must be well beyond those that were.
    durations_s = np.maximum(1e-6, (warmup.end_s - arrival_times_s(warmup.table))[ended])
    return position.now_s >= 2 * build_up_time_s(durations_s)


def _find_direction(latencies_ms: Floats) -> _LatencyDirection:
    """Sets the last third of a series against the middle third, by their medians and by a sign test."""
    if len(latencies_ms) < _MIN_VALUES_FOR_DIRECTION:
        return _LatencyDirection.LEVEL
    thirds = np.array_split(latencies_ms, 3)
    first_ms, middle_ms, last_ms = (float(np.median(third)) for third in thirds)
    share_above_middle = float(np.mean(thirds[-1] > middle_ms))
    noise = normal_quantile(TAIL_PROBABILITY) * math.sqrt(0.5 / len(thirds[-1])) / 2
    has_fallen = last_ms * _MIN_CHANGE_RATIO < max(middle_ms, first_ms)
    if has_fallen and last_ms * _STILL_FALLING_RATIO < middle_ms and share_above_middle < 0.5 - noise:
        return _LatencyDirection.FALLING
    if last_ms > middle_ms * _MIN_CHANGE_RATIO and share_above_middle > 0.5 + noise:
        return _LatencyDirection.RISING
    return _LatencyDirection.LEVEL


def _end_window_early(table: Table, window: Window) -> Table:
    """Returns the records as they would be stored if the window had been this one."""
    is_after_window = arrival_times_s(table) >= window.warmup_s + (window.duration_s or 0.0)
    phases = np.where(is_after_window, column_code(Phase.COOLDOWN), table["phase"])
    return replace(table, columns=table.columns | {"phase": phases})


def _find_open_targets(run: RunView) -> list[Judgment]:
    """Returns the targets that a longer run could still decide. None are left once one fails under a growing queue."""
    saturated = bool(check_generator(run.calls).undelivered)
    judged = []
    for view in (run, *run.segments, *run.tenants.values()):
        judged += [(view, judgment) for judgment in judge_view(view, saturated=saturated)]
    if saturated and _is_window_short(run):  # one pause of the host weighs less in a longer window
        return [judgment for _, judgment in judged]
    if run.is_overloaded() and any(judgment.verdict is Verdict.FAIL for _, judgment in judged):
        return []
    return [judgment for view, judgment in judged if _is_open(view, judgment)]


def _is_open(view: RunView, judgment: Judgment) -> bool:
    target = Target.parse(judgment.target)
    if target.scope == "cold":
        return False
    if target.name == "quality":  # answers are scored after the load, so the run only has to ask every case
        return any(leaf.calls.sent.sum() < golden_set_size(leaf.calls) for leaf in view.leaves)
    sample = view.sample_for(target.scope) or view.calls
    if target.statistic is Statistic.MEAN and not view.judges_errors(target.scope) and _is_error_rate_open(sample):
        return True
    if judgment.verdict is Verdict.FAIL:
        return False
    if is_judged_as_observed(target) and judgment.measured is not None:
        return _is_window_short(view)
    if judgment.verdict is Verdict.PASS:
        steady = view.steady_state if depends_on_load(target) else None
        return steady is not None and steady.periods < _PERIODS_MARGIN * MIN_INDEPENDENT_PERIODS
    is_at_the_limit = judgment.note is None  # so near it that no number of requests could be named
    return bool(judgment.more_requests or is_at_the_limit or view.is_overloaded() or not sample.sent.any())


def _is_window_short(view: RunView) -> bool:
    return (view.calls.manifest.window.duration_s or 0.0) < DEFAULT_WINDOW_S


def _is_error_rate_open(sample: RequestSample) -> bool:
    """Returns whether the error rate could lie on either side of the one at which a mean fails."""
    if not sample.failed.any():
        return False
    error_rate = share_interval(sample.failed[sample.sent], sample.tail)
    return error_rate.low <= TOLERATED_FAILURES < error_rate.high
