"""Runs an assistant without a gateway, on a virtual clock and with models that a test scripts."""

import asyncio
import json
import selectors
import sys
from dataclasses import dataclass, field
from itertools import count, cycle
from pathlib import Path
from types import ModuleType

from tests.gateways import HttpResponse, pool, section
from tests.servers import DONE, delta, usage
from trilemma.assistant.execution import MODEL_POOL, RERANK_POOL
from trilemma.assistant.pipeline import Assistant
from trilemma.assistant.request import CallResult, CallUsage, ModelCallError, PipelineRequest, Principal, RequestTrace
from trilemma.gateway.startup import load_gateway

MODELS = ["large", "small", "private", "helper"]
_DEFAULT_PRINCIPAL = Principal("a")
_hooks = ModuleType("hooks")
sys.modules["hooks"] = _hooks
_hook_numbers = count()


def register_hook(function):
    """Makes a function importable, and returns the name by which a setting refers to it."""
    name = f"f{next(_hook_numbers)}"
    setattr(_hooks, name, function)
    return f"hooks:{name}"


def sleeping_hook(seconds, result=None, log=None, name=None):
    """Registers a function that sleeps, adds `name` to `log`, and then returns `result` or raises it."""

    async def hook(request):
        await asyncio.sleep(seconds)
        if log is not None:
            log.append(name)
        if isinstance(result, Exception):
            raise result
        return result

    return register_hook(hook)


def bot(**settings):
    """Returns the TOML of an assistant that is called "bot"."""
    return section("assistants.bot", **{"model": "large"} | settings)


def bot_section(name, /, **settings):
    """Returns the TOML of one of that assistant's tables."""
    return section(f"assistants.bot.{name}", **settings)


def chat(*texts):
    """Returns messages that are the user's and the assistant's in turn."""
    return [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), texts)]


class _JumpingSelector(selectors.DefaultSelector):
    """Moves the clock on where the loop would sleep. The clock stands still while a thread is at work."""

    now_s = 0.0

    def select(self, timeout=None):
        is_working = MODEL_POOL.is_busy or RERANK_POOL.is_busy
        events = super().select(0 if timeout == 0 else 0.001)
        if not events and timeout and not is_working:
            self.now_s += timeout
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop on a virtual clock."""

    def __init__(self):
        super().__init__(_JumpingSelector())

    def time(self):
        return self._selector.now_s


def run_in_virtual_time(coroutine):
    """Runs a coroutine on a loop that never sleeps, and returns its result."""
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(coroutine)


@dataclass
class ScriptedReply:
    """What a model writes, how fast, and how it ends."""

    text: str = "An answer."
    first_s: float = 0.0
    gap_s: float = 0.0
    finish: str = "stop"
    degraded: tuple = ()
    fails_after: int | None = None  # words


@dataclass
class RecordingClient:
    """Plays the gateway and the client for one request, and keeps what the assistant wrote."""

    rig: "AssistantRig"
    began_s: float
    request: PipelineRequest | None = None
    took_s: float | None = None
    first_s: float | None = None
    parts: list = field(default_factory=list)
    error: Exception | None = None

    def open(self, headers, *, streams):
        self.first_s = asyncio.get_running_loop().time() - self.began_s

    async def write(self, events):
        self.parts.append(events)

    async def call(self, call, outlet):
        self.rig.calls.append(call)
        reply = self.rig.script(call)
        if isinstance(reply, str):
            reply = ScriptedReply(reply)
        try:
            return await self._generate(call, reply, outlet)
        except asyncio.CancelledError:
            self.rig.cancelled.append(call)
            raise

    async def _generate(self, call, reply, outlet):
        await asyncio.sleep(reply.first_s)
        words = reply.text.split(" ")
        streams = bool(call.fields.get("stream"))
        for number, word in enumerate(words):
            if number == reply.fails_after:
                raise ModelCallError("it failed", None)
            if not number:
                outlet.open({}, streams=streams)
            if streams:
                outlet.write(delta(content=f" {word}" if number else word))
            await asyncio.sleep(reply.gap_s)
        if streams:
            last_bytes = delta(reply.finish) + usage(7, len(words)) + DONE
        else:
            choice = {"index": 0, "message": {"content": reply.text}, "finish_reason": reply.finish}
            last_bytes = json.dumps({"choices": [choice]}).encode()
        return CallResult(last_bytes, CallUsage(call.model, 7, len(words)), reply.degraded, reply.first_s)

    @property
    def reply(self):
        return HttpResponse(200, {}, b"".join(self.parts))

    @property
    def text(self):
        return self.reply.text if self.request.is_streaming else self.reply.json["choices"][0]["message"]["content"]

    @property
    def outcome(self):
        return self.request.trace.outcome

    @property
    def degraded(self):
        return self.request.trace.degraded


class AssistantRig:
    """An assistant with these settings. `script` takes each call to a model, and returns a text or a ScriptedReply."""

    def __init__(self, *parts, script=lambda call: "An answer."):
        if not parts[0].startswith("[assistants.bot]"):
            parts = (bot(), *parts)
        file = Path("assistant.toml")
        file.write_text(pool("p", "http://127.0.0.1:1", models=MODELS) + "".join(parts))
        self.assistant = Assistant(load_gateway(file, {}).setup.assistants["bot"])
        self.script = script
        self.calls = []
        self.cancelled = []

    async def send(self, question="Why?", *, principal=_DEFAULT_PRINCIPAL, degradations=(), **fields):
        """Has the assistant answer a question or a list of messages, and returns the client that got the answer."""
        loop = asyncio.get_running_loop()
        client = RecordingClient(self, began_s=loop.time())
        messages = chat(question) if isinstance(question, str) else question
        fields = {"model": "bot", "messages": messages, "stream": True} | fields
        client.request = PipelineRequest(
            "1", principal, fields, client, loop.time, RequestTrace(), frozenset(degradations)
        )
        try:
            client.parts.append(await self.assistant.answer(client.request))
        except Exception as error:
            client.error = error
        client.took_s = loop.time() - client.began_s
        await asyncio.gather(*client.request.background, return_exceptions=True)
        return client

    def ask(self, *args, **options):
        """Runs `send` to its end."""
        return run_in_virtual_time(self.send(*args, **options))

    @property
    def models(self):
        """The model of each call so far."""
        return [call.model for call in self.calls]

    @property
    def prompt(self):
        """The messages of the last call."""
        return self.calls[-1].fields["messages"]
