"""The server as the user named it: how it is called, what it tells, and what may be said about it."""

import contextlib
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import asdict

from trilemma.errors import InputError, UnreachableError, needs_extra, suggestion
from trilemma.jobs import cloud
from trilemma.jobs.address import Address
from trilemma.jobs.dialects import dialect_of, sends_length
from trilemma.jobs.extras import fill_header, secrets_in, without_secrets
from trilemma.jobs.keys import find_key
from trilemma.jobs.model_pages import all_models
from trilemma.jobs.settings import Settings
from trilemma.load.messages import Calls, Keys
from trilemma.net.connection import fetch
from trilemma.net.url import NetError, ServerRoute, Url, basic_auth, find_proxy
from trilemma.protocols.anthropic import HEADERS
from trilemma.protocols.apis import Dialect
from trilemma.protocols.failures import JSON_ERRORS, describe_http_error, status_to_failure
from trilemma.protocols.responses import MIN_OUTPUT_TOKENS
from trilemma.records.record import Failure
from trilemma.text import HIDDEN, is_secret_name, quote
from trilemma.version import __version__

_LOOK_UP_S = 10.0
_QUICK_LOOK_UP_S = 2.0
_MODELS_SHOWN = 12
_SELF_HOSTED_OWNERS = ("vllm", "sglang", "llamacpp", "library")  # as their lists of models name them
_LONG_VALUE = 12  # any header this long is treated as a key, whatever its name


class Endpoint:
    """Building one contacts nobody."""

    def __init__(self, settings: Settings) -> None:
        if (given := settings["url"]) is None:
            raise InputError("name the server, as in `trilemma bench http://localhost:8000`, or run `trilemma demo`")
        self._settings = settings
        api = settings["api"] or ("template" if settings["request_template"] is not None else None)
        if (api == "template") != (settings["request_template"] is not None):
            raise InputError("--api template and --request-template go together; give both, or neither")
        address = Address.of(given, api)
        self.address = address.in_project(cloud.google_project()) if address.api == "vertex" else address
        self.api, self.url = address.api, self.address.base
        self.stream = settings["stream"] and not address.non_streaming and self.api != "embeddings"
        if self.api == "bedrock":
            with needs_extra("bedrock", "Bedrock"):
                import botocore  # noqa: F401
        self.proxy = find_proxy(self.url, os.environ)
        self.ca = settings["ca"] and str(settings["ca"])
        if self.ca:
            from trilemma.net.connection import build_tls_context

            build_tls_context(self.ca)
        self._extra_headers = {name: fill_header(name, value) for name, value in settings["headers"]}
        self._key = find_key(settings, address)
        self._listed: dict[str, dict[str, Any]] | None = None

    @property
    def needs_model(self) -> bool:
        return self.api != "template"

    def dialect(self, settings: Settings, model: str | None) -> Dialect:
        return dialect_of(settings, self.address, model or "", stream=self.stream)

    def least_output(self, *, asks: bool) -> int:
        """The lowest limit on output that it takes. A proxy may lead to OpenAI, so only a known engine is exempt."""
        if self.api != "responses" or self._settings["ignore_eos"]:
            return 1
        if asks and self._settings["ask_server"] and self.address.provider is None:
            with contextlib.suppress(NetError):
                listed = self._models(_QUICK_LOOK_UP_S).values()
                if any(entry.get("owned_by") in _SELF_HOSTED_OWNERS for entry in listed):
                    return 1
        return MIN_OUTPUT_TOKENS

    def url_for(self, settings: Settings, model: str | None) -> Url:
        """A deployment in an Azure URL stands, since --model may name the model behind it for its price."""
        own = settings.name is not None and settings.has_own("model")
        deployment = self.address.model if self.address.azure and not own else None
        return self.address.route(deployment or model or "", stream=self.stream)

    def calls(self, parts: Sequence[Settings], models: Sequence[str | None]) -> Calls:
        settings = self._settings
        return Calls(
            route=self.route,
            headers={"content-type": "application/json"} | self.headers(),
            destinations=[(self.url_for(*pair), self.dialect(*pair)) for pair in zip(parts, models, strict=True)],
            secrets=self.secrets(),
            retries=settings["retries"],
            largest_reply=settings["max_reply"],
            portable=settings["timestamps"] == "clock",
            traced=settings["traceparent"] and "traceparent" not in self.headers(),
        )

    @cached_property
    def cloud_keys(self) -> Callable[[], Keys | None]:
        if self.api not in ("vertex", "bedrock") or {"authorization", "x-goog-api-key"} & set(self.headers()):
            return lambda: None
        return cloud.RenewedKeys(cloud.google_keys() if self.api == "vertex" else cloud.aws_keys(self.url))

    @cached_property
    def route(self) -> ServerRoute:
        return ServerRoute.find(self.url, self.proxy, self.ca)

    def describe(self, settings: Settings, model: str | None) -> dict[str, Any]:
        """For the run folder: no header's value, and no field that could be a key."""
        url, key, dialect = str(self.url_for(settings, model)), self._key.value, self.dialect(settings, model)
        long_secrets = [secret for secret in self.secrets() if len(secret) >= _LONG_VALUE]
        paths = {name: str(path) for name, path in asdict(dialect.paths).items() if path} if dialect.paths else None
        return {
            "url": url.replace(key, HIDDEN) if len(key) >= _LONG_VALUE else url,
            "api": self.api,
            "model": model,
            "stream": self.stream,
            "api_key_env": self._key.variable,
            "headers": sorted(self._extra_headers),
            "body": without_secrets(dialect.extra, long_secrets),
            "length_field": dialect.length_field,
            "sends_length": sends_length(dialect),
            "proxy": self.proxy and self.proxy.origin,
            "retries": settings["retries"],
            "max_reply_bytes": settings["max_reply"],
        } | ({"template": without_secrets(dialect.template, long_secrets), "reply_paths": paths} if paths else {})

    def headers(self) -> dict[str, str]:
        headers = {"user-agent": f"trilemma/{__version__}", "accept": "*/*", "accept-encoding": "gzip, deflate"}
        login = {"authorization": basic_auth(self.url.login)} if self.url.login else {}
        return headers | (HEADERS if self.api == "anthropic" else {}) | self._key.headers | login | self._extra_headers

    def secrets(self) -> list[str]:
        bodies = [part["body"] for part in (self._settings, *self._settings.segments)]
        found = [self._key.value, *self.url.secrets(), *secrets_in([bodies, self._settings["request_template"]])]
        for url in filter(None, (self.url, self.proxy)):
            found += [url.login.partition(":")[2], basic_auth(url.login).split()[1]] if url.login else []
        for name, value in self._extra_headers.items():
            if is_secret_name(name) or len(value) >= _LONG_VALUE:
                found += [value, *value.split()[-1:]]
        return list(filter(None, found))

    def discover_model(self) -> str:
        if (listing := self.address.listing()) is None:
            raise InputError(f"name the {'deployment' if self.address.azure else 'model'} with --model")
        try:
            names = list(self._models(_LOOK_UP_S))
        except NetError as error:
            said = quote(error.message, self.secrets()).rstrip(".")
            if error.kind is Failure.AUTH:
                raise UnreachableError(f"the server refused the key: {said}. {self.key_advice()}") from None
            if error.kind in (Failure.NOT_FOUND, Failure.REJECTED):
                raise InputError(f"{listing} lists no models ({said}); check the URL, or give --model") from None
            fix = ". Check the URL, and that the server is running" * (error.kind not in (Failure.TLS, Failure.PROXY))
            raise UnreachableError(f"cannot ask {self.url.origin} for its models: {said}{fix}") from None
        if len(names) != 1:
            raise InputError(f"name the model with --model: the server lists {self._some(names)}")
        return names[0]

    def model_advice(self, models: Sequence[str]) -> str | None:
        """If the server does not list one of these."""
        try:
            names = list(self._models(_LOOK_UP_S))
        except NetError:
            return None
        if (model := next((m for m in models if m not in names and f"{m}:latest" not in names), None)) is None:
            return None
        nearest = suggestion(model, names[:1000]) if names else ""
        hint = f"; {quote(nearest, self.secrets())}" if nearest.startswith("did") else "."
        return f"Check --model: the server lists {self._some(names)}{hint}"

    def key_advice(self) -> str:
        if self.cloud_keys():
            return f"Check that your {'AWS' if self.api == 'bedrock' else 'Google'} credentials may call this model."
        return self._key.advice

    def _some(self, names: list[str]) -> str:
        more = f" and {len(names) - _MODELS_SHOWN} more" if len(names) > _MODELS_SHOWN else ""
        return (", ".join(quote(name, self.secrets()) for name in names[:_MODELS_SHOWN]) or "none") + more

    def _models(self, timeout_s: float) -> dict[str, dict[str, Any]]:
        if self._listed is None:
            listing = self.address.listing()
            if listing is None:
                raise NetError(Failure.NOT_FOUND, "it has no list of models")
            self._listed = all_models(listing, self._get, timeout_s)
        return self._listed

    def _get(self, url: Url, timeout_s: float) -> Any:
        reply = fetch(self.route, url, self.headers(), min(timeout_s, self._settings["timeout"]))
        if reply.status != 200:
            raise NetError(
                status_to_failure(reply.status), describe_http_error(reply.status, reply.headers, reply.body)
            )
        with contextlib.suppress(*JSON_ERRORS):
            return msgspec.json.decode(reply.body)
        return None
