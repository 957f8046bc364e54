"""Synthetic prompts of an asked length, with no tokenizer.

They are made of short, common English words, each of which is one token in the usual vocabularies.
A prompt opens with words that follow from the run's salt and the request's number, so no two prompts share
a prefix that a server could cache, within a run or between runs with the same seed.
"""

import hashlib
import itertools
import random
from collections.abc import Sequence

WORDS = tuple(
    """
    about after again air all also always and animal answer any are area around ask back bank bed been before best big
    black blue boat body book box boy build business call can car care case change child city class clear close code
    cold come country cut dark data date day deep did dog door down draw dream drive each early earth east eat end even
    eye face fact fall family far farm fast father feel few field file find fire first fish five floor food foot force
    form four free friend from front full game girl give glass gold good great green ground group grow hair half hand
    hard have head heart heat help here high hold home horse hot hour house iron item just keep kind king know land
    large last late learn leave left letter life light line list little live long look love low made make man many map
    market might mind money moon more most mother move much music name near need never new next night north now number
    off old once open order other over own page paper part party people place plan plant play point power price put
    question rain read real red rest right river road rock room round run same school sea second see ship short show
    side sleep small song sound south space stand star start still stone stop street strong sun table take talk team
    tell test text thing think three time town tree turn under view walk wall water week west white wind word
    """.split()  # noqa: SIM905
)
# Models stop early on noise. This keeps most of them writing until the length cap.
CLOSING = " and now write a very long story about all of this"
_CLOSING_WORDS = CLOSING.count(" ")
UNIQUE_WORDS = 8
_CORPUS_WORDS = 2**15


class Prompts:
    """`words` stand in for the usual ones, where a tokenizer has shown that some of those are not one token."""

    def __init__(self, seed: int, salt: str, words: Sequence[str] = WORDS) -> None:
        corpus = [f" {word}" for word in random.Random(seed).choices(words, k=_CORPUS_WORDS)]
        self._corpus = "".join(corpus) * 2  # twice, so that a passage may start anywhere
        self._offsets = list(itertools.accumulate(map(len, corpus * 2), initial=0))
        self._salt, self._words = salt, words
        self._closing = CLOSING if words is WORDS or set(CLOSING.split()) <= set(words) else ""

    def text(self, name: int | str, tokens: int) -> str:
        if not self._closing or tokens < UNIQUE_WORDS + _CLOSING_WORDS:
            return self.passage(name, tokens)
        return self.passage(name, tokens - _CLOSING_WORDS) + self._closing

    def passage(self, name: int | str, tokens: int) -> str:
        """A shorter passage of one name is the start of a longer one."""
        digest = hashlib.blake2b(f"{self._salt}:{name}".encode(), digest_size=UNIQUE_WORDS + 2).digest()
        opening = " ".join([self._words[byte % len(self._words)] for byte in digest[: min(tokens, UNIQUE_WORDS)]])
        laps, words = divmod(max(0, tokens - UNIQUE_WORDS), _CORPUS_WORDS)
        start = int.from_bytes(digest[-2:]) % _CORPUS_WORDS
        begin = self._offsets[start]
        lap = self._corpus[begin : self._offsets[start + _CORPUS_WORDS]] if laps else ""
        return opening + lap * laps + self._corpus[begin : self._offsets[start + words]]
