"""The settings of a simulated fleet or deployment, and of the searches over them."""

from pathlib import Path
from typing import Annotated

import msgspec

from trilemma import units
from trilemma.capacity import syntax
from trilemma.capacity.syntax import AskedOutage, AskedTechnique, Varied
from trilemma.config import values
from trilemma.config.loading import NamedOverrides
from trilemma.config.schema import Option, Overrides, Section, Settings, select_fields
from trilemma.config.values import Count, Number, Quantity, Scope, ValueType, whole_seconds
from trilemma.loadgen.settings import RunSettings
from trilemma.policy.autoscaling import ScalingPolicy, ScheduledMinimum
from trilemma.policy.backends import MAX_REPLICAS, Balancer
from trilemma.policy.overload import DegradationStep
from trilemma.policy.settings import LadderSettings
from trilemma.workload.distributions import PauseDistribution
from trilemma.workload.settings import PAUSE, ShareOrWeight

_PER_POOL_OR_TIER = Scope.RUN | Scope.POOL | Scope.TIER
_REPLICA_COUNT = Count(0, MAX_REPLICAS)
_PACE = ValueType("PACE", syntax.parse_pace)
_TECHNIQUE = syntax.TechniqueType("'NAME KEY=VALUE ...'", syntax.parse_technique)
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
            syntax.StartupType("TIME", syntax.parse_startup),
            "How long a new replica takes to become ready, or its phases, such as image=40s,model-load=1m.",
            default="2m",
            example={"image": "40s", "driver": "10s", "model-load": "60s", "warm-up": "10s"},
        ),
    ] = msgspec.field(default_factory=lambda: {"start-up": 120.0})
    slots: Annotated[
        int | None,
        Option(
            Count(1, 10**6),
            "The most requests that one replica is sent at once.",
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
            "The signal to scale on: in-flight, which includes queued requests, or the rate of arrivals.",
        ),
    ] = "in-flight"
    scale_target: Annotated[
        ShareOrWeight,
        Option(
            ValueType("N|SHARE", syntax.parse_scale_target),
            "The signal's target for one replica, or a share of the load that a replica serves within the SLO.",
            default="70%",
        ),
    ] = ShareOrWeight(0.7, is_percentage=True)
    average_over_s: Annotated[int, Option(whole_seconds(1, 3600), "The signal is averaged over this long.")] = 30
    sync_period_s: Annotated[int, Option(whole_seconds(1, 3600), "How often the autoscaler decides.")] = 15
    tolerance: Annotated[float, Option(values.SHARE, "The autoscaler ignores a signal this near its target.")] = 0.1
    scale_up: Annotated[
        ScalingPolicy, Option(_PACE, "How fast it may add replicas.", default="100% or 4 every 15s")
    ] = ScalingPolicy(replicas=4, share=1.0, period_s=15)
    scale_down: Annotated[
        ScalingPolicy, Option(_PACE, "How fast it may remove replicas.", default="100% every 15s")
    ] = ScalingPolicy(replicas=0, share=1.0, period_s=15)
    scale_up_window_s: Annotated[
        int, Option(whole_seconds(0, 3600), "It adds only the replicas that it has wanted for this long.")
    ] = 0
    scale_down_window_s: Annotated[
        int, Option(whole_seconds(0, 3600), "It keeps the most replicas that it has wanted within this long.")
    ] = 300
    zero_after_s: Annotated[
        int, Option(whole_seconds(1, 86_400), "How long it must be idle before the last replica is removed.")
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
            ValueType("'N from HH:MM to HH:MM'", syntax.parse_shift),
            "Keep at least this many replicas between these times of every day.",
            example=["8 from 08:00 to 18:00"],
            repeated=True,
        ),
    ] = ()
    starts_at_s: Annotated[
        float,
        Option(
            ValueType("HH:MM", syntax.parse_time_of_day),
            "The time of day at which the load starts.",
            default="00:00",
            scopes=Scope.RUN,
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
        tuple[AskedOutage, ...],
        Option(
            ValueType("OUTAGE", syntax.parse_outage),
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
        tuple[AskedTechnique, ...],
        Option(
            _TECHNIQUE,
            f"Simulate with this technique in use: {', '.join(syntax.TECHNIQUES)}.",
            name="techniques",
            flag="--technique",
            example=["prompt-cache hit=40%"],
            repeated=True,
        ),
    ] = ()
    what_if: Annotated[
        tuple[AskedTechnique, ...],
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
        tuple[Varied, ...],
        Option(
            syntax.VariedType("SETTING=A,B,...", syntax.parse_varied),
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
        str | None, Option(values.NAME, "The workload that it scales.", default="the pool's name", example="my-model")
    ] = None
    query: Annotated[
        str | None,
        Option(
            ValueType("PROMQL", values.parse_name),
            "The query for its signal, as a total over the pool.",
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
        str, Option(values.choice("KIND", "replicas", "serverless", "api"), "One of replicas, serverless and api.")
    ] = "replicas"
    twin: Annotated[
        Path | None, Option(values.PATH, "The twin of one of its replicas.", default="the command's twin")
    ] = None
    rank: Annotated[
        int | None,
        Option(
            Count(1, 100),
            "Requests go to the lowest rank that has room.",
            default="1 for replicas, and then the other pools in the order listed",
        ),
    ] = None
    small: Annotated[bool, Option(values.SWITCH, "Whether it serves the smaller model.")] = False
    region: Annotated[str | None, Option(values.NAME, "Its region, for outages.")] = None
    ttft: Annotated[PauseDistribution | None, Option(PAUSE, "Its TTFT, or a range, if it has no twin.")] = None
    tpot_s: Annotated[float | None, Option(values.DURATION, "Its TPOT, if it has no twin.")] = None
    quota_requests: Annotated[float | None, Option(_QUOTA, "An API's rate limit in requests, such as 500/min.")] = None
    quota_tokens: Annotated[float | None, Option(_QUOTA, "An API's rate limit in tokens, such as 2M/min.")] = None
    quota_window_s: Annotated[float, Option(values.DURATION, "The window over which those limits are counted.")] = 60.0
    refusal_time_s: Annotated[float, Option(values.DELAY, "How long the API takes to answer with a 429.")] = 0.05
    cold_start_s: Annotated[float, Option(values.DELAY, "How long a serverless instance takes to start.")] = 30.0
    keep_warm_s: Annotated[float, Option(values.DELAY, "How long an idle serverless instance is kept.")] = 300.0


class SimulatedTierSettings(Settings, frozen=True):
    """What only a tier can set. A tier is a service that a request passes before the model."""

    section = Section(scopes=Scope.TIER)

    time: Annotated[PauseDistribution | None, Option(PAUSE, "Its service time, or a range.")] = None
    capacity: Annotated[
        float | None, Option(values.REQUEST_RATE, "The requests a second that one of its replicas can serve.")
    ] = None
    holds: Annotated[bool, Option(values.SWITCH, "Whether a request keeps its slot until the reply ends.")] = False
    skipped_by: Annotated[
        DegradationStep | None,
        Option(ValueType("STEP", _parse_skipping_step), "The ladder step that skips it: no-reranking or no-tools."),
    ] = None
    only_for: Annotated[
        tuple[str, ...], Option(ValueType("SEGMENT", values.parse_name), "Only this segment passes it.", repeated=True)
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
