"""A table of a gateway's TOML file, read key by key. Every error names its key, and no key goes unread."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from trilemma.errors import InputError, suggestion
from trilemma.jobs.values import parse_path, parse_switch
from trilemma.text import names_a_secret

T = TypeVar("T")
MOST_NAMED = 10_000
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


class Section:
    """`flags` are the places that were given on the command line, each with its flag."""

    def __init__(self, table: Any, file: Path | None, flags: Mapping[str, str], path: str = "") -> None:
        self._file, self._flags, self._path, self._asked = file, flags, path, list[str]()
        if not isinstance(table, dict):
            raise InputError(f"{file}: {path} must be a section, written [{path}]")
        self._table: dict[str, Any] = table

    def __contains__(self, key: str) -> bool:
        return key in self._table

    def __bool__(self) -> bool:
        return bool(self._table)

    @property
    def folder(self) -> Path:
        return self._file.parent if self._file else Path()

    @property
    def written(self) -> str:
        return repr(self._table)

    def allow(self, *keys: str) -> None:
        self._asked += keys

    def place(self, key: str) -> str:
        dotted = self._inner(key)
        return self._flags.get(dotted) or (f"{self._file}: {dotted}" if self._file else dotted)

    def error(self, key: str, cause: str) -> InputError:
        return InputError(f"{self.place(key)}: {cause}")

    def raw(self, key: str) -> Any:
        self._asked.append(key)
        return self._table.get(key)

    def get(self, key: str, parse: Callable[[str], T]) -> T | None:
        return None if (value := self.raw(key)) is None else self.parsed(key, value, parse)

    def whole(self, key: str, parse: Callable[[str], float]) -> int | None:
        return None if (number := self.get(key, parse)) is None else int(number)

    def switch(self, key: str) -> bool | None:
        return self.get(key, parse_switch)

    def many(self, key: str, parse: Callable[[str], T]) -> list[T]:
        value = self.raw(key)
        return [
            self.parsed(key, own, parse) for own in (value if isinstance(value, list) else [value]) if own is not None
        ]

    def file(self, key: str, usual: str | None = None) -> str | None:
        """It counts from the folder of the settings, unless a flag gave it."""
        path = self.get(key, parse_path) or (Path(usual) if usual else None)
        folder = Path() if self._inner(key) in self._flags else self.folder
        return str(folder / path) if path else None

    def pairs(self, key: str) -> dict[str, Any]:
        if not isinstance(table := self.raw(key), dict | None):
            raise self.error(key, 'expected a table, such as { name = "value" }')
        return table or {}

    def section(self, key: str) -> "Section":
        table = self.raw(key)
        return Section({} if table is None else table, self._file, self._flags, self._inner(key))

    def named(self, key: str, *, any_name: bool = False) -> Iterator[tuple[str, "Section"]]:
        tables = self.section(key)
        if len(tables._table) > MOST_NAMED:
            raise self.error(key, f"expected at most {MOST_NAMED:,}")
        for name in tables._table:
            if not (any_name or NAME.fullmatch(name)):
                raise tables.error(name, "a name has up to 64 letters, digits or _.-")
            yield name, tables.section(name)

    def parsed(self, key: str, value: Any, parse: Callable[[str], T]) -> T:
        if not isinstance(value, str | int | float):
            raise self.error(key, "expected one number or text")
        try:
            return parse(str(value).lower() if isinstance(value, bool) else str(value))
        except InputError as error:
            raise self.error(key, str(error)) from None

    def done(self) -> None:
        for key in (key for key in self._table if key not in self._asked):
            spelled = key.lower().replace("-", "_")
            if names_a_secret(key) and spelled.endswith(("key", "token", "password")):
                fixes = [own for own in self._asked if own.endswith("_env")] or ["`trilemma keys create`"]
                raise InputError(f"{self.place(key)} is unknown; keep keys out of this file, and use {fixes[0]}")
            raise InputError(f"{self.place(key)} is unknown; {suggestion(spelled, dict.fromkeys(self._asked))}")

    def _inner(self, key: str) -> str:
        return f"{self._path}.{key[:80]}".lstrip(".")


def given(**values: Any) -> dict[str, Any]:
    """So that what was not given keeps its default."""
    return {name: value for name, value in values.items() if value is not None}
