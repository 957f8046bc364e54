"""Decides whether a stored question means the same as a new one.

Embeddings alone take `Austria` for `Australia` and `enable` for `disable`. So a pair first has to pass the guards,
which no similarity or calibration can override. It is then accepted by a calibration's score, or without one by
`passes_default_rule`.

Calls block, and may come from several threads.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from trilemma.assistant import cache_questions
from trilemma.assistant.cache_questions import (
    ParsedQuestion,
    QuestionTerm,
    TermKind,
    are_near_synonyms,
    count_unshared,
    parse_question,
    unshared_terms,
    word_key,
)
from trilemma.assistant.models import Embedder, Vector, load_embedder
from trilemma.assistant.settings import DEFAULT_EMBEDDER
from trilemma.errors import InputError
from trilemma.records.storage import read_document

MAX_QUESTION_LENGTH = 2000
_RESERVED_TOKENS = 8  # for the special tokens and the prompt that an embedder adds

# Cosine similarities.
_MIN_SIMILARITY = 0.7
_MIN_SIMILARITY_IF_POLITE = 0.4  # a greeting can outweigh a short question
_FAIRLY_SIMILAR = 0.85
_SIMILAR = 0.9
_VERY_SIMILAR = 0.93
_SEVERAL_TERMS = 3

# A calibration's file stores its weights under these names.
FEATURES = (
    "closeness",
    "cosine",
    "shared",
    "grammar",
    "near",
    "light",
    "weighty",
    "any_weighty",
    "changes_person",
    "has_names",
)
_CALIBRATION_FORMAT = "trilemma-calibration"
_CALIBRATION_FORMAT_VERSION = 1
_Weight = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]


class QuestionMatcher:
    """Picks the stored question whose answer may be reused. The embedder defaults to the calibration's."""

    def __init__(self, embedder: str | None = None, calibration: Path | None = None) -> None:
        fitted = read_calibration(calibration) if calibration else None
        self._calibration = fitted
        self.embedder = load_embedder(embedder or (fitted.embedder if fitted else DEFAULT_EMBEDDER))
        if fitted and not self.embedder.matches_probe(fitted.probe):
            raise InputError(
                f"{calibration} was fitted with {fitted.embedder[:200]}, and {self.embedder.name} now gives other "
                f"vectors; run `trilemma calibrate` again with --embedder {self.embedder.name}"
            )

    def can_match(self, question: str) -> bool:
        """Returns whether this question can be matched by meaning at all."""
        return _is_comparable(question, self.embedder)

    def find_best(
        self, question: str, vector: Vector, candidates: Sequence[tuple[str, Vector]], *, loose: bool = False
    ) -> int | None:
        """Returns the position of the best candidate that matches. `loose` lowers the threshold, but lifts no guard."""
        accepted = {}
        for position, candidate in enumerate(candidates):
            similarity = compare_questions((question, vector), candidate, self.embedder)
            if similarity and self._accepts(similarity, loose=loose):
                accepted[position] = similarity
        return max(accepted, key=lambda position: self._rank(accepted[position]), default=None)

    def _accepts(self, similarity: "QuestionSimilarity", *, loose: bool) -> bool:
        if self._calibration is None:
            return passes_default_rule(similarity) or (loose and _passes_loose_rule(similarity))
        threshold = self._calibration.loose_threshold if loose else self._calibration.threshold
        return self._calibration.score(similarity) >= threshold

    def _rank(self, similarity: "QuestionSimilarity") -> tuple[float, ...]:
        if self._calibration:
            return self._calibration.score(similarity), similarity.cosine
        return similarity.is_same, -similarity.significant_terms, similarity.cosine


class QuestionSimilarity(NamedTuple):
    """How alike two questions are that pass the guards. Terms that only one of them has are counted over both."""

    cosine: float
    topic: Vector  # the mean of their embeddings
    is_same: bool  # the same words in the same order
    shared_terms: int
    near_synonyms: int
    general_terms: int
    significant_terms: int
    grammar_words: int
    changes_person: bool
    has_names: bool

    @property
    def features(self) -> list[float]:
        """The values of `FEATURES`."""
        return [
            -math.log(1.01 - min(self.cosine, 1)),
            10 * (self.cosine - _SIMILAR),
            math.log1p(self.shared_terms),
            math.log1p(self.grammar_words),
            self.near_synonyms,
            self.general_terms,
            self.significant_terms,
            self.significant_terms > 0,
            self.changes_person,
            self.has_names,
        ]


def compare_questions(
    first: tuple[str, Vector], second: tuple[str, Vector], embedder: Embedder
) -> QuestionSimilarity | None:
    """Compares two questions, each with its embedding. Returns None if they are far apart, or fail a guard."""
    text_a, vector_a = first
    text_b, vector_b = second
    cosine = float(vector_a @ vector_b)
    if cosine < _MIN_SIMILARITY_IF_POLITE or max(len(text_a), len(text_b)) > MAX_QUESTION_LENGTH:
        return None
    a = parse_question(text_a)
    b = parse_question(text_b)
    is_polite = bool(a.without_politeness or b.without_politeness)
    if (cosine < _MIN_SIMILARITY and not is_polite) or find_failed_guard(a, b):
        return None
    if not (_is_comparable(text_a, embedder) and _is_comparable(text_b, embedder)):
        return None

    is_same = _token_keys(a) == _token_keys(b)
    if is_polite and not is_same:
        if a.without_politeness:
            vector_a = embedder.embed(a.without_politeness)
        if b.without_politeness:
            vector_b = embedder.embed(b.without_politeness)
        cosine = float(vector_a @ vector_b)
        if cosine < _MIN_SIMILARITY:
            return None

    only_a = count_unshared(a, b)
    only_b = count_unshared(b, a)
    grammar_a = _grammar_keys(a)
    grammar_b = _grammar_keys(b)
    return QuestionSimilarity(
        cosine=cosine,
        topic=(vector_a + vector_b) / 2,
        is_same=is_same,
        shared_terms=len(a.keys & b.keys),
        near_synonyms=only_a.near_synonyms + only_b.near_synonyms,
        general_terms=only_a.general + only_b.general,
        significant_terms=only_a.significant + only_b.significant,
        grammar_words=len(grammar_a ^ grammar_b),
        changes_person=grammar_a.isdisjoint(cache_questions.PERSONS) != grammar_b.isdisjoint(cache_questions.PERSONS),
        has_names=any(term.is_name for term in (*a.terms, *b.terms)),
    )


def passes_default_rule(pair: QuestionSimilarity) -> bool:
    """Returns whether a pair matches without a calibration. The thresholds are for the default embedder."""
    if pair.is_same:
        return True
    if pair.significant_terms:
        return False
    # Small words decide much of a question that has one term, or where only one is about a person.
    if pair.changes_person or pair.shared_terms <= 1:
        return pair.cosine >= _VERY_SIMILAR
    if pair.near_synonyms or pair.shared_terms >= _SEVERAL_TERMS:
        return pair.cosine >= _FAIRLY_SIMILAR
    return pair.cosine >= _SIMILAR


def _passes_loose_rule(pair: QuestionSimilarity) -> bool:
    """Allows one added significant term, for use under overload."""
    return pair.significant_terms <= 1 and pair.cosine >= (_SIMILAR if pair.significant_terms else _FAIRLY_SIMILAR)


def _is_comparable(question: str, embedder: Embedder) -> bool:
    """An embedder reads only the start of a long text, so its vector says nothing about the rest."""
    if len(question) > MAX_QUESTION_LENGTH or not any(map(str.isalnum, question)):
        return False
    return embedder.model.count_tokens(question) <= embedder.model.max_tokens - _RESERVED_TOKENS


def _token_keys(question: ParsedQuestion) -> list[str]:
    return [token.key for token in question.tokens]


def _grammar_keys(question: ParsedQuestion) -> set[str]:
    return {token.key for token in question.tokens if token.kind is TermKind.GRAMMAR}


class CalibrationFile(msgspec.Struct, kw_only=True):
    """A linear score of how alike two questions are, and the score from which they match. It holds no question."""

    format: str = _CALIBRATION_FORMAT
    format_version: int = _CALIBRATION_FORMAT_VERSION
    trilemma_version: str | None = None
    embedder: str
    false_hits: Annotated[float, msgspec.Meta(gt=0, lt=1)]  # the rate of false hits that it was fitted to
    pairs: int
    threshold: _Weight
    loose_threshold: _Weight  # used while the degradation ladder prefers cached answers
    weights: dict[str, _Weight]
    topic_weights: list[_Weight]
    probe: list[_Weight]  # the embedder's vector of a fixed text, by which it is recognized

    def score(self, pair: QuestionSimilarity) -> float:
        """Returns the pair's score, which is infinite for the same words in the same order."""
        if pair.is_same:
            return math.inf
        feature_score = sum(self.weights[name] * value for name, value in zip(FEATURES, pair.features, strict=True))
        return feature_score + float(pair.topic @ np.array(self.topic_weights))


def read_calibration(file: Path) -> CalibrationFile:
    """Reads a calibration's file. Raises InputError if it is missing or damaged."""
    if not file.is_file():
        raise InputError(f"expected a calibration's file, and {file} is not one; `trilemma calibrate` writes one")
    calibration = read_document(file, CalibrationFile, _CALIBRATION_FORMAT, _CALIBRATION_FORMAT_VERSION)
    if len(calibration.topic_weights) != len(calibration.probe) or calibration.weights.keys() != set(FEATURES):
        raise InputError(f"{file} is damaged: its weights are not those of a calibration; run `trilemma calibrate`")
    return calibration


# The guards. Each returns True if the questions differ, and is tried in both directions.

_MAX_TERMS_WITH_ADDITIONS = 12
_CASE_SENSITIVE_UNITS = ("kb", "mb", "gb", "tb", "mw", "mv", "mj")
_NOT_NEGATING_PREFIXES = ("under", "univ", "unit", "uniq", "discu")
_TWO_WORD_QUESTIONS = {("how", word_key(word)): "amount" for word in ("many", "much")}
_TWO_WORD_QUESTIONS |= {("who", word): "object" for word in ("do", "does", "did")}
_CLAUSE_OPENERS = {"to", "and", "or", "but", "that", "if", "when", "who", "which"}


def _side_keys(side: str) -> set[str]:
    side_words = side.split("/")
    return {*side_words, *map(word_key, side_words)}


_OPPOSITE_SIDES = [[_side_keys(side) for side in group] for group in cache_questions.OPPOSITES]


def find_failed_guard(a: ParsedQuestion, b: ParsedQuestion) -> str | None:
    """Returns the name of the first guard that finds a difference between two questions."""
    return next((name for name, differs in _GUARDS.items() if differs(a, b) or differs(b, a)), None)


def _differs_in_numbers(a: ParsedQuestion, b: ParsedQuestion) -> bool:
    if _exact_keys(a) != _exact_keys(b):
        return True
    # Case tells a megabit from a megabyte, unless the writer used none.
    units_b = _cased_units(b)
    return any(units_b.get(key, written) != written for key, written in _cased_units(a).items())


def _exact_keys(question: ParsedQuestion) -> list[str]:
    return [term.key for term in question.terms if term.kind is TermKind.EXACT]


def _cased_units(question: ParsedQuestion) -> dict[str, str]:
    return {
        term.key: term.written
        for term in question.terms
        if not term.written.islower() and term.written.lower().removesuffix("ps") in _CASE_SENSITIVE_UNITS
    }


def _differs_in_negation(a: ParsedQuestion, b: ParsedQuestion) -> bool:
    negations_a = _negations(a, b)
    negations_b = _negations(b, a)
    if negations_a != negations_b and not (len(negations_a) == len(negations_b) == 1 and _asks_why_not(a, b)):
        return True
    for word in (term.written.lower() for term in a.terms if term.key not in b.keys):
        roots = [word.removeprefix(prefix) for prefix in cache_questions.NEGATING_PREFIXES if word.startswith(prefix)]
        if any(word_key(root) in b.keys for root in roots) or word.endswith("less") or word == "anti":
            return True
        if word.startswith(("un", "non", "dis")) and not word.startswith(_NOT_NEGATING_PREFIXES):
            return True
    return False


def _negations(a: ParsedQuestion, b: ParsedQuestion) -> list[tuple[str, str]]:
    """Returns each negation in `a`, with the first term after it that `b` has too."""
    terms = [term for term in a.terms if term.kind is TermKind.NEGATION or term.key in b.keys]
    next_keys = [*(term.key for term in terms[1:]), ""]
    return [(term.key, key) for term, key in zip(terms, next_keys, strict=False) if term.kind is TermKind.NEGATION]


def _asks_why_not(a: ParsedQuestion, b: ParsedQuestion) -> bool:
    """In a single clause, `why doesn't it work` is the same as `why does it not work`."""
    keys_a = _token_keys(a)
    keys_b = _token_keys(b)
    is_one_clause = "not" in a.keys & b.keys and _CLAUSE_OPENERS.isdisjoint(keys_a + keys_b)
    return is_one_clause and any(keys[:3:2] == ["why", "not"] for keys in (keys_a, keys_b))


def _has_opposites(a: ParsedQuestion, b: ParsedQuestion) -> bool:
    counts_a = Counter(_token_keys(a))
    counts_b = Counter(_token_keys(b))
    only_a = set(counts_a - counts_b)
    only_b = set(counts_b - counts_a)
    return any(
        not only_a.isdisjoint(side) and not only_b.isdisjoint(opposite)
        for sides in _OPPOSITE_SIDES
        for side, opposite in itertools.permutations(sides, 2)
    )


def _differs_in_names(a: ParsedQuestion, b: ParsedQuestion) -> bool:
    """A single letter counts as a name, and so does a word in another script, which no rule here can read."""
    if any(term.is_name or len(term.key) == 1 or not term.key.isascii() for term in unshared_terms(a, b)):
        return True
    if not a.has_mixed_case and count_unshared(a, b).significant:
        return True
    # Julie and Juli, or Robert and Roberts, have the same key.
    names_b = _names_by_key(b)
    for key, name in _names_by_key(a).items():
        other = names_b.get(key, name)
        if other != name and not (name in cache_questions.SYNONYMS and other in cache_questions.SYNONYMS):
            return True
    return False


def _names_by_key(question: ParsedQuestion) -> dict[str, str]:
    return {term.key: term.written.lower() for term in question.terms if term.is_name}


def _has_replaced_word(a: ParsedQuestion, b: ParsedQuestion) -> bool:
    """Without capitals a name looks like any word, and an embedder finds Austria as near to Australia as a synonym."""
    if count_unshared(a, b).significant and count_unshared(b, a).significant:
        return True
    pairs = itertools.product(_unshared_with_neighbors(a, b), _unshared_with_neighbors(b, a))
    return any(
        neighbors_a == neighbors_b and not are_near_synonyms(key_a, key_b)
        for (key_a, neighbors_a), (key_b, neighbors_b) in pairs
    )


def _unshared_with_neighbors(a: ParsedQuestion, b: ParsedQuestion) -> list[tuple[str, tuple[str, str]]]:
    """Returns each key that only `a` has, with the keys before and after it."""
    keys = ["", *_token_keys(a), ""]
    unshared = {term.key for term in unshared_terms(a, b)}
    return [(key, (keys[index - 1], keys[index + 1])) for index, key in enumerate(keys) if key in unshared]


def _differs_outside_english(a: ParsedQuestion, b: ParsedQuestion) -> bool:
    """In another language any word may be a negation, and any ending may change the sense."""
    if a.is_english:
        return False
    if b.is_english:
        return bool(unshared_terms(a, b) or unshared_terms(b, a))
    return _spellings(a) != _spellings(b)


def _spellings(question: ParsedQuestion) -> list[str]:
    return [token.key if token.kind is TermKind.EXACT else token.written.lower() for token in question.tokens]


def _differs_at_extreme_length(a: ParsedQuestion, b: ParsedQuestion) -> bool:
    """One word hardly moves a long text's vector, and a question without terms has only its small words."""
    if not a.terms:
        return _token_keys(a) != _token_keys(b)
    return len(a.terms) > _MAX_TERMS_WITH_ADDITIONS and bool(unshared_terms(a, b))


def _question_types(question: ParsedQuestion) -> set[str]:
    """Returns what a question asks for, such as `when` or `amount`, or else the kind of verb that it opens with."""
    keys = _token_keys(question)
    types = {
        cache_questions.QUESTION_WORDS[key] for key in _grammar_keys(question) if key in cache_questions.QUESTION_WORDS
    }
    types |= {_TWO_WORD_QUESTIONS[pair] for pair in itertools.pairwise(keys) if pair in _TWO_WORD_QUESTIONS}
    if not types and keys and keys[0] in cache_questions.MODALS:
        return {cache_questions.MODALS[keys[0]]}
    return types - {"what"}


def _differs_in_tense(a: ParsedQuestion, b: ParsedQuestion) -> bool:
    """`What happens if` and `what will happen if` ask the same, but `who is` and `who will be` do not."""
    only_a = _tenses(a) - _tenses(b)
    only_b = _tenses(b) - _tenses(a)
    if "past" in only_a:
        return bool(only_b)
    return "future" in only_a and "present" in only_b and "be" in _token_keys(a)


def _tenses(question: ParsedQuestion) -> set[str]:
    tenses = set()
    for before, word in itertools.pairwise(["", *(token.written.lower() for token in question.tokens)]):
        is_main_verb = before in ("who", "what") and word not in cache_questions.GRAMMAR
        if word in cache_questions.PAST & cache_questions.GRAMMAR or (
            is_main_verb and (word in cache_questions.PAST or word.endswith("ed"))
        ):
            tenses.add("past")
        elif word in cache_questions.PRESENT or (is_main_verb and word.endswith("s")):
            tenses.add("present")
        elif word == "will":
            tenses.add("future")
    return tenses


def _differs_in_person(a: ParsedQuestion, b: ParsedQuestion) -> bool:
    """In a question about how to do something, I and you both mean anyone."""
    if ("how", "to") in itertools.pairwise(_token_keys(a)):
        return False
    persons_a = _persons(a)
    persons_b = _persons(b)
    return bool(persons_a and persons_b) and persons_a != persons_b


def _persons(question: ParsedQuestion) -> list[str]:
    """Returns the grammatical persons in a question, in the order of their first mention."""
    return list(
        dict.fromkeys(cache_questions.PERSONS[key] for key in _token_keys(question) if key in cache_questions.PERSONS)
    )


# The guard on order. English moves a phrase with its preposition freely, and turns `of` around. Two terms that trade
# places or roles are a swap.

_DIRECTED_ROLES = {"from", "by", "than"}
_COMPOUNDING_ROLES = {"of", "in", "for", "about"}
_MAX_LIST_ITEM_TERMS = 3


class _TermPair(NamedTuple):
    """Two terms that both questions have. `x` stands before `y` in the first; `new_x` and `new_y` are in the second."""

    x: QuestionTerm
    y: QuestionTerm
    new_x: QuestionTerm
    new_y: QuestionTerm


def _has_swapped_terms(a: ParsedQuestion, b: ParsedQuestion) -> bool:
    terms_a = _terms_by_occurrence(a)
    terms_b = _terms_by_occurrence(b)
    positions_b = {occurrence: position for position, occurrence in enumerate(terms_b)}
    shared = [occurrence for occurrence in terms_a if occurrence in terms_b]
    if any(_changes_role(terms_a[occurrence].role, terms_b[occurrence].role) for occurrence in shared):
        return True
    symmetric = _symmetric_pairs(a, b)
    for (first_index, first), (second_index, second) in itertools.combinations(enumerate(shared), 2):
        pair = _TermPair(terms_a[first], terms_a[second], terms_b[first], terms_b[second])
        if (pair.x.key, pair.y.key) in symmetric:
            continue
        if positions_b[first] < positions_b[second]:
            if _trade_roles(pair):
                return True
        elif not _moves_freely(pair):
            between = shared[first_index + 1 : second_index]
            has_pivot = any(positions_b[second] < positions_b[term] < positions_b[first] for term in between)
            if has_pivot or (pair.x.is_name and pair.y.is_name) or _trade_places(pair):
                return True
    return False


def _terms_by_occurrence(question: ParsedQuestion) -> dict[tuple[str, int], QuestionTerm]:
    """Returns the terms, except negations, by key and by how often that key came before."""
    seen: Counter[str] = Counter()
    terms = {}
    for term in question.terms:
        if term.kind is not TermKind.NEGATION:
            terms[term.key, seen[term.key]] = term
            seen[term.key] += 1
    return terms


def _changes_role(old: str, new: str) -> bool:
    """From Paris is not to Paris, nor in Paris."""
    return old != new and (old in _DIRECTED_ROLES or (old == "to" and new == "in"))


def _trade_roles(pair: _TermPair) -> bool:
    """As in `for Ann with Bob` and `with Ann for Bob`, or `the dog's owner` and `the dog of the owner`."""
    x, y, new_x, new_y = pair
    if x.role != y.role and x.role and y.role and (x.role, y.role) == (new_y.role, new_x.role):
        return True
    return y.role == "'s" and new_y.role == "of" and y.phrase == x.phrase + 1


def _trade_places(pair: _TermPair) -> bool:
    """Returns whether the terms are as far apart as before, with a preposition wherever there was one."""
    x, y, new_x, new_y = pair
    is_as_far = (x.phrase == y.phrase) == (new_x.phrase == new_y.phrase)
    return is_as_far and (x.phrase == y.phrase or bool(y.role) == bool(new_x.role))


def _moves_freely(pair: _TermPair) -> bool:
    """Returns whether `x` can move behind `y` without a change of meaning."""
    x, y, new_x, new_y = pair
    if x.phrase == y.phrase and new_x.phrase == new_y.phrase:
        return False
    reverse = _TermPair(x=new_y, y=new_x, new_x=y, new_y=x)
    if _becomes_compound(pair) or _becomes_compound(reverse):
        return True
    keeps_roles = x.role == new_x.role != new_y.role == y.role and not {"of", "'s", "than"} & {x.role, y.role}
    return keeps_roles or _moves_opening_phrase(pair) or _moves_opening_phrase(reverse)


def _moves_opening_phrase(pair: _TermPair) -> bool:
    """A phrase such as `in Python` may open a question or end it."""
    x, y, new_x, new_y = pair
    return x.phrase == 1 and x.role == new_x.role == "in" and y.role == new_y.role != "in"


def _becomes_compound(pair: _TermPair) -> bool:
    """`the capital of France` is `France's capital`, and `books for Java` are `Java books`."""
    x, y, new_x, new_y = pair
    is_joined = new_x.phrase == new_y.phrase or (new_x.role == "'s" and new_x.phrase == new_y.phrase + 1)
    return is_joined and y.role in _COMPOUNDING_ROLES and y.phrase == x.phrase + 1


def _symmetric_pairs(a: ParsedQuestion, b: ParsedQuestion) -> set[tuple[str, str]]:
    """Returns the pairs of keys whose phrases have traded places, whole, around an `and`, an `or` or a `vs`."""
    keys_a = _keys_without_articles(a)
    keys_b = _keys_without_articles(b)
    joints_a = [index for index, key in enumerate(keys_a) if key in cache_questions.SYMMETRIC_CONJUNCTIONS]
    joints_b = [index for index, key in enumerate(keys_b) if key in cache_questions.SYMMETRIC_CONJUNCTIONS]
    pairs: set[tuple[str, str]] = set()
    for joint_a, joint_b in itertools.product(joints_a, joints_b):
        for left_length, right_length in itertools.product(range(1, _MAX_LIST_ITEM_TERMS + 1), repeat=2):
            left_a = keys_a[max(joint_a - left_length, 0) : joint_a]
            right_a = keys_a[joint_a + 1 : joint_a + 1 + right_length]
            left_b = keys_b[max(joint_b - right_length, 0) : joint_b]
            right_b = keys_b[joint_b + 1 : joint_b + 1 + left_length]
            if left_a == right_b and right_a == left_b:
                pairs.update(itertools.product(left_a, right_a))
    return pairs


def _keys_without_articles(question: ParsedQuestion) -> list[str]:
    return [
        token.key
        for token in question.tokens
        if token.kind is not TermKind.GRAMMAR or token.key not in cache_questions.ARTICLES
    ]


_GUARDS: dict[str, Callable[[ParsedQuestion, ParsedQuestion], bool]] = {
    "code": lambda a, b: a.code != b.code,
    "numbers": _differs_in_numbers,
    "negation": _differs_in_negation,
    "names": _differs_in_names,
    "opposites": _has_opposites,
    "replaced": _has_replaced_word,
    "language": _differs_outside_english,
    "length": _differs_at_extreme_length,
    "question": lambda a, b: _question_types(a) != _question_types(b),
    "tense": _differs_in_tense,
    "person": _differs_in_person,
    "order": _has_swapped_terms,
}
