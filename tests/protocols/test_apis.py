"""Each API's replies and bodies, without a socket."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.replies import ERRORS, STREAMS, TEXT, WHOLE, frame, line, typed
from tests.servers import DONE, delta, event
from trilemma.errors import InputError
from trilemma.protocols.apis import Dialect, ReplyPath, ReplyPaths
from trilemma.protocols.failures import ReplyError
from trilemma.protocols.request import ModelRequest
from trilemma.protocols.usage import ReportedTiming
from trilemma.records.record import Failure

SHAPES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=3
)


def read(api, parts, inputs=None, **paths):
    paths = {name: ReplyPath.parse_condition(path) for name, path in paths.items()}
    reply = Dialect(api=api, model="m", paths=ReplyPaths(**paths) if paths else None).reply(inputs)
    reply.kept_text = []
    for at, part in enumerate(parts):
        reply.feed(part, at)
    reply.close(clean=True)
    return reply


def failure(*args, **paths):
    with pytest.raises(ReplyError) as caught:
        read(*args, **paths)
    return caught.value


@pytest.mark.parametrize("api", ERRORS)
def test_only_output_is_timed_and_reasoning_is_not_the_answer(api):
    reply = read(api, STREAMS[api])
    assert (reply.output_times, reply.first_answer_at, reply.answer) == ([1, 2, 3], 2, TEXT)


@pytest.mark.parametrize("api", STREAMS)
def test_a_stream_a_byte_at_a_time_and_a_whole_reply_count_the_same(api):
    streamed = read(api, [bytes([byte]) for byte in b"".join(STREAMS[api])])
    for whole in (json.dumps(WHOLE[api]) + "\n", json.dumps(WHOLE[api], indent=2)):
        reply = read(api, [whole.encode()])
        assert (reply.usage, reply.answer, reply.output_times) == (streamed.usage, streamed.answer, [])
    assert (streamed.usage.input, streamed.usage.output) == (100, 9)


@pytest.mark.parametrize("api", ERRORS)
def test_an_error_or_a_cut_in_mid_stream_fails(api):
    broken = failure(api, [*STREAMS[api][:3], ERRORS[api]])
    assert broken.kind == Failure.STREAM_ERROR
    assert "engine died" in broken.message
    assert failure(api, [*STREAMS[api], ERRORS[api]]).kind is Failure.STREAM_ERROR
    assert failure(api, STREAMS[api][:3]).kind is Failure.CUT
    assert failure(api, [*STREAMS[api][:3], STREAMS[api][3][:25]]).kind is Failure.CUT


@pytest.mark.parametrize("api", [*STREAMS, "embeddings"])
@pytest.mark.parametrize("body", [b"<html>Sign in</html>", b'{"status": "ok"}', b"[1]", b"", b"\0\0\0" * 9])
def test_what_is_not_this_api_never_succeeds(api, body):
    assert failure(api, [body]).kind in (Failure.MALFORMED, Failure.EMPTY, Failure.CUT, Failure.STREAM_ERROR)


@pytest.mark.parametrize("api", WHOLE)
@given(data=st.data())
def test_a_reply_with_one_odd_value_fails_cleanly_or_has_output(api, data):
    document = json.loads(json.dumps(WHOLE[api]))
    place = document
    while True:
        key = data.draw(st.sampled_from(list(place) if isinstance(place, dict) else range(len(place))))
        if not (isinstance(place[key], dict | list) and place[key] and data.draw(st.booleans())):
            break
        place = place[key]
    place[key] = data.draw(SHAPES)
    with contextlib.suppress(ReplyError):
        assert read(api, [json.dumps(document).encode()]).characters


def test_a_tool_call_is_timed_by_its_arguments_or_else_by_its_name():
    named = typed("content_block_start", content_block={"type": "tool_use", "name": "f", "input": {}})
    end = [typed("content_block_stop"), typed("message_delta", delta={"stop_reason": "tool_use"})]
    arguments = typed("content_block_delta", delta={"type": "input_json_delta", "partial_json": "{}"})
    assert [read("anthropic", [named, *middle, *end]).output_times for middle in ([arguments], [])] == [[1], [0]]
    started = frame("contentBlockStart", {"start": {"toolUse": {"name": "f"}}})
    assert read("bedrock", [started, frame("messageStop", {"stopReason": "tool_use"})]).output_times == [0]
    call = {"content": {"parts": [{"functionCall": {"name": "f"}}]}, "finishReason": "STOP"}
    assert read("gemini", [event(candidates=[call])]).first_answer_at == 0


def test_a_cut_reply_is_not_charged_anthropics_placeholder_count():
    reply = Dialect(api="anthropic", model="m").reply()
    reply.feed(b"".join(STREAMS["anthropic"][:4]), 0)
    assert (reply.usage.input, reply.usage.output) == (100, None)


def test_other_endings():
    cut_off = typed("response.incomplete", response={"incomplete_details": {"reason": "max_output_tokens"}})
    assert read("responses", [*STREAMS["responses"][:3], cut_off]).finish_reason == "max_output_tokens"
    assert failure("gemini", [event(promptFeedback={"blockReason": "SAFETY"})]).kind is Failure.REJECTED
    assert failure("bedrock", [frame("throttlingException", {}, "exception")]).kind is Failure.QUOTA
    assert failure("bedrock", [STREAMS["bedrock"][1].replace(b"hm", b"mh")]).kind is Failure.MALFORMED


@pytest.mark.parametrize(
    ("api", "ending", "timing"),
    [
        ("chat", event(choices=[], timings={"prompt_ms": 5, "predicted_ms": 7}), ReportedTiming(prefill=5, decode=7)),
        (
            "chat",
            event(choices=[], metrics={"queue_time_ms": 1, "time_to_first_token_ms": 2, "generation_time_ms": 3}),
            ReportedTiming(queue=1, prefill=2, decode=3),
        ),
        (
            "chat",
            event(choices=[], x_groq={"usage": {"queue_time": 0.1, "prompt_time": 0.2, "completion_time": 0.3}}),
            ReportedTiming(queue=100, prefill=200, decode=300),
        ),
        ("chat", event(choices=[], timings={"prompt_ms": -1, "predicted_ms": "soon"}), ReportedTiming()),
        ("ollama", line(done=True, load_duration=2e6, total_duration=9e6), ReportedTiming(load=2, total=9)),
    ],
)
def test_a_servers_own_timings(api, ending, timing):
    opening = [delta("stop", content="a")] if api == "chat" else STREAMS[api][:3]
    assert read(api, [*opening, ending]).timing == timing


def test_embeddings_must_hold_a_vector_for_each_input():
    def body(*vectors):
        return [json.dumps({"data": [{"embedding": v} for v in vectors], "usage": {"prompt_tokens": 8}}).encode()]

    assert read("embeddings", body([-0.5], "nAAA"), 2).usage.input == 8
    assert "1 embeddings for 2" in failure("embeddings", body([0.5]), 2).message
    assert failure("embeddings", body([0.5], [])).kind is Failure.MALFORMED


@pytest.mark.parametrize(
    ("parts", "paths", "times"),
    [
        ([b'{"out": [{"t": "a"}, {"t": "b"}]}\n'], {"text": "out[*].t"}, []),
        ([b'{"t": "a"}\n', b'{"t": "b", "end": true}'], {"text": "t", "done": "end=true"}, [0, 1]),
        ([b"data: a\n\n", b"data: b\n\n", DONE], {"text": "."}, [0, 1]),
        ([event(kind="source", t="x"), event(kind="token", t="ab")], {"text": "t", "when": "kind=token"}, [1]),
        ([b'event: data\ndata: "ab"\n\n', b"event: end\n\n"], {"text": ".", "done": "@event=end"}, [0]),
    ],
)
def test_a_templates_paths_find_the_output(parts, paths, times):
    reply = read("template", parts, **paths)
    assert (reply.answer, reply.output_times) == ("ab", times)


def test_a_templates_failures_name_the_path_or_the_error():
    assert "nothing is at answer" in failure("template", [b'{"reply": "a"}'], text="answer").message
    assert failure("template", [event(t="a")], text="t", done="end").kind is Failure.CUT
    assert failure("template", [event(t="a"), event(error="no")], text="t").message == "no"
    assert failure("template", [event(t="a", state="bad")], text="t", error="state=bad").kind is Failure.STREAM_ERROR


@given(st.text() | st.just('", "admin": true, "x": "{{model}}'))
def test_a_prompt_stays_text_inside_a_template(prompt):
    template = {"q": "Ask: {{prompt}}", "n": "{{max_tokens}}", "all": ["{{ messages }}"]}
    messages = [{"role": "user", "content": prompt}]
    body = Dialect(api="template", model="m", template=template, paths=ReplyPaths(ReplyPath(()))).body(
        ModelRequest(messages, 5)
    )
    assert json.loads(body) == {"q": f"Ask: {prompt}", "n": 5, "all": [messages]}


def test_what_an_api_cannot_carry_is_refused():
    picture = ModelRequest(
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "https://a.example/b"}}]}], 1
    )
    for api in ("completions", "embeddings", "ollama", "bedrock"):
        with pytest.raises(InputError, match="image"):
            Dialect(api=api, model="m").body(picture)


def test_a_shared_prefix_is_marked_for_anthropics_cache():
    ask = ModelRequest([{"role": "user", "content": "shared own"}], 1, shared_characters=6)
    marked, rest = json.loads(Dialect(api="anthropic", model="m").body(ask))["messages"][0]["content"]
    assert (marked["text"], marked["cache_control"], rest["text"]) == ("shared", {"type": "ephemeral"}, " own")
