"""Charts from a run's records. Each is thinned to a few hundred points, however many requests there were."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from trilemma.judge.parts import Part
from trilemma.judge.sample import Sample, scale_of
from trilemma.judge.statistics import percentile, rank
from trilemma.judge.targets import Statistic, Target
from trilemma.records.table import Floats
from trilemma.records.timeline import Timeline
from trilemma.report.names import TITLES
from trilemma.report.pages.charts import Chart, Line, Rule, Strip, Strips, fitting, linear, tail_axis, time_label
from trilemma.report.pages.slices import A_SLICE, Slices
from trilemma.units import format_ms

_MOST_LINES, _TAIL_POINTS, _MOST_TICKS, _FEWEST_SLICES = 5, 120, 150, 8
_PHASES = ("Held back", "Connecting", "Server's queue", "Waiting for output", "Reasoning", "Writing", "Not streamed")
_STYLES = [f"phase{number}" for number in range(len(_PHASES))]


def limits_on(run: Part, metric: str) -> list[Target]:
    own = (target for part in (run, *run.segments) for target in part.targets)
    return list(dict.fromkeys(target for target in own if target.metric == metric and target.scope is None))


def limit_rules(targets: Sequence[Target]) -> list[Rule]:
    names = [f"{own.segment} " * bool(own.segment) + own.name.partition(".")[2] for own in targets]
    return [Rule(own.limit, f"{name} target") for own, name in zip(targets, names, strict=True)][:3]


def tail_charts(run: Part) -> Iterator[Chart]:
    parts = run.segments if 1 < len(run.segments) <= _MOST_LINES else [run]
    for metric in ("ttft", "e2e", "tpot", "itl"):
        lines, counts = [], []
        for number, part in enumerate(parts):
            if count := len(ordered := part.calls.ordered(metric)):
                shares = 1 - np.logspace(0, -min(4, math.log10(1.01 * max(2, count))), _TAIL_POINTS)
                points = [(own, percentile(ordered, own) * scale_of(metric)) for own in shares.tolist()]
                lines.append(Line(part.name or "", points, number))
                counts.append(count)
        if lines:
            targets = [own for own in limits_on(run, metric) if own.statistic is Statistic.PERCENTILE]
            x = tail_axis(max([1 - 1 / max(counts), *(own.share for own in targets)]))
            y = fitting([*(y for line in lines for _, y in line.points[3:]), *(own.limit for own in targets)])
            marks = Line("", [(own.share, own.limit) for own in targets], "limit", dots=True, joined=False)
            yield Chart(TITLES[metric], "Percentile", x, y, [*lines, marks], limit_rules(targets))


def latency_charts(run: Part, slices: Slices) -> Iterator[Chart]:
    sample = run.calls
    for metric in ("ttft", "e2e"):
        values = sample.per_request(metric)
        if (rows := sample.ok & ~np.isnan(values)).any():
            starts, shares = sample.table["start_s"][rows], {"p95": 0.95, "p50": 0.5}
            found = {name: slices.percentiles(starts, values[rows], q) for name, q in shares.items()}
            rules = limit_rules(limits_on(run, metric))
            y = fitting([*found["p95"], *found["p50"], *(rule.value for rule in rules)])
            yield slices.chart(TITLES[metric], y, [slices.line(n, found[n], int(n == "p95")) for n in found], rules)


def load_chart(sample: Sample, slices: Slices, *more: Line) -> Chart:
    failed = ~sample.succeeded & ~sample.cancelled & ~sample.excused
    moments: list[tuple[str, Floats, int | str]] = [
        ("sent", sample.table["start_s"], 0),
        ("served", sample.end_s[sample.succeeded], 1),
    ]
    moments += [("failed", sample.end_s[failed], "bad")] * bool(failed.any())
    lines = [*(slices.line(name, slices.rates(own), style) for name, own, style in moments), *more]
    return slices.chart("Requests a second", linear(y for line in lines for _, y in line.points), lines)


def time_charts(run: Part, timeline: Timeline) -> Iterator[Chart]:
    sample = run.calls
    if sample.window_s[1] <= sample.window_s[0]:
        return
    slices = Slices(sample)
    yield from latency_charts(run, slices)
    yield load_chart(sample, slices)
    lines = [slices.line("in flight", _in_flight(sample, slices.edges), 0)]
    for style, name in enumerate(("running", "waiting"), 1):
        levels = (timeline.levels(f"server_{name}", a, b) for a, b in zip(slices.edges, slices.edges[1:], strict=False))
        if not np.isnan(means := [float(own.mean()) if len(own) else math.nan for own in levels]).all():
            lines.append(slices.line(f"{name} on the server", means, style))
    yield slices.chart("Requests in flight", linear(y for line in lines for _, y in line.points), lines)


def rate_charts(run: Part) -> Iterator[Chart]:
    """Each slice of the window is one point."""
    sample = run.calls
    if sample.sent.sum() < _FEWEST_SLICES * A_SLICE or sample.window_s[1] <= sample.window_s[0]:
        return
    slices = Slices(sample)
    rates = slices.rates(sample.table["start_s"])
    for metric in ("ttft", "e2e"):
        values, targets = sample.per_request(metric), limits_on(run, metric)
        share = next((own.share for own in targets if own.statistic is Statistic.PERCENTILE), 0.95)
        if (rows := sample.ok & ~np.isnan(values)).any():
            found = slices.percentiles(sample.table["start_s"][rows], values[rows], share)
            dots = Line("", list(zip(rates, found, strict=True)), 0, dots=True, joined=False)
            y, title = fitting([*found, *(own.limit for own in targets)]), f"{TITLES[metric]}, p{share * 100:g}"
            yield Chart(title, "Requests sent a second", linear(rates), y, [dots], limit_rules(targets))


def request_strips(run: Part) -> Strips | None:
    sample = run.calls
    if not sample.ok.any():
        return None
    table, rows = sample.table, np.flatnonzero(sample.ok)
    by_first = bool(limits_on(run, "ttft")) and not limits_on(run, "e2e") and not np.isnan(table["ttft_ms"][rows]).any()
    order = rows[np.argsort(table["ttft_ms" if by_first else "e2e_ms"][rows], kind="stable")]
    slow = "Slow (p99)" if len(order) >= 100 else "Slowest"
    strips = [_strip(sample, name, int(order[rank(len(order), q) - 1])) for name, q in (("Typical", 0.5), (slow, 0.99))]
    used = {style for strip in strips for _, _, style in strip.bars}
    return Strips(
        f"Two requests, picked by {'time to first token' if by_first else 'total time'}",
        linear([strip.bars[-1][1] for strip in strips], time_label, exact=True),
        strips,
        [(phase, style) for phase, style in zip(_PHASES, _STYLES, strict=True) if style in used],
        caption="Thin lines mark output events." * any(strip.ticks for strip in strips),
        tall=True,
    )


def _strip(sample: Sample, name: str, row: int) -> Strip:
    names = ("held", "connect", "tls", "server_queue", "ttft", "first_answer", "e2e")
    held, connect, tls, queue, first, answer, total = (
        float(np.nan_to_num(sample.table[f"{n}_ms"][row])) for n in names
    )
    ends = [held, held + connect + tls, held + connect + tls + queue, first, answer, total * bool(first), total]
    ends = np.maximum.accumulate(np.minimum(ends, [first or total] * 4 + [total] * 3)).tolist()
    bars = [(a, b, style) for a, b, style in zip([0.0, *ends], ends, _STYLES, strict=False) if b > a]
    gaps = sample.table.gaps_of(np.arange(len(sample.table)) == row).astype(np.float64) / 1000
    events = (first + np.cumsum(gaps))[:: max(1, math.ceil(len(gaps) / _MOST_TICKS))]
    given, made = (sample.table[f"{side}_tokens"][row] for side in ("input", "output"))
    facts = [f"{format_ms(total)} in all", *[f"first token at {format_ms(first)}"] * bool(first)]
    facts += [f"longest gap {format_ms(float(gaps.max()))}"] if len(gaps) else []
    facts += [f"{given:,.0f} tokens in, {made:,.0f} out"] if given >= 0 and made >= 0 else []
    return Strip(name, ", ".join(facts), bars or [(0, 0, _STYLES[-1])], events.tolist())


def _in_flight(sample: Sample, edges: Floats) -> list[float]:
    """The mean over each slice."""

    def passed(moments: Floats) -> Floats:
        ordered = np.sort(moments)
        before = np.searchsorted(ordered, edges)
        return np.asarray(before * edges - np.concatenate([[0.0], np.cumsum(ordered)])[before])

    began = sample.table["start_s"] + sample.table["held_ms"] / 1000
    return list((np.diff(passed(began) - passed(sample.end_s)) / np.diff(edges)).tolist())
