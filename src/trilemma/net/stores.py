"""A client of Valkey or Redis that finds the primary again after a failover.

All of one client's keys must be in one slot of a cluster. It has one connection, and serves one call at a time.
"""

import asyncio
import contextlib
import hashlib
import re
import ssl
from collections.abc import Sequence
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit

from valkey import exceptions
from valkey.asyncio import Connection

from trilemma.net.sockets import Dialer

ValkeyCommand = Sequence[str | bytes | int]
_NodeAddress = tuple[str, int]
STORE_ERRORS = (exceptions.ValkeyError, OSError)
_DEFAULT_PORT = 6379
_MAX_ATTEMPTS = 4
_MOVED = re.compile(r"MOVED \d+ (\S*):(\d+)")


class ValkeyClient:
    """Runs commands on the primary. A command may run twice, since it is retried on a new connection.

    A call raises one of STORE_ERRORS when it fails or outlasts `timeout_s`.
    """

    def __init__(self, url: str, password: str | None, ca: str | None, timeout_s: float) -> None:
        parts = urlsplit(url)
        self._url_node: _NodeAddress = (unquote(parts.hostname or ""), parts.port or _DEFAULT_PORT)
        self._username = unquote(parts.username) if parts.username else None
        self._password = password
        self._database = int(parts.path.strip("/") or 0)
        self._is_secure = parts.scheme in ("valkeys", "rediss")
        self._ca = ca
        self._timeout_s = timeout_s
        self._dialer = Dialer()
        self._node = self._url_node
        self._nodes = [self._url_node]  # with a cluster's other nodes, in the order in which they are tried
        self._connection: _DialedValkeyConnection | None = None

    async def execute(self, *commands: ValkeyCommand) -> list[Any]:
        """Sends the commands together, and returns their replies."""
        try:
            async with asyncio.timeout(self._timeout_s):
                for _ in range(_MAX_ATTEMPTS - 1):
                    was_connected = self._connection is not None
                    try:
                        return await self._send(commands)
                    except exceptions.ValkeyError as error:
                        if not await self._prepare_retry(error, was_connected=was_connected):
                            raise
                return await self._send(commands)
        except exceptions.NoScriptError:
            raise
        except STORE_ERRORS:
            await self._abandon_node()
            raise
        except asyncio.CancelledError:
            await self.close()
            raise

    async def run_script(self, script: str, keys: Sequence[str], argument: bytes) -> Any:
        """Runs a Lua script by its digest, and sends its text only if the server does not have it."""
        try:
            replies = await self.execute(("EVALSHA", _script_digest(script), len(keys), *keys, argument))
        except exceptions.NoScriptError:
            replies = await self.execute(("EVAL", script, len(keys), *keys, argument))
        return replies[0]

    async def close(self) -> None:
        """Drops the connection. The next call opens another."""
        connection = self._connection
        self._connection = None
        if connection:
            await connection.disconnect(nowait=True)

    async def _send(self, commands: Sequence[ValkeyCommand]) -> list[Any]:
        connection = self._connection or await self._connect()
        await connection.send_packed_command(connection.pack_commands(commands))
        return [await connection.read_response() for _ in commands]

    async def _connect(self) -> "_DialedValkeyConnection":
        host, port = self._node
        connection = _DialedValkeyConnection(
            dialer=self._dialer,
            timeout_s=self._timeout_s,
            tls=_tls_context(self._ca) if self._is_secure else None,
            host=host,
            port=port,
            db=self._database,
            username=self._username,
            password=self._password,
            # With a timeout of its own it writes through asyncio.wait_for, which can swallow a cancellation.
            socket_timeout=None,
        )
        self._connection = connection
        await connection.connect()  # type: ignore[no-untyped-call]
        await self._discover_nodes(connection)
        return connection

    async def _discover_nodes(self, connection: "_DialedValkeyConnection") -> None:
        """Notes a cluster's nodes, so that the client can go on when the one in the URL is gone."""
        await connection.send_command("CLUSTER", "SLOTS")
        with contextlib.suppress(exceptions.ResponseError):  # it is not a cluster
            nodes = [self._url_node]
            for _, _, *servers in await connection.read_response():
                for host, port, *_ in servers:
                    nodes.append(self._parse_node((host or b"").decode(errors="replace"), port))
            self._nodes = list(dict.fromkeys(nodes))

    async def _prepare_retry(self, error: Exception, *, was_connected: bool) -> bool:
        """Returns whether another connection may succeed at once, and if so drops this one."""
        if moved := _MOVED.match(str(error)):
            self._node = self._parse_node(moved[1], int(moved[2]))
            await self.close()
        elif isinstance(error, exceptions.ReadOnlyError) or "READONLY" in str(error):
            await self._abandon_node()
        elif isinstance(error, exceptions.ConnectionError) and was_connected:
            await self.close()
        else:
            return False
        return True

    async def _abandon_node(self) -> None:
        """Makes the next connection look the name up again, and prefer another address and another node."""
        if self._connection and self._connection.address:
            self._dialer.avoid(self._connection.address)
        next_index = self._nodes.index(self._node) + 1 if self._node in self._nodes else 0
        self._node = self._nodes[next_index % len(self._nodes)]
        await self.close()

    def _parse_node(self, host: str, port: int) -> _NodeAddress:
        """Reads a node's address as a cluster gives it, where no host means the node that answered."""
        if host in ("", "?"):
            return self._node[0], port
        return host.strip("[]"), port


class _DialedValkeyConnection(Connection):
    """Connects through a dialer, since the library would wait for each of a host's addresses in turn."""

    def __init__(self, dialer: Dialer, timeout_s: float, tls: ssl.SSLContext | None, **options: Any) -> None:
        super().__init__(**options)
        self._dialer = dialer
        self._timeout_s = timeout_s
        self._tls = tls
        self.address: tuple[Any, ...] | None = None

    async def _connect(self) -> None:
        sock = await self._dialer.connect(self.host, self.port, self._timeout_s)
        self.address = sock.getpeername()
        name = self.host if self._tls else None
        self._reader, self._writer = await asyncio.open_connection(sock=sock, ssl=self._tls, server_hostname=name)


@cache
def _tls_context(ca: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if ca:
        context.load_verify_locations(ca)
    return context


@cache
def _script_digest(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
