"""Runs one benchmark: measures an endpoint or a function at one load, and stores the run.

`prepare_benchmark` checks everything and makes the run's folder, and `Benchmark.run` sends the load.
`grading.py` then scores the answers to a golden set.
"""

import contextlib
import dataclasses
import itertools
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from trilemma import __version__
from trilemma.errors import InputError, needs_extra
from trilemma.loadgen.coordinator import Coordinator, EarlyStopping, RunStatus, WorkerConfig
from trilemma.loadgen.distributor import SpendLimiter
from trilemma.loadgen.grading import AnswerGrader, AnswerStore, build_grader
from trilemma.loadgen.monitoring import RunMonitor, SpanReceiver
from trilemma.loadgen.plan import FunctionAndLoop, RunForecast, RunPlan, find_shortfalls
from trilemma.loadgen.settings import Notify, RunSettings, RunTracingSettings
from trilemma.records.manifest import (
    EXECUTOR_FACTS,
    DisclosedFact,
    Manifest,
    Notice,
    RunEnding,
    merge_facts,
    require_disclosure,
)
from trilemma.records.storage import RunWriter, check_unused
from trilemma.units import format_ms, format_usd
from trilemma.workload.traffic import requested_output_lengths

if TYPE_CHECKING:
    from trilemma.analysis.summary import LoadedResult, Summary
    from trilemma.loadgen.cluster import RayWorkerPool

_TEXTS_FILE = "texts.jsonl"


class UnaffordableError(InputError):
    """Not even the first requests fit in --max-spend."""


def prepare_benchmark(
    settings: RunSettings,
    out: Path | None,
    notify: Notify,
    *,
    simulated: bool = False,
    function: FunctionAndLoop | None = None,
) -> "Benchmark":
    """Returns a benchmark that is ready to run. It asks the server for its model if none is named."""
    if out is not None:
        check_unused(out)
    plan = RunPlan(settings, discover=True, function=function is not None)
    plan.choose_length()
    return Benchmark(plan, out, notify, simulated=simulated, function=function, grader=build_grader(plan, notify))


def preview_benchmark(settings: RunSettings, notify: Notify) -> tuple[RunForecast, list[str]]:
    """Checks a benchmark without contacting anyone, and returns its forecast and its warnings. This is --dry-run."""
    plan = RunPlan(settings, discover=False)
    plan.choose_length()
    build_grader(plan, notify, contact_judge=False)
    forecast = plan.forecast()
    warnings = list(plan.notes)
    undisclosed = [name for name in EXECUTOR_FACTS if name not in settings.executor.facts()]
    if settings.executor.strict and undisclosed:
        warnings.append(f"--strict will refuse the run unless the server tells: {', '.join(undisclosed)}.")
    return forecast, [*warnings, *find_shortfalls(forecast)]


class Benchmark:
    """One measured run. Creating it checks all that is left to check, and makes the run's folder.

    With `drains`, it ends only when every request that it sent has ended, so the next run finds the server idle.
    """

    def __init__(
        self,
        plan: RunPlan,
        out: Path | None,
        notify: Notify,
        *,
        simulated: bool = False,
        function: FunctionAndLoop | None = None,
        drains: bool = False,
        grader: AnswerGrader | None = None,
    ) -> None:
        settings = plan.settings
        self.traffic = plan.traffic
        self._plan = plan
        self._settings = settings
        self._notify = notify
        self._grader = grader
        self._interrupted = False
        self._spend_limiter = _build_spend_limiter(plan)

        salt = secrets.token_hex(8)
        config, subject = plan.build_worker_config(salt, function)
        self._ray_pool: RayWorkerPool | None = None
        if settings.run.ray is not None:
            config = self._move_to_cluster(config, settings.run.ray)
        if drains:
            config = dataclasses.replace(config, grace_s=settings.endpoint.timeout_s + 1)
        self._monitor = RunMonitor(settings, plan.endpoint, plan.models)
        disclosure = self._collect_disclosure()
        self._span_receiver = _build_span_receiver(plan)
        for note in (*plan.notes, *find_shortfalls(plan.forecast())):
            notify(note)

        self._writer = RunWriter(out, self._build_manifest(subject, disclosure, salt, simulated=simulated))
        self.folder = self._writer.path
        self.answers = AnswerStore(self.folder / _TEXTS_FILE if settings.run.keep_text else None)
        config = dataclasses.replace(config, on_answers=self.answers.add)
        self._coordinator = Coordinator(config, plan.traffic, self._spend_limiter, self._writer)
        self._active_coordinator = self._coordinator  # or that of a cold-start probe

    @property
    def ending(self) -> RunEnding:
        """How the run ended."""
        return self._writer.manifest.ending

    @property
    def committed_usd(self) -> float:
        """The most that the run has cost so far."""
        return self._spend_limiter.committed_usd

    def run(self, on_status: Callable[[RunStatus], None] = lambda _: None) -> None:
        """Sends the load, then any cold-start probes, and scores the answers. However it ends, the run is stored."""
        manifest = self._writer.manifest
        try:
            with self._ray_pool.running(manifest) if self._ray_pool else contextlib.nullcontext():
                with self._receiving_spans(), self._monitor.running(self.folder, manifest) as sampler:
                    ending = self._send_load(on_status, sampler.start)
                self._probe_cold_starts(ending)
            if self._grader:
                self._grader.grade(self.answers, self.folder, manifest, _create_judge_run)
        finally:
            self._update_stored_prices()
            with contextlib.suppress(OSError):  # the last saved manifest stands
                self._writer.close()

    def interrupt(self) -> None:
        """Stops the run, and keeps what was measured. It is safe to call from a signal handler or another thread."""
        self._interrupted = True
        self._active_coordinator.interrupt()
        if self._grader:
            self._grader.interrupt()

    def load_result(self) -> "LoadedResult[Summary]":
        """Returns the result, computed from the folder just as `report` computes it."""
        from trilemma.analysis.summary import load_run  # the statistics are imported late, to keep the start quick

        loaded = load_run(self.folder, self._writer.manifest)
        summary = loaded.result
        if not all(part.requests.ok for part in (summary, *summary.segments.values())):
            self.advise(summary.warnings)
        return loaded

    def summary(self) -> "Summary":
        """Returns the run's summary."""
        return self.load_result().result

    def advise(self, warnings: list[Notice]) -> None:
        """Adds to the warnings the advice that only the live server and this environment can give."""
        from trilemma.analysis.warnings import replace_failure_advice

        endpoint = self._plan.endpoint
        if endpoint is None:
            return
        for warning in warnings:
            advice = None
            if warning.code == "auth":
                advice = endpoint.key_advice()
            elif warning.code in ("not_found", "rejected"):
                advice = endpoint.model_advice(list(filter(None, self._plan.models)))
            if advice:
                replace_failure_advice(warning, advice)

    def _move_to_cluster(self, config: WorkerConfig, address: str) -> WorkerConfig:
        with needs_extra("ray", "--ray"):
            from trilemma.loadgen.cluster import START_DELAY_NS, RayWorkerPool

        pool = RayWorkerPool(address, self.traffic, config.workers, config.setup)
        self._ray_pool = pool
        return dataclasses.replace(
            config,
            start=pool.start_worker,
            workers=pool.workers,
            clock_offset_ns=pool.clock_offset_ns,
            start_delay_ns=START_DELAY_NS,
        )

    def _collect_disclosure(self) -> dict[str, DisclosedFact]:
        observed = {name: DisclosedFact(text, "server") for name, text in self._plan.facts.items()}
        observed |= {name: DisclosedFact(text, "machine") for name, text in self._monitor.facts.items()}
        facts = merge_facts(observed, self._settings.executor.facts())
        if self._settings.executor.strict:
            require_disclosure(facts, model_known=None not in self._plan.models)
        return facts

    def _build_manifest(
        self, subject: dict[str, str], disclosure: dict[str, DisclosedFact], salt: str, *, simulated: bool
    ) -> Manifest:
        plan = self._plan
        traffic = plan.traffic
        slo = self._settings.slo
        description = plan.describe() | subject
        if self._monitor.process_name:
            description["process"] = self._monitor.process_name
        return Manifest(
            trilemma_version=__version__,
            source="simulated" if simulated else "measured",
            label=self._settings.run.label,
            started_unix=time.time(),
            window=traffic.window,
            raw_settings=description,
            seeds={"seed": traffic.seed, **traffic.seeds(), "salt": salt},
            prices=msgspec.to_builtins(plan.prices.get(None)),
            targets=[target.full_text for target in slo.targets],
            costs=plan.costs,
            declared=[declaration.text for declaration in slo.declared],
            margin=slo.margin,
            segments=plan.segment_entries(),
            stages=list(traffic.stages),
            bursts=list(traffic.bursts),
            executor=disclosure,
            dns_ms=plan.endpoint.route.look_up_ms if plan.endpoint else None,
            notices=[Notice("input_note", note) for note in plan.notes],
        )

    def _send_load(self, on_status: Callable[[RunStatus], None], on_start: Callable[[int], None]) -> RunEnding:
        manifest = self._writer.manifest
        budget_s = self.traffic.budget_s
        if budget_s is None:
            ending = self._coordinator.run(on_status, on_start)
            # This imports the statistics, so it comes after the load unless the stopping rule needs it.
            manifest.asked_output_tokens = requested_output_lengths(self.traffic)
            return ending

        manifest.asked_output_tokens = requested_output_lengths(self.traffic)
        fixed_warmup_s = None if self._settings.traffic.warmup_s is None else self.traffic.window.warmup_s
        stopping = EarlyStopping(self._coordinator, self.folder, manifest, budget_s, fixed_warmup_s)

        def update_and_show(status: RunStatus) -> None:
            stopping.update(status)
            on_status(dataclasses.replace(status, undecided_targets=stopping.undecided_targets))

        with contextlib.closing(stopping):
            return self._coordinator.run(update_and_show, on_start)

    def _probe_cold_starts(self, ending: RunEnding) -> None:
        """Sends single requests after idle periods. They follow the load, so the server's idle time is known."""
        count = self._settings.watch.cold_starts
        idle_s = self._settings.watch.idle_s
        if count is None or idle_s is None:
            return
        done = 0
        if ending is RunEnding.COMPLETE:
            self._notify(f"Probing cold starts: {count} x {format_ms(idle_s * 1000)} of idling, then one request.")
            for request in itertools.islice(self.traffic.probes(), count):
                self._sleep(idle_s)
                self._active_coordinator = self._coordinator.create_probe(request, done)
                if self._interrupted or self._active_coordinator.run(lambda _: None) is not RunEnding.COMPLETE:
                    break
                done += 1
        if done < count:
            message = f"Only {done} of {count} cold starts were probed, since the run stopped early. Run it again."
            self._writer.manifest.notices.append(Notice("cold_starts_missing", message))

    @contextlib.contextmanager
    def _receiving_spans(self) -> Iterator[None]:
        if self._span_receiver is None:
            yield
            return
        with self._span_receiver.running(self.folder, self._writer.manifest):
            yield
            self._notify(f"Waiting for the last spans. Then: trilemma explain {self.folder}")
            self._sleep(self._settings.tracing.otlp_wait_s)

    def _sleep(self, seconds: float) -> None:
        """Sleeps until the time has passed or the run is interrupted."""
        deadline = time.monotonic() + seconds
        left_s = seconds
        while left_s > 0 and not self._interrupted:
            time.sleep(min(left_s, 0.1))
            left_s = deadline - time.monotonic()

    def _update_stored_prices(self) -> None:
        """Stores the prices again, since they have gained those of the models that replies named."""
        manifest = self._writer.manifest
        manifest.prices = msgspec.to_builtins(self._plan.prices.get(None))
        for entry in manifest.segments:
            entry.prices = msgspec.to_builtins(self._plan.prices[entry.name])


def _create_judge_run(plan: RunPlan, folder: Path) -> Benchmark:
    return Benchmark(plan, folder, notify=lambda _: None)


def _build_spend_limiter(plan: RunPlan) -> SpendLimiter:
    limit_usd = plan.settings.run.max_spend
    spend_limiter = SpendLimiter(plan.prices, limit_usd, time.time())
    if limit_usd is None:
        return spend_limiter
    if None in plan.prices.values():
        raise InputError("--max-spend needs a price, and none is known; give --price-input and --price-output")
    traffic = plan.traffic
    sent_at_once = traffic.concurrency or 1
    if traffic.window.requests:
        sent_at_once = min(sent_at_once, traffic.window.requests)
    first_usd = sum(map(spend_limiter.worst_case_usd, itertools.islice(traffic.requests(), sent_at_once)))
    if first_usd > limit_usd:
        first = "one request" if sent_at_once == 1 else f"the first {sent_at_once:,} requests"
        raise UnaffordableError(f"--max-spend is less than {first} may cost ({format_usd(first_usd)}); raise it")
    return spend_limiter


def _build_span_receiver(plan: RunPlan) -> SpanReceiver | None:
    tracing = plan.settings.tracing
    if tracing.otlp_port is None:
        return None
    if not tracing.traceparent or (plan.endpoint and "traceparent" in plan.endpoint.headers()):
        flag = plan.settings.display_name(RunTracingSettings.otlp_port)
        raise InputError(f"{flag} needs each request's own traceparent; leave that on")
    return SpanReceiver(tracing.otlp_port)
