"""The engine model: its formula, its limits, and its agreement with queueing theory."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.virtual import bare, scenario, summary
from trilemma.policy.backends import Balancer
from trilemma.twin.engine import Engine, Fleet, PrefixCache, Sequence
from trilemma.twin.settings import Batching, Twin

REQUESTS = st.lists(
    st.tuples(st.integers(0, 60), st.integers(1, 40), st.integers(1, 20), st.integers(0, 2)), max_size=14
)
TWINS = st.builds(
    Twin,
    step_ms=st.just(1.013),
    decode_ms=st.just(0.21),
    context_ms=st.just(0.0107),
    prefill_ms=st.just(0.31),
    free_tokens=st.sampled_from([0.0, 3.0]),
    turnaround_ms=st.sampled_from([0.0, 4.4]),
    max_sequences=st.integers(1, 5),
    max_batch_tokens=st.integers(1, 50),
    max_kv_tokens=st.sampled_from([60, 90, None]),
    block_tokens=st.sampled_from([1, 8]),
    chunked_prefill=st.booleans(),
    prefix_cache=st.booleans(),
    batching=st.sampled_from([Batching.CONTINUOUS, Batching.DYNAMIC]),
    batch_wait_ms=st.just(7.7),
)


def served(twin, *sequences):
    """Runs the requests on one replica, and returns them with their times."""
    Fleet(twin).serve(list(sequences), math.inf)
    return sequences


def sequences_of(requests):
    return [
        Sequence(tick * 3.1, input_tokens, output_tokens, chain=[(prefix, input_tokens // 2)] if prefix else None)
        for tick, input_tokens, output_tokens, prefix in sorted(requests)
    ]


def test_a_step_takes_the_time_of_the_formula():
    twin = bare(step_ms=5, prefill_ms=0.1, decode_ms=1, context_ms=0.01, attention_ms=0.001, prefill_step_ms=2)
    first, second = served(twin, Sequence(0, 100, 3), Sequence(1, 20, 1))
    assert first.first_ms == pytest.approx(5 + 2 + 0.1 * 100 + 0.001 * 100 * 100 / 2)
    both = 5 + 2 + 1 + 0.01 * 101 + 0.1 * 21 + 0.001 * 20 * 20 / 2
    assert second.end_ms == second.first_ms == pytest.approx(first.first_ms + both)
    assert first.end_ms == pytest.approx(second.end_ms + 5 + 1 + 0.01 * 102 + 0.1)


def test_free_tokens_and_the_batch_term():
    four = served(bare(step_ms=5, prefill_ms=1, free_tokens=30, batch_ms=3), *(Sequence(0, 10, 2) for _ in range(4)))
    assert [(sequence.first_ms, sequence.end_ms) for sequence in four] == [(5 + 10, 15 + 5 + 3)] * 4


@given(TWINS, REQUESTS)
def test_jumping_gives_what_single_steps_give_and_keeps_the_limits(twin, requests):
    """Single steps are how `sim` drives the engine, and jumps are how `predict` does."""
    jumped = served(twin, *sequences_of(requests))
    stepped = sequences_of(requests)
    engine = Engine(twin)
    engine.waiting += stepped
    tokens = dict.fromkeys(stepped, 0)
    while (due_ms := engine.advance(-math.inf)) < math.inf:
        engine.advance(engine.clock_ms if engine.running else due_ms)
        advanced = [*engine.running, *engine.finished]
        assert len(advanced) <= min(twin.max_sequences, twin.max_batch_tokens)
        assert engine.kv_tokens <= (twin.max_kv_tokens or math.inf) + twin.block_tokens // 2
        for sequence in advanced:
            tokens[sequence] += 1
        engine.finished.clear()
    assert list(tokens.values()) == [sequence.output_tokens for sequence in stepped]
    assert engine.kv_tokens == 0
    for name in ("first_ms", "end_ms"):
        assert [getattr(sequence, name) for sequence in jumped] == pytest.approx(
            [getattr(sequence, name) for sequence in stepped]
        )


@given(TWINS, REQUESTS, st.integers(1, 3))
def test_sending_one_by_one_gives_what_sending_all_at_once_gives(twin, requests, replicas):
    together = sequences_of(requests)
    Fleet(twin, replicas).serve(together, math.inf)

    fleet = Fleet(twin, replicas)
    ends_ms = []
    for sequence in sequences_of(requests):
        while ended := fleet.next_end(sequence.arrival_ms):
            ends_ms.append(ended[0])
        fleet.send(sequence)
    while ended := fleet.next_end(math.inf):
        ends_ms.append(ended[0])
    assert ends_ms == pytest.approx(sorted(sequence.end_ms for sequence in together))


def test_a_full_cache_preempts_the_newest_and_its_gaps_show_the_pause():
    twin = bare(step_ms=1, prefill_ms=0.1, max_kv_tokens=50)
    assert [sequence.pauses is not None for sequence in served(twin, Sequence(0, 10, 30), Sequence(0, 10, 30))] == [
        False,
        True,
    ]
    _, table, preemptions = scenario(
        twin, concurrency=3, requests=40, warmup=0, input_tokens=10, output_tokens="20..30"
    ).run()
    assert preemptions > 10
    for row in range(len(table)):
        gaps = table.gaps_of(np.arange(len(table)) == row)
        assert len(gaps) == table["output_tokens"][row] - 1
        assert gaps.max() / 1000 == pytest.approx(table["gap_max_ms"][row])
        assert gaps.sum() / 1000 == pytest.approx(table["e2e_ms"][row] - table["ttft_ms"][row], rel=1e-4)


def test_chunks_bound_the_gap_that_a_long_prompt_causes():
    load = {"rate": 2, "requests": 50, "warmup": 0, "input_tokens": 2000, "output_tokens": 400}
    chunked = bare(step_ms=5, prefill_ms=0.1, max_batch_tokens=200, chunked_prefill=True)
    unchunked = bare(step_ms=5, prefill_ms=0.1, max_batch_tokens=200, chunked_prefill=False)
    assert summary(chunked, **load).latency_ms["itl"].max == pytest.approx(25)
    assert summary(unchunked, **load).latency_ms["itl"].max > 200


@pytest.mark.parametrize(
    ("batching", "firsts"),
    [("continuous", [1, 3, 21, 22]), ("dynamic", [6, 6, 26, 26]), ("static", [21, 21, 21, math.inf])],
)
def test_when_each_kind_of_batch_starts(batching, firsts):
    twin = bare(step_ms=1, max_sequences=3, batching=Batching(batching), batch_wait_ms=5)
    sequences = served(twin, *(Sequence(at, 5, 10) for at in (0, 1.5, 20, 20.5)))
    assert [sequence.first_ms for sequence in sequences] == pytest.approx(firsts)


def test_a_dynamic_batch_admits_nobody_until_its_longest_reply_ends():
    twin = bare(step_ms=1, max_sequences=2, batching=Batching.DYNAMIC)
    assert served(twin, Sequence(0, 5, 2), Sequence(0, 5, 30), Sequence(1, 5, 2))[2].first_ms == 31


def test_a_prefix_cache_forgets_what_was_used_longest_ago():
    cache = PrefixCache()
    one = [("a", 10), ("b", 10)]
    other = [("c", 15)]
    cache.hold(one)
    assert cache.look_up([("a", 10), ("b", 4)]) == (14, 14)
    assert cache.look_up([("x", 1), ("b", 10)]) == (0, 0)
    cache.release(one, computed=20)
    cache.hold(other)
    cache.release(other, computed=15)
    cache.evict(free_tokens=27)
    assert (cache.look_up(one), cache.look_up(other)) == ((12, 0), (15, 0))


@pytest.mark.parametrize(("between", "cached"), [(700, 200), (900, 100), (1000, 0)])
def test_text_that_never_repeats_pushes_a_prefix_out(between, cached):
    twin = bare(step_ms=1, max_kv_tokens=1001, prefix_cache=True)
    opening = [("system", 200)]
    unrelated = [Sequence(10 + 10 * number, 100, 1) for number in range(between // 100)]
    again = served(twin, Sequence(0, 200, 1, chain=opening), *unrelated, Sequence(500, 250, 1, chain=opening))[-1]
    assert again.cached == pytest.approx(cached, abs=1)


def test_only_whole_blocks_are_cached():
    twin = bare(step_ms=1, prefix_cache=True, block_tokens=16)
    sequences = served(twin, *(Sequence(10 * number, 200, 1, chain=[("system", 100)]) for number in range(2)))
    assert [sequence.cached for sequence in sequences] == [0, 96]


def test_a_preempted_request_recomputes_only_what_the_cache_has_lost():
    ends_ms = []
    for prefix_cache in (False, True):
        twin = bare(step_ms=1, prefill_ms=1, max_kv_tokens=1000, prefix_cache=prefix_cache)
        _, preempted = served(twin, Sequence(0, 480, 30), Sequence(0, 480, 30))
        assert (preempted.preemptions, preempted.cached) == (1, 0)
        ends_ms.append(preempted.end_ms)
    assert ends_ms[0] - ends_ms[1] == pytest.approx(490, abs=2)  # the other's last 10 tokens took the rest


def test_a_conversation_pays_only_for_what_is_new():
    load = {"concurrency": 1, "requests": 5, "warmup": 0, "turns": 3, "input_tokens": 100, "output_tokens": 20}
    runs = [summary(bare(prefill_ms=1, free_tokens=0, prefix_cache=on), **load) for on in (False, True)]
    assert [[round(turn.latency_ms["ttft"].mean) for turn in run.turns.by_turn] for run in runs] == [
        [100, 220, 340],
        [100, 101, 101],  # a reply's last token never went through the model
    ]


def test_balancers_that_look_at_load_shorten_waits_and_affinity_raises_cache_hits():
    load = {"rate": 30, "requests": 4000, "warmup": 0, "replicas": 4, "output_tokens": "lognormal:100:150"}
    waits = [
        summary(bare(step_ms=1, max_sequences=1), balancer=rule, **load).latency_ms["ttft"].mean for rule in Balancer
    ]
    assert waits[0] > 2 * waits[1] == 2 * waits[2]
    talks = {"rate": 5, "requests": 300, "warmup": 0, "replicas": 4, "turns": 4, "think_time": "1s..3s"}
    cached = [summary(Twin(prefix_cache=True), balancer=rule, **talks).tokens.cached for rule in Balancer]
    assert cached[2] > 1.3 * max(cached[:2])


@pytest.mark.parametrize("load", [0.5, 0.8])
def test_one_slot_waits_as_pollaczek_and_khinchine_say(load):
    services = np.arange(1, 20)
    rate = load / services.mean()
    expected_wait = rate * (services**2).mean() / (2 * (1 - load))
    run = summary(bare(step_ms=1, max_sequences=1), rate=rate * 1000, requests=60_000, warmup=5, output_tokens="1..19")
    assert run.latency_ms["ttft"].mean - 1 == pytest.approx(expected_wait, rel=0.06)


def test_several_slots_wait_as_erlang_says():
    count = 60_000
    slots = 4
    offered = 3.0
    draws = np.random.default_rng(1)
    arrivals = np.cumsum(draws.exponential(1000 / offered, count))
    outputs = draws.geometric(1 / 1000, count)
    sequences = served(
        bare(step_ms=1, max_sequences=slots), *map(Sequence, arrivals.tolist(), [1] * count, outputs.tolist())
    )
    queued = offered**slots / math.factorial(slots) / (1 - offered / slots)
    chance = queued / (queued + sum(offered**busy / math.factorial(busy) for busy in range(slots)))
    waits = np.array([sequence.first_ms - sequence.arrival_ms - 1 for sequence in sequences])
    assert (waits > 1).mean() == pytest.approx(chance, rel=0.04)
    assert waits.mean() == pytest.approx(chance * 1000 / (slots - offered), rel=0.08)


def test_a_batch_grows_as_littles_law_says():
    """With step = a + d B and B = rate x steps x step, the mean step is a / (1 - d x rate x steps)."""
    run = summary(bare(step_ms=5, decode_ms=0.02), rate=150, arrival="constant", duration=30, output_tokens="100..300")
    assert run.latency_ms["tpot"].mean == pytest.approx(5 / (1 - 0.02 * 0.15 * 199), rel=0.02)
    closed = summary(Twin(), concurrency=40, duration=60, output_tokens="50..150")
    assert closed.throughput.requests.per_s * closed.latency_ms["e2e"].mean / 1000 == pytest.approx(40, rel=0.01)


def test_a_shared_prefix_is_in_memory_once_for_as_long_as_anyone_holds_it():
    twin = bare(step_ms=1, max_kv_tokens=10_000, prefix_cache=True)
    sequences = served(twin, *(Sequence(0, 9100, 90 + n % 20, chain=[("all", 9000)]) for n in range(200)))
    running = sum(sequence.end_ms - sequence.first_ms for sequence in sequences) / max(
        sequence.end_ms for sequence in sequences
    )
    assert 5 < running < 9
