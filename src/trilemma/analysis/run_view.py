"""A run, or one segment or tenant of it, with every sample that a target can be about and the times it was missed.

**Turns and tasks** each become one row of a table, so that the same statistics apply to them. A turn lasts from its
first call's start to its last call's end, tool time included. Its first output is that of its last step, which is what
a user sees. A task's latency is the sum of its turns' latencies, without the user's think time.

**Misses.** One slow request is no miss, since a percentile target allows a share of them. A miss is a stretch of
consecutive requests in which significantly more broke the limit than the target allows. It is found with a cumulative
sum (CUSUM) that a broken limit raises and a kept one lowers, and it ends at that sum's peak. Only its worst part counts
at first, and what lies beside that must be a miss by itself, so a late stray cannot lengthen it. Times are those at
which requests started.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
from scipy import special

from trilemma.analysis.sample import RequestSample
from trilemma.analysis.steady_state import LatencyTrend, SteadyState, assess_steady_state, detect_growing_queue
from trilemma.analysis.targets import TENANT_PREFIX, Statistic, Target, select_targets
from trilemma.analysis.verdict import MIN_SAMPLE_SIZE, TAIL_PROBABILITY
from trilemma.pricing.price_lists import PRICED_TOKENS
from trilemma.records.manifest import Manifest
from trilemma.records.record import Failure, Phase
from trilemma.records.table import Floats, Mask, Table, column_code

TimeSpan = tuple[float, float]
MIN_REQUESTS_FOR_A_MISS = 20
SPAN_ROUNDING_S = 1e-3  # the spans of misses are rounded to a millisecond

_SUMMED_COLUMNS = (*(f"{kind}_tokens" for kind in (*PRICED_TOKENS, "unexplained")), "cost", "calls")
_FALSE_ALARM_RATE = 0.05  # in a whole run, where the target is only just met
_CUSUM_RESET = 3.0  # a stretch is over once this many more requests could have broken the limit
_MIN_BURST_AFTERMATH_S = 5.0
_MIN_SLOW_REQUESTS = 5
_MIN_MEAN_MISS_Z = 4.0


class BurstOutcome(msgspec.Struct, kw_only=True):
    """How a burst went. Times count from the window's start. The figures are null if no target says what a miss is."""

    factor: float  # the multiple of the usual rate
    start_s: float
    end_s: float
    degraded_s: float | None = None  # the time for which it made a target be missed
    recovered: bool | None = None  # the targets were met again before the next burst or the end of the run
    recovered_at_s: float | None = None  # when the last miss ended; null without a miss or a recovery
    recovery_s: float | None = None  # how long after the burst's end that was
    missed: list[TimeSpan] = []  # the start and the end of each such period
    missed_before: bool = False  # a target was missed even before the first burst
    requests: int = 0  # those that were sent during it


class RunView:
    """A whole run, or the segment or tenant `name` of the view `run`.

    Its samples are `calls`, `turns`, `tasks` and `cold`. Cold-start probes are kept out of all but the last. `targets`
    are those that it is judged by itself, and `all_targets` are all of the run's.
    """

    def __init__(
        self,
        table: Table,
        manifest: Manifest,
        targets: Sequence[Target],
        name: str | None = None,
        run: "RunView | None" = None,
        tail: float = TAIL_PROBABILITY,
        recorded_until_s: float = math.inf,
    ) -> None:
        self.name = name
        self.run = run
        self.is_tenant = name is not None and name.startswith(TENANT_PREFIX)
        self.all_targets = targets
        self.only_tenants: Collection[str] | None = None  # set it before `tenants` is read, to leave the others out
        self.backend_table: Table | None = None  # an assistant's requests, as the calls that backends got
        if run is None:
            if "outcome" in table.columns:
                self.backend_table = table.backend_calls()
            table = _assign_tenants(table, manifest)

        probes = table.in_phase(Phase.COLD)
        not_load = probes | table.in_phase(Phase.UNROUTED) | table.in_phase(Phase.INNER)
        self.calls: RequestSample = RequestSample(
            table.select(~not_load) if not_load.any() else table,
            manifest,
            run.calls if run else None,
            segment=None if self.is_tenant else name,
            stored_records=len(table),
            tail=tail,
            recorded_until_s=recorded_until_s,
        )
        self.cold: RequestSample | None = None
        if probes.any():
            self.cold = RequestSample(table.select(probes), manifest, self.calls, phase=Phase.COLD)
        self.turns = _group_turns(self.calls)
        self.tasks = _group_tasks(self.turns) if self.turns else None
        if self.tasks:
            self.calls.set_tasks(self.tasks)

        self.segments = [
            RunView(table.select(table.in_segment(segment)), manifest, targets, segment, self)
            for segment in self._segment_names()
        ]
        self.targets = [target for target in select_targets(targets, name) if self._applies(target)]

    def sample_for(self, scope: str | None) -> RequestSample | None:
        """Returns the sample that a target with this scope is about, or None if there is none."""
        return {None: self.calls, "task": self.tasks, "turn": self.turns, "cold": self.cold}[scope]

    def find_view(self, name: str | None) -> "RunView | None":
        """Returns the view that a target's segment names: this one, a segment or a tenant."""
        views = [self, *self.segments]
        if name is not None and name.startswith(TENANT_PREFIX):
            views += self.tenants.values()
        return next((view for view in views if view.name == name), None)

    @cached_property
    def tenants(self) -> dict[str, "RunView"]:
        """The view of each tenant of a whole run."""
        table = self.calls.table
        if self.run is not None or not any(table.tenants):
            return {}
        order = np.argsort(table["tenant"], kind="stable")
        rows_by_tenant = np.split(order, np.searchsorted(table["tenant"][order], np.arange(1, len(table.tenants))))
        return {
            name: RunView(table.take(rows), self.calls.manifest, self.all_targets, TENANT_PREFIX + name, self)
            for name, rows in zip(table.tenants, rows_by_tenant, strict=True)
            if name is not None and (self.only_tenants is None or name in self.only_tenants)
        }

    @property
    def leaves(self) -> list["RunView"]:
        """The segments, or this view if it has none."""
        return self.segments or [self]

    @property
    def service_targets(self) -> list[tuple[RequestSample, Target]]:
        """Each latency and errors target of the leaves, with the sample that it is judged on."""
        pairs = []
        for leaf in self.leaves:
            for target in leaf.targets:
                sample = leaf.sample_for(target.scope)
                if target.is_latency_or_errors and sample is not None:
                    pairs.append((sample, target))
        return pairs

    def judges_errors(self, scope: str | None) -> bool:
        """Returns whether an `errors` target covers a scope.

        A failed call fails its turn and its task, so a limit on any of the three covers the others.
        """
        is_cold = scope == "cold"
        limits = [target for target in self.targets if target.name == "errors" and (target.scope == "cold") == is_cold]
        if self.segments and not any(target.scope in (None, scope) for target in limits):
            return all(segment.judges_errors(scope) for segment in self.segments)
        return any(self.sample_for(target.scope) for target in limits)

    @property
    def is_steady(self) -> bool:
        """Whether the load has no stages, and comes from no trace and no gateway."""
        manifest = self.calls.manifest
        return not (manifest.stages or manifest.settings.trace or manifest.gateway)

    @cached_property
    def steady_state(self) -> SteadyState | None:
        """What the whole run shows of its load's steady state. None for a load that changes, which has none."""
        if self.run is not None:
            return self.run.steady_state
        return assess_steady_state(self.calls)

    @cached_property
    def growing_queue(self) -> LatencyTrend | None:
        """The trend of a queue that kept growing through a run without stages."""
        manifest = self.calls.manifest
        return None if manifest.stages or manifest.gateway else detect_growing_queue(self.calls)

    @cached_property
    def growing_stages(self) -> dict[int, LatencyTrend]:
        """By number, the stages of constant rate outside any burst in which a queue kept growing."""
        manifest = self.calls.manifest
        trends = {}
        for number, (stage, sample) in enumerate(zip(manifest.stages, self.calls.by_stage, strict=True)):
            in_burst = any(burst.start_s <= stage.start_s < burst.end_s for burst in manifest.bursts)
            if stage.rate_from != stage.rate_to or in_burst:
                continue
            if trend := detect_growing_queue(sample):
                trends[number] = trend
        return trends

    def is_overloaded(self, stage: int | None = None) -> bool:
        """Returns whether a rate that was meant to last, in one stage or anywhere, overloaded the server."""
        grew_in_stage = bool(self.growing_stages) if stage is None else stage in self.growing_stages
        if grew_in_stage or self.growing_queue is not None:
            return True
        return self.run is not None and self.run.is_overloaded(stage)

    @cached_property
    def bursts(self) -> list[BurstOutcome]:
        """How each of the load's bursts went."""
        return _burst_outcomes(self.calls, self._miss_detectors()) if self.calls.manifest.bursts else []

    @cached_property
    def miss_spans(self) -> list[TimeSpan] | None:
        """When latency and errors targets were missed, anywhere in the window. None if there are no such targets."""
        calls = self.calls
        detectors = self._miss_detectors() if calls.is_timed else []
        if not detectors:
            return None
        start_s, end_s = calls.window_s
        if calls.manifest.window.duration_s is None:  # the window then runs on through the last replies
            end_s = float(calls.table["start_s"][calls.sent].max(initial=start_s)) + SPAN_ROUNDING_S
        return _merge_spans(_find_misses(detectors, start_s, end_s), origin_s=start_s)

    def outside_misses(self, sample: RequestSample, *, only_bursts: bool) -> RequestSample | None:
        """Returns a sample without the requests that started during a miss. None if there were no such requests."""
        spans = [span for burst in self.bursts for span in burst.missed] if only_bursts else self.miss_spans
        starts_s = sample.table["start_s"] - sample.window_s[0]
        kept = np.ones(len(sample.table), np.bool_)
        for first_s, last_s in spans or ():
            kept &= (starts_s < first_s - SPAN_ROUNDING_S) | (starts_s >= last_s - SPAN_ROUNDING_S)
        return None if kept.all() else sample.within(kept)

    def _miss_detectors(self) -> list["_MissDetector"]:
        detectors = [_build_miss_detector(sample, target) for sample, target in self.service_targets]
        return [detector for detector in detectors if detector is not None]

    def _segment_names(self) -> list[str]:
        if self.run is not None:
            return []
        manifest = self.calls.manifest
        names = [entry.name for entry in manifest.segments]
        if manifest.gateway and len(names) == 1 and not any(target.segment == names[0] for target in self.all_targets):
            return []  # a gateway's only model would repeat the whole
        return names

    def _applies(self, target: Target) -> bool:
        """Returns whether a target says anything about this view."""
        if self.run is None:
            return True
        calls = self.calls
        if calls.excused.any() and not calls.sent.any():
            return False  # the service was asked nothing, as for a tenant without traffic
        if target.segment:
            return True
        has_tasks = calls.settings.turns or calls.settings.calls
        if target.scope == "cold" or (target.scope and not has_tasks):
            return False
        if calls.manifest.gateway and target.definition.needs_stream and calls.ok.any():
            return not np.isnan(calls.table["ttft_ms"]).all()  # a model for embeddings has no TTFT
        return True


def _assign_tenants(table: Table, manifest: Manifest) -> Table:
    """Gives each record the tenant of its segment or of its run, where the records name no tenants."""
    run_tenant = manifest.settings.tenant
    segment_tenants = {entry.name: entry.settings.tenant for entry in manifest.segments}
    names = list(dict.fromkeys([*segment_tenants.values(), run_tenant]))
    if any(table.tenants) or not any(names):
        return table
    codes = [names.index(segment_tenants.get(segment or "", run_tenant)) for segment in table.segments]
    column = np.array(codes, np.float64)[table["segment"].astype(np.int64)]
    return replace(table, columns=table.columns | {"tenant": column}, tenants=names)


# Turns and tasks


def _group_turns(calls: RequestSample) -> RequestSample | None:
    """Returns a sample with one row for each turn, or None if no call is part of a task."""
    in_a_task = ~np.isnan(calls.table["turn"])
    if not in_a_task.any():
        return None
    added = {"cost": calls.per_request("cost"), "end_s": calls.end_s, "calls": np.ones(len(calls.table))}
    table = replace(calls.table, columns=calls.table.columns | added).select(in_a_task)
    turns = _RowGroups(table, keys=table["index"] * (table["turn"].max() + 1) + table["turn"])
    start_s = turns.first("start_s")
    in_last_step = table["step"] == turns.broadcast(turns.reduce(np.maximum, table["step"]))
    offsets_ms = np.where(in_last_step, (table["start_s"] - turns.broadcast(start_s)) * 1000, np.nan)
    turn_table = turns.to_table(
        planned_rows=turns.first("turn_calls"),
        e2e_ms=(turns.reduce(np.maximum, table["end_s"]) - start_s) * 1000,
        ttft_ms=turns.reduce(np.fmin, offsets_ms + table["ttft_ms"]),
        first_answer_ms=turns.reduce(np.fmin, offsets_ms + table["first_answer_ms"]),
    )
    return RequestSample(turn_table, calls.manifest, calls)


def _group_tasks(turns: RequestSample) -> RequestSample:
    """Returns a sample with one row for each task."""
    tasks = _RowGroups(turns.table, keys=turns.table["index"])
    table = tasks.to_table(planned_rows=tasks.first("turns"), e2e_ms=tasks.reduce(np.add, turns.table["e2e_ms"]))
    return RequestSample(table, turns.manifest, turns)


class _RowGroups:
    """A table's rows, grouped by a key."""

    def __init__(self, table: Table, keys: Floats) -> None:
        self._table = table
        self._order = np.argsort(keys, kind="stable")
        _, self._first_rows, self._group_of_row, sizes = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True
        )
        self._offsets = np.cumsum(sizes) - sizes

    def reduce(self, operation: np.ufunc, values: Floats) -> Floats:
        """Returns one value for each group, from one for each row."""
        return np.asarray(operation.reduceat(values[self._order], self._offsets))

    def broadcast(self, group_values: Floats) -> Floats:
        """Returns one value for each row, from one for each group."""
        return group_values[self._group_of_row]

    def first(self, column: str) -> Floats:
        """Returns a column's value in the first row of each group."""
        return self._table[column][self._first_rows]

    def to_table(self, planned_rows: Floats, **columns: Floats) -> Table:
        """Returns a row for each group, in order of start. One with no failure that lacks some rows was cancelled."""
        table = self._table
        cancelled = column_code(Failure.CANCELLED)
        failure = self.reduce(np.maximum, np.where(table["error"] == cancelled, 0.0, table["error"]))
        is_complete = self.reduce(np.add, table.ended_with(None).astype(np.float64)) == planned_rows
        columns["error"] = np.where(failure > 0, failure, np.where(is_complete, 0.0, cancelled))
        for name in _SUMMED_COLUMNS:
            all_unknown = np.isnan(self.reduce(np.fmax, table[name]))
            columns[name] = np.where(all_unknown, np.nan, self.reduce(np.add, np.nan_to_num(table[name])))
        columns["cost"] = self.reduce(np.add, table["cost"])  # one unknown cost makes the sum unknown
        for name in ("tokens_estimated", "reconnected", "end_s"):
            columns[name] = self.reduce(np.maximum, table[name])
        columns["gap_count"] = columns["gap_sum_ms"] = np.zeros(len(planned_rows))
        columns = {name: self.first(name) for name in table.columns} | columns
        by_start = np.argsort(self._first_rows)
        return replace(table, columns={name: values[by_start] for name, values in columns.items()})


# Misses


class _MissSpan(NamedTuple):
    """One miss. It `is_over` if enough requests came after it to show that."""

    start_s: float
    end_s: float
    is_over: bool


class _MissDetector(NamedTuple):
    """A score for each request, in order of start. A stretch whose scores add up to more than 0 breaks the target."""

    starts_s: Floats
    scores: Floats
    is_significant: Callable[[Floats], bool]  # of a stretch's scores

    def find(self, start_s: float, end_s: float) -> Iterator[_MissSpan]:
        """Yields the misses between two times, in no particular order."""
        first, stop = np.searchsorted(self.starts_s, [start_s, end_s])
        times_s = [*self.starts_s[first:stop].tolist(), end_s]
        scores = self.scores[first:stop]
        unsearched = [(0, len(scores))]
        while unsearched:
            low, high = unsearched.pop()
            for begin, end in _cusum_stretches(scores[low:high].tolist(), offset=low):
                if self.is_significant(scores[begin:end]):
                    worst_begin, worst_end = _worst_part(scores[begin:end], offset=begin)
                    unsearched += [(begin, worst_begin), (worst_end, end)]
                    is_over = len(scores) - worst_end >= MIN_SAMPLE_SIZE
                    yield _MissSpan(times_s[worst_begin], times_s[worst_end], is_over)


def _build_miss_detector(sample: RequestSample, target: Target) -> _MissDetector | None:
    """Returns the detector for a latency or errors target, or None if the sample lacks its metric."""
    table = sample.table
    rows = sample.sent
    if target.metric == "itl":
        rows = rows & np.isnan(table["tpot_ms"])  # a record that only states its TPOT has no gaps
    starts_s = table["start_s"][rows]
    if target.name == "errors":
        return _share_detector(starts_s, sample.failed[rows].astype(np.float64), allowed_share=target.limit)
    all_failed = rows.any() and sample.failed[rows].all()
    if np.isnan(sample.per_request(target.metric)[sample.ok]).all() and not all_failed:
        return None
    if target.statistic is Statistic.MEAN:
        return _mean_detector(sample, target, rows)
    broken = sample.violates(target).astype(np.float64)
    if target.metric == "itl" and target.statistic is Statistic.PERCENTILE:  # each scores the share of its gaps
        gap_counts = table["gap_count"][sample.ok].astype(np.int64)
        request_of_gap = np.repeat(np.arange(len(gap_counts)), gap_counts)
        too_long = table.gaps_of(sample.ok) > target.limit * 1000
        broken[sample.ok] = np.bincount(request_of_gap[too_long], minlength=len(gap_counts)) / np.maximum(gap_counts, 1)
    return _share_detector(starts_s, broken[rows], allowed_share=1 - target.share)


def _share_detector(starts_s: Floats, broken: Floats, allowed_share: float) -> _MissDetector:
    """Scores 1 for a broken limit, less the allowed share. A binomial test decides what is significant."""
    neutral_share = allowed_share or 0.5  # where none is allowed, each is a miss, and the next request ends it

    def is_significant(scores: Floats) -> bool:
        breaks = min(len(scores), float(scores.sum()) + neutral_share * len(scores))
        p_value = special.betainc(breaks, len(scores) - breaks + 1, allowed_share)
        return bool(p_value < _FALSE_ALARM_RATE / len(broken))

    return _MissDetector(starts_s, broken - neutral_share, is_significant)


def _mean_detector(sample: RequestSample, target: Target, rows: Mask) -> _MissDetector:
    """Scores a value's distance from the limit, in limits. Its scatter before any burst decides what is significant."""
    table = sample.table
    values = sample.per_request(target.metric)
    if target.metric == "itl":
        values = table["gap_sum_ms"] / np.fmax(1, table["gap_count"])
    scores = np.where(sample.succeeded, np.nan_to_num(values / max(target.limit, 1e-9)) - 1, 1.0)[rows]
    starts_s = table["start_s"][rows]
    first_burst_s = min((burst.start_s for burst in sample.manifest.bursts), default=np.inf)
    baseline = scores[starts_s < sample.window_s[0] + first_burst_s]
    deviation = min(1.0, float(baseline.std())) if len(baseline) >= MIN_SAMPLE_SIZE else 1.0

    def is_significant(stretch: Floats) -> bool:
        is_beyond_chance = stretch.sum() > _MIN_MEAN_MISS_Z * deviation * len(stretch) ** 0.5
        return bool(is_beyond_chance and (stretch > 0).sum() >= _MIN_SLOW_REQUESTS)

    return _MissDetector(starts_s, scores, is_significant)


def _cusum_stretches(scores: list[float], offset: int) -> Iterator[tuple[int, int]]:
    """Yields the start and the end of each stretch over which the cumulative sum rises to a peak."""
    begin = end = offset
    total = peak = 0.0
    for position, score in enumerate(itertools.chain(scores, [-np.inf]), offset):
        total += score
        if total > peak:
            peak = total
            end = position + 1
        elif total <= max(0.0, peak - _CUSUM_RESET):
            if peak:
                yield begin, end
            begin = position + 1
            total = peak = 0.0


def _worst_part(scores: Floats, offset: int) -> tuple[int, int]:
    """Returns the start and the end of the part that is at least half as bad as the whole stretch."""
    sums = np.concatenate([[0.0], np.cumsum(scores - scores.mean() / 2)])
    end = max(1, int(np.argmax(sums - np.minimum.accumulate(sums))))
    return offset + int(np.argmin(sums[:end])), offset + end


def _find_misses(detectors: Sequence[_MissDetector], start_s: float, end_s: float) -> list[_MissSpan]:
    return sorted(miss for detector in detectors for miss in detector.find(start_s, end_s))


def _merge_spans(misses: Sequence[_MissSpan], origin_s: float) -> list[TimeSpan]:
    """Returns the union of sorted misses, counted from `origin_s`."""
    spans: list[TimeSpan] = []
    for miss in misses:
        first_s = round(miss.start_s - origin_s, 3)
        last_s = round(miss.end_s - origin_s, 3)
        if spans and first_s <= spans[-1][1]:
            spans[-1] = (spans[-1][0], max(last_s, spans[-1][1]))
        else:
            spans.append((first_s, last_s))
    return spans


def _burst_outcomes(run: RequestSample, detectors: Sequence[_MissDetector]) -> list[BurstOutcome]:
    bursts = run.manifest.bursts
    origin_s, end_s = run.window_s
    starts_s = run.table["start_s"][run.sent] - origin_s
    missed_before = bool(_find_misses(detectors, origin_s, origin_s + bursts[0].start_s))
    next_starts_s = [*(burst.start_s for burst in bursts[1:]), end_s - origin_s]
    outcomes = []
    for burst, until_s in zip(bursts, next_starts_s, strict=True):
        outcome = BurstOutcome(factor=burst.factor, start_s=burst.start_s, end_s=burst.end_s)
        outcome.requests = int(((starts_s >= burst.start_s) & (starts_s < burst.end_s)).sum())
        outcomes.append(outcome)
        if not detectors or not outcome.requests:
            continue
        misses = _find_misses(detectors, origin_s + burst.start_s, origin_s + until_s)
        aftermath_s = max(_MIN_BURST_AFTERMATH_S, burst.end_s - burst.start_s)
        misses = _caused_by_burst(misses, origin_s + burst.end_s, aftermath_s)
        outcome.missed = _merge_spans(misses, origin_s)
        outcome.degraded_s = round(sum(last_s - first_s for first_s, last_s in outcome.missed), 3)
        outcome.recovered = until_s > burst.end_s and all(miss.is_over for miss in misses)
        outcome.missed_before = missed_before
        if outcome.recovered and outcome.missed:
            outcome.recovered_at_s = outcome.missed[-1][1]
            outcome.recovery_s = round(max(0.0, outcome.recovered_at_s - burst.end_s), 3)
    return outcomes


def _caused_by_burst(misses: Sequence[_MissSpan], burst_end_s: float, aftermath_s: float) -> list[_MissSpan]:
    """Returns the sorted misses that a burst explains. One that begins after a long calm has another cause."""
    caused = []
    trouble_end_s = burst_end_s
    for miss in misses:
        if miss.start_s <= trouble_end_s + aftermath_s:
            caused.append(miss)
            trouble_end_s = max(trouble_end_s, miss.end_s)
    return caused
