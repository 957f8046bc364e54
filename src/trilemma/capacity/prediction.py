"""Predicts how a fleet or a deployment serves a load: a measured run's summary, with ranges for the twin's error.

A range has three parts, which add up as independent errors do, on a logarithmic scale:

1. The server's speed. The run is simulated again with slower and with faster steps, by the twin's held-out error.
   That barely matters on an idle server, and decides everything near saturation.
2. The twin's held-out error for this statistic, at stages like this load.
3. Chance in the simulated run itself, as in a measured one.

Where the load depends on a setting that the twin does not know, the range also covers the other possibility. Far
outside what the twin has seen, there is no verdict.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from trilemma.analysis.advice import explain_misses
from trilemma.analysis.deployment import DeploymentSummary, missed_seconds, summarize_deployment
from trilemma.analysis.evaluation import judge_sample
from trilemma.analysis.run_view import RunView
from trilemma.analysis.sample import RequestSample
from trilemma.analysis.settings import SloSettings
from trilemma.analysis.statistics import PERCENTILES, TRIMMED_MEANS
from trilemma.analysis.summary import LoadedResult, Summary, summarize_view
from trilemma.analysis.targets import LATENCIES, Statistic, Target
from trilemma.analysis.verdict import (
    WARMUP_SHARE,
    Judgment,
    Verdict,
    decide,
    decide_exit_code,
    is_judged_as_observed,
    overall_verdict,
)
from trilemma.capacity.autoscalers import build_autoscaler_policy, check_exportable
from trilemma.capacity.builder import build_scenario, prepare_deployment, with_deployment_window, with_preset_burst
from trilemma.capacity.layout import is_deployment
from trilemma.capacity.settings import CapacitySettings
from trilemma.capacity.simulation import Scenario, SpeedVariants, TwinSample, is_overloaded
from trilemma.capacity.spec import DeploymentSpec, RequestChanges
from trilemma.config.schema import select_fields
from trilemma.errors import InputError
from trilemma.loadgen.bench import Benchmark, prepare_benchmark
from trilemma.loadgen.plan import find_time_budget
from trilemma.loadgen.settings import SERVER_FIELDS, EndpointSettings, ExecutionSettings, Notify
from trilemma.net.server import serve_in_thread
from trilemma.net.sockets import listen
from trilemma.net.url import Url
from trilemma.policy.backends import Balancer
from trilemma.records.manifest import Notice, RunEnding, Window
from trilemma.twin.demand import Demand
from trilemma.twin.fitted import (
    ErrorBounds,
    FittedTwin,
    LocalErrors,
    find_alternatives,
    find_twin_warnings,
    local_errors,
    peak_batch,
    read_twin,
    widen_to_alternative,
)
from trilemma.twin.server import ClusterSpec, SimulatedCluster
from trilemma.workload.settings import TrafficSettings

_RANGE_STATISTICS = ("mean", *PERCENTILES, "max", *TRIMMED_MEANS)
_VERIFIED_STATISTICS = ("mean", "p50", "p95", "p99")
_THROUGHPUTS = ("requests", "output_tokens")
_WHAT_IF_LATENCIES = (("ttft", "p50"), ("ttft", "p95"), ("tpot", "p50"), ("e2e", "p95"))
_MAX_REQUESTS_WITH_CHANCE = 50_000  # with more, chance is left out of the ranges; a target's always has it
_MAX_LOG_ERROR = 100  # beyond it, a range has no upper bound

# For lengthening a fixed fleet's window until its targets are decided.
_AMPLE_REQUESTS = 20_000  # with these, the twin's error outweighs chance, unless a target asks for more
_MAX_REQUESTS = 500_000
_MAX_WINDOW_S = 2 * 86_400.0
_MAX_GROWTH = 8.0
_MARGIN = 1.5  # on the requests that a target asks for, which is a rough guess

# The chart of a fixed fleet at other rates.
_CURVE_FACTORS = (0.25, 0.5, 0.75, 1.0, 1.15, 1.3, 1.6, 2.0)
_CURVE_CALLS = 10_000

# A prediction may be off the drill by the larger of these.
_TOLERATED_SHARE = 0.2
_TOLERATED_S = 1.0
# The settings for the user's own server, or for the verdict on it, which a drill's load must not have.
_NOT_FOR_A_DRILL = select_fields(
    *SERVER_FIELDS,
    SloSettings.preset,
    ExecutionSettings.budget_s,
    without=[EndpointSettings.timeout_s, EndpointSettings.stream, ExecutionSettings.workers, ExecutionSettings.label],
)

_Factors = tuple[float, float]  # by which a figure may be lower and higher


class FigureRange(msgspec.Struct):
    """Where a figure may truly lie. In JSON, `high` is null where there is no upper bound."""

    low: float
    high: float


class PredictionRanges(msgspec.Struct):
    """The range of each latency statistic, and of each throughput a second."""

    latency_ms: dict[str, dict[str, FigureRange]]  # by metric and then by statistic, such as `ttft` and `p95`
    throughput: dict[str, FigureRange]  # `requests` and `output_tokens`
    segments: dict[str, "PredictionRanges"] = {}


class SimulatedFleet(msgspec.Struct):
    """The replicas that were simulated."""

    replicas: int
    balancer: Balancer
    sequences: float  # the running requests on one replica, in the busiest tenth of the window
    kv_tokens: float  # the tokens in its KV cache at that time
    preemptions: int


class VerifiedFigure(msgspec.Struct):
    """A predicted figure beside its measurement. `error` is the prediction over the measurement, less 1."""

    predicted: float
    low: float
    high: float
    measured: float
    error: float
    held: bool  # the measurement is within the range


class PredictionCheck(msgspec.Struct):
    """The run that `--verify` measured, and how the prediction compares with it."""

    figures: dict[str, VerifiedFigure]  # by figure, such as `ttft.p95` or `throughput.requests`
    measured: Summary
    predicted_again: bool = False  # the run chose its own length, so `figures` are predicted for that window


class DrillFigure(msgspec.Struct):
    """A predicted time in seconds, beside the drill's. `error` is the prediction over the measurement, less 1."""

    predicted: float | None
    measured: float | None
    error: float | None


class TechniqueEffect(msgspec.Struct, kw_only=True):
    """What a deployment does with a technique, or without any."""

    name: str
    basis: str | None = None  # whether its effect is `measured` or `assumed`
    because: str | None = None  # what that effect rests on, in words
    verdict: Verdict | None = None
    latency_ms: dict[str, float | None] = {}  # `ttft.p50`, `ttft.p95`, `tpot.p50` and `e2e.p95`
    missed_s: float | None = None  # the time for which a target was missed
    replica_rate: float | None = None  # the requests a second that one replica serves within the targets
    replicas: float | None = None  # paid for, on average
    needed: int | None = None  # the replicas that `size` finds with it
    month_usd: float | None = None


class Prediction(Summary, kw_only=True):
    """The result of `trilemma predict`."""

    ranges: PredictionRanges  # where the figures may truly lie, given the twin's error and chance
    fleet: SimulatedFleet
    deployment: DeploymentSummary | None = None  # null for a plain, fixed fleet
    # Those in use, with only `name`, `basis` and `because`.
    techniques: list[TechniqueEffect] = msgspec.field(default_factory=list)
    # The deployment as it is, and with each --what-if.
    what_if: list[TechniqueEffect] = msgspec.field(default_factory=list)
    verification: PredictionCheck | None = None  # null without --verify
    drill: dict[str, DrillFigure] | None = None  # with --drill: `lag_s`, `degraded_s` and `missed_s`


class Predictor:
    """Runs `trilemma predict`. Creating one checks the settings.

    With `is_measured`, a real server gets the same load, so no burst is added and no window is chosen for it.
    `export_flag` is the flag that asks for an autoscaler's file, if any does.
    """

    def __init__(
        self,
        twin: Path | None,
        settings: CapacitySettings,
        *,
        is_measured: bool = False,
        is_drilled: bool = False,
        export_flag: str | None = None,
    ) -> None:
        self._twin = twin
        self._may_lengthen = False
        self._what_ifs: list[tuple[str, Scenario]] = []
        self.settings = settings if is_measured else with_preset_burst(settings)
        if twin and not (is_drilled or export_flag or is_deployment(self.settings)):
            self.scenario = build_scenario(read_twin(twin), self.settings, billed=True)
            self._may_lengthen = find_time_budget(self.settings) is not None
            return
        if not is_measured:
            self.settings = with_deployment_window(self.settings)
        builder, layout = prepare_deployment(twin, self.settings)
        check_exportable(export_flag, has_replicas=layout.main is not None)
        self.scenario = builder.build_scenario(layout)
        self._what_ifs = builder.build_what_ifs(layout)

    def run(self, *, with_curve: bool = False) -> LoadedResult[Prediction]:
        """Returns the prediction with its what-ifs. `with_curve` adds the same fleet at other rates."""
        prediction, view = predict_with_records(self.scenario)
        while self._may_lengthen:
            duration_s = _longer_window_s(self.scenario, prediction)
            if duration_s is None:
                break
            self.scenario = self._with_window(duration_s)
            prediction, view = predict_with_records(self.scenario)

        scenario = self.scenario
        if self._what_ifs:
            prediction.what_if = [describe_effect("as it is", scenario, prediction, baseline=scenario)]
        for name, variant in self._what_ifs:
            prediction.what_if.append(describe_effect(name, variant, predict(variant), baseline=scenario))
        curve = simulate_other_rates(scenario) if with_curve else ()
        return LoadedResult(
            prediction, view, rate_curve=curve, autoscaler=build_autoscaler_policy(scenario, self.settings.export)
        )

    def predict_window(self, window: Window) -> Prediction:
        """Predicts the very requests of a measured run that chose its own window."""
        settings = self.settings.without(ExecutionSettings.budget_s).with_values(
            {TrafficSettings.warmup_s: window.warmup_s, TrafficSettings.duration_s: window.duration_s}
        )
        return predict(Predictor(self._twin, settings, is_measured=True).scenario)

    def _with_window(self, duration_s: float) -> Scenario:
        warmup_s = self.settings.traffic.warmup_s
        if warmup_s is None:
            warmup_s = WARMUP_SHARE * duration_s
        settings = self.settings.with_values(
            {TrafficSettings.warmup_s: round(warmup_s, 3), TrafficSettings.duration_s: duration_s}
        )
        return build_scenario(self.scenario.fitted, settings, billed=True)


def _longer_window_s(scenario: Scenario, prediction: Prediction) -> float | None:
    """Returns a longer window if that could decide an open target. Simulated time is cheap, so it is generous."""
    duration_s = scenario.demand.window.duration_s
    if prediction.verdict is not Verdict.UNDECIDED or not duration_s:
        return None
    sent = max(1, prediction.requests.sent or 0)
    undecided = [judgment for judgment in prediction.targets if judgment.verdict is Verdict.UNDECIDED]
    asked = sent + _MARGIN * max(judgment.more_requests or 0 for judgment in undecided)
    wanted = max(_AMPLE_REQUESTS, min(asked, _MAX_GROWTH * sent))
    if asked > sent:
        wanted = max(wanted, 2 * sent)
    longer_s = min(_MAX_WINDOW_S, duration_s * min(wanted, _MAX_REQUESTS) / sent)
    return round(longer_s) if longer_s > _MARGIN * duration_s else None


def describe_effect(name: str, scenario: Scenario, prediction: Prediction, *, baseline: Scenario) -> TechniqueEffect:
    """Returns a what-if's figures, and the basis of the techniques that it adds to the baseline."""
    assert scenario.plan and baseline.plan and prediction.deployment
    effect = TechniqueEffect(
        name=name,
        verdict=prediction.verdict,
        missed_s=prediction.deployment.missed_s,
        month_usd=prediction.deployment.month_usd,
    )
    for metric, statistic in _WHAT_IF_LATENCIES:
        effect.latency_ms[f"{metric}.{statistic}"] = getattr(prediction.latency_ms[metric], statistic)
    main = scenario.plan.main
    if main:
        effect.replica_rate = round(main.full_rate, 3) if main.full_rate else None
        effect.replicas = prediction.deployment.components[main.name].mean

    added = [technique for technique in scenario.plan.techniques if technique not in baseline.plan.techniques]
    if len(added) == 1:
        effect.basis = added[0].basis
        effect.because = added[0].because
    elif added:
        effect.basis = "assumed"
        effect.because = "No twin was fitted to them together."
    return effect


def simulate_other_rates(scenario: Scenario) -> list[tuple[float, Summary]]:
    """Simulates a fixed fleet's steady load briefly at other rates, so that a chart shows how near its limit is."""
    traffic = scenario.demand.traffic
    if not traffic.rate or traffic.stages or scenario.plan:
        return []
    longest_s = _CURVE_CALLS / (traffic.rate * traffic.arrival_means.calls)
    duration_s = traffic.window.duration_s or (traffic.window.requests or 0) / traffic.rate
    window = Window(min(traffic.window.warmup_s, longest_s), min(duration_s, longest_s))
    curve = []
    for factor in _CURVE_FACTORS:
        rate = traffic.rate * factor
        demand = Demand(replace(traffic, rate=rate, window=window), scenario.fitted.server)
        raw_settings = scenario.manifest.raw_settings | {"rate": rate}
        manifest = msgspec.structs.replace(scenario.manifest, window=window, raw_settings=raw_settings)
        summary, _, _ = replace(scenario, demand=demand, manifest=manifest).run()
        curve.append((rate, summary))
        if factor >= 1 and is_overloaded(summary):
            break
    return curve


# One prediction


def predict(scenario: Scenario) -> Prediction:
    """Simulates a scenario, and judges it with the twin's error."""
    prediction, _ = predict_with_records(scenario)
    return prediction


def predict_with_records(scenario: Scenario) -> tuple[Prediction, RunView]:
    """Returns a scenario's prediction, and the simulated records behind it."""
    table, preemptions = scenario.records()
    view = RunView(table, scenario.manifest, scenario.targets)
    summary = summarize_view(view)
    twins = scenario.twins(view.calls)
    ranges, notices = _add_uncertainty(scenario, summary, view, twins)
    if scenario.plan and scenario.plan.doubt_on_the_bill:
        _withhold_cost_verdicts(summary, scenario.plan.doubt_on_the_bill)
    for part in (summary, *summary.segments.values()):
        _update_verdict(part)
    explain_misses(summary.targets, view)
    summary.warnings = notices + summary.warnings

    fleet = _describe_fleet(scenario, twins, preemptions)
    prediction = Prediction(**msgspec.structs.asdict(summary), ranges=ranges, fleet=fleet)
    if scenario.plan:
        _add_deployment(prediction, scenario.plan, view)
    if not np.isnan(table["tpot_ms"]).all():
        message = "There were too many tokens to keep, so ITL is of a sample of the requests."
        prediction.warnings.append(Notice("itl_sampled", message))
    return prediction, view


def _add_uncertainty(
    scenario: Scenario, summary: Summary, view: RunView, twins: Sequence[TwinSample]
) -> tuple[PredictionRanges, list[Notice]]:
    """Widens the summary's targets by all that the twins leave open. Returns its ranges, and warnings about them."""
    notices = []
    far_outside = []
    for twin in twins:
        for warning in find_twin_warnings(twin.fitted, twin.sample, twin.replicas):
            notices.append(_name_pool(twin.pool, warning.notice))
            if warning.is_far:
                far_outside.append(warning)

    variants, ranges = _add_twin_error(scenario, summary, view, twins)
    outcomes = list(variants)
    for twin in twins:
        for alternative in find_alternatives(twin.fitted, scenario.demand, twin.sample, twin.replicas):
            if alternative.notice:
                notices.append(_name_pool(twin.pool, alternative.notice))
            elif far_outside:  # far beyond a limit that is unknown, there is no verdict anyway
                continue
            other = scenario.with_engine(twin.pool, alternative.engine)
            outcomes.append(_cover_alternative(summary, ranges, other, alternative.unknown))

    if far_outside:
        misses_stand = all(warning.only_slower for warning in far_outside)
        _withhold_far_verdicts(summary, misses_stand=misses_stand, is_fixed_fleet=scenario.plan is None)
        _remove_bounds(ranges)
    for number, stage in enumerate(summary.stages):
        # An excerpt has no stages, so its verdict stands for each.
        verdicts = {outcome.stages[number].verdict if outcome.stages else outcome.verdict for outcome in outcomes}
        if stage.verdict and (far_outside or len(verdicts) > 1):
            stage.verdict = Verdict.UNDECIDED
    return ranges, notices


def _name_pool(pool: str, notice: Notice) -> Notice:
    return Notice(notice.code, f"Pool {pool}: {notice.message}") if pool else notice


def _add_twin_error(
    scenario: Scenario, summary: Summary, view: RunView, twins: Sequence[TwinSample]
) -> tuple[SpeedVariants, PredictionRanges]:
    """Widens the summary's targets by the held-out error of the busiest twin that has one, and builds its ranges."""
    errors = None
    for twin in twins:
        errors = local_errors(twin.fitted, twin.sample, twin.replicas)
        if errors:
            break
    variants = scenario.variants(summary, errors)
    ranges = _build_ranges(summary, variants, view, errors)
    if errors:
        for judgment in summary.targets:
            _widen_judgment(judgment, variants, errors, is_fixed_fleet=scenario.plan is None)
    return variants, ranges


def _cover_alternative(summary: Summary, ranges: PredictionRanges, scenario: Scenario, unknown: str) -> Summary:
    """Simulates the load under another assumption, widens the targets and ranges to cover that, and returns it."""
    view = RunView(scenario.records().table, scenario.manifest, scenario.targets)
    other = summarize_view(view)
    _, other_ranges = _add_twin_error(scenario, other, view, scenario.twins(view.calls))
    other_by_name = {judgment.full_name: judgment for judgment in other.targets}
    for judgment in summary.targets:
        if judgment.full_name in other_by_name:
            widen_to_alternative(judgment, other_by_name[judgment.full_name], unknown)
    _cover_ranges(ranges, other_ranges)
    return other


def _withhold_far_verdicts(summary: Summary, *, misses_stand: bool, is_fixed_fleet: bool) -> None:
    for judgment in summary.targets:
        target = judgment.parse_target()
        is_unaffected = is_fixed_fleet and target.name == "cost.mean" and target.scope is None
        if judgment.declared or is_unaffected or (misses_stand and judgment.verdict is Verdict.FAIL):
            continue
        judgment.withhold("the load is far outside what the twin was fitted on")
        if judgment.unit == "ms" and judgment.high:
            judgment.high = math.inf


def _withhold_cost_verdicts(summary: Summary, doubt: str) -> None:
    for judgment in summary.targets:
        if judgment.unit == "usd" and not judgment.declared:
            judgment.withhold("the bill is only of these hours of the day")
    summary.warnings.append(Notice("bill_of_part_of_a_day", f"The bill may be far off: {doubt}."))


def _update_verdict(summary: Summary) -> None:
    summary.verdict = overall_verdict(summary.targets)
    if summary.requests.ok and summary.verdict is not None:
        summary.exit_code = decide_exit_code(summary.verdict)


def _describe_fleet(scenario: Scenario, twins: Sequence[TwinSample], preemptions: int) -> SimulatedFleet:
    sequences = 0.0
    kv_tokens = 0.0
    if twins:
        busiest = twins[0]
        sequences, kv_tokens = peak_batch(busiest.sample, busiest.replicas)
        # A shared prefix is counted for each request that holds it, so the sum can exceed the memory.
        kv_tokens = min(kv_tokens, busiest.fitted.engine.max_kv_tokens or kv_tokens)
    setup = scenario.setup
    return SimulatedFleet(setup.replicas, setup.balancer, round(sequences, 2), round(kv_tokens), preemptions)


def _add_deployment(prediction: Prediction, plan: DeploymentSpec, view: RunView) -> None:
    time_series = view.calls.table.deployment
    if time_series is None:
        return
    deployment = summarize_deployment(view, time_series)
    deployment.assumed = list(plan.assumed)
    prediction.deployment = deployment
    prediction.techniques = [
        TechniqueEffect(name=basis.technique, basis=basis.basis, because=basis.because) for basis in plan.techniques
    ]
    prediction.fleet.replicas = 0
    if plan.main:
        prediction.fleet.replicas = deployment.components[plan.main.name].most or 0
    for component in time_series.components:
        if component.quota_spent_at_start:
            message = f"This load asks more of {component.name} than its quota allows, so the quota starts used up."
            prediction.warnings.append(Notice("over_quota", message))
    if len(time_series.unpriced_components) < len(plan.pools):  # with no price at all, nobody expects a bill
        for name in time_series.unpriced_components:
            prediction.warnings.append(Notice("price_unknown", f"The price of {name} is unknown, so the bill is too."))


# Ranges


def judgment_range(judgment: Judgment, variants: SpeedVariants, errors: LocalErrors) -> FigureRange | None:
    """Returns a target's interval with the twin's error, or None if it has no figure.

    `variants` may be of another size of fleet, or of an excerpt, since only their ratios or differences count.
    """
    value = judgment.measured
    if value is None or judgment.low is None or judgment.high is None:
        return None

    def read_figure(summary: Summary) -> float | None:
        return next((other.measured for other in summary.targets if other.full_name == judgment.full_name), None)

    target = judgment.parse_target()
    if target.metric in LATENCIES and 0 < value < math.inf:
        bounds = errors.bounds(target.metric, _nearest_statistic(target))
        chance = (judgment.low / value, judgment.high / value)
        return _combine_errors(value, bounds, _speed_factors(variants, read_figure), chance)

    usual = read_figure(variants.usual)
    others = [figure for figure in (read_figure(variants.slow), read_figure(variants.fast)) if figure is not None]
    if math.isinf(value):
        return FigureRange(min([judgment.low, *others]), judgment.high)
    shifts = [0.0]
    if usual is not None:
        shifts += [figure - usual for figure in others if figure != usual]
    highest = 1 if judgment.unit == "share" else math.inf
    return FigureRange(max(0.0, judgment.low + min(shifts)), min(judgment.high + max(shifts), highest))


def _widen_judgment(judgment: Judgment, variants: SpeedVariants, errors: LocalErrors, *, is_fixed_fleet: bool) -> None:
    """Gives a judgment its range, and withholds its verdict if the twin's error leaves that open."""
    span = judgment_range(judgment, variants, errors)
    if span is None:
        return
    target = judgment.parse_target()
    is_unchanged = judgment.low == span.low and judgment.high == span.high
    judgment.low = span.low
    judgment.high = span.high
    has_other_reason = bool(judgment.note) or math.isinf(span.high) or is_unchanged
    is_already_open = judgment.verdict is Verdict.UNDECIDED and has_other_reason
    if not is_already_open and decide(target, span.low, span.high) is Verdict.UNDECIDED:
        judgment.withhold("the limit is within the twin's margin of error")
    elif is_fixed_fleet and target.name == "errors" and not judgment.note and not is_judged_as_observed(target):
        judgment.note = "a twin fails only by timeouts and by requests that are too long"


def _nearest_statistic(target: Target) -> str:
    """Returns the statistic of a summary that is nearest to a target's, and if possible not below it."""
    if target.statistic is Statistic.MAX:
        return "max"
    shares = PERCENTILES if target.statistic is Statistic.PERCENTILE else TRIMMED_MEANS | {"mean": 1.0}
    return min(shares, key=lambda name: (shares[name] < target.share, abs(shares[name] - target.share)))


def _speed_factors(variants: SpeedVariants, read_figure: Callable[[Summary], float | None]) -> _Factors:
    """Returns the factors by which a slower or a faster twin moves a figure."""
    usual = read_figure(variants.usual)
    if not usual or math.isinf(usual):
        return 1.0, 1.0
    figures = (read_figure(variants.slow), read_figure(variants.fast))
    ratios = [math.inf if figure is None else figure / usual for figure in figures]
    return min(1.0, *ratios), max(1.0, *ratios)


def _chance_factors(sample: RequestSample, metric: str, statistic: str) -> _Factors:
    """Returns the ends of a latency's confidence interval, as factors."""
    if sample.ok.sum() > _MAX_REQUESTS_WITH_CHANCE or statistic == "max":
        return 1.0, 1.0
    # Gaps are so many that chance moves them no more than it moves each request's mean.
    figure = "tpot.mean" if metric == "itl" else f"{metric}.{statistic}"
    if sample.failed.any():
        sample = sample.within(sample.succeeded)
    judgment = judge_sample(sample, Target.from_figure(figure), errors_judged=True)
    if not judgment.measured or judgment.low is None or judgment.high is None:
        return 1.0, 1.0
    return judgment.low / judgment.measured, judgment.high / judgment.measured


def _combine_errors(value: float, bounds: ErrorBounds, *factors: _Factors) -> FigureRange:
    """Returns a figure's range under independent errors."""
    if not 0 < value < math.inf:
        return FigureRange(value, value)

    def log_of(factor: float) -> float:
        return math.log(factor) if factor > 0 else math.inf

    down = math.hypot(bounds.down, *(log_of(lower) for lower, _ in factors))
    up = math.hypot(bounds.up, *(log_of(higher) for _, higher in factors))
    high = round(value * math.exp(up), 6) if up < _MAX_LOG_ERROR else math.inf
    return FigureRange(round(value * math.exp(-down), 6), high)


def _build_ranges(
    summary: Summary, variants: SpeedVariants, view: RunView, errors: LocalErrors | None
) -> PredictionRanges:
    def latency_range(metric: str, statistic: str) -> FigureRange:
        value = getattr(summary.latency_ms[metric], statistic)
        bounds = errors.bounds(metric, statistic) if errors else ErrorBounds(0.0, 0.0)
        speed = _speed_factors(variants, lambda variant: getattr(variant.latency_ms[metric], statistic))
        return _combine_errors(value, bounds, speed, _chance_factors(view.calls, metric, statistic))

    def throughput_range(name: str, value: float) -> FigureRange:
        if errors and summary.settings.concurrency:  # a closed loop's rate is the inverse of its latency
            latency_bounds = errors.bounds("e2e", "mean")
            bounds = ErrorBounds(down=latency_bounds.up, up=latency_bounds.down)
        else:
            chance = 2 / math.sqrt(max(1, summary.requests.ok))
            bounds = ErrorBounds(chance, chance)
        return _combine_errors(value, bounds, _speed_factors(variants, lambda variant: _per_s(variant, name)))

    ranges = PredictionRanges(latency_ms={}, throughput={})
    for metric in LATENCIES:
        if not summary.latency_ms[metric].count:
            continue
        if metric == "first_answer":  # a twin does no reasoning, so its first token is its first answer
            ranges.latency_ms[metric] = ranges.latency_ms["ttft"]
        else:
            ranges.latency_ms[metric] = {statistic: latency_range(metric, statistic) for statistic in _RANGE_STATISTICS}
    for name in _THROUGHPUTS:
        value = _per_s(summary, name)
        if value:
            ranges.throughput[name] = throughput_range(name, value)
    for segment in view.segments:
        name = str(segment.name)
        ranges.segments[name] = _build_ranges(summary.segments[name], variants.of_segment(name), segment, errors)
    return ranges


def _per_s(summary: Summary, name: str) -> float | None:
    per_s: float | None = getattr(summary.throughput, name).per_s
    return per_s


def _cover_ranges(ranges: PredictionRanges, others: PredictionRanges) -> None:
    """Widens each range so that it includes the other's."""
    groups = [(ranges.throughput, others.throughput)]
    for metric, statistics in ranges.latency_ms.items():
        groups.append((statistics, others.latency_ms.get(metric, {})))
    for group, other in groups:
        for name in group.keys() & other.keys():
            group[name] = FigureRange(min(group[name].low, other[name].low), max(group[name].high, other[name].high))
    for name in ranges.segments.keys() & others.segments.keys():
        _cover_ranges(ranges.segments[name], others.segments[name])


def _remove_bounds(ranges: PredictionRanges) -> None:
    """Lets each latency be any higher, and each throughput any lower."""
    for statistics in ranges.latency_ms.values():
        for span in statistics.values():
            span.high = math.inf
    for span in ranges.throughput.values():
        span.low = 0.0
    for segment in ranges.segments.values():
        _remove_bounds(segment)


# Checking a prediction on a server


def add_verification(prediction: Prediction, measured: Summary, same_window: Prediction) -> None:
    """Adds a measured run beside `same_window`, the prediction of its window. The measurement gives the exit code."""
    figures = {}
    for name, predicted, actual, span in _pair_figures(same_window, measured):
        if predicted and actual and span:
            figures[name] = VerifiedFigure(
                predicted=predicted,
                low=span.low,
                high=span.high,
                measured=actual,
                error=round(predicted / actual - 1, 4),
                held=span.low <= actual <= span.high,
            )
    prediction.verification = PredictionCheck(figures, measured, predicted_again=same_window is not prediction)
    prediction.exit_code = measured.exit_code
    prediction.warnings += [Notice(warning.code, f"Measured: {warning.message}") for warning in measured.warnings]
    missed = [name for name, figure in figures.items() if not figure.held]
    if missed:
        message = f"Outside their ranges: {', '.join(missed)}. Add this run to the fit, and check --replicas."
        prediction.warnings.append(Notice("prediction_missed", message))


def _pair_figures(
    prediction: Prediction, measured: Summary
) -> Iterator[tuple[str, float | None, float | None, FigureRange | None]]:
    """Yields each figure's name, its prediction, its measurement and its range."""
    for metric, distribution in measured.latency_ms.items():
        spans = prediction.ranges.latency_ms.get(metric)
        if metric == "first_answer" or not spans:
            continue
        for statistic in _VERIFIED_STATISTICS:
            predicted = getattr(prediction.latency_ms[metric], statistic)
            yield f"{metric}.{statistic}", predicted, getattr(distribution, statistic), spans.get(statistic)
    for name in _THROUGHPUTS:
        span = prediction.ranges.throughput.get(name)
        yield f"throughput.{name}", _per_s(prediction, name), _per_s(measured, name), span


class AutoscalingDrill:
    """Checks a prediction of autoscaling in real time, with simulated replicas on loopback under a real load.

    Creating one checks that the plan is one that a drill can run.
    """

    def __init__(self, scenario: Scenario, settings: CapacitySettings) -> None:
        assert scenario.plan
        demand = scenario.demand
        plan = scenario.plan.opening(demand.opening_rate)
        pool = plan.pools[0]
        unsupported = next(_find_unsupported(plan, generates=demand.server.generates), None)
        if unsupported or not pool.supply.scaling or not isinstance(pool.speed, FittedTwin):
            fix = f"it cannot run {unsupported}" if unsupported else "give --autoscale"
            raise InputError(f"--drill runs one pool of replicas with its autoscaler and its queue; {fix}")
        spec = ClusterSpec(
            fitted=pool.speed,
            replicas=pool.supply.replicas,
            scaling=pool.supply.scaling,
            startup_s=pool.supply.startup_s,
            slots=pool.slots,
            balancer=pool.balancer,
            admission=plan.admission,
            first_due_s=next(demand.requests()).due_s or 0.0,
            midnight_s=demand.window.warmup_s - plan.starts_at_s,
        )
        self._cluster = SimulatedCluster(spec)
        self._settings = settings.without(*_NOT_FOR_A_DRILL)

    def run(
        self, prediction: Prediction, out: Path | None, notify: Notify, measure: Callable[[Benchmark], None]
    ) -> None:
        """Sends the load with `measure`, and adds the drill's figures to the prediction."""
        settings = self._settings
        traffic = settings.traffic
        if not (traffic.duration_s or traffic.requests or traffic.stages or traffic.burst or settings.trace.file):
            # The run must not choose a length of its own.
            settings = settings.with_values({TrafficSettings.duration_s: prediction.throughput.window_s})
        with serve_in_thread(listen(), self._cluster.handle) as url:
            settings = settings.with_values({EndpointSettings.url: Url.parse(url)})
            benchmark = prepare_benchmark(settings, out, notify, simulated=True)
            measure(benchmark)
        self._compare(prediction, benchmark)

    def _compare(self, prediction: Prediction, benchmark: Benchmark) -> None:
        loaded = benchmark.load_result()
        measured = loaded.result
        deployment = prediction.deployment
        assert deployment and loaded.view
        prediction.warnings += [Notice(warning.code, f"Drill: {warning.message}") for warning in measured.warnings]
        if measured.generator.saturated or measured.ending is not RunEnding.COMPLETE:
            prediction.warnings.append(Notice("drill_failed", "The drill did not send its whole load on time."))
            prediction.exit_code = decide_exit_code(prediction.verdict, invalid=True)
            return

        warmup_s = benchmark.traffic.window.warmup_s
        starts = [start for start in self._cluster.starts if start.ordered_s >= warmup_s and start.ready_s < math.inf]
        pairs = {
            "lag_s": (deployment.lag_s, max((start.lag_s for start in starts), default=None)),
            "degraded_s": (_longest_degraded_s(prediction), _longest_degraded_s(measured)),
            "missed_s": (deployment.missed_s, missed_seconds(loaded.view)),
        }
        prediction.drill = {name: _build_drill_figure(*pair) for name, pair in pairs.items() if pair != (None, None)}
        if any(_is_far_off(predicted_s or 0.0, measured_s or 0.0) for predicted_s, measured_s in pairs.values()):
            message = (
                f"The prediction is over {_TOLERATED_SHARE:.0%} off the drill. A busy machine slows simulated replicas."
            )
            prediction.warnings.append(Notice("prediction_missed", message))


def _find_unsupported(plan: DeploymentSpec, *, generates: bool) -> Iterator[str]:
    pool = plan.pools[0]
    features = {
        "other pools": len(plan.pools) > 1 or pool.kind != "replicas",
        "tiers": plan.tiers,
        "a ladder": plan.degradation.rungs,
        "outages": plan.outages,
        "a warm pool": pool.supply.warm_pool,
        "adaptive slots": pool.adaptive_slots,
        "priorities": len({policy.priority for policy in plan.standings}) > 1,
        "prefix affinity": pool.balancer is Balancer.PREFIX_AFFINITY,
        "techniques that change requests": plan.reshaping != RequestChanges(),
        "embeddings": not generates,
    }
    return (name for name, is_used in features.items() if is_used)


def _longest_degraded_s(summary: Summary) -> float | None:
    return max((burst.degraded_s for burst in summary.bursts if burst.degraded_s is not None), default=None)


def _build_drill_figure(predicted_s: float | None, measured_s: float | None) -> DrillFigure:
    error = round(predicted_s / measured_s - 1, 4) if predicted_s is not None and measured_s else None
    return DrillFigure(predicted_s, None if measured_s is None else round(measured_s, 3), error)


def _is_far_off(predicted_s: float, measured_s: float) -> bool:
    return abs(predicted_s - measured_s) > max(_TOLERATED_SHARE * measured_s, _TOLERATED_S)
