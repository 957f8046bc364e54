"""The HTTP server with its default limits. The gateway's tests cover its stricter ones."""

import gzip
import http.client
import socket
import threading

import pytest

from trilemma.errors import InputError
from trilemma.net.server import DEFAULT_MAX_BODY, serve_in_thread
from trilemma.net.sockets import listen


def echo(request):
    request.respond(200, {}, request.body)


def connect(url):
    return socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=20)


def read_to_end(sock):
    with sock.makefile("rb") as source:
        return source.read()


def test_pipelined_requests_are_answered_in_order():
    post = b"POST / HTTP/1.1\r\ncontent-length: 1\r\n%b\r\n%b"
    with serve_in_thread(listen(), echo) as url, connect(url) as sock:
        sock.sendall(post % (b"", b"a") + post % (b"connection: close\r\n", b"b"))
        responses = read_to_end(sock).split(b"HTTP/1.1 200 OK")[1:]
    assert [response[-1:] for response in responses] == [b"a", b"b"]


def test_a_compressed_body_reaches_the_handler_as_it_came():
    body = gzip.compress(b"spans")
    with serve_in_thread(listen(), echo) as url:
        connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=20)
        connection.request("POST", "/", body, {"content-encoding": "gzip"})
        assert connection.getresponse().read() == body
        connection.close()


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"not HTTP\r\n\r\n", b"400"),
        (b"GET / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n", b"400"),
        (b"POST / HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % (DEFAULT_MAX_BODY + 1), b"413"),
    ],
)
def test_a_bad_request_is_rejected_and_its_connection_closed(data, status):
    with serve_in_thread(listen(), echo) as url, connect(url) as sock:
        sock.sendall(data)
        assert read_to_end(sock).split()[1] == status


def test_small_writes_are_not_delayed():
    def report_no_delay(request):
        sock = request._connection.transport.get_extra_info("socket")
        request.respond(200, {}, b"on" if sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY) else b"off")

    with serve_in_thread(listen(), report_no_delay) as url, connect(url) as sock:
        sock.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert read_to_end(sock).endswith(b"\r\non")


def test_a_client_that_never_reads_is_disconnected():
    is_disconnected = threading.Event()

    def flood(request):
        request.on_disconnect = is_disconnected.set
        request.start_stream({}, b"")
        for _ in range(40):
            request.write(bytes(10**6))

    with serve_in_thread(listen(), flood) as url, connect(url) as sock:
        sock.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert is_disconnected.wait(20)


def test_a_port_in_use_names_the_flag_to_change():
    with listen() as taken, pytest.raises(InputError, match="choose another --port"):
        listen(port=taken.getsockname()[1], flags="--port")
