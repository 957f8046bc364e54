"""The worker's deadlines at their default values, on a virtual clock."""

import contextlib
import json
import socket

import anthropic
import openai
import pytest
from websockets.exceptions import ConnectionClosed

from tests.gateway.proxy.test_websocket import ask, heard, opened
from tests.gateways import HELLO, VirtualTimeGateway, pool, read_response, section, until
from tests.replies import WHOLE, replying
from tests.servers import DONE, HEAD, Call, chunk, delta, events_of

WORDS = " word" * 3
POST = b"POST /v1/chat/completions HTTP/1.1\r\n"
ENDING = b"".join(map(chunk, [*events_of(), b""]))
HALF = HEAD + chunk(delta(content="half"))
NO_BACKEND = "http://127.0.0.1:9"


@pytest.fixture
def start(started):
    """Starts a gateway with a pool for each backend. They are named a and b, and ranked in that order."""

    def start_gateway(*backends, settings="", **pool_settings):
        pools = [
            pool("ab"[place], backend, rank=place + 1, health="none", **pool_settings)
            for place, backend in enumerate(backends)
        ]
        return started(VirtualTimeGateway(settings + "".join(pools)))

    return start_gateway


@pytest.fixture
def manual(serve):
    """A backend that only listens. The test writes its replies."""
    return serve(Call.wait_for_client_to_leave)


def nth_call(backend, number=0):
    until(lambda: len(backend.calls) > number)
    return backend.calls[number]


def is_in_first_pool(instance):
    return instance.metric("backend_in_flight", pool="a") == 1


def wait_until_behind(instance):
    """Waits until the gateway has filled every buffer between itself and a client."""
    connections = instance.worker._router.connections
    until(lambda: any(connection.is_behind for connection in list(connections)))


def flood(call):
    call.stream([*[delta(content="x" * 100_000)] * 300, delta("stop"), DONE])


@pytest.mark.parametrize(
    ("opening", "fields", "allowed_s"),
    [
        (b"", {}, 30),
        (HEAD + chunk(delta(role="assistant", content="")), {}, 120),
        (b"", {"stream": False, "max_tokens": 50}, 40),
    ],
)
def test_a_silent_backend_is_left_after_its_time(serve, start, manual, opening, fields, allowed_s):
    instance = start(manual, serve(replying("chat", fields.get("stream", True))))
    connection = instance.open(**fields)
    nth_call(manual).send(opening)
    instance.advance(allowed_s - 0.5)
    assert is_in_first_pool(instance)
    instance.advance(1)
    assert read_response(connection).status == 200
    (record,) = instance.stop()
    assert record["error"] is None
    assert record["retries"] == 1
    assert record["route"][0] == "b"
    assert record["held_ms"] == pytest.approx(allowed_s * 1000, abs=500)


def test_a_backends_keep_alives_are_a_sign_of_life(serve, start, manual):
    spare = serve()
    instance = start(manual, spare)
    connection = instance.open()
    call = nth_call(manual)
    call.send(HEAD)
    for _ in range(3):
        call.send(chunk(b": wait\n\n"))
        instance.advance(25)
    call.send(ENDING)
    assert (read_response(connection).text, spare.calls) == (WORDS, [])


def test_a_silent_request_stays_on_a_backend_that_streams_to_others(serve, start, manual):
    spare = serve()
    instance = start(manual, spare)
    other = instance.open()
    streaming = nth_call(manual)
    streaming.send(HEAD)
    waiting = instance.open()
    silent = nth_call(manual, 1)
    for _ in range(3):
        streaming.send(chunk(delta(content="x")))
        instance.advance(25)
    streaming.send(ENDING)
    silent.stream()
    assert read_response(waiting).text == WORDS
    assert read_response(other).status == 200
    assert spare.calls == []


@pytest.mark.parametrize("fields", [{"max_tokens": 16_000}, {}])
def test_a_long_whole_reply_is_not_moved(serve, start, manual, fields):
    spare = serve()
    instance = start(manual, spare, first_output_timeout="1s")
    connection = instance.open(stream=False, **fields)
    call = nth_call(manual)
    instance.advance(60)
    call.answer(200, WHOLE["chat"])
    assert (read_response(connection).status, spare.calls) == (200, [])


def test_a_stream_that_stalls_ends_with_an_error_and_splices_nothing(serve, start, manual):
    spare = serve()
    instance = start(manual, spare, price_input=1, price_output=2)
    connection = instance.open()
    nth_call(manual).send(HALF)
    instance.advance(59.5)
    assert is_in_first_pool(instance)
    instance.advance(1)
    answer = read_response(connection)
    assert answer.text == "half"
    assert answer.code == "upstream_timeout"
    assert DONE not in answer.body
    assert spare.calls == []
    (record,) = instance.stop()
    assert record["error"] == "timeout"
    assert record["tokens_estimated"]
    assert record["output_tokens"] == 1
    assert record["cost_usd"] > 0


def test_a_request_has_a_limit_on_its_time_and_its_reply(start, manual):
    instance = start(manual, settings=section("server", timeout="100s", max_reply="1MB"))
    connection = instance.open(stream=False)
    nth_call(manual)
    instance.advance(99.5)
    assert is_in_first_pool(instance)
    instance.advance(1)
    assert read_response(connection).status == 504
    manual.script = flood
    assert instance.chat().code == "reply_too_large"


def test_a_waiting_client_gets_keep_alives_and_still_fails_over(serve, start, manual):
    instance = start(manual, serve())
    connection = instance.open()
    call = nth_call(manual)
    instance.advance(25)
    call.answer(500, {})
    answer = read_response(connection)
    assert answer.body.startswith(b": keep-alive\n\n")
    assert answer.body.count(b": keep-alive") == 2
    assert b": x-trilemma-pool: b\n" in answer.body
    assert answer.text == WORDS


def test_the_sdks_read_past_keep_alives_and_raise_on_a_late_error(start, manual):
    def after_a_keep_alive(script):
        return lambda call: (instance.advance(13), script(call))

    instance = start(manual, api="anthropic")
    claude = anthropic.Anthropic(base_url=instance.url, api_key="none", max_retries=0)
    client = openai.OpenAI(base_url=f"{instance.url}/v1", api_key="none", max_retries=0)
    manual.script = after_a_keep_alive(replying("anthropic"))
    assert list(claude.messages.create(model="m", messages=HELLO, max_tokens=9, stream=True))[-1].type == "message_stop"
    assert list(client.chat.completions.create(model="m", messages=HELLO, stream=True))[-1].choices[0].finish_reason
    manual.script = after_a_keep_alive(lambda call: call.answer(400, {"error": {"message": "too long"}}))
    with pytest.raises(anthropic.APIError, match="too long"):
        list(claude.messages.create(model="m", messages=HELLO, max_tokens=9, stream=True))
    with pytest.raises(openai.APIError, match="too long"):
        list(client.chat.completions.create(model="m", messages=HELLO, stream=True))


def test_a_pause_in_a_stream_gets_keep_alives(start, manual):
    instance = start(manual)
    connection = instance.open()
    call = nth_call(manual)
    call.send(HALF)
    instance.advance(13)
    call.send(ENDING)
    body = read_response(connection).body
    assert body.index(b"half") < body.rindex(b": keep-alive") < body.index(b" word")


def test_a_breaker_opens_and_closes_again(serve, start):
    bad = serve(lambda call: call.answer(500, {"error": "oops"}))
    instance = start(bad, serve())
    assert {instance.chat().text for _ in range(12)} == {WORDS}
    assert len(bad.calls) == 5
    bad.script = Call.stream
    instance.advance(1)
    assert instance.chat().headers["x-trilemma-pool"] == "b"
    instance.advance(2)
    assert instance.chat().headers["x-trilemma-pool"] == "a"
    assert instance.metric("backend_up", pool="a") == 1


def test_a_backend_is_tried_again_once_its_retry_after_has_passed(serve, start):
    busy = serve(lambda call: call.answer(429, {"error": "slow down"}, retry_after=30))
    instance = start(busy, serve())
    assert instance.chat().headers["x-trilemma-pool"] == "b"
    busy.script = Call.stream
    instance.advance(29)
    assert instance.chat().headers["x-trilemma-pool"] == "b"
    instance.advance(2)
    assert instance.chat().headers["x-trilemma-pool"] == "a"


def test_an_idle_connection_to_a_backend_is_closed_before_the_backend_would(serve, start):
    backend = serve(replying("chat", False))
    instance = start(backend)
    counts = []
    for pause_s in (0, 3.5, 4.5):
        instance.advance(pause_s)
        assert instance.chat(stream=False).status == 200
        counts.append(backend.connections)
    assert counts == [1, 1, 2]


def advance_until_cancelled(instance, step_s):
    def is_cancelled_after_a_step():
        instance.advance(step_s)
        return instance.metric("requests_total", outcome="cancelled")

    until(is_cancelled_after_a_step)


def test_a_client_that_stops_reading_is_dropped(serve, start):
    instance = start(serve(flood), slots=1)
    with contextlib.closing(instance.open()) as stuck:
        stuck.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        wait_until_behind(instance)
        instance.advance(29.5)
        assert is_in_first_pool(instance)
        advance_until_cancelled(instance, step_s=1)
    (record,) = instance.stop()
    assert record["error_message"] == "the client read too slowly"
    assert len(record["gaps_us"]) < 150


def test_a_slow_client_gets_everything_and_is_no_stall_of_the_backend(serve, start):
    instance = start(serve(flood), stall_timeout="10s")
    late = instance.open()
    late.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 200_000)
    wait_until_behind(instance)
    instance.advance(20)
    assert is_in_first_pool(instance)
    assert len(read_response(late).text) == 30 * 10**6


@pytest.mark.parametrize("start_of_request", [POST + b"content-le", POST + b"content-length: 10\r\n\r\n{"])
def test_a_request_that_arrives_too_slowly_gets_an_error(start, start_of_request):
    instance = start(NO_BACKEND)
    with socket.create_connection(("127.0.0.1", instance.port), timeout=20) as sock, sock.makefile("rb") as replies:
        sock.sendall(start_of_request)
        instance.advance(9.5)
        assert instance.metric("turned_away_total") == 0
        instance.advance(1)
        head, _, body = replies.read().partition(b"\r\n\r\n")
    assert head.split()[1] == b"408"
    assert json.loads(body)["error"]["code"] == "request_timeout"
    assert instance.metric("turned_away_total", status="408") == 1


def test_an_idle_client_is_disconnected(start):
    instance = start(NO_BACKEND)
    with contextlib.closing(instance.begin("GET", "/healthz")) as connection:
        connection.getresponse().read()
        instance.advance(74.5)
        connection.request("GET", "/healthz")
        assert connection.getresponse().read()
        instance.advance(75.5)
        assert connection.sock.recv(1) == b""


@pytest.mark.parametrize(
    ("data", "seconds", "status", "code"), [(b"\x81\xfe\x10\x00abcd{", 11, 408, 1008), (b"", 76, None, 1000)]
)
def test_a_slow_or_idle_websocket_is_closed(start, data, seconds, status, code):
    instance = start(NO_BACKEND)
    with opened(instance) as websocket:
        websocket.socket.sendall(data)
        instance.advance(seconds)
        assert not status or heard(websocket)[0]["status"] == status
        with pytest.raises(ConnectionClosed) as closed:
            websocket.recv(20)
        assert closed.value.rcvd.code == code


def test_a_websocket_that_is_not_read_is_dropped(serve, start):
    instance = start(serve(flood))
    with opened(instance, max_queue=1, close_timeout=0.1) as websocket:
        ask(websocket)
        wait_until_behind(instance)
        advance_until_cancelled(instance, step_s=31)


def test_streams_may_end_during_the_drain_and_get_an_error_after_it(start, manual):
    instance = start(manual)
    connections = []
    for number in range(2):
        connections.append(instance.open())
        nth_call(manual, number).send(HALF)
    instance.start_draining()
    instance.advance(29.5)
    manual.calls[0].send(ENDING)
    assert read_response(connections[0]).text == "half" + WORDS
    instance.advance(0.6)
    assert read_response(connections[1]).code == "shutting_down"
    assert [record["error"] for record in instance.stop()] == [None, "lost"]
