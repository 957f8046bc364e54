"""Judges a gateway's run that has gaps, and states them.

The requests that were recorded inside a gap are the quicker ones, so they can fail a target but cannot pass it. A pass
must also hold without them, or else with every missing request counted as a miss. Rates leave out a gap's time and its
requests alike.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np

from trilemma.judge.coverage import Coverage
from trilemma.judge.judgement import Judgement, Verdict
from trilemma.judge.sample import Sample
from trilemma.judge.targets import LATENCIES, PER_SECOND, SHARE, Statistic, Target
from trilemma.records.gaps import Cause
from trilemma.records.manifest import Notice
from trilemma.units import counted

_Judge = Callable[[Sample, Target], Judgement]
_MOST_NAMED = 3
_CAUSES = {
    Cause.UNFINISHED: "The gateway was killed, or is still running",
    Cause.WRITE_FAILED: "The disk was full or too slow",
    Cause.RECORDS_MISSING: "Some records were lost",
}


class GapSummary(msgspec.Struct):
    """`recorded` requests arrived in the gap and have a record. At least `missing` others have none."""

    cause: Cause
    from_unix: float
    to_unix: float
    recorded: int
    missing: int | None


def judge_around_gaps(sample: Sample, target: Target, judge: _Judge) -> Judgement:
    """Gives the verdict of `judge`, unless the gaps leave it open."""
    judgement = judge(sample, target)
    gaps = sample.table.recording_gaps
    if not gaps:
        return judgement
    if target.unit is PER_SECOND or target.name == "cost.month":
        if sample.rate_coverage is None:
            judgement.withhold("most requests arrived in a gap of the records, so their rate is not known")
        return judgement
    if judgement.verdict is Verdict.FAIL:
        return judgement
    if target.name == "cost.total":
        if any(gap.cause is not Cause.UNFINISHED for gap in gaps):
            judgement.withhold("the total lacks the records that were lost")
        return judgement

    if sample.outside_gaps is sample:
        return judgement
    outside = judge(sample.outside_gaps, target)
    if outside.verdict is Verdict.PASS or _passes_at_worst(sample, target, judge):
        return judgement
    if outside.verdict is Verdict.FAIL and sample.rate_coverage is not None:
        outside.note = outside.note or "outside the gaps in the records"
        return outside
    if judgement.verdict is Verdict.PASS:
        judgement.withhold("the requests outside the gaps in the records do not settle it")
    return judgement


def gap_summaries(run: Sample) -> list[GapSummary]:
    starts_s = run.table["start_s"][run.in_window]
    origin_unix = run.manifest.started_unix
    return [
        GapSummary(
            cause=gap.cause,
            from_unix=round(origin_unix + gap.from_s, 3),
            to_unix=round(origin_unix + gap.to_s, 3),
            recorded=int(np.searchsorted(starts_s, gap.to_s) - np.searchsorted(starts_s, gap.from_s)),
            missing=gap.missing,
        )
        for gap in run.coverage.gaps
    ]


def gap_warnings(gaps: Sequence[GapSummary]) -> Iterator[Notice]:
    lost = [gap for gap in gaps if gap.cause is Cause.RECORDS_MISSING]
    cut_short = [gap for gap in gaps if gap.cause is not Cause.RECORDS_MISSING]
    for code, found in (("run_incomplete", cut_short), ("records_missing", lost)):
        if not found:
            continue
        sentences = [f"{_CAUSES[gap.cause]}: there is a gap {gap_in_words(gap)}." for gap in found[-_MOST_NAMED:]]
        if len(found) > _MOST_NAMED:
            sentences.append(f"--json lists {counted(len(found) - _MOST_NAMED, 'earlier gap')} too.")
        sentences.append("A pass is about the time outside the gaps.")
        yield Notice(code, " ".join(sentences))


def gap_in_words(gap: GapSummary) -> str:
    text = f"from {_utc(gap.from_unix)} to {_utc(math.ceil(gap.to_unix))} UTC"
    if gap.missing:
        text += f", which lacks at least {counted(gap.missing, 'record')}"
    return text


def _utc(unix: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(unix))


def _passes_at_worst(sample: Sample, target: Target, judge: _Judge) -> bool:
    """Tells whether a target passes even if every request that is known to be missing broke it.

    This keeps one long stream from taking the verdict of all that arrived after it.
    """
    gaps = sample.table.recording_gaps
    uncounted = Coverage([gap for gap in gaps if gap.missing is None])
    known = sample.within(uncounted.covers(sample.table["start_s"]))
    recorded = int(known.sent.sum())
    if not recorded:
        return False
    missing = sum(gap.missing or 0 for gap in gaps)
    stricter = _allowing_for(target, missing / recorded)
    return stricter is not None and judge(known, stricter).verdict is Verdict.PASS


def _allowing_for(target: Target, misses_per_record: float) -> Target | None:
    """Gives the target that the recorded requests must meet, to make up for missing ones that all broke it."""
    scale = 1 + misses_per_record
    is_upper_limit = target.sign.startswith("<")
    if target.statistic is Statistic.PERCENTILE and target.metric in LATENCIES and is_upper_limit:
        share = target.share * scale
        return target._replace(share=share) if share < 1 else None
    if target.name in ("errors", "shed", "degraded") and is_upper_limit:
        limit = target.limit * scale - misses_per_record
        return target._replace(limit=limit) if limit > 0 else None
    if target.name == "goodput" and target.unit is SHARE and not is_upper_limit:
        limit = target.limit * scale
        return target._replace(limit=limit) if limit < 1 else None
    return None
