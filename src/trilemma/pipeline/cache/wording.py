"""A question taken apart for comparison: what it asks, its terms in order, and the parts that must stay exact."""

import unicodedata
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

import regex

from trilemma.pipeline.cache import vocabulary as known

_PLAIN = {
    ord(odd): plain
    for odds, plain in (("\u2018\u2019", "'"), ("“”„", '"'), ("\u2212\u2013\u2014", "-"))
    for odd in odds
}
_PLAIN |= {wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)} | {0xA0: " ", ord("。"): ".", ord("、"): ","}
_OPENING = regex.compile(
    r"^(?:\W*+(?:(?:hi|hello|hey)(?: there)?(?=[,.!]| (?:how|what|can|could|please)\b)"
    r"|(?:ok|okay|so|sorry|excuse me|quick question)(?=[,.!:])|please|kindly"
    r"|(?:can|could|would|will) (?:you|someone|anyone|somebody|anybody)(?= (?:please|kindly|tell|explain|show|give|list"
    r"|describe|suggest|recommend|help|write|translate|summari[sz]e)\b)|(?:tell|show) me(?= (?:wh\w+|how|the)\b)"
    r"|(?:i (?:want|need|would like)|i'd like) to know|i (?:was|am) wondering"
    r"|(?:do you|does anyone) know(?= (?:wh|how))"
    r"|explain(?: to me)?(?= (?:wh\w+|how)\b))\b[\s,.!:]*+)++",
    regex.IGNORECASE,
)
_CLOSING = regex.compile(
    r"(?:(?<=\w)(?<!\b(?:for|of|word|say|is|to|translate|spell|define)),?\s++please"
    r"|(?<=[,.?!])\s*+(?:please|thanks|thank you|thx)(?: (?:a lot|so much|very much|in advance))?)[\s.!?]*+$",
    regex.IGNORECASE,
)
_REWRITES = [
    (regex.compile(pattern, regex.IGNORECASE), plain)
    for pattern, plain in (
        (r"\b(?:can'?t|cannot)\b", "can not"),
        (r"\bwon'?t\b", "will not"),
        (r"\b(do|does|did|is|are|was|were|has|have|had|should|would|could|must|need|ai)n'?t\b", r"\1 not"),
        (r"\b(what|who|where|when|why|how|there|that)'?s\b", r"\1 is"),
        (r"\b(it|he|she)'s\b", r"\1 is"),
        (r"(?<=\bi)'m\b", " am"),
        (r"(?<=\w)'re\b", " are"),
        (r"(?<=\w)'ve\b", " have"),
        (r"(?<=\w)'ll\b", " will"),
        (r"(?<=\d\s?)a\.?m\b\.?", " a.m."),
        (r"(?<=\d\s?)p\.?m\b\.?", " pm"),
        (r"\b(?:u\.s\.a|u\.s|united states(?: of america)?|(?<=the )us)\b", "USA"),
        (r"\b(?:versus|v/s)\b", "vs"),
        (r"(?<=\w) & (?=\w\w)", " and "),
        (r"\bhow come\b", "why"),
        (
            r"\b(?:is there (?:a|any)|(?:what|which) (?:is|are|would be)(?: (?:some|of|the|a|best|good))*) "
            r"(?:ways?|methods?|steps|tips|procedure|process) (?:to|of|for|on)\b",
            "how to",
        ),
        (r"\b(?:what|which) (?:is|are)(?: (?:some|of|the|a))* (\w+) (?:ways?|methods?) (?:to|of|for)\b", r"how to \1"),
        (r"\bwhat (?:can|should|do|must) (?:i|you|we|one) do to\b", "how to"),
        (r"\bwhat (?:is|are) the reasons?(?: (?:why|that|for|behind))?\b", "why"),
        (r"\b(?:how|what) (?:does it feel(?: like)?|is it like)\b", "how does it feel"),
        (r"\b(?:who|where) (is|are|was) (?=the (?:best|most|greatest)\b|your favou?rite\b)", r"what \1 "),
        (r"(?<=\b(?:know|tell)) when\b|\bwhether\b", " if"),
        (r"(?:,? and|\?(?: and)?) why\W*$", ", reason"),
        (r"\b(how|where) (?:do|does|can|could|should|would|shall) (?:i|you|u|we|one|someone|a person)\b", r"\1 to"),
        (r"^(?:explain|describe|define|tell me about)\b(?! (?:wh|how))", "what is"),
        (r"\b(?:how much|what) (?:does|do) ([\w ]{1,40}) cost\W*$", r"what is the cost of \1"),
        (r"([$€£¥₹]) ?(\d+(?:[.,]\d+)*)", r"\2 \1 "),
        (r"\be-(?=\p{L}{3})", "e"),
        (r"(?<=\bcapital) city\b|(?<=\bfind) out\b", ""),
        (r"\bget over\b", "overcome"),
        (r"\bget rid of\b", "eliminate"),
        (r"\b(?:in order|so as) to\b", "to"),
        (r"\bis it possible (?:for me )?to\b", "can I"),
    )
]
_CODE = regex.compile(
    r"\S*?(?:[`{}_\\]|\w[(\[]|;\S|[=!<>:]=|->|(?<!\S)(?:--?|[~.]*/)\p{L}|://|\n[ \t]+\S)\S*?(?=[?.,]*+(?:\s|$))"
)
_OPERATOR = regex.compile(r"[+*^=<>\u00d7÷√]|[\d)]\s*[-/]\s*[\d(]")
_TOKEN = regex.compile(
    r"""
    a\.m\.
    | (?P<number>(?:(?<![\w.])\.)?\d+(?:[.,:]\d+)*(?:(?:st|nd|rd|th)\b)?)
    | (?<=\w)'s\b
    | [\p{L}\p{M}]+
    | (?<=\p{L}{2})-(?=\p{L})(*SKIP)(*FAIL) | (?<=\p{L})-(?=\p{L}{2})(*SKIP)(*FAIL) | (?<=\d)-(?=\p{L}{3})(*SKIP)(*FAIL)
    | (?<=\p{L}{2}\s)-(?=\s\p{L}{2})(*SKIP)(*FAIL)
    | (?<=\d)! | !(?=[\w=]) | (?<=\s)\.(?=\p{L})
    | \S
    """,
    regex.VERBOSE | regex.IGNORECASE,
)
_GROUPED = regex.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_PAUSES, _STOPS = frozenset(",;\"'()¿¡"), frozenset(".?!:")


class Kind(Enum):
    GRAMMAR = auto()
    WORD = auto()
    NEGATION = auto()
    EXACT = auto()  # a number, a unit, a date or a sign


class Term(NamedTuple):
    """`role` is the preposition before its phrase. Terms with one `phrase` have nothing but articles between them."""

    key: str
    kind: Kind
    written: str
    is_name: bool
    role: str
    phrase: int


class Wording(NamedTuple):
    tokens: tuple[Term, ...]
    terms: tuple[Term, ...]  # the tokens that carry meaning
    keys: frozenset[str]
    code: str
    is_english: bool
    has_case: bool
    bare: str | None  # the question without its greetings and politeness, if it has any


@lru_cache(maxsize=2048)
def wording_of(question: str) -> Wording:
    text = " ".join(filter(None, unicodedata.normalize("NFC", question).translate(_PLAIN).strip().split(" ")))
    spans = list(_CODE.finditer(question))
    code = question[spans[0].start() : spans[-1].end()] if spans else ""
    bare = _OPENING.sub("", _CLOSING.sub("", _CLOSING.sub("", text))) or text
    text, is_polite = bare, bare != text
    is_english = not known.ENGLISH.isdisjoint(regex.findall(r"\w+", question.lower()))
    for pattern, plain in _REWRITES:
        text = pattern.sub(plain, text)
    tokens = tuple(_terms_in(text, is_shouted=question.isupper()))
    has_case = not (question.islower() or question.isupper())
    terms = tuple(token for token in tokens if token.kind is not Kind.GRAMMAR)
    return Wording(
        tokens, terms, frozenset(term.key for term in terms), code, is_english, has_case, bare if is_polite else None
    )


@lru_cache(maxsize=2**14)
def key_of(word: str) -> str:
    """One spelling for a word's forms. It joins less than a search engine's stemmer, which takes organ for organic."""
    stem = _stem(known.SAME.get(word, word))
    return _SAME_STEMS.get(stem, stem)


def _stem(word: str) -> str:
    if len(word) < 4 or not word.isascii() or not regex.search("[aeiouy]", word) or word in ("news", "goods"):
        return word
    word = regex.sub(r"(?<=..)ie[sd]$", "y", word)
    word = regex.sub(r"(?<![sui])s$", "", word)
    if bare := regex.fullmatch(r"(.*[aeiouy].*?)(?:ing|(?<!e)ed)|(.{5,})ly", word):
        word = regex.sub(r"(?<=..)([bdgmnprt])\1$", r"\1", bare[1] or bare[2])
    return regex.sub(r"(?<=...)is$", "iz", word.removesuffix("e")) if len(word) > 2 else word


_SAME_STEMS = {_stem(word): _stem(first) for word, first in known.SAME.items()}


def _terms_in(text: str, *, is_shouted: bool) -> Iterator[Term]:
    found = list(_TOKEN.finditer(text))
    words = [own[0].lower() for own in found]
    pauses = _PAUSES - set("()") if _OPERATOR.search(text) else _PAUSES
    role, phrase, opens, is_quoted, is_about_wording = "", 0, True, False, False
    for at, (token, word) in enumerate(zip(found, words, strict=True)):
        written, before = token[0], words[at - 1] if at else ""
        is_sign = (word == "!" and before[-1:].isdigit()) or (word in "!." and _is_prefix(text, token.start()))
        if (word in pauses or word in _STOPS) and not is_sign:
            role, phrase, opens = "", phrase + 1, word in _STOPS
            is_quoted ^= word == '"' or (word == "'" and _is_quote(text, token.start(), is_quoted))
            continue
        is_name = not is_shouted and written != word and (not opens or written[1:] != word[1:])
        is_acronym = is_name and written.isupper() and word not in ("i", "a") and word in ("it", "who", "us", "am")
        key, kind = _meaning(
            word, before, words[at + 1] if at + 1 < len(words) else "", is_number=bool(token["number"])
        )
        if kind is Kind.GRAMMAR and (is_quoted or is_about_wording or is_acronym or (written == "A" and is_name)):
            kind = Kind.WORD
        if kind is Kind.GRAMMAR and word not in known.ARTICLES and word not in known.FILLER:
            role, phrase = known.PREPOSITIONS.get(word, "'s" * (word == "'s")), phrase + 1
        yield Term(key, kind, written, is_name and kind is Kind.WORD, role, phrase)
        opens, is_about_wording = False, is_about_wording or word in known.ABOUT_WORDING


def _is_prefix(text: str, at: int) -> bool:
    """As in !done and .net."""
    return text[at - 1 : at] in ("", " ", "(") and text[at + 1 : at + 2].isalnum()


def _is_quote(text: str, at: int, is_quoted: bool) -> bool:
    return not text[at + 1 : at + 2].isalnum() if is_quoted else not text[at - 1 : at].isalnum()


def _meaning(word: str, before: str, after: str, *, is_number: bool) -> tuple[str, Kind]:
    if is_number:
        return word.replace(",", "") if _GROUPED.fullmatch(word) else word, Kind.EXACT
    if word == "one" and (before in ("which", "can", "does", "should", "the", "no") or after in ("'s", "is", "can")):
        return word, Kind.GRAMMAR
    if word in known.NUMBERS:
        return str(known.NUMBERS[word]), Kind.EXACT
    if word == "may" and (before in known.PREPOSITIONS or before[:1].isdigit() or after[:1].isdigit()):
        word = "May"
    if word in known.EXACT or not (word[0].isalpha() or word == "'s"):
        return known.EXACT.get(word, word), Kind.EXACT
    if word in known.NEGATIONS:
        return {"no": "not", "non": "not"}.get(word, key_of(word)), Kind.NEGATION
    if word in known.GRAMMAR or word in known.FILLER:
        return word, Kind.GRAMMAR
    return key_of(word), Kind.WORD
