"""Does long work in short slices, so that streams on the same event loop go on between them.

A thread would not do, since Python code on it holds the interpreter's lock for 5 ms at a time.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from time import perf_counter
from typing import Generic, TypeVar

T = TypeVar("T")
SLICE_S = 0.001


async def in_slices(items: Iterable[T]) -> AsyncIterator[list[T]]:
    """Draws from a lazy iterable for one slice at a time, and lets the event loop run after each."""
    drawn: list[T] = []
    deadline_s = perf_counter() + SLICE_S
    for item in items:
        drawn.append(item)
        if perf_counter() >= deadline_s:
            yield drawn
            await asyncio.sleep(0)
            drawn = []
            deadline_s = perf_counter() + SLICE_S
    if drawn:
        yield drawn


class SharedResult(Generic[T]):
    """Makes one result at a time. All who ask meanwhile share the next, so no answer is older than its question."""

    def __init__(self, make: Callable[[], Awaitable[T]]) -> None:
        self._make = make
        self._turn = asyncio.Lock()
        self._next: list[T] = []  # those who wait hold this list, and the first of them fills it

    async def get(self) -> T:
        result = self._next
        async with self._turn:
            if not result:
                self._next = []
                result.append(await self._make())
        return result[0]
