"""What goes wrong on purpose."""

import random
from enum import StrEnum

import msgspec


class Outcome(StrEnum):
    OK = "ok"
    ERROR = "error"
    THROTTLED = "throttled"
    STREAM_ERROR = "stream_error"
    CUT = "cut"
    REJECTED = "rejected"
    CLIENT_LEFT = "client_left"


class Faults(msgspec.Struct, frozen=True, kw_only=True):
    """Shares of the requests. A stall freezes the whole engine, as a long pause in a real one does."""

    errors: float = 0.0
    throttles: float = 0.0
    stream_errors: float = 0.0
    cuts: float = 0.0
    stall_every_s: float | None = None
    stall_for_s: float = 1.0
    seed: int = 0

    @property
    def shares(self) -> dict[Outcome, float]:
        kinds = (Outcome.ERROR, Outcome.THROTTLED, Outcome.STREAM_ERROR, Outcome.CUT)
        return dict(zip(kinds, (self.errors, self.throttles, self.stream_errors, self.cuts), strict=True))

    def fate(self, number: int) -> Outcome:
        draw = random.Random(f"{self.seed}:{number}").random()
        for outcome, share in self.shares.items():
            if (draw := draw - share) < 0:
                return outcome
        return Outcome.OK

    def after_stall(self, moment_s: float) -> float:
        """When work that is due at this moment, counted from the first request, really ends."""
        if self.stall_every_s is None:
            return moment_s
        cycle = self.stall_every_s + self.stall_for_s
        into = moment_s % cycle
        return moment_s if into < self.stall_every_s else moment_s + cycle - into
