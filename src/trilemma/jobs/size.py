"""Sizes a fleet of twins or a managed API's quota, and says which of its inputs nobody has confirmed."""

from collections.abc import Iterator
from pathlib import Path

from trilemma.errors import InputError
from trilemma.jobs.deploying import architect_for, long_enough, with_the_presets_burst
from trilemma.jobs.layout import is_a_deployment
from trilemma.jobs.opened import Opened
from trilemma.jobs.options import DEPLOYMENT_KEYS, keys_of
from trilemma.jobs.policies import check_exportable, policy_of
from trilemma.jobs.predict import effect_of, what_ifs
from trilemma.jobs.pricing import charges_of
from trilemma.jobs.scenario import rate_curve, scenario_of
from trilemma.jobs.settings import Settings
from trilemma.jobs.supplies import rule_of
from trilemma.judge.targets import LATENCIES, Statistic
from trilemma.plan.mix import PEAK_S, mean_mix
from trilemma.plan.quota import UnitTerms
from trilemma.plan.scenario import Scenario
from trilemma.plan.size_deployment import size_deployment
from trilemma.plan.size_result import Size, Terms, size_fleet, size_quota
from trilemma.plan.sizing import Sizer
from trilemma.policy.balancing import Balancer
from trilemma.twin.model import Twin
from trilemma.twin.stored import Fitted, read_twin
from trilemma.units import counted, format_number, format_share

_ENOUGH_CALLS, _MOST_CALLS, _LIFETIMES = 10_000, 300_000, 5
_MONTH = "A month is 730 hours of this load, over and over."
_OTHER_LOADS = ("stages", "burst", "trace", "concurrency")


def size(twin: Path | None, settings: Settings, *, curve: bool = False, export: str | None = None) -> Opened[Size]:
    """With `curve`, the fleet is simulated at other rates too. `export` is an autoscaler's flag."""
    if twin or settings["pools"]:
        settings = with_the_presets_burst(settings)
    if (twin and (export or is_a_deployment(settings))) or settings["pools"]:
        return _of_a_deployment(twin, settings)
    check_exportable(twin, export)
    fitted = read_twin(twin) if twin else Fitted(engine=Twin())
    foreign = keys_of("quota") if twin else keys_of("fleet", "hosting_cost", *DEPLOYMENT_KEYS, without=("headroom",))
    if flag := next((settings.place(key) for key in foreign if settings.has_own(key)), None):
        raise InputError(f"{flag} is for {'a managed API; leave out the twin' if twin else 'a fleet; name its twin'}")
    if not twin and settings["concurrency"]:
        raise InputError(f"{settings.place('concurrency')} has no rate without a twin; give --rate")
    loaded = _with_the_targets_rate(fitted, settings)
    scenario = scenario_of(fitted, loaded, one_model=twin is not None)
    if twin:
        scenario = _long_enough(scenario, loaded)
        terms = Terms(
            headroom=settings["headroom"],
            spares=settings["spares"],
            usd_an_hour=settings["price_replica_hour"],
            charges=charges_of(settings),
        )
        result = size_fleet(scenario, terms)
    else:
        result = size_quota(scenario, _managed_terms(settings))
    result.assumed = list(_assumptions(result, scenario, settings))
    result.unconfirmed = dict(_unconfirmed(result, scenario, settings))
    fleet = result.prediction and result.prediction.fleet.replicas
    return Opened(result, curve=rate_curve(scenario.on(fleet)) if curve and fleet else ())


def _of_a_deployment(twin: Path | None, settings: Settings) -> Opened[Size]:
    if flag := next((settings.place(key) for key in keys_of("quota") if settings.has_own(key)), None):
        raise InputError(f"{flag} is for a managed API by itself; leave out the twin and the pools")
    fitted = read_twin(twin) if twin else Fitted(engine=Twin())
    loaded = long_enough(_with_the_targets_rate(fitted, settings))
    architect, layout = architect_for(twin, loaded)
    if not layout.sized:
        raise InputError(
            "size finds how many replicas to keep, and no pool has any; `trilemma predict` judges this plan"
        )
    lost = max((own.replicas or 0 for own in loaded["outages"]), default=0)
    for name in layout.sized:
        layout = layout.changed(name, replicas=lost if lost and rule_of(layout.pools[name]) == "none" else None)
    trials = [(name, architect.planned(layout.using(*own))) for name, own in what_ifs(loaded)]
    terms = Terms(headroom=settings["headroom"], spares=settings["spares"])
    most = layout.pools[layout.sized[0]]["max_replicas"]
    result, judged, part = size_deployment(architect.planned(layout), terms, most)
    prediction = result.prediction
    assert prediction and prediction.deployment and result.replicas
    sizes = [(name, *size_deployment(own, terms, most)[:2]) for name, own in trials]
    if sizes:
        prediction.what_if = [effect_of("as it is", judged, prediction, judged)]
        prediction.what_if += [
            effect_of(name, own, found.prediction or prediction, judged) for name, found, own in sizes
        ]
        for effect, found in zip(prediction.what_if, (result, *(own[1] for own in sizes)), strict=True):
            effect.needed = found.replicas.needed if found.replicas else None
    spares = f"{counted(terms.spares, 'spare replica')}: paid for, and left out of the simulation."
    result.assumed = [*prediction.deployment.assumed, *[spares] * bool(terms.spares), _MONTH]
    result.unconfirmed = dict(_unconfirmed(result, judged, settings))
    return Opened(result, part, policy=policy_of(judged, settings) if result.replicas.needed else None)


def _managed_terms(settings: Settings) -> Terms:
    unit = settings["unit_tokens"] and UnitTerms(
        tokens_per_min=settings["unit_tokens"] * 60,
        output_weight=settings["output_weight"],
        cached_weight=settings["cached_weight"],
        least=settings["min_units"],
        step=settings["unit_step"],
    )
    price, cached = settings["price_unit_hour"], settings["cached_share"]
    return Terms(
        headroom=settings["headroom"], usd_an_hour=price, unit=unit, cached_share=cached, charges=charges_of(settings)
    )


def _with_the_targets_rate(fitted: Fitted, settings: Settings) -> Settings:
    """A steady load is raised to what a throughput target promises, so that latency is judged there."""
    promises = any(target.metric == "throughput" for target in settings["targets"])
    if any(settings[key] for key in _OTHER_LOADS) or (settings["rate"] and not promises):
        return settings
    if not promises:
        raise InputError("say how much load there is: --rate, --trace, or a target such as 'throughput.tokens>1M/min'")
    sizer = Sizer(scenario_of(fitted, settings.changed(rate=1e-5), one_model=False))
    return settings.changed(rate=max(settings["rate"] or 0, sizer.promised / sizer.mix.calls_per_arrival))


def _long_enough(scenario: Scenario, settings: Settings) -> Scenario:
    """Simulated time is cheap, so where the user chose no window it gets enough for tails and for slow requests."""
    if settings["trace"] or settings["stages"] or settings["burst"]:
        return scenario
    twin, mix, changes = scenario.fitted.engine, mean_mix(scenario.demand), {}
    call_s = (twin.ttft_offset_ms + twin.prefill_ms * mix.input_tokens + twin.step_ms * mix.output_tokens) / 1000
    life_s = max(1e-3, call_s * mix.calls_per_arrival)
    per_s = (settings["rate"] or settings["concurrency"] / life_s) * mix.calls_per_arrival
    if not settings.is_given("warmup"):
        changes["warmup"] = round(min(max(10.0, _LIFETIMES * life_s), _MOST_CALLS / per_s), 3)
    if not settings["duration"] and not settings["requests"]:
        changes["duration"] = round(min(max(_ENOUGH_CALLS / per_s, 2 * _LIFETIMES * life_s), _MOST_CALLS / per_s), 3)
    return scenario_of(scenario.fitted, settings.changed(**changes)) if changes else scenario


def _assumptions(result: Size, scenario: Scenario, settings: Settings) -> Iterator[str]:
    traffic, fitted = scenario.demand.traffic, scenario.fitted
    if traffic.trace:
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
