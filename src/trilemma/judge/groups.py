"""Summaries of a run's other units: tenants, routes, tasks, turns, steps, stages of the load, and cold starts."""

from typing import Any

import msgspec
import numpy as np

from trilemma.judge.bill import Cost, cost_of
from trilemma.judge.breakdown import Breakdown, breakdown_of
from trilemma.judge.judgement import Verdict, overall
from trilemma.judge.parts import Part
from trilemma.judge.ruling import rule_on
from trilemma.judge.sample import Sample
from trilemma.judge.statistics import Spread, spread_of
from trilemma.records.table import Floats

_METRICS = ("ttft", "first_answer", "e2e")
_MOST_POSITIONS = 100


class Group(msgspec.Struct, kw_only=True):
    """Of some calls, turns or tasks. Latency, cost and tokens are those of one, over the successes."""

    sent: int
    ok: int
    failed: int
    cancelled: int
    latency_ms: dict[str, Spread]
    cost_usd: Spread
    input_tokens: float | None
    output_tokens: float | None
    tenant_limited: int | msgspec.UnsetType = msgspec.UNSET  # only a gateway's run has these two
    client_faults: int | msgspec.UnsetType = msgspec.UNSET


class Tasks(Group, kw_only=True):
    calls: float | None


class Turns(Tasks, kw_only=True):
    by_turn: list[Group]
    by_step: list[Group]  # of calls, by their place within a turn


class Tenant(Group, kw_only=True):
    verdict: Verdict | None
    bill_usd: Cost


class StageSummary(Group, kw_only=True):
    start_s: float
    end_s: float
    rate_from: float
    rate_to: float
    verdict: Verdict | None


class ColdStarts(Group, kw_only=True):
    idle_s: float | None
    breakdown: Breakdown
    opening_request_ms: float | None  # the total time of the run's very first request, whatever came before it


def tenant_summary(part: Part, verdict: Verdict | None) -> Tenant:
    return Tenant(verdict=verdict, bill_usd=cost_of(part), **_figures(part.calls))


def route_summaries(run: Part) -> dict[str, Group]:
    sample = run.calls if run.of_back_ends is None else Sample(run.of_back_ends, run.calls.manifest, run.calls)
    names = sorted(filter(None, sample.table.routes))
    return {name: Group(**_figures(sample.within(sample.table.on_route(name)))) for name in names}


def tasks_summary(part: Part) -> Tasks | None:
    return None if part.tasks is None else Tasks(calls=_mean(part.tasks, "calls"), **_figures(part.tasks))


def turns_summary(part: Part) -> Turns | None:
    if part.turns is None:
        return None
    by_turn, by_step = _by_position(part.turns, "turn"), _by_position(part.calls, "step")
    return Turns(calls=_mean(part.turns, "calls"), by_turn=by_turn, by_step=by_step, **_figures(part.turns))


def stage_summaries(part: Part, *, saturated: bool) -> list[StageSummary]:
    judged = [
        [rule_on(leaf, stage, target, number) for number, stage in enumerate(view.by_stage)]
        for leaf in part.leaves
        for target in leaf.targets
        if target.is_about_service and (view := leaf.view(target.scope))
    ]
    verdicts = [overall(row[number] for row in judged) for number in range(len(part.calls.manifest.stages))]
    return [
        StageSummary(
            verdict=Verdict.UNDECIDED if verdict and saturated else verdict,
            **msgspec.structs.asdict(stage),
            **_figures(sample),
        )
        for stage, sample, verdict in zip(part.calls.manifest.stages, part.calls.by_stage, verdicts, strict=True)
    ]


def cold_starts(part: Part) -> ColdStarts | None:
    if part.cold is None:
        return None
    opening = float(part.calls.table["e2e_ms"][0]) if part.calls.succeeded[:1].any() and not part.name else None
    idle_s, breakdown = part.cold.settings.get("idle_s"), breakdown_of(part.cold)
    return ColdStarts(idle_s=idle_s, breakdown=breakdown, opening_request_ms=opening, **_figures(part.cold))


def excused_counts(sample: Sample) -> dict[str, int]:
    """Counts the requests of a gateway's run that are not the service's failures."""
    if not sample.manifest.gateway:
        return {}
    return {
        "tenant_limited": int((sample.tenant_limited & sample.in_window).sum()),
        "client_faults": int((sample.client_faults & sample.in_window).sum()),
    }


def known_spread(values: Floats) -> Spread:
    return spread_of(np.sort(values[~np.isnan(values)]))


def _by_position(sample: Sample, column: str) -> list[Group]:
    positions = sample.table[column]
    last = min(_MOST_POSITIONS, int(np.nanmax(positions[sample.in_window], initial=0)))
    return [Group(**_figures(sample.within(positions == number))) for number in range(1, last + 1)]


def _mean(sample: Sample, column: str) -> float | None:
    return known_spread(sample.table[column][sample.ok]).mean


def _figures(sample: Sample) -> dict[str, Any]:
    return {
        "sent": int(sample.sent.sum()),
        "ok": int(sample.ok.sum()),
        "failed": int(sample.failed.sum()),
        "cancelled": int((sample.cancelled & sample.in_window).sum()),
        "latency_ms": {metric: spread_of(sample.ordered(metric)) for metric in _METRICS},
        "cost_usd": spread_of(sample.ordered("cost"), digits=12),
        "input_tokens": _mean(sample, "input_tokens"),
        "output_tokens": _mean(sample, "output_tokens"),
        **excused_counts(sample),
    }
