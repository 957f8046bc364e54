"""Runs one benchmark: measures an endpoint or a function at one load, scores its answers, and stores the run.

`prepare_benchmark` checks everything and makes the run's folder, and `Benchmark.run` sends the load.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec.structs import asdict

from trilemma import __version__
from trilemma.errors import InputError, TrilemmaError, needs_extra
from trilemma.loadgen.coordinator import Coordinator, EarlyStopping, RunStatus, WorkerConfig
from trilemma.loadgen.distributor import SpendLimiter
from trilemma.loadgen.messages import ReportedAnswer
from trilemma.loadgen.monitoring import RunMonitor, SpanReceiver
from trilemma.loadgen.plan import FunctionAndLoop, RunForecast, RunPlan, find_shortfalls
from trilemma.loadgen.settings import JUDGE_KEY_VARIABLE, EndpointSettings, Notify, RunSettings, RunTracingSettings
from trilemma.protocols.request import message_text
from trilemma.quality.scoring import (
    AmbiguousNumberError,
    CheckTimeLimit,
    GoldenCase,
    Grade,
    ScoringRules,
    build_judge_messages,
    infer_decimal_mark,
    load_function,
    number_texts,
    parse_judge_reply,
)
from trilemma.records.manifest import (
    EXECUTOR_FACTS,
    DisclosedFact,
    JudgeUsage,
    Manifest,
    Notice,
    RunEnding,
    merge_facts,
    require_disclosure,
)
from trilemma.records.reading import AnswerScore, write_scores
from trilemma.records.record import QualityCheck
from trilemma.records.storage import RunWriter, check_unused
from trilemma.units import counted, format_ms, format_usd
from trilemma.workload.distributions import LengthDistribution
from trilemma.workload.prompt_files import PromptSet
from trilemma.workload.settings import GoldenSetSettings, TrafficSettings
from trilemma.workload.traffic import requested_output_lengths

if TYPE_CHECKING:
    from trilemma.analysis.summary import LoadedResult, Summary
    from trilemma.loadgen.cluster import RayWorkerPool

_TEXTS_FILE = "texts.jsonl"
_MAX_STORED_CHARACTERS = 500 * 10**6
_MAX_SLOW_TIMEOUTS = 5  # after this many, checks get the short limit, or a large run would be scored for hours
_SHORT_CHECK_LIMIT_S = 0.05
_MAX_PROBLEMS_SHOWN = 3
_JUDGE_RETRIES = 3
_JUDGE_TIMEOUT_S = 120.0
_JUDGE_CONCURRENCY = 4
_JUDGE_OUTPUT_TOKENS = 2000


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
        grader: "AnswerGrader | None" = None,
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
                self._grader.grade(self.answers, self.folder, manifest)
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


# Scoring a golden set


class StoredAnswer(msgspec.Struct, gc=False):
    """An answer to a golden set's case. `text` is None if the request failed, or if there was no room for it."""

    index: int
    segment: str | None
    case: int
    failed: bool
    truncated: bool
    text: str | None


class AnswerStore:
    """Holds the answers to score in memory. Under --keep-text, it also appends every answer to `texts_file`."""

    def __init__(self, texts_file: Path | None) -> None:
        self.to_score: list[StoredAnswer] = []
        self._texts_file = texts_file
        self._distinct_texts: dict[str, str] = {}
        self._characters = 0

    def add(self, answers: list[ReportedAnswer]) -> None:
        """Takes the answers in one of a worker's reports."""
        for answer in answers:
            if answer.case is not None:
                text = None if answer.failed else self._intern(answer.text)
                stored = StoredAnswer(answer.index, answer.segment, answer.case, answer.failed, answer.truncated, text)
                self.to_score.append(stored)
        if self._texts_file:
            lines = [
                {"index": answer.index, **answer.task_position, "prompt": answer.prompt, "answer": answer.text}
                for answer in answers
            ]
            with contextlib.suppress(OSError), self._texts_file.open("ab") as file:  # a full disk ends the run anyway
                file.write(msgspec.json.Encoder().encode_lines(lines))

    def _intern(self, text: str) -> str | None:
        """Returns the one copy that is kept of equal texts, or None if there is no room for a new one."""
        if text not in self._distinct_texts and self._characters + len(text) <= _MAX_STORED_CHARACTERS:
            self._distinct_texts[text] = text
            self._characters += len(text)
        return self._distinct_texts.get(text)


_CaseKey = tuple[str | None, int]  # a segment's name, and a case's number in its golden set


class _DistinctAnswer(NamedTuple):
    """An answer to a case. It is scored once, however many requests gave it."""

    case: _CaseKey
    text: str


def build_grader(plan: RunPlan, notify: Notify, *, contact_judge: bool = True) -> "AnswerGrader | None":
    """Returns a grader if the run has a golden set. Without `contact_judge`, the judge is not asked for its model."""
    if all(settings.golden.file is None for settings in plan.per_segment):
        return None
    return AnswerGrader(plan, notify, discover_judge=contact_judge)


class AnswerGrader:
    """Scores a run's answers once its load is over, so that no scorer or judge competes with what is being timed.

    Creating it checks every case, the scorer and the judge's settings, before any load is sent.
    """

    def __init__(self, plan: RunPlan, notify: Notify, *, discover_judge: bool) -> None:
        self._settings = plan.settings
        self._notify = notify
        self._cases: dict[_CaseKey, GoldenCase] = {}
        self._questions: dict[_CaseKey, str] = {}
        self._time_limit = CheckTimeLimit()
        self._timeouts = 0
        self._judge_run: Benchmark | None = None
        self._interrupted = False
        all_rules = []
        for segment_settings, segment in zip(plan.per_segment, plan.traffic.segments, strict=True):
            if segment_settings.golden.file is not None and segment.prompts:
                rules = _build_rules(segment_settings, segment.prompts, self._time_limit)
                self._add_cases(segment_settings.name, segment.prompts, rules)
                all_rules.append(rules)
        self._judge_model = self._settings.golden.judge_model
        if any(case.rubric for case in self._cases.values()):
            self._judge_model = RunPlan(self._judge_settings(["?"]), discover=discover_judge).models[0]
        self._rules_digest = _digest_rules(all_rules, self._judge_model)

    def interrupt(self) -> None:
        """Stops the scoring if it has begun. An earlier interruption ends only the load, whose answers are scored."""
        self._interrupted = True
        if self._judge_run:
            self._judge_run.interrupt()

    def grade(self, answers: AnswerStore, folder: Path, manifest: Manifest) -> None:
        """Writes each answer's score to the run's folder, and warns of answers that could not be scored."""
        self._interrupted = False
        marks: dict[_DistinctAnswer, Grade] = {}
        for answer in answers.to_score:
            if answer.text is None:
                continue
            distinct = _DistinctAnswer((answer.segment, answer.case), answer.text)
            if distinct not in marks:
                marks[distinct] = self._run_checks(distinct)
        manifest.raw_settings["golden_rules"] = self._rules_digest

        # The judge sees only the answers that passed their other checks, and can only take their score away.
        for_judge = [distinct for distinct, mark in marks.items() if mark.score and self._cases[distinct.case].rubric]
        for distinct, mark in zip(for_judge, self._ask_judge(for_judge, manifest), strict=True):
            if not mark.score:
                marks[distinct] = mark

        problems = Counter[str]()
        scores = []
        for answer in answers.to_score:
            mark = _find_mark(answer, marks)
            scores.append(AnswerScore(answer.index, answer.case, mark.score, mark.missed, answer.truncated))
            if mark.problem:
                problems[mark.problem] += 1
        for problem, count in problems.most_common(_MAX_PROBLEMS_SHOWN):
            manifest.notices.append(Notice("unscored", f"{counted(count, 'answer')} could not be scored: {problem}."))
        try:
            write_scores(folder, scores)
        except InputError as error:
            manifest.notices.append(Notice("unscored", f"The scores are lost: {error}."))

    def _add_cases(self, segment: str | None, prompts: PromptSet, rules: ScoringRules) -> None:
        for number, (prompt, row) in enumerate(zip(prompts.prompts, prompts.rows, strict=True)):
            key = (segment, prompts.case_of(number))
            try:
                self._cases[key] = GoldenCase.from_row(row, rules)
            except InputError as error:
                raise prompts.error(prompt.line, error) from None
            messages, _ = prompt.messages_and_fields()
            self._questions[key] = "\n\n".join(map(message_text, messages))

    def _run_checks(self, answer: _DistinctAnswer) -> Grade:
        if self._interrupted:
            return Grade(None, problem="the scoring was interrupted")
        mark = self._cases[answer.case].grade(answer.text)
        if mark.timed_out:
            self._timeouts += 1
            if self._timeouts == _MAX_SLOW_TIMEOUTS:
                self._time_limit.seconds = _SHORT_CHECK_LIMIT_S
        return mark

    def _ask_judge(self, answers: list[_DistinctAnswer], manifest: Manifest) -> list[Grade]:
        """Returns the judge's mark for each answer. The judge is called by a benchmark, as any endpoint is."""
        marks = [Grade(None, problem="the judge was not asked (--judge-limit, or an interruption)")] * len(answers)
        if not answers or self._interrupted:
            return marks
        positions = _spread_over_cases(answers)[: self._settings.golden.judge_limit]
        self._notify(f"Asking the judge about {counted(len(positions), 'answer')}.")
        prompts = []
        for position in positions:
            case, text = answers[position]
            prompts.append(
                {"messages": build_judge_messages(self._questions[case], text, self._cases[case].rubric or "")}
            )
        try:
            with tempfile.TemporaryDirectory() as scratch:
                plan = RunPlan(self._judge_settings(prompts), discover=False)
                self._judge_run = Benchmark(plan, Path(scratch, "judge"), notify=lambda _: None)
                self._judge_run.run()
                summary = self._judge_run.summary()
                replies = self._judge_run.answers.to_score
        except TrilemmaError as error:
            return [Grade(None, problem=f"the judge could not be called ({error})")] * len(answers)
        finally:
            self._judge_run = None

        usage = JudgeUsage(
            url=summary.settings.url,
            model=self._judge_model,
            requests=summary.requests.sent,
            usd=summary.cost_usd.spent,
        )
        manifest.raw_settings["judge"] = asdict(usage)
        failed = Grade(None, problem=f"the call to the judge failed ({', '.join(summary.requests.failures) or 'cut'})")
        for reply in replies:
            marks[positions[reply.index]] = failed if reply.text is None else parse_judge_reply(reply.text)
        return marks

    def _judge_settings(self, prompts: Sequence[object]) -> RunSettings:
        """Returns the settings of a run that sends each prompt to the judge, as a golden set to keep the answers."""
        golden = self._settings.golden
        endpoint = EndpointSettings(
            url=golden.judge, model=self._judge_model, retries=_JUDGE_RETRIES, timeout_s=_JUDGE_TIMEOUT_S
        )
        load = {
            TrafficSettings.concurrency: _JUDGE_CONCURRENCY,
            TrafficSettings.warmup_s: 0.0,
            TrafficSettings.output_tokens: LengthDistribution(_JUDGE_OUTPUT_TOKENS, _JUDGE_OUTPUT_TOKENS),
            TrafficSettings.requests: len(prompts),
            GoldenSetSettings.file: prompts,
        }
        settings = RunSettings(endpoint=endpoint, default_key_variable=JUDGE_KEY_VARIABLE)
        key_label = self._settings.display_name(GoldenSetSettings.judge_key_env)
        settings = settings.with_values({EndpointSettings.api_key_env: golden.judge_key_env}, label=key_label)
        return settings.with_values(load, label="--judge")


def _build_rules(settings: RunSettings, prompts: PromptSet, time_limit: CheckTimeLimit) -> ScoringRules:
    golden = settings.golden
    scorer = golden.scorer
    if isinstance(scorer, str):
        scorer = load_function(scorer, settings.display_name(GoldenSetSettings.scorer), takes=2)
    if golden.check:
        check = QualityCheck(golden.check)
    elif golden.judge:
        check = QualityCheck.JUDGE
    elif scorer:
        check = QualityCheck.SCORER
    else:
        check = QualityCheck.EXACT
    decimal = settings.trace.decimal or _detect_decimal_mark(prompts, check)
    return ScoringRules(check, golden.ignore_case, scorer, golden.judge is not None, decimal, time_limit)


def _detect_decimal_mark(prompts: PromptSet, check: QualityCheck) -> str:
    rows = zip(prompts.prompts, prompts.rows, strict=True)
    cells = ((prompt.line, text) for prompt, row in rows for text in number_texts(row, check))
    try:
        return infer_decimal_mark(cells, prompts.separator)
    except AmbiguousNumberError as error:
        raise prompts.error(error.line, error) from None


def _digest_rules(all_rules: list[ScoringRules], judge_model: str | None) -> str:
    """Returns a hash that tells whether two runs were scored alike. Runs store it, so its text must not change."""
    entries = []
    for rules in all_rules:
        scorer_name = getattr(rules.scorer, "__name__", None)
        entries.append(f"(<Check.{rules.check.name}: {rules.check.value!r}>, {rules.ignore_case!r}, {scorer_name!r})")
    text = f"([{', '.join(entries)}], {judge_model!r})"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _spread_over_cases(answers: list[_DistinctAnswer]) -> list[int]:
    """Returns the answers' positions, ordered so that each case's first answer comes before any case's second."""
    answers_seen = Counter[_CaseKey]()
    ranks = []
    for answer in answers:
        ranks.append(answers_seen[answer.case])
        answers_seen[answer.case] += 1
    return sorted(range(len(answers)), key=ranks.__getitem__)


def _find_mark(answer: StoredAnswer, marks: dict[_DistinctAnswer, Grade]) -> Grade:
    if answer.text is not None:
        return marks[_DistinctAnswer((answer.segment, answer.case), answer.text)]
    if answer.failed:
        return Grade(0.0)
    return Grade(None, problem=f"the answers passed the limit of {_MAX_STORED_CHARACTERS // 10**6} MB")
