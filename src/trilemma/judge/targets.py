"""The target grammar: `metric.statistic < value`. A target is checked for sense before any traffic is sent."""

import re
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from trilemma import units
from trilemma.errors import InputError, suggestion

LATENCIES = ("ttft", "first_answer", "tpot", "itl", "e2e")


class Statistic(Enum):
    PERCENTILE = auto()
    MEAN = auto()  # trimmed, where the share is below 1
    MAX = auto()
    OTHER = auto()


class Unit(NamedTuple):
    name: str
    parse: Callable[[str], float]
    show: Callable[[float, int], str]


MILLISECONDS = Unit("ms", lambda text: round(units.parse_seconds(text) * 1000, 9), units.format_ms)
USD = Unit("usd", units.parse_usd, units.format_usd)
SHARE = Unit("share", units.parse_share, units.format_share)
PER_SECOND = Unit("per_s", partial(units.parse_rate, unit_required=True), units.format_number)
COUNT = Unit("count", units.parse_count, lambda count, _: f"{count:,.0f}")

# Those that take no statistic of a distribution: their unit and an example, whose sign is the one that makes sense.
_FIGURES = {
    "errors": (SHARE, "<1%"),
    "cost.total": (USD, "<5usd"),
    "cost.month": (USD, "<12000usd"),
    "throughput.tokens": (PER_SECOND, ">100k/min"),
    "throughput.requests": (PER_SECOND, ">500/s"),
    "cache.hits": (SHARE, ">40%"),
    "quality": (SHARE, ">90%"),
    "burst.degraded": (MILLISECONDS, "<30s"),
    "autoscale.lag": (MILLISECONDS, "<30s"),
    "failover.lost": (COUNT, "<=0"),
}
_METRICS = list(dict.fromkeys([*LATENCIES, "cost", *(name.partition(".")[0] for name in _FIGURES)]))
_STATISTICS = "mean, max, a percentile such as p95 or p999, or a trimmed mean such as tm99"


class Target(NamedTuple):
    text: str
    name: str
    statistic: Statistic
    share: float
    sign: str
    limit: float
    unit: Unit

    @property
    def metric(self) -> str:
        return self.name.partition(".")[0]

    def show(self, value: float, digits: int) -> str:
        """A rate is shown for the period that the limit was written in."""
        if self.unit is not PER_SECOND:
            return self.unit.show(value, digits)
        period = self.text.rpartition("/")[2].strip().lower()
        return f"{self.unit.show(value * units.SECONDS_IN[period], digits)}/{period}"

    def admits(self, value: float) -> bool:
        value, limit = float(f"{value:.12g}"), float(f"{self.limit:.12g}")  # a sum's last bit must not decide
        return (value == limit and "=" in self.sign) or (value < limit if "<" in self.sign else value > limit)

    @classmethod
    def parse(cls, text: str) -> "Target":
        try:
            return _parse(text.replace("≤", "<=").replace("≥", ">="))
        except InputError as error:
            raise InputError(f"target {text[:80]!r}: {error}") from None


def _parse(text: str) -> Target:
    match = re.fullmatch(r"\s*([\w.]+)\s*([<>]=?)\s*([^<>=]+?)\s*", text)
    if not match:
        raise InputError(
            "expected one limit, such as 'ttft.p95<1.5s'; in a shell, put it in quotes, or < will read a file"
        )
    name, sign, value = match[1].lower(), match[2], match[3]
    metric, _, tail = name.partition(".")
    if metric not in _METRICS:
        raise InputError(f"{metric!r} is not a metric; {suggestion(metric, _METRICS)}")
    if name in _FIGURES:
        (unit, example), statistic, share = _FIGURES[name], Statistic.OTHER, 1.0
    elif metric in (*LATENCIES, "cost"):
        unit, example = (USD, "<0.02usd") if metric == "cost" else (MILLISECONDS, "<1.5s")
        if not tail:
            raise InputError(f"say which statistic is meant, as in {metric}.p95{sign}{value}; use {_STATISTICS}")
        statistic, share = _statistic_of(tail, ", total or month" * (metric == "cost"))
    else:
        raise InputError(f"use {' or '.join(known for known in _FIGURES if known.startswith(metric))}")
    if sign[0] != example[0]:
        raise InputError(f"{name} takes {'an upper' if example[0] == '<' else 'a lower'} limit, as in {name}{example}")
    limit = unit.parse(value)
    if (sign, limit) == ("<", 0):
        raise InputError(f"nothing is below 0; write {name}<=0")
    return Target(f"{name}{sign}{value}", name, statistic, share, sign, limit, unit)


def _statistic_of(text: str, others: str) -> tuple[Statistic, float]:
    if text in ("mean", "max"):
        return Statistic[text.upper()], 1.0
    match = re.fullmatch(r"(p|tm)(?:(\d\d?(?:\.\d{1,4})?)|99(\d{1,4}))", text, re.ASCII)
    share = round(float(match[2] or f"99.{match[3]}") / 100, 8) if match else 0.0
    if not match or not share:
        raise InputError(f"{text!r} is not a statistic; use {_STATISTICS}{others}")
    return Statistic.PERCENTILE if match[1] == "p" else Statistic.MEAN, share
