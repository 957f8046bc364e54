"""The document model: what a report says, in no particular format.

Each kind of result has one builder that turns it into a `ReportDocument`. The renderers (`terminal.py` and
`formats.py`) know only the document and never a result, so two formats cannot disagree.

- A builder formats every number, with its unit. A renderer only lays text out.
- Text may come from a user or a server. A builder passes it as it is, and each renderer makes it safe.
- A part marked as `detail` is left out of the short terminal report, and of nothing else. Never mark what changes the
  meaning of a figure, such as that it is simulated, estimated or undecided.
- Empty tables, columns, lists and sections are not shown, so a builder need not check for them.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from trilemma.records.manifest import Notice

FIGURE_GROUPS = ("Latency", "Cost", "Scale")
CONFIDENCE_INTERVAL = "95% confidence interval"
FOOTNOTE_MARK = "*"


class Color(StrEnum):
    """How good something is, from worst to best. `NONE` is for what was not judged."""

    RED = "red"
    AMBER = "amber"
    GREEN = "green"
    NONE = "none"


class StyledText(NamedTuple):
    """The text of a table's cell or of a fact. `prefix` is an indent or a tree's branches, and keeps its spaces."""

    text: str
    color: Color = Color.NONE
    bold: bool = False
    dim: bool = False
    prefix: str = ""


Cell = StyledText | str


def as_styled(cell: Cell) -> StyledText:
    """Returns any cell as a `StyledText`."""
    return StyledText(cell) if isinstance(cell, str) else cell


@dataclass(frozen=True)
class Paragraph:
    """Some sentences. A `dim` paragraph is a note on what stands above it."""

    text: str
    bold: bool = False
    dim: bool = False
    detail: bool = False


@dataclass(frozen=True)
class BulletList:
    """A list under an optional title. If it has a `summary`, the short report shows that in place of the items."""

    title: str
    items: Sequence[str]
    summary: str = ""
    detail: bool = False


class FactRow(NamedTuple):
    """A name and its value. A row without a name continues the one above."""

    name: str
    value: Cell
    detail: bool = False


@dataclass(frozen=True)
class FactList:
    """Names and values, one pair to a line."""

    rows: Sequence[FactRow]
    detail: bool = False


@dataclass(frozen=True)
class DataTable:
    """A table whose first column names its rows.

    A last column without a heading holds remarks. The other columns of a `numeric` table are aligned right. `footnote`
    explains the cells that end in `FOOTNOTE_MARK`, and is shown only if one of them is.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    numeric: bool = True
    notes: Sequence[Paragraph] = ()
    footnote: str = ""
    detail: bool = False
    detail_columns: Collection[str] = ()  # by their headings
    detail_rows: Collection[int] = ()  # by their positions

    @property
    def has_remarks(self) -> bool:
        """Whether the last column holds remarks."""
        return len(self.header) > 1 and not self.header[-1]

    def trimmed(self, *, with_details: bool = True) -> "DataTable":
        """Returns the table as it is shown: without empty columns, and with any footnote among the notes."""
        hidden_rows = () if with_details else self.detail_rows
        if len(hidden_rows) == 1:  # the note that it is left out would take as much room
            hidden_rows = ()
        rows = [row for position, row in enumerate(self.rows) if position not in hidden_rows]
        columns = []
        for column, heading in enumerate(self.header):
            is_filled = any(as_styled(row[column]).text for row in rows)
            if is_filled and (with_details or heading not in self.detail_columns):
                columns.append(column)
        cells = [[as_styled(row[column]) for column in columns] for row in rows]

        notes = [note for note in self.notes if with_details or not note.detail]
        if self.footnote and any(cell.text.endswith(FOOTNOTE_MARK) for row in cells for cell in row):
            notes.append(Paragraph(f"{FOOTNOTE_MARK} {self.footnote}", dim=True))
        if len(rows) < len(self.rows):
            notes.insert(0, Paragraph(f"This shows {len(rows):,} of {len(self.rows):,} rows.", dim=True))
        return DataTable([self.header[column] for column in columns], cells, self.numeric, notes)


@dataclass(frozen=True)
class CodeBlock:
    """Text to copy, such as settings or a formula. Its lines are broken to fit only if it may `wrap`."""

    text: str
    title: str = ""
    wrap: bool = False
    detail: bool = False


@dataclass(frozen=True)
class FileLink:
    """A link to a file beside the report."""

    text: str
    path: str
    detail: bool = False


# Charts are geometry. Each position is a percentage of the plot, so a page draws it at any width without a script.


class ChartAxis(NamedTuple):
    """A range of values with labeled ticks. `scale` maps a value to a straight scale, as `math.log10` does."""

    low: float
    high: float
    ticks: list[tuple[float, str]]
    scale: Callable[[float], float] = float

    def position(self, value: float) -> float:
        """Returns where a value lies, in percent of the axis. A value beyond the axis lies at its end."""
        low = self.scale(self.low)
        high = self.scale(self.high)
        clamped = min(max(value, self.low), self.high)
        return round(100 * (self.scale(clamped) - low) / (high - low), 2)

    @property
    def tick_positions(self) -> list[tuple[float, str]]:
        """Each tick's position and label."""
        return [(self.position(value), label) for value, label in self.ticks]


class ChartSeries(NamedTuple):
    """A line or a set of dots. A value that is not finite breaks the line.

    `style` is the number of a color and dash pattern, or the name of a meaning in `page.css`.
    """

    name: str
    points: Sequence[tuple[float, float]]
    style: int | str = 0
    dots: bool = False
    joined: bool = True
    error_bars: Sequence[tuple[float, float, float]] = ()  # x, low, high


class ReferenceLine(NamedTuple):
    """A labeled line across the plot at a value of y, or a `vertical` one at a value of x."""

    value: float
    label: str
    vertical: bool = False
    style: str = "limit"


@dataclass(frozen=True)
class LineChart:
    """Series on an x and a y axis. `bands` are shaded ranges of x, each with a label."""

    title: str
    x_title: str
    x: ChartAxis
    y: ChartAxis
    series: Sequence[ChartSeries]
    reference_lines: Sequence[ReferenceLine] = ()
    bands: Sequence[tuple[float, float, str]] = ()
    caption: str = ""
    stacked: bool = False  # it takes the whole width, so that it shares its x axis with its neighbors

    def svg_path(self, series: ChartSeries) -> str:
        """Returns the path of a series, in a square of 100 by 100."""
        steps = []
        command = "M"
        for x, y in series.points:
            if math.isfinite(y):
                steps.append(f"{command}{self.x.position(x)} {100 - self.y.position(y):.2f}")
            command = "L" if math.isfinite(y) else "M"
        return "".join(steps)

    def dot_positions(self, series: ChartSeries) -> list[tuple[float, float]]:
        """Returns where to draw dots. A point with no neighbor always gets one, since a line would not show it."""
        is_known = [False, *(math.isfinite(y) for _, y in series.points), False]
        positions = []
        for index, (x, y) in enumerate(series.points, 1):
            has_neighbor = is_known[index - 1] or is_known[index + 1]
            if is_known[index] and (series.dots or not has_neighbor):
                positions.append((self.x.position(x), round(100 - self.y.position(y), 2)))
        return positions


class BarRow(NamedTuple):
    """One row of a bar chart. Each bar is a start, an end and a style. The dot is a value and a style."""

    label: str
    text: str
    bars: Sequence[tuple[float, float, int | str]]
    ticks: Sequence[float] = ()
    dot: tuple[float, str] | None = None
    depth: int | None = None  # in a tree, whose rows are thin


@dataclass(frozen=True)
class BarChart:
    """Rows of horizontal bars on one axis."""

    title: str
    x: ChartAxis
    rows: Sequence[BarRow]
    legend: Sequence[tuple[str, int | str]] = ()
    band: tuple[float, float] | None = None  # a shaded range around 1
    caption: str = ""
    marker: tuple[float, str] | None = None  # a line through all rows, and its name
    tall: bool = False  # a row's text is long, and stands under its bars
    shows_axis: bool = True


TextBlock = Paragraph | BulletList | FactList | DataTable | CodeBlock | FileLink
Block = TextBlock | LineChart | BarChart


@dataclass
class ReportSection:
    """Blocks under a title and an optional lead sentence. The short report omits both, unless it `needs_title`."""

    title: str
    blocks: list[Block]
    lead: str = ""
    detail: bool = False
    needs_title: bool = False


class LimitGauge(NamedTuple):
    """A figure, its interval and its limit as positions on a bar, in percent, and the range that passes."""

    value: float
    low: float
    high: float
    limit: float
    pass_from: float
    pass_to: float


@dataclass(kw_only=True)
class KeyFigure:
    """One headline figure: a tile on the page, a row in the terminal and in Markdown, and a test case if `judged`."""

    group: str  # one of FIGURE_GROUPS
    name: str  # as it is typed, such as chat:ttft.p95<1s
    title: str  # in words
    scope: str = ""  # the segment, tenant or run that it is of
    value: str
    verdict: str
    color: Color = Color.NONE
    target: str = ""  # the SLO target that it is judged against, without a segment
    compared_to: str = ""  # that target in words, or the earlier value
    interval: str = ""
    note: str = ""
    declared: str = ""  # the source of a figure that was stated and not measured
    cause: str = ""
    next_step: str = ""
    gauge: LimitGauge | None = None
    judged: bool = False
    undecided: bool = False
    minor: bool = False  # it gets no tile of its own
    related: list["KeyFigure"] = field(default_factory=list)  # minor figures for the same target, shown on its tile
    detail: bool = False

    @property
    def full_title(self) -> str:
        """The title with its scope."""
        return f"{self.title} ({self.scope})" if self.scope else self.title

    @property
    def remarks(self) -> list[str]:
        """The note and the declared source, where there are any."""
        return list(filter(None, (self.note, f"declared: {self.declared}" if self.declared else "")))


@dataclass(kw_only=True)
class ReportDocument:
    """A whole report: the verdict and its reason, the key figures, the warnings, and then sections."""

    kind: str = ""  # such as "Load test"
    subject: str = ""  # such as the model
    context: list[str] = field(default_factory=list)  # such as the date
    verdict: str = ""
    color: Color = Color.NONE
    reason: str = ""  # short enough to follow the verdict on a line
    summary: str = ""  # the verdict and its reason as whole sentences, for a reader who does not type targets
    banner: str = ""  # says that the figures are simulated, imported or computed
    error: str = ""  # why nothing in it can be relied on
    figures: list[KeyFigure] = field(default_factory=list)
    value_name: str = "Measured"
    interval_name: str = CONFIDENCE_INTERVAL
    warnings: list[Notice] = field(default_factory=list)
    sections: list[ReportSection] = field(default_factory=list)

    @property
    def sentence(self) -> str:
        """The summary, or else the reason as a whole sentence."""
        if self.summary or self.reason.endswith("."):
            return self.summary or self.reason
        return f"{self.reason[:1].upper()}{self.reason[1:]}."

    def filled_sections(self) -> list[ReportSection]:
        """Returns the sections that hold something, without their empty blocks."""
        sections = [replace(section, blocks=list(filter(_has_content, section.blocks))) for section in self.sections]
        return [section for section in sections if section.blocks]


def _has_content(block: Block) -> bool:
    match block:
        case DataTable() | FactList() | BarChart():
            return bool(block.rows)
        case BulletList():
            return bool(block.items)
        case Paragraph() | CodeBlock() | FileLink():
            return bool(block.text)
        case LineChart():
            return True


def tabulate_targets(figures: Sequence[KeyFigure], value_name: str, interval_name: str) -> DataTable:
    """Returns a table with a row for each figure's target, value, interval and verdict."""
    rows: list[list[Cell]] = []
    for figure in figures:
        verdict = StyledText(figure.verdict.lower(), figure.color)
        rows.append([figure.name, figure.value, figure.interval, verdict, "; ".join(figure.remarks)])
    return DataTable(["Target", value_name, interval_name, "Verdict", ""], rows, numeric=False)


def with_next_steps(figures: Sequence[KeyFigure]) -> list[KeyFigure]:
    """Returns the figures whose next step is worth showing: the first one for each target and cause."""
    first_figures: dict[tuple[str, str], KeyFigure] = {}
    for figure in figures:
        if figure.next_step:
            first_figures.setdefault((figure.target, figure.cause), figure)
    return list(first_figures.values())
