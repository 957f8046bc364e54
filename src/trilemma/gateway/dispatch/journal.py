"""Keeps the counters of spending on disk, without letting the disk stall the event loop.

One thread writes and another syncs, so a slow sync never holds up a write. The event loop waits for the write of a
charge, which takes microseconds on a healthy disk, so a kill loses no request that has ended. That waiting has a small
allowance, so a slow or hung disk cannot hold up the streams. Whatever could not be written is tried again every second
and at the stop.

The file is JSON Lines: a header, then a line for each counter. Each line is padded to a whole number of slots and is
overwritten in place, and blank slots are kept in reserve. So saving needs no free space on the disk, and the file never
needs compacting. A slot divides a disk's sector, so a power cut leaves a line of one slot either old or new.
"""

import contextlib
import errno
import fcntl
import math
import os
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Annotated

import msgspec

from trilemma.errors import InputError
from trilemma.files.text import decode_text
from trilemma.protocols.failures import JSON_ERRORS

MAINTAIN_EVERY_S = 1.0
_CLOSE_TIMEOUT_S = 10.0
_MIN_RESERVE_SLOTS = 256
_RESERVE_SLOTS_PER_ACCOUNT = 4  # a day and a month, twice over
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

FORMAT = "trilemma-budgets"
FORMAT_VERSION = 2
SLOT_BYTES = 256
_BLANK_SLOT = b" " * (SLOT_BYTES - 1) + b"\n"
_NUMBERS_BYTES = 2 * 25  # the most that a line's two numbers can take
# Version 1 of the file and of Valkey's keys has one total for each account and period. It becomes this run's counter.
_VERSION_1_RUN = "v1"
_encode = msgspec.json.Encoder().encode


class SpendCounter(msgspec.Struct, eq=False, gc=False):
    """What one run of a gateway charged to one account in one day or month.

    `shared_usd` is how much of it Valkey has confirmed.
    """

    account: str
    period: Annotated[str, msgspec.Meta(pattern=r"^\d{4}-\d{2}(-\d{2})?$")]  # checked in a file that was edited
    run: str
    spent_usd: float = 0.0
    shared_usd: float = 0.0


class Journal:
    """Saves counters to the budgets' file. Only one gateway can have it open.

    With `threaded=False`, its owner calls `maintain`, and every call may block.
    """

    def __init__(self, path: Path, log: Callable[[str], None], *, threaded: bool = True) -> None:
        self._log = log
        self._file = BudgetFile(path)
        self._changed: deque[SpendCounter] = deque()  # from the event loop to the writer
        self._expired: deque[SpendCounter] = deque()
        self._queued: set[SpendCounter] = set()  # those in `_changed`, so that a hung disk cannot make it grow
        self._unsaved: dict[SpendCounter, None] = {}  # the writer's backlog, in order
        self._accounts = 0
        self._failure: OSError | None = None
        self._needs_sync = False
        self._sync_has_failed = False  # then the system may have dropped any write, so only a new file is safe
        try:
            self._lock = _lock(path)
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(self.abandon)
                self.loaded = self._file.load()
                self._counters = dict.fromkeys(self.loaded)  # all that the file should hold
                self.gateways = self._file.gateways
                self._prepare()
                on_failure.pop_all()
        except BlockingIOError:
            raise InputError(f"another gateway is using {path}; give each a server.budgets of its own") from None
        except OSError as error:
            raise InputError(f"cannot keep budgets in {path}: {error.strerror}; name another server.budgets") from None
        self._threads = _DiskThreads(self) if threaded else None

    def reserve_for(self, accounts: int) -> None:
        """Sizes the file's reserve for this many accounts."""
        self._accounts = accounts

    def save(self, counters: Iterable[SpendCounter]) -> None:
        """Writes the counters before it returns, unless the disk is slow or failing."""
        self.save_soon(counters)
        if self._threads:
            self._threads.write()
        else:
            self.write_changes()

    def save_soon(self, counters: Iterable[SpendCounter]) -> None:
        """Writes the counters within a second."""
        for counter in counters:
            if counter not in self._queued:
                self._queued.add(counter)
                self._changed.append(counter)

    def forget(self, counters: Iterable[SpendCounter]) -> None:
        """Frees the lines of counters that will never change again."""
        self._expired.extend(counters)

    def close(self) -> None:
        """Makes a last attempt to save everything."""
        if self._threads is None:
            self.finish()
        elif not self._threads.stop(_CLOSE_TIMEOUT_S):
            self._log(f"Cannot write {self._file.path}: the disk does not answer. The latest spending may be lost.")

    def abandon(self) -> None:
        """Lets go of the file without saving."""
        self._file.close()
        self._lock.close()

    def write_changes(self) -> None:
        """Writes what has changed. It runs in the writer's thread."""
        try:
            self._write(self._collect())
        except OSError as error:
            self._note_failure(error)

    def maintain(self) -> None:
        """Retries what failed, frees expired lines and tops up the reserve. It runs in the writer's thread."""
        self._collect()
        try:
            self._repair()
        except OSError as error:
            self._note_failure(error)
            return
        if self._failure:
            self._failure = None
            self._log(f"{self._file.path} can be written again, and is up to date.")
        self._top_up_reserve()

    def sync(self) -> None:
        """Makes what was written survive a power cut. It runs in its own thread."""
        if self._needs_sync:
            self._needs_sync = False
            try:
                self._file.sync()
            except OSError:
                self._sync_has_failed = True

    def finish(self) -> None:
        """Saves and syncs for the last time, and says what is lost if that fails."""
        self.maintain()
        self.sync()
        if self._sync_has_failed:
            self.maintain()
        if self._failure and (self._unsaved or self._sync_has_failed):
            cause = self._failure.strerror
            self._log(f"Stopping without saving {self._file.path}: {cause}. It lacks the latest spending.")
        self.abandon()

    def _prepare(self) -> None:
        """Creates or migrates the file. A full disk does not stop the start, since space may soon be freed."""
        try:
            self._repair()
        except OSError as error:
            if error.errno not in _DISK_FULL:
                raise
            self._note_failure(error)
        self._top_up_reserve()

    def _collect(self) -> list[SpendCounter]:
        """Moves the counters that have changed to the writer's backlog, and returns them."""
        changed: dict[SpendCounter, None] = {}
        while self._changed:
            counter = self._changed.popleft()
            self._queued.discard(counter)  # before its value is read, so that no later change is missed
            changed[counter] = None
        self._counters.update(changed)
        self._unsaved.update(changed)
        return list(changed)

    def _write(self, counters: list[SpendCounter]) -> None:
        """Writes every line that it can, because one that has no room must not hold back those that have a place."""
        failure = None
        for counter in counters:
            try:
                self._file.write(counter)
            except OSError as error:
                failure = error.with_traceback(None)
            else:
                del self._unsaved[counter]
                self._needs_sync = True
        if self.gateways != self._file.gateways:
            self._file.write_header(self.gateways)
            self._needs_sync = True
        if failure:
            raise OSError(failure.errno, failure.strerror)

    def _repair(self) -> None:
        """Brings the file up to date: in place if that works, and otherwise by replacing it."""
        if self._file.is_in_place():
            with contextlib.suppress(OSError):
                self._erase_expired()
                self._write(list(self._unsaved))
                if not self._sync_has_failed:
                    return
        self._file.rewrite(self._counters, self.gateways)
        self._unsaved.clear()
        self._sync_has_failed = False

    def _erase_expired(self) -> None:
        while self._expired:
            counter = self._expired[0]
            self._collect()
            self._file.erase(counter)
            self._counters.pop(counter, None)
            self._unsaved.pop(counter, None)
            self._expired.popleft()

    def _top_up_reserve(self) -> None:
        slots = max(_MIN_RESERVE_SLOTS, _RESERVE_SLOTS_PER_ACCOUNT * self._accounts * self.gateways)
        with contextlib.suppress(OSError):  # nothing is lost until the reserve runs out, and that is reported
            self._file.reserve(slots)

    def _note_failure(self, error: OSError) -> None:
        if self._failure is None:
            self._log(f"Cannot write {self._file.path}: {error.strerror}. Budgets hold, and it is tried every second.")
        self._failure = OSError(error.errno, error.strerror)


def _lock(path: Path) -> IO[str]:
    """Takes the lock that keeps a second gateway from the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as on_failure:
        lock = on_failure.enter_context(path.with_name(f".{path.name}.lock").open("a"))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        on_failure.pop_all()
    return lock


class _DiskThreads:
    """Runs a journal's writes and syncs, and limits how long the event loop waits for a write."""

    _FREE_WAIT_S = 0.001  # a healthy disk needs less, so this much is not counted
    _MAX_WAIT_S = 0.05
    _MAX_ALLOWANCE_S = 0.1
    _SHARE_OF_TIME = 0.02

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._requests: queue.SimpleQueue[threading.Lock | None] = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._allowance_s = self._MAX_ALLOWANCE_S
        self._counted_s = time.monotonic()
        self._writer = threading.Thread(target=self._keep_writing, name="budgets-write", daemon=True)
        self._syncer = threading.Thread(target=self._keep_syncing, name="budgets-sync", daemon=True)
        self._writer.start()
        self._syncer.start()

    def write(self) -> None:
        """Wakes the writer, and waits for it for as long as the allowance permits."""
        if not self._requests.empty():
            return  # the writer is behind, and the request that it has yet to take covers these changes too
        done = threading.Lock()
        done.acquire()
        started_s = time.monotonic()
        earned_s = (started_s - self._counted_s) * self._SHARE_OF_TIME
        self._allowance_s = min(self._MAX_ALLOWANCE_S, self._allowance_s + earned_s)
        self._requests.put(done)
        if self._allowance_s > 0:
            done.acquire(timeout=min(self._MAX_WAIT_S, self._FREE_WAIT_S + self._allowance_s))
        self._counted_s = time.monotonic()
        self._allowance_s -= max(0.0, self._counted_s - started_s - self._FREE_WAIT_S)

    def stop(self, timeout_s: float) -> bool:
        """Returns whether the last write and sync ended in time."""
        self._stopping.set()
        self._requests.put(None)
        self._writer.join(timeout_s)
        return not self._writer.is_alive()

    def _keep_writing(self) -> None:
        due_s = time.monotonic() + MAINTAIN_EVERY_S
        while True:
            with contextlib.suppress(queue.Empty):
                done = self._requests.get(timeout=max(0.0, due_s - time.monotonic()))
                if done is None:
                    break
                self._journal.write_changes()
                done.release()
            if time.monotonic() >= due_s:
                self._journal.maintain()
                due_s = time.monotonic() + MAINTAIN_EVERY_S
        self._journal.maintain()  # before the wait for a sync, which may hang
        self._syncer.join()
        self._journal.finish()

    def _keep_syncing(self) -> None:
        while not self._stopping.wait(MAINTAIN_EVERY_S):
            self._journal.sync()


class _BudgetFileHeader(msgspec.Struct):
    """The file's first line."""

    format: str
    format_version: int
    gateways: Annotated[int, msgspec.Meta(ge=1)] = 1


class _Version1Line(msgspec.Struct):
    """One account's totals, in version 1 of the file."""

    account: str
    spent_usd: dict[str, Annotated[float, msgspec.Meta(ge=0)]]


class BudgetFile:
    """The budgets' file. Every call may block on the disk.

    Use it from one thread at a time. Only `sync` may run beside the other methods.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.gateways = 1  # the number last seen in Valkey
        self._fd: int | None = None
        self._locations: dict[SpendCounter, tuple[int, int]] = {}  # each line's offset and width
        self._freed: defaultdict[int, list[int]] = defaultdict(list)  # the offsets of blank lines, by their width
        self._end = SLOT_BYTES  # of the last line in use
        self._size = 0

    def load(self) -> list[SpendCounter]:
        """Returns the counters. A file that is missing, older or edited by hand must be rewritten before a write."""
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            return []
        header, lines = _parse(self.path, content)
        self.gateways = header.gateways
        counters = _merge_counters(lines, last_wins=header.format_version == 1)
        has_header_slot = content.find(b"\n") == SLOT_BYTES - 1 and content.startswith(b"{")
        if header.format_version == FORMAT_VERSION and has_header_slot and len(counters) == len(lines):
            self._open_in_place(content, lines)
        return counters

    def is_in_place(self) -> bool:
        """Says whether the path still leads to the file that is open for writing."""
        if self._fd is None:
            return False
        try:
            return os.path.samestat(os.fstat(self._fd), self.path.stat())
        except OSError:
            return False

    def write(self, counter: SpendCounter) -> None:
        """Overwrites a counter's line, or gives it one."""
        if counter not in self._locations:
            self._locations[counter] = self._allocate(_line_width(counter))
        offset, width = self._locations[counter]
        self._write_at(offset, _pad_line(counter, width))

    def erase(self, counter: SpendCounter) -> None:
        """Blanks a counter's line, and keeps it for reuse."""
        if counter in self._locations:
            offset, width = self._locations[counter]
            self._write_at(offset, _blank_line(width))
            del self._locations[counter]
            self._freed[width].append(offset)

    def write_header(self, gateways: int) -> None:
        self._write_at(0, _header_line(gateways))
        self.gateways = gateways

    def reserve(self, slots: int) -> None:
        """Grows the file to twice this many blank slots whenever it has fewer."""
        blank_slots = (self._size - self._end) // SLOT_BYTES + len(self._freed[SLOT_BYTES])
        if blank_slots < slots:
            offset = self._size - self._size % SLOT_BYTES
            self._write_at(offset, _BLANK_SLOT * (2 * slots - blank_slots))

    def rewrite(self, counters: Iterable[SpendCounter], gateways: int) -> None:
        """Replaces the file with a new one that holds these counters. On failure the old one is untouched."""
        lines = [_header_line(gateways)]
        locations = {}
        end = SLOT_BYTES
        for counter in counters:
            width = _line_width(counter)
            lines.append(_pad_line(counter, width))
            locations[counter] = (end, width)
            end += width
        fd = _replace_file(self.path, b"".join(lines))
        self.close()
        self.gateways = gateways
        self._fd = fd
        self._locations = locations
        self._freed.clear()
        self._end = end
        self._size = end

    def sync(self) -> None:
        """Flushes the file to the disk."""
        fd = self._fd
        if fd is not None:
            os.fsync(fd)

    def close(self) -> None:
        """Closes the file, if it is open."""
        fd = self._fd
        self._fd = None
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)

    def _open_in_place(self, content: bytes, lines: list[tuple[int, SpendCounter]]) -> None:
        """Opens the file for writing if every line is where this class would have put it."""
        locations = {}
        freed: list[int] = []
        end = SLOT_BYTES
        for offset, counter in lines:
            width = _line_width(counter)
            is_aligned = offset % SLOT_BYTES == 0 and content.find(b"\n", offset) == offset + width - 1
            if not is_aligned:
                return
            freed.extend(range(end, offset, SLOT_BYTES))
            locations[counter] = (offset, width)
            end = offset + width
        blank_slots = (len(content) - end) // SLOT_BYTES
        for offset in (*freed, *range(end, end + blank_slots * SLOT_BYTES, SLOT_BYTES)):
            if not content.startswith(_BLANK_SLOT, offset):
                return
        with contextlib.suppress(PermissionError):  # a read-only file can still be replaced
            self._fd = os.open(self.path, os.O_WRONLY)
        self._locations = locations
        self._freed[SLOT_BYTES] = freed
        self._end = end
        self._size = len(content)

    def _allocate(self, width: int) -> tuple[int, int]:
        """Returns the offset and width of a free line, and grows the file if it has none."""
        if self._freed[width]:
            return self._freed[width].pop(), width
        offset = self._end
        if offset + width > self._size:
            self._write_at(offset, _blank_line(width))
        self._end += width
        return offset, width

    def _write_at(self, offset: int, content: bytes) -> None:
        if self._fd is None:
            raise OSError(errno.EBADF, "the file is not open")
        written = os.pwrite(self._fd, content, offset)
        self._size = max(self._size, offset + written)
        if written < len(content):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _header_line(gateways: int) -> bytes:
    return _pad_line(_BudgetFileHeader(FORMAT, FORMAT_VERSION, gateways), SLOT_BYTES)


def _line_width(counter: SpendCounter) -> int:
    """Returns a width that fits the counter's line whatever its numbers become."""
    empty = SpendCounter(counter.account, counter.period, counter.run)
    return math.ceil((len(_encode(empty)) + _NUMBERS_BYTES) / SLOT_BYTES) * SLOT_BYTES


def _pad_line(line: SpendCounter | _BudgetFileHeader, width: int) -> bytes:
    return _encode(line).ljust(width - 1) + b"\n"


def _blank_line(width: int) -> bytes:
    return _BLANK_SLOT * (width // SLOT_BYTES)


def _replace_file(path: Path, content: bytes) -> int:
    """Puts a new file in the path's place, and returns its descriptor."""
    draft = path.with_name(f".{path.name}.next")
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        if os.pwrite(fd, content, 0) < len(content):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.fsync(fd)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        os.close(fd)
        raise
    with contextlib.suppress(OSError):  # not every file system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    return fd


def _parse(path: Path, content: bytes) -> tuple[_BudgetFileHeader, list[tuple[int, SpendCounter]]]:
    """Returns the header, and each counter with its line's offset.

    A torn last line is left out. Other damage stops the start, since it would hand out money again.
    """
    header = None
    lines: list[tuple[int, SpendCounter]] = []
    offset = 0
    for number, line in enumerate(content.splitlines(keepends=True), 1):
        # After a power cut, a part of the file that never reached the disk can read as zeros.
        text = line.strip(b"\0 \t\r\n")
        try:
            if text and header:
                lines.extend((offset, counter) for counter in _parse_counters(text, header.format_version))
            elif header_text := decode_text(text).strip():  # an editor may have saved the file
                header = _parse_header(path, header_text)
        except JSON_ERRORS as error:
            if header is None or line.endswith((b"\n", b"\r")):
                raise InputError(f"{path}, line {number}, is damaged: {error}; fix or remove that line") from None
        offset += len(line)
    if header is None:
        raise InputError(f"{path} is empty; restore it, or remove it to start every budget anew")
    return header, lines


def _parse_header(path: Path, text: str) -> _BudgetFileHeader:
    header = msgspec.json.decode(text, type=_BudgetFileHeader)
    if header.format != FORMAT:
        raise msgspec.ValidationError(f"its format is not {FORMAT!r}")
    if header.format_version > FORMAT_VERSION:
        raise InputError(f"{path} has format version {header.format_version}; upgrade Trilemma")
    return header


def _parse_counters(text: bytes, version: int) -> list[SpendCounter]:
    if version == 1:
        line = msgspec.json.decode(text, type=_Version1Line)
        return [SpendCounter(line.account, period, _VERSION_1_RUN, usd, usd) for period, usd in line.spent_usd.items()]
    counter = msgspec.json.decode(text, type=SpendCounter)
    if counter.spent_usd < 0 or counter.shared_usd < 0:
        raise msgspec.ValidationError("an amount is negative")
    counter.shared_usd = min(counter.shared_usd, counter.spent_usd)
    return [counter]


def _merge_counters(lines: list[tuple[int, SpendCounter]], *, last_wins: bool) -> list[SpendCounter]:
    """Keeps one line of each counter: the last in version 1, and otherwise the largest."""
    counters: dict[tuple[str, str, str], SpendCounter] = {}
    for _, counter in lines:
        key = (counter.account, counter.period, counter.run)
        if last_wins or key not in counters or counter.spent_usd > counters[key].spent_usd:
            counters[key] = counter
    return list(counters.values())
