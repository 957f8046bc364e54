"""Backends and clients that misbehave. Each gateway is checked at its end for slots and reservations that leaked."""

import contextlib
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateways import HeldBackend, pool, read_response, section, until
from tests.replies import ERRORS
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
    """Its silent backend also shows that deadlines pass on the real clock."""
    bad = serve(BEFORE_OUTPUT[fault])
    good = serve()
    instance = gateway(
        pool("a", bad, first_output_timeout="200ms", **PRICED), pool("b", good, rank=2, **PRICED), TENANT
    )
    answer = instance.chat("t")
    assert answer.text == WORDS
    assert answer.body.count(b"assistant") == 1
    assert answer.headers["x-trilemma-pool"] == "b"
    (record,) = instance.stop()
    given_up = fault == "silence"  # such a try may still be billed
    assert record["error"] is None
    assert record["retries"] == 1
    assert (record["cost_usd"] > 13e-6) == given_up
    assert len(bad.calls) == 1


@pytest.mark.parametrize(
    "ending",
    [
        lambda call: call.send(chunk(ERRORS["chat"])),
        lambda call: (call.send(chunk(b'data: {"choi')), call.hang_up()),
        lambda call: call.send(chunk(b"")),
    ],
)
def test_a_fault_after_output_ends_with_an_error_and_splices_nothing(serve, gateway, ending):
    def script(call):
        call.send(HEAD + chunk(delta(content="half")))
        until(lambda: seen)
        ending(call)

    seen = []
    good = serve()
    instance = gateway(pool("a", serve(script), **PRICED), pool("b", good, rank=2, **PRICED), TENANT)
    connection = instance.open("t")
    reply = connection.getresponse()
    seen.append(reply.read1())
    ending_bytes = reply.read()
    connection.close()
    assert b"half" in seen[0]
    assert ending_bytes.startswith(b'data: {"error"')
    assert DONE not in ending_bytes
    assert good.calls == []
    (record,) = instance.stop()
    assert record["tokens_estimated"]
    assert record["output_tokens"] == 1
    assert record["cost_usd"] > 0
    assert b"engine died" not in ending_bytes
    assert record["error"] is not None


def test_a_bad_request_is_not_tried_elsewhere_and_blames_nobody(serve, gateway):
    refusal = {"error": {"message": "too long", "code": "context_length_exceeded"}}
    servers = [serve(lambda call: call.answer(400, refusal)) for _ in range(2)]
    instance = gateway(pool("p", *servers))
    assert [(answer.status, answer.json) for answer in (instance.chat() for _ in range(12))] == [(400, refusal)] * 12
    assert sum(len(server.calls) for server in servers) == 12
    assert instance.metric("backend_up") == 2


@pytest.mark.parametrize(("attempts", "tries"), [("", 4), ("attempts = 2", 2)])
def test_one_budget_covers_all_tries(serve, gateway, attempts, tries):
    servers = [serve(BEFORE_OUTPUT[name]) for name in ("500", "hangs up", "an error event", "a cut")]
    instance = gateway(pool("p", *servers), f"[admission]\n{attempts}")
    assert instance.chat().status == 502
    assert sum(len(server.calls) for server in servers) == tries


def test_retry_after_is_honoured_and_sent_on(serve, gateway):
    server = serve(BEFORE_OUTPUT["429"])
    instance = gateway(pool("p", server))
    first = instance.chat()
    second = instance.chat()
    assert first.status == 429
    assert first.headers["retry-after"] == "30"
    assert second.status == 429
    assert len(server.calls) == 1
    assert 20 < int(second.headers["retry-after"]) <= 30


def test_the_only_backend_is_not_shut_off_by_one_clients_bad_requests(serve, gateway):
    instance = gateway(pool("p", serve(lambda call: call.answer(500, {}) if call.prompt == "bad" else call.stream())))
    assert {instance.chat(messages=[{"role": "user", "content": "bad"}]).status for _ in range(10)} == {502}
    assert instance.chat().text == WORDS


def test_another_region_stands_by_until_the_first_is_down(serve, gateway):
    held = HeldBackend()
    home = serve(held)
    near = pool("eu", home, slots=1, region="eu", health_every="50ms")
    tenants = section("tenants.any", max_wait="0") + section("tenants.bound", regions=["eu"], max_wait="0")
    instance = gateway(near, pool("us", serve(), standby=True, region="us"), tenants)
    first = instance.open("any")
    until(lambda: held.in_flight)
    assert instance.chat("any").code == "deadline"
    home.script = lambda call: call.answer(503, {})
    home.models = home.script
    assert read_response(first).headers["x-trilemma-pool"] == instance.chat("any").headers["x-trilemma-pool"] == "us"
    assert instance.chat("bound").status == 503


@contextlib.contextmanager
def simulated():
    command = [sys.executable, "-m", "trilemma", "sim", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_real_backend_is_killed_or_frozen_under_load(gateway, signal_number):
    with simulated() as (victim, first), simulated() as (_, second), ThreadPoolExecutor(8) as clients:
        instance = gateway(
            pool("p", first, second, slots=4, health_every="100ms", stall_timeout="2s", **PRICED), TENANT
        )
        futures = [clients.submit(instance.chat, "t", stream=bool(n % 2), max_tokens=4) for n in range(80)]
        until(lambda: sum(future.done() for future in futures) > 15)
        victim.send_signal(signal_number)
        answers = [future.result() for future in futures]
        assert {answer.status for answer in answers} == {200}
        assert instance.metric("backend_faults_total") > 0
        until(lambda: instance.metric("backend_up") == 1)
        records = instance.stop()
    assert all(record["error"] is None or record["ttft_ms"] is not None for record in records)
    assert len(records) == 80
    assert sum(record["error"] is not None for record in records) <= 4


def test_a_backend_that_is_not_there(gateway):
    with closed_port() as port:
        instance = gateway(pool("p", f"http://127.0.0.1:{port}", health_every="50ms"))
        assert instance.chat().code == "upstream_unreachable"
        assert "refused" in instance.chat().json["error"]["message"]
        until(lambda: instance.send("GET", "/readyz").status == 503)
        assert instance.send("GET", "/healthz").status == 200


@pytest.mark.parametrize(("stream", "tokens"), [(False, 0), (True, 0), (True, 2)])
def test_a_client_that_leaves_cancels_the_request(serve, gateway, stream, tokens):
    held = HeldBackend(tokens)
    instance = gateway(pool("p", serve(held), slots=1, **PRICED), TENANT)
    served = instance.open("t", stream=stream)
    until(lambda: held.in_flight)
    waiting = instance.open("t")
    until(lambda: instance.metric("waiting") == 1)
    waiting.close()
    until(lambda: instance.metric("waiting") == 0)
    served.close()
    until(lambda: held.disconnects == 1)
    instance.assert_nothing_is_held()
    unsent, cut = instance.stop()
    assert unsent["error"] == "cancelled"
    assert unsent["input_tokens"] is None
    assert cut["error"] == "cancelled"
    assert cut["tokens_estimated"]
    assert bool(cut["output_tokens"]) == bool(tokens)
    assert cut["cost_usd"] > 0


def test_one_who_leaves_after_the_target_has_passed_counts_against_it(serve, gateway):
    held = HeldBackend()
    instance = gateway('targets = ["ttft.p95<1ms"]\n', pool("p", serve(held)))
    connection = instance.open()
    until(lambda: held.in_flight and instance.metric("in_flight"))
    connection.close()
    until(lambda: held.disconnects)
    assert instance.stop()[0]["error"] == "timeout"


def test_a_replica_that_lacks_the_model_loses_no_request(serve, gateway):
    instance = gateway(pool("p", serve(BEFORE_OUTPUT["404"]), serve()))
    assert {instance.chat().text for _ in range(4)} == {WORDS}
    assert instance.metric("backend_faults_total") > 0


def test_one_tenants_failures_open_no_breaker_and_two_tenants_do(serve, gateway):
    main = serve(lambda call: call.answer(500, {}) if call.json.get("user") else call.stream())
    instance = gateway(
        pool("replicas", main), pool("paid", serve(), rank=2), section("tenants.a"), section("tenants.b")
    )
    assert {instance.chat("b", user="bad").status for _ in range(10)} == {200}
    assert instance.chat("a").headers["x-trilemma-pool"] == "replicas"
    assert {instance.chat(name, user="bad").status for name in "ab" * 3} == {200}
    assert instance.metric("backend_up", pool="replicas") == 0
