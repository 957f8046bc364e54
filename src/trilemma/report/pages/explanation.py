"""The page of an explanation."""

from collections.abc import Iterator

from trilemma.explain.result import Example, Explanation, RequestType
from trilemma.report import explanation as words
from trilemma.report.columns import aside, labelled
from trilemma.report.names import shown
from trilemma.report.pages.charts import Strip, Strips, linear, time_label
from trilemma.report.pages.page import Page, Part, Section, Verbatim
from trilemma.report.pages.tiles import BANNERS, overall_light, plain_tile, target_tiles
from trilemma.units import counted, format_ms

_MOST_LINES = 10
_STYLES = {"model": "model", "orchestration": "path", None: "path"}


def explanation_page(found: Explanation) -> Page:
    tiles, length = target_tiles(found.targets), "ttft" if found.until == "first-token" else "e2e"
    usual = {f"{length}.p50": found.e2e_ms.p50, f"{length}.p99": found.e2e_ms.p99 if found.traces > 1 else None}
    usual |= {
        "ttft.p50": found.ttft_ms.p50,
        "cost.mean": found.cost_usd.per_task.mean,
        "errors": found.failed / found.traces,
    }
    taken = {own.name.partition("<")[0] for own in tiles}
    tiles += [
        plain_tile(name, shown(name, value)) for name, value in usual.items() if value is not None and name not in taken
    ]
    light, word = overall_light(found.verdict, tiles)
    sections = [
        Section("Request types", [*words.types_table(found)]),
        Section("What if", [*words.what_if_table(found)]),
    ]
    for own in found.types[: words.SHOWN_TYPES]:
        sections += _sections(own, found)
    return Page(
        kind="Explanation",
        subject=found.subject,
        facts=[counted(found.traces, "trace"), "until the first token" * (found.until == "first-token")],
        light=light,
        word=word,
        sentence=words.sentence(found),
        banner=BANNERS.get(found.source, ""),
        broken="No trace succeeded." * (found.exit_code == 4),
        tiles=tiles,
        warnings=found.warnings,
        sections=[*sections, Section("Totals", [*labelled(words.facts(found))])],
    )


def _sections(own: RequestType, found: Explanation) -> Iterator[Section]:
    of = f" of {words.short(own.name)}" * bool(found.types[1:])
    formula: list[Part] = [Verbatim(own.short_formula)] if own.short_formula else []
    formula += words.formula_lines(own)[bool(formula) :]
    yield Section(
        f"The critical path{of}", [*formula, *_paths(own), *words.tree(own, "\u00b7 "), *words.routes_table(own)]
    )
    yield Section(
        f"What would help{of.replace(' of ', ' in ', 1)}",
        [*words.gains_table(own), *words.questions(own), *words.budget_table(own)],
    )
    yield Section(f"Waterfalls{of}", [_waterfall(name, example) for name, example in own.examples.items()])
    yield Section(
        f"Percentiles and trimmed means{of}", [*words.figures_table(own, words.length_name(found), stages=True)]
    )


def _paths(own: RequestType) -> Iterator[Part]:
    groups = (
        {"typical": "Typical requests", "slowest": "The slowest 1%"} if own.traces > 1 else {"typical": "This trace"}
    )
    for group, title in groups.items():
        lines = sorted(((getattr(line, group), line) for line in own.critical_path), key=lambda pair: -pair[0].ms)
        rows = [
            Strip(
                words.short(line.stage) + ", no span" * line.uncovered,
                f"{format_ms(part.ms)}, {part.share:.1%}",
                [(0.0, part.ms, _STYLES[line.side])],
            )
            for part, line in lines[:_MOST_LINES]
            if part.share >= 0.001
        ]
        yield from [Strips(title, None, rows, _legend(own.model is not None))] * bool(rows)
    yield from [aside("The typical are those between p40 and p60, near the median.")] * (own.traces > 1)


def _legend(has_model: bool) -> list[tuple[str, int | str]]:
    return [("orchestration", "path"), ("model", "model")] if has_model else []


def _waterfall(name: str, example: Example) -> Strips:
    rows = [
        Strip(
            words.short(bar.stage),
            format_ms(bar.end_ms - bar.start_ms),
            [(bar.start_ms, bar.end_ms, "beaten"), *((first, last, _STYLES[bar.side]) for first, last in bar.critical)],
            indent=min(bar.depth, 8),
        )
        for bar in example.spans
    ]
    legend: list[tuple[str, int | str]] = [("critical path", "path"), ("span", "beaten")]
    legend[1:1] = [("critical path in the model", "model")] * any(bar.side == "model" for bar in example.spans)
    notes = [f"Trace {example.trace_id}." * bool(example.trace_id)]
    notes.append(f"{counted(example.more_spans, 'short span')} left out." * bool(example.more_spans))
    return Strips(
        f"{'The median trace' if name == 'typical' else 'The trace at p99'}, {format_ms(example.e2e_ms)}",
        linear([example.e2e_ms], time_label, exact=True),
        rows,
        legend,
        caption=" ".join(filter(None, notes)),
        mark=None
        if example.first_token_ms is None
        else (example.first_token_ms, f"first token, {format_ms(example.first_token_ms)}"),
    )
