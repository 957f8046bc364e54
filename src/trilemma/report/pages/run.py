"""The page of a run: measured, imported or predicted."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from msgspec import UNSET
from rich.text import Text

from trilemma.judge.bill import MonthlyBill
from trilemma.judge.parts import Part
from trilemma.judge.summary import Summary
from trilemma.records.record import Failure
from trilemma.records.timeline import Timeline
from trilemma.report import accounts, money
from trilemma.report.columns import aside, columns, heading, labelled, table
from trilemma.report.names import when
from trilemma.report.pages import run_charts
from trilemma.report.pages.assistance import assistant_section
from trilemma.report.pages.charts import Chart, Line, Rule, Strip, Strips, linear, usd_label
from trilemma.report.pages.page import Light, Page, Section
from trilemma.report.pages.page import Part as PagePart
from trilemma.report.pages.tiles import BANNERS, overall_light, summary_tiles, verdict_sentence
from trilemma.report.scoreboard import latency_table, load_facts, origin_facts, quality_facts
from trilemma.report.traffic_tables import traffic_tables
from trilemma.text import printable
from trilemma.units import counted, format_number

_MESSAGES_SHOWN, _MOSTLY = 3, 0.98


def run_page(summary: Summary, part: Part | None, timeline: Timeline, *, predicted: bool = False) -> Page:
    tiles = summary_tiles(summary, "Range" if predicted else "95% interval")
    light, word = overall_light(summary.verdict, tiles)
    subject = subject_of(summary)
    page = Page(
        kind="Prediction" if predicted else "Load test" if summary.routes is UNSET else "Production traffic",
        subject=subject,
        facts=[
            summary.label or "",
            "" if predicted else when(summary.started_unix),
            summary.disclosure["window"].value,
        ],
        light=light,
        word=word,
        sentence=verdict_sentence(_opening(summary, subject), summary.targets, summary.verdict, would=predicted),
        banner="Simulated: predicted by a twin, and not measured." if predicted else BANNERS.get(summary.source, ""),
        tiles=tiles,
        warnings=summary.warnings,
        sections=list(_sections(summary, part, timeline)),
    )
    if not summary.requests.ok:
        nothing = "No request succeeded" if summary.exit_code == 4 else "Nothing was measured"
        page.light, page.word, page.sentence = Light.RED, "No result", f"{nothing}, so there is no verdict."
    elif summary.generator.saturated:
        page.light, page.word = Light.AMBER, "No verdict"
        page.sentence = "The load generator could not keep up, so these times include its own delay."
    return replace(page, broken=page.sentence if page.word in ("No result", "No verdict") else "")


def subject_of(summary: Summary) -> str:
    model = summary.disclosure["model"]
    return model.value if model.source != "none" else str(summary.settings.get("function") or "the service")


def _opening(summary: Summary, subject: str) -> str:
    settings, unit = summary.settings, "task" if summary.tasks else "request"
    if summary.bursts:
        factor = max(own.factor for own in summary.bursts)
        article = "an" if str(factor).startswith(("8", "11.", "18.")) else "a"
        return f"With {article} {factor:g}x burst, {subject}"
    if summary.stages:
        return (
            f"At up to {max(max(own.rate_from, own.rate_to) for own in summary.stages):g} {unit}s a second, {subject}"
        )
    if settings.get("trace"):
        return f"On the trace {settings['trace']}, {subject}"
    if rate := settings.get("rate"):
        return f"At {rate:.4g} {unit}{'s' * (rate != 1)} a second, {subject}"
    clients = settings.get("concurrency")
    return f"With {counted(clients, unit)} at a time, {subject}" if clients else f"In this run, {subject}"


def _sections(summary: Summary, part: Part | None, timeline: Timeline) -> Iterator[Section]:
    if summary.requests.ok:
        tails = list(run_charts.tail_charts(part)) if part else []
        lead = "How slow the slowest requests were. A line that passes under a target's dot meets it." * bool(tails)
        yield Section("Latency", [*tails, *latency_table(summary)], lead)
    if part:
        yield Section("Over time", list(run_charts.time_charts(part, timeline)))
        lead = "Each dot is one slice of the run. " + (
            "It had one load, so they differ only by chance; a sweep draws the whole curve."
            if part.is_steady
            else "A backlog keeps latency high after the rate has fallen."
        )
        yield Section("Latency against rate", list(run_charts.rate_charts(part)), lead)
        if strips := run_charts.request_strips(part):
            explained = (summary.breakdown.parts["unattributed"].share or 0) < _MOSTLY
            yield Section("Where a request's time goes", [strips, *accounts.time_split(summary) * explained])
    if summary.assistant:
        yield assistant_section(summary.assistant, part.calls if part else None)
    if summary.requests.ok:
        yield Section(
            "Segments" if summary.segments else "Parts of the traffic",
            [piece for block in traffic_tables(summary, with_assistant=False) for piece in block],
        )
        yield Section("Cost", _cost(summary))
    yield Section("Quality", _quality(summary))
    yield Section("Failures", [*_failures(summary, part), *_excused(summary)])
    facts = labelled([*load_facts(summary), *origin_facts(summary)])
    yield Section("Disclosure", [*accounts.disclosure(summary)[1:], *facts], "What was measured, on what, and how.")


def _cost(summary: Summary) -> list[PagePart]:
    parts: list[PagePart] = [*money.units_table(summary)]
    if bill := summary.bill:
        parts += [*bill_parts(bill), *money.shares_table(summary), *map(aside, bill.assumed)]
    return [*parts, *(money.billing_table(summary.billing_csv) if summary.billing_csv else ())]


def bill_parts(bill: MonthlyBill) -> list[PagePart]:
    lines = [
        Strip(line.name[:1].upper() + line.name[1:], f"{money.usd(line.month)}, {line.share:.0%}", [(0, line.month, 0)])
        for line in bill.lines
    ]
    charts: list[PagePart] = [Strips("A month's bill", None, lines)] if lines else []
    if bill.curve:
        ways = [
            Line(money.WAYS[way], [(own.monthly_requests, getattr(own, way)) for own in bill.curve], number)
            for number, way in enumerate(money.WAYS)
        ]
        x = linear([bill.curve[-1].monthly_requests], exact=True)
        y = linear((usd for line in ways for _, usd in line.points), usd_label)
        here = Rule(bill.monthly_requests, "your traffic", upright=True, style="mark")
        charts.append(
            Chart(
                "Hosting against the API", "Requests a month", x, y, ways, [here], caption=money.break_even(bill) or ""
            )
        )
    return [*charts, *money.what_if_table(bill)]


def _quality(summary: Summary) -> list[PagePart]:
    if (quality := summary.quality) is None:
        return []
    rows = [
        [printable(f"{own.segment}: " * bool(own.segment) + f"line {own.line}"), f"{own.score:.0%}"]
        for own in quality.missed_cases
    ]
    return [*labelled(quality_facts(summary)), *table(["The worst cases", "Right"], rows)]


def _excused(summary: Summary) -> list[PagePart]:
    """Lists the requests of a gateway that are not the service's failures."""
    counts = {
        "Over their tenant's own limit": summary.requests.tenant_limited,
        "Rejected as invalid": summary.requests.client_faults,
    }
    rows = [[reason, f"{count:,}"] for reason, count in counts.items() if count]
    return [*table(["Not counted against the service", "Requests"], rows)]


def _failures(summary: Summary, part: Part | None) -> list[PagePart]:
    requests = summary.requests
    if not requests.failures:
        count = (
            "The file does not say how many"
            if requests.failed is None
            else f"{requests.failed or 'None'} of {requests.sent:,}"
        )
        return [Text(f"{count} requests failed.")]
    rows: list[Sequence[Text | str]] = [list(map(heading, ("Kind", "Requests", "Share", "After", "What was said")))]
    for kind, count_of in sorted(requests.failures.items(), key=lambda own: -own[1]):
        said, after = Counter[str](), ""
        if part:
            sample = part.calls
            said = sum((seen for (_, own), seen in sample.table.messages.items() if own == kind), said)
            after_ms = np.median(sample.table["e2e_ms"][sample.failed & sample.table.ended_with(Failure(kind))])
            after = f"{format_number(float(after_ms))} ms" * bool(after_ms)
        messages = " | ".join(printable(text[:300]) for text, _ in said.most_common(_MESSAGES_SHOWN))
        rows.append(
            [kind.replace("_", " "), f"{count_of:,}", f"{count_of / (requests.sent or 1):.1%}", after, messages]
        )
    return [*columns(rows)]
