"""Replays traces with some stages changed, to find what would help and how long each stage may take.

A replay keeps every dependency and every lag of the `SpanSchedule`, and recomputes the spans' ends from the leaves up.
With no change, each trace takes exactly as long as it did. Many trials are replayed at once, as columns of a matrix.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trilemma.analysis.statistics import percentile, trimmed_mean
from trilemma.analysis.targets import Statistic, Target
from trilemma.errors import InputError, suggestion
from trilemma.records.table import Floats, Ints, Mask
from trilemma.traces.columns import group_starts
from trilemma.traces.pipeline import ROOT_STAGE, TracePipeline
from trilemma.traces.result import StageBudget, StageGain, stage_side
from trilemma.traces.settings import StageChange
from trilemma.traces.stages import SiblingTiming, SpanSchedule


class AppliedChange(NamedTuple):
    """A change whose stage has been found in one pipeline."""

    change: StageChange
    stage: int
    self_time: bool = False  # it changes only the stage's time outside its children
    parallel_with: int = -1  # the earlier stage that this one is to run in parallel with


Trial = Sequence[AppliedChange]


def resolve_change(pipeline: TracePipeline, change: StageChange) -> list[AppliedChange]:
    """Returns a change applied to each stage of the pipeline that it names."""
    if change.parallel_with is not None:
        applied = []
        for first in pipeline.find(change.stage):
            for second in pipeline.find(change.parallel_with):
                siblings = _ordered_siblings(pipeline, first, second)
                if siblings:
                    earlier, later = siblings
                    applied.append(AppliedChange(change, later, parallel_with=earlier))
        return applied
    self_times = [number for number, stage in enumerate(pipeline.stages) if change.stage == stage.self_time_identifier]
    if self_times:
        return [AppliedChange(change, number, self_time=True) for number in self_times]
    return [AppliedChange(change, number) for number in pipeline.find(change.stage)]


def check_change(pipelines: Sequence[TracePipeline], change: StageChange) -> None:
    """Raises an InputError unless a change can be applied to at least one pipeline."""
    flag = f"--what-if {change.text[:80]!r}"
    applied = [entry for pipeline in pipelines for entry in resolve_change(pipeline, change)]
    is_partial = 0 < change.share < 1
    if any(entry.self_time for entry in applied) and (change.replacement_ms or is_partial):
        raise InputError(f"{flag}: a stage's own time can be scaled or removed")
    if applied:
        return
    for name in filter(None, (change.stage, change.parallel_with)):
        if not any(pipeline.find(name) for pipeline in pipelines):
            raise InputError(f"{flag}: there is no stage {name[:80]}; {suggest_stage(pipelines, name)}")
    raise InputError(f"{flag}: one is inside the other, or they are in different request types")


def suggest_stage(pipelines: Sequence[TracePipeline], name: str) -> str:
    """Returns the end of an error message about an unknown stage: the nearest label, or else all of them."""
    labels = dict.fromkeys(stage.label for pipeline in pipelines for stage in pipeline.stages)
    return suggestion(name, labels)[:400]


def _ordered_siblings(pipeline: TracePipeline, first: int, second: int) -> tuple[int, int] | None:
    """Returns the earlier and the later of the sibling stages that hold these two, or None if one holds the other."""
    stages = pipeline.stages
    if first == second and first != ROOT_STAGE:
        return first, first
    first_path = [first, *pipeline.ancestors(first)]
    second_path = [second, *pipeline.ancestors(second)]
    if first in second_path or second in first_path:
        return None
    first_branch = next(number for number in reversed(first_path) if number not in second_path)
    second_branch = next(number for number in reversed(second_path) if number not in first_path)
    earlier, later = sorted((first_branch, second_branch), key=stages[stages[first_branch].parent].children.index)
    return earlier, later


def replay_e2e_ms(pipelines: Sequence[TracePipeline], changes: Sequence[StageChange]) -> Floats:
    """Returns the durations with all these changes: a row for each counted trace, and a column for each random draw."""
    draws = 1
    if any(0 < change.share < 1 for change in changes):
        span_count = max(len(pipeline.timed.spans) for pipeline in pipelines)
        draws = max(1, min(_MAX_DRAWS, _MAX_CELLS // span_count))
    blocks = []
    for pipeline in pipelines:
        trial = [applied for change in changes for applied in resolve_change(pipeline, change)]
        if trial:
            blocks.append(_full_replayer(pipeline).e2e_ms([trial] * draws))
        else:
            blocks.append(np.repeat(pipeline.e2e_ms[:, None], draws, axis=1))
    return np.vstack(blocks)


def changed_cost_usd(pipeline: TracePipeline, changes: Sequence[StageChange]) -> float:
    """Returns the cost of all a pipeline's traces with these changes, or NaN if it is unknown."""
    paid_share = np.ones(len(pipeline.stages))
    for change in changes:
        for applied in resolve_change(pipeline, change):
            if change.free and not applied.self_time:
                paid_share[applied.stage] = 1 - change.share
    for number, stage in enumerate(pipeline.stages[1:], 1):
        paid_share[number] *= paid_share[stage.parent]
    usage = pipeline.forest.usage
    rows, stages, _ = pipeline.usage
    is_unknown = usage.pooled[rows] & (paid_share[stages] < 1)  # a pooled cost cannot be split between its calls
    return float(np.where(is_unknown, np.nan, usage.usd[rows] * paid_share[stages]).sum())


# The replay.

_MAX_CELLS = 3_000_000  # spans times trials in one pass, which bounds the memory
_MAX_DRAWS = 100
_MAX_SAMPLE_SPANS = 120_000


class _ReplayStep(NamedTuple):
    """The spans of one level that are the n-th child of their parents, with the spans that they wait for."""

    rows: Ints
    awaited: Ints
    bounds: Ints  # where each row's part of `awaited` begins
    early_share: Floats | None  # for each of `awaited`, the share of it that is not waited for; None if all are 0


class _TrialEffects(NamedTuple):
    """What some trials change. Each matrix has a row for each stage and a column for each trial."""

    factor: Floats
    self_time_factor: Floats
    replaced_share: Floats  # the chance that a span takes `replacement_us` instead
    replacement_us: Floats
    partners: dict[int, list[Ints]]  # by column, for each `beside` change, each span's new parallel sibling or -1


class _TraceReplayer:
    """Replays all the traces of a schedule."""

    def __init__(self, schedule: SpanSchedule, stage_count: int) -> None:
        self._schedule = schedule
        self._stage_count = stage_count
        self._span_count = len(schedule.stage)
        self._random = np.random.default_rng(0).random(self._span_count)
        self._steps_by_level = [list(self._plan_steps(rows)) for rows in schedule.levels[1:]]

    def e2e_ms(self, trials: Sequence[Trial]) -> Floats:
        """Returns durations with a row for each trace and a column for each trial.

        Each trial shifts the spans' random numbers by a different phase, so repeated trials cover the chances evenly.
        """
        phases = np.arange(len(trials)) / len(trials)
        batch_size = max(1, _MAX_CELLS // self._span_count)
        batches = [slice(first, first + batch_size) for first in range(0, len(trials), batch_size)]
        return np.hstack([self._replay(trials[batch], phases[batch]) for batch in batches]) / 1000

    def _plan_steps(self, rows: Ints) -> Iterator[_ReplayStep]:
        """Yields a level's steps. A span that waits for no sibling waits for an extra row, whose end is always 0."""
        schedule = self._schedule
        in_level = (schedule.waiter >= rows[0]) & (schedule.waiter <= rows[-1])
        unblocked = rows[schedule.blocker[rows] < 0]
        waiter = np.concatenate([schedule.waiter[in_level], unblocked])
        awaited = np.concatenate([schedule.awaited[in_level], np.full(len(unblocked), self._span_count)])
        child_position = waiter - schedule.first_sibling[waiter]
        order = np.lexsort((waiter, child_position))
        for edges in np.split(order, np.flatnonzero(group_starts(child_position[order]))[1:]):
            first = group_starts(waiter[edges])
            is_blocker = schedule.blocker[waiter[edges]] == awaited[edges]
            early_share = np.where(is_blocker, schedule.early_share[waiter[edges]], 0.0)
            yield _ReplayStep(
                rows=waiter[edges][first],
                awaited=awaited[edges],
                bounds=np.flatnonzero(first),
                early_share=early_share if early_share.any() else None,
            )

    def _collect_effects(self, trials: Sequence[Trial]) -> _TrialEffects:
        shape = (self._stage_count, len(trials))
        effects = _TrialEffects(np.ones(shape), np.ones(shape), np.zeros(shape), np.zeros(shape), partners={})
        for column, trial in enumerate(trials):
            for change, stage, self_time, beside in trial:
                if beside >= 0:
                    effects.partners.setdefault(column, []).append(self._find_partners(stage, beside))
                elif self_time:
                    effects.self_time_factor[stage, column] *= change.factor * (1 - change.share)
                else:
                    effects.factor[stage, column] *= change.factor
                    if change.share:
                        effects.replaced_share[stage, column] = change.share
                        effects.replacement_us[stage, column] = change.replacement_ms * 1000
        return effects

    def _replay(self, trials: Sequence[Trial], phases: Floats) -> Floats:
        """Returns each trace's duration in each trial, in microseconds. A span's end counts from its parent's start."""
        schedule = self._schedule
        parent = schedule.spans.parent
        effects = self._collect_effects(trials)
        ends = np.zeros((self._span_count + 1, len(trials)))
        children_ends = np.zeros((self._span_count, len(trials)))
        ready_times = np.zeros((self._span_count if effects.partners else 0, len(trials)))

        def durations(rows: Ints) -> Floats:
            stages = schedule.stage[rows]
            tails = schedule.tail[rows, None] * effects.self_time_factor[stages]
            scaled = (children_ends[rows] + tails) * effects.factor[stages]
            if not effects.replaced_share.any():
                return np.asarray(scaled)
            is_replaced = (self._random[rows, None] + phases) % 1 < effects.replaced_share[stages]
            return np.where(is_replaced, effects.replacement_us[stages], scaled)

        for level, steps in zip(reversed(schedule.levels[1:]), reversed(self._steps_by_level), strict=True):
            for step in steps:
                rows = step.rows
                awaited_ends = ends[step.awaited]
                if step.early_share is not None:
                    is_early = step.early_share > 0
                    awaited_ends[is_early] -= step.early_share[is_early, None] * durations(step.awaited[is_early])
                has_single_waits = len(step.awaited) == len(rows)
                unblocked = awaited_ends if has_single_waits else np.maximum.reduceat(awaited_ends, step.bounds)
                ready = unblocked.copy() if effects.partners else unblocked
                for column, partners in effects.partners.items():
                    ready[:, column] = self._ready_beside(
                        step, awaited_ends[:, column], ready_times[:, column], partners
                    )
                    ready_times[rows, column] = ready[:, column]
                lag = schedule.lag[rows, None] * effects.self_time_factor[schedule.stage[parent[rows]]]
                end = np.maximum(0, ready + lag) + durations(rows)
                if effects.partners:
                    # Whatever waits for a span that was moved earlier still waits for what that span had waited for.
                    end = np.where(ready < unblocked, np.maximum(end, unblocked), end)
                ends[rows] = end
            firsts = np.flatnonzero(schedule.first_sibling[level] == level)
            children_ends[parent[level[firsts]]] = np.maximum.reduceat(ends[level[0] : level[-1] + 1], firsts)
        return durations(schedule.levels[0])

    def _find_partners(self, later: int, earlier: int) -> Ints:
        """Returns for each span of the later stage the last sibling of the earlier stage that started before it.

        It is -1 for other spans. For a stage in parallel with itself, only consecutive spans are paired.
        """
        stage = self._schedule.stage
        rows = np.arange(self._span_count)
        partner = np.append(-1, np.maximum.accumulate(np.where(stage == earlier, rows, -1))[:-1])
        is_paired = (stage == later) & (partner >= self._schedule.first_sibling)
        if later == earlier:
            is_paired &= partner == rows - 1
        return np.where(is_paired, partner, -1)

    def _ready_beside(
        self, step: _ReplayStep, awaited_ends: Floats, ready_times: Floats, partners: list[Ints]
    ) -> Floats:
        """Returns when each row of a step can start, if it runs in parallel with its partners.

        In place of its partner and whatever follows that, a span waits for what the partner waited for. It still waits
        for other branches, and for earlier spans of the same stage.
        """
        stage = self._schedule.stage
        waiter = np.repeat(step.rows, np.diff(step.bounds, append=len(awaited_ends)))
        awaited_stage = stage[np.minimum(step.awaited, self._span_count - 1)]
        for span_partners in partners:
            partner = span_partners[waiter]
            follows_partner = (step.awaited > partner) & ~self._schedule.concurrent[awaited_stage, stage[partner]]
            follows_partner &= awaited_stage != stage[waiter]
            is_dropped = (partner >= 0) & ((step.awaited == partner) | follows_partner)
            awaited_ends = np.where(is_dropped, np.minimum(awaited_ends, ready_times[partner]), awaited_ends)
        return np.asarray(np.maximum.reduceat(awaited_ends, step.bounds))


def _full_replayer(pipeline: TracePipeline) -> _TraceReplayer:
    return _TraceReplayer(pipeline.schedule, len(pipeline.stages))


def _sample_replayer(pipeline: TracePipeline) -> _TraceReplayer:
    """Returns a replayer of all the traces, or of a random sample if there are too many to try every change on."""
    timed = pipeline.timed
    if len(timed.spans) <= _MAX_SAMPLE_SPANS:
        return _full_replayer(pipeline)
    sample_size = timed.trace_count * _MAX_SAMPLE_SPANS // len(timed.spans)
    is_drawn = np.random.default_rng(0).permutation(timed.trace_count) <= sample_size
    sample = timed.select_traces(is_drawn)
    span_stage = pipeline.schedule.stage[is_drawn[timed.spans.trace]]
    siblings = SiblingTiming(sample.spans, span_stage, len(pipeline.stages))
    return _TraceReplayer(SpanSchedule(siblings, pipeline.concurrent, sample.levels), len(pipeline.stages))


# The what-ifs that are tried without being asked for.

MAX_BUDGET_FACTOR = 100.0
_BISECTION_STEPS = 14
_MAX_RANKED_PARTS = 20
_MAX_QUESTIONS = 8
_MIN_QUESTION_SHARE = 0.01  # of the traces' duration
_WRAPPER_SHARE = 0.9  # a stage only wraps a child that takes more than this share of its time
_QUEUE_STAGE = re.compile(r"(?i)admission|queue")  # what follows a queue cannot start any sooner


class _RankedPart(NamedTuple):
    """Something that could be made faster: a whole stage, or only its time outside its children."""

    stage: int
    self_time: bool


class StageRanking:
    """Ranks the parts of a pipeline that can be worked on: model calls, stages that are not wrappers, and self time."""

    def __init__(self, pipeline: TracePipeline) -> None:
        self._pipeline = pipeline
        self._replayer = _sample_replayer(pipeline)
        self._baseline_ms = np.sort(self._replayer.e2e_ms([[]])[:, 0])
        self.trace_count = len(self._baseline_ms)
        spans = pipeline.schedule.spans
        all_traces = np.ones(pipeline.timed.trace_count, bool)
        self._mean_ms = pipeline.mean_ms_by_stage(spans.end - spans.start, all_traces)
        self._parts = self._longest_parts(pipeline.mean_ms_by_stage(pipeline.schedule.self_time, all_traces))

    def gains(self) -> list[StageGain]:
        """Returns what each part gains if it is twice as fast, and if it takes no time. The best comes first."""
        halved = [self._scale(part, 0.5) for part in self._parts]
        halved_gains = self._replay_gains(halved)
        removed_gains = self._replay_gains([self._scale(part, 0.0) for part in self._parts])
        gains = []
        for applied, (p50_ms, p99_ms), (max_p50_ms, max_p99_ms) in zip(
            halved, halved_gains, removed_gains, strict=True
        ):
            label = self._pipeline.stages[applied.stage].label
            gains.append(
                StageGain(
                    what_if=applied.change.text,
                    stage=f"{label} (own time)" if applied.self_time else label,
                    side=stage_side(self._pipeline, applied.stage, self_time=applied.self_time),
                    p50_ms=p50_ms,
                    p99_ms=p99_ms,
                    at_most_p50_ms=max_p50_ms,
                    at_most_p99_ms=max_p99_ms,
                )
            )
        return sorted(gains, key=self._relative_gain, reverse=True)

    def parallelization_gains(self) -> list[StageGain]:
        """Returns what sequential stages would gain in parallel. Timing cannot show whether one needs the other."""
        stages = self._pipeline.stages
        changes = []
        for earlier, later in self._parallelizable_pairs():
            change = StageChange(f"{stages[later].label}=beside:{stages[earlier].label}", stage="")
            changes.append(AppliedChange(change, later, parallel_with=earlier))
        gains = [
            StageGain(
                what_if=applied.change.text,
                stage=stages[applied.stage].label,
                beside=stages[applied.parallel_with].label,
                p50_ms=p50_ms,
                p99_ms=p99_ms,
            )
            for applied, (p50_ms, p99_ms) in zip(changes, self._replay_gains(changes), strict=True)
        ]
        worthwhile = [gain for gain in gains if self._relative_gain(gain) > _MIN_QUESTION_SHARE]
        return sorted(worthwhile, key=self._relative_gain, reverse=True)

    def budget(self, target: Target) -> list[StageBudget]:
        """Returns how long each stage may take within a target on the whole duration."""
        pipeline = self._pipeline
        parts = [part for part in self._parts if not part.self_time]
        statistic = trimmed_mean if target.statistic is Statistic.MEAN else percentile
        share = target.share
        if target.statistic is Statistic.PERCENTILE:
            # Failures count as infinitely slow, so the successes must meet the limit at a higher percentile.
            share /= (~pipeline.failed).mean() or 1e-9
        if not parts or share > 1:
            return []

        def meets_target(factors: Floats) -> Mask:
            trials = [[self._scale(part, factor)] for part, factor in zip(parts, factors.tolist(), strict=True)]
            e2e_ms = np.sort(self._replayer.e2e_ms(trials), axis=0)
            return np.array([target.is_met_by(statistic(column, share)) for column in e2e_ms.T])

        # A trace never gets shorter when a stage gets longer, so bisection works. All stages are bisected in the same
        # replays, which `bisect_reals` cannot do. Bisecting the factor's square root makes small factors more precise.
        low = np.zeros(len(parts))
        high = np.full(len(parts), MAX_BUDGET_FACTOR**0.5)
        is_possible = meets_target(low)
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            is_met = meets_target(middle**2)
            low = np.where(is_met, middle, low)
            high = np.where(is_met, high, middle)

        budgets = []
        times = pipeline.times
        for part, factor, possible in zip(parts, (low**2).tolist(), is_possible.tolist(), strict=True):
            entries = times.entries(part.stage)
            now_ms = statistic(np.sort(times.ms[entries][pipeline.counted[times.trace[entries]]]), target.share)
            budgets.append(
                StageBudget(
                    stage=pipeline.stages[part.stage].label,
                    target=target.text,
                    factor=float(f"{factor:.3g}") if possible else None,
                    now_ms=round(now_ms, 3),
                    allowed_ms=round(now_ms * factor, 3) if possible else None,
                )
            )
        return budgets

    def _longest_parts(self, mean_self_ms: Floats) -> list[_RankedPart]:
        stages = self._pipeline.stages
        mean_ms = self._mean_ms
        candidates: list[tuple[float, _RankedPart]] = []
        for number, stage in enumerate(stages):
            is_root = number == ROOT_STAGE
            if not is_root and stage.is_model and stages[stage.parent].is_model:
                continue
            is_wrapper = max((mean_ms[child] for child in stage.children), default=0) > _WRAPPER_SHARE * mean_ms[number]
            if stage.is_model or not stage.children or not (is_root or stage.has_model or is_wrapper):
                candidates.append((mean_ms[number], _RankedPart(number, self_time=False)))
            if stage.children and not stage.is_model:
                candidates.append((mean_self_ms[number], _RankedPart(number, self_time=True)))
        longest = sorted(candidates, reverse=True)[:_MAX_RANKED_PARTS]
        return [part for ms, part in longest if ms > mean_ms[ROOT_STAGE] / 1000]

    def _parallelizable_pairs(self) -> list[tuple[int, int]]:
        """Returns the longest pairs of stages of which the second follows the first, and may not have to."""
        pipeline = self._pipeline
        mean_ms = self._mean_ms
        shorter_ms = {}
        for earlier, later in pipeline.sequential_pairs:
            ms = min(mean_ms[earlier], mean_ms[later])
            is_queue = _QUEUE_STAGE.search(pipeline.stages[earlier].name)
            if ms > _MIN_QUESTION_SHARE * mean_ms[ROOT_STAGE] and not is_queue:
                shorter_ms[earlier, later] = ms
        failing_stages = set(pipeline.span_stage[pipeline.forest.spans.failed].tolist())
        pairs = []
        for earlier, later in sorted(shorter_ms):
            is_retry = earlier == later and earlier in failing_stages
            alternates = earlier != later and (later, earlier) in shorter_ms
            if not is_retry and not alternates:
                pairs.append((earlier, later))
        return sorted(pairs, key=lambda pair: -shorter_ms[pair])[:_MAX_QUESTIONS]

    def _scale(self, part: _RankedPart, factor: float) -> AppliedChange:
        stage = self._pipeline.stages[part.stage]
        name = stage.self_time_identifier if part.self_time else stage.label
        return AppliedChange(StageChange(f"{name}={factor:g}x", name, factor), part.stage, part.self_time)

    def _replay_gains(self, changes: list[AppliedChange]) -> list[tuple[float, float]]:
        """Returns what each change, alone, takes off the p50 and the p99."""
        if not changes:
            return []

        def gain_ms(changed_ms: Floats, share: float) -> float:
            return round(percentile(self._baseline_ms, share) - percentile(changed_ms, share), 3)

        e2e_ms = np.sort(self._replayer.e2e_ms([[change] for change in changes]), axis=0)
        return [(gain_ms(column, 0.5), gain_ms(column, 0.99)) for column in e2e_ms.T]

    def _relative_gain(self, gain: StageGain) -> float:
        """Returns the mean of the gains at p50 and at p99, each as a share of that percentile."""
        p50_ms = percentile(self._baseline_ms, 0.5) or 1.0
        p99_ms = percentile(self._baseline_ms, 0.99) or 1.0
        return (gain.p50_ms / p50_ms + gain.p99_ms / p99_ms) / 2
