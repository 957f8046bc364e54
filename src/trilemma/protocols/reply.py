"""The base of every API's reply parser: when output arrived, how the reply ended, and what it used.

Each API subclasses `Reply` and parses its own JSON. This module does the framing. A body is server-sent events (SSE),
JSON lines or one JSON document, whatever its content type claims. It is split as bytes, never as decoded text.

`Reply.feed` runs once for every token, in the load generator and in the gateway. Profile before changing it.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from itertools import repeat
from typing import TypeVar

import msgspec

from trilemma.protocols.failures import JSON_ERRORS, ReplyError, excerpt, stream_error, unexpected_json_error
from trilemma.protocols.usage import ReportedTiming, ServiceDetails, TokenUsage, read_timing_ms
from trilemma.records.record import Failure
from trilemma.text import replace_surrogates

T = TypeVar("T")
MAX_EVENT_BYTES = 8 * 10**6
NO_CONTENT_EVENTS = (b"[DONE]", b"")  # proxies add the chat API's end marker to other APIs' streams too
_BOM = b"\xef\xbb\xbf"  # the SSE standard allows one at the start of a stream
_LF = ord("\n")
_CR = ord("\r")
_LINE_END = re.compile(rb"\r\n?")
_ERROR_START = re.compile(rb'error:|\[?\s*\{\s*"error"\s*:\s*["{]')
_BYTES_PER_TOKEN = 4
_THINK_MARKER_TOKENS = 8
_THINK_OPEN = "<think>"
_THINK_CLOSE = "</think>"


class Reply(ABC):
    """Parses one reply incrementally. Call `feed` for each read, then `close`; both raise ReplyError if it failed.

    Times are whatever the caller passes as `at`.
    """

    allows_json_lines = False  # whether the API can stream JSON lines

    __slots__ = (
        *("_data_lines", "_data_size", "_event_name", "_is_between_events", "_is_lines", "_is_stream", "_is_thinking"),
        *(
            "_last_at",
            "_partial_tag",
            "_pending",
            "_skip_newline",
            "_stray_json",
            "characters",
            "saw_end_marker",
            "events",
        ),
        *("finish_reason", "first_answer_at", "kept_text", "output_times", "reasoning_bytes", "reasoning_events"),
        *("saw_reasoning", "service_details", "timing", "usage"),
    )

    def __init__(self) -> None:
        self.output_times: list[int] = []  # one for each event that held output
        self.first_answer_at: int | None = None  # of the first output that is not reasoning
        self.saw_reasoning = False
        self.reasoning_bytes = 0
        self.reasoning_events = 0
        self.characters = 0
        self.events = 0
        self.usage = TokenUsage()
        self.timing = ReportedTiming()
        self.service_details = ServiceDetails()
        self.finish_reason: str | None = None
        self.saw_end_marker = False  # whether the API's end marker, such as [DONE], has come
        self.kept_text: list[str] | None = None  # set it to a list to keep the answer's text

        self._is_stream: bool | None = None  # None until the first bytes show the framing
        self._is_lines = False
        self._is_between_events = False  # in an SSE stream, with nothing left over from the last read
        self._pending = bytearray()  # an unfinished line, or all of a body that is not streamed
        self._skip_newline = False  # the last read ended with CR, so an LF that follows is the same line end
        self._data_lines: list[bytes] = []  # of the unfinished event
        self._data_size = 0
        self._event_name = b""
        self._stray_json = b""  # lines outside any event
        self._last_at = 0
        self._is_thinking = False  # inside inline think tags
        self._partial_tag = ""

    # What the caller uses

    def read_headers(self, headers: Mapping[str, str]) -> None:
        """Reads the timings that OpenAI and TGI put in response headers."""
        timing = self.timing
        if "openai-processing-ms" in headers:  # for a stream, it covers only the time until the headers
            timing.total = read_timing_ms(headers, "openai-processing-ms")
        elif "x-queue-time" in headers:
            timing.queue = read_timing_ms(headers, "x-queue-time")
            inference_ms = read_timing_ms(headers, "x-inference-time")
            summed_ms = inference_ms + (timing.queue or 0) if inference_ms else inference_ms
            timing.total = read_timing_ms(headers, "x-total-time") or summed_ms

    def feed(self, data: bytes, at: int) -> None:
        """Parses the next bytes of the body, which arrived at `at`."""
        # The fast path: nearly every read is exactly one event of one line.
        if (
            self._is_between_events
            and data[:6] == b"data: "
            and data.find(b"\n") == len(data) - 2
            and data[-1] == _LF
            and _CR not in data
        ):
            self.events += 1
            self.read_event(data[6:-2], at)
            return
        self._last_at = at
        if self._is_stream is None:
            data = self._detect_framing(data)
        if self._is_stream:
            self._split_lines(data, at)
        else:
            self._pending += data

    def feed_each(self, parts: list[bytes], times: list[int]) -> None:
        """Does what `feed` would for each part and its time, but faster if all of them are plain answer text."""
        is_mid_answer = self._is_between_events and self.first_answer_at is not None and self.kept_text is None
        if is_mid_answer and all(map(bytes.endswith, parts, repeat(b"\n\n"))):
            characters = self.count_text(parts)
            if characters:
                self.characters += characters
                self.output_times += times
                self.events += len(parts)
                return
        for part, at in zip(parts, times, strict=True):
            try:
                self.feed(part, at)
            except ReplyError as error:
                error.at = at
                raise

    def close(self, *, clean: bool) -> None:
        """Ends the body. `clean` means that HTTP ended it, and not a lost connection."""
        if not clean and not self.complete:
            raise ReplyError(Failure.CUT, "the connection closed before the reply was complete")
        if self._is_stream:
            self._check_leftover()
            self._check_end()
        elif self._pending and self._pending not in _BOM:
            self.read_whole(bytes(self._pending))
        if not self._is_stream or (self._is_lines and self.events == 1):
            self.forget_times()
        if not self.characters:
            reason = f" (finish reason {self.finish_reason})" if self.finish_reason else ""
            raise ReplyError(Failure.EMPTY, f"the reply held no output{reason}")

    @property
    def complete(self) -> bool:
        """Whether the API itself has signaled that nothing more will come."""
        return self.saw_end_marker and self.finish_reason is not None

    @property
    def answer(self) -> str:
        """The text that a conversation's history would hold. It needs `kept_text`."""
        text = "".join(self.kept_text or ())
        if text.lstrip().startswith(_THINK_OPEN):
            text = text.partition(_THINK_CLOSE)[2].lstrip()
        return replace_surrogates(text)

    def forget_times(self) -> None:
        """Drops the output times, for a reply that came whole and so has no TTFT."""
        self.output_times = []
        self.first_answer_at = None

    def estimated_output_tokens(self) -> int:
        """Returns an estimate of the output tokens, for a server that reports no usage."""
        tokens_by_length = (self.characters + _BYTES_PER_TOKEN - 1) // _BYTES_PER_TOKEN
        return max(len(self.output_times), tokens_by_length)

    def hidden_tokens(self) -> int:
        """Returns the reasoning tokens that were billed but not streamed: all, or those beyond a streamed summary."""
        billed = self.usage.billed().reasoning or 0
        if not self.saw_reasoning:
            return billed
        max_streamed = max(2 * self.reasoning_events, self.reasoning_bytes * 2 // 3) + _THINK_MARKER_TOKENS
        if not self.reasoning_events or billed <= max_streamed:
            return 0
        return billed - max(self.reasoning_events, self.reasoning_bytes // _BYTES_PER_TOKEN)

    # What each API implements, and what it calls

    @abstractmethod
    def read_event(self, data: bytes, at: int) -> None:
        """Parses one event of a stream."""

    @abstractmethod
    def read_whole(self, data: bytes) -> None:
        """Parses a reply that was not streamed."""

    def count_text(self, events: list[bytes]) -> int:
        """Returns the characters in whole events that each hold only answer text, or 0 to decline this fast path."""
        return 0

    def _read_event_without_data(self, at: int) -> None:  # noqa: B027
        """Handles an event that has only a name, which means nothing in most APIs."""

    def _check_end(self) -> None:
        """Raises ReplyError if the body ended before the reply did."""
        if not (self.finish_reason or self.saw_end_marker):
            raise ReplyError(Failure.CUT, "the stream ended without a finish reason")

    def record_output(self, at: int, text: str = "", reasoning: str = "", call: str = "") -> None:
        """Records all the output of one event. `call` is a piece of a tool call, or a refusal."""
        if text or reasoning or call:
            self.output_times.append(at)
            self._count_output(at, text, reasoning, call)

    def _take_call_without_arguments(self, name: str, named_at: int) -> None:
        """Records a tool call's name as its only output, keeping the output times in order."""
        self.record_output(max([named_at, *self.output_times[-1:]]), call=name)

    def _count_output(self, at: int, text: str, reasoning: str, call: str) -> None:
        self.characters += len(text) + len(reasoning) + len(call)
        if self.kept_text is not None:
            self.kept_text.append(text + call)
        if reasoning:
            self.saw_reasoning = True
            self.reasoning_events += 1
            self.reasoning_bytes += len(reasoning.encode(errors="replace"))
        if self.first_answer_at is None and (call or (text and self._is_answer(text))):
            self.first_answer_at = at

    def _is_answer(self, text: str) -> bool:
        """Returns False while the text is reasoning between inline think tags, which events may split anywhere."""
        text = self._partial_tag + text
        if not self._is_thinking:
            opening = text.lstrip()
            if not opening.startswith(_THINK_OPEN):
                may_open_tag = _THINK_OPEN.startswith(opening) and (bool(opening) or self.saw_reasoning)
                self._partial_tag = opening if may_open_tag else ""
                return not may_open_tag
            self.saw_reasoning = True
        _, closing_tag, answer = text.partition(_THINK_CLOSE)
        self._is_thinking = not closing_tag
        self._partial_tag = "" if closing_tag else text[-len(_THINK_CLOSE) :]
        return bool(answer.strip())

    # Framing

    def _detect_framing(self, data: bytes) -> bytes:
        """Sets `_is_stream` once the first bytes show the framing, and returns the bytes that are still to parse."""
        if self._pending[:1] == b"{" and b"\n" not in data:
            return data
        start = bytes(self._pending) + data
        self._pending.clear()
        if _BOM.startswith(start):
            return start
        start = start.removeprefix(_BOM).lstrip()
        if start.startswith(b"<"):
            raise ReplyError(Failure.MALFORMED, f"a web page came in place of a reply: {excerpt(start)}")
        if self.allows_json_lines and start.startswith(b"{"):
            first_line, line_end, _ = start.partition(b"\n")
            if line_end:
                self._is_lines = first_line.rstrip().endswith(b"}")
                self._is_stream = self._is_lines
        elif start:
            self._is_stream = not start.startswith((b"{", b"["))
        return start

    def _split_lines(self, data: bytes, at: int) -> None:
        if not data:
            return
        if self._skip_newline:
            data = data.removeprefix(b"\n")
        self._skip_newline = data.endswith(b"\r")
        if _CR in data:
            data = _LINE_END.sub(b"\n", data)
        *lines, unfinished_line = data.split(b"\n")
        if lines and self._pending:
            lines[0] = bytes(self._pending) + lines[0]
            self._pending.clear()
        self._pending += unfinished_line
        for line in lines:
            if self._is_lines:
                self._read_json_line(line, at)
            elif line[:5] == b"data:":
                self._data_lines.append(line[5:].removeprefix(b" "))
                self._data_size += len(line)
            elif line:
                self._read_other_line(line, at)
            else:
                self._dispatch_event(at)
        if self._data_size + len(self._pending) + len(self._stray_json) > MAX_EVENT_BYTES:
            raise ReplyError(Failure.TOO_LARGE, f"one event passed the limit of {MAX_EVENT_BYTES // 10**6} MB")
        is_mid_event = self._pending or self._data_lines or self._skip_newline or self._event_name
        self._is_between_events = not (is_mid_event or self._is_lines)

    def _read_json_line(self, line: bytes, at: int) -> None:
        if line.strip():
            self.events += 1
            self.read_event(line, at)

    def _dispatch_event(self, at: int) -> None:
        data = b"\n".join(self._data_lines)
        self._data_lines.clear()
        self._data_size = 0
        if self._event_name == b"error":
            raise stream_error(data)
        if data:
            self.events += 1
            self.read_event(data, at)
        elif self._event_name:
            self._read_event_without_data(at)
        self._event_name = b""

    def _read_other_line(self, line: bytes, at: int) -> None:
        """Reads a line that is not `data:`. Some servers send errors in such lines, which an SSE parser would drop."""
        name, _, value = line.partition(b":")
        if name == b"event":
            self._event_name = value.strip()
        elif name == b"error":  # older versions of llama.cpp
            raise stream_error(value)
        elif line.startswith(b"{") and b'"error"' in line and is_json(line):
            self.read_event(line, at)
        elif self._stray_json or line.startswith((b"{", b"[")):  # Gemini's errors, over several lines
            self._stray_json += line

    def _check_leftover(self) -> None:
        """Checks an unfinished last event. It is dropped, unless it shows what went wrong."""
        leftover = b"\n".join([*self._data_lines, bytes(self._pending).removeprefix(b"data:")]).strip()
        if self._is_lines and is_json(leftover):
            self._read_json_line(leftover, self._last_at)
        elif self._event_name == b"error" or _ERROR_START.match(leftover):
            raise stream_error(leftover)
        elif _ERROR_START.match(self._stray_json):
            raise stream_error(self._stray_json + leftover)
        elif leftover.startswith(b"{") and not self.complete and not is_json(leftover):
            raise ReplyError(Failure.CUT, "the stream ended in the middle of an event")
        elif leftover and not self.events and not leftover.startswith((b"{", b":")):
            raise ReplyError(Failure.MALFORMED, f"the reply is neither events nor JSON: {excerpt(leftover)}")


# Finish reasons, in lower case. Any reason that is not listed for an API fails the reply. A filtered reply counts as
# answered, and a run warns about it.

# The model finished its answer. TGI and Together end with eos_token, eos and stop_sequence.
COMPLETE_FINISHES = frozenset(
    {"stop", "eos", "eos_token", "stop_sequence", "end_turn", "complete", "completed"}
    | {"tool_calls", "tool_call", "tool_use", "function_call"}
)
# A limit or a pause that the request allowed for ended it, so the text is a fragment.
TRUNCATED_FINISHES = frozenset(
    {"length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded", "max_messages"}
    | {"incomplete", "repetition", "pause_turn", "compaction", "continuation"}
)

ANTHROPIC_FINISHES = frozenset(
    {"end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded", "pause_turn", "compaction"}
    | {"refusal"}
    | {"stop", "length", "tool_calls"}  # from servers that copy this API over OpenAI's
)
GEMINI_FINISHES = frozenset(
    {"stop", "max_tokens", "continuation"}
    | {"safety", "recitation", "blocklist", "prohibited_content", "spii"}
    | {"image_safety", "image_prohibited_content", "image_recitation"}
)
BEDROCK_FINISHES = frozenset(
    {"end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"}
    | {"guardrail_intervened", "content_filtered"}
)
RESPONSES_FINISHES = frozenset(
    {"completed", "incomplete", "max_output_tokens", "max_tokens", "length", "max_messages", "content_filter"}
)
OLLAMA_FINISHES = frozenset({"stop", "length"})
# Proxies that speak OpenAI's API pass on other providers' reasons.
OPENAI_FINISHES = (
    COMPLETE_FINISHES
    | TRUNCATED_FINISHES
    | ANTHROPIC_FINISHES
    | GEMINI_FINISHES
    | BEDROCK_FINISHES
    | RESPONSES_FINISHES
)


def check_finish(reason: str | None, accepted: frozenset[str]) -> None:
    """Raises ReplyError for a reason that is not accepted. A detail may follow it, as in `content_filter: SAFETY`."""
    if reason and reason.partition(":")[0].lower() not in accepted:
        raise ReplyError(Failure.STREAM_ERROR, f"the reply ended with finish reason {reason}")


# JSON as servers really send it

_LONE_SURROGATE = re.compile(rb"(?i)\\ud(?:[89ab][\da-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]\w\w\\ud)[c-f][\da-f]{2})")


def build_decoder(shape: type[T]) -> Callable[[bytes], T]:
    """Returns a function that decodes JSON into `shape` quickly, and falls back on `decode_leniently`."""
    decode_strictly = msgspec.json.Decoder(shape).decode

    def decode(data: bytes) -> T:
        try:
            return decode_strictly(data)
        except JSON_ERRORS:
            return decode_leniently(data, shape)

    return decode


def decode_leniently(data: bytes, shape: type[T]) -> T:
    """Decodes JSON that the fast decoder refuses: half a character in a token, NaN, or a count written as 3.0."""
    text = replace_lone_surrogates(data).decode(errors="replace")
    try:
        return msgspec.convert(json.loads(text), shape, strict=False)
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise unexpected_json_error(excerpt(data)) from None


def replace_lone_surrogates(data: bytes) -> bytes:
    """Replaces each lone surrogate in JSON by U+FFFD. Cutting a string in JavaScript can leave one."""
    if b"\\ud" not in data and b"\\uD" not in data:
        return data
    unambiguous = data.replace(b"\\\\", b"\\u005c")  # so that every backslash starts an escape
    replaced, count = _LONE_SURROGATE.subn(rb"\\ufffd", unambiguous)
    return replaced if count else data


def is_json(data: bytes) -> bool:
    """Returns whether the bytes are one whole JSON value."""
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except JSON_ERRORS:
        return False
    return True
