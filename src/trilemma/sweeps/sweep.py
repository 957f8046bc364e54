"""Runs a sweep: one stage after another, within a budget of time and money.

`Sweep` owns the folder, and resumes what is in it. `SweepPlan` turns the settings into a goal, and each step into the
plan of an ordinary run. `SweepLoop` asks the planner for each step and runs it. The loop takes its clock and its runs
from a `StageRunner`, so the same loop drives a real server and a simulated one.
"""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import msgspec

from trilemma import __version__
from trilemma.analysis.settings import SloSettings
from trilemma.analysis.verdict import EXIT_OK, decide_exit_code
from trilemma.errors import InputError
from trilemma.loadgen.bench import Benchmark, UnaffordableError
from trilemma.loadgen.coordinator import RunStatus
from trilemma.loadgen.plan import FunctionAndLoop, RunPlan, SweepForecast
from trilemma.loadgen.settings import ExecutionSettings, RunSettings
from trilemma.records.manifest import Notice, RunEnding, StoredSettings
from trilemma.records.storage import (
    FolderLock,
    StageEntry,
    SweepEnding,
    SweepFile,
    SweepStageKind,
    check_unused,
    create_output_folder,
    read_sweep,
    sweep_folder,
    write_sweep,
)
from trilemma.sweeps.planner import PROBE, SweepPlanner
from trilemma.sweeps.settings import SweepSettings
from trilemma.sweeps.stages import (
    MAX_DEFAULT_BUDGET_S,
    RemainingBudget,
    StageRun,
    SweepGoal,
    SweepStage,
    SweepStep,
    default_budget_s,
)
from trilemma.sweeps.summary import (
    SweepSummary,
    has_started,
    is_searched,
    judge_stage,
    read_stage_run,
    read_stages,
    summarize_sweep,
)
from trilemma.twin.fitted import check_replaceable, write_twin
from trilemma.twin.settings import FitSettings
from trilemma.units import counted, format_ms
from trilemma.workload.distributions import LengthDistribution
from trilemma.workload.settings import TrafficSettings
from trilemma.workload.traffic import Segment, mean_lengths

_CONCURRENCY_PER_REPLICA = 1024
_MAX_UNANSWERED_PROBES = 3  # in a row, after which the server counts as down
_CLOSING_S = 1.0  # of the budget, for starting up and for the last stage's summary
_FIT_TIME_SHARE = 0.05  # of the budget, for fitting a twin at the end
_MAX_FIT_TIME_S = 30.0
# The keys of a run's description that may differ between stages, and between a sweep and its resumption.
_CHANGEABLE_KEYS = (
    "rate",
    "warmup_s",
    "duration_s",
    "requests",
    "concurrency",
    "max_in_flight",
    "max_spend_usd",
    "metrics",
    "gpus",
    "api_key_env",
    "headers",
    "proxy",
    "timeout_s",
)


class Sweep:
    """A sweep of a real server or function. A folder that holds a sweep of the same settings is resumed.

    Building one checks all that can be checked, and locks the folder until `run` ends.
    """

    def __init__(
        self,
        settings: SweepSettings,
        out: Path | None,
        notify: Callable[[str], None],
        *,
        twin: Path | None = None,
        function: FunctionAndLoop | None = None,
    ) -> None:
        started_s = time.monotonic()
        self._notify = notify
        self._twin_path = twin
        self._targets = settings.slo.targets
        earlier_folder = sweep_folder(out) if out else None
        if out and not earlier_folder:
            check_unused(out)
        if twin and not (out and twin.parent == out and not out.exists()):  # that folder is about to be made
            check_replaceable(twin)
        self._plan = SweepPlan(settings, discover=True, function=function is not None, for_a_twin=twin is not None)
        self._file = self._plan.new_file()
        self._stages: list[SweepStage] = []
        self._earlier_budget_s = 0.0
        self.folder = earlier_folder or create_output_folder(out)
        self._runner = _LiveStageRunner(self.folder, function, started_s)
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

    def run(self, on_stage: Callable[[SweepStage], None] = lambda _: None) -> None:
        """Runs stages until the sweep ends, and calls `on_stage` with the result of each."""
        try:
            SweepLoop(self._plan, self._runner, self._file, self._stages, self._earlier_budget_s).run(on_stage)
        finally:
            self._lock.release()

    def interrupt(self) -> None:
        """Stops the sweep and keeps what was measured. It is safe to call from a signal handler or another thread."""
        self._runner.interrupt()

    def summary(self) -> SweepSummary:
        """Returns the result, and fits and writes the twin if one was requested."""
        summary = summarize_sweep(self._file, self._stages, self._targets, self.folder)
        if self._twin_path and summary.saturation and not self._runner.interrupted:
            self._add_twin(summary, self._twin_path)
        return summary

    def _add_twin(self, summary: SweepSummary, path: Path) -> None:
        from trilemma.twin.fitting import fit_sources  # its solver is slow to import

        try:
            fitted, notes = fit_sources([self.folder], FitSettings())
            write_twin(path, fitted)
        except InputError as error:
            advice = "A larger --budget with the same --out adds the stages that are missing."
            summary.warnings.append(Notice("no_twin", f"No twin was written: {error} {advice}"))
            if summary.exit_code == EXIT_OK:
                summary.exit_code = decide_exit_code(summary.verdict, incomplete=True)
            return
        summary.twin = fitted
        summary.twin_file = str(path)
        summary.warnings += [Notice("fit_note", note) for note in notes]

    def _resume(self, stored: SweepFile) -> None:
        before = _settings_to_keep(stored)
        now = _settings_to_keep(self._file)
        for key in (*before, *now):
            if before.get(key) != now.get(key):
                raise InputError(
                    f"{self.folder} holds a sweep with another {key} ({str(before.get(key))[:100]}), and is left as it "
                    "is; give the same settings to go on with it, or name a new folder with --out"
                )
        self._file.stages = [entry for entry in stored.stages if has_started(self.folder, entry)]
        self._stages = read_stages(self.folder, self._file, self._targets)
        self._earlier_budget_s = stored.budget_s
        used_s = max(stored.elapsed_s, sum(stage.wall_s for stage in self._stages))
        self._runner.started_s -= used_s
        progress = f"{counted(len(self._stages), 'stage')} and {format_ms(used_s * 1000)} of the budget"
        self._notify(f"Resuming {self.folder} after {progress}.")


class SweepPlan:
    """A sweep's checked settings, its goal, and the plan of each of its runs. Without `discover` it sends nothing."""

    def __init__(
        self, settings: SweepSettings, *, discover: bool, function: bool = False, for_a_twin: bool = False
    ) -> None:
        self.settings = settings.with_open_loop()
        self._searched_targets = tuple(target for target in settings.slo.targets if is_searched(target))
        self.plan = RunPlan(self.settings, discover=discover, function=function)
        self._salt_prompts()
        searched = self.settings.with_values({SloSettings.targets: self._searched_targets})
        self.forecast = self.plan.with_traffic(self.plan.traffic, searched, ask_server=False).forecast()
        if discover:
            self._check_feasible()
        if for_a_twin and len(set(self.plan.models)) > 1:
            raise InputError("--twin: the segments use different models, and a twin is of one; sweep each by itself")
        self.goal = self._build_goal(fits_twin=for_a_twin)

    def plan_stage(self, step: SweepStep, number: int, max_spend: float | None) -> RunPlan:
        """Returns the plan of one stage's run.

        Closed loops share a seed, so that their lengths compare. Each open loop has its own, so they are independent.
        """
        traffic = self.plan.traffic
        is_latency_stage = step.kind is SweepStageKind.LATENCY
        segments = [replace(segment, batch_size=step.batch_size or segment.batch_size) for segment in traffic.segments]
        if step.lengths:
            segments = [_synthetic_segment(segments[0], step.lengths, step.shared_prefix)]
        traffic = replace(
            traffic,
            rate=step.rate,
            concurrency=step.concurrency,
            window=step.window,
            segments=segments,
            seed=traffic.seed + number if is_latency_stage else traffic.seed,
        )
        targets = self._searched_targets if is_latency_stage else ()
        settings = self.settings.with_values({SloSettings.targets: targets, ExecutionSettings.max_spend: max_spend})
        return self.plan.with_traffic(traffic, settings)

    def new_file(self) -> SweepFile:
        """Returns the sweep.json of a sweep that has no stages yet."""
        slo = self.settings.slo
        return SweepFile(
            trilemma_version=__version__,
            raw_settings=self._describe(),
            replicas=self.goal.replicas,
            max_concurrency=self.goal.max_concurrency,
            targets=[target.full_text for target in slo.targets],
            declared=[figure.text for figure in slo.declared],
            margin=slo.margin,
            lengths=self.goal.lengths,
            budget_s=self.goal.budget_s,
        )

    def dry_run(self) -> SweepForecast:
        """Returns the bounds of the sweep, for `--dry-run`."""
        max_spend = self.settings.run.max_spend
        request_usd = self.forecast.per_request_usd
        return SweepForecast(
            budget_s=self.goal.budget_s,
            budget_is_given=self.settings.run.budget_s is not None,
            replicas=self.goal.replicas,
            max_concurrency=self.goal.max_concurrency,
            batches=self.goal.searches_batch_size,
            fit_lengths=self.goal.fit_lengths,
            per_request_usd=request_usd,
            prices=self.forecast.prices,
            max_spend_usd=max_spend,
            most_requests=int(max_spend / request_usd) if max_spend and request_usd else None,
            for_verdict=self.forecast.for_verdict,
            targets=self.forecast.targets,
        )

    def _salt_prompts(self) -> None:
        """Salts the user's prompts. Every stage sends the same ones, which a cache would answer after the first."""
        plan = self.plan
        segments = [self._salt_segment(*pair) for pair in zip(plan.per_segment, plan.traffic.segments, strict=True)]
        plan.traffic = replace(plan.traffic, segments=segments)
        plan.workload.traffic = plan.traffic

    def _salt_segment(self, settings: RunSettings, segment: Segment) -> Segment:
        if segment.prompts is None or settings.is_set(TrafficSettings.salt_prompts):
            return segment
        if not all(prompt.has_messages for prompt in segment.prompts.prompts):
            self.plan.notes.append(f"{segment.prompts.source} cannot be salted, so a cache may answer later stages.")
            return segment
        return replace(segment, salt_prompts=True)

    def _check_feasible(self) -> None:
        for requirement in self.forecast.targets:
            if requirement.obstacle:
                raise InputError(f"no rate could ever meet {requirement.target}: {requirement.obstacle}")
        if self.settings.run.max_spend and self.forecast.per_request_usd is None:
            raise InputError("--max-spend needs a price, and none is known; give --price-input and --price-output")

    def _build_goal(self, *, fits_twin: bool) -> SweepGoal:
        settings = self.settings
        endpoint = self.plan.endpoint
        segment = self.plan.traffic.segments[0]
        replicas = settings.bill.replicas or 1
        lengths = mean_lengths(self.plan.traffic)
        # A function's thread cannot be stopped, and a provider may bill all of a reply that was cancelled.
        can_cancel = endpoint is not None and endpoint.stream and not settings.run.max_spend
        for_verdict = self.forecast.for_verdict
        return SweepGoal(
            budget_s=settings.run.budget_s or MAX_DEFAULT_BUDGET_S,
            targets=self._searched_targets,
            lengths=lengths,
            may_cut_off=can_cancel and lengths is not None and lengths.output_tokens > 1,
            replicas=replicas,
            max_concurrency=settings.max_concurrency or _CONCURRENCY_PER_REPLICA * replicas,
            min_requests=for_verdict.requests if for_verdict and for_verdict.requests else len(self._searched_targets),
            searches_batch_size=segment.name is None and bool(segment.batch_size or not segment.generates),
            fit_lengths=self._mean_call_lengths() if fits_twin else None,
            can_share_prefixes=segment.generates and not segment.batch_size,
        )

    def _mean_call_lengths(self) -> tuple[int, int]:
        """Returns the mean input and output tokens of a call. In a batch, the input is that of one item."""
        inputs = []
        outputs = []
        for request in self.plan.traffic.sample:
            for input_tokens, output_tokens in request.sizes():
                inputs.append(input_tokens / (request.batch_size or 1))
                outputs.append(output_tokens)
        return round(sum(inputs) / len(inputs)), round(sum(outputs) / len(outputs))

    def _describe(self) -> dict[str, Any]:
        """Returns the settings that must stay the same for stages to belong together, as JSON would store them."""
        description = _without_changeable_keys(self.plan.describe())
        if entries := self.plan.segment_entries():
            description["segments"] = {entry.name: _without_changeable_keys(entry.raw_settings) for entry in entries}
        return dict(msgspec.json.decode(msgspec.json.encode(description)))


def _settings_to_keep(file: SweepFile) -> dict[str, Any]:
    """Returns by name what must stay the same when a sweep is resumed."""
    options = StoredSettings.from_raw(file.raw_settings).options
    others = {key: value for key, value in file.raw_settings.items() if key != "options"}
    return others | options | {"replicas": file.replicas}


def _without_changeable_keys(description: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in description.items() if key not in _CHANGEABLE_KEYS}


def _synthetic_segment(like: Segment, lengths: tuple[int, int], shared_prefix: float) -> Segment:
    """Returns a segment of about these lengths. Equal ones would end together, and a closed loop would go in waves."""
    spread = 0.1 if shared_prefix else 0.4

    def around(tokens: int) -> LengthDistribution:
        return LengthDistribution(max(1, round(tokens * (1 - spread))), max(1, round(tokens * (1 + spread))))

    return Segment(
        name=like.name,
        input_tokens=around(lengths[0]),
        output_tokens=around(lengths[1]),
        shared_prefix=shared_prefix,
        generates=like.generates,
        batch_size=like.batch_size,
        tokenizer=like.tokenizer,
    )


class StageRunner(Protocol):
    """The clock of a sweep, and the means to run and store its stages."""

    interrupted: bool

    def elapsed_s(self) -> float:
        """Returns the part of the budget that has been used."""

    def is_taken(self, name: str) -> bool:
        """Returns whether a stage's folder of this name exists."""

    def run(self, entry: StageEntry, plan: RunPlan, deadline_s: float) -> StageRun:
        """Runs one stage. It cancels what is open at the entry's `cut_s`, or when `elapsed_s` reaches the deadline."""

    def advise(self, warnings: list[Notice]) -> None:
        """Adds what only the live server can tell to the warnings of a stage in which nothing succeeded."""

    def save(self, file: SweepFile) -> None:
        """Stores sweep.json."""


class SweepLoop:
    """Plans and runs stages, and adds them to `file` and `stages`, which may hold earlier ones.

    A default budget is at least `min_budget_s`.
    """

    def __init__(
        self, plan: SweepPlan, runner: StageRunner, file: SweepFile, stages: list[SweepStage], min_budget_s: float = 0.0
    ) -> None:
        self._plan = plan
        self._runner = runner
        self._file = file
        self._stages = stages
        self._min_budget_s = min_budget_s

    def run(self, on_stage: Callable[[SweepStage], None]) -> None:
        """Runs stages until the sweep ends, and saves why it did, even after an error."""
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

    def _run_stages(self, on_stage: Callable[[SweepStage], None]) -> SweepEnding:
        needs_probe = bool(self._stages)
        while not self._runner.interrupted:
            remaining = self._remaining()
            if remaining.seconds <= 0:
                break
            planner = SweepPlanner(self._goal(), self._stages)
            if planner.latency_planner and self._plan.goal.min_requests:
                self._file.pass_s = round(planner.latency_planner.pass_s, 1)
            step = planner.next_step(remaining)
            if step is None:
                lacks_only_money = planner.next_step(RemainingBudget(remaining.seconds)) is not None
                return SweepEnding.MAX_SPEND if lacks_only_money else SweepEnding.COMPLETE
            stage = self._run_stage(PROBE if needs_probe else step)
            on_stage(stage)
            if ending := self._ending_after(stage):
                return ending
            # Requests that timed out may still be running. A probe waits behind them, and finds a dead server.
            needs_probe = _is_unanswered_probe(stage) or (stage.kind is not SweepStageKind.PROBE and stage.failed > 0)
        return SweepEnding.COMPLETE

    def _run_stage(self, step: SweepStep) -> SweepStage:
        started_s = self._runner.elapsed_s()
        for number in itertools.count(len(self._file.stages) + 1):
            name = f"{number:02}-{step.kind}"
            if not self._runner.is_taken(name):
                break
        entry = StageEntry(folder=name, kind=step.kind, label=step.label, cut_s=step.cut_s)
        plan = self._plan.plan_stage(step, number, self._remaining_usd())
        self._file.stages.append(entry)
        self._save()
        run = self._runner.run(entry, plan, self._deadline_s())
        stage = judge_stage(run, self._file, self._stages, self._plan.settings.slo.targets)
        self._stages.append(stage)
        stage.wall_s = entry.wall_s = round(self._runner.elapsed_s() - started_s, 3)
        entry.rough = stage.rough
        if not stage.ok:
            self._runner.advise(stage.warnings)
        return stage

    def _ending_after(self, stage: SweepStage) -> SweepEnding | None:
        """Returns why the sweep must end after this stage, if it must. It voids a stage during which a server died."""
        if any(warning.code == "max_spend" for warning in stage.warnings):
            return SweepEnding.MAX_SPEND
        unanswered = len(list(itertools.takewhile(_is_unanswered_probe, reversed(self._stages))))
        if unanswered and unanswered % _MAX_UNANSWERED_PROBES == 0:  # a resumed sweep gets as many tries again
            before_probes = -unanswered - 1
            if unanswered < len(self._stages) and self._stages[before_probes].failed:
                self._file.stages[before_probes].void = True
                self._stages[before_probes].complete = False
            return SweepEnding.BROKEN
        if not stage.complete and self._remaining().seconds > 0:
            return SweepEnding.BROKEN
        return None

    def _budget_s(self) -> float:
        stated_s = self._plan.settings.run.budget_s
        if stated_s is not None:
            return stated_s
        return max(self._min_budget_s, default_budget_s(self._stages, self._plan.goal.min_requests))

    def _goal(self) -> SweepGoal:
        """Returns the goal with the current budget, less the time to fit a twin."""
        goal = self._plan.goal
        budget_s = self._budget_s()
        if goal.fit_lengths:
            budget_s -= min(_MAX_FIT_TIME_S, _FIT_TIME_SHARE * budget_s)
        return replace(goal, budget_s=budget_s)

    def _deadline_s(self) -> float:
        return self._goal().budget_s - _CLOSING_S

    def _remaining(self) -> RemainingBudget:
        seconds = self._deadline_s() - self._runner.elapsed_s()
        probed_usd = [stage.usd_each or 0.0 for stage in self._stages if stage.kind is SweepStageKind.PROBE]
        request_usd = max([self._plan.forecast.per_request_usd or 0.0, *probed_usd])
        remaining_usd = self._remaining_usd()
        if remaining_usd is None or not request_usd:
            return RemainingBudget(seconds)
        return RemainingBudget(seconds, remaining_usd / request_usd)

    def _remaining_usd(self) -> float | None:
        max_spend = self._plan.settings.run.max_spend
        if max_spend is None:
            return None
        request_usd = self._plan.forecast.per_request_usd or 0.0
        spent_usd = sum((stage.spent_usd or 0.0) + stage.unsettled * request_usd for stage in self._stages)
        return max(0.0, max_spend - spent_usd)

    def _save(self) -> None:
        self._file.budget_s = self._budget_s()
        self._file.elapsed_s = round(self._runner.elapsed_s(), 3)
        self._runner.save(self._file)


def _is_unanswered_probe(stage: SweepStage) -> bool:
    return stage.kind is SweepStageKind.PROBE and bool(stage.failed) and not stage.ok


class _LiveStageRunner:
    """The `StageRunner` of a real sweep. `started_s` is a reading of `time.monotonic`."""

    def __init__(self, folder: Path, function: FunctionAndLoop | None, started_s: float) -> None:
        self._folder = folder
        self._function = function
        self._bench: Benchmark | None = None
        self.started_s = started_s
        self.interrupted = False

    def interrupt(self) -> None:
        """Stops the stage that is running, and prevents any more."""
        self.interrupted = True
        if self._bench:
            self._bench.interrupt()

    def elapsed_s(self) -> float:
        return time.monotonic() - self.started_s

    def is_taken(self, name: str) -> bool:
        return (self._folder / name).exists()

    def run(self, entry: StageEntry, plan: RunPlan, deadline_s: float) -> StageRun:
        """Runs one stage into its folder, and reads it back."""
        bench = Benchmark(plan, self._folder / entry.folder, lambda _: None, function=self._function, drains=True)
        self._bench = bench

        def stop_when_due(status: RunStatus) -> None:
            is_cut_off = entry.cut_s is not None and (status.now_s >= entry.cut_s or bench.ending is RunEnding.COMPLETE)
            if is_cut_off or self.interrupted or self.elapsed_s() > deadline_s:
                bench.interrupt()

        bench.run(stop_when_due)
        return read_stage_run(self._folder, entry)

    def advise(self, warnings: list[Notice]) -> None:
        if self._bench:
            self._bench.advise(warnings)

    def save(self, file: SweepFile) -> None:
        write_sweep(self._folder, file)
