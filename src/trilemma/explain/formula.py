"""A latency formula: names and numbers, one after another with +, or side by side with max. It is never run as code."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple, TypeVar

from trilemma.errors import InputError
from trilemma.units import parse_seconds

DEEPEST, MOST_TERMS = 50, 200
_TOKEN = re.compile(r"\s*([^\W\d]\w*|[0-9.]+\s*(?:(?:us|ms|s)\b)?|\S)")
T = TypeVar("T")


class Joined(NamedTuple):
    sign: Literal["+", "max"]
    terms: tuple["Term", ...]


Term = str | float | Joined  # a number is in milliseconds


def joined(sign: Literal["+", "max"], terms: Iterable[Term]) -> Term:
    flat = [inner for own in terms for inner in (own.terms if isinstance(own, Joined) and own.sign == sign else [own])]
    return Joined(sign, tuple(flat)) if len(flat) > 1 else flat[0] if flat else 0.0


def text_of(term: Term) -> str:
    if not isinstance(term, Joined):
        return term if isinstance(term, str) else f"{term:.6f}".rstrip("0").rstrip(".")
    texts = map(text_of, term.terms)
    return " + ".join(texts) if term.sign == "+" else f"max({', '.join(texts)})"


def leaves(term: Term) -> Iterator[str | float]:
    if isinstance(term, Joined):
        for own in term.terms:
            yield from leaves(own)
    else:
        yield term


def without(term: Term, dropped: Callable[[str], bool]) -> Term:
    if not isinstance(term, Joined):
        return 0.0 if isinstance(term, str) and dropped(term) else term
    return joined(term.sign, filter(None, (without(own, dropped) for own in term.terms)))


def evaluate(
    term: Term, value_of: Callable[[str | float], T], add: Callable[[T, T], T], most: Callable[[T, T], T]
) -> T:
    if not isinstance(term, Joined):
        return value_of(term)
    value = evaluate(term.terms[0], value_of, add, most)
    for own in term.terms[1:]:
        value = (add if term.sign == "+" else most)(value, evaluate(own, value_of, add, most))
    return value


def parse_formula(text: str) -> Term:
    tokens = [(found[1].strip(), found.start(1)) for found in _TOKEN.finditer(text.rstrip())]
    if sum(token[0].isalnum() or token[0] == "_" for token, _ in tokens if token != "max") > MOST_TERMS:
        raise InputError(f"a formula may have up to {MOST_TERMS} terms")
    parser = _Parser([("", len(text)), *reversed(tokens)])
    term = parser.series(0)
    parser.expect("", "+ or the end")
    return term


class _Parser:
    def __init__(self, tokens: list[tuple[str, int]]) -> None:
        self._tokens = tokens  # the next is the last

    def series(self, depth: int) -> Term:
        if depth > DEEPEST:
            raise InputError(f"a formula may be nested up to {DEEPEST} deep")
        terms = [self._term(depth)]
        while self._takes("+"):
            terms.append(self._term(depth))
        return joined("+", terms)

    def expect(self, wanted: str, words: str) -> None:
        if not self._takes(wanted):
            raise self._refusal(words)

    def _term(self, depth: int) -> Term:
        token = self._tokens[-1][0]
        if self._takes("max"):
            self.expect("(", "( after max")
            terms = [self.series(depth + 1)]
            while self._takes(","):
                terms.append(self.series(depth + 1))
            self.expect(")", "+, a comma or )")
            return joined("max", terms)
        if self._takes("("):
            term = self.series(depth + 1)
            self.expect(")", "+ or )")
            return term
        if not token.isidentifier() and not re.match("[0-9.]", token):
            raise self._refusal("a stage's name, a number, max or (")
        self._tokens.pop()
        if token.isidentifier():
            return token
        if (ms := parse_seconds(token + "ms" * (not token.endswith("s"))) * 1000) > 86_400_000:
            raise InputError("a number in a formula may be up to a day")
        return ms

    def _takes(self, token: str) -> bool:
        if takes := self._tokens[-1][0] == token:
            self._tokens.pop()
        return takes

    def _refusal(self, wanted: str) -> InputError:
        token, at = self._tokens[-1]
        return InputError(f"at character {at + 1}, expected {wanted}, not {repr(token[:40]) if token else 'the end'}")
