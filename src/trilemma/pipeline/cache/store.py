"""One worker's cached answers, bounded in number and size. It is told the time."""

from collections import Counter, OrderedDict
from typing import Protocol

import msgspec

from trilemma.pipeline.cache.answers import Answer

LARGEST_ENTRY = 256_000
_OVERHEAD = 600


class Entry(msgspec.Struct, kw_only=True):
    """With a `question` and its `vector` it can be found by meaning."""

    key: str
    scope: str
    tenant: str
    edition: str
    made_unix: float
    answer: Answer
    question: str | None = None
    vector: bytes | None = None
    size: int = 0


class Watcher(Protocol):
    def add(self, entry: Entry) -> None: ...

    def remove(self, entry: Entry) -> None: ...


class Store:
    """When it is full, the tenant that holds the most loses the answer that it has not used for longest."""

    def __init__(self, max_entries: int, max_size: int, kept_s: float, watcher: Watcher | None = None) -> None:
        self._max_entries, self._max_size, self._kept_s, self._watcher = max_entries, max_size, kept_s, watcher
        self._entries: dict[str, Entry] = {}
        self._by_tenant: dict[str, OrderedDict[str, None]] = {}
        self._sizes, self.size = Counter[str](), 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: str) -> Entry | None:
        return self._entries.get(key)

    def note_use(self, entry: Entry) -> None:
        if self._entries.get(entry.key) is entry:
            self._by_tenant[entry.tenant].move_to_end(entry.key)

    def put(self, entry: Entry) -> bool:
        """Whether it was kept."""
        entry.size = len(msgspec.msgpack.encode(entry)) + _OVERHEAD
        known = self._entries.get(entry.key)
        if entry.size > min(LARGEST_ENTRY, self._max_size) or (known and known.made_unix >= entry.made_unix):
            return False
        if known:
            self._remove(known)
        while (is_many := len(self) >= self._max_entries) or self.size + entry.size > self._max_size:
            tenants = self._by_tenant
            largest = max(tenants, key=lambda own: len(tenants[own]) if is_many else self._sizes[own])
            self._remove(self._entries[next(iter(tenants[largest]))])
        self._entries[entry.key] = entry
        self._by_tenant.setdefault(entry.tenant, OrderedDict())[entry.key] = None
        self._resize(entry, entry.size)
        if self._watcher and entry.vector:
            self._watcher.add(entry)
        return True

    def drop_expired(self, now_unix: float) -> None:
        while (oldest := next(iter(self._entries.values()), None)) and now_unix - oldest.made_unix > self._kept_s:
            self._remove(oldest)

    def drop_edition(self, edition: str) -> None:
        for entry in [own for own in self._entries.values() if own.edition == edition]:
            self._remove(entry)

    def _remove(self, entry: Entry) -> None:
        del self._entries[entry.key], self._by_tenant[entry.tenant][entry.key]
        self._resize(entry, -entry.size)
        if not self._by_tenant[entry.tenant]:
            del self._by_tenant[entry.tenant], self._sizes[entry.tenant]
        if self._watcher and entry.vector:
            self._watcher.remove(entry)

    def _resize(self, entry: Entry, change: int) -> None:
        self._sizes[entry.tenant] += change
        self.size += change
