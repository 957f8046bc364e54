"""Synthetic prompts of an asked length, with no tokenizer.

They are made of short, common English words, each of which is one token in the usual vocabularies.
A prompt opens with words that follow from the run's salt and the request's number, so no two prompts share
a prefix that a server could cache, within a run or between runs with the same seed.
"""

import hashlib
import itertools
import random

WORDS = tuple(
    """
    about after again air all also always and animal answer any are area around ask back bank bed been before best big
    black blue boat body book box boy bring build business call came can car care case change child city class clear
    close cold come country cut dark day deep did dog door down draw dream drive each early earth east eat end even eye
    face fact fall family far farm fast father feel few field find fire first fish five floor food foot force form four
    free friend from front full game garden gave girl give glass gold good great green ground group grow hair half hand
    hard have head hear heart heat help here high hold home hope horse hot hour house idea iron island just keep kind
    king know land large last late learn leave left letter life light line list little live long look love low made
    make man many map market might mind money moon more morning most mother move much music name near need never new
    next night north now number off old once open order other over own page paper part party people place plan plant
    play point power put question rain read real red rest right river road rock room round run same school sea second
    see ship short show side sleep small snow song sound south space stand star start still stone street strong sun
    table take talk team tell thing think three time town tree turn under walk wall water week west white wind
    """.split()  # noqa: SIM905
)
# Models stop early on noise. This keeps most of them writing until the length cap.
CLOSING = " and now write a very long story about all of this"
_CLOSING_WORDS = CLOSING.count(" ")
_UNIQUE_WORDS = 8
_CORPUS_WORDS = 2**15


class Prompts:
    def __init__(self, seed: int, salt: str) -> None:
        words = [f" {word}" for word in random.Random(seed).choices(WORDS, k=_CORPUS_WORDS)]
        self._corpus = "".join(words) * 2  # twice, so that a passage may start anywhere
        self._offsets = list(itertools.accumulate(map(len, words * 2), initial=0))
        self._salt = salt

    def text(self, index: int, tokens: int) -> str:
        digest = hashlib.blake2b(f"{self._salt}:{index}".encode(), digest_size=_UNIQUE_WORDS).digest()
        opening = " ".join([WORDS[byte % len(WORDS)] for byte in digest[:tokens]])
        rest = max(0, tokens - _UNIQUE_WORDS)
        if rest < _CLOSING_WORDS:
            return opening + self._passage(index, rest)
        return opening + self._passage(index, rest - _CLOSING_WORDS) + CLOSING

    def _passage(self, index: int, words: int) -> str:
        laps, words = divmod(words, _CORPUS_WORDS)
        start = index * 7919 % _CORPUS_WORDS
        begin = self._offsets[start]
        lap = self._corpus[begin : self._offsets[start + _CORPUS_WORDS]] if laps else ""
        return lap * laps + self._corpus[begin : self._offsets[start + words]]
