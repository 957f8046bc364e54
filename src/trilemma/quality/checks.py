"""The checks that a row of a golden set can state. Each is verified when the file is read, and none runs its code."""

import json
import math
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from trilemma.errors import InputError
from trilemma.quality.numbers import last_number, last_number_readings, read_number
from trilemma.records.record import Check

Test = Callable[[str], bool]
REGEX_TIMEOUT_S = 1.0
_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL | re.IGNORECASE)


class UnscorableError(Exception):
    """The check itself failed, so the answer is neither right nor wrong."""


def test_for(
    check: Check, expected: Any, *, ignore_case: bool = False, tolerance: Any = None, decimal: str = "point"
) -> Test:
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
    return _is_near(expected, tolerance, decimal) if check is Check.NUMBER else _fits(expected)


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


def number_text(expected: Any) -> str:
    return str(expected).rpartition("####")[2].strip()  # as GSM8K ends a worked answer


def _is_near(expected: Any, tolerance: Any, decimal: str) -> Test:
    """`decimal` is the mark of numbers that are written as text."""
    value = read_number(number_text(expected), decimal if isinstance(expected, str) else "point")
    if value is None:
        example = "1234.5" if decimal == "point" else "1234,5"
        raise InputError(f"expected a number such as 42 or {example}, not {number_text(expected)[:60]!r}")
    allowed = str(tolerance or 0).strip()
    stated = read_number(allowed, decimal if isinstance(tolerance, str) else "point")
    if stated is None or stated < 0:
        raise InputError(f"expected a tolerance such as 0.01 or 2%, not {allowed[:60]!r}")
    reach = stated * abs(value) / 100 if "%" in allowed else stated

    def test(answer: str) -> bool:
        readings = last_number_readings(answer) if decimal == "comma" else [last_number(answer)]
        return any(found is not None and abs(found - value) <= reach for found in readings)

    return test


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
