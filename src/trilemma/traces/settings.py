"""The settings of `explain`, and the parsers of its formulas, stage times, what-ifs and stage targets.

A formula has stage names and numbers, in sequence with `+` or in parallel with `max(...)`. It is never run as code.
`--help` loads this module, so it must not import NumPy.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from statistics import NormalDist
from typing import Annotated, Literal, NamedTuple, TypeVar

from trilemma.analysis.settings import AnalysisSettings
from trilemma.analysis.targets import Target
from trilemma.config import values
from trilemma.config.schema import Option, Section, Settings
from trilemma.config.values import ValueType
from trilemma.errors import InputError
from trilemma.pricing.settings import StatedTokenPrices, parse_model_prices
from trilemma.units import parse_factor, parse_seconds, parse_share

TRACE_ENDS: tuple[str, ...] = ("root", "first-token", "last-span")  # the values of --until
MAX_STAGE_MS = 86_400_000
_MAX_TEXT_LENGTH = 1000  # that a regular expression is matched against
T = TypeVar("T")


# Formulas.

_MAX_FORMULA_DEPTH = 50
_MAX_FORMULA_TERMS = 200
_FORMULA_TOKEN = re.compile(r"\s*([^\W\d]\w*|[0-9.]+\s*(?:(?:us|ms|s)\b)?|\S)")
FormulaOperator = Literal["+", "max"]


class FormulaNode(NamedTuple):
    """Two or more terms in sequence (`+`) or in parallel (`max`)."""

    operator: FormulaOperator
    terms: tuple["FormulaTerm", ...]


FormulaTerm = str | float | FormulaNode  # a stage's name, a number of milliseconds, or a combination


def parse_formula(text: str) -> FormulaTerm:
    """Parses a formula such as `route + max(search, guard) + 5ms`."""
    tokens = [(match[1].strip(), match.start(1)) for match in _FORMULA_TOKEN.finditer(text.rstrip())]
    operands = [token for token, _ in tokens if token != "max" and (token[0].isalnum() or token[0] == "_")]
    if len(operands) > _MAX_FORMULA_TERMS:
        raise InputError(f"a formula may have up to {_MAX_FORMULA_TERMS} terms")
    parser = _FormulaParser(tokens, end=len(text))
    formula = parser.parse_sum(depth=0)
    parser.expect("", "+ or the end")
    return formula


def format_formula(term: FormulaTerm) -> str:
    """Returns a formula as text that `parse_formula` reads."""
    if isinstance(term, str):
        return term
    if not isinstance(term, FormulaNode):
        return f"{term:.6f}".rstrip("0").rstrip(".")
    texts = map(format_formula, term.terms)
    return " + ".join(texts) if term.operator == "+" else f"max({', '.join(texts)})"


def evaluate_formula(
    term: FormulaTerm, leaf_value: Callable[[str | float], T], add: Callable[[T, T], T], maximum: Callable[[T, T], T]
) -> T:
    """Evaluates a formula with these two operations, so that the values may be numbers or whole arrays."""
    if not isinstance(term, FormulaNode):
        return leaf_value(term)
    values = (evaluate_formula(inner, leaf_value, add, maximum) for inner in term.terms)
    return functools.reduce(add if term.operator == "+" else maximum, values)


def combine_terms(operator: FormulaOperator, terms: Iterable[FormulaTerm]) -> FormulaTerm:
    """Joins terms with an operator, flattening those that have the same one. No terms at all make 0."""
    flattened: list[FormulaTerm] = []
    for term in terms:
        if isinstance(term, FormulaNode) and term.operator == operator:
            flattened += term.terms
        else:
            flattened.append(term)
    if len(flattened) > 1:
        return FormulaNode(operator, tuple(flattened))
    return flattened[0] if flattened else 0.0


def formula_leaves(term: FormulaTerm) -> Iterator[str | float]:
    """Yields the names and numbers in a formula, from left to right."""
    if isinstance(term, FormulaNode):
        for inner in term.terms:
            yield from formula_leaves(inner)
    else:
        yield term


def prune_formula(term: FormulaTerm, is_dropped: Callable[[str], bool]) -> FormulaTerm:
    """Returns a formula without the names that the function selects. It is 0 if nothing is left."""
    if isinstance(term, FormulaNode):
        pruned = (prune_formula(inner, is_dropped) for inner in term.terms)
        return combine_terms(term.operator, filter(None, pruned))
    return 0.0 if isinstance(term, str) and is_dropped(term) else term


class _FormulaParser:
    """A recursive-descent parser over tokens, each paired with its position. The end of the text is an empty token."""

    def __init__(self, tokens: list[tuple[str, int]], end: int) -> None:
        self._stack = [("", end), *reversed(tokens)]

    def parse_sum(self, depth: int) -> FormulaTerm:
        """Parses one or more terms with `+` between them."""
        if depth > _MAX_FORMULA_DEPTH:
            raise InputError(f"a formula may be nested up to {_MAX_FORMULA_DEPTH} deep")
        terms = [self._parse_term(depth)]
        while self._accept("+"):
            terms.append(self._parse_term(depth))
        return combine_terms("+", terms)

    def expect(self, token: str, description: str) -> None:
        """Consumes this token, or raises an error that says what was expected."""
        if not self._accept(token):
            raise self._syntax_error(description)

    def _parse_term(self, depth: int) -> FormulaTerm:
        if self._accept("max"):
            self.expect("(", "( after max")
            terms = [self.parse_sum(depth + 1)]
            while self._accept(","):
                terms.append(self.parse_sum(depth + 1))
            self.expect(")", "+, a comma or )")
            return combine_terms("max", terms)
        if self._accept("("):
            term = self.parse_sum(depth + 1)
            self.expect(")", "+ or )")
            return term
        token, _ = self._stack[-1]
        if not token.isidentifier() and not re.match("[0-9.]", token):
            raise self._syntax_error("a stage's name, a number, max or (")
        self._stack.pop()
        if token.isidentifier():
            return token
        ms = parse_seconds(token if token.endswith("s") else f"{token}ms") * 1000
        if ms > MAX_STAGE_MS:
            raise InputError("a number in a formula may be up to a day")
        return ms

    def _accept(self, token: str) -> bool:
        """Consumes the next token if it is this one, and returns whether it was."""
        if self._stack[-1][0] != token:
            return False
        self._stack.pop()
        return True

    def _syntax_error(self, expected: str) -> InputError:
        token, position = self._stack[-1]
        found = repr(token[:40]) if token else "the end"
        return InputError(f"at character {position + 1}, expected {expected}, not {found}")


# Stage times, for --stage.

_STAGE_TIME_FORMS = "NAME=20ms, NAME=10ms..50ms, NAME=p50:30ms,p99:200ms or NAME=mean:30ms,sd:10ms"
_MAX_SIGMA = 4.0


class StageDistribution(NamedTuple):
    """A stage's duration: uniform from `low_ms` to `high_ms`, or with a `sigma`, log-normal with that median."""

    name: str
    low_ms: float
    high_ms: float
    sigma: float = 0.0
    share: float = 1.0  # of the requests that have the stage

    @classmethod
    def parse(cls, text: str) -> "StageDistribution":
        """Parses the value of --stage."""
        name, _, description = text.partition("=")
        name = name.strip()
        parts = [part.strip().rpartition(":") for part in description.lower().split(",")]
        values = {key.strip(): value for key, _, value in parts}
        if not name.isidentifier() or not description.strip() or len(values) < len(parts):
            raise InputError(f"expected {_STAGE_TIME_FORMS}, not {text[:80]!r}")
        share = parse_share(values.pop("share", "100%"))
        if set(values) == {""}:
            low, _, high = values[""].partition("..")
            low_ms = _parse_ms(low)
            high_ms = _parse_ms(high or low)
            if low_ms > high_ms:
                raise InputError(f"{name}: a range goes from the lower time to the higher")
            return cls(name, low_ms, high_ms, share=share)
        median_ms, sigma = _fit_log_normal(name, {key: _parse_ms(value) for key, value in values.items()})
        if sigma > _MAX_SIGMA:
            raise InputError(f"{name}: its times are too far apart for a log-normal law")
        return cls(name, median_ms, median_ms, sigma, share)


def _fit_log_normal(name: str, figures_ms: dict[str, float]) -> tuple[float, float]:
    """Returns the median and the sigma that match a mean and a standard deviation, or two percentiles."""
    if set(figures_ms) == {"mean", "sd"} and figures_ms["mean"]:
        variance = math.log1p((figures_ms["sd"] / figures_ms["mean"]) ** 2)
        return figures_ms["mean"] / math.exp(variance / 2), math.sqrt(variance)
    if len(figures_ms) != 2 or not all(re.fullmatch(r"p[\d.]+", key) for key in figures_ms):
        raise InputError(f"expected {_STAGE_TIME_FORMS}, with ,share:40% if only some requests have it")
    points = [(NormalDist().inv_cdf(Target.from_figure(f"e2e.{key}").share), ms) for key, ms in figures_ms.items()]
    (low_z, low_ms), (high_z, high_ms) = sorted(points)
    if not 0 < low_ms <= high_ms or low_z == high_z:
        raise InputError(f"{name}: expected two percentiles with times above 0, of which the higher is the longer")
    sigma = math.log(high_ms / low_ms) / (high_z - low_z)
    return low_ms / math.exp(min(sigma, _MAX_SIGMA) * low_z), sigma


def _parse_ms(text: str) -> float:
    ms = parse_seconds(text) * 1000
    if ms > MAX_STAGE_MS:
        raise InputError(f"expected a time of up to a day, not {text[:60]!r}")
    return ms


# What-ifs, for --what-if.

_CHANGE_FORMS = "STAGE=0.5x, STAGE=20ms, STAGE=removed, STAGE=cached:40% or STAGE=beside:OTHER"
_MAX_FACTOR = 1000


class StageChange(NamedTuple):
    """A change to try on a stage. A `share` of its spans take `replacement_ms`, and the rest `factor` as long."""

    text: str
    stage: str
    factor: float = 1.0
    share: float = 0.0
    replacement_ms: float = 0.0
    free: bool = False  # the spans in that share also cost nothing
    parallel_with: str | None = None  # or else: the stage runs in parallel with this other one

    @classmethod
    def parse(cls, text: str) -> "StageChange":
        """Parses the value of --what-if."""
        match = re.fullmatch(r"\s*(.+?)\s*=\s*beside[: ]\s*(.+?)\s*", text[:_MAX_TEXT_LENGTH])
        if match:
            return cls(text.strip(), match[1], parallel_with=match[2])
        stage, _, how = text.rpartition("=")
        if stage.strip():
            with contextlib.suppress(InputError):
                change = _parse_duration_change(cls(text.strip(), stage.strip()), how.strip())
                if change:
                    return change
        raise InputError(f"expected {_CHANGE_FORMS}, not {text[:80]!r}")


def _parse_duration_change(change: StageChange, how: str) -> StageChange | None:
    """Fills in a change from the text after its `=`. Returns None if that has none of the known forms."""
    word, *arguments = re.split(r"\s*:\s*|(?<=cached) ", how.lower())
    if word == "cached" and len(arguments) in (1, 2):
        hit_ms = _parse_ms(arguments[1]) if len(arguments) == 2 else 0.0
        return change._replace(share=parse_share(arguments[0]), replacement_ms=hit_ms, free=True)
    if word in ("removed", "remove") and not arguments:
        return change._replace(share=1.0, free=True)
    if word.endswith(("x", "\u00d7")) and not arguments and parse_factor(word) <= _MAX_FACTOR:
        return change._replace(factor=parse_factor(word))
    if word[-1:].isalpha():
        return change._replace(share=1.0, replacement_ms=_parse_ms(how))
    return None


# Targets.


def expand_stage_target(text: str) -> str:
    """Expands the short form of a stage's target, STAGE.p95<200ms, to STAGE:e2e.p95<200ms. Other text is unchanged."""
    with contextlib.suppress(InputError):
        Target.parse(text)
        return text
    match = re.fullmatch(r"\s*(.+?)[.:]((?:p|tm)\d[\d.]*|mean|max)(\s*[<\u2264][^<]*)", text[:_MAX_TEXT_LENGTH])
    return f"{match[1]}:e2e.{match[2]}{match[3]}" if match else text


STAGE_TARGET = ValueType("TARGET", lambda text: Target.parse(expand_stage_target(text)))


class SpanSettings(Settings, frozen=True):
    """How spans are read as the stages of a pipeline."""

    section = Section("explain", "traces and stages")

    until: Annotated[
        str, Option(values.choice("END", *TRACE_ENDS), f"Where a trace ends: {', '.join(TRACE_ENDS)}.")
    ] = "root"
    answer_stage: Annotated[
        str | None,
        Option(
            values.NAME,
            "The spans whose first token the user sees.",
            default="the root, or the last call to a model",
            example="synthesis",
        ),
    ] = None
    group_by: Annotated[
        str | None,
        Option(
            ValueType("ATTRIBUTE", values.parse_name),
            "Tell request types apart by this attribute as well as by the root span's name.",
            example="http.route",
        ),
    ] = None
    ignore: Annotated[
        tuple[str, ...],
        Option(
            values.NAME,
            "Leave out spans of this name, and traces whose root has it. * matches any text.",
            example=["GET /health"],
            repeated=True,
        ),
    ] = ()
    model_stage: Annotated[
        tuple[str, ...],
        Option(
            values.NAME,
            "Count this stage as a model's time, although its spans do not say so.",
            example=["synthesis"],
            repeated=True,
        ),
    ] = ()
    model_price: Annotated[
        tuple[tuple[str, StatedTokenPrices], ...],
        Option(
            ValueType("'MODEL input=USD output=USD'", parse_model_prices),
            "One model's prices for a million tokens.",
            example=["my-8b input=0.1 output=0.4"],
            repeated=True,
        ),
    ] = ()
    stage_targets: Annotated[
        tuple[Target, ...],
        Option(STAGE_TARGET, "Targets for single stages.", example=["rerank.p95<80ms"], repeated=True),
    ] = ()
    formula: Annotated[
        FormulaTerm | None,
        Option(
            ValueType("FORMULA", parse_formula),
            "Explain this formula in place of traces. It joins stages with + and max.",
            example="route + max(search, guard)",
        ),
    ] = None
    stage: Annotated[
        tuple[StageDistribution, ...],
        Option(
            ValueType("NAME=TIMES", StageDistribution.parse),
            "The times of one stage of the formula: 20ms, 10ms..50ms, p50:30ms,p99:200ms or mean:30ms,sd:10ms. "
            "Add ,share:40% if only some requests run it.",
            example=["route=20ms", "search=p50:40ms,p99:200ms", "guard=10ms..50ms"],
            repeated=True,
        ),
    ] = ()


class ExplainSettings(AnalysisSettings, frozen=True):
    """All the settings of `explain`."""

    explain: SpanSettings = SpanSettings()
