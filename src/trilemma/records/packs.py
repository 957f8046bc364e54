"""An evidence pack's checksums, in the form that `sha256sum --check` reads."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from trilemma.errors import InputError

SUMS = "SHA256SUMS"
_LEFT_BY_DESKTOPS = (".DS_Store", "Thumbs.db")
_LARGEST = 16 * 10**6


def digest_of(file: Path) -> str:
    try:
        with file.open("rb") as source:
            return hashlib.file_digest(source, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


def files_in(folder: Path) -> list[str]:
    """Links are listed, and never followed."""
    found = [
        Path(home, name)
        for home, folders, files in os.walk(folder)
        for name in (*files, *(own for own in folders if Path(home, own).is_symlink()))
    ]
    return sorted(name for own in found if (name := own.relative_to(folder).as_posix()) != SUMS)


def write_sums(folder: Path) -> None:
    (folder / SUMS).write_text("".join(f"{digest_of(folder / name)}  {name}\n" for name in files_in(folder)), "utf-8")


def broken_sums(folder: Path) -> Iterator[str]:
    if not (file := folder / SUMS).is_file() or file.stat().st_size > _LARGEST:
        yield f"{SUMS} is missing"
        return
    lines = file.read_bytes().decode("utf-8-sig", "replace").splitlines()
    entries = [re.fullmatch(r"([0-9a-f]{64}) [ *](.+)", line) for line in lines if line.strip()]
    if not all(entries):
        yield f"{SUMS} has a line that is not a checksum and a file's name"
    listed, present = {entry[2]: entry[1] for entry in entries if entry}, files_in(folder)
    yield from (f"{name} is missing" for name in sorted(set(listed) - set(present)))
    for name in present:
        if (folder / name).is_symlink() or not (folder / name).is_file():
            yield f"{name} is a link or a device"
        elif name not in listed:
            yield from [f"{name} was added"] * (Path(name).name not in _LEFT_BY_DESKTOPS)
        elif digest_of(folder / name) != listed[name]:
            yield f"{name} has changed"
