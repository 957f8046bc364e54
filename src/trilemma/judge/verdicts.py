"""Judges a run against targets: pass or fail when the 95% interval lies on one side of the limit, else undecided."""

import math
from collections.abc import Iterable, Sequence
from enum import StrEnum

import msgspec
import numpy as np

from trilemma.judge import intervals
from trilemma.judge.intervals import Interval
from trilemma.judge.needs import FEWEST, as_observed, fewest_requests, unmeasured
from trilemma.judge.sample import Sample, scale_of
from trilemma.judge.targets import LATENCIES, Statistic, Target
from trilemma.judge.throughput import Deliveries
from trilemma.units import MONTH_S, format_share

TOLERATED_FAILURES = TOLERATED_ESTIMATES = 0.01
_MOST_MORE = 10**9


class Verdict(StrEnum):
    FAIL = "fail"
    UNDECIDED = "undecided"
    PASS = "pass"


class Judgement(msgspec.Struct, kw_only=True):
    """In JSON an infinite figure is null: `high` where there is no upper bound, `measured` if `infinitely_slow`."""

    target: str
    verdict: Verdict = Verdict.UNDECIDED
    unit: str
    limit: float
    measured: float | None = None
    low: float | None = None
    high: float | None = None
    infinitely_slow: bool = False
    more_requests: int | None = None
    note: str | None = None


def overall(judgements: Iterable[Judgement]) -> Verdict | None:
    return min((judgement.verdict for judgement in judgements), key=list(Verdict).index, default=None)


def judge(sample: Sample, targets: Sequence[Target], *, saturated: bool) -> list[Judgement]:
    errors_judged = any(target.name == "errors" for target in targets)
    return [_judge(sample, target, saturated=saturated, errors_judged=errors_judged) for target in targets]


def _judge(sample: Sample, target: Target, *, saturated: bool, errors_judged: bool) -> Judgement:
    result = Judgement(target=target.text, unit=target.unit.name, limit=target.limit)
    interval = _measure(sample, target)
    if interval is None:
        result.note = _why_unknown(sample, target)
    else:
        result.measured, result.low, result.high = (float(f"{figure:.12g}") for figure in interval)
        result.infinitely_slow = math.isinf(interval.value)
        if target.admits(interval.low) == target.admits(interval.high):
            result.verdict = Verdict.PASS if target.admits(interval.low) else Verdict.FAIL
        else:
            result.more_requests = _more_requests(sample, target, interval)
        if result.infinitely_slow:
            result.note = "failed requests count as infinitely slow"
        if doubt := _doubt(sample, target, result.verdict):
            result.verdict, result.note, result.more_requests = Verdict.UNDECIDED, doubt, None

    failed = sample.failed.sum() / max(1, sample.sent.sum())
    if target.statistic is Statistic.MEAN and not errors_judged and failed > TOLERATED_FAILURES:
        result.verdict, result.more_requests = Verdict.FAIL, None
        result.note = (
            f"a mean covers only successes, and {format_share(failed)} failed; an errors target can allow that"
        )
    if saturated:
        result.verdict, result.note, result.more_requests = Verdict.UNDECIDED, "the generator could not keep up", None
    return result


def _measure(sample: Sample, target: Target) -> Interval | None:
    if not sample.sent.any():
        return None
    if target.statistic is not Statistic.OTHER:
        return _of_distribution(sample, target)
    if target.name == "errors":
        interval = intervals.share_interval(sample.failed[sample.sent])
        return _exact(interval.value) if as_observed(target) else interval
    if target.name == "cost.total":
        return None if sample.cost is None else _exact(float(sample.cost[sample.in_window].sum()))
    if (deliveries := Deliveries.of(sample)) is None:
        return None
    if target.name == "cost.month" and sample.cost is not None:
        slices = deliveries.usd(sample.cost) * MONTH_S
    elif target.metric == "throughput":
        slices = deliveries.requests() if target.name == "throughput.requests" else deliveries.output_tokens()
    else:
        return None
    interval = intervals.rate_interval(slices)
    return interval if sample.sent.sum() >= FEWEST else interval.joined(0.0, math.inf)


def _of_distribution(sample: Sample, target: Target) -> Interval | None:
    ordered, scale = sample.ordered(target.metric), scale_of(target.metric)
    failures_count = target.statistic is Statistic.PERCENTILE and target.metric in LATENCIES
    if not len(ordered) and (sample.ok.any() or not failures_count):
        return None
    if target.statistic is Statistic.MAX:
        return _exact(float(ordered[-1]) * scale)
    series = sample.series(target.metric)
    if failures_count:
        return intervals.percentile_interval(series, ordered, target.share, sample.failed[sample.sent]).scaled(scale)
    if target.statistic is Statistic.PERCENTILE:
        return intervals.percentile_interval(series, ordered, target.share, np.zeros(len(series), np.bool_))
    interval = intervals.mean_interval(series, ordered, target.share).scaled(scale)
    return interval if sample.ok.sum() >= FEWEST else interval.joined(math.inf, math.inf)


def _exact(value: float) -> Interval:
    return Interval(value, value, value)


def _why_unknown(sample: Sample, target: Target) -> str:
    if not sample.ok.any():
        return "no measured request succeeded"
    streamed = not np.isnan(sample.table["ttft_ms"][sample.ok]).all()
    if obstacle := unmeasured(target, streamed=streamed, priced=sample.prices is not None):
        return obstacle
    return "no reply went past its reasoning" if target.metric == "first_answer" else "no reply had two output events"


def _doubt(sample: Sample, target: Target, verdict: Verdict) -> str | None:
    """What the interval does not cover."""
    if not sample.is_whole and (verdict is Verdict.PASS or target.metric == "throughput"):
        return "the run was cut short, so its slowest requests are missing"
    if target.metric in ("cost", "tpot") or target.name == "throughput.tokens":
        estimated = (sample.estimated & sample.ok).sum() / max(1, sample.ok.sum())
        if estimated > TOLERATED_ESTIMATES:
            return f"the server gave no token counts for {format_share(estimated)} of the replies"
    return None


def _more_requests(sample: Sample, target: Target, interval: Interval) -> int | None:
    """A rough guess: an interval narrows with the square root of the count, if the figure stays where it is."""
    sent = int(sample.sent.sum())
    events = float(sample.table["gap_count"][sample.ok].mean()) + 1 if sample.ok.any() else 1.0
    fewest = fewest_requests(target, events)
    crossing = interval.low if target.admits(interval.low) != target.admits(interval.value) else interval.high
    margin = abs(target.limit - interval.value)
    if sent < fewest and (target.admits(interval.value) or sent < FEWEST):
        return fewest - sent
    if math.isinf(crossing) or math.isinf(margin):
        return sent
    if not margin:
        return None
    more = sent * ((crossing - interval.value) / margin) ** 2 - sent
    return math.ceil(float(f"{max(more, sent / 10, 1):.2g}")) if more < _MOST_MORE else None
