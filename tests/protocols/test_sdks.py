"""The providers' own SDKs and `bench` call one server, and must send to the same place and read the same bytes alike.

Keys are made up, and no connection may leave this machine.
"""

import base64
import json
import socket
import struct
from pathlib import Path

import anthropic
import botocore.auth
import botocore.awsrequest
import botocore.credentials
import botocore.session
import botocore.validate
import google.oauth2.credentials
import ollama
import openai
import pydantic
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google import genai

from tests.replies import TEXT, replying
from trilemma.loadgen.credentials import RenewingCredentials
from trilemma.loadgen.messages import Credentials
from trilemma.net.url import ApiAddress, Url
from trilemma.protocols.apis import APIS, Dialect
from trilemma.protocols.request import ModelRequest

KEY = "made-up-key-0123456789"
AWS_ID = "AKIAMADEUP0123456789"
MODEL = "m-1:0"
HELLO = [{"role": "user", "content": "hi"}]
KEY_HEADERS = ("authorization", "api-key", "x-api-key", "x-goog-api-key")


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch, tmp_path):
    look_up = socket.getaddrinfo

    def only_loopback(host, *args, **more):
        assert host == "127.0.0.1", f"tried to reach {host}"
        return look_up(host, *args, **more)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    for name in ("HOME", "CLOUDSDK_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")


def call_openai(client, api, stream):
    if api == "responses":
        reply = client.responses.create(model=MODEL, input="hi", stream=stream)
        events = list(reply) if stream else []
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        usage = (events[-1].response if stream else reply).usage
        return (
            text or reply.output_text,
            usage.input_tokens,
            usage.output_tokens,
            usage.input_tokens_details.cached_tokens,
        )
    if api == "chat":
        reply = client.chat.completions.create(model=MODEL, messages=HELLO, stream=stream)
    else:
        reply = client.completions.create(model=MODEL, prompt="hi", stream=stream)
    chunks = list(reply) if stream else [reply]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    if api == "completions":
        texts = [choice.text for choice in choices]
    else:
        texts = [(choice.delta if stream else choice.message).content for choice in choices]
    usage = chunks[-1].usage
    return (
        "".join(filter(None, texts)),
        usage.prompt_tokens,
        usage.completion_tokens,
        usage.prompt_tokens_details.cached_tokens,
    )


def call_anthropic(url, stream):
    messages = anthropic.Anthropic(base_url=url, api_key=KEY).messages
    if stream:
        with messages.stream(model=MODEL, messages=HELLO, max_tokens=5) as events:
            message = events.get_final_message()
    else:
        message = messages.create(model=MODEL, messages=HELLO, max_tokens=5)
    usage = message.usage
    input_tokens = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    return message.content[-1].text, input_tokens, usage.output_tokens, usage.cache_read_input_tokens


def call_google(client, stream):
    ask = {"model": MODEL, "contents": "hi"}
    chunks = list(client.models.generate_content_stream(**ask)) if stream else [client.models.generate_content(**ask)]
    usage = chunks[-1].usage_metadata
    output_tokens = usage.candidates_token_count + usage.thoughts_token_count
    return (
        "".join(chunk.text or "" for chunk in chunks),
        usage.prompt_token_count,
        output_tokens,
        usage.cached_content_token_count,
    )


def call_ollama(url, api, stream):
    client = ollama.Client(url, headers={"authorization": f"Bearer {KEY}"})
    reply = client.chat(MODEL, HELLO, stream=stream) if api == "ollama" else client.generate(MODEL, "hi", stream=stream)
    lines = list(reply) if stream else [reply]
    text = "".join(line.message.content if api == "ollama" else line.response for line in lines)
    return text, lines[-1].prompt_eval_count, lines[-1].eval_count, None


def bedrock_client(url):
    keys = {"aws_access_key_id": AWS_ID, "aws_secret_access_key": KEY}
    return botocore.session.Session().create_client("bedrock-runtime", "eu-west-1", endpoint_url=url, **keys)


def call_bedrock(url, stream):
    client = bedrock_client(url)
    ask = {"modelId": MODEL, "messages": [{"role": "user", "content": [{"text": "hi"}]}]}
    if stream:
        events = list(client.converse_stream(**ask)["stream"])
        blocks = [event["contentBlockDelta"]["delta"] for event in events if "contentBlockDelta" in event]
        usage = events[-1]["metadata"]["usage"]
    else:
        reply = client.converse(**ask)
        blocks = reply["output"]["message"]["content"]
        usage = reply["usage"]
    input_tokens = usage["inputTokens"] + usage["cacheReadInputTokens"] + usage["cacheWriteInputTokens"]
    return (
        "".join(block.get("text", "") for block in blocks),
        input_tokens,
        usage["outputTokens"],
        usage["cacheReadInputTokens"],
    )


def call_sdk(api, url, stream):
    if api in ("chat", "completions", "responses"):
        return call_openai(openai.OpenAI(base_url=f"{url}/v1", api_key=KEY), api, stream)
    if api == "gemini":
        return call_google(genai.Client(api_key=KEY, http_options={"base_url": url, "api_version": "v1beta"}), stream)
    if api == "vertex":
        project = {"project": "p", "location": "global", "credentials": google.oauth2.credentials.Credentials(KEY)}
        return call_google(
            genai.Client(vertexai=True, http_options={"base_url": url, "api_version": "v1"}, **project), stream
        )
    return (
        call_ollama(url, api, stream)
        if "ollama" in api
        else {"anthropic": call_anthropic, "bedrock": call_bedrock}[api](url, stream)
    )


def assert_alike(server, run, sdk_result, headers=KEY_HEADERS):
    """The SDK made the first call. Our second turn shows the answer as we read it."""
    sdk, first_turn, second_turn = server.calls
    first = run.records[0]
    assert (TEXT, first["input_tokens"], first["output_tokens"], first["cached_tokens"]) == sdk_result
    assert TEXT in second_turn.body.decode()
    assert first_turn.target.replace("%3A", ":") == sdk.target.replace("%3A", ":")
    keyed = {name: sdk.headers[name] for name in headers if name in sdk.headers}
    assert keyed.items() <= first_turn.headers.items()
    assert bool(keyed) == bool(headers)
    assert KEY not in run.out + Path(run.at("run"), "run.json").read_text()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", [api for api in APIS if api not in ("embeddings", "template", "websocket")])
def test_a_dialect_agrees_with_its_sdk(serve, bench, monkeypatch, api, stream):
    server = serve(replying(api, stream))
    sdk_result = call_sdk(api, server.url, stream)
    for name, value in {"TRILEMMA_API_KEY": KEY, "GOOGLE_CLOUD_PROJECT": "p"}.items():
        monkeypatch.setenv(name, value)
    stream_flag = "--stream" if stream else "--no-stream"
    run = bench(server.url, f"--requests 1 --turns 2 --api {api} --model {MODEL} {stream_flag}")
    assert_alike(server, run, sdk_result, () if api == "bedrock" else KEY_HEADERS)
    assert (run.at("latency_ms.ttft.p50") is not None) == stream


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_azures_routes_agree_with_its_sdk(serve, bench, monkeypatch, api):
    server = serve(replying(api))
    sdk_result = call_openai(
        openai.AzureOpenAI(azure_endpoint=server.url, api_key=KEY, api_version="2025-04-01"), api, True
    )
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    run = bench(f"{server.url}?api-version=2025-04-01", f"--requests 1 --turns 2 --api {api} --model {MODEL}")
    assert_alike(server, run, sdk_result, ["api-key"])
    assert api != "chat" or server.calls[1].json["max_completion_tokens"] == 100


def test_embeddings_agree_with_the_sdk(serve, bench):
    vector = base64.b64encode(struct.pack("<2f", 0.5, 1)).decode()

    def embed(call):
        data = [{"embedding": vector, "index": n} for n, _ in enumerate(call.json["input"])]
        call.answer(200, {"data": data, "usage": {"prompt_tokens": 30}}, content_type="application/json")

    server = serve(embed)
    sdk_result = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY).embeddings.create(
        model="m", input=["a", "b", "c"]
    )
    run = bench(server.url, "--api embeddings --batch-size 3 --input-tokens 10 --requests 4 --price-input 2")
    assert (sdk_result.data[2].embedding, run.at("tokens.input")) == ([0.5, 1], 4 * sdk_result.usage.prompt_tokens)
    assert server.calls[0].target == server.calls[1].target
    assert [len(text.split()) for text in set(server.calls[1].json["input"])] == [10] * 3
    assert run.at("throughput.inputs.per_s") == pytest.approx(3 * run.at("throughput.requests.per_s"))
    assert (run.at("cost_usd.total"), run.warnings) == (pytest.approx(240e-6), {})


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_bedrock_requests_bear_a_signature_of_what_arrived(serve, bench, monkeypatch, stream):
    for name, value in {
        "ACCESS_KEY_ID": AWS_ID,
        "SECRET_ACCESS_KEY": KEY,
        "SESSION_TOKEN": "t0ken",
        "REGION": "eu-west-1",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server = serve(replying("bedrock", stream == "--stream"))
    run = bench(server.url, f"--requests 2 --api bedrock {stream} --model arn:aws:bedrock:eu-west-1:1:profile/a.b:0")
    assert run.at("requests.ok") == 2
    assert KEY not in run.out
    auth = botocore.auth.SigV4Auth(botocore.credentials.Credentials(AWS_ID, KEY, "t0ken"), "bedrock", "eu-west-1")
    for call in server.calls:
        signed = {name: call.headers[name] for name in ("host", "x-amz-date", "x-amz-security-token")}
        request = botocore.awsrequest.AWSRequest("POST", server.url + call.target, signed, call.body)
        request.context["timestamp"] = signed["x-amz-date"]
        due = auth.signature(auth.string_to_sign(request, auth.canonical_request(request)), request)
        assert call.headers["authorization"].endswith(f"Signature={due}")


def use_a_service_account(monkeypatch, token_url):
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    private_key = rsa.generate_private_key(65537, 2048).private_bytes(*form).decode()
    account = {"type": "service_account", "project_id": "mine", "client_email": "a@b.example", "token_uri": token_url}
    Path("account.json").write_text(json.dumps(account | {"private_key": private_key}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "account.json")


def test_a_vertex_service_account_is_exchanged_for_a_token(serve, bench, monkeypatch):
    tokens = serve(lambda call: call.answer(200, {"access_token": KEY, "expires_in": 3600}))
    use_a_service_account(monkeypatch, tokens.url)
    server = serve(replying("vertex"))
    assert bench(server.url, "--requests 2 --api vertex").at("requests.ok") == 2
    assert ({call.headers["authorization"] for call in server.calls}, len(tokens.calls)) == ({f"Bearer {KEY}"}, 1)
    assert server.calls[0].target.startswith("/v1/projects/mine/locations/global/publishers/google/models/m:stream")


@pytest.mark.slow
def test_a_renewed_token_reaches_the_workers(serve, bench, monkeypatch):
    tokens = serve(lambda call: call.answer(200, {"access_token": f"token-{len(server.calls)}", "expires_in": 1}))
    use_a_service_account(monkeypatch, tokens.url)
    monkeypatch.setattr("trilemma.loadgen.credentials._RENEW_EVERY_S", 0.1)
    server = serve(replying("vertex"))
    bench(server.url, "--rate 10 --arrival constant --requests 30 --api vertex")
    assert server.calls[0].headers["authorization"] == "Bearer token-0" != server.calls[-1].headers["authorization"]


@pytest.mark.parametrize("api", ["vertex", "bedrock"])
def test_without_credentials_no_metadata_service_is_asked(serve, bench, monkeypatch, api):
    metadata = serve()
    for name in ("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"):
        monkeypatch.delenv(name)
    for name in ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_CONTAINER_CREDENTIALS_FULL_URI"):
        monkeypatch.setenv(name, metadata.url)
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, metadata.url.removeprefix("http://"))
    path = "/v1/projects/p/locations/l" if api == "vertex" else ""
    run = bench(serve().url + path, f"--requests 1 --api {api}")
    assert run.code == 2
    assert "needs credentials" in run.err
    assert metadata.connections == 0


def test_keys_are_renewed_in_the_background():
    time = [0.0]
    issued = iter(range(9))
    keys = RenewingCredentials(lambda: Credentials(aws_token=str(next(issued))), lambda: time[0])
    assert (keys().aws_token, keys().aws_token) == ("0", "0")
    time[0] = 60
    keys()
    keys.renewal.join()
    assert keys().aws_token == "1"


@pytest.mark.parametrize(
    ("url", "api", "route"),
    [
        ("https://api.anthropic.com", "anthropic", "/v1/messages"),
        ("https://generativelanguage.googleapis.com", "gemini", "/v1beta/models/m:streamGenerateContent?alt=sse"),
        ("https://generativelanguage.googleapis.com/v1beta/openai", "chat", "/v1beta/openai/chat/completions"),
        ("http://h/v1/models/x:streamGenerateContent?alt=sse", "gemini", "/v1/models/m:streamGenerateContent?alt=sse"),
        ("https://bedrock-runtime.us-east-1.amazonaws.com", "bedrock", "/model/m/converse-stream"),
        ("https://x.openai.azure.com", "chat", "/openai/v1/chat/completions"),
        ("https://x.openai.azure.com/openai/v1/responses", "responses", "/openai/v1/responses"),
        (
            "http://h/openai/deployments/d/embeddings",
            "embeddings",
            "/openai/deployments/m/embeddings?api-version=2024-10-21",
        ),
        ("https://api.groq.com/openai/v1", "chat", "/openai/v1/chat/completions"),
        ("http://h/api/generate", "ollama-generate", "/api/generate"),
    ],
)
def test_a_url_names_its_api(url, api, route):
    address = ApiAddress.from_url(Url.parse(url), None)
    assert (address.api, address.route("m", stream=True).target) == (api, route)


def rich_body(api):
    """A prompt with all that is translated: a system message, an image, tools and their results, and a schema."""
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": '{"a": "b"}'}}
    messages = [
        {"role": "system", "content": "be brief"},
        {"role": "user", "content": [{"type": "text", "text": "what is it"}, image]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "a cat"},
    ]
    fields = {
        "tools": [
            {"type": "function", "function": {"name": "look", "description": "d", "parameters": schema, "strict": True}}
        ],
        "response_format": {"type": "json_schema", "json_schema": {"name": "shape", "schema": schema}},
    }
    fields |= {} if api == "ollama" else {"tool_choice": {"type": "function", "function": {"name": "look"}}}
    body = Dialect(api=api, model="m", length_field=APIS[api].length_field).body(ModelRequest(messages, 5, fields))
    assert all(part in body for part in (b"be brief", b"what is it", b"iVBORw0KGgo=", b"a cat", b'"look"'))
    return json.loads(body)


def drained(value):
    """pydantic checks an Iterable only as it is read, and leaves out the fields that a type does not have."""
    if isinstance(value, dict):
        return {name: drained(inner) for name, inner in value.items()}
    return value if isinstance(value, str) or not hasattr(value, "__iter__") else [drained(inner) for inner in value]


@pytest.mark.parametrize(
    ("api", "shape"),
    [
        ("chat", openai.types.chat.completion_create_params.CompletionCreateParamsStreaming),
        ("responses", openai.types.responses.response_create_params.ResponseCreateParamsStreaming),
        ("anthropic", anthropic.types.message_create_params.MessageCreateParamsStreaming),
    ],
)
def test_a_translated_body_fits_the_sdks_types(api, shape):
    body = rich_body(api)
    adapter = pydantic.TypeAdapter(shape)
    assert drained(adapter.validate_python(body)) == body


def test_translated_bodies_fit_googles_amazons_and_ollamas_types():
    body = rich_body("gemini")
    contents = [genai.types.Content.model_validate_json(json.dumps(content)) for content in body.pop("contents")]
    config = genai.types.GenerateContentConfig.model_validate(body.pop("generationConfig") | body)
    assert (contents[2].parts[0].function_response.name, config.max_output_tokens) == ("look", 5)
    assert config.response_json_schema == config.tools[0].function_declarations[0].parameters_json_schema

    shape = bedrock_client("http://127.0.0.1:9").meta.service_model.operation_model("ConverseStream").input_shape
    assert (
        not botocore.validate.ParamValidator()
        .validate(rich_body("bedrock") | {"modelId": "m"}, shape)
        .generate_report()
    )

    body = rich_body("ollama")
    assert ollama.Message(**body["messages"][2]).tool_calls[0].function.arguments == {"a": "b"}
    assert (ollama.Options(**body["options"]).num_predict, body["format"]["type"]) == (5, "object")
