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
from trilemma.assistant.pipeline import Assistant
from trilemma.assistant.request import CallResult, CallUsage, ModelCallError, PipelineRequest, Principal, RequestTrace
from trilemma.gateway.startup import load_gateway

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
        from trilemma.assistant.execution import MODEL_POOL, RERANK_POOL

        is_working = MODEL_POOL.is_busy or RERANK_POOL.is_busy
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
        words = says.text.split(" ")
        streams = bool(call.fields.get("stream"))
        for number, word in enumerate(words):
            if number == says.fails_after:
                raise ModelCallError("it failed", None)
            if not number:
                outlet.open({}, streams=streams)
            if streams:
                outlet.write(delta(content=f" {word}" if number else word))
            await asyncio.sleep(says.gap_s)
        whole = {"choices": [{"index": 0, "message": {"content": says.text}, "finish_reason": says.finish}]}
        rest = delta(says.finish) + usage(7, len(words)) + DONE if streams else json.dumps(whole).encode()
        return CallResult(rest, CallUsage(call.model, 7, len(words)), says.degraded, says.first_s)

    @property
    def reply(self):
        return Answer(200, {}, b"".join(self.parts))

    @property
    def text(self):
        return self.reply.text if self.request.is_streaming else self.reply.json["choices"][0]["message"]["content"]

    @property
    def outcome(self):
        return self.request.trace.outcome

    @property
    def degraded(self):
        return self.request.trace.degraded


class Desk:
    def __init__(self, *parts, script=lambda call: "An answer."):
        text = "".join(parts if parts[0].startswith("[assistants.bot]") else (bot(), *parts))
        Path("desk.toml").write_text(pool("p", "http://127.0.0.1:1", models=MODELS) + text)
        self.assistant = Assistant(load_gateway(Path("desk.toml"), {}).setup.assistants["bot"])
        self.script = script
        self.calls = []
        self.cancelled = []

    async def send(self, asked="Why?", *, asker=Principal("a"), reliefs=(), **fields):  # noqa: B008
        loop = asyncio.get_running_loop()
        client = Client(self)
        fields = {"model": "bot", "messages": chat(asked) if isinstance(asked, str) else asked, "stream": True} | fields
        client.request = PipelineRequest("1", asker, fields, client, loop.time, RequestTrace(), frozenset(reliefs))
        client.began_s = loop.time()
        try:
            client.parts.append(await self.assistant.answer(client.request))
        except Exception as error:
            client.error = error
        client.took_s = loop.time() - client.began_s
        await asyncio.gather(*client.request.background, return_exceptions=True)
        return client

    def ask(self, *args, **more):
        return virtually(self.send(*args, **more))

    @property
    def models(self):
        return [call.model for call in self.calls]

    @property
    def prompt(self):
        return self.calls[-1].fields["messages"]
