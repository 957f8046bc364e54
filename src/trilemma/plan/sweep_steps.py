"""Decides a sweep's next stage from those so far and from what is left, so a sweep can go on after any stage."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from trilemma.plan.latency_steps import LatencyPlanner
from trilemma.plan.rate_search import RateSearch
from trilemma.plan.saturation import Ladder, Saturation
from trilemma.plan.saturation_steps import LadderPlanner
from trilemma.plan.server_queue import ServerQueue
from trilemma.plan.stages import Stage, Step
from trilemma.plan.sweep_aim import Aim, Left, spent_s, start_up_s
from trilemma.records.manifest import Window
from trilemma.records.sweeps import Kind

MOST_BATCH, MOST_STAGES = 4096, 200
PROBE = Step(kind=Kind.PROBE, concurrency=1, window=Window(requests=2))
_QUICK_PROBE = Step(kind=Kind.PROBE, concurrency=1, window=Window(requests=2), cut_s=4.0)
_FIT_SHARE = 0.3
_LONGEST_INPUT, _MOST_FOR_A_FIT = 16_000, 5000


class Planner:
    def __init__(self, aim: Aim, stages: Sequence[Stage]) -> None:
        self._aim = aim
        self._all = stages
        self._done = {kind: [stage for stage in stages if stage.kind is kind and stage.complete] for kind in Kind}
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
        if aim.batches and (
            step := LadderPlanner(aim, self._all, self.batches, probe, of_batches=True).next_step(left)
        ):
            return step
        if step := LadderPlanner(aim, self._all, self.loads, probe, of_batches=False).next_step(left):
            return step
        saturation = self.loads.result()
        if saturation is None or self.latency is None:
            return None
        return self._for_a_fit(saturation, probe.life_s, left) or self.latency.next_step(left)

    def _for_a_fit(self, saturation: Saturation, life_s: float, left: Left) -> Step | None:
        """Each is a count of requests with no warm-up, since a fit replays all of it."""
        aim = self._aim
        if aim.fit_lengths is None:
            return None
        tried = {stage.label for stage in self._done[Kind.FIT]}
        wanted = [own for own in self._fit_loads(saturation) if own[0] not in tried]
        share = _FIT_SHARE if aim.fewest else 1.0
        allowed_s = min(left.seconds, share * aim.budget_s - spent_s(self._all, Kind.FIT))
        room_s = left.seconds if len(tried) < 2 else allowed_s  # without the first two there is no twin
        for label, clients, lengths, prefix in wanted:
            longer = max(1.0, *(new / max(1, old) for new, old in zip(lengths, aim.fit_lengths, strict=True)))
            each_s = max(life_s / clients, 1 / saturation.value) * longer**0.8
            least = max(4, 2 * clients)
            count = min(allowed_s / len(wanted) / each_s, share * left.requests / len(wanted) / longer, _MOST_FOR_A_FIT)
            count = max(least, count)
            if start_up_s(self._all) + least * each_s < room_s and least * longer < left.requests:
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


def _shows_the_pace(probe: Stage) -> bool:
    return probe.ok > probe.still_streaming or (probe.ok > 0 and probe.pace.token_ms is not None)
