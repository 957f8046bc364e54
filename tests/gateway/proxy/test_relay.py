"""What reaches the backend and what comes back, for each API, read by the providers' own SDKs."""

import gzip
import itertools
import json
import ssl
from pathlib import Path

import anthropic
import openai
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from tests.gateways import CHAT, HELLO, pool, section, until
from tests.protocols.test_sdks import (
    AWS_ID,
    KEY,
    use_a_service_account,
)
from tests.replies import ERRORS, STREAMS, TEXT, WHOLE, frame, replying, typed
from tests.servers import DONE, HEAD, Proxy, chunk, delta, event, events_of
from trilemma.gateway.proxy.attempt import VerbatimRelay

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
ROUTES = {"chat": CHAT, "completions": "/v1/completions", "responses": "/v1/responses", "anthropic": "/v1/messages"}
PROMPTS = {"chat": {"messages": HELLO}, "completions": {"prompt": "hi"}, "responses": {"input": "hi"}}
PROMPTS["anthropic"] = {"messages": HELLO, "max_tokens": 9}
DIALECTS = ("anthropic", "gemini", "vertex", "bedrock")


def client_of(instance):
    return openai.OpenAI(base_url=f"{instance.url}/v1", api_key="the-clients-own", max_retries=0)


@pytest.fixture
def translating(serve, gateway, monkeypatch):
    def start(dialect, script):
        monkeypatch.setenv("THEIRS", KEY)
        server = serve(script)
        url = f"{server.url}/v1/projects/p/locations/l" if dialect == "vertex" else server.url
        return server, gateway(pool("p", url, api=dialect, api_key_env="THEIRS", models={"m": "theirs"}, kind="api"))

    return start


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", ROUTES)
def test_a_reply_and_unknown_fields_pass_unchanged(serve, gateway, api, stream):
    server = serve(replying(api, stream))
    instance = gateway(pool("p", server))
    body = {"model": "any/name:1", "stream": stream, "odd": {"api_base": "http://192.0.2.1", "n": 1e-7}} | PROMPTS[api]
    if stream and api in ("chat", "completions"):
        body["stream_options"] = {"include_usage": True}
    answer = instance.send("POST", ROUTES[api] + "?key=1", body, "the-clients-own", cookie="c", anthropic_beta="b")
    (call,) = server.calls
    assert call.target == ROUTES[api]
    assert call.json == body
    assert call.headers["anthropic-beta"] == "b"
    assert not {"authorization", "cookie"} & set(call.headers)
    assert answer.body == (b"".join(STREAMS[api]) if stream else json.dumps(WHOLE[api]).encode())
    (record,) = instance.stop()
    assert record["input_tokens"] == 100
    assert record["cached_tokens"] == 60
    assert record["output_tokens"] == 9
    assert (record["ttft_ms"] is not None) == stream
    assert record["request_id"] == answer.headers["x-request-id"]
    assert record["route"] == f"p@127.0.0.1:{server.port} any/name:1"


def test_usage_is_asked_for_and_hidden_from_a_client_that_did_not(serve, gateway):
    server = serve()
    instance = gateway(pool("p", server, body={"top_k": 3}, drop=["user"]))
    answer = instance.chat(user="u")
    assert server.calls[0].json == {
        "model": "m",
        "messages": HELLO,
        "stream": True,
        "stream_options": {"include_usage": True},
        "top_k": 3,
    }
    assert b"usage" not in answer.body
    assert answer.body.endswith(DONE)
    assert not instance.stop()[0]["tokens_estimated"]


@given(st.lists(st.integers(0, 1000), max_size=12), st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_events_come_out_whole_wherever_reads_split_them(cuts, line_end):
    events = [b": ping\n\n", *STREAMS["chat"]]
    data = b"".join(events).replace(b"\n", line_end)
    relay = VerbatimRelay("chat", hides_usage=True)
    edges = sorted({0, len(data), *(cut % len(data) for cut in cuts)})
    for start, end in itertools.pairwise(edges):
        relay.feed(data[start:end], 1)
    relay.close(clean=True)
    assert (relay.out, relay.reply.usage.output) == ([*events[:-2], DONE], 9)


def test_openais_sdk_gets_embeddings_and_models(serve, gateway):
    vectors = {"data": [{"index": 0, "embedding": [0.5, 1.0]}], "usage": {"prompt_tokens": 4}}
    instance = gateway(pool("p", serve(lambda call: call.answer(200, vectors), models=("a/b", "c"))))
    client = client_of(instance)
    assert client.embeddings.create(model="c", input="hi").data[0].embedding == [0.5, 1.0]
    assert [model.id for model in client.models.list()] == ["a/b", "c"]
    assert client.models.retrieve("a/b").id == "a/b"
    assert [model.id for model in anthropic.Anthropic(base_url=instance.url, api_key="k").models.list()] == ["a/b", "c"]
    assert instance.stop()[0]["input_tokens"] == 4
    assert instance.records[0]["output_tokens"] == 0


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_chat_is_translated(translating, dialect, stream):
    server, instance = translating(dialect, replying(dialect, stream))
    fields = {"model": "m", "messages": HELLO, "max_completion_tokens": 9, "seed": 1, "user": "u"}
    fields["extra_body"] = {"odd": 1, "stop": None}
    if stream:
        with client_of(instance).chat.completions.stream(**fields, stream_options={"include_usage": True}) as events:
            reply = events.get_final_completion()
    else:
        reply = client_of(instance).chat.completions.create(**fields)
    usage = reply.usage
    (call,) = server.calls
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (TEXT, "stop")
    assert usage.prompt_tokens == 100
    assert usage.prompt_tokens_details.cached_tokens == 60
    assert usage.completion_tokens == 9
    assert "theirs" in call.target + call.json.get("model", "")
    assert any(KEY in value for value in call.headers.values())
    assert not {"odd", "seed", "user", "stop", "max_completion_tokens", "stream_options"} & set(call.json)
    assert b'okens":9' in call.body


CALLS = {
    "anthropic": [
        typed("message_start", message={"usage": {"input_tokens": 5}}),
        typed(
            "content_block_start", index=0, content_block={"type": "tool_use", "id": "a", "name": "look", "input": {}}
        ),
        typed("content_block_delta", index=0, delta={"type": "input_json_delta", "partial_json": '{"q":'}),
        typed("content_block_delta", index=0, delta={"type": "input_json_delta", "partial_json": "1}"}),
        typed("content_block_stop", index=0),
        typed(
            "content_block_start", index=1, content_block={"type": "tool_use", "id": "b", "name": "look", "input": {}}
        ),
        typed("content_block_stop", index=1),
        typed("message_delta", delta={"stop_reason": "tool_use"}, usage={"output_tokens": 9}),
        typed("message_stop"),
    ],
    "gemini": [
        event(
            candidates=[
                {"content": {"parts": [{"functionCall": {"name": "look", "args": {"q": 1}}, "thoughtSignature": "s"}]}}
            ]
        ),
        event(candidates=[{"content": {"parts": [{"functionCall": {"name": "look"}}]}, "finishReason": "STOP"}]),
    ],
    "bedrock": [
        frame("contentBlockStart", {"start": {"toolUse": {"toolUseId": "a", "name": "look"}}}),
        frame("contentBlockDelta", {"delta": {"toolUse": {"input": '{"q":1}'}}}),
        frame("contentBlockStart", {"start": {"toolUse": {"toolUseId": "b", "name": "look"}}}),
        frame("contentBlockStop", {}),
        frame("messageStop", {"stopReason": "tool_use"}),
        frame("metadata", {"usage": {"inputTokens": 5, "outputTokens": 9}}),
    ],
}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", CALLS)
def test_tool_calls_are_translated_there_and_back(translating, dialect, stream):
    server, instance = translating(dialect, lambda call: call.stream(CALLS[dialect]))
    chat = client_of(instance).chat.completions
    fields = {"model": "m", "tools": TOOLS}
    if stream:
        with chat.stream(messages=HELLO, **fields) as events:
            (choice,) = events.get_final_completion().choices
    else:
        (choice,) = chat.create(messages=HELLO, **fields).choices
    calls = choice.message.tool_calls
    assert [(tool_call.function.name, json.loads(tool_call.function.arguments)) for tool_call in calls] == [
        ("look", {"q": 1}),
        ("look", {}),
    ]
    assert choice.finish_reason == "tool_calls"
    assert len({tool_call.id for tool_call in calls}) == 2
    results = [{"role": "tool", "tool_call_id": tool_call.id, "content": "seen"} for tool_call in calls]
    chat.create(messages=[*HELLO, choice.message.model_dump(exclude_none=True), *results], **fields)
    assert server.calls[1].body.count(b"seen") == 2
    assert (b'"thoughtSignature":"s"' in server.calls[1].body) == (dialect == "gemini")


@pytest.mark.parametrize("fields", [{"n": 2}, {"logprobs": True}, {"messages": [{"no": "role"}]}, {"tools": 3}])
def test_what_cannot_be_translated_is_refused_and_not_guessed(translating, fields):
    server, instance = translating("anthropic", replying("anthropic"))
    assert (instance.chat(**fields).status, server.calls) == (400, [])


def test_what_one_pool_cannot_carry_goes_to_another(serve, gateway):
    claude = serve(replying("anthropic"))
    other = serve()
    instance = gateway(pool("a", claude, api="anthropic"), pool("b", other, rank=2))
    assert [instance.chat(**fields).headers["x-trilemma-pool"] for fields in ({}, {"n": 2})] == ["a", "b"]
    assert instance.send("POST", "/v1/completions", {"prompt": "hi", "stream": True}).headers["x-trilemma-pool"] == "b"


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
def test_an_error_in_mid_stream_is_raised_by_the_sdk(serve, gateway, api):
    def events():
        yield from STREAMS[api][:3]
        until(lambda: len(seen) >= 3)  # an error that comes with the first output is answered as one before it
        yield ERRORS[api]

    instance = gateway(pool("p", serve(lambda call: call.stream(events()))))
    fields = {"model": "m", "stream": True} | PROMPTS[api]
    seen = []
    claude = anthropic.Anthropic(base_url=instance.url, api_key="k", max_retries=0)
    calls = {
        "chat": client_of(instance).chat.completions,
        "responses": client_of(instance).responses,
        "anthropic": claude.messages,
    }
    with pytest.raises((openai.APIError, anthropic.APIError), match="engine died"):
        seen += calls[api].create(**fields)
    assert len(seen) >= 3
    assert instance.stop()[0]["error"] == "stream_error"


def test_azure_gets_its_route_and_key(serve, gateway, monkeypatch):
    monkeypatch.setenv("THEIRS", KEY)
    server = serve()
    instance = gateway(pool("p", f"{server.url}/openai?api-version=2024-10-21", api_key_env="THEIRS"))
    assert [instance.chat(model=name).status for name in ("a/../b?c", "..")] == [200, 400]
    assert server.calls[0].target == "/openai/deployments/a%2F..%2Fb%3Fc/chat/completions?api-version=2024-10-21"
    assert server.calls[0].headers["api-key"] == KEY


def test_bedrock_is_signed(serve, gateway, monkeypatch):
    for name, value in {"ACCESS_KEY_ID": AWS_ID, "SECRET_ACCESS_KEY": KEY, "REGION": "eu-west-1"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server = serve(replying("bedrock"))
    instance = gateway(pool("p", server, api="bedrock"))
    assert (instance.chat().text, server.calls[0].target) == (TEXT, "/model/m/converse-stream")
    assert server.calls[0].headers["authorization"].startswith(f"AWS4-HMAC-SHA256 Credential={AWS_ID}/")


def test_a_vertex_token_is_renewed(serve, gateway, monkeypatch):
    tokens = serve(lambda call: call.answer(200, {"access_token": f"token-{call.number}", "expires_in": 1}))
    use_a_service_account(monkeypatch, tokens.url)
    monkeypatch.setattr("trilemma.loadgen.credentials._RENEW_EVERY_S", 0.1)
    server = serve(replying("vertex"))
    instance = gateway(pool("p", server, api="vertex"))
    until(lambda: instance.chat().text == TEXT and len({call.headers["authorization"] for call in server.calls}) > 1)


def test_a_key_file_is_followed(serve, gateway):
    Path("token").write_text("first-key\n")
    server = serve()
    instance = gateway(pool("p", server, api_key_file="token"))
    assert instance.chat().text
    assert server.calls[-1].headers["authorization"] == "Bearer first-key"
    Path("token").write_text("second-key")
    until(lambda: instance.chat().text and server.calls[-1].headers["authorization"] == "Bearer second-key")


def test_tls_on_both_sides_and_through_a_proxy(serve, gateway, monkeypatch):
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.cert_pem.write_to_path("ca.pem")
    certificate = authority.issue_cert("127.0.0.1", "llm.test")
    certificate.configure_cert(context)
    certificate.private_key_and_cert_chain_pem.write_to_path("server.pem")
    server = serve(tls=context)
    assert "TLS handshake" in gateway(pool("p", server), folder="distrustful").chat().json["error"]["message"]
    with Proxy(server.port) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{proxy.port}")
        instance = gateway(
            section("server", tls_cert="server.pem"), pool("p", "https://llm.test", ca="ca.pem", health="none")
        )
        monkeypatch.delenv("HTTPS_PROXY")
        secure = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile="ca.pem"))
        client = openai.OpenAI(base_url=f"https://127.0.0.1:{instance.port}/v1", api_key="k", http_client=secure)
        assert len(list(client.chat.completions.create(model="m", messages=HELLO, stream=True))) == 5
        assert proxy.seen[0][0].startswith("CONNECT llm.test:443")


@pytest.mark.parametrize(
    "script",
    [
        lambda call: call.stream(events_of()[:-1]),
        lambda call: call.stream([*events_of()[:-1], b"data: [DONE]"]),
        lambda call: (call.stream(end=False), call.wait_for_client_to_leave()),
        lambda call: (call.send(b"HTTP/1.0 200 OK\r\n\r\n" + b"".join(events_of())), call.hang_up()),
        lambda call: call.answer(200, gzip.compress(b"".join(events_of())), content_encoding="gzip"),
        lambda call: call.send(b"HTTP/1.1 103 Hints\r\n\r\n" + HEAD + b"".join(map(chunk, [*events_of(), b""]))),
    ],
)
def test_the_ways_in_which_servers_end_a_stream(serve, gateway, script):
    instance = gateway(pool("p", serve(script)))
    assert [instance.chat().text for _ in range(2)] == [" word" * 3] * 2
    assert [record["error"] for record in instance.stop()] == [None, None]


def test_an_empty_answer_with_a_reason_is_the_models_own(serve, gateway):
    spare = serve()
    instance = gateway(pool("p", serve(lambda call: call.stream([delta("content_filter"), DONE])), spare))
    assert instance.chat().events[0]["choices"][0]["finish_reason"] == "content_filter"
    assert spare.calls == []
    assert instance.stop()[0]["error"] == "empty"


def test_connections_are_kept_and_one_that_was_closed_is_reopened(serve, gateway):
    server = serve(lambda call: call.hang_up() if call.number == 3 else call.answer(200, WHOLE["chat"]))
    instance = gateway(pool("p", server, health="none"))
    assert [instance.chat(stream=False).status for _ in range(4)] == [200] * 4
    assert server.connections == 2


def test_old_and_odd_http_clients_are_served(serve, gateway):
    instance = gateway(pool("p", serve()))
    body = json.dumps({"messages": HELLO, "stream": True}).encode()
    sized = b"content-length: %d\r\n\r\n%b" % (len(body), body)
    for version, rest in (
        (b"1.0", sized),
        (b"1.1", b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\n" + sized),
        (b"1.1", b"expect: 100-continue\r\n" + sized),
        (b"1.1", b"transfer-encoding: chunked\r\n\r\n" + chunk(body[:5]) + chunk(body[5:]) + chunk(b"")),
    ):
        assert instance.raw(b"POST /chat/completions HTTP/%b\r\n%b" % (version, rest)).text == " word" * 3


def test_bench_reads_server_timing_through_it(serve, gateway, bench):
    run = bench(gateway(pool("p", serve(lambda call: call.stream(gap=0.01)))).url)
    timing = run.records[0]["server_timing"]
    assert 20 <= timing["upstream"] <= timing["upstream"] + timing["admission"] <= run.records[0]["ttft_ms"]


def test_half_a_character_breaks_neither_way(translating):
    reply = WHOLE["anthropic"] | {"content": [{"type": "text", "text": "hi \ud83d"}]}
    server, instance = translating("anthropic", lambda call: call.answer(200, reply))
    assert instance.chat(stream=False).json["choices"][0]["message"]["content"] == "hi ?"
    call = {"id": "a", "function": {"name": "f", "arguments": '{"a": "\\ud800"}'}}
    assert instance.chat(messages=[{"role": "assistant", "tool_calls": [call]}]).status == 200
    assert server.calls[1].json["messages"][1]["content"][0]["input"] == {"a": "\ufffd"}
