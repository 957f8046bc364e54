"""One side of a comparison: its estimate of each figure, and how far a drift in the server's speed could move that.

**Estimates.** A run is cut into ten consecutive sections, or comes in blocks. An estimate keeps each section's relative
deviation from the figure, so that `comparison` can pair the sections of two variants.

**Drift.** The same server may run a little slower from one run to the next. Slower by a factor s, it takes s times as
long over each request. Under an open load that puts more requests in flight, and each of those slows the others
further. A run shows how strong that feedback is:

1. Regressing latency on the number in flight gives `slope`, the time that one more request adds to another.
2. By Little's law, in flight = rate * latency. So with feedback = rate * slope, the number in flight grows by
   s * (1 - feedback) / (1 - s * feedback). For one server the feedback is its utilisation, as in an M/M/1 queue.
   For an engine whose step time is linear in its batch, it is the share of a step that the batch accounts for.
3. A figure grows by s, and by its slope times the added requests in flight.

A closed loop has no feedback. An overloaded server has no steady state, but it can fall behind by no more than s - 1 of
the run's length. benchmarks/comparison_power.py measures the false alarms and the power that result.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trilemma.analysis.generator import widen_for_timing_error
from trilemma.analysis.measures import score_cases
from trilemma.analysis.run_view import RunView
from trilemma.analysis.sample import TIME_ROUNDING_S, RequestSample, ThroughputMeter, metric_scale
from trilemma.analysis.statistics import (
    SECTIONS,
    Interval,
    Series,
    SortedValues,
    normal_quantile,
    percentile,
    trimmed_mean,
    unsorted_percentile,
)
from trilemma.analysis.summary import Summary
from trilemma.analysis.targets import LATENCIES, THROUGHPUTS, Statistic, Target
from trilemma.analysis.verdict import TAIL_PROBABILITY, min_values_for_percentile
from trilemma.records.table import Floats, Mask

COMPARABLE_FIGURES = (
    f"a percentile or a mean of a latency or of cost, {', '.join(sorted(THROUGHPUTS))}, errors or quality"
)

_MIN_VALUES = 20
_DEFAULT_FIGURES = (
    *("ttft.p50", "ttft.p95", "ttft.p99", "tpot.p50", "tpot.p95", "itl.p99", "e2e.p50", "e2e.p95", "e2e.p99"),
    *("cost.mean", "quality", "throughput.requests", "throughput.tokens", "errors"),
    *("task.e2e.p50", "task.e2e.p95", "task.cost.mean"),
)
_DEFAULT_SEGMENT_FIGURES = ("ttft.p50", "ttft.p95", "e2e.p95", "errors")


class SectionedEstimate(NamedTuple):
    """A figure, with each section's deviation from it as a share of it. Those are None if there is too little data."""

    value: float
    deviations: Floats | None = None


@dataclass(frozen=True)
class Variant:
    """A stored run, a live variant or an imported file, with a summary and a view for each of its blocks.

    A file without records has one summary, and no views.
    """

    name: str
    summaries: Sequence[Summary]
    views: Sequence[RunView]

    @property
    def summary(self) -> Summary:
        """The first block's summary."""
        return self.summaries[0]

    @property
    def is_saturated(self) -> bool:
        """Whether the generator failed to deliver the load in any block."""
        return any(summary.generator.saturated for summary in self.summaries)

    def total(self, count: str) -> int:
        """Returns the `sent`, `ok` or `failed` requests of all blocks."""
        return sum(getattr(summary.requests, count) or 0 for summary in self.summaries)

    def mean_tokens(self, kind: str) -> float | None:
        """Returns the mean `input` or `output` tokens of a success."""
        tokens = 0.0
        successes = 0
        for summary in self.summaries:
            mean = summary.tokens.per_request[kind]
            if mean is not None:
                tokens += mean * summary.requests.ok
                successes += summary.requests.ok
        return tokens / successes if successes else None

    def default_figures(self) -> list[Target]:
        """Returns the usual figures, those of the targets, and a few of each segment, which the total could hide."""
        summary = self.summary
        names = list(_DEFAULT_FIGURES)
        for segment in summary.segments:
            names += [f"{segment}:{name}" for name in _DEFAULT_SEGMENT_FIGURES]
        first_answer = summary.latency_ms["first_answer"]
        if first_answer.count and first_answer.mean != summary.latency_ms["ttft"].mean:
            names += ["first_answer.p50", "first_answer.p95"]
        names += [judgment.parse_target().figure for judgment in summary.targets]
        figures = [Target.from_figure(name) for name in dict.fromkeys(names)]
        return [figure for figure in figures if is_comparable(figure)]

    def samples(self, figure: Target) -> list[RequestSample]:
        """Returns each block's sample for a figure. The list is empty unless every block has one."""
        samples = []
        for run in self.views:
            view = run.find_view(figure.segment)
            sample = view.sample_for(figure.scope) if view else None
            if sample is None:
                return []
            samples.append(sample)
        return samples

    def estimate(self, figure: Target) -> SectionedEstimate | None:
        """Returns a figure, or None if the variant does not have it."""
        if not is_comparable(figure):
            raise ValueError(f"{figure.figure} cannot be compared")
        if figure.name == "errors":
            failed = self.failures(figure)
            return SectionedEstimate(float(failed.mean())) if len(failed) else None
        if figure.name == "quality":
            scores = self.scores(figure)
            return SectionedEstimate(float(np.mean(list(scores.values())))) if scores else None
        estimate_figure = _estimate_throughput if figure.is_throughput else _estimate_statistic
        estimate = estimate_figure(self.samples(figure), figure)
        if estimate is None and self.summary.source == "imported":
            value = stated_figure(self.summary, figure)
            return None if value is None else SectionedEstimate(value)
        return estimate

    def failures(self, figure: Target) -> Mask:
        """Returns a flag for each request. A summary has no order, so its failures are one burst, the widest case."""
        if not self.views and figure.figure == "errors":
            return np.arange(self.total("sent")) < self.total("failed")
        flags = [sample.failed[sample.sent] for sample in self.samples(figure)]
        return np.concatenate([np.zeros(0, np.bool_), *flags])

    def scores(self, figure: Target) -> dict[tuple[str | None, int], float]:
        """Returns the mean score of each case of the golden set over all blocks."""
        scores_by_case = defaultdict[tuple[str | None, int], list[float]](list)
        for sample in self.samples(figure):
            cases = score_cases(sample)
            if cases is None or not cases.is_known:
                continue
            for name, score in zip(cases.names, cases.scores.tolist(), strict=True):
                if not math.isnan(score):
                    scores_by_case[name].append(score)
        return {name: sum(scores) / len(scores) for name, scores in scores_by_case.items()}

    def timing_bounds(self, figure: Target) -> Interval:
        """Returns the factors between which the true figure lies, over the measured one, if the generator was late."""
        is_timed = figure.metric in LATENCIES or figure.is_throughput
        if not is_timed or not any(summary.generator.late for summary in self.summaries):
            return Interval.exact(1.0)
        lows = []
        highs = []
        for sample in self.samples(figure):
            estimate = SectionedEstimate(1.0) if figure.is_throughput else _estimate_statistic([sample], figure)
            if estimate and estimate.value > 0:
                bounds = widen_for_timing_error(Interval.exact(estimate.value), sample, figure)
                lows.append(bounds.low / estimate.value)
                highs.append(bounds.high / estimate.value)
        if not lows:
            return Interval.exact(1.0)
        if figure.statistic is Statistic.PERCENTILE and figure.share > 0.5:  # one block can make the whole tail
            return Interval(1.0, min(lows), max(highs))
        return Interval(1.0, float(np.mean(lows)), float(np.mean(highs)))


def is_comparable(figure: Target) -> bool:
    """Returns whether a figure is one of the `COMPARABLE_FIGURES`."""
    is_statistic = figure.statistic in (Statistic.PERCENTILE, Statistic.MEAN)
    return is_statistic or figure.name in ("errors", "quality") or figure.is_throughput


def stated_figure(summary: Summary, figure: Target) -> float | None:
    """Returns a figure as a summary holds it, for a file that has no records to compute it from."""
    if figure.segment or figure.scope:
        return None
    if figure.metric in LATENCIES:
        statistic = figure.name.partition(".")[2].replace("p99.9", "p999")
        return getattr(summary.latency_ms[figure.metric], statistic, None)
    if figure.is_throughput:
        throughput = summary.throughput
        return figure.definition.counted(generates=summary.settings.api != "embeddings").total(
            requests=throughput.requests.per_s,
            input_tokens=throughput.input_tokens.per_s,
            output_tokens=throughput.output_tokens.per_s,
        )
    figures = {
        "cost.mean": summary.cost_usd.per_request,
        "cost.month": summary.cost_usd.month,
        "cost.total": summary.cost_usd.total,
    }
    return figures.get(figure.name)


def _estimate_statistic(samples: Sequence[RequestSample], figure: Target) -> SectionedEstimate | None:
    blocks = [_read_series(sample, figure) for sample in samples]
    if not any(map(len, blocks)):
        return None
    if len(blocks) == 1 and figure.metric != "cost":
        ordered = samples[0].sorted_values(figure.metric)
    else:
        ordered = np.sort(np.concatenate(blocks))
    sections = blocks if len(blocks) > 1 else np.array_split(blocks[0], SECTIONS)
    estimate_sections = _estimate_percentile if figure.statistic is Statistic.PERCENTILE else _estimate_mean
    value, deviations = estimate_sections(sections, ordered, figure.share)
    if sum(int(sample.ok.sum()) for sample in samples) < _MIN_VALUES:
        deviations = None
    if deviations is not None and figure.metric == "cost" and len(samples) == 1:
        deviations = deviations + _fixed_cost_deviations(samples[0].run)
    return SectionedEstimate(value * metric_scale(figure.metric), deviations)


def _read_series(sample: RequestSample, figure: Target) -> Series:
    if figure.figure == "cost.mean" and sample.ok.any():
        spending = sample.spending
        if spending.variable is not None and spending.fixed is not None:
            # The mean of the fixed costs does not vary with the requests that they are spread over.
            return spending.variable[sample.ok] + float(spending.fixed[sample.ok].mean())
    return sample.series(figure.metric)


def _estimate_percentile(sections: Sequence[Series], ordered: SortedValues, share: float) -> SectionedEstimate:
    value = percentile(ordered, share)
    if len(ordered) < max(_MIN_VALUES, min_values_for_percentile(share)) or not all(map(len, sections)) or value <= 0:
        return SectionedEstimate(value)
    section_values = np.array([unsorted_percentile(section, share) for section in sections])
    return SectionedEstimate(value, np.log(np.maximum(section_values / value, 1e-3)))


def _estimate_mean(sections: Sequence[Series], ordered: SortedValues, share: float) -> SectionedEstimate:
    value = trimmed_mean(ordered, share)
    if len(ordered) < _MIN_VALUES or not all(map(len, sections)) or value <= 0:
        return SectionedEstimate(value)
    cap = percentile(ordered, share)
    sums = np.array([np.minimum(section, cap, dtype=np.float64).sum() for section in sections])
    counts = np.array([len(section) for section in sections])
    residuals = sums - counts * sums.sum() / counts.sum()
    return SectionedEstimate(value, residuals / counts.mean() / share / value)


def _fixed_cost_deviations(run: RequestSample) -> Floats | float:
    """Returns how each section's cost deviates through its rate: fewer requests make each one's fixed share larger."""
    fixed = run.spending.fixed
    if run.spending.volume_source != "measured" or fixed is None or run.cost is None or not fixed.any():
        return 0.0
    slices = run.per_second(np.ones(len(run.table)))
    if slices is None:
        return 0.0
    deviations: Floats = (1 - slices / slices.mean()) * float(fixed.sum() / run.cost.sum())
    return deviations


def _estimate_throughput(samples: Sequence[RequestSample], figure: Target) -> SectionedEstimate | None:
    block_rates = []
    for sample in samples:
        meter = ThroughputMeter.for_sample(sample)
        slices = meter.rates_of(figure.definition) if meter else None
        if slices is None:
            return None
        if figure.definition.counts_tokens and sample.ok.any() and not slices.any():  # they were all reported as 0
            return None
        block_rates.append(slices)
    if not block_rates:
        return None
    rates = block_rates[0] if len(block_rates) == 1 else np.array([slices.mean() for slices in block_rates])
    value = float(rates.mean())
    if value > 0 and sum(int(sample.sent.sum()) for sample in samples) >= _MIN_VALUES:
        return SectionedEstimate(value, rates / value - 1)
    return SectionedEstimate(value)


def max_slowdown(drift: float) -> float:
    """Returns the factor by which one of two runs may be slower, if a run's speed has this standard deviation.

    All figures share one drift, so this bound needs no correction for their number.
    """
    return math.exp(normal_quantile(TAIL_PROBABILITY) * math.sqrt(2) * drift)


class SlowerRun:
    """A stored run, as it would have been on a server that is slower by the factor `slowdown`."""

    def __init__(self, variant: Variant, slowdown: float) -> None:
        self._slowdown = slowdown
        self._run = variant.views[0].calls if variant.views else None
        self._is_closed_loop = bool(variant.summary.settings.concurrency)

    def factor(self, figure: Target, value: float) -> float:
        """Returns the factor by which a figure, measured at `value`, would be worse. It is at least 1."""
        if figure.is_throughput:
            return self._throughput_factor()
        if figure.metric == "cost":
            return self._cost_factor()
        if figure.name == "errors":
            return 1 + self._added_failure_share() / value if value else 1.0
        if figure.metric in LATENCIES:
            return self._slowdown * self._queueing_factor(figure, value)
        return 1.0

    @cached_property
    def _feedback(self) -> "_LoadFeedback | None":
        """None where the records cannot show a feedback, or the load has none."""
        run = self._run
        if run is None or not run.is_timed or run.ok.sum() < _MIN_VALUES:
            return None
        if self._is_closed_loop and not (run.settings.think_time or run.settings.tool_time):
            return None
        return _LoadFeedback(run, self._slowdown)

    def _queueing_factor(self, figure: Target, value: float) -> float:
        feedback = self._feedback
        if feedback is None or figure.scope == "cold" or value <= 0:
            return 1.0
        if figure.scope and figure.metric == "e2e":  # a task or a turn is a chain of calls
            value = feedback.mean_e2e_ms
        share = figure.share if figure.statistic is Statistic.PERCENTILE else None
        decode_factor = feedback.decode_factor(share)
        if not figure.definition.includes_queue_wait:
            return decode_factor
        wait_factor = 1 + feedback.added_wait_ms(share) / value
        if figure.metric == "ttft":
            return max(wait_factor, decode_factor)  # prefill runs in the same steps as decode
        if figure.metric == "e2e":
            # Little's law ties the total time to the number in flight, even where the slopes are lost in noise.
            by_littles_law = 1 + (feedback.growth / self._slowdown - 1) * min(1.0, feedback.mean_e2e_ms / value)
            return max(by_littles_law, wait_factor + decode_factor - 1)
        return wait_factor + decode_factor - 1

    def _throughput_factor(self) -> float:
        """Under an open load, only the requests that are left in flight at the end are missing."""
        feedback = self._feedback
        if feedback is None or self._is_closed_loop or feedback.would_overload:
            return self._slowdown
        return min(self._slowdown, 1 + feedback.added_in_flight(None) / feedback.successes)

    def _cost_factor(self) -> float:
        """Prices do not drift. Fixed costs do, where they are spread over a rate that was measured."""
        run = self._run
        if run is None or run.cost is None or run.spending.fixed is None or run.spending.volume_source != "measured":
            return 1.0
        total = float(np.nansum(run.cost))
        fixed_share = float(np.nansum(run.spending.fixed)) / total if total else 0.0
        return 1 + fixed_share * (self._throughput_factor() - 1)

    def _added_failure_share(self) -> float:
        """It is 0 unless failures came with a full server, as when it sheds load."""
        feedback = self._feedback
        if feedback is None:
            return 0.0
        return min(self._slowdown - 1, feedback.failure_slope() * feedback.added_in_flight(None))


class _LoadFeedback:
    """How a run's times depend on the number of requests in flight. A `share` is a percentile's, or None for a mean."""

    def __init__(self, run: RequestSample, slowdown: float) -> None:
        self._run = run
        start_s = run.table["start_s"]
        self._starts_s = np.sort(start_s)
        self._ends_s = np.sort(np.fmax(run.end_s, start_s))
        ended = np.searchsorted(self._ends_s, start_s + TIME_ROUNDING_S, side="right")
        self._in_flight_by_row = np.maximum(0, np.searchsorted(self._starts_s, start_s) - ended).astype(np.float64)

        # These have a value for each measured success.
        e2e_ms = run.table["e2e_ms"][run.ok]
        self._wait_ms = np.fmin(run.per_request("ttft")[run.ok], e2e_ms)  # all of a reply that was not streamed
        self._tpot_ms = run.per_request("tpot")[run.ok]
        self._in_flight_at_arrival = self._in_flight_by_row[run.ok]
        self._in_flight_in_decode = self._mean_in_flight(start_s[run.ok] + self._wait_ms / 1000, run.end_s[run.ok])

        self.successes = int(run.ok.sum())
        self.mean_e2e_ms = max(float(e2e_ms.mean()), 1e-9)
        run_length_ms = float(self._ends_s[-1] - self._starts_s[0]) * 1000
        self._max_added_ms = (slowdown - 1) * run_length_ms
        gain = self._estimate_gain()
        self.would_overload = gain * slowdown >= 1
        self.growth = slowdown + self._max_added_ms / self.mean_e2e_ms  # of the number in flight
        if not self.would_overload:
            self.growth = min(self.growth, slowdown * (1 - gain) / (1 - gain * slowdown))

    def added_in_flight(self, share: float | None) -> float:
        """Returns how many more requests would be in flight."""
        in_flight = self._in_flight_at_arrival.mean()
        if share is not None:
            in_flight = max(in_flight, np.quantile(self._in_flight_at_arrival, share))
        return float(in_flight) * (self.growth - 1)

    def added_wait_ms(self, share: float | None) -> float:
        """Returns how much later the first output would come."""
        slope_ms = _slope_on_load(self._wait_ms, self._in_flight_at_arrival, share or 0.5)
        return min(slope_ms * self.added_in_flight(share), self._max_added_ms)

    def decode_factor(self, share: float | None) -> float:
        """Returns how many times longer each token would take in the larger batch."""
        return min(self.growth, 1 + self._relative_tpot_slope(share or 0.5) * self.added_in_flight(share))

    def failure_slope(self) -> float:
        """Returns what one more request in flight adds to the probability of a failure."""
        sent = self._run.sent
        return _slope_on_load(self._run.failed[sent].astype(np.float64), self._in_flight_by_row[sent], 0.9)

    def _estimate_gain(self) -> float:
        """Returns the feedback: the larger of its estimates from the slopes and from the variance.

        With Poisson arrivals, the variance of the number in flight is its mean / (1 - feedback). Replies of very
        different lengths do not blur that estimate.
        """
        mean_in_flight = float(self._in_flight_at_arrival.mean())
        decode_ms = self.mean_e2e_ms - float(self._wait_ms.mean())
        wait_slope_ms = _slope_on_load(self._wait_ms, self._in_flight_at_arrival, 0.5)
        slope_ms = wait_slope_ms + self._relative_tpot_slope(0.5) * decode_ms
        gain = slope_ms * mean_in_flight / self.mean_e2e_ms
        variance = float(self._in_flight_at_arrival.var())
        if self._run.settings.arrival == "poisson" and not self._run.manifest.stages and variance:
            gain = max(gain, 1 - mean_in_flight / variance)
        return gain

    def _relative_tpot_slope(self, share: float) -> float:
        """Returns what one more request in flight adds to a token's time, as a share of that time."""
        slope_ms = _slope_on_load(self._tpot_ms, self._in_flight_in_decode, share)
        return slope_ms / float(np.nanmean(self._tpot_ms)) if slope_ms else 0.0

    def _mean_in_flight(self, from_s: Floats, to_s: Floats) -> Floats:
        """Returns the mean number in flight over each of these spans, or NaN where one is empty."""
        times_s = np.concatenate([self._starts_s, self._ends_s])
        order = np.argsort(times_s, kind="stable")
        times_s = times_s[order]
        in_flight = np.cumsum(np.where(order < len(self._starts_s), 1.0, -1.0))
        integral = np.concatenate([[0.0], np.cumsum(in_flight[:-1] * np.diff(times_s))])
        spans_s = np.where(to_s - from_s > TIME_ROUNDING_S, to_s - from_s, np.nan)
        return np.asarray((np.interp(to_s, times_s, integral) - np.interp(from_s, times_s, integral)) / spans_s)


def _slope_on_load(values: Floats, in_flight: Floats, share: float) -> float:
    """Returns what one more request in flight adds to a value.

    Nothing waits until the slots are full, so the slope among the busiest requests, from `share` up, counts if it is
    the steeper one.
    """
    known = np.isfinite(values) & np.isfinite(in_flight)
    values = values[known]
    in_flight = in_flight[known]
    if len(values) < _MIN_VALUES:
        return 0.0
    share = min(share, 1 - _MIN_VALUES / len(values))
    busy = in_flight >= np.quantile(in_flight, share)
    return max(_cautious_slope(values, in_flight), _cautious_slope(values[busy], in_flight[busy]))


def _cautious_slope(values: Floats, in_flight: Floats) -> float:
    """Returns the least-squares slope less one standard error, so that noise is not taken for queueing."""
    x = in_flight - in_flight.mean()
    y = values - values.mean()
    sum_of_squares = float(x @ x)
    if sum_of_squares < 1:
        return 0.0
    slope = float(x @ y) / sum_of_squares
    residuals = y - slope * x
    standard_error = math.sqrt(float(residuals @ residuals) / (len(values) - 2) / sum_of_squares)
    return max(0.0, slope - standard_error)
