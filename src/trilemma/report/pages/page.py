"""What a report holds, in no particular format."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from trilemma.records.manifest import Notice
from trilemma.report.columns import Piece
from trilemma.report.pages.charts import Chart, Strips

ROWS = ("Latency", "Cost", "Scale")


class Light(StrEnum):
    RED = "red"
    AMBER = "amber"
    GREEN = "green"
    NONE = "none"


class Gauge(NamedTuple):
    """Places along a bar, in percent. The side of the `limit` that is wanted runs from `good_from` to `good_to`."""

    value: float
    low: float
    high: float
    limit: float
    good_from: float
    good_to: float


@dataclass(kw_only=True)
class Tile:
    """One figure on the scoreboard. `name` is as it is typed. A `minor` one is only in the details and in JUnit."""

    row: str
    name: str
    title: str
    scope: str = ""
    light: Light = Light.NONE
    word: str
    value: str
    against: str = ""
    span: str = ""
    note: str = ""
    declared: str = ""
    cause: str = ""
    next_step: str = ""
    gauge: Gauge | None = None
    others: list["Tile"] = field(default_factory=list)  # the same target elsewhere, such as in each segment
    judged: bool = True
    undecided: bool = False
    minor: bool = False


class Link(NamedTuple):
    """To a file beside the page."""

    text: str
    path: str


class Verbatim(NamedTuple):
    text: str


Part = Piece | Chart | Strips | Link | Verbatim


class Section(NamedTuple):
    title: str
    parts: list[Part]
    lead: str = ""


@dataclass(kw_only=True)
class Page:
    """`broken` says why nothing on it can be relied on."""

    kind: str
    subject: str
    facts: list[str]
    light: Light
    word: str
    sentence: str
    banner: str = ""
    broken: str = ""
    tiles: list[Tile] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
