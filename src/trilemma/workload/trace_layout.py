"""What the columns of a trace mean, from the user's settings and from their names.

It knows the names in Azure's, Mooncake's and BurstGPT's traces, and the names that dashboards give to series. A unit
that nothing settles is never guessed: these functions then return None, and the reader asks the user. Settings import
this module, so it must not import numpy.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from trilemma.errors import InputError, suggestion
from trilemma.files.tables import normalize_name
from trilemma.units import format_ms, parse_seconds

if TYPE_CHECKING:
    from trilemma.files.columns import Floats

NO_COLUMN = "none"  # as in `--trace-columns output=none`
MOONCAKE_BLOCK_TOKENS = 512
SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "d": 86_400.0}

_TIME_UNIT_WORDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "s"),
    **dict.fromkeys(("ms", "millis", "milliseconds"), "ms"),
    **dict.fromkeys(("us", "micros", "microseconds"), "us"),
    **dict.fromkeys(("ns", "nanos", "nanoseconds"), "ns"),
    **dict.fromkeys(("min", "minute", "minutes"), "min"),
    **dict.fromkeys(("hour", "hours"), "h"),
}
_TIME_NAMES = ("timestamp", "time", "arrivaltime", "arrivedat", "arrival", "starttime", "start", "ts", "datetime")
# The role that a column can have, with the normalized names by which it is known.
COLUMN_NAMES = {
    "time": (
        *(name + unit for unit, name in itertools.product(("", *_TIME_UNIT_WORDS), _TIME_NAMES)),
        *("createdat", "created", "offset", "t"),
    ),
    "input": (
        *("contexttokens", "inputlength", "requesttokens", "inputtokens", "prompttokens", "numprefilltokens"),
        *("promptlength", "promptlen", "inputlen", "isl", "usageprompttokens", "usageinputtokens"),
    ),
    "output": (
        *("generatedtokens", "outputlength", "responsetokens", "outputtokens", "completiontokens"),
        *("numdecodetokens", "outputlen", "osl", "usagecompletiontokens", "usageoutputtokens"),
    ),
    "date": ("date", "day"),
    "blocks": ("hashids",),
    "segment": (),
}
# More names for the time in a table of rates. CloudWatch writes Label above its times.
RATE_TIME_NAMES = ("second", "seconds", "minute", "minutes", "hour", "hours", "timebucket", "bucket", "label")
_RATE_ROLES = ("rate", "input_total", "output_total")
_NEVER_REQUIRED_ROLES = ("date", "blocks", "segment")

_MIN_UNIX_TIME_S = 1e9
_MAX_UNIX_TIME_S = 4e9
_MIN_SPREADSHEET_DAY = 40_000
_MAX_SPREADSHEET_DAY = 60_000

# Words in the name of a dashboard's series.
_PERIOD_WORDS = {1.0: "s|sec|second", 60.0: "m|min|minute", 3600.0: "h|hr|hour", 86_400.0: "d|day"}
_RATE_ABBREVIATIONS = {"rps": 1.0, "qps": 1.0, "reqps": 1.0, "rpm": 60.0, "qpm": 60.0, "reqpm": 60.0, "rph": 3600.0}
_REQUEST_WORDS = {"request", "requests", "req", "reqs", "queries", "calls", "hits", "invocations", "arrivals"}
_LOAD_WORDS = {"count", "rate", "traffic", "throughput", "load"}
_FAILURE_WORDS = {"error", "errors", "failed", "failures", "throttles", "throttled"}
_SUCCESS_WORDS = {"success", "successes", "successful", "succeeded", "ok", "2xx"}
_OTHER_QUANTITY_WORD = re.compile(
    r"latency|duration|ttft|tpot|itl|e2e|ms|bytes|size|tokens?|len|length|cpu|gpu|memory|utilization|usage|cost|usd"
    r"|percent|pct|ratio|running|waiting|active|concurrent|concurrency|inflight|flight|queued?|replicas|pods|users"
    r"|id|status|code|index"
)
_DERIVED_SERIES_WORD = re.compile(
    r"avg|average|mean|median|max|maximum|minimum|peak|p\d\d|offset|timeshift|previous|last|ago|yesterday"
    r"|limit|quota|threshold|capacity|forecast"
)
_RATE_OR_SCALE_WORD = re.compile(r"rate|throughput|per|k|thousands?|millions?|\d*(s|sec|second|m|min|minute|h|hour)")
_PROMQL_RATE_CALL = re.compile(r"\b(i?rate|increase)\(")


class RateUnit(NamedTuple):
    """The unit of a series: requests per `period_s`, or without one each row's count, or a running total."""

    period_s: float | None = None
    cumulative: bool = False

    def __str__(self) -> str:
        if self.cumulative:
            return "a running total of requests"
        if self.period_s is None:
            return "requests per interval"
        names = {1.0: "second", 60.0: "minute", 3600.0: "hour", 86_400.0: "day"}
        return f"requests per {names.get(self.period_s, f'{self.period_s:g} s')}"


PER_SECOND = RateUnit(1.0)
PER_INTERVAL = RateUnit()
RUNNING_TOTAL = RateUnit(cumulative=True)


class TraceLayout(NamedTuple):
    """What the user has said about a trace."""

    columns: Mapping[str, str] = {}  # from a role to the name of its column
    time_unit: str | None = None
    date_order: str | None = None
    decimal: str | None = None
    block_tokens: int = MOONCAKE_BLOCK_TOKENS
    optional: tuple[str, ...] = ()  # roles that need no column, because a setting gives their values
    rate_unit: RateUnit | None = None

    @property
    def declares_rates(self) -> bool:
        """Whether the user has said that the file is a table of rates."""
        return self.rate_unit is not None or any(map(self._is_named, _RATE_ROLES))

    def is_wanted(self, name: str) -> bool:
        """Returns whether a column of this name has a role."""
        return any(normalize_name(name) in self._accepted_keys(role) for role in COLUMN_NAMES)

    def find_columns(self, names: Sequence[str]) -> dict[str, int]:
        """Returns the position of each role's column. Raises an error if one is missing or ambiguous."""
        keys = [normalize_name(name) for name in names]
        positions = {}
        for role in COLUMN_NAMES:
            matches = [position for position, key in enumerate(keys) if key in self._accepted_keys(role)]
            if role == "time" and not matches and role not in self.columns and "date" in keys:
                matches = [keys.index("date")]
            if len(matches) > 1 and role != "date":
                both = " and ".join(names[position] for position in matches[:2])
                raise InputError(f"{both} could each be the {role}; name one with --trace-columns {role}=NAME")
            if matches:
                positions[role] = matches[0]
            elif self._is_named(role) or role not in (*self.optional, *_NEVER_REQUIRED_ROLES):
                raise self._missing_column_error(role, names)
        return positions

    def _is_named(self, role: str) -> bool:
        return self.columns.get(role, NO_COLUMN) != NO_COLUMN

    def _accepted_keys(self, role: str) -> tuple[str, ...]:
        if role not in self.columns:
            return COLUMN_NAMES[role]
        return (normalize_name(self.columns[role]),) if self._is_named(role) else ()

    def _missing_column_error(self, role: str, names: Sequence[str]) -> InputError:
        missing = f"is called {self.columns[role]}" if role in self.columns else f"is known as the {role}"
        fix = f"name it with --trace-columns {role}=NAME"
        if role in ("input", "output"):
            fix += f", or give --{role}-tokens"
        return InputError(f"of {', '.join(names)[:200]}, no column {missing}; {fix}")


def parse_trace_columns(text: str) -> dict[str, str]:
    """Parses the value of `--trace-columns`, such as `time=ts,input=prompt_len`."""
    roles = [*COLUMN_NAMES, *_RATE_ROLES]
    columns = {}
    for part in text.split(","):
        role, equals, name = (word.strip() for word in part.partition("="))
        is_every_series = role == "rate" and name == "*"
        if not equals or not (normalize_name(name) or is_every_series):
            raise InputError(f"expected pairs such as 'time=ts,input=prompt_len', not {part[:60]!r}")
        if role not in roles:
            raise InputError(f"{role[:40]!r} is not something that a column can be; {suggestion(role, roles)}")
        columns[role] = name
    return columns


def parse_rate_unit(text: str) -> RateUnit:
    """Parses the value of `--trace-rate-unit`."""
    word = text.strip().lower().removeprefix("/")
    if word == "interval":
        return PER_INTERVAL
    if word == "total":
        return RUNNING_TOTAL
    if period_s := _parse_period_s(word):
        return RateUnit(period_s)
    raise InputError(f"expected s, min, h, a time such as 5m, interval or total, not {text[:60]!r}")


# The unit of times that are plain numbers.


def stated_time_unit(layout: TraceLayout, time_name: str, times: "Floats") -> str | None:
    """Returns the unit that the user, the column's name, or the size of Unix times gives."""
    if layout.time_unit:
        return layout.time_unit
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", time_name)
    if words and words[-1].lower() in _TIME_UNIT_WORDS:
        return _TIME_UNIT_WORDS[words[-1].lower()]
    nonzero_times = times[times != 0]
    for unit in ("s", "ms", "us", "ns"):
        seconds = nonzero_times * SECONDS_PER_UNIT[unit]
        if len(seconds) and seconds.min() >= _MIN_UNIX_TIME_S and seconds.max() < _MAX_UNIX_TIME_S:
            return unit
    return None


def infer_time_unit(layout: TraceLayout, names: Sequence[str], times: "Floats") -> tuple[str, str] | None:
    """Returns the unit that a published layout or the pace of the requests implies, and the reason."""
    keys = set(map(normalize_name, names))
    span = float(times.max() - times.min())
    has_fractions = bool((times % 1).any())
    too_fast_for_ms = span < len(times)
    if {"timestamp", "chatid", "parentchatid"} <= keys:
        return "s", "as in Bailian's traces"
    if {"timestamp", "requesttokens", "responsetokens"} <= keys and keys & {"model", "totaltokens", "logtype"}:
        return "s", "as in BurstGPT's traces"
    if {"timestamp", "hashids"} <= keys and not has_fractions:
        # Others use Mooncake's names for seconds, so the numbers must fit too, and the blocks or the pace.
        too_slow_for_s = span > 60 * (len(times) - 1)
        if (layout.block_tokens == MOONCAKE_BLOCK_TOKENS or too_slow_for_s) and not too_fast_for_ms:
            return "ms", "as in Mooncake's traces"
        return None
    if _may_be_spreadsheet_days(times):
        return None
    if too_fast_for_ms:
        return "s", "since milliseconds would mean over 1,000 requests a second"
    if has_fractions and span < 1000:
        return "s", "since it has fractions, and would last under a second in milliseconds"
    return None


def unknown_time_unit_message(time_name: str, times: "Floats", units: Sequence[str]) -> str:
    """Returns the message that asks for the unit, with how long the trace would last in each of `units`."""
    span = float(times.max() - times.min())
    if _may_be_spreadsheet_days(times):
        units = [*units, "d"]
    choices = [f"--trace-time-unit {unit} (it lasts {format_span(span * SECONDS_PER_UNIT[unit])})" for unit in units]
    return f"{time_name} is {times.max():.15g}, and nothing gives its unit; add {' or '.join(choices)}"


def format_span(seconds: float) -> str:
    """Formats a length of time in the largest unit of which it has two or more."""
    for name, unit_s in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_s:
            return f"{round(seconds / unit_s, 1):,g} {name}"
    if seconds >= 1:
        return f"{round(seconds, 2):g} s"
    return format_ms(seconds * 1000)


def _may_be_spreadsheet_days(times: "Floats") -> bool:
    """A spreadsheet saves a date as days since 1900, with the time as a fraction."""
    return bool(times.min() > _MIN_SPREADSHEET_DAY and times.max() < _MAX_SPREADSHEET_DAY and (times % 1).any())


# What the name of a dashboard's series says: whether it counts requests, and per what.


def find_rate_unit(name: str) -> RateUnit | None:
    """Returns the unit that a name, a query or a cell's suffix states outright."""
    text = _strip_labels(name)
    lower = text.lower()
    if _PROMQL_RATE_CALL.search(lower):
        return _promql_rate_unit(lower)
    words = _split_words(text.replace("/", " per "))
    phrase = " ".join(words)
    per_period = re.search(r"\bper (\d* ?[a-z]+)\b", phrase)
    period_s = _parse_period_s(per_period[1]) if per_period else 0.0
    if period_s:
        return RateUnit(period_s)
    if re.search(r"[*/] *\d", lower):  # the query scales its result
        return None
    if ".as_rate()" in lower:
        return PER_SECOND
    if ".as_count()" in lower or "per interval" in phrase:
        return PER_INTERVAL
    return next((RateUnit(_RATE_ABBREVIATIONS[word]) for word in words if word in _RATE_ABBREVIATIONS), None)


def is_requests_name(name: str) -> bool:
    """Returns whether the name is that of a request rate or a count of requests."""
    if is_other_quantity_name(name):
        return False
    return find_rate_unit(name) is not None or _has_any_word(name, _REQUEST_WORDS | _LOAD_WORDS)


def is_plain_count_name(name: str) -> bool:
    """Returns whether it names requests with no hint of a unit, a statistic or a function."""
    words = _split_words(_strip_labels(name))
    if any(_RATE_OR_SCALE_WORD.fullmatch(word) or _DERIVED_SERIES_WORD.fullmatch(word) for word in words):
        return False
    if "(" in name.partition(" ")[0].removeprefix("count("):
        return False
    return _has_any_word(name, {"count", *_REQUEST_WORDS})


def is_counter_name(name: str) -> bool:
    """Returns whether it names a running total, which in Prometheus ends in _total, or in _count for a histogram."""
    text = _strip_labels(name).lower()
    if _PROMQL_RATE_CALL.search(text):
        return False
    if re.search(r"_total\b|_seconds_count\b|cumulative", text):
        return True
    return bool(re.search(r"_count\b", text)) and (":" in text or "{" in name)


def is_other_quantity_name(name: str) -> bool:
    """Returns whether it names something other than the load, such as latency or errors."""
    if is_failures_name(name):
        return True
    text = _strip_labels(name)
    # A histogram's count is of requests, whatever the histogram measures.
    if re.search(r"_(seconds|milliseconds|tokens)_count\b|(?i:requests?_?count|\breq(uest)?s?(/| per ))", text):
        return False
    words = _split_words(text)
    if any(word in _RATE_ABBREVIATIONS for word in words):
        return False
    return "%" in text or any(map(_OTHER_QUANTITY_WORD.fullmatch, words)) or words[-2:] == ["response", "time"]


def is_failures_name(name: str) -> bool:
    """Returns whether it names failed requests."""
    return _has_any_word(name, _FAILURE_WORDS)


def is_successes_name(name: str) -> bool:
    """Returns whether it names successful requests."""
    return _has_any_word(name, _SUCCESS_WORDS)


def is_derived_name(name: str) -> bool:
    """Returns whether it names a statistic, a limit or another week of some series, and so must not be added to it."""
    text = re.sub(r"^\w+:", "", _strip_labels(name))  # without Datadog's aggregator, as in avg:
    words = _split_words(text)
    return any(map(_DERIVED_SERIES_WORD.fullmatch, words)) or words[:1] == ["min"]


def _promql_rate_unit(query: str) -> RateUnit | None:
    """rate() is per second, and increase() is per its range. Any arithmetic but a change of unit leaves it unknown."""
    operators = re.findall(r"[*/]", query)
    period_s = 1.0
    if "increase(" in query:
        if re.search(r"\[\$\{?__interval\}?\]", query):  # Grafana's name for the step between rows
            return None if operators else PER_INTERVAL
        window = re.search(r"\[(\w+)\]", query)
        period_s = _parse_period_s(window[1]) if window else 0.0
    factor = re.search(r"\* *(60|3600)\s*\)*\s*$|^\s*(60|3600) *\*", query)
    if factor and len(operators) == 1:
        period_s *= float(factor[1] or factor[2])
    elif operators:
        return None
    return RateUnit(period_s) if period_s else None


def _parse_period_s(text: str) -> float:
    """Returns the seconds in `min`, `5m` or `5 minutes`, or 0 for anything else."""
    singular = text.removesuffix("s") or "s"
    for seconds, words in _PERIOD_WORDS.items():
        match = re.fullmatch(rf"(\d{{0,9}}) ?(?:{words})", singular)
        if match and text != "ms":
            return seconds * int(match[1] or 1)
    try:
        return parse_seconds(text)
    except InputError:
        return 0.0


def _has_any_word(name: str, words: set[str]) -> bool:
    return not words.isdisjoint(_split_words(_strip_labels(name)))


def _strip_labels(name: str) -> str:
    """Removes a query's labels, since their values, such as a path or a status, say nothing about the quantity."""
    name = name[:1000]
    metric = re.search(r'__name__="([^"]*)"', name)
    bare = re.sub(r"\{[^{}]*\}|\b(?:by|without) *\([^()]*\)", "", name)
    return f"{metric[1]} {bare}" if metric else bare


def _split_words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
