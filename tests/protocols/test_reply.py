import contextlib
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.servers import DONE, delta, event, events_of, usage
from trilemma.protocols.apis import Dialect
from trilemma.protocols.failures import ReplyError, retry_after_s
from trilemma.protocols.openai import OpenAIReply
from trilemma.protocols.reply import MAX_EVENT_BYTES
from trilemma.protocols.request import ModelRequest
from trilemma.records.record import Failure

WORD = delta(content="word")
STOP = delta("stop")


def read(parts, clean=True):
    reply = OpenAIReply()
    for at, part in enumerate(parts):
        reply.feed(part, at)
    reply.close(clean=clean)
    return reply


def state(reply):
    return reply.output_times, reply.first_answer_at, reply.characters, reply.events, reply.usage, reply.finish_reason


def test_only_generated_output_is_timed():
    reply = read([delta(role="assistant", content=""), b": ping\n\n", WORD, WORD, STOP, usage(), DONE])
    assert reply.output_times == [2, 3]
    assert (reply.usage.input, reply.usage.output, reply.usage.cached) == (7, 3, None)


@pytest.mark.parametrize(
    ("opening", "answer_at"),
    [
        ([delta(reasoning="hm")], 1),
        ([delta(reasoning_content="hm")], 1),
        ([delta(content="<thi"), delta(content="nk>hm</th"), delta(content="ink>\n")], 3),
        ([delta(refusal="no")], 0),
        ([delta(tool_calls=[{"function": {"name": "f"}}])], 0),
        ([event(choices=[{"text": "a"}])], 0),
    ],
)
def test_reasoning_starts_the_clock_and_is_not_the_answer(opening, answer_at):
    reply = read([*opening, WORD, STOP])
    assert (reply.output_times[0], reply.first_answer_at) == (0, answer_at)


@pytest.mark.parametrize(
    ("parts", "clean", "kind"),
    [
        ([WORD], True, Failure.CUT),
        ([WORD, STOP], False, Failure.CUT),
        ([WORD, STOP, b'data: {"usa'], True, Failure.CUT),
        ([], True, Failure.EMPTY),
        ([delta(role="assistant"), STOP, DONE], True, Failure.EMPTY),
        ([WORD, event(error={"message": "x"}), DONE], True, Failure.STREAM_ERROR),
        ([WORD, STOP, event(error="x")], True, Failure.STREAM_ERROR),
        ([WORD, b"event: error\ndata: x\n\n"], True, Failure.STREAM_ERROR),
        ([WORD, b'error: {"message": "x"}\n\n', DONE], True, Failure.STREAM_ERROR),
        ([WORD, delta("error"), DONE], True, Failure.STREAM_ERROR),
        ([b'{"error": {"message": "x"}}'], True, Failure.STREAM_ERROR),
        ([b"<html>"], True, Failure.MALFORMED),
        ([b'{"status": "ok"}'], True, Failure.MALFORMED),
        ([b"data: nonsense\n\n"], True, Failure.MALFORMED),
        ([b"data: " + b"[" * 100_000 + b"\n\n"], True, Failure.MALFORMED),
        ([b"data: " + b"x" * (MAX_EVENT_BYTES + 1)], True, Failure.TOO_LARGE),
    ],
)
def test_a_reply_that_did_not_end_properly_fails(parts, clean, kind):
    with pytest.raises(ReplyError) as caught:
        read(parts, clean)
    assert caught.value.kind is kind


@given(st.lists(st.integers(0, 700), max_size=40), st.sampled_from([b"\n", b"\r\n", b"\r"]), st.booleans())
def test_a_stream_reads_the_same_wherever_it_is_split(cuts, newline, bom):
    stream = b"".join([delta(content="é\u2028\x85😀"), b": ping\n\n", *events_of()]).replace(b"\n", newline)
    if bom:
        stream = b"\xef\xbb\xbf" + stream
    edges = [0, *sorted(cuts), len(stream)]
    reply = read([stream[a:b] for a, b in itertools.pairwise(edges)])
    assert (len(reply.output_times), reply.characters, reply.usage.output, reply.complete) == (4, 19, 3, True)


_ODD = [STOP, DONE, usage(), delta(content=""), delta(reasoning="r"), b": ping\n\n", WORD + WORD, WORD[:20], b"\n\n"]
_ODD += [event(error="x"), delta("length", content="a"), event(choices=[{"text": "t"}]), WORD[6:], event(choices=[])]
_ODD += [delta(content=text) for text in ("?", 'a "b" \\', "é\n")] + [WORD.replace(b"word", b'a","role":"b')]
_ODD += [event(note={"content": "word"}, choices=[{"delta": {"content": "?"}}])]


@pytest.mark.slow
@settings(max_examples=1000)
@given(st.lists(st.one_of(st.just(WORD), st.just(WORD), st.sampled_from(_ODD)), min_size=1, max_size=5))
def test_a_run_of_events_reads_as_the_events_one_by_one(parts):
    def outcome(feed):
        reply = OpenAIReply()
        reply.feed(WORD, 0)
        try:
            feed(reply)
        except ReplyError as error:
            return error.kind, state(reply)
        return None, state(reply)

    times = list(range(1, len(parts) + 1))
    one_by_one = outcome(lambda reply: list(map(reply.feed, parts, times)))
    assert outcome(lambda reply: reply.feed_each(parts, times)) == one_by_one


def test_streamed_and_whole_replies_count_alike():
    details = {"prompt_tokens_details": {"cached_tokens": 4}, "completion_tokens_details": {"reasoning_tokens": 2}}
    counts = {"prompt_tokens": 7, "completion_tokens": 3, **details}
    whole = read([json.dumps({"choices": [{"message": {"content": "a"}}], "usage": counts}).encode()])
    assert whole.usage == read([WORD, usage(7, 1), STOP, usage(**details)]).usage
    assert (whole.usage.cached, whole.usage.reasoning, whole.output_times) == (4, 2, [])


def test_reasoning_counted_beside_the_completion_is_added():
    counts = usage(7, 3, total_tokens=15, completion_tokens_details={"reasoning_tokens": 5})
    assert read([WORD, STOP, counts]).usage.output == 8


@pytest.mark.parametrize(("thoughts", "hidden"), [(0, 1000), (1, 998), (900, 0)])
def test_reasoning_beyond_what_was_streamed_is_hidden(thoughts, hidden):
    counts = usage(7, 1010, completion_tokens_details={"reasoning_tokens": 1000})
    assert read([*[delta(reasoning="thinking")] * thoughts, WORD, STOP, counts]).hidden_tokens() == hidden


def test_a_total_above_input_and_output_is_kept_apart():
    assert read([WORD, STOP, usage(7, 3, total_tokens=510)]).usage.unexplained == 500


_NAMES = "choices delta content text error usage finish_reason tool_calls function thinking message x_groq reasoning"
_JSON = st.recursive(
    st.sampled_from([None, True, 0, -1, 10**30, 1.5, float("nan"), "", "error", "a\ud83d"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_NAMES.split()), inner, max_size=3),
    max_leaves=6,
)


@given(_JSON, st.sampled_from(_NAMES.split()))
def test_any_json_is_read_or_fails_as_a_reply(value, name):
    for document in (value, {name: value}, {"choices": [{name: value}]}, {"choices": [{"delta": {name: value}}]}):
        data = json.dumps(document).encode()
        for parts in ([data], [b"data: %b\n\n" % data, STOP]):
            with contextlib.suppress(ReplyError):
                assert read(parts).characters > 0


def test_extra_fields_merge_and_null_removes():
    def body(**extra):
        return json.loads(
            Dialect(api="chat", model="m", extra=extra).body(ModelRequest([{"role": "user", "content": "hi"}], 5))
        )

    assert body(stream_options={"more": 1})["stream_options"] == {"include_usage": True, "more": 1}
    assert "stream_options" not in body(stream_options=None)


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"retry-after": "1.5"}, 1.5),
        ({"retry-after": "9", "retry-after-ms": "20"}, 0.02),
        ({"retry-after": "Thu, 01 Jan 1970 00:01:00 GMT"}, 50),
        ({"retry-after": "nan"}, None),
        ({}, None),
    ],
)
def test_retry_after(headers, wait):
    assert retry_after_s(headers, now_unix=10) == wait
