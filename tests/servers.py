"""HTTP servers on loopback that send exactly the bytes that a test scripts, and the pieces of a chat stream."""

import contextlib
import json
import select
import socket
import socketserver
import threading
import time

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
DONE = b"data: [DONE]\n\n"
LAST_CHUNK = b"0\r\n\r\n"


def event(**fields):
    """Returns a server-sent event that holds the fields as JSON."""
    return b"data: %b\n\n" % json.dumps(fields, ensure_ascii=False).encode()


def delta(finish=None, **fields):
    """Returns a chat event with one delta."""
    return event(choices=[{"index": 0, "delta": fields, "finish_reason": finish}])


def usage(prompt=7, completion=3, **more):
    """Returns the chat event that reports usage."""
    return event(choices=[], usage={"prompt_tokens": prompt, "completion_tokens": completion, **more})


def chunk(data):
    """Frames bytes as one chunk of an HTTP body."""
    return b"%x\r\n%b\r\n" % (len(data), data)


def events_of(tokens=3, prompt=7):
    """Returns the events of a complete chat reply."""
    words = [delta(content=" word")] * tokens
    return [delta(role="assistant", content=""), *words, delta("stop"), usage(prompt, tokens), DONE]


class HangUpError(Exception):
    """Ends a connection without another byte."""


class Call:
    """One request that a server received, with the means to answer it."""

    def __init__(self, sock, line, headers, body, number):
        self.sock = sock
        self.headers = headers
        self.body = body
        self.number = number
        self.method, self.target, _ = line.split()
        self.send = sock.sendall

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def prompt(self):
        return self.json["messages"][-1]["content"]

    def stream(self, events=None, gap=0.0, end=True):
        """Sends events `gap` seconds apart, by default those of a short reply. `end=False` leaves the body open."""
        if events is None:
            events = events_of()
        self.send(HEAD)
        for data in events:
            time.sleep(gap)
            self.send(chunk(data))
        if end:
            self.send(LAST_CHUNK)

    def answer(self, status, body, **headers):
        """Sends a complete reply. A body that is not bytes is sent as JSON."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
        self.send(f"HTTP/1.1 {status} X\r\ncontent-length: {len(data)}\r\n{lines}\r\n".encode() + data)

    def hang_up(self):
        raise HangUpError

    def wait_for_client_to_leave(self):
        """Blocks until the client closes the connection."""
        self.sock.recv(1)
        self.hang_up()


class _ThreadedServer(socketserver.ThreadingTCPServer):
    """Serves each connection in a thread, on a free port, while its `with` block lasts."""

    daemon_threads = True
    block_on_close = False
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.port = self.server_address[1]
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, sock, _):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.settimeout(60)
        with contextlib.suppress(OSError, HangUpError):
            self.handle_connection(sock)


def _read_request_head(source):
    """Returns the request line and the headers."""
    line = source.readline().decode("latin-1")
    if len(line.split()) != 3:
        raise HangUpError
    headers = {}
    while header := source.readline().strip():
        name, _, value = header.decode().partition(":")
        headers[name.lower()] = value.strip()
    return line, headers


class Scripted(_ThreadedServer):
    """A model server that answers each POST with `script(call)`, and keeps every call.

    `models` is the list of models that a GET returns, or a script that answers each GET.
    """

    def __init__(self, script=Call.stream, models=("m",), tls=None):
        super().__init__()
        self.script = script
        self.models = models
        self.tls = tls
        scheme = "https" if tls else "http"
        self.url = f"{scheme}://127.0.0.1:{self.port}"
        self.calls = []
        self.gets = []
        self.connections = 0
        self.in_flight = 0
        self.peak = 0

    def handle_connection(self, sock):
        self.connections += 1
        if self.tls:
            sock = self.tls.wrap_socket(sock, server_side=True)
        with sock, sock.makefile("rb") as source:
            while True:
                line, headers = _read_request_head(source)
                body = source.read(int(headers.get("content-length", 0)))
                self._answer(Call(sock, line, headers, body, number=0))

    def _answer(self, call):
        if call.method == "GET":
            self.gets.append(call)
            if callable(self.models):
                return self.models(call)
            return call.answer(200, {"data": [{"id": name} for name in self.models]})
        with self.lock:
            call.number = len(self.calls)
            self.calls.append(call)
        return self.script(call)

    @contextlib.contextmanager
    def counted(self):
        """Counts a request as in flight during the block, and keeps the peak."""
        with self.lock:
            self.in_flight += 1
            self.peak = max(self.peak, self.in_flight)
        yield
        with self.lock:
            self.in_flight -= 1


class Proxy(_ThreadedServer):
    """An HTTP proxy that tunnels every CONNECT to one port of this machine, whatever host it names."""

    def __init__(self, to_port, status=200):
        super().__init__()
        self.to_port = to_port
        self.status = status
        self.seen = []

    def handle_connection(self, sock):
        with sock.makefile("rb") as source:
            self.seen.append(_read_request_head(source))
        sock.sendall(b"HTTP/1.1 %d Whatever\r\n\r\n" % self.status)
        with socket.create_connection(("127.0.0.1", self.to_port)) as upstream:
            while self.status == 200:
                readable, _, _ = select.select([sock, upstream], [], [], 20)
                if not readable:
                    return
                data = readable[0].recv(65536)
                if not data:
                    return
                receiver = upstream if readable[0] is sock else sock
                receiver.sendall(data)


@contextlib.contextmanager
def closed_port():
    """Yields a port that refuses connections. It stays bound, so that no other server can take it."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield sock.getsockname()[1]
