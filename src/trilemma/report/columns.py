"""TEMPORARY: keeps callers of the old report API working until they use the document model."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.text import Text

from trilemma.report import terminal
from trilemma.report.document import (
    Color,
    DataTable,
    FactList,
    FactRow,
    Paragraph,
    ReportDocument,
    ReportSection,
    StyledText,
)

Piece = Any


def _cell(cell: Any) -> Any:
    if isinstance(cell, Text):
        color = next((color for color in Color if color in str(cell.style)), Color.NONE)
        return StyledText(cell.plain, color, dim=cell.style == "dim")
    return cell


def heading(text: str) -> Any:
    return Paragraph(text, bold=True)


def aside(text: str) -> Any:
    return Paragraph(text, dim=True)


def columns(rows: Sequence[Sequence[Any]]) -> list[Piece]:
    return [DataTable([cell.text for cell in rows[0]], rows[1:], numeric=False)]


def table(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[Piece]:
    return [DataTable(names, [list(map(_cell, row)) for row in rows])]


def labelled(facts: Iterable[tuple[str, Any]]) -> list[Piece]:
    return [FactList([FactRow(name, text) for name, text in facts])]


def paragraphs(blocks: Iterable[Sequence[Piece]]) -> list[Piece]:
    return [piece for block in blocks for piece in block]


def as_document(pieces: Any) -> ReportDocument:
    if isinstance(pieces, ReportDocument):
        return pieces
    blocks = [Paragraph(piece.plain) if isinstance(piece, Text) else piece for piece in pieces]
    return ReportDocument(sections=[ReportSection("", blocks)])


def lines_of(pieces: Any) -> list[Text]:
    if isinstance(pieces, list) and all(isinstance(piece, Text) for piece in pieces):
        return pieces
    return terminal._render(as_document(pieces), True, terminal.MAX_WIDTH)


def show(pieces: Any) -> None:
    terminal.print_to_stdout(as_document(pieces))
