"""One replica's scheduler as arithmetic. It has no clock: whoever drives it says how far to go.

Decoding requests go first, and prompts are prefilled with the batch tokens that are left. The step that ends a prefill
gives the first token. When KV memory is full, the newest request is preempted, and later recomputes what the prefix
cache has not kept of it. These are vLLM's rules, and tests/test_vllm_scheduler.py holds the engine to vLLM's own code.

Between two events the steps' times form an arithmetic series, so the engine jumps from event to event. The whole loop
is one generator, which keeps its state in local variables: that is what makes 50,000 requests a second possible.
"""

from collections import deque
from collections.abc import Generator
from heapq import heappop, heappush
from math import ceil, inf, sqrt

import msgspec

from trilemma.twin.model import Batching, Twin
from trilemma.twin.prefixes import Chain, PrefixCache

_NO_LIMIT = 2**29
_SERIAL_BITS = 24
_SHORTEST_STEP_MS = 1e-4


class Sequence(msgspec.Struct, eq=False, gc=False):
    """`cached` may be given, where it is known. `delay_ms` is added outside the engine to each of its tokens."""

    arrival_ms: float
    input_tokens: int
    output_tokens: int
    delay_ms: float = 0.0
    cached: int = 0
    chain: Chain | None = None
    deadline_ms: float = inf  # when its client leaves
    segment: int = 0  # of the traffic; the engine does not read it
    first_ms: float = inf
    end_ms: float = inf
    first_step: int = 0  # the number of steps up to its first token
    generated: int = 0  # kept only across a preemption
    pauses: list[int] | None = None  # the step counts at which it was preempted and gave a token again, in turn
    preemptions: int = 0  # also those in the middle of its prompt, which are no pauses


class Engine:
    """Add to `waiting` in the order of arrival, then `advance(until)`, which runs every step that starts by then.

    It gives a time before which no step that ends a request will start, unless another request arrives.
    `runs` gets three numbers for each run of steps: how many, the first one's time, and how much each adds.
    """

    def __init__(self, twin: Twin) -> None:
        self.twin = twin
        self.waiting = deque[Sequence]()
        self.decoding: dict[int, Sequence] = {}  # oldest first; a key is its last step, and a serial number
        self.finished: list[Sequence] = []
        self.runs: list[float] = []
        self.clock_ms = 0.0
        self.kv_tokens = 0
        self._has_cancelled = False
        loop = self._loop()
        next(loop)
        self.advance = loop.send

    def cancel(self, sequence: Sequence) -> None:
        sequence.deadline_ms, self._has_cancelled = -inf, True
        if sequence in self.waiting:
            self.waiting.remove(sequence)

    def _loop(self) -> Generator[float, float, None]:
        twin, waiting, decoding = self.twin, self.waiting, self.decoding
        slots, batch_tokens, kv_limit = (
            limit or _NO_LIMIT for limit in (twin.max_sequences, twin.max_batch_tokens, twin.max_kv_tokens)
        )
        slots = min(slots, batch_tokens)
        block = twin.block_tokens
        slack = (block - 1) // 2  # a request's last block is half empty on average
        kv_limit += slack  # so that any request that the twin holds can run alone
        per_context, per_token, free, per_prefill = (
            twin.context_ms, twin.prefill_ms, twin.free_tokens, twin.prefill_step_ms
        )  # fmt: skip
        per_pair, lag_each, lag_steps = twin.attention_ms / 2, twin.ttft_request_ms, twin.ttft_steps
        chunked, turnaround, batched = twin.chunked_prefill, twin.turnaround_ms, twin.batching != Batching.CONTINUOUS
        cache = PrefixCache(slack) if twin.prefix_cache else None
        finish, log, base = self.finished.append, self.runs.extend, _BaseTimes(twin)
        ends: list[int] = []
        resting = deque[float]()  # when slots come free again
        partial: Sequence | None = None  # the one whose prompt is partly done: `done` of its `length`
        clock = last = 0.0
        step = serial = decoders = padding = context = apart = done = length = joining = 0
        expiry = inf  # no running request's client leaves before this
        until = yield inf
        while True:
            if clock >= expiry:
                for key, victim in [pair for pair in decoding.items() if pair[1].deadline_ms <= clock]:
                    finish(decoding.pop(key))
                    tokens = victim.input_tokens + victim.output_tokens - (key >> _SERIAL_BITS) + step
                    apart += _release(cache, victim, tokens - 1, kv_limit - context - apart) - slack
                    decoders -= 1
                    context -= tokens
                if partial is not None and partial.deadline_ms <= clock:
                    finish(partial)
                    apart += _release(cache, partial, done, kv_limit - context - apart) - slack - length
                    partial = None
                expiry = min((own.deadline_ms for own in (*decoding.values(), partial) if own), default=inf)

            # KV memory in use is `context` + `apart`: a prompt under way and unfilled blocks, less what is shared.
            while decoders and context + apart + decoders > kv_limit and clock <= until:
                free_tokens = kv_limit - context - apart
                if partial is not None:
                    victim, partial = partial, None
                    apart -= length
                    computed = done
                else:
                    key, victim = decoding.popitem()
                    victim.generated = victim.output_tokens - (key >> _SERIAL_BITS) + step
                    victim.pauses = [*(victim.pauses or ()), step]
                    decoders, context = decoders - 1, context - victim.input_tokens - victim.generated
                    computed = victim.input_tokens + victim.generated - 1
                victim.preemptions += 1
                apart += _release(cache, victim, computed, free_tokens, returns=True) - slack
                waiting.appendleft(victim)

            ready = inf  # when the next prompt can begin, as things stand
            if partial is not None:
                ready = clock
            elif waiting and decoders < slots:
                head = waiting[0]
                needed = head.input_tokens + head.generated + 1 + slack
                if cache and head.chain:
                    needed -= cache.look_up(head.chain)[1]
                if context + apart + decoders + needed <= kv_limit or not decoders:
                    ready = head.arrival_ms
                    if turnaround:
                        while resting and resting[0] <= clock:
                            resting.popleft()
                        if decoders + len(resting) >= slots:
                            ready = max(ready, resting[0])
                    if batched and not joining:
                        ready = inf if decoders else max(ready, _batch_start(twin, waiting, slots))
                        if head.deadline_ms < max(ready, clock) < inf:  # it no longer helps to fill a batch
                            finish(waiting.popleft())
                            continue

            if ready > clock and decoders:
                if expiry < ready:
                    ready = expiry
                while ends[0] not in decoding:
                    heappop(ends)
                steps = (ends[0] >> _SERIAL_BITS) - step
                if context + apart + steps * decoders > kv_limit:
                    steps = (kv_limit - context - apart) // decoders
                first, growth = base[decoders + padding] + per_context * context, per_context * decoders
                if clock <= until:
                    gap = (ready if ready < until else until) - clock
                    span = steps * (first + growth * (steps - 1) * 0.5)
                    if span > gap:
                        half = first - growth * 0.5
                        steps = min(steps, ceil(2 * gap / (half + sqrt(half * half + 2 * growth * gap))) or 1)
                        span = steps * (first + growth * (steps - 1) * 0.5)
                    log((steps, first, growth))
                    clock += span
                    step += steps
                    context += steps * decoders
                    last, joining, quiet = first, 0, None
                else:
                    quiet = min(ready, clock + max(0, steps - 1) * (first + growth * (steps - 2) * 0.5))
            elif ready > until or clock > until or ready == inf:
                quiet = ready if ready > clock else clock
            else:
                if ready > clock:
                    clock, last, joining = ready, 0.0, 0
                if batched and not joining and partial is None:
                    joining, padding = _arrived(waiting, clock, slots), 0
                duration = base[decoders + padding] + per_context * context + per_prefill
                lag = lag_each * decoders + lag_steps * last
                rows = tokens = decoders
                context += decoders
                step += 1
                begun = []
                while tokens < batch_tokens:
                    if partial is None:
                        if not waiting or (head := waiting[0]).arrival_ms > clock or (batched and not joining):
                            break
                        if head.deadline_ms < clock:
                            finish(waiting.popleft())
                            joining -= batched
                            continue
                        length, done, shared = head.input_tokens + head.generated, head.cached, 0
                        if cache and (head.chain or head.preemptions):
                            if cache.idle:
                                cache.evict(kv_limit - context - apart)
                            found, shared = cache.look_up(head.chain or (), head)
                            if found >= length:  # the last token is always computed, since it gives the next
                                found = length - 1
                            found -= found % block
                            if found > done or head.preemptions:
                                done = found
                        if done >= length:
                            done = length - 1
                        if tokens > rows and (
                            decoders + len(resting) >= slots
                            or context + apart + length - shared + 1 + slack > kv_limit
                            or not (chunked or tokens + length - done <= batch_tokens)
                        ):
                            break
                        waiting.popleft()
                        joining -= batched
                        if head.deadline_ms < expiry:
                            expiry = head.deadline_ms
                        apart += slack
                        if cache and (head.chain or head.preemptions):
                            apart -= cache.hold(head.chain or (), head)
                            if not head.preemptions:
                                head.cached = done
                    else:
                        head, partial = partial, None
                        apart -= length
                    chunk = length - done
                    if chunked and tokens + chunk > batch_tokens:
                        chunk = batch_tokens - tokens
                        partial = head
                        apart += length
                    else:
                        serial = (serial + 1) & 0xFFFFFF
                        key = (step + head.output_tokens - head.generated - 1) << _SERIAL_BITS | serial
                        decoding[key] = head
                        heappush(ends, key)
                        decoders += 1
                        context += length + 1
                        begun.append(head)
                    duration += per_pair * chunk * (done + done + chunk)
                    tokens += chunk
                    done += chunk
                if tokens == rows:  # all that waited had been given up
                    step, context = step - 1, context - rows
                    continue
                if tokens > free:
                    duration += per_token * (tokens - (rows if rows > free else free))
                log((1, duration, 0.0))
                clock += duration
                last, quiet = duration, None
                for head in begun:
                    if head.pauses is None:
                        head.first_ms, head.first_step = clock, step
                        head.delay_ms += lag
                    else:
                        head.pauses.append(step)

            if quiet is None:
                while ends and ends[0] >> _SERIAL_BITS <= step:
                    if (ended := decoding.pop(heappop(ends), None)) is not None:
                        ended.end_ms = clock
                        finish(ended)
                        decoders -= 1
                        padding += batched
                        tokens = ended.input_tokens + ended.output_tokens
                        if cache and (ended.chain or cache.idle):
                            apart += _release(cache, ended, tokens - 1, kv_limit - context - apart)
                        context -= tokens
                        apart -= slack
                        if turnaround:
                            resting.append(clock + turnaround)
                continue

            self.clock_ms, self.kv_tokens = clock, context + apart
            until = yield quiet
            if self._has_cancelled:
                expiry, self._has_cancelled = -inf, False


class _BaseTimes(dict[int, float]):
    """A step's time by the number of decoding requests, without their context."""

    def __init__(self, twin: Twin) -> None:
        self._twin = twin

    def __missing__(self, rows: int) -> float:
        twin = self._twin
        time_ms = twin.step_ms + twin.decode_ms * rows + twin.batch_ms * (sqrt(rows or 1) - 1)
        self[rows] = max(_SHORTEST_STEP_MS, time_ms + twin.prefill_ms * max(0.0, rows - twin.free_tokens))
        return self[rows]


def _release(
    cache: PrefixCache | None, sequence: Sequence, computed: int, free_tokens: int, *, returns: bool = False
) -> int:
    """Leaves a request's computed tokens to the cache, and returns the memory that sharing its prefix had saved."""
    if cache is None:
        return 0
    if cache.idle:
        cache.evict(free_tokens)
    return cache.release(sequence.chain or (), computed, sequence if returns else None)


def _batch_start(twin: Twin, waiting: deque[Sequence], size: int) -> float:
    full = waiting[size - 1].arrival_ms if len(waiting) >= size else inf
    return full if twin.batching is Batching.STATIC else min(full, waiting[0].arrival_ms + twin.batch_wait_ms)


def _arrived(waiting: deque[Sequence], clock_ms: float, most: int) -> int:
    count = 0
    while count < min(most, len(waiting)) and waiting[count].arrival_ms <= clock_ms:
        count += 1
    return count
