"""A pass holds for the steady state. The runs here are of simulated queues, on a virtual clock."""

import math

import numpy as np
import pytest

from benchmarks import default_runs
from benchmarks.default_runs import ENGINE, Cell, Requests, Server, table_of
from tests.made_up import manifest_of, record, summary_of
from trilemma.analysis.advice import explain_misses
from trilemma.analysis.queue_model import QueueModel, estimate_demand
from trilemma.analysis.steady_state import _percentile_with_waits, build_up_time_s, mean_residual_time_s
from trilemma.analysis.summary import build_view, summarize, summarize_view
from trilemma.analysis.targets import Target
from trilemma.errors import InputError
from trilemma.records.manifest import RequestedLengths, SegmentEntry, Window
from trilemma.records.record import Failure
from trilemma.records.table import Table, column_code


def queue(rate, slots, **fields):
    usual = {"service_s": 1, "slowdown_s": 0, "arrival_variation": 1, "service_variation": 1, "peakedness": 1}
    return QueueModel(rate=rate, slots=slots, **usual | fields)


def judged(requests, rate, window, *targets):
    manifest = manifest_of([], window=window, settings={"rate": rate, "arrival": "poisson"})
    table = table_of(requests, np.ones(len(requests.start_s), bool), window)
    return summarize(table, manifest, [Target.parse(text) for text in targets])


def fixed_run(server, seed, seconds, *targets):
    return judged(server.play(seed, 10 + seconds), server.rate, Window(10, seconds), *targets)


def test_the_queue_agrees_with_the_textbook_formulas():
    assert queue(0.8, 1).wait_probability == pytest.approx(0.8)
    assert queue(0.8, 1).wait_s == pytest.approx(5)
    assert queue(0.8, 1).relaxation_s == pytest.approx(1 / 0.2**2)
    assert queue(0.8, 1, service_variation=0).wait_s == pytest.approx(2.5)
    assert queue(8, 10).wait_probability == pytest.approx(0.40918, abs=1e-5)
    assert queue(8, 10 + 1e-9).wait_probability == pytest.approx(queue(8, 10 - 1e-9).wait_probability)
    assert queue(50, 500).relaxation_s == pytest.approx(1)
    assert queue(100, 1000).in_flight_at(0.95) == 117
    assert queue(1, 1).wait_s == math.inf


@pytest.mark.parametrize(("wait_chance", "share"), [(0.0, 0.95), (0.03, 0.95), (0.3, 0.5), (1.0, 0.99)])
def test_a_percentile_with_waits_agrees_with_a_simulation(wait_chance, share):
    rng = np.random.default_rng(0)
    unqueued_ms = np.sort(rng.lognormal(5, 0.5, 1001))
    waits_ms = rng.exponential(300, 400_000)
    waits_ms[rng.random(400_000) >= wait_chance] = 0
    simulated_ms = np.quantile(rng.choice(unqueued_ms, 400_000) + waits_ms, share)
    assert _percentile_with_waits(unqueued_ms, wait_chance, 300, share) == pytest.approx(simulated_ms, rel=0.015)


def test_lives_give_the_time_to_build_up_and_the_length_of_a_period():
    exponential = np.random.default_rng(0).exponential(10, 100_000)
    assert build_up_time_s(exponential) == pytest.approx(10 * math.log(10), rel=0.02)
    assert mean_residual_time_s(exponential) == pytest.approx(10, rel=0.02)
    assert (build_up_time_s(np.full(5, 10.0)), mean_residual_time_s(np.full(5, 10.0))) == (9, 5)


@pytest.mark.parametrize("cell", [Cell(64, 10, 1, 0.9), Cell(8, 2, 1.5, 0.9), Cell(1, 0.2, 0, 0.98)], ids=str)
@pytest.mark.parametrize("seconds", [60, 300])
def test_a_short_run_near_capacity_does_not_pass_half_the_true_p95(cell, seconds):
    server = Server(cell)
    target = f"ttft.p95<{server.true_p95_s('ttft', 150_000) / 2:.3f}s"
    runs = [fixed_run(server, seed, seconds, target).targets[0] for seed in range(1, 21)]
    assert sum(run.verdict == "pass" for run in runs) <= 1
    assert any(run.measured < run.limit for run in runs), "no run was lucky, so the rule was not needed"


def test_a_run_of_a_few_replies_says_how_much_longer_it_needs_and_then_passes():
    server = Server(Cell(256, 30, 0, 0.5))
    short = fixed_run(server, 1, 60, "ttft.p95<10s")
    judgment = short.targets[0]
    assert (judgment.verdict, short.exit_code) == ("undecided", 3)
    assert "to build up" in judgment.note
    assert 27 + 5 * 15 - 70 <= judgment.more_seconds <= 120
    assert fixed_run(server, 1, 60 + judgment.more_seconds, "ttft.p95<10s").verdict == "pass"
    assert fixed_run(server, 1, 60, "ttft.p95<50ms").verdict == "fail"


def test_prompts_of_varied_lengths_do_not_hide_how_full_the_slots_are():
    rng = np.random.default_rng(1)
    start_s = np.cumsum(rng.exponential(1 / 0.95, 3000))
    prefill_s = rng.uniform(0.05, 0.95, len(start_s))
    end_s = np.zeros(len(start_s))
    for number in range(len(start_s)):
        end_s[number] = max(start_s[number], end_s[number - 1]) + prefill_s[number] + 0.5
    requests = Requests(start_s, end_s - 0.5, end_s, np.full(len(start_s), 26.0))
    window = Window(10, 3000)
    manifest = manifest_of([], window=window, settings={"rate": 0.95, "arrival": "poisson"})
    run = build_view(table_of(requests, np.ones(len(start_s), bool), window), manifest, [])
    assert run.steady_state.queue_fit.likely.utilization == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize("reply_s", [0.2, 2])
def test_an_engines_capacity_is_read_from_how_its_requests_slowed_each_other(reply_s):
    server = Server(Cell(ENGINE, reply_s, 0, 0.9))
    requests = server.play(1, 260)
    window = Window(30, 200)
    manifest = manifest_of([], window=window, settings={"rate": server.rate, "arrival": "poisson"})
    run = build_view(table_of(requests, np.ones(len(requests.start_s), bool), window), manifest, [])
    assert run.steady_state.queue_fit.likely.utilization == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("first_waiting", [10, 300], ids=["in the warm-up", "in the window"])
def test_a_few_requests_that_waited_do_not_count_as_slots(first_waiting):
    start_s = np.arange(4000) * 0.5 + np.random.default_rng(0).uniform(0, 0.3, 4000)
    start_s[first_waiting : first_waiting + 4] = start_s[first_waiting] + np.arange(4) * 0.01
    requests = Server(Cell(8, 3.2, 0, 0.8)).serve(start_s, np.full(len(start_s), 156.0))
    assert 0 < np.sum(requests.latencies_s("ttft") > 0.11) < 10
    assert judged(requests, 2, Window(30, 1900), "ttft.p95<1s").steady_state.slots_shown == 8


@pytest.mark.slow
def test_a_run_on_an_engine_that_stops_early_keeps_the_verdict_that_stopped_it():
    """A look has no records of the requests that are still open, although they slowed the measured ones down."""
    server = Server(Cell(ENGINE, 2, 0, 0.8))
    target = Target.parse("ttft.p95<264ms")
    outcomes = [default_runs.default_run(server, seed, target) for seed in range(1, 21)]
    assert {outcome.verdict for outcome in outcomes} == {"pass"}
    assert sum(outcome.stopped_early for outcome in outcomes) >= 15


def test_a_run_whose_worst_queue_is_almost_full_goes_on_and_names_a_sane_length():
    server = Server(Cell(ENGINE, 10, 1.5, 0.5), natural_lengths=True)
    outcomes = [default_runs.default_run(server, seed, Target.parse("ttft.p95<136ms")) for seed in range(1, 9)]
    assert not any(outcome.stopped_early and outcome.verdict == "undecided" for outcome in outcomes)
    short = [fixed_run(server, seed, 150, "ttft.p95<136ms").targets[0] for seed in range(1, 9)]
    assert any(1000 < judgment.high < math.inf for judgment in short)
    assert all(judgment.more_seconds < 5000 for judgment in short if judgment.verdict == "undecided")


def test_the_lengths_that_were_asked_for_take_the_luck_out_of_the_demand():
    lengths = RequestedLengths(500, 750)
    rng = np.random.default_rng(2)
    asked = rng.lognormal(math.log(500) - 0.589, 1.086, 100)
    service_s = 0.1 + 0.02 * asked
    known = estimate_demand(service_s / service_s.mean(), asked, lengths, 0.025)
    assert abs(service_s.mean() / 10.1 - 1) > 0.05
    assert [bound * service_s.mean() for bound in known[:3]] == pytest.approx([10.1] * 3)
    stopped_early_s = 0.1 + 0.02 * np.minimum(asked, rng.uniform(20, 200, 100))
    unknown = estimate_demand(stopped_early_s / stopped_early_s.mean(), asked, lengths, 0.025)
    assert unknown.low < unknown.likely == 1 < unknown.high


def test_a_hosted_api_whose_first_token_varies_by_itself_is_not_taken_for_a_queue():
    passes = 0
    for seed in range(10):
        rng = np.random.default_rng(seed)
        start_s = np.cumsum(rng.exponential(1 / 5, 700))
        first_s = start_s + rng.lognormal(0, 0.7, len(start_s))  # its p95 is 3.2 s
        requests = Requests(start_s, first_s, first_s + 0.1, np.full(len(start_s), 6.0))
        if judged(requests, 5, Window(10, 120), "ttft.p95<6s", "errors<5%").verdict == "pass":
            passes += 1
    assert passes >= 9


def test_even_arrivals_that_never_overlap_pass_a_tight_limit():
    records = [record(n, start_s=n / 7) for n in range(700)]
    load = {"settings": {"rate": 7, "arrival": "constant"}, "window": Window(0, 100)}
    assert summary_of(records, "ttft.p99<101ms", "tpot.p95<11ms", "errors<1%", **load).verdict == "pass"


def test_a_server_that_refuses_at_its_limit_builds_no_queue():
    rng = np.random.default_rng(0)
    records = []
    ends_s = []
    for index, start_s in enumerate(np.cumsum(rng.exponential(1 / 5.5, 1500)).tolist()):
        ends_s = [end_s for end_s in ends_s if end_s > start_s]
        if len(ends_s) == 16:
            records.append(record(index, None, (), start_s=start_s, error=Failure.QUOTA))
        else:
            records.append(record(index, 100, (1_900_000,), start_s=start_s))
            ends_s.append(start_s + 2)
    load = {"settings": {"rate": 5.5, "arrival": "poisson"}, "window": Window(0, 270)}
    assert summary_of(records, "ttft.p90<110ms", **load).verdict == "pass"


def test_errors_that_come_at_any_load_are_not_taken_for_the_servers_limit():
    server = Server(Cell(256, 10, 1, 0.95))
    requests = server.play(1, 90)
    window = Window(10, 80)
    table = table_of(requests, np.ones(len(requests.start_s), bool), window)
    table.columns["error"] = np.where(table["index"] % 50 == 0, float(column_code(Failure.SERVER_ERROR)), 0.0)
    run = build_view(table, manifest_of([], window=window, settings={"rate": server.rate, "arrival": "poisson"}), [])
    assert not run.steady_state.is_trusted


def test_a_long_first_token_that_does_not_depend_on_load_is_no_wait():
    for seed in range(5):
        rng = np.random.default_rng(seed)
        start_s = np.cumsum(rng.exponential(1 / 20, 2800))
        first_s = start_s + rng.lognormal(math.log(3), 0.5, len(start_s))  # its p95 is 6.8 s
        requests = Requests(start_s, first_s, first_s + 0.1, np.full(len(start_s), 6.0))
        assert judged(requests, 20, Window(15, 120), "ttft.p95<10s").verdict == "pass"


def test_goodput_does_not_pass_on_a_run_that_missed_its_queue():
    server = Server(Cell(16, 2, 1, 0.65))  # 95.5% of its requests start within 300 ms
    goodputs = [fixed_run(server, seed, 80, "ttft.p50<300ms", "goodput>97%").targets[1] for seed in range(1, 61)]
    assert sum(goodput.measured > 0.99 for goodput in goodputs) >= 5
    assert sum(goodput.verdict == "pass" for goodput in goodputs) <= 1


def test_a_segment_that_goes_first_is_not_charged_with_the_others_waits():
    """One slot at 85% load, in which a request of `urgent` waits at most for the one that is being served."""
    rng = np.random.default_rng(3)
    starts_s = np.cumsum(rng.exponential(0.14 / 0.85, 700)).tolist()
    arrivals = [(start_s, "urgent" if index % 4 == 0 else "batch") for index, start_s in enumerate(starts_s)]
    records = []
    free_s = 0.0
    while arrivals:
        free_s = max(free_s, arrivals[0][0])
        start_s, segment = min((one for one in arrivals if one[0] <= free_s), key=lambda one: one[1] != "urgent")
        arrivals.remove((start_s, segment))
        records.append(record(len(records), 100 + (free_s - start_s) * 1000, start_s=start_s, segment=segment))
        free_s += 0.14
    load = {"settings": {"rate": 0.85 / 0.14, "arrival": "poisson"}, "window": Window(0, 115)}
    segments = [SegmentEntry(name="urgent"), SegmentEntry(name="batch")]
    summary = summary_of(records, "urgent:ttft.p95<700ms", "batch:ttft.p95<700ms", segments=segments, **load)
    assert [target.verdict == "pass" for target in summary.targets] == [True, False]


def test_one_wave_of_a_closed_loop_cannot_pass():
    def waves(count):
        records = [record(n, start_s=n // 100 * 0.14) for n in range(100 * count)]
        return summary_of(records, "ttft.p95<1s", settings={"concurrency": 100}).verdict

    assert (waves(1), waves(6)) == ("undecided", "pass")


def test_a_few_default_runs_near_capacity_do_not_pass_wrongly():
    assert default_runs.study(Cell(64, 10, 1, 0.9), 5, truth_requests=100_000).wrong_passes == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [Cell(8, 2, 1.5, 0.98), Cell(64, 10, 1, 0.9), Cell(64, 10, 0, 0.9), Cell(1, 2, 0, 0.98), Cell(ENGINE, 10, 1, 0.9)],
    ids=str,
)
@pytest.mark.parametrize("natural_lengths", [False, True])
def test_default_runs_near_capacity_seldom_pass_wrongly(cell, natural_lengths):
    assert default_runs.study(cell, 20, truth_requests=100_000, natural_lengths=natural_lengths).wrong_passes <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [Cell(8, 0.2, 1, 0.8), Cell(256, 10, 1, 0.5), pytest.param(Cell(ENGINE, 2, 1.5, 0.5), marks=pytest.mark.slow)],
    ids=str,
)
def test_default_runs_with_room_to_spare_pass_before_their_budget_ends(cell):
    result = default_runs.study(cell, 10, truth_requests=50_000)
    assert result.wrong_passes == 0
    assert result.right_passes >= 0.9
    assert result.median_s < 500


@pytest.mark.slow
def test_repeated_looks_keep_the_error_rate_with_the_limit_at_the_truth():
    """Independent latencies, whose interval is exact, so only the stopping rule can add to its 2.5% a side."""
    server = Server(Cell(256, 0.2, 1, 0.004))
    server.lengths = lambda rng, count: rng.uniform(2, 12, count)
    target = Target.parse("e2e.p50<220ms")
    verdicts = [default_runs.default_run(server, seed, target, 60).verdict for seed in range(100)]
    assert verdicts.count("pass") <= 5
    assert verdicts.count("fail") <= 5


def test_goodput_counts_the_requests_that_kept_their_own_segments_limits():
    records = [record(n, 900 if n % 5 == 0 else 100, segment="rag" if n % 2 else "chat") for n in range(1000)]
    segments = [SegmentEntry(name="chat"), SegmentEntry(name="rag")]
    targets = ["ttft.p50<500ms", "rag:ttft.p50<1s", "goodput>80%", "goodput>95%", "goodput>8/s", "goodput>9.5/s"]
    targets = [Target.parse(text) for text in [*targets, "rag:goodput>95%"]]
    run = build_view(
        Table.from_records(records), manifest_of(records, window=Window(0, 100), segments=segments), targets
    )
    summary = summarize_view(run)
    explain_misses(summary.targets, run)
    goodputs = [target for target in summary.targets if target.target.startswith("goodput")]
    assert [target.verdict for target in goodputs] == ["pass", "fail", "pass", "fail", "pass"]
    assert goodputs[0].measured == 0.9
    assert goodputs[2].measured == summary.throughput.goodput.per_s


def test_a_missed_goodput_names_the_limit_that_was_broken():
    records = [record(n, 900 if n % 5 == 0 else 100) for n in range(1000)]
    run = build_view(
        Table.from_records(records), manifest_of(records), [Target.parse("ttft.p50<500ms"), Target.parse("goodput>90%")]
    )
    judgments = summarize_view(run).targets
    explain_misses(judgments, run)
    assert "200 requests broke the limit of ttft.p50<500ms" in judgments[1].next_step


def test_goodput_needs_a_unit():
    with pytest.raises(InputError, match="goodput>20/s or goodput>95%"):
        Target.parse("goodput>0.95")
