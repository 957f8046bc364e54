"""JSON as servers really send it, and the words inside their error documents."""

import json
import re
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec

from trilemma.records.record import Failure

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**38)] | None
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
_LONGEST_MS = 1e11
_HALF_CHARACTER = re.compile(rb"(?i)\\ud(?:[89ab][\da-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]\w\w\\ud)[c-f][\da-f]{2})")
T = TypeVar("T")


class ReplyError(Exception):
    """A reply failed. `document` is the server's own error, and `code` its name where that came apart from it."""

    def __init__(self, kind: Failure, message: str, document: bytes = b"", code: str = "") -> None:
        self.kind = kind
        self.message = message
        self.document = document
        self.code = code
        self.at: int | None = None


def decoder_of(shape: type[T]) -> Callable[[bytes], T]:
    decode = msgspec.json.Decoder(shape).decode

    def decode_either_way(data: bytes) -> T:
        try:
            return decode(data)
        except UNREADABLE:
            return decode_leniently(data, shape)

    return decode_either_way


def decode_leniently(data: bytes, shape: type[T]) -> T:
    """For JSON that the fast decoder refused: half a character in a token, NaN, or a count written as 3.0."""
    sound = without_half_characters(data)
    try:
        return msgspec.convert(json.loads(sound.decode(errors="replace")), shape, strict=False)
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise ReplyError(Failure.MALFORMED, f"not the JSON that this API sends: {excerpt(data)}") from None


def without_half_characters(data: bytes) -> bytes:
    """Replaces each lone surrogate in JSON, as cutting a string in JavaScript leaves one, by U+FFFD."""
    if b"\\ud" not in data and b"\\uD" not in data:
        return data
    unambiguous = data.replace(b"\\\\", b"\\u005c")  # so that every backslash starts an escape
    mended, count = _HALF_CHARACTER.subn(rb"\\ufffd", unambiguous)
    return mended if count else data


def is_json(data: bytes) -> bool:
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except UNREADABLE:
        return False
    return True


def first_known(*counts: int | None) -> int | None:
    return next((count for count in counts if count is not None), None)


def milliseconds(fields: Any, name: str, scale: float = 1.0) -> float | None:
    """A server's own timing. One that makes no sense is unknown, and does not fail the reply."""
    try:
        value = float(fields[name]) * scale
    except (LookupError, TypeError, ValueError, OverflowError):
        return None
    return round(value, 3) if 0 <= value < _LONGEST_MS else None


def excerpt(data: bytes) -> str:
    """Far longer than what is kept, so that a secret is hidden before the text is cut."""
    return data[:20_000].decode(errors="replace").strip()


def error_text(body: bytes) -> str:
    """The message inside an error document of any of the usual shapes, or else the document."""
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return excerpt(body)
    for _ in range(4):
        if isinstance(found, list) and found:
            found = found[0]
        if isinstance(found, dict):
            keys = ("error", "message", "Message", "detail", "msg", "response")
            found = next((found[key] for key in keys if found.get(key)), None)
    return found if isinstance(found, str) else excerpt(body)


def stream_error(document: bytes) -> ReplyError:
    """Returns the failure for an error document that came inside a reply with status 200."""
    return ReplyError(Failure.STREAM_ERROR, error_text(document), document)
