"""What a twin says of one load: a measured run's summary and verdict, with ranges that include the twin's error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from trilemma.judge.advice import advise
from trilemma.judge.judgement import Verdict, exit_code_of, overall
from trilemma.judge.parts import Part
from trilemma.judge.sample import Sample
from trilemma.judge.summary import Summary, summarise
from trilemma.judge.targets import LATENCIES, Target
from trilemma.judge.verdicts import judge
from trilemma.plan import ranges
from trilemma.plan.demand import Demand
from trilemma.plan.extrapolation import batch_of, doubts, errors_at
from trilemma.plan.nearby_errors import NearbyErrors, Reach
from trilemma.plan.ranges import Range, Variants
from trilemma.plan.simulation import Deployment, simulate
from trilemma.policy.balancing import Balancer
from trilemma.records.manifest import Manifest, Notice
from trilemma.records.table import Table
from trilemma.twin.stored import Fitted

_EXCERPT, _EXCERPT_A_REPLICA, _WORTH_AN_EXCERPT = 8000, 1000, 6
_CHANCE_FADES = 50_000  # requests, from which chance is left out of the ranges; a target's always has it
_NO_REACH = Reach(0.0, 0.0)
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


class Prediction(Summary, kw_only=True):
    ranges: Ranges
    fleet: SimulatedFleet
    verified: Verified | None = None


@dataclass(frozen=True)
class Scenario:
    """All that a prediction is made from. The manifest describes the load as a measured run's would."""

    fitted: Fitted
    demand: Demand
    manifest: Manifest
    targets: Sequence[Target]
    deployment: Deployment

    def on(self, replicas: int) -> "Scenario":
        return replace(self, deployment=replace(self.deployment, replicas=replicas))

    def run(self, slower: float = 1.0) -> tuple[Summary, Table, int]:
        """Also its records, and how often a request was preempted."""
        table, preemptions = simulate(self.fitted.engine.slowed(slower), self.demand, self.deployment)
        return summarise(table, self.manifest, self.targets), table, preemptions

    def variants(self, usual: Summary, errors: NearbyErrors | None) -> Variants:
        """Of a long run, the busiest stretch stands for all, which is quicker and errs on the wide side."""
        if errors is None:
            return Variants(usual, usual, usual)
        scenario, count = self, max(_EXCERPT, _EXCERPT_A_REPLICA * self.deployment.replicas)
        steady = self.demand.is_fixed and not self.manifest.stages and not is_overloaded(usual)
        if steady and usual.requests.ok > _WORTH_AN_EXCERPT * count:
            part = self.demand.excerpt(count)
            scenario = replace(self, demand=part, manifest=msgspec.structs.replace(self.manifest, window=part.window))
            usual = scenario.run()[0]
        factor = math.exp(errors.speed)
        return Variants(usual, scenario.run(factor)[0], scenario.run(1 / factor)[0])


def predict(scenario: Scenario) -> Prediction:
    return predict_with_records(scenario)[0]


def predict_with_records(scenario: Scenario) -> tuple[Prediction, Part]:
    summary, table, preemptions = scenario.run()
    fitted, deployment, part = scenario.fitted, scenario.deployment, Part(table, scenario.manifest, scenario.targets)
    found = list(doubts(fitted, part.calls, deployment.replicas))
    errors = errors_at(fitted, part.calls, deployment.replicas)
    variants = scenario.variants(summary, errors)
    spans = _ranges(summary, variants, part, errors)
    if errors:
        for judgement in summary.targets:
            ranges.widen(judgement, variants, errors)
    if any(doubt.is_far for doubt in found):
        for judgement in (
            own for own in summary.targets if not own.target.startswith("cost.mean") and not own.declared
        ):
            judgement.withhold("the load is far outside what the twin has seen")
            judgement.high = math.inf if judgement.unit == "ms" and judgement.high else judgement.high
        _unbound(spans)
    for own in (summary, *summary.segments.values()):
        _settle(own)
    for number, stage in enumerate(summary.stages):
        if any(other.stages[number].verdict is not stage.verdict for other in variants) or any(d.is_far for d in found):
            stage.verdict = stage.verdict and Verdict.UNDECIDED
    advise(summary.targets, part)
    summary.warnings = [doubt.notice for doubt in found] + summary.warnings
    sequences, kv_tokens = batch_of(part.calls, deployment.replicas)
    fleet = SimulatedFleet(deployment.replicas, deployment.balancer, round(sequences, 2), round(kv_tokens), preemptions)
    return Prediction(**msgspec.structs.asdict(summary), ranges=spans, fleet=fleet), part


def verify(prediction: Prediction, measured: Summary) -> None:
    """Sets what was measured beside it. The measurement decides the exit code."""
    figures = {}
    pairs: list[tuple[str, Any, Any, Range | None]] = [
        (f"{metric}.{name}", getattr(prediction.latency_ms[metric], name), getattr(spread, name), own.get(name))
        for metric, spread in measured.latency_ms.items()
        if metric != "first_answer" and (own := prediction.ranges.latency_ms.get(metric))
        for name in ("mean", "p50", "p95", "p99")
    ]
    for name in _RATES:
        rates = (getattr(summary.throughput, name).per_s for summary in (prediction, measured))
        pairs.append((f"throughput.{name}", next(rates), next(rates), prediction.ranges.throughput.get(name)))
    for key, predicted, real, span in pairs:
        if predicted and real and span:
            held = span.low <= real <= span.high
            figures[key] = Check(predicted, span.low, span.high, real, round(predicted / real - 1, 4), held)
    prediction.verified, prediction.exit_code = Verified(figures, measured), measured.exit_code
    prediction.warnings += [Notice(own.code, f"Measured: {own.message}") for own in measured.warnings]
    if missed := [key for key, check in figures.items() if not check.held]:
        message = f"Outside their ranges: {', '.join(missed)}. Add this run to the fit, and check --replicas."
        prediction.warnings.append(Notice("prediction_missed", message))


def is_overloaded(summary: Summary) -> bool:
    return any(warning.code == "queue_growing" for warning in summary.warnings)


def _ranges(summary: Summary, variants: Variants, part: Part, errors: NearbyErrors | None) -> Ranges:
    def latency(metric: str, name: str) -> Range:
        speed = variants.factors(lambda other: getattr(other.latency_ms[metric], name))
        reach, value = errors.of(metric, name) if errors else _NO_REACH, getattr(summary.latency_ms[metric], name)
        return ranges.combined(value, reach, speed, _chance(part.calls, metric, name))

    def rate(name: str, value: float) -> Range:
        speed = variants.factors(lambda other: getattr(other.throughput, name).per_s)
        if errors and summary.settings.get("concurrency"):  # a closed loop's rate is its latency, turned over
            return ranges.combined(value, Reach(*errors.of("e2e", "mean")[::-1]), speed)
        chance = 2 / math.sqrt(max(1, summary.requests.ok))
        return ranges.combined(value, Reach(chance, chance), speed)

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


def _chance(sample: Sample, metric: str, name: str) -> tuple[float, float]:
    """Gaps are so many that chance moves them no more than it moves each request's mean."""
    if sample.ok.sum() > _CHANCE_FADES or name == "max":
        return 1.0, 1.0
    own = Target.parse("tpot.mean<1s" if metric == "itl" else f"{metric}.{name}<1s")
    found = judge(sample if not sample.failed.any() else sample.within(sample.succeeded), own, errors_judged=True)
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
    summary.verdict = overall(summary.targets)
    if summary.requests.ok and summary.verdict is not None:
        summary.exit_code = exit_code_of(summary.verdict)
