"""Adapts a chat request's tools, `tool_choice` and `response_format`, and the JSON schemas inside them.

A schema is rewritten within the keywords that the provider takes. A keyword that is removed is written into the
schema's description, where the model still reads it. A model without structured output is made to call a tool instead,
whose arguments become the answer.
"""

import graphlib
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from trilemma.protocols.failures import JSON_ERRORS
from trilemma.protocols.request import Fields, get_function
from trilemma.protocols.translation.adaptation import Adaptation, UnsupportedError, expect
from trilemma.protocols.translation.capabilities import Capabilities
from trilemma.protocols.translation.messages import CACHE_MARK, read_cache_mark, text_part

# Tools

_MAX_NAME_STEM_LENGTH = 48
_MAX_STRICT_CLAUDE_TOOLS = 20
_CLAUDE_PROPERTY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


def adapt_tools(fields: Fields, capabilities: Capabilities, adaptation: Adaptation, *, stream: bool) -> None:
    """Adapts `tools` and `tool_choice`. If no tool is left, it removes them and the settings that need them."""
    api, family = capabilities
    client_tools = expect(fields.pop("tools", []), list, "tools")
    choice = fields.pop("tool_choice", None)
    if api.name != "openai" and isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        client_tools, choice = _keep_allowed_tools(client_tools, choice)
    if choice == "none" and api.name == "bedrock":  # it has no such choice
        client_tools = []
    if len(client_tools) > api.max_tools:
        raise UnsupportedError("tools", f"may be at most {api.max_tools:,} for this model's backend")
    tools = _adapt_each_tool(client_tools, capabilities, adaptation)
    if not tools:
        if choice not in (None, "auto", "none"):
            raise UnsupportedError("tool_choice", "demands a call, and the request has no tools")
        fields.pop("parallel_tool_calls", None)
        return
    if not family.tools:
        raise UnsupportedError("tools", "are not supported by this model")
    if stream and not family.streamed_tools:
        raise UnsupportedError("tools", "are not supported by this model in a stream")
    fields["tools"] = tools
    if choice is not None:
        fields["tool_choice"] = _adapt_tool_choice(choice, tools, capabilities, adaptation)


def rename_calls(messages: list[Fields], capabilities: Capabilities, adaptation: Adaptation) -> None:
    """Gives earlier calls the names under which the backend knows their tools."""
    for function in _called_functions(messages):
        function["name"] = _backend_name(function["name"], capabilities, adaptation)


def declare_called_tools(fields: Fields, messages: list[Fields]) -> None:
    """Declares the tools of earlier calls and forbids calling them, for an API that needs them declared."""
    names = dict.fromkeys(function["name"] for function in _called_functions(messages))
    fields["tools"] = [{"type": "function", "function": {"name": name}} for name in names]
    fields["tool_choice"] = "none"


def limit_parallel_calls(fields: Fields, capabilities: Capabilities, adaptation: Adaptation) -> None:
    """Makes the gateway pass on only the first call, if the client wants one and the API has no such setting."""
    if "parallel_tool_calls" in capabilities.api.fields and "parallel_tool_calls" not in adaptation.refused:
        return
    adaptation.single_call = fields.get("parallel_tool_calls") is False
    adaptation.drop(fields, ["parallel_tool_calls"])


def forces_a_call(fields: Fields) -> bool:
    """Returns whether `tool_choice`, in OpenAI's form or Anthropic's, demands a tool call."""
    choice = fields.get("tool_choice")
    if isinstance(choice, dict):
        return choice.get("type") not in ("auto", "none")
    return choice == "required"


def _called_functions(messages: list[Fields]) -> list[Fields]:
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    return [call["function"] for call in calls if "function" in call]


def _keep_allowed_tools(tools: list[Any], choice: Fields) -> tuple[list[Any], Any]:
    """Returns the tools and the plain choice that mean the same as a choice of type `allowed_tools`."""
    allowed = expect(choice.get("allowed_tools"), dict, "tool_choice.allowed_tools")
    listed = expect(allowed.get("tools"), list, "tool_choice.allowed_tools.tools")
    names = {_tool_name(tool) for tool in listed}
    return [tool for tool in tools if _tool_name(tool) in names], allowed.get("mode", "auto")


def _tool_name(tool: Any) -> str:
    return str((get_function(tool) or {}).get("name"))


def _adapt_each_tool(client_tools: list[Any], capabilities: Capabilities, adaptation: Adaptation) -> list[Fields]:
    """Returns the adapted tools, without any whose name is a repeat."""
    tools: list[Fields] = []
    names: set[str] = set()
    strict_tools = 0
    for index, item in enumerate(client_tools):
        path = f"tools[{index}]"
        tool = expect(item, dict, path)
        function = get_function(tool)
        if function is None:
            if _is_native_tool(tool, capabilities):
                tools.append({name: value for name, value in tool.items() if name != CACHE_MARK})
            elif "cachePoint" not in tool:
                raise UnsupportedError(path, "is a kind of tool that this model's backend does not take")
        elif _tool_name(tool) in names:
            adaptation.note("tools")
        else:
            names.add(_tool_name(tool))
            may_be_strict = capabilities.api.name == "openai" or strict_tools < _MAX_STRICT_CLAUDE_TOOLS
            adapted = _adapt_function(
                function, f"{path}.function", capabilities, adaptation, may_be_strict=may_be_strict
            )
            if adapted.get("strict"):
                strict_tools += 1
            tools.append({"type": "function", "function": adapted})
        mark = read_cache_mark(tool) or read_cache_mark(function or {})
        if tools and mark:
            tools[-1][CACHE_MARK] = mark
    return tools


def _is_native_tool(tool: Fields, capabilities: Capabilities) -> bool:
    api = capabilities.api
    if api.name == "openai":
        return tool.get("type") == "custom"
    if api.name == "anthropic":
        return "name" in tool and tool.get("type") != "function"
    return any(name.replace("_", "").lower() in api.native_tools for name in tool)


def _adapt_function(
    function: Fields, path: str, capabilities: Capabilities, adaptation: Adaptation, *, may_be_strict: bool
) -> Fields:
    api, family = capabilities
    name = expect(function.get("name"), str, f"{path}.name")
    adapted: Fields = {"name": _backend_name(name, capabilities, adaptation)}
    description = expect(function.get("description") or "", str, f"{path}.description")
    if description.strip():
        adapted["description"] = description
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    original = _without_schema_version(expect(parameters, dict, f"{path}.parameters"))
    if original.get("type", "object") != "object":
        raise UnsupportedError(f"{path}.parameters", "must be the schema of an object")
    schema = _to_tool_schema(original, family.schema_root_keywords)
    if api.name == "openai":
        schema = _rewrite_for_openai({"properties": {}} | schema)
        original = _rewrite_for_openai({"properties": {}} | original)
    elif family.simple_property_names:
        _check_property_names(schema, f"{path}.parameters")
    if function.get("strict"):
        strict_schema = _strict_schema(schema, capabilities) if may_be_strict else None
        if strict_schema is None:
            adaptation.note("tools.strict")
        else:
            schema = strict_schema
            adapted["strict"] = True
    if schema != original | {"type": "object"}:
        adaptation.note("tools.parameters")
    return adapted | {"parameters": schema}


def _strict_schema(schema: Fields, capabilities: Capabilities) -> Fields | None:
    """Returns the schema that the backend will enforce, or None if it cannot."""
    api, family = capabilities
    if api.name == "openai":
        return schema if _is_strict_for_openai(schema) else None
    if api.name == "gemini" or not family.structured_output:
        return None
    return _rewrite_for_claude(schema)


def _check_property_names(schema: Fields, path: str) -> None:
    properties = schema.get("properties")
    if isinstance(properties, dict) and not all(map(_CLAUDE_PROPERTY.fullmatch, properties)):
        raise UnsupportedError(path, "may have only properties named with up to 64 letters, digits or _.- for Claude")


def _backend_name(name: str, capabilities: Capabilities, adaptation: Adaptation) -> str:
    """Returns the name, or a valid one that stands for it. The substitute is the same in every request."""
    if re.fullmatch(capabilities.api.tool_name_pattern, name):
        return name
    stem = re.sub(r"[^a-zA-Z0-9_]", "_", name[:_MAX_NAME_STEM_LENGTH])
    if not stem[:1].isalpha():
        stem = f"t{stem}"
    substitute = f"{stem}_{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    adaptation.tool_names[substitute] = name
    adaptation.note("tools.name")
    return substitute


def _adapt_tool_choice(choice: Any, tools: list[Fields], capabilities: Capabilities, adaptation: Adaptation) -> Any:
    """Returns the backend's choice. If the model cannot be made to call a named tool, `tools` shrinks to that one."""
    api, family = capabilities
    if choice in ("auto", "none"):
        return choice
    function = get_function(choice)
    if function is None and isinstance(choice, dict) and api.name == "openai":
        for allowed in map(get_function, (choice.get("allowed_tools") or {}).get("tools") or ()):
            if allowed:
                allowed["name"] = _backend_name(allowed["name"], capabilities, adaptation)
        return choice
    is_anthropic_form = api.name == "anthropic" and isinstance(choice, dict) and function is None
    if is_anthropic_form and (choice.get("type") in ("auto", "none") or family.forced_choices):
        return choice
    if function is None and choice != "required" and not is_anthropic_form:
        raise UnsupportedError("tool_choice", "must be auto, none, required or a function")
    if not family.forced_choices:
        raise UnsupportedError("tool_choice", "cannot force a call on this model; use auto")
    if function is None:
        return choice
    name = _backend_name(expect(function.get("name"), str, "tool_choice.function.name"), capabilities, adaptation)
    chosen = [tool for tool in tools if _tool_name(tool) == name]
    if not chosen:
        raise UnsupportedError("tool_choice", "names a function that is not among the tools")
    if "named" not in family.forced_choices:
        tools[:] = chosen
        return "required"
    return {"type": "function", "function": {"name": name}}


# Structured output

ENGINE_SCHEMA_FIELDS = ("structured_outputs", "guided_json", "json_schema")
_FORMAT = "response_format"
_MAX_SCHEMA_CHARACTERS = 500_000
_ANSWER_TOOL = "json_answer"


def convert_engine_schema(fields: Fields) -> None:
    """Turns a schema under one of a self-hosted engine's own names into a `response_format`."""
    for name in ENGINE_SCHEMA_FIELDS:
        schema = fields.get(name)
        if name == "structured_outputs":
            schema = schema["json"] if isinstance(schema, dict) and schema.keys() == {"json"} else None
        if not schema or _FORMAT in fields:
            continue
        del fields[name]
        if isinstance(schema, str):
            schema = _parse_schema(schema, name)
        specification = {"name": "answer", "schema": expect(schema, dict, name), "strict": True}
        fields[_FORMAT] = {"type": "json_schema", "json_schema": specification}


def _parse_schema(text: str, field: str) -> Any:
    if len(text) > _MAX_SCHEMA_CHARACTERS:
        raise UnsupportedError(field, f"may have {_MAX_SCHEMA_CHARACTERS:,} characters as a text")
    try:
        return msgspec.json.decode(text)
    except JSON_ERRORS:
        raise UnsupportedError(field, "must be a JSON schema") from None


def adapt_format(
    fields: Fields, messages: list[Fields], capabilities: Capabilities, adaptation: Adaptation, *, stream: bool
) -> None:
    """Adapts `response_format`, after the tools have been adapted. It may add a system message."""
    api, family = capabilities
    specification = _pop_format(fields)
    if specification is None:
        return
    schema = specification.get("schema")
    if "tools" in fields and not family.tools_with_format:
        raise UnsupportedError(_FORMAT, "cannot be used together with tools on this model")
    if api.name == "openai":
        fields[_FORMAT] = _format_for_openai(specification, messages, capabilities, adaptation)
        return
    if api.name == "gemini" and schema is None:
        fields[_FORMAT] = {"type": "json_object"}
        return
    adapted = None
    if schema is not None and family.structured_output:
        adapted = _rewrite_for_gemini(schema) if api.name == "gemini" else _rewrite_for_claude(schema)
    if adapted is None:
        _force_answer_tool(fields, specification, capabilities, adaptation, stream=stream)
        return
    if adapted != schema:
        adaptation.note(f"{_FORMAT}.schema")
    fields[_FORMAT] = {"type": "json_schema", "json_schema": specification | {"schema": adapted}}


def _pop_format(fields: Fields) -> Fields | None:
    """Returns the format's name, with its schema unless any JSON object will do. Returns None for free text."""
    response_format = expect(fields.pop(_FORMAT, {"type": "text"}), dict, _FORMAT)
    kind = response_format.get("type")
    if kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise UnsupportedError(_FORMAT, "must be of type text, json_object or json_schema for this model's backend")
    # llama.cpp has the schema at the top level.
    details = expect(response_format.get("json_schema") or response_format, dict, f"{_FORMAT}.json_schema")
    specification: Fields = {"name": re.sub(r"[^a-zA-Z0-9_-]", "_", str(details.get("name") or "answer")[:64])}
    if details.get("schema"):
        specification["schema"] = _without_schema_version(
            expect(details["schema"], dict, f"{_FORMAT}.json_schema.schema")
        )
    if isinstance(details.get("description"), str) and details["description"].strip():
        specification["description"] = details["description"]
    if details.get("strict"):
        specification["strict"] = True
    return specification


def _format_for_openai(
    specification: Fields, messages: list[Fields], capabilities: Capabilities, adaptation: Adaptation
) -> Fields:
    schema = specification.get("schema")
    if schema is None:
        texts = (part.get("text", "") for message in messages for part in message["content"])
        if not any("json" in text.lower() for text in texts):  # OpenAI refuses JSON mode without that word
            messages.insert(0, {"role": "system", "content": [text_part("Answer in JSON.")]})
            adaptation.note("messages.system")
        return {"type": "json_object"}
    if not capabilities.family.structured_output:
        raise UnsupportedError(_FORMAT, "cannot hold a schema for this model")
    if schema.get("type", "object") != "object":
        raise UnsupportedError(_FORMAT, "must hold the schema of an object for this model")
    adapted = _rewrite_for_openai(_to_tool_schema(schema, None))
    if adapted != schema:
        adaptation.note(f"{_FORMAT}.schema")
    if specification.get("strict") and not _is_strict_for_openai(adapted):
        specification["strict"] = False
        adaptation.note(f"{_FORMAT}.strict")
    return {"type": "json_schema", "json_schema": specification | {"schema": adapted}}


def _force_answer_tool(
    fields: Fields, specification: Fields, capabilities: Capabilities, adaptation: Adaptation, *, stream: bool
) -> None:
    """Gets structured output from a model that lacks it, by forcing a call to a tool with that schema."""
    family = capabilities.family
    schema = specification.get("schema", {"type": "object", "additionalProperties": True})
    can_force = family.tools and family.forced_choices and (family.streamed_tools or not stream)
    if not can_force or "tools" in fields or schema.get("type", "object") != "object":
        reason = "cannot be enforced by this model"
        if family.structured_output:
            reason += "; give a json_schema that lists each object's properties and is not recursive"
        raise UnsupportedError(_FORMAT, reason)
    function = {
        "name": _ANSWER_TOOL,
        "description": specification.get("description", "Gives the whole answer, as JSON."),
        "parameters": _to_tool_schema(schema, family.schema_root_keywords),
    }
    fields["tools"] = [{"type": "function", "function": function}]
    fields["tool_choice"] = "required"
    adaptation.answer_tool = _ANSWER_TOOL
    adaptation.single_call = True
    adaptation.note(_FORMAT)


# JSON schemas

MAX_SCHEMA_OBJECTS = 5000
_SCHEMA_FIELDS = ("tools", "response_format", "guided_json", "json_schema", "structured_outputs")
_SCHEMA_MAP_KEYWORDS = ("properties", "$defs", "definitions")
_SCHEMA_LIST_KEYWORDS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SUBSCHEMA_KEYWORDS = ("items", "additionalProperties")
_ANNOTATIONS = frozenset(("$schema", "$id", "$comment", "title"))
_COMMON_KEYWORDS = {"type", "title", "description", "enum", "properties", "required", "items", "anyOf", "$ref", "$defs"}
_CLAUDE_KEYWORDS = _COMMON_KEYWORDS | {"const", "allOf", "definitions", "additionalProperties", "default"}
_CLAUDE_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")
_GEMINI_KEYWORDS = _COMMON_KEYWORDS | {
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
            if objects > MAX_SCHEMA_OBJECTS:
                raise UnsupportedError(name, f"may hold {MAX_SCHEMA_OBJECTS:,} objects for this backend")


def _to_tool_schema(schema: Fields, root_keywords: frozenset[str] | None) -> Fields:
    """Returns the schema as a plain object with its properties, which hosted APIs demand of a tool's."""
    root = dict(schema)
    target = _resolve_reference(root, root.get("$ref"))
    if target is not None:
        del root["$ref"]
        root = target | root
    properties: Fields = {}
    branches = (_resolve_reference(root, branch.get("$ref")) or branch for branch in _root_branches(root))
    for branch in {id(branch): branch for branch in branches}.values():  # many may name one large definition
        branch_properties = branch.get("properties")
        if isinstance(branch_properties, dict):
            properties |= branch_properties
    if properties:
        root["properties"] = properties | _get_map(root, "properties")
    _move_to_description(root, [keyword for keyword in _NOT_AT_THE_ROOT if keyword in root])
    if root_keywords is not None:
        root = {keyword: value for keyword, value in root.items() if keyword in root_keywords}
    return root | {"type": "object"}


def _rewrite_for_claude(schema: Fields) -> Fields | None:
    """Returns the schema for constrained decoding, or None if it is recursive or has an object of free keys."""
    if _is_recursive(schema) or any(map(_has_free_keys, _walk_schema(schema))):
        return None
    return _rewrite_schema(schema, _fit_node_to_claude)


def _rewrite_for_gemini(schema: Fields) -> Fields:
    return _rewrite_schema(schema, _fit_node_to_gemini)


def _rewrite_for_openai(schema: Fields) -> Fields:
    return _rewrite_schema(schema, _fit_node_to_openai)


def _without_schema_version(schema: Fields) -> Fields:
    return {keyword: value for keyword, value in schema.items() if keyword != "$schema"}


def _is_strict_for_openai(schema: Fields) -> bool:
    """Returns whether OpenAI can enforce it: each object is closed and requires all of its properties."""
    for node in _walk_schema(schema):
        if not _NOT_IN_OPENAI_STRICT.isdisjoint(node) or node.keys().isdisjoint(("type", "anyOf", "$ref")):
            return False
        if _is_of_type(node, "object"):
            required = node.get("required", [])
            if node.get("additionalProperties") is not False or not isinstance(required, list):
                return False
            if set(map(str, required)) != _get_map(node, "properties").keys():
                return False
    return schema.get("type") == "object" and "anyOf" not in schema


def _fit_node_to_claude(node: Fields) -> None:
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    if _is_of_type(node, "object"):
        node["additionalProperties"] = False
    kept = set(_CLAUDE_KEYWORDS)
    if node.get("format") in _CLAUDE_FORMATS:
        kept.add("format")
    if node.get("minItems") in (0, 1):
        kept.add("minItems")
    _move_to_description(node, [keyword for keyword in node if keyword not in kept])


def _fit_node_to_gemini(node: Fields) -> None:
    if type(node.get("const")) in (str, int, float):
        node["enum"] = [node.pop("const")]
    if "$ref" in node:  # it may have no other keywords beside it
        for keyword in [keyword for keyword in node if not keyword.startswith("$") and keyword != "definitions"]:
            del node[keyword]
    _move_to_description(node, [keyword for keyword in node if keyword not in _GEMINI_KEYWORDS])


def _fit_node_to_openai(node: Fields) -> None:
    if _is_of_type(node, "array"):
        node.setdefault("items", {})


def _move_to_description(node: Fields, keywords: list[str]) -> None:
    """Removes the keywords, and adds those that constrain a value to the description."""
    removed = {keyword: node.pop(keyword) for keyword in keywords}
    constraints = {keyword: value for keyword, value in removed.items() if keyword not in _ANNOTATIONS}
    if constraints:
        note = f"It must also satisfy {msgspec.json.encode(constraints).decode()}"
        node["description"] = f"{node['description']}\n{note}" if node.get("description") else note


def _rewrite_schema(schema: Fields, rewrite: Callable[[Fields], None]) -> Fields:
    """Returns a copy in which `rewrite` has changed each schema, the outermost first."""

    def rewrite_child(child: Any) -> Any:
        return _rewrite_schema(child, rewrite) if isinstance(child, dict) else child

    node = dict(schema)
    rewrite(node)
    for keyword, value in node.items():
        if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            node[keyword] = {name: rewrite_child(child) for name, child in value.items()}
        elif keyword in _SCHEMA_LIST_KEYWORDS and isinstance(value, list):
            node[keyword] = [rewrite_child(child) for child in value]
        elif keyword in _SUBSCHEMA_KEYWORDS:
            node[keyword] = rewrite_child(value)
    return node


def _walk_schema(schema: Any) -> Iterator[Fields]:
    pending = [schema]
    while pending:
        node = pending.pop()
        if not isinstance(node, dict):
            continue
        yield node
        for keyword, value in node.items():
            if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                pending += value.values()
            elif keyword in _SCHEMA_LIST_KEYWORDS and isinstance(value, list):
                pending += value
            elif keyword in _SUBSCHEMA_KEYWORDS:
                pending.append(value)


def _is_recursive(schema: Fields) -> bool:
    references = {"#": _find_references(schema)}
    for keyword in ("$defs", "definitions"):
        for name, definition in _get_map(schema, keyword).items():
            references[f"#/{keyword}/{name}"] = _find_references(definition)
    try:
        graphlib.TopologicalSorter(references).prepare()
    except graphlib.CycleError:
        return True
    return False


def _find_references(schema: Any) -> set[str]:
    return {str(node["$ref"]) for node in _walk_schema(schema) if "$ref" in node}


def _resolve_reference(root: Fields, reference: Any) -> Fields | None:
    """Returns the definition that a `$ref` names, if it is one of the root's."""
    keyword, _, name = str(reference).removeprefix("#/").partition("/")
    definition = _get_map(root, keyword).get(name) if keyword in ("$defs", "definitions") else None
    return definition if isinstance(definition, dict) else None


def _root_branches(root: Fields) -> Iterator[Fields]:
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(root.get(keyword), list):
            yield from (branch for branch in root[keyword] if isinstance(branch, dict))


def _has_free_keys(node: Fields) -> bool:
    """Returns whether a value may be an object with keys that the schema does not list."""
    if not _is_of_type(node, "object"):
        return node.keys().isdisjoint(("type", "anyOf", "oneOf", "allOf", "$ref", "enum", "const"))
    if "additionalProperties" in node:
        return node["additionalProperties"] is not False
    return "properties" not in node


def _is_of_type(node: Fields, name: str) -> bool:
    kind = node.get("type")
    return kind == name or (isinstance(kind, list) and name in kind)


def _get_map(node: Fields, keyword: str) -> Fields:
    value = node.get(keyword)
    return value if isinstance(value, dict) else {}
