"""An assistant's cache, and its sharing of calls in flight."""

import asyncio
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.assistants import AssistantRig, ScriptedReply, bot_section, chat, run_in_virtual_time, sleeping_hook
from tests.servers import DONE, delta, event
from trilemma.assistant.cache_stage import CacheEntry, CacheStore
from trilemma.assistant.request import AnswerParser, AssistantAnswer, Principal
from trilemma.policy.overload import DegradationStep

QUESTION = "How do I reset my password?"
REWORDED = "how can I reset my password"
principals = st.builds(
    Principal,
    st.sampled_from(["a", "b", "a,b", ""]),
    st.frozensets(st.sampled_from(["a", "hr"]), max_size=2),
    st.sampled_from([{}, {"lang": ("de",)}]),
)


def numbered(*more, **cache):
    rig = AssistantRig(bot_section("cache", **cache), *more)
    rig.script = lambda call: f"Answer {len(rig.calls)} here."
    return rig


@pytest.mark.slow
@pytest.mark.parametrize("semantic", [False, True])
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(principals, st.sampled_from([QUESTION, REWORDED, "Why?"]), st.integers(0, 30)), max_size=14))
def test_nobody_gets_an_answer_that_was_made_for_another(semantic, requests):
    rig = numbered(semantic=semantic, max_entries=5, deadline="1h")
    rig.script = lambda call: ScriptedReply(f"Answer {len(rig.calls)}", 0.01)

    async def send(principal, question, at_ms):
        await asyncio.sleep(at_ms / 1000)
        return await rig.send(question, principal=principal)

    async def send_all():
        return await asyncio.gather(*(send(*request) for request in requests))

    owners = {}
    for (principal, question, _), client in zip(requests, run_in_virtual_time(send_all()), strict=True):
        whose = principal[:3], question.replace(REWORDED, QUESTION) if semantic else question
        assert owners.setdefault(client.text, whose) == whose


@pytest.mark.parametrize("semantic", [False, True])
def test_all_but_the_last_question_must_match_exactly(semantic):
    rig = numbered(semantic=semantic, deadline="1h")
    system = {"role": "system", "content": "Be brief."}
    changes = [{}, {"temperature": 0}, {"max_tokens": 9}, {"tools": [{"a": 1}]}, {"user": "x"}, {"unknown": 1}]
    requests = [(QUESTION, change) for change in changes] + [
        ([system, *chat(QUESTION)], {}),
        (chat("Hi", "Hi", QUESTION), {}),
    ]
    first = [rig.ask(messages, **fields).text for messages, fields in requests]
    assert len(set(first)) == len(requests)
    assert [rig.ask(messages, **fields, stream=False).text for messages, fields in requests] == first
    assert rig.ask(REWORDED).outcome == ("similar" if semantic else "answered")
    assert rig.ask("How do I not reset my password?").outcome == "answered"


def test_a_missing_temperature_is_not_zero():
    rig = numbered(max_temperature=0)
    assert [rig.ask().outcome for _ in range(2)] == ["answered", "answered"]
    assert [rig.ask(temperature=0).outcome for _ in range(2)] == ["answered", "cached"]


@pytest.mark.parametrize(
    ("reply", "more"),
    [
        (ScriptedReply("a b c", fails_after=2), ()),
        (ScriptedReply(finish="length"), ()),
        (ScriptedReply(finish="content_filter"), ()),
        (ScriptedReply(""), ()),
        (ScriptedReply(degraded=("cap-output",)), ()),
        (ScriptedReply(), [bot_section("plugins.down", function=sleeping_hook(0, OSError()), cacheable=True)]),
        (ScriptedReply(), [bot_section("plugins.live", function=sleeping_hook(0, "now"))]),
        (ScriptedReply(), [bot_section("stages.guardrail", function=sleeping_hook(0, OSError()), on_failure="skip")]),
        (ScriptedReply(), [bot_section("stages.guardrail", function=sleeping_hook(0, {"block": True}))]),
    ],
)
def test_only_a_good_answer_is_cached(reply, more):
    rig = AssistantRig(bot_section("cache"), *more, script=lambda call: reply)
    rig.ask(max_tokens=50)
    assert len(rig.assistant.cache.store) == 0


def test_an_answer_that_filled_the_clients_own_limit_comes_again_as_it_ended():
    rig = AssistantRig(bot_section("cache"), script=lambda call: ScriptedReply("a b c", finish="length"))
    events = [rig.ask(max_tokens=3, stream_options={"include_usage": True}) for _ in range(2)][1].reply.events
    assert [event["choices"][0]["delta"].get("content") for event in events[:-1]] == ["a", " b", " c", None]
    assert events[-2]["choices"][0]["finish_reason"] == "length"
    assert len(rig.calls) == 1
    assert events[-1]["usage"]["prompt_tokens_details"] == {"cached_tokens": 7}


def test_an_expired_answer_is_served_only_as_a_step_of_the_ladder():
    rig = numbered(ttl="60s", stale="1h")
    rig.assistant.cache._unix_clock = lambda: 0.0
    rig.ask()
    overloaded = [DegradationStep.CACHED_ANSWERS]
    seen = []
    for now_unix, degradations in [(59, []), (61, overloaded), (61, []), (9000, overloaded)]:
        rig.assistant.cache._unix_clock = lambda fixed_unix=now_unix: fixed_unix
        client = rig.ask(degradations=degradations)
        _, answer_number, _ = client.text.split()
        seen.append((answer_number, client.degraded))
    assert seen == [("1", []), ("1", ["cached-answers"]), ("2", []), ("3", [])]


@pytest.mark.parametrize("leavers", [(), (0,), (1, 2), (0, 1, 2)])
def test_identical_requests_share_a_call_until_the_last_one_leaves(leavers):
    rig = AssistantRig(bot_section("cache"), script=lambda call: ScriptedReply("a b c d", 0.1, 0.1))

    async def run():
        tasks = []
        for _ in range(3):
            tasks.append(asyncio.create_task(rig.send()))
            await asyncio.sleep(0.11)
        for number in leavers:
            tasks[number].cancel()
        await asyncio.sleep(1)
        return [task.result().text for task in tasks if not task.cancelled()]

    stay = 3 - len(leavers)
    assert run_in_virtual_time(run()) == ["a b c d"] * stay
    assert len(rig.calls) == 1
    assert len(rig.cancelled) == (0 if stay else 1)
    assert len(rig.assistant.cache.store) == (1 if stay else 0)
    assert rig.assistant._flights == {}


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
        assert store.put(entry)
        assert store.get(entry.key) is entry
        assert len(store) <= 6
        assert store.size <= 9000
    store.drop_expired(len(puts) + 10)
    assert len(store) == 0
    assert store.size == 0


def test_one_tenant_cannot_push_out_anothers_few_answers():
    rig = numbered(max_entries=4)
    rig.ask(principal=Principal("quiet"))
    for number in range(10):
        rig.ask(f"{number}?")
    assert rig.ask(principal=Principal("quiet")).outcome == "cached"


@given(
    st.text(min_size=1), st.text(), st.lists(st.tuples(st.just("f"), st.just('{"a": 1}')), max_size=2), st.booleans()
)
def test_an_answer_survives_being_written_and_read(content, reasoning, calls, streams):
    answer = AssistantAnswer(
        content=content, reasoning=reasoning, calls=calls, finish_reason="tool_calls" if calls else "stop"
    )
    parser = AnswerParser(streams=streams)
    parser.read(answer.encode_reply("1", streams=streams, wants_usage=True))
    again = parser.answer()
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
    parser = AnswerParser(streams=True)
    parser.read(delta(content="a") + odd + delta("stop") + DONE)
    assert not parser.answer().is_exact, json.dumps(odd.decode())
