"""An index on disk: a manifest, and the parts that it names.

A part never changes, and the manifest is replaced in one step. So a reader needs no lock and no right to write.
"""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec

from trilemma.errors import InputError
from trilemma.records.documents import read_document

if TYPE_CHECKING:
    from trilemma.pipeline.models.encoders import Embedder

FORMAT, FORMAT_VERSION, MANIFEST = "trilemma-index", 1, "index.json"
PART = re.compile(r"^part-[0-9a-f]{32}\.msgpack\Z")
MOST_CHUNKS = 2_000_000
_TRIES = 20


class Chunk(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Its vector is int8. `terms` are little-endian uint32 hashes, and `counts` has a byte for each."""

    text: str
    heading: str
    page: int | None
    vector: bytes
    terms: bytes
    counts: bytes


class Labels(msgspec.Struct, frozen=True, gc=False):
    """No tenant means every tenant, and no groups mean everyone in it."""

    tenant: str
    groups: tuple[str, ...]
    metadata: tuple[tuple[str, str], ...]


class Origin(msgspec.Struct, frozen=True, gc=False):
    """What the next run needs. No search depends on it."""

    file: str  # from the index's folder, so that the two can move together
    key: str  # of a row in that file
    stamp: bytes  # a hash of what the title and the chunks were made of
    tenant_by_flag: bool
    groups_by_flag: bool


class Document(msgspec.Struct, frozen=True, gc=False):
    source: str
    row: str
    title: str
    url: str
    labels: Labels
    chunks: tuple[Chunk, ...]
    origin: Origin
    digest: bytes = b""

    def sealed(self) -> "Document":
        """With the hash of all that a search can see of it."""
        seen = (self.source, self.row, self.title, self.url, self.labels, self.chunks)
        return msgspec.structs.replace(self, digest=digest_of(msgspec.msgpack.encode(seen)))


class Manifest(msgspec.Struct):
    format: str
    format_version: int
    version: str
    embedder: str
    probe: list[float]
    parts: list[Annotated[str, msgspec.Meta(pattern=PART.pattern)]]


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def part_name(content: bytes) -> str:
    return f"part-{digest_of(content).hex()}.msgpack"


def version_from(documents: Iterable[Document]) -> str:
    """Whatever the order in which they came, and whichever parts hold them."""
    return digest_of(b"".join(sorted(document.digest for document in documents))).hex()


def read_manifest(folder: Path) -> Manifest:
    try:
        return read_document(folder / MANIFEST, Manifest, FORMAT, FORMAT_VERSION)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{folder} holds no index; make one with `trilemma index PATH --out {folder}`") from None


def read_parts(folder: Path) -> tuple[Manifest, dict[str, list[Document]]]:
    """If a run replaces a part meanwhile, this goes on with the newer manifest and keeps what it has read."""
    manifest, parts = read_manifest(folder), dict[str, list[Document]]()
    for _ in range(_TRIES):
        try:
            for name in reversed(manifest.parts):  # the last is the likeliest to be replaced
                if name not in parts:
                    parts[name] = _read_part(folder / name, len(manifest.probe))
            return manifest, {name: parts[name] for name in manifest.parts}
        except FileNotFoundError:
            manifest = read_manifest(folder)
    raise _damaged(folder / name, "is missing")


def embedder_of(manifest: Manifest, folder: Path, name: str | None = None) -> "Embedder":
    """`name` says where the index's model is now."""
    from trilemma.pipeline.models.encoders import embedder

    model = embedder(name or manifest.embedder)
    if not model.made(manifest.probe):
        raise InputError(
            f"{model.name} is not the model that made the vectors in {folder}, which was named {manifest.embedder}; "
            "to change the embedder, run `trilemma index` with a new folder as --out"
        )
    return model


def _read_part(file: Path, size: int) -> list[Document]:
    try:
        content = file.read_bytes()
    except FileNotFoundError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    try:
        if part_name(content) == file.name:
            documents = msgspec.msgpack.decode(content, type=list[Document])
            chunks = (chunk for document in documents for chunk in document.chunks)
            if all(len(own.vector) == size and len(own.terms) == 4 * len(own.counts) for own in chunks):
                return documents
    except (msgspec.DecodeError, UnicodeError):
        pass
    raise _damaged(file, "is damaged")


def _damaged(file: Path, cause: str) -> InputError:
    return InputError(f"{file} {cause}; copy the whole index again, or delete its folder and run `trilemma index`")
