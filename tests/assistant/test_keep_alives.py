"""A client that waits for an assistant's stream gets keep-alives."""

import pytest

from tests.assistants import bot, bot_section, sleeping_hook
from tests.gateways import HeldBackend, pool, read_response


@pytest.fixture(autouse=True)
def frequent_keep_alives(monkeypatch):
    monkeypatch.setattr("trilemma.gateway.proxy.assistant.KEEP_ALIVE_S", 0.1)


def test_keep_alives_come_while_the_model_is_silent_and_are_not_the_first_token(serve, gateway):
    held = HeldBackend()
    instance = gateway(pool("p", serve(held)), bot())
    connection = instance.open(model="bot")
    reply = connection.getresponse()
    assert reply.status == 200
    assert reply.getheader("x-trilemma-outcome") is None
    assert [reply.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
    held.release()
    rest = reply.read()
    connection.close()
    assert b": x-trilemma-outcome: answered\n" in rest
    assert rest.endswith(b"data: [DONE]\n\n")
    assert (
        min(record["ttft_ms"] for record in instance.stop() if record["request_id"] == reply.getheader("x-request-id"))
        > 200
    )


def test_a_stage_that_fails_after_a_keep_alive_ends_the_stream_with_its_error(serve, gateway):
    plugin = bot_section("plugins.slow", function=sleeping_hook(1, ValueError()), on_failure="fail")
    answer = gateway(pool("p", serve()), bot(), plugin).chat(model="bot")
    assert answer.body.startswith(b": keep-alive\n\n")
    assert (answer.status, answer.code) == (200, "stage_failed")


def test_a_whole_reply_gets_no_keep_alives(serve, gateway):
    plugin = bot_section("plugins.slow", function=sleeping_hook(0.5, ValueError()), on_failure="fail")
    answer = read_response(gateway(pool("p", serve()), bot(), plugin).open(model="bot", stream=False))
    assert (answer.status, answer.code) == (503, "stage_failed")
