"""Connections find a live address, and Valkey's client finds the primary. The servers are real, on loopback."""

import asyncio
import contextlib
import gc
import signal
import socket
import time

import psutil
import pytest
import trustme
import uvloop
import valkey

from tests.engines import free_port
from tests.gateway.test_valkey import pytestmark as needs_valkey
from tests.gateways import ValkeyServer, pool, section, until
from trilemma.assistant.cache_stage import CacheEntry, CacheReplicator
from trilemma.assistant.request import AssistantAnswer
from trilemma.assistant.settings import CacheSettings, ValkeyConnection
from trilemma.gateway.startup import load_gateway
from trilemma.gateway.upstream import Upstream
from trilemma.net.sockets import Dialer
from trilemma.net.stores import STORE_ERRORS, ValkeyClient
from trilemma.net.url import NetError

PRICES = {"price_input": 1000, "price_output": 10_000}  # a scripted reply costs $0.037
ANSWER = AssistantAnswer(content="An answer.")


@pytest.fixture
def silent_port():
    """A port that never answers a connection, because its queue of them is full."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener, contextlib.ExitStack() as stack:
        for _ in range(3):
            filler = stack.enter_context(socket.socket())
            filler.setblocking(False)
            filler.connect_ex(listener.getsockname())
        yield listener.getsockname()[1]


@pytest.fixture
def ports(monkeypatch):
    """The name localhost leads to these ports of 127.0.0.1, in this order."""
    listed = []
    real = uvloop.Loop.getaddrinfo

    async def look_up(loop, host, port, **options):
        if host != "localhost":
            return await real(loop, host, port, **options)
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", number)) for number in listed]

    monkeypatch.setattr(uvloop.Loop, "getaddrinfo", look_up, raising=False)
    return listed


def admin(server, *command):
    with valkey.Valkey(port=server.port) as client:
        return client.execute_command(*command)


def is_replicating(server):
    with valkey.Valkey(port=server.port) as client:
        return client.info("replication").get("master_link_status") == "up"


def spent(gateway):
    return gateway.metric("spent_usd", name="a", period="month")


async def first_success(store, *command):
    async with asyncio.timeout(30):
        while True:
            with contextlib.suppress(*STORE_ERRORS):
                return (await store.execute(command))[0]
            await asyncio.sleep(0.05)


def test_a_backends_silent_addresses_are_passed_over(serve, gateway, ports, silent_port):
    ports += [silent_port, free_port(), int(serve().url.rpartition(":")[2])]
    assert gateway(pool("p", "http://localhost:1")).chat().status == 200


def test_a_backend_without_a_live_address_is_an_error(tmp_path, monkeypatch, ports, silent_port):
    monkeypatch.setattr("trilemma.gateway.upstream.CONNECT_TIMEOUT_S", 0.3)
    (tmp_path / "gateway.toml").write_text(pool("p", "http://localhost:1"))
    upstream = Upstream(load_gateway(tmp_path / "gateway.toml", {}).setup.pools[0].backends[0], None, time.monotonic)
    for listed, words in (([silent_port, free_port()], "in time"), ([free_port(), free_port()], "refused")):
        ports[:] = listed
        with pytest.raises(NetError) as raised:
            uvloop.run(upstream.connect())
        assert words in raised.value.message


def test_a_race_leaves_no_socket_and_no_reference_cycle_however_it_ends(ports, silent_port):
    async def dial(turns):
        task = asyncio.create_task(Dialer().connect("localhost", 1, 0.002))
        for turn in range(turns):
            await asyncio.sleep(0.001 if turn > 15 else 0)
        was_cancelled = task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() == was_cancelled
        if not was_cancelled and task.exception() is None:
            task.result().close()

    async def count_leftovers(live_port):
        closed_port = free_port()
        await asyncio.sleep(0.01)
        descriptors = psutil.Process().num_fds()
        gc.collect()
        for listed in ([closed_port], [closed_port] * 2, [silent_port] * 2, [silent_port, closed_port, live_port]):
            ports[:] = listed
            for turns in range(25):
                await dial(turns)
        await asyncio.sleep(0.01)
        return psutil.Process().num_fds() - descriptors, gc.collect()

    gc.disable()
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            sockets, garbage = uvloop.run(count_leftovers(listener.getsockname()[1]))
    finally:
        gc.enable()
    assert sockets <= 1  # the loop keeps one descriptor in reserve from its first connection on
    assert garbage == 0


@needs_valkey
def test_valkeys_silent_frozen_and_read_only_addresses_are_passed_over(started, ports, silent_port):
    primary = started(ValkeyServer())
    replica = started(ValkeyServer("--replicaof", "127.0.0.1", str(primary.port)))
    frozen = started(ValkeyServer())
    frozen.process.send_signal(signal.SIGSTOP)

    async def write(*listed):
        ports[:] = listed
        store = ValkeyClient("valkey://localhost", None, None, 2 if frozen.port not in listed else 0.3)
        if frozen.port in listed:
            with pytest.raises(TimeoutError):
                await store.execute(("PING",))
            reply = await first_success(store, "INCR", "n")
        else:
            (reply,) = await store.execute(("INCR", "n"))
        await store.close()
        return reply

    assert uvloop.run(write(silent_port, replica.port, primary.port)) == 1
    assert uvloop.run(write(frozen.port, primary.port)) == 2


@needs_valkey
def test_tls_checks_the_name_and_the_login_and_database_are_used(started, ports, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path("server.pem")
    ports.append(free_port())
    tls = ["--tls-port", str(ports[0]), "--tls-cert-file", "server.pem", "--tls-key-file", "server.pem"]
    login = ["--user", "ada", "on", ">secret", "~*", "+@all", "-cluster"]
    server = started(ValkeyServer(*tls, "--tls-auth-clients", "no", *login))

    async def write(host, ca):
        store = ValkeyClient(f"valkeys://ada@{host}:{ports[0]}/3", "secret", ca, 10)
        replies = await store.execute(("SET", "k", "v"), ("ACL", "WHOAMI"))
        await store.close()
        return replies

    assert uvloop.run(write("localhost", str(tmp_path / "ca.pem"))) == [b"OK", b"ada"]
    with valkey.Valkey(port=server.port, db=3) as client:
        assert client.get("k") == b"v"
    for host, ca in (("127.0.0.1", str(tmp_path / "ca.pem")), ("localhost", None)):
        with pytest.raises(STORE_ERRORS, match=r"(?i)certificate"):
            uvloop.run(write(host, ca))


@pytest.mark.slow
@needs_valkey
def test_spending_survives_a_failover_to_a_replica_that_lags(serve, started, gateway, ports):
    primary = started(ValkeyServer("--repl-diskless-sync-delay", "0"))
    replica = started(ValkeyServer("--replicaof", "127.0.0.1", str(primary.port)))
    until(lambda: is_replicating(replica))
    ports.append(primary.port)
    parts = [pool("p", serve(), **PRICES), section("tenants.a", budget="9usd/month")]
    parts.append(section("valkey", url="valkey://localhost", timeout="5s"))
    staying = gateway(*parts, folder="staying")
    leaving = gateway(*parts, folder="leaving")
    assert staying.chat("a", max_tokens=3).status == 200
    until(lambda: admin(replica, "KEYS", "*:spent:tenant:a:*"))
    admin(replica, "REPLICAOF", "NO", "ONE")
    assert [leaving.chat("a", max_tokens=3).status for _ in range(3)] == [200] * 3
    leaving.stop()
    until(lambda: spent(staying) == 0.148)
    ports[:] = [replica.port]
    admin(primary, "REPLICAOF", "127.0.0.1", replica.port)  # its clients stay connected
    newcomer = gateway(*parts, folder="newcomer")
    assert staying.chat("a", max_tokens=3).status == 200
    until(lambda: (spent(staying), spent(newcomer)) == (0.185, 0.185))
    assert staying.metric("valkey_up") == 1


@pytest.fixture
def cluster(started):
    """Three nodes: one without slots, a primary that has them all, and its replica."""
    nodes = []
    for number in range(3):
        bus_port = free_port()
        flags = ["--cluster-enabled", "yes", "--cluster-config-file", f"nodes-{number}.conf"]
        flags += ["--cluster-port", str(bus_port), "--repl-diskless-sync-delay", "0", "--cluster-node-timeout", "5000"]
        nodes.append(started(ValkeyServer(*flags, "--dbfilename", f"dump-{number}.rdb")))
        for other in nodes[:-1]:
            admin(other, "CLUSTER", "MEET", "127.0.0.1", nodes[-1].port, bus_port)
    empty, primary, replica = nodes
    admin(primary, "CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    until(lambda: all(b"cluster_state:ok" in admin(node, "CLUSTER", "INFO") for node in nodes))
    admin(replica, "CLUSTER", "REPLICATE", admin(primary, "CLUSTER", "MYID"))
    until(lambda: is_replicating(replica))
    admin(primary, "SET", "replicated", "yes")  # a replica is listed only once it has data
    until(lambda: str(replica.port) in str(admin(primary, "CLUSTER", "SLOTS")))
    return empty, primary, replica


@needs_valkey
@pytest.mark.slow
def test_spending_and_the_cache_follow_a_cluster_through_a_failover(serve, gateway, cluster):
    empty, primary, replica = cluster
    parts = [pool("p", serve(), **PRICES), section("tenants.a", budget="9usd/month")]
    redirected = gateway(*parts, section("valkey", url=empty.url, timeout="5s"), folder="redirected")
    direct = gateway(*parts, section("valkey", url=primary.url, timeout="5s"), folder="direct")

    async def share_an_answer(sender, received, text):
        async with asyncio.timeout(30):
            while text not in [entry.key for entry in received]:
                sender.send(CacheEntry(key=text, scope="", tenant="", edition="", made_unix=time.time(), answer=ANSWER))
                await asyncio.sleep(0.1)

    async def fail_over():
        received = []
        cache = CacheSettings(deadline_s=1)
        sender = CacheReplicator(cache, ValkeyConnection(url=empty.url, timeout_s=5), "bot", lambda _: None)
        receiver = CacheReplicator(cache, ValkeyConnection(url=primary.url, timeout_s=5), "bot", received.append)
        tasks = [asyncio.create_task(shared.run()) for shared in (sender, receiver)]
        await share_an_answer(sender, received, "before")
        primary.stop()
        admin(replica, "CLUSTER", "FAILOVER", "TAKEOVER")
        await share_an_answer(sender, received, "after")
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    assert redirected.chat("a", max_tokens=3).status == 200
    until(lambda: spent(direct) == 0.037)
    assert redirected.log_lines == []
    uvloop.run(fail_over())
    assert [instance.chat("a", max_tokens=3).status for instance in (redirected, direct)] == [200, 200]
    until(lambda: (spent(redirected), spent(direct)) == (0.111, 0.111))
