"""Runs a sweep's stages one after another, within a budget of time and money.

The clock and the stages' runs come from a `StageRunner`, so the same loop drives a real server and a simulated one.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from trilemma.jobs.bench import UnaffordableError
from trilemma.jobs.plan import Plan
from trilemma.jobs.sweep_plan import SweepPlan
from trilemma.plan.stages import Stage, StageRun, Step
from trilemma.plan.sweep_aim import Aim, Left, default_budget_s
from trilemma.plan.sweep_result import judge_stage
from trilemma.plan.sweep_steps import PROBE, Planner
from trilemma.records.manifest import Notice
from trilemma.records.sweeps import Kind, StageEntry, SweepEnding, SweepFile

_PROBES = 3  # unanswered in a row, after which the server counts as down
_CLOSING_S = 1.0  # of the budget, for starting up and for the last stage's summary
_FIT_SHARE, _LONGEST_FIT_S = 0.05, 30.0


class StageRunner(Protocol):
    interrupted: bool

    def elapsed_s(self) -> float:
        """The part of the budget that has been used."""

    def is_taken(self, name: str) -> bool:
        """Whether a stage's folder of this name exists."""

    def run(self, entry: StageEntry, plan: Plan, deadline_s: float) -> StageRun:
        """It hangs up at the entry's `cut_s`, and breaks off when `elapsed_s` reaches the deadline."""

    def advise(self, warnings: list[Notice]) -> None:
        """Adds what only the live server can tell to the warnings of a stage in which nothing succeeded."""

    def save(self, file: SweepFile) -> None: ...


class SweepLoop:
    """It adds to `file` and `stages`, which may hold earlier stages. A default budget is at least `least_budget_s`."""

    def __init__(
        self, plan: SweepPlan, runner: StageRunner, file: SweepFile, stages: list[Stage], least_budget_s: float = 0.0
    ) -> None:
        self._plan = plan
        self._runner = runner
        self._file = file
        self._stages = stages
        self._least_budget_s = least_budget_s

    def run(self, on_stage: Callable[[Stage], None]) -> None:
        ending = SweepEnding.BROKEN
        try:
            ending = self._run_stages(on_stage)
        except UnaffordableError:
            if not self._stages:
                raise
            ending = SweepEnding.MAX_SPEND
        finally:
            self._file.ending = SweepEnding.INTERRUPTED if self._runner.interrupted else ending
            self._save()

    def _run_stages(self, on_stage: Callable[[Stage], None]) -> SweepEnding:
        needs_probe = bool(self._stages)
        while (left := self._left()).seconds > 0 and not self._runner.interrupted:
            planner = Planner(self._aim(), self._stages)
            if planner.latency and self._plan.aim.fewest:
                self._file.pass_s = round(planner.latency.pass_s, 1)
            step = planner.next_step(left)
            if step is None:
                held_back = planner.next_step(Left(left.seconds))
                return SweepEnding.MAX_SPEND if held_back else SweepEnding.COMPLETE
            stage = self._run_stage(PROBE if needs_probe else step)
            on_stage(stage)
            if ending := self._why_stop(stage):
                return ending
            # Requests that timed out may still be at work. A probe waits behind them, and finds a dead server.
            needs_probe = _is_unanswered(stage) or (stage.kind is not Kind.PROBE and stage.failed > 0)
        return SweepEnding.COMPLETE

    def _budget_s(self) -> float:
        if self._plan.budget_s is not None:
            return self._plan.budget_s
        return max(self._least_budget_s, default_budget_s(self._stages, self._plan.aim.fewest))

    def _aim(self) -> Aim:
        """Its budget leaves time to fit a twin."""
        aim = self._plan.aim
        budget_s = self._budget_s()
        if aim.fit_lengths:
            budget_s -= min(_LONGEST_FIT_S, _FIT_SHARE * budget_s)
        return replace(aim, budget_s=budget_s)

    def _deadline_s(self) -> float:
        return self._aim().budget_s - _CLOSING_S

    def _left(self) -> Left:
        seconds = self._deadline_s() - self._runner.elapsed_s()
        probed = [stage.usd_each or 0.0 for stage in self._stages if stage.kind is Kind.PROBE]
        usd_each = max([self._plan.forecast.per_request_usd or 0.0, *probed])
        left_usd = self._left_usd()
        if left_usd is None or not usd_each:
            return Left(seconds, math.inf)
        return Left(seconds, left_usd / usd_each)

    def _left_usd(self) -> float | None:
        limit = self._plan.settings["max_spend"]
        if limit is None:
            return None
        usd_each = self._plan.forecast.per_request_usd or 0.0
        spent = sum((stage.spent_usd or 0.0) + stage.unsettled * usd_each for stage in self._stages)
        return max(0.0, float(limit) - spent)

    def _run_stage(self, step: Step) -> Stage:
        started_s = self._runner.elapsed_s()
        number = len(self._file.stages) + 1
        while self._runner.is_taken(name := f"{number:02}-{step.kind}"):
            number += 1
        entry = StageEntry(folder=name, kind=step.kind, label=step.label, cut_s=step.cut_s)
        plan = self._plan.for_step(step, number, self._left_usd())
        self._file.stages.append(entry)
        self._save()
        run = self._runner.run(entry, plan, self._deadline_s())
        stage = judge_stage(run, self._file, self._stages, self._plan.settings["targets"])
        self._stages.append(stage)
        stage.wall_s = entry.wall_s = round(self._runner.elapsed_s() - started_s, 3)
        entry.rough = stage.rough
        if not stage.ok:
            self._runner.advise(stage.warnings)
        return stage

    def _why_stop(self, stage: Stage) -> SweepEnding | None:
        if any(warning.code == "max_spend" for warning in stage.warnings):
            return SweepEnding.MAX_SPEND
        unanswered = len(list(itertools.takewhile(_is_unanswered, reversed(self._stages))))
        if unanswered and unanswered % _PROBES == 0:
            before = -unanswered - 1
            if unanswered < len(self._stages) and self._stages[before].failed:
                self._file.stages[before].void = True
                self._stages[before].complete = False
            return SweepEnding.BROKEN
        if not stage.complete and self._left().seconds > 0:
            return SweepEnding.BROKEN
        return None

    def _save(self) -> None:
        self._file.budget_s = self._budget_s()
        self._file.elapsed_s = round(self._runner.elapsed_s(), 3)
        self._runner.save(self._file)


def _is_unanswered(stage: Stage) -> bool:
    return stage.kind is Kind.PROBE and bool(stage.failed) and not stage.ok
