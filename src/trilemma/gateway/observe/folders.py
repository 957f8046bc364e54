"""Writes a gateway's runs to disk, and removes those past keeping. A full disk loses records, never requests."""

import contextlib
import itertools
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from trilemma.errors import InputError
from trilemma.gateway.setup import Recording
from trilemma.records.folder import MANIFEST, RECORDS, RunReader, RunWriter
from trilemma.records.manifest import Ending, Manifest
from trilemma.records.tracing import SPANS
from trilemma.units import counted


class Batch(NamedTuple):
    """A run's last has a complete manifest. `dropped` counts all its records that never got here."""

    manifest: Manifest
    lines: bytes
    spans: bytes
    dropped: int


class Folders:
    def __init__(self, recording: Recording, say: Callable[[str], None]) -> None:
        self._parent, self._keep_s, self._say = Path(recording.folder), recording.keep_s, say
        self._writers, self._unwritten = dict[float, RunWriter](), Counter[float]()
        self.lost, self._is_failing = 0, False
        try:
            self._parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._parent).close()
        except OSError as error:
            fix = "name another folder with --out, or give --no-record"
            raise InputError(f"cannot write runs to {self._parent}: {error.strerror}; {fix}") from None

    def write(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            began = batch.manifest.started_unix
            before = self._count(began)
            try:
                self._append(batch)
                self._is_failing = False
            except (OSError, InputError) as error:
                self._unwritten[began] += (missing := batch.lines.count(b"\n") - self._count(began) + before)
                if not self._is_failing:
                    self._say(f"Records are being lost, and requests are still served: {error}")
                self.lost, self._is_failing = self.lost + missing, True
            if batch.manifest.ending is Ending.COMPLETE:
                self._end(batch.manifest, self._unwritten.pop(began, 0) + batch.dropped)

    def _count(self, began: float) -> int:
        return self._writers[began].records if began in self._writers else 0

    def _append(self, batch: Batch) -> None:
        """The manifest goes first, since it names the segments that the records use."""
        manifest, began = replace(batch.manifest, ending=Ending.UNFINISHED), batch.manifest.started_unix
        if (writer := self._writers.get(began)) is None:
            writer = self._writers[began] = RunWriter(self._new_folder(began), manifest)
        elif manifest != writer.manifest or self._is_failing:
            writer.manifest = manifest
            writer.save_manifest()
        writer.append(batch.lines)
        if batch.spans:
            with (writer.path / SPANS).open("ab") as file:
                file.write(batch.spans)

    def _end(self, manifest: Manifest, lacking: int) -> None:
        if lacking:
            manifest.ending = Ending.WRITE_FAILED
            manifest.ending_detail = f"the disk was full or too slow for {counted(lacking, 'record')}"
        if writer := self._writers.pop(manifest.started_unix, None):
            writer.manifest = manifest
            with contextlib.suppress(OSError):
                writer.close()
        if self._keep_s:
            self._remove_older(_end_of(manifest) - self._keep_s)

    def _new_folder(self, started_unix: float) -> Path:
        stem = time.strftime("%Y-%m-%d_%H-%M-%S", time.gmtime(started_unix))
        self._parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            folder = self._parent / (stem if number == 1 else f"{stem}_{number}")
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
        return folder

    def _remove_older(self, before_unix: float) -> None:
        """Only a gateway's runs, and of those only the files that it wrote."""
        for folder in sorted(self._parent.glob("????-??-??_??-??-??*")):
            with contextlib.suppress(InputError, OSError):
                if (manifest := RunReader(folder).manifest).gateway is None:
                    continue
                if _end_of(manifest) >= before_unix:
                    return
                for name in (RECORDS, SPANS, f".{MANIFEST}.next", MANIFEST):
                    (folder / name).unlink(missing_ok=True)
                folder.rmdir()


def _end_of(manifest: Manifest) -> float:
    return manifest.started_unix + (manifest.window.duration_s or 0)
