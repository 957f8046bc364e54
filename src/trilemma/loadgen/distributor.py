"""The coordinator's decisions: which worker sends each request, what the run may spend, and when it is over.

Nothing here has a clock or does I/O, so tests run it on a virtual clock. The stream of requests is the same however
many workers share it.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from trilemma.loadgen.messages import Assignment, WorkerReport
from trilemma.pricing.charging import price_record
from trilemma.pricing.price_lists import Prices
from trilemma.records.manifest import Window
from trilemma.records.record import TEMPLATE_TOKENS, Failure, Phase, Record
from trilemma.workload.requests import PlannedRequest
from trilemma.workload.traffic import Traffic

LOOKAHEAD_S = 1.0  # how long before its due time a request is assigned
_MIN_LOOKAHEAD_S = 0.3  # a request that is due sooner than this cannot wait for room under --max-spend
_MAX_ASSIGNED_AT_ONCE = 2000
_MAX_SPARE_REQUESTS = 256  # that a closed loop's worker holds ready
_MAX_SPARE_BYTES = 8 * 10**6
_MAX_OVERDUE_REQUESTS = 20_000  # more would only fill memory
_MAX_OVERDUE_BYTES = 40 * 10**6
_RATE_SMOOTHING_S = 0.2
# Until a server has counted a prompt, the spend limit allows for words that its tokenizer splits.
_INPUT_TOKEN_MARGIN = 1.1

# What one worker carries with room to spare. If these are wrong, the coordinator adds workers during the run.
_WORKER_TOKENS_PER_S = 30_000
_WORKER_REQUESTS_PER_S = 2_000
_WORKER_STREAMS = 256
_MIN_SLOTS_PER_WORKER = 32  # small shares of --max-in-flight would queue apart, and wait longer than one queue


def estimate_workers(traffic: Traffic) -> int:
    """Returns how many workers the load's peak needs, since a burst does not wait for a worker to start."""
    if not traffic.peak_rate:
        return math.ceil((traffic.concurrency or 1) / _WORKER_STREAMS)
    means = traffic.arrival_means
    seconds_per_arrival = max(means.output_tokens / _WORKER_TOKENS_PER_S, means.calls / _WORKER_REQUESTS_PER_S)
    return math.ceil(traffic.peak_rate * seconds_per_arrival)


def max_useful_workers(traffic: Traffic, cores: int) -> int:
    """Returns the most workers among which the load may be split."""
    if traffic.max_in_flight:
        return min(cores, max(1, traffic.max_in_flight // _MIN_SLOTS_PER_WORKER))
    return min(cores, traffic.concurrency or cores)


@dataclass
class WorkerShare:
    """What the distributor has given one worker, and what that worker last reported."""

    report: WorkerReport = field(default_factory=WorkerReport)
    outstanding: int = 0  # requests that were assigned and have not ended
    slots: int = 0
    quota: int = 0
    ends_per_s: float = 0.0
    sent_limits: Assignment | None = None  # its last assignment, without the requests


class Distributor:
    """Shares one stream of requests among the workers a little ahead of time, and knows when the run is complete."""

    def __init__(
        self, traffic: Traffic, spend_limiter: "SpendLimiter", requests: Iterator[PlannedRequest] | None = None
    ) -> None:
        self._traffic = traffic
        self._spend_limiter = spend_limiter
        self._window = traffic.window
        self._moved_window: Window | None = None
        self._requests = requests or traffic.requests()
        self._next_request = next(self._requests)
        self._slots = traffic.concurrency or traffic.max_in_flight
        self._uses_quotas = bool(traffic.concurrency and traffic.window.requests)
        request_bytes = traffic.arrival_means.bytes
        self._spare_requests = max(2, min(_MAX_SPARE_REQUESTS, int(_MAX_SPARE_BYTES / request_bytes)))
        not_yet_due = 2 * LOOKAHEAD_S * (traffic.peak_rate or 0) + (self._slots or 0)
        self._max_unsent = math.ceil(not_yet_due + min(_MAX_OVERDUE_REQUESTS, _MAX_OVERDUE_BYTES / request_bytes))
        self._measured_assigned = 0
        self._measured_ended = 0
        self._warmups_left = traffic.window.warmup_requests
        self._is_at_spend_limit = False
        self.shares: list[WorkerShare] = []

    @property
    def next_index(self) -> int:
        """The index of the first request that has not been assigned."""
        return self._next_request.index

    @property
    def complete(self) -> bool:
        """Whether every measured request has its record, and the window has passed."""
        if self._window.requests is not None:
            return self._measured_ended >= self._window.requests
        reports = [share.report for share in self.shares]
        if any(self._window.phase_at(report.now_s) is not Phase.COOLDOWN for report in reports):
            return False
        if self._traffic.concurrency:
            return not any(report.measured_open for report in reports)
        all_assigned = self._phase_when_due(self._next_request) is Phase.COOLDOWN
        return all_assigned and self._measured_ended == self._measured_assigned

    @property
    def spend_limit_reached(self) -> bool:
        """Whether the money is gone, and all that was assigned has ended or can never start."""
        if not self._is_at_spend_limit:
            return False
        all_quota_granted = sum(share.quota for share in self.shares) == self._window.requests
        return all(
            not share.outstanding or (all_quota_granted and not self._max_usable(share, share.report.now_s))
            for share in self.shares
        )

    def assign(self, now_s: float) -> list[Assignment | None]:
        """Returns an assignment for each worker, or None for a worker that has nothing new."""
        self._divide_slots()
        batches = self._assign_closed_loop(now_s) if self._traffic.concurrency else self._assign_open_loop(now_s)
        assignments: list[Assignment | None] = []
        for share, batch in zip(self.shares, batches, strict=True):
            limits = Assignment(
                requests=[],
                slots=share.slots if self._slots else None,
                quota=share.quota if self._uses_quotas else None,
                is_only_worker=len(self.shares) == 1,
                window=self._moved_window,
            )
            if batch or limits != share.sent_limits:
                assignments.append(replace(limits, requests=batch))
            else:
                assignments.append(None)
            share.sent_limits = limits
            share.outstanding += len(batch)
        return assignments

    def add_report(self, share: WorkerShare, report: WorkerReport, records: list[Record]) -> None:
        """Takes a worker's report, and the records in it."""
        ended = [record for record in records if not record.continues]
        elapsed_s = report.now_s - share.report.now_s
        if elapsed_s > 0:
            share.ends_per_s += (len(ended) / elapsed_s - share.ends_per_s) * min(1.0, elapsed_s / _RATE_SMOOTHING_S)
        share.report = report
        share.outstanding -= len(ended)
        for record in ended:
            if record.phase in (Phase.MEASURE, Phase.COLD):
                self._measured_ended += 1
            elif record.phase is Phase.WARMUP:
                self._warmups_left -= 1
        self._spend_limiter.settle(records)

    def move_window(self, window: Window) -> None:
        """Changes the window. The change must lie over `LOOKAHEAD_S` ahead, so no assigned request changes phase."""
        self._window = window
        self._moved_window = window

    def _assign_open_loop(self, now_s: float) -> list[list[PlannedRequest]]:
        """Returns the requests that are due soon, spread in turn over the workers."""
        batches: list[list[PlannedRequest]] = [[] for _ in self.shares]
        eligible = [batch for share, batch in zip(self.shares, batches, strict=True) if share.slots or not self._slots]
        unsent = sum(share.outstanding - share.report.in_flight for share in self.shares)
        for _ in range(min(_MAX_ASSIGNED_AT_ONCE, self._max_unsent - unsent)):
            due_s = self._next_request.due_s or 0.0
            if due_s > now_s + LOOKAHEAD_S or self._measured_assigned == self._window.requests:
                break
            if due_s >= (self._traffic.budget_s or math.inf):
                break
            request = self._take_next()
            if request is None:
                # Until the last moment, the requests in flight may yet cost less than was reserved for them.
                if due_s < now_s + _MIN_LOOKAHEAD_S:
                    self._is_at_spend_limit = True
                break
            if self._phase_when_due(request) is Phase.MEASURE:
                self._measured_assigned += 1
            eligible[request.index % len(eligible)].append(request)
        return batches

    def _assign_closed_loop(self, now_s: float) -> list[list[PlannedRequest]]:
        """Returns enough requests for each worker to refill a slot the moment that it is freed."""
        self._divide_quota()
        batches: list[list[PlannedRequest]] = [[] for _ in self.shares]
        wanted_counts = []
        for share in self.shares:
            stock = 2 * share.slots + self._spare_requests + share.ends_per_s * LOOKAHEAD_S / 2
            wanted_counts.append(min(self._max_usable(share, now_s), stock) - share.outstanding)
        for round_number in range(math.ceil(max(wanted_counts))):
            for batch, wanted in zip(batches, wanted_counts, strict=True):
                if round_number >= wanted:
                    continue
                request = self._take_next()
                if request is None:
                    if self._leaves_a_slot_empty(batches, now_s):
                        self._is_at_spend_limit = True
                    return batches
                batch.append(request)
        return batches

    def _leaves_a_slot_empty(self, batches: list[list[PlannedRequest]], now_s: float) -> bool:
        return any(
            share.outstanding + len(batch) < min(share.slots, self._max_usable(share, now_s))
            for share, batch in zip(self.shares, batches, strict=True)
        )

    def _take_next(self) -> PlannedRequest | None:
        """Returns the next request of the stream, or None if --max-spend has no room for it."""
        request = self._next_request
        if self._is_at_spend_limit or not self._spend_limiter.reserve(request):
            return None
        self._next_request = next(self._requests)
        return request

    def _phase_when_due(self, request: PlannedRequest) -> Phase:
        return self._window.phase_at(request.due_s or 0.0)

    def _max_usable(self, share: WorkerShare, now_s: float) -> float:
        """Returns how many requests a worker can have a use for, including those in flight."""
        if not self._uses_quotas or self._window.phase_at(max(0.0, now_s)) is Phase.WARMUP:
            return math.inf
        return share.quota - share.report.measured_started + share.report.in_flight + max(0, self._warmups_left)

    def _divide_slots(self) -> None:
        """Evens out the slots. A new worker gets one only after another has released it, so the total always holds."""
        if self._slots is None:
            return
        slots_each, remainder = divmod(self._slots, len(self.shares))
        for number, share in enumerate(self.shares):
            fair_slots = slots_each + 1 if number < remainder else slots_each
            taken = sum(max(other.slots, other.report.slots_used) for other in self.shares if other is not share)
            share.slots = min(fair_slots, max(share.slots, self._slots - taken))

    def _divide_quota(self) -> None:
        """Grants each worker its share of half of the measured requests that are left, so that all run out together."""
        total = self._window.requests
        if total is None or self._slots is None:
            return
        unstarted = total - sum(share.report.measured_started for share in self.shares)
        for share in self.shares:
            wanted = max(share.slots + share.ends_per_s / 4, unstarted * share.slots / self._slots / 2)
            ungranted = total - sum(other.quota for other in self.shares)
            share.quota += max(0, min(ungranted, share.report.measured_started + math.ceil(wanted) - share.quota))


class _SpendReservation(NamedTuple):
    """The money that is set aside for a request or a task, and what the task's earlier calls have cost."""

    worst_usd: float = 0.0
    used_usd: float = 0.0


class SpendLimiter:
    """Keeps a run under --max-spend: a request or a whole task is assigned only if its worst case still fits."""

    def __init__(
        self, prices: Mapping[str | None, Prices | None], limit_usd: float | None, started_unix: float
    ) -> None:
        """`prices` are by the name of the segment, in the segments' order."""
        self._prices_by_name = prices
        self._prices_by_number = list(prices.values())
        self._limit_usd = limit_usd
        self._started_unix = started_unix
        self._reservations: dict[int, _SpendReservation] = {}  # by the request's index
        self._reserved_usd = 0.0
        self._overrun = 1.0  # the highest ratio so far of a request's cost to its supposed worst case
        self.spent_usd = 0.0
        self.committed_usd = 0.0  # what is spent, with the worst case of each call whose cost is uncertain

    @property
    def overcommitted(self) -> bool:
        """Whether requests cost so much more than was reserved that those already assigned may pass the limit."""
        if self._limit_usd is None or self._overrun == 1:
            return False
        return self.committed_usd + self._reserved_usd * self._overrun > self._limit_usd * (1 + 1e-9)

    def worst_case_usd(self, request: PlannedRequest) -> float:
        """Returns the most that a request, or all the calls of a task, should cost."""
        prices = self._prices_by_number[request.segment]
        if prices is None:
            return 0.0
        return sum(
            prices.max_cost(input_tokens * _INPUT_TOKEN_MARGIN + TEMPLATE_TOKENS, output_tokens)
            for input_tokens, output_tokens in request.sizes()
        )

    def reserve(self, request: PlannedRequest) -> bool:
        """Sets a request's worst case aside, and returns whether it fits."""
        if self._limit_usd is None:
            return True
        worst_usd = self.worst_case_usd(request)
        if self.committed_usd + (self._reserved_usd + worst_usd) * self._overrun > self._limit_usd:
            return False
        self._reservations[request.index] = _SpendReservation(worst_usd)
        self._reserved_usd += worst_usd
        return True

    def release_reservations(self) -> None:
        """Frees the money for requests that were assigned and never sent."""
        self._reservations = {}
        self._reserved_usd = 0.0

    def settle(self, records: list[Record]) -> None:
        """Counts the cost of calls that have ended, in place of their reservations."""
        for record in records:
            prices = self._prices_by_name.get(record.segment)
            priced = price_record(prices, self._started_unix + record.start_s, record)
            if priced is not None:
                self._settle_call(record, priced.usd)

    def _settle_call(self, record: Record, cost_usd: float) -> None:
        worst_usd, used_usd = self._reservations.pop(record.index, _NO_RESERVATION)
        left_usd = max(0.0, worst_usd - used_usd)
        # A provider may bill all of a reply that we gave up on, and a function may not say what it used.
        is_uncertain = record.tokens_estimated if record.error else record.input_tokens is None
        max_cost_usd = max(cost_usd, left_usd) if is_uncertain else cost_usd
        self.spent_usd += cost_usd
        self.committed_usd += max_cost_usd
        if not worst_usd:
            return
        self._overrun = max(self._overrun, (min(used_usd, worst_usd) + cost_usd) / worst_usd)
        if record.continues:
            self._reserved_usd -= min(left_usd, max_cost_usd)
            self._reservations[record.index] = _SpendReservation(worst_usd, used_usd + max_cost_usd)
        else:
            self._reserved_usd -= left_usd


_NO_RESERVATION = _SpendReservation()


class _FailureStreak(NamedTuple):
    """A number of failures in a row, and the seconds since the first of them."""

    failures: int
    seconds: float


_PERMANENT_FAILURES = (Failure.CONNECT, Failure.TLS, Failure.PROXY, Failure.AUTH, Failure.NOT_FOUND)
_REQUEST_FAILURES = (Failure.REJECTED, Failure.MALFORMED, Failure.RAISED)  # permanent only if no request gets through
# In each of these situations, any one of its streaks ends the run.
_WRONG_SETTINGS = (_FailureStreak(10, 0.0), _FailureStreak(1, 2.0))
_ALL_REJECTED = (_FailureStreak(20, 0.0), _FailureStreak(3, 2.0))
_NEVER_WORKED = (_FailureStreak(20, 10.0), _FailureStreak(3, 30.0))
_STOPPED_WORKING = (_FailureStreak(20, 30.0),)


class FailFast:
    """Detects a run that can only fail, so that nobody waits for it or pays for it."""

    def __init__(self) -> None:
        self._has_succeeded = False
        self._failures = 0  # since the last success
        self._failure_kinds: set[Failure] = set()
        self._first_failure_s = 0.0
        self._latest_failed_start_s = 0.0
        self._wait_for_starts_until_s: float | None = None

    def add(self, record: Record) -> None:
        """Counts a call that has ended."""
        if record.error is None:
            self._has_succeeded = True
            self._failures = 0
            self._failure_kinds.clear()
            self._wait_for_starts_until_s = None
        elif record.error is not Failure.CANCELLED:
            if not self._failures:
                self._first_failure_s = record.start_s + record.e2e_ms / 1000
            self._failures += 1
            self._failure_kinds.add(record.error)
            self._latest_failed_start_s = max(self._latest_failed_start_s, record.start_s)

    def should_stop(self, now_s: float, oldest_start_s: float | None) -> bool:
        """Returns whether to give up. `oldest_start_s` is the start of the oldest call in flight.

        Failures come back sooner than successes, so a streak counts only once all that was sent before it has ended.
        """
        elapsed_s = now_s - self._first_failure_s
        if not any(self._failures >= streak.failures and elapsed_s >= streak.seconds for streak in self._streaks()):
            self._wait_for_starts_until_s = None
            return False
        if self._wait_for_starts_until_s is None:
            self._wait_for_starts_until_s = self._latest_failed_start_s
        return oldest_start_s is None or oldest_start_s > self._wait_for_starts_until_s

    def _streaks(self) -> tuple[_FailureStreak, ...]:
        if self._failure_kinds.issubset(_PERMANENT_FAILURES):
            return _STOPPED_WORKING if self._has_succeeded else _WRONG_SETTINGS
        if self._has_succeeded:
            return ()
        if self._failure_kinds.issubset(_PERMANENT_FAILURES + _REQUEST_FAILURES):
            return _ALL_REJECTED
        return _NEVER_WORKED
