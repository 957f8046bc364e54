"""The simulator's one entry point, for fixed fleets and for pools with the gateway's adaptive limit."""

from dataclasses import replace

import numpy as np
import pytest

from tests import plans
from tests.virtual import scenario
from trilemma.capacity.simulation import simulate
from trilemma.capacity.spec import DeploymentSpec, PoolSpec
from trilemma.policy.admission import QueueLimits
from trilemma.policy.backends import Balancer
from trilemma.twin.settings import Twin

SHAPE = {"input_tokens": "100..900", "output_tokens": "1..200", "warmup": 0}
COMPARED = ("start_s", "error", "ttft_ms", "e2e_ms", "gap_max_ms", "gap_count", "output_tokens", "cached_tokens")


@pytest.mark.parametrize("balancer", list(Balancer))
@pytest.mark.parametrize(
    "load",
    [
        {"rate": 40, "requests": 600, "timeout": 4},
        {"concurrency": 30, "requests": 300},
        {"rate": 3, "requests": 60, "turns": 2, "calls": [1, 3], "shared_prefix": "30%"},
    ],
)
def test_a_fixed_fleet_has_the_same_records_with_time_series_and_without(load, balancer):
    twin = Twin(max_sequences=8, max_kv_tokens=5000, ttft_jitter_ms=3, prefix_cache=True)
    planned = scenario(twin, **SHAPE, **load)
    fleet = DeploymentSpec.fixed_fleet(planned.fitted, replicas=3, balancer=balancer)
    quick = simulate(fleet, planned.demand, planned.setup)
    detailed = simulate(replace(fleet, has_time_series=True), planned.demand, planned.setup)
    assert quick.table.deployment is None
    assert set(detailed.table.deployment.components[0].ready) == {3}
    assert quick.preemptions == detailed.preemptions
    for name in COMPARED:
        np.testing.assert_allclose(quick.table[name], detailed.table[name], atol=1e-6, err_msg=name)


def run_adaptive(twin, rate, target, **pool_settings):
    """Returns the summary of one replica behind the adaptive limit, after the limit has had time to settle."""
    planned = scenario(twin, **SHAPE | {"warmup": 60}, rate=rate, duration=60, targets=target)
    adaptive = PoolSpec(name="p", speed=planned.fitted, adaptive_slots=True, **pool_settings)
    plan = DeploymentSpec(pools=(adaptive,), admission=QueueLimits(size=1000, wait_s=None))
    summary, table, _ = replace(planned, plan=plan).run()
    return summary, table


@pytest.mark.parametrize("publishes_metrics", [False, True])
def test_adaptive_slots_shed_nothing_at_half_capacity_and_hold_ttft_in_overload(publishes_metrics):
    twin = Twin(step_ms=15, max_sequences=16)
    capacity = scenario(twin, **SHAPE, concurrency=32, duration=60).run()[0].throughput.requests.per_s
    half, _ = run_adaptive(twin, capacity / 2, "ttft.p95<1s", publishes_metrics=publishes_metrics)
    over, table = run_adaptive(twin, 3 * capacity, "ttft.p95<1s", publishes_metrics=publishes_metrics)
    assert half.requests.failed == 0
    assert over.requests.ok / 60 == pytest.approx(capacity, rel=0.1)
    assert np.nanquantile(table["ttft_ms"], 0.95) < 1000


def test_adaptive_slots_hold_an_engine_without_a_limit_to_its_tpot_target():
    twin = Twin(step_ms=15, decode_ms=0.5, max_sequences=None, max_kv_tokens=None)
    summary, table = run_adaptive(twin, 22, "tpot.p95<50ms")
    later = (table["start_s"] > 60) & (table["gap_count"] > 0)
    assert np.quantile(table["gap_sum_ms"][later] / table["gap_count"][later], 0.95) < 50
    assert summary.requests.ok / 60 > 8


@pytest.mark.slow
def test_adaptive_slots_are_a_setting_and_bring_the_gateways_deadline(cli):
    flags = "--rate 30 --duration 60s --warmup 20s --target ttft.p95<1s"
    unlimited = plans.run(cli, "predict", flags)
    assert unlimited.at("latency_ms.ttft.p50") > 10_000

    adaptive = plans.run(cli, "predict", f"{flags} --slots adaptive")
    assert adaptive.at("deployment.shed") == pytest.approx(2 / 3 * 30 * 60, rel=0.1)
    assert adaptive.at("latency_ms.ttft.p95") < 1000
    assert any("max_wait" in sentence for sentence in adaptive.at("deployment.assumed"))

    sized = plans.run(cli, "size", f"{flags} --rate 25 --slots adaptive")
    assert sized.code == 0
    assert sized.at("replicas.latency") == 3


@pytest.mark.parametrize(
    "words",
    [
        ("--pool", "api kind=api ttft=100ms tpot=1ms slots=adaptive"),
        ("--tier", "store time=9ms slots=adaptive"),
        ("--slots", "adaptive", "--autoscale", "reactive", "--drill"),
    ],
)
def test_adaptive_slots_are_refused_where_they_are_not_simulated(cli, words):
    run = plans.run(cli, "predict", "--rate 1 --duration 10s", "", *words)
    assert run.code == 2
    assert "adaptive" in run.at("error")
