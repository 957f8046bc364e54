"""Runs work on a user's input in a child process, with limits on CPU time and memory.

A thread cannot be stopped, and `re` holds the GIL while it backtracks, so only a process can bound a library whose
running time the input decides. Children start at the first call and are reused. The sandbox bounds resources; it is
no security boundary, and runs only this package's own functions.
"""

import atexit
import contextlib
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_START_S = 20.0  # for a child to start and import its library on a busy machine
_WALL_TO_CPU = 5  # a child that misses its own alarm is killed after this many times its limit
_LONGEST_QUEUE_S = 5.0
_ALARM_REPEAT_S = 0.05


class LimitError(Exception):
    """The work did not finish. The text completes a sentence that begins with what was being done."""


class TimeLimitError(LimitError):
    def __str__(self) -> str:
        return f"ran for over {self.args[0]:g} s"


class Sandbox:
    """Calls block, and may come from several threads. At most `processes` of them run at once."""

    def __init__(self, processes: int, memory_bytes: int) -> None:
        self._children = [_Child(memory_bytes) for _ in range(processes)]
        self._idle = queue.LifoQueue[_Child]()
        for child in self._children:
            self._idle.put(child)
        atexit.register(self.close)

    def run(self, limit_s: float, function: Callable[..., T], *arguments: Any) -> T:
        """Returns or raises what the function does, or raises LimitError. The function must be a module's own."""
        try:
            child = self._idle.get(timeout=_LONGEST_QUEUE_S)
        except queue.Empty:
            raise LimitError(f"waited for over {_LONGEST_QUEUE_S:g} s behind other checks") from None
        try:
            result: T = child.call(limit_s, function, arguments)
            return result
        finally:
            self._idle.put(child)

    def close(self) -> None:
        for child in self._children:
            child.kill()


class _Child:
    def __init__(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, limit_s: float, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        process = self._started()
        assert process.stdin is not None and process.stdout is not None
        watchdog = threading.Timer(_START_S + _WALL_TO_CPU * limit_s, process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            process.stdin.write(pickle.dumps((limit_s, function, arguments)))
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._stop()
            raise LimitError("did not finish, since its process was stopped") from None
        except BaseException:  # after Ctrl-C, the next call would get this one's result
            self._stop()
            raise
        finally:
            watchdog.cancel()
        if isinstance(error, MemoryError):
            self._stop()
            raise LimitError(f"needed over {self._memory_bytes // 10**6:,} MB of memory")
        if error is not None:
            raise error
        return result

    def kill(self) -> None:
        if process := self._process:
            process.kill()
            process.wait()

    def _started(self) -> "subprocess.Popen[bytes]":
        if self._process and self._process.poll() is None:
            return self._process
        self._stop()
        # It has a session of its own, so that Ctrl-C reaches only the parent. It ends when its input does.
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({self._memory_bytes})"]
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            raise LimitError(f"could not start its process ({error.strerror})") from None
        return self._process

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(OSError), process:
                process.kill()


class _Alarm(BaseException):
    """Interrupts the work. It is no Exception, since libraries catch those and go on."""


def serve(memory_bytes: int) -> None:
    """Answers the parent's calls, one at a time. This is the child's main function."""
    requests = sys.stdin.buffer
    replies = sys.stdout.buffer
    sys.stdout = sys.stderr
    _limit_memory(memory_bytes)
    while True:
        try:
            limit_s, function, arguments = pickle.load(requests)
        except EOFError:
            return
        try:
            reply = pickle.dumps((_call_within(limit_s, function, arguments), None))
        except _Alarm:
            reply = pickle.dumps((None, TimeLimitError(limit_s)))
        except Exception as error:
            reply = pickle.dumps((None, error))
        replies.write(reply)
        replies.flush()


def _limit_memory(memory_bytes: int) -> None:
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))


def _call_within(limit_s: float, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Counts CPU time, so that a busy machine fails no check. Windows has only the parent's watchdog."""
    if sys.platform == "win32":
        return function(*arguments)
    is_working = True

    def interrupt(number: int, frame: object) -> None:
        if is_working:
            raise _Alarm

    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, limit_s, _ALARM_REPEAT_S)
    try:
        return function(*arguments)
    finally:
        is_working = False
        signal.setitimer(signal.ITIMER_PROF, 0)


CHECKS = Sandbox(processes=2, memory_bytes=500 * 10**6)  # for schemas, and for trying a pattern's compilation
