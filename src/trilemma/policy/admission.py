"""Admission control: decides whether each request starts now, waits for a slot, or is shed.

The gateway's dispatcher and the capacity simulator both run `AdmissionController`, so a simulation sheds the requests
that the gateway would. Its rules:

- A request starts at once if a backend in its fallback chain has a free slot.
- Otherwise it waits in one fair queue, until a deadline that comes from its `max_wait` or from its latency targets.
- It is shed at once if the predicted wait is past that deadline, or if the ladder is on its `shed` rung. It is shed
  later if the deadline comes, or if a full queue evicts it.
- A retry, which had a slot on a backend that failed, goes before all others and is never shed.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeVar

import msgspec

from trilemma.policy.backends import BackendState, FallbackChain, PoolState, PriorityClass, RouteTarget
from trilemma.policy.overload import (
    DegradationStep,
    FairQueue,
    Ladder,
    LadderConfig,
    QueueLine,
    Rung,
    TenantShare,
    compute_pressure,
)
from trilemma.policy.start_limit import RecentValues, TrackedRequest

TICK_S = 0.05  # how often the owner of a controller should call `serve_queue`
PACE_REPORT_S = 1.0  # how long after its first output a stream reports its pace
DEFAULT_WAIT_S = 10.0  # for a request with neither a `max_wait` nor a target

_RETRY_PRIORITY_BOOST = 1000
_DEFAULT_HOLD_S = 1.0  # until a reply has shown how long requests keep a slot
_DEFAULT_FIRST_OUTPUT_S = 2.0  # stands in for a TTFT target
_FIRST_OUTPUT_SHARE = 0.25  # of an E2E target
_SMOOTHING = 0.05
_ENOUGH_WAITING = 10  # requests, to fill each slot as it frees
_MIN_SLOT_SHARE = 0.1  # that higher priorities are assumed to leave

# Shares of a target, for which a request may wait.
_MIN_WAIT_SHARE = 0.05
_MAX_WAIT_SHARE = 0.75
_UNKNOWN_WAIT_SHARE = 0.1
_HOPELESS_WAIT_SHARE = 0.5
_BUSY_WAIT_SHARE = 0.5
_TARGET_MARGIN = 0.05

_Chain = FallbackChain[PoolState]
_BackendsByPool = dict[PoolState, list[BackendState]]
Rank = tuple[PoolState, ...]


@dataclass(frozen=True, kw_only=True)
class QueueLimits:
    """The most requests that may wait, and for how long. With a `wait_s` of None, latency targets set the deadline."""

    size: float = math.inf
    wait_s: float | None = math.inf


class LatencyLimits(msgspec.Struct, frozen=True, kw_only=True):
    """The tightest latency targets on a request. `miss_share` of the requests may miss them."""

    ttft_s: float | None = None
    e2e_s: float | None = None
    tpot_s: float | None = None
    itl_s: float | None = None
    miss_share: float = 0.05

    @property
    def has_pace(self) -> bool:
        """Says whether a target depends on how fast tokens come."""
        return bool(self.tpot_s or self.itl_s or self.e2e_s)


class RejectionCause(Enum):
    """Why admission control rejects a request."""

    NO_BACKEND = auto()  # none is up, or all are paused for longer than the request may wait
    NO_BACKEND_LEFT = auto()  # the same, found while a request that has been tried before was in the queue
    LADDER = auto()
    DEADLINE = auto()
    QUEUE_FULL = auto()


class AdmissionTicket(msgspec.Struct, eq=False, gc=False):
    """A request as admission control knows it.

    While it has a slot, call its `note_` methods with what the reply shows. Predicted waits, deadlines and the adaptive
    limit are all learned from those.
    """

    chain: _Chain
    arrived_s: float
    priority: int
    share: TenantShare
    limits: LatencyLimits
    max_wait_s: float | None  # None leaves it to `limits`
    streams: bool
    prefixes: Sequence[Hashable] = ()
    rungs: tuple[Rung, ...] = ()  # of the ladder, as it stood when the request arrived
    client_max_wait_s: float | None = None
    earlier_wait_s: float = 0.0  # of the assistant's request that it is a call for
    deadline_s: float = 0.0  # for leaving the queue; 0 until it first finds no slot
    was_sent: bool = False  # an earlier attempt reached a backend
    is_retry: bool = False  # it had a slot in its primary pool, and that backend failed
    was_dequeued: bool = False  # its turn in the queue has come once

    # These describe the slot that it holds.
    backend: BackendState | None = None
    target: RouteTarget[PoolState] | None = None
    started_s: float = 0.0
    charged_s: float | None = None  # the slot time that its tenant was charged on leaving the queue
    is_probe: bool = False  # it went through an open circuit breaker
    has_output: bool = False  # its first output has been reported
    has_reported_pace: bool = False

    def allowed_wait_s(self) -> float:
        """Returns its `max_wait`, or else what its targets leave for waiting. A client may allow less."""
        allowed_s = self.max_wait_s
        if allowed_s is None:
            allowed_s = _wait_within_targets_s(self.limits, self.chain.primary)
        if self.client_max_wait_s is None:
            return allowed_s
        return min(allowed_s, self.client_max_wait_s)

    def note_first_output(self, backend: BackendState, first_output_s: float) -> None:
        """Learns from a stream whose output began this long after it got its slot."""
        tracked = backend.tracked.get(self)
        if not (tracked and tracked.is_probe):
            backend.pool.note_first_output(first_output_s)
        if backend.adaptive and tracked:
            backend.adaptive.start_limit.note_first_output(tracked, first_output_s)

    def note_pace(self, backend: BackendState, gap_s: float) -> None:
        """Learns from the mean gap between a stream's outputs."""
        self.has_reported_pace = True
        if backend.adaptive is None:
            return
        limits = self.limits
        target_s = limits.tpot_s
        if limits.itl_s is not None:
            target_s = min(limits.itl_s / backend.tokens_per_output, limits.tpot_s or math.inf)
        backend.adaptive.note_pace(gap_s / backend.tokens_per_output, target_s, limits.e2e_s)

    def note_backpressure(self, backend: BackendState) -> None:
        """Learns that the backend rejected the request as one too many, or left it unanswered."""
        tracked = backend.tracked.get(self)
        if backend.adaptive and tracked:
            backend.adaptive.start_limit.note_rejection(tracked)

    def note_success(
        self,
        backend: BackendState,
        now_s: float,
        *,
        first_output_s: float | None,
        output_tokens: int | None,
        gaps_us: Sequence[float],
    ) -> None:
        """Learns from a complete reply. Embeddings have no `output_tokens`, and only a stream has `first_output_s`."""
        hold_s = now_s - self.started_s
        backend.pool.note_hold(hold_s)
        self.share.note_hold(hold_s)
        if first_output_s is not None and not self.has_output:
            self.note_first_output(backend, first_output_s)
        if backend.adaptive is None or self not in backend.tracked:
            return
        if gaps_us and self.limits.has_pace:
            tokens_per_output = max(1.0, (output_tokens or 0) / (len(gaps_us) + 1))
            backend.tokens_per_output += _SMOOTHING * (tokens_per_output - backend.tokens_per_output)
            if not self.has_reported_pace:
                self.note_pace(backend, sum(gaps_us) / 1e6 / len(gaps_us))
        backend.adaptive.note_reply(backend.tracked[self], now_s, output_tokens, self.limits.e2e_s)


TicketT = TypeVar("TicketT", bound=AdmissionTicket)


class AdmissionController(Generic[TicketT]):
    """Gives slots to tickets, and queues or rejects those that find none.

    Each submitted ticket gets one call, now or later: `on_start` once it holds a slot, or `on_reject` with the cause
    and the wait that it would have had. Both may call the controller again. The owner calls `release` for every slot,
    and then `serve_queue`, as it does before each new request and every `TICK_S`.
    """

    def __init__(
        self,
        on_start: Callable[[TicketT], None],
        on_reject: Callable[[TicketT, RejectionCause, float], None],
        queue_size: float = math.inf,
    ) -> None:
        self.queue = FairQueue[TicketT, _Chain](queue_size)
        self.pressure = PressureMonitor()
        self._on_start = on_start
        self._on_reject = on_reject
        self._top_priority = 0
        self._top_class = PriorityClass.EQUAL
        self._is_serving = False

    def set_priorities(self, priorities: set[int]) -> None:
        """Sets the priorities that tenants have. The highest may use reserved slots."""
        self._top_priority = max(priorities)
        self._top_class = PriorityClass.HIGHEST if len(priorities) > 1 else PriorityClass.EQUAL

    def submit(self, ticket: TicketT, now_s: float) -> None:
        """Starts, queues or rejects a request."""
        slot = self._find_slot(ticket, now_s)
        if slot:
            self._start(ticket, slot, now_s)
        else:
            self._enqueue(ticket, now_s)

    def try_start(self, ticket: TicketT, now_s: float, *, is_last_chance: bool = False) -> bool:
        """Starts a request only if a slot is free, and says whether it did."""
        slot = self._find_slot(ticket, now_s, is_last_chance)
        if slot:
            self._start(ticket, slot, now_s)
        return slot is not None

    def release(self, ticket: TicketT, now_s: float) -> None:
        """Frees a ticket's slot, however its attempt ended."""
        backend = ticket.backend
        assert backend is not None
        del backend.tickets[ticket]
        backend.pool.in_flight -= 1
        backend.pool.in_flight_by_priority[ticket.priority] -= 1
        if backend.adaptive and ticket in backend.tracked:
            backend.adaptive.start_limit.tracker.remove(backend.tracked.pop(ticket), now_s)
        if ticket.is_probe:
            backend.breaker.probes -= 1
            ticket.is_probe = False
        if ticket.charged_s is not None:
            ticket.share.charge(now_s - ticket.started_s - ticket.charged_s)
            ticket.charged_s = None
        ticket.backend = None
        ticket.target = None

    def serve_queue(self, now_s: float) -> None:
        """Sheds the requests whose deadline has come, and starts those for which a slot is free."""
        if not self.queue.lines or self._is_serving:
            return
        self._is_serving = True
        try:
            self.shed_overdue(now_s)
            while self._serve_next(now_s):
                pass
        finally:
            self._is_serving = False

    def shed_overdue(self, now_s: float) -> None:
        """Sheds the requests whose deadline has come. That is all of `serve_queue` if no slot can have freed."""
        for ticket in self.queue.pop_overdue(now_s):
            self._shed(ticket, now_s, RejectionCause.DEADLINE)

    def observe(self, now_s: float, pools: Iterable[PoolState], min_pressure: float = 0.0) -> list[Rank]:
        """Updates each pool's demand and each ladder, and returns the ranks whose ladder moved. Call it every second.

        `min_pressure` is the pressure of any services in front of the pools.
        """
        queued = Counter[Rank]()
        queued_by_pool: dict[PoolState, float] = {}
        for line, tickets in self.queue.lines.items():
            primary = line.chain.primary
            queued[primary] += len(tickets)
            for pool in primary:
                queued_by_pool[pool] = queued_by_pool.get(pool, 0.0) + len(tickets) / len(primary)
        for pool in pools:  # unserved requests would have held slots too
            unmet = queued_by_pool.get(pool, 0.0) + pool.unserved * (pool.hold_s or _DEFAULT_HOLD_S)
            pool.demand.observe(now_s, pool.in_flight + unmet)
            pool.unserved = 0.0
        return self.pressure.update(now_s, queued, min_pressure)

    def _find_slot(
        self, ticket: TicketT, now_s: float, is_last_chance: bool = False
    ) -> tuple[RouteTarget[PoolState], BackendState] | None:
        """Finds a free slot. A backend that only may be full is no reason to shed a request, or to overflow."""
        priority_class = self._top_class if ticket.priority == self._top_priority else PriorityClass.LOWER
        if is_last_chance or len(ticket.chain.ranks) > 1:
            priority_class |= PriorityClass.URGENT
        return ticket.chain.find_free_backend(ticket, now_s, priority_class)

    def _start(self, ticket: TicketT, slot: tuple[RouteTarget[PoolState], BackendState], now_s: float) -> None:
        target, backend = slot
        pool = target.pool
        ticket.target = target
        ticket.backend = backend
        ticket.started_s = now_s
        backend.tickets[ticket] = None
        pool.in_flight += 1
        pool.in_flight_by_priority[ticket.priority] = pool.in_flight_by_priority.get(ticket.priority, 0) + 1
        if backend.breaker.is_open:
            ticket.is_probe = True
            backend.breaker.probes += 1
        if backend.adaptive:
            limits = ticket.limits
            from_e2e_s = _FIRST_OUTPUT_SHARE * (limits.e2e_s or math.inf)
            first_output_s = limits.ttft_s or min(_DEFAULT_FIRST_OUTPUT_S, from_e2e_s)
            backend.adaptive.add_target(first_output_s, limits.miss_share)
            backend.tracked[ticket] = TrackedRequest(now_s, ticket.arrived_s + first_output_s, ticket.streams)
            backend.adaptive.start_limit.note_sent(backend.tracked[ticket])
        self._on_start(ticket)

    def _enqueue(self, ticket: TicketT, now_s: float) -> None:
        """Queues a request that found no slot, unless waiting cannot help it."""
        chain = ticket.chain
        allowed_s = ticket.allowed_wait_s()
        if not ticket.deadline_s:
            ticket.deadline_s = ticket.arrived_s + max(0.0, allowed_s - ticket.earlier_wait_s)
        if not ticket.is_retry:
            allowed_s = ticket.deadline_s - now_s
        has_deadline = allowed_s < math.inf
        serving = chain.serving_backends(now_s) if has_deadline else {}
        if has_deadline and not serving:
            closed_s = chain.reopens_s(now_s) - now_s
            if closed_s > allowed_s:
                self._on_reject(ticket, RejectionCause.NO_BACKEND, closed_s)
                return
        if ticket.is_retry:
            line = QueueLine(ticket.priority + _RETRY_PRIORITY_BOOST, ticket.share, chain, is_evictable=False)
            self.queue.offer(ticket, line, math.inf)
            return
        line = QueueLine(ticket.priority, ticket.share, chain)
        if ticket.was_dequeued:  # its turn had come, and a pool's rate limit sent it back
            self.queue.offer(ticket, line, ticket.deadline_s, at_front=True)
            return
        if ticket.rungs and any(rung.step is DegradationStep.SHED for rung in ticket.rungs):
            self._shed(ticket, now_s, RejectionCause.LADDER)
            return
        if has_deadline:
            wait_s = self._predict_wait_s(line, serving, now_s)
            if wait_s >= allowed_s:
                self._shed(ticket, now_s, RejectionCause.DEADLINE, wait_s)
                return
        evicted = self.queue.offer(ticket, line, ticket.deadline_s)
        if evicted:
            self._shed(evicted, now_s, RejectionCause.QUEUE_FULL)

    def _serve_next(self, now_s: float) -> bool:
        """Starts or rejects the first queued request that it can, and says whether there was one."""
        full_chains = set[_Chain]()
        for ticket, line in self.queue.first_items():
            if line.chain in full_chains:
                continue
            slot = self._find_slot(ticket, now_s)
            if slot:
                target, _ = slot
                ticket.was_dequeued = True
                ticket.charged_s = self.queue.serve(ticket, target.pool.hold_s or _DEFAULT_HOLD_S)
                self._start(ticket, slot, now_s)
                return True
            if ticket.was_sent and not line.chain.serving_backends(now_s):
                closed_s = line.chain.reopens_s(now_s) - now_s
                if closed_s > ticket.allowed_wait_s():
                    self.queue.remove(ticket)
                    self._on_reject(ticket, RejectionCause.NO_BACKEND_LEFT, closed_s)
                    return True
            if not ticket.is_retry:
                full_chains.add(line.chain)
        return False

    def _shed(self, ticket: TicketT, now_s: float, cause: RejectionCause, wait_s: float = 0.0) -> None:
        """Rejects a request for overload, unless an adaptive limit was only holding it back."""
        chain = ticket.chain
        is_held_back = any(pool.is_adaptive and pool.is_holding_back for pool in chain.primary)
        if is_held_back and self.try_start(ticket, now_s, is_last_chance=True):
            return
        self.pressure.shed[chain.primary] += 1
        chain.note_unserved()
        self._on_reject(ticket, cause, wait_s)

    def _predict_wait_s(self, line: QueueLine[_Chain], serving: _BackendsByPool, now_s: float) -> float:
        """Predicts the wait for a slot, or for a backend in cooldown or a paused pool, whichever comes first."""
        wait_s = self._predict_slot_wait_s(line, serving, now_s)
        reopens_s = line.chain.reopens_s(now_s)
        if reopens_s == math.inf:
            return wait_s
        pools = [target.pool for target in line.chain.targets]
        intervals_s = [pool.paused_interval_s for pool in pools if pool.paused_until_s > now_s]
        ahead_s = self.queue.work_ahead_s(line, line.chain.competes_with, _DEFAULT_HOLD_S)
        requests_ahead = ahead_s / (line.share.hold_s or _DEFAULT_HOLD_S)
        paced_s = requests_ahead * min(intervals_s, default=0.0) / (len(intervals_s) or 1)
        return min(wait_s, reopens_s - now_s + paced_s)

    def _predict_slot_wait_s(self, line: QueueLine[_Chain], serving: _BackendsByPool, now_s: float) -> float:
        """Predicts the time until the next slot frees, plus the time to serve the work ahead.

        That work gets the slots that higher priorities leave. Before any request has ended, and while an adaptive limit
        grows, the prediction is 0, so that only the deadline itself sheds.
        """
        if not serving:
            return math.inf
        slots = 0.0
        for pool, backends in serving.items():
            if not pool.is_adaptive:
                slots += pool.slots * len(backends)
            elif any(backend.adaptive and backend.adaptive.is_growing for backend in backends):
                return 0.0
            else:
                slots += sum(backend.slots for backend in backends)
        holds_s = [pool.hold_s for pool in serving if pool.hold_s is not None]
        if not holds_s:
            return 0.0
        hold_s = sum(holds_s) / len(holds_s)
        taken_by_higher = 0
        for pool in serving:
            for priority, count in pool.in_flight_by_priority.items():
                if priority > line.priority:
                    taken_by_higher += count
        ahead_s = self.queue.work_ahead_s(line, line.chain.competes_with, hold_s)
        usable_slots = max(slots - taken_by_higher, _MIN_SLOT_SHARE * slots)
        return _predict_next_free_s(serving, hold_s, now_s) + ahead_s / usable_slots


class PressureMonitor:
    """Keeps a ladder for each first rank of pools, so that one busy model does not degrade the others."""

    def __init__(self) -> None:
        self.ladders: dict[Rank, Ladder] = {}
        self.pressure_by_rank: dict[Rank, float] = {}  # the latest pressure
        self.shed = Counter[Rank]()  # since the last update
        self._config = LadderConfig()

    def configure(self, config: LadderConfig, pools: Iterable[PoolState]) -> None:
        """Applies new settings. A ladder keeps its rung only if its settings and all its pools remain."""
        kept = set(pools) if config == self._config else set()
        self._config = config
        self.ladders = {rank: ladder for rank, ladder in self.ladders.items() if kept.issuperset(rank)}

    def active_rungs(self, rank: Rank) -> tuple[Rung, ...]:
        """Returns the rungs that apply to a new request for these pools, which are watched from then on."""
        ladder = self.ladders.get(rank)
        if ladder is None:
            ladder = Ladder(self._config)
            self.ladders[rank] = ladder
        return ladder.active

    def update(self, now_s: float, queued: Counter[Rank], min_pressure: float) -> list[Rank]:
        """Moves each ladder by its pressure, and returns the ranks whose rungs changed."""
        moved = []
        self.pressure_by_rank = {}
        for rank, ladder in self.ladders.items():
            work = sum(pool.in_flight for pool in rank) + queued[rank] + self.shed[rank]
            self.pressure_by_rank[rank] = max(min_pressure, compute_pressure(work, sum(pool.capacity for pool in rank)))
            rungs_before = ladder.active
            ladder.update(now_s, self.pressure_by_rank[rank])
            if ladder.active != rungs_before:
                moved.append(rank)
        self.shed.clear()
        return moved


def _predict_next_free_s(serving: _BackendsByPool, usual_hold_s: float, now_s: float) -> float:
    """Predicts the time until a slot frees, from the oldest request on each backend."""
    remaining_s = []
    for backend in itertools.chain(*serving.values()):
        if backend.tickets:
            oldest: AdmissionTicket = next(iter(backend.tickets))
            remaining_s.append((oldest.share.hold_s or usual_hold_s) - (now_s - oldest.started_s))
            if remaining_s[-1] <= 0:
                return 0.0
    return min(remaining_s, default=0.0)


def _wait_within_targets_s(limits: LatencyLimits, pools: Rank) -> float:
    """Returns how long a request can wait and still meet its TTFT and E2E targets on any of these pools."""
    waits_s = []
    for pool in pools:
        if limits.ttft_s:
            waits_s.append(_ttft_slack_s(limits.ttft_s, pool, limits.miss_share))
        if limits.e2e_s and pool.hold_times:
            waits_s.append(_slack_s(limits.e2e_s, pool.hold_times, limits.miss_share))
        elif limits.e2e_s:
            waits_s.append(_UNKNOWN_WAIT_SHARE * limits.e2e_s)
    return min(waits_s, default=DEFAULT_WAIT_S)


def _ttft_slack_s(target_s: float, pool: PoolState, miss_share: float) -> float:
    """Returns the wait that a TTFT target allows.

    In an adaptive pool whose slots free often, a long wait gains nothing, so time is left for a queue in the backend.
    """
    slack_s = _slack_s(target_s, pool.first_output_times, miss_share)
    if not pool.is_adaptive or not pool.hold_s:
        return slack_s
    capacity = pool.capacity
    if not 0 < capacity < math.inf:
        return slack_s
    return min(slack_s, max(_BUSY_WAIT_SHARE * target_s, _ENOUGH_WAITING * pool.hold_s / capacity))


def _slack_s(target_s: float, times: RecentValues, miss_share: float) -> float:
    """Returns what a pool's slow times leave of a target. Times that miss it even without a wait do not count."""
    if times.quantile(0.0) >= target_s:
        return _HOPELESS_WAIT_SHARE * target_s
    slow_s = times.quantile(1 - miss_share / 2, below_s=target_s)
    slack_s = (1 - _TARGET_MARGIN) * target_s - slow_s
    return min(max(slack_s, _MIN_WAIT_SHARE * target_s), _MAX_WAIT_SHARE * target_s)
