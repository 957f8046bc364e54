"""What a run would send and cost, and what its verdict needs, before anything is sent."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from trilemma.judge.needs import fewest_requests, unmeasured
from trilemma.judge.targets import Target, targets_of
from trilemma.prices.rates import Prices
from trilemma.units import counted, format_usd
from trilemma.workload.segments import Segment
from trilemma.workload.traffic import Traffic


class Outlay(msgspec.Struct):
    """Both are null where they depend on the server's speed, and `usd` where no price is known."""

    requests: int | None
    usd: float | None


class Need(Outlay):
    target: str
    obstacle: str | None = None


class Forecast(msgspec.Struct, kw_only=True):
    """Prices assume the asked lengths, with every reply running to its limit and nothing cached.

    Where there are tasks, a request here is a whole task. A run with a `budget_s` sizes itself, so its warm-up, its
    window and `most` are what it sends if it uses all of that.
    """

    dry_run: bool = True
    per_request_usd: float | None
    prices: str | None
    max_spend_usd: float | None
    warmup: Outlay
    measured: Outlay
    budget_s: float | None = None
    most: Outlay | None = None
    for_verdict: Outlay | None
    targets: list[Need]
    calls_per_request: float
    window_s: float | None
    traffic: dict[str, Any] = {}
    segments: dict[str, dict[str, Any]] = {}


def forecast(
    traffic: Traffic,
    targets: Sequence[Target],
    prices: Mapping[str | None, Prices | None],
    max_spend_usd: float | None,
    *,
    streamed: bool,
    probes: int = 0,
    hosted: bool = False,
) -> Forecast:
    known = [own for own in prices.values() if own]
    warmup, measured = traffic.planned()
    each = _mean_cost(traffic, known, measured) if len(known) == len(prices) else None

    def outlay(requests: int | None) -> Outlay:
        return Outlay(requests, None if each is None or requests is None else round(each * requests, 12))

    most = None
    if traffic.budget_s:
        most = outlay(None if warmup is None or measured is None else warmup + measured)
        if max_spend_usd is not None:
            most = _within(most, max_spend_usd, each)
    needs = []
    named = [segment for segment in traffic.segments if segment.name]
    for segment in (None, *named):
        for target in targets_of(targets, segment.name if segment else None):
            priced = prices[segment.name] is not None if segment else each is not None
            absent = _absent(target, traffic, segment, probes)
            golden = [own.prompts for own in ([segment] if segment else traffic.segments)]
            cases = sum(len(own.prompts) for own in golden if own and own.is_golden)
            if target.name == "quality" and 0 < cases < (fewest := fewest_requests(target, 1)):
                absent = f"unless it fails, that takes a golden set of {fewest:,} cases, and this one has {cases:,}"
            if not (absent and segment and target.segment is None):
                obstacle = absent or unmeasured(target, streamed=streamed, priced=priced or hosted, golden=bool(cases))
                obstacle = absent if target.name in ("shed", "degraded") else obstacle  # only the replies will tell
                least = outlay(None if obstacle or target.scope == "cold" else _fewest(target, traffic, segment))
                name = target._replace(segment=segment.name if segment else None).full_text
                needs.append(Need(least.requests, least.usd, name, obstacle))
    return Forecast(
        per_request_usd=each,
        prices="; ".join(dict.fromkeys(own.entry for own in known)) or None,
        max_spend_usd=max_spend_usd,
        warmup=outlay(warmup),
        measured=outlay(measured),
        budget_s=traffic.budget_s,
        most=most,
        for_verdict=outlay(max((need.requests for need in needs if need.requests), default=None)) if needs else None,
        targets=needs,
        calls_per_request=traffic.typical.calls,
        window_s=traffic.window.duration_s
        or (float(traffic.trace.times_s[(measured or 1) - 1]) if traffic.trace else None),
    )


def _within(outlay: Outlay, max_spend_usd: float, each_usd: float | None) -> Outlay:
    if outlay.usd is not None and outlay.usd <= max_spend_usd:
        return outlay
    return Outlay(int(max_spend_usd / each_usd) if each_usd else outlay.requests, max_spend_usd)


def _mean_cost(traffic: Traffic, prices: list[Prices], rows: int | None) -> float:
    trace, plain = traffic.trace, len(prices) == 1 and not traffic.segments[0].prompts
    if trace and plain and trace.input_tokens is not None and trace.output_tokens is not None:
        return float(prices[0].cost(time.time(), trace.input_tokens[:rows], trace.output_tokens[:rows]).mean())
    total = 0.0
    for number, own in enumerate(prices):
        if sizes := [size for request in traffic.sample if request.segment == number for size in request.sizes()]:
            total += float(own.cost(time.time(), *np.array(sizes).T).sum())
    return total / len(traffic.sample)


def _absent(target: Target, traffic: Traffic, segment: Segment | None, probes: int) -> str | None:
    if target.scope == "cold":
        return None if probes else "the run has no cold starts; give --cold-starts"
    if target.scope and not any(own.has_tasks for own in ([segment] if segment else traffic.segments)):
        return "the run has no tasks; give --turns or --calls"
    return "the run has no burst; give --burst" if target.metric == "burst" and not traffic.bursts else None


def _fewest(target: Target, traffic: Traffic, segment: Segment | None) -> int:
    """In arrivals of the whole run."""
    own = [r for r in traffic.sample if segment is None or traffic.segments[r.segment] is segment] or traffic.sample
    outputs = [output for request in own for _, output in request.sizes()]
    turns = [request.steps[-1].turn for request in own if request.steps]
    units = {"task": len(turns), "turn": sum(turns)}.get(target.scope or "", len(outputs)) or len(own)
    fewest = fewest_requests(target, sum(outputs) / len(outputs))
    return math.ceil(round(fewest * len(own) / units / (segment.share if segment else 1), 6))


def shortfalls(plan: Forecast) -> Iterator[str]:
    """Why this run will not give the verdict that the user hopes for."""
    planned, limit = plan.measured.requests, plan.max_spend_usd
    for need in plan.targets:
        if need.obstacle:
            yield f"{need.target} will be undecided: {need.obstacle}."
        elif need.requests and planned is not None and planned < need.requests:
            plans = f"its --budget allows {planned:,}" if plan.budget_s else f"this run plans {planned:,}"
            yield f"{need.target} can pass only with {counted(need.requests, 'request')}; {plans}."
    fewest_usd = plan.for_verdict.usd if plan.for_verdict else None
    if plan.budget_s and limit is not None and fewest_usd is not None and fewest_usd > limit:
        yield f"The fewest requests for a pass may cost {format_usd(fewest_usd)}; raise --max-spend."
    cost = (plan.warmup.usd or 0) + (plan.measured.usd or 0)
    if limit is not None and cost > limit and not plan.budget_s:
        warmup = ", or spend less on --warmup" if plan.warmup.usd and plan.warmup.usd > limit / 2 else ""
        yield f"The whole run may cost {format_usd(cost)}. To see its end, raise --max-spend{warmup}."
