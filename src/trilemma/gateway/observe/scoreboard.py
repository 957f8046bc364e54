"""The status page: the usual report of the last minutes, below the state of the gateway. It runs as a process."""

import sys
from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np
from rich.text import Text

from trilemma.gateway.observe.live import Live, Money
from trilemma.gateway.observe.status import Snapshot, read_snapshot, write_pages
from trilemma.judge.advice import advise
from trilemma.judge.parts import Part
from trilemma.judge.summary import Summary, part_of, summary_of
from trilemma.judge.targets import Target
from trilemma.records.documents import encoded
from trilemma.records.gaps import Cause, Gap
from trilemma.records.manifest import Ending, Notice
from trilemma.records.record import Phase, Record
from trilemma.records.table import Table
from trilemma.records.timeline import Timeline
from trilemma.report.columns import labelled, table
from trilemma.report.names import when
from trilemma.report.pages.html import as_html
from trilemma.report.pages.page import Light, Page, Section
from trilemma.report.pages.run import run_page
from trilemma.units import counted, format_ms, format_share, format_usd

_MOST_OVERDUE = 0.05  # as a share of the requests that have ended
_decode = msgspec.json.Decoder(Record).decode_lines


def pages_of(snapshot: Snapshot) -> tuple[bytes, bytes]:
    """Makes the page as HTML and as JSON."""
    live, manifest, records = snapshot.live, snapshot.manifest, list(_records(snapshot))
    summary: Summary | None = None
    page = Page(
        kind="", subject="", facts=[], light=Light.NONE, word="No traffic", sentence="No request has ended yet."
    )
    if any(record.phase is Phase.MEASURE for record in records):
        used = {record.segment for record in records}
        manifest.segments = [entry for entry in manifest.segments if entry.name in used]
        summary, part = _judged(snapshot, Table.of(records))
        for name, tenant in live.tenants.items():
            tenant.projected_month_usd = _projected_month_usd(summary, name)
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
    return as_html(page).encode(), encoded({**msgspec.structs.asdict(live), "scoreboard": summary})


def _judged(snapshot: Snapshot, records: Table) -> tuple[Summary, Part]:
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
        manifest.ending = Ending.UNFINISHED
    elif len(open_s):
        records.recording_gaps = [Gap(float(open_s.min()), now_s, Cause.UNFINISHED, len(open_s))]

    part = part_of(records, manifest, [Target.parse(text) for text in manifest.targets])
    summary = summary_of(part)
    advise(summary.targets, part)
    for notice in summary.warnings:
        if notice.code == "run_incomplete":
            notice.message = _stuck(overdue) if is_stuck else _still_open(len(open_s), now_s - float(open_s.min()))
    return summary, part


def _projected_month_usd(summary: Summary, tenant: str) -> float | None:
    if not tenant:
        return summary.cost_usd.month
    if tenant in summary.tenants:
        return summary.tenants[tenant].bill_usd.month
    return 0.0


def _records(snapshot: Snapshot) -> Iterator[Record]:
    for origin_unix, lines in snapshot.blocks:
        for record in _decode(lines):
            record.start_s += origin_unix - snapshot.manifest.started_unix
            if record.start_s >= 0:
                yield record


def _length(snapshot: Snapshot) -> str:
    seconds = snapshot.manifest.window.duration_s or 0
    return f"{seconds / 60:.0f} minutes" if seconds >= 120 else format_ms(seconds * 1000, 2)


def _still_open(count: int, oldest_s: float) -> str:
    return (
        f"Still open, and so not counted: {counted(count, 'request')}, the oldest for {format_ms(oldest_s * 1000, 2)}. "
        "A pass is about the time before that, or holds even if they all miss."
    )


def _stuck(count: int) -> str:
    return f"With {counted(count, 'request')} open for longer than any that ended, nothing passes yet."


def _troubles(live: Live) -> Iterator[Notice]:
    if live.reload_error:
        yield Notice("reload_failed", f"The last reload failed, so the settings before it stand: {live.reload_error}")
    if live.valkey_up is False:
        yield Notice("valkey_down", "Valkey is down, so limits and budgets are not being shared.")
    if live.records_lost:
        yield Notice("records_missing", f"The disk was full or slow for {counted(live.records_lost, 'record')}.")


def _sections(live: Live, length: str) -> list[Section]:
    tenants = [
        [name or "everyone", f"{own.in_flight:,}", f"{own.waiting:,}", *_spent(own), _usd(own.projected_month_usd)]
        for name, own in live.tenants.items()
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


def _pressure(share: float | None) -> str:
    return "without bound" if share is None else format_share(share, 2)


def _usd(amount: float | None) -> str:
    return "unknown" if amount is None else format_usd(amount)


def _spent(money: Money) -> list[str]:
    return [
        _usd(usd) + (f" of {format_usd(money.budget_usd[period])}" if period in money.budget_usd else "")
        for period, usd in money.spent_usd.items()
    ]


if __name__ == "__main__":
    write_pages(sys.stdout.buffer, *pages_of(read_snapshot(sys.stdin.buffer)))
