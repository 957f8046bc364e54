"""A golden set's cases, and the score of an answer to one. An answer must pass every check of its case."""

import contextlib
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from trilemma.errors import InputError
from trilemma.quality.checks import CheckTimeoutError, Test, TimeLimit, UnscorableError, number_text, test_for
from trilemma.records.record import Check
from trilemma.tables.delimited import key_of

Scorer = Callable[[str, dict[str, Any]], Any]
_STATED = {
    Check.EXACT: ("exact",),
    Check.CONTAINS: ("contains",),
    Check.REGEX: ("regex", "regexp", "pattern"),
    Check.NUMBER: ("number",),
    Check.SCHEMA: ("schema", "jsonschema"),
    Check.JUDGE: ("judge", "rubric"),
}
_EXPECTED = ("expected", "answer", "reference", "expectedoutput", "expectedanswer", "groundtruth", "ideal")


class Rules(NamedTuple):
    """`check` is how a row's plain `expected` is used."""

    check: Check
    ignore_case: bool = False
    scorer: Scorer | None = None
    has_judge: bool = False
    decimal: str = "point"
    time_limit: TimeLimit | None = None


class Mark(NamedTuple):
    """`score` is None if it could not be told, and `problem` then says why."""

    score: float | None
    missed: Check | None = None
    problem: str | None = None
    timed_out: bool = False


@dataclass(frozen=True)
class Case:
    row: dict[str, Any]
    tests: list[tuple[Check, Test]]
    scorer: Scorer | None
    rubric: str | None

    @classmethod
    def of(cls, row: dict[str, Any], rules: Rules) -> "Case":
        cells = {key_of(str(name)): value for name, value in row.items() if value not in (None, "") and value == value}
        stated = {check: cells[key] for check, keys in _STATED.items() for key in keys if key in cells}
        expected = next((cells[key] for key in _EXPECTED if key in cells), None)
        if not rules.scorer and (typo := next((key for key in cells if _meant(key)), None)):
            raise InputError(f"{typo[:60]} is not a check; did you mean {_meant(typo)}? If not, rename it")
        rubric = str(stated.pop(Check.JUDGE, "")) or None
        if expected is not None and (rubric or rules.check is Check.JUDGE):
            rubric = f"{rubric or 'The answer must agree with the reference.'}\nReference: {expected}"
        elif expected is not None and not stated and rules.check is not Check.SCORER:
            stated[rules.check] = expected
        if rubric and not rules.has_judge:
            raise InputError("the row is for a judge; name its endpoint with --judge")
        if not (stated or rubric or rules.scorer):
            raise InputError(f"nothing says what a right answer is; give it expected, or one of {', '.join(_STATED)}")
        return cls(
            row, [(check, _test(check, value, cells, rules)) for check, value in stated.items()], rules.scorer, rubric
        )

    def mark(self, answer: str) -> Mark:
        """By all but the judge."""
        try:
            if missed := next((check for check, test in self.tests if not test(answer)), None):
                return Mark(0.0, missed)
        except UnscorableError as error:
            return Mark(None, problem=str(error), timed_out=isinstance(error, CheckTimeoutError))
        return _by_function(self.scorer, answer, self.row) if self.scorer else Mark(1.0)


def number_texts(row: dict[str, Any], check: Check) -> list[str]:
    """The texts in a row that are read as numbers."""
    keys = [*_STATED[Check.NUMBER], "tolerance"]
    if check is Check.NUMBER:
        keys += _EXPECTED
    return [number_text(value) for name, value in row.items() if isinstance(value, str) and key_of(str(name)) in keys]


@lru_cache(maxsize=256)
def _meant(key: str) -> str | None:
    """A misspelt check would pass every answer in silence."""
    known = [*(name for names in _STATED.values() for name in names), "tolerance", "expected"]
    return None if key in (*known, *_EXPECTED) else next(iter(get_close_matches(key, known, 1, 0.82)), None)


def _test(check: Check, expected: Any, cells: Mapping[str, Any], rules: Rules) -> Test:
    try:
        return test_for(
            check,
            expected,
            ignore_case=rules.ignore_case,
            tolerance=cells.get("tolerance"),
            decimal=rules.decimal,
            time_limit=rules.time_limit,
        )
    except InputError as error:
        raise InputError(f"{check}: {error}") from None


def _by_function(scorer: Scorer, answer: str, row: dict[str, Any]) -> Mark:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is the result's
            score = scorer(answer, dict(row))
    except (Exception, SystemExit) as error:
        return Mark(None, problem=f"the scorer raised {type(error).__name__}")  # its text may quote the answer
    if not isinstance(score, Real | np.bool_) or math.isnan(float(score)) or not 0 <= float(score) <= 1:
        return Mark(None, problem="the scorer must give True, False or a number from 0 to 1")
    return Mark(float(score), Check.SCORER if float(score) < 1 else None)
