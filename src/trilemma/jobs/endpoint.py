"""The server as the user named it: its routes, its key, and what may be said about both."""

import os
import re
from typing import Any

import msgspec

from trilemma import __version__
from trilemma.errors import InputError, UnreachableError, suggestion
from trilemma.jobs.extras import fill_header, secrets_in, without_secrets
from trilemma.jobs.settings import Settings
from trilemma.load.messages import Calls
from trilemma.net.fetch import fetch
from trilemma.net.route import NetError, Route, basic_login
from trilemma.net.url import Url, proxy_for
from trilemma.records.record import Failure
from trilemma.text import HIDDEN, names_a_secret, quote
from trilemma.wire import refusals
from trilemma.wire.apis import APIS, BodyTemplate

_LOOK_UP_S = 10.0
_MODELS_SHOWN = 12
_LONG_VALUE = 12  # any header this long is treated as a key, whatever its name
_SET_ELSEWHERE = {"model": "--model", "stream": "--no-stream", "messages": "--input-tokens", "prompt": "--input-tokens"}


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model] | None


class Endpoint:
    """Building one contacts nobody."""

    def __init__(self, settings: Settings) -> None:
        if (given := settings["url"]) is None:
            raise InputError("name the server, as in `trilemma bench http://localhost:8000`, or run `trilemma demo`")
        self._settings = settings
        self.api, base = _api_and_base(given, settings["api"])
        self.url: Url = msgspec.structs.replace(given, path=base + APIS[self.api].route)
        self._models_url = msgspec.structs.replace(given, path=f"{base}/models")
        self._proxy = proxy_for(self.url, os.environ)
        self._ca = settings["ca"] and str(settings["ca"])
        if self._ca:
            from trilemma.net.tls import client_context

            client_context(self._ca)
        hosted = self.url.host.endswith(("api.openai.com", ".openai.azure.com")) and self.api == "chat"
        self._length_field = settings["length_field"] or ("max_completion_tokens" if hosted else "max_tokens")
        self.fields = self._extra_fields()
        self._extra_headers = {name: fill_header(name, value) for name, value in settings["headers"]}
        self._key_variable, self._key = self._find_key()
        self._route: Route | None = None

    def calls(self, model: str) -> Calls:
        settings = self._settings
        template = BodyTemplate(
            api=self.api, model=model, stream=settings["stream"], length_field=self._length_field, extra=self.fields
        )
        return Calls(
            route=self.route,
            headers={"content-type": "application/json"} | self._headers(),
            template=template,
            secrets=self.secrets(),
            timeout_s=settings["timeout"],
            retries=settings["retries"],
            largest_reply=settings["max_reply"],
            portable=settings["timestamps"] == "clock",
        )

    @property
    def route(self) -> Route:
        self._route = self._route or Route.find(self.url, self._proxy, self._ca)
        return self._route

    def describe(self, model: str | None) -> dict[str, Any]:
        """For the run folder: no header's value, and no field that could be a key."""
        return {
            "url": str(self.url).replace(self._key, HIDDEN) if len(self._key) >= _LONG_VALUE else str(self.url),
            "api": self.api,
            "model": model,
            "stream": self._settings["stream"],
            "api_key_env": self._key_variable,
            "headers": sorted(self._extra_headers),
            "body": without_secrets(self.fields, [secret for secret in self.secrets() if len(secret) >= _LONG_VALUE]),
            "length_field": self._length_field,
            "proxy": self._proxy and self._proxy.origin,
            "timeout_s": self._settings["timeout"],
            "retries": self._settings["retries"],
            "max_reply_bytes": self._settings["max_reply"],
        }

    def secrets(self) -> list[str]:
        found = [self._key, *self.url.secrets(), *secrets_in(self.fields)]
        for url in filter(None, (self.url, self._proxy)):
            found += [url.login.partition(":")[2], basic_login(url.login).split()[1]] if url.login else []
        for name, value in self._extra_headers.items():
            if names_a_secret(name) or len(value) >= _LONG_VALUE:
                found += [value, *value.split()[-1:]]
        return list(filter(None, found))

    def discover_model(self) -> str:
        try:
            names = self._list_models()
        except NetError as error:
            said = quote(error.message, self.secrets()).rstrip(".")
            if error.kind is Failure.AUTH:
                raise UnreachableError(f"the server refused the key: {said}. {self.key_advice()}") from None
            if error.kind in (Failure.NOT_FOUND, Failure.REJECTED):
                raise InputError(
                    f"{self._models_url} lists no models ({said}); check the URL, or give --model"
                ) from None
            fix = ". Check the URL, and that the server is running" * (error.kind not in (Failure.TLS, Failure.PROXY))
            raise UnreachableError(f"cannot ask {self.url.origin} for its models: {said}{fix}") from None
        if len(names) != 1:
            raise InputError(f"name the model with --model: the server lists {self._listed(names)}")
        return names[0]

    def model_advice(self, model: str) -> str | None:
        """If the server does not list this model."""
        try:
            names = self._list_models()
        except NetError:
            return None
        if model in names:
            return None
        nearest = suggestion(model, names[:1000]) if names else ""
        hint = f"; {quote(nearest, self.secrets())}" if nearest.startswith("did") else "."
        return f"Check --model: the server lists {self._listed(names)}{hint}"

    def key_advice(self) -> str:
        if self._key_variable:
            return f"The key came from {self._key_variable}; check it, or name another variable with --api-key-env."
        return "No key was found; put one in TRILEMMA_API_KEY, or name its variable with --api-key-env."

    def _listed(self, names: list[str]) -> str:
        more = f" and {len(names) - _MODELS_SHOWN} more" if len(names) > _MODELS_SHOWN else ""
        return (", ".join(quote(name, self.secrets()) for name in names[:_MODELS_SHOWN]) or "none") + more

    def _list_models(self) -> list[str]:
        reply = fetch(self.route, self._models_url, self._headers(), min(_LOOK_UP_S, self._settings["timeout"]))
        if reply.status != 200:
            raise NetError(
                refusals.failure_of(reply.status), refusals.describe(reply.status, reply.headers, reply.body)
            )
        try:
            listed = msgspec.json.decode(reply.body, type=_Models | list[_Model])
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            raise NetError(Failure.NOT_FOUND, "its reply is not a list of models") from None
        return list(dict.fromkeys(model.id for model in (listed if isinstance(listed, list) else listed.data or ())))

    def _headers(self) -> dict[str, str]:
        headers = {"user-agent": f"trilemma/{__version__}", "accept": "*/*", "accept-encoding": "gzip, deflate"}
        if self._key or self.url.login:
            headers["authorization"] = basic_login(self.url.login) if self.url.login else f"Bearer {self._key}"
        return headers | self._extra_headers

    def _find_key(self) -> tuple[str | None, str]:
        """OpenAI's variable is set on many machines, so it goes to no other host unless it is named."""
        named = self._settings["api_key_env"]
        if named is not None and not os.environ.get(named, "").strip():
            shown = named if re.fullmatch(r"[A-Z_][A-Z0-9_]{0,40}", named) else "that name"
            raise InputError(
                f"{self._settings.place('api_key_env')}: no environment variable called {shown} is set; "
                "give the variable's name, not the key"
            )
        usual = [
            "TRILEMMA_API_KEY",
            *["OPENAI_API_KEY"] * (self.url.is_loopback or self.url.origin == "https://api.openai.com"),
        ]
        for variable in [named] if named else usual:
            if key := os.environ.get(variable, "").strip():
                if not (key.isascii() and key.isprintable()):
                    raise InputError(f"the key in {variable} holds a line break or another odd character; set it again")
                return variable, key
        return None, ""

    def _extra_fields(self) -> dict[str, Any]:
        settings = self._settings
        fields: dict[str, Any] = {"ignore_eos": True} if settings["ignore_eos"] else {}
        for more in settings["body"]:
            fields |= more
        reserved = _SET_ELSEWHERE | dict.fromkeys(("max_tokens", "max_completion_tokens"), "--output-tokens")
        for name, value in fields.items():
            if name in reserved and (value is not None or name in ("stream", "messages", "prompt")):
                raise InputError(f"{settings.place('body')}: {name} is set by {reserved[name]}; use that instead")
        if fields.get("n") not in (None, 1):
            raise InputError(f"{settings.place('body')}: n must be 1, since several replies in one have no one latency")
        if settings["max_spend"] and fields.get(self._length_field, 0) is None:
            raise InputError(f"--max-spend needs a length limit, so {self._length_field} cannot be taken out")
        return fields


def _api_and_base(url: Url, api: str | None) -> tuple[str, str]:
    path = url.path.rstrip("/")
    for name, known in APIS.items():
        if path.endswith(known.route):
            if api not in (None, name):
                raise InputError(f"the URL ends at the {name} route, but --api is {api}; end the URL at /v1")
            return name, path.removesuffix(known.route)
    return api or "chat", path if re.search(r"/v\d\w*(/|$)", path) else f"{path}/v1"
