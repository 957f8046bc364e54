"""A user's pattern, schema, PDF or MCP reply gets a limit on time or size, and passing it is reported as such."""

import gzip
import io
import json
import os
import random
import sys
import unicodedata
import zlib
from pathlib import Path

import pypdf
import pytest
from pypdf.generic import NameObject, StreamObject

from tests.assistant.test_gateway import TOOLS, ask
from tests.assistant.test_retrieval_formats import pdf
from tests.assistants import AssistantRig, bot, bot_section
from tests.gateways import pool, until
from tests.mcp_tools import OverHttp
from tests.quality.test_scoring import golden, saying
from trilemma.assistant.request import StageError
from trilemma.errors import InputError
from trilemma.quality.sandbox import Sandbox, SandboxLimitError, compile_pattern, normalize
from trilemma.quality.scoring import CheckTimeLimit, GoldenCase, ScoringRules
from trilemma.records.record import AssistantOutcome, QualityCheck

BACKTRACKS = "^(a|aa)+$"
NEAR_MISS = "a" * 200 + "!"
FANNING_OUT = {f"d{depth}": {"anyOf": [{"$ref": f"#/$defs/d{depth + 1}"}] * 2} for depth in range(40)}
ECHO = {"name": "echo", "inputSchema": {"type": "object"}}
OPENING = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "scripted", "version": "1"}}
TOO_LARGE = "its MCP server's reply passed the limit of 1 MB"


@pytest.mark.parametrize(
    ("schema", "slow", "right"),
    [
        ({"pattern": BACKTRACKS}, NEAR_MISS, "aa"),
        ({"patternProperties": {BACKTRACKS: {}}, "additionalProperties": False}, {NEAR_MISS: 1}, {"aa": 1}),
        ({"propertyNames": {"pattern": BACKTRACKS}}, {NEAR_MISS: 1}, {"aa": 1}),
        ({"$ref": "#/$defs/d0", "$defs": FANNING_OUT | {"d40": {"type": "string"}}}, 1, "text"),
        ({"uniqueItems": True}, [{"id": number} for number in range(20_000)], [1, 2]),
    ],
    ids=["pattern", "patternProperties", "propertyNames", "ref", "uniqueItems"],
)
def test_a_slow_schema_leaves_that_answer_unscored(schema, slow, right):
    case = GoldenCase.from_row({"schema": schema}, ScoringRules(QualityCheck.EXACT, time_limit=CheckTimeLimit(0.2)))
    mark = case.grade(json.dumps(slow))
    assert (mark.score, mark.problem) == (None, "its schema ran for over 0.2 s")
    assert case.grade(json.dumps(right)).score == 1


def test_a_slow_pattern_leaves_that_answer_unscored():
    case = GoldenCase.from_row({"regex": BACKTRACKS}, ScoringRules(QualityCheck.EXACT, time_limit=CheckTimeLimit(0.05)))
    assert case.grade(NEAR_MISS).problem == "its regular expression ran for over 0.05 s"
    assert case.grade("aa").score == 1


def test_an_open_fence_full_of_spaces_is_a_wrong_answer():
    case = GoldenCase.from_row({"schema": {"type": "object"}}, ScoringRules(QualityCheck.EXACT))
    assert case.grade("```" + " " * 100_000 + "x").score == 0
    assert case.grade("```JSON\n{}\n```").score == 1


@pytest.mark.parametrize("pattern", ["(?:a{1000}){500}", "(" * 40 + "a" + "+)" * 40], ids=["counted", "nested"])
def test_a_pattern_that_is_too_large_to_compile_is_refused(pattern):
    with pytest.raises(InputError, match="fewer"):
        compile_pattern(pattern)


def test_a_pattern_with_many_small_counts_is_accepted():
    assert compile_pattern(r"-".join([r"\d{12}"] * 8)).search("-".join(["1" * 12] * 8))


@pytest.mark.slow
def test_bench_says_which_answers_ran_out_of_time_and_scores_the_rest(serve, bench, monkeypatch):
    monkeypatch.setattr("trilemma.loadgen.grading._MAX_SLOW_TIMEOUTS", 1)
    answers = [NEAR_MISS, NEAR_MISS + "!", NEAR_MISS + "!!", "aa", "b"]
    golden({"prompt": json.dumps(answer), "schema": {"pattern": BACKTRACKS}} for answer in answers)
    run = bench(serve(saying(lambda call: call.prompt)).url, "--golden golden.jsonl --requests 5 --concurrency 1")
    assert (run.at("quality.unscored"), run.at("quality.wrong")) == (3, 1)
    assert "2 answers could not be scored: its schema ran for over 0.05 s" in run.out


@pytest.mark.parametrize("check", [{"schema": {"pattern": BACKTRACKS}}, {"avoid": BACKTRACKS}])
def test_an_escalation_that_runs_out_of_time_goes_to_the_large_model(serve, gateway, check):
    text = json.dumps(NEAR_MISS) if "schema" in check else NEAR_MISS
    instance = gateway(
        pool("p", serve(saying(lambda call: text))),
        bot(),
        bot_section("routing", small="small"),
        bot_section("escalation", deadline="60s", **check),
    )
    assert ask(instance).headers["x-trilemma-outcome"] == "escalated"
    until(lambda: "ran for over 1 s" in " ".join(instance.log_lines))


def test_a_routing_pattern_that_runs_out_of_time_leaves_the_question_to_the_large_model():
    client = AssistantRig(bot_section("routing", small="small", hard=BACKTRACKS, deadline="100ms")).ask(NEAR_MISS)
    assert (client.outcome, client.degraded) == (AssistantOutcome.LARGE, ["skipped-routing"])


def test_a_rule_that_runs_out_of_time_lets_nothing_through():
    rig = AssistantRig(bot_section("rules", patterns={"slow": BACKTRACKS}, redact=["slow"], deadline="100ms"))
    error = rig.ask(NEAR_MISS).error
    assert (type(error), str(error), rig.calls) == (StageError, "it ran out of time", [])


@pytest.mark.slow
def test_rules_read_a_long_run_of_combining_marks():
    rig = AssistantRig(bot_section("rules", redact=["email"], deadline="60s"))
    rig.ask("a" + "\u0301\u0316" * 500_000 + " ann@example.com")
    assert rig.prompt[-1]["content"].endswith(" [EMAIL]")


@pytest.mark.parametrize("form", ["NFC", "NFKC"])
def test_normalizing_in_pieces_gives_the_same_text(form):
    letters = "ae \u0301\u0316\u0327\u1100\u1161\u11a8\uff76\uff9e\uff21\ufb01\u0b47\u0b3e\u4e2d"
    text = "".join(random.Random(1).choices(letters, k=200_000))
    assert normalize(form, text) == unicodedata.normalize(form, text)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a child's memory")
def test_the_sandbox_outlives_a_child_that_dies_or_runs_out_of_memory():
    sandbox = Sandbox(processes=1, memory_bytes=200 * 10**6)
    with pytest.raises(SandboxLimitError, match="200 MB of memory"):
        sandbox.run(10, bytearray, 10**9)
    with pytest.raises(SandboxLimitError, match="process was stopped"):
        sandbox.run(10, os._exit, 1)
    assert sandbox.run(10, len, "abc") == 3
    sandbox.close()


def pdf_of_stream(content):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(pdf("Words.")))
    stream = StreamObject()
    stream.set_data(zlib.compress(content))
    stream[NameObject("/Filter")] = NameObject("/FlateDecode")
    writer.pages[0].replace_contents(stream)
    file = io.BytesIO()
    writer.write(file)
    return file.getvalue()


@pytest.mark.slow
def test_a_pdf_past_a_limit_is_named_and_the_others_are_indexed(cli, monkeypatch):
    monkeypatch.setattr("trilemma.assistant.documents.PDF_BASE_LIMIT_S", 2)
    monkeypatch.setattr("trilemma.assistant.documents._PDF_LIMIT_S_PER_MB", 0)
    Path("docs").mkdir()
    Path("docs/a-slow.pdf").write_bytes(pdf_of_stream(b"BT /F 12 Tf (a) Tj ET\n" * 2_000_000))
    Path("docs/b-inflated.pdf").write_bytes(pdf_of_stream(b" " * 80 * 10**6))
    Path("docs/c-plain.pdf").write_bytes(pdf("Words."))
    outcome = cli("index docs --out index --json")
    reasons = {Path(skipped["file"]).name: skipped["reason"] for skipped in outcome.at("skipped")}
    assert outcome.at("added") == 1
    assert "reading it ran for over 2 s" in reasons["a-slow.pdf"]
    assert "too large once unpacked" in reasons["b-inflated.pdf"]


def tool_of(**place):
    return bot_section("plugins.tool", tool="echo", arguments={"text": "{{question}}"}, deadline="60s", **place)


def steps_skipped(instance, question):
    return ask(instance, question).headers["x-trilemma-degraded"]


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_large_mcp_reply_fails_only_its_own_call(serve, gateway, started, transport):
    place = {"command": [sys.executable, str(TOOLS)]} if transport == "stdio" else {"url": started(OverHttp()).url}
    instance = gateway(pool("p", serve()), bot(), tool_of(**place))
    assert [steps_skipped(instance, question) for question in ("large", "small")] == ["skipped-tool", "none"]
    until(lambda: TOO_LARGE in " ".join(instance.log_lines))


def mcp_server(tools, result, encode):
    """Scripts a server that speaks plain JSON over HTTP."""
    results = {"initialize": OPENING, "tools/list": {"tools": tools}, "tools/call": result}

    def script(call):
        if not call.body or "id" not in call.json:
            call.answer(202, b"")
            return
        reply = {"jsonrpc": "2.0", "id": call.json["id"]}
        if call.json["method"] in results:
            reply["result"] = results[call.json["method"]]
        else:
            reply["error"] = {"code": -32601, "message": "no such method"}
        encode(call, json.dumps(reply).encode())

    return script


def as_json(call, data):
    call.answer(200, data, content_type="application/json")


def as_gzip(call, data):
    call.answer(200, gzip.compress(data), content_type="application/json", content_encoding="gzip")


def as_event(call, data):
    call.answer(200, b"data: %b\n\n" % data, content_type="text/event-stream")


@pytest.mark.parametrize("encode", [as_json, as_gzip, as_event])
@pytest.mark.parametrize("large", ["result", "list"])
def test_the_limit_holds_for_each_form_of_an_mcp_reply(serve, gateway, encode, large):
    text = "word " * 500_000
    tool = ECHO | {"description": text} if large == "list" else ECHO
    server = serve(mcp_server([tool], {"content": [{"type": "text", "text": text}]}, encode))
    instance = gateway(pool("p", serve()), bot(), tool_of(url=server.url))
    assert steps_skipped(instance, "Why?") == "skipped-tool"
    until(lambda: TOO_LARGE in " ".join(instance.log_lines))


def test_an_mcp_servers_output_schema_is_not_applied(serve, gateway):
    tool = ECHO | {"outputSchema": {"type": "object", "properties": {"text": {"pattern": BACKTRACKS}}}}
    result = {"content": [], "structuredContent": {"text": NEAR_MISS}}
    model = serve()
    instance = gateway(pool("p", model), bot(), tool_of(url=serve(mcp_server([tool], result, as_gzip)).url))
    assert steps_skipped(instance, "Why?") == "none"
    assert NEAR_MISS in model.calls[0].prompt


@pytest.mark.parametrize("id_comes", ["first", "last", "never"])
def test_a_long_line_from_an_mcp_server_is_not_kept(serve, gateway, id_comes):
    Path("server.py").write_text(
        f"""
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request:
        continue
    results = {{
        "initialize": {OPENING},
        "tools/list": {{"tools": [{ECHO}]}},
        "tools/call": {{"content": [{{"type": "text", "text": "word " * (10**6 if "large" in line else 1)}}]}},
    }}
    head = {{"jsonrpc": "2.0", "id": request["id"]}}
    body = {{"error": {{"code": -32601, "message": "no"}}}}
    if request["method"] in results:
        body = {{"result": results[request["method"]]}}
    print("a line of its log")
    while "large" in line and {id_comes!r} == "never":
        sys.stdout.write("x" * 10**6)
    print(json.dumps(head | body if {id_comes!r} == "first" else body | head), flush=True)
"""
    )
    instance = gateway(pool("p", serve()), bot(), tool_of(command=[sys.executable, "server.py"]))
    assert steps_skipped(instance, "large") == "skipped-tool"
    if id_comes == "never":
        until(lambda: steps_skipped(instance, "small") == "none", 60)
    else:
        assert steps_skipped(instance, "small") == "none"
