"""Which API a URL means and where its routes are. A URL may end at the host, at a version or at the full route."""

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

from msgspec.structs import replace

from trilemma.errors import InputError
from trilemma.net.url import Url
from trilemma.protocols.apis import APIS

AZURE_API_VERSION = "2024-10-21"
_HOSTS = {
    "openai": r"([\w-]+\.)?api\.openai\.com",
    "azure": r"[\w.-]+\.(openai|cognitiveservices|services\.ai)\.azure\.(com|us)",
    "anthropic": r"api\.anthropic\.com",
    "gemini": r"generativelanguage\.googleapis\.com",
    "vertex": r"([\w-]+-)?aiplatform(\.[\w-]+\.rep)?\.googleapis\.com",
    "bedrock": r"([\w-]+\.)?bedrock-runtime(-fips)?\.[\w-]+\.(vpce\.)?amazonaws\.com",
}
_SAME_ROUTES = ("gemini", "vertex")


@dataclass(frozen=True)
class Address:
    """`base` is what comes before a route. `model` and `whole` are what the URL itself said."""

    api: str
    base: Url
    provider: str | None = None
    model: str | None = None
    whole: bool = False
    azure: bool = False

    @classmethod
    def of(cls, url: Url, api: str | None) -> "Address":
        provider = next((name for name, hosts in _HOSTS.items() if re.fullmatch(hosts, url.host)), None)
        if api == "template":
            return cls(api, url, provider)
        path, named, model, whole = _without_route(url.path.rstrip("/"))
        api = api or ("websocket" if url.is_socket else None)
        if url.is_socket and api != "websocket":
            raise InputError(f"the URL starts with ws, but the API is {api}; start it with http")
        named = "websocket" if (named, api) == ("chat", "websocket") else named
        if named and api not in (None, named) and not (named in _SAME_ROUTES and api in _SAME_ROUTES):
            raise InputError(f"the URL ends at the {named} route, but --api is {api}; end the URL at the host")
        native = provider if provider in APIS and not re.search(r"/open(ai|api)\b", path) else None
        api = api or (native if named in _SAME_ROUTES and native in _SAME_ROUTES else named or native) or "chat"
        versioned = "api-version=" in url.query and path in ("", "/openai")
        if (
            APIS[api].root == "/v1"
            and api != "anthropic"
            and (provider == "azure" or "/openai/deployments" in path or versioned)
        ):
            return _of_azure(replace(url, path=path), api, provider, named=bool(named))
        if not named and not APIS[api].root:
            path = re.sub(r"/(v1|api)$", "", path)
        elif not named and not re.search(r"/v\d\w*(/|$)", path):
            path += APIS[api].root
        return cls(api, replace(url, path=path), provider, model, whole)

    def route(self, model: str, *, stream: bool) -> Url:
        api, query = APIS[self.api], self.base.query
        path = self.base.path + (api.route if stream else api.whole_route or api.route)
        if self.api in _SAME_ROUTES:
            model = model.removeprefix("models/")
            query = "&".join([*(p for p in query.split("&") if p and not p.startswith("alt=")), *["alt=sse"] * stream])
        return replace(self.base, path=path.replace("{model}", quote(model, safe="")), query=query)

    def for_api(self, api: str, given: Url) -> "Address":
        """Another of OpenAI's APIs on the same server. `given` is the URL that this address was made of."""
        if not self.azure:
            return Address(api, self.base, self.provider)
        return Address.of(replace(given, path=_without_route(given.path.rstrip("/"))[0]), api)

    def listing(self) -> Url | None:
        """Where its models are listed."""
        if self.azure or self.api in ("template", "vertex", "bedrock"):
            return None
        return replace(self.base, path=self.base.path + ("/api/tags" if self.api.startswith("ollama") else "/models"))

    def beside(self, path: str) -> Url:
        """One of the server's own pages, which stand beside /v1."""
        return replace(self.base, path=self.base.path.removesuffix("/v1") + path)

    def in_project(self, project: str | None) -> "Address":
        """Vertex AI's routes name a project, a location and a publisher."""
        path = self.base.path
        if "/projects/" not in path and "/publishers/" not in path:
            if project is None:
                example = "/v1/projects/PROJECT/locations/LOCATION"
                raise InputError(f"Vertex AI needs a project: end the URL with {example}, or set GOOGLE_CLOUD_PROJECT")
            path += f"/projects/{quote(project, safe='')}/locations/{_vertex_location(self.base.host)}"
        path += "" if "/publishers/" in path else "/publishers/google"
        return Address(self.api, replace(self.base, path=path), self.provider, self.model, self.whole)


def _vertex_location(host: str) -> str:
    """A host is `REGION-aiplatform.googleapis.com`, or `aiplatform.eu.rep.googleapis.com` for several regions."""
    named = re.match(r"([\w-]+)-aiplatform\.", host) or re.match(r"aiplatform\.([\w-]+)\.rep\.", host)
    return named[1] if named else "global"


def _without_route(path: str) -> tuple[str, str | None, str | None, bool]:
    """Also the API whose route it ended at, the model in that, and whether it is the route for whole replies."""
    for name, api in APIS.items():
        for route in filter(None, (api.route, api.whole_route)):
            if match := re.fullmatch("(.*)" + re.escape(route).replace(r"\{model\}", "(.+)"), path):
                return match[1], name, unquote(match[2]) if api.model_in_route else None, route == api.whole_route
    return path, None, None, False


def _of_azure(url: Url, api: str, provider: str | None, *, named: bool) -> Address:
    """With an API version a deployment is part of the route. The newer /openai/v1 takes it as the model."""
    path, query, model = url.path, url.query, None
    if deployed := re.fullmatch(r"(.*/openai)/deployments/([^/]+)", path):
        path, model = deployed[1], unquote(deployed[2])
        query = (
            query if "api-version=" in query else "&".join(filter(None, (query, f"api-version={AZURE_API_VERSION}")))
        )
    if deployed or (not named and path in ("", "/openai", "/v1")):
        path = path if deployed else "/openai"
        if not re.search(r"api-version=\d", query) or (api == "responses" and "api-version=" not in url.query):
            path, query = f"{path}/v1", url.query
        elif api != "responses":
            path += "/deployments/{model}"
    return Address(api, replace(url, path=path, query=query), provider, model, azure=True)
