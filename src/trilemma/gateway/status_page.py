"""Builds the status page: the gateway's current state, and below it the usual report of its last minutes.

This module runs as a process of its own, which `metrics.render_status_pages` starts. So its statistics never hold up a
token.
"""

import sys
from collections.abc import Iterator

import msgspec
import numpy as np

from trilemma.analysis.advice import explain_misses
from trilemma.analysis.run_view import RunView
from trilemma.analysis.summary import Summary, build_view, summarize_view
from trilemma.analysis.targets import TENANT_PREFIX, Target
from trilemma.gateway.metrics import (
    AccountStatus,
    GatewayStatus,
    StatusSnapshot,
    read_snapshot,
    write_pages,
)
from trilemma.records.manifest import Notice, RunEnding
from trilemma.records.record import Phase, Record
from trilemma.records.storage import encode_document
from trilemma.records.table import RecordingGap, RecordingGapCause, Table
from trilemma.report.document import (
    Cell,
    Color,
    DataTable,
    FactList,
    FactRow,
    ReportDocument,
    ReportSection,
    StyledText,
)
from trilemma.report.formats import render_html
from trilemma.report.run import build_run_document
from trilemma.report.targets import format_utc
from trilemma.units import counted, format_ms, format_share, format_usd

_MAX_OVERDUE_SHARE = 0.05  # of the requests that have ended
_MAX_LISTED_TENANTS = 200
_decode_lines = msgspec.json.Decoder(Record).decode_lines


def build_status_pages(snapshot: StatusSnapshot) -> tuple[bytes, bytes]:
    """Returns the page as HTML and as JSON."""
    status = snapshot.status
    manifest = snapshot.manifest
    window_s = manifest.window.duration_s or 0.0
    window = f"{window_s / 60:.0f} minutes" if window_s >= 120 else format_ms(window_s * 1000, 2)
    records = list(_read_records(snapshot))
    summary: Summary | None = None
    document = ReportDocument(verdict="No traffic", reason="No request has ended yet.")
    if any(record.phase is Phase.MEASURE for record in records):
        used_segments = {record.segment for record in records}
        manifest.segments = [entry for entry in manifest.segments if entry.name in used_segments]
        summary, view = _judge_window(snapshot, Table.from_records(records))
        projections = _project_months_usd(summary, view)
        for name, tenant in status.tenants.items():
            tenant.projected_month_usd = projections.get(name, 0.0)
        document = build_run_document(summary, view, opening=f"In the last {window}")
    document.kind = "Gateway"
    document.subject = document.subject or "no model yet"
    document.context = [format_utc(manifest.started_unix + window_s), f"the last {window}"]
    document.sections[:0] = [_build_tenants_section(status, window), _build_backends_section(status)]
    document.warnings[:0] = _list_warnings(status)
    return render_html(document).encode(), encode_document({**msgspec.structs.asdict(status), "scoreboard": summary})


def _judge_window(snapshot: StatusSnapshot, records: Table) -> tuple[Summary, RunView]:
    """Judges the window, with a gap from its oldest open request on.

    If many open requests have already lasted longer than any that ended, the service is stuck, and nothing passes.
    """
    manifest = snapshot.manifest
    now_s = manifest.window.duration_s or 0.0
    manifest.stopped_s = now_s
    open_s = np.array(snapshot.open_unix) - manifest.started_unix
    longest_s = float(records["e2e_ms"].max()) / 1000
    overdue = int((now_s - open_s > longest_s).sum())
    is_stuck = overdue > _MAX_OVERDUE_SHARE * len(records)
    open_s = open_s[open_s >= 0]
    if is_stuck:
        manifest.ending = RunEnding.UNFINISHED
    elif len(open_s):
        records.recording_gaps = [RecordingGap(float(open_s.min()), now_s, RecordingGapCause.UNFINISHED, len(open_s))]

    view = build_view(records, manifest, [Target.parse(text) for text in manifest.targets])
    view.only_tenants = _choose_detailed_tenants(view)
    summary = summarize_view(view)
    active = len([name for name in records.tenants if name is not None])
    if active > len(summary.tenants):
        message = f"The scoreboard shows {len(summary.tenants):,} of {active:,} tenants; `trilemma report` shows all."
        summary.warnings.append(Notice("tenants_left_out", message))
    explain_misses(summary.targets, view)
    for notice in summary.warnings:
        if notice.code == "run_incomplete" and is_stuck:
            notice.message = (
                f"With {counted(overdue, 'request')} open for longer than any that ended, nothing passes yet."
            )
        elif notice.code == "run_incomplete":
            notice.message = _describe_open(len(open_s), now_s - float(open_s.min()))
    return summary, view


def _choose_detailed_tenants(view: RunView) -> set[str]:
    """Returns the busiest tenants and those that have a target. A summary for each of thousands takes too long."""
    records = view.calls.table
    counts = np.bincount(records["tenant"].astype(np.int64))
    busiest = {records.tenants[code] for code in np.argsort(-counts, kind="stable")[:_MAX_LISTED_TENANTS]}
    targeted = {str(target.segment).removeprefix(TENANT_PREFIX) for target in view.all_targets if target.is_for_tenant}
    return set(filter(None, busiest)) | targeted


def _project_months_usd(summary: Summary, view: RunView) -> dict[str | None, float | None]:
    """Projects a month's cost for each tenant with traffic. A gateway without tenants has one with an empty name."""
    sample = view.calls
    names = sample.table.tenants
    months: dict[str | None, float | None] = dict.fromkeys(names)
    month = sample.run.spending.month
    if month is not None and sample.cost is not None and summary.cost_usd.month is not None:
        codes = sample.table["tenant"][sample.in_window].astype(np.int64)
        costs = np.bincount(codes, sample.cost[sample.in_window], len(names))
        requests = int(sample.run.in_window.sum())
        for name, cost_usd in zip(names, costs.tolist(), strict=True):
            months[name] = round(month.project(cost_usd, requests), 6)
    months |= {name: tenant.bill_usd.month for name, tenant in summary.tenants.items()}
    months[""] = summary.cost_usd.month
    return months


def _read_records(snapshot: StatusSnapshot) -> Iterator[Record]:
    """Yields the records that arrived in the window, with times that count from its start."""
    for origin_unix, lines in snapshot.blocks:
        for record in _decode_lines(lines):
            record.start_s += origin_unix - snapshot.manifest.started_unix
            if record.start_s >= 0:
                yield record


def _describe_open(count: int, oldest_s: float) -> str:
    return (
        f"Still open, and so not counted: {counted(count, 'request')}, the oldest for {format_ms(oldest_s * 1000, 2)}. "
        "A pass is about the time before that, or holds even if they all miss."
    )


def _list_warnings(status: GatewayStatus) -> Iterator[Notice]:
    if status.reload_error:
        yield Notice("reload_failed", f"The last reload failed, so the settings before it stand: {status.reload_error}")
    if status.valkey_up is False:
        yield Notice("valkey_down", "Valkey is down, so limits and budgets are not being shared.")
    if status.records_lost:
        yield Notice("records_missing", f"The disk was full or slow for {counted(status.records_lost, 'record')}.")


def _build_tenants_section(status: GatewayStatus, window: str) -> ReportSection:
    tenants = list(status.tenants.items())
    lead = f"Spending is by UTC. The run rate is a projection: a month at the pace of the last {window}."
    if len(tenants) > _MAX_LISTED_TENANTS:
        tenants.sort(key=lambda pair: (pair[1].in_flight, pair[1].projected_month_usd or 0.0), reverse=True)
        lead += f" These are the busiest {_MAX_LISTED_TENANTS:,} of {len(tenants):,}; /status.json has them all."
    rows = []
    for name, tenant in tenants[:_MAX_LISTED_TENANTS]:
        load = [f"{tenant.in_flight:,}", f"{tenant.waiting:,}"]
        rows.append([name or "everyone", *load, *_format_spending(tenant), _format_amount(tenant.projected_month_usd)])
    header = ["Tenant", "Open", "Waiting", "Spent today", "Spent this month", "Run rate, projected"]
    return ReportSection("Tenants", [DataTable(header, rows)], lead)


def _build_backends_section(status: GatewayStatus) -> ReportSection:
    backend_rows: list[list[Cell]] = []
    pool_rows = []
    for pool_name, pool in status.pools.items():
        pool_rows.append([pool_name, f"{pool.demand:,.1f}", str(pool.desired_replicas or ""), *_format_spending(pool)])
        for name, backend in pool.backends.items():
            slots = f"{backend.slots:,}" if backend.slots else "no limit"
            backend_rows.append(
                [name, _style_state(backend.state), f"{backend.in_flight:,}", slots, f"{backend.faults:,}"]
            )
    ladder_rows = []
    for name, ladder in status.ladders.items():
        pressure = "without bound" if ladder.pressure is None else format_share(ladder.pressure, 2)
        ladder_rows.append(FactRow(name, f"{', '.join(ladder.steps) or 'not degraded'}; pressure {pressure}"))
    return ReportSection(
        "Backends",
        [
            DataTable(["Backend", "State", "In flight", "Slots", "Faults"], backend_rows),
            DataTable(["Pool", "Demand, in slots", "Desired replicas", "Spent today", "Spent this month"], pool_rows),
            FactList(ladder_rows),
        ],
    )


def _style_state(state: str) -> StyledText:
    if state == "untried":
        return StyledText(state, dim=True)
    return StyledText(state, Color.GREEN if state == "up" else Color.RED)


def _format_amount(usd: float | None) -> str:
    return "unknown" if usd is None else format_usd(usd)


def _format_spending(account: AccountStatus) -> list[str]:
    """Returns a cell for each period, with its budget if it has one."""
    cells = []
    for period, spent_usd in account.spent_usd.items():
        cell = _format_amount(spent_usd)
        if period in account.budget_usd:
            cell += f" of {format_usd(account.budget_usd[period])}"
        cells.append(cell)
    return cells


if __name__ == "__main__":
    write_pages(sys.stdout.buffer, *build_status_pages(read_snapshot(sys.stdin.buffer)))
