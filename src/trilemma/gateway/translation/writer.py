"""Writes a chat reply as the client's own request would have had it, undoing the request's adaptation."""

from typing import Any

from trilemma.gateway.translation.adaptation import Adaptation
from trilemma.records.billing import Billing
from trilemma.wire import finishes
from trilemma.wire.chat_writer import ChatWriter
from trilemma.wire.reply import Usage


class AdaptedWriter(ChatWriter):
    """Restores the names of tools, applies stop sequences, and turns the answer tool's arguments into content."""

    def __init__(self, request_id: str, model: str, adaptation: Adaptation, *, stream: bool, wants_usage: bool) -> None:
        super().__init__(request_id, model, stream=stream, wants_usage=wants_usage)
        self._adaptation = adaptation
        self._stops = adaptation.stops
        self._stop_prefixes = {stop[:end] for stop in self._stops for end in range(1, len(stop))}
        self._longest_prefix = max(map(len, self._stop_prefixes), default=0)
        self._held = ""  # text that may be the start of a stop sequence
        self._has_stopped = False
        self._calls_seen = 0
        self._is_in_answer = False
        self._has_answered = False

    def say(self, text: str | None, field: str = "content") -> None:
        if field == "content" and self._adaptation.answer_tool:  # words around the call would spoil the JSON
            return
        if field == "content" and self._stops:
            self._say_until_stop(text or "")
        elif not self._has_stopped:
            super().say(text, field)

    def open_call(self, call_id: str | None, name: str, more: dict[str, Any] | None = None) -> None:
        self.close_call()
        self._release_held()
        self._calls_seen += 1
        if self._has_stopped or (self._adaptation.single_call and self._calls_seen > 1):
            return
        if name == self._adaptation.answer_tool:
            self._is_in_answer = True
        else:
            super().open_call(call_id, self._adaptation.tool_names.get(name, name), more)

    def add_arguments(self, piece: str | None) -> None:
        if not self._is_in_answer:
            super().add_arguments(piece)
        elif piece:
            self._has_answered = True
            super().say(piece)

    def close_call(self) -> None:
        if not self._is_in_answer:
            super().close_call()
        elif not self._has_answered:
            super().say("{}")
        self._is_in_answer = False

    def finish(self, their_reason: str | None, usage: Usage, billing: Billing | None = None) -> None:
        self._release_held()
        is_cut_later = self._has_stopped and (their_reason or "").lower() in finishes.SHORTENED
        super().finish("stop" if is_cut_later else their_reason, usage, billing)

    def _say_until_stop(self, text: str) -> None:
        if self._has_stopped:
            return
        text = self._held + text
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if starts:
            self._has_stopped = True
            self._held = ""
            super().say(text[: min(starts)])
            return
        candidates = range(max(0, len(text) - self._longest_prefix), len(text))
        held_from = next((start for start in candidates if text[start:] in self._stop_prefixes), len(text))
        self._held = text[held_from:]
        super().say(text[:held_from])

    def _release_held(self) -> None:
        super().say(self._held)
        self._held = ""
