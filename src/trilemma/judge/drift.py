"""How far a figure would move if the same server ran a little slower, as it may from one run to the next.

A server that is slower by a factor s takes s times as long over each request. Under an open load that puts more
requests in flight, and each of those slows the others further. A run shows how strong that feedback is:

1. Regressing latency on the number in flight gives `slope`, the time that one more request adds to another.
2. By Little's law, in flight = rate * latency. So with feedback = rate * slope, the number in flight grows by
   s * (1 - feedback) / (1 - s * feedback). For one server the feedback is its utilisation, as in an M/M/1 queue.
   For an engine whose step time is linear in its batch, it is the share of a step that the batch accounts for.
3. A figure grows by s, and by its own slope times the added requests in flight.

A closed loop has no feedback. An overloaded server has no steady state, but it can fall behind by no more than s - 1 of
the run's length. benchmarks/comparison_power.py measures the false alarms and the power that result.
"""

import math
from functools import cached_property

import numpy as np
from scipy import special

from trilemma.judge.intervals import Interval
from trilemma.judge.needs import TAIL
from trilemma.judge.ratios import FEWEST_VALUES
from trilemma.judge.sample import Sample
from trilemma.judge.sides import Side
from trilemma.judge.targets import LATENCIES, Statistic, Target
from trilemma.records.table import Floats

_ROUNDING_S = 3e-6


def slowdown_of(drift: float) -> float:
    """The factor by which one of two runs may be slower, if a run's speed has this standard deviation.

    All figures share one drift, so this bound needs no correction for their number.
    """
    return math.exp(float(special.ndtri(1 - TAIL)) * math.sqrt(2) * drift)


def widened(interval: Interval, down: float, up: float) -> Interval:
    """Adds the factors that drift could account for. It is independent of sampling error, so they add in quadrature."""
    ratio, low, high = interval
    if not 0 < ratio < math.inf:
        return interval
    if low > 0:
        low = ratio / math.exp(math.hypot(math.log(ratio / low), math.log(down)))
    return Interval(ratio, low, ratio * math.exp(math.hypot(math.log(high / ratio), math.log(up))))


class SlowerRun:
    """One stored run, as it would have been on a server that is slower by the factor `slowdown`."""

    def __init__(self, side: Side, slowdown: float) -> None:
        self._side = side
        self._slowdown = slowdown
        self._run = side.parts[0].calls if side.parts else None

    def factor(self, figure: Target, value: float) -> float:
        """By how much the figure, now at `value`, would be worse. It is at least 1."""
        if figure.metric == "throughput":
            return self._throughput_factor()
        if figure.metric == "cost":
            return self._cost_factor()
        if figure.name == "errors":
            return 1 + self._added_failures() / value if value else 1.0
        if figure.metric in LATENCIES:
            return self._slowdown * self._queueing_factor(figure, value)
        return 1.0

    @cached_property
    def _load(self) -> "_Load | None":
        """None where the records cannot show a feedback, or the load has none."""
        run = self._run
        if run is None or not run.is_timed or run.ok.sum() < FEWEST_VALUES:
            return None
        if self._is_closed_loop and not (run.settings.get("think_time") or run.settings.get("tool_time")):
            return None
        return _Load(run, self._slowdown)

    @property
    def _is_closed_loop(self) -> bool:
        return bool(self._side.summary.settings.get("concurrency"))

    def _queueing_factor(self, figure: Target, value: float) -> float:
        load = self._load
        if load is None or figure.scope == "cold" or value <= 0:
            return 1.0
        if figure.scope and figure.metric == "e2e":  # a task or a turn is a chain of calls
            value = load.mean_ms
        share = figure.share if figure.statistic is Statistic.PERCENTILE else None
        writing_factor = load.writing_factor(share)
        if figure.metric in ("tpot", "itl"):
            return writing_factor
        waiting_factor = 1 + load.added_wait_ms(share) / value
        if figure.metric == "ttft":
            return max(waiting_factor, writing_factor)  # a prompt is read in the same steps that write tokens
        if figure.metric == "e2e":
            # Little's law ties the total time to the number in flight, even where the slopes are lost in noise.
            by_little = 1 + (load.growth / self._slowdown - 1) * min(1.0, load.mean_ms / value)
            return max(by_little, waiting_factor + writing_factor - 1)
        return waiting_factor + writing_factor - 1

    def _throughput_factor(self) -> float:
        """Under an open load, only the requests that are left in flight at the end are missing."""
        load = self._load
        if load is None or self._is_closed_loop or load.would_overload:
            return self._slowdown
        return min(self._slowdown, 1 + load.added_in_flight(None) / load.requests)

    def _cost_factor(self) -> float:
        """Prices do not drift. Fixed costs do, where they are spread over a rate that was measured."""
        run = self._run
        if run is None or run.cost is None or run.spending.fixed is None or run.spending.volume_source != "measured":
            return 1.0
        total = float(np.nansum(run.cost))
        fixed_share = float(np.nansum(run.spending.fixed)) / total if total else 0.0
        return 1 + fixed_share * (self._throughput_factor() - 1)

    def _added_failures(self) -> float:
        """As a share of the requests. It is 0 unless failures came with a full server, as when it sheds load."""
        load = self._load
        if load is None:
            return 0.0
        return min(self._slowdown - 1, load.failure_slope() * load.added_in_flight(None))


class _Load:
    """How a run's times depend on the number of requests in flight. A `share` is a percentile's, or None for a mean."""

    def __init__(self, run: Sample, slowdown: float) -> None:
        self._run = run
        self.requests = int(run.ok.sum())
        start_s = run.table["start_s"]
        self._starts_s = np.sort(start_s)
        self._ends_s = np.sort(np.fmax(run.end_s, start_s))
        ended = np.searchsorted(self._ends_s, start_s + _ROUNDING_S, side="right")
        self._on_arrival = np.maximum(0, np.searchsorted(self._starts_s, start_s) - ended).astype(np.float64)

        self._met = self._on_arrival[run.ok]
        e2e_ms = run.table["e2e_ms"][run.ok]
        self._wait_ms = np.fmin(run.per_request("ttft")[run.ok], e2e_ms)  # all of a reply that was not streamed
        self._tpot_ms = run.per_request("tpot")[run.ok]
        first_token_s = start_s[run.ok] + self._wait_ms / 1000
        self._while_writing = self._mean_in_flight(first_token_s, run.end_s[run.ok])

        self.mean_ms = max(float(e2e_ms.mean()), 1e-9)
        feedback = self._feedback()
        length_ms = float(self._ends_s[-1] - self._starts_s[0]) * 1000
        self._most_added_ms = (slowdown - 1) * length_ms
        self.would_overload = feedback * slowdown >= 1
        self.growth = slowdown + self._most_added_ms / self.mean_ms  # of the number in flight
        if not self.would_overload:
            self.growth = min(self.growth, slowdown * (1 - feedback) / (1 - feedback * slowdown))

    def _feedback(self) -> float:
        """With Poisson arrivals, the variance of the number in flight is its mean / (1 - feedback).

        That gives a second estimate, which replies of very different lengths do not blur. The larger one counts.
        """
        in_flight = float(self._met.mean())
        writing_ms = self.mean_ms - float(self._wait_ms.mean())
        slope_ms = _slope(self._wait_ms, self._met, 0.5) + self._writing_slope(0.5) * writing_ms
        feedback = slope_ms * in_flight / self.mean_ms
        variance = float(self._met.var())
        if self._run.settings.get("arrival") == "poisson" and not self._run.manifest.stages and variance:
            feedback = max(feedback, 1 - in_flight / variance)
        return feedback

    def added_in_flight(self, share: float | None) -> float:
        usual = self._met.mean() if share is None else max(self._met.mean(), np.quantile(self._met, share))
        return float(usual) * (self.growth - 1)

    def added_wait_ms(self, share: float | None) -> float:
        added_ms = _slope(self._wait_ms, self._met, share or 0.5) * self.added_in_flight(share)
        return min(added_ms, self._most_added_ms)

    def writing_factor(self, share: float | None) -> float:
        """How much longer each token takes in the larger batch."""
        return min(self.growth, 1 + self._writing_slope(share or 0.5) * self.added_in_flight(share))

    def failure_slope(self) -> float:
        sent = self._run.sent
        return _slope(self._run.failed[sent].astype(np.float64), self._on_arrival[sent], 0.9)

    def _writing_slope(self, share: float) -> float:
        """What one more request in flight adds to a token's time, as a share of that time."""
        slope_ms = _slope(self._tpot_ms, self._while_writing, share)
        return slope_ms / float(np.nanmean(self._tpot_ms)) if slope_ms else 0.0

    def _mean_in_flight(self, from_s: Floats, to_s: Floats) -> Floats:
        """Over each of these spans. NaN where one is empty."""
        moments_s = np.concatenate([self._starts_s, self._ends_s])
        order = np.argsort(moments_s, kind="stable")
        moments_s = moments_s[order]
        in_flight = np.cumsum(np.where(order < len(self._starts_s), 1.0, -1.0))
        area = np.concatenate([[0.0], np.cumsum(in_flight[:-1] * np.diff(moments_s))])
        spans_s = np.where(to_s - from_s > _ROUNDING_S, to_s - from_s, np.nan)
        return np.asarray((np.interp(to_s, moments_s, area) - np.interp(from_s, moments_s, area)) / spans_s)


def _slope(values: Floats, in_flight: Floats, share: float) -> float:
    """What one more request in flight adds to a value.

    Nothing waits until the slots are full, so the slope among the busiest requests, from `share` up, counts if it is
    the steeper one.
    """
    known = np.isfinite(values) & np.isfinite(in_flight)
    values = values[known]
    in_flight = in_flight[known]
    if len(values) < FEWEST_VALUES:
        return 0.0
    share = min(share, 1 - FEWEST_VALUES / len(values))
    busy = in_flight >= np.quantile(in_flight, share)
    return max(_fitted_slope(values, in_flight), _fitted_slope(values[busy], in_flight[busy]))


def _fitted_slope(values: Floats, in_flight: Floats) -> float:
    """By least squares, less one standard error, so that noise is not taken for queueing."""
    x = in_flight - in_flight.mean()
    y = values - values.mean()
    spread = float(x @ x)
    if spread < 1:
        return 0.0
    slope = float(x @ y) / spread
    residuals = y - slope * x
    error = math.sqrt(float(residuals @ residuals) / (len(values) - 2) / spread)
    return max(0.0, slope - error)
