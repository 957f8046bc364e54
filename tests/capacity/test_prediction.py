"""`predict` for a fixed fleet, on twins whose right answers are known."""

import json
import shlex
from pathlib import Path

import msgspec
import pytest

from tests.plans import ONE_SLOT, SAMPLES, write_test_twin, write_trace, write_unfitted_twin
from tests.virtual import bare, scenario, summary
from trilemma.capacity.prediction import add_verification, predict
from trilemma.report.formats import render_markdown
from trilemma.report.prediction import build_prediction_document
from trilemma.twin.fitted import FittedTwin
from trilemma.twin.server import serve_simulated
from trilemma.twin.settings import ServerProfile, Twin


def upper_factor(run, figure):
    """Returns how many times a latency the upper end of its range is."""
    return run.at(f"ranges.latency_ms.{figure}.high") / run.at(f"latency_ms.{figure}")


def shape_of(document):
    """Returns a document's keys at every depth, without its values."""
    if not isinstance(document, dict):
        return None
    return {key: shape_of(value) for key, value in document.items()}


@pytest.mark.parametrize(
    "flags",
    [
        "--rate 30 --requests 30 --arrival gamma:2",
        "--concurrency 3 --requests 12 --turns 2..3 --think-time 10ms --calls 1,2",
        "--rate 200 --max-in-flight 2 --requests 20 --shared-prefix 50%",
        "--rate 20 --burst '4x for 300ms at 300ms' --duration 1s",
        "--trace trace.csv --speed 2",
        "--rate 40 --requests 30 --segment a --segment b --price-input 1 --price-output 2",
        "--prompts prompts.txt --requests 6 --no-stream",
    ],
)
def test_it_takes_the_loads_of_bench_and_sends_the_same_requests(cli, bench, flags):
    write_trace((n / 20, 20 + n, 3 + n % 4) for n in range(20))
    Path("prompts.txt").write_text("".join(f"a b {n}\n" for n in range(6)))
    engine = Twin(step_ms=1, ttft_offset_ms=1)
    write_test_twin(engine)
    words = [*shlex.split(flags), "--target", "e2e.p50<10s"]
    if "--trace" not in words:
        words += ["--output-tokens", "4..8"]

    predicted = cli("predict twin.json --warmup 0 --json", *words)
    with serve_simulated(engine) as url:
        measured = bench(url, "", *words)

    assert predicted.at("source") == "simulated"
    for path in ("requests.sent", "requests.ok", "tokens.output", "cost_usd.total", "latency_ms.itl.count"):
        assert predicted.at(path) == measured.at(path), path
    if "--prompts" not in words:  # whose lengths are estimates
        assert predicted.at("tokens.input") == measured.at("tokens.input")
    for key in ("latency_ms", "throughput", "tasks", "turns", "requests"):
        assert shape_of(predicted.json[key]) == shape_of(measured.json[key])
    added_keys = {"ranges", "fleet", "verification", "deployment", "techniques", "what_if", "drill"}
    assert set(predicted.json) - set(measured.json) == added_keys


@pytest.mark.parametrize(
    ("error", "limit_ms", "code"), [(0.01, 110, 0), (0.1, 110, 3), (0.1, 150, 0), (0.01, 90, 1), (0.1, 90, 3)]
)
def test_the_twins_error_decides_between_a_verdict_and_none(cli, error, limit_ms, code):
    write_test_twin(bare(step_ms=1), error)
    run = cli(f"predict twin.json --rate 10 --json --target e2e.p95<{limit_ms}ms")
    span = run.at("ranges.latency_ms.e2e.p95")
    assert span["low"] < run.at("latency_ms.e2e.p95") < span["high"]
    assert run.code == code


def test_ranges_widen_near_saturation(cli):
    write_test_twin(ONE_SLOT, 0.05)
    line = "predict twin.json --arrival constant --requests 500 --json"
    assert upper_factor(cli(f"{line} --rate 5"), "e2e.mean") < 1.2
    assert upper_factor(cli(f"{line} --rate 9.8"), "e2e.mean") > 3


@pytest.mark.slow
def test_a_long_run_gets_its_ranges_from_its_busiest_stretch(cli):
    write_test_twin(ONE_SLOT, 0.05)
    short = cli("predict twin.json --rate 7 --requests 30000 --json")
    long = cli("predict twin.json --rate 7 --requests 60000 --json")
    assert upper_factor(long, "e2e.p95") == pytest.approx(upper_factor(short, "e2e.p95"), rel=0.1)


def test_outside_what_it_has_seen_it_warns_and_far_outside_it_does_not_judge(cli):
    write_test_twin(bare(step_ms=1))
    line = "predict twin.json --json --duration 5s --warmup 1s --target e2e.p50<9s"
    inside = cli(f"{line} --rate 9 --input-tokens 900")
    assert inside.code == 0
    assert "outside_range" not in inside.warnings

    near = cli(f"{line} --rate 9 --input-tokens 1500")
    assert near.code == 0
    assert "outside_range" in near.warnings

    far = cli(f"{line} --rate 9 --input-tokens 5000")
    assert far.code == 3
    assert "--input-tokens 5000" in far.warnings["outside_range"]
    assert far.at("ranges.latency_ms.e2e.p50.high") is None

    crowded = cli(f"{line} --rate 2000 --input-tokens 200")
    assert crowded.code == 3
    assert "outside_range" in crowded.warnings


@pytest.mark.parametrize("load", ["--rate 30", "--rate 30 --replicas 2 --balancer least-loaded", "--concurrency 40"])
def test_an_overloaded_twin_times_out(cli, load):
    write_test_twin(ONE_SLOT)
    run = cli(f"predict twin.json {load} --duration 20s --timeout 2s --json --target e2e.p99<1s")
    assert run.at("verdict") == "fail"
    assert run.at("requests.failures.timeout") > 50
    assert (run.at("latency_ms.e2e.max") or 0) <= 2000


def test_a_request_too_long_for_the_memory_fails(cli):
    write_test_twin(bare(step_ms=1, max_kv_tokens=250))
    for load in ("--rate 5", "--concurrency 2 --requests 50 --warmup 0"):
        run = cli(f"predict twin.json {load} --json")
        assert run.code == 4
        assert "250 tokens" in run.warnings["rejected"]
    assert "no number of replicas serves" in cli("size twin.json --rate 5 --input-tokens 100..200").err


def test_the_servers_own_counting_is_predicted(cli):
    write_test_twin(ONE_SLOT, server=ServerProfile(template_tokens=30, token_ratio=1.1))
    assert cli("predict twin.json --json").at("tokens.per_request.input") == 250


@pytest.mark.slow
def test_verify_measures_the_same_point(cli):
    engine = bare(step_ms=20, ttft_offset_ms=100)
    write_test_twin(engine, 0.2)
    line = "predict twin.json --concurrency 4 --requests 24 --warmup 0 --output-tokens 10 --target e2e.p50<1s --verify"
    with serve_simulated(engine.slowed(7)) as url:
        run = cli(line, url, "--json")
        shown = cli(line, url)
    check = run.at("verification.figures")["e2e.p50"]
    assert run.at("verdict") == "pass"
    assert run.at("verification.measured.verdict") == "fail"
    assert run.code == 1
    assert not check["held"]
    assert check["measured"] == run.at("verification.measured.latency_ms.e2e.p50")
    assert "prediction_missed" in run.warnings
    assert all(words in shown.out for words in ("SIMULATED", "Predicted", "Verified", "Measured"))


@pytest.mark.parametrize("is_predicted_again", [False, True])
def test_verify_says_why_it_shows_two_predictions(is_predicted_again):
    prediction = predict(scenario(ONE_SLOT, rate=2, requests=50))
    same_window = predict(scenario(ONE_SLOT, rate=2, requests=30)) if is_predicted_again else prediction
    add_verification(prediction, summary(ONE_SLOT, rate=2, requests=30), same_window)
    shown = render_markdown(build_prediction_document(prediction))
    assert ("chose its own window" in shown) == is_predicted_again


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
        assert run.code == 2
        assert words in run.err


def test_a_twin_by_hand_says_that_its_error_is_unknown(cli):
    write_unfitted_twin(ONE_SLOT)
    assert "twin_unchecked" in cli("predict twin.json --json").warnings


def test_a_version_1_twin_opens_whole(cli):
    stored = json.loads((SAMPLES / "twin-v1.json").read_text())
    opened = msgspec.to_builtins(msgspec.json.decode((SAMPLES / "twin-v1.json").read_bytes(), type=FittedTwin))
    assert opened["server"].pop("text_ratio") is None
    assert opened["engine"].pop("max_context_tokens") is None
    assert opened["engine"].pop("block_tokens") == 1
    assert opened["seen"].pop("always_repeated") == 0
    assert all(opened[key] == json.loads(json.dumps(value)) or key == "seen" for key, value in stored.items())
    assert json.loads(json.dumps(opened["seen"])) == stored["seen"]
    run = cli("predict --input-tokens 20 --output-tokens 8 --json", SAMPLES / "twin-v1.json")
    assert run.at("latency_ms.tpot.mean") == pytest.approx(30, rel=0.15)


def test_a_client_that_times_out_frees_its_place_at_once(cli):
    write_test_twin(bare(step_ms=10, max_sequences=2))
    for load in ("--concurrency 4", "--rate 4 --arrival constant"):
        run = cli(f"predict twin.json {load} --output-tokens 1000 --timeout 1s --warmup 0 --duration 60s --json")
        assert run.at("requests.sent") == run.at("requests.failures.timeout") == 240
    run = cli(
        "predict twin.json --rate 1.5 --arrival constant --output-tokens 1..900 --timeout 1s --duration 600s --json"
    )
    assert run.at("latency_ms.ttft.max") < 21


def test_a_setting_that_would_change_nothing_is_named(cli):
    line = f"predict {SAMPLES / 'twin-v1.json'} --rate 1 --duration 60s --input-tokens 50 --output-tokens 10 --json"
    assert "--startup changes nothing" in cli(f"{line} --startup 30s").err
    deployed = cli(f"{line} --autoscale reactive --price-replica-hour 2 --monthly-requests 30M")
    assert "leaves out --monthly-requests" in deployed.warnings["input_note"]


def test_cache_hits_that_a_technique_asks_for_are_no_surprise(cli):
    line = f"predict {SAMPLES / 'twin-v1.json'} --rate 1 --duration 60s --input-tokens 100 --output-tokens 10 --json"
    assert "unexpected_cache_hits" not in cli(line, "--technique", "prompt-cache hit=80%").warnings


@pytest.mark.slow
def test_without_a_length_it_simulates_until_the_targets_are_decided(cli):
    """A reply takes 10 s, so a minute has 30 requests."""
    write_test_twin(bare(step_ms=100, max_sequences=12))
    line = "predict twin.json --json --rate 0.5 --output-tokens 100 --target ttft.p99<2s"
    fixed = cli(f"{line} --duration 60s")
    free = cli(line)
    assert fixed.code == 3
    assert fixed.at("settings.duration_s") == 60
    assert free.code == 0
    assert free.at("requests.ok") == pytest.approx(20_000, rel=0.5)


@pytest.mark.slow
def test_a_verification_sizes_itself_and_is_compared_over_the_same_window(cli):
    engine = bare(step_ms=1)
    write_test_twin(engine)
    with serve_simulated(engine) as url:
        run = cli(f"predict twin.json --json --rate 40 --output-tokens 5 --target e2e.p50<9s --verify {url}")
    measured = run.at("verification.measured")
    assert measured["verdict"] == "pass"
    assert measured["settings"]["budget_s"] == 600
    assert run.at("verification.figures")["throughput.requests"]["error"] == pytest.approx(0, abs=0.03)
    assert "needs --verify" in cli("predict twin.json --budget 1m --target e2e.p50<9s").err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("predict twin.json --rate 1M --duration 1h", "up to 3,000,000 requests"),
        ("predict twin.json --ignore-eos", "--verify"),
        ("predict absent.json", "trilemma fit"),
    ],
)
def test_bad_input(cli, line, words):
    write_test_twin(ONE_SLOT)
    run = cli(line)
    assert run.code == 2, run.err
    assert words in run.err
