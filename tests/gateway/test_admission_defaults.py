"""What a target alone turns on, and the gateway's reading of backends' metrics over real sockets."""

import asyncio
import time

import pytest

from tests.dispatchers import URLS, VirtualDispatcher, load_setup
from tests.gateways import HeldBackend, pool, section, until
from tests.servers import events_of
from trilemma.errors import InputError
from trilemma.gateway.dispatch import health
from trilemma.gateway.dispatch.tickets import Ticket
from trilemma.policy.adaptive import BackendLoad

TARGET = 'targets = ["ttft.p95<1s"]\n'
TWO_MODELS = pool("p", URLS[0], slots=1, models=["m", "other"])
PAGE = b'vllm:num_requests_running{model_name="m"} %d\nvllm:num_requests_waiting{model_name="m"} %d\n'


def targets(*texts):
    return f"targets = {list(texts)}\n"


@pytest.mark.parametrize(
    ("top", "tenant", "adapts"),
    [
        (["ttft.p95<1s"], [], True),
        (["e2e.p99<20s"], [], True),
        (["tpot.p95<50ms"], [], True),
        (["itl.p99<80ms"], [], True),
        (["goodput>95%"], [], True),
        (["m:ttft.p95<1s"], [], True),
        ([], ["ttft.p95<1s"], True),
        (["errors<1%"], [], False),
        ([], [], False),
    ],
)
def test_any_target_on_latency_gives_replicas_adaptive_slots(top, tenant, adapts):
    setup = load_setup(targets(*top), pool("p", URLS[0], models=["m"]), section("tenants.a", targets=tenant))
    assert setup.pools[0].is_adaptive is adapts


def test_stated_slots_and_hosted_apis_are_left_as_they_are():
    stated = [pool("a", URLS[0], slots=4), pool("b", URLS[1], slots="unlimited"), pool("c", URLS[2], kind="api")]
    pools = load_setup(TARGET, *stated, pool("d", URLS[3] + "/team/v1", reserved="10%")).pools
    assert [(found.slots, found.is_adaptive) for found in pools] == [
        (4, False),
        (None, False),
        (None, False),
        (None, True),
    ]
    assert pools[2].backends[0].metrics_url is None
    assert str(pools[3].backends[0].metrics_url) == URLS[3] + "/team/metrics"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": URLS[1] + "/metrics"}, "pools.p.metrics: expected a path"),
        ({"slots": "off"}, '"adaptive" or "unlimited"'),
        ({"slots": "unlimited", "reserved": "10%"}, "pools.p.reserved: it needs slots"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        load_setup(TARGET, pool("p", URLS[0], **settings))


@pytest.mark.parametrize(
    ("top", "tenant", "model", "deadline_s"),
    [
        ([], [], "m", 10),
        (["ttft.p95<4s"], [], "m", 3),
        (["e2e.p95<20s"], [], "m", 2),
        (["first_answer.p95<16s"], [], "m", 3),
        (["m:ttft.p95<2s"], [], "m", 1.5),
        (["m:ttft.p95<2s"], [], "other", 10),
        (["ttft.p95<1s", "m:ttft.p95<8s"], [], "m", 6),
        (["m:ttft.p95<8s"], ["ttft.p95<4s"], "m", 3),
        (["m:ttft.p95<2s"], ["ttft.p95<4s"], "m", 1.5),
    ],
)
def test_the_targets_of_a_request_set_its_deadline(top, tenant, model, deadline_s):
    rig = VirtualDispatcher(targets(*top), TWO_MODELS, section("tenants.a", targets=tenant))
    rig.send("a", hold_s=100, model=model)
    waiting = rig.send("a", model=model)
    rig.run_until(20)
    assert waiting.problem.code == "deadline"
    assert waiting.ended_s == pytest.approx(deadline_s, abs=0.06)


def test_a_backend_that_only_may_be_full_causes_no_overflow_and_no_refusal():
    for others in (pool("spill", URLS[1], kind="api"), section("admission", max_wait="0")):
        rig = VirtualDispatcher(TARGET, pool("p", URLS[0]), others, true_slots=100)
        burst = [rig.send() for _ in range(80)]
        rig.run_until(0.01)
        assert {request.grant.backend for request in burst} == {"p@127.0.0.1:1"}


@pytest.mark.parametrize(
    ("page", "reading"),
    [
        (PAGE % (3, 1) + b'vllm:kv_cache_usage_perc{engine="0"} 0.5', BackendLoad(3, 1, 0.5)),
        (b"sglang:num_running_reqs 3\r\nsglang:num_queue_reqs 1\r\nsglang:token_usage 0.5\r\n", BackendLoad(3, 1, 0.5)),
        (b"tgi_batch_current_size 3\ntgi_queue_size 1\n", BackendLoad(3, 1)),
        (
            b"llamacpp:requests_processing 3\nllamacpp:requests_deferred 1\nllamacpp:kv_cache_usage_ratio 1",
            BackendLoad(3, 1),
        ),
        (b'other_bucket{le="1"} 5\n' * 100_000 + PAGE % (3, 1), BackendLoad(3, 1)),
        (PAGE % (3, 1) * 1000, None),
        (b"vllm:num_requests_running NaN\nvllm:num_requests_waiting -1\n", None),
        (b"vllm:num_requests_running{\xff 3\n", None),
        (b'{"data": []}', None),
        (b"", None),
    ],
    ids=range(10),
)
def test_the_load_is_read_from_each_engines_page(page, reading):
    assert asyncio.run(health.parse_load(page)) == reading


def publishing(page, owner="vllm"):
    def answer(call):
        is_metrics = call.target.endswith("/metrics")
        call.answer(200, page if is_metrics else {"data": [{"id": "m", "owned_by": owner}]})

    return answer


def scraped(server):
    return [call.target for call in server.gets if call.target.endswith("metrics")]


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "path"), [("vllm", "/metrics"), ("tensorrt_llm", "/prometheus/metrics")])
def test_a_queue_in_the_backends_metrics_sets_the_limit(gateway, serve, owner, path):
    held = HeldBackend()
    server = serve(held, publishing(PAGE % (2, 3), owner))
    instance = gateway(TARGET, pool("p", server))
    connections = [instance.open(stream=False) for _ in range(5)]
    until(lambda: instance.metric("backend_slots") == 2)
    assert instance.chat().code == "deadline"
    assert set(scraped(server)) == {path}
    for connection in connections:
        connection.close()


def test_scrapes_go_only_where_they_can_help(gateway, serve, monkeypatch):
    monkeypatch.setattr(health, "_SCRAPE_EVERY_S", 0.02)
    held = HeldBackend()
    idle, off, fixed, without = (serve(held) for _ in range(4))
    instance = gateway(
        TARGET,
        pool("idle", idle, models=["idle"]),
        pool("off", off, models=["off"], metrics="none"),
        pool("fixed", fixed, models=["fixed"], slots=4),
        pool("without", without, models=["without"]),
    )
    connections = [instance.open(model=name) for name in ("off", "fixed", "without")]
    until(lambda: len(scraped(without)) >= 2)
    time.sleep(0.5)
    assert scraped(idle) == scraped(off) == scraped(fixed) == []
    assert len(scraped(without)) <= 4
    assert not any("metrics" in line for line in instance.log_lines)
    for connection in connections:
        connection.close()


@pytest.mark.slow
def test_a_stream_reports_its_pace_before_it_ends(gateway, serve, monkeypatch):
    gaps_s = []
    open_when_reported = []
    note_pace = Ticket.note_pace

    def record_pace(ticket, backend, gap_s):
        gaps_s.append(gap_s)
        open_when_reported.append(ticket in instance.supervisor.dispatcher.tickets.values())
        note_pace(ticket, backend, gap_s)

    monkeypatch.setattr(Ticket, "note_pace", record_pace)
    instance = gateway(targets("tpot.p95<1s"), pool("p", serve(lambda call: call.stream(events_of(40), gap=0.05))))
    assert instance.chat().status == 200
    assert len(gaps_s) == 1
    assert open_when_reported == [True]
    assert gaps_s[0] > 0.02
