"""Unicode normalization in short steps.

`unicodedata.normalize` holds the GIL, and takes quadratic time over a run of combining marks: 200 kB of them would
stop every thread for seconds.
"""

import unicodedata
from collections.abc import Iterator
from typing import Literal

_STEP = 256
_LONGEST_CLUSTER = 32  # Unicode's stream-safe format allows 30 marks in a row
_HANGUL_JAMO = range(0x1160, 0x1200)  # vowels and finals, which join the letter before them


def normalized_pieces(form: Literal["NFC", "NFKC"], text: str) -> Iterator[str]:
    """Yields the normalized text in pieces, which are cut between a character's last mark and the next character."""
    start = 0
    while start < len(text):
        end = start + _STEP
        furthest = min(end + _LONGEST_CLUSTER, len(text))
        while end < furthest and _joins_the_previous(text[end]):
            end += 1
        yield unicodedata.normalize(form, text[start:end])
        start = end


def normalized(form: Literal["NFC", "NFKC"], text: str) -> str:
    return text if text.isascii() else "".join(normalized_pieces(form, text))


def _joins_the_previous(character: str) -> bool:
    first = unicodedata.normalize("NFKD", character)[0]
    return unicodedata.category(first).startswith("M") or ord(first) in _HANGUL_JAMO
