"""Verdicts and next steps for the targets that are about a deployment over time."""

import math
from functools import partial

import numpy as np
from scipy import special

from trilemma.judge import intervals
from trilemma.judge.bursts import FEWEST_FOR_A_MISS
from trilemma.judge.gaps import judge_around_gaps
from trilemma.judge.intervals import Interval
from trilemma.judge.judgement import Judgement, Verdict, unjudged
from trilemma.judge.needs import TAIL, unmeasured
from trilemma.judge.operation import Operation, missed_seconds, operation_of, shed
from trilemma.judge.parts import Part
from trilemma.judge.sample import Sample
from trilemma.judge.slowness import Advice
from trilemma.judge.targets import Target
from trilemma.judge.verdicts import CUT_SHORT
from trilemma.records.course import Course
from trilemma.records.table import Mask
from trilemma.units import format_ms, format_share, format_usd

_NO_MISS = "it needs a latency or errors target to say what a miss is"


def rule_on_operation(part: Part, target: Target) -> Judgement:
    if target.name in ("shed", "degraded"):
        return judge_around_gaps(part.calls, target, partial(_rule_on, part))
    return _rule_on(part, part.calls, target)


def _rule_on(part: Part, sample: Sample, target: Target) -> Judgement:
    course, found = part.calls.table.course, None
    if target.name == "missed":
        found = _NO_MISS if (seconds := missed_seconds(part)) is None else _exact(seconds * 1000)
    elif course is not None and part.calls.sent.any():
        found = _figure(part, course, target)
    elif target.name in ("shed", "degraded") and _met_a_gateway(sample) and sample.sent.any():
        found = _share(sample, target, sample.degraded, possible=True)
    if not isinstance(found, Interval):
        return unjudged(target, found or unmeasured(target, streamed=True, priced=True, golden=True))
    judgement = unjudged(target, None)
    judgement.measured, judgement.low, judgement.high = (float(f"{own:.12g}") for own in found)
    if target.admits(found.low) == target.admits(found.high):
        judgement.verdict = Verdict.PASS if target.admits(found.low) else Verdict.FAIL
    elif target.name == "failover.lost":
        judgement.note = "it depends on how many replies are under way at that moment"
    elif target.name == "autoscale.lag":
        phase = "it depends on when in the sync period the load rises"
        judgement.note = "a replica that the load called for was never ordered" if math.isinf(found.high) else phase
    elif math.isinf(found.high):
        judgement.note = "no recovery was seen before the window ended; lengthen --duration"
    if judgement.verdict is Verdict.PASS and target.name == "missed" and _misses_to_the_end(part):
        judgement.withhold("targets were still missed when the window ended; lengthen --duration")
    elif judgement.verdict is Verdict.PASS and not part.calls.is_whole:
        judgement.withhold(CUT_SHORT)
    elif judgement.verdict is Verdict.PASS and sample.sent.sum() < FEWEST_FOR_A_MISS:
        judgement.withhold(f"a miss cannot be told from chance in under {FEWEST_FOR_A_MISS} requests")
    return judgement


def advice_on_operation(run: Part, course: Course, target: Target) -> Advice:
    found = operation_of(run, course)
    if target.name == "autoscale.lag":
        name, own = max(found.components.items(), key=lambda pair: pair[1].lag_s or 0.0)
        starting_s = own.lag_starting_s or 0.0
        deciding_s = (own.lag_s or 0.0) - starting_s
        deciding, starting = format_ms(deciding_s * 1000), format_ms(starting_s * 1000)
        seen = f"{name} took {deciding} to order a replica, and {starting} to start it."
        if starting_s > deciding_s:
            return Advice("start_up", f"{seen} Keep a warm pool, shorten the start-up, or scale on a schedule.")
        return Advice("autoscaler", f"{seen} Raise scale_up, or shorten its window, sync_period and average_over.")
    if target.name == "failover.lost":
        if not course.losses[0].fails_over:
            return Advice("failover", "Turn failover on, so that requests which had no output yet are tried elsewhere.")
        if max(own.lost for own in found.failovers) > 2 * max(own.lost for own in course.losses):
            return Advice("failover", "Most failed for lack of room afterwards. Keep more replicas, or add a fallback.")
        step = "A reply that has begun cannot be moved, so only more replicas, each with fewer of them, lose less."
        return Advice("failover", step)
    if target.name == "failover.recovery":
        return Advice("failover", "Keep enough replicas to carry the load after that loss, and shorten detect_after.")
    if target.metric == "cost":
        return _of_cost(found)
    if found.limited_by is None:
        return Advice("unexplained", "Nothing was full, so look at the speed of the pools and at any outage.")
    step = "Give it more capacity or a warm pool, or add a pool for the overflow."
    return Advice("queueing", f"The limit is {limit_in_words(found)}. {step}")


def limit_in_words(found: Operation) -> str:
    if found.limited_by is None:
        return "nothing: no part has a limit that this load comes near"
    if math.isinf(use := found.components[found.limited_by].peak_use):
        return f"{found.limited_by}, which for a time had work and no room at all"
    return f"{found.limited_by}, whose work is {format_share(use, 2)} of its room at the peak"


def _of_cost(found: Operation) -> Advice:
    month, idle = found.month_usd or 0.0, found.idle_month_usd or 0.0
    if idle > month / 3:
        seen = f"{format_usd(idle)} of {format_usd(month)} a month pays for idle capacity."
        return Advice(
            "utilisation", f"{seen} Keep fewer replicas, scale down sooner, or send peaks to a pay-per-token pool."
        )
    name, own = max(found.components.items(), key=lambda pair: pair[1].month_usd or 0.0)
    seen = f"{name} costs {format_usd(own.month_usd or 0.0)} of {format_usd(month)} a month."
    step = "Try a --what-if that lightens the work" if own.kind in ("replicas", "tier") else "Serve more on replicas"
    return Advice("capacity", f"{seen} {step}, or let `trilemma frontier` search.")


def _figure(part: Part, course: Course, target: Target) -> Interval | str:
    sample = part.calls
    if target.name in ("shed", "degraded"):
        possible = course.can_shed if target.name == "shed" else bool(set(course.reliefs) - {"shed"})
        return _share(sample, target, sample.table["reliefs"] > 0, possible=possible)
    found = operation_of(part.run or part, course)
    if target.name == "cost.idle":
        idle = found.idle_month_usd
        return f"the price of {course.unpriced[0]} is unknown" if idle is None else _exact(idle)
    if target.name == "autoscale.lag":
        return _lag(found, course)
    if not found.failovers:
        return "nothing fails here; give --outage"
    if target.name == "failover.lost":
        lost = max(own.lost for own in found.failovers)
        if not any(own.by_chance for own in course.losses):
            return _exact(lost)
        low = special.gammaincinv(lost, TAIL) if lost else 0.0
        return Interval(lost, math.ceil(low), math.floor(special.gammaincinv(lost + 1, 1 - TAIL)))
    if (part.run or part).missed is None:
        return _NO_MISS
    length_s = sample.last_start_s if sample.manifest.window.duration_s is None else sample.window_s[1]
    times = [length_s - sample.window_s[0] - o.at_s if o.recovery_s is None else o.recovery_s for o in found.failovers]
    unseen = any(own.recovery_s is None for own in found.failovers)
    return _exact(max(times) * 1000).joined(math.inf, math.inf if unseen else 0.0)


def _met_a_gateway(sample: Sample) -> bool:
    told = np.any(sample.table.columns.get("degraded", 0)) or shed(sample).any()
    return bool(sample.manifest.gateway or told)


def _share(sample: Sample, target: Target, degraded: Mask, *, possible: bool) -> Interval:
    rows = (shed(sample) if target.name == "shed" else sample.ok & degraded)[sample.sent]
    return intervals.share_interval(rows) if target.limit and (possible or rows.any()) else _exact(rows.mean())


def _lag(found: Operation, course: Course) -> Interval | str:
    """A sync might have come just after the load rose, or just before."""
    periods = {own.name: own.sync_s for own in course.components if own.sync_s}
    lags = [(own, period) for name, period in periods.items() if (own := found.components[name]).lag_s is not None]
    if found.lag_s is None:
        return "it never scaled up; add --burst, or raise max_replicas" if periods else "nothing scales here"
    if any(own.unanswered_s == found.lag_s for own in course.components if own.unanswered_s):
        return Interval(found.lag_s * 1000, found.lag_s * 1000, math.inf)
    low = max(max(own.lag_starting_s or 0.0, (own.lag_s or 0.0) - period) for own, period in lags)
    high = max(own.lag_s + period if own.lag_s else 0.0 for own, period in lags)
    return Interval(found.lag_s * 1000, low * 1000, high * 1000)


def _misses_to_the_end(part: Part) -> bool:
    sample = part.calls
    last_s = float(sample.table["start_s"][sample.sent].max()) - sample.window_s[0]
    return bool(part.missed) and (part.missed or [])[-1][1] >= last_s - 1e-3


def _exact(value: float) -> Interval:
    return Interval(float(value), float(value), float(value))
