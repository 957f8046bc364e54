"""Whatever the plan, every request is accounted for and cost adds up."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.settings import from_keywords
from tests.virtual import bare
from trilemma.capacity.builder import DeploymentBuilder, build_scenario
from trilemma.capacity.layout import DeploymentLayout
from trilemma.capacity.prediction import predict_with_records
from trilemma.twin.fitted import FittedTwin
from trilemma.units import MONTH_S

TWIN = FittedTwin(engine=bare(step_ms=8, decode_ms=1, prefill_ms=0.1, max_sequences=4, max_kv_tokens=900))
TOKENS = {"price_input": 1, "price_output": 3}
STATED = {"kind": "api", "ttft": "50ms..300ms", "tpot": "5ms"} | TOKENS
LOADS = [
    {"rate": 12, "duration": 40},
    {"rate": 3, "duration": 40, "burst": "10x for 10s at 5s"},
    {"rate": 9, "duration": 40, "max_in_flight": 9, "stream": False},
    {"concurrency": 12, "duration": 40},
    {"rate": 1.5, "duration": 40, "turns": 2, "calls": [1, 3]},
]
OUTAGES = [
    "1 replica at 3s",
    "1 replica of store at 7s",
    "region east at 9s for 4s",
    "pool gpu at 11s",
    "pool front at 20s for 1s",
]
STEPS = [
    "smaller-model 50%",
    "no-reranking",
    "shorter-prompt 30%",
    "no-tools 20",
    "cap-output 9",
    "cached-answers 30%",
    "shed",
]


def some(**strategies):
    return st.fixed_dictionaries({}, optional=strategies)


@st.composite
def deployments(draw):
    rule = draw(st.sampled_from(["none", "reactive", "predictive"]))
    scaling = {"autoscale": rule, "startup": draw(st.integers(1, 15))}
    if rule != "none":
        scaling |= {"sync_period": 2, "scale_down_window": 4, "zero_after": 3, "trend_over": 6, "max_replicas": 5}
        scaling |= draw(some(min_replicas=st.integers(0, 2), warm_pool=st.integers(1, 2), price_warm_hour=st.just(0.5)))
    pools = {"gpu": {"region": "east", "price_replica_hour": 2} | scaling, "mini": STATED | {"small": True}}
    spill = {"kind": "serverless", "region": "east", "cold_start": 3, "keep_warm": 2, "max_replicas": 3} | TOKENS
    others = {
        "west": {"price_replica_hour": 1},
        "spill": spill,
        "api": STATED | {"quota_requests": "2/s", "quota_window": 1},
    }
    pools |= draw(some(**{name: st.just(pool) for name, pool in others.items()}))
    tiers = {
        "front": {"time": "2ms", "slots": draw(st.sampled_from([6, 500])), "holds": True},
        "store": {"time": "5ms..40ms", "capacity": draw(st.sampled_from([8, 80])), "skipped_by": "no-reranking"},
    }
    tiers["store"] |= {"price_replica_hour": 0.25} | scaling
    return (
        draw(st.sampled_from(LOADS))
        | {"pools": pools, "tiers": tiers, "input_tokens": "50..900", "output_tokens": "1..60"}
        | {"segments": {"paid": {"priority": 1, "exempt": draw(st.booleans())}, "free": {}}}
        | {"ladder": [step for step in STEPS if draw(st.booleans())], "ladder_calm": 2, "ladder_climb": 0}
        | {"outages": draw(st.lists(st.sampled_from(OUTAGES), max_size=3)), "failover": draw(st.booleans())}
        | {"seed": draw(st.integers(0, 99)), "warmup": draw(st.sampled_from([0, 3])), "detect_after": 2}
        | {"timeout": draw(st.sampled_from([3, 30])), "indirect": {"logs": "10usd/month"}, "targets": "e2e.p95<2s"}
        | draw(some(queue_size=st.integers(0, 9), max_wait=st.just(1.5)))
    )


def predicted(keywords):
    stated = from_keywords(**keywords)
    builder = DeploymentBuilder(build_scenario(TWIN, stated, deployed=True), TWIN)
    scenario = builder.build_scenario(DeploymentLayout.from_settings(stated))
    return scenario, *predict_with_records(scenario)


@settings(max_examples=8)
@given(deployments())
def test_every_request_is_accounted_for(keywords):
    assert_accounted_for(keywords)


@settings(max_examples=40)
@given(deployments())
@pytest.mark.slow
def test_every_request_is_accounted_for_in_many_plans(keywords):
    assert_accounted_for(keywords)


def assert_accounted_for(keywords):
    scenario, prediction, part = predicted(keywords)
    requests = prediction.requests
    found = prediction.deployment
    table = part.calls.table
    if scenario.demand.is_fixed:
        assert requests.sent + requests.warmup == len(scenario.demand.opening)
    assert requests.sent == requests.ok + sum(requests.failures.values()) > 0
    assert requests.ok == sum(component.served or 0 for component in found.components.values())
    assert requests.sent == sum(segment.requests.sent for segment in prediction.segments.values())
    assert found.shed == requests.failures.get("shed", 0)
    assert found.degraded <= min(requests.ok, sum(found.reliefs.values()))
    assert sum(failover.lost for failover in found.failovers) >= requests.failures.get("lost", 0)
    assert ((table["e2e_ms"] > 0) & (table["e2e_ms"] - table["held_ms"] <= keywords["timeout"] * 1000 + 1e-6)).all()
    assert not (table["ttft_ms"] > table["e2e_ms"] + 1e-6).any()


@settings(max_examples=40)
@given(deployments())
@pytest.mark.slow
def test_cost_adds_up(keywords):
    _, prediction, part = predicted(keywords)
    found = prediction.deployment
    sample = part.calls
    if not prediction.requests.ok:
        assert prediction.cost_usd.per_request is None
        return
    month = prediction.cost_usd.month
    months = prediction.bill.monthly_requests / prediction.requests.sent
    assert months == pytest.approx(MONTH_S / 40, rel=0.5)
    assert month == pytest.approx(found.month_usd, abs=0.01)
    assert month == pytest.approx(
        10 + sum(component.month_usd or 0 for component in found.components.values()), abs=0.05
    )
    assert month == pytest.approx(sum(line.month for line in prediction.bill.lines), abs=0.05)
    assert month == pytest.approx(
        sum(segment.cost_usd.month or 0 for segment in prediction.segments.values()), abs=0.05
    )
    assert prediction.cost_usd.total * months == pytest.approx(month, rel=1e-3)
    assert 0 <= found.idle_month_usd <= month
    for number, (name, component) in enumerate(found.components.items()):
        course = sample.table.deployment.components[number]
        rows = sample.ok & (sample.table["pool"] == number)
        if component.kind in ("api", "serverless") and name != "answer cache":
            due = float((sample.table["input_tokens"][rows] + 3 * sample.table["output_tokens"][rows]).sum()) / 1e6
            assert component.month_usd >= due * months * (1 - 1e-3) - 0.01
            assert prediction.requests.failed or component.month_usd == pytest.approx(due * months, rel=1e-3, abs=0.01)
        elif component.kind == "replicas" and not keywords["outages"]:
            seen = np.mean((course.ready + course.starting)[keywords["warmup"] :][:40])
            assert component.mean >= seen - 0.05  # a draining replica is paid for too
            assert component.month_usd >= component.mean * 730 * keywords["pools"][name]["price_replica_hour"] - 1
