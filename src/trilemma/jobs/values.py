"""Parsers for settings' values, where no lower module has one."""

import json
import re
import shlex
from collections.abc import Callable
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from trilemma import units
from trilemma.config.values import MAX_BODY_DEPTH
from trilemma.errors import InputError, suggestion
from trilemma.files.text import FileLimits, TextFile, json_depth
from trilemma.protocols.apis import check_placeholders
from trilemma.workload.distributions import LengthDistribution

MOST_TURNS, MOST_STEPS, WIDEST_STEP = 1000, 100, 256
_TEMPLATE_LIMITS = FileLimits(file_bytes=10**6, row_bytes=10**6, rows=1)


class Shape(Enum):
    ONE = auto()
    MANY = auto()
    SWITCH = auto()


class Share(NamedTuple):
    value: float
    is_percentage: bool


def within(parse: Callable[[str], float], low: float, high: float, wording: str) -> Callable[[str], float]:
    def checked(text: str) -> float:
        if not low <= (value := parse(text)) <= high:
            raise InputError(f"expected {wording}, not {text[:60]!r}")
        return value

    return checked


def count_within(low: int, high: int) -> Callable[[str], float]:
    return within(units.parse_count, low, high, f"a number from {low:,} to {high:,}")


def one_of(*choices: str) -> Callable[[str], str]:
    def checked(text: str) -> str:
        if text not in choices:
            raise InputError(f"{text[:60]!r} is unknown; {suggestion(text, choices)}")
        return text

    return checked


def parse_name(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise InputError("expected a name that is not empty and holds only printable characters")
    return text


def parse_path(text: str) -> Path:
    try:
        return Path(parse_name(text)).expanduser()
    except RuntimeError:
        return Path(text)


def parse_cluster(text: str) -> str:
    found = re.fullmatch(r"(?:ray://)?(?:[\w.-]{1,253}|\[[0-9a-fA-F:]+\]):(\d{1,5})", text, re.ASCII)
    if text != "auto" and not (found and 0 < int(found[1]) < 2**16):
        examples = "10.0.0.1:6379, ray://10.0.0.1:10001 or auto"
        raise InputError(f"expected a running cluster, such as {examples}, not {text[:60]!r}")
    return text


def parse_switch(text: str) -> bool:
    return one_of("true", "false")(text) == "true"


def parse_segment_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w .+/-]{0,63}", text.strip()):
        raise InputError(f"expected a name of up to 64 letters, digits, spaces or _.+/-, not {text[:70]!r}")
    return text.strip()


def split_segment(text: str) -> tuple[str, list[tuple[str, str]]]:
    example = "expected a name and its settings, such as 'chat share=70% input-tokens=200 target=ttft.p95<1s'"
    try:
        name, *words = _words_of(text)
    except (ValueError, RecursionError):
        raise InputError(example) from None
    if "=" in name or not all("=" in word for word in words):
        raise InputError(example)
    return parse_segment_name(name), [(key, value) for key, _, value in (word.partition("=") for word in words)]


def _words_of(text: str) -> list[str]:
    """As a shell splits them, except that a JSON object after = is kept as it is."""
    before, equals, after = text.partition("={")
    if not equals or before.count("'") % 2:
        return shlex.split(text)
    end = json.JSONDecoder().raw_decode("{" + after)[1] - 1
    *words, key = shlex.split(before)
    return [*words, f"{key}={{{after[:end]}", *_words_of(after[end:])]


def parse_segment_share(text: str) -> Share:
    share = Share(units.parse_share(text), True) if "%" in text else Share(units.parse_number(text), False)
    if not share.value:
        raise InputError("expected a share above 0, such as 70%")
    return share


def parse_turns(text: str) -> LengthDistribution:
    if text.strip().lower() == "all":
        return LengthDistribution(0, MOST_TURNS)
    turns = LengthDistribution.parse(text)
    if (turns.centre or turns.high) > MOST_TURNS:
        raise InputError(f"expected up to {MOST_TURNS:,} turns, not {text[:60]!r}")
    return LengthDistribution(turns.low, min(turns.high, MOST_TURNS), turns.law, turns.centre, turns.deviation)


def parse_calls(text: str) -> tuple[int, ...]:
    calls = tuple(int(count_within(1, WIDEST_STEP)(part)) for part in text.split(","))
    if len(calls) > MOST_STEPS:
        raise InputError(f"expected up to {MOST_STEPS} steps")
    return calls


def parse_gpus(text: str) -> list[int]:
    return [int(count_within(0, 1023)(part)) for part in text.split(",")]


def parse_template(text: str) -> Any:
    """JSON, or the name of a file that holds it."""
    if not is_inline_json(text):
        text = "".join(TextFile(parse_path(text), _TEMPLATE_LIMITS).chunks())
    try:
        template = json.loads(text)
        json.dumps(template, allow_nan=False, ensure_ascii=False).encode()
    except ValueError as error:
        raise InputError(
            f'it is not valid JSON ({error}); a placeholder needs quotes, as in "{{{{max_tokens}}}}"'
        ) from None
    except RecursionError:
        raise InputError(f"it is nested more than {MAX_BODY_DEPTH} deep") from None
    if not isinstance(template, dict | list) or json_depth(template) > MAX_BODY_DEPTH:
        raise InputError(f"expected a JSON object or array, nested at most {MAX_BODY_DEPTH} deep")
    check_placeholders(template)
    return template


def is_inline_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "["))
