"""The rule by which a run sizes itself: when its warm-up ends, and when it has measured enough. No clock or I/O.

Looking at a verdict again and again would sooner or later find a lucky one. So the looks are fixed before the run, at
lengths that grow by a constant factor, and together they share one tail of error (Bonferroni). A run goes on to its
budget unless a look decides every target at that stricter level. That look's window is stored, and judged like any
other. A wrong verdict needs a wrong look or a wrong interval at the budget's end, so its chance is at most two tails,
which is 5%.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
from scipy import special

from trilemma.judge.health import findings_of
from trilemma.judge.intervals import share_interval
from trilemma.judge.judgement import Judgement, Verdict
from trilemma.judge.needs import TAIL, USUAL_DURATION_S, as_observed, longest_warmup_s
from trilemma.judge.parts import Part
from trilemma.judge.quality import cases_in_set
from trilemma.judge.ruling import rule
from trilemma.judge.sample import Sample
from trilemma.judge.steady import FEWEST_PERIODS, warmup_s_for
from trilemma.judge.steady_bounds import depends_on_load
from trilemma.judge.summary import part_of
from trilemma.judge.targets import Statistic, Target
from trilemma.judge.verdicts import TOLERATED_FAILURES
from trilemma.records.manifest import Ending, Manifest, Window
from trilemma.records.record import Phase
from trilemma.records.table import Floats, Table, code_of
from trilemma.records.timeline import Timeline

_SHORTEST_WARMUP_S = 5.0
_SHORTEST_WINDOW_S = 15.0
_WARMUP_GROWTH = 1.2
_WINDOW_GROWTH = 1.4
_FEWEST_LIVES = 3
_FEWEST_FOR_A_TREND = 15
_LEAST_CHANGE = 1.2
_STILL_FALLING = 1.1
_SPARE_PERIODS = 1.1


class Moment(NamedTuple):
    """Where a run stands. Every request or task that began before `finished_until_s` has its records."""

    now_s: float
    finished_until_s: float
    in_flight: int


class StoppingRule:
    """The caller asks `is_due` as the run goes on, calls `look`, and moves the window when that returns True."""

    def __init__(self, targets: Sequence[Target], budget_s: float, warmup_s: float | None = None) -> None:
        """A warm-up that is given is kept."""
        self._targets = targets
        self._budget_s = budget_s
        self._next_warmup_look_s = min(_SHORTEST_WARMUP_S, longest_warmup_s(budget_s) / 2)
        self._is_warm = warmup_s is not None
        self._looks_taken = 0
        lengths_s = [min(_SHORTEST_WINDOW_S, budget_s / 4)]
        while lengths_s[-1] * _WINDOW_GROWTH < budget_s:
            lengths_s.append(round(lengths_s[-1] * _WINDOW_GROWTH, 6))
        self._lengths_s = lengths_s
        self._tail = TAIL / len(lengths_s)
        self.open_targets: list[Judgement] = []
        self.decided_window: Window | None = None

    def is_due(self, moment: Moment, window: Window) -> bool:
        if self.decided_window is not None or moment.now_s >= self._budget_s:
            return False
        if self.is_warming_up(moment, window):
            return moment.now_s >= self._next_warmup_look_s
        return self._looks_ready(moment, window) > self._looks_taken

    def look(self, moment: Moment, table: Table, manifest: Manifest, timeline: Timeline | None = None) -> bool:
        """Whether the warm-up should end now, or after that whether the run should, with `decided_window`."""
        if self.is_warming_up(moment, manifest.window):
            self._next_warmup_look_s = moment.now_s * _WARMUP_GROWTH
            self._is_warm = _has_settled(Sample(table, manifest), moment)
            return self._is_warm
        self._looks_taken = self._looks_ready(moment, manifest.window)
        window = Window(manifest.window.warmup_s, self._lengths_s[self._looks_taken - 1])
        so_far = msgspec.structs.replace(manifest, window=window, ending=Ending.COMPLETE, records=None)
        table = _cut_to(table, window)
        run = part_of(table, so_far, self._targets, timeline, tail=self._tail, recorded_until_s=moment.finished_until_s)
        self.open_targets = _open_targets(run)
        if not self.open_targets:
            self.decided_window = window
        return not self.open_targets

    def is_warming_up(self, moment: Moment, window: Window) -> bool:
        return not self._is_warm and moment.now_s < window.warmup_s

    def _looks_ready(self, moment: Moment, window: Window) -> int:
        return sum(1 for length_s in self._lengths_s if window.warmup_s + length_s <= moment.finished_until_s)


def _has_settled(warmup: Sample, moment: Moment) -> bool:
    """Whether the load has built up, and latency has stopped falling. Once it is rising, waiting will not help."""
    table = warmup.table
    ended = ~warmup.cancelled
    if ended.sum() < _FEWEST_LIVES:
        return False
    firsts_ms = np.fmin(table["ttft_ms"], table["e2e_ms"])[warmup.succeeded]
    paces_ms = warmup.per_request("tpot")[warmup.succeeded]
    if _change(firsts_ms) < 0 or _change(paces_ms[~np.isnan(paces_ms)]) < 0:
        return False
    if _change(firsts_ms) > 0 and ended.sum() < moment.in_flight:
        return True
    # Lives that are longer than the run so far cannot have been seen, so it must be well beyond those that were.
    lives_s = np.maximum(1e-6, (warmup.end_s - _arrivals_s(table))[ended])
    return bool(ended.sum() >= moment.in_flight and moment.now_s >= 2 * warmup_s_for(lives_s))


def _change(latencies_ms: Floats) -> int:
    """-1 if latency has fallen and the last third is still quicker than the middle one, 1 if it is rising, else 0."""
    if len(latencies_ms) < _FEWEST_FOR_A_TREND:
        return 0
    first, middle, last = np.array_split(latencies_ms, 3)
    before_ms = float(np.median(middle))
    after_ms = float(np.median(last))
    above = float(np.mean(last > before_ms))
    by_chance = float(special.ndtri(1 - TAIL)) * math.sqrt(0.5 / len(last))
    fell_from_ms = max(before_ms, float(np.median(first)))
    has_fallen = after_ms * _LEAST_CHANGE < fell_from_ms and after_ms * _STILL_FALLING < before_ms
    if has_fallen and above < 0.5 - by_chance / 2:
        return -1
    if after_ms > before_ms * _LEAST_CHANGE and above > 0.5 + by_chance / 2:
        return 1
    return 0


def _arrivals_s(table: Table) -> Floats:
    """When each request started, or the task that it is part of."""
    _, firsts, arrival_of_row = np.unique(table["index"], return_index=True, return_inverse=True)
    return table["start_s"][firsts][arrival_of_row]


def _cut_to(table: Table, window: Window) -> Table:
    """The run as it would be stored if its window had been this one."""
    is_later = _arrivals_s(table) >= window.warmup_s + (window.duration_s or 0.0)
    phases = np.where(is_later, code_of(Phase.COOLDOWN), table["phase"])
    return replace(table, columns=table.columns | {"phase": phases})


def _open_targets(run: Part) -> list[Judgement]:
    """Those that a longer run could still decide. None are left once a target fails under a growing queue."""
    saturated = bool(findings_of(run.calls).undelivered)
    parts = [run, *run.segments, *run.tenants.values()]
    judged = [(part, judgement) for part in parts for judgement in rule(part, saturated=saturated)]
    if saturated and _window_s(run) < USUAL_DURATION_S:  # one pause of the host weighs less in a longer window
        return [judgement for _, judgement in judged]
    if run.is_outrun() and any(judgement.verdict is Verdict.FAIL for _, judgement in judged):
        return []
    return [judgement for part, judgement in judged if _is_open(part, judgement)]


def _window_s(part: Part) -> float:
    return part.calls.manifest.window.duration_s or 0.0


def _may_fail_by_chance(sample: Sample) -> bool:
    """A mean fails on a share of failed requests. Once there are any, that share must be sure to lie on one side."""
    if not sample.failed.any():
        return False
    failures = share_interval(sample.failed[sample.sent], sample.tail)
    return failures.low <= TOLERATED_FAILURES < failures.high


def _has_no_periods_to_spare(part: Part) -> bool:
    """The requests that are still open will change a period's length a little, which must not undo the pass."""
    steady = part.steady_state
    return steady is not None and steady.periods < _SPARE_PERIODS * FEWEST_PERIODS


def _is_open(part: Part, judgement: Judgement) -> bool:
    target = Target.parse(judgement.target)
    calls = part.calls
    if target.scope == "cold":
        return False
    if target.name == "quality":  # answers are scored after the load, so it only has to ask every case
        return any(leaf.calls.sent.sum() < cases_in_set(leaf.calls) for leaf in part.leaves)
    view = part.view(target.scope) or calls
    if target.statistic is Statistic.MEAN and not part.judges_errors(target.scope) and _may_fail_by_chance(view):
        return True
    if judgement.verdict is Verdict.FAIL:
        return False
    if as_observed(target) and judgement.measured is not None:
        return _window_s(part) < USUAL_DURATION_S
    if judgement.verdict is Verdict.PASS:
        return depends_on_load(target) and _has_no_periods_to_spare(part)
    is_at_the_limit = judgement.note is None  # so near it that no number of requests could be named
    return bool(judgement.more_requests or is_at_the_limit or part.is_outrun() or not view.sent.any())
