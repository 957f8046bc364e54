"""Reads TOML files, Python keywords and the values of flags into layers, and writes a commented TOML template.

Every error names the flag, keyword or key that caused it, and an unknown key is always an error.
"""

import json
import re
import shlex
import textwrap
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from msgspec.structs import replace

from trilemma.config.schema import Layer, LayerEntry, Overrides, SettingField, Settings, all_fields, load_layer
from trilemma.config.values import NotScalarError, Origin, Scope, ValueSource, ValueType
from trilemma.errors import InputError, suggestion
from trilemma.files.text import decode_text
from trilemma.text import is_secret_name

S = TypeVar("S", bound=Settings)

VERSION = 1  # of trilemma.toml and of a gateway's file
MAX_FILE_BYTES = 10**6
MAX_NAMED_TABLES = 10_000
_TABLE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_PART_NAME = re.compile(r"\w[\w .+/-]{0,63}")
_LONG_DOTTED_KEY = re.compile(r"(?:\.[\w\"' -]+){200}\s*[=\]]")  # tomllib takes quadratic time over one


def _refuse_text(text: str) -> NoReturn:
    raise InputError("expected a table")


class Subtable(ValueType[Any]):
    """A TOML table that holds a struct of settings. Use it where the table's absence means that something is off."""

    def __init__(self, settings_type: type[Settings]) -> None:
        super().__init__("TABLE", _refuse_text)
        self.settings_type = settings_type


class NamedTables(Subtable):
    """Tables such as `[tenants.NAME]`, which are read into a dict of structs by name."""

    def __init__(self, settings_type: type[Settings], parse_name: Callable[[str], str] | None = None) -> None:
        super().__init__(settings_type)
        self.parse_name = parse_name or parse_table_name


class NamedOverrides(ValueType[Any]):
    """Segments, variants, pools or tiers. Each has a name, and values of its own for some of the run's settings."""

    def __init__(self, scope: Scope) -> None:
        super().__init__("'NAME KEY=VALUE ...'", _refuse_text)
        self.scope = scope


class LayerReader:
    """Reads values for a known list of settings.

    `flags` replace the values in every subtable that has their settings, as `--serial` does for all assistants.
    """

    def __init__(self, fields: Sequence[SettingField], flags: Layer | None = None) -> None:
        self._fields = [field for field in fields if Scope.RUN in field.scopes]
        self._overridable_fields = [field for field in fields if field.scopes is not Scope.RUN]
        self._flags = flags or Layer()

    def read_keywords(self, keywords: Mapping[str, object], allowed: Sequence[SettingField]) -> Layer:
        """Reads the keywords of a Python call. None stands for the default."""
        fields_by_name = {field.name: field for field in allowed if Scope.RUN in field.scopes}
        entries = {}
        for name, value in keywords.items():
            if name not in fields_by_name:
                raise InputError(f"{name} is not a setting; {suggestion(name, fields_by_name)}")
            if value is not None:
                field = fields_by_name[name]
                entries[field] = self.read_entry(field, value, ValueSource(name, Origin.KEYWORD))
        return Layer(entries)

    def read_table(self, table: object, source: ValueSource) -> Layer:
        """Reads a whole TOML document, or one table inside it."""
        fields_by_path = {field.toml_path: field for field in self._fields}
        entries = {}
        for path, value in self._flatten(table, source):
            if path not in fields_by_path:
                raise InputError(f"{source.child(path).label} is unknown; {self._advise_on_unknown_key(path)}")
            field = fields_by_path[path]
            entries[field] = self.read_entry(field, value, source.child(path))
        return Layer(entries)

    def read_entry(self, field: SettingField, value: object, source: ValueSource) -> LayerEntry:
        """Reads the value of one setting. A setting that may be repeated takes a list."""
        value_type = field.option.type
        if isinstance(value_type, NamedOverrides):
            return LayerEntry(self._read_overrides(value_type.scope, value, source), source)
        if isinstance(value_type, NamedTables):
            return LayerEntry(self._read_named_tables(value_type, value, source), source)
        if isinstance(value_type, Subtable):
            return LayerEntry(load_table(value_type.settings_type, value, source, self._flags), source)
        return LayerEntry(read_value(field, value, source, value_type), source)

    def _flatten(self, table: object, source: ValueSource) -> Iterator[tuple[str, object]]:
        """Yields each value of a table with its dotted key, going into the known sections only."""
        section_names = {field.section for field in self._fields if field.section}
        for name, value in as_table(table, source).items():
            if name not in section_names:
                yield name, value
                continue
            for key, inner_value in as_table(value, source.child(name)).items():
                yield f"{name}.{key}", inner_value

    def _advise_on_unknown_key(self, path: str) -> str:
        section, _, key = path.rpartition(".")
        word = key.lower().replace("-", "_")
        nearby_first = sorted(self._fields, key=lambda field: field.section != section)
        for field in nearby_first:
            if word not in (field.name, field.key, field.flag.lstrip("-")):
                continue
            if field.section:
                return f"write {field.key} under [{field.section}]"
            if section:
                return f"write {field.key} at the top, above the first [section]"
            return f"did you mean {field.key}?"
        if is_secret_name(key) and word.endswith(("key", "token", "password")):
            variables = [field.toml_path for field in nearby_first if field.key.endswith("_env")]
            fix = variables[0] if variables else "`trilemma keys create`"
            return f"keep keys out of this file, and use {fix}"
        known = [field.key for field in self._fields if field.section == section]
        if not section:
            known += [field.section for field in self._fields if field.section]
        return suggestion(word, dict.fromkeys(known))

    def _read_named_tables(self, value_type: NamedTables, value: object, source: ValueSource) -> dict[str, Settings]:
        tables = as_table(value, source)
        if len(tables) > MAX_NAMED_TABLES:
            raise InputError(f"{source.label}: expected at most {MAX_NAMED_TABLES:,}")
        structs = {}
        for name, table in tables.items():
            try:
                value_type.parse_name(name)
            except InputError as error:
                raise InputError(f"{source.child(name).label}: {error}") from None
            structs[name] = load_table(value_type.settings_type, table, source.child(name), self._flags)
        return structs

    def _read_overrides(self, scope: Scope, value: Any, source: ValueSource) -> tuple[Overrides, ...]:
        """Reads the texts of a repeated flag, tables by name, or a list of tables that each have a name."""
        source = replace(source, scope=scope)
        if source.origin is Origin.FLAG:
            return tuple(self._read_override_flag(text, source) for text in value)
        tables = list(value.values()) if isinstance(value, Mapping) else value
        if not isinstance(tables, list | tuple) or not all(isinstance(table, Mapping) for table in tables):
            expected = f"a table of settings for each {scope.noun}, as under [{scope.noun}s.NAME]"
            raise InputError(f"{source.label}: expected {expected}")
        names = list(value) if isinstance(value, Mapping) else [table.get("name", "") for table in tables]
        return tuple(
            self._read_override_table(str(name), table, source) for name, table in zip(names, tables, strict=True)
        )

    def _read_override_table(self, name: str, table: Mapping[Any, object], source: ValueSource) -> Overrides:
        try:
            name = parse_part_name(name)
        except InputError as error:
            raise InputError(f"{source.label}: {error}") from None
        source = source.child(name)
        entries = {}
        for key, value in table.items():
            if key != "name" and value is not None:
                field = self._find_overridable(str(key), source)
                entries[field] = self.read_entry(field, value, source.child(str(key)))
        return Overrides(name, Layer(entries, source.scope))

    def _read_override_flag(self, text: str, source: ValueSource) -> Overrides:
        try:
            name, pairs = _split_override_flag(text)
        except InputError as error:
            raise InputError(f"{source.label}: {error}") from None
        source = replace(source, label=f"{source.label} {name}")
        entries: dict[SettingField, LayerEntry] = {}
        for key, value in pairs:
            field = self._find_overridable(key, source)
            entry = self.read_entry(field, value, replace(source, label=f"{source.label}: {key}"))
            if field.option.repeated and field in entries:
                entry = LayerEntry(entries[field].value + entry.value, entry.source)
            entries[field] = entry
        return Overrides(name, Layer(entries, source.scope))

    def _find_overridable(self, key: str, source: ValueSource) -> SettingField:
        """Returns the setting that a key names inside a segment, variant, pool or tier."""
        scope = source.scope
        word = key.lower().lstrip("-").replace("-", "_")
        overridable = [field for field in self._overridable_fields if scope in field.scopes]
        for field in overridable:
            if word == field.name or f"--{word}" == field.flag:
                return field
        if not any(field.name == word for field in self._fields):
            hint = suggestion(word, [field.name for field in overridable])
        elif scope is Scope.VARIANT:
            hint = "it is the same for every variant"
        else:
            hint = "it is the same for the whole run"
        raise InputError(f"{source.label}: {key[:60]} is not a setting of a {scope.noun}; {hint}")


def read_value(field: SettingField, value: object, source: ValueSource, value_type: ValueType[Any]) -> Any:
    """Returns the typed value of a setting that is not a table. An error starts with the label of its source."""
    option = field.option
    try:
        if option.repeated:
            return tuple(value_type.read_many(value, source))
        return value_type.read(value, source)
    except InputError as error:
        cause = str(error)
        if isinstance(error, NotScalarError) and option.example is not None:
            cause = f"expected a value like {json.dumps(option.example)}"
    if source.label in ("URL", "--verify", "--target"):  # these causes start with "URL" or "target" themselves
        raise InputError(cause)
    raise InputError(f"{source.label}: {cause}")


def load_table(settings_type: type[S], table: object, source: ValueSource, flags: Layer | None = None) -> S:
    """Reads a TOML table into checked settings. `flags` replace its values, and those of its subtables."""
    layer = LayerReader(all_fields(settings_type), flags).read_table(table, source)
    if flags:
        layer = Layer({**layer.entries, **flags.entries})
    return load_layer(settings_type, layer, table_label=source.label or None)


def read_toml(path: Path) -> tuple[dict[str, Any], ValueSource]:
    """Returns the contents of a settings file without its version, and the source that its values will name."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; `trilemma init` writes a new one") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 10**6} MB")
    try:
        text = decode_text(data)
    except UnicodeError:
        raise InputError(f"{path} is not text; save it as UTF-8") from None
    if _LONG_DOTTED_KEY.search(text):
        raise InputError(f"{path} is nested too deeply")
    try:
        document = tomllib.loads(text)
    except ValueError as error:
        raise InputError(f'{path} is not valid TOML: {error}; text and times need quotes, as in "60s"') from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    version = document.pop("version", VERSION)
    if type(version) is not int or not 1 <= version <= VERSION:
        raise InputError(f"{path}: this Trilemma reads version = {VERSION}; fix the version, or upgrade Trilemma")
    return document, ValueSource(f"{path}:", Origin.FILE, folder=str(path.parent))


def parse_table_name(text: str) -> str:
    """Checks the name of a gateway's pool, tenant, plugin or stage."""
    if not _TABLE_NAME.fullmatch(text):
        raise InputError("a name has up to 64 letters, digits or _.-")
    return text


def parse_part_name(text: str) -> str:
    """Checks the name of a run's segment, variant, pool, tier or tenant."""
    name = text.strip()
    if not _PART_NAME.fullmatch(name):
        raise InputError(f"expected a name of up to 64 letters, digits, spaces or _.+/-, not {text[:70]!r}")
    return name


def as_table(value: object, source: ValueSource) -> dict[str, object]:
    """Returns a value that must be a TOML table."""
    if not isinstance(value, dict):
        dotted_key = source.label.rpartition(": ")[2]
        raise InputError(f"{source.label} must be a section, written [{dotted_key}]")
    return value


def _split_override_flag(text: str) -> tuple[str, list[tuple[str, str]]]:
    """Splits `NAME KEY=VALUE ...` into the name and the pairs."""
    expected = "expected a name and its settings, such as 'chat share=70% input-tokens=200 target=ttft.p95<1s'"
    try:
        name, *words = _split_words(text)
    except (ValueError, RecursionError):
        raise InputError(expected) from None
    if "=" in name or not all("=" in word for word in words):
        raise InputError(expected)
    pairs = []
    for word in words:
        key, _, value = word.partition("=")
        pairs.append((key, value))
    return parse_part_name(name), pairs


def _split_words(text: str) -> list[str]:
    """Splits words as a shell does, except that a JSON object after = is kept as it is."""
    before, equals, after = text.partition("={")
    is_quoted = before.count("'") % 2 == 1
    if not equals or is_quoted:
        return shlex.split(text)
    rest = "{" + after
    _, end = json.JSONDecoder().raw_decode(rest)
    *words, key = shlex.split(before)
    return [*words, f"{key}={rest[:end]}", *_split_words(rest[end:])]


_COMMENT_WIDTH = 118


def render_template(fields: Sequence[SettingField], active: Collection[SettingField]) -> str:
    """Returns the settings by section, with the top level first. All but the `active` ones are commented out."""
    lines = []
    for section in dict.fromkeys(["", *(field.section for field in fields)]):
        if section:
            lines += ["", f"[{section}]"]
        for field in fields:
            if field.section == section:
                lines += _render_setting(field, is_active=field in active)
    return "\n".join(lines) + "\n"


def format_toml_value(value: object) -> str:
    """Returns a value as it is written after `key =`, on one line."""
    import tomlkit  # slow to import, and only a template is written

    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update(value)
        return table.as_string()
    return str(tomlkit.item(value).as_string())


def example_value(field: SettingField) -> object:
    """Returns a valid value of a setting for a TOML file: its example, or else its default."""
    if field.option.example is not None:
        return field.option.example
    is_plain_count = isinstance(field.default, int) and field.default_text == str(field.default)
    if is_plain_count or isinstance(field.default, bool):
        return field.default
    return field.default_text


def write_new_file(path: Path, text: str) -> None:
    """Writes a file, and never replaces one."""
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} already exists, and is left as it is; name another file") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _render_setting(field: SettingField, *, is_active: bool) -> list[str]:
    about = field.option.help
    if field.option.example is not None and field.default_text:
        about += f" (default: {field.default_text})"
    comment = textwrap.wrap(about, _COMMENT_WIDTH, initial_indent="## ", subsequent_indent="## ")
    assignment = f"{field.key} = {format_toml_value(example_value(field))}"
    return [*comment, assignment if is_active else f"# {assignment}"]
