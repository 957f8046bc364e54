"""Puts an answer's sources into its reply: as the field `sources`, and as a list at the end of its text."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from trilemma.pipeline.cache.answers import Transcript, documents_in
from trilemma.pipeline.hosts import Outlet
from trilemma.pipeline.turn import Finding
from trilemma.text import printable

_CITED = re.compile(r"(?<![\w\]])(?:\[\d{1,3}(?:, ?\d{1,3})*\])+")
_FINISHES = re.compile(rb'"finish_reason"\s*:\s*"stop"')
_MARKUP = re.compile(r"([\[\]<`*\\])")


def sources_of(findings: Sequence[Finding]) -> list[dict[str, Any]]:
    return [
        {"number": number, "plugin": own.plugin, "title": own.title, "source": own.source, "url": own.url}
        for number, own in enumerate(findings, 1)
    ]


def cited_in(text: str) -> set[int]:
    return {int(number) for found in _CITED.findall(text) for number in re.findall(r"\d+", found)}


def with_sources(data: bytes, sources: list[dict[str, Any]], *, streams: bool) -> bytes:
    """In a stream's first event, or in a whole reply."""
    opening = re.search(rb"(?m)^data: ?\{" if streams else rb"\{", data)
    if not sources or opening is None:
        return data
    return b'%b"sources":%b,%b' % (data[: opening.end()], msgspec.json.encode(sources), data[opening.end() :])


class Citing:
    """An outlet that reads what passes through it. Only the first and the last event change."""

    def __init__(self, outlet: Outlet, findings: Sequence[Finding], *, lists: bool) -> None:
        self._outlet, self._lists, self.sources = outlet, lists and bool(findings), sources_of(findings)
        self.transcript, self.has_begun, self._streams = Transcript(streams=False), False, False
        self.listed_from: int | None = None

    def open(self, headers: Mapping[str, str], *, streams: bool) -> None:
        self.transcript, self._streams = Transcript(streams=streams), streams
        self._outlet.open(headers, streams=streams)

    def write(self, events: bytes) -> None:
        self._outlet.write(self.changed(events))

    def changed(self, data: bytes) -> bytes:
        self.transcript.read(data)
        if self._lists and _FINISHES.search(data) and self.transcript.is_prose:
            events = data.split(b"\n\n") if self._streams else [data]
            data = b"\n\n".join(self._listed(own) if _FINISHES.search(own) else own for own in events)
        if not self.has_begun:
            data, self.has_begun = with_sources(data, self.sources, streams=self._streams), True
        return data

    def _listed(self, event: bytes) -> bytes:
        try:
            (document,) = documents_in(event, streams=self._streams)
            message = document["choices"][0].setdefault("delta" if self._streams else "message", {})
            message["content"] = (message.get("content") or "") + (listing := self._listing())
        except (LookupError, TypeError, ValueError, AttributeError):
            return event
        self.listed_from = sum(map(len, self.transcript.content))
        self.transcript.content.append(listing)
        self._lists = False
        return b"data: " * self._streams + json.dumps(document).encode()

    def _listing(self) -> str:
        """Where the model cited none, it says only that these were consulted."""
        numbers = cited_in("".join(self.transcript.content))
        cited = [own for own in self.sources if own["number"] in numbers]
        names = (
            (own["number"], _MARKUP.sub(r"\\\1", printable(own["title"].replace(own["url"] or "", ""))), own["url"])
            for own in cited or self.sources
        )
        lines = [" ".join(filter(None, [f"- [{number}]", title, url and f"<{url}>"])) for number, title, url in names]
        return "\n".join(["", "", "Sources:" if cited else "Sources consulted:", *lines])
