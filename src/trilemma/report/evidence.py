"""Writes an evidence pack for a reviewer, and verifies one by recomputing it.

Every figure and page in a pack is computed from the pack's own copies of the records, by `recompute_pack`. Writing
stores what that returns, and verifying compares with it.

A pack names the version that wrote it, and the rules by which that read the records and laid out the pages. If the
version or the page rules are not ours, wording, intervals and verdicts may differ. The pack is then partly verified as
long as its checksums hold and what was measured is the same. Such a claim never earns a full verification.

The front page lists what two frameworks ask about, what the pack holds, and what it lacks. Its questions are our own
paraphrases, and nothing on it says that a requirement is met.
"""

import contextlib
import json
import math
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from trilemma import __version__
from trilemma.analysis.opening import (
    copy_as_v1_read_it,
    is_result_file,
    is_trilemma_run,
    list_json_files,
    sanitized_excerpt,
    split_run_number,
)
from trilemma.analysis.overrides import ResolvedTerms, RunOverrides, StoredTargets
from trilemma.analysis.summary import Summary
from trilemma.analysis.targets import LATENCIES, THROUGHPUTS, Target
from trilemma.analysis.verdict import Verdict, decide_exit_code
from trilemma.errors import InputError, TrilemmaError
from trilemma.files.text import decode_text
from trilemma.records.manifest import NOT_DISCLOSED, Notice
from trilemma.records.reading import SCORES_FILE, TIMELINE_FILE, find_gateway_runs
from trilemma.records.record import Time
from trilemma.records.storage import (
    CHECKSUMS_FILE,
    COMPARISON_FILE,
    MANIFEST_FILE,
    RECORDS_FILE,
    SWEEP_FILE,
    RunReader,
    comparison_folder,
    encode_document,
    folder_containing,
    list_pack_files,
    read_comparison,
    read_document,
    read_sweep,
    sha256_digest,
    sweep_folder,
    verify_checksums,
    write_atomically,
    write_checksums,
    write_document,
)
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
from trilemma.report.formats import render_html
from trilemma.report.results import EVIDENCE_FILE, build_document, open_result
from trilemma.report.run import list_disclosure
from trilemma.report.run_tables import describe_burst
from trilemma.report.sweep import list_capacity
from trilemma.report.targets import CLOSE_PASS_LABEL, UNKNOWN, VERDICT_LABELS, format_rate, format_utc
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
            if figure.value == UNKNOWN:
                continue
            target = Target.parse(figure.name)
            if target.metric in metrics or target.name in metrics:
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
    performance = _describe_targets(results, *LATENCIES, *THROUGHPUTS)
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
            "Behavior at and past the peak",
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


INDEX_FILE = "index.html"

_FORMAT = "trilemma-evidence"
_FORMAT_VERSION = 1
_IMPORT_RULES = 2
_GATEWAY_RULES = 2
_PAGE_RULES = 2
_MAX_RESULTS = 20
_MAX_PLAN_BYTES = 20 * 10**6
_MAX_SHOWN_PLAN_LENGTH = 200_000
_MAX_PROBLEMS = 10
_BINARY_PLAN_SUFFIXES = (".pdf", ".docx")
_PLAN_SUFFIXES = (".md", ".toml", ".yaml", ".yml", *_BINARY_PLAN_SUFFIXES)
_RECORD_FILES = (SWEEP_FILE, COMPARISON_FILE, MANIFEST_FILE, RECORDS_FILE, TIMELINE_FILE, SCORES_FILE)
# The words that open each of the `verdicts` in the JSON of `verify`, where they are not the report's.
_JSON_VERDICT_WORDS = {
    VERDICT_LABELS[Verdict.PASS]: "Met",
    VERDICT_LABELS[Verdict.FAIL]: "Missed",
    CLOSE_PASS_LABEL: "Met, but close",
}
# The keys of a summary that another version may fill otherwise from the same records.
_WORDING_KEYS = ("warnings", "note", "next_step", "cause", "assumed", "disclosure", "prices")
_JUDGEMENT_KEYS = ("verdict", "exit_code", "low", "high", "more_requests", "more_seconds", "close", "saturated")
_SWEEP_ESTIMATE_KEYS = (
    *("saturation", "saturation_rps", "batch_saturation", "max_rate", "totals", "binding_target", "out_of_reach"),
    *("throughput_rps", "throughput_low", "throughput_high", "output_tokens_per_s", "input_tokens_per_s"),
    *("missed_alone", "generator_saturated"),
)
_VERSION_DEPENDENT_KEYS = (*_WORDING_KEYS, *_JUDGEMENT_KEYS, *_SWEEP_ESTIMATE_KEYS)

_PathInPack = Annotated[str, msgspec.Meta(pattern=r"^(?:\w[\w.-]*/){0,2}\w[\w.-]*(?:#\d+)?\Z")]


class PackItem(msgspec.Struct, kw_only=True):
    """One result in a pack. `aims` and `terms` are the targets and prices that replaced the stored ones."""

    records: _PathInPack
    summary: _PathInPack
    report: _PathInPack
    aims: StoredTargets = StoredTargets()
    terms: list[ResolvedTerms] = []


class EvidenceFile(msgspec.Struct, kw_only=True):
    """A pack's `evidence.json`. A pack from before one of the rules was numbered follows its first form."""

    format: str = _FORMAT
    format_version: int = _FORMAT_VERSION
    trilemma_version: str
    made_unix: Time  # when the pack was written
    items: Annotated[list[PackItem], msgspec.Meta(min_length=1, max_length=_MAX_RESULTS)]
    degradation_plan: _PathInPack | None = None
    missing: list[str] = []
    import_rules: int = 1  # what is read of another tool's file
    gateway_rules: int = 1  # what counts in a gateway's run
    page_rules: int = 1  # how the pages are worded and laid out


class PackVerification(msgspec.Struct, kw_only=True):
    """What `verify` answers. `digest` is that of the file of checksums, and so of the whole pack."""

    verified: bool  # nothing differs, and there is no warning
    exit_code: int
    pack: str  # its folder
    digest: str | None
    files: int
    verdicts: list[str]  # each result's verdict in words, as recomputed
    problems: list[str]  # what differs from the checksums, or from the recomputed figures and pages
    missing: list[str]  # the evidence that the pack lacks
    warnings: list[Notice]


class RecomputedPack(NamedTuple):
    """What a pack's records give: its summaries and pages by name, what evidence it lacks, and each verdict."""

    files: dict[str, bytes]
    missing: list[str]
    verdicts: list[str]


def check_new_pack(pack: Path, included: Sequence[Path], plan: Path | None) -> None:
    """Raises InputError if the pack could not be written, before any work is done for it."""
    try:
        if pack.exists() and (not pack.is_dir() or any(pack.iterdir())):
            raise InputError(f"--evidence: {pack} already exists, and a pack is never overwritten; name a new folder")
        if plan and (not plan.is_file() or not 0 < plan.stat().st_size <= _MAX_PLAN_BYTES):
            raise InputError(f"--degradation-plan: expected {plan} to be a file that is not empty, of up to 20 MB")
    except OSError as error:
        raise InputError(f"cannot use {error.filename}: {error.strerror}") from None
    if len(included) >= _MAX_RESULTS:
        raise InputError(f"--include: a pack holds up to {_MAX_RESULTS} results")
    for path in included:
        open_result(path, RunOverrides())


def write_pack(pack: Path, paths: Sequence[Path], overrides: RunOverrides, plan: Path | None) -> tuple[str, list[str]]:
    """Writes a pack whole or not at all, and returns its digest and the evidence that it lacks.

    The overrides apply to the first result. The others keep their own targets and prices.
    """
    parent = pack.absolute().parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent, prefix=".evidence-") as scratch:
            draft = Path(scratch, "pack")
            draft.mkdir()
            missing = _fill_pack(draft, paths, overrides, plan)
            draft.replace(pack)
    except OSError as error:
        raise InputError(f"cannot write the pack {pack}: {error.strerror}") from None
    return sha256_digest(pack / CHECKSUMS_FILE), missing


def _fill_pack(pack: Path, paths: Sequence[Path], overrides: RunOverrides, plan: Path | None) -> list[str]:
    items = []
    for number, path in enumerate(paths, 1):
        records = _copy_records(path, pack, f"records/{number}")
        items.append(PackItem(records=records, summary=f"summary-{number}.json", report=f"report-{number}.html"))
    items[0].aims = overrides.targets
    items[0].terms = overrides.applied_terms
    file = EvidenceFile(trilemma_version=__version__, made_unix=round(time.time()), items=items)
    file.import_rules = _IMPORT_RULES
    file.gateway_rules = _GATEWAY_RULES
    file.page_rules = _PAGE_RULES
    if plan:
        suffix = plan.suffix.lower()
        file.degradation_plan = f"degradation-plan{suffix if suffix in _PLAN_SUFFIXES else '.txt'}"
        shutil.copyfile(plan, pack / file.degradation_plan)

    recomputed = recompute_pack(pack, file)
    file.missing = recomputed.missing
    for name, content in recomputed.files.items():
        (pack / name).write_bytes(content)
    write_document(pack / EVIDENCE_FILE, file)
    write_checksums(pack)
    return file.missing


def _copy_records(source: Path, pack: Path, name: str) -> str:
    """Copies a result into the pack's folder `name`, and returns the path in the pack by which it opens.

    Only the files that figures come from are copied: never texts.jsonl, or whatever else lies in a run's folder. Of
    another tool's file, only the fields that are read are kept.
    """
    path, chosen_run = split_run_number(source)
    folders = _find_record_folders(path)
    (pack / name).mkdir(parents=True)
    if folders:
        root, subfolders = folders
        for file in (Path(subfolder, file_name) for subfolder in ("", *subfolders) for file_name in _RECORD_FILES):
            if (root / file).is_file():
                (pack / name / file).parent.mkdir(exist_ok=True)
                shutil.copyfile(root / file, pack / name / file)
    elif path.is_file():
        name = f"{name}/result.jsonl"
        write_atomically(pack / name, sanitized_excerpt(path))
    else:
        for file in filter(is_result_file, list_json_files(path)):
            safe_name = re.sub(r"[^\w.-]", "_", file.name.removesuffix(".gz"))
            write_atomically(pack / name / safe_name, sanitized_excerpt(file))
    return f"{name}#{chosen_run}" if chosen_run else name


def _find_record_folders(path: Path) -> tuple[Path, list[str]] | None:
    """Returns the folder of one of our results, and the runs inside it. Returns None for another tool's result."""
    if folder := sweep_folder(path):
        return folder, [stage.folder for stage in read_sweep(folder).stages]
    if folder := comparison_folder(path):
        return folder, [block for blocks in read_comparison(folder).rounds for block in blocks]
    if gateway_runs := find_gateway_runs(path):
        return path, [run.path.name for run in gateway_runs]
    return (RunReader(path).path, []) if is_trilemma_run(path) else None


def recompute_pack(pack: Path, file: EvidenceFile) -> RecomputedPack:
    """Computes a pack's summaries and pages from its records."""
    files = {}
    results = []
    with contextlib.chdir(pack):  # so that no path outside the pack gets into it
        for item in file.items:
            overrides = RunOverrides(None, item.aims, item.terms)
            overrides.reads_as_written = file.gateway_rules < _GATEWAY_RULES
            with _under_import_rules(item, file.import_rules):
                loaded = open_result(Path(item.records), overrides)
            document = build_document(loaded)
            results.append(PackedResult(loaded.result, document, item.report, item.summary, item.records))
            files[item.summary] = encode_document(loaded.result)
            files[item.report] = render_html(document, file.trilemma_version).encode()
        plan = _read_plan(file.degradation_plan) if file.degradation_plan else None
        raw_files = [name for name in list_pack_files(Path()) if name.startswith(("records/", "degradation"))]
        checksums = {name: sha256_digest(Path(name)) for name in raw_files}
    index = build_index_document(results, plan, checksums, file.made_unix)
    files[INDEX_FILE] = render_html(index, file.trilemma_version).encode()
    verdicts = [_describe_verdict(result.document) for result in results]
    return RecomputedPack(files, list_missing_evidence(results, plan), verdicts)


@contextlib.contextmanager
def _under_import_rules(item: PackItem, import_rules: int) -> Iterator[None]:
    """Inside a pack, makes another tool's file hold only the fields that were read when the pack was written."""
    path = split_run_number(Path(item.records))[0]
    is_native = is_trilemma_run(path) or sweep_folder(path) or comparison_folder(path)
    if import_rules >= _IMPORT_RULES or is_native or not path.exists():
        yield
        return
    with tempfile.TemporaryDirectory() as scratch:
        for source in list_json_files(path) if path.is_dir() else [path]:
            copy_as_v1_read_it(source, Path(scratch, source))
        with contextlib.chdir(scratch):
            yield


def _read_plan(name: str) -> AttachedPlan:
    """Returns the degradation plan, with its text if that can be shown on a page."""
    text = ""
    if not name.endswith(_BINARY_PLAN_SUFFIXES):
        with contextlib.suppress(UnicodeError, OSError):
            text = decode_text(Path(name).read_bytes())
    return AttachedPlan(name, text if len(text) <= _MAX_SHOWN_PLAN_LENGTH and "\0" not in text else "")


def _describe_verdict(document: ReportDocument) -> str:
    word = _JSON_VERDICT_WORDS.get(document.verdict, document.verdict)
    return f"{word}. {document.sentence} {document.banner}".strip()


# Verification


def verify_pack(path: Path, digest: str | None = None) -> PackVerification:
    """Checks a pack's checksums, its digest if one is given, and then every figure and page."""
    pack = folder_containing(path, EVIDENCE_FILE)
    if not pack:
        raise InputError(
            f"{path} is not an evidence pack: it has no {EVIDENCE_FILE}; `trilemma report --evidence` writes one"
        )
    problems = list(verify_checksums(pack))
    actual_digest = sha256_digest(pack / CHECKSUMS_FILE) if (pack / CHECKSUMS_FILE).is_file() else None
    if digest is not None and digest.lower() != actual_digest:
        problems.append("its digest is not the one that was given")

    recomputed = RecomputedPack({}, [], [])
    warnings: list[Notice] = []
    if not problems:
        file = read_document(pack / EVIDENCE_FILE, EvidenceFile, _FORMAT, _FORMAT_VERSION)
        try:
            recomputed = recompute_pack(pack, file)
        except TrilemmaError as error:
            problems = [f"its records cannot be recomputed: {error}"]
        else:
            problems, warnings = _compare_pack(pack, file, recomputed)

    if len(problems) > _MAX_PROBLEMS:
        problems[_MAX_PROBLEMS:] = [f"and {len(problems) - _MAX_PROBLEMS:,} more"]
    return PackVerification(
        verified=not problems and not warnings,
        exit_code=decide_exit_code(Verdict.FAIL if problems else Verdict.PASS, incomplete=bool(warnings)),
        pack=str(pack),
        digest=actual_digest,
        files=len(list_pack_files(pack)),
        verdicts=recomputed.verdicts,
        problems=problems,
        missing=recomputed.missing,
        warnings=warnings,
    )


def _compare_pack(pack: Path, file: EvidenceFile, recomputed: RecomputedPack) -> tuple[list[str], list[Notice]]:
    """Returns where the pack differs from what its records give, and a warning if it was compared only in part."""
    problems = list(_find_file_differences(pack, recomputed.files, exactly=True))
    if recomputed.missing != file.missing:
        problems.append(f"{EVIDENCE_FILE} does not list what the records lack")
    is_of_this_version = file.trilemma_version == __version__ and file.page_rules == _PAGE_RULES
    if not problems or is_of_this_version:
        return problems, []
    message = (
        f"The pack says that Trilemma {file.trilemma_version[:20]} made it, and this one words or judges it otherwise. "
        "Trust the verdicts here, or verify it with that one."
    )
    return list(_find_file_differences(pack, recomputed.files, exactly=False)), [Notice("other_version", message)]


def _find_file_differences(pack: Path, expected: dict[str, bytes], *, exactly: bool) -> Iterator[str]:
    for name, content in expected.items():
        if not (pack / name).is_file():
            yield f"{name} is missing"
        elif name.endswith(".json"):
            try:
                stored = json.loads((pack / name).read_bytes())
                yield from _find_json_differences(stored, json.loads(content), name, exactly=exactly)
            except (ValueError, RecursionError):
                yield f"{name} is not JSON"
        elif exactly and (pack / name).read_bytes() != content:
            yield f"{name} is not the page that its records give"


def _find_json_differences(stored: Any, expected: Any, place: str, *, exactly: bool) -> Iterator[str]:
    """Unless `exactly`, allows for a version that adds keys, rewords messages, or judges by a better rule."""
    if isinstance(stored, dict) and isinstance(expected, dict):
        keys = list(stored | expected) if exactly else [key for key in stored if key not in _VERSION_DEPENDENT_KEYS]
        for key in keys:
            yield from _find_json_differences(stored.get(key), expected.get(key), f"{place}, {key}", exactly=exactly)
    elif isinstance(stored, list) and isinstance(expected, list) and len(stored) == len(expected):
        for index, pair in enumerate(zip(stored, expected, strict=True)):
            yield from _find_json_differences(*pair, f"{place}, {index}", exactly=exactly)
    elif stored != expected:
        are_floats = isinstance(stored, float) and isinstance(expected, float)
        if not (are_floats and math.isclose(stored, expected, rel_tol=1e-6, abs_tol=2e-6)):
            yield f"{place} is {str(stored)[:60]}, and the records give {str(expected)[:60]}"


def build_verification_document(verification: PackVerification) -> ReportDocument:
    """Returns the report of `trilemma verify`."""
    document = ReportDocument(kind="Verification", subject=verification.pack, warnings=list(verification.warnings))
    verdicts = BulletList("Its records give", verification.verdicts)
    if verification.problems:
        document.verdict = "Not verified"
        document.color = Color.RED
        document.sections = [ReportSection("", [BulletList("Problems", verification.problems), verdicts])]
        return document

    checksums = f"{counted(verification.files, 'file')} match their checksums"
    if verification.verified:
        document.verdict = "Verified"
        document.color = Color.GREEN
        document.reason = f"{checksums}, and the records give the same figures and pages"
    else:
        document.verdict = "Partly verified"
        document.color = Color.AMBER
        document.reason = f"{checksums}, and its pages could not be recomputed"
    caveat = Paragraph("That says nothing of who measured it, or of compliance.", dim=True)
    digest = FactList([FactRow("Digest", verification.digest or "")])
    document.sections = [ReportSection("", [caveat, verdicts, digest, BulletList("It lacks", verification.missing)])]
    return document
