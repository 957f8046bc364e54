"""Dense search: the cosine with every visible vector, in 8 bits. It has no graph that a filter could cut apart."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trilemma.errors import needs_extra
from trilemma.pipeline.retrieval.stored import Chunk

with needs_extra("pipeline", "Retrieval"):
    import numkong

_WORTH_COPYING = 0.3  # up to this share of the rows, copying them out is quicker than reading all


def quantized(vector: NDArray[np.float32]) -> NDArray[np.int8]:
    """Only its direction is kept."""
    whole: NDArray[np.int8] = np.rint(vector * (127 / max(float(np.abs(vector).max()), 1e-12))).astype(np.int8)
    return whole


class Vectors:
    def __init__(self, chunks: Sequence[Chunk], size: int) -> None:
        self._rows = np.frombuffer(b"".join([chunk.vector for chunk in chunks]), np.int8).reshape(-1, size)
        self._scales = _scales_of(self._rows)

    def scores(self, vector: NDArray[np.float32], numbers: NDArray[np.intp]) -> NDArray[np.float64]:
        """Of these chunks. The sums are of integers, so they are the same whichever way they are taken."""
        query = quantized(vector)[None]
        if len(numbers) <= _WORTH_COPYING * len(self._rows):
            products = _products(query, self._rows.take(numbers, 0))
        else:
            products = _products(query, self._rows).take(numbers)
        cosines: NDArray[np.float64] = products * self._scales.take(numbers) * _scales_of(query)
        return cosines


def _products(query: NDArray[np.int8], rows: NDArray[np.int8]) -> NDArray[np.float64]:
    return np.asarray(numkong.cdist(query, rows, metric="dot"), np.float64).reshape(-1)


def _scales_of(rows: NDArray[np.int8]) -> NDArray[np.float64]:
    scales: NDArray[np.float64] = 1 / np.sqrt(np.maximum(np.einsum("ij,ij->i", rows, rows, dtype=np.int32), 1))
    return scales
