"""How stages run: each with a span and a deadline, side by side or in order, with blocking work on threads.

Three rules hold throughout:

- Nothing blocks the event loop, since that would hold up every stream's tokens.
- A failure's cause may be logged, so it never quotes the user's text.
- A sensitive request is shown to no model except the assistant's `sensitive_model`.
"""

import asyncio
import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from trilemma.assistant.request import (
    AnswerParser,
    AssistantAnswer,
    BlockedError,
    ModelCall,
    ModelCallError,
    PipelineRequest,
    StageEffect,
    StageError,
    StageSpan,
    current_span,
)
from trilemma.protocols.request import Fields
from trilemma.units import format_ms

if TYPE_CHECKING:
    from trilemma.assistant.models import Embedder, Vector

T = TypeVar("T")
Redactor = Callable[[PipelineRequest, list[str]], Awaitable[list[str]]]  # applies the rules to text that a stage adds

MAX_CONCURRENT_CALLS = 64  # of one user function
_MAX_POOL_THREADS = 8
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_SMOOTHING = 0.1  # the weight of the latest job in a pool's mean time
_ITERATIONS_UNTIL_SUBMIT = 2  # of the event loop, between a request's admission and its first job
_NICENESS = 5  # a third of the loop's share. With less, a thread that holds the GIL would keep the loop waiting


# Stages


class PipelineStage(NamedTuple):
    """A stage's work, its deadline, and what happens if it fails."""

    name: str
    work: Callable[[PipelineRequest], Awaitable[None]]
    deadline_s: float
    on_failure: str | None  # "fail" fails the request; otherwise the stage is skipped
    degrades: bool = True  # whether an answer made without it counts as degraded

    async def run(self, request: PipelineRequest) -> None:
        """Runs the stage in a span. Raises only if it blocks the request, or if its failure fails the request."""
        try:
            with record_span(request, self.name):
                await run_with_deadline(self.deadline_s, self.work(request))
        except BlockedError:
            raise
        except Exception as error:
            if self.on_failure == "fail":
                if isinstance(error, ModelCallError):  # a quota or an overload, which the client should see as such
                    raise
                raise StageError(describe_failure(error), self.name) from None
            if self.degrades:
                request.mark_degraded(f"skipped-{self.name}")


class StagePaths(NamedTuple):
    """The stages before the plugins, which take max(routing, context + max(cache, guardrail)).

    Each path has its built-in stage first. Guardrails run side by side, and the stages of the other paths in order.
    """

    routing: list[PipelineStage]
    context: list[PipelineStage]
    cache: list[PipelineStage]
    guardrail: list[PipelineStage]

    async def run(self, request: PipelineRequest, *, serially: bool) -> None:
        """Returns only once the guardrails have passed. Any stage that raises cancels all the others."""
        if serially:
            await self._run_serially(request)
        else:
            await self._run_concurrently(request)
        self._record_added_latency(request, serially=serially)

    async def _run_concurrently(self, request: PipelineRequest) -> None:
        """Runs routing beside the other paths, and cancels it on a cache hit."""
        routing_task: asyncio.Task[None] | None = None

        async def route() -> None:
            nonlocal routing_task
            routing_task = asyncio.current_task()
            try:
                await run_in_order(self.routing, request)
            except asyncio.CancelledError:
                if not request.cache_hit:
                    raise

        async def look_up() -> None:
            await self._look_up_caches(request)
            if request.cache_hit and routing_task:
                routing_task.cancel()

        async def prepare() -> None:
            await run_in_order(self.context, request)
            await run_concurrently([look_up(), *(stage.run(request) for stage in self.guardrail)])

        await run_concurrently([route(), prepare()])

    async def _run_serially(self, request: PipelineRequest) -> None:
        """Runs one stage at a time, in the order that wastes the least work."""
        await run_in_order([*self.context, *self.guardrail], request)
        await self._look_up_caches(request)
        if not request.cache_hit:
            await run_in_order(self.routing, request)

    async def _look_up_caches(self, request: PipelineRequest) -> None:
        for stage in self.cache:
            if not request.cache_hit:
                await stage.run(request)

    def _record_added_latency(self, request: PipelineRequest, *, serially: bool) -> None:
        """Records by how much the wait would be shorter if routing, or the cache, took no time."""
        span_ms = {span.name: ((span.ended_s or span.began_s) - span.began_s) * 1000 for span in request.trace.spans}

        def durations_ms(stages: list[PipelineStage]) -> list[float]:
            return [span_ms.get(stage.name, 0.0) for stage in stages]

        def wait_ms(routing_ms: float, cache_ms: float) -> float:
            if serially:
                return routing_ms + cache_ms
            other_paths_ms = sum(durations_ms(self.context)) + max([cache_ms, *durations_ms(self.guardrail)])
            return other_paths_ms if request.cache_hit else max(routing_ms, other_paths_ms)

        routing_ms = sum(durations_ms(self.routing))
        cache_ms = sum(durations_ms(self.cache))
        total_ms = wait_ms(routing_ms, cache_ms)
        if self.routing:
            request.trace.effects["routing"] = StageEffect(added_ms=total_ms - wait_ms(0.0, cache_ms))
        if self.cache:
            request.trace.effects["cache"] = StageEffect(added_ms=total_ms - wait_ms(routing_ms, 0.0))


async def run_in_order(stages: Iterable[PipelineStage], request: PipelineRequest) -> None:
    """Runs stages one after another."""
    for stage in stages:
        await stage.run(request)


async def run_concurrently(coroutines: Iterable[Coroutine[Any, Any, Any]]) -> None:
    """Runs coroutines side by side. The first to raise cancels the others, and a block outranks a failure."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        blocks = [error for error in errors.exceptions if isinstance(error, BlockedError)]
        raise (blocks or errors.exceptions)[0] from None
    if any(task.cancelled() for task in tasks):  # a task group takes that for an ordinary end
        raise StageError("it cancelled itself", "of your own")


async def run_with_deadline(deadline_s: float, work: Awaitable[T]) -> T:
    """Awaits the work, and raises StageError if it misses the deadline."""
    try:
        async with asyncio.timeout(deadline_s) as limit:
            return await work
    except TimeoutError:
        if limit.expired():
            raise StageError(f"it missed its deadline of {format_ms(deadline_s * 1000)}") from None
        raise
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if task and not task.cancelling():  # the work awaited something else that was cancelled
            raise StageError("it raised CancelledError") from None
        raise


@contextlib.contextmanager
def record_span(request: PipelineRequest, name: str) -> Iterator[StageSpan]:
    """Adds a span to the request's trace, as a child of the current one."""
    span = StageSpan(name, parent=current_span.get(), began_s=request.clock())
    request.trace.spans.append(span)
    token = current_span.set(len(request.trace.spans))
    try:
        yield span
    except asyncio.CancelledError:
        span.was_cancelled = True
        raise
    except Exception as error:
        if not isinstance(error, BlockedError):
            span.failure = describe_failure(error)
        raise
    finally:
        span.ended_s = request.clock()
        current_span.reset(token)


def describe_failure(error: BaseException) -> str:
    """Returns a cause that is safe to log. A foreign exception may quote the user, so only its type and place show."""
    if isinstance(error, StageError | ModelCallError):
        return str(error)
    if isinstance(error, TimeoutError):
        return "it ran out of time"
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return f"it raised {type(error).__name__}{place}"


# A stage's own calls to models


class BufferedReply:
    """A `ReplyWriter` that holds a reply back from the client."""

    def __init__(self) -> None:
        self.headers: Mapping[str, str] = {}
        self.is_streaming = False
        self.parts: list[bytes] = []

    def open(self, headers: Mapping[str, str], *, streams: bool) -> None:
        """Keeps the reply's headers."""
        self.headers = headers
        self.is_streaming = streams

    def write(self, events: bytes) -> None:
        """Keeps the events."""
        self.parts.append(events)

    def parse_answer(self, rest: bytes) -> AssistantAnswer:
        """Returns the answer in the buffered events and the reply's last part."""
        parser = AnswerParser(streams=self.is_streaming)
        parser.read(b"".join([*self.parts, rest]))
        return parser.answer()


def model_may_see(request: PipelineRequest, model: str, sensitive_model: str | None) -> bool:
    """Returns whether the request's text may be sent to this model."""
    return not request.is_sensitive or model == sensitive_model


async def query_model(
    request: PipelineRequest, model: str, messages: list[Fields], *, purpose: str, max_tokens: int, **extra: object
) -> str:
    """Returns a model's reply to a stage's own question. Raises StageError if the reply is empty or was cut.

    The caller must have checked `model_may_see`. `extra` holds further fields of the request's body.
    """
    fields = {"messages": messages, "max_tokens": max_tokens, "temperature": 0} | extra
    reply = BufferedReply()
    result = await request.host.call(ModelCall(model, fields, purpose, is_pinned=request.is_sensitive), reply)
    answer = reply.parse_answer(result.last_part)
    text = answer.content.rpartition("</think>")[2].strip()
    if answer.finish_reason == "length" or not text:
        raise StageError(f"{model} gave no whole answer within {max_tokens} tokens")
    return text


# Threads


def _lower_thread_priority() -> None:
    """Lets the event loop go first when cores are short. Only on Linux does a thread have its own priority."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.nice(_NICENESS)


class ModelThreadPool:
    """Low-priority threads for local models and patterns. Work that is cancelled before it starts never runs."""

    def __init__(self, size: int) -> None:
        self.mean_job_s = 0.0
        self._size = size
        self._executor = ThreadPoolExecutor(size, initializer=_lower_thread_priority)
        self._unfinished: set[Future[Any]] = set()
        self._reserved = 0

    @property
    def backlog_s(self) -> float:
        """About how long new work would wait."""
        jobs_ahead = max(0, len(self._unfinished) + self._reserved + 1 - self._size)
        return jobs_ahead * self.mean_job_s / self._size

    @property
    def is_busy(self) -> bool:
        """Whether any job is waiting or running."""
        return bool(self._unfinished)

    def reserve(self) -> None:
        """Counts a job that is about to be submitted. Otherwise a burst of requests would all see no backlog."""
        self._reserved += 1
        self._release_after(_ITERATIONS_UNTIL_SUBMIT)

    def run(self, work: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
        """Submits a call, and returns a future of its result."""
        job = self._executor.submit(self._run_timed, work, *arguments)
        self._unfinished.add(job)
        job.add_done_callback(self._unfinished.discard)
        return asyncio.wrap_future(job)

    def _release_after(self, iterations: int) -> None:
        if iterations:
            asyncio.get_running_loop().call_soon(self._release_after, iterations - 1)
        else:
            self._reserved -= 1

    def _run_timed(self, work: Callable[..., T], *arguments: Any) -> T:
        start_s = time.monotonic()
        try:
            return work(*arguments)
        finally:
            self.mean_job_s += _SMOOTHING * (time.monotonic() - start_s - self.mean_job_s)


MODEL_POOL = ModelThreadPool(min(_MAX_POOL_THREADS, max(2, _CORES)))
# Reranking takes a hundred times as long as the rest, so it has its own threads, and leaves one core free.
RERANK_POOL = ModelThreadPool(min(_MAX_POOL_THREADS, max(1, _CORES - 1)))


async def embed_once(request: PipelineRequest, embedder: "Embedder", text: str) -> "Vector":
    """Embeds a text on a thread. A request's stages that need the same embedding share the work."""
    key = (embedder.name, text)
    if key not in request.embeddings:
        request.embeddings[key] = MODEL_POOL.run(embedder.embed, text)
    vector: Vector = await asyncio.shield(request.embeddings[key])
    return vector


class UserThreads:
    """Daemon threads for one user function. If it hangs, it holds up neither another function nor the exit."""

    def __init__(self) -> None:
        self._slots = threading.BoundedSemaphore(MAX_CONCURRENT_CALLS)

    def run(self, work: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
        """Starts a call on a new thread, or raises StageError if too many are still running."""
        if not self._slots.acquire(blocking=False):
            raise StageError(f"{MAX_CONCURRENT_CALLS} earlier calls of it are still running")
        job = Future[T]()
        job.set_running_or_notify_cancel()
        threading.Thread(target=self._run_job, args=(job, partial(work, *arguments)), daemon=True).start()
        return asyncio.wrap_future(job)

    def _run_job(self, job: Future[T], work: Callable[[], T]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            try:
                job.set_result(work())
            except (SystemExit, StopIteration, asyncio.CancelledError) as error:  # these would stop more than the stage
                job.set_exception(StageError(f"it raised {type(error).__name__}"))
            except Exception as error:
                job.set_exception(error)
            finally:
                self._slots.release()
