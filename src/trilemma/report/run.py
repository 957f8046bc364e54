"""Builds the report of one run, whether measured, imported or served by the gateway, and that of a dry run."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
from msgspec import UNSET

from trilemma.analysis.run_view import RunView
from trilemma.analysis.sections import Consumption, ResourceSummary, ServerSummary, describe_gap
from trilemma.analysis.statistics import PERCENTILES, TRIMMED_MEANS, Distribution
from trilemma.analysis.summary import Summary, ThroughputRate
from trilemma.analysis.verdict import EXIT_NO_SUCCESS
from trilemma.loadgen.plan import RequestsAndCost, RunForecast
from trilemma.records.manifest import NOT_DISCLOSED, DisclosedFact, StoredSettings
from trilemma.records.reading import Timeline
from trilemma.records.record import Failure
from trilemma.report import charts
from trilemma.report.assistant import build_assistant_section
from trilemma.report.document import (
    FOOTNOTE_MARK,
    Block,
    Cell,
    Color,
    DataTable,
    FactList,
    FactRow,
    KeyFigure,
    Paragraph,
    ReportDocument,
    ReportSection,
    StyledText,
)
from trilemma.report.run_tables import TOO_FEW_VALUES, build_cost_section, build_traffic_section
from trilemma.report.targets import (
    LATENCY_NAMES,
    SOURCE_BANNERS,
    UNKNOWN,
    build_declared_figures,
    build_other_figures,
    build_target_figures,
    count_targets,
    describe_verdict,
    format_rate,
    format_utc,
    label_verdict,
)
from trilemma.units import counted, format_bytes, format_ms, format_number, format_share, format_usd

_LATENCY_STATISTICS = ("mean", *PERCENTILES, "max", *TRIMMED_MEANS)
_MAX_GAPS = 5
_MAX_ERROR_MESSAGES = 3
_MAX_MESSAGE_LENGTH = 300
_TIME_PARTS = {
    "held": "Client-side wait",
    "connect": "Connect",
    "tls": "TLS",
    "network": "Network round trip",
    "queue": "Server's queue",
    "load": "Loading the model",
    "prefill": "Prefill",
    "decode": "Decode",
    "server_other": "Server, not split",
    "unattributed": "Unattributed",
}
_FACT_SOURCES = {"server": "from the server", "machine": "from this machine", "user": "as stated"}


def build_run_document(
    summary: Summary, view: RunView | None = None, timeline: Timeline | None = None, *, opening: str = ""
) -> ReportDocument:
    """Returns the report of a run. It has charts only if it is given the run's records, as `view`.

    `opening` replaces the description of the load that starts the summary, as in "In the last 5 minutes".
    """
    document = start_run_document(summary, opening=opening)
    document.sections = [
        build_latency_section(summary, view),
        build_over_time_section(view, Timeline() if timeline is None else timeline),
        build_by_rate_section(view),
        *build_result_sections(summary, view),
        build_disclosure_section(summary),
    ]
    return document


def start_run_document(summary: Summary, *, opening: str = "", predicted: bool = False) -> ReportDocument:
    """Returns a run's document with its verdict, key figures and warnings, and no sections."""
    subject = run_subject(summary)
    figures = _build_figures(summary)
    verdict, color = label_verdict(summary.verdict, figures)
    document = ReportDocument(
        kind="Load test" if summary.routes is UNSET else "Production traffic",
        subject=subject,
        context=[
            summary.label or "",
            "" if predicted else format_utc(summary.started_unix),
            summary.disclosure["window"].value,
        ],
        verdict=verdict,
        color=color,
        banner=SOURCE_BANNERS.get(summary.source, ""),
        figures=figures,
        warnings=list(summary.warnings),
    )
    if not summary.requests.ok:
        all_failed = summary.exit_code == EXIT_NO_SUCCESS
        document.verdict = "No result"
        document.color = Color.RED
        document.reason = "no request succeeded" if all_failed else "nothing was measured"
        document.summary = document.error = f"{document.reason.capitalize()}, so there is no verdict."
        for figure in figures:
            figure.detail |= all_failed
    elif summary.generator.saturated:
        document.verdict = "No verdict"
        document.color = Color.AMBER
        document.reason = "the load generator could not keep up"
        document.summary = document.error = (
            "The load generator could not keep up, so these times include its own delay."
        )
    else:
        document.reason = "for a verdict, add an SLO such as --target 'ttft.p95<1.5s'"
        if summary.verdict is not None:
            document.reason = count_targets(summary.targets, summary.verdict)
        under_load = f"{opening or _describe_load(summary)}, {subject}"
        document.summary = describe_verdict(under_load, summary.targets, summary.verdict, predicted=predicted)
    return document


def run_subject(summary: Summary) -> str:
    """Returns what was measured: the model, or else the function."""
    model = summary.disclosure["model"]
    return model.value if model.source != "none" else summary.settings.function or "the service"


def _describe_load(summary: Summary) -> str:
    settings = summary.settings
    unit = "task" if summary.tasks else "request"
    if summary.bursts:
        factor = max(burst.factor for burst in summary.bursts)
        article = "an" if str(factor).startswith(("8", "11.", "18.")) else "a"
        return f"With {article} {factor:g}x burst"
    if summary.stages:
        return f"At up to {max(max(stage.rate_from, stage.rate_to) for stage in summary.stages):g} {unit}s a second"
    if settings.trace:
        return f"On the trace {settings.trace}"
    if rate := settings.rate:
        return f"At 1 {unit} a second" if rate == 1 else f"At {rate:.4g} {unit}s a second"
    clients = settings.concurrency
    return f"With {counted(clients, unit)} at a time" if clients else "In this run"


def _build_figures(summary: Summary) -> list[KeyFigure]:
    """Returns the targets, and the usual figures of each group that has no target."""
    targets = build_target_figures(summary.targets)
    groups_with_targets = {figure.group for figure in targets}
    quality = build_other_figures({"quality": summary.quality.score if summary.quality else None}, targets)
    usual = build_other_figures(summary.usual_figures())
    others = [figure for figure in usual if figure.group not in groups_with_targets]
    return [*targets, *quality, *others, *build_declared_figures(summary.declared, targets)]


def build_result_sections(summary: Summary, view: RunView | None) -> list[ReportSection]:
    """Returns the sections between a run's latency and its disclosure."""
    sections = [_time_breakdown_section(summary, view)]
    if summary.assistant:
        sections.append(build_assistant_section(summary.assistant, view.calls if view else None))
    return [
        *sections,
        build_traffic_section(summary),
        ReportSection("Throughput", [FactList(list(_load_facts(summary)))]),
        _quality_section(summary),
        build_cost_section(summary),
        _failures_section(summary, view),
    ]


# Latency


def build_latency_section(summary: Summary, view: RunView | None = None) -> ReportSection:
    """Returns the tail latency charts and the table of percentiles."""
    if not summary.requests.ok:
        return ReportSection("Latency", [])
    tail_charts = list(charts.tail_latency_charts(view)) if view else []
    lead = "How slow the slowest requests were. A line that passes under a target's dot meets it."
    return ReportSection("Latency", [*tail_charts, _latency_table(summary)], lead if tail_charts else "")


def _latency_table(summary: Summary) -> DataTable:
    latencies = summary.latency_ms
    rows = []
    for metric, name in LATENCY_NAMES.items():
        repeats_ttft = metric == "first_answer" and latencies[metric] == latencies["ttft"]
        if latencies[metric].count != 0 and not repeats_ttft:
            cells = [_latency_cell(latencies[metric], statistic) for statistic in _LATENCY_STATISTICS]
            rows.append([f"{name} (ms)", *cells])

    note = f"Of {counted(summary.requests.ok, 'successful request')}; {_describe_failed(summary)}."
    streamed = latencies["ttft"].count or 0
    if 0 < streamed < summary.requests.ok:
        note += f" TTFT is of the {streamed:,} that were streamed."
    return DataTable(
        ["Latency", *(statistic.replace("p999", "p99.9") for statistic in _LATENCY_STATISTICS)],
        rows,
        notes=[Paragraph(note, dim=True)],
        footnote=TOO_FEW_VALUES,
        detail_columns=("p99.9", *TRIMMED_MEANS),
    )


def _latency_cell(distribution: Distribution, statistic: str) -> str:
    """Formats one statistic. A percentile that is the maximum for lack of values gets a footnote."""
    ms = getattr(distribution, statistic)
    if ms is None:
        return "-"
    text = format_number(ms) if ms >= 1 else f"{ms:.2f}"
    if statistic in PERCENTILES and ms == distribution.max:
        values_above = (distribution.count or math.inf) * (1 - PERCENTILES[statistic])
        if round(values_above, 6) < 1:
            return text + FOOTNOTE_MARK
    return text


def build_over_time_section(view: RunView | None, timeline: Timeline) -> ReportSection:
    """Returns the charts of a run over its window."""
    return ReportSection("Over time", list(charts.charts_over_time(view, timeline)) if view else [])


def build_by_rate_section(view: RunView | None) -> ReportSection:
    """Returns the charts of latency against the rate in each slice of the window."""
    caveat = "A backlog keeps latency high after the rate has fallen."
    if view and view.is_steady:
        caveat = "It had one load, so they differ only by chance; a sweep draws the whole curve."
    blocks: list[Block] = list(charts.latency_by_bin_rate(view)) if view else []
    return ReportSection("Latency against rate", blocks, f"Each dot is one slice of the run. {caveat}")


def _time_breakdown_section(summary: Summary, view: RunView | None) -> ReportSection:
    phases_chart = charts.request_phases_chart(view) if view else None
    blocks: list[Block] = [phases_chart] if phases_chart else []
    breakdown = summary.breakdown
    rows = []
    for name, label in _TIME_PARTS.items():
        time = breakdown.parts[name]
        if time.mean_ms is not None and (time.mean_ms or name != "held"):
            times = [format_ms(ms or 0.0) for ms in (time.mean_ms, time.p50_ms, time.p99_ms)]
            rows.append([label, f"{time.share or 0:.1%}", *times, f"{time.requests:,}"])

    notes = []
    if breakdown.dns_ms is not None:
        notes.append(f"DNS took {format_ms(breakdown.dns_ms, 2)}, once, before the run.")
    if breakdown.implausible:
        notes.append(f"For {counted(breakdown.implausible, 'request')} the server claimed more time than had passed.")
    elif summary.settings.url and not any(breakdown.parts[name].requests for name in ("prefill", "server_other")):
        notes.append(
            "The server's replies name no queue, prefill or decode time. `trilemma explain` reads other timings."
        )
    if summary.requests.ok and len(rows) > 1:
        header = ["Time of a request", "Share", "Mean", "p50", "p99", "Requests"]
        blocks.append(DataTable(header, rows, notes=[Paragraph(note, dim=True) for note in notes]))
    return ReportSection("Where a request's time goes", blocks, detail=True)


# Requests, throughput and tokens


def _load_facts(summary: Summary) -> Iterator[FactRow]:
    yield FactRow("Requests", _describe_requests(summary))
    gaps = summary.gaps or []
    for gap in gaps[-_MAX_GAPS:]:
        yield FactRow("Gap", describe_gap(gap))
    if len(gaps) > _MAX_GAPS:
        yield FactRow("", f"and {counted(len(gaps) - _MAX_GAPS, 'earlier gap')}")
    if not summary.requests.ok:
        return

    throughput = summary.throughput
    rates = {"tasks": throughput.tasks, "inputs": throughput.inputs, "output tokens": throughput.output_tokens}
    rates = {"req": throughput.requests} | {noun: rate for noun, rate in rates.items() if rate.per_s}
    per_second = ", ".join(_format_throughput(rate, noun) for noun, rate in rates.items())
    window = f", over {format_number(throughput.window_s)} s" if throughput.window_s else ""
    yield FactRow("Throughput", per_second + window)
    if throughput.input_tokens.per_s is not None:
        yield FactRow("", format_rate(throughput.input_tokens.per_s, "input tokens"), detail=True)
    rates["input tokens"] = throughput.input_tokens
    per_minute = [f"{format_number(rate.per_min)} {noun}/min" for noun, rate in rates.items() if rate.per_min]
    if per_minute:
        yield FactRow("", ", ".join(per_minute), detail=True)

    has_latency_target = any(judgment.target.partition(".")[0] in LATENCY_NAMES for judgment in summary.targets)
    if has_latency_target and throughput.goodput.per_s is not None:
        yield FactRow("Goodput", f"{format_rate(throughput.goodput.per_s)} within every latency SLO")
    yield FactRow("Tokens", _describe_tokens(summary))


def _format_throughput(rate: ThroughputRate, noun: str) -> str:
    return f"{UNKNOWN} {noun}/s" if rate.per_s is None else format_rate(rate.per_s, noun)


def _describe_failed(summary: Summary) -> str:
    failed = summary.requests.failed
    return "an unknown number failed" if failed is None else f"{failed:,} failed"


def _describe_requests(summary: Summary) -> str:
    requests = summary.requests
    text = f"{requests.ok:,} ok, {_describe_failed(summary)}"
    if requests.sent is not None:
        text = f"{requests.sent:,} sent, {text}"
    if requests.failures:
        text += f" ({', '.join(f'{count:,} {kind}' for kind, count in requests.failures.items())})"
    not_counted = {
        "cancelled": requests.cancelled,
        "in warm-up": requests.warmup,
        "after the window": requests.cooldown,
        "after idling": summary.cold_starts.sent if summary.cold_starts else 0,
        "over their tenant's own limit": requests.tenant_limited,
        "rejected as invalid": requests.client_faults,
    }
    if counts := [f"{count:,} {why}" for why, count in not_counted.items() if count]:
        text += f"; not counted: {', '.join(counts)}"
    return text


def _describe_tokens(summary: Summary) -> str:
    tokens = summary.tokens
    sides = []
    for side, word in (("input", "in"), ("output", "out")):
        mean = tokens.per_request[side]
        asked = tokens.per_request[f"asked_{side}"]
        text = f"{UNKNOWN} {word}" if mean is None else f"{mean:,.0f} {word}"
        sides.append(f"{text} (asked {asked:,.0f})" if asked else text)
    parts = [f"{' and '.join(sides)} a request"]
    if tokens.cached is not None and tokens.input:
        parts.append(f"{format_share(tokens.cached / tokens.input, 2)} of input cached")
    if tokens.reasoning and tokens.output:
        parts.append(f"{format_share(tokens.reasoning / tokens.output, 2)} of output reasoning")
    if tokens.estimated_requests:
        parts.append(f"estimated for {counted(tokens.estimated_requests, 'request')}")
    return "; ".join(parts)


# Quality and failures


def _quality_section(summary: Summary) -> ReportSection:
    quality = summary.quality
    if quality is None:
        return ReportSection("Quality", [])
    score = UNKNOWN
    if quality.score is not None:
        interval = f"{format_share(quality.low)} to {format_share(quality.high)}"
        score = f"{format_share(quality.score)} right (95% confidence interval {interval})"
    sample = f"{counted(quality.cases_asked, 'case')} and {counted(quality.answers, 'answer')}"
    facts = [FactRow("Quality", f"{score}, over {sample}")]

    counts = {f"missed {name}": count for name, count in quality.missed_checks.items()}
    counts |= {"failed, counted as wrong": quality.failed, "not scored": quality.unscored}
    if any(counts.values()):
        facts.append(FactRow("", "; ".join(f"{count:,} {what}" for what, count in counts.items() if count)))
    if judge := summary.settings.judge:
        spent = f", which cost {format_usd(judge.usd)}" if judge.usd is not None else ""
        calls = counted(judge.requests or 0, "call")
        facts.append(FactRow("", f"graded by the model {judge.model} in {calls}{spent}; a judge can be wrong"))

    rows = []
    for case in quality.missed_cases:
        name = f"{case.segment}: line {case.line}" if case.segment else f"line {case.line}"
        rows.append([name, f"{case.score:.0%}"])
    return ReportSection("Quality", [FactList(facts), DataTable(["The worst cases", "Right"], rows, detail=True)])


def _failures_section(summary: Summary, view: RunView | None) -> ReportSection:
    """Returns the failures by kind. The short report has their counts among its facts, and their warnings."""
    requests = summary.requests
    blocks: list[Block] = []
    if requests.failures:
        commonest_first = sorted(requests.failures, key=lambda kind: -requests.failures[kind])
        rows = [_failure_row(summary, view, kind) for kind in commonest_first]
        blocks.append(DataTable(["Kind", "Requests", "Share", "After", "Error messages"], rows, numeric=False))
    elif requests.failed is None:
        blocks.append(Paragraph("The file does not say how many requests failed."))
    else:
        blocks.append(Paragraph(f"{requests.failed or 'None'} of {requests.sent:,} requests failed."))

    excused = {"Over their tenant's own limit": requests.tenant_limited, "Rejected as invalid": requests.client_faults}
    rows = [[reason, f"{count:,}"] for reason, count in excused.items() if count]
    blocks.append(DataTable(["Not counted against the service", "Requests"], rows))
    return ReportSection("Failures", blocks, detail=True)


def _failure_row(summary: Summary, view: RunView | None, kind: str) -> list[str]:
    messages = Counter[str]()
    median_ms = 0.0
    if view:
        table = view.calls.table
        for (_, failure), counts in table.error_counts.items():
            if failure == kind:
                messages += counts
        median_ms = float(np.median(table["e2e_ms"][view.calls.failed & table.ended_with(Failure(kind))]))
    count = summary.requests.failures[kind]
    return [
        kind.replace("_", " "),
        f"{count:,}",
        f"{count / (summary.requests.sent or 1):.1%}",
        f"{format_number(median_ms)} ms" if median_ms else "",
        " | ".join(text[:_MAX_MESSAGE_LENGTH] for text, _ in messages.most_common(_MAX_ERROR_MESSAGES)),
    ]


# Disclosure


def build_disclosure_section(summary: Summary) -> ReportSection:
    """Returns what was measured, on what, and how."""
    blocks: list[Block] = [list_disclosure(summary.disclosure), FactList(list(_origin_facts(summary)))]
    return ReportSection("Disclosure", blocks, "What was measured, on what, and how.")


def list_disclosure(facts: Mapping[str, DisclosedFact]) -> FactList:
    """Returns the conditions of a measurement, each with where it is known from."""
    rows = []
    for name, fact in facts.items():
        label = name.replace("_", " ").replace("warmup", "warm-up").capitalize().replace("Kv ", "KV ")
        text = f"{fact.value} ({_FACT_SOURCES[fact.source]})" if fact.source in _FACT_SOURCES else fact.value
        rows.append(FactRow(label, StyledText(text, Color.AMBER if fact == NOT_DISCLOSED else Color.NONE)))
    return FactList(rows, detail=True)


def _origin_facts(summary: Summary) -> Iterator[FactRow]:
    yield from _endpoint_facts(summary.settings)
    if summary.server:
        yield from _server_metric_facts(summary.server)
    if summary.resources:
        yield from _resource_facts(summary.resources)
    if summary.requests.ok and summary.generator.workers:
        yield FactRow("Generator", _describe_generator(summary), detail=True)
    for declaration in summary.declared:
        yield FactRow("Declared", declaration.text)
    if summary.run:
        yield FactRow("Run", f"{summary.run} ({summary.label})" if summary.label else summary.run)


def _endpoint_facts(settings: StoredSettings) -> Iterator[FactRow]:
    if settings.tool:
        where = f", at {settings.url}" if settings.url else ""
        yield FactRow("Measured by", f"{settings.tool}{where}")
    elif settings.url:
        streamed = "streamed" if settings.stream else "not streamed"
        yield FactRow("Endpoint", f"{settings.url}, {streamed}", detail=True)
    elif settings.function:
        yield FactRow("Function", settings.function, detail=True)


def _server_metric_facts(server: ServerSummary) -> Iterator[FactRow]:
    levels = []
    for state, level in (("running", server.running), ("waiting", server.waiting)):
        if level.max is not None:
            levels.append(f"{state} {format_number(level.mean or 0.0, 2)} on average, up to {level.max:g}")
    if server.kv_use.max is not None:
        levels.append(f"KV cache up to {format_share(server.kv_use.max, 2)} full")

    totals = []
    for step, time in server.time.items():
        if time.total_s is not None and time.mean_ms is not None:
            totals.append(f"{step} {format_ms(time.mean_ms)} on average")
        elif time.total_s is not None:
            totals.append(f"{step} {format_number(time.total_s)} s in all")
    if server.cache_hit_share is not None:
        totals.append(f"{format_share(server.cache_hit_share, 2)} cache hits")
    if server.preemptions:
        totals.append(counted(server.preemptions, "preemption"))

    lines = ["; ".join(parts) for parts in (levels, totals) if parts] or ["none could be read in the window"]
    for name, line in zip(("Its metrics", ""), lines, strict=False):
        yield FactRow(name, line, detail=True)


def _resource_facts(resources: ResourceSummary) -> Iterator[FactRow]:
    memory = {"resident": resources.memory_bytes.max, "of GPU memory": resources.gpu_memory_bytes.max}
    peaks = [f"up to {format_bytes(peak)} {what}" for what, peak in memory.items() if peak is not None]
    yield FactRow("Process", ", ".join([resources.process or "not named", *peaks]), detail=True)
    yield _consumption_fact("CPU time", resources.cpu_s, "s")
    yield _consumption_fact("GPU time", resources.gpu_s, "s")
    yield _consumption_fact("GPU energy", resources.gpu_energy_j, "J")
    yield _consumption_fact("CPU energy", resources.cpu_energy_j, "J")


def _consumption_fact(name: str, used: Consumption, unit: str) -> FactRow:
    if used.total is None:
        return FactRow(name, f"absent: {used.absent}", detail=True)
    amounts = {
        "in all": used.total,
        "a request": used.per_request,
        "a token": used.per_token,
        "an output token": used.per_output_token,
    }
    parts = []
    for per, amount in amounts.items():
        if amount is not None:
            text = format_ms(amount * 1000) if unit == "s" else f"{format_number(amount)} {unit}"
            parts.append(f"{text} {per}")
    return FactRow(name, ", ".join(parts), detail=True)


def _describe_generator(summary: Summary) -> str:
    generator = summary.generator
    parts = [counted(generator.workers, "worker")]
    if nodes := generator.nodes:
        parts[0] += f" on {counted(len(nodes), 'node')}"
        if lost := [node for node in nodes if node.lost]:
            parts[0] += f" ({len(lost)} lost)"
        parts.append(f"clocks known within {format_ms(max(node.clock_error_ms for node in nodes), 2)}")
    if generator.peak_cpu is not None:
        parts.append(f"peak CPU {generator.peak_cpu:.0%}")
    if generator.send_lag_ms.p99 is not None:
        parts.append(f"send lag p99 {format_ms(generator.send_lag_ms.p99, 2)}")
    if generator.timestamps:
        parts.append("kernel receive times" if generator.timestamps == "kernel" else "times read from the clock")
    return ", ".join(parts)


# Dry runs


def build_dry_run_document(forecasts: Mapping[str, RunForecast]) -> ReportDocument:
    """Returns what a run would send and cost. The keys name a comparison's variants; a single run's key is empty."""
    sections = [
        ReportSection(f"Variant {name}" if name else "", _forecast_blocks(forecast), needs_title=True)
        for name, forecast in forecasts.items()
    ]
    return ReportDocument(kind="Dry run", verdict="Dry run", reason="nothing was sent", sections=sections)


def _forecast_blocks(forecast: RunForecast) -> list[Block]:
    def row(name: Cell, planned: RequestsAndCost) -> list[Cell]:
        requests = UNKNOWN if planned.requests is None else f"{planned.requests:,}"
        return [name, requests, UNKNOWN if planned.usd is None else format_usd(planned.usd)]

    rows = [row("Warm-up", forecast.warmup), row("Measured", forecast.measured)]
    if forecast.most:
        rows = [row("At most", forecast.most)]
    if forecast.for_verdict:
        rows.append(row("Fewest for a verdict", forecast.for_verdict))
        rows += [row(StyledText(need.target, prefix="  "), need) for need in forecast.targets]
    return [DataTable(["", "Requests", "Price"], rows), Paragraph(" ".join(_forecast_notes(forecast)))]


def _forecast_notes(forecast: RunForecast) -> Iterator[str]:
    if forecast.per_request_usd is None:
        yield "No price is known: give --price-input and --price-output, or --model for a provider's list price."
    else:
        yield f"A request costs about {format_usd(forecast.per_request_usd)} (prices: {forecast.prices})."
        yield "That assumes the requested prompt lengths, replies of the maximum length and no caching."
    if None in (forecast.warmup.requests, forecast.measured.requests):
        yield "In a closed loop the server's speed sets how many requests fit in a time; --max-spend bounds it."
    if forecast.budget_s:
        budget = format_ms(forecast.budget_s * 1000)
        yield f"The run stops when every target is decided, or after {budget} (--budget)."
    elif forecast.window_s and forecast.measured.requests:
        rate = format_rate(forecast.measured.requests / forecast.window_s)
        yield f"The window lasts {format_number(forecast.window_s)} s, at {rate} on average."
    if forecast.calls_per_request > 1:
        yield f"A request here is a whole task, of {format_number(forecast.calls_per_request, 2)} calls on average."
    if forecast.for_verdict:
        yield "A verdict needs more requests if the result is near its limit or the server is busy."
