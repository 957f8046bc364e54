"""Where blocking work runs, so that none of it holds up a token."""

import asyncio
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from trilemma.pipeline.hosts import StageError
from trilemma.pipeline.turn import Turn

if TYPE_CHECKING:
    from trilemma.pipeline.models.encoders import Embedder
    from trilemma.pipeline.models.network import Vector

T = TypeVar("T")
MOST_CALLS = 64
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_WEIGHT = 0.1
_TURNS_TO_SUBMIT = 2
_NICENESS = 5  # a third of the loop's share. With less, a thread that holds the GIL would keep the loop waiting


def _lower_priority() -> None:
    """Lets the event loop go first when cores are short. Only on Linux does a thread have its own priority."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.nice(_NICENESS)


class Pool:
    """Work that is cancelled before it starts is never done."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._threads = ThreadPoolExecutor(size, initializer=_lower_priority)
        self._open, self.usual_s = set[Future[Any]](), 0.0
        self._announced = 0

    @property
    def backlog_s(self) -> float:
        """About how long new work would wait."""
        return max(0, len(self._open) + self._announced + 1 - self._size) * self.usual_s / self._size

    @property
    def is_busy(self) -> bool:
        return bool(self._open)

    def announce(self) -> None:
        """Counts a job that is a few turns of the loop away, or a burst of requests would all see no backlog."""
        self._announced += 1
        self._withdraw(_TURNS_TO_SUBMIT)

    def _withdraw(self, turns: int) -> None:
        if turns:
            asyncio.get_running_loop().call_soon(self._withdraw, turns - 1)
        else:
            self._announced -= 1

    def run(self, work: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
        self._open.add(job := self._threads.submit(self._timed, work, *arguments))
        job.add_done_callback(self._open.discard)
        return asyncio.wrap_future(job)

    def _timed(self, work: Callable[..., T], *arguments: Any) -> T:
        began_s = time.monotonic()
        try:
            return work(*arguments)
        finally:
            self.usual_s += _WEIGHT * (time.monotonic() - began_s - self.usual_s)


# Reranking takes a hundred times as long as the rest, so it has threads of its own, and leaves a core.
QUICK, SLOW = Pool(min(8, max(2, _CORES))), Pool(min(8, max(1, _CORES - 1)))


async def vector_of(turn: Turn, embedder: "Embedder", text: str) -> "Vector":
    """Stages that ask for the same one share the work."""
    if (key := (embedder.name, text)) not in turn.vectors:
        turn.vectors[key] = QUICK.run(embedder.embed, text)
    vector: Vector = await asyncio.shield(turn.vectors[key])
    return vector


class Guest:
    """Threads for one function of the user's. If it hangs, it holds up neither another function nor the exit."""

    def __init__(self) -> None:
        self._room = threading.BoundedSemaphore(MOST_CALLS)

    def run(self, work: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
        if not self._room.acquire(blocking=False):
            raise StageError(f"{MOST_CALLS} earlier calls of it are still running")
        job = Future[T]()
        job.set_running_or_notify_cancel()
        threading.Thread(target=self._do, args=(job, partial(work, *arguments)), daemon=True).start()
        return asyncio.wrap_future(job)

    def _do(self, job: Future[T], work: Callable[[], T]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            try:
                job.set_result(work())
            except (SystemExit, StopIteration, asyncio.CancelledError) as error:  # these would stop more than the stage
                job.set_exception(StageError(f"it raised {type(error).__name__}"))
            except Exception as error:
                job.set_exception(error)
            finally:
                self._room.release()
