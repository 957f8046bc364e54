"""What `trilemma calibrate` and `trilemma router` answer."""

from typing import Literal

import msgspec

from trilemma.judge.intervals import Interval
from trilemma.records.manifest import Notice

RouterFinding = Literal["beats_length", "beats_chance", "no_skill", "unclear_gap", "no_gap", "too_few"]


class IntervalEstimate(msgspec.Struct):
    """A figure from held-out data, with its 95% confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, interval: Interval) -> "IntervalEstimate":
        """Converts an interval, whose numbers may be numpy's."""
        return cls(*map(float, interval))


class CacheHits(msgspec.Struct):
    """How one matching rule of the semantic cache did on the held-out pairs."""

    hits: int
    false_hits: int
    precision: IntervalEstimate | None
    recall: IntervalEstimate


class CalibrationResult(msgspec.Struct, kw_only=True):
    """What `calibrate` found. `reachable` is the lowest false-hit rate that these pairs show with confidence."""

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
    held_out: dict[str, CacheHits]
    precision_by_duplicate_share: dict[str, float]
    warnings: list[Notice]


class RouterCurvePoint(msgspec.Struct):
    """The quality and the cost of a request under each routing strategy, at one share for the large model."""

    large_share: float
    quality: dict[str, float]
    cost_usd: dict[str, float] | None


class RouterThreshold(msgspec.Struct):
    """The chosen operating point. `sent_to_large` is the share of held-out rows that really crossed the threshold."""

    large_share: float
    sent_to_large: float
    quality: IntervalEstimate
    cost_usd: float | None


class RouterResult(msgspec.Struct, kw_only=True):
    """What `router` found. The keys of `apgr` are router, length and over_length, which is their difference."""

    finding: RouterFinding
    exit_code: int = 0
    sentence: str
    router_file: str | None = None
    source: str
    embedder: str
    rows: int
    held_out_by: str | None
    quality: dict[str, float]
    scores_are_shares: bool
    apgr: dict[str, IntervalEstimate] | None = None
    chosen: RouterThreshold | None = None
    curve: list[RouterCurvePoint] = []
    warnings: list[Notice] = []
