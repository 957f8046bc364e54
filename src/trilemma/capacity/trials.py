"""The quick simulations that searches rest on. None of them includes the twin's error.

- The saturation rate is the throughput of one replica that is never idle.
- A rating is the load that one replica holds within the targets. Default slots and scaling targets come from it. Each
  target is judged on its own metric and statistic, over the requests that it is about, and only in the part of a trial
  where the replica is neither filling up nor draining.
- A screening says which targets a whole fleet or deployment misses, and by how much.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import msgspec
import numpy as np

from trilemma.analysis.deployment import DeploymentSummary, summarize_deployment
from trilemma.analysis.evaluation import judge_sample, judge_view
from trilemma.analysis.run_view import RunView
from trilemma.analysis.statistics import CountedValues, SortedValues, percentile, trimmed_mean
from trilemma.analysis.targets import LATENCIES, METRICS, SHARE, TENANT_PREFIX, Statistic, Target, select_targets
from trilemma.analysis.verdict import TOLERATED_FAILURES, DeclaredFigure, Judgment, Verdict
from trilemma.bisection import bisect_integers, bisect_reals, geometric_steps
from trilemma.capacity.simulation import Scenario, TokenGaps, build_token_gaps, gather_column
from trilemma.capacity.spec import DeploymentSpec, PoolSpec, RequestChanges, SegmentPolicy
from trilemma.policy.backends import Balancer
from trilemma.records.manifest import Window
from trilemma.records.table import Floats, Mask, Table
from trilemma.twin import engine
from trilemma.twin.demand import SHARED_PREFIX, Demand, Mix, SampledCall, WorkEstimator, draw_jitters
from trilemma.twin.engine import Fleet
from trilemma.twin.fitted import FittedTwin
from trilemma.twin.settings import Twin

DEFAULT_SCALE_TARGET = 0.7  # the share of a replica's full rate at which an autoscaler keeps it

_DEFAULT_MAX_SEQUENCES = 1024
_MIN_SATURATION_CALLS = 2000
_MAX_SATURATION_CALLS = 40_000
_SATURATION_CALLS_PER_SLOT = 10

# Shares of the rate at saturation.
_MAX_USE = 0.9
_LIGHT_USE = 0.05
_IDLE_USE = 0.002

_RATE_PRECISION = 1.04
_MIN_TRIAL_CALLS = 2400
_MAX_TRIAL_CALLS = 24_000
_TRIAL_CALLS_PER_SLOT = 30
_CALLS_IN_THE_TAIL = 20
_UNSETTLED_SHARE = 0.1  # of a trial's calls, at each end
_ROOM_QUANTILE = 0.95
_DECODE_METRICS = [name for name in LATENCIES if not METRICS[name].includes_queue_wait]

_TRIAL_TASKS = 600
_WARMUP_TASKS = 100
_MAX_TASK_TRIAL_S = 86_400.0

GROWING_QUEUE_MISS = "a queue that does not keep growing"  # what a screening can miss beside the user's targets
_SCREENING_STEPS = 20_000
_MAX_EXCESS = 1000.0


def saturation_rate(fitted: FittedTwin, mix: Mix, balancer: Balancer) -> float:
    """Returns the calls per second of one replica that is never idle.

    Only prefix affinity brings a conversation, or a trace's block, back to the replica where it is cached.
    """
    twin = fitted.engine
    slots = max_batch_size(fitted, mix)
    calls = _calls_that_fit(twin, mix)
    if not calls:
        return 0.0
    count = min(_MAX_SATURATION_CALLS, max(len(calls), _MIN_SATURATION_CALLS, _SATURATION_CALLS_PER_SLOT * slots))
    endless = _repeat_calls(_interleave_tasks(calls, slots), has_affinity=balancer is Balancer.PREFIX_AFFINITY)
    sequences = list(itertools.islice(endless, count))
    Fleet(msgspec.structs.replace(twin, max_sequences=slots)).serve(sequences, math.inf)

    # The rate is that of first tokens, which have no drain at the end. The start, when all slots were free, is skipped.
    first_tokens_ms = np.sort([sequence.first_ms for sequence in sequences if sequence.first_ms < math.inf])
    started = len(first_tokens_ms)
    if not started:
        return 0.0
    skipped = min(started // 4, 2 * slots)
    if started > 4 * slots:
        skipped += (started - 1 - skipped) % slots  # leaves whole batches, in case they go in waves
    span_ms = float(first_tokens_ms[-1] - first_tokens_ms[skipped])
    return 1000 * (started - 1 - skipped) / span_ms if span_ms else 0.0


def max_batch_size(fitted: FittedTwin, mix: Mix) -> int:
    """Returns the most requests that a replica runs at once. If its limit is unknown, that is the most ever seen."""
    twin = fitted.engine
    seen = fitted.seen
    if twin.max_sequences or seen is None:
        return twin.max_sequences or _DEFAULT_MAX_SEQUENCES
    by_memory = math.inf if twin.max_kv_tokens else seen.kv_tokens / (mix.input_tokens + mix.output_tokens / 2)
    return max(1, int(min(math.ceil(seen.sequences), by_memory)))


def build_work_estimator(fitted: FittedTwin, mix: Mix) -> WorkEstimator:
    """Returns a function that gives roughly each call's share of a full replica's time, to find a trace's peak by."""
    twin = fitted.engine
    slots = max_batch_size(fitted, mix)

    def estimate_ms(input_tokens: Floats, output_tokens: Floats) -> Floats:
        context_tokens = input_tokens + output_tokens / 2
        batch_share = np.maximum(1 / slots, context_tokens / (twin.max_kv_tokens or np.inf))
        token_ms = twin.step_ms * batch_share + twin.decode_ms + twin.context_ms * context_tokens
        prefill_ms = input_tokens * (twin.prefill_ms + twin.attention_ms * input_tokens / 2)
        return np.asarray(prefill_ms + output_tokens * token_ms)

    return estimate_ms


class Rating(NamedTuple):
    """The load that one replica holds within the targets."""

    full_rate: float  # calls per second
    room: int  # the requests in flight at that rate, 95% of the time
    slots: int  # the room, or less if a replica that is kept that full would miss a TPOT or ITL target
    curve: tuple[tuple[float, float], ...]  # rates, each with its mean number in flight

    def in_flight_at(self, rate: float) -> float:
        rates, counts = zip((0.0, 0.0), *self.curve, strict=True)
        return float(np.interp(rate, rates, counts))

    def rate_at(self, in_flight: float) -> float:
        rates, counts = zip((0.0, 0.0), *self.curve, strict=True)
        return float(np.interp(in_flight, counts, rates))


class CallTarget(NamedTuple):
    """A latency or errors target, or goodput as a share, with the numbers of the segments whose calls it is about."""

    target: Target
    segments: tuple[int, ...]


class RatingTargets(NamedTuple):
    """The targets that a replica is rated on."""

    on_calls: Sequence[CallTarget]
    on_tasks: Sequence[Callable[[float], bool]] = ()  # each says whether its target holds at so many calls per second
    timeout_s: float = math.inf


def build_rating_targets(scenario: Scenario, fitted: FittedTwin, mix: Mix, changes: RequestChanges) -> RatingTargets:
    """Turns a load's targets into those that one replica is rated on.

    As in a verdict, a run's target holds in each segment too, unless that has its own for the same figure.
    """
    targets = [target for target in scenario.targets if target.is_latency_or_errors]
    if not (scenario.setup.streamed and scenario.demand.server.generates):
        targets = [target for target in targets if not target.definition.needs_stream]
    of_calls = [target for target in targets if target.scope is None]
    of_tasks = [target for target in targets if target.scope is not None]

    names = [segment.name for segment in scenario.demand.traffic.segments]
    call_targets = [CallTarget(target, tuple(range(len(names)))) for target in select_targets(of_calls, None)]
    for number, name in enumerate(names):
        if name is not None:
            call_targets += [CallTarget(target, (number,)) for target in select_targets(of_calls, name)]
    for target in of_calls:
        if target.is_for_tenant:
            call_targets.append(CallTarget(target, _segments_of_tenant(scenario, target)))
    call_targets += _goodput_shares(scenario, mix)
    task_checks = _build_task_checks(replace(scenario, targets=of_tasks), fitted, mix, changes)
    return RatingTargets(call_targets, task_checks, scenario.setup.timeout_s)


def _goodput_shares(scenario: Scenario, mix: Mix) -> Iterator[CallTarget]:
    """A goodput rate is the whole fleet's, so one replica is held to the share of the load that the rate is."""
    segments = scenario.demand.traffic.segments
    for target in scenario.targets:
        if target.name != "goodput":
            continue
        if target.is_for_tenant:
            numbers = _segments_of_tenant(scenario, target)
        else:
            numbers = tuple(number for number, segment in enumerate(segments) if target.segment in (None, segment.name))
        offered_per_s = (mix.per_s or 0.0) * sum(segments[number].share for number in numbers)
        if target.unit is SHARE:
            yield CallTarget(target, numbers)
        elif offered_per_s:
            yield CallTarget(target._replace(limit=target.limit / offered_per_s, unit=SHARE), numbers)


def _segments_of_tenant(scenario: Scenario, target: Target) -> tuple[int, ...]:
    return tuple(
        number for number, tenant in enumerate(scenario.tenants) if f"{TENANT_PREFIX}{tenant}" == target.segment
    )


def _build_task_checks(
    scenario: Scenario, fitted: FittedTwin, mix: Mix, changes: RequestChanges
) -> list[Callable[[float], bool]]:
    """A task's calls wait for each other, so these trials send whole tasks to a deployment of one replica."""
    if not scenario.demand.has_tasks:
        return []
    traffic = scenario.demand.traffic
    plan = DeploymentSpec(
        pools=(PoolSpec(name="replica", speed=fitted),),
        standings=tuple(SegmentPolicy() for _ in traffic.segments),
        reshaping=changes._replace(small_share=0.0),
    )

    @cache
    def misses_at(calls_per_s: float) -> list[TargetMiss]:
        rate = max(calls_per_s / mix.calls_per_arrival, _TRIAL_TASKS / _MAX_TASK_TRIAL_S)
        window = Window(_WARMUP_TASKS / rate, _TRIAL_TASKS / rate)
        steady = replace(
            traffic, rate=rate, trace=None, stages=[], bursts=[], concurrency=None, max_in_flight=None, window=window
        )
        manifest = msgspec.structs.replace(scenario.manifest, window=window, stages=[], bursts=[])
        return screen(replace(scenario, demand=Demand(steady, fitted.server), manifest=manifest, plan=plan)).misses

    def holds(target: Target, calls_per_s: float) -> bool:
        # A segment inherits the run's target, and its miss then has the segment's name in front.
        return not any(miss.target.endswith(target.text) for miss in misses_at(calls_per_s))

    return [partial(holds, target) for target in scenario.targets]


def rate_replica(fitted: FittedTwin, mix: Mix, targets: RatingTargets) -> Rating | None:
    """Rates a replica, or returns None if no call fits in it. A target that it misses even when idle is left out."""
    calls = _calls_that_fit(fitted.engine, mix)
    saturation = saturation_rate(fitted, mix, Balancer.ROUND_ROBIN)
    if not calls or not saturation:
        return None
    trials = _RatingTrials(fitted.engine, calls, targets)
    full_rate = trials.find_full_rate(saturation)
    trials.at_rate(DEFAULT_SCALE_TARGET * full_rate)  # for the curve
    room = trials.at_rate(full_rate).room
    slots = trials.find_slots(room, idle_rate=_IDLE_USE * saturation)
    return Rating(full_rate, room, slots, trials.curve())


class _RatingTrials:
    """Runs trials of one replica, and keeps them."""

    def __init__(self, twin: Twin, calls: list[SampledCall], targets: RatingTargets) -> None:
        self._twin = twin
        self._calls = [calls[index] for index in np.random.default_rng(0).permutation(len(calls))]
        self._targets = targets
        self._trials: dict[float, _RatingTrial] = {}

    def curve(self) -> tuple[tuple[float, float], ...]:
        """Returns each rate that was tried, with its mean number in flight by Little's law."""
        return tuple((rate, rate * trial.mean_e2e_s) for rate, trial in sorted(self._trials.items()))

    def find_full_rate(self, saturation: float) -> float:
        """Returns the highest rate at which all the attainable targets hold."""
        low = _LIGHT_USE * saturation
        high = _MAX_USE * saturation
        checks: list[Callable[[float], bool]] = [partial(self._meets_at, target) for target in self._targets.on_calls]
        attainable = []
        for check in (*checks, *self._targets.on_tasks):
            if check(_LIGHT_USE * saturation):
                attainable.append(check)
            elif check(_IDLE_USE * saturation):
                attainable.append(check)
                low = _IDLE_USE * saturation
        self.at_rate(low)  # both ends are for the curve
        self.at_rate(high)

        def holds(rate: float) -> bool:
            return all(check(rate) for check in attainable)

        if holds(high):
            return high
        steps = geometric_steps(low, high, _RATE_PRECISION)
        return bisect_reals(holds, good=low, bad=high, steps=steps, geometric=True)

    def find_slots(self, room: int, idle_rate: float) -> int:
        """Returns the most slots, up to `room`, at which TPOT and ITL targets hold while every slot is taken.

        That is the state in overload. Waiting for a slot delays the first token, and not those after it.
        """
        targets = [
            call_target
            for call_target in self._targets.on_calls
            if call_target.target.metric in _DECODE_METRICS and self._meets_at(call_target, idle_rate)
        ]

        def holds(slots: int) -> bool:
            trial = self._run_kept_full(slots)
            return all(trial.meets(target) for target in targets)

        if not targets or holds(room):
            return room
        return bisect_integers(holds, good=1, bad=room)

    def at_rate(self, rate: float) -> "_RatingTrial":
        """Returns the trial at this rate. It is run again with more calls if its batch proves large."""
        if rate not in self._trials:
            trial = self._run_poisson(rate, self._count_calls(0))
            if self._count_calls(trial.room) > self._count_calls(0):
                trial = self._run_poisson(rate, self._count_calls(trial.room))
            self._trials[rate] = trial
        return self._trials[rate]

    def _meets_at(self, target: CallTarget, rate: float) -> bool:
        return self.at_rate(rate).meets(target)

    def _count_calls(self, in_flight: int) -> int:
        """Returns enough calls to turn the batch over many times, and to fill the tail of each percentile."""
        count = max(_MIN_TRIAL_CALLS, _TRIAL_CALLS_PER_SLOT * in_flight)
        for target, segments in self._targets.on_calls:
            share = len([call for call in self._calls if call.segment in segments]) / len(self._calls)
            if target.statistic is Statistic.PERCENTILE and share:
                count = max(count, math.ceil(_CALLS_IN_THE_TAIL / (1 - target.share) / share))
        return min(count, _MAX_TRIAL_CALLS)

    def _build_sequences(self, count: int) -> list[engine.Sequence]:
        return list(itertools.islice(_repeat_calls(self._calls, has_affinity=False), count))

    def _run_poisson(self, rate: float, count: int) -> "_RatingTrial":
        sequences = self._build_sequences(count)
        due_ms = np.cumsum(np.random.default_rng(0).exponential(1000 / rate, count))
        for sequence, moment_ms in zip(sequences, due_ms.tolist(), strict=True):
            sequence.arrival_ms = moment_ms + self._twin.ttft_offset_ms
        fleet = Fleet(self._twin)
        fleet.serve(sequences, math.inf)
        return self._measure(fleet, sequences)

    def _run_kept_full(self, slots: int) -> "_RatingTrial":
        sequences = self._build_sequences(self._count_calls(slots))
        fleet = Fleet(self._twin)
        now_ms = 0.0
        for number, sequence in enumerate(sequences):
            ended = fleet.next_end(math.inf) if number >= slots else None
            if ended:
                now_ms, _ = ended
            sequence.arrival_ms = now_ms + self._twin.ttft_offset_ms
            fleet.send(sequence)
        while fleet.next_end(math.inf):
            pass
        return self._measure(fleet, sequences)

    def _measure(self, fleet: Fleet, sequences: list[engine.Sequence]) -> "_RatingTrial":
        segments = np.resize([call.segment for call in self._calls], len(sequences))
        return _RatingTrial(fleet.engines[0], sequences, segments, self._targets)


class _RatingTrial:
    """The latencies of one simulation of one replica."""

    def __init__(
        self, replica: engine.Engine, sequences: list[engine.Sequence], segments: Floats, targets: RatingTargets
    ) -> None:
        twin = replica.twin
        count = len(sequences)
        first_ms = gather_column(sequences, "first_ms")
        end_ms = gather_column(sequences, "end_ms")
        due_ms = gather_column(sequences, "arrival_ms") - twin.ttft_offset_ms
        jitter = draw_jitters(np.random.default_rng(1), count)
        input_tokens = gather_column(sequences, "input_tokens")
        outside_ms = twin.request_delay_ms(input_tokens, jitter)
        delay_ms = gather_column(sequences, "delay_ms") + outside_ms
        served = end_ms < math.inf  # a static batch that never fills is left waiting
        gap_counts = np.where(served, gather_column(sequences, "output_tokens") - 1, 0.0)
        decoding_ms = np.subtract(end_ms, first_ms, out=np.zeros(count), where=served)
        ttft_ms = first_ms + delay_ms - due_ms
        e2e_ms = end_ms + delay_ms - due_ms
        self._columns = {
            "start_s": due_ms / 1000,
            "ttft_ms": ttft_ms,
            "first_answer_ms": ttft_ms,
            "e2e_ms": e2e_ms,
            "input_tokens": input_tokens,
            "output_tokens": gap_counts + 1,
            "gap_count": gap_counts,
            "gap_sum_ms": decoding_ms,
        }
        self._timed_out = e2e_ms > targets.timeout_s * 1000
        self._latency_targets = [target for target in targets.on_calls if target.target.metric in LATENCIES]
        self._segments = segments

        unsettled = int(_UNSETTLED_SHARE * count)
        self._measured = served.copy()
        self._measured[:unsettled] = False
        self._measured[count - unsettled :] = False
        if not self._measured.any():
            self._measured = served
        in_flight = np.arange(count) - np.searchsorted(np.sort(end_ms + delay_ms), due_ms)
        self.mean_e2e_s = float(e2e_ms[self._measured].mean()) / 1000
        self.room = 1 + int(np.quantile(in_flight[self._measured], _ROOM_QUANTILE))

        self._runs = replica.step_runs
        self._gap_counts = gap_counts
        self._first_steps = gather_column(sequences, "first_step")
        self._paused = [(row, sequence.pauses) for row, sequence in enumerate(sequences) if sequence.pauses]

    def meets(self, call_target: CallTarget) -> bool:
        """Says whether the trial's calls in the target's segments meet it."""
        target = call_target.target
        rows = self._measured & np.isin(self._segments, call_target.segments)
        if not rows.any():
            return True
        if target.name == "errors":
            return target.is_met_by(float(self._timed_out[rows].mean()))
        if target.name == "goodput":
            return target.is_met_by(float(self._within_every_limit()[rows].mean()))
        if target.metric == "itl":
            gaps_us = self._sorted_gaps_us(rows)
            return not len(gaps_us) or target.is_met_by(_compute_statistic(gaps_us, target) / 1000)
        values = self._latencies_ms(target.metric)
        if target.statistic is Statistic.PERCENTILE:  # only a percentile counts a failure as infinitely slow
            values = np.where(self._timed_out, math.inf, values)
        values = np.sort(values[rows & ~np.isnan(values)])
        return not len(values) or target.is_met_by(_compute_statistic(values, target))

    def _latencies_ms(self, metric: str) -> Floats:
        """Returns each call's latency as `METRICS` defines it. The gaps are costly, so they are built on demand."""
        definition = METRICS[metric]
        assert definition.latency_ms is not None
        columns = self._columns
        if definition.needs_gaps:
            columns = columns | {"gap_max_ms": self._gaps(self._measured).longest_ms}
        return definition.latency_ms(Table.from_columns(columns, np.empty(0, np.float32), [None]))

    def _within_every_limit(self) -> Mask:
        good = ~self._timed_out
        for target, segments in self._latency_targets:
            values = self._latencies_ms(target.metric)
            good &= ~(np.isin(self._segments, segments) & (values >= target.limit))
        return good

    def _gaps(self, rows: Mask) -> TokenGaps:
        counts = np.where(rows, self._gap_counts, 0.0)
        paused = [(row, pauses) for row, pauses in self._paused if counts[row]]
        return build_token_gaps([self._runs], np.zeros(len(rows), np.int64), self._first_steps, counts, paused)

    def _sorted_gaps_us(self, rows: Mask) -> SortedValues:
        """Returns the gaps of these calls. A step counts once for each of them that was in its batch."""
        gaps = self._gaps(rows)
        size = len(gaps.values_us) + 1
        joined = np.bincount(gaps.starts.astype(np.int64), minlength=size)
        left = np.bincount((gaps.starts + gaps.counts).astype(np.int64), minlength=size)
        batch_sizes = np.cumsum(joined - left)[:-1]
        return CountedValues(gaps.values_us[batch_sizes > 0], batch_sizes[batch_sizes > 0])


def _compute_statistic(ordered: SortedValues, target: Target) -> float:
    """Returns the target's percentile of the values, or the mean of their lowest share."""
    if target.statistic is Statistic.MEAN:
        return trimmed_mean(ordered, target.share)
    return percentile(ordered, target.share)


def _calls_that_fit(twin: Twin, mix: Mix) -> list[SampledCall]:
    return [call for call in mix.calls if twin.holds(call.input_tokens + call.output_tokens)]


def _interleave_tasks(calls: list[SampledCall], slots: int) -> list[SampledCall]:
    """Reorders calls so that a task's come one after another, with those of the other tasks between them."""
    keys = []
    task_number = 0
    for call in calls:
        if call.position == 0:
            task_number += 1
        keys.append((task_number // (2 * slots), call.position))
    return [calls[index] for index in sorted(range(len(calls)), key=keys.__getitem__)]


def _repeat_calls(calls: list[SampledCall], *, has_affinity: bool) -> Iterator[engine.Sequence]:
    """Yields the calls over and over. Only a segment's shared prefix stays cached from one lap to the next."""
    for lap in itertools.count():
        for call in calls:
            chain = []
            for name, tokens in call.chain or ():
                if isinstance(name, tuple) and name[0] == SHARED_PREFIX:
                    chain.append((name, tokens))
                elif has_affinity:
                    chain.append(((lap, name), tokens))
            output_tokens = max(1, call.output_tokens)
            yield engine.Sequence(
                0.0, call.input_tokens, output_tokens, cached=call.cached, chain=None if call.cached else chain
            )


# Screening a whole fleet or deployment


class TargetMiss(msgspec.Struct):
    """A missed target. `excess` is how many times its limit the figure is. In JSON an infinite `measured` is null."""

    target: str
    measured: float | None
    excess: float


class Screening(msgspec.Struct, kw_only=True):
    """What a search needs to know of one simulation."""

    misses: list[TargetMiss]  # the worst first
    missed_judgments: list[Judgment]  # those of the misses that are of the user's targets
    tightest: float  # the figure, other than a cost, that comes nearest to its limit, as a share of that
    latency_ms: float | None
    per_request_usd: float | None
    sent: int
    mean_in_flight: float
    holds_bursts: bool
    deployment: DeploymentSummary | None

    @property
    def excess(self) -> float:
        """How far it is from meeting the targets."""
        return total_excess(self.misses)


def total_excess(misses: Sequence[TargetMiss]) -> float:
    """Returns one figure for how bad some misses are together. Even a miss at the very limit adds to it."""
    return sum(math.log(miss.excess) + 0.01 for miss in misses)


def simulate_lightly(scenario: Scenario) -> RunView:
    """Simulates a scenario, and keeps few gaps between tokens unless a target is about them."""
    if not any(target.definition.needs_gaps for target in scenario.targets):
        scenario = replace(scenario, setup=replace(scenario.setup, most_steps=_SCREENING_STEPS))
    return RunView(scenario.records().table, scenario.manifest, scenario.targets)


def screen(scenario: Scenario, latency: Target | None = None) -> Screening:
    """Screens a scenario. `latency` names a figure to take over all of the load, with failures as infinitely slow."""
    run = simulate_lightly(scenario)
    declared = {DeclaredFigure.parse(text).figure for text in scenario.manifest.declared}
    judgments = [
        judgment
        for view in (run, *run.segments, *run.tenants.values())
        for judgment in judge_view(view, saturated=False)
        if judgment.measured is not None and judgment.parse_target().figure not in declared
    ]
    missed = [judgment for judgment in judgments if _is_missed(judgment)]
    misses = [
        TargetMiss(judgment.full_name, judgment.measured, max(1.0, _share_of_limit(judgment))) for judgment in missed
    ]
    misses += _untargeted_misses(run)
    about_service = [judgment for judgment in judgments if judgment.parse_target().metric != "cost"]

    sample = run.calls
    succeeded = int(sample.ok.sum())
    per_request_usd = None
    if sample.cost is not None and succeeded:
        per_request_usd = float(sample.cost[sample.in_window].sum()) / succeeded
    opens_s, closes_s = sample.window_s
    time_series = sample.table.deployment
    return Screening(
        misses=sorted(misses, key=lambda miss: miss.excess, reverse=True),
        missed_judgments=sorted(missed, key=_share_of_limit, reverse=True),
        tightest=max(map(_share_of_limit, about_service), default=0.0),
        latency_ms=_measure_latency_ms(run, latency) if latency else None,
        per_request_usd=per_request_usd,
        sent=int(sample.sent.sum()),
        mean_in_flight=float(sample.table["e2e_ms"][sample.sent].sum()) / 1000 / max(1e-3, closes_s - opens_s),
        holds_bursts=holds_bursts(run),
        deployment=summarize_deployment(run, time_series) if time_series else None,
    )


def holds_bursts(run: RunView) -> bool:
    """Returns whether a run recovers from each burst within `burst.degraded`, or without that target never degrades."""
    limits = [target for target in run.targets if target.name == "burst.degraded"]

    def is_brief(degraded_s: float) -> bool:
        return all(target.is_met_by(degraded_s * 1000) for target in limits) if limits else degraded_s == 0

    return all(burst.degraded_s is None or (burst.recovered and is_brief(burst.degraded_s)) for burst in run.bursts)


def _measure_latency_ms(run: RunView, figure: Target) -> float | None:
    view = run
    if figure.segment:
        view = next(segment for segment in run.segments if segment.name == figure.segment)
    sample = view.sample_for(figure.scope)
    return judge_sample(sample, figure, errors_judged=True).measured if sample else None


def _is_missed(judgment: Judgment) -> bool:
    target = judgment.parse_target()
    # A time that had not ended when the window did is not known to be short.
    has_not_ended = judgment.unit == "ms" and not target.is_latency_or_errors and judgment.high == math.inf
    return judgment.verdict is Verdict.FAIL or has_not_ended or not target.is_met_by(judgment.measured or 0.0)


def _share_of_limit(judgment: Judgment) -> float:
    """Returns how much of its limit a figure takes up. Above 1, it is beyond the limit."""
    value = judgment.measured or 0.0
    is_upper_limit = "<" in judgment.parse_target().sign
    used = value if is_upper_limit else judgment.limit
    allowed = judgment.limit if is_upper_limit else value
    if allowed:
        return min(_MAX_EXCESS, used / allowed)
    return 2.0 if used else 0.0


def _untargeted_misses(run: RunView) -> Iterator[TargetMiss]:
    """Yields what no plan may do even without a target on it: fail often, or let a queue grow."""
    sample = run.calls
    failed_share = int(sample.failed.sum()) / max(1, int(sample.sent.sum()))
    allows_failures = any(target.name in ("errors", "shed", "missed", "burst.degraded") for target in run.targets)
    if failed_share > TOLERATED_FAILURES and not allows_failures:
        yield TargetMiss(f"errors<{TOLERATED_FAILURES:.0%}", failed_share, failed_share / TOLERATED_FAILURES)
    if run.is_overloaded():
        yield TargetMiss(GROWING_QUEUE_MISS, None, 2.0)
