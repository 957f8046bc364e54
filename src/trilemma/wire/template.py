"""Any other JSON or SSE service: a request body with placeholders, and paths into the reply.

Placeholders are filled in the parsed document and never in its text, so a prompt cannot break out of its string.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from trilemma.errors import InputError, suggestion
from trilemma.records.record import Failure
from trilemma.wire.ask import Ask, Fields
from trilemma.wire.documents import ReplyError, excerpt, stream_error
from trilemma.wire.reply import Reply

PROMPTS = ("prompt", "prompts", "messages", "history")
PLACEHOLDERS = (*PROMPTS, "max_tokens", "model", "id")
_PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")
_EVENT_NAME = "@event"


class ReplyPath(msgspec.Struct, frozen=True):
    """Keys and indexes from the top of a document. With `equals`, it is a condition on what they lead to."""

    steps: tuple[str, ...]
    equals: str | None = None

    @classmethod
    def parse(cls, text: str) -> "ReplyPath":
        path = re.sub(r"\[(-?\d+|\*)\]", r".\1", text.strip().removeprefix("$")).removeprefix(".")
        steps = tuple(path.split(".")) if path else ()
        if not text.strip() or not all(steps) or "[" in path or "=" in path:
            raise InputError(f"expected a path such as answer, outputs[0].text or . for all of it, not {text[:60]!r}")
        return cls(steps)

    @classmethod
    def parse_condition(cls, text: str) -> "ReplyPath":
        path, equals, value = text.partition("=")
        return cls(cls.parse(path).steps, value.strip() if equals else None)

    def __str__(self) -> str:
        return (".".join(self.steps) or ".") + ("" if self.equals is None else f"={self.equals}")

    def find(self, document: Any, event_name: str = "") -> list[Any]:
        found = [event_name if self.steps == (_EVENT_NAME,) else document]
        for step in () if self.steps == (_EVENT_NAME,) else self.steps:
            found = [inner for value in found for inner in _step(value, step)]
        return [value for value in found if value is not None]

    def holds(self, document: Any, event_name: str = "") -> bool:
        found = self.find(document, event_name)
        return any(found) if self.equals is None else self.equals in map(_as_text, found)


class ReplyPaths(msgspec.Struct, frozen=True):
    text: ReplyPath
    when: ReplyPath | None = None
    done: ReplyPath | None = None
    error: ReplyPath | None = None
    input_tokens: ReplyPath | None = None
    output_tokens: ReplyPath | None = None


def _step(value: Any, step: str) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values()) if step == "*" else [value.get(step)]
    if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", step, re.ASCII):
        return [value[int(step)]] if -len(value) <= int(step) < len(value) else []
    return value if isinstance(value, list) and step == "*" else []


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def placeholders_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from _PLACEHOLDER.findall(value)
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from placeholders_in(inner)


def check_placeholders(template: Any) -> None:
    for name in placeholders_in(template):
        if name not in PLACEHOLDERS:
            raise InputError(f"{{{{{name[:40]}}}}} is not a placeholder; {suggestion(name, PLACEHOLDERS)}")


def filled(template: Any, ask: Ask, model: str) -> Any:
    last = Ask(ask.messages[-1:], 0)
    values = {"messages": ask.messages, "history": ask.messages[:-1], "max_tokens": ask.output_tokens}
    values |= {"model": model, "id": ask.name}

    def value_of(name: str) -> Any:
        return last.texts[0] if name == "prompt" else ask.batch or last.texts if name == "prompts" else values[name]

    def fill(value: Any) -> Any:
        if isinstance(value, str):
            alone = _PLACEHOLDER.fullmatch(value)
            return value_of(alone[1]) if alone else _PLACEHOLDER.sub(lambda name: _as_text(value_of(name[1])), value)
        if isinstance(value, dict):
            return {name: fill(inner) for name, inner in value.items()}
        return list(map(fill, value)) if isinstance(value, list) else value

    return fill(template)


def fields_of(ask: Ask, stream: bool) -> Fields:
    return ask.fields


class TemplateReply(Reply):
    __slots__ = ("_last", "_paths")
    may_be_lines = True

    def __init__(self, paths: ReplyPaths) -> None:
        super().__init__()
        self._paths, self._last = paths, b""

    def read_event(self, data: bytes, at: int) -> None:
        paths, name = self._paths, self._event_name.decode(errors="replace")
        document: Any = data.decode(errors="replace")
        if document == "[DONE]" or (paths.done and paths.done.holds(document, name) and not data.startswith(b"{")):
            self.finish_reason, self.end_marked = "done", True
            return
        try:
            parsed = json.loads(document)
            document = parsed if isinstance(parsed, dict | list | str) else document  # " 4" is a token, not a number
        except (ValueError, RecursionError):
            if self._is_lines or not self._is_stream:
                raise ReplyError(Failure.MALFORMED, f"the reply is not valid JSON: {excerpt(data)}") from None
        self._last = data or self._last
        self._read_document(document, name, at)

    def read_whole(self, data: bytes) -> None:
        self.read_event(data, 0)
        self._check_end()

    def _read_bare_event(self, at: int) -> None:
        self.read_event(b"", at)

    def _read_document(self, document: Any, name: str, at: int) -> None:
        paths = self._paths
        if (paths.error or ReplyPath(("error",))).holds(document, name):
            raise stream_error(self._last)
        if paths.when is None or paths.when.holds(document, name):
            found = paths.text.find(document)
            self.take_output(at, "".join(_as_text(value) for value in found if value not in ([], {})))
        self.usage.input = _count(paths.input_tokens, document) or self.usage.input
        self.usage.output = _count(paths.output_tokens, document) or self.usage.output
        if paths.done and paths.done.holds(document, name):
            self.finish_reason = "done"

    def _check_end(self) -> None:
        if self._paths.done and not self.finish_reason:
            raise ReplyError(Failure.CUT, f"the reply ended before {self._paths.done} (--reply-done)")
        if not self.characters:
            keys = ", ".join(dict.fromkeys(re.findall(r'"([\w-]{1,40})"\s*:', excerpt(self._last)))) or "none"
            raise ReplyError(Failure.EMPTY, f"nothing is at {self._paths.text} (--reply-text); the keys are {keys}")


def _count(path: ReplyPath | None, document: Any) -> int | None:
    counts = [value for value in path.find(document) if type(value) in (int, float)] if path else []
    return int(sum(counts)) if counts and all(0 <= count < 2**30 for count in counts) else None
