"""A Python function in place of a server: how it is called, and what its results mean."""

import copy
import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any

from trilemma.errors import InputError
from trilemma.records.record import Failure
from trilemma.wire import refusals
from trilemma.wire.ask import Ask, parts_of, plain_text
from trilemma.wire.documents import ReplyError
from trilemma.wire.openai import OpenAIReply

OFFERED = ("messages", "max_tokens", "model", "segment", "fields")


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


class Function:
    """Its first other parameter, if it has one, gets the prompt. Those named in OFFERED get what they name."""

    def __init__(self, function: Callable[..., Any], models: list[str | None]) -> None:
        self._function, self._models = function, models
        inner = function
        while isinstance(inner, partial):
            inner = inner.func
        self.name = getattr(inner, "__qualname__", type(inner).__qualname__)
        forms = (inner, type(inner).__call__)
        self.is_async = any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in forms)
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # some built-ins have no signature
            parameters = [inspect.Parameter("prompt", inspect.Parameter.POSITIONAL_ONLY)]
        bound = function.keywords if isinstance(function, partial) else {}
        parameters = [p for p in parameters if p.name not in bound and p.kind is not p.VAR_KEYWORD]
        self._named = [p.name for p in parameters if p.name in OFFERED and p.kind is not p.POSITIONAL_ONLY]
        self.takes_messages = "messages" in self._named
        self._has_default = {p.name for p in parameters if p.default is not p.empty}
        others = [p for p in parameters if p.name not in self._named]
        wanted = others and (others[0].default is others[0].empty or others[0].name == "prompt")
        self._prompt = others[0] if wanted else None
        if needed := [p.name for p in others[1:] if p.default is p.empty and p.kind is not p.VAR_POSITIONAL]:
            raise InputError(
                f"{self.name} needs {needed[0]}, and only a prompt and {', '.join(OFFERED)} can be passed; "
                "bind the rest with functools.partial"
            )

    def bound_to(self, ask: Ask, number: int, segment: str | None) -> Callable[[], Any]:
        offered = (ask.messages, ask.output_tokens, self._models[number], segment, ask.fields)
        values = dict(zip(OFFERED, offered, strict=True))
        named = {
            name: values[name] for name in self._named if values[name] is not None or name not in self._has_default
        }
        named |= {
            name: copy.deepcopy(named[name]) for name in ("messages", "fields") if name in named
        }  # its own to change
        if self._prompt is None:
            return partial(self._function, **named)
        texts = (plain_text(part) for message in ask.messages[-1:] for part in parts_of(message))
        prompt = ask.batch or "\n".join(filter(None, texts))
        if self._prompt.kind in (self._prompt.POSITIONAL_ONLY, self._prompt.VAR_POSITIONAL):
            return partial(self._function, prompt, **named)
        return partial(self._function, **{self._prompt.name: prompt}, **named)


def is_stream(result: Any) -> bool:
    """Some results can be iterated over and are complete all the same: collections, models and HTTP responses."""
    complete = isinstance(result, Sized) or hasattr(result, "model_dump") or hasattr(result, "status_code")
    return isinstance(result, Iterator) or (isinstance(result, Iterable) and not complete)


class FunctionReply(OpenAIReply):
    """Each item that is yielded is an output event, unless it is empty, a Usage, or an OpenAI chunk without output."""

    __slots__ = ("has_text",)

    def __init__(self) -> None:
        super().__init__()
        self.has_text = False

    def take(self, item: Any, at: int, *, whole: bool = False) -> None:
        if isinstance(item, Usage):
            for name, count in vars(item).items():
                if count is not None:
                    setattr(self.usage, name, int(count))
        elif isinstance(item, str | bytes):
            self.has_text = True
            self.take_output(at, item if isinstance(item, str) else item.decode(errors="replace"))
        elif whole and isinstance(item, tuple) and any(isinstance(inner, Usage) for inner in item):
            for inner in item:
                self.take(inner, at, whole=True)
        elif hasattr(item, "choices") and hasattr(item, "model_dump_json"):
            self.has_text = True
            self.read_event(item.model_dump_json().encode(), at)
        elif isinstance(item, dict) and ("choices" in item or list(item) == ["error"]) and any(item.values()):
            self.has_text = True
            self.read_event(json.dumps(item, default=str).encode(), at)
        elif whole and isinstance(status := getattr(item, "status_code", None), int):
            if status >= 400:
                raise ReplyError(refusals.failure_of(status), f"it returned a response with HTTP {status}")
        elif whole and "Manager" in type(item).__name__ and hasattr(item, "__enter__") | hasattr(item, "__aenter__"):
            raise ReplyError(Failure.MALFORMED, "it returned a context manager; enter that, and yield what it streams")
        elif item is not None and not whole:
            self.output_times.append(at)
            self.first_answer_at = self.first_answer_at or at
