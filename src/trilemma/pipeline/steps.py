"""What every stage has: a span, a deadline, and a course on failure. And how stages run side by side."""

import asyncio
import contextlib
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from trilemma.pipeline.hosts import BlockedError, CallError, StageError
from trilemma.pipeline.settings import Timed
from trilemma.pipeline.story import Span
from trilemma.pipeline.turn import Turn
from trilemma.units import format_ms

open_span = ContextVar("open_span", default=0)


class Step(NamedTuple):
    name: str
    work: Callable[[Turn], Awaitable[None]]
    limits: Timed
    degrades: bool = True  # whether an answer made without it is a lesser one

    async def run(self, turn: Turn) -> bool:
        """Whether it worked."""
        try:
            with spanned(turn, self.name):
                await within(self.limits.deadline_s, self.work(turn))
        except BlockedError:
            raise
        except Exception as error:
            if self.limits.is_needed:
                if isinstance(error, CallError):  # a quota or an overload, which the client should hear of as such
                    raise
                raise StageError(cause_of(error), self.name) from None
            if self.degrades:
                turn.degrade(f"skipped-{self.name}")
            return False
        return True


@contextlib.contextmanager
def spanned(turn: Turn, name: str) -> Iterator[Span]:
    turn.story.spans.append(span := Span(name, open_span.get(), turn.clock()))
    token = open_span.set(len(turn.story.spans))
    try:
        yield span
    except asyncio.CancelledError:
        span.was_cancelled = True
        raise
    except Exception as error:
        span.failure = None if isinstance(error, BlockedError) else cause_of(error)
        raise
    finally:
        span.ended_s = turn.clock()
        open_span.reset(token)


async def within(deadline_s: float, work: Awaitable[Any]) -> Any:
    try:
        async with asyncio.timeout(deadline_s) as limit:
            return await work
    except TimeoutError:
        if limit.expired():
            raise StageError(f"it missed its deadline of {format_ms(deadline_s * 1000)}") from None
        raise
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and not task.cancelling():  # it awaited something that was cancelled
            raise StageError("it raised CancelledError") from None
        raise


def cause_of(error: BaseException) -> str:
    """Of another's exception only its type and place, since its text may quote the user."""
    if isinstance(error, StageError | CallError):
        return str(error)
    if isinstance(error, TimeoutError):
        return "it ran out of time"
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return f"it raised {type(error).__name__}{place}"


async def together(works: Iterable[Coroutine[Any, Any, Any]]) -> None:
    """The first to raise cancels the others. A block counts before a failure that came at the same moment."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in works]
    except ExceptionGroup as errors:
        raise min(errors.exceptions, key=lambda own: not isinstance(own, BlockedError)) from None
    if any(own.cancelled() for own in tasks):  # a task group takes that for an ordinary end
        raise StageError("it cancelled itself", "of your own")


async def in_turn(works: Iterable[Coroutine[Any, Any, Any]]) -> None:
    for work in works:
        await work
