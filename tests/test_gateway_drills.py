"""Back ends and clients that misbehave. Each gateway is checked at its end for slots and reservations that leaked."""

import contextlib
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateways import Held, answer_of, pool, section, until
from tests.replies import ERRORS, WHOLE
from tests.servers import DONE, HEAD, chunk, closed_port, delta

WORDS = " word" * 3
ROLE = delta(role="assistant", content="")
BEFORE_OUTPUT = {
    "500": lambda call: call.answer(500, {"error": "oops"}),
    "429": lambda call: call.answer(429, {"error": "slow down"}, retry_after=30),
    "401": lambda call: call.answer(401, {"error": "bad key"}),
    "404": lambda call: call.answer(404, {"error": "no such model"}),
    "redirect": lambda call: call.answer(307, b"", location="http://192.0.2.1/"),
    "hangs up": lambda call: call.hang_up(),
    "not HTTP": lambda call: call.send(b"SSH-2.0\r\n"),
    "a web page": lambda call: call.answer(200, b"<html>sign in</html>"),
    "nothing": lambda call: call.stream([DONE]),
    "an error event": lambda call: call.stream([ROLE, ERRORS["chat"], DONE]),
    "a cut": lambda call: (call.stream([ROLE], end=False), call.hang_up()),
    "silence": lambda call: call.wait_for_client_to_leave(),
    "no credit": lambda call: call.answer(400, {"error": {"message": "Your credit balance is too low."}}),
    "424": lambda call: call.answer(424, {"message": "The model failed."}),
    "a full queue": lambda call: call.answer(503, {"error": {"message": "The request queue is full."}}),
}
TENANT = section("tenants.t", budget="1usd/day", max_in_flight=100, quota_tokens="1M/min")
PRICED = {"price_input": 1, "price_output": 2}


@pytest.mark.parametrize("fault", BEFORE_OUTPUT)
def test_any_fault_before_output_fails_over(serve, gateway, fault):
    bad, good = serve(BEFORE_OUTPUT[fault]), serve()
    door = gateway(pool("a", bad, first_output_timeout="200ms", **PRICED), pool("b", good, rank=2, **PRICED), TENANT)
    answer = door.chat("t")
    assert (answer.text, answer.body.count(b"assistant"), answer.headers["x-trilemma-pool"]) == (WORDS, 1, "b")
    (record,) = door.stop()
    given_up = fault == "silence"  # such a try may still be billed
    assert (record["error"], record["retries"], record["cost_usd"] > 13e-6, len(bad.calls)) == (None, 1, given_up, 1)


@pytest.mark.parametrize(
    "ending",
    [
        lambda call: call.send(chunk(ERRORS["chat"])),
        lambda call: (call.send(chunk(b'data: {"choi')), call.hang_up()),
        lambda call: call.send(chunk(b"")),
        lambda call: call.wait_for_client_to_leave(),
    ],
)
def test_a_fault_after_output_ends_with_an_error_and_splices_nothing(serve, gateway, ending):
    def script(call):
        call.send(HEAD + chunk(delta(content="half")))
        until(lambda: seen)
        ending(call)

    seen, good = [], serve()
    door = gateway(pool("a", serve(script), stall_timeout="1s", **PRICED), pool("b", good, rank=2, **PRICED), TENANT)
    reply = (connection := door.open("t")).getresponse()
    seen.append(reply.read1())
    rest = reply.read()
    connection.close()
    assert (b"half" in seen[0], rest.startswith(b'data: {"error"'), DONE in rest, good.calls) == (True, True, False, [])
    (record,) = door.stop()
    assert (record["tokens_estimated"], record["output_tokens"], record["cost_usd"] > 0) == (True, 1, True)
    assert (b"engine died" in rest, record["error"] is None) == (False, False)


def test_a_bad_request_is_not_tried_elsewhere_and_blames_nobody(serve, gateway):
    refusal = {"error": {"message": "too long", "code": "context_length_exceeded"}}
    servers = [serve(lambda call: call.answer(400, refusal)) for _ in range(2)]
    door = gateway(pool("p", *servers))
    assert [(own.status, own.json) for own in (door.chat() for _ in range(12))] == [(400, refusal)] * 12
    assert (sum(len(own.calls) for own in servers), door.metric("backend_up")) == (12, 2)


@pytest.mark.parametrize(("attempts", "tries"), [("", 4), ("attempts = 2", 2)])
def test_one_budget_covers_all_tries(serve, gateway, attempts, tries):
    servers = [serve(BEFORE_OUTPUT[name]) for name in ("500", "hangs up", "an error event", "a cut")]
    door = gateway(pool("p", *servers), f"[admission]\n{attempts}")
    assert (door.chat().status, sum(len(own.calls) for own in servers)) == (502, tries)


def test_retry_after_is_honoured_and_sent_on(serve, gateway):
    door = gateway(pool("p", server := serve(BEFORE_OUTPUT["429"])))
    first, second = door.chat(), door.chat()
    assert (first.status, first.headers["retry-after"], second.status, len(server.calls)) == (429, "30", 429, 1)
    assert 20 < int(second.headers["retry-after"]) <= 30


def test_a_breaker_opens_and_closes_again(serve, gateway):
    bad = serve(BEFORE_OUTPUT["500"])
    door = gateway(pool("a", bad, health="none"), pool("b", serve(), rank=2))
    assert ({door.chat().text for _ in range(12)}, len(bad.calls)) == ({WORDS}, 5)
    bad.script = lambda call: call.stream()
    until(lambda: door.chat().headers["x-trilemma-pool"] == "a")
    assert door.metric("backend_up", pool="a") == 1


def test_the_only_back_end_is_not_shut_off_by_one_clients_bad_requests(serve, gateway):
    door = gateway(pool("p", serve(lambda call: call.answer(500, {}) if call.prompt == "bad" else call.stream())))
    assert {door.chat(messages=[{"role": "user", "content": "bad"}]).status for _ in range(10)} == {502}
    assert door.chat().text == WORDS


def test_another_region_stands_by_until_the_first_is_down(serve, gateway):
    home = serve(held := Held())
    near = pool("eu", home, slots=1, region="eu", health_every="50ms")
    tenants = section("tenants.any", max_wait="0") + section("tenants.bound", regions=["eu"], max_wait="0")
    door = gateway(near, pool("us", serve(), standby=True, region="us"), tenants)
    first = door.open("any")
    until(lambda: held.open)
    assert door.chat("any").code == "deadline"
    home.script = home.models = lambda call: call.answer(503, {})
    assert answer_of(first).headers["x-trilemma-pool"] == door.chat("any").headers["x-trilemma-pool"] == "us"
    assert door.chat("bound").status == 503


@contextlib.contextmanager
def simulated():
    command = [sys.executable, "-m", "trilemma", "sim", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_real_back_end_is_killed_or_frozen_under_load(gateway, blow):
    with simulated() as (victim, first), simulated() as (_, second), ThreadPoolExecutor(8) as clients:
        door = gateway(pool("p", first, second, slots=4, health_every="100ms", stall_timeout="2s", **PRICED), TENANT)
        asked = [clients.submit(door.chat, "t", stream=bool(n % 2), max_tokens=4) for n in range(80)]
        until(lambda: sum(own.done() for own in asked) > 15)
        victim.send_signal(blow)
        answers = [own.result() for own in asked]
        assert {own.status for own in answers} == {200}
        assert door.metric("backend_faults_total") > 0
        until(lambda: door.metric("backend_up") == 1)
        records = door.stop()
    assert all(own["error"] is None or own["ttft_ms"] is not None for own in records)
    assert (len(records), sum(own["error"] is not None for own in records) <= 4) == (80, True)


def test_a_back_end_that_is_not_there(gateway):
    with closed_port() as port:
        door = gateway(pool("p", f"http://127.0.0.1:{port}", health_every="50ms"))
        assert (door.chat().code, "refused" in door.chat().json["error"]["message"]) == ("upstream_unreachable", True)
        until(lambda: door.send("GET", "/readyz").status == 503)
        assert door.send("GET", "/healthz").status == 200


@pytest.mark.parametrize(("stream", "tokens"), [(False, 0), (True, 0), (True, 2)])
def test_a_client_that_leaves_cancels_the_request(serve, gateway, stream, tokens):
    door = gateway(pool("p", serve(held := Held(tokens)), slots=1, **PRICED), TENANT)
    served = door.open("t", stream=stream)
    until(lambda: held.open)
    waiting = door.open("t")
    until(lambda: door.metric("waiting") == 1)
    waiting.close()
    until(lambda: door.metric("waiting") == 0)
    served.close()
    until(lambda: held.left == 1)
    door.assert_nothing_is_held()
    unsent, cut = door.stop()
    assert (unsent["error"], unsent["input_tokens"], cut["error"]) == ("cancelled", None, "cancelled")
    assert (cut["tokens_estimated"], bool(cut["output_tokens"]), cut["cost_usd"] > 0) == (True, bool(tokens), True)


def test_one_who_leaves_after_the_target_has_passed_counts_against_it(serve, gateway):
    door = gateway('targets = ["ttft.p95<1ms"]\n', pool("p", serve(held := Held())))
    connection = door.open()
    until(lambda: held.open and door.metric("in_flight"))
    connection.close()
    until(lambda: held.left)
    assert door.stop()[0]["error"] == "timeout"


def flood(call):
    call.stream([*[delta(content="x" * 100_000)] * 300, delta("stop"), DONE])


def test_a_reader_that_stops_is_dropped_and_one_that_is_slow_gets_all(serve, gateway):
    door = gateway(section("server", write_timeout="300ms"), pool("p", serve(flood), slots=1), folder="strict")
    stuck = door.open()
    stuck.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    until(lambda: door.metric("requests_total", outcome="cancelled"))
    (record,) = door.stop()
    stuck.close()
    assert (record["error_message"], len(record["gaps_us"]) < 150) == ("the client read too slowly", True)
    patient = gateway(pool("p", serve(flood), stall_timeout="300ms"))
    late = patient.open()
    until(lambda: patient.metric("in_flight"))
    with pytest.raises(AssertionError):
        until(lambda: not patient.metric("in_flight"), 0.8)
    assert len(answer_of(late).text) == 30 * 10**6


def test_a_request_has_a_limit_on_its_time_and_its_reply(serve, gateway):
    limits = section("server", timeout="2s", max_reply="1MB")
    door = gateway(limits, pool("p", serve(lambda call: flood(call) if call.number else Held()(call))))
    assert (door.chat(stream=False).status, door.chat().code) == (504, "reply_too_large")


def test_a_replica_that_lacks_the_model_loses_no_request(serve, gateway):
    door = gateway(pool("p", serve(BEFORE_OUTPUT["404"]), serve()))
    assert ({door.chat().text for _ in range(4)}, door.metric("backend_faults_total") > 0) == ({WORDS}, True)


def test_a_whole_reply_leaves_a_back_end_that_hangs_and_seems_well(serve, gateway):
    whole = serve(lambda call: call.answer(200, WHOLE["chat"]))
    door = gateway(pool("a", serve(Held()), first_output_timeout="100ms"), pool("b", whole, rank=2))
    assert door.chat(stream=False, max_tokens=1).headers["x-trilemma-pool"] == "b"


def test_one_tenants_failures_open_no_breaker_and_two_tenants_do(serve, gateway):
    own = serve(lambda call: call.answer(500, {}) if call.json.get("user") else call.stream())
    door = gateway(pool("own", own), pool("paid", serve(), rank=2), section("tenants.a"), section("tenants.b"))
    assert {door.chat("b", user="bad").status for _ in range(10)} == {200}
    assert door.chat("a").headers["x-trilemma-pool"] == "own"
    assert {door.chat(name, user="bad").status for name in "ab" * 3} == {200}
    assert door.metric("backend_up", pool="own") == 0
