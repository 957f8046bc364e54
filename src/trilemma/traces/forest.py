"""Repairs the spans as they were read into one sound tree for each trace.

Real traces have duplicates, missing parents, cycles, unfinished spans and skewed clocks. `build_forest` repairs each in
turn and counts it in `repairs`, under a code that docs/reference/traces.md explains. All later code relies on
three invariants:

- Times count from the start of each trace.
- Rows are sorted by depth, then parent, then start. So row N is the root of trace N, and siblings are consecutive.
- A span that is waited for lies within its parent.
"""

import fnmatch
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from trilemma.errors import InputError
from trilemma.records.manifest import Notice
from trilemma.records.table import Floats, Ints, Mask
from trilemma.traces.columns import (
    CollectedSpans,
    SpanColumns,
    SpanPricing,
    SpanUsage,
    ValueCodes,
    attribute_usage,
    group_starts,
    nearest_ancestor,
    normalize_span_name,
    rows_by_code,
    time_bounds,
    tree_depths,
    tree_levels,
)
from trilemma.traces.spans import OtlpSpanKind, SpanRole
from trilemma.units import counted

_MAX_DEPTH = 100
_MAX_CHILDREN = 5000
_MAX_DURATION_US = 30 * 86_400 * 10**6
_ASGI_RECEIVE_SPANS = ("* http receive", "* websocket receive")  # they stay open for as long as the client does
_NO_ROOT_NAME = "(no root span)"

# For each repair, what it counts and the rest of its warning.
_REPAIR_MESSAGES = {
    "cut_off_lines": ("file", "ended in a cut-off line or message, which is left out."),
    "duplicates": ("span", "came more than once; each counts once."),
    "missing_parents": ("span", "had no parent in the files, and went under the span that was open at the time."),
    "missing_roots": ("trace", "had no single root span; the time runs from the first span to the last."),
    "cycles": ("circle", "of parents had to be cut."),
    "unfinished": ("span", "had no end or impossible times; that time counts as the parent's own."),
    "unfinished_traces": ("trace", "had an unfinished root span, and so no length. Such a trace may be a slow one."),
    "skewed": ("span", "fell outside the parent span, probably from clock skew, and had to be shifted to fit."),
    "outlive_parents": ("span", "outlived the parent, and went to an ancestor that waited, or had to be cut short."),
    "outlive_roots": ("span", "outlived the whole request, and add only cost. --until last-span counts the time too."),
    "too_deep": ("span", f"lay over {_MAX_DEPTH} levels deep; that time counts as an ancestor's own."),
    "too_wide": ("span", f"lay in a span of over {_MAX_CHILDREN:,} children; that time counts as its own."),
    "merged_names": ("span", "had names too rare to be stages, and went into (other)."),
    "no_first_token": ("trace", "did not say when the first token came, and had to be left out."),
    "not_of_the_run": ("span", "belonged to no measured request of the run, and had to be left out."),
}


@dataclass(frozen=True)
class SpanForest:
    """The repaired span trees of some traces."""

    spans: SpanColumns
    names: list[str]
    original_traces: Ints  # for each trace, its number among those that were read
    started_unix: Floats  # for each trace
    first_token: Ints  # for each trace, or -1
    usage: SpanUsage
    usage_spans: Ints  # for each row of `usage`, the span that it counts towards, or -1
    unknown_durations: Counter[str]  # by name, the spans that were left out because their duration is unknown

    @property
    def trace_count(self) -> int:
        """The number of traces, which is also the number of leading rows that are roots."""
        return len(self.original_traces)

    @cached_property
    def levels(self) -> list[Ints]:
        """The rows at each depth, starting with the roots."""
        return tree_levels(self.spans.parent)

    def select_spans(self, kept: Mask) -> "SpanForest":
        """Returns a forest of these spans, which must include the parent of each."""
        kept_traces = kept[: self.trace_count]
        spans = self.spans.take(kept)
        spans.trace = (np.cumsum(kept_traces) - 1)[spans.trace]
        new_rows = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1)  # the extra entry maps -1 to -1
        return replace(
            self,
            spans=spans,
            original_traces=self.original_traces[kept_traces],
            started_unix=self.started_unix[kept_traces],
            first_token=self.first_token[kept_traces],
            usage_spans=new_rows[self.usage_spans],
        )

    def select_traces(self, kept: Mask) -> "SpanForest":
        """Returns a forest of these traces."""
        return self if kept.all() else self.select_spans(kept[self.spans.trace])


def build_forest(
    collected: CollectedSpans, pricing: SpanPricing, repairs: Counter[str], ignored: Sequence[str], until: str
) -> SpanForest:
    """Links, prices, filters, nests and sorts spans. `ignored` and `until` are the values of --ignore and --until."""
    spans = _link_trees(collected, repairs)
    usage = attribute_usage(collected, spans, pricing)
    kept, unknown_durations = _select_usable(spans, collected.names, ignored, repairs)
    if not kept.any():
        raise InputError("no trace is left: the root span of each is unfinished, or is ignored")

    # The children and the usage of a span that is left out go to its nearest ancestor that is kept.
    kept_ancestor = nearest_ancestor(spans.parent, kept)
    new_rows = np.where(kept[kept_ancestor], (np.cumsum(kept) - 1)[kept_ancestor], -1)
    has_usage = spans.usage >= 0
    usage_spans = np.full(len(usage.usd), -1)
    usage_spans[spans.usage[has_usage]] = new_rows[has_usage]
    del new_rows  # it is as large as a column, and memory peaks below
    spans.parent = np.where(spans.parent < 0, -1, kept_ancestor[spans.parent])
    spans = spans.take(kept)

    if until == "last-span":
        _extend_roots(spans, len(collected.trace_ids))
    _nest_children(spans, repairs)
    return _sort_forest(spans, collected.names, usage, usage_spans, unknown_durations)


def repair_warnings(repairs: Counter[str]) -> Iterator[Notice]:
    """Yields a warning for each kind of repair that was made."""
    for code, (noun, message) in _REPAIR_MESSAGES.items():
        if repairs[code]:
            yield Notice(code, f"{counted(repairs[code], noun)} {message}")


def match_names(names: Sequence[str], patterns: Sequence[str]) -> Mask:
    """Returns which names match any of the patterns. In a pattern, only * is special: it stands for any text."""
    globs = [pattern.replace("[", "[[]").replace("?", "[?]") for pattern in patterns]
    return np.array([any(fnmatch.fnmatchcase(name, glob) for glob in globs) for name in names], bool)


def _select_usable(
    spans: SpanColumns, names: list[str], ignored: Sequence[str], repairs: Counter[str]
) -> tuple[Mask, Counter[str]]:
    """Returns the spans to keep, and the number of unfinished ones by name. A trace is left out with its root."""
    is_root = spans.parent < 0
    duration = spans.end - spans.start
    is_finished = (spans.start >= 0) & (duration >= 0) & (duration <= _MAX_DURATION_US)
    is_ignored = match_names(names, ignored)[spans.name]
    is_ignored |= match_names(names, _ASGI_RECEIVE_SPANS)[spans.name] & ~is_root
    is_unfinished = ~is_finished & ~is_ignored
    repairs["unfinished_traces"] += int((is_unfinished & is_root).sum())
    repairs["unfinished"] += int((is_unfinished & ~is_root).sum())
    repairs["ignored"] += int(is_ignored.sum())
    kept = is_finished & ~is_ignored
    kept &= kept[nearest_ancestor(spans.parent, is_root)]

    parent = np.where(kept & ~is_root, nearest_ancestor(spans.parent, kept)[spans.parent], -1)
    too_deep = tree_depths(parent) > _MAX_DEPTH
    too_wide = (parent >= 0) & (np.bincount(parent + 1, minlength=len(spans) + 1)[parent + 1] > _MAX_CHILDREN)
    too_wide = too_wide[nearest_ancestor(parent, too_wide)] & ~too_deep
    repairs["too_deep"] += int(too_deep.sum())
    repairs["too_wide"] += int(too_wide.sum())
    return kept & ~too_deep & ~too_wide, Counter(names[code] for code in spans.name[is_unfinished].tolist())


def _extend_roots(spans: SpanColumns, trace_count: int) -> None:
    """Makes each root end with the last span of its trace."""
    roots = spans.parent < 0
    placed = spans.waited
    _, last_end = time_bounds(spans.trace[placed], trace_count, spans.start[placed], spans.end[placed])
    spans.end[roots] = np.minimum(last_end[spans.trace[roots]], spans.start[roots] + _MAX_DURATION_US)


def _sort_forest(
    spans: SpanColumns, names: list[str], usage: SpanUsage, usage_spans: Ints, unknown_durations: Counter[str]
) -> SpanForest:
    """Sorts the rows level by level, and makes times count from the start of each trace."""
    new_rows = np.full(len(spans) + 1, -1)
    sorted_levels: list[Ints] = []
    row_count = 0
    for rows in tree_levels(spans.parent):
        # Roots that start together keep their order, because traces sorted by duration would look like a trend.
        tie_breaker = spans.end if sorted_levels else spans.trace
        sorted_rows = rows[np.lexsort((tie_breaker[rows], spans.start[rows], new_rows[spans.parent[rows]]))]
        new_rows[sorted_rows] = np.arange(len(rows)) + row_count
        sorted_levels.append(sorted_rows)
        row_count += len(rows)
    trace_count = len(sorted_levels[0])
    spans = spans.take(np.concatenate(sorted_levels))
    original_traces = spans.trace[:trace_count]
    spans.trace = nearest_ancestor(spans.parent, spans.parent < 0)
    origin = spans.start[spans.trace]
    spans.start = np.clip(spans.start - origin, 0, 2 * _MAX_DURATION_US)
    spans.end = np.clip(spans.end - origin, 0, 2 * _MAX_DURATION_US)
    return SpanForest(
        spans=spans,
        names=names,
        original_traces=original_traces,
        started_unix=origin[:trace_count] / 1e6,
        first_token=np.full(trace_count, -1),
        usage=usage,
        usage_spans=new_rows[usage_spans],
        unknown_durations=unknown_durations,
    )


# Linking spans into one tree for each trace.

_MAX_ADOPTION_COMPARISONS = 5_000_000  # for one trace; beyond that, its orphans go under its root


def _link_trees(collected: CollectedSpans, repairs: Counter[str]) -> SpanColumns:
    """Links each span to its parent. Of the copies of a span, the one that ends last is kept."""
    order = np.lexsort((collected.columns.end, collected.key))
    unique_rows = order[np.append(group_starts(collected.key[order])[1:], True)]
    repairs["duplicates"] += len(order) - len(unique_rows)
    keys = collected.key[unique_rows]
    positions = np.minimum(np.searchsorted(keys, collected.parent_key), len(keys) - 1)
    has_parent = (keys[positions] == collected.parent_key) & (collected.parent_key != 0)
    collected.columns.parent = np.where(has_parent, unique_rows[positions], -1)

    kept = np.sort(unique_rows)
    spans = collected.columns.take(kept)
    parent_key = collected.parent_key[kept]
    repairs["cycles"] += _cut_cycles(spans, parent_key)
    spans, roots = _choose_roots(spans, parent_key, collected, repairs)
    _adopt_orphans(spans, parent_key, roots, repairs)
    return spans


def _cut_cycles(spans: SpanColumns, parent_key: Ints) -> int:
    """Cuts each cycle above the span that starts first, which becomes an orphan. Returns the number of cycles."""
    parent = spans.parent
    tops = nearest_ancestor(parent, parent < 0)
    in_cycles = set(tops[parent[tops] >= 0].tolist())
    cycle_count = 0
    while in_cycles:
        cycle = [in_cycles.pop()]
        while parent[cycle[-1]] != cycle[0]:
            cycle.append(int(parent[cycle[-1]]))
        in_cycles.difference_update(cycle)
        first = min(cycle, key=lambda row: (spans.start[row], -spans.end[row]))
        parent[first] = -1
        parent_key[first] = first + 1  # a missing parent that it shares with no other span
        cycle_count += 1
    return cycle_count


def _choose_roots(
    spans: SpanColumns, parent_key: Ints, collected: CollectedSpans, repairs: Counter[str]
) -> tuple[SpanColumns, Ints]:
    """Returns the spans with any new roots appended, and the row of each trace's root.

    A trace's root is its only span that names no parent, or else an orphan that covers all the others, or else its only
    orphan. A trace with none of these gets a new root, which fails if the span that ends last does.
    """
    trace_count = len(collected.trace_ids)
    tops = np.flatnonzero(spans.parent < 0)
    trace = spans.trace[tops]
    start = spans.start[tops]
    end = spans.end[tops]
    is_orphan = parent_key[tops] != 0
    is_finished = end >= np.maximum(start, 0)
    first_start, last_end = time_bounds(trace[is_finished], trace_count, start[is_finished], end[is_finished])
    _, family, family_sizes = np.unique(parent_key[tops], return_inverse=True, return_counts=True)

    is_only_top = np.bincount(trace)[trace] == 1
    covers_all = is_orphan & (family_sizes[family] == 1) & (start <= first_start[trace]) & (end >= last_end[trace])
    is_only_true_root = ~is_orphan & (np.bincount(trace[~is_orphan], minlength=trace_count)[trace] == 1)
    roots = np.full(trace_count, -1)
    for candidates in (is_only_top, covers_all, is_only_true_root):  # a later rule overwrites an earlier one
        roots[trace[candidates]] = tops[candidates]
    rootless = np.flatnonzero(roots < 0)
    if not len(rootless):
        return spans, roots

    root_names = [normalize_span_name(collected.trace_names.get(number, _NO_ROOT_NAME)) for number in rootless.tolist()]
    repairs["missing_roots"] += root_names.count(_NO_ROOT_NAME)
    roots[rootless] = len(spans) + np.arange(len(rootless))
    name_codes = ValueCodes((name, code) for code, name in enumerate(collected.names))
    new_roots: dict[str, Ints | Mask | int] = {
        "trace": rootless,
        "name": np.array([name_codes[name] for name in root_names]),
        "start": first_start[rootless],
        "end": last_end[rootless],
        "waited": True,
        "failed": np.bincount(trace, spans.failed[tops] & (end == last_end[trace]), trace_count)[rootless] > 0,
        "role": int(SpanRole.UNKNOWN),
    }
    collected.names = list(name_codes)
    columns = {}
    for column in fields(spans):
        new_values = np.broadcast_to(new_roots.get(column.name, -1), len(rootless))
        columns[column.name] = np.append(getattr(spans, column.name), new_values)
    return SpanColumns(**columns), roots


def _adopt_orphans(spans: SpanColumns, parent_key: Ints, roots: Ints, repairs: Counter[str]) -> None:
    """Gives a parent to every span that has none and is not a root.

    The children of one missing span are a family. They go under the shortest span that has children and was open for
    all of their time, or else under the root.
    """
    parent = spans.parent
    orphans = np.flatnonzero((parent < 0) & (roots[spans.trace] != np.arange(len(spans))))
    if not len(orphans):
        return
    has_original_root = roots[spans.trace[orphans]] < len(parent_key)  # the others were counted as missing roots
    repairs["missing_parents"] += int(has_original_root.sum())
    tops = nearest_ancestor(parent, parent < 0)
    _, family = np.unique(np.where(parent_key[orphans] != 0, parent_key[orphans], orphans), return_inverse=True)
    family_start, family_end = time_bounds(family, family.max() + 1, spans.start[orphans], spans.end[orphans])
    # A family may join the tree of another orphan only if that one's family lasted longer, so no cycle can form.
    tree_duration = np.full(len(spans), np.iinfo(np.int64).max)
    tree_duration[orphans] = (family_end - family_start)[family]

    # The candidates are the spans with children, other than roots, sorted by trace and then by duration.
    candidates = np.unique(parent[parent >= 0])
    in_affected_trace = np.isin(spans.trace[candidates], spans.trace[orphans])
    candidates = candidates[in_affected_trace & (roots[spans.trace[candidates]] != candidates)]
    candidates = candidates[np.lexsort(((spans.end - spans.start)[candidates], spans.trace[candidates]))]
    trace_bounds = np.searchsorted(spans.trace[candidates], np.arange(len(roots) + 1))

    parent[orphans] = roots[spans.trace[orphans]]
    comparisons = np.bincount(spans.trace[orphans], minlength=len(roots)) * np.diff(trace_bounds)
    is_searched = (comparisons > 0) & (comparisons <= _MAX_ADOPTION_COMPARISONS)
    if not is_searched.any():
        return
    for number, members in enumerate(rows_by_code(family)):
        trace = spans.trace[orphans[members[0]]]
        if not is_searched[trace]:
            continue
        rows = candidates[trace_bounds[trace] : trace_bounds[trace + 1]]
        start = family_start[number]
        end = family_end[number]
        covering = rows[
            (spans.start[rows] <= start) & (spans.end[rows] >= end) & (tree_duration[tops[rows]] > end - start)
        ]
        if len(covering):
            parent[orphans[members]] = covering[0]


# Putting each child within its parent.

_ROUNDING_US = 1000
# A span may outlive its parent by this share of its duration, and is then only moved or cut short.
_SLIGHT_OVERRUN = 0.05
_SLIGHT_OVERRUN_BETWEEN_SERVICES = 0.25


def _nest_children(spans: SpanColumns, repairs: Counter[str]) -> None:
    """Puts each child within its parent, from the top down. A span that is moved takes its descendants along."""
    shift = np.zeros(len(spans), np.int64)
    for level in tree_levels(spans.parent)[1:]:
        spans.waited[level] &= spans.waited[spans.parent[level]]
        shift[level] = shift[spans.parent[level]]
        spans.start[level] += shift[level]
        spans.end[level] += shift[level]
        rows = level[spans.waited[level]]
        repairs["skewed"] += _correct_clock_skew(spans, rows, shift)
        _reparent_overruns(spans, rows, repairs)

        rows = rows[spans.waited[rows]]
        parents = spans.parent[rows]
        parent_start = spans.start[parents]
        parent_end = spans.end[parents]
        # What still sticks out is moved back if another service's clock may be ahead, and is otherwise cut short.
        may_be_ahead = (spans.service[rows] != spans.service[parents]) & (spans.kind[parents] != OtlpSpanKind.CLIENT)
        overrun = np.maximum(0, np.minimum(spans.end[rows] - parent_end, spans.start[rows] - parent_start))
        moved_back = np.where(may_be_ahead, overrun, 0)
        for column in (spans.start, spans.end, shift):
            column[rows] -= moved_back
        repairs["skewed"] += int((moved_back > _ROUNDING_US).sum())
        spans.start[rows] = np.clip(spans.start[rows], parent_start, parent_end)
        spans.end[rows] = np.clip(spans.end[rows], parent_start, parent_end)


def _correct_clock_skew(spans: SpanColumns, rows: Ints, shift: Ints) -> int:
    """Moves the spans whose times are impossible, and returns their number.

    Nothing starts before its parent, and a server replies before its client has the reply. The children that one other
    service gave a span move together: to the middle of a client span, and otherwise to just inside their parent.
    """
    start = spans.start
    end = spans.end
    parents = spans.parent[rows]
    is_remote = spans.service[rows] != spans.service[parents]
    duration = end[rows] - start[rows]
    parent_duration = end[parents] - start[parents]
    fills_parent = (duration <= parent_duration) & (2 * duration > parent_duration)
    is_reply = (spans.kind[rows] == OtlpSpanKind.SERVER) & (is_remote | (spans.kind[parents] == OtlpSpanKind.CLIENT))
    is_reply |= is_remote & (spans.kind[rows] != OtlpSpanKind.CONSUMER) & fills_parent
    is_reply &= (spans.kind[parents] != OtlpSpanKind.PRODUCER) & ~spans.failed[parents]
    starts_early = start[rows] < start[parents] - _ROUNDING_US
    ends_late = end[rows] > end[parents] + _ROUNDING_US
    is_skewed = starts_early | (ends_late & is_reply)
    if not is_skewed.any():
        return 0

    # Remote spans are grouped by parent and service. Each local span is a group by itself.
    group_key = np.where(is_remote, parents * (spans.service.max() + 2) + spans.service[rows] + 1, -1 - rows)
    is_moved = np.isin(group_key, group_key[is_skewed])
    rows = rows[is_moved]
    _, first_members, group = np.unique(group_key[is_moved], return_index=True, return_inverse=True)
    group_start, group_end = time_bounds(group, len(first_members), start[rows], end[rows])
    group_parent = spans.parent[rows[first_members]]
    min_shift = start[group_parent] - group_start
    max_shift = end[group_parent] - group_end
    under_client = spans.kind[group_parent] == OtlpSpanKind.CLIENT
    shift_if_it_fits = np.where(under_client, (min_shift + max_shift) // 2, np.clip(0, min_shift, max_shift))
    correction = np.where(min_shift <= max_shift, shift_if_it_fits, np.maximum(min_shift, 0))[group]
    for column in (start, end, shift):
        column[rows] += correction
    return int(np.count_nonzero(correction))


def _reparent_overruns(spans: SpanColumns, rows: Ints, repairs: Counter[str]) -> None:
    """Moves each span that clearly outlives its parent to the nearest ancestor that outlives it.

    If no ancestor does, nothing waited for the span.
    """
    parent = spans.parent
    rows = rows[_clearly_outlives(spans, rows, parent[rows])]
    repairs["outlive_parents"] += len(rows)
    # A client that ends while its child is open gave up waiting, so that child stays and is cut short.
    rows = rows[(spans.kind[parent[rows]] != OtlpSpanKind.CLIENT) | (spans.start[rows] >= spans.end[parent[rows]])]
    ancestors = parent[rows]
    while len(rows):
        at_root = parent[ancestors] < 0
        spans.waited[rows[at_root]] = False
        repairs["outlive_roots"] += int(at_root.sum())
        rows = rows[~at_root]
        ancestors = parent[ancestors[~at_root]]
        outlives = _clearly_outlives(spans, rows, ancestors)
        parent[rows[~outlives]] = ancestors[~outlives]
        rows = rows[outlives]
        ancestors = ancestors[outlives]


def _clearly_outlives(spans: SpanColumns, rows: Ints, ancestors: Ints) -> Mask:
    same_service = spans.service[rows] == spans.service[ancestors]
    slight_share = np.where(same_service, _SLIGHT_OVERRUN, _SLIGHT_OVERRUN_BETWEEN_SERVICES)
    tolerance = np.maximum(_ROUNDING_US, slight_share * (spans.end[rows] - spans.start[rows]))
    return np.asarray(spans.end[rows] - spans.end[ancestors] > tolerance)


# The first token.


def with_first_tokens(forest: SpanForest, answer_stage: str | None) -> SpanForest:
    """Returns the forest with the time of each trace's first token.

    It is that of the answer stage. If none is named, it is the root's, or else that of the model call that ends last.
    """
    spans = forest.spans
    trace_count = forest.trace_count
    rows = np.flatnonzero(_may_answer(forest, answer_stage) & spans.waited)
    # A call that had ended before another one started is not the answer.
    _, last_start = time_bounds(spans.trace[rows], trace_count, spans.start[rows], spans.start[rows])
    is_last_or_root = (spans.end[rows] > last_start[spans.trace[rows]]) | (rows < trace_count)
    rows = rows[_reports_first_token(spans)[rows] & is_last_or_root]
    rows = rows[np.lexsort((-spans.end[rows], rows >= trace_count, spans.trace[rows]))]
    rows = rows[group_starts(spans.trace[rows])]
    if answer_stage and not len(rows):
        raise InputError(f"--answer-stage: no span called {answer_stage[:80]} says when its first token came")
    first_token = np.full(trace_count, -1)
    first_token[spans.trace[rows]] = (spans.start + spans.first_token)[rows]
    return replace(forest, first_token=first_token)


def cut_at_first_token(forest: SpanForest, answer_stage: str | None, repairs: Counter[str]) -> SpanForest:
    """Ends each trace at its first token, and leaves out the successful traces that have none.

    Of the spans that were open at that moment, only the call that produced the token was waited for, together with its
    ancestors and descendants.
    """
    if not (forest.first_token >= 0).any():
        raise InputError(
            "--until first-token: no trace says when its last call's first token came; name the stage that answers "
            "with --answer-stage; docs/reference/traces.md says how a span tells it"
        )
    kept = (forest.first_token >= 0) | forest.spans.failed[: forest.trace_count]
    repairs["no_first_token"] += int((~kept).sum())
    dropped_names = forest.spans.name[: forest.trace_count][~kept]
    forest.unknown_durations.update(forest.names[code] for code in dropped_names.tolist())
    forest = forest.select_traces(kept)

    spans = forest.spans
    cut = np.where(forest.first_token >= 0, forest.first_token, spans.end[: forest.trace_count])[spans.trace]
    is_open = spans.waited & (spans.start < cut) & (spans.end >= cut) & (spans.parent >= 0)
    produces_token = is_open & _reports_first_token(spans) & (spans.start + spans.first_token == cut)
    producer_unknown = (np.bincount(spans.trace, produces_token) == 0)[spans.trace]
    produces_token |= is_open & _may_answer(forest, answer_stage) & producer_unknown
    is_related = produces_token[nearest_ancestor(spans.parent, produces_token)]
    for level in reversed(forest.levels[1:]):
        is_related[spans.parent[level[is_related[level]]]] = True
    is_bystander = (spans.end > cut) & ~is_related & is_related[spans.trace]
    not_waited = (spans.parent >= 0) & ((spans.start >= cut) | is_bystander)
    spans.waited &= ~not_waited[nearest_ancestor(spans.parent, not_waited)]
    spans.end = np.where(spans.waited, np.minimum(spans.end, cut), spans.end)
    return forest


def _reports_first_token(spans: SpanColumns) -> Mask:
    return (spans.first_token >= 0) & (spans.start + spans.first_token <= spans.end)


def _may_answer(forest: SpanForest, answer_stage: str | None) -> Mask:
    """Returns the spans that may have produced a trace's first token."""
    spans = forest.spans
    if answer_stage is None:
        return np.asarray(_reports_first_token(spans) | (spans.role == SpanRole.MODEL))
    is_named = match_names(forest.names, [answer_stage])[spans.name]
    return is_named[nearest_ancestor(spans.parent, is_named)] & _reports_first_token(spans)
