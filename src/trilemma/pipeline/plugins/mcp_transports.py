"""Connections to an MCP server that limit the size of each message. The SDK's own read a reply of any size."""

import asyncio
import contextlib
import os
import re
import signal
import sys
from collections.abc import AsyncIterator
from typing import Any

import anyio
import httpx2
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import INTERNAL_ERROR, ErrorData, JSONRPCError, jsonrpc_message_adapter

from trilemma.pipeline import settings
from trilemma.pipeline.hosts import StageError
from trilemma.pipeline.services import LARGEST_REPLY, client_of

TOO_LARGE = f"its MCP server's reply passed the limit of {LARGEST_REPLY // 10**6} MB"
_LONGEST_SKIPPED = 100 * 10**6  # a longer line ends the session
_EDGE = 200  # bytes at each end of a skipped line, in which its id is looked for
_ID_AT_START = re.compile(rb'\s*\{\s*(?:"jsonrpc"\s*:\s*"2.0"\s*,\s*)?"id"\s*:\s*(\d{1,18})\s*,')
_ID_AT_END = re.compile(rb'"id"\s*:\s*(\d{1,18})\s*(?:,\s*"jsonrpc"\s*:\s*"2.0"\s*)?\}\s*$')
_EXIT_S = 2.0


@contextlib.asynccontextmanager
async def over_http(service: settings.Service) -> AsyncIterator[Any]:
    async with client_of(service) as client:
        client.event_hooks["response"].append(_limit_body)
        # The limit on a whole body bounds its events too.
        async with streamable_http_client(service.url, http_client=client, max_sse_event_size=None) as streams:
            yield streams


class _BodyTooLargeError(httpx2.SSEError, httpx2.StreamError):
    """Fails one call and keeps the session: the SDK catches one base for events, and the other for plain JSON."""


class _LimitedBody(httpx2.AsyncByteStream):
    """Yields a response's body, decompressed, until it passes the limit."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for part in self._response.aiter_bytes():
            size += len(part)
            if size > LARGEST_REPLY:
                raise _BodyTooLargeError(TOO_LARGE)
            yield part

    async def aclose(self) -> None:
        await self._response.aclose()


async def _limit_body(response: httpx2.Response) -> None:
    received = httpx2.Response(
        response.status_code, headers=response.headers, stream=response.stream, request=response.request
    )
    response.headers.pop("content-encoding", None)
    response.stream = _LimitedBody(received)


@contextlib.asynccontextmanager
async def over_stdio(server: settings.Mcp) -> AsyncIterator[Any]:
    """Starts the server, and stops it and its children at the end."""
    process = await asyncio.create_subprocess_exec(
        *server.command,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=sys.__stderr__,  # a child needs a real file
        env=get_default_environment() | server.environment,
        cwd=server.folder,
        start_new_session=True,
        limit=LARGEST_REPLY,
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

    Raises StageError if the call cannot be told, since then only the session's end can fail it.
    """
    start = await stdout.readexactly(_EDGE)
    end = b""
    size = 0
    while not end.endswith(b"\n") and size < _LONGEST_SKIPPED:
        try:
            part = await stdout.readuntil(b"\n")
        except asyncio.LimitOverrunError as overrun:
            part = await stdout.readexactly(overrun.consumed)
        size += len(part)
        end = (end + part[-_EDGE:])[-_EDGE:]
    found = _ID_AT_START.match(start) or _ID_AT_END.search(end)
    if found is None or not end.endswith(b"\n"):
        raise StageError(TOO_LARGE)
    error = ErrorData(code=INTERNAL_ERROR, message=TOO_LARGE)
    return SessionMessage(JSONRPCError(jsonrpc="2.0", id=int(found[1]), error=error))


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
        if not await _exits(process):
            _signal_group(process, signal.SIGTERM)
            await _exits(process)
    finally:
        _signal_group(process, signal.SIGKILL)
    await _exits(process)


async def _exits(process: asyncio.subprocess.Process) -> bool:
    """Waits a moment for the server to end. Its last output is dropped, so that it cannot block on a full pipe."""
    assert process.stdout is not None
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_EXIT_S):
            await asyncio.sleep(0)  # for the cancelled reader to let go of the stream
            while await process.stdout.read(LARGEST_REPLY):
                pass
            await process.wait()
            return True
    return False


def _signal_group(process: asyncio.subprocess.Process, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
