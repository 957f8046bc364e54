"""Hybrid search over a snapshot of an index. What a reader gets depends on no document that they may not see."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trilemma.pipeline.retrieval import stored
from trilemma.pipeline.retrieval.access import Access
from trilemma.pipeline.retrieval.keywords import Keywords
from trilemma.pipeline.retrieval.passages import Passage, Reader
from trilemma.pipeline.retrieval.vectors import Vectors

Scores = NDArray[np.float64]
DENSE_SHARE = 0.6  # of the fused score. From 0.5 to 0.8 it matters little: see docs/retrieval.md
_POOL, _LONGEST_QUESTION = 100, 4000
_WORTH_A_THREAD = 10_000  # visible chunks; with fewer, handing over the dense search costs as much as it saves
_helpers = ThreadPoolExecutor(2, "dense-search")


def version_of(folder: Path) -> str:
    """A hash of all that a search can return. Reading it costs one small file."""
    return stored.read_manifest(folder).version


class Index:
    """It is wholly in memory and never changes, so any number of threads may search it."""

    def __init__(self, folder: Path) -> None:
        manifest, parts = stored.read_parts(folder)
        self.version, self.embedder = manifest.version, stored.embedder_of(manifest, folder)
        # In the order of their hashes, so that ties fall the same way in every index of this version.
        self._documents = sorted((own for part in parts.values() for own in part), key=lambda own: own.digest)
        chunks = [chunk for document in self._documents for chunk in document.chunks]
        sizes = np.array([len(document.chunks) for document in self._documents], np.intp)
        self._owners, self._firsts = np.repeat(np.arange(len(sizes)), sizes), np.cumsum(sizes) - sizes
        self._access = Access([document.labels for document in self._documents])
        self._vectors, self._keywords = Vectors(chunks, len(manifest.probe)), Keywords(chunks)

    def __len__(self) -> int:
        return len(self._owners)

    def search(
        self, question: str, vector: NDArray[np.float32], reader: Reader, count: int, dense_share: float = DENSE_SHARE
    ) -> list[Passage]:
        """The best first, and each text once. `vector` is `embedder.embed(question)`."""
        visible = self._access.visible(reader).take(self._owners)
        numbers = np.flatnonzero(visible)
        if not len(numbers) or count < 1:
            return []
        beside = _helpers.submit(self._vectors.scores, vector, numbers) if len(numbers) >= _WORTH_A_THREAD else None
        sparse = self._keywords.scores(question[:_LONGEST_QUESTION], visible).take(numbers)
        # If the helpers are busy with other searches, this one does not wait for them.
        dense = beside.result() if beside and not beside.cancel() else self._vectors.scores(vector, numbers)
        fused = dense_share * _scaled(dense) + (1 - dense_share) * _scaled(sparse)
        found: dict[tuple[str, str, str], Passage] = {}
        for place in _best(fused, max(_POOL, 4 * count)):
            passage = self._passage(int(numbers[place]), float(fused[place]))
            found.setdefault((passage.title, passage.heading, passage.text), passage)
            if len(found) == count:
                break
        return list(found.values())

    def _passage(self, number: int, score: float) -> Passage:
        owner = self._owners[number]
        document, place = self._documents[owner], number - int(self._firsts[owner])
        chunk, name = document.chunks[place], f"{document.digest.hex()[:16]}-{place}"
        return Passage(
            name,
            document.source,
            document.title,
            chunk.text,
            score,
            chunk.heading,
            document.url,
            chunk.page,
            document.row,
        )


def _scaled(scores: Scores) -> Scores:
    low, high = scores.min(), scores.max()
    return (scores - float(low)) / max(float(high - low), 1e-9)


def _best(scores: Scores, count: int) -> NDArray[np.intp]:
    least = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    places = np.flatnonzero(scores >= least)
    return places[np.argsort(-scores[places], kind="stable")][:count]
