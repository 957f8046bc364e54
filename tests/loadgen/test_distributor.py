"""The distributor, the pacers, the budget and failing fast, on a virtual clock."""

import heapq
import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.made_up import record
from trilemma.loadgen.distributor import Distributor, FailFast, SpendLimiter, WorkerShare
from trilemma.loadgen.messages import WorkerReport
from trilemma.loadgen.worker import Pacer
from trilemma.net.poller import WallClock
from trilemma.pricing.price_lists import Prices
from trilemma.records.manifest import Window
from trilemma.records.record import Failure, Phase
from trilemma.workload.distributions import ArrivalPattern
from trilemma.workload.requests import PlannedRequest
from trilemma.workload.traffic import Traffic

MS = 10**6


def play(traffic, service_ms, joins=(0,), budget=None, output_tokens=100):
    """Runs a load in steps of a millisecond, with a worker joining at each of `joins`."""
    distributor = Distributor(traffic, budget or SpendLimiter({None: None}, None, 0))
    pacers = []
    serving = []
    done = []
    records = []
    in_flight = []
    for tick in range(200_000):
        now = tick * MS
        for _ in range(joins.count(tick)):
            distributor.shares.append(WorkerShare())
            pacers.append(Pacer(traffic.window))
            done.append([])
        while serving and serving[0][0] <= now:
            _, _, worker, finished = heapq.heappop(serving)
            pacers[worker].free(finished.phase, now)
            done[worker].append(finished)
        if tick % 50 == 0:
            for share, pacer, batch in zip(distributor.shares, pacers, done, strict=True):
                counts = {
                    name: getattr(pacer, name)
                    for name in ("in_flight", "slots_used", "measured_started", "measured_open")
                }
                distributor.add_report(share, WorkerReport(now_s=tick / 1000, **counts), batch)
                batch.clear()
            if distributor.complete or distributor.spend_limit_reached:
                return records, in_flight
            for pacer, assignment in zip(pacers, distributor.assign(tick / 1000), strict=True):
                if assignment:
                    pacer.accept(assignment, lambda _: b"")
        for worker, pacer in enumerate(pacers):
            while due := pacer.take(now):
                sent = record(due.request.index, start_s=tick / 1000, phase=due.phase, worker=worker)
                sent.held_ms = due.held_ns / MS
                sent.send_lag_ms = (now - due.ready_ns) / MS
                sent.input_tokens = due.request.input_tokens
                sent.output_tokens = output_tokens
                records.append(sent)
                heapq.heappush(serving, (now + service_ms() * MS, sent.index, worker, sent))
        in_flight.append(len(serving))
    raise AssertionError("the run never ended")


def measured(records):
    return [sent for sent in records if sent.phase is Phase.MEASURE]


@pytest.mark.parametrize("joins", [(0,), (0, 0, 0), (0, 1500)])
def test_an_open_loop_keeps_its_schedule_whatever_the_server_and_the_workers(joins):
    traffic = Traffic(rate=100, window=Window(warmup_s=1, requests=400))
    records, _ = play(traffic, lambda: 3000, joins)
    due = [request.due_s for request in itertools.islice(traffic.requests(), len(records))]
    assert all(0 <= sent.start_s - due[sent.index] <= 0.001 for sent in records)
    assert (len(measured(records)), len({sent.worker for sent in records})) == (400, len(joins))


def test_the_load_runs_from_warm_up_through_the_window_until_its_last_request_ends():
    traffic = Traffic(rate=10, arrival=ArrivalPattern(0), window=Window(warmup_s=2, duration_s=3))
    records, in_flight = play(traffic, lambda: 1000)
    assert [sum(sent.phase is phase for sent in records) for phase in Phase] == [20, 30, 9, 0, 0, 0]
    assert set(in_flight[1000:5900]) == {10}


@settings(max_examples=25)
@given(st.integers(1, 12), st.integers(1, 150), st.sampled_from([0, 0.3]), st.sampled_from([(0,), (0, 0), (0, 400)]))
def test_a_closed_loop_sends_exactly_what_was_asked(concurrency, requests, warmup_s, joins):
    rng = random.Random(requests)
    traffic = Traffic(concurrency=concurrency, window=Window(warmup_s, requests=requests))
    records, in_flight = play(traffic, lambda: rng.randint(20, 90), joins[:concurrency])
    assert len(measured(records)) == requests
    assert max(in_flight) == (concurrency if warmup_s else min(concurrency, requests))
    assert len({sent.index for sent in records}) == len(records)


def test_a_closed_loop_refills_a_slot_the_moment_it_frees():
    records, in_flight = play(Traffic(concurrency=5, window=Window(0.5, duration_s=2)), lambda: 7)
    assert set(in_flight[:2500]) == {5}
    assert max(sent.send_lag_ms for sent in records) == 0


def test_time_held_by_max_in_flight_is_not_lag():
    traffic = Traffic(rate=10, arrival=ArrivalPattern(0), max_in_flight=1, window=Window(requests=4))
    records, _ = play(traffic, lambda: 250)
    assert [(sent.held_ms, sent.send_lag_ms) for sent in records] == [(0, 0), (150, 0), (300, 0), (450, 0)]


def test_a_request_held_past_the_timeout_is_given_up():
    pacer = Pacer(Window())
    pacer.set_slots(1)
    for index in range(3):
        pacer.add(PlannedRequest(index, float(index), 1, 1), b"")
    pacer.take(0)
    assert [request.index for request, _ in pacer.take_held_since(1500 * MS)] == [1]


@pytest.mark.parametrize("load", [{"rate": 50}, {"concurrency": 8}])
@pytest.mark.parametrize("output_tokens", [100, 10])
def test_spending_stops_just_under_the_limit(load, output_tokens):
    budget = SpendLimiter({None: Prices.flat(3, 15)}, 0.5, 0)
    play(Traffic(window=Window(duration_s=100), **load), lambda: 100, (0, 0), budget, output_tokens)
    assert 0.4 < budget.spent_usd <= 0.5


@settings(max_examples=40)
@given(st.integers(2, 5), st.integers(20, 60), st.sampled_from([0, 0.2]))
def test_a_counted_run_on_a_tight_budget_always_ends(concurrency, affordable, warmup_s):
    rng = random.Random(affordable)
    limit = affordable * 0.1 + 1e-6
    budget = SpendLimiter({None: Prices.flat(0, 1000)}, limit, 0)
    traffic = Traffic(concurrency=concurrency, window=Window(warmup_s, requests=40))
    records, _ = play(traffic, lambda: rng.randint(20, 90), (0, 0), budget)
    assert budget.spent_usd <= limit
    assert warmup_s or len(records) == min(40, affordable)


def test_a_reply_that_was_given_up_on_keeps_its_worst_case_in_the_budget():
    budget = SpendLimiter({None: Prices.flat(0, 1000)}, 0.15, 0)
    assert budget.reserve(PlannedRequest(0, None, 1, 100))
    budget.settle([record(0, output_tokens=None, error=Failure.TIMEOUT, tokens_estimated=True)])
    assert not budget.reserve(PlannedRequest(1, None, 1, 100))


def test_a_server_that_charges_more_than_was_asked_is_noticed():
    budget = SpendLimiter({None: Prices.flat(3, 15)}, 0.1, 0)
    assert all(budget.reserve(PlannedRequest(index, None, 200, 100)) for index in range(20))
    budget.settle([record(0, output_tokens=2000)])
    assert budget.overcommitted


@pytest.mark.parametrize(
    ("errors", "now_s", "oldest_start_s", "hopeless"),
    [
        ([Failure.AUTH] * 10, 1, None, True),
        ([Failure.CONNECT], 1, None, False),
        ([Failure.CONNECT], 3, None, True),
        ([Failure.REJECTED] * 30, 5, 0.0, False),
        ([Failure.QUOTA] * 30, 5, None, False),
        ([Failure.QUOTA] * 30, 11, 10.0, True),
        ([None] + [Failure.CONNECT] * 30, 11, None, False),
        ([None] + [Failure.CONNECT] * 30, 40, None, True),
        ([None] + [Failure.SERVER_ERROR] * 300, 400, None, False),
    ],
)
def test_a_run_is_given_up_only_when_it_can_only_fail(errors, now_s, oldest_start_s, hopeless):
    fail_fast = FailFast()
    for index, error in enumerate(errors):
        fail_fast.add(record(index, error=error))
    assert fail_fast.should_stop(now_s, oldest_start_s) == hopeless


def test_stamps_are_distrusted_around_a_step_of_the_wall_clock():
    time = {"monotonic": 0, "offset": 10**18}
    clock = WallClock(lambda: time["monotonic"] + time["offset"], lambda: time["monotonic"])
    time["monotonic"] = 5 * MS
    assert clock.offset_at(0) == 10**18  # a pause between two readings is no step
    time["offset"] -= 10**9
    assert [clock.offset_at(5 * MS) for _ in range(3)] == [None, None, 10**18 - 10**9]
    assert clock.steps == 1
