"""The parts of an assistant that its operator supplies: plugins, which find material for the answer, and custom stages.

A plugin is a Python function or an HTTP service, which are here, an MCP tool (`mcp.py`) or a search of an index
(`search.py`).
"""

import asyncio
import inspect
import itertools
import json
import re
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from trilemma import __version__
from trilemma.assistant.execution import (
    PipelineStage,
    Redactor,
    UserThreads,
    record_span,
    run_concurrently,
    run_in_order,
)
from trilemma.assistant.request import (
    AssistantAnswer,
    BlockedError,
    PipelineRequest,
    PluginResult,
    StageError,
)
from trilemma.assistant.settings import AssistantSettings, CustomStageSettings, PluginSettings, ServiceSettings
from trilemma.errors import needs_extra
from trilemma.net.connection import build_tls_context
from trilemma.policy.overload import DegradationStep
from trilemma.quality.scoring import load_function
from trilemma.records.record import AssistantOutcome
from trilemma.text import replace_surrogates

if TYPE_CHECKING:
    import httpx2

_REDACTION_MARGIN_TOKENS = 250  # the rules must see the whole of a number that the token limit would cut in two

# What a custom stage may return on each path. Only a stage that runs for every request may block, and a cache hit cuts
# the routing and cache paths short.
_ALLOWED_CHANGES: dict[str, dict[str, type]] = {
    "routing": {"easy": bool, "plugins": list},
    "context": {"question": str, "block": bool},
    "cache": {"answer": str},
    "guardrail": {"block": bool},
}


class AssistantPlugin(Protocol):
    """A source of material for the answer."""

    async def fetch(self, request: PipelineRequest) -> list[PluginResult]:
        """Returns the results for one request."""

    async def run(self) -> None:
        """Does the plugin's background work while the assistant serves, and cleans up when it is cancelled."""


class PluginsStage:
    """Runs the plugins that routing selected, side by side, each with its own deadline."""

    def __init__(self, settings: AssistantSettings, plugins: dict[str, AssistantPlugin], redact: Redactor) -> None:
        self._settings_by_plugin = settings.plugins
        self._is_serial = settings.serial
        self._redact = redact
        self._plugins = plugins

    async def run(self, request: PipelineRequest) -> None:
        """Sets the request's `plugin_results`, in the order of the settings, and its `missing_plugins`."""
        names = [name for name in self._settings_by_plugin if name in request.selected_plugins]
        if DegradationStep.NO_TOOLS in request.degradation_steps:
            essential = [name for name in names if _is_essential(self._settings_by_plugin[name])]
            if essential != names:
                request.mark_degraded(DegradationStep.NO_TOOLS)
            names = essential
        if names:
            stages = [self._as_stage(name) for name in names]
            with record_span(request, "plugins"):
                if self._is_serial:
                    await run_in_order(stages, request)
                else:
                    await run_concurrently(stage.run(request) for stage in stages)
        results = request.plugin_results
        request.plugin_results = {name: results[name] for name in names if name in results}
        request.missing_plugins = sorted(request.selected_plugins - request.plugin_results.keys())

    def uncacheable_results(self, request: PipelineRequest) -> dict[str, list[PluginResult]]:
        """Returns the results of the selected plugins that may answer differently from one call to the next."""
        return {
            name: request.plugin_results.get(name, [])
            for name, settings in self._settings_by_plugin.items()
            if name in request.selected_plugins and not settings.is_cacheable
        }

    def _as_stage(self, name: str) -> PipelineStage:
        settings = self._settings_by_plugin[name]
        return PipelineStage(name, partial(self._run_plugin, name), settings.deadline_s, settings.on_failure)

    async def _run_plugin(self, name: str, request: PipelineRequest) -> None:
        settings = self._settings_by_plugin[name]
        if request.is_sensitive and not settings.is_trusted:
            raise StageError("the request is sensitive, and this plugin is not trusted")
        results = await self._plugins[name].fetch(request)
        results = truncate_results(results, settings.max_tokens + _REDACTION_MARGIN_TOKENS)
        redacted = await self._redact_results(request, results)  # which also marks the request, so it always runs
        request.plugin_results[name] = truncate_results(redacted if settings.redact else results, settings.max_tokens)

    async def _redact_results(self, request: PipelineRequest, results: list[PluginResult]) -> list[PluginResult]:
        texts = []
        for result in results:
            texts += [result.text, result.title, result.url or "", result.source or ""]
        redacted_texts = iter(await self._redact(request, texts))
        redacted = []
        for result in results:
            text, title, url, source = itertools.islice(redacted_texts, 4)
            intact_url = url if url == result.url else None  # an address with something redacted leads nowhere
            redacted.append(PluginResult(result.plugin, text, title, intact_url, source or None))
        return redacted


def _is_essential(settings: PluginSettings) -> bool:
    """Returns whether a plugin runs even under the ladder's step `no-tools`."""
    return bool(settings.index) or settings.on_failure == "fail"


class CallablePlugin:
    """A Python function or an HTTP service. Both get the same description of the request."""

    def __init__(self, name: str, settings: PluginSettings) -> None:
        self._name = name
        self._is_trusted = settings.is_trusted
        self._service = HttpService(settings) if settings.url else None
        if self._service:
            self._call = self._service.post
        else:
            self._call = UserFunction(settings.function or "", f"plugins.{name}.function").call

    async def fetch(self, request: PipelineRequest) -> list[PluginResult]:
        """Calls the function or the service."""
        return parse_results(await self._call(request.describe(trusted=self._is_trusted)), self._name)

    async def run(self) -> None:
        """Keeps a service's connections, until it is cancelled."""
        if self._service:
            await self._service.stay_open()


class CustomStage:
    """A stage of the user's: a function that gets the request, and returns None or what should change."""

    def __init__(
        self, name: str, settings: CustomStageSettings, plugin_names: Collection[str], redact: Redactor
    ) -> None:
        assert settings.path is not None
        self._name = name
        self._allowed_changes = _ALLOWED_CHANGES[settings.path]
        self._plugin_names = plugin_names
        self._redact = redact
        self._function = UserFunction(settings.function, f"stages.{name}.function")

    async def run(self, request: PipelineRequest) -> None:
        """Calls the function, and applies its changes to the request."""
        changes = await self._function.call(request.describe())
        if changes is None:
            return
        self._validate(changes)
        if changes.get("block"):
            raise BlockedError(self._name)
        if changes.get("question"):
            (request.rewritten_question,) = await self._redact(request, [changes["question"]])
        if changes.get("answer"):
            text = replace_surrogates(changes["answer"])
            request.cache_hit = AssistantAnswer(content=text, finish_reason="stop", model=self._name)
            request.trace.outcome = AssistantOutcome.CACHED
        request.is_easy = changes.get("easy", request.is_easy)
        request.selected_plugins = set(changes.get("plugins", request.selected_plugins))

    def _validate(self, changes: Any) -> None:
        """Fails the stage on any other result, since a guardrail that returns False or a misspelt key must not pass."""
        allowed = self._allowed_changes
        is_valid = isinstance(changes, dict) and all(
            isinstance(value, allowed.get(key, ())) for key, value in changes.items()
        )
        if not is_valid:
            keys = ", ".join(f"{name} ({kind.__name__})" for name, kind in allowed.items())
            raise StageError(f"it must return None, or a dict with any of {keys}")
        if any(name not in self._plugin_names for name in changes.get("plugins", ())):
            raise StageError("it picked a plugin that this assistant does not have")


class UserFunction:
    """A function of the user's. A plain one runs on a thread, and an async one on the event loop."""

    def __init__(self, name: str, place: str) -> None:
        self._function = load_function(name, place, takes=1)
        self._threads = UserThreads()

    async def call(self, document: Any) -> Any:
        """Calls the function with its own copy of a JSON document."""
        document = msgspec.json.decode(msgspec.json.encode(document))  # which takes a fraction of a deep copy's time
        try:
            if inspect.iscoroutinefunction(self._function):
                return await self._function(document)
            result = await self._threads.run(self._function, document)
            return await result if inspect.isawaitable(result) else result
        except SystemExit:
            raise StageError("it raised SystemExit") from None


# Results

MAX_RESULTS = 20
_MAX_TITLE_LENGTH = 200
_BYTES_PER_TOKEN = 4
_BROWSABLE_URL = re.compile(r"https?://[^\s<>\"\x00-\x1f\x7f-\x9f]{1,2000}")


def parse_results(reply: Any, plugin: str) -> list[PluginResult]:
    """Turns what a plugin returned into results.

    That is a text, an object with `text`, a list of those, or an object with such a list as `results`. Anything else
    becomes one result that holds its JSON.
    """
    items = reply
    if isinstance(reply, dict) and isinstance(reply.get("results"), list):
        items = reply["results"]
    if not isinstance(items, list):
        items = [items]
    rows = [item if isinstance(item, dict) else {"text": item} for item in items]
    if not all("text" in row and isinstance(row["text"], str | None) for row in rows):
        rows = [{"text": _to_json(reply)}]
    results = []
    for row in rows:
        if text := _row_text(row):
            results.append(PluginResult(plugin, text, str(row.get("title") or plugin), row.get("url")))
    return results


def truncate_results(results: list[PluginResult], max_tokens: int) -> list[PluginResult]:
    """Returns the first results, cut to the plugin's share of the prompt, with only URLs that a browser may open."""
    kept = []
    bytes_left = max_tokens * _BYTES_PER_TOKEN
    for result in results[:MAX_RESULTS]:
        if bytes_left <= 0:
            break
        data = result.text[:bytes_left].encode(errors="replace")
        text = data[:bytes_left].decode(errors="ignore")
        if len(result.text) > bytes_left or len(data) > bytes_left:
            text += " [cut]"
        url = None
        if isinstance(result.url, str) and _BROWSABLE_URL.fullmatch(result.url):
            url = replace_surrogates(result.url)
        kept.append(result._replace(text=text, title=replace_surrogates(result.title[:_MAX_TITLE_LENGTH]), url=url))
        bytes_left -= len(data)
    return kept


def _row_text(row: dict[str, Any]) -> str:
    """Returns a row's text, followed by its other fields as JSON."""
    extra = {name: value for name, value in row.items() if name not in ("text", "title", "url")}
    return "\n".join(filter(None, [row["text"], _to_json(extra) if extra else None]))


def _to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError, RecursionError):
        raise StageError("what it returned cannot be written as JSON") from None


# HTTP services

MAX_REPLY_BYTES = 10**6
_MAX_CONNECTIONS = 256
_KEEP_ALIVE_S = 4


class HttpService:
    """An HTTP service that the operator named, for a plugin or a guardrail."""

    def __init__(self, settings: ServiceSettings) -> None:
        self._url = settings.request_url
        self._client = build_http_client(settings)

    async def post(self, document: Any) -> Any:
        """Posts a JSON document, and returns the reply as JSON, or else as text."""
        import httpx2

        content = msgspec.json.encode(document)
        headers = {"content-type": "application/json"}
        body = bytearray()
        try:
            async with self._client.stream("POST", self._url, content=content, headers=headers) as reply:
                if not reply.is_success:
                    raise StageError(f"its service answered with HTTP {reply.status_code}")
                async for part in reply.aiter_bytes():
                    body += part
                    if len(body) > MAX_REPLY_BYTES:
                        raise StageError(f"its service's reply passed the limit of {MAX_REPLY_BYTES // 10**6} MB")
        except httpx2.HTTPError as error:
            raise StageError(f"its service cannot be reached ({type(error).__name__})") from None
        if "json" not in reply.headers.get("content-type", "") or not body:
            return body.decode(errors="replace")
        try:
            return msgspec.json.decode(body)
        except (ValueError, RecursionError):
            raise StageError("its service's reply is not valid JSON") from None

    async def stay_open(self) -> None:
        """Waits until it is cancelled, and then closes the connections."""
        try:
            await asyncio.Event().wait()
        finally:
            await self._client.aclose()


def build_http_client(settings: ServiceSettings) -> "httpx2.AsyncClient":
    """Builds a client that follows no redirect and keeps no cookie. The stage's deadline is its only timeout."""
    with needs_extra("pipeline", "A call to a service"):
        import httpx2

    client = httpx2.AsyncClient(
        headers={"user-agent": f"trilemma/{__version__}", "accept-encoding": "identity"} | settings.request_headers,
        verify=build_tls_context(settings.ca),
        proxy=settings.proxy_url,
        trust_env=False,
        timeout=None,
        limits=httpx2.Limits(max_connections=_MAX_CONNECTIONS, keepalive_expiry=_KEEP_ALIVE_S),
    )
    client.cookies.jar.set_cookie = lambda cookie: None  # type: ignore[method-assign]
    return client
