"""A reply is priced by what it says was served, and `bench`, the gateway and `explain` agree on the figure."""

import json
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import genai_prices
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import made_up_traces
from tests.dispatchers import URLS, load_setup
from tests.gateways import pool, section, until
from tests.made_up import record, summary_of
from tests.replies import frame, typed
from tests.servers import DONE, event
from trilemma.errors import InputError
from trilemma.gateway.dispatch.budgets import price_attempt
from trilemma.gateway.messages import Surcharges
from trilemma.loadgen.distributor import SpendLimiter
from trilemma.loadgen.worker import record_reply
from trilemma.pricing.charging import price_record
from trilemma.pricing.price_lists import ExtraPrices, Prices, list_prices
from trilemma.protocols.apis import Dialect
from trilemma.records.record import Record

NOW = datetime(2026, 12, 15, 12, tzinfo=UTC)
AT = NOW.timestamp()
FLAT = Prices.flat(3, 15, 0.3, 3.75)
FLAT_FLAGS = "--price-input 3 --price-output 15"
SEARCH = {"type": "web_search_call", "status": "completed", "action": {"type": "search"}}


def listed(provider, model):
    return list_prices(model, url="", provider=provider, at_unix=AT, span_s=0)


def catalogue(provider, model, context=None, **usage):
    due = genai_prices.calc_price(
        genai_prices.Usage(**usage), model, provider_id=provider, genai_request_timestamp=NOW, price_context=context
    )
    return float(due.total_price)


def chat(usage=None, **top):
    """Returns the API, the reply as a stream, and the same reply whole. So do the next four."""
    usage = {"prompt_tokens": 1000, "completion_tokens": 100} | (usage or {})
    choice = {"index": 0, "finish_reason": "stop"}
    events = [event(choices=[{"index": 0, "delta": {"content": "hi"}}], **top)]
    events += [event(choices=[choice | {"delta": {}}]), event(choices=[], usage=usage), DONE]
    return "chat", events, {"choices": [choice | {"message": {"content": "hi"}}], "usage": usage, **top}


def responses(items=(), usage=None, **top):
    usage = {"input_tokens": 1000, "output_tokens": 100} | (usage or {})
    output = [*items, {"type": "message", "content": [{"text": "hi"}]}]
    whole = {"status": "completed", "output": output, "usage": usage, **top}
    events = [typed("response.output_item.done", item=item) for item in items]
    events += [typed("response.output_text.delta", delta="hi"), typed("response.completed", response=whole)]
    return "responses", events, whole


def claude(opening=None, closing=None, **top):
    opening = {"input_tokens": 1000, "output_tokens": 1} | (opening or {})
    closing = {"output_tokens": 100} | (closing or {})
    events = [
        typed("message_start", message={"content": [], "usage": opening, **top}),
        typed("content_block_delta", delta={"text": "hi"}),
        typed("message_delta", delta={"stop_reason": "end_turn"}, usage=closing),
        typed("message_stop"),
    ]
    content = [{"type": "text", "text": "hi"}]
    return "anthropic", events, {"content": content, "stop_reason": "end_turn", "usage": opening | closing, **top}


def gemini(usage=None, grounding=None):
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100} | (usage or {})
    candidate = {"content": {"parts": [{"text": "hi"}]}, "groundingMetadata": grounding}
    whole = {"candidates": [candidate | {"finishReason": "STOP"}], "usageMetadata": usage}
    return "gemini", [event(candidates=[candidate]), event(**whole)], whole


def bedrock(usage=None, **top):
    last = {"usage": {"inputTokens": 1000, "outputTokens": 100} | (usage or {}), **top}
    events = [frame("contentBlockDelta", {"delta": {"text": "hi"}}), frame("messageStop", {"stopReason": "end_turn"})]
    whole = {"output": {"message": {"content": [{"text": "hi"}]}}, "stopReason": "end_turn", **last}
    return "bedrock", [*events, frame("metadata", last)], whole


def record_of(api, parts, model=None):
    reply = Dialect(api=api, model="m").reply()
    for part in parts:
        reply.feed(part, 0)
    result = record(0)
    reply.close(clean=True)
    record_reply(result, reply, 0, model)
    return msgspec.json.decode(msgspec.json.encode(result), type=Record)


def price(prices, reply):
    api, events, whole = reply
    streamed = price_record(prices, AT, record_of(api, events))
    assert streamed == price_record(prices, AT, record_of(api, [json.dumps(whole).encode()]))
    return pytest.approx(streamed.usd), streamed.unpriced


def answering(reply):
    _, events, whole = reply
    return lambda call: call.stream(events) if call.json.get("stream") else call.answer(200, whole)


PLAIN = {"input_tokens": 1000, "output_tokens": 100}
MODALITIES = {
    "promptTokensDetails": [{"modality": "TEXT", "tokenCount": 400}, {"modality": "AUDIO", "tokenCount": 600}],
    "cachedContentTokenCount": 300,
    "cacheTokensDetails": [{"modality": "AUDIO", "tokenCount": 200}, {"modality": "TEXT", "tokenCount": 100}],
}
AUDIO = {"prompt_tokens_details": {"audio_tokens": 600}, "completion_tokens_details": {"audio_tokens": 80}}
HOUR = {"cache_creation_input_tokens": 500, "cache_creation": {"ephemeral_1h_input_tokens": 200}}
OPENED = SEARCH | {"action": {"type": "open_page"}}
QUERIES = {"webSearchQueries": ["a", "b", "", "a"]}


@pytest.mark.parametrize(
    ("provider", "model", "reply", "context", "usage"),
    [
        ("openai", "gpt-5", chat(service_tier="priority"), {"service_tier": "priority"}, {}),
        ("openai", "gpt-5", responses(service_tier="flex"), {"service_tier": "flex"}, {}),
        ("openai", "gpt-5", chat(service_tier="default", model="gpt-5-2025-08-07"), None, {}),
        ("openai", "gpt-audio", chat(AUDIO), None, {"input_audio_tokens": 600, "output_audio_tokens": 80}),
        ("openai", "gpt-5", responses([SEARCH, SEARCH, OPENED]), None, {"web_searches": 2}),
        (
            "openai",
            "gpt-5",
            responses([SEARCH], tool_usage={"web_search": {"num_requests": 3}}),
            None,
            {"web_searches": 3},
        ),
        ("openai", "gpt-5", responses([{"type": "file_search_call"}]), None, {"storage_searches": 1}),
        ("anthropic", "claude-opus-5-5", claude({"speed": "fast", "service_tier": "standard"}), {"speed": "fast"}, {}),
        ("anthropic", "claude-opus-5-5", claude({"service_tier": "batch"}), {"processing": "batch"}, {}),
        (
            "anthropic",
            "claude-sonnet-4-6",
            claude(HOUR, {"server_tool_use": {"web_search_requests": 4, "web_fetch_requests": 2}}),
            None,
            {"input_tokens": 1500, "cache_write_tokens": 500, "cache_write_1h_tokens": 200, "web_searches": 4},
        ),
        (
            "google",
            "gemini-3-flash-preview",
            gemini(MODALITIES),
            None,
            {"input_audio_tokens": 600, "cache_read_tokens": 300, "cache_audio_read_tokens": 200},
        ),
        ("google", "gemini-3-flash-preview", gemini(grounding=QUERIES), None, {"web_searches": 2}),
        ("google", "gemini-2.5-flash", gemini(grounding=QUERIES), None, {"web_searches": 1}),
        ("google", "gemini-2.5-flash", chat({"total_tokens": 1600}), None, {"output_tokens": 600}),
    ],
)
def test_list_prices_match_the_catalogues_own_arithmetic(provider, model, reply, context, usage):
    assert price(listed(provider, model), reply) == (catalogue(provider, model, context, **PLAIN | usage), ())


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 300}},
        {"prompt_tokens_details": {"cached_tokens": 600, "cache_creation_tokens": 300}},
        {"prompt_tokens_details": {"cached_tokens": 0}, "cache_read_input_tokens": 600, "cache_write_tokens": 300},
        {"cache_read_input_tokens": 600, "cache_creation_input_tokens": 300, "total_tokens": 1100},
        {"cache_read_input_tokens": 600, "cache_creation_input_tokens": 300, "prompt_tokens": 100},
        {"cached_tokens": 600, "cache_write_tokens": 300, "prompt_tokens": 100, "total_tokens": 1100},
        {"prompt_cache_hit_tokens": 600, "prompt_cache_miss_tokens": 400, "cache_creation_input_tokens": 300},
    ],
)
def test_cache_counts_are_found_wherever_a_server_puts_them(usage):
    assert price(FLAT, chat(usage)) == ((100 * 3 + 600 * 0.3 + 300 * 3.75 + 100 * 15) / 1e6, ())


def test_the_model_that_served_decides_a_list_price():
    prices = listed("openai", "gpt-5")
    assert price(prices, chat(model="gpt-5-mini-2025-08-07")) == (catalogue("openai", "gpt-5-mini", **PLAIN), ())
    assert price(prices, chat(model="secret-7")) == (catalogue("openai", "gpt-5", **PLAIN), ("model:secret-7",))
    assert price(FLAT, chat(model="gpt-5-mini")) == (0.0045, ())


def test_inference_in_the_us_raises_tokens_and_not_searches():
    reply = claude({"inference_geo": "us"}, {"server_tool_use": {"web_search_requests": 1}})
    assert price(listed("anthropic", "claude-sonnet-4-6"), reply) == (1.1 * 0.0045 + 0.01, ())


def test_iterations_are_billed_each_at_its_own_model():
    answer = {"type": "message", **PLAIN}
    compaction = {"type": "compaction", "input_tokens": 150_000, "output_tokens": 2000}
    advice = {"type": "advisor_message", "model": "claude-opus-4-6", "input_tokens": 2000, "output_tokens": 400}
    reply = claude(closing={"iterations": [compaction, advice, answer]})
    assert price(listed("anthropic", "claude-sonnet-4-6"), reply) == (0.48 + 0.02 + 0.0045, ())
    assert price(FLAT, reply)[1] == ("model:claude-opus-4-6",)

    declined = {"type": "message", "model": "claude-opus-4-6", "input_tokens": 1000, "output_tokens": 0}
    fallback = {"type": "fallback_message", "model": "claude-sonnet-4-6", **PLAIN}
    reply = claude(closing={"iterations": [declined, fallback]}, model="claude-opus-4-6")
    assert price(listed("anthropic", "claude-opus-4-6"), reply) == (0.0045, ())


@pytest.mark.parametrize(
    "usage",
    [
        {"cost": 0.25},
        {"cost": {"total_cost": 0.25}, "num_search_queries": 9},
        {"cost_in_usd_ticks": 2_500_000_000},
        {"cost": 0.05, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}},
    ],
)
def test_a_stated_charge_comes_after_your_prices_and_before_the_list(usage):
    assert price(None, chat(usage)) == price(listed("openai", "gpt-5"), chat(usage)) == (0.25, ())
    assert price(FLAT, chat(usage))[0] == 0.0045


def test_a_stated_charge_of_nothing_is_not_believed():
    assert price(listed("openai", "gpt-5"), chat({"cost": 0})) == (catalogue("openai", "gpt-5", **PLAIN), ())


@pytest.mark.parametrize(
    ("reply", "name", "extras", "usd"),
    [
        (chat({"gpu_seconds": 2.5}), "gpu_seconds", ExtraPrices(units={"gpu_seconds": 0.1}), 0.2545),
        (chat({"a": {"b_tokens": 1000}}), "a.b_tokens", ExtraPrices(units={"a.b_tokens": 2}), 0.0065),
        (chat(service_tier="scale"), "tier:scale", ExtraPrices(factors={"scale": 2}), 0.009),
        (responses([SEARCH]), "web_searches", ExtraPrices(units={"web_searches": 0.01}), 0.0145),
        (
            responses([{"type": "code_interpreter_call"}]),
            "code_executions",
            ExtraPrices(units={"code_executions": 0}),
            0.0045,
        ),
        (claude(HOUR), "cache_write_1h_tokens", ExtraPrices(units={"cache_write_1h_tokens": 6}), 0.006825),
        (claude({"inference_geo": "eu"}), "tier:geo-eu", ExtraPrices(factors={"geo-eu": 2}), 0.009),
        (gemini({"trafficType": "ON_DEMAND_FLEX"}), "tier:flex", ExtraPrices(factors={"flex": 0.5}), 0.00225),
        (bedrock(serviceTier={"type": "priority"}), "tier:priority", ExtraPrices(factors={"priority": 2}), 0.009),
        (
            bedrock(performanceConfig={"latency": "optimized"}),
            "tier:optimized",
            ExtraPrices(factors={"optimized": 2}),
            0.009,
        ),
    ],
)
def test_usage_without_a_price_is_flagged_until_it_has_one(reply, name, extras, usd):
    assert price(FLAT, reply)[1] == (name,)
    assert price(FLAT.with_extras(extras), reply) == (usd, ())
    assert price(Prices.flat(0, 0), reply) == (0, ())


@pytest.mark.parametrize(
    "reply",
    [
        chat({"queue_time": 0.1, "total_time": 1, "new_tokens": 0, "other": None}, service_tier="on_demand"),
        chat({"completion_tokens_details": {"audio_tokens": 0, "rejected_prediction_tokens": 5, "text_tokens": 9}}),
        claude({"inference_geo": "not_available", "service_tier": "standard"}, {"iterations": [{"type": "message"}]}),
        gemini({"trafficType": "ON_DEMAND", "promptTokensDetails": [{"modality": "IMAGE", "tokenCount": 258}]}),
        bedrock({"totalTokens": 1100, "serverToolUsage": {}}, performanceConfig={"latency": "standard"}),
    ],
)
def test_harmless_fields_and_counts_of_nothing_raise_no_flag(reply):
    assert price(FLAT, reply) == (0.0045, ())


def test_a_plain_reply_adds_nothing_to_its_record():
    assert record_of("chat", chat({"prompt_tokens_details": None}, model="m")[1], "m").billing is None


def test_a_stream_that_is_cut_keeps_its_tier_and_its_searches():
    reply = Dialect(api="responses", model="m").reply()
    reply.feed(typed("response.created", response={"service_tier": "priority"}), 0)
    reply.feed(typed("response.output_item.done", item=SEARCH), 0)
    billing = reply.service_details.billing()
    assert (billing.tiers, billing.units) == (("priority",), {"web_searches": 1})


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=8,
)
ODD_FIELDS = st.sampled_from(["x\n\x1b", "cost", "service_tier", "inference_geo", "server_tool_use", "cacheDetails"])


@given(st.dictionaries(ODD_FIELDS, ANY_JSON), ANY_JSON, ANY_JSON)
def test_any_usage_gives_a_record_that_reads_back_with_printable_names(usage, tier, model):
    usd, unpriced = price(FLAT, chat(usage, service_tier=tier, model=model))
    assert usd == 0.0045
    assert all(name.isprintable() for name in unpriced)


COUNTS = st.integers(0, 300_000)
TIERS = st.sampled_from([None, "default", "flex", "priority", "fast", "scale"])
DETAILS = st.dictionaries(st.sampled_from(["cached_tokens", "cache_write_tokens", "audio_tokens", "odd"]), COUNTS)
CHAT_USAGE = st.fixed_dictionaries(
    {"prompt_tokens": st.integers(1, 300_000), "prompt_tokens_details": DETAILS},
    optional={"total_tokens": COUNTS, "cost": st.floats(0, 1), "num_search_queries": st.integers(0, 3)},
)
ITERATIONS = st.lists(st.fixed_dictionaries({"type": st.just("compaction"), "input_tokens": COUNTS}), max_size=2)
REPLIES = st.one_of(
    st.builds(chat, CHAT_USAGE, service_tier=TIERS, model=st.sampled_from(["gpt-5.4", "gpt-5-mini", "other-1"])),
    st.builds(responses, st.lists(st.just(SEARCH), max_size=2), service_tier=TIERS),
    st.builds(claude, st.sampled_from([HOUR, {"speed": "fast"}]), st.fixed_dictionaries({"iterations": ITERATIONS})),
    st.just(gemini(MODALITIES, QUERIES)),
)
PRICE_LISTS = [FLAT.with_extras(ExtraPrices(factors={"flex": 0.5})).discounted(0.1), listed("openai", "gpt-5.4")]


@given(st.lists(REPLIES, min_size=1, max_size=3), st.sampled_from(PRICE_LISTS), st.sampled_from([None, "flex"]))
def test_bench_and_the_gateway_give_the_same_figure_for_the_same_replies(replies, prices, asked_tier):
    replies = [*replies, replies[0]]
    pool = SimpleNamespace(get_prices=lambda *_: prices, config=SimpleNamespace(body={}, dialect="openai"))
    target = SimpleNamespace(pool=pool, model="gpt-5.4")
    ticket = SimpleNamespace(
        target=target, request=SimpleNamespace(surcharges=Surcharges(asked_tier)), replica_share=None
    )
    served = [record_of(api, [json.dumps(whole).encode()]) for api, _, whole in replies]
    charged = sum(price_attempt(ticket, entry, SimpleNamespace(unix_clock=lambda: AT)).usd for entry in served)

    measured = [record_of(api, events, "gpt-5.4") for api, events, _ in replies]
    budget = SpendLimiter({None: prices.with_requested_tier(asked_tier)}, None, AT)
    budget.settle(measured)
    summary = summary_of(measured, prices=prices.with_requested_tier(asked_tier))
    assert charged == pytest.approx(budget.spent_usd) == summary.cost_usd.total
    assert any(entry.unpriced for entry in served) == any(note.code == "usage_unpriced" for note in summary.warnings)


@given(st.integers(1, 400_000), st.integers(1, 9000), st.sampled_from(["flex", "priority", "default"]), st.booleans())
def test_the_ceiling_holds_for_the_asked_tier_and_for_the_standard_one(input_tokens, output_tokens, tier, is_granted):
    prices = PRICE_LISTS[1]
    usage = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens, "num_search_queries": 2}
    entry = record_of("chat", chat(usage, service_tier=tier if is_granted else "default")[1])
    most = prices.max_cost(input_tokens, output_tokens, tier=tier) + 2 * prices.max_tool_call_cost()
    assert price_record(prices, AT, entry).usd <= most * (1 + 1e-9)


def test_a_cost_target_cannot_pass_on_unpriced_usage_and_report_can_price_it(serve, bench, cli):
    server = serve(answering(chat({"num_search_queries": 2}, service_tier="priority")))
    run = bench(server.url, f"--requests 30 {FLAT_FLAGS} --target cost.mean<1usd")
    assert run.at("targets.0.verdict") == "undecided"
    assert "web_searches (30)" in run.warnings["usage_unpriced"]
    extras = "--price-usage web_searches=0.01 --price-tier-factor priority=2"
    again = cli(f"report {run.at('run')} --json {extras}")
    assert (again.at("targets.0.verdict"), again.at("cost_usd.per_request")) == ("pass", pytest.approx(0.029))
    assert cli(f"explain {run.at('run')} --json").at("cost_usd.total") is None
    assert cli(f"explain {run.at('run')} --json {extras}").at("cost_usd.total") == pytest.approx(30 * 0.029)


def test_the_reply_wins_over_the_request_unless_you_name_a_tier(serve, bench):
    flags = "--requests 1 --price-provider openai --model gpt-5 --body service_tier=priority"
    downgraded = serve(answering(chat(service_tier="default"))).url
    standard = bench(downgraded, flags).at("cost_usd.total")
    assert bench(serve(answering(chat())).url, flags).at("cost_usd.total") == pytest.approx(2 * standard)
    assert bench(downgraded, f"{flags} --price-tier flex").at("cost_usd.total") == pytest.approx(standard / 2)


def test_a_run_stores_the_prices_of_the_model_that_served(serve, bench):
    run = bench(serve(answering(chat(model="gpt-5-mini"))).url, "--requests 1 --price-provider openai --model gpt-5")
    stored = json.loads(Path(run.at("run"), "run.json").read_text())
    assert "openai/gpt-5-mini" in stored["prices"]["models"]["gpt-5-mini"]["entry"]


def test_stated_charges_price_a_run_that_has_no_prices(serve, bench):
    run = bench(serve(lambda call: call.stream(chat({"cost": call.number + 1})[1])).url, "--requests 3")
    assert (run.at("cost_usd.total"), run.at("cost_usd.prices")) == (6, "as the replies state it")


def test_the_gateway_flags_unpriced_usage_in_its_record_log_metrics_and_report(serve, gateway, cli):
    server = serve(answering(chat({"gpu_seconds": 2}, service_tier="flex")))
    instance = gateway(pool("a", server, price_input=3, price_output=15, price_tier_factor=["flex=0.5"]))
    assert {instance.chat(stream=number % 2 == 0).status for number in range(30)} == {200}
    until(lambda: instance.metric("unpriced_replies_total", pool="a", usage="gpu_seconds") == 30)
    assert {(entry["cost_usd"], *entry["unpriced"]) for entry in instance.stop()} == {(0.00225, "gpu_seconds")}
    assert len([line for line in instance.log_lines if "gpu_seconds" in line]) == 1
    report = cli("report runs/gateway --json --target cost.mean<1usd")
    assert report.at("targets.0.verdict") == "undecided"
    assert "usage_unpriced" in report.warnings


@pytest.mark.parametrize("stream", [True, False])
def test_a_translated_reply_hands_on_its_tier_and_counts(serve, gateway, stream):
    reply = claude(HOUR | {"speed": "fast"}, {"server_tool_use": {"web_search_requests": 4}})
    instance = gateway(pool("a", serve(answering(reply)), api="anthropic"))
    answer = instance.chat(stream=stream, **{"stream_options": {"include_usage": True}} if stream else {})
    last = answer.events[-1] if stream else answer.json
    prices = listed("anthropic", "claude-opus-5-5")
    assert price(prices, chat(last["usage"], service_tier=last["service_tier"])) == price(prices, reply)


def test_explain_prices_a_spans_tier_audio_and_total(explain):
    attributes = {"openai.response.service_tier": "flex", "gen_ai.usage.total_tokens": 1200}
    attributes["llm.token_count.prompt_details.audio"] = 500
    roots = [made_up_traces.span("llm", 0, 10, attributes=made_up_traces.call(1000, 100, **attributes))]
    flags = [*FLAT_FLAGS.split(), "--price-tier-factor", "flex=0.5"]
    assert "input_audio_tokens" in explain(roots, *flags).warnings["usage_unpriced"]
    total = explain(roots, *flags, "--price-usage", "input_audio_tokens=40").at("cost_usd.total")
    assert total == pytest.approx((500 * 3 + 500 * 40 + 200 * 15) / 2e6)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"price_usage": ["web_searches=0.01"]}, "needs prices for tokens"),
        ({"price_input": 1, "price_output": 1, "price_usage": ["web_searches"]}, "a name and its price"),
        ({"price_input": 1, "price_output": 1, "price_tier_factor": ["default=2"]}, "takes no factor"),
    ],
)
def test_bad_extra_prices_are_refused(settings, words):
    with pytest.raises(InputError, match=words):
        load_setup(pool("a", URLS[0], **settings), section("tenants.a"))
