"""Whether a change helped: each figure's ratio, second over first, with a confidence interval and a verdict.

The sections of two variants are paired in order, so whatever they share cancels: the same arrivals and lengths, the
shape of the load, or a slow minute in a live comparison. The interval is a paired Student's t on the log ratio, with a
correction for lag-1 autocorrelation. Error rates use independent binomial intervals, and quality is paired by case.

A figure is better or worse only if its interval leaves out 1 and its ratio is past the least change. The intervals hold
together at 95% (Bonferroni), so testing more figures does not raise more false alarms. Between stored runs they also
allow for drift in the server's speed, which `variant.SlowerRun` works out for each figure.
benchmarks/comparison_power.py measures the false alarms and the power.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import msgspec
import numpy as np

from trilemma.analysis.generator import GENERATOR_SATURATED, TIMING_TOLERANCE_MS
from trilemma.analysis.statistics import Interval, binomial_interval, normal_quantile, share_interval, t_quantile
from trilemma.analysis.summary import Summary
from trilemma.analysis.targets import LATENCIES, Counted, Target
from trilemma.analysis.variant import SectionedEstimate, SlowerRun, Variant, max_slowdown
from trilemma.analysis.verdict import EXIT_NO_SUCCESS, TAIL_PROBABILITY, Verdict, decide_exit_code
from trilemma.records.manifest import EXECUTOR_FACTS, NOT_DISCLOSED, Notice, RawSettings, RunEnding
from trilemma.records.record import Failure
from trilemma.records.table import Floats
from trilemma.text import printable

_MAX_AUTOCORRELATION = 0.7
_AUTOCORRELATION_BIAS = 0.2  # so few sections understate theirs
_MAX_LOG_RATIO = 50.0
_MAX_TOKEN_RATE_LENGTH_CHANGE = 0.03
_NOTABLE_LENGTH_CHANGE = 0.1
_NOTABLE_CACHE_CHANGE = 0.1
_NEGLIGIBLE_GAP_SHARE = 0.01
_MAX_NAMED_FIGURES = 4
_MAX_NAMED_DIFFERENCES = 6
_MAX_CONDITION_CHARS = 120

_FORWARDED_WARNINGS = {
    *Failure,
    GENERATOR_SATURATED,
    *("queue_growing", "run_incomplete", "max_spend", "records_missing", "unscored", "imported"),
    *("unexpected_cache_hits", "golden_truncated", "energy_unknown", "volume_untested", "tokens_estimated"),
    *("cached_share_unknown", "kv_cache_full", "preemptions"),
}

# The stored settings that have keys of their own. One that is declared `stored` is compared without an entry here.
_LOAD_SETTINGS = ("rate", "arrival", "concurrency", "max_in_flight", "trace_digest", "speed")
_WORKLOAD_SETTINGS = (
    *("input_tokens", "output_tokens", "prompts_digest", "golden_digest", "golden_rules", "share", "salt_prompts"),
    *("shared_prefix", "batch_size", "calls", "turns", "think_time", "tool_time", "tool_tokens", "stream"),
)
_METHOD_SETTINGS = ("tool", "warmup_s", "timeout_s", "retries")
_SET_UP_SETTINGS = ("function", "api", "model", "body", "template", "proxy")


class ChangeVerdict(StrEnum):
    """Whether a figure changed. Over several figures, the first of these that occurs wins."""

    WORSE = "worse"
    BETTER = "better"
    UNCLEAR = "unclear"


class UnclearReason(StrEnum):
    """Why a change that is beyond sampling error is still unclear. Each value is the change's note."""

    TOO_SMALL = "real, but too small to count"
    WITHIN_DRIFT = "drift could explain it"
    WITHIN_TIMING_ERROR = "the generator's delays could explain it"


class ConditionKind(StrEnum):
    """What a condition of a run is about."""

    WORKLOAD = "workload"
    METHOD = "method"
    SET_UP = "set-up"
    ADDRESS = "address"
    OUTCOME = "outcome"  # what the server made of the same requests


class FigureChange(msgspec.Struct, kw_only=True):
    """One figure in two variants. In JSON, an infinite ratio or bound is null."""

    first: float  # the baseline's value
    second: float  # the compared variant's value
    unit: str  # of `first` and `second`: `ms`, `usd`, `share`, `per_s` or `count`
    ratio: float | None  # `second` over `first`
    low: float | None = None  # the lower end of the ratio's confidence interval
    high: float | None = None  # the upper end
    verdict: ChangeVerdict = ChangeVerdict.UNCLEAR
    small: bool = False  # its interval rules out a change as large as `least_change`
    note: str | None = None  # a remark, such as why it is unclear or could not be tested


class ConditionDifference(msgspec.Struct):
    """A condition in which two runs differ."""

    name: str
    kind: ConditionKind
    first: str | None  # its value in the baseline, or in the earlier run
    second: str | None  # its value in the other run

    def __str__(self) -> str:
        return f"{self.name} ({self.first or 'none'} against {self.second or 'none'})"


class ComparedVariant(msgspec.Struct):
    """A variant as a comparison lists it."""

    name: str
    source: str  # `measured`, `simulated` or `imported`
    ok: int
    failed: int | None


class Contrast(msgspec.Struct, kw_only=True):
    """One variant against the first."""

    name: str
    verdict: ChangeVerdict
    changes: dict[str, FigureChange]  # by figure, such as `ttft.p95`
    differences: list[ConditionDifference]  # the conditions that differ from the baseline's


class Comparison(msgspec.Struct, kw_only=True):
    """The result of `trilemma compare`."""

    verdict: ChangeVerdict  # `worse` if any figure is, or else `better` if any is
    exit_code: int
    run: str | None = None  # the folder of a live comparison
    blocks: int | None  # the turns that each variant got; null for stored runs
    stopped_early: bool | msgspec.UnsetType = msgspec.UNSET  # only there if an early stop left it undecided
    least_change: float  # a smaller change than this share is neither better nor worse
    drift: float | msgspec.UnsetType = msgspec.UNSET  # only for stored runs: the --drift that was allowed for
    figures_tested: int  # the number of tests; more of them widen each interval
    sides: list[ComparedVariant]  # the variants, with the baseline first
    changes: dict[str, FigureChange]  # those of the second variant, by figure, such as `ttft.p95`
    comparisons: list[Contrast]  # each other variant against the baseline
    warnings: list[Notice]


def compare(
    variants: Sequence[Variant],
    figures: Sequence[Target],
    least_change: float,
    *,
    live: bool = False,
    drift: float = 0.0,
) -> Comparison:
    """Compares each variant with the first, on `figures` or else on the default ones.

    `drift` is the standard deviation of the server's speed between stored runs.
    """
    first, *others = variants
    candidates = figures or [figure for variant in variants for figure in variant.default_figures()]
    by_name = {figure.figure: figure for figure in candidates}
    first_estimates = {name: first.estimate(figure) for name, figure in by_name.items()}
    all_tests = [_prepare_tests(first, other, by_name, first_estimates) for other in others]
    tested = sum(1 for tests in all_tests for test in tests if test.why_untestable is None)
    tail = TAIL_PROBABILITY / max(1, tested)

    slower_first = SlowerRun(first, max_slowdown(drift))
    contrasts = []
    for other, tests in zip(others, all_tests, strict=True):
        slower_runs = (slower_first, SlowerRun(other, max_slowdown(drift))) if drift else None
        changes = {test.figure.figure: test.run(tail, least_change, slower_runs) for test in tests}
        contrasts.append(_build_contrast(first, other, changes))
    verdict = combine_changes(contrast.verdict for contrast in contrasts)

    warnings = [
        *_condition_warnings(first, contrasts, live=live),
        *_forwarded_warnings(variants),
        *_drift_warnings(contrasts, drift),
    ]
    uncompared = [name for name in by_name if not all(name in contrast.changes for contrast in contrasts)]
    only_in_first = [name for name in uncompared if first_estimates[name]]
    if figures and uncompared:
        warnings.append(Notice("not_compared", f"Not every run has {', '.join(uncompared)}."))
    elif only_in_first:
        warnings.append(Notice("not_compared", f"Only {first.name} has {', '.join(only_in_first)}."))
    if not tested and all(variant.total("ok") and not variant.is_saturated for variant in variants):
        warnings.append(Notice("nothing_tested", "No figure has an interval, so not even a large change can be seen."))

    return Comparison(
        verdict=verdict,
        exit_code=_exit_code(verdict, variants, contrasts),
        blocks=len(first.summaries) if live else None,
        least_change=least_change,
        drift=msgspec.UNSET if live else drift,
        figures_tested=tested,
        sides=[_list_variant(variant) for variant in variants],
        changes=contrasts[0].changes,
        comparisons=contrasts,
        warnings=warnings,
    )


def classify_change(figure: Target, before: float, after: float, least_change: float) -> ChangeVerdict:
    """Returns the verdict of a change that is known to be real. It is unclear if the change is too small to count."""
    threshold = max(least_change * before, 1e-9 * before)
    if figure.metric in LATENCIES and not figure.definition.is_per_token:  # single reads are timed to a millisecond
        threshold = max(threshold, TIMING_TOLERANCE_MS)
    if abs(after - before) <= threshold:
        return ChangeVerdict.UNCLEAR
    is_lower_better = "<" in figure.sign
    return ChangeVerdict.WORSE if (after > before) == is_lower_better else ChangeVerdict.BETTER


def combine_changes(verdicts: Iterable[ChangeVerdict]) -> ChangeVerdict:
    """Returns worse if any verdict is, else better if any is, and else unclear."""
    return min(verdicts, key=list(ChangeVerdict).index, default=ChangeVerdict.UNCLEAR)


def _exit_code(verdict: ChangeVerdict, variants: Sequence[Variant], contrasts: Sequence[Contrast]) -> int:
    empty = [variant for variant in variants if not variant.total("ok")]
    notes = {change.note for contrast in contrasts for change in contrast.changes.values()}
    return decide_exit_code(
        Verdict.FAIL if verdict is ChangeVerdict.WORSE else Verdict.PASS,
        all_failed=any(variant.total("failed") or variant.summary.exit_code == EXIT_NO_SUCCESS for variant in empty),
        invalid=bool(empty) or any(variant.is_saturated for variant in variants),
        incomplete=UnclearReason.WITHIN_TIMING_ERROR in notes,  # a regression may be hidden, so CI must not pass
    )


def _list_variant(variant: Variant) -> ComparedVariant:
    failed = None if variant.summary.requests.sent is None else variant.total("failed")
    return ComparedVariant(variant.name, variant.summary.source, ok=variant.total("ok"), failed=failed)


def _build_contrast(first: Variant, second: Variant, changes: dict[str, FigureChange]) -> Contrast:
    errors_verdict = changes["errors"].verdict if "errors" in changes else None
    _withhold_flattered(changes, second, ChangeVerdict.BETTER, failed_more=errors_verdict is ChangeVerdict.WORSE)
    _withhold_flattered(changes, first, ChangeVerdict.WORSE, failed_more=errors_verdict is ChangeVerdict.BETTER)
    differences = diff_conditions(read_conditions(first.summary), read_conditions(second.summary))
    return Contrast(
        name=second.name,
        verdict=combine_changes(change.verdict for change in changes.values()),
        changes=changes,
        differences=[*differences, *_outcome_differences(first, second)],
    )


def _withhold_flattered(
    changes: dict[str, FigureChange], variant: Variant, favorable: ChangeVerdict, *, failed_more: bool
) -> None:
    """Makes a latency unclear where it favors a variant that lacks its slow requests: latency covers successes."""
    if any(map(_was_cut_short, variant.summaries)):
        reason = "was cut short"
    elif failed_more:
        reason = "failed more often"
    else:
        return
    for name, change in changes.items():
        if change.verdict is favorable and Target.from_figure(name).metric in LATENCIES:
            change.verdict = ChangeVerdict.UNCLEAR
            change.note = f"{variant.name} {reason}, which hides slow requests"


def _was_cut_short(summary: Summary) -> bool:
    """Returns whether a run lacks slow requests. Gaps that hold very few of a gateway's requests do not count."""
    if not summary.gaps:
        return summary.ending not in (RunEnding.COMPLETE, RunEnding.MAX_SPEND)
    in_gaps = sum(gap.recorded + (gap.missing or 0) for gap in summary.gaps)
    return in_gaps > _NEGLIGIBLE_GAP_SHARE * (summary.requests.sent or 0)


# The test of one figure


def _prepare_tests(
    first: Variant, second: Variant, figures: dict[str, Target], first_estimates: dict[str, SectionedEstimate | None]
) -> list["_RatioTest"]:
    tests = []
    for name, figure in figures.items():
        before = first_estimates[name]
        after = second.estimate(figure)
        if before and after:
            tests.append(_RatioTest(figure, first, second, before, after))
    return tests


class _RatioTest:
    """The test of a figure that two variants both have."""

    def __init__(
        self, figure: Target, first: Variant, second: Variant, before: SectionedEstimate, after: SectionedEstimate
    ) -> None:
        self.figure = figure
        self._first = first
        self._second = second
        self._before = before
        self._after = after
        self._paired_scores = self._pair_cases() if figure.name == "quality" else None
        if self._paired_scores is not None:
            self._before, self._after = (SectionedEstimate(float(scores.mean())) for scores in self._paired_scores)
        self.why_untestable = self._find_obstacle()

    def run(self, tail: float, least_change: float, slower_runs: tuple[SlowerRun, SlowerRun] | None) -> FigureChange:
        """Returns the change, with an interval for sampling error, for drift and for the generator's timing error."""
        before = self._before.value
        after = self._after.value
        ratio = _round(after / before) if before else None
        change = FigureChange(first=_round(before), second=_round(after), unit=self.figure.unit.name, ratio=ratio)
        if self.why_untestable:
            change.note = self.why_untestable
            return change
        sampled = self._sampling_interval(tail)
        with_drift = self._widen_for_drift(sampled, *slower_runs) if slower_runs else sampled
        interval = self._widen_for_timing_error(with_drift)
        change.low = _round(interval.low)
        change.high = _round(interval.high)
        change.small = interval.low >= 1 - least_change and interval.high <= 1 + least_change

        verdict_if_real = classify_change(self.figure, before, after, least_change)
        if _excludes_one(interval):
            change.verdict = verdict_if_real
            if verdict_if_real is ChangeVerdict.UNCLEAR:
                change.note = UnclearReason.TOO_SMALL
        elif _excludes_one(with_drift):
            if verdict_if_real is ChangeVerdict.WORSE:
                change.note = UnclearReason.WITHIN_TIMING_ERROR
        elif _excludes_one(sampled) and verdict_if_real is not ChangeVerdict.UNCLEAR:
            change.note = UnclearReason.WITHIN_DRIFT
        if self.figure.name == "quality" and self._paired_scores is None:
            change.note = "the golden sets differ, so their cases are not paired"
        return change

    def _pair_cases(self) -> tuple[Floats, Floats] | None:
        """Returns both variants' scores on the cases that they share, if they asked the same golden set."""
        before = self._first.scores(self.figure)
        after = self._second.scores(self.figure)
        cases = [case for case in before if case in after]
        has_gateway = any(run.calls.manifest.gateway for run in (*self._first.views, *self._second.views))
        if not cases or has_gateway or not self._have_same_settings("golden_digest"):
            return None
        return np.array([before[case] for case in cases]), np.array([after[case] for case in cases])

    def _find_obstacle(self) -> str | None:
        """Returns why no interval can be given, or None if one can."""
        figure = self.figure
        variants = (self._first, self._second)
        before = self._before
        after = self._after
        if figure.name == "errors":
            return None if before.value or after.value else "none failed in either"
        if figure.name == "quality":
            return None if before.value or after.value else "no answer was right in either"
        if figure.metric != "cost" and any(variant.is_saturated for variant in variants):
            return "the generator could not keep up"
        if before.deviations is None or after.deviations is None:
            if any(variant.summary.source == "imported" and not variant.views for variant in variants):
                return "a summary has no values to give an interval"
            return "too few values for an interval" if before.value and after.value else "it is 0"
        if len(before.deviations) != len(after.deviations):
            return "the runs have different numbers of blocks"
        if figure.is_throughput and not self._have_same_settings(*_LOAD_SETTINGS):
            return "it follows the load, which differed"
        return self._why_token_rates_differ() if figure.is_throughput else None

    def _why_token_rates_differ(self) -> str | None:
        """Returns a reason if the lengths that a throughput counts were not the same in both variants."""
        variants = (self._first, self._second)
        counted = self.figure.definition.counted(generates=self._first.summary.settings.api != "embeddings")
        if Counted.OUTPUT_TOKENS in counted and _length_change(*variants, "output") > _MAX_TOKEN_RATE_LENGTH_CHANGE:
            return "the replies' lengths differed"
        if Counted.INPUT_TOKENS in counted and _length_change(*variants, "input") > _MAX_TOKEN_RATE_LENGTH_CHANGE:
            return "the prompts' lengths differed"
        return None

    def _have_same_settings(self, *keys: str) -> bool:
        def read(summary: Summary) -> list[list[Any]]:
            return [[part.raw_settings.get(key) for key in keys] for part in (summary, *summary.segments.values())]

        return read(self._first.summary) == read(self._second.summary)

    def _sampling_interval(self, tail: float) -> Interval:
        if self._paired_scores is not None:
            return _paired_score_ratio(*self._paired_scores, tail)
        variants = (self._first, self._second)
        if self.figure.name == "errors":
            return _share_ratio(*(share_interval(variant.failures(self.figure), tail) for variant in variants))
        if self.figure.name == "quality":
            all_scores = [variant.scores(self.figure).values() for variant in variants]
            return _share_ratio(*(binomial_interval(sum(scores), len(scores), tail) for scores in all_scores))
        return _sectioned_ratio(self._before, self._after, tail)

    def _widen_for_drift(self, interval: Interval, slower_first: SlowerRun, slower_second: SlowerRun) -> Interval:
        """The second run is worse only if it is worse than the first would be on a slow day, and the reverse.

        Drift is independent of sampling error, so the two add in quadrature.
        """
        down = slower_first.factor(self.figure, self._before.value)
        up = slower_second.factor(self.figure, self._after.value)
        ratio, low, high = interval
        if down == up == 1 or not 0 < ratio < math.inf:
            return interval
        if self.figure.is_throughput:
            down, up = up, down
        if low > 0:
            low = ratio / math.exp(math.hypot(math.log(ratio / low), math.log(down)))
        high = ratio * math.exp(math.hypot(math.log(high / ratio), math.log(up)))
        return Interval(ratio, low, high)

    def _widen_for_timing_error(self, interval: Interval) -> Interval:
        """A late generator biases a run's figure, so its bounds apply in full."""
        first = self._first.timing_bounds(self.figure)
        second = self._second.timing_bounds(self.figure)
        high = interval.high * second.high / first.low if first.low else math.inf
        return Interval(interval.value, interval.low * second.low / first.high, high)


def _sectioned_ratio(first: SectionedEstimate, second: SectionedEstimate, tail: float) -> Interval:
    """Returns the ratio of two figures, with the paired t interval on how far the sections' ratios lie from it."""
    assert first.deviations is not None and second.deviations is not None
    differences = second.deviations - first.deviations
    count = len(differences)
    standard_error = math.sqrt(float(differences @ differences) / count / (count - 1))
    # Near saturation one busy period outlasts a section, and neighboring sections then say much the same.
    centred = differences - differences.mean()
    lag_1 = float(centred[1:] @ centred[:-1]) / (float(centred @ centred) or 1)
    autocorrelation = min(_MAX_AUTOCORRELATION, max(0.0, lag_1 + _AUTOCORRELATION_BIAS))
    inflation = math.sqrt((1 + autocorrelation) / (1 - autocorrelation))
    half_width = t_quantile(count - 1, tail) * standard_error * inflation
    return _log_interval(second.value / first.value, down=half_width, up=half_width)


def _share_ratio(first: Interval, second: Interval) -> Interval:
    """Returns the ratio of two independent shares, from the interval of each. At least one must be above 0."""
    if not first.value or not second.value:
        high = second.high / first.low if first.low else math.inf
        return Interval(math.inf if second.value else 0.0, second.low / first.high, high)
    down = math.hypot(math.log(second.value / max(second.low, 1e-300)), math.log(first.high / first.value))
    up = math.hypot(math.log(second.high / second.value), math.log(first.value / max(first.low, 1e-300)))
    return _log_interval(second.value / first.value, down=down, up=up)


def _paired_score_ratio(first: Floats, second: Floats, tail: float) -> Interval:
    """Returns the ratio of scores on the same cases, with the Bonett-Price interval: only changed cases count."""
    before = float(first.sum())
    after = float(second.sum())
    changes = second - first
    standard_error = math.sqrt((float(changes @ changes) + 2) / (before + 1) / (after + 1))
    center = (after + 1) / (before + 1)
    factor = math.exp(normal_quantile(tail) * standard_error)
    ratio_from_zero = math.inf if after else 1.0
    ratio = after / before if before else ratio_from_zero
    return Interval.exact(ratio).extended(center / factor, center * factor)


def _log_interval(ratio: float, *, down: float, up: float) -> Interval:
    return Interval(ratio, ratio / math.exp(min(_MAX_LOG_RATIO, down)), ratio * math.exp(min(_MAX_LOG_RATIO, up)))


def _excludes_one(ratio: Interval) -> bool:
    return not ratio.low <= 1 <= ratio.high


def _round(value: float) -> float:
    return float(f"{value:.9g}")


# How the conditions of two runs differ


class RunCondition(NamedTuple):
    """One condition of a run, as text."""

    kind: ConditionKind
    text: str | None


def read_conditions(summary: Summary) -> dict[str, RunCondition]:
    """Returns by name every condition of a run that could explain a change."""
    conditions = {"source": RunCondition(ConditionKind.METHOD, summary.source)}

    def add(kind: ConditionKind, keys: Sequence[str], raw: RawSettings, prefix: str = "") -> None:
        for key in keys:
            conditions[prefix + key] = RunCondition(kind, _format_setting(raw.get(key)))

    add(ConditionKind.WORKLOAD, (*_LOAD_SETTINGS, *_WORKLOAD_SETTINGS), summary.raw_settings)
    add(ConditionKind.METHOD, _METHOD_SETTINGS, summary.raw_settings)
    add(ConditionKind.SET_UP, _SET_UP_SETTINGS, summary.raw_settings)
    add(ConditionKind.SET_UP, list(summary.settings.options), summary.settings.options)
    add(ConditionKind.ADDRESS, ["url"], summary.raw_settings)
    for name, segment in summary.segments.items():
        add(ConditionKind.WORKLOAD, _WORKLOAD_SETTINGS, segment.raw_settings, prefix=f"{name}: ")
        add(ConditionKind.SET_UP, _SET_UP_SETTINGS, segment.raw_settings, prefix=f"{name}: ")
        add(ConditionKind.SET_UP, list(segment.settings.options), segment.settings.options, prefix=f"{name}: ")
    for name in EXECUTOR_FACTS:
        fact = summary.disclosure[name]
        conditions[name] = RunCondition(ConditionKind.SET_UP, None if fact == NOT_DISCLOSED else fact.value)
    if summary.routes is not msgspec.UNSET:
        conditions["traffic"] = RunCondition(ConditionKind.OUTCOME, _describe_gateway_traffic(summary))
    shape = [(stage.end_s, stage.rate_from, stage.rate_to) for stage in summary.stages]
    conditions["stages"] = RunCondition(ConditionKind.WORKLOAD, _format_setting(shape))
    conditions["prices"] = RunCondition(ConditionKind.SET_UP, summary.cost_usd.prices)
    return conditions


def diff_conditions(first: dict[str, RunCondition], second: dict[str, RunCondition]) -> list[ConditionDifference]:
    """Returns the conditions that differ between two runs."""
    all_conditions = first | second
    has_gateway = "traffic" in all_conditions
    differences = []
    for name, (kind, _) in all_conditions.items():
        if has_gateway and kind not in (ConditionKind.SET_UP, ConditionKind.OUTCOME) and name != "source":
            continue  # a gateway does not know how its clients were set
        before = first[name].text if name in first else None
        after = second[name].text if name in second else None
        if before != after:
            differences.append(ConditionDifference(name, kind, _shorten(before), _shorten(after)))
    return differences


def _outcome_differences(first: Variant, second: Variant) -> Iterator[ConditionDifference]:
    for kind in ("input", "output"):
        if _length_change(first, second, kind) > _NOTABLE_LENGTH_CHANGE:
            before = f"{first.mean_tokens(kind):,.0f}"
            after = f"{second.mean_tokens(kind):,.0f}"
            yield ConditionDifference(f"mean {kind} tokens", ConditionKind.OUTCOME, before, after)
    first_share = _cached_share(first)
    second_share = _cached_share(second)
    if abs(first_share - second_share) > _NOTABLE_CACHE_CHANGE:
        yield ConditionDifference("cached input", ConditionKind.OUTCOME, f"{first_share:.0%}", f"{second_share:.0%}")


def _length_change(first: Variant, second: Variant, kind: str) -> float:
    """Returns the relative difference in mean `input` or `output` tokens, or 0 if either is unknown."""
    before = first.mean_tokens(kind)
    after = second.mean_tokens(kind)
    return abs(after / before - 1) if before and after else 0.0


def _cached_share(variant: Variant) -> float:
    input_tokens = sum(summary.tokens.input or 0 for summary in variant.summaries)
    return sum(summary.tokens.cached or 0 for summary in variant.summaries) / (input_tokens or 1)


def _describe_gateway_traffic(summary: Summary) -> str:
    """Nobody sets a gateway's load, so it is described as it came, to two digits."""

    def roughly(value: float) -> str:
        return f"{float(f'{value:.2g}'):,g}"

    rate = (summary.requests.sent or 0) / (summary.throughput.window_s or math.inf)
    input_tokens = (summary.tokens.input or 0) / (summary.requests.ok or 1)
    output_tokens = (summary.tokens.output or 0) / (summary.requests.ok or 1)
    return f"about {roughly(rate)} a second, {roughly(input_tokens)} tokens in and {roughly(output_tokens)} out"


def _format_setting(value: Any) -> str | None:
    if value is None or (isinstance(value, list | dict) and not value):
        return None
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _shorten(text: str | None) -> str | None:
    return None if text is None else printable(text[:_MAX_CONDITION_CHARS])


# Warnings


def _condition_warnings(first: Variant, contrasts: Sequence[Contrast], *, live: bool) -> Iterator[Notice]:
    # The settings of live variants are what is being compared, so only their outcomes deserve a warning.
    kinds = {ConditionKind.OUTCOME} if live else set(ConditionKind) - {ConditionKind.ADDRESS}
    for contrast in contrasts:
        differences = [str(difference) for difference in contrast.differences if difference.kind in kinds]
        if differences:
            seen = f"{first.name} and {contrast.name} differ in {_list_some(differences, _MAX_NAMED_DIFFERENCES)}."
            yield Notice("conditions_differ", f"{seen} A change may come from any of these.")


def _drift_warnings(contrasts: Sequence[Contrast], drift: float) -> Iterator[Notice]:
    for contrast in contrasts:
        names = [name for name, change in contrast.changes.items() if change.note is UnclearReason.WITHIN_DRIFT]
        if names and contrast.verdict is not ChangeVerdict.WORSE:
            yield Notice(
                "within_drift",
                f"{contrast.name} differs in {_list_some(names, _MAX_NAMED_FIGURES)}, but a drift of {drift * 100:g}% "
                "in the server's speed could explain that. To see so small a change, compare live: "
                "`trilemma compare URL URL`, or with --variant. If you know that your machine is steadier, "
                "give --drift.",
            )


def _forwarded_warnings(variants: Sequence[Variant]) -> Iterator[Notice]:
    """Yields each variant's warnings that bear on a comparison. Of those with one code, it is the first block's."""
    for variant in variants:
        messages: dict[str, str] = {}
        for summary in reversed(variant.summaries):
            messages |= {notice.code: notice.message for notice in summary.warnings}
        place = f"{variant.name}, in a block" if len(variant.summaries) > 1 else variant.name
        for code, message in messages.items():
            if code in _FORWARDED_WARNINGS:
                yield Notice(code, f"{place}: {message}")


def _list_some(names: Sequence[str], limit: int) -> str:
    listed = ", ".join(names[:limit])
    return f"{listed} and {len(names) - limit} more" if len(names) > limit else listed
