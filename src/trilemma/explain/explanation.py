"""From spans to the whole answer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from trilemma.explain.asks import Change
from trilemma.explain.budgets import judgements_of
from trilemma.explain.changes import Ranking, outcome_of
from trilemma.explain.columns import Codes, Spans
from trilemma.explain.doubts import doubts_on, doubts_on_the_answer
from trilemma.explain.examples import examples_of
from trilemma.explain.figures import cost_of, figures_of, first_tokens_ms, spread, tokens_of
from trilemma.explain.first_tokens import until_first_token, with_first_tokens
from trilemma.explain.forest import Forest, forest_of, matching
from trilemma.explain.pipeline import Pipeline, Stated
from trilemma.explain.repairs import notices_of
from trilemma.explain.result import Explanation, RequestType
from trilemma.explain.stages import OTHERS
from trilemma.explain.usage import Pricing
from trilemma.judge.judgement import Judgement, Verdict, exit_code_of, overall
from trilemma.judge.targets import Target
from trilemma.records.manifest import Notice
from trilemma.units import format_ms

MOST_TYPES, _RANKED_TYPES = 20, 5


@dataclass(frozen=True, kw_only=True)
class Question:
    until: str = "root"
    answer: str | None = None
    ignored: Sequence[str] = ()
    models: Sequence[str] = ()
    changes: Sequence[Change] = ()
    targets: Sequence[Target] = ()
    pricing: Pricing = field(default_factory=Pricing)
    stated: Stated | None = None


def pipelines_of(spans: Spans, question: Question, faults: Counter[str]) -> list[Pipeline]:
    """The type with the most time in all comes first."""
    forest = forest_of(spans, question.pricing, faults, question.ignored, question.until)
    forest = with_first_tokens(forest, question.answer)
    forest = until_first_token(forest, question.answer, faults) if question.until == "first-token" else forest
    return [
        Pipeline(own, name, question.models, faults, question.stated) for name, own in _types(forest, spans, faults)
    ]


def explain(
    spans: Spans, pipelines: list[Pipeline], question: Question, faults: Counter[str], subject: str
) -> Explanation:
    sound = [own for own in pipelines if not own.failed.all()] or pipelines
    length = "ttft" if question.until == "first-token" else "e2e"
    whole = [own for own in question.targets if own.segment is None and own.metric == length]
    judgements = list(judgements_of(pipelines, question.targets))
    what_if = outcome_of(pipelines, question.changes, whole) if question.changes else None
    types = [figures_of(own) for own in pipelines]
    for found, pipeline in zip(types[:_RANKED_TYPES], pipelines, strict=False):
        ranking = Ranking(pipeline)
        found.gains, found.questions, found.ranked_on = ranking.gains(), ranking.questions(), ranking.traces
        found.budget = [own for target in whole[:3] * (len(pipelines) == 1) for own in ranking.budget(target)]
        found.examples = examples_of(pipeline, spans.trace_ids)
    for judgement in judgements:
        _advise(judgement, whole, types[0])
    usage, verdict = pipelines[0].forest.usage, overall(judgements)
    result = Explanation(
        source="measured",
        subject=subject,
        verdict=verdict,
        exit_code=4 if all(own.failed.all() for own in pipelines) else exit_code_of(verdict),
        traces=sum(own.traces for own in types),
        failed=sum(own.failed for own in types),
        spans=len(spans.key),
        until=question.until,
        formula=types[0].formula,
        e2e_ms=spread(np.concatenate([own.lengths_ms for own in sound])),
        ttft_ms=spread(np.concatenate([first_tokens_ms(own) for own in sound])),
        tokens=tokens_of(usage.tokens[np.concatenate([own.usage_rows[0] for own in pipelines])]),
        cost_usd=cost_of(pipelines),
        what_if=what_if,
        targets=judgements,
        types=types,
        repairs={code: int(count) for code, count in faults.items() if count},
        warnings=list(notices_of(faults)),
    )
    result.warnings += [*doubts_on(result, pipelines), *_unused(spans, pipelines, question)]
    result.warnings += doubts_on_the_answer(pipelines[0]) if question.answer is None else ()
    return result


def _types(forest: Forest, spans: Spans, faults: Counter[str]) -> Iterator[tuple[str, Forest]]:
    """By the root's name, and any attribute that the user named."""
    names, roots = Codes(), zip(forest.spans.name[: forest.count].tolist(), forest.numbers.tolist(), strict=True)
    kind = np.array([names[forest.names[name], spans.groups.get(number)] for name, number in roots])
    labels, order = list(names), np.argsort(-np.bincount(kind, forest.spans.end[: forest.count]), kind="stable")
    for code in order[:MOST_TYPES].tolist():
        name, group = labels[code]
        yield name + f" [{group}]" * (group is not None), forest.of_traces(kind == code)
    if len(order) > MOST_TYPES:
        faults["merged_names"] += int((rare := np.isin(kind, order[MOST_TYPES:])).sum())
        yield OTHERS, forest.of_traces(rare)


def _advise(judgement: Judgement, whole: list[Target], main: RequestType) -> None:
    if judgement.verdict is not Verdict.FAIL or judgement.infinitely_slow or judgement.segment:
        return
    enough = [own for own in main.budget if own.target == judgement.target and own.factor is not None]
    if enough and (best := max(enough, key=lambda own: own.factor or 0)) and (best.factor or 0) < 1:
        times = f"from {format_ms(best.now_ms)} to {format_ms(best.allowed_ms or 0)}"
        judgement.cause, judgement.next_step = best.stage, f"The least change that meets it: take {best.stage} {times}."
    elif main.gains and not enough and any(own.text == judgement.target for own in whole):
        lead = "No one stage can meet it. " * bool(main.budget)
        judgement.cause, judgement.next_step = main.gains[0].stage, f"{lead}Start with {main.gains[0].stage}."


def _unused(spans: Spans, pipelines: list[Pipeline], question: Question) -> Iterator[Notice]:
    names = [name for own in pipelines for stage in own.stages for name in (stage.name, stage.label)]
    for flag, patterns, known in (
        ("--ignore", question.ignored, spans.names),
        ("--model-stage", question.models, names),
    ):
        idle = [own for own in patterns if not matching(known, [own]).any()]
        yield from (Notice("no_such_stage", f"{flag} {own[:80]} matches no span.") for own in idle)
