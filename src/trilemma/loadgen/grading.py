"""Keeps a run's answers to a golden set, and scores them once the load is over.

Each distinct answer goes through its case's checks once. Those that pass and have a rubric then go to the judge, which
is a model that is called by a benchmark of its own. `quality/scoring.py` has the checks themselves.
"""

import contextlib
import hashlib
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import msgspec
from msgspec.structs import asdict

from trilemma.errors import InputError, TrilemmaError
from trilemma.loadgen.messages import ReportedAnswer
from trilemma.loadgen.plan import RunPlan
from trilemma.loadgen.settings import JUDGE_KEY_VARIABLE, EndpointSettings, Notify, RunSettings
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
from trilemma.records.manifest import JudgeUsage, Manifest, Notice
from trilemma.records.reading import AnswerScore, write_scores
from trilemma.records.record import QualityCheck
from trilemma.units import counted
from trilemma.workload.distributions import LengthDistribution
from trilemma.workload.prompt_files import PromptSet
from trilemma.workload.settings import GoldenSetSettings, TrafficSettings

if TYPE_CHECKING:
    from trilemma.analysis.summary import Summary

_MAX_STORED_CHARACTERS = 500 * 10**6
_MAX_SLOW_TIMEOUTS = 5  # after this many, checks get the short limit, or a large run would be scored for hours
_SHORT_CHECK_LIMIT_S = 0.05
_MAX_PROBLEMS_SHOWN = 3
_JUDGE_RETRIES = 3
_JUDGE_TIMEOUT_S = 120.0
_JUDGE_CONCURRENCY = 4
_JUDGE_OUTPUT_TOKENS = 2000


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


class JudgeRun(Protocol):
    """The benchmark that calls the judge. `bench.py` supplies it, since that module imports this one."""

    answers: AnswerStore

    def run(self) -> None:
        """Sends the prompts, and returns when all are answered."""

    def interrupt(self) -> None:
        """Stops sending."""

    def summary(self) -> "Summary":
        """Returns the summary of the calls."""


JudgeRunFactory = Callable[[RunPlan, Path], JudgeRun]  # from the run's plan and its folder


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
        self._judge_run: JudgeRun | None = None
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

    def grade(self, answers: AnswerStore, folder: Path, manifest: Manifest, create_judge_run: JudgeRunFactory) -> None:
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
        for distinct, mark in zip(for_judge, self._ask_judge(for_judge, manifest, create_judge_run), strict=True):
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

    def _ask_judge(
        self, answers: list[_DistinctAnswer], manifest: Manifest, create_judge_run: JudgeRunFactory
    ) -> list[Grade]:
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
                self._judge_run = create_judge_run(plan, Path(scratch, "judge"))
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
