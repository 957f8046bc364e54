"""From the settings of a pool or a tier to how it comes by its replicas."""

import math
from collections.abc import Callable
from typing import NamedTuple

from trilemma.capacity.simulator.rating import Rating
from trilemma.capacity.simulator.spec import ScalingConfig
from trilemma.errors import InputError
from trilemma.jobs.options import keys_of
from trilemma.jobs.settings import Settings
from trilemma.policy.autoscaling import AutoscalerConfig
from trilemma.policy.backends import MAX_REPLICAS
from trilemma.units import counted, format_ms, format_number

_SCALING_KEYS = keys_of("autoscale", without=("starts_at",))
_USUAL_WARM_START_S = 10.0


class Need(NamedTuple):
    """The load's peak, in calls a second or as the clients of a closed loop."""

    rate: float | None
    clients: int | None

    def replicas(self, rating: Rating, rate_each: float) -> int:
        exact = self.rate / rate_each if self.rate else (self.clients or 1) / rating.in_flight_at(rate_each)
        return min(MAX_REPLICAS, max(1, math.ceil(exact)))


def rule_of(settings: Settings) -> str:
    given = [key for key in _SCALING_KEYS if settings.is_given(key)]
    only_shifts = "schedule" in given and set(given) <= {"schedule", "min_replicas", "max_replicas"}
    return settings["autoscale"] or ("scheduled" if only_shifts else "reactive" if given else "none")


def calm_rate(settings: Settings, rating: Rating) -> float:
    """One replica's calls a second at the scaling target."""
    value, is_share = settings["scale_target"]
    by_count = value if settings["scale_on"] == "rate" else rating.rate_at(value)
    return float(value * rating.full_rate if is_share else by_count)


def supply_of(settings: Settings, rating: Rating, need: Need, assume: Callable[[str], None]) -> ScalingConfig:
    phases, place = settings["startup"], settings.place
    startup_s, count = sum(phases.values()), settings["replicas"]
    scaling = None if rule_of(settings) == "none" else _scaling(settings, rating, need, startup_s, assume)
    if scaling and count is not None and not scaling.least <= count <= scaling.most:
        raise InputError(
            f"{place('replicas')}: {count:,} is outside the autoscaler's {scaling.least:,} to {scaling.most:,}"
        )
    if settings["warm_pool"] and not (scaling or settings["outages"]):
        raise InputError(f"{place('warm_pool')}: nothing would wake it; add autoscaling or an outage")
    named = (time_s for name, time_s in phases.items() if name.lower().startswith("warm"))
    warm_start_s = settings["warm_start"]
    if warm_start_s is None:
        warm_start_s = next(named, min(_USUAL_WARM_START_S, startup_s))
    if warm_start_s > startup_s:
        raise InputError(f"{place('warm_start')}: it is longer than the whole start-up, {format_ms(startup_s * 1000)}")
    if (scaling or settings["outages"]) and (len(phases) > 1 or not settings.is_given("startup")):
        parts = ", ".join(f"{name} {format_ms(time_s * 1000)}" for name, time_s in phases.items())
        how = parts if len(phases) > 1 else "startup states your own"
        assume(f"a replica starts in {format_ms(startup_s * 1000)} ({how}), and a node is always free for it.")
    if settings["warm_pool"]:
        dear = ", and costs as much as a running one" * (settings["price_warm_hour"] is None)
        assume(f"a warm replica wakes in {format_ms(warm_start_s * 1000)}{dear}.")
    return ScalingConfig(
        replicas=count or max(1, settings["min_replicas"]),
        calm_rate=calm_rate(settings, rating) if scaling and count is None else None,
        scaling=scaling,
        startup_s=startup_s,
        warm_pool=settings["warm_pool"],
        warm_start_s=warm_start_s,
        usd_an_hour=hourly_price(settings),
        warm_usd_an_hour=settings["price_warm_hour"],
    )


def hourly_price(settings: Settings) -> float | None:
    price, kwh, watts = (settings[key] for key in ("price_replica_hour", "price_kwh", "replica_watts"))
    if kwh is not None and watts is None:
        raise InputError(f"{settings.place('price_kwh')} needs --replica-watts too, since no power is read here")
    return (
        float((price or 0) + (kwh or 0) * (watts or 0) / 1000 * settings["pue"])
        if (price, kwh) != (None, None)
        else None
    )


def _scaling(
    settings: Settings, rating: Rating, need: Need, startup_s: float, assume: Callable[[str], None]
) -> AutoscalerConfig:
    rule, least, place, shifts = rule_of(settings), settings["min_replicas"], settings.place, settings["schedule"]
    each, by_rate, (target, is_share) = (
        calm_rate(settings, rating),
        settings["scale_on"] == "rate",
        settings["scale_target"],
    )
    if is_share:
        target = float(f"{each if by_rate else rating.in_flight_at(each):.3g}")
    planned = max((shift.replicas for shift in shifts), default=1)
    most = settings["max_replicas"] or max(least, planned, settings["replicas"] or 1, need.replicas(rating, each))
    if most < max(least, planned):
        other = f"{place('min_replicas')}, {least:,}" if most < least else f"the {planned:,} of {place('schedule')}"
        raise InputError(f"{place('max_replicas')}: {most:,} is below {other}")
    if rule == "scheduled" and not shifts:
        raise InputError(f"{place('autoscale')}: scheduled needs a schedule, such as '8 from 08:00 to 18:00'")
    if rule != "scheduled" and (is_share or not settings["max_replicas"]):
        signal = "requests a second" if by_rate else "requests in flight"
        assume(f"it aims at {format_number(target)} {signal} on each of up to {counted(most, 'replica')}.")
    return AutoscalerConfig(
        rule=rule,  # type: ignore[arg-type]
        least=least,
        most=most,
        signal=settings["scale_on"],
        target=target,
        sync_s=settings["sync_period"],
        tolerance=settings["tolerance"],
        average_s=settings["average_over"],
        up_window_s=settings["scale_up_window"],
        down_window_s=settings["scale_down_window"],
        up_pace=settings["scale_up"],
        down_pace=settings["scale_down"],
        schedule=tuple(shifts),
        trend_s=settings["trend_over"],
        horizon_s=settings["look_ahead"] or math.ceil(startup_s) + settings["sync_period"],
        idle_s=settings["zero_after"],
    )
