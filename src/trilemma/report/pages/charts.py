"""Charts as geometry: every place is in percent of the plot, so that a page can draw it at any width with no script."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trilemma.units import format_count

Point = tuple[float, float]
_TICKS = 5


class Axis(NamedTuple):
    low: float
    high: float
    ticks: list[tuple[float, str]]
    scale: Callable[[float], float] = float

    def at(self, value: float) -> float:
        low, high = self.scale(self.low), self.scale(self.high)
        return round(100 * (self.scale(min(max(value, self.low), self.high)) - low) / (high - low), 2)

    @property
    def marks(self) -> list[tuple[float, str]]:
        return [(self.at(value), label) for value, label in self.ticks]


class Line(NamedTuple):
    """A value that is not finite breaks it. `style` numbers a colour and a dash pattern, or names a meaning."""

    name: str
    points: Sequence[Point]
    style: int | str = 0
    dots: bool = False
    joined: bool = True
    whiskers: Sequence[tuple[float, float, float]] = ()  # x, low, high


class Rule(NamedTuple):
    """Across the plot at a value of y, or up it at a value of x."""

    value: float
    label: str
    upright: bool = False
    style: str = "limit"


@dataclass
class Chart:
    title: str
    x_title: str
    x: Axis
    y: Axis
    lines: list[Line]
    rules: list[Rule] = field(default_factory=list)
    bands: list[tuple[float, float, str]] = field(default_factory=list)
    caption: str = ""
    stacked: bool = False  # it takes the whole width, so that it shares its x axis with its neighbours

    def path(self, line: Line) -> str:
        steps, pen = [], "M"
        for x, y in line.points:
            steps += [f"{pen}{self.x.at(x)} {100 - self.y.at(y):.2f}"] if math.isfinite(y) else []
            pen = "L" if math.isfinite(y) else "M"
        return "".join(steps)

    def dots(self, line: Line) -> list[Point]:
        """Also a point with no neighbour, which a line would not show."""
        known = [False, *(math.isfinite(y) for _, y in line.points), False]
        return [
            (self.x.at(x), round(100 - self.y.at(y), 2))
            for at, (x, y) in enumerate(line.points, 1)
            if known[at] and (line.dots or not (known[at - 1] or known[at + 1]))
        ]


class Strip(NamedTuple):
    """One row of bars, as start, end and style, with thin ticks and a dot."""

    label: str
    text: str
    bars: Sequence[tuple[float, float, int | str]]
    ticks: Sequence[float] = ()
    dot: tuple[float, str] | None = None
    indent: int | None = None  # in a tree, whose rows are thin


@dataclass
class Strips:
    title: str
    x: Axis | None
    rows: list[Strip]
    legend: list[tuple[str, int | str]] = field(default_factory=list)
    band: tuple[float, float] | None = None
    caption: str = ""
    mark: tuple[float, str] | None = None  # a line through all rows, and its name
    tall: bool = False  # a row's text is long, and stands under its bars

    @property
    def whole(self) -> Axis:
        """For bars that are shown without a scale."""
        return linear((last for row in self.rows for _, last, _ in row.bars), exact=True)


def time_label(ms: float) -> str:
    return f"{ms / 1000:.4g} s" if ms >= 1000 else f"{ms:.4g} ms" if ms else "0"


def usd_label(usd: float) -> str:
    return f"${format_count(usd)}"


def linear(values: Iterable[float], label: Callable[[float], str] = format_count, *, exact: bool = False) -> Axis:
    """From 0 to a round number, or with `exact` to the largest value."""
    most = max((value for value in values if math.isfinite(value)), default=0.0)
    most = most if most > 1e-12 else 1.0
    unit = 10.0 ** math.floor(math.log10(most / _TICKS))
    step = next(unit * own for own in (1, 2, 2.5, 5, 10) if unit * own * _TICKS >= most * (1 - 1e-9))
    high = most if exact else step * math.ceil(most * 1.02 / step)
    return Axis(0.0, high, [(n * step, label(n * step)) for n in range(int(high / step + 1e-9) + 1)])


def whole_numbers(values: Iterable[float]) -> Axis:
    axis = linear(values)
    return axis._replace(ticks=[tick for tick in axis.ticks if tick[0] == int(tick[0])])


def fitting(values: Iterable[float], label: Callable[[float], str] = time_label) -> Axis:
    """Logarithmic where the values span too much for a straight scale to show the small ones."""
    known = [value for value in values if math.isfinite(value) and value > 0]
    if not known or max(known) < 40 * min(known):
        return linear(known, label)
    top = math.ceil(math.log10(max(known)))
    powers = range(max(math.floor(math.log10(min(known))), top - 6), top + 1)
    return Axis(10.0 ** powers[0], 10.0**top, [(10.0**n, label(10.0**n)) for n in powers], math.log10)


def tail_axis(deepest: float) -> Axis:
    """Of shares, stretched so that each further nine gets as much room as the last."""
    named = {0.0: "0", 0.5: "p50", 0.9: "p90", 0.99: "p99", 0.999: "p99.9", 0.9999: "p99.99"}
    high = next((share for share in named if share >= max(deepest, 0.9)), 0.9999)
    ticks = [(share, name) for share, name in named.items() if share <= high and (share or high < 0.999)]
    return Axis(0.0, high, ticks, lambda share: -math.log10(1 - share))
