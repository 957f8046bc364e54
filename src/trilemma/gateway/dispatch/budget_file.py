"""Reads and writes the budgets' file. Every call may block on the disk.

The file is JSON Lines: a header, then a line for each counter. Each line is padded to a whole number of slots and is
overwritten in place, and blank slots are kept in reserve. So saving needs no free space on the disk, and the file never
needs compacting. A slot divides a disk's sector, so a power cut leaves a line of one slot either old or new.
"""

import contextlib
import errno
import math
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from trilemma.errors import InputError
from trilemma.gateway.dispatch.spending import VERSION_1_RUN, Counter
from trilemma.wire.documents import UNREADABLE

FORMAT = "trilemma-budgets"
FORMAT_VERSION = 2
SLOT_BYTES = 256
_BLANK_SLOT = b" " * (SLOT_BYTES - 1) + b"\n"
_NUMBERS_BYTES = 2 * 25  # the most that a line's two numbers can take
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_encode = msgspec.json.Encoder().encode


class _Header(msgspec.Struct):
    format: str
    format_version: int
    gateways: Annotated[int, msgspec.Meta(ge=1)] = 1


class _Version1Line(msgspec.Struct):
    account: str
    spent_usd: dict[str, Annotated[float, msgspec.Meta(ge=0)]]


class BudgetFile:
    """Use it from one thread at a time. Only `sync` may run beside the other methods."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.gateways = 1  # the number last seen in Valkey
        self._fd: int | None = None
        self._places: dict[Counter, tuple[int, int]] = {}  # each line's offset and width
        self._freed: defaultdict[int, list[int]] = defaultdict(list)  # the offsets of blank lines, by their width
        self._end = SLOT_BYTES  # of the last line in use
        self._size = 0

    def load(self) -> list[Counter]:
        """Returns the counters. A file that is missing, older or edited by hand must be rewritten before a write."""
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            return []
        header, lines = _parse(self.path, content)
        self.gateways = header.gateways
        counters = _merged(lines, last_stands=header.format_version == 1)
        has_header_slot = content.find(b"\n") == SLOT_BYTES - 1 and content.startswith(b"{")
        if header.format_version == FORMAT_VERSION and has_header_slot and len(counters) == len(lines):
            self._open_in_place(content, lines)
        return counters

    def is_in_place(self) -> bool:
        """Tells whether the path still leads to the file that is open for writing."""
        if self._fd is None:
            return False
        try:
            return os.path.samestat(os.fstat(self._fd), self.path.stat())
        except OSError:
            return False

    def write(self, counter: Counter) -> None:
        if counter not in self._places:
            self._places[counter] = self._allocate(_width_of(counter))
        offset, width = self._places[counter]
        self._write_at(offset, _padded(counter, width))

    def erase(self, counter: Counter) -> None:
        if counter in self._places:
            offset, width = self._places[counter]
            self._write_at(offset, _blank(width))
            del self._places[counter]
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

    def rewrite(self, counters: Iterable[Counter], gateways: int) -> None:
        """Replaces the file with a new one that holds these counters. On failure the old one is untouched."""
        lines = [_header_line(gateways)]
        places = {}
        end = SLOT_BYTES
        for counter in counters:
            width = _width_of(counter)
            lines.append(_padded(counter, width))
            places[counter] = (end, width)
            end += width
        fd = _replace(self.path, b"".join(lines))
        self.close()
        self.gateways = gateways
        self._fd = fd
        self._places = places
        self._freed.clear()
        self._end = end
        self._size = end

    def sync(self) -> None:
        fd = self._fd
        if fd is not None:
            os.fsync(fd)

    def close(self) -> None:
        fd = self._fd
        self._fd = None
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)

    def _open_in_place(self, content: bytes, lines: list[tuple[int, Counter]]) -> None:
        """Opens the file for writing if every line is where this class would have put it."""
        places = {}
        freed: list[int] = []
        end = SLOT_BYTES
        for offset, counter in lines:
            width = _width_of(counter)
            is_aligned = offset % SLOT_BYTES == 0 and content.find(b"\n", offset) == offset + width - 1
            if not is_aligned:
                return
            freed.extend(range(end, offset, SLOT_BYTES))
            places[counter] = (offset, width)
            end = offset + width
        blank_slots = (len(content) - end) // SLOT_BYTES
        for offset in (*freed, *range(end, end + blank_slots * SLOT_BYTES, SLOT_BYTES)):
            if not content.startswith(_BLANK_SLOT, offset):
                return
        with contextlib.suppress(PermissionError):  # a read-only file can still be replaced
            self._fd = os.open(self.path, os.O_WRONLY)
        self._places = places
        self._freed[SLOT_BYTES] = freed
        self._end = end
        self._size = len(content)

    def _allocate(self, width: int) -> tuple[int, int]:
        if self._freed[width]:
            return self._freed[width].pop(), width
        offset = self._end
        if offset + width > self._size:
            self._write_at(offset, _blank(width))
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
    return _padded(_Header(FORMAT, FORMAT_VERSION, gateways), SLOT_BYTES)


def _width_of(counter: Counter) -> int:
    """Returns a width that fits the counter's line whatever its numbers become."""
    empty = Counter(counter.account, counter.period, counter.run)
    return math.ceil((len(_encode(empty)) + _NUMBERS_BYTES) / SLOT_BYTES) * SLOT_BYTES


def _padded(line: Counter | _Header, width: int) -> bytes:
    return _encode(line).ljust(width - 1) + b"\n"


def _blank(width: int) -> bytes:
    return _BLANK_SLOT * (width // SLOT_BYTES)


def _replace(path: Path, content: bytes) -> int:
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


def _parse(path: Path, content: bytes) -> tuple[_Header, list[tuple[int, Counter]]]:
    """Returns the header, and each counter with its line's offset.

    A torn last line is left out. Other damage stops the start, since it would hand out money again.
    """
    header = None
    lines: list[tuple[int, Counter]] = []
    offset = 0
    for number, line in enumerate(content.splitlines(keepends=True), 1):
        # After a power cut, a part of the file that never reached the disk can read as zeros.
        text = line.removeprefix(_BYTE_ORDER_MARK).strip(b"\0 \t\r\n")
        try:
            if text and header:
                lines.extend((offset, counter) for counter in _parse_counters(text, header.format_version))
            elif text:
                header = _parse_header(path, text)
        except UNREADABLE as error:
            if header is None or line.endswith((b"\n", b"\r")):
                raise InputError(f"{path}, line {number}, is damaged: {error}; mend or remove that line") from None
        offset += len(line)
    if header is None:
        raise InputError(f"{path} is empty; restore it, or remove it to start every budget anew")
    return header, lines


def _parse_header(path: Path, text: bytes) -> _Header:
    header = msgspec.json.decode(text, type=_Header)
    if header.format != FORMAT:
        raise msgspec.ValidationError(f"its format is not {FORMAT!r}")
    if header.format_version > FORMAT_VERSION:
        raise InputError(f"{path} has format version {header.format_version}; upgrade Trilemma")
    return header


def _parse_counters(text: bytes, version: int) -> list[Counter]:
    if version == 1:
        line = msgspec.json.decode(text, type=_Version1Line)
        return [Counter(line.account, period, VERSION_1_RUN, usd, usd) for period, usd in line.spent_usd.items()]
    counter = msgspec.json.decode(text, type=Counter)
    if counter.spent_usd < 0 or counter.shared_usd < 0:
        raise msgspec.ValidationError("an amount is negative")
    counter.shared_usd = min(counter.shared_usd, counter.spent_usd)
    return [counter]


def _merged(lines: list[tuple[int, Counter]], *, last_stands: bool) -> list[Counter]:
    """Keeps one line of each counter: the last in version 1, and otherwise the largest."""
    counters: dict[tuple[str, str, str], Counter] = {}
    for _, counter in lines:
        key = (counter.account, counter.period, counter.run)
        if last_stands or key not in counters or counter.spent_usd > counters[key].spent_usd:
            counters[key] = counter
    return list(counters.values())
