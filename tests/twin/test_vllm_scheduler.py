"""The twin's engine against vLLM's own scheduler and KV cache. Both run the same requests on a virtual clock."""

import math
import random
from typing import NamedTuple

import msgspec
import numpy as np
import pytest

from tests.virtual import bare
from tests.vllm_bed import launch
from tests.vllm_bed.launch import Hardware
from trilemma.twin.engine import Fleet, Sequence

pytestmark = pytest.mark.slow

ROOMY = 400_000


class Case(NamedTuple):
    requests: list[dict]
    kv_tokens: int = ROOMY
    max_sequences: int = 64
    max_batch_tokens: int = 2048
    prefix_cache: bool = True


def poisson(count, rate, inputs, outputs, opening=lambda draws: []):
    """Returns requests whose prompts have an opening, and then `inputs` tokens of their own."""
    draws = random.Random(1)
    requests = []
    arrival_ms = 0.0
    for _ in range(count):
        arrival_ms += draws.expovariate(rate / 1000)
        chain = opening(draws)
        input_tokens = sum(tokens for _, tokens in chain) + draws.randint(*inputs)
        lengths = {"input_tokens": input_tokens, "output_tokens": draws.randint(*outputs)}
        requests.append({"arrival_ms": arrival_ms, "chain": chain} | lengths)
    return requests


def one_of_30_documents(draws):
    return [["system", 200], [f"document {draws.randrange(30)}", 1000]]


def system_prompt(draws):
    return [["system", draws.randint(1500, 2500)]]


CASES = {
    "chunked prefill": Case(poisson(80, 2.5, (200, 7000), (20, 80)), max_batch_tokens=512),
    "full slots": Case(poisson(120, 6, (100, 600), (20, 150)), max_sequences=8),
    "shared prefix": Case(poisson(120, 8, (20, 400), (20, 100), system_prompt)),
    "no prefix cache": Case(poisson(80, 4, (20, 400), (20, 100), system_prompt), prefix_cache=False),
    "shared memory": Case(poisson(200, 12, (20, 400), (50, 150), system_prompt), kv_tokens=9600),
    "eviction": Case(poisson(300, 3, (500, 1500), (20, 60), one_of_30_documents), kv_tokens=32_000),
    "preemption": Case(poisson(200, 3, (300, 1500), (100, 400)), kv_tokens=12_000),
    "preemption without a cache": Case(poisson(200, 3, (300, 1500), (100, 400)), kv_tokens=12_000, prefix_cache=False),
    "preemption in a prompt": Case(poisson(100, 3, (1500, 3500), (100, 400)), kv_tokens=16_000, max_batch_tokens=256),
}
WITH_ROOM = [name for name, case in CASES.items() if case.kv_tokens == ROOMY]


def vllm_flags(case):
    return [
        *Hardware(kv_tokens=case.kv_tokens).flags(),
        *("--max-num-seqs", str(case.max_sequences)),
        *("--max-num-batched-tokens", str(case.max_batch_tokens)),
        "--enable-prefix-caching" if case.prefix_cache else "--no-enable-prefix-caching",
    ]


def on_the_twin(case):
    hardware = Hardware()
    twin = bare(
        step_ms=hardware.step_ms,
        prefill_ms=hardware.token_ms,
        decode_ms=hardware.decode_ms,
        block_tokens=hardware.block_tokens,
        max_kv_tokens=case.kv_tokens,
        max_sequences=case.max_sequences,
        max_batch_tokens=case.max_batch_tokens,
        prefix_cache=case.prefix_cache,
    )
    sequences = [Sequence(**request) for request in case.requests]
    Fleet(twin).serve(sequences, math.inf)
    return [msgspec.structs.asdict(sequence) for sequence in sequences]


def columns(case, results):
    def column(rows, name):
        return np.array([row[name] for row in rows])

    arrival_ms = column(case.requests, "arrival_ms")
    first_ms = column(results, "first_ms")
    end_ms = column(results, "end_ms")
    return {
        "ttft": first_ms - arrival_ms,
        "tpot": (end_ms - first_ms) / (column(case.requests, "output_tokens") - 1),
        "e2e": end_ms - arrival_ms,
        "cached": column(results, "cached"),
        "preemptions": column(results, "preemptions"),
    }


@pytest.fixture(scope="module")
def compared(request, tmp_path_factory):
    """Maps each case to the twin's columns and vLLM's."""
    launch.require(request.config)
    cases = {name: {"flags": vllm_flags(case), "requests": case.requests} for name, case in CASES.items()}
    real = launch.replayed(tmp_path_factory.mktemp("vllm"), cases)
    return {name: (columns(case, on_the_twin(case)), columns(case, real[name])) for name, case in CASES.items()}


@pytest.mark.parametrize("name", WITH_ROOM)
def test_with_room_in_memory_every_request_takes_exactly_vllms_time(compared, name):
    twin, vllm = compared[name]
    assert twin["cached"].tolist() == vllm["cached"].tolist()
    assert twin["ttft"] == pytest.approx(vllm["ttft"], abs=1e-6)
    assert twin["e2e"] == pytest.approx(vllm["e2e"], abs=1e-6)


@pytest.mark.parametrize("name", [name for name in CASES if name not in WITH_ROOM])
def test_with_full_memory_the_twin_is_close(compared, name):
    """It counts a request's last block as half empty, so it preempts a few steps earlier or later than vLLM."""
    twin, vllm = compared[name]
    for metric, tolerance in (("ttft", 0.03), ("tpot", 0.015), ("e2e", 0.01)):
        assert twin[metric].mean() == pytest.approx(vllm[metric].mean(), rel=tolerance), metric
        assert np.quantile(twin[metric], 0.95) == pytest.approx(np.quantile(vllm[metric], 0.95), rel=tolerance), metric
    assert twin["cached"].sum() == pytest.approx(vllm["cached"].sum(), rel=0.002)
    assert twin["preemptions"].sum() == pytest.approx(vllm["preemptions"].sum(), rel=0.1, abs=1)


def test_vllm_did_what_each_case_is_named_for(compared):
    vllm = {name: pair[1] for name, pair in compared.items()}
    preempted = {name for name in CASES if vllm[name]["preemptions"].sum() >= 10}
    assert preempted == {"shared memory", "preemption", "preemption without a cache", "preemption in a prompt"}
    assert vllm["shared prefix"]["cached"][1:].min() >= 1488
    assert not vllm["no prefix cache"]["cached"].any()
    assert 0.3 < (vllm["eviction"]["cached"] < 1000).mean() < 0.8
    assert vllm["preemption"]["e2e"].mean() < 0.97 * vllm["preemption without a cache"]["e2e"].mean()
