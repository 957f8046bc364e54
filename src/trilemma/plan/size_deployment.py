"""The fewest replicas that a deployment must keep at all times, with all else as it is planned."""

import math
from dataclasses import replace

import msgspec

from trilemma.judge.judgement import Judgement, Verdict, exit_code_of, overall
from trilemma.judge.parts import Part
from trilemma.judge.targets import EXCUSES, Target
from trilemma.plan.capacity import capacity, work_on
from trilemma.plan.deployment.techniques import reshaped
from trilemma.plan.mix import mean_mix, peak_mix
from trilemma.plan.prediction import predict_with_records
from trilemma.plan.scenario import Scenario
from trilemma.plan.screening import Screening, screen
from trilemma.plan.size_result import Bill, Replicas, Size, Terms
from trilemma.policy.balancing import MOST_REPLICAS
from trilemma.prices.month import HOURS
from trilemma.records.costs import Charge, Costs
from trilemma.records.manifest import Notice
from trilemma.twin.stored import Fitted

_SIZED = (*EXCUSES, "shed", "degraded", "failover.recovery")
_AMPLE = 16  # times what the peak needs; more replicas than that mend nothing


def size_deployment(scenario: Scenario, terms: Terms, most: int | None) -> tuple[Size, Scenario, Part]:
    """The counts are of each pool that is sized. Also the plan as it was judged, and its records.

    `most` is a limit on them that the user stated.
    """
    plan = scenario.plan
    main = plan and plan.main
    assert plan and main and isinstance(main.speed, Fitted)
    mean = mean_mix(scenario.demand)
    peak = reshaped(peak_mix(scenario.demand, mean, work_on(main.speed, mean)), plan.reshaping)
    gives, scaling = capacity(main.speed, peak, main.balancer), main.supply.scaling
    share = (1 - plan.reshaping.small_share) / len(plan.sized)
    at_the_peak = max(1, math.ceil(round((peak.per_s or 0.0) * share / gives, 6))) if gives else 1
    alone = not scaling and len([own for own in plan.pools if not own.small]) == len(plan.sized)
    timed = [own for own in scenario.targets if own.is_about_service or own.name in _SIZED]
    search = _Search(replace(scenario, targets=timed))
    ample = most or min(MOST_REPLICAS, _AMPLE * at_the_peak + (scenario.demand.concurrency or 0))
    fewest = search.fewest(max(1, scaling.least if scaling else 1), ample)
    throughput = at_the_peak if alone and not any(own.name in _SIZED for own in timed) else 1
    bare = max(throughput, fewest or 0)
    replicas = Replicas(
        throughput=throughput,
        latency=fewest if timed else None,
        needed=None,
        binds=None if fewest is None else "latency" if timed and fewest > throughput else "throughput",
        binding_target=search.worst_miss(fewest - 1) if fewest else None,
        spares=terms.spares,
        pools=plan.sized,
    )
    working = math.ceil(round(bare * (1 + terms.headroom), 6)) if fewest else search.nearest
    judged = _with_spares(scenario.on(working), terms.spares * bool(fewest))
    rates = [own for own in judged.targets if own.metric == "throughput"]
    judged = replace(judged, targets=[own for own in judged.targets if own not in rates])
    prediction, part = predict_with_records(judged)
    assert prediction.deployment
    size = Size(
        source="simulated",
        replicas=replicas,
        load=peak.flow() if peak.per_s else None,
        replica=peak.flow(gives),
        targets=list(prediction.targets),
        declared=prediction.declared,
        cost_usd=Bill(prediction.deployment.month_usd, prediction.cost_usd.per_request),
        warnings=list(prediction.warnings),
        prediction=prediction,
    )
    if rates:
        said = f"{', '.join(own.full_text for own in rates)} is not judged here; a steady load is raised to it."
        size.warnings.append(Notice("not_judged", said))
    size.verdict = overall(size.targets)
    if fewest:
        replicas.needed, replicas.headroom = working + terms.spares, working - bare
        if most and replicas.needed > most:
            said = f"Headroom and spares bring it above max_replicas, {most:,}. The verdict and any export raise that."
            size.warnings.append(Notice("above_max_replicas", said))
    else:
        size.warnings += [Notice("above_max_replicas", f"No more than max_replicas, {most}, were tried.")] * bool(most)
        size.out_of_reach = [own for own in size.targets if own.verdict is not Verdict.PASS and _is_in(own, timed)]
        size.verdict = Verdict.UNDECIDED if size.verdict is Verdict.UNDECIDED and size.out_of_reach else Verdict.FAIL
    size.exit_code = exit_code_of(size.verdict)
    return size, judged.on(replicas.needed or working), part


class _Search:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._runs = scenario, dict[int, Screening]()

    @property
    def nearest(self) -> int:
        return min(sorted(self._runs), key=lambda count: round(self._runs[count].excess, 1))

    def fewest(self, least: int, most: int) -> int | None:
        short, enough = least - 1, least
        while not self._meets(enough):
            if enough >= most:
                return None
            short, enough = enough, min(most, 2 * enough)
        while enough - short > 1:
            middle = (enough + short) // 2
            short, enough = (short, middle) if self._meets(middle) else (middle, enough)
        return enough

    def worst_miss(self, count: int) -> str | None:
        return next((own.target for own in self._runs[count].misses), None) if count in self._runs else None

    def _meets(self, count: int) -> bool:
        self._runs[count] = screen(self._scenario.on(count))
        return not self._runs[count].misses


def _with_spares(scenario: Scenario, spares: int) -> Scenario:
    """They are paid for, and serve nothing."""
    assert scenario.plan
    hourly = sum(own.supply.usd_an_hour or 0.0 for own in scenario.plan.pools if own.name in scenario.plan.sized)
    charges = [Charge("spare replica hours", spares * hourly * HOURS, "month")] * bool(spares * hourly)
    costs = Costs(charges=[*(scenario.manifest.costs or Costs()).charges, *charges])
    return replace(scenario, manifest=msgspec.structs.replace(scenario.manifest, costs=costs))


def _is_in(judgement: Judgement, targets: list[Target]) -> bool:
    return any(own.text == judgement.target for own in targets)
