"""The verdict on a size: the working replicas are simulated with the twin's error, and the spares are only billed.

An open verdict is a cost. So the simulation is lengthened where that would settle it, and replicas are added where only
they can.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import msgspec

from trilemma.analysis.run_view import RunView
from trilemma.analysis.summary import Summary
from trilemma.analysis.targets import Target
from trilemma.analysis.verdict import (
    TOLERATED_FAILURES,
    Judgement,
    Verdict,
    decide_exit_code,
    overall_verdict,
    undecided_judgement,
)
from trilemma.capacity.simulator.scenario import Scenario, is_overloaded
from trilemma.plan.prediction import Prediction, predict_with_records
from trilemma.plan.size_load import Load, is_promised_throughput
from trilemma.plan.sizing import Minimum, Sizing, as_plain_fleet, bisected, is_sized_for
from trilemma.policy.backends import MAX_REPLICAS
from trilemma.pricing.monthly import HOURS_PER_MONTH
from trilemma.records.manifest import Charge, Costs, Notice, Window
from trilemma.twin.demand import Demand
from trilemma.units import counted

_MOST_LENGTHENED_CALLS = 1_200_000
_LONGEST_WINDOW_S = 4 * 86_400.0
_MOST_LENGTHENINGS = 2
_MOST_GROWTH = 8.0  # of the window, at one time
_MARGIN = 1.5  # on what a judgement asks for, which is a rough guess


class Judged(NamedTuple):
    """`scenario` has the working replicas, and the window that was simulated."""

    scenario: Scenario
    prediction: Prediction
    part: RunView

    @property
    def working(self) -> int:
        return self.scenario.setup.replicas

    @property
    def holds(self) -> bool:
        """Whether every target that replicas can mend passes. One that nothing simulated can judge is left out."""
        targets = [judgement for judgement in self.prediction.targets if _is_mendable(judgement)]
        return all(judgement.verdict is Verdict.PASS for judgement in targets) and not is_overloaded(self.prediction)


def judge_plan(scenario: Scenario, minimum: Minimum | None, *, may_lengthen: bool) -> Judged:
    """Predicts a scenario as it stands. `may_lengthen` says that the user chose no window."""
    simulated = replace(scenario, targets=[target for target in scenario.targets if not is_promised_throughput(target)])
    prediction, part = predict_with_records(simulated)
    for _ in range(_MOST_LENGTHENINGS if may_lengthen else 0):
        longer = _lengthened(simulated, prediction)
        if longer is None:
            break
        simulated = longer
        prediction, part = predict_with_records(simulated)
    if throughputs := list(_throughputs(scenario, minimum, prediction)):
        prediction.targets += throughputs
        prediction.verdict = overall_verdict(prediction.targets)
        prediction.exit_code = decide_exit_code(prediction.verdict)
    return Judged(replace(simulated, targets=scenario.targets), prediction, part)


def confirm(scenario: Scenario, sizing: Sizing, spares: int, *, may_lengthen: bool) -> Judged:
    """Judges a size, with more working replicas if it does not hold and they do."""
    if sizing.needed is None:
        return judge_plan(scenario.on(sizing.working), sizing.minimum, may_lengthen=may_lengthen)
    first = judge_plan(with_spares(scenario.on(sizing.working), spares), sizing.minimum, may_lengthen=may_lengthen)
    return raised(first, sizing)


def raised(first: Judged, sizing: Sizing) -> Judged:
    """Returns the fewest working replicas that hold, up to twice as many as at first, or else the first."""
    most = min(MAX_REPLICAS, max(2 * sizing.working, sizing.working + 2))
    if first.holds or most <= sizing.working:
        return first
    passing: dict[int, Judged] = {}

    def holds(count: int) -> bool:
        judged = judge_plan(first.scenario.on(count), sizing.minimum, may_lengthen=False)
        if judged.holds:
            passing.clear()  # a bisection only goes down from here, and records are large
            passing[count] = judged
        return judged.holds

    if not holds(most):
        return first
    return passing[bisected(holds, sizing.working, most)]


def raised_notice(sizing: Sizing, judged: Judged) -> list[Notice]:
    """Returns a warning if `confirm` added replicas."""
    added = judged.working - sizing.working
    if added <= 0:
        return []
    message = (
        f"The headroom was raised by {counted(added, 'replica')}, since the twin's error or chance left the verdict "
        "open without them. `trilemma predict --verify` can show whether fewer will do."
    )
    return [Notice("headroom_raised", message)]


def with_spares(scenario: Scenario, spares: int) -> Scenario:
    """Adds the spares of a deployment's sized pools to its bill. They serve nothing."""
    plan = scenario.plan
    if plan is None:
        return scenario
    hourly = sum(pool.supply.usd_an_hour or 0.0 for pool in plan.pools if pool.name in plan.sized)
    if not spares or not hourly:
        return scenario
    charges = [*(scenario.manifest.costs or Costs()).charges]
    charges.append(Charge("spare replica hours", spares * hourly * HOURS_PER_MONTH, "month"))
    return replace(scenario, manifest=msgspec.structs.replace(scenario.manifest, costs=Costs(charges=charges)))


def fails_too_often(summary: Summary) -> bool:
    """Returns whether more requests failed than are tolerated where no target says how many may."""
    if any(Target.parse(judgement.target).name == "errors" for judgement in summary.targets):
        return False
    return (summary.requests.failed or 0) > TOLERATED_FAILURES * (summary.requests.sent or 0)


def speed_doubt(scenario: Scenario) -> float:
    """Returns the factor by which the twin's speed may be off."""
    held_out = scenario.fitted.held_out
    return math.exp(held_out.speed) if held_out else 1.0


def computed(target: Target, figure: float) -> Judgement:
    """Judges a figure that was worked out, and so has no interval."""
    judgement = undecided_judgement(target, None)
    judgement.segment = target.segment
    judgement.measured = judgement.low = judgement.high = figure
    judgement.verdict = Verdict.PASS if target.admits(figure) else Verdict.FAIL
    return judgement


def _is_mendable(judgement: Judgement) -> bool:
    if judgement.measured is None or judgement.declared:
        return False
    target = Target.parse(judgement.full_name)
    return is_sized_for(target) or is_promised_throughput(target)


def _lengthened(scenario: Scenario, prediction: Prediction) -> Scenario | None:
    """Returns the same steady load for longer, or None if that would settle nothing or is beyond the limits."""
    traffic = scenario.demand.traffic
    duration_s = traffic.window.duration_s
    sent = prediction.requests.sent
    if traffic.trace or traffic.stages or not duration_s or not sent:
        return None
    if scenario.plan and (scenario.plan.outages or scenario.plan.doubt_on_the_bill or _has_a_schedule(scenario)):
        return None
    wanted = [
        (judgement.more_requests or 0) / sent
        for judgement in prediction.targets
        if judgement.verdict is Verdict.UNDECIDED and _is_mendable(judgement)
    ]
    if not any(wanted):
        return None
    growth = max(2.0, 1 + _MARGIN * max(wanted))
    growth = min(growth, _MOST_GROWTH, _MOST_LENGTHENED_CALLS / sent, _LONGEST_WINDOW_S / duration_s)
    if growth < _MARGIN:
        return None
    window = Window(traffic.window.warmup_s, round(growth * duration_s, 3))
    settings = scenario.manifest.settings | {"duration_s": window.duration_s}
    return replace(
        scenario,
        demand=Demand(replace(traffic, window=window), scenario.demand.server),
        manifest=msgspec.structs.replace(scenario.manifest, window=window, settings=settings),
    )


def _has_a_schedule(scenario: Scenario) -> bool:
    assert scenario.plan
    return any(supply.scaling and supply.scaling.schedule for supply in scenario.plan.supplies.values())


def _throughputs(scenario: Scenario, minimum: Minimum | None, prediction: Prediction) -> Iterator[Judgement]:
    """A throughput target is about what can be given, which is not what this load takes."""
    load = Load(scenario)
    fleet = as_plain_fleet(scenario)
    for target in load.throughput_targets:
        calls_per_s = load.calls_for(target) or 1.0
        if fleet.plan or minimum is None or minimum.load is None:
            yield _carried(target, (load.mix.per_s or 0.0) / calls_per_s, prediction)
            continue
        figure = target.limit * fleet.setup.replicas * minimum.replica.requests_per_min / 60 / calls_per_s
        doubt = speed_doubt(fleet)
        judgement = computed(target, figure)
        judgement.low = figure / doubt
        judgement.high = figure * doubt
        judgement.note = "at saturation"
        if target.admits(judgement.low) != target.admits(judgement.high):
            judgement.withhold("the twin's error reaches across the limit")
        yield judgement


def _carried(target: Target, share_offered: float, prediction: Prediction) -> Judgement:
    """A deployment has no one rate at saturation, so it passes if it carried a load as large as the promise."""
    if round(share_offered, 6) < 1:
        judgement = undecided_judgement(target, "this load is below it; give a steady --rate, which is raised to it")
        judgement.segment = target.segment
        return judgement
    judgement = computed(target, target.limit * share_offered)
    judgement.verdict = Verdict.PASS
    judgement.note = "a load of that size was carried"
    if is_overloaded(prediction) or fails_too_often(prediction):
        judgement.withhold("a load of that size was offered, and not all of it was carried")
    return judgement
