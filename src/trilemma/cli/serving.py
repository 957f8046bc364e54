"""The commands for serving: `serve` and `keys` for the gateway, `index`, `calibrate` and `router` for assistants."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from trilemma.assistant.settings import (
    AssistantSettings,
    CacheSettings,
    CalibrateSettings,
    IndexSettings,
    RouterSettings,
)
from trilemma.cli.command import Command, JsonArguments, OutputArguments
from trilemma.cli.output import ReportOutputs, print_document, print_json, print_json_or_document, say, writing_result
from trilemma.config.schema import Layer, Option, Settings, load_layer, select_fields
from trilemma.config.values import FLAG, PATH, TEXT, ValueType, choice
from trilemma.errors import InputError, suggestion
from trilemma.gateway.settings import (
    GatewaySettings,
    ListenerSettings,
    PoolSettings,
    RecordingSettings,
    read_key_settings,
)
from trilemma.text import printable

if TYPE_CHECKING:
    from trilemma.assistant.indexing import IndexingResult
    from trilemma.gateway.keys import ApiKey

_UPSTREAM_FLAGS = select_fields(
    PoolSettings.url,
    PoolSettings.api,
    PoolSettings.api_key_env,
    PoolSettings.ca,
    PoolSettings.slots,
    PoolSettings.price_input,
    PoolSettings.price_output,
)


class ServeArguments(Settings, frozen=True):
    """The flags of `serve` that are not keys of its file."""

    config: Annotated[
        Path | None, Option(PATH, "The gateway's settings. A flag overrides its key.", flag="CONFIG", positional=True)
    ] = None
    check: Annotated[bool, Option(FLAG, "Check the settings, and stop.")] = False


def run_serve(arguments: Layer) -> int:
    """Checks a gateway's settings, and runs it until a signal stops it."""
    if sys.platform == "win32":
        raise InputError("the gateway needs Linux or macOS; on Windows, run it in WSL or a container")
    from trilemma.gateway.startup import check_setup, load_gateway, run_gateway

    options = load_layer(ServeArguments, arguments)
    if (options.config is not None) == (PoolSettings.url in arguments):
        raise InputError(
            "give either a file of settings or --upstream URL; `trilemma init --gateway` writes such a file"
        )
    for setting in _UPSTREAM_FLAGS:
        if options.config and setting in arguments:
            raise InputError(f"{setting.flag} goes with --upstream; in a file, write {setting.key} under the pool")
    loaded = load_gateway(options.config, arguments)
    if AssistantSettings.serial in arguments and not loaded.setup.assistants:
        raise InputError("--serial is for assistants, and the settings have none")
    for note in check_setup(loaded.setup):
        say(note)
    if not options.check:
        run_gateway(loaded, load_again=lambda: load_gateway(options.config, arguments), log=_log, on_serving=_announce)
    return 0


def _log(text: str) -> None:
    say(f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {text}")


def _announce(url: str) -> None:
    with writing_result():
        print(url, flush=True)
    _log(f"Serving at {url}/v1. Its status is at {url}/status.")


SERVE = Command(
    usage="CONFIG.toml | --upstream URL [flags]",
    description="Run an OpenAI-compatible gateway that holds the SLO targets under overload.\n"
    "SIGHUP reloads its settings, and SIGTERM drains it.",
    examples="""\
examples:
  trilemma serve --upstream http://localhost:8000 --target 'ttft.p95<1.5s'
  trilemma init --gateway && trilemma serve gateway.toml
""",
    flags=select_fields(
        ServeArguments,
        GatewaySettings.targets,
        CacheSettings.semantic,
        AssistantSettings.serial,
        ListenerSettings.host,
        ListenerSettings.port,
        ListenerSettings.workers,
        GatewaySettings.allow_open,
        RecordingSettings.folder,
        RecordingSettings.enabled,
        *_UPSTREAM_FLAGS,
    ),
    help={
        GatewaySettings.targets: "An SLO target, in place of the file's. One on latency is held under overload.",
        CacheSettings.semantic: "Answer repeated and reworded chat questions from a cache. "
        "It downloads a small model once.",
        RecordingSettings.enabled: "Keep no records of requests.",
        PoolSettings.url: "The URL of the backend. Any model's name is passed on to it.",
    },
    defaults={PoolSettings.api_key_env: "TRILEMMA_API_KEY"},
    run=run_serve,
)


class KeysArguments(Settings, frozen=True):
    """The arguments of `keys`."""

    action: Annotated[
        str,
        Option(choice("ACTION", "create", "list", "revoke"), "create, list or revoke.", flag="ACTION", positional=True),
    ]
    config: Annotated[Path, Option(PATH, "The gateway's settings.", flag="CONFIG", positional=True)]
    id: Annotated[
        str | None, Option(ValueType("ID", str), "The id of the key to revoke.", flag="ID", positional=True)
    ] = None
    tenant: Annotated[
        str | None, Option(ValueType("NAME", str), "Create a key for this tenant, or list only its keys.")
    ] = None
    operator: Annotated[bool, Option(FLAG, "Create a key for the status page and the metrics.")] = False
    label: Annotated[str | None, Option(TEXT, "A note on what the key is for.")] = None

    def validate(self) -> None:
        """Checks that the arguments fit the action."""
        if (self.id is None) == (self.action == "revoke"):
            raise InputError("only revoke takes an ID, and it needs one; `trilemma keys list` shows them")
        if self.action == "create" and bool(self.tenant) == self.operator:
            raise InputError("say whose key it is, with either --tenant NAME or --operator")


def run_keys(arguments: Layer) -> int:
    """Creates, lists or revokes API keys."""
    from trilemma.gateway.keys import create_key, read_keys, revoke_key

    options = load_layer(KeysArguments, arguments)
    file, tenants = read_key_settings(options.config)
    secret = None
    if options.action == "create":
        if options.tenant and options.tenant not in tenants:
            hint = f"; {suggestion(options.tenant, tenants)}" if tenants else ""
            raise InputError(f"{options.config} has no [tenants.{options.tenant[:64]}]; add that first{hint}")
        key, secret = create_key(file, options.tenant, options.label)
        keys = [key]
        say(f"This is the only time that the key is shown. Its hash is in {file}.")
    elif options.id is not None:
        keys = [revoke_key(file, options.id)]
        say(f"Revoked {keys[0].id}.")
    else:
        keys = [key for key in read_keys(file) if options.tenant in (None, key.tenant)]

    if JsonArguments.json in arguments:
        _print_keys_as_json(keys, secret)
    elif secret:
        with writing_result():
            print(secret, flush=True)
    elif options.action == "list":
        _print_key_table(keys)
    return 0


def _print_keys_as_json(keys: "list[ApiKey]", secret: str | None) -> None:
    rows = [{"id": key.id, "tenant": key.tenant, "label": key.label, "created_unix": key.created_unix} for key in keys]
    document = {"exit_code": 0, "keys": rows}
    print_json({**document, "key": secret} if secret else document)


def _print_key_table(keys: "list[ApiKey]") -> None:
    from trilemma.report.document import DataTable
    from trilemma.report.terminal import render_table

    rows = []
    for key in keys:
        created = time.strftime("%Y-%m-%d", time.gmtime(key.created_unix))
        rows.append([printable(cell) for cell in (key.id, key.tenant or "(operator)", created, key.label or "")])
    table = DataTable(["Id", "Tenant", "Created", "Label"], rows, numeric=False)
    with writing_result():
        print(render_table(table), flush=True)


KEYS = Command(
    usage="create|list|revoke CONFIG.toml [ID] [flags]",
    description="Create, list and revoke a gateway's API keys. A running gateway follows within a second.",
    examples="""\
examples:
  trilemma keys create gateway.toml --tenant search
  trilemma keys create gateway.toml --operator --label prometheus
  trilemma keys revoke gateway.toml tri-0a1b2c3d
""",
    flags=select_fields(KeysArguments, JsonArguments),
    run=run_keys,
)


_MAX_SKIPPED_SHOWN = 20
_MAX_EXCERPT_LENGTH = 300


def run_index(arguments: Layer) -> int:
    """Updates an index, removes documents from it, or searches it."""
    settings = load_layer(IndexSettings, arguments)
    as_json = JsonArguments.json in arguments
    if settings.search is not None:
        return _search(settings, as_json=as_json)
    from trilemma.assistant.indexing import remove_from_index, update_index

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
    print_document(ReportDocument(sections=[ReportSection("", [FactList(rows)])]))
    return result.exit_code


def _search(settings: IndexSettings, *, as_json: bool) -> int:
    from trilemma.assistant.search import search_index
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
        print_document(ReportDocument(sections=[ReportSection("", blocks)]))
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
    from trilemma.assistant.cache_calibration import calibrate
    from trilemma.report.assistant import build_calibration_document
    from trilemma.report.terminal import StepProgress

    with StepProgress() as progress:
        result = calibrate(settings, progress)
    return print_json_or_document(
        result, lambda: build_calibration_document(result), as_json=JsonArguments.json in arguments
    )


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
    from trilemma.report.formats import render_html, write_report_file
    from trilemma.report.terminal import StepProgress

    page = arguments.get(OutputArguments.html)
    ReportOutputs({"html": page}, [settings.results, settings.out])  # which checks the path before any work is done
    with StepProgress() as progress:
        result = train_router(settings, progress)
    document = build_router_document(result)
    if page:
        write_report_file(page, [render_html(document).encode()])
    return print_json_or_document(result, lambda: document, as_json=JsonArguments.json in arguments)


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
