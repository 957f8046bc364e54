"""One span, as every reader gives it."""

import base64
import contextlib
import re
from enum import IntEnum
from typing import Any

import msgspec

_HEX = re.compile("(?:0x)?([0-9a-f]*)")


class Kind(IntEnum):
    """OTLP's numbers."""

    INTERNAL = 1
    SERVER = 2
    CLIENT = 3
    PRODUCER = 4
    CONSUMER = 5


class Span(msgspec.Struct, gc=False):
    """An end of 0 is that of an unfinished span. `attributes` holds only those that were asked for."""

    trace: str
    id: str
    parent: str
    name: str
    start_ns: int
    end_ns: int
    service: str = ""
    kind: int = Kind.INTERNAL
    failed: bool = False
    attributes: dict[str, Any] | None = None
    placed: bool = True  # else only its length is known


_KINDS: dict[object, int] = {
    spelling: kind
    for kind in Kind
    for spelling in (int(kind), kind.name, kind.name.lower(), f"SPAN_KIND_{kind.name}", f"SpanKind.{kind.name}")
}


def kind_of(spelled: int | str | None) -> int:
    return _KINDS.get(spelled, Kind.INTERNAL)


def plain_id(given: str | int | None, digits: int) -> str:
    """In lower-case hex, whether it came so, in base64 or as a number. Any other id stays as it is."""
    if type(given) is str and len(given) == digits:
        return given.lower()
    if not given:
        return ""
    if isinstance(given, int):
        return f"{given:0{digits}x}"
    if given.endswith("="):
        with contextlib.suppress(ValueError):
            return base64.urlsafe_b64decode(given).hex()
    found = _HEX.fullmatch(given.lower())
    return found[1].zfill(digits) if found else given
