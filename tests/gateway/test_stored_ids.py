"""Which values in a request count as names of stored things, without a socket."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.json import decode, encode

from tests.gateways import pool, section
from trilemma.gateway import stored_ids
from trilemma.gateway.isolation import Isolation, RecentIds, isolate_request
from trilemma.gateway.messages import ProblemError
from trilemma.gateway.proxy.attempt import SealingRelay, VerbatimRelay
from trilemma.gateway.proxy.bodies import RequestBody
from trilemma.gateway.startup import load_gateway

BACKEND = "p@127.0.0.1:1"


@pytest.fixture(scope="module")
def isolation(tmp_path_factory):
    file = Path(tmp_path_factory.mktemp("isolation"), "gateway.toml")
    tenants = section("tenants.a") + section("tenants.b", stored_ids=["s3://docs/b/*", "file-granted"])
    file.write_text(pool("p", "http://127.0.0.1:1") + tenants)
    return Isolation(load_gateway(file, {}).setup, "secret", print, RecentIds(lambda made: None))


def isolated(isolation, data, tenant="a"):
    body = RequestBody("responses", data)
    return body, isolate_request(isolation, isolation.setup.tenants[tenant], "responses", "m", body.fields, data)


def sent(isolation, request, tenant="a"):
    """Returns the bytes that the backend would get, without the salt."""
    body, checked = isolated(isolation, request if isinstance(request, bytes) else encode(request), tenant)
    checked.rewrite(body.fields, BACKEND)
    return encode(body.fields)


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def image(url):
    return {"messages": user({"type": "image_url", "image_url": {"url": url}})}


FILE_SOURCE = {"type": "document", "source": {"type": "file", "file_id": "x"}}
NAMING = [
    {"previous_response_id": "x"},
    {"previous_response_id": 7},
    {"conversation": "x"},
    {"conversation": {"id": "x"}},
    {"prompt": {"id": "x"}},
    {"prompt": {"variables": {"metadata": {"type": "input_file", "file_id": "x"}}}},
    {"prompt_cache_options": {"comparison_response_id": "x"}},
    {"input": [{"type": "item_reference", "id": "x"}]},
    {"input": [{"type": "item_reference", "id": "x", "content": "padding"}]},
    {"input": [{"id": "x"}]},
    {"input": [{"type": "reasoning", "id": "x", "summary": []}]},
    {"input": [{"type": "image_generation_call", "id": "x"}]},
    {"input": [{"type": "local_shell_call_output", "Type": "item_reference", "id": "x"}]},
    {"input": [{"type": "mcp_approval_response", "approve": True, "approval_request_id": "x"}]},
    {"input": [{"type": "function_call_output", "call_id": "c", "output": [{"type": "input_file", "file_id": "x"}]}]},
    {"input": [{"type": "computer_call_output", "call_id": "c", "output": {"file_id": "x"}}]},
    {"input": user({"type": "input_file", "file_url": "s3://docs/x"})},
    {"tools": [{"type": "file_search", "vector_store_ids": ["x"]}]},
    {"tools": [{"type": "code_interpreter", "container": "x"}]},
    {"tools": [{"type": "code_interpreter", "container": {"type": "auto", "file_ids": ["x"]}}]},
    {"tools": [{"type": "image_generation", "input_image_mask": {"file_id": "x"}}]},
    {"tools": [{"type": "shell", "environment": {"type": "container_reference", "container_id": "x"}}]},
    {"tools": [{"type": "shell", "environment": {"skills": [{"type": "skill_reference", "skill_id": "x"}]}}]},
    {"messages": user({"type": "file", "file": {"file_id": "x"}})},
    {"messages": user({"type": "file", "file": {"file_data": "gs://docs/x"}})},
    {"messages": [{"role": "assistant", "audio": {"id": "x"}}]},
    {"audio": {"voice": {"id": "x"}}},
    {"data_sources": [{"type": "azure_search", "parameters": {"index_name": "x"}}]},
    {"messages": user(FILE_SOURCE)},
    {"messages": user({"type": "tool_result", "tool_use_id": "t", "content": [FILE_SOURCE]})},
    {"messages": user({"type": "container_upload", "file_id": "x"})},
    {"container": {"skills": [{"type": "custom", "skill_id": "x"}]}},
    {"thread": {"type": "continue", "previous_message_id": "x"}},
    {"cachedContent": "cachedContents/x"},
    {"extra_body": {"google": {"cached_content": "cachedContents/x"}}},
    {"extra_body": {"type": "tool_use", "input": [{"id": "x"}]}},
    {"messages": user({"fileData": {"fileUri": "files/x"}})},
    {"messages": user({"image": {"source": {"s3Location": {"uri": "s3://docs/x"}}}})},
    {"tools": [{"fileSearch": {"fileSearchStoreNames": ["x"]}}]},
    {"kv_transfer_params": {"remote_block_ids": [1]}},
    {"session_params": {"id": "x"}},
    image("https://generativelanguage.googleapis.com/v1beta/files/x"),
    image("gs://docs/x"),
    image("S3://docs/x"),
    image("file:///srv/x.png"),
    image("/srv/media/x"),
]
SCHEMA = {"type": "object", "properties": {"file_id": {"type": "string"}, "uuid": {}}, "default": {"file_id": "x"}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "read", "arguments": '{"file_id": "x"}'}}
ORDINARY = [
    {"input": 'Open {"file_id": "x"} in s3://docs/x', "previous_response_id": None},
    {"metadata": {"file_id": "x", "request_id": "r"}},
    {"tools": [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}, {"type": "web_search"}]},
    {"tools": [{"name": "read", "input_schema": SCHEMA, "input_examples": [{"file_id": "x"}]}]},
    {"tools": [{"type": "code_interpreter", "container": {"type": "auto"}}]},
    {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    {"messages": [{"role": "assistant", "tool_calls": [CALL], "refusal": None}, {"role": "tool", "tool_call_id": "c"}]},
    {"messages": user({"type": "tool_use", "id": "toolu_1", "input": {"file_id": "x"}, "caller": {"type": "direct"}})},
    {"input": [{"type": "function_call_output", "call_id": "call_1", "output": '{"file_id": "x"}'}]},
    {"input": [{"type": "local_shell_call_output", "id": "call_1", "output": ""}]},
    {"input": user({"type": "input_file", "filename": "a.pdf", "file_data": "JVBERi0/"})},
    {"input": user({"type": "input_image", "image_url": "data:image/png;base64,AAAA", "file_id": None})},
    {"container": {"skills": [{"type": "anthropic", "skill_id": "pdf"}]}},
    {"audio": {"voice": "alloy", "format": "wav"}},
    image("https://example.com/a.png"),
    image("/9j/4AAQSkZJRg=="),
]


@pytest.mark.parametrize("request_", NAMING, ids=json.dumps)
def test_a_name_of_a_stored_thing_is_refused(isolation, request_):
    with pytest.raises(ProblemError) as refusal:
        sent(isolation, request_)
    assert refusal.value.problem.code == "unknown_id"
    assert refusal.value.problem.param.startswith(next(iter(request_)))


@pytest.mark.parametrize("request_", ORDINARY, ids=json.dumps)
def test_an_ordinary_request_is_sent_as_it_came(isolation, request_):
    assert decode(sent(isolation, request_)) == request_


@given(st.sampled_from(NAMING), st.randoms(use_true_random=False))
def test_no_case_escape_or_repeated_key_hides_a_name(isolation, request_, draw):
    def spelled(value):
        if isinstance(value, list):
            return f"[{','.join(map(spelled, value))}]"
        if not isinstance(value, dict):
            return json.dumps(value)
        members = []
        for name, inner in value.items():
            letters = [draw.choice([letter, letter.upper(), f"\\u{ord(letter):04x}"]) for letter in name]
            key = draw.choice([name, "".join(letters)])
            members.append(f'"{key}":{spelled(inner)}')
            if draw.random() < 0.2:
                members.append(f'"{key}":null')
        return f"{{{','.join(members)}}}"

    try:
        forwarded = sent(isolation, spelled(request_).encode())
    except ProblemError:
        return
    assert b'x"' not in forwarded
    assert b"x.png" not in forwarded


def test_a_reply_with_half_a_character_is_sealed_too(isolation):
    _, request = isolated(isolation, b"{}")
    sealed = json.loads(request.reply_sealer(BACKEND).seal_document(b'{"id": "resp_1", "text": "\\ud83d"}'))
    assert sealed["text"] == "\ud83d"
    assert decode(sent(isolation, {"previous_response_id": sealed["id"]})) == {"previous_response_id": "resp_1"}


def test_a_seal_that_a_client_has_kept_still_opens(isolation):
    kept = {"previous_response_id": "resp_1_tri10dd6b2de954346388c7baad4b1a52b9"}
    assert decode(sent(isolation, kept)) == {"previous_response_id": "resp_1"}


def test_a_grant_of_a_folder_ends_at_the_folder(isolation):
    assert decode(sent(isolation, image("s3://docs/b/a.png"), "b")) == image("s3://docs/b/a.png")
    for url in ("s3://docs/a/a.png", "s3://docs/b/../a/a.png", "s3://docs/b/%2e%2E/a/a.png"):
        with pytest.raises(ProblemError):
            sent(isolation, image(url), "b")


def test_names_that_a_client_chooses_differ_by_tenant_and_a_slot_cannot_be_chosen(isolation):
    request = {"messages": user({"type": "image_url", "image_url": None, "uuid": "u"}), "rid": ["r"], "id_slot": 0}
    first, again, other = (decode(sent(isolation, request, tenant)) for tenant in "aab")
    assert first == again
    assert "id_slot" not in first
    assert first["rid"] != other["rid"]
    assert first["messages"] != other["messages"]


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"file_ids": ["file-granted"] * (stored_ids.MAX_REFERENCES + 1)}, "10,000 ids"),
        ({"extra": {"numbers": [0] * (stored_ids.MAX_LIST_VALUES + 1)}}, "500,000 values"),
    ],
)
def test_the_search_is_bounded(isolation, request_, cause):
    with pytest.raises(ProblemError) as refusal:
        sent(isolation, request_, "b")
    assert cause in refusal.value.problem.message


@given(st.integers(1, 60), st.sampled_from([b"\n", b"\r\n"]), st.booleans())
def test_a_stream_is_sealed_alike_however_it_is_split_and_written(isolation, size, line_end, names_events):
    citations = [{"type": "file_citation", "file_id": name} for name in ("file-granted", "file-found")]
    text = 'quoted "item_id": "msg_1"'
    item = {"id": "msg_1", "type": "message", "content": [{"text": text, "annotations": citations}]}
    tools = {"id": "mcpl_1", "type": "mcp_list_tools", "tools": [{"annotations": {"file_id": "file-foreign"}}]}
    events = [
        {"type": "response.output_text.delta", "delta": text, "item_id": "msg_1"},
        {"item_id": "msg_1", "delta": text, "type": "response.output_text.delta"},
        {"type": "response.completed", "response": {"id": "resp_1", "output": [item, tools]}},
    ]
    stream = b""
    for event in events:
        if names_events:
            stream += b"event: " + event["type"].encode() + line_end
        stream += b"data: " + json.dumps(event).encode() + line_end * 2
    _, request = isolated(isolation, b"{}", "b")
    relay = SealingRelay(VerbatimRelay("responses", hides_usage=False), request.reply_sealer(BACKEND))
    for start in range(0, len(stream), size):
        relay.feed(stream[start : start + size], 0)
    relay.close(clean=True)
    first, second, last = (json.loads(event.partition(b"data:")[2]) for event in relay.out)
    sealed_item, sealed_tools = last["response"]["output"]
    assert first["item_id"] == second["item_id"] == sealed_item["id"] != "msg_1"
    assert first["delta"] == text
    assert sealed_tools["tools"] == tools["tools"]
    assert sealed_item["content"][0]["annotations"][0] == citations[0]
    assert decode(sent(isolation, {"input": [sealed_item]}, "b")) == {"input": [item]}
    with pytest.raises(ProblemError):
        sent(isolation, {"input": [sealed_item]}, "a")
