"""Whether the terms that two questions share have changed places or roles.

English moves a phrase with its preposition freely, and turns `of` around. Two terms that trade places are a swap.
"""

import itertools
from collections import Counter
from collections.abc import Sequence

from trilemma.pipeline.cache import vocabulary as known
from trilemma.pipeline.cache.wording import Kind, Term, Wording

_DIRECTED = {"from", "by", "than"}
_LOOSE = {"of", "in", "for", "about", "'s", ""}
_LONGEST_ITEM = 3


def is_swapped(a: Wording, b: Wording) -> bool:
    ours, theirs = (_numbered([t for t in own.terms if t.kind is not Kind.NEGATION]) for own in (a, b))
    places = {name: at for at, name in enumerate(theirs)}
    shared = [(term, theirs[name], places[name]) for name, term in ours.items() if name in theirs]
    if any(_changes_role(old.role, new.role) for old, new, _ in shared):
        return True
    listed = _listed_either_way(a, b)
    for first, second in itertools.combinations(range(len(shared)), 2):
        (x, new_x, x_at), (y, new_y, y_at) = shared[first], shared[second]
        if (x.key, y.key) in listed:
            continue
        if x_at > y_at and not _moves_freely(x, y, new_x, new_y):
            has_pivot = any(y_at < at < x_at for _, _, at in shared[first + 1 : second])
            if has_pivot or (x.is_name and y.is_name) or _trade_places(x, y, new_x, new_y):
                return True
        if x_at < y_at and _trade_roles(x, y, new_x, new_y):
            return True
    return False


def _numbered(terms: Sequence[Term]) -> dict[tuple[str, int], Term]:
    """A term that comes twice is told from itself."""
    seen: Counter[str] = Counter()
    numbered = {}
    for term in terms:
        numbered[term.key, seen[term.key]] = term
        seen[term.key] += 1
    return numbered


def _changes_role(old: str, new: str) -> bool:
    """From Paris is not to Paris, nor in Paris."""
    return old != new and (old in _DIRECTED or (old == "to" and new == "in"))


def _trade_roles(x: Term, y: Term, new_x: Term, new_y: Term) -> bool:
    """As in `for Ann with Bob` and `with Ann for Bob`, or `the dog's owner` and `the dog of the owner`."""
    if x.role != y.role and x.role and y.role and (x.role, y.role) == (new_y.role, new_x.role):
        return True
    return y.role == "'s" and new_y.role == "of" and y.phrase == x.phrase + 1


def _trade_places(x: Term, y: Term, new_x: Term, new_y: Term) -> bool:
    """They are as far apart as before, with a preposition wherever there was one."""
    is_as_far = (x.phrase == y.phrase) == (new_x.phrase == new_y.phrase)
    return is_as_far and (x.phrase == y.phrase or bool(y.role) == bool(new_x.role))


def _moves_freely(x: Term, y: Term, new_x: Term, new_y: Term) -> bool:
    """`x` stood before `y`, and now stands after it."""
    if x.phrase == y.phrase and new_x.phrase == new_y.phrase:
        return False
    if _becomes_compound(x, y, new_x, new_y) or _becomes_compound(new_y, new_x, y, x):
        return True
    keeps_roles = x.role == new_x.role != new_y.role == y.role and not {"of", "'s", "than"} & {x.role, y.role}
    return keeps_roles or _leads(x, new_x, y, new_y)


def _leads(x: Term, new_x: Term, y: Term, new_y: Term) -> bool:
    """As `In Python` may open a question or end it."""
    return any(
        first.phrase == 1 and first.role == last.role == "in" and other.role == new_other.role != "in"
        for first, last, other, new_other in ((x, new_x, y, new_y), (new_y, y, x, new_x))
    )


def _becomes_compound(x: Term, y: Term, new_x: Term, new_y: Term) -> bool:
    """`the capital of France` is `France's capital`, and `books for Java` are `Java books`."""
    is_joined = new_x.phrase == new_y.phrase or (new_x.role == "'s" and new_x.phrase == new_y.phrase + 1)
    return is_joined and y.role in _LOOSE - {"'s", ""} and y.phrase == x.phrase + 1


def _listed_either_way(a: Wording, b: Wording) -> set[tuple[str, str]]:
    """The pairs of terms that stand around an `and`, an `or` or a `vs`, whole, in either order."""
    ours, theirs = (
        [token.key for token in own.tokens if token.kind is not Kind.GRAMMAR or token.key not in known.ARTICLES]
        for own in (a, b)
    )
    pairs: set[tuple[str, str]] = set()
    joints = ([at for at, key in enumerate(own) if key in known.EITHER_WAY] for own in (ours, theirs))
    for at, to in itertools.product(*joints):
        for left, right in itertools.product(range(1, _LONGEST_ITEM + 1), repeat=2):
            first, second = ours[max(at - left, 0) : at], ours[at + 1 : at + 1 + right]
            if first == theirs[to + 1 : to + 1 + left] and second == theirs[max(to - right, 0) : to]:
                pairs |= set(itertools.product(first, second))
    return pairs
