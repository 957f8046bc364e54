"""The commands that prepare an assistant's parts: `index`, `calibrate` and `router`."""

from pathlib import Path
from typing import TYPE_CHECKING

from trilemma.assistant.settings import CalibrateSettings, IndexSettings, RouterSettings
from trilemma.cli.arguments import JsonArguments, OutputArguments
from trilemma.cli.command import Command
from trilemma.cli.output import print_document, print_json, say, writing_result
from trilemma.config.loading import load_layer
from trilemma.config.schema import Layer, select_fields
from trilemma.errors import InputError

if TYPE_CHECKING:
    from trilemma.assistant.retrieval.indexing import IndexingResult
    from trilemma.assistant.training import RouterResult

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
    from trilemma.report.columns import labelled, show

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
    with writing_result():
        show(labelled(facts.items()))
    return result.exit_code


def _search(settings: IndexSettings, *, as_json: bool) -> int:
    from trilemma.assistant.retrieval.search import search_index
    from trilemma.report.columns import aside, heading, paragraphs, show

    version, passages = search_index(settings)
    if not passages:
        say("The index has nothing that this reader may see; check --tenant, --group and --metadata.")
    if as_json:
        rows = [passage._asdict() | {"label": passage.label} for passage in passages]
        print_json({"index": str(settings.out), "version": version, "passages": rows})
    elif passages:
        blocks = []
        for rank, passage in enumerate(passages, 1):
            excerpt = passage.text[:_MAX_EXCERPT_LENGTH]
            if excerpt != passage.text:
                excerpt += "..."
            blocks.append([heading(f"{rank}. {passage.label}"), aside(excerpt)])
        with writing_result():
            show(paragraphs(blocks))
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
    from trilemma.report.calibration import calibration_view
    from trilemma.report.tally import Tally

    with Tally() as progress:
        result = calibrate(settings, progress)
    return print_document(result, lambda: calibration_view(result), as_json=JsonArguments.json in arguments)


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
    from trilemma.jobs.outputs import Outputs
    from trilemma.report.router import router_view
    from trilemma.report.tally import Tally

    page = arguments.get(OutputArguments.html)
    Outputs({"html": page}, [settings.results, settings.out])  # which checks the path before any work is done
    with Tally() as progress:
        result = train_router(settings, progress)
    if page:
        _write_router_page(result, page)
    return print_document(result, lambda: router_view(result), as_json=JsonArguments.json in arguments)


def _write_router_page(result: "RouterResult", path: Path) -> None:
    from trilemma.records.storage import write_atomically
    from trilemma.report.pages.html import as_html
    from trilemma.report.pages.router import router_page

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    write_atomically(path.resolve(), as_html(router_page(result)).encode())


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
