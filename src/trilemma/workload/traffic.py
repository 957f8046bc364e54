"""The traffic that a user asks for, and the requests that follow from it.

`Traffic.requests` pairs each arrival with a segment, whose sampler draws the request's lengths and prompt. Every source
of randomness has a seed of its own, so changing the rate leaves the lengths and the prompts as they were.
"""

import hashlib
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec.structs import replace

from trilemma.protocols.request import message_parts, plain_text
from trilemma.records.manifest import Burst, RateStage, RequestedLengths, Window
from trilemma.records.storage import MeanLengths
from trilemma.workload.distributions import (
    ArrivalPattern,
    LengthDistribution,
    PauseDistribution,
    expected_requests,
    follow_stages,
)
from trilemma.workload.prompt_files import Prompt, PromptSet, has_messages
from trilemma.workload.requests import (
    BYTES_PER_TOKEN,
    UNIQUE_WORDS,
    PlannedRequest,
    TaskStep,
    Tokenizer,
    estimate_tokens,
)

if TYPE_CHECKING:  # these import numpy, which only a trace or `mean_lengths` needs
    from trilemma.files.columns import Floats
    from trilemma.workload.trace import Trace

DEFAULT_INPUT_TOKENS = LengthDistribution(200, 200)
DEFAULT_OUTPUT_TOKENS = LengthDistribution(100, 100)
_GOLDEN_OUTPUT_TOKENS = LengthDistribution(1000, 1000)  # a scored answer must not be cut short
_DEFAULT_TOOL_TOKENS = LengthDistribution(100, 100)
_NO_PAUSE = PauseDistribution()
_POISSON = ArrivalPattern()

_MAX_SAMPLE_REQUESTS = 1000
_MAX_SAMPLE_BYTES = 20 * 10**6
_STEP_BYTES = 500  # roughly the memory of one step of a task
_MAX_COUNTED_ARRIVALS = 50_000
_MAX_REMEMBERED_BLOCKS = 2_000_000
_SHUFFLE_SIZE = 100
_QUANTILES = 50_000

# An arrival, with the fields of a `TraceRow`. Without a trace, all but the time are None.
_ArrivalRow = tuple[float | None, int | None, int | None, str | None, list[str] | None]


@dataclass(frozen=True, kw_only=True)
class Segment:
    """One kind of request within a run. A run without segments has one, which has no name.

    A length that is None is each prompt's own, or else the default.
    """

    name: str | None = None
    share: float = 1.0
    input_tokens: LengthDistribution | None = None
    output_tokens: LengthDistribution | None = None
    min_output_tokens: int = 1  # a lower limit on output is raised to this, since the API would refuse it
    generates: bool = True  # false for embeddings
    batch_size: int | None = None
    shared_prefix: float = 0.0  # the share of each prompt that is common to the segment
    prompts: PromptSet | None = None
    shuffle: bool = False
    salt_prompts: bool = False
    tokenizer: Tokenizer | None = None
    turns: LengthDistribution | None = None  # a `low` of 0 means all that were recorded
    think_time: PauseDistribution = _NO_PAUSE
    calls: tuple[int, ...] | None = None  # how many calls each step of a turn makes at once
    tool_time: PauseDistribution = _NO_PAUSE
    tool_tokens: LengthDistribution = _DEFAULT_TOOL_TOKENS

    @property
    def default_output_tokens(self) -> LengthDistribution:
        """The output limit where neither the user nor the prompt gives one."""
        return _GOLDEN_OUTPUT_TOKENS if self.prompts and self.prompts.is_golden else DEFAULT_OUTPUT_TOKENS

    @property
    def has_estimated_lengths(self) -> bool:
        """Whether it sends the user's prompts without a tokenizer to count them."""
        return self.prompts is not None and self.tokenizer is None

    @property
    def has_tasks(self) -> bool:
        """Whether each arrival is a conversation or an agent's task, and not one call."""
        return self.turns is not None or self.calls is not None


class ArrivalMeans(NamedTuple):
    """Means for one arrival, which is a whole task where there are tasks."""

    calls: float
    output_tokens: float
    bytes: float


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """A run's load. A closed loop has a concurrency, and an open loop has a trace, stages or a steady rate."""

    rate: float | None = None
    arrival: ArrivalPattern = _POISSON
    stages: Sequence[RateStage] = ()  # with the bursts applied
    bursts: Sequence[Burst] = ()
    trace: "Trace | None" = None
    concurrency: int | None = None
    max_in_flight: int | None = None
    window: Window
    budget_s: float | None = None  # of a run that sizes itself; an open loop sends nothing after it
    segments: Sequence[Segment] = (Segment(),)
    seed: int = 0
    block: int = 0  # of a live comparison; each block has its own draws, and goes on in the same order of prompts
    skipped_prompts: Sequence[int] = ()  # by segment

    def requests(self) -> Iterator[PlannedRequest]:
        """Yields requests without end, since the window decides where to stop. After a trace, each is due at inf."""
        samplers = []
        for number, (segment, skipped) in enumerate(itertools.zip_longest(self.segments, self.skipped_prompts)):
            derive_seed = partial(self.seed_of, segment=segment.name)
            samplers.append(_SegmentSampler(segment, number, derive_seed, skipped or 0))
        numbers_by_name = {segment.name: number for number, segment in enumerate(self.segments)}
        random_numbers = sample_by_share([segment.share for segment in self.segments], self.seed_of("segments"))
        seen_blocks: set[str] = set()
        arrivals = itertools.chain(self._arrivals(), itertools.repeat((math.inf, None, None, None, None)))
        for index, (due_s, input_tokens, output_tokens, segment_name, blocks) in enumerate(arrivals):
            if segment_name is not None:
                sampler = samplers[numbers_by_name[segment_name]]
            elif len(samplers) > 1:
                sampler = samplers[next(random_numbers)]
            else:
                sampler = samplers[0]
            request = sampler.draw(index, due_s, input_tokens, output_tokens)
            if blocks and self.trace and self.trace.blocks and not request.prompts:
                _set_prefix_blocks(request, blocks, self.trace.blocks.tokens, seen_blocks)
            yield request

    def probes(self) -> Iterator[PlannedRequest]:
        """Yields single calls like the load's, each with a prefix that no cache has seen."""
        for request in itertools.cycle(self.sample):
            can_be_salted = all(map(has_messages, request.prompts or ()))
            yield replace(request, due_s=None, steps=None, blocks=None, salted=can_be_salted, repeated=False, case=None)

    def seed_of(self, source: str, segment: str | None = None) -> int:
        """Returns the seed for one source of randomness, such as `arrivals` or a segment's `input_tokens`."""
        name = f"{self.seed}:{source}"
        if segment is not None:
            name += f":{segment}"
        if self.block and source != "order":
            name += f"#{self.block}"
        return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=6).digest())

    def seeds(self) -> dict[str, int]:
        """Returns the seeds that are stored with a run."""
        return {source: self.seed_of(source) for source in ("arrivals", "input_tokens", "output_tokens", "prompts")}

    def planned_counts(self) -> tuple[int | None, int | None]:
        """Returns the number of arrivals in the warm-up and in the window, or None where the server's speed decides."""
        window = self.window
        if self.trace:
            warmup = _count_before((row.due_s for row in self.trace.replay(window.warmup_s)), window.warmup_s)
            return warmup, window.requests or self.trace.rows_before(window.duration_s or 0.0)
        if self.stages:
            return round(self.stages[0].rate_from * window.warmup_s), round(expected_requests(self.stages))
        if self.rate and self.budget_s:
            warmup = self._max_arrivals(self.rate, window.warmup_s)
            return warmup, self._max_arrivals(self.rate, self.budget_s) - warmup
        if self.rate:
            return round(self.rate * window.warmup_s), window.requests or round(self.rate * (window.duration_s or 0))
        if window.warmup_s:
            return None, window.requests
        return window.warmup_requests, window.requests

    @cached_property
    def peak_rate(self) -> float | None:
        """The highest rate in requests a second, or None for a closed loop."""
        if self.trace:
            _, measured = self.planned_counts()
            return self.trace.peak_rate(max(1, measured or 0))
        return max((max(stage.rate_from, stage.rate_to) for stage in self.stages), default=self.rate)

    @cached_property
    def sample(self) -> list[PlannedRequest]:
        """The first requests, from which sizes and costs are estimated."""
        count = min(_MAX_SAMPLE_REQUESTS, len(self.trace)) if self.trace else _MAX_SAMPLE_REQUESTS
        requests = []
        size = 0
        for request in itertools.islice(self.requests(), count):
            requests.append(request)
            size += _prompt_bytes(request) + _step_bytes(request)
            if size > _MAX_SAMPLE_BYTES:
                break
        return requests

    @cached_property
    def arrival_means(self) -> ArrivalMeans:
        """The means of the sample."""
        calls = 0
        output_tokens = 0
        size = 0
        for request in self.sample:
            for _, call_output_tokens in request.sizes():
                calls += 1
                output_tokens += call_output_tokens
            size += _prompt_bytes(request) or BYTES_PER_TOKEN * request.input_tokens
            size += _step_bytes(request)
        count = len(self.sample)
        return ArrivalMeans(calls=calls / count, output_tokens=output_tokens / count, bytes=size / count)

    def _arrivals(self) -> Iterable[_ArrivalRow]:
        if self.trace:
            return self.trace.replay(self.window.warmup_s)
        times_s: Iterable[float | None] = itertools.repeat(None)
        if self.stages:
            unit_offsets = self.arrival.offsets(1.0, self.seed_of("arrivals"))
            times_s = follow_stages(unit_offsets, self.stages, self.window.warmup_s)
        elif self.rate:
            times_s = self.arrival.offsets(self.rate, self.seed_of("arrivals"))
        return ((due_s, None, None, None, None) for due_s in times_s)

    def _max_arrivals(self, rate: float, seconds: float) -> int:
        """Counts the seeded schedule's arrivals. For a long one, returns five standard deviations over their mean."""
        mean = rate * seconds
        if mean > _MAX_COUNTED_ARRIVALS:
            return math.ceil(mean + 5 * self.arrival.cv * math.sqrt(mean))
        return _count_before(self.arrival.offsets(rate, self.seed_of("arrivals")), seconds)


def sample_by_share(shares: Sequence[float], seed: int) -> Iterator[int]:
    """Yields positions in `shares`, shuffled a hundred at a time, so that even a short run has its shares."""
    shuffle = random.Random(seed).shuffle
    deficits = [0.0] * len(shares)
    while True:
        positions = []
        for _ in range(_SHUFFLE_SIZE):
            deficits = [deficit + share for deficit, share in zip(deficits, shares, strict=True)]
            furthest_behind = deficits.index(max(deficits))
            positions.append(furthest_behind)
            deficits[furthest_behind] -= 1
        shuffle(positions)
        yield from positions


def _count_before(sorted_times_s: Iterable[float], end_s: float) -> int:
    return sum(1 for _ in itertools.takewhile(lambda time_s: time_s < end_s, sorted_times_s))


def _prompt_bytes(request: PlannedRequest) -> int:
    return sum(map(len, request.prompts or ()))


def _step_bytes(request: PlannedRequest) -> int:
    return _STEP_BYTES * len(request.steps or ())


def _set_prefix_blocks(request: PlannedRequest, blocks: list[str], block_tokens: int, seen: set[str]) -> None:
    """Gives a request a trace's prefix blocks, and counts the leading ones that were sent before as cacheable."""
    if len(seen) >= _MAX_REMEMBERED_BLOCKS:
        cacheable_blocks = len(blocks)  # with too many to remember, any may have been sent
    else:
        cacheable_blocks = sum(1 for _ in itertools.takewhile(seen.__contains__, blocks))
        seen.update(blocks)
    request.blocks = blocks
    request.block_tokens = block_tokens
    request.prefix_tokens = 0
    request.shared_tokens = min(request.input_tokens, cacheable_blocks * block_tokens)


class _SegmentSampler:
    """Draws one segment's requests. `skipped` of its prompts were used by an earlier run."""

    def __init__(self, segment: Segment, number: int, derive_seed: Callable[[str], int], skipped: int) -> None:
        self._segment = segment
        self._number = number
        self._input_lengths = (segment.input_tokens or DEFAULT_INPUT_TOKENS).draws(derive_seed("input_tokens"))
        self._output_lengths = (segment.output_tokens or segment.default_output_tokens).draws(
            derive_seed("output_tokens")
        )
        turns = segment.turns or LengthDistribution(1, 1)
        self._turn_counts = turns.draws(derive_seed("turns")) if turns.low else itertools.repeat(turns.high)
        self._think_times = segment.think_time.draws(derive_seed("think_time"))
        self._tool_times = segment.tool_time.draws(derive_seed("tool_time"))
        self._tool_lengths = segment.tool_tokens.draws(derive_seed("tool_tokens"))
        self._prompts = segment.prompts.prompts if segment.prompts else []
        self._order = list(range(len(self._prompts)))
        if segment.shuffle:
            random.Random(derive_seed("order")).shuffle(self._order)
        self._prompts_drawn = skipped
        self._count_tokens = segment.tokenizer.count if segment.tokenizer else estimate_tokens

    def draw(
        self, index: int, due_s: float | None, input_tokens: int | None, output_tokens: int | None
    ) -> PlannedRequest:
        """Returns the next request. The lengths are a trace's, if it has them."""
        segment = self._segment
        request = PlannedRequest(index, due_s, 0, 0, self._number, segment.batch_size)
        first_prompt = None
        if self._prompts:
            first_prompt = self._attach_prompts(request)
        else:
            request.input_tokens = (input_tokens or next(self._input_lengths)) * (segment.batch_size or 1)
            request.prefix_tokens = round(request.input_tokens * segment.shared_prefix)
            request.shared_tokens = request.prefix_tokens
        if not output_tokens:
            output_tokens = self._next_output_length(first_prompt.output_tokens if first_prompt else None)
        if segment.generates:
            request.output_tokens = max(output_tokens, segment.min_output_tokens)
        if segment.has_tasks:
            request.steps = list(self._task_steps(request, first_prompt))
        return request

    def _attach_prompts(self, request: PlannedRequest) -> Prompt:
        """Gives the request the user's next prompt, or a batch of them, and returns the first."""
        segment = self._segment
        prompts = [self._next_prompt() for _ in range(segment.batch_size or 1)]
        request.prompts = [prompt.document for prompt in prompts]
        if segment.prompts and segment.prompts.is_golden:
            request.case = segment.prompts.case_of(self._order[(self._prompts_drawn - 1) % len(self._order)])
        tokens = sum(prompt.tokens for prompt in prompts)
        if segment.salt_prompts:
            request.salted = True
            tokens += UNIQUE_WORDS * len(prompts)
        else:
            request.repeated = self._prompts_drawn > len(self._prompts)
        request.prefix_tokens = round(tokens * segment.shared_prefix / (1 - segment.shared_prefix))
        request.input_tokens = tokens + request.prefix_tokens
        request.shared_tokens = request.prefix_tokens + prompts[0].shared_tokens
        return prompts[0]

    def _next_prompt(self) -> Prompt:
        segment = self._segment
        prompt = self._prompts[self._order[self._prompts_drawn % len(self._order)]]
        self._prompts_drawn += 1
        if segment.input_tokens is None or segment.tokenizer is None:
            return prompt
        tokens = round(next(self._input_lengths) * (1 - segment.shared_prefix))
        if segment.salt_prompts:
            tokens -= UNIQUE_WORDS
        return _resize_prompt(prompt, tokens, segment.tokenizer)

    def _next_output_length(self, recorded: int | None) -> int:
        tokens = recorded if recorded and self._segment.output_tokens is None else next(self._output_lengths)
        return max(tokens, self._segment.min_output_tokens)

    def _task_steps(self, request: PlannedRequest, prompt: Prompt | None) -> Iterator[TaskStep]:
        """Yields each turn's step for the user's message, and then its steps for tool results."""
        first_calls, *later_calls = self._segment.calls or (1,)
        first_turn = (None, request.input_tokens, request.output_tokens)
        turns = itertools.islice(itertools.chain([first_turn], self._later_turns(prompt)), next(self._turn_counts))
        for turn, (text, input_tokens, output_tokens) in enumerate(turns, 1):
            think_s = next(self._think_times) if turn > 1 else 0.0
            yield TaskStep(turn, first_calls, think_s, input_tokens, output_tokens, text)
            for calls in later_calls:
                yield TaskStep(
                    turn=turn,
                    calls=calls,
                    wait_s=next(self._tool_times),
                    input_tokens=next(self._tool_lengths),
                    output_tokens=next(self._output_lengths),
                )

    def _later_turns(self, first: Prompt | None) -> Iterator[tuple[str | None, int, int]]:
        """Yields the text and the two lengths of a recorded conversation's turns, or else of further prompts."""
        if first and self._segment.prompts and self._segment.prompts.has_conversations:
            for text, reply_tokens in first.later_turns:
                yield text, self._count_tokens(text), self._next_output_length(reply_tokens)
            return
        while True:
            prompt = self._next_prompt() if first else None
            text = _last_message_text(prompt) if prompt else ""
            tokens = self._count_tokens(text) if text else next(self._input_lengths)
            yield text or None, tokens, self._next_output_length(prompt.output_tokens if prompt else None)


def _last_message_text(prompt: Prompt) -> str:
    messages, _ = prompt.messages_and_fields()
    return "\n".join(filter(None, map(plain_text, message_parts(messages[-1]))))


def _resize_prompt(prompt: Prompt, tokens: int, tokenizer: Tokenizer) -> Prompt:
    """Cuts or repeats the last message. A prompt whose other parts are too long already stays too long."""
    messages, fields = prompt.messages_and_fields()
    text = _last_message_text(prompt)
    other_tokens = max(0, prompt.tokens - tokenizer.count(text))
    resized = tokenizer.fit(text, max(1, tokens - other_tokens))
    media = [part for part in message_parts(messages[-1]) if plain_text(part) is None]
    messages[-1]["content"] = [{"type": "text", "text": resized}, *media] if media else resized
    total = other_tokens + tokenizer.count(resized)
    document = msgspec.json.encode([messages, fields])
    return replace(prompt, document=document, tokens=total, shared_tokens=min(total, prompt.shared_tokens))


# The mean lengths of a whole workload, which a short run of heavy-tailed replies would misjudge.


def mean_lengths(traffic: Traffic) -> MeanLengths | None:
    """Returns the average request's lengths, or None for tasks, whose later prompts depend on the replies."""
    import numpy as np

    if any(segment.has_tasks for segment in traffic.segments):
        return None
    rows = []
    for number, segment in enumerate(traffic.segments):
        sampled_inputs = [request.input_tokens for request in traffic.sample if request.segment == number]
        if segment.prompts and sampled_inputs:
            input_tokens = float(np.mean(sampled_inputs))
        else:
            tokens_per_text = float(_quantiles(segment.input_tokens or DEFAULT_INPUT_TOKENS).mean())
            input_tokens = tokens_per_text * (segment.batch_size or 1)
        output_tokens, squared_output = _output_moments(segment)
        context_tokens = input_tokens * output_tokens + squared_output / 2
        rows.append((input_tokens, output_tokens, squared_output, context_tokens))
    shares = [segment.share for segment in traffic.segments]
    return MeanLengths(*np.average(rows, axis=0, weights=shares).tolist())


def requested_output_lengths(traffic: Traffic) -> RequestedLengths | None:
    """Returns the mean and the standard deviation of a steady rate's output limits, or None for any other load."""
    lengths = mean_lengths(traffic) if traffic.rate else None
    if lengths is None:
        return None
    variance = lengths.squared_output - lengths.output_tokens**2
    return RequestedLengths(round(lengths.output_tokens, 6), round(math.sqrt(max(0.0, variance)), 6))


def _output_moments(segment: Segment) -> tuple[float, float]:
    """Returns the mean output length, and the mean of its square."""
    import numpy as np

    if not segment.generates:
        return 0.0, 0.0
    lengths = _quantiles(segment.output_tokens or segment.default_output_tokens)
    if segment.prompts and segment.output_tokens is None:
        default = lengths.mean()
        lengths = np.array([prompt.output_tokens or default for prompt in segment.prompts.prompts], np.float64)
    return float(lengths.mean()), float(np.square(lengths).mean())


def _quantiles(lengths: LengthDistribution) -> "Floats":
    """Returns evenly spaced quantiles of what `lengths.draws` gives."""
    import numpy as np
    from scipy import special

    probabilities = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    if lengths.family is None:
        values = lengths.low - 0.5 + probabilities * (lengths.high - lengths.low + 1)
    elif lengths.family == "normal":
        values = lengths.mean + lengths.deviation * special.ndtri(probabilities)
    else:
        variance = lengths.log_variance
        values = lengths.mean * np.exp(math.sqrt(variance) * special.ndtri(probabilities) - variance / 2)
    return np.asarray(np.clip(np.round(values), lengths.low, lengths.high))
