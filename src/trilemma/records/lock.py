"""Keeps two sweeps from writing one folder."""

import sqlite3
from pathlib import Path

from trilemma.errors import InputError

LOCK = ".lock"


class FolderLock:
    """Held until `release`, or until the process ends, however it ends.

    It is an SQLite transaction on an empty file, which is the standard library's one file lock for every platform.
    """

    def __init__(self, folder: Path) -> None:
        try:
            self._database = sqlite3.connect(folder / LOCK, timeout=0, check_same_thread=False)
        except sqlite3.Error as error:
            raise _refusal(folder, error) from None
        try:
            self._database.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            self._database.close()
            raise _refusal(folder, error) from None

    def release(self) -> None:
        self._database.close()


def _refusal(folder: Path, error: sqlite3.Error) -> InputError:
    if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
        return InputError(
            f"another sweep is still writing to {folder}; wait for it to end, or name a new folder with --out"
        )
    return InputError(f"cannot lock {folder / LOCK}: {error}; name another folder with --out")
