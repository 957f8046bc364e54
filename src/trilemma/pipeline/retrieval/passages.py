"""Who searches, and what they find."""

from collections.abc import Mapping
from typing import NamedTuple

from trilemma.text import printable

_LONGEST_PART = 200


class Reader(NamedTuple):
    """The tenant is "" on a gateway without keys. A document must have one of the values of every key in `where`."""

    tenant: str
    groups: frozenset[str]
    where: Mapping[str, tuple[str, ...]]


class Passage(NamedTuple):
    """`source` is a file, named from the indexed path on, and `row` is the id of a row in it.

    A score orders the passages of one search. It does not tell whether any of them answers the question.
    """

    id: str
    source: str
    title: str
    text: str
    score: float
    heading: str = ""
    url: str = ""
    page: int | None = None
    row: str = ""

    @property
    def label(self) -> str:
        """One printable line for a list of sources."""
        name = caption(self.title[:_LONGEST_PART], self.heading[:_LONGEST_PART])
        place = self.url or self.source + f", id {self.row}" * bool(self.row)
        place += f", page {self.page}" * bool(self.page)
        return printable(f"{name} ({place})" if name else place)


def caption(title: str, heading: str) -> str:
    return " > ".join(filter(None, (title, heading)))
