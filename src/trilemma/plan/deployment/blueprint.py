"""What describes a deployment. Times are in seconds, and prices in US dollars."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import msgspec

from trilemma.policy.admission import Admission
from trilemma.policy.autoscaling import Scaling
from trilemma.policy.balancing import Balancer
from trilemma.policy.ladder import Degradation, Relief
from trilemma.policy.quota import Limits
from trilemma.prices.rates import Prices
from trilemma.records.course import Kind
from trilemma.twin.stored import Fitted
from trilemma.workload.lengths import Pause


class StatedSpeed(NamedTuple):
    """The same however busy it is."""

    ttft: Pause
    tpot_s: float


@dataclass(frozen=True, kw_only=True)
class Supply:
    """How a pool or a tier comes by its replicas.

    `replicas` are there from the start. With `calm_rate`, that is as many as the opening load needs at so many calls a
    second each.
    """

    replicas: int = 1
    calm_rate: float | None = None
    scaling: Scaling | None = None
    startup_s: float = 0.0
    warm_pool: int = 0
    warm_start_s: float = 0.0
    usd_an_hour: float | None = None
    warm_usd_an_hour: float | None = None

    def opening(self, rate: float, time_of_day_s: float) -> "Supply":
        if not (scaling := self.scaling) or not self.calm_rate:
            return self
        needed = math.ceil(rate / self.calm_rate / (1 + scaling.tolerance)) * (scaling.rule != "scheduled")
        planned = (own.replicas for own in scaling.schedule if own.covers(time_of_day_s))
        return replace(self, replicas=min(scaling.most, max(scaling.least, needed, *planned)))

    @property
    def kept(self) -> int:
        """The replicas that are there at all times."""
        return self.scaling.least if self.scaling else self.replicas

    def keeping(self, count: int) -> "Supply":
        """With at least this many at all times."""
        if self.scaling is None:
            return replace(self, replicas=count)
        scaling = replace(self.scaling, least=count, most=max(count, self.scaling.most))
        return replace(self, scaling=scaling, replicas=max(count, self.replicas * (not self.calm_rate)))


@dataclass(frozen=True, kw_only=True)
class Pool:
    """Pools of one rank share the load, and a higher rank gets what they have no room for."""

    name: str
    kind: Kind = "replicas"
    speed: Fitted | StatedSpeed
    rank: int = 1
    small: bool = False
    region: str | None = None
    supply: Supply = Supply()
    balancer: Balancer = Balancer.ROUND_ROBIN
    slots: int | None = None  # the most that one replica is sent at once
    room: float = 1.0  # what one can hold within the targets
    full_rate: float | None = None  # and the calls a second that it then serves
    calm_in_flight: float = 1.0  # what one holds at the scaling target
    prices: Prices | None = None
    limits: Limits = Limits()
    refusal_s: float = 0.0
    starts_spent: tuple[bool, bool] = (False, False)  # its quotas of requests and of tokens
    most_instances: int = 1
    cold_start_s: float = 0.0
    keep_warm_s: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Tier:
    """A call takes one of a replica's slots for `busy_s`, or until its reply ends if the tier `holds` it."""

    name: str
    supply: Supply = Supply()
    slots: int | None = None  # without, it works on one call at a time, and the rest of `time` is travel
    busy_s: float
    time: Pause
    holds: bool = False
    segments: frozenset[int] | None = None
    skipped_by: Relief | None = None


class Outage(NamedTuple):
    """Of so many `replicas` of each of these pools or tiers, or of all that they have."""

    text: str
    of: tuple[str, ...]
    replicas: int | None
    at_s: float
    for_s: float | None


class Reshaping(NamedTuple):
    """What techniques do to every request."""

    cached_requests: float = 0.0
    cached_prefix: float = 0.0
    output_factor: float = 1.0
    output_cap: int | None = None
    small_share: float = 0.0


class Applied(NamedTuple):
    technique: str
    basis: Literal["measured", "assumed"]
    because: str


class Standing(NamedTuple):
    """A segment's."""

    priority: int = 0
    exempt: bool = False


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """`assumed` says what nobody stated, and what was put in its place."""

    pools: tuple[Pool, ...]
    tiers: tuple[Tier, ...] = ()
    admission: Admission = Admission()
    degradation: Degradation = Degradation()
    standings: tuple[Standing, ...] = (Standing(),)
    outages: tuple[Outage, ...] = ()
    detect_s: float = 10.0
    failover: bool = True
    starts_at_s: float = 0.0  # the time of day at which the window opens
    reshaping: Reshaping = Reshaping()
    assumed: tuple[str, ...] = ()
    techniques: tuple[Applied, ...] = ()
    doubt_on_the_bill: str | None = None

    @property
    def supplies(self) -> dict[str, Supply]:
        return {own.name: own.supply for own in self.pools} | {own.name: own.supply for own in self.tiers}

    @property
    def main(self) -> Pool | None:
        """The first pool of one's own replicas, which is the one that is exported."""
        own = (pool for pool in self.pools if pool.kind == "replicas" and not pool.small)
        return min(own, key=lambda pool: pool.rank, default=None)

    @property
    def sized(self) -> list[str]:
        """That one, and those that share the load with it."""
        own = (pool for pool in self.pools if pool.kind == "replicas" and not pool.small)
        return [pool.name for pool in own if self.main and pool.rank == self.main.rank]

    def unpriced(self) -> Iterator[Pool]:
        """A tier without a price is taken to be paid for elsewhere."""
        return (own for own in self.pools if (own.supply.usd_an_hour if own.kind == "replicas" else own.prices) is None)

    def keeping(self, count: int) -> "Blueprint":
        pools = (replace(p, supply=p.supply.keeping(count)) if p.name in self.sized else p for p in self.pools)
        return replace(self, pools=tuple(pools))

    @property
    def kept(self) -> int | None:
        """The fewest replicas that any sized pool keeps at all times. None for a plan without such a pool."""
        return min((pool.supply.kept for pool in self.pools if pool.name in self.sized), default=None)

    def keeping_fewer(self, count: int) -> "Blueprint":
        """Returns the plan with this many fewer replicas kept in each sized pool."""
        if not count:
            return self
        pools = [
            replace(pool, supply=pool.supply.keeping(pool.supply.kept - count)) if pool.name in self.sized else pool
            for pool in self.pools
        ]
        return replace(self, pools=tuple(pools))

    def slowed(self, factor: float) -> "Blueprint":
        def slower(speed: Fitted | StatedSpeed) -> Fitted | StatedSpeed:
            if isinstance(speed, StatedSpeed):
                return speed
            return msgspec.structs.replace(speed, engine=speed.engine.slowed(factor))

        return replace(self, pools=tuple(replace(own, speed=slower(own.speed)) for own in self.pools))

    def opening(self, rate: float) -> "Blueprint":
        """As it would stand after a long time at this rate. Pools of a later rank then have nothing to do."""

        def share(pool: Pool) -> float:
            ranks = [own.rank for own in self.pools if own.small is pool.small]
            lane = self.reshaping.small_share if pool.small else 1 - self.reshaping.small_share
            return lane * (pool.rank == min(ranks)) / ranks.count(pool.rank)

        pools = (replace(own, supply=own.supply.opening(rate * share(own), self.starts_at_s)) for own in self.pools)
        tiers = (replace(own, supply=own.supply.opening(rate, self.starts_at_s)) for own in self.tiers)
        return replace(self, pools=tuple(pools), tiers=tuple(tiers))

    def from_moment(self, start_s: float, length_s: float) -> "Blueprint":
        """For a window that opens this far into its own."""
        later = (own._replace(at_s=own.at_s - start_s) for own in self.outages if 0 <= own.at_s - start_s < length_s)
        return replace(self, outages=tuple(later), starts_at_s=self.starts_at_s + start_s)
