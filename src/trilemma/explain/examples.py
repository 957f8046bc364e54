"""Single traces, to be drawn as waterfalls."""

from collections.abc import Sequence

import numpy as np

from trilemma.explain.figures import side_of
from trilemma.explain.pipeline import Pipeline
from trilemma.explain.result import Bar, Example
from trilemma.judge.statistics import rank

_MOST_BARS, _MOST_PIECES = 50, 100


def examples_of(pipeline: Pipeline, trace_ids: Sequence[str]) -> dict[str, Example]:
    order = np.argsort(pipeline.lengths_ms, kind="stable")
    typical, slow = (int(order[rank(len(order), share) - 1]) for share in (0.5, 0.99))
    chosen = {"typical": typical} | ({"slow": slow} if slow != typical else {})
    return {name: _example(pipeline, trace, trace_ids) for name, trace in chosen.items()}


def _example(pipeline: Pipeline, trace: int, trace_ids: Sequence[str]) -> Example:
    """Of many spans, the longest, and those on the critical path first. No span outranks its parent."""
    timed, schedule = pipeline.timed, pipeline.schedule
    spans, rows = timed.spans, np.flatnonzero(timed.spans.trace == trace)
    weight = spans.end[rows] - spans.start[rows] + 100 * schedule.on_path[rows]
    shown, parents = set(rows[np.argsort(-weight, kind="stable")[:_MOST_BARS]].tolist()), spans.parent[rows]
    bars, waiting = [], [trace]
    while waiting:
        children, stage = rows[parents == (row := waiting.pop())], int(schedule.of[row])
        waiting += [own for own in reversed(children.tolist()) if own in shown]
        taken = children[schedule.on_path[children] > 0]
        taken = taken[[own in shown for own in taken.tolist()]][:_MOST_PIECES] if len(taken) else taken
        firsts = np.append(spans.start[row], spans.start[taken] + schedule.on_path[taken]) / 1000
        lasts = np.append(spans.start[taken], spans.start[row] + schedule.on_path[row]) / 1000
        bars.append(
            Bar(
                stage=pipeline.stages[stage].name,
                depth=pipeline.stages[stage].depth,
                side=side_of(pipeline, stage, own=True),
                start_ms=int(spans.start[row]) / 1000,
                end_ms=int(spans.end[row]) / 1000,
                critical=[(a, b) for a, b in zip(firsts.tolist(), lasts.tolist(), strict=True) if b > a],
            )
        )
    first_token = int(timed.first_token[trace])
    return Example(
        trace_id=trace_ids[timed.numbers[trace]] or None,
        e2e_ms=float(pipeline.lengths_ms[trace]),
        first_token_ms=first_token / 1000 if first_token >= 0 else None,
        spans=bars,
        more_spans=len(rows) - len(bars),
    )
