"""A page as one HTML file. It has no script and loads nothing, and its own policy forbids both."""

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup, escape
from rich.text import Text

from trilemma.report.columns import Grid
from trilemma.report.pages.charts import Chart, Strips
from trilemma.report.pages.page import ROWS, Light, Page, Part, Verbatim
from trilemma.text import printable
from trilemma.version import __version__

_CODE = re.compile(r"`(trilemma [a-z -]+)`|(?<![\w-])(--[a-z][a-z-]+)")
_STYLES = ("red", "green", "yellow", "dim")


def as_html(page: Page, version: str = __version__) -> str:
    shown = [tile for tile in page.tiles if not tile.minor]
    rows = {
        row: sorted((own for own in shown if own.row == row), key=lambda own: list(Light).index(own.light))
        for row in ROWS
    }
    return _template().render(page=page, rows=rows if page.tiles else {}, version=version)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trilemma.report.pages"),
        autoescape=True,
        finalize=_safe,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"grouped": _grouped, "classes": _classes, "address": quote, "verbatim": _verbatim}
    environment.filters["prose"] = _prose
    environment.tests["wordy"] = lambda grid: grid.right_from is None
    return environment.get_template("page.html")


def _safe(value: Any) -> Any:
    """Control and direction characters are spelled out, so that a name cannot turn the text around it."""
    if isinstance(value, Text):
        return printable(value.plain)
    if isinstance(value, float):
        return f"{value:.5g}"
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _prose(text: str | Text) -> Markup:
    """Commands and flags are set as code, and a number stays on one line with its unit."""
    escaped = re.sub(r"(?<=\d) (?=m?s\b)", "\u00a0", str(escape(_safe(text))))
    return Markup(_CODE.sub(lambda found: f"<code>{found[1] or found[2]}</code>", escaped))


def _verbatim(text: str) -> Markup:
    lines = (" " * (len(line) - len(line.lstrip())) + printable(line) for line in text.expandtabs(4).splitlines())
    return escape("\n".join(lines))


def _classes(text: Text) -> str:
    styles = " ".join(map(str, (text.style, *(span.style for span in text.spans[:1] if not span.start)))).split()
    indented = ["indented"] * text.plain.startswith("  ")
    return " ".join([*(style for style in _STYLES if style in styles), *indented]) or "strong" * ("bold" in styles)


def _grouped(parts: Sequence[Part]) -> Iterator[tuple[str, list[Part]]]:
    """Neighbours of a kind: charts share a row, and indented lines a list."""

    def kind(part: Part) -> str:
        if isinstance(part, Text):
            return "items" if part.plain.startswith("  ") else "text"
        if isinstance(part, Grid):
            return "facts" if part.labelled else "table"
        return "figures" if isinstance(part, Chart | Strips) else "verbatim" if isinstance(part, Verbatim) else "links"

    kept = (part for part in parts if not isinstance(part, Text) or part.plain.strip())
    return ((name, list(group)) for name, group in itertools.groupby(kept, kind))
