"""Requests that are wrong get a quick, clear error, and the gateway goes on."""

import json
import random
import re
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.gateways import CHAT, HELLO, HeldBackend, pool, read_response, section, until
from trilemma.files.text import json_depth
from trilemma.gateway.messages import ProblemError
from trilemma.gateway.proxy.bodies import MAX_DEPTH, RequestBody, check_nesting, decode_raw
from trilemma.gateway.proxy.outbound import degrade
from trilemma.policy.overload import DegradationStep, Rung
from trilemma.protocols.translation.adaptation import Adaptation
from trilemma.protocols.translation.capabilities import ANTHROPIC, find_capabilities
from trilemma.protocols.translation.requests import translate_chat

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
    server = serve()
    instance = gateway(pool("p", server))
    for data, words in BODIES.items():
        chat, claude = (instance.send("POST", route, data) for route in (CHAT, "/v1/messages"))
        assert chat.status == 400
        assert chat.json["error"]["type"] == "invalid_request_error"
        assert claude.json["type"] == "error", words
        assert words in claude.json["error"]["message"], words
    assert instance.chat(headers={"x-trilemma-max-wait": "soon"}).status == 400
    assert len(server.calls) == 0
    assert instance.chat().status == 200
    assert [record["phase"] for record in instance.stop()] == ["unrouted"] * (2 * len(BODIES) + 1) + ["measure"]


@given(DOCUMENTS, st.integers(MAX_DEPTH - 4, MAX_DEPTH + 1))
def test_depth_is_counted_right_whatever_the_strings_hold(document, wraps):
    for _ in range(wraps):
        document = [document, "]", {}]
    try:
        check_nesting(json.dumps(document).encode())
    except ProblemError:
        assert json_depth(document) > MAX_DEPTH
    else:
        assert json_depth(document) <= MAX_DEPTH


@given(st.dictionaries(st.sampled_from(["system", "tools", "tool_choice", "thinking", "input"]), DOCUMENTS), DOCUMENTS)
def test_the_ladder_survives_any_request(fields, content):
    request_body = RequestBody("anthropic", body(**fields, messages=[{"role": "system", "content": content}]))
    rungs = [
        Rung(DegradationStep.SHORTER_PROMPT, 0.5),
        Rung(DegradationStep.NO_TOOLS),
        Rung(DegradationStep.CAP_OUTPUT, 8),
    ]
    assert ("no-tools" in degrade(request_body.fields, "anthropic", rungs, None, "")) == (
        "tools" in fields.keys() - request_body.fields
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
    rungs = [
        Rung(DegradationStep.SHORTER_PROMPT, 0.5),
        Rung(DegradationStep.NO_TOOLS),
        Rung(DegradationStep.CAP_OUTPUT, 8),
    ]
    assert degrade(RequestBody("chat", body(**fields)).fields, "chat", rungs, "Brief.", "max_tokens") == applied


def test_an_image_is_not_counted_by_its_bytes():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10**6}}
    assert 1000 < RequestBody("chat", body(messages=[{"role": "user", "content": [image]}])).input_tokens < 1100
    for text in (";base64," + "A" * 10**6, json.dumps(image)):
        assert RequestBody("chat", body(messages=[{"role": "user", "content": text}])).input_tokens > 250_000


@pytest.mark.parametrize(("prompt", "count"), [("a", 1), ([1, 2], 1), (['a"[', "b\\"], 2), ([[1], [2], [3]], 3)])
def test_each_prompt_of_a_batch_reserves_its_output(prompt, count):
    assert RequestBody("completions", body(prompt=prompt, n=2)).choices == 2 * count


def test_a_shortened_request_can_still_be_translated():
    request_body = RequestBody(
        "chat", body(messages=[{"role": "system", "content": "Be kind. And long, and more."}, *HELLO])
    )
    assert degrade(request_body.fields, "chat", [Rung(DegradationStep.SHORTER_PROMPT, 0.5)], None, "") == [
        "shorter-prompt"
    ]
    request = {name: decode_raw(value) for name, value in request_body.fields.items()}
    sent = translate_chat(request, find_capabilities(ANTHROPIC, ["m"]), "m", Adaptation(), stream=True)
    assert sent["system"][0]["text"] == "Be kind."
    assert len(sent["messages"]) == 1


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
        ([b"GET /v1/chat/completions HTTP/1.1\r\n\r\n"], 405),
        ([b"POST /v1/../admin HTTP/1.1\r\n\r\n"], 404),
        ([b"POST http://192.0.2.1/v1/chat/completions HTTP/1.1\r\n\r\n"], 404),
        ([b"CONNECT 192.0.2.1:443 HTTP/1.1\r\n\r\n"], 404),
    ],
)
def test_bad_http_gets_an_error_in_json(gateway, parts, status):
    instance = gateway(section("server", max_body="100kB"), pool("p", URL, health="none"))
    answer = instance.raw(*parts)
    assert answer.status == status
    assert answer.json["error"]["message"]
    assert instance.metric("turned_away_total", status=str(status)) == 1


def test_connections_and_buffered_bodies_are_bounded(serve, gateway):
    limits = section("server", max_connections=3, max_body="100kB", max_buffered="150kB")
    held = HeldBackend()
    instance = gateway(limits, pool("p", serve(held)))
    first = instance.open(pad="x" * 90_000)
    until(lambda: held.in_flight)
    assert instance.chat(pad="x" * 90_000).code == "gateway_overloaded"
    idle = [socket.create_connection(("127.0.0.1", instance.port), timeout=20) for _ in range(2)]
    assert instance.send("GET", "/healthz").status == 503
    for sock in idle:
        sock.close()
    held.release()
    assert first.getresponse().read()
    first.close()
    until(lambda: instance.chat(pad="x" * 90_000).status == 200)


def test_pipelined_requests_are_answered_in_order(serve, gateway):
    instance = gateway(pool("p", serve()))
    data = body(stream=True)
    with socket.create_connection(("127.0.0.1", instance.port), timeout=20) as sock, sock.makefile("rb") as replies:
        sock.sendall(
            (POST + b"content-length: %d\r\n\r\n%b" % (len(data), data)) * 2 + b"GET /nowhere HTTP/1.1\r\n\r\n"
        )
        assert re.findall(rb"DONE|no_such_route", replies.read()) == [b"DONE", b"DONE", b"no_such_route"]


def test_mangled_requests_never_break_it(serve, gateway):
    instance = gateway(pool("p", serve()))
    rng = random.Random(0)
    data = body(stream=True, max_tokens=3)
    openings = [POST, b"GET /v1/chat/completions HTTP/1.1\r\nupgrade: websocket\r\nconnection: upgrade\r\n"]
    openings[1] += b"sec-websocket-version: 13\r\nsec-websocket-key: " + b"A" * 22 + b"==\r\n"
    for _ in range(600):
        request = bytearray(rng.choice(openings))
        if rng.random() < 0.1:
            request += b"origin: x\r\n"
        request = (request + b"traceparent: 1\r\ncontent-length: %d\r\n\r\n%b" % (len(data), data)) * rng.randint(1, 2)
        for _ in range(rng.randint(0, 3)):
            at = rng.randrange(len(request))
            request[at : at + rng.randint(0, 4)] = rng.choice([b"", b"\0", b"\xff", b"\r\n", b'"', b"9", b"[", b" "])
        with socket.create_connection(("127.0.0.1", instance.port)) as sock:
            sock.sendall(request)
    assert read_response(instance.open()).status == 200
    instance.assert_nothing_is_held()
    until(lambda: instance.worker.state.buffered_bytes == 0)


def test_a_huge_schema_is_refused_by_name_before_it_is_translated(serve, gateway):
    server = serve()
    instance = gateway(pool("p", server, api="anthropic", health="none"))
    schema = {"type": "object", "properties": {f"p{number}": {"type": "string"} for number in range(5000)}}
    answer = instance.chat(tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}])
    assert answer.status == 400
    assert answer.json["error"]["param"] == "tools"
    assert server.calls == []
