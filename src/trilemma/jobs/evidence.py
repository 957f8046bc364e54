"""A pack for a reviewer. Every figure in it is computed from the pack's own copies of the records."""

import contextlib
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from trilemma.errors import InputError
from trilemma.importers.excerpts import excerpt_of
from trilemma.importers.first_rules import copy_as_first_read
from trilemma.importers.reading import is_a_result, result_files, split_choice
from trilemma.jobs.report import is_our_run
from trilemma.jobs.restating import Aims, Restater, Terms
from trilemma.jobs.stored import open_stored
from trilemma.jobs.views import page_of
from trilemma.records.comparisons import COMPARISON, comparison_folder, read_comparison
from trilemma.records.documents import encoded, write_document, write_whole
from trilemma.records.folder import MANIFEST, RECORDS, RunReader
from trilemma.records.packs import SUMS, digest_of, files_in, write_sums
from trilemma.records.record import Time
from trilemma.records.scores import SCORES
from trilemma.records.served import served_runs
from trilemma.records.sweeps import SWEEP, read_sweep, sweep_folder
from trilemma.records.timeline import TIMELINE
from trilemma.report.pages.evidence import Exhibit, PlanFile, evidence_page, gaps_in
from trilemma.report.pages.html import as_html
from trilemma.version import __version__

FORMAT, FORMAT_VERSION, EVIDENCE, INDEX = "trilemma-evidence", 1, "evidence.json", "index.html"
IMPORT_RULES = 2
GATEWAY_RULES = 2
MOST_ITEMS, LARGEST_PLAN = 20, 20 * 10**6
_PLAN_KINDS, _SHOWN_PLAN = (".md", ".pdf", ".docx", ".toml", ".yaml", ".yml"), 200_000
_Inside = Annotated[str, msgspec.Meta(pattern=r"^(?:\w[\w.-]*/){0,2}\w[\w.-]*(?:#\d+)?\Z")]


class Item(msgspec.Struct, kw_only=True):
    """`aims` and `terms` are what `report` put in place of the stored ones."""

    records: _Inside
    summary: _Inside
    report: _Inside
    aims: Aims = Aims()
    terms: list[Terms] = []


class EvidenceFile(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    trilemma_version: str
    made_unix: Time
    items: Annotated[list[Item], msgspec.Meta(min_length=1, max_length=MOST_ITEMS)]
    degradation_plan: _Inside | None = None
    missing: list[str] = []
    import_rules: int = 1  # which say what is read of another tool's file
    gateway_rules: int = 1  # which say what counts in a gateway's run


def check_new(pack: Path, others: Sequence[Path], plan: Path | None) -> None:
    try:
        if pack.exists() and (not pack.is_dir() or any(pack.iterdir())):
            raise InputError(f"--evidence: {pack} already exists, and a pack is never overwritten; name a new folder")
        if plan and (not plan.is_file() or not 0 < plan.stat().st_size <= LARGEST_PLAN):
            raise InputError(f"--degradation-plan: expected {plan} to be a file that is not empty, of up to 20 MB")
    except OSError as error:
        raise InputError(f"cannot use {error.filename}: {error.strerror}") from None
    if len(others) >= MOST_ITEMS:
        raise InputError(f"--include: a pack holds up to {MOST_ITEMS} results")
    for path in others:
        open_stored(path, Restater())


def write_pack(pack: Path, paths: Sequence[Path], restate: Restater, plan: Path | None) -> tuple[str, list[str]]:
    """The first path is restated, and the others keep their own targets. Gives the digest, and what is missing."""
    try:
        (home := pack.absolute().parent).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home, prefix=".evidence-") as scratch:
            (draft := Path(scratch, "pack")).mkdir()
            items = [
                Item(records=_copy(path, draft, f"records/{n}"), summary=f"summary-{n}.json", report=f"report-{n}.html")
                for n, path in enumerate(paths, 1)
            ]
            items[0].aims, items[0].terms = restate.aims, restate.given
            file = EvidenceFile(trilemma_version=__version__, made_unix=round(time.time()), items=items)
            file.import_rules = IMPORT_RULES
            file.gateway_rules = GATEWAY_RULES
            if plan:
                file.degradation_plan = "degradation-plan" + (
                    kind if (kind := plan.suffix.lower()) in _PLAN_KINDS else ".txt"
                )
                shutil.copyfile(plan, draft / file.degradation_plan)
            computed, file.missing, _ = computed_from(draft, file)
            for name, content in computed.items():
                (draft / name).write_bytes(content)
            write_document(draft / EVIDENCE, file)
            write_sums(draft)
            draft.replace(pack)
    except OSError as error:
        raise InputError(f"cannot write the pack {pack}: {error.strerror}") from None
    return digest_of(pack / SUMS), file.missing


def _copy(path: Path, pack: Path, name: str) -> str:
    """Only the files that figures come from: never texts.jsonl, or whatever else lies in a run's folder."""
    (path, choice), inner = split_choice(path), [""]
    if folder := sweep_folder(path):
        inner += [entry.folder for entry in read_sweep(folder).stages]
    elif folder := comparison_folder(path):
        inner += [block for blocks in read_comparison(folder).rounds for block in blocks]
    elif served := served_runs(path):
        folder, inner = path, [run.path.name for run in served]
    elif is_our_run(path):
        folder = RunReader(path).path
    (pack / name).mkdir(parents=True)
    if folder is None and path.is_file():
        write_whole(pack / (name := f"{name}/result.jsonl"), excerpt_of(path))
    elif folder is None:
        for file in filter(is_a_result, result_files(path)):
            write_whole(pack / name / re.sub(r"[^\w.-]", "_", file.name.removesuffix(".gz")), excerpt_of(file))
    for own in (
        Path(part, file) for part in inner for file in (SWEEP, COMPARISON, MANIFEST, RECORDS, TIMELINE, SCORES)
    ):
        if folder and (folder / own).is_file():
            (pack / name / own).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / own, pack / name / own)
    return name + f"#{choice}" * bool(choice)


@contextlib.contextmanager
def _as_it_was_read(item: Item, import_rules: int) -> Iterator[None]:
    """Within a pack. Its figures are checked against the fields that were read when it was made."""
    path = split_choice(Path(item.records))[0]
    is_ours = is_our_run(path) or sweep_folder(path) or comparison_folder(path)
    if import_rules >= IMPORT_RULES or is_ours or not path.exists():
        yield
        return
    with tempfile.TemporaryDirectory() as scratch:
        for source in result_files(path) if path.is_dir() else [path]:
            copy_as_first_read(source, Path(scratch, source))
        with contextlib.chdir(scratch):
            yield


def computed_from(pack: Path, file: EvidenceFile) -> tuple[dict[str, bytes], list[str], list[str]]:
    """The summaries and pages by their names, what the evidence lacks, and each result's verdict."""
    files, exhibits, plan = {}, [], None
    with contextlib.chdir(pack):  # so that no path outside the pack gets into it
        for item in file.items:
            restate = Restater(None, item.aims, item.terms)
            restate.reads_as_written = file.gateway_rules < GATEWAY_RULES
            with _as_it_was_read(item, file.import_rules):
                opened = open_stored(Path(item.records), restate)
            exhibits.append(Exhibit(opened.result, page_of(opened), item.report, item.summary, item.records))
            files[item.summary] = encoded(opened.result)
            files[item.report] = as_html(exhibits[-1].page, file.trilemma_version).encode()
        if file.degradation_plan:
            plan = PlanFile(file.degradation_plan, None)
            with contextlib.suppress(UnicodeError, OSError):
                if (
                    (text := Path(plan.path).read_text("utf-8-sig"))
                    and len(text) <= _SHOWN_PLAN
                    and ".pdf" not in plan.path
                ):
                    plan = plan._replace(text=text)
        raw = {name: digest_of(Path(name)) for name in files_in(Path()) if name.startswith(("records/", "degradation"))}
    files[INDEX] = as_html(evidence_page(exhibits, plan, raw, file.made_unix), file.trilemma_version).encode()
    return (
        files,
        gaps_in(exhibits, plan),
        [f"{own.page.word}. {own.page.sentence} {own.page.banner}".strip() for own in exhibits],
    )
