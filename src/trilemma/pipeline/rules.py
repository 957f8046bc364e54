"""The local rules. They come before every other stage, and they alone decide where text may be sent."""

import json
import time
from collections.abc import Iterable
from typing import Any

import regex

from trilemma.pipeline import settings
from trilemma.pipeline.detectors import DETECTORS, GROUPS, MEDIA
from trilemma.pipeline.hosts import BlockedError
from trilemma.pipeline.threads import QUICK
from trilemma.pipeline.turn import MEDIA_PARTS, REPLY_ROLES, Turn
from trilemma.quality.normalizing import normalized_pieces
from trilemma.quality.patterns import compile_pattern
from trilemma.wire.ask import Fields

_UNSEEN = regex.compile(r"[\p{Cf}\p{Variation_Selector}\u034f]")
_LONG_NUMBER = 10**8
_WHO_ASKS = ("user", "safety_identifier")
_MAY_BE_AN_IBAN = regex.compile(r"[A-Za-z]{2}[0-9]{2} ?[A-Za-z0-9]{4}")  # which spares most text twelve patterns


class Rules:
    def __init__(self, own: settings.Rules) -> None:
        self._redacts, self._marks, self._blocks = map(_kinds, (own.redact, own.sensitive, own.block))
        self._deadline_s, used = own.deadline_s, self._redacts | self._marks | self._blocks
        self._detectors = [
            (kind, regex.compile(detector.pattern), detector.holds)
            for kind, detectors in DETECTORS.items()
            if kind in used
            for detector in detectors
        ]
        for kind, pattern in own.patterns.items():
            self._detectors.append((kind, compile_pattern(pattern), bool))

    async def apply(self, turn: Turn) -> None:
        """To every text in the request."""
        turn.fields, turn.is_sensitive = await QUICK.run(self._applied, turn.fields)
        turn.messages = turn.fields["messages"]

    async def screened(self, turn: Turn, texts: list[str]) -> list[str]:
        """Text that a plugin or a stage adds. It is not the user's doing, so what would block is redacted."""
        scan = _Scan(self._detectors, self._redacts | self._blocks, self._deadline_s)
        clean: list[str] = await QUICK.run(scan.value, texts)
        turn.is_sensitive |= bool(scan.found & self._marks)
        return clean

    def _applied(self, fields: Fields) -> tuple[Fields, bool]:
        """What a model or a tool once said, or the user's own id, must not block or mark a chat for good."""
        asked, replied, named = (
            _Scan(self._detectors, self._redacts | more, self._deadline_s)
            for more in (set(), self._blocks, self._blocks | self._marks)
        )
        clean = {
            name: own if name in ("messages", "model") else (named if name in _WHO_ASKS else asked).value(own)
            for name, own in fields.items()
        }
        clean["messages"] = [
            (replied if own["role"] in REPLY_ROLES else asked).message(own) for own in fields["messages"]
        ]
        if blocked := asked.found & self._blocks:
            raise BlockedError(min(blocked))
        return clean, bool((asked.found | replied.found) & self._marks)


class _Scan:
    def __init__(self, detectors: list[tuple[str, Any, Any]], redacts: set[str], deadline_s: float) -> None:
        self._detectors, self._redacts, self._until_s = detectors, redacts, time.monotonic() + deadline_s
        self.found = set[str]()

    def value(self, value: Any, *, in_arguments: bool = False) -> Any:
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, list):
            return [self.value(own, in_arguments=in_arguments) for own in value]
        if isinstance(value, dict):
            return {self._text(name): self._entry(name, own, in_arguments) for name, own in value.items()}
        if in_arguments and isinstance(value, int) and value > _LONG_NUMBER:
            return value if (text := self._text(str(value))).isdecimal() else text
        return value

    def _entry(self, name: str, value: Any, in_arguments: bool) -> Any:
        """A tool call's arguments are JSON inside a text, whose escapes would hide a match."""
        if name != "arguments" or not isinstance(value, str) or in_arguments:
            return self.value(value, in_arguments=in_arguments)
        try:
            given = json.loads(value)
            clean = self.value(given, in_arguments=True)
        except (ValueError, RecursionError):
            return self._text(value)
        return value if clean == given else json.dumps(clean)

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        clean = {name: self.value(own) for name, own in message.items() if name not in ("role", "content")}
        if "content" in message:
            content = message["content"]
            clean["content"] = list(map(self._part, content)) if isinstance(content, list) else self.value(content)
        return {"role": message["role"]} | clean

    def _part(self, part: dict[str, Any]) -> Any:
        unread = {"type"}
        if (kind := part.get("type")) in MEDIA_PARTS:
            self.found.add(MEDIA)
            if MEDIA in self._redacts:
                return {"type": "text", "text": _placeholder(MEDIA)}
            unread.add(str(kind))
        return {name: own if name in unread else self.value(own) for name, own in part.items()}

    def _text(self, text: str) -> str:
        """Wide letters and invisible marks hide nothing. A text without anything to redact stays as it came."""
        plain = text if text.isascii() else self._normalized(text)
        places, may_be_iban = [], _MAY_BE_AN_IBAN.search(plain)
        for kind, pattern, holds in self._detectors:
            matches = pattern.finditer(plain, concurrent=True, timeout=self._time_left_s(), overlapped=kind == "card")
            for match in matches if kind != "iban" or may_be_iban else ():
                group = "it" if "it" in pattern.groupindex else 0
                if match[group] and holds(match[group]):
                    self.found.add(kind)
                    places += [(match.start(group), match.end(group), kind)] * (kind in self._redacts)
        return _redacted(plain, places) if places else text

    def _normalized(self, text: str) -> str:
        pieces = []
        for piece in normalized_pieces("NFKC", text):
            self._time_left_s()
            pieces.append(piece)
        return _UNSEEN.sub("", "".join(pieces), concurrent=True, timeout=self._time_left_s())

    def _time_left_s(self) -> float:
        """Raises TimeoutError once the stage's deadline has passed."""
        left_s = self._until_s - time.monotonic()
        if left_s <= 0:
            raise TimeoutError
        return left_s


def _redacted(text: str, places: list[tuple[int, int, str]]) -> str:
    parts, done = [], 0
    for start, end, kind in sorted(places, key=lambda own: (own[0], -own[1])):
        parts += [text[done:start], _placeholder(kind)] * (start >= done)
        done = max(done, end)
    return "".join([*parts, text[done:]])


def _placeholder(kind: str) -> str:
    return f"[{kind.upper()}]"


def _kinds(names: Iterable[str]) -> set[str]:
    return {kind for name in names for kind in GROUPS.get(name, (name,))}
