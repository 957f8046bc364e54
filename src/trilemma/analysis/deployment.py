"""A deployment's figures over time: autoscaling lag, time off target, shed requests, failovers and idle cost.

`summarize_deployment` reads them from a simulated deployment's time series. `measure_over_time` gives the figure of a
target on them, and a few of those are also known for a real run.
"""

import math
from collections.abc import Iterator

import msgspec
import numpy as np
from scipy import special

from trilemma.analysis.run_view import RunView, TimeSpan
from trilemma.analysis.sample import RequestSample
from trilemma.analysis.statistics import Interval, share_interval
from trilemma.analysis.targets import Target
from trilemma.analysis.verdict import TAIL_PROBABILITY, why_unmeasurable
from trilemma.records.table import (
    ANSWER_CACHE,
    ComponentKind,
    DeploymentComponent,
    DeploymentTimeSeries,
    Floats,
    Mask,
    ScaleUpLag,
)
from trilemma.units import format_share

_PEAK_WINDOW_S = 10
_FAILOVER_AFTERMATH_S = 5.0  # trouble that begins later than this after a failover has another cause
_NO_MISS_DEFINED = "it needs a latency or errors target to say what a miss is"


class ComponentUsage(msgspec.Struct, kw_only=True):
    """How one pool or tier was used."""

    kind: ComponentKind
    served: int | None  # successful requests; null for a tier
    fewest: int | None  # the fewest replicas that were ready; null for an API
    mean: float | None  # the mean number that were paid for
    most: int | None  # the most that were ready; null for an API
    peak_use: float  # load over capacity in its worst ten seconds; null for load with no capacity at all
    lag_s: float | None  # the longest time to add a replica
    lag_starting_s: float | None  # the part of that lag after the replica was ordered
    refused: int  # requests that it answered with a 429
    cold_starts: int
    month_usd: float | None
    idle_month_usd: float | None  # the part of `month_usd` that pays for idle capacity


class FailoverOutcome(msgspec.Struct, kw_only=True):
    """What one outage cost."""

    outage: str
    at_s: float
    lost: int  # requests that failed because of it
    retried: int  # requests that were tried again elsewhere
    recovery_s: float | None  # until new requests met the targets again; null if that was not seen
    restored_s: float | None  # until the replicas were back; null if that was not seen


class DeploymentSummary(msgspec.Struct, kw_only=True):
    """A simulated deployment's figures. Times count from the start of the window."""

    lag_s: float | None  # the longest time to add a replica
    missed_s: float | None  # the time for which a target was missed
    missed: list[TimeSpan]  # the start and the end of each such period
    shed: int  # requests that were refused to protect the others
    degraded: int  # successes that a step of the ladder changed
    reliefs: dict[str, int]  # the successes that each step of the degradation ladder changed
    month_usd: float | None
    idle_month_usd: float | None  # the part of `month_usd` that pays for idle capacity
    limited_by: str | None  # the pool or tier that is the bottleneck
    components: dict[str, ComponentUsage]  # each pool and tier
    failovers: list[FailoverOutcome]  # one for each outage
    assumed: list[str] = []  # the assumptions, as sentences


def summarize_deployment(run: RunView, time_series: DeploymentTimeSeries) -> DeploymentSummary:
    """Returns the figures of a simulated deployment."""
    calls = run.calls
    usages = {
        component.name: _summarize_component(calls, time_series, number)
        for number, component in enumerate(time_series.components)
    }
    ladder_bits = calls.table["applied_rungs"][calls.ok].astype(np.int64)
    ladder_counts = {
        step: int((ladder_bits >> bit & 1).sum())
        for bit, step in enumerate(time_series.degradation_steps)
        if step != "shed"
    }
    month_usd = None if calls.cost is None else calls.spending.project_to_month(calls.cost)
    idle_usd = sum(usage.idle_month_usd or 0.0 for usage in usages.values())
    return DeploymentSummary(
        lag_s=max((usage.lag_s for usage in usages.values() if usage.lag_s is not None), default=None),
        missed_s=missed_seconds(run),
        missed=run.miss_spans or [],
        shed=int((calls.shed & calls.sent).sum()),
        degraded=int(np.count_nonzero(ladder_bits)),
        reliefs=ladder_counts,
        month_usd=_round(month_usd, 2),
        idle_month_usd=None if time_series.unpriced_components else round(idle_usd, 2),
        limited_by=_find_bottleneck(calls, time_series),
        components=usages,
        failovers=list(_summarize_failovers(run, time_series)),
    )


def missed_seconds(view: RunView) -> float | None:
    """Returns the total time for which latency or errors targets were missed, or None if there are no such targets."""
    if view.miss_spans is None:
        return None
    return round(sum(last_s - first_s for first_s, last_s in view.miss_spans), 3)


def describe_bottleneck(deployment: DeploymentSummary) -> str:
    """Says which component limits a deployment, and how full it is."""
    name = deployment.limited_by
    if name is None:
        return "nothing: no part has a limit that this load comes near"
    peak_use = deployment.components[name].peak_use
    if math.isinf(peak_use):
        return f"{name}, which for a time had requests and no capacity at all"
    return f"{name}, whose demand peaked at {format_share(peak_use, 2)} of its capacity, counting any queued requests"


def _summarize_component(calls: RequestSample, time_series: DeploymentTimeSeries, number: int) -> ComponentUsage:
    component = time_series.components[number]
    lags = list(component.lags)
    if component.unmet_demand_s:
        lags.append(ScaleUpLag(component.unmet_demand_s, 0.0))
    worst_lag = max(lags, default=None)
    ready = _clip_to_window(component.ready, calls)

    token_column = f"{component.name} tokens"
    month_usd = (
        calls.spending.project_to_month(calls.table[token_column])
        if token_column in time_series.token_cost_columns
        else None
    )
    if month_usd is None:
        month_usd = component.month_usd
    idle_usd = component.month_usd
    if idle_usd:
        idle_usd = None if component.idle_share is None else idle_usd * component.idle_share

    return ComponentUsage(
        kind=component.kind,
        served=None if component.kind == "tier" else int((calls.ok & (calls.table["pool"] == number)).sum()),
        fewest=None if component.kind == "api" else int(ready.min()),
        mean=_round(component.mean_replicas, 3),
        most=None if component.kind == "api" else int(ready.max()),
        peak_use=_peak_use(component, calls),
        lag_s=round(worst_lag.total_s, 3) if worst_lag else None,
        lag_starting_s=round(min(worst_lag), 3) if worst_lag else None,
        refused=component.refused,
        cold_starts=component.cold_starts,
        month_usd=_round(month_usd, 2),
        idle_month_usd=_round(idle_usd, 2),
    )


def _clip_to_window(per_second: Floats, calls: RequestSample) -> Floats:
    """Returns the part of a series with a value for each second that lies in the window. It is never empty."""
    start_s, end_s = calls.window_s
    first = math.ceil(start_s)
    return per_second[min(len(per_second) - 1, first) : max(first, int(end_s)) + 1]


def _peak_use(component: DeploymentComponent, calls: RequestSample) -> float:
    use = _clip_to_window(component.utilization, calls)
    seconds = min(_PEAK_WINDOW_S, len(use))
    return round(float(np.convolve(use, np.ones(seconds) / seconds, "valid").max()), 3)


def _find_bottleneck(calls: RequestSample, time_series: DeploymentTimeSeries) -> str | None:
    """Returns the name of the fullest component.

    A tier that holds calls while the model answers fills up whenever anything after it is slow, so it comes last.
    Among equal pools the first is named, since the others only get what it cannot take.
    """
    uses = {component.name: _peak_use(component, calls) for component in time_series.components}
    if not any(uses.values()):
        return None
    overloaded = [part.name for part in time_series.components if uses[part.name] > 1 and not part.waits_for_model]
    return max(overloaded or uses, key=uses.__getitem__)


def _summarize_failovers(run: RunView, time_series: DeploymentTimeSeries) -> Iterator[FailoverOutcome]:
    calls = run.calls
    origin_s = calls.window_s[0]
    last_start_s = float(calls.table["start_s"][calls.sent].max(initial=0.0))
    missed = [(origin_s + first_s, origin_s + last_s) for first_s, last_s in run.miss_spans or ()]

    # These have a value for each second.
    pools = [part for part in time_series.components if part.kind != "tier" and part.name != ANSWER_CACHE]
    no_pool_ready = ~np.any([pool.ready for pool in pools], 0)
    starts_on_demand = any(component.kind == "serverless" for component in time_series.components)
    blocked = np.zeros_like(no_pool_ready) if starts_on_demand else no_pool_ready
    for component in time_series.components:
        if component.kind == "tier":
            blocked = blocked | (component.ready == 0)
    seconds = np.arange(len(blocked))

    for outage in time_series.outages:
        down = blocked & (seconds >= outage.at_s) & (seconds < (outage.restored_s or outage.noticed_s))
        stalled = np.flatnonzero(down | (no_pool_ready & (time_series.queued > 0)))
        stalls = [(second, second + 1.0) for second in stalled.tolist()]
        outage_end_s = outage.restored_s or last_start_s
        recovered_s = outage.noticed_s if outage.lost or outage.retried else outage.at_s
        for first_s, last_s in sorted([*missed, *stalls]):
            if (
                last_s > outage.at_s
                and first_s <= max(recovered_s, outage.noticed_s, outage_end_s) + _FAILOVER_AFTERMATH_S
            ):
                recovered_s = max(recovered_s, last_s)
        was_recovery_seen = run.miss_spans is not None and recovered_s < last_start_s - 1
        yield FailoverOutcome(
            outage=outage.text,
            at_s=round(outage.at_s - origin_s, 3),
            lost=max(outage.lost, _excess_failures(calls, outage.at_s, max(recovered_s, outage_end_s))),
            retried=outage.retried,
            recovery_s=round(recovered_s - outage.at_s, 3) if was_recovery_seen else None,
            restored_s=round(outage.restored_s - outage.at_s, 3) if outage.restored_s else outage.restored_s,
        )


def _excess_failures(calls: RequestSample, first_s: float, last_s: float) -> int:
    """Returns the failures between two times, beyond the share that failed before."""
    during = calls.sent & (calls.end_s >= first_s) & (calls.table["start_s"] <= last_s)
    failed_before = calls.failed[calls.sent & (calls.end_s < first_s)]
    baseline_share = float(failed_before.mean()) if len(failed_before) else 0.0
    return round(int((during & calls.failed).sum()) - baseline_share * int(during.sum()))


def _round(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)


def measure_over_time(view: RunView, sample: RequestSample, target: Target) -> Interval | str | None:
    """Returns the figure of a target over time, or else why there is none. `sample` is the view's calls, or a part."""
    time_series = view.calls.table.deployment
    if target.name == "missed":
        seconds = missed_seconds(view)
        return _NO_MISS_DEFINED if seconds is None else Interval.exact(seconds * 1000)
    if time_series is not None and view.calls.sent.any():
        return _measure_simulated(view, time_series, target)
    if target.name in ("shed", "degraded") and _passed_through_gateway(sample) and sample.sent.any():
        return _measure_share(sample, target, sample.degraded, is_possible=True)
    return why_unmeasurable(target, streamed=True, priced=True, golden=True)


def _measure_simulated(view: RunView, time_series: DeploymentTimeSeries, target: Target) -> Interval | str:
    calls = view.calls
    if target.name in ("shed", "degraded"):
        is_possible = (
            time_series.can_shed if target.name == "shed" else bool(set(time_series.degradation_steps) - {"shed"})
        )
        return _measure_share(calls, target, calls.table["applied_rungs"] > 0, is_possible=is_possible)
    run = view.run or view
    deployment = summarize_deployment(run, time_series)
    if target.name == "cost.idle":
        if deployment.idle_month_usd is None:
            return f"the price of {time_series.unpriced_components[0]} is unknown"
        return Interval.exact(deployment.idle_month_usd)
    if target.name == "autoscale.lag":
        return _measure_lag(deployment, time_series)
    if target.name not in ("failover.lost", "failover.recovery"):
        return f"the simulation does not measure {target.name}"
    if not deployment.failovers:
        return "nothing fails here; give --outage"
    if target.name == "failover.lost":
        return _measure_lost(deployment, time_series)
    if run.miss_spans is None:
        return _NO_MISS_DEFINED
    return _measure_recovery(deployment, calls)


def _passed_through_gateway(sample: RequestSample) -> bool:
    replies_say_so = np.any(sample.table.columns.get("degraded", 0)) or sample.shed.any()
    return bool(sample.manifest.gateway or replies_say_so)


def _measure_share(sample: RequestSample, target: Target, degraded: Mask, *, is_possible: bool) -> Interval:
    """Returns the share that was shed or degraded. It is exact where the deployment cannot do that at all."""
    affected = sample.shed if target.name == "shed" else sample.ok & degraded
    flags = affected[sample.sent]
    if target.limit and (is_possible or flags.any()):
        return share_interval(flags)
    return Interval.exact(flags.mean())


def _measure_lag(deployment: DeploymentSummary, time_series: DeploymentTimeSeries) -> Interval | str:
    """Returns the autoscaling lag. The autoscaler's sync might have come just after the load rose, or just before."""
    sync_periods_s = {
        component.name: component.sync_period_s for component in time_series.components if component.sync_period_s
    }
    if deployment.lag_s is None:
        return "it never scaled up; add --burst, or raise max_replicas" if sync_periods_s else "nothing scales here"
    lag_ms = deployment.lag_s * 1000
    if any(
        component.unmet_demand_s and component.unmet_demand_s == deployment.lag_s
        for component in time_series.components
    ):
        return Interval(lag_ms, lag_ms, math.inf)
    lows_s = []
    highs_s = []
    for name, period_s in sync_periods_s.items():
        usage = deployment.components[name]
        if usage.lag_s is not None:
            lows_s.append(max(usage.lag_starting_s or 0.0, usage.lag_s - period_s))
            highs_s.append(usage.lag_s + period_s if usage.lag_s else 0.0)
    return Interval(lag_ms, max(lows_s) * 1000, max(highs_s) * 1000)


def _measure_lost(deployment: DeploymentSummary, time_series: DeploymentTimeSeries) -> Interval:
    """Returns the most requests that one outage lost, with the exact Poisson interval if chance decides that."""
    lost = max(failover.lost for failover in deployment.failovers)
    if not any(outage.depends_on_timing for outage in time_series.outages):
        return Interval.exact(lost)
    low = special.gammaincinv(lost, TAIL_PROBABILITY) if lost else 0.0
    high = special.gammaincinv(lost + 1, 1 - TAIL_PROBABILITY)
    return Interval(lost, math.ceil(low), math.floor(high))


def _measure_recovery(deployment: DeploymentSummary, calls: RequestSample) -> Interval:
    """Returns the longest recovery. One that was not seen lasted at least until the end of the window."""
    start_s, end_s = calls.window_s
    if calls.manifest.window.duration_s is None:
        end_s = calls.last_start_s
    times_s = [
        end_s - start_s - failover.at_s if failover.recovery_s is None else failover.recovery_s
        for failover in deployment.failovers
    ]
    all_recovered = all(failover.recovery_s is not None for failover in deployment.failovers)
    return Interval.exact(max(times_s) * 1000).extended(high=0.0 if all_recovered else math.inf)
