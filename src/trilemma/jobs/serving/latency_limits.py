"""The latency that each tenant's requests for each model are held to, from the gateway's targets."""

import math
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from trilemma.gateway.setup import ANY_MODEL, LatencyLimits, Tenant
from trilemma.judge.targets import LATENCIES, SHARE, TENANT, Statistic, Target
from trilemma.pipeline.settings import Settings as Assistant

_USUAL_MISS_SHARE = 0.05
_BEFORE_REASONING = 0.25  # the share of a first answer's time that may pass before any output


def with_latency_limits(
    tenants: Mapping[str, Tenant], targets: Sequence[Target], assistants: Mapping[str, Assistant]
) -> dict[str, Tenant]:
    """Gives each tenant its limits. Its own and a model's targets replace the gateway's on the same metric."""
    by_segment: dict[str | None, list[Target]] = {}
    for target in targets:
        if target.scope is None and (target.metric in LATENCIES or _is_share_of_goodput(target)):
            by_segment.setdefault(target.segment, []).append(target)
    by_model = {name: found for name, found in by_segment.items() if name and not name.startswith(TENANT)}
    for name, assistant in assistants.items():
        for model in assistant.answering_models if name in by_segment else ():
            by_model.setdefault(model, by_segment[name])
    general = by_segment.get(None, [])
    finished = {}
    for name, tenant in tenants.items():
        tenant_targets = by_segment.get(TENANT + name, [])
        limits = {model: _limits(general, [*tenant_targets, *found]) for model, found in by_model.items()}
        limits[ANY_MODEL] = _limits(general, tenant_targets)
        finished[name] = replace(tenant, latency_limits=limits)
    return finished


def _limits(general: Sequence[Target], specific: Sequence[Target]) -> LatencyLimits:
    replaced = {target.metric for target in specific}
    targets = [*specific, *(target for target in general if target.metric not in replaced)]
    ttft_s = _tightest_s(targets, "ttft")
    if first_answer_s := _tightest_s(targets, "first_answer"):
        ttft_s = min(ttft_s or math.inf, _BEFORE_REASONING * first_answer_s)
    return LatencyLimits(
        ttft_s=ttft_s,
        e2e_s=_tightest_s(targets, "e2e"),
        tpot_s=_tightest_s(targets, "tpot"),
        itl_s=_tightest_s(targets, "itl"),
        miss_share=min(map(_miss_share, targets), default=_USUAL_MISS_SHARE),
    )


def _tightest_s(targets: Sequence[Target], metric: str) -> float | None:
    return min((target.limit / 1000 for target in targets if target.metric == metric and target.limit), default=None)


def _miss_share(target: Target) -> float:
    """Returns the share of requests that may miss it, which is at most that of a p95 target."""
    if _is_share_of_goodput(target):
        return min(_USUAL_MISS_SHARE, 1 - target.limit)
    if target.statistic is Statistic.MEAN and target.share == 1:
        return _USUAL_MISS_SHARE
    return min(_USUAL_MISS_SHARE, 1 - target.share)


def _is_share_of_goodput(target: Target) -> bool:
    return target.metric == "goodput" and target.unit is SHARE
