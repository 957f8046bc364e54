"""Adapts a request's tools, their names and its `tool_choice`."""

import hashlib
import re
from typing import Any

from trilemma.gateway.translation import schemas
from trilemma.gateway.translation.adaptation import Adaptation, UnsupportedError, expect
from trilemma.gateway.translation.cache_marks import MARK, mark_on
from trilemma.gateway.translation.capabilities import Capabilities
from trilemma.gateway.translation.parameters import drop
from trilemma.wire.ask import Fields, function_of

_NAME_STEM = 48
_MAX_STRICT_CLAUDE_TOOLS = 20
_CLAUDE_PROPERTY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


def adapt_tools(fields: Fields, capabilities: Capabilities, adaptation: Adaptation, *, stream: bool) -> None:
    """Leaves `tools` with one tool or more, or takes it out with the settings that need it."""
    api, family = capabilities
    given = expect(fields.pop("tools", []), list, "tools")
    choice = fields.pop("tool_choice", None)
    if api.name != "openai" and isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        given, choice = _only_allowed(given, choice)
    if choice == "none" and api.name == "bedrock":  # it has no such choice
        given = []
    if len(given) > api.max_tools:
        raise UnsupportedError("tools", f"may be at most {api.max_tools:,} for this model's backend")
    tools = _adapted_tools(given, capabilities, adaptation)
    if not tools:
        if choice not in (None, "auto", "none"):
            raise UnsupportedError("tool_choice", "demands a call, and the request has no tools")
        fields.pop("parallel_tool_calls", None)
        return
    if not family.tools or (stream and not family.streamed_tools):
        raise UnsupportedError("tools", f"are not supported by this model{' in a stream' if family.tools else ''}")
    fields["tools"] = tools
    if choice is not None:
        fields["tool_choice"] = _adapted_choice(choice, tools, capabilities, adaptation)


def rename_calls(messages: list[Fields], capabilities: Capabilities, adaptation: Adaptation) -> None:
    """Gives earlier calls the names under which the backend knows their tools."""
    for function in _called_functions(messages):
        function["name"] = _backend_name(function["name"], capabilities, adaptation)


def declare_called_tools(fields: Fields, messages: list[Fields]) -> None:
    """Declares the tools of earlier calls and forbids calling them, for an API that wants a history's tools."""
    names = dict.fromkeys(function["name"] for function in _called_functions(messages))
    fields["tools"] = [{"type": "function", "function": {"name": name}} for name in names]
    fields["tool_choice"] = "none"


def limit_parallel_calls(fields: Fields, capabilities: Capabilities, adaptation: Adaptation) -> None:
    """Where the API cannot be told to make one call at a time, the gateway passes on only the first."""
    if "parallel_tool_calls" in capabilities.api.fields and "parallel_tool_calls" not in adaptation.refused:
        return
    adaptation.single_call = fields.get("parallel_tool_calls") is False
    drop(fields, ["parallel_tool_calls"], adaptation)


def forces_a_call(fields: Fields) -> bool:
    choice = fields.get("tool_choice")
    if isinstance(choice, dict):
        return choice.get("type") not in ("auto", "none")
    return choice == "required"


def _called_functions(messages: list[Fields]) -> list[Fields]:
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    return [call["function"] for call in calls if "function" in call]


def _only_allowed(tools: list[Any], choice: Fields) -> tuple[list[Any], Any]:
    allowed = expect(choice.get("allowed_tools"), dict, "tool_choice.allowed_tools")
    listed = expect(allowed.get("tools"), list, "tool_choice.allowed_tools.tools")
    names = {_name_of(tool) for tool in listed}
    return [tool for tool in tools if _name_of(tool) in names], allowed.get("mode", "auto")


def _name_of(tool: Any) -> str:
    return str((function_of(tool) or {}).get("name"))


def _adapted_tools(given: list[Any], capabilities: Capabilities, adaptation: Adaptation) -> list[Fields]:
    tools: list[Fields] = []
    names: set[str] = set()
    strict_tools = 0
    for index, item in enumerate(given):
        path = f"tools[{index}]"
        tool = expect(item, dict, path)
        function = function_of(tool)
        if function is None:
            if _is_native(tool, capabilities):
                tools.append({name: value for name, value in tool.items() if name != MARK})
            elif "cachePoint" not in tool:
                raise UnsupportedError(path, "is a kind of tool that this model's backend does not take")
        elif _name_of(tool) in names:
            adaptation.note("tools")
        else:
            names.add(_name_of(tool))
            may_be_strict = capabilities.api.name == "openai" or strict_tools < _MAX_STRICT_CLAUDE_TOOLS
            adapted = _function(function, f"{path}.function", capabilities, adaptation, may_be_strict=may_be_strict)
            if adapted.get("strict"):
                strict_tools += 1
            tools.append({"type": "function", "function": adapted})
        if tools and (mark := mark_on(tool) or mark_on(function or {})):
            tools[-1][MARK] = mark
    return tools


def _is_native(tool: Fields, capabilities: Capabilities) -> bool:
    api = capabilities.api
    if api.name == "openai":
        return tool.get("type") == "custom"
    if api.name == "anthropic":
        return "name" in tool and tool.get("type") != "function"
    return any(name.replace("_", "").lower() in api.native_tools for name in tool)


def _function(
    function: Fields, path: str, capabilities: Capabilities, adaptation: Adaptation, *, may_be_strict: bool
) -> Fields:
    api, family = capabilities
    adapted: Fields = {
        "name": _backend_name(expect(function.get("name"), str, f"{path}.name"), capabilities, adaptation)
    }
    description = expect(function.get("description") or "", str, f"{path}.description")
    if description.strip():
        adapted["description"] = description
    given = expect(function.get("parameters") or {"type": "object", "properties": {}}, dict, f"{path}.parameters")
    given = schemas.without_dialect(given)
    if given.get("type", "object") != "object":
        raise UnsupportedError(f"{path}.parameters", "must be the schema of an object")
    schema = schemas.as_tool_input(given, family.schema_root_keywords)
    if api.name == "openai":
        schema = schemas.for_openai({"properties": {}} | schema)
        given = schemas.for_openai({"properties": {}} | given)
    elif family.simple_property_names:
        _check_property_names(schema, f"{path}.parameters")
    if function.get("strict"):
        strict_schema = _strict_schema(schema, capabilities) if may_be_strict else None
        if strict_schema is None:
            adaptation.note("tools.strict")
        else:
            schema = strict_schema
            adapted["strict"] = True
    if schema != given | {"type": "object"}:
        adaptation.note("tools.parameters")
    return adapted | {"parameters": schema}


def _strict_schema(schema: Fields, capabilities: Capabilities) -> Fields | None:
    """Returns the schema that the backend will enforce, or None if it cannot."""
    api, family = capabilities
    if api.name == "openai":
        return schema if schemas.is_strict_for_openai(schema) else None
    if api.name == "gemini" or not family.structured_output:
        return None
    return schemas.for_claude(schema)


def _check_property_names(schema: Fields, path: str) -> None:
    properties = schema.get("properties")
    if isinstance(properties, dict) and not all(map(_CLAUDE_PROPERTY.fullmatch, properties)):
        raise UnsupportedError(path, "may have only properties named with up to 64 letters, digits or _.- for Claude")


def _backend_name(name: str, capabilities: Capabilities, adaptation: Adaptation) -> str:
    """Returns the name, or a valid one that stands for it. That one is the same in every request."""
    if re.fullmatch(capabilities.api.tool_name_pattern, name):
        return name
    stem = re.sub(r"[^a-zA-Z0-9_]", "_", name[:_NAME_STEM])
    if not stem[:1].isalpha():
        stem = f"t{stem}"
    valid = f"{stem}_{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    adaptation.tool_names[valid] = name
    adaptation.note("tools.name")
    return valid


def _adapted_choice(choice: Any, tools: list[Fields], capabilities: Capabilities, adaptation: Adaptation) -> Any:
    api, family = capabilities
    if choice in ("auto", "none"):
        return choice
    function = function_of(choice)
    if function is None and isinstance(choice, dict) and api.name == "openai":
        for allowed in map(function_of, (choice.get("allowed_tools") or {}).get("tools") or ()):
            if allowed:
                allowed["name"] = _backend_name(allowed["name"], capabilities, adaptation)
        return choice
    is_anthropics = api.name == "anthropic" and isinstance(choice, dict) and function is None
    if is_anthropics and (choice.get("type") in ("auto", "none") or family.forced_choices):
        return choice
    if function is None and choice != "required" and not is_anthropics:
        raise UnsupportedError("tool_choice", "must be auto, none, required or a function")
    if not family.forced_choices:
        raise UnsupportedError("tool_choice", "cannot force a call on this model; use auto")
    if function is None:
        return choice
    name = _backend_name(expect(function.get("name"), str, "tool_choice.function.name"), capabilities, adaptation)
    chosen = [tool for tool in tools if _name_of(tool) == name]
    if not chosen:
        raise UnsupportedError("tool_choice", "names a function that is not among the tools")
    if "named" not in family.forced_choices:
        tools[:] = chosen
        return "required"
    return {"type": "function", "function": {"name": name}}
