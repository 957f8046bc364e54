"""Decides a sweep's next stage from those so far and from what is left, so a sweep can go on after any stage."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trilemma.plan.rate_search import RateSearch
from trilemma.plan.saturation import Ladder, Saturation
from trilemma.plan.stages import Stage, Step
from trilemma.records.manifest import Window
from trilemma.records.sweeps import Kind

MOST_BATCH, MOST_STAGES = 4096, 200
START_S = 0.8  # the least that is set aside to start a stage's workers, and to judge it
PROBE = Step(kind=Kind.PROBE, concurrency=1, window=Window(requests=2))
_SATURATION_SHARE, _FIT_SHARE = 0.5, 0.3
_WINDOW_SHARE, _SCOUT_SHARE, _DECIDER_SHARE = 0.018, 0.07, 0.125
_SETTLING, _MOST_STRETCH = 3.0, 2.0  # a queue settles in about this many requests, over its spare share squared
_LONGEST_INPUT, _MOST_FOR_A_FIT = 16_000, 5000
_FEWEST_IN_A_STAGE, _STEADY_COUNT, _LONGEST_WINDOW_SHARE = 10, 25, 0.05


@dataclass(frozen=True, kw_only=True)
class Aim:
    """`fewest` arrivals are the least with which every target can pass; 0 is no target."""

    budget_s: float
    replicas: int = 1
    max_concurrency: int
    fewest: int = 0
    batches: bool = False
    fit_lengths: tuple[int, int] | None = None  # the traffic's own, if stages for a fit are wanted
    prefixes: bool = True


@dataclass(frozen=True)
class Left:
    seconds: float
    requests: float = math.inf


class Planner:
    def __init__(self, aim: Aim, stages: Sequence[Stage]) -> None:
        self._aim, self._all = aim, stages
        self._done = {kind: [own for own in stages if own.kind is kind and own.complete] for kind in Kind}
        self.batches = Ladder(self._done[Kind.BATCH], of_batches=True, most=MOST_BATCH)
        self.loads = Ladder(self._done[Kind.SATURATION], of_batches=False, most=aim.max_concurrency)
        # On a cluster it takes seconds, and a stage that outlasts the budget is lost. A probe's includes one-off costs.
        latest = [own for own in stages if own.complete and own.kind is not Kind.PROBE][-3:]
        self._start_s = max([START_S, *(own.wall_s - own.load_s for own in latest)])

    @property
    def search(self) -> RateSearch | None:
        saturation = self.loads.result()
        if saturation is None:
            return None
        return RateSearch(self._done[Kind.LATENCY], saturation, self._aim.replicas, self.loads.stages[0].missed_alone)

    def next_step(self, left: Left) -> Step | None:
        probes = self._done[Kind.PROBE]
        if not any(probe.ok for probe in probes):
            return PROBE
        if len(self._all) >= MOST_STAGES:
            return None
        life_s = next(probe.life_s for probe in reversed(probes) if probe.ok)
        step = self._rung(self.batches, life_s, left) if self._aim.batches else None
        step = step or self._rung(self.loads, life_s, left)
        if step or (saturation := self.loads.result()) is None:
            return step
        return self._for_a_fit(saturation, life_s, left) or self._at_a_rate(saturation, left)

    def _rung(self, ladder: Ladder, probe_s: float, left: Left) -> Step | None:
        if ladder.stop:
            return None
        aim, of_batches = self._aim, ladder is self.batches
        size, power = ladder.next_size(1 if of_batches else aim.replicas)
        life_s = probe_s
        if ladder.stages:
            life_s = ladder.stages[-1].life_s * (size / ladder.size(ladder.stages[-1])) ** (1 - 0.7 * power)
        share = (_SATURATION_SHARE if aim.fewest or aim.fit_lengths else 1.0) / (2 if of_batches else 1)
        allowed_s = (
            left.seconds if not ladder.stages else share * aim.budget_s - self._spent(Kind.BATCH, Kind.SATURATION)
        )
        clients = aim.replicas if of_batches else size
        allowed_s = min(allowed_s, left.seconds, share * left.requests / (size if of_batches else 1) * life_s / clients)
        # After the window, the load goes on for one request's time and drains for another.
        warmup_s = max(0.3, life_s)
        wanted_s = max(1.6 * life_s, min(15.0, _WINDOW_SHARE * aim.budget_s), 0.5)
        wanted_s = max(wanted_s, min(_STEADY_COUNT * life_s / clients, _LONGEST_WINDOW_SHARE * aim.budget_s))
        duration_s = min(wanted_s, allowed_s - self._start_s - warmup_s - (2 if clients > 1 else 1) * life_s)
        if duration_s < max(0.2, 1.2 * life_s):
            return None
        kind, window = Kind.BATCH if of_batches else Kind.SATURATION, Window(round(warmup_s, 3), round(duration_s, 3))
        return Step(kind=kind, concurrency=clients, batch_size=size if of_batches else None, window=window)

    def _for_a_fit(self, saturation: Saturation, life_s: float, left: Left) -> Step | None:
        """Each is a count of requests with no warm-up, since a fit replays all of it."""
        aim = self._aim
        if aim.fit_lengths is None:
            return None
        tried = {stage.label for stage in self._done[Kind.FIT]}
        wanted = [own for own in self._fit_loads(saturation) if own[0] not in tried]
        share = _FIT_SHARE if aim.fewest else 1.0
        allowed_s = min(left.seconds, share * aim.budget_s - self._spent(Kind.FIT))
        room_s = left.seconds if len(tried) < 2 else allowed_s  # without the first two there is no twin
        for label, clients, lengths, prefix in wanted:
            longer = max(1.0, *(new / max(1, old) for new, old in zip(lengths, aim.fit_lengths, strict=True)))
            each_s = max(life_s / clients, 1 / saturation.value) * longer**0.8
            least = max(4, 2 * clients)
            count = min(allowed_s / len(wanted) / each_s, share * left.requests / len(wanted) / longer, _MOST_FOR_A_FIT)
            count = max(least, count)
            if self._start_s + least * each_s < room_s and least * longer < left.requests:
                window = Window(requests=int(count))
                return Step(
                    kind=Kind.FIT,
                    label=label,
                    concurrency=clients,
                    lengths=lengths,
                    shared_prefix=prefix,
                    window=window,
                )
        return None

    def _fit_loads(self, saturation: Saturation) -> Iterator[tuple[str, int, tuple[int, int], float]]:
        """Long prompts show prefill and KV memory, long replies the cost of context, and short prompts a request's."""
        assert self._aim.fit_lengths is not None
        (given, made), one = self._aim.fit_lengths, self._aim.replicas
        many = min(self._aim.max_concurrency, max(2 * one, saturation.concurrency or 1))
        refused = [
            own for own in self._done[Kind.FIT] if own.failed_share > 0.1 and str(own.label).startswith("long-in")
        ]
        longer = max(32, min(4 * given, max(_LONGEST_INPUT, 2 * given))) if not refused else round(1.6 * given)
        name = "long-in" if not refused else "longer-in"
        yield f"{name}-alone", one, (longer, made and max(8, made // 4)), 0.0
        yield f"{name}-busy", max(2 * one, many // 2), (longer, made), 0.0
        yield "short-in-busy", max(2 * one, many // 4), (max(8, given // 4), 3 * made), 0.0
        yield "short-in-alone", one, (max(8, given // 4), made and max(8, made // 2)), 0.0
        if self._aim.prefixes:
            yield "shared-prefix", one, (longer, made and max(8, made // 4)), 0.8

    def _at_a_rate(self, saturation: Saturation, left: Left) -> Step | None:
        aim, search = self._aim, self.search
        assert search is not None
        whole_s = left.seconds + self._spent(Kind.LATENCY)
        if not aim.fewest:
            shares = (0.4, 0.75)[len(self._done[Kind.LATENCY]) :] if aim.fit_lengths else ()
            return self._open(shares[0] * saturation.value, min(60.0, whole_s / 3), left) if shares else None
        if rate := search.scout():
            enough_s = min(max(30, 1.3 * aim.fewest) / rate, left.seconds / 6)
            return self._open(
                rate,
                max(_SCOUT_SHARE * whole_s, enough_s),
                Left(left.seconds, max(left.requests / 6, min(left.requests, 60))),
            )
        value = search.found.value or saturation.value
        seconds = max(_DECIDER_SHARE * whole_s, 1.4 * aim.fewest / value, 8 * self._life_at(value))
        seconds = left.seconds if left.seconds < 1.6 * seconds else seconds
        can_pass = min(left.seconds * value, left.requests) > 1.2 * aim.fewest
        rate = search.decider(min(seconds, left.requests / value), can_pass=can_pass, is_last=seconds >= left.seconds)
        money = Left(
            left.seconds, left.requests if left.requests < 4 * aim.fewest else max(2 * aim.fewest, left.requests / 2)
        )
        return self._open(rate, max(seconds, 1.4 * aim.fewest / rate * can_pass), money) if rate else None

    def _open(self, rate: float, seconds: float, left: Left) -> Step | None:
        """A queue that starts empty takes ever longer to fill as the rate nears saturation, and until then looks short.

        So such a stage is lengthened, and if there is no room for that, its rate is lowered.
        """
        saturation = self.loads.result()
        assert saturation is not None
        top = saturation.value * (1 if saturation.reached else 1.05)
        for tried in (rate * 0.98**lowered for lowered in range(30)):
            life_s, spare = self._life_at(tried), max(0.01, 1 - tried / top)
            settling_s = _SETTLING / spare**2 / tried
            warmup_s = max(0.5, 2 * life_s, 0.08 * min(seconds, left.seconds), settling_s / 4)
            most_s = min(0.98 * left.seconds - self._start_s, 0.9 * left.requests / tried) - warmup_s - 3 * life_s
            if settling_s <= min(most_s, _MOST_STRETCH * seconds):
                break
        least_s = max(2 * life_s, _FEWEST_IN_A_STAGE / tried, 0.3 * min(seconds, _SCOUT_SHARE * self._aim.budget_s))
        if (duration_s := min(max(seconds, settling_s, 1.5 * least_s), most_s)) < max(
            _FEWEST_IN_A_STAGE / tried, 2 * life_s
        ):
            return None
        if duration_s < least_s and left.requests == math.inf:
            return None
        window = Window(round(warmup_s, 3), round(duration_s, 3))
        return Step(kind=Kind.LATENCY, rate=float(f"{tried:.4g}"), window=window)

    def _life_at(self, rate: float) -> float:
        stages = [stage for stage in self.loads.stages if stage.throughput_rps]
        rates = np.maximum.accumulate([stage.throughput_rps for stage in stages])
        return float(np.interp(rate, rates, [stage.life_s for stage in stages]))

    def _spent(self, *kinds: Kind) -> float:
        return sum(stage.wall_s for stage in self._all if stage.kind in kinds)
