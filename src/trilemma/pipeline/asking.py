"""A stage's own short question to a model."""

from collections.abc import Mapping

from trilemma.pipeline.cache.answers import Transcript
from trilemma.pipeline.hosts import ModelCall, StageError
from trilemma.pipeline.turn import Turn
from trilemma.wire.ask import Fields


class Held:
    """An outlet that keeps a reply back."""

    def __init__(self) -> None:
        self.headers: Mapping[str, str] = {}
        self.streams, self.parts = False, list[bytes]()

    def open(self, headers: Mapping[str, str], *, streams: bool) -> None:
        self.headers, self.streams = headers, streams

    def write(self, events: bytes) -> None:
        self.parts.append(events)

    def transcript(self, rest: bytes) -> Transcript:
        transcript = Transcript(streams=self.streams)
        transcript.read(b"".join([*self.parts, rest]))
        return transcript


def may_see(turn: Turn, model: str, sensitive_model: str | None) -> bool:
    return not turn.is_sensitive or model == sensitive_model


async def ask(turn: Turn, model: str, purpose: str, messages: list[Fields], most: int, **more: object) -> str:
    """The caller has checked `may_see`. An answer that was cut at its limit is none."""
    fields, held = {"messages": messages, "max_tokens": most, "temperature": 0} | more, Held()
    ending = await turn.host.call(ModelCall(model, fields, purpose, is_pinned=turn.is_sensitive), held)
    answer = held.transcript(ending.rest).answer()
    if answer.finish_reason == "length" or not (text := answer.content.rpartition("</think>")[2].strip()):
        raise StageError(f"{model} gave no whole answer within {most} tokens")
    return text
