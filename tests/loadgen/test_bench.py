"""The whole command, against real sockets."""

import json
import time

import duckdb
import pandas as pd
import pytest

from tests.servers import DONE, delta, events_of, usage

PRICES = "--price-input 3 --price-output 15"


def test_a_run_is_judged_priced_and_recomputed(serve, bench, cli):
    server = serve()
    run = bench(server.url, f"--concurrency 2 --requests 80 {PRICES} --target ttft.p50<10s --target cost.mean<0.02usd")
    assert (run.at("requests.ok"), len(server.calls), server.connections - len(server.gets)) == (80, 80, 2)
    assert run.at("cost_usd.total") == pytest.approx(80 * (7 * 3 + 3 * 15) / 1e6)
    assert (run.code, run.at("verdict"), run.at("source")) == (0, "pass", "measured")
    assert cli(f"report {run.at('run')} --json").json == run.json
    assert cli(f"report {run.at('run')} --target cost.mean<0.00001usd").code == 1
    repriced = cli(f"report {run.at('run')} --price-input 6 --price-output 30 --json")
    assert repriced.at("cost_usd.total") == pytest.approx(2 * run.at("cost_usd.total"))


def test_a_run_opens_in_pandas_and_duckdb(serve, bench):
    run = bench(serve().url, "--requests 20 --out my-run")
    frame = pd.read_json("my-run/requests.jsonl", lines=True)
    assert frame.ttft_ms.max() == pytest.approx(run.at("latency_ms.ttft.max"))
    assert duckdb.sql("select sum(len(gaps_us)) from 'my-run/requests.jsonl'").fetchall() == [(40,)]


def test_piped_output_is_plain_and_leads_with_the_verdict(serve, cli):
    run = cli(f"bench {serve().url} --warmup 0 --requests 12 --target e2e.p50<10s")
    assert run.out.startswith("PASS  1 of 1 target met\n")
    assert run.out.splitlines()[2].split() == ["Target", "Measured", "95%", "confidence", "interval", "Verdict"]
    assert "\x1b" not in run.out + run.err


@pytest.mark.parametrize(
    ("path", "flags", "target"),
    [
        ("", "", "/v1/chat/completions"),
        ("/v1/", "--api completions", "/v1/completions"),
        ("/v1/completions", "", "/v1/completions"),
        ("/team", "", "/team/v1/chat/completions"),
        ("/v1beta/openai?api-version=1", "", "/v1beta/openai/chat/completions?api-version=1"),
    ],
)
def test_the_url_may_end_anywhere(serve, bench, path, flags, target):
    server = serve()
    bench(server.url + path, f"--requests 1 --input-tokens 30 {flags}")
    body = server.calls[0].json
    assert server.calls[0].target == target
    assert len((body["messages"][0]["content"] if "chat" in target else body["prompt"]).split()) == 30


def test_key_headers_and_fields_reach_the_server(serve, bench, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-from-the-environment\n")
    monkeypatch.setenv("TEAM", "search")
    server = serve()
    flags = "--requests 1 --output-tokens 9 --ignore-eos --body temperature=0 --body user=me"
    bench(server.url, flags, "--header", "X-Team: ${TEAM}", "--body", '{"top_p": 0.5}')
    call = server.calls[0]
    assert (call.headers["authorization"], call.headers["x-team"]) == ("Bearer sk-from-the-environment", "search")
    wanted = {"max_tokens": 9, "ignore_eos": True, "temperature": 0, "user": "me", "top_p": 0.5, "stream": True}
    assert wanted.items() <= call.json.items()


def test_the_only_model_is_discovered(serve, cli):
    server = serve(models=["llama"])
    assert cli(f"bench {server.url} --warmup 0 --requests 1").code == 0
    assert server.calls[0].json["model"] == "llama"


def test_an_unstreamed_reply_has_only_a_total_time(serve, bench):
    reply = {"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}]}
    server = serve(lambda call: call.answer(200, reply | {"usage": {"prompt_tokens": 7, "completion_tokens": 3}}))
    run = bench(server.url, "--requests 2 --no-stream --target ttft.p50<1s")
    assert (server.calls[0].json["stream"], run.at("latency_ms.ttft.p50"), run.at("tokens.output")) == (False, None, 6)
    assert run.at("latency_ms.e2e.p50") > 0
    assert run.code == 3
    assert "will be undecided" in run.err


def test_missing_counts_are_estimated_and_labelled(serve, bench):
    run = bench(serve(lambda call: call.stream([delta(content="four"), delta("stop", content="more")])).url)
    assert (run.at("tokens.output"), run.at("tokens.estimated_requests")) == (2, 1)
    assert "tokens_estimated" in run.warnings


@pytest.mark.slow
def test_warm_up_and_cool_down_are_sent_and_not_counted(serve, bench):
    server = serve(lambda call: call.stream(gap=0.05))
    run = bench(server.url, f"--rate 20 --arrival constant --warmup 0.5s --duration 1s {PRICES}")
    requests = run.at("requests")
    assert (requests["warmup"], requests["sent"], requests["ok"]) == (10, 20, 20)
    assert requests["cooldown"] == len(server.calls) - 30 > 0
    assert run.at("cost_usd.spent") == pytest.approx(len(server.calls) * run.at("cost_usd.per_request"))


@pytest.mark.parametrize(
    "load", ["--concurrency 6", "--concurrency 6 --workers 3", "--rate 2000 --max-in-flight 6 --workers 2"]
)
def test_the_number_in_flight_is_held(serve, bench, load):
    def script(call):
        with server.counted():
            time.sleep(0.1)
        call.stream()

    server = serve(script)
    run = bench(server.url, f"--requests 30 {load}")
    assert (server.peak, run.at("requests.ok"), len(server.calls)) == (6, 30, 30)
    assert len({call.body for call in server.calls}) == 30
    assert all(record["ttft_ms"] >= record["held_ms"] + 100 for record in run.records)
    assert (run.at("generator.held_ms.max") > 300) == ("--rate" in load)


@pytest.mark.slow
def test_a_busy_worker_gets_help(serve, bench, monkeypatch):
    monkeypatch.setattr("trilemma.loadgen.coordinator._BUSY_CPU", 0.0)
    monkeypatch.setattr("trilemma.loadgen.coordinator.usable_cores", lambda: 2)
    run = bench(serve(lambda call: call.stream(gap=0.005)).url, "--concurrency 4 --requests 400")
    assert ({record["worker"] for record in run.records}, run.at("requests.ok")) == ({0, 1}, 400)


def test_a_429_is_quota_and_is_not_retried_unless_asked(serve, bench):
    def script(call):
        if call.number % 2:
            return call.stream()
        return call.answer(429, {"error": {"message": "slow down"}}, retry_after="0.3", x_ratelimit_limit_tokens=500)

    plain = bench(serve(script).url, "--requests 2")
    assert plain.at("requests.failures") == {"quota": 1}
    assert "slow down" in plain.warnings["quota"]
    assert "x-ratelimit-limit-tokens: 500" in plain.warnings["quota"]
    retried = bench(serve(script).url, "--requests 2 --retries 1")
    assert (retried.at("requests.ok"), retried.at("requests.retried")) == (2, 2)
    assert retried.at("latency_ms.ttft.p50") >= 300
    assert "quota" in retried.warnings


@pytest.mark.parametrize(
    "script",
    [
        lambda call: call.answer(400, {"error": "no"}),
        lambda call: call.answer(429, {"error": {"code": "insufficient_quota"}}),
        lambda call: call.answer(503, b"", retry_after=3600),
        lambda call: call.stream(events_of()[:2]),
    ],
)
def test_some_failures_are_never_retried(serve, bench, script):
    server = serve(script)
    assert (bench(server.url, "--requests 1 --retries 3").code, len(server.calls)) == (4, 1)


@pytest.mark.parametrize("load", ["--rate 200", "--concurrency 4"])
def test_max_spend_stops_the_run(serve, bench, load):
    server = serve(lambda call: call.stream([delta("length", content="a"), usage(200, 100), DONE]))
    run = bench(server.url, f"{load} --duration 60s {PRICES} --max-spend 0.1")
    assert 0.08 < run.at("cost_usd.spent") <= 0.1
    assert run.at("cost_usd.spent") == pytest.approx(len(server.calls) * 0.0021)
    assert run.at("ending") == "max_spend"


def test_overspending_is_counted_in_full_and_said(serve, bench):
    server = serve(lambda call: call.stream([delta("length", content="a"), usage(20_000, 100), DONE], gap=0.05))
    run = bench(server.url, f"--concurrency 4 --duration 60s {PRICES} --max-spend 0.05")
    assert run.at("cost_usd.spent") == pytest.approx(len(server.calls) * 0.0615)
    assert "overspent" in run.warnings


def test_a_dry_run_prices_the_verdict_and_touches_nothing(serve, cli, tmp_path):
    server = serve()
    line = f"bench {server.url} --rate 2 --duration 60s {PRICES} --target ttft.p99<1s --target errors<5% --dry-run"
    plan = cli(line, "--json")
    assert plan.at("measured") == {"requests": 120, "usd": 0.252}
    assert plan.at("for_verdict") == {"requests": 368, "usd": 0.7728}
    assert "$0.773" in cli(line).out
    assert "can pass only with 368 requests" in plan.err
    assert (server.connections, list(tmp_path.iterdir())) == (0, [])


def test_a_named_provider_gives_list_prices_that_are_stored_with_the_run(serve, bench, tmp_path):
    run = bench(serve().url, "--requests 1 --model gpt-4o-mini --price-provider openai --out run")
    assert "openai/gpt-4o-mini" in run.at("cost_usd.prices")
    assert run.at("cost_usd.total") == pytest.approx((7 * 0.15 + 3 * 0.6) / 1e6)
    assert json.loads((tmp_path / "run/run.json").read_text())["prices"]["rates"][0]["input"] == 0.15


def test_the_digest_of_a_golden_sets_rules_matches_that_in_older_runs(serve, bench, tmp_path):
    (tmp_path / "golden.jsonl").write_text('{"prompt": "q", "expected": "a"}\n')
    bench(serve().url, "--requests 1 --golden golden.jsonl --golden-ignore-case --out run")
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["golden_rules"] == "a5e7185fa7924c86"
