"""What would help: the user's what-ifs, a ranking of the usual ones, and each stage's room within a target."""

import re
from collections.abc import Sequence

import numpy as np

from trilemma.errors import InputError, suggestion
from trilemma.explain.asks import Change
from trilemma.explain.budgets import allow_for_the_missing, judge_values
from trilemma.explain.columns import Floats
from trilemma.explain.figures import side_of, spread
from trilemma.explain.pipeline import Pipeline
from trilemma.explain.replay import Applied
from trilemma.explain.result import Allowance, Gain, Outcome
from trilemma.judge.statistics import percentile, trimmed_mean
from trilemma.judge.targets import Statistic, Target

_MOST_RANKED, _MOST_QUESTIONS, _WORTH_ASKING, _WRAPS = 20, 8, 0.01, 0.9
MOST_ROOM, _HALVINGS = 100.0, 14
_A_WAIT = re.compile(r"(?i)admission|queue")  # what follows it cannot start any sooner


def outcome_of(pipelines: Sequence[Pipeline], changes: Sequence[Change], targets: Sequence[Target]) -> Outcome:
    """Of all the changes together, with `each` by itself."""
    for change in changes:
        _check(pipelines, change)
    trials = [[applied for change in changes for applied in own.applied(change)] for own in pipelines]
    timed = [pair for pair in zip(pipelines, trials, strict=True) if not pair[0].failed.all()]
    timed = timed or list(zip(pipelines, trials, strict=True))
    draws = min(own.replay.draws for own, _ in timed) if any(0 < own.share < 1 for own in changes) else 1
    lengths = np.vstack(
        [
            own.replay.lengths_ms([trial] * draws) if trial else np.repeat(own.lengths_ms[:, None], draws, axis=1)
            for own, trial in timed
        ]
    )
    e2e, costs = spread(lengths), [_usd(own, trial) for own, trial in zip(pipelines, trials, strict=True)]
    e2e.count, priced = len(lengths), any(len(own.usage_rows[0]) for own in pipelines) and not np.isnan(sum(costs))
    order = np.argsort(np.concatenate([own.timed.began_s for own, _ in timed]), kind="stable")
    failed = np.concatenate([own.failed for own in pipelines])
    failed = failed[np.argsort(np.concatenate([own.forest.began_s for own in pipelines]), kind="stable")]
    judged = [judge_values(own, lengths[order[: (~failed).sum()], 0], failed, errors_judged=True) for own in targets]
    for judgement in judged:
        allow_for_the_missing(judgement, [(own, 0) for own in pipelines])
    return Outcome(
        changes=[own.text for own in changes],
        e2e_ms=e2e,
        cost_usd=round(sum(costs) / len(failed), 9) if priced else None,
        targets=judged,
        each=[outcome_of(pipelines, [own], targets) for own in changes] if changes[1:] else [],
    )


def _check(pipelines: Sequence[Pipeline], change: Change) -> None:
    found = [own for pipeline in pipelines for own in pipeline.applied(change)]
    if any(own.own for own in found) and (change.instead_ms or 0 < change.share < 1):
        raise InputError(f"--what-if {change.text[:80]!r}: a stage's own time can be scaled or removed")
    if found:
        return
    for name in filter(None, (change.stage, change.beside)):
        if not any(own.find(name) for own in pipelines):
            known = suggestion(name, dict.fromkeys(stage.label for own in pipelines for stage in own.stages))
            raise InputError(f"--what-if {change.text[:80]!r}: there is no stage {name[:80]}; {known[:400]}")
    raise InputError(f"--what-if {change.text[:80]!r}: one is inside the other, or they are in different request types")


def _usd(pipeline: Pipeline, trial: Sequence[Applied]) -> float:
    paid = np.ones(len(pipeline.stages))
    for own in (own for own in trial if own.change.free and not own.own):
        paid[own.stage] = 1 - own.change.share
    for number, stage in enumerate(pipeline.stages[1:], 1):
        paid[number] *= paid[stage.parent]
    usage, (rows, stages, _) = pipeline.forest.usage, pipeline.usage_rows
    return float(np.where(usage.pooled[rows] & (paid[stages] < 1), np.nan, usage.usd[rows] * paid[stages]).sum())


class Ranking:
    """The parts that can be worked on: a call to a model, a stage that is no mere wrapper, and time between spans."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, stages, schedule = pipeline, pipeline.stages, pipeline.schedule
        everything = np.ones(pipeline.timed.count, bool)
        self._ms = pipeline.by_stage(schedule.spans.end - schedule.spans.start, everything)
        own_ms, parts = pipeline.by_stage(schedule.own, everything), list[tuple[float, int, bool]]()
        for number, stage in enumerate(stages):
            if number and stages[stage.parent].is_model and stage.is_model:
                continue
            wraps = max((self._ms[own] for own in stage.children), default=0) > _WRAPS * self._ms[number]
            if stage.is_model or not stage.children or (number and not stage.has_model and not wraps):
                parts.append((self._ms[number], number, False))
            if stage.children and not stage.is_model:
                parts.append((own_ms[number], number, True))
        self._parts = [own[1:] for own in sorted(parts, reverse=True)[:_MOST_RANKED] if own[0] > self._ms[0] / 1000]
        self._before = np.sort(pipeline.sample.lengths_ms([[]])[:, 0])
        self.traces = len(self._before)

    def gains(self) -> list[Gain]:
        halved, gone = (self._gains([self._scaled(*own, factor) for own in self._parts]) for factor in (0.5, 0.0))
        found = [
            Gain(
                what_if=self._scaled(number, own, 0.5).change.text,
                stage=self._pipeline.stages[number].label + " (own time)" * own,
                side=side_of(self._pipeline, number, own=own),
                p50_ms=half[0],
                p99_ms=half[1],
                at_most_p50_ms=whole[0],
                at_most_p99_ms=whole[1],
            )
            for (number, own), half, whole in zip(self._parts, halved, gone, strict=True)
        ]
        return sorted(found, key=self._worth, reverse=True)

    def questions(self) -> list[Gain]:
        """Of stages that wait for each other, which timing cannot tell from stages that merely come in turn."""
        pipeline, stages, ms = self._pipeline, self._pipeline.stages, self._ms
        retried = set(pipeline.of[pipeline.forest.spans.failed].tolist())
        waits = {(a, b) for a, b in pipeline.in_turn if min(ms[a], ms[b]) > _WORTH_ASKING * ms[0]}
        waits = {(a, b) for a, b in waits if not _A_WAIT.search(stages[a].name)}
        pairs = [(a, b) for a, b in sorted(waits) if (b, a) not in waits or (a == b and a not in retried)]
        pairs = sorted(pairs, key=lambda pair: -min(ms[pair[0]], ms[pair[1]]))[:_MOST_QUESTIONS]
        trials = [Applied(Change(f"{stages[b].label}=beside:{stages[a].label}", ""), b, beside=a) for a, b in pairs]
        found = [
            Gain(
                what_if=own.change.text,
                stage=stages[own.stage].label,
                beside=stages[own.beside].label,
                p50_ms=p50,
                p99_ms=p99,
            )
            for own, (p50, p99) in zip(trials, self._gains(trials), strict=True)
        ]
        return sorted((own for own in found if self._worth(own) > _WORTH_ASKING), key=self._worth, reverse=True)

    def budget(self, target: Target) -> list[Allowance]:
        """By halving, since a trace never gets shorter when a stage gets longer. Failures use up some room."""
        pipeline, numbers = self._pipeline, [number for number, own in self._parts if not own]
        figure = percentile if target.statistic is not Statistic.MEAN else trimmed_mean
        share = (
            target.share / ((~pipeline.failed).mean() or 1e-9)
            if target.statistic is Statistic.PERCENTILE
            else target.share
        )

        def meets(factors: Floats) -> Floats:
            trials = [[self._scaled(n, False, f)] for n, f in zip(numbers, factors.tolist(), strict=True)]
            lengths = np.sort(pipeline.sample.lengths_ms(trials), axis=0)
            return np.array([target.admits(figure(column, share)) for column in lengths.T])

        if not numbers or share > 1:
            return []
        low, high = np.zeros(len(numbers)), np.full(len(numbers), MOST_ROOM**0.5)
        possible = meets(low)
        for _ in range(_HALVINGS):
            met = meets((middle := (low + high) / 2) ** 2)
            low, high = np.where(met, middle, low), np.where(met, high, middle)
        found = []
        for number, factor, is_possible in zip(numbers, (low**2).tolist(), possible.tolist(), strict=True):
            mine = pipeline.times.of(number)
            now_ms = figure(
                np.sort(pipeline.times.ms[mine][pipeline.counted[pipeline.times.trace[mine]]]), target.share
            )
            found.append(
                Allowance(
                    stage=pipeline.stages[number].label,
                    target=target.text,
                    factor=float(f"{factor:.3g}") if is_possible else None,
                    now_ms=round(now_ms, 3),
                    allowed_ms=round(now_ms * factor, 3) if is_possible else None,
                )
            )
        return found

    def _scaled(self, number: int, own: bool, factor: float) -> Applied:
        stage = self._pipeline.stages[number]
        name = stage.own_identifier if own else stage.label
        return Applied(Change(f"{name}={factor:g}x", name, factor), number, own)

    def _gains(self, trials: list[Applied]) -> list[tuple[float, float]]:
        lengths = np.sort(self._pipeline.sample.lengths_ms([[own] for own in trials]), axis=0).T if trials else ()

        def gain(after: Floats, share: float) -> float:
            return round(percentile(self._before, share) - percentile(after, share), 3)

        return [(gain(own, 0.5), gain(own, 0.99)) for own in lengths]

    def _worth(self, gain: Gain) -> float:
        p50, p99 = (percentile(self._before, share) or 1.0 for share in (0.5, 0.99))
        return (gain.p50_ms / p50 + gain.p99_ms / p99) / 2
