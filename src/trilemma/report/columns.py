"""The pieces that every view is made of, and their layout in a terminal.

There they are aligned and never cut or wrapped, so that every figure survives a pipe or a narrow window.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from trilemma.text import printable

Cell = Text | str


@dataclass(frozen=True)
class Grid:
    """Its first row is a header, unless it is `labelled`: then each row is a name and a text."""

    rows: list[list[Text]]
    right_from: int | None = None
    gap: int = 2
    labelled: bool = False


Piece = Text | Grid


def columns(rows: Sequence[Sequence[Cell]], *, right_from: int | None = None, gap: int = 2) -> list[Piece]:
    return [Grid(_texts(rows), right_from, gap)] if rows else []


def heading(text: str) -> Text:
    return Text(text, "bold")


def aside(text: str) -> Text:
    return Text(printable(text), "dim")


def table(names: Sequence[str], rows: Sequence[Sequence[Cell]]) -> list[Piece]:
    """Labels on the left and figures on the right. A column with nothing in it is left out."""
    kept = [number for number in range(len(names)) if any(len(row[number]) for row in rows)]
    cells = [[row[number] for number in kept] for row in (list(map(heading, names)), *rows)]
    return columns(cells, right_from=1) if rows else []


def labelled(facts: Iterable[tuple[str, Cell]]) -> list[Piece]:
    rows = [[heading(name), printable(text) if isinstance(text, str) else text] for name, text in facts]
    return [Grid(_texts(rows), labelled=True)] if rows else []


def listed(title: str, items: Sequence[str]) -> list[Piece]:
    return [heading(title), *(Text(f"  {printable(item)}") for item in items)] if items else []


def paragraphs(blocks: Iterable[Sequence[Piece]]) -> list[Piece]:
    return [line for block in blocks if block for line in (Text(), *block)][1:]


def lines_of(pieces: Iterable[Piece]) -> list[Text]:
    return [line for piece in pieces for line in (_aligned(piece) if isinstance(piece, Grid) else [piece])]


def show(pieces: Iterable[Piece]) -> None:
    console = Console(soft_wrap=True)
    with console.capture() as capture:
        console.print(Text("\n").join(lines_of(pieces)))
    print(capture.get(), end="", flush=True)


def _texts(rows: Sequence[Sequence[Cell]]) -> list[list[Text]]:
    return [[Text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]


def _aligned(grid: Grid) -> Iterable[Text]:
    widths, gap = [max(cell.cell_len for cell in column) for column in zip(*grid.rows, strict=True)], " " * grid.gap
    for row in grid.rows:
        line = Text()
        for number, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - cell.cell_len)
            right = grid.right_from is not None and number >= grid.right_from
            line += Text.assemble(padding, cell, gap) if right else Text.assemble(cell, padding, gap)
        line.rstrip()
        yield line
