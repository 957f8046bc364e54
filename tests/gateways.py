"""Runs gateways on loopback, on a thread or as the real command, and writes their settings.

A gateway on a thread checks, when it stops, that no slot or reservation has leaked.
"""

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
    """Waits until `condition` returns something true, and returns that."""
    deadline_s = time.monotonic() + seconds
    while True:
        if result := condition():
            return result
        assert time.monotonic() < deadline_s, "it never came true"
        time.sleep(0.01)


class HttpResponse(NamedTuple):
    """A whole response. Its headers' names are in lower case."""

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
        """The content of a stream's events, joined."""
        choices = [choice for event in self.events for choice in event.get("choices", ())]
        return "".join(choice["delta"].get("content") or "" for choice in choices)

    @property
    def code(self):
        """The error's code, from the body or from the last event of a stream."""
        document = self.events[-1] if self.status == 200 else self.json
        return document["error"]["code"]


class HeldBackend:
    """A backend's script that keeps each request, after `tokens` of its output, until it is released."""

    def __init__(self, tokens=0):
        self.tokens = tokens
        self.in_flight = 0
        self.disconnects = 0  # requests that the gateway gave up
        self._released = threading.Event()

    def release(self):
        """Lets every request end, now and from now on."""
        self._released.set()

    def __call__(self, call):
        if self.tokens:
            call.send(HEAD + chunk(delta(content=" word")) * self.tokens)
        self.in_flight += 1
        try:
            while not self._released.wait(0.005):
                call.sock.setblocking(False)
                with contextlib.suppress(BlockingIOError):
                    call.sock.recv(1)
                    call.hang_up()
        except Exception:
            self.disconnects += 1
            raise
        finally:
            self.in_flight -= 1
        call.sock.settimeout(60)
        headers = b"" if self.tokens else HEAD
        call.send(headers + b"".join(map(chunk, [*events_of(), b""])))


class GatewayClient:
    """Writes a gateway's settings and keys, and calls it. `keys[None]` is the operator's key."""

    def __init__(self, text, folder="."):
        self.file = Path(folder, "gateway.toml").absolute()
        self.file.parent.mkdir(exist_ok=True)
        self.file.write_text(text)
        tenants = re.findall(r"(?m)^\s*\[tenants\.(\w+)\]", text)
        keys_file = self.file.with_name("gateway-keys.json")
        self.keys = {}
        for tenant in (*tenants, None):
            _, self.keys[tenant] = create_key(keys_file, tenant, None)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def begin(self, method, path, body=None, tenant=None, **headers):
        """Sends a request, and returns its connection. `tenant` is a tenant's name, or a key itself."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if tenant:
            headers["authorization"] = f"Bearer {self.keys.get(tenant, tenant)}"
        connection.request(method, path, json.dumps(body).encode() if isinstance(body, dict) else body, headers)
        return connection

    def send(self, *args, **headers):
        """Sends a request as `begin` does, and reads the response."""
        return read_response(self.begin(*args, **headers))

    def open(self, tenant=None, headers=None, **fields):
        """Sends a chat request, streamed by default, and returns its connection."""
        body = {"model": "m", "messages": HELLO, "stream": True} | fields
        return self.begin("POST", CHAT, body, tenant, **headers or {})

    def chat(self, *args, **fields):
        """Sends a chat request as `open` does, and reads the response."""
        return read_response(self.open(*args, **fields))

    def raw(self, *parts):
        """Sends bytes as they are, and reads the response."""
        with socket.create_connection(("127.0.0.1", self.port), timeout=20) as sock:
            for part in parts:
                sock.sendall(part)
            response = http.client.HTTPResponse(sock)
            response.begin()
            return _read_whole(response)

    def metric(self, name, /, **labels):
        """Returns the sum of a metric's series that have these labels."""
        page = self.send("GET", "/metrics", tenant=self.keys[None]).body.decode()
        total = 0
        for family in text_string_to_metric_families(page):
            for sample in family.samples:
                if sample.name == f"trilemma_{name}" and labels.items() <= sample.labels.items():
                    total += sample.value
        return total

    def assert_nothing_is_held(self):
        until(lambda: not any(map(self.metric, ("in_flight", "waiting", "backend_in_flight", "reserved_usd"))))

    @property
    def records(self):
        files = sorted(self.file.parent.glob("runs/gateway/*/requests.jsonl"))
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def read_response(connection):
    """Reads a connection's response, and closes it."""
    with contextlib.closing(connection):
        return _read_whole(connection.getresponse())


def _read_whole(response):
    headers = {name.lower(): value for name, value in response.getheaders()}
    return HttpResponse(response.status, headers, response.read())


class ThreadedGateway(GatewayClient):
    """A gateway on a thread of the test's own process."""

    def __init__(self, text, folder=".", loop=None):
        super().__init__(text, folder)
        self.log_lines = []
        self._loop_errors = []
        self._loop = loop or uvloop.new_event_loop()
        clock = loop.time if loop else time.monotonic
        self.supervisor = Supervisor(self._load(), self._load, self.log_lines.append, clock)
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self._loop.set_exception_handler(lambda _, context: self._loop_errors.append(context))
        self._thread = threading.Thread(target=self._run, args=[listener], daemon=True)
        self._thread.start()
        until(self.supervisor.is_serving.is_set)

    def reload(self, text):
        """Reloads with these settings, and returns the line that the gateway logs about it."""
        before = len(self.log_lines)
        self.file.write_text(text)
        self._loop.call_soon_threadsafe(self.supervisor.reload)
        return until(lambda: next((line for line in self.log_lines[before:] if "eloaded" in line), None))

    def take_exceptions(self):
        """Returns and forgets the exceptions that the gateway has reported, which would otherwise fail the test."""
        exceptions = [context["exception"] for context in self._loop_errors]
        self._loop_errors.clear()
        return exceptions

    @property
    def worker(self):
        (link,) = self.supervisor._workers
        return link.to_worker.__self__

    def stop(self):
        """Stops at once, checks that nothing has leaked, and returns the records."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self.supervisor.stop)
            self._loop.call_soon_threadsafe(self.supervisor.stop)
            self._thread.join(30)
        dispatcher = self.supervisor.dispatcher
        assert self._loop_errors == []
        assert not self._thread.is_alive()
        assert dispatcher.tickets == {}
        assert len(dispatcher.queue) == 0
        assert not any(account.in_flight or account.reserved_usd for account in dispatcher.ledger.accounts.values())
        assert not any(backend.tickets or backend.breaker.probes for backend in dispatcher.backends())
        return self.records

    def _load(self):
        return load_gateway(self.file, {})

    def _run(self, listener):
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self.supervisor.run(listener))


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


class VirtualTimeGateway(ThreadedGateway):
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
        self._loop.call_soon_threadsafe(self.supervisor.stop)

    def stop(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop_at_once)
            self._thread.join(30)
        return super().stop()

    def _stop_at_once(self):
        self.supervisor.stop()
        self.supervisor.stop()
        self._time.until_s = math.inf


class SpawnedGateway(GatewayClient):
    """A gateway that runs as the real command, with a file of settings or else with `flags`."""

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


class ValkeyServer:
    """A real Valkey on a free port."""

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
        try:
            socket.create_connection(("127.0.0.1", self.port)).close()
        except OSError:
            return False
        return True


def pool(name, *servers, **settings):
    """Returns the TOML of a pool. Each of `servers` is a scripted server or a URL."""
    urls = [server if isinstance(server, str) else server.url for server in servers]
    return section(f"pools.{name}", urls=urls, **settings)


def section(name, **settings):
    """Returns the TOML of a table."""
    lines = [f"{key} = {_format_toml(value)}\n" for key, value in settings.items()]
    return f"[{name}]\n" + "".join(lines)


def _format_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_format_toml(inner)}" for key, inner in value.items()) + "}"
    return json.dumps(value)
