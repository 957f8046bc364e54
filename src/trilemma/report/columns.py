"""Aligned text that is never cut or wrapped, so that every figure survives a pipe or a narrow window."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from trilemma.text import printable


def columns(rows: Sequence[Sequence[Text | str]], *, right_from: int | None = None, gap: int = 2) -> list[Text]:
    cells = [[Text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        line = Text()
        for number, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - cell.cell_len)
            right = right_from is not None and number >= right_from
            line += Text.assemble(padding, cell, " " * gap) if right else Text.assemble(cell, padding, " " * gap)
        line.rstrip()
        lines.append(line)
    return lines


def heading(text: str) -> Text:
    return Text(text, "bold")


def table(names: Sequence[str], rows: Sequence[Sequence[Text | str]]) -> list[Text]:
    """Labels on the left and figures on the right. A column with nothing in it is left out."""
    kept = [number for number in range(len(names)) if any(len(row[number]) for row in rows)]
    return columns([[row[number] for number in kept] for row in (list(map(heading, names)), *rows)], right_from=1)


def labelled(facts: Iterable[tuple[str, str]]) -> list[Text]:
    return columns([[heading(name), printable(text)] for name, text in facts])


def listed(title: str, items: Sequence[str]) -> list[Text]:
    return [heading(title), *(Text(f"  {printable(item)}") for item in items)] if items else []


def paragraphs(blocks: Iterable[Sequence[Text]]) -> list[Text]:
    return [line for block in blocks if block for line in (Text(), *block)][1:]


def show(lines: Iterable[Text]) -> None:
    console = Console(soft_wrap=True)
    with console.capture() as capture:
        console.print(Text("\n").join(lines))
    print(capture.get(), end="", flush=True)
