"""Builds the front page of an evidence pack: what two frameworks ask about, what the pack holds, and what it lacks.

The questions are our own paraphrases. Nothing here says that a requirement is met.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from trilemma.analysis.summary import Summary
from trilemma.analysis.targets import LATENCIES, Target
from trilemma.records.manifest import NOT_DISCLOSED
from trilemma.report.document import (
    Block,
    BulletList,
    Cell,
    CodeBlock,
    Color,
    DataTable,
    FactList,
    FactRow,
    FileLink,
    KeyFigure,
    Paragraph,
    ReportDocument,
    ReportSection,
    StyledText,
    as_styled,
)
from trilemma.report.run import list_disclosure
from trilemma.report.run_tables import describe_burst
from trilemma.report.sweep import list_capacity
from trilemma.report.targets import UNKNOWN, format_rate, format_utc
from trilemma.sweeps.summary import SweepSummary
from trilemma.units import counted

_NO_CLAIM = "This pack is evidence for a reviewer. It does not show or claim compliance with any law or standard."
_AI_ACT_TITLE = "EU AI Act, Article 15: accuracy, robustness and cybersecurity"
_ISO_TITLE = "ISO/IEC 42001, clause 9.1: monitoring, measurement, analysis and evaluation"
_HOW_TO_VERIFY = (
    "`trilemma verify` checks every file, and recomputes each figure and page from the records. Checksums show "
    "change, not origin: compare the digest that it prints with one that you were given another way."
)


class PackedResult(NamedTuple):
    """A result in a pack, with its document and the paths of its files."""

    result: object
    document: ReportDocument
    report_path: str
    summary_path: str
    records_path: str


class AttachedPlan(NamedTuple):
    """A pack's degradation plan. Its text is empty if it cannot be shown."""

    path: str
    text: str


class _ComplianceTopic(NamedTuple):
    """What a clause asks about, the `evidence` that the pack has on it, and what is `missing`. Either may be empty."""

    clause: str
    question: str
    evidence: str = ""
    missing: str = ""
    in_scope: bool = True


def build_index_document(
    results: Sequence[PackedResult], plan: AttachedPlan | None, checksums: Mapping[str, str], packed_unix: float
) -> ReportDocument:
    """Returns the pack's front page. Its verdict and key figures are those of the first result."""
    main = results[0].document
    measurements: list[Block] = []
    for packed in results:
        document = packed.document
        measurements += [
            Paragraph(f"{document.kind}: {document.sentence} {document.banner}"),
            FileLink("The full report", packed.report_path),
            FileLink("Its figures as JSON", packed.summary_path),
        ]
    peaks = list(_peak_load_facts(results))
    plan_section = ReportSection("The degradation plan", [Paragraph("None was given.")])
    if plan:
        plan_section.blocks = [FileLink("The plan, as it was given", plan.path), CodeBlock(plan.text)]
        plan_section.lead = "Trilemma has not checked it."
    checksums_table = DataTable(
        ["File", "SHA-256"], list(checksums.items()), numeric=False, notes=[Paragraph(_HOW_TO_VERIFY, dim=True)]
    )
    return replace(
        main,
        kind="Evidence",
        context=[f"packed {format_utc(packed_unix)}", counted(len(results), "result")],
        banner=f"{_NO_CLAIM} {main.banner}",
        sections=[
            ReportSection("What is missing", [BulletList("", list_missing_evidence(results, plan))]),
            ReportSection(_AI_ACT_TITLE, [_topics_table(_ai_act_topics(results, plan))]),
            ReportSection(_ISO_TITLE, [_topics_table(_iso_topics(results))]),
            ReportSection("The measurements", measurements),
            ReportSection("Their conditions", [list_disclosure(getattr(results[0].result, "disclosure", {}))]),
            ReportSection("Peak load", [FactList(peaks) if peaks else Paragraph("No result here is of a peak.")]),
            plan_section,
            ReportSection("Raw records and checksums", [checksums_table]),
        ],
    )


def list_missing_evidence(results: Sequence[PackedResult], plan: AttachedPlan | None) -> list[str]:
    """Returns a sentence for each thing that the frameworks ask about and the pack lacks."""
    topics = (*_ai_act_topics(results, plan), *_iso_topics(results))
    return list(dict.fromkeys(topic.missing for topic in topics if topic.missing))


def _topics_table(topics: Sequence[_ComplianceTopic]) -> DataTable:
    rows: list[list[Cell]] = [
        [topic.clause, topic.question, _coverage(topic), f"{topic.evidence} {topic.missing}"] for topic in topics
    ]
    return DataTable(["Topic", "It asks about", "Evidence", "Details"], rows, numeric=False)


def _coverage(topic: _ComplianceTopic) -> StyledText:
    if not topic.in_scope:
        return StyledText("out of scope")
    if not topic.evidence:
        return StyledText("missing", Color.RED)
    return StyledText("in part", Color.AMBER) if topic.missing else StyledText("in the pack", bold=True)


def _leading_figures(document: ReportDocument) -> list[KeyFigure]:
    return [figure for figure in document.figures if figure.judged and not figure.minor]


def _describe_targets(results: Sequence[PackedResult], *metrics: str) -> str:
    """Returns a sentence for each target on one of these metrics that has a value."""
    sentences = []
    for packed in results:
        if not isinstance(packed.result, Summary | SweepSummary):
            continue
        for figure in _leading_figures(packed.document):
            if figure.value != UNKNOWN and Target.parse(figure.name).metric in metrics:
                declared = " (declared)" if figure.declared else ""
                sentences.append(f"{figure.name}: {figure.value}, {figure.verdict.lower()}{declared}.")
    return " ".join(dict.fromkeys(sentences))


def _peak_load_facts(results: Sequence[PackedResult]) -> Iterator[FactRow]:
    for result in (packed.result for packed in results):
        if isinstance(result, SweepSummary):
            yield from list_capacity(result)
        elif isinstance(result, Summary) and result.bursts:
            yield from (FactRow("Burst", describe_burst(burst)) for burst in result.bursts)
        elif isinstance(result, Summary) and result.stages:
            top = max(result.stages, key=lambda stage: max(stage.rate_from, stage.rate_to))
            outcome = f"{top.ok:,} ok, {top.failed:,} failed; {top.verdict or 'no target'}"
            yield FactRow("Highest stage", f"{format_rate(max(top.rate_from, top.rate_to))}: {outcome}")


def _ai_act_topics(results: Sequence[PackedResult], plan: AttachedPlan | None) -> list[_ComplianceTopic]:
    runs = [packed.result for packed in results if isinstance(packed.result, Summary)]
    scores = [
        f"{run.quality.score:.1%} right on {run.quality.cases_asked:,} cases."
        for run in runs
        if run.quality and run.quality.score is not None
    ]
    failures = [
        f"{run.requests.failed:,} of {run.requests.sent:,} requests failed." for run in runs if run.requests.sent
    ]
    performance = _describe_targets(results, *LATENCIES, "throughput")
    error_targets = _describe_targets(results, "errors")
    peaks = " ".join(f"{fact.name}: {as_styled(fact.value).text}." for fact in _peak_load_facts(results))
    failover = _describe_targets(results, "failover", "autoscale")
    failover_not_measured = "Failover and scaling were not measured here."
    return [
        _ComplianceTopic(
            "15(1), 15(3)",
            "The level of accuracy, and the metrics that are declared for it",
            evidence=_describe_targets(results, "quality") or " ".join(scores),
            missing="" if scores else "Accuracy was not measured here; run with --golden.",
        ),
        _ComplianceTopic(
            "15(1)",
            "Performance at the expected load",
            evidence=performance,
            missing="" if performance else "There is no target on latency or throughput.",
        ),
        _ComplianceTopic(
            "15(1)",
            "Performance that stays consistent over the system's life",
            missing="Consistency over time is not shown. Repeat the run, and follow it with `trilemma history`.",
        ),
        _ComplianceTopic(
            "15(4)",
            "Resilience to errors and faults",
            evidence=error_targets or " ".join(failures),
            missing="" if error_targets else "There is no target on errors.",
        ),
        _ComplianceTopic(
            "15(4)",
            "Behaviour at and past the peak",
            evidence=peaks,
            missing="" if peaks else "No peak load was measured; add a sweep or a run with --burst, through --include.",
        ),
        _ComplianceTopic(
            "15(4)",
            "Redundancy and failover",
            evidence=failover,
            missing=failover_not_measured
            if failover
            else f"{failover_not_measured} --declare states results from elsewhere.",
        ),
        _ComplianceTopic(
            "15(4)",
            "A backup or fail-safe plan",
            evidence="A degradation plan is attached." if plan else "",
            missing="" if plan else "There is no degradation plan; attach one with --degradation-plan.",
        ),
        _ComplianceTopic(
            "15(4)",
            "Feedback loops in a system that goes on learning",
            missing="Feedback loops are not covered.",
            in_scope=False,
        ),
        _ComplianceTopic(
            "15(5)",
            "Resilience to attacks, on data and models too",
            missing="Cybersecurity is not covered.",
            in_scope=False,
        ),
    ]


def _iso_topics(results: Sequence[PackedResult]) -> list[_ComplianceTopic]:
    targets = _leading_figures(results[0].document)
    start_times = (format_utc(getattr(packed.result, "started_unix", None)) for packed in results)
    dates = ", ".join(dict.fromkeys(filter(None, start_times)))
    undecided = [figure.name for figure in targets if figure.undecided]
    missed = [figure.name for figure in targets if figure.color is Color.RED]
    outcome = f"Of {counted(len(targets), 'target')}, {len(missed)} missed and {len(undecided)} undecided."
    unsettled = f"The data does not settle {', '.join(undecided)}. " if undecided else ""
    imported = ", ".join(packed.records_path for packed in results if _source(packed) == "imported")
    return [
        _ComplianceTopic(
            "What",
            "What is monitored and measured",
            evidence=", ".join(figure.name for figure in targets),
            missing="" if targets else "No target was set.",
        ),
        _ComplianceTopic(
            "How",
            "Methods that give valid results",
            evidence="Each report gives the load, the definitions and the conditions; verdicts rest on 95% confidence "
            "intervals.",
            missing=" ".join(_validity_caveats(results)),
        ),
        _ComplianceTopic(
            "When",
            "When measuring is done",
            evidence=f"Measured on {dates}." if dates else "",
            missing="No schedule for repeating it is included.",
        ),
        _ComplianceTopic(
            "Evaluation",
            "When and how results are analysed and evaluated",
            evidence=outcome if targets else "",
            missing=f"{unsettled}Who reviews the results, and when, is not recorded.",
        ),
        _ComplianceTopic(
            "Records",
            "Documented evidence of the results",
            evidence="The raw records, with checksums.",
            missing=f"{imported}: another tool's file, which may hold only a summary." if imported else "",
        ),
        _ComplianceTopic(
            "System",
            "How well the AI management system itself works",
            missing="The management system is not covered.",
            in_scope=False,
        ),
    ]


def _source(packed: PackedResult) -> str | None:
    return getattr(packed.result, "source", None)


def _validity_caveats(results: Sequence[PackedResult]) -> Iterator[str]:
    disclosure = getattr(results[0].result, "disclosure", {})
    if undisclosed := [name.replace("_", " ") for name, fact in disclosure.items() if fact == NOT_DISCLOSED]:
        yield f"Not disclosed: {', '.join(undisclosed)}."
    sources = set(map(_source, results))
    if "simulated" in sources:
        yield "Some results are of a simulated server, and say nothing of a real one."
    if "imported" in sources:
        yield "Some results were measured by another tool."
    for packed in results:
        if packed.document.error:
            yield f"A result cannot be relied on: {packed.document.error}"
