"""A target's verdict, with the figures that it rests on."""

from collections.abc import Iterable
from enum import StrEnum

import msgspec

from trilemma.judge.targets import Target


class Verdict(StrEnum):
    FAIL = "fail"
    UNDECIDED = "undecided"
    PASS = "pass"


class Judgement(msgspec.Struct, kw_only=True):
    """In JSON an infinite figure is null: `high` where there is no upper bound, `measured` if `infinitely_slow`."""

    target: str
    segment: str | None = None
    verdict: Verdict = Verdict.UNDECIDED
    unit: str
    limit: float
    measured: float | None = None
    low: float | None = None
    high: float | None = None
    infinitely_slow: bool = False
    more_requests: int | None = None
    more_seconds: float | None = None
    note: str | None = None
    close: bool = False  # it passed by less than the user's margin
    declared: str | None = None  # the source of a figure that was measured elsewhere
    cause: str | None = None
    next_step: str | None = None

    @property
    def full_name(self) -> str:
        return self.target if self.segment is None else f"{self.segment}:{self.target}"

    def withhold(self, reason: str) -> None:
        """Makes it undecided, for a reason that more requests would not remove."""
        self.verdict = Verdict.UNDECIDED
        self.note = reason
        self.more_requests = None
        self.more_seconds = None
        self.close = False


def overall(judgements: Iterable[Judgement]) -> Verdict | None:
    return min((judgement.verdict for judgement in judgements), key=list(Verdict).index, default=None)


def unjudged(target: Target, note: str | None) -> Judgement:
    return Judgement(target=target.text, unit=target.unit.name, limit=target.limit, note=note)


def exit_code_of(verdict: Verdict | None) -> int:
    return {Verdict.FAIL: 1, Verdict.UNDECIDED: 3}.get(verdict or Verdict.PASS, 0)
