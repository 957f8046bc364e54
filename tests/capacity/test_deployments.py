"""`predict` and `size` for whole deployments, against answers that are worked out by hand."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
import yaml

from tests import plans
from tests.capacity.test_autoscalers import check_hpa, check_keda, check_ray
from tests.plans import SAMPLES, write_test_twin
from tests.virtual import bare
from trilemma.twin.settings import Batching, ServerProfile

API = '[pools.api]\nkind = "api"\nttft = "100ms"\ntpot = "1ms"\nprice_input = 1\nprice_output = 2\n'
BURST = ("--burst", "4x for 120s at 50s")
SCALED = "--rate 5 --duration 600s --scale-on rate --scale-target 5 --average-over 1s --startup 30s"


@pytest.fixture
def predict(cli):
    return partial(plans.run, cli, "predict")


def test_a_deployment_in_which_nothing_moves_is_the_plain_fleet(cli):
    write_test_twin(bare(step_ms=2, decode_ms=0.1, prefill_ms=0.02, max_sequences=8, ttft_offset_ms=5))
    line = (
        "predict twin.json --rate 60 --replicas 3 --output-tokens 20..200 --duration 30s --price-replica-hour 2 --json"
    )
    plain = cli(line)
    deployed = cli(line, "--autoscale", "none")
    assert (plain.at("deployment"), deployed.at("deployment.components.fleet.most")) == (None, 3)
    for metric in ("ttft", "itl", "e2e"):
        assert deployed.at(f"latency_ms.{metric}") == pytest.approx(plain.at(f"latency_ms.{metric}"))
    assert deployed.at("cost_usd.month") == pytest.approx(plain.at("cost_usd.month")) == 3 * 2 * 730


@pytest.mark.slow
def test_lag_is_the_wait_for_a_sync_and_the_start_up(predict):
    found = predict(f"{SCALED} --price-replica-hour 1 --target ttft.p95<1s --target autoscale.lag<35s", "", *BURST)
    fleet = found.at("deployment.components.fleet")
    assert (fleet["fewest"], fleet["most"], fleet["lag_starting_s"], fleet["lag_s"]) == (1, 4, 30, 39)
    assert fleet["mean"] == pytest.approx(1 + 3 * (465 - 60) / 600, abs=0.01)  # ordered at 60 s, kept 5 min after 165 s
    assert found.at("deployment.month_usd") == pytest.approx(fleet["mean"] * 730, rel=1e-3)
    assert found.at("deployment.idle_month_usd") == pytest.approx((fleet["mean"] - 0.8 / 0.9) * 730, rel=0.02)
    lag = found.at("targets.1")
    assert (lag["verdict"], lag["low"], lag["high"]) == ("undecided", 30_000, 54_000)


@pytest.mark.slow
def test_a_warm_pool_a_schedule_and_a_forecast_each_shorten_the_misses(predict):
    def missed_s(flags, *more):
        return predict(f"{flags} --target ttft.p95<1s", "", *more).at("deployment.missed_s")

    assert missed_s(SCALED, *BURST) > 2 * missed_s(f"{SCALED} --warm-pool 3 --warm-start 1s", *BURST) > 0
    assert missed_s(f"{SCALED} --starts-at 08:00", *BURST, "--schedule", "4 from 08:00 to 08:05") == 0
    ramp = "--scale-on rate --scale-target 8 --startup 2m --max-replicas 20 --trend-over 1m --autoscale"
    stages = ("--stages", "5 for 60s, 5..60 for 10m")
    assert missed_s(f"{ramp} reactive", *stages) > 100 + missed_s(f"{ramp} predictive", *stages)


def test_at_zero_a_request_waits_for_a_sync_and_a_start(predict):
    flags = "--min-replicas 0 --zero-after 60s --startup 20s --price-replica-hour 1"
    found = predict(flags, "", "--stages", "1 for 30s, 0 for 580s, 1 for 60s")
    assert (found.at("deployment.components.fleet.fewest"), found.at("requests.failed")) == (0, 0)
    assert found.at("latency_ms.ttft.max") == pytest.approx(25_000, abs=1100)
    assert found.at("deployment.components.fleet.mean") < 0.3


def test_an_api_refuses_what_is_over_its_quota_and_a_fallback_takes_it(predict):
    limited = API + 'quota_requests = "360/min"\nquota_window = "1s"\n'
    alone = predict("--rate 10 --duration 100s", limited)
    assert alone.at("requests.failures.quota") == pytest.approx(400, abs=8)
    both = predict("--rate 10 --duration 100s", limited + API.replace("pools.api", "pools.other"))
    parts = both.at("deployment.components")
    assert (both.at("requests.failed"), parts["other"]["served"]) == (0, alone.at("requests.failures.quota"))
    assert (both.at("latency_ms.ttft.max"), both.at("deployment.limited_by")) == (pytest.approx(150), "api")
    assert both.at("cost_usd.per_request") == pytest.approx(400e-6)


def test_a_baseline_overflows_to_serverless_which_starts_cold_once(predict):
    config = "[pools.gpu]\nprice_replica_hour = 1\nslots = 1\n[pools.spill]\nkind = 'serverless'\nslots = 50\n"
    config += "cold_start = '2s'\nttft = '10ms'\ntpot = '1ms'\nprice_input = 1\nprice_output = 2\n"
    found = predict("--rate 16 --duration 100s", config)
    gpu, spill = found.at("deployment.components").values()
    assert (gpu["served"], spill["served"], spill["cold_starts"]) == (800, 800, 1)
    assert found.at("latency_ms.ttft.max") == pytest.approx(2010)
    assert found.at("cost_usd.month") == pytest.approx(730 + 8 * 400e-6 * 730 * 3600, rel=2e-3)


@pytest.mark.parametrize(("capacity", "limit"), [("4/s", "search"), ("40/s", "fleet")])
def test_the_tier_that_limits_the_system_is_named(predict, capacity, limit):
    config = "[tiers.front]\ntime = '1ms'\nslots = 50\nholds = true\n"
    config += f"[tiers.search]\ntime = '300ms'\ncapacity = '{capacity}'"
    found = predict("--rate 7.3 --duration 60s", config)
    assert (found.at("deployment.limited_by"), found.at("deployment.components.search.most")) == (limit, 1)
    assert found.at("throughput.requests.per_s") == pytest.approx(4 if limit == "search" else 7.3, rel=0.03)


@pytest.mark.slow
def test_a_tier_scales_with_its_own_lag(predict):
    config = "[tiers.search]\ntime = '10ms'\ncapacity = '10/s'\nautoscale = 'reactive'\nstartup = '45s'"
    found = predict("--rate 5 --duration 400s --replicas 9", config, *BURST).at("deployment.components")
    assert (found["search"]["most"], found["search"]["lag_starting_s"], found["fleet"]["lag_s"]) == (3, 45, None)


def test_in_overload_priority_keeps_its_target_and_the_rest_is_shed(predict):
    config = "[segments.paid]\nshare = '25%'\npriority = 1\n[segments.free]\n[admission]\nqueue_size = 5"
    found = predict("--rate 20 --duration 100s --slots 1 --target shed<1%", config)
    assert (found.at("segments.paid.requests.failed"), found.at("segments.paid.latency_ms.ttft.p95") < 300) == (0, True)
    assert found.at("deployment.shed") == found.at("segments.free.requests.failures.shed") == pytest.approx(1000, abs=9)
    assert (found.code, found.at("targets.0.measured")) == (1, pytest.approx(0.5, abs=0.01))


@pytest.mark.parametrize(
    ("step", "more", "path", "value"),
    [
        ("cap-output 10", "", "tokens.per_request.output", 10),
        ("shorter-prompt 25%", "", "tokens.per_request.input", 150),
        ("no-tools 50", "", "tokens.per_request.input", 150),
        ("cached-answers 100%", "", "deployment.components.answer cache.served", 1000),
        ("smaller-model", f"[pools.gpu]\n{API}small = true", "deployment.components.api.served", 1000),
        ("no-reranking", "[tiers.r]\ntime='9s'\nslots=999\nskipped_by='no-reranking'", "latency_ms.ttft.p50", 1),
    ],
)
def test_each_step_of_the_ladder_does_what_it_says(predict, step, more, path, value):
    config = f"[ladder]\nsteps = ['{step}']\nhigh = '0.01%'\nlow = '0.001%'\nclimb = 0\ncalm = '1h'\n{more}"
    found = predict("--rate 5 --duration 200s --warmup 20s --slots 1 --output-tokens 199", config)
    assert found.at(path) == pytest.approx(value, rel=0.01)
    assert found.at("deployment.degraded") == found.at(f"deployment.reliefs.{step.split()[0]}") == 1000


@pytest.mark.slow
def test_the_ladder_follows_a_burst_and_leaves_the_exempt_alone(predict):
    config = (
        "[segments.paid]\nshare = '10%'\nexempt = true\n[segments.free]\n[ladder]\nsteps = ['cap-output 20', 'shed']"
    )
    found = predict("--rate 5 --duration 600s --slots 2 --arrival poisson --target degraded<5%", config, *BURST)
    assert found.at("segments.paid.tokens.per_request.output") == 100
    assert (found.at("deployment.degraded"), found.code) == (pytest.approx(2000, abs=400), 1)


@pytest.mark.slow
def test_a_lost_replica_loses_the_reply_under_way_and_the_rest_is_retried(predict):
    flags = "--rate 10 --replicas 2 --duration 200s --startup 30s --detect-after 5s --target ttft.p95<500ms"
    found = predict(f"{flags} --target failover.lost<=0", "", "--outage", "1 replica at 50.05s")
    loss = found.at("deployment.failovers.0")
    assert (loss["lost"], loss["retried"], loss["restored_s"]) == (1, 25, 35)
    assert (found.at("requests.failures"), 5 < loss["recovery_s"] < 45) == ({"lost": 1}, True)
    assert found.at("targets.1.verdict") != "pass"
    unguarded = predict(f"{flags} --no-failover", "", "--outage", "1 replica at 50.05s")
    assert unguarded.at("deployment.failovers.0.lost") == unguarded.at("requests.failed") == 26


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "verdict"), [(8, "pass"), (14, "fail")])
def test_a_region_is_survived_only_with_room_in_the_other(predict, rate, verdict):
    config = "[pools.a]\nregion = 'east'\n[pools.b]\nregion = 'west'\n[failures]\noutages = ['region east at 60s']"
    found = predict(f"--rate {rate} --duration 300s --target e2e.p95<1s --target failover.recovery<60s", config)
    assert (found.at("targets.1.verdict"), found.at("deployment.failovers.0.restored_s")) == (verdict, None)


def what_if(predict, technique, engine, config=""):
    found = predict("--rate 1 --duration 100s --what-if", config, technique, engine=engine)
    return found.at("what_if")


@pytest.mark.parametrize(
    ("technique", "figure", "ratio", "basis"),
    [
        ("speculative acceptance=50% draft-tokens=1 draft-cost=20%", "tpot.p50", (1.2 * 2 + 0.1) / 1.5 / 2, "assumed"),
        ("quantization speedup=2", "tpot.p50", 0.5, "assumed"),
        ("prompt-cache hit=90%", "ttft.p50", (2 + 2) / (20 + 2), "assumed"),
        ("shorter-outputs by=50%", "e2e.p95", 120 / 220, "measured"),
        ("shorter-outputs cap=5", "e2e.p95", 30 / 220, "assumed"),
        ("hardware twin=other.json", "tpot.p50", 0.25, "measured"),
    ],
)
def test_a_what_if_has_its_effect_and_says_what_that_rests_on(predict, technique, figure, ratio, basis):
    write_test_twin(bare(step_ms=0.5))
    Path("twin.json").rename("other.json")
    usual, changed = what_if(predict, technique, bare(step_ms=2, prefill_ms=0.1))
    assert changed["latency_ms"][figure] / usual["latency_ms"][figure] == pytest.approx(ratio, rel=0.06)
    assert changed["basis"] == basis


def test_batching_a_cache_discount_and_a_small_model(predict):
    usual, changed = what_if(predict, "continuous-batching", bare(step_ms=2, batching=Batching.STATIC, max_sequences=4))
    assert usual["latency_ms"]["ttft.p95"] > 2900 > 10 > changed["latency_ms"]["ttft.p95"]
    usual, changed = what_if(predict, "prompt-cache hit=90% discount=50%", bare(step_ms=1), API)
    assert changed["month_usd"] / usual["month_usd"] == pytest.approx(310 / 400)
    small = API.replace("pools.api", "pools.mini").replace("= 2", "= 0") + "small = true"
    usual, changed = what_if(predict, "small-model share=100%", bare(step_ms=1), API + small)
    assert (changed["month_usd"] / usual["month_usd"], changed["basis"]) == (pytest.approx(0.5), "assumed")


def test_the_twin_of_a_simulated_server_measures_nothing(predict):
    write_test_twin(bare(step_ms=0.5), server=ServerProfile(simulated=True))
    Path("twin.json").rename("other.json")
    assert what_if(predict, "quantization twin=other.json", bare(step_ms=2))[1]["basis"] == "assumed"


@pytest.mark.slow
def test_size_finds_the_fewest_replicas_to_keep(cli):
    flags = "--rate 9 --duration 400s --startup 10m --price-replica-hour 1 --headroom 0% --target ttft.p95<500ms"
    found = plans.run(cli, "size", f"{flags} --autoscale reactive --max-replicas 4 --hpa hpa.yaml", "", *BURST)
    assert (found.at("replicas.latency"), found.at("replicas.needed"), found.code) == (4, 5, 0)
    assert found.at("cost_usd.month") == 5 * 730
    assert yaml.safe_load(Path("hpa.yaml").read_text())["spec"]["minReplicas"] == 5
    spilled = plans.run(cli, "size", f"{flags} --slots 1", "[pools.gpu]\n" + API, *BURST)
    assert (spilled.at("replicas.latency"), spilled.at("verdict")) == (1, "pass")
    hopeless = plans.run(cli, "size", f"{flags} --autoscale reactive --target e2e.p50<50ms")
    assert (hopeless.at("replicas.needed"), hopeless.code) == (None, 1)


@pytest.mark.slow
def test_the_policy_is_exported_in_each_form(predict):
    predict(f"{SCALED} --min-replicas 2 --max-replicas 7 --hpa h.yaml --keda k.yaml --ray-serve r.yaml")
    hpa, keda, ray = (yaml.safe_load(Path(f"{name}.yaml").read_text()) for name in "hkr")
    check_hpa(hpa), check_keda(keda), check_ray(ray)
    assert (hpa["spec"]["maxReplicas"], keda["spec"]["minReplicaCount"]) == (7, 2)
    assert keda["spec"]["triggers"][0]["metadata"]["threshold"] == "5"


@pytest.mark.slow
def test_a_drill_scales_real_time_replicas_by_the_same_policy(predict):
    flags = "--rate 2 --duration 7s --scale-on rate --scale-target 3 --average-over 1s --sync-period 1s --startup 1s"
    found = predict(f"{flags} --max-replicas 2 --output-tokens 5 --drill --out run", "", "--burst", "5x for 3s at 1s")
    lag = found.at("drill.lag_s")
    assert (lag["predicted"], lag["measured"] >= 1) == (1, True)
    assert json.loads(Path("run/run.json").read_text())["source"] == "simulated"
    assert len(Path("run/requests.jsonl").read_text().splitlines()) >= found.at("requests.sent") == 38


def test_a_version_1_config_with_a_deployment_opens_whole(cli):
    found = cli(f"predict {SAMPLES}/twin-v1.json --json --config {SAMPLES}/config-v1-deployment.toml")
    assert list(found.at("deployment.components")) == [
        "east",
        "west",
        "spill",
        "provider",
        "mini",
        "answer cache",
        "rerank",
    ]
    assert (len(found.at("deployment.reliefs")), len(found.at("deployment.failovers"))) == (6, 2)
    assert (len(found.at("targets")), [what_if["name"] for what_if in found.at("what_if")][-1]) == (
        18,
        "shorter-outputs by=30%",
    )


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("[autoscale]\nmin_replicas = 5\nmax_replicas = 2", "autoscale.max_replicas: 2 is below .*min_replicas"),
        ("[autoscale]\nrule = 'scheduled'", "autoscale.rule: scheduled needs a schedule"),
        ("[autoscale]\nmax_replicas = 2\nschedule = ['3 from 08:00 to 09:00']", "max_replicas: 2 is below the 3 of"),
        ("[autoscale]\nmax_replicas = 2\n[fleet]\nreplicas = 3", "fleet.replicas: 3 is outside"),
        ("[autoscale]\nscale_up = 'fast'", "autoscale.scale_up: expected a pace"),
        ("[fleet]\nwarm_pool = 1", "fleet.warm_pool: nothing would wake it"),
        ("[ladder]\nsteps = ['shed', 'cap-output 9']", "ladder.steps: cap-output cannot come after shed"),
        ("[ladder]\nsteps = ['smaller-model']", "ladder.steps: smaller-model needs a pool with small"),
        ("[ladder]\nsteps = ['no-reranking']", "ladder.steps: no-reranking needs a tier"),
        ("[ladder]\nsteps = ['shed']\nlow = '120%'", "ladder.low must be below"),
        ("[failures]\noutages = ['region east at 1s']", "failures.outages: .*no pool has a region"),
        ("[failures]\noutages = ['2 replicas at 1s']", "failures.outages: .*fleet has at most 1"),
        ("[failures]\noutages = ['1 replica at 1h']", "failures.outages: .*the load ends after"),
        ("[pools.a]\ncold_start = '1s'", "pools.a.cold_start is for a pool of kind serverless"),
        ("[pools.a]\nkind = 'api'", "pool a has no speed"),
        ("[pools.a]\nslot = 3", "pools.a: slot is not a setting of a pool; did you mean slots"),
        ("[tiers.a]\ntime = '1s'", "tier a needs its time, and either"),
        ("[tiers.fleet]\ntime = '1s'\nslots = 1", "tiers: the name fleet is taken"),
        ("[techniques]\nwhat_if = ['prompt-cache']", "techniques.what_if: prompt-cache needs hit="),
        (f"[techniques]\nwhat_if = ['speculative']\n{API}", "speculative: it needs a pool of your own replicas"),
    ],
)
def test_an_impossible_plan_gets_its_key_and_the_reason(predict, config, words):
    found = predict("--rate 1 --duration 10s", config)
    assert (found.code, bool(re.search(words, found.at("error")))) == (2, True), found.at("error")


def test_a_quota_that_the_load_always_exceeds_has_no_credit_to_start_with(predict):
    found = predict("--rate 10 --duration 100s --warmup 10s --target errors<1%", API + 'quota_requests = "480/min"')
    assert found.at("requests.failed") == found.at("deployment.components.api.refused") == pytest.approx(200, abs=3)
    assert (found.code, "over_quota" in found.warnings) == (1, True)
    assert predict("--rate 2 --duration 600s", API + 'quota_requests = "480/min"', *BURST).at("requests.failed") == 0


@pytest.mark.parametrize(
    ("config", "outage", "lost"),
    [("", "pool fleet at 50s", 250), ("", "1 replica at 50s", 250), (API, "pool api at 20s for 40s", 200)],
)
def test_all_that_fails_through_an_outage_is_lost(predict, config, outage, lost):
    found = predict(
        "--rate 5 --duration 100s --timeout 5s --detect-after 1s --target failover.lost<=20", config, "--outage", outage
    )
    assert found.at("deployment.failovers.0.lost") == found.at("requests.failed") == pytest.approx(lost, abs=2)
    assert (found.code, found.at("deployment.shed")) == (1, 0)


def test_there_is_no_recovery_while_nothing_can_serve(predict):
    found = predict("--rate 1 --duration 200s --startup 60s --target errors<5%", "", "--outage", "1 replica at 50s")
    assert (found.at("deployment.failovers.0.recovery_s"), found.at("deployment.components.fleet.peak_use")) == (
        70,
        None,
    )


@pytest.mark.slow
def test_a_schedule_is_billed_only_over_whole_days(predict):
    flags = "--rate 0.01 --price-replica-hour 1 --target cost.month<999usd --schedule"
    shift = "3 from 08:00 to 14:00"
    day = predict(flags, "", shift)
    hour = predict(f"--duration 1h {flags}", "", shift)
    assert (day.code, day.at("cost_usd.month")) == (1, pytest.approx(1.5 * 730, rel=0.01))
    assert (hour.code, "bill_of_part_of_a_day" in hour.warnings) == (3, True)


def test_a_replica_that_was_never_ordered_is_a_lag_without_an_end(predict):
    found = predict(f"{SCALED} --scale-up-window 1h --target autoscale.lag<5m", "", *BURST).at("targets.0")
    assert (found["verdict"], found["measured"] >= 119_000, found["high"]) == ("undecided", True, None)


def test_settings_that_do_nothing_and_a_limit_that_size_passes_are_named(cli, predict):
    said = predict("--rate 1 --duration 10s --look-ahead 1m --no-failover").at("deployment.assumed")
    assert "Nothing in this plan uses failover, look_ahead." in said
    sized = plans.run(cli, "size", "--rate 15 --duration 30s --max-replicas 2 --target ttft.p95<1s")
    assert (sized.at("replicas.latency"), "above_max_replicas" in sized.warnings) == (2, True)


QUICK_API = "kind = 'api'\nttft = '50ms'\ntpot = '1ms'\nprice_input = 1\nprice_output = 1\n"


def test_an_outage_does_not_lower_the_bill(predict):
    config = "[pools.a]\nregion = 'east'\nreplicas = 2\n[pools.b]\nreplicas = 1"
    found = predict("--rate 1 --duration 100s --price-replica-hour 1", config, "--outage", "region east at 10s")
    assert found.at("deployment.month_usd") == 3 * 730


def test_recovery_counts_the_time_without_a_replica_even_if_nobody_asks(predict):
    flags = "--rate 0.01 --duration 2000s --startup 60s --target errors<5%"
    assert predict(flags, "", "--outage", "1 replica at 110s").at("deployment.failovers.0.recovery_s") == 70


def test_a_warm_pool_goes_with_its_region(predict):
    config = "[pools.a]\nregion = 'east'\nreplicas = 1\nwarm_pool = 1\nstartup = '90s'"
    found = predict("--rate 1 --duration 200s", config, "--outage", "region east at 10s for 20s")
    assert found.at("deployment.failovers.0.restored_s") == 110


def test_the_loss_of_a_pool_that_serves_nothing_loses_nothing(predict):
    config = f"[pools.gpu]\n[pools.p]\n{QUICK_API}"
    assert predict("--rate 1 --duration 60s --target failover.lost<=0", config, "--outage", "pool p at 30s").code == 0


def test_the_ladder_climbs_where_nothing_may_wait(predict):
    found = predict("--rate 30 --duration 30s --slots 1 --queue-size 0", "", "--ladder", "cap-output 10")
    assert found.at("deployment.degraded") > found.at("deployment.shed") > 0


def test_what_the_smaller_model_refuses_goes_to_the_usual_one(predict):
    config = f"[pools.gpu]\nslots = 1\n[pools.mini]\n{QUICK_API}small = true\nquota_requests = '30/min'"
    found = predict("--rate 12 --duration 30s --ladder smaller-model", config)
    assert (found.at("requests.failed"), found.at("deployment.degraded")) == (
        0,
        found.at("deployment.components.mini.served"),
    )


def test_brief_requests_keep_the_last_replica(predict):
    found = predict("--rate 0.0473 --duration 1000s --output-tokens 2 --min-replicas 0 --zero-after 60s")
    assert found.at("deployment.components.fleet.fewest") == 1


def test_pools_of_one_rank_are_used_by_their_size(predict):
    config = "[pools.big]\nreplicas = 8\n[pools.one]\nreplicas = 1"
    assert predict("--rate 25 --duration 30s", config).at("deployment.components.one.peak_use") < 0.6
    assert "p needs slots" in predict("--rate 1", f"[pools.gpu]\n[pools.p]\n{QUICK_API}rank = 1").err


def test_a_long_load_with_a_burst_takes_its_ranges_from_an_excerpt(predict, monkeypatch):
    monkeypatch.setattr("trilemma.capacity.simulation._DEPLOYMENT_EXCERPT", 200)
    found = predict(
        "--rate 2 --duration 900s --queue-size 99 --target ttft.p50<1s", "", "--burst", "2x for 60s at 300s"
    )
    assert [stage["verdict"] for stage in found.at("stages")] == ["pass"] * 3


def test_a_flag_that_could_have_no_effect_is_refused(cli):
    assert "--export-name needs --hpa" in plans.run(cli, "predict", "--rate 1 --export-name chat").err
    assert "--hosting-cost is for a fleet" in cli("size --rate 1 --hosting-cost upkeep=5usd/month").err


def test_a_pool_may_state_the_time_of_day_but_only_the_runs_counts(predict):
    config = "[pools.gpu]\nschedule = ['3 from 08:00 to 18:00']\nstarts_at = '09:00'\n"
    found = predict("--rate 1 --duration 30s", config)
    assert found.at("deployment.components.gpu.most") == 1
    assert "gpu: its starts_at is not used, since only the run's counts." in found.at("deployment.assumed")
    assert predict("--rate 1 --duration 30s --starts-at 09:00", config).at("deployment.components.gpu.most") == 3
