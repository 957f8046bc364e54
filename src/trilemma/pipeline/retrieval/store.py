"""The one writer of an index. Whenever it is killed, the folder is as its last `save` left it."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from trilemma.errors import InputError
from trilemma.pipeline.retrieval import stored
from trilemma.pipeline.retrieval.stored import MANIFEST, MOST_CHUNKS, Document, Manifest
from trilemma.records.documents import encoded

_LOCK, _DRAFT = ".lock", ".draft"
_CHUNKS_A_PART = 1000  # a change writes its whole part again, so removed text does not stay on disk


class Key(NamedTuple):
    tenant: str
    file: str
    row: str


def key_of(document: Document) -> Key:
    return Key(document.labels.tenant, document.origin.file, document.origin.key)


@dataclass(eq=False)
class _Part:
    name: str | None = None  # none, while it differs from every file
    documents: dict[Key, Document] = field(default_factory=dict)
    chunks: int = 0


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder, self.chunks = folder, 0
        self.documents: dict[Key, Document] = {}
        self.manifest: Manifest | None = None
        self._saved: Manifest | None = None
        self._parts: list[_Part] = []
        self._homes: dict[Key, _Part] = {}
        if (folder / MANIFEST).exists():
            self._saved, parts = stored.read_parts(folder)
            self.manifest = self._saved
            for name, documents in parts.items():
                self._parts.append(part := _Part(name))
                for document in documents:
                    self._place(document, part)

    def use(self, embedder: str, probe: list[float]) -> None:
        """The first probe stays, so that a model cannot drift away from it in small steps."""
        probe = self.manifest.probe if self.manifest else [round(number, 5) for number in probe]
        self.manifest = Manifest(stored.FORMAT, stored.FORMAT_VERSION, "", embedder, probe, [])

    def put(self, document: Document) -> None:
        key = key_of(document)
        part = self._homes.get(key) or next((own for own in self._parts if own.chunks < _CHUNKS_A_PART), None)
        if key in self.documents:
            self.drop(key)
        if self.chunks + len(document.chunks) > MOST_CHUNKS:
            raise InputError(f"{self.folder} is at the limit of {MOST_CHUNKS:,} chunks; index the rest elsewhere")
        if part is None:
            self._parts.append(part := _Part())
        self._place(document, part)
        part.name = None

    def drop(self, key: Key) -> None:
        part, count = self._homes.pop(key), len(self.documents.pop(key).chunks)
        del part.documents[key]
        part.name, part.chunks, self.chunks = None, part.chunks - count, self.chunks - count

    def save(self) -> str:
        """Gives the version."""
        assert self.manifest is not None
        self._parts = [part for part in self._parts if part.documents]
        with _writing(self.folder):
            for part in self._parts:
                if part.name is None:
                    content = msgspec.msgpack.encode(list(part.documents.values()))
                    self._write(name := stored.part_name(content), content)
                    part.name = name
            names, version = [str(part.name) for part in self._parts], stored.version_from(self.documents.values())
            manifest = msgspec.structs.replace(self.manifest, version=version, parts=names)
            if manifest != self._saved:
                self._write(MANIFEST, encoded(manifest))
                self._saved = manifest
            for name in {file.name for file in self.folder.iterdir()} - set(names):
                if name == _DRAFT or stored.PART.match(name):
                    (self.folder / name).unlink()
        return version

    def _place(self, document: Document, part: _Part) -> None:
        key = key_of(document)
        self.documents[key] = part.documents[key] = document
        self._homes[key] = part
        part.chunks += len(document.chunks)
        self.chunks += len(document.chunks)

    def _write(self, name: str, content: bytes) -> None:
        """Synced, so that after a power cut no manifest names a part that never reached the disk."""
        with (self.folder / _DRAFT).open("wb") as draft:
            draft.write(content)
            draft.flush()
            os.fsync(draft.fileno())
        (self.folder / _DRAFT).replace(self.folder / name)
        folder = os.open(self.folder, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def opened(folder: Path, say: Callable[[str], None]) -> Iterator[Store]:
    """A second run waits for the first. The lock ends with its process."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        names = {file.name for file in folder.iterdir()}
        if MANIFEST not in names and any(not name.startswith(".") and name != "lost+found" for name in names):
            raise InputError(f"{folder} holds other files and no index; give --out a new or an empty folder")
        lock = (folder / _LOCK).open("a")
    with lock:
        with _writing(folder):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                say(f"Waiting for another run that is writing to {folder}.")
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield Store(folder)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write the index {folder}: {error.strerror}; what was saved before is kept") from None
