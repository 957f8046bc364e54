"""Forecasts what a run would send and cost, and what its verdict needs, before anything is sent."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from trilemma.analysis.targets import Target, select_targets
from trilemma.analysis.verdict import min_requests_to_pass, why_unmeasurable
from trilemma.pricing.price_lists import Prices
from trilemma.units import counted, format_usd
from trilemma.workload.traffic import Segment, Traffic


class RequestsAndCost(msgspec.Struct):
    """A number of requests and their price.

    Both are null where they depend on the server's speed, and `usd` is null where no price is known.
    """

    requests: int | None
    usd: float | None


class TargetRequirement(RequestsAndCost):
    """The fewest requests with which a target can pass, or the obstacle that leaves it undecided."""

    target: str
    obstacle: str | None = None


class RunForecast(msgspec.Struct, kw_only=True):
    """What `bench --dry-run` answers.

    Prices assume the requested lengths, with every reply running to its limit and nothing cached. Where there are
    tasks, a request here is a whole task. A run with a `budget_s` chooses its own length, so its warm-up, its window
    and `most` are what it sends if it uses the whole budget.
    """

    dry_run: bool = True
    per_request_usd: float | None
    prices: str | None
    max_spend_usd: float | None
    warmup: RequestsAndCost
    measured: RequestsAndCost
    budget_s: float | None = None
    most: RequestsAndCost | None = None
    for_verdict: RequestsAndCost | None
    targets: list[TargetRequirement]
    calls_per_request: float
    window_s: float | None
    traffic: dict[str, Any] = {}
    segments: dict[str, dict[str, Any]] = {}


class SweepForecast(msgspec.Struct, kw_only=True):
    """What `sweep --dry-run` answers. Its rates follow from the server's speed, so only its bounds are known."""

    dry_run: bool = True
    budget_s: float  # the longest that it can take
    budget_is_given: bool
    replicas: int
    max_concurrency: int
    batches: bool
    fit_lengths: tuple[int, int] | None
    per_request_usd: float | None
    prices: str | None
    max_spend_usd: float | None
    most_requests: int | None
    for_verdict: RequestsAndCost | None
    targets: list[TargetRequirement]


def forecast_run(
    traffic: Traffic,
    targets: Sequence[Target],
    prices: Mapping[str | None, Prices | None],
    max_spend_usd: float | None,
    *,
    streamed: bool,
    probes: int = 0,
    hosted: bool = False,
) -> RunForecast:
    """Returns the forecast of a run. `prices` are by segment, and `probes` is the number of cold starts."""
    known_prices = [segment_prices for segment_prices in prices.values() if segment_prices]
    warmup, measured = traffic.planned()
    per_request_usd = None
    if len(known_prices) == len(prices):
        per_request_usd = _mean_cost(traffic, known_prices, measured)

    most = None
    if traffic.budget_s:
        total = None if warmup is None or measured is None else warmup + measured
        most = _with_cost(total, per_request_usd)
        if max_spend_usd is not None:
            most = _cap_at_max_spend(most, max_spend_usd, per_request_usd)

    requirements = []
    for segment in (None, *(segment for segment in traffic.segments if segment.name)):
        segment_name = segment.name if segment else None
        is_priced = prices[segment_name] is not None if segment else per_request_usd is not None
        for target in select_targets(targets, segment_name):
            obstacle = _find_missing_traffic(target, traffic, segment, probes)
            if obstacle and segment and target.segment is None:
                continue  # the target is the whole run's, and this segment has nothing for it to judge
            if not obstacle and target.name not in ("shed", "degraded"):  # only the replies will show those two
                has_golden = _count_golden_cases(traffic, segment) > 0
                obstacle = why_unmeasurable(target, streamed=streamed, priced=is_priced or hosted, golden=has_golden)
            requests = None if obstacle or target.scope == "cold" else _min_arrivals(target, traffic, segment)
            name = target._replace(segment=segment_name).full_text
            requirements.append(TargetRequirement(requests, _with_cost(requests, per_request_usd).usd, name, obstacle))

    for_verdict = None
    if requirements:
        needed = max((requirement.requests for requirement in requirements if requirement.requests), default=None)
        for_verdict = _with_cost(needed, per_request_usd)
    return RunForecast(
        per_request_usd=per_request_usd,
        prices="; ".join(dict.fromkeys(segment_prices.entry for segment_prices in known_prices)) or None,
        max_spend_usd=max_spend_usd,
        warmup=_with_cost(warmup, per_request_usd),
        measured=_with_cost(measured, per_request_usd),
        budget_s=traffic.budget_s,
        most=most,
        for_verdict=for_verdict,
        targets=requirements,
        calls_per_request=traffic.typical.calls,
        window_s=_window_seconds(traffic, measured),
    )


def find_shortfalls(forecast: RunForecast) -> Iterator[str]:
    """Yields each reason why this run will not give the verdict that its user hopes for."""
    planned = forecast.measured.requests
    for need in forecast.targets:
        if need.obstacle:
            yield f"{need.target} will be undecided: {need.obstacle}."
        elif need.requests and planned is not None and planned < need.requests:
            plans = f"its --budget allows {planned:,}" if forecast.budget_s else f"this run plans {planned:,}"
            yield f"{need.target} can pass only with {counted(need.requests, 'request')}; {plans}."

    max_spend_usd = forecast.max_spend_usd
    if max_spend_usd is None:
        return
    if forecast.budget_s:
        min_usd = forecast.for_verdict.usd if forecast.for_verdict else None
        if min_usd is not None and min_usd > max_spend_usd:
            yield f"The fewest requests for a pass may cost {format_usd(min_usd)}; raise --max-spend."
        return
    warmup_usd = forecast.warmup.usd or 0
    total_usd = warmup_usd + (forecast.measured.usd or 0)
    if total_usd > max_spend_usd:
        other_fix = ", or spend less on --warmup" if warmup_usd > max_spend_usd / 2 else ""
        yield f"The whole run may cost {format_usd(total_usd)}. To see its end, raise --max-spend{other_fix}."


def _with_cost(requests: int | None, per_request_usd: float | None) -> RequestsAndCost:
    if requests is None or per_request_usd is None:
        return RequestsAndCost(requests, None)
    return RequestsAndCost(requests, round(per_request_usd * requests, 12))


def _cap_at_max_spend(planned: RequestsAndCost, max_spend_usd: float, per_request_usd: float | None) -> RequestsAndCost:
    if planned.usd is not None and planned.usd <= max_spend_usd:
        return planned
    requests = int(max_spend_usd / per_request_usd) if per_request_usd else planned.requests
    return RequestsAndCost(requests, max_spend_usd)


def _window_seconds(traffic: Traffic, requests: int | None) -> float | None:
    if traffic.window.duration_s:
        return traffic.window.duration_s
    return float(traffic.trace.times_s[(requests or 1) - 1]) if traffic.trace else None


def _mean_cost(traffic: Traffic, prices: list[Prices], rows: int | None) -> float:
    """Returns the mean price of a request: over the trace's first rows if they have lengths, or else over a sample."""
    trace = traffic.trace
    is_plain = len(prices) == 1 and not traffic.segments[0].prompts
    if trace and is_plain and trace.input_tokens is not None and trace.output_tokens is not None:
        return float(prices[0].cost(time.time(), trace.input_tokens[:rows], trace.output_tokens[:rows]).mean())
    total = 0.0
    for number, segment_prices in enumerate(prices):
        sizes: list[tuple[int, int]] = []
        for request in traffic.sample:
            if request.segment == number:
                sizes += request.sizes()
        if sizes:
            total += float(segment_prices.cost(time.time(), *np.array(sizes).T).sum())
    return total / len(traffic.sample)


def _count_golden_cases(traffic: Traffic, segment: Segment | None) -> int:
    segments = [segment] if segment else traffic.segments
    return sum(len(part.prompts.prompts) for part in segments if part.prompts and part.prompts.is_golden)


def _find_missing_traffic(target: Target, traffic: Traffic, segment: Segment | None, probes: int) -> str | None:
    """Returns what the traffic lacks for a verdict on the target, if anything."""
    if target.name == "quality":
        cases = _count_golden_cases(traffic, segment)
        min_cases = min_requests_to_pass(target, 1)
        if 0 < cases < min_cases:
            return f"unless it fails, that takes a golden set of {min_cases:,} cases, and this one has {cases:,}"
    if target.scope == "cold":
        return None if probes else "the run has no cold starts; give --cold-starts"
    segments = [segment] if segment else traffic.segments
    if target.scope and not any(part.has_tasks for part in segments):
        return "the run has no tasks; give --turns or --calls"
    if target.metric == "burst" and not traffic.bursts:
        return "the run has no burst; give --burst"
    return None


def _min_arrivals(target: Target, traffic: Traffic, segment: Segment | None) -> int:
    """Returns the fewest arrivals of the whole run with which the target can pass."""
    sample = [request for request in traffic.sample if segment is None or traffic.segments[request.segment] is segment]
    sample = sample or list(traffic.sample)
    output_tokens = [output for request in sample for _, output in request.sizes()]
    turns = [request.steps[-1].turn for request in sample if request.steps]
    observations = {"task": len(turns), "turn": sum(turns)}.get(target.scope or "", len(output_tokens)) or len(sample)
    min_observations = min_requests_to_pass(target, sum(output_tokens) / len(output_tokens))
    share = segment.share if segment else 1
    return math.ceil(round(min_observations * len(sample) / observations / share, 6))
