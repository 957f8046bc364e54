"""The scoreboard's tables for the parts of the traffic: segments, routes, tasks, stages, bursts and cold starts."""

from collections.abc import Iterable, Iterator

from rich.text import Text

from trilemma.judge.bursts import BurstOutcome
from trilemma.judge.conditions import rate_of
from trilemma.judge.groups import Group
from trilemma.judge.judgement import Verdict
from trilemma.judge.statistics import Spread
from trilemma.judge.summary import Summary
from trilemma.records.manifest import Stage
from trilemma.report.assistance import effects_table, outcome_facts, stages_table
from trilemma.report.columns import Piece, heading, table
from trilemma.text import printable
from trilemma.units import counted, format_ms, format_number, format_usd

STYLES = {Verdict.PASS: "bold green", Verdict.FAIL: "bold red", Verdict.UNDECIDED: "bold yellow"}
_FIGURES = ("Ok", "Failed", "In", "Out", "TTFT p50", "TTFT p95", "Total p50", "Total p95", "Mean cost")
_ROWS_SHOWN = 12
_Row = list[Text | str]


def traffic_tables(summary: Summary, *, with_assistant: bool = True) -> Iterator[list[Piece]]:
    if summary.segments:
        rows = [[printable(name), *_of_calls(own), _verdict(own.verdict)] for name, own in summary.segments.items()]
        yield _table("Segment", rows, "Verdict")
    if summary.routes:
        yield _table("Route", [[printable(name), *_of(own)] for name, own in summary.routes.items()])
        rows = [
            [printable(name), *_of(tenant), *_excused(tenant), _verdict(tenant.verdict)]
            for name, tenant in summary.tenants.items()
        ]
        yield _table("Tenant", rows, "Over own limit", "Invalid", "Verdict")
    if summary.assistant and with_assistant:
        yield from (own(summary.assistant) for own in (outcome_facts, stages_table, effects_table))
    for name, part in summary.segments.items() or [("", summary)]:
        if part.tasks and part.turns:
            yield _tasks(f"Tasks of {printable(name)}" if name else "Tasks", part)
    if summary.stages:
        rows = [
            [
                f"{s.start_s:g} to {s.end_s:g} s, at {rate_of(Stage(0, 0, s.rate_from, s.rate_to))}/s",
                *_of(s),
                _verdict(s.verdict),
            ]
            for s in summary.stages
        ]
        yield _table("Stage", rows, "Verdict")
    if summary.bursts:
        yield [Text.assemble(heading("Burst  "), burst_sentence(burst)) for burst in summary.bursts]
    if cold := summary.cold_starts:
        after = "" if cold.idle_s is None else f"after {format_ms(cold.idle_s * 1000)} idle"
        load_ms, notes = cold.breakdown.parts["load"].p50_ms, []
        if load_ms is not None:
            notes.append(f"The server reports a median {format_ms(load_ms)} of that for loading the model.")
        if cold.opening_request_ms is not None:
            notes.append(f"The run's very first request took {format_ms(cold.opening_request_ms)}.")
        yield [
            *_table("Cold starts", [[after, *_of(cold)], ["under load", *_of_calls(summary)]]),
            *(Text(n, "dim") for n in notes),
        ]


def _tasks(title: str, summary: Summary) -> list[Piece]:
    tasks, turns = summary.tasks, summary.turns
    assert tasks is not None and turns is not None
    rows: list[_Row] = [["Task", *_of(tasks)], ["Turn", *_of(turns)], *_positions("turn", turns.by_turn)]
    rows += [["Call", *_of_calls(summary)], *_positions("step", turns.by_step)]
    return [
        *_table(title, rows),
        Text("A turn includes its tool time. A task is its turns, without think time.", "dim"),
    ]


def _positions(word: str, groups: list[Group]) -> Iterator[_Row]:
    for number, group in enumerate(groups if len(groups) > 1 else (), 1):
        if number < _ROWS_SHOWN or number == len(groups):
            yield [f"  {word} {number}", *_of(group)]


def burst_sentence(burst: BurstOutcome) -> str:
    what = f"{burst.factor:g}x from {burst.start_s:g} to {burst.end_s:g} s: "
    if not burst.requests:
        return what + "no request was sent in it"
    if burst.degraded_s is None:
        return what + "with a latency or errors target, this says how long it was missed"
    if not burst.missed:
        return what + f"no target was missed for any stretch, over {counted(burst.requests, 'request')}"
    missed = f"targets missed for {format_number(burst.degraded_s)} s, from {format_number(burst.missed[0][0])} s"
    missed += " (and before the burst too)" * burst.missed_before
    if burst.recovered_at_s is None:
        return f"{what}{missed}; no recovery was seen before the window ended"
    after = f"{format_number(burst.recovery_s)} s after it ended" if burst.recovery_s else "before it ended"
    return f"{what}{missed}; recovered at {format_number(burst.recovered_at_s)} s, {after}"


def _table(title: str, rows: list[_Row], *more: str) -> list[Piece]:
    lines = table((title, *_FIGURES, *more), rows)
    thin = any(str(cell).endswith("*") for row in rows for cell in row[1:])
    return lines + [Text("* Too few values for this percentile: it is the largest.", "dim")] * thin


def _verdict(verdict: Verdict | None) -> Text:
    return Text(verdict, STYLES[verdict]) if verdict else Text()


def _of(group: Group) -> _Row:
    return _cells(
        (group.ok, group.failed, group.input_tokens, group.output_tokens), group.latency_ms, group.cost_usd.mean
    )


def _excused(group: Group) -> _Row:
    return [f"{count:,}" if count else "" for count in (group.tenant_limited, group.client_faults)]


def _of_calls(summary: Summary) -> _Row:
    counts = summary.requests.ok, summary.requests.failed, *(summary.tokens.per_request[k] for k in ("input", "output"))
    return _cells(counts, summary.latency_ms, summary.cost_usd.per_request)


def _cells(counts: Iterable[float | None], latency_ms: dict[str, Spread], cost: float | None) -> _Row:
    cells: _Row = ["" if count is None else f"{count:,.0f}" for count in counts]
    for spread in (latency_ms["ttft"], latency_ms["e2e"]):
        cells += [
            "" if ms is None else format_ms(ms) + mark
            for ms, mark in ((spread.p50, ""), (spread.p95, "*" * ((spread.count or 0) < 20)))
        ]
    return [*cells, "" if cost is None else format_usd(cost)]
