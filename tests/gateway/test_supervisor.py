"""The real command: workers, signals, reloads and crashes."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.gateways import HeldBackend, SpawnedGateway, pool, read_response, section, until

WORDS = " word" * 4


def test_an_upstream_alone_needs_no_key_and_passes_any_model(serve, started, monkeypatch):
    monkeypatch.setenv("TRILEMMA_API_KEY", "theirs")
    server = serve()
    instance = started(SpawnedGateway("", "--upstream", server.url + "/v1/chat/completions"))
    assert [instance.chat(model="any").status for _ in range(2)] == [200, 200]
    sent = [(call.json["model"], call.headers["authorization"]) for call in server.calls]
    assert sent == [("any", "Bearer theirs")] * 2
    connections = psutil.Process(instance.process.pid).net_connections()
    assert {connection.laddr.ip for connection in connections} == {"127.0.0.1"}
    assert len(instance.stop()) == 2


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sigterm_lets_streams_end_and_takes_no_more(serve, started, workers):
    held = HeldBackend(1)
    settings = section("server", workers=workers, drain_delay="500ms") + pool("p", serve(held), slots=1)
    instance = started(SpawnedGateway(settings))
    streams = [instance.open(), instance.open()]
    until(lambda: instance.metric("in_flight") == 2)
    instance.process.terminate()
    until(lambda: instance.send("GET", "/readyz").status == 503)
    until(lambda: socket.socket().connect_ex(("127.0.0.1", instance.port)))
    held.release()
    assert [read_response(stream).text for stream in streams] == [WORDS] * 2
    assert instance.process.wait(20) == 0
    assert [record["error"] for record in instance.records] == [None, None]


@pytest.mark.slow
def test_a_stream_that_outlasts_the_drain_gets_an_error(serve, started):
    held = HeldBackend(1)
    instance = started(SpawnedGateway(section("server", drain="200ms") + pool("p", serve(held))))
    stream = instance.open()
    until(lambda: held.in_flight)
    assert [record["error"] for record in instance.stop()] == ["lost"]
    assert read_response(stream).code == "shutting_down"


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_reload_drops_no_stream_and_a_bad_one_changes_nothing(serve, started, workers):
    server = section("server", workers=workers)
    new = serve()
    held = HeldBackend(1)
    instance = started(SpawnedGateway(server + pool("old", serve(held), slots=1)))
    stream = instance.open()
    until(lambda: held.in_flight)
    waiting = instance.open()
    until(lambda: instance.metric("waiting"))
    for text, words in (
        (server + pool("new", new, slots="x"), "pools.new.slots"),
        (pool("new", new) + "[valkey]\nurl='valkey://h'", "restart"),
    ):
        instance.file.write_text(text)
        instance.process.send_signal(signal.SIGHUP)
        until(lambda expected=words: expected in instance.log.read_text())
    assert instance.metric("config_ok") == 0
    assert instance.metric("waiting") == 1
    assert new.calls == []
    instance.file.write_text(server + pool("new", new))
    instance.process.send_signal(signal.SIGHUP)
    assert read_response(waiting).headers["x-trilemma-pool"] == "new"
    assert instance.metric("config_ok") == 1
    held.release()
    assert read_response(stream).text == WORDS


@pytest.mark.slow
def test_limits_and_slots_hold_across_workers_and_a_dead_one_leaks_nothing(serve, started):
    tenant = section("tenants.a", max_in_flight=12, quota_requests="30/h")
    held = HeldBackend()
    instance = started(SpawnedGateway(section("server", workers=3) + pool("p", serve(held), slots=5) + tenant))
    streams = [instance.open("a") for _ in range(20)]
    until(lambda: instance.metric("requests_total", outcome="tenant_limit") == 8)
    until(lambda: (held.in_flight, instance.metric("waiting")) == (5, 7))
    for worker in psutil.Process(instance.process.pid).children():
        worker.kill()
    until(lambda: not held.in_flight and instance.metric("workers") == 3)
    instance.assert_nothing_is_held()
    assert instance.metric("requests_total", outcome="lost") == 12
    for stream in streams:
        stream.close()
    held.release()
    with ThreadPoolExecutor(4) as clients:
        admitted = [answer.status for answer in clients.map(lambda _: instance.chat("a"), range(40))].count(200)
    assert 30 - 12 <= admitted <= 30 - 5


@pytest.mark.slow
def test_a_kill_loses_no_spending_and_leaves_a_run_and_no_worker(serve, started, cli):
    prices = {"price_input": 1000, "price_output": 10_000}
    settings = section("server", workers=2) + pool("p", serve(), **prices) + section("tenants.a", budget="0.1usd/day")
    instance = started(SpawnedGateway(settings))
    assert "another gateway is using" in cli("serve gateway.toml --port 0").err
    assert instance.chat("a", max_tokens=3).status == 200
    until(lambda: instance.records)
    assert instance.chat("a", max_tokens=3).status == 200
    until(lambda: not instance.metric("in_flight"))
    workers = psutil.Process(instance.process.pid).children()
    os.kill(instance.process.pid, signal.SIGKILL)
    instance.process.wait()
    until(lambda: not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers))
    assert "run_incomplete" in cli("report runs/gateway --json").warnings
    instance.start()
    assert instance.chat("a", max_tokens=3).code == "insufficient_quota"
