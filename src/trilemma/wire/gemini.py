"""Google's generateContent API, as Gemini and Vertex AI serve it."""

from typing import Any

import msgspec

from trilemma.records import billing
from trilemma.records.record import Failure
from trilemma.wire import finishes
from trilemma.wire.documents import Count, ReplyError, decoder_of, error_text, first_known, stream_error
from trilemma.wire.reply import Reply, Usage, converted

_GROUNDING_UNITS = {
    "web": billing.WEB_SEARCHES,
    "image": billing.WEB_SEARCHES,
    "retrieval": "retrieval_groundings",
    "maps": "maps_groundings",
}


class _Part(msgspec.Struct, gc=False, rename="camel"):
    text: str | None = None
    thought: bool | None = None
    function_call: Any = None
    executable_code: Any = None
    inline_data: Any = None


class _Content(msgspec.Struct, gc=False):
    parts: list[_Part] | None = None


class _Source(msgspec.Struct, gc=False):
    maps: Any = None


class _Grounding(msgspec.Struct, gc=False, rename="camel"):
    web_search_queries: list[str] | None = None
    image_search_queries: list[str] | None = None
    retrieval_queries: list[str] | None = None
    grounding_chunks: list[_Source] | None = None


class _Candidate(msgspec.Struct, gc=False, rename="camel"):
    content: _Content | None = None
    finish_reason: str | None = None
    grounding_metadata: _Grounding | None = None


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
    usage_metadata: dict[str, Any] | None = None
    model_version: Any = None
    prompt_feedback: _Feedback | None = None
    error: Any = None


_decode_chunk, _decode_chunks = decoder_of(_Chunk), decoder_of(list[_Chunk])


class GeminiReply(Reply):
    __slots__ = ("_counts", "_queries")

    def __init__(self) -> None:
        super().__init__()
        self._counts = _Usage()
        self._queries: set[tuple[str, str]] = set()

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
        if isinstance(chunk.model_version, str):
            self.served.model = chunk.model_version.removeprefix("models/")
        if chunk.usage_metadata:
            self._count(converted(chunk.usage_metadata, _Usage))
            self.served.note_usage(chunk.usage_metadata)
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
            if candidate.grounding_metadata:
                self._count_grounding(candidate.grounding_metadata)
            if candidate.finish_reason != "FINISH_REASON_UNSPECIFIED":
                self.finish_reason = candidate.finish_reason or self.finish_reason
        self.take_output(at, text, reasoning, call)
        finishes.check_finish(self.finish_reason, finishes.GEMINI)

    def _count_grounding(self, grounding: _Grounding) -> None:
        """Each distinct query is billed once, and a stream may repeat those that it has named."""
        queries = {("web", query) for query in grounding.web_search_queries or () if query}
        queries |= {("image", query) for query in grounding.image_search_queries or () if query}
        queries |= {("retrieval", "") for _ in grounding.retrieval_queries or ()}
        queries |= {("maps", "") for source in grounding.grounding_chunks or () if source.maps}
        for kind, _ in queries - self._queries:
            self.served.count_tool(_GROUNDING_UNITS[kind])
        self._queries |= queries

    def _count(self, latest: _Usage) -> None:
        """Thoughts are counted beside the output, and a tool's prompt beside the input."""
        pairs = zip(msgspec.structs.astuple(latest), msgspec.structs.astuple(self._counts), strict=True)
        self._counts = counts = _Usage(*(first_known(*pair) for pair in pairs))
        input = (counts.prompt_token_count or 0) + (counts.tool_use_prompt_token_count or 0)
        output = (counts.candidates_token_count or 0) + (counts.thoughts_token_count or 0)
        self.usage = Usage(input or None, output or None, counts.cached_content_token_count)
        self.usage.reasoning = counts.thoughts_token_count
        self.usage.unexplained = max(0, (counts.total_token_count or 0) - input - output) if input and output else 0
