"""Runs a sweep's stages one after another, each as an ordinary run, within a budget of time and money."""

import itertools
import math
import time
from collections.abc import Callable
from pathlib import Path

from trilemma.errors import InputError
from trilemma.jobs.bench import Bench, UnaffordableError
from trilemma.jobs.settings import Notify, Settings
from trilemma.jobs.staffing import Measured
from trilemma.jobs.stored_sweep import has_run, read_stage, sweep_summary
from trilemma.jobs.sweep_plan import SweepPlan
from trilemma.load.conductor import Pulse
from trilemma.plan.stages import Stage, Step
from trilemma.plan.sweep_result import SweepSummary
from trilemma.plan.sweep_steps import PROBE, Left, Planner
from trilemma.records.folder import check_unused, made_folder
from trilemma.records.manifest import Notice
from trilemma.records.sweeps import Kind, StageEntry, SweepEnding, SweepFile, read_sweep, sweep_folder, write_sweep
from trilemma.twin.stored import check_replaceable, write_twin
from trilemma.units import counted, format_ms
from trilemma.version import __version__

_PROBES = 3  # unanswered in a row, after which the server counts as down
_CLOSING_S = 1.0  # of the budget, for starting up and for the last stage's summary


class Sweep:
    """Building one checks all that can be checked. A folder that holds a sweep of the same settings is resumed."""

    def __init__(
        self,
        settings: Settings,
        out: Path | None,
        notify: Notify,
        *,
        twin: Path | None = None,
        function: Measured | None = None,
    ) -> None:
        self._began, self._notify, self._twin, self._function = time.monotonic(), notify, twin, function
        resumed = out and sweep_folder(out)
        if out and not resumed:
            check_unused(out)
        if twin and not (out and twin.parent == out and not out.exists()):
            check_replaceable(twin)
        self._plan = SweepPlan(settings, discover=True, function=function is not None, for_a_twin=twin is not None)
        self._targets, self._limit, aim = settings["targets"], settings["max_spend"], self._plan.aim
        self._file = SweepFile(
            trilemma_version=__version__,
            settings=self._plan.describe(),
            replicas=aim.replicas,
            max_concurrency=aim.max_concurrency,
            targets=[target.full_text for target in self._targets],
            declared=[own.text for own in settings["declared"]],
            margin=settings["margin"],
            budget_s=settings["budget"],
        )
        self._stages: list[Stage] = []
        self._bench: Bench | None = None
        self._interrupted, self.folder = False, resumed or made_folder(out)
        if resumed:
            self._resume(read_sweep(resumed))
        for note in self._plan.plan.notes:
            notify(note)

    def interrupt(self) -> None:
        """Safe to call from a signal handler or another thread."""
        self._interrupted = True
        if self._bench:
            self._bench.interrupt()

    def run(self, on_stage: Callable[[Stage], None] = lambda _: None) -> None:
        needs_probe, ending = bool(self._stages), SweepEnding.COMPLETE
        try:
            while (left := self._left()).seconds > 0 and not self._interrupted:
                step = Planner(self._plan.aim, self._stages).next_step(left)
                if step is None:
                    held_back = Planner(self._plan.aim, self._stages).next_step(Left(left.seconds))
                    ending = SweepEnding.MAX_SPEND if held_back else ending
                    break
                on_stage(stage := self._run_stage(PROBE if needs_probe else step))
                if stop := self._why_stop(stage):
                    ending = stop
                    break
                # Requests that timed out may still be at work. A probe waits behind them, and finds a dead server.
                needs_probe = _is_unanswered(stage) or (stage.kind is not Kind.PROBE and stage.failed > 0)
        except UnaffordableError:
            if not self._stages:
                raise
            ending = SweepEnding.MAX_SPEND
        except BaseException:
            ending = SweepEnding.BROKEN
            raise
        finally:
            self._file.ending = SweepEnding.INTERRUPTED if self._interrupted else ending
            self._save()

    def summary(self) -> SweepSummary:
        """Fits the twin too, if one was asked for."""
        summary = sweep_summary(self.folder, self._file, self._stages, self._targets)
        if self._twin and summary.saturation and not self._interrupted:
            from trilemma.jobs.fit import fit_sources

            try:
                fitted, notes = fit_sources([self.folder], {})
                write_twin(self._twin, fitted)
                summary.twin, summary.twin_file = fitted, str(self._twin)
                summary.warnings += [Notice("fit_note", note) for note in notes]
            except InputError as error:
                more = "A larger --budget with the same --out adds the stages that are missing."
                summary.warnings.append(Notice("no_twin", f"No twin was written: {error} {more}"))
                summary.exit_code = summary.exit_code or 3
        return summary

    def _resume(self, stored: SweepFile) -> None:
        before, now = (own.settings | {"replicas": own.replicas} for own in (stored, self._file))
        if key := next((key for key in (*before, *now) if before.get(key) != now.get(key)), None):
            raise InputError(
                f"{self.folder} holds a sweep with another {key} ({str(before.get(key))[:100]}), and is left as it "
                "is; give the same settings to go on with it, or name a new folder with --out"
            )
        self._file.stages = [entry for entry in stored.stages if has_run(self.folder, entry)]
        self._stages = [
            read_stage(self.folder, entry, self._targets, self._file.replicas) for entry in self._file.stages
        ]
        used_s = max(stored.elapsed_s, sum(stage.wall_s for stage in self._stages))
        self._began -= used_s
        done = f"{counted(len(self._stages), 'stage')} and {format_ms(used_s * 1000)} of the budget"
        self._notify(f"Going on with {self.folder}, after {done}.")

    def _left(self) -> Left:
        seconds = self._plan.aim.budget_s - _CLOSING_S - (time.monotonic() - self._began)
        each, usd = self._plan.forecast.per_request_usd, self._left_usd()
        each = max([each or 0.0, *(own.usd_each or 0.0 for own in self._stages if own.kind is Kind.PROBE)])
        return Left(seconds, usd / each if usd is not None and each else math.inf)

    def _left_usd(self) -> float | None:
        each = self._plan.forecast.per_request_usd or 0.0
        spent = sum((stage.spent_usd or 0.0) + stage.unsettled * each for stage in self._stages)
        return None if self._limit is None else max(0.0, float(self._limit) - spent)

    def _run_stage(self, step: Step) -> Stage:
        started, number = time.monotonic(), len(self._file.stages) + 1
        while (self.folder / (name := f"{number:02}-{step.kind}")).exists():
            number += 1
        entry, plan = (
            StageEntry(folder=name, kind=step.kind, label=step.label),
            self._plan.for_step(step, number, self._left_usd()),
        )
        self._file.stages.append(entry)
        self._save()
        self._bench = bench = Bench(plan, self.folder / name, lambda _: None, function=self._function, drains=True)
        deadline = started + self._left().seconds

        def watch(_: Pulse) -> None:
            if self._interrupted or time.monotonic() > deadline:
                bench.interrupt()

        bench.run(watch)
        self._stages.append(stage := read_stage(self.folder, entry, self._targets, self._file.replicas))
        stage.wall_s = entry.wall_s = round(time.monotonic() - started, 3)
        if not stage.ok:
            bench.advise(stage.warnings)
        return stage

    def _why_stop(self, stage: Stage) -> SweepEnding | None:
        codes = {warning.code for warning in stage.warnings}
        if "max_spend" in codes:
            return SweepEnding.MAX_SPEND
        unanswered = len(list(itertools.takewhile(_is_unanswered, reversed(self._stages))))
        if unanswered and unanswered % _PROBES == 0:
            if unanswered < len(self._stages) and self._stages[-unanswered - 1].failed:
                self._file.stages[-unanswered - 1].void, self._stages[-unanswered - 1].complete = True, False
            return SweepEnding.BROKEN
        return SweepEnding.BROKEN if not stage.complete and self._left().seconds > 0 else None

    def _save(self) -> None:
        self._file.elapsed_s = round(time.monotonic() - self._began, 3)
        write_sweep(self.folder, self._file)


def _is_unanswered(stage: Stage) -> bool:
    return stage.kind is Kind.PROBE and bool(stage.failed) and not stage.ok
