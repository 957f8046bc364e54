"""The targets that scripts/fuzz.py fuzzes.

Each target is a function that takes bytes and asserts what must hold for any input. It comes with valid inputs, which
the fuzzer starts from.
"""

import contextlib
import io
import json
import warnings
from collections.abc import Callable, Iterable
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


def check_stream(data):
    """Checks that a reply reads the same however it is cut into reads, and that the gateway can relay it.

    The first line of the input names the API, and the rest is the reply's body.
    """
    first_line, _, body = data.partition(b"\n")
    api = first_line.decode("latin-1")
    if api not in _APIS:
        return
    assert _read_reply(api, body, read_size=len(body) or 1) == _read_reply(api, body, read_size=7)

    relays = []
    if api in ("chat", "responses", "anthropic"):
        relays.append(VerbatimRelay(api, hides_usage=True))
    if api in ("anthropic", "gemini", "bedrock"):
        writer = ChatWriter("1", "m", stream=len(body) % 2 == 1, wants_usage=True)
        relays.append(TranslatingRelay(api, writer))
    for relay in relays:
        with contextlib.suppress(ReplyError):
            relay.feed(body, 1)
            relay.close(clean=True)
        if isinstance(relay, TranslatingRelay) or api == "chat":  # an assistant reads only chat
            _add_citations(relay)


def _read_reply(api, body, read_size):
    """Returns the record of a reply as it would be stored, or None if the reply is refused."""
    reply = APIS[api].reply()
    record = Record(index=0, start_s=0.0, e2e_ms=0.0)
    try:
        for start in range(0, len(body), read_size):
            reply.feed(body[start : start + read_size], 1000)
        reply.close(clean=True)
    except ReplyError:
        return None
    record_reply(record, reply, 0)
    return msgspec.json.decode(msgspec.json.encode(record), type=Record)


def _add_citations(relay):
    """Passes a relay's output through an assistant's citation writer, and writes it again as a cache hit would."""
    writer = CitationWriter(BufferedReply(), [PluginResult("p", "text", "title")], lists=True)
    writer.open({}, streams=relay.streams)
    writer.changed(b"".join(relay.out))
    answer = writer.transcript.answer()
    if answer.is_exact:
        answer.encode_reply("1", streams=True, wants_usage=True)


def check_target(data):
    """Checks that a target can be shown, and that its text parses to the same target."""
    target = Target.parse(data.decode(errors="surrogateescape"))
    assert Target.parse(target.full_text) == target
    target.format_value(target.limit, 3)


def check_formula(data):
    """Checks that a formula can be evaluated, and that its text parses to the same formula."""
    formula = parse_formula(data.decode(errors="surrogateescape"))
    evaluate_formula(formula, lambda leaf: 1.0 if isinstance(leaf, str) else leaf, float.__add__, max)
    text = format_formula(formula)
    assert format_formula(parse_formula(text)) == text


def check_request(data):
    """Reads a chat request as the gateway does, and translates it for each provider."""
    with contextlib.suppress(ProblemError):
        body = RequestBody("chat", data)
        body.prefixes("tenant")
        for api in (OPENAI, *TRANSLATED_APIS.values()):
            with contextlib.suppress(TrilemmaError, *JSON_ERRORS):
                capabilities = find_capabilities(api, [body.model])
                translate_chat(json.loads(data), capabilities, body.model, Adaptation(), stream=body.stream)


def check_load_trace(data):
    """Checks that the arrival times of a load trace are in range."""
    trace = read_trace(_write_input(data), TraceLayout())
    assert (trace.times_s >= 0).all()
    assert (trace.times_s < 1e12).all()


def check_spans(data):
    """Runs `explain` on a file of spans."""
    _run_command("explain", _write_input(data), "--price-input=1", "--price-output=1")


def check_result(data):
    """Runs `report` on another tool's result file."""
    _run_command("report", _write_input(data), "--target=ttft.p95<1s")


def _write_input(data):
    path = Path("fuzzed")
    path.write_bytes(data)
    return path


def _run_command(*arguments):
    """Runs a command, and checks that it prints JSON with no NaN or infinity."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(io.StringIO()):
        _run([*map(str, arguments), "--json", "--html=fuzzed.html"])
    json.loads(output.getvalue(), parse_constant=int)


def _stream_seeds():
    for api, events in replies.STREAMS.items():
        yield f"{api}\n".encode() + b"".join(events)
    for api, reply in replies.WHOLE.items():
        yield f"{api}\n{json.dumps(reply)}"
    for api, error in replies.ERRORS.items():
        yield f"{api}\n".encode() + error
    yield 'embeddings\n{"data": [{"embedding": [0.5], "index": 0}], "usage": {"prompt_tokens": 3}}'


def _span_seeds():
    for build_file in test_sources.FORMATS.values():
        yield build_file()
    yield "\n".join(json.dumps(made_up_traces.document(test_sources.TURN, number)) for number in range(3))


def _result_seeds():
    for result in (test_peer_formats.vllm(12), test_peer_formats.sglang(2.0), test_peer_formats.LLMPERF[:6]):
        yield json.dumps(result)
    for file in sorted(PEERS.rglob("*.json*")):
        if file.suffix == ".jsonl":
            yield b"".join(file.read_bytes().splitlines(keepends=True)[:4])
        else:
            yield file.read_bytes()


_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_REQUEST = {
    "model": "m",
    "stream": True,
    "max_tokens": 5,
    "n": 1,
    "stop": "x",
    "temperature": 1,
    "tool_choice": "auto",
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


class FuzzTarget(NamedTuple):
    """A check, and a function that returns valid inputs for it."""

    check: Callable[[bytes], None]
    seeds: Callable[[], Iterable[str | bytes]]

    def run(self, data):
        """Runs the check. The input may be refused with a TrilemmaError, but a numeric overflow is a fault."""
        with contextlib.suppress(TrilemmaError), warnings.catch_warnings(action="error", category=RuntimeWarning):
            self.check(data)

    def valid_inputs(self):
        """Returns the seeds as bytes."""
        return [seed.encode() if isinstance(seed, str) else seed for seed in self.seeds()]


TARGETS = {
    "streams": FuzzTarget(check_stream, _stream_seeds),
    "targets": FuzzTarget(check_target, lambda: _TARGETS),
    "formulas": FuzzTarget(check_formula, lambda: ("a + max(b, c + 2.5, (d))", "max(1000, x_1)")),
    "requests": FuzzTarget(check_request, lambda: [json.dumps(_REQUEST)]),
    "traces": FuzzTarget(check_load_trace, lambda: _LOAD_TRACES),
    "spans": FuzzTarget(check_spans, _span_seeds),
    "results": FuzzTarget(check_result, _result_seeds),
}
