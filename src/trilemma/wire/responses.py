"""OpenAI's Responses API."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from trilemma.records import billing
from trilemma.records.record import LARGEST_COUNT, Failure
from trilemma.wire import finishes
from trilemma.wire.ask import Ask, Fields, calls_of, function_of, image_of, plain_text, take_format, text_of
from trilemma.wire.documents import ReplyError, decoder_of, error_text, stream_error
from trilemma.wire.openai import timing_of
from trilemma.wire.openai_usage import update_usage
from trilemma.wire.reply import Reply

LEAST_OUTPUT = 16  # OpenAI and Azure refuse a lower max_output_tokens
_TEXT = "response.output_text.delta"
_REASONING = {f"response.{kind}.delta" for kind in ("reasoning_text", "reasoning_summary_text", "reasoning")}
_CALLS = {
    f"response.{kind}.delta"
    for kind in ("refusal", "function_call_arguments", "custom_tool_call_input", "shell_call_command")
}
_PARTIAL_IMAGE = "response.image_generation_call.partial_image"
# Items that are an answer by themselves, though they hold no text.
_ANSWERING_ITEMS = (
    *("shell_call", "local_shell_call", "apply_patch_call", "computer_call", "image_generation_call"),
    "mcp_approval_request",
)
_BILLED_ITEMS = {
    "web_search_call": billing.WEB_SEARCHES,
    "file_search_call": billing.FILE_SEARCHES,
    "code_interpreter_call": billing.CODE_EXECUTIONS,
    "image_generation_call": "image_generations",
}
_FREE_ACTIONS = ("open_page", "find_in_page", "find")
_IMAGE_OUTPUT = "image_generation_output_tokens"
_COUNTED_TOOLS = (  # in `tool_usage`: the tool, our unit, and its field
    ("web_search", billing.WEB_SEARCHES, "num_requests"),
    ("image_gen", "image_generation_input_tokens", "input_tokens"),
    ("image_gen", _IMAGE_OUTPUT, "output_tokens"),
)
_ENDS = {f"response.{status}" for status in ("completed", "incomplete", "failed", "cancelled")}


def fields_of(ask: Ask, stream: bool) -> Fields:
    fields: Fields = {"stream": stream} | ask.fields
    if "tools" in fields:
        fields["tools"] = list(map(_flat, fields["tools"]))
    if "tool_choice" in fields:
        fields["tool_choice"] = _flat(fields["tool_choice"])
    if (wanted := take_format(fields)) is not None:
        fields["text"] = {"format": {"type": "json_schema" if wanted else "json_object"} | wanted}
    if "reasoning_effort" in fields:
        fields["reasoning"] = {"effort": fields.pop("reasoning_effort")}
    if ask.messages:
        fields["input"] = [item for message in ask.messages for item in _items(message)]
    return fields


def _flat(tool: Any) -> Any:
    return {"type": "function"} | function if (function := function_of(tool)) else tool


def _items(message: Fields) -> Iterator[Fields]:
    role, content = message["role"], message.get("content")
    if role == "tool":
        yield {"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": text_of(message)}
    elif content:
        parts = content if isinstance(content, str) else [_part(part, role) for part in content]
        yield {"type": "message", "role": role, "content": parts}
    for call in calls_of(message):
        yield {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": json.dumps(call.arguments)}


def _part(part: Fields, role: str) -> Fields:
    if image := image_of(part):
        detail = part["image_url"].get("detail") if isinstance(part["image_url"], dict) else None
        return {"type": "input_image", "image_url": image.url, "detail": detail or "auto"}
    if (text := plain_text(part)) is not None:
        return {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return part


class _Details(msgspec.Struct, gc=False):
    reason: str | None = None


class _Part(msgspec.Struct, gc=False):
    text: str | None = None
    refusal: str | None = None


class _Item(msgspec.Struct, gc=False):
    type: str = ""
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    name: str | None = None
    arguments: Any = None
    input: Any = None
    status: Any = None
    action: Any = None
    environment: Any = None


class _Response(msgspec.Struct, gc=False):
    status: str | None = None
    output: list[_Item] | None = None
    usage: dict[str, Any] | None = None
    tool_usage: Any = None
    model: Any = None
    service_tier: Any = None
    incomplete_details: _Details | None = None
    error: Any = None
    timings: Any = None
    metrics: Any = None


class _ItemType(msgspec.Struct, gc=False):
    type: str = ""
    status: Any = None
    action: Any = None
    environment: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    item: _ItemType | None = None
    delta: Any = None
    response: _Response | None = None
    error: Any = None
    timings: Any = None


_decode_event, _decode_response = decoder_of(_Event), decoder_of(_Response)


class ResponsesReply(Reply):
    __slots__ = ()

    def read_event(self, data: bytes, at: int) -> None:
        if data.strip() in (b"[DONE]", b""):  # some gateways add the chat API's end mark
            return
        event = _decode_event(data)
        kind, delta = event.type, event.delta if isinstance(event.delta, str) else ""
        if kind == _TEXT:
            self.take_output(at, delta)
        elif kind in _REASONING:
            self.take_output(at, reasoning=delta)
        elif kind in _CALLS:
            self.take_output(at, call=delta)
        elif kind == _PARTIAL_IMAGE:
            self.take_output(at, call="[image]")
        elif kind == "response.created" and event.response:
            self._note_service(event.response)
        elif kind == "response.output_item.done":
            if event.item and (unit := _billed_unit(event.item)):
                self.served.count_tool(unit)
            if event.item and event.item.type in _ANSWERING_ITEMS and self.first_answer_at is None:
                self.take_output(at, call=f"[{event.item.type}]")
        elif kind in _ENDS:
            response = event.response or _Response()
            response.status, response.timings = kind.removeprefix("response."), event.timings or response.timings
            self._read_final(response, data)
        elif kind in ("error", "response.error") or event.error:
            raise stream_error(data)

    def read_whole(self, data: bytes) -> None:
        response = _decode_response(data)
        if response.output is None and not response.error:
            raise ReplyError(Failure.MALFORMED, f"the reply has no output: {error_text(data)}")
        self._read_final(response, data)

    def _read_final(self, response: _Response, data: bytes) -> None:
        self._note_service(response)
        self._count_tools(response)
        if response.usage:
            update_usage(self.usage, response.usage)
            self.served.note_usage(response.usage)
        self.timing = timing_of(response.timings, response.metrics) or self.timing
        if response.error or response.status not in (None, "completed", "incomplete"):
            cause = error_text(data) if response.error else f"the response's status is {response.status}"
            raise ReplyError(Failure.STREAM_ERROR, cause, msgspec.json.encode({"error": response.error}))
        if not self.characters:  # nothing was streamed, so the final event is not a repeat
            for item in response.output or ():
                self._read_item(item)
            self.forget_times()
        self.finish_reason = (response.incomplete_details or _Details()).reason or response.status or "completed"
        self.end_marked = True
        finishes.check_finish(self.finish_reason, finishes.RESPONSES)

    def _note_service(self, response: _Response) -> None:
        served = self.served
        served.model = response.model or served.model
        served.tier = response.service_tier or served.tier

    def _count_tools(self, response: _Response) -> None:
        """The final output repeats the items that were streamed. OpenAI's own count of searches comes before both."""
        tools = Counter(filter(None, map(_billed_unit, response.output or ())))
        counts: dict[str, float] = (self.served.tools or {}) | dict(tools)
        tool_usage = response.tool_usage if isinstance(response.tool_usage, dict) else {}
        for name, unit, field in _COUNTED_TOOLS:
            count = tool_usage[name].get(field) if isinstance(tool_usage.get(name), dict) else None
            if type(count) is int and 0 <= count <= LARGEST_COUNT:
                counts[unit] = count
        if counts.get(_IMAGE_OUTPUT):
            counts.pop(_BILLED_ITEMS["image_generation_call"], None)
        self.served.tools = counts or None
        known = {name for name, _, _ in _COUNTED_TOOLS}
        if others := {name: value for name, value in tool_usage.items() if name not in known}:
            self.served.note_usage({"tool_usage": others})

    def _read_item(self, item: _Item) -> None:
        parts = [*(item.content or ()), *(item.summary or ())]
        text = "".join(part.text or part.refusal or "" for part in parts)
        if item.type == "reasoning":
            self.take_output(0, reasoning=text)
            return
        call = (item.name or "") + str(item.arguments or item.input or "")
        if not call and (item.type in _ANSWERING_ITEMS or item.type.endswith("_call")):
            call = f"[{item.type}]"
        self.take_output(0, text, call=call)


def _billed_unit(item: _Item | _ItemType) -> str | None:
    """Returns the unit in which a tool that the provider ran is billed. Opening a page that a search found is free."""
    if item.status == "failed":
        return None
    if item.type == "web_search_call" and isinstance(item.action, dict) and item.action.get("type") in _FREE_ACTIONS:
        return None
    if item.type == "shell_call" and isinstance(item.environment, dict):
        return billing.CODE_EXECUTIONS if str(item.environment.get("type")).startswith("container") else None
    return _BILLED_ITEMS.get(item.type)
