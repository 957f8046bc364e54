"""The real command: workers, signals, reloads and crashes."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.gateways import Held, Spawned, answer_of, pool, section, until

WORDS = " word" * 4


def test_an_upstream_alone_needs_no_key_and_passes_any_model(serve, started, monkeypatch):
    monkeypatch.setenv("TRILEMMA_API_KEY", "theirs")
    door = started(Spawned("", "--upstream", (server := serve()).url + "/v1/chat/completions"))
    assert [door.chat(model="any").status for _ in range(2)] == [200, 200]
    assert [(own.json["model"], own.headers["authorization"]) for own in server.calls] == [("any", "Bearer theirs")] * 2
    assert {own.laddr.ip for own in psutil.Process(door.process.pid).net_connections()} == {"127.0.0.1"}
    assert len(door.stop()) == 2


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_lets_streams_end_and_takes_no_more(serve, started, workers):
    settings = section("server", workers=workers, drain_delay="500ms") + pool("p", serve(held := Held(1)), slots=1)
    door = started(Spawned(settings))
    streams = [door.open(), door.open()]
    until(lambda: door.metric("in_flight") == 2)
    door.process.terminate()
    until(lambda: door.send("GET", "/readyz").status == 503)
    until(lambda: socket.socket().connect_ex(("127.0.0.1", door.port)))
    held.go.set()
    assert [answer_of(own).text for own in streams] == [WORDS] * 2
    assert (door.process.wait(20), [own["error"] for own in door.records]) == (0, [None, None])


def test_a_stream_that_outlasts_the_drain_gets_an_error(serve, started):
    door = started(Spawned(section("server", drain="200ms") + pool("p", serve(held := Held(1)))))
    stream = door.open()
    until(lambda: held.open)
    assert ([own["error"] for own in door.stop()], answer_of(stream).code) == (["lost"], "shutting_down")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_reload_drops_no_stream_and_a_bad_one_changes_nothing(serve, started, workers):
    server, new = section("server", workers=workers), serve()
    door = started(Spawned(server + pool("old", serve(held := Held(1)), slots=1)))
    stream = door.open()
    until(lambda: held.open)
    waiting = door.open()
    until(lambda: door.metric("waiting"))
    for text, words in (
        (server + pool("new", new, slots="x"), "pools.new.slots"),
        (pool("new", new) + "[valkey]\nurl='valkey://h'", "restart"),
    ):
        door.file.write_text(text)
        door.process.send_signal(signal.SIGHUP)
        until(lambda own=words: own in door.log.read_text())
    assert (door.metric("config_ok"), door.metric("waiting"), new.calls) == (0, 1, [])
    door.file.write_text(server + pool("new", new))
    door.process.send_signal(signal.SIGHUP)
    assert (answer_of(waiting).headers["x-trilemma-pool"], door.metric("config_ok")) == ("new", 1)
    held.go.set()
    assert answer_of(stream).text == WORDS


def test_limits_and_slots_hold_across_workers_and_a_dead_one_leaks_nothing(serve, started):
    tenant = section("tenants.a", max_in_flight=12, quota_requests="30/h")
    door = started(Spawned(section("server", workers=3) + pool("p", serve(held := Held()), slots=5) + tenant))
    streams = [door.open("a") for _ in range(20)]
    until(lambda: door.metric("requests_total", outcome="tenant_limit") == 8)
    until(lambda: (held.open, door.metric("waiting")) == (5, 7))
    for worker in psutil.Process(door.process.pid).children():
        worker.kill()
    until(lambda: not held.open and door.metric("workers") == 3)
    door.assert_nothing_is_held()
    assert door.metric("requests_total", outcome="lost") == 12
    for own in streams:
        own.close()
    held.go.set()
    with ThreadPoolExecutor(4) as clients:
        admitted = [own.status for own in clients.map(lambda _: door.chat("a"), range(40))].count(200)
    assert 30 - 12 <= admitted <= 30 - 5


def test_a_kill_loses_no_spending_and_leaves_a_run_and_no_worker(serve, started, cli):
    prices = {"price_input": 1000, "price_output": 10_000}
    settings = section("server", workers=2) + pool("p", serve(), **prices) + section("tenants.a", budget="0.1usd/day")
    door = started(Spawned(settings))
    assert "another gateway is using" in cli("serve gateway.toml --port 0").err
    assert door.chat("a", max_tokens=3).status == 200
    until(lambda: door.records)
    assert door.chat("a", max_tokens=3).status == 200
    until(lambda: not door.metric("in_flight"))
    workers = psutil.Process(door.process.pid).children()
    os.kill(door.process.pid, signal.SIGKILL)
    door.process.wait()
    until(lambda: not any(own.is_running() and own.status() != psutil.STATUS_ZOMBIE for own in workers))
    assert "run_incomplete" in cli("report runs/gateway --json").warnings
    door.start()
    assert door.chat("a", max_tokens=3).code == "insufficient_quota"
