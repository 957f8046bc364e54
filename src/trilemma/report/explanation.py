"""Builds the report of `explain`: where a pipeline's time and money go, and what would help."""

import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trilemma.analysis.statistics import Distribution
from trilemma.analysis.verdict import EXIT_NO_SUCCESS
from trilemma.report.charts import linear_axis, time_label
from trilemma.report.document import (
    BarChart,
    BarRow,
    Block,
    BulletList,
    Cell,
    CodeBlock,
    DataTable,
    FactList,
    FactRow,
    Paragraph,
    ReportDocument,
    ReportSection,
    StyledText,
)
from trilemma.report.formats import CsvRow
from trilemma.report.targets import (
    SOURCE_BANNERS,
    build_other_figures,
    build_target_figures,
    count_or_blank,
    count_targets,
    label_verdict,
    usd_or_blank,
)
from trilemma.text import printable
from trilemma.traces.result import (
    ExampleTrace,
    Explanation,
    PathShare,
    PathShares,
    RequestType,
    StageGain,
    StageStatistics,
    WhatIfResult,
)
from trilemma.traces.what_if import MAX_BUDGET_FACTOR
from trilemma.units import counted, format_count, format_ms, format_number, format_share, format_usd

_STATISTICS = ("p50", "p90", "p99", "tm50", "tm90", "tm99")
_WHAT_IF_STATISTICS = ("p50", "p99", "tm99")
_BAR_STYLES = {"model": "model", "orchestration": "path", None: "path"}
_NO_SPAN = "(no span)"
_MIN_STAGE_SHARE = 0.005
_MIN_BAR_SHARE = 0.001
_MAX_REQUEST_TYPES = 3
_MAX_STAGES = 60
_MAX_STAGES_ALL_SHOWN = 20
_MAX_SHORT_STAGES = 8
_MAX_GAINS = 8
_MAX_SHORT_GAINS = 3
_MAX_QUESTIONS = 4
_MAX_PATH_BARS = 10
_MAX_PRICE_SOURCES = 5
_MAX_TREE_INDENT = 12
_MAX_WATERFALL_INDENT = 8
_MAX_NAME_LENGTH = 48
_NAME_HEAD_LENGTH = 14


class _TreeLine(NamedTuple):
    """A line of the tree of stages. It is a stage, or the time of a stage that none of its children covers."""

    stage: str
    depth: int
    name: StyledText
    cells: list[str]


def build_explanation_document(explanation: Explanation) -> ReportDocument:
    """Returns the report of `trilemma explain`."""
    until_first_token = explanation.until == "first-token"
    latency = "ttft" if until_first_token else "e2e"
    usual = {f"{latency}.p50": explanation.e2e_ms.p50}
    if explanation.traces > 1:
        usual[f"{latency}.p99"] = explanation.e2e_ms.p99
    usual["ttft.p50"] = explanation.ttft_ms.p50
    usual["cost.mean"] = explanation.cost_usd.per_task.mean
    usual["errors"] = explanation.failed / explanation.traces
    figures = build_target_figures(explanation.targets)
    taken = {figure.name.partition("<")[0] for figure in figures}
    figures += build_other_figures({metric: value for metric, value in usual.items() if metric not in taken})
    verdict, color = label_verdict(explanation.verdict, figures)
    reason = _describe_typical_request(explanation)
    if explanation.verdict:
        reason = f"{count_targets(explanation.targets, explanation.verdict)}. {reason}"

    sections = [ReportSection("Request types", [_request_types_table(explanation)])]
    for request_type in explanation.types[:_MAX_REQUEST_TYPES]:
        sections += _request_type_sections(request_type, explanation)
    sections.append(ReportSection("What if", list(_what_if_table(explanation))))
    sections.append(ReportSection("Totals", [FactList(list(_total_facts(explanation)))]))
    return ReportDocument(
        kind="Explanation",
        subject=explanation.subject,
        context=[counted(explanation.traces, "trace"), "until the first token" if until_first_token else ""],
        verdict=verdict,
        color=color,
        reason=reason,
        banner=SOURCE_BANNERS.get(explanation.source, ""),
        error="No trace succeeded." if explanation.exit_code == EXIT_NO_SUCCESS else "",
        figures=figures,
        value_name="Simulated" if explanation.source == "simulated" else "Measured",
        warnings=list(explanation.warnings),
        sections=sections,
    )


def explanation_csv_rows(explanation: Explanation) -> list[CsvRow]:
    """Returns a row for each stage of each request type."""
    statistics = [name for name in Distribution.__struct_fields__ if name != "count"]
    return [
        {
            "type": request_type.name,
            "stage": stage.stage,
            "parent": stage.parent,
            "side": stage.side,
            "traces": stage.traces,
            "failed": stage.failed,
            "repeats": stage.repeats,
            **{f"{statistic}_ms": getattr(stage.time_ms, statistic) for statistic in statistics},
            **{
                f"critical_{group}_share": getattr(stage.critical, group).share
                for group in PathShares.__struct_fields__
            },
            "input_tokens": stage.tokens.input,
            "output_tokens": stage.tokens.output,
            "cost_usd": stage.cost_usd,
        }
        for request_type in explanation.types
        for stage in request_type.stages
    ]


def _describe_typical_request(explanation: Explanation) -> str:
    main = explanation.types[0]
    opening = "Typically" if main.traces > 1 else "In this trace"
    event = "the first token comes after" if explanation.until == "first-token" else "a request takes"
    text = f"{opening} {event} {_ms(main.e2e_ms.p50)}"
    if len(explanation.types) > 1:
        text += f" in {_shorten(main.name)}"
    if main.model and main.orchestration:
        text += f": {_share(main.orchestration.typical)} is orchestration and {_share(main.model.typical)} is the model"
    if not main.critical_path:
        return f"{text}."

    parts = [
        (stage.critical.typical, f'the span "{_shorten(stage.stage)}"')
        for stage in main.stages
        if stage.side == "model"
    ]
    for line in main.critical_path:
        if line.side != "model":
            name = _shorten(line.stage)
            part = f"time in {name} that no span covers" if line.uncovered else f'the span "{name}"'
            parts.append((line.typical, part))
    largest, name = max(parts, key=lambda pair: pair[0].ms)
    return f"{text}. The largest part is {name}, at {_share(largest)}."


def _request_types_table(explanation: Explanation) -> DataTable:
    rows = [
        [
            _shorten(request_type.name),
            f"{request_type.traces:,}",
            count_or_blank(request_type.failed or None),
            *_time_cells(request_type.e2e_ms, ("p50", "p99")),
            usd_or_blank(request_type.cost_usd.per_task.mean),
        ]
        for request_type in explanation.types
    ]
    notes = []
    if len(rows) > _MAX_REQUEST_TYPES:
        note = f"The first {_MAX_REQUEST_TYPES} follow; --json has all, and --ignore leaves some out."
        notes.append(Paragraph(note, dim=True, detail=True))
    return DataTable(
        ["Request type", "Traces", "Failed", "p50", "p99", "A task"],
        rows if len(rows) > 1 else [],
        notes=notes,
        detail_rows=range(_MAX_REQUEST_TYPES, len(rows)),
    )


def _request_type_sections(request_type: RequestType, explanation: Explanation) -> list[ReportSection]:
    """Returns the sections of one request type. The short report has only those of the first."""
    has_several_types = len(explanation.types) > 1
    is_secondary = request_type is not explanation.types[0]
    of_type = f" of {_shorten(request_type.name)}" if has_several_types else ""
    in_type = f" in {_shorten(request_type.name)}" if has_several_types else ""
    critical_path: list[Block] = [
        *_formula_blocks(request_type),
        *_critical_path_charts(request_type),
        _stage_tree(request_type),
        _routes_table(request_type),
    ]
    advice: list[Block] = [_gains_table(request_type), _questions_list(request_type), *_budget_tables(request_type)]
    waterfalls: list[Block] = [_waterfall(name, example) for name, example in request_type.examples.items()]
    percentiles = _percentiles_table(request_type, explanation)
    return [
        ReportSection(f"The critical path{of_type}", critical_path, detail=is_secondary, needs_title=has_several_types),
        ReportSection(f"What would help{in_type}", advice, detail=is_secondary),
        ReportSection(f"Waterfalls{of_type}", waterfalls),
        ReportSection(f"Percentiles and trimmed means{of_type}", [percentiles], detail=True),
    ]


def _formula_blocks(request_type: RequestType) -> Iterator[Block]:
    if request_type.short_formula:
        yield CodeBlock(request_type.short_formula, "Formula", wrap=True)
    if request_type.short_formula and request_type.formula_fit:
        fit = f"It predicts the duration of {format_share(request_type.formula_fit)} of the traces within 5%."
        if request_type.short_formula != request_type.formula:
            fit += " Terms under 0.5% are left out; --json has them."
        yield Paragraph(fit, dim=True)
    for note in request_type.formula_notes:
        yield Paragraph(note, dim=True)


# The tree of stages


def _heaviest_stages(request_type: RequestType, limit: int = _MAX_STAGES) -> list[StageStatistics]:
    """Returns the stages that take the most time or any money, each with its ancestors, in the tree's order."""
    mean_ms = request_type.e2e_ms.mean or 1

    def weight(stage: StageStatistics) -> float:
        time_share = (stage.time_ms.mean or 0) * stage.traces / request_type.traces / mean_ms
        money_weight = 1.0 if stage.tokens.input or stage.cost_usd else 0.0
        return max(stage.critical.typical.share, stage.critical.slowest.share, time_share, money_weight)

    parents = {stage.stage: stage.parent for stage in request_type.stages}
    keeps_slight_stages = len(request_type.stages) <= _MAX_STAGES_ALL_SHOWN
    kept = set[str]()
    for stage in sorted(request_type.stages, key=weight, reverse=True)[:limit]:
        if keeps_slight_stages or weight(stage) >= _MIN_STAGE_SHARE:
            name: str | None = stage.stage
            while name is not None and name not in kept:
                kept.add(name)
                name = parents[name]
    return [stage for stage in request_type.stages if stage.stage in kept]


def _stage_tree(request_type: RequestType) -> DataTable:
    """Returns the stages as a tree. A stage's shares include those of the lines below it."""
    stages = _heaviest_stages(request_type)
    lines = list(_tree_lines(request_type, stages))
    branches = _tree_branches([line.depth for line in lines])
    rows: list[list[Cell]] = [
        [line.name._replace(prefix=branch), *line.cells] for line, branch in zip(lines, branches, strict=True)
    ]
    in_short_report = {stage.stage for stage in _heaviest_stages(request_type, _MAX_SHORT_STAGES)}

    notes = [Paragraph(f"Shares are of the critical path. {_NO_SPAN} is time that no child covers.", dim=True)]
    if request_type.tokens.input is not None:
        notes.append(Paragraph("Tokens and cost are per task.", dim=True, detail=True))
    if slight := len(request_type.stages) - len(stages):
        notes.append(Paragraph(f"Left out as negligible: {counted(slight, 'stage')}.", dim=True))
    times = ["p50", "p99", "Typical", "Slowest 1%"] if request_type.traces > 1 else ["Time", "On the path"]
    return DataTable(
        ["Stage", *times, "Tokens in + out", "Cost", ""],
        rows,
        notes=notes,
        detail_columns=("Tokens in + out", "Cost"),
        detail_rows=[position for position, line in enumerate(lines) if line.stage not in in_short_report],
    )


def _tree_lines(request_type: RequestType, stages: Sequence[StageStatistics]) -> Iterator[_TreeLine]:
    """Yields each stage, and after the last of its children the time that none of them covers."""
    uncovered = {line.stage: line for line in request_type.critical_path if line.uncovered}
    open_stages: list[StageStatistics] = []

    def time_cells(time_ms: Distribution, shares: PathShares) -> list[str]:
        if request_type.traces == 1:
            return [_ms(time_ms.p50), _share(shares.typical)]
        return [_ms(time_ms.p50), _ms(time_ms.p99), _share(shares.typical), _share(shares.slowest)]

    def close_stages(depth: int) -> Iterator[_TreeLine]:
        while open_stages and open_stages[-1].depth >= depth:
            closed = open_stages.pop()
            gap = uncovered.get(closed.stage)
            if gap is None or closed.own_ms is None:
                continue
            if closed.depth == 0 or max(gap.typical.share, gap.slowest.share) >= _MIN_STAGE_SHARE:
                cells = [*time_cells(closed.own_ms, gap), "", "", ""]
                yield _TreeLine(closed.stage, closed.depth + 1, StyledText(_NO_SPAN, dim=True), cells)

    for stage in stages:
        yield from close_stages(stage.depth)
        open_stages.append(stage)
        tokens = ""
        if stage.tokens.input is not None:
            counts = (stage.tokens.input, stage.tokens.output or 0)
            tokens = " + ".join(format_count(count / request_type.traces) for count in counts)
        cost = "" if stage.cost_usd is None else format_usd(stage.cost_usd / request_type.traces)
        traits = ", ".join(_stage_traits(stage, request_type))
        cells = [*time_cells(stage.time_ms, stage.critical), tokens, cost, traits]
        yield _TreeLine(stage.stage, stage.depth, StyledText(_shorten(stage.name)), cells)
    yield from close_stages(0)


def _tree_branches(depths: Sequence[int]) -> list[str]:
    """Returns the box-drawing characters before each line. It works upwards, to know which branches go on below."""
    branches = []
    continuing = set[int]()
    for depth in reversed(depths):
        trunk = ["\u2502 " if level in continuing else "  " for level in range(1, depth)]
        fork = "\u251c " if depth in continuing else "\u2514 "
        branches.append("".join([*trunk[-_MAX_TREE_INDENT:], fork]) if depth else "")
        continuing = {level for level in continuing if level < depth} | {depth}
    return branches[::-1]


def _stage_traits(stage: StageStatistics, request_type: RequestType) -> Iterator[str]:
    if stage.side == "model":
        yield "model"
    if stage.optional and stage.traces < request_type.traces:
        yield f"in {format_share(stage.traces / request_type.traces, 2)}"
    elif stage.optional:
        yield "at times"
    if stage.most_repeats > 1:
        repeats = "once" if round(stage.repeats, 2) == 1 else f"{stage.repeats:.3g} times"
        if stage.most_repeats > stage.repeats:
            repeats += f" (up to {stage.most_repeats:,})"
        yield f"{repeats} side by side" if stage.stage in stage.beside else repeats
    if not stage.waited:
        yield "on no path"
    if stage.failed:
        yield f"{stage.failed:,} failed"


def _routes_table(request_type: RequestType) -> DataTable:
    rows = [
        [
            _shorten(", ".join(route.stages)) or "none",
            format_share(route.traces / (request_type.e2e_ms.count or 1), 2),
            *_time_cells(route.e2e_ms, ("p50", "p99")),
        ]
        for route in request_type.routes
    ]
    return DataTable(["Optional stages taken", "Traces", "p50", "p99"], rows, detail=True)


def _percentiles_table(request_type: RequestType, explanation: Explanation) -> DataTable:
    whole = "Until the first token" if explanation.until == "first-token" else "End to end"
    distributions = [(f"{whole}, true", request_type.e2e_ms)]
    notes = []
    if request_type.formula_ms:
        distributions.append(("The formula on the stages' figures", request_type.formula_ms))
        notes.append(Paragraph("Percentiles do not add: the true figures come from whole traces.", dim=True))
    if request_type.ttft_ms.count and request_type.ttft_ms != request_type.e2e_ms:
        distributions.append(("First token", request_type.ttft_ms))
    distributions += [(_shorten(stage.stage), stage.time_ms) for stage in _heaviest_stages(request_type)[1:]]
    rows = [[name, *_time_cells(distribution, _STATISTICS)] for name, distribution in distributions]
    header = ["", *(statistic.replace("tm", "TM") for statistic in _STATISTICS)]
    return DataTable(header, rows if request_type.traces > 1 else [], notes=notes)


# What would help


def _gains_table(request_type: RequestType) -> DataTable:
    """Returns what a faster stage would gain. The best of the model's and of the orchestration's is always listed."""
    best_by_side = {gain.side: gain for gain in reversed(request_type.gains)}
    rows = []
    for position, gain in enumerate(request_type.gains):
        is_listed = position < _MAX_GAINS or gain in best_by_side.values()
        if is_listed and (gain.at_most_p50_ms or gain.at_most_p99_ms):
            gains_ms = [gain.p50_ms, gain.p99_ms, gain.at_most_p50_ms, gain.at_most_p99_ms]
            if request_type.traces == 1:
                gains_ms = [gain.p50_ms, gain.at_most_p50_ms]
            rows.append([_shorten(gain.stage), gain.side or "", *map(_ms, gains_ms)])

    columns = ["Gain at p50", "at p99", "If it took no time, p50", "p99"]
    if request_type.traces == 1:
        columns = ["Gain", "If it took no time"]
    notes = []
    if request_type.ranked_on < (request_type.e2e_ms.count or 0):
        notes.append(Paragraph(f"Replayed on {request_type.ranked_on:,} traces, drawn at random.", dim=True))
    return DataTable(
        ["If twice as fast", "Side", *columns],
        rows,
        notes=notes,
        detail_columns=("Side", "If it took no time, p50", "p99"),
        detail_rows=range(_MAX_SHORT_GAINS, len(rows)),
    )


def _questions_list(request_type: RequestType) -> BulletList:
    def question(gain: StageGain) -> str:
        stage = _shorten(gain.stage)
        condition = f"Does {stage} need the result of {_shorten(gain.beside or '')}? If not,"
        if gain.stage == gain.beside:
            condition = f"Are the calls of {stage} independent? If so,"
        saved = _ms(gain.p50_ms)
        if request_type.traces > 1:
            saved += f" at p50 and {_ms(gain.p99_ms)} at p99"
        return f"{condition} side by side saves {saved}: --what-if {shlex.quote(gain.what_if)}"

    questions = list(map(question, request_type.questions[:_MAX_QUESTIONS]))
    return BulletList("Timing cannot answer these", questions, detail=True)


def _budget_tables(request_type: RequestType) -> Iterator[DataTable]:
    """Yields, for each target, how long each stage may take."""
    note = Paragraph("Each is for that stage alone, with the others as they are.", dim=True)
    for target in dict.fromkeys(budget.target for budget in request_type.budget):
        rows = []
        for budget in request_type.budget:
            if budget.target != target:
                continue
            if budget.factor is None:
                allowed = ["not enough alone", ""]
            elif budget.factor >= MAX_BUDGET_FACTOR * 0.99:
                allowed = ["any", ""]
            else:
                allowed = [_ms(budget.allowed_ms), f"{format_number(budget.factor, 2)}x"]
            rows.append([_shorten(budget.stage), _ms(budget.now_ms), *allowed])
        statistic = target.partition("<")[0].partition(".")[2]
        yield DataTable(
            [f"Budget for {target}", f"Its {statistic}", "Time allowed", "Factor"], rows, notes=[note], detail=True
        )


def _what_if_table(explanation: Explanation) -> Iterator[DataTable]:
    combined = explanation.what_if
    if combined is None:
        return

    def row(name: str, outcome: WhatIfResult) -> list[Cell]:
        cells = []
        for statistic in _WHAT_IF_STATISTICS:
            before = getattr(explanation.e2e_ms, statistic)
            after = getattr(outcome.e2e_ms, statistic)
            cells.append(f"{_ms(after)} ({after / before - 1:+z.1%})" if before else _ms(after))
        verdicts = ", ".join(f"{judgment.target} {judgment.verdict}" for judgment in outcome.targets)
        return [_shorten(name), *cells, usd_or_blank(outcome.cost_usd), verdicts]

    current_cost = usd_or_blank(explanation.cost_usd.per_task.mean)
    rows: list[list[Cell]] = [["as it is", *_time_cells(explanation.e2e_ms, _WHAT_IF_STATISTICS), current_cost, ""]]
    rows += [row(outcome.changes[0], outcome) for outcome in combined.each]
    rows.append(row("all together" if combined.each else combined.changes[0], combined))
    note = "Predicted by replaying each trace. Other stages keep their times, as if they shared nothing with these."
    header = ["What if", "p50", "p99", "TM99", "A task", ""]
    yield DataTable(header, rows, notes=[Paragraph(note, dim=True)], detail_columns=("TM99",))


def _total_facts(explanation: Explanation) -> Iterator[FactRow]:
    traces = f"{explanation.traces:,}, of {counted(explanation.spans, 'span')}"
    yield FactRow("Traces", f"{traces}; {explanation.failed:,} failed" if explanation.failed else traces)

    main = explanation.types[0]
    if main.model and main.orchestration and main.traces > 1:
        slowest = f"{_share(main.orchestration.slowest)} orchestration and {_share(main.model.slowest)} model"
        if len(explanation.types) > 1:
            slowest += f", in {_shorten(main.name)}"
        yield FactRow("Slowest 1%", slowest, detail=True)
    elif not main.model:
        yield FactRow("Model", "no span says that it calls one; --model-stage NAME separates it from the orchestration")

    tokens = explanation.tokens
    if tokens.input is not None:
        cached = f" ({tokens.cached:,} cached)" if tokens.cached else ""
        reasoning = f" ({tokens.reasoning:,} reasoning)" if tokens.reasoning else ""
        yield FactRow("Tokens", f"{tokens.input:,} in{cached}, {tokens.output:,} out{reasoning}", detail=True)
    cost = explanation.cost_usd
    if cost.total is not None:
        total = format_usd(cost.total)
        if explanation.traces - explanation.failed > 1:
            mean, p99 = map(usd_or_blank, (cost.per_task.mean, cost.per_task.p99))
            total += f" in all; per task, {mean} on average and {p99} at p99"
        yield FactRow("Cost", total)
        for source in cost.sources[:_MAX_PRICE_SOURCES]:
            yield FactRow("Prices", source)


# Charts


def _critical_path_charts(request_type: RequestType) -> Iterator[BarChart]:
    titles = {"typical": "Typical requests", "slowest": "The slowest 1%"}
    captions = {"typical": "The typical are those between p40 and p60, near the median."}
    if request_type.traces == 1:
        titles = {"typical": "This trace"}
        captions = {}
    legend = [("orchestration", "path"), ("model", "model")] if request_type.model else []
    for group, title in titles.items():
        parts = [(getattr(line, group), line) for line in request_type.critical_path]
        parts.sort(key=lambda pair: -pair[0].ms)
        rows = []
        for part, line in parts[:_MAX_PATH_BARS]:
            if part.share >= _MIN_BAR_SHARE:
                label = f"{_shorten(line.stage)}, no span" if line.uncovered else _shorten(line.stage)
                rows.append(
                    BarRow(label, f"{format_ms(part.ms)}, {_share(part)}", [(0.0, part.ms, _BAR_STYLES[line.side])])
                )
        x = linear_axis((row.bars[0][1] for row in rows), exact=True)
        yield BarChart(title, x, rows, legend, caption=captions.get(group, ""), shows_axis=False)


def _waterfall(name: str, example: ExampleTrace) -> BarChart:
    """Returns one trace's spans over time, with the critical path drawn over them."""
    rows = []
    for span in example.spans:
        bars = [(span.start_ms, span.end_ms, "beaten")]
        bars += [(start_ms, end_ms, _BAR_STYLES[span.side]) for start_ms, end_ms in span.critical]
        depth = min(span.depth, _MAX_WATERFALL_INDENT)
        rows.append(BarRow(_shorten(span.stage), format_ms(span.end_ms - span.start_ms), bars, depth=depth))

    legend = [("critical path", "path"), ("span", "beaten")]
    if any(span.side == "model" for span in example.spans):
        legend.insert(1, ("critical path in the model", "model"))
    notes = [f"Trace {example.trace_id}."] if example.trace_id else []
    if example.more_spans:
        notes.append(f"{counted(example.more_spans, 'short span')} left out.")
    marker = None
    if example.first_token_ms is not None:
        marker = (example.first_token_ms, f"first token, {format_ms(example.first_token_ms)}")
    title = f"{'The median trace' if name == 'typical' else 'The trace at p99'}, {format_ms(example.e2e_ms)}"
    x = linear_axis([example.e2e_ms], time_label, exact=True)
    return BarChart(title, x, rows, legend, caption=" ".join(notes), marker=marker)


def _shorten(name: str) -> str:
    """Cuts the middle out of a long name, since its end says the most."""
    name = printable(name)
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    tail_length = _MAX_NAME_LENGTH - _NAME_HEAD_LENGTH - len("...")
    return f"{name[:_NAME_HEAD_LENGTH]}...{name[-tail_length:]}"


def _share(part: PathShare) -> str:
    return f"{part.share:.1%}"


def _time_cells(distribution: Distribution, statistics: Sequence[str]) -> list[str]:
    return [_ms(getattr(distribution, statistic)) for statistic in statistics]


def _ms(ms: float | None) -> str:
    return "-" if ms is None else format_ms(ms)
