"""An answer that is being written, and those who wait for it. It is cancelled when the last of them leaves."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from trilemma.pipeline.cache.answers import Answer
from trilemma.pipeline.hosts import Outlet
from trilemma.pipeline.turn import Turn

Writer = Callable[[Outlet], Awaitable[tuple[bytes, Answer]]]


class Flight:
    """It keeps what was written, so that one who joins late gets it all, and a slow reader holds up nobody."""

    def __init__(self, leader: Turn, write: Writer, on_over: Callable[[], object]) -> None:
        self.story, self.began_s, self._on_over = leader.story, leader.clock(), on_over
        self.leader_stayed = True
        self._head: tuple[Mapping[str, str], bool] | None = None
        self._parts, self._waiters, self._changed = list[bytes](), 0, asyncio.Event()
        self._end: tuple[bytes, Answer] | Exception | None = None
        self._task = leader.go_on(self._run(write))

    def open(self, headers: Mapping[str, str], *, streams: bool) -> None:
        self._head = headers, streams

    def write(self, events: bytes) -> None:
        self._parts.append(events)
        self._wake()

    async def follow(self, turn: Turn) -> tuple[bytes, Answer]:
        """Writes to its client, but for the last part."""
        self._waiters += 1
        sent, is_open = 0, False
        try:
            while True:
                if self._head and not is_open and (self._parts or isinstance(self._end, tuple)):
                    is_open = True
                    for step in self.story.degraded:
                        turn.degrade(step)
                    turn.host.open(self._head[0], streams=self._head[1])
                if sent < len(self._parts):
                    events, sent = b"".join(self._parts[sent:]), len(self._parts)
                    await turn.host.write(events)
                elif isinstance(self._end, Exception):
                    raise self._end
                elif self._end:
                    return self._end
                else:
                    await self._changed.wait()
        finally:
            self._waiters -= 1
            self.leader_stayed &= self._end is not None or turn.story is not self.story
            if not self._waiters and self._end is None:
                self._on_over()
                self._task.cancel()

    async def _run(self, write: Writer) -> None:
        try:
            self._end = await write(self)
        except Exception as error:
            self._end = error
        self._on_over()
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()
