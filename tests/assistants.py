"""An assistant without a gateway: on a virtual clock, with models that a test scripts."""

import asyncio
import json
import selectors
import sys
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from types import ModuleType

from tests.gateways import Answer, pool, section
from tests.servers import DONE, delta, usage
from trilemma.jobs.serving.config import load
from trilemma.pipeline.assistant import Assistant
from trilemma.pipeline.hosts import CallError, Ending, Use
from trilemma.pipeline.story import Story
from trilemma.pipeline.turn import Asker, Turn

MODELS = ["large", "small", "private", "helper"]
hooks = sys.modules["hooks"] = ModuleType("hooks")
_numbers = count()


def function(work):
    """Its name, for a setting."""
    setattr(hooks, name := f"f{next(_numbers)}", work)
    return f"hooks:{name}"


def waiting(seconds, result=None, log=None, name=None):
    async def work(request):
        await asyncio.sleep(seconds)
        if log is not None:
            log.append(name)
        if isinstance(result, Exception):
            raise result
        return result

    return function(work)


def bot(**settings):
    return section("assistants.bot", **{"model": "large"} | settings)


def part(name, /, **settings):
    return section(f"assistants.bot.{name}", **settings)


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


class _Jumping(selectors.DefaultSelector):
    """Where the loop would sleep, time jumps. It stands still while a thread is at work."""

    now = 0.0

    def select(self, timeout=None):
        from trilemma.pipeline.threads import QUICK, SLOW

        is_working = bool(QUICK._open or SLOW._open)
        if not (events := super().select(0 if timeout == 0 else 0.001)) and timeout and not is_working:
            self.now += timeout
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_Jumping())

    def time(self):
        return self._selector.now


def virtually(work):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(work)


@dataclass
class Says:
    text: str = "An answer."
    first_s: float = 0.0
    gap_s: float = 0.0
    finish: str = "stop"
    degraded: tuple = ()
    fails_after: int | None = None  # words


@dataclass
class Client:
    """The host of one request."""

    desk: "Desk"
    first_s: float | None = None
    parts: list = field(default_factory=list)
    error: Exception | None = None

    def open(self, headers, *, streams):
        self.first_s = asyncio.get_running_loop().time() - self.began_s

    async def write(self, events):
        self.parts.append(events)

    async def call(self, call, outlet):
        self.desk.calls.append(call)
        says = self.desk.script(call)
        try:
            return await self._speak(call, Says(says) if isinstance(says, str) else says, outlet)
        except asyncio.CancelledError:
            self.desk.cancelled.append(call)
            raise

    async def _speak(self, call, says, outlet):
        await asyncio.sleep(says.first_s)
        words, streams = says.text.split(" "), bool(call.fields.get("stream"))
        for number, word in enumerate(words):
            if number == says.fails_after:
                raise CallError("it failed", None)
            if not number:
                outlet.open({}, streams=streams)
            if streams:
                outlet.write(delta(content=" " * bool(number) + word))
            await asyncio.sleep(says.gap_s)
        whole = {"choices": [{"index": 0, "message": {"content": says.text}, "finish_reason": says.finish}]}
        rest = delta(says.finish) + usage(7, len(words)) + DONE if streams else json.dumps(whole).encode()
        return Ending(rest, Use(call.model, 7, len(words)), says.degraded, says.first_s)

    @property
    def reply(self):
        return Answer(200, {}, b"".join(self.parts))

    @property
    def text(self):
        return self.reply.text if self.turn.streams else self.reply.json["choices"][0]["message"]["content"]

    @property
    def outcome(self):
        return self.turn.story.outcome

    @property
    def degraded(self):
        return self.turn.story.degraded


class Desk:
    def __init__(self, *parts, script=lambda call: "An answer."):
        text = "".join(parts if parts[0].startswith("[assistants.bot]") else (bot(), *parts))
        Path("desk.toml").write_text(pool("p", "http://127.0.0.1:1", models=MODELS) + text)
        self.assistant = Assistant(load(Path("desk.toml"), {}).setup.assistants["bot"])
        self.script, self.calls, self.cancelled = script, [], []

    async def send(self, asked="Why?", *, asker=Asker("a"), reliefs=(), **fields):  # noqa: B008
        loop, client = asyncio.get_running_loop(), Client(self)
        fields = {"model": "bot", "messages": chat(asked) if isinstance(asked, str) else asked, "stream": True} | fields
        client.turn, client.began_s = (
            Turn("1", asker, fields, client, loop.time, Story(), frozenset(reliefs)),
            loop.time(),
        )
        try:
            client.parts.append(await self.assistant.answer(client.turn))
        except Exception as error:
            client.error = error
        client.took_s = loop.time() - client.began_s
        await asyncio.gather(*client.turn.background, return_exceptions=True)
        return client

    def ask(self, *args, **more):
        return virtually(self.send(*args, **more))

    @property
    def models(self):
        return [call.model for call in self.calls]

    @property
    def prompt(self):
        return self.calls[-1].fields["messages"]
