"""The verdict rules that every command shares.

- `decide` turns a confidence interval and a limit into a verdict.
- `combine_verdicts` gives the verdict of several.
- `decide_exit_code` turns a verdict into the exit code.

The rest is the `Judgment` that carries a verdict, the user's declared figures, and what a target needs before it can
be decided. `--help` loads this module, so it must not import numpy.
"""

import math
import re
from collections.abc import Iterable, Sequence
from enum import StrEnum

import msgspec

from trilemma.analysis.targets import LATENCIES, METRICS, SHARE, Statistic, Target
from trilemma.errors import InputError
from trilemma.records.manifest import Notice
from trilemma.text import printable

TAIL_PROBABILITY = 0.025  # that the truth lies beyond one end of a 95% confidence interval
MIN_SAMPLE_SIZE = 10  # with fewer requests, correlation cannot be seen, so an interval has no upper bound
TOLERATED_FAILURES = 0.01  # the share of requests that may fail where no `errors` target says otherwise
FAILURE_SHARES = [name for name, metric in METRICS.items() if metric.is_failure_share]

DEFAULT_WINDOW_S = 60.0
DEFAULT_TIME_BUDGET_S = 600.0  # of a run that sizes itself
WARMUP_SHARE = 1 / 6  # of the window

EXIT_OK = 0
EXIT_FAILED = 1
EXIT_UNDECIDED = 3
EXIT_NO_SUCCESS = 4


class Verdict(StrEnum):
    """Whether a target is met. The members are in order from the worst to the best."""

    FAIL = "fail"
    UNDECIDED = "undecided"
    PASS = "pass"


def decide(target: Target, low: float, high: float) -> Verdict:
    """Returns pass or fail if the whole interval lies on one side of the limit, and undecided otherwise."""
    if target.is_met_by(low) != target.is_met_by(high):
        return Verdict.UNDECIDED
    return Verdict.PASS if target.is_met_by(low) else Verdict.FAIL


def combine_verdicts(verdicts: Iterable[Verdict]) -> Verdict | None:
    """Returns the worst verdict: fail beats undecided, which beats pass. None if there are no verdicts."""
    return min(verdicts, key=list(Verdict).index, default=None)


def decide_exit_code(
    verdict: Verdict | None, *, all_failed: bool = False, invalid: bool = False, incomplete: bool = False
) -> int:
    """Returns a command's exit code. The verdict is None where there were no targets.

    `all_failed` means that no request succeeded. An `invalid` result can neither pass nor fail, as when the load was
    not delivered or nothing was measured. An `incomplete` one can fail but not pass, as when a run broke off.
    """
    if all_failed:
        return EXIT_NO_SUCCESS
    if invalid:
        return EXIT_UNDECIDED
    if verdict == Verdict.FAIL:
        return EXIT_FAILED
    if verdict == Verdict.UNDECIDED or incomplete:
        return EXIT_UNDECIDED
    return EXIT_OK


class MissCause(StrEnum):
    """Why a target was missed."""

    ANSWERS = "answers"
    AUTOSCALER = "autoscaler"
    CACHE_HITS = "cache_hits"
    CAPACITY = "capacity"
    COLD_START = "cold_start"
    DECLARED = "declared"
    DECODE = "decode"
    FAILOVER = "failover"
    FAILURES = "failures"
    INDIRECT = "indirect"
    LOAD = "load"
    NETWORK = "network"
    OUTPUT_LENGTH = "output_length"
    PREFILL = "prefill"
    QUEUEING = "queueing"
    QUOTA = "quota"
    STAGES = "stages"
    START_UP = "start_up"
    UNEXPLAINED = "unexplained"
    UTILIZATION = "utilisation"


class MissingInput(StrEnum):
    """What a run lacks to measure a target. Each value is the judgment's note."""

    PRICE = "the price is unknown; give --price-input and --price-output, or --price-replica-hour"
    GOLDEN_SET = "the run has no golden set; give --golden"
    GATEWAY = "no reply came from `trilemma serve`, which alone tells it; --declare states a figure from elsewhere"
    STREAM = "only streamed replies have it"


class Judgment(msgspec.Struct, kw_only=True):
    """A target's verdict, with the figure and the confidence interval behind it.

    In JSON an infinite figure is null: `high` where there is no upper bound, and `measured` if `infinitely_slow`.
    """

    target: str  # as it is written, such as `ttft.p95<1.5s`
    segment: str | None = None  # the segment that it is for, `@NAME` for a tenant, or in `explain` a stage
    verdict: Verdict = Verdict.UNDECIDED
    unit: str  # of `limit`, `measured`, `low` and `high`: `ms`, `usd`, `share`, `per_s` or `count`
    limit: float
    measured: float | None = None  # null if it is unknown or `infinitely_slow`
    low: float | None = None  # the lower end of the 95% confidence interval
    high: float | None = None  # its upper end; null if it has none
    infinitely_slow: bool = False  # so many requests failed that the percentile falls among them
    more_requests: int | None = None  # roughly how many more requests would settle an undecided verdict
    more_seconds: float | None = None  # roughly how much longer the run would need for that
    note: str | None = None  # a remark on the verdict, such as why it is undecided
    close: bool = False  # it passed by less than --margin
    declared: str | None = None  # the source of a figure that was measured elsewhere
    cause: str | None = None  # why it was missed, such as `queueing` or `prefill`; in `explain`, a stage's name
    next_step: str | None = None  # what to try about a miss

    @property
    def full_name(self) -> str:
        """The target's text with its segment."""
        return self.target if self.segment is None else f"{self.segment}:{self.target}"

    def parse_target(self) -> Target:
        """Returns the target that was judged, with its segment."""
        return Target.parse(self.full_name)

    def withhold(self, reason: str) -> None:
        """Makes the verdict undecided, for a reason that more requests would not remove."""
        self.verdict = Verdict.UNDECIDED
        self.note = reason
        self.more_requests = None
        self.more_seconds = None
        self.close = False


def undecided_judgment(target: Target, note: str | None) -> Judgment:
    """Returns a judgment that has no figure, with a note that says why."""
    return Judgment(target=target.text, unit=target.unit.name, limit=target.limit, note=note)


def judge_interval(target: Target, value: float, low: float, high: float) -> Judgment:
    """Returns the judgment of a figure with its confidence interval. For an exact figure, pass it three times."""
    judgment = undecided_judgment(target, None)
    judgment.measured = float(f"{value:.12g}")
    judgment.low = float(f"{low:.12g}")
    judgment.high = float(f"{high:.12g}")
    judgment.verdict = decide(target, low, high)
    return judgment


def overall_verdict(judgments: Iterable[Judgment]) -> Verdict | None:
    """Returns the combined verdict of some judgments."""
    return combine_verdicts(judgment.verdict for judgment in judgments)


def mark_close_passes(judgments: Iterable[Judgment], margin: float | None) -> None:
    """Marks each pass whose figure is within `margin`, as a share of the limit, of that limit."""
    for judgment in judgments:
        if margin and judgment.verdict is Verdict.PASS and judgment.measured is not None:
            judgment.close = bool(abs(judgment.measured - judgment.limit) < margin * judgment.limit)
        else:
            judgment.close = False


class DeclaredFigure(msgspec.Struct, frozen=True):
    """A figure that the user measured elsewhere, and states with `--declare`."""

    figure: str  # its name in a target, such as `autoscale.lag`
    value: float
    unit: str  # `ms`, `usd`, `share`, `per_s` or `count`
    source: str  # where the user says that it came from
    text: str  # the whole declaration

    @classmethod
    def parse(cls, text: str) -> "DeclaredFigure":
        """Reads `FIGURE=VALUE`, or `FIGURE=VALUE from SOURCE`."""
        match = re.fullmatch(r"\s*([^=<>]+?)\s*=\s*(.+?)(?:\s+from\s+(.{1,200}?))?\s*", printable(text[:500]))
        if not match:
            raise InputError(
                "expected a figure, its value and its source, such as 'autoscale.lag=25s from May's drill'"
            )
        target = Target.from_figure(match[1], match[2])
        return cls(
            figure=target.figure,
            value=target.limit,
            unit=target.unit.name,
            source=match[3] or "no source given",
            text=match[0].strip(),
        )


def apply_declared(judgments: Iterable[Judgment], declared: Sequence[DeclaredFigure]) -> list[Notice]:
    """Judges declared figures as they stand, where nothing was measured. Returns a warning for each one not used."""
    if not declared:
        return []
    by_figure = {entry.figure: entry for entry in declared}
    warnings = []
    for judgment in judgments:
        target = judgment.parse_target()
        entry = by_figure.get(target.figure)
        if entry is None or judgment.declared:
            continue
        if judgment.measured is not None:
            message = f"{entry.figure} was measured here, so its declared value is not judged."
            warnings.append(Notice("declared_unused", message))
            continue
        judgment.measured = judgment.low = judgment.high = entry.value
        judgment.verdict = decide(target, entry.value, entry.value)
        judgment.declared = entry.source
        judgment.note = f"declared, not measured here ({entry.source})"
        if judgment.verdict is Verdict.FAIL:
            judgment.cause = MissCause.DECLARED
            judgment.next_step = "Look where it was measured: nothing here shows its cause."
    return warnings


def judge_unmeasured(targets: Iterable[Target], declared: Sequence[DeclaredFigure], note: str) -> list[Judgment]:
    """Returns judgments of targets that a command does not measure: undecided, unless their figures are declared."""
    judgments = []
    for target in targets:
        judgment = undecided_judgment(target, note)
        judgment.segment = target.segment
        judgments.append(judgment)
    apply_declared(judgments, declared)
    return judgments


def is_judged_as_observed(target: Target) -> bool:
    """Returns whether a target is about a fact of this run, which has no interval.

    Such are a maximum, a total, and a demand for no errors or no wrong answers at all.
    """
    if target.name in FAILURE_SHARES:
        return target.limit == 0
    if target.name in ("quality", "goodput") and target.unit is SHARE:
        return target.limit == 1
    return target.statistic is Statistic.MAX or target.definition.is_observed


def min_values_for_percentile(share: float) -> int:
    """Returns the sample size below which even the maximum is not 97.5% sure to lie above the true percentile."""
    return max(MIN_SAMPLE_SIZE, math.ceil(math.log(TAIL_PROBABILITY) / math.log(share)))


def min_requests_to_pass(target: Target, output_tokens: float) -> int:
    """Returns the fewest requests that could pass a target, if all of them were far inside its limit."""
    if target.statistic is Statistic.PERCENTILE:
        values_per_request = max(1.0, output_tokens - 1) if target.metric == "itl" else 1.0
        return max(MIN_SAMPLE_SIZE, math.ceil(min_values_for_percentile(target.share) / values_per_request))
    if target.name in ("quality", "goodput") and target.unit is SHARE and 0 < target.limit < 1:
        return min_values_for_percentile(target.limit)
    if target.name in FAILURE_SHARES and 0 < target.limit < 1:
        return min_values_for_percentile(1 - target.limit)
    return 1 if is_judged_as_observed(target) else MIN_SAMPLE_SIZE


def why_unmeasurable(target: Target, *, streamed: bool, priced: bool, golden: bool) -> str | None:
    """Returns why a run of this kind can have no figure for a target, or None if it can have one."""
    if target.definition.is_simulated:
        return f"this run does not measure {target.name}; --declare states a figure from elsewhere"
    if target.metric == "cost" and not priced:
        return MissingInput.PRICE
    if target.name == "quality" and not golden:
        return MissingInput.GOLDEN_SET
    if target.name in ("shed", "degraded"):
        return MissingInput.GATEWAY
    if target.metric in LATENCIES and target.definition.needs_stream and not streamed:
        return MissingInput.STREAM
    return None


def max_warmup_s(budget_s: float) -> float:
    """Returns the longest warm-up of a run that sizes itself."""
    return budget_s / 4
