"""Measures a Python function in place of a server: a plain one on threads, and an async one on an event loop.

A call's clock starts when the function is entered. If other calls were running, the wait to enter it is added, because
they are what held the event loop or the interpreter. A timeout cancels an async call. A plain call cannot be stopped,
so it is recorded as a timeout and left to end by itself.
"""

import asyncio
import concurrent.futures
import contextlib
import copy
import inspect
import json
import queue
import socket
import threading
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns
from typing import Any

from trilemma.errors import InputError
from trilemma.loadgen.messages import WorkerSetup
from trilemma.loadgen.worker import LoadWorker, PreparedCall, ns_to_ms, record_reply
from trilemma.net.poller import MS
from trilemma.protocols.apis import APIS
from trilemma.protocols.failures import ReplyError, status_to_failure
from trilemma.protocols.openai import OpenAIReply
from trilemma.protocols.reply import Reply
from trilemma.protocols.request import ModelRequest, message_parts, plain_text
from trilemma.records.record import Failure
from trilemma.text import quote
from trilemma.workload.requests import PlannedRequest

_MAX_THREADS = 2048
_MAX_TOKEN_COUNT = 2**38
_KNOWN_PARAMETERS = ("messages", "max_tokens", "model", "segment", "fields")


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Token counts, for a measured function to return or yield. Input includes cached, and output reasoning."""

    input: int | None = None
    output: int | None = None
    cached: int | None = None
    reasoning: int | None = None

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            if count is not None and not (hasattr(count, "__index__") and 0 <= count < _MAX_TOKEN_COUNT):
                raise ValueError(f"Usage: {name} must be a whole number that is not negative, not {count!r}")
        for part, total in ((self.cached, self.input), (self.reasoning, self.output)):
            if part is not None and total is not None and part > total:
                raise ValueError("Usage: input includes cached tokens, and output includes reasoning; add them in")


class MeasuredFunction:
    """A user's function, and the arguments that its signature asks for.

    A parameter with one of the names in `_KNOWN_PARAMETERS` gets that value. The first other one gets the prompt.
    """

    def __init__(self, function: Callable[..., Any], models: list[str | None]) -> None:
        self._function = function
        self._models = models  # by segment
        unwrapped = function
        while isinstance(unwrapped, partial):
            unwrapped = unwrapped.func
        self.name = getattr(unwrapped, "__qualname__", type(unwrapped).__qualname__)
        self.is_async = _is_async(unwrapped) or _is_async(type(unwrapped).__call__)

        parameters = _unbound_parameters(function)
        self._keywords = [p.name for p in parameters if p.name in _KNOWN_PARAMETERS and p.kind is not p.POSITIONAL_ONLY]
        self._names_with_default = {p.name for p in parameters if p.default is not p.empty}
        others = [p for p in parameters if p.name not in self._keywords]
        self._prompt_parameter = None
        if others and (others[0].default is inspect.Parameter.empty or others[0].name == "prompt"):
            self._prompt_parameter = others[0]
        self.takes_messages = "messages" in self._keywords
        self.takes_prompt = self._prompt_parameter is not None or self.takes_messages

        missing = [p.name for p in others[1:] if p.default is p.empty and p.kind is not p.VAR_POSITIONAL]
        if missing:
            raise InputError(
                f"{self.name} needs {missing[0]}, and only a prompt and {', '.join(_KNOWN_PARAMETERS)} can be passed; "
                "bind the rest with functools.partial"
            )

    def bind(self, request: ModelRequest, segment_number: int, segment_name: str | None) -> Callable[[], Any]:
        """Returns the function with the arguments for one request."""
        values = {
            "messages": request.messages,
            "max_tokens": request.output_tokens,
            "model": self._models[segment_number],
            "segment": segment_name,
            "fields": request.fields,
        }
        keywords = {}
        for name in self._keywords:
            if values[name] is not None or name not in self._names_with_default:
                keywords[name] = copy.deepcopy(values[name])  # the function may change what it gets

        parameter = self._prompt_parameter
        if parameter is None:
            return partial(self._function, **keywords)
        parts = message_parts(request.messages[-1]) if request.messages else []
        prompt = request.batch or "\n".join(filter(None, map(plain_text, parts)))
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            return partial(self._function, prompt, **keywords)
        return partial(self._function, **{parameter.name: prompt}, **keywords)


def _is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _unbound_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # some built-ins have no signature
        parameters = [inspect.Parameter("prompt", inspect.Parameter.POSITIONAL_ONLY)]
    bound = function.keywords if isinstance(function, partial) else {}
    return [p for p in parameters if p.name not in bound and p.kind is not p.VAR_KEYWORD]


def start_worker_thread(
    function: MeasuredFunction, loop: asyncio.AbstractEventLoop, channel: socket.socket, _: WorkerSetup
) -> Callable[[], str]:
    """Starts a worker on a thread. Returns a function that waits for its end, and names the cause of an early one."""
    thread = threading.Thread(target=FunctionWorker(channel, function, loop).run, name="trilemma", daemon=True)
    thread.start()

    def end() -> str:
        thread.join(1.0)
        return "ended with an exception"

    return end


class FunctionWorker(LoadWorker):
    """A worker whose calls go to a function. A call that ends on another thread wakes it through a socket."""

    max_wait_ns = 20 * MS  # each wake-up takes the interpreter's lock from the function
    urgent = False  # for the poller

    def __init__(self, sock: socket.socket, function: MeasuredFunction, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(sock, portable=False)
        self.function = function
        self.loop = loop
        self.threads = _CallThreads()
        self._ended_calls: deque[FunctionInvocation] = deque()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)
        self._poller.watch(self._wakeup_reader.fileno(), self)

    @property
    def timeout_s(self) -> float:
        """The time limit of a call."""
        return self._setup.timeout_s

    @property
    def calls_in_flight(self) -> int:
        """The number of calls that have not ended."""
        return len(self._in_flight)

    def run(self) -> None:
        """Runs the worker, and then closes all that it opened, since it shares its process with the user's program."""
        with (
            self._wakeup_reader,
            self._wakeup_writer,
            contextlib.closing(self._poller),
            contextlib.closing(self._channel),
            contextlib.closing(self.threads),
        ):
            super().run()

    def notify_ended(self, call: "FunctionInvocation") -> None:
        """Wakes the worker to finish a call. Any thread may call it."""
        self._ended_calls.append(call)
        with contextlib.suppress(OSError):
            self._wakeup_writer.send(b".")

    def read(self) -> None:
        """Finishes the calls that have ended. The poller calls it after a wake-up."""
        with contextlib.suppress(BlockingIOError):
            self._wakeup_reader.recv(4096)
        while self._ended_calls:
            self._ended_calls.popleft().finish_if_ended()

    def write(self) -> None:
        """Does nothing, since the poller only reads the wake-up socket."""

    def _build_payload(self, request: PlannedRequest, model_request: ModelRequest) -> Callable[[], Any]:
        return self.function.bind(model_request, request.segment, self._setup.segments[request.segment])

    def _create_call(self, prepared: PreparedCall) -> "FunctionInvocation":
        return FunctionInvocation(self, prepared)


class FunctionInvocation:
    """One call of the function.

    The thread or asyncio task that runs the function writes only to `_output`, `_entered_at` and `_outcome`. The
    worker's thread does everything else.
    """

    def __init__(self, worker: FunctionWorker, prepared: PreparedCall) -> None:
        self._worker = worker
        self._prepared = prepared
        self._output = FunctionOutput(keeps_answer=prepared.keeps_answer)
        self.record = prepared.record
        self.answer = ""
        self.started_at = 0
        self._submitted_at = 0
        self._entered_at = 0
        self._had_other_calls = False
        self._outcome: tuple[int, Failure | None, str | None] | None = None  # when and how the function ended
        self._task: asyncio.Future[None] | None = None
        self._over = False
        self._lock = threading.Lock()

    def attempt(self) -> None:
        """Submits the call to the event loop or to a thread."""
        worker = self._worker
        self._submitted_at = perf_counter_ns()
        self.started_at = self._submitted_at - self._prepared.held_ns
        self._had_other_calls = worker.calls_in_flight > 1
        if worker.function.is_async:
            self._submit_to_loop(self._enter)
        elif not worker.threads.submit(self._run_sync):
            self._finish(
                perf_counter_ns(), Failure.GENERATOR, f"no thread was left for it, of at most {_MAX_THREADS:,}"
            )

    def finish_if_ended(self) -> None:
        """Completes the record if the function has ended."""
        if self._outcome is not None:
            self._finish(*self._outcome)

    def check_deadlines(self, at: int) -> None:
        """Ends the call if it has timed out."""
        self.finish_if_ended()
        if at - self.started_at > self._worker.timeout_s * 1e9:
            self._finish(at, Failure.TIMEOUT, None)

    def cancel(self, at: int) -> None:
        """Ends the call as cancelled, unless the function has ended already."""
        self.finish_if_ended()
        self._finish(at, Failure.CANCELLED, None)

    def _enter(self) -> Any:
        self._entered_at = perf_counter_ns()
        return self._prepared.payload()

    def _run_sync(self) -> None:
        with self._catching_failures():
            result = self._enter()
            if isinstance(result, concurrent.futures.Future):
                result = result.result()
            if inspect.isawaitable(result) or isinstance(result, AsyncIterable):
                self._submit_to_loop(lambda: result)
            else:
                self._consume(result)

    def _submit_to_loop(self, begin: Callable[[], Any]) -> None:
        def start() -> None:
            if not self._over:
                self._task = asyncio.ensure_future(self._run_async(begin))

        try:
            self._worker.loop.call_soon_threadsafe(start)
        except RuntimeError as error:  # the loop is closed
            self._set_outcome(Failure.CANCELLED, str(error))

    async def _run_async(self, begin: Callable[[], Any]) -> None:
        with self._catching_failures():
            result = begin()
            while inspect.isawaitable(result):
                result = await result
            if not isinstance(result, AsyncIterable):
                self._consume(result)
                return
            async for item in result:
                self._add_item(item)
            self._end_stream()

    def _consume(self, result: Any) -> None:
        if _is_stream(result):
            for item in result:
                self._add_item(item)
                if self._over:
                    return
            self._end_stream()
            return
        ended_at = perf_counter_ns()
        self._add_item(result, returned=True)
        if self._output.has_text and not self._output.reply.characters:
            self._set_outcome(Failure.EMPTY, "it returned no output", ended_at)
        else:
            self._set_outcome(None, None, ended_at)

    def _add_item(self, item: Any, *, returned: bool = False) -> None:
        at = perf_counter_ns()
        with self._lock:
            if not self._over:
                self._output.add(item, at, returned=returned)
                if returned:
                    self._output.reply.forget_times()

    def _end_stream(self) -> None:
        if self._output.reply.output_times:
            self._set_outcome(None, None)
        else:
            self._set_outcome(Failure.EMPTY, "it yielded no output")

    @contextlib.contextmanager
    def _catching_failures(self) -> Iterator[None]:
        try:
            yield
        except ReplyError as error:
            self._set_outcome(error.kind, error.message)
        except BaseException as error:  # SystemExit and a cancellation from inside are the function's failures too
            self._set_outcome(Failure.RAISED, f"{type(error).__name__}: {error}")
            if isinstance(error, KeyboardInterrupt | GeneratorExit):
                raise

    def _set_outcome(self, failure: Failure | None, message: str | None, at: int | None = None) -> None:
        self._outcome = (at or perf_counter_ns(), failure, message)
        self._worker.notify_ended(self)

    def _finish(self, at: int, failure: Failure | None, message: str | None) -> None:
        """Completes the record and passes it to the worker. Only the first call has an effect."""
        with self._lock:
            if self._over:
                return
            self._over = True
        worker = self._worker
        if self._task is not None and self._outcome is None:
            with contextlib.suppress(RuntimeError):
                worker.loop.call_soon_threadsafe(self._task.cancel)

        waited_ns = (self._entered_at or at) - self._submitted_at
        if self._had_other_calls or not self._entered_at:
            self.record.held_ms = ns_to_ms(self._prepared.held_ns + waited_ns)
        else:
            self.started_at += waited_ns
        deadline = self.started_at + int(worker.timeout_s * 1e9)
        if failure is Failure.TIMEOUT or (failure is None and at > deadline):
            message = f"no result within {worker.timeout_s:g} s (timeout)"
            self._complete_record(min(at, deadline), Failure.TIMEOUT, message)
        else:
            self._complete_record(at, failure, message)
        self.answer = self._output.reply.answer
        worker.finished(self, at)

    def _complete_record(self, at: int, failure: Failure | None, message: str | None) -> None:
        record = self.record
        reply = self._output.reply
        start_ns = self.started_at - self._worker.origin
        record.error = failure
        record.error_message = quote(message) if message else message
        record.finish_reason = None if failure else "returned"
        record.start_s = round(max(0, start_ns) / 1e9, 6)
        record.send_lag_ms = ns_to_ms(start_ns + self._prepared.held_ns - self._prepared.ready_ns)
        record.e2e_ms = ns_to_ms(at - self.started_at)
        record_reply(record, reply, self.started_at)
        if not self._output.has_text and reply.usage.input is None and reply.usage.output is None:
            # The function may have nothing to do with tokens.
            record.input_tokens = None
            record.output_tokens = None
            record.tokens_estimated = False


def _is_stream(result: Any) -> bool:
    """Returns whether a result streams. Collections, SDK models and HTTP responses are iterable and yet complete."""
    is_complete = isinstance(result, Sized) or hasattr(result, "model_dump") or hasattr(result, "status_code")
    return isinstance(result, Iterator) or (isinstance(result, Iterable) and not is_complete)


class FunctionOutput:
    """Reads what a function returns or yields as a reply.

    Each yielded item is an output event, unless it is empty, a `Usage`, or an API's event without output.
    """

    def __init__(self, *, keeps_answer: bool) -> None:
        self.reply: Reply = OpenAIReply()
        self.reply.kept_text = [] if keeps_answer else None
        self.has_text = False
        self._api: str | None = None  # whose events it passes on, if any

    def add(self, item: Any, at: int, *, returned: bool = False) -> None:
        """Reads an item that was yielded at the time `at`, or the whole result if it was `returned`."""
        if isinstance(item, str | bytes):
            self.has_text = True
            self.reply.record_output(at, item if isinstance(item, str) else item.decode(errors="replace"))
        elif isinstance(item, Usage):
            for name, count in vars(item).items():
                if count is not None:
                    setattr(self.reply.usage, name, int(count))
        elif returned and isinstance(item, tuple) and any(isinstance(element, Usage) for element in item):
            for element in item:
                self.add(element, at, returned=True)
        elif item is not None and not self._add_api_object(item, at, returned=returned):
            self._add_other_object(item, at, returned=returned)

    def _add_api_object(self, item: Any, at: int, *, returned: bool) -> bool:
        """Reads a known API's reply or event, as a dict or an SDK's model. Returns whether the item is one."""
        if isinstance(item, dict):
            fields = item
        elif hasattr(item, "model_dump_json"):
            fields = vars(item)
        else:
            return False
        api = self._api if self._api and "type" in fields else _detect_api(fields)
        if api is None:
            return False
        if self._api is None:
            self._api = api
            if not self.has_text:
                kept = self.reply.kept_text
                self.reply = APIS[api].reply()
                self.reply.kept_text = kept
        self.has_text = True

        if isinstance(item, dict):
            text = json.dumps(item, default=str)
        else:
            text = item.model_dump_json(by_alias=True, warnings=False)
        if returned:
            self.reply.read_whole(text.encode())
        else:
            self.reply.read_event(text.encode(), at)
        return True

    def _add_other_object(self, item: Any, at: int, *, returned: bool) -> None:
        status = getattr(item, "status_code", None) if returned else None
        if isinstance(status, int):
            if status >= 400:
                raise ReplyError(status_to_failure(status), f"it returned a response with HTTP {status}")
            return
        if type(item).__name__.endswith("Manager") and (hasattr(item, "__enter__") or hasattr(item, "__aenter__")):
            raise ReplyError(Failure.MALFORMED, "it returned a context manager; enter that, and yield what it streams")
        content = getattr(item, "content", None)
        if isinstance(content, str):  # as in the messages of frameworks
            self.add(content, at)
        elif not returned:
            self.reply.output_times.append(at)
            self.reply.first_answer_at = self.reply.first_answer_at or at


def _detect_api(fields: dict[str, Any]) -> str | None:
    """Returns the API whose reply or event has these fields, if any."""
    event_type = str(fields.get("type"))
    choices = fields.get("choices")
    if list(fields) == ["error"] and fields["error"]:
        return "chat"
    if isinstance(choices, list) and not any(isinstance(choice, str) for choice in choices):
        return "chat"
    if event_type.startswith("response.") or fields.get("object") == "response":
        return "responses"
    if event_type == "message_start" or (event_type == "message" and "stop_reason" in fields):
        return "anthropic"
    if "candidates" in fields and ("usage_metadata" in fields or "usageMetadata" in fields):
        return "gemini"
    if "done" in fields and "model" in fields:
        return "ollama"
    return None


class _CallThreads:
    """As many threads as there are calls at once. Unlike an executor's, one that hangs does not hold up the exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._count = 0

    def submit(self, job: Callable[[], None]) -> bool:
        """Runs a job on an idle thread or a new one. Returns False if no thread could be had."""
        if not self._idle.acquire(blocking=False):
            if self._count == _MAX_THREADS:
                return False
            try:
                threading.Thread(target=self._run_jobs, name="trilemma call", daemon=True).start()
            except RuntimeError:
                return False
            self._count += 1
        self._jobs.put(job)
        return True

    def close(self) -> None:
        """Lets each thread end after its current job."""
        for _ in range(self._count):
            self._jobs.put(None)

    def _run_jobs(self) -> None:
        while job := self._jobs.get():
            job()
            self._idle.release()
