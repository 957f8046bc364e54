"""Finds the ids of objects that a backend stores, such as responses and files, and seals them for one tenant.

**Seals.** A sealed id is the backend's id, a mark, the tags of the backend that holds the object, and a MAC. The MAC
also covers the tenant and the kind. Nothing is stored, so a seal holds in every worker and gateway that has the same
secret, for as long as the backend keeps the object. Clients keep sealed ids, so this format must not change.

**Requests** are searched by field names at any depth, and not by each API's schema. So the search also finds a
reference in a part type that is newer than this code, in a native field that translation passes on, and in a nest such
as `extra_body`. Names are compared without case, `_` or `-`, since servers differ in what they take for the same name.
It skips only the fields that hold the client's own data, such as a tool's schema.

**Replies** are sealed only at the listed paths. A reply also repeats what the client, a model or a tool wrote, and
sealing an id there would hand the tenant whatever it names.
"""

import hmac
import json
import re
from collections.abc import Callable, Iterator, Mapping
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from trilemma.gateway.messages import invalid_request
from trilemma.gateway.setup import Backend, Pool
from trilemma.protocols.failures import JSON_ERRORS
from trilemma.protocols.request import Fields

# Seals


SEAL_MARK = "_tri"
_ADDRESS_DIGITS = 8
_POOL_DIGITS = 4
_MAC_DIGITS = 20
_SEAL = re.compile(
    rf"{SEAL_MARK}([0-9a-f]{{{_ADDRESS_DIGITS}}})([0-9a-f]{{{_POOL_DIGITS}}})([0-9a-f]{{{_MAC_DIGITS}}})",
)
_SEAL_LENGTH = len(SEAL_MARK) + _ADDRESS_DIGITS + _POOL_DIGITS + _MAC_DIGITS


class StoredKind(StrEnum):
    """What an id names. Some servers let a model choose an item's id, so a seal holds for one kind only."""

    RESPONSE = "response"
    ITEM = "item"
    FILE = "file"
    CONTAINER = "container"
    AUDIO = "audio"
    EXTERNAL = "external"  # made outside the gateway, so it can only be granted


class HolderTags(NamedTuple):
    """Hashes of a backend's address and of its pool's name, which reveal neither to a client."""

    address: str
    pool: str


class UnsealedId(NamedTuple):
    """An id as its backend spelled it, and the tags of that backend."""

    id: str
    holder: HolderTags


def derive_hex(secret: str, *parts: str) -> str:
    """Returns an HMAC of the parts in hex. Only the last part may come from a client."""
    message = "\0".join(parts).encode(errors="surrogatepass")
    return hmac.digest(secret.encode(), message, "sha256").hex()


def derive_holder_tags(secret: str, pool: Pool, backend: Backend) -> HolderTags:
    """Returns the tags that stand for this backend in a sealed id."""
    address = derive_hex(secret, "address", backend.url.origin + backend.url.path)
    return HolderTags(address[:_ADDRESS_DIGITS], derive_hex(secret, "pool", pool.name)[:_POOL_DIGITS])


class IdSealer:
    """Makes and checks one tenant's seals."""

    def __init__(self, secret: str, tenant: str) -> None:
        self._secret = secret
        self._tenant = tenant

    def seal(self, backend_id: str, kind: StoredKind, holder: HolderTags) -> str:
        """Returns the id that the client sees."""
        return f"{backend_id}{SEAL_MARK}{holder.address}{holder.pool}{self._mac(backend_id, kind, holder)}"

    def unseal(self, client_id: str, kind: StoredKind) -> UnsealedId | None:
        """Returns None unless the id was sealed for this tenant, as this kind."""
        found = _SEAL.fullmatch(client_id[-_SEAL_LENGTH:])
        if found is None:
            return None
        backend_id = client_id[:-_SEAL_LENGTH]
        holder = HolderTags(found[1], found[2])
        if not hmac.compare_digest(found[3], self._mac(backend_id, kind, holder)):
            return None
        return UnsealedId(backend_id, holder)

    def _mac(self, backend_id: str, kind: StoredKind, holder: HolderTags) -> str:
        return derive_hex(self._secret, "seal", self._tenant, kind, *holder, backend_id)[:_MAC_DIGITS]


# References in a request


MAX_REFERENCES = 10_000
MAX_LIST_VALUES = 500_000


class ReferenceRole(Enum):
    """What a value means to a backend."""

    REFERENCE = auto()  # it fetches the object with this id
    LABEL = auto()  # the id of an item that came whole, so the request means the same without it
    CALL = auto()  # the id of the tool call that a result answers
    CHOSEN_NAME = auto()  # it files something under this name, which the client chose
    SALT = auto()
    SLOT = auto()  # llama.cpp's slot, with whatever prompt was last in it


class RequestReference(NamedTuple):
    """A value in a decoded request, at `parent[key]`. `path` is for messages."""

    parent: Any
    key: str | int
    value: Any
    role: ReferenceRole
    kind: StoredKind
    path: str


class FoundReferences(NamedTuple):
    """`fields` are the top-level fields that were decoded for the search, and `references` point into them."""

    fields: Fields
    references: list[RequestReference]


_ID_FIELDS = {
    **dict.fromkeys(("previousresponseid", "comparisonresponseid", "previousmessageid"), StoredKind.RESPONSE),
    **dict.fromkeys(("fileid", "fileids"), StoredKind.FILE),
    **dict.fromkeys(("container", "containerid"), StoredKind.CONTAINER),
    "approvalrequestid": StoredKind.ITEM,
    **dict.fromkeys(
        (
            *("conversation", "conversationid", "vectorstoreid", "vectorstoreids", "skillid", "tunnelid"),  # OpenAI
            "indexname",  # Azure
            *("userprofileid", "memorystoreid", "vaultids"),  # Anthropic
            *("cachedcontent", "filesearchstorenames", "previousinteractionid"),  # Gemini
            *("ragcorpus", "ragcorpora", "ragfileids", "datastore"),  # Vertex AI
            *("collectionids", "libraryids"),  # xAI and Mistral
            *("lorapath", "bootstraproom"),  # SGLang
        ),
        StoredKind.EXTERNAL,
    ),
}
# Objects whose `id` is a reference.
_ID_OBJECTS = {
    "container": StoredKind.CONTAINER,
    "audio": StoredKind.AUDIO,
    **dict.fromkeys(("conversation", "prompt", "voice", "sessionparams"), StoredKind.EXTERNAL),
}
_ROLES = {
    **dict.fromkeys(("cachesalt", "promptcachekey", "promptcacheisolationkey"), ReferenceRole.SALT),
    **dict.fromkeys(("requestid", "rid", "sessionid", "uuid"), ReferenceRole.CHOSEN_NAME),
    **dict.fromkeys(("idslot", "slotid"), ReferenceRole.SLOT),
}
_TRANSFERS = ("kvtransferparams", "ectransferparams")  # vLLM's, which name cache blocks of other requests
_LOCATIONS = frozenset(
    (
        *("imageurl", "videourl", "audiourl", "fileurl", "documenturl", "image", "video"),
        *("filedata", "fileuri", "uri", "s3uri", "gcsuri"),
    )
)
_URL_OBJECTS = _LOCATIONS | {"source", "file", "audio", "inputaudio", "inputvideo"}
_REFERENCE_NAMES = frozenset((*_ID_FIELDS, *_ROLES, *_TRANSFERS, *_LOCATIONS, "id", "url"))
_CONTAINERS = (dict, list)
_CLIENT_DATA = frozenset(
    (
        *("parameters", "parametersjsonschema", "inputschema", "outputschema", "inputexamples", "schema", "jsonschema"),
        *("responseformat", "responseschema", "responsejsonschema", "guidedjson", "structuredoutputs"),
        *("function", "toolcalls", "arguments", "args", "response", "json", "metadata", "attributes", "filters"),
        *("headers", "env", "labels", "logitbias", "chattemplatekwargs", "documents", "cachecontrol"),
    )
)
_TOOL_CALL_PARENTS = ("content", "tooluse")  # their `input` is a tool's arguments
# Common top-level fields in which no server reads a reference.
_INERT_FIELDS = frozenset(
    (
        *("model", "stream", "stream_options", "temperature", "top_p", "top_k", "n", "seed", "stop", "user"),
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "ignore_eos", "response_format", "metadata"),
    )
)
_OBJECT = re.compile(rb"\{")
_PUBLIC_URL = re.compile(r"(?i)data:|https?://(?![^/?#]*(?:generativelanguage|%))")
_NOT_BASE64 = re.compile(r"[.:]")
_BASE64_JPEG = "/9j/"
_MAX_PATH_LENGTH = 4096


class _PlainPart(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A part of a message with nothing but text, thinking, a tool call or its result."""

    type: str = ""
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    tool_use_id: str = ""
    is_error: bool = False
    input: Raw = Raw()
    cache_control: Raw = Raw()
    content: "str | list[_PlainPart]" = ""


class _PlainMessage(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A message with nothing but plain parts and function calls."""

    role: str
    type: str = ""
    content: str | list[_PlainPart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Raw = Raw()


class _PlainTool(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A tool that the client runs."""

    type: str = ""
    name: str = ""
    description: str | None = None
    strict: bool | None = None
    function: Raw = Raw()
    parameters: Raw = Raw()
    input_schema: Raw = Raw()
    cache_control: Raw = Raw()


# A field that one of these decoders takes holds no reference. Most requests are settled so, without a loop in Python.
_PLAIN_FORMS: dict[str, msgspec.json.Decoder[Any]] = {
    "messages": msgspec.json.Decoder(list[_PlainMessage]),
    "input": msgspec.json.Decoder(list[_PlainMessage]),
    "system": msgspec.json.Decoder(list[_PlainPart]),
    "tools": msgspec.json.Decoder(list[_PlainTool]),
}


def find_references(fields: Fields) -> FoundReferences | None:
    """Finds the ids, salts and names in a request, or returns None. Raises ProblemError if it is too large."""
    decoded = {}
    for name, value in fields.items():
        if name not in _INERT_FIELDS and not _is_plain(name, value):
            decoded[name] = _decode_field(name, value)
    if not decoded:
        return None
    search = _ReferenceSearch()
    search.visit_object(decoded, "", "")
    return FoundReferences(decoded, search.references)


def _is_plain(name: str, value: Raw) -> bool:
    """Returns whether a top-level field certainly holds no reference, without decoding it to objects."""
    if form := _PLAIN_FORMS.get(name):
        try:
            form.decode(value)
        except JSON_ERRORS:
            return not _OBJECT.search(value)
        return True
    spelling = _normalize(name)
    if spelling in _REFERENCE_NAMES:
        return False
    return spelling in _CLIENT_DATA or not _OBJECT.search(value)


def _decode_field(name: str, value: Raw) -> Any:
    try:
        return msgspec.json.decode(value)
    except JSON_ERRORS:
        message = f"{name[:80]} holds text that is not valid Unicode, or a number out of range."
        raise invalid_request(message, name[:80]) from None


def _normalize(name: str) -> str:
    return name.casefold().replace("_", "").replace("-", "")


def _is_location(name: str, under: str) -> bool:
    return name in _LOCATIONS or (name == "url" and under in _URL_OBJECTS)


def _is_private_location(value: Any) -> bool:
    """Returns whether a backend would open this with its own credentials: a bucket, a local path or Gemini's files."""
    if not isinstance(value, str) or not value or _PUBLIC_URL.match(value):
        return False
    if _NOT_BASE64.search(value, 0, _MAX_PATH_LENGTH):
        return True
    return len(value) <= _MAX_PATH_LENGTH and value.startswith(("/", "files/")) and not value.startswith(_BASE64_JPEG)


def _classify_item_id(item: Fields) -> ReferenceRole:
    """Returns what the `id` of an input item of the Responses API means."""
    if item.get("type") == "local_shell_call_output" and item.keys() <= {"type", "id", "output", "status"}:
        return ReferenceRole.CALL
    if item.get("type") == "item_reference":
        return ReferenceRole.REFERENCE
    if item.get("content") or item.get("encrypted_content") or item.get("call_id"):
        return ReferenceRole.LABEL
    if item.get("role") and item.get("content") is not None:
        return ReferenceRole.LABEL
    return ReferenceRole.REFERENCE


def _is_built_in_skill(skill: Fields) -> bool:
    return skill.get("type") == "anthropic" and skill.keys() <= {"type", "skill_id", "version"}


class _ReferenceSearch:
    """Walks a decoded request. `under` is always the normalized name of the field that an object is in."""

    def __init__(self) -> None:
        self.references: list[RequestReference] = []
        self._values = 0
        self._names: dict[str, str] = {}  # each key, normalized

    def visit_object(self, parent: Fields, under: str, path: str) -> None:
        """Adds the references in an object and in all that it holds."""
        for key, value in parent.items():
            name = self._names.get(key)
            if name is None:
                name = _normalize(key)
                self._names[key] = name
            if name not in _REFERENCE_NAMES and not isinstance(value, _CONTAINERS):
                continue
            if value is None and name not in _ROLES:
                continue
            inner_path = f"{path}.{key[:64]}" if path else key[:64]
            if under == "variables":  # a prompt template's, whose names the client chose
                self._visit(value, "", inner_path)
            else:
                self._visit_field(parent, key, name, under, inner_path)

    def _visit_field(self, parent: Fields, key: str, name: str, under: str, path: str) -> None:
        value = parent[key]
        if name in _ROLES:
            self._add(parent, key, _ROLES[name], StoredKind.EXTERNAL, path)
        elif name in _ID_FIELDS:
            if not (name == "skillid" and _is_built_in_skill(parent)):
                self._visit_ids(parent, key, name, path)
        elif name == "id" and under == "input":
            self._add(parent, key, _classify_item_id(parent), StoredKind.ITEM, path)
        elif name == "id" and under in _ID_OBJECTS:
            self._add(parent, key, ReferenceRole.REFERENCE, _ID_OBJECTS[under], path)
        elif (name in _TRANSFERS and value) or (_is_location(name, under) and _is_private_location(value)):
            self._add(parent, key, ReferenceRole.REFERENCE, StoredKind.EXTERNAL, path)
        elif name == "input" and under in _TOOL_CALL_PARENTS:
            return
        elif name not in _CLIENT_DATA or under == "datasources":  # Azure's `parameters` there name a search index
            self._visit(value, name, path)

    def _visit_ids(self, parent: Fields, key: str, name: str, path: str) -> None:
        value = parent[key]
        if isinstance(value, dict):
            self.visit_object(value, name, path)
        elif isinstance(value, list):
            self._count(value)
            for index in range(len(value)):
                self._add(value, index, ReferenceRole.REFERENCE, _ID_FIELDS[name], f"{path}[{index}]")
        elif not (name == "container" and value == "auto"):
            self._add(parent, key, ReferenceRole.REFERENCE, _ID_FIELDS[name], path)

    def _visit(self, value: Any, under: str, path: str) -> None:
        if isinstance(value, dict):
            self.visit_object(value, under, path)
        elif isinstance(value, list):
            self._count(value)
            for index, item in enumerate(value):
                if isinstance(item, _CONTAINERS):
                    self._visit(item, under, f"{path}[{index}]")

    def _count(self, values: list[Any]) -> None:
        self._values += len(values)
        if self._values > MAX_LIST_VALUES:
            raise invalid_request(
                f"A request's messages, tools and extra fields may hold {MAX_LIST_VALUES:,} values in lists."
            )

    def _add(self, parent: Any, key: str | int, role: ReferenceRole, kind: StoredKind, path: str) -> None:
        if parent[key] == "" and role is not ReferenceRole.SALT:
            return
        if len(self.references) >= MAX_REFERENCES:
            raise invalid_request(f"A request may hold {MAX_REFERENCES:,} ids.")
        self.references.append(RequestReference(parent, key, parent[key], role, kind, path))


# Ids in a reply


ReplyIdPaths = Mapping[tuple[str, ...], StoredKind]  # a list on the way stands for each of its elements


def _nest_under(name: str, paths: ReplyIdPaths) -> dict[tuple[str, ...], StoredKind]:
    return {(name, *path): kind for path, kind in paths.items()}


_ANNOTATION: ReplyIdPaths = {("file_id",): StoredKind.FILE, ("container_id",): StoredKind.CONTAINER}
_PART = _nest_under("annotations", _ANNOTATION)
_ITEM: ReplyIdPaths = {
    ("id",): StoredKind.ITEM,
    ("approval_request_id",): StoredKind.ITEM,
    ("container_id",): StoredKind.CONTAINER,
    ("environment", "container_id"): StoredKind.CONTAINER,
    ("results", "file_id"): StoredKind.FILE,
    ("outputs", "files", "file_id"): StoredKind.FILE,
    **_nest_under("content", _PART),
}
_RESPONSE: ReplyIdPaths = {
    ("id",): StoredKind.RESPONSE,
    ("previous_response_id",): StoredKind.RESPONSE,
    **_nest_under("output", _ITEM),
}
_RESPONSE_EVENT: ReplyIdPaths = {
    ("item_id",): StoredKind.ITEM,
    ("response_id",): StoredKind.RESPONSE,
    **_nest_under("response", _RESPONSE),
    **_nest_under("item", _ITEM),
    **_nest_under("part", _PART),
    **_nest_under("annotation", _ANNOTATION),
}
_BLOCK: ReplyIdPaths = {("content", "content", "file_id"): StoredKind.FILE}  # what code execution wrote
_MESSAGE: ReplyIdPaths = {("container", "id"): StoredKind.CONTAINER, **_nest_under("content", _BLOCK)}
_MESSAGE_EVENT: ReplyIdPaths = {
    ("delta", "container", "id"): StoredKind.CONTAINER,
    **_nest_under("message", _MESSAGE),
    **_nest_under("content_block", _BLOCK),
}

_RESPONSES_PATHS: ReplyIdPaths = {**_RESPONSE, **_RESPONSE_EVENT}
_ANTHROPIC_PATHS: ReplyIdPaths = {**_MESSAGE, **_MESSAGE_EVENT}
_THREAD_PATHS: ReplyIdPaths = {**_ANTHROPIC_PATHS, ("id",): StoredKind.RESPONSE, ("message", "id"): StoredKind.RESPONSE}
_AUDIO_PATHS: ReplyIdPaths = {("choices", part, "audio", "id"): StoredKind.AUDIO for part in ("message", "delta")}

_SERVER_TOOL = re.compile(rb'_20\d{6}"')  # Anthropic's have a date in their type
_DELTA = re.compile(rb'(?:event: ?|data: ?\{"type": ?")(?:response\.[a-z_.]+\.|content_block_)delta["\n]')
_ITEM_ID = re.compile(rb'"item_id"\s*:\s*("[ !#-\[\]-~]+")')  # printable ASCII without escapes


def find_reply_id_paths(api: str, fields: Fields) -> ReplyIdPaths | None:
    """Returns where the reply to this request can name stored objects, or None if it cannot."""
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

    def __init__(self, paths: ReplyIdPaths, seal: Callable[[str, StoredKind], str]) -> None:
        self._paths = paths
        self._seal = seal
        self._item_id = b""  # as the last delta spelled it
        self._sealed_item_id = b""

    def seal_document(self, data: bytes) -> bytes:
        """Returns a JSON document with its ids sealed. Anything else is returned as it is."""
        try:
            document = _decode(data)
        except (ValueError, RecursionError):
            return data
        is_changed = False
        for path, kind in self._paths.items():
            for parent in _find_objects(document, path[:-1]):
                backend_id = parent.get(path[-1])
                if backend_id and isinstance(backend_id, str):
                    parent[path[-1]] = self._seal(backend_id, kind)
                    is_changed = True
        return _encode(document) if is_changed else data

    def seal_event(self, event: bytes) -> bytes:
        """Returns one server-sent event with its ids sealed. A delta is not decoded."""
        if _DELTA.match(event):
            return self._seal_delta(event)
        lines = event.rstrip(b"\n").split(b"\n")
        data = b"\n".join(line[5:] for line in lines if line.startswith(b"data:"))
        sealed = self.seal_document(data)
        if sealed is data:
            return event
        others = [line for line in lines if not line.startswith(b"data:")]
        return b"\n".join([*others, b"data: " + sealed, b"\n"])

    def _seal_delta(self, event: bytes) -> bytes:
        if not self._item_id or self._item_id not in event:
            found = _ITEM_ID.search(event)
            if found is None:
                return event
            self._item_id = found[0]
            self._sealed_item_id = b'"item_id":' + _encode(self._seal(_decode(found[1]), StoredKind.ITEM))
        return event.replace(self._item_id, self._sealed_item_id, 1)


def _find_objects(value: Any, path: tuple[str, ...]) -> Iterator[Fields]:
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict):
            continue
        if not path:
            yield item
        elif path[0] in item:
            yield from _find_objects(item[path[0]], path[1:])


def _decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except JSON_ERRORS:  # a model's text can end in half a character
        return json.loads(data.decode(errors="replace"))


def _encode(document: Any) -> bytes:
    try:
        return msgspec.json.encode(document)
    except UnicodeEncodeError:
        return json.dumps(document).encode()
