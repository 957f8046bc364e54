"""Shares a cache through Valkey or Redis, as one capped stream of answers that every worker follows.

So each has all answers at hand, also for the search by meaning, and keeps those while the store is down.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable

import msgspec
from valkey.exceptions import ValkeyError

from trilemma.net.stores import client_of
from trilemma.pipeline.cache.store import Entry
from trilemma.pipeline.settings import Cache, Valkey

_VERSION, _BATCH, _MOST_UNSENT, _REST_S = 1, 200, 1000, 2.0
_decode = msgspec.msgpack.Decoder(Entry).decode


class Shared:
    def __init__(self, own: Cache, store: Valkey, name: str, take: Callable[[Entry], object]) -> None:
        self._own, self._timeout_s, self._take = own, store.timeout_s, take
        self._client, self._key = (
            client_of(store.url, store.password, store.ca),
            f"{store.prefix}:answers{_VERSION}:{name}",
        )
        self._last, self._rests_until_s, self._unsent = b"0", 0.0, list[Entry]()
        self._wake, self._next = asyncio.Event(), asyncio.Event()

    def send(self, entry: Entry) -> None:
        self._unsent = [*self._unsent[-_MOST_UNSENT:], entry]
        self._wake.set()

    async def catch_up(self) -> None:
        """With all that was shared before now. While the store is down, it does not wait."""
        if time.monotonic() >= self._rests_until_s:
            self._wake.set()
            await self._next.wait()

    async def run(self) -> None:
        try:
            while True:
                self._wake.clear()
                done, self._next = self._next, asyncio.Event()
                try:
                    await self._exchange()
                    self._rests_until_s = 0.0
                except (ValkeyError, OSError):
                    self._rests_until_s = time.monotonic() + _REST_S + 2 * self._timeout_s
                    done.set()
                    self._next.set()
                    await asyncio.sleep(_REST_S)
                    continue
                done.set()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        await self._wake.wait()
        finally:
            with contextlib.suppress(ValkeyError, OSError):
                async with asyncio.timeout(self._timeout_s):
                    await self._client.aclose()

    async def _exchange(self) -> None:
        kept_s = self._own.ttl_s + self._own.stale_s
        while True:
            batch, unsent, self._unsent = self._client.pipeline(transaction=False), self._unsent, []
            for entry in unsent:
                batch.xadd(self._key, {"entry": msgspec.msgpack.encode(entry)}, maxlen=self._own.max_entries)
            if unsent:
                batch.xtrim(self._key, minid=max(0, int((time.time() - kept_s) * 1000)), approximate=False)
                batch.expire(self._key, int(kept_s) + 1)
            batch.xread({self._key: self._last}, count=_BATCH)
            async with asyncio.timeout(self._timeout_s):
                streams = (await batch.execute())[-1]
            items = streams[0][1] if streams else []
            for self._last, fields in items:
                with contextlib.suppress(msgspec.DecodeError, KeyError, UnicodeError):
                    self._take(_decode(fields[b"entry"]))
            if len(items) < _BATCH:
                return
