"""A chat and completions server that knows what it really did: first token after 100 ms, then one every 10 ms.

usage: truth_server.py [TTFT_MS GAP_MS [KEY_AND_CERTIFICATE.pem]]

A true TTFT runs from the kernel's receive time of the request to the writing of the first token.
It shares no code with the product, and runs only on Linux. It prints its port, and then a line when a load begins.
GET /truth/N gives its figures from the Nth request on, and forgets them all.
"""

import gc
import json
import math
import re
import resource
import select
import socket
import ssl
import struct
import sys
import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

IDLE_EXIT_S = 600
SO_TIMESTAMPNS = 35
QUANTILES = 500  # few enough for the answer to fit in one write


def chunk(rest: str) -> bytes:
    """Returns an HTTP chunk that holds one event with these further JSON fields."""
    event = f'data: {{"id":"truth","object":"chat.completion.chunk","created":1,"model":"truth",{rest}}}\n\n'.encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def choice(delta: str, finish: str = "null") -> bytes:
    """Returns the chunk of one chat delta."""
    return chunk(f'"choices":[{{"index":0,"delta":{delta},"finish_reason":{finish}}}]')


HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
JSON_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
NOT_FOUND = b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n"
OPENING = HEAD + choice('{"role":"assistant","content":""}')
TOKEN = choice('{"content":" the"}')
LAST_TOKEN = choice('{"content":" the"}', '"length"')
TEXT = chunk('"choices":[{"index":0,"text":" the","finish_reason":null}]')
LAST_TEXT = chunk('"choices":[{"index":0,"text":" the","finish_reason":"length"}]')


def closing(tokens: int, last_token: bytes = LAST_TOKEN) -> bytes:
    """Returns the end of a reply: its last token, its usage and [DONE]."""
    counts = f'"choices":[],"usage":{{"prompt_tokens":200,"completion_tokens":{tokens},"total_tokens":{200 + tokens}}}'
    return last_token + chunk(counts) + b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"


def quantiles(values_ns: array) -> list[float]:
    """Returns the value at the middle of each of QUANTILES equal shares, in milliseconds."""
    ordered = sorted(values_ns)
    if not ordered:
        return []
    return [round(ordered[int((n + 0.5) * len(ordered) / QUANTILES)] / 1e6, 3) for n in range(QUANTILES)]


def receive_time_ns(control: list) -> int:
    """Returns the kernel's receive time from a read's control messages, or the present time if there are none."""
    if not control:
        return time.time_ns()
    seconds, nanoseconds = struct.unpack("ll", control[0][2])
    return seconds * 10**9 + nanoseconds


class TlsSocket:
    """A socket that does TLS on memory buffers, so that a request keeps the kernel's receive time."""

    def __init__(self, sock: socket.socket, context: ssl.SSLContext) -> None:
        self.sock = sock
        self.incoming = ssl.MemoryBIO()
        self.outgoing = ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.incoming, self.outgoing, server_side=True)
        self.close = sock.close

    def send(self, data: bytes) -> None:
        self.tls.write(data)
        self.sock.send(self.outgoing.read())

    def recvmsg(self, size: int, control_size: int) -> tuple:
        data, *rest = self.sock.recvmsg(size, control_size)
        self.incoming.write(data)
        try:
            plaintext = self.tls.read(size) if data else b""
            return plaintext, *rest
        except ssl.SSLWantReadError:
            raise BlockingIOError from None
        finally:
            self.sock.send(self.outgoing.read())


@dataclass(slots=True)
class Stream:
    """A reply in progress."""

    send: Callable[[bytes], object]
    token: bytes
    closing: bytes
    tokens_left: int
    last_ns: int  # when the last token was written, or the request arrived
    due_ns: int


class Server:
    """Writes each token when it is due, on one thread, and notes when it really did."""

    def __init__(self, ttft_ms: str = "100", gap_ms: str = "10", certificate: str | None = None) -> None:
        self.ttft_ns = int(ttft_ms) * 1_000_000
        self.gap_ns = int(gap_ms) * 1_000_000
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.listener.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)  # accepted sockets inherit both
        self.listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.context = None
        if certificate:
            self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.context.load_cert_chain(certificate)
        self.poller = select.epoll()
        self.poller.register(self.listener, select.EPOLLIN)
        self.clients: dict[int, tuple[socket.socket, bytearray]] = {}
        # Every wait has one of two lengths, so each queue is in order of due time.
        self.starting: deque[Stream] = deque()
        self.running: deque[Stream] = deque()
        self.forget_times()

    def forget_times(self) -> None:
        """Starts the lists of times anew. All times are in nanoseconds."""
        self.ttfts = array("q")
        self.gaps = array("q")
        self.arrivals = array("q")
        self.gaps_before = array("q")  # for each request, how many gaps had been measured when it arrived

    def run(self) -> None:
        """Serves until it has been idle for IDLE_EXIT_S."""
        while True:
            self.write_due(self.starting, self.ttfts)
            self.write_due(self.running, self.gaps)
            dues = [queue[0].due_ns for queue in (self.starting, self.running) if queue]
            wait_s = max(0, min(dues) - time.time_ns()) / 1e9 if dues else IDLE_EXIT_S
            if select.select([self.poller], [], [], wait_s)[0]:
                for fd, _ in self.poller.poll(0):
                    if fd == self.listener.fileno():
                        self.accept()
                    else:
                        self.read(fd)
            elif not dues:
                return

    def write_due(self, queue: deque[Stream], measured: array) -> None:
        """Writes the tokens that are due, but at most 64, so that new requests are still read in time."""
        for _ in range(64):
            if not queue:
                return
            now = time.time_ns()
            if queue[0].due_ns > now:
                return
            stream = queue.popleft()
            stream.tokens_left -= 1
            try:
                stream.send(stream.token if stream.tokens_left else stream.closing)
            except OSError:
                continue
            measured.append(now - stream.last_ns)
            if stream.tokens_left:
                stream.last_ns = now
                stream.due_ns = now + self.gap_ns
                self.running.append(stream)

    def accept(self) -> None:
        """Accepts a connection."""
        sock = self.listener.accept()[0]
        sock.setblocking(False)
        connection = TlsSocket(sock, self.context) if self.context else sock
        self.clients[sock.fileno()] = (connection, bytearray())
        self.poller.register(sock, select.EPOLLIN)

    def read(self, fd: int) -> None:
        """Reads from a connection, and answers once its request is complete."""
        sock, request = self.clients[fd]
        try:
            data, control, _, _ = sock.recvmsg(65536, 32)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.clients.pop(fd)[0].close()
            return
        request += data
        head, whole, body = bytes(request).partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: *(\d+)", head)
        if not whole or (length and len(body) < int(length[1])):
            return
        request.clear()
        if head.startswith(b"GET"):
            self.answer_get(sock, head)
        elif head.startswith(b"POST /tokenize"):  # vLLM's client asks, and does without
            sock.send(NOT_FOUND)
        else:
            self.start_stream(sock, head, body, receive_time_ns(control))

    def answer_get(self, sock: socket.socket, head: bytes) -> None:
        """Sends the true figures for /truth/N, and the list of models for any other path."""
        first = re.search(rb"/truth/(\d+)", head)
        document = self.truth(int(first[1])) if first else {"data": [{"id": "truth"}]}
        body = json.dumps(document).encode()
        sock.send(JSON_HEAD % len(body) + body)

    def start_stream(self, sock: socket.socket, head: bytes, body: bytes, received_ns: int) -> None:
        """Sends a reply's headers, and schedules its first token."""
        if not self.arrivals:
            print("a load has begun", flush=True)
        is_chat = not head.startswith(b"POST /v1/completions")
        tokens = int(re.search(rb'"max_(?:completion_)?tokens": *(\d+)', body)[1])
        stream = Stream(
            send=sock.send,
            token=TOKEN if is_chat else TEXT,
            closing=closing(tokens, LAST_TOKEN if is_chat else LAST_TEXT),
            tokens_left=tokens,
            last_ns=received_ns,
            due_ns=received_ns + self.ttft_ns,
        )
        self.arrivals.append(received_ns)
        self.gaps_before.append(len(self.gaps))
        self.starting.append(stream)
        sock.send(OPENING if is_chat else HEAD)

    def truth(self, first: int) -> dict[str, object]:
        """Returns the figures from request number `first` on, and forgets all times."""
        if first:
            del self.ttfts[:first]
            del self.arrivals[:first]
            del self.gaps[: self.gaps_before[first]]

        def p99(values: array) -> float:
            return sorted(values)[math.ceil(0.99 * len(values)) - 1] / 1e6 if values else math.nan

        span_s = (max(self.arrivals, default=0) - min(self.arrivals, default=0)) / 1e9
        figures = {
            "requests": len(self.ttfts),
            "span_s": span_s,
            "ttft_p99": p99(self.ttfts),
            "itl_p99": p99(self.gaps),
            "ttft_quantiles": quantiles(self.ttfts),
            "itl_quantiles": quantiles(self.gaps),
        }
        self.forget_times()
        return figures


if __name__ == "__main__":
    gc.disable()
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    server = Server(*sys.argv[1:])
    print(server.listener.getsockname()[1], flush=True)
    server.run()
