"""Decides the number of replicas, as Kubernetes' HorizontalPodAutoscaler does for an external metric.

At each sync, every metric proposes its value divided by the target for one replica, unless that is within the tolerance
of the current count. The highest proposal is recommended. The count rises only to the lowest recommendation of the up
window, falls only to the highest of the down window, and moves no faster than its scaling policy allows.

A forecast and a schedule are two more metrics. Scaling to and from zero bypasses all of that, as it does with KEDA.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

DAY_S = 86_400
ScalingRule = Literal["reactive", "predictive", "scheduled"]
ScalingSignal = Literal["in-flight", "rate"]
_EPSILON_S = 1e-6


class ScalingPolicy(NamedTuple):
    """How fast the count may move: in each period by `replicas` or by `share` of itself, whichever is more.

    A limit of 0 is unused, and with both 0 the count never moves in that direction.
    """

    replicas: int
    share: float
    period_s: int


class ScheduledMinimum(NamedTuple):
    """A minimum number of replicas between two times of day. It may run over midnight."""

    replicas: int
    from_s: float
    to_s: float

    def covers(self, time_of_day_s: float) -> bool:
        """Says whether it applies at this time. Equal ends mean the whole day."""
        length_s = (self.to_s - self.from_s) % DAY_S or DAY_S
        return (time_of_day_s - self.from_s) % DAY_S < length_s


_DEFAULT_UP_POLICY = ScalingPolicy(replicas=4, share=1.0, period_s=15)
_DEFAULT_DOWN_POLICY = ScalingPolicy(replicas=0, share=1.0, period_s=15)


@dataclass(frozen=True, kw_only=True)
class AutoscalerConfig:
    """An autoscaler's settings. The defaults are Kubernetes' and KEDA's, except `average_s` and `trend_s`."""

    rule: ScalingRule = "reactive"
    min_replicas: int
    max_replicas: int
    signal: ScalingSignal = "in-flight"
    target: float  # of the signal, for one replica
    sync_s: int = 15
    tolerance: float = 0.1
    average_s: int = 30  # the query averages the signal over this long
    up_window_s: int = 0
    down_window_s: int = 300
    up_policy: ScalingPolicy = _DEFAULT_UP_POLICY
    down_policy: ScalingPolicy = _DEFAULT_DOWN_POLICY
    schedule: tuple[ScheduledMinimum, ...] = ()
    trend_s: int = 300  # a predictive rule fits a line to this much of the signal
    horizon_s: int = 120  # and reads the line this far ahead
    idle_s: int = 300  # with a minimum of 0, the last replica goes after this long without load


@dataclass(frozen=True, kw_only=True)
class AutoscalerPolicy:
    """The part of a plan that an autoscaler's file can hold."""

    name: str  # the user's name for the pool or Deployment; any text
    scaling: AutoscalerConfig | None  # None for a fixed fleet
    replicas: int  # the fixed count, or the count to start with
    slots: int | None  # the most requests that a gateway sends to one replica at once
    in_flight: float  # on one replica at the scaling target
    query: str | None  # PromQL for the signal, as an instant total over the pool; None for vLLM's metrics
    prometheus: str  # its address
    notes: tuple[str, ...]  # sentences on the parts of the plan that no autoscaler holds


class MovingAverage:
    """The mean of the values observed in the last `window_s`, or else the newest value."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._points = deque[tuple[float, float]]()
        self._sum = 0.0

    @property
    def average(self) -> float:
        """Returns the mean, rounded so that the running sum's error does not show."""
        if not self._points:
            return 0.0
        return max(0.0, round(self._sum / len(self._points), 9))

    def observe(self, now_s: float, value: float) -> None:
        """Adds a value, and drops those that have left the window."""
        points = self._points
        points.append((now_s, value))
        self._sum += value
        while len(points) > 1 and points[0][0] <= now_s - self._window_s + _EPSILON_S:
            _, oldest = points.popleft()
            self._sum -= oldest


class Autoscaler:
    """One autoscaler. Call `observe` about once a second, and `decide` once in each sync period.

    `midnight_s` is any midnight on the caller's clock.
    """

    def __init__(self, config: AutoscalerConfig, replicas: int, now_s: float = 0.0, midnight_s: float = 0.0) -> None:
        self.config = config
        self.replicas = replicas
        self.signal = MovingAverage(config.average_s)
        self._midnight_s = midnight_s
        self._trend = deque[tuple[float, float]]()
        self._recommendations = deque([(now_s, replicas)])
        self._rises: list[tuple[float, int]] = []
        self._falls: list[tuple[float, int]] = []
        self._last_load_s = now_s

    def observe(self, now_s: float, value: float) -> None:
        """Records the current value of the signal."""
        self.signal.observe(now_s, value)
        if self.config.rule == "predictive":
            self._trend.append((now_s, value))
            _drop_until(self._trend, now_s - self.config.trend_s)

    def decide(self, now_s: float) -> int:
        """Returns the number of replicas that there should be now."""
        config = self.config
        current = self.replicas
        needs = self._needed_replicas(now_s)
        if any(needs):
            self._last_load_s = now_s
        if not config.min_replicas and (not current or now_s - self._last_load_s >= config.idle_s):
            self.replicas = 1 if any(needs) else 0
            return self.replicas
        min_replicas = max(1, config.min_replicas)
        desired = current
        if min_replicas <= current <= config.max_replicas:
            proposal = max(map(self._propose, needs), default=min_replicas)
            desired = self._limit_rate(now_s, self._stabilize(now_s, proposal))
        desired = min(max(desired, min_replicas), config.max_replicas)
        if desired != current:
            self._record_move(now_s, desired - current)
        self.replicas = desired
        return desired

    def _needed_replicas(self, now_s: float) -> list[float]:
        """Returns the replicas that each metric calls for."""
        config = self.config
        needs = []
        if config.rule != "scheduled":
            needs.append(self.signal.average / config.target)
        if config.rule == "predictive":
            needs.append(self._forecast(now_s) / config.target)
        for minimum in config.schedule:
            needs.append(minimum.replicas if minimum.covers(now_s - self._midnight_s) else 0)
        return needs

    def _forecast(self, now_s: float) -> float:
        """Extrapolates the signal by least squares, as Prometheus' predict_linear does. It needs half a window."""
        points = self._trend
        if len(points) < 2 or points[-1][0] - points[0][0] < self.config.trend_s / 2:
            return 0.0
        middle_s = sum(at_s for at_s, _ in points) / len(points)
        level = sum(value for _, value in points) / len(points)
        covariance = sum((at_s - middle_s) * value for at_s, value in points)
        slope = covariance / sum((at_s - middle_s) ** 2 for at_s, _ in points)
        return max(0.0, level + slope * (now_s + self.config.horizon_s - middle_s))

    def _propose(self, needed: float) -> int:
        """Returns one metric's proposal. A ratio exactly on the tolerance is within it."""
        if round(abs(1 - needed / self.replicas), 9) <= self.config.tolerance:
            return self.replicas
        return math.ceil(round(needed, 9))

    def _stabilize(self, now_s: float, proposal: int) -> int:
        """Applies the stabilization windows to a proposal."""
        config = self.config
        _drop_until(self._recommendations, now_s - max(config.up_window_s, config.down_window_s))
        lowest = proposal
        highest = proposal
        for at_s, count in self._recommendations:
            if at_s > now_s - config.up_window_s + _EPSILON_S:
                lowest = min(lowest, count)
            if at_s > now_s - config.down_window_s + _EPSILON_S:
                highest = max(highest, count)
        self._recommendations.append((now_s, proposal))
        return min(max(self.replicas, lowest), highest)

    def _limit_rate(self, now_s: float, desired: int) -> int:
        """Applies the scaling policy to a desired count."""
        current = self.replicas
        policy = self.config.up_policy if desired > current else self.config.down_policy
        if not policy.replicas and not policy.share:
            return current
        moves = self._rises + self._falls
        start = current - sum(change for at_s, change in moves if at_s > now_s - policy.period_s + _EPSILON_S)
        # Kubernetes rounds these products with their floating-point error: 10% more than 50 is 56.
        if desired > current:
            return min(desired, max(current, start + policy.replicas, math.ceil(start * (1 + policy.share))))
        return max(desired, min(current, start - policy.replicas, int(start * (1 - policy.share))))

    def _record_move(self, now_s: float, change: int) -> None:
        """Records a change of the count.

        As in Kubernetes, it overwrites a move that is past its own policy's period, even if the other policy has a
        longer period and would still count it.
        """
        moves = self._rises if change > 0 else self._falls
        policy = self.config.up_policy if change > 0 else self.config.down_policy
        expired = [index for index, (at_s, _) in enumerate(moves) if at_s <= now_s - policy.period_s + _EPSILON_S]
        if expired:
            moves[expired[-1]] = (now_s, change)
        else:
            moves.append((now_s, change))


def _drop_until(events: deque[tuple[float, float]] | deque[tuple[float, int]], until_s: float) -> None:
    while events and events[0][0] <= until_s + _EPSILON_S:
        events.popleft()


@dataclass(slots=True)
class ReplicaStart:
    """When one replica was needed, ordered and ready."""

    number: int  # among the replicas, from 1
    ordered_s: float
    ready_s: float = math.inf
    needed_s: float = math.inf

    @property
    def lag_s(self) -> float:
        """Returns how long the load waited for it, which is 0 if a schedule or a forecast had it ready in time."""
        return max(0.0, self.ready_s - self.needed_s) if self.needed_s < math.inf else 0.0


class LagMeter:
    """Measures an autoscaler's lag: the time from when the load needed a replica until that replica was ready.

    The load needs one more as soon as it exceeds the target and the tolerance of the replicas before it.
    """

    def __init__(self, autoscaler: Autoscaler) -> None:
        self.autoscaler = autoscaler
        self.starts: list[ReplicaStart] = []
        self.unanswered_s = 0.0  # the longest that a needed replica was not ordered, if beyond the time to decide
        self._needed_since_s: list[float] = []  # for each replica that is needed now
        self._early_starts: list[ReplicaStart] = []  # ordered before they were needed

    def observe(self, now_s: float, value: float) -> None:
        """Passes the signal on to the autoscaler, and notes how many replicas it calls for."""
        autoscaler = self.autoscaler
        config = autoscaler.config
        autoscaler.observe(now_s, value)
        per_replica = config.target * (1 + config.tolerance)
        needed = min(config.max_replicas, math.ceil(max(value, autoscaler.signal.average) / per_replica))
        del self._needed_since_s[needed:]
        self._needed_since_s += [now_s] * (needed - len(self._needed_since_s))
        if needed > autoscaler.replicas and config.rule != "scheduled":
            waited_s = now_s - self._needed_since_s[autoscaler.replicas]
            if waited_s > max(self.unanswered_s, config.average_s + config.sync_s):
                self.unanswered_s = waited_s
        if self._early_starts:
            still_early = []
            for start in self._early_starts:
                if start.number <= needed:
                    start.needed_s = now_s
                elif start.ready_s > now_s:
                    still_early.append(start)
            self._early_starts = still_early

    def note_order(self, number: int, now_s: float) -> ReplicaStart:
        """Records that a replica was ordered. The caller sets `ready_s` on the result."""
        start = ReplicaStart(number, now_s)
        if number <= len(self._needed_since_s):
            start.needed_s = self._needed_since_s[number - 1]
        else:
            self._early_starts.append(start)
        self.starts.append(start)
        return start
