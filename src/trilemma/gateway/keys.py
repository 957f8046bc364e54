"""Clients' keys, of which only the hashes are stored, and the secret that keeps their tenants apart.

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
from trilemma.records.documents import encoded, read_document

FORMAT, FORMAT_VERSION = "trilemma-keys", 1
_PREFIX = "tri-"
_OWNER_ONLY = 0o600


class Key(msgspec.Struct, kw_only=True):
    """An operator's has no tenant. `id` is also the start of the key."""

    id: str
    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
    tenant: str | None
    label: str | None = None
    created_unix: Annotated[int, msgspec.Meta(ge=0, le=10**11)] = 0


class _KeyFile(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    keys: list[Key]
    secret: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")] | None = None


class Keyring(NamedTuple):
    """`tenants` leads from a key's hash to its tenant, or to None for an operator's."""

    tenants: dict[str, str | None]
    secret: str


def hashed(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def read_keys(file: Path) -> list[Key]:
    return _read(file).keys


def read_keyring(file: Path) -> Keyring:
    """Returns what a running gateway needs. It never writes, since the file may be a read-only copy."""
    stored = _read(file)
    return Keyring({key.sha256: key.tenant for key in stored.keys}, stored.secret or _derived_secret(stored.keys))


def create_key(file: Path, tenant: str | None, label: str | None) -> tuple[Key, str]:
    """Also the key itself, which can never be had again."""
    name = _PREFIX + secrets.token_hex(4)
    secret = f"{name}-{secrets.token_urlsafe(32)}"
    key = Key(id=name, sha256=hashed(secret.encode()), tenant=tenant, label=label, created_unix=int(time.time()))
    with _changing(file) as keys:
        keys.append(key)
    return key, secret


def revoke_key(file: Path, name: str) -> Key:
    """By its id, or by the whole key."""
    with _changing(file) as keys:
        if (key := next((own for own in keys if own.id == name or name.startswith(f"{own.id}-")), None)) is None:
            raise InputError(f"{file} has no key with that id; `trilemma keys list` shows the ids")
        keys.remove(key)
    return key


@contextlib.contextmanager
def _changing(file: Path) -> Iterator[list[Key]]:
    """Two commands at once must not lose each other's key."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = file.with_name(f".{file.name}.lock").open("w")
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stored = _read(file)
        secret = stored.secret or _first_secret(stored.keys)
        yield stored.keys
        _write(file, _KeyFile(keys=stored.keys, secret=secret))


def _read(file: Path) -> _KeyFile:
    try:
        return read_document(file, _KeyFile, FORMAT, FORMAT_VERSION)
    except (FileNotFoundError, NotADirectoryError):
        return _KeyFile(keys=[])


def _write(file: Path, document: _KeyFile) -> None:
    """Replaces the file and keeps its permissions. A new file is for its owner alone."""
    draft = file.with_name(f".{file.name}.next")
    try:
        draft.unlink(missing_ok=True)
        draft.touch(_OWNER_ONLY)
        draft.write_bytes(encoded(document))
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


def _derived_secret(keys: list[Key]) -> str:
    """Stands in where a file has no secret. Working it out takes every key in the file."""
    return hashed(" ".join(["secret", *sorted(key.sha256 for key in keys)]).encode())


def _first_secret(keys: list[Key]) -> str:
    """Keeps the derived secret, and so the ids sealed with it, unless one tenant holds every key and could know it."""
    if len({key.tenant for key in keys}) > 1:
        return _derived_secret(keys)
    return secrets.token_hex(32)
