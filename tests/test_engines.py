"""Against real llama.cpp and Ollama servers, whose own counts are read by another way than ours."""

import json
import os
import re
from pathlib import Path

import pytest

from tests import engines
from trilemma.workload.prompts import Prompts

pytestmark = pytest.mark.skipif(
    not (engines.FOLDER / "ready").exists() and "TRILEMMA_ENGINES" not in os.environ,
    reason="llama.cpp and Ollama are not installed; `make engines` installs them",
)
LOAD = "--warmup 0 --concurrency 2 --requests 4 --input-tokens 30..40 --output-tokens 8..12 --json --out run"


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with engines.ollama(tmp_path_factory.mktemp("ollama")) as found:
        yield found


@pytest.fixture(scope="module")
def llama(ollama, tmp_path_factory):
    with engines.llama_cpp(tmp_path_factory.mktemp("llama"), ollama[1]) as url:
        yield url


def counters(url):
    text = engines.get(f"{url}/metrics")
    return [
        int(re.search(rf"(?m)^llamacpp:{name}_total (\d+)", text)[1]) for name in ("prompt_tokens", "tokens_predicted")
    ]


@pytest.mark.parametrize("api", ["chat", "completions"])
@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_counts_match_llama_cpps_metrics(llama, cli, api, stream):
    before = counters(llama)
    run = cli(f"bench {llama} --api {api} {stream} --ignore-eos {LOAD}")
    computed, generated = (after - earlier for after, earlier in zip(counters(llama), before, strict=True))
    tokens = run.at("tokens")
    assert (run.at("requests.ok"), run.at("source"), tokens["estimated_requests"]) == (4, "measured", 0)
    assert (tokens["input"] - tokens["cached"], tokens["output"]) == (computed, generated)
    assert all(record["output_tokens"] == record["asked_output_tokens"] for record in run.records)
    assert (run.at("latency_ms.ttft.p50") is None) == (stream == "--no-stream")
    if api == "completions":
        assert all(record["input_tokens"] == record["asked_input_tokens"] for record in run.records)


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_counts_match_ollamas_own_api(ollama, cli, stream):
    run = cli(f"bench {ollama[0]} {stream} --body temperature=0 {LOAD} --concurrency 1")
    assert (run.at("requests.ok"), run.at("settings.model"), run.at("tokens.estimated_requests")) == (
        4,
        "smol:latest",
        0,
    )
    seeds = json.loads(Path("run/run.json").read_text())["seeds"]
    for record in run.records:
        prompt = Prompts(seeds["prompts"], seeds["salt"]).text(record["index"], record["asked_input_tokens"])
        options = {"temperature": 0, "num_predict": record["asked_output_tokens"]}
        body = {"model": "smol", "messages": [{"role": "user", "content": prompt}], "stream": False, "options": options}
        theirs = json.loads(engines.get(f"{ollama[0]}/api/chat", json.dumps(body).encode()))
        assert record["input_tokens"] == theirs["prompt_eval_count"]
        if record["finish_reason"] == theirs["done_reason"] == "length":
            assert record["output_tokens"] == theirs["eval_count"]
    assert "length" in {record["finish_reason"] for record in run.records}


def test_real_refusals_are_explained(ollama, llama, bench):
    assert "smol:latest" in bench(ollama[0], "--requests 1 --model smal").warnings["not_found"]
    assert "context" in bench(llama, "--requests 1 --input-tokens 3000").warnings["rejected"]
