"""The WebSocket client against a server whose every frame a test decides."""

import contextlib
import gc
import subprocess
import sys

import pytest
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side
from websockets.utils import accept_key

from trilemma.net import websocket
from trilemma.net.connection import ConnectionPool, FetchResult
from trilemma.net.poller import MS, Poller
from trilemma.net.url import ServerRoute, Url
from trilemma.records.record import Failure

REQUEST = b"POST /chat HTTP/1.1\r\nhost: h\r\ntraceparent: t\r\ncontent-length: 2\r\n\r\n{}"
CHUNK = b'{"type":"chunk","chunk":{"a":1}}'


def frame(data, opcode=Opcode.TEXT, *, fin=True, mask=False):
    return Frame(opcode, data, fin).serialize(mask=mask)


START = frame(b'{"type":"start"}')
DONE = frame(b'{"type":"done"}')


def accept(call, key=None):
    digest = accept_key(key or call.headers["sec-websocket-key"])
    call.send(f"HTTP/1.1 101 Switching Protocols\r\nsec-websocket-accept: {digest}\r\n\r\n".encode())


def next_frame(call):
    protocol = Protocol(Side.SERVER)
    while not protocol.events:
        data = call.sock.recv(1)
        if not data:
            call.hang_up()
        protocol.receive_data(data)
    return protocol.events[0]


def answering(frames):
    def script(call):
        accept(call)
        next_frame(call)
        call.send(frames)
        call.wait_for_client_to_leave()

    return script


def exchange(server):
    result = FetchResult()
    with contextlib.closing(Poller()) as poller:
        pool = ConnectionPool(ServerRoute.find(Url.parse(server.url)), poller, websocket.WebSocketConnection)
        with contextlib.closing(pool.take()) as connection:
            connection.send(REQUEST, result)
            while not result.done:
                poller.run_once(20 * MS)
    return result


def test_fragments_are_joined_and_a_ping_between_them_is_answered(serve):
    received = []

    def script(call):
        accept(call)
        received.append(next_frame(call))
        call.send(START + frame(CHUNK[:9], fin=False) + frame(b"hi", Opcode.PING))
        received.append(next_frame(call))
        for byte in frame(CHUNK[9:], Opcode.CONT) + DONE:
            call.send(bytes([byte]))

    result = exchange(serve(models=script))
    assert result.error is None
    assert result.status == 200
    assert result.body == b'data: {"a":1}\n\ndata: [DONE]\n\n'
    assert [(sent.opcode, sent.data) for sent in received] == [
        (Opcode.TEXT, b'{"type":"chat","id":1,"headers":{"traceparent":"t"},"request":{}}'),
        (Opcode.PONG, b"hi"),
    ]


FAILURES = {
    "masked": (answering(frame(CHUNK, mask=True)), Failure.MALFORMED),
    "too large": (answering(frame(b"x" * 101)), Failure.MALFORMED),
    "too large in fragments": (
        answering(frame(b"x" * 60, fin=False) + frame(b"x" * 60, Opcode.CONT)),
        Failure.MALFORMED,
    ),
    "not a message": (answering(frame(b"hello")), Failure.MALFORMED),
    "closed in a reply": (answering(START + frame(CHUNK) + frame(b"", Opcode.CLOSE)), Failure.CUT),
    "wrong handshake": (lambda call: accept(call, "another key"), Failure.MALFORMED),
    "no upgrade": (lambda call: call.answer(200, b""), Failure.NOT_FOUND),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_has_its_cause(serve, monkeypatch, name):
    monkeypatch.setattr(websocket, "MAX_MESSAGE_BYTES", 100)
    script, kind = FAILURES[name]
    error = exchange(serve(models=script)).error
    assert error.kind is kind
    assert ("exceeds limit" in error.message) == name.startswith("too large")


def count_clients():
    return len([item for item in gc.get_objects() if type(item) in (ClientProtocol, websocket.WebSocketConnection)])


@pytest.mark.parametrize(
    "frames", [START + DONE, frame(CHUNK, mask=True), frame(b"", Opcode.CLOSE)], ids=["ended", "masked", "closed"]
)
def test_a_closed_connection_is_freed_without_the_collector(serve, frames):
    server = serve(models=answering(frames))
    gc.collect()
    gc.disable()
    try:
        before = count_clients()
        exchange(server)
        assert count_clients() <= before
    finally:
        gc.enable()


def test_the_library_is_imported_only_for_a_websocket():
    code = "import sys, trilemma.net.websocket; sys.exit('websockets' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
