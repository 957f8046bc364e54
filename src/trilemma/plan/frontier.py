"""Candidates on three axes: latency, cost and the burst that is held. The frontier is those that nothing beats."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import msgspec

from trilemma.analysis.targets import LATENCIES, Statistic, Target
from trilemma.analysis.verdict import Verdict
from trilemma.capacity.simulator.scenario import Scenario
from trilemma.capacity.simulator.spec import DeploymentSpec
from trilemma.plan.burst_probe import BurstProbe
from trilemma.plan.prediction import Prediction
from trilemma.plan.screening import Miss, screen
from trilemma.plan.size_load import is_promised_throughput
from trilemma.plan.size_result import month_by_token
from trilemma.plan.size_verdict import with_spares
from trilemma.plan.sizing import Reserve, Sizing, size_replicas
from trilemma.records.manifest import Costs, Notice
from trilemma.twin.demand import mean_mix
from trilemma.units import MONTH_S

_ALIKE_LATENCY = 0.05  # differences below these decide nothing
_ALIKE_COST = 0.005
RESERVE = "the headroom and the spares"
UNKNOWN_SPEED = "a known speed"


class Candidate(msgspec.Struct, kw_only=True):
    """As the twin has it. `choices` are keys of trilemma.toml. In JSON, an infinite `latency_ms` is null."""

    name: str = ""
    choices: dict[str, object] = {}
    pays_for: Literal["replicas", "tokens", "both"]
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
    mean_replicas: float | None  # paid for, with the spares
    replicas: int | None  # kept at all times, in each pool that is sized
    replicas_needed: int | None  # by the sizing rule, for a plan of this kind
    limited_by: str | None
    assumed: list[str]  # techniques whose effect was not measured
    misses: list[Miss]
    tightest: float
    verdict: Verdict | None = None  # with the twin's error, where that was worked out
    confirmed: bool = False  # it then passed every target that a simulation can judge

    @property
    def excess(self) -> float:
        return sum(math.log(miss.excess) + 0.01 for miss in self.misses)

    @property
    def has_unknown_speed(self) -> bool:
        return any(miss.target == UNKNOWN_SPEED for miss in self.misses)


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


class Proposal(NamedTuple):
    """A plan, with the size that plans of its kind need. That is None for one without replicas."""

    plan: DeploymentSpec
    sizing: Sizing | None


class Assessor:
    """For one load. It can be sent to another process."""

    def __init__(self, scenario: Scenario, reserve: Reserve) -> None:
        self._scenario = scenario
        self._reserve = reserve
        self._simulated_targets = [target for target in scenario.targets if not is_promised_throughput(target)]
        self.probe = BurstProbe(replace(scenario, targets=self._simulated_targets))
        self.latency = _axis(scenario)

    def size(self, job: tuple[DeploymentSpec, int | None]) -> Sizing:
        """Takes a plan, and the user's limit on its replicas."""
        plan, most = job
        return size_replicas(replace(self._scenario, plan=plan), self._reserve, most)

    def without_spares(self, proposal: Proposal) -> Scenario:
        """Returns a plan as it is judged: its spares are on the bill, and serve nothing."""
        plan = proposal.plan
        spares = self._spares_in(proposal)
        scenario = replace(self._scenario, plan=plan.keeping_fewer(spares))
        if plan.main:
            scenario = replace(scenario, setup=replace(scenario.setup, replicas=plan.main.supply.kept - spares))
        return with_spares(scenario, spares)

    def assess(self, proposal: Proposal) -> Candidate:
        plan = proposal.plan
        scenario = replace(self.without_spares(proposal), targets=self._simulated_targets)
        found = screen(scenario, self.latency)
        operation = found.operation
        assert operation and scenario.plan
        kept = plan.kept
        needed = proposal.sizing.needed if proposal.sizing else None
        misses = list(found.misses)
        if kept is not None and needed is not None and kept < needed:
            misses.append(Miss(RESERVE, needed, (needed + 1) / (kept + 1)))
        paid = [(operation.components[name].mean or 0.0) + self._spares_in(proposal) for name in plan.sized]
        sent = found.sent or 1
        return Candidate(
            pays_for=pays_for(plan),
            meets=not misses,
            latency_ms=math.inf if found.latency_ms is None else found.latency_ms,
            month_usd=math.inf if operation.month_usd is None else operation.month_usd,
            burst_held=self.probe.highest(scenario.plan, holds_the_stated=found.holds_bursts),
            per_request_usd=found.per_request_usd and float(f"{found.per_request_usd:.6g}"),
            idle_month_usd=operation.idle_month_usd,
            missed_s=operation.missed_s,
            lag_s=operation.lag_s,
            shed_share=round(operation.shed / sent, 6),
            degraded_share=round(operation.degraded / sent, 6),
            mean_replicas=round(sum(paid), 3) if paid else None,
            replicas=kept,
            replicas_needed=needed,
            limited_by=operation.limited_by,
            assumed=[technique.technique for technique in plan.techniques if technique.basis == "assumed"],
            misses=misses,
            tightest=round(found.tightest, 4),
        )

    def by_the_token(self) -> Candidate | None:
        """Returns an API with only the run's token prices, if there are any. Nothing shows that it is fast enough."""
        mix = mean_mix(self._scenario.demand)
        month_usd = month_by_token(self._scenario, mix, (self._scenario.manifest.costs or Costs()).charges)
        if month_usd is None or not mix.per_s:
            return None
        return Candidate(
            name="an API only, at the token prices",
            pays_for="tokens",
            meets=False,
            latency_ms=math.inf,
            month_usd=month_usd,
            burst_held=1.0,
            per_request_usd=float(f"{month_usd / (mix.per_s * MONTH_S):.6g}"),
            idle_month_usd=0.0,
            missed_s=None,
            lag_s=None,
            shed_share=0.0,
            degraded_share=0.0,
            mean_replicas=None,
            replicas=None,
            replicas_needed=None,
            limited_by=None,
            assumed=[],
            misses=[Miss(UNKNOWN_SPEED, None, 2.0)],
            tightest=0.0,
        )

    def _spares_in(self, proposal: Proposal) -> int:
        """A plan with too few replicas for all of its spares still keeps one at work."""
        kept = proposal.plan.kept
        if kept is None or proposal.sizing is None:
            return 0
        fewest_working = min(1, proposal.sizing.working)
        return max(0, min(self._reserve.spares, kept - fewest_working))


def pays_for(plan: DeploymentSpec) -> Literal["replicas", "tokens", "both"]:
    """Returns how a plan pays for its main model."""
    if plan.main is None:
        return "tokens"
    if all(pool.kind == "replicas" or pool.small for pool in plan.pools):
        return "replicas"
    return "both"


def unbeaten(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Returns the frontier. Of several that are alike on every axis, the first stands for all."""
    kept: list[Candidate] = []
    for candidate in candidates:
        if not any(_is_as_good(other, candidate) for other in kept):
            kept = [other for other in kept if not _beats(candidate, other)]
            kept.append(candidate)
    return sorted(kept, key=lambda candidate: candidate.month_usd)


def recommendable(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Returns, in their order, those that meet the targets and that no other beats, by however little."""
    meeting = [candidate for candidate in candidates if candidate.meets]
    return [
        candidate
        for candidate in meeting
        if not any(_beats(other, candidate) and not _beats(candidate, other) for other in meeting)
    ]


def safer_than(tried: Sequence[Candidate], candidates: Iterable[Candidate]) -> Candidate | None:
    """Returns the first that is confirmed already, or that has more to spare than each that was tried in vain."""

    def is_safer(own: Candidate, other: Candidate) -> bool:
        return own.burst_held > other.burst_held or own.tightest < other.tightest * (1 - _ALIKE_LATENCY)

    in_vain = [candidate for candidate in tried if not candidate.confirmed]
    for candidate in candidates:
        if candidate.confirmed or all(is_safer(candidate, other) for other in in_vain):
            return candidate
    return None


def _standing(candidate: Candidate) -> tuple[bool, bool]:
    """A miss never beats one that meets the targets, and neither beats one that passed with the twin's error."""
    return candidate.meets, candidate.confirmed


def _is_as_good(one: Candidate, other: Candidate) -> bool:
    return (
        _standing(one) >= _standing(other)
        and one.burst_held >= other.burst_held
        and one.latency_ms <= other.latency_ms * (1 + _ALIKE_LATENCY)
        and one.month_usd <= other.month_usd * (1 + _ALIKE_COST)
    )


def _beats(one: Candidate, other: Candidate) -> bool:
    """Returns whether it is no worse on any axis, and rests on no more assumed effects."""
    return (
        _standing(one) >= _standing(other)
        and one.burst_held >= other.burst_held
        and one.latency_ms <= other.latency_ms
        and one.month_usd <= other.month_usd
        and len(one.assumed) <= len(other.assumed)
    )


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
