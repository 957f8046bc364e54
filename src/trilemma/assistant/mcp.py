"""A plugin that calls a tool on an MCP server, over stdio or HTTP.

One session serves all requests, until it ends or hangs. The transports are Trilemma's own because they must limit the
size of each message, and the SDK's read a reply of any size.
"""

import asyncio
import contextlib
import json
import logging
import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Mapping
from typing import Any

from trilemma.assistant.plugins import MAX_REPLY_BYTES, build_http_client, parse_results
from trilemma.assistant.request import PipelineRequest, PluginResult, StageError
from trilemma.assistant.settings import MCP_PLACEHOLDERS, PluginSettings
from trilemma.errors import needs_extra, suggestion

with needs_extra("mcp", "An MCP plugin"):
    import anyio
    import httpx2
    from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
    from mcp import Client
    from mcp.client.stdio import get_default_environment
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared.message import SessionMessage
    from mcp.types import INTERNAL_ERROR, ErrorData, JSONRPCError, TextContent, jsonrpc_message_adapter

_MIN_RECONNECT_DELAY_S = 0.2
_MAX_RECONNECT_DELAY_S = 10.0
_CONNECT_TIMEOUT_S = 60.0
_HEALTH_CHECK_TIMEOUT_S = 10.0
_EXIT_TIMEOUT_S = 2.0
_MAX_TOOL_PAGES = 100
_MAX_TOOLS = 10_000
_MAX_SUGGESTED_TOOLS = 200
_PLACEHOLDER = re.compile(r"\{\{(" + "|".join(MCP_PLACEHOLDERS) + r")\}\}")

_REPLY_TOO_LARGE = f"its MCP server's reply passed the limit of {MAX_REPLY_BYTES // 10**6} MB"
_MAX_SKIPPED_BYTES = 100 * 10**6  # a longer line ends the session
_EDGE_BYTES = 200  # at each end of a skipped line, in which its id is looked for
_ID_AT_START = re.compile(rb'\s*\{\s*(?:"jsonrpc"\s*:\s*"2.0"\s*,\s*)?"id"\s*:\s*(\d{1,18})\s*,')
_ID_AT_END = re.compile(rb'"id"\s*:\s*(\d{1,18})\s*(?:,\s*"jsonrpc"\s*:\s*"2.0"\s*)?\}\s*$')

logging.getLogger("mcp").setLevel(logging.CRITICAL)  # its messages quote what was sent


class McpPlugin:
    """One tool on an MCP server, with a session that is opened again whenever it is lost."""

    def __init__(self, name: str, settings: PluginSettings) -> None:
        assert settings.tool is not None
        self._name = name
        self._settings = settings
        self._tool = settings.tool
        self._client: Client | None = None
        self._failure = ""
        self._has_tried_connecting = asyncio.Event()
        self._needs_health_check = asyncio.Event()

    async def fetch(self, request: PipelineRequest) -> list[PluginResult]:
        """Calls the tool, with the request's values in its arguments."""
        await self._has_tried_connecting.wait()
        client = self._client
        if client is None:
            raise StageError(f"its MCP server cannot be used: {self._failure}")
        values = request.describe(trusted=self._settings.is_trusted)
        arguments = _fill_placeholders(self._settings.arguments, values)
        try:
            result = await client.call_tool(self._tool, arguments)
        except asyncio.CancelledError:
            self._needs_health_check.set()
            raise
        except Exception as error:
            self._needs_health_check.set()
            if _REPLY_TOO_LARGE in str(error):
                raise StageError(_REPLY_TOO_LARGE) from None
            raise StageError(f"its MCP server gave no result ({type(error).__name__})") from None
        if result.is_error:
            raise StageError(f"its tool {self._tool} reported an error")
        texts = [part.text for part in result.content if isinstance(part, TextContent)]
        return parse_results(texts or result.structured_content, self._name)

    async def run(self) -> None:
        """Keeps a session open until it is cancelled, and reconnects with exponential backoff."""
        delay_s = _MIN_RECONNECT_DELAY_S
        while True:
            try:
                async with contextlib.AsyncExitStack() as stack:
                    async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                        client = await stack.enter_async_context(self._new_client())
                        await self._find_tool(client)
                    self._client = client
                    self._failure = "its session ended"
                    delay_s = _MIN_RECONNECT_DELAY_S
                    self._has_tried_connecting.set()
                    await self._watch_health(client)
            except Exception as error:
                self._failure = _describe_session_failure(error)
            self._client = None
            self._has_tried_connecting.set()
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, _MAX_RECONNECT_DELAY_S)

    async def _watch_health(self, client: Client) -> None:
        """Raises once a call has gone wrong and the server cannot even list its tools."""
        try:
            while True:
                self._needs_health_check.clear()
                await self._needs_health_check.wait()
                async with asyncio.timeout(_HEALTH_CHECK_TIMEOUT_S):
                    await self._find_tool(client)
        finally:
            self._client = None

    async def _find_tool(self, client: Client) -> None:
        """Raises StageError unless the server lists the tool."""
        names: list[str] = []
        cursor = None
        for _ in range(_MAX_TOOL_PAGES):
            page = await client.list_tools(cursor=cursor, cache_mode="refresh")
            names += [tool.name for tool in page.tools]
            if self._tool in names:
                return
            if len(names) > _MAX_TOOLS:
                raise StageError(f"it lists over {_MAX_TOOLS:,} tools, and {self._tool} is not among the first")
            cursor = page.next_cursor
            if not cursor:
                break
        raise StageError(f"it has no tool {self._tool}; {suggestion(self._tool, names[:_MAX_SUGGESTED_TOOLS])}")

    def _new_client(self) -> Client:
        """Builds a client that does not apply the server's output schema, which could hold the loop for any time."""
        connect = _connect_over_http if self._settings.url else _connect_over_stdio
        return Client(connect(self._settings), validate_tool_results=False)


def _describe_session_failure(error: Exception) -> str:
    """Returns a cause that is safe to log, since the SDK's messages may quote what was sent."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if _REPLY_TOO_LARGE in str(error):
        return _REPLY_TOO_LARGE
    if isinstance(error, StageError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return type(error).__name__


def _fill_placeholders(template: Any, values: Mapping[str, Any]) -> Any:
    """Fills in each `{{name}}`. One that stands alone keeps its value's type, and no value is scanned again."""
    if isinstance(template, dict):
        return {name: _fill_placeholders(item, values) for name, item in template.items()}
    if isinstance(template, list):
        return [_fill_placeholders(item, values) for item in template]
    if not isinstance(template, str):
        return template
    if whole := _PLACEHOLDER.fullmatch(template):
        return values[whole[1]]

    def as_text(placeholder: re.Match[str]) -> str:
        value = values[placeholder[1]]
        return value if isinstance(value, str) else json.dumps(value)

    return _PLACEHOLDER.sub(as_text, template)


# The HTTP transport


@contextlib.asynccontextmanager
async def _connect_over_http(settings: PluginSettings) -> AsyncIterator[Any]:
    async with build_http_client(settings) as client:
        client.event_hooks["response"].append(_limit_body)
        # The limit on a whole body bounds its events too.
        async with streamable_http_client(settings.request_url, http_client=client, max_sse_event_size=None) as streams:
            yield streams


class _McpBodyTooLargeError(httpx2.SSEError, httpx2.StreamError):
    """Fails one call and keeps the session: the SDK catches one base for events, and the other for plain JSON."""


class _SizeLimitedBody(httpx2.AsyncByteStream):
    """Yields a response's body, decompressed, until it passes the limit."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for part in self._response.aiter_bytes():
            size += len(part)
            if size > MAX_REPLY_BYTES:
                raise _McpBodyTooLargeError(_REPLY_TOO_LARGE)
            yield part

    async def aclose(self) -> None:
        """Closes the underlying response."""
        await self._response.aclose()


async def _limit_body(response: httpx2.Response) -> None:
    received = httpx2.Response(
        response.status_code, headers=response.headers, stream=response.stream, request=response.request
    )
    response.headers.pop("content-encoding", None)
    response.stream = _SizeLimitedBody(received)


# The stdio transport


@contextlib.asynccontextmanager
async def _connect_over_stdio(settings: PluginSettings) -> AsyncIterator[Any]:
    """Starts the server, and stops it and its children at the end."""
    process = await asyncio.create_subprocess_exec(
        *settings.command,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=sys.__stderr__,  # a child needs a real file
        env=get_default_environment() | settings.env,
        cwd=settings.working_folder,
        start_new_session=True,
        limit=MAX_REPLY_BYTES,
    )
    assert process.stdin is not None and process.stdout is not None
    to_session, incoming = anyio.create_memory_object_stream[SessionMessage](0)
    outgoing, from_session = anyio.create_memory_object_stream[SessionMessage](0)
    tasks = [
        asyncio.create_task(_read_messages(process.stdout, to_session)),
        asyncio.create_task(_write_messages(process.stdin, from_session)),
    ]
    try:
        with to_session, incoming, outgoing, from_session:
            yield incoming, outgoing
    finally:
        for task in tasks:
            task.cancel()
        await _stop(process)


async def _read_messages(stdout: asyncio.StreamReader, session: MemoryObjectSendStream[SessionMessage]) -> None:
    """Hands each line to the session. Closing its stream tells the session that the server is gone."""
    with session, contextlib.suppress(EOFError, StageError, anyio.BrokenResourceError, anyio.ClosedResourceError):
        while True:
            try:
                line = await stdout.readuntil(b"\n")
            except asyncio.LimitOverrunError:
                await session.send(await _skip_line(stdout))
                continue
            try:
                message = jsonrpc_message_adapter.validate_json(line.decode(errors="replace"), by_name=False)
            except ValueError:  # some servers log to their output
                await asyncio.sleep(0)  # or a flood of such lines would keep the loop
                continue
            await session.send(SessionMessage(message))


async def _skip_line(stdout: asyncio.StreamReader) -> SessionMessage:
    """Drops a line that is too long, and returns an error for the call that it answered.

    Raises StageError if the line does not show its call, since then only the session's end can fail it.
    """
    start = await stdout.readexactly(_EDGE_BYTES)
    end = b""
    size = 0
    while not end.endswith(b"\n") and size < _MAX_SKIPPED_BYTES:
        try:
            part = await stdout.readuntil(b"\n")
        except asyncio.LimitOverrunError as overrun:
            part = await stdout.readexactly(overrun.consumed)
        size += len(part)
        end = (end + part[-_EDGE_BYTES:])[-_EDGE_BYTES:]
    call_id = _ID_AT_START.match(start) or _ID_AT_END.search(end)
    if call_id is None or not end.endswith(b"\n"):
        raise StageError(_REPLY_TOO_LARGE)
    error = ErrorData(code=INTERNAL_ERROR, message=_REPLY_TOO_LARGE)
    return SessionMessage(JSONRPCError(jsonrpc="2.0", id=int(call_id[1]), error=error))


async def _write_messages(stdin: asyncio.StreamWriter, session: MemoryObjectReceiveStream[SessionMessage]) -> None:
    with session, contextlib.suppress(OSError, RuntimeError, ValueError, anyio.ClosedResourceError):
        async for sent in session:
            stdin.write(sent.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
            await stdin.drain()


async def _stop(process: asyncio.subprocess.Process) -> None:
    """Closes the server's input, as the protocol says, and then signals what is left of it."""
    assert process.stdin is not None
    process.stdin.close()
    try:
        if not await _wait_for_exit(process):
            _signal_group(process, signal.SIGTERM)
            await _wait_for_exit(process)
    finally:
        _signal_group(process, signal.SIGKILL)
    await _wait_for_exit(process)


async def _wait_for_exit(process: asyncio.subprocess.Process) -> bool:
    """Waits a moment for the server to end. Its last output is dropped, so that it cannot block on a full pipe."""
    assert process.stdout is not None
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_EXIT_TIMEOUT_S):
            await asyncio.sleep(0)  # for the cancelled reader to let go of the stream
            while await process.stdout.read(MAX_REPLY_BYTES):
                pass
            await process.wait()
            return True
    return False


def _signal_group(process: asyncio.subprocess.Process, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
