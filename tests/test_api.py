"""The Python API, on servers and on functions."""

import asyncio
import contextlib
import functools
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import anthropic
import ollama
import openai
import pandas
import pytest
from google import genai

import trilemma
from tests.replies import replying

ONCE = {"warmup": 0, "requests": 4, "timeout": 20}


def plain(prompt):
    return prompt, trilemma.Usage(input=10, output=2)


async def awaited(prompt):
    await asyncio.sleep(0)
    return plain(prompt)


def streaming(prompt):
    yield from ("", None, "a", "b", trilemma.Usage(input=10, output=2))


async def streaming_async(prompt):
    for item in streaming(prompt):
        yield await asyncio.sleep(0, item)


class Agent:
    async def __call__(self, question, *, depth=2):
        return streaming_async(question)


def test_an_endpoint_gives_what_the_command_line_does(serve, cli):
    result = trilemma.bench(serve().url, concurrency=2, targets="e2e.max<60s", price_input=3, price_output=15, **ONCE)
    assert (result.verdict, result.exit_code, len(list(result.records()))) == ("pass", 0, 4)
    assert result.summary == cli(f"report {result.summary['run']} --json").json
    assert str(result).startswith("PASS  1 of 1 target met")
    assert trilemma.open_run(result.folder, targets=["cost.max<0.00001usd"]).verdict == "fail"


@pytest.mark.parametrize(
    ("function", "gaps"),
    [
        (plain, 0),
        (awaited, 0),
        (streaming, 4),
        (streaming_async, 4),
        (Agent(), 4),
        (lambda text: awaited(text), 0),
        (functools.partial(streaming, "bound"), 4),
    ],
)
@pytest.mark.parametrize("load", [{"concurrency": 2}, {"rate": 200}])
def test_any_function_or_generator_can_be_measured(function, gaps, load):
    summary = trilemma.bench(function, price_input=1e6, price_output=0, **load, **ONCE).summary
    assert (summary["requests"]["ok"], summary["tokens"]["output"], summary["cost_usd"]["total"]) == (4, 8, 40)
    assert [summary["latency_ms"][metric]["count"] for metric in ("ttft", "itl", "e2e")] == [gaps, gaps, 4]


def test_a_functions_time_is_at_least_what_it_slept():
    def slow():
        time.sleep(0.05)
        yield "a"
        time.sleep(0.03)

    records = list(trilemma.bench(slow, **ONCE).records())
    assert all(record["ttft_ms"] >= 50 and record["e2e_ms"] >= record["ttft_ms"] + 30 for record in records)


def test_plain_calls_really_run_side_by_side():
    barrier = threading.Barrier(40, timeout=20)
    result = trilemma.bench(lambda: barrier.wait(), concurrency=40, **ONCE | {"requests": 40})
    assert result.summary["requests"]["ok"] == 40


def test_an_async_function_that_blocks_its_loop_is_charged_for_the_wait():
    async def blocking():
        time.sleep(0.05)

    records = list(trilemma.bench(blocking, concurrency=4, **ONCE).records())
    assert max(record["e2e_ms"] for record in records) >= 150


def test_a_function_gets_conversations_segments_and_batches():
    seen = []

    def chat(messages, segment, max_tokens, model="mine"):
        seen.append((segment, [message["content"] for message in messages], max_tokens, model))
        return "answer"

    segments = {"talk": {"prompts": ["one", "two"], "turns": 2, "think_time": timedelta(0), "output_tokens": 5}}
    result = trilemma.bench(chat, segments=segments, **ONCE | {"requests": 1})
    assert seen == [("talk", ["one"], 5, "mine"), ("talk", ["one", "answer", "two"], 5, "mine")]
    assert result.summary["segments"]["talk"]["tasks"]["ok"] == 1
    trilemma.bench(seen.append, batch_size=3, prompts=iter("abc"), **ONCE)
    assert seen[-1] == ["a", "b", "c"]


def test_a_result_that_is_not_text_has_no_tokens_and_no_cost():
    targets = ["cost.mean<1usd", "throughput.tokens>1/s"]
    result = trilemma.bench(lambda: [0.5], price_input=1, price_output=1, targets=targets, **ONCE | {"requests": 20})
    assert result.summary["tokens"]["output"] is None
    assert result.summary["cost_usd"]["total"] is None
    assert [target["verdict"] for target in result.summary["targets"]] == ["undecided", "undecided"]
    assert "no tokens were counted" in str(result)


SDK_CALLS = {
    "chat": lambda url: openai.OpenAI(base_url=url, api_key="x").chat.completions.create,
    "responses": lambda url: openai.OpenAI(base_url=url, api_key="x").responses.create,
    "anthropic": lambda url: functools.partial(
        anthropic.Anthropic(base_url=url, api_key="x").messages.create, max_tokens=9
    ),
    "ollama": lambda url: ollama.Client(url).chat,
}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", [*SDK_CALLS, "gemini"])
def test_the_sdks_events_and_replies_are_understood(serve, api, stream):
    url = serve(replying(api, stream)).url
    google = genai.Client(api_key="x", http_options={"base_url": url})

    def ask(messages):
        if api == "gemini":
            generate = google.models.generate_content_stream if stream else google.models.generate_content
            return generate(model="m", contents="hi")
        create = SDK_CALLS[api](url)
        if api == "responses":
            return create(model="m", stream=stream, input=messages)
        return create(model="m", stream=stream, messages=messages)

    [record] = trilemma.bench(ask, warmup=0, requests=1).records()
    assert record["error_message"] is None
    assert len(record["gaps_us"]) == (2 if stream else 0)
    assert (record["input_tokens"], record["output_tokens"]) == (100, 9)


@pytest.mark.parametrize("error", [ValueError("no good"), SystemExit("no good"), asyncio.CancelledError("no good")])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_exception_is_a_failure(error, is_async):
    def broken():
        yield "a"
        raise error

    async def broken_async():
        raise error

    result = trilemma.bench(broken_async if is_async else broken, **ONCE)
    assert (result.exit_code, result.summary["requests"]["failures"]) == (4, {"raised": 4})
    assert "no good" in str(result)


def test_a_call_that_hangs_times_out():
    release = threading.Event()
    cancelled = threading.Event()

    async def hanging():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    for function in (hanging, lambda: release.wait()):
        [record] = trilemma.bench(function, warmup=0, requests=1, timeout=0.2).records()
        assert (record["error"], record["e2e_ms"]) == ("timeout", 200)
    release.set()
    assert cancelled.wait(20)


def test_both_forms_work_inside_a_running_loop(serve):
    async def main():
        loops = set()

        async def noting():
            loops.add(asyncio.get_running_loop())

        await trilemma.bench_async(noting, **ONCE)
        assert loops == {asyncio.get_running_loop()}
        results = [trilemma.bench(noting, **ONCE), await trilemma.bench_async(serve().url, **ONCE)]
        return [result.summary["requests"]["ok"] for result in results]

    assert asyncio.run(main()) == [4, 4]


def test_cancelling_stops_the_load_and_keeps_the_run():
    async def main():
        calls = asyncio.Queue()

        async def noting():
            await calls.put(await asyncio.sleep(0.001))

        job = asyncio.create_task(trilemma.bench_async(noting, warmup=0, duration="1h", out="kept"))
        for _ in range(5):
            await calls.get()
        job.cancel()
        with pytest.raises(asyncio.CancelledError):
            await job

    asyncio.run(main())
    summary = trilemma.open_run("kept").summary
    assert summary["ending"] == "interrupted"
    assert summary["requests"]["ok"] >= 4


@pytest.mark.parametrize(
    ("function", "settings", "fix"),
    [
        (plain, {"durration": 5}, "did you mean duration"),
        (plain, {"rate": -1}, "rate: expected"),
        (plain, {"api": "chat"}, "a setting for a server"),
        (plain, {"prompts": ["a", 5]}, "prompts, item 2"),
        (lambda: None, {"prompts": ["a"]}, "takes no prompt"),
        (plain, {"prompts": []}, "holds no prompt"),
        (lambda prompt, index: None, {}, "functools.partial"),
        (5, {}, "http://"),
    ],
)
def test_bad_settings_raise_with_the_fix(function, settings, fix):
    with pytest.raises(trilemma.TrilemmaError, match=fix):
        trilemma.bench(function, **settings)


class LazyStream:
    def __iter__(self):
        yield {"choices": [{"delta": {"role": "assistant"}}]}
        yield from [{"choices": [{"delta": {"content": "a"}}]}] * 3
        yield from (trilemma.Usage(input=1000), trilemma.Usage(output=50))


def test_a_lazy_stream_of_chunks_is_read_to_its_end():
    [record] = trilemma.bench(LazyStream, warmup=0, requests=1).records()
    assert (len(record["gaps_us"]), record["input_tokens"], record["output_tokens"]) == (2, 1000, 50)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda: {"error": "no"}, "stream_error"),
        (lambda: SimpleNamespace(status_code=503), "server_error"),
        (contextlib.contextmanager(streaming), "malformed"),
        (lambda: trilemma.Usage(input=10, cached=11), "raised"),
        (lambda: iter(()), "empty"),
        (lambda: "", "empty"),
    ],
)
def test_a_result_that_is_no_success_fails(function, kind):
    assert trilemma.bench(function, **ONCE).summary["requests"]["failures"] == {kind: 4}


def test_a_function_cannot_change_the_history_or_spend_without_saying():
    lengths = []

    def agent(messages):
        lengths.append(len(messages))
        messages.append({"role": "assistant", "content": "mine"})

    prices = {"price_input": 0, "price_output": 1000, "max_spend": 0.7}
    assert trilemma.bench(agent, turns=3, **prices, **ONCE).summary["ending"] == "max_spend"
    assert lengths == [1, 3, 5] * 2


def test_a_data_frames_rows_are_prompts():
    seen = []
    trilemma.bench(seen.append, prompts=pandas.DataFrame({"prompt": ["a", "b"], "id": [1, 2]}), **ONCE)
    assert seen == ["a", "b", "a", "b"]
