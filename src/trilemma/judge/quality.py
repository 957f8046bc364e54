"""How well a golden set was answered.

Asking a case again tells little that is new, so each case counts once, with the mean of its scores, and the interval
is that of as many independent cases. A request that failed is a wrong answer.
"""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from trilemma.judge.intervals import Interval, exact_share
from trilemma.judge.sample import Sample
from trilemma.records.manifest import Notice
from trilemma.records.record import Check
from trilemma.records.table import Floats, Mask
from trilemma.units import counted

_LINES, _SHOWN, _MOST_UNKNOWN = 2**32, 20, 0.1


class MissedCase(msgspec.Struct):
    segment: str | None
    line: int
    score: float


class Quality(msgspec.Struct, kw_only=True):
    score: float | None
    low: float
    high: float
    cases: int
    cases_asked: int
    answers: int
    wrong: int
    failed: int
    unscored: int
    truncated: int  # of the wrong ones
    missed_checks: dict[str, int]
    missed_cases: list[MissedCase]


class Cases(NamedTuple):
    """Each case that was asked, as its segment's name and its line, with its mean score or NaN, and bounds on it."""

    names: list[tuple[str | None, int]]
    scores: Floats
    lowest: Floats
    highest: Floats

    @property
    def is_known(self) -> bool:
        """With many unscored, the rest are no fair sample: an answer that fails a plain check is always scored."""
        return bool(np.isnan(self.scores).mean() <= _MOST_UNKNOWN)


def golden_rows(sample: Sample) -> Mask:
    scored = "case" in sample.table.columns
    return sample.sent & ~np.isnan(sample.table["case"]) if scored else np.zeros(len(sample.table), np.bool_)


def cases_of(sample: Sample) -> Cases | None:
    if not (rows := golden_rows(sample)).any():
        return None
    table = sample.table
    keys, owners = np.unique(table["segment"][rows] * _LINES + table["case"][rows], return_inverse=True)
    scores, missed = table["score"][rows], table["missed"][rows]
    unscored = np.isnan(scores)
    # An unscored answer is taken to be like its case's others that got as far: past the plain checks.
    as_far = sample.ok[rows] & ~unscored & ~(missed < list(Check).index(Check.SCORER))
    asked, open_ones, points, peers, their_points = (
        np.bincount(owners, own)
        for own in (np.ones(len(scores)), unscored, np.nan_to_num(scores), as_far, np.nan_to_num(scores) * as_far)
    )
    known = (open_ones == 0) | (peers > 0)
    lowest = (points + open_ones * their_points / np.maximum(1, peers)) / asked
    names = [(table.segments[int(key // _LINES)], int(key % _LINES)) for key in keys]
    return Cases(names, np.where(known, lowest, np.nan), lowest, np.where(known, lowest, (points + open_ones) / asked))


def quality_interval(cases: Cases) -> Interval | None:
    """A case without a score could have gone either way."""
    count = len(cases.names)
    low, high = exact_share(float(cases.lowest.sum()), count).low, exact_share(float(cases.highest.sum()), count).high
    return Interval(float(np.nanmean(cases.scores)), low, high) if cases.is_known else None


def cases_in_set(sample: Sample) -> int:
    if sample.manifest.gateway:  # each sampled request is a case
        return int(golden_rows(sample).sum())
    segments = [own.settings for own in sample.manifest.segments if sample.segment in (None, own.name)]
    if sample.segment is None and sample.run is not sample:
        segments = [own.settings for own in sample.manifest.segments if sample.table.in_segment(own.name).any()]
    return sum(own.get("golden_cases", 0) for own in segments or [sample.settings])


def quality_of(sample: Sample) -> Quality | None:
    if (cases := cases_of(sample)) is None:
        return None
    table, rows, interval = sample.table, golden_rows(sample), quality_interval(cases)
    wrong = rows & sample.ok & (table["score"] < 1)
    checks = {check.value: int((table["missed"][wrong] == code).sum()) for code, check in enumerate(Check)}
    worst = [at for at in np.argsort(cases.scores, kind="stable")[:_SHOWN] if cases.scores[at] < 1]
    worst = [] if sample.manifest.gateway else worst
    return Quality(
        score=round(interval.value, 6) if interval else None,
        low=round(interval.low, 6) if interval else 0.0,
        high=round(interval.high, 6) if interval else 1.0,
        cases=cases_in_set(sample),
        cases_asked=len(cases.names),
        answers=int((rows & sample.ok).sum()),
        wrong=int(wrong.sum()),
        failed=int((rows & sample.failed).sum()),
        unscored=int(np.isnan(table["score"][rows]).sum()),
        truncated=int(table["truncated"][wrong].sum()),
        missed_checks={name: count for name, count in checks.items() if count},
        missed_cases=[
            MissedCase(cases.names[at][0], cases.names[at][1], round(float(cases.scores[at]), 6)) for at in worst
        ],
    )


def quality_warnings(quality: Quality | None) -> Iterator[Notice]:
    if quality and quality.cases_asked < quality.cases:
        yield Notice(
            "golden_incomplete",
            f"Only {quality.cases_asked:,} of the golden set's {quality.cases:,} cases were asked in the window. "
            "Run for longer, or add --shuffle so that they are a fair sample.",
        )
    if quality and quality.truncated:
        yield Notice(
            "golden_truncated",
            f"{quality.truncated:,} of {counted(quality.wrong, 'wrong answer')} stopped at the length limit. "
            "If production allows longer ones, raise --output-tokens.",
        )
