"""Two gateways on one real Valkey."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import valkey

from tests.gateway.test_budgets import PRICES, Model, is_whole, read_in_step
from tests.gateways import HeldBackend, SpawnedGateway, ValkeyServer, pool, read_response, section, until
from trilemma.net.stores import ValkeyClient

pytestmark = pytest.mark.skipif(
    "not ValkeyServer.PROGRAM.exists() and not config.getoption('--all')",
    reason="Valkey is not installed; `make engines` installs it",
)
EXPENSIVE = {"price_input": 1000, "price_output": 10_000}  # a scripted reply costs $0.037


@pytest.fixture
def store(started):
    return started(ValkeyServer())


@pytest.fixture
def pair(store, gateway):
    def start(*parts, **more):
        shared = section("valkey", url=store.url, **{"timeout": "5s"} | more)
        instances = [gateway(*parts, shared, folder=name) for name in ("one", "two")]
        until(lambda: all(instance.supervisor.current_status().gateways == 2 for instance in instances))
        return instances

    return start


def statuses(instances, count, tenant="a"):
    with ThreadPoolExecutor(8) as clients:
        return [
            answer.status for answer in clients.map(lambda n: instances[n % 2].chat(tenant, max_tokens=3), range(count))
        ]


def spent(instance):
    return instance.metric("spent_usd", name="a", period="month")


def test_together_they_admit_exactly_the_limit(serve, pair):
    tenants = section("tenants.a", quota_requests="25/d") + section("tenants.b", quota_tokens="200/d")
    server = serve()
    instances = pair(pool("p", server), tenants)
    assert statuses(instances, 100).count(200) == 25
    assert len(server.calls) == 25
    assert [instances[n % 2].chat("b", max_tokens=3).status for n in range(30)].count(200) in (17, 18)
    assert int(instances[0].chat("a").headers["retry-after"]) == pytest.approx(86_400 / 25, abs=60)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [True, False])
def test_together_they_serve_what_a_budget_can_pay_for_and_no_more(serve, pair, stream):
    instances = pair(pool("p", serve(Model(pause_s=0.05)), **PRICES), section("tenants.t", budget="0.2usd/day"))

    def send(length, count):
        with ThreadPoolExecutor(count) as clients:
            fields = {"length": length, "stream": stream}
            return list(clients.map(lambda number: read_in_step(instances[number % 2], fields), range(count)))

    assert all(map(is_whole, send(500, 12)))
    assert not any(map(is_whole, send(50_000, 4)))
    until(lambda: instances[0].metric("spent_usd", name="t", period="day") > 0.19)
    assert (
        sum(record["cost_usd"] for instance in instances for record in instance.stop() if "cost_usd" in record) <= 0.21
    )


def test_a_denial_that_comes_after_the_money_was_freed_refuses_nothing(serve, store, gateway):
    shared = section("valkey", url=store.url, timeout="5s")
    instance = gateway(pool("p", serve(Model()), **PRICES), section("tenants.t", budget="0.5usd/day"), shared)
    with ThreadPoolExecutor(2) as clients:
        assert all(clients.map(lambda _: is_whole(instance.chat("t", length=1, stream=False)), range(100)))


def test_requests_at_once_are_counted_together(serve, pair):
    held = HeldBackend()
    instances = pair(pool("p", serve(held)), section("tenants.a", max_in_flight=5))
    streams = [instances[n % 2].open("a") for n in range(20)]
    until(lambda: sum(instance.metric("requests_total", outcome="tenant_limit") for instance in instances) == 15)
    until(lambda: held.in_flight == 5)
    held.release()
    assert [read_response(stream).status for stream in streams].count(200) == 5
    assert {instances[0].chat("a").status for _ in range(20)} == {200}


def test_a_budget_and_a_cap_are_shared(serve, pair):
    server = serve()
    pools = pool("p", server, spend_cap="0.6usd/day", **EXPENSIVE)
    instances = pair(pools, section("tenants.a", budget="0.3usd/month"), section("tenants.b"))
    concurrent = statuses(instances, 40)
    one_by_one = [instances[number % 2].chat("a", max_tokens=3).status for number in range(9)]
    admitted = concurrent.count(200) + one_by_one.count(200)
    assert (admitted, instances[1].chat("a", max_tokens=3).code) == (7, "insufficient_quota")
    until(lambda: statuses(instances, 2, "b") == [503, 503])
    assert instances[0].chat("b", max_tokens=3).code == "spend_cap"
    assert len(server.calls) == 15


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_while_it_is_down_each_keeps_to_its_share_and_nothing_is_forgotten(serve, store, pair, signal_number):
    tenant = section("tenants.a", quota_requests="24/d", budget="9usd/month")
    server = serve()
    instances = pair(pool("p", server, **EXPENSIVE), tenant, timeout="1s")
    assert statuses(instances, 4) == [200] * 4
    until(lambda: [spent(instance) for instance in instances] == [0.148] * 2)
    store.process.send_signal(signal_number)
    assert statuses(instances, 60).count(200) == 20
    assert [instance.metric("valkey_up") for instance in instances] == [0, 0]
    if signal_number == signal.SIGKILL:
        store.stop()
        store.start()
    else:
        store.process.send_signal(signal.SIGCONT)
    until(lambda: [spent(instance) for instance in instances] == [0.888] * 2)
    until(lambda: not any(instance.supervisor._shared_ledger._is_alone for instance in instances))
    assert statuses(instances, 10) == [429] * 10
    assert len(server.calls) == 24
    with valkey.Valkey(port=store.port) as client:
        assert {value for key, value in client.hgetall("{trilemma}:v1:tenant:a").items() if b"held" in key} == {b"0 0"}


def test_while_it_is_down_requests_are_planned_within_the_gateways_share(serve, store, pair):
    server = serve()
    gateway, _ = pair(pool("p", server, **EXPENSIVE), section("tenants.a", budget="3.65usd/month"))
    store.stop()
    until(lambda: gateway.metric("valkey_up") == 0)
    for _ in range(55):
        gateway.chat("a", max_tokens=3)
    assert len(server.calls) == 49  # half the budget pays for 49.3


def test_it_can_refuse_instead(serve, store, pair):
    tenants = section("tenants.a", quota_requests="100/s") + section("tenants.free")
    instance, _ = pair(pool("p", serve()), tenants, when_down="refuse")
    store.stop()
    assert (instance.chat("a").code, instance.chat("free").status) == ("limits_unavailable", 200)
    assert instance.send("GET", "/readyz").status == 503
    store.start()
    until(lambda: instance.chat("a").status == 200)


@pytest.mark.slow
def test_what_a_dead_gateway_held_lapses(serve, store, started, gateway):
    held = HeldBackend()
    settings = pool("p", serve(held)) + section("tenants.a", max_in_flight=1) + section("valkey", url=store.url)
    doomed = started(SpawnedGateway(settings, folder="doomed"))
    other = gateway(settings)
    stream = doomed.open("a")
    until(lambda: held.in_flight)
    doomed.process.kill()
    held.release()
    stream.close()
    assert other.chat("a").status == 429
    with valkey.Valkey(port=store.port) as client:
        client.zadd("{trilemma}:v1:gateways", dict.fromkeys(client.zrange("{trilemma}:v1:gateways", 0, -1), 1))
    assert other.chat("a").status == 200


def test_a_password_comes_from_the_environment(serve, started, gateway, monkeypatch):
    store = started(ValkeyServer("--requirepass", "right-password"))
    for password, is_up in (("right-password", 1), ("wrong-password", 0)):
        monkeypatch.setenv("SECRET", password)
        instance = gateway(pool("p", serve()), section("valkey", url=store.url, password_env="SECRET"), folder=password)
        assert instance.metric("valkey_up") == is_up
        assert password not in str(instance.log_lines)


def test_the_client_ends_whenever_it_is_cancelled(store):
    """Or a gateway that is told to stop would wait for it for ever."""

    async def ends_after(turns):
        client = ValkeyClient(store.url, None, None, 5)
        is_wanted = True

        async def keep_asking():
            while is_wanted:
                await client.execute(["PING"])

        await client.execute(["PING"])
        task = asyncio.create_task(keep_asking())
        for _ in range(turns):
            await asyncio.sleep(0)
        is_wanted = not task.cancel()
        await asyncio.wait([task])
        await client.close()
        return task.cancelled()

    assert [turns for turns in range(30) if not asyncio.run(ends_after(turns))] == []
