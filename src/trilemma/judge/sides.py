"""One side of a comparison: a run, a live variant's blocks, or a file's summary, with each figure's estimate."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from trilemma.judge import ratios
from trilemma.judge.intervals import Interval
from trilemma.judge.parts import Part
from trilemma.judge.quality import cases_of
from trilemma.judge.ratios import Estimate
from trilemma.judge.sample import Sample, scale_of
from trilemma.judge.statistics import Ordered, Series
from trilemma.judge.summary import Summary
from trilemma.judge.targets import LATENCIES, Statistic, Target
from trilemma.judge.throughput import Deliveries
from trilemma.judge.timing_error import with_timing_error
from trilemma.records.table import Floats, Mask

_USUAL = (
    *("ttft.p50", "ttft.p95", "ttft.p99", "tpot.p50", "tpot.p95", "itl.p99", "e2e.p50", "e2e.p95", "e2e.p99"),
    *("cost.mean", "quality", "throughput.requests", "throughput.tokens", "errors"),
    *("task.e2e.p50", "task.e2e.p95", "task.cost.mean"),
)
_OF_A_SEGMENT = ("ttft.p50", "ttft.p95", "e2e.p95", "errors")
COMPARABLE = "a percentile or a mean of a latency or of cost, throughput.requests, throughput.tokens, errors or quality"


def is_comparable(target: Target) -> bool:
    spread = target.statistic in (Statistic.PERCENTILE, Statistic.MEAN)
    return spread or target.name in ("errors", "quality") or target.metric == "throughput"


@dataclass(frozen=True)
class Side:
    """There is a summary for each block. A file without records has one, and no parts."""

    name: str
    summaries: Sequence[Summary]
    parts: Sequence[Part]

    @property
    def summary(self) -> Summary:
        return self.summaries[0]

    def total(self, count: str) -> int:
        return sum(getattr(summary.requests, count) or 0 for summary in self.summaries)

    def usual_figures(self) -> list[Target]:
        """With those that its targets are about, and a few for each segment, whose change the blend could hide."""
        summary, latency = self.summary, self.summary.latency_ms
        names = [*_USUAL, *(f"{segment}:{name}" for segment in summary.segments for name in _OF_A_SEGMENT)]
        if latency["first_answer"].count and latency["first_answer"].mean != latency["ttft"].mean:
            names += ["first_answer.p50", "first_answer.p95"]
        names += [Target.parse(own.full_name).figure for own in summary.targets]
        return list(filter(is_comparable, map(Target.of_figure, dict.fromkeys(names))))

    def samples(self, figure: Target) -> list[Sample]:
        """Empty unless every block has that view."""
        found = []
        for run in self.parts:
            tenants = run.tenants.values() if figure.is_a_tenants else ()
            part = next((own for own in (run, *run.segments, *tenants) if own.name == figure.segment), None)
            found.append(part and part.view(figure.scope))
        return [sample for sample in found if sample] if all(found) else []

    def estimate(self, figure: Target) -> Estimate | None:
        samples = self.samples(figure)
        if figure.name == "errors":
            failed = self.failures(figure)
            return Estimate(float(failed.mean())) if len(failed) else None
        if figure.name == "quality":
            scores = self.scores(figure)
            return Estimate(float(np.mean(list(scores.values())))) if scores else None
        found = _of_throughput(samples, figure) if figure.metric == "throughput" else _of_values(samples, figure)
        return found or self._stated(figure)

    def timing_bounds(self, figure: Target) -> Interval:
        """The factors between which the true figure lies, relative to the measured one, if the generator was late."""
        exact = Interval(1.0, 1.0, 1.0)
        is_timed = figure.metric in LATENCIES or figure.metric == "throughput"
        if not is_timed or not any(summary.generator.late for summary in self.summaries):
            return exact
        lows = []
        highs = []
        for sample in self.samples(figure):
            estimate = Estimate(1.0) if figure.metric == "throughput" else _of_values([sample], figure)
            if estimate and estimate.value > 0:
                measured = Interval(estimate.value, estimate.value, estimate.value)
                bounds = with_timing_error(measured, sample, figure)
                lows.append(bounds.low / estimate.value)
                highs.append(bounds.high / estimate.value)
        if not lows:
            return exact
        if figure.statistic is Statistic.PERCENTILE and figure.share > 0.5:  # one block can make the whole tail
            return Interval(1.0, min(lows), max(highs))
        return Interval(1.0, float(np.mean(lows)), float(np.mean(highs)))

    def failures(self, figure: Target) -> Mask:
        """A summary has no order, so its failures are taken as one burst, which gives the widest interval."""
        if self.parts or figure.figure != "errors":
            return np.concatenate([np.zeros(0, np.bool_), *(own.failed[own.sent] for own in self.samples(figure))])
        return np.arange(self.total("sent")) < self.total("failed")

    def scores(self, figure: Target) -> dict[tuple[str | None, int], float]:
        seen = defaultdict[tuple[str | None, int], list[float]](list)
        for cases in filter(None, map(cases_of, self.samples(figure))):
            if not cases.is_known:
                continue
            for name, score in zip(cases.names, cases.scores.tolist(), strict=True):
                seen[name] += [] if np.isnan(score) else [score]
        return {name: sum(scores) / len(scores) for name, scores in seen.items() if scores}

    def mean_tokens(self, side: str) -> float | None:
        known = [(own.tokens.per_request[side], own.requests.ok) for own in self.summaries]
        count = sum(ok for mean, ok in known if mean is not None)
        return sum((mean or 0) * ok for mean, ok in known) / count if count else None

    def _stated(self, figure: Target) -> Estimate | None:
        value = stated_figure(self.summary, figure) if self.summary.source == "imported" else None
        return None if value is None else Estimate(value)


def stated_figure(summary: Summary, figure: Target) -> float | None:
    """As a summary holds it, for a file that has no records to compute it from."""
    if figure.segment or figure.scope:
        return None
    if figure.metric in LATENCIES:
        name = figure.name.partition(".")[2].replace("p99.9", "p999")
        return getattr(summary.latency_ms[figure.metric], name, None)
    cost, rates = summary.cost_usd, summary.throughput
    known = {"cost.mean": cost.per_request, "cost.month": cost.month, "cost.total": cost.total}
    known |= {"throughput.requests": rates.requests.per_s, "throughput.tokens": rates.output_tokens.per_s}
    return known.get(figure.name)


def _of_values(samples: Sequence[Sample], figure: Target) -> Estimate | None:
    blocks = [_series(sample, figure) for sample in samples]
    if not any(map(len, blocks)):
        return None
    single = len(blocks) == 1 and figure.metric != "cost"
    ordered: Ordered = samples[0].ordered(figure.metric) if single else np.sort(np.concatenate(blocks))
    estimate = ratios.percentile_estimate if figure.statistic is Statistic.PERCENTILE else ratios.mean_estimate
    value, away = estimate(ratios.sections_of(blocks), ordered, figure.share)
    if away is not None and figure.metric == "cost" and len(samples) == 1:
        away = away + _through_the_rate(samples[0].run)
    enough = sum(int(sample.ok.sum()) for sample in samples) >= ratios.FEWEST_VALUES
    return Estimate(value * scale_of(figure.metric), away if enough else None)


def _series(sample: Sample, figure: Target) -> Series:
    """The mean of the fixed costs does not vary with the requests that they are spread over."""
    spending = sample.spending
    if (
        figure.figure == "cost.mean"
        and sample.ok.any()
        and spending.variable is not None
        and spending.fixed is not None
    ):
        return spending.variable[sample.ok] + float(spending.fixed[sample.ok].mean())
    return sample.series(figure.metric)


def _through_the_rate(run: Sample) -> Floats | float:
    """Where the rate was measured and not given, fewer requests in a section make each one dearer."""
    spending = run.spending
    if spending.volume_source != "measured" or spending.fixed is None or run.cost is None or not spending.fixed.any():
        return 0.0
    slices = spending.per_second(np.ones(len(run.table)))
    return 0.0 if slices is None else (1 - slices / slices.mean()) * float(spending.fixed.sum() / run.cost.sum())


def _of_throughput(samples: Sequence[Sample], figure: Target) -> Estimate | None:
    with contextlib.suppress(LookupError):
        slices = list(_slices(samples, figure))
        rates = slices[0] if len(slices) == 1 else np.array([own.mean() for own in slices])
        return ratios.rate_estimate(rates, sum(int(own.sent.sum()) for own in samples)) if slices else None
    return None


def _slices(samples: Sequence[Sample], figure: Target) -> Iterable[Floats]:
    for sample in samples:
        deliveries, tokens = Deliveries.of(sample), figure.name == "throughput.tokens"
        if deliveries is None or (tokens and sample.ok.any() and not np.nansum(sample.table["output_tokens"])):
            raise LookupError
        yield deliveries.output_tokens() if tokens else deliveries.requests()
