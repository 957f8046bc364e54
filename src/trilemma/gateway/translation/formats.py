"""Adapts `response_format`: natively where the model has it, and else as a call to a tool that it must make."""

import re

import msgspec

from trilemma.gateway.translation import schemas
from trilemma.gateway.translation.adaptation import Adaptation, UnsupportedError, expect
from trilemma.gateway.translation.capabilities import Capabilities
from trilemma.gateway.translation.content import text_part
from trilemma.wire.ask import Fields
from trilemma.wire.documents import UNREADABLE

ENGINE_SCHEMA_FIELDS = ("structured_outputs", "guided_json", "json_schema")
_FIELD = "response_format"
_MAX_SCHEMA_TEXT = 500_000
_ANSWER_TOOL = "json_answer"


def take_engine_schema(fields: Fields) -> None:
    """Turns a schema under one of a self-hosted engine's own names into a `response_format`."""
    for name in ENGINE_SCHEMA_FIELDS:
        schema = fields.get(name)
        if name == "structured_outputs":
            schema = schema["json"] if isinstance(schema, dict) and schema.keys() == {"json"} else None
        if schema and _FIELD not in fields:
            del fields[name]
            if isinstance(schema, str):
                if len(schema) > _MAX_SCHEMA_TEXT:
                    raise UnsupportedError(name, f"may have {_MAX_SCHEMA_TEXT:,} characters as a text")
                try:
                    schema = msgspec.json.decode(schema)
                except UNREADABLE:
                    raise UnsupportedError(name, "must be a JSON schema") from None
            specification = {"name": "answer", "schema": expect(schema, dict, name), "strict": True}
            fields[_FIELD] = {"type": "json_schema", "json_schema": specification}


def adapt_format(
    fields: Fields, messages: list[Fields], capabilities: Capabilities, adaptation: Adaptation, *, stream: bool
) -> None:
    """Changes `fields`, whose tools have been adapted, and may add a system message."""
    api, family = capabilities
    specification = _take_specification(fields)
    if specification is None:
        return
    schema = specification.get("schema")
    if "tools" in fields and not family.tools_with_format:
        raise UnsupportedError(_FIELD, "cannot be used together with tools on this model")
    if api.name == "openai":
        fields[_FIELD] = _for_openai(specification, messages, capabilities, adaptation)
        return
    if api.name == "gemini" and schema is None:
        fields[_FIELD] = {"type": "json_object"}
        return
    adapted = None
    if schema is not None and family.structured_output:
        adapted = schemas.for_gemini(schema) if api.name == "gemini" else schemas.for_claude(schema)
    if adapted is None:
        _force_answer_tool(fields, specification, capabilities, adaptation, stream=stream)
        return
    if adapted != schema:
        adaptation.note(f"{_FIELD}.schema")
    fields[_FIELD] = {"type": "json_schema", "json_schema": specification | {"schema": adapted}}


def _take_specification(fields: Fields) -> Fields | None:
    """Returns the format's name, with its schema unless any JSON object will do. Returns None for free text."""
    wanted = expect(fields.pop(_FIELD, {"type": "text"}), dict, _FIELD)
    kind = wanted.get("type")
    if kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise UnsupportedError(_FIELD, "must be of type text, json_object or json_schema for this model's backend")
    given = expect(wanted.get("json_schema") or wanted, dict, f"{_FIELD}.json_schema")  # llama.cpp's is at the top
    specification: Fields = {"name": re.sub(r"[^a-zA-Z0-9_-]", "_", str(given.get("name") or "answer")[:64])}
    if given.get("schema"):
        specification["schema"] = schemas.without_dialect(expect(given["schema"], dict, f"{_FIELD}.json_schema.schema"))
    if isinstance(given.get("description"), str) and given["description"].strip():
        specification["description"] = given["description"]
    if given.get("strict"):
        specification["strict"] = True
    return specification


def _for_openai(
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
        raise UnsupportedError(_FIELD, "cannot hold a schema for this model")
    if schema.get("type", "object") != "object":
        raise UnsupportedError(_FIELD, "must hold the schema of an object for this model")
    adapted = schemas.for_openai(schemas.as_tool_input(schema, None))
    if adapted != schema:
        adaptation.note(f"{_FIELD}.schema")
    if specification.get("strict") and not schemas.is_strict_for_openai(adapted):
        specification["strict"] = False
        adaptation.note(f"{_FIELD}.strict")
    return {"type": "json_schema", "json_schema": specification | {"schema": adapted}}


def _force_answer_tool(
    fields: Fields, specification: Fields, capabilities: Capabilities, adaptation: Adaptation, *, stream: bool
) -> None:
    family = capabilities.family
    schema = specification.get("schema", {"type": "object", "additionalProperties": True})
    can_force = family.tools and family.forced_choices and (family.streamed_tools or not stream)
    if not can_force or "tools" in fields or schema.get("type", "object") != "object":
        reason = "cannot be enforced by this model"
        if family.structured_output:
            reason += "; give a json_schema that lists each object's properties and is not recursive"
        raise UnsupportedError(_FIELD, reason)
    function = {
        "name": _ANSWER_TOOL,
        "description": specification.get("description", "Gives the whole answer, as JSON."),
        "parameters": schemas.as_tool_input(schema, family.schema_root_keywords),
    }
    fields["tools"] = [{"type": "function", "function": function}]
    fields["tool_choice"] = "required"
    adaptation.answer_tool = _ANSWER_TOOL
    adaptation.single_call = True
    adaptation.note(_FIELD)
