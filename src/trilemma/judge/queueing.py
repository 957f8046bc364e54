"""The steady state of a queue with a number of slots, whose requests slow each other down. It knows no records.

The number of requests in flight is a birth-death process. Requests arrive at a fixed rate. With `n` in flight,
`min(n, slots)` are served, and each takes `service_s + slowdown_s * served` on average. Without a slowdown, that is
Erlang's delay model. Without a limit on slots, it is an engine whose step time grows with its batch.

Up to the slots, the distribution barely depends on how service times vary. Beyond them it does, so waits are scaled
from exponential service times by Kimura's interpolation (1986), with Cosmetatos' formula (1975) for constant ones.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from trilemma.records.table import Floats


@dataclass(frozen=True, kw_only=True)
class Queue:
    """Variations are squared coefficients of variation. `slots` is at least 1, and need not be whole."""

    rate: float
    slots: float
    service_s: float
    slowdown_s: float
    arrival_variation: float
    service_variation: float
    peakedness: float  # variance over mean of the requests in flight, if none waited; 1 for Poisson arrivals

    def slowed(self, factor: float) -> "Queue":
        return replace(self, service_s=self.service_s * factor, slowdown_s=self.slowdown_s * factor)

    def service_s_at(self, served: float) -> float:
        return self.service_s + self.slowdown_s * served

    @property
    def capacity(self) -> float:
        """Requests a second with every slot taken."""
        return self.slots / self.service_s_at(self.slots)

    @property
    def utilisation(self) -> float:
        return self.rate / self.capacity

    @property
    def is_stable(self) -> bool:
        return self.utilisation < 1

    @cached_property
    def _shares(self) -> Floats:
        """The share of time at each level below the slots, and last that with all of them taken.

        Other arrivals than Poisson's stretch the distribution by their peakedness, as in Hayward's approximation.
        """
        served = np.minimum(np.arange(1, math.ceil(self.slots) + 1), self.slots)
        steps = np.log(self.rate * (self.service_s + self.slowdown_s * served) / served) / self.peakedness
        logs = np.concatenate([[0.0], np.cumsum(steps)])
        logs[-1] -= math.log(-math.expm1(steps[-1]))
        weights = np.exp(logs - logs.max())
        shares: Floats = weights / weights.sum()
        return shares

    @property
    def wait_chance(self) -> float:
        """The share of requests that find every slot taken. A part of a slot is taken in proportion."""
        if not self.is_stable:
            return 1.0
        lacking = math.ceil(self.slots) - self.slots
        return float(self._shares[-1] + lacking * self._shares[-2])

    @property
    def wait_s(self) -> float:
        """The mean wait of the requests that do wait. It is close to exponential."""
        if not self.is_stable:
            return math.inf
        return self._variability / (self.capacity - self.rate)

    @property
    def mean_batch(self) -> float:
        """The mean batch that a request joins or ends in, itself included."""
        if not self.is_stable:
            return self.slots
        return float(self._shares @ np.minimum(np.arange(len(self._shares)) + 1, self.slots))

    @property
    def relaxation_s(self) -> float:
        """How long the number in flight remembers its past: its variance, over the pace at which it diffuses."""
        if not self.is_stable:
            return math.inf
        queue_length = self.rate * self.wait_s
        levels = np.arange(len(self._shares), dtype=np.float64)
        levels[-1] += queue_length
        mean = float(self._shares @ levels)
        variance = float(self._shares @ (levels - mean) ** 2) + self._shares[-1] * queue_length * (queue_length + 1)
        return float(variance) / self.rate / max(1.0, self._variability)

    def share_above(self, in_flight: float) -> float:
        """The share of requests that find at least this many in flight, for a number that is not below the slots."""
        if not self.is_stable:
            return 1.0
        queue_length = self.rate * self.wait_s
        staying = queue_length / (1 + queue_length)
        return float(self.wait_chance * staying ** max(0.0, in_flight - self.slots))

    def in_flight_at(self, share: float) -> float | None:
        """A percentile of the number in flight, or None if that grows without end."""
        if not self.is_stable:
            return None
        if self.wait_chance <= 1 - share:
            return float(np.searchsorted(np.cumsum(self._shares), share))
        queue_length = max(1e-9, self.rate * self.wait_s)
        waiting = math.log(self.wait_chance / (1 - share)) / math.log1p(1 / queue_length)
        return float(round(self.slots + waiting))

    @property
    def _variability(self) -> float:
        """The mean wait, as a multiple of that with Poisson arrivals and exponential service times."""
        slots = self.slots
        load = self.utilisation
        variation = self.service_variation
        correction = (1 - load) * (slots - 1) * (math.sqrt(4 + 5 * slots) - 2) / (16 * load * slots)
        with_constant_service = min(1.0, (1 + correction) / 2)
        return (self.arrival_variation + variation) / (2 * variation + (1 - variation) / with_constant_service)
