"""From settings and a twin to a scenario that can be simulated."""

import time
from dataclasses import replace

import msgspec

from trilemma import __version__
from trilemma.analysis.overrides import select_charges, select_costs, select_prices
from trilemma.analysis.summary import Summary
from trilemma.capacity.simulator.scenario import Scenario, ScenarioOptions, is_overloaded
from trilemma.errors import InputError
from trilemma.jobs.settings import Settings
from trilemma.loadgen.plan import build_workload
from trilemma.policy.backends import Balancer
from trilemma.records.manifest import Costs, Manifest, Notice, RunEnding, SegmentEntry, Window
from trilemma.twin.demand import Demand
from trilemma.twin.fitted import FittedTwin
from trilemma.workload.traffic import requested_output_lengths

_CURVE, _CURVE_CALLS = (0.25, 0.5, 0.75, 1.0, 1.15, 1.3, 1.6, 2.0), 10_000

_OF_A_RUNS_BILL = ("monthly_requests", "pay_for", "replica_rate", "utilisation")


def scenario_of(
    fitted: FittedTwin, settings: Settings, *, one_model: bool = True, billed: bool = False, deployed: bool = False
) -> Scenario:
    """A deployment's pools bring their own prices."""
    server = fitted.server
    workload = build_workload(settings, generates=server.generates)
    traffic, parts, notes = workload.traffic, workload.parts, workload.notes
    if one_model and len(named := sorted({part["model"] or server.model or "" for part in parts})) > 1:
        raise InputError(f"the segments use different models ({', '.join(named)[:200]}), and a twin is of one")
    if server.model and parts[0]["model"] not in (None, server.model):
        notes.append(f"The twin is of {server.model}, and the settings name {parts[0]['model']}.")
    if not server.text_ratio and any(own.has_estimated_lengths for own in traffic.segments):
        fix = "Give --tokenizer, or fit a twin to a run of these prompts"
        notes.append(f"The prompts' lengths are estimated at 4 bytes a token, and so are time and cost. {fix}.")
    prices = [
        msgspec.to_builtins(select_prices(part, None, part["model"] or server.model, generates=server.generates))
        for part in parts
    ]
    streamed = server.streams and settings["stream"]
    subject = {"model": server.model, "stream": streamed} | ({} if server.generates else {"api": "embeddings"})
    costs = select_costs(settings, from_a_provider=False) if billed else None
    costs = Costs(charges=select_charges(settings)) if deployed else costs
    if deployed and (unused := [settings.place(key) for key in _OF_A_RUNS_BILL if settings.is_given(key)]):
        notes.append(f"A deployment is billed by its pools for this load, so the bill leaves out {', '.join(unused)}.")
    if not deployed and (key := next(filter(settings.has_own, ("startup", "detect_after", "failover")), None)):
        raise InputError(f"{settings.place(key)} changes nothing in a fixed fleet; add --autoscale or --outage")
    manifest = Manifest(
        trilemma_version=__version__,
        source="simulated",
        started_unix=time.time(),
        window=traffic.window,
        settings=subject | workload.describe() | {"timeout_s": settings["timeout"]},
        asked_output_tokens=requested_output_lengths(traffic),
        prices=None if parts[0].name else prices[0],
        costs=costs,
        declared=[own.text for own in settings["declared"]],
        margin=settings["margin"],
        segments=[
            SegmentEntry(name=part.name, settings=workload.describe_segment(number), prices=prices[number])
            for number, part in enumerate(parts)
            if part.name
        ],
        stages=list(traffic.stages),
        bursts=list(traffic.bursts),
        executor=server.executor,
        notices=[Notice("input_note", note) for note in notes],
        ending=RunEnding.COMPLETE,
    )
    setup = ScenarioOptions(
        replicas=settings["replicas"] or 1,
        balancer=Balancer(settings["balancer"]),
        timeout_s=settings["timeout"],
        streamed=streamed,
    )
    return Scenario(fitted, Demand(traffic, server), manifest, settings["targets"], setup)


def rate_curve(scenario: Scenario) -> list[tuple[float, Summary]]:
    """A steady load at other rates, each for the same short time, so that a chart shows how near the limit it is."""
    traffic = scenario.demand.traffic
    if not (rate := traffic.rate) or traffic.stages or scenario.plan:
        return []
    calls_a_second = rate * traffic.typical.calls
    duration_s = min(traffic.window.duration_s or (traffic.window.requests or 0) / rate, _CURVE_CALLS / calls_a_second)
    window, curve = Window(min(traffic.window.warmup_s, _CURVE_CALLS / calls_a_second), duration_s), []
    for own in (rate * factor for factor in _CURVE):
        demand = Demand(replace(traffic, rate=own, window=window), scenario.fitted.server)
        manifest = msgspec.structs.replace(
            scenario.manifest, window=window, settings=scenario.manifest.settings | {"rate": own}
        )
        curve.append((own, replace(scenario, demand=demand, manifest=manifest).run()[0]))
        if is_overloaded(curve[-1][1]) and own >= rate:
            break
    return curve
