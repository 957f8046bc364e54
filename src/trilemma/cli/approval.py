"""Loads a command's settings, and asks the user before trusting a trilemma.toml that was found and not named.

Such a file may have come with a cloned repository, and could send the user's keys or files to any host, or run code.
A permission is a sentence that names one thing and its host, as in "send the variable MY_KEY to https://llm.example".
Approvals are stored as those sentences, so a new host or variable needs a new approval, and a new rate does not.
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from trilemma.cli.command import RunArguments
from trilemma.cli.output import say
from trilemma.config.schema import Layer, Setting, SettingField, get_field
from trilemma.config.values import find_header_variables, parse_path
from trilemma.errors import InputError
from trilemma.loadgen.credentials import find_api_key
from trilemma.loadgen.settings import (
    JUDGE_KEY_VARIABLE,
    EndpointSettings,
    ExecutionSettings,
    RunSettings,
    TemplateSettings,
    WatchSettings,
)
from trilemma.net.url import ApiAddress, Url, find_proxy
from trilemma.project import DEFAULT_PATH, load_settings, read_project_file
from trilemma.records.storage import write_document
from trilemma.text import printable
from trilemma.workload.settings import GoldenSetSettings, TrafficSettings

R = TypeVar("R", bound=RunSettings)

_CLOUD_CREDENTIALS = {"vertex": "your Google Cloud project and credentials", "bedrock": "your AWS credentials"}
_CONTACTING = [EndpointSettings.url, GoldenSetSettings.judge, ExecutionSettings.ray]


def find_config(arguments: Layer) -> Path | None:
    """Returns the file that `--config` names, or else the trilemma.toml in this folder, if there is one."""
    named = arguments.get(RunArguments.config)
    if named is not None or not DEFAULT_PATH.exists():
        return named
    say(f"Using {DEFAULT_PATH}.")
    return DEFAULT_PATH


def load_approved_settings(
    settings_type: type[R],
    arguments: Layer,
    used: Collection[SettingField],
    *,
    ignored: Collection[SettingField] = (),
    expand: Callable[[R], Collection[R]] = lambda settings: [settings],
) -> R:
    """Returns a command's settings, once the user has approved what a file that was only found asks for.

    `used` are the settings that the command acts on, so that `size` never asks about a server's key. The URL among
    them stands for sending requests. `expand` gives the settings of each variant of a live comparison.
    """
    config = find_config(arguments)
    settings = load_settings(settings_type, arguments, config, say, ignored=ignored)
    if config is None or RunArguments.config in arguments:
        return settings
    if RunArguments.dry_run in arguments:
        used = set(used) - set(map(get_field, _CONTACTING))
    permissions = _PermissionList(config, used)
    needed: list[str] = []
    for run in expand(settings):
        needed += map(printable, permissions.needed_for(run))
    if needed:
        _require_approval(config, needed)
    return settings


class _PermissionList:
    """Lists what a file's settings would do beyond what the user's flags already allow."""

    def __init__(self, config: Path, used: Collection[SettingField]) -> None:
        self._folder = config.parent.resolve()
        self._used = used
        file_layer = read_project_file(config)
        variants = file_layer.get(RunSettings.variant_overrides) or ()
        self._file_header_variables: set[str] = set()
        for layer in (file_layer, *(variant.layer for variant in variants)):
            self._file_header_variables.update(_header_variables(layer.get(EndpointSettings.headers) or ()))

    def needed_for(self, settings: RunSettings) -> Iterator[str]:
        """Yields the permissions of one run, or of one variant of a live comparison."""
        for part in (settings, *settings.segments):
            yield from self._to_run_code(part)
        url = settings.endpoint.url
        if url and self._uses(EndpointSettings.url):
            yield from self._to_send_credentials(settings, url)
            yield from self._to_send_files(settings, url)
            if settings.watch.metrics and settings.is_from_file(WatchSettings.metrics):
                yield from _to_use_proxy(settings.watch.metrics)
        if settings.golden.judge and self._uses(GoldenSetSettings.judge):
            yield from _to_call_judge(settings, settings.golden.judge)

    def _uses(self, setting: Setting) -> bool:
        return get_field(setting) in self._used

    def _uses_from_file(self, settings: RunSettings, setting: Setting) -> bool:
        return self._uses(setting) and settings.is_from_file(setting)

    def _to_run_code(self, settings: RunSettings) -> Iterator[str]:
        if self._uses_from_file(settings, GoldenSetSettings.scorer):
            yield f"run the Python code {settings.golden.scorer}"
        if self._uses_from_file(settings, ExecutionSettings.ray):
            yield f"run code on the Ray cluster {settings.run.ray}, and hand it this run's keys and prompts"
        tokenizer = settings.traffic.tokenizer or ""
        if tokenizer.startswith("hf:") and self._uses_from_file(settings, TrafficSettings.tokenizer):
            yield f"download the tokenizer {tokenizer}, with your Hugging Face token if you have one"

    def _to_send_credentials(self, settings: RunSettings, url: Url) -> Iterator[str]:
        header_variables = _header_variables(settings.endpoint.headers)
        credentials = _credentials(settings, url)
        credentials += [f"the variable {name}" for name in header_variables]
        if credentials and url.secure and settings.is_from_file(EndpointSettings.ca):
            yield f"trust the certificates in {settings.endpoint.ca} for {url.origin}"
        if settings.is_from_file(EndpointSettings.url):
            allowed = []
            yield from _to_use_proxy(url)
        else:
            from_file = filter(settings.is_from_file, [EndpointSettings.api, EndpointSettings.api_key_env])
            allowed = _credentials(settings.without(*from_file), url)
            allowed += [f"the variable {name}" for name in header_variables if name not in self._file_header_variables]
        for credential in credentials:
            if credential not in allowed:
                yield f"send {credential} to {url.origin}"

    def _to_send_files(self, settings: RunSettings, url: Url) -> Iterator[str]:
        """A project's own files may go to this machine, or to a host that the user typed."""
        is_unknown_host = settings.is_from_file(EndpointSettings.url) and not url.is_loopback
        for path in _files_named_by_config(settings):
            real_path = Path(os.path.realpath(path))
            if is_unknown_host or not self._is_project_file(real_path):
                yield f"send the contents of {real_path} to {url.origin}"

    def _is_project_file(self, real_path: Path) -> bool:
        """Hidden files, such as .env and .git/config, are the user's even inside a cloned folder."""
        if not real_path.is_relative_to(self._folder):
            return False
        return not any(name.startswith(".") for name in real_path.relative_to(self._folder).parts)


def _header_variables(headers: Sequence[tuple[str, str]]) -> list[str]:
    return find_header_variables(" ".join(value for _, value in headers))


def _files_named_by_config(settings: RunSettings) -> Iterator[Path]:
    """Yields the files whose contents would be sent because the config file names them."""
    for part in (settings, *settings.segments):
        if isinstance(part.prompt_source, Path) and part.is_from_file(part.prompt_setting):
            yield part.prompt_source
    template = settings.template.request
    if template and template.file and settings.is_from_file(TemplateSettings.request):
        yield template.file


def _credentials(settings: RunSettings, url: Url) -> list[str]:
    """Returns the credentials that the server would be sent, apart from extra headers."""
    api = settings.endpoint.api
    if api is None and settings.template.request is not None:
        api = "template"
    address = ApiAddress.from_url(url, api)
    label = settings.display_name(EndpointSettings.api_key_env)
    key = find_api_key(address, settings.endpoint.api_key_env, label, settings.default_key_variable)
    credentials = []
    if key.variable:
        credentials.append(f"the variable {key.variable}")
    if address.api in _CLOUD_CREDENTIALS:
        credentials.append(_CLOUD_CREDENTIALS[address.api])
    return credentials


def _to_call_judge(settings: RunSettings, url: Url) -> Iterator[str]:
    file_names_host = settings.is_from_file(GoldenSetSettings.judge)
    if not file_names_host and not settings.is_from_file(GoldenSetSettings.judge_key_env):
        return
    address = ApiAddress.from_url(url, None)
    label = settings.display_name(GoldenSetSettings.judge_key_env)
    key = find_api_key(address, settings.golden.judge_key_env, label, JUDGE_KEY_VARIABLE)
    if key.variable:
        yield f"send the variable {key.variable} to {url.origin}"
    if not file_names_host:
        return
    yield from _to_use_proxy(url)
    if address.api in _CLOUD_CREDENTIALS:
        yield f"send {_CLOUD_CREDENTIALS[address.api]} to {url.origin}"
    if not url.is_loopback:
        yield f"send the questions and their answers to the judge at {url.origin}"


def _to_use_proxy(url: Url) -> Iterator[str]:
    proxy = find_proxy(url, os.environ)
    if proxy and proxy.login:
        variable = "HTTPS_PROXY" if url.secure else "HTTP_PROXY"
        yield f"use the login in {variable} to reach {url.origin}"


def _require_approval(config: Path, needed: Sequence[str]) -> None:
    """Returns if the user approves, or has approved before, all that the file needs. Otherwise raises InputError."""
    approved = _read_approved(config)
    missing = [permission for permission in dict.fromkeys(needed) if permission not in approved]
    if not missing:
        return
    fix = f"Read the file, and if you trust it, add --config {config}"
    if not _is_terminal():
        raise InputError(f"{config} was found here, and needs your approval to {'; '.join(missing)}. {fix}")
    if not _ask_user(config, missing):
        raise InputError(f"{config} was not approved, so nothing was sent or run. {fix}")
    try:
        record = _store_approved(config, [*approved, *missing])
    except InputError as error:
        say(f"warning: the approval holds for this command only: {error}")
    else:
        say(f"Approved. To take that back, delete {record}")


def _is_terminal() -> bool:
    return all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stderr))


def _ask_user(config: Path, permissions: Sequence[str]) -> bool:
    say(f"{config.absolute()} asks to:")
    for permission in permissions:
        say(f"- {permission}")
    print("Allow this, now and later? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _read_approved(config: Path) -> list[str]:
    """Returns what the user has approved for the file at this path. A missing or damaged record approves nothing."""
    try:
        approved = json.loads(_record_path(config).read_bytes())["approved"]
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, InputError):
        return []
    return approved if isinstance(approved, list) else []


def _store_approved(config: Path, permissions: Sequence[str]) -> Path:
    """Records what the file may do, and returns the path of that record."""
    record = _record_path(config)
    try:
        record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {record}: {error.strerror}") from None
    write_document(record, {"config": printable(_config_identity(config)), "approved": permissions})
    return record


def _config_identity(config: Path) -> str:
    """Returns the path by which a file is approved. A link to it is another file, since its paths count from there."""
    return str(config.parent.resolve() / config.name)


def _record_path(config: Path) -> Path:
    state_folder = Path(os.environ.get("XDG_STATE_HOME") or parse_path("~/.local/state"))
    if not state_folder.is_absolute():  # it would lie in the folder that is not trusted
        raise InputError("your state folder is unknown; set XDG_STATE_HOME to an absolute path")
    name = hashlib.sha256(os.fsencode(_config_identity(config))).hexdigest()[:32]
    return state_folder / "trilemma" / "approved" / f"{name}.json"
