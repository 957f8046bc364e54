"""A document's sections, cut into pieces that the embedder reads whole, each with its title and heading."""

import math
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from trilemma.pipeline.retrieval.passages import caption
from trilemma.pipeline.retrieval.reading.prose import Prose

if TYPE_CHECKING:
    from trilemma.pipeline.models.encoders import Embedder

_LONGEST = 256  # tokens, also where the embedder reads more: the reranker and the prompt pay for each
_RESERVED = 8  # for the model's own marks and its prompt
_MOST_CHARACTERS_A_TOKEN = 16  # a tokenizer counts a long unknown word as one token
_SEAMS = (  # from the best place to cut to the worst
    re.compile(r"\n[ \t]*\n\s*"),
    re.compile(r"[.!?][\"')\]]?\s+(?![a-z\s])|[\u3002\uff01\uff1f]|\n(?=[ \t]*(?:[-*+|]|\d+\.) )"),
    re.compile(r"\n"),
    re.compile(r"\s+"),
)


class Piece(NamedTuple):
    text: str
    heading: str
    page: int | None
    whole: str  # what is embedded and matched


def pieces_of(prose: Prose, model: "Embedder") -> Iterator[Piece]:
    count, longest = model.network.count, min(model.network.longest, _LONGEST) - _RESERVED
    for section in prose.sections:
        lead = caption(prose.title, section.heading)
        while count(lead) > longest // 3:
            lead = lead[: len(lead) * 9 // 10]
        room = longest - count(lead)
        for text in _packed(list(_units(section.text.strip(), room, count)), room):
            if text := text.strip():
                yield Piece(text, section.heading, section.page, f"{lead}\n{text}".lstrip())


def _units(text: str, room: int, count: Callable[[str], int], level: int = 0) -> Iterator[tuple[str, int]]:
    """Parts that fit, with their tokens. Joined, they are the text."""
    if len(text) <= room * _MOST_CHARACTERS_A_TOKEN and (tokens := count(text)) <= room:
        yield text, max(tokens, len(text) // _MOST_CHARACTERS_A_TOKEN)
        return
    ends = [seam.end() for seam in _SEAMS[level].finditer(text)] if level < len(_SEAMS) else [len(text) // 2]
    for start, end in zip([0, *ends], [*ends, len(text)], strict=True):
        if end > start:
            yield from _units(text[start:end], room, count, level + 1)


def _packed(units: list[tuple[str, int]], room: int) -> Iterator[str]:
    """Of about one size, since a last scrap says too little to be found."""
    left, size, texts = sum(tokens for _, tokens in units), 0, list[str]()
    for text, tokens in units:
        even = left / max(math.ceil(left / room), 1)
        is_due = size + tokens / 2 > even and math.ceil((left - size) / room) < math.ceil(left / room)
        if texts and (size + tokens > room or is_due):
            yield "".join(texts)
            left, size, texts = left - size, 0, []
        texts.append(text)
        size += tokens
    yield "".join(texts)
