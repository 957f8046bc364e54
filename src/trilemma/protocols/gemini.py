"""Google's generateContent API, as Gemini and Vertex AI serve it."""

import mimetypes
from typing import Any

import msgspec

from trilemma.protocols.failures import ReplyError, error_text, stream_error
from trilemma.protocols.reply import GEMINI_FINISHES, NO_CONTENT_EVENTS, Reply, build_decoder, check_finish
from trilemma.protocols.request import (
    Fields,
    ModelRequest,
    get_function,
    join_by_role,
    merge_fields,
    message_parts,
    message_text,
    name_and_description,
    parse_attachment,
    parse_image,
    parse_tool_calls,
    plain_text,
    pop_renamed,
    pop_response_format,
    split_system,
)
from trilemma.protocols.usage import TokenCount, TokenUsage, convert_usage, first_known
from trilemma.records.record import WEB_SEARCHES, Failure

# Requests

_SAMPLING_NAMES = {
    "temperature": "temperature",
    "top_p": "topP",
    "top_k": "topK",
    "seed": "seed",
    "stop": "stopSequences",
    "presence_penalty": "presencePenalty",
    "frequency_penalty": "frequencyPenalty",
}
_CALLING_MODES = {"auto": "AUTO", "required": "ANY", "none": "NONE"}
_NO_SIGNATURE = "skip_thought_signature_validator"


def build_fields(request: ModelRequest, stream: bool) -> Fields:
    """Returns the body fields of a request. Streaming is chosen by the route, not by the body."""
    fields = dict(request.fields)
    config = pop_renamed(fields, _SAMPLING_NAMES)
    response_format = pop_response_format(fields)
    if response_format is not None:
        config["responseMimeType"] = "application/json"
        if "schema" in response_format:
            config["responseJsonSchema"] = response_format["schema"]
    functions = list(filter(None, map(get_function, fields.get("tools", ()))))
    if functions:
        native_tools = [tool for tool in fields["tools"] if not get_function(tool)]
        fields["tools"] = [{"functionDeclarations": list(map(_convert_function, functions))}, *native_tools]
    if choice := fields.pop("tool_choice", None):
        fields["toolConfig"] = {"functionCallingConfig": _convert_tool_choice(choice)}
    system_parts, turns = split_system(request.messages)
    if system_parts:
        fields["systemInstruction"] = {"parts": list(map(_convert_part, system_parts))}
    if turns:
        names_by_call_id = {call.id: call.name for message in turns for call in parse_tool_calls(message)}
        fields["contents"] = join_by_role([_convert_message(message, names_by_call_id) for message in turns], "parts")
    return merge_fields(fields, {"generationConfig": config})


def sign_calls(body: Fields, request: ModelRequest, model: str) -> None:
    """Adds thought signatures to earlier tool calls. Gemini 3 needs each one's, or the marker for having none."""
    needs_signatures = not model.removeprefix("models/").startswith(("gemini-1", "gemini-2"))
    calls = (call for message in request.messages for call in message.get("tool_calls") or ())
    parts = (part for content in body.get("contents", ()) for part in content["parts"])
    call_parts = (part for part in parts if "functionCall" in part)
    for call, part in zip(calls, call_parts, strict=False):
        signature = (call.get("extra_content") or {}).get("google", {}).get("thought_signature")
        if signature or needs_signatures:
            part["thoughtSignature"] = signature or _NO_SIGNATURE


def _convert_function(function: Fields) -> Fields:
    declaration = name_and_description(function)
    if "parameters" in function:
        declaration["parametersJsonSchema"] = function["parameters"]
    return declaration


def _convert_tool_choice(choice: Any) -> Fields:
    if function := get_function(choice):
        return {"mode": "ANY", "allowedFunctionNames": [function["name"]]}
    return {"mode": _CALLING_MODES[choice]}


def _convert_message(message: Fields, names_by_call_id: dict[str, str]) -> Fields:
    if message["role"] == "tool":
        result = {"name": names_by_call_id[message["tool_call_id"]], "response": {"output": message_text(message)}}
        return {"role": "user", "parts": [{"functionResponse": result}]}
    calls = [{"functionCall": {"name": call.name, "args": call.arguments}} for call in parse_tool_calls(message)]
    role = "model" if message["role"] == "assistant" else message["role"]
    return {"role": role, "parts": [*map(_convert_part, message_parts(message)), *calls]}


def _convert_part(part: Fields) -> Fields:
    if file := parse_attachment(part):
        return {"inlineData": {"mimeType": file.media_type, "data": file.data}}
    image = parse_image(part)
    if image is None:
        text = plain_text(part)
        return part if text is None else {"text": text}
    if image.data:
        return {"inlineData": {"mimeType": image.media_type, "data": image.data}}
    media_type = mimetypes.guess_type(image.url.partition("?")[0])[0] or "image/jpeg"
    return {"fileData": {"mimeType": media_type, "fileUri": image.url}}


# Replies

_GROUNDING_UNITS = {
    "web": WEB_SEARCHES,
    "image": WEB_SEARCHES,
    "retrieval": "retrieval_groundings",
    "maps": "maps_groundings",
}


class _GeminiPart(msgspec.Struct, gc=False, rename="camel"):
    """One part of a candidate's content."""

    text: str | None = None
    thought: bool | None = None
    function_call: Any = None
    executable_code: Any = None
    inline_data: Any = None


class _GeminiContent(msgspec.Struct, gc=False):
    """A candidate's content."""

    parts: list[_GeminiPart] | None = None


class _GeminiSource(msgspec.Struct, gc=False):
    """A source that grounded the answer."""

    maps: Any = None


class _GeminiGrounding(msgspec.Struct, gc=False, rename="camel"):
    """The searches that grounded the answer, which are billed."""

    web_search_queries: list[str] | None = None
    image_search_queries: list[str] | None = None
    retrieval_queries: list[str] | None = None
    grounding_chunks: list[_GeminiSource] | None = None


class _GeminiCandidate(msgspec.Struct, gc=False, rename="camel"):
    """One candidate answer."""

    content: _GeminiContent | None = None
    finish_reason: str | None = None
    grounding_metadata: _GeminiGrounding | None = None


class _GeminiUsage(msgspec.Struct, gc=False, rename="camel"):
    """The token counts of a reply so far."""

    prompt_token_count: TokenCount = None
    candidates_token_count: TokenCount = None
    cached_content_token_count: TokenCount = None
    thoughts_token_count: TokenCount = None
    tool_use_prompt_token_count: TokenCount = None
    total_token_count: TokenCount = None


class _GeminiFeedback(msgspec.Struct, gc=False, rename="camel"):
    """Why a prompt was blocked."""

    block_reason: str | None = None


class _GeminiChunk(msgspec.Struct, gc=False, rename="camel"):
    """One event of a stream, or a whole reply."""

    candidates: list[_GeminiCandidate] | None = None
    usage_metadata: dict[str, Any] | None = None
    model_version: Any = None
    prompt_feedback: _GeminiFeedback | None = None
    error: Any = None


_decode_chunk = build_decoder(_GeminiChunk)
_decode_chunks = build_decoder(list[_GeminiChunk])


class GeminiReply(Reply):
    """Parses a reply of generateContent or streamGenerateContent."""

    __slots__ = ("_billed_queries", "_reported")

    def __init__(self) -> None:
        super().__init__()
        self._reported = _GeminiUsage()
        self._billed_queries: set[tuple[str, str]] = set()

    def read_event(self, data: bytes, at: int) -> None:
        """Parses one event of a stream."""
        if data.strip() not in NO_CONTENT_EVENTS:
            self._read_chunk(_decode_chunk(data), at)

    def read_whole(self, data: bytes) -> None:
        """Parses one document, or the array of chunks that a stream without SSE is."""
        chunks = _decode_chunks(data) if data.startswith(b"[") else [_decode_chunk(data)]
        for chunk in chunks:
            self._read_chunk(chunk, 0)
        if all(chunk.candidates is None for chunk in chunks):
            raise ReplyError(Failure.MALFORMED, f"the reply has no candidates: {error_text(data)}")
        self._check_end()

    def _read_chunk(self, chunk: _GeminiChunk, at: int) -> None:
        if isinstance(chunk.model_version, str):
            self.service_details.model = chunk.model_version.removeprefix("models/")
        if chunk.usage_metadata:
            self._read_usage(convert_usage(chunk.usage_metadata, _GeminiUsage))
            self.service_details.note_usage(chunk.usage_metadata)
        if chunk.error:
            raise stream_error(msgspec.json.encode(chunk.error))
        if chunk.prompt_feedback and chunk.prompt_feedback.block_reason:
            raise ReplyError(Failure.REJECTED, f"the prompt was blocked: {chunk.prompt_feedback.block_reason}")
        text = ""
        reasoning = ""
        call = ""
        for candidate in chunk.candidates or ():
            parts = candidate.content.parts if candidate.content else None
            for part in parts or ():
                if part.thought:
                    reasoning += part.text or ""
                else:
                    text += part.text or ""
                call += str(part.function_call or part.executable_code or "")
                if part.inline_data:
                    call += "[media]"
            if candidate.grounding_metadata:
                self._count_grounding(candidate.grounding_metadata)
            if candidate.finish_reason != "FINISH_REASON_UNSPECIFIED":
                self.finish_reason = candidate.finish_reason or self.finish_reason
        self.record_output(at, text, reasoning, call)
        check_finish(self.finish_reason, GEMINI_FINISHES)

    def _count_grounding(self, grounding: _GeminiGrounding) -> None:
        """Counts grounding queries. Each distinct one is billed once, and a stream may repeat them."""
        queries = {("web", query) for query in grounding.web_search_queries or () if query}
        queries |= {("image", query) for query in grounding.image_search_queries or () if query}
        queries |= {("retrieval", "") for _ in grounding.retrieval_queries or ()}
        queries |= {("maps", "") for source in grounding.grounding_chunks or () if source.maps}
        for kind, _ in queries - self._billed_queries:
            self.service_details.count_tool(_GROUNDING_UNITS[kind])
        self._billed_queries |= queries

    def _read_usage(self, latest: _GeminiUsage) -> None:
        """Updates the counts. The API leaves thoughts out of its output, and a tool's prompt out of its input."""
        reported = _GeminiUsage(
            *map(first_known, msgspec.structs.astuple(latest), msgspec.structs.astuple(self._reported))
        )
        self._reported = reported
        input_tokens = (reported.prompt_token_count or 0) + (reported.tool_use_prompt_token_count or 0)
        output_tokens = (reported.candidates_token_count or 0) + (reported.thoughts_token_count or 0)
        self.usage = TokenUsage(
            input=input_tokens or None,
            output=output_tokens or None,
            cached=reported.cached_content_token_count,
            reasoning=reported.thoughts_token_count,
        )
        if input_tokens and output_tokens:
            self.usage.unexplained = max(0, (reported.total_token_count or 0) - input_tokens - output_tokens)
