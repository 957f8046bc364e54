"""An assistant sheds before its local models fall behind, and their threads give way to the event loop."""

import asyncio
import os
import sys
import threading

import pytest

from tests.assistants import AssistantRig, bot, bot_section, run_in_virtual_time
from tests.gateway.proxy.test_read_delays import stalled
from tests.gateways import pool, read_response
from trilemma.assistant.execution import MODEL_POOL, ModelThreadPool
from trilemma.assistant.request import AssistantOverloadedError


def test_a_burst_in_one_turn_of_the_loop_is_admitted_only_as_far_as_the_backlog_allows(monkeypatch):
    rig = AssistantRig(bot_section("routing", small="small", hard="why"), bot_section("rules", redact=["email"]))
    monkeypatch.setattr(MODEL_POOL, "mean_job_s", 0.1)

    async def burst():
        return await asyncio.gather(*(rig.send() for _ in range(100)))

    errors = [client.error for client in run_in_virtual_time(burst())]
    assert 2 <= errors.count(None) <= 30
    assert {type(error) for error in errors if error} == {AssistantOverloadedError}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells when data arrived")
def test_a_late_read_counts_as_backlog_only_while_the_local_models_are_busy(serve, gateway, monkeypatch):
    monkeypatch.setattr(MODEL_POOL, "mean_job_s", 0.0)
    instance = gateway(pool("p", serve()), bot(), bot_section("rules", redact=["email"]))
    with stalled(instance):
        connection = instance.open(model="bot")
    assert read_response(connection).status == 200
    may_end = threading.Event()
    instance._loop.call_soon_threadsafe(MODEL_POOL.run, may_end.wait, 30)
    with stalled(instance):
        connection = instance.open(model="bot")
    answer = read_response(connection)
    may_end.set()
    assert answer.code == "assistant_overloaded"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a priority for each thread")
def test_a_models_thread_has_a_lower_priority_than_the_loop():
    async def niceness_of_a_job():
        return await ModelThreadPool(1).run(os.nice, 0)

    before = os.nice(0)
    assert asyncio.run(niceness_of_a_job()) == min(before + 5, 19)
    assert os.nice(0) == before
