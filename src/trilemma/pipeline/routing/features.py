"""What a router reads from a question beside its vector. Each is quick to count."""

import itertools
import math
import re
import statistics
import zlib
from collections.abc import Callable

_READ = 8000  # characters: past them, only the length counts
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


def _counts(pattern: str, flags: int = re.IGNORECASE) -> Callable[[str], float]:
    find = re.compile(pattern, flags).findall
    return lambda text: math.log1p(len(find(text)))


def _digit_share(text: str) -> float:
    return math.sqrt(sum(map(len, _NUMBER.findall(text))) / max(len(text), 1))


def _word_length(text: str) -> float:
    words = re.findall(r"[^\W\d]+", text)
    return min(sum(map(len, words)) / max(len(words), 1), 12)


def _variety(text: str) -> float:
    words = text.lower().split()
    return len(set(words)) / max(len(words), 1)


def _lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip()] or [""]


def _line_overlap(text: str) -> float:
    """Choices that differ in a word or two are hard to tell apart."""
    pairs = itertools.pairwise(set(line.lower().split()) for line in _lines(text))
    return statistics.fmean([len(a & b) / len(a | b) for a, b in pairs] or [0])


def _density(text: str) -> float:
    data = text.encode(errors="replace")
    return min(len(zlib.compress(data)) / max(len(data), 1), 1.5)


_OF_TEXT: dict[str, Callable[[str], float]] = {
    "sentences": _counts(r"[.?!](?:\s|$)"),
    "lines": _counts(r"\n"),
    "commas": _counts(r",\s"),
    "numbers": _counts(_NUMBER.pattern),
    "digit_share": _digit_share,
    "fractions": _counts(r"\d[./]\d|%|\b(?:percent|half|thirds?|quarters?|fourths?|fifths?)\b"),
    "operators": _counts(r"[=+*^<>\\{}_]"),
    "brackets": _counts(r"[(\[]"),
    "comparisons": _counts(r"\b(?:than|twice|times|as (?:many|much)|more|less|fewer|most|least|best)\b"),
    "conditions": _counts(r"\b(?:if|when|unless|after|before|then|while|until|but|however)\b"),
    "negations": _counts(r"\b(?:not|no|never|none|neither|except|false|wrong)\b|n't"),
    "word_length": _word_length,
    "variety": _variety,
    "longest_line": lambda text: math.log1p(max(map(len, _lines(text)))),
    "usual_line": lambda text: math.log1p(statistics.median(map(len, _lines(text)))),
    "line_overlap": _line_overlap,
    "density": _density,
    "working_out": _counts(
        r"\b(?:calculate|compute|find|how (?:many|much|long|far|fast)|solve|probability|value|total|approximately"
        r"|prove)\b"
    ),
    "names": _counts(r"(?<=[a-z] )[A-Z][a-z]", 0),
}
NAMES = ("length", *_OF_TEXT)


def features_of(question: str) -> list[float]:
    text = question[:_READ]
    return [math.log1p(len(question)), *(measure(text) for measure in _OF_TEXT.values())]
