"""An assistant's cache, and its sharing of calls in flight."""

import asyncio
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.assistants import Desk, Says, chat, part, virtually, waiting
from tests.servers import DONE, delta, event
from trilemma.assistant.cache_stage import CacheEntry, CacheStore
from trilemma.assistant.request import AnswerParser, AssistantAnswer, Principal
from trilemma.policy.overload import DegradationStep

QUESTION = "How do I reset my password?"
REWORDED = "how can I reset my password"
askers = st.builds(
    Principal,
    st.sampled_from(["a", "b", "a,b", ""]),
    st.frozensets(st.sampled_from(["a", "hr"]), max_size=2),
    st.sampled_from([{}, {"lang": ("de",)}]),
)


def numbered(*more, **cache):
    desk = Desk(part("cache", **cache), *more)
    desk.script = lambda call: f"Answer {len(desk.calls)} here."
    return desk


@pytest.mark.parametrize("semantic", [False, True])
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(askers, st.sampled_from([QUESTION, REWORDED, "Why?"]), st.integers(0, 30)), max_size=14))
def test_nobody_gets_an_answer_that_was_made_for_another(semantic, requests):
    desk = numbered(semantic=semantic, max_entries=5, deadline="1h")
    desk.script = lambda call: Says(f"Answer {len(desk.calls)}", 0.01)

    async def send(asker, question, at_ms):
        await asyncio.sleep(at_ms / 1000)
        return await desk.send(question, asker=asker)

    async def send_all():
        return await asyncio.gather(*(send(*request) for request in requests))

    owners = {}
    for (asker, question, _), client in zip(requests, virtually(send_all()), strict=True):
        whose = asker[:3], question.replace(REWORDED, QUESTION) if semantic else question
        assert owners.setdefault(client.text, whose) == whose


@pytest.mark.parametrize("semantic", [False, True])
def test_all_but_the_last_question_must_match_exactly(semantic):
    desk = numbered(semantic=semantic, deadline="1h")
    system = {"role": "system", "content": "Be brief."}
    changes = [{}, {"temperature": 0}, {"max_tokens": 9}, {"tools": [{"a": 1}]}, {"user": "x"}, {"unknown": 1}]
    asked = [(QUESTION, change) for change in changes] + [
        ([system, *chat(QUESTION)], {}),
        (chat("Hi", "Hi", QUESTION), {}),
    ]
    first = [desk.ask(messages, **fields).text for messages, fields in asked]
    assert len(set(first)) == len(asked)
    assert [desk.ask(messages, **fields, stream=False).text for messages, fields in asked] == first
    assert desk.ask(REWORDED).outcome == ("similar" if semantic else "answered")
    assert desk.ask("How do I not reset my password?").outcome == "answered"


def test_a_missing_temperature_is_not_zero():
    desk = numbered(max_temperature=0)
    assert [desk.ask(**fields).outcome for fields in ({}, {}, {"temperature": 0}, {"temperature": 0})][1::2] == [
        "answered",
        "cached",
    ]


@pytest.mark.parametrize(
    ("says", "more"),
    [
        (Says("a b c", fails_after=2), ()),
        (Says(finish="length"), ()),
        (Says(finish="content_filter"), ()),
        (Says(""), ()),
        (Says(degraded=("cap-output",)), ()),
        (Says(), [part("plugins.down", function=waiting(0, OSError()), cacheable=True)]),
        (Says(), [part("plugins.live", function=waiting(0, "now"))]),
        (Says(), [part("stages.guardrail", function=waiting(0, OSError()), on_failure="skip")]),
        (Says(), [part("stages.guardrail", function=waiting(0, {"block": True}))]),
    ],
)
def test_only_a_good_answer_is_cached(says, more):
    desk = Desk(part("cache"), *more, script=lambda call: says)
    desk.ask(max_tokens=50)
    assert len(desk.assistant.cache.store) == 0


def test_an_answer_that_filled_the_clients_own_limit_comes_again_as_it_ended():
    desk = Desk(part("cache"), script=lambda call: Says("a b c", finish="length"))
    events = [desk.ask(max_tokens=3, stream_options={"include_usage": True}) for _ in range(2)][1].reply.events
    assert [event["choices"][0]["delta"].get("content") for event in events[:-1]] == ["a", " b", " c", None]
    assert (events[-2]["choices"][0]["finish_reason"], len(desk.calls)) == ("length", 1)
    assert events[-1]["usage"]["prompt_tokens_details"] == {"cached_tokens": 7}


def test_an_expired_answer_is_served_only_as_a_step_of_the_ladder():
    desk = numbered(ttl="60s", stale="1h")
    now = [0.0]
    desk.assistant.cache._unix_clock = lambda: now[0]
    desk.ask()
    seen = []
    for now[0], reliefs in (
        (59, []),
        (61, [DegradationStep.CACHED_ANSWERS]),
        (61, []),
        (9000, [DegradationStep.CACHED_ANSWERS]),
    ):
        seen.append(((client := desk.ask(reliefs=reliefs)).text[7], client.degraded))
    assert seen == [("1", []), ("1", ["cached-answers"]), ("2", []), ("3", [])]


@pytest.mark.parametrize("leavers", [(), (0,), (1, 2), (0, 1, 2)])
def test_identical_requests_share_a_call_until_the_last_one_leaves(leavers):
    desk = Desk(part("cache"), script=lambda call: Says("a b c d", 0.1, 0.1))

    async def run():
        tasks = []
        for _ in range(3):
            tasks.append(asyncio.create_task(desk.send()))
            await asyncio.sleep(0.11)
        for number in leavers:
            tasks[number].cancel()
        await asyncio.sleep(1)
        return [task.result().text for task in tasks if not task.cancelled()]

    stay = 3 - len(leavers)
    assert virtually(run()) == ["a b c d"] * stay
    assert (len(desk.calls), len(desk.cancelled), len(desk.assistant.cache.store)) == (1, not stay, bool(stay))
    assert desk.assistant._flights == {}


@given(st.lists(st.tuples(st.sampled_from("aab"), st.integers(0, 12), st.integers(0, 3000)), max_size=60))
def test_the_store_stays_within_its_bounds(puts):
    store = CacheStore(max_entries=6, max_bytes=9000, retention_s=10)
    for at, (tenant, key, size) in enumerate(puts):
        entry = CacheEntry(
            key=f"{tenant}{key}",
            scope="",
            tenant=tenant,
            edition="",
            made_unix=at,
            answer=AssistantAnswer(content="x" * size),
        )
        assert store.put(entry) and store.get(entry.key) is entry
        assert len(store) <= 6 and store.size <= 9000
    store.drop_expired(len(puts) + 10)
    assert (len(store), store.size) == (0, 0)


def test_one_tenant_cannot_push_out_anothers_few_answers():
    desk = numbered(max_entries=4)
    desk.ask(asker=Principal("quiet"))
    for number in range(10):
        desk.ask(f"{number}?")
    assert desk.ask(asker=Principal("quiet")).outcome == "cached"


@given(
    st.text(min_size=1), st.text(), st.lists(st.tuples(st.just("f"), st.just('{"a": 1}')), max_size=2), st.booleans()
)
def test_an_answer_survives_being_written_and_read(content, reasoning, calls, streams):
    answer = AssistantAnswer(
        content=content, reasoning=reasoning, calls=calls, finish_reason="tool_calls" if calls else "stop"
    )
    (transcript := AnswerParser(streams=streams)).read(answer.written("1", streams=streams, wants_usage=True))
    again = transcript.answer()
    again.is_exact = True
    assert again == answer


@pytest.mark.parametrize(
    "odd",
    [
        event(choices=[{"index": 1, "delta": {}}]),
        event(choices=[{"logprobs": {"a": 1}}]),
        delta(refusal="No"),
        delta(content=[1]),
    ],
)
def test_a_reply_that_could_not_be_written_again_is_not_kept(odd):
    (transcript := AnswerParser(streams=True)).read(delta(content="a") + odd + delta("stop") + DONE)
    assert not transcript.answer().is_exact, json.dumps(odd.decode())
