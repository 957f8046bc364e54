"""An explanation as a tree, tables and sentences."""

import shlex
from collections.abc import Iterator, Sequence

from rich.text import Text

from trilemma.explain.changes import MOST_ROOM
from trilemma.explain.result import Allowance, Explanation, Gain, Outcome, Part, Parts, RequestType, StageFigures
from trilemma.judge.statistics import Spread
from trilemma.report.columns import Cell, Piece, aside, heading, labelled, listed, paragraphs, table
from trilemma.report.scoreboard import next_steps, source_label, target_table
from trilemma.report.traffic_tables import STYLES
from trilemma.text import printable
from trilemma.units import counted, format_count, format_ms, format_number, format_share, format_usd

FIGURES = ("p50", "p90", "p99", "tm50", "tm90", "tm99")
SHOWN_TYPES = 3
_SLIGHT, _MOST_ROWS, _MOST_GAINS, _WIDEST, _DEEPEST = 0.005, 60, 8, 48, 12


def short(name: str) -> str:
    """The end of a long name says the most."""
    name = printable(name)
    return name if len(name) <= _WIDEST else f"{name[:14]}...{name[-(_WIDEST - 17) :]}"


def length_name(found: Explanation) -> str:
    return "Until the first token" if found.until == "first-token" else "End to end"


def sentence(found: Explanation) -> str:
    main = found.types[0]
    what = "the first token comes after" if found.until == "first-token" else "a request takes"
    text = (
        f"Typically {what} {_ms(main.e2e_ms.p50)}"
        if main.traces > 1
        else f"In this trace {what} {_ms(main.e2e_ms.p50)}"
    )
    text = f"{text} in {short(main.name)}" if found.types[1:] else text
    if main.model and main.orchestration:
        text += f": {_share(main.orchestration.typical)} is orchestration and {_share(main.model.typical)} is the model"
    if not main.critical_path:
        return f"{text}."
    parts = [(own.critical.typical, short(own.stage)) for own in main.stages if own.side == "model"]
    parts += [
        (own.typical, f"time in {short(own.stage)} that no span covers" if own.uncovered else short(own.stage))
        for own in main.critical_path
        if own.side != "model"
    ]
    top, name = max(parts, key=lambda pair: pair[0].ms)
    return f"{text}. The largest part is {name}, at {_share(top)}."


def explanation_board(found: Explanation) -> list[Piece]:
    verdict = (f"{found.verdict.upper()}  ", STYLES[found.verdict]) if found.verdict else ""
    blocks: list[Sequence[Piece]] = [[Text.assemble(verdict, sentence(found)), *source_label(found.source)]]
    figure = "Simulated" if found.source == "simulated" else "Measured"
    blocks += [
        target_table(found.targets, figure) if found.targets else [],
        next_steps(found.targets),
        types_table(found),
    ]
    for own in found.types[:SHOWN_TYPES]:
        blocks += [[heading(f"{printable(own.name)}: {counted(own.traces, 'trace')}")] * bool(found.types[1:])]
        blocks += [formula_lines(own), tree(own), routes_table(own), figures_table(own, length_name(found))]
        blocks += [gains_table(own), questions(own), budget_table(own)]
    return paragraphs([*blocks, what_if_table(found), labelled(facts(found))])


def types_table(found: Explanation) -> list[Piece]:
    rows = [
        [
            short(o.name),
            f"{o.traces:,}",
            f"{o.failed:,}" * bool(o.failed),
            *_cells(o.e2e_ms, "p50", "p99"),
            _usd(o.cost_usd.per_task.mean),
        ]
        for o in found.types
    ]
    rest = [aside(f"The first {SHOWN_TYPES} follow; --json has all, and --ignore leaves some out.")] * (
        len(rows) > SHOWN_TYPES
    )
    return [*table(["Request type", "Traces", "Failed", "p50", "p99", "A task"], rows), *rest] if rows[1:] else []


def formula_lines(own: RequestType) -> list[Piece]:
    notes = list(map(aside, own.formula_notes))
    if not own.short_formula:
        return list(notes)
    slight = " Terms under 0.5% are left out; --json has them." * (own.short_formula != own.formula)
    fit = f"It gives the length of {format_share(own.formula_fit or 0)} of the traces within 5%.{slight}"
    return [
        Text.assemble(heading("Formula  "), printable(own.short_formula)),
        *[aside(fit)] * bool(own.formula_fit),
        *notes,
    ]


def shown_stages(own: RequestType) -> list[StageFigures]:
    """The weightiest, each with its ancestors."""
    parents, whole_ms = {stage.stage: stage.parent for stage in own.stages}, own.e2e_ms.mean or 1

    def weight(stage: StageFigures) -> float:
        spent = (stage.time_ms.mean or 0) * stage.traces / own.traces / whole_ms
        return max(
            stage.critical.typical.share,
            stage.critical.slowest.share,
            spent,
            float(bool(stage.tokens.input or stage.cost_usd)),
        )

    kept = set[str | None]()
    for stage in sorted(own.stages, key=weight, reverse=True)[:_MOST_ROWS]:
        name = stage.stage if weight(stage) >= _SLIGHT or len(own.stages) <= _MOST_ROWS // 3 else None
        while name is not None and name not in kept:
            kept.add(name)
            name = parents[name]
    return [stage for stage in own.stages if stage.stage in kept]


def tree(own: RequestType, blank: str = "  ") -> list[Piece]:
    """A stage's shares include those of the lines below it."""
    stages, rows = shown_stages(own), list[list[Cell]]()
    uncovered = {line.stage: line for line in own.critical_path if line.uncovered}
    lines: list[tuple[int, str, list[str]]] = []
    open_stages: list[StageFigures] = []

    def close(depth: int) -> None:
        while open_stages and open_stages[-1].depth >= depth:
            done = open_stages.pop()
            line = uncovered.get(done.stage)
            if line and done.own_ms and (not done.depth or max(line.typical.share, line.slowest.share) >= _SLIGHT):
                lines.append(
                    (done.depth + 1, "(no span)", [*_cells(done.own_ms, "p50", "p99"), *_shares(line, own), "", "", ""])
                )

    for stage in stages:
        close(stage.depth)
        open_stages.append(stage)
        tokens = stage.tokens.input is not None and " + ".join(
            format_count((n or 0) / own.traces) for n in (stage.tokens.input, stage.tokens.output)
        )
        money = [tokens or "", _usd(stage.cost_usd and stage.cost_usd / own.traces)]
        cells = [
            *_cells(stage.time_ms, "p50", "p99"),
            *_shares(stage.critical, own),
            *money,
            ", ".join(_traits(stage, own)),
        ]
        lines.append((stage.depth, short(stage.name), cells))
    close(0)
    for (_, name, cells), stem in zip(lines, _stems([line[0] for line in lines], blank), strict=True):
        rows.append([Text.assemble(stem, (name, "dim" * (name == "(no span)"))), *cells])
    names = ["Stage", "p50", "p99", "Typical", "Slowest 1%", "Tokens in + out", "Cost", ""]
    if own.traces == 1:
        names[1:4], rows = ["Time", "", "On the path"], [[*row[:2], "", *row[3:]] for row in rows]
    hidden = f" Left out as slight: {counted(len(own.stages) - len(stages), 'stage')}." * (
        len(stages) < len(own.stages)
    )
    per_task = " Tokens and cost are a task's." * (own.tokens.input is not None)
    note = f"Shares are of the critical path. (no span) is time that no child covers.{per_task}{hidden}"
    return [*table(names, rows), aside(note)]


def _stems(depths: list[int], blank: str) -> list[str]:
    stems, goes_on = [], set[int]()
    for depth in reversed(depths):
        above = ["\u2502 " if level in goes_on else blank for level in range(1, depth)][-_DEEPEST:]
        stems.append("".join(above) + ("\u251c " if depth in goes_on else "\u2514 ") * bool(depth))
        goes_on = {level for level in goes_on if level < depth} | {depth}
    return stems[::-1]


def _traits(stage: StageFigures, own: RequestType) -> Iterator[str]:
    yield from ["model"] * (stage.side == "model")
    if stage.optional:
        yield f"in {format_share(stage.traces / own.traces, 2)}" if stage.traces < own.traces else "at times"
    if stage.most_repeats > 1:
        times = "once" if round(stage.repeats, 2) == 1 else f"{stage.repeats:.3g} times"
        times += f" (up to {stage.most_repeats:,})" * (stage.most_repeats > stage.repeats)
        yield times + " side by side" * (stage.stage in stage.beside)
    yield from ["on no path"] * (not stage.waited)
    yield from [f"{stage.failed:,} failed"] * bool(stage.failed)


def routes_table(own: RequestType) -> list[Piece]:
    rows = [
        [
            short(", ".join(route.stages)) or "none",
            format_share(route.traces / (own.e2e_ms.count or 1), 2),
            *_cells(route.e2e_ms, "p50", "p99"),
        ]
        for route in own.routes
    ]
    return table(["Optional stages taken", "Traces", "p50", "p99"], rows)


def figures_table(own: RequestType, name: str, *, stages: bool = False) -> list[Piece]:
    spreads = [(f"{name}, true", own.e2e_ms), ("The formula on the stages' figures", own.formula_ms)]
    spreads += [("First token", own.ttft_ms if own.ttft_ms.count and own.ttft_ms != own.e2e_ms else None)]
    spreads += [(short(stage.stage), stage.time_ms) for stage in shown_stages(own)[1:] * stages]
    rows = [[label, *_cells(spread, *FIGURES)] for label, spread in spreads if spread]
    note = [aside("Percentiles do not add: the true figures come from whole traces.")] * bool(own.formula_ms)
    return [*table([" ", *(figure.replace("tm", "TM") for figure in FIGURES)], rows), *note] if own.traces > 1 else []


def gains_table(own: RequestType) -> list[Piece]:
    """The best of each side is always among them."""
    best = {gain.side: gain for gain in reversed(own.gains)}.values()
    gains = [
        g
        for at, g in enumerate(own.gains)
        if (at < _MOST_GAINS or g in best) and (g.at_most_p50_ms or g.at_most_p99_ms)
    ]
    rows = [
        [short(g.stage), g.side or "", *map(_ms, (g.p50_ms, g.p99_ms, g.at_most_p50_ms, g.at_most_p99_ms))]
        for g in gains
    ]
    names = ["If twice as fast", "", "Gain at p50", "at p99", "If it took no time, p50", "p99"]
    if own.traces == 1:
        names, rows = ["If twice as fast", "", "Gain", "If it took no time"], [[*row[:3], row[4]] for row in rows]
    sampled = own.ranked_on < (own.e2e_ms.count or 0)
    return [
        *table(names, rows),
        *[aside(f"Replayed on {own.ranked_on:,} traces, drawn at random.")] * (sampled and bool(rows)),
    ]


def questions(own: RequestType) -> list[Piece]:
    def asked(gain: Gain) -> str:
        whether = f"Does {short(gain.stage)} need the result of {short(gain.beside or '')}? If not,"
        whether = f"Are the calls of {short(gain.stage)} independent? If so," if gain.stage == gain.beside else whether
        saved = _ms(gain.p50_ms) + f" at p50 and {_ms(gain.p99_ms)} at p99" * (own.traces > 1)
        return f"{whether} side by side saves {saved}: --what-if {shlex.quote(gain.what_if)}"

    return listed("Timing cannot answer these", [asked(gain) for gain in own.questions[:4]])


def budget_table(own: RequestType) -> list[Piece]:
    def allowed(room: Allowance) -> list[str]:
        if room.factor is None or room.factor >= MOST_ROOM * 0.99:
            return ["not enough alone" if room.factor is None else "any", ""]
        return [_ms(room.allowed_ms), f"{format_number(room.factor, 2)}x"]

    pieces: list[Piece] = []
    for target in dict.fromkeys(room.target for room in own.budget):
        rows = [[short(room.stage), _ms(room.now_ms), *allowed(room)] for room in own.budget if room.target == target]
        figure = target.partition("<")[0].partition(".")[2]
        pieces += table([f"Budget for {printable(target)}", f"Its {figure}", "May be", "Factor"], rows)
    return [*pieces, aside("Each is for that stage alone, with the others as they are.")] if pieces else []


def what_if_table(found: Explanation) -> list[Piece]:
    def row(name: str, outcome: Outcome) -> list[Cell]:
        cells = [
            f"{_ms(after)} ({after / before - 1:+z.1%})" if before else _ms(after)
            for after, before in (
                (getattr(outcome.e2e_ms, n), getattr(found.e2e_ms, n)) for n in ("p50", "p99", "tm99")
            )
        ]
        verdicts = Text(", ").join(
            Text(printable(f"{own.target} {own.verdict}"), STYLES[own.verdict]) for own in outcome.targets
        )
        return [short(name), *cells, _usd(outcome.cost_usd), verdicts]

    if not (whole := found.what_if):
        return []
    rows: list[list[Cell]] = [
        ["as it is", *_cells(found.e2e_ms, "p50", "p99", "tm99"), _usd(found.cost_usd.per_task.mean), ""]
    ]
    rows += [row(own.changes[0], own) for own in whole.each]
    rows.append(row("all together" if whole.each else whole.changes[0], whole))
    note = "Predicted by replaying each trace. Other stages keep their times, as if they shared nothing with these."
    return [*table(["What if", "p50", "p99", "TM99", "A task", "Targets"], rows), aside(note)]


def facts(found: Explanation) -> Iterator[tuple[str, str]]:
    main, cost, tokens = found.types[0], found.cost_usd, found.tokens
    yield (
        "Traces",
        f"{found.traces:,}, of {counted(found.spans, 'span')}" + f"; {found.failed:,} failed" * bool(found.failed),
    )
    if main.model and main.orchestration and main.traces > 1:
        slowest = f"{_share(main.orchestration.slowest)} orchestration and {_share(main.model.slowest)} model"
        yield "Slowest 1%", f"{slowest}" + f", in {short(main.name)}" * bool(found.types[1:])
    elif not main.model:
        yield "Model", "no span says that it calls one; --model-stage NAME sets it against the orchestration"
    if tokens.input is not None:
        cached, reasoning = (
            f" ({tokens.cached:,} cached)" * bool(tokens.cached),
            f" ({tokens.reasoning:,} reasoning)" * bool(tokens.reasoning),
        )
        yield "Tokens", f"{tokens.input:,} in{cached}, {tokens.output:,} out{reasoning}"
    if cost.total is not None:
        each = f"; a task {_usd(cost.per_task.mean)}, and {_usd(cost.per_task.p99)} at p99" * (
            found.traces - found.failed > 1
        )
        yield "Cost", f"{format_usd(cost.total)}{each}"
        yield from (("Prices", source) for source in cost.sources[:5])


def stage_rows(found: Explanation) -> list[dict[str, object]]:
    return [
        {"type": own.name, "stage": stage.stage, "parent": stage.parent, "side": stage.side, "traces": stage.traces}
        | {"failed": stage.failed, "repeats": stage.repeats}
        | {f"{figure}_ms": getattr(stage.time_ms, figure) for figure in Spread.__struct_fields__[1:]}
        | {f"critical_{name}_share": getattr(stage.critical, name).share for name in Parts.__struct_fields__}
        | {"input_tokens": stage.tokens.input, "output_tokens": stage.tokens.output, "cost_usd": stage.cost_usd}
        for own in found.types
        for stage in own.stages
    ]


def _shares(parts: Parts, own: RequestType) -> list[str]:
    return [_share(parts.typical), _share(parts.slowest) * (own.traces > 1)]


def _share(part: Part) -> str:
    return f"{part.share:.1%}"


def _cells(spread: Spread, *figures: str) -> list[str]:
    return [_ms(getattr(spread, figure)) for figure in figures]


def _ms(value: float | None) -> str:
    return "-" if value is None else format_ms(value)


def _usd(value: float | None) -> str:
    return "" if value is None else format_usd(value)
