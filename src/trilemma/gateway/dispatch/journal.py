"""What each account has spent, on disk. A line is appended before a reply ends, so a kill loses none that ended.

After its header, each line holds one account's totals for the day and the month. An account's last line stands.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec

from trilemma.errors import InputError
from trilemma.wire.documents import UNREADABLE

FORMAT, FORMAT_VERSION = "trilemma-budgets", 1
_COMPACT_AFTER = 50_000


class _Header(msgspec.Struct):
    format: str
    format_version: int


class _Line(msgspec.Struct):
    account: str
    spent_usd: dict[str, Annotated[float, msgspec.Meta(ge=0)]]


_encode = msgspec.json.Encoder().encode


class Journal:
    """Only one gateway can have it open."""

    def __init__(self, file: Path, say: Callable[[str], None]) -> None:
        self._path, self._say, self._is_failing, self._lines = file, say, False, 0
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            self._lock = file.with_name(f".{file.name}.lock").open("w")
            with contextlib.ExitStack() as on_failure:
                on_failure.enter_context(self._lock)
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.spent = _read(file)
                self._fd = self._rewritten()
                on_failure.pop_all()
        except BlockingIOError:
            raise InputError(f"another gateway is using {file}; give each a server.budgets of its own") from None
        except OSError as error:
            raise InputError(f"cannot keep budgets in {file}: {error.strerror}; name another server.budgets") from None

    def note(self, account: str, spent_usd: dict[str, float]) -> None:
        self.spent[account], self._lines = spent_usd, self._lines + 1
        line = _encode(_Line(account, spent_usd)) + b"\n"
        try:
            if self._is_failing or self._lines > _COMPACT_AFTER:
                before, self._fd = self._fd, self._rewritten()
                os.close(before)
            elif os.write(self._fd, line) < len(line):
                raise OSError(0, "the disk is full")
        except OSError as error:
            if not self._is_failing:
                self._say(f"Cannot write {self._path}: {error.strerror}. Budgets hold, but a restart would lose them.")
            self._is_failing = True
        else:
            self._is_failing = False

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.fsync(self._fd)
        os.close(self._fd)
        self._lock.close()

    def _rewritten(self) -> int:
        draft, self._lines = self._path.with_name(f".{self._path.name}.next"), 0
        lines = [_Header(FORMAT, FORMAT_VERSION), *(_Line(*own) for own in self.spent.items())]
        with draft.open("wb") as file:
            file.write(b"".join(_encode(line) + b"\n" for line in lines))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)
        return os.open(self._path, os.O_WRONLY | os.O_APPEND)


def _read(file: Path) -> dict[str, dict[str, float]]:
    """A last line that was torn is left out. Other damage stops the start, since it would hand out money again."""
    try:
        lines = file.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines(keepends=True)
    except FileNotFoundError:
        return {}
    spent, has_header = {}, False
    for number, text in ((number, text) for number, text in enumerate(lines, 1) if text.strip()):
        try:
            if has_header:
                line = msgspec.json.decode(text, type=_Line)
                spent[line.account] = line.spent_usd
            elif (header := msgspec.json.decode(text, type=_Header)).format != FORMAT:
                raise msgspec.ValidationError(f"its format is not {FORMAT!r}")
            elif header.format_version > FORMAT_VERSION:
                raise InputError(f"{file} has format version {header.format_version}; upgrade Trilemma")
            has_header = True
        except UNREADABLE as error:
            if not has_header or number < len(lines) or text.endswith(b"\n"):
                raise InputError(f"{file}, line {number}, is damaged: {error}; mend or remove that line") from None
    if not has_header:
        raise InputError(f"{file} is empty; restore it, or remove it to start every budget anew")
    return spent
