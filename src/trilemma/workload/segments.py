"""One kind of traffic within a run, and the requests that are drawn from it."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from trilemma.wire.ask import parts_of, plain_text
from trilemma.workload.lengths import Lengths, Pause
from trilemma.workload.prompt_files import Prompt, PromptSet
from trilemma.workload.prompts import UNIQUE_WORDS
from trilemma.workload.request import Request, Step
from trilemma.workload.tokenizer import Tokenizer, estimate_tokens

USUAL_INPUT, USUAL_OUTPUT = Lengths(200, 200), Lengths(100, 100)
_ROOM_TO_ANSWER = Lengths(1000, 1000)
MOST_SEGMENTS = 64
_DECK = 100


@dataclass(frozen=True, kw_only=True)
class Segment:
    """A length that is None is each prompt's own, or else the usual one. A run without segments has one, unnamed."""

    name: str | None = None
    share: float = 1.0
    input_tokens: Lengths | None = None
    output_tokens: Lengths | None = None
    least_output: int = 1  # a lower limit on output is raised to this, since the API would refuse it
    generates: bool = True
    batch_size: int | None = None
    shared_prefix: float = 0.0
    prompts: PromptSet | None = None
    shuffle: bool = False
    salt_prompts: bool = False
    tokenizer: Tokenizer | None = None
    turns: Lengths | None = None  # from 0, it is all that were recorded
    think_time: Pause = Pause()
    calls: tuple[int, ...] | None = None
    tool_time: Pause = Pause()
    tool_tokens: Lengths = Lengths(100, 100)

    @property
    def usual_output(self) -> Lengths:
        return _ROOM_TO_ANSWER if self.prompts and self.prompts.is_golden else USUAL_OUTPUT

    @property
    def has_estimated_lengths(self) -> bool:
        return self.prompts is not None and self.tokenizer is None

    @property
    def has_tasks(self) -> bool:
        return self.turns is not None or self.calls is not None


def dealt_by_share(shares: Sequence[float], seed: int) -> Iterator[int]:
    """Shuffled decks of a hundred: neighbours are random, and a short run still has its shares."""
    shuffle, owed = random.Random(seed).shuffle, [0.0] * len(shares)
    while True:
        deck = []
        for _ in range(_DECK):
            owed = [debt + share for debt, share in zip(owed, shares, strict=True)]
            deck.append(most := owed.index(max(owed)))
            owed[most] -= 1
        shuffle(deck)
        yield from deck


class Drawer:
    def __init__(self, segment: Segment, number: int, seed_of: Callable[[str], int], skipped: int = 0) -> None:
        self._segment, self._number = segment, number
        self._inputs = (segment.input_tokens or USUAL_INPUT).draws(seed_of("input_tokens"))
        self._outputs = (segment.output_tokens or segment.usual_output).draws(seed_of("output_tokens"))
        turns = segment.turns or Lengths(1, 1)
        self._turns = turns.draws(seed_of("turns")) if turns.low else itertools.repeat(turns.high)
        self._thinking = segment.think_time.draws(seed_of("think_time"))
        self._tool_times = segment.tool_time.draws(seed_of("tool_time"))
        self._tool_tokens = segment.tool_tokens.draws(seed_of("tool_tokens"))
        self._prompts = segment.prompts.prompts if segment.prompts else []
        self._order = list(range(len(self._prompts)))
        if segment.shuffle:
            random.Random(seed_of("order")).shuffle(self._order)
        self._drawn = skipped
        self._count = segment.tokenizer.count if segment.tokenizer else estimate_tokens

    def draw(self, index: int, due_s: float | None, input_tokens: int | None, output_tokens: int | None) -> Request:
        """The lengths are a trace's, if it has them."""
        segment, texts = self._segment, self._segment.batch_size or 1
        request = Request(index, due_s, 0, 0, self._number, segment.batch_size)
        own = [self._next_prompt() for _ in range(texts)] if self._prompts else []
        if own:
            request.prompts, request.salted = [prompt.document for prompt in own], segment.salt_prompts
            if segment.prompts and segment.prompts.is_golden:
                request.case = segment.prompts.case_of(self._order[(self._drawn - 1) % len(self._order)])
            request.repeated = self._drawn > len(self._prompts) and not segment.salt_prompts
            tokens = sum(prompt.tokens + UNIQUE_WORDS * request.salted for prompt in own)
            request.prefix_tokens = round(tokens * segment.shared_prefix / (1 - segment.shared_prefix))
            request.input_tokens = tokens + request.prefix_tokens
            request.shared_tokens = request.prefix_tokens + own[0].shared_tokens
        else:
            request.input_tokens = (input_tokens or next(self._inputs)) * texts
            request.prefix_tokens = request.shared_tokens = round(request.input_tokens * segment.shared_prefix)
        if not output_tokens:
            output_tokens = self._output(own[0].output_tokens if own else None)
        request.output_tokens = max(output_tokens, segment.least_output) if segment.generates else 0
        if segment.has_tasks:
            request.steps = list(self._steps(request, own[0] if own else None))
        return request

    def _output(self, recorded: int | None) -> int:
        tokens = recorded if recorded and self._segment.output_tokens is None else next(self._outputs)
        return max(tokens, self._segment.least_output)

    def _next_prompt(self) -> Prompt:
        prompt, segment = self._prompts[self._order[self._drawn % len(self._order)]], self._segment
        self._drawn += 1
        if segment.input_tokens is None or segment.tokenizer is None:
            return prompt
        tokens = round(next(self._inputs) * (1 - segment.shared_prefix)) - UNIQUE_WORDS * segment.salt_prompts
        return _fitted(prompt, tokens, segment.tokenizer)

    def _steps(self, request: Request, prompt: Prompt | None) -> Iterator[Step]:
        first, *later = self._segment.calls or (1,)
        openings = itertools.chain([(None, request.input_tokens, request.output_tokens)], self._later_turns(prompt))
        for turn, (text, input_tokens, output_tokens) in enumerate(itertools.islice(openings, next(self._turns)), 1):
            yield Step(turn, first, next(self._thinking) if turn > 1 else 0.0, input_tokens, output_tokens, text)
            for calls in later:
                yield Step(turn, calls, next(self._tool_times), next(self._tool_tokens), next(self._outputs))

    def _later_turns(self, first: Prompt | None) -> Iterator[tuple[str | None, int, int]]:
        """A recorded conversation's own turns, or else further prompts."""
        if first and self._segment.prompts and self._segment.prompts.has_conversations:
            for text, reply_tokens in first.later_turns:
                yield text, self._count(text), self._output(reply_tokens)
            return
        while True:
            prompt = self._next_prompt() if first else None
            said = prompt and _last_text(prompt)
            tokens = self._count(said) if said else next(self._inputs)
            yield said or None, tokens, self._output(prompt.output_tokens if prompt else None)


def _last_text(prompt: Prompt) -> str:
    return "\n".join(filter(None, map(plain_text, parts_of(prompt.parts()[0][-1]))))


def _fitted(prompt: Prompt, tokens: int, tokenizer: Tokenizer) -> Prompt:
    """Only the last message changes, so a prompt whose other parts are too long already stays too long."""
    (messages, fields), text = prompt.parts(), _last_text(prompt)
    others = max(0, prompt.tokens - tokenizer.count(text))
    fitted = tokenizer.fit(text, max(1, tokens - others))
    media = [part for part in parts_of(messages[-1]) if plain_text(part) is None]
    messages[-1]["content"] = [{"type": "text", "text": fitted}, *media] if media else fitted
    total = others + tokenizer.count(fitted)
    document = msgspec.json.encode([messages, fields])
    return msgspec.structs.replace(
        prompt, document=document, tokens=total, shared_tokens=min(total, prompt.shared_tokens)
    )
