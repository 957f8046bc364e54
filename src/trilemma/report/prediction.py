"""Builds the reports of a fitted twin, and of its prediction for a fleet or a whole deployment."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trilemma.analysis.deployment import DeploymentSummary, FailoverOutcome, describe_bottleneck
from trilemma.analysis.run_view import RunView
from trilemma.analysis.summary import Summary
from trilemma.capacity.prediction import DrillFigure, Prediction, PredictionCheck, TechniqueEffect
from trilemma.records.reading import Timeline
from trilemma.records.table import DeploymentTimeSeries, Floats
from trilemma.report import charts, run
from trilemma.report.document import (
    Block,
    BulletList,
    Cell,
    Color,
    DataTable,
    FactList,
    FactRow,
    KeyFigure,
    LineChart,
    Paragraph,
    ReportDocument,
    ReportSection,
    StyledText,
    tabulate_targets,
)
from trilemma.report.targets import (
    LATENCY_NAMES,
    PREDICTION_BANNER,
    build_other_figures,
    count_or_blank,
    format_rate,
    list_assumptions,
    ms_or_blank,
    number_or_blank,
    usd_or_blank,
    verdict_cell,
)
from trilemma.twin.fitted import FittedTwin
from trilemma.twin.settings import METRICS, STATISTICS, Batching, Twin
from trilemma.units import counted, format_ms, format_number, format_share, format_usd

RateCurve = Sequence[tuple[float, Summary]]  # the same fleet, simulated at other request rates
RANGE_NAME = "Range"  # a prediction's interval includes the twin's error, so it is no confidence interval

_RANGE_STATISTICS = ("mean", "p50", "p95", "p99")
_DRILL_NAMES = {"lag_s": "Autoscale lag", "degraded_s": "Degraded in a burst", "missed_s": "Time missing targets"}
_WHAT_IF_LATENCIES = {"ttft.p50": "TTFT p50", "ttft.p95": "TTFT p95", "tpot.p50": "TPOT p50", "e2e.p95": "E2E p95"}
_MAX_TIME_BINS = 360
_MAX_POOL_CHARTS = 6
_MAX_OUTAGE_MARKERS = 3


def build_prediction_document(
    prediction: Prediction, part: RunView | None = None, curve: RateCurve = ()
) -> ReportDocument:
    """Returns the report of `trilemma predict`. It has charts only if it is given the simulated records."""
    document = run.start_run_document(prediction, predicted=True)
    document.kind = "Prediction"
    document.banner = PREDICTION_BANNER
    document.value_name = "Predicted"
    document.interval_name = RANGE_NAME
    if prediction.fleet.replicas:
        replicas = counted(prediction.fleet.replicas, "replica")
        document.context.append(f"up to {replicas}" if prediction.deployment else replicas)

    latency = build_predicted_latency_section(prediction, part)
    results = run.build_result_sections(prediction, part)
    fleet = ReportSection("The simulation", [FactList(list(_simulation_facts(prediction)))])
    if deployment := prediction.deployment:
        document.figures += _deployment_figures(deployment, prediction.requests.sent or 1, document.figures)
        for section in (*results, fleet):
            section.detail = True  # the deployment's own section has the figures that matter most
        document.sections = [*build_deployment_sections(prediction, part), latency, *results, fleet]
        document.sections.append(ReportSection("Assumptions", [list_assumptions(deployment.assumed)]))
    else:
        by_rate = build_rate_curve_section(prediction, curve) if curve else run.build_by_rate_section(part)
        document.sections = [latency, by_rate, run.build_over_time_section(part, Timeline()), *results, fleet]
    document.sections.append(run.build_disclosure_section(prediction))

    if prediction.verification:
        _put_measurement_first(document, prediction.verification)
    return document


def build_predicted_latency_section(prediction: Prediction, part: RunView | None = None) -> ReportSection:
    """Returns the predicted latencies, and their ranges with the twin's error."""
    section = run.build_latency_section(prediction, part)
    rows = []
    for metric, ranges in prediction.ranges.latency_ms.items():
        if metric != "first_answer" and prediction.requests.ok:
            cells = [_format_range(ranges[name].low, ranges[name].high) for name in _RANGE_STATISTICS]
            rows.append([f"{LATENCY_NAMES[metric]} (ms)", *cells])
    # Without a target, nothing else in the short report says how far off the twin may be.
    section.blocks.append(DataTable([RANGE_NAME, *_RANGE_STATISTICS], rows, detail=bool(prediction.targets)))
    section.detail = prediction.deployment is not None and bool(prediction.targets)
    return section


def build_rate_curve_section(prediction: Prediction, curve: RateCurve) -> ReportSection:
    """Returns the charts of the same fleet at other rates."""
    planned_rate = prediction.settings.rate
    markers = [charts.vertical_marker(planned_rate, "planned")] if planned_rate else []
    loads = [charts.LatencyAtRate(rate, summary.targets, summary.latency_ms) for rate, summary in curve]
    window = format_ms((curve[0][1].throughput.window_s or 0) * 1000) if curve else ""
    lead = f"The same fleet at other rates, simulated for {window} each, without the twin's own error."
    return ReportSection("Latency against rate", list(charts.latency_by_rate(loads, markers)), lead)


def _format_range(low: float, high: float) -> str:
    return f"{format_number(low)} or more" if math.isinf(high) else f"{format_number(low)} to {format_number(high)}"


def _simulation_facts(prediction: Prediction) -> Iterator[FactRow]:
    conditions = prediction.disclosure
    yield FactRow("Load", f"{conditions['arrival'].value}; {conditions['concurrency'].value}", detail=True)
    if prediction.deployment:
        return
    fleet = prediction.fleet
    replicas = counted(fleet.replicas, "replica")
    yield FactRow("Fleet", f"{replicas}, {fleet.balancer}" if fleet.replicas > 1 else replicas)
    if fleet.sequences:
        peak = f"{format_number(fleet.sequences)} requests and {fleet.kv_tokens:,.0f} KV tokens on each at the peak"
        yield FactRow("", f"{peak}; {counted(fleet.preemptions, 'preemption')}", detail=not fleet.preemptions)


# A prediction that was checked on a server


def _put_measurement_first(document: ReportDocument, verification: PredictionCheck) -> None:
    """Makes the measured run the document's verdict, as it is the exit code's, with the prediction beside it."""
    measured = run.start_run_document(verification.measured)
    predicted_targets = [figure for figure in document.figures if figure.target]
    blocks: list[Block] = [tabulate_targets(predicted_targets, document.value_name, document.interval_name)]
    if verification.predicted_again:
        window = format_ms((verification.measured.throughput.window_s or 0) * 1000)
        blocks.append(
            Paragraph(
                f"The measured run chose its own window of {window}. The table below predicts the requests of that "
                "window, so its figures differ by chance from the other predictions, whose window has another length."
            )
        )
    blocks += [
        _verification_table(verification),
        Paragraph(f"`trilemma report {verification.measured.run}` shows all of the measured run.", dim=True),
    ]
    title = "Verified on a simulated server" if verification.measured.source == "simulated" else "Verified"
    for section in document.sections:
        section.detail = True
    document.sections.insert(0, ReportSection(title, blocks, needs_title=True))
    document.verdict = measured.verdict
    document.color = measured.color
    document.reason = measured.reason
    document.summary = f"Measured: {measured.summary}"
    document.error = measured.error
    document.figures = measured.figures
    document.value_name = measured.value_name
    document.interval_name = measured.interval_name
    origin = "The verdict is from the measured run. The predictions are SIMULATED by a twin."
    document.banner = f"{origin} {measured.banner}".strip()


def _verification_table(verification: PredictionCheck) -> DataTable:
    rows: list[list[Cell]] = []
    detail_rows = []
    for name, check in verification.figures.items():
        metric, _, statistic = name.partition(".")
        unit = "ms" if metric in LATENCY_NAMES else "per s"
        if check.held and statistic in ("mean", "p99"):
            detail_rows.append(len(rows))
        rows.append(
            [
                f"{name} ({unit})",
                format_number(check.predicted),
                _format_range(check.low, check.high),
                format_number(check.measured),
                f"{check.error:+.1%}",
                StyledText("yes", Color.GREEN) if check.held else StyledText("no", Color.RED),
            ]
        )
    return DataTable(
        ["Figure", "Predicted", RANGE_NAME, "Measured", "Error", "In range"], rows, detail_rows=detail_rows
    )


# A deployment


def build_deployment_sections(prediction: Prediction, part: RunView | None) -> list[ReportSection]:
    """Returns a simulated deployment's drill, charts, figures and what-ifs, as far as it has any."""
    sections = []
    if prediction.drill:
        sections.append(ReportSection("Drill", [_drill_table(prediction.drill)]))
    blocks: list[Block] = []
    if deployment := prediction.deployment:
        if part and part.calls.table.deployment and part.calls.sent.any():
            stacked: list[Block] = list(_deployment_charts(part, part.calls.table.deployment))
            sections.append(ReportSection("Load, replicas and latency", stacked, "The charts share one time axis."))
        blocks += [
            FactList(list(_deployment_facts(deployment, prediction.requests.sent or 0))),
            _components_table(deployment),
            _failovers_table(deployment.failovers),
        ]
    blocks.append(BulletList("In use", list(map(_describe_basis, prediction.techniques))))
    return [*sections, ReportSection("The deployment", blocks), ReportSection("What if", [_what_if_table(prediction)])]


def format_seconds(seconds: float | None) -> str:
    """Returns a time with its unit, or nothing if it is unknown."""
    if seconds is None:
        return ""
    return format_ms(seconds * 1000) if seconds else "0 s"


def _deployment_figures(deployment: DeploymentSummary, sent: int, existing: Sequence[KeyFigure]) -> list[KeyFigure]:
    values = {
        "autoscale.lag": None if deployment.lag_s is None else deployment.lag_s * 1000,
        "missed": None if deployment.missed_s is None else deployment.missed_s * 1000,
        "cost.month": deployment.month_usd,
        "cost.idle": deployment.idle_month_usd,
        "shed": deployment.shed / sent or None,
        "degraded": deployment.degraded / sent or None,
    }
    return build_other_figures(values, existing)


def _deployment_facts(deployment: DeploymentSummary, sent: int) -> Iterator[FactRow]:
    def share_of_requests(count: int) -> str:
        return f"{count:,} of {sent:,} requests ({format_share(count / (sent or 1), 2)})" if count else "none"

    yield FactRow("Limited by", describe_bottleneck(deployment))
    if deployment.lag_s is not None:
        slowest = max(deployment.components.values(), key=lambda component: component.lag_s or 0.0)
        start_up = format_seconds(slowest.lag_starting_s)
        yield FactRow("Autoscale lag", f"{format_seconds(deployment.lag_s)} at worst, of which {start_up} is start-up")
    if deployment.missed_s is not None and deployment.missed:
        when = f"starting {deployment.missed[0][0]:,.0f} s and ending {deployment.missed[-1][1]:,.0f} s into the run"
        yield FactRow("Targets missed", f"for {format_seconds(deployment.missed_s)} in all, {when}")
    elif deployment.missed_s is not None:
        yield FactRow("Targets missed", "never")
    yield FactRow("Shed", share_of_requests(deployment.shed), detail=not deployment.shed)
    if deployment.reliefs:
        degraded = share_of_requests(deployment.degraded)
        if steps := [f"{count:,} {step}" for step, count in deployment.reliefs.items() if count]:
            degraded += f": {', '.join(steps)}"
        yield FactRow("Degraded", degraded, detail=not deployment.degraded)
    if deployment.month_usd is not None:
        cost = format_usd(deployment.month_usd)
        if deployment.idle_month_usd:
            cost += f", of which {format_usd(deployment.idle_month_usd)} pays for idle capacity"
        yield FactRow("Monthly cost", cost)


def _components_table(deployment: DeploymentSummary) -> DataTable:
    components = deployment.components
    notes = []
    listed_usd = sum(component.month_usd or 0.0 for component in components.values())
    if (deployment.month_usd or 0.0) > 1.01 * listed_usd:
        notes.append(Paragraph("The monthly cost also includes items without a row, such as spares.", dim=True))
    rows = []
    for name, component in components.items():
        ready = count_or_blank(component.most)
        if component.most is not None and component.fewest != component.most:
            ready = f"{component.fewest:,} to {ready}"
        rows.append(
            [
                name,
                component.kind,
                count_or_blank(component.served),
                ready,
                "" if component.mean == component.most else number_or_blank(component.mean),
                "no capacity" if math.isinf(component.peak_use) else format_share(component.peak_use, 2),
                format_seconds(component.lag_s),
                count_or_blank(component.refused or None),
                count_or_blank(component.cold_starts or None),
                usd_or_blank(component.month_usd),
                usd_or_blank(component.idle_month_usd),
            ]
        )
    return DataTable(
        [
            "Part",
            "Kind",
            "Served",
            "Ready",
            "Paid for",
            "Peak demand",
            "Lag",
            "429s",
            "Cold starts",
            "Cost/mo",
            "Idle",
        ],
        rows,
        notes=notes,
        detail_columns=("Kind", "Paid for", "Lag", "Idle"),
    )


def _failovers_table(failovers: Sequence[FailoverOutcome]) -> DataTable:
    rows = [
        [
            failover.outage,
            f"{failover.lost:,}",
            f"{failover.retried:,}",
            format_seconds(failover.recovery_s) or "not seen",
            format_seconds(failover.restored_s) or "never",
        ]
        for failover in failovers
    ]
    return DataTable(["Outage", "Failed", "Retried", "Targets met after", "Replicas back after"], rows)


def _what_if_table(prediction: Prediction) -> DataTable:
    rows: list[list[Cell]] = [
        [
            variant.name,
            variant.basis or "",
            verdict_cell(variant.verdict),
            *(ms_or_blank(variant.latency_ms[name]) for name in _WHAT_IF_LATENCIES),
            format_seconds(variant.missed_s),
            "" if variant.replica_rate is None else format_rate(variant.replica_rate),
            number_or_blank(variant.replicas),
            count_or_blank(variant.needed),
            usd_or_blank(variant.month_usd),
        ]
        for variant in prediction.what_if
    ]
    header = ["What if", "Effect", "Verdict", *_WHAT_IF_LATENCIES.values(), "Time missed", "One replica", "Serving"]
    return DataTable(
        [*header, "Needed", "Cost/mo"],
        rows,
        # The column "Effect" says in the short report whether an effect is measured or assumed.
        notes=[
            Paragraph(_describe_basis(effect), dim=True, detail=True) for effect in prediction.what_if if effect.basis
        ],
        detail_columns=("TTFT p50", "TPOT p50", "E2E p95", "Time missed", "One replica"),
    )


def _describe_basis(effect: TechniqueEffect) -> str:
    return f"{effect.name}: {effect.basis}. {effect.because}"


def _drill_table(figures: Mapping[str, DrillFigure]) -> DataTable:
    rows = [
        [
            _DRILL_NAMES[name],
            format_seconds(figure.predicted) or "none",
            format_seconds(figure.measured) or "none",
            "" if figure.error is None else f"{figure.error:+z.1%}",
        ]
        for name, figure in figures.items()
    ]
    note = "The drill ran in real time on loopback, with simulated replicas. No real cluster was measured."
    return DataTable(["Drill", "Predicted", "Measured", "Error"], rows, notes=[Paragraph(note, dim=True)])


def _deployment_charts(part: RunView, history: DeploymentTimeSeries) -> list[LineChart]:
    """Returns the load, each pool's replicas, the latencies, the queue and the ladder's step on one time axis."""
    sample = part.calls
    bins = charts.TimeBins(sample, _MAX_TIME_BINS, without_drain=True)

    def count_chart(title: str, counts: Mapping[str, Floats]) -> LineChart:
        series = [bins.series(name, _bin_means(bins, counts[name]), style) for style, name in enumerate(counts)]
        return bins.chart(title, charts.count_axis(charts.y_values(series)), series)

    degraded = sample.succeeded & (sample.table["applied_rungs"] > 0)
    degraded_series = bins.series("degraded", bins.rates(sample.table["start_s"][degraded]), 2)
    stack = [charts.load_over_time(sample, bins, [degraded_series] if degraded.any() else [])]
    pools = [pool for pool in history.components if pool.kind != "api" and pool.ready.any()]
    for pool in pools[:_MAX_POOL_CHARTS]:
        counts = {"ready": pool.ready}
        if pool.starting.any():
            counts["starting"] = pool.starting
        stack.append(count_chart(f"{'Instances' if pool.kind == 'serverless' else 'Replicas'} of {pool.name}", counts))
    stack += charts.latency_over_time(part, bins)
    if history.queued.any():
        stack.append(count_chart("Requests that wait for a slot", {"waiting": history.queued}))
    if history.active_rungs.any():
        steps = ", ".join(f"{number} {name}" for number, name in enumerate(history.degradation_steps, 1))
        stack.append(replace(count_chart("Step of the ladder", {"step": history.active_rungs}), caption=steps))

    outages = [charts.vertical_marker(loss.at_s - bins.start_s, "outage") for loss in history.outages]
    del outages[_MAX_OUTAGE_MARKERS:]
    return [replace(chart, reference_lines=[*chart.reference_lines, *outages], stacked=True) for chart in stack]


def _bin_means(bins: charts.TimeBins, per_second: Floats) -> list[float]:
    """Returns each bin's mean of a series that has a value for each second. Past its end, the last value holds."""
    cumulative = np.concatenate([[0.0], np.cumsum(per_second)])
    areas = np.diff(np.interp(bins.edges, np.arange(len(per_second) + 1), cumulative))
    seconds = np.diff(np.minimum(bins.edges, len(per_second)))
    return list(np.divide(areas, seconds, out=np.full(len(seconds), per_second[-1]), where=seconds > 0).tolist())


# A twin


def build_twin_document(fitted: FittedTwin, path: str) -> ReportDocument:
    """Returns the report of `trilemma fit`."""
    section = build_twin_section(fitted, path)
    return ReportDocument(kind="Twin", subject=fitted.server.model or path, sections=[replace(section, title="")])


def build_twin_section(fitted: FittedTwin, path: str, *, short: bool = False) -> ReportSection:
    """Returns what a twin is like, its held-out error and its assumptions. If `short`, all but its file is detail."""
    file_row, *other_rows = _twin_facts(fitted, path)
    blocks: list[Block] = [FactList([file_row]), FactList(other_rows, detail=short)]
    if held_out := fitted.held_out:
        rows = []
        for metric in METRICS:
            errors = [held_out.statistics.get(f"{metric}.{statistic}") for statistic in STATISTICS]
            cells = [f"{error.mean:.1%} ({error.worst:.0%})" if error else "" for error in errors]
            if any(cells):
                rows.append([LATENCY_NAMES[metric], *cells])
        note = (
            f"The mean (and the worst) over {counted(len(held_out.stages), 'stage')}, each left out of a fit in turn."
        )
        blocks.append(DataTable(["Held-out error", *STATISTICS], rows, notes=[Paragraph(note, dim=True)], detail=short))
    blocks.append(BulletList("Assumed", fitted.assumed, detail=short))
    return ReportSection("The twin", blocks)


def _twin_facts(fitted: FittedTwin, path: str) -> Iterator[FactRow]:
    twin = fitted.engine
    identity = f"{path}, of {fitted.server.model}" if fitted.server.model else path
    yield FactRow("Twin", f"{identity} (a simulated server)" if fitted.server.simulated else identity)
    speed = f"{format_ms(twin.step_ms + twin.decode_ms)} a step for one request"
    if twin.prefill_ms:
        speed += f"; prefill at {format_rate(1000 / twin.prefill_ms, 'tokens')}"
    yield FactRow("Speed", speed)
    yield FactRow("Scheduler", "; ".join(describe_scheduler(twin)))
    if fitted.published:
        yield FactRow("From the server", ", ".join(fitted.published))
    if seen := fitted.seen:
        inputs, outputs = (f"{low:,.0f} to {high:,.0f}" for low, high in (seen.input_tokens, seen.output_tokens))
        load = f"up to {counted(round(seen.sequences), 'request')} at once, with {seen.kv_tokens:,.0f} KV tokens"
        queueing = "queueing" if seen.saturation else "no queueing"
        yield FactRow("Fitted on", f"{inputs} tokens in, {outputs} out; {load}; {queueing}")


def describe_scheduler(twin: Twin) -> Iterator[str]:
    """Yields the twin's batching and each of its limits, or that the limit is unknown."""
    if twin.batching is Batching.DYNAMIC:
        yield f"{twin.batching} batching, waiting {format_ms(twin.batch_wait_ms)}"
    else:
        yield f"{twin.batching} batching"
    yield counted(twin.max_sequences, "sequence") if twin.max_sequences else "sequence limit unknown"
    yield counted(twin.max_kv_tokens, "KV token") if twin.max_kv_tokens else "KV size unknown"
    if twin.max_batch_tokens:
        yield counted(twin.max_batch_tokens, "batch token")
    yield counted(twin.max_context_tokens, "context token") if twin.max_context_tokens else "context length unknown"
    yield {True: "a prefix cache", False: "no prefix cache", None: "prefix cache unknown"}[twin.prefix_cache]
