"""The command `index`: it brings an index in line with the files under some paths.

Everything that needs no embedding is done and saved first, so a withdrawn permission never waits behind slow work. A
file is only hashed, and is read if the index lacks its content. A forgotten flag never publishes anything.
"""

import hashlib
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from trilemma.assistant import documents, models
from trilemma.assistant.documents import ParsedDocument, TextSection
from trilemma.assistant.index_files import (
    MANIFEST_FILE,
    PART_FILE,
    AccessLabels,
    DocumentKey,
    DocumentOrigin,
    IndexedChunk,
    IndexedDocument,
    IndexWriter,
    format_caption,
    open_index_writer,
    read_index_manifest,
    short_hash,
)
from trilemma.assistant.models import Embedder
from trilemma.assistant.search import encode_terms, load_index_embedder, quantize
from trilemma.assistant.settings import DEFAULT_EMBEDDER, IndexSettings
from trilemma.errors import InputError
from trilemma.records.manifest import Notice
from trilemma.text import replace_surrogates

SAVE_INTERVAL_S = 5.0
Log = Callable[[str], None]


class SkippedDocument(msgspec.Struct):
    """A file, or a line of one, that could not be indexed."""

    file: str
    line: int | None
    reason: str


class IndexingResult(msgspec.Struct):
    """What `trilemma index` changed."""

    index: str  # its folder
    version: str = ""  # a hash of its content
    embedder: str = ""
    documents: int = 0  # in the whole index
    chunks: int = 0  # in the whole index
    added: int = 0  # documents
    changed: int = 0  # documents
    unchanged: int = 0  # documents
    removed: int = 0  # documents
    embedded: int = 0  # the chunks that were embedded this time
    skipped: list[SkippedDocument] = []
    warnings: list[Notice] = []
    exit_code: int = 0


def update_index(settings: IndexSettings, log: Log) -> IndexingResult:
    """Adds, changes and removes documents until the index matches the files under the settings' paths."""
    for path in settings.paths:
        if not os.path.exists(path):  # noqa: PTH110, which raises nothing
            raise InputError(f"{path} does not exist; to drop what was indexed from it, give --remove")
    with open_index_writer(settings.out, log) as writer:
        result = _IndexUpdate(settings, writer, log).run()
    if not (result.added or result.changed or result.unchanged):
        result.warnings.append(Notice("no_documents", "the paths hold no document that can be read"))
        if result.skipped or not result.removed:
            result.exit_code = InputError.exit_code
    return result


def remove_from_index(settings: IndexSettings, log: Log) -> IndexingResult:
    """Removes what came from the paths, for one tenant or else for all. It needs neither the files nor the model."""
    folder = settings.out
    tenant = settings.tenant_name
    read_index_manifest(folder)  # raises if there is no index, which opening it for writing would create
    with open_index_writer(folder, log) as writer:
        removed: set[DocumentKey] = set()
        for path in settings.paths:
            is_under_path = _build_path_filter([path], folder)
            keys = {key for key in writer.documents if tenant in ("", key.tenant) and is_under_path(key.file)}
            if not keys:
                for_tenant = f" for the tenant {tenant}" if tenant else ""
                raise InputError(f"{folder} has nothing from {path}{for_tenant}, so nothing was removed")
            removed |= keys
        for key in removed:
            writer.remove(key)
        return _save_and_summarize(writer, IndexingResult(str(folder), removed=len(removed)))


def _save_and_summarize(writer: IndexWriter, result: IndexingResult) -> IndexingResult:
    assert writer.manifest is not None
    result.version = writer.save()
    result.embedder = writer.manifest.embedder
    result.documents = len(writer.documents)
    result.chunks = writer.chunk_count
    return result


class SourceFile(NamedTuple):
    """A file under an indexed path."""

    path: Path
    source: str  # its name from the indexed path on, which readers see
    format: str


class _PendingDocument(NamedTuple):
    """A document that the paths hold. It has been hashed, and `read` parses it."""

    file: SourceFile
    labels: AccessLabels
    stamp: bytes
    read: Callable[[], ParsedDocument]
    # These are for a row of JSON Lines.
    line: int | None = None
    row_key: str = ""
    row_id: str = ""
    url: str = ""


class _IndexUpdate:
    """One run of `index` over an open index."""

    def __init__(self, settings: IndexSettings, writer: IndexWriter, log: Log) -> None:
        self._settings = settings
        self._writer = writer
        self._log = log
        self._result = IndexingResult(str(settings.out))
        self._folder = writer.folder.resolve()
        self._ignored_fields = frozenset(name.strip().lower() for name in settings.ignore_field)
        self._flag_labels = AccessLabels(
            tenant=settings.tenant_name,
            groups=tuple(sorted(set(settings.group))),
            metadata=tuple(sorted(set(settings.metadata))),
        )
        if writer.manifest:
            self._embedder = load_index_embedder(writer.manifest, writer.folder, settings.embedder)
        else:
            self._embedder = models.load_embedder(settings.embedder or DEFAULT_EMBEDDER)
        writer.set_embedder(self._embedder.name, self._embedder.stored_probe)
        writer.save()
        self._previous = dict(writer.documents)

    def run(self) -> IndexingResult:
        """Saves the removals and the changed permissions, and then embeds what is new."""
        files: dict[Path, SourceFile] = {}
        for path in self._settings.paths:
            files.update((file.path.resolve(), file) for file in find_files(path, self._skip))
        in_scope = self._find_documents_in_scope(list(files.values()))
        pending = self._hash_files(list(files.values()), in_scope)
        for key in in_scope.keys() - pending.keys():
            self._writer.remove(key)
            self._result.removed += 1
        new_keys = self._update_without_embedding(pending)
        self._writer.save()
        try:
            self._embed_all(new_keys, pending)
        except InputError:
            self._writer.save()
            raise
        return _save_and_summarize(self._writer, self._result)

    def _find_documents_in_scope(self, files: list[SourceFile]) -> dict[DocumentKey, IndexedDocument]:
        """Returns the stored documents that this run replaces or removes, and warns of those that it cannot."""
        tenant = self._flag_labels.tenant
        sources = {replace_surrogates(file.source) for file in files}
        is_under_paths = _build_path_filter(self._settings.paths, self._folder)

        @cache
        def is_gone(stored_name: str) -> bool:
            return not os.path.lexists(_decode_file_name(stored_name, self._folder))

        in_scope = {}
        for key, document in self._previous.items():
            if tenant and key.tenant not in ("", tenant):
                continue
            # A file that is gone, and has the name of one that is here, has moved, or else the index has.
            if is_under_paths(key.file) or (document.source in sources and is_gone(key.file)):
                in_scope[key] = document
        if not self._settings.widen:
            for document in in_scope.values():
                _refuse_wider_access(document, self._flag_labels)

        public_count = sum(1 for key in in_scope if not key.tenant)
        if tenant and public_count:
            message = f"{public_count:,} of these documents were for every tenant, and are now only for {tenant}"
            self._result.warnings.append(Notice("narrowed", message))
        if gone := {key.file for key in self._previous.keys() - in_scope.keys() if is_gone(key.file)}:
            path = _decode_file_name(min(gone), self._folder)
            message = f"the index still serves files that are gone ({len(gone):,}), such as {path}; --remove drops them"
            self._result.warnings.append(Notice("files_gone", message))
        return in_scope

    def _hash_files(
        self, files: list[SourceFile], in_scope: dict[DocumentKey, IndexedDocument]
    ) -> dict[DocumentKey, _PendingDocument]:
        """Returns the documents in the files. A file that is indexed already keeps the name that readers know."""
        known_sources = {key.file: document.source for key, document in in_scope.items()}
        pending = {}
        for file in files:
            name = _encode_file_name(file.path, self._folder)
            file = file._replace(source=known_sources.get(name, replace_surrogates(file.source)))
            try:
                for document in self._hash_rows(file) if file.format == "rows" else [self._hash_whole_file(file)]:
                    pending[DocumentKey(document.labels.tenant, name, document.row_key)] = document
            except InputError as error:
                self._skip(file.path, str(error))
        return pending

    def _hash_whole_file(self, file: SourceFile) -> _PendingDocument:
        stamp = _stamp_file(file, self._ignored_fields)
        return _PendingDocument(file, self._flag_labels, stamp, partial(_read_file, file, self._ignored_fields, stamp))

    def _hash_rows(self, file: SourceFile) -> list[_PendingDocument]:
        rows_by_key: dict[tuple[str, str], list[_PendingDocument]] = {}
        for line_number, line in documents.read_row_lines(file.path):
            try:
                row = documents.parse_row(line, self._flag_labels, self._ignored_fields)
            except InputError as error:
                self._skip(file.path, str(error), line_number)
                continue
            # Without an id a row is known by what it holds, so that a row added above it changes nothing.
            row_key = f"id:{row.id}" if row.id else short_hash(msgspec.msgpack.encode(row)).hex()
            document = _PendingDocument(
                file=file,
                labels=row.labels,
                stamp=short_hash(msgspec.msgpack.encode((row.title, row.text))),
                read=partial(ParsedDocument, row.title, [TextSection(row.text)]),
                line=line_number,
                row_key=row_key,
                row_id=row.id,
                url=row.url,
            )
            rows_by_key.setdefault((row.labels.tenant, row_key), []).append(document)
        unique = []
        for copies in rows_by_key.values():
            if len({(copy.stamp, copy.labels, copy.url) for copy in copies}) == 1:
                unique.append(copies[0])
                continue
            for copy in copies:  # any of them may be the one that limits access
                reason = f"{len(copies)} rows that differ have the id {copy.row_id}; give each its own"
                self._skip(file.path, reason, copy.line)
        return unique

    def _update_without_embedding(self, pending: dict[DocumentKey, _PendingDocument]) -> list[DocumentKey]:
        """Stores the documents whose content the index has, and returns the keys of the rest.

        If one of the rest has new permissions, its old version is removed at once.
        """
        by_stamp = {document.origin.stamp: document for document in self._previous.values()}
        new_keys = []
        for key, document in pending.items():
            if same_content := by_stamp.get(document.stamp):
                self._store(key, document, same_content.title, same_content.chunks)
                continue
            new_keys.append(key)
            stored = self._writer.documents.get(key)
            if stored and stored.labels != document.labels:
                self._writer.remove(key)
        return new_keys

    def _embed_all(self, keys: list[DocumentKey], pending: dict[DocumentKey, _PendingDocument]) -> None:
        saved_s = time.monotonic()
        for done, key in enumerate(keys, 1):
            self._embed_document(key, pending.pop(key))
            if time.monotonic() - saved_s >= SAVE_INTERVAL_S:
                self._writer.save()
                saved_s = time.monotonic()
                self._log(f"Saved {done:,} of {len(keys):,} new or changed documents.")

    def _embed_document(self, key: DocumentKey, document: _PendingDocument) -> None:
        """Reads, splits and embeds a document. An unreadable one loses its old version too, which may be wrong."""
        previous = self._previous.get(key)
        try:
            parsed = document.read()
            texts = list(split_into_chunks(parsed, self._embedder))
            if not texts:
                raise InputError("it has no text")
        except InputError as error:
            self._skip(document.file.path, str(error), document.line)
            if key in self._writer.documents:
                self._writer.remove(key)
            if previous:
                self._result.removed += 1
            return
        if parsed.note:
            self._result.warnings.append(Notice("partly_read", f"{document.file.path}: {parsed.note}"))

        known_vectors = {}
        if previous and previous.title == parsed.title:
            known_vectors = {(chunk.heading, chunk.text): chunk.vector for chunk in previous.chunks}
        chunks = []
        for chunk in texts:
            vector = known_vectors.get((chunk.heading, chunk.text))
            if vector is None:
                vector = quantize(self._embedder.embed(chunk.with_caption, passage=True)).tobytes()
                self._result.embedded += 1
            terms, counts = encode_terms(chunk.with_caption)
            chunks.append(IndexedChunk(chunk.text, chunk.heading, chunk.page, vector, terms, counts))
        self._store(key, document, parsed.title, tuple(chunks))

    def _store(self, key: DocumentKey, pending: _PendingDocument, title: str, chunks: tuple[IndexedChunk, ...]) -> None:
        origin = DocumentOrigin(
            file=key.file,
            key=key.row,
            stamp=pending.stamp,
            tenant_by_flag=bool(self._flag_labels.tenant),
            groups_by_flag=bool(self._flag_labels.groups),
        )
        document = IndexedDocument(
            source=pending.file.source,
            row=pending.row_id,
            title=title,
            url=pending.url,
            labels=pending.labels,
            chunks=chunks,
            origin=origin,
        ).with_digest()
        if document != self._writer.documents.get(key):
            self._writer.put(document)
        previous = self._previous.get(key)
        if previous is None:
            self._result.added += 1
        elif previous.digest == document.digest:
            self._result.unchanged += 1
        else:
            self._result.changed += 1

    def _skip(self, path: Path, reason: str, line: int | None = None) -> None:
        reason = reason.removeprefix(str(path)).lstrip(":, ").partition("; save it as CSV")[0]
        self._result.skipped.append(SkippedDocument(replace_surrogates(str(path)), line, replace_surrogates(reason)))


def _refuse_wider_access(document: IndexedDocument, flag_labels: AccessLabels) -> None:
    """Raises InputError if the run lacks a `--tenant` or a `--group` that the document was indexed with."""
    if document.origin.tenant_by_flag and not flag_labels.tenant:
        flags = f"--tenant {document.labels.tenant}"
        audience = "every tenant"
    elif document.origin.groups_by_flag and not flag_labels.groups:
        flags = " ".join(f"--group {group}" for group in document.labels.groups)
        audience = "people in no group"
    else:
        return
    raise InputError(
        f"{document.source} is indexed with {flags}, and this run would open it to {audience}; "
        "give that again, or --widen if you mean it"
    )


# Files

_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".rst"), "text"),
    **dict.fromkeys((".md", ".markdown", ".mdx"), "markdown"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    **dict.fromkeys((".jsonl", ".ndjson"), "rows"),
    ".pdf": "pdf",
}
_READERS = {"text": documents.read_plain_text, "html": documents.read_html, "pdf": documents.read_pdf}
MAX_FILE_BYTES = 100 * 10**6
MAX_FOLDER_DEPTH = 32


def find_files(root: Path, skip: Callable[[Path, str], None]) -> Iterator[SourceFile]:
    """Yields the files under a path, in the order of their names. Hidden files and indexes are passed over silently."""
    real_root = root.resolve()

    def is_unsafe_link(path: Path) -> bool:
        return path.is_symlink() and (path.is_dir() or not _real_path(path).is_relative_to(real_root))

    def visit(path: Path, source: str, depth: int) -> Iterator[SourceFile]:
        try:
            if depth and is_unsafe_link(path):
                skip(path, "it is a link to a folder, or out of the indexed path; name it as a PATH to index it")
            elif path.is_dir() and depth >= MAX_FOLDER_DEPTH:
                skip(path, f"it is more than {MAX_FOLDER_DEPTH} folders deep")
            elif path.is_dir():
                for name in _list_folder(path):
                    yield from visit(path / name, f"{source}/{name}".lstrip("/"), depth + 1)
            elif (file_format := _detect_format(path)) is None:
                skip(path, "it is not named as text, Markdown, HTML, PDF or JSON Lines")
            elif path.is_file():
                yield SourceFile(path, source, file_format)
            else:
                skip(path, "it is not a file")
        except OSError as error:
            skip(path, f"it cannot be read: {error.strerror}")

    return visit(root, _absolute_path(root).name, 0)


def _list_folder(folder: Path) -> list[str]:
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    is_index = MANIFEST_FILE in names and all(name == MANIFEST_FILE or PART_FILE.match(name) for name in names)
    return [] if is_index else names


def _detect_format(path: Path) -> str | None:
    """Returns the format that a file's name gives it. Every format except PDF may be gzipped."""
    name = path.name.lower()
    if name.endswith(".pdf.gz"):
        return None
    return _FORMATS.get(Path(name.removesuffix(".gz")).suffix)


def _stamp_file(file: SourceFile, ignored_fields: frozenset[str]) -> bytes:
    """Returns a hash of everything that a file's title and chunks are made of."""
    try:
        if file.path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"it passes the limit of {MAX_FILE_BYTES // 10**6} MB; split it")
        with file.path.open("rb") as source:
            content = hashlib.file_digest(source, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from None
    fields = sorted(ignored_fields) if file.format == "markdown" else []
    return short_hash(ascii((content, file.path.name, fields)).encode())


def _read_file(file: SourceFile, ignored_fields: frozenset[str], stamp: bytes) -> ParsedDocument:
    if file.format == "markdown":
        parsed = documents.read_markdown(file.path, ignored_fields)
    else:
        parsed = _READERS[file.format](file.path)
    if _stamp_file(file, ignored_fields) != stamp:
        raise InputError("it changed during this run; run it again")
    file_title = documents.clean_title(Path(file.path.name.removesuffix(".gz")).stem)
    return parsed._replace(title=parsed.title or file_title)


def _build_path_filter(paths: Sequence[Path], folder: Path) -> Callable[[str], bool]:
    """Returns a test of whether a stored file lies under one of the paths, by its name or by where links lead."""
    real_folder = folder.resolve()
    roots = {*map(_absolute_path, paths), *map(_real_path, paths)}

    @cache
    def is_under_paths(stored_name: str) -> bool:
        path = _decode_file_name(stored_name, real_folder)
        return any(not roots.isdisjoint((variant, *variant.parents)) for variant in (path, _real_path(path)))

    return is_under_paths


def _encode_file_name(path: Path, folder: Path) -> str:
    """Returns a path relative to the index, with one character for each byte, since a name need not be UTF-8."""
    return os.fsencode(os.path.relpath(_absolute_path(path), folder)).decode("latin-1")


def _decode_file_name(stored_name: str, folder: Path) -> Path:
    return _absolute_path(folder / os.fsdecode(stored_name.encode("latin-1", "replace")))


def _absolute_path(path: Path) -> Path:
    """Keeps links, so that `current/docs` is the same path when `current` leads to a new release."""
    return Path(os.path.normpath(path.absolute()))


def _real_path(path: Path) -> Path:
    """Follows links. Unlike `Path.resolve`, it does not raise on a loop."""
    return Path(os.path.realpath(path))


# Chunking

_MAX_CHUNK_TOKENS = 256  # also where the embedder reads more, since the reranker and the prompt pay for each
_RESERVED_TOKENS = 8  # for the model's special tokens and its prompt
_MAX_CHARACTERS_PER_TOKEN = 16  # a tokenizer counts a long unknown word as one token
_BOUNDARIES = (  # from the best place to cut to the worst
    re.compile(r"\n[ \t]*\n\s*"),
    re.compile(r"[.!?][\"')\]]?\s+(?![a-z\s])|[\u3002\uff01\uff1f]|\n(?=[ \t]*(?:[-*+|]|\d+\.) )"),
    re.compile(r"\n"),
    re.compile(r"\s+"),
)


class ChunkText(NamedTuple):
    """A chunk before it is embedded."""

    text: str
    heading: str
    page: int | None
    with_caption: str  # what is embedded and matched


def split_into_chunks(document: ParsedDocument, embedder: Embedder) -> Iterator[ChunkText]:
    """Cuts each section into chunks that the embedder reads whole, together with their title and heading."""
    count_tokens = embedder.model.count_tokens
    max_tokens = min(embedder.model.max_tokens, _MAX_CHUNK_TOKENS) - _RESERVED_TOKENS
    for section in document.sections:
        caption = format_caption(document.title, section.heading)
        while count_tokens(caption) > max_tokens // 3:
            caption = caption[: len(caption) * 9 // 10]
        budget = max_tokens - count_tokens(caption)
        parts = list(_split_to_fit(section.text.strip(), budget, count_tokens))
        for text in filter(None, map(str.strip, _pack_evenly(parts, budget))):
            yield ChunkText(text, section.heading, section.page, f"{caption}\n{text}".lstrip())


def _split_to_fit(
    text: str, budget: int, count_tokens: Callable[[str], int], level: int = 0
) -> Iterator[tuple[str, int]]:
    """Yields parts of the text that fit the budget, each with its tokens. Joined, they are the text."""
    if len(text) <= budget * _MAX_CHARACTERS_PER_TOKEN:
        tokens = count_tokens(text)
        if tokens <= budget:
            yield text, max(tokens, len(text) // _MAX_CHARACTERS_PER_TOKEN)
            return
    ends = (
        [match.end() for match in _BOUNDARIES[level].finditer(text)] if level < len(_BOUNDARIES) else [len(text) // 2]
    )
    for start, end in zip([0, *ends], [*ends, len(text)], strict=True):
        if end > start:
            yield from _split_to_fit(text[start:end], budget, count_tokens, level + 1)


def _pack_evenly(parts: list[tuple[str, int]], budget: int) -> Iterator[str]:
    """Joins parts into chunks of about the same size, since a small last chunk says too little to be found."""
    tokens_left = sum(tokens for _, tokens in parts)  # the current chunk's included
    texts: list[str] = []
    size = 0
    for text, tokens in parts:
        chunks_left = math.ceil(tokens_left / budget)
        even_size = tokens_left / max(chunks_left, 1)
        rest_fits_in_fewer = math.ceil((tokens_left - size) / budget) < chunks_left
        is_full_enough = size + tokens / 2 > even_size and rest_fits_in_fewer
        if texts and (size + tokens > budget or is_full_enough):
            yield "".join(texts)
            tokens_left -= size
            texts = []
            size = 0
        texts.append(text)
        size += tokens
    yield "".join(texts)
