"""A worker thread whose calls go to a function: a plain one on threads, an async one on an event loop.

A call's clock starts when the function is entered. If other calls were running, the wait to enter it is added,
because it is they that held the loop or the interpreter. A timeout cancels an async call. A plain one cannot be
stopped: it is recorded as a timeout and left to end by itself.
"""

import asyncio
import concurrent.futures
import contextlib
import inspect
import queue
import socket
import threading
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterator
from time import perf_counter_ns as now
from typing import Any

from trilemma.load.call import Call, as_ms, note_reply
from trilemma.load.crew import Ender, Starter
from trilemma.load.function import Function
from trilemma.load.function_results import Results, is_stream
from trilemma.load.messages import Setup
from trilemma.load.worker import Worker
from trilemma.net.poller import MS
from trilemma.protocols.failures import ReplyError
from trilemma.protocols.request import ModelRequest
from trilemma.records.record import Failure
from trilemma.text import quote
from trilemma.workload.requests import PlannedRequest

MOST_THREADS = 2048


class FunctionWorker(Worker):
    longest_wait_ns = 20 * MS  # each waking takes the interpreter's lock from the function
    urgent = False

    def __init__(self, sock: socket.socket, function: Function, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(sock, portable=False)
        self.function, self.loop, self.threads = function, loop, _Threads()
        self._ended: deque[Invocation] = deque()
        self._bell, self._bell_pull = socket.socketpair()
        self._bell.setblocking(False)
        self._bell_pull.setblocking(False)
        self._poller.watch(self._bell.fileno(), self)

    @property
    def timeout_s(self) -> float:
        return self._setup.timeout_s

    @property
    def calls_open(self) -> int:
        return len(self._open)

    def run(self) -> None:
        with self._bell, self._bell_pull, contextlib.closing(self._poller), contextlib.closing(self._channel):
            try:
                super().run()
            finally:
                self.threads.close()

    def ring(self, invocation: "Invocation") -> None:
        """From any thread."""
        self._ended.append(invocation)
        with contextlib.suppress(OSError):
            self._bell_pull.send(b".")

    def read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._bell.recv(4096)
        while self._ended:
            self._ended.popleft().settle()

    def write(self) -> None:
        """The bell is only read."""

    def _payload(self, request: PlannedRequest, ask: ModelRequest) -> Callable[[], Any]:
        return self.function.bound_to(ask, request.segment, self._setup.segments[request.segment])

    def _flight(self, call: Call) -> "Invocation":
        return Invocation(self, call)


def thread_starter(function: Function, loop: asyncio.AbstractEventLoop) -> Starter:
    def start(channel: socket.socket, _: Setup) -> Ender:
        thread = threading.Thread(target=FunctionWorker(channel, function, loop).run, name="trilemma", daemon=True)
        thread.start()

        def end() -> str:
            thread.join(1.0)
            return "ended with an exception"

        return end

    return start


class Invocation:
    """The function's own thread or task writes only to the results and to `_entered_at` and `_outcome`."""

    def __init__(self, worker: FunctionWorker, call: Call) -> None:
        self._worker, self._call, self.record = worker, call, call.record
        self._results = Results(keeps_answer=call.keeps_answer)
        self.answer = ""
        self.started_at = self._handed_at = self._entered_at = 0
        self._outcome: tuple[int, Failure | None, str | None] | None = None
        self._task: asyncio.Future[None] | None = None
        self._over = self._crowded = False
        self._lock = threading.Lock()

    def attempt(self) -> None:
        worker, self._handed_at = self._worker, now()
        self.started_at, self._crowded = self._handed_at - self._call.held_ns, worker.calls_open > 1
        if worker.function.is_async:
            self._on_the_loop(self._enter)
        elif not worker.threads.run(self._run):
            self._end(now(), Failure.GENERATOR, f"no thread was left for it, of at most {MOST_THREADS:,}")

    def settle(self) -> None:
        if self._outcome is not None:
            self._end(*self._outcome)

    def check_deadlines(self, at: int) -> None:
        self.settle()
        if at - self.started_at > self._worker.timeout_s * 1e9:
            self._end(at, Failure.TIMEOUT, None)

    def cancel(self, at: int) -> None:
        self.settle()
        self._end(at, Failure.CANCELLED, None)

    def _enter(self) -> Any:
        self._entered_at = now()
        return self._call.payload()

    def _run(self) -> None:
        with self._recording_faults():
            result = self._enter()
            result = result.result() if isinstance(result, concurrent.futures.Future) else result
            if inspect.isawaitable(result) or isinstance(result, AsyncIterable):
                self._on_the_loop(lambda: result)
            else:
                self._consume(result)

    def _on_the_loop(self, begin: Callable[[], Any]) -> None:
        def start() -> None:
            if not self._over:
                self._task = asyncio.ensure_future(self._run_async(begin))

        try:
            self._worker.loop.call_soon_threadsafe(start)
        except RuntimeError as error:
            self._report(Failure.CANCELLED, str(error))

    async def _run_async(self, begin: Callable[[], Any]) -> None:
        with self._recording_faults():
            result = begin()
            while inspect.isawaitable(result):
                result = await result
            if not isinstance(result, AsyncIterable):
                self._consume(result)
                return
            async for item in result:
                self._take(item)
            self._report_stream_end()

    def _consume(self, result: Any) -> None:
        if not is_stream(result):
            ended_at = now()
            self._take(result, whole=True)
            empty = self._results.has_text and not self._results.reply.characters
            self._report(Failure.EMPTY if empty else None, "it returned no output" if empty else None, ended_at)
            return
        for item in result:
            self._take(item)
            if self._over:
                return
        self._report_stream_end()

    def _take(self, item: Any, *, whole: bool = False) -> None:
        at = now()
        with self._lock:
            if not self._over:
                self._results.take(item, at, whole=whole)
                if whole:
                    self._results.reply.forget_times()

    def _report_stream_end(self) -> None:
        self._report(*((None, None) if self._results.reply.output_times else (Failure.EMPTY, "it yielded no output")))

    @contextlib.contextmanager
    def _recording_faults(self) -> Iterator[None]:
        try:
            yield
        except ReplyError as error:
            self._report(error.kind, error.message)
        except BaseException as error:  # SystemExit and a cancellation from inside are its failures too
            self._report(Failure.RAISED, f"{type(error).__name__}: {error}")
            if isinstance(error, KeyboardInterrupt | GeneratorExit):
                raise

    def _report(self, kind: Failure | None, message: str | None, at: int | None = None) -> None:
        self._outcome = at or now(), kind, message
        self._worker.ring(self)

    def _end(self, at: int, kind: Failure | None, message: str | None) -> None:
        with self._lock:
            if self._over:
                return
            self._over = True
        worker, record, reply = self._worker, self.record, self._results.reply
        if self._task is not None and self._outcome is None:
            with contextlib.suppress(RuntimeError):
                worker.loop.call_soon_threadsafe(self._task.cancel)
        waited = (self._entered_at or at) - self._handed_at
        if self._crowded or not self._entered_at:
            record.held_ms = as_ms(self._call.held_ns + waited)
        else:
            self.started_at += waited
        ended_at, deadline = at, self.started_at + int(worker.timeout_s * 1e9)
        if kind is Failure.TIMEOUT or (kind is None and at > deadline):
            at, kind, message = min(at, deadline), Failure.TIMEOUT, f"no result within {worker.timeout_s:g} s (timeout)"
        record.error, record.error_message = kind, message and quote(message)
        record.start_s = round(max(0, self.started_at - worker.origin) / 1e9, 6)
        record.send_lag_ms = as_ms(self.started_at + self._call.held_ns - worker.origin - self._call.ready_at)
        record.e2e_ms, record.finish_reason = as_ms(at - self.started_at), None if kind else "returned"
        note_reply(record, reply, self.started_at)
        if not self._results.has_text and reply.usage.input is None and reply.usage.output is None:
            record.input_tokens = record.output_tokens = None  # it may have nothing to do with tokens
            record.tokens_estimated = False
        self.answer = reply.answer
        worker.finished(self, ended_at)


class _Threads:
    """As many as there are calls at once. Unlike an executor's, one that hangs does not hold up the exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._count = 0

    def run(self, job: Callable[[], None]) -> bool:
        if not self._idle.acquire(blocking=False):
            if self._count == MOST_THREADS:
                return False
            try:
                threading.Thread(target=self._serve, name="trilemma call", daemon=True).start()
            except RuntimeError:
                return False
            self._count += 1
        self._jobs.put(job)
        return True

    def close(self) -> None:
        for _ in range(self._count):
            self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            self._idle.release()
