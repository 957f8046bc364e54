"""Bounds how many requests miss their target while a backend's capacity is being tried out.

A probe is a request beyond the known capacity. It raises that by starting, and otherwise waits inside the backend.
Requests that start on time earn the credit that pays for such waits. Misses are also a debt: while there are too many,
as where the capacity swings, there are no probes and some slots are left free.
"""

_FIRST_CREDIT = 0.25
_MOST_CREDIT = 3.0
_LEAST_CREDIT = -2.0
_COST_OF_A_WAIT = 0.5  # of a probe that still met its target
_FREE_DEBT = 2.0
_MOST_DEBT = 12.0
_FREE_SHARE_PER_DEBT = 0.015
_QUICK_REPAYMENT = 0.25


class ProbeBudget:
    """`share` of the requests may be failed probes, and twice that may miss in all."""

    def __init__(self) -> None:
        self.share = 0.015
        self.step = 1  # the probes that may be in flight
        self._credit = _FIRST_CREDIT
        self._debt = 0.0
        self._starts_since_miss = 0

    @property
    def can_probe(self) -> bool:
        return self._credit >= 1 and self._debt <= _FREE_DEBT

    @property
    def has_plenty(self) -> bool:
        return self._credit >= 2

    @property
    def free_share(self) -> float:
        """Returns the share of the capacity to leave free."""
        return max(0.0, self._debt - _FREE_DEBT) * _FREE_SHARE_PER_DEBT

    def note_on_time(self) -> None:
        self._credit = min(_MOST_CREDIT, self._credit + self.share)
        self._starts_since_miss += 1
        have_misses_stopped = self._starts_since_miss * self.share >= 1
        self._debt = max(0.0, self._debt - (_QUICK_REPAYMENT if have_misses_stopped else 2 * self.share))

    def note_failed_probe(self, *, has_missed: bool) -> None:
        self._credit = max(_LEAST_CREDIT, self._credit - (1 if has_missed else _COST_OF_A_WAIT))
        self.step = 1

    def note_miss(self, weight: float) -> None:
        self._debt = min(_MOST_DEBT, self._debt + weight)
        self._starts_since_miss = 0

    def note_growth(self, gain: int, capacity: int) -> None:
        self.step = min(capacity, max(self.step, 2 * gain))
        self._credit = max(1.0, self._credit)

    def spend_credit(self) -> None:
        self._credit = min(0.0, self._credit)

    def grant_probe(self) -> None:
        self._credit = max(1.0, self._credit)
        self._debt = min(_FREE_DEBT, self._debt)

    def note_doubt(self) -> None:
        """Allows a probe, since the capacity is not what it was thought to be."""
        if self._credit >= 0:
            self._credit = max(1.0, self._credit)
