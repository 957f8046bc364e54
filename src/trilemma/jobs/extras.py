"""The headers and body fields that a user adds to every request. Messages never repeat a value: it may be a key."""

import os
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from trilemma.errors import InputError
from trilemma.text import HIDDEN, names_a_secret

DEEPEST = 32
_OUR_HEADERS = ("content-length", "transfer-encoding")


def parse_header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    name = name.strip().lower()
    if not colon or not re.fullmatch(r"[a-z0-9!#$%&'*+.^_`|~-]+", name):
        raise InputError("expected 'NAME: VALUE', such as 'x-team: search'")
    if name in _OUR_HEADERS:
        raise InputError(f"{name} follows from the body, and cannot be set")
    return name, value.strip()


def fill_header(name: str, value: str) -> str:
    def variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(f"header {name}: the environment variable {match[1]} is not set")
        return os.environ[match[1]].strip()

    value = re.sub(r"\$\{(\w+)\}", variable, value)
    if not value.isprintable():
        raise InputError(f"header {name}: its value holds a line break or another control character; remove it")
    return value


def parse_fields(text: str) -> dict[str, Any]:
    whole = text.lstrip().startswith("{")
    name, equals, value = ("", "=", text) if whole else text.partition("=")
    if not equals or not (whole or name.strip()):
        raise InputError("""expected FIELD=VALUE such as temperature=0, or a JSON object such as '{"top_p": 0.9}'""")
    try:
        parsed = msgspec.json.decode(value)
        name.encode()
    except msgspec.DecodeError as error:
        if value.lstrip().startswith(("{", "[", '"')):
            raise InputError(f"the value is not valid JSON ({error})") from None
        parsed = value
    except UnicodeError:
        raise InputError("the text is not valid UTF-8") from None
    except RecursionError:
        raise _too_deep() from None
    fields: dict[str, Any] = parsed if whole else {name.strip(): parsed}
    _check_depth(fields, DEEPEST)
    return fields


def _check_depth(value: Any, room: int) -> None:
    if isinstance(value, dict | list):
        if not room:
            raise _too_deep()
        for inner in value.values() if isinstance(value, dict) else value:
            _check_depth(inner, room - 1)


def _too_deep() -> InputError:
    return InputError(f"the value is nested more than {DEEPEST} deep")


def secrets_in(value: Any, *, secret: bool = False) -> Iterator[str]:
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else (("", inner) for inner in value):
            yield from secrets_in(inner, secret=secret or names_a_secret(name))
    elif secret and isinstance(value, str):
        yield value


def without_secrets(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {n: HIDDEN if names_a_secret(n) else without_secrets(inner, secrets) for n, inner in value.items()}
    if isinstance(value, list):
        return [without_secrets(inner, secrets) for inner in value]
    return HIDDEN if isinstance(value, str) and any(secret in value for secret in secrets) else value
