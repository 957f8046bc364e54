"""Every row of `METRICS` is complete, and every command reads a latency or a throughput from its row."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trilemma
from tests.made_up import manifest_of, noisy, record, stored, summary_of
from tests.plans import ONE_SLOT, STEADY, run, write_test_twin
from tests.virtual import bare
from tests.virtual_sweep import swept
from trilemma.analysis import targets
from trilemma.analysis.measures import measure
from trilemma.analysis.sample import RequestSample
from trilemma.analysis.targets import (
    LATENCIES,
    METRICS,
    PER_SECOND,
    THROUGHPUTS,
    USD,
    Counted,
    Target,
    TargetMetric,
)
from trilemma.analysis.variant import is_comparable, stated_figure
from trilemma.pricing.price_lists import Prices
from trilemma.records.table import Table
from trilemma.report.targets import format_metric

# Rows that a developer might add. Each test of a throughput runs on these too.
ADDED_THROUGHPUTS = {
    "throughput.input": TargetMetric("Input throughput", PER_SECOND, ">1k/s", counts=Counted.INPUT_TOKENS),
    "volume": TargetMetric("All tokens", PER_SECOND, ">1k/s", counts=Counted.INPUT_TOKENS | Counted.OUTPUT_TOKENS),
}
ADDED_LATENCY = """
    "decode": TargetMetric(
        "Decode time",
        label="Decode",
        latency_ms=lambda table: table["e2e_ms"] - table["ttft_ms"],
        needs_stream=True,
        slows_with_batch=True,
    ),
"""


@pytest.fixture
def add_metric(monkeypatch):
    """Adds a row for a single figure, with the lists that the grammar derives from the table."""

    def add(name, metric):
        monkeypatch.setitem(METRICS, name, metric)
        monkeypatch.setattr(targets, "_SINGLE_FIGURES", (*targets._SINGLE_FIGURES, name))
        monkeypatch.setattr(targets, "_FIRST_WORDS", [*targets._FIRST_WORDS, name.partition(".")[0]])

    return add


@pytest.fixture(params=[*THROUGHPUTS, *ADDED_THROUGHPUTS])
def throughput(request, add_metric):
    if request.param in ADDED_THROUGHPUTS:
        add_metric(request.param, ADDED_THROUGHPUTS[request.param])
    return request.param


def per_request(name, input_tokens, output_tokens):
    return METRICS[name].counts.total(requests=1, input_tokens=input_tokens, output_tokens=output_tokens)


def figure_of(name):
    is_distribution = name in LATENCIES or name == "cost"
    return Target.from_figure(f"{name}.mean" if is_distribution else name)


@pytest.mark.parametrize("name", METRICS)
def test_a_row_has_the_fields_of_its_kind(name):
    metric = METRICS[name]
    if name in LATENCIES:
        assert "." not in name
        assert metric.label
        assert metric.includes_queue_wait or metric.slows_with_batch
        assert metric.counts is None
    else:
        assert name.partition(".")[0] not in LATENCIES
        assert (metric.unit is PER_SECOND) == (metric.counts is not None or name == "goodput")


@pytest.mark.parametrize("name", LATENCIES)
def test_a_latency_says_what_it_needs(name):
    metric = METRICS[name]
    table = Table.from_records(noisy(5))
    values = metric.latency_ms(table)
    without_gaps = Table.from_columns(table.columns | {"gap_max_ms": np.full(5, np.nan)}, table.gaps_us, [None])
    assert metric.needs_gaps != np.array_equal(metric.latency_ms(without_gaps), values)
    unstreamed = Table.from_records([record(0, None, (), e2e_ms=50.0, output_tokens=5)])
    assert metric.needs_stream == np.isnan(metric.latency_ms(unstreamed)).all()


@pytest.mark.parametrize("name", METRICS)
def test_compare_and_history_give_the_figure_that_was_judged_or_refuse_it(cli, name):
    figure = figure_of(name)
    for folder in ("runs/a", "runs/b"):
        stored(folder, noisy(100), figure.text, prices=Prices.flat(3, 15))
    compared = cli(f"compare runs/a runs/b --metric {figure.figure} --json")
    if not is_comparable(figure):
        assert (compared.code, "no interval to compare" in compared.err) == (2, True)
        return
    measured = cli("report runs/a --json").at("targets.0.measured")
    if measured is None:
        assert (compared.code, "do not both have" in compared.err) == (2, True)
        return
    assert compared.json["changes"][figure.figure]["first"] == pytest.approx(measured, rel=1e-4)
    history = cli(f"history runs --metric {figure.figure} --json")
    assert history.at("series.0.runs.0.figures")[figure.figure] == pytest.approx(measured, rel=1e-4)


def test_a_run_and_a_comparison_count_what_the_row_says(cli, throughput):
    expected = pytest.approx(10 * per_request(throughput, 100, 5), rel=0.02)
    for folder in ("a", "b"):
        stored(folder, noisy(), f"{throughput}>1/s")
    assert cli("report a --json").at("targets.0.measured") == expected
    assert cli("compare a b --json").json["changes"][throughput]["first"] == expected
    assert stated_figure(summary_of(noisy()), figure_of(throughput)) == expected
    assert format_metric(throughput, 5).endswith("req/s") == (throughput == "throughput.requests")


def test_size_counts_what_the_row_says(cli, throughput):
    each = per_request(throughput, 200, 100)
    result = run(cli, "size", f"--rate 2 --duration 20s --target {throughput}>{35 * each}/s")
    assert result.at("replicas.throughput") == 4  # each serves 10 requests a second
    assert result.at("targets.-1.measured") == pytest.approx(50 * each, rel=0.02)  # with the headroom


def test_a_sweep_counts_what_the_row_says(throughput):
    engine = bare(step_ms=10, max_sequences=2)
    sweep = swept(engine, input_tokens=20, output_tokens=4, targets=[f"{throughput}>1/s"])
    expected = sweep.saturation.value * per_request(throughput, 20, 4)
    assert sweep.totals[0].measured == pytest.approx(expected, rel=0.05)


def test_compare_counts_the_input_tokens_of_embeddings(cli):
    records = [record(index, None, (), e2e_ms=20.0, output_tokens=0) for index in range(400)]
    for folder in ("a", "b"):
        stored(folder, records, "throughput.tokens>500/s", settings={"api": "embeddings"})
    measured = cli("report a --json").at("targets.0.measured")
    assert measured == pytest.approx(1000, rel=0.02)
    assert cli("compare a b --json").json["changes"]["throughput.tokens"]["first"] == pytest.approx(measured)


@pytest.mark.parametrize("name", ["cost.peak", "throughput.bytes"])
def test_a_row_without_a_function_has_no_figure(add_metric, name):
    add_metric(name, TargetMetric("Unknown", USD, "<1usd"))
    target = Target.from_figure(name)
    records = noisy(50)
    sample = RequestSample(Table.from_records(records), manifest_of(records, Prices.flat(3, 15)))
    assert measure(sample, target) is None
    assert not is_comparable(target)


@pytest.mark.slow
def test_a_latency_needs_only_its_row(cli, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(Path(trilemma.__file__).parent, source / "trilemma")
    table_file = source / "trilemma/analysis/targets.py"
    table_file.write_text(table_file.read_text().replace('    "cost": Target', ADDED_LATENCY + '    "cost": Target', 1))

    def command(line):
        words = [sys.executable, "-m", "trilemma", *line.split(), "--json"]
        return json.loads(
            subprocess.run(words, env=os.environ | {"PYTHONPATH": str(source)}, capture_output=True).stdout
        )

    write_test_twin(ONE_SLOT)
    load = f"twin.json {STEADY} --rate 25 --duration 60s --target"
    predicted = command(f"predict {load} decode.p95<1s --replicas 3")
    assert predicted["targets"][0]["measured"] == pytest.approx(99, rel=0.01)
    assert command(f"size {load} decode.p95<1s")["replicas"]["throughput"] == 3
    assert command(f"size {load} decode.p95<50ms")["out_of_reach"]
    for folder in ("a", "b"):
        stored(folder, noisy())
    assert command("compare a b --metric decode.p50")["changes"]["decode.p50"]["first"] == pytest.approx(40, rel=0.02)
