"""The rows of a JSON file: one value a line, values one after another, or one array of them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from trilemma.tables.files import TextFile

DEEPEST = 64
_BETWEEN = re.compile(r"(?:[\s,\ufeff]+|```\w*)*")
_LONGEST_WORD = 16  # an error this near the end of what has been read may be a value that was cut there
_decode = json.JSONDecoder().raw_decode


def documents(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Each with the line on which it starts."""
    chunks, text, position, line, count = file.chunks(), "", 0, 1, 0
    more, in_array = True, False
    while True:
        start = _BETWEEN.match(text, position).end()  # type: ignore[union-attr]
        line, position = line + text.count("\n", position, start), start
        try:
            if more and len(text) - start < _LONGEST_WORD:
                raise EOFError
            if start == len(text):
                break
            if text[start] == ("]" if in_array else "[") and (in_array or not count):
                in_array, position = not in_array, start + 1
                continue
            value, position = _value_at(file, text, start, line, more=more)
        except EOFError:
            text, position, more = _read_on(text[start:], chunks)
            continue
        if position - start > file.limits.row_bytes:
            raise file.row_too_long(line)
        file.check_rows(count := count + 1)
        yield line, value
        line += text.count("\n", start, position)
    if in_array:
        raise file.error(line, "the array is never closed; the file may be cut short")


def _read_on(text: str, chunks: Iterator[str]) -> tuple[str, int, bool]:
    """At least doubles the text, so that a long value is not parsed over and over."""
    parts, size = [text], 0
    for chunk in chunks:
        parts.append(chunk)
        if (size := size + len(chunk)) > len(text):
            return "".join(parts), 0, True
    return "".join(parts), 0, False


def _value_at(file: TextFile, text: str, start: int, line: int, *, more: bool) -> tuple[Any, int]:
    """Raises EOFError if the value may go on in text that is still to be read."""
    try:
        return _decode(text, start)
    except json.JSONDecodeError as error:
        if more and (error.msg.startswith("Unterminated") or error.pos > len(text) - _LONGEST_WORD):
            raise file.row_too_long(line) if len(text) - start > file.limits.row_bytes else EOFError from None
        broken = line + text.count("\n", start, error.pos)
        where = f" (seen on line {broken})" * (broken != line)
        raise file.error(line, f"this is not valid JSON: {error.msg.removesuffix(' at').lower()}{where}") from None
    except ValueError:
        raise file.error(line, "a number has too many digits") from None
    except RecursionError:
        raise file.error(line, f"the row is nested more than {DEEPEST} deep") from None


def depth_of(value: Any) -> int:
    depth, level = 0, [value]
    while level := [inner for inner in level if isinstance(inner, dict | list)]:
        depth += 1
        level = [inner for outer in level for inner in (outer.values() if isinstance(outer, dict) else outer)]
    return depth
