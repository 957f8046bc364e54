"""BM25, with statistics taken only from what the reader may see.

With the whole index's statistics, one tenant's documents would move another's results, and so show through them.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trilemma.pipeline.retrieval.stored import Chunk
from trilemma.pipeline.retrieval.terms import terms_of

_K1, _B = 1.2, 0.75  # Lucene's
_MOST_TERMS = 64


class Keywords:
    """A posting is one number: 32 bits of term, 24 of chunk and 8 of count. Sorted, they are the inverted index."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        counts = np.frombuffer(b"".join([chunk.counts for chunk in chunks]), np.uint8)
        sizes = np.array([len(chunk.counts) for chunk in chunks], np.intp)
        numbers = np.repeat(np.arange(len(chunks), dtype=np.uint32), sizes)
        self._lengths = np.bincount(numbers, counts, len(chunks))
        self._postings = np.frombuffer(b"".join([chunk.terms for chunk in chunks]), "<u4").astype(np.uint64)
        self._postings <<= 32
        self._postings |= numbers << 8 | counts
        self._postings.sort()

    def scores(self, question: str, visible: NDArray[np.bool_]) -> NDArray[np.float64]:
        """One for each chunk; 0 for those that are not visible."""
        scores, total = np.zeros(len(visible)), int(np.count_nonzero(visible))
        mean_length = float(self._lengths @ visible) / total
        for term in list(terms_of(question))[:_MOST_TERMS]:
            first, last = self._postings.searchsorted(np.array([term << 32, term << 32 | 0xFFFFFFFF], np.uint64))
            postings = self._postings[first:last].astype(np.uint32)
            if total < len(visible):
                postings = postings.compress(visible.take(postings >> 8))
            if len(postings):
                chunks, counts = (postings >> 8).astype(np.intp), postings & 255
                rarity = math.log(1 + (total - len(chunks) + 0.5) / (len(chunks) + 0.5))
                damping = self._lengths.take(chunks) * (_K1 * _B / mean_length) + _K1 * (1 - _B)
                scores[chunks] += rarity * counts / (counts + damping)
        return scores
