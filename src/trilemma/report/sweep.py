"""Builds the reports of several measured loads: a sweep, and another tool's file of runs.

The saturation stages show throughput alone, since the latency of a closed loop is not what any user would see.
"""

from collections.abc import Iterator, Sequence

from trilemma.analysis.generator import GENERATOR_SATURATED
from trilemma.analysis.opening import MultiRunSummary
from trilemma.analysis.summary import Summary
from trilemma.analysis.targets import Target
from trilemma.analysis.verdict import EXIT_NO_SUCCESS, Verdict
from trilemma.loadgen.plan import SweepForecast
from trilemma.pricing.monthly import token_month_usd
from trilemma.records.storage import SweepStageKind
from trilemma.report.charts import LatencyAtRate, latency_by_rate, linear_axis, vertical_marker
from trilemma.report.document import (
    CONFIDENCE_INTERVAL,
    Block,
    Cell,
    ChartSeries,
    Color,
    DataTable,
    FactList,
    FactRow,
    KeyFigure,
    LineChart,
    ReportDocument,
    ReportSection,
)
from trilemma.report.formats import CsvRow
from trilemma.report.prediction import build_twin_section
from trilemma.report.run import list_disclosure, run_subject
from trilemma.report.run_tables import latency_csv_columns
from trilemma.report.targets import (
    SOURCE_BANNERS,
    VERDICT_COLORS,
    VERDICT_LABELS,
    build_declared_figures,
    build_figure,
    build_target_figure,
    build_target_figures,
    count_or_blank,
    describe_metric,
    format_measured,
    format_rate,
    format_utc,
    label_verdict,
    ms_or_blank,
    usd_or_blank,
    verdict_cell,
)
from trilemma.sweeps.rate_search import MaxRate, log_excess
from trilemma.sweeps.saturation import Saturation
from trilemma.sweeps.stages import MIN_DEFAULT_BUDGET_S, SweepStage
from trilemma.sweeps.summary import SweepSummary
from trilemma.units import MONTH_S, counted, format_ms, format_number, format_usd

_MAX_TARGET_COLUMNS = 4
_MAX_SHORT_TARGET_COLUMNS = 2
_MAX_SHORT_RATES = 8
_NEAR_SATURATION = 0.9
_ROUNDING_FACTOR = 1.001  # between a rate and its rounded value
_FIT_STAGE_NAMES = {
    "long-in-alone": "long prompts, one at a time",
    "long-in-busy": "long prompts under load",
    "longer-in-alone": "longer prompts, one at a time",
    "longer-in-busy": "longer prompts under load",
    "short-in-alone": "short prompts, one at a time",
    "short-in-busy": "short prompts under load",
    "shared-prefix": "prompts with a shared prefix",
}
_RUN_LATENCIES = {
    "TTFT p50": ("ttft", "p50"),
    "TTFT p99": ("ttft", "p99"),
    "TPOT p50": ("tpot", "p50"),
    "E2E p50": ("e2e", "p50"),
    "E2E p99": ("e2e", "p99"),
}


def build_sweep_document(sweep: SweepSummary) -> ReportDocument:
    """Returns the report of `trilemma sweep`."""
    stages = _complete_stages(sweep, SweepStageKind.LATENCY)
    shown_stage = _pick_shown_stage(sweep, stages)
    figures = _sweep_figures(sweep, shown_stage)
    verdict, color = label_verdict(sweep.verdict, figures)
    reason = describe_sweep_verdict(sweep)
    unjudged = [Target.parse(other.full_name) for other in sweep.others if other.verdict is Verdict.UNDECIDED]
    if unjudged:
        reason += f"; a sweep does not judge {', '.join(map(describe_metric, unjudged))}"
        if color is Color.GREEN:
            verdict = "Pass, in part"
            color = Color.AMBER
    all_failed = sweep.exit_code == EXIT_NO_SUCCESS

    sections = [
        ReportSection("Capacity", [FactList([*list_capacity(sweep), *_condition_facts(sweep)])]),
        ReportSection("Latency against rate", [*_latency_charts(sweep, stages), _rates_table(sweep, stages)]),
        _limit_section(stages, shown_stage),
        _saturation_section(sweep),
    ]
    if sweep.twin:
        sections.append(build_twin_section(sweep.twin, sweep.twin_file or "", short=True))
    sections.append(ReportSection("Disclosure", [list_disclosure(sweep.disclosure)]))
    return ReportDocument(
        kind="Sweep",
        subject=sweep.settings.model or sweep.settings.function or "the service",
        context=[sweep.label or "", format_utc(sweep.started_unix), counted(len(sweep.stages), "stage")],
        verdict="No result" if all_failed else verdict,
        color=Color.RED if all_failed else color,
        reason=reason,
        banner=SOURCE_BANNERS.get(sweep.source, ""),
        error=reason if all_failed else "",
        figures=figures,
        warnings=list(sweep.warnings),
        sections=sections,
    )


def sweep_csv_rows(sweep: SweepSummary) -> list[CsvRow]:
    """Returns a row for each stage."""
    return [
        {
            "name": stage.run,
            "kind": stage.kind,
            "verdict": stage.verdict,
            "offered_rps": stage.rate,
            "concurrency": stage.concurrency,
            "achieved_rps": stage.throughput_rps,
            "duration_s": stage.window_s,
            "completed": stage.ok,
            "errored": stage.failed,
            "output_tokens_per_s": stage.output_tokens_per_s,
            "usd_per_request": stage.usd_each,
            **latency_csv_columns(stage.latency_ms or {}),
        }
        for stage in sweep.stages
    ]


def describe_sweep_verdict(sweep: SweepSummary) -> str:
    """Returns the reason for a sweep's verdict."""
    if sweep.exit_code == EXIT_NO_SUCCESS:
        return "no request succeeded"
    if sweep.verdict is None:
        saturation = _format_saturation(sweep.saturation, _rate_noun(sweep)) if sweep.saturation else "unknown"
        return f"saturation is {saturation}; for the highest rate, add an SLO such as --target 'ttft.p95<1.5s'"

    failed = [judgment for judgment in (*sweep.totals, *sweep.others) if judgment.verdict is Verdict.FAIL]
    if missed := sweep.out_of_reach or failed:
        names = ", ".join(dict.fromkeys(judgment.full_name for judgment in missed))
        return f"no rate meets every target: {names} is out of reach"
    max_rate = sweep.max_rate
    is_undecided = sweep.verdict is Verdict.UNDECIDED
    if max_rate.value is None:
        return "no rate is known to meet the targets" if is_undecided else "saturation meets the targets"
    if max_rate.low is None:
        rate = format_rate(max_rate.value, _rate_noun(sweep))
        return f"no rate meets the targets with 95% confidence; they may be met up to about {rate}"

    text = f"the targets are met at {format_rate(max_rate.low, _rate_noun(sweep))} with 95% confidence"
    if _rests_on_trend(sweep):
        text += ", by the trend across the stages"
    likely = format_number(max_rate.value)
    if likely != format_number(max_rate.low):
        text += f", and likely up to about {likely}"
    obstacle = _why_undecided(sweep) if is_undecided else ""
    return f"{obstacle}; apart from that, {text}" if obstacle else text


def _rests_on_trend(sweep: SweepSummary) -> bool:
    """Returns whether the line through the stages proves a higher rate than any one stage's verdict does."""
    passed = [_stage_rate(stage) for stage in sweep.stages if stage.verdict is Verdict.PASS]
    return (sweep.max_rate.low or 0) > _ROUNDING_FACTOR * max(passed, default=0)


def _why_undecided(sweep: SweepSummary) -> str:
    """Returns what leaves a sweep undecided although some rate passed."""
    if any(warning.code == GENERATOR_SATURATED for warning in sweep.warnings):
        return "the load generator could not keep up, so the limit may be higher"
    judged = [*sweep.totals, *(other for other in sweep.others if other.declared)]
    names = [judgment.full_name for judgment in judged if judgment.verdict is Verdict.UNDECIDED]
    return f"the data cannot decide {', '.join(names)}" if names else ""


def _counts_tasks(sweep: SweepSummary) -> bool:
    all_settings = (sweep.settings, *sweep.settings.segments.values())
    return any(settings.turns or settings.calls for settings in all_settings)


def _rate_noun(sweep: SweepSummary) -> str:
    return "tasks" if _counts_tasks(sweep) else "req"


def _complete_stages(sweep: SweepSummary, kind: SweepStageKind) -> list[SweepStage]:
    return [stage for stage in sweep.stages if stage.kind is kind and stage.complete]


def _stage_rate(stage: SweepStage) -> float:
    return stage.rate or 0


def _pick_shown_stage(sweep: SweepSummary, stages: Sequence[SweepStage]) -> SweepStage | None:
    """Returns the stage with the highest rate that surely passes, or else the one with the lowest rate."""
    sure_rate = _ROUNDING_FACTOR * (sweep.max_rate.low or 0)
    passed = [stage for stage in stages if stage.verdict is Verdict.PASS and _stage_rate(stage) <= sure_rate]
    return max(passed, key=_stage_rate) if passed else min(stages, key=_stage_rate, default=None)


# Key figures


def _sweep_figures(sweep: SweepSummary, stage: SweepStage | None) -> list[KeyFigure]:
    """Returns the targets at the shown stage, those on the whole sweep, and its capacity and cost."""
    out_of_reach = {judgment.full_name: judgment for judgment in sweep.out_of_reach}
    at_stage = {judgment.full_name: judgment for judgment in stage.targets} if stage else {}
    figures = build_target_figures(list((at_stage | out_of_reach).values()))
    for figure in figures:
        if figure.name in out_of_reach:
            _add_condition(figure, "at the lowest rate")
        elif stage:
            condition = f"at {format_rate(_stage_rate(stage), _rate_noun(sweep))}"
            if stage.verdict is Verdict.PASS and _rests_on_trend(sweep):
                condition += ", the fastest stage that passed by itself"
            _add_condition(figure, condition)
    for total in sweep.totals:
        figures.append(build_target_figure(total))
        _add_condition(figures[-1], "at saturation" if sweep.max_rate.value is None else "at the highest rate")
    figures += map(build_target_figure, sweep.others)
    return [
        *figures,
        *_capacity_figures(sweep),
        *_cost_figures(sweep, stage),
        *build_declared_figures(sweep.declared, figures),
    ]


def _add_condition(figure: KeyFigure, condition: str) -> None:
    figure.note = f"{condition}; {figure.note}" if figure.note else condition


def _capacity_figures(sweep: SweepSummary) -> Iterator[KeyFigure]:
    max_rate = sweep.max_rate
    if max_rate.value:
        value = format_rate(max_rate.value, _rate_noun(sweep))
        if max_rate.low is None:  # it counts as found only if some rate surely met the targets
            title = "Highest rate that may meet the targets"
            figure = build_figure("throughput.requests", f"about {value}", "Undecided", title=title)
        else:
            figure = build_figure("throughput.requests", value, "Found", title="Highest rate that meets the targets")
        figure.interval = _format_rate_interval(max_rate)
        yield figure
    if saturation := sweep.saturation:
        value = _format_saturation(saturation, _rate_noun(sweep))
        outcome = "Measured" if saturation.reached else "Not reached"
        yield build_figure("throughput.requests", value, outcome, title="Saturation")


def _cost_figures(sweep: SweepSummary, shown_stage: SweepStage | None) -> Iterator[KeyFigure]:
    stages = [stage for stage in (shown_stage, *reversed(sweep.stages)) if stage]
    per_request_usd = next((stage.usd_each for stage in stages if stage.usd_each), None)
    judgments = [*(shown_stage.targets if shown_stage else ()), *sweep.totals]
    if not per_request_usd or any(judgment.unit == "usd" for judgment in judgments):
        return
    yield build_figure("cost.mean", format_usd(per_request_usd))
    if sweep.max_rate.value:
        month_usd = token_month_usd(per_request_usd, requests=sweep.max_rate.value * MONTH_S, charges=())
        month = build_figure("cost.month", format_usd(month_usd))
        month.scope = "at the highest rate"
        yield month


# Facts


def list_capacity(sweep: SweepSummary) -> Iterator[FactRow]:
    """Yields the highest rate that meets the targets, and the throughput at saturation."""
    noun = _rate_noun(sweep)
    max_rate = sweep.max_rate
    if max_rate.value is not None:
        text = _describe_max_rate(max_rate, noun)
        if sweep.binding_target:
            text += f", limited by {sweep.binding_target}"
        elif max_rate.high and max_rate.value > _NEAR_SATURATION * (sweep.saturation_rps or 0):
            text += ", limited by saturation"
        yield FactRow("Highest rate", text)
    if saturation := sweep.saturation:
        yield FactRow("Saturation", _describe_saturation(saturation, noun, f"concurrency of {saturation.concurrency}"))


def _condition_facts(sweep: SweepSummary) -> Iterator[FactRow]:
    if saturation := sweep.saturation:
        rates = {"output": saturation.output_tokens_per_min, "input": saturation.input_tokens_per_min}
        if sides := [f"{format_number(rate)} {side}" for side, rate in rates.items() if rate]:
            yield FactRow("", f"{' and '.join(sides)} tokens/min")
    if batches := sweep.batch_saturation:
        throughput = _describe_saturation(batches, "inputs", f"batch size of {batches.batch_size}")
        yield FactRow("Batches", f"{throughput}, one at a time")
    if _counts_tasks(sweep):
        yield FactRow("", "Every rate here counts tasks, each of several calls")
    yield FactRow("Replicas", _describe_replicas(sweep))
    used = f"{format_number(sweep.elapsed_s)} s of {format_number(sweep.budget_s)} s"
    used += f", in {counted(len(sweep.stages), 'stage')}"
    if sweep.cost_usd["spent"] is not None:
        used += f"; {format_usd(sweep.cost_usd['spent'])} spent"
    yield FactRow("Budget", used)
    yield FactRow("Sweep", sweep.run or "")


def _describe_replicas(sweep: SweepSummary) -> str:
    if sweep.replicas <= 1:
        return "1 is assumed; if the URL is a fleet, give --replicas"
    replica = sweep.per_replica
    text = f"{sweep.replicas:,} are assumed, equally loaded"
    if replica.saturation_rps:
        text += f": each saturates at {format_rate(replica.saturation_rps, _rate_noun(sweep))}"
    if replica.max_rate.value:
        text += f" and meets the targets up to {_describe_max_rate(replica.max_rate, _rate_noun(sweep))}"
    return text


def _format_rate_interval(max_rate: MaxRate) -> str:
    if max_rate.low is None:
        return "unbounded" if max_rate.high is None else f"no more than {format_number(max_rate.high)}"
    if max_rate.high is None:
        return f"{format_number(max_rate.low)} or more"
    return f"{format_number(max_rate.low)} to {format_number(max_rate.high)}"


def _describe_max_rate(max_rate: MaxRate, noun: str) -> str:
    interval = _format_rate_interval(max_rate)
    if max_rate.low and max_rate.high:
        interval = f"{CONFIDENCE_INTERVAL} {interval}"
    return f"{format_rate(max_rate.value or 0, noun)} ({interval})"


def _format_saturation(saturation: Saturation, noun: str) -> str:
    rate = format_rate(saturation.value, noun)
    return rate if saturation.reached else f"at least {rate}"


def _describe_saturation(saturation: Saturation, noun: str, load: str) -> str:
    rate = _format_saturation(saturation, noun)
    return f"{rate}, reached at a {load}" if saturation.reached else f"{rate}; not reached"


# Stages


def _latency_charts(sweep: SweepSummary, stages: Sequence[SweepStage]) -> Iterator[LineChart]:
    max_rate = sweep.max_rate
    markers = [vertical_marker(max_rate.value, "highest rate")] if max_rate.value and max_rate.low else []
    loads = [LatencyAtRate(_stage_rate(stage), stage.targets, stage.latency_ms or {}) for stage in stages]
    return latency_by_rate(loads, markers)


def _rates_table(sweep: SweepSummary, stages: Sequence[SweepStage]) -> DataTable:
    """Returns a row for each rate, with a column for each of the targets that came nearest to failing."""
    names = [judgment.full_name for judgment in stages[0].targets] if stages else []

    def worst_excess(column: int) -> float:
        return max(log_excess(stage.targets[column], stage.targets[column].measured) for stage in stages)

    tightest_first = sorted(range(len(names)), key=lambda column: -worst_excess(column))
    columns = sorted(tightest_first[:_MAX_TARGET_COLUMNS])
    by_rate = sorted(stages, key=_stage_rate)
    rows: list[list[Cell]] = []
    for stage in by_rate:
        verdict = verdict_cell(stage.verdict)
        if stage.verdict and stage.generator_saturated:
            verdict = verdict._replace(text="generator saturated")
        rows.append(
            [
                format_rate(_stage_rate(stage), _rate_noun(sweep)),
                f"{format_number(stage.window_s)} s",
                f"{stage.ok:,}",
                count_or_blank(stage.failed or None),
                *(format_measured(stage.targets[column]) for column in columns),
                verdict,
            ]
        )
    answer = sweep.max_rate.value or 0
    nearest_first = sorted(range(len(rows)), key=lambda row: abs(_stage_rate(by_rate[row]) - answer))
    return DataTable(
        ["Rate", "Duration", "Ok", "Failed", *(names[column] for column in columns), "Verdict"],
        rows,
        detail_columns=[names[column] for column in tightest_first[_MAX_SHORT_TARGET_COLUMNS:]],
        detail_rows=nearest_first[_MAX_SHORT_RATES:],
    )


def _limit_section(stages: Sequence[SweepStage], shown_stage: SweepStage | None) -> ReportSection:
    failed = [stage for stage in stages if stage.verdict is Verdict.FAIL and stage is not shown_stage]
    rows = []
    if failed:
        stage = min(failed, key=_stage_rate)
        at_rate = f"at {format_number(_stage_rate(stage))}/s"
        rows = [FactRow(miss.full_name, f"{at_rate}: {miss.next_step}") for miss in stage.targets if miss.next_step]
    return ReportSection("What limits it", [FactList(rows)], "From the lowest rate that missed a target.", detail=True)


def _saturation_section(sweep: SweepSummary) -> ReportSection:
    stages = _complete_stages(sweep, SweepStageKind.SATURATION)
    blocks: list[Block] = []
    if len(stages) > 1:
        points = sorted((float(stage.concurrency or 1), stage.throughput_rps) for stage in stages)
        x = linear_axis(concurrency for concurrency, _ in points)
        y = linear_axis(rate for _, rate in points)
        series = [ChartSeries("", points, dots=True)]
        blocks.append(LineChart("Requests served a second", "Requests at a time", x, y, series))

    def row(stage: SweepStage, load: int | None, inputs: str) -> list[str]:
        tokens = format_rate(stage.output_tokens_per_s, "tokens") if stage.output_tokens_per_s else ""
        throughput = f"{_format_throughput(stage)} {_rate_noun(sweep)}/s"
        return [f"{load:,}", throughput, inputs, tokens, count_or_blank(stage.failed or None)]

    columns = ["Throughput", "Inputs", "Output", "Failed"]
    batch_rows = [
        row(stage, stage.batch_size, _format_inputs(stage)) for stage in _complete_stages(sweep, SweepStageKind.BATCH)
    ]
    blocks.append(DataTable(["Batch size", *columns], batch_rows))
    blocks.append(DataTable(["Concurrency", *columns], [row(stage, stage.concurrency, "") for stage in stages]))
    # Without a target, saturation is all that the sweep looked for.
    return ReportSection("Saturation", blocks, "Throughput in a closed loop.", detail=sweep.verdict is not None)


def _format_throughput(stage: SweepStage) -> str:
    return f"about {format_number(stage.throughput_rps, 2)}" if stage.rough else format_number(stage.throughput_rps)


def _format_inputs(stage: SweepStage) -> str:
    return format_rate(stage.throughput_rps * (stage.batch_size or 1), "inputs")


def describe_stage(stage: SweepStage) -> str:
    """Returns a line of progress for a stage that has just ended."""
    if stage.kind is SweepStageKind.PROBE:
        if stage.ok or stage.failed:
            return f"The server answered {stage.ok} of {stage.ok + stage.failed} single requests"
        return "No answer yet" if stage.complete else "Stopped before any request was answered"

    if stage.kind is SweepStageKind.LATENCY:
        text = f"Latency at {format_number(_stage_rate(stage))}/s for {format_number(stage.window_s)} s"
        if stage.targets:
            worst = max(stage.targets, key=lambda judgment: log_excess(judgment, judgment.measured))
            text += f": {stage.verdict}, with {format_measured(worst)} for {worst.target}"
    elif stage.kind is SweepStageKind.FIT:
        text = f"For the twin, {_FIT_STAGE_NAMES.get(stage.label or '', stage.label)}: {counted(stage.ok, 'request')}"
    elif stage.kind is SweepStageKind.BATCH:
        text = f"Batches of {stage.batch_size}: {_format_inputs(stage)}"
    else:
        text = f"Throughput at concurrency {stage.concurrency}: {_format_throughput(stage)}/s"
    if stage.failed:
        text += f", {stage.failed:,} failed"
    return text if stage.complete else f"{text}, cut short"


# A dry run


def build_sweep_dry_run_document(forecast: SweepForecast) -> ReportDocument:
    """Returns the bounds of what a sweep would send and cost."""
    section = ReportSection("", [FactList(list(_forecast_facts(forecast)))])
    return ReportDocument(kind="Dry run", verdict="Dry run", reason="nothing was sent", sections=[section])


def _forecast_facts(forecast: SweepForecast) -> Iterator[FactRow]:
    budget = format_ms(forecast.budget_s * 1000)
    if not forecast.budget_is_given:
        budget = f"{format_ms(MIN_DEFAULT_BUDGET_S * 1000)} for quick replies, and up to {budget} for slow ones"
    yield FactRow("Budget", budget)
    raised = "batch size, then concurrency" if forecast.batches else "concurrency"
    bounds = f"from {forecast.replicas:,} up to {forecast.max_concurrency:,}"
    yield FactRow("Saturation", f"{raised} {bounds}, until throughput stops rising")
    if forecast.fit_lengths:
        longest = 4 * forecast.fit_lengths[0]
        yield FactRow("For the twin", f"up to 5 stages, with prompts of up to about {longest:,} tokens")
    if forecast.for_verdict and forecast.for_verdict.requests:
        needed = counted(forecast.for_verdict.requests, "request")
        if forecast.for_verdict.usd is not None:
            needed += f" ({format_usd(forecast.for_verdict.usd)})"
        yield FactRow("Latency", f"several rates; one can pass only with {needed}")

    if forecast.per_request_usd is None:
        yield FactRow("Price", "unknown: give --price-input and --price-output, or --model for a list price")
        return
    yield FactRow("Price", f"about {format_usd(forecast.per_request_usd)} a request, at {forecast.prices}")
    if forecast.max_spend_usd and forecast.most_requests is not None:
        requests = counted(forecast.most_requests, "request")
        yield FactRow("In all", f"at most {format_usd(forecast.max_spend_usd)}, about {requests}")
    else:
        per_rate = format_usd(forecast.per_request_usd * forecast.budget_s)
        bound = f"up to {per_rate} for each request a second that the server can take"
        yield FactRow("In all", f"{bound}; --max-spend bounds it")


# Another tool's file of several runs


def build_imported_runs_document(imported: MultiRunSummary) -> ReportDocument:
    """Returns the report of a file that holds several runs, with a row for each."""
    runs = imported.runs
    figures = []
    loads = []
    for number, run in enumerate(runs, 1):
        for figure in map(build_target_figure, run.targets):
            figure.scope = f"run {number}"
            figure.name += f" in run {number}"
            figure.detail = True  # the table has each run's verdict
            figures.append(figure)
        if run.throughput.requests.per_s:
            loads.append(LatencyAtRate(run.throughput.requests.per_s, run.targets, run.latency_ms))
    if loads:
        figures.append(build_figure("throughput.requests", format_rate(max(load.rate for load in loads))))
        figures[-1].scope = "the most of any run"

    table = DataTable(
        ["Run", "Load", "Throughput", "Ok", "Failed", "In", "Out", *_RUN_LATENCIES, "Mean cost", "Verdict"],
        [_imported_run_row(number, run) for number, run in enumerate(runs, 1)],
        detail_columns=("Ok", "In", "Out", "TTFT p50", "E2E p50", "Mean cost"),
    )
    return ReportDocument(
        kind="Load tests",
        subject=run_subject(runs[0]),
        context=[str(runs[0].settings.tool), counted(len(runs), "run")],
        verdict=VERDICT_LABELS[imported.verdict],
        color=VERDICT_COLORS[imported.verdict],
        reason=_describe_imported_runs(runs),
        banner=SOURCE_BANNERS["imported"],
        figures=figures,
        warnings=list(imported.warnings),
        sections=[
            ReportSection("Latency against rate", [*latency_by_rate(loads, x_title="Requests served a second"), table]),
            ReportSection("Disclosure", [list_disclosure(runs[0].disclosure)], "Of the first run."),
        ],
    )


def _describe_imported_runs(runs: Sequence[Summary]) -> str:
    text = f"The file holds {len(runs)} runs of {runs[0].settings.tool}"
    outcomes = {Verdict.PASS: "met every target", Verdict.FAIL: "missed one", Verdict.UNDECIDED: "could not be settled"}
    verdicts = [run.verdict for run in runs]
    counts = [f"{verdicts.count(verdict)} {outcome}" for verdict, outcome in outcomes.items() if verdict in verdicts]
    return f"{text}: {', '.join(counts)}." if counts else f"{text}, and no target was given."


def _imported_run_row(number: int, run: Summary) -> list[Cell]:
    load = ""
    if rate := run.settings.rate:
        load = format_rate(rate)
    elif concurrency := run.settings.concurrency:
        load = f"{concurrency:,} at a time"
    throughput = run.throughput.requests.per_s
    tokens = run.tokens.per_request
    return [
        f"#{number}",
        load,
        "" if throughput is None else format_rate(throughput),
        *map(count_or_blank, (run.requests.ok, run.requests.failed, tokens["input"], tokens["output"])),
        *(ms_or_blank(getattr(run.latency_ms[metric], statistic)) for metric, statistic in _RUN_LATENCIES.values()),
        usd_or_blank(run.cost_usd.per_request),
        verdict_cell(run.verdict),
    ]
