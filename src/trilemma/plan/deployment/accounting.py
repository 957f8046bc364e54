"""A deployment's simulation as records and a course, with what each request and each replica cost."""

import dataclasses
from collections import Counter

import numpy as np
from msgspec.structs import replace

from trilemma.plan.clients import send
from trilemma.plan.demand import Demand
from trilemma.plan.deployment.blueprint import Blueprint, Pool
from trilemma.plan.deployment.pools import Hosted, Managed
from trilemma.plan.deployment.replicas import Group, Replica
from trilemma.plan.deployment.system import System
from trilemma.plan.deployment.tiers import Stage
from trilemma.plan.gaps import gaps_of
from trilemma.plan.simulation import Setup, column, preemptions_in, table_of
from trilemma.policy.admission import Admission
from trilemma.policy.ladder import Relief
from trilemma.prices.month import HOURS
from trilemma.records.costs import Charge, Costs
from trilemma.records.course import Component, Course, Lag
from trilemma.records.manifest import Manifest, Window
from trilemma.records.record import Failure, Phase
from trilemma.records.table import Floats, Table, code_of
from trilemma.twin.engine import Sequence
from trilemma.twin.model import Twin

_AT_THE_DOOR = Twin(ttft_offset_ms=0, max_kv_tokens=None)  # each pool adds its own delays and limits
_UNSERVED = Sequence(0.0, 0, 0)
_SAID = {
    Failure.REJECTED: "it is longer than any pool's KV memory or context length",
    Failure.QUOTA: "429: over the quota, with no pool left to take it",
    Failure.SHED: "no room, by the queue's limits or the ladder",
    Failure.LOST: "its replica or its pool was down",
}
Span = tuple[float, float]


def operate(plan: Blueprint, demand: Demand, setup: Setup, manifest: Manifest) -> tuple[Table, int]:
    """Also how often a request was preempted."""
    plan, streams = plan.opening(demand.opening_rate), setup.streamed and demand.server.generates
    system = System(plan, demand.window.warmup_s, demand.traffic.seed_of, streamed=streams)
    sequences, columns = sent = send(demand, _AT_THE_DOOR, system, setup.timeout_s * 1000)
    if setup.repeats and (spent := _with_spent_quotas(system, demand.window, sequences)) != plan:
        system.dismantle()
        return operate(spent, demand, setup, manifest)
    passages = system.passages[: len(sequences)]
    served = [own.served or _UNSERVED for own in passages]
    first, end, delay, steps = (column(served, name) for name in ("first_ms", "end_ms", "delay_ms", "first_step"))
    inputs, outputs = column(passages, "input_tokens"), column(passages, "output_tokens") * demand.server.generates
    errors = np.array([own.failure is not None and code_of(own.failure) for own in passages], np.float64)
    ok, left_ms = errors == 0, column(sequences, "deadline_ms")
    start_ms = column(sequences, "arrival_ms") - columns["held_ms"]

    runs, places = _engines(system, float(outputs.max(initial=1)))
    engines, pools = np.array([places[own.replica] for own in passages], np.int64).reshape(-1, 2).T
    streamed = ok & streams
    paused = [(row, own.pauses) for row, own in enumerate(served) if own.pauses and streamed[row]]
    gaps = gaps_of(runs, engines, steps, np.where(streamed, outputs - 1, 0.0), paused, setup.most_steps)
    columns |= {
        "e2e_ms": np.where(ok, end + delay, left_ms) - start_ms,
        "error": errors,
        "input_tokens": np.where(ok, inputs, np.nan),
        "output_tokens": np.where(ok, outputs, np.nan),
        "asked_input_tokens": np.round(columns["asked_input_tokens"] * inputs / column(sequences, "input_tokens")),
        "asked_output_tokens": np.minimum(columns["asked_output_tokens"], outputs),
        "pool": pools.astype(np.float64),
        "reliefs": column(passages, "reliefs"),
        "retries": column(passages, "retries"),
    }
    cached = column(served, "cached")
    if plan.reshaping.cached_requests or any(own.twin and own.twin.prefix_cache for own in system.pools):
        columns["cached_tokens"] = np.where(ok, cached, np.nan)
    if plan.reshaping.cached_requests:  # those hits are meant
        columns["shared_tokens"] = np.fmax(columns["shared_tokens"], cached / min(demand.ratios))
    begun = ok | (first + delay <= left_ms)  # a reply that broke off is charged in full, since its length is unknown
    priced = [own for own in system.pools[: len(plan.pools)] if own.pool.prices]
    for own in priced:
        assert own.pool.prices
        rows = begun & (pools == own.number)
        usd = own.pool.prices.cost(manifest.started_unix, inputs, outputs, cached)
        columns[f"{own.name} tokens"] = np.where(rows, usd, 0.0)

    measured = columns["phase"] == code_of(Phase.MEASURE)
    span = _span_ms(demand, start_ms[measured])
    shares = (
        np.where(ok & measured, (inputs + outputs) / (inputs + outputs)[measured].mean(), 0.0)
        if (ok & measured).any()
        else ok & measured
    )
    table = table_of(demand, sent, start_ms, streamed, gaps, (first, end, delay))
    refusals = np.array([own.refusals for own in passages], np.int64)[measured]
    components = [
        _of_a_pool(own, span, float(shares[pools == own.number].sum()), int((refusals >> own.number & 1).sum()))
        for own in system.pools
    ]
    components += [_of_a_tier(own, span) for own in system.stages]
    table.course = Course(
        components=components,
        waiting=np.array(system.waiting),
        rung=np.array(system.rung),
        reliefs=[rung.relief for rung in plan.degradation.rungs],
        losses=[incident.loss for incident in system.incidents],
        costs=_costs(manifest.costs or Costs(), components),
        token_usd=[f"{own.name} tokens" for own in priced],
        unpriced=[own.name for own in plan.unpriced()],
        can_shed=plan.admission != Admission() or any(own.relief is Relief.SHED for own in plan.degradation.rungs),
    )
    for failure in (own for own in _SAID if (errors == code_of(own)).any()):
        table.messages |= {(name, failure): Counter([_SAID[failure]]) for name in table.segments}
    system.dismantle()
    return table, preemptions_in(paused)


def _with_spent_quotas(system: System, window: Window, sequences: list[Sequence]) -> Blueprint:
    """A full bucket is a gift that comes once, so a load that asks for more than refills must do without."""
    end_ms = max((window.warmup_s + (window.duration_s or 0.0)) * 1000, sequences[-1].arrival_ms if sequences else 0.0)

    def spent(own: Hosted) -> Pool:
        if not isinstance(own, Managed):
            return own.pool
        over = (asked_s > max(end_ms, own.last_asked_ms) / 1000 + 1 for asked_s in own.asked_ever_s)
        requests, tokens = (was or is_over for was, is_over in zip(own.pool.starts_spent, over, strict=True))
        return dataclasses.replace(own.pool, starts_spent=(requests, tokens))

    return dataclasses.replace(system.plan, pools=tuple(map(spent, system.pools[: len(system.plan.pools)])))


def _engines(system: System, longest: float) -> tuple[list[list[float]], dict[Replica | None, tuple[int, int]]]:
    """Each engine's runs of steps, and each replica's engine and pool. A stated speed is one run, for all."""
    runs, places = list[list[float]](), dict[Replica | None, tuple[int, int]]({None: (0, -1)})
    for pool in system.pools:
        runs.append([] if pool.twin else [longest, pool.tpot_ms, 0.0])
        shared = len(runs) - 1
        for replica in pool.ever:
            places[replica] = len(runs) if replica.engine else shared, pool.number
            runs += [replica.engine.runs] if replica.engine else []
    return runs, places


def _span_ms(demand: Demand, starts_ms: Floats) -> Span:
    """The time that the window's requests stand for, without the drain after the last."""
    window = demand.window
    first_ms = window.warmup_s * 1000
    if window.duration_s is not None:
        return first_ms, first_ms + window.duration_s * 1000
    return first_ms, max(first_ms + 1, float(starts_ms.max(initial=0.0)))


def _mean_count(lives: list[Span] | Floats, span: Span) -> float:
    within = np.clip(np.reshape(lives, (-1, 2)), *span)
    return float(np.diff(within).sum()) / (span[1] - span[0])


def _component(group: Group, span: Span, used_replicas: float | None, **more: object) -> Component:
    """A warm replica has its own price, apart from the time in which it starts."""
    supply, starts = group.supply, group.meter.starts if group.meter else []
    running = _mean_count([(own.ordered_ms, own.stop_ms) for own in group.ever] + group.absences, span)
    warming, price = _mean_count(group.warmings, span), supply.usd_an_hour
    warm_price = price if supply.warm_usd_an_hour is None else supply.warm_usd_an_hour
    hourly = (running + warming) * (price or 0) + max(0.0, supply.warm_pool - warming) * (warm_price or 0)
    used = None if used_replicas is None else min(used_replicas, running)
    paid = hourly / price if price else running + supply.warm_pool
    component = Component(
        name=group.name,
        kind="tier",
        **{name: np.array(values) for name, values in group.series.items()},  # type: ignore[arg-type]
        sync_s=supply.scaling.sync_s if supply.scaling else None,
        lags=[Lag(own.lag_s, own.ready_s - own.ordered_s) for own in starts if own.ordered_s * 1000 >= span[0]],
        unanswered_s=group.meter.unanswered_s if group.meter else 0.0,
        mean_replicas=running,
        month_usd=None if price is None else hourly * HOURS,
        idle_share=None if used is None or not paid else max(0.0, 1 - used / paid),
    )
    vars(component).update(more)
    return component


def _of_a_pool(own: Hosted, span: Span, calls: float, refused: int) -> Component:
    """`calls` are those that it served, weighted by their tokens."""
    pool = own.pool
    used = calls / pool.full_rate / (span[1] - span[0]) * 1000 if pool.full_rate else None
    unowned = {} if pool.kind == "replicas" else {"mean_replicas": None, "idle_share": None}
    starts = [replica for replica in own.ever if span[0] <= replica.ordered_ms < min(span[1], replica.ready_ms)]
    counts = {"refused": refused, "cold_starts": len(starts) * (pool.kind == "serverless")}
    return _component(own, span, used, kind=pool.kind, starts_spent=any(pool.starts_spent), **counts, **unowned)


def _of_a_tier(own: Stage, span: Span) -> Component:
    return _component(own, span, _mean_count(np.array(own.busy_ms), span) / own.slots, waits_on_others=own.tier.holds)


def _costs(stated: Costs, components: list[Component]) -> Costs:
    hosted = any(own.kind == "replicas" for own in components)
    charges = [Charge(f"{own.name} replica hours", own.month_usd, "month") for own in components if own.month_usd]
    return Costs(charges=charges + [replace(own, hosting=False) for own in stated.charges if hosted or not own.hosting])
