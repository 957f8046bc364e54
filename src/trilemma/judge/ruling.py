"""Takes each target to the view that it is about, and gives the verdicts of a run or a segment."""

from functools import partial

from trilemma.judge.bursts import FEWEST_FOR_A_MISS
from trilemma.judge.gaps import judge_around_gaps
from trilemma.judge.judgement import Judgement, Verdict, unjudged
from trilemma.judge.operation_targets import rule_on_operation
from trilemma.judge.parts import Part
from trilemma.judge.sample import Sample
from trilemma.judge.targets import EXCUSES, LATENCIES, OVER_TIME, Target
from trilemma.judge.timing_error import blurs_the_limit
from trilemma.judge.verdicts import CUT_SHORT, judge

_NO_VIEW = {"cold": "the run has no cold starts", "task": "the run has no tasks", "turn": "the run has no tasks"}


def rule(part: Part, *, saturated: bool) -> list[Judgement]:
    judgements = [_rule(part, target) for target in part.targets]
    for judgement in judgements:
        judgement.segment = part.name
        if saturated and not judgement.target.startswith("quality"):
            judgement.withhold("the generator did not deliver the load")
    return judgements


def rule_on(part: Part, sample: Sample, target: Target, stage: int | None = None) -> Judgement:
    errors_judged = part.judges_errors(target.scope)
    judge_sample = partial(judge, errors_judged=errors_judged, steady=part.steady_state, limits=part.all_targets)
    judgement = judge_around_gaps(sample, target, judge_sample)
    timed = target.metric in (*LATENCIES, "goodput") and target.scope != "cold"
    timed |= target.metric == "cost" and bool(sample.run.spending.fixed_a_weight)  # they are shared by all that arrive
    if timed and judgement.verdict is Verdict.PASS and part.is_outrun(stage):
        judgement.withhold("a queue kept growing, so a longer run would be slower")
    return judgement


def _rule(part: Part, target: Target) -> Judgement:
    if target.name in (*OVER_TIME, *EXCUSES):
        judgement = _of_bursts(part, target) if target.name == "burst.degraded" else rule_on_operation(part, target)
        if target.name in EXCUSES and _has_blurred_misses(part):
            judgement.withhold("the generator's own delays blur which requests missed their limits")
        return judgement
    if (sample := part.view(target.scope)) is None:
        return unjudged(target, _NO_VIEW[target.scope or ""])
    excuses = [name for name in EXCUSES if target.is_about_service and any(o.name == name for o in part.targets)]
    calm = part.outside_degradation(sample, anywhere="missed" in excuses) if excuses else None
    judgement = rule_on(part, calm or sample, target)
    if calm is not None:
        judgement.note = "; ".join(filter(None, [f"outside the time that {excuses[-1]} counts", judgement.note]))
    return judgement


def _has_blurred_misses(part: Part) -> bool:
    return any(blurs_the_limit(sample, target) for sample, target in part.service if target.metric in LATENCIES)


def _of_bursts(part: Part, target: Target) -> Judgement:
    lengths = [burst.degraded_s for burst in part.bursts if burst.degraded_s is not None]
    if not lengths:
        needed = "a latency or errors target to say what degraded means, and requests in the burst"
        return unjudged(target, f"it needs {needed}" if part.bursts else "the run has no burst")
    judgement = unjudged(target, None)
    judgement.measured = judgement.low = judgement.high = round(max(lengths) * 1000, 3)
    judgement.verdict = Verdict.PASS if target.admits(judgement.measured) else Verdict.FAIL
    if not all(burst.recovered for burst in part.bursts):
        judgement.high, judgement.note = float("inf"), "no recovery was seen before the window ended"
        if judgement.verdict is Verdict.PASS:
            judgement.withhold(f"{judgement.note}; lengthen --duration")
    elif judgement.verdict is Verdict.PASS and min(burst.requests for burst in part.bursts) < FEWEST_FOR_A_MISS:
        judgement.withhold(f"a miss cannot be told from chance in a burst of under {FEWEST_FOR_A_MISS} requests")
    elif judgement.verdict is Verdict.PASS and not part.calls.is_whole:
        judgement.withhold(CUT_SHORT)
    return judgement
