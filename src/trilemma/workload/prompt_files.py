"""The user's own prompts, from text, CSV, JSON or JSON Lines, or from a list in Python."""

import contextlib
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from trilemma.errors import InputError
from trilemma.tables.delimited import Delimited, key_of
from trilemma.tables.documents import DEEPEST, depth_of, documents
from trilemma.tables.files import Limits, TextFile
from trilemma.units import counted
from trilemma.wire.ask import Fields, parts_of, plain_text
from trilemma.workload.prompt_rows import NESTED_KEYS, TEXT_KEYS, Row, read_row
from trilemma.workload.tokenizer import CountTokens

LIMITS = Limits(file_bytes=10**9, row_bytes=32 * 10**6, rows=10**6)
_JSON_CELLS = {*NESTED_KEYS, "tools", "toolchoice", "responseformat", "images", "stop"}
_NUMBER_CELLS = ("temperature", "topp", "topk")
_WRAPPERS = ("prompts", "questions", "queries", "data", "rows", "examples", "requests", "items")
_MARKUP = ("yaml", "yml", "toml", "html", "htm", "xml", "rtf", "xls")
_LONGEST_NAME = 20
_LINES_SHOWN = 5
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


class Prompt(msgspec.Struct, gc=False):
    line: int
    document: bytes  # JSON: the messages, and the fields
    tokens: int
    output_tokens: int | None
    later_turns: list[tuple[str, int | None]]  # each one's text and the length of its recorded reply
    shared_tokens: int = 0  # at its start, in common with another prompt
    has_media: bool = False
    api: str | None = None  # that a batch file's row was written for
    message_count: int = 1
    is_plain: bool = False  # one text, which any API can carry

    @property
    def has_messages(self) -> bool:
        return has_messages(self.document)

    def parts(self) -> tuple[list[Fields], Fields]:
        messages, fields = msgspec.json.decode(self.document)
        return messages, fields


def has_messages(document: bytes) -> bool:
    """Without any, a prompt is in an API's own form, and is sent as it is."""
    return not document.startswith(b"[[]")


@dataclass
class PromptSet:
    source: str
    prompts: list[Prompt] = field(default_factory=list)
    models: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    has_conversations: bool = False
    rows: list[dict[str, Any]] = field(default_factory=list)  # of a golden set, each prompt's as it was written
    is_golden: bool = False
    separator: str = ""  # of a table

    def case_of(self, number: int) -> int:
        """A case is known by its line, or by its position where several share one."""
        return self.prompts[number].line if self._lines_differ else number + 1

    @cached_property
    def _lines_differ(self) -> bool:
        return len({prompt.line for prompt in self.prompts}) == len(self.prompts)

    def error(self, line: int, cause: object) -> InputError:
        return InputError(f"{self.source}, {'item' if self.source == 'prompts' else 'line'} {line}: {cause}")

    @property
    def digest(self) -> str:
        return hashlib.sha256(
            msgspec.msgpack.encode([(p.document, p.output_tokens, p.later_turns) for p in self.prompts])
        ).hexdigest()[:16]


def read_prompts(
    source: Path | Iterable[Any], count: CountTokens, column: str | None = None, *, golden: bool = False
) -> PromptSet:
    if not isinstance(source, Path):
        listed = enumerate(source, 1)
        return _gather(PromptSet("prompts", is_golden=golden), listed, Path(), count, column)
    file = TextFile(source, LIMITS)
    found = PromptSet(str(source), notes=file.notes, is_golden=golden)
    if (
        not 1 < sum(chunk.count("\n") for chunk in file.chunks()) < LIMITS.rows
    ):  # counting is quick, and the rest is not
        file.check_rows(sum(1 for _ in itertools.islice(_rows(file, column, found), LIMITS.rows + 1)))
        file.notes.clear()
    return _gather(found, _rows(file, column, found), source.parent, count, column)


def _rows(file: TextFile, column: str | None, found: PromptSet) -> Iterator[tuple[int, Any]]:
    opening, kind = file.opening(), file.kind
    if kind in _MARKUP:
        raise file.error(None, f"a .{kind} file is not read; save the prompts as text, CSV or JSON Lines")
    if kind in ("json", "jsonl", "ndjson") or (kind not in ("csv", "tsv") and _opens_as_json(opening, kind)):
        return _unwrapped(documents(file))
    names = [key_of(name) for name in re.split(r"[,;\t|]", opening[:1000].partition("\n")[0])]
    if kind in ("csv", "tsv") or column or (set(names) & set(TEXT_KEYS) and max(map(len, names)) <= _LONGEST_NAME):
        if kind not in ("csv", "tsv") and not column:
            file.notes.append(f"{file.path}: its first line is taken as a header, and the rest as a table.")
        return _table_rows(file, column, found)
    return ((number, line.strip()) for number, line in enumerate(file.lines(), 1) if line.strip())


def _unwrapped(rows: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """A file may be one object that holds the list of prompts."""
    first = list(itertools.islice(rows, 2))
    if len(first) == 1 and isinstance(whole := first[0][1], dict):
        inside = [value for name, value in whole.items() if key_of(name) in _WRAPPERS and isinstance(value, list)]
        first = [(first[0][0], row) for row in inside[0]] if len(inside) == 1 else first
    return itertools.chain(first, rows)


def _opens_as_json(opening: str, kind: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(json.loads(opening.partition("\n")[0]), dict)
    return kind != "txt" and "".join(opening[:1000].split())[:2] in ('{"', "[{", '["')


def _table_rows(file: TextFile, column: str | None, found: PromptSet) -> Iterator[tuple[int, Any]]:
    wanted = {key_of(column)} if column else {*TEXT_KEYS, *NESTED_KEYS}
    table = Delimited(file, lambda name: key_of(name) in wanted)
    found.separator = table.separator
    keys = [key_of(name) for name in table.names]
    if not wanted & set(keys):
        what = f"called {column}" if column else "called prompt; name the right one with --prompt-column"
        raise file.error(table.header_line, f"of {', '.join(table.names)[:200]}, no column is {what}")
    if twice := next((key for key in keys if key in wanted and keys.count(key) > 1), None):
        raise file.error(table.header_line, f"two columns are called {twice}")
    for batch in table.batches():
        for line, cells in zip(batch.lines, zip(*batch.columns, strict=True), strict=True):
            if len(keys) > 1 and [cell.strip() for cell in cells] == table.names:
                raise file.error(line, "the header comes again here, as when two files are joined; remove it")
            row: dict[str, Any] = {}
            for name, key, cell in zip(table.names, keys, cells, strict=True):
                try:
                    row |= {name: _cell(key, cell.strip())} if name else {}
                except (ValueError, RecursionError):
                    expected = "a number" if key in _NUMBER_CELLS else "valid JSON"
                    raise file.error(line, f"{name} is {cell[:60]!r}; expected {expected}") from None
            yield line, row


def _cell(key: str, text: str) -> Any:
    if key in _NUMBER_CELLS and text:
        return int(number) if (number := float(text.replace(",", "."))).is_integer() else number
    return json.loads(text) if key in _JSON_CELLS and text.startswith(("[", "{")) else text


def _gather(
    found: PromptSet, rows: Iterable[tuple[int, Any]], folder: Path, count: CountTokens, column: str | None
) -> PromptSet:
    texts, silent, unused, size = list[str](), list[int](), dict[str, None](), 0
    for line, value in rows:
        try:
            if not isinstance(value, str) and depth_of(value) > DEEPEST:
                raise InputError(f"the row is nested more than {DEEPEST} deep")
            if (row := read_row(value, folder, column)) is None:
                silent.append(line)
                continue
            texts.append(text := _text_of(row))
            found.prompts.append(prompt := _prompt(line, row, count(text), count))
        except InputError as error:
            raise found.error(line, error) from None
        if (size := size + len(prompt.document)) > LIMITS.file_bytes or len(texts) > LIMITS.rows:
            raise found.error(line, f"the prompts pass the limit of 1 GB with their images, or {LIMITS.rows:,} rows")
        found.rows += [value if isinstance(value, dict) else {"prompt": value}] * found.is_golden
        found.models.update(filter(None, [row.model]))
        found.has_conversations |= len(row.turns) > 1
        unused |= dict.fromkeys(row.unused[: 100 - len(unused)])
    if silent:
        lines = ", ".join(map(str, silent[:_LINES_SHOWN])) + " and more" * (len(silent) > _LINES_SHOWN)
        what = counted(len(silent), "conversation")
        found.notes.append(f"{found.source}: left out {what} in which the user says nothing (line {lines}).")
    if unused and not found.is_golden:
        found.notes.append(f"{found.source}: these fields are not sent: {', '.join(unused)[:200]}.")
    if not found.prompts:
        raise InputError(f"{found.source} holds no prompt")
    _mark_shared(found.prompts, texts)
    return found


def _prompt(line: int, row: Row, tokens: int, count: CountTokens) -> Prompt:
    try:
        document = _encode([row.messages, row.fields]).encode()
        "".join(text + (reply or "") for text, reply in row.turns).encode()
    except UnicodeError:
        raise InputError("the text holds half a character (a lone surrogate); remove it") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"it cannot be sent as JSON: {error}") from None
    lengths = [count(turn.reply) if turn.reply else None for turn in row.turns]
    later = list(zip((turn.text for turn in row.turns), lengths, strict=True))[1:]
    prompt = Prompt(line, document, max(1, tokens), row.output_tokens or (lengths[0] if lengths else None), later)
    prompt.has_media = not row.messages or any(plain_text(p) is None for m in row.messages for p in parts_of(m))
    prompt.api, prompt.message_count = row.api, len(row.messages)
    prompt.is_plain = prompt.message_count == 1 and not row.fields and isinstance(row.messages[0].get("content"), str)
    return prompt


def _text_of(row: Row) -> str:
    """In the order in which a chat template lays it out."""
    laid_out = (row.fields.get(name) for name in ("tools", "instructions", "system", "prompt", "input", "contents"))
    texts = [value if isinstance(value, str) else json.dumps(value, default=str) for value in laid_out if value]
    texts += [plain_text(part) or "" for message in row.messages for part in parts_of(message)]
    return "\n".join(texts).encode(errors="replace").decode()


def _mark_shared(prompts: list[Prompt], texts: list[str]) -> None:
    for pair in itertools.pairwise(sorted(range(len(texts)), key=texts.__getitem__)):
        common = len(os.path.commonprefix([texts[number] for number in pair]))  # noqa: RUF071
        for number in pair:
            share = common / max(1, len(texts[number]))
            prompts[number].shared_tokens = max(prompts[number].shared_tokens, round(prompts[number].tokens * share))
