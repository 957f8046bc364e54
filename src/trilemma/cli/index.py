"""Index text, Markdown, HTML, PDF and JSON Lines for an assistant to search. Run it again to follow changes."""

import argparse
from typing import TYPE_CHECKING

from trilemma.cli.output import print_json, say, writing_result
from trilemma.cli.parser import add_json, typed
from trilemma.errors import InputError
from trilemma.jobs.values import count_within, parse_name, parse_path

if TYPE_CHECKING:
    from trilemma.pipeline.retrieval.stored import Labels
    from trilemma.pipeline.retrieval.updating import Outcome

_EXAMPLE = """\
examples:
  trilemma index docs/ --out index
  trilemma index contracts/ --out index --tenant acme --group legal --metadata year=2026
  trilemma index --out index --search "How long is the notice period?" --tenant acme --group legal
  trilemma index contracts/old.pdf --out index --remove
"""
_SHOWN, _MOST_NAMED, _LONGEST_EXCERPT = 5, 20, 300
_NOT_WITH = {
    "--search": ("remove", "embedder", "ignore_field", "widen"),
    "--remove": ("group", "metadata", "embedder", "ignore_field", "widen", "passages", "reranker"),
    "indexing": ("passages", "reranker"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog = "trilemma index [PATH...] --out FOLDER [flags]", _EXAMPLE
    add, path, name = parser.add_argument, typed(parse_path), typed(parse_name)
    add("paths", nargs="*", type=path, metavar="PATH", help="a file, or a folder of them")
    add("--out", required=True, type=path, metavar="FOLDER", help="the index")
    add("--tenant", action="append", metavar="NAME", help="whose documents they are (default: every tenant's)")
    add("--group", action="append", metavar="NAME", help="a reader must be in one of these groups")
    add("--metadata", action="append", metavar="KEY=VALUE", help="for a search to filter by")
    add("--embedder", metavar="MODEL", help="hf:OWNER/NAME or a folder (default: the index's, or all-MiniLM-L6-v2)")
    add("--ignore-field", action="append", type=name, metavar="NAME", help="a field of the rows to leave out")
    add("--widen", action="store_true", help="lift a --tenant or --group that these paths were indexed with")
    add("--remove", action="store_true", help="drop the paths' documents, of --tenant or else of all")
    add = parser.add_argument_group("trying a search").add_argument
    add("--search", metavar="QUESTION", help="as a reader with this --tenant, --group and --metadata")
    add("--passages", type=typed(count_within(1, 1000)), metavar="N", help=f"passages to show (default: {_SHOWN})")
    add("--reranker", nargs="?", const="", metavar="MODEL", help="rerank them (default model: ms-marco-MiniLM-L6-v2)")
    add_json(parser)


def run(options: argparse.Namespace) -> int:
    _check(options)
    flags = _flags_of(options)
    if options.search is not None:
        return _search(options, flags)
    from trilemma.pipeline.models.names import parse_model_name
    from trilemma.pipeline.retrieval.updating import Request, remove, update

    if options.remove:
        return _report(remove(options.paths, options.out, flags.tenant, say), options)
    embedder = None if options.embedder is None else parse_model_name(options.embedder)
    ignored = frozenset(name.strip().lower() for name in options.ignore_field or ())
    try:
        return _report(
            update(Request(options.paths, options.out, flags, embedder, ignored, options.widen), say), options
        )
    except KeyboardInterrupt:
        say("Stopped. What was saved can be searched, and the same command goes on from there.")
        raise


def _check(options: argparse.Namespace) -> None:
    task = "--search" if options.search is not None else "--remove" if options.remove else "indexing"
    if bool(options.paths) == (task == "--search"):
        raise InputError("give either files or folders, or --search with a question in quotes")
    if task == "--search" and not options.search.strip():
        raise InputError("--search needs a question")
    if stray := next((name for name in _NOT_WITH[task] if getattr(options, name) not in (None, False)), None):
        raise InputError(f"--{stray.replace('_', '-')} does not go with {task}; see `trilemma index --help`")
    if len(options.tenant or ()) > 1:
        raise InputError("--tenant takes one name; run the command once for each tenant")


def _flags_of(options: argparse.Namespace) -> "Labels":
    from trilemma.pipeline.retrieval.reading.rows import checked_name
    from trilemma.pipeline.retrieval.stored import Labels

    pairs = [text.partition("=") for text in options.metadata or ()]
    if not all(equals for _, equals, _ in pairs):
        raise InputError("--metadata takes KEY=VALUE, such as product=mail")
    metadata = {(checked_name(key, "a KEY"), checked_name(value, "a VALUE")) for key, _, value in pairs}
    groups = {checked_name(group, "--group") for group in options.group or ()}
    tenant = checked_name(options.tenant[0], "--tenant") if options.tenant else ""
    return Labels(tenant, tuple(sorted(groups)), tuple(sorted(metadata)))


def _report(outcome: "Outcome", options: argparse.Namespace) -> int:
    from trilemma.report.columns import labelled, show

    for skipped in outcome.skipped[:_MOST_NAMED]:
        say(f"skipped {skipped.file}{f', line {skipped.line}' * bool(skipped.line)}: {skipped.reason}")
    if more := outcome.skipped[_MOST_NAMED:]:
        say(f"skipped {len(more):,} more, which --json lists")
    code = 0
    if not (options.remove or outcome.added or outcome.changed or outcome.unchanged):
        code = InputError.exit_code if outcome.skipped or not outcome.removed else 0
        outcome.warnings.append(("no_documents", "the paths hold no document that can be read"))
    for _, message in outcome.warnings:
        say(f"warning: {message}")
    if options.json:
        warnings = [{"code": name, "message": message} for name, message in outcome.warnings]
        print_json({"index": str(options.out), **vars(outcome), "warnings": warnings, "exit_code": code})
        return code
    counts = {name: getattr(outcome, name) for name in ("added", "changed", "unchanged", "removed")}
    counts["skipped"] = len(outcome.skipped)
    facts = {
        "Documents": ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none",
        "Chunks embedded": f"{outcome.embedded:,}, by {outcome.embedder}",
        "Index": f"{options.out}; documents: {outcome.documents:,}, chunks: {outcome.chunks:,}",
    }
    with writing_result():
        show(labelled(facts.items()))
    return code


def _search(options: argparse.Namespace, flags: "Labels") -> int:
    from trilemma.pipeline.models.encoders import classifier
    from trilemma.pipeline.models.names import RERANKER, parse_model_name
    from trilemma.pipeline.retrieval.passages import Reader
    from trilemma.pipeline.retrieval.reranking import DEPTH, rerank
    from trilemma.pipeline.retrieval.search import Index
    from trilemma.report.columns import aside, heading, paragraphs, show

    index, question, count = Index(options.out), options.search, int(options.passages or _SHOWN)
    where = {key: tuple(value for own, value in flags.metadata if own == key) for key, _ in flags.metadata}
    reader = Reader(flags.tenant, frozenset(flags.groups), where)
    found = index.search(question, index.embedder.embed(question), reader, max(count, DEPTH))
    if options.reranker is not None:
        model = classifier(parse_model_name(options.reranker or RERANKER))
        found[:DEPTH] = rerank(model, question, found[:DEPTH], lambda: False)[0]
    if not found:
        say("The index has nothing that this reader may see; check --tenant, --group and --metadata.")
    if options.json:
        passages = [own._asdict() | {"label": own.label} for own in found[:count]]
        print_json({"index": str(options.out), "version": index.version, "passages": passages})
    elif found:
        blocks = [
            [
                heading(f"{place}. {own.label}"),
                aside(own.text[:_LONGEST_EXCERPT] + "..." * bool(own.text[_LONGEST_EXCERPT:])),
            ]
            for place, own in enumerate(found[:count], 1)
        ]
        with writing_result():
            show(paragraphs(blocks))
    return 0
