"""A small assistant, instrumented with OpenTelemetry's SDK, to try `trilemma explain` on. Its stages only sleep.

pip install opentelemetry-sdk opentelemetry-exporter-otlp-proto-http
python examples/traced_app.py &
trilemma bench http://127.0.0.1:8300 --model demo --rate 20 --requests 400 --warmup 0 --otlp-port 4318 --out run
trilemma explain run
"""

import argparse
import contextvars
import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.propagate import extract
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind

MEDIANS_MS = {"route": 60, "context": 15, "guardrail": 70, "search": 40, "rerank": 60, "model": 120}
TOKENS = 10
GAP_S = 0.005

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--port", type=int, default=8300)
parser.add_argument("--otlp-port", type=int, default=4318)
parser.add_argument("--guard-beside-retrieval", action="store_true", help="retrieval does not wait for the guardrail")
parser.add_argument("--rerank-half", action="store_true", help="rerank half as many passages, in half the time")
options = parser.parse_args()

provider = TracerProvider(resource=Resource({"service.name": "assistant"}))
exporter = OTLPSpanExporter(f"http://127.0.0.1:{options.otlp_port}/v1/traces")
provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=200))
span = provider.get_tracer("assistant").start_as_current_span
threads = ThreadPoolExecutor(256)
request_numbers = itertools.count()


def in_parallel(*steps):
    """Runs the steps in threads, each under the current span, and waits for all of them."""
    futures = [threads.submit(contextvars.copy_context().run, step) for step in steps]
    for future in futures:
        future.result()


class Assistant(BaseHTTPRequestHandler):
    """Routes a chat request while it prepares the context, and then streams an answer."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        rng = random.Random(next(request_numbers))
        self.times_s = {name: ms / 1000 * rng.lognormvariate(0, 0.4) for name, ms in MEDIANS_MS.items()}
        if options.rerank_half:
            self.times_s["rerank"] /= 2
        with span("POST /chat", extract(dict(self.headers)), SpanKind.SERVER):
            in_parallel(lambda: self.run_stage("route"), self.prepare)
            self.answer()

    def prepare(self):
        self.run_stage("context")
        if options.guard_beside_retrieval:
            in_parallel(lambda: self.run_stage("guardrail"), self.retrieve)
        else:
            self.run_stage("guardrail")
            self.retrieve()

    def retrieve(self):
        with span("retrieval"):
            self.run_stage("search")
            self.run_stage("rerank")

    def run_stage(self, stage):
        with span(stage):
            time.sleep(self.times_s[stage])

    def answer(self):
        """Streams the reply, inside a span that describes the model call."""
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": "demo",
            "gen_ai.input.messages": "a secret",
            "gen_ai.usage.input_tokens": 900,
            "gen_ai.usage.output_tokens": TOKENS,
        }
        pauses_s = [self.times_s["model"]] + [GAP_S] * (TOKENS - 1)
        with span("chat demo", attributes=attributes):
            for pause_s in pauses_s:
                time.sleep(pause_s)
                self.send_event({"choices": [{"delta": {"content": " word"}}]})
        usage = {"prompt_tokens": 900, "completion_tokens": TOKENS}
        self.send_event({"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage})
        self.wfile.write(b"0\r\n\r\n")

    def send_event(self, fields):
        data = f"data: {json.dumps(fields)}\n\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


ThreadingHTTPServer.request_queue_size = 128
with ThreadingHTTPServer(("127.0.0.1", options.port), Assistant) as server:
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
