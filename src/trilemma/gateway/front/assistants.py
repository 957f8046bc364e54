"""A worker's assistants. Each is built on a thread, and stays, with its cache, until its settings change."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING

from trilemma.errors import TrilemmaError
from trilemma.gateway.messages import Report, Said
from trilemma.gateway.problems import Problem, ProblemError
from trilemma.pipeline.settings import Settings
from trilemma.records.record import Failure

if TYPE_CHECKING:
    from trilemma.pipeline.assistant import Assistant

_RETRY_S, _CLOSING_S = 10.0, 5.0
_UNBUILT = Problem(503, "assistant_unavailable", "This assistant could not be loaded.", Failure.SERVER_ERROR, _RETRY_S)


class Hosted:
    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self.settings, self._say, self._users, self._is_retired = settings, say, 0, False
        self.assistant: Assistant | None = None
        self.has_tried, self.failure = asyncio.Event(), ""
        self.task = asyncio.create_task(self._run())

    @contextlib.asynccontextmanager
    async def in_use(self) -> AsyncIterator["Assistant"]:
        """After a reload a request waits for the new settings, and is never served under the old."""
        self._users += 1
        try:
            await self.has_tried.wait()
            if self.assistant is None:
                raise ProblemError(_UNBUILT)
            yield self.assistant
        finally:
            self._users -= 1
            if self._is_retired:
                self.retire()

    def retire(self) -> None:
        self._is_retired = True
        if not self._users:
            self.has_tried.set()
            self.task.cancel()

    async def _run(self) -> None:
        from trilemma.pipeline.assistant import built

        while True:
            try:
                self.assistant = await asyncio.to_thread(built, self.settings)
                self.has_tried.set()
                await self.assistant.run()
                return
            except Exception as error:
                self.assistant, self.failure = None, str(error) if isinstance(error, TrilemmaError) else repr(error)
                self.has_tried.set()
                self._say(
                    f"The assistant {self.settings.name} refuses its requests until it can be loaded: {self.failure}"
                )
                await asyncio.sleep(_RETRY_S)


class Assistants:
    def __init__(self, send: Callable[[Report], None]) -> None:
        self._send, self.hosted, self._retired = send, dict[str, Hosted](), set[asyncio.Task[None]]()

    def configure(self, settings: Mapping[str, Settings]) -> None:
        before, self.hosted = self.hosted, {}
        for name, own in settings.items():
            is_same = name in before and before[name].settings == own
            self.hosted[name] = before.pop(name) if is_same else Hosted(own, lambda text: self._send(Said(text)))
        for gone in before.values():
            self._retired.add(gone.task)
            gone.task.add_done_callback(self._retired.discard)
            gone.retire()

    async def wait_until_built(self) -> None:
        for own in list(self.hosted.values()):
            await own.has_tried.wait()

    async def close(self) -> None:
        self.configure({})
        if self._retired:
            await asyncio.wait(self._retired, timeout=_CLOSING_S)
