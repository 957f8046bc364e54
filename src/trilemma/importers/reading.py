"""Finds which tool wrote a file or a folder, and reads its runs."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trilemma.errors import InputError
from trilemma.importers import aiperf, guidellm, inference_perf, llmperf, serving
from trilemma.importers.imported import Document, Imported
from trilemma.records.record import Phase
from trilemma.tables.documents import documents
from trilemma.tables.files import Limits, TextFile
from trilemma.tables.result_forms import described

LIMITS = Limits(file_bytes=500 * 10**6, row_bytes=500 * 10**6, rows=10**6)
MOST_RUNS, MOST_REQUESTS = 1000, 10**8
TOOLS = "vLLM's or SGLang's benchmark, GuideLLM, AIPerf, inference-perf or LLMPerf"
_EXPECTED = f"expected a run's folder, or a JSON result of {TOOLS}"
_MOST_LOOKED_AT = 20
_FILES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")


class UnknownFileError(InputError):
    """It is no tool's result."""


class _Format(NamedTuple):
    name: str
    recognises: Callable[[Document], bool]
    read: Callable[[list[Document]], list[Imported]]


_FORMATS = (
    _Format("a result of vLLM's or SGLang's benchmark", serving.is_one, serving.read),
    _Format("a GuideLLM report", guidellm.is_one, guidellm.read),
    _Format("an AIPerf summary", aiperf.is_summary, aiperf.read_summaries),
    _Format("AIPerf's records", aiperf.is_record, aiperf.read_records),
    _Format("an inference-perf summary", inference_perf.is_summary, inference_perf.read_summaries),
    _Format("inference-perf's requests", inference_perf.is_record, inference_perf.read_records),
    _Format("an LLMPerf summary", llmperf.is_summary, llmperf.read_summaries),
    _Format("LLMPerf's requests", llmperf.is_record, llmperf.read_records),
)


def split_choice(path: Path) -> tuple[Path, int | None]:
    """FILE#3 is that file's third run."""
    match = re.fullmatch(r"(.+)#(\d{1,6})", path.name, re.ASCII)
    return (path.with_name(match[1]), int(match[2])) if match and not path.exists() else (path, None)


def read_runs(named: Path) -> dict[str, Imported]:
    """By the name that picks each one."""
    path, choice = split_choice(named)
    runs = _of_a_folder(path) if path.is_dir() else read_file(path)
    if choice is not None and not 1 <= choice <= len(runs):
        raise InputError(f"{named}: its runs are numbered from 1 to {len(runs)}")
    if choice is not None or len(runs) == 1:
        return {str(named): runs[(choice or 1) - 1]}
    return {f"{path}#{number}": run for number, run in enumerate(runs, 1)}


def result_files(folder: Path) -> list[Path]:
    try:
        files = [own for own in folder.iterdir() if own.name.lower().endswith(_FILES) and own.is_file()]
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    return sorted(files, key=lambda own: natural_order(own.name))


def natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def read_file(path: Path) -> list[Imported]:
    file = TextFile(path, LIMITS)
    if not re.match(r'\{|\[\s*([{\[\]"]|$)', file.opening()):  # a log may begin with a bracket too
        raise _unknown(file, "is not JSON")
    return runs_in(file, documents(file))


def _unknown(file: TextFile, finding: str) -> UnknownFileError:
    if form := described(file.opening()):
        return UnknownFileError(f"{file.path}: {form}")
    return UnknownFileError(f"{file.path} {finding}; {_EXPECTED}")


def runs_in(file: TextFile, rows: Iterator[tuple[int, Any]]) -> list[Imported]:
    """`rows` are the file's documents, each with its line."""
    line, first = next(rows, (1, None))
    if not first or not isinstance(first, dict):
        raise _unknown(file, "holds no result")
    known = next((form for form in _FORMATS if form.recognises(first)), None)
    if known is None:
        raise _unknown(file, f"has the keys {', '.join(list(first)[:8])[:200]}")
    found = [first]
    for line, document in rows:
        if not isinstance(document, dict) or not known.recognises(document):
            raise file.error(line, f"the file begins as {known.name}, and this is something else; remove it")
        found.append(document)
    try:
        runs = known.read(found)
    except InputError as error:
        raise file.error(None, f"it looks like {known.name}, but is damaged: {error}") from None
    if not 0 < len(runs) <= MOST_RUNS or any((run.ok or 0) + (run.failed or 0) > MOST_REQUESTS for run in runs):
        raise file.error(None, f"expected from 1 to {MOST_RUNS:,} runs, each of up to {MOST_REQUESTS:,} requests")
    if any(not 0 <= (own or 0) < 1e12 for run in runs for own in (*run.per_s.values(), run.duration_s)):
        raise file.error(None, f"it looks like {known.name}, but its duration or a rate is not possible")
    return runs


def is_a_result(path: Path) -> bool:
    try:
        return bool(read_file(path))
    except UnknownFileError:
        return False


def _of_a_folder(folder: Path) -> list[Imported]:
    """A summary takes the records that belong to it. inference-perf's blend of its stages is left out beside them."""
    runs: list[Imported] = []
    files = result_files(folder)
    staged = any(own.name.startswith("stage_") for own in files)
    for file in (own for own in files if not (staged and own.name.startswith("summary_lifecycle"))):
        try:
            runs += read_file(file)
        except UnknownFileError:
            continue
    summaries, lists = [run for run in runs if run.ok is not None], [run for run in runs if run.ok is None]
    for own in lists:
        successes = sum(record.error is None and record.phase is Phase.MEASURE for record in own.records)
        alike = [run for run in summaries if run.tool == own.tool and not run.records]
        owners = [run for run in alike if len(alike) == 1 or (run.ok == successes and _same_mean(run, own))]
        for owner in owners[:1]:
            owner.records, owner.lacks, owner.started_unix = (
                own.records,
                own.lacks,
                own.started_unix or owner.started_unix,
            )
    if staged and any(own.name.startswith("summary_lifecycle") for own in files) and summaries:
        summaries[0].notes.append("The folder's stages are read, and not its summary, which blends them.")
    if not runs:
        finding = f"{folder} is not a run: it has no run.json, and no JSON result of {TOOLS}"
        raise UnknownFileError(finding + _other_form_in(folder))
    return summaries or lists


def _other_form_in(folder: Path) -> str:
    for path in sorted(folder.iterdir())[:_MOST_LOOKED_AT]:
        with contextlib.suppress(InputError):
            if form := described(TextFile(path, LIMITS).opening()):
                return f". As for {path.name}, {form}"
    return ""


def _same_mean(summary: Imported, listed: Imported) -> bool:
    times = [record.e2e_ms for record in listed.records if record.error is None and record.phase is Phase.MEASURE]
    return bool(times) and abs(sum(times) / len(times) - summary.stated.get("e2e", {}).get("mean", 0)) < 1e-3
