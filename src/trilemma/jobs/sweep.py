"""A sweep of a real server or function, in a folder of its own. Each stage is an ordinary run."""

import time
from collections.abc import Callable
from pathlib import Path

from trilemma.errors import InputError
from trilemma.jobs.bench import Bench
from trilemma.jobs.plan import Plan
from trilemma.jobs.settings import Notify, Settings
from trilemma.jobs.staffing import Measured
from trilemma.jobs.stored_sweep import has_run, read_run, read_stages, sweep_summary
from trilemma.jobs.sweep_loop import SweepLoop
from trilemma.jobs.sweep_plan import SweepPlan
from trilemma.load.conductor import Pulse
from trilemma.plan.stages import Stage, StageRun
from trilemma.plan.sweep_result import SweepSummary
from trilemma.records.folder import check_unused, made_folder
from trilemma.records.lock import FolderLock
from trilemma.records.manifest import Ending, Notice
from trilemma.records.sweeps import StageEntry, SweepFile, read_sweep, sweep_folder, write_sweep
from trilemma.twin.stored import check_replaceable, write_twin
from trilemma.units import counted, format_ms


class Sweep:
    """Building one checks all that can be checked, and locks the folder until `run` ends.

    A folder that holds a sweep of the same settings is resumed.
    """

    def __init__(
        self,
        settings: Settings,
        out: Path | None,
        notify: Notify,
        *,
        twin: Path | None = None,
        function: Measured | None = None,
    ) -> None:
        began = time.monotonic()
        self._notify = notify
        self._twin = twin
        self._targets = settings["targets"]
        earlier = sweep_folder(out) if out else None
        if out and not earlier:
            check_unused(out)
        if twin and not (out and twin.parent == out and not out.exists()):
            check_replaceable(twin)
        self._plan = SweepPlan(settings, discover=True, function=function is not None, for_a_twin=twin is not None)
        self._file = self._plan.new_file()
        self._stages: list[Stage] = []
        self._earlier_budget_s = 0.0
        self.folder = earlier or made_folder(out)
        self._runner = _Runner(self.folder, function, began)
        self._lock = FolderLock(self.folder)
        try:
            if sweep_folder(self.folder):
                self._resume(read_sweep(self.folder))
            else:
                self._runner.save(self._file)
        except BaseException:
            self._lock.release()
            raise
        for note in self._plan.plan.notes:
            notify(note)

    def interrupt(self) -> None:
        """Safe to call from a signal handler or another thread."""
        self._runner.interrupt()

    def run(self, on_stage: Callable[[Stage], None] = lambda _: None) -> None:
        try:
            SweepLoop(self._plan, self._runner, self._file, self._stages, self._earlier_budget_s).run(on_stage)
        finally:
            self._lock.release()

    def summary(self) -> SweepSummary:
        """Fits the twin too, if one was asked for."""
        summary = sweep_summary(self.folder, self._file, self._stages, self._targets)
        if self._twin and summary.saturation and not self._runner.interrupted:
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
        before = stored.settings | {"replicas": stored.replicas}
        now = self._file.settings | {"replicas": self._file.replicas}
        if key := next((key for key in (*before, *now) if before.get(key) != now.get(key)), None):
            raise InputError(
                f"{self.folder} holds a sweep with another {key} ({str(before.get(key))[:100]}), and is left as it "
                "is; give the same settings to go on with it, or name a new folder with --out"
            )
        self._file.stages = [entry for entry in stored.stages if has_run(self.folder, entry)]
        self._stages = read_stages(self.folder, self._file, self._targets)
        self._earlier_budget_s = stored.budget_s
        used_s = max(stored.elapsed_s, sum(stage.wall_s for stage in self._stages))
        self._runner.began -= used_s
        done = f"{counted(len(self._stages), 'stage')} and {format_ms(used_s * 1000)} of the budget"
        self._notify(f"Going on with {self.folder}, after {done}.")


class _Runner:
    """Runs stages on the real clock, into the sweep's folder. `began` is a reading of `time.monotonic`."""

    def __init__(self, folder: Path, function: Measured | None, began: float) -> None:
        self._folder = folder
        self._function = function
        self._bench: Bench | None = None
        self.began = began
        self.interrupted = False

    def interrupt(self) -> None:
        self.interrupted = True
        if self._bench:
            self._bench.interrupt()

    def elapsed_s(self) -> float:
        return time.monotonic() - self.began

    def is_taken(self, name: str) -> bool:
        return (self._folder / name).exists()

    def run(self, entry: StageEntry, plan: Plan, deadline_s: float) -> StageRun:
        bench = Bench(plan, self._folder / entry.folder, lambda _: None, function=self._function, drains=True)
        self._bench = bench

        def watch(pulse: Pulse) -> None:
            is_cut = entry.cut_s is not None and (pulse.now_s >= entry.cut_s or bench.ending is Ending.COMPLETE)
            if is_cut or self.interrupted or self.elapsed_s() > deadline_s:
                bench.interrupt()

        bench.run(watch)
        return read_run(self._folder, entry)

    def advise(self, warnings: list[Notice]) -> None:
        if self._bench:
            self._bench.advise(warnings)

    def save(self, file: SweepFile) -> None:
        write_sweep(self._folder, file)
