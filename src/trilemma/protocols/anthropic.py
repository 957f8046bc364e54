"""Anthropic's Messages API."""

from typing import Any

import msgspec

from trilemma.errors import InputError
from trilemma.protocols.failures import ReplyError, error_text, stream_error
from trilemma.protocols.reply import ANTHROPIC_FINISHES, NO_CONTENT_EVENTS, Reply, build_decoder, check_finish
from trilemma.protocols.request import (
    Fields,
    ModelRequest,
    get_function,
    join_by_role,
    merge_fields,
    message_parts,
    name_and_description,
    parse_attachment,
    parse_image,
    parse_tool_calls,
    pop_renamed,
    pop_response_format,
    split_system,
)
from trilemma.protocols.usage import TokenCount, convert_usage, first_known
from trilemma.records.record import WEB_SEARCHES, BilledIteration, Failure, sanitize_name

HEADERS = {"anthropic-version": "2023-06-01"}  # later versions refuse temperature, top_p and top_k
_TOOL_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_MAX_TITLE_LENGTH = 500
_MAX_ITERATIONS = 1000

# Requests


def build_fields(request: ModelRequest, stream: bool) -> Fields:
    """Returns the body fields of a request."""
    fields: Fields = {"stream": stream} | request.fields
    fields |= pop_renamed(fields, {"stop": "stop_sequences"})
    if "tools" in fields:
        fields["tools"] = list(map(_convert_tool, fields["tools"]))
    choice = fields.get("tool_choice")
    if isinstance(choice, str):
        fields["tool_choice"] = {"type": _TOOL_CHOICES.get(choice, choice)}
    elif function := get_function(choice):
        fields["tool_choice"] = {"type": "tool", "name": function["name"]}
    response_format = pop_response_format(fields)
    if response_format is not None:
        if "schema" not in response_format:
            raise InputError("Anthropic's API needs a schema for structured output; use json_schema")
        output_format = {"type": "json_schema", "schema": response_format["schema"]}
        fields = merge_fields(fields, {"output_config": {"format": output_format}})
    system_parts, turns = split_system(request.messages)
    if system_parts:
        fields["system"] = system_parts
    if turns:
        fields["messages"] = join_by_role(list(map(_convert_message, turns)), "content")
        if request.shared_characters:
            _mark_shared_prefix(fields["messages"][0]["content"], request.shared_characters)
    return fields


def _mark_shared_prefix(blocks: list[Fields], length: int) -> None:
    """Splits the shared prefix into a marked block, since this API caches only up to such a block."""
    text = blocks[0]["text"]
    if text[length:].strip():
        blocks.insert(1, blocks[0] | {"text": text[length:]})
    blocks[0] = {"type": "text", "text": text[:length], "cache_control": {"type": "ephemeral"}}


def _convert_tool(tool: Any) -> Any:
    function = get_function(tool)
    if function is None:
        return tool
    converted = name_and_description(function) | {"input_schema": function.get("parameters") or {"type": "object"}}
    if function.get("strict"):
        converted["strict"] = True
    return converted | _cache_control(tool)


def _convert_message(message: Fields) -> Fields:
    blocks = list(map(_convert_part, message_parts(message)))
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": blocks}
        return {"role": "user", "content": [result | _cache_control(message)]}
    for call, call_fields in zip(parse_tool_calls(message), message.get("tool_calls") or (), strict=True):
        tool_use = {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        blocks.append(tool_use | _cache_control(call_fields))
    return {"role": message["role"], "content": blocks}


def _convert_part(part: Fields) -> Fields:
    if file := parse_attachment(part):
        source: Fields = {"type": "base64", "media_type": file.media_type, "data": file.data}
        title = {"title": file.name[:_MAX_TITLE_LENGTH]} if file.name else {}
        return {"type": "document", "source": source} | title | _cache_control(part)
    image = parse_image(part)
    if image is None:
        return part
    if image.data:
        source = {"type": "base64", "media_type": image.media_type, "data": image.data}
    else:
        source = {"type": "url", "url": image.url}
    return {"type": "image", "source": source} | _cache_control(part)


def _cache_control(item: Fields) -> Fields:
    return {"cache_control": item["cache_control"]} if "cache_control" in item else {}


# Replies


class _AnthropicDetails(msgspec.Struct, gc=False):
    """A breakdown inside the usage: of the output, or of the cache writes."""

    thinking_tokens: TokenCount = None
    ephemeral_1h_input_tokens: TokenCount = None


class _AnthropicUsage(msgspec.Struct, gc=False):
    """The usage of a reply, or of one of its iterations."""

    input_tokens: TokenCount = None
    output_tokens: TokenCount = None
    cache_read_input_tokens: TokenCount = None
    cache_creation_input_tokens: TokenCount = None
    cache_creation: _AnthropicDetails | None = None
    output_tokens_details: _AnthropicDetails | None = None
    iterations: "list[_AnthropicUsage] | None" = None
    type: Any = None  # of an iteration, as is the model
    model: Any = None


class _AnthropicBlock(msgspec.Struct, gc=False):
    """A content block, or an event's delta."""

    type: Any = None
    to: Any = None
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    name: str | None = None
    input: Any = None
    stop_reason: str | None = None


class _AnthropicMessage(msgspec.Struct, gc=False):
    """A whole reply, or the start of a streamed one."""

    model: Any = None
    content: list[_AnthropicBlock] | None = None
    stop_reason: str | None = None
    usage: dict[str, Any] | None = None
    error: Any = None


class _AnthropicEvent(msgspec.Struct, gc=False):
    """Any event of a stream. Each type has only a few of these fields."""

    type: str = ""
    delta: _AnthropicBlock | None = None
    content_block: _AnthropicBlock | None = None
    message: _AnthropicMessage | str | None = None
    usage: dict[str, Any] | None = None
    error: Any = None


_decode_event = build_decoder(_AnthropicEvent)
_decode_message = build_decoder(_AnthropicMessage)
_NO_DETAILS = _AnthropicDetails()


class AnthropicReply(Reply):
    """Parses a reply of the Messages API."""

    __slots__ = ("_empty_call", "_uncached_tokens")

    def __init__(self) -> None:
        super().__init__()
        self._uncached_tokens: int | None = None
        self._empty_call: tuple[str, int] | None = None  # the name and time of a tool call with no arguments so far

    def read_event(self, data: bytes, at: int) -> None:
        """Parses one event of a stream."""
        if data.strip() in NO_CONTENT_EVENTS:
            return
        event = _decode_event(data)
        kind = event.type
        block = event.delta or event.content_block or _AnthropicBlock()
        if kind in ("content_block_delta", "content_block_start"):
            self.record_output(at, block.text or "", block.thinking or "", block.partial_json or "")
            if kind == "content_block_start":
                self._note_block(block)
            if block.name:
                self._empty_call = (block.name, at)
            elif block.partial_json:
                self._empty_call = None
        elif kind == "message_start" and isinstance(event.message, _AnthropicMessage):
            self.service_details.model = event.message.model
            self._read_usage(event.message.usage, final=False)
        elif kind in ("content_block_stop", "message_delta"):
            if self._empty_call:
                self._take_call_without_arguments(*self._empty_call)
                self._empty_call = None
            self.finish_reason = block.stop_reason or self.finish_reason
            self._read_usage(event.usage, final=True)
            check_finish(self.finish_reason, ANTHROPIC_FINISHES)
        elif kind == "message_stop":
            self.saw_end_marker = True
        elif kind == "error" or event.error:
            raise stream_error(data)

    def read_whole(self, data: bytes) -> None:
        """Parses a reply that was not streamed."""
        message = _decode_message(data)
        if message.error:
            raise stream_error(data)
        if message.content is None:
            raise ReplyError(Failure.MALFORMED, error_text(data))
        self.service_details.model = message.model
        for block in message.content:
            self._note_block(block)
            call = f"{block.name}{block.input}" if block.name else ""
            self.record_output(0, block.text or "", block.thinking or "", call)
        self.finish_reason = message.stop_reason
        self._read_usage(message.usage, final=True)
        check_finish(self.finish_reason, ANTHROPIC_FINISHES)

    def _note_block(self, block: _AnthropicBlock) -> None:
        """Notes a web search or a fallback model, since a stream that is cut short has no final usage to show them."""
        if block.type == "server_tool_use" and block.name == "web_search":
            self.service_details.count_tool(WEB_SEARCHES)
        elif block.type == "fallback" and isinstance(block.to, dict):
            self.service_details.model = block.to.get("model") or self.service_details.model

    def _read_usage(self, fields: dict[str, Any] | None, *, final: bool) -> None:
        """Updates the counts. The API's input leaves out cached tokens, and its first output count is a placeholder."""
        if fields is None:
            return
        reported = convert_usage(fields, _AnthropicUsage)
        self.service_details.note_usage(fields)
        if final and reported.iterations:
            self._note_iterations(reported.iterations)
        usage = self.usage
        cache_read = reported.cache_read_input_tokens
        used_cache = bool(cache_read or reported.cache_creation_input_tokens)
        if reported.input_tokens or (reported.input_tokens == 0 and used_cache):
            self._uncached_tokens = reported.input_tokens
        usage.cached = first_known(cache_read or None, usage.cached, cache_read)
        usage.cache_write = reported.cache_creation_input_tokens or usage.cache_write
        usage.cache_write_1h = (
            reported.cache_creation or _NO_DETAILS
        ).ephemeral_1h_input_tokens or usage.cache_write_1h
        input_tokens = (self._uncached_tokens or 0) + (usage.cached or 0) + (usage.cache_write or 0)
        usage.input = input_tokens or None
        if final:
            thinking_tokens = (reported.output_tokens_details or _NO_DETAILS).thinking_tokens
            usage.output = reported.output_tokens or usage.output
            usage.reasoning = first_known(thinking_tokens, usage.reasoning)

    def _note_iterations(self, iterations: list[_AnthropicUsage]) -> None:
        """Keeps each iteration's usage. The top-level counts omit compaction, an advisor, and a model that declined."""
        if len(iterations) > _MAX_ITERATIONS:
            raise ReplyError(Failure.TOO_LARGE, f"its usage passed the limit of {_MAX_ITERATIONS:,} iterations")
        fallback = next((entry for entry in iterations if entry.type == "fallback_message"), None)
        if fallback:
            self.service_details.model = fallback.model or self.service_details.model
            # A model that declined before any output is not billed.
            iterations = [entry for entry in iterations if entry.output_tokens or entry.type != "message"]
        elif not any(entry.type == "message" for entry in iterations):
            iterations = [*iterations, convert_usage(self.service_details.usage or {}, _AnthropicUsage)]
        if fallback or len(iterations) > 1:
            self.service_details.iterations = tuple(
                _to_iteration(entry, self.service_details.model) for entry in iterations
            )


def _to_iteration(entry: _AnthropicUsage, reply_model: Any) -> BilledIteration:
    cached = entry.cache_read_input_tokens or 0
    written = entry.cache_creation_input_tokens or 0
    is_other_model = isinstance(entry.model, str) and entry.model != reply_model
    return BilledIteration(
        model=sanitize_name(entry.model) if is_other_model else None,
        input_tokens=(entry.input_tokens or 0) + cached + written,
        output_tokens=entry.output_tokens or 0,
        cached_tokens=cached,
        cache_write_tokens=written,
        cache_write_1h_tokens=(entry.cache_creation or _NO_DETAILS).ephemeral_1h_input_tokens or 0,
    )
