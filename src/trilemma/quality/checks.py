"""The checks that a row of a golden set can state. Each is verified when the file is read, and none runs its code."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from trilemma.errors import InputError
from trilemma.quality.normalizing import normalized
from trilemma.quality.numbers import last_number, last_number_readings, read_number
from trilemma.quality.sandbox import CHECKS, LimitError, TimeLimitError
from trilemma.records.record import Check

Test = Callable[[str], bool]
CHECK_LIMIT_S = 1.0
_SCHEMA_READ_LIMIT_S = 10.0
_FENCE = "```"


class UnscorableError(Exception):
    """The check itself failed, so the answer is neither right nor wrong."""


class CheckTimeoutError(UnscorableError):
    """A pattern or a schema used up its time."""


@dataclass
class TimeLimit:
    """The CPU time that a pattern or a schema may take on one answer. Its owner may change it between answers."""

    seconds: float = CHECK_LIMIT_S


def test_for(
    check: Check,
    expected: Any,
    *,
    ignore_case: bool = False,
    tolerance: Any = None,
    decimal: str = "point",
    time_limit: TimeLimit | None = None,
) -> Test:
    def plain(text: str) -> str:
        return " ".join(normalized("NFC", text.casefold() if ignore_case else text).split())

    if check is Check.EXACT:
        allowed = {plain(text) for text in _texts(expected)}
        return lambda answer: plain(answer) in allowed
    if check is Check.CONTAINS:
        needed = [plain(text) for text in _texts(expected)]
        return lambda answer: _contains_all(plain(answer), needed)
    if check is Check.REGEX:
        return _matches(expected, time_limit or TimeLimit(), ignore_case=ignore_case)
    if check is Check.NUMBER:
        return _is_near(expected, tolerance, decimal)
    return _fits(expected, time_limit or TimeLimit())


def _contains_all(answer: str, needed: list[str]) -> bool:
    return all(text in answer for text in needed)


def _texts(expected: Any) -> list[str]:
    items = expected if isinstance(expected, list) else [expected]
    if not items or not all(isinstance(item, str | int | float) and str(item).strip() for item in items):
        raise InputError("expected a text that is not blank, or a list of them")
    return [json.dumps(item) if isinstance(item, bool) else str(item) for item in items]


def _matches(pattern: Any, time_limit: TimeLimit, *, ignore_case: bool) -> Test:
    from trilemma.quality.patterns import compile_pattern

    if not isinstance(pattern, str):
        raise InputError("expected a regular expression, as a text")
    compiled = compile_pattern(pattern, ignore_case=ignore_case)

    def test(answer: str) -> bool:
        try:
            return compiled.search(answer.strip(), concurrent=True, timeout=time_limit.seconds) is not None
        except TimeoutError:
            raise CheckTimeoutError(f"its regular expression ran for over {time_limit.seconds:g} s") from None
        except MemoryError:
            raise UnscorableError("its regular expression ran out of memory") from None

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


def _fits(schema: Any, time_limit: TimeLimit) -> Test:
    from trilemma.quality.schemas import fits

    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        schema_text = json.dumps(schema)
    except (ValueError, RecursionError, TypeError) as error:
        raise InputError(f"it is not a valid JSON schema: {error!s:.200}") from None
    if not isinstance(schema, dict):
        raise InputError("expected a JSON schema, as an object")
    _check_schema(schema_text)

    def test(answer: str) -> bool:
        try:
            return CHECKS.run(time_limit.seconds, fits, schema_text, _without_fence(answer))
        except TimeLimitError as error:
            raise CheckTimeoutError(f"its schema {error}") from None
        except (LimitError, InputError) as error:
            raise UnscorableError(f"its schema {error}") from None

    return test


@lru_cache(maxsize=256)
def _check_schema(schema_text: str) -> None:
    from trilemma.quality.schemas import check_schema

    try:
        CHECKS.run(_SCHEMA_READ_LIMIT_S, check_schema, schema_text)
    except LimitError as error:
        raise InputError(f"reading the schema {error}; make it smaller") from None
    if re.search(r'"\$(?:ref|dynamicRef)": "[^#]', schema_text):
        raise InputError("a $ref must point inside the schema, as in #/$defs/item; nothing is fetched")


def _without_fence(answer: str) -> str:
    text = answer.strip()
    if not (text.startswith(_FENCE) and text.endswith(_FENCE)):
        return answer
    inner = text[len(_FENCE) : -len(_FENCE)]
    if inner[:4].lower() == "json":
        inner = inner[4:]
    return inner.strip()
