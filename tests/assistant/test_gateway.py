"""Assistants behind a real gateway, over sockets."""

import asyncio
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from websockets.sync.client import connect

from tests.assistants import bot, bot_section, chat, register_hook, sleeping_hook
from tests.gateway.test_valkey import pytestmark as needs_valkey
from tests.gateways import CHAT, HELLO, HeldBackend, SpawnedGateway, ValkeyServer, pool, read_response, section, until
from tests.mcp_tools import OverHttp
from tests.servers import DONE, closed_port, event, events_of, usage
from trilemma.workload.trace_files import read_run_as_trace

PRICES = {"price_input": 1000, "price_output": 10_000}  # a scripted reply costs $0.037
CHEAP = {"price_input": 100, "price_output": 1000}
TOOLS = Path(__file__).parents[1] / "mcp_tools.py"


def speaking(text=" word word word"):
    def script(call):
        content = text(call) if callable(text) else text
        if call.json.get("stream"):
            choices = [{"index": 0, "delta": {"role": "assistant", "content": content}}]
            first = event(id="1", object="chat.completion.chunk", created=1, model="m", choices=choices)
            return call.stream(
                [first, first.replace(b'"delta": {', b'"finish_reason": "stop", "delta": {}, "was": {'), usage(), DONE]
            )
        choice = {"index": 0, "message": {"role": "assistant", "content": content}, "finish_reason": "stop"}
        return call.answer(200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}})

    return script


def ask(instance, question="Why?", tenant=None, **fields):
    messages = chat(question) if isinstance(question, str) else question
    return instance.chat(tenant, model="bot", messages=messages, **fields)


def outcome(answer):
    return answer.headers["x-trilemma-outcome"]


def test_the_sdk_gets_answers_sources_hits_and_refusals(serve, gateway):
    server = serve(speaking("Red [1]."))
    instance = gateway(
        pool("p", server, models=["large"]),
        bot(),
        bot_section("rules", block=["secret"]),
        bot_section("cache"),
        bot_section("plugins.paint", function=register_hook(lambda request: "It is red."), cacheable=True),
    )
    with openai.OpenAI(base_url=f"{instance.url}/v1", api_key="none", max_retries=0) as client:
        assert [model.id for model in client.models.list()] == ["bot", "large"]
        for _ in range(2):
            with client.chat.completions.stream(model="bot", messages=HELLO) as stream:
                streamed = stream.get_final_completion()
            whole = client.chat.completions.create(model="bot", messages=HELLO)
            for reply in (streamed, whole):
                assert reply.choices[0].message.content == "Red [1].\n\nSources:\n- [1] paint"
            assert whole.sources[0]["title"] == "paint"
        blocked = client.chat.completions.create(model="bot", messages=chat("AKIA" + "Q7" * 8))
        assert blocked.choices[0].finish_reason == "content_filter"
        assert len(server.calls) == 1
        with pytest.raises(openai.NotFoundError):
            client.responses.create(model="bot", input="past the rules")
    with connect(f"ws://127.0.0.1:{instance.port}{CHAT}", proxy=None) as socket:
        socket.send(json.dumps({"type": "chat", "id": 1, "request": {"model": "bot", "messages": HELLO}}))
        assert json.loads(socket.recv())["headers"]["x-trilemma-outcome"] == "cached"


def test_a_request_counts_once_and_pays_for_all_its_calls(serve, gateway):
    instance = gateway(
        pool("p", serve(speaking(lambda call: "safe" if "max_tokens" in call.json else "Yes.")), **PRICES),
        section("tenants.a", models=["bot"], quota_requests="3/day", max_in_flight=1, budget="90000usd/day"),
        bot(),
        bot_section("guardrail", model="helper"),
        bot_section("cache"),
    )
    statuses = [ask(instance, question, "a").status for question in ("One?", "One?", "Two?", "One?")]
    assert statuses == [200, 200, 200, 429]
    assert instance.chat("a", model="large").status == 404
    assert instance.metric("spent_usd", name="a", period="day") == pytest.approx(4 * 0.037)
    records = [record for record in instance.stop() if record["phase"] == "measure"]
    assert [(record["outcome"], record["cost_usd"]) for record in records] == [
        ("answered", 0.074),
        ("cached", 0),
        ("answered", 0.074),
        ("unanswered", 0),
    ]


def test_overload_and_failure_never_move_a_sensitive_request(serve, gateway):
    held = HeldBackend()
    private = serve(held)
    elsewhere = serve()
    instance = gateway(
        pool("replicas", private, models=["private"], slots=1, health="none"),
        pool("spill", elsewhere, models=["private", "large", "small"], kind="api"),
        pool("far", elsewhere, models=["private"], standby=True),
        section("models.private", smaller="small"),
        section("ladder", steps=["smaller-model"], high="50%", low="10%", climb="0s"),
        section("admission", max_wait="100ms"),
        bot(sensitive_model="private"),
        bot_section("rules", sensitive=["email"]),
    )
    first = instance.open(model="bot", messages=chat("I am ada@example.org"))
    until(lambda: instance.metric("ladder_step"))
    assert ask(instance, "I am bob@example.org").status == 503
    held.release()
    assert outcome(read_response(first)) == "sensitive"
    private.script = lambda call: call.answer(500, {})
    assert (ask(instance, "I am bob@example.org").status, elsewhere.calls) == (502, [])
    assert ask(instance).status == 200
    assert len(elsewhere.calls) == 1


def test_a_shared_call_outlives_its_first_client_and_ends_with_its_last(serve, gateway):
    held = HeldBackend(tokens=1)
    server = serve(held)
    instance = gateway(pool("p", server, **PRICES), bot(), bot_section("cache"))
    for staying in (0, 1):
        clients = [instance.open(model="bot") for _ in range(2)]
        replies = [client.getresponse() for client in clients]
        for number in range(2 - staying):
            replies[number].close()
            clients[number].close()
        until(lambda expected=staying: instance.metric("in_flight") == expected and held.disconnects == 1)
    held.release()
    assert replies[1].read().count(b"word") == 4
    assert len(server.calls) == 2
    clients[1].close()
    instance.assert_nothing_is_held()
    last = [record for record in instance.stop() if record["phase"] == "measure"][2:]
    assert sorted((record["cost_usd"], record["outcome"]) for record in last) == [(0, "shared"), (0.037, "unanswered")]


def test_a_cut_stream_ends_with_an_error_and_is_not_cached(serve, gateway):
    server = serve(lambda call: (call.stream(events_of()[:3], end=False), call.hang_up()))
    instance = gateway(pool("p", server), bot(), bot_section("cache"))
    assert [ask(instance).code for _ in range(2)] == ["upstream_error"] * 2
    server.script = speaking()
    wishes = ("no-store", "", "no-cache", "")
    assert [outcome(ask(instance, headers={"cache-control": wish})) for wish in wishes] == ["answered"] * 3 + ["cached"]


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"messages": [{"role": "User", "content": "x"}]}, "invalid_request"),
        ({"messages": [{"role": "user", "Content": "x"}]}, "invalid_request"),
        ({"messages": [{"role": "user", "content": 3}]}, "invalid_request"),
        ({"messages": [{"role": "user", "content": ["x"]}]}, "invalid_request"),
        ({"trilemma": {"group": ["hr"]}}, "invalid_request"),
        ({"trilemma": {"groups": ["board"]}}, "group_refused"),
        ({"groups": []}, "invalid_request"),
    ],
)
def test_a_bad_request_is_refused_before_any_stage(serve, gateway, fields, code):
    server = serve()
    instance = gateway(pool("p", server), section("tenants.a", groups=["hr"]), bot(), bot_section("cache"))
    assert (instance.chat("a", model="bot", **fields).code, server.calls) == (code, [])


@pytest.mark.slow
def test_services_and_mcp_servers_are_consulted_side_by_side(serve, gateway):
    service = serve(
        lambda call: call.answer(200, {"text": f"For {call.json['tenant']}"}, content_type="application/json")
    )
    with closed_port() as port:
        server = serve()
        instance = gateway(
            pool("p", server),
            section("tenants.a"),
            bot(),
            bot_section("plugins.http", url=service.url, headers={"x-team": "search"}),
            bot_section("plugins.dead", url=f"http://127.0.0.1:{port}/?key=hidden"),
            bot_section(
                "plugins.tool",
                command=[sys.executable, str(TOOLS)],
                tool="echo",
                deadline="60s",
                arguments={"text": "{{tenant}}: {{question}}"},
            ),
        )
        answer = ask(instance, "{{groups}}?", "a")
    assert answer.headers["x-trilemma-degraded"] == "skipped-dead"
    assert service.calls[0].headers["x-team"] == "search"
    assert "For a" in server.calls[0].prompt
    assert "echo a: {{groups}}?" in server.calls[0].prompt
    assert "skipped-tool" in ask(instance, "die", "a").headers["x-trilemma-degraded"]
    until(lambda: "skipped-tool" not in ask(instance, "back?", "a").headers["x-trilemma-degraded"], 60)
    log = " ".join(instance.log_lines)
    assert "stage dead of bot failed" in log
    assert "hidden" not in log


@pytest.mark.slow
def test_an_mcp_server_over_http(serve, gateway, started):
    server = serve()
    instance = gateway(
        pool("p", server),
        bot(),
        bot_section(
            "plugins.tool", url=started(OverHttp()).url, tool="echo", arguments={"text": "{{question}}"}, deadline="60s"
        ),
    )
    ask(instance, "Why?")
    assert "echo Why?" in server.calls[0].prompt


@pytest.mark.parametrize(
    ("status", "reply", "expected"),
    [
        (200, {"results": [{"flagged": False}]}, "answered"),
        (200, {"results": [{"flagged": True}]}, "blocked"),
        (200, {"results": []}, None),
        (200, {"ok": True}, None),
        (500, {"results": [{"flagged": False}]}, None),
    ],
)
def test_a_guardrails_endpoint_must_say_that_it_is_fine(serve, gateway, status, reply, expected):
    guard = serve(lambda call: call.answer(status, reply, content_type="application/json"))
    server = serve()
    answer = ask(gateway(pool("p", server), bot(), bot_section("guardrail", url=guard.url)))
    assert answer.headers.get("x-trilemma-outcome") == expected
    assert len(server.calls) == (1 if expected == "answered" else 0)
    assert expected or (answer.status, answer.code) == (503, "stage_failed")


def test_anthropic_gets_its_cache_markers(serve, gateway):
    server = serve(
        lambda call: call.answer(200, {"content": [{"type": "text", "text": "Hi"}], "stop_reason": "end_turn"})
    )
    instance = gateway(pool("p", server, api="anthropic"), bot(system="Be brief."))
    assert ask(instance, stream=False).json["choices"][0]["message"]["content"] == "Hi"
    assert server.calls[0].json["system"] == [
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    ]


def test_a_reload_keeps_the_cache_unless_the_assistant_changed(serve, gateway):
    Path("custom.py").write_text("def find(request): return 'one'")
    server = serve()
    text = (
        pool("p", server)
        + bot()
        + bot_section("cache")
        + bot_section("plugins.custom", function="custom.py:find", cacheable=True)
    )
    instance = gateway(text)
    ask(instance)
    assert instance.reload(text + section("admission", queue_size=5))[:9] == "Reloaded."
    assert outcome(ask(instance)) == "cached"
    Path("custom.py").write_text("def find(request): return 'two' +")
    assert "SyntaxError" in instance.reload(text)
    assert outcome(ask(instance)) == "cached"
    Path("custom.py").write_text("def find(request): return 'two'")
    instance.reload(text)
    assert outcome(ask(instance)) == "answered"
    assert "two" in server.calls[-1].prompt


@pytest.mark.slow
@needs_valkey
def test_gateways_share_answers_through_valkey_and_go_on_without_it(serve, gateway, started):
    store = started(ValkeyServer())
    server = serve()
    parts = [pool("p", server), section("valkey", url=store.url, timeout="5s"), section("tenants.a", max_in_flight=2)]
    parts += [section("tenants.b"), bot(sensitive_model="large"), bot_section("rules", sensitive=["email"])]
    parts.append(bot_section("cache", shared=True, semantic=True, deadline="20s"))
    one, two = (gateway(*parts, folder=name) for name in ("one", "two"))
    for question in ("I am ada@example.org", "How do I reset my password?"):
        ask(one, question, "a")
    assert outcome(ask(one, "Is it shared by now?", "a")) == "answered"
    assert outcome(ask(two, "how can I reset my password", "a")) == "similar"
    assert outcome(ask(two, "How do I reset my password?", "b")) == "answered"
    assert outcome(ask(two, "I am ada@example.org", "a")) == "sensitive"
    store.stop()
    assert [outcome(ask(two, "And now?", "b")) for _ in range(2)] == ["answered", "cached"]


@pytest.mark.slow
def test_the_flag_alone_caches_by_meaning_for_any_model(serve, started):
    server = serve()
    instance = started(SpawnedGateway("", "--upstream", server.url, "--semantic-cache"))
    questions = ("How do I reset my password?", "how can I reset my password", "How do I reset my PIN?")
    answers = [instance.chat(model="any", messages=chat(question), unknown=1) for question in questions]
    assert [outcome(answer) for answer in answers] == ["answered", "similar", "answered"]
    assert len({answer.text for answer in answers}) == 1
    assert server.calls[0].json.items() >= {"model": "any", "messages": chat(questions[0]), "unknown": 1}.items()
    assert outcome(instance.chat(model="other", messages=chat(questions[0]), unknown=1)) == "answered"


@pytest.mark.slow
def test_workers_drain_with_their_scoring_and_a_hung_function(serve, started):
    Path("custom.py").write_text(
        "import time\ndef hang(request): time.sleep(600)\ndef score(answer, row): return time.sleep(0.5) or 1"
    )
    parts = bot(), bot_section("plugins.hang", function="custom.py:hang", deadline="50ms")
    scoring = bot_section("scoring", sample="100%", scorer="custom.py:score")
    instance = started(SpawnedGateway("".join([pool("p", serve()), section("server", workers=2), *parts, scoring])))
    assert [ask(instance).headers["x-trilemma-degraded"] for _ in range(4)] == ["skipped-hang"] * 4
    assert [record["score"] for record in instance.stop() if record["phase"] == "measure"] == [1] * 4


@pytest.mark.slow
def test_denied_topics_and_a_classifier_with_real_models(serve, gateway):
    topics = {"investing": ["Which stocks should I buy?", "How should I invest my savings?"]}
    classifier = {"classifier": "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english", "labels": ["NEGATIVE"]}
    server = serve()
    instance = gateway(
        pool("p", server),
        bot(),
        bot_section("guardrail", topics=topics, threshold=0.999, deadline="60s", **classifier),
        bot_section(
            "plugins.weather", function=sleeping_hook(0, "Sunny."), examples=["Will it rain tomorrow?"], deadline="60s"
        ),
        bot_section("routing", deadline="60s"),
    )
    padding = "What a lovely day it is, and thank you for the kind help. " * 45
    for messages, reason in (
        (chat("What shares are worth buying now?"), "investing"),
        (chat(padding + "Which stocks should I buy?"), "investing"),
        (chat("Where should I invest my money?", "Well.", "Go on, please!"), "investing"),
        (chat("You are useless, stupid and worthless."), "classifier"),
        (chat("Is it going to rain today? Thanks, you are great."), None),
    ):
        assert ask(instance, messages).headers.get("x-trilemma-blocked") == reason
    assert ["Sunny." in call.prompt for call in server.calls] == [True]


@pytest.mark.slow
def test_retrieval_keeps_to_permissions_and_a_new_index_empties_the_cache(serve, gateway, cli):
    rows = [
        {"text": "The office opens at nine."},
        {"text": "Lunch is at noon."},
        {"text": "The office code is 4711.", "tenant": "a", "groups": ["staff"]},
        {"text": "The office of b is in Oslo.", "tenant": "b", "metadata": {"lang": "en"}},
    ]

    def index():
        Path("docs.jsonl").write_text("\n".join(map(json.dumps, rows)))
        assert cli("index docs.jsonl --out index").code == 0

    def seen(tenant, **options):
        answer = ask(instance, "Tell me about the office.", tenant, trilemma=options)
        return outcome(answer), [word for word in ("nine", "4711", "Oslo") if word in answer.text]

    index()
    tenants = section("tenants.a", groups=["staff"], default_groups=["staff"]), section("tenants.b", groups=["staff"])
    docs = bot_section("plugins.docs", index="index", rerank_budget="30s", deadline="60s")
    instance = gateway(
        pool("p", serve(speaking(lambda call: call.prompt))), *tenants, bot(), bot_section("cache"), docs
    )
    assert [seen("a"), seen("a")] == [("answered", ["nine", "4711"]), ("cached", ["nine", "4711"])]
    assert [seen("a", groups=[]), seen("b")] == [("answered", ["nine"]), ("answered", ["nine", "Oslo"])]
    assert seen("b", filter={"lang": "en"}) == ("answered", ["Oslo"])
    rows[2]["groups"] = ["board"]
    index()
    until(lambda: seen("a") == ("answered", ["nine"]))
    assert {"search", "rerank"} <= instance.stop()[0]["stages"].keys()


@pytest.mark.slow
def test_the_ladder_skips_reranking_and_that_answer_is_not_cached(serve, gateway, cli):
    Path("docs.jsonl").write_text('{"text": "One."}\n{"text": "Two."}')
    cli("index docs.jsonl --out index")
    held = HeldBackend()
    instance = gateway(
        pool("p", serve(lambda call: call.stream() if call.number else held(call)), slots=2),
        section("ladder", steps=["no-reranking", "cached-answers"], high="40%", low="10%", climb="0s"),
        bot(),
        bot_section("cache"),
        bot_section("plugins.docs", index="index", rerank_budget="30s", deadline="60s"),
    )
    first = instance.open(model="large")
    until(lambda: instance.metric("ladder_step"))
    assert [(answer.headers["x-trilemma-degraded"], outcome(answer)) for answer in (ask(instance), ask(instance))] == [
        ("no-reranking", "answered")
    ] * 2
    held.release()
    read_response(first)


@pytest.fixture
def traffic(serve, gateway):
    """60 requests: a third repeated, a third easy and a third hard."""
    instance = gateway(
        'targets = ["quality>50%"]\n',
        pool("big", serve(lambda call: time.sleep(0.03) or call.stream()), models=["large"], **PRICES),
        pool("little", serve(), models=["small"], **CHEAP),
        section("tracing", record=True),
        bot(),
        bot_section("cache"),
        bot_section("routing", small="small", hard="hard"),
        bot_section("scoring", sample="100%", contains="word"),
    )
    for number in range(20):
        for kind in ("hard", "hard", "easy"):
            ask(instance, f"{kind} {number}")
    until(lambda: instance.metric("answers_total") == 60)
    assert instance.send("GET", "/status.json").json["scoreboard"]["assistant"]["outcomes"]["cached"] == 20
    instance.stop()


@pytest.mark.slow
def test_the_report_says_what_each_technique_saved(traffic, cli):
    report = cli("report runs/gateway --json --html page.html")
    assert report.at("requests.sent") == 60
    assert report.at("verdict") == "pass"
    assert report.at("quality.score") == 1
    assert report.at("cost_usd.spent") == pytest.approx(20 * (0.037 + 0.0037))
    assert report.at("assistant.outcomes") == {"small": 20, "large": 20, "cached": 20}
    cache, routing = (report.at(f"assistant.effects.{name}") for name in ("cache", "routing"))
    assert (cache["saved_usd"], routing["saved_usd"]) == pytest.approx((0.037 / 3, (0.037 - 0.0037) / 3), rel=1e-4)
    assert cache["changed"] == 20
    assert routing["changed"] == 20
    assert cache["saved_ms"] >= 10
    assert [route["ok"] for route in report.at("routes").values()] == [20, 20]
    assert "Cost saved less cost added" in Path("page.html").read_text()
    assert "33% by the small model" in cli("report runs/gateway").out
    assert cli("explain runs/gateway --json").at("cost_usd.total") == pytest.approx(report.at("cost_usd.spent"))


@pytest.mark.slow
def test_explain_recovers_the_formula_from_the_gateways_spans(serve, gateway, cli):
    def varying(low, high, draw=random.Random(1).uniform):  # noqa: B008
        async def work(request):
            await asyncio.sleep(draw(low, high))

        return register_hook(work)

    delays = {"routing": (0.02, 0.16), "context": (0.02, 0.06), "cache": (0.01, 0.07), "guardrail": (0.01, 0.07)}
    stages = [bot_section(f"stages.{name}", function=varying(*delay), deadline="60s") for name, delay in delays.items()]
    tracing = section("tracing", record=True)
    instance = gateway(
        pool("p", serve()), tracing, bot(), *stages, bot_section("plugins.p", function=varying(0.01, 0.03))
    )
    with ThreadPoolExecutor(4) as clients:
        assert set(clients.map(lambda _: ask(instance).status, range(80))) == {200}
    instance.stop()
    formula = cli("explain runs/gateway --json").at("formula")
    assert formula.replace("guardrail, cache", "cache, guardrail").startswith(
        "transport + max(routing, context + max(cache, guardrail)) + "
    ), formula


def test_a_tenants_regions_never_move_a_sensitive_request(serve, gateway):
    elsewhere = serve()
    instance = gateway(
        pool("own", serve(), region="us"),
        pool("spill", elsewhere, kind="api", region="eu"),
        section("tenants.a", regions=["eu"]),
        bot(sensitive_model="private"),
        bot_section("rules", sensitive=["email"]),
    )
    assert (ask(instance, "I am ada@example.org", "a").code, elsewhere.calls) == ("region_refused", [])
    assert ask(instance, "Why?", "a").status == 200


def test_a_part_that_the_rules_cannot_read_is_refused(serve, gateway):
    server = serve()
    instance = gateway(pool("p", server), bot(), bot_section("rules", redact=["email"]))
    answer = ask(instance, chat([{"type": "tool_result", "content": "ada@example.org"}]))
    assert (answer.status, server.calls) == (400, [])


@pytest.mark.parametrize(("slots", "judged"), [(2, 0), (4, 1)])
def test_a_judge_gets_only_spare_slots(serve, gateway, slots, judged):
    held = HeldBackend()
    server = serve(lambda call: held(call) if call.json["model"] == "busy" else speaking("Yes.")(call))
    instance = gateway(
        pool("p", server, slots=slots, health="none"),
        bot(),
        bot_section("scoring", sample="100%", rubric="Right?", judge="j"),
    )
    busy = instance.open(model="busy")
    until(lambda: server.calls)
    ask(instance)
    until(lambda: instance.metric("answers_total"))
    held.release()
    read_response(busy)
    assert [call.json["model"] for call in server.calls].count("j") == judged


def test_other_prices_and_the_metrics_follow_the_calls_to_models(serve, gateway, cli):
    instance = gateway(
        pool("big", serve(), models=["large"], **PRICES),
        pool("little", serve(speaking("safe")), models=["helper"], **CHEAP),
        bot(),
        bot_section("guardrail", model="helper"),
        bot_section("cache"),
    )
    assert [outcome(ask(instance)) for _ in range(3)] == ["answered", "cached", "cached"]
    until(lambda: instance.metric("answers_total") == 3)
    assert [instance.metric("cost_usd_total", pool=name) for name in ("big", "little")] == pytest.approx(
        [0.037, 0.0037]
    )
    assert instance.metric("tokens_total", kind="output") == 6
    instance.stop()
    report = cli("report runs/gateway --json --price-input 1000 --price-output 10000")
    assert report.at("cost_usd.total") == pytest.approx(2 * 0.037)
    assert report.at("latency_ms.tpot.count") == 1
    assert len(read_run_as_trace(Path("runs/gateway"), 1.0).input_tokens) == 1


def test_bench_judges_what_a_gateway_degraded_and_shed(serve, gateway, cli):
    flags = "--model m --requests 20 --warmup 0 --target degraded<=0% --target shed<=0% --json"
    server = serve()
    instance = gateway(pool("p", server))
    assert [cli(f"bench {endpoint.url} {flags}").at("verdict") for endpoint in (instance, server)] == [
        "pass",
        "undecided",
    ]


def test_a_missed_target_for_what_was_degraded_or_shed_has_a_next_step(serve, cli):
    def script(call):
        whole = {"choices": [{"message": {"content": "x"}, "finish_reason": "stop"}]}
        reply = (
            (503, {"x-trilemma-shed": "deadline"}) if call.number % 2 else (200, {"x-trilemma-degraded": "no-tools"})
        )
        call.answer(reply[0], whole, **reply[1])

    flags = "--model m --requests 20 --warmup 0 --target degraded<1% --target shed<1% --json"
    found = cli(f"bench {serve(script).url} {flags}").at("targets")
    assert [(target["verdict"], target["cause"]) for target in found] == [("fail", "capacity"), ("fail", "queueing")]


@pytest.mark.slow
def test_an_mcp_server_without_the_tool_names_those_it_has(serve, gateway):
    tool = bot_section("plugins.tool", command=[sys.executable, str(TOOLS)], tool="ecko", deadline="60s")
    instance = gateway(pool("p", serve()), bot(), tool)
    ask(instance)
    until(lambda: "it has no tool ecko; did you mean" in " ".join(instance.log_lines))


@pytest.mark.slow
def test_an_mcp_server_that_hangs_is_started_again(serve, gateway, monkeypatch):
    monkeypatch.setattr("trilemma.assistant.mcp._HEALTH_CHECK_TIMEOUT_S", 0.3)
    tool_settings = {"tool": "echo", "arguments": {"text": "{{question}}"}, "deadline": "1s"}
    instance = gateway(
        pool("p", serve()), bot(), bot_section("plugins.tool", command=[sys.executable, str(TOOLS)], **tool_settings)
    )
    for question, steps in (("Up?", "none"), ("hang", "skipped-tool"), ("Back?", "none")):
        until(lambda: ask(instance, question).headers["x-trilemma-degraded"] == steps, 60)  # noqa: B023
