"""Numbers in a golden set and in answers, written with a decimal point or a decimal comma."""

import re
from collections.abc import Iterable
from decimal import Decimal

from trilemma.errors import InputError

MARKS = ("point", "comma")
_SPACES = " \u00a0\u202f\u2009'\u2019"
_EXPONENT = r"(?:[eE][-+]?\d{1,3}(?!\d))?"
_START = r"(?:(?<![\w)])[-\u2212]\$?)?(?<![A-Za-z0-9^])"  # not the 2 of km2, and 3-4 has no minus
_WITH_POINT = re.compile(
    rf"{_START}(?:(?<![\d,])0,\d+(?![\d,.]\d)|(?:\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?){_EXPONENT}"
)
_WITH_EITHER = re.compile(
    rf"{_START}(?:(?:\d{{1,3}}(?:[{_SPACES}]\d{{3}}(?!\d))+|\d+)(?:[.,]\d+)*|(?<![\w.])\.\d+){_EXPONENT}"
)


def read_number(text: str, mark: str) -> Decimal | None:
    """None if the text is no number with this decimal mark. The other mark, or a space, may part thousands."""
    decimal, group = (".", ",") if mark == "point" else (",", ".")
    text = text.strip().replace("\u2212", "-").replace("$", "").removesuffix("%").strip()
    whole = rf"[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+|\d+|(?=[{decimal}]\d)"
    if not re.fullmatch(rf"[-+]?(?:{whole})(?:[{decimal}]\d*)?{_EXPONENT}", text):
        return None
    return Decimal(re.sub(f"[{group}{_SPACES}]", "", text).replace(",", "."))


def last_number(text: str) -> Decimal | None:
    """A comma parts thousands, except after a lone 0."""
    found = _WITH_POINT.findall(text[-10_000:])
    if not found:
        return None
    digits = re.sub(r"^(-?)0,(?=\d+(?:[eE]|$))", r"\g<1>0.", found[-1].replace("$", "").replace("\u2212", "-"))
    return Decimal(digits.replace(",", ""))


def last_number_readings(text: str) -> list[Decimal]:
    """For a set with decimal commas, whose model may answer in either way."""
    found = _WITH_EITHER.findall(text[-10_000:])
    readings = [read_number(found[-1], mark) for mark in MARKS] if found else []
    return [reading for reading in readings if reading is not None]


class AmbiguousNumberError(InputError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def decimal_mark(cells: Iterable[tuple[int, str]], separator: str) -> str:
    """The mark that explains all of a file's numbers, each given with its line.

    Where both do, `1,250` has a thousands mark in JSON and in a file that is separated by commas, and `1.250` has a
    decimal point in any file without semicolons. Otherwise the user has to say.
    """
    only: dict[str, tuple[int, str]] = {}
    doubt = None
    for line, text in cells:
        readings = {mark: number for mark in MARKS if (number := read_number(text, mark)) is not None}
        if len(readings) == 1:
            only.setdefault(next(iter(readings)), (line, text))
        elif len(set(readings.values())) > 1 and (separator == ";" or (separator in ("\t", "|") and "," in text)):
            doubt = doubt or (line, text)
    if len(only) > 1:
        (first_line, first), (line, text) = sorted(only.values())
        cause = f"{text[:60]!r} has another decimal mark than {first[:60]!r} on line {first_line}"
        raise AmbiguousNumberError(line, f"{cause}; write both alike, or say which is right with --decimal")
    if doubt and not only:
        cause = f"{doubt[1][:60]!r} can be read in two ways; add --decimal point or --decimal comma"
        raise AmbiguousNumberError(doubt[0], cause)
    return next(iter(only), "point")
