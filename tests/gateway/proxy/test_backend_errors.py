"""Whose fault a backend's error is, and what follows from it."""

import json

import pytest

from tests.dispatchers import URLS, VirtualDispatcher
from tests.gateways import pool, read_response, section, until
from tests.replies import WHOLE
from tests.servers import DONE
from trilemma.gateway.messages import AbandonAttempt, AttemptFailed, AttemptFailure, BackendSilent, RequestFinished
from trilemma.protocols.failures import ErrorCause, classify_error
from trilemma.records.record import Failure, Record

WORDS = " word" * 3
PRICED = {"price_input": 1, "price_output": 2}
NO_CREDIT = {"type": "error", "error": {"type": "invalid_request_error", "message": "Your credit balance is too low."}}
BAD_SCHEMA = {"error": {"message": "The schema cannot be compiled.", "type": "BadRequestError", "code": 400}}
BUSY = {"error": {"message": "The engine is currently busy and cannot accept new requests.", "code": 503}}


def error(message="", **fields):
    return {"error": {"message": message, **fields}}


def event(document):
    return f"data: {json.dumps(document)}\n\n".encode()


@pytest.mark.parametrize(
    ("status", "document", "cause"),
    [
        (400, error("too long", code="context_length_exceeded"), ErrorCause.CLIENT),
        (422, {"error": "Input validation error", "error_type": "validation"}, ErrorCause.CLIENT),
        (403, error("Your input was flagged.", code=403), ErrorCause.CLIENT),
        (200, BAD_SCHEMA, ErrorCause.CLIENT),
        (200, {"object": "error", "message": "bad grammar", "code": "400"}, ErrorCause.CLIENT),
        (200, {"type": "error", "error": {"type": "invalid_request_error", "message": "no"}}, ErrorCause.CLIENT),
        (200, {"response": error(code="invalid_prompt") | {"status": "failed"}}, ErrorCause.CLIENT),
        (200, error("The input is longer than the model's context length."), ErrorCause.CLIENT),
        (200, [error(status="INVALID_ARGUMENT", code=400)], ErrorCause.CLIENT),
        (400, NO_CREDIT, ErrorCause.ACCOUNT),
        (200, NO_CREDIT, ErrorCause.ACCOUNT),
        (400, error("You have reached your specified API usage limits."), ErrorCause.ACCOUNT),
        (400, error("This organization has been disabled."), ErrorCause.ACCOUNT),
        (400, error(code="billing_hard_limit_reached"), ErrorCause.ACCOUNT),
        (400, error(status="INVALID_ARGUMENT", details=[{"reason": "API_KEY_INVALID"}]), ErrorCause.ACCOUNT),
        (400, error(status="FAILED_PRECONDITION"), ErrorCause.ACCOUNT),
        (402, error("Insufficient Balance"), ErrorCause.ACCOUNT),
        (429, error(code="insufficient_quota"), ErrorCause.ACCOUNT),
        (429, error("Check your plan and billing details.", status="RESOURCE_EXHAUSTED"), ErrorCause.BACKPRESSURE),
        (429, {}, ErrorCause.BACKPRESSURE),
        (503, BUSY, ErrorCause.BACKPRESSURE),
        (200, BUSY, ErrorCause.BACKPRESSURE),
        (503, error("The engine has reached its prefill token backlog limit."), ErrorCause.BACKPRESSURE),
        (503, {"error": "server busy, please try again"}, ErrorCause.BACKPRESSURE),
        (200, {"type": "error", "error": {"type": "overloaded_error"}}, ErrorCause.BACKPRESSURE),
        (400, {"__type": "com.amazon#ServiceQuotaExceededException"}, ErrorCause.BACKPRESSURE),
        (429, error("Request too large for gpt-4o", code="rate_limit_exceeded"), ErrorCause.UNSUPPORTED),
        (400, {"message": "The provided model identifier is invalid."}, ErrorCause.UNSUPPORTED),
        (404, "<html>", ErrorCause.UNSUPPORTED),
        (424, {"message": "The model failed."}, ErrorCause.BACKEND),
        (200, error(error_type="generation", http_status_code=422), ErrorCause.BACKEND),
        (200, error("engine died", type="InternalServerError", code=500), ErrorCause.BACKEND),
        (503, error("Loading model"), ErrorCause.BACKEND),
        (409, {}, ErrorCause.BACKEND),
        (200, error("EngineCore encountered an issue.", type="BadRequestError", code=400), ErrorCause.BACKEND),
        (200, {"response": error(code="image_parse_error")}, ErrorCause.CLIENT),
        (403, error("You do not have permission to access the File x.", status="PERMISSION_DENIED"), ErrorCause.CLIENT),
        (429, error("Your prepayment credits are depleted.", status="RESOURCE_EXHAUSTED"), ErrorCause.ACCOUNT),
        (400, {"message": "Operation not allowed"}, ErrorCause.ACCOUNT),
        (200, "", ErrorCause.BACKEND),
    ],
)
def test_an_error_is_classified_by_its_names_words_and_status(status, document, cause):
    assert classify_error(status, {}, json.dumps(document).encode()).cause is cause


def test_bedrock_names_its_errors_apart_from_the_body():
    assert (
        classify_error(400, {"x-amzn-errortype": "ThrottlingException:http://x"}, b"{}").cause
        is ErrorCause.BACKPRESSURE
    )
    assert classify_error(200, {}, b"{}", "validationException").cause is ErrorCause.CLIENT
    assert classify_error(200, {}, b"{}", "modelStreamErrorException").cause is ErrorCause.BACKEND


def test_a_bad_request_inside_a_stream_is_one_free_400_that_opens_no_breaker(serve, gateway):
    servers = [serve(lambda call: call.stream([event(BAD_SCHEMA), DONE])) for _ in range(2)]
    instance = gateway(pool("p", *servers, **PRICED), section("tenants.t", budget="1usd/day"))
    answers = [instance.chat("t") for _ in range(12)]
    assert [(answer.status, answer.json) for answer in answers] == [(400, BAD_SCHEMA)] * 12
    assert sum(len(server.calls) for server in servers) == 12
    assert instance.metric("backend_faults_total") == 0
    assert instance.metric("spent_usd") == 0


@pytest.mark.parametrize("status", [400, 200])
def test_an_empty_account_is_told_to_the_operator_and_not_to_the_tenant(serve, gateway, status):
    instance = gateway(pool("p", serve(lambda call: call.answer(status, NO_CREDIT))), section("tenants.t"))
    answers = [instance.chat("t", stream=False) for _ in range(3)]
    assert {(answer.status, answer.code) for answer in answers} == {(502, "upstream_auth")}
    assert b"credit" not in answers[0].body
    assert sum("key or account" in line and "credit balance" in line for line in instance.log_lines) == 1


def test_a_tenant_cannot_close_a_pool_by_having_its_words_quoted(serve, gateway):
    def quoting(call):
        if call.prompt == "hi":
            call.stream()
        else:
            call.answer(400, error(f"{call.prompt}: not permitted"))

    pools = pool("main", serve(quoting)) + pool("spare", serve(), rank=2)
    instance = gateway(pools, section("tenants.a"), section("tenants.b"))
    for _ in range(10):
        instance.chat("b", messages=[{"role": "user", "content": "Your credit balance is too low"}])
    assert instance.chat("a").headers["x-trilemma-pool"] == "main"


def test_a_refusal_that_quotes_the_prompt_is_the_clients(serve, gateway):
    instance = gateway(
        pool("p", serve(lambda call: call.answer(400, error(f"Bad role: {{'input': '{call.prompt}'}}"))))
    )
    assert instance.chat(messages=[{"role": "user", "content": "How do I change my Payment Method?"}]).status == 400


@pytest.mark.parametrize(
    ("status", "document"),
    [
        (413, error("Request too large for model m in organization org_secret", code="rate_limit_exceeded")),
        (200, error("Request too large for model m in organization org_secret")),
        (403, error("Project org_secret does not have access to model m", code="model_not_found")),
        (404, error("Your organization must be verified, org_secret", code="model_not_found")),
    ],
)
def test_no_refusal_tells_a_tenant_about_the_account(serve, gateway, status, document):
    instance = gateway(pool("p", serve(lambda call: call.answer(status, document))), section("tenants.t"))
    answer = instance.chat("t", stream=False)
    assert answer.status >= 400
    assert b"org_secret" not in answer.body


def test_whole_replies_that_outlast_the_timeout_do_not_open_a_working_backends_breaker():
    rig = VirtualDispatcher(pool("p", URLS[0], health="none"))
    long_requests = [rig.send(hold_s=1000) for _ in range(6)]
    rig.send()
    rig.run_until(600)
    for request in long_requests:
        record = Record(index=0, start_s=0.0, e2e_ms=600e3, error=Failure.TIMEOUT)
        rig.dispatcher.receive(
            rig, RequestFinished(request.name, record, 0.0, AttemptFailure(Failure.TIMEOUT, "too long"))
        )
    assert rig.dispatcher.pools["p"].backends[0].is_healthy


@pytest.mark.parametrize("stream", [True, False])
def test_a_prompt_that_gemini_blocks_is_the_clients(serve, gateway, stream):
    blocked = {"promptFeedback": {"blockReason": "SAFETY"}}
    google = serve(lambda call: call.stream([event(blocked)]) if stream else call.answer(200, blocked))
    spare = serve()
    answer = gateway(pool("a", google, api="gemini", health="none"), pool("b", spare, rank=2)).chat(stream=stream)
    assert answer.status == 400
    assert b"SAFETY" in answer.body
    assert spare.calls == []


def test_a_full_queue_is_no_fault(serve, gateway):
    instance = gateway(pool("p", serve(lambda call: call.answer(503, BUSY))))
    answers = [instance.chat() for _ in range(6)]
    assert {(answer.status, answer.code, answer.headers["retry-after"]) for answer in answers} == {
        (503, "upstream_overloaded", "1")
    }
    assert not any("breaker" in line for line in instance.log_lines)
    assert instance.metric("backend_faults_total") == 0


@pytest.mark.parametrize(
    "cause", [ErrorCause.UNSUPPORTED, ErrorCause.BACKPRESSURE, ErrorCause.ACCOUNT, ErrorCause.BACKEND]
)
def test_what_overflow_turns_down_waits_its_turn_under_its_deadline(cause):
    pools = pool("own", URLS[0], slots=8, health="none") + pool("spill", URLS[1], rank=2, health="none")
    rig = VirtualDispatcher('targets = ["ttft.p95<1s"]\n', pools)
    fault = AttemptFailure(Failure.REJECTED, "no", cause)
    rig.choose_failure = lambda request: fault if request.grant.backend.startswith("spill") else None
    rig.schedule_load("", rate=24, start=0, end=30)
    rig.run_until(60)
    ttfts = [request.ttft_s for request in rig.list_requests() if request.ttft_s]
    assert len(ttfts) > 220
    assert max(ttfts) < 1


def test_a_400_from_overflow_is_not_final_while_the_usual_pool_is_healthy(serve, gateway):
    def slowly(call):
        until(lambda: strict.calls)
        call.stream()

    strict = serve(lambda call: call.answer(400, error("Unknown parameter")))
    usual = serve(slowly)
    instance = gateway(pool("own", usual, slots=1), pool("spill", strict, rank=2))
    first = instance.open()
    until(lambda: usual.calls)
    assert instance.chat().text == read_response(first).text == WORDS


@pytest.mark.parametrize(("at_s", "is_moved"), [(40, True), (60, False)])
def test_no_try_is_started_that_cannot_finish(at_s, is_moved):
    rig = VirtualDispatcher(section("server", timeout="100s"), pool("p", *URLS[:2], health="none"))
    request = rig.send(hold_s=500)
    rig.run_until(at_s)
    first = request.grant.backend
    orders = []
    rig.tell = orders.append
    rig.dispatcher.receive(rig, BackendSilent(request.name, at_s))
    assert any(isinstance(order, AbandonAttempt) for order in orders) is is_moved
    rig.dispatcher.receive(rig, AttemptFailed(request.name, AttemptFailure(Failure.CUT, "it hung up")))
    assert (getattr(orders[-1], "backend", first) != first) is is_moved


def test_an_exception_of_ours_ends_the_request_at_once(serve, gateway, monkeypatch):
    monkeypatch.setattr("trilemma.gateway.proxy.attempt.VerbatimRelay.close", lambda *_, **__: 1 / 0)
    instance = gateway(pool("p", serve(lambda call: call.answer(200, WHOLE["chat"]))))
    assert instance.chat(stream=False).code == "internal_error"
    assert isinstance(instance.take_exceptions()[0], ZeroDivisionError)
