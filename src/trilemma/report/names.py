"""Figures' names and values in plain words, for readers who do not type targets."""

import math
import time

from trilemma.judge.targets import PER_SECOND, Target
from trilemma.units import format_number

TITLES = {
    "ttft": "Time to first token",
    "first_answer": "Time to first answer",
    "tpot": "Time per output token",
    "itl": "Gap between tokens",
    "e2e": "Total time",
    "cost": "Cost of a request",
    "cost.mean": "Cost of a request",
    "cost.total": "Cost of the run",
    "cost.month": "Monthly bill",
    "cache.hits": "Input from the cache",
    "quality": "Right answers",
    "errors": "Failed requests",
    "throughput.requests": "Requests served",
    "throughput.tokens": "Tokens served",
    "goodput": "Good requests",
    "burst.degraded": "Degraded in a burst",
    "autoscale.lag": "Time to scale up",
    "failover.lost": "Lost in a failover",
    "failover.recovery": "Time to recover",
    "missed": "Time off target",
    "shed": "Shed requests",
    "degraded": "Degraded requests",
    "cost.idle": "Idle cost a month",
}
_SCOPES = {"task": "whole tasks", "turn": "turns", "cold": "cold starts"}
_IN_A_SENTENCE = {
    "quality": "the share of right answers",
    "errors": "the share of failures",
    "cache.hits": "the cached share",
    "burst.degraded": "the degraded time",
    "shed": "the share that is shed",
    "degraded": "the share that is degraded",
    "failover.lost": "the loss in a failover",
    "throughput.requests": "throughput",
    "throughput.tokens": "token throughput",
    "goodput": "goodput",
}


def title_of(figure: Target) -> str:
    title = TITLES.get(figure.name) or f"{TITLES[figure.metric]}, {figure.name.partition('.')[2]}"
    return title.replace("a request", f"a {figure.scope}") if figure.scope in ("task", "turn") else title


def scope_of(figure: Target) -> str:
    part = f"tenant {figure.segment[1:]}" if figure.segment and figure.is_a_tenants else figure.segment
    return ", ".join(filter(None, (part, _SCOPES.get(figure.scope or ""))))


def full_title(figure: Target) -> str:
    return title_of(figure) + f" ({scope_of(figure)})" * bool(scope_of(figure))


def in_words(figure: Target) -> str:
    name, _, statistic = title_of(figure).partition(", ")
    usual = " ".join(filter(None, ("the", statistic.replace("p50", "median"), name.lower())))
    return _IN_A_SENTENCE.get(figure.name, usual) + f" for {scope_of(figure)}" * bool(scope_of(figure))


def shown(figure: str, value: float) -> str:
    unit = Target.of_figure(figure).unit
    return f"{format_number(value)}/s" if unit is PER_SECOND else unit.show(value, 3)


def as_change(ratio: float | None) -> str:
    if ratio is None or math.isinf(ratio):
        return "from 0"
    return f"{ratio - 1:+,.0%}" if ratio >= 2 else f"{ratio - 1:+z.1%}"


def when(started_unix: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(started_unix)) if started_unix else ""
