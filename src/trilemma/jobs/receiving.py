"""Receives a server's spans over OTLP/HTTP on loopback, while a run lasts."""

import contextlib
import itertools
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from trilemma.errors import InputError
from trilemma.explain import otlp
from trilemma.explain.attributes import KNOWN
from trilemma.explain.documents import spans_in
from trilemma.net.connection import Inflater
from trilemma.net.listener import listen
from trilemma.net.server import DEFAULT_MAX_BODY, HttpRequest, serve_in_thread
from trilemma.net.url import NetError
from trilemma.records.manifest import Manifest, Notice
from trilemma.records.storage import SPANS_FILE
from trilemma.units import counted

_TEXT = {"content-type": "text/plain"}

_TRACING_FLAGS = {"vLLM": "--otlp-traces-endpoint", "SGLang": "--enable-trace --otlp-traces-endpoint"}


def _no_span_advice(url: str, manifest: Manifest) -> str:
    """vLLM and SGLang ignore OpenTelemetry's general variables, and add no path to the address that they get."""
    protocol = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf"
    engine = manifest.engine.name if manifest.engine else None
    if engine in _TRACING_FLAGS:
        fix = f"Start {engine} with {_TRACING_FLAGS[engine]} {url}/v1/traces, and with {protocol} in its environment"
    else:
        fix = (
            f"Give the server OTEL_EXPORTER_OTLP_ENDPOINT={url} and {protocol}. vLLM and SGLang take the address as "
            f"--otlp-traces-endpoint {url}/v1/traces, and SGLang needs --enable-trace too"
        )
    return f"No span arrived. {fix}; gRPC is not received."


class Receiver:
    """Building one takes the port. Only names, times and what is known about a call are kept, so no prompt is."""

    def __init__(self, port: int) -> None:
        self._listener: socket.socket = listen("127.0.0.1", port, "--otlp-port")
        self.url, self._count, self._refusals = f"http://127.0.0.1:{port}", 0, list[str]()

    @contextlib.contextmanager
    def during(self, folder: Path, manifest: Manifest) -> Iterator[None]:
        try:
            file = (folder / SPANS_FILE).open("ab", buffering=0)
        except OSError as error:
            raise InputError(f"cannot write {folder / SPANS_FILE}: {error.strerror}") from None
        with file, serve_in_thread(self._listener, lambda call: self._take(call, file)):
            yield
        if self._refusals:
            said = f"{counted(len(self._refusals), 'batch')} of spans could not be kept: {self._refusals[0]}."
            manifest.notices.append(Notice("spans_missing", said.replace("batchs", "batches")))
        elif not self._count:
            manifest.notices.append(Notice("spans_missing", _no_span_advice(self.url, manifest)))

    def _take(self, call: HttpRequest, file: IO[bytes]) -> None:
        """A server sends its metrics and logs to the same address, and those are dropped without a fuss."""
        if call.method != "POST" or not call.path.endswith(("/v1/traces", "/v1/metrics", "/v1/logs")):
            call.respond(404, _TEXT, b"POST spans to /v1/traces")
            return
        is_json = "json" in call.headers.get("content-type", "")
        try:
            if call.path.endswith("/v1/traces"):
                self._keep(call, file, is_json=is_json)
        except (ValueError, OverflowError, RecursionError, NetError, OSError) as error:
            self._refusals.append(str(error)[:200])
            call.respond(400, _TEXT, self._refusals[-1].encode(errors="replace"))
        else:
            call.respond(
                200, {"content-type": "application/json" if is_json else "application/x-protobuf"}, b"{}" * is_json
            )

    def _keep(self, call: HttpRequest, file: IO[bytes], *, is_json: bool) -> None:
        body = call.body
        packed = call.headers.get("content-encoding") in ("gzip", "deflate")
        if packed and len(body := Inflater().inflate(body, DEFAULT_MAX_BODY)) > DEFAULT_MAX_BODY:
            raise ValueError(f"it unpacks to over {DEFAULT_MAX_BODY // 10**6} MB")
        spans = [own for some in (spans_in if is_json else otlp.from_protobuf)(body, KNOWN) for own in some]
        file.write(b"".join(otlp.as_json(list(own)) for _, own in itertools.groupby(spans, lambda span: span.service)))
        self._count += len(spans)
