"""What `calibrate` found, as a document and as a view."""

from typing import Literal

import msgspec
from rich.text import Text

from trilemma.judge.intervals import Interval
from trilemma.records.manifest import Notice
from trilemma.report.columns import Piece, aside, heading, labelled, paragraphs, table
from trilemma.text import printable
from trilemma.units import counted, format_share

_WAYS = {
    "calibrated": "Calibrated",
    "loose": "  loosened, under overload",
    "default": "Without a calibration",
    "cosine": "Plain cosine, no margin",
}


class Estimate(msgspec.Struct):
    """With its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, interval: Interval) -> "Estimate":
        return cls(*map(float, interval))

    def shown(self, form: str) -> str:
        return f"{self.value:{form}} ({self.low:{form}} to {self.high:{form}})"


class Hits(msgspec.Struct):
    hits: int
    false_hits: int
    precision: Estimate | None
    recall: Estimate


class Calibrated(msgspec.Struct, kw_only=True):
    """`reachable` is the lowest false-hit rate that these pairs show with confidence."""

    verdict: Literal["pass", "fail", "undecided"]
    exit_code: int
    sentence: str
    calibration_file: str | None
    embedder: str
    false_hits: float
    reachable: float | None
    pairs: int
    duplicates: int
    duplicates_past_guards: int
    held_out: dict[str, Hits]
    precision_by_duplicate_share: dict[str, float]
    warnings: list[Notice]


def calibration_view(found: Calibrated) -> list[Piece]:
    share = format_share(found.duplicates / found.pairs)
    facts = [
        ("Pairs", f"{found.pairs:,}, with {counted(found.duplicates, 'duplicate')} ({share})"),
        ("Guards", f"{found.duplicates_past_guards:,} of the duplicates are near enough and pass them"),
        ("Embedder", found.embedder),
    ]
    rows = [
        [_WAYS[way], f"{own.hits:,}", own.precision.shown(".1%") if own.precision else "-", own.recall.shown(".1%")]
        for way, own in found.held_out.items()
    ]
    figures = table(["On held-out pairs", "Hits", "Precision (95% interval)", "Recall (95% interval)"], rows)
    caveat = f"Precision depends on the share of duplicates, which is {share} here."
    if others := found.precision_by_duplicate_share:
        caveat += f" It would be about {', '.join(f'{own:.0%} at {at}' for at, own in others.items())}."
    use = f"Wrote {found.calibration_file}. Name it as `calibration` under [assistants.NAME.cache]."
    written = [Text(printable(use))] if found.calibration_file else []
    return paragraphs([[heading(printable(found.sentence))], labelled(facts), [*figures, aside(caveat)], written])
