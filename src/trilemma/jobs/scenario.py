"""From settings and a twin to a scenario that can be simulated."""

import time

import msgspec

from trilemma.errors import InputError
from trilemma.jobs.pricing import prices_for
from trilemma.jobs.settings import Settings
from trilemma.jobs.traffic import Workload
from trilemma.judge.targets import check_segments
from trilemma.plan.balancers import Balancer
from trilemma.plan.demand import Demand
from trilemma.plan.prediction import Scenario
from trilemma.plan.simulation import Deployment
from trilemma.records.manifest import Ending, Manifest, Notice, SegmentEntry
from trilemma.twin.stored import Fitted
from trilemma.version import __version__


def scenario_of(fitted: Fitted, settings: Settings, *, one_model: bool = True) -> Scenario:
    server = fitted.server
    workload = Workload(settings, generates=server.generates)
    traffic, parts, notes = workload.traffic, workload.parts, workload.notes
    check_segments(settings["targets"], [part.name for part in parts if part.name])
    if one_model and len(named := sorted({part["model"] or server.model or "" for part in parts})) > 1:
        raise InputError(f"the segments use different models ({', '.join(named)[:200]}), and a twin is of one")
    if server.model and parts[0]["model"] not in (None, server.model):
        notes.append(f"The twin is of {server.model}, and the settings name {parts[0]['model']}.")
    prices = [
        msgspec.to_builtins(prices_for(part, None, part["model"] or server.model, generates=server.generates))
        for part in parts
    ]
    streamed = server.streams and settings["stream"]
    subject = {"model": server.model, "stream": streamed} | ({} if server.generates else {"api": "embeddings"})
    manifest = Manifest(
        trilemma_version=__version__,
        source="simulated",
        started_unix=time.time(),
        window=traffic.window,
        settings=subject | workload.describe() | {"timeout_s": settings["timeout"]},
        prices=None if parts[0].name else prices[0],
        segments=[
            SegmentEntry(name=part.name, settings=workload.describe_segment(number), prices=prices[number])
            for number, part in enumerate(parts)
            if part.name
        ],
        stages=list(traffic.stages),
        bursts=list(traffic.bursts),
        executor=server.executor,
        notices=[Notice("input_note", note) for note in notes],
        ending=Ending.COMPLETE,
    )
    deployment = Deployment(
        replicas=settings["replicas"] or 1,
        balancer=Balancer(settings["balancer"]),
        timeout_s=settings["timeout"],
        streamed=streamed,
    )
    return Scenario(fitted, Demand(traffic, server), manifest, settings["targets"], deployment)
