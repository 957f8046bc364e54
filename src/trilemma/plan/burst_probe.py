"""The highest burst that a deployment holds, from short simulations around one."""

from dataclasses import replace

import msgspec

from trilemma.capacity.simulator.scenario import Scenario
from trilemma.capacity.simulator.spec import DeploymentSpec
from trilemma.plan.screening import holds_bursts, run_lightly
from trilemma.records.manifest import Burst, RateStage, Window
from trilemma.twin.demand import Demand
from trilemma.workload.distributions import AFTER_BURST_S, apply_bursts

_FACTORS = (1.5, 2.0, 3.0, 5.0, 7.0, 10.0, 15.0, 20.0)
_USUAL_LENGTH_S, _LEAD_S, _FORECAST_LEAD_S = 60.0, 30.0, 150.0


class BurstProbe:
    """Its bursts are as long as the load's own highest, and fall where that does, or else where the load is busiest."""

    def __init__(self, scenario: Scenario) -> None:
        traffic, self._scenario = scenario.demand.traffic, scenario
        self.stated = stated = max(traffic.bursts, key=lambda own: own.factor, default=None)
        self.length_s = stated.end_s - stated.start_s if stated else _USUAL_LENGTH_S
        self._after_s, self._loads = max(AFTER_BURST_S, self.length_s), dict[tuple[float, float], Scenario]()
        highest = 2 * stated.factor if stated else _FACTORS[-3]
        self.factors = sorted(
            {*(own for own in _FACTORS if own < highest), highest, stated.factor if stated else highest}
        )
        self._trace = traffic.trace and (traffic.trace.calm or traffic.trace)
        self._start_s, self._rate = stated.start_s if stated else 0.0, traffic.rate or 0.0
        if self._trace:
            last_s = max(0.0, float(self._trace.times_s[-1]) - self.length_s - self._after_s)
            self._start_s = (
                self._start_s if stated else self._trace.busiest(self.length_s, min(_LEAD_S, last_s), last_s)
            )
            self._rate = self._trace.extra_rows(Burst(2, self._start_s, self._start_s + self.length_s)) / self.length_s
        elif not self._rate:
            within = [own for own in traffic.stages if not stated or stated.start_s <= own.start_s < stated.end_s]
            peak = max(within, key=lambda own: max(own.rate_from, own.rate_to))
            self._start_s, self._rate = (
                peak.start_s,
                max(peak.rate_from, peak.rate_to) / (stated.factor if stated else 1),
            )

    @property
    def most_requests(self) -> float:
        """That one deployment's probes may have together."""
        each = _FORECAST_LEAD_S + self._after_s + self.length_s * self.factors[-1]
        return 3 * each * self._rate * self._scenario.demand.traffic.typical.calls

    def highest(self, plan: DeploymentSpec, *, holds_the_stated: bool) -> float:
        """1 if it holds none. What it did in the load's own burst decides that factor."""
        factors, held, broken = self.factors, -1, len(self.factors)
        if self.stated:
            place = factors.index(self.stated.factor)
            held, broken = (place, broken) if holds_the_stated else (held, place)
        while broken - held > 1:
            middle = (held + broken) // 2
            held, broken = (middle, broken) if self._holds(plan, factors[middle]) else (held, middle)
        return factors[held] if held >= 0 else 1.0

    def _holds(self, plan: DeploymentSpec, factor: float) -> bool:
        rules = [own.supply.scaling.rule for own in plan.pools if own.supply.scaling]
        lead_s = _FORECAST_LEAD_S if "predictive" in rules else _LEAD_S
        lead_s = min(lead_s, self._start_s) if self._trace else lead_s
        if (factor, lead_s) not in self._loads:
            self._loads[factor, lead_s] = self._load(Burst(factor, lead_s, lead_s + self.length_s))
        moved = replace(plan.from_moment(self._start_s - lead_s, 0.0), outages=())
        return holds_bursts(run_lightly(replace(self._loads[factor, lead_s], plan=moved)))

    def _load(self, burst: Burst) -> Scenario:
        scenario, end_s = self._scenario, burst.end_s + self._after_s
        traffic, warmup_s = scenario.demand.traffic, min(_LEAD_S, scenario.demand.window.warmup_s)
        if self._trace:
            calm = self._trace.between(first_s := self._start_s - burst.start_s, first_s + end_s)
            trace = calm.with_bursts([burst], traffic.seed_of("arrivals"))
            traffic = replace(traffic, trace=trace, bursts=[burst], window=Window(warmup_s, None, len(trace)))
        else:
            stages = apply_bursts([RateStage(0.0, end_s, self._rate, self._rate)], [burst])
            traffic = replace(traffic, stages=stages, bursts=[burst], window=Window(warmup_s, end_s))
        manifest = msgspec.structs.replace(
            scenario.manifest, window=traffic.window, stages=list(traffic.stages), bursts=[burst]
        )
        return replace(
            scenario,
            demand=Demand(traffic, scenario.demand.server),
            manifest=manifest,
            setup=replace(scenario.setup, repeats=False),
        )
