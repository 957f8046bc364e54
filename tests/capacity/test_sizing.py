"""The one sizing rule, as `size` and `frontier` both use it."""

import random
from pathlib import Path

import pytest

from tests import plans
from tests.plans import ONE_SLOT, SAMPLES, write_test_twin, write_trace
from trilemma.twin.settings import Twin

SLOW = ONE_SLOT.slowed(10)  # a replica serves one request a second
LOAD = "--rate 2.4 --duration 200s --price-replica-hour 1 --target ttft.p95<3s"
FIXED = "--autoscale none --workers 1"
EXPENSIVE_API = "[pools.api]\nkind = 'api'\nttft = '100ms'\ntpot = '1ms'\nprice_input = 3\nprice_output = 15\n"
CHEAP_API = EXPENSIVE_API.replace("= 3", "= 0.01").replace("= 15", "= 0.01")


def run(cli, command, flags, config=""):
    return plans.run(cli, command, flags, config, engine=SLOW)


def cheapest_that_meets(found, pays_for):
    return next(
        candidate for candidate in found.at("candidates") if candidate["meets"] and candidate["pays_for"] == pays_for
    )


def beats(one, other):
    def axes(candidate):
        return candidate["latency_ms"] or 1e18, candidate["month_usd"], -candidate["burst_held"]

    no_worse = all(ours <= theirs for ours, theirs in zip(axes(one), axes(other), strict=True))
    return one["meets"] and no_worse and axes(one) != axes(other)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "needed"),
    [
        ("", 5),
        ("--headroom 0% --spares 0", 3),
        ("--headroom 100% --spares 3", 9),
        ("--target throughput.requests>5.5/s", 9),
    ],
)
def test_size_and_frontier_give_the_same_replicas_and_the_same_bill(cli, flags, needed):
    sized = run(cli, "size", f"{LOAD} {flags}")
    found = run(cli, "frontier", f"{LOAD} {flags} {FIXED}")
    assert sized.code == 0
    assert sized.at("replicas.needed") == needed
    assert sized.at("cost_usd.month") == needed * 730
    assert found.code == 0
    assert found.at("recommended.replicas") == needed
    assert found.at("recommended.month_usd") == found.at("prediction.deployment.month_usd") == needed * 730
    assert found.at("prediction.fleet.replicas") == sized.at("prediction.fleet.replicas")


@pytest.mark.slow
def test_an_autoscaler_that_never_scales_down_does_not_save_the_headroom(cli):
    flags = f"{LOAD} --rate 5.4 --autoscale reactive --scale-target 95% --average-over 5s"
    found = run(cli, "frontier", f"{flags} --workers 1")
    fixed = run(cli, "size", f"{LOAD} --rate 5.4").at("replicas.needed")
    assert found.at("recommended.replicas") == run(cli, "size", flags).at("replicas.needed") == fixed == 9


def test_a_stated_floor_gets_no_headroom_of_its_own(cli):
    assert run(cli, "size", f"{LOAD} --min-replicas 7").at("replicas.needed") == 7


@pytest.mark.slow
def test_both_add_the_same_replicas_where_the_twins_error_leaves_the_verdict_open(cli):
    write_test_twin(SLOW, error=0.15)
    flags = f"twin.json {plans.STEADY} {LOAD} --rate 2.9 --headroom 0% --json"
    sized = cli(f"size {flags}")
    found = cli(f"frontier {flags} {FIXED}")
    assert sized.code == 0
    assert sized.at("replicas.latency") == 3
    assert sized.at("replicas.needed") == 5
    assert "headroom_raised" in sized.warnings
    assert found.code == 0
    assert found.at("recommended.replicas") == 5
    assert found.at("recommended.on_frontier")


@pytest.mark.slow
def test_too_few_replicas_for_the_spares_is_a_miss(cli):
    found = run(cli, "frontier", f"{LOAD} --vary replicas=3,4")
    assert found.code == 1
    assert found.at("nearest_miss.replicas") == 4
    assert found.at("nearest_miss.replicas_needed") == 5
    shown = cli(f"frontier twin.json {plans.STEADY} {LOAD} --vary replicas=3,4").out
    assert "--headroom or --spares would have to be lower" in shown


@pytest.mark.slow
def test_a_count_that_is_not_varied_is_sized(cli):
    found = run(cli, "frontier", f"{LOAD} --vary balancer=round-robin,least-loaded")
    assert [candidate["replicas"] for candidate in found.at("candidates")] == [5, 5]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (EXPENSIVE_API, FIXED),
        pytest.param("[pools.gpu]\n" + EXPENSIVE_API, FIXED, marks=pytest.mark.slow),
        pytest.param("[pools.gpu]\n" + EXPENSIVE_API + "rank = 1\nslots = 2\n", FIXED, marks=pytest.mark.slow),
        pytest.param(
            "[pools.gpu]\n" + EXPENSIVE_API + "[failures]\noutages = ['pool api at 10s for 5s']\n",
            FIXED,
            marks=pytest.mark.slow,
        ),
        (EXPENSIVE_API, "--vary api.ttft=100ms,200ms"),
    ],
)
def test_self_hosting_and_an_api_alone_are_always_candidates(cli, config, flags):
    found = run(cli, "frontier", f"{LOAD} {flags}", config)
    assert cheapest_that_meets(found, "replicas")["month_usd"] == 5 * 730
    by_the_token = 2.4 * 3600 * 730 * (200 * 3 + 100 * 15) / 1e6
    alone = next(candidate for candidate in found.at("candidates") if candidate["pays_for"] == "tokens")
    assert alone["month_usd"] == pytest.approx(by_the_token, rel=0.15)
    assert found.at("recommended.month_usd") <= 5 * 730


@pytest.mark.slow
def test_an_api_alone_needs_none_of_what_only_replicas_have(cli):
    config = f"[pools.gpu]\n{CHEAP_API}[failures]\noutages = ['1 replica at 10s']\n[techniques]\nuse = ['quantization']"
    found = run(cli, "frontier", f"{LOAD} {FIXED} --hpa hpa.yaml", config)
    assert found.code == 0
    assert found.at("recommended.name") == "api only"
    assert not Path("hpa.yaml").exists()
    assert found.at("recommended.choices") == {"pools.gpu": None, "failures.outages": None, "techniques.use": None}


@pytest.mark.slow
def test_token_prices_alone_give_a_candidate_that_is_never_recommended(cli):
    flags = f"{LOAD} --price-input 0.01 --price-output 0.01"
    found = run(cli, "frontier", f"{flags} {FIXED}")
    assert found.at("candidates.0.month_usd") == run(cli, "size", flags).at("cost_usd.month_by_token")
    assert not found.at("candidates.0.meets")
    assert found.at("recommended.replicas") == 5
    assert "its speed is unknown" in found.warnings["api_not_judged"]
    shown = cli(f"frontier twin.json {plans.STEADY} {flags} {FIXED} --html f.html --csv f.csv")
    assert shown.code == 0
    assert "an API only" in shown.out


def test_a_twin_without_a_price_is_named_as_left_out(cli):
    found = run(cli, "frontier", "--rate 4 --duration 40s --target ttft.p95<500ms", EXPENSIVE_API)
    assert "give --price-replica-hour" in found.warnings["not_searched"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))])
def test_the_recommendation_lies_on_the_frontier_and_self_hosting_has_the_size_of_size(cli, seed):
    draws = random.Random(seed)
    engine = Twin(step_ms=draws.uniform(5, 20), decode_ms=draws.uniform(0, 1), max_sequences=draws.choice([1, 2, 8]))
    write_test_twin(engine, error=draws.choice([0.01, 0.05, 0.2]))
    flags = f"twin.json --json --seed {seed} --rate {draws.uniform(1, 2):.2f} --duration 200s --price-replica-hour 1"
    flags += f" --output-tokens lognormal:50:{draws.choice([10, 50])} --target ttft.p90<{draws.randint(150, 900)}ms"
    flags += f" --headroom {draws.choice([0, 20, 50])}% --spares {draws.choice([0, 1, 2])}"
    price = draws.choice([0.1, 2, 20])
    api = f"api kind=api ttft={draws.randint(50, 200)}ms tpot=10ms price-input={price} price-output={price}"
    rule = draws.choice(["--autoscale none", "--autoscale reactive --scale-target 70% --average-over 5s"])
    found = cli(f"frontier {flags} {rule} --workers 1", "--pool", api)
    best = found.at("recommended")
    assert best["on_frontier"]
    assert best in found.at("frontier")
    rivals = [other for other in found.at("candidates") if other["confirmed"] >= best["confirmed"]]
    assert not any(beats(other, best) for other in rivals)
    sized = cli(f"size {flags} {rule.replace('--autoscale none', '')}")
    if "headroom_raised" not in sized.warnings:
        assert cheapest_that_meets(found, "replicas")["replicas"] == sized.at("replicas.needed")


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("size --rate 10 --target ttft.p95<1s", 3),
        ("size --rate 10 --target errors<1% --target cost.month<1e9usd --price-input 1 --price-output 1", 3),
        ("size --rate 10 --target ttft.p95<1s --declare ttft.p95=400ms", 0),
        ("size --rate 10 --target throughput.requests>20/s --headroom 0%", 0),
        ("size twin.json --rate 5 --duration 40s --target quality>90%", 3),
        ("size twin.json --rate 5 --duration 40s --target ttft.p95<1s --target cache.hits>10%", 3),
        ("size twin.json --rate 5 --duration 40s --target ttft.p95<1s --target missed<5s", 0),
        ("size twin.json --rate 5 --duration 40s --autoscale reactive --target quality>90%", 3),
        ("size twin.json --rate 5 --duration 40s --autoscale reactive --target throughput.requests>20/s", 0),
        ("size twin.json --trace trace.csv --autoscale reactive --target throughput.requests>90/s", 3),
    ],
)
def test_size_exits_0_only_if_it_judged_every_target(cli, line, code):
    write_test_twin(ONE_SLOT)
    write_trace((n / 5, 9, 9) for n in range(200))
    sized = cli(f"{line} --json")
    judged = [judgment["verdict"] for judgment in (*sized.at("targets"), *sized.at("others"))]
    assert sized.code == code
    assert len(judged) == line.count("--target")
    assert (set(judged) == {"pass"}) == (code == 0)


@pytest.mark.slow
@pytest.mark.parametrize("goodput", ["goodput>99%", "goodput>2.2/s"])
def test_goodput_sets_the_size(cli, goodput):
    flags = "--rate 2.4 --duration 2000s --arrival poisson --price-replica-hour 1 --target ttft.p50<200ms"
    loose = run(cli, "size", flags)
    sized = run(cli, "size", f"{flags} --target {goodput}")
    assert sized.code == 0
    assert sized.at("replicas.binding_target") == goodput
    assert sized.at("replicas.latency") > loose.at("replicas.latency")
    found = run(cli, "frontier", f"{flags} --target {goodput} --vary balancer=round-robin")
    assert found.code == 0
    assert found.at("recommended.replicas") == sized.at("replicas.needed")


@pytest.mark.slow
def test_a_default_size_for_long_heavy_tailed_replies_holds_in_a_far_longer_run(cli):
    write_test_twin(Twin(step_ms=200, decode_ms=1, max_sequences=16))  # the mean reply takes over 20 s
    flags = "twin.json --rate 3 --output-tokens lognormal:100:150:1..2000 --target ttft.p95<2s --json"
    sized = cli(f"size {flags} --headroom 0%")
    working = sized.at("replicas.needed") - sized.at("replicas.spares")
    longer = cli(f"predict {flags} --replicas {working} --seed 9 --warmup 1h --duration 10h")
    assert sized.code == 0
    assert longer.at("latency_ms.ttft.p95") < 2000


@pytest.mark.slow
def test_they_agree_where_the_load_is_beyond_what_the_twin_has_seen(cli):
    line = f"{SAMPLES / 'twin-v1.json'} --rate 5 --price-replica-hour 1 --target ttft.p95<1s --json"
    assert cli(f"size {line} --autoscale none").at("replicas.needed") == cli(f"size {line}").at("replicas.needed")
