"""SLO targets: the table of metrics, the grammar that names them, and the presets.

A target reads `segment:scope.metric.statistic < value`. The segment and the scope are optional, and a tenant stands in
the segment's place as `@name`. Parsing checks a target for sense, so a mistake shows before any traffic is sent.

To add a latency or a throughput, add one entry to `METRICS`, and fill in each field of its kind. Every command reads
what it needs from that entry. A latency's name is one word, and no other metric's name may start with that word.

Any other metric, such as `errors`, also needs its function in `measures._MEASURE_BY_NAME`. It is then judged for a run
and a prediction. `compare` refuses it, and `sweep` and `size` do not search for it, until they are taught how.

A report shows a metric when a target names it. To show it without one, add it to `summary.Summary.usual_figures`.

`--help` loads this module, so it must not import numpy.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from enum import Enum, Flag, auto
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from trilemma import units
from trilemma.errors import InputError, suggestion

if TYPE_CHECKING:
    from trilemma.policy.admission import LatencyLimits
    from trilemma.records.table import Floats, Table

SCOPES = ("task", "turn", "cold")
TENANT_PREFIX = "@"


class MetricUnit(NamedTuple):
    """A unit of measurement, with the functions that read a limit in it and format a value to some digits."""

    name: str
    parse: Callable[[str], float]
    format_value: Callable[[float, int], str]

    def __reduce__(self) -> str:
        """Pickles a unit as the name of its constant, because units are compared by identity."""
        return next(name for name, value in globals().items() if value is self)


MILLISECONDS: MetricUnit = MetricUnit("ms", lambda text: round(units.parse_seconds(text) * 1000, 9), units.format_ms)
USD: MetricUnit = MetricUnit("usd", units.parse_usd, units.format_usd)
SHARE: MetricUnit = MetricUnit("share", units.parse_share, units.format_share)
PER_SECOND: MetricUnit = MetricUnit("per_s", partial(units.parse_rate, unit_required=True), units.format_number)
COUNT: MetricUnit = MetricUnit("count", units.parse_count, lambda count, _: f"{count:,.0f}")


class Counted(Flag):
    """What a throughput counts. Several that are joined with `|` are added up."""

    REQUESTS = auto()
    INPUT_TOKENS = auto()
    OUTPUT_TOKENS = auto()

    def total(self, *, requests: float | None, input_tokens: float | None, output_tokens: float | None) -> float | None:
        """Returns the sum of the amounts that are counted, or None if one of those is unknown."""
        amounts = {Counted.REQUESTS: requests, Counted.INPUT_TOKENS: input_tokens, Counted.OUTPUT_TOKENS: output_tokens}
        total = 0.0
        for kind in self:
            amount = amounts[kind]
            if amount is None:
                return None
            total += amount
        return total


class TargetMetric(NamedTuple):
    """One entry of `METRICS`. The defaults of `unit` and `example` are those of a latency."""

    title: str  # in plain words, for reports
    unit: MetricUnit = MILLISECONDS
    example: str = "<1.5s"  # a typical limit, whose sign is the only one that a target may use
    has_scopes: bool = False  # it also applies to turns, tasks and cold starts

    # A latency has a value for each request, so a target on it names a statistic.
    latency_ms: "Callable[[Table], Floats] | None" = None  # NaN for a request that has no value
    label: str = ""  # its row in the latency table
    needs_stream: bool = False
    includes_queue_wait: bool = False  # it is timed from the send, so a wait for a slot adds to it in full
    slows_with_batch: bool = False  # it covers the decode steps, which take longer in a larger batch
    is_per_token: bool = False  # it is divided by the reply's count of tokens
    needs_gaps: bool = False  # it reads single gaps between tokens, which a simulation otherwise thins or leaves out

    # A throughput is an amount that was delivered each second.
    counts: Counted | None = None
    embeddings_count: Counted | None = None  # replaces `counts` for an API that generates no text

    # Any other metric but `cost` is one figure for the whole run.
    is_observed: bool = False  # a fact about this run, with no sampling error
    is_over_time: bool = False  # about a deployment over time, and measured by `deployment.py`
    is_simulated: bool = False  # only a simulated deployment has it
    allows_misses: bool = False  # its limit lets the other targets be missed for that long

    @property
    def is_failure_share(self) -> bool:
        """Whether it is the share of requests with a bad outcome, as every share with an upper limit is."""
        return self.unit is SHARE and self.example.startswith("<")

    @property
    def counts_tokens(self) -> bool:
        """Whether it is a throughput of tokens."""
        return self.counts is not None and self.counts is not Counted.REQUESTS

    def counted(self, *, generates: bool) -> Counted:
        """Returns what a throughput counts, for an API that `generates` text or for one of embeddings."""
        if self.counts is None:
            raise ValueError(f"{self.title} is not a throughput")
        return self.counts if generates else self.embeddings_count or self.counts


def _time_per_output_token_ms(table: "Table") -> "Floats":
    """Returns each request's TPOT, from its gaps between output events or as an imported file states it."""
    import numpy as np

    # Every output event holds at least one token, whatever the counts say.
    steps = np.fmax(table["output_tokens"] - table["hidden_tokens"] - 1, table["gap_count"])
    measured_ms = table["gap_sum_ms"] / np.where(table["gap_count"] > 0, steps, np.nan)
    return np.fmax(measured_ms, table["tpot_ms"])


METRICS: dict[str, TargetMetric] = {
    "ttft": TargetMetric(
        "Time to first token",
        label="TTFT",
        latency_ms=lambda table: table["ttft_ms"],
        has_scopes=True,
        needs_stream=True,
        includes_queue_wait=True,
    ),
    "first_answer": TargetMetric(
        "Time to first answer",
        label="First answer",
        latency_ms=lambda table: table["first_answer_ms"],
        has_scopes=True,
        needs_stream=True,
        includes_queue_wait=True,
    ),
    "tpot": TargetMetric(
        "Time per output token",
        label="TPOT",
        latency_ms=_time_per_output_token_ms,
        needs_stream=True,
        slows_with_batch=True,
        is_per_token=True,
    ),
    "itl": TargetMetric(
        "Inter-token latency",
        label="ITL",
        latency_ms=lambda table: table["gap_max_ms"],  # a request's longest gap; statistics cover every gap
        needs_stream=True,
        slows_with_batch=True,
        needs_gaps=True,
    ),
    "e2e": TargetMetric(
        "End-to-end latency",
        label="E2E",
        latency_ms=lambda table: table["e2e_ms"],
        has_scopes=True,
        includes_queue_wait=True,
        slows_with_batch=True,
    ),
    "cost": TargetMetric("Cost of a request", USD, "<0.02usd", has_scopes=True),
    "errors": TargetMetric("Failed requests", SHARE, "<1%", has_scopes=True),
    "cost.total": TargetMetric("Cost of the run", USD, "<5usd", is_observed=True),
    "cost.month": TargetMetric("Monthly bill", USD, "<12000usd"),
    "throughput.tokens": TargetMetric(
        "Token throughput", PER_SECOND, ">100k/min", counts=Counted.OUTPUT_TOKENS, embeddings_count=Counted.INPUT_TOKENS
    ),
    "throughput.requests": TargetMetric("Request throughput", PER_SECOND, ">500/s", counts=Counted.REQUESTS),
    "goodput": TargetMetric("Goodput", PER_SECOND, ">500/s"),  # or a share of the requests
    "cache.hits": TargetMetric("Input from the cache", SHARE, ">40%"),
    "quality": TargetMetric("Right answers", SHARE, ">90%"),
    "burst.degraded": TargetMetric("Degraded in a burst", MILLISECONDS, "<30s", is_observed=True, allows_misses=True),
    "autoscale.lag": TargetMetric(
        "Time to scale up", MILLISECONDS, "<30s", is_observed=True, is_over_time=True, is_simulated=True
    ),
    "failover.lost": TargetMetric("Lost in a failover", COUNT, "<=0", is_over_time=True, is_simulated=True),
    "failover.recovery": TargetMetric(
        "Time to recover", MILLISECONDS, "<60s", is_observed=True, is_over_time=True, is_simulated=True
    ),
    "missed": TargetMetric(
        "Time missing targets", MILLISECONDS, "<60s", is_observed=True, is_over_time=True, allows_misses=True
    ),
    "shed": TargetMetric("Shed requests", SHARE, "<1%", is_over_time=True),
    "degraded": TargetMetric("Degraded requests", SHARE, "<5%", is_over_time=True),
    "cost.idle": TargetMetric(
        "Idle cost a month", USD, "<2000usd", is_observed=True, is_over_time=True, is_simulated=True
    ),
}

LATENCIES: tuple[str, ...] = tuple(name for name, metric in METRICS.items() if metric.latency_ms)
THROUGHPUTS: tuple[str, ...] = tuple(name for name, metric in METRICS.items() if metric.counts)
MISS_ALLOWANCES: tuple[str, ...] = tuple(name for name, metric in METRICS.items() if metric.allows_misses)
_DISTRIBUTIONS = (*LATENCIES, "cost")
_SINGLE_FIGURES = tuple(name for name in METRICS if name not in _DISTRIBUTIONS)
_FIRST_WORDS = list(dict.fromkeys(name.partition(".")[0] for name in METRICS))
_STATISTICS_HELP = "mean, max, a percentile such as p95 or p999, or a trimmed mean such as tm99"


class Statistic(Enum):
    """What a target takes of a distribution. `OTHER` is for a metric that is a single figure."""

    PERCENTILE = auto()
    MEAN = auto()  # trimmed, where the target's share is below 1
    MAX = auto()
    OTHER = auto()


class Target(NamedTuple):
    """One SLO: a limit on a figure. The comments give the fields of `chat:task.e2e.p95<2s`."""

    text: str  # task.e2e.p95<2s
    name: str  # e2e.p95
    statistic: Statistic
    share: float  # 0.95
    sign: str  # <
    limit: float  # 2000.0
    unit: MetricUnit
    scope: str | None = None  # task
    segment: str | None = None  # chat

    @classmethod
    def parse(cls, text: str) -> "Target":
        """Reads a target, or raises an `InputError` that says how to write it."""
        segment, _, limit = text.replace("≤", "<=").replace("≥", ">=").rpartition(":")
        scope, _, rest = limit.strip().lower().partition(".")
        try:
            if scope in SCOPES and rest:
                target = _parse_scoped_limit(scope, limit.strip()[-len(rest) :])
            else:
                target = _parse_limit(limit)
        except InputError as error:
            raise InputError(f"target {text[:80]!r}: {error}") from None
        return target._replace(segment=segment.strip() or None)

    @classmethod
    def from_figure(cls, figure: str, value: str | None = None) -> "Target":
        """Makes a target of a figure such as `ttft.p95`, with the sign that suits it and `value` or any limit."""
        name = figure.rpartition(":")[2].strip().lower()
        if re.search("[<>=]", name):
            raise InputError(f"expected a figure without a limit, such as ttft.p95, not {figure[:60]!r}")
        if name.endswith("errors"):
            example = METRICS["errors"].example
        elif name in _SINGLE_FIGURES:
            example = METRICS[name].example
        elif name.startswith("cost") or ".cost" in name:
            example = "<1usd"
        else:
            example = "<1s"
        return cls.parse(f"{figure}{example[0]}={value or example.lstrip('<>=')}")

    @property
    def metric(self) -> str:
        """The first word of the name, such as `e2e` or `cost`."""
        return self.name.partition(".")[0]

    @property
    def definition(self) -> TargetMetric:
        """The metric's entry in `METRICS`."""
        return METRICS.get(self.name) or METRICS[self.metric]

    @property
    def full_text(self) -> str:
        """The target's text with its segment."""
        return self.text if self.segment is None else f"{self.segment}:{self.text}"

    @property
    def figure(self) -> str:
        """What the target is about, without its limit: `chat:task.e2e.p95`."""
        name = f"{self.scope}.{self.name}" if self.scope else self.name
        return f"{self.segment}:{name}" if self.segment else name

    @property
    def is_for_tenant(self) -> bool:
        """Whether the target is about one tenant."""
        return self.segment is not None and self.segment.startswith(TENANT_PREFIX)

    @property
    def is_latency_or_errors(self) -> bool:
        """Whether the target limits the latency or the error rate of the load's requests."""
        return (self.metric in LATENCIES or self.name == "errors") and self.scope != "cold"

    @property
    def is_call_latency(self) -> bool:
        """Whether the target limits a latency of single calls. These are the targets that define goodput."""
        return self.metric in LATENCIES and self.scope is None

    @property
    def is_throughput(self) -> bool:
        """Whether the target is on requests or tokens a second. Goodput is not, since the other targets define it."""
        return self.definition.counts is not None

    def is_met_by(self, value: float) -> bool:
        """Returns whether a value meets the limit. Both are rounded, so that a sum's last bit cannot decide."""
        value = float(f"{value:.12g}")
        limit = float(f"{self.limit:.12g}")
        if value == limit:
            return "=" in self.sign
        return value < limit if "<" in self.sign else value > limit

    def format_value(self, value: float, digits: int) -> str:
        """Formats a value in the target's unit. A rate is shown for the period that the limit was written in."""
        if self.unit is not PER_SECOND:
            return self.unit.format_value(value, digits)
        period = self.text.rpartition("/")[2].strip().lower()
        return f"{self.unit.format_value(value * units.SECONDS_IN[period], digits)}/{period}"


def select_targets(targets: Sequence[Target], segment: str | None) -> list[Target]:
    """Returns the targets that apply to a segment, to a tenant, or for None to the whole run.

    The run's latency and error targets hold in every segment too, unless the segment overrides that figure. The whole
    run is then not judged on it, since its requests have different limits. A tenant inherits nothing.
    """
    if segment is not None and segment.startswith(TENANT_PREFIX):
        return [target for target in targets if target.segment == segment]
    run_targets = [target for target in targets if target.segment is None]
    inherited = [target for target in run_targets if target.is_latency_or_errors or target.name in MISS_ALLOWANCES]
    overrides = [target for target in targets if target.segment is not None and not target.is_for_tenant]
    if segment is not None:
        overrides = [target for target in overrides if target.segment == segment]
    overridden_figures = {(target.scope, target.name) for target in overrides}
    kept = [target for target in inherited if (target.scope, target.name) not in overridden_figures]
    if segment is None:
        return [target for target in run_targets if target in kept or target not in inherited]
    return kept + overrides


def check_segments(targets: Iterable[Target], segments: Sequence[str], tenants: Iterable[str] = ()) -> None:
    """Raises an `InputError` if a target names a segment or a tenant that the run does not have."""
    tenant_names = [TENANT_PREFIX + name for name in tenants]
    for target in targets:
        names = tenant_names if target.is_for_tenant else segments
        if target.segment is None or target.segment in names:
            continue
        kind = "tenant" if target.is_for_tenant else "segment"
        fix = suggestion(target.segment, names)[:300] if names else "this run has none"
        raise InputError(f"target {target.full_text[:80]!r}: there is no such {kind}; {fix}")


class TargetPreset(NamedTuple):
    """First targets for one kind of service. They are a starting point, and no standard."""

    targets: tuple[str, ...]
    burst: str  # added only to a simulated load, never to one that a real server gets

    def with_overrides(self, overrides: list[Target]) -> list[Target]:
        """Returns the preset's targets, with the user's in place of any on the same figure."""
        overridden_figures = {target.figure for target in overrides}
        defaults = [Target.parse(text) for text in self.targets]
        return [target for target in defaults if target.figure not in overridden_figures] + overrides


PRESETS: dict[str, TargetPreset] = {
    "free-chat": TargetPreset(
        targets=("ttft.p95<3s", "tpot.p95<100ms", "errors<2%", "cost.mean<0.002usd", "burst.degraded<60s"),
        burst="5x for 2m",
    ),
    "paid-research": TargetPreset(
        targets=("ttft.p95<5s", "e2e.p95<2m", "errors<0.5%", "cost.mean<0.25usd", "burst.degraded<10s"),
        burst="3x for 2m",
    ),
    "reference": TargetPreset(
        targets=("ttft.p50<500ms", "ttft.p95<1.5s", "cost.mean<0.02usd", "burst.degraded<30s"),
        burst="10x for 60s",
    ),
}


def _parse_scoped_limit(scope: str, text: str) -> Target:
    """Reads what follows `task.`, `turn.` or `cold.`."""
    if re.match(r"(p\d|tm\d|mean|max)", text):
        raise InputError(f"say which metric is meant, as in {scope}.e2e.{text}")
    target = _parse_limit(text)
    if not target.definition.has_scopes:
        names = ", ".join(name for name in _DISTRIBUTIONS if METRICS[name].has_scopes)
        raise InputError(f"after {scope}. come errors, or a statistic of {names}")
    return target._replace(text=f"{scope}.{target.text}", scope=scope)


def _parse_limit(text: str) -> Target:
    """Reads a target that has no segment and no scope."""
    match = re.fullmatch(r"\s*([\w.]+)\s*([<>]=?)\s*([^<>=]+?)\s*", text)
    if not match:
        raise InputError(
            "expected one limit, such as 'ttft.p95<1.5s'; in a shell, put it in quotes, or < will read a file"
        )
    name, sign, value = match.groups()
    name = name.lower()
    first_word, _, statistic_name = name.partition(".")
    if first_word not in _FIRST_WORDS:
        raise InputError(f"{first_word!r} is not a metric; {suggestion(first_word, _FIRST_WORDS)}")

    if name in _SINGLE_FIGURES:
        metric = METRICS[name]
        statistic = Statistic.OTHER
        share = 1.0
    elif first_word not in _DISTRIBUTIONS:
        raise InputError(f"use {' or '.join(known for known in _SINGLE_FIGURES if known.startswith(first_word))}")
    elif not statistic_name:
        raise InputError(f"say which statistic is meant, as in {first_word}.p95{sign}{value}; use {_STATISTICS_HELP}")
    else:
        metric = METRICS[first_word]
        statistic, share = _parse_statistic(statistic_name, first_word)

    unit = _goodput_unit(value) if name == "goodput" else metric.unit
    if sign[0] != metric.example[0]:
        direction = "an upper" if metric.example[0] == "<" else "a lower"
        raise InputError(f"{name} takes {direction} limit, as in {name}{metric.example}")
    limit = unit.parse(value)
    if sign == "<" and limit == 0:
        raise InputError(f"nothing is below 0; write {name}<=0")
    return Target(f"{name}{sign}{value}", name, statistic, share, sign, limit, unit)


def _goodput_unit(value: str) -> MetricUnit:
    if value.endswith("%"):
        return SHARE
    if "/" not in value:
        raise InputError("goodput is a rate or a share of the requests, as in goodput>20/s or goodput>95%")
    return PER_SECOND


def _parse_statistic(text: str, metric: str) -> tuple[Statistic, float]:
    """Returns the statistic and its share: `p999` is the percentile at 0.999, and `tm90` the mean of the lowest 0.9."""
    if text in ("mean", "max"):
        return Statistic[text.upper()], 1.0
    match = re.fullmatch(r"(p|tm)(?:(\d\d?(?:\.\d{1,4})?)|99(\d{1,4}))", text, re.ASCII)
    if match:
        percent = float(match[2] or f"99.{match[3]}")
        if percent:
            statistic = Statistic.PERCENTILE if match[1] == "p" else Statistic.MEAN
            return statistic, round(percent / 100, 8)
    other_choices = ", total, month or idle" if metric == "cost" else ""
    raise InputError(f"{text!r} is not a statistic; use {_STATISTICS_HELP}{other_choices}")


_ADMISSION_LATENCIES = ("ttft", "first_answer", "e2e", "tpot", "itl")  # those that `tightest_limits` has a limit for
_DEFAULT_MISS_SHARE = 0.05
_BEFORE_REASONING = 0.25  # the share of a first answer's time that may pass before any output


def limits_latency(target: Target) -> bool:
    """Says whether admission control holds requests to a target."""
    return target.scope is None and (target.metric in _ADMISSION_LATENCIES or _is_goodput(target))


def tightest_limits(targets: Sequence[Target], segments: Collection[str]) -> "LatencyLimits":
    """Returns the limits on a request in these segments, whose targets replace the general ones on the same metric."""
    from trilemma.policy.admission import LatencyLimits

    on_latency = [target for target in targets if limits_latency(target)]
    applying = [target for target in on_latency if target.segment in segments]
    replaced = {target.metric for target in applying}
    applying += [target for target in on_latency if target.segment is None and target.metric not in replaced]
    ttft_s = _tightest_s(applying, "ttft")
    if first_answer_s := _tightest_s(applying, "first_answer"):
        ttft_s = min(ttft_s or math.inf, _BEFORE_REASONING * first_answer_s)
    return LatencyLimits(
        ttft_s=ttft_s,
        e2e_s=_tightest_s(applying, "e2e"),
        tpot_s=_tightest_s(applying, "tpot"),
        itl_s=_tightest_s(applying, "itl"),
        miss_share=min(map(_miss_share, applying), default=_DEFAULT_MISS_SHARE),
    )


def _tightest_s(targets: Sequence[Target], metric: str) -> float | None:
    return min((target.limit / 1000 for target in targets if target.metric == metric and target.limit), default=None)


def _miss_share(target: Target) -> float:
    """Returns the share of requests that may miss a target, which is at most that of a p95 target."""
    if _is_goodput(target):
        return min(_DEFAULT_MISS_SHARE, 1 - target.limit)
    if target.statistic is Statistic.MEAN and target.share == 1:
        return _DEFAULT_MISS_SHARE
    return min(_DEFAULT_MISS_SHARE, 1 - target.share)


def _is_goodput(target: Target) -> bool:
    """Says whether a target is on goodput as a share of the requests."""
    return target.metric == "goodput" and target.unit is SHARE
