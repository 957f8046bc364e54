"""Clients' keys. Only their hashes are stored.

A key is 256 random bits, so no list of guesses can reach it, and a fast hash is as safe as a slow one.
"""

import contextlib
import fcntl
import hashlib
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from trilemma.errors import InputError
from trilemma.records.documents import read_document, write_document

FORMAT, FORMAT_VERSION = "trilemma-keys", 1
_PREFIX = "tri-"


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


def hashed(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def read_keys(file: Path) -> list[Key]:
    try:
        return read_document(file, _KeyFile, FORMAT, FORMAT_VERSION).keys
    except (FileNotFoundError, NotADirectoryError):
        return []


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
        yield (keys := read_keys(file))
        write_document(file, _KeyFile(keys=keys))
