"""A fit takes what the server published, calls the rest unknown, and no verdict rests on an unknown."""

import json
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from tests.virtual import bare, scenario
from trilemma.errors import InputError
from trilemma.records.manifest import EngineInfo
from trilemma.records.reading import Timeline
from trilemma.report.prediction import describe_scheduler
from trilemma.twin.fitted import FittedTwin, HeldOut, HeldOutStage, SeenRange, read_twin, write_twin
from trilemma.twin.fitting import find_published_settings, fit_twin
from trilemma.twin.levels import read_run_levels, replay
from trilemma.twin.settings import SchedulerSettings, Twin

SAMPLES = Path(__file__).parents[1] / "samples"
SERVER = Twin(step_ms=15, prefill_ms=0.05, decode_ms=0.2, max_sequences=64, max_kv_tokens=40_000, prefix_cache=True)
SHARING = {"concurrency": 1, "requests": 4, "input_tokens": "3600..4400", "shared_prefix": "80%"}


def measured(server, *, engine=None, counters=False, **load):
    """Returns a run's levels as vLLM gives it by default: its replies count no cached tokens."""
    planned = scenario(server, **{"warmup": 0, "output_tokens": "30..70"} | load)
    table, preemptions = planned.records()
    cached = np.nan_to_num(table["cached_tokens"])
    table.columns["cached_tokens"] = np.full(len(table), np.nan)
    totals = {"cache_hits": cached.sum(), "cache_queries": table["input_tokens"].sum(), "preemptions": preemptions}
    end_s = float((table["start_s"] + table["e2e_ms"] / 1000).max())
    points = {f"server_{name}_total": [(0.0, 7.0), (end_s, 7.0 + total)] for name, total in totals.items()}
    manifest = replace(planned.manifest, engine=engine)
    return read_run_levels(table, manifest, str(load), 1, 1000, Timeline(points if counters else None))


def plain_runs(server, **more):
    return [
        measured(server, concurrency=clients, requests=4 * clients, input_tokens=tokens, **more)
        for clients in (1, 6)
        for tokens in ("200..400", "2000..4000")
    ]


@pytest.mark.slow
def test_published_settings_go_into_the_twin_unless_the_user_states_others():
    engine = EngineInfo(prefix_caching=True, kv_tokens=40_000, block_tokens=16, context_tokens=8192)
    fitted = fit_twin(plain_runs(SERVER, engine=engine), SchedulerSettings(max_kv_tokens=30_000))
    twin = fitted.engine
    assert (twin.prefix_cache, twin.block_tokens, twin.max_context_tokens) == (True, 16, 8192)
    assert (twin.max_kv_tokens, twin.max_sequences) == (30_000, None)
    assert set(fitted.published) == {"prefix_cache", "block_tokens", "max_context_tokens"}


def test_a_published_size_that_the_runs_exceeded_is_not_used():
    """That is how a fleet looks whose metrics are of one replica."""
    run = measured(SERVER, engine=EngineInfo(kv_tokens=8000), concurrency=6, requests=24, input_tokens=3000)
    published = find_published_settings([run], run.levels)
    assert published.overrides == {}
    assert "The server gave its KV size as 8,000" in published.notes[0]


def test_data_parallel_engines_are_taken_as_one():
    run = measured(SERVER, engine=EngineInfo(kv_tokens=80_000, max_batch_tokens=2048, data_parallel=2), **SHARING)
    published = find_published_settings([run], run.levels)
    assert published.overrides == {"max_kv_tokens": 80_000}
    assert "2 data-parallel engines" in published.notes[0]


def test_runs_with_different_published_settings_are_of_different_servers():
    runs = plain_runs(SERVER, engine=EngineInfo(prefix_caching=True))
    runs.append(measured(SERVER, engine=EngineInfo(prefix_caching=False), **SHARING))
    with pytest.raises(InputError, match=r"different servers.*prefix caching off.*has on"):
        fit_twin(runs)


@pytest.mark.slow
@pytest.mark.parametrize("counters", [False, True])
@pytest.mark.parametrize("has_cache", [False, True])
def test_four_requests_with_a_shared_prefix_show_whether_there_is_a_cache(has_cache, counters):
    """The first of them finds nothing cached, and takes half of their time."""
    server = replace(SERVER, prefix_cache=has_cache, ttft_jitter_ms=10)
    fitted = fit_twin([*plain_runs(server), measured(server, counters=counters, **SHARING)])
    assert fitted.engine.prefix_cache is has_cache
    assert fitted.published == (["prefix_cache"] if counters else [])
    assert fitted.engine.prefill_ms + fitted.engine.ttft_token_ms == pytest.approx(0.05, rel=0.15)


@pytest.mark.slow
def test_a_cache_that_no_stage_tried_is_unknown_in_the_file_and_on_the_card():
    fitted = fit_twin(plain_runs(SERVER))
    write_twin(Path("twin.json"), fitted)
    assert json.loads(Path("twin.json").read_text())["engine"]["prefix_cache"] is None
    assert {"prefix cache unknown", "KV size unknown", "context length unknown"} < set(
        describe_scheduler(fitted.engine)
    )


@pytest.mark.slow
def test_where_every_stage_shared_its_prefix_a_cache_looks_like_quick_prefill(cli):
    write_twin(Path("twin.json"), fit_twin(plain_runs(SERVER, shared_prefix="80%", warmup=2)))
    load = {"rate": 1, "requests": 300, "input_tokens": 3000, "output_tokens": 50}
    run = cli("predict twin.json --json", *(f"--{key.replace('_', '-')}={value}" for key, value in load.items()))
    truth = scenario(SERVER, **load).run()[0].latency_ms["ttft"].p50
    assert 2 * run.at("latency_ms.ttft.p50") < truth < run.at("ranges.latency_ms.ttft.p50.high")
    assert "Every stage of the fit repeated" in run.warnings["prefix_cache_unknown"]


@pytest.mark.slow
def test_preemptions_give_the_size_of_memory_and_no_limit_on_sequences():
    server = replace(SERVER, max_kv_tokens=12_000)
    load = {"concurrency": 24, "requests": 120, "input_tokens": "400..1200", "output_tokens": "100..300"}
    fitted = fit_twin([*plain_runs(server), measured(server, counters=True, **load)])
    assert fitted.engine.max_kv_tokens == pytest.approx(12_000, rel=0.1)
    assert (fitted.engine.max_sequences, fitted.published) == (None, ["max_kv_tokens"])


def test_a_busy_run_with_a_shared_prefix_is_replayed_with_one_copy_of_it():
    engine = EngineInfo(prefix_caching=True, kv_tokens=40_000)
    load = {"concurrency": 40, "requests": 300, "input_tokens": 3000, "shared_prefix": "90%"}
    run = measured(SERVER, engine=engine, counters=True, **load)
    assert find_published_settings([run], run.levels).overrides["max_kv_tokens"] == 40_000
    (level,) = run.levels
    assert replay(level, SERVER).figures["e2e.mean"] == pytest.approx(level.measured["e2e.mean"], rel=0.02)


def test_a_stored_twin_whose_cache_never_showed_opens_as_unknown():
    assert read_twin(SAMPLES / "twin-v1.json").engine.prefix_cache is None


def write_checked_twin(**engine):
    """Writes a twin that has seen prompts of up to 4,000 tokens, and 30,000 tokens in memory."""
    keys = [f"{metric}.{name}" for metric in ("ttft", "tpot", "e2e") for name in ("mean", "p50", "p95")]
    stages = [HeldOutStage("made up", 3000, 100, 8, dict.fromkeys(keys, error)) for error in (-0.02, 0.02) * 5]
    lengths = {"input_tokens": (50, 4000), "output_tokens": (10, 300)}
    seen = SeenRange(**lengths, sequences=64, kv_tokens=30_000, saturation=True, prefix_sharing=False)
    held_out = HeldOut(speed=0.02, statistics={}, stages=stages)
    write_twin(Path("twin.json"), FittedTwin(engine=bare(**engine), seen=seen, held_out=held_out))


@pytest.mark.slow
@pytest.mark.parametrize(
    "load",
    [
        "--input-tokens 3000 --shared-prefix 90%",
        "--input-tokens 500 --turns 6",
        "--prompts prompts.txt",
        "--input-tokens 3000 --shared-prefix 90% --autoscale reactive",
    ],
)
def test_a_verdict_that_an_unknown_cache_could_flip_is_withheld(cli, load):
    Path("prompts.txt").write_text("".join(f"{word * 3000}\n" for word in ("one ", "two ", "six ")))
    line = f"predict twin.json --json --rate 0.2 --requests 300 --output-tokens 20 {load}"
    line += " --target ttft.p50<100ms --target ttft.p50<5s --target ttft.p50<1ms"
    verdicts = {}
    for prefix_cache in (True, False, None):
        write_checked_twin(step_ms=5, prefill_ms=0.1, prefix_cache=prefix_cache)
        run = cli(line)
        verdicts[prefix_cache] = [target["verdict"] for target in run.at("targets")]
        assert ("prefix_cache_unknown" in run.warnings) == (prefix_cache is None)
    assert verdicts == {
        True: ["pass", "pass", "fail"],
        False: ["fail", "pass", "fail"],
        None: ["undecided", "pass", "fail"],
    }
    assert run.at("targets.0.note") == "it depends on whether the server has a prefix cache"
    assert run.at("ranges.latency_ms.ttft.p50.low") < 100 < run.at("ranges.latency_ms.ttft.p50.high")


def test_an_unknown_cache_does_not_matter_to_prompts_that_never_repeat(cli):
    write_checked_twin(step_ms=5, prefill_ms=0.1, prefix_cache=None)
    run = cli("predict twin.json --json --rate 0.2 --requests 300 --input-tokens 3000 --target ttft.p50<100ms")
    assert run.code == 1
    assert "prefix_cache_unknown" not in run.warnings


def test_a_pass_that_needs_more_memory_than_was_seen_is_withheld(cli):
    """The load holds about 45,000 tokens."""
    line = "predict twin.json --json --rate 15 --duration 300s --input-tokens 3000 --output-tokens 100"
    line += " --target ttft.p95<1s"
    write_checked_twin(step_ms=10, max_kv_tokens=200_000)
    assert cli(line).code == 0
    write_checked_twin(step_ms=10)
    run = cli(line)
    assert run.code == 3
    assert run.at("targets.0.note") == "it depends on how many tokens in KV memory a replica can hold"


def test_prompts_over_the_context_length_fail_and_over_an_unknown_one_have_no_verdict(cli):
    line = "predict twin.json --json --rate 1 --requests 300 --input-tokens 1000..7000 --target ttft.p95<5s"
    runs = []
    for context in (8192, 4096, None):
        write_checked_twin(step_ms=1, max_context_tokens=context)
        runs.append(cli(line))
    assert [run.at("verdict") for run in runs] == ["pass", "fail", "undecided"]
    assert "context length of 4,096 tokens" in runs[1].warnings["rejected"]
    assert "--max-context-tokens" in runs[2].warnings["context_length_unknown"]


@pytest.mark.slow
def test_size_and_frontier_say_what_an_unknown_cache_would_change(cli):
    load = "twin.json --json --rate 8 --duration 30s --input-tokens 3000 --shared-prefix 90% --output-tokens 20"
    load += " --target ttft.p50<2s --price-replica-hour 2 --headroom 0% --spares 0"
    write_checked_twin(step_ms=5, prefill_ms=0.1, prefix_cache=True)
    with_a_cache = cli(f"size {load}").at("replicas.needed")
    write_checked_twin(step_ms=5, prefill_ms=0.1, prefix_cache=None)
    unknown = cli(f"size {load}")
    assert unknown.at("replicas.needed") > 2 * with_a_cache
    assert f"the count is {with_a_cache} in place" in unknown.warnings["size_depends_on_cache"]
    assert "size_depends_on_cache" in cli(f"frontier {load} --autoscale none --workers 1").warnings


def test_a_deployment_refuses_prompts_over_the_context_length(cli):
    write_checked_twin(step_ms=1, max_context_tokens=2000)
    run = cli("predict twin.json --json --rate 5 --duration 60s --input-tokens 1000..3000 --autoscale reactive")
    assert 0.4 < run.at("requests.failures.rejected") / run.at("requests.sent") < 0.7
