"""Scores a run's answers once its load is over, so that no scorer or judge competes with what is being timed."""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from trilemma.errors import InputError, TrilemmaError
from trilemma.jobs.answers import Answers, Given
from trilemma.jobs.bench import Bench
from trilemma.jobs.plan import Plan
from trilemma.jobs.settings import Notify, Settings
from trilemma.loadgen.settings import JUDGE_KEY_VARIABLE, EndpointSettings, RunSettings
from trilemma.protocols.request import message_text
from trilemma.quality.checks import TimeLimit
from trilemma.quality.functions import function_named
from trilemma.quality.golden import Case, Mark, Rules, Scorer, number_texts
from trilemma.quality.judge import judge_mark, judge_messages
from trilemma.quality.numbers import AmbiguousNumberError, decimal_mark
from trilemma.records.jsonl import AnswerScore, write_scores
from trilemma.records.manifest import Manifest, Notice
from trilemma.records.record import QualityCheck
from trilemma.units import counted
from trilemma.workload.distributions import LengthDistribution
from trilemma.workload.prompt_files import PromptSet
from trilemma.workload.settings import GoldenSetSettings, TrafficSettings

_PATIENT_TIMEOUTS = 5  # after this many, checks get the short limit, or a large run would be scored for hours
_SHORT_LIMIT_S = 0.05
_Key = tuple[str | None, int, str]  # a case, and an answer to it
_JUDGE_RETRIES = 3


class Grading:
    """Building one checks every case, the scorer and the judge's settings, before any load is sent."""

    def __init__(self, plan: Plan, notify: Notify, *, contacts: bool = True) -> None:
        self._settings, self._notify = plan.settings, notify
        self._cases: dict[tuple[str | None, int], Case] = {}
        self._questions: dict[tuple[str | None, int], str] = {}
        self._judging: Bench | None = None
        self._interrupted = False
        self._time_limit = TimeLimit()
        self._timeouts = 0
        rules_seen = []
        for part, segment in zip(plan.parts, plan.traffic.segments, strict=True):
            if part["golden"] is not None and (prompts := segment.prompts):
                rules = _rules(part)._replace(time_limit=self._time_limit)
                rules = rules._replace(decimal=part["decimal"] or _decimal_mark(prompts, rules.check))
                rules_seen.append((rules.check, rules.ignore_case, getattr(rules.scorer, "__name__", None)))
                for number, (prompt, row) in enumerate(zip(prompts.prompts, prompts.rows, strict=True)):
                    try:
                        self._cases[part.name, prompts.case_of(number)] = Case.of(row, rules)
                    except InputError as error:
                        raise prompts.error(prompt.line, error) from None
                    self._questions[part.name, prompts.case_of(number)] = "\n\n".join(
                        map(message_text, prompt.parts()[0])
                    )
        self._judge_model: str | None = self._settings["judge_model"]
        self._uses_judge = any(case.rubric for case in self._cases.values())
        if self._uses_judge:
            self._judge_model = Plan(self._judge_settings(["?"]), discover=contacts).models[0]
        self._rules_digest = hashlib.sha256(repr((rules_seen, self._judge_model)).encode()).hexdigest()[:16]

    def interrupt(self) -> None:
        """The first ends the load, whose answers are still scored; another ends the scoring."""
        self._interrupted = True
        if self._judging:
            self._judging.interrupt()

    def grade(self, answers: Answers, folder: Path, manifest: Manifest) -> None:
        self._interrupted, marks = False, dict[_Key, Mark]()
        for own in answers.given:
            if own.text is not None and (key := (own.segment, own.case, own.text)) not in marks:
                stopped = Mark(None, problem="the scoring was interrupted")
                marks[key] = stopped if self._interrupted else self._mark(self._cases[key[:2]], own.text)
        manifest.settings["golden_rules"] = self._rules_digest
        if waiting := [key for key, mark in marks.items() if mark.score and self._cases[key[:2]].rubric]:
            for key, mark in zip(waiting, self._judged(waiting, manifest), strict=True):
                marks[key] = marks[key] if mark.score else mark
        found = [(own, _mark_of(own, marks)) for own in answers.given]
        for problem, count in Counter(mark.problem for _, mark in found if mark.problem).most_common(3):
            message = f"{counted(count, 'answer')} could not be scored: {problem}."
            manifest.notices.append(Notice("unscored", message))
        try:
            write_scores(
                folder, (AnswerScore(o.index, o.case, mark.score, mark.missed, o.truncated) for o, mark in found)
            )
        except InputError as error:
            manifest.notices.append(Notice("unscored", f"The scores are lost: {error}."))

    def _mark(self, case: Case, answer: str) -> Mark:
        mark = case.mark(answer)
        if mark.timed_out:
            self._timeouts += 1
            if self._timeouts == _PATIENT_TIMEOUTS:
                self._time_limit.seconds = _SHORT_LIMIT_S
        return mark

    def _judged(self, waiting: list[_Key], manifest: Manifest) -> list[Mark]:
        """The judge is called as any endpoint is. Each case's first answer comes before any case's second."""
        seen, turns = Counter[tuple[str | None, int]](), []
        for key in waiting:
            turns.append(seen[key[:2]])
            seen[key[:2]] += 1
        asked = sorted(range(len(waiting)), key=turns.__getitem__)[
            : self._settings["judge_limit"] * (not self._interrupted)
        ]
        marks = [Mark(None, problem="the judge was not asked (--judge-limit, or an interruption)")] * len(waiting)
        if not asked:
            return marks
        self._notify(f"Asking the judge about {counted(len(asked), 'answer')}.")
        keys, replies = [waiting[number] for number in asked], Answers()
        prompts = [
            {"messages": judge_messages(self._questions[k[:2]], k[2], self._cases[k[:2]].rubric or "")} for k in keys
        ]
        try:
            with tempfile.TemporaryDirectory() as scratch:
                plan = Plan(self._judge_settings(prompts), discover=False)
                self._judging = Bench(plan, Path(scratch, "judge"), lambda _: None, answers=replies)
                self._judging.run()
                summary = self._judging.summary()
        except TrilemmaError as error:
            return [Mark(None, problem=f"the judge could not be called ({error})")] * len(waiting)
        finally:
            self._judging = None
        spent = {"requests": summary.requests.sent, "usd": summary.cost_usd.spent}
        manifest.settings["judge"] = {"url": summary.settings.get("url"), "model": self._judge_model, **spent}
        failed = Mark(None, problem=f"the call to the judge failed ({', '.join(summary.requests.failures) or 'cut'})")
        for reply in replies.given:
            marks[asked[reply.index]] = failed if reply.text is None else judge_mark(reply.text)
        return marks

    def _judge_settings(self, prompts: Sequence[object]) -> Settings:
        golden = self._settings.golden
        endpoint = EndpointSettings(url=golden.judge, model=self._judge_model, retries=_JUDGE_RETRIES, timeout_s=120.0)
        traffic = {
            TrafficSettings.concurrency: 4,
            TrafficSettings.warmup_s: 0.0,
            TrafficSettings.output_tokens: LengthDistribution(2000, 2000),
            TrafficSettings.requests: len(prompts),
            GoldenSetSettings.file: prompts,
        }
        settings = RunSettings(endpoint=endpoint, default_key_variable=JUDGE_KEY_VARIABLE)
        key_label = self._settings.display_name(GoldenSetSettings.judge_key_env)
        settings = settings.with_values({EndpointSettings.api_key_env: golden.judge_key_env}, label=key_label)
        return settings.with_values(traffic, label="--judge")


def _mark_of(own: Given, marks: dict[_Key, Mark]) -> Mark:
    if own.text is None:
        return Mark(0.0) if own.failed else Mark(None, problem="the answers passed the limit of 500 MB")
    return marks[own.segment, own.case, own.text]


def _decimal_mark(prompts: PromptSet, check: QualityCheck) -> str:
    rows = zip(prompts.prompts, prompts.rows, strict=True)
    cells = ((prompt.line, text) for prompt, row in rows for text in number_texts(row, check))
    try:
        return decimal_mark(cells, prompts.separator)
    except AmbiguousNumberError as error:
        raise prompts.error(error.line, error) from None


def _rules(settings: Settings) -> Rules:
    scorer = settings["scorer"] and _scorer(settings["scorer"], settings.place("scorer"))
    usual = QualityCheck.JUDGE if settings["judge"] else QualityCheck.SCORER if scorer else QualityCheck.EXACT
    check = QualityCheck(settings["golden_check"] or usual)
    return Rules(check, settings["golden_ignore_case"], scorer, bool(settings["judge"]))


def _scorer(name: str | Callable[..., object], place: str) -> Scorer:
    return name if callable(name) else function_named(name, place, takes=2)
