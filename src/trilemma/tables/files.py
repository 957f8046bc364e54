"""A user's file as text, whether it is gzipped, UTF-16, or has another system's line ends."""

import codecs
import gzip
import io
import stat
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from trilemma.errors import InputError

_CHUNK = 2**20
_MOST_EXPANSION, _ANY_EXPANSION_BYTES = 200, 100 * 10**6
_MARKS = (
    *((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32")),
    *((codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"PAR1\x15": "Parquet",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"%PDF-": "a PDF",
}


class Limits(NamedTuple):
    file_bytes: int
    row_bytes: int
    rows: int


@dataclass
class TextFile:
    """It can be read again and again. `notes` say what a reader left out or assumed, for the user to see."""

    path: Path
    limits: Limits
    notes: list[str] = field(default_factory=list)
    may_be_cut: bool = False  # it may end inside a character or its compression, and then `was_cut`
    was_cut: bool = False

    @property
    def kind(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix.removeprefix(".")

    def error(self, line: int | None, cause: str) -> InputError:
        return InputError(f"{self.path}{'' if line is None else f', line {line}'}: {cause}")

    def row_too_long(self, line: int) -> InputError:
        return self.error(line, f"the row passes the limit of {self.limits.row_bytes // 10**6} MB")

    def check_rows(self, count: int) -> None:
        if count > self.limits.rows:
            raise self.error(None, f"it passes the limit of {self.limits.rows:,} rows; keep a part of it")

    def opening(self) -> str:
        """Its first text, after blank lines and any code fence that was copied with it."""
        text = next((chunk for chunk in self.chunks() if not chunk.isspace()), "").lstrip()
        if not text:
            raise self.error(None, "the file is empty")
        return text.partition("\n")[2].lstrip() if text.startswith("```") else text

    def chunks(self) -> Iterator[str]:
        """Every line end is LF."""
        try:
            status = self.path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise self.error(None, "expected a file, and this is a folder, a pipe or a device")
            self._check_size(status.st_size, status.st_size)
            with self.path.open("rb") as stored:
                zipped = stored.peek(2).startswith(b"\x1f\x8b")
                yield from self._decoded(gzip.GzipFile(fileobj=stored) if zipped else stored, status.st_size)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise self.error(None, f"its gzip compression is damaged or cut short ({error})") from None
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None

    def blocks(self) -> Iterator[tuple[int, str]]:
        """Whole lines, with the number of the first."""
        line, rest = 1, ""
        for chunk in self.chunks():
            if len(rest) + len(chunk.partition("\n")[0]) > self.limits.row_bytes:
                raise self.row_too_long(line)
            if end := chunk.rfind("\n") + 1:
                yield line, rest + chunk[:end]
                line, rest = line + chunk.count("\n"), ""
            rest += chunk[end:]
        if rest:
            yield line, rest

    def lines(self) -> Iterator[str]:
        for _, block in self.blocks():
            yield from io.StringIO(block, newline="\n")

    def _decoded(self, source: IO[bytes] | gzip.GzipFile, stored_bytes: int) -> Iterator[str]:
        data, size, line = self._read(source), 0, 1
        encoding = self._encoding_of(data)
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
        while True:
            self._check_size(size := size + len(data), stored_bytes)
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeDecodeError as error:
                if self.may_be_cut and not data:
                    self.was_cut = True
                    return
                line += error.object[: error.start].count(b"\n")
                raise self.error(line, "this is not UTF-8 or UTF-16 text; save the file as UTF-8") from None
            line += text.count("\n")
            if text:
                yield text
            if not data:
                return
            data = self._read(source)

    def _read(self, source: IO[bytes] | gzip.GzipFile) -> bytes:
        if not (self.may_be_cut and isinstance(source, gzip.GzipFile)):
            return source.read(_CHUNK)
        try:
            return source.read1(_CHUNK)  # a whole read would lose what came just before the cut
        except EOFError:
            self.was_cut = True
            return b""

    def _encoding_of(self, start: bytes) -> str:
        for mark, what in _NOT_TEXT.items():
            if start.startswith(mark):
                raise self.error(None, f"it is {what}; save it as CSV or JSON Lines, plain or gzipped")
        unmarked = "utf-16-le" if start[1:4:2] == b"\0\0" else "utf-16-be" if start[0:3:2] == b"\0\0" else "utf-8-sig"
        return next((name for mark, name in _MARKS if start.startswith(mark)), unmarked)

    def _check_size(self, size: int, stored_bytes: int) -> None:
        if size > self.limits.file_bytes:
            raise self.error(None, f"it passes the limit of {self.limits.file_bytes // 10**6:,} MB; keep a part of it")
        if size > max(_ANY_EXPANSION_BYTES, _MOST_EXPANSION * stored_bytes):
            raise self.error(None, f"it unpacks to over {_MOST_EXPANSION} times its size; if that is right, unpack it")
