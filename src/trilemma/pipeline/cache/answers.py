"""An answer apart from its wire form: read from a chat reply, streamed or whole, and written out as either."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from trilemma.pipeline.hosts import Use
from trilemma.wire import finishes
from trilemma.wire.chat_writer import ChatWriter
from trilemma.wire.reply import Usage

_PIECE = re.compile(r"\s*\S{1,40}|\s+")
_MOST_PIECES = 500
_NOT_KEPT = ("refusal", "audio", "function_call", "annotations", "images", "reasoning_details", "thinking_blocks")


class Answer(msgspec.Struct, kw_only=True):
    """`took_ms` is how long its plugins and its model took. `is_exact` if writing it out again loses nothing."""

    content: str = ""
    reasoning: str = ""
    calls: list[tuple[str, str]] = []
    finish_reason: str | None = None
    model: str = ""
    sources: list[dict[str, Any]] = []
    use: Use | None = None
    took_ms: float = 0.0
    is_exact: bool = True
    is_sensitive: bool = False
    passages: list[str] = []  # only where answers are checked
    listed_from: int | None = None  # where our list of sources begins in the content

    def has_ended_well(self, request: dict[str, Any]) -> bool:
        """One that stopped at the client's own limit is all that was asked for."""
        limits = [request[name] for name in ("max_tokens", "max_completion_tokens") if request.get(name)]
        filled = bool(limits and self.use and (self.use.output or 0) >= min(limits)) and not self.calls
        return (self.finish_reason or "").lower() in finishes.COMPLETE or (self.finish_reason == "length" and filled)

    def written(self, request_id: str, *, streams: bool, wants_usage: bool) -> bytes:
        """Word by word, as any reply. All of its input counts as cached."""
        writer = ChatWriter(request_id, self.model, stream=streams, wants_usage=wants_usage)
        for text, write in ((self.reasoning, writer.think), (self.content, writer.say)):
            pieces = _PIECE.findall(text) if streams else [text]
            step = len(pieces) // _MOST_PIECES + 1
            for at in range(0, len(pieces), step):
                write("".join(pieces[at : at + step]))
        for name, arguments in self.calls:
            writer.open_call(None, name)
            writer.add_arguments(arguments)
        given, made = (self.use.input, self.use.output) if self.use else (None, None)
        writer.finish(self.finish_reason, Usage(given, made, given))
        return b"".join(writer.out)


class Transcript:
    """It takes whole events, or a whole reply, and never raises."""

    def __init__(self, *, streams: bool) -> None:
        self._streams, self._is_exact = streams, True
        self.content, self._reasoning, self._calls = list[str](), list[str](), dict[int, tuple[list[str], list[str]]]()
        self._finish_reason, self._model = None, ""

    @property
    def is_prose(self) -> bool:
        return bool(self.content) and not self._calls

    def read(self, data: bytes) -> None:
        try:
            for document in documents_in(data, streams=self._streams):
                self._model = str(document.get("model") or self._model)
                for number, choice in enumerate(document.get("choices") or ()):
                    self._is_exact &= not (number or choice.get("index") or choice.get("logprobs"))
                    if not (number or choice.get("index")):
                        self._take(choice.get("delta") or choice.get("message") or {})
                        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
            self._is_exact = False

    def answer(self) -> Answer:
        texts = ["".join(own) for own in (self.content, self._reasoning)]
        calls = [("".join(name), "".join(arguments)) for name, arguments in self._calls.values()]
        is_sound = not re.search("[\ud800-\udfff\ufffd]", "".join([*texts, *(a + b for a, b in calls), self._model]))
        return Answer(
            content=texts[0],
            reasoning=texts[1],
            calls=calls,
            finish_reason=self._finish_reason,
            model=self._model,
            is_exact=self._is_exact and is_sound,  # a token may be half a character
        )

    def _take(self, message: dict[str, Any]) -> None:
        self._is_exact &= not any(map(message.get, _NOT_KEPT))
        self.content += _text(message.get("content"))
        self._reasoning += _text(message.get("reasoning_content") or message.get("reasoning"))
        for number, call in enumerate(message.get("tool_calls") or ()):
            name, arguments = self._calls.setdefault(call.get("index", number), ([], []))
            self._is_exact &= "extra_content" not in call
            name += _text(call["function"].get("name"))
            arguments += _text(call["function"].get("arguments"))


def documents_in(data: bytes, *, streams: bool) -> Iterator[Any]:
    for event in data.split(b"\n\n") if streams else [data]:
        lines = (line[5:] for line in event.split(b"\n") if line.startswith(b"data:"))
        if (text := (b"\n".join(lines) if streams else event).strip()) not in (b"", b"[DONE]"):
            yield json.loads(text.decode(errors="replace"))


def _text(value: object) -> list[str]:
    if not isinstance(value, str | None):
        raise TypeError
    return [value] if value else []
