"""A budget pays for every answer that it can, and no shape of request passes it by more than 5%."""

import base64
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.dispatchers import URLS, VirtualDispatcher
from tests.gateways import CHAT, HttpResponse, pool, section, until
from tests.servers import DONE, HEAD, LAST_CHUNK, chunk, delta, usage
from trilemma.gateway.messages import AdmissionRequest, RequestFinished
from trilemma.gateway.proxy.bodies import RequestBody, estimate_tokens
from trilemma.protocols.reply import replace_lone_surrogates
from trilemma.records.record import Failure, Record

PRICES = {"price_input": 3, "price_output": 15}
READERS = {}
PROSE = "Please summarize the following report for the board, and say what has changed since last year. "


class Model:
    """A backend that writes as many tokens as a request's `length` says, within its limit, and counts its bill.

    It takes a limit of 0 for none, and knows only `max_tokens`. A request may state the `counted` tokens of its input.
    """

    def __init__(self, *, pause_s=0.0, hides=False, context=None, word=" word", tokens_an_event=1):
        self.pause_s = pause_s
        self.hides = hides
        self.context = context
        self.event = chunk(delta(content=word * tokens_an_event))
        self.tokens_an_event = tokens_an_event
        self.bills = []

    @property
    def billed_usd(self):
        return sum(self.bills)

    def __call__(self, call):
        request = call.json
        limit = request.get("max_tokens") or float("inf")
        if self.context and self.context < limit < float("inf"):
            message = f"This model's maximum context length is {self.context} tokens."
            call.answer(400, {"error": {"message": message}})
            return
        length = min(request["length"], limit)
        finish = "stop" if length == request["length"] else "length"
        counts = {"prompt_tokens": request.get("counted", 10), "completion_tokens": length * request.get("n", 1)}
        self.bills.append(counts["prompt_tokens"] * 3e-6)
        time.sleep(self.pause_s)
        if not request.get("stream"):
            self.bills.append(counts["completion_tokens"] * 15e-6)
            choice = {"index": 0, "message": {"content": "fine"}, "finish_reason": finish}
            call.answer(200, {"choices": [choice], "usage": counts})
            return
        call.send(HEAD)
        if self.hides:
            self.bills.append(counts["completion_tokens"] * 15e-6)
            call.send(self.event)
        else:
            self._write(call, counts["completion_tokens"])
        call.send(chunk(delta(finish) + usage(*counts.values()) + DONE) + LAST_CHUNK)

    def _write(self, call, tokens):
        for start in range(0, tokens, 20):
            batch = min(20, tokens - start)
            call.send(self.event * -(-batch // self.tokens_an_event))
            self.bills.append(batch * 15e-6)
            if client := READERS.get(call.json.get("reader")):
                client.acquire(timeout=0.2)


def read_in_step(instance, fields):
    """Lets the backend write more only as the client reads, since a real model never outruns the gateway."""
    name = str(threading.get_ident())
    READERS[name] = threading.Semaphore(0)
    connection = instance.open("t", reader=name, **fields)
    reply = connection.getresponse()
    parts = []
    while part := reply.read1():
        parts.append(part)
        READERS[name].release()
    connection.close()
    return HttpResponse(reply.status, {}, b"".join(parts))


def at_once(instance, requests):
    with ThreadPoolExecutor(len(requests)) as clients:
        return list(clients.map(lambda fields: read_in_step(instance, fields), requests))


def is_whole(answer):
    return answer.status == 200 and b'"finish_reason": "stop"' in answer.body


def budgeted(gateway, server, budget, **settings):
    return gateway(pool("p", server, **PRICES, **settings), section("tenants.t", budget=f"{budget}usd/day"))


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("limit", [{}, {"max_tokens": 64_000}])
def test_answers_that_the_budget_can_pay_for_are_all_whole(serve, gateway, stream, limit):
    model = Model(pause_s=0.05)
    instance = budgeted(gateway, serve(model), 0.2)
    answers = at_once(instance, [{"length": 600, "stream": stream, **limit}] * 20)  # 90% of the budget
    assert all(map(is_whole, answers))
    assert instance.metric("spent_usd", name="t", period="day") == pytest.approx(model.billed_usd)
    assert {record.get("degraded") for record in instance.stop()} == {None}


@pytest.mark.parametrize("stream", [True, False])
def test_one_answer_may_use_nearly_all_of_a_budget(serve, gateway, stream):
    server = serve(Model(hides=True))
    instance = budgeted(gateway, server, 1)
    assert is_whole(instance.chat("t", length=65_000, stream=stream))
    assert len(server.calls) == 1


def test_a_budget_with_plenty_left_changes_nothing(serve, gateway):
    server = serve(Model())
    instance = budgeted(gateway, server, 1000)
    assert is_whole(instance.chat("t", length=5, stream=False))
    assert "max_tokens" not in server.calls[0].json


def test_a_reply_that_reaches_a_provisional_limit_is_asked_for_again(serve, gateway):
    model = Model()
    server = serve(model)
    instance = budgeted(gateway, server, 1)
    instance.chat("t", length=100, stream=False)
    assert is_whole(instance.chat("t", length=20_000, stream=False))
    first, second = (call.json["max_tokens"] for call in server.calls[1:])
    assert first < 20_000 < second
    assert instance.metric("spent_usd", name="t", period="day") == pytest.approx(model.billed_usd)


def test_short_whole_replies_run_together_on_a_small_budget(serve, gateway):
    def script(call):
        if call.number:
            together.wait(20)
        Model()(call)

    together = threading.Barrier(10)
    instance = budgeted(gateway, serve(script), 0.25)
    instance.chat("t", length=100, stream=False)
    assert all(map(is_whole, at_once(instance, [{"length": 100, "stream": False}] * 10)))


def test_long_whole_replies_waste_nothing_near_the_end(serve, gateway):
    server = serve(Model(pause_s=0.1))
    instance = budgeted(gateway, server, 0.6)
    assert all(map(is_whole, at_once(instance, [{"length": 9000, "stream": False}] * 4)))
    assert len(server.calls) == 4


def test_a_whole_reply_that_is_given_up_is_charged_at_its_models_pace():
    rig = VirtualDispatcher(pool("p", URLS[0], **PRICES), section("tenants.t", budget="1000usd/day"))
    for name, output_tokens, error in (("a", 500, None), ("b", None, Failure.CANCELLED)):
        start_s = rig.now
        rig.tell = lambda order: None
        rig.dispatcher.receive(rig, AdmissionRequest(name, "t", "chat", "m", start_s, 10, None))
        rig.run_until(start_s + (4 if error else 10))
        record = Record(index=0, start_s=0.0, e2e_ms=(rig.now - start_s) * 1000, input_tokens=10, error=error)
        record.output_tokens = output_tokens
        record.tokens_estimated = error is not None
        rig.dispatcher.receive(rig, RequestFinished(name, record, start_s))
    assert record.output_tokens == 200


@pytest.mark.parametrize("settings", [{"body": {"max_tokens": 20_000}}, {"drop": ["max_tokens"]}])
def test_a_pools_own_settings_do_not_undo_the_budgets_limit(serve, gateway, settings):
    server = serve(Model())
    budgeted(gateway, server, 0.1, **settings).chat("t", length=5, max_tokens=10, stream=False)
    [limit] = [value for name, value in server.calls[0].json.items() if name.startswith("max_")]
    assert 6000 < limit < 6667


def test_a_limit_of_ours_never_makes_a_backend_refuse_a_request(serve, gateway):
    server = serve(Model(context=8192))
    instance = budgeted(gateway, server, 5)
    assert all(is_whole(instance.chat("t", length=100, stream=False)) for _ in range(5))
    assert ["max_tokens" in call.json for call in server.calls] == [True, False, True, False, False, False, False]
    assert instance.chat("t", length=100, stream=False, max_tokens=9000).status == 400


SHAPES = {
    "no limit": {},
    "a large limit": {"max_tokens": 10**6},
    "a limit of 0": {"max_tokens": 0},
    "a limit of -1": {"max_tokens": -1},
    "another API's limit": {"max_output_tokens": 0},
    "a limit that is ignored": {"max_completion_tokens": 1},
    "many choices": {"n": 16},
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("stream", [True, False])
def test_no_shape_passes_the_budget(serve, gateway, shape, stream):
    model = Model()
    instance = budgeted(gateway, serve(model), 0.2)
    at_once(instance, [{"length": 50_000, "stream": stream, **SHAPES[shape]}] * 4)
    instance.stop()
    assert 0 < model.billed_usd <= 0.21


@pytest.mark.parametrize("model", [Model(), Model(word="\u4e2d", tokens_an_event=1), Model(tokens_an_event=10)])
def test_streams_that_use_up_the_budget_end_with_an_error_and_are_charged(serve, gateway, model):
    instance = budgeted(gateway, serve(model), 0.2)
    instance.chat("t", length=100)  # which shows that it streams all of its output
    answers = at_once(instance, [{"length": 50_000}] * 3)
    assert {answer.code for answer in answers} == {"insufficient_quota"}
    assert 0.19 <= instance.metric("spent_usd", name="t", period="day") <= 0.21
    assert {record["error"] for record in instance.stop()[1:]} == {"tenant_limit"}


@pytest.mark.parametrize("earlier_requests", [0, 1])
def test_a_backend_that_hides_output_is_bounded(serve, gateway, earlier_requests):
    model = Model(hides=True, pause_s=0.05)
    instance = budgeted(gateway, serve(model), 1)
    for _ in range(earlier_requests):
        instance.chat("t", length=500)
    at_once(instance, [{"length": 30_000}] * 10)
    assert 0.9 < model.billed_usd <= 1.05


def test_a_pools_cap_is_metered_too(serve, gateway):
    model = Model()
    instance = gateway(pool("p", serve(model), spend_cap="0.2usd/day", **PRICES), section("tenants.t"))
    instance.chat("t", length=100)
    answers = at_once(instance, [{"length": 50_000}] * 3)
    assert {answer.code for answer in answers} == {"spend_cap"}
    assert 0.19 <= instance.metric("spent_usd", name="p", period="day") <= 0.21


def test_a_dear_pool_does_not_refuse_what_a_cheap_one_can_serve(serve, gateway):
    expensive = pool("dear", serve(), rank=2, price_input=10**6, price_output=10**6)
    instance = gateway(pool("p", serve(Model()), **PRICES), expensive, section("tenants.t", budget="0.01usd/day"))
    assert is_whole(instance.chat("t", length=5))


@pytest.mark.parametrize(
    ("text", "counted", "is_served"),
    [
        (PROSE * 1300, 25_000, True),  # three quarters of the budget
        (random.Random(0).randbytes(40_000).hex(), 60_000, False),
        (" ".join(random.Random(0).choices("0123456789", k=25_000)), 50_000, False),
        ("".join(map(chr, range(0x4E00, 0x9F00))), 42_000, False),
    ],
    ids=["prose", "hex", "digits", "rare characters"],
)
def test_a_dense_prompt_is_sized_by_its_kind(serve, gateway, text, counted, is_served):
    instance = budgeted(gateway, serve(Model()), 0.1)
    answer = instance.chat("t", length=5, counted=counted, messages=[{"role": "user", "content": text}])
    assert is_whole(answer) is is_served


@pytest.mark.parametrize("seed", range(3))
def test_mixed_traffic_is_served_until_the_money_is_gone(serve, gateway, seed):
    draw = random.Random(seed)
    model = Model(pause_s=0.01)
    instance = budgeted(gateway, serve(model), 0.3, slots=8)
    requests = [
        {"length": int(draw.lognormvariate(6, 1)) + 1, "stream": draw.random() < 0.6}
        | draw.choice([{}, {"max_tokens": 100_000}, {"n": 2}])
        for _ in range(60)
    ]
    answers = at_once(instance, requests)
    assert not all(map(is_whole, answers))
    assert 0.29 <= instance.metric("spent_usd", name="t", period="day") <= 0.315
    instance.assert_nothing_is_held()


def body_with(part):
    return RequestBody("chat", json.dumps({"model": "m", "messages": [{"role": "user", "content": [part]}]}).encode())


def test_inline_media_is_not_sized_as_text():
    data = base64.encodebytes(random.Random(0).randbytes(320_000)).decode()  # with line breaks
    pdf = base64.b64encode(b"%PDF-1.4 /Type /Pages " + b"/Type /Page " * 10 + bytes(10**5)).decode()
    image = body_with({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}})
    audio = body_with({"type": "input_audio", "input_audio": {"data": data, "format": "wav"}})
    document = body_with({"type": "file", "file": {"file_data": f"data:application/pdf;base64,{pdf}"}})
    assert image.input_tokens == pytest.approx(1000, abs=100)
    assert audio.input_tokens == pytest.approx(320, abs=100)
    assert document.input_tokens == pytest.approx(15_000, abs=100)
    assert body_with({"type": "text", "text": "Hi", "data": data}).input_tokens > 250_000
    assert body_with({"type": "file", "file": {"file_id": "file-1"}}).hints.has_unseen_input


def test_escaped_and_plain_json_are_sized_alike():
    text = "Gr\u00fc\u00dfe, \u4e16\u754c \U0001f600\n" * 50
    plain = estimate_tokens(json.dumps(text, ensure_ascii=False).encode())
    assert estimate_tokens(json.dumps(text).encode()) == pytest.approx(plain, abs=1)


@settings(max_examples=300, derandomize=True)
@given(st.text(st.sampled_from("\\ud83a\ud83d\ude00\U0001f600")))
def test_only_lone_surrogates_are_replaced(text):
    mended = json.loads(replace_lone_surrogates(json.dumps(text).encode()))
    assert mended == text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def test_a_prompt_with_half_a_character_is_served(serve, gateway):
    server = serve()
    body = b'{"model": "m", "stream": true, "messages": [{"role": "user", "content": "cut \\ud83d"}]}'
    assert gateway(pool("p", server)).send("POST", CHAT, body).status == 200
    assert server.calls[0].prompt == "cut \ufffd"


def test_a_client_that_leaves_before_the_counts_is_charged_by_them(serve, gateway):
    def counting_late(call):
        call.send(HEAD + chunk(delta(content="fine") + delta("stop")))
        until(lambda: has_left)
        time.sleep(0.1)
        call.send(chunk(usage(10, 5000) + DONE) + LAST_CHUNK)

    has_left = False
    instance = budgeted(gateway, serve(counting_late), 1000)
    connection = instance.open("t")
    reply = connection.getresponse()
    reply.read1()
    reply.close()
    connection.close()
    has_left = True
    instance.assert_nothing_is_held()
    assert instance.metric("spent_usd", name="t", period="day") == pytest.approx(10 * 3e-6 + 5000 * 15e-6)


def test_a_failed_try_is_charged_for_what_its_backend_counted(serve, gateway):
    choice = {"index": 0, "message": {"content": ""}, "finish_reason": "error"}
    counts = {"prompt_tokens": 1000, "completion_tokens": 1000}
    failing = serve(lambda call: call.answer(200, {"choices": [choice], "usage": counts}))
    model = Model()
    pools = pool("a", failing, **PRICES) + pool("b", serve(model), rank=2, **PRICES)
    instance = gateway(pools, section("tenants.t", budget="1000usd/day"))
    assert is_whole(instance.chat("t", length=5, stream=False))
    assert instance.metric("spent_usd", name="t", period="day") == pytest.approx(0.018 + model.billed_usd)


@pytest.mark.parametrize("stream", [True, False])
def test_answers_that_a_pools_cap_can_pay_for_wait_for_it_beyond_their_deadline(serve, gateway, stream):
    capped = pool("p", serve(Model(pause_s=0.1)), spend_cap="0.2usd/day", **PRICES)
    instance = gateway(capped, section("tenants.t", max_wait="10ms"))
    assert all(map(is_whole, at_once(instance, [{"length": 300, "stream": stream}] * 8)))


@pytest.mark.parametrize(("budget", "is_lowered"), [(1, False), (0.2, True)])
def test_a_limit_of_ours_is_never_below_a_budget_for_thinking(serve, gateway, budget, is_lowered):
    server = serve(Model(pause_s=0.1))
    instance = budgeted(gateway, server, budget)
    thinking = {"type": "enabled", "budget_tokens": 20_000}
    request = {"length": 100, "stream": False, "max_tokens": 100_000, "thinking": thinking}
    assert all(map(is_whole, at_once(instance, [request] * 3)))
    for call in server.calls:
        assert call.json["thinking"]["budget_tokens"] < call.json["max_tokens"]
        assert (call.json["thinking"] != thinking) is is_lowered


@pytest.mark.parametrize("field", ["include_reasoning", "tools"])
def test_a_request_that_hides_its_output_is_held_on_a_model_that_is_metered(serve, gateway, field):
    shown = Model()
    hidden = Model(hides=True, pause_s=0.05)
    server = serve(lambda call: hidden(call) if field in call.json else shown(call))
    instance = budgeted(gateway, server, 0.3)
    instance.chat("t", length=100)
    at_once(instance, [{"length": 6000, field: False}] * 8)
    assert 0.27 < shown.billed_usd + hidden.billed_usd <= 0.315


def test_a_limit_that_one_pool_refused_still_binds_in_another(serve, gateway):
    def small(call):
        if "max_tokens" in call.json:
            Model(context=4096)(call)
        else:
            call.answer(429, {})

    large = Model()
    pools = pool("a", serve(small), **PRICES) + pool("b", serve(large), rank=2, **PRICES)
    gateway(pools, section("tenants.t", budget="0.3usd/day")).chat("t", length=60_000, stream=False)
    assert 0.29 < large.billed_usd <= 0.315


def test_a_quota_that_is_overdrawn_does_not_stop_the_metering(serve, gateway):
    tenant = section("tenants.t", budget="0.2usd/day", quota_tokens="5000/h")
    instance = gateway(pool("p", serve(Model()), **PRICES), tenant)
    instance.chat("t", length=100)
    at_once(instance, [{"length": 4500}, {"length": 50_000}, {"length": 50_000}])
    assert 0.19 <= instance.metric("spent_usd", name="t", period="day") <= 0.21


def test_a_request_that_needs_all_of_a_budget_is_not_starved_by_small_ones():
    rig = VirtualDispatcher(pool("p", URLS[0], **PRICES), section("tenants.t", budget="0.6usd/day"))
    for number in range(200):
        rig.schedule(number / 2, rig.send, "t", 1.2)
    rig.run_until(10)
    large = rig.send("t", tokens=32_000)
    rig.run_until(200)
    assert large.ttft_s < 5
    assert not any(request.problem for request in rig.list_requests())
