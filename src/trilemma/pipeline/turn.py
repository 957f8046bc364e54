"""One request on its way through an assistant: who asks what, and what the stages have found so far."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from trilemma.pipeline.cache.answers import Answer
from trilemma.pipeline.hosts import Host
from trilemma.pipeline.story import Story
from trilemma.policy.ladder import Relief
from trilemma.wire.ask import Fields, parts_of

if TYPE_CHECKING:
    from trilemma.pipeline.cache.keys import Keys

REPLY_ROLES = ("assistant", "tool", "function")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
MEDIA_PARTS = ("image_url", "input_audio", "audio_url", "video_url", "file")  # each in the field of its own name


class Asker(NamedTuple):
    """`where` narrows retrieval by metadata."""

    tenant: str
    groups: frozenset[str] = frozenset()
    where: Mapping[str, tuple[str, ...]] = {}
    goes_first: bool = False


class Finding(NamedTuple):
    """One passage or result that the answer may draw on."""

    plugin: str
    text: str
    title: str
    url: str | None = None
    source: str | None = None


@dataclass(eq=False)
class Turn:
    """`fields` is the request as the rules left it. `messages` is the part of its messages that the model will see."""

    id: str
    asker: Asker
    fields: Fields
    host: Host
    clock: Callable[[], float]
    story: Story
    reliefs: frozenset[Relief] = frozenset()
    waited_s: float = 0.0  # from its arrival until the assistant got it
    may_reuse: bool = True
    may_store: bool = True
    messages: list[Fields] = field(default_factory=list)
    standalone: str | None = None
    is_sensitive: bool = False
    is_easy: bool = False
    plugins: set[str] = field(default_factory=set)
    findings: dict[str, list[Finding]] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)  # plugins that were picked and gave nothing
    tokens_spared: int = 0  # by reranking, which may pick shorter passages or longer ones
    user: object = None  # as the client named it, since redacted ones would all be alike
    keys: "Keys | None" = None
    hit: Answer | None = None
    edition: str = ""  # of the indexes, when it arrived
    vectors: dict[tuple[str, str], "asyncio.Future[Any]"] = field(default_factory=dict)
    background: set["asyncio.Task[None]"] = field(default_factory=set)

    @property
    def question(self) -> str:
        return text_in(self.messages[place]) if (place := last_question(self.messages)) is not None else ""

    @property
    def query(self) -> str:
        """What plugins are asked."""
        return self.standalone or self.question

    @property
    def found(self) -> list[Finding]:
        return [own for findings in self.findings.values() for own in findings]

    @property
    def streams(self) -> bool:
        return bool(self.fields.get("stream"))

    @property
    def wants_usage(self) -> bool:
        return bool((self.fields.get("stream_options") or {}).get("include_usage"))

    def degrade(self, step: str) -> None:
        if step not in self.story.degraded:
            self.story.degraded.append(step)

    def go_on(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Work that may outlast the client. The host counts it to this request."""
        self.background.add(task := asyncio.create_task(work))
        task.add_done_callback(self.background.discard)
        return task

    def described(self, *, trusted: bool = True) -> dict[str, Any]:
        """As users' functions and services get it."""
        return {
            "question": self.query,
            "messages": self.messages,
            "tenant": self.asker.tenant or None,
            "groups": sorted(self.asker.groups),
            "filter": {name: list(values) for name, values in self.asker.where.items()},
            "user": self.user if trusted else self.fields.get("user"),
            "sensitive": self.is_sensitive,
        }


def last_question(messages: list[Fields]) -> int | None:
    return next((at for at in range(len(messages) - 1, -1, -1) if messages[at]["role"] == "user"), None)


def text_in(message: Fields) -> str:
    """Whatever type a part says that it has, since chat templates differ in that."""
    return "\n".join(filter(None, (own.get("text") or own.get("refusal") for own in parts_of(message))))
