"""Bounds work whose running time a user's input decides: patterns, JSON schemas and Unicode normalization.

A thread cannot be stopped, and `re` holds the GIL while it backtracks, so only a child process can bound a library
that has no timeout. `Sandbox` starts its children at the first call and reuses them. It limits CPU time and memory. It
is not a security boundary, and it runs only Trilemma's own functions.
"""

import atexit
import contextlib
import importlib
import json
import pickle
import queue
import re
import signal
import subprocess
import sys
import threading
import unicodedata
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from trilemma.errors import InputError

if TYPE_CHECKING:
    import regex

T = TypeVar("T")

COMPILE_LIMIT_S = 2.0
MAX_COMPILED_BYTES = 20 * 10**6  # each counted repeat is written out, at about 100 bytes a character
_SCHEMA_READ_LIMIT_S = 10.0
_SCHEMA_LIBRARIES = ("jsonschema", "referencing")

_CHILD_START_S = 20.0  # for a child to start and import its library on a busy machine
_WALL_TO_CPU_RATIO = 5  # a child that misses its own alarm is killed after this many times its limit
_MAX_QUEUE_WAIT_S = 5.0
_ALARM_REPEAT_S = 0.05

_NORMALIZATION_STEP = 256
_MAX_CLUSTER_LENGTH = 32  # Unicode's stream-safe format allows 30 marks in a row
_HANGUL_JAMO = range(0x1160, 0x1200)  # vowels and finals, which join the letter before them


class SandboxLimitError(Exception):
    """The work did not finish. The message completes a sentence that begins with what was being done."""


class SandboxTimeoutError(SandboxLimitError):
    """The work used up its CPU time. Its one argument is the limit in seconds."""

    def __str__(self) -> str:
        return f"ran for over {self.args[0]:g} s"


class Sandbox:
    """A pool of child processes with limits on CPU time and memory.

    Calls block, and may come from several threads. At most `processes` of them run at once.
    """

    def __init__(self, processes: int, memory_bytes: int) -> None:
        self._children = [_SandboxChild(memory_bytes) for _ in range(processes)]
        self._idle = queue.LifoQueue[_SandboxChild]()
        for child in self._children:
            self._idle.put(child)
        atexit.register(self.close)

    def run(self, limit_s: float, function: Callable[..., T], *arguments: Any, imports: tuple[str, ...] = ()) -> T:
        """Calls a module-level function in a child, and returns or raises what it does, or raises SandboxLimitError.

        The child loads the modules in `imports` before the time limit starts.
        """
        try:
            child = self._idle.get(timeout=_MAX_QUEUE_WAIT_S)
        except queue.Empty:
            raise SandboxLimitError(f"waited for over {_MAX_QUEUE_WAIT_S:g} s behind other checks") from None
        try:
            result: T = child.call(limit_s, function, arguments, imports)
            return result
        finally:
            self._idle.put(child)

    def close(self) -> None:
        """Kills every child."""
        for child in self._children:
            child.kill()


class _SandboxChild:
    """One child process, which is started on demand and replaced after it dies."""

    def __init__(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self._process: subprocess.Popen[bytes] | None = None

    def call(
        self, limit_s: float, function: Callable[..., Any], arguments: tuple[Any, ...], imports: tuple[str, ...]
    ) -> Any:
        """Sends one call to the child and waits for its result."""
        process = self._ensure_running()
        assert process.stdin is not None and process.stdout is not None
        watchdog = threading.Timer(_CHILD_START_S + _WALL_TO_CPU_RATIO * limit_s, process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            process.stdin.write(pickle.dumps((limit_s, function, arguments, imports)))
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._stop()
            raise SandboxLimitError("did not finish, since its process was stopped") from None
        except BaseException:  # after Ctrl-C, the next call would get this one's result
            self._stop()
            raise
        finally:
            watchdog.cancel()
        if isinstance(error, MemoryError):
            self._stop()
            raise SandboxLimitError(f"needed over {self._memory_bytes // 10**6:,} MB of memory")
        if error is not None:
            raise error
        return result

    def kill(self) -> None:
        """Kills the process, if there is one, and waits for it."""
        if process := self._process:
            process.kill()
            process.wait()

    def _ensure_running(self) -> "subprocess.Popen[bytes]":
        if self._process and self._process.poll() is None:
            return self._process
        self._stop()
        # The child has its own session, so that Ctrl-C reaches only the parent. It ends when its input does.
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
            raise SandboxLimitError(f"could not start its process ({error.strerror})") from None
        return self._process

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(OSError), process:
                process.kill()


class _CpuAlarm(BaseException):
    """Interrupts the work. It is not an Exception, since libraries catch those and go on."""


def serve(memory_bytes: int) -> None:
    """Answers the parent's calls, one at a time. This is the child's main function."""
    requests = sys.stdin.buffer
    replies = sys.stdout.buffer
    sys.stdout = sys.stderr
    _limit_memory(memory_bytes)
    while True:
        try:
            limit_s, function, arguments, imports = pickle.load(requests)
        except EOFError:
            return
        for module in imports:
            importlib.import_module(module)
        try:
            reply = pickle.dumps((_call_with_cpu_limit(limit_s, function, arguments), None))
        except _CpuAlarm:
            reply = pickle.dumps((None, SandboxTimeoutError(limit_s)))
        except Exception as error:
            reply = pickle.dumps((None, error))
        replies.write(reply)
        replies.flush()


def _limit_memory(memory_bytes: int) -> None:
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))


def _call_with_cpu_limit(limit_s: float, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Limits CPU time rather than wall time, so that a busy machine fails no check. Windows has only the watchdog."""
    if sys.platform == "win32":
        return function(*arguments)
    is_working = True

    def interrupt(number: int, frame: object) -> None:
        if is_working:
            raise _CpuAlarm

    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, limit_s, _ALARM_REPEAT_S)
    try:
        return function(*arguments)
    finally:
        is_working = False
        signal.setitimer(signal.ITIMER_PROF, 0)


_CHECK_SANDBOX = Sandbox(processes=2, memory_bytes=500 * 10**6)  # for schemas, and for trial compilations of patterns


@lru_cache(maxsize=256)
def compile_pattern(text: str, *, ignore_case: bool = False) -> "regex.Pattern[str]":
    """Compiles a user's regular expression. Raises InputError if it is invalid, or would hold up this process.

    The result is a pattern of the `regex` package. Unlike `re`, it matches without the GIL and takes a `timeout`, which
    every caller must give.
    """
    import regex

    flags = regex.IGNORECASE if ignore_case else 0
    try:
        size = _CHECK_SANDBOX.run(COMPILE_LIMIT_S, _measure_compiled_pattern, text, int(flags), imports=("regex",))
    except SandboxLimitError as error:
        raise InputError(f"compiling the regular expression {error}; make it shorter, with fewer repeats") from None
    if size > MAX_COMPILED_BYTES:
        raise InputError(
            "it is too large once its repeats are written out; use smaller counts, or fewer nested repeats"
        )
    return regex.compile(text, flags)


def _measure_compiled_pattern(text: str, flags: int) -> int:
    import regex

    try:
        re.compile(text)  # patterns are documented to have Python's syntax
        return sys.getsizeof(regex.compile(text, flags, cache_pattern=False))
    except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
        raise InputError(f"it is not a valid regular expression: {error}") from None


@lru_cache(maxsize=256)
def check_schema(schema_text: str) -> None:
    """Raises InputError if a user's JSON schema is invalid, takes too long to read, or refers to another document."""
    try:
        _CHECK_SANDBOX.run(_SCHEMA_READ_LIMIT_S, _check_against_metaschema, schema_text, imports=_SCHEMA_LIBRARIES)
    except SandboxLimitError as error:
        raise InputError(f"reading the schema {error}; make it smaller") from None
    if re.search(r'"\$(?:ref|dynamicRef)": "[^#]', schema_text):
        raise InputError("a $ref must point inside the schema, as in #/$defs/item; nothing is fetched")


def matches_schema(schema_text: str, text: str, limit_s: float) -> bool:
    """Returns whether a text is JSON that is valid under the schema.

    A `pattern`, a `$ref` that fans out or `uniqueItems` can take any time, so this may raise SandboxLimitError. It
    raises InputError if the schema cannot be applied to the text.
    """
    return _CHECK_SANDBOX.run(limit_s, _validate_json, schema_text, text, imports=_SCHEMA_LIBRARIES)


def _check_against_metaschema(schema_text: str) -> None:
    import jsonschema

    try:
        schema = json.loads(schema_text)
        _validator_class(schema).check_schema(schema)
    except (ValueError, RecursionError, TypeError, AttributeError, OverflowError, jsonschema.SchemaError) as error:
        raise InputError(f"it is not a valid JSON schema: {getattr(error, 'message', error)!s:.200}") from None


def _validate_json(schema_text: str, text: str) -> bool:
    try:
        document = json.loads(text, parse_constant=int)  # which refuses NaN
    except (ValueError, RecursionError):
        return False
    try:
        return bool(_build_validator(schema_text).is_valid(document))
    except MemoryError:
        raise
    except Exception as error:  # a reference that leads nowhere, or in a circle
        raise InputError(f"cannot be applied ({type(error).__name__})") from None


@lru_cache(maxsize=64)
def _build_validator(schema_text: str) -> Any:
    """Builds a validator whose empty registry fetches nothing."""
    import referencing

    schema = json.loads(schema_text)
    return _validator_class(schema)(schema, registry=referencing.Registry())


def _validator_class(schema: Any) -> Any:
    import jsonschema

    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)


def normalize(form: Literal["NFC", "NFKC"], text: str) -> str:
    """Returns the Unicode-normalized text, without holding the GIL for long."""
    if text.isascii():
        return text
    return "".join(normalize_in_pieces(form, text))


def normalize_in_pieces(form: Literal["NFC", "NFKC"], text: str) -> Iterator[str]:
    """Yields the normalized text in pieces, which are cut between a character's last mark and the next character.

    `unicodedata.normalize` holds the GIL, and takes quadratic time over a run of combining marks: 200 kB of them would
    stop every thread for seconds.
    """
    start = 0
    while start < len(text):
        end = start + _NORMALIZATION_STEP
        furthest = min(end + _MAX_CLUSTER_LENGTH, len(text))
        while end < furthest and _joins_previous_character(text[end]):
            end += 1
        yield unicodedata.normalize(form, text[start:end])
        start = end


def _joins_previous_character(character: str) -> bool:
    first = unicodedata.normalize("NFKD", character)[0]
    return unicodedata.category(first).startswith("M") or ord(first) in _HANGUL_JAMO
