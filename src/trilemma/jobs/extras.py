"""The headers and body fields that a user adds to every request. Messages never repeat a value: it may be a key."""

import copy
import os
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from trilemma.errors import InputError
from trilemma.text import HIDDEN, is_credential_name, is_secret_name

DEEPEST = 32
_OUR_HEADERS = ("content-length", "transfer-encoding")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_PLACEHOLDER = re.compile(r"\{\{\s*\w+\s*\}\}")
_OPAQUE_VALUE = re.compile(r"[\w.~+/=:!@#$%^&*-]{8,}", re.ASCII)
_PLAIN_WORDS = re.compile(r"[a-z]{1,15}(_[a-z]{1,15})*")
_ISSUED_KEY = re.compile(  # the forms that providers give their keys
    r"Bearer [\w.~+/=-]+|(sk-|gsk_|xai-|hf_|gh[pousr]_|github_pat_|xox[abp]-|AIza|ya29\.)(?=[\w.-]*\d)[\w.~+/=-]{16,}"
    r"|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]+\.[\w-]+\.[\w-]+",
    re.ASCII,
)
_EVERYDAY_NAMES = ("key", "code", "signature")  # as in a filter: {"key": "department", "value": "sales"}
_SCHEMA_FIELDS = ("properties", "$defs", "definitions")


def parse_header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    name = name.strip().lower()
    if not colon or not re.fullmatch(r"[a-z0-9!#$%&'*+.^_`|~-]+", name):
        raise InputError("expected 'NAME: VALUE', such as 'x-team: search'")
    if name in _OUR_HEADERS:
        raise InputError(f"{name} follows from the body, and cannot be set")
    return name, value.strip()


def variables_in(header_value: str) -> list[str]:
    """The environment variables that a header's value names."""
    return _VARIABLE.findall(header_value)


def fill_header(name: str, value: str) -> str:
    def variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(f"header {name}: the environment variable {match[1]} is not set")
        return os.environ[match[1]].strip()

    value = _VARIABLE.sub(variable, value)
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


def secrets_in(body: Any) -> Iterator[str]:
    """The texts in a body that are secrets, at any depth."""
    for holder, name in _secret_fields(body):
        yield from _texts_in(holder[name])


def remove_secrets(body: Any) -> list[str]:
    """Takes the secret fields out of a body, leaves the fields around them, and returns their names."""
    fields = list(_secret_fields(body))
    for holder, name in reversed(fields):  # from the end, so that positions in a list stay valid
        del holder[name]
    return [str(name) for _, name in fields]


def without_secrets(body: Any, secrets: list[str]) -> Any:
    """A copy to store, which hides secret fields and any text that holds one of `secrets`."""
    body = copy.deepcopy(body)
    for holder, name in list(_secret_fields(body)):
        holder[name] = HIDDEN
    return _without_texts(body, secrets)


def _without_texts(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {name: _without_texts(inner, secrets) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_texts(inner, secrets) for inner in value]
    if isinstance(value, str) and any(secret in value for secret in secrets):
        return HIDDEN
    return value


def _secret_fields(value: Any) -> Iterator[tuple[Any, str | int]]:
    """Each secret as the object or list that holds it, and its name or position there."""
    if isinstance(value, dict):
        for name, inner in value.items():
            if _is_secret(name, inner):
                yield value, name
            elif name in _SCHEMA_FIELDS and _is_table_of_schemas(inner):
                yield from _secret_fields(list(inner.values()))  # a schema's property called password holds none
            else:
                yield from _secret_fields(inner)
    elif isinstance(value, list):
        for position, inner in enumerate(value):
            if _is_secret("", inner):
                yield value, position
            else:
                yield from _secret_fields(inner)


def _is_secret(name: str, value: Any) -> bool:
    """A credential's name settles it, and so does a provider's form of key. A doubtful name needs an opaque value."""
    if value is None or isinstance(value, bool):
        return False
    if isinstance(value, str) and (not value or _PLACEHOLDER.fullmatch(value)):
        return False
    if is_credential_name(name):
        return True
    if not isinstance(value, str):
        return False
    if _ISSUED_KEY.fullmatch(value):
        return True
    if name.lower() == "token":
        return True
    if name.lower() in _EVERYDAY_NAMES and _PLAIN_WORDS.fullmatch(value):
        return False
    return is_secret_name(name) and bool(_OPAQUE_VALUE.fullmatch(value))


def _is_table_of_schemas(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(schema, dict | bool) for schema in value.values())


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from _texts_in(inner)
    elif isinstance(value, str):
        yield value
