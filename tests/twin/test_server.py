"""The simulated server: its API, its faults, its log and its command."""

import itertools
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import openai
import pytest

from trilemma.twin.server import delay_by_stall, serve_simulated
from trilemma.twin.settings import FaultSettings, ServerProfile, Twin

QUICK = Twin(step_ms=1, ttft_offset_ms=1, max_kv_tokens=5000)
LOG = Path("sim.jsonl")
TWIN = Path(__file__).parents[1] / "samples/twin-v1.json"
HELLO = [{"role": "user", "content": "one two three"}]


def logged():
    return sorted(map(json.loads, LOG.read_text().splitlines()), key=lambda line: line["number"])


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_openais_sdk_reads_it():
    with serve_simulated(QUICK) as url, client_of(url) as client:
        [model] = [model.id for model in client.models.list()]
        whole = client.chat.completions.create(model=model, messages=HELLO, max_completion_tokens=5)
        counting = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = client.chat.completions.create(model=model, messages=HELLO, max_tokens=5, **counting)
        texts = [
            part.choices[0].text
            for part in client.completions.create(model=model, prompt="a", max_tokens=5, stream=True)
        ]
        with pytest.raises(openai.BadRequestError, match="5,000 tokens"):
            client.completions.create(model=model, prompt="a", max_tokens=5000)
    streamed = "".join(part.choices[0].delta.content or "" for part in chunks)
    assert whole.choices[0].message.content == streamed == "".join(texts)
    assert (whole.usage, last.usage.prompt_tokens, len(streamed.split())) == (last.usage, 3, 5)


@pytest.mark.parametrize("flags", ["", "--api completions", "--no-stream"])
def test_bench_counts_what_the_log_says_happened(bench, flags):
    faults = FaultSettings(errors=0.1, throttles=0.1, stream_errors=0.1, cuts=0.1)
    with serve_simulated(QUICK, faults, log=LOG) as url:
        run = bench(url, f"--concurrency 8 --requests 100 --input-tokens 5..50 --output-tokens 4..20 {flags}")
    kinds = {"ok": None, "error": "server_error", "throttled": "quota", "cut": "cut", "stream_error": "stream_error"}
    if "--no-stream" in flags:
        kinds["stream_error"] = "server_error"
    served = logged()
    assert Counter(record["error"] for record in run.records) == Counter(kinds[line["outcome"]] for line in served)
    assert {line["outcome"] for line in served} == set(kinds)
    assert sorted(
        (record["input_tokens"], record["output_tokens"]) for record in run.records if not record["error"]
    ) == sorted((line["input_tokens"], line["output_tokens"]) for line in served if line["outcome"] == "ok")
    assert run.at("source") == "simulated"


def test_a_stall_shows_in_the_log_and_in_the_gaps(bench):
    with serve_simulated(QUICK, FaultSettings(stall_every_s=0.3, stall_for_s=0.5), log=LOG) as url:
        run = bench(url, "--requests 1 --output-tokens 400")
    [line] = logged()
    assert max(later - earlier for earlier, later in itertools.pairwise(line["token_ms"])) > 400
    assert run.at("latency_ms.itl.max") > 400 > run.at("latency_ms.itl.p90")
    assert run.at("latency_ms.ttft.max") >= line["ttft_ms"]


def test_a_stall_holds_work_until_it_is_over():
    faults = FaultSettings(stall_every_s=10, stall_for_s=2)
    assert [delay_by_stall(faults, moment) for moment in (9, 10, 11.5, 13, 23)] == [9, 12, 12, 13, 24]


def test_a_client_that_leaves_frees_its_place(bench):
    with serve_simulated(Twin(step_ms=5, max_sequences=1), log=LOG) as url:
        assert bench(url, "--requests 1 --output-tokens 100k --timeout 200ms").code == 4
        assert bench(url, "--requests 1 --output-tokens 2").code == 0
    assert [line["outcome"] for line in logged()] == ["client_left", "ok"]


@pytest.mark.slow
def test_the_command_serves_until_it_is_told_to_stop(cli):
    command = [sys.executable, "-m", "trilemma", "sim", "--port", "0", "--step-ms", "1", "--twin", TWIN]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            run = cli(f"bench {process.stdout.readline()} --warmup 0 --requests 2")
        finally:
            process.terminate()
    assert (run.code, process.returncode) == (0, 0)
    assert "SIMULATED" in run.out


def test_a_served_twin_caches_counts_and_delays_as_its_model_does(bench):
    twin = Twin(step_ms=1, ttft_offset_ms=1, ttft_token_ms=0.5, prefix_cache=True)
    with serve_simulated(twin, profile=ServerProfile(template_tokens=10)) as url:
        run = bench(url, "--requests 1 --turns 3 --input-tokens 100 --output-tokens 28")
    assert [(record["input_tokens"], record["cached_tokens"]) for record in run.records] == [
        (110, 0),
        (238, 128),
        (366, 256),
    ]
    assert all(record["ttft_ms"] > 0.5 * record["input_tokens"] for record in run.records)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stall-for 1s", "--stall-for needs --stall-every too"),
        ("--errors 60% --cuts 60%", "add up to more than 100%"),
        ("--step-ms -1", "--step-ms"),
    ],
)
def test_bad_flags_are_refused(cli, flags, message):
    run = cli(f"sim --port 0 {flags}")
    assert run.code == 2
    assert message in run.err
