"""Parses and formats quantities as people type and read them: times, rates, counts, shares, dollars and sizes."""

import math
import re

from trilemma.errors import InputError

SECONDS_IN = {
    "us": 1e-6,
    "µs": 1e-6,
    "ms": 1e-3,
    "s": 1.0,
    "sec": 1.0,
    "m": 60.0,
    "min": 60.0,
    "h": 3600.0,
    "d": 86_400.0,
    "day": 86_400.0,
}
MONTH_S = 730 * 3600  # a twelfth of a year, as cloud providers bill it

_NUMBER = r"((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)"
_QUANTITY = re.compile(rf"{_NUMBER}\s*(\D*)", re.ASCII)
_MULTIPLIERS = {"": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9}
_SUFFIXES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
_BYTES_IN = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_MAX_EXACT_INTEGER = 2**53


def parse_seconds(text: str) -> float:
    """Parses a time such as `500ms` or `1m30s`. Only 0 may lack a unit, since 500 could be seconds or milliseconds."""
    expected = "a time with a unit, such as 500ms, 1.5s, 2m or 1h"
    parts = re.findall(r"[\d._]+\s*[a-zµ]+\s*", text.lower())
    if len(parts) > 1 and "".join(parts) == text.lower() and not _QUANTITY.fullmatch(text):
        return sum(map(parse_seconds, parts))
    value, unit = _split_quantity(text, expected)
    if (value or unit) and unit.lower() not in SECONDS_IN:
        raise _invalid(text, expected)
    return value * SECONDS_IN.get(unit.lower(), 0)


def parse_number(text: str) -> float:
    """Parses a number that is not negative, and may end in k, M or B."""
    expected = "a number that is not negative, such as 20, 0.5, 10k or 30M"
    value, suffix = _split_quantity(text, expected)
    if suffix not in _MULTIPLIERS:
        raise _invalid(text, expected)
    return value * _MULTIPLIERS[suffix]


def parse_factor(text: str) -> float:
    """Parses a number that may end in x, such as `10x`."""
    return parse_number(text.strip().rstrip("xX\u00d7"))


def parse_count(text: str) -> int:
    """Parses a whole number that is not negative, and may end in k, M or B."""
    expected = "a whole number that is not negative, such as 200 or 10k"
    value, suffix = _split_quantity(text, expected)
    if suffix not in _MULTIPLIERS:
        raise _invalid(text, expected)
    total = round(value * _MULTIPLIERS[suffix], 6)
    if not total.is_integer() or total > _MAX_EXACT_INTEGER:
        raise _invalid(text, expected)
    return int(total)


def parse_rate(text: str, *, unit_required: bool = False) -> float:
    """Parses a rate such as `100k/min` into a rate per second. A bare number is per second."""
    amount, slash, period = text.partition("/")
    if not slash and not unit_required:
        period = "s"
    try:
        return parse_number(amount) / SECONDS_IN[period.strip().lower()]
    except (InputError, KeyError):
        raise _invalid(text, "a rate such as 20/s or 100k/min") from None


def parse_share(text: str) -> float:
    """Parses a percentage into a fraction. Only 0 may lack the % sign, since 0.5 could be 50% or 0.5%."""
    expected = "a share from 0% to 100%, with its % sign"
    value, unit = _split_quantity(text, expected)
    is_bare_zero = not value and not unit
    if (unit != "%" and not is_bare_zero) or value > 100:
        raise _invalid(text, expected)
    return value / 100


def parse_usd(text: str) -> float:
    """Parses an amount such as `0.02`, `$0.02`, `0.02usd` or `5k usd`."""
    expected = "an amount in US dollars, such as 0.02usd"
    value, unit = _split_quantity(text.strip().removeprefix("$"), expected)
    suffix = re.sub(r"\s*usd$", "", unit, flags=re.IGNORECASE)
    if suffix not in _MULTIPLIERS:
        raise _invalid(text, expected)
    return value * _MULTIPLIERS[suffix]


def parse_bytes(text: str) -> int:
    """Parses a size such as `64MB` or `1GiB`."""
    expected = "a size such as 500kB or 64MB"
    value, unit = _split_quantity(text, expected)
    if unit.lower() not in _BYTES_IN:
        raise _invalid(text, expected)
    return int(value * _BYTES_IN[unit.lower()])


def _split_quantity(text: str, expected: str) -> tuple[float, str]:
    """Returns the number at the start of a text, and whatever follows it."""
    match = _QUANTITY.fullmatch(text.strip())
    if not match or not math.isfinite(float(match[1])):
        raise _invalid(text, expected)
    return float(match[1]), match[2].strip()


def _invalid(text: str, expected: str) -> InputError:
    return InputError(f"expected {expected}, not {text[:60]!r}")


def format_number(value: float, digits: int = 3) -> str:
    """Formats a number with at least `digits` significant digits, and never with an exponent."""
    if value == 0 or not math.isfinite(value):
        return f"{value:.0f}"
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value))))
    return f"{value:,.{min(decimals, 12)}f}"


def format_ms(value: float, digits: int = 3) -> str:
    """Formats milliseconds, as seconds from one second up."""
    if not value:
        return "0 ms"
    if abs(value) >= 1000:
        return f"{format_number(value / 1000, digits)} s"
    if abs(value) >= 1:
        return f"{format_number(value, digits)} ms"
    return f"{value:.{digits}f} ms"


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
    """Formats dollars: a large amount without cents, and a small one with `digits` significant digits."""
    if value >= 10**digits:
        return f"${value:,.0f}"
    if value >= 10 ** (digits - 3):
        return f"${value:,.2f}"
    return f"${format_number(value, digits)}"


def format_share(value: float, digits: int = 3) -> str:
    """Formats a fraction as a percentage."""
    return f"{format_number(value * 100, digits)}%"


def format_bytes(value: float) -> str:
    """Formats a size in MB, or in GB from one GB up."""
    if value >= 1e9:
        return f"{format_number(value / 1e9)} GB"
    return f"{format_number(value / 1e6)} MB"


def format_count(value: float) -> str:
    """Formats a number briefly, such as 1.5k or 30M, for an axis or a large volume."""
    multiplier, suffix = next((entry for entry in _SUFFIXES if abs(value) >= entry[0]), (1, ""))
    text = format_number(value / multiplier)
    if "." in text:
        text = text.rstrip("0").rstrip(".")
    return text + suffix


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, such as `1 request` or `2,000 requests`."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def round_to_digits(value: float, digits: int) -> float:
    """Rounds to a number of significant digits."""
    if not value or not math.isfinite(value):
        return value
    return round(float(value), digits - 1 - math.floor(math.log10(abs(value))))
