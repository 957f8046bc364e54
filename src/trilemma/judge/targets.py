"""The target grammar: `segment:scope.metric.statistic < value`, where segment and scope may be left out.

A tenant stands in a segment's place, as `@name`.

A target is checked for sense before any traffic is sent.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from trilemma import units
from trilemma.errors import InputError, suggestion

LATENCIES = ("ttft", "first_answer", "tpot", "itl", "e2e")
SCOPES = ("task", "turn", "cold")
TENANT = "@"
_SCOPED = ("ttft", "first_answer", "e2e", "cost", "errors")


class Statistic(Enum):
    PERCENTILE = auto()
    MEAN = auto()  # trimmed, where the share is below 1
    MAX = auto()
    OTHER = auto()


class Unit(NamedTuple):
    name: str
    parse: Callable[[str], float]
    show: Callable[[float, int], str]

    def __reduce__(self) -> str:
        """Another process has the same five, and they are compared by identity."""
        return next(name for name, own in globals().items() if own is self)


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
    "goodput": (PER_SECOND, ">500/s"),  # or a share of the requests
    "cache.hits": (SHARE, ">40%"),
    "quality": (SHARE, ">90%"),
    "burst.degraded": (MILLISECONDS, "<30s"),
    "autoscale.lag": (MILLISECONDS, "<30s"),
    "failover.lost": (COUNT, "<=0"),
    "failover.recovery": (MILLISECONDS, "<60s"),
    "missed": (MILLISECONDS, "<60s"),
    "shed": (SHARE, "<1%"),
    "degraded": (SHARE, "<5%"),
    "cost.idle": (USD, "<2000usd"),
}
OVER_TIME = ("autoscale.lag", "failover.lost", "failover.recovery", "missed", "shed", "degraded", "cost.idle")
EXCUSES = ("burst.degraded", "missed")  # a limit on these allows the other targets to be missed for that long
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
    scope: str | None = None
    segment: str | None = None

    @property
    def full_text(self) -> str:
        return self.text if self.segment is None else f"{self.segment}:{self.text}"

    @property
    def figure(self) -> str:
        """What it is about, without its limit."""
        return f"{self.segment}:" * bool(self.segment) + f"{self.scope}." * bool(self.scope) + self.name

    @property
    def is_a_tenants(self) -> bool:
        return self.segment is not None and self.segment.startswith(TENANT)

    @property
    def is_about_service(self) -> bool:
        """It limits how slow or how often failed the load's requests may be."""
        return (self.metric in LATENCIES or self.name == "errors") and self.scope != "cold"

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
    def of_figure(cls, figure: str, value: str | None = None) -> "Target":
        """A figure without a sign, such as ttft.p95, is given the one that makes sense, and any limit."""
        name = figure.rpartition(":")[2].strip().lower()
        if re.search("[<>=]", name):
            raise InputError(f"expected a figure without a limit, such as ttft.p95, not {figure[:60]!r}")
        cost = name.startswith("cost") or ".cost" in name
        example = "<1%" if name.endswith("errors") else _FIGURES.get(name, (None, "<1usd" if cost else "<1s"))[1]
        return cls.parse(f"{figure}{example[0]}={value or example.lstrip('<>=')}")

    @classmethod
    def parse(cls, text: str) -> "Target":
        try:
            segment, _, limit = text.replace("≤", "<=").replace("≥", ">=").rpartition(":")
            scope, _, rest = limit.strip().lower().partition(".")
            target = _scoped(scope, limit.strip()[-len(rest) :]) if scope in SCOPES and rest else _parse(limit)
            return target._replace(segment=segment.strip() or None)
        except InputError as error:
            raise InputError(f"target {text[:80]!r}: {error}") from None


def targets_of(targets: Sequence[Target], segment: str | None) -> list[Target]:
    """A run's limits on service hold in every segment too, except where a segment has its own for the same figure.

    The blend is then not judged on that figure, since its requests have different limits. A tenant has only its own.
    """
    if segment is not None and segment.startswith(TENANT):
        return [target for target in targets if target.segment == segment]
    targets = [target for target in targets if not target.is_a_tenants]
    own = [target for target in targets if target.segment is not None and segment in (None, target.segment)]
    replaced = {(target.scope, target.name) for target in own}
    shared = [target for target in targets if target.segment is None]
    passed_on = [target for target in shared if target.is_about_service or target.name in EXCUSES]
    if segment is None:
        return [t for t in shared if t not in passed_on or (t.scope, t.name) not in replaced]
    return [*(target for target in passed_on if (target.scope, target.name) not in replaced), *own]


def check_segments(targets: Iterable[Target], segments: Sequence[str], tenants: Iterable[str] = ()) -> None:
    marked = [TENANT + name for name in tenants]
    for target in targets:
        what, names = ("tenant", marked) if target.is_a_tenants else ("segment", segments)
        if target.segment is not None and target.segment not in names:
            fix = suggestion(target.segment, names)[:300] if names else "this run has none"
            raise InputError(f"target {target.full_text[:80]!r}: there is no such {what}; {fix}")


def _scoped(scope: str, text: str) -> Target:
    if re.match(r"(p\d|tm\d|mean|max)", text):
        raise InputError(f"say which metric is meant, as in {scope}.e2e.{text}")
    target = _parse(text)
    if target.metric not in _SCOPED or (target.statistic is Statistic.OTHER and target.name != "errors"):
        raise InputError(f"after {scope}. come errors, or a statistic of {', '.join(_SCOPED[:-1])}")
    return target._replace(text=f"{scope}.{target.text}", scope=scope)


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
        if name == "goodput":
            unit = _goodput_unit(value)
    elif metric in (*LATENCIES, "cost"):
        unit, example = (USD, "<0.02usd") if metric == "cost" else (MILLISECONDS, "<1.5s")
        if not tail:
            raise InputError(f"say which statistic is meant, as in {metric}.p95{sign}{value}; use {_STATISTICS}")
        statistic, share = _statistic_of(tail, ", total, month or idle" * (metric == "cost"))
    else:
        raise InputError(f"use {' or '.join(known for known in _FIGURES if known.startswith(metric))}")
    if sign[0] != example[0]:
        raise InputError(f"{name} takes {'an upper' if example[0] == '<' else 'a lower'} limit, as in {name}{example}")
    limit = unit.parse(value)
    if (sign, limit) == ("<", 0):
        raise InputError(f"nothing is below 0; write {name}<=0")
    return Target(f"{name}{sign}{value}", name, statistic, share, sign, limit, unit)


def _goodput_unit(value: str) -> Unit:
    if value.endswith("%"):
        return SHARE
    if "/" not in value:
        raise InputError("goodput is a rate or a share of the requests, as in goodput>20/s or goodput>95%")
    return PER_SECOND


def _statistic_of(text: str, others: str) -> tuple[Statistic, float]:
    if text in ("mean", "max"):
        return Statistic[text.upper()], 1.0
    match = re.fullmatch(r"(p|tm)(?:(\d\d?(?:\.\d{1,4})?)|99(\d{1,4}))", text, re.ASCII)
    share = round(float(match[2] or f"99.{match[3]}") / 100, 8) if match else 0.0
    if not match or not share:
        raise InputError(f"{text!r} is not a statistic; use {_STATISTICS}{others}")
    return Statistic.PERCENTILE if match[1] == "p" else Statistic.MEAN, share
