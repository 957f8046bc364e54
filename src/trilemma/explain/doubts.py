"""What a reader must know before relying on an explanation."""

from collections.abc import Iterator, Sequence

import numpy as np

from trilemma.explain.inference import TOLERANCE
from trilemma.explain.pipeline import Pipeline
from trilemma.explain.result import Explanation
from trilemma.prices.charging import how_to_price
from trilemma.records.manifest import Notice
from trilemma.units import counted, format_share

_ENOUGH_FOR_A_TAIL, _EXACT, _NAMED = 100, 0.95, 3


def doubts_on(result: Explanation, pipelines: Sequence[Pipeline]) -> Iterator[Notice]:
    usage = pipelines[0].forest.usage
    if result.failed:
        left = "The figures are of those." if result.exit_code == 4 else "Times cover the others, and costs all."
        yield Notice("failed_traces", f"{result.failed:,} of {counted(result.traces, 'trace')} failed. {left}")
    if (count := result.types[0].e2e_ms.count or 0) < _ENOUGH_FOR_A_TAIL:
        said = "the order of stages may be luck, and p99 is the largest value"
        yield Notice("few_traces", f"With {count} traces, {said}." if count > 1 else "One trace shows one case only.")
    for own in (own for own in result.types if own.formula_fit is not None and own.formula_fit < _EXACT):
        off = f"{format_share(1 - (own.formula_fit or 0), 2)} of the traces by over {TOLERANCE:.0%}"
        yield Notice("formula_inexact", f"The formula of {own.name} misses {off}. The replayed figures do not use it.")
    if listeners := [label for own in pipelines for label in own.listeners]:
        said = "end with the model's work, and seem only to wait for it. They are kept off the critical path"
        yield Notice("listeners", f"Spans of {_some(listeners)} {said}.")
    for one, other in [pair for own in pipelines for pair in own.coupled()][:_NAMED]:
        seen = f"{one} and {other} end together, so one may stream into the other, or they may race."
        advice = (
            "Their shares and gains are worked out as if they were independent; --ignore the one that only follows."
        )
        yield Notice("coupled", f"{seen} {advice}")
    if usage.silent:
        said = "reported no tokens, so the cost is unknown, and token totals and --workload lack that part"
        yield Notice("usage_missing", f"{counted(usage.silent, 'call')} to a model {said}.")
    if usage.disagreeing:
        said = "reported fewer input or output tokens than the calls below. The calls' tokens are used"
        yield Notice("usage_disagrees", f"{counted(usage.disagreeing, 'span')} {said}.")
    if usage.unpriced:
        fix = "give --model-price, --price-input and --price-output, or --price-provider"
        yield Notice("price_unknown", f"The price of {_some(usage.unpriced)} is unknown; {fix}.")
    if usage.unpriced_usage:
        fix = how_to_price(usage.unpriced_usage[0], tier_key="--price-tier-factor", usage_key="--price-usage")
        said = f"Calls reported usage that has no price, so their cost is unknown: {_some(usage.unpriced_usage)}."
        yield Notice("usage_unpriced", f"{said} {fix}")


def doubts_on_the_answer(pipeline: Pipeline) -> Iterator[Notice]:
    spans = pipeline.forest.spans
    telling = np.unique(pipeline.of[spans.first_token >= 0]).tolist()
    wrappers = {above for own in telling for above in pipeline.lineage(own)[1:]}
    if (
        len(calls := sorted(pipeline.stages[own].label for own in telling if own not in wrappers)) > 1
        and 0 not in telling
    ):
        said = "each have a first token. That of the last call is taken; --answer-stage names another"
        yield Notice("several_first_tokens", f"{_some(calls)} {said}.")


def _some(names: Sequence[str]) -> str:
    return ", ".join(own[-60:] for own in names[:_NAMED]) + f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)
