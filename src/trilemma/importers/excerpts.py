"""Copies of other tools' results that hold only what an importer reads.

Those files may also hold prompts, answers, headers and a server's command line, with its keys. A list of what to
leave out would miss some, so the importer is run on documents that remember which of their keys it asked for.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trilemma.errors import InputError
from trilemma.importers.imported import failure_words
from trilemma.importers.reading import LIMITS, runs_in
from trilemma.net.url import Url
from trilemma.tables.documents import DEEPEST, depth_of, documents
from trilemma.tables.files import TextFile

_URL_KEYS = ("url", "urls", "target", "backend_target")
_MESSAGE_KEYS = ("errors", "error", "error_msg", "message")


class _Watched(dict[str, Any]):
    """`read` are the keys whose values were asked for, and `seen` those that were only looked for."""

    def __init__(self, items: dict[str, Any]) -> None:
        super().__init__(items)
        self.read: set[str] = set()
        self.seen: set[object] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)

    def __contains__(self, key: object) -> bool:
        self.seen.add(key)
        return super().__contains__(key)


def excerpt_of(path: Path) -> Iterator[bytes]:
    """The file as JSON Lines that give the same runs."""
    file = TextFile(path, LIMITS)
    rows = []
    for line, document in documents(file):
        if depth_of(document) > DEEPEST:
            raise file.error(line, f"it is nested more than {DEEPEST} deep")
        rows.append((line, _watched(document)))
    runs_in(file, iter(rows))
    for _, document in rows:
        yield json.dumps(_what_was_read(document), separators=(",", ":")).encode() + b"\n"


def _watched(value: Any) -> Any:
    if isinstance(value, dict):
        return _Watched({key: _watched(inner) for key, inner in value.items()})
    if isinstance(value, list):
        return [_watched(inner) for inner in value]
    return value


def _what_was_read(value: Any, key: str = "") -> Any:
    if isinstance(value, _Watched):
        kept = {
            name: _what_was_read(inner, name) if name in value.read else None
            for name, inner in value.items()
            if name in value.read or name in value.seen
        }
        if value and not kept:
            return {"omitted": None}  # an importer may test whether an object is empty
        return kept
    if isinstance(value, list):
        return [_what_was_read(inner, key) for inner in value]
    if isinstance(value, str) and key in _URL_KEYS:
        with contextlib.suppress(InputError):
            return str(Url.parse(value))  # which leaves out a key in it
        return None
    if isinstance(value, str) and value.strip() and key in _MESSAGE_KEYS:
        return failure_words(value) or "error"  # a server's message may quote a key or a prompt
    return value
