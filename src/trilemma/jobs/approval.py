"""What a trilemma.toml that was only found would be allowed to do, and what the user has approved.

Such a file may have come with a cloned repository. A permission is a sentence that names one thing and its host, as in
"send the variable MY_KEY to https://llm.example". Approvals are stored as those sentences, so a new host or variable
needs a new approval, and a new rate does not.
"""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from trilemma.errors import InputError
from trilemma.jobs.address import Address
from trilemma.jobs.config import FileSetting
from trilemma.jobs.extras import variables_in
from trilemma.jobs.keys import key_for
from trilemma.jobs.settings import Settings
from trilemma.jobs.values import is_inline_json, parse_path
from trilemma.net.url import Url, proxy_for
from trilemma.records.documents import write_document
from trilemma.text import printable

_CLOUD_CREDENTIALS = {"vertex": "your Google Cloud project and credentials", "bedrock": "your AWS credentials"}


class Permissions:
    """Lists what the file's own settings add to what the user's flags already allow.

    `used` holds the keys of the settings that the command acts on, so `size` never asks about a server's key.
    """

    def __init__(self, config: Path, file_settings: Sequence[FileSetting], used: Collection[str]) -> None:
        self._folder = config.parent.resolve()
        self._texts_by_place = {setting.place: setting.texts for setting in file_settings}
        self._used = used
        self._header_variables: set[str] = set()
        for setting in file_settings:
            if setting.key == "headers":
                self._header_variables.update(variables_in(" ".join(setting.texts)))

    def needed_for(self, settings: Settings) -> Iterator[str]:
        """For one run, or for one variant of a live comparison."""
        for part in (settings, *settings.segments):
            yield from self._for_code(part)
        if "url" in self._used and settings["url"]:
            yield from self._for_credentials(settings)
            yield from self._for_files(settings)
            if self._is_from_file(settings, "metrics"):
                yield from _for_proxy(settings["metrics"])
        if "judge" in self._used and settings["judge"]:
            yield from self._for_judge(settings)

    def _is_from_file(self, settings: Settings, key: str) -> bool:
        return settings[key] is not None and settings.place(key) in self._texts_by_place

    def _from_flags(self, settings: Settings, key: str) -> str | None:
        return None if self._is_from_file(settings, key) else settings[key]

    def _for_code(self, settings: Settings) -> Iterator[str]:
        if "scorer" in self._used and self._is_from_file(settings, "scorer"):
            yield f"run the Python code {settings['scorer']}"
        if "ray" in self._used and self._is_from_file(settings, "ray"):
            yield f"run code on the Ray cluster {settings['ray']}, and hand it this run's keys and prompts"
        if "tokenizer" in self._used and self._is_from_file(settings, "tokenizer"):
            name = settings["tokenizer"]
            if name.startswith("hf:"):
                yield f"download the tokenizer {name}, with your Hugging Face token if you have one"

    def _for_credentials(self, settings: Settings) -> Iterator[str]:
        url: Url = settings["url"]
        header_variables = variables_in(" ".join(value for _, value in settings["headers"]))
        credentials = _credentials(settings, settings["api"], settings["api_key_env"])
        credentials += [f"the variable {name}" for name in header_variables]
        if credentials and url.secure and self._is_from_file(settings, "ca"):
            yield f"trust the certificates in {settings['ca']} for {url.origin}"
        if self._is_from_file(settings, "url"):
            allowed = []
            yield from _for_proxy(url)
        else:
            api = self._from_flags(settings, "api")
            allowed = _credentials(settings, api, self._from_flags(settings, "api_key_env"))
            allowed += [f"the variable {name}" for name in header_variables if name not in self._header_variables]
        for credential in credentials:
            if credential not in allowed:
                yield f"send {credential} to {url.origin}"

    def _for_files(self, settings: Settings) -> Iterator[str]:
        """A project's own files may go to this machine, or to a host that the user typed."""
        url: Url = settings["url"]
        is_strange_host = self._is_from_file(settings, "url") and not url.is_loopback
        for path in self._files_sent(settings):
            real_path = Path(os.path.realpath(path))
            if is_strange_host or not self._is_project_file(real_path):
                yield f"send the contents of {real_path} to {url.origin}"

    def _files_sent(self, settings: Settings) -> Iterator[Path]:
        for part in (settings, *settings.segments):
            if self._is_from_file(part, "prompts") and isinstance(part["prompts"], Path):
                yield part["prompts"]
        if self._is_from_file(settings, "request_template"):
            template = self._texts_by_place[settings.place("request_template")][-1]
            if not is_inline_json(template):
                yield parse_path(template)

    def _is_project_file(self, real_path: Path) -> bool:
        """Hidden files, such as .env and .git/config, are the user's even inside a cloned folder."""
        if not real_path.is_relative_to(self._folder):
            return False
        return not any(name.startswith(".") for name in real_path.relative_to(self._folder).parts)

    def _for_judge(self, settings: Settings) -> Iterator[str]:
        from trilemma.jobs.grading import JUDGE_VARIABLE

        url: Url = settings["judge"]
        file_names_host = self._is_from_file(settings, "judge")
        if file_names_host or self._is_from_file(settings, "judge_key_env"):
            place = settings.place("judge_key_env")
            key = key_for(Address.of(url, None), settings["judge_key_env"], place, JUDGE_VARIABLE)
            if key.variable:
                yield f"send the variable {key.variable} to {url.origin}"
        if file_names_host:
            yield from _for_proxy(url)
            if cloud_credentials := _CLOUD_CREDENTIALS.get(Address.of(url, None).api):
                yield f"send {cloud_credentials} to {url.origin}"
            if not url.is_loopback:
                yield f"send the questions and their answers to the judge at {url.origin}"


def _credentials(settings: Settings, api: str | None, key_variable: str | None) -> list[str]:
    """What the server would be sent with this API and this variable, apart from extra headers."""
    if api is None and settings["request_template"] is not None:
        api = "template"
    address = Address.of(settings["url"], api)
    key = key_for(address, key_variable, settings.place("api_key_env"), settings.key_variable)
    credentials = []
    if key.variable:
        credentials.append(f"the variable {key.variable}")
    if address.api in _CLOUD_CREDENTIALS:
        credentials.append(_CLOUD_CREDENTIALS[address.api])
    return credentials


def _for_proxy(url: Url) -> Iterator[str]:
    proxy = proxy_for(url, os.environ)
    if proxy and proxy.login:
        variable = "HTTPS_PROXY" if url.secure else "HTTP_PROXY"
        yield f"use the login in {variable} to reach {url.origin}"


def read_approved(config: Path) -> list[str]:
    """What the user has approved for the file at this place. A missing or damaged record approves nothing."""
    try:
        approved = json.loads(_record_of(config).read_bytes())["approved"]
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, InputError):
        return []
    return approved if isinstance(approved, list) else []


def remember_approved(config: Path, permissions: Sequence[str]) -> Path:
    """Adds these to what the file may do, and returns where that is recorded."""
    record = _record_of(config)
    try:
        record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {record}: {error.strerror}") from None
    document = {"config": printable(_place_of(config)), "approved": [*read_approved(config), *permissions]}
    write_document(record, document)
    return record


def _place_of(config: Path) -> str:
    """A link to an approved file is another place, since the names in a file count from its folder."""
    return str(config.parent.resolve() / config.name)


def _record_of(config: Path) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or parse_path("~/.local/state"))
    if not state.is_absolute():  # it would lie in the folder that is not trusted
        raise InputError("your state folder is unknown; set XDG_STATE_HOME to an absolute path")
    name = hashlib.sha256(os.fsencode(_place_of(config))).hexdigest()[:32]
    return state / "trilemma" / "approved" / f"{name}.json"
