"""What a worker is dealt: one call, or a task of several. It holds all that is needed to write them."""

from collections.abc import Iterator

import msgspec


class Step(msgspec.Struct, array_like=True, gc=False):
    """Calls that leave together, `wait_s` after the step before has ended. Each adds one message to the history."""

    turn: int
    calls: int
    wait_s: float
    input_tokens: int
    output_tokens: int
    text: str | None = None


class Request(msgspec.Struct, array_like=True, gc=False):
    """`due_s` is None in a closed loop, where a request leaves when a slot is free."""

    index: int
    due_s: float | None
    input_tokens: int  # in all, so with the prefix, the salt and every text of a batch
    output_tokens: int
    segment: int = 0
    batch_size: int | None = None
    prefix_tokens: int = 0  # of a synthetic opening that the segment's requests have in common
    shared_tokens: int = 0  # what a cache may rightly hold
    prompts: list[bytes] | None = None  # the user's own, each as JSON: messages and fields
    salted: bool = False
    repeated: bool = False
    blocks: list[str] | None = None  # the names of a traced prompt's pieces
    block_tokens: int = 0
    steps: list[Step] | None = None  # of a task, the first included
    case: int | None = None  # of a golden set

    def sizes(self) -> Iterator[tuple[int, int]]:
        """Input and output tokens of each call, if every reply runs to its limit."""
        if not self.steps:
            yield self.input_tokens, self.output_tokens
        history = 0
        for step in self.steps or ():
            history += step.input_tokens
            yield from [(history, step.output_tokens)] * step.calls
            history += step.calls * step.output_tokens
