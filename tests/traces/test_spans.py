"""Tokens and dollars as the common instrumentations write them."""

import json
from pathlib import Path

import pytest

PRICES = "--price-input 1 --price-cached 0.1 --price-output 2"
USD = (200 * 1 + 800 * 0.1 + 50 * 2) / 1e6
INCLUSIVE = {"input_tokens": 1000, "output_tokens": 50, "total_tokens": 1050}
GENAI = {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 50}
SPELLINGS = {
    "GenAI": GENAI | {"gen_ai.usage.cache_read.input_tokens": 800},
    "OpenLIT": GENAI | {"gen_ai.usage.prompt_tokens_details.cached_tokens": 800},
    "Pydantic AI": GENAI | {"gen_ai.usage.details.cache_read_tokens": 800},
    "LangSmith": GENAI | {"gen_ai.usage.input_token_details": "{'audio': None, 'cache_read': 800}"},
    "LangSmith's metadata": {
        "langsmith.usage_metadata": json.dumps(INCLUSIVE | {"input_token_details": {"cache_read": 800}})
    },
    "Vercel 5": {"ai.usage.inputTokens": 1000, "ai.usage.outputTokens": 50, "ai.usage.cachedInputTokens": 800},
    "Vercel 6": GENAI | {"ai.usage.inputTokenDetails.cacheReadTokens": 800},
    "Vercel 4": GENAI | {"ai.response.providerMetadata": '{"openai": {"cachedPromptTokens": 800}}'},
    "Langfuse with an attribute passed on": {
        "langfuse.observation.usage_details": json.dumps(
            {"input": 1000, "output": 50, "prompt_details.cache_read": 800, "total": 1850}
        )
    },
    "MLflow": {"mlflow.chat.tokenUsage": json.dumps(INCLUSIVE | {"cache_read_input_tokens": 800})},
    "Langfuse": {
        "langfuse.observation.usage_details": json.dumps({"input": 200, "input_cached_tokens": 800, "output": 50})
    },
    "Langfuse with OpenAI's usage": {
        "langfuse.observation.usage_details": json.dumps(
            {"prompt_tokens": 1000, "completion_tokens": 50, "prompt_tokens_details": {"cached_tokens": 800}}
        )
    },
    "OpenInference with reasoning on top": {
        "llm.token_count.prompt": 1000,
        "llm.token_count.prompt_details.cache_read": 800,
        "llm.token_count.completion": 40,
        "llm.token_count.completion_details.reasoning": 10,
        "llm.token_count.total": 1050,
    },
}


def span(name, parent, attributes, start=1, end=2):
    return {
        "name": name,
        "context": {"trace_id": "1" * 32, "span_id": name * 16},
        "parent_id": parent and parent * 16,
        "start_time": f"2026-03-01T10:00:0{start}Z",
        "end_time": f"2026-03-01T10:00:0{end}Z",
        "attributes": attributes,
    }


def observation(name, parent, start=1, end=2, **fields):
    times = {"startTime": f"2026-03-01T10:00:0{start}Z", "endTime": f"2026-03-01T10:00:0{end}Z"}
    return {"id": name, "traceId": "t", "parentObservationId": parent, "type": "GENERATION", **times, **fields}


@pytest.fixture
def explain(cli):
    def run(spans, flags=""):
        Path("spans.json").write_text(json.dumps(spans))
        return cli(f"explain spans.json --json {flags}")

    return run


def tokens(result):
    return [result.at(f"tokens.{kind}") for kind in ("input", "cached", "output")]


@pytest.mark.parametrize("name", SPELLINGS)
def test_cached_tokens_are_priced_as_cached(explain, name):
    result = explain([span("a", None, SPELLINGS[name])], PRICES)
    assert tokens(result) == [1000, 800, 50]
    assert result.at("cost_usd.total") == pytest.approx(USD)


def test_a_total_shows_that_the_cache_comes_on_top(explain):
    attributes = GENAI | {"gen_ai.usage.cache_read_input_tokens": 300, "llm.usage.total_tokens": 1350}
    assert tokens(explain([span("a", None, attributes)])) == [1300, 300, 50]


@pytest.mark.parametrize(
    "fields",
    [
        {"inputUsage": 1000, "outputUsage": 50, "inputCost": 0.25, "outputCost": 0.5},
        {"promptTokens": 1000, "completionTokens": 50, "usageDetails": {}, "totalCost": 0.75},
        {"provided_usage_details": '{"input": 1000, "output": 50}', "cost_details": '{"total": 0.75}'},
    ],
)
def test_langfuse_fields(explain, fields):
    result = explain([observation("a", None, **fields)])
    assert (result.at("tokens.input"), result.at("tokens.output"), result.at("cost_usd.total")) == (1000, 50, 0.75)


def test_langfuse_keeps_cached_tokens_in_its_metadata(explain):
    fields = {"usageDetails": {"input": 1000, "output": 50}, "metadata": {"attributes": SPELLINGS["Pydantic AI"]}}
    assert tokens(explain([observation("a", None, **fields)])) == [1000, 800, 50]


@pytest.mark.parametrize(
    "attributes",
    [
        {"ai.operationId": "ai.generateText.doGenerate", "ai.model.id": "gpt-4o", "ai.model.provider": "openai.chat"},
        {"mlflow.spanType": '"CHAT_MODEL"', "mlflow.llm.model": '"gpt-4o"', "mlflow.llm.provider": '"openai"'},
    ],
)
def test_a_call_gets_its_providers_list_price(explain, attributes):
    plain = {"gen_ai.request.model": "gpt-4o", "gen_ai.provider.name": "openai"}
    expected = explain([span("a", None, GENAI | plain)]).at("cost_usd.total")
    assert explain([span("a", None, GENAI | attributes)]).at("cost_usd.total") == expected > 0


def test_cached_tokens_that_only_a_wrapper_reports_go_to_its_calls(explain):
    calls = [
        span("b", "a", {"gen_ai.usage.input_tokens": 250, "gen_ai.usage.output_tokens": 25}),
        span("c", "a", {"gen_ai.usage.input_tokens": 750, "gen_ai.usage.output_tokens": 25}, 3, 4),
    ]
    result = explain([span("a", None, SPELLINGS["Vercel 5"], 0, 5), *calls], PRICES)
    assert tokens(result) == [1000, 800, 50]
    assert result.at("cost_usd.total") == pytest.approx(USD)


@pytest.mark.parametrize(
    ("parent", "expected", "warns"),
    [((50, 200), (300, 100), True), ((200, 20), (300, 100), True), ((400, 150), (400, 150), False)],
)
def test_calls_are_believed_over_a_parent_that_leaves_them_out(explain, parent, expected, warns):
    def used(input_tokens, output_tokens):
        usage = {"input": input_tokens, "output": output_tokens}
        return {"usageDetails": usage, "totalCost": input_tokens + 10 * output_tokens}

    calls = [observation("b", "a", **used(100, 80)), observation("c", "a", 3, 4, **used(200, 20))]
    result = explain([observation("a", None, 0, 5, **used(*parent)), *calls])
    assert (result.at("tokens.input"), result.at("tokens.output")) == expected
    assert result.at("cost_usd.total") == used(*expected)["totalCost"]
    assert ("usage_disagrees" in result.warnings) == warns
