"""Requests and settings that are wrong get a quick, clear error, and the gateway goes on."""

import json
import random
import re
import socket
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.gateways import CHAT, HELLO, Held, answer_of, pool, section, until
from trilemma.gateway.front.bodies import DEEPEST, Body, check_nesting
from trilemma.gateway.front.degrading import degrade, plain
from trilemma.gateway.problems import ProblemError
from trilemma.gateway.translation.adaptation import Adaptation
from trilemma.gateway.translation.capabilities import look_up
from trilemma.gateway.translation.requests import adapted_chat
from trilemma.gateway.translation.table import ANTHROPIC
from trilemma.jobs.serving.sections import Section
from trilemma.policy.ladder import Relief, Rung
from trilemma.tables.documents import depth_of

POST = b"POST /v1/chat/completions HTTP/1.1\r\n"
URL = "http://127.0.0.1:9"
DOCUMENTS = st.recursive(
    st.none() | st.integers() | st.text('[]{}"\\a'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('[{"\\'), inner, max_size=3),
)


def body(**fields):
    return json.dumps({"model": "m", "messages": HELLO} | fields).encode()


BODIES = {
    b"": "not a valid request",
    b"[]": "not a valid request",
    b'{"messages": [{}], "x": "\xff"}': "not UTF-8",
    b'{"messages": [{}], "temperature": NaN}': "not a valid request",
    b'{"model": "m"}': "no messages",
    body(messages=[]): "one message or more",
    body(messages="hi"): "one message or more",
    body(model=3): "$.model",
    body(model="a\r\nb"): "printable",
    body(model="m" * 300): "256",
    body(stream="yes"): "$.stream",
    body(max_tokens=-5): "max_tokens must be",
    body(max_tokens="9"): "max_tokens must be",
    body(n=1e9): "n must be",
    body(**{f"f{n}": 1 for n in range(300)}): "256 fields",
    body()[:-1] + b', "x": ' + b"[" * 64 + b"]" * 64 + b"}": "nested 64 deep",
    b"[" * 100_000: "nested 64 deep",
    body(x=dict.fromkeys(range(200_001))): "200,000 keys",
    body(x=[[]] * 100_001): "100,000 objects",
}


def test_a_bad_body_is_refused_in_the_apis_shape_and_never_sent_on(serve, gateway):
    door = gateway(pool("p", server := serve()))
    for data, words in BODIES.items():
        chat, claude = (door.send("POST", route, data) for route in (CHAT, "/v1/messages"))
        assert (chat.status, chat.json["error"]["type"]) == (400, "invalid_request_error")
        assert (claude.json["type"], words in claude.json["error"]["message"]) == ("error", True), words
    assert door.chat(headers={"x-trilemma-max-wait": "soon"}).status == 400
    assert (len(server.calls), door.chat().status) == (0, 200)
    assert [own["phase"] for own in door.stop()] == ["unrouted"] * (2 * len(BODIES) + 1) + ["measure"]


@given(DOCUMENTS, st.integers(DEEPEST - 4, DEEPEST + 1))
def test_depth_is_counted_right_whatever_the_strings_hold(document, wraps):
    for _ in range(wraps):
        document = [document, "]", {}]
    try:
        check_nesting(json.dumps(document).encode())
    except ProblemError:
        assert depth_of(document) > DEEPEST
    else:
        assert depth_of(document) <= DEEPEST


@given(st.dictionaries(st.sampled_from(["system", "tools", "tool_choice", "thinking", "input"]), DOCUMENTS), DOCUMENTS)
def test_the_ladder_survives_any_request(fields, content):
    asked = Body("anthropic", body(**fields, messages=[{"role": "system", "content": content}]))
    rungs = [Rung(Relief.SHORTER_PROMPT, 0.5), Rung(Relief.NO_TOOLS), Rung(Relief.CAP_OUTPUT, 8)]
    assert ("no-tools" in degrade(asked.fields, "anthropic", rungs, None, "")) == (
        "tools" in fields.keys() - asked.fields
    )


@pytest.mark.parametrize(
    ("fields", "applied"),
    [
        ({"tools": [{}], "tool_choice": "required", "max_tokens": 8}, []),
        ({"tools": [{}], "messages": [{"role": "assistant", "tool_calls": [{}]}], "max_tokens": 8}, []),
        ({"thinking": {"budget_tokens": 1024}, "max_tokens": 2000}, []),
        ({"system": [{"type": "text", "text": "A long prompt."}], "max_tokens": 8}, ["shorter-prompt"]),
        ({"system": "Hi", "max_completion_tokens": 9}, ["cap-output"]),
    ],
)
def test_a_step_leaves_alone_what_it_would_break(fields, applied):
    rungs = [Rung(Relief.SHORTER_PROMPT, 0.5), Rung(Relief.NO_TOOLS), Rung(Relief.CAP_OUTPUT, 8)]
    assert degrade(Body("chat", body(**fields)).fields, "chat", rungs, "Brief.", "max_tokens") == applied


def test_an_image_is_not_counted_by_its_bytes():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10**6}}
    assert 1000 < Body("chat", body(messages=[{"role": "user", "content": [image]}])).input_tokens < 1100
    for text in (";base64," + "A" * 10**6, json.dumps(image)):
        assert Body("chat", body(messages=[{"role": "user", "content": text}])).input_tokens > 250_000


@pytest.mark.parametrize(("prompt", "count"), [("a", 1), ([1, 2], 1), (['a"[', "b\\"], 2), ([[1], [2], [3]], 3)])
def test_each_prompt_of_a_batch_reserves_its_output(prompt, count):
    assert Body("completions", body(prompt=prompt, n=2)).choices == 2 * count


def test_a_shortened_request_can_still_be_translated():
    asked = Body("chat", body(messages=[{"role": "system", "content": "Be kind. And long, and more."}, *HELLO]))
    assert degrade(asked.fields, "chat", [Rung(Relief.SHORTER_PROMPT, 0.5)], None, "") == ["shorter-prompt"]
    request = {name: plain(value) for name, value in asked.fields.items()}
    sent = adapted_chat(request, look_up(ANTHROPIC, ["m"]), "m", Adaptation(), stream=True)
    assert (sent["system"][0]["text"], len(sent["messages"])) == ("Be kind.", 1)


@pytest.mark.parametrize(
    ("parts", "status"),
    [
        ([b"\x16\x03\x01 not HTTP\r\n\r\n"], 400),
        ([POST + b"content-length: 3\r\ntransfer-encoding: chunked\r\n\r\n"], 400),
        ([POST + b"content-length: 999999999999\r\n\r\n"], 413),
        ([POST + b"content-length: 5000000\r\n\r\n", b"x" * 5_000_000], 413),
        ([POST + b"transfer-encoding: chunked\r\n\r\n", *[b"400\r\n" + b"x" * 1024 + b"\r\n"] * 200], 413),
        ([POST + b"x: " + b"y" * 40_000 + b"\r\n\r\n"], 431),
        ([POST + b"x: ", *[b"y" * 1000] * 100], 431),
        ([POST + b"".join(b"h%d: 1\r\n" % n for n in range(300)) + b"\r\n"], 431),
        ([POST + b"content-encoding: gzip\r\ncontent-length: 1\r\n\r\nx"], 415),
        ([POST + b"content-le"], 408),
        ([POST + b"content-length: 10\r\n\r\n{"], 408),
        ([b"GET /v1/chat/completions HTTP/1.1\r\n\r\n"], 405),
        ([b"POST /v1/../admin HTTP/1.1\r\n\r\n"], 404),
        ([b"POST http://192.0.2.1/v1/chat/completions HTTP/1.1\r\n\r\n"], 404),
        ([b"CONNECT 192.0.2.1:443 HTTP/1.1\r\n\r\n"], 404),
    ],
)
def test_bad_http_gets_an_error_in_json(gateway, parts, status):
    door = gateway(section("server", max_body="100kB", read_timeout="200ms"), pool("p", URL, health="none"))
    answer = door.raw(*parts)
    assert (answer.status, bool(answer.json["error"]["message"])) == (status, True)
    assert door.metric("turned_away_total", status=str(status)) == 1


def test_connections_and_buffered_bodies_are_bounded(serve, gateway):
    limits = section("server", max_connections=3, max_body="100kB", max_buffered="150kB", idle_timeout="1s")
    door = gateway(limits, pool("p", serve(held := Held())))
    first = door.open(pad="x" * 90_000)
    until(lambda: held.open)
    assert door.chat(pad="x" * 90_000).code == "gateway_overloaded"
    idle = [socket.create_connection(("127.0.0.1", door.port), timeout=20) for _ in range(2)]
    assert door.send("GET", "/healthz").status == 503
    for own in idle:
        own.close()
    held.go.set()
    assert first.getresponse().read() and first.sock.recv(1) == b""
    first.close()
    assert door.chat(pad="x" * 90_000).status == 200


def test_pipelined_requests_are_answered_in_order(serve, gateway):
    door, data = gateway(pool("p", serve())), body(stream=True)
    with socket.create_connection(("127.0.0.1", door.port), timeout=20) as sock, sock.makefile("rb") as replies:
        sock.sendall(
            (POST + b"content-length: %d\r\n\r\n%b" % (len(data), data)) * 2 + b"GET /nowhere HTTP/1.1\r\n\r\n"
        )
        assert re.findall(rb"DONE|no_such_route", replies.read()) == [b"DONE", b"DONE", b"no_such_route"]


def test_mangled_requests_never_break_it(serve, gateway):
    door, draw, data = gateway(pool("p", serve())), random.Random(0), body(stream=True, max_tokens=3)
    heads = [POST, b"GET /v1/chat/completions HTTP/1.1\r\nupgrade: websocket\r\nconnection: upgrade\r\n"]
    heads[1] += b"sec-websocket-version: 13\r\nsec-websocket-key: " + b"A" * 22 + b"==\r\n"
    for _ in range(600):
        request = bytearray(draw.choice(heads) + b"origin: x\r\n" * (draw.random() < 0.1))
        request = (request + b"traceparent: 1\r\ncontent-length: %d\r\n\r\n%b" % (len(data), data)) * draw.randint(1, 2)
        for _ in range(draw.randint(0, 3)):
            at = draw.randrange(len(request))
            request[at : at + draw.randint(0, 4)] = draw.choice([b"", b"\0", b"\xff", b"\r\n", b'"', b"9", b"[", b" "])
        with socket.create_connection(("127.0.0.1", door.port)) as sock:
            sock.sendall(request)
    assert answer_of(door.open()).status == 200
    door.assert_nothing_is_held()
    (link,) = door.hub._workers
    until(lambda: link.obey.__self__.context.buffered == 0)


ONE = pool("p", URL, models=["m"])
SETTINGS = {
    "": "names no back end",
    "[pools.p]": "pools.p.url: expected",
    "pools = 3": "pools must be a section",
    "version = 2": "upgrade Trilemma",
    "[endpoint]": "settings of a load test",
    "[pool.p]": "pool is unknown; did you mean pools?",
    pool("p", URL, slot=3): "pools.p.slot is unknown; did you mean slots?",
    pool("p", URL, slots=0): "pools.p.slots: expected a number",
    pool("p", URL, slots=[1]): "pools.p.slots: expected one",
    pool("p", "localhost:80"): "pools.p.urls: the URL must start",
    pool("p", URL, URL): "comes twice",
    pool("p", URL, api_key="sk-never-shown"): "keep keys out of this file, and use api_key_env",
    pool("p", URL, api_key_env="sk-never-shown"): "pools.p.api_key_env: no environment variable",
    pool("p", URL, api_key_file="nowhere"): "pools.p.api_key_file: cannot read",
    pool("p", URL, headers={"a": "b\r\nc: d"}): "pools.p.headers: header a",
    pool("p", URL, ca="nowhere"): "pools.p.ca: cannot use",
    pool("p", URL, sweep="nowhere"): "pools.p.sweep: nowhere is not a sweep",
    pool("p", URL, spend_cap="5usd/day"): "pools.p.spend_cap: the price",
    pool("p", URL, price_input=1): "pools.p.price_input: it and price_output",
    pool("p", URL, models=["x"], price_provider="openai"): "pools.p.price_provider: openai lists no model",
    pool('"a b"', URL): "a name has up to",
    ONE + pool("q", URL): "pools.q.models: another pool has models",
    ONE + section("tenants.a", budget=5): "tenants.a.budget: expected an amount for a day or a month",
    ONE + section("tenants.a", budget="5usd/day"): "tenants.a.budget: the price of m is unknown",
    ONE + section("tenants.a", quota_requests=5): "tenants.a.quota_requests: expected a rate",
    ONE + section("tenants.a", models=["n"]): "tenants.a.models: no pool serves 'n'",
    ONE + section("tenants.a", regions=["eu"]): "tenants.a.regions: no pool has",
    ONE + section("tenants.a", targets=["ttft<1s"]): "tenants.a.targets: target",
    'targets = ["@b:errors<1%"]\n' + ONE: "targets: target '@b:errors<1%': there is no such tenant",
    ONE + section("models.m", smaller="n"): "models.m.smaller: no pool serves",
    ONE + section("ladder", steps=["shed"]): "ladder.steps: a ladder follows",
    ONE + section("ladder", low="200%"): "ladder.low: it must be below high",
    ONE + section("server", host="0.0.0.0"): "server.host: beyond loopback",
    ONE + section("server", host="::"): "server.host: beyond loopback",
    ONE + section("server", timeout=5): "server.timeout: expected a time",
    ONE + section("server", tls_cert="nowhere"): "server.tls_cert",
    ONE + section("valkey", url="valkey://:sk-never-shown@h"): "valkey.url: keep the password out",
    ONE + section("valkey", url="h:1"): "valkey.url: expected",
}


@pytest.mark.parametrize(("text", "words"), SETTINGS.items(), ids=SETTINGS.values())
def test_a_bad_setting_names_its_key(cli, text, words):
    Path("g.toml").write_text(text)
    run = cli("serve g.toml --check")
    assert (run.code, words in run.err, "sk-never-shown" in run.err) == (2, True, False), run.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "give either a file of settings or --upstream"),
        ("nowhere.toml", "init --gateway"),
        ("g.toml --slots 3", "--slots goes with --upstream"),
        (f"--upstream {URL} --slots many", "--slots: expected"),
        (f"--upstream {URL} --host 0.0.0.0", "--host: beyond loopback"),
        (f"--upstream {URL} --port 70000", "--port: expected"),
        (f"--upstream {URL} --port 0 --out /dev/null/runs", "cannot write runs"),
    ],
)
def test_a_bad_flag_is_named(cli, flags, words):
    run = cli(f"serve {flags}")
    assert (run.code, words in run.err) == (2, True), run.err


def test_the_template_is_valid_also_with_all_of_it_turned_on(cli):
    assert (cli("init --gateway").code, cli("serve gateway.toml --check").code) == (0, 0)
    Path("all.toml").write_text(re.sub(r"(?m)^# (?=\[|\w+ =)", "", Path("gateway.toml").read_text()))
    assert "Pool spill: 1 back end, rank 2" in cli("serve all.toml --check").err
    assert cli(f"serve --upstream {URL} --host 0.0.0.0 --allow-open --check").code == 0


def test_the_manuals_examples_are_valid_and_it_names_every_setting(cli, monkeypatch):
    manual, asked, done = Path(__file__).parent.parent / "docs", set(), Section.done
    monkeypatch.setattr(Section, "done", lambda self: (asked.update(self._asked), done(self)))
    examples = re.findall(r"(?s)```toml\n(.*?)```", (manual / "gateway.md").read_text())
    for text in (*examples, ONE + section("valkey", url="valkey://h")):
        Path("g.toml").write_text(text)
        assert cli("serve g.toml --check").code == 0
    assert asked - set(re.findall(r"[`\[](\w+)", (manual / "gateway-settings.md").read_text())) == set()


def test_a_huge_schema_is_refused_by_name_before_it_is_translated(serve, gateway):
    server = serve()
    door = gateway(pool("p", server, api="anthropic", health="none"))
    schema = {"type": "object", "properties": {f"p{number}": {"type": "string"} for number in range(5000)}}
    answer = door.chat(tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}])
    assert (answer.status, answer.json["error"]["param"], server.calls) == (400, "tools", [])
