"""Segments, shapes, prompts, traces and tasks, from the command line to what a server receives."""

import itertools
import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.servers import events_of
from trilemma.loadgen.worker import MultiCallTask
from trilemma.records.manifest import Burst, Window
from trilemma.records.record import Failure, Phase
from trilemma.workload.distributions import (
    ArrivalPattern,
    LengthDistribution,
    PauseDistribution,
    apply_bursts,
    follow_stages,
    parse_stages,
)
from trilemma.workload.requests import RequestComposer, SyntheticText
from trilemma.workload.traffic import Segment, Traffic, sample_by_share

SECOND = 10**9
MIX = """
targets = ["errors<50%"]
[segments.chat]
share = "70%"
model = "small"
input_tokens = 10
price_input = 1
price_output = 1
[segments.rag]
model = "large"
input_tokens = "40..50"
price_input = 10
price_output = 10
targets = ["e2e.max<60s"]
"""


def counting(call):
    input_tokens = sum(len(str(message["content"]).split()) for message in call.json["messages"])
    call.stream(events_of(min(call.json["max_tokens"], 3), input_tokens))


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_a_failing_segment_is_not_hidden_by_the_blend(serve, bench, cli):
    server = serve(lambda call: counting(call) if call.json["model"] == "small" else call.answer(500, {}))
    Path("trilemma.toml").write_text(MIX)
    run = bench(server.url, "--requests 100 --concurrency 2 --output-tokens 3")
    verdicts = [(target["segment"], target["verdict"]) for target in run.at("targets") if "errors" in target["target"]]
    assert verdicts == [(None, "pass"), ("chat", "pass"), ("rag", "fail")]
    assert (run.code, run.at("segments.chat.verdict"), run.at("segments.rag.verdict")) == (1, "pass", "fail")
    assert Counter(call.json["model"] for call in server.calls) == {"small": 70, "large": 30}
    assert cli(f"report {run.at('run')} --json").json == run.json
    assert "rag:errors<50%" in cli(f"report {run.at('run')}").out


def test_segments_have_their_own_lengths_and_prices(serve, bench, cli):
    Path("trilemma.toml").write_text(MIX)
    run = bench(serve(counting).url, "--requests 100 --output-tokens 3")
    chat = run.at("segments.chat")
    rag = run.at("segments.rag")
    assert chat["tokens"]["input"] == 700
    assert 40 <= rag["tokens"]["per_request"]["input"] <= 50
    assert run.at("cost_usd.total") == pytest.approx((910 + 10 * (rag["tokens"]["input"] + 90)) / 1e6)
    assert chat["throughput"]["window_s"] == run.at("throughput.window_s")
    assert (run.at("disclosure.model.value"), rag["disclosure"]["model"]["value"]) == ("small, large", "large")
    assert cli(f"report {run.at('run')} --target rag:cost.max<0.0001usd").code == 1
    assert "did you mean rag" in cli(f"report {run.at('run')} --target rags:errors<1%").err


@given(st.lists(st.integers(1, 50), min_size=2, max_size=6), st.integers(0, 99))
def test_every_hundred_arrivals_have_their_shares(weights, seed):
    shares = [weight / sum(weights) for weight in weights]
    dealt = Counter(itertools.islice(sample_by_share(shares, seed), 300))
    assert all(abs(dealt[number] - 300 * share) < 2 for number, share in enumerate(shares))


@pytest.mark.parametrize("law", ["normal", "lognormal"])
def test_a_length_distribution_has_its_mean_and_deviation(law):
    lengths = np.array(list(itertools.islice(LengthDistribution.parse(f"{law}:500:120").draws(1), 20_000)))
    assert (lengths.mean(), lengths.std()) == pytest.approx((500, 120), rel=0.02)
    assert max(itertools.islice(LengthDistribution.parse(f"{law}:500:120:1..600").draws(1), 999)) == 600


@pytest.mark.parametrize(("cv", "slack"), [(0, 1), (1, 130)])
def test_arrivals_follow_steps_ramps_and_bursts(cv, slack):
    stages = apply_bursts(parse_stages("10 for 30s, 0 for 10s, 0..100 for 20s"), [Burst(10, 10, 20)])
    dues = list(itertools.islice(follow_stages(ArrivalPattern(cv).offsets(1, seed=3), stages, warmup_s=5), 4000))
    counts = np.histogram(np.array(dues) + 1e-6, [0, 5, 15, 25, 35, 45, 55, 65, 70])[0]
    assert counts == pytest.approx([50, 100, 1000, 100, 0, 250, 750, 500], abs=slack, rel=0)
    assert dues == sorted(dues)
    assert counts[4] == 0


@pytest.mark.slow
def test_a_shaped_run_reports_each_stage_and_its_burst(serve, bench, cli):
    run = bench(
        serve().url, "--arrival constant --stages", "20 for 1s, 0 for 200ms", "--burst", "3x for 500ms at 500ms"
    )
    assert [(stage["rate_from"], stage["sent"]) for stage in run.at("stages")] == [(20, 10), (60, 30), (0, 0)]
    assert (run.at("requests.ok"), run.at("bursts.0.degraded_s")) == (40, None)
    assert "no target was missed" in cli(f"report {run.at('run')} --target e2e.p50<60s").out


def test_a_shared_prefix_has_its_share_and_is_new_in_each_run(serve, bench):
    server = serve()
    for _ in range(2):
        bench(server.url, "--requests 3 --input-tokens 100 --shared-prefix 60%")
    words = [call.prompt.split() for call in server.calls]
    assert {len(prompt) for prompt in words} == {100}
    assert (len({tuple(prompt[:60]) for prompt in words}), len({tuple(prompt[60:68]) for prompt in words})) == (2, 6)


def test_a_batch_files_bodies_arrive_as_they_were_written(serve, cli):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "low"}}
    body = {
        "model": "theirs",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "what?"}, picture], "name": "a"}],
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "response_format": {"type": "json_object"},
        "max_tokens": 3,
        "seed": 2**70,
    }
    write("batch.jsonl", [{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body}])
    server = serve()
    run = cli(f"bench {server.url} --prompts batch.jsonl --requests 2 --warmup 0 --json")
    assert server.calls[0].json == body | {"stream": True, "stream_options": {"include_usage": True}}
    assert list(run.warnings) == ["prompts_repeated"]


def test_salted_prompts_differ_after_their_system_message(serve, bench):
    write("p.jsonl", [{"system": "rules", "prompt": "the question"}])
    server = serve()
    assert "prompts_repeated" not in bench(server.url, "--prompts p.jsonl --requests 3 --salt-prompts").warnings
    assert {call.json["messages"][0]["content"] for call in server.calls} == {"rules"}
    assert len({call.prompt for call in server.calls if call.prompt.endswith(" the question")}) == 3


def test_a_prompt_that_the_api_cannot_carry_stops_the_run_before_it_starts(serve, bench):
    write("p.jsonl", [{"prompt": "fine"}, {"prompt": "look", "image": "https://a.example/cat.png"}])
    server = serve()
    run = bench(server.url, "--prompts p.jsonl --api ollama")
    assert run.code == 2
    assert "p.jsonl, line 2: Ollama takes no image" in run.err
    assert server.connections == 0


def test_a_traces_prefix_sharing_is_kept_and_its_warm_up_uses_no_row(serve, bench):
    rows = [(0, 25, [0, 1, 2]), (50, 30, [0, 1, 3]), (100, 10, [4]), (150, 9, [5])]
    write("t.jsonl", [{"timestamp": t, "input_length": n, "output_length": 3, "hash_ids": ids} for t, n, ids in rows])
    server = serve(counting)
    trace = "--trace t.jsonl --trace-block-tokens 10 --trace-time-unit ms"
    run = bench(server.url, f"{trace} --requests 3 --warmup 500ms --speed 0.5")
    measured = sorted((r for r in run.records if r["phase"] == "measure"), key=lambda record: record["index"])
    assert [(r["input_tokens"], r.get("shared_tokens")) for r in measured] == [(25, None), (30, 20), (10, None)]
    assert [r["start_s"] - r["send_lag_ms"] / 1000 for r in measured] == pytest.approx([0.5, 0.6, 0.7], abs=1e-4)
    longest = [call.prompt.split() for call in server.calls if len(call.prompt.split()) >= 25]
    assert (len({tuple(words[:20]) for words in longest}), len({tuple(words[:25]) for words in longest})) == (2, 4)


def test_a_traces_column_makes_segments(serve, bench):
    Path("t.csv").write_text("at,in,out,Model\n0,5,3,GPT-4\n0.01,5,3,ChatGPT\n0.02,5,3,gpt-4\n")
    server = serve()
    columns = "time=at,input=in,output=out,segment=model"
    run = bench(server.url, f"--trace t.csv --trace-columns {columns} --duration 1h --segment", "gpt-4 model=large")
    assert {name: group["requests"]["ok"] for name, group in run.at("segments").items()} == {"gpt-4": 2, "ChatGPT": 1}
    assert Counter(call.json["model"] for call in server.calls) == {"large": 2, "m": 1}
    assert all("taken as seconds" in said for said in (run.err, run.out))


def test_a_conversation_grows_by_the_models_real_answers(serve, bench, cli):
    said = [{"from": who, "value": text} for who, text in [("human", "one"), ("gpt", "x" * 12), ("human", "two")]]
    write("share.jsonl", [{"conversations": said}])
    server = serve(counting)
    run = bench(server.url, "--prompts share.jsonl --turns all --requests 1 --price-input 1 --price-output 1")
    assert [message["content"] for message in server.calls[1].json["messages"]] == ["one", " word word word", "two"]
    assert [call.json["max_tokens"] for call in server.calls] == [3, 100]
    assert [turn["input_tokens"] for turn in run.at("turns.by_turn")] == [1, 5]
    assert run.at("tasks.cost_usd.mean") == pytest.approx(12e-6) == run.at("cost_usd.total")
    assert "turn 2" in cli(f"report {run.at('run')} --verbose").out


@pytest.mark.parametrize("load", ["--concurrency 2 --workers 2", "--rate 50"])
def test_an_agents_task_ends_at_a_failed_call(serve, bench, load):
    failed = []

    def script(call):
        with server.lock:
            fail = len(call.json["messages"]) == 3 and not failed
            if fail:
                failed.append(call)
        return call.answer(500, {}) if fail else counting(call)

    server = serve(script)
    run = bench(server.url, f"--calls 1,3,1 --requests 4 {load} --target task.errors<=0")
    assert [run.at(f"tasks.{count}") for count in ("sent", "ok", "failed", "calls")] == [4, 3, 1, 5]
    assert (run.code, run.at("requests.sent"), len(server.calls)) == (1, 19, 19)
    assert [step["sent"] for step in run.at("turns.by_step")] == [4, 12, 3]


def test_tasks_stay_under_max_spend(serve, bench):
    flags = (
        "--turns 3 --concurrency 2 --duration 60s --output-tokens 3 --price-input 100 --price-output 1 --max-spend 1"
    )
    run = bench(serve(counting).url, flags)
    assert run.at("ending") == "max_spend"
    assert run.at("tasks.cancelled") == 0
    assert 0.6 < run.at("cost_usd.spent") <= 1


def test_a_task_waits_for_its_slowest_call_and_then_for_the_tool_or_the_user():
    segment = Segment(
        turns=LengthDistribution(2, 2),
        calls=(2, 1),
        tool_time=PauseDistribution(3, 3),
        think_time=PauseDistribution(7, 7),
    )
    request = next(Traffic(concurrency=1, window=Window(), segments=[segment]).requests())
    task = MultiCallTask(request, Phase.MEASURE, None, RequestComposer(SyntheticText(0, ""), ""))

    def end_step(*moments_s, error=None):
        calls = task.next_calls()
        for record, _ in calls:
            record.output_tokens = 100
            record.error = error
        dues = [task.note_end(record, "answer", at * SECOND) for (record, _), at in zip(calls, moments_s, strict=True)]
        return [due and due / SECOND for due in dues], [(r.asked_input_tokens, r.continues) for r, _ in calls]

    assert end_step(5, 4) == ([None, 8], [(200, True), (200, True)])
    assert end_step(9) == ([16], [(500, True)])
    assert end_step(17, 18, error=Failure.CUT) == ([None, None], [(800, True), (800, False)])
    assert [input_tokens for input_tokens, _ in request.sizes()] == [200, 200, 500, 800, 800, 1100]


def test_a_template_measures_a_rag_app(serve, bench):
    events = [b'data: {"type": "%b", "delta": "a"}\n\n' % kind for kind in (b"sources", b"token", b"token", b"end")]
    server = serve(lambda call: call.stream(events))
    Path("team").mkdir()
    Path("team/body.json").write_text('{"question": "{{prompt}}", "session": "{{id}}"}')
    paths = 'reply_text = "delta"\nreply_when = "type=token"\nreply_done = "type=end"'
    Path("team/t.toml").write_text(f'[template]\nrequest = "body.json"\n{paths}')
    run = bench(f"{server.url}/ask?v=2", "--config team/t.toml --requests 2 --turns 2 --input-tokens 5")
    assert (run.at("requests.ok"), run.at("latency_ms.itl.count"), list(run.warnings)) == (4, 4, ["tokens_estimated"])
    assert ({call.target for call in server.calls}, server.gets) == ({"/ask?v=2"}, [])
    assert (run.at("tokens.input"), run.at("settings.reply_paths.when")) == (20, "type=token")
    assert sorted(Counter(call.json["session"] for call in server.calls).values()) == [2, 2]


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        (["--segment", "a share=70%", "--segment", "b share=20%"], "add up to 90.0%"),
        (["--segment", "a", "--segment", "a"], "a name of its own"),
        (["--segment", "a rate=5"], "same for the whole run"),
        (["--segment", "a input-token=5"], "did you mean input_tokens"),
        (["--segment", "a input-tokens=0"], "--segment a: input-tokens: expected"),
        (["--target", "a:errors<1%"], "this run has none"),
        (["--target", "task.itl.p99<1s"], "after task."),
        (["--target", "task.p99<1s"], "task.e2e.p99<1s"),
        (["--burst", "10x for 60s"], "needs --rate or --stages"),
        (["--rate", "1", "--duration", "60s", "--burst", "10x for 60s"], "lengthen the window"),
        (["--rate", "1", "--burst", "10x"], "'10x for 60s'"),
        (["--stages", "5 for 1s", "--requests", "5"], "exclude each other"),
        (["--stages", "0 for 1s"], "rate of 0"),
        (["--speed", "2"], "needs --trace"),
        (["--trace", os.devnull], "expected a file"),
        (["--think-time", "1s"], "needs --turns"),
        (["--turns", "all"], "recorded conversations"),
        (["--turns", "999", "--calls", "99"], "10,000 calls"),
        (["--batch-size", "100k", "--input-tokens", "1M"], "tokens in all"),
        (["--batch-size", "4"], "--api embeddings"),
        (["--prompts", "p.txt", "--input-tokens", "5"], "only with --tokenizer"),
        (["--tokenizer", "p.txt"], "not a tokenizer"),
        (["--cold-starts", "2"], "needs --idle"),
        (["--api", "ollama", "--body", '{"options": {"num_predict": 5}}'], "--output-tokens"),
        (["--request-template", '{"q": {{prompt}}}', "--reply-text", "a"], "needs quotes"),
        (["--request-template", '{"q": "{{promt}}"}', "--reply-text", "a"], "did you mean prompt"),
        (["--process", "no such thing"], "no process is called"),
    ],
)
def test_bad_traffic_is_refused_with_its_fix(serve, bench, flags, fix):
    Path("p.txt").write_text("hello")
    server = serve()
    run = bench(server.url, "", *flags)
    assert (run.code, server.calls, Path("runs").exists()) == (2, [], False)
    assert fix in run.err


def test_a_batch_file_for_another_api_is_refused(serve, bench):
    write("b.jsonl", [{"params": {"system": "s", "messages": [{"role": "user", "content": "a"}], "max_tokens": 3}}])
    assert (
        "line 1: this row was written for another API; give --api anthropic"
        in bench(serve().url, "--prompts b.jsonl").err
    )


def test_several_workers_send_each_prompt_once(serve, bench):
    write("p.jsonl", map(str, range(40)))
    server = serve()
    bench(
        server.url,
        "--prompts p.jsonl --requests 40 --workers 2 --concurrency 3 --segment",
        'a body={"x": "y z"} share=1',
    )
    assert sorted((int(call.prompt), call.json["x"]) for call in server.calls) == [(n, "y z") for n in range(40)]


@pytest.mark.parametrize(("second", "count"), [("b share=50% output-tokens=3", 1), ("b share=50%", 0)])
def test_a_flag_that_reaches_no_segment_is_named_once(serve, bench, second, count):
    segments = "--segment", "a share=50% output-tokens=2", "--segment", second
    run = bench(serve().url, "--requests 2 --output-tokens 9", *segments)
    note = "--output-tokens has no effect"
    assert run.err.count(note) == count
    assert (note in run.warnings.get("input_note", "")) == bool(count)
