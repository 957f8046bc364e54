"""What a self-hosted server tells about itself without a flag, and what a bad page may cost."""

import gzip
import itertools
import json
import socket
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine_pages import Vllm, vllm_page
from trilemma.loadgen.engine_info import read_engine_settings
from trilemma.records.manifest import EngineInfo


def engine_in(run):
    return json.loads(Path(run.at("run"), "run.json").read_text())["engine"]


def paths_asked(server):
    return [call.target for call in server.gets]


@pytest.mark.parametrize("prefix", ["", "/team/llm"])
def test_vllms_settings_and_counters_are_read_without_a_flag(serve, bench, prefix):
    vllm = Vllm(hits_each=0, prefix=prefix)
    server = serve(vllm.post, models=vllm.get)
    run = bench(f"{server.url}{prefix}/v1", "--requests 4")
    assert EngineInfo(**engine_in(run)) == EngineInfo(
        name="vLLM",
        version="0.33.0",
        prefix_caching=True,
        kv_tokens=40000,
        kv_dtype="fp8",
        block_tokens=16,
        context_tokens=8192,
        data_parallel=1,
    )
    facts = {name: fact["value"] for name, fact in run.at("disclosure").items()}
    assert (facts["kv_cache"], facts["prefix_caching"]) == ("40,000 tokens, in blocks of 16", "on")
    assert (facts["context_length"], facts["batch_limits"]) == ("8,192 tokens", "unknown")
    assert (run.at("server.cache_hit_share"), run.at("server.preemptions")) == (0, 0)
    assert all(path.startswith(f"{prefix}/") for path in paths_asked(server))


def test_a_dry_run_asks_nothing(serve, cli):
    server = serve(models=Vllm().get)
    assert cli(f"bench {server.url} --model m --requests 2 --dry-run").code == 0
    assert server.connections == 0


BAD_PAGES = {
    "missing": lambda call: call.answer(404, {}),
    "refusing": lambda call: call.answer(401, {}),
    "redirecting": lambda call: call.answer(307, b"", location="/elsewhere"),
    "cut": lambda call: call.hang_up(),
    "slow": lambda call: call.wait_for_client_to_leave(),
    "huge": lambda call: call.answer(200, vllm_page() + b"# filler\n" * 500_000),
    "a bomb": lambda call: call.answer(200, gzip.compress(bytes(30 * 10**6), 1), content_encoding="gzip"),
    "many series": lambda call: call.answer(200, b"vllm:num_requests_running 1\n" * 50_000),
    "malformed": lambda call: call.answer(200, b'vllm:num_requests_running{a="\xff 1\n'),
    "nested": lambda call: call.answer(200, b"[" * 99_999),
}


@pytest.mark.parametrize("kind", BAD_PAGES)
def test_a_bad_page_is_asked_for_once_and_leaves_settings_unknown(serve, bench, monkeypatch, kind):
    if kind == "slow":
        monkeypatch.setattr("trilemma.loadgen.engine_info._TIMEOUT_S", 0.7)
    vllm = Vllm(pages={"/metrics": BAD_PAGES[kind]})
    server = serve(vllm.post, models=vllm.get)
    run = bench(server.url, "--requests 2 --input-tokens 1000 --output-tokens 2")
    assert (run.code, run.at("requests.ok"), run.at("server")) == (0, 2, None)
    assert set(run.warnings) <= {"client_busy"}
    assert (engine_in(run)["prefix_caching"], engine_in(run)["version"]) == (None, "0.33.0")
    assert paths_asked(server).count("/metrics") == 1
    assert "/elsewhere" not in paths_asked(server)


def test_a_slow_page_gives_its_settings_and_is_not_read_again(serve, bench, monkeypatch):
    monkeypatch.setattr("trilemma.loadgen.engine_metrics.monotonic", itertools.count(step=1.5).__next__)
    vllm = Vllm()
    server = serve(vllm.post, models=vllm.get)
    run = bench(server.url)
    assert (engine_in(run)["kv_tokens"], run.at("server"), paths_asked(server).count("/metrics")) == (40000, None, 1)


def test_a_page_that_fails_during_the_run_gets_no_warning(serve, bench):
    vllm = Vllm(pages={"/metrics": lambda call: call.answer(503 if vllm.served else 200, vllm_page())})
    run = bench(serve(vllm.post, models=vllm.get).url, "--requests 2")
    assert (run.code, run.at("server.preemptions"), engine_in(run)["kv_tokens"]) == (0, None, 40000)
    assert "readings_missed" not in run.warnings


@pytest.mark.parametrize(
    ("owner", "expected"),
    [("gateway", []), ("trilemma", []), ("tensorrt_llm", ["/prometheus/metrics"]), ("other", ["/metrics"])],
)
def test_each_kind_of_server_is_asked_only_for_its_own_page(serve, bench, owner, expected):
    def get(call):
        call.answer(200 if call.target == "/v1/models" else 404, {"data": [{"id": "m", "owned_by": owner}]})

    server = serve(models=get)
    assert bench(server.url).code == 0
    assert [path for path in paths_asked(server) if "metrics" in path] == expected


@pytest.mark.parametrize("says_its_start", [True, False])
def test_counters_from_several_replicas_are_not_subtracted(serve, bench, says_its_start):
    turns = itertools.count()

    def page(call):
        if next(turns) % 2:
            call.answer(200, vllm_page(hits=900, queries=1000, preemptions=70))
        else:
            call.answer(200, vllm_page(started=2000 if says_its_start else 1000))

    vllm = Vllm(pages={"/metrics": page})
    run = bench(serve(vllm.post, models=vllm.get).url, "--requests 2")
    assert (run.at("server.cache_hit_share"), run.at("server.preemptions")) == (None, None)
    assert "load balancer" in run.warnings["metrics_mixed"]


def test_a_counter_that_first_appears_during_the_run_started_at_zero(serve, bench):
    def page(call):
        counters = "sglang:prompt_tokens_total 40\nsglang:cached_tokens_total 10\nsglang:num_retracted_requests_total 3"
        call.answer(200, f"sglang:num_running_reqs 0\n{counters if server.calls else ''}\n".encode())

    server = serve(models=page)
    run = bench(server.url, f"--requests 1 --metrics {server.url}")
    assert (run.at("server.cache_hit_share"), run.at("server.preemptions")) == (0.25, 3)


INFO_ROUTES = {
    "sglang": (
        {"disable_radix_cache": True, "max_total_num_tokens": 500, "dp_size": 2, "chunked_prefill_size": -1},
        EngineInfo(name="SGLang", prefix_caching=False, kv_tokens=1000, data_parallel=2),
    ),
    "llamacpp": (
        {"total_slots": 4, "default_generation_settings": {"n_ctx": 2048}},
        EngineInfo(name="llama.cpp", context_tokens=2048, max_sequences=4),
    ),
    "m": (
        {"router": "text-generation-router", "max_total_tokens": 4096, "max_batch_size": None},
        EngineInfo(name="TGI", context_tokens=4096),
    ),
    "library": (
        {"version": "0.24", "models": [{"name": "m:latest", "context_length": 2048}]},
        EngineInfo(name="Ollama", version="0.24", context_tokens=2048),
    ),
}


@pytest.mark.parametrize("owner", INFO_ROUTES)
def test_each_engines_info_route(owner):
    info, expected = INFO_ROUTES[owner]
    assert read_engine_settings({"m": {"id": "m", "owned_by": owner}}, ["m"], lambda _: info) == expected


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["n_ctx", "name"]), inner),
    max_leaves=4,
)


@pytest.mark.slow
@given(st.sampled_from(list(INFO_ROUTES)), st.data())
def test_any_value_on_an_info_route_gives_settings_that_can_be_stored(owner, data):
    info = {key: data.draw(JSON | st.just(value)) for key, value in INFO_ROUTES[owner][0].items()}
    engine = read_engine_settings({"m": {"id": "m", "owned_by": owner}}, ["m"], lambda _: info)
    assert msgspec.json.decode(msgspec.json.encode(engine), type=EngineInfo) == engine


def test_the_advice_on_spans_fits_the_engine(serve, bench):
    vllm = Vllm()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    run = bench(serve(vllm.post, models=vllm.get).url, f"--requests 1 --otlp-port {port} --otlp-wait 0")
    assert f"vLLM with --otlp-traces-endpoint http://127.0.0.1:{port}/v1/traces" in run.warnings["spans_missing"]
    assert "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf" in run.warnings["spans_missing"]


@pytest.mark.slow
def test_a_comparisons_blocks_ask_for_the_settings_once(serve, cli):
    vllm = Vllm(pages={"/metrics": BAD_PAGES["missing"]})
    server = serve(vllm.post, models=vllm.get)
    cli(f"compare {server.url} --model m --requests 8 --blocks 4 --warmup 0", "--variant", "other output-tokens=9")
    assert vllm.served >= 16
    assert [paths_asked(server).count(path) for path in ("/version", "/metrics")] == [2, 2]
