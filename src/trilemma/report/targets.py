"""Puts metrics, SLO targets and their verdicts into words and key figures, for every builder."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from trilemma.analysis.targets import LATENCIES, METRICS, PER_SECOND, TENANT_PREFIX, Target
from trilemma.analysis.verdict import DeclaredFigure, Judgment, Verdict, is_judged_as_observed
from trilemma.report.document import BulletList, Color, KeyFigure, LimitGauge, StyledText
from trilemma.units import counted, format_ms, format_number, format_usd

UNKNOWN = "unknown"
LATENCY_NAMES = {name: METRICS[name].label for name in LATENCIES}
VERDICT_COLORS = {Verdict.PASS: Color.GREEN, Verdict.UNDECIDED: Color.AMBER, Verdict.FAIL: Color.RED, None: Color.NONE}
VERDICT_LABELS = {Verdict.PASS: "Pass", Verdict.UNDECIDED: "Undecided", Verdict.FAIL: "Fail", None: "No target"}
CLOSE_PASS_LABEL = "Pass, but close"
SOURCE_BANNERS = {
    "simulated": "SIMULATED: no real model was measured.",
    "imported": "IMPORTED: measured by another tool, and mapped to Trilemma's definitions.",
    "computed": "COMPUTED from the stated load: nothing was measured.",
}
PREDICTION_BANNER = "SIMULATED: predicted by a twin, and not measured."

_SCOPE_NAMES = {"task": "whole tasks", "turn": "turns", "cold": "cold starts"}
_NAMES_IN_A_SENTENCE = {
    "quality": "the share of right answers",
    "errors": "the share of failures",
    "cache.hits": "the cached share",
    "burst.degraded": "the degraded time",
    "shed": "the share that is shed",
    "degraded": "the share that is degraded",
    "failover.lost": "the loss in a failover",
    "throughput.requests": "throughput",
    "throughput.tokens": "token throughput",
    "goodput": "goodput",
}
_SIGN_WORDS = {"<": "under", "<=": "at most", ">": "over", ">=": "at least"}
_MAX_NAMED_TARGETS = 2
_MIN_DIGITS = 3
_MAX_DIGITS = 7


# Key figures


def build_target_figures(judgments: Sequence[Judgment]) -> list[KeyFigure]:
    """Returns a figure for each judgment.

    Where a target is judged in every segment too, the worst of those leads and the others are minor. The short report
    leaves out a minor one only if it clearly passes.
    """
    figures = list(map(build_target_figure, judgments))
    leaders = _worst_of_each_target(judgments)
    for judgment, figure in zip(judgments, figures, strict=True):
        figure.minor = not any(judgment is leader for leader in leaders)
        figure.detail = figure.minor and figure.color is Color.GREEN
    for judgment, figure in zip(judgments, figures, strict=True):
        if not figure.minor and not _is_of_a_tenant(judgment):
            figure.related = [other for other in figures if other.minor and other.target == figure.target]
    return figures


def build_target_figure(judgment: Judgment) -> KeyFigure:
    """Returns the figure for one judged target."""
    target = Target.parse(judgment.full_name)
    is_close_pass = judgment.close and judgment.verdict is Verdict.PASS
    value, interval = _format_estimate(judgment)
    return KeyFigure(
        group=_figure_group(target),
        name=judgment.full_name,
        title=_metric_title(target),
        scope=_metric_scope(target),
        value=value,
        verdict=CLOSE_PASS_LABEL if is_close_pass else VERDICT_LABELS[judgment.verdict],
        color=Color.AMBER if is_close_pass else VERDICT_COLORS[judgment.verdict],
        target=judgment.target,
        compared_to=f"Target: {_describe_limit(target)}",
        interval=interval,
        note="" if judgment.declared else _describe_remarks(judgment, target),
        declared=judgment.declared or "",
        cause=(judgment.cause or "").replace("_", " ").replace("unexplained", "cause not shown"),
        next_step=judgment.next_step or "",
        gauge=_build_gauge(judgment, target),
        judged=True,
        undecided=judgment.verdict is Verdict.UNDECIDED,
    )


def build_figure(metric: str, value: str, verdict: str = VERDICT_LABELS[None], *, title: str = "") -> KeyFigure:
    """Returns a figure that has no target. `metric` is as it is typed, such as ttft.p95."""
    parsed = Target.from_figure(metric)
    return KeyFigure(
        group=_figure_group(parsed),
        name=metric,
        title=title or _metric_title(parsed),
        scope=_metric_scope(parsed),
        value=value,
        verdict=verdict,
    )


def build_other_figures(values: Mapping[str, float | None], existing: Sequence[KeyFigure] = ()) -> list[KeyFigure]:
    """Returns a figure for each metric that has a value and is not among the `existing` figures."""
    taken = {Target.parse(figure.name).figure if figure.target else figure.name for figure in existing}
    return [
        build_figure(metric, format_metric(metric, value))
        for metric, value in values.items()
        if value is not None and metric not in taken
    ]


def build_declared_figures(declared: Iterable[DeclaredFigure], existing: Sequence[KeyFigure]) -> list[KeyFigure]:
    """Returns a figure for each declared value that no target is about."""
    targeted = {Target.parse(figure.name).figure for figure in existing if figure.target}
    figures = []
    for declaration in declared:
        if declaration.figure not in targeted:
            figure = build_figure(declaration.figure, format_metric(declaration.figure, declaration.value))
            figure.declared = declaration.source
            figures.append(figure)
    return figures


def _worst_of_each_target(judgments: Sequence[Judgment]) -> list[Judgment]:
    """Returns one judgment for each target that the user gave: of those in its segments, the one that fared worst."""
    overall_targets = {judgment.target for judgment in judgments if judgment.segment is None}
    groups: dict[str, list[Judgment]] = {}
    for judgment in judgments:
        is_inherited = judgment.target in overall_targets and not _is_of_a_tenant(judgment)
        groups.setdefault(judgment.target if is_inherited else judgment.full_name, []).append(judgment)

    def badness_rank(judgment: Judgment) -> tuple[int, bool]:
        return list(Verdict).index(judgment.verdict), not judgment.close

    return [min(group, key=badness_rank) for group in groups.values()]


def _is_of_a_tenant(judgment: Judgment) -> bool:
    return (judgment.segment or "").startswith(TENANT_PREFIX)


def _figure_group(metric: Target) -> str:
    """Returns the figure's group. Quality stands with cost, as what the money buys."""
    if metric.metric in LATENCIES:
        return "Latency"
    return "Cost" if metric.metric in ("cost", "cache", "quality") else "Scale"


def _build_gauge(judgment: Judgment, target: Target) -> LimitGauge | None:
    value = judgment.measured
    limit = judgment.limit
    if value is None or not limit:
        return None
    low = value if judgment.low is None else judgment.low
    high = value if judgment.high is None else judgment.high
    # The bar ends a little past the limit, the value and the interval. A long interval is cut at twice the limit.
    past_value = 1.08 * value if math.isfinite(value) else 2 * limit
    end = max(1.25 * limit, past_value, min(1.04 * high, 2 * limit))
    if judgment.unit == "share":
        end = min(end, 1.0)

    def position(number: float) -> float:
        return round(100 * min(number, end) / end, 2)

    pass_from, pass_to = (0.0, position(limit)) if "<" in target.sign else (position(limit), 100.0)
    return LimitGauge(position(value), position(low), position(high), position(limit), pass_from, pass_to)


def format_measured(judgment: Judgment) -> str:
    """Returns the judged value with its unit."""
    return _format_estimate(judgment)[0]


def _format_estimate(judgment: Judgment) -> tuple[str, str]:
    """Returns the value and its interval, with more digits where rounding would make one look like the limit."""
    measured = judgment.measured
    low = judgment.low
    high = judgment.high
    if measured is None:
        return UNKNOWN, ""
    show = Target.parse(judgment.target).format_value
    if low is None or high is None or judgment.declared:
        return show(measured, _MIN_DIGITS), ""
    if math.isinf(low):
        return "infinite", ""

    numbers = [number for number in (measured, low, high) if number != judgment.limit and math.isfinite(number)]
    digits = _MIN_DIGITS
    while digits < _MAX_DIGITS and any(show(number, digits) == show(judgment.limit, digits) for number in numbers):
        digits += 1
    value = "infinite" if math.isinf(measured) else show(measured, digits)
    if low == high:
        return value, ""
    if math.isinf(high):
        return value, f"{show(low, digits)} or more"
    return value, f"{show(low, digits)} to {show(high, digits)}"


def _describe_remarks(judgment: Judgment, target: Target) -> str:
    remarks = []
    if judgment.more_requests:
        more = f"needs about {counted(judgment.more_requests, 'more request')}"
        if judgment.segment:
            more += " of its own"
        if judgment.more_seconds:
            more += f" ({format_ms(judgment.more_seconds * 1000)} longer)"
        remarks.append(more)
    if judgment.note:
        remarks.append(judgment.note)
    if judgment.close and judgment.verdict is not Verdict.PASS:  # the label of a pass says so itself
        remarks.append("close to the limit")
    if judgment.low is not None and judgment.low == judgment.high and is_judged_as_observed(target):
        remarks.append("as observed")
    return "; ".join(remarks)


def _describe_limit(target: Target) -> str:
    """Returns a limit such as "under 1.5 s", without the trailing zeros that a measured figure carries."""
    spaced = target.format_value(target.limit, _MAX_DIGITS).replace("%", " %").replace("/", " /")
    number, _, unit = spaced.partition(" ")
    if "." in number:
        number = number.rstrip("0").rstrip(".")
    if number.startswith("$") and len(number.partition(".")[2]) == 1:
        number += "0"
    space = " " if unit[:1].isalpha() else ""
    return f"{_SIGN_WORDS[target.sign]} {number}{space}{unit}"


# Verdicts


def label_verdict(verdict: Verdict | None, figures: Sequence[KeyFigure]) -> tuple[str, Color]:
    """Returns the label and the color of a whole result. A pass is amber if one of its figures only just passed."""
    if verdict is Verdict.PASS and any(figure.color is Color.AMBER and not figure.undecided for figure in figures):
        return CLOSE_PASS_LABEL, Color.AMBER
    return VERDICT_LABELS[verdict], VERDICT_COLORS[verdict]


def verdict_cell(verdict: Verdict | None) -> StyledText:
    """Returns a table's cell for a verdict. It is empty if there is none."""
    return StyledText(verdict or "", VERDICT_COLORS[verdict])


def count_targets(judgments: Sequence[Judgment], verdict: Verdict) -> str:
    """Returns a verdict's reason, such as "1 of 2 targets missed". It counts the targets that the user gave."""
    leaders = _worst_of_each_target(judgments)
    count = sum(judgment.verdict is verdict for judgment in leaders)
    outcome = {Verdict.PASS: "met", Verdict.FAIL: "missed", Verdict.UNDECIDED: "not settled"}[verdict]
    return f"{count} of {counted(len(leaders), 'target')} {outcome}"


def describe_verdict(
    subject: str, judgments: Sequence[Judgment], verdict: Verdict | None, *, predicted: bool = False
) -> str:
    """Returns the verdict as a sentence that `subject` opens, as in "At 20 requests a second, my-model"."""
    if verdict is None:
        return f"{subject} was {'simulated' if predicted else 'measured'} without a target, so there is no verdict."
    leaders = _worst_of_each_target(judgments)
    deciding = [judgment for judgment in leaders if judgment.verdict is verdict]
    if verdict is Verdict.PASS:
        return f"{subject} {'would meet' if predicted else 'meets'} {_describe_passes(deciding, len(leaders))}."
    if verdict is Verdict.UNDECIDED:
        names = _list_first_few(deciding, _name_in_sentence)
        return f"{subject} has not clearly missed any target, but the data cannot settle {names}."
    which = "its target" if len(leaders) == 1 else f"{len(deciding)} of its {len(leaders)} targets"
    return f"{subject} {'would miss' if predicted else 'misses'} {which}: {_list_first_few(deciding, _describe_miss)}."


def _describe_passes(passes: Sequence[Judgment], total: int) -> str:
    text = {1: "its target", 2: "both of its targets"}.get(total, f"all {total} of its targets")
    if declared := [judgment for judgment in passes if judgment.declared]:
        text += ", on a declared figure" if total == 1 else f", {len(declared)} of them as declared"
    if close := [_name_in_sentence(judgment) for judgment in passes if judgment.close]:
        text += f", but only just in {' and '.join(close[:_MAX_NAMED_TARGETS])}"
    return text


def _describe_miss(judgment: Judgment) -> str:
    value = format_measured(judgment)
    if judgment.measured == math.inf or judgment.low == math.inf:
        value = "never reached, through failures"
    if judgment.declared:
        value += " as declared"
    return f"{_name_in_sentence(judgment)} is {value} (target: {_describe_limit(Target.parse(judgment.target))})"


def _list_first_few(judgments: Sequence[Judgment], describe: Callable[[Judgment], str]) -> str:
    text = " and ".join(map(describe, judgments[:_MAX_NAMED_TARGETS]))
    if len(judgments) > _MAX_NAMED_TARGETS:
        text += f", and {counted(len(judgments) - _MAX_NAMED_TARGETS, 'other')}"
    return text


def _name_in_sentence(judgment: Judgment) -> str:
    return describe_metric(Target.parse(judgment.full_name))


def list_assumptions(assumptions: Sequence[str], *, detail: bool = False) -> BulletList:
    """Returns assumptions that are too many for the short report to do more than count."""
    summary = f"{counted(len(assumptions), 'assumption')}, which --verbose lists."
    return BulletList("Based on", assumptions, summary=summary, detail=detail)


# The names and values of metrics


def full_metric_title(metric: Target) -> str:
    """Returns a title such as "Time to first token, p95 (chat)"."""
    scope = _metric_scope(metric)
    return f"{_metric_title(metric)} ({scope})" if scope else _metric_title(metric)


def describe_metric(metric: Target) -> str:
    """Returns a metric's name for use in a sentence, such as "the median time to first token for chat"."""
    title, _, statistic = _metric_title(metric).partition(", ")
    usual = " ".join(filter(None, ("the", statistic.replace("p50", "median"), title.lower())))
    name = _NAMES_IN_A_SENTENCE.get(metric.name, usual)
    scope = _metric_scope(metric)
    return f"{name} for {scope}" if scope else name


def _metric_title(metric: Target) -> str:
    title = metric.definition.title
    if metric.name not in METRICS and metric.name != "cost.mean":
        title += f", {metric.name.partition('.')[2]}"  # the statistic
    return title.replace("a request", f"a {metric.scope}") if metric.scope in ("task", "turn") else title


def _metric_scope(metric: Target) -> str:
    segment = metric.segment
    if segment and metric.is_for_tenant:
        segment = f"tenant {segment.removeprefix(TENANT_PREFIX)}"
    return ", ".join(filter(None, (segment, _SCOPE_NAMES.get(metric.scope or ""))))


def format_metric(metric: str, value: float) -> str:
    """Returns a value with the unit of its metric, which is as it is typed."""
    parsed = Target.from_figure(metric)
    if parsed.unit is not PER_SECOND:
        return parsed.unit.format_value(value, _MIN_DIGITS)
    if parsed.definition.counts_tokens:
        return format_rate(value, "tokens")
    return format_rate(value, f"{parsed.scope}s" if parsed.scope in ("task", "turn") else "req")


def format_rate(per_s: float, noun: str = "req") -> str:
    """Returns a rate such as "12.5 req/s"."""
    return f"{format_number(per_s)} {noun}/s"


def format_change(ratio: float | None) -> str:
    """Returns a ratio as a change in percent."""
    if ratio is None or math.isinf(ratio):
        return "from 0"
    return f"{ratio - 1:+,.0%}" if ratio >= 2 else f"{ratio - 1:+z.1%}"


def format_utc(unix_time: float | None) -> str:
    """Returns a date and time to the minute, or nothing if it is unknown."""
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(unix_time)) if unix_time else ""


def ms_or_blank(ms: float | None) -> str:
    """Formats a duration for a table's cell, which is empty if it is unknown."""
    return "" if ms is None else format_ms(ms)


def usd_or_blank(usd: float | None) -> str:
    """Formats an amount of dollars for a table's cell, which is empty if it is unknown."""
    return "" if usd is None else format_usd(usd)


def count_or_blank(count: float | None) -> str:
    """Formats a whole number for a table's cell, which is empty if it is unknown."""
    return "" if count is None else f"{count:,.0f}"


def number_or_blank(number: float | None) -> str:
    """Formats a number for a table's cell, which is empty if it is unknown."""
    return "" if number is None else format_number(number)


def capitalize(text: str) -> str:
    """Makes the first letter a capital, and unlike `str.capitalize` leaves the others as they are."""
    return text[:1].upper() + text[1:]
