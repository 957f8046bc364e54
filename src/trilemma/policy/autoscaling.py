"""How many replicas there should be, decided as Kubernetes' HorizontalPodAutoscaler does for an external metric.

At each sync, every metric proposes its value over the target for one replica, unless that is within the tolerance of
the present count. The highest proposal is recommended. The count rises only to the lowest recommendation of the up
window, falls only to the highest of the down window, and moves no faster than its pace allows.

A forecast and a schedule are two more metrics. Going to and from zero is outside all that, as it is with KEDA.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

DAY_S = 86_400
Rule = Literal["reactive", "predictive", "scheduled"]
Signal = Literal["in-flight", "rate"]
_EPSILON = 1e-6


class Pace(NamedTuple):
    """In each period the count may move by `replicas` or by `share` of itself, whichever is more.

    0 is unused, and with both 0 the count never moves that way.
    """

    replicas: int
    share: float
    period_s: int


class Shift(NamedTuple):
    """At least this many replicas, between two times of day. It may run over midnight."""

    replicas: int
    from_s: float
    to_s: float

    def covers(self, time_of_day_s: float) -> bool:
        return (time_of_day_s - self.from_s) % DAY_S < ((self.to_s - self.from_s) % DAY_S or DAY_S)


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """The defaults are Kubernetes' and KEDA's, apart from `average_s` and `trend_s`, which belong to the query."""

    rule: Rule = "reactive"
    least: int
    most: int
    signal: Signal = "in-flight"
    target: float  # of the signal, for one replica
    sync_s: int = 15
    tolerance: float = 0.1
    average_s: int = 30
    up_window_s: int = 0
    down_window_s: int = 300
    up_pace: Pace = Pace(4, 1.0, 15)
    down_pace: Pace = Pace(0, 1.0, 15)
    schedule: tuple[Shift, ...] = ()
    trend_s: int = 300  # a predictive rule draws a line through this much of the signal,
    horizon_s: int = 120  # and reads it this far ahead
    idle_s: int = 300  # with `least` 0, the last replica goes after this long without load


class Autoscaler:
    """Give it the signal about once a second, and ask it once in each sync period.

    `midnight_s` is any midnight on the caller's clock.
    """

    def __init__(self, scaling: Scaling, replicas: int, now_s: float = 0.0, midnight_s: float = 0.0) -> None:
        self.scaling, self.replicas, self._midnight_s = scaling, replicas, midnight_s
        self._recent, self._sum = deque[tuple[float, float]](), 0.0
        self._trend = deque[tuple[float, float]]()
        self._recommended = deque([(now_s, replicas)])
        self._rises: list[tuple[float, int]] = []
        self._falls: list[tuple[float, int]] = []
        self._active_s = now_s

    @property
    def average(self) -> float:
        return max(0.0, round(self._sum / len(self._recent), 9)) if self._recent else 0.0

    def observe(self, now_s: float, value: float) -> None:
        scaling, recent = self.scaling, self._recent
        recent.append((now_s, value))
        self._sum += value
        while len(recent) > 1 and recent[0][0] <= now_s - scaling.average_s + _EPSILON:
            self._sum -= recent.popleft()[1]
        if scaling.rule == "predictive":
            self._trend.append((now_s, value))
            _forget(self._trend, now_s - scaling.trend_s)

    def decide(self, now_s: float) -> int:
        scaling, current = self.scaling, self.replicas
        wanted = list(self._wanted(now_s))
        if any(wanted):
            self._active_s = now_s
        if not scaling.least and (not current or now_s - self._active_s >= scaling.idle_s):
            self.replicas = int(any(wanted))
            return self.replicas
        least = max(1, scaling.least)
        if not least <= current <= scaling.most:
            desired = min(max(current, least), scaling.most)
        else:
            proposal = max(map(self._proposal, wanted), default=least)
            desired = min(max(self._paced(now_s, self._stable(now_s, proposal)), least), scaling.most)
        if desired != current:
            self._remember(now_s, desired - current)
        self.replicas = desired
        return desired

    def _wanted(self, now_s: float) -> Iterator[float]:
        """By each metric, in replicas."""
        scaling = self.scaling
        if scaling.rule != "scheduled":
            yield self.average / scaling.target
        if scaling.rule == "predictive":
            yield self._forecast(now_s) / scaling.target
        yield from (own.replicas * own.covers(now_s - self._midnight_s) for own in scaling.schedule)

    def _forecast(self, now_s: float) -> float:
        """By least squares, as Prometheus' predict_linear. A line through too little says nothing of the future."""
        points = self._trend
        if len(points) < 2 or points[-1][0] - points[0][0] < self.scaling.trend_s / 2:
            return 0.0
        middle, level = (sum(column) / len(points) for column in zip(*points, strict=True))
        slope = sum((t - middle) * value for t, value in points) / sum((t - middle) ** 2 for t, _ in points)
        return max(0.0, level + slope * (now_s + self.scaling.horizon_s - middle))

    def _proposal(self, wanted: float) -> int:
        """A ratio exactly on the tolerance is within it."""
        within = round(abs(1 - wanted / self.replicas), 9) <= self.scaling.tolerance
        return self.replicas if within else math.ceil(round(wanted, 9))

    def _stable(self, now_s: float, proposal: int) -> int:
        scaling, earlier = self.scaling, self._recommended
        _forget(earlier, now_s - max(scaling.up_window_s, scaling.down_window_s))
        lowest = min([proposal, *(count for at, count in earlier if at > now_s - scaling.up_window_s + _EPSILON)])
        highest = max([proposal, *(count for at, count in earlier if at > now_s - scaling.down_window_s + _EPSILON)])
        earlier.append((now_s, proposal))
        return min(max(self.replicas, lowest), highest)

    def _paced(self, now_s: float, desired: int) -> int:
        scaling, current = self.scaling, self.replicas
        pace = scaling.up_pace if desired > current else scaling.down_pace
        if not pace.replicas and not pace.share:
            return current
        moves = self._rises + self._falls
        start = current - sum(change for at, change in moves if at > now_s - pace.period_s + _EPSILON)
        # Kubernetes rounds these products with their floating-point error: 10% more than 50 is 56.
        if desired > current:
            return min(desired, max(current, start + pace.replicas, math.ceil(start * (1 + pace.share))))
        return max(desired, min(current, start - pace.replicas, int(start * (1 - pace.share))))

    def _remember(self, now_s: float, change: int) -> None:
        """As in Kubernetes, a move overwrites one that is past its own pace's period, even if the other pace, with a
        longer period, would still count it."""
        moves, pace = (self._rises, self.scaling.up_pace) if change > 0 else (self._falls, self.scaling.down_pace)
        past = (index for index, (at, _) in enumerate(moves) if at <= now_s - pace.period_s + _EPSILON)
        place = max(past, default=len(moves))
        moves[place : place + 1] = [(now_s, change)]


def _forget(events: deque[tuple[float, float]] | deque[tuple[float, int]], until_s: float) -> None:
    while events and events[0][0] <= until_s + _EPSILON:
        events.popleft()
