"""Works out what a URL means: the server and the route to it, the API that it speaks, and that API's paths.

A URL may end at the host, at a version such as /v1, or at a full route. A server's address is looked up once.
"""

import base64
import contextlib
import dataclasses
import ipaddress
import re
import socket
from collections.abc import Mapping
from time import perf_counter
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

import msgspec
from msgspec.structs import replace

from trilemma.errors import InputError, UnreachableError
from trilemma.protocols.apis import APIS
from trilemma.records.record import Failure
from trilemma.text import HIDDEN

_UNESCAPED_CHARACTERS = "/%:@!$&'()*+,;=?~"
_PUBLIC_PARAMETERS = ("api-version=", "alt=")  # any other query parameter may be a key
_PROBE_TIMEOUT_S = 3.0


class NetError(Exception):
    """A request failed below the API: in connecting, the proxy, TLS or HTTP."""

    def __init__(self, kind: Failure, message: str) -> None:
        self.kind = kind
        self.message = message


class Url(msgspec.Struct, frozen=True):
    """A parsed HTTP or WebSocket URL. `str` gives a form without its secrets."""

    secure: bool
    host: str
    port: int
    path: str = ""
    query: str = ""
    login: str | None = None  # user:password
    is_socket: bool = False  # it was written with ws:// or wss://

    @classmethod
    def parse(cls, text: str) -> "Url":
        """Parses a URL or raises InputError, whose message never repeats the URL, since that may hold a key."""
        example = "write it like http://localhost:8000 or https://api.example.com/v1"
        invalid = f"the URL's host or port is not valid; {example}"
        try:
            parts = urlsplit(text.strip())
            if parts.scheme not in ("http", "https", "ws", "wss") or not parts.netloc:
                raise InputError(f"the URL must start with http:// or https:// and a host; {example}")
            host = (parts.hostname or "").encode("idna").decode()
            port = parts.port
            path = quote(parts.path, _UNESCAPED_CHARACTERS)
            query = quote(parts.query, _UNESCAPED_CHARACTERS)
        except ValueError:
            raise InputError(invalid) from None
        if not re.fullmatch(r"[\w.:%-]+", host) or port == 0:
            raise InputError(invalid)
        secure = parts.scheme in ("https", "wss")
        default_port = 443 if secure else 80
        login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}" if "@" in parts.netloc else None
        return cls(secure, host, port or default_port, path, query, login, is_socket=parts.scheme.startswith("ws"))

    def __str__(self) -> str:
        """Returns the URL in a form that is safe to store and show: without the login and the query's values."""
        if not self.query:
            return f"{self.origin}{self.path}"
        query = "&".join(map(_redact_parameter, self.query.split("&")))
        return f"{self.origin}{self.path}?{query}"

    @property
    def host_and_port(self) -> str:
        """`host:port`, with brackets around an IPv6 address."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        """The value of the Host header, which leaves out a default port."""
        return self.host_and_port.removesuffix(":443" if self.secure else ":80")

    @property
    def origin(self) -> str:
        """The HTTP scheme and the authority."""
        scheme = "https" if self.secure else "http"
        return f"{scheme}://{self.authority}"

    @property
    def target(self) -> str:
        """The path and query, as a request line has them."""
        path = self.path or "/"
        return f"{path}?{self.query}" if self.query else path

    @property
    def is_loopback(self) -> bool:
        """Whether the host is this machine."""
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host == "localhost"
        return address.is_loopback or address.is_unspecified

    def secrets(self) -> list[str]:
        """Returns the strings to hide in any output: the query's values, both escaped and not, and the password."""
        parameters = self.query.split("&")
        values = [pair.split("=", 1)[-1] for pair in parameters if not pair.startswith(_PUBLIC_PARAMETERS)]
        password = (self.login or "").split(":", 1)[-1]
        return [*values, *map(unquote, values), password]


def _redact_parameter(pair: str) -> str:
    if pair.startswith(_PUBLIC_PARAMETERS):
        return pair
    name, equals, _ = pair.partition("=")
    return f"{name}={HIDDEN}" if equals else HIDDEN


def find_proxy(url: Url, environ: Mapping[str, str]) -> Url | None:
    """Returns the proxy that the environment names for a URL.

    Plain HTTP to this machine never goes through a proxy, since it would reach the proxy's own loopback.
    """
    variable = "https_proxy" if url.secure else "http_proxy"
    text = environ.get(variable) or environ.get(variable.upper())
    if not text or (url.is_loopback and not url.secure):
        return None
    no_proxy = environ.get("no_proxy") or environ.get("NO_PROXY") or ""
    if any(_matches_no_proxy(entry, url) for entry in re.split(r"[,\s]+", no_proxy)):
        return None
    with contextlib.suppress(InputError):
        proxy = Url.parse(text if "://" in text else f"http://{text}")
        if not proxy.secure:
            return proxy
    advice = f"fix it, or add {url.host} to NO_PROXY to connect directly"
    raise InputError(f"{variable.upper()} must look like http://HOST:PORT; {advice}")


def _matches_no_proxy(entry: str, url: Url) -> bool:
    """Returns whether one entry of NO_PROXY covers the URL: a network, a domain with or without a port, or `*`."""
    if entry == "*":
        return True
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(url.host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    domain = entry.lower().lstrip("*.")
    return bool(domain) and any(f".{name}".endswith(f".{domain}") for name in (url.host, url.host_and_port))


class ServerRoute(msgspec.Struct, frozen=True):
    """How to connect to a server. `address` is the proxy's if there is one, and `ca` is the trusted certificates."""

    url: Url
    family: int
    address: tuple[Any, ...]
    proxy: Url | None = None
    ca: str | None = None
    look_up_ms: float = 0.0

    @classmethod
    def find(cls, url: Url, proxy: Url | None = None, ca: str | None = None) -> "ServerRoute":
        """Resolves the server's name, or the proxy's. Raises UnreachableError if that fails."""
        peer = proxy or url
        started_s = perf_counter()
        try:
            results = socket.getaddrinfo(peer.host, peer.port, type=socket.SOCK_STREAM)
        except OSError as error:
            role = "the proxy" if proxy else "the host"
            raise UnreachableError(f"cannot look up {role} {peer.host}: {error.strerror}; check its name") from None
        look_up_ms = round((perf_counter() - started_s) * 1000, 3)
        candidates = list(dict.fromkeys((int(family), address) for family, _, _, _, address in results))
        family, address = _choose_address(candidates)
        return cls(url, family, address, proxy, ca, look_up_ms)

    @property
    def tunnels(self) -> bool:
        """Whether requests go through a proxy's CONNECT tunnel."""
        return self.proxy is not None and self.url.secure

    def encode_request_headers(self, method: str, url: Url, headers: Mapping[str, str]) -> bytes:
        """Returns a request's line and headers, without the blank line that ends them."""
        headers = {"host": url.authority, **headers}
        if self.proxy is None or self.tunnels:
            return _encode_headers(method, url.target, headers)
        return _encode_headers(method, url.origin + url.target, headers | self._proxy_headers())

    def tunnel_request(self) -> bytes:
        """Returns the whole CONNECT request that opens a tunnel."""
        target = self.url.host_and_port
        return _encode_headers("CONNECT", target, {"host": target, **self._proxy_headers()}) + b"\r\n"

    def _proxy_headers(self) -> dict[str, str]:
        return {"proxy-authorization": basic_auth(self.proxy.login)} if self.proxy and self.proxy.login else {}


def basic_auth(login: str) -> str:
    """Returns the value of an Authorization header for `user:password`."""
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def _encode_headers(method: str, target: str, headers: Mapping[str, str]) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{method} {target} HTTP/1.1\r\n{lines}".encode()


def _choose_address(candidates: list[tuple[int, Any]]) -> tuple[int, Any]:
    """Returns the first family and address that accepts a connection, or else one of IPv4 if there is any.

    localhost is often both ::1 and 127.0.0.1, with the server on only one.
    """
    if len(candidates) > 1:
        for family, address in candidates:
            with contextlib.suppress(OSError), socket.socket(family) as probe:
                probe.settimeout(_PROBE_TIMEOUT_S)
                probe.connect(address)
                return family, address
    return min(candidates, key=lambda candidate: candidate[0])


AZURE_API_VERSION = "2024-10-21"
_PROVIDER_HOSTS = {
    "openai": r"([\w-]+\.)?api\.openai\.com",
    "azure": r"[\w.-]+\.(openai|cognitiveservices|services\.ai)\.azure\.(com|us)",
    "anthropic": r"api\.anthropic\.com",
    "gemini": r"generativelanguage\.googleapis\.com",
    "vertex": r"([\w-]+-)?aiplatform(\.[\w-]+\.rep)?\.googleapis\.com",
    "bedrock": r"([\w-]+\.)?bedrock-runtime(-fips)?\.[\w-]+\.(vpce\.)?amazonaws\.com",
}
_GOOGLE_APIS = ("gemini", "vertex")  # these two have the same routes


@dataclasses.dataclass(frozen=True)
class ApiAddress:
    """The API that a server speaks, and the URL that its routes start with."""

    api: str
    base: Url
    provider: str | None = None  # if the host is a known provider's
    model: str | None = None  # if the URL itself names one
    non_streaming: bool = False  # the URL ends at the route for replies that are not streamed
    azure: bool = False

    @classmethod
    def from_url(cls, url: Url, api: str | None) -> "ApiAddress":
        """Interprets a user's URL. `api` is the API that the user named, if any, and the URL must agree with it."""
        provider = next((name for name, hosts in _PROVIDER_HOSTS.items() if re.fullmatch(hosts, url.host)), None)
        if api == "template":
            return cls(api, url, provider)
        route = _split_route(url)
        api = _choose_api(url, route, api, provider)
        path = route.prefix

        has_api_version = "api-version=" in url.query and path in ("", "/openai")
        looks_like_azure = provider == "azure" or "/openai/deployments" in path or has_api_version
        if looks_like_azure and APIS[api].root == "/v1" and api != "anthropic":
            return _azure_address(replace(url, path=path), api, provider, has_route=route.api is not None)

        if route.api is None:
            if not APIS[api].root:
                path = re.sub(r"/(v1|api)$", "", path)
            elif not re.search(r"/v\d\w*(/|$)", path):
                path += APIS[api].root
        return cls(api, replace(url, path=path), provider, route.model, route.non_streaming)

    def route(self, model: str, *, stream: bool) -> Url:
        """Returns the URL that requests for a model are sent to."""
        api = APIS[self.api]
        path = self.base.path + (api.route if stream else api.whole_route or api.route)
        query = self.base.query
        if self.api in _GOOGLE_APIS:
            model = model.removeprefix("models/")
            parameters = [pair for pair in query.split("&") if pair and not pair.startswith("alt=")]
            if stream:
                parameters.append("alt=sse")
            query = "&".join(parameters)
        return replace(self.base, path=path.replace("{model}", quote(model, safe="")), query=query)

    def for_api(self, api: str, original_url: Url) -> "ApiAddress":
        """Returns the address of another of OpenAI's APIs on the same server, which the user gave as `original_url`."""
        if not self.azure:
            return ApiAddress(api, self.base, self.provider)
        return ApiAddress.from_url(replace(original_url, path=_split_route(original_url).prefix), api)

    def models_url(self) -> Url | None:
        """Returns the URL of the server's list of models, or None if the API has no such list."""
        if self.azure or self.api in ("template", "vertex", "bedrock"):
            return None
        route = "/api/tags" if self.api.startswith("ollama") else "/models"
        return replace(self.base, path=self.base.path + route)

    def server_page(self, path: str) -> Url:
        """Returns the URL of a page that stands beside /v1, such as /metrics."""
        return replace(self.base, path=self.base.path.removesuffix("/v1") + path)

    def in_project(self, project: str | None) -> "ApiAddress":
        """Returns this address with the project, location and publisher that Vertex AI's routes need."""
        path = self.base.path
        if "/projects/" not in path and "/publishers/" not in path:
            if project is None:
                example = "/v1/projects/PROJECT/locations/LOCATION"
                raise InputError(f"Vertex AI needs a project: end the URL with {example}, or set GOOGLE_CLOUD_PROJECT")
            path += f"/projects/{quote(project, safe='')}/locations/{_vertex_location(self.base.host)}"
        if "/publishers/" not in path:
            path += "/publishers/google"
        return ApiAddress(self.api, replace(self.base, path=path), self.provider, self.model, self.non_streaming)


class _SplitRoute(NamedTuple):
    """A URL's path before its route, and what that route shows. `api` is None if the path ends at no route."""

    prefix: str
    api: str | None = None
    model: str | None = None
    non_streaming: bool = False


def _split_route(url: Url) -> _SplitRoute:
    path = url.path.rstrip("/")
    for name, api in APIS.items():
        for route in filter(None, (api.route, api.whole_route)):
            match = re.fullmatch("(.*)" + re.escape(route).replace(r"\{model\}", "(.+)"), path)
            if match:
                model = unquote(match[2]) if api.model_in_route else None
                return _SplitRoute(match[1], name, model, non_streaming=route == api.whole_route)
    return _SplitRoute(path)


def _choose_api(url: Url, route: _SplitRoute, named_api: str | None, provider: str | None) -> str:
    """Returns the API that the user named, or else the route's, or else the provider's native one, or else chat."""
    if url.is_socket:
        named_api = named_api or "websocket"
        if named_api != "websocket":
            raise InputError(f"the URL starts with ws, but the API is {named_api}; start it with http")
    route_api = route.api
    if route_api == "chat" and named_api == "websocket":
        route_api = "websocket"

    if named_api:
        both_google = route_api in _GOOGLE_APIS and named_api in _GOOGLE_APIS
        if route_api not in (None, named_api) and not both_google:
            raise InputError(
                f"the URL ends at the {route_api} route, but --api is {named_api}; end the URL at the host"
            )
        return named_api

    is_openai_compatible = re.search(r"/open(ai|api)\b", route.prefix)
    native_api = provider if provider in APIS and not is_openai_compatible else None
    if route_api in _GOOGLE_APIS and native_api in _GOOGLE_APIS:
        route_api = None  # only the host tells these two apart
    return route_api or native_api or "chat"


def _vertex_location(host: str) -> str:
    """Returns the location in `REGION-aiplatform.googleapis.com`, or in `aiplatform.eu.rep.googleapis.com`."""
    match = re.match(r"([\w-]+)-aiplatform\.", host) or re.match(r"aiplatform\.([\w-]+)\.rep\.", host)
    return match[1] if match else "global"


def _azure_address(url: Url, api: str, provider: str | None, *, has_route: bool) -> ApiAddress:
    """Returns an Azure address. With an API version the deployment is in the route; with /openai/v1 it is the model."""
    path = url.path
    query = url.query
    model = None
    deployment = re.fullmatch(r"(.*/openai)/deployments/([^/]+)", path)
    if deployment:
        path = deployment[1]
        model = unquote(deployment[2])
        if "api-version=" not in query:
            query = "&".join(filter(None, (query, f"api-version={AZURE_API_VERSION}")))
    elif not has_route and path in ("", "/openai", "/v1"):
        path = "/openai"
    else:
        return ApiAddress(api, url, provider, azure=True)

    if not re.search(r"api-version=\d", query) or (api == "responses" and "api-version=" not in url.query):
        path += "/v1"
        query = url.query
    elif api != "responses":
        path += "/deployments/{model}"
    return ApiAddress(api, replace(url, path=path, query=query), provider, model, azure=True)
