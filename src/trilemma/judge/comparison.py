"""Whether a change helped: each figure's ratio, second over first, and a verdict that may be unclear.

A figure is better or worse only if its interval leaves out 1 and its ratio is past the least change. The intervals
hold together at 95% (Bonferroni), so testing more figures does not raise more false alarms. Between stored runs
they also allow for drift in the server's speed, which judge/drift.py works out for each figure.
"""

import math
from collections.abc import Iterator, Sequence
from enum import StrEnum

import msgspec
import numpy as np

from trilemma.judge import ratios
from trilemma.judge.differences import LOAD, Difference, differences
from trilemma.judge.drift import SlowerRun, slowdown_of, widened
from trilemma.judge.health import TOLERANCE_MS
from trilemma.judge.intervals import Interval, exact_share, share_interval
from trilemma.judge.needs import TAIL
from trilemma.judge.ratios import Estimate
from trilemma.judge.sides import Side
from trilemma.judge.summary import Summary
from trilemma.judge.targets import LATENCIES, Target
from trilemma.judge.warnings import SATURATED
from trilemma.records.manifest import Ending, Notice
from trilemma.records.record import Failure

_PASSED_ON = (*Failure, "queue_growing", "run_incomplete", "max_spend", "records_missing", "unscored", "imported")
_PASSED_ON_TOO = ("unexpected_cache_hits", "golden_truncated", "energy_unknown", "volume_untested", "tokens_estimated")
_OF_THE_SERVER = ("cached_share_unknown", "kv_cache_full", "preemptions")
_NEGLIGIBLE_GAPS = 0.01
_WHOLE = (Ending.COMPLETE, Ending.MAX_SPEND)
_WITHIN_DRIFT = "drift could explain it"
_WITHIN_LATENESS = "the generator's delays could explain it"
_FIGURES_NAMED = 4


class Outcome(StrEnum):
    WORSE = "worse"
    BETTER = "better"
    UNCLEAR = "unclear"


class Change(msgspec.Struct, kw_only=True):
    """In JSON an infinite ratio or bound is null. It is `small` if its interval rules out the least change."""

    first: float
    second: float
    unit: str
    ratio: float | None
    low: float | None = None
    high: float | None = None
    verdict: Outcome = Outcome.UNCLEAR
    small: bool = False
    note: str | None = None


class Compared(msgspec.Struct):
    name: str
    source: str
    ok: int
    failed: int | None


class Contrast(msgspec.Struct, kw_only=True):
    """One side against the first."""

    name: str
    verdict: Outcome
    changes: dict[str, Change]
    differences: list[Difference]


class Comparison(msgspec.Struct, kw_only=True):
    verdict: Outcome
    exit_code: int
    run: str | None = None
    blocks: int | None
    stopped_early: bool | msgspec.UnsetType = msgspec.UNSET  # if that alone leaves it undecided
    least_change: float
    drift: float | msgspec.UnsetType = msgspec.UNSET  # that was allowed for between stored runs
    figures_tested: int
    sides: list[Compared]
    changes: dict[str, Change]  # the second side's
    comparisons: list[Contrast]
    warnings: list[Notice]


def compare(
    sides: Sequence[Side], figures: Sequence[Target], least_change: float, *, live: bool = False, drift: float = 0.0
) -> Comparison:
    """Without `figures`, it tests the usual ones. `drift` is the standard deviation of speed between stored runs."""
    first, *others = sides
    slower_first, *slower_others = [SlowerRun(side, slowdown_of(drift)) for side in sides]
    wanted = {own.figure: own for own in figures or [own for side in sides for own in side.usual_figures()]}
    estimates = [{name: side.estimate(own) for name, own in wanted.items()} for side in sides]
    pairs = [
        [
            _Pair(wanted[name], first, side, before, after)
            for name in wanted
            if (before := estimates[0][name]) and (after := own[name])
        ]
        for side, own in zip(others, estimates[1:], strict=True)
    ]
    tested = sum(pair.obstacle is None for listed in pairs for pair in listed)
    tail = TAIL / max(1, tested)
    contrasts = []
    for side, slower_side, side_pairs in zip(others, slower_others, pairs, strict=True):
        slower_runs = (slower_first, slower_side) if drift else None
        changes = {pair.figure.figure: pair.change(tail, least_change, slower_runs) for pair in side_pairs}
        contrasts.append(_contrast(first, side, changes))
    verdict = _overall([contrast.verdict for contrast in contrasts])
    warnings = [*_of_conditions(first, contrasts, live=live), *_of_sides(sides), *_of_drift(contrasts, drift)]
    if absent := [own.figure for own in figures if not all(own.figure in c.changes for c in contrasts)]:
        warnings.append(Notice("not_compared", f"Not every run has {', '.join(absent)}."))
    elif lost := [name for name, own in estimates[0].items() if own and not all(name in c.changes for c in contrasts)]:
        warnings.append(Notice("not_compared", f"Only {first.name} has {', '.join(lost)}."))
    if not tested and all(side.total("ok") and not _is_saturated(side) for side in sides):
        warnings.append(Notice("nothing_tested", "No figure has an interval, so not even a large change can be seen."))
    exit_code = 3 if any(map(_is_saturated, sides)) else int(verdict is Outcome.WORSE)
    notes = {change.note for contrast in contrasts for change in contrast.changes.values()}
    if exit_code == 0 and _WITHIN_LATENESS in notes:
        exit_code = 3  # a regression may be hidden, so CI must not pass
    if empty := [side for side in sides if not side.total("ok")]:
        exit_code = 4 if any(side.total("failed") or side.summary.exit_code == 4 for side in empty) else 3
    return Comparison(
        verdict=verdict,
        exit_code=exit_code,
        blocks=len(first.summaries) if live else None,
        least_change=least_change,
        drift=msgspec.UNSET if live else drift,
        figures_tested=tested,
        sides=[
            Compared(
                s.name,
                s.summary.source,
                s.total("ok"),
                s.total("failed") if s.summary.requests.sent is not None else None,
            )
            for s in sides
        ],
        changes=contrasts[0].changes,
        comparisons=contrasts,
        warnings=warnings,
    )


def outcome_of(figure: Target, before: float, after: float, least_change: float) -> Outcome:
    """Of a change that is known to be real. Single reads are timed to a millisecond, so less than that is none."""
    single = figure.metric in LATENCIES and figure.metric != "tpot"
    if abs(after - before) <= max(least_change * before, TOLERANCE_MS * single, 1e-9 * before):
        return Outcome.UNCLEAR
    return Outcome.WORSE if (after > before) == ("<" in figure.sign) else Outcome.BETTER


class _Pair:
    def __init__(self, figure: Target, first: Side, second: Side, before: Estimate, after: Estimate) -> None:
        self.figure, self._sides, self._before, self._after = figure, (first, second), before, after
        if figure.name == "quality":
            one, other = (side.scores(figure) for side in self._sides)
            self._scores = np.array([(one[case], other[case]) for case in one if case in other]).reshape(-1, 2).T
            self._paired = bool(len(self._scores[0])) and self._same("golden_digest")
            self._paired &= not any(own.calls.manifest.gateway for side in self._sides for own in side.parts)
            if self._paired:
                self._before, self._after = (Estimate(float(own.mean())) for own in self._scores)
        self.obstacle = self._obstacle()

    def change(self, tail: float, least_change: float, slower_runs: tuple[SlowerRun, SlowerRun] | None) -> Change:
        before, after = self._before.value, self._after.value
        ratio = _plain(after / before) if before else None
        change = Change(first=_plain(before), second=_plain(after), unit=self.figure.unit.name, ratio=ratio)
        if self.obstacle:
            change.note = self.obstacle
            return change
        within_runs = self._interval(tail)
        as_timed = self._with_drift(within_runs, *slower_runs) if slower_runs else within_runs
        _, low, high = self._with_timing_error(as_timed)
        change.low, change.high = _plain(low), _plain(high)
        change.small = low >= 1 - least_change and high <= 1 + least_change
        outcome = outcome_of(self.figure, before, after, least_change)
        if not low <= 1 <= high:
            change.verdict = outcome
            change.note = "real, but too small to count" if outcome is Outcome.UNCLEAR else None
        elif outcome is Outcome.WORSE and not as_timed.low <= 1 <= as_timed.high:
            change.note = _WITHIN_LATENESS
        elif outcome is not Outcome.UNCLEAR and as_timed.low <= 1 <= as_timed.high:
            change.note = None if within_runs.low <= 1 <= within_runs.high else _WITHIN_DRIFT
        if self.figure.name == "quality" and not self._paired:
            change.note = "the golden sets differ, so their cases are not paired"
        return change

    def _with_timing_error(self, interval: Interval) -> Interval:
        """A late generator biases a run's figure, so its bounds apply in full."""
        first, second = (side.timing_bounds(self.figure) for side in self._sides)
        high = interval.high * second.high / first.low if first.low else math.inf
        return Interval(interval.value, interval.low * second.low / first.high, high)

    def _with_drift(self, interval: Interval, slower_first: SlowerRun, slower_second: SlowerRun) -> Interval:
        """The second run is worse only if it is worse than the first would be on a slow day, and the reverse."""
        of_first = slower_first.factor(self.figure, self._before.value)
        of_second = slower_second.factor(self.figure, self._after.value)
        if of_first == of_second == 1:
            return interval
        if self.figure.metric == "throughput":
            return widened(interval, down=of_second, up=of_first)
        return widened(interval, down=of_first, up=of_second)

    def _interval(self, tail: float) -> Interval:
        if self.figure.name == "errors":
            return ratios.share_ratio(*(share_interval(side.failures(self.figure), tail) for side in self._sides))
        if self.figure.name == "quality" and not self._paired:
            scores = (side.scores(self.figure).values() for side in self._sides)
            return ratios.share_ratio(*(exact_share(sum(own), len(own), tail) for own in scores))
        if self.figure.name == "quality":
            return ratios.paired_ratio(self._scores[0], self._scores[1], tail)
        return ratios.ratio_interval(self._before, self._after, tail)

    def _obstacle(self) -> str | None:
        """Why no interval can be given."""
        figure, (first, second) = self.figure, self._sides
        if figure.name == "errors":
            return None if self._before.value or self._after.value else "none failed in either"
        if figure.name == "quality":
            return None if self._before.value or self._after.value else "no answer was right in either"
        if figure.metric != "cost" and any(map(_is_saturated, self._sides)):
            return "the generator could not keep up"
        if self._before.away is None or self._after.away is None:
            if any(side.summary.source == "imported" and not side.parts for side in self._sides):
                return "a summary has no values to give an interval"
            return "too few values for an interval" if self._before.value and self._after.value else "it is 0"
        if len(self._before.away) != len(self._after.away):
            return "the runs have different numbers of blocks"
        if figure.metric == "throughput" and not self._same(*LOAD):
            return "it follows the load, which differed"
        one, other = first.mean_tokens("output"), second.mean_tokens("output")
        if figure.name == "throughput.tokens" and one and other and abs(other / one - 1) > 0.03:
            return "the replies' lengths differed"
        return None

    def _same(self, *keys: str) -> bool:
        one, other = (
            [own.settings.get(key) for own in (side.summary, *side.summary.segments.values()) for key in keys]
            for side in self._sides
        )
        return one == other


def _contrast(first: Side, second: Side, changes: dict[str, Change]) -> Contrast:
    """Latency and cost cover successes, so a side that failed more, or was cut short, looks better than it is."""
    errors = changes["errors"].verdict if "errors" in changes else None
    for flattered, side, opposite in ((Outcome.BETTER, second, Outcome.WORSE), (Outcome.WORSE, first, Outcome.BETTER)):
        cut = any(map(_was_cut_short, side.summaries))
        for name, change in changes.items() if cut or errors is opposite else ():
            if change.verdict is flattered and Target.of_figure(name).metric in LATENCIES:
                change.verdict = Outcome.UNCLEAR
                change.note = (
                    f"{side.name} {'was cut short' if cut else 'failed more often'}, which hides slow requests"
                )
    verdict = _overall([change.verdict for change in changes.values()])
    return Contrast(name=second.name, verdict=verdict, changes=changes, differences=differences(first, second))


def _was_cut_short(summary: Summary) -> bool:
    """Tells whether a side lacks slow requests. Gaps that hold very few of a gateway's requests do not count."""
    if not summary.gaps:
        return summary.ending not in _WHOLE
    in_gaps = sum(gap.recorded + (gap.missing or 0) for gap in summary.gaps)
    return in_gaps > _NEGLIGIBLE_GAPS * (summary.requests.sent or 0)


def _overall(outcomes: Sequence[Outcome]) -> Outcome:
    return min(outcomes, key=list(Outcome).index, default=Outcome.UNCLEAR)


def _is_saturated(side: Side) -> bool:
    return any(summary.generator.saturated for summary in side.summaries)


def _of_conditions(first: Side, contrasts: Sequence[Contrast], *, live: bool) -> Iterator[Notice]:
    """What was given to live variants is what is being compared."""
    for contrast in contrasts:
        kinds = ("outcome",) if live else ("workload", "method", "set-up", "outcome")
        if found := [str(own) for own in contrast.differences if own.kind in kinds]:
            more = f" and {len(found) - 6} more" * (len(found) > 6)
            message = f"{first.name} and {contrast.name} differ in {', '.join(found[:6])}{more}"
            yield Notice("conditions_differ", f"{message}. A change may come from any of these.")


def _of_drift(contrasts: Sequence[Contrast], drift: float) -> Iterator[Notice]:
    for contrast in contrasts:
        names = [name for name, change in contrast.changes.items() if change.note == _WITHIN_DRIFT]
        if not names or contrast.verdict is Outcome.WORSE:
            continue
        figures = ", ".join(names[:_FIGURES_NAMED])
        if len(names) > _FIGURES_NAMED:
            figures += f" and {len(names) - _FIGURES_NAMED} more"
        yield Notice(
            "within_drift",
            f"{contrast.name} differs in {figures}, but a drift of {drift * 100:g}% in the server's speed could "
            "explain that. To see so small a change, compare live: `trilemma compare URL URL`, or with --variant. "
            "If you know that your machine is steadier, give --drift.",
        )


def _of_sides(sides: Sequence[Side]) -> Iterator[Notice]:
    for side in sides:
        said = {own.code: own.message for summary in reversed(side.summaries) for own in summary.warnings}
        where = f"{side.name}{', in a block' * (len(side.summaries) > 1)}"
        for code in (code for code in said if code in (SATURATED, *_PASSED_ON, *_PASSED_ON_TOO, *_OF_THE_SERVER)):
            yield Notice(code, f"{where}: {said[code]}")


def _plain(value: float) -> float:
    return float(f"{value:.9g}") if math.isfinite(value) else value
