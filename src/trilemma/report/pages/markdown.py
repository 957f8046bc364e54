"""A page as Markdown, for a pull request or a CI job's summary. It has the tables, and no charts."""

import re
from collections.abc import Iterator, Sequence

from rich.text import Text

from trilemma.report.columns import Grid
from trilemma.report.pages.page import ROWS, Light, Page, Part, Tile
from trilemma.text import printable

_MARKS = {Light.GREEN: "✅", Light.AMBER: "⚠️", Light.RED: "❌", Light.NONE: ""}
_ACTIVE = re.compile(r"[\\`*_\[\]<>|~&$!#]|:(?=[^\s\d])|(?<=www)\.|^[-+=](?![\d.])|(?<=^\d)[.)](?= )", re.IGNORECASE)


def as_markdown(page: Page) -> str:
    blocks = [
        f"## {_MARKS[page.light]} {_text(page.word)}: {_text(page.kind.lower())} of {_text(page.subject)}",
        _text(page.sentence),
    ]
    blocks += [f"**{_text(page.banner)}**"] * bool(page.banner)
    if tiles := sorted((own for own in page.tiles if not own.minor), key=lambda own: ROWS.index(own.row)):
        blocks.append(_table([["", "Figure", "Value", "Against", "Verdict", "Notes"], *map(_row, tiles)]))
    blocks += [
        f"**Next step for {_text(own.name)}** ({_text(own.cause)}): {_text(own.next_step)}"
        for own in tiles
        if own.next_step
    ]
    blocks += ["\n".join(f"- Warning: {_text(own.message)}" for own in page.warnings)] * bool(page.warnings)
    for section in page.sections:
        if parts := list(_parts(section.parts)):
            blocks += [f"### {_text(section.title)}", *parts]
    return "\n\n".join(blocks) + "\n"


def _row(tile: Tile) -> list[str]:
    notes = filter(None, (tile.span, tile.note, f"declared: {tile.declared}" * bool(tile.declared)))
    name = tile.title + f" ({tile.scope})" * bool(tile.scope)
    return [
        tile.row,
        name,
        tile.value,
        tile.against.removeprefix("Target: "),
        f"{_MARKS[tile.light]} {tile.word}",
        "; ".join(notes),
    ]


def _parts(parts: Sequence[Part]) -> Iterator[str]:
    for part in parts:
        if isinstance(part, Grid):
            rows = [[cell.plain for cell in row] for row in part.rows]
            yield _table([["", ""], *rows] if part.labelled else rows, numbers=part.right_from is not None)
        elif isinstance(part, Text) and part.plain.strip():
            yield _text(part.plain)


def _table(rows: Sequence[Sequence[str]], *, numbers: bool = False) -> str:
    header, *body = (f"| {' | '.join(map(_text, row))} |" for row in rows)
    return "\n".join([header, "|---" + ("|--:" if numbers else "|---") * (len(rows[0]) - 1) + "|", *body])


def _text(text: str) -> str:
    """No markup, link or formula. A host still acts on an escaped @name, so a joiner follows the sign."""
    marks, _, rest = text.partition(" ") if text.startswith(_MARKS[Light.AMBER]) else ("", "", text)
    return f"{marks} " * bool(marks) + _ACTIVE.sub(r"\\\g<0>", printable(rest)).replace("@", "@&#8288;")
