"""Renders a document as HTML, for a notebook, as Markdown or as JUnit XML, renders rows as CSV, and writes the files.

Text from a user or a server stays text in each: it cannot become markup, a link, a mention or a spreadsheet's formula,
and control and direction characters are spelled out, so that a name cannot turn the text around it.
"""

import csv
import io
import itertools
import math
import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

import jinja2
from markupsafe import Markup, escape

from trilemma import __version__
from trilemma.errors import InputError
from trilemma.records.storage import write_atomically
from trilemma.report.document import (
    FIGURE_GROUPS,
    BarChart,
    Block,
    BulletList,
    Cell,
    CodeBlock,
    Color,
    DataTable,
    FactList,
    FileLink,
    KeyFigure,
    LineChart,
    Paragraph,
    ReportDocument,
    as_styled,
    with_next_steps,
)
from trilemma.text import printable

CsvRow = dict[str, Any]

_COMMAND_OR_FLAG = re.compile(r"`(trilemma [a-z -]+)`|(?<![\w-])(--[a-z][a-z-]+)")
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d) (?=m?s\b)")
_NEVER_REPLACED_SUFFIXES = (".json", ".jsonl", ".toml", ".gz", ".py")
_NOTEBOOK_STYLE = "width: 100%; height: 640px; border: 0; resize: vertical"
_MARKDOWN_ICONS = {Color.GREEN: "✅ ", Color.AMBER: "⚠️ ", Color.RED: "❌ ", Color.NONE: ""}
_MARKDOWN_SYNTAX = re.compile(
    r"[\\`*_\[\]<>|~&$!#]|:(?=[^\s\d])|(?<=www)\.|^[-+=](?![\d.])|(?<=^\d)[.)](?= )", re.IGNORECASE
)
_JUNIT_COUNTS = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
_FORMULA_STARTS = ("=", "+", "-", "@")


def render_html(document: ReportDocument, version: str = __version__) -> str:
    """Returns one HTML file. It has no script and loads nothing, and its own security policy forbids both."""
    tiles = {}
    if document.figures:
        worst_first = sorted(document.figures, key=lambda figure: list(Color).index(figure.color))
        for group in FIGURE_GROUPS:
            tiles[group] = [figure for figure in worst_first if figure.group == group and not figure.minor]
    return _page_template().render(document=document, tiles=tiles, version=version)


def render_notebook(document: ReportDocument) -> str:
    """Returns HTML for `_repr_html_`: the page in a frame, so that its styles stay out of the notebook's."""
    page = escape(render_html(document))
    return f'<iframe sandbox title="Trilemma report" style="{_NOTEBOOK_STYLE}" srcdoc="{page}"></iframe>'


@cache
def _page_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trilemma.report"),
        autoescape=True,
        finalize=_html_value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "by_kind": _group_by_kind,
        "classes": _html_classes,
        "code": _html_code,
        "prose": _html_prose,
        "url": quote,
        "with_next_steps": with_next_steps,
    }
    environment.tests["bar_chart"] = lambda block: isinstance(block, BarChart)
    return environment.get_template("page.html")


def _html_value(value: Any) -> Any:
    """Prepares each value that the template prints."""
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return value


def _html_prose(cell: Cell) -> Markup:
    """Sets commands and flags as code, and keeps a number on one line with its unit."""
    styled = as_styled(cell)
    text = _SPACE_BEFORE_UNIT.sub("\u00a0", str(escape(printable(styled.text))))
    prose = Markup(_COMMAND_OR_FLAG.sub(lambda match: f"<code>{match[1] or match[2]}</code>", text))
    if styled.prefix:
        return Markup('<span class="prefix">{}</span>{}').format(styled.prefix, prose)
    return prose


def _html_code(text: str) -> Markup:
    return escape("\n".join(_code_lines(text)))


def _code_lines(text: str) -> list[str]:
    """Returns the lines made safe, with their indents kept."""
    lines = text.expandtabs(4).splitlines()
    return [" " * (len(line) - len(line.lstrip())) + printable(line) for line in lines]


def _html_classes(cell: Cell) -> str:
    styled = as_styled(cell)
    classes = {styled.color: styled.color is not Color.NONE, "strong": styled.bold, "dim": styled.dim}
    return " ".join(name for name, applies in classes.items() if applies)


def _group_by_kind(blocks: Sequence[Block]) -> Iterator[tuple[str, list[Block]]]:
    """Groups neighbors of one kind, since charts share a row and links share a list."""

    def kind(block: Block) -> str:
        return "Chart" if isinstance(block, LineChart | BarChart) else type(block).__name__

    return ((name, list(group)) for name, group in itertools.groupby(blocks, kind))


def render_markdown(document: ReportDocument) -> str:
    """Returns Markdown for a pull request or a CI job's summary. It has everything but the charts."""
    title = f"{document.verdict}: {document.kind.lower()} of {document.subject}"
    parts = [f"## {_MARKDOWN_ICONS[document.color]}{_markdown_text(title)}"]
    reason = f" ({document.reason})" if document.summary else ""
    parts.append(_markdown_text(document.sentence + reason))
    if document.banner:
        parts.append(f"**{_markdown_text(document.banner)}**")

    figures = [figure for figure in document.figures if figure.target or not figure.minor]
    figures.sort(key=lambda figure: FIGURE_GROUPS.index(figure.group))
    if figures:
        header = ["", "Figure", "Value", "Against", "Verdict", "Notes"]
        parts.append(_markdown_table(header, [_markdown_figure(figure, document) for figure in figures]))
    for figure in with_next_steps(figures):
        name, cause, step = map(_markdown_text, (figure.name, figure.cause, figure.next_step))
        parts.append(f"**Next step for {name}** ({cause}): {step}")
    if document.warnings:
        parts.append(_markdown_list(f"Warning: {warning.message}" for warning in document.warnings))

    for section in document.filled_sections():
        blocks = list(itertools.chain.from_iterable(map(_markdown_block, section.blocks)))
        if blocks:
            parts += filter(None, (f"### {_markdown_text(section.title)}", _markdown_text(section.lead), *blocks))
    return "\n\n".join(parts) + "\n"


def _markdown_figure(figure: KeyFigure, document: ReportDocument) -> list[str]:
    return [
        figure.group,
        _markdown_text(figure.full_title),
        _markdown_text(figure.value),
        _markdown_text(figure.compared_to.removeprefix("Target: ")),
        _MARKDOWN_ICONS[figure.color] + _markdown_text(figure.verdict),
        _markdown_text("; ".join(_figure_notes(figure, document))),
    ]


def _figure_notes(figure: KeyFigure, document: ReportDocument) -> list[str]:
    if figure.interval:
        return [f"{document.interval_name}: {figure.interval}", *figure.remarks]
    return figure.remarks


def _markdown_block(block: Block) -> Iterator[str]:
    if isinstance(block, BulletList | CodeBlock) and block.title:
        yield f"**{_markdown_text(block.title)}**"
    match block:
        case Paragraph():
            yield _markdown_text(block.text)
        case BulletList():
            yield _markdown_list(block.items)
        case FactList():
            yield _markdown_table(
                ["", ""], [[_markdown_text(row.name), _markdown_text(row.value)] for row in block.rows]
            )
        case DataTable():
            table = block.trimmed()
            rows = [list(map(_markdown_text, row)) for row in table.rows]
            yield _markdown_table(list(map(_markdown_text, table.header)), rows, numeric=table.numeric)
            yield from (_markdown_text(note.text) for note in table.notes)
        case CodeBlock():
            longest_run = max(map(len, re.findall("`+", block.text)), default=0)
            fence = "`" * max(3, longest_run + 1)
            yield "\n".join([fence, *_code_lines(block.text), fence])
        case FileLink():
            yield _markdown_text(f"{block.text}: {block.path}")


def _markdown_list(items: Iterable[str]) -> str:
    return "\n".join(f"- {_markdown_text(item)}" for item in items)


def _markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, numeric: bool = False) -> str:
    """Lays out cells that are escaped already."""
    alignments = ["--:" if numeric and heading else "---" for heading in header[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---", *alignments], *rows))


def _markdown_text(cell: Cell) -> str:
    """Escapes markup, links and formulas. A host still acts on an escaped @name, so a word joiner follows the sign."""
    styled = as_styled(cell)
    prefix = styled.prefix.replace(">", "\\>").replace(" ", "&nbsp;")
    return prefix + _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(styled.text)).replace("@", "@&#8288;")


def render_junit(document: ReportDocument) -> str:
    """Returns JUnit XML with a test case for each judged figure. A miss fails, and an undecided one is skipped."""
    root = ElementTree.Element("testsuites")
    suite_name = printable(f"trilemma {document.kind.lower()}: {document.subject}")
    suite = ElementTree.SubElement(root, "testsuite", name=suite_name)
    has_result = ElementTree.SubElement(suite, "testcase", classname="trilemma", name="has a result")
    if document.error:
        ElementTree.SubElement(has_result, "error", message=printable(document.error))
    for figure in document.figures:
        if figure.judged:
            suite.append(_junit_case(figure, document))

    notes = [f"{document.verdict}: {document.reason}", document.summary, document.banner]
    notes += [f"warning: {warning.message}" for warning in document.warnings]
    ElementTree.SubElement(suite, "system-out").text = "\n".join(map(printable, filter(None, notes)))
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in _JUNIT_COUNTS.items()}
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _junit_case(figure: KeyFigure, document: ReportDocument) -> ElementTree.Element:
    case = ElementTree.Element("testcase", classname=f"trilemma.{figure.group.lower()}", name=printable(figure.name))
    facts = [f"{figure.verdict}: {figure.value}", figure.compared_to, *_figure_notes(figure, document)]
    message = printable("; ".join(filter(None, facts)))
    if figure.color is Color.RED:
        ElementTree.SubElement(case, "failure", message=message).text = printable(figure.next_step or message)
    elif figure.undecided:
        ElementTree.SubElement(case, "skipped", message=message)
    else:
        ElementTree.SubElement(case, "system-out").text = message
    return case


def render_csv(rows: Sequence[Mapping[str, Any]]) -> Iterator[bytes]:
    """Yields a CSV file with a column for every key of any row. What is unknown is blank."""
    header = list(dict.fromkeys(name for row in rows for name in row))
    return render_csv_batches(header, [[[row.get(name) for name in header] for row in rows]])


def render_csv_batches(header: Sequence[str], batches: Iterable[Iterable[Sequence[Any]]]) -> Iterator[bytes]:
    """Yields the header and then each batch of rows, so that a large file is never in memory whole."""
    for rows in itertools.chain([[header]], batches):
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(_csv_value, row) for row in rows)
        yield text.getvalue().encode()


def _csv_value(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.12g}" if math.isfinite(value) else ""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    # Where a spreadsheet splits lists at semicolons, a formula could start in the middle of a text.
    parts = printable(value).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_FORMULA_STARTS) else part for part in parts)


def write_report_file(path: Path, content: Iterable[bytes]) -> None:
    """Writes a file whole or not at all, in a folder that is made if need be. A link is followed, and not replaced."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    write_atomically(Path(os.path.realpath(path)), content)


def find_path_problem(path: Path, taken: Container[str] = ()) -> str | None:
    """Returns why a report cannot be written to a path, if it cannot. `taken` has real paths that are in use."""
    try:
        if os.path.realpath(path) in taken:
            return "is also an input or another output of this command"
        if path.exists() and not path.is_file():
            return "is a folder or a device"
        if path.exists() and path.suffix.lower() in _NEVER_REPLACED_SUFFIXES:
            return "exists, and is no report"
        folder = next(parent for parent in path.absolute().parents if parent.exists())
    except OSError as error:
        return f"cannot be written ({error.strerror})"
    return None if folder.is_dir() and os.access(folder, os.W_OK) else f"cannot be written in {folder}"
