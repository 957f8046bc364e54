"""A quick look at one fleet or deployment, for searches: its figures as the twin has them, without the twin's error."""

import math
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from trilemma.analysis.deployment import DeploymentSummary, summarise_deployment
from trilemma.analysis.evaluation import judge_sample, judge_view
from trilemma.analysis.run_view import RunView
from trilemma.analysis.targets import Target
from trilemma.analysis.verdict import TOLERATED_FAILURES, Judgement, Verdict
from trilemma.capacity.simulator.scenario import Scenario

_FEW_STEPS, _FAR_OFF = 20_000, 1000.0
QUEUE = "a queue that does not keep growing"


class Miss(msgspec.Struct):
    """`excess` is how many times its limit the figure is. In JSON an infinite `measured` is null."""

    target: str
    measured: float | None
    excess: float


class Screening(msgspec.Struct, kw_only=True):
    """`tightest` is the service figure that comes nearest to its limit, as a share of that."""

    misses: list[Miss]  # the worst first
    tightest: float
    latency_ms: float | None
    per_request_usd: float | None
    sent: int
    mean_in_flight: float
    holds_bursts: bool
    operation: DeploymentSummary | None  # of a deployment

    @property
    def excess(self) -> float:
        return sum(math.log(own.excess) + 0.01 for own in self.misses)


def run_lightly(scenario: Scenario) -> RunView:
    """It keeps few gaps between tokens, unless a target is about them."""
    if not any(target.metric == "itl" for target in scenario.targets):
        scenario = replace(scenario, setup=replace(scenario.setup, most_steps=_FEW_STEPS))
    return RunView(scenario.records()[0], scenario.manifest, scenario.targets)


def screen(scenario: Scenario, latency: Target | None = None) -> Screening:
    """`latency` names a figure to take over all of the load, with failures as infinitely slow."""
    run = run_lightly(scenario)
    sample, parts = run.calls, (run, *run.segments, *run.tenants.values())
    declared = {Target.of_figure(text.partition("=")[0]).figure for text in scenario.manifest.declared}
    found = [(own, Target.parse(own.full_name)) for part in parts for own in judge_view(part, saturated=False)]
    found = [(own, target) for own, target in found if own.measured is not None and target.figure not in declared]
    misses = [Miss(own.full_name, own.measured, max(1.0, _ratio(own, t))) for own, t in found if _is_missed(own, t)]
    timed = (
        run.segments[[own.name for own in run.segments].index(latency.segment)] if latency and latency.segment else run
    )
    view = timed.view(latency.scope) if latency else None
    good = int(sample.ok.sum())
    opens_s, closes_s = sample.window_s
    return Screening(
        misses=sorted([*misses, *_untargeted(run)], key=lambda own: -own.excess),
        tightest=max((_ratio(own, target) for own, target in found if target.metric != "cost"), default=0.0),
        latency_ms=judge_sample(view, latency, errors_judged=True).measured if view and latency else None,
        per_request_usd=float(sample.cost[sample.in_window].sum()) / good if sample.cost is not None and good else None,
        sent=int(sample.sent.sum()),
        mean_in_flight=float(sample.table["e2e_ms"][sample.sent].sum()) / 1000 / max(1e-3, closes_s - opens_s),
        holds_bursts=holds_bursts(run),
        operation=summarise_deployment(run, sample.table.course) if sample.table.course else None,
    )


def holds_bursts(run: RunView) -> bool:
    """Within `burst.degraded`. Where there is no such target, with no miss at all."""
    limits = [own for own in run.targets if own.name == "burst.degraded"]

    def is_held(degraded_s: float) -> bool:
        return all(own.admits(degraded_s * 1000) for own in limits) if limits else not degraded_s

    return all(own.degraded_s is None or (own.recovered and is_held(own.degraded_s)) for own in run.bursts)


def _is_missed(judgement: Judgement, target: Target) -> bool:
    """A time that had not ended when the window did is not known to be short."""
    unended = target.unit.name == "ms" and not target.is_about_service and math.isinf(judgement.high or 0.0)
    return judgement.verdict is Verdict.FAIL or unended or not target.admits(judgement.measured or 0.0)


def _ratio(judgement: Judgement, target: Target) -> float:
    value, limit = judgement.measured or 0.0, target.limit
    over, under = (value, limit) if "<" in target.sign else (limit, value)
    return min(_FAR_OFF, over / under) if under else 2.0 * bool(over)


def _untargeted(run: RunView) -> Iterator[Miss]:
    sample = run.calls
    failed = int(sample.failed.sum()) / max(1, int(sample.sent.sum()))
    allowed = any(own.name in ("errors", "shed", "missed", "burst.degraded") for own in run.targets)
    if failed > TOLERATED_FAILURES and not allowed:
        yield Miss(f"errors<{TOLERATED_FAILURES:.0%}", failed, failed / TOLERATED_FAILURES)
    if run.is_outrun():
        yield Miss(QUEUE, None, 2.0)
