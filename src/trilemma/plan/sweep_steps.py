"""Decides a sweep's next stage from those so far and from what is left, so a sweep can go on after any stage."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from trilemma.plan.fit_steps import FitPlanner
from trilemma.plan.latency_steps import LatencyPlanner
from trilemma.plan.rate_search import RateSearch
from trilemma.plan.saturation import Ladder
from trilemma.plan.saturation_steps import LadderPlanner
from trilemma.plan.server_queue import ServerQueue
from trilemma.plan.stages import Stage, Step
from trilemma.plan.sweep_aim import Aim, Left
from trilemma.records.manifest import Window
from trilemma.records.sweeps import Kind

MOST_BATCH, MOST_STAGES = 4096, 200
PROBE = Step(kind=Kind.PROBE, concurrency=1, window=Window(requests=2))
_QUICK_PROBE = Step(kind=Kind.PROBE, concurrency=1, window=Window(requests=2), cut_s=4.0)
_SLOW_PREFILL, _HELD_UP_REPLIES = 10, 0.25


class Planner:
    def __init__(self, aim: Aim, stages: Sequence[Stage]) -> None:
        self._held_up = _held_up(stages)
        self._aim = replace(aim, may_cut=False) if self._held_up else aim
        self._all = stages
        counted = [stage for stage in stages if stage.complete and stage.run not in self._held_up]
        self._done = {kind: [stage for stage in counted if stage.kind is kind] for kind in Kind}
        self.batches = Ladder(self._done[Kind.BATCH], of_batches=True, most=MOST_BATCH)
        self.loads = Ladder(self._done[Kind.SATURATION], of_batches=False, most=aim.max_concurrency)

    @cached_property
    def server(self) -> ServerQueue | None:
        return ServerQueue.of(self.loads, self._aim.variability)

    @cached_property
    def search(self) -> RateSearch | None:
        saturation = self.loads.result()
        if saturation is None:
            return None
        return RateSearch(self._done[Kind.LATENCY], saturation, self._aim.replicas, self.loads.stages[0])

    @cached_property
    def latency(self) -> LatencyPlanner | None:
        saturation = self.loads.result()
        if saturation is None or self.server is None or self.search is None:
            return None
        return LatencyPlanner(self._aim, self._all, saturation, self.server, self.search)

    def next_step(self, left: Left) -> Step | None:
        aim = self._aim
        probe = next((stage for stage in reversed(self._done[Kind.PROBE]) if _shows_the_pace(stage)), None)
        if probe is None:  # the first tokens of a streamed reply are enough, and otherwise the next one waits
            return _QUICK_PROBE if aim.may_cut and not self._all else PROBE
        if len(self._all) >= MOST_STAGES:
            return None
        if self._all[-1].run in self._held_up:
            return PROBE  # it waits behind the work that is left
        if aim.batches and (
            step := LadderPlanner(aim, self._all, self.batches, probe, of_batches=True).next_step(left)
        ):
            return step
        if step := LadderPlanner(aim, self._all, self.loads, probe, of_batches=False).next_step(left):
            return step
        saturation = self.loads.result()
        if saturation is None or self.server is None or self.latency is None:
            return None
        if aim.fit_lengths and (step := FitPlanner(aim, self._all, saturation, self.server).next_step(left)):
            return step
        return self.latency.next_step(left)


def _shows_the_pace(probe: Stage) -> bool:
    return probe.ok > probe.still_streaming or (probe.ok > 0 and probe.pace.token_ms is not None)


def _held_up(stages: Sequence[Stage]) -> set[str]:
    """The saturation stages that found the server still at work on requests that the sweep had hung up on."""
    probe = next((stage for stage in stages if stage.kind is Kind.PROBE and stage.pace.first_token_s), None)
    if probe is None:
        return set()
    limit_s = _SLOW_PREFILL * (probe.pace.first_token_s or 0.0) + _HELD_UP_REPLIES * probe.pace.reply_s
    held_up = set()
    for before, stage in itertools.pairwise(stages):
        if stage.kind is not Kind.SATURATION or not stage.complete or stage.failed or not before.still_streaming:
            continue
        if not stage.throughput_rps or (stage.pace.first_token_s or 0.0) > limit_s:
            held_up.add(stage.run)
    return held_up
