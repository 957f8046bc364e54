"""What scripts/fuzz.py feeds, and what must hold for any input. Each target takes bytes, and has sound seeds."""

import contextlib
import io
import json
import warnings
from pathlib import Path
from typing import NamedTuple

import msgspec

from tests import made_up_traces, replies
from tests.analysis import test_peer_formats
from tests.traces import test_sources
from trilemma.analysis.targets import Target
from trilemma.assistant.execution import BufferedReply
from trilemma.assistant.prompts import CitationWriter
from trilemma.assistant.request import PluginResult
from trilemma.cli.main import _run
from trilemma.errors import TrilemmaError
from trilemma.gateway.messages import ProblemError
from trilemma.gateway.proxy.attempt import TranslatingRelay, VerbatimRelay
from trilemma.gateway.proxy.bodies import RequestBody
from trilemma.loadgen.worker import record_reply
from trilemma.protocols.apis import APIS
from trilemma.protocols.failures import JSON_ERRORS, ReplyError
from trilemma.protocols.openai import ChatWriter
from trilemma.protocols.translation.adaptation import Adaptation
from trilemma.protocols.translation.capabilities import OPENAI, TRANSLATED_APIS, find_capabilities
from trilemma.protocols.translation.requests import translate_chat
from trilemma.records.record import Record
from trilemma.traces.settings import evaluate_formula, format_formula, parse_formula
from trilemma.workload.trace_files import read_trace
from trilemma.workload.trace_layout import TraceLayout

PEERS = Path(__file__).parent / "samples/peers"
_APIS = [*replies.STREAMS, "embeddings"]


def stream(data):
    """Its first line names the API. However the bytes are cut into reads, a reply that succeeds reads the same."""
    name, _, body = data.partition(b"\n")
    if (api := name.decode("latin-1")) not in _APIS:
        return
    whole, in_parts = (_read(api, body, size) for size in (len(body) or 1, 7))
    assert whole == in_parts
    relays = [VerbatimRelay(api, hides_usage=True)] if api in ("chat", "responses", "anthropic") else []
    if api in ("anthropic", "gemini", "bedrock"):
        relays.append(TranslatingRelay(api, ChatWriter("1", "m", stream=bool(len(body) % 2), wants_usage=True)))
    for relay in relays:
        with contextlib.suppress(ReplyError):
            relay.feed(body, 1)
            relay.close(clean=True)
        if isinstance(relay, VerbatimRelay) and api != "chat":
            continue  # an assistant reads only chat
        (citing := CitationWriter(BufferedReply(), [PluginResult("p", "text", "title")], lists=True)).open(
            {}, streams=relay.streams
        )
        citing.changed(b"".join(relay.out))
        if (answer := citing.transcript.answer()).is_exact:
            answer.written("1", streams=True, wants_usage=True)


def _read(api, body, size):
    reply = APIS[api].reply()
    record = Record(index=0, start_s=0.0, e2e_ms=0.0)
    try:
        for at in range(0, len(body), size):
            reply.feed(body[at : at + size], 1000)
        reply.close(clean=True)
    except ReplyError:
        return None
    record_reply(record, reply, 0)
    return msgspec.json.decode(msgspec.json.encode(record), type=Record)


def target(data):
    parsed = Target.parse(data.decode(errors="surrogateescape"))
    assert Target.parse(parsed.full_text) == parsed
    parsed.show(parsed.limit, 3)


def formulas(data):
    term = parse_formula(data.decode(errors="surrogateescape"))
    evaluate_formula(term, lambda leaf: 1.0 if isinstance(leaf, str) else leaf, float.__add__, max)
    assert format_formula(parse_formula(text := format_formula(term))) == text


def request(data):
    with contextlib.suppress(ProblemError):
        (body := RequestBody("chat", data)).prefixes("tenant")
        for api in (OPENAI, *TRANSLATED_APIS.values()):
            with contextlib.suppress(TrilemmaError, *JSON_ERRORS):
                translate_chat(
                    json.loads(data), find_capabilities(api, [body.model]), body.model, Adaptation(), stream=body.stream
                )


def load_trace(data):
    trace = read_trace(_file(data), TraceLayout())
    assert (trace.times_s >= 0).all() and (trace.times_s < 1e12).all()


def spans(data):
    _command("explain", _file(data), "--price-input=1", "--price-output=1")


def result(data):
    _command("report", _file(data), "--target=ttft.p95<1s")


def _file(data):
    Path("fuzzed").write_bytes(data)
    return Path("fuzzed")


def _command(*words):
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        _run([*map(str, words), "--json", "--html=fuzzed.html"])
    json.loads(out.getvalue(), parse_constant=int)


def _streams():
    yield from (f"{api}\n".encode() + b"".join(events) for api, events in replies.STREAMS.items())
    yield from (f"{api}\n{json.dumps(whole)}".encode() for api, whole in replies.WHOLE.items())
    yield from (f"{api}\n".encode() + error for api, error in replies.ERRORS.items())
    yield 'embeddings\n{"data": [{"embedding": [0.5], "index": 0}], "usage": {"prompt_tokens": 3}}'


def _spans():
    yield from (make() for make in test_sources.FORMATS.values())
    yield "\n".join(json.dumps(made_up_traces.document(test_sources.TURN, number)) for number in range(3))


def _results():
    yield from map(
        json.dumps, (test_peer_formats.vllm(12), test_peer_formats.sglang(2.0), test_peer_formats.LLMPERF[:6])
    )
    for file in sorted(PEERS.rglob("*.json*")):
        yield b"".join(file.read_bytes().splitlines(True)[:4]) if file.suffix == ".jsonl" else file.read_bytes()


_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_REQUEST = {
    "model": "m",
    "stream": True,
    "max_tokens": 5,
    "n": 1,
    "stop": "x",
    "temperature": 1,
    "tool_choice": "auto",
} | {
    "messages": [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]},
        {"role": "assistant", "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "x"},
    ],
    "tools": [_CALL],
}
_LOAD_TRACES = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.68,374,44\n2023-11-16 18:15:50.99,396,109\n",
    "time_ms;input tokens;output tokens\n0,5;1.200;3\n10,25;7;9\n",
    '{"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}\n' * 3,
    '[{"created": "2026-01-02T03:04:05Z", "usage": {"prompt_tokens": 5, "completion_tokens": 2}}]',
    "date,time,isl,osl\n31/01/2026,1:02:03 PM,5,6\n01/02/2026,1:02:03 AM,5,6\n",
)
_TARGETS = (
    "ttft.p95<1.5s",
    "chat:task.e2e.tm99.9<=3min",
    "@a:cost.month<12000usd",
    "throughput.tokens>100k/min",
    "errors<1%",
)


class Fuzzed(NamedTuple):
    work: object
    seeds: object

    def run(self, data):
        """Only our own refusal may come out, and no sum may overflow in silence."""
        with contextlib.suppress(TrilemmaError), warnings.catch_warnings(action="error", category=RuntimeWarning):
            self.work(data)

    def sound_inputs(self):
        return [seed.encode() if isinstance(seed, str) else seed for seed in self.seeds()]


TARGETS = {
    "streams": Fuzzed(stream, _streams),
    "targets": Fuzzed(target, lambda: _TARGETS),
    "formulas": Fuzzed(formulas, lambda: ("a + max(b, c + 2.5, (d))", "max(1000, x_1)")),
    "requests": Fuzzed(request, lambda: [json.dumps(_REQUEST)]),
    "traces": Fuzzed(load_trace, lambda: _LOAD_TRACES),
    "spans": Fuzzed(spans, _spans),
    "results": Fuzzed(result, _results),
}
