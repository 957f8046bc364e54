"""Candidates on three axes: latency, cost and the burst that is held. The frontier is those that nothing beats."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec

from trilemma.judge.judgement import Verdict
from trilemma.judge.targets import LATENCIES, Statistic, Target
from trilemma.plan.burst_probe import BurstProbe
from trilemma.plan.deployment.blueprint import Blueprint
from trilemma.plan.prediction import Prediction
from trilemma.plan.scenario import Scenario
from trilemma.plan.screening import Miss, screen
from trilemma.records.manifest import Notice

_ALIKE_LATENCY, _ALIKE_COST = 0.05, 0.005  # differences below these decide nothing


class Candidate(msgspec.Struct, kw_only=True):
    """As the twin has it. `choices` are keys of trilemma.toml. In JSON, an infinite `latency_ms` is null."""

    name: str = ""
    choices: dict[str, object] = {}
    meets: bool
    on_frontier: bool = False
    latency_ms: float
    month_usd: float
    burst_held: float
    per_request_usd: float | None
    idle_month_usd: float | None
    missed_s: float | None
    lag_s: float | None
    shed_share: float
    degraded_share: float
    mean_replicas: float | None
    limited_by: str | None
    assumed: list[str]  # techniques whose effect was not measured
    misses: list[Miss]
    tightest: float
    verdict: Verdict | None = None  # with the twin's error, where that was worked out

    @property
    def excess(self) -> float:
        return sum(math.log(own.excess) + 0.01 for own in self.misses)


class Frontier(msgspec.Struct, kw_only=True):
    """`candidates` are in the order of their cost. `prediction` is of the one recommended, or of the nearest miss."""

    verdict: Verdict
    exit_code: int
    source: str = "simulated"
    latency: str  # the figure on that axis
    burst_s: float
    highest_burst: float  # that was tried
    recommended: Candidate | None
    nearest_miss: Candidate | None
    frontier: list[Candidate]
    candidates: list[Candidate]
    warnings: list[Notice]
    prediction: Prediction


class Assessor:
    """For one load. It can be sent to another process."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.probe, self.latency = scenario, BurstProbe(scenario), _axis(scenario)

    def __call__(self, plan: Blueprint) -> Candidate:
        found = screen(replace(self.scenario, plan=plan), self.latency)
        operation, sent = found.operation, found.sent or 1
        counts = [operation.components[name].mean or 0.0 for name in plan.sized]
        return Candidate(
            meets=not found.misses,
            latency_ms=math.inf if found.latency_ms is None else found.latency_ms,
            month_usd=math.inf if operation.month_usd is None else operation.month_usd,
            burst_held=self.probe.highest(plan, holds_the_stated=found.holds_bursts),
            per_request_usd=found.per_request_usd and float(f"{found.per_request_usd:.6g}"),
            idle_month_usd=operation.idle_month_usd,
            missed_s=operation.missed_s,
            lag_s=operation.lag_s,
            shed_share=round(operation.shed / sent, 6),
            degraded_share=round(operation.degraded / sent, 6),
            mean_replicas=round(sum(counts), 3) if counts else None,
            limited_by=operation.limited_by,
            assumed=[own.technique for own in plan.techniques if own.basis == "assumed"],
            misses=found.misses,
            tightest=round(found.tightest, 4),
        )


def unbeaten(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Of several that are alike on every axis, the first stands for all. A miss never beats one that meets."""
    kept: list[Candidate] = []
    for own in candidates:
        if not any(_is_as_good(other, own) for other in kept):
            kept = [other for other in kept if not _beats(own, other)] + [own]
    return sorted(kept, key=lambda own: own.month_usd)


def safer_than(tried: Sequence[Candidate], candidates: Iterable[Candidate]) -> Candidate | None:
    """The first of those that meet the targets with more to spare than each that was tried."""

    def is_safer(own: Candidate, other: Candidate) -> bool:
        return own.burst_held > other.burst_held or own.tightest < other.tightest * (1 - _ALIKE_LATENCY)

    return next((own for own in candidates if own.meets and all(is_safer(own, other) for other in tried)), None)


def _is_as_good(one: Candidate, other: Candidate) -> bool:
    return (
        one.meets >= other.meets
        and one.burst_held >= other.burst_held
        and one.latency_ms <= other.latency_ms * (1 + _ALIKE_LATENCY)
        and one.month_usd <= other.month_usd * (1 + _ALIKE_COST)
    )


def _beats(one: Candidate, other: Candidate) -> bool:
    no_worse = one.latency_ms <= other.latency_ms and one.month_usd <= other.month_usd
    return no_worse and one.meets >= other.meets and one.burst_held >= other.burst_held


def _axis(scenario: Scenario) -> Target:
    """The highest percentile that a target sets for the first metric that has one, since tails are what bursts move."""
    timed = [
        own for own in scenario.targets if own.metric in LATENCIES and own.scope != "cold" and not own.is_a_tenants
    ]
    streams = scenario.setup.streamed and scenario.demand.server.generates
    timed = [own for own in timed if streams or own.metric == "e2e"]

    def order(own: Target) -> tuple[bool, bool, int, float]:
        return own.statistic is not Statistic.PERCENTILE, bool(own.segment), LATENCIES.index(own.metric), -own.share

    return min(timed, key=order, default=Target.of_figure("ttft.p95" if streams else "e2e.p95"))
