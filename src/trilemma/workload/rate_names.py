"""What the name of a dashboard's series says: whether it counts requests, and per what."""

import re
from typing import NamedTuple

from trilemma.errors import InputError
from trilemma.units import parse_seconds

_PERIOD_WORDS = {
    1.0: "s|sec|second",
    60.0: "m|min|minute",
    3600.0: "h|hr|hour",
    86_400.0: "d|day",
}
_ABBREVIATIONS = {"rps": 1.0, "qps": 1.0, "reqps": 1.0, "rpm": 60.0, "qpm": 60.0, "reqpm": 60.0, "rph": 3600.0}
_REQUESTS = frozenset(("request", "requests", "req", "reqs", "queries", "calls", "hits", "invocations", "arrivals"))
_LOAD = frozenset(("count", "rate", "traffic", "throughput", "load"))
_OTHER_QUANTITIES = re.compile(
    r"latency|duration|ttft|tpot|itl|e2e|ms|bytes|size|tokens?|len|length|cpu|gpu|memory|utilization|usage|cost|usd"
    r"|percent|pct|ratio|running|waiting|active|concurrent|concurrency|inflight|flight|queued?|replicas|pods|users"
    r"|id|status|code|index"
)
_FAILURES = frozenset(("error", "errors", "failed", "failures", "throttles", "throttled"))
_SUCCESSES = frozenset(("success", "successes", "successful", "succeeded", "ok", "2xx"))
_VIEWS = re.compile(
    r"avg|average|mean|median|max|maximum|minimum|peak|p\d\d|offset|timeshift|previous|last|ago|yesterday"
    r"|limit|quota|threshold|capacity|forecast"
)
_NOT_OF_A_COUNT = re.compile(r"rate|throughput|per|k|thousands?|millions?|\d*(s|sec|second|m|min|minute|h|hour)")


class RateUnit(NamedTuple):
    """Values are requests per `period_s`. Without one, they count each row's interval, or all requests so far."""

    period_s: float | None = None
    cumulative: bool = False

    def __str__(self) -> str:
        if self.cumulative:
            return "a running total of requests"
        if self.period_s is None:
            return "requests per interval"
        names = {1.0: "second", 60.0: "minute", 3600.0: "hour", 86_400.0: "day"}
        return f"requests per {names.get(self.period_s, f'{self.period_s:g} s')}"


PER_INTERVAL = RateUnit()
RUNNING_TOTAL = RateUnit(cumulative=True)


def parse_rate_unit(text: str) -> RateUnit:
    word = text.strip().lower().removeprefix("/")
    if word == "interval":
        return PER_INTERVAL
    if word == "total":
        return RUNNING_TOTAL
    if period_s := _period_s(word):
        return RateUnit(period_s)
    raise InputError(f"expected s, min, h, a time such as 5m, interval or total, not {text[:60]!r}")


def unit_in(name: str) -> RateUnit | None:
    """The unit that a name, a query or a cell's suffix states outright."""
    text = _without_labels(name)
    lower = text.lower()
    if re.search(r"\b(i?rate|increase)\(", lower):
        return _unit_of_promql(lower)
    spaced = " ".join(_words(text.replace("/", " per ")))
    if (match := re.search(r"\bper (\d* ?[a-z]+)\b", spaced)) and (period_s := _period_s(match[1])):
        return RateUnit(period_s)
    if re.search(r"[*/] *\d", lower):
        return None
    if ".as_rate()" in lower:
        return RateUnit(1.0)
    if ".as_count()" in lower or "per interval" in spaced:
        return PER_INTERVAL
    for word in spaced.split():
        if word in _ABBREVIATIONS:
            return RateUnit(_ABBREVIATIONS[word])
    return None


def names_requests(name: str) -> bool:
    """Whether the name is that of a request rate or a count of requests."""
    if names_another_quantity(name):
        return False
    return unit_in(name) is not None or bool((_REQUESTS | _LOAD).intersection(_words(_without_labels(name))))


def names_a_count(name: str) -> bool:
    """Whether it names requests with no hint of a unit, a statistic or a function."""
    words = _words(_without_labels(name))
    if any(_NOT_OF_A_COUNT.fullmatch(word) or _VIEWS.fullmatch(word) for word in words):
        return False
    if "(" in name.partition(" ")[0].removeprefix("count("):
        return False
    return bool({"count", *_REQUESTS}.intersection(words))


def names_a_counter(name: str) -> bool:
    """Prometheus ends the name of a running total in _total, or in _count for a histogram."""
    text = _without_labels(name).lower()
    if re.search(r"\b(i?rate|increase)\(", text):
        return False
    if re.search(r"_total\b|_seconds_count\b|cumulative", text):
        return True
    return bool(re.search(r"_count\b", text)) and (":" in text or "{" in name)


def names_another_quantity(name: str) -> bool:
    """A histogram's count is of requests, whatever the histogram measures."""
    text = _without_labels(name)
    words = _words(text)
    if names_failures(name):
        return True
    if re.search(r"_(seconds|milliseconds|tokens)_count\b|(?i:requests?_?count|\breq(uest)?s?(/| per ))", text):
        return False
    if any(word in _ABBREVIATIONS for word in words):
        return False
    return "%" in text or any(map(_OTHER_QUANTITIES.fullmatch, words)) or words[-2:] == ["response", "time"]


def names_failures(name: str) -> bool:
    return bool(_FAILURES.intersection(_words(_without_labels(name))))


def names_successes(name: str) -> bool:
    return bool(_SUCCESSES.intersection(_words(_without_labels(name))))


def names_a_view(name: str) -> bool:
    """Whether it is a statistic, a limit or another week of some series, which must not be added to that series."""
    text = re.sub(r"^\w+:", "", _without_labels(name))  # Datadog's aggregator, as in avg:
    words = _words(text)
    return any(map(_VIEWS.fullmatch, words)) or words[:1] == ["min"]


def _unit_of_promql(query: str) -> RateUnit | None:
    """rate() is per second, and increase() is per its range. Any arithmetic but a change of unit leaves it unknown."""
    period_s = 1.0
    if "increase(" in query and re.search(r"\[\$\{?__interval\}?\]", query):  # Grafana's name for the rows' step
        return None if re.search(r"[*/]", query) else PER_INTERVAL
    if "increase(" in query:
        window = re.search(r"\[(\w+)\]", query)
        period_s = _period_s(window[1]) if window else 0.0
    operations = re.findall(r"[*/]", query)
    factor = re.search(r"\* *(60|3600)\s*\)*\s*$|^\s*(60|3600) *\*", query)
    if factor and len(operations) == 1:
        period_s *= float(factor[1] or factor[2])
    elif operations:
        return None
    return RateUnit(period_s) if period_s else None


def _period_s(text: str) -> float:
    """The seconds in `min`, `5m` or `5 minutes`, or 0 for anything else."""
    for seconds, words in _PERIOD_WORDS.items():
        if text != "ms" and (match := re.fullmatch(rf"(\d{{0,9}}) ?(?:{words})", text.removesuffix("s") or "s")):
            return seconds * int(match[1] or 1)
    try:
        return parse_seconds(text)
    except InputError:
        return 0.0


def _without_labels(name: str) -> str:
    """A label's value, such as a path or a status, says nothing about the quantity."""
    name = name[:1000]
    metric = re.search(r'__name__="([^"]*)"', name)
    bare = re.sub(r"\{[^{}]*\}|\b(?:by|without) *\([^()]*\)", "", name)
    return f"{metric[1]} {bare}" if metric else bare


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
