"""A next step for each missed target, from what the run's own records show. Where they show no cause, it says so."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trilemma.judge.cache_counters import cached_tokens
from trilemma.judge.judgement import Judgement, Verdict
from trilemma.judge.operation_targets import advice_on_operation
from trilemma.judge.parts import Part
from trilemma.judge.quality import quality_of
from trilemma.judge.sample import Sample
from trilemma.judge.slowness import Advice, of_decoding, of_first_output, of_the_whole
from trilemma.judge.targets import LATENCIES, OVER_TIME, PER_SECOND, Statistic, Target
from trilemma.judge.verdicts import TOLERATED_FAILURES
from trilemma.records.record import Failure
from trilemma.units import counted, format_ms, format_number, format_share, format_usd

_KEPT_UP = 0.85
_OVERLOAD = (Failure.TIMEOUT, Failure.SERVER_ERROR, Failure.CUT, Failure.STREAM_ERROR, Failure.CONNECT)


class _Miss(NamedTuple):
    part: Part
    sample: Sample
    target: Target
    judgement: Judgement


def advise(judgements: Iterable[Judgement], run: Part) -> None:
    for judgement in (own for own in judgements if own.verdict is Verdict.FAIL and not own.declared):
        target = Target.parse(judgement.full_name)
        tenants = run.tenants.values() if target.is_a_tenants else ()
        part = next((own for own in (*run.segments, *tenants) if own.name == judgement.segment), run)
        miss = _Miss(part, part.view(target.scope) or part.calls, target, judgement)
        judgement.cause, judgement.next_step = _advice(miss)


def _advice(miss: _Miss) -> Advice:
    _, sample, target, judgement = miss
    overloaded = target.name in OVER_TIME or target.metric in ("cost", "burst") or judgement.infinitely_slow
    if (course := sample.table.course) and (overloaded or (target.name == "errors" and not course.losses)):
        return advice_on_operation(miss.part.run or miss.part, course, target)
    if target.name == "degraded":
        seen = "The gateway took steps of its ladder, or skipped stages; each record's `degraded` names them."
        return Advice("capacity", f"{seen} Add capacity for those, or send less.")
    if target.name == "shed" or (sample.manifest.gateway and _is_mostly_shed(miss)):
        shed, sent = int((sample.table.ended_with(Failure.SHED) & sample.sent).sum()), int(sample.sent.sum())
        seen = f"The gateway was overloaded, and shed {shed:,} of {sent:,}."
        step = "Add replicas or a pool for the overflow; `trilemma size` says how many."
        step += " If this tenant has the highest priority, keep some slots `reserved`." * miss.part.is_tenant
        return Advice("queueing", f"{seen} {step}")
    if target.name == "missed":
        first, last = max(miss.part.missed or [(0.0, 0.0)], key=lambda span: span[1] - span[0])
        seen = f"The longest miss lasted from {format_ms(first * 1000)} to {format_ms(last * 1000)} into the window."
        return Advice("unexplained", f"{seen} Set the load at that time against the server's limit.")
    by_failures = target.statistic is Statistic.MEAN and judgement.low is not None and target.admits(judgement.low)
    by_failures &= bool(sample.failed.sum() > TOLERATED_FAILURES * sample.sent.sum())
    if target.name == "errors" or by_failures or judgement.measured is None or not sample.ok.any():
        return _of_failures(miss)
    if target.metric in LATENCIES:
        return _of_latency(miss)
    if target.name == "goodput":
        return _of_goodput(miss)
    by_metric = {"cost": _of_cost, "throughput": _of_throughput, "cache": _of_cache, "quality": _of_quality}
    if advice := (by_metric | ({"burst": _of_a_burst} if miss.part.bursts else {})).get(target.metric):
        return advice(miss)
    return Advice("unexplained", "This run does not show why.")


def _is_mostly_shed(miss: _Miss) -> bool:
    shed = miss.sample.table.ended_with(Failure.SHED)[miss.sample.failed]
    return (miss.target.name == "errors" or miss.judgement.infinitely_slow) and bool(2 * shed.sum() > len(shed))


def _of_failures(miss: _Miss) -> Advice:
    sample = miss.sample
    counts = {kind: int((sample.table.ended_with(kind) & sample.failed).sum()) for kind in Failure}
    kind = max(counts, key=counts.__getitem__)
    seen = f"{int(sample.failed.sum()):,} of {int(sample.sent.sum()):,} failed, most of them with {kind}."
    if kind is Failure.QUOTA:
        return Advice("quota", f"{seen} Raise the quota or the budget that the warning names, or send less.")
    if kind in _OVERLOAD and miss.part.is_outrun():
        return Advice("queueing", f"{seen} A queue kept growing too. Add replicas, or lower the rate.")
    return Advice("failures", f"{seen} Mend that first: the warnings quote what the server said.")


def _of_latency(miss: _Miss) -> Advice:
    part, sample, target, judgement = miss
    slow = sample.ok & sample.breaks(target)
    if target.metric == "first_answer" and (never := int((sample.ok & sample.unanswered).sum())) * 2 > slow.sum():
        seen = f"{counted(never, 'request')} ended inside their reasoning."
        return Advice("output_length", f"{seen} Lower the reasoning effort, or raise --output-tokens.")
    if judgement.infinitely_slow or (sample.failed.sum() > slow.sum() and target.statistic is not Statistic.MEAN):
        return _of_failures(miss)
    if target.scope == "cold":
        load_ms = sample.table["server_load_ms"][sample.ok]
        load = "" if np.isnan(load_ms).all() else f" Loading the model took {format_ms(float(np.nanmean(load_ms)))}."
        return Advice("cold_start", f"These requests came after an idle period.{load} Keep a replica warm.")
    slow, limit = slow if slow.any() and target.statistic is not Statistic.MEAN else sample.ok, target.limit
    if target.scope:  # a turn or a task is slow through its calls, each of which has a part of the limit
        calls, factor = part.calls, float(sample.per_request(target.metric)[slow].mean()) / max(limit, 1e-9)
        rows = calls.ok & np.isin(calls.table["index"], sample.table["index"][slow])
        each = f"A slow {target.scope} made {format_number(float(sample.table['calls'][slow].mean()), 2)} calls."
        found = of_the_whole(calls, rows, float(calls.table["e2e_ms"][rows].mean()) / factor, outrun=part.is_outrun())
        return Advice(found.cause, f"{each} {found.next_step}")
    if target.metric in ("tpot", "itl"):
        return of_decoding(sample, slow, limit, gaps=target.metric == "itl")
    if target.metric == "e2e":
        return of_the_whole(sample, slow, limit, outrun=part.is_outrun())
    answer_ms, first_ms = (float(np.nanmean(sample.table[f"{m}_ms"][slow])) for m in (target.metric, "ttft"))
    if answer_ms > 2 * first_ms:
        seen = f"Reasoning took {format_ms(answer_ms - first_ms)} of the slow requests' {format_ms(answer_ms)}."
        return Advice("output_length", f"{seen} Lower the reasoning effort, or use a model that needs less.")
    return of_first_output(sample, slow, limit, outrun=part.is_outrun())


def _of_cost(miss: _Miss) -> Advice:
    calls = miss.part.calls
    spending, rows = calls.spending, calls.in_window
    kinds = spending.by_kind if spending.costs.pay_for == "tokens" else None
    parts = {kind: float(usd[rows].sum()) for kind, usd in (kinds or {}).items()}
    total, fixed = (0.0 if own is None else float(own[rows].sum()) for own in (calls.cost, spending.fixed))
    parts |= {"fixed costs": fixed, "charges for each request": total - fixed - sum(parts.values())}
    kind = max(parts, key=parts.__getitem__)
    share, over = parts[kind] / (total or 1), 1 - miss.target.limit / (miss.judgement.measured or 1)
    seen = f"{kind.capitalize()} are {format_share(share, 2)} of the cost, which must fall by {format_share(over, 2)}."
    enough = f"by {format_share(over / share, 2)}" if over < share else "(that alone is not enough)"
    if kind in ("output tokens", "reasoning tokens"):
        what = "Shorten the answers" if kind == "output tokens" else "Lower the reasoning effort"
        return Advice("output_length", f"{seen} {what} {enough}, or use a cheaper model.")
    if kind == "fixed costs":
        month = calls.run.spending.month
        more = "Use fewer or cheaper replicas" if miss.target.name == "cost.month" else "Put more traffic on them"
        lines = sorted(month.lines(month.costs.pay_for), key=lambda line: -line.usd * line.fixed) if month else []
        largest = f" The largest is {lines[0].name}, at {format_usd(lines[0].usd)} a month." if lines else ""
        step = f"{more}, or pay by the token." if spending.costs.pay_for == "replicas" else "Start there."
        return Advice("utilisation", f"{seen}{largest} {step}")
    if kind == "charges for each request":
        return Advice("indirect", f"{seen} Lower those.")
    cached = np.nansum(cached_tokens(calls.table)[calls.ok]) / (np.nansum(calls.table["input_tokens"][calls.ok]) or 1)
    if cached < 0.5:
        hits = f"Only {format_share(float(cached), 2)} of the input was cached."
        return Advice(
            "cache_hits", f"{seen} {hits} Put what prompts share first and cache it, or shorten them {enough}."
        )
    return Advice("prefill", f"{seen} Most input is cached already; shorten the prompts {enough}.")


def _of_throughput(miss: _Miss) -> Advice:
    part, sample, target, judgement = miss
    factor = format_number(target.limit / judgement.measured, 2) if judgement.measured else "many"
    if sample.failed.sum() > 0.1 * sample.sent.sum():
        return _of_failures(miss)
    if part.is_outrun():
        seen = "Requests arrived faster than they ended, so this is the server's limit."
        return Advice("queueing", f"{seen} It needs {factor} times the capacity; `trilemma size` gives the replicas.")
    closed, offered = (sample.manifest.settings.get(key) for key in ("concurrency", "rate"))
    lasted_s = sample.window_s[1] - sample.window_s[0]
    if not closed and (not offered or not lasted_s or sample.run.ok.sum() / lasted_s < _KEPT_UP * offered):
        seen = "This run does not show whether the server or the load set that limit."
        return Advice("unexplained", f"{seen} `trilemma sweep` finds the server's.")
    seen = "A closed loop sends only as fast as replies come" if closed else "The server kept up with all that was sent"
    flag = "--concurrency" if closed else "the rate"
    return Advice("load", f"{seen}. Try {factor} times {flag}, or find the limit with `trilemma sweep`.")


def _of_goodput(miss: _Miss) -> Advice:
    """The advice for the limit that most requests broke, or for the load if nearly all were good."""
    sample = miss.sample
    limits = [target for target in miss.part.targets if target.metric in LATENCIES and target.scope is None]
    broken = {target: int((sample.ok & sample.breaks(target)).sum()) for target in limits}
    worst = max(limits, key=broken.__getitem__, default=None)
    slow = broken[worst] if worst else 0
    failed = int(sample.failed.sum())
    if miss.target.unit is PER_SECOND and slow + failed < TOLERATED_FAILURES * sample.sent.sum():
        return _of_throughput(miss)
    if worst is None or failed > slow:
        return _of_failures(miss) if failed else Advice("unexplained", "See each segment's latency targets.")
    cause, step = _of_latency(miss._replace(target=worst))
    return Advice(cause, f"{counted(slow, 'request')} broke the limit of {worst.text}. {step}")


def _of_cache(miss: _Miss) -> Advice:
    table, rows = miss.sample.table, miss.sample.ok
    shared = float(np.nansum(table["shared_tokens"][rows]) / (np.nansum(table["input_tokens"][rows]) or 1))
    seen = f"{format_share(shared, 2)} of the input had been sent before."
    if shared < (miss.judgement.measured or 0) or miss.sample.manifest.source == "imported":
        return Advice("cache_hits", "Put what prompts share at their start, and send alike prompts to one replica.")
    if miss.target.admits(shared):
        return Advice("cache_hits", f"{seen} Turn prefix caching on, and send alike prompts to the same replica.")
    return Advice("cache_hits", f"Only {seen} No cache can do better: put what prompts share at their start.")


def _of_quality(miss: _Miss) -> Advice:
    quality = quality_of(miss.sample)
    assert quality is not None
    if quality.failed > quality.wrong:
        return _of_failures(miss)
    if quality.truncated * 2 >= quality.wrong:
        seen = f"{quality.truncated:,} of {counted(quality.wrong, 'wrong answer')} stopped at the length limit."
        return Advice("output_length", f"{seen} Raise --output-tokens.")
    if not quality.missed_cases:
        check = max(quality.missed_checks, key=quality.missed_checks.__getitem__, default="scorer")
        return Advice("answers", f"Most wrong answers missed the check {check}; their records say which they were.")
    lines = ", ".join(str(case.line) for case in quality.missed_cases[:5])
    return Advice("answers", f"Start with the golden set's lines {lines}; --keep-text stores the answers to read.")


def _of_a_burst(miss: _Miss) -> Advice:
    worst = max(miss.part.bursts, key=lambda burst: burst.degraded_s or 0)
    after = f"took {format_number(worst.recovery_s)} s more to clear" if worst.recovery_s else "never cleared"
    seen = f"The {worst.factor:g}x burst was too much" + f", and its backlog {after}" * (worst.recovery_s != 0)
    return Advice("queueing", f"{seen}. Keep spare capacity warm, or shed load while it lasts.")
