"""Settings given as values, in trilemma.toml or as Python keywords, turned into what would follow each flag."""

import itertools
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import date, timedelta
from numbers import Real
from typing import Any

from trilemma.errors import InputError, suggestion
from trilemma.jobs.option import TABLES, Option
from trilemma.jobs.options import BY_KEY, PART_OPTIONS
from trilemma.jobs.values import Shape, parse_segment_name
from trilemma.workload.prompt_files import LIMITS

Entries = dict[str, tuple[str, list[Any]]]  # an option's key: where it was given, and its texts or ready values


def entries_of(keywords: Mapping[str, Any], known: Collection[str]) -> Entries:
    """From Python, where a bare number is a time in seconds, and None is the default."""
    entries = {}
    for key, value in keywords.items():
        if key not in known:
            raise InputError(f"{key} is not a setting; {suggestion(key, known)}")
        if value is not None:
            entries[key] = key, texts_of(BY_KEY[key], value, key, python=True)
    return entries


def texts_of(option: Option, value: Any, where: str, *, python: bool = False) -> list[Any]:
    key, listed = option.key, isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    if key in TABLES:
        return _named_tables(key, value, where, python=python)
    if key == "scorer" and callable(value):
        return [value]
    if key in ("indirect", "hosting_cost") and isinstance(value, Mapping):
        return [f"{name}={_text(inner, f'{where}.{name}')}" for name, inner in value.items()]
    if key in ("prompts", "golden") and listed:
        if hasattr(value, "columns"):  # a data frame iterates over its columns
            value = value.to_dicts() if hasattr(value, "to_dicts") else json.loads(value.to_json(orient="records"))
        return [list(itertools.islice(value, LIMITS.rows + 1))]
    if key == "headers" and isinstance(value, Mapping):
        return [f"{name}: {_text(inner, f'{where}.{name}')}" for name, inner in value.items()]
    if key == "startup" and isinstance(value, Mapping):
        return [",".join(f"{name}={_text(inner, f'{where}.{name}')}" for name, inner in value.items())]
    if key == "vary" and isinstance(value, Mapping):
        return list(_choices(value, where))
    if key == "trace_columns" and isinstance(value, Mapping):
        return [",".join(f"{role}={name}" for role, name in value.items())]
    if (key == "body" and isinstance(value, Mapping)) or (key == "request_template" and isinstance(value, dict | list)):
        try:
            return [json.dumps(value, default=str)]
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{where}: it cannot be sent as JSON: {error}") from None
    if listed and key in ("stages", "calls", "gpus", "ladder"):
        return [",".join(_text(inner, where, option.example) for inner in value)]
    if listed and option.shape is Shape.MANY:
        return [_text(inner, where) for inner in value]
    if isinstance(value, timedelta):
        return [f"{value.total_seconds()}s"]
    if python and option.metavar == "TIME" and isinstance(value, Real) and not isinstance(value, bool):
        return [f"{value}s"]
    return [_text(value, where, option.example)]


def _choices(table: Mapping[str, Any], where: str, owner: str = "") -> Iterator[str]:
    for key, values in table.items():
        if isinstance(values, Mapping) and not owner:
            yield from _choices(values, where, f"{key}.")
        else:
            texts = (_text(own, f"{where}.{owner}{key}") for own in (values if isinstance(values, list) else [values]))
            yield f"{owner}{key}={','.join(texts)}"


def _text(value: Any, where: str, example: str | None = None) -> str:
    if not isinstance(value, str | Real | os.PathLike | date):
        raise InputError(f"{where}: expected {f'a value like {example}' if example else 'a number or a text'}")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _named_tables(kind: str, value: Any, where: str, *, python: bool) -> list[tuple[str, Entries]]:
    """Tables by name, or a list of tables that each have a name."""
    tables = list(value.values()) if isinstance(value, Mapping) else value
    if not isinstance(tables, list | tuple) or not all(isinstance(table, Mapping) for table in tables):
        raise InputError(f"{where}: expected a table of settings for each {kind[:-1]}, as under [{kind}.NAME]")
    segments = []
    for name, table in value.items() if isinstance(value, Mapping) else ((t.get("name", ""), t) for t in tables):
        try:
            name = parse_segment_name(str(name))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        entries: Entries = {}
        for key, inner in table.items():
            if key != "name" and inner is not None:
                option, place = part_option(kind, str(key), f"{where}.{name}"), f"{where}.{name}.{key}"
                entries[option.key] = place, texts_of(option, inner, place, python=python)
        segments.append((name, entries))
    return segments


def part_option(kind: str, key: str, where: str) -> Option:
    """`kind` is one of TABLES."""
    spelled, options = key.lower().lstrip("-").replace("-", "_"), PART_OPTIONS[kind]
    by_flag = (own for own in options.values() if own.flag == f"--{spelled}")
    if (option := options.get(spelled) or next(by_flag, None)) is None:
        whole = "every variant" if kind == "variants" else "the whole run"
        hint = f"it is the same for {whole}" if spelled in BY_KEY else suggestion(spelled, options)
        raise InputError(f"{where}: {key[:60]} is not a setting of a {kind[:-1]}; {hint}")
    return option
