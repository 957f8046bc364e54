"""Keys, limits, budgets, pools and the ladder, through real sockets."""

import base64
import json
from pathlib import Path

import openai
import pytest

from tests.gateways import CHAT, HELLO, HeldBackend, pool, read_response, section, until
from tests.servers import events_of

KEY = "upstream-secret-0123456789"
EXPENSIVE = {"price_input": 1000, "price_output": 10_000}  # a scripted reply costs $0.037


@pytest.mark.slow
def test_keys_are_made_listed_and_revoked_while_it_runs(serve, gateway, cli):
    instance = gateway(pool("p", serve()), section("tenants.a"))
    key = cli("keys create gateway.toml --tenant a --label", "ci \u2713").out.strip()
    assert key[13:] not in Path("gateway-keys.json").read_text()
    until(lambda: instance.chat(key).status == 200)
    assert instance.chat(headers={"x-api-key": key}).status == instance.chat(headers={"api-key": key}).status == 200
    listed = cli("keys list gateway.toml --json").at("keys")[-1]
    assert listed["tenant"] == "a"
    assert listed["label"] == "ci \u2713"
    assert listed["id"] in cli("keys list gateway.toml").out
    assert cli(f"keys revoke gateway.toml {listed['id']}").code == 0
    until(lambda: instance.chat(key).status == 401)
    assert {instance.chat(tenant).status for tenant in (None, "wrong", instance.keys[None], key[:12])} == {401}
    assert instance.send("POST", f"{CHAT}?key={instance.keys['a']}", {"messages": HELLO}).status == 401
    assert "has no [tenants.b]" in cli("keys create gateway.toml --tenant b").err
    Path("gateway-keys.json").write_text("{")
    until(lambda: any("keys stay as they were" in line for line in instance.log_lines))
    assert instance.chat("a").status == 200


def test_a_tenant_has_only_its_own_models(serve, gateway):
    server = serve()
    pools = pool("p", server, models={"open": "theirs", "open-2": "x", "secret": "y"})
    instance = gateway(pools, section("tenants.a", models=["open*"]), section("tenants.b"))
    assert [model["id"] for model in instance.send("GET", "/v1/models", tenant="a").json["data"]] == ["open", "open-2"]
    hidden = instance.chat("a", model="secret")
    unknown = instance.chat("b", model="secreT")
    assert hidden.status == 404
    assert hidden.body.lower() == unknown.body.lower()
    assert instance.send("GET", "/v1/models/secret", tenant="a").status == 404
    assert instance.send("GET", "/v1/models").status == 401
    twice = b'{"model": "secret", "messages": [{}], "stream": true, "model": "open"}'
    assert instance.send("POST", CHAT, twice, "a").status == 200
    assert server.calls[0].body.count(b"model") == 1
    assert server.calls[0].json["model"] == "theirs"
    assert instance.chat("a", model="open", Model="y").status == 400
    assert len(server.calls) == 1


@pytest.mark.parametrize("status", [400, 401, 404, 500, 200])
def test_no_answer_or_record_holds_the_upstream_key_or_address(serve, gateway, monkeypatch, status):
    def script(call):
        error = {"error": {"message": f"{call.headers['authorization']} at {call.headers['host']}"}}
        call.answer(status, error, x_echo=call.headers["authorization"], set_cookie="a=b")

    monkeypatch.setenv("THEIRS", KEY)
    server = serve(script)
    instance = gateway(pool("p", server, api_key_env="THEIRS"), section("tenants.a"))
    answer = instance.chat("a")
    assert not any(secret in str(answer) for secret in (KEY, f":{server.port}", "cookie"))
    assert answer.status == {401: 502, 500: 502, 200: 502}.get(status, status)
    assert "error" in answer.json
    instance.stop()
    stored = "".join(path.read_text() for path in Path("runs").rglob("*.json*")) + str(instance.log_lines)
    assert KEY not in stored
    assert instance.keys["a"] not in stored


def test_the_operators_pages_are_open_only_on_loopback(serve, gateway):
    settings = pool("p", serve()) + section("tenants.a")
    local = gateway(settings)
    wide = gateway(section("server", host="0.0.0.0"), settings, folder="wide")
    assert (local.send("GET", "/metrics").status, local.send("GET", "/metrics", tenant="a").status) == (200, 401)
    for header in ({"x_forwarded_for": "192.0.2.1"}, {"host": "rebound.example"}):
        assert local.send("GET", "/status", **header).status == 401
    assert local.raw(b"GET /metrics HTTP/1.0\r\nhost: 127.0.0.1\r\n\r\n").status == 401
    assert gateway(section("server", private=True), settings, folder="private").send("GET", "/metrics").status == 401
    for page in ("/metrics", "/status", "/status.json"):
        assert [wide.send("GET", page, tenant=tenant).status for tenant in (None, "a")] == [401, 401]
    login = base64.b64encode(f"me:{wide.keys[None]}".encode()).decode()
    assert wide.send("GET", "/metrics", authorization=f"Basic {login}").status == 200
    assert [wide.send("GET", page).status for page in ("/healthz", "/readyz")] == [200, 200]


def test_a_web_page_needs_its_origin_to_be_listed(serve, gateway):
    instance = gateway(section("server", origins=["https://app.example"]), pool("p", serve()))
    assert instance.chat(headers={"origin": "https://evil.example"}).status == 403
    preflight = instance.send(
        "OPTIONS", CHAT, origin="https://app.example", access_control_request_headers="authorization"
    )
    served = instance.chat(headers={"origin": "https://app.example"})
    assert preflight.headers["access-control-allow-headers"] == "authorization"
    assert served.status == 200
    assert served.headers["access-control-allow-origin"] == "https://app.example"


def test_a_limit_on_requests_is_one_tenants_own(serve, gateway):
    instance = gateway(pool("p", serve()), section("tenants.a", quota_requests="3/h"), section("tenants.b"))
    answers = [instance.chat("a") for _ in range(4)]
    assert [answer.status for answer in answers] == [200, 200, 200, 429]
    assert instance.chat("b").status == 200
    assert 1100 < int(answers[-1].headers["retry-after"]) <= 1200


def test_tokens_are_reserved_and_then_settled(serve, gateway):
    held = HeldBackend()
    instance = gateway(pool("p", serve(held)), section("tenants.a", quota_tokens="1000/d"))
    first = instance.open("a", max_tokens=600)
    until(lambda: held.in_flight)
    assert instance.chat("a", max_tokens=600).code == "rate_limit_exceeded"
    assert instance.chat("a", max_tokens=400, n=3).code == "larger_than_quota"
    held.release()
    assert [read_response(first).status, *(instance.chat("a", max_tokens=600).status for _ in range(5))] == [200] * 6


def test_one_request_at_a_time_never_trips_over_itself(serve, gateway):
    held = HeldBackend()
    instance = gateway(pool("p", serve(held)), section("tenants.a", max_in_flight=1))
    first = instance.open("a")
    until(lambda: held.in_flight)
    assert instance.chat("a").status == 429
    held.release()
    read_response(first)
    client = openai.OpenAI(base_url=f"{instance.url}/v1", api_key=instance.keys["a"], max_retries=0)
    for _ in range(20):
        assert list(client.chat.completions.create(model="m", messages=HELLO, stream=True))
    assert [record["error"] for record in instance.stop()].count(None) == 21


def test_a_budget_is_never_passed_and_survives_a_restart(serve, gateway):
    server = serve()
    settings = pool("p", server, **EXPENSIVE) + section("tenants.a", budget="0.15usd/month", max_output=3)
    instance = gateway(settings)
    answers = [instance.chat("a") for _ in range(5)]
    assert [answer.status for answer in answers] == [200] * 4 + [429]
    assert server.calls[0].json["max_tokens"] == 3
    assert answers[-1].code == "insufficient_quota"
    assert answers[-1].headers["x-should-retry"] == "false"
    instance.stop()
    again = gateway(settings)
    assert again.chat("a").code == "insufficient_quota"
    assert again.metric("spent_usd", name="a", period="month") == 0.148


def test_overflow_stays_within_its_cap(serve, gateway):
    held = HeldBackend()
    replica = serve(held)
    paid = serve()
    spill = pool("spill", paid, kind="api", spend_cap="0.15usd/day", **EXPENSIVE)
    instance = gateway(pool("replicas", replica, slots=1), spill, section("admission", max_wait="0"))
    first = instance.open()
    until(lambda: held.in_flight)
    answers = [instance.chat(max_tokens=3) for _ in range(5)]
    outcomes = [answer.headers.get("x-trilemma-pool") or answer.code for answer in answers]
    assert outcomes == ["spill", "spill", "spill", "deadline", "deadline"]
    held.release()
    assert read_response(first).headers["x-trilemma-pool"] == instance.chat().headers["x-trilemma-pool"] == "replicas"
    assert instance.metric("spent_usd", name="spill", period="day") == 0.111
    assert len(paid.calls) == 3


def test_a_higher_priority_goes_first_and_a_full_queue_refuses_at_once(serve, gateway):
    tenants = section("tenants.low") + section("tenants.high", priority=5)
    held = HeldBackend()
    server = serve(held)
    instance = gateway(pool("p", server, slots=1), tenants, section("admission", queue_size=2))
    opened = []
    for tenant, name in (("low", "first"), ("low", "second"), ("low", "third")):
        opened.append(instance.open(tenant, messages=[{"role": "user", "content": name}]))
        until(lambda: instance.metric("in_flight") == len(opened))
    refused = instance.chat("low")
    assert refused.status == 503
    assert refused.code == "queue_full"
    assert refused.headers["retry-after"] == "1"
    urgent = instance.open("high", messages=[{"role": "user", "content": "urgent"}])
    assert read_response(opened.pop()).code == "queue_full"
    assert instance.chat("high", {"x-trilemma-max-wait": "0"}).code == "deadline"
    held.release()
    assert {read_response(connection).status for connection in (*opened, urgent)} == {200}
    assert [call.prompt for call in server.calls] == ["first", "urgent", "second"]


def test_a_conversation_stays_on_its_backend(serve, gateway):
    servers = [serve() for _ in range(3)]
    instance = gateway(pool("p", *servers, balancer="prefix-affinity"))
    for turn in range(1, 5):
        for name in "abcd":
            instance.chat(messages=[{"role": "user", "content": name}] * turn)
    assert sorted(name for server in servers for name in {call.prompt for call in server.calls}) == list("abcd")
    assert all(server.calls for server in servers)


@pytest.mark.slow
def test_the_ladder_changes_requests_and_says_so(serve, gateway):
    held = HeldBackend()
    large = serve(held)
    small = serve(lambda call: call.stream(events_of()))
    steps = ["smaller-model", "shorter-prompt 50%", "no-tools", "cap-output 8", "shed"]
    instance = gateway(
        pool("large", large, slots=1, models=["m"]) + pool("small", small, models={"mini": "theirs"}),
        section("models.m", smaller="mini") + section("ladder", steps=steps, climb="0", high="50%", low="10%"),
        section("tenants.a") + section("tenants.vip", exempt=True),
    )
    first = instance.open("a")
    until(lambda: instance.metric("ladder_step", pool="large") == 5)
    system = {"role": "system", "content": "Be kind. Answer at great length, and with many examples."}
    fields = {"messages": [system, *HELLO], "tools": [{"type": "function"}], "max_tokens": 100}
    assert (
        instance.chat("a", **fields).headers["x-trilemma-degraded"]
        == "smaller-model,shorter-prompt,no-tools,cap-output"
    )
    sent = small.calls[0].json
    assert sent["model"] == "theirs"
    assert sent["messages"][0]["content"] == "Be kind."
    assert sent["max_tokens"] == 8
    assert "tools" not in sent
    assert instance.chat("a", max_tokens=4).headers["x-trilemma-degraded"] == "smaller-model"
    exempt = instance.open("vip", **fields)
    until(lambda: instance.metric("waiting") == 1)
    held.release()
    assert (
        read_response(first).headers["x-trilemma-degraded"]
        == read_response(exempt).headers["x-trilemma-degraded"]
        == "none"
    )
    assert json.loads(large.calls[-1].body).items() >= fields.items()
    assert instance.stop()[0]["degraded"].count(",") == 3


def test_neither_a_stranger_nor_one_tenant_can_fill_the_buffer(serve, gateway):
    limits = section("server", max_body="100kB", max_buffered="200kB")
    held = HeldBackend()
    instance = gateway(limits, pool("p", serve(held)), section("tenants.a"), section("tenants.b"))
    assert instance.send("GET", "/healthz", b"x" * 1000).status == 400
    first = instance.open("a", pad="x" * 90_000)
    until(lambda: held.in_flight)
    assert instance.chat("a", pad="x" * 90_000).status == 503
    other = instance.open("b", pad="x" * 90_000)
    until(lambda: held.in_flight == 2)
    held.release()
    assert read_response(first).status == read_response(other).status == 200
