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
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

import msgspec

from trilemma.analysis.comparison import Comparison
from trilemma.analysis.history import History
from trilemma.analysis.opening import MultiRunSummary
from trilemma.analysis.sections import Consumption, GaugeSummary
from trilemma.analysis.statistics import Distribution
from trilemma.analysis.summary import GroupSummary, Summary, ThroughputRate
from trilemma.analysis.verdict import Judgment
from trilemma.assistant.indexing import IndexingResult
from trilemma.assistant.training import CalibrationResult, IntervalEstimate, RouterResult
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
from trilemma.loadgen.plan import RequestsAndCost, RunForecast, SweepForecast
from trilemma.project import PROJECT_FIELDS
from trilemma.records.manifest import Notice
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
setting in [trilemma.toml](settings.md). [Targets and verdicts](targets.md) explains the exit codes,
[Settings](settings.md#values) shows how to write values, and [JSON keys](json.md) describes what `--json` prints."""

_SETTINGS_INTRODUCTION = """\
# Settings

`bench`, `sweep`, `compare`, `predict`, `size`, `frontier` and `explain` share these settings. Each is a key in
`trilemma.toml`, and nearly all are a flag and a Python keyword too. The keyword is the flag with `_` for `-`, unless a
row names another. `trilemma init` writes a commented file with all of them. The gateway has
[a file of its own](gateway-settings.md).

A segment, variant, pool or tier is a table such as `[segments.NAME]`. It may override the settings that name it in the
last column, and it does so under their Python keywords."""

_VALUES = """\
## Values

| Kind | Written as |
| --- | --- |
| A time | With its unit: `500ms`, `1.5s`, `2m`, `1h` or `1m30s` |
| A count | `200`, `100k` or `2M` |
| A rate | Per second, unless it says otherwise: `20` or `1000/min` |
| A share | With its sign: `40%` |
| A size | `500kB`, `64MB` or `1GiB` |
| Money | In US dollars: `0.02` or `5usd`. Token prices are for a million tokens. |
| A range | `100..300` or `2s..10s` |
| True or false | `true` or `false` in a file. A flag such as `--stream` has the opposite `--no-stream`. |
| A list | `["a", "b"]` in a file. On the command line, repeat the flag. |
| A path | In a file, a relative path counts from that file's folder. |"""

# The tables of trilemma.toml by topic, in the order of the page. The empty name is the top level.
_SETTINGS_TOPICS = {
    "Targets and named parts": [""],
    "The server": ["endpoint", "template"],
    "The load": ["traffic", "trace", "tasks", "golden"],
    "The run": ["run", "watch", "tracing", "executor"],
    "Cost": ["prices", "bill"],
    "Fleets and deployments": ["fleet", "autoscale", "admission", "ladder", "failures", "techniques", "export"],
    "Single commands": ["bench", "sweep", "compare", "explain", "quota", "frontier"],
}

_SCOPED_TITLE = "Only in a segment, pool or tier"

_GATEWAY_INTRODUCTION = """\
# Gateway settings

These are the keys of the file that `trilemma serve` reads. `trilemma init --gateway` writes one to start from, and
`trilemma serve FILE --check` checks one. [The gateway's reference](gateway.md) and [the assistant's](assistant.md)
explain the rules that these settings control.

The file starts with `version = 1`. [Values](settings.md#values) are written as in `trilemma.toml`, and a flag overrides
its key. An unknown key or a bad value is an error that names it. No secret goes in the file.

An empty table, such as `[assistants.NAME.cache]`, turns that stage of an assistant on with its defaults. A pattern is a
Python regular expression. A plugin has one of `index`, `function`, `url` and `command`."""

# The tables of the gateway's file by topic, in the order of the page. Each stands for the tables inside it too.
_GATEWAY_TOPICS = {
    "Serving": ["", "server", "pools", "tenants"],
    "Overload": ["admission", "ladder", "models"],
    "Operations": ["records", "tracing", "valkey"],
    "Assistants": ["assistants"],
}

_JSON_INTRODUCTION = """\
# JSON keys

With `--json`, a command prints one JSON document, and its progress and warnings go to stderr. If it stops before it has
a result, the document holds `error`, `exit_code`, a null `verdict`, zero `requests` and empty `warnings`. That of
`sweep` also has a null `saturation_rps` and `max_rate`. An unknown or infinite value is null, and never 0.

A key's suffix, or its parent's, gives its unit: `_ms` is milliseconds, `_s` is seconds, `_unix` is seconds since 1970,
`_rps` is requests a second, and `_usd` is US dollars. A share is a number from 0 to 1. A map is an object whose keys
are names. [Targets and verdicts](targets.md) defines the metrics, the kinds of failure and the warnings' codes."""

# The title of each JSON document, and the struct that it encodes.
_DOCUMENTS = {
    "bench": Summary,
    "bench --dry-run": RunForecast,
    "sweep": SweepSummary,
    "sweep --dry-run": SweepForecast,
    "compare": Comparison,
    "report": MultiRunSummary,
    "history": History,
    "explain": Explanation,
    "verify": PackVerification,
    "fit": FittedTwin,
    "predict": Prediction,
    "size": SizeResult,
    "frontier": Frontier,
    "index": IndexingResult,
    "calibrate": CalibrationResult,
    "router": RouterResult,
    "/status.json": GatewayStatus,
    "requests.jsonl": Record,
}

# What a document's struct does not tell, by the document's title.
_DOCUMENT_NOTES = {
    "compare": """\
With `--dry-run`, it prints `dry_run` and `variants`, a map of [each variant's forecast](#bench---dry-run).""",
    "report": """\
`report` prints the document of what it reads: that of [bench](#bench), [sweep](#sweep) or [compare](#compare). The keys
below are for another tool's file that holds several runs.""",
    "fit": """\
`fit` prints the keys of the twin's file, and also `twin_file`, `warnings` and `exit_code`.""",
    "index": """\
With `--search`, it prints `index`, `version` and `passages`, the best first. A passage has its `id`, `text`, `title`
and `heading`; its file as `source`, with any `url`, `page` or `row`; a `label` for a list of sources; and a `score`,
which only orders the passages of one search.""",
    "/status.json": """\
The gateway serves this. Beside the keys below it has `scoreboard`, which is [a run's result](#bench) for its recent
traffic, or null.""",
    "requests.jsonl": """\
Each run's folder has this file. The keys down to `rtt_ms`, and `gaps_us`, are in every line. The others are written
only where they apply.""",
}

# The title of each kind of object that appears in many places.
_COMMON_OBJECTS = {
    "Distribution": Distribution,
    "Judgment": Judgment,
    "Group": GroupSummary,
    "Warning": Notice,
    "Throughput": ThroughputRate,
    "Gauge": GaugeSummary,
    "Consumption": Consumption,
    "Requests and cost": RequestsAndCost,
    "Estimate": IntervalEstimate,
}

_OTHER_COMMANDS = """\
## Other commands

| Command | It prints |
| --- | --- |
| `demo` | The keys of [bench](#bench), with its [`sweep`](#sweep) and its [`size`](#size), or null for either. |
| `init` | `exit_code`, and `config`, which is the file that it wrote. |
| `keys` | `exit_code`, and `keys`: a list with `id`, `tenant` (null for an operator), `label` and `created_unix`. |
| `keys create` | The same, and the new `key` itself. |
| `serve`, `sim` | No JSON document. |"""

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
        "gateway-settings.md": _gateway_page(),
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


def _link(text: str, title: str, page: str = "") -> str:
    return f"[{text}]({page}#{_anchor(title)})"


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
    fields.sort(key=lambda field: not field.option.positional)
    yield _table(["Flag", "Meaning"], [(_flag_with_value(field), _escape(command.describe(field))) for field in fields])
    if shared:
        yield "It also takes these settings:"
        yield "\n".join(_list_flags_by_table(shared))


def _list_flags_by_table(fields: Sequence[SettingField]) -> Iterator[str]:
    for section in _settings_sections():
        flags = [f"`{field.flag}`" for field in fields if field.section == section]
        if flags:
            yield f"- {_link_to_table(section, 'settings.md')}: {', '.join(flags)}"


def _describe_setting(field: SettingField) -> str:
    text = _escape(field.option.help)
    if field.option.repeated and not isinstance(field.option.type, NamedOverrides):
        text += " It may be a list."
    if field.option.example is not None and not isinstance(field.option.type, NamedOverrides):
        text += f" Example: `{format_toml_value(field.option.example)}`."
    return text


def _describe_default(field: SettingField) -> str:
    return "required" if field.is_required else _escape(field.default_text or "")


def _table_title(name: str) -> str:
    return f"[{name}]" if name else "Top level"


def _link_to_table(name: str, page: str = "") -> str:
    title = _table_title(name)
    return _link(name or title, title, page)


def _list_contents(topics: Mapping[str, Sequence[str]]) -> str:
    return "\n".join(f"- {topic}: {', '.join(map(_link_to_table, names))}" for topic, names in topics.items())


def _settings_sections() -> list[str]:
    """Returns the tables of trilemma.toml in the order of their topics. Raises if one has no topic."""
    order = list(itertools.chain(*_SETTINGS_TOPICS.values()))
    return sorted({field.section for field in PROJECT_FIELDS if Scope.RUN in field.scopes}, key=order.index)


def _settings_page() -> Iterator[str]:
    yield _SETTINGS_INTRODUCTION
    yield f"{_list_contents(_SETTINGS_TOPICS)}\n- {_link(_SCOPED_TITLE, _SCOPED_TITLE)}"
    yield _VALUES
    flags = {field.flag for name in COMMANDS for field in load_command(name).flag_fields()}
    run_fields = [field for field in PROJECT_FIELDS if Scope.RUN in field.scopes]
    for section in _settings_sections():
        rows = []
        for field in run_fields:
            if field.section != section:
                continue
            flag = _describe_flag(field) if field.flag in flags else ""
            rows.append((f"`{field.key}`", flag, _describe_setting(field), _describe_default(field), _scopes(field)))
        yield f"## {_table_title(section)}"
        yield _table(["Key", "Flag", "Meaning", "Default", "Also in a"], rows)

    yield f"## {_SCOPED_TITLE}"
    rows = []
    for field in PROJECT_FIELDS:
        if field not in run_fields:
            rows.append((f"`{field.name}`", _describe_setting(field), _describe_default(field), _scopes(field)))
    yield _table(["Key", "Meaning", "Default", "In a"], rows)


def _describe_flag(field: SettingField) -> str:
    if field.name == field.flag.removeprefix("--").replace("-", "_").lower():
        return _flag_with_value(field)
    return f"{_flag_with_value(field)} (`{field.name}` in Python)"


def _scopes(field: SettingField) -> str:
    return ", ".join(scope.noun for scope in field.scopes if scope is not Scope.RUN)


def _gateway_page() -> Iterator[str]:
    tables = dict(_gateway_tables(GatewaySettings, "", ""))
    order = list(itertools.chain(*_GATEWAY_TOPICS.values()))
    names = sorted(tables, key=lambda name: order.index(_outermost(name)))
    yield _GATEWAY_INTRODUCTION
    yield _list_contents(
        {topic: [name for name in names if _outermost(name) in outer] for topic, outer in _GATEWAY_TOPICS.items()}
    )
    for name in names:
        yield f"## {_table_title(name)}"
        yield from tables[name]


def _outermost(table_name: str) -> str:
    return table_name.partition(".")[0]


def _gateway_tables(settings_type: type[Settings], path: str, about: str) -> Iterator[tuple[str, list[str]]]:
    """Yields the name and the paragraphs of each TOML table of one struct, and of those that are nested in it."""
    fields = all_fields(settings_type)
    keys = [field for field in fields if not isinstance(field.option.type, Subtable)]
    keys.sort(key=lambda field: field.key.startswith("quota_"))  # they are inherited, and would come before `url`
    for section in dict.fromkeys(["", *(field.section for field in keys)]):
        in_section = [field for field in keys if field.section == section]
        rows = [(f"`{field.key}`", _describe_setting(field), _describe_default(field)) for field in in_section]
        yield _join(path, section), ["" if section else _escape(about), _table(["Key", "Meaning", "Default"], rows)]
    for field in fields:
        value_type = field.option.type
        if isinstance(value_type, Subtable):
            table = _join(path, field.toml_path, "NAME" if isinstance(value_type, NamedTables) else "")
            yield from _gateway_tables(value_type.settings_type, table, field.option.help)


def _join(*names: str) -> str:
    return ".".join(filter(None, names))


class _JsonPage:
    """Describes each document. An object that is not a common one is described where it first appears."""

    def __init__(self) -> None:
        self._titles: dict[type, str] = {struct: title for title, struct in (_DOCUMENTS | _COMMON_OBJECTS).items()}
        self._pending: list[tuple[type[msgspec.Struct], str]] = []
        self._document = ""

    def render(self) -> Iterator[str]:
        """Yields the page's paragraphs."""
        yield "\n".join(f"- {_link(title, title)}" for title in (*_DOCUMENTS, "Other commands", "Common objects"))
        for title, struct in _DOCUMENTS.items():
            self._document = title
            yield f"## {title}"
            yield _DOCUMENT_NOTES.get(title, "")
            yield from self._describe_with_nested(struct, "")
        yield _OTHER_COMMANDS
        yield "## Common objects"
        for title, struct in _COMMON_OBJECTS.items():
            self._document = title
            yield f"### {title}"
            yield from self._describe_with_nested(struct, "")

    def _describe_with_nested(self, struct: type[msgspec.Struct], path: str) -> Iterator[str]:
        """Describes an object, and after it each new kind of object that it holds."""
        self._pending = []
        yield from self._describe_object(struct, path)
        for nested, nested_path in self._pending:
            yield f"### {self._titles[nested]}"
            yield from self._describe_with_nested(nested, nested_path)

    def _describe_object(self, struct: type[msgspec.Struct], path: str) -> Iterator[str]:
        yield _escape(inspect.cleandoc(struct.__doc__ or "").split("\n\n")[0].replace("\n", " "))
        fields = msgspec.structs.fields(struct)
        parent = struct.__mro__[1]
        if parent in self._titles:
            yield f"It has the keys of {_link(self._titles[parent], self._titles[parent])}, and these:"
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
        title = self._titles[annotation]
        return _link(title.lower() if title in _COMMON_OBJECTS else "object", title)

    def _unique_title(self, path: str) -> str:
        title = f"{self._document}: {path}"
        if title in self._titles.values():  # a key that holds one of two kinds of object
            return f"{title}, second form"
        return title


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
