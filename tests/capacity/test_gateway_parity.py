"""One overload through the simulator and through the gateway's real dispatcher admits and sheds the same requests."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.dispatchers import URLS, VirtualDispatcher
from tests.gateways import pool, section
from tests.virtual import bare, scenario
from trilemma.capacity.spec import DeploymentSpec, PoolSpec, ScalingConfig, SegmentPolicy, StatedSpeed
from trilemma.policy.admission import QueueLimits
from trilemma.policy.backends import Balancer
from trilemma.policy.overload import DegradationStep, LadderConfig, Rung
from trilemma.twin.fitted import FittedTwin
from trilemma.workload.distributions import PauseDistribution

FIRST_TOKEN_S = 0.05
TOKEN_S = 0.01
STATED_SPEED = StatedSpeed(PauseDistribution(FIRST_TOKEN_S, FIRST_TOKEN_S), TOKEN_S)
TARGET = "ttft.p95<1s"
TENANTS = {"paid": SegmentPolicy(priority=1), "double": SegmentPolicy(weight=2), "free": SegmentPolicy()}
SEGMENTS = {"paid": {"tenant": "paid", "share": "15%"}, "double": {"tenant": "double"}, "free": {"tenant": "free"}}
DURATION_S = 60


def simulate(*pools, twin=None, rate=30, **deployment):
    """Returns the records of three tenants' requests, which take about a second each."""
    load = {"rate": rate, "duration": DURATION_S, "warmup": 0, "output_tokens": "30..160", "seed": 3}
    planned = scenario(twin or bare(), **load, segments=SEGMENTS, targets=TARGET)
    plan = DeploymentSpec(pools=pools, standings=tuple(TENANTS.values()), **deployment)
    return replace(planned, plan=plan).records().table


def replay(table, *settings, true_slots=1000, first_s=FIRST_TOKEN_S):
    """Sends the same requests to the real dispatcher, and returns them."""
    tenants = [section(f"tenants.{name}", priority=of.priority, weight=of.weight) for name, of in TENANTS.items()]
    rig = VirtualDispatcher(f'targets = ["{TARGET}"]\n', *settings, *tenants, true_slots=true_slots)
    rig.first_output_s = first_s
    for start_s, segment, tokens in zip(table["start_s"], table["segment"], table["asked_output_tokens"], strict=True):
        rig.schedule(float(start_s), rig.send, table.segments[int(segment)], first_s + (tokens - 1) * TOKEN_S)
    rig.run_until(2 * DURATION_S)
    return rig.list_requests()


def replicas(count, speed=STATED_SPEED, name="p", balancer=Balancer.LEAST_LOADED, **settings):
    return PoolSpec(name=name, speed=speed, supply=ScalingConfig(replicas=count), balancer=balancer, **settings)


def assert_same_requests(table, requests):
    """The same requests are shed, and the others wait just as long. Both outcomes must be common."""
    measured = table["start_s"] < DURATION_S
    gateway_ttft_ms = np.array([math.nan if request.ttft_s is None else request.ttft_s * 1000 for request in requests])
    np.testing.assert_allclose(table["ttft_ms"][measured], gateway_ttft_ms[measured], atol=1e-3)
    assert 0.2 < np.isnan(gateway_ttft_ms).mean() < 0.9


@pytest.mark.parametrize(
    ("limits", "admission"),
    [
        (QueueLimits(size=1000, wait_s=2), {"max_wait": "2s"}),
        (QueueLimits(size=6, wait_s=30), {"max_wait": "30s", "queue_size": 6}),
        (QueueLimits(size=1000, wait_s=None), {}),
    ],
    ids=["max_wait", "queue_size", "deadline from the target"],
)
def test_priorities_fairness_and_early_shedding_are_the_same(limits, admission):
    table = simulate(replicas(3, slots=4), admission=limits)
    assert_same_requests(table, replay(table, pool("p", *URLS[:3], slots=4), section("admission", **admission)))


def test_a_twins_engines_get_the_same_requests():
    twin = bare(step_ms=TOKEN_S * 1000, max_sequences=1)
    table = simulate(replicas(8, FittedTwin(engine=twin), slots=1), twin=twin, admission=QueueLimits(wait_s=1))
    settings = pool("p", *URLS[:8], slots=1), section("admission", max_wait="1s")
    assert_same_requests(table, replay(table, *settings, first_s=TOKEN_S))


def test_overflow_and_reserved_slots_are_the_same():
    first = replicas(2, slots=4, reserved_share=0.25, balancer=Balancer.ROUND_ROBIN)
    table = simulate(first, replicas(1, name="q", slots=3, rank=2), admission=QueueLimits(wait_s=1))
    pools = pool("p", *URLS[:2], slots=4, reserved="25%", balancer="round-robin") + pool("q", URLS[2], slots=3, rank=2)
    requests = replay(table, pools, section("admission", max_wait="1s"))
    assert_same_requests(table, requests)
    overflowed = [bool(request.grant) and request.grant.backend.startswith("q") for request in requests]
    measured = table["start_s"] < DURATION_S
    assert (np.array(overflowed) == (table["pool"] == 1))[measured].all()


def test_the_ladder_sheds_the_same_requests():
    ladder = LadderConfig(rungs=(Rung(DegradationStep.NO_TOOLS), Rung(DegradationStep.SHED)))
    table = simulate(replicas(3, slots=4), admission=QueueLimits(wait_s=5), degradation=ladder)
    settings = section("admission", max_wait="5s") + section("ladder", steps=["no-tools", "shed"])
    requests = replay(table, pool("p", *URLS[:3], slots=4), settings)
    assert_same_requests(table, requests)
    assert any(request.problem and request.problem.code == "shed" for request in requests)


@pytest.mark.slow
def test_the_adaptive_limit_sheds_the_same_requests():
    """Engines of one slot start a request at once, as the dispatcher's backends do. Those publish no metrics."""
    twin = bare(step_ms=TOKEN_S * 1000, max_sequences=1)
    adaptive = replicas(6, FittedTwin(engine=twin), adaptive_slots=True, publishes_metrics=False)
    table = simulate(adaptive, twin=twin, rate=15, admission=QueueLimits(size=1000, wait_s=None))
    assert_same_requests(table, replay(table, pool("p", *URLS[:6], slots="adaptive"), true_slots=1, first_s=TOKEN_S))
