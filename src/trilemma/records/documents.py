"""Small JSON files that carry the name and version of their format."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from trilemma.errors import InputError

LARGEST = 16 * 10**6
T = TypeVar("T")


class _Label(msgspec.Struct):
    format: str
    format_version: int


def read_document(file: Path, kind: type[T], name: str, version: int) -> T:
    """A missing file raises its OSError, since only the caller knows what to advise."""
    noun = name.removeprefix("trilemma-")
    try:
        with file.open("rb") as source:
            text = source.read(LARGEST + 1)
        if len(text) > LARGEST:
            raise InputError(f"{file} is larger than the limit of {LARGEST // 10**6} MB")
        text = text.removeprefix(b"\xef\xbb\xbf")
        label = msgspec.json.decode(text, type=_Label)
        if label.format != name:
            raise InputError(f"{file} is not a Trilemma {noun}: its format is not {name!r}")
        if label.format_version > version:
            raise InputError(
                f"{file} has format version {label.format_version}, and this Trilemma reads up to {version}; "
                "upgrade Trilemma"
            )
        return msgspec.json.decode(text, type=kind)
    except (FileNotFoundError, NotADirectoryError):
        raise
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise damaged(file, noun, error) from None


def folder_with(path: Path, name: str) -> Path | None:
    """The folder that holds this file, if `path` is either."""
    folder = path.parent if path.name == name else path
    try:
        return folder if (folder / name).is_file() else None
    except OSError:
        return None


def damaged(file: Path, noun: str, error: Exception) -> InputError:
    return InputError(f"{file} is damaged, or is not a Trilemma {noun} in UTF-8: {error}")


def encoded(document: Any) -> bytes:
    """A number may still be NumPy's."""
    return msgspec.json.format(msgspec.json.encode(document, enc_hook=lambda number: number.item())) + b"\n"


def write_document(file: Path, document: Any) -> None:
    write_whole(file, encoded(document))


def write_whole(file: Path, content: bytes | Iterable[bytes]) -> None:
    """The old file stands until the new one is whole."""
    draft = file.with_name(f".{file.name}.next")
    try:
        with draft.open("wb") as target:
            target.writelines([content] if isinstance(content, bytes) else content)
        draft.replace(file)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
