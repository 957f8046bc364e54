"""Works out which API a URL means, and where that API's routes are.

A URL may end at the host, at a version such as /v1, or at a full route.
"""

import dataclasses
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from msgspec.structs import replace

from trilemma.errors import InputError
from trilemma.net.url import Url
from trilemma.protocols.apis import APIS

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
    def of(cls, url: Url, api: str | None) -> "ApiAddress":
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
        return ApiAddress.of(replace(original_url, path=_split_route(original_url).prefix), api)

    def listing(self) -> Url | None:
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
