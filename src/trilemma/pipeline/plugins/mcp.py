"""A tool on an MCP server, over stdio or HTTP. One session serves all requests, and is opened again if it ends."""

import asyncio
import contextlib
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from trilemma.errors import needs_extra
from trilemma.pipeline.hosts import StageError
from trilemma.pipeline.plugins.results import findings_in
from trilemma.pipeline.settings import Mcp, Service
from trilemma.pipeline.turn import Finding, Turn

with needs_extra("mcp", "An MCP plugin"):
    from mcp import Client, MCPError, StdioServerParameters
    from mcp.client.streamable_http import streamable_http_client
    from mcp.types import CONNECTION_CLOSED, TextContent

_FIRST_REST_S, _LONGEST_REST_S, _OPENS_S = 0.2, 10.0, 60.0
_PLACEHOLDER = re.compile(r"\{\{(question|tenant|user|groups)\}\}")
logging.getLogger("mcp").setLevel(logging.CRITICAL)  # its messages quote what was sent


class Tool:
    def __init__(self, name: str, own: Mcp, service: Service | None) -> None:
        self._name, self._own, self._service = name, own, service
        self._client: Client | None = None
        self._cause = ""
        self.has_tried, self._is_broken = asyncio.Event(), asyncio.Event()

    async def consult(self, turn: Turn) -> list[Finding]:
        await self.has_tried.wait()
        if (client := self._client) is None:
            raise StageError(f"its MCP server cannot be used: {self._cause}")
        try:
            result = await client.call_tool(self._own.tool, _filled(self._own.arguments, turn.described()))
        except Exception as error:
            if self._client is client and (
                not isinstance(error, MCPError) or error.code == CONNECTION_CLOSED or self._service
            ):
                self._is_broken.set()
            raise StageError(f"its MCP server gave no result ({type(error).__name__})") from None
        if result.is_error:
            raise StageError(f"its tool {self._own.tool} reported an error")
        texts = [own.text for own in result.content if isinstance(own, TextContent)]
        return findings_in(texts or result.structured_content, self._name)

    async def run(self) -> None:
        rest_s = _FIRST_REST_S
        while True:
            try:
                async with contextlib.AsyncExitStack() as stack:
                    async with asyncio.timeout(_OPENS_S):
                        client = await stack.enter_async_context(Client(await self._transport(stack)))
                    self._client, self._cause, rest_s = client, "its session ended", _FIRST_REST_S
                    self.has_tried.set()
                    await self._is_broken.wait()
                    self._client = None
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                self._cause = (isinstance(error, OSError) and error.strerror) or type(error).__name__
            self._client = None
            self._is_broken.clear()
            self.has_tried.set()
            await asyncio.sleep(rest_s)
            rest_s = min(2 * rest_s, _LONGEST_REST_S)

    async def _transport(self, stack: contextlib.AsyncExitStack) -> Any:
        if self._service is None:
            program, *arguments = self._own.command
            return StdioServerParameters(
                command=program, args=arguments, env=self._own.environment, cwd=self._own.folder
            )
        from trilemma.pipeline.services import client_of

        return streamable_http_client(
            self._service.url, http_client=await stack.enter_async_context(client_of(self._service))
        )


def _filled(value: Any, request: Mapping[str, Any]) -> Any:
    """A placeholder that stands alone keeps its value's type. What is filled in is never read again."""
    if isinstance(value, dict):
        return {name: _filled(own, request) for name, own in value.items()}
    if isinstance(value, list):
        return [_filled(own, request) for own in value]
    if not isinstance(value, str):
        return value
    if alone := _PLACEHOLDER.fullmatch(value):
        return request[alone[1]]
    return _PLACEHOLDER.sub(lambda found: own if isinstance(own := request[found[1]], str) else json.dumps(own), value)
