"""Searches an index: dense vectors and BM25, fused, and then reranked by a cross-encoder.

What a principal gets depends on no document that they may not see. The search filters before it ranks, and takes
BM25's statistics from the visible chunks alone. With the whole index's statistics, one tenant's documents would move
another's results, and so show through them. The dense search is exact, since a filter would cut a graph index apart.
"""

import asyncio
import contextlib
import math
import threading
import time
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from trilemma.assistant import models
from trilemma.assistant.execution import MODEL_POOL, RERANK_POOL, embed_once, record_span
from trilemma.assistant.index_files import (
    AccessLabels,
    IndexedChunk,
    IndexManifest,
    format_caption,
    read_index,
    read_index_manifest,
)
from trilemma.assistant.models import Embedder, TextClassifier, Vector
from trilemma.assistant.request import PipelineRequest, PluginResult, Principal, StageEffect, StageError
from trilemma.assistant.settings import DEFAULT_RERANK_DEPTH, IndexSettings, PluginSettings
from trilemma.errors import InputError, needs_extra
from trilemma.policy.overload import DegradationStep
from trilemma.records.table import Floats, Mask
from trilemma.text import printable
from trilemma.workload.requests import estimate_tokens

with needs_extra("pipeline", "Retrieval"):
    import numkong
    import Stemmer

DENSE_SHARE = 0.6  # of the fused score. From 0.5 to 0.8 it matters little
_MIN_CANDIDATES = 100  # from which duplicates are removed
_MAX_QUESTION_LENGTH = 4000
_MAX_LABEL_PART_LENGTH = 200
_MIN_CHUNKS_FOR_THREAD = 10_000  # with fewer visible ones, handing over the dense search costs as much as it saves
_dense_search_threads = ThreadPoolExecutor(2, "dense-search")


class RetrievedPassage(NamedTuple):
    """A chunk that a search found. `source` is a file, named from the indexed path on, and `row` is an id in it.

    A score orders the passages of one search. It does not tell whether any of them answers the question.
    """

    id: str
    source: str
    title: str
    text: str
    score: float
    heading: str = ""
    url: str = ""
    page: int | None = None
    row: str = ""

    @property
    def label(self) -> str:
        """One printable line for a list of sources."""
        name = format_caption(self.title[:_MAX_LABEL_PART_LENGTH], self.heading[:_MAX_LABEL_PART_LENGTH])
        place = self.source
        if self.url:
            place = self.url
        elif self.row:
            place += f", id {self.row}"
        if self.page:
            place += f", page {self.page}"
        return printable(f"{name} ({place})" if name else place)


class SearchResult(NamedTuple):
    """What `index --search` found, and the version of the index."""

    version: str
    passages: list[RetrievedPassage]


def search_index(settings: IndexSettings) -> SearchResult:
    """Runs `index --search`, as a reader with the settings' tenant, groups and metadata."""
    assert settings.search is not None
    index = SearchIndex(Path(settings.out))
    metadata_filter: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for key, value in settings.metadata:
        metadata_filter[key] += (value,)
    principal = Principal(settings.tenant_name, frozenset(settings.group), metadata_filter)
    depth = DEFAULT_RERANK_DEPTH
    vector = index.embedder.embed(settings.search)
    passages = index.search(settings.search, vector, principal, max(settings.passages, depth))
    if settings.reranker is not None:
        model = models.load_classifier(settings.reranker)
        passages[:depth], _ = rerank(model, settings.search, passages[:depth], is_late=lambda: False)
    return SearchResult(index.version, passages[: settings.passages])


class SearchIndex:
    """A snapshot of an index. It is wholly in memory and never changes, so any number of threads may search it."""

    def __init__(self, folder: Path) -> None:
        manifest, parts = read_index(folder)
        self.version = manifest.version
        self.embedder = load_index_embedder(manifest, folder)
        # In the order of their hashes, so that ties fall the same way in every index of this version.
        documents = (document for part in parts.values() for document in part)
        self._documents = sorted(documents, key=lambda document: document.digest)
        chunks = [chunk for document in self._documents for chunk in document.chunks]
        sizes = np.array([len(document.chunks) for document in self._documents], np.intp)
        self._chunk_documents = np.repeat(np.arange(len(sizes)), sizes)
        self._first_chunks = np.cumsum(sizes) - sizes
        self._access = _AccessFilter([document.labels for document in self._documents])
        self._dense = _DenseIndex(chunks, len(manifest.probe))
        self._bm25 = _Bm25Index(chunks)

    def __len__(self) -> int:
        return len(self._chunk_documents)

    def search(
        self, question: str, vector: Vector, principal: Principal, count: int, dense_share: float = DENSE_SHARE
    ) -> list[RetrievedPassage]:
        """Returns up to `count` different passages, the best first. `vector` is `embedder.embed(question)`."""
        is_visible = self._access.visible_documents(principal).take(self._chunk_documents)
        visible = np.flatnonzero(is_visible)
        if not len(visible) or count < 1:
            return []
        dense_job = None
        if len(visible) >= _MIN_CHUNKS_FOR_THREAD:
            dense_job = _dense_search_threads.submit(self._dense.scores, vector, visible)
        bm25 = self._bm25.scores(question[:_MAX_QUESTION_LENGTH], is_visible).take(visible)
        # If the threads are busy with other searches, this one does not wait for them.
        dense = dense_job.result() if dense_job and not dense_job.cancel() else self._dense.scores(vector, visible)
        fused = dense_share * _min_max_scale(dense) + (1 - dense_share) * _min_max_scale(bm25)
        passages: dict[tuple[str, str, str], RetrievedPassage] = {}
        for position in _top_positions(fused, max(_MIN_CANDIDATES, 4 * count)):
            passage = self._build_passage(int(visible[position]), float(fused[position]))
            passages.setdefault((passage.title, passage.heading, passage.text), passage)
            if len(passages) == count:
                break
        return list(passages.values())

    def _build_passage(self, chunk_number: int, score: float) -> RetrievedPassage:
        document_number = self._chunk_documents[chunk_number]
        document = self._documents[document_number]
        position = chunk_number - int(self._first_chunks[document_number])
        chunk = document.chunks[position]
        return RetrievedPassage(
            id=f"{document.digest.hex()[:16]}-{position}",
            source=document.source,
            title=document.title,
            text=chunk.text,
            score=score,
            heading=chunk.heading,
            url=document.url,
            page=chunk.page,
            row=document.row,
        )


def load_index_embedder(manifest: IndexManifest, folder: Path, name: str | None = None) -> Embedder:
    """Loads the model that made an index's vectors. `name` says where that model is, if it has moved."""
    model = models.load_embedder(name or manifest.embedder)
    if not model.matches_probe(manifest.probe):
        raise InputError(
            f"{model.name} is not the model that made the vectors in {folder}, which was named {manifest.embedder}; "
            "to change the embedder, run `trilemma index` with a new folder as --out"
        )
    return model


def _min_max_scale(scores: Floats) -> Floats:
    low = scores.min()
    return (scores - float(low)) / max(float(scores.max() - low), 1e-9)


def _top_positions(scores: Floats, count: int) -> NDArray[np.intp]:
    """Returns the positions of the highest scores, from the highest down. Ties keep their order."""
    threshold = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    positions = np.flatnonzero(scores >= threshold)
    return positions[np.argsort(-scores[positions], kind="stable")][:count]


# Permissions

_EVERY_TENANT = ""
_EVERY_GROUP = None


class _AccessFilter:
    """Finds the documents that a principal may see, and that match their filter."""

    def __init__(self, documents: Sequence[AccessLabels]) -> None:
        self._tenants = _DocumentsByLabel([[labels.tenant] for labels in documents])
        self._groups = _DocumentsByLabel([labels.groups or [_EVERY_GROUP] for labels in documents])
        self._metadata = _DocumentsByLabel([labels.metadata for labels in documents])

    def visible_documents(self, principal: Principal) -> Mask:
        """Returns a flag for each document."""
        mask = self._tenants.with_any({_EVERY_TENANT, principal.tenant})
        mask &= self._groups.with_any({_EVERY_GROUP, *principal.groups})
        for key, values in principal.metadata_filter.items():
            mask &= self._metadata.with_any((key, value) for value in values)
        return mask


class _DocumentsByLabel:
    """An inverted index from each label to the documents that have it."""

    def __init__(self, documents: Sequence[Iterable[Hashable]]) -> None:
        numbers_by_label = defaultdict(list)
        for number, labels in enumerate(documents):
            for label in labels:
                numbers_by_label[label].append(number)
        self._numbers_by_label = {label: np.array(numbers, np.intp) for label, numbers in numbers_by_label.items()}
        self._document_count = len(documents)

    def with_any(self, labels: Iterable[Hashable]) -> Mask:
        """Returns whether each document has any of these labels."""
        mask = np.zeros(self._document_count, np.bool_)
        for label in labels:
            if label in self._numbers_by_label:
                mask[self._numbers_by_label[label]] = True
        return mask


# Dense search

_MAX_COPIED_SHARE = 0.3  # up to this share of the rows, copying them out is quicker than reading all


def quantize(vector: Vector) -> NDArray[np.int8]:
    """Scales a vector to 8 bits, which keeps only its direction."""
    scale = 127 / max(float(np.abs(vector).max()), 1e-12)
    quantized: NDArray[np.int8] = np.rint(vector * scale).astype(np.int8)
    return quantized


class _DenseIndex:
    """The 8-bit vectors of all chunks."""

    def __init__(self, chunks: Sequence[IndexedChunk], dimensions: int) -> None:
        self._rows = np.frombuffer(b"".join([chunk.vector for chunk in chunks]), np.int8).reshape(-1, dimensions)
        self._inverse_norms = _inverse_norms(self._rows)

    def scores(self, vector: Vector, chunk_numbers: NDArray[np.intp]) -> Floats:
        """Returns the cosine with each of these chunks. The sums are of integers, so both ways give the same result."""
        query = quantize(vector)[None]
        if len(chunk_numbers) <= _MAX_COPIED_SHARE * len(self._rows):
            products = _dot_products(query, self._rows.take(chunk_numbers, 0))
        else:
            products = _dot_products(query, self._rows).take(chunk_numbers)
        cosines: Floats = products * self._inverse_norms.take(chunk_numbers) * _inverse_norms(query)
        return cosines


def _dot_products(query: NDArray[np.int8], rows: NDArray[np.int8]) -> Floats:
    return np.asarray(numkong.cdist(query, rows, metric="dot"), np.float64).reshape(-1)


def _inverse_norms(rows: NDArray[np.int8]) -> Floats:
    inverse_norms: Floats = 1 / np.sqrt(np.maximum(np.einsum("ij,ij->i", rows, rows, dtype=np.int32), 1))
    return inverse_norms


# BM25. An index stores the hashes of terms, so a change to how terms are made needs a new format version.

_K1 = 1.2  # as in Lucene
_B = 0.75
_MAX_QUERY_TERMS = 64
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"(?V1)([{_UNSPACED}]+)|([[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+)")
_IGNORED = regex.compile(r"[\u0300-\u036f\u00ad]|(?<=\w)['\u2019]s\b")  # accents, soft hyphens and possessives
_STOP_WORDS = frozenset(
    regex.findall(
        r"\w+",
        "a an and are as at be been but by can did do does for from had has have how i if in into is it its me my no "
        "not of on or such that the their then there these they this to was we were what when where which who why "
        "will with you your",
    )
)
_thread_local = threading.local()  # a stemmer is not thread-safe


def count_terms(text: str) -> Counter[int]:
    """Counts a text's terms by their hash: English stems, and pairs of characters in scripts without spaces."""
    if not hasattr(_thread_local, "stemmer"):
        _thread_local.stemmer = Stemmer.Stemmer("english")
    matches = _WORD.findall(_IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold()))
    terms = _thread_local.stemmer.stemWords([word for _, word in matches if word and word not in _STOP_WORDS])
    runs = (unicodedata.normalize("NFC", run) for run, _ in matches if run)
    terms += [run[start : start + 2] for run in runs for start in range(max(len(run) - 1, 1))]
    return Counter(zlib.crc32(term.encode()) for term in terms)


def encode_terms(text: str) -> tuple[bytes, bytes]:
    """Returns a text's terms and their counts as a chunk stores them."""
    terms = count_terms(text)
    return np.array(list(terms), "<u4").tobytes(), bytes(min(count, 255) for count in terms.values())


class _Bm25Index:
    """An inverted index, as sorted postings. A posting is one number: 32 bits of term, 24 of chunk and 8 of count."""

    def __init__(self, chunks: Sequence[IndexedChunk]) -> None:
        counts = np.frombuffer(b"".join([chunk.counts for chunk in chunks]), np.uint8)
        sizes = np.array([len(chunk.counts) for chunk in chunks], np.intp)
        numbers = np.repeat(np.arange(len(chunks), dtype=np.uint32), sizes)
        self._lengths = np.bincount(numbers, counts, len(chunks))
        self._postings = np.frombuffer(b"".join([chunk.terms for chunk in chunks]), "<u4").astype(np.uint64)
        self._postings <<= 32
        self._postings |= numbers << 8 | counts
        self._postings.sort()

    def scores(self, question: str, is_visible: Mask) -> Floats:
        """Returns a score for each chunk, which is 0 for those that are not visible."""
        scores = np.zeros(len(is_visible))
        visible_count = int(np.count_nonzero(is_visible))
        mean_length = float(self._lengths @ is_visible) / visible_count
        for term in list(count_terms(question))[:_MAX_QUERY_TERMS]:
            first, last = self._postings.searchsorted(np.array([term << 32, term << 32 | 0xFFFFFFFF], np.uint64))
            postings = self._postings[first:last].astype(np.uint32)
            if visible_count < len(is_visible):
                postings = postings.compress(is_visible.take(postings >> 8))
            if len(postings):
                chunks = (postings >> 8).astype(np.intp)
                counts = postings & 255
                idf = math.log(1 + (visible_count - len(chunks) + 0.5) / (len(chunks) + 0.5))
                saturation = self._lengths.take(chunks) * (_K1 * _B / mean_length) + _K1 * (1 - _B)
                scores[chunks] += idf * counts / (counts + saturation)
        return scores


# Reranking

_RERANK_MAX_TOKENS = 256  # of the question and the passage together
_LOGIT_WEIGHT = 0.05  # in the fused score. The logits alone order passages no better than the fusion does


def rerank(
    model: TextClassifier, question: str, passages: Sequence[RetrievedPassage], is_late: Callable[[], bool]
) -> tuple[list[RetrievedPassage], int]:
    """Scores passages with a cross-encoder until time is up. Returns all passages, and how many were scored.

    The scored ones come first, in their new order. The others follow in the order that they had.
    """
    logits: list[float] = []
    for passage in passages:
        if is_late():
            break
        text = f"{format_caption(passage.title, passage.heading)}\n{passage.text}"
        row = model.logits(question, text, _RERANK_MAX_TOKENS)
        logits.append(float(row[-1] - row[0] if len(row) > 1 else row[0]))
    min_logit = min(logits, default=0.0)  # so that no score falls below that of a passage that was not scored
    scored = [
        passage._replace(score=passage.score + _LOGIT_WEIGHT * (logit - min_logit))
        for passage, logit in zip(passages, logits, strict=False)
    ]
    scored.sort(key=lambda passage: -passage.score)
    return [*scored, *passages[len(scored) :]], len(scored)


# The plugin

_POLL_INTERVAL_S = 0.5
_PAUSE_PER_LOAD_TIME = 2  # while an index is being written, loading it takes a third of the time at most
_RERANK_GRACE_S = 0.15  # for the passage that is being scored when the budget ends


class RetrievalPlugin:
    """An assistant's plugin that searches the latest version of an index, and reranks within a time budget."""

    def __init__(self, name: str, settings: PluginSettings) -> None:
        assert settings.index is not None
        self._name = name
        self._settings = settings
        self._folder = Path(settings.index)
        self._index: SearchIndex | None = SearchIndex(self._folder)
        self._reranker = models.load_classifier(settings.reranker) if settings.rerank else None
        self._failure = ""

    @property
    def index_version(self) -> str:
        """The version of the index that is being served."""
        return self._index.version if self._index else "unreadable"

    async def run(self) -> None:
        """Reloads the index when it changes. An unreadable one is not served from memory: a permission may be gone."""
        while True:
            start_s = time.monotonic()
            try:
                manifest = await asyncio.to_thread(read_index_manifest, self._folder)
                if manifest.version != self.index_version:
                    self._index = await asyncio.to_thread(SearchIndex, self._folder)
            except InputError as error:
                self._index = None
                self._failure = str(error)
            await asyncio.sleep(max(_POLL_INTERVAL_S, _PAUSE_PER_LOAD_TIME * (time.monotonic() - start_s)))

    async def fetch(self, request: PipelineRequest) -> list[PluginResult]:
        """Returns the best passages that the request's principal may see."""
        index = self._index
        if index is None:
            raise StageError(self._failure)
        if not request.query.strip():
            return []
        count = self._settings.passages
        depth = max(count, self._settings.rerank_depth) if self._reranker else count
        with record_span(request, "search"):
            vector = await embed_once(request, index.embedder, request.query)
            passages = await MODEL_POOL.run(index.search, request.query, vector, request.principal, depth)
        if self._reranker and len(passages) > 1:
            passages = await self._rerank(request, self._reranker, passages)
        return [
            PluginResult(self._name, passage.text, passage.label, passage.url or None, passage.source)
            for passage in passages[:count]
        ]

    async def _rerank(
        self, request: PipelineRequest, model: TextClassifier, passages: list[RetrievedPassage]
    ) -> list[RetrievedPassage]:
        """Reranks, unless the queue would make it miss its budget, since a partial reranking is partly wasted."""
        budget_s = self._settings.rerank_budget_s
        wait_s = RERANK_POOL.backlog_s
        if DegradationStep.NO_RERANKING in request.degradation_steps or (
            wait_s and wait_s + RERANK_POOL.mean_job_s > budget_s
        ):
            request.mark_degraded(DegradationStep.NO_RERANKING)
            return passages

        until_s = time.monotonic() + budget_s
        reranked = passages
        scored_count = 0
        with record_span(request, "rerank") as span, contextlib.suppress(TimeoutError):
            try:
                async with asyncio.timeout(budget_s + _RERANK_GRACE_S):
                    job = RERANK_POOL.run(rerank, model, request.query, passages, lambda: time.monotonic() > until_s)
                    reranked, scored_count = await job
            finally:
                until_s = 0.0  # so that the thread stops if the request is gone
        if scored_count < len(passages):
            request.mark_degraded("partial-reranking" if scored_count > 1 else DegradationStep.NO_RERANKING)
        effect = request.trace.effects.setdefault("reranking", StageEffect())
        effect.added_ms += (request.clock() - span.began_s) * 1000
        request.tokens_saved_by_reranking += self._prompt_tokens(passages) - self._prompt_tokens(reranked)
        return reranked

    def _prompt_tokens(self, passages: list[RetrievedPassage]) -> int:
        return sum(estimate_tokens(passage.text) for passage in passages[: self._settings.passages])
