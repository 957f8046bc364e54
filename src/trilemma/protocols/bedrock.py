"""Amazon Bedrock's Converse API. botocore splits a stream's binary frames."""

import json
import re
import struct
from typing import Any

import msgspec

from trilemma.protocols.failures import ReplyError, error_text
from trilemma.protocols.reply import BEDROCK_FINISHES, Reply, build_decoder, check_finish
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
    plain_text,
    pop_renamed,
    pop_response_format,
    split_system,
)
from trilemma.protocols.usage import TokenCount, TokenUsage, convert_usage, read_timing_ms
from trilemma.records.record import Failure

# Requests

_SAMPLING_NAMES = {"temperature": "temperature", "top_p": "topP", "stop": "stopSequences"}
_TOOL_CHOICES = {"auto": "auto", "required": "any"}
_DOCUMENT_FORMATS = {
    "application/pdf": "pdf",
    "application/msword": "doc",
    "application/vnd.ms-excel": "xls",
    "application/vnd.openxmlformats-officedocument.wordprocessingml.document": "docx",
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": "xlsx",
}
_CACHING_MODELS = re.compile(
    r"amazon\.nova-|anthropic\.claude-(?!v\d|instant|3-(opus|sonnet|haiku)|3-5-sonnet-20240620)"
)
_MAX_DOCUMENT_NAME_LENGTH = 180


def build_fields(request: ModelRequest, stream: bool) -> Fields:
    """Returns the body fields of a request. Streaming is chosen by the route, not by the body."""
    fields = dict(request.fields)
    config = pop_renamed(fields, _SAMPLING_NAMES)
    if "top_k" in fields:
        fields = merge_fields(fields, {"top_k": None, "additionalModelRequestFields": {"top_k": fields["top_k"]}})
    tools = fields.pop("tools", None)
    choice = fields.pop("tool_choice", "auto")
    if tools and choice != "none":
        fields["toolConfig"] = _build_tool_config(tools, choice)
    response_format = pop_response_format(fields)
    if response_format is not None:
        schema_text = json.dumps(response_format.get("schema", {"type": "object"}))
        schema = name_and_description(response_format) | {"schema": schema_text}
        fields["outputConfig"] = {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": schema}}}
    system_parts, turns = split_system(request.messages)
    if system_parts:
        fields["system"] = _convert_parts(system_parts)
    if turns:
        fields["messages"] = join_by_role(list(map(_convert_message, turns)), "content")
        _name_documents(fields["messages"])
    return merge_fields(fields, {"inferenceConfig": config})


def mark_shared_prefix(body: Fields, request: ModelRequest, model: str) -> None:
    """Puts a cache point after the shared prefix. Bedrock caches only up to one, and some models refuse it."""
    if not request.shared_characters or not _CACHING_MODELS.search(model):
        return
    blocks = body["messages"][0]["content"]
    prefix = blocks[0]["text"][: request.shared_characters]
    rest = blocks[0]["text"][request.shared_characters :]
    marked: list[Fields] = [{"text": prefix}, {"cachePoint": {"type": "default"}}]
    if rest.strip():
        marked.append({"text": rest})
    blocks[:1] = marked


def _build_tool_config(tools: list[Any], choice: Any) -> Fields:
    function = get_function(choice)
    tool_choice = {"tool": {"name": function["name"]}} if function else {_TOOL_CHOICES[choice]: {}}
    entries = []
    for tool in tools:
        entries += [_convert_tool(tool), *_cache_point(tool)]
    return {"tools": entries, "toolChoice": tool_choice}


def _convert_tool(tool: Any) -> Any:
    function = get_function(tool)
    if function is None:
        return _without_cache_point(tool)
    schema = function.get("parameters") or {"type": "object"}
    return {"toolSpec": name_and_description(function) | {"inputSchema": {"json": schema}}}


def _convert_message(message: Fields) -> Fields:
    blocks = _convert_parts(message_parts(message))
    if message["role"] == "tool":
        result = {"toolResult": {"toolUseId": message["tool_call_id"], "content": blocks}}
        return {"role": "user", "content": [result, *_cache_point(message)]}
    for call, call_fields in zip(parse_tool_calls(message), message.get("tool_calls") or (), strict=True):
        blocks.append({"toolUse": {"toolUseId": call.id, "name": call.name, "input": call.arguments}})
        blocks += _cache_point(call_fields)
    return {"role": message["role"], "content": blocks}


def _convert_parts(parts: list[Fields]) -> list[Fields]:
    blocks = []
    for part in parts:
        blocks += [_convert_part(part), *_cache_point(part)]
    return blocks


def _convert_part(part: Fields) -> Fields:
    if file := parse_attachment(part):
        file_format = _DOCUMENT_FORMATS.get(file.media_type, "txt")
        return {"document": {"format": file_format, "name": file.name, "source": {"bytes": file.data}}}
    image = parse_image(part)
    if image is None:
        text = plain_text(part)
        return _without_cache_point(part) if text is None else {"text": text}
    image_format = (image.media_type or "").partition("/")[2]
    return {"image": {"format": image_format, "source": {"bytes": image.require_data("Bedrock")}}}


def _cache_point(item: Fields) -> list[Fields]:
    """Returns the block that follows a part, a call or a tool which has a `cachePoint` beside its own keys."""
    return [{"cachePoint": item["cachePoint"]}] if "cachePoint" in item and len(item) > 1 else []


def _without_cache_point(item: Fields) -> Fields:
    return {name: value for name, value in item.items() if name != "cachePoint"} or item


def _name_documents(messages: list[Fields]) -> None:
    """Gives each document a name that is unique in the request, and has only the characters that Bedrock takes."""
    names: set[str] = set()
    blocks = (block for message in messages for block in message["content"])
    documents = (block for block in blocks if "document" in block)
    for number, block in enumerate(documents, 1):
        words = re.findall(r"[A-Za-z0-9()\[\]-]+", block["document"]["name"][:_MAX_DOCUMENT_NAME_LENGTH])
        name = " ".join(words) or "document"
        if name in names:
            name = f"{name} ({number})"
        names.add(name)
        block["document"] = block["document"] | {"name": name}


# Replies


class _BedrockPiece(msgspec.Struct, gc=False, rename="camel"):
    """The reasoning or the tool call in a block."""

    text: str | None = None
    name: str | None = None
    input: Any = None
    reasoning_text: "_BedrockPiece | None" = None


class _BedrockBlock(msgspec.Struct, gc=False, rename="camel"):
    """A content block, its start, or a delta of it."""

    text: str | None = None
    reasoning_content: _BedrockPiece | None = None
    tool_use: _BedrockPiece | None = None


class _BedrockMessage(msgspec.Struct, gc=False):
    """The message of a whole reply."""

    content: list[_BedrockBlock] = []


class _BedrockOutput(msgspec.Struct, gc=False):
    """The output of a whole reply."""

    message: _BedrockMessage | None = None


class _BedrockCacheDetail(msgspec.Struct, gc=False, rename="camel"):
    """The tokens that were written to the cache with one TTL."""

    ttl: str = ""
    input_tokens: TokenCount = None


class _BedrockUsage(msgspec.Struct, gc=False, rename="camel"):
    """The token counts of a reply."""

    input_tokens: TokenCount = None
    output_tokens: TokenCount = None
    total_tokens: TokenCount = None
    cache_read_input_tokens: TokenCount = None
    cache_write_input_tokens: TokenCount = None
    cache_details: list[_BedrockCacheDetail] | None = None


class _BedrockService(msgspec.Struct, gc=False):
    """The service tier, or the latency setting, that served a reply."""

    type: Any = None
    latency: Any = None


class _BedrockRouter(msgspec.Struct, gc=False, rename="camel"):
    """The model that a prompt router chose."""

    invoked_model_id: str = ""


class _BedrockTrace(msgspec.Struct, gc=False, rename="camel"):
    """What guardrails and a prompt router did."""

    guardrail: Any = None
    prompt_router: _BedrockRouter | None = None


class _BedrockEvent(msgspec.Struct, gc=False, rename="camel"):
    """Any event, or a whole reply. Each kind has only a few of these fields."""

    delta: _BedrockBlock | None = None
    start: _BedrockBlock | None = None
    output: _BedrockOutput | None = None
    stop_reason: str | None = None
    usage: dict[str, Any] | None = None
    service_tier: _BedrockService | None = None
    performance_config: _BedrockService | None = None
    trace: _BedrockTrace | None = None
    metrics: Any = None


_decode_event = build_decoder(_BedrockEvent)


class BedrockReply(Reply):
    """Parses a reply of Converse or ConverseStream."""

    __slots__ = ("_empty_call", "_frames", "_unparsed_bytes")

    def __init__(self) -> None:
        super().__init__()
        self._frames: Any = None
        self._empty_call: tuple[str, int] | None = None  # the name and time of a tool call with no arguments so far
        self._unparsed_bytes = 0

    def feed(self, data: bytes, at: int) -> None:
        """Parses the next bytes of the body, which is AWS's binary event stream or one JSON document."""
        from botocore.eventstream import EventStreamBuffer, ParserError  # only in the `bedrock` extra

        if self._is_stream is None and data.startswith(b"\0"):  # a frame opens with its length
            self._is_stream = True
            self._frames = EventStreamBuffer()
        if self._frames is None:
            super().feed(data, at)
            return
        self._frames.add_data(data)
        self._unparsed_bytes += len(data)
        try:
            for frame in self._frames:
                self._unparsed_bytes -= frame.prelude.total_length
                self._read_frame(frame.headers, frame.payload, at)
        except (ParserError, struct.error, KeyError, UnicodeError) as error:
            raise ReplyError(Failure.MALFORMED, f"a frame of the event stream is damaged: {error}") from None

    def read_event(self, data: bytes, at: int) -> None:
        """Parses one frame's payload, or a whole reply."""
        event = _decode_event(data)
        if event.delta:
            self._read_block(event.delta, at)
        elif event.start and event.start.tool_use:
            self._empty_call = (event.start.tool_use.name or "", at)
        elif event.output and event.output.message:
            for block in event.output.message.content:
                self._read_block(block, at)
        elif self._empty_call:
            self._take_call_without_arguments(*self._empty_call)
            self._empty_call = None
        self.finish_reason = event.stop_reason or self.finish_reason
        if event.usage is not None:
            self._read_usage(convert_usage(event.usage, _BedrockUsage))
            self.service_details.note_usage(event.usage)
            self._note_service(event)
            self.timing.total = read_timing_ms(event.metrics, "latencyMs")
            self.saw_end_marker = bool(self.finish_reason)
        check_finish(self.finish_reason, BEDROCK_FINISHES)

    def read_whole(self, data: bytes) -> None:
        """Parses a reply that was not streamed."""
        self.read_event(data, 0)
        if not self.finish_reason:
            raise ReplyError(Failure.MALFORMED, f"the reply has no stop reason: {error_text(data)}")

    def _check_end(self) -> None:
        if self._unparsed_bytes:
            raise ReplyError(Failure.CUT, "the stream ended in the middle of a frame")
        super()._check_end()

    def _read_frame(self, headers: Fields, payload: bytes, at: int) -> None:
        if headers.get(":message-type") in ("exception", "error"):
            name = str(headers.get(":exception-type") or headers.get(":error-code"))
            kind = Failure.QUOTA if "throttling" in name.lower() else Failure.STREAM_ERROR
            message = headers.get(":error-message") or error_text(payload)
            raise ReplyError(kind, f"{name}: {message}", payload, name)
        self._read_json_line(payload, at)

    def _read_block(self, block: _BedrockBlock, at: int) -> None:
        reasoning = block.reasoning_content or _BedrockPiece()
        reasoning_text = (reasoning.reasoning_text or reasoning).text  # a whole reply nests it one level deeper
        tool = block.tool_use or _BedrockPiece()
        call = (tool.name or "") + str(tool.input or "")
        if call:
            self._empty_call = None
        self.record_output(at, block.text or "", reasoning_text or "", call)

    def _note_service(self, event: _BedrockEvent) -> None:
        served = self.service_details
        if event.service_tier:
            served.tier = event.service_tier.type
        if event.performance_config:
            served.speed = event.performance_config.latency
        if event.trace and event.trace.prompt_router:
            served.model = event.trace.prompt_router.invoked_model_id.rpartition("/")[2]
        if event.trace and event.trace.guardrail:
            served.count_tool("guardrail_checks")

    def _read_usage(self, reported: _BedrockUsage) -> None:
        """Sets the counts. The API leaves cached tokens out of its input."""
        cached = reported.cache_read_input_tokens
        written = reported.cache_write_input_tokens
        written_1h = sum(detail.input_tokens or 0 for detail in reported.cache_details or () if detail.ttl == "1h")
        input_tokens = (reported.input_tokens or 0) + (cached or 0) + (written or 0)
        self.usage = TokenUsage(
            input=input_tokens or None,
            output=reported.output_tokens or None,
            cached=cached,
            cache_write=written,
            cache_write_1h=written_1h or None,
        )
        if input_tokens and reported.output_tokens:
            self.usage.unexplained = max(0, (reported.total_tokens or 0) - input_tokens - reported.output_tokens)
