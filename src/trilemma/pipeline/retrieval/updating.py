"""One run of `trilemma index`: it brings an index in line with the files under some paths.

All that needs no embedding is done and saved first, so a withdrawn permission never waits behind slow work.
"""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from trilemma.errors import InputError
from trilemma.pipeline.models import encoders
from trilemma.pipeline.models.names import EMBEDDER
from trilemma.pipeline.retrieval import stored
from trilemma.pipeline.retrieval.chunking import pieces_of
from trilemma.pipeline.retrieval.offers import Offer, offers_of
from trilemma.pipeline.retrieval.reading.files import absolute, files_under
from trilemma.pipeline.retrieval.store import Key, Store, opened
from trilemma.pipeline.retrieval.stored import Chunk, Document, Labels, Origin
from trilemma.pipeline.retrieval.terms import packed_terms
from trilemma.pipeline.retrieval.vectors import quantized

SAVE_EVERY_S = 5.0
Say = Callable[[str], None]


class Request(NamedTuple):
    paths: Sequence[Path]
    folder: Path
    flags: Labels = Labels("", (), ())
    embedder: str | None = None
    ignored: frozenset[str] = frozenset()
    widen: bool = False


@dataclass
class Skipped:
    file: str
    line: int | None
    reason: str


@dataclass
class Outcome:
    """`documents` and `chunks` count the whole index. `embedded` counts chunks, and the others documents."""

    version: str = ""
    embedder: str = ""
    documents: int = 0
    chunks: int = 0
    added: int = 0
    changed: int = 0
    unchanged: int = 0
    removed: int = 0
    embedded: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[tuple[str, str]] = field(default_factory=list)


def update(request: Request, say: Say) -> Outcome:
    for path in request.paths:
        if not os.path.exists(path):  # noqa: PTH110, which raises nothing
            raise InputError(f"{path} does not exist; to drop what was indexed from it, give --remove")
    with opened(request.folder, say) as store:
        return _Run(request, store, say).finish()


def remove(paths: Sequence[Path], folder: Path, tenant: str, say: Say) -> Outcome:
    """Of one tenant, or else of all. It needs neither the files nor the model."""
    stored.read_manifest(folder)
    with opened(folder, say) as store:
        doomed: set[Key] = set()
        for path in paths:
            is_under = _under([path], folder)
            if not (keys := {key for key in store.documents if tenant in ("", key.tenant) and is_under(key.file)}):
                whose = f" for the tenant {tenant}" * bool(tenant)
                raise InputError(f"{folder} has nothing from {path}{whose}, so nothing was removed")
            doomed |= keys
        for key in doomed:
            store.drop(key)
        return _closed(store, Outcome(removed=len(doomed)))


class _Run:
    def __init__(self, request: Request, store: Store, say: Say) -> None:
        self._request, self._store, self._say, self._outcome = request, store, say, Outcome()
        if store.manifest:
            self._model = stored.embedder_of(store.manifest, store.folder, request.embedder)
        else:
            self._model = encoders.embedder(request.embedder or EMBEDDER)
        store.use(self._model.name, self._model.probe.tolist())
        store.save()
        self._before = dict(store.documents)

    def finish(self) -> Outcome:
        store, outcome = self._store, self._outcome
        offers, owned = self._survey()
        known, waiting = {own.origin.stamp: own for own in self._before.values()}, []
        for key in owned - offers.keys():
            store.drop(key)
            outcome.removed += 1
        for key, offer in offers.items():
            if same := known.get(offer.stamp):
                self._put(key, offer, same.title, same.chunks)
                continue
            waiting.append(key)
            if key in store.documents and store.documents[key].labels != offer.labels:
                store.drop(key)
        store.save()
        saved = time.monotonic()
        try:
            for done, key in enumerate(waiting, 1):
                self._embed(key, offers.pop(key))
                if time.monotonic() - saved >= SAVE_EVERY_S:
                    store.save()
                    saved = time.monotonic()
                    self._say(f"Saved {done:,} of {len(waiting):,} new or changed documents.")
        except InputError:
            store.save()
            raise
        return _closed(store, outcome)

    def _survey(self) -> tuple[dict[Key, Offer], set[Key]]:
        """What the paths hold now, and the stored documents that this run answers for."""
        request, home = self._request, self._store.folder.resolve()
        found = (file for path in request.paths for file in files_under(path, self._skip))
        files = {file.path.resolve(): file for file in found}.values()
        is_under, is_gone = _under(request.paths, home), cache(lambda file: not os.path.lexists(_path_of(file, home)))
        sources = {_storable(file.source) for file in files}
        near = {  # a file that is gone, and has the name of one that is here, has moved, or the index has
            key: own
            for key, own in self._before.items()
            if request.flags.tenant in ("", key.tenant) or not key.tenant
            if is_under(key.file) or (own.source in sources and is_gone(key.file))
        }
        if not request.widen:
            _check_not_wider(list(near.values()), request.flags)
        if request.flags.tenant and (shared := sum(not key.tenant for key in near)):
            fact = f"{shared:,} of these documents were for every tenant, and are now only for {request.flags.tenant}"
            self._outcome.warnings.append(("narrowed", fact))
        if gone := {key.file for key in self._before.keys() - near.keys() if is_gone(key.file)}:
            path = _path_of(min(gone), home)
            advice = f"the index still serves files that are gone ({len(gone):,}), such as {path}; --remove drops them"
            self._outcome.warnings.append(("files_gone", advice))
        offers, names = {}, {key.file: own.source for key, own in near.items()}
        for file in files:
            name = os.fsencode(os.path.relpath(absolute(file.path), home)).decode("latin-1")
            file = file._replace(source=names.get(name, _storable(file.source)))
            try:
                for offer in offers_of(file, request.flags, request.ignored, self._skip):
                    offers[Key(offer.labels.tenant, name, offer.key)] = offer
            except InputError as error:
                self._skip(file.path, str(error))
        return offers, set(near)

    def _embed(self, key: Key, offer: Offer) -> None:
        """An unreadable document loses its old version too: nobody can tell any more that it is right."""
        try:
            prose = offer.read()
            if not (pieces := list(pieces_of(prose, self._model))):
                raise InputError("it has no text")
        except InputError as error:
            self._skip(offer.file.path, str(error), offer.line)
            if key in self._store.documents:
                self._store.drop(key)
            self._outcome.removed += key in self._before
            return
        if prose.note:
            self._outcome.warnings.append(("partly_read", f"{offer.file.path}: {prose.note}"))
        old, chunks = self._before.get(key), []
        vectors = (
            {(own.heading, own.text): own.vector for own in old.chunks} if old and old.title == prose.title else {}
        )
        for piece in pieces:
            if (vector := vectors.get((piece.heading, piece.text))) is None:
                vector = quantized(self._model.embed(piece.whole, passage=True)).tobytes()
                self._outcome.embedded += 1
            chunks.append(Chunk(piece.text, piece.heading, piece.page, vector, *packed_terms(piece.whole)))
        self._put(key, offer, prose.title, tuple(chunks))

    def _put(self, key: Key, offer: Offer, title: str, chunks: tuple[Chunk, ...]) -> None:
        flags, old, outcome = self._request.flags, self._before.get(key), self._outcome
        origin = Origin(key.file, key.row, offer.stamp, bool(flags.tenant), bool(flags.groups))
        document = Document(offer.file.source, offer.row, title, offer.url, offer.labels, chunks, origin).sealed()
        if document != self._store.documents.get(key):
            self._store.put(document)
        if old is None:
            outcome.added += 1
        elif old.digest == document.digest:
            outcome.unchanged += 1
        else:
            outcome.changed += 1

    def _skip(self, path: Path, reason: str, line: int | None = None) -> None:
        reason = reason.removeprefix(str(path)).lstrip(":, ").partition("; save it as CSV")[0]
        self._outcome.skipped.append(Skipped(_storable(str(path)), line, _storable(reason)))


def _check_not_wider(documents: list[Document], flags: Labels) -> None:
    """A forgotten flag must not publish anything."""
    for own in documents:
        if own.origin.tenant_by_flag and not flags.tenant:
            given, others = f"--tenant {own.labels.tenant}", "every tenant"
        elif own.origin.groups_by_flag and not flags.groups:
            given, others = " ".join(f"--group {group}" for group in own.labels.groups), "people in no group"
        else:
            continue
        raise InputError(
            f"{own.source} is indexed with {given}, and this run would open it to {others}; "
            "give that again, or --widen if you mean it"
        )


def _under(paths: Sequence[Path], folder: Path) -> Callable[[str], bool]:
    """Whether a stored file lies under one of the paths, by its name or where links lead."""
    home, roots = folder.resolve(), {own for path in paths for own in (absolute(path), Path(os.path.realpath(path)))}

    @cache
    def is_under(file: str) -> bool:
        path = _path_of(file, home)
        return any(not roots.isdisjoint((own, *own.parents)) for own in (path, Path(os.path.realpath(path))))

    return is_under


def _path_of(file: str, home: Path) -> Path:
    """A stored name has a character for each byte, since a file's name need not be UTF-8."""
    return absolute(home / os.fsdecode(file.encode("latin-1", "replace")))


def _storable(name: str) -> str:
    return name.encode(errors="replace").decode()


def _closed(store: Store, outcome: Outcome) -> Outcome:
    assert store.manifest is not None
    outcome.version, outcome.embedder = store.save(), store.manifest.embedder
    outcome.documents, outcome.chunks = len(store.documents), store.chunks
    return outcome
