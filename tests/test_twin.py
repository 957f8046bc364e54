import pytest
from hypothesis import given
from hypothesis import strategies as st

from trilemma.sim.faults import Faults
from trilemma.twin.engine import Engine, Sequence, Twin


def test_a_step_takes_the_time_of_the_formula():
    engine = Engine(Twin(step_ms=5, prefill_ms=0.1, decode_ms=1, context_ms=0.01, attention_ms=0.001))
    engine.add(first := Sequence(100, 5))
    step = engine.schedule()
    assert step.duration_ms == pytest.approx(5 + 0.1 * 100 + 0.001 * 100 * 100 / 2)
    assert engine.finish(step) == [first]
    engine.add(Sequence(20, 5))
    assert engine.schedule().duration_ms == pytest.approx(5 + 1 + 0.01 * 101 + 0.1 * 20 + 0.001 * 20 * 20 / 2)


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 20)), max_size=12), st.integers(1, 5), st.integers(1, 50))
def test_every_request_gets_its_tokens_within_the_limits(shapes, max_sequences, max_batch_tokens):
    engine = Engine(Twin(max_sequences=max_sequences, max_batch_tokens=max_batch_tokens, max_kv_tokens=60))
    tokens = {Sequence(*shape): 0 for shape in shapes}
    for sequence in tokens:
        engine.add(sequence)
    while step := engine.schedule():
        assert len(engine.running) <= max_sequences
        assert sum(size for _, size in step.work) <= max_batch_tokens
        for sequence in engine.finish(step):
            tokens[sequence] += 1
        assert engine.kv_tokens == sum(sequence.length for sequence in engine.running) <= 60
    assert list(tokens.values()) == [output for _, output in shapes]


def test_a_full_cache_preempts_the_newest():
    engine, sequences = Engine(Twin(max_kv_tokens=50)), [Sequence(10, 30), Sequence(10, 30)]
    for sequence in sequences:
        engine.add(sequence)
    while step := engine.schedule():
        engine.finish(step)
    assert [sequence.preemptions for sequence in sequences] == [0, 1]


def test_a_stall_holds_work_until_it_is_over():
    faults = Faults(stall_every_s=10, stall_for_s=2)
    assert [faults.after_stall(moment) for moment in (9, 10, 11.5, 13, 23)] == [9, 12, 12, 13, 24]
