"""JSON Lines, one document a row. A row whose permissions are in any doubt is refused, never taken as public."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trilemma.errors import InputError, suggestion
from trilemma.pipeline.retrieval.reading.prose import LARGEST_TEXT, cleaned, name_from
from trilemma.pipeline.retrieval.stored import MOST_CHUNKS, Labels
from trilemma.tables.files import Limits, TextFile

FIELDS = ("text", "id", "title", "url", "tenant", "groups", "metadata")
LONGEST_NAME, MOST_LABELS = 256, 1000
_LIMITS = Limits(file_bytes=2 * 10**9, row_bytes=LARGEST_TEXT, rows=MOST_CHUNKS)
_LONGEST_VALUE = 2048
_MISPLACED = re.compile(r"(?:allowed.?)?(tenant|group)s?(?:.?(?:id|name)s?)?", re.IGNORECASE)


class Row(NamedTuple):
    id: str
    title: str
    text: str
    url: str
    labels: Labels


def lines_of(file: Path) -> Iterator[tuple[int, str]]:
    """Lines are read one by one, so that a broken row costs only itself."""
    source = TextFile(file, _LIMITS)
    if source.opening().partition("\n")[0].strip() == "{" or source.opening().startswith("["):
        raise InputError("expected one whole JSON object on each line; `jq -c '.[]'` makes that of an array")
    for number, line in enumerate(source.lines(), 1):
        source.check_rows(number)
        if (line := line.lstrip("\ufeff").strip()) and not line.startswith("```"):
            yield number, line


def row_of(line: str, flags: Labels, ignored: frozenset[str]) -> Row:
    """A row can narrow what the flags allow, and never widen it."""
    fields = {key: value for key, value in _fields_of(line).items() if key not in ignored}
    if (unknown := next((key for key in fields if key not in FIELDS), None)) is not None:
        hint = suggestion(unknown, FIELDS)
        fix = hint if hint.startswith("did") else f"move it into metadata, or give --ignore-field {unknown[:60]}"
        fix = "if it holds the document, rename it to text" if "text" not in fields and "did" not in fix else fix
        raise InputError(f"the field {unknown[:60]!r} is unknown, and may be meant to limit access; {fix}")
    text, title, url = (_text(fields, key) for key in ("text", "title", "url"))
    if "text" not in fields or not (text.strip() or title.strip()):
        raise InputError("it has no text")
    if len(url) > _LONGEST_VALUE:
        raise InputError(f"its url is longer than {_LONGEST_VALUE:,} characters")
    name = "" if fields.get("id") in (None, "") else checked_name(fields["id"], "id")
    metadata = _metadata(fields.get("metadata"), ignored)
    labels = Labels(_tenant(fields, flags), _groups(fields, flags), _merged(metadata, flags))
    for key, _ in metadata:
        if (meant := _MISPLACED.fullmatch(key)) and not (labels.tenant if meant[1][0] in "tT" else labels.groups):
            raise InputError(
                f"metadata.{key} limits nobody's access; use the row's own tenant or groups, or give it another name"
            )
    return Row(name, name_from(title), text if text.strip() else title, url.strip(), labels)


def checked_name(value: Any, what: str) -> str:
    name = str(value).strip() if type(value) in (str, int) else ""
    if not name or len(name) > LONGEST_NAME or not name.isprintable():
        raise InputError(f"{what} must be a name of 1 to {LONGEST_NAME} printable characters")
    return name


def _fields_of(line: str) -> dict[str, Any]:
    try:
        row = json.loads(line.removesuffix(","), object_pairs_hook=_unrepeated, parse_float=_number, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(f"it is not valid JSON: {error.msg.removesuffix(' at').lower()}") from None
    except (ValueError, RecursionError):
        raise InputError("it is nested too deeply, or has a number with too many digits") from None
    if not isinstance(row, dict):
        raise InputError('expected an object, such as {"text": "..."}')
    return _unrepeated([("id" if key == "_id" else key.strip().lower(), value) for key, value in row.items()])


def _number(text: str) -> int | float:
    """A table's export writes the id 7 as 7.0."""
    return int(text[:-2]) if text.endswith(".0") else float(text)


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise InputError(f"it has the field {key[:60]!r} twice")
        fields[key] = value
    return fields


def _text(fields: dict[str, Any], key: str) -> str:
    value = fields.get(key)
    if value is not None and type(value) not in (str, int, float):
        raise InputError(f"{key} must be a string")
    return "" if value is None else cleaned(str(value))


def _is_given(fields: dict[str, Any], key: str, *, has_flag: bool) -> bool:
    """An empty value may mean everyone, or nobody, or that an export went wrong."""
    is_empty = fields.get(key) in (None, "", [])
    if is_empty and key in fields and not has_flag:
        raise InputError(f"{key} is empty; fill it in, or leave the field out if that limit does not apply")
    return not is_empty


def _tenant(fields: dict[str, Any], flags: Labels) -> str:
    if not _is_given(fields, "tenant", has_flag=bool(flags.tenant)):
        return flags.tenant
    tenant = checked_name(fields["tenant"], "tenant")
    if flags.tenant not in ("", tenant):
        raise InputError(f"it belongs to the tenant {tenant}, and --tenant is {flags.tenant}")
    return tenant


def _groups(fields: dict[str, Any], flags: Labels) -> tuple[str, ...]:
    if not _is_given(fields, "groups", has_flag=bool(flags.groups)):
        return flags.groups
    groups = {checked_name(group, "each of groups") for group in _listed(fields["groups"])}
    if len(groups) > MOST_LABELS:
        raise InputError(f"it passes the limit of {MOST_LABELS:,} groups")
    if flags.groups and not (groups := groups.intersection(flags.groups)):
        raise InputError("none of its groups is among those of --group")
    return tuple(sorted(groups))


def _metadata(metadata: Any, ignored: frozenset[str]) -> set[tuple[str, str]]:
    if metadata is not None and not isinstance(metadata, dict):
        raise InputError('metadata must be an object, such as {"product": "mail"}')
    pairs = set()
    for key, values in (metadata or {}).items():
        for value in [] if f"metadata.{key.lower()}" in ignored else _listed(values):
            text = value if isinstance(value, str) else None if isinstance(value, dict | list) else json.dumps(value)
            if text is None or len(text) > _LONGEST_VALUE:
                raise InputError(
                    f"metadata.{key[:60]} must be a value of up to {_LONGEST_VALUE:,} characters, or a list of such; "
                    f"change it, or give --ignore-field metadata.{key[:60]}"
                )
            if value is not None:
                pairs.add((checked_name(key, "a key of metadata"), cleaned(text)))
    if len(pairs) > MOST_LABELS:
        raise InputError(f"it passes the limit of {MOST_LABELS:,} values of metadata")
    return pairs


def _merged(metadata: set[tuple[str, str]], flags: Labels) -> tuple[tuple[str, str], ...]:
    given = dict(flags.metadata)
    return tuple(sorted({*flags.metadata, *(pair for pair in metadata if pair[0] not in given)}))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
