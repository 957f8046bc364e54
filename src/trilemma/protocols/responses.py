"""OpenAI's Responses API."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from trilemma.protocols.failures import ReplyError, error_text, stream_error
from trilemma.protocols.openai import parse_timing
from trilemma.protocols.reply import NO_CONTENT_EVENTS, RESPONSES_FINISHES, Reply, build_decoder, check_finish
from trilemma.protocols.request import (
    Fields,
    ModelRequest,
    get_function,
    message_text,
    parse_image,
    parse_tool_calls,
    plain_text,
    pop_response_format,
)
from trilemma.protocols.usage import update_openai_usage
from trilemma.records.record import CODE_EXECUTIONS, FILE_SEARCHES, MAX_COUNT, WEB_SEARCHES, Failure

MIN_OUTPUT_TOKENS = 16  # OpenAI and Azure refuse a lower max_output_tokens

# Requests


def build_fields(request: ModelRequest, stream: bool) -> Fields:
    """Returns the body fields of a request."""
    fields: Fields = {"stream": stream} | request.fields
    if "tools" in fields:
        fields["tools"] = list(map(_flatten_function, fields["tools"]))
    if "tool_choice" in fields:
        fields["tool_choice"] = _flatten_function(fields["tool_choice"])
    response_format = pop_response_format(fields)
    if response_format is not None:
        format_type = "json_schema" if response_format else "json_object"
        fields["text"] = {"format": {"type": format_type} | response_format}
    if "reasoning_effort" in fields:
        fields["reasoning"] = {"effort": fields.pop("reasoning_effort")}
    if request.messages:
        fields["input"] = [item for message in request.messages for item in _convert_message(message)]
    return fields


def _flatten_function(tool: Any) -> Any:
    """Moves the fields of a chat tool's `function` up a level, where this API has them."""
    function = get_function(tool)
    return {"type": "function"} | function if function else tool


def _convert_message(message: Fields) -> Iterator[Fields]:
    """Yields a chat message as input items. Each tool call is an item of its own."""
    role = message["role"]
    content = message.get("content")
    if role == "tool":
        yield {"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": message_text(message)}
    elif content:
        parts = content if isinstance(content, str) else [_convert_part(part, role) for part in content]
        yield {"type": "message", "role": role, "content": parts}
    for call in parse_tool_calls(message):
        yield {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": json.dumps(call.arguments)}


def _convert_part(part: Fields, role: str) -> Fields:
    if image := parse_image(part):
        detail = part["image_url"].get("detail") if isinstance(part["image_url"], dict) else None
        return {"type": "input_image", "image_url": image.url, "detail": detail or "auto"}
    text = plain_text(part)
    if text is None:
        return part
    return {"type": "output_text" if role == "assistant" else "input_text", "text": text}


# Replies

_TEXT_EVENT = "response.output_text.delta"
_REASONING_EVENTS = {f"response.{kind}.delta" for kind in ("reasoning_text", "reasoning_summary_text", "reasoning")}
_CALL_EVENTS = {
    f"response.{kind}.delta"
    for kind in ("refusal", "function_call_arguments", "custom_tool_call_input", "shell_call_command")
}
_PARTIAL_IMAGE_EVENT = "response.image_generation_call.partial_image"
# Items that are an answer by themselves, though they hold no text.
_ANSWERING_ITEMS = (
    *("shell_call", "local_shell_call", "apply_patch_call", "computer_call", "image_generation_call"),
    "mcp_approval_request",
)
_BILLED_ITEMS = {
    "web_search_call": WEB_SEARCHES,
    "file_search_call": FILE_SEARCHES,
    "code_interpreter_call": CODE_EXECUTIONS,
    "image_generation_call": "image_generations",
}
_FREE_ACTIONS = ("open_page", "find_in_page", "find")
_IMAGE_OUTPUT = "image_generation_output_tokens"
_COUNTED_TOOLS = (  # in `tool_usage`: the tool, the billing unit, and the field that counts it
    ("web_search", WEB_SEARCHES, "num_requests"),
    ("image_gen", "image_generation_input_tokens", "input_tokens"),
    ("image_gen", _IMAGE_OUTPUT, "output_tokens"),
)
_FINAL_EVENTS = {f"response.{status}" for status in ("completed", "incomplete", "failed", "cancelled")}


class _ResponsesDetails(msgspec.Struct, gc=False):
    """Why a response is incomplete."""

    reason: str | None = None


class _ResponsesPart(msgspec.Struct, gc=False):
    """One part of an item's content or summary."""

    text: str | None = None
    refusal: str | None = None


class _ResponsesItem(msgspec.Struct, gc=False):
    """One item of a response's output."""

    type: str = ""
    content: list[_ResponsesPart] | None = None
    summary: list[_ResponsesPart] | None = None
    name: str | None = None
    arguments: Any = None
    input: Any = None
    status: Any = None
    action: Any = None
    environment: Any = None


class _ResponsesBody(msgspec.Struct, gc=False):
    """A whole response, alone or inside an event."""

    status: str | None = None
    output: list[_ResponsesItem] | None = None
    usage: dict[str, Any] | None = None
    tool_usage: Any = None
    model: Any = None
    service_tier: Any = None
    incomplete_details: _ResponsesDetails | None = None
    error: Any = None
    timings: Any = None
    metrics: Any = None


class _ResponsesItemHeader(msgspec.Struct, gc=False):
    """What billing needs of a streamed item. Its content came in deltas already."""

    type: str = ""
    status: Any = None
    action: Any = None
    environment: Any = None


class _ResponsesEvent(msgspec.Struct, gc=False):
    """Any event of a stream. Each type has only a few of these fields."""

    type: str = ""
    item: _ResponsesItemHeader | None = None
    delta: Any = None
    response: _ResponsesBody | None = None
    error: Any = None
    timings: Any = None


_decode_event = build_decoder(_ResponsesEvent)
_decode_body = build_decoder(_ResponsesBody)


class ResponsesReply(Reply):
    """Parses a reply of the Responses API."""

    __slots__ = ()

    def read_event(self, data: bytes, at: int) -> None:
        """Parses one event of a stream."""
        if data.strip() in NO_CONTENT_EVENTS:
            return
        event = _decode_event(data)
        kind = event.type
        delta = event.delta if isinstance(event.delta, str) else ""
        if kind == _TEXT_EVENT:
            self.record_output(at, delta)
        elif kind in _REASONING_EVENTS:
            self.record_output(at, reasoning=delta)
        elif kind in _CALL_EVENTS:
            self.record_output(at, call=delta)
        elif kind == _PARTIAL_IMAGE_EVENT:
            self.record_output(at, call="[image]")
        elif kind == "response.created" and event.response:
            self._note_service(event.response)
        elif kind == "response.output_item.done":
            if event.item:
                self._read_finished_item(event.item, at)
        elif kind in _FINAL_EVENTS:
            response = event.response or _ResponsesBody()
            response.status = kind.removeprefix("response.")
            response.timings = event.timings or response.timings
            self._read_final(response, data)
        elif kind in ("error", "response.error") or event.error:
            raise stream_error(data)

    def read_whole(self, data: bytes) -> None:
        """Parses a reply that was not streamed."""
        response = _decode_body(data)
        if response.output is None and not response.error:
            raise ReplyError(Failure.MALFORMED, f"the reply has no output: {error_text(data)}")
        self._read_final(response, data)

    def _read_finished_item(self, item: _ResponsesItemHeader, at: int) -> None:
        if unit := _billed_unit(item):
            self.service_details.count_tool(unit)
        if item.type in _ANSWERING_ITEMS and self.first_answer_at is None:
            self.record_output(at, call=f"[{item.type}]")

    def _read_final(self, response: _ResponsesBody, data: bytes) -> None:
        self._note_service(response)
        self._count_tools(response)
        if response.usage:
            update_openai_usage(self.usage, response.usage)
            self.service_details.note_usage(response.usage)
        self.timing = parse_timing(response.timings, response.metrics) or self.timing
        if response.error or response.status not in (None, "completed", "incomplete"):
            cause = error_text(data) if response.error else f"the response's status is {response.status}"
            raise ReplyError(Failure.STREAM_ERROR, cause, msgspec.json.encode({"error": response.error}))
        if not self.characters:  # nothing was streamed, so the final event is not a repeat
            for item in response.output or ():
                self._read_item(item)
            self.forget_times()
        details = response.incomplete_details or _ResponsesDetails()
        self.finish_reason = details.reason or response.status or "completed"
        self.saw_end_marker = True
        check_finish(self.finish_reason, RESPONSES_FINISHES)

    def _note_service(self, response: _ResponsesBody) -> None:
        served = self.service_details
        served.model = response.model or served.model
        served.tier = response.service_tier or served.tier

    def _count_tools(self, response: _ResponsesBody) -> None:
        """Counts billed tool calls. The final output overrides the streamed items, and `tool_usage` overrides both."""
        in_output = Counter(filter(None, map(_billed_unit, response.output or ())))
        counts: dict[str, float] = (self.service_details.tools or {}) | dict(in_output)
        tool_usage = response.tool_usage if isinstance(response.tool_usage, dict) else {}
        for name, unit, field in _COUNTED_TOOLS:
            count = tool_usage[name].get(field) if isinstance(tool_usage.get(name), dict) else None
            if type(count) is int and 0 <= count <= MAX_COUNT:
                counts[unit] = count
        if counts.get(_IMAGE_OUTPUT):
            counts.pop(_BILLED_ITEMS["image_generation_call"], None)
        self.service_details.tools = counts or None
        known_tools = {name for name, _, _ in _COUNTED_TOOLS}
        unknown_usage = {name: value for name, value in tool_usage.items() if name not in known_tools}
        if unknown_usage:
            self.service_details.note_usage({"tool_usage": unknown_usage})

    def _read_item(self, item: _ResponsesItem) -> None:
        parts = [*(item.content or ()), *(item.summary or ())]
        text = "".join(part.text or part.refusal or "" for part in parts)
        if item.type == "reasoning":
            self.record_output(0, reasoning=text)
            return
        call = (item.name or "") + str(item.arguments or item.input or "")
        if not call and (item.type in _ANSWERING_ITEMS or item.type.endswith("_call")):
            call = f"[{item.type}]"
        self.record_output(0, text, call=call)


def _billed_unit(item: _ResponsesItem | _ResponsesItemHeader) -> str | None:
    """Returns the unit in which a tool that the provider ran is billed. Opening a page that a search found is free."""
    if item.status == "failed":
        return None
    if item.type == "web_search_call" and isinstance(item.action, dict) and item.action.get("type") in _FREE_ACTIONS:
        return None
    if item.type == "shell_call" and isinstance(item.environment, dict):
        return CODE_EXECUTIONS if str(item.environment.get("type")).startswith("container") else None
    return _BILLED_ITEMS.get(item.type)
