"""An autoscaler's lag: from when the load called for a replica until that replica was ready.

The load calls for one more as soon as it passes the target and the tolerance of those before it. A replica that was
ready before then, through a schedule or a forecast, has no lag.
"""

import math
from dataclasses import dataclass

from trilemma.policy.autoscaling import Autoscaler


@dataclass(slots=True)
class Start:
    number: int  # among the replicas, from 1
    ordered_s: float
    ready_s: float = math.inf
    called_s: float = math.inf

    @property
    def lag_s(self) -> float:
        return max(0.0, self.ready_s - self.called_s) if self.called_s < math.inf else 0.0


class LagMeter:
    def __init__(self, scaler: Autoscaler) -> None:
        self.starts: list[Start] = []
        self.unanswered_s = 0.0  # the longest that a call went without an order, beyond the time to decide
        self._scaler = scaler
        self._since: list[float] = []  # for each replica that is called for now
        self._early: list[Start] = []

    def observe(self, now_s: float, value: float) -> None:
        """Passes the signal on to the autoscaler."""
        scaler, since = self._scaler, self._since
        scaler.observe(now_s, value)
        each = scaler.scaling.target * (1 + scaler.scaling.tolerance)
        called = min(scaler.scaling.most, math.ceil(max(value, scaler.average) / each))
        since[called:] = []
        since += [now_s] * (called - len(since))
        if called > scaler.replicas and scaler.scaling.rule != "scheduled":
            waited_s = now_s - since[scaler.replicas]
            if waited_s > max(self.unanswered_s, scaler.scaling.average_s + scaler.scaling.sync_s):
                self.unanswered_s = waited_s
        if self._early:
            for start in (own for own in self._early if own.number <= called):
                start.called_s = now_s
            self._early = [own for own in self._early if own.number > called and own.ready_s > now_s]

    def ordered(self, number: int, now_s: float) -> Start:
        """The caller sets its `ready_s`."""
        start = Start(number, now_s)
        if number <= len(self._since):
            start.called_s = self._since[number - 1]
        else:
            self._early.append(start)
        self.starts.append(start)
        return start
