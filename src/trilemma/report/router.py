"""What `router` found, as a document and as a view."""

from typing import Literal

import msgspec
from rich.text import Text

from trilemma.records.manifest import Notice
from trilemma.report.calibration import Estimate
from trilemma.report.columns import Piece, aside, heading, labelled, paragraphs, table
from trilemma.text import printable
from trilemma.units import format_share, format_usd

WAYS = {"router": "Router", "length": "Longest first", "random": "Random"}
Finding = Literal["beats_length", "beats_chance", "no_skill", "unclear_gap", "no_gap", "too_few"]


class Point(msgspec.Struct):
    """By each way to choose, at one share. A cost is that of a request."""

    large_share: float
    quality: dict[str, float]
    cost_usd: dict[str, float] | None


class Chosen(msgspec.Struct):
    """`sent_to_large` is the share that held-out rows really had at the threshold."""

    large_share: float
    sent_to_large: float
    quality: Estimate
    cost_usd: float | None


class Routed(msgspec.Struct, kw_only=True):
    """`apgr` has router, length and over_length, which is their difference."""

    finding: Finding
    exit_code: int = 0
    sentence: str
    router_file: str | None = None
    source: str
    embedder: str
    rows: int
    held_out_by: str | None
    quality: dict[str, float]
    scores_are_shares: bool
    apgr: dict[str, Estimate] | None = None
    chosen: Chosen | None = None
    curve: list[Point] = []
    warnings: list[Notice] = []

    @property
    def form(self) -> str:
        return ".1%" if self.scores_are_shares else ".3g"


def router_view(found: Routed) -> list[Piece]:
    use = f"Wrote {found.router_file}. Name it as `router` under [assistants.NAME.routing]."
    written = [Text(printable(use))] if found.router_file else []
    return paragraphs(
        [[heading(printable(found.sentence))], facts(found), apgr_table(found), curve_table(found), written]
    )


def facts(found: Routed) -> list[Piece]:
    unseen = f"in five folds that keep each {found.held_out_by or 'prompt'} whole"
    rows = [
        ("Rows", f"{found.rows:,}, held out {unseen}" if found.curve else f"{found.rows:,}"),
        ("Quality", ", ".join(f"{name} model {own:{found.form}}" for name, own in found.quality.items())),
    ]
    if own := found.chosen:
        cost = "" if own.cost_usd is None else f", {format_usd(1000 * own.cost_usd)} for 1,000 requests"
        sent = f"{format_share(own.sent_to_large)} of held-out rows went there"
        rows.append(("Threshold", f"{format_share(own.large_share)} to the large model; {sent}"))
        rows.append(("At that", f"quality {own.quality.shown(found.form)}{cost}"))
    return labelled([*rows, ("Embedder", found.embedder)])


def apgr_table(found: Routed) -> list[Piece]:
    if not found.apgr:
        return []
    rows = [[WAYS[way], found.apgr[way].shown(".3f")] for way in ("router", "length")]
    rows += [[WAYS["random"], "0.500"], ["Router minus longest first", found.apgr["over_length"].shown("+.3f")]]
    meaning = "APGR is the share of the quality gap that is recovered, averaged over all budgets."
    return [*table(["", "APGR (95% interval)"], rows), aside(meaning)]


def curve_table(found: Routed) -> list[Piece]:
    rows = [
        [
            format_share(point.large_share),
            format_usd(1000 * point.cost_usd["router"]) if point.cost_usd else "",
            *(f"{point.quality[way]:{found.form}}" for way in WAYS),
        ]
        for point in found.curve[::2]
    ]
    return table(["To the large model", "Router's cost of 1,000", *WAYS.values()], rows)
