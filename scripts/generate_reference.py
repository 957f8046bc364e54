"""Writes the reference pages for flags, settings and JSON from the code: `make docs`.

Flags and settings come from the fields of the settings structs. JSON keys come from the structs of the results, and
their meanings from each struct's docstring and from the comment on each field's line, or else above it.
"""

import ast
import functools
import inspect
import itertools
import re
import types
import typing
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

import msgspec

from trilemma.analysis.comparison import Comparison
from trilemma.analysis.history import History
from trilemma.analysis.opening import MultiRunSummary
from trilemma.analysis.summary import Summary
from trilemma.assistant.indexing import IndexingResult
from trilemma.assistant.training import CalibrationResult, RouterResult
from trilemma.capacity.frontier import Frontier
from trilemma.capacity.prediction import Prediction
from trilemma.capacity.size import SizeResult
from trilemma.cli.command import Command
from trilemma.cli.main import COMMAND_GROUPS, COMMANDS, load_command
from trilemma.config.loading import NamedOverrides, NamedTables, Subtable, format_toml_value
from trilemma.config.schema import SettingField, Settings, all_fields, get_field
from trilemma.config.values import Scope, Switch
from trilemma.gateway.metrics import GatewayStatus
from trilemma.gateway.settings import GatewaySettings
from trilemma.loadgen.plan import RunForecast, SweepForecast
from trilemma.project import PROJECT_FIELDS
from trilemma.records.record import Record
from trilemma.report.evidence import PackVerification
from trilemma.sweeps.summary import SweepSummary
from trilemma.traces.result import Explanation
from trilemma.twin.fitted import FittedTwin

FOLDER = Path(__file__).parent.parent / "docs/reference"

_GENERATED = "<!-- `make docs` writes this page from the code. Edit the code, and not this page. -->"

_COMMANDS_INTRODUCTION = """\
# Commands

`trilemma COMMAND --help` shows a command's main flags, and `--help-all` shows all of them. A flag overrides the same
setting in [trilemma.toml](settings.md). [Targets and verdicts](targets.md) explains the exit codes."""

_SETTINGS_INTRODUCTION = """\
# Settings

`bench`, `sweep`, `compare`, `predict`, `size`, `frontier` and `explain` share these settings. Each can be a flag, a key
in `trilemma.toml` or a Python keyword. The keyword is the flag with `_` for `-`, unless a row names another.
`trilemma init` writes a commented file with all of them. The gateway has [a file of its own](gateway-settings.md).

A segment, variant, pool or tier is a table such as `[segments.NAME]`. It may override the settings that name it in the
last column, and it does so under their Python keywords."""

_GATEWAY_INTRODUCTION = """\
# Gateway settings

These are the keys of the file that `trilemma serve` reads. `trilemma init --gateway` writes one to start from, and
`trilemma serve FILE --check` checks one. [The gateway's reference](gateway.md) and [the assistant's](assistant.md)
explain the rules that these settings control."""

_JSON_INTRODUCTION = """\
# JSON keys

With `--json`, a command prints one JSON document. If it stops before it has a result, the document holds `error`,
`exit_code`, a null `verdict` and zero `requests`. An unknown value is null, and never 0.

A key's suffix gives its unit: `_ms` is milliseconds, `_s` is seconds, `_unix` is seconds since 1970, `_rps` is requests
a second, and `_usd` is US dollars. A share is a number from 0 to 1. A map is an object whose keys are names. Each kind
of object is described once, where it first appears. [Targets and verdicts](targets.md) defines the metrics."""

# The title of each JSON document, and the struct that it encodes.
_DOCUMENTS = {
    "bench and report": Summary,
    "bench --dry-run": RunForecast,
    "report of a file with several runs": MultiRunSummary,
    "sweep": SweepSummary,
    "sweep --dry-run": SweepForecast,
    "compare": Comparison,
    "history": History,
    "explain": Explanation,
    "verify": PackVerification,
    "fit, and a twin's file": FittedTwin,
    "predict": Prediction,
    "size": SizeResult,
    "frontier": Frontier,
    "index": IndexingResult,
    "calibrate": CalibrationResult,
    "router": RouterResult,
    "The gateway's /status.json": GatewayStatus,
    "A line of requests.jsonl": Record,
}

_SCALAR_NAMES = {
    types.NoneType: "null",
    msgspec.UnsetType: "absent",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "text",
    Any: "any",
    object: "any",
    msgspec.Raw: "any",
}


def render_pages() -> dict[str, str]:
    """Returns the text of each page, by the name of its file."""
    pages = {
        "commands.md": _commands_page(),
        "settings.md": _settings_page(),
        "gateway-settings.md": [_GATEWAY_INTRODUCTION, *_gateway_tables(GatewaySettings, "", "")],
        "json.md": [_JSON_INTRODUCTION, *_JsonPage().render()],
    }
    return {name: "\n\n".join([_GENERATED, *filter(None, parts)]) + "\n" for name, parts in pages.items()}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _escape(text: str) -> str:
    """Escapes what Markdown would take for markup, outside code spans."""
    parts = text.split("`")
    parts[::2] = [re.sub(r"[*<]", r"\\\g<0>", part) for part in parts[::2]]
    return "`".join(parts)


def _anchor(title: str) -> str:
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def _flag_with_value(field: SettingField) -> str:
    if field.option.positional or isinstance(field.option.type, Switch):
        return f"`{field.flag}`"
    return f"`{field.flag} {field.option.type.metavar}`"


def _commands_page() -> Iterator[str]:
    yield _COMMANDS_INTRODUCTION
    rows = []
    for group, commands in COMMAND_GROUPS.items():
        rows += [(group.capitalize(), f"[`{name}`](#{name})", entry.summary) for name, entry in commands.items()]
    yield _table(["Task", "Command", "Use it to"], rows)
    for name in COMMANDS:
        yield from _describe_command(name, load_command(name))


def _describe_command(name: str, command: Command) -> Iterator[str]:
    """Describes a command's flags. Those that settings.md describes in the same words are only named."""
    yield f"## {name}"
    yield f"`trilemma {name} {command.usage}`"
    yield _escape(command.description)
    if command.examples:
        yield f"```text\n{command.examples.strip()}\n```"
    described = {get_field(setting) for setting in (*command.common, *command.help, *command.defaults)}
    shared = [field for field in command.flag_fields() if field in PROJECT_FIELDS and field not in described]
    fields = [field for field in command.flag_fields() if field not in shared]
    yield _table(["Flag", "Meaning"], [(_flag_with_value(field), _escape(command.describe(field))) for field in fields])
    if shared:
        yield f"It also takes these [settings](settings.md): {', '.join(f'`{field.flag}`' for field in shared)}."


def _describe_setting(field: SettingField) -> str:
    text = _escape(field.option.help)
    if field.option.repeated and not isinstance(field.option.type, NamedOverrides):
        text += " It may be a list."
    if field.option.example is not None and not isinstance(field.option.type, NamedOverrides):
        text += f" Example: `{format_toml_value(field.option.example)}`."
    return text


def _describe_default(field: SettingField) -> str:
    return "required" if field.is_required else _escape(field.default_text or "")


def _table_heading(name: str) -> str:
    return f"## [{name}]" if name else "## Top level"


def _settings_page() -> Iterator[str]:
    yield _SETTINGS_INTRODUCTION
    run_fields = [field for field in PROJECT_FIELDS if Scope.RUN in field.scopes]
    for section in dict.fromkeys(["", *(field.section for field in run_fields)]):
        rows = []
        for field in run_fields:
            if field.section != section:
                continue
            flag = _flag_with_value(field)
            if field.name != field.flag.removeprefix("--").replace("-", "_").lower():
                flag += f" (`{field.name}` in Python)"
            rows.append((f"`{field.key}`", flag, _describe_setting(field), _describe_default(field), _scopes(field)))
        yield _table_heading(section)
        yield _table(["Key", "Flag", "Meaning", "Default", "Also in a"], rows)

    yield "## Only in a segment, pool or tier"
    rows = []
    for field in PROJECT_FIELDS:
        if field not in run_fields:
            rows.append((f"`{field.name}`", _describe_setting(field), _describe_default(field), _scopes(field)))
    yield _table(["Key", "Meaning", "Default", "In a"], rows)


def _scopes(field: SettingField) -> str:
    return ", ".join(scope.noun for scope in field.scopes if scope is not Scope.RUN)


def _gateway_tables(settings_type: type[Settings], path: str, about: str) -> Iterator[str]:
    """Describes the keys of one struct by their TOML tables, and then the tables that are nested in it."""
    fields = all_fields(settings_type)
    keys = [field for field in fields if not isinstance(field.option.type, Subtable)]
    for section in dict.fromkeys(["", *(field.section for field in keys)]):
        yield _table_heading(_join(path, section))
        if not section:
            yield _escape(about)
        in_section = [field for field in keys if field.section == section]
        rows = [(f"`{field.key}`", _describe_setting(field), _describe_default(field)) for field in in_section]
        yield _table(["Key", "Meaning", "Default"], rows)
    for field in fields:
        value_type = field.option.type
        if isinstance(value_type, Subtable):
            table = _join(path, field.toml_path, "NAME" if isinstance(value_type, NamedTables) else "")
            yield from _gateway_tables(value_type.settings_type, table, field.option.help)


def _join(*names: str) -> str:
    return ".".join(filter(None, names))


class _JsonPage:
    """Describes each document, and each kind of object at the first place where it appears."""

    def __init__(self) -> None:
        self._titles: dict[type, str] = {struct: title for title, struct in _DOCUMENTS.items()}
        self._pending: list[tuple[type[msgspec.Struct], str]] = []
        self._document = ""

    def render(self) -> Iterator[str]:
        """Yields the page's paragraphs."""
        yield "\n".join(f"- [{title}](#{_anchor(title)})" for title in _DOCUMENTS)
        for title, struct in _DOCUMENTS.items():
            self._document = title
            yield f"## {title}"
            yield from self._describe_object(struct, "")
            while self._pending:
                nested, path = self._pending.pop(0)
                yield f"### {self._titles[nested]}"
                yield from self._describe_object(nested, path)

    def _describe_object(self, struct: type[msgspec.Struct], path: str) -> Iterator[str]:
        yield _escape(inspect.cleandoc(struct.__doc__ or "").split("\n\n")[0].replace("\n", " "))
        fields = msgspec.structs.fields(struct)
        parent = struct.__mro__[1]
        if parent in self._titles:
            yield f"It has the keys of {self._link(parent, self._titles[parent])}, and these:"
            fields = [field for field in fields if field.name not in parent.__struct_fields__]
        rows = []
        for field in fields:
            type_name = self._name_type(field.type, _join(path, field.encode_name))
            rows.append((f"`{field.encode_name}`", type_name, _escape(_field_comment(struct, field.name))))
        yield _table(["Key", "Type", "Meaning"], rows)

    def _name_type(self, annotation: Any, path: str) -> str:
        """Returns the JSON type of an annotation in words. It queues each struct that has not been described."""
        origin = typing.get_origin(annotation)
        arguments = typing.get_args(annotation)
        if origin in (typing.Union, types.UnionType):
            return " or ".join(dict.fromkeys(self._name_type(member, path) for member in arguments))
        if origin is typing.Annotated:
            return self._name_type(arguments[0], path)
        if origin is typing.Literal:
            return " or ".join(f"`{value}`" for value in arguments)
        if origin is dict:
            return f"map of {self._name_type(arguments[1], f'{path}.NAME')}"
        if origin is tuple and arguments[-1] is not Ellipsis:
            return f"[{', '.join(self._name_type(item, f'{path}[]') for item in arguments)}]"
        if origin is not None:
            return f"list of {self._name_type(arguments[0], f'{path}[]')}"
        if annotation in _SCALAR_NAMES:
            return _SCALAR_NAMES[annotation]
        if issubclass(annotation, Enum):
            return " or ".join(f"`{member.value}`" for member in annotation)
        if issubclass(annotation, tuple):
            return f"[{', '.join(annotation._fields)}]"
        if annotation not in self._titles:
            self._titles[annotation] = self._unique_title(path)
            self._pending.append((annotation, path))
        return self._link(annotation, "object")

    def _unique_title(self, path: str) -> str:
        if _anchor(path) in map(_anchor, self._titles.values()):
            return f"{path} of {self._document}"
        return path

    def _link(self, struct: type, text: str) -> str:
        return f"[{text}](#{_anchor(self._titles[struct])})"


def _field_comment(struct: type, name: str) -> str:
    """Returns the comment on a field's line or directly above it, from the class that declares the field."""
    owner = next(base for base in struct.__mro__ if name in vars(base).get("__annotations__", ()))
    return _field_comments(owner)[name]


@functools.cache
def _field_comments(struct: type[msgspec.Struct]) -> dict[str, str]:
    source = inspect.getsource(struct)
    lines = source.splitlines()
    fields = [node for node in ast.parse(source).body[0].body if isinstance(node, ast.AnnAssign)]
    return {node.target.id: _as_sentence(_comment_on(node, lines) or _comment_above(node, lines)) for node in fields}


def _comment_on(node: ast.AnnAssign, lines: Sequence[str]) -> str:
    comments = [line.partition("  # ")[2] for line in lines[node.lineno - 1 : node.end_lineno]]
    return " ".join(comment for comment in comments if comment and not comment.startswith("noqa"))


def _comment_above(node: ast.AnnAssign, lines: Sequence[str]) -> str:
    upwards = itertools.takewhile(lambda line: line.lstrip().startswith("#"), reversed(lines[: node.lineno - 1]))
    return " ".join(reversed([line.lstrip("# ") for line in upwards]))


def _as_sentence(comment: str) -> str:
    if not comment:
        return ""
    return f"{comment[0].upper()}{comment[1:].removesuffix('.')}."


def main() -> None:
    """Writes the pages."""
    for name, text in render_pages().items():
        (FOLDER / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
