"""The terms of one question that another lacks, by how much each matters."""

import itertools
from typing import NamedTuple

from trilemma.pipeline.cache import vocabulary as known
from trilemma.pipeline.cache.wording import Term, Wording, key_of

_LIGHT = frozenset(map(key_of, known.LIGHT))
_NEAR = {pair for group in known.NEAR for pair in itertools.permutations(map(key_of, group), 2)}
_SHORTEST_ROOT, _ENDINGS = 5, ("al", "ion", "ation", "ment", "ement", "ity", "ness", "ful", "anc", "enc")


class Leftovers(NamedTuple):
    """Counts of terms: those for which the other has a near synonym, general words, and the rest."""

    near: int
    light: int
    weighty: int


def leftovers(a: Wording, b: Wording) -> Leftovers:
    ours, theirs = ({term.key for term in own} for own in (unshared(a, b), unshared(b, a)))
    near = {key for key in ours if any(are_near(key, other) for other in theirs)}
    return Leftovers(len(near), len((ours - near) & _LIGHT), len(ours - near - _LIGHT))


def are_near(key: str, other: str) -> bool:
    """Listed as such, or one is made from the other, as `education` and `educational` are."""
    short, long = sorted((key, other), key=len)
    is_derived = len(short) >= _SHORTEST_ROOT and long.startswith(short) and long[len(short) :] in _ENDINGS
    return is_derived or (key, other) in _NEAR


def unshared(a: Wording, b: Wording) -> list[Term]:
    """A compound may be written as one word or as two."""
    if not (missing := [term for term in a.terms if term.key not in b.keys]):
        return []
    found = {key for key, _, _ in _compounds(b)}
    found.update(part for key, *parts in _compounds(a) if key in b.keys for part in parts)
    return [term for term in missing if term.key not in found]


def _compounds(own: Wording) -> list[tuple[str, str, str]]:
    pairs = itertools.pairwise(own.tokens)
    return [(key_of((x.written + y.written).lower()), x.key, y.key) for x, y in pairs if x.key[1:] and y.key[1:]]
