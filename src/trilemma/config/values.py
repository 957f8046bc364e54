"""The kinds of value that a setting can take, such as a count, a duration or a path.

A flag always gives text. A TOML file or a Python keyword may also give a number, a list, a table or an object.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import date, timedelta
from enum import Enum, Flag, StrEnum, auto
from numbers import Real
from pathlib import Path
from typing import Any, Generic, TypeGuard, TypeVar

import msgspec

from trilemma import units
from trilemma.errors import InputError, suggestion

T = TypeVar("T")
E = TypeVar("E", bound=StrEnum)

MAX_BODY_DEPTH = 32  # of the JSON that a setting puts in requests
_MONTH_S = 31 * 24 * 3600
_HEADER_NAME = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VARIABLE = re.compile(r"\$\{(\w+)\}")
_FRAMING_HEADERS = ("content-length", "transfer-encoding")


class Origin(Enum):
    """The way in which a value was given."""

    FILE = "file"
    FLAG = "flag"
    KEYWORD = "keyword"
    DERIVED = "derived"  # by Trilemma itself, as when a sweep sets the rate of a stage


class Scope(Flag):
    """What a value applies to: the whole run, or one named part of it."""

    RUN = auto()
    SEGMENT = auto()
    VARIANT = auto()
    POOL = auto()
    TIER = auto()

    @property
    def noun(self) -> str:
        """The scope's name in a message."""
        return str(self.name).lower()


class ValueSource(msgspec.Struct, frozen=True):
    """Where a value came from.

    `label` is what a message calls it, such as `--rate` or `trilemma.toml: traffic.rate`.
    A relative path in the value counts from `folder`.
    """

    label: str
    origin: Origin
    scope: Scope = Scope.RUN
    folder: str = ""

    def child(self, key: str) -> "ValueSource":
        """Returns the source of one key inside this value."""
        if not self.label:
            separator = ""
        elif self.label.endswith(":"):
            separator = " "
        else:
            separator = "."
        return msgspec.structs.replace(self, label=f"{self.label}{separator}{key[:80]}")


class NotScalarError(InputError):
    """A list or a table was given where one value is expected."""


class ValueType(Generic[T]):
    """A kind of value that is written as text in a small syntax, such as `100..300`. Subclasses accept more forms."""

    def __init__(self, metavar: str, parse: Callable[[str], T], format: Callable[[T], str] = str) -> None:
        self.metavar = metavar
        self.parse = parse
        self.format = format

    def read(self, value: object, source: ValueSource) -> T:
        """Returns the typed value, or raises InputError."""
        return self.parse(as_text(value))

    def read_many(self, value: object, source: ValueSource) -> list[T]:
        """Returns the values of a setting that may be repeated. One value stands for a list of one."""
        items = value if is_list(value) else [value]
        return [self.read(item, source) for item in items]


class Number(ValueType[float]):
    """A number within limits. Text may carry a unit, and a plain number is taken as it is."""

    def __init__(
        self,
        metavar: str,
        parse: Callable[[str], float],
        minimum: float,
        maximum: float,
        expected: str,
        format: Callable[[float], str] = "{:g}".format,
    ) -> None:
        super().__init__(metavar, self._parse_within_limits, format)
        self._parse_text = parse
        self._minimum = minimum
        self._maximum = maximum
        self._expected = expected

    def read(self, value: object, source: ValueSource) -> float:
        """Returns the number. Anything that is not a valid plain number is read, or refused, as text."""
        if is_number(value) and self._takes_plain_number(source) and self._minimum <= value <= self._maximum:
            return float(value)
        return self.parse(as_text(value))

    def _takes_plain_number(self, source: ValueSource) -> bool:
        return True

    def _parse_within_limits(self, text: str) -> float:
        value = self._parse_text(text)
        if not self._minimum <= value <= self._maximum:
            raise InputError(f"expected {self._expected}, not {text[:60]!r}")
        return value


class Quantity(Number):
    """A number that needs its unit, since a plain 0.5 could mean 50% or 0.5%."""

    def _takes_plain_number(self, source: ValueSource) -> bool:
        return False


class Duration(Number):
    """A time in seconds. It needs its unit, except in Python, where a plain number or a timedelta will do."""

    def __init__(self, minimum_s: float, maximum_s: float, expected: str) -> None:
        super().__init__("TIME", units.parse_seconds, minimum_s, maximum_s, expected, units.format_duration)

    def _takes_plain_number(self, source: ValueSource) -> bool:
        return source.origin is Origin.KEYWORD


class Count(ValueType[int]):
    """A whole number within limits. Text may end in k, M or B."""

    def __init__(self, minimum: int, maximum: int, metavar: str = "N") -> None:
        super().__init__(metavar, self._parse_within_limits)
        self._minimum = minimum
        self._maximum = maximum

    def read(self, value: object, source: ValueSource) -> int:
        """Returns the count. Anything that is not a valid plain integer is read, or refused, as text."""
        if is_number(value) and self._minimum <= value <= self._maximum and value == math.floor(value):
            return int(value)
        return self.parse(as_text(value))

    def _parse_within_limits(self, text: str) -> int:
        count = units.parse_count(text)
        if not self._minimum <= count <= self._maximum:
            raise InputError(f"expected a number from {self._minimum:,} to {self._maximum:,}, not {text[:60]!r}")
        return count


class TimeSyntax(ValueType[T]):
    """A time in a syntax of its own, such as the range `2s..10s`. In Python, a plain number means seconds."""

    def __init__(self, parse: Callable[[str], T], format: Callable[[T], str] = str) -> None:
        super().__init__("TIME", parse, format)

    def read(self, value: object, source: ValueSource) -> T:
        """Returns the typed value."""
        if is_number(value) and source.origin is Origin.KEYWORD:
            value = timedelta(seconds=min(value, _MONTH_S + 1))
        return super().read(value, source)


class CommaList(ValueType[T]):
    """One value that has parts. A flag joins them with commas, and a file may list them."""

    def read(self, value: object, source: ValueSource) -> T:
        """Returns the typed value of a text, a list, or a table of NAME = VALUE."""
        if isinstance(value, Mapping):
            return self.parse(",".join(f"{name}={as_text(part)}" for name, part in value.items()))
        if is_list(value):
            return self.parse(",".join(as_text(part) for part in value))
        return super().read(value, source)


class NamedValue(ValueType[T]):
    """A repeated value of the form NAME=VALUE, which a file may write as one table."""

    def __init__(self, metavar: str, parse: Callable[[str], T], separator: str = "=") -> None:
        super().__init__(metavar, parse)
        self._separator = separator

    def read_many(self, value: object, source: ValueSource) -> list[T]:
        """Returns one value for each key of a table, or for each item of a list."""
        if isinstance(value, Mapping):
            return [self.parse(f"{name}{self._separator}{as_text(part)}") for name, part in value.items()]
        return super().read_many(value, source)


class InlineTable(ValueType[Any]):
    """A TOML table with keys of the user's choice. `parse_entry` checks each key and value, and returns them."""

    def __init__(self, parse_entry: Callable[[str, Any], tuple[str, Any]]) -> None:
        super().__init__("TABLE", str)
        self._parse_entry = parse_entry

    def read(self, value: object, source: ValueSource) -> dict[str, Any]:
        """Returns the checked table."""
        if not isinstance(value, dict):
            raise InputError('expected a table, such as { name = "value" }')
        return dict(self._parse_entry(name, item) for name, item in value.items())


class Switch(ValueType[bool]):
    """True or false. It has the flags --name and --no-name, unless `flag_sets` says what its only flag sets."""

    def __init__(self, flag_sets: bool | None = None) -> None:
        super().__init__("", parse_switch, as_text)
        self.flag_sets = flag_sets

    def read(self, value: object, source: ValueSource) -> bool:
        """Returns the boolean."""
        if isinstance(value, bool):
            return value
        return super().read(value, source)


class FilePath(ValueType[Path]):
    """A path. In a TOML file, a relative path counts from that file's folder."""

    def __init__(self, metavar: str = "FILE") -> None:
        super().__init__(metavar, parse_path)

    def read(self, value: object, source: ValueSource) -> Path:
        """Returns the path, resolved against the folder of its source."""
        return source.folder / super().read(value, source)


class FileName(ValueType[str]):
    """A path that is kept as text, for settings that are sent to another process."""

    def __init__(self, metavar: str = "FILE") -> None:
        super().__init__(metavar, parse_name)

    def read(self, value: object, source: ValueSource) -> str:
        """Returns the path, resolved against the folder of its source."""
        return str(PATH.read(value, source))


def choice(metavar: str, *choices: str) -> ValueType[str]:
    """Returns the type of a value that is one of these words."""
    return ValueType(metavar, lambda text: parse_choice(text, choices))


def enum_choice(metavar: str, members: type[E]) -> ValueType[E]:
    """Returns the type of a value that is a member of this enum."""
    return ValueType(metavar, lambda text: members(parse_choice(text, members)))


def share(minimum: float, maximum: float, expected: str) -> Quantity:
    """Returns the type of a fraction that is written as a percentage."""
    return Quantity("SHARE", units.parse_share, minimum, maximum, expected, format_percentage)


def byte_size(minimum: int, maximum: int, expected: str) -> ValueType[int]:
    """Returns the type of a number of bytes, such as 64MB."""
    size = Number("SIZE", units.parse_bytes, minimum, maximum, expected)
    return ValueType("SIZE", lambda text: int(size.parse(text)), lambda count: f"{count / 1e6:g}MB")


def whole_seconds(minimum: int, maximum: int) -> ValueType[int]:
    """Returns the type of a time that must be a whole number of seconds."""

    def parse(text: str) -> int:
        seconds = round(units.parse_seconds(text), 6)
        if not minimum <= seconds <= maximum or not seconds.is_integer():
            raise InputError(f"expected whole seconds from {minimum}s to {maximum}s, not {text[:60]!r}")
        return int(seconds)

    return TimeSyntax(parse, units.format_duration)


def parse_choice(text: str, choices: Iterable[str]) -> str:
    """Returns the text if it is one of the choices, and else suggests the nearest one."""
    words = list(choices)
    if text not in words:
        raise InputError(f"{text[:60]!r} is unknown; {suggestion(text, words)}")
    return text


def parse_switch(text: str) -> bool:
    """Parses `true` or `false`."""
    return parse_choice(text, ("true", "false")) == "true"


def parse_name(text: str) -> str:
    """Returns the text if it can stand in a message or a report: it is not empty, and it is printable."""
    if not text.strip() or not text.isprintable():
        raise InputError("expected a name that is not empty and holds only printable characters")
    return text


def parse_path(text: str) -> Path:
    """Parses a path, and expands a leading ~ if it names a known user."""
    try:
        return Path(parse_name(text)).expanduser()
    except RuntimeError:
        return Path(text)


def parse_pair(text: str) -> tuple[str, str]:
    """Parses NAME=VALUE."""
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise InputError(f"expected NAME=VALUE, not {text[:60]!r}")
    return name.strip(), value.strip()


def parse_header(text: str) -> tuple[str, str]:
    """Parses `NAME: VALUE` into a name in lower case and a value."""
    name, colon, value = text.partition(":")
    name = name.strip().lower()
    if not colon or not _HEADER_NAME.fullmatch(name):
        raise InputError("expected 'NAME: VALUE', such as 'x-team: search'")
    if name in _FRAMING_HEADERS:
        raise InputError(f"{name} follows from the body, and cannot be set")
    return name, value.strip()


def find_header_variables(value: str) -> list[str]:
    """Returns the environment variables that a header's value names as `${VARIABLE}`."""
    return _HEADER_VARIABLE.findall(value)


def expand_header(name: str, value: str) -> str:
    """Returns a header's value with each `${VARIABLE}` read from the environment."""

    def read_variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(f"header {name}: the environment variable {match[1]} is not set")
        return os.environ[match[1]].strip()

    value = _HEADER_VARIABLE.sub(read_variable, value)
    if not value.isprintable():
        raise InputError(f"header {name}: its value holds a line break or another control character; remove it")
    return value


def format_percentage(fraction: float) -> str:
    """Formats a fraction as it would be typed, such as 20%."""
    return f"{fraction * 100:g}%"


def as_text(value: object) -> str:
    """Returns a single value from a file or a keyword as it would be typed after a flag."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, timedelta):
        return f"{value.total_seconds()}s"
    if not isinstance(value, str | Real | os.PathLike | date):
        raise NotScalarError("expected one number or text")
    return str(value)


def is_number(value: object) -> TypeGuard[float]:
    """Returns whether a value is a number, and not a boolean."""
    return isinstance(value, Real) and not isinstance(value, bool)


def is_list(value: object) -> TypeGuard[Iterable[Any]]:
    """Returns whether a value is a list or another iterable, and not a text or a table."""
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)


TEXT = ValueType("TEXT", parse_name)
NAME = ValueType("NAME", parse_name)
VARIABLE = ValueType("VARIABLE", str)  # the name of an environment variable, which no message may repeat
PATH = FilePath()
FOLDER = FilePath("FOLDER")
SWITCH = Switch()
FLAG = Switch(flag_sets=True)
SEED = ValueType("N", units.parse_count)
DURATION = Duration(1e-3, _MONTH_S, "a time from 1ms to 744h")
DELAY = Duration(0, _MONTH_S, "a time from 0 to 744h")
SHARE = share(0, 1, "a share from 0% to 100%")
POSITIVE_SHARE = share(1e-6, 1, "a share above 0%, up to 100%")
REQUEST_RATE = Number("R", units.parse_rate, 1e-5, 1e6, "a rate above 0, up to 1M a second")
USD_PER_HOUR = Number("USD", units.parse_usd, 0, 1e9, "dollars an hour")
USD_PER_MILLION_TOKENS = Number("USD", units.parse_usd, 0, 1e9, "dollars per million tokens")
