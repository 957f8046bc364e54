"""Shares one stream of requests among workers, a little ahead of time, and knows when the run is over.

The stream is the same however many workers there are. There is no clock or I/O here.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from trilemma.load.budget import Budget
from trilemma.load.messages import Deal, Report
from trilemma.records.manifest import Window
from trilemma.records.record import Phase, Record
from trilemma.workload.requests import PlannedRequest
from trilemma.workload.traffic import Traffic

AHEAD_S = 1.0
_LAST_CALL_S = 0.3
_SPARE_REQUESTS, _SPARE_BYTES = 256, 8 * 10**6
_LARGEST_DEAL = 2000
_BACKLOG_REQUESTS, _BACKLOG_BYTES = 20_000, 40 * 10**6  # overdue requests beyond these would only fill memory


@dataclass
class Seat:
    """What the dealer knows of one worker."""

    report: Report = field(default_factory=Report)
    outstanding: int = 0
    slots: int = 0
    quota: int = 0
    per_second: float = 0.0
    terms: tuple[int | None, int | None, bool, Window | None] | None = None


class Dealer:
    def __init__(self, traffic: Traffic, budget: Budget, requests: Iterator[PlannedRequest] | None = None) -> None:
        self._traffic, self._window, self._budget = traffic, traffic.window, budget
        self._stream = requests or traffic.requests()
        self._next = next(self._stream)
        self._slots = traffic.concurrency or traffic.max_in_flight
        self._spare = max(2, min(_SPARE_REQUESTS, int(_SPARE_BYTES / traffic.typical.bytes)))
        self._counted = bool(traffic.concurrency and traffic.window.requests)
        ahead = 2 * AHEAD_S * (traffic.peak_rate or 0) + (self._slots or 0)
        self._most_unsent = math.ceil(ahead + min(_BACKLOG_REQUESTS, _BACKLOG_BYTES / traffic.typical.bytes))
        self._measured_dealt = self._measured_done = 0
        self._warmups_left = traffic.window.warmup_requests
        self._moved_window: Window | None = None
        self.seats: list[Seat] = []
        self.out_of_money = False

    def deal(self, now_s: float) -> list[Deal | None]:
        """One for each seat, or None where nothing has changed."""
        self._share_slots()
        hands = self._deal_closed(now_s) if self._traffic.concurrency else self._deal_open(now_s)
        deals: list[Deal | None] = []
        for seat, hand in zip(self.seats, hands, strict=True):
            slots = seat.slots if self._slots else None
            quota = seat.quota if self._counted else None
            terms = (slots, quota, len(self.seats) == 1, self._moved_window)
            deals.append(Deal(hand, *terms) if hand or terms != seat.terms else None)
            seat.terms = terms
            seat.outstanding += len(hand)
        return deals

    def move_window(self, window: Window) -> None:
        """Whatever changes must lie more than `AHEAD_S` in the future, so that no dealt request changes its phase."""
        self._window = window
        self._moved_window = window

    def settle(self, seat: Seat, report: Report, records: list[Record]) -> None:
        ended = [record for record in records if not record.continues]
        if (elapsed := report.now_s - seat.report.now_s) > 0:
            seat.per_second += (len(ended) / elapsed - seat.per_second) * min(1.0, elapsed / 0.2)
        seat.report = report
        seat.outstanding -= len(ended)
        self._measured_done += sum(record.phase in (Phase.MEASURE, Phase.COLD) for record in ended)
        self._warmups_left -= sum(1 for record in ended if record.phase is Phase.WARMUP)
        self._budget.settle(records)

    @property
    def drawn(self) -> int:
        return self._next.index

    @property
    def complete(self) -> bool:
        """Every measured request has its record, and the window has passed."""
        if self._window.requests is not None:
            return self._measured_done >= self._window.requests
        reports = [seat.report for seat in self.seats]
        if any(self._window.phase_at(report.now_s) is not Phase.COOLDOWN for report in reports):
            return False
        if self._traffic.concurrency:
            return not any(report.measured_open for report in reports)
        return self._phase_of(self._next) is Phase.COOLDOWN and self._measured_done == self._measured_dealt

    @property
    def spent_up(self) -> bool:
        """The money is gone, and whatever was dealt has ended or can never start."""
        all_granted = sum(seat.quota for seat in self.seats) == self._window.requests
        return self.out_of_money and all(
            not seat.outstanding or (all_granted and not self._usable(seat, seat.report.now_s)) for seat in self.seats
        )

    def _phase_of(self, request: PlannedRequest) -> Phase:
        return self._window.phase_at(request.due_s or 0.0)

    def _draw(self) -> PlannedRequest | None:
        if self.out_of_money or not self._budget.reserve(self._next):
            return None
        request, self._next = self._next, next(self._stream)
        return request

    def _deal_open(self, now_s: float) -> list[list[PlannedRequest]]:
        hands: list[list[PlannedRequest]] = [[] for _ in self.seats]
        unsent = sum(seat.outstanding - seat.report.in_flight for seat in self.seats)
        for _ in range(min(_LARGEST_DEAL, self._most_unsent - unsent)):
            due_s = self._next.due_s or 0.0
            if due_s > now_s + AHEAD_S or self._measured_dealt == self._window.requests:
                break
            if due_s >= (self._traffic.budget_s or math.inf):
                break
            if (request := self._draw()) is None:
                # Requests in flight may yet cost less than was set aside for them.
                self.out_of_money |= due_s < now_s + _LAST_CALL_S
                break
            self._measured_dealt += self._phase_of(request) is Phase.MEASURE
            takers = [hand for seat, hand in zip(self.seats, hands, strict=True) if seat.slots or not self._slots]
            takers[request.index % len(takers)].append(request)
        return hands

    def _deal_closed(self, now_s: float) -> list[list[PlannedRequest]]:
        self._share_quota()
        hands: list[list[PlannedRequest]] = [[] for _ in self.seats]
        usable = [self._usable(seat, now_s) for seat in self.seats]
        wanted = [
            min(most, 2 * seat.slots + self._spare + seat.per_second * AHEAD_S / 2) - seat.outstanding
            for seat, most in zip(self.seats, usable, strict=True)
        ]
        for turn in range(math.ceil(max(wanted))):
            for hand, want in zip(hands, wanted, strict=True):
                if turn >= want:
                    continue
                if (request := self._draw()) is None:
                    for seat, held, most in zip(self.seats, hands, usable, strict=True):
                        self.out_of_money |= seat.outstanding + len(held) < min(seat.slots, most)
                    return hands
                hand.append(request)
        return hands

    def _usable(self, seat: Seat, now_s: float) -> float:
        """How many requests it can have a use for, those in flight included."""
        if not self._counted or self._window.phase_at(max(0.0, now_s)) is Phase.WARMUP:
            return math.inf
        return seat.quota - seat.report.measured_started + seat.report.in_flight + max(0, self._warmups_left)

    def _share_slots(self) -> None:
        """A new worker gets a slot only once another has let go of it, so the total is never passed."""
        if self._slots is None:
            return
        each, extra = divmod(self._slots, len(self.seats))
        for number, seat in enumerate(self.seats):
            taken = sum(max(other.slots, other.report.slots_used) for other in self.seats if other is not seat)
            seat.slots = min(each + (number < extra), max(seat.slots, self._slots - taken))

    def _share_quota(self) -> None:
        """Each takes its share of half of what is left, so that all run out together."""
        if self._window.requests is None or self._slots is None:
            return
        unstarted = self._window.requests - sum(seat.report.measured_started for seat in self.seats)
        for seat in self.seats:
            want = max(seat.slots + seat.per_second / 4, unstarted * seat.slots / self._slots / 2)
            free = self._window.requests - sum(other.quota for other in self.seats)
            seat.quota += max(0, min(free, seat.report.measured_started + math.ceil(want) - seat.quota))
