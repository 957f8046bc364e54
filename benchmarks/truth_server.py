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

TTFT_NS, GAP_NS = (int(ms) * 1_000_000 for ms in sys.argv[1:3] or (100, 10))
IDLE_EXIT_S = 600
SO_TIMESTAMPNS = 35
QUANTILES = 500  # few enough for the answer to fit in one write


def chunk(rest: str) -> bytes:
    event = f'data: {{"id":"truth","object":"chat.completion.chunk","created":1,"model":"truth",{rest}}}\n\n'.encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def choice(delta: str, finish: str = "null") -> bytes:
    return chunk(f'"choices":[{{"index":0,"delta":{delta},"finish_reason":{finish}}}]')


HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
NOT_FOUND = b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n"
OPENING = HEAD + choice('{"role":"assistant","content":""}')
TOKEN = choice('{"content":" the"}')
LAST_TOKEN = choice('{"content":" the"}', '"length"')
TEXT = chunk('"choices":[{"index":0,"text":" the","finish_reason":null}]')
LAST_TEXT = chunk('"choices":[{"index":0,"text":" the","finish_reason":"length"}]')


def closing(tokens: int, last_token: bytes = LAST_TOKEN) -> bytes:
    counts = f'"choices":[],"usage":{{"prompt_tokens":200,"completion_tokens":{tokens},"total_tokens":{200 + tokens}}}'
    return last_token + chunk(counts) + b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"


def quantiles(values_ns: array) -> list[float]:
    """In milliseconds, at the middle of each of QUANTILES equal shares."""
    ordered = sorted(values_ns)
    if not ordered:
        return []
    return [round(ordered[int((n + 0.5) * len(ordered) / QUANTILES)] / 1e6, 3) for n in range(QUANTILES)]


class Secured:
    """TLS on buffers, so that a request keeps the kernel's receive time."""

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
            return data and self.tls.read(size), *rest
        except ssl.SSLWantReadError:
            raise BlockingIOError from None
        finally:
            self.sock.send(self.outgoing.read())


class Stream:
    __slots__ = ("closing", "due", "last", "left", "send", "token")


class Server:
    def __init__(self) -> None:
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.listener.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)  # accepted sockets inherit both
        self.listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if sys.argv[3:] else None
        if self.context:
            self.context.load_cert_chain(sys.argv[3])
        self.poller = select.epoll()
        self.poller.register(self.listener, select.EPOLLIN)
        self.clients: dict[int, tuple[socket.socket, bytearray]] = {}
        # Every wait has one of two lengths, so each queue is in order of due time.
        self.starting: deque[Stream] = deque()
        self.running: deque[Stream] = deque()
        self.ttfts, self.gaps, self.arrivals, self.gaps_before = (array("q") for _ in range(4))

    def run(self) -> None:
        while True:
            self.write_due(self.starting, self.ttfts)
            self.write_due(self.running, self.gaps)
            dues = [queue[0].due for queue in (self.starting, self.running) if queue]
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
        for _ in range(64):
            if not queue or queue[0].due > (now := time.time_ns()):
                return
            stream = queue.popleft()
            stream.left -= 1
            try:
                stream.send(stream.token if stream.left else stream.closing)
            except OSError:
                continue
            measured.append(now - stream.last)
            if stream.left:
                stream.last = now
                stream.due = now + GAP_NS
                self.running.append(stream)

    def accept(self) -> None:
        sock = self.listener.accept()[0]
        sock.setblocking(False)
        self.clients[sock.fileno()] = Secured(sock, self.context) if self.context else sock, bytearray()
        self.poller.register(sock, select.EPOLLIN)

    def read(self, fd: int) -> None:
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
            asked = re.search(rb"/truth/(\d+)", head)
            reply = json.dumps(self.truth(int(asked[1])) if asked else {"data": [{"id": "truth"}]}).encode()
            sock.send(
                b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(reply) + reply
            )
            return
        if head.startswith(b"POST /tokenize"):  # vLLM's client asks, and does without
            sock.send(NOT_FOUND)
            return
        if not self.arrivals:
            print("a load has begun", flush=True)
        is_chat = not head.startswith(b"POST /v1/completions")
        seconds, nanoseconds = struct.unpack("ll", control[0][2]) if control else divmod(time.time_ns(), 10**9)
        stream = Stream()
        stream.send = sock.send
        stream.last = seconds * 10**9 + nanoseconds
        stream.due = stream.last + TTFT_NS
        stream.left = int(re.search(rb'"max_(?:completion_)?tokens": *(\d+)', body)[1])
        stream.token = TOKEN if is_chat else TEXT
        stream.closing = closing(stream.left, LAST_TOKEN if is_chat else LAST_TEXT)
        self.arrivals.append(stream.last)
        self.gaps_before.append(len(self.gaps))
        self.starting.append(stream)
        sock.send(OPENING if is_chat else HEAD)

    def truth(self, first: int) -> dict[str, object]:
        if first:
            del self.ttfts[:first], self.arrivals[:first], self.gaps[: self.gaps_before[first]]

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
        self.ttfts, self.gaps, self.arrivals, self.gaps_before = (array("q") for _ in range(4))
        return figures


if __name__ == "__main__":
    gc.disable()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server = Server()
    print(server.listener.getsockname()[1], flush=True)
    server.run()
