"""Builds the tables that break a run down: by the parts of its traffic, by cost, and as rows of CSV."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from trilemma.analysis.run_view import BurstOutcome, RunView
from trilemma.analysis.sections import CostSummary, format_stage_rate
from trilemma.analysis.statistics import Distribution
from trilemma.analysis.summary import GroupSummary, Summary
from trilemma.analysis.targets import LATENCIES
from trilemma.pricing.invoice import Reconciliation
from trilemma.pricing.monthly import MonthlyBill
from trilemma.records.manifest import RateStage, StoredSettings
from trilemma.records.record import AssistantOutcome, Failure, Phase
from trilemma.report.charts import linear_axis, usd_label, vertical_marker, y_values
from trilemma.report.document import (
    FOOTNOTE_MARK,
    BarChart,
    BarRow,
    Block,
    Cell,
    ChartSeries,
    DataTable,
    FactList,
    FactRow,
    LineChart,
    Paragraph,
    ReportSection,
    StyledText,
)
from trilemma.report.formats import CsvRow, render_csv_batches
from trilemma.report.targets import (
    capitalize,
    count_or_blank,
    format_rate,
    list_assumptions,
    ms_or_blank,
    usd_or_blank,
    verdict_cell,
)
from trilemma.units import counted, format_count, format_ms, format_number, format_share, format_usd

TOO_FEW_VALUES = "Too few values for this percentile: it is the largest."

_GROUP_COLUMNS = ("Ok", "Failed", "In", "Out", "TTFT p50", "TTFT p95", "E2E p50", "E2E p95", "Mean cost")
_DETAIL_GROUP_COLUMNS = ("In", "Out", "E2E p50", "Mean cost", "Over own limit", "Invalid")
_MIN_VALUES_FOR_P95 = 20
_MAX_SHORT_ROWS = 8
_MAX_POSITIONS = 12
_MAX_TENANTS = 50
_PAYMENT_NAMES = {"tokens": "By the token", "replicas": "On your replicas"}
_CSV_BATCH_ROWS = 10_000
_CSV_STATISTICS = ("mean", "p50", "p90", "p95", "p99", "p999", "max", "tm50", "tm90", "tm99")
_CSV_RECORD_COLUMNS = (
    *("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens", "tokens_estimated", "turn", "step"),
    *("send_lag_ms", "held_ms", "retries", "case", "score"),
)
_CSV_GENERATOR_COLUMNS = ("send_lag_ms", "held_ms", "retries")  # which another tool's file does not have


# The parts of the traffic


def build_traffic_section(summary: Summary) -> ReportSection:
    """Returns a run's figures by segment, route, tenant, task, stage, burst and cold start."""
    blocks = list(_traffic_blocks(summary)) if summary.requests.ok else []
    return ReportSection("Segments" if summary.segments else "Parts of the traffic", blocks)


def _traffic_blocks(summary: Summary) -> Iterator[Block]:
    rows = [[name, *_call_cells(segment), verdict_cell(segment.verdict)] for name, segment in summary.segments.items()]
    yield _group_table("Segment", rows, ["Verdict"])

    if summary.routes:
        yield _group_table("Route", [[name, *_group_cells(route)] for name, route in summary.routes.items()])
        rows = []
        for name, tenant in summary.tenants.items():
            excused = [count_or_blank(count or None) for count in (tenant.tenant_limited, tenant.client_faults)]
            rows.append([name, *_group_cells(tenant), *excused, verdict_cell(tenant.verdict)])
        yield _group_table("Tenant", rows, ["Over own limit", "Invalid", "Verdict"])

    for name, segment in summary.segments.items() or [("", summary)]:
        yield from _task_table(f"Tasks of {name}" if name else "Tasks", segment)

    rows = []
    for stage in summary.stages:
        rate = format_stage_rate(RateStage(0, 0, stage.rate_from, stage.rate_to))
        name = f"{stage.start_s:g} to {stage.end_s:g} s, at {rate} req/s"
        rows.append([name, *_group_cells(stage), verdict_cell(stage.verdict)])
    # Where the stages are those of a burst, the burst's sentence sums them up.
    yield _group_table("Stage", rows, ["Verdict"], detail=bool(summary.bursts))
    yield FactList([FactRow("Burst", describe_burst(burst)) for burst in summary.bursts])
    yield from _cold_start_table(summary)


def describe_burst(burst: BurstOutcome) -> str:
    """Returns whether the targets held in a burst, and when the service recovered."""
    opening = f"{burst.factor:g}x from {burst.start_s:g} to {burst.end_s:g} s"
    if not burst.requests:
        return f"{opening}: no request was sent in it"
    if burst.degraded_s is None:
        return f"{opening}: with a latency or errors target, this says how long it was missed"
    if not burst.missed:
        return f"{opening}: no target was missed for any stretch, over {counted(burst.requests, 'request')}"
    missed = f"targets missed for {format_number(burst.degraded_s)} s, from {format_number(burst.missed[0][0])} s"
    if burst.missed_before:
        missed += " (and before the burst too)"
    if burst.recovered_at_s is None:
        return f"{opening}: {missed}; no recovery was seen before the window ended"
    after = f"{format_number(burst.recovery_s)} s after it ended" if burst.recovery_s else "before it ended"
    return f"{opening}: {missed}; recovered at {format_number(burst.recovered_at_s)} s, {after}"


def _task_table(title: str, summary: Summary) -> Iterator[DataTable]:
    if not summary.tasks or not summary.turns:
        return
    rows: list[list[Cell]] = [
        ["Task", *_group_cells(summary.tasks)],
        ["Turn", *_group_cells(summary.turns)],
        *_position_rows("turn", summary.turns.by_turn),
        ["Call", *_call_cells(summary)],
        *_position_rows("step", summary.turns.by_step),
    ]
    yield DataTable(
        [title, *_GROUP_COLUMNS],
        rows,
        notes=[Paragraph("A turn includes its tool time. A task is its turns, without think time.", dim=True)],
        footnote=TOO_FEW_VALUES,
        detail_columns=_DETAIL_GROUP_COLUMNS,
        detail_rows=[position for position, row in enumerate(rows) if isinstance(row[0], StyledText)],
    )


def _position_rows(noun: str, groups: Sequence[GroupSummary]) -> Iterator[list[Cell]]:
    """Yields an indented row for each of the first turns or steps, and for the last."""
    if len(groups) < 2:
        return
    for number, group in enumerate(groups, 1):
        if number < _MAX_POSITIONS or number == len(groups):
            yield [StyledText(f"{noun} {number}", prefix="  "), *_group_cells(group)]


def _cold_start_table(summary: Summary) -> Iterator[DataTable]:
    cold = summary.cold_starts
    if not cold:
        return
    notes = []
    load_ms = cold.breakdown.parts["load"].p50_ms
    if load_ms is not None:
        notes.append(f"The server reports a median {format_ms(load_ms)} of that for loading the model.")
    if cold.opening_request_ms is not None:
        notes.append(f"The run's very first request took {format_ms(cold.opening_request_ms)}.")
    name = "cold" if cold.idle_s is None else f"after {format_ms(cold.idle_s * 1000)} idle"
    yield _group_table("Cold starts", [[name, *_group_cells(cold)], ["under load", *_call_cells(summary)]], notes=notes)


def _group_table(
    title: str,
    rows: Sequence[Sequence[Cell]],
    more_columns: Sequence[str] = (),
    *,
    notes: Sequence[str] = (),
    detail: bool = False,
) -> DataTable:
    return DataTable(
        [title, *_GROUP_COLUMNS, *more_columns],
        rows,
        notes=[Paragraph(note, dim=True) for note in notes],
        footnote=TOO_FEW_VALUES,
        detail=detail,
        detail_columns=_DETAIL_GROUP_COLUMNS,
        detail_rows=range(_MAX_SHORT_ROWS, len(rows)),
    )


def _group_cells(group: GroupSummary) -> list[Cell]:
    counts = (group.ok, group.failed, group.input_tokens, group.output_tokens)
    return _cells(counts, group.latency_ms, group.cost_usd.mean)


def _call_cells(summary: Summary) -> list[Cell]:
    tokens = summary.tokens.per_request
    counts = (summary.requests.ok, summary.requests.failed, tokens["input"], tokens["output"])
    return _cells(counts, summary.latency_ms, summary.cost_usd.per_request)


def _cells(
    counts: Iterable[float | None], latency_ms: Mapping[str, Distribution], mean_usd: float | None
) -> list[Cell]:
    """Returns the cells under `_GROUP_COLUMNS`."""
    cells: list[Cell] = list(map(count_or_blank, counts))
    for distribution in (latency_ms["ttft"], latency_ms["e2e"]):
        p95 = ms_or_blank(distribution.p95)
        if p95 and (distribution.count or 0) < _MIN_VALUES_FOR_P95:
            p95 += FOOTNOTE_MARK
        cells += [ms_or_blank(distribution.p50), p95]
    return [*cells, usd_or_blank(mean_usd)]


# Cost


def build_cost_section(summary: Summary) -> ReportSection:
    """Returns the unit costs, the monthly bill, the other way of paying, and a provider's own bill."""
    blocks: list[Block] = [FactList(list(_cost_facts(summary)))]
    if bill := summary.bill:
        # Whoever gives more than token prices wants to know what the bill rests on.
        is_wanted = bill.volume == "stated" or bill.alternative is not None or any(line.fixed for line in bill.lines)
        blocks += [
            *_bill_charts(bill),
            _bill_table(bill),
            _what_if_table(bill),
            Paragraph(_describe_break_even(bill), detail=not is_wanted),
            list_assumptions(bill.assumed, detail=not is_wanted),
        ]
    if bill or summary.tenants:
        blocks.append(_allocation_table(summary))
    if summary.billing_csv:
        blocks += _reconciliation_blocks(summary.billing_csv)
    return ReportSection("Cost", blocks)


def _cost_facts(summary: Summary) -> Iterator[FactRow]:
    cost = summary.cost_usd
    if cost.total is None or not (cost.spent or summary.requests.ok):
        if summary.requests.ok:
            yield FactRow("Cost", f"unknown: {_why_cost_is_unknown(summary)}")
        return

    def listed(amounts: Mapping[str, float | None]) -> str:
        return ", ".join(f"{format_usd(usd)} {per}" for per, usd in amounts.items() if usd is not None)

    judges_requests = any(judgment.unit == "ms" for judgment in summary.targets) or summary.quality
    differs = judges_requests and cost.per_good_request != cost.per_request
    units = {
        "a task": cost.per_task,
        "a request that met its target": cost.per_good_request if differs else None,
        "a million tokens": cost.per_million_tokens,
        "a million output tokens": cost.per_million_output_tokens,
    }
    totals = {"a request": cost.per_request, "in the window": cost.total, "spent in all": cost.spent}
    yield FactRow("Cost", listed(totals))
    if listed(units):
        yield FactRow("", listed(units), detail=True)
    if summary.bill:
        with_failures = ", counting those that fail" if summary.requests.failed else ""
        yield FactRow("", _describe_month(summary.bill) + with_failures)
    if cost.prices:
        yield FactRow("", f"at {cost.prices}")


def _why_cost_is_unknown(summary: Summary) -> str:
    if summary.tokens.input is None:
        return "no tokens were counted"
    fix = "give --price-input and --price-output, or --price-replica-hour"
    if summary.throughput.requests.per_s is None:
        fix += "; fixed costs also need --monthly-requests, since the file has no rate"
    return fix


def _describe_month(bill: MonthlyBill) -> str:
    text = f"{format_usd(bill.month)} a month for {format_count(bill.monthly_requests)} requests"
    if bill.replicas:
        text += f" on {counted(bill.replicas, 'replica')}"
    if bill.capacity_used is not None:
        text += f", at {format_share(bill.capacity_used, 2)} of capacity"
    return text


def _describe_break_even(bill: MonthlyBill) -> str:
    point = bill.break_even
    if point is None:
        return ""
    if point.monthly_requests is None:
        return "Self-hosting is never cheaper: even a fully used replica costs more than its tokens would."
    volume = f"{format_count(point.monthly_requests)} requests a month ({format_rate(point.requests_per_s or 0)})"
    text = f"Self-hosting is cheaper than the API from {volume}, on {counted(point.replicas or 1, 'replica')}"
    if not point.shown:
        text += ", if the replicas can serve that load, which was not measured"
    if point.always_from and point.always_from > point.monthly_requests:
        return f"{text}. Each added replica can make the API cheaper again, up to {format_count(point.always_from)}."
    return f"{text}."


def _bill_charts(bill: MonthlyBill) -> Iterator[Block]:
    rows = [
        BarRow(capitalize(line.name), f"{format_usd(line.month)}, {line.share:.0%}", [(0, line.month, 0)])
        for line in bill.lines
    ]
    yield BarChart("Monthly cost", linear_axis((line.month for line in bill.lines), exact=True), rows, shows_axis=False)
    if bill.curve:
        series = [
            ChartSeries(name, [(point.monthly_requests, getattr(point, payment)) for point in bill.curve], style)
            for style, (payment, name) in enumerate(_PAYMENT_NAMES.items())
        ]
        yield LineChart(
            title="Self-hosting against the API",
            x_title="Requests a month",
            x=linear_axis([bill.curve[-1].monthly_requests], exact=True),
            y=linear_axis(y_values(series), usd_label),
            series=series,
            reference_lines=[vertical_marker(bill.monthly_requests, "your traffic")],
        )


def _bill_table(bill: MonthlyBill) -> DataTable:
    def row(name: str, month_usd: float, share: str) -> list[str]:
        per_request_usd = month_usd / bill.monthly_requests if bill.monthly_requests else None
        return [name, format_usd(month_usd), usd_or_blank(per_request_usd), share]

    rows = [row(capitalize(line.name), line.month, f"{line.share:.1%}") for line in bill.lines]
    rows.append(row("Total", bill.month, ""))
    return DataTable(["The bill", "Per month", "Per request sent", "Share"], rows, detail=True)


def _what_if_table(bill: MonthlyBill) -> DataTable:
    other = bill.alternative
    rows = []
    for variant in bill.what_if:
        change = f"{variant.month / (bill.month or 1) - 1:+.0%}"
        name = variant.change.capitalize()
        rows.append([name, format_usd(variant.month), change, usd_or_blank(variant.alternative_month)])
    if rows:
        rows.insert(0, ["As it is", format_usd(bill.month), "", format_usd(other.month) if other else ""])
    header = ["Monthly cost if", _PAYMENT_NAMES[bill.pay_for], "Change", _PAYMENT_NAMES[other.pay_for] if other else ""]
    return DataTable(header, rows, detail=True)


def _allocation_table(summary: Summary) -> DataTable:
    """Returns each segment's and tenant's share of the cost."""

    def rows_for(name: str, ok: int, cost: CostSummary) -> list[list[str]]:
        amounts = (cost.per_request, cost.per_task, cost.per_good_request, cost.per_million_tokens, cost.month)
        return [] if cost.total is None else [[name, f"{ok:,}", *map(usd_or_blank, amounts)]]

    rows = []
    for name, segment in summary.segments.items():
        rows += rows_for(name, segment.requests.ok, segment.cost_usd)
    tenants = sorted(summary.tenants.items(), key=lambda pair: -(pair[1].bill_usd.total or 0))
    for name, tenant in tenants[:_MAX_TENANTS]:
        rows += rows_for(f"@{name}", tenant.ok, tenant.bill_usd)
    notes = []
    if len(tenants) > _MAX_TENANTS:
        notes.append(Paragraph(f"The {_MAX_TENANTS} most expensive of {len(tenants):,} tenants.", dim=True))
    title = "Segment or @tenant" if tenants else "Segment"
    header = [title, "Ok", "Per request", "Per task", "Per good one", "1M tokens", "Per month"]
    return DataTable(header, rows, notes=notes, detail=True)


def _reconciliation_blocks(reconciliation: Reconciliation) -> list[Block]:
    billed = reconciliation.billed
    counted_here = reconciliation.counted
    names = {"Requests": "requests", "Input tokens": "input", "Cached": "cached", "Output tokens": "output"}
    rows = [
        [name, count_or_blank(getattr(billed, field)), count_or_blank(getattr(counted_here, field))]
        for name, field in names.items()
        if getattr(billed, field) is not None
    ]
    rows.append(["Cost", usd_or_blank(billed.usd), usd_or_blank(counted_here.usd)])
    source = f"{reconciliation.file}: {counted(reconciliation.rows, 'row')}"
    if reconciliation.period:
        source += f", {reconciliation.period}"
    facts = [FactRow("Finding", reconciliation.message), FactRow("File", source)]
    facts += [FactRow("", note) for note in reconciliation.notes]
    return [DataTable(["The provider's bill", "Billed", "This run"], rows), FactList(facts)]


# CSV


def run_csv_rows(summary: Summary) -> list[CsvRow]:
    """Returns a row for the run, each segment and each tenant. The run's has the columns that `trilemma fit` reads."""
    rows = [_summary_row("run", summary.run or "", summary)]
    rows += [_summary_row("segment", name, segment) for name, segment in summary.segments.items()]
    for name, tenant in summary.tenants.items():
        row = {
            "scope": "tenant",
            "name": name,
            "verdict": tenant.verdict,
            "completed": tenant.ok,
            "errored": tenant.failed,
            "input_mean": tenant.input_tokens,
            "output_mean": tenant.output_tokens,
        }
        rows.append(row | latency_csv_columns(tenant.latency_ms) | _cost_columns(tenant.bill_usd))
    return rows


def _summary_row(scope: str, name: str, summary: Summary) -> CsvRow:
    load = summary.settings if scope == "run" else StoredSettings()  # a segment has no load of its own
    return {
        "scope": scope,
        "name": name,
        "source": summary.source,
        "model": summary.settings.model,
        "verdict": summary.verdict,
        "arrival": load.arrival or ("closed" if load.concurrency else None),
        "offered_rps": load.rate,
        "concurrency": load.concurrency,
        "achieved_rps": summary.throughput.requests.per_s,
        "output_tokens_per_s": summary.throughput.output_tokens.per_s,
        "duration_s": summary.throughput.window_s,
        "completed": summary.requests.ok,
        "errored": summary.requests.failed,
        "input_mean": summary.tokens.per_request["input"],
        "output_mean": summary.tokens.per_request["output"],
        **latency_csv_columns(summary.latency_ms),
        **_cost_columns(summary.cost_usd),
        "quality": summary.quality.score if summary.quality else None,
    }


def latency_csv_columns(latency_ms: Mapping[str, Distribution]) -> CsvRow:
    """Returns a column such as ttft_p95_ms for each metric and statistic."""
    return {
        f"{metric}_{statistic}_ms": getattr(distribution, statistic)
        for metric, distribution in latency_ms.items()
        for statistic in _CSV_STATISTICS
    }


def _cost_columns(cost: CostSummary) -> CsvRow:
    return {f"usd_{name}": usd for name, usd in msgspec.structs.asdict(cost).items() if name != "prices"}


def render_requests_csv(run: RunView) -> Iterator[bytes]:
    """Yields a CSV file with a row for each request, in the order of their starts."""
    sample = run.calls
    table = sample.table
    numbers = {"index": table["index"], "start_s": table["start_s"]}
    for metric in LATENCIES:
        numbers["longest_gap_ms" if metric == "itl" else f"{metric}_ms"] = sample.per_request(metric)
    numbers["cost_usd"] = sample.per_request("cost")
    omitted = _CSV_GENERATOR_COLUMNS if sample.manifest.source == "imported" else ()
    numbers |= {name: table[name] for name in _CSV_RECORD_COLUMNS if name in table.columns and name not in omitted}

    # The table holds these columns as codes, which index their labels.
    labels: dict[str, Sequence[str | None]] = {
        "phase": list(Phase),
        "error": [None, *Failure],
        "segment": table.segments or [None],
        "tenant": table.tenants or [None],
        "error_message": table.error_texts or [None],
    }
    if sample.manifest.gateway:
        numbers["client_fault"] = table["client_fault"]
        labels["route"] = table.routes
    if "outcome" in table.columns:
        labels["outcome"] = [None, *AssistantOutcome]

    def batch(rows: slice) -> Iterable[Sequence[Any]]:
        columns = [values[rows].tolist() for values in numbers.values()]
        for name, column_labels in labels.items():
            codes = np.nan_to_num(table[name][rows]) if name in table.columns else np.zeros(len(columns[0]))
            columns.append([column_labels[int(code)] for code in codes.tolist()])
        return zip(*columns, strict=True)

    batches = (batch(slice(start, start + _CSV_BATCH_ROWS)) for start in range(0, len(table), _CSV_BATCH_ROWS))
    return render_csv_batches([*numbers, *labels], batches)
