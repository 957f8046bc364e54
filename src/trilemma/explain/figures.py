"""One type of request in figures: its critical path, its stages, its routes and its formula."""

import operator
from collections.abc import Iterator, Sequence

import numpy as np

from trilemma.explain.arrays import opens
from trilemma.explain.columns import Floats, Mask
from trilemma.explain.formula import evaluate, leaves, text_of, without
from trilemma.explain.pipeline import Pipeline
from trilemma.explain.result import Cost, Part, Parts, PathLine, RequestType, Route, Side, StageFigures, Tokens
from trilemma.explain.stages import FEWEST_TRACES
from trilemma.judge.statistics import Spread, rank, spread_of
from trilemma.units import counted

_TYPICAL, _SLOWEST, _NEGLIGIBLE = (0.4, 0.6), 0.99, 0.005
_MOST_ROUTES, _MOST_OPTIONS, _ALIKE = 6, 40, 1.25


def spread(values: Floats, digits: int = 3) -> Spread:
    return spread_of(np.sort(values, axis=None), digits=digits)


def side_of(pipeline: Pipeline, number: int, *, own: bool = False) -> Side | None:
    """None for a stage that holds both, or where no model is known."""
    stage = pipeline.stages[number]
    if stage.is_model or not pipeline.stages[0].has_model:
        return "model" if stage.is_model else None
    return None if stage.has_model and not own else "orchestration"


def tokens_of(counts: Floats) -> Tokens:
    return Tokens(*(int(own) for own in counts.sum(axis=0))) if counts.any() else Tokens()


def cost_of(pipelines: Sequence[Pipeline]) -> Cost:
    """Where one type has a cost, a type that calls no model has none."""
    using = [own for own in pipelines if len(own.usage_rows[0])]
    known = [own.usd_of_traces() if own in using else np.zeros(own.forest.count) for own in pipelines]
    costs = [own for own in known if own is not None]
    if not using or len(costs) < len(known):
        return Cost()
    tasks = np.concatenate(costs)
    total = round(float(tasks.sum()), 9)
    return Cost(total=total, per_task=spread(tasks, 9), sources=pipelines[0].forest.usage.sources)


def first_tokens_ms(pipeline: Pipeline) -> Floats:
    return pipeline.timed.first_token[pipeline.timed.first_token >= 0] / 1000


def figures_of(pipeline: Pipeline) -> RequestType:
    stages, schedule, groups = pipeline.stages, pipeline.schedule, _groups(pipeline.lengths_ms)
    own, whole = (
        np.array([pipeline.by_stage(us, g) for g in groups]) for us in (schedule.own_on_path, schedule.on_path)
    )

    def parts(ms: Floats) -> dict[str, Part]:
        figures = zip(Parts.__struct_fields__, ms.tolist(), whole[:, 0].tolist(), strict=True)
        return {name: Part(round(part, 6), round(part / total, 6) if total else 0.0) for name, part, total in figures}

    models, parents = np.array([s.is_model for s in stages]), np.array([bool(s.children) for s in stages])
    lines = [
        PathLine(
            stage=stages[n].label, uncovered=bool(parents[n]), side=side_of(pipeline, n, own=True), **parts(own[:, n])
        )
        for n in np.argsort(-own[0] - own[2], kind="stable").tolist()
        if own[2, n]
    ]
    listed = list(_stage_figures(pipeline, [Parts(**parts(ms)) for ms in whole.T]))
    found = RequestType(
        name=pipeline.name,
        traces=pipeline.forest.count,
        failed=int(pipeline.failed.sum()),
        e2e_ms=spread(pipeline.lengths_ms),
        ttft_ms=spread(first_tokens_ms(pipeline)),
        model=Parts(**parts(own[:, models].sum(axis=1))) if models.any() else None,
        orchestration=Parts(**parts(own[:, ~models].sum(axis=1))) if models.any() else None,
        uncovered=Parts(**parts(own[:, parents & ~models].sum(axis=1))),
        critical_path=lines,
        stages=listed,
        routes=_routes(pipeline, {figures.stage for figures in listed if figures.optional}),
        tokens=tokens_of(pipeline.forest.usage.tokens[pipeline.usage_rows[0]]),
        cost_usd=cost_of([pipeline]),
    )
    if len(pipeline.lengths_ms) < FEWEST_TRACES:
        had = counted(len(pipeline.lengths_ms), "trace")
        found.formula_notes = [f"No formula: {had} cannot tell an order from luck. It takes {FEWEST_TRACES}."]
    else:
        _add_formula(found, pipeline)
    return found


def _groups(lengths_ms: Floats) -> list[Mask]:
    """The typical traces, the slowest, and all."""
    count, ranks = len(lengths_ms), np.argsort(np.argsort(lengths_ms, kind="stable")) + 1
    typical = (ranks >= rank(count, _TYPICAL[0])) & (ranks <= rank(count, _TYPICAL[1]))
    median = lengths_ms[ranks == rank(count, 0.5)][0]  # between two kinds of request, p60 may be a hundred times p40
    typical &= (lengths_ms <= median * _ALIKE) & (lengths_ms * _ALIKE >= median)
    return [typical, ranks > min(count - 1, rank(count, _SLOWEST)), ranks > 0]


def _stage_figures(pipeline: Pipeline, critical: list[Parts]) -> Iterator[StageFigures]:
    """As a tree is read. A stage is optional if its parent is at times without it."""
    stages, times, spans, usage = pipeline.stages, pipeline.times, pipeline.forest.spans, pipeline.forest.usage
    failed, counts = np.bincount(times.entry, spans.failed) > 0, np.bincount(times.entry)
    sound = pipeline.counted[times.trace] & (~failed | pipeline.failed.all())
    order = np.lexsort((pipeline.of, spans.parent))
    order = order[pipeline.counted[spans.trace[order]]]
    hosts = np.bincount(pipeline.of[order], opens(spans.parent[order], pipeline.of[order]), len(stages))
    instances = np.bincount(pipeline.of[order], minlength=len(stages))
    rows, using, _ = pipeline.usage_rows
    waiting = [0]
    while waiting:
        stage, mine = stages[number := waiting.pop()], times.of(number)
        waiting += reversed(stage.children)
        own_rows = rows[using == number]
        usd = float(np.where(usage.pooled, np.nan, usage.usd)[own_rows].sum()) if len(own_rows) else 0.0
        yield StageFigures(
            stage=stage.label,
            name=stage.numbered,
            identifier=stage.identifier,
            parent=stages[stage.parent].label if number else None,
            depth=stage.depth,
            side=side_of(pipeline, number),
            traces=len(times.ms[mine]),
            failed=int(failed[mine].sum()),
            optional=bool(number and hosts[number] < instances[stage.parent]),
            repeats=round(float(counts[mine].mean()), 2),
            most_repeats=int(counts[mine].max()),
            beside=[stages[other].label for other in np.flatnonzero(pipeline.concurrent[number]).tolist()],
            waited=bool(pipeline.is_waited[number]),
            time_ms=spread(times.ms[mine][sound[mine]]),
            own_ms=spread(pipeline.inference.own_ms(number)) if stage.children else None,
            critical=critical[number],
            tokens=tokens_of(usage.tokens[own_rows]),
            cost_usd=None if np.isnan(usd) or not (usd or usage.tokens[own_rows].any()) else round(usd, 9),
        )


def _routes(pipeline: Pipeline, optional: set[str]) -> list[Route]:
    options = [number for number, own in enumerate(pipeline.stages) if own.label in optional]
    if not 0 < len(options) <= _MOST_OPTIONS:
        return []
    taken, times = np.zeros(pipeline.forest.count, np.int64), pipeline.times
    for bit, number in enumerate(options):
        taken[times.trace[times.of(number)]] |= 1 << bit
    routes, counts = np.unique(taken := taken[pipeline.counted], return_counts=True)
    return [
        Route(
            [pipeline.stages[number].label for bit, number in enumerate(options) if routes[at] >> bit & 1],
            int(counts[at]),
            spread(pipeline.lengths_ms[taken == routes[at]]),
        )
        for at in np.argsort(-counts, kind="stable")[: _MOST_ROUTES * (len(routes) > 1)]
    ]


def _add_formula(found: RequestType, pipeline: Pipeline) -> None:
    inference, stages = pipeline.inference, pipeline.stages
    if (term := inference.term) is None:
        found.formula_notes = [f"No formula: the pipeline {inference.whole[0]}. Its paths and what-ifs need none."]
        return
    spreads = {name: spread(inference.values_ms(name), 6) for name in leaves(term)}

    def applied(figure: str) -> float:
        ms: float = evaluate(term, lambda name: float(getattr(spreads[name], figure)), operator.add, max)
        return round(ms, 3)

    least_ms = _NEGLIGIBLE * (found.e2e_ms.p50 or 0)
    found.formula, found.formula_fit = text_of(term), round(inference.fit, 4)
    found.short_formula = text_of(without(term, lambda name: (spreads[name].p99 or 0) < least_ms) or term)
    found.formula_ms = Spread(found.e2e_ms.count, *map(applied, Spread.__struct_fields__[1:]))
    found.formula_notes = [f"{stages[n].label} is one term, since it {why}." for n, why in inference.whole.items()] + [
        f"{name} is the time of {', '.join(stages[n].label for n in members)}, which repeat side by side."
        for name, members in inference.rounds.items()
    ]
