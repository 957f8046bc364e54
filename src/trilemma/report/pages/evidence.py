"""The front page of an evidence pack: what two frameworks ask about, what the pack holds on each, and what it lacks.

The questions are our own paraphrases. Nothing here says that a requirement is met.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.text import Text

from trilemma.judge.summary import Summary
from trilemma.judge.targets import Target
from trilemma.plan.sweep_result import SweepSummary
from trilemma.records.disclosure import NOT_DISCLOSED
from trilemma.report import accounts
from trilemma.report.columns import Cell, aside, columns, heading, labelled
from trilemma.report.names import when
from trilemma.report.pages.page import Light, Link, Page, Part, Section, Verbatim
from trilemma.report.sweep import sweep_facts
from trilemma.report.traffic_tables import burst_sentence
from trilemma.text import printable
from trilemma.units import counted, format_number

NO_CLAIM = "This pack is evidence for a reviewer. It does not show or claim compliance with any law or standard."
_HELD, _MISSING, _OUTSIDE = Text("in the pack", "bold"), Text("missing", "red"), Text("out of scope")


class Exhibit(NamedTuple):
    result: object
    page: Page
    report: str
    summary: str
    records: str


class PlanFile(NamedTuple):
    path: str
    text: str | None


class _Question(NamedTuple):
    """`held` is empty if the pack has nothing on it. `gap` says what is lacking, or is empty."""

    clause: str
    asks: str
    held: str
    gap: str
    ours: bool = True


def evidence_page(exhibits: Sequence[Exhibit], plan: PlanFile | None, raw: Mapping[str, str], made_unix: float) -> Page:
    main, gaps = exhibits[0].page, gaps_in(exhibits, plan)
    results: list[Part] = []
    for own in exhibits:
        results += [Text(printable(f"{own.page.kind}: {own.page.sentence} {own.page.banner}"))]
        results += [Link("The full report", own.report), Link("Its figures as JSON", own.summary)]
    sums: list[Sequence[Cell]] = [
        list(map(heading, ("File", "SHA-256"))),
        *([name, digest] for name, digest in raw.items()),
    ]
    check = "`trilemma verify` checks every file, and recomputes each figure and page from the records. Checksums show "
    check += "change, not origin: compare the digest that it prints with one that you were given another way."
    of_the_plan: list[Part] = [Text("None was given.")]
    if plan:
        of_the_plan = [Link("The plan, as it was given", plan.path), *([Verbatim(plan.text)] if plan.text else [])]
    return Page(
        kind="Evidence",
        subject=main.subject,
        facts=[f"packed {when(made_unix)}", counted(len(exhibits), "result")],
        light=main.light,
        word=main.word,
        sentence=main.sentence,
        banner=f"{NO_CLAIM} {main.banner}",
        tiles=main.tiles,
        warnings=main.warnings,
        sections=[
            Section("What is missing", [Text(f"  {gap}") for gap in gaps]),
            Section(
                "EU AI Act, Article 15: accuracy, robustness and cybersecurity", _table(_of_the_act(exhibits, plan))
            ),
            Section(
                "ISO/IEC 42001, clause 9.1: monitoring, measurement, analysis and evaluation", _table(_of_iso(exhibits))
            ),
            Section("The measurements", results),
            Section("Their conditions", [*accounts.facts_table(getattr(exhibits[0].result, "disclosure", {}))]),
            Section("Peak load", [*labelled(_peaks(exhibits))] or [Text("No result here is of a peak.")]),
            Section("The degradation plan", of_the_plan, "Trilemma has not checked it." * bool(plan)),
            Section("Raw records and checksums", [*columns(sums), aside(check)]),
        ],
    )


def gaps_in(exhibits: Sequence[Exhibit], plan: PlanFile | None) -> list[str]:
    return list(dict.fromkeys(own.gap for own in (*_of_the_act(exhibits, plan), *_of_iso(exhibits)) if own.gap))


def _table(questions: Iterator[_Question]) -> list[Part]:
    rows: list[list[Cell]] = [
        [
            own.clause,
            own.asks,
            _OUTSIDE if not own.ours else _MISSING if not own.held else Text("in part", "yellow") if own.gap else _HELD,
            printable(" ".join(filter(None, (own.held, own.gap)))),
        ]
        for own in questions
    ]
    return [*columns([list(map(heading, ("Topic", "It asks about", "Evidence", "Details"))), *rows])]


def _runs(exhibits: Sequence[Exhibit]) -> list[Summary]:
    return [own.result for own in exhibits if isinstance(own.result, Summary)]


def _judged(exhibits: Sequence[Exhibit], *metrics: str) -> str:
    """The targets on these metrics that have a figure."""
    found = []
    for own in (own for own in exhibits if isinstance(own.result, Summary | SweepSummary)):
        for tile in (tile for tile in own.page.tiles if tile.judged and not tile.minor and tile.value != "unknown"):
            if Target.parse(tile.name).metric in metrics:
                found.append(f"{tile.name}: {tile.value}, {tile.word.lower()}{' (declared)' * bool(tile.declared)}.")
    return " ".join(dict.fromkeys(found))


def _peaks(exhibits: Sequence[Exhibit]) -> Iterator[tuple[str, str]]:
    for result in (own.result for own in exhibits):
        if isinstance(result, SweepSummary):
            yield from ((name, text) for name, text in sweep_facts(result) if name in ("Highest rate", "Saturation"))
        elif isinstance(result, Summary) and result.bursts:
            yield from (("Burst", burst_sentence(burst)) for burst in result.bursts)
        elif isinstance(result, Summary) and result.stages:
            top = max(result.stages, key=lambda own: max(own.rate_from, own.rate_to))
            rate = format_number(max(top.rate_from, top.rate_to))
            yield "Highest stage", f"{rate}/s: {top.ok:,} ok, {top.failed:,} failed; {top.verdict or 'no target'}"


def _of_the_act(exhibits: Sequence[Exhibit], plan: PlanFile | None) -> Iterator[_Question]:
    runs, peaks = _runs(exhibits), list(_peaks(exhibits))
    scored = [run.quality for run in runs if run.quality and run.quality.score is not None]
    accuracy = _judged(exhibits, "quality") or " ".join(
        f"{q.score:.1%} right on {q.cases_asked:,} cases." for q in scored
    )
    yield _Question(
        "15(1), 15(3)",
        "The level of accuracy, and the metrics that are declared for it",
        accuracy,
        "" if scored else "Accuracy was not measured here; run with --golden.",
    )
    timed = _judged(exhibits, "ttft", "first_answer", "tpot", "itl", "e2e", "throughput")
    yield _Question(
        "15(1)",
        "Performance at the expected load",
        timed,
        "" if timed else "There is no target on latency or throughput.",
    )
    yield _Question(
        "15(1)",
        "Performance that stays consistent over the system's life",
        "",
        "Consistency over time is not shown. Repeat the run, and follow it with `trilemma history`.",
    )
    counts = [f"{run.requests.failed:,} of {run.requests.sent:,} requests failed." for run in runs if run.requests.sent]
    failures = _judged(exhibits, "errors")
    yield _Question(
        "15(4)",
        "Resilience to errors and faults",
        failures or " ".join(counts),
        "" if failures else "There is no target on errors.",
    )
    yield _Question(
        "15(4)",
        "Behaviour at and past the peak",
        " ".join(f"{name}: {text}." for name, text in peaks),
        "" if peaks else "No peak load was measured; add a sweep or a run with --burst, through --include.",
    )
    spare = _judged(exhibits, "failover", "autoscale")
    yield _Question(
        "15(4)",
        "Redundancy and failover",
        spare,
        "Failover and scaling were not measured here." + " --declare states results from elsewhere." * (not spare),
    )
    yield _Question(
        "15(4)",
        "A backup or fail-safe plan",
        "A degradation plan is attached." * bool(plan),
        "" if plan else "There is no degradation plan; attach one with --degradation-plan.",
    )
    yield _Question(
        "15(4)", "Feedback loops in a system that goes on learning", "", "Feedback loops are not covered.", ours=False
    )
    yield _Question(
        "15(5)", "Resilience to attacks, on data and models too", "", "Cybersecurity is not covered.", ours=False
    )


def _of_iso(exhibits: Sequence[Exhibit]) -> Iterator[_Question]:
    main, results = exhibits[0].page, [own.result for own in exhibits]
    targets = [tile for tile in main.tiles if tile.judged and not tile.minor]
    yield _Question(
        "What",
        "What is monitored and measured",
        ", ".join(tile.name for tile in targets),
        "" if targets else "No target was set.",
    )
    facts = getattr(results[0], "disclosure", {})
    hidden = [name.replace("_", " ") for name, fact in facts.items() if fact == NOT_DISCLOSED]
    doubts = [f"Not disclosed: {', '.join(hidden)}."] * bool(hidden)
    sources = {getattr(own, "source", None) for own in results}
    doubts += ["Some results are of a simulated server, and say nothing of a real one."] * ("simulated" in sources)
    doubts += ["Some results were measured by another tool."] * ("imported" in sources)
    doubts += [f"A result cannot be relied on: {own.page.broken}" for own in exhibits if own.page.broken]
    method = "Each report gives the load, the definitions and the conditions; verdicts rest on 95% intervals."
    yield _Question("How", "Methods that give valid results", method, " ".join(doubts))
    dates = ", ".join(dict.fromkeys(filter(None, (when(getattr(own, "started_unix", None)) for own in results))))
    yield _Question(
        "When",
        "When measuring is done",
        f"Measured on {dates}." * bool(dates),
        "No schedule for repeating it is included.",
    )
    unsettled = [tile.name for tile in targets if tile.undecided]
    missed = sum(tile.light is Light.RED for tile in targets)
    yield _Question(
        "Evaluation",
        "When and how results are analysed and evaluated",
        f"Of {counted(len(targets), 'target')}, {missed} missed and {len(unsettled)} undecided." * bool(targets),
        f"The data does not settle {', '.join(unsettled)}. " * bool(unsettled)
        + "Who reviews the results, and when, is not recorded.",
    )
    bare = [own.records for own in exhibits if getattr(own.result, "source", None) == "imported"]
    yield _Question(
        "Records",
        "Documented evidence of the results",
        "The raw records, with checksums.",
        f"{', '.join(bare)}: another tool's file, which may hold only a summary." * bool(bare),
    )
    yield _Question(
        "System",
        "How well the AI management system itself works",
        "",
        "The management system is not covered.",
        ours=False,
    )
