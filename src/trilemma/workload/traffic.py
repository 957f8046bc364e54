"""The traffic that a user asks for, and the requests that follow from it."""

import hashlib
import itertools
from collections.abc import Iterator

import msgspec

from trilemma.records.manifest import Window
from trilemma.records.record import Phase
from trilemma.workload.arrivals import Arrival
from trilemma.workload.lengths import Lengths


class Request(msgspec.Struct, array_like=True, gc=False):
    """`due_s` is None in a closed loop, where a request leaves when a slot is free."""

    index: int
    due_s: float | None
    input_tokens: int
    output_tokens: int


class Traffic(msgspec.Struct, frozen=True, kw_only=True):
    """An open loop has a rate; a closed loop has a concurrency."""

    rate: float | None = None
    arrival: Arrival = Arrival()
    concurrency: int | None = None
    max_in_flight: int | None = None
    window: Window
    input_tokens: Lengths = Lengths(200, 200)
    output_tokens: Lengths = Lengths(100, 100)
    seed: int = 0

    def seeds(self) -> dict[str, int]:
        """One a source of randomness, so that changing the rate leaves lengths and prompts alone."""
        return {
            source: int.from_bytes(hashlib.blake2b(f"{self.seed}:{source}".encode(), digest_size=6).digest())
            for source in ("arrivals", "input_tokens", "output_tokens", "prompts")
        }

    def requests(self) -> Iterator[Request]:
        """Without end: the window decides where to stop."""
        seeds = self.seeds()
        dues = self.arrival.offsets(self.rate, seeds["arrivals"]) if self.rate else itertools.repeat(None)
        inputs = self.input_tokens.draws(seeds["input_tokens"])
        return map(Request, itertools.count(), dues, inputs, self.output_tokens.draws(seeds["output_tokens"]))


def phase_at(window: Window, moment_s: float) -> Phase:
    if moment_s < window.warmup_s:
        return Phase.WARMUP
    if window.duration_s is not None and moment_s >= window.warmup_s + window.duration_s:
        return Phase.COOLDOWN
    return Phase.MEASURE
