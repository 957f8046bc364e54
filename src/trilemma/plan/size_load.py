"""What a load and its throughput targets ask of the replicas, or of a quota."""

from dataclasses import replace
from functools import cached_property

import msgspec
import numpy as np

from trilemma.analysis.targets import Target, select_targets
from trilemma.capacity.simulator.scenario import Scenario
from trilemma.twin.demand import Demand, Mix, WorkEstimator, mean_mix, peak_mix


class Load:
    """The whole traffic of a scenario, or one segment of it."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.throughput_targets = [target for target in scenario.targets if is_promised_throughput(target)]

    @cached_property
    def mix(self) -> Mix:
        return mean_mix(self.scenario.demand)

    @property
    def promised(self) -> float:
        """The calls a second that the throughput targets ask for."""
        return max(map(self.calls_for, self.throughput_targets), default=0.0)

    def peak(self, work: WorkEstimator) -> Mix:
        """Returns the load's peak, or what the throughput targets ask for if that is more work."""

        def work_per_s(mix: Mix) -> float:
            return (mix.per_s or 0.0) * float(work(np.array([mix.input_tokens]), np.array([mix.output_tokens]))[0])

        busiest = peak_mix(self.scenario.demand, self.mix, work)
        return max(busiest, self.mix._replace(per_s=self.promised), key=work_per_s)

    def calls_for(self, target: Target) -> float:
        """Returns the calls a second that a throughput target asks for."""
        demand = self.scenario.demand
        if target.segment and demand.segment is None:  # the mix keeps its shares, so the whole grows with the part
            number = [segment.name for segment in demand.traffic.segments].index(target.segment)
            return Load(segment_alone(self.scenario, number)).calls_for(target) / demand.traffic.segments[number].share
        if target.name != "throughput.tokens":
            return target.limit
        if demand.server.generates:
            return target.limit / self.mix.output_tokens
        return target.limit / self.mix.input_tokens


def is_promised_throughput(target: Target) -> bool:
    """Returns whether a target asks for capacity. Sizing judges those by what the replicas can give."""
    return target.metric == "throughput" and not target.is_a_tenants


def segment_alone(scenario: Scenario, number: int) -> Scenario:
    """Returns the scenario of one segment, as if it had a pool of its own."""
    name = scenario.manifest.segments[number].name
    demand = Demand(scenario.demand.traffic, scenario.demand.server, number)
    targets = [target._replace(segment=name) for target in select_targets(scenario.targets, name)]
    manifest = msgspec.structs.replace(scenario.manifest, window=demand.window)
    return replace(scenario, demand=demand, targets=targets, manifest=manifest)
