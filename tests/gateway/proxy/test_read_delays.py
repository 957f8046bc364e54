"""The wait before a busy gateway accepts or reads a request counts as the gateway's, and a client's own does not."""

import asyncio
import contextlib
import http.client
import json
import resource
import socket
import ssl
import sys
import threading
import time

import pytest
import trustme
import uvloop
from websockets.sync.client import connect

from tests.assistants import bot
from tests.gateways import CHAT, HELLO, HeldBackend, SpawnedGateway, pool, read_response, section, until
from trilemma.net.sockets import Acceptor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells when data arrived")
STALL_S = 0.4
LEAST_MS = 350  # the kernel counts in ticks


def body_of(model="m", content="hi"):
    return json.dumps({"model": model, "messages": [{"role": "user", "content": content}], "stream": True}).encode()


@contextlib.contextmanager
def stalled(instance, seconds=STALL_S):
    """Blocks the gateway's loop while the block runs, and for some seconds after it."""
    is_blocked = threading.Event()
    may_go_on = threading.Event()

    def block():
        is_blocked.set()
        may_go_on.wait(30)
        time.sleep(seconds)

    instance._loop.call_soon_threadsafe(block)
    is_blocked.wait(30)
    try:
        yield
    finally:
        may_go_on.set()


def record_of(instance, answer):
    return next(record for record in instance.stop() if record["request_id"] == answer.headers["x-request-id"])


def secure_gateway(serve, gateway):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("server.pem")
    context = ssl.create_default_context()
    authority.configure_trust(context)
    instance = gateway(section("server", tls_cert="server.pem"), pool("p", serve()))
    return instance, http.client.HTTPSConnection("127.0.0.1", instance.port, timeout=30, context=context)


@pytest.mark.parametrize("model", ["m", "bot"])
def test_the_wait_to_be_accepted_is_in_the_record(serve, gateway, model):
    instance = gateway(pool("p", serve()), bot())
    with stalled(instance):
        connection = instance.open(model=model)
    record = record_of(instance, read_response(connection))
    assert record["e2e_ms"] >= record["ttft_ms"] > LEAST_MS


def test_the_wait_to_be_read_on_a_kept_connection_is_in_the_record(serve, gateway):
    instance = gateway(pool("p", serve()))
    connection = instance.open()
    connection.getresponse().read()
    with stalled(instance):
        connection.request("POST", CHAT, body_of())
    assert record_of(instance, read_response(connection))["ttft_ms"] > LEAST_MS


def test_the_wait_of_a_body_that_filled_the_window_is_in_the_record(serve, gateway):
    instance = gateway(pool("p", serve()))
    with stalled(instance):
        pass
    answer = instance.send("POST", CHAT, body_of(content="word " * 2_000_000))
    assert record_of(instance, answer)["ttft_ms"] > LEAST_MS / 2


def test_the_wait_for_a_tls_handshake_is_in_the_record(serve, gateway):
    instance, connection = secure_gateway(serve, gateway)
    with stalled(instance):
        connection.sock = connection._context.wrap_socket(
            socket.create_connection(("127.0.0.1", instance.port)),
            server_hostname="127.0.0.1",
            do_handshake_on_connect=False,
        )
    connection.request("POST", CHAT, body_of())
    assert record_of(instance, read_response(connection))["ttft_ms"] > LEAST_MS / 2


def test_the_wait_of_a_websocket_message_is_in_the_record(serve, gateway):
    instance = gateway(pool("p", serve()))
    with connect(f"ws://127.0.0.1:{instance.port}{CHAT}") as websocket:
        with stalled(instance):
            for number in range(2):
                websocket.send(json.dumps({"type": "chat", "id": number, "request": {"model": "m", "messages": HELLO}}))
        done = 0
        while done < 2:
            if json.loads(websocket.recv(30))["type"] == "done":
                done += 1
    assert min(record["ttft_ms"] for record in instance.stop()) > LEAST_MS


@pytest.mark.slow
def test_an_idle_connection_and_a_slow_upload_are_the_clients_time(serve, gateway):
    instance = gateway(pool("p", serve()))
    body = body_of(content="word " * 10_000)
    connection = http.client.HTTPConnection("127.0.0.1", instance.port, timeout=30)
    with stalled(instance):
        connection.connect()
    time.sleep(STALL_S + 0.1)
    connection.request("POST", CHAT, body[:-10], {"content-length": str(len(body))})
    time.sleep(1)
    sent_s = time.monotonic()
    connection.send(body[-10:])
    answer = read_response(connection)
    waited_ms = (time.monotonic() - sent_s) * 1000
    assert record_of(instance, answer)["ttft_ms"] < waited_ms + LEAST_MS


def test_the_wait_comes_off_the_time_in_the_queue(serve, gateway):
    held = HeldBackend()
    instance = gateway(pool("p", serve(held), slots=1))
    first = instance.open()
    until(lambda: held.in_flight)
    with stalled(instance):
        second = instance.open(headers={"x-trilemma-max-wait": "300ms"})
    instance._loop.call_soon_threadsafe(instance._loop.call_later, 0.25, held.release)
    assert read_response(second).status == 503
    assert read_response(first).status == 200


def test_requests_that_are_read_too_late_are_shed_and_recorded(serve, gateway):
    server = serve()
    instance = gateway('targets = ["ttft.p95<1s"]\n', pool("p", server), bot())
    with stalled(instance, 1.1):
        connections = [instance.open(model="m"), instance.open(model="bot")]
    assert [read_response(connection).code for connection in connections] == ["gateway_overloaded"] * 2
    records = instance.stop()
    assert [record.get("phase", "measure") for record in records] == ["measure"] * 2
    assert min(record["e2e_ms"] for record in records) > 1000


def test_connections_that_have_waited_are_accepted_several_in_a_turn():
    async def turns_to_accept(count):
        listener = socket.create_server(("127.0.0.1", 0), backlog=count)
        transports = []

        class Recording(asyncio.Protocol):
            def connection_made(self, transport):
                transports.append(transport)

        acceptor = Acceptor(listener, lambda delay: Recording(), None, 1.0)
        with contextlib.ExitStack() as stack:
            for _ in range(count):
                stack.enter_context(socket.create_connection(listener.getsockname()))
            time.sleep(0.05)
            turns = 0
            while len(transports) < count:
                await asyncio.sleep(0)
                turns += 1
            acceptor.close()
            await acceptor.abort_handshakes()
            for transport in transports:
                transport.close()
        return turns

    assert uvloop.run(turns_to_accept(100)) < 20


def test_a_failed_tls_handshake_ends_only_its_own_connection(serve, gateway):
    instance, connection = secure_gateway(serve, gateway)
    with socket.create_connection(("127.0.0.1", instance.port), timeout=30) as plain, contextlib.suppress(OSError):
        plain.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        while plain.recv(1000):
            pass
    with socket.create_connection(("127.0.0.1", instance.port)):  # a handshake that is still open at the stop
        connection.request("POST", CHAT, body_of())
        assert read_response(connection).status == 200
        assert len(instance.stop()) == 1


@pytest.mark.slow
def test_a_worker_that_ran_out_of_files_accepts_again(serve, started):
    instance = started(SpawnedGateway(pool("p", serve())))
    limits = resource.prlimit(instance.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(instance.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    connection = instance.open()
    time.sleep(STALL_S)
    resource.prlimit(instance.process.pid, resource.RLIMIT_NOFILE, limits)
    assert record_of(instance, read_response(connection))["ttft_ms"] > LEAST_MS
