"""The adaptive limit from a cold start, with the real dispatcher and simulated backends on a virtual clock."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.admission import (
    TARGET,
    cold_outcome,
    engine_server,
    four_replicas,
    measure_outcome,
    quantile,
    run_load,
    sized_request,
    slot_server,
    timed_request,
    waited_s,
)
from benchmarks.admission_rig import POOL, Request, Rig, SlotServer
from tests.dispatchers import VirtualDispatcher
from tests.gateways import section
from trilemma.gateway.messages import AttemptFailure
from trilemma.policy.adaptive import AdaptiveSlots, BackendLoad
from trilemma.policy.start_limit import TrackedRequest
from trilemma.protocols.failures import ErrorCause
from trilemma.records.record import Failure


def build_rig(slots, *parts, **options):
    rig = Rig("".join(parts or (TARGET, POOL)), **options)
    rig.server = SlotServer(rig, slots)
    return rig


def admitted(rig, since_s=0.0):
    return [request for request in rig.requests if not request.is_shed and request.arrived_s >= since_s]


def constant(_draw, **fields):
    return Request(0.2, 10.0, **fields)


@pytest.mark.parametrize("has_metrics", [False, True])
@pytest.mark.parametrize(("slots", "reply_s"), [(8, 0.6), (32, 60), (32, 0.2), (64, 10), (256, 10)])
def test_it_sheds_nothing_at_half_capacity_and_holds_the_target_at_three_times(slots, reply_s, has_metrics):
    capacity = slots / reply_s
    seconds = max(6 * reply_s, 400 / capacity, 8)
    run = partial(run_load, slot_server(slots), partial(timed_request, reply_s=reply_s), has_metrics=has_metrics)
    half = measure_outcome(run(0.5 * capacity, seconds).requests, 0, seconds)
    over = cold_outcome(run(3 * capacity, seconds), seconds)
    assert half.shed < 0.01
    assert over.late < 0.05
    assert over.goodput > 0.9 * capacity


@pytest.mark.parametrize("seed", range(3))
def test_replies_of_one_length_that_end_in_waves_do_not_make_it_overshoot(seed):
    rig = run_load(slot_server(64), constant, 19, 100, seed=seed)
    assert quantile([request.ttft_s for request in admitted(rig)], 0.95) < 1.5
    assert rig.backend.slots in (64, 65)


def test_a_single_slot_is_found():
    rig = run_load(slot_server(1), constant, 0.3, 3000)
    assert measure_outcome(rig.requests, 0, 3000).late < 0.05


def test_a_jump_in_load_or_a_burst_is_not_shed_while_there_is_room():
    rig = build_rig(512)
    rig.load(20_000, 0, 0.01, timed_request)
    rig.load(1, 1, 60, timed_request)
    rig.load(40, 60, 90, timed_request)
    rig.run(95)
    assert measure_outcome(rig.requests, 0, 90)[:2] == (0, 0)


def test_a_burst_is_not_poured_into_a_small_backend():
    rig = build_rig(32)
    rig.load(40_000, 0, 0.01, timed_request)
    rig.run(3)
    assert 32 <= len(admitted(rig)) <= 64 < len(rig.requests) / 5


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("thinking", [0.2, 0.5, 1.0])
def test_thinking_in_silence_is_not_taken_for_a_queue(thinking, streams):
    rig = run_load(slot_server(200), partial(timed_request, thinking=thinking, streams=streams), 2, 300)
    assert measure_outcome(rig.requests, 0, 300).shed < 0.01


def test_thinking_models_that_arrive_later_are_not_shed():
    rig = build_rig(128)
    rig.load(3, 0, 100, timed_request)
    rig.load(3, 100, 300, partial(timed_request, thinking=0.3))
    rig.run(305)
    assert measure_outcome(rig.requests, 100, 300).shed < 0.01


def test_quick_requests_keep_the_target_beside_thinking_ones_under_overload():
    over = measure_outcome(run_load(slot_server(64), partial(timed_request, thinking=0.2), 10.5, 200).requests, 0, 200)
    assert over.late < 0.05
    assert over.goodput > 0.9 * 64 / 18


@pytest.mark.slow
@pytest.mark.parametrize("has_metrics", [False, True])
def test_an_engine_whose_kv_cache_fills_keeps_the_target(has_metrics):
    run = partial(run_load, engine_server(max_kv_tokens=40_000), sized_request, has_metrics=has_metrics)
    over = measure_outcome(run(21, 200).requests, 0, 200)
    assert measure_outcome(run(3.6, 100).requests, 0, 100).shed == 0
    assert over.late < 0.05
    assert over.goodput > 0.9 * 7.2


@pytest.mark.parametrize("target", ["tpot.p95<50ms", "itl.p95<50ms"])
def test_an_engine_without_a_limit_is_held_to_its_pace(target):
    engine = engine_server(max_sequences=None, max_kv_tokens=None)
    rig = run_load(engine, sized_request, 28, 100, f'targets = ["{target}"]\n' + POOL)
    assert quantile([request.tpot_s for request in admitted(rig)], 0.95) < 0.05
    assert measure_outcome(rig.requests, 40, 100).throughput > 6.5


@pytest.mark.slow
def test_an_e2e_target_limits_an_engine_that_slows():
    engine = engine_server(max_sequences=None, max_kv_tokens=None)
    rig = run_load(engine, partial(sized_request, sigma=0.1), 28, 220, 'targets = ["e2e.p95<18s"]\n' + POOL)
    assert quantile([request.e2e_s for request in admitted(rig, 120)], 0.95) < 18
    assert measure_outcome(rig.requests, 120, 220).throughput > 6


@pytest.mark.slow
@pytest.mark.parametrize(("streams", "has_metrics"), [(True, False), (False, True), (False, False)])
def test_an_e2e_target_alone_bounds_the_wait(streams, has_metrics):
    make_request = partial(timed_request, reply_s=1, streams=streams)
    rig = run_load(slot_server(32), make_request, 96, 60, 'targets = ["e2e.p95<4s"]\n' + POOL, has_metrics=has_metrics)
    assert quantile([request.e2e_s for request in admitted(rig, 25)], 0.95) < 4
    assert measure_outcome(rig.requests, 25, 60).throughput > 0.9 * 32


@pytest.mark.parametrize("target", ["ttft.p95<5ms", "tpot.p95<5ms", "e2e.p95<1s"])
def test_a_target_that_the_idle_backend_misses_sheds_nothing_at_half_capacity(target):
    rig = run_load(engine_server(), sized_request, 4.5, 100, f'targets = ["{target}"]\n' + POOL)
    assert measure_outcome(rig.requests, 0, 100).shed < 0.01


def test_a_target_that_the_idle_backend_misses_still_fills_it_under_overload():
    rig = run_load(slot_server(64), lambda draw: Request(draw.uniform(2, 4), draw.uniform(5, 9)), 19, 150)
    assert measure_outcome(rig.requests, 50, 150).throughput > 0.9 * 6.4
    assert quantile([waited_s(request) for request in admitted(rig, 50)], 0.95) < 3


@pytest.mark.parametrize("stall_s", [2, 20])
def test_it_recovers_soon_from_a_stall(stall_s):
    rig = build_rig(64)
    rig.load(19, 0, 30, timed_request)
    rig.load(3.2, 30, 200, timed_request)
    rig.at(80, rig.server.resize, 0)
    rig.at(80 + stall_s, rig.server.resize, 64)
    rig.run(205)
    assert measure_outcome(rig.requests, 85 + stall_s, 200).shed < 0.01


def test_it_recovers_soon_from_a_spell_of_refusals():
    rig = VirtualDispatcher(TARGET, POOL, true_slots=64)
    refusal = AttemptFailure(Failure.QUOTA, "", ErrorCause.BACKPRESSURE)
    rig.choose_failure = lambda _: refusal if 60 < rig.now < 120 else None
    rig.schedule_load("", 3.2, 0, 200, lambda draw: draw.uniform(5, 15))
    rig.run_until(205)
    assert all(request.grant for request in rig.list_requests(since=135))


def test_it_recovers_when_every_prompt_becomes_slower():
    rig = build_rig(64)
    rig.load(3, 0, 60, timed_request)
    rig.load(2.5, 60, 200, lambda draw: Request(draw.uniform(1.5, 3.5), draw.uniform(5, 15)))
    rig.run(205)
    assert measure_outcome(rig.requests, 100, 200).shed == 0


@pytest.mark.slow
@pytest.mark.parametrize("has_metrics", [False, True])
def test_it_leaves_room_for_another_client_and_takes_it_back(has_metrics):
    rig = build_rig(64, has_metrics=has_metrics)
    rig.load(3, 60, 200, timed_request, direct=True)
    rig.load(12, 0, 320, timed_request)
    rig.run(320)
    rig.drain()
    assert measure_outcome(rig.requests, 0, 320).late < 0.05
    assert measure_outcome(rig.requests, 100, 200).goodput > 0.8 * 3.4
    assert measure_outcome(rig.requests, 260, 320).goodput > 0.9 * 6.4


@pytest.mark.slow
def test_one_replicas_metrics_are_not_taken_for_those_of_all_behind_an_address():
    without, with_metrics = (
        run_load(four_replicas, timed_request, 38, 100, has_metrics=shown) for shown in (False, True)
    )
    over = measure_outcome(with_metrics.requests, 30, 100)
    assert over == measure_outcome(without.requests, 30, 100)
    assert over.late < 0.08
    assert over.goodput > 0.8 * 12.8


def test_metrics_limit_whole_replies_before_the_first_has_ended():
    rig = build_rig(32, has_metrics=True)
    rig.load(10, 0, 9, partial(constant, streams=False))
    rig.run(9)
    assert rig.backend.slots == 32
    assert len(rig.backend.tickets) < 48


@pytest.mark.parametrize("slots", [1, 64])
def test_whole_replies_without_metrics_stop_queueing_without_end(slots):
    seconds = max(400, 2000 / slots)
    rig = run_load(slot_server(slots), partial(timed_request, streams=False), 0.3 * slots, seconds)
    assert quantile([waited_s(request) for request in admitted(rig, seconds / 2)], 0.5) < 15
    assert measure_outcome(rig.requests, seconds / 2, seconds).throughput > 0.09 * slots


@pytest.mark.slow
def test_embeddings_of_very_different_sizes_are_limited_only_under_overload():
    def make_request(draw):
        return Request(0.0, 0.2 * draw.lognormvariate(-0.5, 1), streams=False, api="embeddings", output_tokens=0)

    over = run_load(slot_server(8), make_request, 120, 50)
    assert measure_outcome(run_load(slot_server(8), make_request, 20, 50).requests, 0, 50).shed == 0
    assert quantile([request.e2e_s for request in admitted(over, 25)], 0.95) < 3
    assert measure_outcome(over.requests, 25, 50).throughput > 0.9 * 40


@pytest.mark.slow
def test_reserved_slots_keep_a_tighter_target_and_do_not_hide_new_capacity():
    tenants = section("tenants.high", priority=1, targets=["ttft.p95<500ms"]) + section("tenants.low")
    rig = build_rig(16, TARGET, POOL, 'reserved = "25%"\n', tenants)
    rig.load(1, 0, 200, partial(timed_request, reply_s=2, tenant="high"))
    rig.load(30, 0, 200, partial(timed_request, reply_s=2, tenant="low"))
    rig.at(60, rig.server.resize, 32)
    rig.run(205)
    high = [request.ttft_s for request in rig.requests if request.tenant == "high"]
    assert quantile(high, 0.95) < 0.5
    assert 30 <= rig.backend.slots <= 36


def test_the_ladder_and_desired_replicas_follow_the_limit_that_was_found():
    rig = build_rig(32, TARGET, POOL, section("ladder", steps=["no-tools"]))
    group = rig.backend.pool
    rig.load(1.2, 0, 100, timed_request)
    rig.load(9.6, 100, 200, timed_request)
    rig.run(100)
    assert group.desired_replicas() == 1
    assert rig.dispatcher.pressure.active_rungs((group,)) == ()
    rig.run(200)
    assert group.desired_replicas() in (4, 5, 6)
    assert len(rig.dispatcher.pressure.active_rungs((group,))) == 1


EVENTS = st.tuples(st.integers(0, 7), st.integers(0, 40), st.sampled_from([0, 0.001, 0.1, 1, 30]))


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(EVENTS, min_size=100, max_size=300))
def test_whatever_it_is_told_an_empty_backend_takes_a_request(events):
    adaptive = AdaptiveSlots()
    adaptive.add_target(1.0, 0.05)
    starts = adaptive.start_limit
    in_flight = []
    now_s = 0.0
    for kind, number, pause_s in events:
        now_s += pause_s
        adaptive.allows(now_s, can_wait=True, goes_first=False)
        request = in_flight[number % len(in_flight)] if in_flight else None
        if kind < 3 or request is None:
            in_flight.append(TrackedRequest(now_s, now_s + 1, streams=number % 3 > 0))
            starts.note_sent(in_flight[-1])
        elif kind == 3:
            adaptive.note_metrics(BackendLoad(number, number % 5, number / 40), now_s)
        elif kind == 4 and request.streams and not request.has_output:
            starts.note_first_output(request, now_s - request.sent_s)
            adaptive.note_pace(number / 100, 0.05, 10.0)
        else:
            if kind == 5:
                starts.note_rejection(request)
            elif kind == 6:
                adaptive.note_reply(request, now_s, number or None, 10.0)
            starts.tracker.remove(request, now_s)
            in_flight.remove(request)
        assert adaptive.slots >= 1
    for request in in_flight:
        starts.tracker.remove(request, now_s)
    assert adaptive.allows(now_s, can_wait=True, goes_first=False)
