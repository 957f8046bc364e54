"""What providers' APIs demand beyond the form of a request and a reply, checked against their SDKs where those say."""

import json
import typing

import pytest

from tests.assistants import bot, bot_section, chat
from tests.gateways import pool
from tests.protocols.test_apis import failure, read
from tests.servers import DONE, delta
from tests.settings import from_keywords
from trilemma.assistant.request import AnswerParser
from trilemma.loadgen.endpoint import MAX_MODEL_PAGES, Endpoint, fetch_all_models
from trilemma.loadgen.settings import RunSettings
from trilemma.net.url import ApiAddress, NetError, Url
from trilemma.pricing.price_lists import list_prices
from trilemma.protocols.apis import Dialect
from trilemma.protocols.failures import retry_after_s
from trilemma.protocols.openai import ChatWriter
from trilemma.protocols.reply import ANTHROPIC_FINISHES, BEDROCK_FINISHES, GEMINI_FINISHES
from trilemma.protocols.request import ModelRequest
from trilemma.protocols.usage import ReportedTiming, TokenUsage
from trilemma.records.record import Failure

JULY_2026 = 1_783_000_000
MESSAGE = {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}


def whole_reply(api, reason):
    document = {
        "chat": {"choices": [{"message": {"content": "Hi"}, "finish_reason": reason}]},
        "anthropic": {"content": [{"type": "text", "text": "Hi"}], "stop_reason": reason},
        "gemini": {"candidates": [{"content": {"parts": [{"text": "Hi"}]}, "finishReason": reason}]},
        "bedrock": {"output": {"message": {"content": [{"text": "Hi"}]}}, "stopReason": reason},
        "responses": {"status": "incomplete", "incomplete_details": {"reason": reason}, "output": [MESSAGE]},
        "ollama": {"message": {"content": "Hi"}, "done": True, "done_reason": reason},
    }[api]
    return [json.dumps(document).encode()]


def sse(**fields):
    return b"data: %b\n\n" % json.dumps(fields).encode()


@pytest.mark.parametrize(
    ("api", "good", "bad"),
    [
        ("chat", "stop length tool_calls eos eos_token stop_sequence model_length content_filter", "abort timeout"),
        ("anthropic", "end_turn max_tokens pause_turn refusal", "server_timeout schema_enforcement_failed"),
        ("gemini", "STOP MAX_TOKENS SAFETY", "OTHER LANGUAGE TOO_MANY_TOOL_CALLS MISSING_THOUGHT_SIGNATURE"),
        ("bedrock", "end_turn max_tokens guardrail_intervened", "malformed_tool_use"),
        ("responses", "max_output_tokens content_filter", "reasoning_deadline_exceeded"),
        ("ollama", "stop length", "unload"),
    ],
)
def test_only_a_known_good_finish_is_a_success(api, good, bad):
    for reason in good.split():
        assert read(api, whole_reply(api, reason)).finish_reason == reason
    for reason in (*bad.split(), "something_new", "safety_system_down"):
        error = failure(api, whole_reply(api, reason))
        assert error.kind is Failure.STREAM_ERROR and reason in error.message


def test_an_unknown_finish_fails_a_stream_too():
    assert failure("chat", [delta(content="Hi"), delta("something_new"), DONE]).kind is Failure.STREAM_ERROR
    stream = [
        sse(type="content_block_delta", delta={"text": "Hi"}),
        sse(type="message_delta", delta={"stop_reason": "server_timeout"}),
    ]
    assert failure("anthropic", stream).kind is Failure.STREAM_ERROR


def test_a_word_for_null_is_no_finish():
    assert read("chat", [delta("null", content="Hi"), delta("stop"), DONE]).finish_reason == "stop"
    assert failure("chat", [delta("null", content="Hi")]).kind is Failure.CUT


def test_the_good_finishes_are_the_sdks_own():
    from anthropic.types.beta import BetaStopReason
    from botocore.session import Session
    from google.genai.types import FinishReason

    bedrock = Session().get_service_model("bedrock-runtime").shape_for("StopReason").enum
    assert set(bedrock) >= BEDROCK_FINISHES
    assert {reason.value.lower() for reason in FinishReason} >= GEMINI_FINISHES
    assert {*typing.get_args(BetaStopReason), "stop", "length", "tool_calls"} >= ANTHROPIC_FINISHES


@pytest.mark.parametrize(
    ("reason", "is_cached"),
    [("STOP", True), ("end_turn", True), ("OTHER", False), ("pause_turn", False), ("CONTINUATION", False)],
)
def test_a_translated_fragment_is_never_fit_for_the_cache(reason, is_cached):
    writer = ChatWriter("1", "m", stream=True, wants_usage=False)
    writer.add_text("Half an")
    writer.finish(reason, TokenUsage())
    transcript = AnswerParser(streams=True)
    transcript.read(b"".join(writer.pending_output))
    assert transcript.answer().is_complete({}) is is_cached


@pytest.mark.parametrize(("reason", "status", "calls"), [("STOP", 200, 1), ("OTHER", 502, 2)])
def test_an_assistant_neither_passes_on_nor_caches_an_unknown_finish(serve, gateway, reason, status, calls):
    server = serve(lambda call: call.answer(200, whole_reply("gemini", reason)[0]))
    instance = gateway(pool("p", server, api="gemini"), bot(), bot_section("cache"))
    answers = [instance.chat(model="bot", messages=chat("Why?"), stream=False) for _ in range(2)]
    assert [answer.status for answer in answers] == [status, status]
    assert min(len(server.calls), 2) == calls


def test_a_self_hosted_servers_end_is_fit_for_the_cache():
    transcript = AnswerParser(streams=True)
    transcript.read(delta("eos_token", content="All of it"))
    assert transcript.answer().is_complete({})


def test_vllms_timings_are_read_on_the_responses_api():
    metrics = {"queue_time_ms": 4.0, "time_to_first_token_ms": 30.0, "generation_time_ms": 900.0}
    response = {"status": "completed", "output": [MESSAGE], "metrics": metrics}
    for parts in ([json.dumps(response).encode()], [sse(type="response.completed", response=response)]):
        assert read("responses", parts).timing == ReportedTiming(queue=4, prefill=30, decode=900)


@pytest.mark.parametrize(
    "item",
    [
        {"type": "shell_call", "action": {"commands": ["ls"]}},
        {"type": "local_shell_call", "action": {"command": ["ls"]}},
        {"type": "apply_patch_call", "operation": {"type": "delete_file", "path": "a"}},
        {"type": "computer_call", "action": {"type": "screenshot"}},
        {"type": "image_generation_call", "result": "aGk="},
    ],
)
def test_a_responses_reply_of_only_a_call_is_an_answer(item):
    response = {"status": "completed", "output": [item]}
    assert read("responses", [json.dumps(response).encode()]).characters
    stream = [
        sse(type="response.reasoning_summary_text.delta", delta="Hm"),
        sse(type="response.output_item.done", item=item),
        sse(type="response.completed", response=response),
    ]
    assert read("responses", stream).first_answer_at == 1


@pytest.mark.parametrize(
    ("owner", "flags", "least"), [("openai", "", 16), ("vllm", "", 4), ("someone", "--ignore-eos", 4)]
)
def test_the_responses_api_is_asked_for_no_less_than_it_takes(bench, serve, owner, flags, least):
    server = serve(
        lambda call: call.answer(200, {"status": "completed", "output": [MESSAGE]}),
        models=lambda call: call.answer(200, {"data": [{"id": "m", "owned_by": owner}]}),
    )
    result = bench(server.url, f"--api responses --requests 2 --output-tokens 4 --turns 2 {flags}")
    assert {call.json["max_output_tokens"] for call in server.calls} == {least}
    assert {record["asked_output_tokens"] for record in result.records} == {least}
    assert ("raised to 16" in result.err) == (least == 16)


@pytest.mark.parametrize(
    ("model", "signature", "sent"),
    [
        ("gemini-3-pro", None, "skip_thought_signature_validator"),
        ("gemini-3-pro", "c2ln", "c2ln"),
        ("gemini-2.5-flash", None, None),
    ],
)
@pytest.mark.parametrize("api", ["gemini", "vertex"])
def test_gemini_3_gets_a_signature_on_each_earlier_call(api, model, signature, sent):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    if signature:
        call["extra_content"] = {"google": {"thought_signature": signature}}
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Done"},
    ]
    body = json.loads(Dialect(api=api, model=model).body(ModelRequest(messages, 10)))
    assert body["contents"][1]["parts"][0].get("thoughtSignature") == sent


def test_googles_retry_delay_is_read_from_the_body():
    from google.protobuf import any_pb2, json_format
    from google.rpc.error_details_pb2 import RetryInfo

    detail = any_pb2.Any()
    detail.Pack(RetryInfo(retry_delay={"seconds": 41, "nanos": 500_000_000}))
    body = json.dumps({"error": {"code": 429, "details": [json_format.MessageToDict(detail)]}}, indent=2).encode()
    assert retry_after_s({}, 0, body) == 41.5
    assert retry_after_s({"retry-after": "2"}, 0, body) == 2
    assert retry_after_s({}, 0, b'{"retryDelay": "soon"}') is None


def test_a_retry_delay_beyond_the_timeout_is_respected(bench, serve):
    server = serve(lambda call: call.answer(429, {"error": {"message": "quota", "details": [{"retryDelay": "900s"}]}}))
    bench(server.url, "--api gemini --requests 1 --retries 1")
    assert len(server.calls) == 1


@pytest.mark.parametrize("location", ["eu", "us", "europe-west4", "global"])
def test_a_vertex_host_names_the_location_that_the_sdk_gives_it(location):
    from google import genai
    from google.oauth2.credentials import Credentials

    client = genai.Client(vertexai=True, project="p", location=location, credentials=Credentials("made-up"))
    host = client._api_client._http_options.base_url
    assert f"/locations/{location}/" in ApiAddress.from_url(Url.parse(host), None).in_project("p").base.path


@pytest.mark.parametrize(
    ("model", "is_marked"),
    [
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", True),
        ("amazon.nova-lite-v1:0", True),
        ("anthropic.claude-3-haiku-20240307-v1:0", False),
        ("meta.llama3-70b-instruct-v1:0", False),
    ],
)
def test_a_shared_prefix_gets_a_cache_point_on_bedrock(model, is_marked):
    from botocore.session import Session
    from botocore.validate import validate_parameters

    ask = ModelRequest([{"role": "user", "content": "shared own"}], 10, shared_characters=6)
    body = json.loads(Dialect(api="bedrock", model=model).body(ask))
    marked = [{"text": "shared"}, {"cachePoint": {"type": "default"}}, {"text": " own"}]
    assert body["messages"][0]["content"] == (marked if is_marked else [{"text": "shared own"}])
    shape = Session().get_service_model("bedrock-runtime").operation_model("Converse").input_shape
    validate_parameters(body | {"modelId": model}, shape)


@pytest.mark.parametrize(
    ("api", "pages"),
    [
        (
            "anthropic",
            {
                "": {"data": [{"id": "a"}], "has_more": True, "last_id": "a"},
                "after_id=a": {"data": [{"id": "wanted"}], "has_more": False, "last_id": "wanted"},
            },
        ),
        (
            "gemini",
            {
                "": {"models": [{"name": "models/a"}], "nextPageToken": "x&y="},
                "pageToken=x%26y%3D": {"models": [{"name": "models/wanted"}]},
            },
        ),
    ],
)
def test_a_model_on_a_later_page_is_listed(serve, api, pages):
    server = serve(models=lambda call: call.answer(200, pages[call.target.partition("?")[2]]))
    endpoint = Endpoint(from_keywords(RunSettings, url=server.url, api=api))
    assert endpoint.model_advice(["wanted"]) is None
    assert "a, wanted" in endpoint.model_advice(["missing"])


def test_a_list_of_models_without_an_end_is_given_up():
    listing = Url.parse("http://127.0.0.1:9/v1/models")
    assert list(
        fetch_all_models(listing, lambda *_: {"data": [{"id": "a"}], "has_more": True, "last_id": "a"}, 60)
    ) == ["a"]
    asked = []

    def endless(url, timeout_s):
        asked.append(url)
        return {"data": [{"id": str(len(asked))}], "has_more": True, "last_id": "a"}

    with pytest.raises(NetError):
        fetch_all_models(listing, endless, 60)
    assert len(asked) == MAX_MODEL_PAGES


@pytest.mark.parametrize(
    ("model", "host", "public_host", "factor"),
    [
        ("gpt-4o-mini", "eu.api.openai.com", "api.openai.com", 1),
        ("gpt-5.4", "eu.api.openai.com", "api.openai.com", 1.1),
        ("gpt-4o-mini", "mine.privatelink.openai.azure.com", "mine.openai.azure.com", 1),
        *(
            ("amazon.nova-lite-v1:0", host, "bedrock-runtime.us-east-1.amazonaws.com", 1)
            for host in (
                "vpce-0a1-b2.bedrock-runtime.us-east-1.vpce.amazonaws.com",
                "bedrock-runtime-fips.us-east-1.amazonaws.com",
            )
        ),
    ],
)
def test_a_regional_or_private_host_has_its_providers_prices(model, host, public_host, factor):
    found, public = (list_prices(model, url=f"https://{name}/v1", at_unix=JULY_2026) for name in (host, public_host))
    assert found.cost(JULY_2026, 1000, 100) == pytest.approx(factor * public.cost(JULY_2026, 1000, 100))
    assert list_prices(model, url=f"https://{host}.example/v1", at_unix=JULY_2026) is None
