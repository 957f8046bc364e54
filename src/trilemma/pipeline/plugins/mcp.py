"""A tool on an MCP server, over stdio or HTTP. One session serves all requests, until it ends or hangs."""

import asyncio
import contextlib
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from trilemma.errors import needs_extra, suggestion
from trilemma.pipeline.hosts import StageError
from trilemma.pipeline.plugins.results import findings_in
from trilemma.pipeline.settings import Mcp, Plugin
from trilemma.pipeline.turn import Finding, Turn

with needs_extra("mcp", "An MCP plugin"):
    from mcp import Client
    from mcp.types import TextContent

    from trilemma.pipeline.plugins.mcp_transports import TOO_LARGE, over_http, over_stdio

_FIRST_REST_S, _LONGEST_REST_S, _OPENS_S, _ANSWERS_S, _MOST_PAGES = 0.2, 10.0, 60.0, 10.0, 100
_MOST_TOOLS = 10_000
_MOST_SUGGESTED = 200
_PLACEHOLDER = re.compile(r"\{\{(question|tenant|user|groups)\}\}")
logging.getLogger("mcp").setLevel(logging.CRITICAL)  # its messages quote what was sent


class Tool:
    def __init__(self, plugin: Plugin, own: Mcp) -> None:
        self._plugin, self._own, self._service = plugin, own, plugin.service
        self._client: Client | None = None
        self._cause = ""
        self.has_tried, self._is_in_doubt = asyncio.Event(), asyncio.Event()

    async def consult(self, turn: Turn) -> list[Finding]:
        await self.has_tried.wait()
        if (client := self._client) is None:
            raise StageError(f"its MCP server cannot be used: {self._cause}")
        arguments = _filled(self._own.arguments, turn.described(trusted=self._plugin.is_trusted))
        try:
            result = await client.call_tool(self._own.tool, arguments)
        except asyncio.CancelledError:
            self._is_in_doubt.set()
            raise
        except Exception as error:
            self._is_in_doubt.set()
            if TOO_LARGE in str(error):
                raise StageError(TOO_LARGE) from None
            raise StageError(f"its MCP server gave no result ({type(error).__name__})") from None
        if result.is_error:
            raise StageError(f"its tool {self._own.tool} reported an error")
        texts = [own.text for own in result.content if isinstance(own, TextContent)]
        return findings_in(texts or result.structured_content, self._plugin.name)

    async def run(self) -> None:
        rest_s = _FIRST_REST_S
        while True:
            try:
                async with contextlib.AsyncExitStack() as stack:
                    async with asyncio.timeout(_OPENS_S):
                        client = await stack.enter_async_context(self._new_client())
                        await self._find_the_tool(client)
                    self._client, self._cause, rest_s = client, "its session ended", _FIRST_REST_S
                    self.has_tried.set()
                    await self._watch(client)
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                known = str(error) if isinstance(error, StageError) else isinstance(error, OSError) and error.strerror
                self._cause = known or type(error).__name__
                if TOO_LARGE in str(error):
                    self._cause = TOO_LARGE
            self._client = None
            self.has_tried.set()
            await asyncio.sleep(rest_s)
            rest_s = min(2 * rest_s, _LONGEST_REST_S)

    async def _watch(self, client: Client) -> None:
        """Raises once a call has gone wrong and the server cannot even list its tools."""
        try:
            while True:
                self._is_in_doubt.clear()
                await self._is_in_doubt.wait()
                async with asyncio.timeout(_ANSWERS_S):
                    await self._find_the_tool(client)
        finally:
            self._client = None

    async def _find_the_tool(self, client: Client) -> None:
        names: list[str] = []
        cursor = None
        for _ in range(_MOST_PAGES):
            page = await client.list_tools(cursor=cursor, cache_mode="refresh")
            names += [tool.name for tool in page.tools]
            if self._own.tool in names:
                return
            if len(names) > _MOST_TOOLS:
                raise StageError(f"it lists over {_MOST_TOOLS:,} tools, and {self._own.tool} is not among the first")
            if not (cursor := page.next_cursor):
                break
        raise StageError(f"it has no tool {self._own.tool}; {suggestion(self._own.tool, names[:_MOST_SUGGESTED])}")

    def _new_client(self) -> Client:
        """Builds a client that does not apply the server's output schema, which could hold the loop for any time."""
        transport = over_http(self._service) if self._service else over_stdio(self._own)
        return Client(transport, validate_tool_results=False)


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
