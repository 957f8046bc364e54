"""The dispatcher's decisions, on a virtual clock."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.dispatchers import MIDNIGHT, URLS, VirtualDispatcher, load_setup
from tests.gateways import pool, section
from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.messages import AttemptFailure
from trilemma.policy.limits import Amount, Limits, RateLimit
from trilemma.pricing.price_lists import Prices, TokenRates
from trilemma.protocols.failures import ErrorCause
from trilemma.records.record import Failure

TARGET = 'targets = ["ttft.p95<1s"]\n'
CLASSES = section("tenants.high", priority=1, targets=["ttft.p95<500ms"]) + section("tenants.low")


def varied(rng):
    return rng.uniform(0.5, 1.5)


def served(requests):
    return [request for request in requests if request.ttft_s is not None]


@pytest.mark.slow
@pytest.mark.parametrize("slots", [16, "adaptive", "unlimited"])
def test_at_three_times_capacity_priority_keeps_its_target_only_with_admission(slots):
    rig = VirtualDispatcher(TARGET, pool("p", URLS[0], slots=slots), CLASSES, true_slots=16)
    rig.schedule_load("high", 4, 0, 200, varied)
    rig.schedule_load("low", 44, 0, 200, varied)
    rig.run_until(700)
    high = [np.inf if request.ttft_s is None else request.ttft_s for request in rig.list_requests("high", 50)]
    good = (
        sum(
            request.ttft_s < (0.5 if request.tenant == "high" else 1) for request in served(rig.list_requests(since=50))
        )
        / 150
    )
    holds = np.quantile(high, 0.95, method="higher") < 0.5
    is_limited = slots != "unlimited"
    assert holds == is_limited
    assert (good > 0.9 * 16) == is_limited


def test_what_cannot_be_served_in_time_is_mostly_refused_at_once():
    rig = VirtualDispatcher(pool("p", URLS[0], slots=8), section("admission", max_wait="2s"))
    rig.schedule_load("", 24, 0, 100, varied)
    rig.run_until(110)
    refused = [request for request in rig.list_requests(since=5) if request.problem]
    assert sum(request.ended_s == request.arrived_s for request in refused) > 0.9 * len(refused) > 1000
    assert all(request.problem.retry_after_s >= 1 and request.ended_s - request.arrived_s < 2.06 for request in refused)
    assert 1.5 < max(request.ttft_s for request in served(rig.list_requests())) <= 2.05


@pytest.mark.parametrize("slots", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_tenants_share_slot_time_by_weight_however_much_they_send(slots):
    tenants = section("tenants.loud") + section("tenants.long") + section("tenants.double", weight=2)
    rig = VirtualDispatcher(pool("p", URLS[0], slots=slots), tenants, section("admission", max_wait="30s"))
    for name, rate, hold_s in (("loud", 10, 0.5), ("long", 1, 2.0), ("double", 2, 1.0)):
        rig.schedule_load(name, rate * slots, 0, 300, lambda _, fixed_s=hold_s: fixed_s)
    rig.run_until(300)
    slot_share = Counter()
    for request in served(rig.list_requests()):
        slot_share[request.tenant] += request.hold_s / 300 / slots
    assert slot_share == pytest.approx({"loud": 0.25, "long": 0.25, "double": 0.5}, abs=0.03)


@pytest.mark.slow
def test_a_quiet_tenant_is_not_held_up_by_a_flood_or_by_its_own_past():
    rig = VirtualDispatcher(pool("p", URLS[0], slots=8), section("tenants.quiet"), section("tenants.flood"))
    rig.schedule_load("quiet", 7, 0, 100)
    rig.schedule_load("quiet", 1, 100, 200)
    rig.schedule_load("flood", 100, 100, 200)
    rig.run_until(220)
    assert all(request.ttft_s is not None and request.ttft_s < 2.1 for request in rig.list_requests("quiet", 103))


def test_reserved_slots_are_free_for_the_highest_priority():
    rig = VirtualDispatcher(pool("p", URLS[0], slots=8, reserved="25%"), CLASSES)
    low = [rig.send("low", 100) for _ in range(8)]
    rig.run_until(1)
    high = rig.send("high")
    rig.run_until(2)
    assert len(served(low)) == 6
    assert high.ttft_s == pytest.approx(0.05)


@pytest.mark.slow
@pytest.mark.parametrize("true_slots", [1, 6, pytest.param(50, marks=pytest.mark.slow)])
def test_adaptive_slots_find_the_backends_capacity_and_follow_them(true_slots):
    rig = VirtualDispatcher(pool("p", URLS[0], slots="adaptive"), true_slots=true_slots)
    backend = rig.dispatcher.pools["p"].backends[0]
    rig.schedule_load("", 6 * true_slots, 0, 1200 / true_slots**0.5, varied)
    for third, truth in enumerate((true_slots, 2 * true_slots, true_slots), 1):
        rig.true_slots = truth
        seen = []
        for share in np.linspace(third - 0.3, third, 20):
            rig.run_until(400 * share / true_slots**0.5)
            seen.append(backend.slots)
        assert 0.85 * truth <= np.median(seen) <= 1.3 * truth + 1


@pytest.mark.slow
def test_adaptive_slots_do_not_collapse_when_prompts_grow():
    rig = VirtualDispatcher(pool("p", URLS[0], slots="adaptive"), true_slots=20)
    rig.schedule_load("", 40, 0, 300, varied)
    rig.run_until(100)
    rig.first_output_s = 0.4
    rig.run_until(300)
    assert len(served(rig.list_requests(since=200))) > 0.85 * 20 * 90


def test_the_ladder_climbs_under_pressure_and_comes_down_after_it():
    steps = section("ladder", steps=["no-tools", "cap-output 8", "shed"])
    rig = VirtualDispatcher(
        pool("p", URLS[0], slots=8, models=["m"]), pool("other", URLS[1], slots=8, models=["o"]), steps
    )
    rig.schedule_load("", 2, 0, 100)
    rig.schedule_load("", 30, 10, 30)
    rungs = []
    for second in range(100):
        rig.run_until(second)
        rungs.append(len(rig.dispatcher.pressure.active_rungs((rig.dispatcher.pools["p"],))))
        untouched = rig.send(model="o")
        rig.run_until(second + 0.1)
        assert untouched.grant.rungs == ()
    changes = [count for before, count in itertools.pairwise(rungs) if count != before]
    assert changes == [1, 2, 3, 2, 1, 0]
    assert rungs[10] == 0
    assert rungs[20] == 3
    assert rungs[40] == 3
    assert any(request.problem and request.problem.code == "shed" for request in rig.list_requests())


def test_desired_replicas_count_what_was_shed():
    rig = VirtualDispatcher(pool("p", *URLS[:2], slots=8), section("admission", max_wait="100ms"))
    rig.schedule_load("", 56, 0, 60)
    rig.run_until(60)
    assert rig.dispatcher.pools["p"].desired_replicas() in (10, 11)
    rig.run_until(100)
    assert rig.dispatcher.pools["p"].desired_replicas() == 1


def test_a_request_that_was_admitted_is_not_shed_when_it_fails_over():
    rig = VirtualDispatcher(pool("p", *URLS[:2], slots=1), section("admission", max_wait="10ms", queue_size=0))
    rig.choose_failure = lambda request: (
        AttemptFailure(Failure.CUT, "") if request.grant.backend.endswith(":2") else None
    )
    first = rig.send(hold_s=30)
    second = rig.send()
    rig.run_until(40)
    assert (first.ended_s, second.ttft_s) == (30, pytest.approx(30.05))


class LateLedger(Ledger):
    """Answers later, as a shared ledger does."""

    rig = None

    def take(self, name, wanted, then):
        self.rig.schedule(self.rig.now + 0.02, Ledger.take, self, name, wanted, then)


LIMITED = {"budget": "0.004usd/day", "max_in_flight": 4, "quota_requests": "5/s", "quota_tokens": "200/s"}


def plan(variant):
    prices = {"price_input": 10, "price_output": 10}
    return (
        pool("a", *URLS[variant : variant + 2], slots=2 - variant, **prices)
        + pool("b", URLS[5], rank=2, slots="adaptive", spend_cap="0.001usd/day", quota_requests="2/s", **prices)
        + pool(f"c{variant}", URLS[6], standby=True, slots=1, **prices)
        + section("tenants.x", priority=variant, **LIMITED)
        + section("tenants.y", weight=2)
        + section("admission", queue_size=3, max_wait="1s")
        + section("ladder", steps=["no-tools", "shed"], climb="0")
    )


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(st.integers(0, 10**6), st.sampled_from([Ledger, LateLedger]))
def test_whatever_happens_limits_hold_and_nothing_leaks(seed, ledger):
    rng = random.Random(seed)
    rig = VirtualDispatcher(plan(0), ledger=ledger)
    dispatcher = rig.dispatcher
    rig.ledger.rig = rig
    plans = [load_setup(plan(variant)) for variant in (0, 1)]
    faults = [
        AttemptFailure(Failure.CUT, ""),
        AttemptFailure(Failure.QUOTA, "", cooldown_s=0.5),
        AttemptFailure(Failure.NOT_FOUND, "", ErrorCause.UNSUPPORTED),
    ]
    rig.choose_failure = lambda _: rng.choice(faults) if rng.random() < 0.3 else None
    backends = set()
    for _ in range(300):
        backends.update(dispatcher.backends())
        chance = rng.random()
        if chance < 0.6:
            rig.send(rng.choice("xy"), rng.uniform(0.01, 2))
        elif chance < 0.8 and rig.requests:
            rig.finish(rng.choice(rig.list_requests()[-8:]), Failure.CANCELLED)
        elif chance < 0.9:
            dispatcher.note_health(
                rng.choice(sorted(backends, key=lambda backend: backend.name)), rng.choice([None, "down"])
            )
        elif chance < 0.93:
            dispatcher.configure(rng.choice(plans))
        rig.run_until(rig.now + rng.expovariate(15))
        accounts = rig.ledger.accounts
        assert accounts["tenant:x"].in_flight <= 4
        assert all(len(backend.tickets) <= 2 for backend in backends if backend.pool.name == "a")
    rig.run_until(rig.now + 200)
    assert rig.ledger.spent_usd("tenant:x")["day"] <= 0.004 + 1e-9
    assert rig.ledger.spent_usd("pool:b")["day"] <= 0.001 + 1e-9
    assert dispatcher.tickets == {}
    assert len(dispatcher.queue) == 0
    assert dispatcher.queue.lines == {}
    assert not any(account.in_flight or account.reserved_usd for account in rig.ledger.accounts.values())
    assert not any(backend.tickets or backend.breaker.probes or backend.pool.in_flight for backend in backends)


def test_a_denied_request_takes_from_no_limit():
    ledger = Ledger(lambda: MIDNIGHT)
    denials = []
    ledger.configure({"t": Limits(requests=RateLimit(2, 60), tokens=RateLimit(100, 60))})
    for tokens in (80, 80, 80, 20, 1):
        ledger.take("t", Amount(1, tokens), denials.append)
    assert [denial and denial.limit for denial in denials] == [None, "tokens", "tokens", None, "requests"]
    assert denials[1].wait_s == pytest.approx(36)


@given(st.lists(st.integers(0, 3000), min_size=6, max_size=6), st.sampled_from([0, 99, 100]), st.booleans())
def test_the_cost_of_one_request_is_that_of_a_column(counts, at, for_an_hour):
    base = {"input": 3, "output": 15, "cached": 0.3, "cache_write": 4, "reasoning": 20, "per_request": 0.01}
    later = TokenRates(
        from_unix=100, above_input=1000, cache_write_1h=9 if for_an_hour else None, **base | {"input": 6}
    )
    prices = Prices("", [TokenRates(**base), later], 0.1)
    assert prices.cost_of_one(at, *counts) == pytest.approx(float(prices.cost(at, *counts)))


def test_a_pools_quota_goes_by_priority_and_a_large_request_does_not_close_it():
    rig = VirtualDispatcher(pool("p", URLS[0], quota_tokens="100k/min"), CLASSES)
    requests = []
    for tenant, tokens in (("low", 20_000), ("low", 49_000), ("high", 10)):
        requests.append(rig.send(tenant, 100, tokens=tokens))
        rig.run_until(rig.now + 0.01)
    assert [bool(request.grant) for request in requests] == [True, False, True]
    assert round(requests[1].problem.retry_after_s) == 23
    rig = VirtualDispatcher(pool("p", URLS[0], quota_requests="10/s"), CLASSES, true_slots=100)
    rig.schedule_load("high", 2, 0, 60)
    rig.schedule_load("low", 60, 0, 60)
    rig.run_until(80)
    waits = [request.ended_s - request.arrived_s for request in rig.list_requests("low", 15) if request.problem]
    assert len(served(rig.list_requests("high"))) > 0.95 * len(rig.list_requests("high"))
    assert np.median(waits) == 0
    assert 600 <= len(served(rig.list_requests())) <= 720


def test_a_pool_that_serves_the_smaller_model_too_counts_once_in_the_predicted_wait():
    ladder = section("models.m", smaller="mini") + section("ladder", steps=["smaller-model"], climb="0")
    rig = VirtualDispatcher(
        pool("p", URLS[0], slots=8, models=["m", "mini"]), ladder, section("admission", max_wait="2s")
    )
    rig.schedule_load("", 24, 0, 40, varied)
    rig.run_until(50)
    refused = [request for request in rig.list_requests(since=5) if request.problem]
    assert all(request.grant.is_smaller for request in served(rig.list_requests(since=5)))
    assert sum(request.ended_s == request.arrived_s for request in refused) > 0.9 * len(refused) > 400
