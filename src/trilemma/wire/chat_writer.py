"""Writes a reply as OpenAI's chat API does: as events, or whole."""

import time
from collections.abc import Mapping
from typing import Any

import msgspec

from trilemma.records import billing as names
from trilemma.records.billing import NO_BILLING, Billing
from trilemma.records.record import is_filtered
from trilemma.wire import finishes
from trilemma.wire.reply import Usage

_TIERS = {names.STANDARD: "default", "flex": "flex", "priority": "priority", "fast": "fast"}


class ChatWriter:
    """What is ready for the client piles up in `out`."""

    def __init__(self, request_id: str, model: str, *, stream: bool, wants_usage: bool) -> None:
        self.out: list[bytes] = []
        self.stream, self._wants_usage = stream, wants_usage
        kind = "chat.completion.chunk" if stream else "chat.completion"
        self._envelope = {"id": f"chatcmpl-{request_id}", "object": kind, "created": int(time.time()), "model": model}
        self._role: dict[str, Any] = {"role": "assistant"}
        self._texts: dict[str, list[str]] = {}
        self._calls: list[dict[str, Any]] = []
        self._is_in_call = self._has_arguments = False

    def say(self, text: str | None, field: str = "content") -> None:
        if text and self.stream:
            self._delta({field: text})
        elif text:
            self._texts.setdefault(field, []).append(text)

    def think(self, text: str | None) -> None:
        self.say(text, "reasoning_content")

    def open_call(self, call_id: str | None, name: str, more: dict[str, Any] | None = None) -> None:
        self.close_call()
        call_id = call_id or f"call_{self._envelope['id']}_{len(self._calls)}".replace("chatcmpl-", "")
        self._calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}})
        self._calls[-1] |= more or {}
        self._is_in_call, self._has_arguments = True, False
        if self.stream:
            self._delta({"tool_calls": [{"index": len(self._calls) - 1, **self._calls[-1]}]})

    def add_arguments(self, piece: str | None) -> None:
        """Those of a tool that the provider runs itself come outside any call, and are left out."""
        if not piece or not self._is_in_call:
            return
        self._has_arguments = True
        if self.stream:
            self._delta({"tool_calls": [{"index": len(self._calls) - 1, "function": {"arguments": piece}}]})
        else:
            self._calls[-1]["function"]["arguments"] += piece

    def close_call(self) -> None:
        self.add_arguments("" if self._has_arguments else "{}")
        self._is_in_call = False

    def call(self, call_id: str | None, name: str, arguments: Any, more: dict[str, Any] | None = None) -> None:
        self.open_call(call_id, name, more)
        self.add_arguments(msgspec.json.encode(arguments or {}).decode())
        self.close_call()

    def finish(self, their_reason: str | None, usage: Usage, billing: Billing | None = None) -> None:
        self.close_call()
        billing = billing or NO_BILLING
        self._envelope |= _service_tier(billing)
        reason = self._reason_for(their_reason)
        counts = _counts(usage.billed(), billing.units or {})
        if self.stream:
            self._delta({}, reason)
            if self._wants_usage and counts:
                self._event({"choices": [], **counts})
            self.out.append(b"data: [DONE]\n\n")
            return
        message = self._role | {"content": None} | {field: "".join(texts) for field, texts in self._texts.items()}
        message |= {"tool_calls": self._calls} if self._calls else {}
        choice = {"index": 0, "message": message, "finish_reason": reason}
        self.out.append(msgspec.json.encode(self._envelope | {"choices": [choice], **counts}))

    def _reason_for(self, their_reason: str | None) -> str:
        """In OpenAI's words. An unknown reason is passed on, since `stop` would call a fragment complete."""
        reason = (their_reason or "stop").lower()
        if reason in finishes.COMPLETE:
            return "tool_calls" if self._calls else "stop"
        if reason in finishes.SHORTENED:
            return "length"
        return "content_filter" if is_filtered(reason) else reason

    def _delta(self, delta: dict[str, Any], reason: str | None = None) -> None:
        self._event({"choices": [{"index": 0, "delta": self._role | delta, "finish_reason": reason}]})
        self._role = {}

    def _event(self, fields: dict[str, Any]) -> None:
        self.out.append(b"data: %b\n\n" % msgspec.json.encode(self._envelope | fields))


def _service_tier(billing: Billing) -> dict[str, str]:
    """Names the tier that served the reply, if chat has a word for it."""
    return next(({"service_tier": _TIERS[name]} for name in billing.tiers if name in _TIERS), {})


def _counts(usage: Usage, units: dict[str, float]) -> dict[str, Any]:
    """What the back end did not count is left out. Searches and writes for an hour go where proxies put them."""
    if usage.input is None:
        return {}
    output = usage.output or 0
    input_details = {
        "cached_tokens": usage.cached,
        "cache_write_tokens": usage.cache_write,
        "audio_tokens": units.get(names.INPUT_AUDIO),
        "image_tokens": units.get(names.INPUT_IMAGE),
    }
    output_details = {
        "reasoning_tokens": usage.reasoning,
        "audio_tokens": units.get(names.OUTPUT_AUDIO),
        "image_tokens": units.get(names.OUTPUT_IMAGE),
    }
    groups: dict[str, Mapping[str, float | None]] = {
        "prompt_tokens_details": input_details,
        "completion_tokens_details": output_details,
        "cache_creation": {"ephemeral_1h_input_tokens": usage.cache_write_1h},
        "server_tool_use": {"web_search_requests": units.get(names.WEB_SEARCHES)},
    }
    counts: dict[str, Any] = {"prompt_tokens": usage.input, "completion_tokens": output}
    counts["total_tokens"] = usage.input + output
    for group, fields in groups.items():
        if known := {name: count for name, count in fields.items() if count is not None}:
            counts[group] = known
    return {"usage": counts}
