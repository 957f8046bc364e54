"""Hypothesis strategies for the chat requests that a self-hosted engine takes, odd ones among them."""

import base64
import json

from hypothesis import strategies as st


def data_url(media_type, data):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def sometimes(required, **optional):
    return st.fixed_dictionaries({name: _strategy(value) for name, value in required.items()}, optional=optional)


def _strategy(value):
    return value if isinstance(value, st.SearchStrategy) else st.just(value)


def mostly(usual, rare):
    return st.integers(0, 11).flatmap(lambda number: rare if number == 7 else usual)


PNG = b"\x89PNG\r\n\x1a\n" + bytes(16)
PDF = b"%PDF-1.4\n" + bytes(16)
TEXTS = st.sampled_from(["Hello", "", " ", "\n\n", "ends in a space ", "é 漢 🙂"]) | st.text(max_size=6)
IDS = st.sampled_from(["call_1", "call_2", "functions.look:0", "", "chatcmpl-tool-" + "a" * 32, "x" * 90, "é|1", "a\n"])
NAMES = st.sampled_from(["look", "files.read", "files_read", "9lives", "a b", "ü", "n" * 70, "get-time"])
MARKS = st.sampled_from([{"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}])
ARGUMENTS = st.sampled_from(["{}", '{"q": [1, "a"]}', "", '{"cut', "[1]", "null", '{"a": NaN}', '{"a": "\\ud83d"}'])

LEAVES = st.sampled_from(
    [
        {"type": "string"},
        {"type": "string", "minLength": 1, "pattern": "^a", "format": "phone"},
        {"type": "integer", "minimum": 0, "exclusiveMaximum": 9},
        {"type": ["number", "null"], "default": None},
        {"type": "array"},
        {"const": "a"},
        {"$ref": "#/$defs/Item"},
    ]
)


def _objects(inner):
    properties = st.dictionaries(st.sampled_from(["a", "type", "minimum", "items"]), inner, max_size=2)
    return sometimes({"type": "object"}, properties=properties, additionalProperties=st.booleans())


NODES = st.recursive(
    LEAVES,
    lambda inner: (
        _objects(inner)
        | sometimes({"type": "array", "items": inner}, minItems=st.integers(0, 3), uniqueItems=st.just(True))
        | st.dictionaries(st.sampled_from(["oneOf", "anyOf"]), st.lists(inner, min_size=1, max_size=2), min_size=1)
    ),
    max_leaves=3,
)
CLOSED = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"], "additionalProperties": False}
TREE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Item"}}}
ROOTS = st.sampled_from([CLOSED, {"anyOf": [CLOSED]}, {"$ref": "#/$defs/Item"}]) | _objects(NODES)
SCHEMAS = st.builds(
    lambda root, item: root | {"$schema": "https://json-schema.org/draft/2020-12/schema", "$defs": {"Item": item}},
    ROOTS,
    st.sampled_from([CLOSED, TREE]),
)

TEXT_PARTS = sometimes({"type": "text", "text": TEXTS}, cache_control=MARKS)
IMAGE_URLS = mostly(
    st.sampled_from([data_url("image/png", PNG), data_url("image/jpg", b"\xff\xd8\xff0"), data_url("image/jpeg", PNG)]),
    st.sampled_from(["https://example.com/a.png?v=1", data_url("image/bmp", b"BM00"), "file:///a.png", "data:,"]),
)
FILES = mostly(
    sometimes(
        {"file_data": st.sampled_from([data_url("application/pdf", PDF), data_url("text/plain", b"notes")])},
        filename=st.sampled_from(["a.pdf", "two  spaces_é.pdf", "漢"]),
    ),
    st.sampled_from([{"file_id": "file-1"}, {"file_data": base64.b64encode(PDF).decode()}, {"file_data": "?"}]),
)
MEDIA_PARTS = mostly(
    sometimes({"type": "image_url", "image_url": sometimes({"url": IMAGE_URLS}, detail=st.just("low"))})
    | sometimes({"type": "file", "file": FILES}, cache_control=MARKS),
    st.just({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}),
)
WORDS = TEXTS | st.lists(TEXT_PARTS, max_size=2)
CONTENTS = TEXTS | st.lists(TEXT_PARTS | MEDIA_PARTS, max_size=3)
CALLS = sometimes({"id": IDS, "type": "function", "function": sometimes({"name": NAMES, "arguments": ARGUMENTS})})
SINGLE_MESSAGES = st.one_of(
    sometimes({"role": "user", "content": CONTENTS}, name=st.sampled_from(["ann", "Ann Lee"]), cache_control=MARKS),
    sometimes({"role": st.sampled_from(["system", "developer"]), "content": WORDS}, cache_control=MARKS),
    sometimes({"role": "assistant", "content": WORDS | st.none()}, reasoning_content=TEXTS, tool_calls=st.just([])),
    sometimes({"role": "tool", "tool_call_id": IDS, "content": WORDS}),
)


@st.composite
def tool_rounds(draw):
    """An assistant's calls and most of their results, in any order."""
    calls = draw(st.lists(CALLS, min_size=1, max_size=3))
    answered = draw(st.permutations(calls))[: draw(mostly(st.just(3), st.just(1)))]
    results = [sometimes({"role": "tool", "tool_call_id": call["id"], "content": CONTENTS}) for call in answered]
    opening = sometimes({"role": "assistant", "content": WORDS | st.none(), "tool_calls": calls}, cache_control=MARKS)
    return [draw(message) for message in (opening, *results)]


FUNCTIONS = sometimes({"name": NAMES}, description=TEXTS, parameters=SCHEMAS, strict=st.booleans())
TOOLS = st.lists(sometimes({"type": "function", "function": FUNCTIONS}, cache_control=MARKS), max_size=3)
FORMATS = st.sampled_from([{"type": "text"}, {"type": "json_object"}]) | sometimes(
    {"type": "json_schema", "json_schema": sometimes({"name": NAMES, "schema": SCHEMAS}, strict=st.booleans())}
)
SETTINGS = {
    "max_tokens": st.sampled_from([1, 50, 1500, 9000, 10**6]),
    "max_completion_tokens": st.sampled_from([None, 4000, 300_000]),
    "temperature": st.sampled_from([0, 0.7, 1, 1.9, 5]),
    "top_p": st.sampled_from([0.5, 1]),
    "top_k": st.sampled_from([-1, 0, 40]),
    "seed": st.sampled_from([1, 2**40]),
    "presence_penalty": st.sampled_from([0, 0.5]),
    "stop": st.just("END") | st.lists(st.sampled_from(["\n", "", "<|im_end|>", *"abcdef"]), max_size=8),
    "reasoning_effort": st.sampled_from(["none", "minimal", "low", "medium", "high", "xhigh", "max"]),
    "thinking": st.sampled_from([{"type": "enabled", "budget_tokens": 2000}, {"type": "disabled"}]),
    "chat_template_kwargs": st.just({"enable_thinking": False}),
    "response_format": FORMATS,
    "guided_json": st.just(json.dumps(CLOSED)),
    "parallel_tool_calls": st.booleans(),
    "cache_control": MARKS,
    "n": st.sampled_from([1, 1, 2]),
    "logprobs": st.sampled_from([False, False, True]),
    "user": TEXTS,
    "repetition_penalty": st.just(1.1),
    "odd\r\nfield é": st.just({"a": 1}),
}


@st.composite
def chat_requests(draw):
    groups = draw(st.lists(SINGLE_MESSAGES.map(lambda message: [message]) | tool_rounds(), min_size=1, max_size=4))
    request = {"model": "m", "messages": [message for group in groups for message in group]}
    for name in draw(st.lists(st.sampled_from(list(SETTINGS)), max_size=6, unique=True)):
        request[name] = draw(SETTINGS[name])
    if tools := draw(TOOLS):
        named = {"type": "function", "function": {"name": tools[-1]["function"]["name"]}}
        request["tools"] = tools
        request["tool_choice"] = draw(st.sampled_from([None, "auto", "none", "required", named]))
    return request
