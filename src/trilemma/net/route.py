"""The way to a server: its address, looked up once, and any proxy and TLS on the way."""

import base64
import contextlib
import socket
from collections.abc import Mapping
from time import perf_counter
from typing import Any

import msgspec

from trilemma.errors import UnreachableError
from trilemma.net.url import Url
from trilemma.records.record import Failure

_PROBE_S = 3.0


class NetError(Exception):
    def __init__(self, kind: Failure, message: str) -> None:
        self.kind, self.message = kind, message


class Route(msgspec.Struct, frozen=True):
    """`address` is the proxy's where there is one."""

    url: Url
    family: int
    address: tuple[Any, ...]
    proxy: Url | None = None
    ca: str | None = None
    look_up_ms: float = 0.0

    @classmethod
    def find(cls, url: Url, proxy: Url | None = None, ca: str | None = None) -> "Route":
        peer, began = proxy or url, perf_counter()
        try:
            found = socket.getaddrinfo(peer.host, peer.port, type=socket.SOCK_STREAM)
        except OSError as error:
            what = "the proxy" if proxy else "the host"
            raise UnreachableError(f"cannot look up {what} {peer.host}: {error.strerror}; check its name") from None
        look_up_ms = round((perf_counter() - began) * 1000, 3)
        choices = list(dict.fromkeys((int(family), address) for family, _, _, _, address in found))
        # localhost is often both ::1 and 127.0.0.1, with the server on only one.
        reachable = (choice for choice in choices if len(choices) == 1 or _accepts(*choice))
        return cls(url, *next(reachable, min(choices, key=lambda choice: choice[0])), proxy, ca, look_up_ms)

    @property
    def tunnels(self) -> bool:
        return self.proxy is not None and self.url.secure

    def head(self, method: str, url: Url, headers: Mapping[str, str]) -> bytes:
        """A request's line and headers, without the blank line that ends them."""
        forwarded = self.proxy is not None and not self.tunnels
        fields = {"host": url.authority, **headers, **(self._proxy_headers() if forwarded else {})}
        return _head(f"{method} {url.origin * forwarded}{url.target}", fields)

    def tunnel_request(self) -> bytes:
        place = self.url.host_and_port
        return _head(f"CONNECT {place}", {"host": place, **self._proxy_headers()}) + b"\r\n"

    def _proxy_headers(self) -> dict[str, str]:
        return {"proxy-authorization": basic_login(self.proxy.login)} if self.proxy and self.proxy.login else {}


def basic_login(login: str) -> str:
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def _head(start: str, headers: Mapping[str, str]) -> bytes:
    return "".join([f"{start} HTTP/1.1\r\n", *(f"{name}: {value}\r\n" for name, value in headers.items())]).encode()


def _accepts(family: int, address: Any) -> bool:
    with contextlib.suppress(OSError), socket.socket(family) as probe:
        probe.settimeout(_PROBE_S)
        probe.connect(address)
        return True
    return False
