"""OpenAI's embeddings API."""

import re
from typing import Any

import msgspec

from trilemma.records.record import Failure
from trilemma.wire.ask import Ask, Fields
from trilemma.wire.documents import UNREADABLE, Count, ReplyError, error_text, excerpt, stream_error
from trilemma.wire.reply import Reply, converted


def fields_of(ask: Ask, stream: bool) -> Fields:
    return ask.fields | ({"input": ask.texts} if ask.messages else {})


class _Item(msgspec.Struct, gc=False):
    embedding: msgspec.Raw = msgspec.Raw()  # left as bytes: thousands of floats would hold up other reads


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: Count = None
    total_tokens: Count = None


class _Embeddings(msgspec.Struct, gc=False):
    data: list[_Item] | None = None
    usage: dict[str, Any] | None = None
    model: Any = None
    error: Any = None


_decode = msgspec.json.Decoder(_Embeddings, strict=False).decode


class EmbeddingsReply(Reply):
    __slots__ = ("_inputs",)

    def __init__(self, inputs: int | None = None) -> None:
        super().__init__()
        self._inputs, self.usage.output = inputs, 0

    def read_event(self, data: bytes, at: int) -> None:
        raise ReplyError(Failure.MALFORMED, f"a stream came in place of embeddings: {excerpt(data)}")

    def read_whole(self, data: bytes) -> None:
        try:
            reply = _decode(data)
        except UNREADABLE:
            reply = _Embeddings()
        if reply.error:
            raise stream_error(data)
        if reply.data is None:
            raise ReplyError(Failure.MALFORMED, f"the reply has no embeddings: {error_text(data)}")
        self.served.model = reply.model
        if reply.usage:
            counts = converted(reply.usage, _Usage)
            self.usage.input = counts.prompt_tokens or counts.total_tokens or None
            self.served.note_usage(reply.usage)
        self.characters = vectors = sum(map(_is_vector, reply.data))
        if vectors and vectors != (inputs := self._inputs or len(reply.data)):
            raise ReplyError(Failure.MALFORMED, f"the reply holds {vectors:,} embeddings for {inputs:,} inputs")


def _is_vector(item: _Item) -> bool:
    start = bytes(memoryview(item.embedding)[:64])
    return re.match(rb'"[^"]|\[\s*[-\d\[]', start) is not None
