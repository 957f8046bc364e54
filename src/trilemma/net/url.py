"""URLs as users type them, and the proxy that the environment names for one."""

import contextlib
import ipaddress
import re
from collections.abc import Mapping
from urllib.parse import quote, unquote, urlsplit

import msgspec

from trilemma.errors import InputError
from trilemma.text import HIDDEN

_SAFE = "/%:@!$&'()*+,;=?~"
_OPEN_QUERIES = ("api-version=", "alt=")


class Url(msgspec.Struct, frozen=True):
    secure: bool
    host: str
    port: int
    path: str = ""
    query: str = ""
    login: str | None = None  # user:password
    is_socket: bool = False  # it was written with ws:// or wss://

    @classmethod
    def parse(cls, text: str) -> "Url":
        """A message never repeats the URL, which may hold a key."""
        example = "write it like http://localhost:8000 or https://api.example.com/v1"
        try:
            parts = urlsplit(text.strip())
            if parts.scheme not in ("http", "https", "ws", "wss") or not parts.netloc:
                raise InputError(f"the URL must start with http:// or https:// and a host; {example}")
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
            path, query = quote(parts.path, _SAFE), quote(parts.query, _SAFE)
        except ValueError:
            host, port = "", 0
        if not re.fullmatch(r"[\w.:%-]+", host) or port == 0:
            raise InputError(f"the URL's host or port is not valid; {example}")
        secure = parts.scheme in ("https", "wss")
        login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}" if "@" in parts.netloc else None
        return cls(secure, host, port or (443 if secure else 80), path, query, login, parts.scheme.startswith("ws"))

    def __str__(self) -> str:
        """Fit to store and show: the login is left out, and so are the query's values."""
        query = "&".join(pair if pair.startswith(_OPEN_QUERIES) else _hide(pair) for pair in self.query.split("&"))
        return f"{self.origin}{self.path}{'?' + query if self.query else ''}"

    @property
    def host_and_port(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        return self.host_and_port.removesuffix(":443" if self.secure else ":80")

    @property
    def origin(self) -> str:
        return f"http{'s' * self.secure}://{self.authority}"

    @property
    def target(self) -> str:
        return f"{self.path or '/'}{'?' * bool(self.query)}{self.query}"

    @property
    def is_loopback(self) -> bool:
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host == "localhost"
        return address.is_loopback or address.is_unspecified

    def secrets(self) -> list[str]:
        values = [pair.split("=", 1)[-1] for pair in self.query.split("&") if not pair.startswith(_OPEN_QUERIES)]
        return [*values, *map(unquote, values), *(self.login or "").split(":", 1)[-1:]]


def _hide(pair: str) -> str:
    name, equals, _ = pair.partition("=")
    return f"{name}={HIDDEN}" if equals else HIDDEN


def proxy_for(url: Url, environ: Mapping[str, str]) -> Url | None:
    """Plain HTTP to this machine never goes through a proxy: it would reach the proxy's own loopback."""
    name = "https_proxy" if url.secure else "http_proxy"
    text = environ.get(name) or environ.get(name.upper())
    exempt = environ.get("no_proxy") or environ.get("NO_PROXY") or ""
    if not text or (url.is_loopback and not url.secure) or any(_covers(e, url) for e in re.split(r"[,\s]+", exempt)):
        return None
    with contextlib.suppress(InputError):
        if not (proxy := Url.parse(text if "://" in text else f"http://{text}")).secure:
            return proxy
    raise InputError(
        f"{name.upper()} must look like http://HOST:PORT; mend it, or add {url.host} to NO_PROXY to connect directly"
    )


def _covers(entry: str, url: Url) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(url.host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    name = entry.lower().lstrip("*.")
    return entry == "*" or any(f".{own}".endswith(f".{name}") for own in (url.host, url.host_and_port) if name)
