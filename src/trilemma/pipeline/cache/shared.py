"""Shares a cache through Valkey or Redis, as one capped stream of answers that every worker follows.

So each has all answers at hand, also for the search by meaning, and keeps those while the store is down.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable

import msgspec

from trilemma.net.stores import STORE_ERRORS, Command, Store
from trilemma.pipeline.cache.store import Entry
from trilemma.pipeline.settings import Cache, Valkey

_VERSION, _BATCH, _MOST_UNSENT, _REST_S = 1, 200, 1000, 2.0
_decode = msgspec.msgpack.Decoder(Entry).decode


class Shared:
    def __init__(self, settings: Cache, valkey: Valkey, name: str, take: Callable[[Entry], object]) -> None:
        self._settings = settings
        self._timeout_s = valkey.timeout_s
        self._take = take
        self._store = Store(valkey.url, valkey.password, valkey.ca, valkey.timeout_s)
        self._key = f"{valkey.prefix}:answers{_VERSION}:{name}"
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
                except STORE_ERRORS:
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
            await self._store.close()

    async def _exchange(self) -> None:
        while True:
            unsent = self._unsent
            self._unsent = []
            read = ("XREAD", "COUNT", _BATCH, "STREAMS", self._key, self._last)
            *_, streams = await self._store.execute(*self._commands_to_add(unsent), read)
            items = streams[0][1] if streams else []
            for self._last, fields in items:
                with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                    self._take(_decode(fields[1]))
            if len(items) < _BATCH:
                return

    def _commands_to_add(self, entries: list[Entry]) -> list[Command]:
        if not entries:
            return []
        kept_s = self._settings.ttl_s + self._settings.stale_s
        add = ("XADD", self._key, "MAXLEN", "~", self._settings.max_entries, "*", "entry")
        return [
            *((*add, msgspec.msgpack.encode(entry)) for entry in entries),
            ("XTRIM", self._key, "MINID", max(0, int((time.time() - kept_s) * 1000))),
            ("EXPIRE", self._key, int(kept_s) + 1),
        ]
