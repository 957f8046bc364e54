"""Reduces SLO targets to the latency limits that admission control works with, in the gateway and in a simulation."""

import math
from collections.abc import Collection, Sequence

from trilemma.analysis.targets import LATENCIES, SHARE, Statistic, Target
from trilemma.policy.admission import LatencyLimits

_DEFAULT_MISS_SHARE = 0.05
_BEFORE_REASONING = 0.25  # the share of a first answer's time that may pass before any output


def tightest_limits(targets: Sequence[Target], segments: Collection[str]) -> LatencyLimits:
    """Returns the limits on a request in these segments, whose targets replace the general ones on the same metric."""
    on_latency = [
        target for target in targets if target.scope is None and (target.metric in LATENCIES or _is_goodput(target))
    ]
    applying = [target for target in on_latency if target.segment in segments]
    replaced = {target.metric for target in applying}
    applying += [target for target in on_latency if target.segment is None and target.metric not in replaced]
    ttft_s = _tightest_s(applying, "ttft")
    if first_answer_s := _tightest_s(applying, "first_answer"):
        ttft_s = min(ttft_s or math.inf, _BEFORE_REASONING * first_answer_s)
    return LatencyLimits(
        ttft_s=ttft_s,
        e2e_s=_tightest_s(applying, "e2e"),
        tpot_s=_tightest_s(applying, "tpot"),
        itl_s=_tightest_s(applying, "itl"),
        miss_share=min(map(_miss_share, applying), default=_DEFAULT_MISS_SHARE),
    )


def _tightest_s(targets: Sequence[Target], metric: str) -> float | None:
    return min((target.limit / 1000 for target in targets if target.metric == metric and target.limit), default=None)


def _miss_share(target: Target) -> float:
    """Returns the share of requests that may miss a target, which is at most that of a p95 target."""
    if _is_goodput(target):
        return min(_DEFAULT_MISS_SHARE, 1 - target.limit)
    if target.statistic is Statistic.MEAN and target.share == 1:
        return _DEFAULT_MISS_SHARE
    return min(_DEFAULT_MISS_SHARE, 1 - target.share)


def _is_goodput(target: Target) -> bool:
    """Says whether a target is on goodput as a share of the requests."""
    return target.metric == "goodput" and target.unit is SHARE
