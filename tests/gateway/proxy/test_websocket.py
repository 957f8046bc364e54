"""Chat over WebSocket, with the `websockets` client and with `bench`."""

import contextlib
import json

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.gateways import CHAT, HELLO, HeldBackend, pool, section, until
from tests.replies import ERRORS, STREAMS, TEXT, replying
from tests.servers import DONE, delta


def opened(instance, **more):
    return connect(f"ws://127.0.0.1:{instance.port}{CHAT}", proxy=None, **more)


def ask(socket, name=1, **fields):
    socket.send(json.dumps({"type": "chat", "id": name, "request": {"model": "m", "messages": HELLO} | fields}))


def heard(socket, last=("done", "error", "cancelled")):
    messages = []
    while not messages or messages[-1]["type"] not in last:
        messages.append(json.loads(socket.recv(20)))
    return messages


def test_requests_share_a_socket_and_one_is_cancelled(serve, gateway):
    held = HeldBackend(tokens=1)
    instance = gateway(
        pool("p", serve(lambda call: held(call) if call.json.get("user") else call.stream(STREAMS["chat"])))
    )
    with opened(instance) as socket:
        ask(socket, "long", user="u")
        assert [message["type"] for message in heard(socket, ["chunk"])] == ["start", "chunk"]
        ask(socket, "short")
        start, *chunks, done = heard(socket)
        assert "".join(message["chunk"]["choices"][0]["delta"].get("content", "") for message in chunks) == TEXT
        assert start["headers"]["x-trilemma-degraded"] == "none"
        assert done == {"type": "done", "id": "short"}
        socket.send('{"type": "cancel", "id": "long"}')
        assert heard(socket) == [{"type": "cancelled", "id": "long"}]
        until(lambda: held.disconnects == 1)
        ask(socket, "long", user="u")
        until(lambda: held.in_flight)
    until(lambda: held.disconnects == 2)
    assert [record["error"] for record in instance.stop()] == [None, "cancelled", "cancelled"]


def test_a_key_opens_it_and_is_checked_for_each_request(serve, gateway, cli):
    instance = gateway(pool("p", serve()), section("tenants.a"))
    with pytest.raises(InvalidStatus, match="401"), opened(instance):
        pass
    with opened(instance, subprotocols=["trilemma.chat", f"trilemma.key.{instance.keys['a']}"]) as socket:
        ask(socket)
        assert heard(socket)[-1]["type"] == "done"
        assert socket.subprotocol == "trilemma.chat"
        cli("keys revoke gateway.toml", instance.keys["a"])
        until(lambda: instance.chat("a").status == 401)
        ask(socket)
        assert heard(socket)[-1]["status"] == 401


def test_bad_messages_get_errors_and_the_socket_goes_on(serve, gateway):
    held = HeldBackend()
    instance = gateway(pool("p", serve(held)))
    chat = '{"type": "chat", "id": 1, "request": %s}'
    with opened(instance) as socket:
        for message, name, words in (
            ("{", None, "A message is JSON"),
            (b"\xff", None, "A message is JSON"),
            ('{"type": "chat"}', None, "id"),
            ('{"type": "sing", "id": 1}', 1, "chat or cancel"),
            (json.dumps({"type": "chat", "id": "x" * 200}), None, "128 characters"),
            (chat % "{}", 1, "no messages"),
            (chat % ("[" * 100 + "]" * 100), 1, "nested 64"),
            (chat % ("[" * 50_000 + "]" * 50_000), None, "nested 64"),
        ):
            socket.send(message)
            (error,) = heard(socket)
            assert error["id"] == name, error
            assert error["status"] == 400, error
            assert words in error["error"]["message"], error
        for name in (*range(17), 3):
            ask(socket, name)
        assert [(message["id"], message["status"]) for _ in range(2) for message in heard(socket)] == [
            (16, 429),
            (None, 400),
        ]
        held.release()
        assert {heard(socket)[-1]["type"] for _ in range(16)} == {"done"}


@pytest.mark.parametrize(
    ("misbehave", "status", "code"),
    [
        (lambda socket: socket.send("x" * 200_000), 413, 1009),
        (lambda socket: socket.send(["x" * 1000] * 200), 413, 1009),
        (lambda socket: socket.socket.sendall(b"\x81\x01x"), None, 1002),
    ],
)
def test_an_oversized_or_broken_socket_is_closed(serve, gateway, misbehave, status, code):
    limits = section("server", max_body="100kB")
    with opened(gateway(limits, pool("p", serve()))) as socket:
        with contextlib.suppress(ConnectionClosed):
            misbehave(socket)
        assert not status or heard(socket)[0]["status"] == status
        with pytest.raises(ConnectionClosed) as closed:
            socket.recv(20)
        assert closed.value.rcvd.code == code


@pytest.mark.parametrize("stream", [True, False])
def test_bench_measures_it(serve, gateway, bench, monkeypatch, stream):
    server = serve(replying("chat", stream))
    instance = gateway(pool("p", server), section("tenants.a"))
    assert bench(instance.url, "--requests 1 --api websocket").at("requests.failures") == {"auth": 1}
    monkeypatch.setenv("TRILEMMA_API_KEY", instance.keys["a"])
    stream_flag = "--stream" if stream else "--no-stream"
    run = bench(instance.url.replace("http", "ws"), f"--requests 5 --input-tokens 20k {stream_flag}")
    assert run.at("requests.ok") == 5
    assert run.at("tokens.output") == 45
    assert run.at("settings.api") == "websocket"
    assert [(record["connect_ms"] is not None, len(record["gaps_us"])) for record in run.records] == [
        (number == 0, 2 if stream else 0) for number in range(5)
    ]
    assert len({call.headers["traceparent"] for call in server.calls}) == 5
    assert "upstream" in run.records[0]["server_timing"]


def test_bench_counts_its_failures(serve, gateway, bench):
    scripts = [
        lambda call: call.stream([delta(content="a"), ERRORS["chat"]], gap=0.05),
        lambda call: call.answer(400, {"error": "no"}),
        lambda call: call.stream([delta(content="x" * 100_000), delta("stop"), DONE]),
    ]
    server = serve(lambda call: scripts[call.number](call))
    run = bench(gateway(pool("p", server)).url, "--requests 3 --api websocket")
    assert [record["error"] for record in run.records] == ["stream_error", "rejected", None]
    assert "opened no WebSocket" in bench(server.url, "--requests 1 --api websocket").err
