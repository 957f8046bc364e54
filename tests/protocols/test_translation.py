"""What each model is sent for a client's request, and what the client is told of it, through a real gateway."""

import base64
import json

import anthropic
import openai
import pytest

from tests.assistants import bot, bot_section
from tests.gateways import HELLO, HeldBackend, pool, section, until
from tests.protocols.chat_requests import CLOSED, PDF, data_url
from tests.replies import replying, typed
from tests.servers import DONE, delta, usage
from trilemma.errors import InputError
from trilemma.gateway.setup import pool_capabilities, pool_output_traits
from trilemma.gateway.startup import load_gateway
from trilemma.protocols.translation.adaptation import Adaptation, UnsupportedError
from trilemma.protocols.translation.capabilities import (
    ANTHROPIC,
    BEDROCK,
    GEMINI,
    OPENAI,
    TRANSLATED_APIS,
    find_capabilities,
)
from trilemma.protocols.translation.requests import translate_chat

DROPPED = "x-trilemma-dropped"
COUNT = "/v1/messages/count_tokens"
MARK = {"cache_control": {"type": "ephemeral"}}
HAIKU = "claude-haiku-4-5"
BEDROCK_HAIKU = "us.anthropic.claude-haiku-4-5-20251001-v1:0"


@pytest.fixture(autouse=True)
def their_key(monkeypatch):
    monkeypatch.setenv("THEIRS", "the-providers-key")


def hosted(server, api, model, **settings):
    url = f"{server.url}/openai/deployments/{model}" if api == "azure" else server.url
    if api != "azure":
        settings["api"] = api
    return pool("p", url, api_key_env="THEIRS", models={"m": model}, kind="api", **settings)


def tool(name="look", **function):
    return {"type": "function", "function": {"name": name, **function}}


def adapt(api, model, **fields):
    adaptation = Adaptation()
    body = translate_chat(
        {"messages": HELLO} | fields, find_capabilities(api, [model]), model, adaptation, stream=False
    )
    return body, list(adaptation.changed)


def pool_from(tmp_path, text):
    file = tmp_path / "gateway.toml"
    file.write_text(text)
    return load_gateway(file, {}).setup.pools[0]


def claude_calls(name, arguments):
    return [
        typed("message_start", message={"usage": {"input_tokens": 5}}),
        typed("content_block_start", index=0, content_block={"type": "tool_use", "id": "a", "name": name}),
        typed("content_block_delta", index=0, delta={"type": "input_json_delta", "partial_json": arguments}),
        typed("content_block_stop", index=0),
        typed("message_delta", delta={"stop_reason": "tool_use"}, usage={"output_tokens": 9}),
        typed("message_stop"),
    ]


@pytest.mark.parametrize(
    ("settings", "api", "traits"),
    [
        ('url = "http://localhost:1"', "self-hosted", (None, False)),
        ('url = "http://localhost:1"\nmodels = { m = "gpt-4o" }', "self-hosted", (None, False)),
        ('url = "http://localhost:1"\nmodels = { m = "gpt-5" }', "openai", (128_000, True)),
        ('url = "http://localhost:1"\nmodels = { m = "gpt-5" }\nfamily = "none"', "self-hosted", (None, False)),
        ('url = "http://localhost:1"\nmodels = { m = "gpt-4o" }\nkind = "api"', "openai", (16_384, False)),
        ('url = "http://localhost:1/openai/deployments/prod"', "openai", (None, True)),
        ('url = "http://localhost:1/openai/deployments/eu-o3"', "openai", (100_000, True)),
        ('url = "http://localhost:1/openai/deployments/prod"\nfamily = "gpt-4.1"', "openai", (32_768, False)),
        (
            'url = "http://localhost:1"\napi = "anthropic"\nfamily = { m = "claude-opus-5" }',
            "anthropic",
            (128_000, True),
        ),
    ],
)
def test_a_pools_models_are_found_in_the_table(tmp_path, settings, api, traits):
    found = pool_from(tmp_path, f'[pools.p]\napi_key_env = "THEIRS"\n{settings}')
    model = found.models.get("m", "m")
    assert pool_capabilities(found, model).api.name == api
    assert pool_output_traits(found, model) == traits


@pytest.mark.parametrize("family", ['"gpt"', '{ other = "gpt-5" }', "[1]"])
def test_a_wrong_family_is_an_error_in_the_settings(tmp_path, family):
    with pytest.raises(InputError, match=r"pools\.p\.family"):
        pool_from(tmp_path, f'[pools.p]\nurl = "http://localhost:1"\nmodels = ["m"]\nfamily = {family}')


def test_every_current_model_of_the_sdks_has_a_row_with_a_source():
    claudes = anthropic.types.Model.__args__[0].__args__
    gpts = [name for name in openai.types.ChatModel.__args__ if name.startswith(("o", "gpt-5", "gpt-6", "gpt-4o"))]
    for api, models in ((ANTHROPIC, claudes), (BEDROCK, claudes), (OPENAI, gpts)):
        assert all(find_capabilities(api, [model]).is_known for model in models)
    for api in (OPENAI, *TRANSLATED_APIS.values()):
        assert all(family.source.startswith("https://") for family in api.families)


@pytest.mark.parametrize(
    ("api", "model", "fields", "expected", "changed"),
    [
        (ANTHROPIC, HAIKU, {}, {"max_tokens": 64_000}, []),
        (ANTHROPIC, HAIKU, {"max_tokens": 10**5}, {"max_tokens": 64_000}, ["max_tokens"]),
        (ANTHROPIC, HAIKU, {"temperature": 0.7, "top_p": 1}, {"temperature": 0.7, "top_p": None}, ["top_p"]),
        (ANTHROPIC, HAIKU, {"temperature": 1, "top_p": 0.5}, {"top_p": 0.5}, ["temperature"]),
        (ANTHROPIC, "claude-opus-9", {"temperature": 0}, {"temperature": None}, ["temperature"]),
        (
            ANTHROPIC,
            HAIKU,
            {"reasoning_effort": "high", "max_tokens": 6000},
            {"thinking": {"type": "enabled", "budget_tokens": 3000}},
            [],
        ),
        (
            ANTHROPIC,
            HAIKU,
            {"reasoning_effort": "high", "tools": [tool()], "tool_choice": "required"},
            {"thinking": None, "tool_choice": {"type": "any"}},
            ["reasoning_effort"],
        ),
        (
            ANTHROPIC,
            "claude-opus-4-7",
            {"thinking": {"type": "enabled", "budget_tokens": 2000}},
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
            ["thinking"],
        ),
        (
            GEMINI,
            "gemini-2.5-flash",
            {"chat_template_kwargs": {"enable_thinking": False}},
            {"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}},
            ["chat_template_kwargs"],
        ),
        (
            BEDROCK,
            "amazon.nova-pro-v1:0",
            {"top_k": 5},
            {"additionalModelRequestFields": {"inferenceConfig": {"topK": 5}}},
            [],
        ),
        (OPENAI, "gpt-5.1", {"temperature": 0}, {"temperature": 0}, []),
        (OPENAI, "gpt-5", {"reasoning_effort": "none"}, {"reasoning_effort": "minimal"}, ["reasoning_effort"]),
        (OPENAI, "gpt-4o", {"top_k": 3, "seed": 1}, {"top_k": None, "seed": 1}, ["top_k"]),
    ],
)
def test_settings_are_adapted_to_the_model(api, model, fields, expected, changed):
    body, noted = adapt(api, model, **fields)
    assert {name: body.get(name) for name in expected} == expected
    assert noted == changed


def test_strict_is_kept_and_what_it_cannot_enforce_is_described():
    schema = {"type": "object", "properties": {"age": {"type": "integer", "minimum": 0}}}
    body, changed = adapt(BEDROCK, BEDROCK_HAIKU, tools=[tool(parameters=schema, strict=True)])
    sent = body["toolConfig"]["tools"][0]["toolSpec"]
    assert sent["strict"] is True
    assert sent["inputSchema"]["json"]["properties"]["age"] == {
        "type": "integer",
        "description": 'It must also satisfy {"minimum":0}',
    }
    assert changed == ["tools.parameters"]
    assert adapt(GEMINI, "gemini-2.5-pro", tools=[tool(parameters=CLOSED, strict=True)])[1] == ["tools.strict"]


@pytest.mark.parametrize(("api", "model"), [(ANTHROPIC, HAIKU), (BEDROCK, BEDROCK_HAIKU)])
def test_the_first_cache_mark_and_the_last_three_are_kept(api, model):
    messages = [{"role": ("user", "assistant")[turn % 2], "content": str(turn), **MARK} for turn in range(5)]
    body, changed = adapt(api, model, messages=messages, tools=[tool() | MARK])
    assert ["cache" in json.dumps(message) for message in body["messages"]] == [False, False, True, True, True]
    assert "cache" in json.dumps(body.get("tools") or body["toolConfig"])
    assert changed == ["cache_control"]


def test_a_pdf_reaches_each_api_in_its_own_form():
    url = data_url("application/pdf", PDF)
    data = url.partition(",")[2]
    messages = [{"role": "user", "content": [{"type": "file", "file": {"filename": "a.pdf", "file_data": url}}]}]
    source = {"type": "base64", "media_type": "application/pdf", "data": data}
    assert adapt(ANTHROPIC, HAIKU, messages=messages)[0]["messages"][0]["content"] == [
        {"type": "document", "source": source, "title": "a.pdf"}
    ]
    assert adapt(GEMINI, "m", messages=messages)[0]["contents"][0]["parts"] == [
        {"inlineData": {"mimeType": "application/pdf", "data": data}}
    ]
    assert adapt(BEDROCK, "m", messages=messages)[0]["messages"][0]["content"][0] == {
        "document": {"format": "pdf", "name": "a pdf", "source": {"bytes": data}}
    }


@pytest.mark.parametrize(
    ("api", "model", "fields", "field"),
    [
        (ANTHROPIC, "claude-opus-5-5", {"tools": [tool()], "tool_choice": "required"}, "tool_choice"),
        (ANTHROPIC, "claude-opus-5-5", {"response_format": {"type": "json_object"}}, "response_format"),
        (ANTHROPIC, "claude-opus-4-6", {"messages": [*HELLO, {"role": "assistant", "content": "A"}]}, "messages"),
        (ANTHROPIC, HAIKU, {"temperature": "hot"}, "temperature"),
        (OPENAI, "gpt-4o", {"guided_choice": ["a", "b"]}, "guided_choice"),
        (ANTHROPIC, HAIKU, {"messages": [{"role": "user", "content": ["a"] * 20_000}]}, "messages"),
        (OPENAI, "gpt-4o", {"tools": [tool(f"f{number}") for number in range(129)]}, "tools"),
        (OPENAI, "o3", {"logprobs": True}, "logprobs"),
        (OPENAI, "gpt-6-astra", {"tools": [tool()]}, "tools"),
        (BEDROCK, "meta.llama3-8b-instruct-v1:0", {"tools": [tool()]}, "tools"),
        (
            GEMINI,
            "gemini-2.5-pro",
            {"generationConfig": {"candidateCount": 8}},
            "generationConfig.candidateCount",
        ),
    ],
)
def test_what_would_lose_its_meaning_is_refused(api, model, fields, field):
    with pytest.raises(UnsupportedError) as caught:
        adapt(api, model, **fields)
    assert caught.value.field == field


def test_a_refusal_names_its_field_and_costs_nothing(serve, gateway):
    server = serve()
    instance = gateway(hosted(server, "bedrock", BEDROCK_HAIKU, price_input=1, price_output=1))
    image = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    answer = instance.chat(messages=[{"role": "user", "content": [image]}])
    assert answer.status == 400
    assert answer.json["error"]["param"] == "messages[0].content[0].image_url"
    assert server.calls == []
    assert not instance.stop()[0].get("input_tokens")


def test_the_header_names_what_was_dropped_whatever_the_client_called_it(serve, gateway):
    server = serve()
    instance = gateway(hosted(server, "azure", "gpt-5"))
    assert DROPPED not in instance.chat(max_tokens=50).headers
    assert server.calls[0].json["max_completion_tokens"] == 50
    answer = instance.chat(temperature=0, **{"a\r\nset-cookie: 漢,": 1})
    assert answer.headers[DROPPED] == "a%0D%0Aset-cookie%3A%20%E6%BC%A2%2C,temperature"
    crowded = instance.chat(**{f"{number}{'x' * 500}": 1 for number in range(200)}).headers[DROPPED]
    assert len(crowded) < 2200
    assert crowded.endswith(",...")


def test_an_engine_gets_the_request_as_it_came(serve, gateway):
    server = serve()
    instance = gateway(pool("p", server))
    fields = {"top_k": -1, "stop": ["\n"], "tools": [tool("a.b")], "max_tokens": 10**6, "model": "gpt-5"}
    assert DROPPED not in instance.chat(**fields).headers
    assert fields.items() <= server.calls[0].json.items()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", ["anthropic", "azure"])
def test_a_renamed_tool_comes_back_under_the_clients_name(serve, gateway, api, stream):
    def script(call):
        sent = call.json["tools"][0]
        if api == "anthropic":
            return call.stream(claude_calls(sent["name"], '{"a":1}'))
        calls = [{"index": 0, "id": "a", "function": {"name": sent["function"]["name"], "arguments": '{"a":1}'}}]
        if stream:
            return call.stream([delta(tool_calls=calls), delta("tool_calls"), usage(), DONE])
        return call.answer(200, {"choices": [{"message": {"tool_calls": calls}, "finish_reason": "tool_calls"}]})

    server = serve(script)
    instance = gateway(hosted(server, api, "alias"))
    with openai.OpenAI(base_url=f"{instance.url}/v1", api_key="k", max_retries=0) as client:
        request = {"model": "m", "messages": HELLO, "tools": [tool("files.read")]}
        if stream:
            with client.chat.completions.stream(**request) as events:
                reply = events.get_final_completion()
        else:
            reply = client.chat.completions.create(**request)
    function = reply.choices[0].message.tool_calls[0].function
    assert (function.name, function.arguments) == ("files.read", '{"a":1}')
    assert b"files.read" not in server.calls[0].body


def test_json_mode_becomes_a_forced_call_whose_arguments_are_the_answer(serve, gateway):
    server = serve(lambda call: call.stream(claude_calls(call.json["tools"][0]["name"], '{"a":1}')))
    answer = gateway(hosted(server, "anthropic", HAIKU)).chat(response_format={"type": "json_object"}, stream=False)
    (choice,) = answer.json["choices"]
    assert choice["message"] == {"role": "assistant", "content": '{"a":1}'}
    assert choice["finish_reason"] == "stop"
    assert server.calls[0].json["tool_choice"] == {"type": "any"}


def test_the_gateway_applies_a_stop_that_the_model_refuses_and_charges_all_that_was_written(serve, gateway):
    words = [delta(content=text) for text in ("One", " two", " E", "ND", " three")]
    server = serve(lambda call: call.stream([*words, delta("stop"), usage(7, 5), DONE]))
    instance = gateway(hosted(server, "azure", "o3"))
    answer = instance.chat(stop=["END"])
    assert (answer.text, answer.headers[DROPPED]) == ("One two ", "stop")
    assert "stop" not in server.calls[0].json
    assert instance.stop()[0]["output_tokens"] == 5


def refusing(*names):
    def script(call):
        for name in names:
            if name in call.json:
                message = f"Unsupported parameter: '{name}' is not supported with this model."
                return call.answer(400, {"error": {"message": message, "param": name, "code": "unsupported_parameter"}})
        return call.stream()

    return script


@pytest.mark.parametrize(
    ("refused", "kept", "dropped"),
    [
        ((), {"temperature", "top_p", "max_completion_tokens"}, None),
        (("max_tokens", "temperature", "top_p"), {"max_completion_tokens"}, "temperature,top_p"),
        (("max_completion_tokens",), {"temperature", "top_p", "max_tokens"}, None),
    ],
)
def test_an_unknown_deployment_loses_only_what_it_refuses(serve, gateway, refused, kept, dropped):
    server = serve(refusing(*refused))
    instance = gateway(hosted(server, "azure", "prod"))
    answer = instance.chat(temperature=0.2, top_p=0.9, max_tokens=9)
    assert (answer.status, answer.headers.get(DROPPED)) == (200, dropped)
    assert server.calls[-1].json.keys() - {"model", "messages", "stream", "stream_options"} == kept
    assert len(instance.stop()) == 1


def test_a_backend_that_goes_on_refusing_is_asked_once_more(serve, gateway):
    server = serve(lambda call: call.answer(400, {"error": {"message": "temperature is not supported"}}))
    assert gateway(hosted(server, "azure", "prod")).chat(temperature=0).status == 400
    assert len(server.calls) == 2


def test_a_request_in_anthropics_own_api_keeps_all_that_the_model_takes(serve, gateway):
    server = serve(replying("anthropic", stream=False))
    instance = gateway(hosted(server, "anthropic", "claude-opus-4-7"))
    kept = {"messages": HELLO, "thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}, "new_beta": 1}
    answer = instance.send("POST", "/v1/messages", kept | {"model": "m", "max_tokens": 10**6, "temperature": 0})
    assert server.calls[0].json == kept | {"model": "claude-opus-4-7", "max_tokens": 128_000}
    assert answer.headers[DROPPED] == "max_tokens,temperature"


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("gpt-5", {"max_completion_tokens": 2088, "reasoning_effort": "minimal"}),
        ("gpt-6-luna", {"max_completion_tokens": 40, "reasoning_effort": "none", "temperature": 0}),
        ("prod", {"max_completion_tokens": 2088}),
    ],
)
def test_an_assistants_own_calls_fit_the_model(serve, gateway, model, expected):
    reply = {"choices": [{"message": {"content": "safe"}, "finish_reason": "stop"}]}
    server = serve(lambda call: call.answer(200, reply))
    instance = gateway(hosted(server, "azure", model), bot(model="m"), bot_section("guardrail", model="m"))
    answer = instance.chat(model="bot", stream=False, top_k=3)
    check = next(call.json for call in server.calls if "max_completion_tokens" in call.json)
    assert {name: check[name] for name in check.keys() - {"model", "messages"}} == expected
    assert (answer.status, answer.headers[DROPPED]) == (200, "top_k")


def count(instance, tenant=None, **fields):
    return instance.send("POST", COUNT, {"model": "m", "messages": HELLO} | fields, tenant)


def test_tokens_are_counted_by_the_backend_without_a_slot_or_a_record(serve, gateway):
    held = HeldBackend()
    server = serve(lambda call: call.answer(200, {"input_tokens": 8}) if COUNT in call.target else held(call))
    instance = gateway(
        pool("p", server, api_key_env="THEIRS", models={"m": "theirs", "other": "other"}, slots=1),
        section("tenants.a", models=["m"]),
    )
    occupant = instance.open("a")
    until(lambda: held.in_flight)
    with anthropic.Anthropic(base_url=instance.url, api_key=instance.keys["a"], max_retries=0) as client:
        assert client.beta.messages.count_tokens(model="m", messages=HELLO, betas=["b"]).input_tokens == 8
    call = server.calls[-1]
    assert (call.target, call.json["model"]) == (COUNT, "theirs")
    assert call.headers["anthropic-beta"].startswith("b")
    assert instance.keys["a"] not in str(call.headers)
    refusals = [count(instance), count(instance, "a", model="other"), count(instance, "a", messages=None)]
    assert [(answer.status, answer.json["type"]) for answer in refusals] == [
        (401, "error"),
        (404, "error"),
        (400, "error"),
    ]
    held.release()
    occupant.getresponse().read()
    occupant.close()
    assert len(instance.stop()) == 1


@pytest.mark.parametrize(
    ("status", "reply"),
    [
        (404, {"detail": "Not Found"}),
        (200, {"choices": []}),
        (400, {"error": {"message": "Your credit balance is too low."}}),
        (None, None),
    ],
)
def test_a_count_that_the_backend_does_not_give_is_estimated(serve, gateway, monkeypatch, status, reply):
    monkeypatch.setattr("trilemma.gateway.proxy.routes.COUNT_TIMEOUT_S", 0.3)
    server = serve(lambda call: call.answer(status, reply) if status else call.wait_for_client_to_leave())
    instance = gateway(pool("p", server))
    answer = count(instance, messages=[{"role": "user", "content": "word " * 1000}])
    assert (answer.status, answer.headers["x-trilemma-estimated"], answer.json["estimated"]) == (200, "true", True)
    assert 900 < answer.json["input_tokens"] < 1500


def test_a_count_of_a_bad_request_gets_the_backends_reason(serve, gateway):
    server = serve(lambda call: call.answer(400, {"error": {"message": "no such role, the-providers-key"}}))
    answer = count(gateway(hosted(server, "anthropic", HAIKU)))
    assert answer.status == 400
    assert b"no such role" in answer.body
    assert b"the-providers-key" not in answer.body


def test_a_prompt_is_not_sent_for_counting_where_it_could_not_be_sent_for_an_answer(serve, gateway):
    server = serve(lambda call: call.answer(200, {"input_tokens": 8}))
    instance = gateway(
        hosted(server, "anthropic", HAIKU, region="us"),
        bot(model="m"),
        section("tenants.a"),
        section("tenants.b", regions=["eu"]),
        pool("q", serve(), models=["local"], region="eu"),
    )
    document = {"type": "document", "source": {"type": "file", "file_id": "file_of_another_tenant"}}
    answers = [
        count(instance, "b"),
        count(instance, "a", model="bot"),
        count(instance, "a", messages=[{"role": "user", "content": [document]}]),
    ]
    assert [answer.json.get("estimated") for answer in answers] == [True] * 3
    assert server.calls == []
    assert count(instance, "a").json == {"input_tokens": 8}


@pytest.mark.parametrize("size", [5, 100, 101, 102])
def test_a_text_file_may_be_base64_that_is_wrapped_in_lines(size):
    file = {"file_data": "data:text/plain;base64," + base64.encodebytes(b"a" * size).decode()}
    body, _ = adapt(ANTHROPIC, HAIKU, messages=[{"role": "user", "content": [{"type": "file", "file": file}]}])
    assert body["messages"][0]["content"] == [{"type": "text", "text": "a" * size}]
