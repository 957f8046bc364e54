"""Google's generateContent API, as Gemini and Vertex AI serve it."""

import mimetypes
from typing import Any

import msgspec

from trilemma.records.record import Failure
from trilemma.wire import ask as asks
from trilemma.wire import finishes
from trilemma.wire.ask import Ask, Fields
from trilemma.wire.documents import Count, ReplyError, decoder_of, error_text, first_known, stream_error
from trilemma.wire.reply import Reply, Usage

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
    if (image := asks.image_of(part)) is None:
        return part if (text := asks.plain_text(part)) is None else {"text": text}
    if image.data:
        return {"inlineData": {"mimeType": image.media_type, "data": image.data}}
    return {"fileData": {"mimeType": mimetypes.guess_type(image.url)[0] or "image/jpeg", "fileUri": image.url}}


class _Part(msgspec.Struct, gc=False, rename="camel"):
    text: str | None = None
    thought: bool | None = None
    function_call: Any = None
    executable_code: Any = None
    inline_data: Any = None


class _Content(msgspec.Struct, gc=False):
    parts: list[_Part] | None = None


class _Candidate(msgspec.Struct, gc=False, rename="camel"):
    content: _Content | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct, gc=False, rename="camel"):
    prompt_token_count: Count = None
    candidates_token_count: Count = None
    cached_content_token_count: Count = None
    thoughts_token_count: Count = None
    tool_use_prompt_token_count: Count = None
    total_token_count: Count = None


class _Feedback(msgspec.Struct, gc=False, rename="camel"):
    block_reason: str | None = None


class _Chunk(msgspec.Struct, gc=False, rename="camel"):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    prompt_feedback: _Feedback | None = None
    error: Any = None


_decode_chunk, _decode_chunks = decoder_of(_Chunk), decoder_of(list[_Chunk])


class GeminiReply(Reply):
    __slots__ = ("_counts",)

    def __init__(self) -> None:
        super().__init__()
        self._counts = _Usage()

    def read_event(self, data: bytes, at: int) -> None:
        if data.strip() not in (b"[DONE]", b""):
            self._read_chunk(_decode_chunk(data), data, at)

    def read_whole(self, data: bytes) -> None:
        chunks = _decode_chunks(data) if data.startswith(b"[") else [_decode_chunk(data)]
        for chunk in chunks:
            self._read_chunk(chunk, data, 0)
        if all(chunk.candidates is None for chunk in chunks):
            raise ReplyError(Failure.MALFORMED, f"the reply has no candidates: {error_text(data)}")
        self._check_end()

    def _read_chunk(self, chunk: _Chunk, data: bytes, at: int) -> None:
        if chunk.usage_metadata:
            self._count(chunk.usage_metadata)
        if chunk.error:
            raise stream_error(msgspec.json.encode(chunk.error))
        if chunk.prompt_feedback and chunk.prompt_feedback.block_reason:
            raise ReplyError(Failure.REJECTED, f"the prompt was blocked: {chunk.prompt_feedback.block_reason}")
        text = reasoning = call = ""
        for candidate in chunk.candidates or ():
            for part in (candidate.content and candidate.content.parts) or ():
                reasoning += part.text or "" if part.thought else ""
                text += "" if part.thought else part.text or ""
                call += str(part.function_call or part.executable_code or "") + "[media]" * bool(part.inline_data)
            if candidate.finish_reason != "FINISH_REASON_UNSPECIFIED":
                self.finish_reason = candidate.finish_reason or self.finish_reason
        self.take_output(at, text, reasoning, call)
        finishes.check_finish(self.finish_reason, finishes.GEMINI)

    def _count(self, latest: _Usage) -> None:
        """Thoughts are counted beside the output, and a tool's prompt beside the input."""
        pairs = zip(msgspec.structs.astuple(latest), msgspec.structs.astuple(self._counts), strict=True)
        self._counts = counts = _Usage(*(first_known(*pair) for pair in pairs))
        input = (counts.prompt_token_count or 0) + (counts.tool_use_prompt_token_count or 0)
        output = (counts.candidates_token_count or 0) + (counts.thoughts_token_count or 0)
        self.usage = Usage(input or None, output or None, counts.cached_content_token_count)
        self.usage.reasoning = counts.thoughts_token_count
        self.usage.unexplained = max(0, (counts.total_token_count or 0) - input - output) if input and output else 0
