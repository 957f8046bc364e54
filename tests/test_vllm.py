"""Trilemma's commands against vLLM's own server, with its default flags. Its counters are read independently.

The tests compare counts, and times that were taken of the same requests, so they hold on a busy machine.
"""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.conftest import Outcome
from tests.vllm_bed import launch
from tests.vllm_bed.launch import URL, Hardware

pytestmark = pytest.mark.slow

HARDWARE = Hardware(step_ms=25, token_ms=0.2, decode_ms=0.5, kv_tokens=6400, context_tokens=4096)
COUNTED = "--warmup 0 --concurrency 4 --requests 12"


@pytest.fixture(scope="module")
def vllm(request, tmp_path_factory):
    launch.require(request.config)
    with launch.serving(tmp_path_factory.mktemp("vllm"), HARDWARE) as server:
        yield server


@pytest.fixture
def trilemma(vllm):
    """Runs a command in the server's namespace."""

    def run(line):
        command = vllm.inside(sys.executable, "-m", "trilemma", *line.split(), "--json")
        done = subprocess.run(command, capture_output=True, text=True)
        return Outcome(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture
def counted(vllm, trilemma):
    """Runs `bench`, and returns it with the rise of each of vLLM's counters."""

    def counters():
        totals = {}
        for name, value in re.findall(r"(?m)^vllm:(\w+_(?:total|sum|count))\{.*\} (\S+)$", vllm.get("/metrics")):
            totals[name] = totals.get(name, 0.0) + float(value)
        return totals

    def run(flags):
        before = counters()
        outcome = trilemma(f"bench {URL} {flags}")
        assert outcome.code in (0, 3), outcome.err  # a busy machine can delay the load generator
        return outcome, {name: total - before.get(name, 0.0) for name, total in counters().items()}

    return run


@pytest.mark.parametrize("flags", ["--api chat", "--api chat --no-stream", "--api completions", "--api responses"])
def test_requests_and_tokens_match_vllms_counters(counted, flags):
    run, rise = counted(f"{COUNTED} --input-tokens 50..300 --output-tokens 16..24 {flags}")
    assert run.at("requests.ok") == rise["request_success_total"] == 12
    assert run.at("tokens.input") == rise["prompt_tokens_total"]
    assert run.at("tokens.output") == rise["generation_tokens_total"]
    assert run.at("tokens.estimated_requests") == 0


def test_times_lie_between_vllms_own_and_a_little_more(counted):
    """vLLM starts its clock after ours, and stops it before. A prompt takes 400 ms to prefill."""
    run, rise = counted("--warmup 0 --concurrency 2 --requests 8 --input-tokens 2000 --output-tokens 20")
    for ours, theirs in (("ttft", "time_to_first_token_seconds"), ("e2e", "e2e_request_latency_seconds")):
        theirs_ms = 1000 * rise[f"{theirs}_sum"] / rise[f"{theirs}_count"]
        assert 400 < theirs_ms <= run.at(f"latency_ms.{ours}.mean") < 1.5 * theirs_ms
    assert run.at("server.time.ttft.mean_ms") == pytest.approx(
        1000 * rise["time_to_first_token_seconds_sum"] / 8, rel=0.01
    )


def test_cache_hits_match_vllms_counters(counted):
    run, rise = counted(f"{COUNTED} --input-tokens 1000 --shared-prefix 80% --output-tokens 8")
    share = rise["prefix_cache_hits_total"] / rise["prefix_cache_queries_total"]
    assert share == pytest.approx(0.8 * 11 / 12, abs=0.03)
    assert run.at("server.cache_hit_share") == pytest.approx(share, abs=0.005)


def test_prompts_that_share_nothing_hit_only_the_chat_template(counted):
    for _ in range(2):
        _, rise = counted(f"{COUNTED} --input-tokens 300 --output-tokens 4")
        assert rise["prefix_cache_hits_total"] <= 12 * 32


def test_preemptions_match_vllms_counter(counted):
    """Twelve prompts fit in memory, and their replies do not."""
    run, rise = counted("--warmup 0 --concurrency 12 --requests 12 --input-tokens 470 --output-tokens 120")
    assert run.at("server.preemptions") == rise["num_preemptions_total"] > 0
    assert run.at("tokens.output") == rise["generation_tokens_total"] == 12 * 120
    assert "preempt" in " ".join(run.warnings.values())


def test_a_sweeps_twin_knows_the_server_and_predicts_shared_prefixes(trilemma):
    swept = trilemma(f"sweep {URL} --input-tokens 300..700 --output-tokens 10..30 --budget 60s --twin twin.json")
    engine = swept.at("twin.engine")
    published = [engine[name] for name in ("prefix_cache", "max_kv_tokens", "block_tokens", "max_context_tokens")]
    assert published == [True, HARDWARE.kv_tokens, HARDWARE.block_tokens, HARDWARE.context_tokens], json.dumps(engine)

    # Without a cache, these prompts would need 1.6 s of prefill in each second.
    load = "--rate 4 --warmup 3s --duration 10s --input-tokens 2000 --shared-prefix 90% --output-tokens 10..30"
    verified = trilemma(f"predict twin.json {load} --verify {URL}")
    figures = verified.at("verification.figures")
    for name in ("ttft.p50", "tpot.mean", "e2e.p50"):
        assert 0.5 < figures[name]["predicted"] / figures[name]["measured"] < 2, figures
    assert trilemma(f"size twin.json {load} --target ttft.p95<2s --headroom 0% --spares 0").at("replicas.needed") == 1


def test_through_the_gateway_a_tenant_hits_only_its_own_prefixes(vllm):
    command = vllm.inside(sys.executable, "-m", "tests.vllm_bed.tenants")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(launch.HERE.parents[1]), *sys.path])}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    hits_by_api = json.loads(done.stdout)
    assert list(hits_by_api) == ["chat/completions", "completions", "responses", "messages"]
    for hits in hits_by_api.values():
        assert hits["first"] == hits["other tenant"] == hits["own salt"] == hits["first sharer"] == 0
        assert min(hits["again"], hits["own salt again"], hits["second sharer"]) >= 200
