"""How alike two questions are once no guard parts them, and the written rule that needs no calibration."""

import math
from typing import NamedTuple

from trilemma.pipeline.cache import vocabulary as known
from trilemma.pipeline.cache.guards import objection
from trilemma.pipeline.cache.leftovers import leftovers
from trilemma.pipeline.cache.wording import Kind, Wording, wording_of
from trilemma.pipeline.models.encoders import Embedder
from trilemma.pipeline.models.network import Vector

MOST_CHARACTERS = 2000
FEATURES = (
    *("closeness", "cosine", "shared", "grammar", "near", "light", "weighty"),
    *("any_weighty", "changes_person", "has_names"),
)
_SPARE_TOKENS = 8  # for the marks and the prompt that an embedder adds
_FAR = 0.7
_FAR_IF_POLITE = 0.4  # a greeting can outweigh a short question
_VERY_CLOSE, _CLOSE, _FAIRLY_CLOSE = 0.93, 0.9, 0.85
_SEVERAL = 3


class Likeness(NamedTuple):
    """`near`, `light` and `weighty` count the leftovers of both. `is_same` means the same words in the same order."""

    cosine: float
    topic: Vector
    is_same: bool
    shared: int
    near: int
    light: int
    weighty: int
    grammar: int
    changes_person: bool
    has_names: bool

    @property
    def features(self) -> list[float]:
        """In the order of FEATURES."""
        closeness = [-math.log(1.01 - min(self.cosine, 1)), 10 * (self.cosine - _CLOSE)]
        counts = [math.log1p(self.shared), math.log1p(self.grammar), self.near, self.light, self.weighty]
        return [*closeness, *counts, self.weighty > 0, self.changes_person, self.has_names]


def is_comparable(question: str, embedder: Embedder) -> bool:
    """An embedder reads only a long text's opening, and its vector says nothing of the rest."""
    if len(question) > MOST_CHARACTERS or not any(map(str.isalnum, question)):
        return False
    return embedder.network.count(question) <= embedder.network.longest - _SPARE_TOKENS


def likeness_of(ours: tuple[str, Vector], theirs: tuple[str, Vector], embedder: Embedder) -> Likeness | None:
    """None if they are far apart, or a guard parts them."""
    (question, vector), (other, other_vector) = ours, theirs
    if (cosine := float(vector @ other_vector)) < _FAR_IF_POLITE or max(len(question), len(other)) > MOST_CHARACTERS:
        return None
    a, b = wording_of(question), wording_of(other)
    if (cosine < _FAR and not (a.bare or b.bare)) or objection(a, b):
        return None
    if not (is_comparable(question, embedder) and is_comparable(other, embedder)):
        return None
    is_same = [token.key for token in a.tokens] == [token.key for token in b.tokens]
    if (a.bare or b.bare) and not is_same:
        vector = embedder.embed(a.bare) if a.bare else vector
        other_vector = embedder.embed(b.bare) if b.bare else other_vector
        if (cosine := float(vector @ other_vector)) < _FAR:
            return None
    near, light, weighty = map(sum, zip(leftovers(a, b), leftovers(b, a), strict=True))
    small, other_small = _grammar_of(a), _grammar_of(b)
    return Likeness(
        cosine=cosine,
        topic=(vector + other_vector) / 2,
        is_same=is_same,
        shared=len(a.keys & b.keys),
        near=near,
        light=light,
        weighty=weighty,
        grammar=len(small ^ other_small),
        changes_person=small.isdisjoint(known.PERSONS) != other_small.isdisjoint(known.PERSONS),
        has_names=any(term.is_name for term in (*a.terms, *b.terms)),
    )


def passes_rule(pair: Likeness, *, loose: bool = False) -> bool:
    if pair.is_same:
        return True
    if loose:
        return pair.cosine >= (_CLOSE if pair.weighty else _FAIRLY_CLOSE) and pair.weighty <= 1
    if pair.weighty:
        return False
    # Small words decide much of a question with one term, or where only one is about a person.
    if pair.changes_person or pair.shared <= 1:
        return pair.cosine >= _VERY_CLOSE
    return pair.cosine >= (_FAIRLY_CLOSE if pair.near or pair.shared >= _SEVERAL else _CLOSE)


def _grammar_of(own: Wording) -> set[str]:
    return {token.key for token in own.tokens if token.kind is Kind.GRAMMAR}
