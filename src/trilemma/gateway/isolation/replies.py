"""Seals the ids in a reply before the client sees them.

Only ids at the listed paths are sealed. A reply also repeats what the client, a model or a tool wrote, and sealing
an id there would hand the tenant whatever it names.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from trilemma.gateway.isolation.seals import Kind
from trilemma.wire.ask import Fields
from trilemma.wire.documents import UNREADABLE

Paths = Mapping[tuple[str, ...], Kind]  # a list on the way stands for each of its elements


def _under(name: str, paths: Paths) -> dict[tuple[str, ...], Kind]:
    return {(name, *path): kind for path, kind in paths.items()}


_ANNOTATION: Paths = {("file_id",): Kind.FILE, ("container_id",): Kind.CONTAINER}
_PART = _under("annotations", _ANNOTATION)
_ITEM: Paths = {
    ("id",): Kind.ITEM,
    ("approval_request_id",): Kind.ITEM,
    ("container_id",): Kind.CONTAINER,
    ("environment", "container_id"): Kind.CONTAINER,
    ("results", "file_id"): Kind.FILE,
    ("outputs", "files", "file_id"): Kind.FILE,
    **_under("content", _PART),
}
_RESPONSE: Paths = {("id",): Kind.RESPONSE, ("previous_response_id",): Kind.RESPONSE, **_under("output", _ITEM)}
_RESPONSE_EVENT: Paths = {
    ("item_id",): Kind.ITEM,
    ("response_id",): Kind.RESPONSE,
    **_under("response", _RESPONSE),
    **_under("item", _ITEM),
    **_under("part", _PART),
    **_under("annotation", _ANNOTATION),
}
_BLOCK: Paths = {("content", "content", "file_id"): Kind.FILE}  # what code execution wrote
_MESSAGE: Paths = {("container", "id"): Kind.CONTAINER, **_under("content", _BLOCK)}
_MESSAGE_EVENT: Paths = {
    ("delta", "container", "id"): Kind.CONTAINER,
    **_under("message", _MESSAGE),
    **_under("content_block", _BLOCK),
}

_RESPONSES_PATHS: Paths = {**_RESPONSE, **_RESPONSE_EVENT}
_ANTHROPIC_PATHS: Paths = {**_MESSAGE, **_MESSAGE_EVENT}
_THREAD_PATHS: Paths = {**_ANTHROPIC_PATHS, ("id",): Kind.RESPONSE, ("message", "id"): Kind.RESPONSE}
_AUDIO_PATHS: Paths = {("choices", part, "audio", "id"): Kind.AUDIO for part in ("message", "delta")}

_SERVER_TOOL = re.compile(rb'_20\d{6}"')  # Anthropic's have a date in their type
_DELTA = re.compile(rb'(?:event: ?|data: ?\{"type": ?")(?:response\.[a-z_.]+\.|content_block_)delta["\n]')
_ITEM_ID = re.compile(rb'"item_id"\s*:\s*("[ !#-\[\]-~]+")')  # printable ASCII without escapes


def paths_of_reply(api: str, fields: Fields) -> Paths | None:
    """Returns where the reply to this request can name stored things, or None if it cannot."""
    if api == "responses":
        return _RESPONSES_PATHS
    if api == "chat":
        return _AUDIO_PATHS if "audio" in fields else None
    if api != "anthropic":
        return None
    if "thread" in fields or "diagnostics" in fields:
        return _THREAD_PATHS
    if "container" in fields or _SERVER_TOOL.search(fields.get("tools", b"")):
        return _ANTHROPIC_PATHS
    return None


class ReplySealer:
    """Rewrites one reply. `seal` gives the client's id for a backend's."""

    def __init__(self, paths: Paths, seal: Callable[[str, Kind], str]) -> None:
        self._paths = paths
        self._seal = seal
        self._item_id = b""  # as the last delta spelled it
        self._sealed_item_id = b""

    def whole(self, data: bytes) -> bytes:
        """Returns a JSON document with its ids sealed. Anything else is returned as it is."""
        try:
            document = _decode(data)
        except (ValueError, RecursionError):
            return data
        is_changed = False
        for path, kind in self._paths.items():
            for parent in _objects_at(document, path[:-1]):
                backend_id = parent.get(path[-1])
                if backend_id and isinstance(backend_id, str):
                    parent[path[-1]] = self._seal(backend_id, kind)
                    is_changed = True
        return _encode(document) if is_changed else data

    def event(self, event: bytes) -> bytes:
        """Returns one server-sent event with its ids sealed. A delta is not decoded."""
        if _DELTA.match(event):
            return self._delta(event)
        lines = event.rstrip(b"\n").split(b"\n")
        data = b"\n".join(line[5:] for line in lines if line.startswith(b"data:"))
        sealed = self.whole(data)
        if sealed is data:
            return event
        others = [line for line in lines if not line.startswith(b"data:")]
        return b"\n".join([*others, b"data: " + sealed, b"\n"])

    def _delta(self, event: bytes) -> bytes:
        if not self._item_id or self._item_id not in event:
            found = _ITEM_ID.search(event)
            if found is None:
                return event
            self._item_id = found[0]
            self._sealed_item_id = b'"item_id":' + _encode(self._seal(_decode(found[1]), Kind.ITEM))
        return event.replace(self._item_id, self._sealed_item_id, 1)


def _objects_at(value: Any, path: tuple[str, ...]) -> Iterator[Fields]:
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict):
            continue
        if not path:
            yield item
        elif path[0] in item:
            yield from _objects_at(item[path[0]], path[1:])


def _decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except UNREADABLE:  # a model's text can end in half a character
        return json.loads(data.decode(errors="replace"))


def _encode(document: Any) -> bytes:
    try:
        return msgspec.json.encode(document)
    except UnicodeEncodeError:
        return json.dumps(document).encode()
