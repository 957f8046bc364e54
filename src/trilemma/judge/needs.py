"""What a target needs before it can be decided. It loads no statistics library, so it can be asked at start-up."""

import math

from trilemma.judge.targets import EXCUSES, LATENCIES, SHARE, Statistic, Target

FEWEST = 10  # below this, correlation cannot be seen, so there is no upper bound
TAIL = 0.025
USUAL_DURATION_S = 60.0
USUAL_BUDGET_S = 600.0
WARMUP_SHARE = 1 / 6  # of the window
_FACTS = ("cost.total", "cost.idle", "autoscale.lag", "failover.recovery")


def longest_warmup_s(budget_s: float) -> float:
    """Of a run that sizes itself."""
    return budget_s / 4


def fewest_for_percentile(share: float) -> int:
    """With fewer values, even the largest is not 97.5% sure to lie above the true percentile."""
    return max(FEWEST, math.ceil(math.log(TAIL) / math.log(share)))


def fewest_requests(target: Target, output_tokens: float) -> int:
    """That could pass the target, if all were well inside it."""
    if target.statistic is Statistic.PERCENTILE:
        each = max(1.0, output_tokens - 1) if target.metric == "itl" else 1.0
        return max(FEWEST, math.ceil(fewest_for_percentile(target.share) / each))
    if target.name in ("quality", "goodput") and target.unit is SHARE and 0 < target.limit < 1:
        return fewest_for_percentile(target.limit)
    if target.name in ("errors", "shed", "degraded") and 0 < target.limit < 1:
        return fewest_for_percentile(1 - target.limit)
    return 1 if as_observed(target) else FEWEST


def as_observed(target: Target) -> bool:
    """A maximum, a total, or no errors or wrong answers at all: facts about this run, with no interval."""
    flawless = (target.name, target.limit) in (("errors", 0), ("shed", 0), ("degraded", 0), ("quality", 1))
    if target.name == "goodput" and target.unit is SHARE:
        return target.limit == 1
    return flawless or target.statistic is Statistic.MAX or target.name in (*_FACTS, *EXCUSES)


def unmeasured(target: Target, *, streamed: bool, priced: bool, golden: bool) -> str | None:
    """Why a run has no figure for this target."""
    if target.metric == "cost" and target.name != "cost.idle":
        return (
            None if priced else "the price is unknown; give --price-input and --price-output, or --price-replica-hour"
        )
    if target.name == "quality":
        return None if golden else "the run has no golden set; give --golden"
    if target.name in ("shed", "degraded"):
        return "no reply came from `trilemma serve`, which alone tells it; --declare states a figure from elsewhere"
    if target.metric in LATENCIES:
        return None if streamed or target.metric == "e2e" else "only streamed replies have it"
    return (
        None
        if target.metric in ("errors", "throughput", "goodput", "cache", "burst", "missed")
        else f"this run does not measure {target.name}; --declare states a figure from elsewhere"
    )
