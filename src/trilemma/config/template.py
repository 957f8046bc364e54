"""Writes a commented TOML file in which every setting appears with its help and an example."""

import textwrap
from collections.abc import Collection, Sequence
from pathlib import Path

import tomlkit

from trilemma.config.schema import SettingField
from trilemma.errors import InputError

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
