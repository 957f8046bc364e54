import json
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import virtual
from tests.made_up import record, stored, summary_of
from trilemma.pricing.monthly import MonthModel
from trilemma.pricing.price_lists import Prices
from trilemma.records.manifest import Charge, Costs, SegmentEntry, Window
from trilemma.records.reading import Timeline
from trilemma.records.record import Failure
from trilemma.twin.fitted import FittedTwin, write_twin

MONTH_S = 730 * 3600
NOON = datetime(2026, 6, 1, 12, tzinfo=UTC).timestamp()
PRICES = Prices.flat(3, 15)
EACH = (100 * 3 + 5 * 15) / 1e6
TEN_A_SECOND = {"window": Window(duration_s=20), "settings": {"rate": 10, "model": "gpt-4o-mini"}}


@pytest.fixture
def report(cli):
    stored("run", [record(n) for n in range(200)], prices=PRICES, started_unix=NOON, **TEN_A_SECOND)
    return lambda flags="", *more: cli(f"report run --json {flags}", *more)


def test_every_unit_of_cost(report):
    cost = report().at("cost_usd")
    assert (cost["per_request"], cost["total"], cost["month"]) == pytest.approx((EACH, 200 * EACH, 10 * MONTH_S * EACH))
    assert (cost["per_million_tokens"], cost["per_million_output_tokens"]) == pytest.approx(
        (EACH / 105e-6, EACH / 5e-6)
    )


def test_a_good_request_pays_for_the_slow_and_the_failed():
    records = [record(n, 100 if n % 2 else 900, error=Failure.CUT if n % 4 == 1 else None) for n in range(200)]
    assert summary_of(records, "ttft.p50<500ms", prices=PRICES).cost_usd.per_good_request == pytest.approx(4 * EACH)


def test_replicas_are_paid_for_at_the_real_utilisation(report):
    busy, idle = (report(f"--price-replica-hour 3.6 --replicas 2 --utilisation {share}") for share in ("100%", "25%"))
    assert (busy.at("cost_usd.per_request"), idle.at("cost_usd.per_request")) == pytest.approx((2e-4, 8e-4))
    assert busy.at("cost_usd.month") == idle.at("bill.month") == pytest.approx(2 * 3.6 * 730)
    assert busy.at("bill.alternative.month") == pytest.approx(10 * MONTH_S * EACH)  # never added


def test_energy_and_indirect_costs_are_lines_of_the_bill(report):
    flags = "--price-kwh 0.2 --replica-watts 500 --pue 1.5 --indirect logs=0.001usd/request"
    flags += " --hosting-cost rent=1200usd/year"
    lines = {line["name"]: line["month"] for line in report(f"{flags} --monthly-requests 1M").at("bill.lines")}
    assert lines == pytest.approx({"energy": 0.5 * 1.5 * 730 * 0.2, "logs": 1000, "rent": 100})
    by_the_token = report(f"{flags} --monthly-requests 1M --pay-for tokens")
    assert by_the_token.at("cost_usd.month") == pytest.approx(1e6 * (EACH + 0.001))


def test_energy_is_read_from_the_run_and_never_taken_as_free():
    records = [record(n) for n in range(200)]
    costs = Costs(pay_for="replicas", kwh=0.1, replica_hour=0)
    timeline = Timeline({"gpu_energy_j_total": [(0, 0), (20, 8000)]})
    read, unread = (
        summary_of(records, "cost.month<50usd", costs=costs, timeline=readings, **TEN_A_SECOND)
        for readings in (timeline, None)
    )
    assert (read.cost_usd.month, read.verdict) == (pytest.approx(0.4 * 730 * 0.1), "pass")
    assert unread.verdict == "undecided"
    assert "energy_unknown" in [notice.code for notice in unread.warnings]


def test_a_month_beyond_the_run_is_priced_high_and_does_not_fail(report):
    flags = f"--price-replica-hour 1 --monthly-requests {25 * MONTH_S} --target cost.month<1000usd"
    unknown = report(flags)
    known = report(f"{flags} --replica-rate 20")
    assert unknown.at("bill.replicas") == 3
    assert unknown.code == 3
    assert "volume_untested" in unknown.warnings
    assert (known.at("bill.replicas"), known.code, known.at("bill.capacity_used")) == (2, 1, 0.625)


def test_an_overloaded_replica_is_credited_with_what_it_served():
    records = [record(n, 100 + 400 * n) for n in range(200)]  # 10 a second come, and 2 end
    costs = Costs(pay_for="replicas", replica_hour=3.6)
    summary = summary_of(records, "cost.month<3000usd", costs=costs, prices=PRICES, **TEN_A_SECOND)
    assert summary.bill.replicas in (5, 6)
    assert summary.verdict == "fail"


def test_replicas_that_fail_most_requests_pass_no_monthly_cost():
    records = [record(n, error=Failure.SERVER_ERROR if n % 5 else None) for n in range(200)]
    costs = Costs(pay_for="replicas", replica_hour=3.6)
    summary = summary_of(records, "cost.month<3000usd", costs=costs, prices=PRICES, **TEN_A_SECOND)
    assert (summary.verdict, summary.bill.break_even.shown) == ("undecided", False)
    assert summary.cost_usd.per_request == pytest.approx(5e-4)


def test_energy_alone_without_power_is_unknown(report):
    assert (report("--price-kwh 0.15").at("cost_usd.total"), report("--price-kwh 0.15").at("bill")) == (None, None)


def test_a_discount_replaces_the_stored_one(cli):
    stored("run", [record(0)], prices=PRICES.discounted(0.5))
    costs = [
        cli(f"report run --json {flag}").at("cost_usd.total")
        for flag in ("", "--price-discount 50%", "--price-discount 0%")
    ]
    assert costs == pytest.approx([EACH / 2, EACH / 2, EACH])


def test_a_tenants_month_allows_for_the_luck_of_its_share():
    records = [
        record(n, tenant="b" if draw < 0.25 else "a") for n, draw in enumerate(np.random.default_rng(1).random(200))
    ]
    [month] = summary_of(records, "@b:cost.month<1usd", prices=PRICES, **TEN_A_SECOND).targets
    assert month.low < 0.25 * 10 * MONTH_S * EACH < month.high


def test_a_tier_keeps_the_cache_discount_and_its_bill_agrees(cli):
    stored("run", [record(n, input_tokens=500 + 1000 * n, cached_tokens=400, output_tokens=0) for n in range(2)])
    due = (100 * 3 + 400 * 0.3 + 1100 * 6 + 400 * 0.6) / 1e6
    Path("bill.csv").write_text(f"input_tokens,output_tokens,cost\n2000,0,{due}\n")
    flags = "--price-input 3 --price-output 15 --price-cached 0.3 --billing-csv bill.csv --price-above"
    result = cli(f"report run --json {flags}", "999 input=6 output=20")
    assert (result.at("cost_usd.total"), result.at("billing_csv.finding")) == (pytest.approx(due), "agrees")


def test_a_volley_is_not_priced_as_if_it_came_every_millisecond():
    records = [record(n, 9000, start_s=n / 1000) for n in range(90)]
    assert summary_of(records, prices=PRICES).cost_usd.month == pytest.approx(10 * MONTH_S * EACH, rel=0.05)


def test_the_bill_moves_with_price_and_volume(report):
    result = report("--indirect storage=100usd/month --monthly-requests 1M")
    moved = {row["change"]: row["month"] for row in result.at("bill.what_if")}
    assert (moved["volume x2"], moved["token prices -20%"]) == pytest.approx((100 + 2e6 * EACH, 100 + 0.8e6 * EACH))


@given(st.floats(0.1, 20), st.floats(0.5, 50), st.floats(1e-5, 1e-2), st.floats(0, 20_000), st.integers(1, 5))
def test_break_even_is_where_the_two_bills_cross(hourly, rate, each, upkeep, fewest):
    costs = Costs(
        replica_hour=hourly, replica_rate=rate, replicas=fewest, charges=[Charge("upkeep", upkeep, "month", True)]
    )

    def saving(requests):
        month = MonthModel(costs, requests, rate, {"tokens": each})
        return month.total("tokens") - month.total("replicas")

    found = MonthModel(costs, 1, rate, {"tokens": each}).break_even()
    full = rate * MONTH_S
    if found is None:
        assert all(saving(n * full) <= 1e-6 for n in (1, 10, 1000))
        return
    assert saving(found.first * (1 - 1e-9)) == pytest.approx(0, abs=1e-6 * found.first * each)
    assert all(saving(n) < 0 for n in np.linspace(0, found.first * 0.999, 50))
    assert all(saving(n) > -1e-6 * n * each for n in np.linspace(found.always, found.always + 3 * full, 50))


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("xy"), st.integers(1, 5000), st.booleans()), min_size=1),
    st.booleans(),
)
def test_segments_and_tenants_add_up_to_the_whole(rows, hosted):
    rows = [("a", "x", 10, False), *rows]
    records = [
        record(
            n,
            segment=segment,
            tenant=tenant,
            input_tokens=tokens,
            error=Failure.CUT if failed else None,
            start_s=n / 99,
        )
        for n, (segment, tenant, tokens, failed) in enumerate(rows)
    ]
    segments = [
        SegmentEntry(name=name, prices=msgspec.to_builtins(Prices.flat(n, 2 * n))) for n, name in enumerate("abc", 1)
    ]
    charges = [Charge("storage", 50, "month"), Charge("logs", 1e-4, "request")]
    costs = Costs(pay_for="replicas" if hosted else "tokens", replica_hour=2, charges=charges)
    summary = summary_of(records, segments=segments, costs=costs, **TEN_A_SECOND)
    for parts in (
        [segment.cost_usd for segment in summary.segments.values()],
        [tenant.bill_usd for tenant in summary.tenants.values()],
    ):
        assert sum(part.month for part in parts) == pytest.approx(summary.bill.month)
        assert sum(part.total for part in parts) == pytest.approx(summary.cost_usd.total)


def test_a_tenant_has_its_own_cost_and_target(serve, bench):
    flags = "--requests 100 --concurrency 4 --price-input 1000 --price-output 0 --target @b:cost.total<0.1usd"
    parts = [
        "--segment",
        "one share=50% tenant=a",
        "--segment",
        "two share=30% tenant=b",
        "--segment",
        "three tenant=b",
    ]
    run = bench(serve().url, flags, *parts)
    assert (run.at("tenants.b.ok"), run.at("tenants.b.bill_usd.total")) == (50, pytest.approx(50 * 7e-3))
    assert (run.at("targets.0.segment"), run.at("targets.0.verdict")) == (
        "@b",
        "undecided" if "generator_saturated" in run.warnings else "fail",
    )
    assert "no such tenant; did you mean @b" in bench(serve().url, "--target @bb:errors<1%", *parts).err


def test_own_tiers_reasoning_and_discounts(cli):
    stored("run", [record(0, input_tokens=1000, output_tokens=100, reasoning_tokens=60), record(1, input_tokens=1001)])
    result = cli(
        "report run --json --price-input 1 --price-output 2 --price-reasoning 5 --price-discount 50%",
        "--price-above",
        "1000 input=10 output=20",
    )
    assert result.at("cost_usd.total") == pytest.approx((1000 + 40 * 2 + 60 * 5 + 10_010 + 5 * 20) / 2e6)


def test_a_run_is_priced_again_at_its_own_date_and_stays_as_it_was(cli):
    days = {"before": datetime(2025, 6, 1, tzinfo=UTC), "after": datetime(2025, 7, 1, tzinfo=UTC)}
    for name, day in days.items():
        stored(name, [record(0)], started_unix=day.timestamp(), settings={"model": "o3"})
    kept = Path("before/run.json").read_bytes()
    before, after, moved = (
        cli(f"report {line} --price-provider openai --json").at("cost_usd.total")
        for line in ("before", "after", "before --price-date 2025-07-01")
    )
    assert before == pytest.approx(5 * after) == 5 * moved  # o3's price fell by 80% that June
    assert Path("before/run.json").read_bytes() == kept


def test_a_prediction_and_a_sizing_have_the_whole_bill(cli):
    write_twin(Path("twin.json"), FittedTwin(engine=virtual.slots(8)))
    flags = "--rate 50 --output-tokens 11 --duration 20s --price-replica-hour 1 --indirect logs=70usd/month --json"
    assert cli(f"predict twin.json --replicas 2 {flags}").at("cost_usd.month") == pytest.approx(1530)
    sized = cli(f"size twin.json {flags}")
    assert sized.at("cost_usd.month") == 730 * sized.at("replicas.needed") + 70


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        ("--indirect storage=5usd", "a month, year"),
        ("--hosting-cost upkeep=5usd/month", "needs --price-replica-hour"),
        ("--replica-watts 300", "needs --price-kwh"),
        ("--price-tier batch", "give --price-provider"),
        ("--price-input 1 --price-output 1 --price-tier flex", "exclude each other"),
        ("--price-date soon", "such as 2026-03-31"),
        ("--indirect a=1usd/month --indirect a=2usd/day", "two costs are called a"),
        ("--utilisation 0%", "above 0%"),
        ("--billing-only a=b", "needs --billing-csv"),
    ],
)
def test_bad_costs_name_the_fix(report, flags, fix):
    result = report(flags)
    assert result.code == 2
    assert fix in result.err


DAY = "2026-06-01T00:00:00+00:00,2026-06-02T00:00:00+00:00"
COSTS = "start_time_iso,end_time_iso,amount_value,amount_currency,line_item\n"
USAGE = "date,model,input_tokens,output_tokens,cost\n"


@pytest.mark.parametrize(
    ("text", "finding"),
    [
        (
            f'{COSTS}{DAY},0.06,usd,"gpt-4o-mini-2024-07-18, input"\n{DAY},0.0151,usd,"gpt-4o-mini, output"\n'
            f'{DAY},9,usd,"gpt-4o, input"\n',
            "agrees",
        ),
        (f"{USAGE}2026-06-01,gpt-4o-mini,20000,1000,\n", "tokens_agree"),
        (f"{COSTS}{DAY},0.5001,usd,\n", "differs"),
        (
            f"{USAGE}2026-06-01,gpt-4o-mini,20000,1000,$0.075\n2026-06-02,gpt-4o-mini,1,1,$5\nTotal,,20001,1001,$5.075\n",
            "agrees",
        ),
        (f"{USAGE}2026-06-01,gpt-4o-mini,60000,3000,0.225\n", "other_traffic"),
        (f"{USAGE}2026-06-01,gpt-4o-mini,20000,1000,0.0375\n", "other_prices"),
        (
            "usage_date_utc;usage_input_tokens_no_cache;usage_input_tokens_cache_read;usage_output_tokens\n01.06.2026;15000;5000;1000\n",
            "tokens_agree",
        ),
    ],
)
def test_a_run_is_set_against_a_providers_bill(report, text, finding):
    Path("bill.csv").write_text(text)
    result = report("--billing-csv bill.csv")
    assert (result.at("billing_csv.finding"), result.at("billing_csv.counted.usd")) == (finding, pytest.approx(0.075))
    assert ("bill_differs" in result.warnings) == ("agree" not in finding)


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        (f"{COSTS}{DAY},1,eur,\n", "in EUR"),
        (f"{USAGE}2025-01-01,gpt-4o-mini,1,1,1\n", "no row is of the run's time"),
        (f"{USAGE}2026-06-01,other,1,1,1\n", "--billing-only 'model=other'"),
        (f"{USAGE}2026-06-01,gpt-4o-mini,1,1,much\n", "line 2"),
        (f"{USAGE}01/06/2026,gpt-4o-mini,1,1,1\n", "--date-order"),
        ("a,b\n1,2\n", "--billing-columns"),
        (json.dumps({"cost": 1}), "bill.csv"),
    ],
)
def test_a_bill_that_cannot_be_used_names_the_cause(report, text, fix):
    Path("bill.csv").write_text(text)
    result = report("--billing-csv bill.csv")
    assert result.code == 2, result.err
    assert fix in result.err, result.err
