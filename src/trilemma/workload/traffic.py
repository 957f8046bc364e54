"""The traffic that a user asks for, and the requests that follow from it."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from trilemma.records.manifest import Burst, Stage, Window
from trilemma.workload.arrivals import Arrival
from trilemma.workload.prompt_files import has_messages
from trilemma.workload.request import Request
from trilemma.workload.segments import Drawer, Segment, dealt_by_share
from trilemma.workload.shapes import requests_in, shaped

if TYPE_CHECKING:
    from trilemma.workload.trace import Trace

_Slot = tuple[float | None, int | None, int | None, str | None, list[str] | None]  # as a trace's row
_SAMPLED, _SAMPLED_BYTES = 1000, 20 * 10**6
_STEP_BYTES = 500
_MOST_COUNTED = 50_000
_REMEMBERED_BLOCKS = 2_000_000


class Typical(NamedTuple):
    """Means for one arrival, which is a task where there are tasks."""

    calls: float
    output_tokens: float
    bytes: float


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """A closed loop has a concurrency. An open loop has a trace, stages, or else a steady rate."""

    rate: float | None = None
    arrival: Arrival = Arrival()
    stages: Sequence[Stage] = ()  # with the bursts worked in
    bursts: Sequence[Burst] = ()
    trace: "Trace | None" = None
    concurrency: int | None = None
    max_in_flight: int | None = None
    window: Window
    budget_s: float | None = None  # of a run that sizes itself; an open loop sends nothing after it
    segments: Sequence[Segment] = (Segment(),)
    seed: int = 0
    block: int = 0  # of a live comparison: each has its own luck, and goes on in the same prompts
    skipped_prompts: Sequence[int] = ()  # by segment

    def seed_of(self, source: str, segment: str | None = None) -> int:
        """One a source of randomness, so that changing the rate leaves lengths and prompts alone."""
        name = f"{self.seed}:{source}" + ("" if segment is None else f":{segment}")
        name += f"#{self.block}" * (bool(self.block) and source != "order")
        return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=6).digest())

    def seeds(self) -> dict[str, int]:
        return {source: self.seed_of(source) for source in ("arrivals", "input_tokens", "output_tokens", "prompts")}

    def requests(self) -> Iterator[Request]:
        """Without end: the window decides where to stop. Past the end of a trace, each is due at infinity."""
        drawers = [
            Drawer(segment, number, partial(self.seed_of, segment=segment.name), skipped or 0)
            for number, (segment, skipped) in enumerate(itertools.zip_longest(self.segments, self.skipped_prompts))
        ]
        numbers = {segment.name: number for number, segment in enumerate(self.segments)}
        picks = dealt_by_share([segment.share for segment in self.segments], self.seed_of("segments"))
        seen: set[str] = set()
        slots = itertools.chain(self._slots(), itertools.repeat((math.inf, None, None, None, None)))
        for index, (due_s, input_tokens, output_tokens, name, blocks) in enumerate(slots):
            number = numbers[name] if name is not None else next(picks) if len(drawers) > 1 else 0
            request = drawers[number].draw(index, due_s, input_tokens, output_tokens)
            if blocks and self.trace and self.trace.blocks and not request.prompts:
                _give_blocks(request, blocks, self.trace.blocks.tokens, seen)
            yield request

    def probes(self) -> Iterator[Request]:
        """Single calls like the load's, each with an opening that no cache has seen."""
        for request in itertools.cycle(self.sample):
            salted = all(map(has_messages, request.prompts or ()))
            yield replace(request, due_s=None, steps=None, blocks=None, salted=salted, repeated=False, case=None)

    def planned(self) -> tuple[int | None, int | None]:
        """Arrivals in the warm-up and in the window. None where the server's speed decides."""
        window = self.window
        if self.trace:
            warmup = sum(
                1
                for _ in itertools.takewhile(
                    lambda row: row.due_s < window.warmup_s, self.trace.replay(window.warmup_s)
                )
            )
            return warmup, window.requests or self.trace.rows_before(window.duration_s or 0.0)
        if self.stages:
            return round(self.stages[0].rate_from * window.warmup_s), round(requests_in(self.stages))
        if self.rate and self.budget_s:
            warmup = self._most_arrivals(self.rate, window.warmup_s)
            return warmup, self._most_arrivals(self.rate, self.budget_s) - warmup
        if self.rate:
            return round(self.rate * window.warmup_s), window.requests or round(self.rate * (window.duration_s or 0))
        return None if window.warmup_s else window.warmup_requests, window.requests

    def _most_arrivals(self, rate: float, seconds: float) -> int:
        """Exactly those of the seeded schedule, or for a long one five standard deviations over their mean."""
        mean = rate * seconds
        if mean > _MOST_COUNTED:
            return math.ceil(mean + 5 * self.arrival.cv * math.sqrt(mean))
        offsets = self.arrival.offsets(rate, self.seed_of("arrivals"))
        return sum(1 for _ in itertools.takewhile(lambda due_s: due_s < seconds, offsets))

    @cached_property
    def peak_rate(self) -> float | None:
        if self.trace:
            return self.trace.peak_rate(max(1, self.planned()[1] or 0))
        return max((max(stage.rate_from, stage.rate_to) for stage in self.stages), default=self.rate)

    @cached_property
    def sample(self) -> list[Request]:
        """The first requests, to size things by."""
        requests, size = [], 0
        for request in itertools.islice(self.requests(), min(_SAMPLED, len(self.trace) if self.trace else _SAMPLED)):
            requests.append(request)
            if (
                size := size + sum(map(len, request.prompts or ())) + _STEP_BYTES * len(request.steps or ())
            ) > _SAMPLED_BYTES:
                break
        return requests

    @cached_property
    def typical(self) -> Typical:
        outputs = [output for request in self.sample for _, output in request.sizes()]
        size = sum(sum(map(len, request.prompts or ())) or 4 * request.input_tokens for request in self.sample)
        size += _STEP_BYTES * sum(len(request.steps or ()) for request in self.sample)
        return Typical(*(total / len(self.sample) for total in (len(outputs), sum(outputs), size)))

    def _slots(self) -> Iterable[_Slot]:
        if self.trace:
            return self.trace.replay(self.window.warmup_s)
        dues: Iterable[float | None] = itertools.repeat(None)
        if self.stages:
            dues = shaped(self.arrival.offsets(1.0, self.seed_of("arrivals")), self.stages, self.window.warmup_s)
        elif self.rate:
            dues = self.arrival.offsets(self.rate, self.seed_of("arrivals"))
        return ((due_s, None, None, None, None) for due_s in dues)


def _give_blocks(request: Request, blocks: list[str], block_tokens: int, seen: set[str]) -> None:
    """Once there are too many blocks to remember, any may have been seen."""
    full = len(seen) >= _REMEMBERED_BLOCKS
    known = len(blocks) if full else sum(1 for _ in itertools.takewhile(seen.__contains__, blocks))
    if not full:
        seen.update(blocks)
    request.blocks, request.block_tokens, request.prefix_tokens = blocks, block_tokens, 0
    request.shared_tokens = min(request.input_tokens, known * block_tokens)
