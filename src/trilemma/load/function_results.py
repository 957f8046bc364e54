"""What a measured function returns or yields, read as a reply."""

import json
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

from trilemma.protocols.apis import APIS
from trilemma.protocols.failures import ReplyError, status_to_failure
from trilemma.protocols.openai import OpenAIReply
from trilemma.protocols.reply import Reply
from trilemma.records.record import Failure


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Token counts, for a measured function to return or yield. Input includes cached, and output reasoning."""

    input: int | None = None
    output: int | None = None
    cached: int | None = None
    reasoning: int | None = None

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            if count is not None and not (hasattr(count, "__index__") and 0 <= count < 2**38):
                raise ValueError(f"Usage: {name} must be a whole number that is not negative, not {count!r}")
        for part, whole in ((self.cached, self.input), (self.reasoning, self.output)):
            if part is not None and whole is not None and part > whole:
                raise ValueError("Usage: input includes cached tokens, and output includes reasoning; add them in")


def is_stream(result: Any) -> bool:
    """Some results can be iterated over and are complete all the same: collections, models and HTTP responses."""
    complete = isinstance(result, Sized) or hasattr(result, "model_dump") or hasattr(result, "status_code")
    return isinstance(result, Iterator) or (isinstance(result, Iterable) and not complete)


class Results:
    """Each item that is yielded is an output event, unless it is empty, a Usage, or an API's event without output."""

    def __init__(self, *, keeps_answer: bool) -> None:
        self.reply: Reply = OpenAIReply()
        self.reply.kept = [] if keeps_answer else None
        self.has_text = False
        self._api: str | None = None

    def take(self, item: Any, at: int, *, whole: bool = False) -> None:
        if isinstance(item, str | bytes):
            self.has_text = True
            self.reply.take_output(at, item if isinstance(item, str) else item.decode(errors="replace"))
        elif isinstance(item, Usage):
            for name, count in vars(item).items():
                if count is not None:
                    setattr(self.reply.usage, name, int(count))
        elif whole and isinstance(item, tuple) and any(isinstance(inner, Usage) for inner in item):
            for inner in item:
                self.take(inner, at, whole=True)
        elif item is not None and not self._take_from_an_api(item, at, whole=whole):
            self._take_other(item, at, whole=whole)

    def _take_from_an_api(self, item: Any, at: int, *, whole: bool) -> bool:
        fields = item if isinstance(item, dict) else vars(item) if hasattr(item, "model_dump_json") else {}
        if not (api := self._api if "type" in fields and self._api else _api_of(fields)):
            return False
        if not (self._api or self.has_text):
            kept, self.reply = self.reply.kept, APIS[api].reply()
            self.reply.kept = kept
        self._api, self.has_text = self._api or api, True
        data = (
            json.dumps(item, default=str)
            if isinstance(item, dict)
            else item.model_dump_json(by_alias=True, warnings=False)
        )
        if whole:
            self.reply.read_whole(data.encode())
        else:
            self.reply.read_event(data.encode(), at)
        return True

    def _take_other(self, item: Any, at: int, *, whole: bool) -> None:
        if whole and isinstance(status := getattr(item, "status_code", None), int):
            if status >= 400:
                raise ReplyError(status_to_failure(status), f"it returned a response with HTTP {status}")
        elif type(item).__name__.endswith("Manager") and (hasattr(item, "__enter__") or hasattr(item, "__aenter__")):
            raise ReplyError(Failure.MALFORMED, "it returned a context manager; enter that, and yield what it streams")
        elif isinstance(text := getattr(item, "content", None), str):  # as frameworks' messages have
            self.take(text, at)
        elif not whole:
            self.reply.output_times.append(at)
            self.reply.first_answer_at = self.reply.first_answer_at or at


def _api_of(fields: dict[str, Any]) -> str | None:
    kind = str(fields.get("type"))
    signs = {
        "chat": isinstance(fields.get("choices"), list) and all(not isinstance(c, str) for c in fields["choices"]),
        "responses": kind.startswith("response.") or fields.get("object") == "response",
        "anthropic": kind == "message_start" or (kind == "message" and "stop_reason" in fields),
        "gemini": "candidates" in fields and ("usage_metadata" in fields or "usageMetadata" in fields),
        "ollama": "done" in fields and "model" in fields,
    }
    is_error = list(fields) == ["error"] and fields["error"]
    return "chat" if is_error else next((api for api, seen in signs.items() if seen), None)
