"""Builds axes, and the charts that are drawn from a run's request records.

Each chart is thinned to a few hundred points, however many requests there were, so a page does not grow with its run.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trilemma.analysis.run_view import RunView
from trilemma.analysis.sample import RequestSample, metric_scale
from trilemma.analysis.statistics import Distribution, percentile, rank
from trilemma.analysis.targets import LATENCIES, METRICS, Statistic, Target
from trilemma.analysis.verdict import Judgment
from trilemma.records.reading import Timeline
from trilemma.records.table import Floats
from trilemma.report.document import BarChart, BarRow, ChartAxis, ChartSeries, LineChart, ReferenceLine
from trilemma.report.targets import full_metric_title
from trilemma.units import format_count, format_ms

_AXIS_TICKS = 5
_LOG_AXIS_MIN_RATIO = 40
_LOG_AXIS_MAX_DECADES = 6
_PERCENTILE_TICKS = {0.0: "0", 0.5: "p50", 0.9: "p90", 0.99: "p99", 0.999: "p99.9", 0.9999: "p99.99"}
_MIN_REQUESTS_PER_BIN = 20
_MIN_BINS = 4
_MIN_BINS_FOR_SCATTER = 8
_MAX_SERIES = 5
_MAX_LIMIT_LINES = 3
_MAX_RATE_CHARTS = 4
_MAX_EVENT_TICKS = 150
_TAIL_POINTS = 120
_REQUEST_PHASES = {
    "phase0": "Held back",
    "phase1": "Connecting",
    "phase2": "Server's queue",
    "phase3": "Waiting for output",
    "phase4": "Reasoning",
    "phase5": "Writing",
    "phase6": "Not streamed",
}


# Axes


def time_label(ms: float) -> str:
    """Returns a short label for a time on an axis."""
    if ms >= 1000:
        return f"{ms / 1000:.4g} s"
    return f"{ms:.4g} ms" if ms else "0"


def usd_label(usd: float) -> str:
    """Returns a short label for an amount on an axis."""
    return f"${format_count(usd)}"


def linear_axis(
    values: Iterable[float], label: Callable[[float], str] = format_count, *, exact: bool = False
) -> ChartAxis:
    """Returns an axis from 0 to a round number past the largest value, or with `exact` to that value itself."""
    largest = max((value for value in values if math.isfinite(value)), default=0.0)
    if largest <= 1e-12:
        largest = 1.0
    unit = 10.0 ** math.floor(math.log10(largest / _AXIS_TICKS))
    step = next(unit * factor for factor in (1, 2, 2.5, 5, 10) if unit * factor * _AXIS_TICKS >= largest * (1 - 1e-9))
    high = largest if exact else step * math.ceil(largest * 1.02 / step)
    ticks = [number * step for number in range(int(high / step + 1e-9) + 1)]
    return ChartAxis(0.0, high, [(tick, label(tick)) for tick in ticks])


def tick_step(span: float) -> float:
    """Returns the round distance between ticks that suits an axis of this length."""
    return linear_axis([span]).ticks[1][0]


def count_axis(values: Iterable[float]) -> ChartAxis:
    """Returns a linear axis with ticks only at whole numbers."""
    axis = linear_axis(values)
    return axis._replace(ticks=[(tick, label) for tick, label in axis.ticks if tick == int(tick)])


def latency_axis(values_ms: Iterable[float]) -> ChartAxis:
    """Returns an axis of times. It is logarithmic where they span too much for a linear one to show the small ones."""
    known = [value for value in values_ms if math.isfinite(value) and value > 0]
    if not known or max(known) < _LOG_AXIS_MIN_RATIO * min(known):
        return linear_axis(known, time_label)
    top = math.ceil(math.log10(max(known)))
    bottom = max(math.floor(math.log10(min(known))), top - _LOG_AXIS_MAX_DECADES)
    ticks = [10.0**power for power in range(bottom, top + 1)]
    return ChartAxis(ticks[0], ticks[-1], [(tick, time_label(tick)) for tick in ticks], math.log10)


def _percentile_axis(highest_share: float) -> ChartAxis:
    """Returns an axis of percentiles, stretched so that each further nine gets as much room as the last."""
    high = next((share for share in _PERCENTILE_TICKS if share >= max(highest_share, 0.9)), 0.9999)
    ticks = [(share, name) for share, name in _PERCENTILE_TICKS.items() if share <= high]
    if high >= 0.999:
        del ticks[0]  # its label would run into that of p50
    return ChartAxis(0.0, high, ticks, lambda share: -math.log10(1 - share))


def y_values(series: Iterable[ChartSeries]) -> list[float]:
    """Returns the y of every point."""
    return [y for line in series for _, y in line.points]


def vertical_marker(x: float, label: str) -> ReferenceLine:
    """Returns a labeled line that points out one value of x."""
    return ReferenceLine(x, label, vertical=True, style="mark")


class TimeBins:
    """A run's window cut into equal bins, as the time axis of charts."""

    def __init__(self, sample: RequestSample, max_bins: int = 100, *, without_drain: bool = False) -> None:
        """With `without_drain`, a window that has no set duration ends when the last request is sent."""
        start, end = sample.window_s
        if without_drain and sample.manifest.window.duration_s is None:
            end = max(start + 1, float(sample.table["start_s"][sample.sent].max()))
        count = max(_MIN_BINS, min(max_bins, int(sample.sent.sum()) // _MIN_REQUESTS_PER_BIN))
        self.start_s = start
        self.edges = np.linspace(start, end + 1e-9, count + 1)
        self._bin_s = (end - start) / count
        self._middles: list[float] = (self.edges[:-1] + self._bin_s / 2 - start).tolist()
        self._bursts = [(burst.start_s, burst.end_s, f"{burst.factor:g}x burst") for burst in sample.manifest.bursts]

        unit_s, unit_name = _time_unit(end - start)
        ticks = linear_axis([(end - start) / unit_s], exact=True).ticks
        self._axis = ChartAxis(0.0, end - start, [(tick * unit_s, label) for tick, label in ticks])
        self._axis_title = f"{unit_name} into the window"

    def rates(self, times_s: Floats) -> list[float]:
        """Returns how many of these events there are per second in each bin."""
        return list((np.histogram(times_s, self.edges)[0] / self._bin_s).tolist())

    def split(self, starts_s: Floats, values: Floats) -> list[Floats]:
        """Returns the values of each bin. `starts_s` must be in order."""
        return np.split(values, np.searchsorted(starts_s, self.edges[1:-1]))

    def percentiles(self, starts_s: Floats, values: Floats, share: float) -> list[float]:
        """Returns a percentile of each bin's values, or NaN for a bin that has none."""
        percentiles = []
        for in_bin in self.split(starts_s, values):
            if len(in_bin):
                position = rank(len(in_bin), share) - 1
                percentiles.append(float(np.partition(in_bin, position)[position]))
            else:
                percentiles.append(math.nan)
        return percentiles

    def series(self, name: str, values: Sequence[float], style: int | str) -> ChartSeries:
        """Returns a series of one value for each bin."""
        return ChartSeries(name, list(zip(self._middles, values, strict=True)), style)

    def chart(
        self, title: str, y: ChartAxis, series: Sequence[ChartSeries], reference_lines: Sequence[ReferenceLine] = ()
    ) -> LineChart:
        """Returns a chart over this time axis, with the run's bursts shaded."""
        return LineChart(title, self._axis_title, self._axis, y, series, reference_lines, self._bursts)


def _time_unit(window_s: float) -> tuple[int, str]:
    if window_s > 4 * 3600:
        return 3600, "Hours"
    return (60, "Minutes") if window_s > 600 else (1, "Seconds")


def mean_or_nan(values: Floats) -> float:
    """Returns the mean, or NaN if there are no values, which breaks a chart's line."""
    return float(values.mean()) if len(values) else math.nan


# One run


def tail_latency_charts(run: RunView) -> Iterator[LineChart]:
    """Yields each latency against its percentile, with a line for each segment if they are few."""
    parts = run.segments if 1 < len(run.segments) <= _MAX_SERIES else [run]
    for metric in ("ttft", "e2e", "tpot", "itl"):
        series = []
        max_count = 0
        for style, part in enumerate(parts):
            ordered = part.calls.sorted_values(metric)
            if len(ordered):
                nines = min(4, math.log10(1.01 * max(2, len(ordered))))
                shares = 1 - np.logspace(0, -nines, _TAIL_POINTS)
                points = [(share, percentile(ordered, share) * metric_scale(metric)) for share in shares.tolist()]
                series.append(ChartSeries(part.name or "", points, style))
                max_count = max(max_count, len(ordered))
        if not series:
            continue
        targets = [target for target in _targets_on(run, metric) if target.statistic is Statistic.PERCENTILE]
        limits = [(target.share, target.limit) for target in targets]
        x = _percentile_axis(max([1 - 1 / max_count, *(target.share for target in targets)]))
        without_fastest = [ms for line in series for _, ms in line.points[3:]]  # which would stretch the axis down
        y = latency_axis([*without_fastest, *(target.limit for target in targets)])
        series.append(ChartSeries("", limits, "limit", dots=True, joined=False))
        yield LineChart(METRICS[metric].title, "Percentile", x, y, series, _limit_lines(targets))


def charts_over_time(run: RunView, timeline: Timeline) -> Iterator[LineChart]:
    """Yields the latencies, the request rates and the requests in flight, over the run's window."""
    sample = run.calls
    if sample.window_s[1] <= sample.window_s[0]:
        return
    bins = TimeBins(sample)
    yield from latency_over_time(run, bins)
    yield load_over_time(sample, bins)
    series = [bins.series("in flight", _mean_in_flight(sample, bins.edges), 0)]
    for style, state in enumerate(("running", "waiting"), 1):
        means = [
            mean_or_nan(timeline.gauge_values(f"server_{state}", *edges)) for edges in itertools.pairwise(bins.edges)
        ]
        if not np.isnan(means).all():
            series.append(bins.series(f"{state} on the server", means, style))
    yield bins.chart("Requests in flight", linear_axis(y_values(series)), series)


def latency_over_time(run: RunView, bins: TimeBins) -> Iterator[LineChart]:
    """Yields the p95 and p50 of TTFT and of end-to-end latency in each bin."""
    for metric in ("ttft", "e2e"):
        starts_s, values = _successful_values(run.calls, metric)
        if len(values):
            p95 = bins.series("p95", bins.percentiles(starts_s, values, 0.95), 1)
            p50 = bins.series("p50", bins.percentiles(starts_s, values, 0.5), 0)
            limits = _limit_lines(_targets_on(run, metric))
            y = latency_axis([*y_values([p95, p50]), *(limit.value for limit in limits)])
            yield bins.chart(METRICS[metric].title, y, [p95, p50], limits)


def load_over_time(sample: RequestSample, bins: TimeBins, more_series: Sequence[ChartSeries] = ()) -> LineChart:
    """Returns the rates of sent, served and failed requests in each bin."""
    series = [
        bins.series("sent", bins.rates(sample.table["start_s"]), 0),
        bins.series("served", bins.rates(sample.end_s[sample.succeeded]), 1),
    ]
    failed = ~sample.succeeded & ~sample.cancelled & ~sample.excused
    if failed.any():
        series.append(bins.series("failed", bins.rates(sample.end_s[failed]), "bad"))
    series += more_series
    return bins.chart("Requests a second", linear_axis(y_values(series)), series)


def latency_by_bin_rate(run: RunView) -> Iterator[LineChart]:
    """Yields latency against the request rate, with a dot for each bin of the window."""
    sample = run.calls
    if sample.sent.sum() < _MIN_BINS_FOR_SCATTER * _MIN_REQUESTS_PER_BIN or sample.window_s[1] <= sample.window_s[0]:
        return
    bins = TimeBins(sample)
    rates = bins.rates(sample.table["start_s"])
    for metric in ("ttft", "e2e"):
        starts_s, values = _successful_values(sample, metric)
        if len(values):
            targets = _targets_on(run, metric)
            share = next((target.share for target in targets if target.statistic is Statistic.PERCENTILE), 0.95)
            latencies = bins.percentiles(starts_s, values, share)
            yield LineChart(
                title=f"{METRICS[metric].title}, p{share * 100:g}",
                x_title="Requests sent a second",
                x=linear_axis(rates),
                y=latency_axis([*latencies, *(target.limit for target in targets)]),
                series=[ChartSeries("", list(zip(rates, latencies, strict=True)), dots=True, joined=False)],
                reference_lines=_limit_lines(targets),
            )


def request_phases_chart(run: RunView) -> BarChart | None:
    """Returns the phases of a typical and a slow request, if any succeeded."""
    sample = run.calls
    if not sample.ok.any():
        return None
    rows = np.flatnonzero(sample.ok)
    targets_only_ttft = bool(_targets_on(run, "ttft")) and not _targets_on(run, "e2e")
    by_ttft = targets_only_ttft and not np.isnan(sample.table["ttft_ms"][rows]).any()
    metric = "ttft" if by_ttft else "e2e"
    ordered = rows[np.argsort(sample.table[f"{metric}_ms"][rows], kind="stable")]
    shares = {"Typical": 0.5, "Slow (p99)" if len(ordered) >= 100 else "Slowest": 0.99}
    requests = [
        _request_phases(sample, label, int(ordered[rank(len(ordered), share) - 1])) for label, share in shares.items()
    ]
    used_styles = {style for request in requests for _, _, style in request.bars}
    return BarChart(
        title=f"Two requests, picked by {METRICS[metric].title.lower()}",
        x=linear_axis([request.bars[-1][1] for request in requests], time_label, exact=True),
        rows=requests,
        legend=[(phase, style) for style, phase in _REQUEST_PHASES.items() if style in used_styles],
        caption="Thin lines mark output events." if any(request.ticks for request in requests) else "",
        tall=True,
    )


def _request_phases(sample: RequestSample, label: str, row: int) -> BarRow:
    def ms(column: str) -> float:
        return float(np.nan_to_num(sample.table[f"{column}_ms"][row]))

    ttft = ms("ttft")
    e2e = ms("e2e")
    connected = ms("held") + ms("connect") + ms("tls")
    before_output = [min(end, ttft or e2e) for end in (ms("held"), connected, connected + ms("server_queue"), ttft)]
    after_output = [min(ms("first_answer"), e2e), e2e if ttft else 0.0, e2e]
    ends = list(itertools.accumulate([*before_output, *after_output], max))
    phases = zip([0.0, *ends[:-1]], ends, _REQUEST_PHASES, strict=True)
    bars = [(start, end, style) for start, end, style in phases if end > start]

    gaps_ms = sample.table.gaps_of(np.arange(len(sample.table)) == row).astype(np.float64) / 1000
    stride = max(1, math.ceil(len(gaps_ms) / _MAX_EVENT_TICKS))
    events_ms = (ttft + np.cumsum(gaps_ms))[::stride]

    facts = [f"{format_ms(e2e)} in all"]
    if ttft:
        facts.append(f"first token at {format_ms(ttft)}")
    if len(gaps_ms):
        facts.append(f"longest gap {format_ms(float(gaps_ms.max()))}")
    input_tokens = sample.table["input_tokens"][row]
    output_tokens = sample.table["output_tokens"][row]
    if input_tokens >= 0 and output_tokens >= 0:  # and so not NaN
        facts.append(f"{input_tokens:,.0f} tokens in, {output_tokens:,.0f} out")
    return BarRow(label, ", ".join(facts), bars or [(0, 0, list(_REQUEST_PHASES)[-1])], events_ms.tolist())


def _successful_values(sample: RequestSample, metric: str) -> tuple[Floats, Floats]:
    """Returns the start time and the value of each successful request that has this metric."""
    values = sample.per_request(metric)
    rows = sample.ok & ~np.isnan(values)
    return sample.table["start_s"][rows], values[rows]


def _mean_in_flight(sample: RequestSample, edges: Floats) -> list[float]:
    """Returns the mean number of open requests between each two edges."""

    def seconds_since(times_s: Floats) -> Floats:
        """Returns, for each edge, the sum of the seconds since each of these times that lies before it."""
        ordered = np.sort(times_s)
        counts = np.searchsorted(ordered, edges)
        return np.asarray(counts * edges - np.concatenate([[0.0], np.cumsum(ordered)])[counts])

    sent_s = sample.table["start_s"] + sample.table["held_ms"] / 1000
    open_seconds = seconds_since(sent_s) - seconds_since(sample.end_s)
    return list((np.diff(open_seconds) / np.diff(edges)).tolist())


def _targets_on(run: RunView, metric: str) -> list[Target]:
    targets = (target for part in (run, *run.segments) for target in part.targets)
    return list(dict.fromkeys(target for target in targets if target.metric == metric and target.scope is None))


def _limit_lines(targets: Sequence[Target]) -> list[ReferenceLine]:
    lines = []
    for target in targets[:_MAX_LIMIT_LINES]:
        statistic = target.name.partition(".")[2]
        lines.append(ReferenceLine(target.limit, " ".join(filter(None, (target.segment, statistic, "target")))))
    return lines


# Several loads


class LatencyAtRate(NamedTuple):
    """What was measured or simulated at one request rate."""

    rate: float
    targets: Sequence[Judgment]
    latency_ms: dict[str, Distribution]


def latency_by_rate(
    loads: Sequence[LatencyAtRate], markers: Sequence[ReferenceLine] = (), x_title: str = "Requests a second"
) -> Iterator[LineChart]:
    """Yields a chart for each latency target, with its intervals. Without one, it charts TTFT and E2E latency."""
    if len(loads) < 2:
        return
    loads = sorted(loads, key=lambda load: load.rate)
    x = linear_axis([*(load.rate for load in loads), *(marker.value for marker in markers)])
    judgments = [judgment for load in loads for judgment in load.targets]
    names = dict.fromkeys(judgment.full_name for judgment in judgments if judgment.unit == "ms")
    targets = [target for target in map(Target.parse, names) if target.metric in LATENCIES]
    for target in targets[:_MAX_RATE_CHARTS]:
        y, series, caption = _target_by_rate(loads, target)
        lines = [ReferenceLine(target.limit, "target"), *markers]
        yield LineChart(full_metric_title(target), x_title, x, y, [series], lines, caption=caption)
    if targets:
        return
    for metric in ("ttft", "e2e"):
        if percentiles := _percentiles_by_rate(loads, metric):
            yield LineChart(
                METRICS[metric].title, x_title, x, latency_axis(y_values(percentiles)), percentiles, markers
            )


def _target_by_rate(loads: Sequence[LatencyAtRate], target: Target) -> tuple[ChartAxis, ChartSeries, str]:
    """Returns the y axis, the series and the caption of a target's chart."""
    points = []
    error_bars = []
    for load in loads:
        for judgment in load.targets:
            if judgment.full_name == target.full_text and judgment.measured:
                points.append((load.rate, judgment.measured))
                if judgment.low is not None and judgment.high is not None:
                    error_bars.append((load.rate, judgment.low, judgment.high))

    values = [ms for _, ms in points]
    captions = ["Bars are 95% confidence intervals."] if error_bars else []
    room_above_limit = 1.1
    if math.inf in values:
        captions.append("Failures put a point at the top.")
        values.append(4 * target.limit)
    y = latency_axis([*values, room_above_limit * target.limit])
    points = [(rate, min(ms, y.high)) for rate, ms in points]
    return y, ChartSeries("", points, dots=True, error_bars=error_bars), " ".join(captions)


def _percentiles_by_rate(loads: Sequence[LatencyAtRate], metric: str) -> list[ChartSeries]:
    series = []
    for style, name in enumerate(("p50", "p95")):
        values = [(load.rate, getattr(load.latency_ms[metric], name)) for load in loads]
        if points := [(rate, ms) for rate, ms in values if ms is not None]:
            series.append(ChartSeries(name, points, style, dots=True))
    return series
