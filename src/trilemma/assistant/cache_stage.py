"""The cache stage: the store of answers, its sharing through Valkey, and single-flight for identical requests.

A hit needs the same tenant, permissions, settings, index and request. Only the last question may match by meaning.
Only a complete, undegraded answer is stored, and a sensitive one never leaves its process.
"""

import asyncio
import contextlib
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from trilemma.assistant.execution import MODEL_POOL, embed_once
from trilemma.assistant.request import AssistantAnswer, CacheKeys, PipelineRequest, ReplyWriter, StageError, hash_json
from trilemma.assistant.settings import AssistantSettings, CacheSettings, ValkeyConnection
from trilemma.net.stores import STORE_ERRORS, ValkeyClient, ValkeyCommand
from trilemma.policy.overload import DegradationStep
from trilemma.protocols.request import plain_text
from trilemma.records.record import AssistantOutcome

if TYPE_CHECKING:
    from trilemma.assistant.models import Vector

SEMANTIC_CANDIDATES = 8  # the nearest stored questions that are compared with a new one
MAX_ENTRY_BYTES = 256_000
_ENTRY_OVERHEAD_BYTES = 600
_EXPIRY_INTERVAL_S = 5.0
_FIELDS_OUTSIDE_KEY = ("stream", "stream_options", "messages")


class CacheEntry(msgspec.Struct, kw_only=True):
    """A stored answer. With a `question` and its `vector` it can be found by meaning.

    Valkey stores it under these field names.
    """

    key: str
    scope: str
    tenant: str
    edition: str  # the version of the indexes that the answer drew on
    made_unix: float  # when the answer was written
    answer: AssistantAnswer
    question: str | None = None
    vector: bytes | None = None
    size: int = 0


class AnswerCache:
    """One assistant's cache in one worker."""

    def __init__(
        self, assistant: AssistantSettings, settings: CacheSettings, clock: Callable[[], float] = time.time
    ) -> None:
        self._assistant = assistant
        self._settings = settings
        self._unix_clock = clock
        self._semantic = _SemanticLookup(assistant, settings) if settings.semantic else None
        self.store = CacheStore(
            max_entries=settings.max_entries,
            max_bytes=settings.max_size,
            retention_s=settings.ttl_s + settings.stale_s,
            vector_index=self._semantic.vector_index if self._semantic else None,
        )
        self._replicator: CacheReplicator | None = None

    async def run(self) -> None:
        """Drops expired answers, and follows the shared ones, until it is cancelled."""
        async with asyncio.TaskGroup() as group:
            if valkey := self._assistant.valkey:
                name = hash_json([self._assistant.name, self._assistant.digest])[:16]
                self._replicator = CacheReplicator(self._settings, valkey, name, self.store.put)
                group.create_task(self._replicator.run())
            while True:
                await asyncio.sleep(_EXPIRY_INTERVAL_S)
                self.store.drop_expired(self._unix_clock())

    def get_keys(self, request: PipelineRequest) -> CacheKeys | None:
        """Returns the request's keys, or None if it bypasses the cache. A missing temperature does not count as 0."""
        limit = self._settings.max_temperature
        temperature = request.fields.get("temperature")
        if limit is not None and not (isinstance(temperature, int | float) and temperature <= limit):
            return None
        if request.cache_keys is None:
            request.cache_keys = _compute_keys(request, self._assistant.digest)
        return request.cache_keys

    async def look_up(self, request: PipelineRequest) -> None:
        """Sets the request's `cache_hit`, if there is one. Under overload it also takes stale and looser matches."""
        keys = self.get_keys(request)
        if keys is None:
            return
        if request.may_reuse:
            self.look_up_exact(request, keys)
        if request.may_reuse and self._replicator and not request.cache_hit:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._settings.deadline_s / 2):
                    await self._replicator.catch_up()
            self.look_up_exact(request, keys)
        if not request.cache_hit:
            await self._search(request, keys, loose=False)
        if not request.cache_hit and DegradationStep.CACHED_ANSWERS in request.degradation_steps:
            await self._search(request, keys, loose=True)
            if request.cache_hit:
                request.mark_degraded(DegradationStep.CACHED_ANSWERS)

    def look_up_exact(self, request: PipelineRequest, keys: CacheKeys) -> None:
        """Sets the request's `cache_hit` if this worker has a fresh answer to exactly this request."""
        entry = self.store.get(keys.exact)
        if entry and self._unix_clock() - entry.made_unix <= self._settings.ttl_s:
            self._use_entry(request, entry, AssistantOutcome.CACHED)

    def save(self, request: PipelineRequest, keys: CacheKeys, answer: AssistantAnswer) -> None:
        """Stores an answer, if it is complete and undegraded, and shares it unless it is sensitive."""
        has_output = bool(answer.content.strip() or answer.calls)
        is_complete = answer.is_complete(request.fields) and answer.is_exact and has_output
        if request.trace.degraded or not request.may_store or not is_complete:
            return
        entry = CacheEntry(
            key=keys.exact,
            scope=keys.scope,
            tenant=request.principal.tenant,
            edition=request.index_version,
            made_unix=self._unix_clock(),
            answer=answer,
        )
        if self._semantic:
            self._semantic.attach_embedding(entry, request, keys)
        if self.store.put(entry) and self._replicator and not request.is_sensitive:
            self._replicator.send(entry)

    async def _search(self, request: PipelineRequest, keys: CacheKeys, *, loose: bool) -> None:
        """Looks for the exact request, and then for a question that means the same.

        This also runs for a request that may not reuse an answer, since its embedding is needed to store the new one.
        """
        oldest_unix = self._unix_clock() - self._settings.ttl_s
        if loose:
            oldest_unix -= self._settings.stale_s
        entry = self.store.get(keys.exact)
        outcome = AssistantOutcome.CACHED
        if entry is None or entry.made_unix < oldest_unix:
            entry = await self._semantic.find(request, keys, oldest_unix, loose=loose) if self._semantic else None
            outcome = AssistantOutcome.SIMILAR
        if entry and request.may_reuse:
            self._use_entry(request, entry, outcome)

    def _use_entry(self, request: PipelineRequest, entry: CacheEntry, outcome: AssistantOutcome) -> None:
        self.store.mark_used(entry)
        request.cache_hit = entry.answer
        request.trace.outcome = outcome


def _compute_keys(request: PipelineRequest, settings_digest: str) -> CacheKeys:
    *history, last = request.fields["messages"]
    content = last.get("content")
    if isinstance(content, list) and len(content) == 1 and content[0].keys() == {"type", "text"}:
        content = plain_text(content[0])
    question = content if last["role"] == "user" and isinstance(content, str) else None
    if question is not None:
        last = last | {"content": None}
    principal = request.principal
    audience = (
        settings_digest,
        request.index_version,
        principal.tenant,
        sorted(principal.groups),
        sorted(principal.metadata_filter.items()),
        request.is_sensitive,
    )
    fields = sorted((name, value) for name, value in request.fields.items() if name not in _FIELDS_OUTSIDE_KEY)
    messages = [sorted(message.items()) for message in (*history, last)]
    scope = hash_json([audience, request.user, fields, messages])
    return CacheKeys(exact=hash_json([scope, question]), scope=scope, question=question)


class CacheStore:
    """One worker's entries, bounded in number and size. It reads no clock.

    When it is full, the tenant that holds the most loses its least recently used entry.
    """

    def __init__(
        self, max_entries: int, max_bytes: int, retention_s: float, vector_index: "QuestionVectorIndex | None" = None
    ) -> None:
        self.size = 0
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._retention_s = retention_s
        self._vector_index = vector_index
        self._entries: dict[str, CacheEntry] = {}
        self._keys_by_tenant: dict[str, OrderedDict[str, None]] = {}  # the least recently used first
        self._bytes_by_tenant: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: str) -> CacheEntry | None:
        """Returns the entry with this exact key, however old it is."""
        return self._entries.get(key)

    def mark_used(self, entry: CacheEntry) -> None:
        """Makes an entry its tenant's most recently used, if it is still stored."""
        if self._entries.get(entry.key) is entry:
            self._keys_by_tenant[entry.tenant].move_to_end(entry.key)

    def put(self, entry: CacheEntry) -> bool:
        """Stores an entry, unless it is too large or a newer one has its key. Returns whether it was stored."""
        entry.size = len(msgspec.msgpack.encode(entry)) + _ENTRY_OVERHEAD_BYTES
        if entry.size > min(MAX_ENTRY_BYTES, self._max_bytes):
            return False
        if existing := self._entries.get(entry.key):
            if existing.made_unix >= entry.made_unix:
                return False
            self._remove(existing)
        while len(self) >= self._max_entries or self.size + entry.size > self._max_bytes:
            self._evict()
        self._entries[entry.key] = entry
        self._keys_by_tenant.setdefault(entry.tenant, OrderedDict())[entry.key] = None
        self._bytes_by_tenant[entry.tenant] += entry.size
        self.size += entry.size
        if self._vector_index and entry.vector:
            self._vector_index.add(entry)
        return True

    def drop_expired(self, now_unix: float) -> None:
        """Drops entries that are past their retention, in the order in which they were stored."""
        while self._entries:
            oldest = next(iter(self._entries.values()))
            if now_unix - oldest.made_unix <= self._retention_s:
                break
            self._remove(oldest)

    def drop_index_version(self, version: str) -> None:
        """Drops every entry that drew on this version of the indexes."""
        for entry in [entry for entry in self._entries.values() if entry.edition == version]:
            self._remove(entry)

    def _evict(self) -> None:
        """Removes one entry of the tenant that uses the most of whichever limit was reached."""
        tenants = self._keys_by_tenant
        if len(self) >= self._max_entries:
            largest = max(tenants, key=lambda tenant: len(tenants[tenant]))
        else:
            largest = max(tenants, key=lambda tenant: self._bytes_by_tenant[tenant])
        self._remove(self._entries[next(iter(tenants[largest]))])

    def _remove(self, entry: CacheEntry) -> None:
        del self._entries[entry.key]
        del self._keys_by_tenant[entry.tenant][entry.key]
        self._bytes_by_tenant[entry.tenant] -= entry.size
        self.size -= entry.size
        if not self._keys_by_tenant[entry.tenant]:
            del self._keys_by_tenant[entry.tenant]
            del self._bytes_by_tenant[entry.tenant]
        if self._vector_index and entry.vector:
            self._vector_index.remove(entry)


# Search by meaning


class _SemanticLookup:
    """Finds a stored question that means the same as a new one."""

    def __init__(self, assistant: AssistantSettings, settings: CacheSettings) -> None:
        from trilemma.assistant.cache_matching import QuestionMatcher  # only this needs the optional packages

        self._max_backlog_s = min(assistant.max_backlog_s, settings.deadline_s / 2)
        if settings.calibration:
            self._matcher = QuestionMatcher(calibration=Path(settings.calibration))
        else:
            self._matcher = QuestionMatcher(assistant.embedder)
        self.vector_index = QuestionVectorIndex(settings.max_entries, self._matcher.embedder.dimensions)

    async def find(
        self, request: PipelineRequest, keys: CacheKeys, oldest_unix: float, *, loose: bool
    ) -> CacheEntry | None:
        """Returns the best entry in the request's scope. Raises StageError if the local models are too busy."""
        if keys.question is None or not self._matcher.can_match(keys.question):
            return None
        if MODEL_POOL.backlog_s > self._max_backlog_s:
            raise StageError("the local models are too busy for a search by meaning")
        vector = await embed_once(request, self._matcher.embedder, keys.question)
        return await MODEL_POOL.run(self._find_best, keys.question, keys.scope, vector, oldest_unix, loose)

    def attach_embedding(self, entry: CacheEntry, request: PipelineRequest, keys: CacheKeys) -> None:
        """Lets an entry be found by meaning, if its question's embedding is ready.

        A tool call is never reused for another question, since its arguments belong to this one.
        """
        question = keys.question or ""
        embedding = request.embeddings.get((self._matcher.embedder.name, question))
        if embedding is None or not embedding.done() or embedding.cancelled() or embedding.exception():
            return
        if not entry.answer.calls and self._matcher.can_match(question):
            entry.question = keys.question
            entry.vector = embedding.result().astype("<f4").tobytes()

    def _find_best(
        self, question: str, scope: str, vector: "Vector", oldest_unix: float, loose: bool
    ) -> CacheEntry | None:
        entries = self.vector_index.nearest(scope, vector, oldest_unix, SEMANTIC_CANDIDATES)
        candidates = [(entry.question or "", _decode_vector(entry)) for entry in entries]
        position = self._matcher.find_best(question, vector, candidates, loose=loose)
        return None if position is None else entries[position]


class QuestionVectorIndex:
    """The embeddings of the stored questions, for an exact search within one scope.

    The event loop changes it while threads search it, so a search checks each entry that it found.
    """

    def __init__(self, capacity: int, dimensions: int) -> None:
        self._vectors = np.zeros((capacity, dimensions), np.float32)  # rows that are never written take no memory
        self._scope_ids = np.zeros(capacity, np.uint64)  # 0 in a free row
        self._created_unix = np.zeros(capacity)
        self._entries: list[CacheEntry | None] = []
        self._rows_by_key: dict[str, int] = {}
        self._free_rows: list[int] = []

    def add(self, entry: CacheEntry) -> None:
        """Adds an entry, unless its vector is from an embedder of another size."""
        if entry.vector is None or len(entry.vector) != self._vectors[0].nbytes:
            return
        if not self._free_rows:
            self._free_rows.append(len(self._entries))
            self._entries.append(None)
        row = self._free_rows.pop()
        self._rows_by_key[entry.key] = row
        self._vectors[row] = _decode_vector(entry)
        self._entries[row] = entry
        self._scope_ids[row] = _scope_id(entry.scope)
        self._created_unix[row] = entry.made_unix

    def remove(self, entry: CacheEntry) -> None:
        """Frees an entry's row, if it has one."""
        row = self._rows_by_key.pop(entry.key, None)
        if row is not None:
            self._entries[row] = None
            self._scope_ids[row] = 0
            self._free_rows.append(row)

    def nearest(self, scope: str, vector: "Vector", oldest_unix: float, count: int) -> list[CacheEntry]:
        """Returns up to `count` entries of this scope that are new enough, the most similar first."""
        used = len(self._entries)
        is_eligible = (self._scope_ids[:used] == _scope_id(scope)) & (self._created_unix[:used] >= oldest_unix)
        rows = np.flatnonzero(is_eligible)
        is_worth_copying = 4 * len(rows) <= used  # else multiplying every row is quicker
        scores = self._vectors[rows] @ vector if is_worth_copying else (self._vectors[:used] @ vector)[rows]
        best = np.argpartition(-scores, count)[:count] if len(rows) > count else np.arange(len(rows))
        best_rows = rows[best[np.argsort(-scores[best])]]
        entries = (self._entries[row] for row in best_rows.tolist())
        return [entry for entry in entries if entry and entry.scope == scope and entry.made_unix >= oldest_unix]


def _decode_vector(entry: CacheEntry) -> "Vector":
    return np.frombuffer(entry.vector or b"", "<f4")


def _scope_id(scope: str) -> np.uint64:
    return np.uint64(int(scope[:15], 16) + 1)


# Sharing between workers

_STREAM_VERSION = 1
_READ_BATCH = 200
_MAX_UNSENT_ENTRIES = 1000
_POLL_INTERVAL_S = 1.0
_COOLDOWN_S = 2.0  # after the store fails
_decode_entry = msgspec.msgpack.Decoder(CacheEntry).decode


class CacheReplicator:
    """Shares a cache through Valkey or Redis, as one capped stream of entries that every worker follows.

    So each worker has all entries at hand, also for the search by meaning, and keeps them while the store is down.
    """

    def __init__(
        self, settings: CacheSettings, valkey: ValkeyConnection, name: str, on_entry: Callable[[CacheEntry], object]
    ) -> None:
        self._settings = settings
        self._timeout_s = valkey.timeout_s
        self._on_entry = on_entry
        self._store = ValkeyClient(valkey.url, valkey.password, valkey.ca, valkey.timeout_s)
        self._stream_key = f"{valkey.prefix}:answers{_STREAM_VERSION}:{name}"
        self._last_id = b"0"
        self._cooldown_until_s = 0.0
        self._unsent: list[CacheEntry] = []
        self._wake = asyncio.Event()
        self._next_sync_done = asyncio.Event()

    def send(self, entry: CacheEntry) -> None:
        """Queues an entry for the other workers. If too many are waiting, the oldest are dropped."""
        self._unsent = [*self._unsent[-_MAX_UNSENT_ENTRIES:], entry]
        self._wake.set()

    async def catch_up(self) -> None:
        """Waits for everything that was shared before this call. While the store is down, it returns at once."""
        if time.monotonic() >= self._cooldown_until_s:
            self._wake.set()
            await self._next_sync_done.wait()

    async def run(self) -> None:
        """Synchronizes with the store every second, and whenever it is woken, until it is cancelled."""
        try:
            while True:
                self._wake.clear()
                done = self._next_sync_done
                self._next_sync_done = asyncio.Event()
                try:
                    await self._synchronize()
                    self._cooldown_until_s = 0.0
                except STORE_ERRORS:
                    self._cooldown_until_s = time.monotonic() + _COOLDOWN_S + 2 * self._timeout_s
                    done.set()
                    self._next_sync_done.set()
                    await asyncio.sleep(_COOLDOWN_S)
                    continue
                done.set()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_INTERVAL_S):
                        await self._wake.wait()
        finally:
            await self._store.close()

    async def _synchronize(self) -> None:
        """Writes the unsent entries, and reads all new ones."""
        while True:
            unsent = self._unsent
            self._unsent = []
            read = ("XREAD", "COUNT", _READ_BATCH, "STREAMS", self._stream_key, self._last_id)
            *_, streams = await self._store.execute(*self._write_commands(unsent), read)
            items = streams[0][1] if streams else []
            for item_id, fields in items:
                self._last_id = item_id
                with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                    self._on_entry(_decode_entry(fields[1]))
            if len(items) < _READ_BATCH:
                return

    def _write_commands(self, entries: list[CacheEntry]) -> list[ValkeyCommand]:
        if not entries:
            return []
        retention_s = self._settings.ttl_s + self._settings.stale_s
        oldest_ms = max(0, int((time.time() - retention_s) * 1000))
        add = ("XADD", self._stream_key, "MAXLEN", "~", self._settings.max_entries, "*", "entry")
        return [
            *((*add, msgspec.msgpack.encode(entry)) for entry in entries),
            ("XTRIM", self._stream_key, "MINID", oldest_ms),
            ("EXPIRE", self._stream_key, int(retention_s) + 1),
        ]


# Identical requests in flight

Synthesizer = Callable[[ReplyWriter], Awaitable[tuple[bytes, AssistantAnswer]]]


class SingleFlight:
    """An answer that is being written, and the requests that follow it. It is cancelled when the last one leaves.

    It keeps everything that was written, so a late follower gets the whole answer, and a slow one holds up nobody.
    """

    def __init__(self, leader: PipelineRequest, synthesize: Synthesizer, on_end: Callable[[], None]) -> None:
        self.start_s = leader.clock()
        self.leader_stayed = True
        self._leader_trace = leader.trace
        self._on_end = on_end
        self._headers: Mapping[str, str] | None = None
        self._is_streaming = False
        self._parts: list[bytes] = []
        self._followers = 0
        self._changed = asyncio.Event()
        self._result: tuple[bytes, AssistantAnswer] | Exception | None = None
        self._task = leader.start_background_task(self._run(synthesize))

    def open(self, headers: Mapping[str, str], *, streams: bool) -> None:
        """Keeps the reply's headers. Followers send them with the first output."""
        self._headers = headers
        self._is_streaming = streams

    def write(self, events: bytes) -> None:
        """Keeps the events, and wakes the followers."""
        self._parts.append(events)
        self._wake()

    async def follow(self, request: PipelineRequest) -> tuple[bytes, AssistantAnswer]:
        """Writes the reply to the request's client, except for its last part, which is returned with the answer."""
        self._followers += 1
        parts_sent = 0
        is_open = False
        try:
            while True:
                if not is_open and self._headers is not None and (self._parts or isinstance(self._result, tuple)):
                    is_open = True
                    for step in self._leader_trace.degraded:
                        request.mark_degraded(step)
                    request.host.open(self._headers, streams=self._is_streaming)
                if parts_sent < len(self._parts):
                    events = b"".join(self._parts[parts_sent:])
                    parts_sent = len(self._parts)
                    await request.host.write(events)
                elif isinstance(self._result, Exception):
                    raise self._result
                elif self._result:
                    return self._result
                else:
                    await self._changed.wait()
        finally:
            self._followers -= 1
            if self._result is None and request.trace is self._leader_trace:
                self.leader_stayed = False
            if self._result is None and not self._followers:
                self._on_end()
                self._task.cancel()

    async def _run(self, synthesize: Synthesizer) -> None:
        try:
            self._result = await synthesize(self)
        except Exception as error:
            self._result = error
        self._on_end()
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()
