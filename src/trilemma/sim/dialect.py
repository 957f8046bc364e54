"""The simulator's side of OpenAI's chat and completions APIs. A token is a word."""

import itertools
import time
from typing import Annotated, Any

import msgspec

from trilemma.twin.prefixes import Chain
from trilemma.twin.stored import Server
from trilemma.workload.requests import WORDS

MODEL = "trilemma-sim"
DEFAULT_OUTPUT_TOKENS = 100
DONE = b"data: [DONE]\n\n"
_BLOCK, _LONGEST_CACHED_REPLY = 16, 100_000
_Length = Annotated[int, msgspec.Meta(ge=1)] | None
_encode = msgspec.json.encode


class _Part(msgspec.Struct):
    text: str = ""


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Body(msgspec.Struct):
    model: Annotated[str, msgspec.Meta(max_length=1000)] = MODEL
    messages: list[_Message] | None = None
    prompt: str | list[int] | None = None
    max_tokens: _Length = None
    max_completion_tokens: _Length = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class Ask:
    """One request. Raises ValueError, with a message for the client, if it is not valid."""

    def __init__(self, body: bytes, number: int, server: Server, *, chat: bool) -> None:
        try:
            fields = msgspec.json.decode(body, type=_Body)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"the body is not a valid request: {error}") from None
        if not (fields.messages if chat else fields.prompt):
            raise ValueError(f"the body needs {'messages' if chat else 'a prompt'}")
        limit = fields.max_completion_tokens or fields.max_tokens
        self._words = _words_in(fields.messages or []) if chat else _words_of(fields.prompt or "")
        self.input_tokens = server.counts(len(self._words))
        self.cached_tokens: int | None = None
        self.output_tokens = limit or DEFAULT_OUTPUT_TOKENS
        self.stream = bool(fields.stream)
        self._chat, self._finish = chat, "length" if limit else "stop"
        self._wants_usage = bool(fields.stream_options and fields.stream_options.include_usage)
        kind = ("chat.completion.chunk" if self.stream else "chat.completion") if chat else "text_completion"
        self._envelope = {"id": f"sim-{number}", "object": kind, "created": int(time.time()), "model": fields.model}

    def chain(self, token_ratio: float) -> Chain:
        """Its whole blocks, each named after all that came before. The reply is in it, as it is in a later turn."""
        words = [*self._words, *(_word(n).strip() for n in range(min(self.output_tokens, _LONGEST_CACHED_REPLY)))]
        blocks = (tuple(words[at : at + _BLOCK]) for at in range(0, len(words) - _BLOCK + 1, _BLOCK))
        names = itertools.accumulate(blocks, lambda before, block: hash((before, block)), initial=0)
        return [(name, round(_BLOCK * token_ratio)) for name in itertools.islice(names, 1, None)]

    def opening(self) -> bytes:
        return self._event({"delta": {"role": "assistant", "content": ""}}) if self._chat else b""

    def token(self, position: int) -> bytes:
        word = _word(position)
        return self._event({"delta": {"content": word}} if self._chat else {"text": word})

    def closing(self) -> bytes:
        last = self._event({"delta": {}} if self._chat else {"text": ""}, self._finish)
        usage = event(_encode(self._envelope | {"choices": [], "usage": self._usage()})) if self._wants_usage else b""
        return last + usage + DONE

    def whole(self) -> bytes:
        text = "".join(map(_word, range(self.output_tokens)))
        output = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        choice = {"index": 0, **output, "finish_reason": self._finish}
        return _encode(self._envelope | {"choices": [choice], "usage": self._usage()})

    def _event(self, output: dict[str, Any], finish: str | None = None) -> bytes:
        return event(_encode(self._envelope | {"choices": [{"index": 0, **output, "finish_reason": finish}]}))

    def _usage(self) -> dict[str, Any]:
        total = self.input_tokens + self.output_tokens
        usage = {"prompt_tokens": self.input_tokens, "completion_tokens": self.output_tokens, "total_tokens": total}
        details = {"prompt_tokens_details": {"cached_tokens": self.cached_tokens}}
        return {**usage, **({} if self.cached_tokens is None else details)}


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def error(message: str, kind: str) -> bytes:
    return _encode({"error": {"message": message, "type": kind, "param": None, "code": None}})


def model_list() -> bytes:
    return _encode({"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "trilemma"}]})


def _word(position: int) -> str:
    return f" {WORDS[position * 37 % len(WORDS)]}"


def _words_in(messages: list[_Message]) -> list[str]:
    contents = (message.content or "" for message in messages)
    return " ".join(c if isinstance(c, str) else " ".join(part.text for part in c) for c in contents).split()


def _words_of(prompt: str | list[int]) -> list[str]:
    return prompt.split() if isinstance(prompt, str) else list(map(str, prompt))
