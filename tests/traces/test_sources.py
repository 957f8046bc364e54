"""Traces in each tool's format, traces with faults, and traces that join a run."""

import base64
import gzip
import json
import re
import time
import urllib.error
import urllib.request
from datetime import UTC, datetime
from pathlib import Path

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import set_span_in_context

from tests.made_up_traces import EPOCH_NS, call, critical_path, document, example_app, free_port, span, stages, write
from tests.servers import HEAD, chunk, events_of

USAGE = call(100, 10, **{"gen_ai.usage.cache_read.input_tokens": 40})
TURN = span(
    "turn",
    0,
    100,
    span("find", 5, 30),
    span("llm", 30, 100, attributes=USAGE | {"gen_ai.response.time_to_first_chunk": 0.02}),
)
PRICES = ("--price-input", 1000, "--price-output", 0)
TIMES = [("turn", 0, 100), ("find", 5, 30), ("llm", 30, 100)]


def by_the_sdk():
    provider = TracerProvider(resource=Resource({"service.name": "app"}))
    kept = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(kept))
    root = None
    for name, start, end in TIMES:
        sdk_span = provider.get_tracer("t").start_span(
            name, root and set_span_in_context(root), start_time=EPOCH_NS + start * 10**6
        )
        if name == "llm":
            sdk_span.set_attributes(USAGE)
            sdk_span.add_event("First Token Stream Event", timestamp=EPOCH_NS + 50 * 10**6)
        sdk_span.end(EPOCH_NS + end * 10**6)
        root = root or sdk_span
    return kept.get_finished_spans()


def protobuf(spans=None):
    return encode_spans(spans or by_the_sdk()).SerializeToString()


def tempo():
    text = (
        json.dumps(document(TURN, 0))
        .replace("resourceSpans", "batches")
        .replace("scopeSpans", "instrumentationLibrarySpans")
    )
    text = re.sub(r'(?<=Id": ")\w+', lambda found: base64.b64encode(bytes.fromhex(found[0])).decode(), text)
    return re.sub(r'(?<=Nano": )"(\d+)"', r"\1", text)


def jaeger():
    spans = [
        {
            "traceID": "a1",
            "spanID": f"{n + 1}",
            "operationName": name,
            "processID": "p",
            "duration": (end - start) * 1000,
        }
        | {
            "startTime": EPOCH_NS // 1000 + start * 1000,
            "references": [{"refType": "CHILD_OF", "spanID": "01"}] if n else [],
        }
        for n, (name, start, end) in enumerate(TIMES)
    ]
    spans[2]["tags"] = [{"key": key, "value": str(value)} for key, value in USAGE.items()]
    spans[2]["logs"] = [{"timestamp": EPOCH_NS // 1000 + 50_000, "fields": [{"key": "event", "value": "first_token"}]}]
    return json.dumps(
        {"data": [{"traceID": "a1", "spans": spans, "processes": {"p": {"serviceName": "app"}}}]}, indent=1
    )


def langfuse(moment):
    def at(ms):
        return moment(datetime.fromtimestamp(EPOCH_NS / 1e9 + ms / 1000, UTC))

    rows = [
        {"id": name, "traceId": "t-1", "type": "SPAN", "name": name, "startTime": at(start), "endTime": at(end)}
        | {"parentObservationId": "turn" if start else None, "usageDetails": {}, "totalCost": 0}
        for name, start, end in TIMES
    ]
    usage = {"input": 60, "input_cache_read": 40, "output": 10, "total": 110}
    return [*rows[:2], rows[2] | {"type": "GENERATION", "usageDetails": usage, "completionStartTime": at(50)}]


def in_bulk():
    rows = langfuse(lambda moment: moment.strftime("%Y-%m-%d %H:%M:%S.%f"))
    return "\n".join(json.dumps({re.sub("([A-Z])", r"_\1", key).lower(): v for key, v in row.items()}) for row in rows)


FORMATS = {
    "one document": lambda: json.dumps(document(TURN, 0), indent=2),
    "a list, ids in capitals": lambda: re.sub(
        r'(?<=Id": ")\w+', lambda m: m[0].upper(), json.dumps([document(TURN, 0)]), count=3
    ),
    "lines, as Windows saves them": lambda: f"\r\n{json.dumps(document(TURN, 0))}\r\n\r\n".encode("utf-16"),
    "after a blank line": lambda: f"\n{json.dumps(document(TURN, 0))}",
    "protobuf": protobuf,
    "protobuf, gzipped": lambda: gzip.compress(protobuf()),
    "the collector's protobuf": lambda: b"".join(len(m).to_bytes(4) + m for m in (protobuf([o]) for o in by_the_sdk())),
    "the SDK's console": lambda: "\n".join(sdk_span.to_json() for sdk_span in by_the_sdk()),
    "Tempo": tempo,
    "Tempo's second API": lambda: json.dumps({"trace": document(TURN, 0)}),
    "Jaeger": jaeger,
    "Langfuse": lambda: json.dumps({"trace": {"id": "t-1"}, "observations": langfuse(datetime.isoformat)}),
    "Langfuse's API": lambda: json.dumps({"data": langfuse(datetime.isoformat), "meta": {}}),
    "Langfuse in bulk": in_bulk,
    "Langfuse, numbers as text": lambda: re.sub(r": (\d+)", r': "\1"', in_bulk()),
    "NaN, half an emoji and commas": lambda: (
        in_bulk().replace('"type"', '"a": NaN, "b": "\\ud83d", "type"').replace("\n", ",\n")
    ),
}


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_answer(cli, form):
    content = FORMATS[form]()
    Path("file").write_bytes(content.encode() if isinstance(content, str) else content)
    found = cli("explain file --json")
    assert (critical_path(found), found.at("repairs")) == ({"turn": 5, "find": 25, "llm": 70}, {})
    assert [found.at(key) for key in ("tokens.input", "tokens.cached", "tokens.output", "ttft_ms.p50")] == [
        100,
        40,
        10,
        50,
    ]
    assert (found.at("types.0.model.all.share"), found.at("cost_usd.total")) == (0.7, None)


def chain(depth):
    return span("turn", 0, 100, *(span("deep", 0, 100, id=n + 2, parent=n + 1) for n in range(depth)), id=1)


FAULTS = {
    "duplicates": (span("turn", 0, 100, span("a", 0, None, id=7), span("a", 0, 60, id=7)), 1, {"a": 60, "turn": 40}),
    "missing_parents": (
        span("turn", 0, 100, span("a", 0, 90, span("b", 0, 10)), span("lost", 20, 80, parent=9)),
        1,
        {"turn": 10, "a": 20, "b": 10, "lost": 60},
    ),
    "missing_roots": (
        span("a", 0, 30, span("b", 40, 100, parent=9), parent=9),
        1,
        {"a": 30, "b": 60, "(no root span)": 10},
    ),
    "cycles": (
        span(
            "turn",
            0,
            100,
            span("a", 0, 80, id=2, parent=3),
            span("b", 10, 60, id=3, parent=2),
            span("c", 80, 90, id=4, parent=4),
        ),
        2,
        {"turn": 10, "a": 30, "b": 50, "c": 10},
    ),
    "unfinished": (
        span("turn", 0, 100, span("a", 0, None, span("b", 0, 30)), span("c", 50, 40)),
        2,
        {"b": 30, "turn": 70},
    ),
    "skewed": (
        span(
            "turn",
            0,
            100,
            span("get", 0, 60, span("db", -5000, -4960, span("io", -4990, -4980), kind=2, service="x"), kind=3),
        ),
        1,
        {"turn": 40, "get": 20, "db": 30, "io": 10},
    ),
    "outlive_parents": (span("turn", 0, 100, span("start", 0, 2, span("job", 1, 95))), 1, {"turn": 6, "job": 94}),
    "outlive_roots": (span("turn", 0, 100, span("a", 0, 90), span("log", 95, 900)), 1, {"a": 90, "turn": 10}),
    "too_deep": (chain(20_000), 19_900, {"deep/deep#98": 100}),
    "too_wide": (span("turn", 0, 100, *[span("a", 0, 1)] * 5001), 5001, {"turn": 100}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_mended_counted_and_reported(explain, fault):
    root, count, parts = FAULTS[fault]
    found = explain([root])
    assert (found.code, found.at(f"repairs.{fault}"), critical_path(found)) == (0, count, parts)
    assert f"{count:,}" in found.warnings[fault]


def test_work_after_the_reply_can_be_counted(explain):
    assert explain([FAULTS["outlive_roots"][0]], "--until", "last-span").at("e2e_ms.p50") == 900


def test_a_trace_with_an_unfinished_root_is_left_out(explain):
    found = explain([TURN, span("turn", 0, None, span("a", 0, 5))])
    assert (found.at("traces"), found.at("repairs")) == (1, {"unfinished_traces": 1})


def test_ids_in_names_make_no_stages_and_attributes_tell_types_apart(explain):
    roots = [
        span("POST", 0, 9 + n % 2, span(f"GET /users/{n}?at={n}", 0, 5), attributes={"route": "ab"[n % 2]})
        for n in range(9)
    ]
    found = explain(roots, "--group-by", "route")
    assert ([request_type["name"] for request_type in found.at("types")], list(stages(found))[1:]) == (
        ["POST [a]", "POST [b]"],
        ["GET /users/{id}?{id}"],
    )


@pytest.mark.parametrize("make", [lambda: Path(write([TURN] * 2)).read_bytes(), lambda: protobuf() + protobuf()])
def test_a_cut_off_end_is_left_out(cli, make):
    Path("file").write_bytes(make()[:-30])
    found = cli("explain file --json")
    assert (found.at("traces"), found.at("repairs")) == (1, {"cut_off_lines": 1})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "the file is empty"),
        ("a,b\n1,2", "expected OTLP"),
        ('{"resourceMetrics": []}', "holds no span"),
        ('{"resourceSpans": [', "line 1: this is not valid JSON, or it is cut short"),
        ('{}\n{"a": \n{}', "line 2: this is not valid JSON"),
        ('{}\n\n{"resourceSpans": [{"scopeSpans": [{"spans": [{"spanId": "1"}]}]}]}', "line 3: .*traceId"),
        ('{"type": "SPAN", "traceId": "a", "id": "b", "startTime": "noon"}', "line 1: .*noon"),
        ("[" * 100_000, "nested too deeply"),
        ("\n\x80\x01\x02", "not OTLP protobuf"),
    ],
    ids=range(9),
)
def test_a_file_that_is_no_trace_is_named(cli, content, words):
    Path("file").write_bytes(content.encode("latin-1"))
    found = cli("explain file")
    assert (found.code, bool(re.search(f"file.*{words}", found.err))) == (2, True), found.err


@pytest.mark.slow
def test_a_run_joins_the_spans_of_an_app_with_the_real_sdk(bench, cli):
    with example_app(port := free_port()) as url:
        run = bench(
            url,
            f"--model demo --rate 20 --requests 40 --otlp-port {port} --otlp-wait 1.5s --out run",
            *PRICES,
        )
    found = cli("explain run --json")
    assert (found.at("traces"), found.at("spans"), "secret" in Path("run/spans.jsonl").read_text()) == (40, 360, False)
    assert found.at("e2e_ms.p50") == pytest.approx(run.at("latency_ms.e2e.p50"), abs=0.01)
    assert found.at("ttft_ms.p50") == pytest.approx(run.at("latency_ms.ttft.p50"), abs=0.01)
    listed = stages(found)
    assert [listed[name]["parent"] for name in ("rerank", "retrieval", "POST /chat")] == [
        "retrieval",
        "POST /chat",
        "request",
    ]
    assert ("route" in listed["context"]["beside"], "guardrail" in listed["retrieval"]["beside"]) == (True, False)
    assert "retrieval=beside:guardrail" in [gain["what_if"] for gain in found.at("types.0.questions")]
    assert (listed["chat demo"]["cost_usd"], found.at("cost_usd.total")) == (36, run.at("cost_usd.total"))


def test_each_request_is_a_trace_that_exported_spans_join(bench, serve, cli):
    seen = []
    server = serve(lambda request: (seen.append(request.headers.get("traceparent")), request.stream(gap=0.002)))
    bench(server.url, "--requests 2 --calls 1,2 --out run")
    ids = [re.fullmatch("00-([0-9a-f]{32})-([0-9a-f]{16})-01", header).groups() for header in seen]
    assert len(set(ids)) == 6
    with Path("spans.jsonl").open("w") as file:
        for trace, parent in [*ids[:5], ("f" * 32, "f" * 16)]:
            text = json.dumps(document(span("server", 0, 1, kind=2, parent=int(parent, 16)), 0))
            print(text.replace(f"{1:032x}", trace), file=file)
    found = cli("explain run spans.jsonl --json")
    assert {request_type["name"]: request_type["traces"] for request_type in found.at("types")} == {
        "request": 5,
        "request (no spans)": 1,
    }
    assert found.at("repairs") == {"not_of_the_run": 1, "skewed": 5}
    bench(server.url, "--requests 1 --no-traceparent")
    bench(server.url, "--requests 1 --header traceparent:mine")
    assert seen[6:] == [None, "mine"]


def test_server_timing_is_kept_and_explained_without_a_formula(bench, serve, cli):
    def answer(request):
        head = HEAD.replace(
            b"\r\n\r\n", b'\r\nServer-Timing: db;desc="a,b;dur=9";dur=1.5, miss\r\nserver-timing: db;dur=0.5\r\n\r\n'
        )
        request.send(head)
        for data in events_of():
            time.sleep(0.002)
            request.send(chunk(data))
        request.send(b"0\r\nServer-Timing: llm;dur=4, total;dur=7\r\n\r\n")

    run = bench(serve(answer).url, "--requests 25 --out run")
    assert run.records[0]["server_timing"] == {"db": 2, "llm": 4, "total": 7}
    found = cli("explain run --json")
    assert (critical_path(found)["db"], critical_path(found)["llm"], found.at("formula")) == (2, 4, None)
    assert ("durations_only" in found.warnings, cli("report run --json").at("requests.ok")) == (True, 25)


def test_the_receiver_takes_gzipped_json_and_tells_of_what_it_cannot(bench, serve):
    port = free_port()
    statuses = []

    def post(route, body, **headers):
        try:
            statuses.append(
                urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}{route}", body, headers)).status
            )
        except urllib.error.HTTPError as error:
            statuses.append(error.code)

    def answer(request):
        post(
            "/v1/traces",
            gzip.compress(json.dumps(document(TURN, 0)).encode(), mtime=0),
            **{"content-type": "application/json", "content-encoding": "gzip"},
        )
        post("/v1/traces", b"\xff\xff")
        post("/v1/metrics", b"")
        post("/other", b"")
        request.stream()

    found = bench(serve(answer).url, f"--requests 1 --otlp-port {port} --otlp-wait 0 --out run")
    assert (statuses, Path("run/spans.jsonl").read_text().count("spanId")) == ([200, 400, 200, 404], 3)
    assert "not OTLP protobuf" in found.warnings["spans_missing"]
    quiet = serve()
    assert (
        "No span arrived"
        in bench(quiet.url, f"--requests 1 --otlp-port {port} --otlp-wait 0").warnings["spans_missing"]
    )
    assert "choose another --otlp-port" in bench(quiet.url, f"--requests 1 --otlp-port {quiet.port}").err


@pytest.mark.parametrize("kinds", [(4, 5, 30), (1, 1, 30), (1, 1, 3000)])
def test_a_worker_whose_clock_is_ahead_stays_on_the_path(explain, kinds):
    outer, inner, ahead = kinds
    work = span("work", 5 + ahead, 295 + ahead, kind=inner, service="worker")
    found = explain([span("turn", 0, 300, span("send", 0, 2 if outer == 4 else 300, work, kind=outer))])
    assert (critical_path(found)["work"], found.at("repairs.skewed")) == (290, 1)


def test_a_langfuse_trace_without_one_root_keeps_its_name_and_its_failure(cli):
    rows = [row | {"parentObservationId": None, "level": "ERROR"} for row in langfuse(datetime.isoformat)[1:]]
    Path("file").write_text(json.dumps({"name": "rag", "observations": rows}))
    found = cli("explain file --json")
    assert (found.at("types.0.name"), found.at("failed"), found.at("repairs")) == ("rag", 1, {})


def test_a_collectors_folder_is_read_while_it_is_written(cli):
    Path("out").mkdir()
    lines = [json.dumps(document(span("\u691c" * 50, 0, 9), n), ensure_ascii=False).encode() + b"\n" for n in range(4)]
    Path("out/a.jsonl").write_bytes(lines[0] + lines[1][: lines[1].index(b"\xe6") + 1])
    Path("out/b.jsonl.gz").write_bytes(gzip.compress(lines[2] + lines[3], 0)[:-100])
    Path("out/c.jsonl").touch()
    found = cli("explain out --json")
    assert (found.at("traces"), found.at("repairs"), "c.jsonl" in found.warnings["no_spans"]) == (
        2,
        {"cut_off_lines": 2},
        True,
    )
