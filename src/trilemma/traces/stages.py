"""Groups the spans of one request type into stages, and infers what each span waited for.

A stage is the spans of one name under the spans of one stage. Traces record only parents and times, so dependencies
between siblings are inferred from their timing:

- A span waits for the siblings that were done when it started, unless their stages run in parallel. Even then it waits
  for one if it starts just as that one ends, and nothing else explains its start.
- It starts a `lag` after the last of those, or after its parent's start. A parent ends a `tail` after its last child.
- A span that was triggered from inside a sibling, as a stream triggers its writes, waits for a share of that sibling.

The critical path, the replay of what-ifs and the latency formula all rest on this `SpanSchedule`.
"""

import keyword
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from trilemma.errors import InputError
from trilemma.records.table import Floats, Ints, Mask
from trilemma.traces.columns import SpanColumns, group_offsets, group_starts, latest_earlier_end, position_in_group
from trilemma.traces.forest import SpanForest, match_names
from trilemma.traces.spans import SpanRole

MIN_TRACES_FOR_ORDER = 20  # with fewer, an order of stages cannot be told from chance
OTHER_NAME = "(other)"
_MAX_STAGES = 2000
_MAX_SIBLING_STAGES = 100
_OCCURRENCE_LIMIT = 5  # a name that occurs this often under one parent is a loop, and stays one stage
_MAX_LABEL_PARTS = 3


@dataclass
class TraceStage:
    """The spans of one name under the spans of one stage. A stage is referred to by its position in a list."""

    name: str
    parent: int  # -1 for the root
    occurrence: int = 0  # from 1, if each use of the name under one parent is a separate stage
    depth: int = 0
    children: list[int] = field(default_factory=list)  # in the order of their mean starts
    label: str = ""  # its name, after those of its ancestors where that is needed to make it unique
    identifier: str = ""  # its name in a formula
    self_time_identifier: str = ""  # the name in a formula of its time outside its children
    is_model: bool = False  # it is a model call that generates text, or a part of one
    has_model: bool = False  # it or one of its descendants is

    @property
    def numbered_name(self) -> str:
        """The name with any occurrence, such as `guard#2`."""
        return f"{self.name}#{self.occurrence}" if self.occurrence else self.name


def find_stages(
    forest: SpanForest, root_name: str, model_stages: Sequence[str], repairs: Counter[str]
) -> tuple[list[TraceStage], Ints]:
    """Returns the stages, with parents before their children, and the stage of each span."""
    spans = forest.spans
    stages = [TraceStage(root_name, parent=-1)]
    stage = np.zeros(len(spans), np.int64)
    # A key packs the parent's stage and a name into one number. The name's code is offset by 1, and 0 is OTHER_NAME.
    key_base = len(forest.names) + 1
    for rows in forest.levels[1:]:
        keys = stage[spans.parent[rows]] * key_base + spans.name[rows] + 1
        keys = _merge_rare_names(keys, key_base, max_stages=_MAX_STAGES - len(stages))
        repairs["merged_names"] += int((keys % key_base == 0).sum())
        numbered_keys = keys * _OCCURRENCE_LIMIT + _find_occurrences(forest, rows, keys)
        distinct_keys, positions = np.unique(numbered_keys, return_inverse=True)
        stage[rows] = positions + len(stages)
        for numbered_key in distinct_keys.tolist():
            key, occurrence = divmod(numbered_key, _OCCURRENCE_LIMIT)
            parent, name_code = divmod(key, key_base)
            name = forest.names[name_code - 1] if name_code else OTHER_NAME
            stages.append(TraceStage(name, parent, occurrence, depth=stages[parent].depth + 1))
        if len(stages) > 2 * _MAX_STAGES:
            raise InputError(f"{root_name} has over {2 * _MAX_STAGES:,} different stages; leave some out with --ignore")

    mean_offset = np.bincount(stage, spans.start - spans.start[spans.parent]) / np.bincount(stage)
    for number in sorted(range(1, len(stages)), key=lambda number: (mean_offset[number], stages[number].name)):
        stages[stages[number].parent].children.append(number)
    _assign_labels(stages)
    _assign_identifiers(stages)
    _mark_models(stages, stage, spans.role, model_stages)
    return stages, stage


def _merge_rare_names(keys: Ints, key_base: int, max_stages: int) -> Ints:
    """Gives the rarest keys the name OTHER_NAME, so that neither one parent nor the whole level has too many stages."""
    distinct, positions, counts = np.unique(keys, return_inverse=True, return_counts=True)
    parents = distinct // key_base
    order = np.lexsort((-counts, parents))
    is_rare = np.zeros(len(distinct), bool)
    is_rare[order] = position_in_group(group_starts(parents[order])) >= _MAX_SIBLING_STAGES
    most_common_first = np.argsort(np.where(is_rare, 0, -counts), kind="stable")
    is_rare[most_common_first[max(0, max_stages) :]] = True
    return np.where(is_rare[positions], keys // key_base * key_base, keys)


def _find_occurrences(forest: SpanForest, rows: Ints, keys: Ints) -> Ints:
    """Returns the occurrence of each span of a level, or 0 if its name stays one stage.

    A name is split if it nearly always occurs the same few times in sequence, and sometimes overlaps another name.
    """
    parent = forest.spans.parent[rows]
    start = forest.spans.start[rows]
    end = forest.spans.end[rows]
    order = np.lexsort((keys, parent))
    first = group_starts(parent[order], keys[order])
    if forest.trace_count < MIN_TRACES_FOR_ORDER or first.all():
        return np.zeros(len(rows), np.int64)
    occurrence = np.zeros(len(rows), np.int64)
    occurrence[order] = position_in_group(first) + 1
    repeats = np.zeros(len(rows), np.int64)
    repeats[order] = np.bincount(np.cumsum(first))[np.cumsum(first)]
    overlaps_same_name = np.zeros(len(rows), bool)
    overlaps_same_name[order] = start[order] < latest_earlier_end(first, end[order])
    overlaps_sibling: Mask = start < latest_earlier_end(group_starts(parent), end)
    overlaps_sibling[:-1] |= (start[1:] < end[:-1]) & (parent[1:] == parent[:-1])

    _, key_code = np.unique(keys, return_inverse=True)
    max_repeats = np.zeros(key_code.max() + 1, np.int64)
    np.maximum.at(max_repeats, key_code, repeats)

    def share_by_key(mask: Mask) -> Floats:
        return np.bincount(key_code, mask) / np.bincount(key_code)

    is_split = (max_repeats > 1) & (max_repeats < _OCCURRENCE_LIMIT)
    is_split &= share_by_key(repeats == max_repeats[key_code]) > 0.95
    is_split &= (share_by_key(overlaps_same_name) == 0) & (share_by_key(overlaps_sibling) > 0.1)
    return np.where(is_split[key_code], occurrence, 0)


def _assign_labels(stages: list[TraceStage]) -> None:
    """Labels each stage with the shortest end of its path that no other stage has, such as `retrieval/search`."""
    paths: list[list[str]] = []
    for stage in stages:
        ancestors = paths[stage.parent] if stage.parent >= 0 else []
        paths.append([*ancestors, stage.numbered_name][-_MAX_LABEL_PARTS:])
    suffixes = [["/".join(path[-length:]) for length in range(1, len(path) + 1)] for path in paths]
    uses = Counter(suffix for stage_suffixes in suffixes for suffix in stage_suffixes)
    labels = []
    for path, stage_suffixes in zip(paths, suffixes, strict=True):
        unique_suffixes = (suffix for suffix in stage_suffixes if uses[suffix] == 1)
        labels.append(next(unique_suffixes, "/".join(path[-2:])))
    for stage, label in zip(stages, _make_unique(labels, "#"), strict=True):
        stage.label = label


def _assign_identifiers(stages: list[TraceStage]) -> None:
    """Gives each stage its two names for a formula. A label that is already an identifier has first claim to itself."""
    by_priority = sorted(stages, key=lambda stage: _to_identifier(stage.label) != stage.label)
    wanted = [_to_identifier(stage.label) for stage in by_priority]
    unique = _make_unique([*wanted, *(f"{identifier}_own" for identifier in wanted)], "_")
    for position, stage in enumerate(by_priority):
        stage.identifier = unique[position]
        stage.self_time_identifier = unique[len(stages) + position]


def _to_identifier(label: str) -> str:
    """Returns a label as a Python identifier that is neither a keyword nor `max`."""
    if label.isascii() and label.isidentifier():
        text = label
    else:
        characters = unicodedata.normalize("NFKC", label)
        words = "".join(character if f"a{character}".isidentifier() else " " for character in characters)
        text = re.sub(" +", "_", words.strip()) or "stage"
    if not text.isidentifier():
        return f"_{text}"
    if keyword.iskeyword(text) or text == "max":
        return f"{text}_"
    return text


def _make_unique(names: Iterable[str], separator: str) -> list[str]:
    """Returns the names, with a number after each one that repeats an earlier one."""
    counts: dict[str, int] = {}
    for name in names:
        candidate = name
        while candidate in counts:
            counts[name] += 1
            candidate = f"{name}{separator}{counts[name]}"
        counts[candidate] = 1
    return list(counts)


def _mark_models(stages: list[TraceStage], span_stage: Ints, role: Ints, model_stages: Sequence[str]) -> None:
    """Marks the innermost model calls. A call that wraps another is orchestration, and so is a tool inside a call."""
    span_counts = np.bincount(span_stage)
    is_call = 2 * np.bincount(span_stage, role == SpanRole.MODEL) > span_counts
    is_step = 2 * np.bincount(span_stage, role == SpanRole.STEP) > span_counts
    is_named = match_names([stage.name for stage in stages], model_stages)
    is_named |= match_names([stage.label for stage in stages], model_stages)
    wraps_call = np.zeros(len(stages), bool)
    for number in range(len(stages) - 1, 0, -1):
        wraps_call[stages[number].parent] |= wraps_call[number] or is_call[number]
    for number, stage in enumerate(stages):
        is_part_of_call = stage.parent >= 0 and stages[stage.parent].is_model and not is_step[number]
        stage.is_model = bool(is_named[number] or is_part_of_call or (is_call[number] and not wraps_call[number]))
    for stage in reversed(stages):
        stage.has_model = stage.is_model or any(stages[child].has_model for child in stage.children)


# The timing of siblings.

# A span counts as done this long before its end, because the next one may be opened before it is closed.
_SLACK_US = 300
_SLACK_BETWEEN_SERVICES_US = 5000
_SLACK_ROUNDED_STARTS_US = 1100  # Node's SDK keeps only whole milliseconds of a start
_MAX_OVERLAP_DISTANCE = 256  # how many later siblings are checked for an overlap
_ACCIDENT_RATIO = 10
_IDLE_RATIO = 10
_MIN_IDLE_US = 5000
NEARLY_ALWAYS = 0.9


class SiblingTiming:
    """What the times of siblings show: which stages run in parallel, and which end just before another starts.

    All the spans must be waited for. The siblings that were done when a row started are
    `by_done[first_sibling[row] : done_until[row]]`.
    """

    def __init__(self, spans: SpanColumns, stage: Ints, stage_count: int) -> None:
        self.spans = spans
        self.stage = stage
        self._stage_count = stage_count
        rows = np.arange(len(spans))
        self.is_first = group_starts(spans.parent) | (spans.parent < 0)
        self.first_sibling = rows - position_in_group(self.is_first)
        self.done = spans.end - self._slack()
        offsets = group_offsets(self.is_first, spans.end)
        self.by_done = np.argsort(self.done + offsets, kind="stable")
        rank = np.empty_like(rows)
        rank[self.by_done] = rows
        done_before_start = np.searchsorted((self.done + offsets)[self.by_done], spans.start + offsets, "right")
        self.done_until = np.minimum(rank, done_before_start)

    def concurrent_stages(self) -> Mask:
        """Returns a matrix of the stages that run in parallel, which are those that ever overlap.

        But where one stage nearly always triggers the other, an overlap is an accident, such as a timeout. Nothing is
        then learned from any of the siblings involved.
        """
        overlaps = self._count_overlaps(np.ones(len(self.stage), bool))
        triggers = self.count_triggers()
        is_accident = overlaps * _ACCIDENT_RATIO <= np.minimum(triggers + triggers.T, self.spans.trace.max())
        is_accident &= overlaps > 0
        if is_accident.any():
            is_usual = np.ones(len(self.stage), bool)
            for earlier, later in self._overlapping_pairs():
                accidents = earlier[is_accident[self.stage[earlier], self.stage[later]]]
                is_usual[self.first_sibling[accidents]] = False
            overlaps = self._count_overlaps(is_usual[self.first_sibling])
        return overlaps > 0

    def count_triggers(self) -> Ints:
        """Returns a matrix of how often a span of one stage was the last to be done before one of another started."""
        earlier = self.last_done()
        later = np.flatnonzero(earlier >= 0)
        pairs = self.stage[earlier[later]] * self._stage_count + self.stage[later]
        return np.bincount(pairs, minlength=self._stage_count**2).reshape(self._stage_count, self._stage_count)

    def last_done(self) -> Ints:
        """Returns for each span the sibling that was done last before it started, or -1."""
        return np.where(self.done_until > self.first_sibling, self.by_done[self.done_until - 1], -1)

    def triggering_siblings(self) -> Ints:
        """Returns for each span the open sibling from inside which it was triggered, or -1.

        Such a span starts far later than the work done in the meantime explains, and does so in nearly every trace.
        """
        start = self.spans.start
        end = self.spans.end
        # The candidate is the earlier sibling that ends last.
        extends = end > latest_earlier_end(self.is_first, end)
        source = np.append(0, np.maximum.accumulate(np.where(extends, np.arange(len(end)), 0))[:-1])
        offsets = group_offsets(self.is_first, end)
        cumulative_work = np.append(0, np.cumsum((end - start)[self.by_done]))
        done_before_source = np.searchsorted((self.done + offsets)[self.by_done], start[source] + offsets, "right")
        work = cumulative_work[self.done_until] - cumulative_work[np.minimum(done_before_source, self.done_until)]
        is_late = (start < self.done[source]) & ~self.is_first & (self.stage != self.stage[source])
        is_late &= start - start[source] > _IDLE_RATIO * work + _MIN_IDLE_US
        if is_late.any():
            trace_stages, entry = np.unique(self.spans.trace * self._stage_count + self.stage, return_inverse=True)
            entry_stage = trace_stages % self._stage_count
            late_traces = np.bincount(entry_stage, np.bincount(entry, is_late) > 0)
            is_late &= (late_traces > NEARLY_ALWAYS * np.bincount(entry_stage))[self.stage]
        return np.where(is_late, source, -1)

    def _slack(self) -> Ints:
        spans = self.spans
        duration = spans.end - spans.start
        other_service = spans.service != spans.service[self.first_sibling]
        mixed_services = np.bincount(self.first_sibling, other_service, len(spans))[self.first_sibling] > 0
        slack = np.where(
            mixed_services, np.minimum(_SLACK_BETWEEN_SERVICES_US, duration // 4), np.minimum(_SLACK_US, duration // 10)
        )
        has_rounded_starts = not (spans.start % 1000).any() and (spans.end % 1000).any()
        if has_rounded_starts:
            slack = np.maximum(slack, np.minimum(_SLACK_ROUNDED_STARTS_US, duration // 2))
        return slack

    def _count_overlaps(self, counted: Mask) -> Ints:
        """Returns a symmetric matrix of how often the counted spans of two stages overlap."""
        counts = np.zeros((self._stage_count, self._stage_count), np.int64)
        for earlier, later in self._overlapping_pairs():
            np.add.at(counts, (self.stage[earlier], self.stage[later]), counted[earlier].astype(np.int64))
        return counts + counts.T

    def _overlapping_pairs(self) -> Iterator[tuple[Ints, Ints]]:
        """Yields the rows of the overlapping siblings that are 1 row apart, then those 2 apart, and so on."""
        rows = np.arange(len(self.stage))
        is_last = np.append(self.is_first[1:], True)
        for distance in range(1, _MAX_OVERLAP_DISTANCE + 1):
            rows = rows[~is_last[rows + distance - 1]]
            rows = rows[self.spans.start[rows + distance] < self.done[rows]]
            if not len(rows):
                return
            yield rows, rows + distance


# Dependencies and the critical path.

_MAX_DEPENDENCY_DISTANCE = 64  # how many earlier siblings a span may wait for
_MIN_UNEXPLAINED_LAG_US = 2000
_PROMPT_START_RATIO = 20


class SpanSchedule:
    """What each span waited for, and so each trace's critical path. Row `waiter[i]` waits for row `awaited[i]`."""

    def __init__(self, siblings: SiblingTiming, concurrent: Mask, levels: list[Ints]) -> None:
        self.spans = siblings.spans
        self.stage = siblings.stage
        self.first_sibling = siblings.first_sibling
        self.levels = levels
        self.concurrent = concurrent
        start = self.spans.start
        end = self.spans.end
        parent = self.spans.parent

        self.waiter, self.awaited = _find_dependencies(siblings, concurrent)
        # Of the siblings that a span waits for, the one that ends last; or -1.
        self.blocker = self._last_to_end(self.waiter, self.awaited)
        self.lag = start - np.where(self.blocker >= 0, end[self.blocker], np.where(parent >= 0, start[parent], 0))
        children = np.flatnonzero(parent >= 0)
        self.last_child = self._last_to_end(parent[children], children)
        self.tail = end - np.where(self.last_child >= 0, end[self.last_child], start)

        # A long lag that ends just as a parallel sibling does was a wait for that sibling.
        last_done = siblings.last_done()
        plausible_lag = np.maximum(_MIN_UNEXPLAINED_LAG_US, _PROMPT_START_RATIO * (start - end[last_done]))
        rows = np.flatnonzero((last_done >= 0) & (self.lag > plausible_lag))
        self._add_waits(rows, last_done[rows], lags=start[rows] - end[last_done[rows]])

        # The share of its blocker's duration that a span does not wait for.
        self.early_share = np.zeros(len(start))
        source = siblings.triggering_siblings()
        rows = np.flatnonzero(source >= 0)
        self._add_waits(rows, source[rows], lags=0)
        self.early_share[rows] = (end[source[rows]] - start[rows]) / (end - start)[source[rows]]

    @cached_property
    def self_time(self) -> Ints:
        """Each span's time outside the chain of children that it waited for."""
        return self._minus_children(self.spans.end - self.spans.start, self._blocks_until - self.spans.start)

    @cached_property
    def critical_time(self) -> Ints:
        """How long each span was on its trace's critical path, from its start and including its children."""
        spans = self.spans
        until = self._blocks_until.copy()
        for rows in self.levels[1:]:
            until[rows] = np.maximum(spans.start[rows], np.minimum(until[rows], until[spans.parent[rows]]))
        return until - spans.start

    @cached_property
    def critical_self_time(self) -> Ints:
        """Each span's time on the critical path without its children. These add up to each trace's duration."""
        return self._minus_children(self.critical_time, self.critical_time)

    @cached_property
    def _blocks_until(self) -> Ints:
        """The time until which each span was what held its parent up. It is the span's start if it never did."""
        spans = self.spans
        until = np.where(spans.parent < 0, spans.end, spans.start)
        rows = self.last_child[self.last_child >= 0]
        until[rows] = spans.end[rows]
        while len(rows):
            rows = rows[self.blocker[rows] >= 0]
            blockers = self.blocker[rows]
            until[blockers] = np.minimum(spans.end[blockers], spans.start[rows])
            rows = blockers
        return until

    def _add_waits(self, rows: Ints, blockers: Ints, lags: Ints | int) -> None:
        self.waiter = np.append(self.waiter, rows)
        self.awaited = np.append(self.awaited, blockers)
        self.blocker[rows] = blockers
        self.lag[rows] = lags

    def _minus_children(self, totals: Ints, child_parts: Ints) -> Ints:
        child_sums = np.bincount(self.spans.parent + 1, child_parts, len(totals) + 1)[1:]
        return totals - child_sums.astype(np.int64)

    def _last_to_end(self, owners: Ints, rows: Ints) -> Ints:
        """Returns for each owner the one of its rows that ends last, or -1. On a tie, it is the first to start."""
        span_count = len(self.stage)
        last_end = np.full(span_count, -1)
        np.maximum.at(last_end, owners, self.spans.end[rows])
        ends_last = self.spans.end[rows] == last_end[owners]
        chosen = np.full(span_count, span_count)
        np.minimum.at(chosen, owners[ends_last], rows[ends_last])
        return np.where(last_end < 0, -1, chosen)


def _find_dependencies(siblings: SiblingTiming, concurrent: Mask) -> tuple[Ints, Ints]:
    """Returns pairs of rows of which the first waits for the second, without waits that follow from other waits.

    It goes back from each span's start, through the siblings that were done by then. Stages that repeat in parallel
    still wait for the previous round, and for the span whose slot they take.
    """
    stage = siblings.stage
    first_sibling = siblings.first_sibling
    start = siblings.spans.start
    order = np.lexsort((stage, first_sibling))
    is_repeat = ~group_starts(first_sibling[order], stage[order])
    stage_repeats = np.bincount(stage[order], is_repeat, len(concurrent))[stage] > 0
    round_number = np.cumsum(start >= latest_earlier_end(siblings.is_first, siblings.done))
    is_never_parallel = concurrent.sum(axis=1)[stage] == 0

    def waits_for(later: Ints, earlier: Ints, *, takes_its_slot: bool = False) -> Mask:
        in_earlier_round = stage_repeats[earlier] & (round_number[earlier] != round_number[later])
        waits_as_repeat = stage_repeats[later] & (takes_its_slot | in_earlier_round)
        return np.asarray(~concurrent[stage[earlier], stage[later]] | waits_as_repeat)

    rows = np.flatnonzero(siblings.done_until > first_sibling)
    latest_awaited = np.full(len(stage), -1)
    waiters = [rows[:0]]
    awaited = [rows[:0]]
    for distance in range(1, _MAX_DEPENDENCY_DISTANCE + 1):
        earlier = siblings.by_done[siblings.done_until[rows] - distance]
        waits = waits_for(rows, earlier, takes_its_slot=distance == 1)
        via = latest_awaited[rows]
        is_implied = (via > earlier) & (siblings.done[earlier] <= start[via]) & waits_for(via, earlier)
        is_new = waits & ~is_implied
        waiters.append(rows[is_new])
        awaited.append(earlier[is_new])
        latest_awaited[rows[is_new]] = np.maximum(via[is_new], earlier[is_new])
        # A span that runs in parallel with nothing has already waited for everything before it.
        is_settled = waits & is_never_parallel[earlier]
        rows = rows[~is_settled & (siblings.done_until[rows] - distance > first_sibling[rows])]
        if not len(rows):
            break
    return np.concatenate(waiters), np.concatenate(awaited)
