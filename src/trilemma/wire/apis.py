"""The APIs that can be measured: where each is, what it is sent, and what reads its reply."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from trilemma.wire import (
    anthropic,
    anthropic_request,
    bedrock,
    bedrock_request,
    embeddings,
    gemini,
    gemini_request,
    ollama,
    openai,
    responses,
    template,
)
from trilemma.wire.ask import Ask, Fields, merged
from trilemma.wire.reply import Reply
from trilemma.wire.template import ReplyPaths


class Api(NamedTuple):
    """`route` follows `root`, which is added to a URL that names no version. Dotted fields are nested."""

    root: str
    route: str
    fields: Callable[[Ask, bool], Fields]
    reply: Callable[..., Reply]
    prompt_field: str | None
    length_field: str | None
    whole_route: str | None = None  # for a reply that is not streamed, where that differs
    adapt_to_model: Callable[[Fields, Ask, str], None] | None = None  # edits a body for what only some models take

    @property
    def model_in_route(self) -> bool:
        return "{model}" in self.route


_GOOGLE = Api(
    "/v1beta",
    "/models/{model}:streamGenerateContent",
    gemini_request.fields_of,
    gemini.GeminiReply,
    "contents",
    "generationConfig.maxOutputTokens",
    "/models/{model}:generateContent",
    gemini_request.sign_calls,
)
_CHAT = Api("/v1", "/chat/completions", openai.chat_fields, openai.OpenAIReply, "messages", "max_tokens")
APIS = {
    "chat": _CHAT,
    "completions": Api("/v1", "/completions", openai.completion_fields, openai.OpenAIReply, "prompt", "max_tokens"),
    "responses": Api("/v1", "/responses", responses.fields_of, responses.ResponsesReply, "input", "max_output_tokens"),
    "embeddings": Api("/v1", "/embeddings", embeddings.fields_of, embeddings.EmbeddingsReply, "input", None),
    "anthropic": Api(
        "/v1", "/messages", anthropic_request.fields_of, anthropic.AnthropicReply, "messages", "max_tokens"
    ),
    "gemini": _GOOGLE,
    "vertex": _GOOGLE._replace(root="/v1"),
    "ollama": Api("", "/api/chat", ollama.chat_fields, ollama.OllamaReply, "messages", "options.num_predict"),
    "ollama-generate": Api(
        "", "/api/generate", ollama.generate_fields, ollama.OllamaReply, "prompt", "options.num_predict"
    ),
    "bedrock": Api(
        "",
        "/model/{model}/converse-stream",
        bedrock_request.fields_of,
        bedrock.BedrockReply,
        "messages",
        "inferenceConfig.maxTokens",
        "/model/{model}/converse",
        bedrock_request.mark_prefix,
    ),
    "websocket": _CHAT,  # as `trilemma serve` speaks it
    "template": Api("", "", template.fields_of, template.TemplateReply, None, None),
}


class Dialect(msgspec.Struct, frozen=True, kw_only=True):
    """One API as one model of a run is called through it."""

    api: str
    model: str
    stream: bool = True
    length_field: str | None = None
    extra: Fields = {}
    template: Any = None
    paths: ReplyPaths | None = None

    def body(self, ask: Ask) -> bytes:
        api = APIS[self.api]
        fields = api.fields(ask, self.stream)
        if api.adapt_to_model:
            api.adapt_to_model(fields, ask, self.model)
        if self.paths is not None:
            document = template.filled(self.template, ask, self.model)
            if not isinstance(document, dict):
                return msgspec.json.encode(document)
            fields = document | fields
        elif not api.model_in_route:
            fields = {"model": self.model} | fields
        if self.length_field:
            fields = merged(fields, nested(self.length_field, ask.output_tokens))
        return msgspec.json.encode(merged(fields, self.extra) if self.extra else fields)

    def reply(self, batch_size: int | None = None) -> Reply:
        if self.paths is not None:
            return template.TemplateReply(self.paths)
        return embeddings.EmbeddingsReply(batch_size) if self.api == "embeddings" else APIS[self.api].reply()

    @property
    def sends_history(self) -> bool:
        return self.paths is None or bool({"messages", "history"} & set(template.placeholders_in(self.template)))


def nested(dotted: str, value: Any) -> Fields:
    name, dot, rest = dotted.partition(".")
    return {name: nested(rest, value) if dot else value}
