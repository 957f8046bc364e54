"""Sizes a fleet of twins or a managed API's quota, and says which of its inputs nobody has confirmed."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from trilemma.analysis.overrides import select_charges
from trilemma.analysis.summary import LoadedResult
from trilemma.analysis.targets import LATENCIES, MISS_ALLOWANCES, Statistic
from trilemma.capacity.simulator.scenario import Scenario
from trilemma.errors import InputError
from trilemma.jobs.deploying import architect_for, with_the_presets_burst
from trilemma.jobs.layout import Layout, is_a_deployment
from trilemma.jobs.options import DEPLOYMENT_KEYS, keys_of
from trilemma.jobs.policies import check_exportable, policy_of
from trilemma.jobs.predict import effect_of, what_ifs
from trilemma.jobs.scenario import rate_curve, scenario_of
from trilemma.jobs.settings import Settings
from trilemma.jobs.sizing_load import may_lengthen, reserve_of, sizing_load, with_the_promised_rate
from trilemma.jobs.supplies import rule_of
from trilemma.plan.prediction import Effect
from trilemma.plan.quota import UnitTerms
from trilemma.plan.size_deployment import size_deployment
from trilemma.plan.size_result import Size, Terms, size_fleet, size_quota
from trilemma.policy.backends import Balancer
from trilemma.twin.demand import PEAK_S
from trilemma.twin.fitted import FittedTwin, read_twin
from trilemma.twin.settings import Twin
from trilemma.units import counted, format_number, format_share

_MONTH = "A month is 730 hours of this load, over and over."


def size(
    twin: Path | None, settings: Settings, *, curve: bool = False, export: str | None = None
) -> LoadedResult[Size]:
    """With `curve`, the fleet is simulated at other rates too. `export` is an autoscaler's flag."""
    if not twin and not settings["pools"]:
        check_exportable(twin, export)
        return _of_a_quota(settings)
    settings = with_the_presets_burst(settings)
    if twin and not export and not is_a_deployment(settings):
        return _of_a_fleet(twin, settings, curve=curve)
    return _of_a_deployment(twin, settings)


def _of_a_fleet(twin: Path, settings: Settings, *, curve: bool) -> LoadedResult[Size]:
    fitted = read_twin(twin)
    _refuse(settings, keys_of("quota"), "is for a managed API; leave out the twin")
    scenario = scenario_of(fitted, sizing_load(twin, settings))
    terms = Terms(
        reserve=reserve_of(settings), usd_an_hour=settings["price_replica_hour"], charges=select_charges(settings)
    )
    result = size_fleet(scenario, terms, may_lengthen=may_lengthen(settings))
    result.assumed = list(_assumptions(result, scenario, settings))
    result.unconfirmed = dict(_unconfirmed(result, scenario, settings))
    assert result.prediction
    return LoadedResult(result, curve=rate_curve(scenario.on(result.prediction.fleet.replicas)) if curve else ())


def _of_a_quota(settings: Settings) -> LoadedResult[Size]:
    of_a_fleet = keys_of("fleet", "hosting_cost", *DEPLOYMENT_KEYS, without=("headroom",))
    _refuse(settings, of_a_fleet, "is for a fleet; name its twin")
    if settings["concurrency"]:
        raise InputError(f"{settings.place('concurrency')} has no rate without a twin; give --rate")
    fitted = FittedTwin(engine=Twin())
    scenario = scenario_of(fitted, with_the_promised_rate(fitted, settings), one_model=False)
    result = size_quota(scenario, _managed_terms(settings))
    result.assumed = list(_assumptions(result, scenario, settings))
    result.unconfirmed = dict(_unconfirmed(result, scenario, settings))
    return LoadedResult(result)


def _of_a_deployment(twin: Path | None, settings: Settings) -> LoadedResult[Size]:
    _refuse(settings, keys_of("quota"), "is for a managed API by itself; leave out the twin and the pools")
    architect, layout = architect_for(twin, sizing_load(twin, settings))
    layout = _with_open_counts(layout.with_a_fleet() if twin else layout)
    reserve = reserve_of(settings)
    most = layout.pools[layout.sized[0]]["max_replicas"]
    scenario = architect.planned(layout)
    trials = [(name, architect.planned(layout.using(*techniques))) for name, techniques in what_ifs(settings)]
    result, judged = size_deployment(scenario, reserve, most, may_lengthen=may_lengthen(settings))
    prediction = judged.prediction
    assert prediction.deployment and result.replicas

    def effect(name: str, trial: Scenario, found: Size) -> Effect:
        assert found.prediction and found.replicas
        row = effect_of(name, trial, found.prediction, scenario)
        row.needed = found.replicas.needed
        return row

    if trials:
        prediction.what_if = [effect("as it is", scenario, result)]
    for name, trial in trials:
        found, _ = size_deployment(trial, reserve, most, may_lengthen=may_lengthen(settings))
        prediction.what_if.append(effect(name, trial, found))
    result.assumed = list(prediction.deployment.assumed)
    if reserve.spares:
        result.assumed.append(f"{counted(reserve.spares, 'spare replica')}: paid for, and left out of the simulation.")
    result.assumed.append(_MONTH)
    result.unconfirmed = dict(_unconfirmed(result, scenario, settings))
    policy = None
    if result.replicas.needed is not None:
        policy = policy_of(scenario.on(result.replicas.needed), settings)
    return LoadedResult(result, judged.part, policy=policy)


def _with_open_counts(layout: Layout) -> Layout:
    """Sets aside the stated counts of the sized pools. A fixed pool starts with as many as an outage takes."""
    if not layout.sized:
        raise InputError(
            "size finds how many replicas to keep, and no pool has any; `trilemma predict` judges this plan"
        )
    lost = max((outage.replicas or 0 for outage in layout.run["outages"]), default=0)
    for name in layout.sized:
        layout = layout.changed(name, replicas=lost if lost and rule_of(layout.pools[name]) == "none" else None)
    return layout


def _refuse(settings: Settings, keys: Iterable[str], reason: str) -> None:
    for key in keys:
        if settings.has_own(key):
            raise InputError(f"{settings.place(key)} {reason}")


def _managed_terms(settings: Settings) -> Terms:
    unit = settings["unit_tokens"] and UnitTerms(
        tokens_per_min=settings["unit_tokens"] * 60,
        output_weight=settings["output_weight"],
        cached_weight=settings["cached_weight"],
        least=settings["min_units"],
        step=settings["unit_step"],
    )
    return Terms(
        reserve=reserve_of(settings),
        usd_an_hour=settings["price_unit_hour"],
        unit=unit,
        cached_share=settings["cached_share"],
        charges=select_charges(settings),
    )


def _assumptions(result: Size, scenario: Scenario, settings: Settings) -> Iterator[str]:
    traffic, fitted = scenario.demand.traffic, scenario.fitted
    if result.replicas and any(target.name in MISS_ALLOWANCES for target in settings["targets"]):
        yield "Throughput is sized for the mean load, since a target says how long a peak may be too much."
    elif traffic.trace:
        yield f"Throughput is sized for the trace's busiest {PEAK_S:g} s."
    elif traffic.stages:
        yield "Throughput is sized for the highest stage of the load."
    yield "Every reply runs to its length limit."
    if result.replicas is None:
        if result.units:
            yield "An output token counts as {:g}, and a cached one as {:g}.".format(
                settings["output_weight"], settings["cached_weight"]
            )
        yield f"{format_share(settings['cached_share'])} of the input is cached. The quota counts that in full."
    else:
        yield f"The replicas are alike, always up, and behind a {settings['balancer']} balancer that adds no time."
        yield f"{counted(settings['spares'], 'replica')} may fail at once; the targets are judged without any spare."
        if fitted.engine.prefix_cache and settings["balancer"] != Balancer.PREFIX_AFFINITY:
            yield "For throughput, only a segment's shared opening is cached; prefix affinity would keep more."
        yield from ["A segment's figures are for a pool of its own."] * bool(result.segments)
        yield from ["The twin is of a simulated server."] * fitted.server.simulated
        yield from (f"Twin: {text}" for text in fitted.assumed)
    if result.cost_usd.month is not None or result.cost_usd.month_by_token is not None:
        yield "A month is 730 hours of this load, with no scaling down."


def _unconfirmed(result: Size, scenario: Scenario, settings: Settings) -> Iterator[tuple[str, str]]:
    traffic = scenario.demand.traffic
    timed = [target for target in settings["targets"] if target.metric in LATENCIES]
    if result.replicas and not timed:
        yield "statistic", "There is no latency target, so these replicas may be slow. Add one with --target."
    elif result.replicas and not any(t.statistic is not Statistic.MEAN and t.share >= 0.9 for t in timed):
        yield "statistic", "The targets limit only typical requests. A p95 or p99 may need more replicas."
    elif result.replicas:
        yield "statistic", f"The promise is taken to be {', '.join(t.full_text for t in timed)}, over all of the load."
    traced = traffic.trace is not None and traffic.trace.input_tokens is not None
    if result.load and not traced and not all(segment.prompts for segment in traffic.segments):
        load, parts = result.load, settings.segments or [settings]
        given, made = (
            format_number(n / load.requests_per_min) for n in (load.input_tokens_per_min, load.output_tokens_per_min)
        )
        origin = "as stated" if all(part["input_tokens"] or part["prompts"] for part in parts) else "from the defaults"
        yield "lengths", f"About {given} tokens in and {made} out a call, {origin}. --trace or --prompts has real ones."
    if not traffic.trace:
        pattern = (
            "A closed loop, which slows down with the server"
            if traffic.concurrency
            else f"{str(traffic.arrival).capitalize()} arrivals"
        )
        peak = " with no peak" * (not traffic.stages and not traffic.concurrency)
        yield "load_pattern", f"{pattern}{peak}. --trace has real ones, and --burst adds a peak."
    if result.cost_usd.month is None:
        flag = "--price-replica-hour" if result.replicas else "--price-unit-hour" if result.units else "--price-input"
        yield "prices", f"The monthly cost needs {flag}."
    if not settings.is_given("headroom"):
        yield "headroom", f"{format_share(settings['headroom'])} is the default; choose yours with --headroom."
