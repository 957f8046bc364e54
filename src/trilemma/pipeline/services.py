"""An HTTP service that the operator named: a plugin's, or a guardrail's."""

import asyncio
import ssl
from typing import Any

import msgspec

from trilemma.errors import needs_extra
from trilemma.net.tls import client_context
from trilemma.pipeline import settings
from trilemma.pipeline.hosts import StageError
from trilemma.version import __version__

with needs_extra("pipeline", "A call to a service"):
    import httpx2

LARGEST_REPLY = 10**6


def client_of(own: settings.Service) -> httpx2.AsyncClient:
    """It follows no redirect and keeps no cookie, and the stage's deadline is its only one."""
    headers = {"user-agent": f"trilemma/{__version__}", "accept-encoding": "identity"} | own.headers
    tls: ssl.SSLContext = client_context(own.ca)
    limits = httpx2.Limits(max_connections=256, keepalive_expiry=4)
    client = httpx2.AsyncClient(
        headers=headers, verify=tls, proxy=own.proxy, trust_env=False, timeout=None, limits=limits
    )
    client.cookies.jar.set_cookie = lambda cookie: None  # type: ignore[method-assign]
    return client


class Service:
    def __init__(self, own: settings.Service) -> None:
        self._url, self._client = own.url, client_of(own)

    async def post(self, document: Any) -> Any:
        """Its reply as JSON, or else as text."""
        body, headers = bytearray(), {"content-type": "application/json"}
        try:
            async with self._client.stream(
                "POST", self._url, content=msgspec.json.encode(document), headers=headers
            ) as reply:
                if not reply.is_success:
                    raise StageError(f"its service answered with HTTP {reply.status_code}")
                async for part in reply.aiter_bytes():
                    if len(body := body + part) > LARGEST_REPLY:
                        raise StageError(f"its service's reply passed the limit of {LARGEST_REPLY // 10**6} MB")
        except httpx2.HTTPError as error:
            raise StageError(f"its service cannot be reached ({type(error).__name__})") from None
        if "json" not in reply.headers.get("content-type", "") or not body:
            return body.decode(errors="replace")
        try:
            return msgspec.json.decode(body)
        except (ValueError, RecursionError):
            raise StageError("its service's reply is not valid JSON") from None

    async def stay_open(self) -> None:
        """Until it is cancelled."""
        try:
            await asyncio.Event().wait()
        finally:
            await self._client.aclose()
