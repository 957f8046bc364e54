"""Builds a request to Google's generateContent API, as Gemini and Vertex AI serve it."""

import mimetypes

from trilemma.wire import ask as asks
from trilemma.wire.ask import Ask, Fields

_SAMPLING = {
    "temperature": "temperature",
    "top_p": "topP",
    "top_k": "topK",
    "seed": "seed",
    "stop": "stopSequences",
    "presence_penalty": "presencePenalty",
    "frequency_penalty": "frequencyPenalty",
}
_MODES = {"auto": "AUTO", "required": "ANY", "none": "NONE"}
_UNSIGNED = "skip_thought_signature_validator"


def fields_of(ask: Ask, stream: bool) -> Fields:
    fields = dict(ask.fields)
    config = asks.take_renamed(fields, _SAMPLING)
    if (wanted := asks.take_format(fields)) is not None:
        config["responseMimeType"] = "application/json"
        config |= {"responseJsonSchema": wanted["schema"]} if "schema" in wanted else {}
    if functions := list(filter(None, map(asks.function_of, fields.get("tools", ())))):
        own = [tool for tool in fields["tools"] if not asks.function_of(tool)]
        fields["tools"] = [{"functionDeclarations": list(map(_declaration, functions))}, *own]
    if choice := fields.pop("tool_choice", None):
        named = asks.function_of(choice)
        calling = {"mode": "ANY", "allowedFunctionNames": [named["name"]]} if named else {"mode": _MODES[choice]}
        fields["toolConfig"] = {"functionCallingConfig": calling}
    system, others = asks.split_system(ask.messages)
    if system:
        fields["systemInstruction"] = {"parts": list(map(_part, system))}
    if others:
        names = {call.id: call.name for message in others for call in asks.calls_of(message)}
        fields["contents"] = asks.joined_by_role([_content(message, names) for message in others], "parts")
    return asks.merged(fields, {"generationConfig": config})


def sign_calls(body: Fields, ask: Ask, model: str) -> None:
    """Gemini 3 refuses an earlier call without the signature that it came with, or the mark for having none."""
    needs_signatures = not model.removeprefix("models/").startswith(("gemini-1", "gemini-2"))
    calls = (call for message in ask.messages for call in message.get("tool_calls") or ())
    parts = (part for content in body.get("contents", ()) for part in content["parts"] if "functionCall" in part)
    for call, part in zip(calls, parts, strict=False):
        signature = (call.get("extra_content") or {}).get("google", {}).get("thought_signature")
        if signature or needs_signatures:
            part["thoughtSignature"] = signature or _UNSIGNED


def _declaration(function: Fields) -> Fields:
    schema = {"parametersJsonSchema": function["parameters"]} if "parameters" in function else {}
    return asks.described(function) | schema


def _content(message: Fields, names: dict[str, str]) -> Fields:
    if message["role"] == "tool":
        result = {"name": names[message["tool_call_id"]], "response": {"output": asks.text_of(message)}}
        return {"role": "user", "parts": [{"functionResponse": result}]}
    calls = [{"functionCall": {"name": call.name, "args": call.arguments}} for call in asks.calls_of(message)]
    role = "model" if message["role"] == "assistant" else message["role"]
    return {"role": role, "parts": [*map(_part, asks.parts_of(message)), *calls]}


def _part(part: Fields) -> Fields:
    if file := asks.file_of(part):
        return {"inlineData": {"mimeType": file.media_type, "data": file.data}}
    if (image := asks.image_of(part)) is None:
        return part if (text := asks.plain_text(part)) is None else {"text": text}
    if image.data:
        return {"inlineData": {"mimeType": image.media_type, "data": image.data}}
    return {
        "fileData": {
            "mimeType": mimetypes.guess_type(image.url.partition("?")[0])[0] or "image/jpeg",
            "fileUri": image.url,
        }
    }
