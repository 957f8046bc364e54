"""The main job: measure an endpoint or a function at one load, keep the run, and judge it."""

import contextlib
import itertools
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import msgspec

from trilemma.errors import InputError
from trilemma.jobs.answers import Answers
from trilemma.jobs.plan import Plan
from trilemma.jobs.settings import Notify
from trilemma.jobs.staffing import Measured, on_a_cluster, staffing_for
from trilemma.jobs.watching import Watching
from trilemma.load.budget import Budget
from trilemma.load.conductor import Conductor, Pulse
from trilemma.loadgen.forecast import find_shortfalls
from trilemma.records.manifest import DisclosedFact, Manifest, Notice, RunEnding, merge_facts, require_disclosure
from trilemma.records.storage import RunWriter
from trilemma.units import format_ms, format_usd
from trilemma.version import __version__

if TYPE_CHECKING:
    from trilemma.jobs.opened import Opened
    from trilemma.jobs.receiving import Receiver
    from trilemma.judge.summary import Summary


class UnaffordableError(InputError):
    """Not even the first requests fit in --max-spend."""


class Grader(Protocol):
    def grade(self, answers: Answers, folder: Path, manifest: Manifest) -> None: ...

    def interrupt(self) -> None: ...


class Bench:
    """Building one checks all that is left to check, and makes the run folder.

    One that `drains` ends only when every request that it sent has.
    """

    def __init__(
        self,
        plan: Plan,
        out: Path | None,
        notify: Notify,
        *,
        simulated: bool = False,
        function: Measured | None = None,
        drains: bool = False,
        grading: Grader | None = None,
        answers: Answers | None = None,
    ) -> None:
        self._plan, settings = plan, plan.settings
        self._settings, self._notify, self.traffic = settings, notify, plan.traffic
        self._budget = _budget_of(plan)
        salt = secrets.token_hex(8)
        staffing, subject = staffing_for(plan, salt, function)
        staffing, self._remote = on_a_cluster(plan, staffing)
        staffing = replace(staffing, grace_s=settings["timeout"] + 1) if drains else staffing
        self._watching = Watching(settings, plan.endpoint, plan.models)
        executor, self._receiver = self._executor(), _receiver_for(plan)
        for note in (*plan.notes, *find_shortfalls(plan.forecast())):
            notify(note)
        manifest = Manifest(
            trilemma_version=__version__,
            source="simulated" if simulated else "measured",
            label=settings["label"],
            started_unix=time.time(),
            window=plan.traffic.window,
            settings=plan.describe()
            | subject
            | ({"process": self._watching.process} if self._watching.process else {}),
            seeds={"seed": plan.traffic.seed, **plan.traffic.seeds(), "salt": salt},
            prices=msgspec.to_builtins(plan.prices.get(None)),
            targets=[target.full_text for target in settings["targets"]],
            costs=plan.costs,
            declared=[own.text for own in settings["declared"]],
            margin=settings["margin"],
            segments=plan.segment_entries(),
            stages=list(plan.traffic.stages),
            bursts=list(plan.traffic.bursts),
            executor=executor,
            dns_ms=plan.endpoint.route.look_up_ms if plan.endpoint else None,
            notices=[Notice("input_note", note) for note in plan.notes],
        )
        self._writer = RunWriter(out, manifest)
        self.folder, self._grading = self._writer.path, grading
        self._answers = answers or Answers(self.folder if settings["keep_text"] else None)
        staffing = replace(staffing, on_answers=self._answers.take)
        self._conductor = self._current = Conductor(staffing, plan.traffic, self._budget, self._writer)
        self._interrupted = False

    @property
    def ending(self) -> RunEnding:
        return self._writer.manifest.ending

    @property
    def committed_usd(self) -> float:
        return self._budget.committed_usd

    def interrupt(self) -> None:
        """Safe to call from a signal handler or another thread."""
        self._interrupted = True
        self._current.interrupt()
        if self._grading:
            self._grading.interrupt()

    def run(self, on_pulse: Callable[[Pulse], None] = lambda _: None) -> None:
        try:
            with self._remote.during(self._writer.manifest) if self._remote else contextlib.nullcontext():
                with self._receiving(), self._watching.during(self._writer.path, self._writer.manifest) as watcher:
                    ending = self._run_load(on_pulse, watcher.start)
                if self._settings["cold_starts"]:
                    self._probe_cold_starts(ending)
            if self._grading:
                self._grading.grade(self._answers, self.folder, self._writer.manifest)
        finally:
            self._keep_prices()
            with contextlib.suppress(OSError):  # the last saved manifest stands
                self._writer.close()

    def _run_load(self, on_pulse: Callable[[Pulse], None], on_start: Callable[[int], None]) -> RunEnding:
        if (budget_s := self.traffic.budget_s) is None:
            ending = self._conductor.run(on_pulse, on_start)
            self._note_asked_lengths()
            return ending
        from trilemma.jobs.steering import Steering

        self._note_asked_lengths()
        warmup_s = self.traffic.window.warmup_s if self._settings.is_given("warmup") else None
        steering = Steering(self._conductor, self.folder, self._writer.manifest, budget_s, warmup_s)

        def steer(pulse: Pulse) -> None:
            steering.steer(pulse)
            on_pulse(replace(pulse, open_targets=steering.open_targets))

        with contextlib.closing(steering):
            return self._conductor.run(steer, on_start)

    def _keep_prices(self) -> None:
        """Stores the prices again, since they now hold those of the models that replies have named."""
        manifest = self._writer.manifest
        manifest.prices = msgspec.to_builtins(self._plan.prices.get(None))
        for entry in manifest.segments:
            entry.prices = msgspec.to_builtins(self._plan.prices[entry.name])

    def _note_asked_lengths(self) -> None:
        """It loads the statistics, so a run that does not need it sooner calls it after its load."""
        from trilemma.workload.traffic import requested_output_lengths

        self._writer.manifest.asked_output_tokens = requested_output_lengths(self.traffic)

    def opened(self) -> "Opened[Summary]":
        """From the folder, as `report` computes it. The statistics load only now, to keep the start quick."""
        from trilemma.jobs.opened import open_folder

        opened = open_folder(self.folder, self._writer.manifest)
        if not all(part.requests.ok for part in (opened.result, *opened.result.segments.values())):
            self.advise(opened.result.warnings)
        return opened

    def summary(self) -> "Summary":
        return self.opened().result

    @contextlib.contextmanager
    def _receiving(self) -> Iterator[None]:
        with self._receiver.during(self.folder, self._writer.manifest) if self._receiver else contextlib.nullcontext():
            yield
            if self._receiver:
                self._notify(f"Waiting for the last spans. Then: trilemma explain {self.folder}")
                self._pause(self._settings["otlp_wait"])

    def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while not self._interrupted and (left := until - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))

    def _executor(self) -> dict[str, DisclosedFact]:
        told = {name: DisclosedFact(text, "server") for name, text in self._plan.facts.items()}
        told |= {name: DisclosedFact(text, "machine") for name, text in self._watching.facts.items()}
        facts = merge_facts(told, self._settings.executor.facts())
        if self._settings["strict"]:
            require_disclosure(facts, model_known=None not in self._plan.models)
        return facts

    def _probe_cold_starts(self, ending: RunEnding) -> None:
        """After the load, so that it is known how long the server has been left alone."""
        count, idle_s, done = self._settings["cold_starts"], self._settings["idle"], 0
        if ending is RunEnding.COMPLETE:
            self._notify(f"Probing cold starts: {count} x {format_ms(idle_s * 1000)} of idling, then one request.")
        for request in itertools.islice(self.traffic.probes(), count * (ending is RunEnding.COMPLETE)):
            self._pause(idle_s)
            self._current = self._conductor.probe(request, done)
            if self._interrupted or self._current.run(lambda _: None) is not RunEnding.COMPLETE:
                break
            done += 1
        if done < count:
            message = f"Only {done} of {count} cold starts were probed, since the run stopped early. Run it again."
            self._writer.manifest.notices.append(Notice("cold_starts_missing", message))

    def advise(self, warnings: list[Notice]) -> None:
        """What only the live server and this environment can tell."""
        from trilemma.judge.warnings import advise

        if (endpoint := self._plan.endpoint) is None:
            return
        for warning in warnings:
            advice = None
            if warning.code == "auth":
                advice = endpoint.key_advice()
            elif warning.code in ("not_found", "rejected"):
                advice = endpoint.model_advice(list(filter(None, self._plan.models)))
            if advice:
                advise(warning, advice)


def _receiver_for(plan: Plan) -> "Receiver | None":
    if (port := plan.settings["otlp_port"]) is None:
        return None
    if not plan.settings["traceparent"] or (plan.endpoint and "traceparent" in plan.endpoint.headers()):
        raise InputError(f"{plan.settings.place('otlp_port')} needs each request's own traceparent; leave that on")
    from trilemma.jobs.receiving import Receiver

    return Receiver(port)


def _budget_of(plan: Plan) -> Budget:
    limit, traffic = plan.settings["max_spend"], plan.traffic
    budget = Budget(plan.prices, limit, time.time())
    if limit is not None:
        if None in plan.prices.values():
            raise InputError("--max-spend needs a price, and none is known; give --price-input and --price-output")
        at_once = min(traffic.concurrency or 1, traffic.window.requests or 10**6)
        if (first := sum(map(budget.worst_case, itertools.islice(traffic.requests(), at_once)))) > limit:
            what = "one request" if at_once == 1 else f"the first {at_once:,} requests"
            raise UnaffordableError(f"--max-spend is less than {what} may cost ({format_usd(first)}); raise it")
    return budget
