"""The manual's Python examples run as they are written, but for their addresses and their length."""

import ast
import asyncio
import inspect
from pathlib import Path

import anthropic
import duckdb
import openai
import pandas
import pytest

import trilemma
from tests.gateways import HELLO, pool, section
from tests.test_docs import PAGES, ROOT, blocks


def examples(page):
    return [text for _, text in blocks(ROOT / "docs" / page, "python")]


def run(text, **names):
    found = eval(compile(text, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.iscoroutine(found):
        asyncio.run(found)
    return names


def test_every_example_is_one_of_those_below():
    counts = {page.name: len(found) for page in PAGES if (found := blocks(page, "python"))}
    assert counts == {"assistant.md": 2, "gateway-api.md": 1, "python.md": 3, "quality.md": 1, "runs.md": 1}


@pytest.fixture
def briefly(monkeypatch):
    def shortened(measure):
        return lambda subject, **own: measure(subject, **own | {"duration": None, "requests": 4, "warmup": 0})

    for name in ("bench", "bench_async"):
        monkeypatch.setattr(trilemma, name, shortened(getattr(trilemma, name)))


def test_measuring_a_url(serve, briefly):
    first, second, _ = examples("python.md")
    url = (server := serve()).url
    assert run(first.replace("http://localhost:8000", url))["result"].summary["requests"]["ok"] == 4
    mixed = eval(second, {"trilemma": trilemma, "url": url, "questions": ["Why?"]})
    assert (list(mixed.summary["segments"]), len(server.calls)) == (["chat", "rag"], 8)


def test_measuring_a_function(briefly):
    async def my_pipeline(prompt, max_tokens):
        yield "Because."

    Path("questions.txt").write_text("Why?\n")
    result = run(examples("python.md")[2], trilemma=trilemma, my_pipeline=my_pipeline)["result"]
    assert result.summary["tokens"]["input"] == 4 * 812


def test_a_scorer(serve, bench):
    Path("checks.py").write_text(examples("quality.md")[0])
    Path("golden.csv").write_text("prompt,expected\nWhy?,word\nHow?,other\n")
    assert bench(serve().url, "--requests 2 --golden golden.csv --scorer checks.py:score").at("quality.score") == 0.5


def test_reading_a_run(serve, bench):
    bench(serve().url, "--requests 3 --out RUN")
    lines = examples("runs.md")[0].splitlines()
    assert [len(eval(line, {"pandas": pandas, "duckdb": duckdb})) for line in lines] == [3, 3]


def test_the_sdks_reach_a_gateway(serve, gateway):
    door = gateway(pool("p", serve(), models=["m"]), section("tenants.a"))
    lines = examples("gateway-api.md")[0].replace("http://127.0.0.1:8080", door.url).splitlines()
    clients = [eval(line, {"openai": openai, "anthropic": anthropic, "key": door.keys["a"]}) for line in lines]
    assert [[own.id for own in client.models.list()] for client in clients] == [["m"], ["m"]]


def test_a_plugin_and_a_request_with_groups(serve, gateway):
    plugin, request = examples("assistant.md")
    Path("plugins.py").write_text(plugin)

    def answer(call):
        choice = {"index": 0, "message": {"role": "assistant", "content": "On Monday."}, "finish_reason": "stop"}
        return call.stream() if call.json.get("stream") else call.answer(200, {"choices": [choice]})

    door = gateway(
        pool("p", serve(answer)),
        section("assistants.help", model="m"),
        section("assistants.help.plugins.orders", function="plugins.py:orders", deadline="60s"),
    )
    client = openai.OpenAI(base_url=f"{door.url}/v1", api_key="none", max_retries=0)
    assert [own["title"] for own in eval(request, {"client": client, "messages": HELLO}).sources] == ["Order 12"]
