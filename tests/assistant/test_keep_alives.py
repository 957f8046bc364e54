"""A client that waits for an assistant's stream gets keep-alives."""

import pytest

from tests.assistants import bot, part, waiting
from tests.gateways import Held, answer_of, pool


@pytest.fixture(autouse=True)
def frequent_keep_alives(monkeypatch):
    monkeypatch.setattr("trilemma.gateway.proxy.assistant.KEEP_ALIVE_S", 0.1)


def test_keep_alives_come_while_the_model_is_silent_and_are_not_the_first_token(serve, gateway):
    held = Held()
    door = gateway(pool("p", serve(held)), bot())
    connection = door.open(model="bot")
    reply = connection.getresponse()
    assert (reply.status, reply.getheader("x-trilemma-outcome")) == (200, None)
    assert [reply.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
    held.go.set()
    rest = reply.read()
    connection.close()
    assert b": x-trilemma-outcome: answered\n" in rest
    assert rest.endswith(b"data: [DONE]\n\n")
    assert (
        min(record["ttft_ms"] for record in door.stop() if record["request_id"] == reply.getheader("x-request-id"))
        > 200
    )


def test_a_stage_that_fails_after_a_keep_alive_ends_the_stream_with_its_error(serve, gateway):
    plugin = part("plugins.slow", function=waiting(1, ValueError()), on_failure="fail")
    answer = gateway(pool("p", serve()), bot(), plugin).chat(model="bot")
    assert answer.body.startswith(b": keep-alive\n\n")
    assert (answer.status, answer.code) == (200, "stage_failed")


def test_a_whole_reply_gets_no_keep_alives(serve, gateway):
    plugin = part("plugins.slow", function=waiting(0.5, ValueError()), on_failure="fail")
    answer = answer_of(gateway(pool("p", serve()), bot(), plugin).open(model="bot", stream=False))
    assert (answer.status, answer.code) == (503, "stage_failed")
