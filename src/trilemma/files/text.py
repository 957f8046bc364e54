"""Turns files into text, lines and JSON values.

Every user's file becomes text here, and `_detect_encoding` is the one call that tells an encoding. Decoding is strict:
a byte that does not fit the encoding is an error, and is never replaced. Files are read in chunks, so memory does not
grow with their size, and every limit is checked while reading, before a large file or a gzip bomb can do harm.
"""

import codecs
import gzip
import io
import itertools
import json
import re
import stat
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from trilemma.errors import InputError

CHUNK_BYTES = 2**20
MAX_JSON_DEPTH = 64
MAX_EXPANSION = 200  # how many times its stored size a compressed file may unpack to
MAX_UNCHECKED_EXPANSION_BYTES = 100 * 10**6  # up to this size, any expansion is allowed

PARQUET_SIGNATURE = b"PAR1\x15"
ZIP_SIGNATURE = b"PK\x03\x04"
_GZIP_SIGNATURE = b"\x1f\x8b"
_BINARY_FORMATS = {
    ZIP_SIGNATURE: "a zip archive or a workbook",
    PARQUET_SIGNATURE: "Parquet",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"%PDF-": "a PDF",
}

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_UTF16_START_OR_SPACE = re.compile(rb"\A.?\0|[ \n]\0|\0[ \n]")  # any other NUL is a sign of a binary file
# Almost any bytes are valid Windows-1252. These show damaged UTF-8 or another alphabet, which it would garble.
_NOT_WESTERN_TEXT = re.compile(
    rb"""[\xc2\xc3][\x80-\xbf] | \xe2\x80[\x80-\xbf]  # an accent or a quotation mark in UTF-8
    | (?:[\xc4-\xf4][\x80-\xbf]{1,3}){3}               # three other characters in UTF-8
    | [\xc0-\xff]{5}                                   # a word of nothing but accented letters""",
    re.VERBOSE,
)

# Between JSON values: commas, copied code fences, and the BOM that each of several concatenated files began with.
_BETWEEN_JSON_VALUES = re.compile(r"(?:[\s,\ufeff]+|```\w*)*")
_MAX_JSON_TOKEN_CHARS = 16  # an error this near the end of the buffer may be a value that the buffer cut short
_decode_json_value = json.JSONDecoder().raw_decode


def decode_text(data: bytes) -> str:
    """Returns the text of a whole file's bytes, without a BOM and with LF line ends.

    Raises UnicodeError if the bytes are not UTF-8, UTF-16, UTF-32 or Windows-1252.
    """
    return "".join(_StreamDecoder().decode([data]))


def strip_line(line: str) -> str:
    """Returns a line without the space around it, or the BOM that each of several concatenated files began with."""
    return line.lstrip("\ufeff").strip()


def open_stored(path: Path, errors: str = "strict") -> IO[str]:
    """Opens a file that Trilemma wrote. It is UTF-8, to which an editor may have added a BOM."""
    return path.open(encoding="utf-8-sig", errors=errors)


def open_stored_bytes(path: Path) -> IO[bytes]:
    """Opens a file that Trilemma wrote as UTF-8 bytes, which is quicker for a large one. It starts after any BOM."""
    file = path.open("rb")
    if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
        file.seek(0)
    return file


class FileLimits(NamedTuple):
    """The most that a reader accepts. Sizes are those of the unpacked file."""

    file_bytes: int
    row_bytes: int
    rows: int


@dataclass
class TextFile:
    """A user's text file, plain or gzipped, which can be read any number of times."""

    path: Path
    limits: FileLimits
    # What a reader left out or assumed, for the user to see.
    notes: list[str] = field(default_factory=list)
    # Whether the file may end inside a character or inside its compression. If it does, `was_cut` is set.
    may_be_cut: bool = False
    was_cut: bool = False
    # Whether to accept every encoding, for a format such as HTML that declares the one it uses.
    any_encoding: bool = False

    @property
    def kind(self) -> str:
        """The file's extension in lower case, without `.gz`."""
        return Path(self.path.name.lower().removesuffix(".gz")).suffix.removeprefix(".")

    @property
    def is_converted(self) -> bool:
        """Whether the text is made from another format, as a `TableFile` may be."""
        return False

    def first_chunk(self) -> str:
        """Returns the first chunk of text, after blank lines and any code fence that was copied with it."""
        text = next((chunk for chunk in self.chunks() if not chunk.isspace()), "").lstrip()
        if not text:
            raise self.error(None, "the file is empty")
        if text.startswith("```"):
            return text.partition("\n")[2].lstrip()
        return text

    def lines(self) -> Iterator[str]:
        """Yields each line, with its LF."""
        for _, block in self.blocks():
            yield from io.StringIO(block, newline="\n")

    def blocks(self) -> Iterator[tuple[int, str]]:
        """Yields runs of whole lines, each with the number of its first line."""
        line = 1
        partial_line = ""
        for chunk in self.chunks():
            if len(partial_line) + len(chunk.partition("\n")[0]) > self.limits.row_bytes:
                raise self.row_too_long(line)
            end = chunk.rfind("\n") + 1
            if end:
                yield line, partial_line + chunk[:end]
                line += chunk.count("\n")
                partial_line = ""
            partial_line += chunk[end:]
        if partial_line:
            yield line, partial_line

    def chunks(self) -> Iterator[str]:
        """Yields the text in pieces of about a megabyte. Every line end is LF."""
        decoder = _StreamDecoder(any_encoding=self.any_encoding)
        line = 1
        try:
            for index, text in enumerate(decoder.decode(self._byte_chunks())):
                if index == 0 and "\0" in text[:2]:
                    raise self.error(None, "it is binary, or UTF-16 that lacks a BOM; save the file as UTF-8")
                if decoder.encoding == "cp1252":
                    self.note_once("it is not UTF-8, and is read as Windows-1252")
                line += text.count("\n")
                yield text
        except UnicodeDecodeError as error:
            if self.may_be_cut and decoder.at_end:
                self.was_cut = True
                return
            line += error.object[: error.start].count(b"\n")
            raise self.error(line, "this is not UTF-8, UTF-16 or Windows-1252 text; save the file as UTF-8") from None

    def note_once(self, note: str) -> None:
        """Adds a note about the whole file, unless an earlier read added it."""
        sentence = f"{self.path}: {note}."
        if sentence not in self.notes:
            self.notes.append(sentence)

    def error(self, line: int | None, cause: str) -> InputError:
        """Returns an error that names the file, and the line if there is one."""
        if line is None:
            return InputError(f"{self.path}: {cause}")
        return InputError(f"{self.path}, line {line}: {cause}")

    def row_too_long(self, line: int) -> InputError:
        """Returns the error for a row that exceeds `limits.row_bytes`."""
        return self.error(line, f"the row passes the limit of {self.limits.row_bytes // 10**6} MB")

    def check_rows(self, count: int) -> None:
        """Raises an error if `count` exceeds the limit on rows."""
        if count > self.limits.rows:
            raise self.error(None, f"it passes the limit of {self.limits.rows:,} rows; keep a part of it")

    def check_size(self, size: int) -> None:
        """Raises an error if `size` exceeds the limit on bytes."""
        if size > self.limits.file_bytes:
            raise self.error(None, f"it passes the limit of {self.limits.file_bytes // 10**6:,} MB; keep a part of it")

    def _check_expansion(self, unpacked_bytes: int, stored_bytes: int) -> None:
        if unpacked_bytes > max(MAX_UNCHECKED_EXPANSION_BYTES, MAX_EXPANSION * stored_bytes):
            raise self.error(None, f"it unpacks to over {MAX_EXPANSION} times its size; if that is right, unpack it")

    def _byte_chunks(self) -> Iterator[bytes]:
        """Yields the file's bytes, unpacked if it is gzipped."""
        try:
            status = self.path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise self.error(None, "expected a file, and this is a folder, a pipe or a device")
            self.check_size(status.st_size)
            with self.path.open("rb") as stored:
                is_gzipped = stored.peek(2).startswith(_GZIP_SIGNATURE)
                source = gzip.GzipFile(fileobj=stored) if is_gzipped else stored
                unpacked_bytes = 0
                while data := self._read(source):
                    if not unpacked_bytes:
                        self._refuse_binary_format(data)
                    unpacked_bytes += len(data)
                    self.check_size(unpacked_bytes)
                    self._check_expansion(unpacked_bytes, status.st_size)
                    yield data
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise self.error(None, f"its gzip compression is damaged or cut short ({error})") from None
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None

    def _read(self, source: IO[bytes] | gzip.GzipFile) -> bytes:
        if not (self.may_be_cut and isinstance(source, gzip.GzipFile)):
            return source.read(CHUNK_BYTES)
        try:
            return source.read1(CHUNK_BYTES)  # a full read would lose what came just before the cut
        except EOFError:
            self.was_cut = True
            return b""

    def _refuse_binary_format(self, start: bytes) -> None:
        for signature, description in _BINARY_FORMATS.items():
            if start.startswith(signature):
                raise self.error(None, f"it is {description}; save it as CSV or JSON Lines, plain or gzipped")


class _StreamDecoder:
    """Decodes a stream of bytes in one pass, and turns every line end into LF.

    Plain ASCII reads the same in UTF-8 and Windows-1252, so it says nothing about the encoding. The encoding is
    therefore detected where the ASCII ends, which may be a gigabyte into the file.
    """

    def __init__(self, *, any_encoding: bool = False) -> None:
        self._any_encoding = any_encoding
        self.encoding = "ascii"
        self.at_end = False  # whether all of the bytes have been read

    def decode(self, byte_chunks: Iterable[bytes]) -> Iterator[str]:
        """Yields the text in pieces, none of them empty."""
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        pieces = map(newlines.decode, self._decode_chunks(iter(byte_chunks)))
        yield from filter(None, pieces)
        if last_line_end := newlines.decode("", final=True):
            yield last_line_end

    def _decode_chunks(self, chunks: Iterator[bytes]) -> Iterator[str]:
        for index, data in enumerate(chunks):
            may_be_utf16 = index == 0 and _UTF16_START_OR_SPACE.search(data)
            if may_be_utf16 or not data.isascii():
                break
            yield data.decode("ascii")
        else:
            return
        sample = [data, next(chunks, b"")]  # two chunks, since the first may end inside its only accented character
        self.encoding = _detect_encoding(b"".join(sample), any_encoding=self._any_encoding)
        decoder = codecs.getincrementaldecoder(self.encoding)()
        for data in itertools.chain(sample, chunks):
            yield decoder.decode(data)
        self.at_end = True
        yield decoder.decode(b"", final=True)


def _detect_encoding(sample: bytes, *, any_encoding: bool) -> str:
    """Returns the name of the sample's codec, which is UTF-8 unless the sample shows another."""
    import chardet

    candidates = None if any_encoding else _ENCODINGS
    name = chardet.detect(sample, max_bytes=len(sample), include_encodings=candidates, compat_names=False)["encoding"]
    if name == "cp1252" and not any_encoding and _NOT_WESTERN_TEXT.search(sample):
        return "utf-8"  # decoding then fails, and names the line
    return "utf-8" if name is None or name == "ascii" else name


def read_json_values(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Yields the rows of a JSON file, each with the line on which it starts.

    The file may hold one value a line, values one after another, or one array of them.
    """
    chunks = file.chunks()
    buffer = ""
    position = 0
    line = 1
    count = 0
    has_more = True
    in_array = False
    while True:
        start = _BETWEEN_JSON_VALUES.match(buffer, position).end()  # type: ignore[union-attr]
        line += buffer.count("\n", position, start)
        try:
            if has_more and len(buffer) - start < _MAX_JSON_TOKEN_CHARS:
                raise EOFError
            if start == len(buffer):
                break
            opens_array = not count and not in_array and buffer[start] == "["
            if opens_array or (in_array and buffer[start] == "]"):
                in_array = opens_array
                position = start + 1
                continue
            value, position = _parse_json_value(file, buffer, start, line, has_more=has_more)
        except EOFError:
            buffer, has_more = _extend_buffer(buffer[start:], chunks)
            position = 0
            continue
        if position - start > file.limits.row_bytes:
            raise file.row_too_long(line)
        count += 1
        file.check_rows(count)
        yield line, value
        line += buffer.count("\n", start, position)
    if in_array:
        raise file.error(line, "the array is never closed; the file may be cut short")


def json_depth(value: Any) -> int:
    """Returns how deeply a JSON value's lists and objects are nested. It does not recurse, so any depth is safe."""
    depth = 0
    level = [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return depth


def _extend_buffer(buffer: str, chunks: Iterator[str]) -> tuple[str, bool]:
    """Returns the buffer with more text, and whether yet more may follow.

    The buffer at least doubles, so that a long value is not parsed over and over.
    """
    parts = [buffer]
    added = 0
    for chunk in chunks:
        parts.append(chunk)
        added += len(chunk)
        if added > len(buffer):
            return "".join(parts), True
    return "".join(parts), False


def _parse_json_value(file: TextFile, buffer: str, start: int, line: int, *, has_more: bool) -> tuple[Any, int]:
    """Returns the value at `start` and where it ends. Raises EOFError if it may go on in text that is still unread."""
    try:
        return _decode_json_value(buffer, start)
    except json.JSONDecodeError as error:
        may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(buffer) - _MAX_JSON_TOKEN_CHARS
        if has_more and may_be_cut:
            if len(buffer) - start > file.limits.row_bytes:
                raise file.row_too_long(line) from None
            raise EOFError from None
        cause = f"this is not valid JSON: {error.msg.removesuffix(' at').lower()}"
        error_line = line + buffer.count("\n", start, error.pos)
        if error_line != line:
            cause += f" (seen on line {error_line})"
        raise file.error(line, cause) from None
    except ValueError:
        raise file.error(line, "a number has too many digits") from None
    except RecursionError:
        raise file.error(line, f"the row is nested more than {MAX_JSON_DEPTH} deep") from None
