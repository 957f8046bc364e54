"""Has the status page made by a process of its own, so that its statistics never hold up a token."""

import asyncio
import sys
from collections.abc import Callable
from time import monotonic

import msgspec

from trilemma.gateway.observe.live import Live
from trilemma.records.manifest import Manifest

_PATIENCE_S = 60.0


class Snapshot(msgspec.Struct):
    """Each block of records comes with the time from which its own `start_s` counts."""

    live: Live
    manifest: Manifest
    blocks: list[tuple[float, bytes]]


class Pages(msgspec.Struct):
    html: bytes
    json: bytes


class Status:
    """Those who ask while a page is being made get the next one, so that no answer is older than the question."""

    def __init__(self, snapshot: Callable[[], Snapshot]) -> None:
        self._snapshot, self._turn = snapshot, asyncio.Lock()
        self._pages: Pages | None = None
        self._taken_s = 0.0

    async def pages(self) -> Pages | None:
        asked_s = monotonic()
        async with self._turn:
            if self._taken_s < asked_s:
                self._taken_s = monotonic()
                self._pages = await _made(msgspec.msgpack.encode(self._snapshot()))
        return self._pages


async def _made(snapshot: bytes) -> Pages | None:
    command = (sys.executable, "-P", "-m", "trilemma.gateway.observe.scoreboard")
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    try:
        async with asyncio.timeout(_PATIENCE_S):
            return msgspec.msgpack.decode((await process.communicate(snapshot))[0], type=Pages)
    except (TimeoutError, msgspec.DecodeError):
        return None
    finally:
        if process.returncode is None:
            process.kill()
