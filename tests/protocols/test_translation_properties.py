"""Any chat request is translated to a body that its provider takes, or is refused with the field named."""

import copy
import json
import re

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.protocols.chat_requests import chat_requests
from tests.protocols.provider_checks import check_anthropic, check_bedrock, check_gemini, check_openai
from trilemma.protocols.translation.adaptation import Adaptation, AdaptedWriter, UnsupportedError
from trilemma.protocols.translation.capabilities import ANTHROPIC, BEDROCK, GEMINI, OPENAI, VERTEX, find_capabilities
from trilemma.protocols.translation.requests import translate_chat
from trilemma.protocols.usage import TokenUsage

TARGETS = [
    (OPENAI, check_openai, ["gpt-4o", "gpt-5", "gpt-6-luna"]),
    (ANTHROPIC, check_anthropic, ["claude-haiku-4-5", "claude-sonnet-4-6", "claude-opus-5", "claude-opus-5-5"]),
    (GEMINI, check_gemini, ["gemini-2.5-pro", "gemini-3.8-flash"]),
    (VERTEX, check_gemini, ["gemini-2.5-flash"]),
    (
        BEDROCK,
        check_bedrock,
        [
            "us.anthropic.claude-haiku-4-5-20251001-v1:0",
            "global.anthropic.claude-opus-5-5",
            "amazon.nova-pro-v1:0",
            "meta.llama4-scout-17b-instruct-v1:0",
            "mistral.mistral-large-2407-v1:0",
        ],
    ),
]
MODELS = [(find_capabilities(api, [model]), check, model) for api, check, models in TARGETS for model in models]
# The field that a refusal may name, for the requests that `chat_requests` makes.
REFUSABLE = re.compile(
    r"n|logprobs|guided_json|response_format|tool_choice|tools|stop|messages"
    r"|messages\[\d+\]\.content\[\d+\]\.(image_url|file|file\.file_id|input_audio)"
)
SENT_UNDER_ANOTHER_NAME = {
    *("model", "messages", "tools", "tool_choice", "max_tokens", "max_completion_tokens", "n", "cache_control"),
    *("response_format", "guided_json", "reasoning_effort", "thinking", "parallel_tool_calls", "logprobs"),
}


def texts_of(request):
    for message in request["messages"]:
        content = message["content"]
        for part in content if isinstance(content, list) else [{"text": content}]:
            if text := (part.get("text") or "").strip():
                yield text


@pytest.mark.slow
@pytest.mark.parametrize("examples", [40, pytest.param(200, marks=pytest.mark.slow)])
def test_each_translation_is_valid_or_refused_by_name(examples):
    outcomes = []

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(chat_requests())
    def translate(request):
        for capabilities, check, model in MODELS:
            adaptation = Adaptation()
            before = copy.deepcopy(request)
            try:
                body = translate_chat(request, capabilities, model, adaptation, stream=False)
            except UnsupportedError as error:
                assert REFUSABLE.fullmatch(error.field), error
                assert "not in the form" not in str(error)
                outcomes.append((model, False))
                continue
            outcomes.append((model, True))
            sent = json.dumps(body, allow_nan=False)
            check(json.loads(sent), model)
            assert request == before
            assert all(json.dumps(text)[1:-1] in sent for text in texts_of(request))
            for name in request.keys() - SENT_UNDER_ANOTHER_NAME - adaptation.changed.keys():
                is_sent = json.dumps(name.replace("_", ""))[:-1] in sent.replace("_", "").lower()
                assert is_sent or request[name] == [], name
            assert re.fullmatch(r"[\w%.,~-]*", adaptation.header(), re.ASCII)

    translate()
    for _, _, model in MODELS:
        assert outcomes.count((model, True)) > examples / 4, model


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "a", "text", "user", "function", "object"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "name", "text"]), inner),
    max_leaves=3,
)


def places_in(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list):
            yield from places_in(inner)


@pytest.mark.slow
@settings(max_examples=60, phases=[Phase.generate])
@given(chat_requests(), st.integers(0, 10**6), JSON)
def test_a_malformed_request_is_sent_or_refused_and_never_crashes(request, place, junk):
    request = json.loads(json.dumps(request))
    places = list(places_in(request))
    parent, key = places[place % len(places)]
    parent[key] = junk
    for capabilities, _, model in MODELS:
        try:
            assert translate_chat(request, capabilities, model, Adaptation(), stream=True)
        except UnsupportedError as error:
            assert re.match(r"\w+", error.field)[0] in request


@pytest.mark.parametrize("stream", [True, False])
@given(st.lists(st.text("ab\n", max_size=3), max_size=8), st.sampled_from([["\n\n"], ["aba"], ["\n", "bb"]]))
def test_the_gateway_stops_a_reply_wherever_its_pieces_are_split(stream, pieces, stops):
    adaptation = Adaptation()
    adaptation.stop_sequences = stops
    writer = AdaptedWriter("1", "m", adaptation, stream=stream, wants_usage=False)
    for piece in pieces:
        writer.add_text(piece)
    writer.finish("max_tokens", TokenUsage())
    documents = [json.loads(data.removeprefix(b"data: ")) for data in writer.pending_output if b"[DONE]" not in data]
    choices = [document["choices"][0] for document in documents]
    content = "".join((choice.get("delta") or choice.get("message", {})).get("content") or "" for choice in choices)
    expected, *cut_off = re.split("|".join(stops), "".join(pieces))
    assert (content, choices[-1]["finish_reason"]) == (expected, "stop" if cut_off else "length")
