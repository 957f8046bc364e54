"""Estimates the tokens in a text from the kinds of its bytes, without a tokenizer.

Four bytes a token holds only for English prose: numbers, ids and base64 take up to four times as many. The weights
were fitted to four tokenizers on 53 kinds of text, which docs/gateway-budgets.md describes.
"""

import math
import random
import re
import string
from typing import NamedTuple


class TokenEstimate(NamedTuple):
    """`likely` follows the median tokenizer, and `most` the one that needs the most."""

    likely: int
    most: int


_KINDS = {
    b"v": b"aeiou",
    b"c": b"bcdfghlmnprstwy",
    b"r": b"jkqvxz",  # rare in English
    b"U": string.ascii_uppercase.encode(),
    b"0": string.digits.encode(),
    b" ": b" \t\r\n",
    b"2": bytes(range(0xC0, 0xE0)),  # the first byte of a character of two
    b"3": bytes(range(0xE0, 0xF0)),
    b"4": bytes(range(0xF0, 0x100)),
    b"-": bytes(range(0x80, 0xC0)),  # the other bytes of such characters
}
_KIND_OF_BYTE = b"".join(
    next((kind for kind, members in _KINDS.items() if byte in members), b".") for byte in range(256)
)
# A sequence of kinds, and the tokens that it adds to `likely` and to `most`.
_WEIGHTS = (
    (b"v", 0.03, 0.2),
    (b"c", 0.28, 0.25),
    (b"r", 0.43, 1.47),
    (b"U", 0.52, 0.65),
    (b"0", 0.33, 1.15),
    (b".", 0.67, 0.7),
    (b" ", 0.13, 0.03),
    (b"2", 0.42, 1.61),
    (b"3", 0.71, 2.36),
    (b"4", 2.08, 3.99),
    (b"cccc", 2.91, 2.47),
    (b" 0", 1.54, 0.82),
    (b"0c", 2.46, 0.71),
    (b"0U", 0.76, 0.0),
    (b" v ", 1.68, 1.52),
    (b" c ", 0.93, 0.55),
    (b"cU", 1.9, 2.44),
)
# JSON's escapes, each with a character that is as long in UTF-8.
_ESCAPES = (
    (re.compile(rb"\\u0[0-7]\w\w"), "\u00e9".encode()),
    (re.compile(rb"\\u[dD][89abAB]\w\w"), "\U0001f600".encode()),
    (re.compile(rb"\\u[dD][c-fC-F]\w\w"), b""),
    (re.compile(rb"\\u\w{4}"), "\u4e00".encode()),
)
_BLOCKS = 64
_BLOCK_BYTES = 256


def estimate_tokens(text: bytes) -> TokenEstimate:
    """Estimates UTF-8 text, which may be JSON. A long one is sampled, so that the time is bounded."""
    sample = _sample(text)
    scale = len(text) / max(1, len(sample))
    if b"\\" in sample:
        sample = _unescaped(sample)
    kinds = sample.translate(_KIND_OF_BYTE)
    likely = 0.0
    most = 0.0
    for sequence, likely_weight, most_weight in _WEIGHTS:
        count = kinds.count(sequence)
        likely += count * likely_weight
        most += count * most_weight
    most = min(max(most, likely), len(sample))  # no token is shorter than a byte
    return TokenEstimate(math.ceil(min(likely, most) * scale), math.ceil(most * scale))


def _sample(text: bytes) -> bytes:
    """Takes one block from each equal stretch, at a random place, so that no layout of a text can hide from it."""
    stretch = len(text) // _BLOCKS
    if stretch <= _BLOCK_BYTES:
        return text
    blocks = []
    for number in range(_BLOCKS):
        start = number * stretch + random.randrange(stretch - _BLOCK_BYTES + 1)
        blocks.append(text[start : start + _BLOCK_BYTES])
    return b"".join(blocks)


def _unescaped(text: bytes) -> bytes:
    text = text.replace(b"\\\\", b"/").replace(b"\\n", b"\n").replace(b'\\"', b'"')
    if b"\\u" in text:
        for escape, character in _ESCAPES:
            text = escape.sub(character, text)
    return text
