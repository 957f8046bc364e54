"""The commands that prepare an assistant's parts: `index`, `calibrate` and `router`."""

from typing import TYPE_CHECKING

from trilemma.assistant.settings import CalibrateSettings, IndexSettings, RouterSettings
from trilemma.cli.arguments import JsonArguments, OutputArguments
from trilemma.cli.command import Command
from trilemma.cli.output import print_document, print_json, print_report, say
from trilemma.config.schema import Layer, load_layer, select_fields

if TYPE_CHECKING:
    from trilemma.assistant.retrieval.indexing import IndexingResult

_MAX_SKIPPED_SHOWN = 20
_MAX_EXCERPT_LENGTH = 300


def run_index(arguments: Layer) -> int:
    """Updates an index, removes documents from it, or searches it."""
    settings = load_layer(IndexSettings, arguments)
    as_json = JsonArguments.json in arguments
    if settings.search is not None:
        return _search(settings, as_json=as_json)
    from trilemma.assistant.retrieval.indexing import remove_from_index, update_index

    if settings.remove:
        return _print_indexing_result(remove_from_index(settings, say), as_json=as_json)
    try:
        return _print_indexing_result(update_index(settings, say), as_json=as_json)
    except KeyboardInterrupt:
        say("Stopped. What was saved can be searched, and the same command goes on from there.")
        raise


def _print_indexing_result(result: "IndexingResult", *, as_json: bool) -> int:
    from trilemma.report.document import FactList, FactRow, ReportDocument, ReportSection

    for skipped in result.skipped[:_MAX_SKIPPED_SHOWN]:
        place = f"{skipped.file}, line {skipped.line}" if skipped.line else skipped.file
        say(f"skipped {place}: {skipped.reason}")
    if more := result.skipped[_MAX_SKIPPED_SHOWN:]:
        say(f"skipped {len(more):,} more, which --json lists")
    for warning in result.warnings:
        say(f"warning: {warning.message}")
    if as_json:
        print_json(result)
        return result.exit_code
    counts = {
        "added": result.added,
        "changed": result.changed,
        "unchanged": result.unchanged,
        "removed": result.removed,
        "skipped": len(result.skipped),
    }
    facts = {
        "Documents": ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none",
        "Chunks embedded": f"{result.embedded:,}, by {result.embedder}",
        "Index": f"{result.index}; documents: {result.documents:,}, chunks: {result.chunks:,}",
    }
    rows = [FactRow(name, text) for name, text in facts.items()]
    print_report(ReportDocument(sections=[ReportSection("", [FactList(rows)])]))
    return result.exit_code


def _search(settings: IndexSettings, *, as_json: bool) -> int:
    from trilemma.assistant.retrieval.search import search_index
    from trilemma.report.document import Block, Paragraph, ReportDocument, ReportSection

    version, passages = search_index(settings)
    if not passages:
        say("The index has nothing that this reader may see; check --tenant, --group and --metadata.")
    if as_json:
        rows = [passage._asdict() | {"label": passage.label} for passage in passages]
        print_json({"index": str(settings.out), "version": version, "passages": rows})
    elif passages:
        blocks: list[Block] = []
        for rank, passage in enumerate(passages, 1):
            excerpt = passage.text[:_MAX_EXCERPT_LENGTH]
            if excerpt != passage.text:
                excerpt += "..."
            blocks += [Paragraph(f"{rank}. {passage.label}", bold=True), Paragraph(excerpt, dim=True)]
        print_report(ReportDocument(sections=[ReportSection("", blocks)]))
    return 0


INDEX = Command(
    usage="[PATH...] --out FOLDER [flags]",
    description="Index text, Markdown, HTML, PDF and JSON Lines for an assistant to search.\n"
    "Run it again to follow changes.",
    examples="""\
examples:
  trilemma index docs/ --out index
  trilemma index contracts/ --out index --tenant acme --group legal --metadata year=2026
  trilemma index --out index --search "How long is the notice period?" --tenant acme --group legal
  trilemma index contracts/old.pdf --out index --remove
""",
    flags=select_fields(IndexSettings, JsonArguments),
    run=run_index,
)


def run_calibrate(arguments: Layer) -> int:
    """Fits the semantic cache to a false-hit rate."""
    settings = load_layer(CalibrateSettings, arguments)
    from trilemma.assistant.cache.calibration import calibrate
    from trilemma.report.assistant import build_calibration_document
    from trilemma.report.progress import StepProgress

    with StepProgress() as progress:
        result = calibrate(settings, progress)
    return print_document(result, lambda: build_calibration_document(result), as_json=JsonArguments.json in arguments)


CALIBRATE = Command(
    usage="PAIRS [flags]",
    description="Fit the semantic cache to a false-hit rate, on pairs of questions that are\n"
    "labelled as the same or not.",
    examples="""\
example:
  trilemma calibrate pairs.csv --false-hits 10% --out calibration.json

It writes the file only if the rate holds. It exits 1 if the rate cannot be
reached, and 3 if the pairs are too few.
""",
    flags=select_fields(CalibrateSettings, JsonArguments),
    run=run_calibrate,
)


def run_router(arguments: Layer) -> int:
    """Trains the choice between a small and a large model."""
    settings = load_layer(RouterSettings, arguments)
    from trilemma.assistant.router_training import train_router
    from trilemma.report.assistant import build_router_document
    from trilemma.report.formats import render_html
    from trilemma.report.outputs import ReportOutputs, write_report_file
    from trilemma.report.progress import StepProgress

    page = arguments.get(OutputArguments.html)
    ReportOutputs({"html": page}, [settings.results, settings.out])  # which checks the path before any work is done
    with StepProgress() as progress:
        result = train_router(settings, progress)
    document = build_router_document(result)
    if page:
        write_report_file(page, [render_html(document).encode()])
    return print_document(result, lambda: document, as_json=JsonArguments.json in arguments)


ROUTER = Command(
    usage="RESULTS [flags]",
    description="Train the choice between a small and a large model on your results, and show\nquality against cost.",
    examples="""\
examples:
  trilemma router results.csv --keep-quality 95% --small-cost 0.0002 --large-cost 0.004 --html router.html
  trilemma router golden.jsonl --small-run runs/small --large-run runs/large
""",
    flags=select_fields(RouterSettings, OutputArguments.html, JsonArguments),
    run=run_router,
)
