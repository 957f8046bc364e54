"""Reads the user's own prompts from a file, or from a list in Python.

A file is split into rows, each row becomes chat messages and body fields, and those are kept as encoded JSON, since a
file may hold a million prompts. A row that cannot be sent stops the command with its line, and whatever is left out
gets a note.
"""

import base64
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
from typing import Any, NamedTuple

import msgspec

from trilemma.errors import InputError
from trilemma.files.tables import DelimitedTable, TableFile, normalize_name
from trilemma.files.text import MAX_JSON_DEPTH, FileLimits, TextFile, json_depth, read_json_values
from trilemma.protocols.request import Fields, message_parts, plain_text
from trilemma.text import replace_surrogates
from trilemma.units import counted
from trilemma.workload.distributions import MAX_TOKENS
from trilemma.workload.requests import CountTokens, chat_message

PROMPT_FILE_LIMITS = FileLimits(file_bytes=10**9, row_bytes=32 * 10**6, rows=10**6)
MAX_IMAGE_BYTES = 20 * 10**6

# Keys of a row, as `normalize_name` gives them.
TEXT_KEYS = ("prompt", "question", "query", "text", "textinput", "input", "instruction", "content", "message")
_CONVERSATION_KEYS = ("messages", "conversations", "conversation", "turns")
NESTED_KEYS = (*_CONVERSATION_KEYS, "contents", "body")
_LENGTH_KEYS = ("maxtokens", "maxcompletiontokens", "maxoutputtokens", "outputtokens", "outputlength")
_JSON_CELL_KEYS = {*NESTED_KEYS, "tools", "toolchoice", "responseformat", "images", "stop"}
_NUMBER_CELL_KEYS = ("temperature", "topp", "topk")
_WRAPPER_KEYS = ("prompts", "questions", "queries", "data", "rows", "examples", "requests", "items")

# Fields of a request's body, as the APIs spell them.
_FORWARDED_FIELDS = (
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "temperature", "top_p", "top_k", "stop"),
    *("reasoning_effort", "thinking", "output_config", "generationConfig", "systemInstruction"),
    *("toolConfig", "inferenceConfig"),
)
_OUTPUT_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_FIELDS_SET_BY_RUN = ("model", "stream", "stream_options", *_OUTPUT_LIMIT_FIELDS)
_NESTED_SETTINGS_FIELDS = ("generationConfig", "inferenceConfig", "options")
_PROMPT_TEXT_FIELDS = ("tools", "instructions", "system", "prompt", "input", "contents")  # in a chat template's order

_ROLE_ALIASES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")
_IMAGE_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}
_UNSUPPORTED_KINDS = ("yaml", "yml", "toml", "html", "htm", "xml", "rtf", "xls")
_PYTHON_SOURCE = "prompts"  # what messages call a list that was given in Python
_MAX_HEADER_NAME_CHARS = 20
_MAX_LISTED_LINES = 5
_MAX_UNSENT_FIELDS = 100
_encode_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


class Prompt(msgspec.Struct, gc=False):
    """One of the user's prompts, ready to send."""

    line: int
    document: bytes  # JSON: the messages, and the other fields of the body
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
        """Whether it has chat messages."""
        return has_messages(self.document)

    def messages_and_fields(self) -> tuple[list[Fields], Fields]:
        """Returns a fresh copy of the messages and the other fields."""
        messages, fields = msgspec.json.decode(self.document)
        return messages, fields


def has_messages(document: bytes) -> bool:
    """Returns whether a prompt has chat messages. One without them is in an API's own form, and is sent as it is."""
    return not document.startswith(b"[[]")


@dataclass
class PromptSet:
    """The prompts of one file or list, with what was learned while reading them."""

    source: str
    prompts: list[Prompt] = field(default_factory=list)
    models: set[str] = field(default_factory=set)  # that rows name
    notes: list[str] = field(default_factory=list)
    has_conversations: bool = False
    rows: list[dict[str, Any]] = field(default_factory=list)  # of a golden set, each prompt's as it was written
    is_golden: bool = False
    separator: str = ""  # of a table

    @property
    def digest(self) -> str:
        """A hash that is the same for the same prompts, however the file was saved."""
        contents = [(prompt.document, prompt.output_tokens, prompt.later_turns) for prompt in self.prompts]
        return hashlib.sha256(msgspec.msgpack.encode(contents)).hexdigest()[:16]

    def case_of(self, number: int) -> int:
        """Returns the id of a golden set's case: its line, or its position if several share a line."""
        return self.prompts[number].line if self._lines_differ else number + 1

    def error(self, line: int, cause: object) -> InputError:
        """Returns an error that names the file and the line, or the item of a list."""
        unit = "item" if self.source == _PYTHON_SOURCE else "line"
        return InputError(f"{self.source}, {unit} {line}: {cause}")

    @cached_property
    def _lines_differ(self) -> bool:
        return len({prompt.line for prompt in self.prompts}) == len(self.prompts)


def read_prompts(
    source: Path | Iterable[Any], count: CountTokens, column: str | None = None, *, golden: bool = False
) -> PromptSet:
    """Reads the prompts in a file or a list. `column` names the prompt's key, and `golden` keeps each whole row."""
    if not isinstance(source, Path):
        prompt_set = PromptSet(_PYTHON_SOURCE, is_golden=golden)
        _add_prompts(prompt_set, enumerate(source, 1), Path(), count, column)
        return prompt_set
    file = TableFile(source, PROMPT_FILE_LIMITS, parquet_as_json=True)
    prompt_set = PromptSet(str(source), notes=file.notes, is_golden=golden)
    # Counting rows is far quicker than making prompts of them, so a file that may have too many is counted first.
    line_count = sum(chunk.count("\n") for chunk in file.chunks())
    if not 1 < line_count < file.limits.rows:
        rows = itertools.islice(_read_rows(file, column, prompt_set), file.limits.rows + 1)
        file.check_rows(sum(1 for _ in rows))
        file.notes.clear()
    _add_prompts(prompt_set, _read_rows(file, column, prompt_set), source.parent, count, column)
    return prompt_set


# From a file to rows.


def _read_rows(file: TextFile, column: str | None, prompt_set: PromptSet) -> Iterator[tuple[int, Any]]:
    """Returns each row with its line, whether the file is JSON, a table or one prompt a line."""
    opening = file.first_chunk()
    kind = file.kind
    if kind in _UNSUPPORTED_KINDS:
        raise file.error(None, f"a .{kind} file is not read; save the prompts as text, CSV or JSON Lines")
    if kind in ("csv", "tsv"):
        return _read_table_rows(file, column, prompt_set)
    if kind in ("json", "jsonl", "ndjson") or _looks_like_json(opening, kind):
        return _unwrap_rows(read_json_values(file))
    if column:
        return _read_table_rows(file, column, prompt_set)
    if _looks_like_header(opening[:1000].partition("\n")[0]):
        file.notes.append(f"{file.path}: its first line is taken as a header, and the rest as a table.")
        return _read_table_rows(file, column, prompt_set)
    return ((number, line.strip()) for number, line in enumerate(file.lines(), 1) if line.strip())


def _looks_like_json(opening: str, kind: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(json.loads(opening.partition("\n")[0]), dict)
    return kind != "txt" and "".join(opening[:1000].split())[:2] in ('{"', "[{", '["')


def _looks_like_header(line: str) -> bool:
    keys = [normalize_name(name) for name in re.split(r"[,;\t|]", line)]
    return any(key in TEXT_KEYS for key in keys) and max(map(len, keys)) <= _MAX_HEADER_NAME_CHARS


def _unwrap_rows(rows: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """Returns the rows, or the list inside them if the file is one object that holds the prompts."""
    first_rows = list(itertools.islice(rows, 2))
    if len(first_rows) == 1 and isinstance(first_rows[0][1], dict):
        line, wrapper = first_rows[0]
        lists = [
            value for key, value in wrapper.items() if normalize_name(key) in _WRAPPER_KEYS and isinstance(value, list)
        ]
        if len(lists) == 1:
            return ((line, row) for row in lists[0])
    return itertools.chain(first_rows, rows)


def _read_table_rows(file: TextFile, column: str | None, prompt_set: PromptSet) -> Iterator[tuple[int, Any]]:
    wanted = {normalize_name(column)} if column else {*TEXT_KEYS, *NESTED_KEYS}
    table = DelimitedTable(file, lambda name: normalize_name(name) in wanted)
    prompt_set.separator = table.separator
    keys = [normalize_name(name) for name in table.names]
    if wanted.isdisjoint(keys):
        missing = column or "prompt; name the right one with --prompt-column"
        raise file.error(table.header_line, f"of {', '.join(table.names)[:200]}, no column is called {missing}")
    if duplicate := next((key for key in keys if key in wanted and keys.count(key) > 1), None):
        raise file.error(table.header_line, f"two columns are called {duplicate}")
    for batch in table.batches():
        for line, cells in batch.rows():
            if len(keys) > 1 and [cell.strip() for cell in cells] == table.names:
                raise file.error(line, "the header comes again here, as when two files are joined; remove it")
            row: dict[str, Any] = {}
            for name, key, cell in zip(table.names, keys, cells, strict=True):
                try:
                    if name:
                        row[name] = _parse_cell(key, cell.strip())
                except (ValueError, RecursionError):
                    expected = "a number" if key in _NUMBER_CELL_KEYS else "valid JSON"
                    raise file.error(line, f"{name} is {cell[:60]!r}; expected {expected}") from None
            yield line, row


def _parse_cell(key: str, text: str) -> Any:
    if key in _NUMBER_CELL_KEYS and text:
        number = float(text.replace(",", "."))
        return int(number) if number.is_integer() else number
    if key in _JSON_CELL_KEYS and text.startswith(("[", "{")):
        return json.loads(text)
    return text


# From a row to messages and fields.


class _RecordedTurn(NamedTuple):
    """A user's message in a recorded conversation. Only the length of its reply is used."""

    text: str
    reply: str | None = None


class _PromptRow(NamedTuple):
    """What one row asks for."""

    messages: list[Fields]
    fields: Fields
    output_tokens: int | None = None
    model: str | None = None
    turns: tuple[_RecordedTurn, ...] = ()  # the first included
    unsent_fields: tuple[str, ...] = ()
    api: str | None = None


def _parse_row(value: Any, folder: Path, column: str | None) -> _PromptRow | None:
    """Parses a row in any of the usual forms. Returns None for a conversation in which the user says nothing."""
    if isinstance(value, str):
        return _PromptRow([_text_message("user", value)], {})
    if json_depth(value) > MAX_JSON_DEPTH:
        raise InputError(f"the row is nested more than {MAX_JSON_DEPTH} deep")
    if not isinstance(value, dict):
        raise InputError("expected a text, or an object with a prompt or messages")
    if column is None and isinstance(value.get("body", value.get("params")), dict):
        return _parse_batch_row(value)
    return _parse_object_row(value, folder, column)


def _parse_object_row(row: Fields, folder: Path, column: str | None) -> _PromptRow | None:
    # The row's spelling of each key that has a value. pandas writes NaN for none, and NaN differs from itself.
    unread = {normalize_name(name): name for name, value in row.items() if value not in (None, "") and value == value}
    is_recorded_conversation = "messages" not in unread

    def take(*keys: str) -> Any:
        return next((row[unread.pop(key)] for key in keys if key in unread), None)

    fields = {name: take(normalize_name(name)) for name in _FORWARDED_FIELDS if normalize_name(name) in unread}
    output_tokens = _parse_output_limit(take(*_LENGTH_KEYS) or _nested_output_limit(fields))
    model = take("model")
    system = take("system", "systemprompt", "instructions")
    messages = [_text_message("system", system)] if system else []
    turns: tuple[_RecordedTurn, ...] = ()
    if column is None and "contents" in unread:  # Google's form
        fields["contents"] = take("contents")
    else:
        prompt = take(normalize_name(column)) if column else take(*_CONVERSATION_KEYS, *TEXT_KEYS)
        if prompt is None:
            keys = ", ".join(list(row)[:12])[:200] or "nothing"
            raise InputError(f"{column or 'the prompt'} is empty or missing; the row has {keys} (--prompt-column)")
        if column is None and "instruction" in unread and "input" not in unread:  # Alpaca's form
            prompt = f"{take('instruction')}\n\n{prompt}"
        if not isinstance(prompt, list):
            first_messages = [_text_message("user", prompt)]
        elif is_recorded_conversation:
            first_messages, turns = _parse_conversation(prompt)
        else:
            first_messages, turns = _split_final_reply(_parse_messages(prompt))
        if not first_messages:
            return None
        messages += first_messages
    if images := take("images", "image", "imageurl"):
        _attach_images(messages, images if isinstance(images, list) else [images], folder)
    return _PromptRow(
        messages,
        fields,
        output_tokens=output_tokens,
        model=model if isinstance(model, str) else None,
        turns=turns,
        unsent_fields=tuple(unread.values()),
    )


def _parse_batch_row(row: Fields) -> _PromptRow:
    """Parses a row of OpenAI's or Anthropic's batch file, which holds a whole request body."""
    body = row["body"] if "body" in row else row["params"]
    route = str(row.get("url")).rstrip("/").rpartition("/")[2]
    api = None
    if route in ("responses", "embeddings"):
        api = route
    elif "body" not in row:
        api = "anthropic"
    fields = {name: value for name, value in body.items() if name not in _FIELDS_SET_BY_RUN}
    stated_limits = (body[name] for name in _OUTPUT_LIMIT_FIELDS if body.get(name) is not None)
    output_limit = next(stated_limits, _nested_output_limit(fields))
    messages = []
    if "messages" in fields:
        messages = _parse_messages(fields.pop("messages"))
    elif text_field := next((name for name in ("prompt", "input") if isinstance(fields.get(name), str)), None):
        messages = [_text_message("user", fields.pop(text_field))]
    elif not any(fields.get(name) for name in ("prompt", "input", "contents")):
        raise InputError("the body has no messages, prompt or input")
    model = body["model"] if isinstance(body.get("model"), str) else None
    return _PromptRow(messages, fields, output_tokens=_parse_output_limit(output_limit), model=model, api=api)


def _nested_output_limit(fields: Fields) -> Any:
    """Returns the output limit where an API keeps it inside another field. Refuses a request for several replies."""
    nested: Fields = {}
    for name in _NESTED_SETTINGS_FIELDS:
        if isinstance(fields.get(name), dict):
            nested.update(fields[name])
    if str(fields.get("n") or 1) != "1" or str(nested.get("candidateCount") or 1) != "1":
        raise InputError("n must be 1, since several replies in one have no one latency")
    return nested.get("maxOutputTokens") or nested.get("maxTokens") or nested.get("num_predict")


def _parse_output_limit(value: Any) -> int | None:
    """Parses a whole number, which may have a decimal zero or, as text, thousands marks."""
    if value is None:
        return None
    digits = re.sub(r"[.,]0{1,2}$", "", str(value).strip())
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}([,.\s]\d{3})+", digits):
        digits = re.sub(r"\D", "", digits)
    if not (digits.isdecimal() and len(digits) <= len(str(MAX_TOKENS)) and 1 <= int(digits) <= MAX_TOKENS):
        raise InputError(f"the output length is {str(value)[:40]!r}; expected plain digits, from 1 to {MAX_TOKENS:,}")
    return int(digits)


def _split_final_reply(messages: list[Fields]) -> tuple[list[Fields], tuple[_RecordedTurn, ...]]:
    """Takes the assistant's reply off the end of a training example, since it is not to be sent."""
    last = messages[-1]
    if len(messages) < 2 or last["role"] != "assistant" or last.get("tool_calls"):
        return messages, ()
    reply = "".join(plain_text(part) or "" for part in message_parts(last))
    return messages[:-1], (_RecordedTurn("", reply),)


def _parse_conversation(entries: list[Any]) -> tuple[list[Fields], tuple[_RecordedTurn, ...]]:
    """Returns a recorded conversation's messages up to the user's first, and all of the user's turns."""
    spoken = [(role, text) for role, text in map(_parse_conversation_entry, entries) if text.strip()]
    roles = [role for role, _ in spoken]
    if "user" not in roles:
        return [], ()
    turns = []
    for (role, text), (next_role, next_text) in itertools.pairwise([*spoken, ("", "")]):
        if role == "user":
            turns.append(_RecordedTurn(text, next_text if next_role == "assistant" else None))
    return [chat_message(role, text) for role, text in spoken[: roles.index("user") + 1]], tuple(turns)


def _parse_conversation_entry(entry: Any) -> tuple[str, str]:
    if isinstance(entry, str):
        return "user", entry
    values = {normalize_name(name): value for name, value in entry.items()} if isinstance(entry, dict) else {}
    role = values.get("from", values.get("role"))
    text = values.get("value", values.get("content"))
    if not isinstance(role, str) or not isinstance(text, str):
        raise InputError("each entry of a conversation needs texts under from and value, or role and content")
    return _normalize_role(role), text


def _parse_messages(messages: Any) -> list[Fields]:
    """Checks messages in OpenAI's form, and returns them with the standard roles."""
    if not isinstance(messages, list) or not messages:
        raise InputError("messages must be a list that is not empty")
    parsed = []
    for number, message in enumerate(messages, 1):
        if isinstance(message, dict) and "Role" in message:
            message = {key.lower(): value for key, value in message.items()}
        if not isinstance(message, dict) or not _has_content(message):
            raise InputError(f"message {number} needs content: a text, or a list of parts")
        if not isinstance(message.get("role"), str):
            raise InputError(f"message {number} has no role")
        role = _normalize_role(message["role"])
        if role and not re.fullmatch("[a-z_]+", role):
            raise InputError(f"{role[:40]!r} is not a role, such as system, user or assistant")
        parsed.append({"role": role} | {key: value for key, value in message.items() if key != "role"})
    return parsed


def _has_content(message: Fields) -> bool:
    content = message.get("content")
    if isinstance(content, list):
        return all(isinstance(part, dict) for part in content)
    return isinstance(content, str) or (content is None and "tool_calls" in str(message))


def _normalize_role(role: str) -> str:
    role = role.strip().lower()
    return _ROLE_ALIASES.get(role, role)


def _text_message(role: str, content: Any) -> Fields:
    """Returns a message whose content is a text that is not blank. A system message may also be a list of parts."""
    if role == "system" and isinstance(content, list):
        return _parse_messages([{"role": role, "content": content}])[0]
    if not isinstance(content, str) or not content.strip():
        raise InputError(f"the {'prompt' if role == 'user' else role} must be a text that is not blank")
    return chat_message(role, content)


def _attach_images(messages: list[Fields], images: list[Any], folder: Path) -> None:
    if not messages:
        raise InputError("images need a prompt or messages beside them")
    parts = [{"type": "image_url", "image_url": {"url": _image_url(image, folder)}} for image in images]
    messages[-1] = messages[-1] | {"content": [*message_parts(messages[-1]), *parts]}


def _image_url(image: Any, folder: Path) -> str:
    """Returns a URL as it is, without fetching it, and a file as a data URL if it really is an image."""
    if not isinstance(image, str):
        raise InputError("an image must be a file's name or a URL")
    name = image.strip()
    if name.startswith(("data:", "http://", "https://", "gs://")):
        return name
    path = folder / name
    try:
        if not path.is_file() or path.stat().st_size > MAX_IMAGE_BYTES:
            raise InputError(f"the image {path} is missing, or passes the limit of {MAX_IMAGE_BYTES // 10**6} MB")
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the image {str(path)[:200]}: {getattr(error, 'strerror', error)}") from None
    for signature, image_type in _IMAGE_SIGNATURES.items():
        if data.startswith(signature):
            return f"data:image/{image_type};base64,{base64.b64encode(data).decode()}"
    raise InputError(f"{path} is not a PNG, JPEG, GIF or WebP image")


# From rows to a set of prompts.


def _add_prompts(
    prompt_set: PromptSet, rows: Iterable[tuple[int, Any]], folder: Path, count: CountTokens, column: str | None
) -> None:
    """Parses the rows into `prompt_set`. Image files are looked for in `folder`."""
    limits = PROMPT_FILE_LIMITS
    texts: list[str] = []
    lines_without_user: list[int] = []
    unsent_fields: dict[str, None] = {}  # a set that keeps its order
    size = 0
    for line, value in rows:
        try:
            row = _parse_row(value, folder, column)
            if row is None:
                lines_without_user.append(line)
                continue
            text = _prompt_text(row)
            prompt = _encode_prompt(line, row, count(text), count)
        except InputError as error:
            raise prompt_set.error(line, error) from None
        texts.append(text)
        prompt_set.prompts.append(prompt)
        size += len(prompt.document)
        if size > limits.file_bytes or len(texts) > limits.rows:
            cause = f"the prompts pass the limit of 1 GB with their images, or {limits.rows:,} rows"
            raise prompt_set.error(line, cause)
        if prompt_set.is_golden:
            prompt_set.rows.append(value if isinstance(value, dict) else {"prompt": value})
        if row.model:
            prompt_set.models.add(row.model)
        if len(row.turns) > 1:
            prompt_set.has_conversations = True
        unsent_fields |= dict.fromkeys(row.unsent_fields[: _MAX_UNSENT_FIELDS - len(unsent_fields)])
    _note_omissions(prompt_set, lines_without_user, list(unsent_fields))
    if not prompt_set.prompts:
        raise InputError(f"{prompt_set.source} holds no prompt")
    _mark_shared_prefixes(prompt_set.prompts, texts)


def _note_omissions(prompt_set: PromptSet, lines_without_user: list[int], unsent_fields: list[str]) -> None:
    source = prompt_set.source
    if lines_without_user:
        lines = ", ".join(map(str, lines_without_user[:_MAX_LISTED_LINES]))
        if len(lines_without_user) > _MAX_LISTED_LINES:
            lines += " and more"
        conversations = counted(len(lines_without_user), "conversation")
        prompt_set.notes.append(f"{source}: left out {conversations} in which the user says nothing (line {lines}).")
    if unsent_fields and not prompt_set.is_golden:
        prompt_set.notes.append(f"{source}: these fields are not sent: {', '.join(unsent_fields)[:200]}.")


def _prompt_text(row: _PromptRow) -> str:
    """Returns all of the text that the model reads, in the order in which a chat template lays it out."""
    values = filter(None, map(row.fields.get, _PROMPT_TEXT_FIELDS))
    texts = [value if isinstance(value, str) else json.dumps(value, default=str) for value in values]
    for message in row.messages:
        texts.extend(plain_text(part) or "" for part in message_parts(message))
    return replace_surrogates("\n".join(texts))


def _encode_prompt(line: int, row: _PromptRow, tokens: int, count: CountTokens) -> Prompt:
    try:
        document = _encode_json([row.messages, row.fields]).encode()
        "".join(text + (reply or "") for text, reply in row.turns).encode()  # later turns must be sendable too
    except UnicodeError:
        raise InputError("the text holds half a character (a lone surrogate); remove it") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"it cannot be sent as JSON: {error}") from None
    turns = [(turn.text, count(turn.reply) if turn.reply else None) for turn in row.turns]
    first_reply_tokens = turns[0][1] if turns else None
    parts = itertools.chain.from_iterable(map(message_parts, row.messages))
    return Prompt(
        line=line,
        document=document,
        tokens=max(1, tokens),
        output_tokens=row.output_tokens or first_reply_tokens,
        later_turns=turns[1:],
        has_media=not row.messages or any(plain_text(part) is None for part in parts),
        api=row.api,
        message_count=len(row.messages),
        is_plain=len(row.messages) == 1 and not row.fields and isinstance(row.messages[0].get("content"), str),
    )


def _mark_shared_prefixes(prompts: list[Prompt], texts: list[str]) -> None:
    """Sets each prompt's `shared_tokens`. In sorted order, its longest common prefix is with a neighbor."""
    for neighbors in itertools.pairwise(sorted(range(len(texts)), key=texts.__getitem__)):
        common_chars = len(os.path.commonprefix([texts[number] for number in neighbors]))  # noqa: RUF071
        for number in neighbors:
            prompt = prompts[number]
            share = common_chars / max(1, len(texts[number]))
            prompt.shared_tokens = max(prompt.shared_tokens, round(prompt.tokens * share))
