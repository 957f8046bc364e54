"""The settings of a simulated fleet or deployment, and of the searches over them.

The first part parses their small languages: start-up phases, paces, schedules, outages and techniques.
"""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from trilemma import units
from trilemma.config import values
from trilemma.config.loading import NamedOverrides
from trilemma.config.schema import Option, Overrides, Section, Settings, select_fields
from trilemma.config.values import (
    CommaList,
    Count,
    Number,
    Quantity,
    Scope,
    TimeSyntax,
    ValueSource,
    ValueType,
    whole_seconds,
)
from trilemma.errors import InputError
from trilemma.loadgen.settings import RunSettings
from trilemma.policy.autoscaling import DAY_S, ScalingPolicy, ScheduledMinimum
from trilemma.policy.backends import MAX_REPLICAS, Balancer
from trilemma.policy.overload import DegradationStep
from trilemma.policy.settings import NONZERO_SHARE, PARTIAL_SHARE, TOKEN_COUNT, LadderSettings, parse_unbounded_share
from trilemma.twin.settings import Batching
from trilemma.workload.distributions import PauseDistribution
from trilemma.workload.settings import PAUSE, ShareOrWeight

Slots = int | Literal["adaptive"]

_MAX_STARTUP_PHASES = 20
_NONZERO_REPLICAS = Count(1, MAX_REPLICAS)
_FACTOR = Number("X", units.parse_factor, 0.05, 100, "a factor from 0.05 to 100")
_OUTAGE = re.compile(
    r"(?:(?P<replicas>\d+) replicas?(?: of (?P<pool>.+?))?|(?P<what>pool|region) (?P<name>.+?))"
    r" at (?P<at>\S+)(?: for (?P<length>\S+))?"
)


class _TechniqueSyntax(NamedTuple):
    """The figures that a technique takes, and those of which it needs one."""

    figures: dict[str, ValueType[Any]]
    needs_one_of: tuple[str, ...] = ()


_MEASURED: dict[str, ValueType[Any]] = {"twin": values.PATH, "price": values.USD_PER_HOUR}
TECHNIQUES = {
    "prompt-cache": _TechniqueSyntax(
        {"hit": PARTIAL_SHARE, "prefix": PARTIAL_SHARE, "discount": values.SHARE}, ("hit",)
    ),
    "speculative": _TechniqueSyntax(
        {"acceptance": values.SHARE, "draft-tokens": Count(1, 64), "draft-cost": values.SHARE, **_MEASURED}
    ),
    "continuous-batching": _TechniqueSyntax(
        {"batching": values.enum_choice("KIND", Batching), "sequences": Count(1, 10**6), **_MEASURED}
    ),
    "quantization": _TechniqueSyntax({"speedup": _FACTOR, "prefill-speedup": _FACTOR, "memory": _FACTOR, **_MEASURED}),
    "shorter-outputs": _TechniqueSyntax({"by": PARTIAL_SHARE, "cap": TOKEN_COUNT}, ("by", "cap")),
    "small-model": _TechniqueSyntax({"share": NONZERO_SHARE}, ("share",)),
    "hardware": _TechniqueSyntax(_MEASURED, ("twin",)),
}


class StatedTechnique(NamedTuple):
    """A technique as the user wrote it."""

    text: str
    name: str
    figures: dict[str, Any]


class StatedOutage(NamedTuple):
    """An outage as the user wrote it. `what` is replicas, pool or region."""

    text: str
    what: str
    name: str | None
    replicas: int | None
    at_s: float
    for_s: float | None


class VariedSetting(NamedTuple):
    """A setting that `frontier` varies, and its values. `owner` is a pool or a tier, if one was named."""

    owner: str | None
    name: str
    texts: list[str]


class _StartupType(ValueType[dict[str, float]]):
    """One start-up time, or a table of named phases."""

    def read(self, value: object, source: ValueSource) -> dict[str, float]:
        """Returns the seconds that each phase takes."""
        if isinstance(value, Mapping):
            return CommaList(self.metavar, self.parse).read(value, source)
        return TimeSyntax(self.parse).read(value, source)


class _TechniqueType(ValueType[StatedTechnique]):
    """A technique. The path of its twin counts from the folder of its source."""

    def read(self, value: object, source: ValueSource) -> StatedTechnique:
        """Returns the technique."""
        technique = super().read(value, source)
        if "twin" in technique.figures:
            technique.figures["twin"] = Path(source.folder, technique.figures["twin"])
        return technique


class _VariedType(ValueType[VariedSetting]):
    """SETTING=A,B,... or a table of lists, in which a pool or a tier may have a table of its own."""

    def read_many(self, value: object, source: ValueSource) -> list[VariedSetting]:
        """Returns each varied setting."""
        if not isinstance(value, Mapping):
            return super().read_many(value, source)
        varied = []
        for key, choices in value.items():
            if isinstance(choices, Mapping):
                varied += [self._read_choices(f"{key}.{name}", inner) for name, inner in choices.items()]
            else:
                varied.append(self._read_choices(key, choices))
        return varied

    def _read_choices(self, name: str, choices: object) -> VariedSetting:
        listed = choices if isinstance(choices, list) else [choices]
        return self.parse(f"{name}={','.join(map(values.as_text, listed))}")


def parse_startup(text: str) -> dict[str, float]:
    """Parses `2m` or `image=40s,model-load=1m` into the seconds of each phase."""
    parts = text.split(",")
    phases = {}
    for part in parts:
        name, _, duration = part.rpartition("=")
        phases[values.parse_name(name.strip()[:40] or "start-up")] = values.DELAY.parse(duration)
    if len(phases) < len(parts) or len(parts) > _MAX_STARTUP_PHASES:
        raise InputError("expected a time, or up to 20 phases with names of their own: image=40s,model-load=1m")
    return phases


def parse_slots(text: str) -> Slots:
    """Parses a count, or `adaptive`."""
    if text == "adaptive":
        return "adaptive"
    try:
        return Count(1, 10**6).parse(text)
    except InputError:
        raise InputError(f"expected a number from 1 to 1,000,000, or adaptive, not {text[:60]!r}") from None


def parse_scale_target(text: str) -> ShareOrWeight:
    """Parses a share, a count, or a rate such as `12/s`."""
    return ShareOrWeight.parse(text.strip().removesuffix("/s"))


def parse_pace(text: str) -> ScalingPolicy:
    """Parses an autoscaler's limit on change, such as `100% or 4 every 15s`."""
    amounts, _, period = text.partition(" every ")
    words = [word.strip() for word in amounts.split(" or ")]
    shares = [word for word in words if "%" in word]
    counts = [word for word in words if "%" not in word]
    if not period or len(shares) > 1 or len(counts) > 1:
        raise InputError(f"expected a pace such as '100% or 4 every 15s' or '1 every 60s', not {text[:60]!r}")
    share = 0.0
    if shares:
        share = max(0.01, round(parse_unbounded_share(shares[0]), 2))  # Kubernetes takes whole percentages
    replicas = _NONZERO_REPLICAS.parse(counts[0]) if counts else 0
    return ScalingPolicy(replicas, share, values.whole_seconds(1, 1800).parse(period))


def parse_time_of_day(text: str) -> float:
    """Parses HH:MM or HH:MM:SS into seconds after midnight."""
    match = re.fullmatch(r"\s*(\d\d?):([0-5]\d)(?::([0-5]\d))?\s*", text)
    if match:
        seconds = int(match[1]) * 3600 + int(match[2]) * 60 + int(match[3] or 0)
        if seconds <= DAY_S:
            return seconds
    raise InputError(f"expected a time of day such as 08:30, not {text[:60]!r}")


def parse_shift(text: str) -> ScheduledMinimum:
    """Parses one entry of a schedule, such as `8 from 08:00 to 18:00`."""
    match = re.fullmatch(r"\s*(\S+)\s+from\s+(\S+)\s+to\s+(\S+)\s*", text)
    if not match:
        raise InputError(f"expected replicas and times of day, such as '8 from 08:00 to 18:00', not {text[:60]!r}")
    shift = ScheduledMinimum(
        _NONZERO_REPLICAS.parse(match[1]), parse_time_of_day(match[2]), parse_time_of_day(match[3])
    )
    if shift.from_s == shift.to_s:
        raise InputError(f"{text[:60]!r} ends when it begins")
    return shift


def parse_outage(text: str) -> StatedOutage:
    """Parses an outage of some replicas, of a pool or of a region."""
    text = " ".join(text[:300].split())
    match = _OUTAGE.fullmatch(text)
    if not match:
        examples = "'1 replica at 2m', '2 replicas of NAME at 2m', 'pool NAME at 2m for 5m' or 'region NAME at 2m'"
        raise InputError(f"expected {examples}, not {text[:60]!r}")
    return StatedOutage(
        text=text,
        what=match["what"] or "replicas",
        name=match["pool"] or match["name"],
        replicas=_NONZERO_REPLICAS.parse(match["replicas"]) if match["replicas"] else None,
        at_s=values.DELAY.parse(match["at"]),
        for_s=values.DELAY.parse(match["length"]) if match["length"] else None,
    )


def parse_technique(text: str) -> StatedTechnique:
    """Parses a technique's name and its figures, such as `prompt-cache hit=40%`."""
    try:
        name, *words = shlex.split(text) or [""]
    except ValueError:
        raise InputError(f"{text[:60]!r} has a quote that never ends") from None
    name = values.parse_choice(name.replace("_", "-"), TECHNIQUES)
    syntax = TECHNIQUES[name]
    figures = {}
    shown_words = [name]
    for word in words:
        key, _, value = word.partition("=")
        try:
            value_type = syntax.figures[values.parse_choice(key.replace("_", "-"), syntax.figures)]
            figures[key.replace("-", "_")] = value_type.parse(value)
        except InputError as error:
            raise InputError(f"{name}: {key[:40]}: {error}") from None
        shown_words.append(f"twin={figures['twin'].name}" if key == "twin" else word)
    if syntax.needs_one_of and not any(key in figures for key in syntax.needs_one_of):
        raise InputError(f"{name} needs {' or '.join(f'{key}=' for key in syntax.needs_one_of)}")
    modelled = set(figures) - set(_MEASURED)
    if "twin" in figures and modelled:
        raise InputError(f"{name}: twin= holds its whole effect, so leave out {min(modelled)}=")
    return StatedTechnique(values.parse_name(" ".join(shown_words)[:200]), name, figures)


def parse_varied(text: str) -> VariedSetting:
    """Parses `SETTING=A,B,...` or `POOL.SETTING=A,B,...`."""
    name, _, choices = text.partition("=")
    owner, _, key = name.strip().rpartition(".")
    texts = list(dict.fromkeys(choice.strip() for choice in choices.split(",")))
    if not key or not all(texts):
        raise InputError(f"expected a setting and its values, such as min-replicas=1,2,4, not {text[:60]!r}")
    return VariedSetting(owner or None, key, texts)


_PER_POOL_OR_TIER = Scope.RUN | Scope.POOL | Scope.TIER
_REPLICA_COUNT = Count(0, MAX_REPLICAS)
_PACE = ValueType("PACE", parse_pace)
_TECHNIQUE = _TechniqueType("'NAME KEY=VALUE ...'", parse_technique)
_TOKEN_WEIGHT = Number("X", units.parse_factor, 0, 1e4, "a weight from 0 to 10k")


def _parse_rate_with_unit(text: str) -> float:
    return units.parse_rate(text, unit_required=True)


def _parse_skipping_step(text: str) -> DegradationStep:
    return DegradationStep(values.parse_choice(text, ("no-reranking", "no-tools")))


_QUOTA = Quantity("RATE", _parse_rate_with_unit, 1e-5, 1e12, "a rate above 0, such as 500/min")


class FleetSettings(Settings, frozen=True):
    """The replicas of a fleet, a pool or a tier. Their number and price are in `BillSettings`."""

    section = Section("fleet", "the fleet", scopes=_PER_POOL_OR_TIER)

    balancer: Annotated[
        Balancer,
        Option(
            values.enum_choice("RULE", Balancer),
            f"How the replicas share the load: {', '.join(Balancer)}.",
            scopes=Scope.RUN | Scope.POOL,
        ),
    ] = Balancer.ROUND_ROBIN
    headroom: Annotated[float, Option(values.SHARE, "The capacity to add to the bare minimum.", scopes=Scope.RUN)] = 0.2
    spares: Annotated[
        int, Option(_REPLICA_COUNT, "The replicas to add after the headroom, in case some fail.", scopes=Scope.RUN)
    ] = 1
    startup: Annotated[
        dict[str, float],
        Option(
            _StartupType("TIME", parse_startup),
            "How long a new replica takes to become ready, or its phases, such as image=40s,model-load=1m.",
            default="2m",
            example={"image": "40s", "driver": "10s", "model-load": "60s", "warm-up": "10s"},
        ),
    ] = msgspec.field(default_factory=lambda: {"start-up": 120.0})
    slots: Annotated[
        Slots | None,
        Option(
            ValueType("N", parse_slots),
            "The most requests that one replica is sent at once, or adaptive for the limit that `serve` learns.",
            default="no limit, but with an overflow pool, a queue or a ladder, what it serves within the targets",
            example=32,
        ),
    ] = None
    warm_pool: Annotated[int, Option(_REPLICA_COUNT, "The number of replicas that stand by, started but asleep.")] = 0
    warm_start_s: Annotated[
        float | None,
        Option(
            values.DELAY,
            "How long a warm replica takes to become ready.",
            default="the start-up phase warm-up, else 10s",
            example="10s",
        ),
    ] = None
    price_warm_hour: Annotated[
        float | None,
        Option(values.USD_PER_HOUR, "What a warm replica costs an hour.", default="as much as any other", example=0.5),
    ] = None

    @property
    def fixed_slots(self) -> int | None:
        """The slots, if they were given as a number."""
        return self.slots if isinstance(self.slots, int) else None


class AutoscaleSettings(Settings, frozen=True):
    """How a fleet, a pool or a tier scales. The defaults are those of a Kubernetes HPA."""

    section = Section("autoscale", "autoscaling", scopes=_PER_POOL_OR_TIER)

    rule: Annotated[
        str | None,
        Option(
            values.choice("RULE", "none", "reactive", "predictive", "scheduled"),
            "The kind of autoscaler: none, reactive, predictive or scheduled.",
            name="autoscale",
            default="reactive if any setting of autoscaling is given",
            example="reactive",
        ),
    ] = None
    min_replicas: Annotated[int, Option(_REPLICA_COUNT, "The fewest replicas. With 0, it scales to zero.")] = 1
    max_replicas: Annotated[
        int | None, Option(Count(1, MAX_REPLICAS), "The most replicas.", default="what the peak needs", example=20)
    ] = None
    scale_on: Annotated[
        str,
        Option(
            values.choice("SIGNAL", "in-flight", "rate"),
            "The signal to scale on: in-flight (running and queued requests) or rate (arrivals a second).",
        ),
    ] = "in-flight"
    scale_target: Annotated[
        ShareOrWeight,
        Option(
            ValueType("N|SHARE", parse_scale_target),
            "The signal's target for one replica, or a share of the load that a replica serves within the SLO.",
            default="70%",
        ),
    ] = ShareOrWeight(0.7, is_percentage=True)
    average_over_s: Annotated[int, Option(whole_seconds(1, 3600), "The signal is averaged over this long.")] = 30
    sync_period_s: Annotated[int, Option(whole_seconds(1, 3600), "How often the autoscaler decides.")] = 15
    tolerance: Annotated[float, Option(values.SHARE, "The autoscaler ignores a signal this near its target.")] = 0.1
    scale_up: Annotated[
        ScalingPolicy, Option(_PACE, "How fast the autoscaler may add replicas.", default="100% or 4 every 15s")
    ] = ScalingPolicy(replicas=4, share=1.0, period_s=15)
    scale_down: Annotated[
        ScalingPolicy, Option(_PACE, "How fast the autoscaler may remove replicas.", default="100% every 15s")
    ] = ScalingPolicy(replicas=0, share=1.0, period_s=15)
    scale_up_window_s: Annotated[
        int, Option(whole_seconds(0, 3600), "The autoscaler adds only the replicas that it has wanted for this long.")
    ] = 0
    scale_down_window_s: Annotated[
        int,
        Option(whole_seconds(0, 3600), "The autoscaler keeps the most replicas that it has wanted within this long."),
    ] = 300
    zero_after_s: Annotated[
        int,
        Option(whole_seconds(1, 86_400), "With a minimum of 0, the idle time after which the last replica is removed."),
    ] = 300
    trend_over_s: Annotated[
        int, Option(whole_seconds(2, 3600), "A predictive autoscaler fits its trend to this much of the past.")
    ] = 300
    look_ahead_s: Annotated[
        int | None,
        Option(
            whole_seconds(1, 86_400),
            "How far ahead a predictive autoscaler reads its trend.",
            default="the start-up time and one sync period",
            example="2m",
        ),
    ] = None
    schedule: Annotated[
        tuple[ScheduledMinimum, ...],
        Option(
            ValueType("'N from HH:MM to HH:MM'", parse_shift),
            "Keep at least this many replicas between these times of every day.",
            example=["8 from 08:00 to 18:00"],
            repeated=True,
        ),
    ] = ()
    starts_at_s: Annotated[
        float,
        Option(
            ValueType("HH:MM", parse_time_of_day),
            "The time of day at which the load starts.",
            default="00:00",
            scopes=Scope.RUN | Scope.POOL,  # a pool may state it, but only the run's value counts
        ),
    ] = 0


class SimulatedQueueSettings(Settings, frozen=True):
    """The queue in front of a simulated deployment."""

    section = Section("admission", "queueing and shedding")

    queue_size: Annotated[
        int | None,
        Option(
            Count(0, 10**7),
            "The most requests that may wait for a slot. Others are shed, the lowest priority first.",
            example=200,
        ),
    ] = None
    max_wait_s: Annotated[
        float | None, Option(values.DURATION, "Shed a request that has waited this long.", example="2s")
    ] = None


class FailureSettings(Settings, frozen=True):
    """The outages in a simulation, and what the deployment does about them."""

    section = Section("failures", "failures")

    outages: Annotated[
        tuple[StatedOutage, ...],
        Option(
            ValueType("OUTAGE", parse_outage),
            "Simulate an outage, such as '1 replica at 2m', 'pool NAME at 2m for 5m' or 'region NAME at 2m'.",
            flag="--outage",
            example=["1 replica at 2m"],
            repeated=True,
        ),
    ] = ()
    detect_after_s: Annotated[float, Option(values.DELAY, "How long health checks take to notice an outage.")] = 10.0
    failover: Annotated[bool, Option(values.SWITCH, "Retry a lost request elsewhere if it had no output yet.")] = True


class TechniqueSettings(Settings, frozen=True):
    """Optimizations whose effect is simulated."""

    section = Section("techniques", "techniques and what-ifs")

    use: Annotated[
        tuple[StatedTechnique, ...],
        Option(
            _TECHNIQUE,
            f"Simulate with this technique in use: {', '.join(TECHNIQUES)}.",
            name="techniques",
            flag="--technique",
            example=["prompt-cache hit=40%"],
            repeated=True,
        ),
    ] = ()
    what_if: Annotated[
        tuple[StatedTechnique, ...],
        Option(
            _TECHNIQUE,
            "Show what this technique would change, beside the result without it.",
            example=["speculative acceptance=70%", "shorter-outputs by=30%"],
            repeated=True,
        ),
    ] = ()


class FrontierSettings(Settings, frozen=True):
    """What `frontier` searches."""

    section = Section("frontier", "the search")

    vary: Annotated[
        tuple[VariedSetting, ...],
        Option(
            _VariedType("SETTING=A,B,...", parse_varied),
            "Search only these values, such as min-replicas=1,2,4, POOL.slots=16,32, POOL=on,off or ladder=on,off.",
            example={"min_replicas": [1, 2, 4]},
            repeated=True,
        ),
    ] = ()
    max_candidates: Annotated[int, Option(Count(1, 100_000), "Refuse a search with more candidates than this.")] = 1000


class AutoscalerExportSettings(Settings, frozen=True):
    """What an exported autoscaler refers to."""

    section = Section("export", "the exported autoscaler", prefix="export_")

    name: Annotated[
        str | None,
        Option(
            values.NAME,
            "The workload that an exported autoscaler scales.",
            default="the pool's name",
            example="my-model",
        ),
    ] = None
    query: Annotated[
        str | None,
        Option(
            ValueType("PROMQL", values.parse_name),
            "The query for an exported autoscaler's signal, as a total over the pool.",
            default="one over vLLM's metrics",
            example="sum(my_requests_in_flight)",
        ),
    ] = None
    prometheus: Annotated[
        str, Option(ValueType("URL", values.parse_name), "The Prometheus server to which KEDA sends that query.")
    ] = "http://prometheus:9090"


class QuotaSettings(Settings, frozen=True):
    """The provisioned units of a managed API."""

    section = Section("quota", "a managed API, without a twin")

    unit_tokens: Annotated[
        float | None,
        Option(
            Quantity("RATE", _parse_rate_with_unit, 1e-3, 1e12, "tokens a minute above 0, such as 3400/min"),
            "The input tokens that one provisioned unit gives, such as 3400/min.",
            example="3400/min",
        ),
    ] = None
    output_weight: Annotated[float, Option(_TOKEN_WEIGHT, "An output token counts as this many input tokens.")] = 1.0
    cached_share: Annotated[float, Option(values.SHARE, "The share of the input that is read from a cache.")] = 0.0
    cached_weight: Annotated[float, Option(_TOKEN_WEIGHT, "A cached token counts as this many input tokens.")] = 0.0
    min_units: Annotated[int, Option(Count(1, 10**9), "The fewest units that the provider sells.")] = 1
    unit_step: Annotated[int, Option(Count(1, 10**9), "Units are sold in multiples of this.")] = 1
    price_unit_hour: Annotated[float | None, Option(values.USD_PER_HOUR, "What a unit costs an hour.", example=1)] = (
        None
    )

    def validate(self) -> None:
        """Refuses the terms of units without the size of a unit."""
        terms = select_fields(QuotaSettings, without=[QuotaSettings.cached_share])
        self.require(terms, needs=[QuotaSettings.unit_tokens])


class SimulatedPoolSettings(Settings, frozen=True):
    """What only a pool of a simulated deployment can set."""

    section = Section(scopes=Scope.POOL)

    kind: Annotated[
        str,
        Option(
            values.choice("KIND", "replicas", "serverless", "api"),
            "What the pool is: replicas that you run, serverless instances, or a hosted api.",
        ),
    ] = "replicas"
    twin: Annotated[
        Path | None, Option(values.PATH, "The twin of one of the pool's replicas.", default="the command's twin")
    ] = None
    rank: Annotated[
        int | None,
        Option(
            Count(1, 100),
            "Requests go to the lowest rank that has free capacity.",
            default="1 for replicas, and then the other pools in the order listed",
        ),
    ] = None
    small: Annotated[
        bool, Option(values.SWITCH, "The pool serves the smaller model, only for the ladder or a what-if.")
    ] = False
    region: Annotated[str | None, Option(values.NAME, "The pool's region, which an outage may name.")] = None
    ttft: Annotated[
        PauseDistribution | None, Option(PAUSE, "A fixed TTFT, or a range, in place of a twin. It is not for replicas.")
    ] = None
    tpot_s: Annotated[
        float | None, Option(values.DURATION, "A fixed TPOT, in place of a twin. It is not for replicas.")
    ] = None
    quota_requests: Annotated[float | None, Option(_QUOTA, "An API's rate limit in requests, such as 500/min.")] = None
    quota_tokens: Annotated[float | None, Option(_QUOTA, "An API's rate limit in tokens, such as 2M/min.")] = None
    quota_window_s: Annotated[
        float, Option(values.DURATION, "The window over which an API's rate limits are counted.")
    ] = 60.0
    refusal_time_s: Annotated[float, Option(values.DELAY, "How long the API takes to answer with a 429.")] = 0.05
    cold_start_s: Annotated[float, Option(values.DELAY, "How long a serverless instance takes to start.")] = 30.0
    keep_warm_s: Annotated[float, Option(values.DELAY, "How long an idle serverless instance is kept.")] = 300.0


class SimulatedTierSettings(Settings, frozen=True):
    """What only a tier can set. A tier is a service that a request passes before the model."""

    section = Section(scopes=Scope.TIER)

    time: Annotated[PauseDistribution | None, Option(PAUSE, "The tier's service time, or a range.")] = None
    capacity: Annotated[
        float | None, Option(values.REQUEST_RATE, "The requests a second that one of its replicas can serve.")
    ] = None
    holds: Annotated[bool, Option(values.SWITCH, "Whether a request keeps its slot until the reply ends.")] = False
    skipped_by: Annotated[
        DegradationStep | None,
        Option(ValueType("STEP", _parse_skipping_step), "The ladder step that skips it: no-reranking or no-tools."),
    ] = None
    only_for: Annotated[
        tuple[str, ...],
        Option(
            ValueType("SEGMENT", values.parse_name),
            "Only this segment's requests pass through the tier.",
            repeated=True,
        ),
    ] = ()


class CapacitySettings(RunSettings, frozen=True):
    """All the settings of `predict`, `size` and `frontier`. Those of one pool or tier are of this type too."""

    section = Section(title="pools and tiers")

    fleet: FleetSettings = FleetSettings()
    autoscale: AutoscaleSettings = AutoscaleSettings()
    admission: SimulatedQueueSettings = SimulatedQueueSettings()
    ladder: LadderSettings = LadderSettings()
    failures: FailureSettings = FailureSettings()
    techniques: TechniqueSettings = TechniqueSettings()
    frontier: FrontierSettings = FrontierSettings()
    export: AutoscalerExportSettings = AutoscalerExportSettings()
    quota: QuotaSettings = QuotaSettings()
    pool: SimulatedPoolSettings = SimulatedPoolSettings()
    tier: SimulatedTierSettings = SimulatedTierSettings()
    pool_overrides: Annotated[
        tuple[Overrides, ...],
        Option(
            NamedOverrides(Scope.POOL),
            "A pool of capacity, in place of the one fleet, such as 'spill kind=serverless cold-start=20s'.",
            name="pools",
            flag="--pool",
            key="pools",
            repeated=True,
        ),
    ] = ()
    tier_overrides: Annotated[
        tuple[Overrides, ...],
        Option(
            NamedOverrides(Scope.TIER),
            "A service that requests pass before the model, such as 'search time=30ms capacity=200/s'.",
            name="tiers",
            flag="--tier",
            key="tiers",
            repeated=True,
        ),
    ] = ()


# The settings that describe more than a fixed fleet.
DEPLOYMENT_FIELDS = select_fields(
    FleetSettings,
    AutoscaleSettings,
    SimulatedQueueSettings,
    LadderSettings,
    FailureSettings,
    TechniqueSettings,
    CapacitySettings.pool_overrides,
    CapacitySettings.tier_overrides,
    without=[FleetSettings.balancer, FleetSettings.headroom, FleetSettings.spares],
)
