"""Whether a run has seen enough of its load for a pass to hold in the steady state.

A run starts on an empty server and is short, so it can look fast only because the load's bad moments have not come
yet. Three rules from queueing theory guard against that. None of them can make a target fail.

1. Warm-up. Without a queue, the mean number in flight at time t is the rate times E[min(life, t)]. The load has built
   up once that reaches `BUILT_UP` of its final value, and only the part of the window after that counts for rule 2.
2. Independent periods. The number in flight remembers its past for the mean remaining life of a request,
   E[life^2] / (2 E[life]), or for the queue's relaxation time if that is longer. The window needs `FEWEST_PERIODS`.
3. Concurrency. The server may have no more slots than the run saw it use (see `occupancy`). The waits of that queue
   in its steady state raise the upper end of a latency's interval, until the run has met so many independent waits
   that its own interval can be trusted.

To plan a run: warm up for `warmup_s_for(lives)`, and measure for at least `FEWEST_PERIODS * memory_s_of(lives)`. A
`Queue` gives the relaxation time and the waits at a rate. Rule 3 asks for more only near capacity or near the limit.
"""

import math
from dataclasses import dataclass

import msgspec
import numpy as np

from trilemma.judge.needs import FEWEST
from trilemma.judge.occupancy import Occupancy, occupancy_of
from trilemma.judge.sample import Sample
from trilemma.records.manifest import Manifest
from trilemma.records.record import Failure
from trilemma.records.table import Floats

BUILT_UP = 0.9
# All of five independent periods are quieter than the median one in 1 of 32 runs, which is under 5%.
FEWEST_PERIODS = 5
_TRUSTED_WAITS = 400  # then a twentieth of them, those behind a p95, are two for each section of the run
_REFUSALS = (Failure.QUOTA, Failure.SHED, Failure.SERVER_ERROR)
_NEAR_THE_PEAK = 0.9
_MOSTLY = 0.5


class SteadyView(msgspec.Struct, kw_only=True):
    """The JSON form. The last three are null for a closed loop, and the last also where it has no bound."""

    built_up_s: float
    period_s: float
    periods: float
    peak_in_flight: int | None = None
    slots_shown: float | None = None
    steady_in_flight_p95: float | None = None


@dataclass(frozen=True, kw_only=True)
class SteadyState:
    """Times count from the start of the run. Only an open loop has an `occupancy`."""

    opens_s: float
    closes_s: float
    built_up_s: float
    period_s: float
    occupancy: Occupancy | None
    refuses: bool  # the server turned requests away at the run's highest concurrency
    is_trusted: bool  # the run met the server's limit often enough to need no model

    @property
    def periods(self) -> float:
        """The independent periods in the part of the window that follows the build-up."""
        return max(0.0, self.closes_s - max(self.opens_s, self.built_up_s)) / self.period_s

    @property
    def missing_s(self) -> float:
        """How much longer the window must be for rules 1 and 2."""
        needed_s = max(self.opens_s, self.built_up_s) + FEWEST_PERIODS * self.period_s
        return max(0.0, needed_s - self.closes_s)

    def view(self) -> SteadyView:
        view = SteadyView(
            built_up_s=round(self.built_up_s, 3), period_s=round(self.period_s, 3), periods=round(self.periods, 1)
        )
        if self.occupancy is not None:
            view.peak_in_flight = self.occupancy.peak_in_flight
            view.slots_shown = round(self.occupancy.likely.slots, 1)
            view.steady_in_flight_p95 = self.occupancy.worst.in_flight_at(0.95)
        return view


def warmup_s_for(lives_s: Floats) -> float:
    """The time in which a load of requests with these lives builds up from an empty server."""
    ordered = np.sort(lives_s)
    still_open = np.arange(len(ordered) - 1, -1, -1)
    built_up = np.cumsum(ordered) + ordered * still_open
    return float(np.interp(BUILT_UP * built_up[-1], np.append(0.0, built_up), np.append(0.0, ordered)))


def memory_s_of(lives_s: Floats) -> float:
    """The mean time that a request in flight still has to run."""
    return float(lives_s @ lives_s / (2 * lives_s.sum()))


def is_steady_load(manifest: Manifest) -> bool:
    """Whether the load is one rate or one concurrency throughout. A trace or a shape is judged as it is."""
    settings = manifest.settings
    if manifest.gateway or settings.get("trace"):
        return False
    if manifest.stages:
        return _level_rate(manifest) is not None
    return bool(settings.get("rate") or settings.get("concurrency"))


def steady_state_of(calls: Sample) -> SteadyState | None:
    """None for a load that has no steady state, and for a run with too few successes to pass anyway."""
    manifest = calls.manifest
    if not is_steady_load(manifest) or not calls.is_timed or calls.ok.sum() < FEWEST:
        return None
    lives_s = _lives_s(calls)
    opens_s, closes_s = calls.window_s
    if manifest.window.duration_s is None:
        closes_s = min(closes_s, float(calls.arrived_s[calls.in_window].max()))
    period_s = memory_s_of(lives_s)
    occupancy = None
    refuses = False
    is_trusted = True
    if not manifest.settings.get("concurrency"):
        occupancy = _occupancy(calls, len(lives_s))
        refuses = _refuses_at_its_peak(calls)
        is_trusted = refuses or _independent_waits(calls, occupancy) >= _TRUSTED_WAITS
        if not is_trusted and occupancy.likely.is_stable:
            # The relaxation time is that of exponential lives. More even ones are forgotten sooner.
            evenness = min(1.0, period_s / float(lives_s.mean()))
            period_s = max(period_s, occupancy.likely.relaxation_s * evenness)
    return SteadyState(
        opens_s=opens_s,
        closes_s=closes_s,
        built_up_s=warmup_s_for(lives_s),
        period_s=period_s,
        occupancy=occupancy,
        refuses=refuses,
        is_trusted=is_trusted,
    )


def _level_rate(manifest: Manifest) -> float | None:
    rates = {rate for stage in manifest.stages for rate in (stage.rate_from, stage.rate_to)}
    if len(rates) > 1:
        return None
    return rates.pop() if rates else manifest.settings.get("rate")


def _lives_s(calls: Sample) -> Floats:
    """Of the measured arrivals. A task lives from its first call's start to its last call's end."""
    rows = calls.sent
    lives_s = calls.end_s[rows] - calls.arrived_s[rows]
    if not np.isnan(calls.table["turn"]).all():
        tasks, task_of_call = np.unique(calls.table["index"][rows], return_inverse=True)
        longest_s = np.zeros(len(tasks))
        np.maximum.at(longest_s, task_of_call, lives_s)
        lives_s = longest_s
    return np.maximum(lives_s, 1e-6)


def _occupancy(calls: Sample, arrivals: int) -> Occupancy:
    calls_each = float(calls.sent.sum()) / arrivals
    return occupancy_of(calls, (_level_rate(calls.manifest) or 0.0) * calls_each)


def _independent_waits(calls: Sample, occupancy: Occupancy) -> float:
    """How many independent spells of waiting the run would have met, if the server were the worst queue."""
    queue = occupancy.worst
    if not queue.is_stable:
        return 0.0
    calls_in_a_spell = max(1.0, queue.rate * queue.wait_s / (1 - queue.utilisation))
    return float(calls.ok.sum()) * queue.wait_chance / calls_in_a_spell


def _refuses_at_its_peak(calls: Sample) -> bool:
    """A server that turns requests away at the run's highest concurrency builds no longer queue than the run saw."""
    refused = np.any([calls.table.ended_with(kind) for kind in _REFUSALS], axis=0) & calls.sent
    if refused.sum() < FEWEST:
        return False
    in_flight = calls.in_flight
    level = np.median(in_flight[refused])
    is_a_limit = refused[calls.sent & (in_flight >= level)].mean() > _MOSTLY  # and not errors that come at any load
    return bool(is_a_limit and level >= math.floor(_NEAR_THE_PEAK * in_flight.max()))
