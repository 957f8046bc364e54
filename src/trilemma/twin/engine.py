"""A continuous-batching engine as arithmetic: schedule a step, let its time pass, finish it. It has no clock.

    step time = a + p (prefill tokens) + d (decoding requests) + k (their context tokens) + q (prefill attention)

Decoding requests go first, and prompts are prefilled in chunks with the batch tokens that are left. The step that
ends a prefill gives the first token. When the KV cache is full, the newest request is preempted and later recomputed.
"""

from collections import deque
from dataclasses import dataclass, field

import msgspec


class Twin(msgspec.Struct, frozen=True, kw_only=True):
    """The defaults are made up, on the scale of a small model on one GPU."""

    step_ms: float = 7.0
    prefill_ms: float = 0.03
    decode_ms: float = 0.02
    context_ms: float = 0.00004
    attention_ms: float = 0.000001
    ttft_offset_ms: float = 10.0
    max_sequences: int = 256
    max_batch_tokens: int = 8192
    max_kv_tokens: int = 400_000


@dataclass(eq=False, slots=True)
class Sequence:
    input_tokens: int
    output_tokens: int
    generated: int = 0
    computed: int = 0  # tokens in the KV cache
    decoding: bool = False
    preemptions: int = 0

    @property
    def length(self) -> int:
        return self.input_tokens + self.generated


@dataclass(slots=True)
class Step:
    duration_ms: float
    work: list[tuple[Sequence, int]] = field(default_factory=list)


class Engine:
    def __init__(self, twin: Twin) -> None:
        self.twin = twin
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}
        self.kv_tokens = 0  # claimed by running requests

    def fits(self, sequence: Sequence) -> bool:
        return sequence.input_tokens + sequence.output_tokens <= self.twin.max_kv_tokens

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            del self.running[sequence]
            self.kv_tokens -= sequence.length
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> Step | None:
        twin = self.twin
        self._preempt()
        step, room = Step(twin.step_ms), twin.max_batch_tokens
        for sequence in self.running:
            if sequence.decoding and room:
                step.work.append((sequence, 1))
                step.duration_ms += twin.decode_ms + twin.context_ms * sequence.length
                room -= 1
        unfinished = deque(sequence for sequence in self.running if not sequence.decoding)
        while room and (next_up := unfinished.popleft() if unfinished else self._admit()):
            chunk = min(room, next_up.length - next_up.computed)
            step.work.append((next_up, chunk))
            step.duration_ms += chunk * (twin.prefill_ms + twin.attention_ms * (next_up.computed + chunk / 2))
            room -= chunk
        return step if step.work else None

    def finish(self, step: Step) -> list[Sequence]:
        """Gives the sequences that have a new token."""
        advanced = []
        for sequence, tokens in step.work:
            if sequence not in self.running:
                continue
            sequence.computed += tokens
            if sequence.computed == sequence.length:
                sequence.decoding = True
                sequence.generated += 1
                self.kv_tokens += 1
                advanced.append(sequence)
                if sequence.generated == sequence.output_tokens:
                    self.remove(sequence)
        return advanced

    def _has_room(self, tokens: int) -> bool:
        """Each running request may grow by a token in the next step."""
        return self.kv_tokens + len(self.running) + tokens <= self.twin.max_kv_tokens

    def _admit(self) -> Sequence | None:
        full = len(self.running) >= self.twin.max_sequences
        if full or not self.waiting or not self._has_room(self.waiting[0].length + 1):
            return None
        sequence = self.waiting.popleft()
        self.running[sequence] = None
        self.kv_tokens += sequence.length
        return sequence

    def _preempt(self) -> None:
        while not self._has_room(0):
            newest = next(reversed(self.running))
            self.remove(newest)
            newest.computed, newest.decoding = 0, False
            newest.preemptions += 1
            self.waiting.appendleft(newest)
