"""The checks that a row of a golden set can state. Each is verified when the file is read, and none runs its code."""

import json
import math
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from trilemma.errors import InputError
from trilemma.records.record import Check

Test = Callable[[str], bool]
REGEX_TIMEOUT_S = 1.0
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-\u2212]\$?)?(?<![A-Za-z0-9^])"  # not the 2 of km2, and 3-4 has no minus
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,3}(?!\d))?"
)
_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL | re.IGNORECASE)


class UnscorableError(Exception):
    """The check itself failed, so the answer is neither right nor wrong."""


def test_for(check: Check, expected: Any, *, ignore_case: bool = False, tolerance: Any = None) -> Test:
    def plain(text: str) -> str:
        return " ".join(unicodedata.normalize("NFC", text.casefold() if ignore_case else text).split())

    if check is Check.EXACT:
        allowed = {plain(text) for text in _texts(expected)}
        return lambda answer: plain(answer) in allowed
    if check is Check.CONTAINS:
        needed = [plain(text) for text in _texts(expected)]
        return lambda answer: all(text in plain(answer) for text in needed)
    if check is Check.REGEX:
        return _matches(expected, ignore_case=ignore_case)
    return _is_near(expected, tolerance) if check is Check.NUMBER else _fits(expected)


def last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text[-10_000:])
    return Decimal(re.sub(r"[,$]", "", found[-1]).replace("\u2212", "-")) if found else None


def _texts(expected: Any) -> list[str]:
    items = expected if isinstance(expected, list) else [expected]
    if not items or not all(isinstance(item, str | int | float) and str(item).strip() for item in items):
        raise InputError("expected a text that is not blank, or a list of them")
    return [json.dumps(item) if isinstance(item, bool) else str(item) for item in items]


def _matches(pattern: Any, *, ignore_case: bool) -> Test:
    import regex

    if not isinstance(pattern, str):
        raise InputError("expected a regular expression, as a text")
    try:
        re.compile(pattern)
        if math.prod(int(count[:9]) for count in re.findall(r"\{(\d+)", pattern) if int(count[:9])) > 10**6:
            raise OverflowError("it repeats over a million times")  # the matcher would write them all out
        compiled = regex.compile(pattern, regex.IGNORECASE if ignore_case else 0)
    except (re.error, regex.error, RecursionError, OverflowError) as error:
        raise InputError(f"it is not a valid regular expression: {error}") from None

    def test(answer: str) -> bool:
        try:
            return compiled.search(answer.strip(), timeout=REGEX_TIMEOUT_S) is not None
        except TimeoutError:
            raise UnscorableError(f"its regular expression ran for over {REGEX_TIMEOUT_S:g} s") from None

    return test


def _is_near(expected: Any, tolerance: Any) -> Test:
    text = str(expected).rpartition("####")[2].strip()  # as GSM8K ends a worked answer
    if not _NUMBER.fullmatch(text.removeprefix("$").removesuffix("%")):
        raise InputError(f"expected a number such as 42 or 1234.5, not {text[:60]!r}")
    value, allowed = last_number(text) or Decimal(), str(tolerance or 0).strip()
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d{1,2})?\s*%?", allowed):
        raise InputError(f"expected a tolerance such as 0.01 or 2%, not {allowed[:60]!r}")
    reach = Decimal(allowed.rstrip("% ")) * (abs(value) / 100 if "%" in allowed else 1)
    return lambda answer: (found := last_number(answer)) is not None and abs(found - value) <= reach


def _fits(schema: Any) -> Test:
    import jsonschema
    import referencing

    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(schema, dict):
            raise InputError("expected a JSON schema, as an object")
        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        kind.check_schema(schema)
    except (ValueError, RecursionError, TypeError, jsonschema.SchemaError) as error:
        raise InputError(f"it is not a valid JSON schema: {getattr(error, 'message', error)!s:.200}") from None
    if re.search(r'"\$(?:ref|dynamicRef)": "[^#]', json.dumps(schema)):
        raise InputError("a $ref must point inside the schema, as in #/$defs/item; nothing is fetched")
    validator = kind(schema, registry=referencing.Registry())

    def test(answer: str) -> bool:
        fenced = _FENCE.fullmatch(answer.strip())
        try:
            document = json.loads(fenced[1] if fenced else answer, parse_constant=int)  # which refuses NaN
        except (ValueError, RecursionError):
            return False
        try:
            return bool(validator.is_valid(document))
        except Exception as error:  # a reference that leads nowhere, or in a circle
            raise UnscorableError(f"its schema cannot be applied ({type(error).__name__})") from None

    return test
