"""Replicas behind a balancer, on one virtual clock. Times are in milliseconds."""

from collections import OrderedDict
from heapq import heappop, heappush
from math import inf

from trilemma.policy.balancing import Balancer, Chooser
from trilemma.twin.engine import Engine, Sequence
from trilemma.twin.model import Twin

ROUNDING_MS = 1e-7


class Fleet:
    """Send requests in the order of time, and before each take all that `next_end` has up to then."""

    def __init__(self, twin: Twin, replicas: int = 1, balancer: Balancer = Balancer.ROUND_ROBIN) -> None:
        self.engines = [Engine(twin) for _ in range(replicas)]
        self.placed: list[int] = []  # the replica of each request, in the order of sending
        self.is_blind = replicas == 1 or balancer is Balancer.ROUND_ROBIN
        self._twin, self._chooser = twin, Chooser(balancer, range(replicas))
        self._loads, self._quiet = [0] * replicas, [inf] * replicas
        self._events: list[tuple[float, int, int, Sequence | None]] = []  # without a request, a replica's turn to run
        self._open = OrderedDict[Sequence, int]()
        self._serial, self._soonest_deadline = 0, inf
        self._longest_request = twin.longest_request

    def send(self, sequence: Sequence) -> None:
        number = self._chooser.choose(self._loads, inf, sequence.chain) or 0
        self.placed.append(number)
        self._loads[number] += 1
        self._open[sequence] = number
        if sequence.deadline_ms < self._soonest_deadline:
            self._soonest_deadline = sequence.deadline_ms
        if sequence.input_tokens + sequence.output_tokens > self._longest_request:
            self._push(sequence.arrival_ms, number, sequence)
            return
        self.engines[number].waiting.append(sequence)
        if (soonest := sequence.arrival_ms + (sequence.output_tokens - 1) * self._twin.step_ms) < self._quiet[number]:
            self._quiet[number] = soonest
            self._push(soonest, number, None)

    def next_end(self, before_ms: float) -> tuple[float, Sequence] | None:
        """The next request to end for its client, in success or not, and when."""
        events, quiet = self._events, self._quiet
        while min(moment := events[0][0] if events else inf, self._soonest_deadline) < before_ms:
            if self._soonest_deadline < moment:
                moment, sequence = self._soonest_deadline, self._overdue()
            else:
                _, _, number, sequence = heappop(events)
                if sequence is None and moment == quiet[number]:
                    self._run(number, moment)
            if sequence is not None and (held_by := self._open.pop(sequence, None)) is not None:
                self._loads[held_by] -= 1
                return moment, sequence
        return None

    def serve(self, sequences: list[Sequence], until_ms: float) -> None:
        """For requests that come whatever becomes of the others. No later one may arrive before `until_ms`."""
        if not self.is_blind:
            for sequence in sequences:
                while self.next_end(sequence.arrival_ms - self._twin.ttft_offset_ms):
                    pass
                self.send(sequence)
            while self.next_end(until_ms):
                pass
            return
        count, first, limit = len(self.engines), len(self.placed), self._longest_request
        self.placed += [number % count for number in range(first, first + len(sequences))]
        for number, engine in enumerate(self.engines):
            own = sequences[(number - first) % count :: count]
            engine.waiting += [each for each in own if each.input_tokens + each.output_tokens <= limit]
            engine.advance(until_ms)
            engine.finished.clear()

    def _run(self, number: int, moment_ms: float) -> None:
        engine = self.engines[number]
        self._quiet[number] = quiet_ms = engine.advance(moment_ms + ROUNDING_MS)
        if quiet_ms < inf:
            self._push(quiet_ms, number, None)
        for ended in engine.finished:
            if ended.end_ms < inf:
                self._push(max(moment_ms, ended.end_ms + ended.delay_ms), number, ended)
        engine.finished.clear()

    def _overdue(self) -> Sequence | None:
        """Deadlines come in the order of sending, so only the oldest open request can have reached its own."""
        oldest = next(iter(self._open), None)
        if oldest is not None and oldest.deadline_ms <= self._soonest_deadline:
            return oldest
        self._soonest_deadline = inf if oldest is None else oldest.deadline_ms
        return None

    def _push(self, moment_ms: float, number: int, sequence: Sequence | None) -> None:
        self._serial += 1
        heappush(self._events, (moment_ms, self._serial, number, sequence))
