"""The differences that keep two questions apart, however alike their vectors are and whatever a calibration says."""

import itertools
from collections import Counter
from collections.abc import Callable

from trilemma.pipeline.cache import vocabulary as known
from trilemma.pipeline.cache.leftovers import are_near, leftovers, unshared
from trilemma.pipeline.cache.order import is_swapped
from trilemma.pipeline.cache.wording import Kind, Wording, key_of

_MOST_TERMS = 12
_OTHER_QUESTIONS = {("how", key_of(word)): "amount" for word in ("many", "much")}
_OTHER_QUESTIONS |= {("who", word): "object" for word in ("do", "does", "did")}
_CLAUSE_OPENERS = {"to", "and", "or", "but", "that", "if", "when", "who", "which"}
_SIDES = [
    [{own for word in side.split("/") for own in (word, key_of(word))} for side in group] for group in known.OPPOSITES
]


def objection(a: Wording, b: Wording) -> str | None:
    """The name of the first guard that parts them."""
    return next((name for name, parts in GUARDS.items() if parts(a, b) or parts(b, a)), None)


def _code(a: Wording, b: Wording) -> bool:
    return a.code != b.code


def _numbers(a: Wording, b: Wording) -> bool:
    ours, theirs = ([term for term in own.terms if term.kind is Kind.EXACT] for own in (a, b))
    if [term.key for term in ours] != [term.key for term in theirs]:
        return True
    # Case tells a megabit from a megabyte, unless the writer used none.
    cased = [{term.key: term.written for term in own.terms if _has_telling_case(term.written)} for own in (a, b)]
    return any(cased[1].get(key, written) != written for key, written in cased[0].items())


def _has_telling_case(word: str) -> bool:
    return not word.islower() and word.lower().removesuffix("ps") in ("kb", "mb", "gb", "tb", "mw", "mv", "mj")


def _negation(a: Wording, b: Wording) -> bool:
    ours, theirs = _negated(a, b), _negated(b, a)
    if ours != theirs and not (len(ours) == len(theirs) == 1 and _asks_why_not(a, b)):
        return True
    for word in (term.written.lower() for term in a.terms if term.key not in b.keys):
        bare = [word.removeprefix(prefix) for prefix in known.NEGATING_PREFIXES if word.startswith(prefix)]
        if any(key_of(own) in b.keys for own in bare) or word.endswith("less") or word == "anti":
            return True
        if word.startswith(("un", "non", "dis")) and not word.startswith(("under", "univ", "unit", "uniq", "discu")):
            return True
    return False


def _negated(a: Wording, b: Wording) -> list[tuple[str, str]]:
    """Each negation in `a`, with the first term after it that `b` has too."""
    kept = [term for term in a.terms if term.kind is Kind.NEGATION or term.key in b.keys]
    following = [*(term.key for term in kept[1:]), ""]
    return [(term.key, key) for term, key in zip(kept, following, strict=False) if term.kind is Kind.NEGATION]


def _asks_why_not(a: Wording, b: Wording) -> bool:
    """In a single clause, `why doesn't it work` is `why does it not work`."""
    ours, theirs = ([token.key for token in own.tokens] for own in (a, b))
    is_plain = "not" in a.keys & b.keys and _CLAUSE_OPENERS.isdisjoint(ours + theirs)
    return is_plain and any(keys[:3:2] == ["why", "not"] for keys in (ours, theirs))


def _opposites(a: Wording, b: Wording) -> bool:
    ours, theirs = (Counter(token.key for token in own.tokens) for own in (a, b))
    gone, new = set(ours - theirs), set(theirs - ours)
    return any(
        not gone.isdisjoint(one) and not new.isdisjoint(other)
        for sides in _SIDES
        for one, other in itertools.permutations(sides, 2)
    )


def _names(a: Wording, b: Wording) -> bool:
    """Also a letter, and a word in another script, which no rule here can read."""
    if any(term.is_name or len(term.key) == 1 or not term.key.isascii() for term in unshared(a, b)):
        return True
    if not a.has_case and leftovers(a, b).weighty:
        return True
    ours, theirs = ({term.key: term.written.lower() for term in own.terms if term.is_name} for own in (a, b))
    # Julie and Juli, or Robert and Roberts, have one stem.
    return any(
        theirs.get(key, word) != word and not {word, theirs[key]} <= known.SAME.keys() for key, word in ours.items()
    )


def _replaced(a: Wording, b: Wording) -> bool:
    """Without capitals a name looks like any word, and an embedder finds Austria as near to Australia as a synonym."""
    if leftovers(a, b).weighty and leftovers(b, a).weighty:
        return True
    return any(x[::2] == y[::2] and not are_near(x[1], y[1]) for x in _slots(a, b) for y in _slots(b, a))


def _slots(a: Wording, b: Wording) -> list[tuple[str, str, str]]:
    """Each term that only `a` has, between its neighbours."""
    keys, missing = ["", *(token.key for token in a.tokens), ""], {term.key for term in unshared(a, b)}
    return [(keys[at - 1], key, keys[at + 1]) for at, key in enumerate(keys) if key in missing]


def _language(a: Wording, b: Wording) -> bool:
    """In another language any word may be a negation, and any ending may change the sense."""
    if a.is_english:
        return False
    if b.is_english:
        return bool(unshared(a, b) or unshared(b, a))
    ours, theirs = ([t.key if t.kind is Kind.EXACT else t.written.lower() for t in own.tokens] for own in (a, b))
    return ours != theirs


def _length(a: Wording, b: Wording) -> bool:
    """One word hardly moves a long text's vector, and a question without terms has only its small words."""
    if not a.terms:
        return [token.key for token in a.tokens] != [token.key for token in b.tokens]
    return len(a.terms) > _MOST_TERMS and bool(unshared(a, b))


def _question(a: Wording, b: Wording) -> bool:
    return _asked(a) != _asked(b)


def _asked(own: Wording) -> set[str]:
    words = [token.key for token in own.tokens if token.kind is Kind.GRAMMAR]
    asked = {known.QUESTION_WORDS[word] for word in words if word in known.QUESTION_WORDS}
    for word, after in itertools.pairwise(token.key for token in own.tokens):
        if (word, after) in _OTHER_QUESTIONS:
            asked.add(_OTHER_QUESTIONS[word, after])
    if not asked and own.tokens and own.tokens[0].key in known.MODALS:
        return {known.MODALS[own.tokens[0].key]}
    return asked - {"what"}


def _tense(a: Wording, b: Wording) -> bool:
    """`What happens if` and `what will happen if` ask the same, but `who is` and `who will be` do not."""
    ours, theirs = _tenses(a), _tenses(b)
    if "past" in ours - theirs:
        return bool(theirs - ours)
    return "future" in ours - theirs and "present" in theirs - ours and any(token.key == "be" for token in a.tokens)


def _tenses(own: Wording) -> set[str]:
    tenses = set()
    for before, word in itertools.pairwise(["", *(token.written.lower() for token in own.tokens)]):
        is_main_verb = before in ("who", "what") and word not in known.GRAMMAR
        if word in known.PAST & known.GRAMMAR or (is_main_verb and (word in known.PAST or word.endswith("ed"))):
            tenses.add("past")
        elif word in known.PRESENT or (is_main_verb and word.endswith("s")):
            tenses.add("present")
        elif word == "will":
            tenses.add("future")
    return tenses


def _person(a: Wording, b: Wording) -> bool:
    """In a question about how to do something, I and you are anyone."""
    if any(x.key == "how" and y.key == "to" for x, y in itertools.pairwise(a.tokens)):
        return False
    ours, theirs = ([known.PERSONS[t.key] for t in own.tokens if t.key in known.PERSONS] for own in (a, b))
    return bool(ours and theirs) and list(dict.fromkeys(ours)) != list(dict.fromkeys(theirs))


GUARDS: dict[str, Callable[[Wording, Wording], bool]] = {
    "code": _code,
    "numbers": _numbers,
    "negation": _negation,
    "names": _names,
    "opposites": _opposites,
    "replaced": _replaced,
    "language": _language,
    "length": _length,
    "question": _question,
    "tense": _tense,
    "person": _person,
    "order": is_swapped,
}
