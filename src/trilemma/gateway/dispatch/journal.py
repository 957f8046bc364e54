"""Keeps the counters of spending on disk, without letting the disk stall the event loop.

One thread writes and another syncs, so a slow sync never holds up a write. The event loop waits for the write of a
charge, which takes microseconds on a healthy disk, so a kill loses no request that has ended. That waiting has a small
allowance, so a slow or hung disk cannot hold up the streams. Whatever could not be written is tried again every second
and at the stop.
"""

import contextlib
import errno
import fcntl
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from trilemma.errors import InputError
from trilemma.gateway.dispatch.budget_file import BudgetFile
from trilemma.gateway.dispatch.spending import Counter

MAINTAIN_EVERY_S = 1.0
_CLOSE_TIMEOUT_S = 10.0
_LEAST_RESERVE_SLOTS = 256
_RESERVE_SLOTS_PER_ACCOUNT = 4  # a day and a month, twice over
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Journal:
    """Only one gateway can have it open. With `threaded=False`, its owner calls `maintain` and every call may block."""

    def __init__(self, path: Path, say: Callable[[str], None], *, threaded: bool = True) -> None:
        self._say = say
        self._file = BudgetFile(path)
        self._changed: deque[Counter] = deque()  # from the event loop to the writer
        self._expired: deque[Counter] = deque()
        self._queued: set[Counter] = set()  # those in `_changed`, so that a hung disk cannot make it grow
        self._unsaved: dict[Counter, None] = {}  # the writer's backlog, in order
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

    def save(self, counters: Iterable[Counter]) -> None:
        """Writes the counters before it returns, unless the disk is slow or failing."""
        self.save_soon(counters)
        if self._threads:
            self._threads.write()
        else:
            self.write_changes()

    def save_soon(self, counters: Iterable[Counter]) -> None:
        """Writes the counters within a second."""
        for counter in counters:
            if counter not in self._queued:
                self._queued.add(counter)
                self._changed.append(counter)

    def forget(self, counters: Iterable[Counter]) -> None:
        """Frees the lines of counters that will never change again."""
        self._expired.extend(counters)

    def close(self) -> None:
        """Makes a last try to save everything."""
        if self._threads is None:
            self.finish()
        elif not self._threads.stop(_CLOSE_TIMEOUT_S):
            self._say(f"Cannot write {self._file.path}: the disk does not answer. The latest spending may be lost.")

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
            self._say(f"{self._file.path} can be written again, and is up to date.")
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
            self._say(f"Stopping without saving {self._file.path}: {cause}. It lacks the latest spending.")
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

    def _collect(self) -> list[Counter]:
        """Moves the counters that have changed to the writer's backlog, and returns them."""
        changed: dict[Counter, None] = {}
        while self._changed:
            counter = self._changed.popleft()
            self._queued.discard(counter)  # before its value is read, so that no later change is missed
            changed[counter] = None
        self._counters.update(changed)
        self._unsaved.update(changed)
        return list(changed)

    def _write(self, counters: list[Counter]) -> None:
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
        slots = max(_LEAST_RESERVE_SLOTS, _RESERVE_SLOTS_PER_ACCOUNT * self._accounts * self.gateways)
        with contextlib.suppress(OSError):  # nothing is lost until the reserve runs out, and that is reported
            self._file.reserve(slots)

    def _note_failure(self, error: OSError) -> None:
        if self._failure is None:
            self._say(f"Cannot write {self._file.path}: {error.strerror}. Budgets hold, and it is tried every second.")
        self._failure = OSError(error.errno, error.strerror)


def _lock(path: Path) -> IO[str]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as on_failure:
        lock = on_failure.enter_context(path.with_name(f".{path.name}.lock").open("a"))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        on_failure.pop_all()
    return lock


class _DiskThreads:
    """Runs a journal's writes and syncs, and limits how long the event loop waits for a write."""

    _FREE_WAIT_S = 0.001  # a healthy disk needs less, so this much is not counted
    _LONGEST_WAIT_S = 0.05
    _MOST_ALLOWANCE_S = 0.1
    _SHARE_OF_TIME = 0.02

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._requests: queue.SimpleQueue[threading.Lock | None] = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._allowance_s = self._MOST_ALLOWANCE_S
        self._counted_s = time.monotonic()
        self._writer = threading.Thread(target=self._keep_writing, name="budgets-write", daemon=True)
        self._syncer = threading.Thread(target=self._keep_syncing, name="budgets-sync", daemon=True)
        self._writer.start()
        self._syncer.start()

    def write(self) -> None:
        if not self._requests.empty():
            return  # the writer is behind, and the request that it has yet to take covers these changes too
        done = threading.Lock()
        done.acquire()
        started_s = time.monotonic()
        earned_s = (started_s - self._counted_s) * self._SHARE_OF_TIME
        self._allowance_s = min(self._MOST_ALLOWANCE_S, self._allowance_s + earned_s)
        self._requests.put(done)
        if self._allowance_s > 0:
            done.acquire(timeout=min(self._LONGEST_WAIT_S, self._FREE_WAIT_S + self._allowance_s))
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
