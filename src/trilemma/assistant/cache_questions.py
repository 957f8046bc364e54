"""Parses a question for comparison with another: its terms in order, their roles, and the parts that must be exact.

This uses rules and English word lists, not a grammar. All listed words are in lower case.
"""

import itertools
import unicodedata
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

import regex

# Word lists


def _groups(text: str) -> list[list[str]]:
    """Splits a text into groups at commas, and each group into words."""
    return [group.split() for group in text.split(",")]


def _map_to_first(text: str) -> dict[str, str]:
    """Maps each word to the first word of its group."""
    return {word: group[0] for group in _groups(text) for word in group}


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Common in English and rare in other languages.
ENGLISH = _words("the what how why which who where when does should would could you your with can and this that there")
ENGLISH |= _words("from about it have are did any some really explain describe")

GRAMMAR = _words("""
    a an the is are am was were be been being do does did doing done have has had having can could may might must shall
    should will would i me my mine myself we us our ourselves you your yours yourself it its itself they them their
    this that these those there what which who whom whose when where why how and or vs but so if as then also some any
    someone somebody anyone anybody something anything of in on at to into onto from for by with about than between
    within upon regarding 's
""")
FILLER = _words("really actually exactly just very ever even basically kindly truly possibly quite simply still such")
PREPOSITIONS = _map_to_first("of, in on at within upon, to into onto, from, for, by, with, about regarding, than, as")
ARTICLES = _words("a an the my our your their its some any this that these those")
SYMMETRIC_CONJUNCTIONS = _words("and or vs")
NEGATIONS = _words("not no never without none nothing nobody nowhere neither nor non except excluding unless hardly")
NEGATIONS |= _words("barely rarely seldom scarcely instead lack lacks lacking unable fail fails failed avoid avoiding")
NEGATING_PREFIXES = ("un", "non", "in", "im", "il", "ir", "dis", "de", "anti", "mis", "a", "ab", "counter")
# After one of these the question is about a text, so that its smallest words count.
ABOUT_WORDING = _words("""
    translate translation say spell spelling rewrite rephrase paraphrase proofread grammar grammatical grammatically
    sentence phrase rhyme rhymes repeat reverse
""")

QUESTION_WORDS = _map_to_first("what which, who whom, whose, when, where, why, how")
MODALS = _map_to_first(
    "should shall, must, is are am was were, do does did can could may has have had will would might"
)
PRESENT = _words("is are am do does")
PAST = _words("was were did had won lost wrote made built took gave got bought sold became began found said paid")
PERSONS = _map_to_first("i me my mine myself we us our ourselves, you your yours yourself, they them their")

NUMBERS = {
    word: value
    for words, values in (
        ("zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen", range(16)),
        ("sixteen seventeen eighteen nineteen", range(16, 20)),
        ("twenty thirty forty fifty sixty seventy eighty ninety", range(20, 100, 10)),
    )
    for word, value in zip(words.split(), values, strict=True)
}

# Each of these must stand in both questions or in neither: amounts, units, dates and operations.
EXACT_WORDS = _map_to_first("""
    hundred hundreds, thousand thousands, million millions, billion billions, trillion trillions, lakh lakhs lac lacs,
    crore crores, dozen dozens, half halves, quarter quarters, twice double, thrice triple, once, 1st first, 2nd,
    3rd third, 4th fourth, 5th fifth, 6th sixth, 7th seventh, 8th eighth, 9th ninth, 10th tenth, 11th eleventh,
    12th twelfth, 20th twentieth, last, next, previous, ago, only,
    % percent, $ dollar dollars usd, € euro euros eur, £ gbp, pound pounds lb lbs, ₹ rupee rupees rs inr, ¥ yen jpy,
    cent cents, mm millimeter millimeters millimetre millimetres, cm centimeter centimeters centimetre centimetres,
    meter meters metre metres, km kms kilometer kilometers kilometre kilometres, inch inches, ft foot feet, yard yards,
    mile miles, mg milligram milligrams, mcg microgram micrograms, gram grams, kg kgs kilo kilos kilogram kilograms,
    oz ounce ounces, ton tons, tonne tonnes, ml milliliter milliliters millilitre millilitres,
    liter liters litre litres, gallon gallons, pint pints, quart quarts, tsp teaspoon teaspoons,
    tbsp tablespoon tablespoons, celsius centigrade, fahrenheit, kelvin, byte bytes, kb kilobyte kilobytes,
    mb megabyte megabytes, gb gigabyte gigabytes, tb terabyte terabytes, kbps, mbps, gbps, mph, kph kmh, hz, khz, mhz,
    ghz, watt watts, kw, kwh, volt volts, amp amps, millisecond milliseconds, second seconds secs, minute minutes mins,
    hour hours hr hrs, day days, week weeks, month months, year years yr yrs, decade decades, century centuries,
    hourly, daily, weekly, monthly, quarterly, yearly annual annually, today, tomorrow, yesterday, tonight, morning,
    afternoon, evening, night nights, noon, midnight, a.m., p.m. pm, bc bce, weekend weekends, weekday weekdays,
    monday mondays, tuesday tuesdays, wednesday wednesdays, thursday thursdays, friday fridays, saturday saturdays,
    sunday sundays, january jan, february feb, march, april apr, May, june jun, july jul, august aug,
    september sep sept, october oct, november nov, december dec, summer, winter, autumn,
    + plus, - minus, multiplied multiply, divided divide, subtract subtracted, squared, cubed, modulo, factorial,
    ii, iii, iv, vi, vii, viii, ix, xi, xii, xiii, xiv, xv, xvi
""")

# Forms of one word, and words that a question can exchange in nearly any context.
SYNONYMS = _map_to_first("""
    buy bought purchase, sell sold, make made, get got gotten obtain, go went gone, take took taken, give gave given,
    write wrote written, begin began begun start, win won, lose lost, find found, choose chose chosen, build built,
    know knew known, think thought, see saw seen, eat ate eaten, pay paid, send sent, speak spoke spoken, become became,
    learn learnt, teach taught, feel felt, die died dying, child children kid, man men guy, woman women,
    people person, life lives, tooth teeth, big large, bigger larger, biggest largest, quick fast, quickest fastest,
    quicker faster, improve enhance, movie movies film, photo picture photograph pic, app application, website site,
    mobile smartphone cellphone phone, math maths mathematics, fix repair, delete remove, difference differ different,
    mean meaning, define definition, prepare preparation, favorite favourite, color colour, center centre,
    usa america, way method, opinion view, happen occur, need require, stop quit, create creation, invent invention,
    advantage benefit pro, disadvantage drawback con, hard difficult, car automobile, allow permit, reply respond,
    recommend suggest recommendation suggestion, while whilst, among amongst, toward towards
""")

# General words, which a rewording often adds or leaves out. None is a name, and none narrows a subject much.
GENERAL_WORDS = _words("""
    get make become go come take give find know tell use try want need feel think consider happen work like mean
    good best great most top well better main major basic real actual exact proper properly effective efficient easy
    simple possible available common general overall own personal whole entire particular specific certain various
    different way thing stuff kind type sort example list tip idea advice step reason fact people skill ability
    easily few true one lot all many much now already yet else other able please help explain describe
    recommend start learn
    world life time opinion thought experience behind regard according option purpose process name call exist
""")
# Words that say the same in some questions. Whether they do in this one is for the embedder to say.
NEAR_SYNONYMS = _groups("""
    good best great greatest top better favorite nice finest ideal, get find obtain acquire gain earn receive,
    make create build develop produce generate prepare, make earn, improve increase boost develop strengthen,
    reduce decrease lower cut lessen minimize lose, stop overcome prevent end,
    stop control, eliminate stop overcome delete cure, deal handle cope manage,
    know tell determine identify check find detect, calculate compute determine find measure, learn study,
    speak talk, think opinion feel thought believe, fix solve resolve troubleshoot, problem issue trouble,
    change modify alter edit update switch, reset recover restore retrieve regain, forgot forget forgotten lose,
    delete erase, convert turn transform, see view watch check, choose pick select, contact reach, cost price,
    effect impact affect consequence implication influence result, cause reason, purpose aim goal point,
    important importance significant significance, mean define, job career work, company business firm, trip vacation,
    place spot destination location, tip advice trick suggestion, way technique strategy approach procedure,
    kind type sort, woman girl female lady, man boy male, internet online, code program programming, begin beginner,
    necessary need, big huge, fast quickly, easy simple, easiest simplest, smart intelligent clever,
    weird strange, weirdest strangest, scary creepy, scariest creepiest, popular famous, true real, happy happiness,
    die death, exist existence, succeed success successful, compare comparison difference, live stay, ill sick,
    help assist, close shut, answer reply, explain explanation describe, join enter, money cash
""")

# The sides of each group exclude each other. A slash joins words of one side.
OPPOSITES = _groups("""
    enable/activate disable/deactivate, on off, up down, in/inside out/outside, before after/since, above/over
    below/under, more/greater less/fewer, most/maximum/max least/fewest/minimum/min, good/best/better bad/worst/worse,
    increase/raise/rise/gain/grow/boost decrease/reduce/lower/fall/lose/shrink/drop, high/higher/highest
    low/lower/lowest, big/bigger/biggest small/smaller/smallest, long/longer/longest/tall/taller/tallest
    short/shorter/shortest, quick/quicker/quickest slow/slower/slowest, old/older/oldest
    new/newer/newest/young/younger/youngest, early/earlier/earliest late/later/latest, hot/hottest/warm/heat
    cold/coldest/cool, easy/easier/easiest hard/harder/hardest, cheap/cheaper/cheapest expensive, rich/richest
    poor/poorest, strong/strongest weak/weakest, near/nearest/closest far/farthest, begin/resume stop/end/finish/pause,
    open close/shut, add/create/insert delete, buy sell rent, win lose, love/like hate, allow/accept/approve/grant
    deny/block/reject/forbid/ban/revoke, show hide, send receive, push pull, read write, lend borrow, deposit withdraw,
    import export, upload download, upgrade downgrade, login logout, encrypt decrypt, encode decode, include exclude,
    input output, ascending descending, internal external, public private, true/right/correct false/wrong/left,
    positive negative, advantage disadvantage, safe dangerous/harmful, cause prevent/cure, support/for oppose/against,
    arrive/arrival depart/departure/leave, birth/born die/death, north/northern south/southern east/eastern
    west/western, man/male/boy/he/him/his woman/female/girl/she/her, husband/boyfriend wife/girlfriend, father/dad
    mother/mom, son daughter, brother sister, child adult, all/every/always some/sometimes, and or, odd even,
    difference same/similar/similarity, top bottom, front back, success failure, profit loss, friend enemy,
    in up
""")


# Parsing

_FULL_WIDTH_OFFSET = 0xFEE0
_ASCII_PUNCTUATION = str.maketrans("\u2018\u2019“”„\u2212\u2013\u2014\u00a0。、", '\'\'"""--- .,')
_ASCII_PUNCTUATION |= {wide: wide - _FULL_WIDTH_OFFSET for wide in range(0xFF01, 0xFF5F)}
_POLITE_OPENING = regex.compile(
    r"^(?:\W*+(?:(?:hi|hello|hey)(?: there)?(?=[,.!]| (?:how|what|can|could|please)\b)"
    r"|(?:ok|okay|so|sorry|excuse me|quick question)(?=[,.!:])|please|kindly"
    r"|(?:can|could|would|will) (?:you|someone|anyone|somebody|anybody)(?= (?:please|kindly|tell|explain|show|give|list"
    r"|describe|suggest|recommend|help|write|translate|summari[sz]e)\b)|(?:tell|show) me(?= (?:wh\w+|how|the)\b)"
    r"|(?:i (?:want|need|would like)|i'd like) to know|i (?:was|am) wondering"
    r"|(?:do you|does anyone) know(?= (?:wh|how))"
    r"|explain(?: to me)?(?= (?:wh\w+|how)\b))\b[\s,.!:]*+)++",
    regex.IGNORECASE,
)
_POLITE_CLOSING = regex.compile(
    r"(?:(?<=\w)(?<!\b(?:for|of|word|say|is|to|translate|spell|define)),?\s++please"
    r"|(?<=[,.?!])\s*+(?:please|thanks|thank you|thx)(?: (?:a lot|so much|very much|in advance))?)[\s.!?]*+$",
    regex.IGNORECASE,
)
_REWRITES = [
    (regex.compile(pattern, regex.IGNORECASE), replacement)
    for pattern, replacement in (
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
_GROUPED_THOUSANDS = regex.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_PAUSES = frozenset(",;\"'()¿¡")
_SENTENCE_ENDS = frozenset(".?!:")
_ACRONYM_LOOKALIKES = ("it", "who", "us", "am")


class TermKind(Enum):
    """What a token contributes to a question's meaning."""

    GRAMMAR = auto()
    WORD = auto()
    NEGATION = auto()
    EXACT = auto()  # a number, a unit, a date or a sign


class QuestionTerm(NamedTuple):
    """One token of a question."""

    key: str  # the same for all forms of the word
    kind: TermKind
    written: str
    is_name: bool
    role: str  # the preposition before its phrase
    phrase: int  # terms with the same number have nothing but articles between them


class ParsedQuestion(NamedTuple):
    """A question, taken apart."""

    tokens: tuple[QuestionTerm, ...]
    terms: tuple[QuestionTerm, ...]  # the tokens that carry meaning
    keys: frozenset[str]  # of the terms
    code: str  # from the first token that looks like code to the last
    is_english: bool
    has_mixed_case: bool
    without_politeness: str | None  # the text without its greetings and politeness, if it has any


@lru_cache(maxsize=2048)
def parse_question(question: str) -> ParsedQuestion:
    """Parses a question, after rewriting common phrasings of the same thing to one form."""
    text = unicodedata.normalize("NFC", question).translate(_ASCII_PUNCTUATION).strip()
    text = " ".join(filter(None, text.split(" ")))
    core = _POLITE_OPENING.sub("", _POLITE_CLOSING.sub("", _POLITE_CLOSING.sub("", text))) or text
    canonical = core
    for pattern, replacement in _REWRITES:
        canonical = pattern.sub(replacement, canonical)
    tokens = tuple(_tokenize(canonical, is_all_capitals=question.isupper()))
    terms = tuple(token for token in tokens if token.kind is not TermKind.GRAMMAR)
    code_spans = list(_CODE.finditer(question))
    return ParsedQuestion(
        tokens=tokens,
        terms=terms,
        keys=frozenset(term.key for term in terms),
        code=question[code_spans[0].start() : code_spans[-1].end()] if code_spans else "",
        is_english=not ENGLISH.isdisjoint(regex.findall(r"\w+", question.lower())),
        has_mixed_case=not (question.islower() or question.isupper()),
        without_politeness=core if core != text else None,
    )


@lru_cache(maxsize=2**14)
def word_key(word: str) -> str:
    """Returns one spelling for all forms of a word. It merges less than a search stemmer, which makes organic organ."""
    stem = _stem(SYNONYMS.get(word, word))
    return _SYNONYM_STEMS.get(stem, stem)


def _stem(word: str) -> str:
    if len(word) < 4 or not word.isascii() or not regex.search("[aeiouy]", word) or word in ("news", "goods"):
        return word
    word = regex.sub(r"(?<=..)ie[sd]$", "y", word)
    word = regex.sub(r"(?<![sui])s$", "", word)
    if root := regex.fullmatch(r"(.*[aeiouy].*?)(?:ing|(?<!e)ed)|(.{5,})ly", word):
        word = regex.sub(r"(?<=..)([bdgmnprt])\1$", r"\1", root[1] or root[2])
    return regex.sub(r"(?<=...)is$", "iz", word.removesuffix("e")) if len(word) > 2 else word


_SYNONYM_STEMS = {_stem(word): _stem(first) for word, first in SYNONYMS.items()}


def _tokenize(text: str, *, is_all_capitals: bool) -> Iterator[QuestionTerm]:
    """Yields the words, numbers and signs of a text. Punctuation only ends a phrase."""
    matches = list(_TOKEN.finditer(text))
    words = ["", *(match[0].lower() for match in matches), ""]
    pauses = _PAUSES - set("()") if _OPERATOR.search(text) else _PAUSES  # in a formula, brackets have meaning
    role = ""
    phrase = 0
    starts_sentence = True
    is_quoted = False
    is_about_wording = False
    for position, match in enumerate(matches):
        before, word, after = words[position : position + 3]
        written = match[0]
        is_factorial = word == "!" and before[-1:].isdigit()
        is_sign = is_factorial or (word in "!." and _is_prefix(text, match.start()))
        if (word in pauses or word in _SENTENCE_ENDS) and not is_sign:
            role = ""
            phrase += 1
            starts_sentence = word in _SENTENCE_ENDS
            if word == '"' or (word == "'" and _is_quote(text, match.start(), is_quoted)):
                is_quoted = not is_quoted
            continue

        has_capital = written[1:] != word[1:] or (written != word and not starts_sentence)
        is_name = has_capital and not is_all_capitals
        is_acronym = is_name and (written == "A" or (written.isupper() and word in _ACRONYM_LOOKALIKES))
        key, kind = _classify(word, before, after, is_number=bool(match["number"]))
        if kind is TermKind.GRAMMAR and (is_quoted or is_about_wording or is_acronym):
            kind = TermKind.WORD
        if kind is TermKind.GRAMMAR and word not in ARTICLES and word not in FILLER:
            role = word if word == "'s" else PREPOSITIONS.get(word, "")
            phrase += 1
        yield QuestionTerm(key, kind, written, is_name and kind is TermKind.WORD, role, phrase)
        starts_sentence = False
        if word in ABOUT_WORDING:
            is_about_wording = True


def _is_prefix(text: str, position: int) -> bool:
    """Returns whether a sign belongs to the word after it, as in !done and .net."""
    return text[position - 1 : position] in ("", " ", "(") and text[position + 1 : position + 2].isalnum()


def _is_quote(text: str, position: int, is_quoted: bool) -> bool:
    """Returns whether an apostrophe opens or closes a quotation."""
    outside = text[position + 1 : position + 2] if is_quoted else text[position - 1 : position]
    return not outside.isalnum()


def _classify(word: str, before: str, after: str, *, is_number: bool) -> tuple[str, TermKind]:
    """Returns a word's key and kind, for which its neighbors may matter."""
    if is_number:
        digits = word.replace(",", "") if _GROUPED_THOUSANDS.fullmatch(word) else word
        return digits, TermKind.EXACT
    if word == "one" and (before in ("which", "can", "does", "should", "the", "no") or after in ("'s", "is", "can")):
        return word, TermKind.GRAMMAR
    if word in NUMBERS:
        return str(NUMBERS[word]), TermKind.EXACT
    if word == "may" and (before in PREPOSITIONS or before[:1].isdigit() or after[:1].isdigit()):
        word = "May"
    if word in EXACT_WORDS or not (word[0].isalpha() or word == "'s"):
        return EXACT_WORDS.get(word, word), TermKind.EXACT
    if word in NEGATIONS:
        return {"no": "not", "non": "not"}.get(word, word_key(word)), TermKind.NEGATION
    if word in GRAMMAR or word in FILLER:
        return word, TermKind.GRAMMAR
    return word_key(word), TermKind.WORD


# The terms that only one of two questions has

_GENERAL_KEYS = frozenset(map(word_key, GENERAL_WORDS))
_NEAR_SYNONYM_KEYS = {pair for group in NEAR_SYNONYMS for pair in itertools.permutations(map(word_key, group), 2)}
_MIN_ROOT_LENGTH = 5
_DERIVING_SUFFIXES = ("al", "ion", "ation", "ment", "ement", "ity", "ness", "ful", "anc", "enc")


class UnsharedCounts(NamedTuple):
    """How many terms of one question another lacks, by how much they matter."""

    near_synonyms: int  # the other question has a near synonym for each
    general: int
    significant: int  # all the rest


def count_unshared(a: ParsedQuestion, b: ParsedQuestion) -> UnsharedCounts:
    """Counts the terms that only `a` has."""
    only_a = {term.key for term in unshared_terms(a, b)}
    only_b = {term.key for term in unshared_terms(b, a)}
    near = {key for key in only_a if any(are_near_synonyms(key, other) for other in only_b)}
    rest = only_a - near
    return UnsharedCounts(len(near), general=len(rest & _GENERAL_KEYS), significant=len(rest - _GENERAL_KEYS))


def unshared_terms(a: ParsedQuestion, b: ParsedQuestion) -> list[QuestionTerm]:
    """Returns the terms that only `a` has. A compound is the same whether it is written as one word or as two."""
    missing = [term for term in a.terms if term.key not in b.keys]
    if not missing:
        return []
    in_compounds = {compound for compound, _, _ in _possible_compounds(b)}
    for compound, first, second in _possible_compounds(a):
        if compound in b.keys:
            in_compounds.update((first, second))
    return [term for term in missing if term.key not in in_compounds]


def are_near_synonyms(key: str, other: str) -> bool:
    """Returns whether two keys are listed as such, or one derives from the other, as `educational` does."""
    short, long = sorted((key, other), key=len)
    is_derived = len(short) >= _MIN_ROOT_LENGTH and long.startswith(short) and long[len(short) :] in _DERIVING_SUFFIXES
    return is_derived or (key, other) in _NEAR_SYNONYM_KEYS


def _possible_compounds(question: ParsedQuestion) -> list[tuple[str, str, str]]:
    """Returns, for each pair of adjacent words, its key as one word and the keys of the two."""
    return [
        (word_key((first.written + second.written).lower()), first.key, second.key)
        for first, second in itertools.pairwise(question.tokens)
        if len(first.key) > 1 and len(second.key) > 1
    ]
