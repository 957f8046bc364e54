"""One request to an assistant: its state, its trace, its answer, and what it needs from the gateway that hosts it.

Every gateway worker imports this module, with or without an assistant, so it must import nothing heavy.
"""

import asyncio
import hashlib
import json
import re
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import msgspec

from trilemma.policy.overload import DegradationStep
from trilemma.protocols.openai import ChatWriter
from trilemma.protocols.reply import COMPLETE_FINISHES
from trilemma.protocols.request import Fields, message_parts
from trilemma.protocols.usage import TokenUsage
from trilemma.records.record import AssistantOutcome, QualityCheck

# Two of the purposes that a call to a model can have.
ANSWER_PURPOSE = "answer"
SCORING_PURPOSE = "scoring"

REPLY_ROLES = ("assistant", "tool", "function")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
MEDIA_PARTS = ("image_url", "input_audio", "audio_url", "video_url", "file")  # each in the field of its own name

current_span = ContextVar("current_span", default=0)  # the number of the innermost open span; 0 is the request

_STREAMED_WORD = re.compile(r"\s*\S{1,40}|\s+")
_MAX_REPLAYED_CHUNKS = 500
_BROKEN_CHARACTER = re.compile("[\ud800-\udfff\ufffd]")  # a token may be half a character
_UNSTORED_FIELDS = (
    "refusal",
    "audio",
    "function_call",
    "annotations",
    "images",
    "reasoning_details",
    "thinking_blocks",
)


# What an assistant needs from its host


class CallUsage(msgspec.Struct, frozen=True, array_like=True):
    """The tokens of one call to a model, which has the name that clients use. A count may be unknown."""

    model: str
    input: int | None = None
    output: int | None = None


class ModelCall(NamedTuple):
    """A chat request to a model. If it `is_pinned`, it goes to that model's first rank of pools and nowhere else."""

    model: str
    fields: Fields
    purpose: str
    is_pinned: bool = False
    marks_prefixes: bool = False


class CallResult(NamedTuple):
    """The end of a call. It holds the reply's last part, or the whole of one that was not streamed."""

    last_part: bytes
    usage: CallUsage
    degraded: tuple[str, ...] = ()
    ttft_s: float | None = None


class ReplyWriter(Protocol):
    """Receives a model's reply as it arrives."""

    def open(self, headers: Mapping[str, str], *, streams: bool) -> None:
        """Begins the reply."""

    def write(self, events: bytes) -> None:
        """Takes one or more whole server-sent events."""


class AssistantHost(Protocol):
    """What runs a request: it calls models for the assistant, and writes to the client."""

    async def call(self, call: ModelCall, outlet: ReplyWriter) -> CallResult:
        """Calls a model, or raises ModelCallError. Cancelling the call cancels the request at the backend."""

    def open(self, headers: Mapping[str, str], *, streams: bool) -> None:
        """Begins the reply to the client."""

    async def write(self, events: bytes) -> None:
        """Writes to the client, and returns when the client can take more."""


class ModelCallError(Exception):
    """A model did not answer. The message may be logged, and `problem` is the host's own error for the client."""

    def __init__(self, text: str, problem: object) -> None:
        super().__init__(text)
        self.problem = problem


class BlockedError(Exception):
    """A rule or a guardrail blocked the request. `reason` names which one."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class StageError(Exception):
    """A stage failed. The message may be logged, so it never holds any of the user's text."""

    def __init__(self, cause: str, stage: str = "") -> None:
        super().__init__(cause)
        self.stage = stage


class AssistantOverloadedError(Exception):
    """The local models have more work waiting than `max_backlog_s` allows."""


# The trace


class StageSpan(msgspec.Struct, array_like=True):
    """The time that a stage took.

    `parent` counts spans from 1, and 0 is the request itself. A span without an end was open when the request ended.
    """

    name: str
    parent: int
    began_s: float
    ended_s: float | None = None
    failure: str | None = None
    was_cancelled: bool = False


class StageEffect(msgspec.Struct, array_like=True):
    """The time that the cache, reranking or routing added and saved.

    It also has the usage that the request would have had without the stage, where that differs.
    """

    added_ms: float = 0.0
    saved_ms: float | None = 0.0
    usage_without_stage: CallUsage | None = None


class RequestTrace(msgspec.Struct, array_like=True):
    """What happened to a request, for its record and its spans. It holds none of the user's text."""

    spans: list[StageSpan] = []
    outcome: AssistantOutcome = AssistantOutcome.ANSWERED
    blocked_by: str | None = None
    degraded: list[str] = []
    usage: CallUsage | None = None  # of the answer that the client got
    effects: dict[str, StageEffect] = {}
    is_sampled: bool = False
    score: float | None = None
    missed: QualityCheck | None = None


# The answer


class AssistantAnswer(msgspec.Struct, kw_only=True):
    """An answer apart from its wire format. Shared caches store it, so the names of its fields are fixed."""

    content: str = ""
    reasoning: str = ""
    calls: list[tuple[str, str]] = []  # each tool call's name and arguments
    finish_reason: str | None = None
    model: str = ""
    sources: list[dict[str, Any]] = []
    usage: CallUsage | None = msgspec.field(default=None, name="use")
    took_ms: float = 0.0  # how long its plugins and its model took
    is_exact: bool = True  # whether writing it out again loses nothing
    is_sensitive: bool = False
    passages: list[str] = []  # only where answers are checked
    listed_from: int | None = None  # where the list of sources begins in the content

    def is_complete(self, request: dict[str, Any]) -> bool:
        """Returns whether the answer is complete. One that stopped at the client's own token limit is."""
        if (self.finish_reason or "").lower() in COMPLETE_FINISHES:
            return True
        limits = [request[name] for name in ("max_tokens", "max_completion_tokens") if request.get(name)]
        if self.finish_reason != "length" or self.calls or not limits or self.usage is None:
            return False
        return bool((self.usage.output or 0) >= min(limits))

    def encode_reply(self, request_id: str, *, streams: bool, wants_usage: bool) -> bytes:
        """Encodes the answer as a chat reply, which streams word by word. All of its input counts as cached."""
        writer = ChatWriter(request_id, self.model, stream=streams, wants_usage=wants_usage)
        for text, write in ((self.reasoning, writer.add_reasoning), (self.content, writer.add_text)):
            words = _STREAMED_WORD.findall(text) if streams else [text]
            words_per_chunk = len(words) // _MAX_REPLAYED_CHUNKS + 1
            for start in range(0, len(words), words_per_chunk):
                write("".join(words[start : start + words_per_chunk]))
        for name, arguments in self.calls:
            writer.open_call(None, name)
            writer.add_arguments(arguments)
        usage = self.usage or CallUsage(self.model)
        writer.finish(self.finish_reason, TokenUsage(usage.input, usage.output, usage.input))
        return b"".join(writer.pending_output)


class AnswerParser:
    """Builds an `AssistantAnswer` from a chat reply. It takes whole events, or a whole reply, and never raises."""

    def __init__(self, *, streams: bool) -> None:
        self.content: list[str] = []
        self._streams = streams
        self._reasoning: list[str] = []
        self._calls: dict[int, tuple[list[str], list[str]]] = {}
        self._finish_reason: str | None = None
        self._model = ""
        self._is_exact = True

    @property
    def is_prose(self) -> bool:
        """Whether the reply so far has text and no tool call."""
        return bool(self.content) and not self._calls

    def read(self, data: bytes) -> None:
        """Reads the next part of the reply. Anything that an `AssistantAnswer` cannot hold makes it inexact."""
        try:
            for document in parse_reply_documents(data, streams=self._streams):
                self._model = str(document.get("model") or self._model)
                for position, choice in enumerate(document.get("choices") or ()):
                    is_first = not (position or choice.get("index"))
                    if not is_first or choice.get("logprobs"):
                        self._is_exact = False
                    if is_first:
                        self._read_message(choice.get("delta") or choice.get("message") or {})
                        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
            self._is_exact = False

    def answer(self) -> AssistantAnswer:
        """Returns the answer that has been read so far."""
        content = "".join(self.content)
        reasoning = "".join(self._reasoning)
        calls = [("".join(name), "".join(arguments)) for name, arguments in self._calls.values()]
        texts = [content, reasoning, self._model, *map("".join, calls)]
        return AssistantAnswer(
            content=content,
            reasoning=reasoning,
            calls=calls,
            finish_reason=self._finish_reason,
            model=self._model,
            is_exact=self._is_exact and not any(map(_BROKEN_CHARACTER.search, texts)),
        )

    def _read_message(self, message: dict[str, Any]) -> None:
        if any(map(message.get, _UNSTORED_FIELDS)):
            self._is_exact = False
        _append_text(self.content, message.get("content"))
        _append_text(self._reasoning, message.get("reasoning_content") or message.get("reasoning"))
        for position, call in enumerate(message.get("tool_calls") or ()):
            name, arguments = self._calls.setdefault(call.get("index", position), ([], []))
            if "extra_content" in call:
                self._is_exact = False
            _append_text(name, call["function"].get("name"))
            _append_text(arguments, call["function"].get("arguments"))


def parse_reply_documents(data: bytes, *, streams: bool) -> Iterator[Any]:
    """Yields the JSON document of each server-sent event, or of a whole reply."""
    for event in data.split(b"\n\n") if streams else [data]:
        payload = event
        if streams:
            payload = b"\n".join(line[5:] for line in event.split(b"\n") if line.startswith(b"data:"))
        payload = payload.strip()
        if payload not in (b"", b"[DONE]"):
            yield json.loads(payload.decode(errors="replace"))


def _append_text(parts: list[str], text: object) -> None:
    if not isinstance(text, str | None):
        raise TypeError
    if text:
        parts.append(text)


# The request


class Principal(NamedTuple):
    """Who a request is made for, which decides what it may retrieve. The tenant is "" on a gateway without keys."""

    tenant: str
    groups: frozenset[str] = frozenset()
    metadata_filter: Mapping[str, tuple[str, ...]] = {}  # a document needs one of the values of every key
    is_high_priority: bool = False


class PluginResult(NamedTuple):
    """One passage or result that the answer may draw on."""

    plugin: str
    text: str
    title: str
    url: str | None = None
    source: str | None = None


class CacheKeys(NamedTuple):
    """The keys of a cached answer.

    `exact` covers the principal and the whole request. `scope` covers the same, except for the text of the `question`,
    which is None unless the request ends with a user's plain text.
    """

    exact: str
    scope: str
    question: str | None


@dataclass(eq=False)
class PipelineRequest:
    """One request on its way through an assistant, with what the stages have found so far."""

    id: str
    principal: Principal
    fields: Fields  # the request's body, as the rules left it
    host: AssistantHost
    clock: Callable[[], float]
    trace: RequestTrace
    degradation_steps: frozenset[DegradationStep] = frozenset()  # the steps of the degradation ladder that are in force
    waited_s: float = 0.0  # from its arrival until the assistant got it
    may_reuse: bool = True
    may_store: bool = True
    messages: list[Fields] = field(default_factory=list)  # those that the answering model will see
    rewritten_question: str | None = None
    is_sensitive: bool = False
    is_easy: bool = False
    selected_plugins: set[str] = field(default_factory=set)
    plugin_results: dict[str, list[PluginResult]] = field(default_factory=dict)
    missing_plugins: list[str] = field(default_factory=list)  # were selected, and failed or were skipped
    tokens_saved_by_reranking: int = 0  # negative if it picked longer passages
    user: object = None  # as the client named it, since redacted names would all be alike
    cache_keys: CacheKeys | None = None
    cache_hit: AssistantAnswer | None = None
    index_version: str = ""  # of all its indexes, when the request arrived
    embeddings: dict[tuple[str, str], "asyncio.Future[Any]"] = field(default_factory=dict)  # by embedder and text
    background: set["asyncio.Task[None]"] = field(default_factory=set)

    @property
    def question(self) -> str:
        """The text of the user's last message."""
        position = find_last_question(self.messages)
        return "" if position is None else join_message_parts(self.messages[position])

    @property
    def query(self) -> str:
        """The question that plugins get: the rewritten one, if there is one."""
        return self.rewritten_question or self.question

    @property
    def all_results(self) -> list[PluginResult]:
        """The results of every plugin, in the order in which they are numbered for citation."""
        return [result for results in self.plugin_results.values() for result in results]

    @property
    def is_streaming(self) -> bool:
        """Whether the client asked for a stream."""
        return bool(self.fields.get("stream"))

    @property
    def wants_usage(self) -> bool:
        """Whether the client asked for token counts at the end of its stream."""
        return bool((self.fields.get("stream_options") or {}).get("include_usage"))

    def mark_degraded(self, step: str) -> None:
        """Records a way in which the answer is worse than usual. A degraded answer is never cached."""
        if step not in self.trace.degraded:
            self.trace.degraded.append(step)

    def start_background_task(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Starts work that may outlast the client. The host counts it toward this request."""
        task = asyncio.create_task(work)
        self.background.add(task)
        task.add_done_callback(self.background.discard)
        return task

    def describe(self, *, trusted: bool = True) -> dict[str, Any]:
        """Returns the request as users' functions and services get it."""
        return {
            "question": self.query,
            "messages": self.messages,
            "tenant": self.principal.tenant or None,
            "groups": sorted(self.principal.groups),
            "filter": {name: list(values) for name, values in self.principal.metadata_filter.items()},
            "user": self.user if trusted else self.fields.get("user"),
            "sensitive": self.is_sensitive,
        }


def find_last_question(messages: list[Fields]) -> int | None:
    """Returns the position of the user's last message."""
    for position in reversed(range(len(messages))):
        if messages[position]["role"] == "user":
            return position
    return None


def join_message_parts(message: Fields) -> str:
    """Returns the text of all parts of a message, whatever type they claim, since chat templates differ in that."""
    texts = (part.get("text") or part.get("refusal") for part in message_parts(message))
    return "\n".join(filter(None, texts))


def hash_json(value: object) -> str:
    """Returns the SHA-256 of a value's JSON, in hex."""
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()
