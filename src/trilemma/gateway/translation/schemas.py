"""Rewrites JSON schemas within the keywords that a provider takes.

A keyword that is taken out is written into the schema's description, where the model still reads it.
"""

import graphlib
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from trilemma.gateway.translation.adaptation import UnsupportedError
from trilemma.wire.ask import Fields

MAX_OBJECTS = 5000
_SCHEMA_FIELDS = ("tools", "response_format", "guided_json", "json_schema", "structured_outputs")
_MAPS = ("properties", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = ("items", "additionalProperties")
_ANNOTATIONS = frozenset(("$schema", "$id", "$comment", "title"))
_SHARED = {"type", "title", "description", "enum", "properties", "required", "items", "anyOf", "$ref", "$defs"}
_CLAUDE_KEYWORDS = _SHARED | {"const", "allOf", "definitions", "additionalProperties", "default"}
_CLAUDE_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")
_GEMINI_KEYWORDS = _SHARED | {
    *("$id", "$anchor", "format", "prefixItems", "minItems", "maxItems", "minimum", "maximum", "oneOf"),
    *("additionalProperties", "propertyOrdering", "definitions"),
}
_NOT_IN_OPENAI_STRICT = frozenset(
    (
        *("allOf", "oneOf", "not", "if", "then", "else", "dependentRequired", "dependentSchemas", "uniqueItems"),
        *("contains", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties", "prefixItems"),
    )
)
_NOT_AT_THE_ROOT = ("anyOf", "oneOf", "allOf", "enum", "not")


def check_schema_sizes(fields: Fields) -> None:
    """Raises UnsupportedError for schemas that would take long to rewrite, since that holds up every stream."""
    objects = 0
    for name in _SCHEMA_FIELDS:
        if name in fields:
            objects += msgspec.json.encode(fields[name]).count(b"{")
            if objects > MAX_OBJECTS:
                raise UnsupportedError(name, f"may hold {MAX_OBJECTS:,} objects for this backend")


def as_tool_input(schema: Fields, root_keywords: frozenset[str] | None) -> Fields:
    """Returns the schema as a plain object with its properties, which hosted APIs demand of a tool's."""
    root = dict(schema)
    target = _referenced(root, root.get("$ref"))
    if target is not None:
        del root["$ref"]
        root = target | root
    properties: Fields = {}
    branches = (_referenced(root, branch.get("$ref")) or branch for branch in _branches(root))
    for branch in {id(branch): branch for branch in branches}.values():  # many may name one large definition
        branch_properties = branch.get("properties")
        if isinstance(branch_properties, dict):
            properties |= branch_properties
    if properties:
        root["properties"] = properties | _map_in(root, "properties")
    _describe(root, [keyword for keyword in _NOT_AT_THE_ROOT if keyword in root])
    if root_keywords is not None:
        root = {keyword: value for keyword, value in root.items() if keyword in root_keywords}
    return root | {"type": "object"}


def for_claude(schema: Fields) -> Fields | None:
    """Returns the schema for constrained decoding, or None if it is recursive or has an object of free keys."""
    if _is_recursive(schema) or any(map(_has_free_keys, _walk(schema))):
        return None
    return _rewritten(schema, _for_claude)


def for_gemini(schema: Fields) -> Fields:
    return _rewritten(schema, _for_gemini)


def for_openai(schema: Fields) -> Fields:
    return _rewritten(schema, _for_openai)


def without_dialect(schema: Fields) -> Fields:
    return {keyword: value for keyword, value in schema.items() if keyword != "$schema"}


def is_strict_for_openai(schema: Fields) -> bool:
    """Says whether OpenAI can enforce it: each object is closed and requires all of its properties."""
    for node in _walk(schema):
        if not _NOT_IN_OPENAI_STRICT.isdisjoint(node) or node.keys().isdisjoint(("type", "anyOf", "$ref")):
            return False
        if _is_of_type(node, "object"):
            required = node.get("required", [])
            if node.get("additionalProperties") is not False or not isinstance(required, list):
                return False
            if set(map(str, required)) != _map_in(node, "properties").keys():
                return False
    return schema.get("type") == "object" and "anyOf" not in schema


def _for_claude(node: Fields) -> None:
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    if _is_of_type(node, "object"):
        node["additionalProperties"] = False
    kept = set(_CLAUDE_KEYWORDS)
    if node.get("format") in _CLAUDE_FORMATS:
        kept.add("format")
    if node.get("minItems") in (0, 1):
        kept.add("minItems")
    _describe(node, [keyword for keyword in node if keyword not in kept])


def _for_gemini(node: Fields) -> None:
    if type(node.get("const")) in (str, int, float):
        node["enum"] = [node.pop("const")]
    if "$ref" in node:  # it may have no other keywords beside it
        for keyword in [keyword for keyword in node if not keyword.startswith("$") and keyword != "definitions"]:
            del node[keyword]
    _describe(node, [keyword for keyword in node if keyword not in _GEMINI_KEYWORDS])


def _for_openai(node: Fields) -> None:
    if _is_of_type(node, "array"):
        node.setdefault("items", {})


def _describe(node: Fields, keywords: list[str]) -> None:
    """Takes the keywords out, and adds those that constrain a value to the description."""
    taken = {keyword: node.pop(keyword) for keyword in keywords}
    constraints = {keyword: value for keyword, value in taken.items() if keyword not in _ANNOTATIONS}
    if constraints:
        note = f"It must also satisfy {msgspec.json.encode(constraints).decode()}"
        node["description"] = f"{node['description']}\n{note}" if node.get("description") else note


def _rewritten(schema: Fields, rewrite: Callable[[Fields], None]) -> Fields:
    """Returns a copy in which `rewrite` has changed each schema, the outermost first."""

    def rewritten_inner(inner: Any) -> Any:
        return _rewritten(inner, rewrite) if isinstance(inner, dict) else inner

    node = dict(schema)
    rewrite(node)
    for keyword, value in node.items():
        if keyword in _MAPS and isinstance(value, dict):
            node[keyword] = {name: rewritten_inner(inner) for name, inner in value.items()}
        elif keyword in _LISTS and isinstance(value, list):
            node[keyword] = [rewritten_inner(inner) for inner in value]
        elif keyword in _SINGLES:
            node[keyword] = rewritten_inner(value)
    return node


def _walk(schema: Any) -> Iterator[Fields]:
    pending = [schema]
    while pending:
        node = pending.pop()
        if not isinstance(node, dict):
            continue
        yield node
        for keyword, value in node.items():
            if keyword in _MAPS and isinstance(value, dict):
                pending += value.values()
            elif keyword in _LISTS and isinstance(value, list):
                pending += value
            elif keyword in _SINGLES:
                pending.append(value)


def _is_recursive(schema: Fields) -> bool:
    references = {"#": _references_in(schema)}
    for keyword in ("$defs", "definitions"):
        for name, definition in _map_in(schema, keyword).items():
            references[f"#/{keyword}/{name}"] = _references_in(definition)
    try:
        graphlib.TopologicalSorter(references).prepare()
    except graphlib.CycleError:
        return True
    return False


def _references_in(schema: Any) -> set[str]:
    return {str(node["$ref"]) for node in _walk(schema) if "$ref" in node}


def _referenced(root: Fields, reference: Any) -> Fields | None:
    """Returns the definition that a `$ref` names, if it is one of the root's."""
    keyword, _, name = str(reference).removeprefix("#/").partition("/")
    definition = _map_in(root, keyword).get(name) if keyword in ("$defs", "definitions") else None
    return definition if isinstance(definition, dict) else None


def _branches(root: Fields) -> Iterator[Fields]:
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(root.get(keyword), list):
            yield from (branch for branch in root[keyword] if isinstance(branch, dict))


def _has_free_keys(node: Fields) -> bool:
    if not _is_of_type(node, "object"):
        return node.keys().isdisjoint(("type", "anyOf", "oneOf", "allOf", "$ref", "enum", "const"))
    if "additionalProperties" in node:
        return node["additionalProperties"] is not False
    return "properties" not in node


def _is_of_type(node: Fields, name: str) -> bool:
    kind = node.get("type")
    return kind == name or (isinstance(kind, list) and name in kind)


def _map_in(node: Fields, keyword: str) -> Fields:
    value = node.get(keyword)
    return value if isinstance(value, dict) else {}
