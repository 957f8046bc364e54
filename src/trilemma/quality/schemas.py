"""Checks JSON against a user's schema.

Call these functions through the sandbox: a `pattern`, a `$ref` that fans out or `uniqueItems` can take any time.
"""

import json
from functools import lru_cache
from typing import Any

import jsonschema
import referencing

from trilemma.errors import InputError


def check_schema(schema_text: str) -> None:
    """Raises InputError if the schema is not valid."""
    try:
        schema = json.loads(schema_text)
        _validator_class(schema).check_schema(schema)
    except (ValueError, RecursionError, TypeError, AttributeError, OverflowError, jsonschema.SchemaError) as error:
        raise InputError(f"it is not a valid JSON schema: {getattr(error, 'message', error)!s:.200}") from None


def fits(schema_text: str, text: str) -> bool:
    """Tells whether a text is JSON that fits the schema. Raises InputError if the schema cannot be applied to it."""
    try:
        document = json.loads(text, parse_constant=int)  # which refuses NaN
    except (ValueError, RecursionError):
        return False
    try:
        return bool(_validator(schema_text).is_valid(document))
    except MemoryError:
        raise
    except Exception as error:  # a reference that leads nowhere, or in a circle
        raise InputError(f"cannot be applied ({type(error).__name__})") from None


@lru_cache(maxsize=64)
def _validator(schema_text: str) -> Any:
    """Builds a validator whose empty registry fetches nothing."""
    schema = json.loads(schema_text)
    return _validator_class(schema)(schema, registry=referencing.Registry())


def _validator_class(schema: Any) -> Any:
    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
