"""An imported run as our manifest, table and summary.

A figure that the file states is shown as it stands. Where its records are all there and agree with it, they give the
other statistics, the intervals and so the verdicts. A summary alone has no interval, so its targets stay undecided.
"""

import contextlib
import math
from collections.abc import Sequence

import msgspec
import numpy as np

from trilemma.errors import InputError
from trilemma.importers.imported import Imported
from trilemma.judge import intervals
from trilemma.judge.bill import Cost, bill_of, per, rounded
from trilemma.judge.breakdown import Slice
from trilemma.judge.declared import declare, mark_close
from trilemma.judge.judgement import Judgement, Verdict, exit_code_of, overall, unjudged
from trilemma.judge.needs import as_observed
from trilemma.judge.parts import Part
from trilemma.judge.sample import Sample
from trilemma.judge.sides import stated_figure
from trilemma.judge.statistics import Spread
from trilemma.judge.summary import Rate, Summary, part_of, summary_of
from trilemma.judge.targets import LATENCIES, Target
from trilemma.net.url import Url
from trilemma.prices.month import Month
from trilemma.records.disclosure import NOT_DISCLOSED
from trilemma.records.manifest import Ending, Fact, Manifest, Notice, Window
from trilemma.records.record import Failure, Phase
from trilemma.records.table import Table
from trilemma.units import counted, format_number
from trilemma.version import __version__

_AGREEMENT = 1e-3
_SHOWN = [field.name for field in msgspec.structs.fields(Spread) if field.name != "count"]


def table_of(run: Imported) -> Table:
    """Empty unless the file has a record for every success."""
    successes = sum(record.error is None and record.phase is Phase.MEASURE for record in run.records)
    failures = sum(
        record.error not in (None, Failure.CANCELLED) and record.phase is Phase.MEASURE for record in run.records
    )
    return Table.of(run.records if run.ok is None or (successes, failures) == (run.ok, run.failed or failures) else [])


def manifest_of(run: Imported, table: Table) -> Manifest:
    starts = table["start_s"][table.in_phase(Phase.MEASURE)]
    timed = bool(len(starts)) and not np.isnan(starts).any()
    window = Window(float(starts.min()), None, len(starts)) if timed else Window(0.0, run.duration_s)
    settings = {"tool": run.tool, "model": run.model, "rate": run.rate, "arrival": run.arrival, "url": None}
    with contextlib.suppress(InputError):
        settings["url"] = run.url and str(Url.parse(run.url))  # which leaves out a key in it
    manifest = Manifest(
        trilemma_version=__version__,
        source="imported",
        started_unix=run.started_unix or 0.0,
        window=window,
        settings={key: value for key, value in (settings | {"concurrency": run.concurrency}).items() if value},
        notices=[Notice("imported", note) for note in run.notes],
        stages=run.stages,
        ending=Ending.COMPLETE,
    )
    if run.varying_load and not run.stages:
        manifest.settings["trace"] = "that it replayed"
    sample, lacks = Sample(table, manifest), list(run.lacks)
    for metric, figures in run.stated.items():
        series = sample.series(metric).astype(np.float64) / (1000 if metric == "itl" else 1)
        if len(series) and not math.isclose(series.mean(), figures.get("mean", series.mean()), rel_tol=_AGREEMENT):
            lacks.append(metric)
    manifest.settings |= {"lacks": lacks} if lacks and len(table) else {}
    return manifest


def judged(run: Imported, table: Table, manifest: Manifest, targets: Sequence[Target]) -> tuple[Summary, Part | None]:
    part = part_of(table, manifest, targets)
    summary = summary_of(part)
    if not len(table):
        _from_totals(summary, run, part.calls)
    for metric in LATENCIES:
        own = summary.latency_ms[metric]
        stated = {name: round(value, 6) for name, value in run.stated.get(metric, {}).items() if name in _SHOWN}
        count = own.count or (None if metric in ("tpot", "itl") else run.ok)
        summary.latency_ms[metric] = msgspec.structs.replace(own, count=count, **stated) if stated else own
    own_rate, good = summary.throughput.requests.per_s, summary.throughput.goodput.per_s
    good_rate = good and own_rate and good / own_rate * (run.per_s.get("requests") or own_rate)
    for name in ("requests", "input_tokens", "output_tokens", "goodput"):
        if (per_s := (run.per_s | {"goodput": good_rate}).get(name)) is not None:
            setattr(summary.throughput, name, Rate(round(per_s, 6), round(per_s * 60, 6)))
    summary.throughput.window_s = round(run.duration_s or summary.throughput.window_s or 0, 6) or None
    summary.breakdown.parts = {name: Slice() for name in summary.breakdown.parts}
    summary.generator.send_lag_ms = summary.generator.held_ms = Spread()
    summary.targets = [_settled(own, summary, run) for own in summary.targets]
    if run.held_back:
        _withhold_latency_passes(summary.targets, run.held_back)
    summary.warnings += [*_caveats(run, part.calls), *declare(summary.targets, summary.declared)]
    mark_close(summary.targets, manifest.margin)
    summary.verdict = overall(summary.targets)
    summary.exit_code = exit_code_of(summary.verdict) if summary.requests.ok else 4 if summary.requests.failed else 3
    summary.disclosure |= _disclosure(run, summary, part.calls)
    return summary, part if len(table) else None


def _withhold_latency_passes(judgements: Sequence[Judgement], reason: str) -> None:
    for judgement in judgements:
        if judgement.verdict is Verdict.PASS and Target.parse(judgement.full_name).metric in LATENCIES:
            judgement.withhold(reason)


def _from_totals(summary: Summary, run: Imported, empty: Sample) -> None:
    ok, requests, tokens = run.ok or 0, summary.requests, summary.tokens
    requests.ok, requests.failed, requests.sent = ok, run.failed, None if run.failed is None else ok + run.failed
    requests.cancelled = run.cancelled
    given, made = (run.lengths.get(side, {}).get("mean") for side in ("input", "output"))
    tokens.input, tokens.output = (None if mean is None else round(mean * ok) for mean in (given, made))
    tokens.per_request |= {"input": rounded(given), "output": rounded(made)}
    summary.warnings = [own for own in summary.warnings if own.code != "nothing_measured"]
    costs, prices, by_kind = empty.spending.costs, (empty.spending.prices or {}).get(None), None
    longest = run.lengths.get("input", {}).get("max", math.inf)
    if prices and any(0 <= rates.above_input < longest for rates in prices.rates):
        summary.warnings.append(Notice("imported", "Tiered prices need each request's length, which a summary lacks."))
    elif prices and given is not None and made is not None:
        by_kind = {kind: float(usd) for kind, usd in prices.itemised(empty.manifest.started_unix, given, made).items()}
    rate = run.per_s.get("requests")
    month = Month.of(costs, rate, rate, by_kind)
    if not ok or not month or not (costs.prices_a_replica if costs.pay_for == "replicas" else by_kind):
        return
    summary.bill = bill_of(month, "stated" if costs.monthly_requests else "measured", rate)
    total = month.total(costs.pay_for) / month.requests * ok
    summary.cost_usd = Cost(
        total=rounded(total),
        per_request=per(total, ok),
        prices=prices.entry if prices and costs.pay_for == "tokens" else "your replicas' costs",
        per_million_tokens=per(total, ((given or 0) + (made or 0)) * ok / 1e6),
        per_million_output_tokens=per(total, (made or 0) * ok / 1e6),
        month=rounded(month.total(costs.pay_for)),
    )


def _settled(judgement: Judgement, summary: Summary, run: Imported) -> Judgement:
    """For a target that the records could not judge."""
    if judgement.measured is not None and not judgement.declared:
        return judgement
    target, failed, sent = Target.parse(judgement.full_name), summary.requests.failed, summary.requests.sent
    result = unjudged(target, "the file does not hold it")
    if target.metric == "cost" and summary.cost_usd.total is None and "price" in (judgement.note or ""):
        result.note = judgement.note
    if target.figure == "errors" and failed is not None and sent:
        result.measured, result.low, result.high = intervals.share_interval(np.arange(sent) < failed)
        result.low, result.high = (result.measured,) * 2 if as_observed(target) else (result.low, result.high)
        result.note = None
    elif (value := stated_figure(summary, target)) is not None:
        result.measured, side = value, "within" if target.admits(value) else "past"
        result.note = f"the file's figure is {side} the limit, but it has no values to give an interval"
        if as_observed(target):
            result.low, result.high, result.note = value, value, None
    if result.low is not None and result.high is not None and target.admits(result.low) == target.admits(result.high):
        result.verdict = Verdict.PASS if target.admits(result.low) else Verdict.FAIL
    if result.verdict is Verdict.FAIL:
        result.cause = "unexplained"
        result.next_step = "A summary shows no cause. Save the tool's records too, or measure with `trilemma bench`."
    if run.flaw and result.measured is not None and result.verdict is not Verdict.FAIL:
        result.withhold(run.flaw)
    return result


def _caveats(run: Imported, sample: Sample) -> list[Notice]:
    notes = []
    if run.records and not len(sample.table) and not run.flaw:
        notes.append(f"Its {len(run.records):,} records do not match its summary's counts, so they are not used.")
    if run.failed is None and not len(sample.table):
        notes.append("It does not say how many requests failed.")
    if run.cancelled and not len(sample.table):
        notes.append(
            f"Its figures leave out {counted(run.cancelled, 'request')} that had not ended, often the slowest."
        )
    if empty := int((sample.table["output_tokens"][sample.ok] == 0).sum()):
        notes.append(f"{empty:,} of its successes had no output tokens; `trilemma bench` counts those as failures.")
    return [Notice("imported", note) for note in notes]


def _disclosure(run: Imported, summary: Summary, sample: Sample) -> dict[str, Fact]:
    rule = "interpolated between ranks" if run.interpolates else "the value at a rank"
    ours = summary.disclosure["percentiles"].value
    stated = f"the file's own where it states them ({rule})" + f"; others, {ours}" * bool(len(sample.table))
    window_s, requests = summary.throughput.window_s, summary.requests
    known = {
        "percentiles": stated if run.stated else ours,
        "arrival": f"{run.arrival or 'open loop'}, {run.rate:.6g} requests/s"
        if run.rate
        else run.varying_load or (run.concurrency and "closed loop"),
        "concurrency": run.concurrency and f"{run.concurrency:,} at a time",
        "warmup": requests.warmup and counted(requests.warmup, "request"),
        "window": f"{format_number(window_s or 0)} s, " * bool(window_s)
        + counted(requests.sent or requests.ok, "request"),
    }
    if sample.is_timed and len(sample.table):
        known["concurrency"] = summary.disclosure["concurrency"].value.removeprefix("not limited; ")
    return {name: Fact(str(value), "run") if value else NOT_DISCLOSED for name, value in known.items()}


def figures_for_a_fit(run: Imported, summary: Summary, table: Table) -> tuple[str, dict[str, float]]:
    """Its pattern of arrivals, and a row of a table of load levels."""
    row: dict[str, float | None] = {
        f"{metric}_{name}_ms": getattr(summary.latency_ms[metric], name)
        for metric in ("ttft", "tpot", "e2e")
        for name in ("mean", "p50", "p90", "p95", "p99")
    }
    for side in ("input", "output"):
        counts = table[f"{side}_tokens"][table.ended_with(None) & (table[f"{side}_tokens"] >= 0)]
        own = (
            {"mean": counts.mean(), "min": counts.min(), "max": counts.max(), "std": counts.std()}
            if len(counts)
            else {}
        )
        row |= {f"{side}_{name}": value for name, value in (run.lengths.get(side, {}) | own).items() if name[0] != "p"}
    row |= {
        "offered_rps": run.rate,
        "sent_rps": run.per_s.get("sent"),
        "achieved_rps": summary.throughput.requests.per_s,
    }
    row["client_max_concurrency"] = run.concurrency
    row["concurrency_mean"] = run.mean_in_flight
    row |= {"duration_s": run.duration_s, "completed": summary.requests.ok, "errored": summary.requests.failed}
    row["incomplete"] = run.cancelled
    row["most_in_flight"] = run.most_in_flight
    return run.arrival or "closed" * bool(run.concurrency), {k: float(v) for k, v in row.items() if v is not None}
