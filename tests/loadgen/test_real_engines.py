"""Against real llama.cpp and Ollama servers, whose own counts are read by another way than ours."""

import json
import re
from pathlib import Path

import anthropic
import openai
import pytest

from tests import engines
from tests.gateways import HELLO, pool, section
from trilemma.workload.requests import SyntheticText

pytestmark = pytest.mark.slow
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
        prompt = SyntheticText(seeds["prompts"], seeds["salt"]).text(record["index"], record["asked_input_tokens"])
        options = {"temperature": 0, "num_predict": record["asked_output_tokens"]}
        body = {"model": "smol", "messages": [{"role": "user", "content": prompt}], "stream": False, "options": options}
        reference = json.loads(engines.get(f"{ollama[0]}/api/chat", json.dumps(body).encode()))
        assert record["input_tokens"] == reference["prompt_eval_count"]
        if record["finish_reason"] == reference["done_reason"] == "length":
            assert record["output_tokens"] == reference["eval_count"]
    assert "length" in {record["finish_reason"] for record in run.records}


def test_real_refusals_are_explained(ollama, llama, bench):
    assert "smol:latest" in bench(ollama[0], "--requests 1 --model smal").warnings["not_found"]
    assert "context" in bench(llama, "--requests 1 --input-tokens 3000").warnings["rejected"]


@pytest.mark.parametrize("api", ["responses", "anthropic"])
@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_other_apis_count_as_llama_cpps_metrics_do(llama, cli, api, stream):
    before = counters(llama)
    run = cli(f"bench {llama} --api {api} {stream} {LOAD} --requests 1 --turns 2")
    computed, generated = (after - earlier for after, earlier in zip(counters(llama), before, strict=True))
    tokens = run.at("tokens")
    assert (run.at("requests.ok"), tokens["input"] - tokens["cached"], tokens["output"]) == (2, computed, generated)


def test_ollama_counts_one_prompt_alike_through_each_of_its_apis(ollama, cli):
    Path("p.txt").write_text("Once upon a time there was a")
    counts = set()
    for api in ("chat", "responses", "anthropic", "ollama", "ollama-generate"):
        run = cli(f"bench {ollama[0]} --api {api} --prompts p.txt --requests 1 --warmup 0 --output-tokens 3 --json")
        counts.add((run.at("requests.ok"), run.at("tokens.input"), run.at("tokens.estimated_requests")))
        assert run.at("disclosure.precision") == {"value": "Q8_0", "source": "server"}
    assert [(ok, estimated) for ok, _, estimated in counts] == [(1, 0)]


def test_embeddings_on_ollama(ollama, cli):
    run = cli(f"bench {ollama[0]} --api embeddings --batch-size 3 --input-tokens 10 --requests 2 --warmup 0 --json")
    assert (run.at("requests.ok"), run.at("tokens.estimated_requests")) == (2, 0)
    assert 60 <= run.at("tokens.input") <= 72


def test_a_template_reads_llama_cpps_own_route(llama, cli):
    template = '{"prompt": "{{prompt}}", "n_predict": "{{max_tokens}}", "stream": true, "ignore_eos": true}'
    paths = "--reply-text content --reply-done stop=true --reply-input-tokens tokens_evaluated"
    run = cli(
        f"bench {llama}/completion {LOAD} {paths} --reply-output-tokens tokens_predicted --request-template", template
    )
    assert run.at("requests.ok") == 4
    assert all(
        (r["input_tokens"], r["output_tokens"]) == (r["asked_input_tokens"], r["asked_output_tokens"])
        for r in run.records
    )


@pytest.mark.parametrize("more", ["", "--shared-prefix 50%", "--prompts p.txt", "--prompts p.txt --salt-prompts"])
def test_a_tokenizer_makes_lengths_exact_by_the_servers_count(llama, cli, more):
    Path("p.txt").write_text("Überraschung: 日本語 e=mc², naïve.\n" + "A much longer line, with 12345 numbers. " * 30)
    more += f" --ignore-eos --output-tokens 2 --tokenizer {engines.FOLDER}/model"
    run = cli(f"bench {llama} --api completions {LOAD} {more}")
    assert run.at("requests.ok") == 4
    assert all(30 <= record["input_tokens"] == record["asked_input_tokens"] <= 40 for record in run.records)


def test_a_mix_of_chat_and_rag_gives_two_verdicts_and_an_account(llama, cli):
    chat = "chat share=70% input-tokens=10 target=ttft.p50<60s"
    rag = "rag share=30% input-tokens=100 shared-prefix=50% target=ttft.p50<1ms"
    flags = f"--requests 30 --warmup 0 --output-tokens 2 --ignore-eos --metrics {llama}"
    flags += f" --process {engines.PIDS['llama-server']}"
    run = cli(f"bench {llama} {flags} --json --segment", chat, "--segment", rag)
    assert (run.code, run.at("segments.chat.verdict"), run.at("segments.rag.verdict")) == (1, "pass", "fail")
    prefill_s = run.at("breakdown.parts.prefill.mean_ms") * 30 / 1000
    assert run.at("server.time.prefill.total_s") == pytest.approx(prefill_s, rel=0.02)
    assert run.at("resources.cpu_s.per_request") > 0
    assert run.at("resources.memory_bytes.max") > 10**8
    assert run.at("disclosure.model_size.value") == "135M parameters"


def test_a_cold_start_on_ollama_loads_the_model_again(ollama, cli):
    flags = "--requests 5 --warmup 0 --input-tokens 10 --output-tokens 2 --body keep_alive=2s --cold-starts 1 --idle 4s"
    run = cli(f"bench {ollama[0]} --api ollama {flags} --json")
    assert run.at("cold_starts.breakdown.parts.load.p50_ms") > run.at("breakdown.parts.load.p50_ms")
    assert (run.at("cold_starts.ok"), run.at("requests.ok")) == (1, 5)


def test_llama_cpps_closing_after_each_stream_is_learnt(llama, cli):
    run = cli(f"bench {llama} --warmup 0 --requests 8 --input-tokens 2 --output-tokens 2 --ignore-eos --json")
    assert run.at("requests.ok") == 8
    assert sum(record["reconnected"] for record in run.records) <= 2


@pytest.mark.alone
def test_a_twin_of_llama_cpp_predicts_other_lengths(llama, cli):
    """Only roughly, since this machine's speed may change meanwhile. benchmarks/real_twin.py measures the error."""
    loads = [(1, "8..12", "6..10"), (4, "8..12", "6..10"), (1, "60..80", "2..4"), (2, "60..80", "6..10")]
    for _ in range(3):  # fit refuses runs between which the speed changed, and asks for them again
        shapes = ["--concurrency {} --input-tokens {} --output-tokens {}".format(*load) for load in loads]
        runs = [cli(f"bench {llama} --ignore-eos --warmup 0 --requests 8 --json {shape}").at("run") for shape in shapes]
        fitted = cli("fit --json", *runs)
        if "while nothing else uses" not in fitted.err:
            break
    assert fitted.code == 0, fitted.err
    assert fitted.at("server.template_tokens") > 10
    load = "--concurrency 2 --requests 8 --warmup 0 --input-tokens 30..40 --output-tokens 4..8"
    run = cli(f"predict twin.json {load} --verify {llama} --ignore-eos --json")
    assert run.at("tokens.input") == pytest.approx(run.at("verification.measured.tokens.input"), rel=0.05)
    assert 1 / 3 < 1 + run.at("verification.figures")["e2e.mean"]["error"] < 3


def test_a_golden_set_is_scored_on_a_real_model(llama, cli):
    rows = [
        {"prompt": "What is the capital of France?", "contains": "Paris"},
        {"prompt": "What is the capital of France?", "contains": "Ouagadougou"},
    ]
    Path("golden.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = cli(
        f"bench {llama} --golden golden.jsonl --body temperature=0 --output-tokens 24 --warmup 0 --requests 2 --json"
    )
    assert (run.at("quality.score"), run.at("quality.missed_cases.0.line")) == (0.5, 2)


@pytest.fixture
def instance(llama, gateway):
    prices = {"price_input": 1, "price_output": 1}
    return gateway(
        pool("llama", llama, models={"smol": "m"}, slots=2, **prices),
        pool("as-claude", llama, api="anthropic", models={"translated": "m"}, **prices),
        section("tenants.a", quota_tokens="1M/min", budget="1usd/day"),
    )


def test_openais_sdk_works_through_the_gateway(instance, llama):
    client = openai.OpenAI(base_url=f"{instance.url}/v1", api_key=instance.keys["a"], max_retries=0)
    asked = {"model": "smol", "temperature": 0, "max_tokens": 8}
    before = counters(llama)
    whole = client.chat.completions.create(messages=HELLO, **asked).choices[0].message.content
    for model in ("smol", "translated"):
        chunks = client.chat.completions.create(messages=HELLO, stream=True, **asked | {"model": model})
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole != ""
    assert client.completions.create(prompt="One, two,", **asked).choices[0].text
    assert "".join(
        chunk.choices[0].text for chunk in client.completions.create(prompt="One, two,", stream=True, **asked)
    )
    assert client.responses.create(model="smol", input="hi", max_output_tokens=8).output_text
    assert list(client.responses.create(model="smol", input="hi", max_output_tokens=8, stream=True))[-1].response.usage
    assert [model.id for model in client.models.list()] == ["smol", "translated"]
    with pytest.raises(openai.BadRequestError, match="context"):
        client.chat.completions.create(model="smol", messages=[{"role": "user", "content": "hi " * 3000}])
    *served, _ = instance.stop()
    assert [(record["error"], record["tokens_estimated"]) for record in served] == [(None, False)] * 7
    assert sum(record["output_tokens"] for record in served) == counters(llama)[1] - before[1]


def test_anthropics_sdk_works_through_the_gateway(instance):
    client = anthropic.Anthropic(base_url=instance.url, api_key=instance.keys["a"], max_retries=0)
    asked = {"model": "smol", "messages": HELLO, "max_tokens": 8, "extra_body": {"temperature": 0}}
    with client.messages.stream(**asked) as events:
        assert events.get_final_text() == client.messages.create(**asked).content[0].text != ""
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").messages.create(**asked)


def test_embeddings_from_ollama_pass_through_the_gateway(ollama, gateway):
    client = openai.OpenAI(base_url=gateway(pool("p", ollama[0])).url + "/v1", api_key="none", max_retries=0)
    assert [len(item.embedding) for item in client.embeddings.create(model="smol", input=["a", "b"]).data] == [576] * 2
