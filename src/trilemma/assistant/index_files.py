"""An index on disk: a manifest, and the parts that it names.

A part never changes, and the manifest is replaced in one step. So a reader needs no lock and no right to write, and
whenever the one writer is killed, the folder is as its last `save` left it. The structs here are the stored format, so
the names and the order of their fields are fixed.
"""

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from trilemma.errors import InputError
from trilemma.records.storage import encode_document, read_document

MANIFEST_FILE = "index.json"
PART_FILE = re.compile(r"^part-[0-9a-f]{32}\.msgpack\Z")
MAX_CHUNKS = 2_000_000
_FORMAT = "trilemma-index"
_FORMAT_VERSION = 1
_LOCK_FILE = ".lock"
_DRAFT_FILE = ".draft"
_CHUNKS_PER_PART = 1000  # a change writes its whole part again, so removed text does not stay on disk
_MAX_READ_ATTEMPTS = 20


class IndexManifest(msgspec.Struct):
    """The file `index.json`. `version` is a hash of everything that a search can return."""

    format: str
    format_version: int
    version: str
    embedder: str
    probe: list[float]  # the embedder's vector of a fixed text, by which it is recognized
    parts: list[Annotated[str, msgspec.Meta(pattern=PART_FILE.pattern)]]


class IndexedChunk(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A piece of a document that is found as a whole."""

    text: str
    heading: str
    page: int | None
    vector: bytes  # int8
    terms: bytes  # their hashes, as little-endian uint32
    counts: bytes  # one byte for each term


class AccessLabels(msgspec.Struct, frozen=True, gc=False):
    """Who may see a document, and its metadata. No tenant means every tenant, and no groups mean everyone in it."""

    tenant: str
    groups: tuple[str, ...]
    metadata: tuple[tuple[str, str], ...]


class DocumentOrigin(msgspec.Struct, frozen=True, gc=False):
    """Where a document came from, for the next run of `index`. No search depends on it."""

    file: str  # relative to the index's folder, so that the two can move together
    key: str  # of a row in that file
    stamp: bytes  # a hash of what the title and the chunks were made of
    tenant_by_flag: bool
    groups_by_flag: bool


class DocumentKey(NamedTuple):
    """What identifies a document in an index. Each tenant has its own copy of a file."""

    tenant: str
    file: str
    row: str


class IndexedDocument(msgspec.Struct, frozen=True, gc=False):
    """A file, or a row of one, with its chunks."""

    source: str
    row: str
    title: str
    url: str
    labels: AccessLabels
    chunks: tuple[IndexedChunk, ...]
    origin: DocumentOrigin
    digest: bytes = b""

    @property
    def key(self) -> DocumentKey:
        """The document's identity."""
        return DocumentKey(self.labels.tenant, self.origin.file, self.origin.key)

    def with_digest(self) -> "IndexedDocument":
        """Returns the document with the hash of everything that a search can see of it."""
        visible = (self.source, self.row, self.title, self.url, self.labels, self.chunks)
        return msgspec.structs.replace(self, digest=short_hash(msgspec.msgpack.encode(visible)))


def short_hash(content: bytes) -> bytes:
    """Returns the first half of a SHA-256."""
    return hashlib.sha256(content).digest()[:16]


def format_caption(title: str, heading: str) -> str:
    """Returns the line that stands before a chunk's text when it is embedded, matched or reranked."""
    return " > ".join(filter(None, (title, heading)))


# Reading


def read_index_manifest(folder: Path) -> IndexManifest:
    """Reads an index's manifest, which is one small file."""
    try:
        return read_document(folder / MANIFEST_FILE, IndexManifest, _FORMAT, _FORMAT_VERSION)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{folder} holds no index; make one with `trilemma index PATH --out {folder}`") from None


def read_index(folder: Path) -> tuple[IndexManifest, dict[str, list[IndexedDocument]]]:
    """Returns the manifest, and the documents of each part by its name.

    If a writer replaces a part meanwhile, this goes on with the newer manifest, and keeps the parts that it has read.
    """
    manifest = read_index_manifest(folder)
    parts: dict[str, list[IndexedDocument]] = {}
    for _ in range(_MAX_READ_ATTEMPTS):
        try:
            for name in reversed(manifest.parts):  # the last is the likeliest to be replaced
                if name not in parts:
                    parts[name] = _read_part(folder / name, len(manifest.probe))
            return manifest, {name: parts[name] for name in manifest.parts}
        except FileNotFoundError:
            manifest = read_index_manifest(folder)
    raise _damage_error(folder / name, "is missing")


def _read_part(file: Path, dimensions: int) -> list[IndexedDocument]:
    try:
        content = file.read_bytes()
    except FileNotFoundError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):
        if _part_name(content) == file.name:
            documents = msgspec.msgpack.decode(content, type=list[IndexedDocument])
            chunks = (chunk for document in documents for chunk in document.chunks)
            if all(len(chunk.vector) == dimensions and len(chunk.terms) == 4 * len(chunk.counts) for chunk in chunks):
                return documents
    raise _damage_error(file, "is damaged")


def _part_name(content: bytes) -> str:
    return f"part-{short_hash(content).hex()}.msgpack"


def _damage_error(file: Path, cause: str) -> InputError:
    return InputError(f"{file} {cause}; copy the whole index again, or delete its folder and run `trilemma index`")


# Writing


@contextlib.contextmanager
def open_index_writer(folder: Path, log: Callable[[str], None]) -> Iterator["IndexWriter"]:
    """Opens or creates an index for writing. A second writer waits for the first, whose lock ends with its process."""
    with _reporting_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        names = {file.name for file in folder.iterdir()}
        has_other_files = any(not name.startswith(".") and name != "lost+found" for name in names)
        if MANIFEST_FILE not in names and has_other_files:
            raise InputError(f"{folder} holds other files and no index; give --out a new or an empty folder")
        lock = (folder / _LOCK_FILE).open("a")
    with lock:
        with _reporting_write_errors(folder):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log(f"Waiting for another run that is writing to {folder}.")
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield IndexWriter(folder)


@dataclass(eq=False)
class _IndexPart:
    """The documents of one part. `name` is None while they differ from every saved file."""

    name: str | None = None
    documents: dict[DocumentKey, IndexedDocument] = field(default_factory=dict)
    chunk_count: int = 0


class IndexWriter:
    """An index in memory, whose changes reach the disk with `save`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.chunk_count = 0
        self.documents: dict[DocumentKey, IndexedDocument] = {}
        self.manifest: IndexManifest | None = None
        self._saved_manifest: IndexManifest | None = None
        self._parts: list[_IndexPart] = []
        self._parts_by_key: dict[DocumentKey, _IndexPart] = {}
        if (folder / MANIFEST_FILE).exists():
            self.manifest, parts = read_index(folder)
            self._saved_manifest = self.manifest
            for name, documents in parts.items():
                self._parts.append(_IndexPart(name))
                for document in documents:
                    self._add_to_part(document, self._parts[-1])

    def set_embedder(self, name: str, probe: list[float]) -> None:
        """Names the index's model. The first probe stays, so that a model cannot drift away from it in small steps."""
        if self.manifest:
            probe = self.manifest.probe
        self.manifest = IndexManifest(_FORMAT, _FORMAT_VERSION, version="", embedder=name, probe=probe, parts=[])

    def put(self, document: IndexedDocument) -> None:
        """Adds a document, or replaces the one with its key."""
        part = self._parts_by_key.get(document.key)
        if part:
            self.remove(document.key)
        else:
            part = next((part for part in self._parts if part.chunk_count < _CHUNKS_PER_PART), None)
        if self.chunk_count + len(document.chunks) > MAX_CHUNKS:
            raise InputError(f"{self.folder} is at the limit of {MAX_CHUNKS:,} chunks; index the rest elsewhere")
        if part is None:
            part = _IndexPart()
            self._parts.append(part)
        self._add_to_part(document, part)
        part.name = None

    def remove(self, key: DocumentKey) -> None:
        """Removes a document, which must be in the index."""
        part = self._parts_by_key.pop(key)
        chunk_count = len(self.documents.pop(key).chunks)
        del part.documents[key]
        part.name = None
        part.chunk_count -= chunk_count
        self.chunk_count -= chunk_count

    def save(self) -> str:
        """Writes the changed parts and then the manifest, deletes the unused parts, and returns the version."""
        assert self.manifest is not None
        self._parts = [part for part in self._parts if part.documents]
        # The version depends neither on the order of the documents nor on the parts that hold them.
        version = short_hash(b"".join(sorted(document.digest for document in self.documents.values()))).hex()
        with _reporting_write_errors(self.folder):
            names = [self._save_part(part) for part in self._parts]
            manifest = msgspec.structs.replace(self.manifest, version=version, parts=names)
            if manifest != self._saved_manifest:
                self._write_durably(MANIFEST_FILE, encode_document(manifest))
                self._saved_manifest = manifest
            for name in {file.name for file in self.folder.iterdir()} - set(names):
                if name == _DRAFT_FILE or PART_FILE.match(name):
                    (self.folder / name).unlink()
        return version

    def _save_part(self, part: _IndexPart) -> str:
        if part.name is None:
            content = msgspec.msgpack.encode(list(part.documents.values()))
            name = _part_name(content)
            self._write_durably(name, content)
            part.name = name
        return part.name

    def _add_to_part(self, document: IndexedDocument, part: _IndexPart) -> None:
        key = document.key
        self.documents[key] = document
        part.documents[key] = document
        self._parts_by_key[key] = part
        part.chunk_count += len(document.chunks)
        self.chunk_count += len(document.chunks)

    def _write_durably(self, name: str, content: bytes) -> None:
        """Syncs the file and the folder, so that after a power cut no manifest names a part that is not on disk."""
        with (self.folder / _DRAFT_FILE).open("wb") as draft:
            draft.write(content)
            draft.flush()
            os.fsync(draft.fileno())
        (self.folder / _DRAFT_FILE).replace(self.folder / name)
        folder = os.open(self.folder, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def _reporting_write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write the index {folder}: {error.strerror}; what was saved before is kept") from None
