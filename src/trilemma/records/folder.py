"""A run on disk: run.json, and requests.jsonl with one record a line.

Lines are appended as requests finish, so a killed run lacks only its last moments. A run that sizes itself learns only
afterwards where its window closed, and then replaces the file once, in one step, to mark the later requests.
"""

import contextlib
import errno
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from trilemma.errors import InputError
from trilemma.records.documents import damaged, read_document
from trilemma.records.manifest import FORMAT, FORMAT_VERSION, Manifest, ReadSettings

MANIFEST = "run.json"
RECORDS = "requests.jsonl"
_SPARE_BYTES = 8192


def check_unused(path: Path) -> None:
    try:
        used = path.exists() and (not path.is_dir() or any(path.iterdir()))
        if not next((parent for parent in path.parents if parent.exists()), Path()).is_dir():
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    except OSError as error:
        raise unwritable(path, error) from None
    if used:
        raise InputError(f"{path} already exists, and a run is never overwritten; name a new folder with --out")


def unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"cannot write the run to {path}: {error.strerror}; name another folder with --out")


def new_dated_folder() -> Path:
    stem = time.strftime("%Y-%m-%d_%H-%M-%S")
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = Path("runs", stem if number == 1 else f"{stem}_{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


def made_folder(out: Path | None) -> Path:
    try:
        folder = out or new_dated_folder()
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(out or Path("runs"), error) from None
    return folder


class RunWriter:
    def __init__(self, path: Path | None, manifest: Manifest) -> None:
        self.manifest = manifest
        self.records = 0
        self._size = 0
        try:
            self.path = path or new_dated_folder()
            check_unused(self.path)
            self.path.mkdir(parents=True, exist_ok=True)
            self._spare = self.path / f".{MANIFEST}.next"
            self._file = (self.path / RECORDS).open("xb", buffering=0)
            self._spare.touch()
            self.save_manifest()
        except OSError as error:
            raise unwritable(path or Path("runs"), error) from None

    def append(self, lines: bytes) -> None:
        """On a failure the file keeps every line that fitted, and still ends on a whole one."""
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
        """Moves the requests and tasks that began at this time or later into the cool-down."""
        file = self.path / RECORDS
        marked = self.path / f".{RECORDS}.next"
        try:
            with file.open("rb") as source, marked.open("wb") as target:
                target.writelines(_cooling_down(source, closes_s))
                target.flush()
                os.fsync(target.fileno())
            self._file.close()
            marked.replace(file)
        finally:
            marked.unlink(missing_ok=True)
            if self._file.closed:
                self._file = file.open("r+b", buffering=0)
                self._size = self._file.seek(0, os.SEEK_END)

    def save_manifest(self) -> None:
        size = self._replace_manifest()
        # Claims room for the next version now, so that a full disk can still be recorded as the cause.
        self._spare.write_bytes(b" " * (size + _SPARE_BYTES))

    def close(self) -> None:
        self.manifest.records = self.records
        with contextlib.suppress(OSError):
            os.fsync(self._file.fileno())
        self._file.close()
        self._replace_manifest()

    def _replace_manifest(self) -> int:
        text = msgspec.json.format(msgspec.json.encode(self.manifest)) + b"\n"
        with self._spare.open("r+b") as spare:
            spare.write(text)
            spare.truncate()
        self._spare.replace(self.path / MANIFEST)
        return len(text)


class _Arrival(msgspec.Struct):
    index: int
    start_s: float
    turn: int | None = None


def _cooling_down(lines: BinaryIO, closes_s: float) -> Iterator[bytes]:
    decode = msgspec.json.Decoder(_Arrival).decode
    earlier_tasks = {call.index for call in map(decode, lines) if call.turn and call.start_s < closes_s}
    lines.seek(0)
    for line in lines:
        call = decode(line)
        if call.start_s >= closes_s and call.index not in earlier_tasks:
            yield line.replace(b'"phase":"measure"', b'"phase":"cooldown"', 1)
        else:
            yield line


class RunReader:
    def __init__(self, path: Path) -> None:
        self.path = path.parent if path.name in (MANIFEST, RECORDS) and path.is_file() else path
        self.manifest, self.records_file = self._read_manifest(), self.path / RECORDS

    def _read_manifest(self) -> Manifest:
        file = self.path / MANIFEST
        try:
            manifest = read_document(file, Manifest, FORMAT, FORMAT_VERSION)
            msgspec.convert([manifest.settings, *(entry.settings for entry in manifest.segments)], list[ReadSettings])
            return manifest
        except (FileNotFoundError, NotADirectoryError):
            what = f"it has no {MANIFEST}" if self.path.exists() else "it does not exist"
            raise InputError(f"{self.path} is not a run: {what}; name a folder that `trilemma bench` wrote") from None
        except msgspec.ValidationError as error:
            raise damaged(file, "run", error) from None
