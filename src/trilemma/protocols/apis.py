"""The table of APIs that can be measured, and the `template` API, by which a user describes any other service.

To add an API, write a module with a function that builds its body fields and a subclass of `Reply`, and add a row to
`APIS`.

A template is a request body with placeholders, and paths into the reply. Placeholders are filled in the parsed document
and never in its text, so a prompt cannot break out of its string.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from trilemma.errors import InputError, suggestion
from trilemma.protocols import anthropic, bedrock, gemini, ollama, openai, responses
from trilemma.protocols.failures import ReplyError, excerpt, stream_error
from trilemma.protocols.reply import Reply
from trilemma.protocols.request import Fields, ModelRequest, merge_fields, nest_value
from trilemma.records.record import Failure


class ApiSpec(NamedTuple):
    """Where an API is, how its requests are built, and what parses its replies."""

    root: str  # added before the route if the URL names no version
    route: str
    build_fields: Callable[[ModelRequest, bool], Fields]
    reply: Callable[..., Reply]
    prompt_field: str | None
    length_field: str | None  # the dotted path of the limit on output tokens
    whole_route: str | None = None  # for a reply that is not streamed, where that differs
    adapt_to_model: Callable[[Fields, ModelRequest, str], None] | None = None  # adds what only some models take

    @property
    def model_in_route(self) -> bool:
        """Whether the model is named in the URL and not in the body."""
        return "{model}" in self.route


class Dialect(msgspec.Struct, frozen=True, kw_only=True):
    """An API with the settings by which a run calls one model. It encodes requests and creates reply parsers."""

    api: str
    model: str
    stream: bool = True
    length_field: str | None = None
    extra: Fields = {}  # merged into every body, last
    template: Any = None
    paths: "ReplyPaths | None" = None  # set only for the template API

    def body(self, request: ModelRequest) -> bytes:
        """Returns the request's JSON body."""
        api = APIS[self.api]
        fields = api.build_fields(request, self.stream)
        if api.adapt_to_model:
            api.adapt_to_model(fields, request, self.model)
        if self.paths is not None:
            document = fill_template(self.template, request, self.model)
            if not isinstance(document, dict):
                return msgspec.json.encode(document)
            fields = document | fields
        elif not api.model_in_route:
            fields = {"model": self.model} | fields
        if self.length_field:
            fields = merge_fields(fields, nest_value(self.length_field, request.output_tokens))
        if self.extra:
            fields = merge_fields(fields, self.extra)
        return msgspec.json.encode(fields)

    def reply(self, batch_size: int | None = None) -> Reply:
        """Returns a new parser for one reply."""
        if self.paths is not None:
            return TemplateReply(self.paths)
        if self.api == "embeddings":
            return openai.EmbeddingsReply(batch_size)
        return APIS[self.api].reply()

    @property
    def sends_history(self) -> bool:
        """Whether a request carries the conversation's earlier messages."""
        return self.paths is None or not {"messages", "history"}.isdisjoint(find_placeholders(self.template))


# The template API's requests

PROMPT_PLACEHOLDERS = ("prompt", "prompts", "messages", "history")
PLACEHOLDERS = (*PROMPT_PLACEHOLDERS, "max_tokens", "model", "id")
_PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")


def find_placeholders(value: Any) -> Iterator[str]:
    """Yields the name of each placeholder in a parsed template."""
    if isinstance(value, str):
        yield from _PLACEHOLDER.findall(value)
    elif isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        for child in children:
            yield from find_placeholders(child)


def check_placeholders(template: Any) -> None:
    """Raises InputError if the template has an unknown placeholder."""
    for name in find_placeholders(template):
        if name not in PLACEHOLDERS:
            raise InputError(f"{{{{{name[:40]}}}}} is not a placeholder; {suggestion(name, PLACEHOLDERS)}")


def fill_template(template: Any, request: ModelRequest, model: str) -> Any:
    """Returns the template with its placeholders filled. One that is a whole string keeps its value's JSON type."""
    if isinstance(template, dict):
        return {name: fill_template(child, request, model) for name, child in template.items()}
    if isinstance(template, list):
        return [fill_template(child, request, model) for child in template]
    if not isinstance(template, str):
        return template
    if placeholder := _PLACEHOLDER.fullmatch(template):
        return _placeholder_value(placeholder[1], request, model)
    return _PLACEHOLDER.sub(lambda match: _as_text(_placeholder_value(match[1], request, model)), template)


def _placeholder_value(name: str, request: ModelRequest, model: str) -> Any:
    if name == "prompts" and request.batch:
        return request.batch
    if name in ("prompt", "prompts"):
        texts = ModelRequest(request.messages[-1:], output_tokens=0).texts
        return texts[0] if name == "prompt" else texts
    values = {
        "messages": request.messages,
        "history": request.messages[:-1],
        "max_tokens": request.output_tokens,
        "model": model,
        "id": request.name,
    }
    return values[name]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


# The template API's replies

_EVENT_NAME_PATH = ("@event",)
_MAX_REPORTED_TOKENS = 2**30


class ReplyPath(msgspec.Struct, frozen=True):
    """Keys and indexes from the top of a document. With `equals`, it is a condition on the value there."""

    steps: tuple[str, ...]
    equals: str | None = None

    @classmethod
    def parse(cls, text: str) -> "ReplyPath":
        """Parses a path such as `outputs[0].text`."""
        path = re.sub(r"\[(-?\d+|\*)\]", r".\1", text.strip().removeprefix("$")).removeprefix(".")
        steps = tuple(path.split(".")) if path else ()
        if not text.strip() or not all(steps) or "[" in path or "=" in path:
            raise InputError(f"expected a path such as answer, outputs[0].text or . for all of it, not {text[:60]!r}")
        return cls(steps)

    @classmethod
    def parse_condition(cls, text: str) -> "ReplyPath":
        """Parses `PATH` or `PATH=VALUE`."""
        path, equals, value = text.partition("=")
        return cls(cls.parse(path).steps, value.strip() if equals else None)

    def __str__(self) -> str:
        path = ".".join(self.steps) or "."
        return path if self.equals is None else f"{path}={self.equals}"

    def find(self, document: Any, event_name: str = "") -> list[Any]:
        """Returns the values at this path that are not null. The path `@event` gives the SSE event's name."""
        if self.steps == _EVENT_NAME_PATH:
            return [event_name]
        values = [document]
        for step in self.steps:
            values = [child for value in values for child in _follow_step(value, step)]
        return [value for value in values if value is not None]

    def holds(self, document: Any, event_name: str = "") -> bool:
        """Returns whether a value at this path equals `equals`, or without that, whether one is true."""
        values = self.find(document, event_name)
        return any(values) if self.equals is None else self.equals in map(_as_text, values)


class ReplyPaths(msgspec.Struct, frozen=True):
    """Where a service's replies have their text, end marker, error and token counts."""

    text: ReplyPath
    when: ReplyPath | None = None  # only events that meet this condition hold output
    done: ReplyPath | None = None
    error: ReplyPath | None = None
    input_tokens: ReplyPath | None = None
    output_tokens: ReplyPath | None = None


_DEFAULT_ERROR_PATH = ReplyPath(("error",))


class TemplateReply(Reply):
    """Parses a reply of any JSON, JSON lines or SSE service, by the user's paths."""

    __slots__ = ("_last_data", "_paths")
    allows_json_lines = True

    def __init__(self, paths: ReplyPaths) -> None:
        super().__init__()
        self._paths = paths
        self._last_data = b""

    def read_event(self, data: bytes, at: int) -> None:
        """Parses one event, which in an SSE stream may be plain text."""
        done = self._paths.done
        event_name = self._event_name.decode(errors="replace")
        document: Any = data.decode(errors="replace")
        if document == "[DONE]" or (done and done.holds(document, event_name) and not data.startswith(b"{")):
            self.finish_reason = "done"
            self.saw_end_marker = True
            return
        try:
            parsed = json.loads(document)
            if isinstance(parsed, dict | list | str):  # " 4" is a token, not a number
                document = parsed
        except (ValueError, RecursionError):
            if self._is_lines or not self._is_stream:
                raise ReplyError(Failure.MALFORMED, f"the reply is not valid JSON: {excerpt(data)}") from None
        self._last_data = data or self._last_data
        self._read_document(document, event_name, at)

    def read_whole(self, data: bytes) -> None:
        """Parses a reply that was not streamed."""
        self.read_event(data, 0)
        self._check_end()

    def _read_event_without_data(self, at: int) -> None:
        self.read_event(b"", at)

    def _read_document(self, document: Any, event_name: str, at: int) -> None:
        paths = self._paths
        if (paths.error or _DEFAULT_ERROR_PATH).holds(document, event_name):
            raise stream_error(self._last_data)
        if paths.when is None or paths.when.holds(document, event_name):
            values = paths.text.find(document)
            self.record_output(at, "".join(_as_text(value) for value in values if value not in ([], {})))
        self.usage.input = _sum_token_counts(paths.input_tokens, document) or self.usage.input
        self.usage.output = _sum_token_counts(paths.output_tokens, document) or self.usage.output
        if paths.done and paths.done.holds(document, event_name):
            self.finish_reason = "done"

    def _check_end(self) -> None:
        if self._paths.done and not self.finish_reason:
            raise ReplyError(Failure.CUT, f"the reply ended before {self._paths.done} (--reply-done)")
        if not self.characters:
            keys = dict.fromkeys(re.findall(r'"([\w-]{1,40})"\s*:', excerpt(self._last_data)))
            key_list = ", ".join(keys) or "none"
            raise ReplyError(Failure.EMPTY, f"nothing is at {self._paths.text} (--reply-text); the keys are {key_list}")


def _follow_step(value: Any, step: str) -> list[Any]:
    """Returns the children of `value` that a key, an index or `*` selects."""
    if isinstance(value, dict):
        return list(value.values()) if step == "*" else [value.get(step)]
    if not isinstance(value, list):
        return []
    if re.fullmatch(r"-?\d{1,9}", step, re.ASCII):
        index = int(step)
        return [value[index]] if -len(value) <= index < len(value) else []
    return value if step == "*" else []


def _sum_token_counts(path: ReplyPath | None, document: Any) -> int | None:
    if path is None:
        return None
    counts = [value for value in path.find(document) if type(value) in (int, float)]
    if counts and all(0 <= count < _MAX_REPORTED_TOKENS for count in counts):
        return int(sum(counts))
    return None


# The table

_CHAT = ApiSpec(
    root="/v1",
    route="/chat/completions",
    build_fields=openai.build_chat_fields,
    reply=openai.OpenAIReply,
    prompt_field="messages",
    length_field="max_tokens",
)
_GEMINI = ApiSpec(
    root="/v1beta",
    route="/models/{model}:streamGenerateContent",
    whole_route="/models/{model}:generateContent",
    build_fields=gemini.build_fields,
    adapt_to_model=gemini.sign_calls,
    reply=gemini.GeminiReply,
    prompt_field="contents",
    length_field="generationConfig.maxOutputTokens",
)
APIS = {
    "chat": _CHAT,
    "completions": ApiSpec(
        root="/v1",
        route="/completions",
        build_fields=openai.build_completion_fields,
        reply=openai.OpenAIReply,
        prompt_field="prompt",
        length_field="max_tokens",
    ),
    "responses": ApiSpec(
        root="/v1",
        route="/responses",
        build_fields=responses.build_fields,
        reply=responses.ResponsesReply,
        prompt_field="input",
        length_field="max_output_tokens",
    ),
    "embeddings": ApiSpec(
        root="/v1",
        route="/embeddings",
        build_fields=openai.build_embedding_fields,
        reply=openai.EmbeddingsReply,
        prompt_field="input",
        length_field=None,
    ),
    "anthropic": ApiSpec(
        root="/v1",
        route="/messages",
        build_fields=anthropic.build_fields,
        reply=anthropic.AnthropicReply,
        prompt_field="messages",
        length_field="max_tokens",
    ),
    "gemini": _GEMINI,
    "vertex": _GEMINI._replace(root="/v1"),
    "ollama": ApiSpec(
        root="",
        route="/api/chat",
        build_fields=ollama.build_chat_fields,
        reply=ollama.OllamaReply,
        prompt_field="messages",
        length_field="options.num_predict",
    ),
    "ollama-generate": ApiSpec(
        root="",
        route="/api/generate",
        build_fields=ollama.build_generate_fields,
        reply=ollama.OllamaReply,
        prompt_field="prompt",
        length_field="options.num_predict",
    ),
    "bedrock": ApiSpec(
        root="",
        route="/model/{model}/converse-stream",
        whole_route="/model/{model}/converse",
        build_fields=bedrock.build_fields,
        adapt_to_model=bedrock.mark_shared_prefix,
        reply=bedrock.BedrockReply,
        prompt_field="messages",
        length_field="inferenceConfig.maxTokens",
    ),
    "websocket": _CHAT,  # as `trilemma serve` speaks it
    "template": ApiSpec(
        root="",
        route="",
        build_fields=lambda request, stream: request.fields,
        reply=TemplateReply,
        prompt_field=None,
        length_field=None,
    ),
}
