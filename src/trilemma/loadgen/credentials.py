"""Finds a server's credentials, and keeps them from every other server and out of stored runs.

The rules:

- A provider's usual variable, such as OPENAI_API_KEY, is set on many machines. It goes only to that provider or to
  this machine.
- A file's key, headers and secret body fields belong to the file's URL. If a flag or a variant names another origin,
  they are withheld, and the user is told.
- Google's and AWS's libraries would by default ask a cloud's metadata address for credentials. The user did not name
  that host, so here they read only the environment and the user's files, unless those name it as their source.
"""

import contextlib
import copy
import json
import os
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from trilemma.config.schema import Layer, Overrides, Setting, get_field
from trilemma.errors import InputError, TrilemmaError, UnreachableError, needs_extra
from trilemma.loadgen.messages import Credentials
from trilemma.loadgen.settings import EndpointSettings, Notify, RunSettings, TemplateSettings
from trilemma.net.url import ApiAddress, Url
from trilemma.text import HIDDEN, is_credential_name, is_secret_name, quote
from trilemma.workload.settings import GoldenSetSettings, WorkloadSettings

R = TypeVar("R", bound=RunSettings)

_PROVIDER_VARIABLES = {
    "openai": ("OPENAI_API_KEY",),
    "azure": ("AZURE_OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY",),
    "gemini": ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    "bedrock": ("AWS_BEARER_TOKEN_BEDROCK",),
}
_KEY_HEADERS = {"azure": "api-key", "anthropic": "x-api-key", "gemini": "x-goog-api-key"}
_OPENAI_APIS = ("chat", "completions", "responses", "embeddings", "websocket")

_RENEW_EVERY_S = 20.0
_GOOGLE_TOKEN_TIMEOUT_S = 20
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_AWS_METADATA_PROVIDERS = ("iam-role", "container-role")

_KEY_SETTINGS: list[Setting] = [EndpointSettings.api_key_env, EndpointSettings.headers]
_BODY_SETTINGS: list[Setting] = [EndpointSettings.body, TemplateSettings.request]

_PLACEHOLDER = re.compile(r"\{\{\s*\w+\s*\}\}")
_OPAQUE_VALUE = re.compile(r"[\w.~+/=:!@#$%^&*-]{8,}", re.ASCII)
_PLAIN_WORDS = re.compile(r"[a-z]{1,15}(_[a-z]{1,15})*")
_ISSUED_KEY = re.compile(  # the forms that providers give their keys
    r"Bearer [\w.~+/=-]+|(sk-|gsk_|xai-|hf_|gh[pousr]_|github_pat_|xox[abp]-|AIza|ya29\.)(?=[\w.-]*\d)[\w.~+/=-]{16,}"
    r"|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]+\.[\w-]+\.[\w-]+",
    re.ASCII,
)
_EVERYDAY_NAMES = ("key", "code", "signature")  # as in a filter: {"key": "department", "value": "sales"}
_SCHEMA_FIELDS = ("properties", "$defs", "definitions")


# API keys


class EndpointKey(NamedTuple):
    """An API key, the variable that it came from, and the headers that carry it. Without a key, `value` is empty."""

    variable: str | None = None
    value: str = ""
    header_names: tuple[str, ...] = ()
    default_variable: str | None = None  # where a key that was not found could be put

    @property
    def headers(self) -> dict[str, str]:
        """The headers to send."""
        return {name: f"Bearer {self.value}" if name == "authorization" else self.value for name in self.header_names}

    @property
    def advice(self) -> str:
        """What to do if the server refuses the key."""
        if self.variable:
            return f"The key came from {self.variable}; check it, or name another variable with --api-key-env."
        if self.default_variable is None:
            return "No key was found, and another server's is never sent; give this variant an api-key-env."
        return f"No key was found; put one in {self.default_variable}, or name its variable with --api-key-env."


def find_api_key(
    address: ApiAddress,
    variable: str | None,
    setting_name: str,
    default_variable: str | None,
    *,
    to_loopback: bool = True,
) -> EndpointKey:
    """Returns the key in the `variable` that the user named, or else in `default_variable`, or else the provider's.

    `setting_name` is what an error calls the setting. Without `to_loopback`, this machine gets no provider's key.
    """
    if variable is not None and not os.environ.get(variable, "").strip():
        shown = variable if re.fullmatch(r"[A-Z_][A-Z0-9_]{0,40}", variable) else "that name"  # it may be the key
        raise InputError(
            f"{setting_name}: no environment variable called {shown} is set; give the variable's name, not the key"
        )
    candidates = [variable] if variable else [default_variable, *_provider_variables(address, to_loopback=to_loopback)]
    for candidate in filter(None, candidates):
        value = os.environ.get(candidate, "").strip()
        if not value:
            continue
        if not (value.isascii() and value.isprintable()):
            raise InputError(f"the key in {candidate} holds a line break or another odd character; set it again")
        return EndpointKey(candidate, value, key_header_names(address))
    return EndpointKey(default_variable=default_variable)


def key_header_names(address: ApiAddress) -> tuple[str, ...]:
    """Returns the headers that carry a key to this address."""
    name = _KEY_HEADERS.get(_api_vendor(address), "authorization")
    if address.api == "anthropic" and address.provider is None:
        return name, "authorization"  # servers that copy Anthropic's API differ on which one they read
    return (name,)


def _provider_variables(address: ApiAddress, *, to_loopback: bool) -> tuple[str, ...]:
    url = address.base
    if url.is_loopback and to_loopback:
        return _PROVIDER_VARIABLES.get(_api_vendor(address), ())
    if address.provider and url.secure and url.port == 443:
        return _PROVIDER_VARIABLES.get(address.provider, ())
    return ()


def _api_vendor(address: ApiAddress) -> str:
    """Returns the provider whose API an address speaks, whoever hosts it."""
    if address.azure:
        return "azure"
    return "openai" if address.api in _OPENAI_APIS else address.api


# Vertex AI and Bedrock


class RenewingCredentials:
    """Returns the current credentials when called, and never waits: a thread renews them well before they expire."""

    def __init__(self, fetch: Callable[[], Credentials], clock: Callable[[], float] = monotonic) -> None:
        self._fetch = fetch
        self._clock = clock
        self._credentials = fetch()
        self._last_renewal_s = clock()
        self.renewal = threading.Thread()

    def __call__(self) -> Credentials:
        """Returns the credentials, and starts a renewal if one is due."""
        if self._clock() - self._last_renewal_s > _RENEW_EVERY_S and not self.renewal.is_alive():
            self._last_renewal_s = self._clock()
            self.renewal = threading.Thread(target=self._renew, daemon=True)
            self.renewal.start()
        return self._credentials

    def _renew(self) -> None:
        with contextlib.suppress(TrilemmaError):  # the old ones stay; once they expire, requests fail as `auth`
            self._credentials = self._fetch()


def find_google_project() -> str | None:
    """Returns the Google Cloud project that the environment or the file of credentials names."""
    if project := os.environ.get("GOOGLE_CLOUD_PROJECT"):
        return project
    with contextlib.suppress(OSError, ValueError, AttributeError):
        stored = json.loads(_google_credentials_file().read_bytes())
        project = stored.get("project_id") or stored.get("quota_project_id")
        return str(project) if project else None
    return None


def load_google_credentials() -> Callable[[], Credentials]:
    """Reads the user's Google credentials, and returns a function that gets a valid access token for them."""
    with needs_extra("vertex", "Vertex AI"):
        import google.auth
        from google.auth.transport.requests import Request
    file = _google_credentials_file()
    if not file.is_file():  # with a file, the library looks no further
        raise InputError(
            f"Vertex AI needs credentials, and {file} is not a file. Run `gcloud auth application-default "
            "login`, set GOOGLE_APPLICATION_CREDENTIALS, or put an access token in TRILEMMA_API_KEY"
        )
    try:
        account: Any = google.auth.default(_GOOGLE_SCOPES)[0]
    except Exception as error:  # a damaged file raises several kinds
        raise InputError(f"cannot use the credentials in {file}: {quote(str(error))}") from None
    send: Any = Request()

    def send_with_timeout(*args: Any, **keywords: Any) -> Any:
        return send(*args, **keywords | {"timeout": _GOOGLE_TOKEN_TIMEOUT_S})

    def fetch() -> Credentials:
        try:
            if not account.valid:
                account.refresh(send_with_timeout)
        except google.auth.exceptions.GoogleAuthError as error:
            raise UnreachableError(f"Google gave no access token: {quote(str(error))}") from None
        headers = {"authorization": f"Bearer {account.token}"}
        if account.quota_project_id:
            headers["x-goog-user-project"] = account.quota_project_id
        return Credentials(headers=headers)

    return fetch


def _google_credentials_file() -> Path:
    default_folder = (
        Path(os.environ["APPDATA"], "gcloud") if "APPDATA" in os.environ else Path.home() / ".config/gcloud"
    )
    gcloud_file = Path(os.environ.get("CLOUDSDK_CONFIG", default_folder), "application_default_credentials.json")
    return Path(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or gcloud_file)


def load_aws_credentials(url: Url) -> Callable[[], Credentials]:
    """Finds the user's AWS credentials, and returns a function that gets the current key for signing."""
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    try:
        session = Session()
        resolver = session.get_component("credential_provider")
        for name in _AWS_METADATA_PROVIDERS:
            resolver.remove(name)
        in_host = re.search(r"bedrock-runtime(?:-fips)?\.([\w-]+)\.", url.host)
        region = in_host[1] if in_host else os.environ.get("AWS_REGION") or session.get_config_variable("region")
        account = session.get_credentials()
    except BotoCoreError as error:
        raise InputError(f"cannot read the AWS credentials: {quote(str(error))}") from None
    if account is None:
        raise InputError(
            "Bedrock needs credentials: set AWS_PROFILE, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "AWS_BEARER_TOKEN_BEDROCK. A machine's own role is not looked up; `aws configure export-credentials` "
            "prints it"
        )
    if not region:
        raise InputError("Bedrock needs a region to sign for, and the URL names none; set AWS_REGION")

    def fetch() -> Credentials:
        try:
            key = account.get_frozen_credentials()
        except (BotoCoreError, ClientError, RuntimeError) as error:
            raise UnreachableError(f"AWS gave no credentials: {quote(str(error))}") from None
        return Credentials(aws_key_id=key.access_key, aws_secret=key.secret_key, aws_token=key.token, aws_region=region)

    return fetch


# Keeping one server's secrets from another


def withhold_file_secrets(file_layer: Layer, arguments: Layer, path: Path, notify: Notify) -> Layer:
    """Returns a file's values without the secrets that are for another server than the arguments name."""
    if _origins_differ(file_layer.get(GoldenSetSettings.judge), arguments.get(GoldenSetSettings.judge)):
        file_layer = file_layer.without(GoldenSetSettings.judge_key_env)
    if not _origins_differ(file_layer.get(EndpointSettings.url), arguments.get(EndpointSettings.url)):
        return file_layer
    withheld: list[str] = []
    file_layer = _strip_secrets(file_layer, withheld)
    if withheld:
        names = ", ".join(dict.fromkeys(withheld))
        notify(f"The keys and headers in {path} are for another server, and are not sent to this one: {names}.")
    return file_layer


def apply_variant(settings: R, variant: Layer, key_origin: str | None, notify: Notify) -> R:
    """Returns the settings of one variant. The keys and headers that all variants share go only to `key_origin`."""
    settings = settings.without(RunSettings.variant_overrides)
    url = variant.get(EndpointSettings.url)
    if url and key_origin not in (None, url.origin):
        secret_settings = [*_KEY_SETTINGS, *_BODY_SETTINGS, WorkloadSettings.segment_overrides]
        withheld: list[str] = []
        harmless = _strip_secrets(settings.as_layer(secret_settings), withheld)
        settings = replace(settings.without(*secret_settings).apply(harmless), default_key_variable=None)
        if withheld:
            names = ", ".join(dict.fromkeys(withheld))
            fix = "give its variant its own api-key-env, header or body"
            notify(f"The shared keys and headers are not sent to {url.origin} ({names}); {fix}.")
    settings = settings.apply(variant)
    settings.validate()
    return settings


def _origins_differ(first: Url | None, second: Url | None) -> bool:
    return first is not None and second is not None and first.origin != second.origin


def _strip_secrets(layer: Layer, withheld: list[str]) -> Layer:
    """Removes the secrets of a layer, its segments and its variants, and adds their names to `withheld`."""
    withheld += [get_field(setting).name for setting in _KEY_SETTINGS if setting in layer]
    layer = layer.without(*_KEY_SETTINGS)

    if EndpointSettings.body in layer:
        fields = copy.deepcopy(layer.get(EndpointSettings.body) or ())
        withheld += _remove_secret_fields(list(fields))
        layer = layer.with_value(EndpointSettings.body, fields)

    template = copy.deepcopy(layer.get(TemplateSettings.request))
    if template:
        withheld += _remove_secret_fields(template.body)
        layer = layer.with_value(TemplateSettings.request, template)

    for setting in (RunSettings.variant_overrides, WorkloadSettings.segment_overrides):
        parts = layer.get(setting)
        if parts:
            layer = layer.with_value(setting, tuple(_strip_part_secrets(part, withheld) for part in parts))
    return layer


def _strip_part_secrets(part: Overrides, withheld: list[str]) -> Overrides:
    if EndpointSettings.url in part.layer:  # a variant's secrets are for its own URL
        return part
    return Overrides(part.name, _strip_secrets(part.layer, withheld))


# Secrets in request bodies


def find_body_secrets(body: Any) -> Iterator[str]:
    """Yields the strings in a JSON body that are secrets, at any depth."""
    for container, key in _secret_fields(body):
        yield from _all_strings(container[key])


def redact_body(body: Any, secrets: list[str]) -> Any:
    """Returns a copy of a body to store, which hides its secret fields and any string that holds one of `secrets`."""
    body = copy.deepcopy(body)
    for container, key in list(_secret_fields(body)):
        container[key] = HIDDEN
    return _redact_strings(body, secrets)


def _remove_secret_fields(body: Any) -> list[str]:
    """Takes the secret fields out of a body, leaves the fields around them, and returns what to call them."""
    fields = list(_secret_fields(body))
    for container, key in reversed(fields):  # from the end, so that positions in a list stay valid
        del container[key]
    return [f"the body field {str(key)[:60]}" for _, key in fields]


def _secret_fields(value: Any) -> Iterator[tuple[Any, str | int]]:
    """Yields each secret as the object or list that holds it, and its name or position there."""
    if isinstance(value, dict):
        for name, child in value.items():
            if _is_secret(name, child):
                yield value, name
            elif name in _SCHEMA_FIELDS and _is_table_of_schemas(child):
                yield from _secret_fields(list(child.values()))  # a schema's property called password holds none
            else:
                yield from _secret_fields(child)
    elif isinstance(value, list):
        for position, child in enumerate(value):
            if _is_secret("", child):
                yield value, position
            else:
                yield from _secret_fields(child)


def _is_secret(name: str, value: Any) -> bool:
    """Returns whether a field is a secret.

    A credential's name settles it, and so does a provider's form of key. An ambiguous name needs an opaque value.
    """
    if value is None or isinstance(value, bool):
        return False
    if isinstance(value, str) and (not value or _PLACEHOLDER.fullmatch(value)):
        return False
    if is_credential_name(name):
        return True
    if not isinstance(value, str):
        return False
    if _ISSUED_KEY.fullmatch(value) or name.lower() == "token":
        return True
    if name.lower() in _EVERYDAY_NAMES and _PLAIN_WORDS.fullmatch(value):
        return False
    return is_secret_name(name) and bool(_OPAQUE_VALUE.fullmatch(value))


def _is_table_of_schemas(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(schema, dict | bool) for schema in value.values())


def _all_strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for child in value:
            yield from _all_strings(child)
    elif isinstance(value, str):
        yield value


def _redact_strings(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {name: _redact_strings(child, secrets) for name, child in value.items()}
    if isinstance(value, list):
        return [_redact_strings(child, secrets) for child in value]
    if isinstance(value, str) and any(secret in value for secret in secrets):
        return HIDDEN
    return value
