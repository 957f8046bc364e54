"""Records how one request was adapted to one backend, and says why a request cannot be."""

import re
from collections.abc import Iterable
from typing import Any, TypeVar
from urllib.parse import quote

from trilemma.errors import InputError

T = TypeVar("T")
DROPPED_HEADER = "x-trilemma-dropped"
_MAX_NAMES = 32
_MAX_NAME_LENGTH = 64
_MAX_RETRIES = 4
_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "a text", bool: "true or false"}
_REFUSES_A_FIELD = re.compile(
    r"unsupported|(not|n't) (support|permitted|allowed|enabled|both)|cannot both|deprecated|unrecognized|unknown"
)


class UnsupportedError(InputError):
    """The request cannot be sent to this backend with its meaning kept. `field` is the path of the cause."""

    def __init__(self, field: str, reason: str) -> None:
        self.field = field[:200]
        self.reason = reason
        super().__init__(f"{self.field} {reason}")


def expect(value: Any, kind: type[T], field: str) -> T:
    """Returns the value, or raises UnsupportedError if it is not of that JSON type."""
    if not isinstance(value, kind):
        raise UnsupportedError(field, f"must be {_KINDS[kind]}")
    return value


class Adaptation:
    """What was dropped or changed in a request, and what the reply needs in turn."""

    __slots__ = ("answer_tool", "changed", "optional", "refused", "single_call", "stops", "tool_names")

    def __init__(self) -> None:
        self.refused: tuple[str, ...] = ()  # the fields that this backend has refused in an earlier try
        self.start()

    def start(self) -> None:
        """Forgets the last try, but for what the backend refused."""
        self.changed: dict[str, None] = {}  # an ordered set
        self.optional: Iterable[str] = ()  # the fields that were sent, and that another try could do without
        self.tool_names: dict[str, str] = {}  # from the backend's name to the client's
        self.stops: list[str] = []  # that the gateway applies to the reply itself
        self.answer_tool: str | None = None  # whose arguments are the answer
        self.single_call = False

    @property
    def rewrites_reply(self) -> bool:
        return bool(self.tool_names or self.stops)

    def note(self, field: str) -> None:
        """Notes that a field did not reach the backend as the client wrote it."""
        if len(self.changed) <= _MAX_NAMES:
            self.changed[field] = None

    def header(self) -> str:
        """Lists the fields, percent-encoded since a client chose their names. A list that was cut ends in `...`."""
        names = [quote(name, safe="", errors="replace")[:_MAX_NAME_LENGTH] for name in self.changed]
        if len(names) > _MAX_NAMES:
            names[_MAX_NAMES:] = ["..."]
        return ",".join(names)

    def learn_from(self, refusal: bytes) -> bool:
        """Says whether the backend refused an optional field by name. If so, the next try does without it."""
        text = refusal[:4096].decode(errors="replace").lower()
        if len(self.refused) >= _MAX_RETRIES or not _REFUSES_A_FIELD.search(text):
            return False
        words = set(re.findall(r"[a-z]+", text.replace("_", "").replace("stopsequences", "stop")))
        for field in self.optional:
            if field.replace("_", "") in words and field not in self.refused:
                self.refused += (field,)
                return True
        return False
