"""trilemma.toml: reading it, and writing a commented one."""

import codecs
import json
import re
import tomllib
from pathlib import Path
from typing import Any

from trilemma.errors import InputError, suggestion
from trilemma.jobs.options import OPTIONS, Option, Shape
from trilemma.text import names_a_secret

DEFAULT_PATH = Path("trilemma.toml")
VERSION = 1
LARGEST = 10**6
_SECTIONS = list(dict.fromkeys(option.section for option in OPTIONS if option.section))
_PLACES = {f"{option.section}.{option.file_key}".lstrip("."): option for option in OPTIONS}
_SET_AT_FIRST = ("targets", "url", "rate", "duration")
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}

Entries = dict[str, tuple[str, list[str]]]  # an option's key: where it was given, and its texts


def read_config(path: Path) -> Entries:
    document = _load(path)
    version = document.pop("version", VERSION)
    if type(version) is not int or not 1 <= version <= VERSION:
        raise InputError(f"{path}: this Trilemma reads version = {VERSION}; mend the version, or upgrade Trilemma")
    flat: dict[str, Any] = {}
    for name, value in document.items():
        if name in _SECTIONS and not isinstance(value, dict):
            raise InputError(f"{path}: {name} must be a section, written [{name}]")
        flat |= {f"{name}.{key}": inner for key, inner in value.items()} if name in _SECTIONS else {name: value}
    entries = {}
    for place, value in flat.items():
        if place not in _PLACES:
            raise InputError(f"{path}: {_unknown(place)}")
        option, where = _PLACES[place], f"{path}: {place}"
        texts = _texts(option, value, where)
        entries[option.key] = where, [_beside(path, texts[0])] if option.key == "ca" else texts
    return entries


def _load(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST + 1)
        if len(data) > LARGEST:
            raise InputError(f"{path} is larger than the limit of {LARGEST // 10**6} MB")
        text = data.decode(next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig"))
        if re.search(r"(?:\.[\w\"' -]+){200}\s*[=\]]", text):  # the parser takes quadratic time over these
            raise RecursionError
        return tomllib.loads(re.sub(r"\r\n?", "\n", text))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; `trilemma init` writes a new one") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise InputError(f'{path} is not valid TOML: {error}; text and times need quotes, as in "60s"') from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None


def _unknown(place: str) -> str:
    section, _, key = place.rpartition(".")
    spelled = key.lower().replace("-", "_")
    for known, option in _PLACES.items():
        if spelled in (option.key, option.file_key, option.flag.lstrip("-")):
            home = f"under [{option.section}]" if option.section else "at the top, above the first [section]"
            return f"{place} is unknown; write {known.rpartition('.')[2]} {home}"
    if names_a_secret(key) and spelled.endswith(("key", "token")):
        return f"{place} is unknown; keep keys out of this file, and name a variable with endpoint.api_key_env"
    own = [option.file_key for option in OPTIONS if option.section == section]
    return f"{place[:80]} is unknown; {suggestion(spelled, own if section else ['version', *own, *_SECTIONS])}"


def _texts(option: Option, value: Any, where: str) -> list[str]:
    """As they would be typed after the flag, so that one parser serves both."""
    if option.key == "body" and isinstance(value, dict):
        return [json.dumps(value, default=str)]
    if option.key == "headers" and isinstance(value, dict):
        return [f"{name}: {_text(inner, f'{where}.{name}')}" for name, inner in value.items()]
    if option.shape is Shape.MANY and isinstance(value, list):
        return [_text(inner, where) for inner in value]
    return [_text(value, where, option.example)]


def _text(value: Any, where: str, example: str | None = None) -> str:
    if not isinstance(value, str | int | float):
        raise InputError(f"{where}: expected {f'a value like {example}' if example else 'a number or a text'}")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _beside(config: Path, name: str) -> str:
    return name if name.startswith("~") else str(config.parent / name)


def template() -> str:
    lines = ["# Settings for `trilemma bench`. A flag overrides its setting here.", f"version = {VERSION}"]
    section = ""
    for option in OPTIONS:
        if option.section != section:
            section = option.section
            lines += ["", f"[{section}]"]
        default = option.default or ""
        value = option.example or (default if default.isdigit() or option.shape is Shape.SWITCH else f'"{default}"')
        about = option.help.removesuffix("; may be repeated")
        lines += [
            f"## {about[0].upper()}{about[1:]}",
            f"{'# ' * (option.key not in _SET_AT_FIRST)}{option.file_key} = {value}",
        ]
    return "\n".join(lines) + "\n"


def write_template(path: Path) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(template())
    except FileExistsError:
        raise InputError(f"{path} already exists, and is left as it is; name another file") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
