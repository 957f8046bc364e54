"""Simulates one replica's scheduler, and runs a fleet of replicas on a virtual clock. Times are in milliseconds.

`Engine` follows vLLM's rules, and tests/twin/test_vllm_scheduler.py holds it to vLLM's own code:

- A request is waiting, then has its prompt prefilled, and then is running: it decodes one token in each step.
- Running requests go first in a step, and prompts are prefilled with the batch tokens that are left.
- The step that ends a prefill gives the first token.
- When KV memory is full, the newest request is preempted. It later recomputes what the prefix cache has not kept.

Between two events, the times of the decode steps form an arithmetic series, so the engine jumps from event to event.
Its cost is per request, not per token. This is the hot path of every simulation, so it avoids needless calls.

`EngineRunner` puts an engine on a virtual clock. `Fleet` puts several behind a plain load balancer, and the capacity
simulator builds its pools from the same runners.
"""

import itertools
from bisect import bisect_left, insort
from collections import OrderedDict, abc, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from heapq import heappop, heappush
from math import ceil, inf, sqrt
from typing import Any

import msgspec

from trilemma.policy.backends import Balancer, LoadBalancer
from trilemma.twin.settings import Batching, Twin

Chain = abc.Sequence[tuple[Hashable, int]]  # a prompt's prefix, as the name and the tokens of each of its pieces

_NO_LIMIT = 2**29
_SHORTEST_STEP_MS = 1e-4
_ROUNDING_MS = 1e-7
_NEVER = 2**62  # a step count


class Sequence(msgspec.Struct, eq=False, gc=False):
    """One request in an engine. Its sender gives the fields up to `segment`, and the engine fills in the rest."""

    arrival_ms: float
    input_tokens: int
    output_tokens: int
    delay_ms: float = 0.0  # added outside the engine to each of its tokens
    cached: int = 0  # its cached input tokens; the engine raises this to what its prefix cache has
    chain: Chain | None = None
    deadline_ms: float = inf  # when its client leaves
    segment: int = 0  # of the traffic; the engine does not read it
    first_ms: float = inf
    end_ms: float = inf
    first_step: int = 0  # the number of steps up to its first token
    generated: int = 0  # the output tokens that it had when it was last preempted
    pauses: list[int] | None = None  # the step counts at which it was preempted and gave a token again, in turn
    preemptions: int = 0  # also those in the middle of its prompt, which are no pauses


class Engine:
    """One replica's scheduler. It keeps its own time, and whoever drives it says how far to go.

    Append requests to `waiting` in the order of arrival, call `advance`, and take them out of `finished`.
    """

    # Slots make the engine about a tenth faster.
    __slots__ = (
        "_base_step_ms", "_block_slack", "_by_end_step", "_cache", "_context_tokens", "_delays_admission", "_end_steps",
        "_free_kv_tokens", "_has_lag", "_joining", "_last_step_ms", "_max_batch_tokens", "_max_kv_tokens",
        "_max_sequences", "_next_deadline_ms", "_next_end_step", "_padding", "_prefilled_tokens", "_prefilling",
        "_runs_whole_batches", "_slots_free_ms", "_steps", "clock_ms", "finished", "running", "step_runs", "twin",
        "waiting",
    )  # fmt: skip

    def __init__(self, twin: Twin) -> None:
        self.twin = twin
        self.clock_ms = 0.0
        self.waiting = deque[Sequence]()
        self.running: dict[Sequence, int] = {}  # oldest first, each with the step count at which it ends
        self.finished: list[Sequence] = []
        # Three numbers for each run of steps: how many, the first one's time, and how much longer each next one takes.
        self.step_runs: list[float] = []

        self._max_batch_tokens = twin.max_batch_tokens or _NO_LIMIT
        self._max_sequences = min(twin.max_sequences or _NO_LIMIT, self._max_batch_tokens)
        self._block_slack = (twin.block_tokens - 1) // 2  # a request's last block is half empty on average
        # With the slack, any request that the twin holds can run alone.
        self._max_kv_tokens = (twin.max_kv_tokens or _NO_LIMIT) + self._block_slack
        self._cache = PrefixCache(self._block_slack) if twin.prefix_cache else None
        self._base_step_ms: dict[int, float] = {}  # by the size of the batch, as far as it has been needed
        self._runs_whole_batches = twin.batching is not Batching.CONTINUOUS
        self._delays_admission = self._runs_whole_batches or twin.turnaround_ms > 0
        self._has_lag = twin.ttft_request_ms > 0 or twin.ttft_steps > 0

        self._steps = 0
        self._last_step_ms = 0.0
        self._by_end_step: dict[int, list[Sequence]] = {}  # the running requests
        self._end_steps = [_NEVER]  # its keys, in order
        self._next_end_step = _NEVER
        self._prefilling: Sequence | None = None  # the request whose prompt is partly computed
        self._prefilled_tokens = 0
        self._context_tokens = 0  # of the running requests
        self._free_kv_tokens = self._max_kv_tokens  # what only the prefix cache keeps counts as free
        self._next_deadline_ms = inf  # no admitted request's client leaves before this
        self._slots_free_ms = deque[float]()  # when each slot that is in its turnaround can be used again
        # A dynamic or static batch takes no new request until its longest reply has ended.
        self._joining = 0  # the waiting requests that belong to such a batch; continuous batching ignores it
        self._padding = 0  # its requests that have ended, whose rows still cost time

    @property
    def kv_tokens(self) -> int:
        """The KV memory in use."""
        return self._max_kv_tokens - self._free_kv_tokens

    def cancel(self, sequence: Sequence) -> None:
        """Drops a request whose client has left."""
        sequence.deadline_ms = -inf
        self._next_deadline_ms = -inf
        if sequence in self.waiting:
            self.waiting.remove(sequence)

    def advance(self, until_ms: float) -> float:
        """Runs every step that starts by `until_ms`.

        Returns a time before which no step that ends a request will start, unless another request arrives.
        """
        waiting = self.waiting
        running = self.running
        cache = self._cache
        while True:
            clock_ms = self.clock_ms
            if clock_ms >= self._next_deadline_ms:
                self._drop_abandoned()

            # The next step needs memory for one more token of each running request.
            batch_size = len(running)
            spare_tokens = self._free_kv_tokens - batch_size
            if spare_tokens < 0 and running and clock_ms <= until_ms:
                self._preempt_newest()
                continue

            # Find when the next prefill can start, as things stand.
            prefill_ms = inf
            if self._prefilling is not None:
                prefill_ms = clock_ms
            elif waiting and batch_size < self._max_sequences:
                sequence = waiting[0]
                needed_tokens = sequence.input_tokens + sequence.generated + self._block_slack
                if cache is not None and sequence.chain and needed_tokens >= spare_tokens:
                    needed_tokens -= cache.look_up(sequence.chain)[1]
                if needed_tokens < spare_tokens or not running:
                    prefill_ms = self._delayed_admission_ms() if self._delays_admission else sequence.arrival_ms

            if prefill_ms > clock_ms and batch_size:
                pause_ms = self._decode(batch_size, prefill_ms, until_ms)
                if pause_ms is not None:
                    return pause_ms
            elif prefill_ms > until_ms or clock_ms > until_ms or prefill_ms == inf:
                return prefill_ms if prefill_ms > clock_ms else clock_ms
            else:
                self._prefill(batch_size, prefill_ms)
            if self._steps >= self._next_end_step:
                self._finish_ended()

    def _delayed_admission_ms(self) -> float:
        """Returns when the first waiting request can start, if it may have to wait for a slot or for its batch."""
        waiting = self.waiting
        slots_free_ms = self._slots_free_ms
        while slots_free_ms and slots_free_ms[0] <= self.clock_ms:
            slots_free_ms.popleft()
        while waiting:
            start_ms = waiting[0].arrival_ms
            if slots_free_ms and len(self.running) + len(slots_free_ms) >= self._max_sequences:
                start_ms = slots_free_ms[0] if slots_free_ms[0] > start_ms else start_ms
            if not self._runs_whole_batches or self._joining:
                return start_ms
            if self.running:
                return inf
            start_ms = max(start_ms, self._batch_start_ms())
            if not waiting[0].deadline_ms < max(start_ms, self.clock_ms) < inf:
                return start_ms
            self.finished.append(waiting.popleft())  # its client leaves first, so it does not help to fill the batch
        return inf

    def _batch_start_ms(self) -> float:
        """Returns when the next whole batch is full or, if it is dynamic, has waited long enough."""
        size = self._max_sequences
        full_ms = self.waiting[size - 1].arrival_ms if len(self.waiting) >= size else inf
        if self.twin.batching is Batching.STATIC:
            return full_ms
        return min(full_ms, self.waiting[0].arrival_ms + self.twin.batch_wait_ms)

    def _decode(self, batch_size: int, prefill_ms: float, until_ms: float) -> float | None:
        """Runs decode steps until a request ends, memory is full, a client leaves or a prefill can start.

        If it is past `until_ms`, it runs none, and returns when the last of those steps would start.
        """
        clock_ms = self.clock_ms
        stop_ms = self._next_deadline_ms if self._next_deadline_ms < prefill_ms else prefill_ms
        steps = self._next_end_step - self._steps
        if steps * batch_size > self._free_kv_tokens:
            steps = self._free_kv_tokens // batch_size
        context_ms = self.twin.context_ms
        try:
            base_ms = self._base_step_ms[batch_size + self._padding]
        except KeyError:
            base_ms = self._compute_base_step_ms(batch_size + self._padding)
        first_ms = base_ms + context_ms * self._context_tokens
        growth_ms = context_ms * batch_size
        if clock_ms > until_ms:
            if steps > 1:
                clock_ms += (first_ms + growth_ms * (steps - 2) * 0.5) * (steps - 1)
            return clock_ms if clock_ms < stop_ms else stop_ms

        available_ms = (stop_ms if stop_ms < until_ms else until_ms) - clock_ms
        half_growth_ms = growth_ms * 0.5
        total_ms = (first_ms + half_growth_ms * (steps - 1)) * steps
        if total_ms > available_ms:
            # Solve the sum of the series for the number of steps that start in the time available.
            linear_ms = first_ms - half_growth_ms
            root_ms = sqrt(linear_ms * linear_ms + 2.0 * growth_ms * available_ms)
            started_steps = ceil(2.0 * available_ms / (linear_ms + root_ms)) or 1
            if started_steps < steps:
                steps = started_steps
                total_ms = (first_ms + half_growth_ms * (steps - 1)) * steps
        self.step_runs.extend((steps, first_ms, growth_ms))
        self.clock_ms = clock_ms + total_ms
        self._steps += steps
        decoded_tokens = steps * batch_size
        self._context_tokens += decoded_tokens
        self._free_kv_tokens -= decoded_tokens
        self._last_step_ms = first_ms
        self._joining = 0
        return None

    def _prefill(self, batch_size: int, start_ms: float) -> None:
        """Runs one step, in which the running requests decode and prompts take the batch tokens that are left."""
        twin = self.twin
        waiting = self.waiting
        if start_ms > self.clock_ms:  # the engine was idle
            self.clock_ms = start_ms
            self._last_step_ms = 0.0
            self._joining = 0
        clock_ms = self.clock_ms
        if self._runs_whole_batches and not self._joining and self._prefilling is None:
            self._form_batch()
        try:
            base_ms = self._base_step_ms[batch_size + self._padding]
        except KeyError:
            base_ms = self._compute_base_step_ms(batch_size + self._padding)
        step_ms = base_ms + twin.context_ms * self._context_tokens + twin.prefill_step_ms
        self._context_tokens += batch_size
        self._free_kv_tokens -= batch_size

        started = []
        batch_tokens = batch_size
        while batch_tokens < self._max_batch_tokens:
            sequence = self._prefilling
            if sequence is None:
                if not waiting:
                    break
                sequence = waiting[0]
                if sequence.arrival_ms > clock_ms or (self._runs_whole_batches and not self._joining):
                    break
                if sequence.deadline_ms < clock_ms:
                    self.finished.append(waiting.popleft())
                    self._joining -= 1
                    continue
                if not self._admit(sequence, batch_tokens, batch_tokens == batch_size):
                    break
            done_tokens = self._prefilled_tokens
            prompt_tokens = sequence.input_tokens + sequence.generated
            chunk = prompt_tokens - done_tokens
            if batch_tokens + chunk > self._max_batch_tokens and twin.chunked_prefill:
                chunk = self._max_batch_tokens - batch_tokens
                self._prefilling = sequence
                self._prefilled_tokens += chunk
            else:  # the prompt is complete, so the request gives a token and runs from now on
                self._prefilling = None
                self._context_tokens += prompt_tokens + 1
                self._free_kv_tokens -= 1
                end_step = self._steps + sequence.output_tokens - sequence.generated
                self.running[sequence] = end_step
                if end_step in self._by_end_step:
                    self._by_end_step[end_step].append(sequence)
                else:
                    self._by_end_step[end_step] = [sequence]
                    insort(self._end_steps, end_step)
                    self._next_end_step = self._end_steps[0]
                started.append(sequence)
            step_ms += twin.attention_ms * 0.5 * chunk * (done_tokens + done_tokens + chunk)
            batch_tokens += chunk
        if batch_tokens == batch_size:  # the clients of all that waited had left, so there was no step
            self._context_tokens -= batch_size
            self._free_kv_tokens += batch_size
            return

        free_tokens = twin.free_tokens
        if free_tokens < batch_tokens:
            step_ms += twin.prefill_ms * (batch_tokens - (batch_size if free_tokens < batch_size else free_tokens))
        self.step_runs.extend((1, step_ms, 0.0))
        self.clock_ms = clock_ms + step_ms
        self._steps += 1
        for sequence in started:
            if sequence.pauses is None:
                sequence.first_ms = self.clock_ms
                sequence.first_step = self._steps
                if self._has_lag:
                    sequence.delay_ms += twin.ttft_request_ms * batch_size + twin.ttft_steps * self._last_step_ms
            else:
                sequence.pauses.append(self._steps)
        self._last_step_ms = step_ms

    def _form_batch(self) -> None:
        """Starts a dynamic or static batch with the requests that have arrived."""
        candidates = itertools.islice(self.waiting, self._max_sequences)
        arrived = itertools.takewhile(lambda sequence: sequence.arrival_ms <= self.clock_ms, candidates)
        self._joining = len(list(arrived))
        self._padding = 0

    def _admit(self, sequence: Sequence, batch_tokens: int, is_first: bool) -> bool:
        """Gives the first waiting request its slot and its memory, or returns False if the step has no room for it."""
        prompt_tokens = sequence.input_tokens + sequence.generated
        cached_tokens = sequence.cached
        shared_tokens = 0
        cache = self._cache if sequence.chain or sequence.preemptions else None
        if cache is not None:
            cached_tokens, shared_tokens = self._look_up_prefix(cache, sequence)
        if cached_tokens >= prompt_tokens:
            cached_tokens = prompt_tokens - 1

        if not is_first:  # `advance` has checked that the first fits
            if len(self.running) + len(self._slots_free_ms) >= self._max_sequences:
                return False
            if prompt_tokens - shared_tokens + self._block_slack >= self._free_kv_tokens:
                return False
            if not self.twin.chunked_prefill and batch_tokens + prompt_tokens - cached_tokens > self._max_batch_tokens:
                return False

        self.waiting.popleft()
        self._joining -= 1
        self._prefilled_tokens = cached_tokens
        self._free_kv_tokens -= prompt_tokens + self._block_slack
        if sequence.deadline_ms < self._next_deadline_ms:
            self._next_deadline_ms = sequence.deadline_ms
        if cache is not None:
            self._free_kv_tokens += cache.hold(sequence.chain or (), sequence)
            if not sequence.preemptions:
                sequence.cached = cached_tokens
        return True

    def _look_up_prefix(self, cache: "PrefixCache", sequence: Sequence) -> tuple[int, int]:
        """Returns the tokens that a request need not compute, and those that it shares with running requests."""
        if cache.idle:
            cache.evict(self._free_kv_tokens)
        cached_tokens, shared_tokens = cache.look_up(sequence.chain or (), sequence)
        prompt_tokens = sequence.input_tokens + sequence.generated
        if cached_tokens >= prompt_tokens:  # the last token is always computed, since it gives the next
            cached_tokens = prompt_tokens - 1
        cached_tokens -= cached_tokens % self.twin.block_tokens
        if cached_tokens > sequence.cached or sequence.preemptions:
            return cached_tokens, shared_tokens
        return sequence.cached, shared_tokens

    def _finish_ended(self) -> None:
        """Frees the slots and the memory of the requests that the last step has ended."""
        cache = self._cache
        for sequence in self._by_end_step.pop(self._end_steps.pop(0)):
            del self.running[sequence]
            sequence.end_ms = self.clock_ms
            self.finished.append(sequence)
            tokens = sequence.input_tokens + sequence.output_tokens
            if cache is not None and (sequence.chain or cache.idle):
                self._release_to_cache(sequence, tokens - 1, None)
            self._context_tokens -= tokens
            self._free_kv_tokens += tokens + self._block_slack
            if self._runs_whole_batches:
                self._padding += 1
            if self.twin.turnaround_ms:
                self._slots_free_ms.append(self.clock_ms + self.twin.turnaround_ms)
        self._next_end_step = self._end_steps[0]

    def _preempt_newest(self) -> None:
        """Frees the memory of the request that was admitted last, and puts it first among the waiting ones."""
        if self._prefilling is not None:
            sequence = self._prefilling
            self._stop_prefilling(sequence, will_return=True)
        else:
            sequence, end_step = self.running.popitem()
            sequence.generated = self._stop_running(sequence, end_step, will_return=True)
            sequence.pauses = [*(sequence.pauses or ()), self._steps]
        sequence.preemptions += 1
        self.waiting.appendleft(sequence)

    def _drop_abandoned(self) -> None:
        """Ends the admitted requests whose clients have left."""
        for sequence in [sequence for sequence in self.running if sequence.deadline_ms <= self.clock_ms]:
            self._stop_running(sequence, self.running.pop(sequence), will_return=False)
            self.finished.append(sequence)
        if self._prefilling is not None and self._prefilling.deadline_ms <= self.clock_ms:
            self.finished.append(self._prefilling)
            self._stop_prefilling(self._prefilling, will_return=False)
        self._next_deadline_ms = min((sequence.deadline_ms for sequence in self.running), default=inf)
        if self._prefilling is not None:
            self._next_deadline_ms = min(self._next_deadline_ms, self._prefilling.deadline_ms)

    def _stop_running(self, sequence: Sequence, end_step: int, *, will_return: bool) -> int:
        """Frees the memory of a request that has left the batch before its end, and returns its output tokens."""
        self._by_end_step[end_step].remove(sequence)
        if not self._by_end_step[end_step]:
            del self._by_end_step[end_step]
            del self._end_steps[bisect_left(self._end_steps, end_step)]
            self._next_end_step = self._end_steps[0]
        generated = sequence.output_tokens - (end_step - self._steps)
        tokens = sequence.input_tokens + generated
        self._release_to_cache(sequence, tokens - 1, sequence if will_return else None)
        self._context_tokens -= tokens
        self._free_kv_tokens += tokens + self._block_slack
        return generated

    def _stop_prefilling(self, sequence: Sequence, *, will_return: bool) -> None:
        self._release_to_cache(sequence, self._prefilled_tokens, sequence if will_return else None)
        self._free_kv_tokens += sequence.input_tokens + sequence.generated + self._block_slack
        self._prefilling = None

    def _release_to_cache(self, sequence: Sequence, computed_tokens: int, owner: Sequence | None) -> None:
        """Leaves a request's computed tokens to the prefix cache. Call it before its memory is freed."""
        cache = self._cache
        if cache is None:
            return
        if cache.idle:
            cache.evict(self._free_kv_tokens)
        self._free_kv_tokens -= cache.release(sequence.chain or (), computed_tokens, owner)

    def _compute_base_step_ms(self, batch_size: int) -> float:
        """Returns the time of a decode step without the cost of its requests' context, and keeps it."""
        twin = self.twin
        step_ms = twin.step_ms + twin.decode_ms * batch_size + twin.batch_ms * (sqrt(batch_size or 1) - 1)
        step_ms += twin.prefill_ms * max(0.0, batch_size - twin.free_tokens)
        self._base_step_ms[batch_size] = max(_SHORTEST_STEP_MS, step_ms)
        return self._base_step_ms[batch_size]


# The prefix cache


@dataclass(slots=True)
class _HeldPiece:
    """A piece of a prefix that running requests hold."""

    computed: int  # the tokens that stay cached after its last holder has left
    holders: int = 0
    longest: int = 0
    claimed: int = 0  # the tokens that its holders could share, added up
    saved: int = 0  # by keeping one copy of those

    def saved_with(self, tokens: int, slack: int) -> int:
        """Returns the memory that would be saved with one more holder, of this many tokens."""
        if tokens <= slack:
            return self.saved
        if tokens >= self.longest:  # the others then share the newcomer's copy
            return self.claimed
        saved = self.claimed + tokens - self.longest
        return saved if saved > 0 else 0


class _Unshared:
    """Names the tokens of a request that has ended, which no other prompt contains."""

    __slots__ = ()


class PrefixCache:
    """Keeps prefixes in the KV memory that running requests leave free, as vLLM does.

    A prefix is a chain of named pieces. Pieces of one name begin alike, and may differ in length. Requests that hold
    the same piece keep one copy of it between them, and `hold` and `release` say how much memory that saves. Only whole
    blocks are shared, so each further holder has its own copy of about `slack` tokens.

    All that a request leaves behind joins one queue, its last token first, and new tokens overwrite the queue's oldest
    end. So text that nobody will ask for again still pushes prefixes out, and a preempted request finds what is left of
    its own. Memory in use falls only at a release, so it is enough to call `evict` before each release and look-up.
    """

    def __init__(self, slack: int = 0) -> None:
        self._slack = slack
        self.idle = OrderedDict[Hashable, int]()  # the tokens of each piece that no request holds, oldest first
        self._idle_tokens = 0
        self._held: dict[Hashable, _HeldPiece] = {}

    def look_up(self, chain: Chain, owner: Hashable = None) -> tuple[int, int]:
        """Returns the tokens that are cached, and how many of them a running request holds in memory already.

        What `owner` left behind when it was preempted follows the chain.
        """
        cached = 0
        shared = 0
        for name, tokens in chain:
            piece = self._held.get(name)
            if piece is None:
                stored = self.idle.get(name, 0)
            else:
                stored = piece.longest if piece.longest > piece.computed else piece.computed
                shared += piece.saved_with(tokens, self._slack) - piece.saved
            if stored < tokens:
                return cached + stored, shared
            cached += tokens
        return cached + self.idle.get(owner, 0), shared

    def hold(self, chain: Chain, owner: Hashable = None) -> int:
        """Takes a request's pieces out of the queue, and returns the memory that sharing them saves."""
        if owner in self.idle:
            self._idle_tokens -= self.idle.pop(owner)
        saved = 0
        for name, tokens in chain:
            piece = self._held.get(name)
            if piece is None:
                piece = _HeldPiece(self.idle.pop(name, 0))
                self._held[name] = piece
                self._idle_tokens -= piece.computed
            saved -= piece.saved
            piece.saved = piece.saved_with(tokens, self._slack)
            saved += piece.saved
            piece.holders += 1
            if tokens > self._slack:
                piece.claimed += tokens - self._slack
            if tokens > piece.longest:
                piece.longest = tokens
        return saved

    def release(self, chain: Chain, computed: int, owner: Hashable = None) -> int:
        """Queues what a request has computed, and returns the memory that sharing had saved.

        Only a request that will come back has an `owner`.
        """
        start = 0
        for _, tokens in chain:
            start += tokens
        if computed > start and owner is not None:
            self._queue(owner, computed - start)
        elif computed > start and self.idle:  # at the queue's oldest end, it would be as good as free
            self._queue(_Unshared(), computed - start)
        lost = 0
        for name, tokens in reversed(chain):
            start -= tokens
            piece = self._held[name]
            if tokens > piece.computed:
                piece.computed = max(piece.computed, min(tokens, computed - start))
            piece.holders -= 1
            if tokens > self._slack:
                piece.claimed -= tokens - self._slack
                no_longer_saved = min(piece.saved, tokens - self._slack)
                piece.saved -= no_longer_saved
                lost += no_longer_saved
            if not piece.holders:
                del self._held[name]
                self._queue(name, piece.computed)
        return lost

    def evict(self, free_tokens: int) -> None:
        """Shortens the queue to the memory that is free. Unshared tokens at its oldest end are as good as free."""
        idle = self.idle
        while idle:
            name = next(iter(idle))
            excess = self._idle_tokens - free_tokens
            if excess >= idle[name] or type(name) is _Unshared:
                self._idle_tokens -= idle.pop(name)
                continue
            if excess > 0:
                idle[name] -= excess
                self._idle_tokens -= excess
            return

    def _queue(self, name: Hashable, tokens: int) -> None:
        self.idle[name] = tokens
        self._idle_tokens += tokens


# Engines on a virtual clock


class VirtualClock:
    """A heap of future events. Each calls `action(now_ms, subject)`, and those of one moment keep their order."""

    def __init__(self) -> None:
        self.events: list[tuple[float, int, Callable[[float, Any], None], Any]] = []
        self.serials = itertools.count()

    def call_at(self, moment_ms: float, action: Callable[[float, Any], None], subject: Any = None) -> None:
        """Schedules one event."""
        heappush(self.events, (moment_ms, next(self.serials), action, subject))


class EngineRunner:
    """Runs one engine on a clock, and calls `on_end` when a request's last token reaches its client.

    For speed, the engine is woken only when a request may end. It then catches up on all its steps since the last time.
    """

    __slots__ = ("_clock", "_on_end", "_step_ms", "_wake_ms", "engine")

    def __init__(self, twin: Twin, clock: VirtualClock, on_end: Callable[[float, Sequence], None]) -> None:
        self.engine = Engine(twin)
        self._clock = clock
        self._on_end = on_end
        self._step_ms = twin.step_ms
        self._wake_ms = inf  # a wake-up event for any other time is stale

    def submit(self, sequence: Sequence) -> None:
        """Adds a request. They must come in the order of arrival."""
        self.engine.waiting.append(sequence)
        soonest_end_ms = sequence.arrival_ms + (sequence.output_tokens - 1) * self._step_ms
        if soonest_end_ms < self._wake_ms:
            self._wake_ms = soonest_end_ms
            heappush(self._clock.events, (soonest_end_ms, next(self._clock.serials), self._wake, None))

    def catch_up(self, now_ms: float) -> None:
        """Runs the engine up to now, so that its state can be read."""
        self._wake_ms = now_ms
        self._wake(now_ms, None)

    def crash(self, now_ms: float) -> None:
        """Runs the engine up to now, and never again."""
        self._wake_ms = -inf
        self.engine.advance(now_ms)

    def _wake(self, now_ms: float, _: None) -> None:
        if now_ms != self._wake_ms:
            return
        engine = self.engine
        events = self._clock.events
        serials = self._clock.serials
        self._wake_ms = engine.advance(now_ms + _ROUNDING_MS)
        if self._wake_ms < inf:
            heappush(events, (self._wake_ms, next(serials), self._wake, None))
        if engine.finished:
            for sequence in engine.finished:
                end_ms = sequence.end_ms + sequence.delay_ms
                if end_ms < inf:
                    heappush(events, (end_ms if end_ms > now_ms else now_ms, next(serials), self._on_end, sequence))
            engine.finished.clear()


class Fleet:
    """Replicas of one twin behind a plain load balancer, with no queue of its own."""

    def __init__(self, twin: Twin, replicas: int = 1, balancer: Balancer = Balancer.ROUND_ROBIN) -> None:
        self._clock = VirtualClock()
        self._runners = [EngineRunner(twin, self._clock, self._end) for _ in range(replicas)]
        self.engines = [runner.engine for runner in self._runners]
        self.placements: list[int] = []  # the replica of each request, in the order of sending
        self._twin = twin
        self._max_tokens = twin.longest_request
        self._balancer = LoadBalancer(balancer)
        self._ignores_load = replicas == 1 or balancer is Balancer.ROUND_ROBIN
        self._has_affinity = balancer is Balancer.PREFIX_AFFINITY
        self._replicas = range(replicas)
        self._loads = [0] * replicas
        self._in_flight = OrderedDict[Sequence, int]()  # each with its replica
        self._next_deadline_ms = inf
        self._ended: tuple[float, Sequence] | None = None

    def send(self, sequence: Sequence) -> None:
        """Gives a request to a replica, which rejects it on arrival if it is too long."""
        prefixes = prefix_names(sequence) if self._has_affinity else ()
        replica = self._balancer.choose(self._replicas, self._loads, prefixes)
        self.placements.append(replica)
        self._loads[replica] += 1
        self._in_flight[sequence] = replica
        if sequence.deadline_ms < self._next_deadline_ms:
            self._next_deadline_ms = sequence.deadline_ms
        if sequence.input_tokens + sequence.output_tokens > self._max_tokens:
            self._clock.call_at(sequence.arrival_ms, self._end, sequence)
        else:
            self._runners[replica].submit(sequence)

    def next_end(self, before_ms: float) -> tuple[float, Sequence] | None:
        """Runs until a request ends or times out, and returns the time and the request."""
        events = self._clock.events
        self._ended = None
        while self._ended is None:
            event_ms = events[0][0] if events else inf
            if event_ms < before_ms and event_ms <= self._next_deadline_ms:
                _, _, action, subject = heappop(events)
                action(event_ms, subject)
            elif self._next_deadline_ms < before_ms:
                self._check_deadline()
            else:
                break
        return self._ended

    def serve(self, sequences: list[Sequence], until_ms: float) -> None:
        """Serves an open loop up to `until_ms`."""
        if self._ignores_load:
            self._serve_in_turn(sequences, until_ms)
            return
        for sequence in sequences:
            while self.next_end(sequence.arrival_ms - self._twin.ttft_offset_ms):
                pass
            self.send(sequence)
        while self.next_end(until_ms):
            pass

    def _serve_in_turn(self, sequences: list[Sequence], until_ms: float) -> None:
        """Deals the requests out in advance and runs each engine alone, which is several times as fast."""
        replicas = len(self.engines)
        sent_before = len(self.placements)
        max_tokens = self._max_tokens
        self.placements += [number % replicas for number in range(sent_before, sent_before + len(sequences))]
        for replica, engine in enumerate(self.engines):
            dealt = sequences[(replica - sent_before) % replicas :: replicas]
            engine.waiting += [call for call in dealt if call.input_tokens + call.output_tokens <= max_tokens]
            engine.advance(until_ms)
            engine.finished.clear()

    def _end(self, now_ms: float, sequence: Sequence) -> None:
        replica = self._in_flight.pop(sequence, None)
        if replica is not None:
            self._loads[replica] -= 1
            self._ended = (now_ms, sequence)

    def _check_deadline(self) -> None:
        """Times out the oldest request if its deadline has come. Deadlines come in the order of sending."""
        oldest = next(iter(self._in_flight), None)
        if oldest is None:
            self._next_deadline_ms = inf
        elif oldest.deadline_ms <= self._next_deadline_ms:
            self._end(self._next_deadline_ms, oldest)
        else:
            self._next_deadline_ms = oldest.deadline_ms


def prefix_names(sequence: Sequence) -> list[Hashable]:
    """Returns the names of a request's prefixes, shortest first, for a load balancer."""
    return [name for name, _ in sequence.chain or ()]
