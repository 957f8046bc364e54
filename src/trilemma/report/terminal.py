"""Renders a document for a terminal or a pipe, and shows a command's progress there.

The short report leaves out the parts that are marked as detail, and the verbose one has everything but the charts.
Both fit the terminal's width, or 80 columns in a pipe. Sentences wrap, but a figure is never cut or broken: a table
that is too wide puts long names and remarks on lines of their own, and then repeats itself with the other columns.

Progress goes to stderr, as a live bar in a terminal, and as a plain line now and then elsewhere. A terminal that has
closed must not end the work, so errors in writing progress are ignored.
"""

import contextlib
import re
import shutil
import sys
import textwrap
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.text import Text

from trilemma.records.manifest import Notice
from trilemma.records.record import Failure, Phase, Record
from trilemma.report.document import (
    FOOTNOTE_MARK,
    Block,
    BulletList,
    Cell,
    CodeBlock,
    Color,
    DataTable,
    FactList,
    FactRow,
    FileLink,
    KeyFigure,
    Paragraph,
    ReportDocument,
    StyledText,
    TextBlock,
    as_styled,
    tabulate_targets,
    with_next_steps,
)
from trilemma.text import printable
from trilemma.units import format_ms, format_usd

if TYPE_CHECKING:
    from rich.console import Console
    from rich.live import Live
    from rich.progress import Progress as RichProgress

    from trilemma.loadgen.coordinator import RunStatus

MIN_WIDTH = 80
MAX_WIDTH = 120
VERBOSE_HINT = "Add --verbose for the rest of this report."

_GAP = "  "
_MIN_NAME_WIDTH = 8
_MAX_FACT_NAME_WIDTH = 30
_STYLES = {Color.RED: "bold red", Color.AMBER: "bold yellow", Color.GREEN: "bold green", Color.NONE: ""}
_NO_BREAK_SPACE = "\u00a0"
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(ms|s|req/s|tokens/s)\b)")


def print_to_stdout(document: ReportDocument, *, verbose: bool = True) -> None:
    """Prints the document to stdout, in color if that is a terminal. The caller prints the warnings, to stderr."""
    console = Console(soft_wrap=True)
    with console.capture() as capture:
        console.print(Text("\n").join(_render(document, verbose, terminal_width())))
    print(capture.get(), end="", flush=True)


def render_text(document: ReportDocument, *, verbose: bool = True, width: int = MIN_WIDTH) -> str:
    """Returns the document as plain text, with its warnings."""
    lines = [line.plain for line in _render(document, verbose, width)]
    if document.warnings:
        lines += ["", *wrap_warnings(document.warnings, width)]
    return "\n".join(lines)


def render_table(table: DataTable) -> str:
    """Returns one table as plain text that fits the terminal."""
    return "\n".join(line.plain for line in _render_table(table, terminal_width()))


def wrap_warnings(warnings: Iterable[Notice], width: int) -> list[str]:
    """Returns the lines of these warnings."""
    return [line for warning in warnings for line in _wrap(f"warning: {warning.message}", width, indent=_GAP)]


def has_details(document: ReportDocument) -> bool:
    """Returns whether the verbose report says more than the short one."""
    return render_text(document, verbose=False) != render_text(document, verbose=True)


def terminal_width() -> int:
    """Returns the width to fill: that of the terminal within readable bounds, or 80 in a pipe."""
    return min(max(shutil.get_terminal_size().columns, MIN_WIDTH), MAX_WIDTH)


def _wrap(text: str, width: int, *, first_indent: str = "", indent: str = "") -> list[str]:
    """Makes text safe for a terminal, and wraps it. Paths and flags stay whole, and a number stays with its unit."""
    joined = _SPACE_BEFORE_UNIT.sub(_NO_BREAK_SPACE, printable(text))
    lines = textwrap.wrap(
        joined,
        width,
        initial_indent=first_indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace(_NO_BREAK_SPACE, " ") for line in lines]


def _render(document: ReportDocument, verbose: bool, width: int) -> list[Text]:
    lines = _render_verdict(document, verbose, width)
    previous: TextBlock | None = None
    for block in _merge_fact_lists(_select_blocks(document, verbose)):
        if block_lines := _render_block(block, verbose, width):
            is_note = isinstance(block, Paragraph) and block.dim
            follows_title = isinstance(previous, Paragraph) and previous.bold
            if lines and not is_note and not follows_title:
                lines.append(Text())
            lines += block_lines
            previous = block
    return lines


def _render_verdict(document: ReportDocument, verbose: bool, width: int) -> list[Text]:
    label = printable(document.verdict).upper()
    opening = f"{label}{_GAP}" if label else ""
    wrapped = _wrap(document.reason, width, first_indent=opening, indent=_GAP) or _wrap(label, width)
    lines = [Text(line) for line in wrapped]
    if lines:
        lines[0].stylize(_STYLES[document.color] or "bold", 0, len(label) or None)
    lines += [Text(line, "bold magenta") for line in _wrap(document.banner, width)]
    if verbose:
        lines += [Text(line) for line in _wrap(document.summary, width)]
    return lines


def _select_blocks(document: ReportDocument, verbose: bool) -> Iterator[TextBlock]:
    """Yields what follows the verdict: the targets, their next steps, and the sections."""
    targets = [figure for figure in document.figures if figure.target and (verbose or not figure.detail)]
    yield tabulate_targets(targets, document.value_name, document.interval_name)
    yield BulletList("Next", [f"{figure.name}: {figure.next_step}" for figure in with_next_steps(targets)])

    for section in document.filled_sections():
        if section.detail and not verbose:
            continue
        blocks = list(_text_blocks(section.blocks, verbose))
        if blocks and section.title and (verbose or section.needs_title):
            yield Paragraph(f"== {section.title} ==" if verbose else section.title, bold=True)
        if blocks and verbose and section.lead:
            yield Paragraph(section.lead, dim=True)
        yield from blocks

    if verbose:
        others = [figure for figure in document.figures if not figure.target]
        yield BulletList("Key figures", list(map(_describe_figure, others)))


def _text_blocks(blocks: Sequence[Block], verbose: bool) -> Iterator[TextBlock]:
    for block in blocks:
        if isinstance(block, TextBlock) and (verbose or not block.detail):
            yield block


def _describe_figure(figure: KeyFigure) -> str:
    interval = f"interval {figure.interval}" if figure.interval else ""
    facts = filter(None, (figure.verdict.lower(), figure.compared_to.lower(), interval, *figure.remarks))
    return f"{figure.full_title}: {figure.value} ({'; '.join(facts)})"


def _merge_fact_lists(blocks: Iterable[TextBlock]) -> list[TextBlock]:
    """Joins lists of facts that follow each other, so that their values line up."""
    merged: list[TextBlock] = []
    for block in blocks:
        if isinstance(block, FactList) and merged and isinstance(merged[-1], FactList):
            merged[-1] = FactList([*merged[-1].rows, *block.rows])
        else:
            merged.append(block)
    return merged


def _render_block(block: TextBlock, verbose: bool, width: int) -> list[Text]:
    match block:
        case Paragraph():
            style = _style(StyledText("", bold=block.bold, dim=block.dim))
            return [Text(line, style) for line in _wrap(block.text, width)]
        case BulletList() if block.summary and not verbose:
            return _render_block(Paragraph(f"{block.title}: {block.summary}"), verbose, width)
        case BulletList():
            lines = []
            for item in block.items:
                lines += _wrap(item, width, first_indent=_GAP, indent=2 * _GAP)
            return _under_title(block.title, lines)
        case FactList():
            return _render_facts([row for row in block.rows if verbose or not row.detail], width)
        case DataTable():
            return _render_table(block.trimmed(with_details=verbose), width)
        case CodeBlock() if block.wrap:
            return _under_title(block.title, _wrap(block.text, width, first_indent=_GAP, indent=2 * _GAP))
        case CodeBlock():
            return _under_title(block.title, [_GAP + printable(line) for line in block.text.splitlines()])
        case FileLink():
            return _render_block(Paragraph(f"{block.text}: {block.path}"), verbose, width)


def _under_title(title: str, lines: Sequence[str]) -> list[Text]:
    if title and lines:
        return [Text(printable(title), "bold"), *map(Text, lines)]
    return list(map(Text, lines))


def _render_facts(rows: Sequence[FactRow], width: int) -> list[Text]:
    names = [Text(printable(row.name), "bold") for row in rows]
    name_width = min(max((name.cell_len for name in names), default=0), _MAX_FACT_NAME_WIDTH)
    lines = []
    for name, row in zip(names, rows, strict=True):
        label = name
        if name.cell_len > name_width:
            lines.append(name)
            label = Text()
        value = as_styled(row.value)
        for line in _wrap(value.text, width - name_width - len(_GAP)) or [""]:
            lines.append(_join([_pad(label, name_width), Text(line, _style(value))]))
            label = Text()
    return lines


def _render_table(table: DataTable, width: int) -> list[Text]:
    if not table.rows:
        return []
    header = [StyledText(heading, bold=True) for heading in table.header]
    grid = [list(map(_render_cell, row)) for row in (header, *table.rows)]
    remarks = [row.pop() if table.has_remarks else Text() for row in grid]
    if table.numeric:
        _align_footnote_marks(grid)
    widths = [max(cell.cell_len for cell in column) for column in zip(*grid, strict=True)]
    room_for_names = width - sum(len(_GAP) + column_width for column_width in widths[1:])
    must_split = room_for_names < min(widths[0], _MIN_NAME_WIDTH)
    widths[0] = min(widths[0], width // 2 if must_split else room_for_names)

    lines: list[Text] = []
    groups = _group_columns(widths, width)
    for columns in groups:
        if lines:
            lines.append(Text())
        for row, remark in zip(grid, remarks, strict=True):
            cells = [_pad(row[column], widths[column], right=table.numeric) for column in columns]
            lines += _render_row(row[0], widths[0], cells, remark if columns is groups[-1] else Text(), width)
    for note in table.notes:
        lines += _render_block(note, True, width)
    return lines


def _align_footnote_marks(grid: list[list[Text]]) -> None:
    """Lets the marks stand out to the right of a column, so that its digits line up."""
    for column in list(zip(*grid, strict=True))[1:]:
        if any(cell.plain.endswith(FOOTNOTE_MARK) for cell in column):
            for cell in column:
                if not cell.plain.endswith(FOOTNOTE_MARK):
                    cell.append(" ")


def _group_columns(widths: Sequence[int], width: int) -> list[list[int]]:
    """Splits the columns after the first into groups that each fit beside the first."""
    groups: list[list[int]] = [[]]
    used = widths[0]
    for column in range(1, len(widths)):
        if groups[-1] and used + len(_GAP) + widths[column] > width:
            groups.append([])
            used = widths[0]
        groups[-1].append(column)
        used += len(_GAP) + widths[column]
    return groups


def _render_row(name: Text, name_width: int, cells: list[Text], remark: Text, width: int) -> list[Text]:
    """Renders one row. A name that is too long stands above it, and a remark that is too long below it."""
    lines: list[Text] = []
    if name.cell_len > name_width:
        lines += name.divide(range(width, len(name), width))
        name = Text()
    line = _join([_pad(name, name_width), *cells, remark])
    if line.cell_len <= width:
        return [*lines, line]
    line = _join([_pad(name, name_width), *cells])
    if line.cell_len <= width:
        lines.append(line)
    else:  # one cell is a long text
        lines += map(Text, _wrap(line.plain, width, indent=2 * _GAP))
    return lines + [Text(part) for part in _wrap(remark.plain, width, first_indent=2 * _GAP, indent=2 * _GAP)]


def _render_cell(cell: Cell) -> Text:
    styled = as_styled(cell)
    return Text.assemble(styled.prefix, (printable(styled.text), _style(styled)))


def _style(styled: StyledText) -> str:
    if styled.color is not Color.NONE:
        return _STYLES[styled.color]
    if styled.bold:
        return "bold"
    return "dim" if styled.dim else ""


def _pad(cell: Text, width: int, *, right: bool = False) -> Text:
    padding = " " * (width - cell.cell_len)
    return Text.assemble(padding, cell) if right else Text.assemble(cell, padding)


def _join(cells: Sequence[Text]) -> Text:
    line = Text(_GAP).join(cells)
    line.rstrip()
    return line


_LIVE_INTERVAL_S = 0.25
_PLAIN_INTERVAL_S = 10.0
_RECENT_REQUESTS = 500
_MAX_TARGETS_NAMED = 3
_BAR_WIDTH = 60


class RunProgress:
    """The progress of a load run. Enter it, and call it with each update from the run."""

    def __init__(self) -> None:
        self._ok = 0
        self._failed = 0
        self._measured = 0
        self._warmed_up = 0
        self._recent_ms: deque[float] = deque(maxlen=_RECENT_REQUESTS)
        self._latency_name = "TTFT"
        self._last_shown_s = 0.0
        self._live: Live | None = None

    def __enter__(self) -> Self:
        if console := _open_live_console():
            from rich.live import Live

            self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()

    def __call__(self, update: "RunStatus") -> None:
        for record in update.records:
            self._count(record)
        interval_s = _LIVE_INTERVAL_S if self._live else _PLAIN_INTERVAL_S
        if update.now_s - self._last_shown_s >= interval_s:
            self._last_shown_s = update.now_s
            with contextlib.suppress(OSError):
                self._show(update)

    def _count(self, record: Record) -> None:
        if record.phase is Phase.MEASURE and not record.continues:
            self._measured += 1
        if record.phase is Phase.WARMUP and not record.continues:
            self._warmed_up += 1
        if record.error is None:
            self._ok += 1
            self._latency_name = "E2E latency" if record.ttft_ms is None else "TTFT"
            self._recent_ms.append(record.e2e_ms if record.ttft_ms is None else record.ttft_ms)
        elif record.error != Failure.CANCELLED:
            self._failed += 1

    def _show(self, update: "RunStatus") -> None:
        phase, share_done = self._describe_phase(update)
        figures = f"{self._ok:,} ok, {self._failed:,} failed, {update.in_flight:,} in flight"
        if recent_ms := sorted(self._recent_ms):
            figures += f"; recent median {self._latency_name} {format_ms(recent_ms[len(recent_ms) // 2])}"
        if update.spent_usd:
            figures += f"; {format_usd(update.spent_usd)} spent"
        if update.undecided_targets:
            figures += f"; still open: {printable(_list_first_few(update.undecided_targets))}"
        if self._live is None:
            print(f"{phase}: {figures}", file=sys.stderr, flush=True)
            return
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        bar = ProgressBar(1, share_done, width=_BAR_WIDTH)
        self._live.update(Group(Text(phase, "bold"), Text(figures), bar), refresh=True)

    def _describe_phase(self, update: "RunStatus") -> tuple[str, float]:
        """Returns what the run is doing, and the share of that which is done."""
        now_s = update.now_s
        window = update.window
        if self._warmed_up < window.warmup_requests and not self._measured:
            count = window.warmup_requests
            return f"Warming up, {self._warmed_up:,} of {count:,} requests", self._warmed_up / count
        if update.budget_s and now_s < window.warmup_s + (window.duration_s or 0.0):
            phase = "Warming up until the server is steady" if now_s < window.warmup_s else "Measuring"
            return f"{phase}, {now_s:.0f} s of at most {update.budget_s:g} s", now_s / update.budget_s
        if now_s < window.warmup_s:
            return f"Warming up, {now_s:.0f} of {window.warmup_s:g} s", now_s / window.warmup_s
        if window.duration_s is None:
            share_done = self._measured / (window.requests or 1)
            return f"Measuring, {self._measured:,} of {window.requests:,} requests", share_done
        measured_s = now_s - window.warmup_s
        if measured_s < window.duration_s:
            return f"Measuring, {measured_s:.0f} of {window.duration_s:g} s", measured_s / window.duration_s
        return "Waiting for the last requests", 1.0


class StepProgress:
    """The progress of counted work. Enter it, and call it with the step's name, the count done and the total."""

    def __init__(self) -> None:
        self._step = ""
        self._last_shown_s = 0.0
        self._bar: RichProgress | None = None

    def __enter__(self) -> Self:
        if console := _open_live_console():
            from rich import progress

            columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
            self._bar = progress.Progress(*columns, console=console, transient=True, redirect_stdout=False)
            self._bar.add_task("Starting", total=None)
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            with contextlib.suppress(OSError):
                self._bar.stop()

    def __call__(self, step: str, done: int, total: int) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], description=step, completed=done, total=total)
        elif step != self._step or done == total or time.monotonic() - self._last_shown_s >= _PLAIN_INTERVAL_S:
            self._step = step
            self._last_shown_s = time.monotonic()
            with contextlib.suppress(OSError):
                print(f"{step}: {done:,} of {total:,}", file=sys.stderr, flush=True)


def _open_live_console() -> "Console | None":
    """Returns a console on stderr if that is a terminal which can redraw a line."""
    if not sys.stderr.isatty():
        return None
    from rich.console import Console

    console = Console(stderr=True)
    return None if console.is_dumb_terminal else console


def _list_first_few(targets: Sequence[str]) -> str:
    text = ", ".join(targets[:_MAX_TARGETS_NAMED])
    if len(targets) > _MAX_TARGETS_NAMED:
        text += f" and {len(targets) - _MAX_TARGETS_NAMED} more"
    return text
