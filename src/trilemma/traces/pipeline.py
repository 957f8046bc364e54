"""One request type: its traces, its stages, their times, and its latency formula.

The formula follows from which stages run in parallel. Stages that fall into groups with no overlap between them are a
sum. Groups that all overlap each other are a max. Anything else is not series-parallel. A formula is then checked
against the traces, and is reported only if it fits them.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from trilemma.records.table import Floats, Ints, Mask
from trilemma.traces.columns import SpanColumns, covered_time, group_starts, time_bounds
from trilemma.traces.forest import SpanForest, match_names
from trilemma.traces.settings import (
    FormulaNode,
    FormulaOperator,
    FormulaTerm,
    combine_terms,
    evaluate_formula,
    formula_leaves,
)
from trilemma.traces.spans import SpanRole
from trilemma.traces.stages import (
    MIN_TRACES_FOR_ORDER,
    NEARLY_ALWAYS,
    SiblingTiming,
    SpanSchedule,
    TraceStage,
    find_stages,
)

ROOT_STAGE = 0
# Given the names of the stages, it returns the matrix of those that run in parallel.
KnownConcurrency = Callable[[list[str]], Mask]

_MAX_COUPLING_CANDIDATES = 12
_MIN_COUPLED_US_PER_MS = 50  # a stage is checked for coupling only if it takes over 5% of the traces' time
_COUPLED_SPREAD_RATIO = 0.25


class UsageRows(NamedTuple):
    """A pipeline's rows of the usage arrays, with the stage and the trace of each."""

    rows: Ints
    stages: Ints
    traces: Ints


class TracePipeline:
    """The traces of one request type, with their stages and what waits for what.

    `forest` has every trace, and gives the costs and the failures. `timed` has only the spans that were waited for, in
    the `counted` traces: those that succeeded, or all of them if none did. Latencies and the schedule come from that.
    """

    def __init__(
        self,
        forest: SpanForest,
        name: str,
        model_stages: Sequence[str],
        repairs: Counter[str],
        known_concurrency: KnownConcurrency | None = None,
    ) -> None:
        spans = forest.spans
        self.forest = forest
        self.name = name
        self.stages, self.span_stage = find_stages(forest, name, model_stages, repairs)
        self.failed = spans.failed[: forest.trace_count]
        self.counted = self.failed if self.failed.all() else ~self.failed

        is_timed = spans.waited & self.counted[spans.trace]
        self._is_listener = np.zeros(len(spans), bool)
        if self.stages[ROOT_STAGE].has_model and not known_concurrency:
            self._is_listener[is_timed] = _find_listeners(
                spans if is_timed.all() else spans.take(is_timed), self.span_stage[is_timed], self.stages
            )
            is_timed &= ~self._is_listener
        self.timed = forest if is_timed.all() else forest.select_spans(is_timed)
        self.e2e_ms: Floats = self.timed.spans.end[: self.timed.trace_count] / 1000

        siblings = SiblingTiming(self.timed.spans, self.span_stage[is_timed], len(self.stages))
        if known_concurrency:
            self.concurrent = known_concurrency([stage.name for stage in self.stages])
        else:
            self.concurrent = siblings.concurrent_stages()
        triggers = siblings.count_triggers()
        self.is_waited = np.bincount(siblings.stage, minlength=len(self.stages)) > 0
        # Arranging the children may mark more stages as concurrent, so it comes before the schedule.
        self._arrangements: dict[int, FormulaTerm | None] = {}
        for number, stage in enumerate(self.stages):
            children = [child for child in stage.children if self.is_waited[child]]
            if children:
                self._arrangements[number] = _arrange(children, self.concurrent, triggers)
        self.sequential_pairs: list[list[int]] = np.argwhere((triggers > 0) & ~self.concurrent).tolist()
        self.schedule = SpanSchedule(siblings, self.concurrent, self.timed.levels)

    @cached_property
    def times(self) -> "StageDurations":
        """The stages' durations, from all spans of all traces."""
        return StageDurations(self.forest.spans, self.span_stage, len(self.stages))

    @cached_property
    def formula(self) -> "InferredFormula":
        """The latency formula."""
        return InferredFormula(self.stages, self._arrangements, self.schedule)

    @cached_property
    def usage(self) -> UsageRows:
        """The rows of the usage arrays that belong to this pipeline."""
        rows = np.flatnonzero(self.forest.usage_spans >= 0)
        spans = self.forest.usage_spans[rows]
        return UsageRows(rows, stages=self.span_stage[spans], traces=self.forest.spans.trace[spans])

    @property
    def listener_labels(self) -> list[str]:
        """The stages that only wait for a model's work, and so are kept off the critical path."""
        return [self.stages[number].label for number in np.unique(self.span_stage[self._is_listener]).tolist()]

    def find(self, pattern: str) -> list[int]:
        """Returns the stages with this label or identifier, or else with a matching name.

        A stage inside another one that matches is left out.
        """
        stages = self.stages
        matches = [number for number, stage in enumerate(stages) if pattern in (stage.label, stage.identifier)]
        if not matches or pattern == stages[matches[0]].name:
            by_name = match_names([stage.name for stage in stages], [pattern])
            by_name |= match_names([stage.label for stage in stages], [pattern])
            by_name |= np.array([stage.name.rpartition("#")[0] == pattern for stage in stages])
            matches = np.flatnonzero(by_name).tolist()
        return [number for number in matches if set(self.ancestors(number)).isdisjoint(matches)]

    def ancestors(self, number: int) -> list[int]:
        """Returns a stage's ancestors, from its parent up to the root."""
        ancestors = []
        while self.stages[number].parent >= 0:
            number = self.stages[number].parent
            ancestors.append(number)
        return ancestors

    def mean_ms_by_stage(self, values_us: Ints, traces: Mask) -> Floats:
        """Sums a column of `timed` by stage, and returns its mean over these counted traces in milliseconds."""
        weights = np.where(traces[self.timed.spans.trace], values_us, 0)
        return np.asarray(np.bincount(self.schedule.stage, weights, len(self.stages)) / traces.sum() / 1000)

    def usd_by_trace(self, stage: int = ROOT_STAGE) -> Floats | None:
        """Returns the cost of a stage and its descendants in each trace, or None if any part of it is unknown."""
        rows, stages, traces = self.usage
        usage = self.forest.usage
        is_inside = np.arange(len(self.stages)) == stage
        for number in range(stage + 1, len(self.stages)):
            is_inside[number] = is_inside[self.stages[number].parent]
        if stage != ROOT_STAGE and usage.pooled[rows[is_inside[stages]]].any():
            return None
        usd = np.bincount(traces, np.where(is_inside[stages], usage.usd[rows], 0.0), self.forest.trace_count)
        if not len(rows) or np.isnan(usd).any():
            return None
        return usd.astype(np.float64)

    def coupled_stages(self) -> list[tuple[str, str]]:
        """Returns the labels of parallel stages whose ends move together although their durations vary.

        That is the sign of a race, or of a stream and its consumer. Neither is modeled.
        """
        spans = self.timed.spans
        stage = self.schedule.stage
        total_us = np.bincount(stage, spans.end - spans.start, len(self.stages))
        total_us[~self.concurrent.any(axis=1)] = 0
        ends = {}
        durations = {}
        for number in np.argsort(-total_us)[:_MAX_COUPLING_CANDIDATES].tolist():
            if total_us[number] > self.e2e_ms.sum() * _MIN_COUPLED_US_PER_MS:
                rows = stage == number
                starts, ends[number] = time_bounds(
                    spans.trace[rows], self.timed.trace_count, spans.start[rows], spans.end[rows]
                )
                durations[number] = ends[number] - starts
        pairs = []
        for first, second in itertools.combinations(sorted(ends, key=lambda number: self.stages[number].label), 2):
            has_both = (ends[first] >= 0) & (ends[second] >= 0)
            if not self.concurrent[first, second] or has_both.sum() < MIN_TRACES_FOR_ORDER:
                continue
            end_spread = _p10_to_p90((ends[first] - ends[second])[has_both])
            duration_spread = min(_p10_to_p90(durations[first][has_both]), _p10_to_p90(durations[second][has_both]))
            if end_spread < _COUPLED_SPREAD_RATIO * duration_spread:
                pairs.append((self.stages[first].label, self.stages[second].label))
        return pairs


def _p10_to_p90(values: Ints) -> float:
    return float(np.ptp(np.percentile(values, (10, 90))))


class StageDurations:
    """Each stage's duration in each trace: the time for which any of its spans was open.

    There is an entry for each stage of each trace that has it, sorted by stage and then by trace.
    """

    def __init__(self, spans: SpanColumns, span_stage: Ints, stage_count: int) -> None:
        order = np.lexsort((spans.start, spans.trace, span_stage))
        first = group_starts(span_stage[order], spans.trace[order])
        self.span_entry = np.empty_like(order)
        self.span_entry[order] = np.cumsum(first) - 1
        self.trace = spans.trace[order][first]
        self.ms = covered_time(first, spans.start[order], spans.end[order]) / 1000
        self._stage_bounds = np.searchsorted(span_stage[order][first], np.arange(stage_count + 1))
        self._trace_count = int(spans.trace.max()) + 1

    def entries(self, stage: int) -> slice:
        """Returns the entries of a stage."""
        return slice(self._stage_bounds[stage], self._stage_bounds[stage + 1])

    def by_trace(self, stage: int, values: Floats | None = None) -> Floats:
        """Returns a stage's duration, or another value of its entries, for every trace. It is 0 in one without it."""
        entries = self.entries(stage)
        by_trace = np.zeros(self._trace_count)
        by_trace[self.trace[entries]] = self.ms[entries] if values is None else values[entries]
        return by_trace


# Listeners.

# Two ends are simultaneous if they are within this time, or this share of the time that the spans overlap.
_SIMULTANEOUS_US = 3000
_SIMULTANEOUS_SHARE = 0.005
_MIN_OVERLAP_RATIO = 20  # the overlap must be this many times that tolerance


def _find_listeners(spans: SpanColumns, span_stage: Ints, stages: list[TraceStage]) -> Mask:
    """Returns the spans of stages that only wait for a model's work, as the reader of a queue does.

    Such a stage has no role and no children, is open alongside the model's work for long, and nearly always closes when
    that ends. As a parallel branch it would hide that work from the critical path, and cap what a faster model gains.
    """
    stage_count = len(stages)
    is_plain_leaf = np.array([not (stage.children or stage.has_model) for stage in stages])
    is_plain_leaf &= np.bincount(span_stage, spans.role != SpanRole.UNKNOWN, stage_count) == 0
    has_model = np.array([stage.has_model for stage in stages])
    work = np.flatnonzero(has_model[span_stage] & (spans.parent >= 0))
    work_start, work_end = time_bounds(spans.parent[work], len(spans), spans.start[work], spans.end[work])

    # A group is the spans of one candidate stage under one parent.
    rows = np.flatnonzero(is_plain_leaf[span_stage] & (spans.parent >= 0))
    group_keys, group = np.unique(spans.parent[rows] * stage_count + span_stage[rows], return_inverse=True)
    parent, group_stage = np.divmod(group_keys, stage_count)
    group_start, group_end = time_bounds(group, len(group_keys), spans.start[rows], spans.end[rows])
    overlap = work_end[parent] - np.maximum(group_start, np.minimum(work_start[parent], work_end[parent]))
    tolerance = np.maximum(_SIMULTANEOUS_US, _SIMULTANEOUS_SHARE * overlap)
    ends_with_work = (overlap > _MIN_OVERLAP_RATIO * tolerance) & (abs(group_end - work_end[parent]) <= tolerance)
    open_time = np.bincount(group, spans.end[rows] - spans.start[rows], len(group_keys))
    listening_groups = np.bincount(group_stage, ends_with_work & (2 * open_time > overlap), stage_count)
    is_listener = listening_groups > NEARLY_ALWAYS * np.bincount(group_stage, minlength=stage_count)
    return np.asarray(is_listener[span_stage])


# The latency formula.

# A formula fits a trace if it gives its duration within this share, or within this time.
FORMULA_TOLERANCE = 0.05
_FORMULA_TOLERANCE_MS = 1.0
_MIN_FIT = 0.75  # the share of the traces that it must fit
_MAX_FORMULA_DEPTH = 24
_MIN_TRIGGER_SHARE = 0.005


def _arrange(members: list[int], concurrent: Mask, triggers: Ints) -> FormulaTerm | None:
    """Returns sibling stages as a series-parallel term, or None. Its leaves are the stages' numbers, as text.

    A short stage may always be over before one in another branch starts, without being waited for. Where that spoils
    the form, only the order that ever held a stage up is kept, and `concurrent` is changed to match.
    """
    if len(members) == 1:
        return str(members[0])
    block = np.ix_(members, members)
    observed = concurrent[block]
    split = _split(observed)
    if split is None:
        precedes = (triggers[block] > _MIN_TRIGGER_SHARE * triggers[:, members].sum(axis=0)) & ~observed
        for _ in range(len(members).bit_length()):  # the transitive closure, by repeated squaring
            precedes |= (precedes.astype(np.float32) @ precedes.astype(np.float32)) > 0
        relaxed = observed | ~(precedes | precedes.T | np.eye(len(members), dtype=bool))
        split = _split(relaxed)
        if split is None:
            return None
        concurrent[block] = relaxed
    operator, groups = split
    terms = [_arrange([members[position] for position in group], concurrent, triggers) for group in groups]
    if None in terms:
        return None
    return combine_terms(operator, (term for term in terms if term is not None))


def _split(concurrent: Mask) -> tuple[FormulaOperator, list[list[int]]] | None:
    """Splits stages into groups that run in sequence, or else into groups that run in parallel."""
    groups = _connected_components(concurrent)
    if len(groups) > 1:
        return "+", groups
    groups = _connected_components(~concurrent)
    if len(groups) > 1:
        return "max", groups
    return None


def _connected_components(linked: Mask) -> list[list[int]]:
    components = []
    unassigned = np.ones(len(linked), bool)
    while unassigned.any():
        component = np.zeros(len(linked), bool)
        grown = np.arange(len(linked)) == unassigned.argmax()
        while (grown != component).any():
            component = grown
            grown = component | linked[component].any(axis=0)
        components.append(np.flatnonzero(component).tolist())
        unassigned &= ~component
    return components


class InferredFormula:
    """A pipeline's latency formula, in which each stage is expanded into its children wherever that fits the traces."""

    def __init__(
        self, stages: list[TraceStage], arrangements: dict[int, FormulaTerm | None], schedule: SpanSchedule
    ) -> None:
        self._stages = stages
        self._arrangements = arrangements
        self._schedule = schedule
        self._trace_count = len(schedule.levels[0])
        self._times = StageDurations(schedule.spans, schedule.stage, len(stages))
        self._self_ms = np.bincount(self._times.span_entry, schedule.self_time) / 1000
        self._span_counts = np.bincount(self._times.span_entry)
        self._values: dict[str, Callable[[], Floats]] = {}
        self.unexpanded: dict[int, str] = {}  # the stages whose children have no formula, each with the reason
        self.rounds: dict[str, list[int]] = {}  # by its name, each term for stages that repeat in parallel
        term = self._expand(ROOT_STAGE)
        self.term = None if ROOT_STAGE in self.unexpanded else term

    @property
    def fit(self) -> float:
        """The share of the traces whose duration the formula gives. There must be a formula."""
        assert self.term is not None
        return self._share_fitted(ROOT_STAGE, evaluate_formula(self.term, self.values_ms, np.add, np.maximum))

    def values_ms(self, leaf: str | float) -> Floats:
        """Returns the value of one of the formula's leaves in each trace."""
        return self._values[leaf]() if isinstance(leaf, str) else np.full(self._trace_count, leaf)

    def self_ms(self, stage: int) -> Floats:
        """Returns a stage's time outside its children, in each trace that has the stage."""
        return np.asarray(self._self_ms[self._times.entries(stage)], np.float64)

    def _expand(self, number: int) -> FormulaTerm:
        """Returns the formula of a stage's children and self time, or else the stage's identifier."""
        stage = self._stages[number]
        self._values[stage.identifier] = partial(self._times.by_trace, number)
        if number not in self._arrangements:
            return stage.identifier
        arrangement = self._arrangements[number]
        if arrangement is None:
            self.unexpanded[number] = "is not series-parallel"
            return stage.identifier
        if stage.depth > _MAX_FORMULA_DEPTH:
            self.unexpanded[number] = "lies too deep"
            return stage.identifier

        self_ms = self._times.by_trace(number, self._self_ms)
        if not self._fits(number, arrangement, self_ms):
            arrangement = self._merge_rounds(arrangement)
            if not self._fits(number, arrangement, self_ms):
                reason = "repeats with other times inside" if self._repeats(number) else "follows no one order"
                self.unexpanded[number] = reason
                return stage.identifier
        self._values[stage.self_time_identifier] = partial(self._times.by_trace, number, self._self_ms)
        terms = [self._name_leaves(arrangement)]
        if self_ms.any():
            terms.append(stage.self_time_identifier)
        return combine_terms("+", terms)

    def _name_leaves(self, arrangement: FormulaTerm) -> FormulaTerm:
        """Replaces each stage number with that stage's formula, and each merged round with a new name."""
        if isinstance(arrangement, FormulaNode):
            return combine_terms(arrangement.operator, map(self._name_leaves, arrangement.terms))
        members = _stage_numbers(arrangement)
        if len(members) == 1:
            return self._expand(members[0])
        name = "_and_".join(self._stages[number].identifier for number in members[:3])
        while any(name in (stage.identifier, stage.self_time_identifier) for stage in self._stages):
            name += "_"
        self._values[name] = partial(self._combined_ms, members)
        self.rounds[name] = members
        return name

    def _merge_rounds(self, arrangement: FormulaTerm) -> FormulaTerm:
        """Makes one leaf of each max whose stages repeat, since the sum of each round's max is not the max of sums."""
        if not isinstance(arrangement, FormulaNode):
            return arrangement
        leaves = list(map(str, formula_leaves(arrangement)))
        if arrangement.operator == "max" and any(self._repeats(int(leaf)) for leaf in leaves):
            return " ".join(leaves)
        return FormulaNode(arrangement.operator, tuple(map(self._merge_rounds, arrangement.terms)))

    def _repeats(self, stage: int) -> bool:
        return bool(self._span_counts[self._times.entries(stage)].max() > 1)

    def _combined_ms(self, members: list[int]) -> Floats:
        """Returns for each trace the time in which any span of these stages was open."""
        if len(members) == 1:
            return self._times.by_trace(members[0])
        spans = self._schedule.spans
        rows = np.flatnonzero(np.isin(self._schedule.stage, members))
        rows = rows[np.lexsort((spans.start[rows], spans.trace[rows]))]
        first = group_starts(spans.trace[rows])
        combined_ms = np.zeros(self._trace_count)
        combined_ms[spans.trace[rows][first]] = covered_time(first, spans.start[rows], spans.end[rows]) / 1000
        return combined_ms

    def _fits(self, stage: int, arrangement: FormulaTerm, self_ms: Floats) -> bool:
        def leaf_ms(leaf: str | float) -> Floats:
            return self._combined_ms(_stage_numbers(leaf))

        children_ms: Floats = evaluate_formula(arrangement, leaf_ms, np.add, np.maximum)
        return self._share_fitted(stage, self_ms + children_ms) >= _MIN_FIT

    def _share_fitted(self, stage: int, predicted_ms: Floats) -> float:
        entries = self._times.entries(stage)
        true_ms = self._times.ms[entries]
        error_ms = abs(predicted_ms[self._times.trace[entries]] - true_ms)
        return float(np.mean(error_ms <= np.maximum(_FORMULA_TOLERANCE_MS, FORMULA_TOLERANCE * true_ms)))


def _stage_numbers(leaf: str | float) -> list[int]:
    """Reads a leaf of an arrangement: one stage's number, or those of a merged round with spaces between them."""
    return list(map(int, str(leaf).split()))
