"""The unit of a trace's times, where they are plain numbers. One that nothing settles is never guessed."""

import re
from collections.abc import Sequence

import numpy as np

from trilemma.tables.columns import Floats
from trilemma.tables.delimited import key_of
from trilemma.units import format_ms
from trilemma.workload.trace_layout import MOONCAKE_BLOCK_TOKENS, SECONDS_IN, UNIT_WORDS, Layout

_EARLIEST_UNIX_S = 1e9
_LATEST_UNIX_S = 4e9
_EARLIEST_DAY = 40_000
_LATEST_DAY = 60_000


def stated_unit(layout: Layout, time_name: str, times: Floats) -> str | None:
    """The unit that the user, the column's name, or the size of Unix times gives."""
    if layout.time_unit:
        return layout.time_unit
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", time_name)
    if words and words[-1].lower() in UNIT_WORDS:
        return UNIT_WORDS[words[-1].lower()]
    filled = times[times != 0]
    for unit in ("s", "ms", "us", "ns"):
        seconds = filled * SECONDS_IN[unit]
        if len(seconds) and seconds.min() >= _EARLIEST_UNIX_S and seconds.max() < _LATEST_UNIX_S:
            return unit
    return None


def inferred_unit(layout: Layout, names: Sequence[str], times: Floats) -> tuple[str, str] | None:
    """For a row per request: the unit that a published layout or the pace leaves, with the reason."""
    keys = set(map(key_of, names))
    span = float(np.ptp(times))
    has_fractions = bool((times % 1).any())
    too_fast_for_ms = span < len(times)
    if {"timestamp", "chatid", "parentchatid"} <= keys:
        return "s", "as in Bailian's traces"
    if {"timestamp", "requesttokens", "responsetokens"} <= keys and keys & {"model", "totaltokens", "logtype"}:
        return "s", "as in BurstGPT's traces"
    if {"timestamp", "hashids"} <= keys:
        # Others use Mooncake's names for seconds, so the numbers must fit too, and the blocks or the pace.
        too_slow_for_s = span > 60 * (len(times) - 1)
        fits = layout.block_tokens == MOONCAKE_BLOCK_TOKENS or too_slow_for_s
        if fits and not has_fractions and not too_fast_for_ms:
            return "ms", "as in Mooncake's traces"
        if not has_fractions:
            return None
    if _may_be_days(times):
        return None
    if too_fast_for_ms:
        return "s", "since milliseconds would mean over 1,000 requests a second"
    if has_fractions and span < 1000:
        return "s", "since it has fractions, and would last under a second in milliseconds"
    return None


def unit_question(time_name: str, times: Floats, units: Sequence[str]) -> str:
    """What to say about the latest time when its unit is unknown."""
    span = float(np.ptp(times))
    if _may_be_days(times):
        units = [*units, "d"]
    choices = [f"--trace-time-unit {unit} (it lasts {format_length(span * SECONDS_IN[unit])})" for unit in units]
    return f"{time_name} is {times.max():.15g}, and nothing gives its unit; add {' or '.join(choices)}"


def _may_be_days(times: Floats) -> bool:
    """A spreadsheet saves a date as days since 1900, with the time as a fraction."""
    return bool(times.min() > _EARLIEST_DAY and times.max() < _LATEST_DAY and (times % 1).any())


def format_length(seconds: float) -> str:
    for name, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{round(seconds / size, 1):,g} {name}"
    if seconds >= 1:
        return f"{round(seconds, 2):g} s"
    return format_ms(seconds * 1000)
