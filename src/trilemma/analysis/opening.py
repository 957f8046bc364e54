"""Opens a stored run, whether Trilemma or another tool wrote it, and recomputes its summary.

Another tool's file is recognized by its content and not by its name. It may hold several runs, and `FILE#3` names the
third. A file that is not a readable result gets an error that says what it is, and which file to give instead.
"""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from trilemma.analysis.advice import explain_misses
from trilemma.analysis.imported_run import (
    ImportedRun,
    failure_keyword,
    imported_manifest,
    imported_table,
    strip_url_secrets,
    summarize_imported,
)
from trilemma.analysis.overrides import RunOverrides
from trilemma.analysis.peer_formats import RESULT_FORMATS, is_vllm_result
from trilemma.analysis.sections import CostSummary
from trilemma.analysis.statistics import Distribution
from trilemma.analysis.summary import LoadedResult, Summary, load_run
from trilemma.analysis.targets import Target
from trilemma.analysis.verdict import Verdict, combine_verdicts, decide_exit_code
from trilemma.errors import InputError
from trilemma.files.text import MAX_JSON_DEPTH, FileLimits, TextFile, json_depth, read_json_values
from trilemma.records.manifest import Notice
from trilemma.records.reading import find_gateway_runs, read_runs_as_one
from trilemma.records.storage import MANIFEST_FILE, RECORDS_FILE

_LIMITS = FileLimits(file_bytes=500 * 10**6, row_bytes=500 * 10**6, rows=10**6)
_MAX_RUNS = 1000
_MAX_REQUESTS = 10**8
_MAX_RATE_OR_DURATION = 1e12
_MAX_FILES_DESCRIBED = 20
_RESULT_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
_TOOLS = "vLLM's or SGLang's benchmark, GuideLLM, AIPerf, inference-perf or LLMPerf"
_JSON_START = re.compile(r'\{|\[\s*([{\[\]"]|$)')  # a log may begin with a bracket too


class UnknownFileError(InputError):
    """A file is not a result of any known tool."""


class MultiRunSummary(msgspec.Struct, kw_only=True):
    """The summary of a file with several runs. They had different loads, so their latencies are never blended."""

    verdict: Verdict | None  # the worst of the runs'
    exit_code: int
    source: str = "imported"  # always `imported`
    run: str  # the file
    requests: dict[str, int | None]  # the totals of `sent`, `ok` and `failed`
    latency_ms: dict[str, Distribution]  # every statistic is null; see `runs`
    tokens: dict[str, int | None]  # the totals of `input`, `output`, `cached` and `reasoning`
    cost_usd: CostSummary  # only `total` and `spent` are set
    runs: list[Summary]
    warnings: list[Notice]


def open_run_or_runs(path: Path, overrides: RunOverrides) -> LoadedResult[Summary] | LoadedResult[MultiRunSummary]:
    """Opens the run at a path, or all the runs in a file that has several."""
    runs = list(open_runs(path, overrides))
    if len(runs) == 1:
        return runs[0]
    return LoadedResult(_summarize_runs(str(path), [run.result for run in runs]))


def open_single_run(path: Path, overrides: RunOverrides) -> LoadedResult[Summary]:
    """Opens the run at a path, and raises an InputError if there are several."""
    runs = list(open_runs(path, overrides))
    if len(runs) > 1:
        raise InputError(f"{path} holds {len(runs)} runs; pick one, as in '{path}#1'. `trilemma report` lists them")
    return runs[0]


def open_runs(path: Path, overrides: RunOverrides) -> Iterator[LoadedResult[Summary]]:
    """Yields a Trilemma run, or each run in another tool's file or folder, with the user's targets and prices."""
    file, _ = split_run_number(path)
    if is_trilemma_run(path) or not file.exists():
        table, manifest, folder = read_runs_as_one(path, as_written=overrides.reads_as_written)
        yield load_run(folder, overrides(manifest), table)
        return
    for name, run in read_imported_runs(path).items():
        yield _open_imported(name, run, overrides)


def is_trilemma_run(path: Path) -> bool:
    """Returns whether a path names a run that Trilemma wrote, one of its two files, or a gateway's folder of runs."""
    run_files = (MANIFEST_FILE, RECORDS_FILE)
    try:
        is_single_run = path.name in run_files or any((path / name).exists() for name in run_files)
        return is_single_run or bool(find_gateway_runs(path))
    except OSError:
        return True  # the reader of runs reports the cause


def _open_imported(name: str, run: ImportedRun, overrides: RunOverrides) -> LoadedResult[Summary]:
    table = imported_table(run)
    manifest = overrides(imported_manifest(run, table))
    summary, view = summarize_imported(run, table, manifest, [Target.parse(text) for text in manifest.targets])
    summary.run = name
    if view:
        explain_misses([judgment for judgment in summary.targets if not judgment.next_step], view)
    return LoadedResult(summary, view)


def _summarize_runs(name: str, runs: Sequence[Summary]) -> MultiRunSummary:
    def total(section: str, key: str) -> Any:
        values = [getattr(getattr(run, section), key) for run in runs]
        return None if None in values else sum(values)

    verdict = combine_verdicts(run.verdict for run in runs if run.verdict)
    return MultiRunSummary(
        verdict=verdict,
        exit_code=decide_exit_code(verdict, all_failed=not any(run.requests.ok for run in runs)),
        run=name,
        requests={key: total("requests", key) for key in ("sent", "ok", "failed")},
        latency_ms={metric: Distribution() for metric in runs[0].latency_ms},
        tokens={key: total("tokens", key) for key in ("input", "output", "cached", "reasoning")},
        cost_usd=CostSummary(total=total("cost_usd", "total"), spent=total("cost_usd", "spent")),
        runs=list(runs),
        warnings=list(_merge_warnings(name, runs)),
    )


def _merge_warnings(name: str, runs: Sequence[Summary]) -> Iterator[Notice]:
    """Yields each distinct warning once, with the numbers of its runs unless all have it."""
    yield Notice("several_runs", f"The file holds {len(runs)} runs, which are not blended; '{name}#1' is the first.")
    run_numbers: dict[tuple[str, str], list[str]] = {}
    for number, run in enumerate(runs, 1):
        for warning in run.warnings:
            run_numbers.setdefault((warning.code, warning.message), []).append(str(number))
    for (code, message), numbers in run_numbers.items():
        yield Notice(code, f"Run {', '.join(numbers)}: {message}" if len(numbers) < len(runs) else message)


# Other tools' files and folders.


def read_imported_runs(path: Path) -> dict[str, ImportedRun]:
    """Returns the runs in another tool's file or folder, each under the path that selects it."""
    source, number = split_run_number(path)
    runs = _read_result_folder(source) if source.is_dir() else read_result_file(source)
    if number is not None:
        if not 1 <= number <= len(runs):
            raise InputError(f"{path}: its runs are numbered from 1 to {len(runs)}")
        return {str(path): runs[number - 1]}
    if len(runs) == 1:
        return {str(path): runs[0]}
    return {f"{source}#{number}": run for number, run in enumerate(runs, 1)}


def split_run_number(path: Path) -> tuple[Path, int | None]:
    """Splits FILE#3 into the file and 3. A path that exists as it is written has no number."""
    match = re.fullmatch(r"(.+)#(\d{1,6})", path.name, re.ASCII)
    if match and not path.exists():
        return path.with_name(match[1]), int(match[2])
    return path, None


def read_result_file(path: Path) -> list[ImportedRun]:
    """Returns the runs in another tool's file. Raises UnknownFileError if it is no known tool's result."""
    file = TextFile(path, _LIMITS)
    if not _JSON_START.match(file.first_chunk()):
        raise _unknown_file_error(file, "is not JSON")
    return _parse_documents(file, read_json_values(file))


def is_result_file(path: Path) -> bool:
    """Returns whether a file is a known tool's result. A damaged result raises an InputError."""
    try:
        return bool(read_result_file(path))
    except UnknownFileError:
        return False


def list_json_files(folder: Path) -> list[Path]:
    """Returns the JSON and JSON Lines files directly inside a folder, in natural order."""
    try:
        files = [path for path in folder.iterdir() if path.name.lower().endswith(_RESULT_SUFFIXES) and path.is_file()]
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    return sorted(files, key=lambda path: natural_sort_key(path.name))


def natural_sort_key(name: str) -> str:
    """Returns a key under which stage_2 sorts before stage_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _parse_documents(file: TextFile, rows: Iterator[tuple[int, Any]]) -> list[ImportedRun]:
    """Parses a file's JSON documents, each paired with its line, in the format of the first."""
    _, first = next(rows, (1, None))
    if not first or not isinstance(first, dict):
        raise _unknown_file_error(file, "holds no result")
    result_format = next((candidate for candidate in RESULT_FORMATS if candidate.matches(first)), None)
    if result_format is None:
        raise _unknown_file_error(file, f"has the keys {', '.join(list(first)[:8])[:200]}")
    documents = [first]
    for line, document in rows:
        if not isinstance(document, dict) or not result_format.matches(document):
            raise file.error(line, f"the file begins as {result_format.name}, and this is something else; remove it")
        documents.append(document)
    try:
        runs = result_format.parse(documents)
    except InputError as error:
        raise file.error(None, f"it looks like {result_format.name}, but is damaged: {error}") from None
    if not 0 < len(runs) <= _MAX_RUNS or any((run.ok or 0) + (run.failed or 0) > _MAX_REQUESTS for run in runs):
        raise file.error(None, f"expected from 1 to {_MAX_RUNS:,} runs, each of up to {_MAX_REQUESTS:,} requests")
    for run in runs:
        if not all(0 <= (value or 0) < _MAX_RATE_OR_DURATION for value in (*run.rates.values(), run.duration_s)):
            raise file.error(None, f"it looks like {result_format.name}, but its duration or a rate is not possible")
    return runs


def _unknown_file_error(file: TextFile, finding: str) -> UnknownFileError:
    if description := describe_unsupported_export(file.first_chunk()):
        return UnknownFileError(f"{file.path}: {description}")
    return UnknownFileError(f"{file.path} {finding}; expected a run's folder, or a JSON result of {_TOOLS}")


def _read_result_folder(folder: Path) -> list[ImportedRun]:
    """Returns the summaries in a tool's output folder, each with its records, or else the files of records alone."""
    files = list_json_files(folder)
    # inference-perf writes a file for each stage, and a summary that blends them.
    blends = []
    if any(file.name.startswith("stage_") for file in files):
        blends = [file for file in files if file.name.startswith("summary_lifecycle")]
    runs: list[ImportedRun] = []
    for file in files:
        if file not in blends:
            with contextlib.suppress(UnknownFileError):
                runs += read_result_file(file)
    if not runs:
        finding = f"{folder} is not a run: it has no run.json, and no JSON result of {_TOOLS}"
        raise UnknownFileError(finding + _describe_first_export(folder))
    summaries = [run for run in runs if run.ok is not None]
    record_lists = [run for run in runs if run.ok is None]
    for record_list in record_lists:
        _attach_records(record_list, summaries)
    if blends and summaries:
        summaries[0].notes.append("The folder's stages are read, and not its summary, which blends them.")
    return summaries or record_lists


def _attach_records(record_list: ImportedRun, summaries: list[ImportedRun]) -> None:
    """Gives records to the same tool's only summary that has none, or else to the first one that they match."""
    candidates = [run for run in summaries if run.tool == record_list.tool and not run.records]
    if len(candidates) > 1:
        candidates = [run for run in candidates if _records_match(record_list, run)]
    if candidates:
        summary = candidates[0]
        summary.records = record_list.records
        summary.absent_metrics = record_list.absent_metrics
        summary.started_unix = record_list.started_unix or summary.started_unix


def _records_match(record_list: ImportedRun, summary: ImportedRun) -> bool:
    """Returns whether records have a summary's number of successes and its mean end-to-end latency."""
    e2e_ms = [record.e2e_ms for record in record_list.measured_successes()]
    if not e2e_ms or len(e2e_ms) != summary.ok:
        return False
    return abs(sum(e2e_ms) / len(e2e_ms) - summary.stated_latencies.get("e2e", {}).get("mean", 0)) < 1e-3


def _describe_first_export(folder: Path) -> str:
    """Returns a sentence about the first unsupported export in a folder, to end an error message, or else ""."""
    for path in sorted(folder.iterdir())[:_MAX_FILES_DESCRIBED]:
        with contextlib.suppress(InputError):
            if description := describe_unsupported_export(TextFile(path, _LIMITS).first_chunk()):
                return f". As for {path.name}, {description}"
    return ""


# Copies for an evidence pack.

_URL_KEYS = ("url", "urls", "target", "backend_target")
_MESSAGE_KEYS = ("errors", "error", "error_msg", "message")
# Trilemma 1.0 did not read these keys of vLLM's result.
_KEYS_UNREAD_IN_V1 = (
    *("latencies", "queue_times", "cached_tokens"),
    *("dataset_name", "max_concurrent_requests", "ramp_up_strategy"),
)


def sanitized_excerpt(path: Path) -> Iterator[bytes]:
    """Yields a result file as JSON Lines that give the same runs, and hold only what a parser reads.

    Such a file may also hold prompts, answers, headers, and a server's command line with its API keys. A list of what
    to leave out would miss some, so the parser is run on documents that track which of their keys it asks for.
    """
    file = TextFile(path, _LIMITS)
    rows = []
    for line, document in read_json_values(file):
        if json_depth(document) > MAX_JSON_DEPTH:
            raise file.error(line, f"it is nested more than {MAX_JSON_DEPTH} deep")
        rows.append((line, _track_access(document)))
    _parse_documents(file, iter(rows))
    for _, document in rows:
        yield json.dumps(_keep_accessed(document), separators=(",", ":")).encode() + b"\n"


def copy_as_v1_read_it(source: Path, copy: Path) -> None:
    """Copies a result without the fields that Trilemma 1.0 ignored, so that an evidence pack of 1.0 still verifies."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    with copy.open("w", encoding="utf-8") as output:
        for _, document in read_json_values(TextFile(source, _LIMITS)):
            if isinstance(document, dict) and is_vllm_result(document):
                for key in _KEYS_UNREAD_IN_V1:
                    document.pop(key, None)
                if document.get("burstiness") == math.inf:
                    del document["burstiness"]
                if document.get("request_rate") == "trace":
                    del document["request_rate"]
            output.write(json.dumps(document) + "\n")


class _AccessTrackingDict(dict[str, Any]):
    """A dict that notes the keys whose values were read, and those that were only tested for."""

    def __init__(self, items: dict[str, Any]) -> None:
        super().__init__(items)
        self.read_keys: set[str] = set()
        self.tested_keys: set[object] = set()

    def __getitem__(self, key: str) -> Any:
        self.read_keys.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read_keys.add(key)
        return super().get(key, default)

    def __contains__(self, key: object) -> bool:
        self.tested_keys.add(key)
        return super().__contains__(key)


def _track_access(value: Any) -> Any:
    if isinstance(value, dict):
        return _AccessTrackingDict({key: _track_access(item) for key, item in value.items()})
    if isinstance(value, list):
        return [_track_access(item) for item in value]
    return value


def _keep_accessed(value: Any, key: str = "") -> Any:
    """Returns the parts of a tracked value that were read, without secrets. `key` is the one that it was under."""
    if isinstance(value, _AccessTrackingDict):
        kept = {}
        for name, item in value.items():
            if name in value.read_keys:
                kept[name] = _keep_accessed(item, name)
            elif name in value.tested_keys:
                kept[name] = None
        if value and not kept:
            return {"omitted": None}  # a parser may test whether an object is empty
        return kept
    if isinstance(value, list):
        return [_keep_accessed(item, key) for item in value]
    if isinstance(value, str) and key in _URL_KEYS:
        return strip_url_secrets(value)
    if isinstance(value, str) and value.strip() and key in _MESSAGE_KEYS:
        return failure_keyword(value) or "error"  # a server's message may quote an API key or a prompt
    return value


# The other files that load generators write.

_MAX_EXAMINED_CHARS = 20_000
# For each tool, the file to give instead.
_VLLM = "the JSON that `vllm bench serve` writes with `--save-result --save-detailed`"
_SGLANG = "the JSON Lines that SGLang's serving benchmark writes with `--output-file FILE --output-details`"
_GUIDELLM = "its JSON report, which is benchmarks.json unless it was told otherwise"
_AIPERF = "profile_export_aiperf.json, profile_export.jsonl, or the folder of one run that holds them"
_GENAI_PERF = "the JSON summary of AIPerf, which succeeds it"
_INFERENCE_PERF = "a stage's *_lifecycle_metrics.json, or the folder that holds them"
_TRILEMMA = "a run of `trilemma bench`, since that tool does not time tokens"


class _Export(NamedTuple):
    """A kind of file that is not read. A file is of this kind if its start matches every one of the patterns."""

    description: str
    alternative: str  # what to give instead
    patterns: tuple[str, ...]


def _json_keys(*names: str) -> tuple[str, ...]:
    """Returns a pattern for each of these keys in JSON."""
    return tuple(rf'"{name}"\s*:' for name in names)


_UNSUPPORTED_EXPORTS = (
    _Export("what SGLang's benchmark prints", _SGLANG, (r"Serving Benchmark Result.*\nBackend:",)),
    _Export("what vLLM's benchmark prints", _VLLM, ("Serving Benchmark Result",)),
    _Export(
        "vLLM's export for PyTorch's dashboard", _VLLM, ('"vLLM benchmark"', *_json_keys("benchmark", "extra_info"))
    ),
    _Export("a result of vLLM's offline throughput benchmark", _VLLM, _json_keys("elapsed_time", "total_num_tokens")),
    _Export("a result of vLLM's offline latency benchmark", _VLLM, _json_keys("avg_latency", "latencies")),
    _Export("a result of SGLang's offline benchmark", _SGLANG, _json_keys("successful_requests", "total_latency")),
    _Export("a result of SGLang's benchmark of one batch", _SGLANG, _json_keys("run_name", "batch_size", "input_len")),
    _Export("a GuideLLM report as HTML", _GUIDELLM, (r"(?i)\A<", "(?i)guidellm")),
    _Export("a GuideLLM report as YAML", _GUIDELLM, (r"(?m)^benchmarks:|^ +guidellm_version:",)),
    _Export(
        "a GuideLLM report as CSV", _GUIDELLM, (r"(?m)^\W*Run Info\b|^\W*Type\W+Run Id\b|\bRun ID\b.*\bRun Index\b",)
    ),
    _Export("what GuideLLM prints", _GUIDELLM, ("Run Summary Info|Benchmarks (Info|Stats)",)),
    _Export("AIPerf's time slices", _AIPERF, (r'\A\W*Timeslice\b|"timeslices"\s*:',)),
    _Export("what AIPerf or GenAI-Perf prints", _AIPERF, (r"(AIPerf|GenAI-Perf) \| \w+ Metrics",)),
    _Export("a summary of AIPerf or GenAI-Perf as CSV", _AIPERF, (r"(?im)^\W*metric\W+(avg|mean|value)\b",)),
    _Export("AIPerf's raw requests and replies", _AIPERF, _json_keys("metadata", "payload", "start_perf_ns")),
    _Export("AIPerf's prompts", _AIPERF, _json_keys("session_id", "payloads")),
    _Export("AIPerf's readings of GPUs", _AIPERF, _json_keys("gpu_uuid")),
    _Export("AIPerf's readings of the server", _AIPERF, (r'"(endpoints_configured|endpoint_latency_ns)"\s*:',)),
    _Export("AIPerf's blend of several runs", _AIPERF, (r'"(aggregation_type|num_profile_runs)"\s*:',)),
    _Export("the raw export of GenAI-Perf or Perf Analyzer", _GENAI_PERF, _json_keys("experiments", "experiment")),
    _Export(
        "a GenAI-Perf summary without a count", _GENAI_PERF, _json_keys("request_throughput", "request_latency", "unit")
    ),
    _Export("inference-perf's readings of the server", _INFERENCE_PERF, _json_keys("load_summary")),
    _Export("inference-perf's settings", _INFERENCE_PERF, ("(?m)^load:", "(?m)^(server|api):")),
    _Export("a report of llm-d's benchmark", "the result of the tool that it ran", (r'(?m)^\W*scenario"?:', "metrics")),
    _Export("a summary of MLPerf's LoadGen", "a run of `trilemma bench`", ("MLPerf Results Summary|:::MLLOG",)),
    _Export("a result of k6", _TRILEMMA, (r"\bhttp_req(s|_duration)\b",)),
    _Export("Locust's statistics", _TRILEMMA, (r"Failure Count|Failures/s",)),
    _Export("a result of JMeter", _TRILEMMA, (r"timeStamp\W+elapsed\W+label",)),
    _Export("a result of vegeta", _TRILEMMA, _json_keys("bytes_in", "bytes_out")),
)
_RESULT_TABLE = _Export(
    "a table of results of vLLM's or SGLang's benchmark",
    "the JSON results that it was made from; only `trilemma fit` reads such a table",
    (r"\A[^{\[]", r"\b(mean|median)_ttft_ms\b"),
)


def describe_unsupported_export(opening: str, *, with_tables: bool = True) -> str | None:
    """Returns what a file that starts with this text is and what to give instead, or None if it is not recognized."""
    text = opening[:_MAX_EXAMINED_CHARS]
    if not opening.startswith(("{", "<")):  # it may be a log, which has the printed result at its end
        text += opening[_MAX_EXAMINED_CHARS:][-_MAX_EXAMINED_CHARS:]
    exports = (*_UNSUPPORTED_EXPORTS, _RESULT_TABLE) if with_tables else _UNSUPPORTED_EXPORTS
    for export in exports:
        if all(re.search(pattern, text) for pattern in export.patterns):
            return f"it is {export.description}, which is not read here; give {export.alternative}"
    return None
