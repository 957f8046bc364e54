"""The folders that results are stored in: runs, sweeps, live comparisons and evidence packs.

    run            run.json, and requests.jsonl with one record a line
    sweep          sweep.json, and a run folder for each stage
    comparison     comparison.json, and a run folder for each block
    evidence pack  any of those, and a SHA256SUMS file

The writer may be killed, and the disk may fill, at any moment. Three rules keep what was stored readable:

- Records are appended as requests end, in whole lines, so a killed run lacks only its last moments.
- Any other file is written under a temporary name and then renamed, so the old version stays until the new is whole.
- Each JSON document carries the name and the version of its format, which are checked before the rest is read.
"""

import contextlib
import errno
import hashlib
import itertools
import os
import re
import sqlite3
import time
from collections.abc import Iterable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, BinaryIO, TypeVar

import msgspec

from trilemma.errors import InputError
from trilemma.files.text import open_stored
from trilemma.records.manifest import RUN_FORMAT, RUN_FORMAT_VERSION, Manifest, RawSettings, RunEnding, StoredSettings
from trilemma.records.record import Share, Time

MANIFEST_FILE = "run.json"
RECORDS_FILE = "requests.jsonl"
SPANS_FILE = "spans.jsonl"
SWEEP_FILE = "sweep.json"
COMPARISON_FILE = "comparison.json"
CHECKSUMS_FILE = "SHA256SUMS"

_MAX_DOCUMENT_SIZE = 16 * 10**6
_DEFAULT_PARENT = Path("runs")
_SPARE_MANIFEST_BYTES = 8192
T = TypeVar("T")


# Runs.


class RunWriter:
    """Writes a new run folder while the run goes on."""

    def __init__(self, path: Path | None, manifest: Manifest) -> None:
        self.manifest = manifest
        self.records = 0
        self._size = 0
        try:
            self.path = path or _create_dated_folder()
            check_unused(self.path)
            self.path.mkdir(parents=True, exist_ok=True)
            self._spare = _draft_path(self.path / MANIFEST_FILE)
            self._file = (self.path / RECORDS_FILE).open("xb", buffering=0)
            self._spare.touch()
            self.save_manifest()
        except OSError as error:
            raise _unwritable_error(path or _DEFAULT_PARENT, error) from None

    def append(self, lines: bytes) -> None:
        """Appends encoded records. If that fails, the file keeps every line that fitted and ends on a whole one."""
        written = 0
        try:
            while written < len(lines):
                written += self._file.write(lines[written:])
        except OSError:
            written = lines.rfind(b"\n", 0, written) + 1
            with contextlib.suppress(OSError):
                self._file.truncate(self._size + written)
                self._file.seek(self._size + written)
            raise
        finally:
            self._size += written
            self.records += lines.count(b"\n", 0, written)

    def close_window_at(self, closes_s: float) -> None:
        """Moves the requests and tasks that started at this time or later into the cool-down phase.

        A run that picks its length as it goes learns only afterwards where its window closed. It then replaces the
        records file once, atomically.
        """
        file = self.path / RECORDS_FILE
        draft = _draft_path(file)
        try:
            with file.open("rb") as source, draft.open("wb") as target:
                target.writelines(_mark_cooldown(source, closes_s))
                target.flush()
                os.fsync(target.fileno())
            self._file.close()
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
            if self._file.closed:
                self._file = file.open("r+b", buffering=0)
                self._size = self._file.seek(0, os.SEEK_END)

    def save_manifest(self) -> None:
        """Writes the manifest, and reserves room for its next version so that a full disk can still be recorded."""
        size = self._replace_manifest()
        self._spare.write_bytes(b" " * (size + _SPARE_MANIFEST_BYTES))

    def close(self) -> None:
        """Flushes the records to the disk and writes the final manifest."""
        self.manifest.records = self.records
        with contextlib.suppress(OSError):
            os.fsync(self._file.fileno())
        self._file.close()
        self._replace_manifest()

    def _replace_manifest(self) -> int:
        """Writes the manifest into the reserved file, renames that into place and returns its size."""
        text = msgspec.json.format(msgspec.json.encode(self.manifest)) + b"\n"
        with self._spare.open("r+b") as spare:
            spare.write(text)
            spare.truncate()
        self._spare.replace(self.path / MANIFEST_FILE)
        return len(text)


class _RecordStart(msgspec.Struct):
    """The fields of a record that decide its phase."""

    index: int
    start_s: float
    turn: int | None = None


def _mark_cooldown(lines: BinaryIO, closes_s: float) -> Iterator[bytes]:
    """Yields the lines with late records marked as cool-down. A task that started in the window stays in it whole."""
    decode = msgspec.json.Decoder(_RecordStart).decode
    earlier_tasks = {record.index for record in map(decode, lines) if record.turn and record.start_s < closes_s}
    lines.seek(0)
    for line in lines:
        record = decode(line)
        if record.start_s >= closes_s and record.index not in earlier_tasks:
            yield line.replace(b'"phase":"measure"', b'"phase":"cooldown"', 1)
        else:
            yield line


class RunReader:
    """Opens a run, named by its folder or by one of its two files, and reads its manifest."""

    def __init__(self, path: Path) -> None:
        names_a_file = path.name in (MANIFEST_FILE, RECORDS_FILE) and path.is_file()
        self.path = path.parent if names_a_file else path
        self.manifest = self._read_manifest()
        self.records_file = self.path / RECORDS_FILE

    def _read_manifest(self) -> Manifest:
        file = self.path / MANIFEST_FILE
        try:
            manifest = read_document(file, Manifest, RUN_FORMAT, RUN_FORMAT_VERSION)
        except (FileNotFoundError, NotADirectoryError):
            cause = f"it has no {MANIFEST_FILE}" if self.path.exists() else "it does not exist"
            raise InputError(f"{self.path} is not a run: {cause}; name a folder that `trilemma bench` wrote") from None
        _check_settings(file, "run", [manifest.raw_settings, *(entry.raw_settings for entry in manifest.segments)])
        return manifest


def _check_settings(file: Path, noun: str, all_settings: list[RawSettings]) -> None:
    """Raises an InputError unless each setting that we know has its type."""
    try:
        msgspec.convert(all_settings, list[StoredSettings])
    except (msgspec.ValidationError, RecursionError) as error:
        raise _damaged_error(file, noun, error) from None


def check_unused(path: Path) -> None:
    """Raises an InputError unless the path is an empty folder, or a place where a folder can be created."""
    try:
        is_used = path.exists() and (not path.is_dir() or any(path.iterdir()))
        nearest_parent = next((parent for parent in path.parents if parent.exists()), Path())
        if not nearest_parent.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    except OSError as error:
        raise _unwritable_error(path, error) from None
    if is_used:
        raise InputError(f"{path} already exists, and a run is never overwritten; name a new folder with --out")


def create_output_folder(out: Path | None) -> Path:
    """Creates and returns the folder that --out names, or else a new one named after the date and time."""
    try:
        folder = out or _create_dated_folder()
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable_error(out or _DEFAULT_PARENT, error) from None
    return folder


def _create_dated_folder() -> Path:
    """Creates runs/DATE_TIME, with a number after it if another run started in the same second."""
    stem = time.strftime("%Y-%m-%d_%H-%M-%S")
    _DEFAULT_PARENT.mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = _DEFAULT_PARENT / (stem if number == 1 else f"{stem}_{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


def _unwritable_error(path: Path, error: OSError) -> InputError:
    return InputError(f"cannot write the run to {path}: {error.strerror}; name another folder with --out")


# Sweeps.

_SWEEP_FORMAT = "trilemma-sweep"
_SWEEP_FORMAT_VERSION = 1
_LOCK_FILE = ".lock"
_FolderName = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]{0,99}\Z")]
_Size = Annotated[float, msgspec.Meta(ge=0, le=1e20)]


class SweepStageKind(StrEnum):
    """What a stage of a sweep is for."""

    PROBE = "probe"  # two requests, to wake the server and learn how long one takes
    BATCH = "batch"
    SATURATION = "saturation"
    FIT = "fit"
    LATENCY = "latency"


class SweepEnding(StrEnum):
    """Why a sweep ended."""

    COMPLETE = "complete"
    INTERRUPTED = "interrupted"
    MAX_SPEND = "max_spend"
    BROKEN = "broken"
    UNFINISHED = "unfinished"  # the value while it runs, and so also that of a killed sweep


class StageEntry(msgspec.Struct, kw_only=True):
    """One stage of a sweep. It is listed before it starts, so that what a killed stage spent still counts."""

    folder: _FolderName
    kind: SweepStageKind
    label: str | None = None
    wall_s: Time = 0.0
    void: bool = False  # the server was down afterwards, so its failures say nothing about the load
    cut_s: Time | None = None  # when the sweep planned to cancel the requests that were still open
    rough: bool = False  # too few of its replies ended for a fit


class MeanLengths(msgspec.Struct, frozen=True):
    """The lengths that the requests of a sweep's workload ask for, averaged over requests."""

    input_tokens: _Size
    output_tokens: _Size
    squared_output: _Size  # the mean of the squared output length
    context: _Size  # the tokens before each output token, summed over a reply

    @property
    def variability(self) -> float:
        """The mean length of the replies in flight at any moment, divided by that of all replies. It is 1 + CV²."""
        if self.output_tokens < 1:
            return 1.0
        return max(1.0, self.squared_output / self.output_tokens**2)


class SweepFile(msgspec.Struct, kw_only=True):
    """The content of sweep.json. It holds no results: every figure is recomputed from the runs of the stages."""

    format: str = _SWEEP_FORMAT
    format_version: int = _SWEEP_FORMAT_VERSION
    trilemma_version: str
    raw_settings: RawSettings = msgspec.field(name="settings")  # a sweep can be resumed only with the same ones
    replicas: Annotated[int, msgspec.Meta(ge=1)] = 1
    max_concurrency: Annotated[int, msgspec.Meta(ge=1)]
    targets: list[str] = []
    declared: list[str] = []
    margin: float | None = None
    lengths: MeanLengths | None = None
    budget_s: Time
    elapsed_s: Time = 0.0
    pass_s: Time | None = None  # the shortest stage that is likely to pass these targets on this server
    stages: list[StageEntry] = []
    ending: SweepEnding = SweepEnding.UNFINISHED


def sweep_folder(path: Path) -> Path | None:
    """Returns the folder of the sweep that the path names, or None if it names no sweep."""
    return folder_containing(path, SWEEP_FILE)


def read_sweep(folder: Path) -> SweepFile:
    """Reads a folder's sweep.json."""
    file = folder / SWEEP_FILE
    sweep = read_document(file, SweepFile, _SWEEP_FORMAT, _SWEEP_FORMAT_VERSION)
    _check_settings(file, "sweep", [sweep.raw_settings])
    return sweep


def write_sweep(folder: Path, sweep: SweepFile) -> None:
    """Replaces a folder's sweep.json."""
    write_document(folder / SWEEP_FILE, sweep)


class FolderLock:
    """Keeps two sweeps from writing to one folder. It is held until `release`, or until the process ends in any way.

    It is an SQLite transaction on an empty file, which is the standard library's only file lock for every platform.
    """

    def __init__(self, folder: Path) -> None:
        try:
            self._database = sqlite3.connect(folder / _LOCK_FILE, timeout=0, check_same_thread=False)
        except sqlite3.Error as error:
            raise _lock_error(folder, error) from None
        try:
            self._database.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            self._database.close()
            raise _lock_error(folder, error) from None

    def release(self) -> None:
        """Releases the lock."""
        self._database.close()


def _lock_error(folder: Path, error: sqlite3.Error) -> InputError:
    if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
        return InputError(
            f"another sweep is still writing to {folder}; wait for it to end, or name a new folder with --out"
        )
    return InputError(f"cannot lock {folder / _LOCK_FILE}: {error}; name another folder with --out")


# Live comparisons.

_COMPARISON_FORMAT = "trilemma-comparison"
_COMPARISON_FORMAT_VERSION = 1


class ComparisonFile(msgspec.Struct, kw_only=True):
    """The content of comparison.json, for a comparison that alternates between live variants."""

    format: str = _COMPARISON_FORMAT
    format_version: int = _COMPARISON_FORMAT_VERSION
    trilemma_version: str
    variants: Annotated[list[str], msgspec.Meta(min_length=2)]
    planned_rounds: int
    least_change: Share  # a smaller change is neither better nor worse
    figures: list[str] = []  # those that were asked for, such as ttft.p95
    rounds: list[list[_FolderName]] = []  # a run for each variant, in their order; a round is listed before it starts
    ending: RunEnding = RunEnding.UNFINISHED


def comparison_folder(path: Path) -> Path | None:
    """Returns the folder of the comparison that the path names, or None if it names no comparison."""
    return folder_containing(path, COMPARISON_FILE)


def read_comparison(folder: Path) -> ComparisonFile:
    """Reads a folder's comparison.json."""
    return read_document(folder / COMPARISON_FILE, ComparisonFile, _COMPARISON_FORMAT, _COMPARISON_FORMAT_VERSION)


def write_comparison(folder: Path, comparison: ComparisonFile) -> None:
    """Replaces a folder's comparison.json."""
    write_document(folder / COMPARISON_FILE, comparison)


# Evidence packs.

_CHECKSUM_LINE = re.compile(r"(?P<digest>[0-9a-f]{64}) [ *](?P<name>.+)")
_DESKTOP_FILES = (".DS_Store", "Thumbs.db")  # a file manager adds these to any folder that it shows


def write_checksums(folder: Path) -> None:
    """Writes the checksum of every file in the folder, in the form that `sha256sum --check` reads."""
    lines = [f"{sha256_digest(folder / name)}  {name}\n" for name in list_pack_files(folder)]
    (folder / CHECKSUMS_FILE).write_text("".join(lines), "utf-8")


def verify_checksums(folder: Path) -> Iterator[str]:
    """Yields a description of each way in which the folder differs from its checksums."""
    file = folder / CHECKSUMS_FILE
    if not file.is_file() or file.stat().st_size > _MAX_DOCUMENT_SIZE:
        yield f"{CHECKSUMS_FILE} is missing"
        return
    with open_stored(file, errors="replace") as source:
        lines = source.read().splitlines()
    entries = [_CHECKSUM_LINE.fullmatch(line) for line in lines if line.strip()]
    if not all(entries):
        yield f"{CHECKSUMS_FILE} has a line that is not a checksum and a file's name"
    digests = {entry["name"]: entry["digest"] for entry in entries if entry}
    present = list_pack_files(folder)
    for name in sorted(set(digests) - set(present)):
        yield f"{name} is missing"
    for name in present:
        path = folder / name
        if path.is_symlink() or not path.is_file():
            yield f"{name} is a link or a device"
        elif name not in digests:
            if path.name not in _DESKTOP_FILES:
                yield f"{name} was added"
        elif sha256_digest(path) != digests[name]:
            yield f"{name} has changed"


def list_pack_files(folder: Path) -> list[str]:
    """Returns the sorted relative paths of all files but the checksums. Links are listed, and never followed."""
    names = []
    for parent, subfolders, files in os.walk(folder):
        linked_folders = [name for name in subfolders if Path(parent, name).is_symlink()]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in (*files, *linked_folders)]
    return sorted(name for name in names if name != CHECKSUMS_FILE)


def sha256_digest(file: Path) -> str:
    """Returns a file's SHA-256 digest in hexadecimal."""
    try:
        with file.open("rb") as source:
            return hashlib.file_digest(source, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


# Versioned JSON documents.


class _FormatHeader(msgspec.Struct):
    """The two fields that every stored document has."""

    format: str
    format_version: int


def read_document(file: Path, kind: type[T], name: str, version: int) -> T:
    """Reads a JSON document as `kind`, provided that its format is `name` and its version is at most `version`.

    A missing file raises its OSError, since only the caller knows what to advise.
    """
    noun = name.removeprefix("trilemma-")
    try:
        with open_stored(file) as source:
            text = source.read(_MAX_DOCUMENT_SIZE + 1)
        if len(text) > _MAX_DOCUMENT_SIZE:
            raise InputError(f"{file} is larger than the limit of {_MAX_DOCUMENT_SIZE // 10**6} MB")
        header = msgspec.json.decode(text, type=_FormatHeader)
        if header.format != name:
            raise InputError(f"{file} is not a Trilemma {noun}: its format is not {name!r}")
        if header.format_version > version:
            raise InputError(
                f"{file} has format version {header.format_version}, and this Trilemma reads up to {version}; "
                "upgrade Trilemma"
            )
        return msgspec.json.decode(text, type=kind)
    except (FileNotFoundError, NotADirectoryError):
        raise
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise _damaged_error(file, noun, error) from None


def write_document(file: Path, document: Any) -> None:
    """Replaces a file with a JSON document, atomically."""
    write_atomically(file, encode_document(document))


def encode_document(document: Any) -> bytes:
    """Returns a document as indented JSON. It may hold NumPy scalars."""
    compact = msgspec.json.encode(document, enc_hook=lambda number: number.item())
    return msgspec.json.format(compact) + b"\n"


def write_atomically(file: Path, content: bytes | Iterable[bytes]) -> None:
    """Replaces a file in one step, so that the old version stays until the new one is whole."""
    draft = _draft_path(file)
    try:
        with draft.open("wb") as target:
            target.writelines([content] if isinstance(content, bytes) else content)
        draft.replace(file)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def folder_containing(path: Path, name: str) -> Path | None:
    """Returns the folder that holds a file of this name, if the path is that folder or that file."""
    folder = path.parent if path.name == name else path
    try:
        return folder if (folder / name).is_file() else None
    except OSError:
        return None


def _draft_path(file: Path) -> Path:
    """Returns the hidden name under which the next version of a file is written."""
    return file.with_name(f".{file.name}.next")


def _damaged_error(file: Path, noun: str, error: Exception) -> InputError:
    return InputError(f"{file} is damaged, or is not a Trilemma {noun} in UTF-8: {error}")
