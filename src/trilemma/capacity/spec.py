"""Describes a deployment, and the techniques that change one. Times are in seconds, and prices in US dollars."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import msgspec

from trilemma.policy.admission import LatencyLimits, QueueLimits
from trilemma.policy.autoscaling import AutoscalerConfig
from trilemma.policy.backends import Balancer
from trilemma.policy.limits import QuotaLimits
from trilemma.policy.overload import DegradationStep, LadderConfig
from trilemma.pricing.price_lists import Prices
from trilemma.records.table import ComponentKind
from trilemma.twin.demand import Mix
from trilemma.twin.fitted import FittedTwin
from trilemma.twin.settings import Batching, Twin
from trilemma.units import format_number, format_share
from trilemma.workload.distributions import PauseDistribution

_GOLDEN_RATIO = 0.618034  # its multiples spread evenly between 0 and 1
_CHANGES_ANSWERS = ("quantization", "shorter-outputs", "small-model")
_QUALITY_UNKNOWN = " Its effect on the answers is unknown; `trilemma compare --golden` measures that."


class StatedSpeed(NamedTuple):
    """A speed that stays the same under any load, in place of a twin."""

    ttft: PauseDistribution
    tpot_s: float


@dataclass(frozen=True, kw_only=True)
class ScalingConfig:
    """How a pool or a tier gets its replicas, and what they cost."""

    replicas: int = 1  # at the start
    calm_rate: float | None = None  # one replica's calls per second at the scaling target; it sets the first count
    scaling: AutoscalerConfig | None = None
    startup_s: float = 0.0
    warm_pool: int = 0
    warm_start_s: float = 0.0
    usd_an_hour: float | None = None
    warm_usd_an_hour: float | None = None

    @property
    def kept(self) -> int:
        """Returns the replicas that are there at all times."""
        return self.scaling.min_replicas if self.scaling else self.replicas

    def keeping(self, count: int) -> "ScalingConfig":
        """Returns it with this many replicas at all times."""
        if self.scaling is None:
            return replace(self, replicas=count)
        autoscaler = replace(self.scaling, min_replicas=count, max_replicas=max(count, self.scaling.max_replicas))
        return replace(self, scaling=autoscaler, replicas=count if self.calm_rate else max(count, self.replicas))

    def settled_at(self, rate: float, time_of_day_s: float) -> "ScalingConfig":
        """Returns it with the replicas that its autoscaler would hold after a long time at this rate."""
        autoscaler = self.scaling
        if not autoscaler or not self.calm_rate:
            return self
        counts = [autoscaler.min_replicas]
        if autoscaler.rule != "scheduled":
            counts.append(math.ceil(rate / self.calm_rate / (1 + autoscaler.tolerance)))
        counts += [minimum.replicas for minimum in autoscaler.schedule if minimum.covers(time_of_day_s)]
        return replace(self, replicas=min(autoscaler.max_replicas, max(counts)))


@dataclass(frozen=True, kw_only=True)
class PoolSpec:
    """A pool that serves a model. Pools of one rank share the load, and a higher rank gets their overflow."""

    name: str
    kind: ComponentKind = "replicas"
    speed: FittedTwin | StatedSpeed
    rank: int = 1
    small: bool = False  # it serves the smaller model
    region: str | None = None
    slots: int | None = None  # the most requests that one replica or instance is sent at once

    # Of replicas.
    supply: ScalingConfig = field(default_factory=ScalingConfig)
    balancer: Balancer = Balancer.ROUND_ROBIN
    adaptive_slots: bool = False  # the gateway's adaptive limit takes the place of `slots`
    publishes_metrics: bool = True  # the adaptive limit reads the engine's queue and KV cache use
    reserved_share: float = 0.0  # of the slots, kept for the highest priority
    room: float = 1.0  # the requests that one replica can hold within the targets
    full_rate: float | None = None  # the calls per second that it then serves
    calm_in_flight: float = 1.0  # the requests that it holds at the scaling target

    # Of an API or serverless instances.
    prices: Prices | None = None
    limits: QuotaLimits = field(default_factory=QuotaLimits)
    refusal_s: float = 0.0  # the time that a 429 takes
    starts_spent: tuple[bool, bool] = (False, False)  # whether its quotas of requests and of tokens start empty
    most_instances: int = 1
    cold_start_s: float = 0.0
    keep_warm_s: float = 0.0


@dataclass(frozen=True, kw_only=True)
class TierSpec:
    """A service that a call passes before its model, such as a vector store."""

    name: str
    supply: ScalingConfig = field(default_factory=ScalingConfig)
    slots: int | None = None  # without, a replica works on one call at a time, and the rest of `time` is travel
    busy_s: float  # how long a call keeps a slot, on average
    time: PauseDistribution
    holds: bool = False  # a call keeps its slot until its reply ends
    segments: frozenset[int] | None = None  # those whose calls pass it; None for all
    skipped_by: DegradationStep | None = None


class OutageSpec(NamedTuple):
    """The loss of so many `replicas` of each of these pools or tiers, or of all that they have."""

    text: str
    components: tuple[str, ...]
    replicas: int | None
    at_s: float
    for_s: float | None


class RequestChanges(NamedTuple):
    """What techniques do to every request."""

    cached_requests: float = 0.0  # the share of requests that find a cached prefix
    cached_prefix: float = 0.0  # the share of such a prompt that is cached
    output_factor: float = 1.0
    output_cap: int | None = None
    small_share: float = 0.0  # of requests that are routed to the smaller model

    def shorten(self, output_tokens: int) -> int:
        """Returns the length that a reply of so many tokens gets."""
        shortened = math.ceil(output_tokens * self.output_factor)
        return min(shortened, self.output_cap) if self.output_cap else shortened


class TechniqueBasis(NamedTuple):
    """Says whether a technique's simulated effect rests on measurements, and why."""

    technique: str
    basis: Literal["measured", "assumed"]
    because: str


class SegmentPolicy(NamedTuple):
    """How the gateway treats one segment's requests. Segments of one tenant and priority share a line in its queue."""

    priority: int = 0
    exempt: bool = False  # from the ladder
    weight: float = 1.0
    tenant: str | None = None
    limits: LatencyLimits = LatencyLimits()


@dataclass(frozen=True, kw_only=True)
class DeploymentSpec:
    """A whole deployment: its pools, the tiers and the gateway in front of them, and the outages that strike it."""

    pools: tuple[PoolSpec, ...]
    tiers: tuple[TierSpec, ...] = ()
    admission: QueueLimits = field(default_factory=QueueLimits)
    degradation: LadderConfig = field(default_factory=LadderConfig)
    standings: tuple[SegmentPolicy, ...] = ()  # one for each segment, or none for the defaults
    outages: tuple[OutageSpec, ...] = ()
    detect_s: float = 10.0  # until an outage is noticed
    failover: bool = True
    starts_at_s: float = 0.0  # the time of day at which the window opens
    reshaping: RequestChanges = field(default_factory=RequestChanges)
    has_time_series: bool = True  # its result has each component's series and bill

    # For the report.
    assumed: tuple[str, ...] = ()  # what nobody stated, and what was put in its place
    techniques: tuple[TechniqueBasis, ...] = ()
    doubt_on_the_bill: str | None = None

    @classmethod
    def fixed_fleet(
        cls, fitted: FittedTwin, replicas: int = 1, balancer: Balancer = Balancer.ROUND_ROBIN
    ) -> "DeploymentSpec":
        """Returns replicas of one twin behind a plain load balancer, whose result is that of a measured run."""
        pool = PoolSpec(name="", speed=fitted, supply=ScalingConfig(replicas=replicas), balancer=balancer)
        return cls(pools=(pool,), has_time_series=False)

    @property
    def is_fixed_fleet(self) -> bool:
        """Says whether it is only a fixed number of one twin's replicas behind a plain load balancer."""
        pool, *other_pools = self.pools
        if other_pools or self.tiers or self.outages or self.degradation.rungs or self.reshaping != RequestChanges():
            return False
        if pool.slots or pool.adaptive_slots or pool.supply.scaling:
            return False
        return pool.kind == "replicas" and isinstance(pool.speed, FittedTwin)

    @property
    def supplies(self) -> dict[str, ScalingConfig]:
        """Returns the scaling of each pool and tier, by its name."""
        return {pool.name: pool.supply for pool in self.pools} | {tier.name: tier.supply for tier in self.tiers}

    @property
    def main(self) -> PoolSpec | None:
        """Returns the first pool of self-hosted replicas, which is the one whose scaling is exported."""
        return min(self._self_hosted_pools(), key=lambda pool: pool.rank, default=None)

    @property
    def sized(self) -> list[str]:
        """Returns the names of the pools that sizing changes: the main one, and those that share its load."""
        main = self.main
        return [pool.name for pool in self._self_hosted_pools() if main and pool.rank == main.rank]

    @property
    def kept(self) -> int | None:
        """Returns the fewest replicas that any sized pool keeps at all times, or None without such a pool."""
        return min((pool.supply.kept for pool in self.pools if pool.name in self.sized), default=None)

    def unpriced(self) -> Iterator[PoolSpec]:
        """Yields the pools whose price is unknown. A tier without a price is taken to be paid for elsewhere."""
        for pool in self.pools:
            price = pool.supply.usd_an_hour if pool.kind == "replicas" else pool.prices
            if price is None:
                yield pool

    def keeping(self, count: int) -> "DeploymentSpec":
        """Returns it with this many replicas at all times in each sized pool."""
        pools = [
            replace(pool, supply=pool.supply.keeping(count)) if pool.name in self.sized else pool for pool in self.pools
        ]
        return replace(self, pools=tuple(pools))

    def keeping_fewer(self, count: int) -> "DeploymentSpec":
        """Returns it with this many fewer replicas at all times in each sized pool."""
        if not count:
            return self
        pools = [
            replace(pool, supply=pool.supply.keeping(pool.supply.kept - count)) if pool.name in self.sized else pool
            for pool in self.pools
        ]
        return replace(self, pools=tuple(pools))

    def slowed(self, factor: float) -> "DeploymentSpec":
        """Returns it with every twin's steps this many times as long."""
        pools = list(self.pools)
        for index, pool in enumerate(pools):
            if isinstance(pool.speed, FittedTwin):
                slower = msgspec.structs.replace(pool.speed, engine=pool.speed.engine.slowed(factor))
                pools[index] = replace(pool, speed=slower)
        return replace(self, pools=tuple(pools))

    def opening(self, rate: float) -> "DeploymentSpec":
        """Returns it as it would stand after a long time at this rate, when pools of a later rank have no load."""
        pools = [
            replace(pool, supply=pool.supply.settled_at(rate * self._load_share(pool), self.starts_at_s))
            for pool in self.pools
        ]
        tiers = [replace(tier, supply=tier.supply.settled_at(rate, self.starts_at_s)) for tier in self.tiers]
        return replace(self, pools=tuple(pools), tiers=tuple(tiers))

    def from_moment(self, start_s: float, length_s: float) -> "DeploymentSpec":
        """Returns it for a shorter window that opens this far into its own."""
        shifted = [outage._replace(at_s=outage.at_s - start_s) for outage in self.outages]
        within = tuple(outage for outage in shifted if 0 <= outage.at_s < length_s)
        return replace(self, outages=within, starts_at_s=self.starts_at_s + start_s)

    def _self_hosted_pools(self) -> list[PoolSpec]:
        return [pool for pool in self.pools if pool.kind == "replicas" and not pool.small]

    def _load_share(self, pool: PoolSpec) -> float:
        """Returns the share of the load that a pool gets while nothing overflows."""
        ranks = [other.rank for other in self.pools if other.small is pool.small]
        if pool.rank != min(ranks):
            return 0.0
        model_share = self.reshaping.small_share if pool.small else 1 - self.reshaping.small_share
        return model_share / ranks.count(pool.rank)


@dataclass(frozen=True, kw_only=True)
class Technique:
    """A way to a faster or cheaper service, as a change to a twin, to its requests or to its prices.

    Its effect is measured only if `twin` was fitted with the technique on. Otherwise it is a model with the user's
    figures in it.
    """

    text: str
    name: str
    twin: FittedTwin | None = None
    price: float | None = None  # of a replica's hour
    # prompt-cache
    hit: float = 0.0
    prefix: float = 0.9
    discount: float | None = None
    # speculative
    acceptance: float = 0.7
    draft_tokens: int = 4
    draft_cost: float = 0.1
    # continuous-batching
    batching: Batching = Batching.CONTINUOUS
    sequences: int | None = None
    # quantization
    speedup: float = 1.5
    prefill_speedup: float = 1.0
    memory: float = 2.0
    # shorter-outputs
    by: float = 0.0
    cap: int | None = None
    # small-model
    share: float = 0.0

    @property
    def changes_the_engine(self) -> bool:
        return self.name in _ENGINE_CHANGES

    def on_twin(self, fitted: FittedTwin) -> FittedTwin:
        """Returns the twin with the technique applied."""
        if self.twin:
            return self.twin
        if not self.changes_the_engine:
            return fitted
        return msgspec.structs.replace(fitted, engine=_ENGINE_CHANGES[self.name](fitted.engine, self))

    def on_requests(self, changes: RequestChanges) -> RequestChanges:
        """Returns the changes to requests with this technique's added."""
        if self.name == "prompt-cache":
            prefix = max(self.prefix, self.hit)
            return changes._replace(cached_requests=self.hit / prefix, cached_prefix=prefix)
        if self.name == "shorter-outputs":
            return changes._replace(output_factor=1 - self.by, output_cap=self.cap)
        if self.name == "small-model":
            return changes._replace(small_share=self.share)
        return changes

    def on_prices(self, prices: Prices) -> Prices:
        """Returns the prices with the technique's discount on cached input."""
        if self.discount is None:
            return prices
        rates = [msgspec.structs.replace(rate, cached=rate.input * (1 - self.discount)) for rate in prices.rates]
        return msgspec.structs.replace(prices, rates=rates)

    def basis(self, fitted: FittedTwin | None, mix: Mix) -> TechniqueBasis:
        """Says what the simulated effect rests on. `fitted` is the twin that the requests then run on."""
        is_measured, reason = self._evidence(fitted, mix)
        return TechniqueBasis(self.text, "measured" if is_measured else "assumed", reason)

    def _evidence(self, fitted: FittedTwin | None, mix: Mix) -> tuple[bool, str]:
        """Returns whether a real server's runs cover the technique, and the sentence that says so."""
        seen = fitted.seen if fitted and fitted.held_out and not fitted.server.simulated else None
        caveat = _QUALITY_UNKNOWN if self.name in _CHANGES_ANSWERS else ""
        if self.twin or self.name == "small-model":
            if seen:
                return True, f"Its speed is that of a twin which was fitted to it.{caveat}"
            return False, f"Its speed is stated, or of a twin that no real server's runs gave.{caveat}"
        if self.name == "prompt-cache":
            hits = f"A share of requests finds {format_share(max(self.prefix, self.hit), 2)} of its prompt cached"
            if seen and seen.prefix_sharing:
                return True, f"The twin was fitted to cached prompts. {hits}; that rate is yours."
            return False, f"{hits}, which then needs no prefill. No run with a cache was fitted."
        if self.name == "shorter-outputs":
            if seen and apply_changes(mix, self.on_requests(RequestChanges())).output_tokens >= seen.output_tokens[0]:
                return True, f"The twin was fitted to replies as short as these.{caveat}"
            return False, f"No run with replies this short was fitted.{caveat}"
        return False, f"{self._describe_model()}{caveat} twin=FILE measures it."

    def _describe_model(self) -> str:
        if self.name == "speculative":
            accepted = format_number(_tokens_per_step(self))
            drafted = self.draft_tokens
            return f"A step drafts and checks {drafted} tokens, and gives {accepted} on average; ITL is evened out."
        if self.name == "quantization":
            return (
                f"Weights are read {self.speedup:g} times as fast, prefill is {self.prefill_speedup:g} times as fast, "
                f"and KV memory holds {self.memory:g} times as much."
            )
        limit = f", up to {self.sequences:,} at once" if self.sequences else ""
        return f"The twin's step times, under a scheduler with {self.batching} batching{limit}."


def combine_changes(techniques: Iterable[Technique]) -> RequestChanges:
    """Returns what these techniques together do to requests."""
    changes = RequestChanges()
    for technique in techniques:
        changes = technique.on_requests(changes)
    return changes


def apply_changes(mix: Mix, changes: RequestChanges) -> Mix:
    """Returns a mix as a replica gets it after these changes. Cached input needs no prefill."""
    calls = []
    for number, call in enumerate(mix.calls):
        is_hit = number * _GOLDEN_RATIO % 1 < changes.cached_requests
        cached_tokens = int(call.input_tokens * changes.cached_prefix) if is_hit else 0
        calls.append(call._replace(output_tokens=changes.shorten(call.output_tokens), cached=cached_tokens))
    tokens_before = sum(call.output_tokens for call in mix.calls)
    tokens_after = sum(call.output_tokens for call in calls)
    return mix._replace(calls=calls, output_tokens=mix.output_tokens * tokens_after / (tokens_before or 1))


def _tokens_per_step(technique: Technique) -> float:
    return sum(technique.acceptance**accepted for accepted in range(technique.draft_tokens + 1))


def _add_speculation(twin: Twin, technique: Technique) -> Twin:
    """Models speculative decoding. Checking a drafted token costs a prompt token or a decoding request, if more."""
    tokens = _tokens_per_step(technique)
    factor = (1 + technique.draft_tokens * technique.draft_cost) / tokens
    return msgspec.structs.replace(
        twin,
        step_ms=twin.step_ms * factor,
        batch_ms=twin.batch_ms * factor,
        context_ms=twin.context_ms * factor,
        decode_ms=twin.decode_ms * factor + max(twin.prefill_ms, twin.decode_ms) * technique.draft_tokens / tokens,
        prefill_step_ms=twin.prefill_step_ms + max(0.0, twin.step_ms * (1 - factor)),
        prefill_ms=twin.prefill_ms * (1 + technique.draft_cost),
    )


def _quantize(twin: Twin, technique: Technique) -> Twin:
    return msgspec.structs.replace(
        twin,
        step_ms=twin.step_ms / technique.speedup,
        batch_ms=twin.batch_ms / technique.speedup,
        prefill_ms=twin.prefill_ms / technique.prefill_speedup,
        free_tokens=twin.free_tokens * technique.prefill_speedup / technique.speedup,
        max_kv_tokens=max(1, round(twin.max_kv_tokens * technique.memory)) if twin.max_kv_tokens else None,
    )


def _set_batching(twin: Twin, technique: Technique) -> Twin:
    max_sequences = technique.sequences or twin.max_sequences
    return msgspec.structs.replace(twin, batching=technique.batching, max_sequences=max_sequences)


_ENGINE_CHANGES = {"speculative": _add_speculation, "quantization": _quantize, "continuous-batching": _set_batching}
