"""What every format is read into."""

import re
from pathlib import Path
from typing import NamedTuple

from trilemma.errors import InputError
from trilemma.tables.files import Limits, TextFile

LARGEST_TEXT, LARGEST_FILE = 10 * 10**6, 100 * 10**6
_LONGEST_NAME = 300
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufeff]")


class Section(NamedTuple):
    text: str
    heading: str = ""
    page: int | None = None


class Prose(NamedTuple):
    title: str
    sections: list[Section]
    note: str = ""  # what was left out


class Outline:
    """Gathers paragraphs under their headings. Without a stated title, an opening heading of level 1 is the title."""

    def __init__(self, title: str = "") -> None:
        self.title = name_from(title)
        self._sections: list[Section] = []
        self._paragraphs: list[str] = []
        self._headings: dict[int, str] = {}

    def add_heading(self, level: int, text: str) -> None:
        self._close(is_leaf=level <= max(self._headings, default=0))
        text = name_from(text)
        if level == 1 and not (self.title or self._headings):
            self.title = text
        self._headings = {own: name for own, name in self._headings.items() if own < level} | {level: text}

    def add_paragraph(self, text: str) -> None:
        if text.strip():
            self._paragraphs.append(text.strip("\n").rstrip())

    def finished(self) -> Prose:
        self._close(is_leaf=True)
        return Prose(self.title, self._sections)

    def _close(self, *, is_leaf: bool) -> None:
        """A heading with nothing under it is its own text, or else it could not be found."""
        text = "\n\n".join(self._paragraphs) or is_leaf * next(reversed(self._headings.values()), "")
        if text:
            heading = " > ".join(name for name in self._headings.values() if name and name != self.title)
            self._sections.append(Section(cleaned(text), heading))
        self._paragraphs = []


def cleaned(text: str) -> str:
    """Without the characters that act on a terminal, or that UTF-8 cannot hold."""
    return _NOT_TEXT.sub(" ", _COLOUR.sub("", text).replace("\r\n", "\n").replace("\r", "\n"))


def name_from(text: str) -> str:
    return " ".join(cleaned(text[: 10 * _LONGEST_NAME]).split())[:_LONGEST_NAME]


def text_of(file: Path, largest: int = LARGEST_TEXT) -> str:
    text = "".join(TextFile(file, Limits(largest, largest, 1)).chunks())
    if "\0" in text:
        raise InputError("it is binary, not text")
    return text


def read_text(file: Path) -> Prose:
    return Prose("", [Section(cleaned(text_of(file)))])
