"""The words that keyword search matches. Indexes store their hashes, so a change here needs a new format version."""

import threading
import unicodedata
import zlib
from collections import Counter

import numpy as np
import regex

from trilemma.errors import needs_extra

with needs_extra("pipeline", "Retrieval"):
    import Stemmer

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"(?V1)([{_UNSPACED}]+)|([[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+)")
_IGNORED = regex.compile(r"[\u0300-\u036f\u00ad]|(?<=\w)['\u2019]s\b")  # accents, soft hyphens and possessives
_COMMON = frozenset(
    regex.findall(
        r"\w+",
        "a an and are as at be been but by can did do does for from had has have how i if in into is it its me my no "
        "not of on or such that the their then there these they this to was we were what when where which who why "
        "will with you your",
    )
)
_local = threading.local()  # a stemmer is not thread-safe


def terms_of(text: str) -> Counter[int]:
    """English stems; and pairs of characters, in scripts that put no space between words."""
    if not hasattr(_local, "stemmer"):
        _local.stemmer = Stemmer.Stemmer("english")
    found = _WORD.findall(_IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold()))
    words = _local.stemmer.stemWords([word for _, word in found if word and word not in _COMMON])
    runs = (unicodedata.normalize("NFC", run) for run, _ in found if run)
    words += [run[start : start + 2] for run in runs for start in range(max(len(run) - 1, 1))]
    return Counter(zlib.crc32(word.encode()) for word in words)


def packed_terms(text: str) -> tuple[bytes, bytes]:
    terms = terms_of(text)
    return np.array(list(terms), "<u4").tobytes(), bytes(min(count, 255) for count in terms.values())
