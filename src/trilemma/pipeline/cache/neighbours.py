"""The stored questions nearest to a new one, within one scope. The search is exact."""

import numpy as np

from trilemma.pipeline.cache.store import Entry
from trilemma.pipeline.models.network import Vector


class Neighbours:
    """The event loop changes it while threads search it, so a search checks each entry that it found."""

    def __init__(self, room: int, size: int) -> None:
        self._vectors = np.zeros((room, size), np.float32)  # rows that are never written take no memory
        self._scopes, self._made_unix = np.zeros(room, np.uint64), np.zeros(room)
        self._entries: list[Entry | None] = []
        self._rows, self._free = dict[str, int](), list[int]()

    def add(self, entry: Entry) -> None:
        if entry.vector is None or len(entry.vector) != self._vectors[0].nbytes:
            return
        if not self._free:
            self._free.append(len(self._entries))
            self._entries.append(None)
        self._rows[entry.key] = row = self._free.pop()
        self._vectors[row], self._entries[row] = vector_in(entry), entry
        self._scopes[row], self._made_unix[row] = _number_of(entry.scope), entry.made_unix

    def remove(self, entry: Entry) -> None:
        if (row := self._rows.pop(entry.key, None)) is not None:
            self._entries[row], self._scopes[row] = None, 0
            self._free.append(row)

    def nearest(self, scope: str, vector: Vector, since_unix: float, count: int) -> list[Entry]:
        used = len(self._entries)
        rows = np.flatnonzero((self._scopes[:used] == _number_of(scope)) & (self._made_unix[:used] >= since_unix))
        scores = (self._vectors[:used] @ vector)[rows] if 4 * len(rows) > used else self._vectors[rows] @ vector
        best = np.argpartition(-scores, count)[:count] if len(rows) > count else np.arange(len(rows))
        found = (self._entries[row] for row in rows[best[np.argsort(-scores[best])]].tolist())
        return [own for own in found if own and own.scope == scope and own.made_unix >= since_unix]


def vector_in(entry: Entry) -> Vector:
    return np.frombuffer(entry.vector or b"", "<f4")


def _number_of(scope: str) -> np.uint64:
    return np.uint64(int(scope[:15], 16) + 1)
