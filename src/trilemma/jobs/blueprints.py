"""From a layout to a blueprint. What nobody stated is worked out from the twin and the load, and is listed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial

import msgspec

from trilemma.analysis.overrides import select_prices
from trilemma.capacity.simulator.deployment import MAX_SIMULATED_S
from trilemma.capacity.simulator.rating import Rating, rate_replica
from trilemma.capacity.simulator.scenario import Scenario
from trilemma.capacity.simulator.spec import (
    DeploymentSpec,
    OutageSpec,
    PoolSpec,
    SegmentPolicy,
    StatedSpeed,
    Technique,
    TierSpec,
    apply_changes,
    combine_changes,
)
from trilemma.capacity.syntax import AskedOutage, AskedTechnique
from trilemma.errors import InputError, suggestion
from trilemma.jobs.caveats import caveats, doubt_on_the_bill
from trilemma.jobs.layout import Layout
from trilemma.jobs.settings import Settings
from trilemma.jobs.supplies import Need, calm_rate, rule_of, supply_of
from trilemma.plan.rating_targets import rating_targets
from trilemma.policy.admission import QueueLimits
from trilemma.policy.backends import Balancer
from trilemma.policy.limits import QuotaLimits
from trilemma.policy.overload import DegradationStep, LadderConfig
from trilemma.twin.demand import Mix, mean_mix, peak_mix
from trilemma.twin.fitted import FittedTwin, read_twin
from trilemma.units import format_ms, format_number

_MOST_INSTANCES, _MOST_OUTAGES = 1000, 100
_Assume = Callable[[str], None]


class Architect:
    """For one load. It keeps twins and ratings, so that a search over many layouts pays for each once."""

    def __init__(self, scenario: Scenario, twin: FittedTwin | None) -> None:
        self.scenario, self._twin, self._read = scenario, twin, cache(read_twin)
        self._ratings: dict[object, Rating] = {}
        self._segments = [segment.name for segment in scenario.demand.traffic.segments]
        if self.length_s + scenario.demand.window.warmup_s > MAX_SIMULATED_S - 86_400:
            raise InputError("a deployment may be simulated for up to a week; shorten the load")

    @cached_property
    def mix(self) -> Mix:
        return mean_mix(self.scenario.demand)

    @cached_property
    def need(self) -> Need:
        demand = self.scenario.demand
        return Need(peak_mix(demand, self.mix, lambda given, made: given + made).per_s, demand.concurrency)

    @property
    def length_s(self) -> float:
        """Of the window, where that is known beforehand."""
        traffic, window = self.scenario.demand.traffic, self.scenario.demand.window
        if traffic.trace and window.requests:
            return float(traffic.trace.times_s[window.requests - 1])
        return window.duration_s or (window.requests or 0) / (traffic.rate or math.inf)

    def planned(self, layout: Layout) -> Scenario:
        return replace(self.scenario, plan=self.blueprint(layout))

    def blueprint(self, layout: Layout) -> DeploymentSpec:
        run, assumed = layout.run, list[str]()
        techniques = list(map(self._technique, layout.techniques))
        shape, degradation = combine_changes(techniques), _degradation(layout)
        routes = shape.small_share or any(own.relief is DegradationStep.SMALLER_MODEL for own in degradation.rungs)
        if routes and not any(own["small"] for own in layout.pools.values()):
            place = "small-model" if shape.small_share else f"{run.place('ladder')}: smaller-model"
            raise InputError(f"{place} needs a pool with small = true, and its twin or its ttft and tpot")
        used = [name for name, own in layout.pools.items() if routes or not own["small"]]
        if all(layout.pools[name]["small"] for name in used):
            raise InputError(f"{run.place('pools')}: one pool must not be small")
        limits = {"size": run["queue_size"], "wait_s": run["max_wait"]}
        admission = QueueLimits(**{name: limit for name, limit in limits.items() if limit is not None})
        standings = tuple(SegmentPolicy(own["priority"], own["exempt"]) for own in self._parts(run))
        guarded = admission != QueueLimits() or bool(degradation.rungs) or len({own.priority for own in standings}) > 1

        def about(name: str) -> _Assume:
            return lambda text: assumed.append(f"{name}: {text}")

        pools = tuple(self._pool(layout, name, techniques, about(name), guarded=guarded) for name in used)
        _check_sharing(layout, pools)
        plan = DeploymentSpec(
            pools=pools,
            tiers=tuple(self._tier(name, own, about(name)) for name, own in layout.tiers.items()),
            admission=admission,
            degradation=degradation,
            standings=standings,
            detect_s=run["detect_after"],
            failover=run["failover"],
            starts_at_s=run["starts_at"],
            reshaping=shape,
            techniques=tuple(own.basis(_twin_behind(own, pools), self.mix) for own in techniques),
        )
        if len(run["outages"]) > _MOST_OUTAGES:
            raise InputError(f"{run.place('outages')}: expected up to {_MOST_OUTAGES}")
        outages = tuple(self._outage(plan, own, run.place("outages")) for own in run["outages"])
        plan = replace(plan, outages=outages, doubt_on_the_bill=doubt_on_the_bill(plan, self.length_s))
        return replace(plan, assumed=(*assumed, *caveats(layout, plan)))

    def rating(self, layout: Layout, name: str) -> Rating:
        settings, techniques = layout.pools[name], list(map(self._technique, layout.techniques))
        speed, shape = self._speed(name, settings, techniques), combine_changes(techniques)
        assert isinstance(speed, FittedTwin)
        slots = min(filter(None, (settings["slots"], speed.engine.max_sequences)), default=None)
        engine = msgspec.structs.replace(speed.engine, max_sequences=slots)
        if (key := (engine, settings["twin"], shape[:4])) not in self._ratings:
            fitted, mix = msgspec.structs.replace(speed, engine=engine), apply_changes(self.mix, shape)
            targets = rating_targets(self.scenario, fitted, mix, shape)
            if (found := rate_replica(fitted, mix, targets)) is None:
                raise InputError(f"pool {name}: its twin serves none of this load; every request is too long for it")
            self._ratings[key] = found
        return self._ratings[key]

    def _parts(self, run: Settings) -> Iterator[Settings]:
        stated = {own.name: own for own in run.segments}
        return (stated.get(name, run) for name in self._segments)

    def _technique(self, asked: AskedTechnique) -> Technique:
        try:
            figures = {key: self._read(own) if key == "twin" else own for key, own in asked.figures.items()}
        except InputError as error:
            raise InputError(f"{asked.text}: {error}") from None
        return replace(Technique(text=asked.text, name=asked.name), **figures)  # type: ignore[arg-type]

    def _speed(self, name: str, settings: Settings, techniques: list[Technique]) -> FittedTwin | StatedSpeed:
        if settings["ttft"] or settings["tpot"]:
            place = settings.place("ttft" if settings["ttft"] else "tpot")
            if settings["twin"] or not (settings["ttft"] and settings["tpot"]):
                raise InputError(f"{place}: give a pool either both ttft and tpot, or a twin")
            return StatedSpeed(settings["ttft"], settings["tpot"])
        inherits = settings["kind"] != "api" and not settings["small"]
        if (fitted := self._read(settings["twin"]) if settings["twin"] else self._twin if inherits else None) is None:
            other = ", or its ttft and tpot" * (settings["kind"] != "replicas")
            raise InputError(f"pool {name} has no speed; give it a twin{other}")
        for technique in sorted(techniques, key=lambda own: own.twin is None) * _is_tuned(settings):
            try:
                fitted = technique.on_twin(fitted)
            except ValueError as error:
                raise InputError(f"{technique.text}: {error}; add sequences=") from None
        return fitted

    def _pool(
        self, layout: Layout, name: str, techniques: list[Technique], assume: _Assume, *, guarded: bool
    ) -> PoolSpec:
        settings, rank = layout.pools[name], layout.rank_of(name)
        kind, speed = settings["kind"], self._speed(name, settings, techniques)
        pool = PoolSpec(
            name=name, kind=kind, speed=speed, rank=rank, small=settings["small"], region=settings["region"]
        )
        slots, peers = settings["slots"], [key for key, own in layout.pools.items() if own["small"] is pool.small]
        if isinstance(speed, StatedSpeed):
            assume("its speed is as stated, however busy it is.")
        if kind != "api" and not slots and (guarded or kind != "replicas" or max(map(layout.rank_of, peers)) > rank):
            slots = self.rating(layout, name).slots if isinstance(speed, FittedTwin) else 1
            assume(f"{'a replica' if kind == 'replicas' else 'an instance'} is sent up to {slots:,} at once (slots).")
        if kind == "replicas":
            rating, prices = self.rating(layout, name), [own.price for own in techniques if own.price is not None]
            priced = settings.changed(price_replica_hour=prices[-1]) if prices and _is_tuned(settings) else settings
            assume(
                f"a replica holds {format_number(rating.full_rate)} requests a second; the rest of its time is idle."
            )
            return replace(
                pool,
                supply=supply_of(priced, rating, self.need, assume),
                balancer=Balancer(settings["balancer"]),
                slots=slots,
                room=rating.room,
                full_rate=rating.full_rate,
                calm_in_flight=rating.in_flight_at(calm_rate(settings, rating)),
            )
        if kind == "serverless" and not settings.is_given("cold_start"):
            assume(f"a cold start takes {format_ms(settings['cold_start'] * 1000)} (cold_start).")
        tariff = select_prices(settings, None, None, generates=self.scenario.demand.server.generates)
        for technique in techniques if tariff else ():
            tariff = tariff and technique.on_prices(tariff)
        return replace(
            pool,
            slots=slots,
            prices=tariff,
            limits=QuotaLimits(
                requests=settings["quota_requests"], tokens=settings["quota_tokens"], window_s=settings["quota_window"]
            ),
            refusal_s=settings["refusal_time"],
            most_instances=settings["max_replicas"] or _MOST_INSTANCES,
            cold_start_s=settings["cold_start"],
            keep_warm_s=settings["keep_warm"],
        )

    def _tier(self, name: str, settings: Settings, assume: _Assume) -> TierSpec:
        time, capacity, slots, holds = (settings[key] for key in ("time", "capacity", "slots", "holds"))
        if time is None or bool(capacity) == bool(slots) or not (capacity or holds or time.high_s):
            raise InputError(f"tier {name} needs its time, and either a replica's capacity or its slots")
        if holds and capacity:
            raise InputError(f"{settings.place('holds')} needs slots in place of capacity")
        if stray := next((own for own in settings["only_for"] if own not in self._segments), None):
            known = suggestion(stray, filter(None, self._segments)) if any(self._segments) else "the load has none"
            raise InputError(f"{settings.place('only_for')}: there is no segment {stray[:60]}; {known}")
        busy_s = 1 / capacity if capacity else (time.low_s + time.high_s) / 2
        life_s = busy_s + self._reply_s * holds
        room = slots or 1
        rating = Rating(room / life_s, room, room, ((1e3 * room / life_s, 1e3 * room),))
        by_rate = not (holds or settings.is_given("scale_on") or rule_of(settings) == "none")
        scaled = settings.changed(scale_on="rate", autoscale=rule_of(settings)) if by_rate else settings
        return TierSpec(
            name=name,
            supply=supply_of(scaled, rating, self.need, assume),
            slots=slots,
            busy_s=busy_s,
            time=time,
            holds=holds,
            segments=frozenset(map(self._segments.index, settings["only_for"])) or None,
            skipped_by=settings["skipped_by"],
        )

    @property
    def _reply_s(self) -> float:
        """Roughly, for a first count of the replicas that hold a request all that time."""
        return self.mix.output_tokens * self.scenario.fitted.engine.step_ms / 1000

    def _outage(self, plan: DeploymentSpec, asked: AskedOutage, place: str) -> OutageSpec:
        refuse = partial(_refusal, f"{place}: {asked.text[:80]!r}")
        owned = [own.name for own in plan.pools if own.kind == "replicas"] + [own.name for own in plan.tiers]
        known = {
            "replicas": owned,
            "pool": [own.name for own in plan.pools] + [own.name for own in plan.tiers],
            "region": list(dict.fromkeys(own.region for own in plan.pools if own.region)),
        }[asked.what]
        if (name := asked.name or (plan.main and plan.main.name)) not in known:
            lacks = "no pool has a region" if asked.what == "region" else "no pool has replicas"
            what = asked.what.replace("replicas", "pool of replicas")
            raise refuse(f"there is no such {what}; {suggestion(name or '', known) if known else lacks}")
        if self.length_s and asked.at_s >= self.length_s:
            raise refuse(f"the load ends after {format_ms(self.length_s * 1000)}; lengthen it, or move the outage")
        if asked.replicas and name:
            supply = plan.supplies[name]
            if asked.replicas > (most := supply.scaling.most if supply.scaling else supply.replicas):
                raise refuse(f"{name} has at most {most:,}")
        struck = [own.name for own in plan.pools if own.region == name] if asked.what == "region" else [str(name)]
        return OutageSpec(asked.text, tuple(struck), asked.replicas, asked.at_s, asked.for_s)


def _refusal(place: str, reason: str) -> InputError:
    return InputError(f"{place}: {reason}")


def _check_sharing(layout: Layout, pools: tuple[PoolSpec, ...]) -> None:
    """Pools of one rank share by their room, so one without a bound would take everything."""
    owned = {(own.rank, own.small) for own in pools if own.kind == "replicas"}
    for own in (own for own in pools if own.kind != "replicas" and (own.rank, own.small) in owned):
        settings, bound = layout.pools[own.name], "slots" if own.kind == "api" else "max_replicas"
        if not settings.has_own(bound):
            raise InputError(f"{settings.place('rank')}: to share a rank with replicas, {own.name} needs {bound}")


def _is_tuned(settings: Settings) -> bool:
    """A technique changes the engine only where one runs the model oneself."""
    return settings["kind"] == "replicas" and not settings["small"]


def _twin_behind(technique: Technique, pools: tuple[PoolSpec, ...]) -> FittedTwin | None:
    own = [pool for pool in pools if pool.small is (technique.name == "small-model")]
    if not any(pool.kind == "replicas" for pool in own) and (technique.twin or technique.changes_the_engine):
        raise InputError(f"{technique.text}: it needs a pool of your own replicas")
    speed = min(own, key=lambda pool: pool.rank).speed
    return speed if isinstance(speed, FittedTwin) else None


def _degradation(layout: Layout) -> LadderConfig:
    run, rungs = layout.run, layout.run["ladder"] or ()
    if run["ladder_low"] >= run["ladder_high"]:
        raise InputError(f"{run.place('ladder_low')} must be below {run.place('ladder_high')}")
    skipped = {own["skipped_by"] for own in layout.tiers.values()}
    for relief, amount in rungs:
        if relief in (DegradationStep.NO_RERANKING, DegradationStep.NO_TOOLS) and not amount and relief not in skipped:
            other = ", or the tokens of the tools' definitions, as in 'no-tools 400'" * (
                relief is DegradationStep.NO_TOOLS
            )
            raise InputError(f'{run.place("ladder")}: {relief} needs a tier with skipped_by = "{relief}"{other}')
    high, low, climb_s, calm_s = (run[f"ladder_{name}"] for name in ("high", "low", "climb", "calm"))
    return LadderConfig(rungs=rungs, high=high, low=low, climb_s=climb_s, calm_s=calm_s)
