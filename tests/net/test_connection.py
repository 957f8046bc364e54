"""The HTTP client against servers that misbehave in every way, through `trilemma bench`."""

import gzip
import itertools
import json
import select
import socket
import ssl
import struct
import sys
import time
import zlib

import pytest
import trustme

from tests.servers import DONE, HEAD, LAST_CHUNK, Call, Proxy, chunk, closed_port, delta, event, events_of
from trilemma.net.url import Url, find_proxy

BODY = b"".join(events_of())
WORD = delta(content="word")


@pytest.fixture
def tls(tmp_path):
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1", "llm.test").configure_cert(context)
    return context


def then_hang_up(data):
    return lambda call: (call.send(data), call.hang_up())


def gzipped_stream(call):
    packer = zlib.compressobj(wbits=31)
    call.send(HEAD.replace(b"\r\n\r\n", b"\r\ncontent-encoding: gzip\r\n\r\n"))
    for data in events_of():
        call.send(chunk(packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH)))
    call.send(chunk(packer.flush()) + LAST_CHUNK)


def reset_midway(call):
    call.send(b"HTTP/1.1 200 OK\r\n\r\n" + WORD + delta("stop"))
    call.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    call.hang_up()


GOOD = {
    "gzip stream": gzipped_stream,
    "gzip in two members": lambda c: c.answer(
        200, gzip.compress(BODY[:50]) + gzip.compress(BODY[50:]), content_encoding="gzip"
    ),
    "ended by closing": then_hang_up(b"HTTP/1.0 200 OK\r\n\r\n" + BODY),
    "byte by byte": lambda call: [call.send(bytes([byte])) for byte in HEAD + chunk(BODY) + LAST_CHUNK],
    "early hints": lambda call: (call.send(b"HTTP/1.1 103 Hints\r\nlink: x\r\n\r\n"), call.stream()),
    "no end mark": lambda call: call.stream(events_of()[:-1]),
    "closed after the end mark": then_hang_up(HEAD + chunk(BODY)),
    "left open after the end mark": lambda call: (call.stream(gap=0.005, end=False), call.wait_for_client_to_leave()),
    "junk after the reply": then_hang_up(HEAD + chunk(BODY) + LAST_CHUNK + b"junk"),
    "closed after each reply": then_hang_up(HEAD + chunk(BODY) + LAST_CHUNK),
}


@pytest.mark.parametrize("way", ["kernel", "clock", "tls"])
def test_every_good_reply_succeeds_in_one_run(serve, bench, tls, way):
    scripts = list(GOOD.values())
    server = serve(lambda call: scripts[call.number](call), tls=tls if way == "tls" else None)
    flags = "--ca ca.pem" if way == "tls" else f"--timestamps {way}"
    records = bench(server.url, f"--requests {len(scripts)} {flags}").records
    outcomes = [(record["error"], record["output_tokens"], len(record["gaps_us"])) for record in records]
    assert dict(zip(GOOD, outcomes, strict=True)) == dict.fromkeys(GOOD, (None, 3, 2))
    assert len(server.calls) == len(scripts)


@pytest.mark.slow
@pytest.mark.parametrize("name", GOOD)
@pytest.mark.parametrize("way", ["kernel", "clock", "tls"])
def test_replies_that_succeed(serve, bench, tls, name, way):
    server = serve(GOOD[name], tls=tls if way == "tls" else None)
    count = 1 if "left open" in name else 2
    run = bench(server.url, f"--requests {count} " + ("--ca ca.pem" if way == "tls" else f"--timestamps {way}"))
    assert run.at("requests.ok") == count
    assert run.at("tokens.output") == 3 * count
    assert run.at("latency_ms.itl.count") == 2 * count
    assert len(server.calls) == count


BAD = {
    "cut in the stream": (then_hang_up(HEAD + chunk(WORD)), "cut"),
    "cut after the finish reason": (then_hang_up(HEAD + chunk(WORD + delta("stop"))), "cut"),
    "reset": (reset_midway, "cut"),
    "shorter than its length": (then_hang_up(b'HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{"choices"'), "cut"),
    "no reply": (Call.hang_up, "cut"),
    "error in a long stream": (
        lambda c: c.stream([WORD] * 9 + [event(error="x")] + [WORD] * 50, 0.002),
        "stream_error",
    ),
    "error, then silence": (lambda c: c.stream([WORD] * 3 + [event(error="x")], 0.01, end=False), "stream_error"),
    "empty": (lambda call: call.answer(200, b""), "empty"),
    "not HTTP": (then_hang_up(b"SSH-2.0-x\r\n"), "malformed"),
    "damaged gzip": (lambda call: call.answer(200, b"nonsense", content_encoding="gzip"), "malformed"),
    "redirect": (lambda call: call.answer(302, b"", location="/elsewhere"), "not_found"),
    "overloaded": (lambda call: call.answer(503, b"busy"), "server_error"),
    "endless stream": (lambda call: call.stream(itertools.repeat(WORD, 10**6)), "too_large"),
    "endless header": (lambda call: call.send(b"HTTP/1.1 200 OK\r\nx: " + b"x" * 10**7), "too_large"),
    "endless trailer": (lambda call: call.send(HEAD + chunk(WORD) + b"0\r\nx: " + b"x" * 10**7), "too_large"),
    "half a character in an error": (
        lambda c: c.stream([b'data: {"choices":[{"error":"\\ud83d"}]}\n\n']),
        "stream_error",
    ),
    "endless refusal": (lambda call: call.send(b"HTTP/1.1 500 X\r\n\r\n" + b"x" * 10**7), "server_error"),
    "gzip bomb": (lambda c: c.answer(200, gzip.compress(b":" + bytes(10**7)), content_encoding="gzip"), "too_large"),
}


def test_every_bad_reply_fails_by_its_cause_in_one_run(serve, bench):
    """A good reply comes before each, so that the run does not stop early."""
    scripts = []
    for script, _ in BAD.values():
        scripts += [then_hang_up(HEAD + chunk(BODY)), script]
    server = serve(lambda call: scripts[call.number](call))
    errors = [record["error"] for record in bench(server.url, f"--requests {len(scripts)} --max-reply 200kB").records]
    assert errors[::2] == [None] * len(BAD)
    assert dict(zip(BAD, errors[1::2], strict=True)) == {name: error for name, (_, error) in BAD.items()}
    assert len(server.calls) == len(scripts)


@pytest.mark.slow
@pytest.mark.parametrize("name", BAD)
def test_replies_that_fail(serve, bench, name):
    server = serve(BAD[name][0])
    run = bench(server.url, "--requests 1 --max-reply 200kB")
    assert run.code == 4
    assert run.at("requests.failures") == {BAD[name][1]: 1}
    assert run.at("latency_ms.e2e.p50") is None
    assert len(server.calls) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether the server read the request")
@pytest.mark.parametrize("secure", [False, True])
def test_a_request_is_sent_again_only_if_the_server_never_read_it(serve, bench, tls, secure):
    def closes_unread(call):
        call.stream()
        select.select([call.sock], [], [], 5)
        call.sock.close()
        call.hang_up()

    def drops_the_second(call):
        return call.hang_up() if call.number else call.stream()

    stale, dropping = (serve(script, tls=tls if secure else None) for script in (closes_unread, drops_the_second))
    assert [r["error"] for r in bench(stale.url, "--requests 2 --ca ca.pem").records] == [None, None]
    assert [r["error"] for r in bench(dropping.url, "--requests 2 --ca ca.pem").records] == [None, "cut"]
    assert len(stale.calls) == len(dropping.calls) == 2


def test_a_server_that_works_on_a_request_and_resets_has_failed(serve, bench):
    def script(call):
        if call.number == 0:
            return call.stream()
        time.sleep(0.05)
        call.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return call.hang_up()

    assert [record["error"] for record in bench(serve(script).url, "--requests 2").records] == [None, "cut"]


@pytest.mark.slow
def test_waiting_out_an_open_body_is_not_send_lag(serve, bench):
    run = bench(serve(GOOD["left open after the end mark"]).url, "--requests 2")
    assert run.at("generator.send_lag_ms.max") < 900


def test_the_timeout_bounds_a_whole_request_and_what_came_is_still_charged(serve, bench):
    server = serve(lambda call: call.stream([WORD] * 1000, gap=0.02))
    [record] = bench(server.url, "--requests 1 --timeout 500ms").records
    assert record["error"] == "timeout"
    assert record["e2e_ms"] == 500
    assert record["tokens_estimated"]
    assert record["output_tokens"] == len(record["gaps_us"]) + 1 > 1


@pytest.mark.parametrize("secure", [False, True])
def test_a_request_larger_than_the_socket_buffers_arrives_whole(serve, bench, tls, secure):
    server = serve(tls=tls if secure else None)
    assert bench(server.url, "--requests 1 --input-tokens 2M --ca ca.pem").code == 0
    assert server.calls[0].json["messages"][0]["content"].count(" ") == 2 * 10**6 - 1


@pytest.mark.parametrize("way", ["kernel", "clock", "tls"])
def test_no_event_is_timed_before_it_was_written_or_out_of_place(serve, bench, tls, way):
    """Clocks are compared for order only: how close they are is a benchmark."""
    written = []

    def script(call):
        arrived = time.perf_counter()
        call.send(HEAD)
        for position in range(80):
            time.sleep(0.3 if position == 50 else 0.002)
            written.append((time.perf_counter() - arrived) * 1000)
            call.send(chunk(WORD))
        call.send(chunk(delta("stop") + DONE) + LAST_CHUNK)

    server = serve(script, tls=tls if way == "tls" else None)
    run = bench(server.url, "--requests 1 " + ("--ca ca.pem" if way == "tls" else f"--timestamps {way}"))
    [record] = run.records
    seen = list(itertools.accumulate((gap / 1000 for gap in record["gaps_us"]), initial=record["ttft_ms"]))
    assert all(seen_ms >= written_ms for seen_ms, written_ms in zip(seen, written, strict=True))
    assert record["gaps_us"].index(max(record["gaps_us"])) == 49
    assert run.at("generator.timestamps") == ("kernel" if way != "clock" and sys.platform == "linux" else "clock")


@pytest.mark.slow
def test_tls_is_verified_and_timed(serve, bench, tls):
    server = serve(tls=tls)
    refused = bench(server.url)
    assert (refused.code, server.calls) == (4, [])
    assert "--ca" in refused.warnings["tls"]
    misnamed = bench(server.url.replace("127.0.0.1", "localhost"), "--requests 1 --ca ca.pem")
    assert "host name" in misnamed.warnings["tls"]
    trusted = bench(server.url, "--requests 3 --ca ca.pem")
    assert trusted.at("requests.ok") == 3
    assert trusted.at("connection_ms.tls.count") == 1


def test_https_to_a_plain_server_names_the_fix(serve, bench):
    server = serve()
    server.handle_connection = lambda sock: sock.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
    assert "use http://" in bench(server.url.replace("http", "https")).warnings["tls"]


def test_https_goes_through_the_proxy(serve, cli, tls, monkeypatch, tmp_path):
    server = serve(tls=tls)
    with Proxy(server.port) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ssword@127.0.0.1:{proxy.port}")
        run = cli("bench https://llm.test --ca ca.pem --warmup 0 --requests 3 --out run --json")
    assert run.at("requests.ok") == 3
    assert {(line, headers["proxy-authorization"]) for line, headers in proxy.seen} == {
        ("CONNECT llm.test:443 HTTP/1.1\r\n", "Basic bWU6cEBzc3dvcmQ=")
    }
    assert "proxy-authorization" not in server.calls[0].headers
    assert "ssword" not in json.dumps(run.json) + (tmp_path / "run/run.json").read_text()


def test_a_proxy_that_refuses_or_is_down_is_named(serve, bench, monkeypatch):
    with Proxy(serve().port, status=407) as proxy, closed_port() as down:
        for port, message in ((proxy.port, "407"), (down, "cannot connect to the proxy")):
            monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{port}")
            assert message in bench("https://llm.test").warnings["proxy"]


@pytest.mark.parametrize(
    ("url", "no_proxy", "proxied"),
    [
        ("https://a.example", "", True),
        ("https://a.example", "other, .example", False),
        ("https://notexample", "example", True),
        ("https://a.example:8443", "a.example:8443", False),
        ("https://10.1.2.3", "10.0.0.0/8", False),
        ("https://a.example", "*", False),
        ("http://a.example", "", True),
        ("http://localhost:8000", "", False),
    ],
)
def test_which_urls_use_the_proxy(url, no_proxy, proxied):
    environ = {"https_proxy": "http://proxy:1", "HTTP_PROXY": "proxy:1", "NO_PROXY": no_proxy}
    assert (find_proxy(Url.parse(url), environ) is not None) == proxied
