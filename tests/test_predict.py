"""`predict` and `size`, on twins whose right answers are known."""

import json
from pathlib import Path

import msgspec
import pytest

from tests.virtual import bare
from trilemma.twin.fitted import FittedTwin, HeldOut, HeldOutStage, SeenRange, write_twin
from trilemma.twin.server import serve_simulated
from trilemma.twin.settings import Batching, ServerProfile, Twin

SAMPLES = Path(__file__).parent / "samples"
KEYS = [f"{metric}.{name}" for metric in ("ttft", "tpot", "e2e") for name in ("mean", "p50", "p90", "p95", "p99")]
OF_A_DEPLOYMENT = ("deployment", "techniques", "what_if", "drill")
ONE_SLOT = bare(step_ms=1, max_sequences=1)  # a reply of 100 tokens takes 100 ms, so it serves 10 a second


def twin(engine, error=0.02, **more):
    stages = [HeldOutStage("made up", 200, 100, 4, dict.fromkeys(KEYS, error * sign)) for sign in (-1, 1) * 5]
    seen = SeenRange(
        input_tokens=(50, 1000),
        output_tokens=(10, 300),
        sequences=64,
        kv_tokens=60_000,
        saturation=True,
        prefix_sharing=False,
    )
    held_out = HeldOut(speed=error, statistics={}, stages=stages)
    write_twin(Path("twin.json"), FittedTwin(engine=engine, seen=seen, held_out=held_out, **more))


def shape_of(document):
    return {key: shape_of(value) for key, value in document.items()} if isinstance(document, dict) else None


@pytest.mark.parametrize(
    "flags",
    [
        "--rate 30 --requests 30 --arrival gamma:2",
        "--concurrency 3 --requests 12 --turns 2..3 --think-time 10ms --calls 1,2",
        "--rate 200 --max-in-flight 2 --requests 20 --shared-prefix 50%",
        "--rate 20 --burst 4xfor300msat300ms --duration 1s",
        "--trace trace.csv --speed 2",
        "--rate 40 --requests 30 --segment a --segment b --price-input 1 --price-output 2",
        "--prompts prompts.txt --requests 6 --no-stream",
    ],
)
def test_it_takes_the_loads_of_bench_and_sends_the_same_requests(cli, bench, flags):
    Path("trace.csv").write_text(
        "time,input_tokens,output_tokens\n" + "".join(f"{n / 20},{20 + n},{3 + n % 4}\n" for n in range(20))
    )
    Path("prompts.txt").write_text("".join(f"a b {n}\n" for n in range(6)))
    twin(engine := Twin(step_ms=1, ttft_offset_ms=1))
    words = [word.replace("for", " for ").replace("at3", " at 3") if "xfor" in word else word for word in flags.split()]
    words += ["--output-tokens", "4..8"] * ("trace" not in flags) + ["--target", "e2e.p50<10s"]
    predicted = cli("predict twin.json --warmup 0 --json", *words)
    with serve_simulated(engine) as url:
        measured = bench(url, "", *words)
    assert predicted.at("source") == "simulated"
    for path in ("requests.sent", "requests.ok", "tokens.output", "cost_usd.total", "latency_ms.itl.count"):
        assert predicted.at(path) == measured.at(path), path
    assert predicted.at("tokens.input") == measured.at("tokens.input") or "prompts" in flags
    for key in ("latency_ms", "throughput", "tasks", "turns", "requests"):
        assert shape_of(predicted.json[key]) == shape_of(measured.json[key])
    assert set(predicted.json) - set(measured.json) == {"ranges", "fleet", "verification", *OF_A_DEPLOYMENT}


def test_the_twins_error_decides_between_a_verdict_and_none(cli):
    codes = []
    for error, limit in ((0.01, 110), (0.1, 110), (0.1, 150), (0.01, 90), (0.1, 90)):
        twin(bare(step_ms=1), error)
        run = cli(f"predict twin.json --rate 10 --json --target e2e.p95<{limit}ms")
        span = run.at("ranges.latency_ms.e2e.p95")
        assert span["low"] < run.at("latency_ms.e2e.p95") < span["high"]
        codes.append(run.code)
    assert codes == [0, 3, 0, 1, 3]


def test_ranges_widen_near_saturation(cli):
    twin(ONE_SLOT, 0.05)
    runs = [cli(f"predict twin.json --rate {rate} --arrival constant --requests 500 --json") for rate in (5, 9.8)]
    calm, strained = (run.at("ranges.latency_ms.e2e.mean.high") / run.at("latency_ms.e2e.mean") for run in runs)
    assert calm < 1.2 < 3 < strained


def test_a_long_run_gets_its_ranges_from_its_busiest_stretch(cli):
    twin(ONE_SLOT, 0.05)
    short, long = (cli(f"predict twin.json --rate 7 --requests {count} --json") for count in (30_000, 60_000))
    ratios = [run.at("ranges.latency_ms.e2e.p95.high") / run.at("latency_ms.e2e.p95") for run in (short, long)]
    assert ratios[1] == pytest.approx(ratios[0], rel=0.1)


def test_outside_what_it_has_seen_it_warns_and_far_outside_it_does_not_judge(cli):
    twin(bare(step_ms=1))
    line = "predict twin.json --json --duration 5s --warmup 1s --target e2e.p50<9s"
    inside, near, far, crowded = (
        cli(f"{line} --rate {rate} --input-tokens {given}")
        for rate, given in ((9, 900), (9, 1500), (9, 5000), (2000, 200))
    )
    assert [(run.code, "outside_range" in run.warnings) for run in (inside, near, far, crowded)] == [
        (0, False),
        (0, True),
        (3, True),
        (3, True),
    ]
    assert "--input-tokens 5000" in far.warnings["outside_range"]
    assert far.at("ranges.latency_ms.e2e.p50.high") is None


@pytest.mark.parametrize("load", ["--rate 30", "--rate 30 --replicas 2 --balancer least-loaded", "--concurrency 40"])
def test_an_overloaded_twin_times_out(cli, load):
    twin(ONE_SLOT)
    run = cli(f"predict twin.json {load} --duration 20s --timeout 2s --json --target e2e.p99<1s")
    assert (run.at("verdict"), run.at("requests.failures.timeout") > 50) == ("fail", True)
    assert (run.at("latency_ms.e2e.max") or 0) <= 2000


def test_a_request_too_long_for_the_memory_fails(cli):
    twin(bare(step_ms=1, max_kv_tokens=250))
    for load in ("--rate 5", "--concurrency 2 --requests 50 --warmup 0"):
        run = cli(f"predict twin.json {load} --json")
        assert (run.code, "250 tokens" in run.warnings["rejected"]) == (4, True)
    assert "no number of replicas serves" in cli("size twin.json --rate 5 --input-tokens 100..200").err


def test_the_servers_own_counting_is_predicted(cli):
    twin(ONE_SLOT, server=ServerProfile(template_tokens=30, token_ratio=1.1))
    assert cli("predict twin.json --json").at("tokens.per_request.input") == 250


@pytest.mark.slow
def test_verify_measures_the_same_point(cli):
    twin(engine := bare(step_ms=20, ttft_offset_ms=100), 0.2)
    line = "predict twin.json --concurrency 4 --requests 24 --warmup 0 --output-tokens 10 --target e2e.p50<1s --verify"
    with serve_simulated(engine.slowed(7)) as url:
        run, shown = cli(line, url, "--json"), cli(line, url)
    check = run.at("verification.figures")["e2e.p50"]
    assert (run.at("verdict"), run.at("verification.measured.verdict"), run.code) == ("pass", "fail", 1)
    assert (check["held"], check["measured"]) == (False, run.at("verification.measured.latency_ms.e2e.p50"))
    assert "prediction_missed" in run.warnings
    assert all(words in shown.out for words in ("SIMULATED", "Predicted", "Verified", "Measured"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{}", "not a Trilemma twin"),
        ('{"format": "trilemma-twin", "format_version": 2, "engine": {}}', "upgrade"),
        ('{"format": "trilemma-twin", "format_version": 1, "engine": {"step_ms": -1}}', "step_ms"),
        ('{"format": "trilemma-twin", "format_version": 1, "engine": {"stepms": 1}}', "stepms"),
    ],
)
def test_a_damaged_twin_is_refused(cli, text, words):
    Path("twin.json").write_text(text)
    for line in ("predict twin.json", "size twin.json --rate 1", "sim --port 0 --twin twin.json"):
        run = cli(line)
        assert (run.code, words in run.err) == (2, True)


def test_a_twin_by_hand_says_that_its_error_is_unknown(cli):
    Path("twin.json").write_bytes(msgspec.json.encode(FittedTwin(engine=ONE_SLOT)))
    assert "twin_unchecked" in cli("predict twin.json --json").warnings


def test_a_version_1_twin_opens_whole(cli):
    stored = json.loads((SAMPLES / "twin-v1.json").read_text())
    opened = msgspec.to_builtins(msgspec.json.decode((SAMPLES / "twin-v1.json").read_bytes(), type=FittedTwin))
    assert opened["server"].pop("text_ratio") is None
    assert (opened["engine"].pop("max_context_tokens"), opened["engine"].pop("block_tokens")) == (None, 1)
    assert opened["seen"].pop("always_repeated") == 0
    assert all(opened[key] == json.loads(json.dumps(value)) or key == "seen" for key, value in stored.items())
    assert json.loads(json.dumps(opened["seen"])) == stored["seen"]
    run = cli("predict --input-tokens 20 --output-tokens 8 --json", SAMPLES / "twin-v1.json")
    assert run.at("latency_ms.tpot.mean") == pytest.approx(30, rel=0.15)


def test_size_tells_throughput_from_latency(cli):
    twin(ONE_SLOT)
    line = "--rate 95 --duration 100s --json --target ttft.p95<15ms"
    run = cli(f"size twin.json {line} --price-replica-hour 2 --headroom 25% --spares 2")
    replicas = run.at("replicas")
    assert (replicas["throughput"], replicas["binds"], replicas["binding_target"]) == (10, "latency", "ttft.p95<15ms")
    at, below = (cli(f"predict twin.json {line} --replicas {replicas['latency'] - n}") for n in (0, 1))
    assert at.at("latency_ms.ttft.p95") < 15 < below.at("latency_ms.ttft.p95")
    assert replicas["latency_low"] <= replicas["latency"] <= replicas["latency_high"]
    assert replicas["needed"] == -(-replicas["latency"] * 5 // 4) + 2
    assert (run.code, run.at("cost_usd.month")) == (0, replicas["needed"] * 2 * 730)
    assert run.at("replica.output_tokens_per_min") == pytest.approx(60_000)
    assert set(run.at("unconfirmed")) == {"statistic", "lengths", "load_pattern"}
    assert cli(f"size twin.json {line} --balancer least-loaded").at("replicas.latency") <= replicas["latency"]


def test_a_loose_target_leaves_throughput_to_bind(cli):
    twin(ONE_SLOT)
    run = cli("size twin.json --target throughput.tokens>570k/min --target ttft.p95<60s --json")
    assert [run.at(f"replicas.{key}") for key in ("throughput", "latency", "binds", "needed")] == [
        10,
        10,
        "throughput",
        13,
    ]
    assert run.at("targets.-1.measured") == pytest.approx(12 * 1000, rel=0.01)
    assert {"prices", "headroom"} < set(run.at("unconfirmed"))
    assert "13 replicas needed; throughput binds" in cli("size twin.json --rate 95").out


def test_size_says_when_no_number_of_replicas_will_do(cli):
    twin(ONE_SLOT)
    line = "size twin.json --rate 50 --duration 30s --target e2e.p95<80ms --target ttft.p95<1s"
    run = cli(f"{line} --json")
    assert (run.code, run.at("replicas.latency"), run.at("replicas.needed")) == (1, None, None)
    assert [own["target"] for own in run.at("out_of_reach")] == ["e2e.p95<80ms"]
    assert "no number of replicas meets e2e.p95<80ms" in cli(line).out


def test_each_segment_is_sized_alone_too(cli):
    twin(ONE_SLOT)
    parts = [
        "--segment",
        "chat share=80% output-tokens=50 target=ttft.p95<10ms",
        "--segment",
        "long share=20% output-tokens=280",
    ]
    run = cli("size twin.json --rate 45 --duration 100s --json", *parts)
    assert [
        run.at(path) for path in ("replicas.throughput", "segments.chat.throughput", "segments.long.throughput")
    ] == [5, 2, 3]
    assert run.at("replicas.binding_target") == "chat:ttft.p95<10ms"
    assert run.at("replicas.latency") > run.at("segments.chat.latency") > 2
    assert run.at("segments.long.latency") is None


def test_a_trace_is_sized_for_its_busiest_minute(cli):
    twin(ONE_SLOT)
    times = [*(n / 5 for n in range(600)), *(120 + n / 25 for n in range(1500))]
    Path("trace.csv").write_text("time,input_tokens,output_tokens\n" + "".join(f"{at},200,100\n" for at in times))
    run = cli("size twin.json --trace trace.csv --json --target cost.month<100usd --price-replica-hour 1")
    assert (run.at("replicas.throughput"), run.at("load.requests_per_min"), run.code) == (
        3,
        pytest.approx(1500, abs=2),
        1,
    )


@pytest.mark.parametrize(("cached", "exact", "needed"), [("0%", 147.06, 180), ("25%", 139.71, 170)])
def test_provisioned_units(cli, cached, exact, needed):
    line = "size --rate 1000/min --input-tokens 100 --output-tokens 50 --unit-tokens 3400/min --output-weight 8"
    line += f" --cached-share {cached} --unit-step 10 --price-unit-hour 1 --price-input 1 --price-output 2"
    run = cli(f"{line} --json")
    assert (round(run.at("units.exact"), 2), run.at("units.needed")) == (exact, needed)
    assert (run.at("quota.requests_per_min"), run.at("quota.tokens_per_min")) == (1200, 180_000)
    assert run.at("cost_usd") == pytest.approx(
        {"month": needed * 730, "per_request": needed / 60_000, "month_by_token": 8760}, rel=1e-4
    )
    assert str(exact) in cli(line).out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("size twin.json", "how much load"),
        ("size twin.json --concurrency 50", "asks for no rate"),
        ("size twin.json --rate 1 --unit-tokens 5/min", "leave out the twin"),
        ("size --rate 1 --spares 2", "name its twin"),
        ("size --rate 1 --unit-tokens 3400", "/min"),
        ("size --rate 1 --output-weight 8", "--unit-tokens"),
        ("predict twin.json --rate 1M --duration 1h", "up to 3,000,000 requests"),
        ("predict twin.json --ignore-eos", "--verify"),
        ("predict absent.json", "trilemma fit"),
    ],
)
def test_bad_input(cli, line, words):
    twin(ONE_SLOT)
    run = cli(line)
    assert (run.code, words in run.err) == (2, True), run.err


def test_a_traces_peak_is_its_heaviest_minute_and_not_its_fullest(cli):
    twin(bare(prefill_ms=0.1, step_ms=0.01))
    rows = "".join(f"{n / 5},{8000 if 600 <= n < 900 else 100},10\n" for n in range(1500))
    Path("trace.csv").write_text(f"time,input_tokens,output_tokens\n{rows}0.1,100,10\n")
    assert cli("size --trace trace.csv --headroom 0% --json").at("quota.input_tokens_per_min") == 2_400_000
    assert cli("size twin.json --trace trace.csv --json").at("replicas.throughput") == 5


def test_latency_is_sized_at_the_throughput_that_is_promised(cli):
    twin(ONE_SLOT)
    line = "size twin.json --duration 60s --target ttft.p95<15ms --json"
    low, high = cli(f"{line} --rate 1 --target throughput.requests>45/s"), cli(f"{line} --rate 45")
    assert low.at("replicas") == high.at("replicas")


@pytest.mark.parametrize("slots", [16, 1024])
def test_capacity_keeps_a_shared_prefix_cached(cli, slots):
    Path("twin.json").write_bytes(
        msgspec.json.encode(FittedTwin(engine=bare(prefill_ms=0.1, max_sequences=slots, prefix_cache=True)))
    )
    run = cli("size twin.json --rate 1 --duration 9s --input-tokens 1000 --output-tokens 1 --shared-prefix 90% --json")
    assert run.at("replica.requests_per_min") == pytest.approx(6000, rel=0.02)


@pytest.mark.parametrize("balancer", ["round-robin", "prefix-affinity"])
def test_a_fleet_for_conversations_carries_them(cli, balancer):
    Path("twin.json").write_bytes(msgspec.json.encode(FittedTwin(engine=Twin(max_kv_tokens=40_000, prefix_cache=True))))
    load = "--rate 5 --duration 100s --turns 8 --input-tokens 400..600 --output-tokens 150..250"
    run = cli(f"size twin.json {load} --balancer {balancer} --json")
    assert (run.code, run.at("prediction.latency_ms.ttft.p50") < 1000) == (0, True)


def test_more_replicas_can_hurt_a_server_that_waits_for_its_batches(cli):
    engine = bare(step_ms=10, max_sequences=16, batching=Batching.DYNAMIC, batch_wait_ms=1000)
    Path("twin.json").write_bytes(msgspec.json.encode(FittedTwin(engine=engine)))
    run = cli("size twin.json --rate 319 --duration 60s --output-tokens 10 --target ttft.p95<195ms --json")
    assert run.at("replicas.latency") == 3


def test_a_client_that_times_out_frees_its_place_at_once(cli):
    twin(bare(step_ms=10, max_sequences=2))
    for load in ("--concurrency 4", "--rate 4 --arrival constant"):
        run = cli(f"predict twin.json {load} --output-tokens 1000 --timeout 1s --warmup 0 --duration 60s --json")
        assert run.at("requests.sent") == run.at("requests.failures.timeout") == 240
    run = cli(
        "predict twin.json --rate 1.5 --arrival constant --output-tokens 1..900 --timeout 1s --duration 600s --json"
    )
    assert run.at("latency_ms.ttft.max") < 21


def test_size_gives_no_count_for_a_load_that_times_out(cli):
    twin(ONE_SLOT)
    run = cli("size twin.json --rate 5 --timeout 50ms --duration 60s --json")
    assert (run.code, run.at("replicas.needed")) == (1, None)


def test_a_setting_that_would_change_nothing_is_named(cli):
    line = f"predict {SAMPLES / 'twin-v1.json'} --rate 1 --duration 60s --input-tokens 50 --output-tokens 10 --json"
    assert "--startup changes nothing" in cli(f"{line} --startup 30s").err
    deployed = cli(f"{line} --autoscale reactive --price-replica-hour 2 --monthly-requests 30M")
    assert "leaves out --monthly-requests" in deployed.warnings["input_note"]


def test_cache_hits_that_a_technique_asks_for_are_no_surprise(cli):
    line = f"predict {SAMPLES / 'twin-v1.json'} --rate 1 --duration 60s --input-tokens 100 --output-tokens 10 --json"
    assert "unexpected_cache_hits" not in cli(line, "--technique", "prompt-cache hit=80%").warnings


def test_without_a_length_it_simulates_until_the_targets_are_decided(cli):
    """A reply takes 10 s, so a minute has 30 requests."""
    twin(bare(step_ms=100, max_sequences=12))
    line = "predict twin.json --json --rate 0.5 --output-tokens 100 --target ttft.p99<2s"
    fixed = cli(f"{line} --duration 60s")
    free = cli(line)
    assert (fixed.code, fixed.at("settings.duration_s")) == (3, 60)
    assert (free.code, free.at("requests.ok")) == (0, pytest.approx(20_000, rel=0.5))


@pytest.mark.slow
def test_a_verification_sizes_itself_and_is_compared_over_the_same_window(cli):
    twin(engine := bare(step_ms=1))
    with serve_simulated(engine) as url:
        run = cli(f"predict twin.json --json --rate 40 --output-tokens 5 --target e2e.p50<9s --verify {url}")
    measured = run.at("verification.measured")
    assert (measured["verdict"], measured["settings"]["budget_s"]) == ("pass", 600)
    assert run.at("verification.figures")["throughput.requests"]["error"] == pytest.approx(0, abs=0.03)
    assert "needs --verify" in cli("predict twin.json --budget 1m --target e2e.p50<9s").err
