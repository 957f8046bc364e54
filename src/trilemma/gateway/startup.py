"""Starts a gateway: it loads the settings, finds each pool's credentials, and serves until a signal stops it."""

import asyncio
import contextlib
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trilemma.assistant.settings import ANY_MODEL, AssistantSettings, CacheSettings, describe_assistant
from trilemma.config.loading import load_table
from trilemma.config.schema import Layer, load_layer
from trilemma.config.values import Origin, ValueSource
from trilemma.errors import InputError, TrilemmaError, needs_extra
from trilemma.files.text import decode_text
from trilemma.gateway.keys import read_keys
from trilemma.gateway.resolve import resolve_addresses, resolve_setup
from trilemma.gateway.settings import GatewaySettings, PoolSettings, read_gateway_file
from trilemma.gateway.setup import GatewaySetup, LoadedGateway, Pool, PoolCredentials
from trilemma.loadgen.credentials import (
    EndpointKey,
    RenewingCredentials,
    find_api_key,
    find_body_secrets,
    key_header_names,
    load_aws_credentials,
    load_google_credentials,
)
from trilemma.loadgen.http_worker import raise_file_limit
from trilemma.loadgen.messages import Credentials
from trilemma.net.sockets import LISTEN_BACKLOG, listen
from trilemma.net.url import ApiAddress, Url, basic_auth
from trilemma.text import is_secret_name
from trilemma.units import counted

with needs_extra("gateway", "The gateway"):
    import uvloop

    from trilemma.gateway.proxy.worker import build_server_tls, tune_garbage_collector
    from trilemma.gateway.supervisor import Supervisor

_UPSTREAM_POOL = "upstream"  # the name of the pool that --upstream makes
_UPSTREAM_KEY_VARIABLE = "TRILEMMA_API_KEY"
_MIN_SECRET_LENGTH = 12  # a header's value of this length is hidden, whatever the header is called
_MAX_KEY_FILE_BYTES = 16_384
_MAX_LISTED_TENANTS = 10


def load_gateway(file: Path | None, flags: Layer | None = None) -> LoadedGateway:
    """Reads and checks a gateway's file, with the flags over it. Without a file, the flags describe its one pool."""
    settings, document = _read_settings(file, flags or Layer())
    setup = resolve_setup(settings, file, assistant_tables=document.get("assistants", {}))
    key_variable = None if file else _UPSTREAM_KEY_VARIABLE
    credentials = {pool.name: _find_credentials(settings.pools[pool.name], pool, key_variable) for pool in setup.pools}
    _try_assistants(setup, file)
    return LoadedGateway(setup, credentials)


def check_setup(setup: GatewaySetup) -> list[str]:
    """Checks the certificate and the keys file, and returns what an operator should know before the gateway starts."""
    build_server_tls(setup.server)
    tenants_with_keys = {key.tenant for key in read_keys(Path(setup.keys))} if setup.keys else set()
    notes = [_describe_pool(pool) for pool in setup.pools]
    for assistant in setup.assistants.values():
        notes += describe_assistant(assistant)
        if model := next(_find_unguarded_models(setup, assistant), None):
            advice = "To prevent that, set `models` on each tenant"
            notes.append(f"Clients can bypass those checks by asking for {model} directly. {advice}.")
    if not setup.needs_keys:
        warning = "" if setup.server.is_loopback else " Anyone who reaches it can use it."
        notes.append(f"It has no tenants, so it needs no key.{warning}")
    elif keyless := [name for name in setup.tenants if name not in tenants_with_keys]:
        names = ", ".join(keyless[:_MAX_LISTED_TENANTS])
        notes.append(f"No key exists yet for {names}; make one with `trilemma keys create`.")
    if setup.records:
        notes.append(f"Runs go to {setup.records.folder}.")
    return notes


def run_gateway(
    loaded: LoadedGateway,
    *,
    load_again: Callable[[], LoadedGateway],
    log: Callable[[str], None],
    on_serving: Callable[[str], None],
) -> None:
    """Serves until SIGINT or SIGTERM. SIGHUP calls `load_again`, and `on_serving` gets the gateway's URL."""
    raise_file_limit()
    server = loaded.setup.server
    with listen(server.host, server.port, "--host or --port") as listener:
        listener.listen(LISTEN_BACKLOG)
        uvloop.run(_serve(Supervisor(loaded, load_again, log), listener, on_serving))


async def _serve(supervisor: Supervisor, listener: socket.socket, on_serving: Callable[[str], None]) -> None:
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, supervisor.stop)
    loop.add_signal_handler(signal.SIGTERM, supervisor.stop)
    loop.add_signal_handler(signal.SIGHUP, supervisor.reload)
    host, port = listener.getsockname()[:2]
    url = Url(secure=bool(supervisor.setup.server.tls_cert), host=host, port=port)
    serving = asyncio.create_task(supervisor.is_serving.wait())
    serving.add_done_callback(lambda task: None if task.cancelled() else on_serving(url.origin))
    tune_garbage_collector()
    await supervisor.run(listener)


# Settings


def _read_settings(file: Path | None, flags: Layer) -> tuple[GatewaySettings, dict[str, Any]]:
    """Returns the settings, and the TOML document that they came from."""
    document, source = read_gateway_file(file) if file else ({}, ValueSource("", Origin.FLAG))
    settings = load_table(GatewaySettings, document, source, flags)
    if file is None:
        pool = load_layer(PoolSettings, flags, table_label=f"pools.{_UPSTREAM_POOL}")
        settings = replace(settings, pools={_UPSTREAM_POOL: pool})
    elif not settings.pools:
        raise InputError(f'{file} names no backend; add [pools.main] with url = "http://localhost:8000"')
    if CacheSettings.semantic in flags:
        settings = replace(settings, assistants=_add_caches(settings, source, flags))
    return settings, document


def _add_caches(settings: GatewaySettings, source: ValueSource, flags: Layer) -> dict[str, AssistantSettings]:
    """Gives every assistant a cache, for --semantic-cache. A gateway without assistants gets one for all its models."""
    catch_all_label = source.child("assistants").child(ANY_MODEL).label
    assistants = dict(settings.assistants) or {ANY_MODEL: load_layer(AssistantSettings, flags, catch_all_label)}
    for name, assistant in assistants.items():
        if assistant.cache is None:
            cache = load_layer(CacheSettings, flags, table_label=f"{assistant.table_label}.cache")
            assistants[name] = replace(assistant, cache=cache)
    return assistants


def _try_assistants(setup: GatewaySetup, file: Path | None) -> None:
    """Builds each assistant once, so that a missing model, index or function is found before a worker needs it."""
    for settings in setup.assistants.values():
        from trilemma.assistant.pipeline import build_assistant

        try:
            build_assistant(settings)
        except InputError as error:
            raise InputError(f"{file}: {error}" if file else str(error).partition(": ")[2]) from None
    # Several workers are other processes, which load their own models. A single one is this process.
    models = sys.modules.get("trilemma.assistant.models")
    if models and setup.server.workers > 1:
        models.unload_models()


def _describe_pool(pool: Pool) -> str:
    if pool.is_adaptive:
        slots = "adaptive slots"
    elif pool.slots:
        slots = counted(pool.slots, "slot")
    else:
        slots = "no limit on slots"
    return f"Pool {pool.name}: {counted(len(pool.backends), 'backend')}, rank {pool.rank}, {slots}."


def _find_unguarded_models(setup: GatewaySetup, assistant: AssistantSettings) -> Iterator[str]:
    """Yields the models behind an assistant's guards that some tenant can also call directly."""
    if not assistant.guards:
        return
    for model in assistant.answering_models:
        is_allowed = any(tenant.may_use(model) for tenant in setup.tenants.values())
        if is_allowed and not setup.find_assistant(model, "chat"):
            yield model


# Credentials


def _find_credentials(settings: PoolSettings, pool: Pool, key_variable: str | None) -> Callable[[], PoolCredentials]:
    """Returns a function that gives a pool's current credentials. `key_variable` is tried before a provider's own."""
    address = resolve_addresses(settings)[0]
    key_label = settings.display_name(PoolSettings.api_key_env)
    key = find_api_key(address, settings.api_key_env, key_label, key_variable, to_loopback=False)
    login = {"authorization": basic_auth(address.base.login)} if address.base.login else {}
    stated_headers = login | settings.headers
    fixed_headers = stated_headers if settings.api_key_file else key.headers | stated_headers
    fixed_secrets = [key.value, *_list_secrets(pool, stated_headers)]
    get_renewed = _start_renewal(settings, address, fixed_headers)

    def get_credentials() -> PoolCredentials:
        renewed = get_renewed()
        aws = None
        if renewed.aws_key_id:
            aws = (renewed.aws_key_id, renewed.aws_secret or "", renewed.aws_token, renewed.aws_region or "")
        secrets = [*fixed_secrets, *renewed.secrets()]
        if settings.api_key_file:
            secrets += renewed.headers.values()
        return PoolCredentials(headers=fixed_headers | renewed.headers, aws=aws, secrets=list(filter(None, secrets)))

    return get_credentials


def _list_secrets(pool: Pool, headers: dict[str, str]) -> Iterator[str]:
    """Yields the secrets in a pool's body, its URLs, its proxies and these headers."""
    yield from find_body_secrets(pool.body)
    proxies = [backend.proxy for backend in pool.backends if backend.proxy]
    for url in (*pool.url, *pool.urls, *proxies):
        yield from url.secrets()
    for name, value in headers.items():
        if is_secret_name(name) or len(value) >= _MIN_SECRET_LENGTH:
            yield value
            yield from value.split()[-1:]  # without a scheme such as Bearer


def _start_renewal(
    settings: PoolSettings, address: ApiAddress, fixed_headers: dict[str, str]
) -> Callable[[], Credentials]:
    """Returns the source of the credentials that expire: a key file, the pool's cloud, or one that gives none."""
    has_fixed_key = "authorization" in fixed_headers or "x-goog-api-key" in fixed_headers
    try:
        if settings.api_key_file:
            return _RenewedKeyFile(Path(settings.api_key_file), key_header_names(address))
        if address.api == "vertex" and not has_fixed_key:
            return RenewingCredentials(load_google_credentials())
        if address.api == "bedrock" and not has_fixed_key:
            return RenewingCredentials(load_aws_credentials(address.base))
    except TrilemmaError as error:
        setting = PoolSettings.api_key_file if settings.api_key_file else PoolSettings.url
        raise type(error)(f"{settings.display_name(setting)}: {error}") from None
    return Credentials


class _RenewedKeyFile:
    """A file with a key that something else renews. While it is missing or half written, the last key stands."""

    def __init__(self, path: Path, header_names: tuple[str, ...]) -> None:
        self._path = path
        self._header_names = header_names
        self._credentials = self._read()

    def __call__(self) -> Credentials:
        with contextlib.suppress(InputError):
            self._credentials = self._read()
        return self._credentials

    def _read(self) -> Credentials:
        try:
            with self._path.open("rb") as file:
                key = decode_text(file.read(_MAX_KEY_FILE_BYTES)).strip()
        except OSError as error:
            raise InputError(f"cannot read {self._path}: {error.strerror}") from None
        except UnicodeError:
            key = ""
        if not (key and key.isascii() and key.isprintable()):
            raise InputError(f"{self._path} must hold one line, with the key alone")
        is_entra_token = key.startswith("eyJ") and self._header_names == ("api-key",)  # Azure takes it only as a bearer
        header_names = ("authorization",) if is_entra_token else self._header_names
        return Credentials(headers=EndpointKey(None, key, header_names).headers)
