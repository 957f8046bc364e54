"""Tenants share a backend's account, and reach neither each other's prompts nor each other's stored things."""

import itertools
import json
import shutil
import stat
from pathlib import Path

import anthropic
import openai
import pytest
from websockets.sync.client import connect

from tests.gateways import CHAT, HELLO, SpawnedGateway, ThreadedGateway, pool, section
from tests.servers import Call, closed_port, delta
from trilemma.errors import InputError
from trilemma.gateway.keys import create_key, read_keyring, revoke_key
from trilemma.gateway.startup import load_gateway

TENANTS = section("tenants.hr") + section("tenants.shop")
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
SAMPLE_KEYS = Path(__file__).parents[1] / "samples/gateway-v1/gateway-keys.json"
USAGE = {"input_tokens": 5, "output_tokens": 2}


def typed(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


class Store:
    """A backend of the Responses API that keeps what it made, and refuses an id that it does not hold."""

    numbers = itertools.count()

    def __init__(self):
        self.ids = set()

    def __call__(self, call):
        request = call.json
        items = request["input"] if isinstance(request["input"], list) else []
        named = {request.get("previous_response_id"), *(item.get("id") for item in items)} - {None}
        if not named <= self.ids:
            return call.answer(400, {"error": {"message": "No such id."}})
        number = next(self.numbers)
        part = {"type": "output_text", "text": "fine", "annotations": []}
        item = {"id": f"msg_{number}", "type": "message", "role": "assistant", "status": "completed", "content": [part]}
        response = {"id": request.get("request_id", f"resp_{number}"), "status": "completed", "output": [item]}
        response |= {"previous_response_id": request.get("previous_response_id"), "usage": USAGE}
        response |= {"metadata": request.get("metadata")}
        self.ids |= {response["id"], item["id"]}
        if not request.get("stream"):
            return call.answer(200, response)
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        return call.stream(
            [
                typed("response.created", response=response | {"status": "in_progress", "output": []}),
                typed("response.output_item.added", output_index=0, item=item | {"content": []}),
                typed("response.content_part.added", part=part | {"text": ""}, **place),
                typed("response.output_text.delta", delta="fi", logprobs=[], **place),
                typed("response.output_text.delta", delta="ne", logprobs=[], **place),
                typed("response.output_item.done", output_index=0, item=item),
                typed("response.completed", response=response),
            ]
        )


def respond(instance, tenant, **fields):
    return instance.send("POST", RESPONSES, {"model": "m", "input": "hi"} | fields, tenant)


def salts(server):
    return [call.json.get("cache_salt") for call in server.calls]


def strict(call):
    if "cache_salt" in call.json:
        return call.answer(400, {"error": {"message": "Unrecognized request argument supplied: cache_salt"}})
    return call.stream()


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": HELLO}),
        ("/v1/completions", {"prompt": "hi"}),
        ("/v1/embeddings", {"input": "hi"}),
        (RESPONSES, {"input": "hi"}),
        (MESSAGES, {"messages": HELLO, "max_tokens": 5}),
    ],
)
def test_each_tenant_has_its_own_salt_from_the_first_request_on_every_api(serve, gateway, path, fields):
    server = serve()
    instance = gateway(pool("p", server, health="none"), TENANTS)
    for tenant in ("hr", "shop", "hr"):
        instance.send("POST", path, {"model": "m"} | fields, tenant)
    first, other, again = salts(server)
    assert first
    assert other
    assert first == again != other


def test_a_clients_salt_subdivides_its_tenants_in_any_spelling(serve, gateway):
    server = serve()
    instance = gateway(pool("p", server, body={"cache_salt": "the pool's"}), TENANTS)
    instance.chat("hr")
    [stolen] = salts(server)
    spellings = [
        '"cache_salt": "%s"',
        '"Cache_Salt": "%s"',
        '"cacheSalt": "%s"',
        '"cache\\u005fsalt": "%s"',
        '"cache_salt": "%s", "cache_salt": null',
        '"extra_body": {"cache_salt": "%s"}',
        '"extra_body": {"cache_salt": "%s", "cache_salt": null}',
    ]
    for spelling in spellings:
        body = f'{{"model": "m", "stream": true, "messages": {json.dumps(HELLO)}, {spelling % stolen}}}'
        assert instance.send("POST", CHAT, body.encode(), "shop").status == 200
        assert stolen.encode() not in server.calls[-1].body
        assert b"null" not in server.calls[-1].body
        assert server.calls[-1].json["cache_salt"] not in (None, "the pool's")
    server.calls.clear()
    for tenant, salt in [("hr", "ann"), ("hr", "ann"), ("hr", "bob"), ("shop", "ann")]:
        instance.chat(tenant, cache_salt=salt)
    assert salts(server)[0] == salts(server)[1]
    assert len({stolen, *salts(server)}) == 4
    assert instance.chat("hr", cache_salt=7).json["error"]["param"] == "cache_salt"


def test_sharing_is_chosen_by_tenants_or_for_a_pool(serve, gateway):
    server = serve()
    pools = pool("p", server, models=["m"]) + pool("q", server, models=["open"], salt_field="none")
    sharing = section("tenants.a", shared_cache="hr") + section("tenants.b", shared_cache="hr")
    instance = gateway(pools, sharing, section("tenants.hr"))
    for tenant in ("a", "b", "hr"):
        instance.chat(tenant)
    instance.chat("a", model="open")
    first, second, apart, unsalted = salts(server)
    assert first == second != apart
    assert unsalted is None


def test_a_gateway_without_tenants_leaves_salts_and_ids_alone(serve, gateway):
    server = serve(Store())
    instance = gateway(pool("p", server))
    fields = {"cache_salt": "mine", "request_id": "resp_mine", "tools": [{"vector_store_ids": ["vs_1"]}]}
    assert respond(instance, None, **fields).json["id"] == "resp_mine"
    assert server.calls[0].json == {"model": "m", "input": "hi"} | fields


def test_an_assistants_calls_have_the_tenants_salt(serve, gateway):
    server = serve()
    instance = gateway(pool("p", server), TENANTS, section("assistants.bot", model="m"))
    for tenant, model in [("hr", "m"), ("hr", "bot"), ("shop", "bot")]:
        assert instance.chat(tenant, model=model).status == 200
    direct, assisted, other = salts(server)
    assert direct == assisted != other
    assert other
    messages = [{"role": "user", "content": [{"type": "file", "file": {"file_id": "file-1"}}]}]
    assert instance.chat("shop", model="bot", messages=messages).code == "unknown_id"


def test_a_strict_server_is_sent_no_salt_once_it_has_refused_one(serve, gateway):
    server = serve(strict)
    instance = gateway(pool("p", server), TENANTS)
    assert [instance.chat(tenant).status for tenant in ("hr", "hr", "shop", "shop")] == [200] * 4
    assert [bool(salt) for salt in salts(server)] == [True, False, False, True, False, False]
    assert instance.chat("hr", cache_salt="mine").status == 400
    assert sum("refuses cache_salt" in line for line in instance.log_lines) == 1
    assert [record.get("retries", 0) for record in instance.stop()] == [0] * 5


def test_an_error_that_a_client_provokes_turns_off_no_other_tenants_salt(serve, gateway):
    def fails_once(call):
        if call.prompt == "provoke" and "cache_salt" in call.json:
            return call.answer(400, {"error": {"message": "Unknown field cache_salt"}})
        return call.stream()

    server = serve(fails_once)
    instance = gateway(pool("p", server), TENANTS)
    provoking = [{"role": "user", "content": "provoke"}]
    instance.chat("shop", messages=provoking)
    instance.chat("hr")
    assert instance.chat("hr", messages=provoking).status == 400
    instance.chat("shop")
    assert [bool(salt) for salt in salts(server)] == [True, False, True, True, True]


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"url": "https://api.openai.com"}, "prompt_cache_key"),
        ({"url": "https://api.anthropic.com"}, None),
        ({"url": "https://generativelanguage.googleapis.com/v1beta/openai"}, None),
        ({"url": "http://127.0.0.1:1", "kind": "api"}, "cache_salt"),
        ({"url": "http://127.0.0.1:1", "api": "anthropic"}, "cache_salt"),
        ({"url": "http://127.0.0.1:1", "drop": ["cache_salt"]}, None),
    ],
)
def test_the_salts_field_follows_the_provider(monkeypatch, settings, field):
    monkeypatch.setenv("MADE_UP_KEY", "made-up-key-0123456789")
    Path("gateway.toml").write_text(section("pools.p", api_key_env="MADE_UP_KEY", **settings))
    assert load_gateway(Path("gateway.toml"), {}).setup.pools[0].salt_field == field


def test_a_translated_request_has_the_salt_too(serve, gateway):
    server = serve()
    instance = gateway(pool("p", server, api="anthropic"), TENANTS)
    instance.chat("hr")
    assert salts(server)[0]


@pytest.mark.parametrize("streams", [False, True])
def test_only_the_maker_of_a_response_can_use_its_ids(serve, gateway, streams):
    server = serve(Store())
    instance = gateway(pool("p", server), TENANTS)
    with openai.OpenAI(base_url=f"{instance.url}/v1", api_key=instance.keys["hr"], max_retries=0) as client:
        if streams:
            with client.responses.stream(model="m", input="A secret") as stream:
                item_ids = {event.item_id for event in stream if hasattr(event, "item_id")}
                created = stream.get_final_response()
            assert item_ids == {created.output[0].id}
        else:
            created = client.responses.create(model="m", input="A secret")
        following = client.responses.create(model="m", input="More", previous_response_id=created.id)
        assert following.previous_response_id == created.id
        assert following.output_text == "fine"
        client.responses.create(model="m", input=[{"type": "item_reference", "id": created.output[0].id}])
        client.responses.create(model="m", input=[*created.output, {"role": "user", "content": "More"}])
    assert server.calls[-1].json["input"][0]["id"] == server.calls[-2].json["input"][0]["id"]

    backends_id = server.calls[1].json["previous_response_id"]
    refusals = [respond(instance, "shop", previous_response_id=name) for name in (created.id, backends_id, "resp_none")]
    assert {(answer.status, answer.code, answer.body) for answer in refusals} == {(400, "unknown_id", refusals[0].body)}
    assert respond(instance, "shop", input=[{"id": created.output[0].id}]).code == "unknown_id"
    assert respond(instance, "hr", previous_response_id=created.output[0].id).code == "unknown_id"
    assert len(server.calls) == 4
    instance.assert_nothing_is_held()


def test_an_item_that_comes_whole_loses_an_id_that_is_not_the_tenants(serve, gateway):
    server = serve(Store())
    instance = gateway(pool("p", server), TENANTS)
    [item] = respond(instance, "hr").json["output"]
    assert respond(instance, "shop", input=[item]).status == 200
    assert server.calls[1].json["input"] == [{name: item[name] for name in item if name != "id"}]


def test_a_client_cannot_have_a_foreign_id_sealed_or_overwrite_one(serve, gateway):
    store = Store()
    instance = gateway(pool("p", serve(store)), TENANTS)
    respond(instance, "hr")
    [target] = [name for name in store.ids if name.startswith("resp_")]
    echo = {"id": target, "file_id": "file-1", "previous_response_id": target}
    answer = respond(instance, "shop", request_id=target, metadata=echo).json
    assert answer["metadata"] == echo
    assert len(store.ids) == 4
    assert respond(instance, "shop", previous_response_id=answer["id"]).status == 200


@pytest.mark.parametrize("tenants", ["", TENANTS])
def test_a_stored_response_goes_to_its_replica_and_a_whole_history_to_any(serve, gateway, tenants):
    servers = [serve(Store()), serve(Store())]
    instance = gateway(pool("p", *servers, balancer="round-robin"), tenants)
    created = [respond(instance, "hr").json for _ in range(2)]
    for response in created:
        assert [respond(instance, "hr", previous_response_id=response["id"]).status for _ in range(3)] == [200] * 3
    assert [respond(instance, "hr", input=created[0]["output"]).status for _ in range(2)] == [200] * 2
    assert [len(server.calls) for server in servers] == [5, 5]
    mixed = respond(
        instance, "hr", previous_response_id=created[0]["id"], input=[{"id": created[1]["output"][0]["id"]}]
    )
    assert mixed.status == 400
    assert "different backends" in mixed.json["error"]["message"]


def test_when_the_holder_fails_or_is_gone_no_other_backend_is_asked(serve, gateway):
    holder = serve(Store())
    other = serve(Store())
    instance = gateway(pool("p", holder), TENANTS)
    created = respond(instance, "hr").json["id"]
    instance.reload(pool("p", other, holder) + TENANTS)
    holder.script = Call.hang_up
    failed = respond(instance, "hr", previous_response_id=created)
    assert failed.status == 502
    assert "No other backend holds what previous_response_id" in failed.body.decode()
    instance.reload(pool("p", other) + TENANTS)
    gone = respond(instance, "hr", previous_response_id=created)
    assert gone.status == 400
    assert gone.code == "holder_gone"
    assert other.calls == []
    holder.script = lambda call: call.answer(200, {"output": [{"content": [{"text": "fine"}]}]})
    instance.reload(pool("renamed", other, holder) + TENANTS)
    assert respond(instance, "hr", previous_response_id=created).status == 200
    assert not other.calls


def test_what_the_smaller_model_made_it_continues(serve, gateway):
    small = pool("small", serve(Store()), models=["mini"])
    with closed_port() as port:
        large = pool("large", f"http://127.0.0.1:{port}", models=["m"], health="none")
        instance = gateway(large, small, section("models.m", smaller="mini"), TENANTS)
        answer = respond(instance, "hr", previous_response_id=respond(instance, "hr", model="mini").json["id"])
    assert answer.status == 200
    assert answer.headers["x-trilemma-degraded"] == "smaller-model"


@pytest.mark.slow
def test_salts_and_ids_hold_across_workers_restarts_gateways_and_new_keys(serve, started):
    server = serve(Store())
    settings = pool("p", server) + TENANTS
    first = started(SpawnedGateway(settings + section("server", workers=2), folder="first"))
    created = respond(first, "hr").json["id"]
    assert {respond(first, "hr", previous_response_id=created).status for _ in range(6)} == {200}
    first.stop()
    Path("second").mkdir()
    shutil.copy("first/gateway-keys.json", "second")
    revoke_key(Path("second/gateway-keys.json"), first.keys["hr"])
    second = started(ThreadedGateway(settings, folder="second"))
    assert respond(second, "hr", previous_response_id=created).status == 200
    assert len(set(salts(server))) == 1
    stranger = started(ThreadedGateway(settings, folder="stranger"))
    assert respond(stranger, "hr", previous_response_id=created).code == "unknown_id"
    assert respond(stranger, "hr").status == 200
    assert len(set(salts(server))) == 2


@pytest.mark.slow
def test_only_its_owner_may_use_an_id_as_the_backend_spelled_it(serve, started):
    stores = [Store(), Store()]
    instance = started(SpawnedGateway(pool("p", *map(serve, stores)) + TENANTS + section("server", workers=2)))
    respond(instance, "hr")
    [created] = [name for store in stores for name in store.ids if name.startswith("resp_")]
    assert {respond(instance, "hr", previous_response_id=created).status for _ in range(8)} == {200}
    assert {respond(instance, "shop", previous_response_id=created).code for _ in range(8)} == {"unknown_id"}


def test_a_file_of_keys_without_a_secret_gives_one_that_no_single_tenant_knows():
    file = Path(shutil.copy(SAMPLE_KEYS, "keys.json"))
    stored = json.loads(file.read_text())
    [key, *_] = stored["keys"]
    for tenants, is_kept in [(["a", "b"], True), (["a", "a"], False)]:
        keys = [key | {"tenant": tenant, "sha256": str(number) * 64} for number, tenant in enumerate(tenants)]
        file.write_text(json.dumps(stored | {"keys": keys}))
        file.chmod(0o640)
        derived = read_keyring(file).secret
        create_key(file, "c", None)
        assert (read_keyring(file).secret == derived) is is_kept
        assert stat.S_IMODE(file.stat().st_mode) == 0o640
    create_key(Path("new.json"), "a", None)
    assert stat.S_IMODE(Path("new.json").stat().st_mode) == 0o600


def test_a_granted_id_goes_to_the_pool_that_the_grant_names(serve, gateway):
    first = serve(Store())
    second = serve(Store())
    grants = section("tenants.hr", stored_ids={"second": ["vs_1"]}) + section("tenants.shop", stored_ids=["vs_2*"])
    instance = gateway(pool("first", first), pool("second", second, rank=2), grants)

    def search(tenant, store):
        answer = respond(instance, tenant, tools=[{"type": "file_search", "vector_store_ids": [store]}])
        return answer.headers.get("x-trilemma-pool") or answer.code

    assert [search("hr", "vs_1"), search("shop", "vs_1")] == ["second", "unknown_id"]
    assert [search("hr", "vs_22"), search("shop", "vs_22")] == ["unknown_id", "first"]
    assert second.calls[0].json["tools"][0]["vector_store_ids"] == ["vs_1"]


def test_stored_responses_opens_no_foreign_id_and_false_forbids_even_a_tenants_own(serve, gateway):
    tenants = section("tenants.a", stored_responses=True) + section("tenants.b", stored_responses=False)
    instance = gateway(pool("p", serve(Store())), tenants)
    created = {tenant: respond(instance, tenant).json["id"] for tenant in "ab"}
    uses = [("a", "a"), ("a", "b"), ("b", "b")]
    assert [respond(instance, user, previous_response_id=created[maker]).status for user, maker in uses] == [
        200,
        400,
        400,
    ]


@pytest.mark.parametrize("streams", [False, True])
def test_anthropics_containers_and_the_files_made_in_them_are_the_tenants(serve, gateway, streams):
    output = {"type": "bash_code_execution_output", "file_id": "file_1"}
    result = {"type": "bash_code_execution_result", "stdout": "", "stderr": "", "return_code": 0, "content": [output]}
    blocks = [{"type": "bash_code_execution_tool_result", "tool_use_id": "srvtoolu_1", "content": result}]
    ending = {"stop_reason": "end_turn", "container": {"id": "container_1", "expires_at": "2030-01-01T00:00:00Z"}}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "usage": USAGE}

    def executes(call):
        if not call.json.get("stream"):
            return call.answer(200, message | ending | {"content": [*blocks, {"type": "text", "text": "fine"}]})
        return call.stream(
            [
                typed("message_start", message=message | {"content": []}),
                typed("content_block_start", index=0, content_block=blocks[0]),
                typed("content_block_start", index=1, content_block={"type": "text", "text": ""}),
                typed("content_block_delta", index=1, delta={"type": "text_delta", "text": "fine"}),
                typed("message_delta", delta=ending, usage=USAGE),
                typed("message_stop"),
            ]
        )

    server = serve(executes)
    instance = gateway(pool("p", server, api="anthropic"), TENANTS)
    tools = [{"type": "code_execution_20250825", "name": "code_execution"}]
    request = {"model": "m", "max_tokens": 9, "messages": HELLO, "tools": tools}
    with anthropic.Anthropic(base_url=instance.url, api_key=instance.keys["hr"], max_retries=0) as client:
        if streams:
            with client.beta.messages.stream(**request) as stream:
                created = stream.get_final_message()
        else:
            created = client.beta.messages.create(**request)
    history = {"messages": [*HELLO, {"role": "assistant", "content": created.to_dict(mode="json")["content"]}, *HELLO]}
    for fields in ({"container": created.container.id}, history):
        assert [instance.send("POST", MESSAGES, request | fields, name).status for name in ("shop", "hr")] == [400, 200]
    assert server.calls[1].json["container"] == "container_1"
    assert server.calls[2].json["messages"][1]["content"][0] == blocks[0]


def test_a_chats_audio_is_the_tenants_also_over_websocket(serve, gateway):
    events = [delta(audio={"id": "audio_1"}), delta(content="fine"), delta("stop"), b"data: [DONE]\n\n"]
    server = serve(lambda call: call.stream(events))
    instance = gateway(pool("p", server), TENANTS)

    def converse(tenant, **fields):
        address = instance.url.replace("http", "ws") + CHAT
        with connect(address, additional_headers={"authorization": f"Bearer {instance.keys[tenant]}"}) as socket:
            socket.send(json.dumps({"type": "chat", "id": 1, "request": {"model": "m", "messages": HELLO} | fields}))
            messages = [json.loads(socket.recv())]
            while messages[-1]["type"] not in ("done", "error"):
                messages.append(json.loads(socket.recv()))
            return messages

    audio = converse("hr", audio={"voice": "alloy", "format": "pcm16"})[1]["chunk"]["choices"][0]["delta"]["audio"]
    history = [{"role": "assistant", "audio": audio}, *HELLO]
    assert converse("shop", messages=history)[-1]["error"]["code"] == "unknown_id"
    assert converse("hr", messages=history)[-1]["type"] == "done"
    assert server.calls[1].json["messages"][0]["audio"] == {"id": "audio_1"}
    assert all(salts(server))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"stored_ids": {"q": ["vs_1"]}}, "there is no pool 'q'"),
        ({"stored_ids": ["vs_*_1"]}, "may end in"),
        ({"stored_ids": [""]}, "expected an id"),
        ({"groups": ["hr"], "default_groups": ["board"]}, "not among this tenant's groups"),
        ({"groups": ["*"], "default_groups": ["*"]}, "name each group"),
    ],
)
def test_a_bad_setting_is_named(settings, cause):
    Path("gateway.toml").write_text(pool("p", "http://127.0.0.1:1") + section("tenants.a", **settings))
    with pytest.raises(InputError, match=cause):
        load_gateway(Path("gateway.toml"), {})
