"""The manual's Python examples run as they are written, except for their addresses and their length."""

import ast
import asyncio
import inspect
from pathlib import Path

import duckdb
import openai
import pandas
import pytest

import trilemma
from tests.gateways import HELLO, pool, section
from tests.test_docs import PAGES, ROOT, code_blocks, page_name


def examples(page):
    return [text for _, text in code_blocks(ROOT / "docs" / page, "python")]


def run_example(text, **names):
    """Runs an example, which may await at its top level, and returns its variables."""
    result = eval(compile(text, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.iscoroutine(result):
        asyncio.run(result)
    return names


def test_every_example_is_one_of_those_below():
    counts = {page_name(page): len(code_blocks(page, "python")) for page in PAGES if code_blocks(page, "python")}
    assert counts == {"docs/guides/assistant.md": 1, "docs/reference/files.md": 1, "docs/reference/python.md": 4}


@pytest.fixture
def short_runs(monkeypatch):
    """Makes every benchmark send four requests."""

    def shortened(measure):
        return lambda subject, **settings: measure(subject, **settings | {"duration": None, "requests": 4, "warmup": 0})

    for name in ("bench", "bench_async"):
        monkeypatch.setattr(trilemma, name, shortened(getattr(trilemma, name)))


def test_measuring_a_url(serve, short_runs):
    server = serve()
    example = examples("reference/python.md")[0].replace("http://localhost:8000", server.url)
    assert run_example(example)["result"].summary["requests"]["ok"] == 4


def test_measuring_segments(serve, short_runs):
    names = {"trilemma": trilemma, "url": serve().url, "questions": ["Why?"]}
    result = eval(examples("reference/python.md")[1], names)
    assert list(result.summary["segments"]) == ["chat", "rag"]


def test_measuring_a_function(short_runs):
    async def my_pipeline(prompt, max_tokens):
        yield "Because."

    Path("questions.txt").write_text("Why?\n")
    result = run_example(examples("reference/python.md")[2], trilemma=trilemma, my_pipeline=my_pipeline)["result"]
    assert result.summary["tokens"]["input"] == 4 * 812


def test_reading_a_run(serve, bench):
    bench(serve().url, "--requests 3 --out RUN")
    lines = examples("reference/python.md")[3].splitlines()
    assert [len(eval(line, {"pandas": pandas, "duckdb": duckdb})) for line in lines] == [3, 3]


def test_a_scorer(serve, bench):
    Path("checks.py").write_text(examples("reference/files.md")[0])
    Path("golden.csv").write_text("prompt,expected\nWhy?,word\nHow?,other\n")
    assert bench(serve().url, "--requests 2 --golden golden.csv --scorer checks.py:score").at("quality.score") == 0.5


def test_a_plugin(serve, gateway):
    Path("plugins.py").write_text(examples("guides/assistant.md")[0])

    def answer(call):
        choice = {"index": 0, "message": {"role": "assistant", "content": "On Monday."}, "finish_reason": "stop"}
        return call.stream() if call.json.get("stream") else call.answer(200, {"choices": [choice]})

    running = gateway(
        pool("p", serve(answer)),
        section("assistants.help", model="m"),
        section("assistants.help.plugins.orders", function="plugins.py:orders", deadline="60s"),
    )
    client = openai.OpenAI(base_url=f"{running.url}/v1", api_key="none", max_retries=0)
    reply = client.chat.completions.create(model="help", messages=HELLO)
    assert [source["title"] for source in reply.sources] == ["Order 12"]
