"""A client of Valkey or Redis. It retries nothing: its callers have deadlines of their own."""

from typing import Any

import valkey.asyncio as valkey
from valkey.asyncio.retry import Retry
from valkey.backoff import NoBackoff


def client_of(url: str, password: str | None, ca: str | None) -> Any:
    tls: dict[str, Any] = (
        {"ssl_ca_certs": ca, "ssl_check_hostname": True} if url.startswith(("valkeys:", "rediss:")) else {}
    )
    # With a timeout of its own it writes through asyncio.wait_for, which can swallow a cancellation in Python 3.11.
    return valkey.Valkey.from_url(url, password=password, retry=Retry(NoBackoff(), 0), socket_timeout=None, **tls)
