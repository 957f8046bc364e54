"""Finds from latency how many requests a back end takes at once before they queue inside it.

The slots move once a round: about as many replies as there are slots, all sent since the last move. They grow while
they are all in use and the median stays near the best that was seen, and step back when it does not. Now and then
they dip, to see whether that best was itself measured under load. If halving them does not help, the requests have
become heavier, and that latency is the new best.
"""

import statistics
from enum import Enum

FIRST_SLOTS, MOST_SLOTS = 4, 4096
_FEWEST_IN_A_ROUND, _ROUNDS_BETWEEN_DIPS, _ROUNDS_OF_REST = 12, 30, 4
_FIRST_STEP, _LARGEST_STEP, _FAR_OFF = 0.02, 0.25, 5
_CUT, _HELPED, _TOO_MANY_OFF_PACE = 0.75, 0.85, 0.1


class Sign(Enum):
    """What a latency is of, with the factor and the seconds by which it may pass its best."""

    FIRST_OUTPUT = (1.5, 0.01)
    WHOLE_PER_TOKEN = (1.5, 0.001)


class AdaptiveSlots:
    def __init__(self) -> None:
        self.slots = FIRST_SLOTS
        self._best: dict[Sign, float] = {}
        self.before = FIRST_SLOTS  # the slots in the round before
        self._rises = 0  # in a row; below 0, rounds to wait before the next
        self._is_starting = True
        self._until_dip = _ROUNDS_BETWEEN_DIPS
        self._dipped_from: tuple[int, float] | None = None  # the slots and the median, before
        self._cut_from: tuple[int, float] | None = None
        self._seen: dict[Sign, list[float]] = {}
        self._moved_s, self._peak, self._paced, self._off_pace = 0.0, 0, 0, 0

    def note_load(self, in_flight: int) -> None:
        self._peak = max(self._peak, in_flight)

    def note_pace(self, sent_s: float, *, missed: bool) -> None:
        """Whether a reply's tokens came slower than a target allows."""
        if sent_s >= self._moved_s:
            self._paced, self._off_pace = self._paced + 1, self._off_pace + missed

    def note_overload(self, sent_s: float, now_s: float) -> None:
        """The back end refused a request as too many, or left it unanswered."""
        if sent_s >= self._moved_s and self._is_busy:
            self._is_starting = False
            self._move(self._lowered, now_s)

    def note_latency(self, sent_s: float, now_s: float, sign: Sign, seconds: float) -> None:
        if sent_s >= self._moved_s:
            (seen := self._seen.setdefault(sign, [])).append(seconds)
            if len(seen) >= max(_FEWEST_IN_A_ROUND, self.slots):
                self._move(self._next(sign, statistics.median(seen)), now_s)

    @property
    def _is_busy(self) -> bool:
        return self._peak >= _CUT * self.slots

    @property
    def _lowered(self) -> int:
        return max(1, min(self.slots - 1, round(self.slots * _CUT)))

    def _next(self, sign: Sign, median: float) -> int:
        best = self._best[sign] = min(self._best.get(sign, median), median)
        off_pace = self._off_pace > _TOO_MANY_OFF_PACE * max(self._paced, _FEWEST_IN_A_ROUND)
        dipped_from, self._dipped_from = self._dipped_from, None
        if not self._is_busy:
            return dipped_from[0] if dipped_from else self.slots
        if dipped_from:
            return self._dip(median) if median < _HELPED * dipped_from[1] and self.slots > 1 else dipped_from[0]
        if off_pace or median > best * sign.value[0] + sign.value[1]:
            return self._back_off(sign, median, off_pace=off_pace)
        self._cut_from, self._until_dip = None, self._until_dip - 1
        if self._until_dip <= 0 and self.slots > 1:
            return self._dip(median)
        if self._peak < self.slots:
            return self.slots
        self._rises += 1
        step = max(1, round(self.slots * min(_LARGEST_STEP, _FIRST_STEP * 2.0 ** min(self._rises - 2, 9))))
        return min(MOST_SLOTS, self.slots + (self.slots if self._is_starting else step * (self._rises > 0)))

    def _dip(self, median: float) -> int:
        self._dipped_from, self._until_dip = (self.slots, median), _ROUNDS_BETWEEN_DIPS
        return self._lowered

    def _back_off(self, sign: Sign, median: float, *, off_pace: bool) -> int:
        self._until_dip = min(self._until_dip, 3) if self._is_starting else self._until_dip
        had_risen, self._is_starting, self._rises = self._rises > 0, False, -_ROUNDS_OF_REST
        if had_risen and self.slots > self.before:
            return self.before
        slots, slow = self._cut_from = self._cut_from or (self.slots, median)
        if not off_pace and (self.slots == 1 or (self.slots <= slots / 2 and median > _HELPED * slow)):
            self._best[sign], self._cut_from = median, None
            return slots if median > _HELPED * slow else self.slots
        is_far_off = off_pace or median > _FAR_OFF * self._best[sign]
        return self._lowered if is_far_off else max(1, self.slots - max(1, self.slots // 16))

    def _move(self, slots: int, now_s: float) -> None:
        self.before, self.slots, self._moved_s = self.slots, slots, now_s
        self._seen, self._peak, self._paced, self._off_pace = {}, 0, 0, 0
