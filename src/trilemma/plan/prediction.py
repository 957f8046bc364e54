"""What a twin says of one load: a measured run's summary and verdict, with ranges that include the twin's error."""

import math
from typing import Any

import msgspec
import numpy as np

from trilemma.analysis.advice import explain_misses
from trilemma.analysis.deployment import DeploymentSummary, summarise_deployment
from trilemma.analysis.evaluation import judge_sample
from trilemma.analysis.run_view import RunView
from trilemma.analysis.sample import RequestSample
from trilemma.analysis.summary import Summary, summarise_view
from trilemma.analysis.targets import LATENCIES, Target
from trilemma.analysis.verdict import Verdict, decide_exit_code, overall_verdict
from trilemma.capacity.simulator.scenario import Scenario, TwinSample
from trilemma.plan import ranges
from trilemma.plan.ranges import Range, Variants
from trilemma.policy.backends import Balancer
from trilemma.records.manifest import Notice
from trilemma.twin.fitted import (
    ErrorBounds,
    LocalErrors,
    TwinWarning,
    find_alternatives,
    find_twin_warnings,
    local_errors,
    peak_batch,
    widen_to_alternative,
)

_CHANCE_FADES = 50_000  # requests, from which chance is left out of the ranges; a target's always has it
_NO_REACH = ErrorBounds(0.0, 0.0)
_RATES = ("requests", "output_tokens")


class Ranges(msgspec.Struct):
    latency_ms: dict[str, dict[str, Range]]
    throughput: dict[str, Range]  # a second
    segments: dict[str, "Ranges"] = {}


class SimulatedFleet(msgspec.Struct):
    """`sequences` and `kv_tokens` are one replica's, in the busiest tenth of the window."""

    replicas: int
    balancer: Balancer
    sequences: float
    kv_tokens: float
    preemptions: int


class Check(msgspec.Struct):
    predicted: float
    low: float
    high: float
    measured: float
    error: float
    held: bool


class Verified(msgspec.Struct):
    figures: dict[str, Check]
    measured: Summary


class Effect(msgspec.Struct, kw_only=True):
    """Of a technique, or of none. `replica_rate` is what one replica can serve a second within the targets."""

    name: str
    basis: str | None = None
    because: str | None = None
    verdict: Verdict | None = None
    latency_ms: dict[str, float | None] = {}
    missed_s: float | None = None
    replica_rate: float | None = None
    replicas: float | None = None  # paid for, on average
    needed: int | None = None  # as `size` finds it
    month_usd: float | None = None


class Drilled(msgspec.Struct):
    """One figure in seconds. `error` is the prediction over the measurement, less 1."""

    predicted: float | None
    measured: float | None
    error: float | None


class Prediction(Summary, kw_only=True):
    ranges: Ranges
    fleet: SimulatedFleet
    deployment: DeploymentSummary | None = None
    techniques: list[Effect] = msgspec.field(default_factory=list)
    what_if: list[Effect] = msgspec.field(default_factory=list)
    verification: Verified | None = None
    drill: dict[str, Drilled] | None = None


def predict(scenario: Scenario) -> Prediction:
    return predict_with_records(scenario)[0]


def predict_with_records(scenario: Scenario) -> tuple[Prediction, RunView]:
    table, preemptions = scenario.records()
    part, plan = RunView(table, scenario.manifest, scenario.targets), scenario.plan
    summary, twins = summarise_view(part), scenario.twins(part.calls)
    found = [_of_pool(served.pool, doubt) for served in twins for doubt in find_twin_warnings(*served[1:])]
    variants, spans = _allow_for_error(scenario, summary, part, twins)
    far = [doubt for doubt in found if doubt.is_far]
    others = [variants.slow, variants.fast]
    for served in twins:
        for alternative in find_alternatives(served.fitted, scenario.demand, served.sample, served.replicas):
            if alternative.notice:
                found.append(_of_pool(served.pool, TwinWarning(alternative.notice)))
            if alternative.notice or not far:  # far beyond a limit that is unknown, there is no verdict anyway
                other = scenario.with_engine(served.pool, alternative.engine)
                others.append(_cover_alternative(summary, spans, other, alternative.unknown))
    if far:
        misses_stand = all(doubt.only_slower for doubt in far)
        for judgement in (own for own in summary.targets if not own.declared):
            if (judgement.target.startswith("cost.mean") and not plan) or (
                misses_stand and judgement.verdict == "fail"
            ):
                continue
            judgement.withhold("the load is far outside what the twin has seen")
            judgement.high = math.inf if judgement.unit == "ms" and judgement.high else judgement.high
        _unbound(spans)
    if plan and plan.doubt_on_the_bill:
        for judgement in (own for own in summary.targets if own.unit == "usd" and not own.declared):
            judgement.withhold("the bill is only of these hours of the day")
        summary.warnings.append(Notice("bill_of_part_of_a_day", f"The bill may be far off: {plan.doubt_on_the_bill}."))
    for own in (summary, *summary.segments.values()):
        _settle(own)
    for number, stage in enumerate(summary.stages):
        # An excerpt has no stages, so its verdict stands for each.
        verdicts = {(other.stages[number] if other.stages else other).verdict for other in (variants.usual, *others)}
        if len(verdicts) > 1 or far:
            stage.verdict = stage.verdict and Verdict.UNDECIDED
    explain_misses(summary.targets, part)
    summary.warnings = [doubt.notice for doubt in found] + summary.warnings
    sequences, kv_tokens = peak_batch(twins[0].sample, twins[0].replicas) if twins else (0.0, 0.0)
    if twins:  # a shared prefix is counted for each request that holds it
        kv_tokens = min(kv_tokens, twins[0].fitted.engine.max_kv_tokens or kv_tokens)
    fleet = SimulatedFleet(
        scenario.setup.replicas, scenario.setup.balancer, round(sequences, 2), round(kv_tokens), preemptions
    )
    prediction = Prediction(**msgspec.structs.asdict(summary), ranges=spans, fleet=fleet)
    if plan and table.course:
        prediction.deployment = summarise_deployment(part, table.course)
        prediction.deployment.assumed = list(plan.assumed)
        prediction.techniques = [Effect(name=name, basis=basis, because=why) for name, basis, why in plan.techniques]
        fleet.replicas = (plan.main and prediction.deployment.components[plan.main.name].most) or 0
        prediction.warnings += [
            Notice("over_quota", f"This load asks more of {own.name} than its quota gives, so that starts used up.")
            for own in table.course.components
            if own.starts_spent
        ]
        prediction.warnings += [
            Notice("price_unknown", f"The price of {name} is unknown, so the bill is too.")
            for name in table.course.unpriced
        ] * (len(table.course.unpriced) < len(plan.pools))
    if not np.isnan(table["tpot_ms"]).all():
        prediction.warnings.append(
            Notice("itl_sampled", "There were too many tokens to keep, so ITL is of a sample of the requests.")
        )
    return prediction, part


def _of_pool(pool: str, doubt: TwinWarning) -> TwinWarning:
    if not pool:
        return doubt
    return doubt._replace(notice=Notice(doubt.notice.code, f"Pool {pool}: {doubt.notice.message}"))


def _allow_for_error(
    scenario: Scenario, summary: Summary, part: RunView, twins: list[TwinSample]
) -> tuple[Variants, Ranges]:
    """Widens the summary's targets by the twin's error, and returns the ranges of its figures."""
    errors = next(filter(None, (local_errors(*served[1:]) for served in twins)), None)
    variants = scenario.variants(summary, errors)
    spans = _ranges(summary, variants, part, errors)
    if errors:
        for judgement in summary.targets:
            ranges.widen(judgement, variants, errors, only_a_twin=not scenario.plan)
    return variants, spans


def _cover_alternative(summary: Summary, spans: Ranges, scenario: Scenario, unknown: str) -> Summary:
    """Simulates the load under another assumption, widens the targets and ranges to cover that, and returns it."""
    part = RunView(scenario.records()[0], scenario.manifest, scenario.targets)
    other = summarise_view(part)
    _, other_spans = _allow_for_error(scenario, other, part, scenario.twins(part.calls))
    by_name = {judgement.full_name: judgement for judgement in other.targets}
    for judgement in summary.targets:
        if judgement.full_name in by_name:
            widen_to_alternative(judgement, by_name[judgement.full_name], unknown)
    _cover_ranges(spans, other_spans)
    return other


def _cover_ranges(spans: Ranges, others: Ranges) -> None:
    groups = [(spans.throughput, others.throughput)]
    groups += [(statistics, others.latency_ms.get(metric, {})) for metric, statistics in spans.latency_ms.items()]
    for group, other in groups:
        for name in group.keys() & other.keys():
            group[name] = Range(min(group[name].low, other[name].low), max(group[name].high, other[name].high))
    for name in spans.segments.keys() & others.segments.keys():
        _cover_ranges(spans.segments[name], others.segments[name])


def verify(prediction: Prediction, measured: Summary, alike: Prediction) -> None:
    """Sets what was measured beside `alike`, a prediction of the same window. The measurement decides the exit code."""
    figures = {}
    pairs: list[tuple[str, Any, Any, Range | None]] = [
        (f"{metric}.{name}", getattr(alike.latency_ms[metric], name), getattr(spread, name), own.get(name))
        for metric, spread in measured.latency_ms.items()
        if metric != "first_answer" and (own := alike.ranges.latency_ms.get(metric))
        for name in ("mean", "p50", "p95", "p99")
    ]
    for name in _RATES:
        rates = (getattr(summary.throughput, name).per_s for summary in (alike, measured))
        pairs.append((f"throughput.{name}", next(rates), next(rates), alike.ranges.throughput.get(name)))
    for key, predicted, real, span in pairs:
        if predicted and real and span:
            held = span.low <= real <= span.high
            figures[key] = Check(predicted, span.low, span.high, real, round(predicted / real - 1, 4), held)
    prediction.verification, prediction.exit_code = Verified(figures, measured), measured.exit_code
    prediction.warnings += [Notice(own.code, f"Measured: {own.message}") for own in measured.warnings]
    if missed := [key for key, check in figures.items() if not check.held]:
        message = f"Outside their ranges: {', '.join(missed)}. Add this run to the fit, and check --replicas."
        prediction.warnings.append(Notice("prediction_missed", message))


def _ranges(summary: Summary, variants: Variants, part: RunView, errors: LocalErrors | None) -> Ranges:
    def latency(metric: str, name: str) -> Range:
        speed = variants.factors(lambda other: getattr(other.latency_ms[metric], name))
        reach, value = errors.bounds(metric, name) if errors else _NO_REACH, getattr(summary.latency_ms[metric], name)
        return ranges.combined(value, reach, speed, _chance(part.calls, metric, name))

    def rate(name: str, value: float) -> Range:
        speed = variants.factors(lambda other: getattr(other.throughput, name).per_s)
        if errors and summary.settings.get("concurrency"):  # a closed loop's rate is its latency, turned over
            return ranges.combined(value, ErrorBounds(*errors.bounds("e2e", "mean")[::-1]), speed)
        chance = 2 / math.sqrt(max(1, summary.requests.ok))
        return ranges.combined(value, ErrorBounds(chance, chance), speed)

    measured = [metric for metric in LATENCIES if summary.latency_ms[metric].count]
    spans = {m: {name: latency(m, name) for name in ranges.STATISTICS} for m in measured if m != "first_answer"}
    return Ranges(
        {metric: spans["ttft" if metric == "first_answer" else metric] for metric in measured},
        {name: rate(name, value) for name in _RATES if (value := getattr(summary.throughput, name).per_s)},
        {
            str(own.name): _ranges(summary.segments[str(own.name)], variants.of_segment(str(own.name)), own, errors)
            for own in part.segments
        },
    )


def _chance(sample: RequestSample, metric: str, name: str) -> tuple[float, float]:
    """Gaps are so many that chance moves them no more than it moves each request's mean."""
    if sample.ok.sum() > _CHANCE_FADES or name == "max":
        return 1.0, 1.0
    own = Target.parse("tpot.mean<1s" if metric == "itl" else f"{metric}.{name}<1s")
    found = judge_sample(
        sample if not sample.failed.any() else sample.within(sample.succeeded), own, errors_judged=True
    )
    if not found.measured or found.low is None or found.high is None:
        return 1.0, 1.0
    return found.low / found.measured, found.high / found.measured


def _unbound(spans: Ranges) -> None:
    for span in (span for own in spans.latency_ms.values() for span in own.values()):
        span.high = math.inf
    for span in spans.throughput.values():
        span.low = 0.0
    for own in spans.segments.values():
        _unbound(own)


def _settle(summary: Summary) -> None:
    """After its targets' verdicts have changed."""
    summary.verdict = overall_verdict(summary.targets)
    if summary.requests.ok and summary.verdict is not None:
        summary.exit_code = decide_exit_code(summary.verdict)
