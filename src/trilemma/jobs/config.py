"""trilemma.toml: reading it, and writing a commented one."""

import codecs
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trilemma.errors import InputError, suggestion
from trilemma.jobs.keywords import Entries, texts_of
from trilemma.jobs.option import TABLES
from trilemma.jobs.options import OPTIONS
from trilemma.jobs.plan_values import beside
from trilemma.jobs.values import Shape, is_inline_json
from trilemma.text import names_a_secret

DEFAULT_PATH = Path("trilemma.toml")
VERSION = 1
LARGEST = 10**6
_SECTIONS = list(dict.fromkeys(option.section for option in OPTIONS if option.section not in ("", *TABLES)))
_PLACES = {f"{option.section}.{option.file_key}".lstrip("."): option for option in OPTIONS}
_PLACES |= {name: _PLACES.pop(f"{name}.{name}") for name in TABLES}
_FILES = ("ca", "prompts", "trace", "tokenizer", "request_template", "golden", "scorer", "twin")
_SET_AT_FIRST = ("targets", "url", "rate")
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_SEGMENTS = """
## Segments split the traffic, and each gets its own verdict. One may set its share, model, body, targets, prompts,
## lengths, anything under [tasks], and prices such as price_input.
# [segments.chat]
# share = "70%"
# [segments.rag]
# share = "30%"
# input_tokens = "1500..3000"
# targets = ["ttft.p95<3s"]

## `trilemma compare` runs variants in turn. One may set its prompts, and all of [endpoint], [prices] and [bill].
# [variants.current]
# [variants.smaller]
# model = "my-smaller-model"

## A deployment's pools, in place of the one fleet. One of replicas may set anything of [fleet] and [autoscale].
# [pools.gpu]
# [pools.spill]
# kind = "serverless"
# cold_start = "20s"
# price_input = 0.2
# price_output = 0.6

## Services that a request passes before the model.
# [tiers.vector-store]
# time = "20ms..60ms"
# capacity = "200/s"
"""


class FileSetting(NamedTuple):
    """One setting as the file has it. `place` is how messages name it, and is unique."""

    key: str
    place: str
    texts: list[Any]


def file_settings_in(entries: Entries) -> Iterator[FileSetting]:
    """Every setting, including those inside segments, variants, pools and tiers."""
    for key, (place, texts) in entries.items():
        if key in TABLES:
            for _, table in texts:
                yield from file_settings_in(table)
        else:
            yield FileSetting(key, place, list(texts))


def read_config(path: Path) -> Entries:
    document = load_toml(path)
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
        entries[option.key] = where, texts_of(option, value, where)
    return _beside(path, entries)


def load_toml(path: Path) -> dict[str, Any]:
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
    return f"{place[:80]} is unknown; {suggestion(spelled, own if section else ['version', *own, *_SECTIONS, *TABLES])}"


def _beside(config: Path, entries: Entries) -> Entries:
    """A file's name counts from the config's folder."""
    for key, (_, texts) in entries.items():
        for number, text in enumerate(texts):
            if key in TABLES:
                _beside(config, text[1])
            elif key in ("techniques", "what_if"):
                texts[number] = beside(config.parent, text)
            elif key == "scorer" and ".py:" not in text:
                continue
            elif (
                key in _FILES and isinstance(text, str) and not (text.startswith(("~", "hf:")) or is_inline_json(text))
            ):
                texts[number] = str(config.parent / text)
    return entries


def template() -> str:
    lines = [
        "# Settings for `trilemma bench`, `sweep`, `compare`, `predict`, `size`, `frontier` and `explain`.",
        "# A flag overrides one.",
        f"version = {VERSION}",
    ]
    section = ""
    for option in (option for option in OPTIONS if option.key not in TABLES):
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
    return "\n".join(lines) + "\n" + _SEGMENTS


def write_template(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} already exists, and is left as it is; name another file") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
