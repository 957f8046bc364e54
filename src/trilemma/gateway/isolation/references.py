"""Finds the places in a request that name something that a backend stores or caches.

The search goes by field names at any depth, and not by each API's schema. So it also finds a reference in a part type
that is newer than this code, in a native field that translation passes on, and in a nest such as `extra_body`.
Names are compared without case, `_` or `-`, since servers differ in what they take for the same name.
It skips only the fields that hold the client's own data, such as a tool's schema.
"""

import re
from enum import Enum, auto
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from trilemma.gateway.isolation.seals import Kind
from trilemma.gateway.problems import invalid
from trilemma.wire.ask import Fields
from trilemma.wire.documents import UNREADABLE

MOST_REFERENCES = 10_000
MOST_VALUES = 500_000


class Role(Enum):
    """What a value means to a backend."""

    REFERENCE = auto()  # it fetches the thing with this id
    LABEL = auto()  # the id of an item that came whole, so the request means the same without it
    CALL = auto()  # the id of the tool call that a result answers
    CHOSEN_NAME = auto()  # it files something under this name, which the client chose
    SALT = auto()
    SLOT = auto()  # llama.cpp's slot, with whatever prompt was last in it


class Place(NamedTuple):
    """A value in a decoded request, at `parent[key]`. `path` is for messages."""

    parent: Any
    key: str | int
    value: Any
    role: Role
    kind: Kind
    path: str


class Found(NamedTuple):
    """`fields` are the top-level fields that were decoded for the search, and `places` point into them."""

    fields: Fields
    places: list[Place]


_ID_FIELDS = {
    **dict.fromkeys(("previousresponseid", "comparisonresponseid", "previousmessageid"), Kind.RESPONSE),
    **dict.fromkeys(("fileid", "fileids"), Kind.FILE),
    **dict.fromkeys(("container", "containerid"), Kind.CONTAINER),
    "approvalrequestid": Kind.ITEM,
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
        Kind.EXTERNAL,
    ),
}
# Objects whose `id` is a reference.
_ID_OBJECTS = {
    "container": Kind.CONTAINER,
    "audio": Kind.AUDIO,
    **dict.fromkeys(("conversation", "prompt", "voice", "sessionparams"), Kind.EXTERNAL),
}
_ROLES = {
    **dict.fromkeys(("cachesalt", "promptcachekey", "promptcacheisolationkey"), Role.SALT),
    **dict.fromkeys(("requestid", "rid", "sessionid", "uuid"), Role.CHOSEN_NAME),
    **dict.fromkeys(("idslot", "slotid"), Role.SLOT),
}
_TRANSFERS = ("kvtransferparams", "ectransferparams")  # vLLM's, which name cache blocks of other requests
_LOCATIONS = frozenset(
    (
        *("imageurl", "videourl", "audiourl", "fileurl", "documenturl", "image", "video"),
        *("filedata", "fileuri", "uri", "s3uri", "gcsuri"),
    )
)
_URL_OBJECTS = _LOCATIONS | {"source", "file", "audio", "inputaudio", "inputvideo"}
_TELLING_NAMES = frozenset((*_ID_FIELDS, *_ROLES, *_TRANSFERS, *_LOCATIONS, "id", "url"))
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
_INERT = frozenset(
    (
        *("model", "stream", "stream_options", "temperature", "top_p", "top_k", "n", "seed", "stop", "user"),
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "ignore_eos", "response_format", "metadata"),
    )
)
_OBJECT = re.compile(rb"\{")
_PUBLIC_URL = re.compile(r"(?i)data:|https?://(?![^/?#]*(?:generativelanguage|%))")
_NOT_BASE64 = re.compile(r"[.:]")
_BASE64_JPEG = "/9j/"
_LONGEST_PATH = 4096


class _Part(msgspec.Struct, forbid_unknown_fields=True, gc=False):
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
    content: "str | list[_Part]" = ""


class _Message(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    role: str
    type: str = ""
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Raw = Raw()


class _FunctionTool(msgspec.Struct, forbid_unknown_fields=True, gc=False):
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
    "messages": msgspec.json.Decoder(list[_Message]),
    "input": msgspec.json.Decoder(list[_Message]),
    "system": msgspec.json.Decoder(list[_Part]),
    "tools": msgspec.json.Decoder(list[_FunctionTool]),
}


def find_places(fields: Fields) -> Found | None:
    """Returns None for a request that names nothing. Raises ProblemError if it is too large to search."""
    decoded = {}
    for name, value in fields.items():
        if name not in _INERT and not _is_plain(name, value):
            decoded[name] = _decoded(name, value)
    if not decoded:
        return None
    search = _Search()
    search.visit_object(decoded, "", "")
    return Found(decoded, search.places)


def _is_plain(name: str, value: Raw) -> bool:
    if form := _PLAIN_FORMS.get(name):
        try:
            form.decode(value)
        except UNREADABLE:
            return not _OBJECT.search(value)
        return True
    spelling = _normalized(name)
    if spelling in _TELLING_NAMES:
        return False
    return spelling in _CLIENT_DATA or not _OBJECT.search(value)


def _decoded(name: str, value: Raw) -> Any:
    try:
        return msgspec.json.decode(value)
    except UNREADABLE:
        message = f"{name[:80]} holds text that is not valid Unicode, or a number out of range."
        raise invalid(message, name[:80]) from None


def _normalized(name: str) -> str:
    return name.casefold().replace("_", "").replace("-", "")


def _is_location(name: str, under: str) -> bool:
    return name in _LOCATIONS or (name == "url" and under in _URL_OBJECTS)


def _is_private_location(value: Any) -> bool:
    """Says whether a backend would open this with its own credentials: a bucket, a local path or Gemini's files."""
    if not isinstance(value, str) or not value or _PUBLIC_URL.match(value):
        return False
    if _NOT_BASE64.search(value, 0, _LONGEST_PATH):
        return True
    return len(value) <= _LONGEST_PATH and value.startswith(("/", "files/")) and not value.startswith(_BASE64_JPEG)


def _role_of_item_id(item: Fields) -> Role:
    if item.get("type") == "local_shell_call_output" and item.keys() <= {"type", "id", "output", "status"}:
        return Role.CALL
    if item.get("type") == "item_reference":
        return Role.REFERENCE
    if item.get("content") or item.get("encrypted_content") or item.get("call_id"):
        return Role.LABEL
    if item.get("role") and item.get("content") is not None:
        return Role.LABEL
    return Role.REFERENCE


def _is_built_in_skill(skill: Fields) -> bool:
    return skill.get("type") == "anthropic" and skill.keys() <= {"type", "skill_id", "version"}


class _Search:
    """Walks a decoded request. `under` is always the normalized name of the field that an object is in."""

    def __init__(self) -> None:
        self.places: list[Place] = []
        self._values = 0
        self._names: dict[str, str] = {}  # each key, normalized

    def visit_object(self, parent: Fields, under: str, path: str) -> None:
        for key, value in parent.items():
            name = self._names.get(key)
            if name is None:
                name = self._names[key] = _normalized(key)
            if name not in _TELLING_NAMES and not isinstance(value, _CONTAINERS):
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
            self._add(parent, key, _ROLES[name], Kind.EXTERNAL, path)
        elif name in _ID_FIELDS:
            if not (name == "skillid" and _is_built_in_skill(parent)):
                self._visit_ids(parent, key, name, path)
        elif name == "id" and under == "input":
            self._add(parent, key, _role_of_item_id(parent), Kind.ITEM, path)
        elif name == "id" and under in _ID_OBJECTS:
            self._add(parent, key, Role.REFERENCE, _ID_OBJECTS[under], path)
        elif (name in _TRANSFERS and value) or (_is_location(name, under) and _is_private_location(value)):
            self._add(parent, key, Role.REFERENCE, Kind.EXTERNAL, path)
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
                self._add(value, index, Role.REFERENCE, _ID_FIELDS[name], f"{path}[{index}]")
        elif not (name == "container" and value == "auto"):
            self._add(parent, key, Role.REFERENCE, _ID_FIELDS[name], path)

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
        if self._values > MOST_VALUES:
            raise invalid(f"A request's messages, tools and extra fields may hold {MOST_VALUES:,} values in lists.")

    def _add(self, parent: Any, key: str | int, role: Role, kind: Kind, path: str) -> None:
        if parent[key] == "" and role is not Role.SALT:
            return
        if len(self.places) >= MOST_REFERENCES:
            raise invalid(f"A request may hold {MOST_REFERENCES:,} ids.")
        self.places.append(Place(parent, key, parent[key], role, kind, path))
