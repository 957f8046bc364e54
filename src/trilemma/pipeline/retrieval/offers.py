"""The documents that files offer to an index. Each is only hashed here, and is read if the index lacks it."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from trilemma.errors import InputError
from trilemma.pipeline.retrieval.reading import html, markdown, pdf, rows
from trilemma.pipeline.retrieval.reading.files import File
from trilemma.pipeline.retrieval.reading.prose import LARGEST_FILE, Prose, Section, name_from, read_text
from trilemma.pipeline.retrieval.stored import Labels, digest_of

Skip = Callable[[Path, str, int | None], None]


class Offer(NamedTuple):
    file: File
    labels: Labels
    stamp: bytes
    read: Callable[[], Prose]
    line: int | None = None
    key: str = ""
    row: str = ""
    url: str = ""


def offers_of(file: File, flags: Labels, ignored: frozenset[str], skip: Skip) -> list[Offer]:
    """Raises InputError if the whole file is unreadable."""
    if file.kind == "rows":
        return _rows_of(file, flags, ignored, skip)
    stamp = _stamp_of(file, ignored)
    return [Offer(file, flags, stamp, partial(_read, file, ignored, stamp))]


def _stamp_of(file: File, ignored: frozenset[str]) -> bytes:
    try:
        if file.path.stat().st_size > LARGEST_FILE:
            raise InputError(f"it passes the limit of {LARGEST_FILE // 10**6} MB; split it")
        with file.path.open("rb") as source:
            content = hashlib.file_digest(source, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from None
    return digest_of(ascii((content, file.path.name, sorted(ignored) if file.kind == "markdown" else [])).encode())


def _read(file: File, ignored: frozenset[str], stamp: bytes) -> Prose:
    if file.kind == "markdown":
        prose = markdown.read_markdown(file.path, ignored)
    else:
        prose = {"text": read_text, "html": html.read_html, "pdf": pdf.read_pdf}[file.kind](file.path)
    if _stamp_of(file, ignored) != stamp:
        raise InputError("it changed during this run; run it again")
    return prose._replace(title=prose.title or name_from(Path(file.path.name.removesuffix(".gz")).stem))


def _rows_of(file: File, flags: Labels, ignored: frozenset[str], skip: Skip) -> list[Offer]:
    found: dict[tuple[str, str], list[Offer]] = {}
    for number, line in rows.lines_of(file.path):
        try:
            row = rows.row_of(line, flags, ignored)
        except InputError as error:
            skip(file.path, str(error), number)
            continue
        # Without an id a row is known by what it holds, so that a row added above it changes nothing.
        key = f"id:{row.id}" if row.id else digest_of(msgspec.msgpack.encode(row)).hex()
        stamp, read = (
            digest_of(msgspec.msgpack.encode((row.title, row.text))),
            partial(Prose, row.title, [Section(row.text)]),
        )
        offer = Offer(file, row.labels, stamp, read, number, key, row.id, row.url)
        found.setdefault((row.labels.tenant, key), []).append(offer)
    offers = []
    for same in found.values():
        if len({(own.stamp, own.labels, own.url) for own in same}) == 1:
            offers.append(same[0])
            continue
        for own in same:  # either may be the one that limits access
            skip(file.path, f"{len(same)} rows that differ have the id {own.row}; give each its own", own.line)
    return offers
