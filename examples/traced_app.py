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
    for running in [threads.submit(contextvars.copy_context().run, step) for step in steps]:
        running.result()


class Assistant(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        draw = random.Random(next(request_numbers)).lognormvariate
        self.times_s = {name: ms / 1000 * draw(0, 0.4) for name, ms in MEDIANS_MS.items()}
        if options.rerank_half:
            self.times_s["rerank"] /= 2
        with span("POST /chat", extract(dict(self.headers)), SpanKind.SERVER):
            in_parallel(lambda: self.work("route"), self.prepare)
            self.answer()

    def prepare(self):
        self.work("context")
        if options.guard_beside_retrieval:
            in_parallel(lambda: self.work("guardrail"), self.retrieve)
        else:
            self.work("guardrail")
            self.retrieve()

    def retrieve(self):
        with span("retrieval"):
            self.work("search")
            self.work("rerank")

    def work(self, stage):
        with span(stage):
            time.sleep(self.times_s[stage])

    def answer(self):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        call = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "demo", "gen_ai.input.messages": "a secret"}
        with span(
            "chat demo", attributes=call | {"gen_ai.usage.input_tokens": 900, "gen_ai.usage.output_tokens": TOKENS}
        ):
            for pause_s in (self.times_s["model"], *[GAP_S] * (TOKENS - 1)):
                time.sleep(pause_s)
                self.event({"choices": [{"delta": {"content": " word"}}]})
        usage = {"prompt_tokens": 900, "completion_tokens": TOKENS}
        self.event({"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage})
        self.wfile.write(b"0\r\n\r\n")

    def event(self, fields):
        data = f"data: {json.dumps(fields)}\n\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


ThreadingHTTPServer.request_queue_size = 128
with ThreadingHTTPServer(("127.0.0.1", options.port), Assistant) as server:
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
