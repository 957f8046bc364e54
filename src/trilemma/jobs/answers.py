"""The answers that workers send back: held for scoring, and written to the run's folder only if the user asks."""

import contextlib
from pathlib import Path

import msgspec

from trilemma.load.messages import Answer

TEXTS = "texts.jsonl"
MOST_CHARACTERS = 500 * 10**6


class Given(msgspec.Struct, gc=False):
    """`text` is None for a request that failed, or one that there was no room for."""

    index: int
    segment: str | None
    case: int
    failed: bool
    truncated: bool
    text: str | None


class Answers:
    def __init__(self, keep_in: Path | None = None) -> None:
        self.given: list[Given] = []
        self._file = keep_in and keep_in / TEXTS
        self._texts: dict[str, str] = {}
        self._size = 0

    def take(self, answers: list[Answer]) -> None:
        for own in (answer for answer in answers if answer.case is not None):
            text = None if own.failed else self._held(own.text)
            self.given.append(Given(own.index, own.segment, own.case or 0, own.failed, own.truncated, text))
        if self._file:
            lines = [{"index": own.index, **own.place, "prompt": own.prompt, "answer": own.text} for own in answers]
            with contextlib.suppress(OSError), self._file.open("ab") as file:  # a full disk ends the run by itself
                file.write(msgspec.json.Encoder().encode_lines(lines))

    def _held(self, text: str) -> str | None:
        """Equal answers are held once."""
        if text not in self._texts and self._size + len(text) <= MOST_CHARACTERS:
            self._texts[text], self._size = text, self._size + len(text)
        return self._texts.get(text)
