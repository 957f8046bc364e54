"""The APIs that can be measured, and the request body that each takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from trilemma.wire import openai
from trilemma.wire.reply import Reply


class Api(NamedTuple):
    route: str
    prompt_fields: Callable[[str], dict[str, Any]]
    stream_fields: Callable[[bool], dict[str, Any]]
    reply: Callable[[], Reply]


APIS = {
    "chat": Api("/chat/completions", openai.chat_prompt, openai.stream_fields, openai.OpenAIReply),
    "completions": Api("/completions", openai.completion_prompt, openai.stream_fields, openai.OpenAIReply),
}


class BodyTemplate(msgspec.Struct, frozen=True, kw_only=True):
    api: str
    model: str
    stream: bool = True
    length_field: str = "max_tokens"
    extra: dict[str, Any] = {}

    def body(self, prompt: str, output_tokens: int) -> bytes:
        api = APIS[self.api]
        fields = {"model": self.model, self.length_field: output_tokens, **api.stream_fields(self.stream)}
        for name, value in self.extra.items():
            ours = fields.pop(name, None)
            if value is not None:  # null takes out a field that a strict server refuses
                fields[name] = ours | value if isinstance(ours, dict) and isinstance(value, dict) else value
        return msgspec.json.encode(fields | api.prompt_fields(prompt))
