"""A Python function in place of a server, and how it is called."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from trilemma.errors import InputError
from trilemma.protocols.request import ModelRequest, message_parts, plain_text

OFFERED = ("messages", "max_tokens", "model", "segment", "fields")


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
        self.takes_prompt = bool(wanted) or self.takes_messages
        if needed := [p.name for p in others[1:] if p.default is p.empty and p.kind is not p.VAR_POSITIONAL]:
            raise InputError(
                f"{self.name} needs {needed[0]}, and only a prompt and {', '.join(OFFERED)} can be passed; "
                "bind the rest with functools.partial"
            )

    def bound_to(self, ask: ModelRequest, number: int, segment: str | None) -> Callable[[], Any]:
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
        texts = (plain_text(part) for message in ask.messages[-1:] for part in message_parts(message))
        prompt = ask.batch or "\n".join(filter(None, texts))
        if self._prompt.kind in (self._prompt.POSITIONAL_ONLY, self._prompt.VAR_POSITIONAL):
            return partial(self._function, prompt, **named)
        return partial(self._function, **{self._prompt.name: prompt}, **named)
