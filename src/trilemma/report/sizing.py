"""Builds the reports of `size`, which finds a fleet or a quota, and of `frontier`, which compares deployments."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from trilemma.analysis.run_view import RunView
from trilemma.analysis.targets import Target
from trilemma.analysis.verdict import Verdict
from trilemma.capacity.candidates import RESERVE_MISS, FrontierCandidate
from trilemma.capacity.frontier import Frontier
from trilemma.capacity.size import ManagedApiSize, ReplicaCounts, SizeResult
from trilemma.capacity.trials import GROWING_QUEUE_MISS, TargetMiss
from trilemma.report.charts import latency_axis, linear_axis, usd_label, vertical_marker
from trilemma.report.document import (
    FOOTNOTE_MARK,
    Block,
    BulletList,
    Cell,
    ChartAxis,
    ChartSeries,
    CodeBlock,
    DataTable,
    FactList,
    FactRow,
    KeyFigure,
    LineChart,
    Paragraph,
    ReportDocument,
    ReportSection,
    StyledText,
)
from trilemma.report.formats import CsvRow
from trilemma.report.prediction import (
    RANGE_NAME,
    RateCurve,
    build_deployment_sections,
    build_predicted_latency_section,
    build_prediction_document,
    build_rate_curve_section,
    format_seconds,
)
from trilemma.report.run import list_disclosure, run_subject
from trilemma.report.targets import (
    PREDICTION_BANNER,
    SOURCE_BANNERS,
    UNKNOWN,
    VERDICT_COLORS,
    build_declared_figures,
    build_figure,
    build_other_figures,
    build_target_figures,
    count_targets,
    describe_verdict,
    full_metric_title,
    label_verdict,
    list_assumptions,
    number_or_blank,
)
from trilemma.twin.demand import MinuteFlow
from trilemma.units import counted, format_ms, format_number, format_share, format_usd

_OUTCOME_NAMES = {Verdict.FAIL: "missed", Verdict.UNDECIDED: "undecided", Verdict.PASS: "met"}
_MAX_UNSETTLED_NAMED = 3
_MAX_SHORT_CANDIDATES = 5
_MAX_BEATEN_DOTS = 400


def build_size_document(size: SizeResult, part: RunView | None = None, curve: RateCurve = ()) -> ReportDocument:
    """Returns the report of `trilemma size`."""
    prediction = size.prediction
    figures = _size_figures(size)
    verdict, color = label_verdict(size.verdict, figures)
    facts = _fleet_facts(size, size.replicas) if size.replicas else _quota_facts(size)
    answer: list[Block] = [FactList([*facts, *_cost_facts(size)]), _segments_table(size)]
    sections = [ReportSection("The fleet" if size.replicas else "The quota", answer)]
    if prediction:
        latency = build_predicted_latency_section(prediction)
        on_replicas = "" if prediction.deployment else f" on {counted(prediction.fleet.replicas, 'replica')},"
        latency.lead = f"Simulated{on_replicas} without the spares."
        latency.detail = True
        sections += [*build_deployment_sections(prediction, part), build_rate_curve_section(prediction, curve), latency]
    sections.append(_assumptions_section(size))
    if prediction:
        sections.append(ReportSection("Disclosure", [list_disclosure(prediction.disclosure)]))
    return ReportDocument(
        kind="Plan",
        subject=run_subject(prediction) if prediction else "a managed API",
        verdict=verdict,
        color=color,
        reason=_size_reason(size),
        summary=_size_summary(size),
        banner=PREDICTION_BANNER if prediction else SOURCE_BANNERS["computed"],
        figures=figures,
        value_name=_size_value_name(size),
        interval_name=RANGE_NAME,
        warnings=list(size.warnings),
        sections=sections,
    )


def size_csv_rows(size: SizeResult) -> list[CsvRow]:
    """Returns one row with the counts, the load and the cost."""
    groups = {
        "replicas": size.replicas,
        "quota": size.quota,
        "units": size.units,
        "load": size.load,
        "usd": size.cost_usd,
    }
    row: CsvRow = {"verdict": size.verdict}
    for prefix, group in groups.items():
        if group:
            row |= {f"{prefix}_{name}": value for name, value in msgspec.structs.asdict(group).items()}
    return [row]


def _describe_need(size: SizeResult) -> str:
    """Returns what the load needs, such as "7 replicas"."""
    if size.replicas:
        return counted(size.replicas.needed or 0, "replica")
    if size.units:
        return counted(size.units.needed, "provisioned unit")
    return f"a quota of {size.quota.tokens_per_min if size.quota else 0:,} tokens a minute"


def _describe_pools(size: SizeResult) -> str:
    """Returns when and where a deployment needs its replicas, or nothing for a plain fleet."""
    pools = size.replicas.pools if size.replicas else []
    if len(pools) > 1:
        return f" at all times, in each of {', '.join(pools)}"
    return " at all times" if pools else ""


def _size_reason(size: SizeResult) -> str:
    replicas = size.replicas
    if replicas and replicas.needed is None:
        text = "no number of replicas serves this load within --timeout"
        if size.out_of_reach:
            names = dict.fromkeys(judgment.target for judgment in size.out_of_reach)
            text = f"no number of replicas meets {', '.join(names)}"
        if size.verdict is Verdict.UNDECIDED:
            text += ", by the twin's estimate, but that is within its margin of error"
        return text
    if replicas and not replicas.pools:
        text = f"{_describe_need(size)} needed, set by {replicas.binds}"
    elif replicas or size.units:
        text = f"{_describe_need(size)} needed{_describe_pools(size)}"
    else:
        text = f"{_describe_need(size)} is needed"
    judgments = [*size.targets, *size.others]
    verdicts = [judgment.verdict for judgment in judgments]
    if size.verdict is not None and size.verdict is not Verdict.PASS and size.verdict in verdicts:
        text += f"; {count_targets(judgments, size.verdict)}"
    return text


def _size_summary(size: SizeResult) -> str:
    if size.replicas and size.replicas.needed is None:
        return ""
    text = f"This load needs {_describe_need(size)}{_describe_pools(size)}"
    text += "." if size.cost_usd.month is None else f", at {format_usd(size.cost_usd.month)} a month."
    judgments = [*size.targets, *size.others]
    if size.verdict and judgments:
        text += f" {describe_verdict('That', judgments, size.verdict, predicted=True)}"
    return text


def _size_value_name(size: SizeResult) -> str:
    if size.prediction is None:
        return "Computed"
    if size.replicas and size.replicas.pools:
        return "With this plan"
    return f"With {counted(size.prediction.fleet.replicas, 'replica')}"


def _size_figures(size: SizeResult) -> list[KeyFigure]:
    figures = build_target_figures([*size.targets, *size.others])
    usual = {"cost.month": size.cost_usd.month, "cost.mean": size.cost_usd.per_request}
    if size.prediction:
        usual |= {f"{metric}.p95": size.prediction.latency_ms[metric].p95 for metric in ("ttft", "e2e")}
    if size.load:
        usual["throughput.requests"] = size.load.requests_per_min / 60
    figures += build_other_figures(usual, figures)
    if size.replicas and size.replicas.needed:
        count = f"{size.replicas.needed:,}"
        figures.append(build_figure("throughput.requests", count, "Found", title="Replicas needed"))
    elif size.units and size.units.needed:
        count = f"{size.units.needed:,}"
        figures.append(build_figure("throughput.requests", count, "Found", title="Provisioned units needed"))
    return figures + build_declared_figures(size.declared, figures)


def _describe_flow(flow: MinuteFlow) -> str:
    input_tokens = format_number(flow.input_tokens_per_min)
    output_tokens = format_number(flow.output_tokens_per_min)
    return f"{format_number(flow.requests_per_min)} req/min, with {input_tokens} tokens in and {output_tokens} out"


def _fleet_facts(size: SizeResult, replicas: ReplicaCounts) -> Iterator[FactRow]:
    if size.load:
        yield FactRow("Load", _describe_flow(size.load))
    if size.replica:
        yield FactRow("One replica", f"{_describe_flow(size.replica)}, at saturation", detail=True)

    for_throughput = counted(replicas.throughput, "replica")
    if replicas.throughput_high and replicas.throughput_high > replicas.throughput:
        for_throughput += f" (up to {replicas.throughput_high:,} with the twin's error)"
    if replicas.pools and replicas.throughput <= 1:
        for_throughput += "; the targets decide what else the peak needs"
    yield FactRow("For throughput", for_throughput if size.load else "a closed loop has no set rate")

    if replicas.latency is not None:
        count = counted(replicas.latency, "replica")
        set_by = f", set by {replicas.binding_target}" if replicas.binding_target else ""
        if replicas.pools:
            yield FactRow("For the targets", f"{count} by the twin's estimate{set_by}")
        else:
            high = "or more" if replicas.latency_high is None else f"to {replicas.latency_high:,}"
            span = f" ({replicas.latency_low} {high} with the twin's error)"
            if replicas.latency_low == replicas.latency_high == replicas.latency:
                span = ", even allowing for the twin's error"
            yield FactRow("For latency", f"{count}{span}{set_by}")
    if replicas.needed is not None:
        minimum = replicas.needed - (replicas.headroom or 0) - replicas.spares
        extra = f"{replicas.headroom:,} for headroom + {replicas.spares:,} spare"
        yield FactRow("Needed", f"{replicas.needed:,} = {minimum:,} + {extra}")


def _quota_facts(size: SizeResult) -> Iterator[FactRow]:
    if size.load:
        yield FactRow("Load", _describe_flow(size.load))
    if quota := size.quota:
        sides = f"{quota.input_tokens_per_min:,} in, {quota.output_tokens_per_min:,} out"
        tokens = f"{quota.tokens_per_min:,} tokens/min ({sides})"
        yield FactRow("Quota", f"{quota.requests_per_min:,} req/min and {tokens}, with headroom")
    if units := size.units:
        weighted = f"{format_number(units.weighted_tokens_per_min)} weighted tokens/min"
        reason = f"{units.exact:,.2f} for {weighted}, plus headroom, rounded up"
        yield FactRow("Units", f"buy {units.needed:,}: {reason}")


def _cost_facts(size: SizeResult) -> Iterator[FactRow]:
    bill = size.cost_usd
    if bill.month is not None:
        per_request = "" if bill.per_request is None else f", {format_usd(bill.per_request)} a request"
        yield FactRow("Cost", f"{format_usd(bill.month)} a month{per_request}")
    if bill.month_by_token is not None and bill.month_by_token != bill.month:
        yield FactRow("By the token", f"{format_usd(bill.month_by_token)} a month")


def _segments_table(size: SizeResult) -> DataTable:
    rows = []
    for name, segment in size.segments.items():
        load = f"{format_number(segment.load.requests_per_min)} req/min" if segment.load else ""
        if isinstance(segment, ManagedApiSize):
            units = f"{segment.units.exact:,.2f}" if segment.units else ""
            rows.append([name, load, f"{segment.quota.tokens_per_min:,} tokens/min", units])
        else:
            for_latency = "out of reach" if segment.binds is None else str(segment.latency or "")
            rows.append([name, load, str(segment.throughput), for_latency, segment.binds or ""])
    columns = ["For throughput", "For latency", "Set by"] if size.replicas else ["Quota", "Units"]
    return DataTable(["Segment, alone", "Load", *columns], rows)


def _assumptions_section(size: SizeResult) -> ReportSection:
    topics = [topic.replace("_", " ") for topic in size.unconfirmed]
    points = [f"{topic.capitalize()}: {text}" for topic, text in zip(topics, size.unconfirmed.values(), strict=True)]
    is_deployment = size.prediction is not None and size.prediction.deployment is not None
    assumed = list_assumptions(size.assumed) if is_deployment else BulletList("Assumed", size.assumed)
    unconfirmed = BulletList("Check before you buy", points, summary=f"{', '.join(topics)}; --verbose says why.")
    return ReportSection("Assumptions", [assumed, unconfirmed])


# The frontier


def build_frontier_document(frontier: Frontier, part: RunView | None = None) -> ReportDocument:
    """Returns the report of `trilemma frontier`: the search, and then the prediction for the plan that it chose."""
    chosen = frontier.recommended or frontier.nearest_miss
    assert chosen
    document = build_prediction_document(frontier.prediction, part)
    document.kind = "Frontier"
    document.verdict, document.color = label_verdict(frontier.verdict, document.figures)
    document.reason = _frontier_reason(frontier, chosen)
    document.summary = ""
    document.warnings = list(frontier.warnings)

    plan: list[Block] = [
        BulletList("What would have to change", list(map(_describe_miss, chosen.misses))),
        CodeBlock("\n".join(_settings_as_toml(chosen)), "Its settings, for trilemma.toml"),
    ]
    *about_the_plan, assumptions, disclosure = document.sections
    for section in about_the_plan:
        section.detail = True
    document.sections = [
        ReportSection("The frontier", [*_frontier_charts(frontier, chosen), _frontier_table(frontier, chosen)]),
        ReportSection(
            "The recommendation" if frontier.recommended else "The nearest miss", plan, "The rest is about this plan."
        ),
        *about_the_plan,
        assumptions,
        disclosure,
    ]
    return document


def frontier_csv_rows(frontier: Frontier) -> list[CsvRow]:
    """Returns a row for each candidate, with a column for each setting that was varied."""
    rows = []
    for candidate in frontier.candidates:
        row = msgspec.structs.asdict(candidate)
        del row["choices"]
        row["assumed"] = " | ".join(candidate.assumed)
        row["misses"] = " ".join(miss.target for miss in candidate.misses)
        row["recommended"] = candidate is frontier.recommended
        for setting, value in candidate.choices.items():
            row[setting] = " | ".join(value) if isinstance(value, list) else value
        rows.append(row)
    return rows


def _frontier_reason(frontier: Frontier, chosen: FrontierCandidate) -> str:
    candidates = counted(len(frontier.candidates), "candidate")
    plan = f"{chosen.name}, at {format_usd(chosen.month_usd)} a month"
    if not frontier.recommended:
        return f"None of {candidates} meets the targets. The nearest is {plan}."
    text = f"Of {candidates}, the cheapest that meets the targets is {plan}."
    unsettled = [target.full_name for target in frontier.prediction.targets if target.verdict is not Verdict.PASS]
    if unsettled:
        text += f" That is the twin's estimate, which leaves {', '.join(unsettled[:_MAX_UNSETTLED_NAMED])} undecided."
    return text


def _describe_miss(miss: TargetMiss) -> str:
    if miss.target == GROWING_QUEUE_MISS:
        return "The load would have to be lower: a queue keeps growing."
    if miss.target == RESERVE_MISS:
        return f"--headroom or --spares would have to be lower: with them, it needs {miss.measured:,.0f} replicas."
    target = Target.parse(miss.target)
    if miss.measured is None or math.isinf(miss.measured):
        return f"{miss.target} would have to be dropped: too many requests fail."
    if target.is_met_by(miss.measured):
        return f"{miss.target} was still not settled when the load ended."
    return f"{miss.target} would have to allow {target.format_value(miss.measured, 3)}."


def _settings_as_toml(candidate: FrontierCandidate) -> list[str]:
    """Returns the candidate's settings as lines of TOML, after a comment for each setting that it removes."""
    import tomlkit

    comments = []
    config: dict[str, Any] = {}
    for place, value in candidate.choices.items():
        if value is None:
            comments.append(f"# take out {place}")
            continue
        # A pool's name may hold a dot; the names of a section and of a key do not.
        section, _, key = place.rpartition(".")
        kind, _, pool = section.partition(".")
        table = config.setdefault(kind, {})
        if pool:
            table = table.setdefault(pool, {})
        table[key] = value
    return [*comments, *filter(None, tomlkit.dumps(config).split("\n"))]


def _frontier_table(frontier: Frontier, chosen: FrontierCandidate) -> DataTable:
    """Lists the frontier, the chosen plan, and the cheapest of each way to pay where it is neither."""
    alternatives = list(_cheapest_by_payment(frontier))
    beaten = [candidate for candidate in (chosen, *alternatives) if not candidate.on_frontier]
    listed = list({id(candidate): candidate for candidate in (*frontier.frontier, *beaten)}.values())
    listed.sort(key=lambda candidate: candidate.month_usd)
    chosen_position = next((position for position, candidate in enumerate(listed) if candidate is chosen), 0)
    nearest_first = sorted(range(len(listed)), key=lambda position: abs(position - chosen_position))

    burst = f"A burst lasts {frontier.burst_s:g} s."
    meaning = "These are the best trade-offs of latency, cost and burst capacity. Latency covers the whole load."
    notes = [Paragraph(f"{meaning} {burst}", dim=True, detail=True)]
    if beaten:
        notes.append(Paragraph("A plan in brackets is off the frontier, and is listed for comparison.", dim=True))
    if any(miss.target == RESERVE_MISS for candidate in listed for miss in candidate.misses):
        short = "A plan that is short of replicas for its headroom and spares counts as missed."
        notes.append(Paragraph(short, dim=True, detail=True))
    return DataTable(
        ["The frontier", frontier.latency, "Cost/mo", "Max burst", "Time missed", "Replicas", "Targets", ""],
        [_candidate_row(candidate, frontier, is_chosen=candidate is chosen) for candidate in listed],
        notes=notes,
        footnote="It relies on an effect that was assumed, and not measured.",
        detail_columns=("Time missed", "Replicas"),
        detail_rows=[row for row in nearest_first[_MAX_SHORT_CANDIDATES:] if listed[row] not in alternatives],
    )


def _cheapest_by_payment(frontier: Frontier) -> Iterator[FrontierCandidate]:
    """Yields the cheapest of self-hosting and of APIs alone. It is the nearest miss where none meets the targets."""
    for payment in ("replicas", "tokens"):
        group = [candidate for candidate in frontier.candidates if candidate.pays_for == payment]
        if group and not any(candidate.on_frontier and candidate.meets for candidate in group):
            yield min(group, key=lambda candidate: candidate.excess)


def _candidate_row(candidate: FrontierCandidate, frontier: Frontier, *, is_chosen: bool) -> list[Cell]:
    name = candidate.name if candidate.on_frontier or is_chosen else f"({candidate.name})"
    if candidate.assumed:
        name += f" {FOOTNOTE_MARK}"
    latency = format_ms(candidate.latency_ms) if math.isfinite(candidate.latency_ms) else "fails"
    burst = _format_burst_held(candidate, frontier)
    off_target = format_seconds(candidate.missed_s)
    if candidate.has_unknown_speed:
        latency = burst = UNKNOWN
        off_target = ""

    shares = {"shed": candidate.shed_share, "degraded": candidate.degraded_share}
    remarks = [f"{format_share(share, 2)} {what}" for what, share in shares.items() if share]
    shortfall = (candidate.replicas_needed or 0) - (candidate.replicas or 0)
    if shortfall > 0:
        remarks.append(f"needs {counted(shortfall, 'more replica')} for headroom and spares")
    verdict = _candidate_verdict(candidate)
    return [
        StyledText(name, bold=is_chosen, prefix="> " if is_chosen else "  "),
        latency,
        format_usd(candidate.month_usd) if math.isfinite(candidate.month_usd) else UNKNOWN,
        burst,
        off_target,
        number_or_blank(candidate.mean_replicas),
        StyledText(_OUTCOME_NAMES[verdict], VERDICT_COLORS[verdict]),
        ", ".join(remarks),
    ]


def _format_burst_held(candidate: FrontierCandidate, frontier: Frontier) -> str:
    factor = candidate.burst_held
    if factor == 1:
        return "none"
    return f"{factor:g}x+" if factor == frontier.highest_burst else f"{factor:g}x"


def _candidate_verdict(candidate: FrontierCandidate) -> Verdict:
    if candidate.has_unknown_speed:
        return Verdict.UNDECIDED
    if not candidate.meets:
        return Verdict.FAIL
    return Verdict.PASS if candidate.verdict in (None, Verdict.PASS) else Verdict.UNDECIDED


def _frontier_charts(frontier: Frontier, chosen: FrontierCandidate) -> list[LineChart]:
    """Returns each candidate's latency, and the burst that it holds, against its monthly cost."""
    priced = [candidate for candidate in frontier.candidates if math.isfinite(candidate.month_usd)]
    x = linear_axis((candidate.month_usd for candidate in priced), usd_label)
    markers = []
    if math.isfinite(chosen.month_usd):
        markers.append(vertical_marker(chosen.month_usd, "recommended" if chosen.meets else "nearest miss"))

    def chart(title: str, y: ChartAxis, y_value: Callable[[FrontierCandidate], float]) -> LineChart:
        series = []
        for name, style, candidates in _group_candidates(priced):
            points = [(candidate.month_usd, y_value(candidate)) for candidate in candidates]
            if drawn := [(usd, value) for usd, value in points if math.isfinite(value)]:
                series.append(ChartSeries(name, drawn, style, dots=True, joined=False))
        all_drawn = all(math.isfinite(y_value(candidate)) for candidate in priced)
        caption = "" if all_drawn else "A plan whose failures leave no such figure is not drawn."
        return LineChart(title, "Monthly cost", x, y, series, markers, caption=caption)

    latency_title = full_metric_title(Target.from_figure(frontier.latency))
    latencies = latency_axis(candidate.latency_ms for candidate in priced)
    factors = linear_axis([frontier.highest_burst], lambda factor: f"{factor:g}x")
    return [
        chart(latency_title, latencies, lambda candidate: candidate.latency_ms),
        chart("Max burst", factors, lambda candidate: candidate.burst_held),
    ]


def _group_candidates(candidates: Sequence[FrontierCandidate]) -> Iterator[tuple[str, str, list[FrontierCandidate]]]:
    """Yields the name, the style and the members of each series. The beaten candidates are thinned out."""
    beaten = [candidate for candidate in candidates if not candidate.on_frontier]
    yield "off the frontier", "beaten", beaten[:: len(beaten) // _MAX_BEATEN_DOTS + 1]
    unbeaten = [candidate for candidate in candidates if candidate.on_frontier]
    for verdict, outcome in _OUTCOME_NAMES.items():
        members = [candidate for candidate in unbeaten if _candidate_verdict(candidate) is verdict]
        yield f"frontier, {outcome}", outcome, members
