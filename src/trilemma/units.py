"""Quantities as people type and read them."""

import math
import re

from trilemma.errors import InputError

SECONDS_IN = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
SECONDS_IN |= {"d": 86_400.0, "day": 86_400.0}
MONTH_S = 730 * 3600

_NUMBER = r"((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)"
_QUANTITY = re.compile(rf"{_NUMBER}\s*(\D*)", re.ASCII)
_MULTIPLES = {"": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9}
_MARKS = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
_BYTES_IN = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def _split(text: str, example: str) -> tuple[float, str]:
    match = _QUANTITY.fullmatch(text.strip())
    if not match or not math.isfinite(float(match[1])):
        raise _refusal(text, example)
    return float(match[1]), match[2].strip()


def _refusal(text: str, example: str) -> InputError:
    return InputError(f"expected {example}, not {text[:60]!r}")


def parse_seconds(text: str) -> float:
    """Only 0 may go without a unit: a bare 500 could mean seconds or milliseconds."""
    example = "a time with a unit, such as 500ms, 1.5s, 2m or 1h"
    parts = re.findall(r"[\d._]+\s*[a-zµ]+\s*", text.lower())
    if len(parts) > 1 and "".join(parts) == text.lower():
        return sum(map(parse_seconds, parts))
    value, unit = _split(text, example)
    if value and unit.lower() not in SECONDS_IN:
        raise _refusal(text, example)
    return value * SECONDS_IN.get(unit.lower(), 0)


def parse_number(text: str) -> float:
    example = "a number that is not negative, such as 20, 0.5, 10k or 30M"
    value, unit = _split(text, example)
    if unit not in _MULTIPLES:
        raise _refusal(text, example)
    return value * _MULTIPLES[unit]


def parse_factor(text: str) -> float:
    return parse_number(text.strip().rstrip("xX\u00d7"))


def parse_count(text: str) -> int:
    example = "a whole number that is not negative, such as 200 or 10k"
    value, unit = _split(text, example)
    total = round(value * _MULTIPLES.get(unit, 0), 6)
    if unit not in _MULTIPLES or not total.is_integer() or total > 2**53:
        raise _refusal(text, example)
    return int(total)


def parse_rate(text: str, *, unit_required: bool = False) -> float:
    """Gives a rate per second."""
    example = "a rate such as 20/s or 100k/min"
    amount, slash, period = text.partition("/")
    period = period.strip().lower() if slash or unit_required else "s"
    try:
        return parse_number(amount) / SECONDS_IN[period]
    except (InputError, KeyError):
        raise _refusal(text, example) from None


def parse_share(text: str) -> float:
    """Only 0 may go without the sign: a bare 0.5 could mean half or half a percent."""
    example = "a share from 0% to 100%, with its % sign"
    value, unit = _split(text, example)
    if (unit != "%" and (value or unit)) or value > 100:
        raise _refusal(text, example)
    return value / 100


def parse_usd(text: str) -> float:
    example = "an amount in US dollars, such as 0.02usd"
    value, unit = _split(text.strip().removeprefix("$"), example)
    multiple = re.sub(r"\s*usd$", "", unit, flags=re.IGNORECASE)
    if multiple not in _MULTIPLES:
        raise _refusal(text, example)
    return value * _MULTIPLES[multiple]


def parse_bytes(text: str) -> int:
    example = "a size such as 500kB or 64MB"
    value, unit = _split(text, example)
    if unit.lower() not in _BYTES_IN:
        raise _refusal(text, example)
    return int(value * _BYTES_IN[unit.lower()])


def format_number(value: float, digits: int = 3) -> str:
    """At least `digits` significant digits, and never an exponent."""
    if value == 0 or not math.isfinite(value):
        return f"{value:.0f}"
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value))))
    return f"{value:,.{min(decimals, 12)}f}"


def format_ms(value: float, digits: int = 3) -> str:
    if not value:
        return "0 ms"
    if abs(value) >= 1000:
        return f"{format_number(value / 1000, digits)} s"
    return f"{format_number(value, digits) if abs(value) >= 1 else f'{value:.{digits}f}'} ms"


def format_duration(seconds: float) -> str:
    """Formats a time as it would be typed, such as 500ms, 90s or 10m."""
    if not seconds:
        return "0"
    if seconds < 1:
        return f"{seconds * 1000:g}ms"
    if seconds % 3600 == 0:
        return f"{seconds / 3600:g}h"
    if seconds % 60 == 0 and seconds > 60:
        return f"{seconds / 60:g}m"
    return f"{seconds:g}s"


def format_usd(value: float, digits: int = 3) -> str:
    if value >= 10**digits:
        return f"${value:,.0f}"
    return f"${value:,.2f}" if value >= 10 ** (digits - 3) else f"${format_number(value, digits)}"


def format_share(value: float, digits: int = 3) -> str:
    return f"{format_number(value * 100, digits)}%"


def format_bytes(value: float) -> str:
    return f"{format_number(value / 1e9)} GB" if value >= 1e9 else f"{format_number(value / 1e6)} MB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_count(value: float) -> str:
    """Short, for an axis or a large volume."""
    size, mark = next(((size, mark) for size, mark in _MARKS if abs(value) >= size), (1, ""))
    text = format_number(value / size)
    return (text.rstrip("0").rstrip(".") if "." in text else text) + mark
