"""The status page: the usual report of the last minutes, below the state of the gateway. It runs as a process."""

import sys
from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np
from rich.text import Text

from trilemma.analysis.targets import TENANT_PREFIX, Target
from trilemma.gateway.telemetry.metrics import (
    AccountStatus,
    GatewayStatus,
    StatusSnapshot,
    TenantStatus,
    read_snapshot,
    write_pages,
)
from trilemma.judge.advice import advise
from trilemma.judge.parts import Part
from trilemma.judge.summary import Summary, part_of, summary_of
from trilemma.records.jsonl import Timeline
from trilemma.records.manifest import Notice, RunEnding
from trilemma.records.record import Phase, Record
from trilemma.records.storage import encode_document
from trilemma.records.table import RecordingGap, RecordingGapCause, Table
from trilemma.report.columns import labelled, table
from trilemma.report.names import when
from trilemma.report.pages.html import as_html
from trilemma.report.pages.page import Light, Page, Section
from trilemma.report.pages.run import run_page
from trilemma.units import counted, format_ms, format_share, format_usd

_MOST_OVERDUE = 0.05  # as a share of the requests that have ended
_MOST_TENANTS = 200
_decode = msgspec.json.Decoder(Record).decode_lines


def build_status_pages(snapshot: StatusSnapshot) -> tuple[bytes, bytes]:
    """Makes the page as HTML and as JSON."""
    live, manifest, records = snapshot.status, snapshot.manifest, list(_records(snapshot))
    summary: Summary | None = None
    page = Page(
        kind="", subject="", facts=[], light=Light.NONE, word="No traffic", sentence="No request has ended yet."
    )
    if any(record.phase is Phase.MEASURE for record in records):
        used = {record.segment for record in records}
        manifest.segments = [entry for entry in manifest.segments if entry.name in used]
        summary, part = _judged(snapshot, Table.of(records))
        projections = _projected_months_usd(summary, part)
        for name, tenant in live.tenants.items():
            tenant.projected_month_usd = projections.get(name, 0.0)
        page = run_page(summary, part, Timeline())
        page.sentence = page.sentence.replace("In this run,", f"In the last {_length(snapshot)},")
    ended = manifest.started_unix + (manifest.window.duration_s or 0)
    page = replace(
        page,
        kind="Gateway",
        subject=page.subject or "no model yet",
        facts=[when(ended), f"the last {_length(snapshot)}"],
    )
    page.sections[:0] = _sections(live, _length(snapshot))
    page.warnings[:0] = _troubles(live)
    return as_html(page).encode(), encode_document({**msgspec.structs.asdict(live), "scoreboard": summary})


def _judged(snapshot: StatusSnapshot, records: Table) -> tuple[Summary, Part]:
    """Judges the window, with a gap from its oldest open request on.

    If many open requests have already lasted longer than any that ended, the service is stuck now, and nothing passes.
    """
    manifest = snapshot.manifest
    now_s = manifest.window.duration_s or 0.0
    manifest.stopped_s = now_s
    open_s = np.array(snapshot.open_unix) - manifest.started_unix
    longest_s = float(records["e2e_ms"].max()) / 1000
    overdue = int((now_s - open_s > longest_s).sum())
    is_stuck = overdue > _MOST_OVERDUE * len(records)
    open_s = open_s[open_s >= 0]
    if is_stuck:
        manifest.ending = RunEnding.UNFINISHED
    elif len(open_s):
        records.recording_gaps = [RecordingGap(float(open_s.min()), now_s, RecordingGapCause.UNFINISHED, len(open_s))]

    part = part_of(records, manifest, [Target.parse(text) for text in manifest.targets])
    part.only_tenants = _tenants_in_detail(part)
    summary = summary_of(part)
    if (active := sum(name is not None for name in records.tenants)) > len(summary.tenants):
        message = f"The scoreboard shows {len(summary.tenants):,} of {active:,} tenants; `trilemma report` shows all."
        summary.warnings.append(Notice("tenants_left_out", message))
    advise(summary.targets, part)
    for notice in summary.warnings:
        if notice.code == "run_incomplete":
            notice.message = _stuck(overdue) if is_stuck else _still_open(len(open_s), now_s - float(open_s.min()))
    return summary, part


def _tenants_in_detail(part: Part) -> set[str]:
    """Names the busiest tenants and those that have a target. A summary for each of thousands takes too long."""
    records = part.calls.table
    counts = np.bincount(records["tenant"].astype(np.int64))
    busiest = {records.tenants[code] for code in np.argsort(-counts, kind="stable")[:_MOST_TENANTS]}
    targeted = {str(target.segment).removeprefix(TENANT_PREFIX) for target in part.all_targets if target.is_a_tenants}
    return set(filter(None, busiest)) | targeted


def _projected_months_usd(summary: Summary, part: Part) -> dict[str | None, float | None]:
    """Projects a month's cost for each tenant with traffic. A gateway without tenants has one with an empty name."""
    sample = part.calls
    names = sample.table.tenants
    months: dict[str | None, float | None] = dict.fromkeys(names)
    if sample.cost is not None and summary.cost_usd.month is not None:
        codes = sample.table["tenant"][sample.in_window].astype(np.int64)
        costs = np.bincount(codes, sample.cost[sample.in_window], len(names))
        shares = costs / (costs.sum() or 1.0)
        months.update(zip(names, np.round(shares * summary.cost_usd.month, 6).tolist(), strict=True))
    months |= {name: tenant.bill_usd.month for name, tenant in summary.tenants.items()}
    months[""] = summary.cost_usd.month
    return months


def _records(snapshot: StatusSnapshot) -> Iterator[Record]:
    for origin_unix, lines in snapshot.blocks:
        for record in _decode(lines):
            record.start_s += origin_unix - snapshot.manifest.started_unix
            if record.start_s >= 0:
                yield record


def _length(snapshot: StatusSnapshot) -> str:
    seconds = snapshot.manifest.window.duration_s or 0
    return f"{seconds / 60:.0f} minutes" if seconds >= 120 else format_ms(seconds * 1000, 2)


def _still_open(count: int, oldest_s: float) -> str:
    return (
        f"Still open, and so not counted: {counted(count, 'request')}, the oldest for {format_ms(oldest_s * 1000, 2)}. "
        "A pass is about the time before that, or holds even if they all miss."
    )


def _stuck(count: int) -> str:
    return f"With {counted(count, 'request')} open for longer than any that ended, nothing passes yet."


def _troubles(live: GatewayStatus) -> Iterator[Notice]:
    if live.reload_error:
        yield Notice("reload_failed", f"The last reload failed, so the settings before it stand: {live.reload_error}")
    if live.valkey_up is False:
        yield Notice("valkey_down", "Valkey is down, so limits and budgets are not being shared.")
    if live.records_lost:
        yield Notice("records_missing", f"The disk was full or slow for {counted(live.records_lost, 'record')}.")


def _sections(live: GatewayStatus, length: str) -> list[Section]:
    tenants = [
        [name or "everyone", f"{own.in_flight:,}", f"{own.waiting:,}", *_spent(own), _usd(own.projected_month_usd)]
        for name, own in _tenants_listed(live)
    ]
    backends: list[list[Text | str]] = [
        [
            name,
            Text(own.state, {"up": "green", "untried": "dim"}.get(own.state, "red")),
            f"{own.in_flight:,}",
            f"{own.slots:,}" if own.slots else "no limit",
            f"{own.faults:,}",
        ]
        for pool in live.pools.values()
        for name, own in pool.backends.items()
    ]
    pools = [
        [name, f"{own.demand:,.1f}", f"{own.desired_replicas or ''}", *_spent(own)] for name, own in live.pools.items()
    ]
    ladders = [
        (name, f"{', '.join(own.steps) or 'not degraded'}; pressure {_pressure(own.pressure)}")
        for name, own in live.ladders.items()
    ]
    lead = f"Spending is by UTC. The run rate is a projection: a month at the pace of the last {length}."
    if len(tenants) < len(live.tenants):
        lead += f" These are the busiest {len(tenants):,} of {len(live.tenants):,}; /status.json has them all."
    headings = ["Tenant", "Open", "Waiting", "Spent today", "Spent this month", "Run rate, projected"]
    return [
        Section("Tenants", [*table(headings, tenants)], lead),
        Section(
            "Back ends",
            [
                *table(["Back end", "State", "In flight", "Slots", "Faults"], backends),
                *table(["Pool", "Demand, in slots", "Desired replicas", "Spent today", "Spent this month"], pools),
                *labelled(ladders),
            ],
        ),
    ]


def _tenants_listed(live: GatewayStatus) -> list[tuple[str, TenantStatus]]:
    tenants = list(live.tenants.items())
    if len(tenants) > _MOST_TENANTS:
        tenants.sort(key=lambda pair: (pair[1].in_flight, pair[1].projected_month_usd or 0.0), reverse=True)
    return tenants[:_MOST_TENANTS]


def _pressure(share: float | None) -> str:
    return "without bound" if share is None else format_share(share, 2)


def _usd(amount: float | None) -> str:
    return "unknown" if amount is None else format_usd(amount)


def _spent(money: AccountStatus) -> list[str]:
    return [
        _usd(usd) + (f" of {format_usd(money.budget_usd[period])}" if period in money.budget_usd else "")
        for period, usd in money.spent_usd.items()
    ]


if __name__ == "__main__":
    write_pages(sys.stdout.buffer, *build_status_pages(read_snapshot(sys.stdin.buffer)))
