"""`size` for a fixed fleet and for a managed API, on twins whose right answers are known."""

import math

import pytest

from tests.plans import ONE_SLOT, write_test_twin, write_trace, write_unfitted_twin
from tests.virtual import bare
from trilemma.twin.settings import Batching, Twin


@pytest.mark.slow
def test_size_tells_throughput_from_latency(cli):
    write_test_twin(ONE_SLOT)
    line = "--rate 95 --duration 100s --json --target ttft.p95<15ms"
    run = cli(f"size twin.json {line} --price-replica-hour 2 --headroom 25% --spares 2")
    replicas = run.at("replicas")
    assert replicas["throughput"] == 10
    assert replicas["binds"] == "latency"
    assert replicas["binding_target"] == "ttft.p95<15ms"
    enough = cli(f"predict twin.json {line} --replicas {replicas['latency']}")
    too_few = cli(f"predict twin.json {line} --replicas {replicas['latency'] - 1}")
    assert enough.at("latency_ms.ttft.p95") < 15 < too_few.at("latency_ms.ttft.p95")
    assert replicas["latency_low"] <= replicas["latency"] <= replicas["latency_high"]
    assert replicas["needed"] == math.ceil(replicas["latency"] * 1.25) + 2
    assert run.code == 0
    assert run.at("cost_usd.month") == replicas["needed"] * 2 * 730
    assert run.at("replica.output_tokens_per_min") == pytest.approx(60_000)
    assert set(run.at("unconfirmed")) == {"statistic", "lengths", "load_pattern"}
    assert cli(f"size twin.json {line} --balancer least-loaded").at("replicas.latency") <= replicas["latency"]


@pytest.mark.slow
def test_a_loose_target_leaves_throughput_to_bind(cli):
    write_test_twin(ONE_SLOT)
    run = cli("size twin.json --target throughput.tokens>570k/min --target ttft.p95<60s --json")
    assert run.at("replicas.throughput") == run.at("replicas.latency") == 10
    assert run.at("replicas.binds") == "throughput"
    assert run.at("replicas.needed") == 13
    assert run.at("targets.-1.measured") == pytest.approx(12 * 1000, rel=0.01)
    assert {"prices", "headroom"} < set(run.at("unconfirmed"))
    assert "13 replicas needed, set by throughput" in cli("size twin.json --rate 95").out


def test_size_says_when_no_number_of_replicas_will_do(cli):
    write_test_twin(ONE_SLOT)
    line = "size twin.json --rate 50 --duration 30s --target e2e.p95<80ms --target ttft.p95<1s"
    run = cli(f"{line} --json")
    assert run.code == 1
    assert run.at("replicas.latency") is None
    assert run.at("replicas.needed") is None
    assert [judgment["target"] for judgment in run.at("out_of_reach")] == ["e2e.p95<80ms"]
    assert "no number of replicas meets e2e.p95<80ms" in cli(line).out


@pytest.mark.slow
def test_each_segment_is_sized_alone_too(cli):
    write_test_twin(ONE_SLOT)
    chat = ("--segment", "chat share=80% output-tokens=50 target=ttft.p95<10ms")
    long = ("--segment", "long share=20% output-tokens=280")
    run = cli("size twin.json --rate 45 --duration 100s --json", *chat, *long)
    assert run.at("replicas.throughput") == 5
    assert run.at("segments.chat.throughput") == 2
    assert run.at("segments.long.throughput") == 3
    assert run.at("replicas.binding_target") == "chat:ttft.p95<10ms"
    assert run.at("replicas.latency") > run.at("segments.chat.latency") > 2
    assert run.at("segments.long.latency") is None


def test_a_trace_is_sized_for_its_busiest_minute(cli):
    write_test_twin(ONE_SLOT)
    calm = [n / 5 for n in range(600)]
    busy = [120 + n / 25 for n in range(1500)]
    write_trace((time_s, 200, 100) for time_s in calm + busy)
    run = cli("size twin.json --trace trace.csv --json --target cost.month<100usd --price-replica-hour 1")
    assert run.at("replicas.throughput") == 3
    assert run.at("load.requests_per_min") == pytest.approx(1500, abs=2)
    assert run.code == 1


@pytest.mark.parametrize(("cached", "exact", "needed"), [("0%", 147.06, 180), ("25%", 139.71, 170)])
def test_provisioned_units(cli, cached, exact, needed):
    line = "size --rate 1000/min --input-tokens 100 --output-tokens 50 --unit-tokens 3400/min --output-weight 8"
    line += f" --cached-share {cached} --unit-step 10 --price-unit-hour 1 --price-input 1 --price-output 2"
    run = cli(f"{line} --json")
    assert round(run.at("units.exact"), 2) == exact
    assert run.at("units.needed") == needed
    assert run.at("quota.requests_per_min") == 1200
    assert run.at("quota.tokens_per_min") == 180_000
    assert run.at("cost_usd") == pytest.approx(
        {"month": needed * 730, "per_request": needed / 60_000, "month_by_token": 8760}, rel=1e-4
    )
    assert str(exact) in cli(line).out


def test_a_traces_peak_is_its_heaviest_minute_and_not_its_fullest(cli):
    write_test_twin(bare(prefill_ms=0.1, step_ms=0.01))
    rows = [(n / 5, 8000 if 600 <= n < 900 else 100, 10) for n in range(1500)]
    write_trace([*rows, (0.1, 100, 10)])
    assert cli("size --trace trace.csv --headroom 0% --json").at("quota.input_tokens_per_min") == 2_400_000
    assert cli("size twin.json --trace trace.csv --json").at("replicas.throughput") == 5


@pytest.mark.slow
def test_latency_is_sized_at_the_throughput_that_is_promised(cli):
    write_test_twin(ONE_SLOT)
    line = "size twin.json --duration 60s --target ttft.p95<15ms --json"
    promised = cli(f"{line} --rate 1 --target throughput.requests>45/s")
    stated = cli(f"{line} --rate 45")
    assert promised.at("replicas") == stated.at("replicas")


@pytest.mark.parametrize("slots", [16, 1024])
def test_capacity_keeps_a_shared_prefix_cached(cli, slots):
    write_unfitted_twin(bare(prefill_ms=0.1, max_sequences=slots, prefix_cache=True))
    run = cli("size twin.json --rate 1 --duration 9s --input-tokens 1000 --output-tokens 1 --shared-prefix 90% --json")
    assert run.at("replica.requests_per_min") == pytest.approx(6000, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("balancer", ["round-robin", "prefix-affinity"])
def test_a_fleet_for_conversations_carries_them(cli, balancer):
    write_unfitted_twin(Twin(max_kv_tokens=40_000, prefix_cache=True))
    load = "--rate 5 --duration 100s --turns 8 --input-tokens 400..600 --output-tokens 150..250"
    run = cli(f"size twin.json {load} --balancer {balancer} --json")
    assert run.code == 0
    assert run.at("prediction.latency_ms.ttft.p50") < 1000


@pytest.mark.slow
def test_more_replicas_can_hurt_a_server_that_waits_for_its_batches(cli):
    engine = bare(step_ms=10, max_sequences=16, batching=Batching.DYNAMIC, batch_wait_ms=1000)
    write_unfitted_twin(engine)
    run = cli("size twin.json --rate 319 --duration 60s --output-tokens 10 --target ttft.p95<195ms --json")
    assert run.at("replicas.latency") == 3


def test_size_gives_no_count_for_a_load_that_times_out(cli):
    write_test_twin(ONE_SLOT)
    run = cli("size twin.json --rate 5 --timeout 50ms --duration 60s --json")
    assert run.code == 1
    assert run.at("replicas.needed") is None


def test_a_segment_that_no_count_serves_lists_the_judgments_that_are_out_of_reach(cli):
    write_test_twin(ONE_SLOT)
    chat = ("--segment", "chat target=e2e.p95<80ms target=e2e.p50<20ms target=ttft.p95<1s")
    run = cli("size twin.json --rate 5 --duration 60s --json", *chat, "--segment", "other")
    worst, other = run.at("segments.chat.out_of_reach")
    assert worst["target"] == "e2e.p50<20ms"
    assert worst["segment"] == "chat"
    assert worst["verdict"] == "fail"
    assert worst["measured"] == pytest.approx(100)
    assert other["target"] == "e2e.p95<80ms"
    assert run.at("segments.other.out_of_reach") == []


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("size twin.json", "how much load"),
        ("size twin.json --concurrency 50", "has no set rate"),
        ("size twin.json --rate 1 --unit-tokens 5/min", "leave out the twin"),
        ("size --rate 1 --spares 2", "name its twin"),
        ("size --rate 1 --unit-tokens 3400", "/min"),
        ("size --rate 1 --output-weight 8", "--unit-tokens"),
    ],
)
def test_bad_input(cli, line, words):
    write_test_twin(ONE_SLOT)
    run = cli(line)
    assert run.code == 2, run.err
    assert words in run.err
