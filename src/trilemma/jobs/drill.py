"""Checks a prediction of autoscaling in real time: simulated replicas on loopback, under a real load."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

from trilemma.analysis.deployment import missed_seconds
from trilemma.analysis.summary import Summary
from trilemma.capacity.simulator.scenario import Scenario
from trilemma.capacity.simulator.spec import DeploymentSpec, RequestChanges
from trilemma.errors import InputError
from trilemma.jobs.options import SERVER_KEYS
from trilemma.jobs.settings import Notify, Settings
from trilemma.loadgen.bench import Benchmark, prepare_benchmark
from trilemma.net.server import serve_in_thread
from trilemma.net.sockets import listen
from trilemma.net.url import Url
from trilemma.plan.prediction import Drilled, Prediction
from trilemma.policy.backends import Balancer
from trilemma.records.manifest import Notice, RunEnding
from trilemma.sim.cluster import Cluster, Terms
from trilemma.twin.fitted import FittedTwin

_KEPT = ("timeout", "stream", "workers", "label")
_TOLERATED, _TOLERATED_S = 0.2, 1.0


def cluster_for(scenario: Scenario) -> Cluster:
    assert scenario.plan
    demand = scenario.demand
    plan = scenario.plan.opening(demand.opening_rate)
    pool, supply = plan.pools[0], plan.pools[0].supply
    lacking = next(_beyond_a_drill(plan), None) or ("embeddings" * (not demand.server.generates))
    if lacking or not supply.scaling or not isinstance(pool.speed, FittedTwin):
        fix = f"it cannot run {lacking}" if lacking else "give --autoscale"
        raise InputError(f"--drill runs one pool of replicas with its autoscaler and its queue; {fix}")
    terms = Terms(
        fitted=pool.speed,
        replicas=supply.replicas,
        scaling=supply.scaling,
        startup_s=supply.startup_s,
        slots=pool.slots,
        balancer=pool.balancer,
        admission=plan.admission,
        first_due_s=next(demand.requests()).due_s or 0.0,
        midnight_s=demand.window.warmup_s - plan.starts_at_s,
    )
    return Cluster(terms)


def drill(
    cluster: Cluster,
    prediction: Prediction,
    settings: Settings,
    out: Path | None,
    notify: Notify,
    run: Callable[[Benchmark], None],
) -> None:
    """Sets the drill's figures beside the prediction's."""
    with serve_in_thread(listen(), cluster.handle) as url:
        aside: dict[str, object] = {key: None for key in (*SERVER_KEYS, "preset") if key not in _KEPT}
        aside |= {"url": Url.parse(url), "budget": None}
        if not any(settings[key] for key in ("duration", "requests", "stages", "burst", "trace")):
            aside["duration"] = prediction.throughput.window_s  # it must not size itself
        bench = prepare_benchmark(settings.changed(**aside), out, notify, simulated=True)
        run(bench)
    opened, found = bench.opened(), prediction.deployment
    assert found and opened.part
    measured, origin_s = opened.result, bench.traffic.window.warmup_s
    prediction.warnings += [Notice(own.code, f"Drill: {own.message}") for own in measured.warnings]
    if measured.generator.saturated or measured.ending is not RunEnding.COMPLETE:
        prediction.warnings.append(Notice("drill_failed", "The drill did not send its whole load on time."))
        prediction.exit_code = 3
        return
    lags = [own.lag_s for own in cluster.starts if own.ordered_s >= origin_s and own.ready_s < math.inf]
    pairs = {
        "lag_s": (found.lag_s, max(lags, default=None)),
        "degraded_s": (_degraded_s(prediction), _degraded_s(measured)),
        "missed_s": (found.missed_s, missed_seconds(opened.part)),
    }
    prediction.drill = {
        name: Drilled(said, seen and round(seen, 3), round(said / seen - 1, 4) if said is not None and seen else None)
        for name, (said, seen) in pairs.items()
        if (said, seen) != (None, None)
    }
    if any(abs((a or 0) - (b or 0)) > max(_TOLERATED * (b or 0), _TOLERATED_S) for a, b in pairs.values()):
        message = f"The prediction is over {_TOLERATED:.0%} off the drill. A busy machine slows simulated replicas."
        prediction.warnings.append(Notice("prediction_missed", message))


def _degraded_s(summary: Summary) -> float | None:
    return max((own.degraded_s for own in summary.bursts if own.degraded_s is not None), default=None)


def _beyond_a_drill(plan: DeploymentSpec) -> Iterator[str]:
    pool = plan.pools[0]
    parts = {
        "other pools": len(plan.pools) > 1 or pool.kind != "replicas",
        "tiers": plan.tiers,
        "a ladder": plan.degradation.rungs,
        "outages": plan.outages,
        "a warm pool": pool.supply.warm_pool,
        "priorities": len({own.priority for own in plan.standings}) > 1,
        "prefix affinity": pool.balancer is Balancer.PREFIX_AFFINITY,
        "techniques that change requests": plan.reshaping != RequestChanges(),
    }
    return (name for name, used in parts.items() if used)
