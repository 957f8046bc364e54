"""Gateways on loopback: on a thread of the tests, or as the real command. Either must end with nothing held."""

import asyncio
import contextlib
import http.client
import json
import math
import re
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from tests import engines
from tests.servers import HEAD, chunk, delta, events_of
from trilemma.gateway.keys import create_key
from trilemma.gateway.startup import load_gateway
from trilemma.gateway.supervisor import Supervisor

HELLO = [{"role": "user", "content": "hi"}]
CHAT = "/v1/chat/completions"


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return found


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        return [json.loads(data) for data in re.findall(rb"(?m)^data: (\{.*)$", self.body)]

    @property
    def text(self):
        return "".join(c["delta"].get("content") or "" for event in self.events for c in event.get("choices", ()))

    @property
    def code(self):
        return (self.events[-1] if self.status == 200 else self.json)["error"]["code"]


class Held:
    """A backend's script that keeps each request, after `tokens` of its output, until it is let go."""

    def __init__(self, tokens=0):
        self.tokens = tokens
        self.go = threading.Event()
        self.open = 0
        self.left = 0

    def __call__(self, call):
        if self.tokens:
            call.send(HEAD + chunk(delta(content=" word")) * self.tokens)
        self.open += 1
        try:
            while not self.go.wait(0.005):
                call.sock.setblocking(False)
                with contextlib.suppress(BlockingIOError):
                    call.sock.recv(1)
                    call.hang_up()
        except Exception:
            self.left += 1
            raise
        finally:
            self.open -= 1
        call.sock.settimeout(60)
        head = b"" if self.tokens else HEAD
        call.send(head + b"".join(map(chunk, [*events_of(), b""])))


class GatewayClient:
    """What a client can do with any gateway."""

    def __init__(self, text, folder="."):
        self.file = Path(folder, "gateway.toml").absolute()
        self.file.parent.mkdir(exist_ok=True)
        self.file.write_text(text)
        names = re.findall(r"(?m)^\s*\[tenants\.(\w+)\]", text)
        keys_file = self.file.with_name("gateway-keys.json")
        self.keys = {name: create_key(keys_file, name, None)[1] for name in (*names, None)}

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def begin(self, method, path, body=None, tenant=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if tenant:
            headers["authorization"] = f"Bearer {self.keys.get(tenant, tenant)}"
        connection.request(method, path, json.dumps(body).encode() if isinstance(body, dict) else body, headers)
        return connection

    def send(self, *args, **more):
        return answer_of(self.begin(*args, **more))

    def open(self, tenant=None, headers=None, **fields):
        body = {"model": "m", "messages": HELLO, "stream": True} | fields
        return self.begin("POST", CHAT, body, tenant, **headers or {})

    def chat(self, *args, **fields):
        return answer_of(self.open(*args, **fields))

    def raw(self, *parts):
        with socket.create_connection(("127.0.0.1", self.port), timeout=20) as sock:
            for part in parts:
                sock.sendall(part)
            reply = http.client.HTTPResponse(sock)
            reply.begin()
            return Answer(reply.status, {n.lower(): v for n, v in reply.getheaders()}, reply.read())

    def metric(self, name, /, **labels):
        page = self.send("GET", "/metrics", tenant=self.keys[None]).body.decode()
        samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
        return sum(o.value for o in samples if o.name == f"trilemma_{name}" and labels.items() <= o.labels.items())

    def assert_nothing_is_held(self):
        until(lambda: not any(map(self.metric, ("in_flight", "waiting", "backend_in_flight", "reserved_usd"))))

    @property
    def records(self):
        files = sorted(self.file.parent.glob("runs/gateway/*/requests.jsonl"))
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def answer_of(connection):
    with contextlib.closing(connection):
        reply = connection.getresponse()
        return Answer(reply.status, {name.lower(): value for name, value in reply.getheaders()}, reply.read())


class Threaded(GatewayClient):
    """A gateway on a thread of the test's own process."""

    def __init__(self, text, folder=".", loop=None):
        super().__init__(text, folder)
        self.said = []
        self._faults = []
        self._loop = loop or uvloop.new_event_loop()
        self.hub = Supervisor(self._load(), self._load, self.said.append, loop.time if loop else time.monotonic)
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self._loop.set_exception_handler(lambda _, context: self._faults.append(context))
        self._thread = threading.Thread(target=self._run, args=[listener], daemon=True)
        self._thread.start()
        until(self.hub.is_serving.is_set)

    def reload(self, text):
        before = len(self.said)
        self.file.write_text(text)
        self._loop.call_soon_threadsafe(self.hub.reload)
        return until(lambda: next((line for line in self.said[before:] if "eloaded" in line), None))

    def take_exceptions(self):
        """Returns and forgets those that the gateway has reported, which would otherwise fail the test."""
        exceptions = [context["exception"] for context in self._faults]
        self._faults.clear()
        return exceptions

    @property
    def worker(self):
        (link,) = self.hub._workers
        return link.to_worker.__self__

    def stop(self):
        """Returns the records."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self.hub.stop)
            self._loop.call_soon_threadsafe(self.hub.stop)
            self._thread.join(30)
        dispatcher = self.hub.dispatcher
        assert (self._faults, self._thread.is_alive(), dispatcher.tickets, len(dispatcher.queue)) == ([], False, {}, 0)
        assert not any(account.in_flight or account.reserved_usd for account in dispatcher.ledger.accounts.values())
        assert not any(
            backend.tickets or backend.breaker.probes for pool in dispatcher.groups.values() for backend in pool.members
        )
        return self.records

    def _load(self):
        return load_gateway(self.file, {})

    def _run(self, listener):
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self.hub.run(listener))


class _VirtualSelector(selectors.DefaultSelector):
    """Jumps to the next timer in place of waiting for it, but only when no socket is ready, and not past `until_s`."""

    def __init__(self):
        super().__init__()
        self.now_s = 1000.0
        self.until_s = self.now_s
        self.arrived = threading.Event()

    def run_for(self, seconds, arrived):
        self.until_s += seconds
        self.arrived = arrived

    def select(self, timeout=None):
        ready = super().select(0)
        if ready or timeout == 0:
            return ready
        if timeout is not None and self.now_s < self.until_s:
            self.now_s = min(self.until_s, self.now_s + timeout)
            return []
        self.arrived.set()
        return super().select(None)


class VirtualTimeGateway(Threaded):
    """A gateway with real sockets whose clock stands still until `advance` is called.

    Loopback delivers at once, so the gateway reads all that was sent before that call at the time before it.
    Its pools should have `health="none"`, since a backend's thread cannot answer a check in no time.
    """

    def __init__(self, text):
        self._time = _VirtualSelector()
        loop = asyncio.SelectorEventLoop(self._time)
        loop.time = lambda: self._time.now_s
        super().__init__(text, loop=loop)

    def advance(self, seconds):
        """Lets this much time pass, with all timers on the way. Any thread may call it."""
        arrived = threading.Event()
        self._loop.call_soon_threadsafe(self._time.run_for, seconds, arrived)
        assert arrived.wait(60)

    def start_draining(self):
        self._loop.call_soon_threadsafe(self.hub.stop)

    def stop(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop_at_once)
            self._thread.join(30)
        return super().stop()

    def _stop_at_once(self):
        self.hub.stop()
        self.hub.stop()
        self._time.until_s = math.inf


class Spawned(GatewayClient):
    """A gateway as the real command."""

    def __init__(self, text, *flags, folder="."):
        super().__init__(text, folder)
        self.flags = flags
        self.log = self.file.with_name("gateway.log")
        self.start()

    def start(self):
        command = [sys.executable, "-m", "trilemma", "serve", *(self.flags or [self.file]), "--port", "0"]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        with self.process.stdout:
            line = self.process.stdout.readline()
        assert line, self.log.read_text()
        self.port = int(line.rpartition(":")[2])

    def stop(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
            assert self.process.wait(40) == 0
        assert "Traceback" not in self.log.read_text(), self.log.read_text()
        return self.records


class Valkey:
    PROGRAM = engines.FOLDER / "valkey/bin/valkey-server"

    def __init__(self, *flags):
        self.port = engines.free_port()
        self._flags = flags
        self.url = f"valkey://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *self._flags]
        self.process = subprocess.Popen([self.PROGRAM, *flags], stdout=subprocess.DEVNULL)
        until(self._accepts)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _accepts(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True


def pool(name, *servers, **settings):
    lines = [f"[pools.{name}]", f"urls = {json.dumps([getattr(server, 'url', server) for server in servers])}"]
    return "\n".join([*lines, *(f"{key} = {_toml(value)}" for key, value in settings.items()), ""])


def section(name, **settings):
    return "\n".join([f"[{name}]", *(f"{key} = {_toml(value)}" for key, value in settings.items()), ""])


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(inner)}" for key, inner in value.items()) + "}"
    return json.dumps(value)
