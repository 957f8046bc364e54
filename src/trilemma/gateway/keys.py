"""Stores the clients' API keys, of which only the hashes are kept, and the secret that keeps their tenants apart.

A key is 256 random bits, so no list of guesses can reach it, and a fast hash is as safe as a slow one.
"""

import contextlib
import fcntl
import hashlib
import os
import secrets
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from trilemma.errors import InputError
from trilemma.records.storage import encode_document, read_document

FORMAT = "trilemma-keys"
FORMAT_VERSION = 1
_PREFIX = "tri-"
_OWNER_ONLY = 0o600


class ApiKey(msgspec.Struct, kw_only=True):
    """A stored key. An operator's has no tenant. `id` is also the start of the key."""

    id: str
    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
    tenant: str | None
    label: str | None = None
    created_unix: Annotated[int, msgspec.Meta(ge=0, le=10**11)] = 0


class _ApiKeyFile(msgspec.Struct, kw_only=True):
    """The file of keys, as it is stored."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    keys: list[ApiKey]
    secret: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")] | None = None


class Keyring(NamedTuple):
    """What a running gateway needs. `tenants` maps a key's hash to its tenant, or to None for an operator's."""

    tenants: dict[str, str | None]
    secret: str


def hash_key(key: bytes) -> str:
    """Returns the SHA-256 of a key, in hex."""
    return hashlib.sha256(key).hexdigest()


def read_keys(file: Path) -> list[ApiKey]:
    """Returns the keys in a file, or none if the file does not exist."""
    return _read(file).keys


def read_keyring(file: Path) -> Keyring:
    """Returns what a running gateway needs. It never writes, since the file may be a read-only copy."""
    stored = _read(file)
    return Keyring({key.sha256: key.tenant for key in stored.keys}, stored.secret or _derive_secret(stored.keys))


def create_key(file: Path, tenant: str | None, label: str | None) -> tuple[ApiKey, str]:
    """Adds a key, and returns its entry and the key itself, which cannot be recovered later."""
    name = _PREFIX + secrets.token_hex(4)
    secret = f"{name}-{secrets.token_urlsafe(32)}"
    key = ApiKey(id=name, sha256=hash_key(secret.encode()), tenant=tenant, label=label, created_unix=int(time.time()))
    with _edit_keys(file) as keys:
        keys.append(key)
    return key, secret


def revoke_key(file: Path, name: str) -> ApiKey:
    """Removes the key with this id, and returns its entry. The whole key names it too."""
    with _edit_keys(file) as keys:
        key = next((key for key in keys if key.id == name or name.startswith(f"{key.id}-")), None)
        if key is None:
            raise InputError(f"{file} has no key with that id; `trilemma keys list` shows the ids")
        keys.remove(key)
    return key


@contextlib.contextmanager
def _edit_keys(file: Path) -> Iterator[list[ApiKey]]:
    """Yields the keys to change, and saves them. A lock keeps two commands from losing each other's key."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = file.with_name(f".{file.name}.lock").open("w")
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stored = _read(file)
        secret = stored.secret or _choose_first_secret(stored.keys)
        yield stored.keys
        _write(file, _ApiKeyFile(keys=stored.keys, secret=secret))


def _read(file: Path) -> _ApiKeyFile:
    try:
        return read_document(file, _ApiKeyFile, FORMAT, FORMAT_VERSION)
    except (FileNotFoundError, NotADirectoryError):
        return _ApiKeyFile(keys=[])


def _write(file: Path, document: _ApiKeyFile) -> None:
    """Replaces the file and keeps its permissions. A new file is for its owner alone."""
    draft = file.with_name(f".{file.name}.next")
    try:
        draft.unlink(missing_ok=True)
        draft.touch(_OWNER_ONLY)
        draft.write_bytes(encode_document(document))
        with contextlib.suppress(FileNotFoundError):
            before = file.stat()
            draft.chmod(stat.S_IMODE(before.st_mode))
            with contextlib.suppress(PermissionError):
                os.chown(draft, before.st_uid, before.st_gid)
        draft.replace(file)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise InputError(f"cannot write {file}: {error.strerror}") from None


def _derive_secret(keys: list[ApiKey]) -> str:
    """Returns the secret of a file that has none. Working it out takes every key in the file."""
    return hash_key(" ".join(["secret", *sorted(key.sha256 for key in keys)]).encode())


def _choose_first_secret(keys: list[ApiKey]) -> str:
    """Keeps the derived secret, and so the ids sealed with it, unless one tenant holds every key and could know it."""
    if len({key.tenant for key in keys}) > 1:
        return _derive_secret(keys)
    return secrets.token_hex(32)
