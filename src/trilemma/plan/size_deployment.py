"""The size of a whole deployment: the replicas to keep at all times, with all else as it is planned."""

from trilemma.analysis.verdict import Verdict, decide_exit_code, overall_verdict
from trilemma.capacity.simulator.scenario import Scenario
from trilemma.plan.size_result import Bill, Size, replicas_of
from trilemma.plan.size_verdict import Judged, confirm, raised_notice
from trilemma.plan.sizing import Reserve, size_replicas
from trilemma.records.manifest import Notice


def size_deployment(
    scenario: Scenario, reserve: Reserve, most: int | None, *, may_lengthen: bool
) -> tuple[Size, Judged]:
    """The counts are of each pool that is sized. `most` is a limit on them that the user stated."""
    plan = scenario.plan
    assert plan and plan.main
    sizing = size_replicas(scenario, reserve, most)
    if scaling := plan.main.supply.scaling:
        sizing = sizing.at_least(scaling.least)
    judged = confirm(scenario, sizing, reserve.spares, may_lengthen=may_lengthen)
    prediction = judged.prediction
    assert prediction.deployment
    replicas = replicas_of(sizing, judged, reserve)
    replicas.pools = plan.sized
    size = Size(
        source="simulated",
        verdict=overall_verdict(prediction.targets),
        replicas=replicas,
        load=sizing.minimum.load,
        replica=sizing.minimum.replica,
        targets=list(prediction.targets),
        declared=prediction.declared,
        cost_usd=Bill(prediction.deployment.month_usd, prediction.cost_usd.per_request),
        warnings=[*prediction.warnings, *raised_notice(sizing, judged)],
        prediction=prediction,
    )
    if replicas.needed is None:
        size.out_of_reach = [target for target in size.targets if target.full_name in sizing.minimum.out_of_reach]
        if size.verdict is not Verdict.UNDECIDED or not size.out_of_reach:
            size.verdict = Verdict.FAIL
        if most:
            size.warnings.append(Notice("above_max_replicas", f"No more than max_replicas, {most}, were tried."))
    elif most and replicas.needed > most:
        message = f"Headroom and spares bring it above max_replicas, {most:,}. The verdict and any export raise that."
        size.warnings.append(Notice("above_max_replicas", message))
    size.exit_code = decide_exit_code(size.verdict)
    return size, judged
