"""The server that a run measures: how it is called, which models it lists, and what may be stored about it."""

import contextlib
import os
import urllib.parse
from collections.abc import Callable, Sequence
from functools import cached_property
from time import monotonic
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from trilemma import __version__
from trilemma.config.values import Scope, expand_header
from trilemma.errors import InputError, UnreachableError, needs_extra, suggestion
from trilemma.loadgen.credentials import (
    RenewingCredentials,
    find_api_key,
    find_body_secrets,
    find_google_project,
    load_aws_credentials,
    load_google_credentials,
    redact_body,
)
from trilemma.loadgen.messages import Credentials, HttpCallConfig, HttpCallOptions
from trilemma.loadgen.settings import EndpointSettings, RunSettings, TemplateSettings
from trilemma.net.connection import build_tls_context, fetch
from trilemma.net.url import ApiAddress, NetError, ServerRoute, Url, basic_auth, find_proxy
from trilemma.protocols import anthropic, responses
from trilemma.protocols.apis import APIS, PROMPT_PLACEHOLDERS, Dialect, ReplyPaths, find_placeholders
from trilemma.protocols.failures import JSON_ERRORS, describe_http_error, status_to_failure
from trilemma.protocols.request import Fields, ModelRequest, merge_fields
from trilemma.records.record import Failure
from trilemma.text import HIDDEN, is_secret_name, quote
from trilemma.workload.prompt_files import Prompt
from trilemma.workload.settings import TrafficSettings
from trilemma.workload.traffic import Segment

MAX_MODEL_PAGES = 100
_LIST_TIMEOUT_S = 10.0
_QUICK_LIST_TIMEOUT_S = 2.0
_MAX_MODELS_SHOWN = 12
_MAX_MODELS_COMPARED = 1000
_MIN_KEY_LENGTH = 12  # any header this long is treated as a key, whatever its name
_SELF_HOSTED_OWNERS = ("vllm", "sglang", "llamacpp", "library")  # as their lists of models name them
_PROMPT_FIELDS = ("messages", "prompt", "input", "contents")
_PORTABLE_FIELDS = {"temperature", "top_p"}  # a row with only these can be sent to any API
_ABSENT = object()

ModelList = dict[str, dict[str, Any]]  # each model's entry in a server's list, by its name


class Endpoint:
    """The server as the user named it. Creating it checks the settings, and contacts nobody."""

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self.address = _parse_address(settings)
        self.api = self.address.api
        self.url = self.address.base
        self.stream = settings.endpoint.stream and not self.address.non_streaming and self.api != "embeddings"
        if self.api == "bedrock":
            with needs_extra("bedrock", "Bedrock"):
                import botocore  # noqa: F401
        self.proxy = find_proxy(self.url, os.environ)
        self.ca = str(settings.endpoint.ca) if settings.endpoint.ca else None
        if self.ca:
            build_tls_context(self.ca)  # a bad file fails here, and not in a worker
        self._extra_headers = {name: expand_header(name, value) for name, value in settings.endpoint.headers}
        key_setting_name = settings.display_name(EndpointSettings.api_key_env)
        self._key = find_api_key(
            self.address, settings.endpoint.api_key_env, key_setting_name, settings.default_key_variable
        )
        self._model_list: ModelList | None = None

    @property
    def needs_model(self) -> bool:
        """Whether a request must name a model."""
        return self.api != "template"

    @cached_property
    def route(self) -> ServerRoute:
        """How to connect to the server. Its name is resolved at the first use."""
        return ServerRoute.find(self.url, self.proxy, self.ca)

    @cached_property
    def get_cloud_credentials(self) -> Callable[[], Credentials | None]:
        """A function that returns the current credentials for Vertex AI or Bedrock, or None where none are needed."""
        has_key = not {"authorization", "x-goog-api-key"}.isdisjoint(self.headers())
        if has_key or self.api not in ("vertex", "bedrock"):
            return lambda: None
        fetch_credentials = load_google_credentials() if self.api == "vertex" else load_aws_credentials(self.url)
        return RenewingCredentials(fetch_credentials)

    def build_call_config(self, per_segment: Sequence[RunSettings], models: Sequence[str | None]) -> HttpCallConfig:
        """Returns what a worker needs to call the server. It takes the settings and the model of each segment."""
        settings = self._settings
        destinations = [
            (self.request_url(segment_settings, model), self.dialect(segment_settings, model))
            for segment_settings, model in zip(per_segment, models, strict=True)
        ]
        return HttpCallConfig(
            route=self.route,
            headers={"content-type": "application/json"} | self.headers(),
            destinations=destinations,
            secrets=self.secrets(),
            options=msgspec.convert(settings.endpoint, HttpCallOptions, from_attributes=True),
            uses_clock_timestamps=settings.run.timestamps == "clock",
            sends_traceparent=settings.tracing.traceparent and "traceparent" not in self.headers(),
        )

    def request_url(self, settings: RunSettings, model: str | None) -> Url:
        """Returns the URL for a segment's requests.

        A deployment in an Azure URL outranks --model, which may name the model behind it for the sake of its price.
        Only a segment's model replaces it.
        """
        if self.address.azure and not settings.is_set_for(EndpointSettings.model, Scope.SEGMENT):
            model = self.address.model or model
        return self.address.route(model or "", stream=self.stream)

    def dialect(self, settings: RunSettings, model: str | None) -> Dialect:
        """Returns how a segment's requests are encoded, and its replies read."""
        length_field = settings.endpoint.length_field or APIS[self.api].length_field
        is_openai = self.address.provider == "openai" or self.address.azure
        if self.api == "chat" and is_openai and not settings.endpoint.length_field:
            length_field = "max_completion_tokens"
        extra = _merge_body_fields(settings.endpoint)
        if self.api != "template":
            _check_body_fields(extra, settings, length_field)
        return Dialect(
            api=self.api,
            model=model or "",
            stream=self.stream,
            length_field=length_field,
            extra=extra,
            template=settings.template.request.body if settings.template.request else None,
            paths=_reply_paths(settings.template) if self.api == "template" else None,
        )

    def headers(self) -> dict[str, str]:
        """Returns the headers of every request, with the key. The user's headers outrank all others."""
        headers = {"user-agent": f"trilemma/{__version__}", "accept": "*/*", "accept-encoding": "gzip, deflate"}
        if self.api == "anthropic":
            headers |= anthropic.HEADERS
        headers |= self._key.headers
        if self.url.login:
            headers["authorization"] = basic_auth(self.url.login)
        return headers | self._extra_headers

    def secrets(self) -> list[str]:
        """Returns the strings to hide in any text that is shown or stored."""
        settings = self._settings
        secrets = [self._key.value, *self.url.secrets()]
        for segment_settings in (settings, *settings.segments):
            secrets += find_body_secrets(list(segment_settings.endpoint.body))
        if settings.template.request:
            secrets += find_body_secrets(settings.template.request.body)
        for url in (self.url, self.proxy):
            if url and url.login:
                password = url.login.partition(":")[2]
                secrets += [password, basic_auth(url.login).removeprefix("Basic ")]
        for name, value in self._extra_headers.items():
            if is_secret_name(name) or len(value) >= _MIN_KEY_LENGTH:
                last_word = value.split()[-1:]  # the token after a scheme such as Bearer
                secrets += [value, *last_word]
        return list(filter(None, secrets))

    def describe(self, settings: RunSettings, model: str | None) -> dict[str, Any]:
        """Returns the settings for a run's manifest, without any header's value or any field that could be a key."""
        url = str(self.request_url(settings, model))
        if len(self._key.value) >= _MIN_KEY_LENGTH:
            url = url.replace(self._key.value, HIDDEN)
        dialect = self.dialect(settings, model)
        long_secrets = [secret for secret in self.secrets() if len(secret) >= _MIN_KEY_LENGTH]
        description = {
            "url": url,
            "api": self.api,
            "model": model,
            "stream": self.stream,
            "api_key_env": self._key.variable,
            "headers": sorted(self._extra_headers),
            "body": redact_body(dialect.extra, long_secrets),
            "length_field": dialect.length_field,
            "sends_length": _sends_length_limit(dialect),
            "proxy": self.proxy.origin if self.proxy else None,
            "retries": settings.endpoint.retries,
            "max_reply_bytes": settings.endpoint.max_reply,
        }
        if dialect.paths:
            description["template"] = redact_body(dialect.template, long_secrets)
            description["reply_paths"] = {name: str(path) for name, path in asdict(dialect.paths).items() if path}
        return description

    def check_segment(self, segment: Segment, settings: RunSettings, model: str | None) -> None:
        """Raises InputError unless the API can carry a segment's traffic, down to each of the user's prompts."""
        dialect = self.dialect(settings, model)
        placeholders = set(find_placeholders(dialect.template))
        if segment.batch_size and dialect.api != "embeddings" and "prompts" not in placeholders:
            flag = settings.display_name(TrafficSettings.batch_size)
            raise InputError(flag + " needs --api embeddings, or {{prompts}} in a template")
        if dialect.paths and segment.prompts and placeholders.isdisjoint(PROMPT_PLACEHOLDERS):
            flag = settings.display_name(TemplateSettings.request)
            raise InputError(flag + " has no {{prompt}}, so your prompts would not be sent")
        if settings.run.max_spend and segment.generates and not _sends_length_limit(dialect):
            advice = f"{dialect.length_field} cannot be taken out" if dialect.length_field else "use {{max_tokens}}"
            raise InputError(f"--max-spend needs a length limit, so {advice}")
        if segment.prompts is None:
            return
        for prompt in segment.prompts.prompts:
            if prompt.is_plain and not prompt.api:
                continue
            try:
                _check_prompt(prompt, dialect)
            except InputError as error:
                raise segment.prompts.error(prompt.line, error) from None

    def min_output_tokens(self, *, ask_server: bool) -> int:
        """Returns the lowest output limit that the server takes. A proxy may lead to OpenAI, so it has OpenAI's."""
        if self.api != "responses" or self._settings.endpoint.ignore_eos:
            return 1
        if ask_server and self._settings.watch.ask_server and self.address.provider is None:
            with contextlib.suppress(NetError):
                entries = self._list_models(_QUICK_LIST_TIMEOUT_S).values()
                if any(entry.get("owned_by") in _SELF_HOSTED_OWNERS for entry in entries):
                    return 1
        return responses.MIN_OUTPUT_TOKENS

    def discover_model(self) -> str:
        """Returns the only model that the server lists, or raises an error that says how to name one."""
        listing = self.address.models_url()
        if listing is None:
            raise InputError(f"name the {'deployment' if self.address.azure else 'model'} with --model")
        try:
            names = list(self._list_models(_LIST_TIMEOUT_S))
        except NetError as error:
            cause = quote(error.message, self.secrets()).rstrip(".")
            if error.kind is Failure.AUTH:
                raise UnreachableError(f"the server refused the key: {cause}. {self.key_advice()}") from None
            if error.kind in (Failure.NOT_FOUND, Failure.REJECTED):
                raise InputError(f"{listing} lists no models ({cause}); check the URL, or give --model") from None
            if error.kind not in (Failure.TLS, Failure.PROXY):
                cause += ". Check the URL, and that the server is running"
            raise UnreachableError(f"cannot ask {self.url.origin} for its models: {cause}") from None
        if len(names) != 1:
            raise InputError(f"name the model with --model: the server lists {self._format_models(names)}")
        return names[0]

    def model_advice(self, models: Sequence[str]) -> str | None:
        """Returns advice if the server does not list one of these models."""
        try:
            names = list(self._list_models(_LIST_TIMEOUT_S))
        except NetError:
            return None
        missing = [model for model in models if model not in names and f"{model}:latest" not in names]
        if not missing:
            return None
        nearest = suggestion(missing[0], names[:_MAX_MODELS_COMPARED]) if names else ""
        ending = f"; {quote(nearest, self.secrets())}" if nearest.startswith("did") else "."
        return f"Check --model: the server lists {self._format_models(names)}{ending}"

    def key_advice(self) -> str:
        """Returns what to do if the server refuses the credentials."""
        if self.get_cloud_credentials():
            return f"Check that your {'AWS' if self.api == 'bedrock' else 'Google'} credentials may call this model."
        return self._key.advice

    def _format_models(self, names: list[str]) -> str:
        text = ", ".join(quote(name, self.secrets()) for name in names[:_MAX_MODELS_SHOWN]) or "none"
        if len(names) > _MAX_MODELS_SHOWN:
            text += f" and {len(names) - _MAX_MODELS_SHOWN} more"
        return text

    def _list_models(self, timeout_s: float) -> ModelList:
        if self._model_list is None:
            listing = self.address.models_url()
            if listing is None:
                raise NetError(Failure.NOT_FOUND, "it has no list of models")
            self._model_list = fetch_all_models(listing, self._get_json, timeout_s)
        return self._model_list

    def _get_json(self, url: Url, timeout_s: float) -> Any:
        """Returns a page's JSON, or None if it is not JSON. Raises NetError for any status but 200."""
        reply = fetch(self.route, url, self.headers(), min(timeout_s, self._settings.endpoint.timeout_s))
        if reply.status != 200:
            message = describe_http_error(reply.status, reply.headers, reply.body)
            raise NetError(status_to_failure(reply.status), message)
        with contextlib.suppress(*JSON_ERRORS):
            return msgspec.json.decode(reply.body)
        return None


def _parse_address(settings: RunSettings) -> ApiAddress:
    if settings.endpoint.url is None:
        raise InputError("name the server, as in `trilemma bench http://localhost:8000`, or run `trilemma demo`")
    api = settings.endpoint.api
    has_template = settings.template.request is not None
    if api is None and has_template:
        api = "template"
    if (api == "template") != has_template:
        raise InputError("--api template and --request-template go together; give both, or neither")
    address = ApiAddress.from_url(settings.endpoint.url, api)
    return address.in_project(find_google_project()) if address.api == "vertex" else address


def _reply_paths(template: TemplateSettings) -> ReplyPaths:
    assert template.reply_text is not None  # the settings' validation requires it
    return ReplyPaths(
        text=template.reply_text,
        when=template.reply_when,
        done=template.reply_done,
        error=template.reply_error,
        input_tokens=template.reply_input_tokens,
        output_tokens=template.reply_output_tokens,
    )


def _merge_body_fields(settings: EndpointSettings) -> Fields:
    """Returns the fields to add to each request. A null is kept, since it takes a field out of the request."""
    merged: Fields = {"ignore_eos": True} if settings.ignore_eos else {}
    for fields in settings.body:
        nulls = {name: None for name, value in fields.items() if value is None}
        merged = merge_fields(merged, fields) | nulls
    return merged


def _check_body_fields(fields: Fields, settings: RunSettings, length_field: str | None) -> None:
    """Raises InputError for a body field that a flag controls, or that asks for several replies."""
    required_fields = {"stream": "--no-stream"} | dict.fromkeys(_PROMPT_FIELDS, "--prompts")
    length_fields = filter(None, ("max_tokens", "max_completion_tokens", length_field))
    flags = {"model": "--model"} | required_fields | dict.fromkeys(length_fields, "--output-tokens")
    for name, flag in flags.items():
        value = _get_nested(fields, name)
        is_allowed_removal = value is None and name not in required_fields
        if value is not _ABSENT and not is_allowed_removal:
            raise settings.error(EndpointSettings.body, f"{name} is set by {flag}; use that instead")
    for name in ("n", "generationConfig.candidateCount"):
        if _get_nested(fields, name) not in (_ABSENT, None, 1):
            raise settings.error(EndpointSettings.body, f"{name} must be 1, since several replies have no one latency")


def _get_nested(fields: Any, dotted_name: str) -> Any:
    """Returns a field such as `options.num_predict`, or `_ABSENT`."""
    for name in dotted_name.split("."):
        fields = fields.get(name, _ABSENT) if isinstance(fields, dict) else _ABSENT
    return fields


def _sends_length_limit(dialect: Dialect) -> bool:
    if dialect.length_field:
        is_taken_out = _get_nested(dialect.extra, dialect.length_field) is None
        return not is_taken_out
    return "max_tokens" in find_placeholders(dialect.template)


def _check_prompt(prompt: Prompt, dialect: Dialect) -> None:
    """Raises InputError if one of the user's rows cannot be sent to this API."""
    messages, fields = prompt.messages_and_fields()
    try:
        is_portable = prompt.api != "embeddings" and not prompt.has_media and set(fields) <= _PORTABLE_FIELDS
        body_api = "chat" if dialect.api == "websocket" else dialect.api
        if prompt.api not in (None, body_api) and not is_portable:
            raise InputError(f"this row was written for another API; give --api {prompt.api}")
        if not messages and APIS[dialect.api].prompt_field not in fields:
            raise InputError(f"this row is in the form of another API than {dialect.api}; check --api")
        if len(messages) > 1 and not dialect.sends_history:
            raise InputError("it has several messages, and the template has no {{messages}} or {{history}}")
        dialect.body(ModelRequest(messages, 1, fields))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"its images, tools or format are not in OpenAI's form ({type(error).__name__}: {error})"
        raise InputError(cause[:300]) from None


def fetch_all_models(listing: Url, get_json: Callable[[Url, float], Any], timeout_s: float) -> ModelList:
    """Returns a server's models from all the pages of its list, as Anthropic's and Gemini's have several.

    `get_json` fetches a URL within a time, and `timeout_s` covers all pages. It raises NetError rather than return part
    of the list, from which a model would seem to be missing.
    """
    deadline = monotonic() + timeout_s
    models: ModelList = {}
    url = listing
    for _ in range(MAX_MODEL_PAGES):
        left_s = deadline - monotonic()
        if left_s <= 0:
            raise NetError(Failure.TIMEOUT, f"its list of models took over {timeout_s:g} s")
        page = get_json(url, left_s)
        listed = parse_model_list(page)
        if listed is None:
            raise NetError(Failure.NOT_FOUND, "its reply is not a list of models")
        next_query = _next_page_query(page)
        is_repeated = bool(listed) and listed.keys() <= models.keys()  # a server that ignores the cursor
        models |= listed
        if next_query is None or is_repeated:
            return models
        url = replace(listing, query="&".join(filter(None, (listing.query, next_query))))
    raise NetError(Failure.NOT_FOUND, f"its list of models has over {MAX_MODEL_PAGES} pages")


def parse_model_list(document: Any) -> ModelList | None:
    """Returns the models in any API's list of them, or None if the document is no such list."""
    entries = document
    if isinstance(document, dict):
        entries = next((document[key] or [] for key in ("data", "models") if key in document), None)
    if not isinstance(entries, list):
        return None
    models: ModelList = {}
    for entry in entries:
        if not isinstance(entry, dict):
            return None
        name = entry.get("id") or entry.get("name")
        if not isinstance(name, str):
            return None
        if "id" not in entry:
            name = name.removeprefix("models/")  # Gemini's
        models[name] = entry
    return models


def _next_page_query(page: Any) -> str | None:
    if not isinstance(page, dict):
        return None
    if page.get("has_more") is True:
        name = "after_id"
        cursor = page.get("last_id")
    else:
        name = "pageToken"
        cursor = page.get("nextPageToken")
    if not cursor or not isinstance(cursor, str):
        return None
    return f"{name}={urllib.parse.quote(cursor, safe='')}"
