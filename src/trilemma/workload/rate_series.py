"""The series of a dashboard's export: which of them are the load, and in what unit.

No request may be counted twice, and no unit may be guessed. So a total beside its parts is counted once, and series
that may overlap stop the command. This module also reads series from the JSON of the query APIs of Prometheus,
CloudWatch, Datadog and Grafana. `rate_tables.py` reads them from tables.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from trilemma.errors import InputError
from trilemma.files.columns import Floats
from trilemma.files.tables import normalize_name
from trilemma.files.text import FileLimits, TextFile, read_json_values
from trilemma.workload.trace_layout import (
    PER_INTERVAL,
    PER_SECOND,
    RUNNING_TOTAL,
    RateUnit,
    TraceLayout,
    find_rate_unit,
    is_counter_name,
    is_derived_name,
    is_failures_name,
    is_other_quantity_name,
    is_plain_count_name,
    is_requests_name,
    is_successes_name,
)

MAX_SERIES = 1000
TOO_MANY_SERIES = f"it passes the limit of {MAX_SERIES:,} series; add them up in the query"
MAX_STEP_RATIO = 1.5  # a longer pause than this many steps means that rows are missing

_QUERY_REPLY_LIMITS = FileLimits(file_bytes=200 * 10**6, row_bytes=200 * 10**6, rows=10**6)
_OPENING_CHARS = 20_000  # in which the format of a query's reply must show
_MILLISECOND = 1e-3
_MAX_LISTED_SERIES = 6
_TOTAL_WORDS = ("total", "all", "sum", "overall")
_SUM_TOLERANCE = 0.01  # exports round their values
_MAX_JITTER = 0.1  # of a step, by which a poller's rows may be early or late
_MIN_SHARE_ON_GRID = 0.9


@dataclass
class RateSeries:
    """One line of a chart."""

    quantity: str  # what is measured
    times_s: Floats
    values: Floats  # NaN where the export has none
    lines: list[int]  # of the file, for each value
    label: str = ""  # tells the series of one quantity apart
    unit: RateUnit | None = None  # where the export states it apart from the name
    has_formatted_cells: bool = False
    is_other_quantity: bool = False  # its cells have a unit such as ms
    segment: str | None = None
    input_tokens: Floats | None = None  # the mean of a request, in each row
    output_tokens: Floats | None = None

    @property
    def name(self) -> str:
        """The quantity and the label."""
        return f"{self.quantity} {self.label}".strip()

    def error(self, file: TextFile, row: int, cause: str) -> InputError:
        """Returns an error that gives one of the values and its line, followed directly by `cause`."""
        return file.error(self.lines[row], f"{self.name[:200]} is {self.values[row]:.12g}{cause}")


def select_load_series(file: TextFile, all_series: list[RateSeries], layout: TraceLayout) -> list[RateSeries]:
    """Returns the series that add up to the load, and notes those that are left out."""
    candidates = [series for series in all_series if not np.isnan(series.values).all()]
    if not candidates:
        raise file.error(None, "it is a table of rates without a value")
    if "rate" in layout.columns:
        return _select_by_name(file, candidates, layout.columns["rate"])
    load = [series for series in candidates if _may_be_load(series)]
    if not load:
        cause = f"none of its series ({list_names(candidates)}) counts requests"
        fix = "name one with --trace-columns rate=NAME, or add --trace-columns rate=none if each row is a request"
        raise file.error(candidates[0].lines[0], f"{cause}; {fix}")
    load = [series for series in load if series.unit or is_requests_name(series.quantity)] or load
    if all(is_successes_name(series.quantity) for series in load):
        load += [series for series in candidates if _counts_failures(series, successes=load[0])]
    load = _drop_double_counts(load, layout)
    if _may_overlap(load):
        fix = "name one with --trace-columns rate=NAME, or those to add up with rate=A+B"
        raise file.error(load[0].lines[0], f"its series ({list_names(load)}) may count the same requests; {fix}")
    if left_out := [series for series in candidates if not any(series is kept for kept in load)]:
        fix = "--trace-columns rate=A+B picks series"
        file.notes.append(f"{file.path}: not read as load: {list_names(left_out)}. {fix}.")
    return load


def resolve_unit(file: TextFile, series: RateSeries, layout: TraceLayout) -> RateUnit:
    """Returns a series' unit, from the user, the export or its name. Raises an error that asks for it otherwise."""
    unit = layout.rate_unit or _stated_unit(series)
    is_path = series.label.startswith("/")  # whose slashes do not mean "per"
    if unit is None and not is_path:
        unit = find_rate_unit(series.label)
    if unit is not None:
        return unit
    values = series.values[np.argsort(series.times_s)]
    values = values[~np.isnan(values)]
    if not (values % 1).any():
        is_counter = is_counter_name(series.name)
        if is_counter and _only_rises_or_restarts(values):
            return RUNNING_TOTAL
        if not is_counter and is_plain_count_name(series.name):
            return PER_INTERVAL
    choices = "s (requests per second), min, interval (each row's count) or total (a running total)"
    fix = f"add --trace-rate-unit {choices}. If each row is one request, add --trace-columns rate=none"
    raise series.error(file, int(np.nanargmax(series.values)), f", and nothing gives its unit; {fix}")


def find_regular_step(times: Floats) -> float | None:
    """Returns the step of sorted, distinct times that lie on a grid, perhaps with rows missing, or else None."""
    pauses = np.diff(times)
    if not len(pauses):
        return None
    shortest = float(np.quantile(pauses, 0.1, method="lower"))
    step = float(np.median(pauses[pauses < MAX_STEP_RATIO * shortest]))
    multiples = pauses / step
    on_grid = (np.abs(multiples - np.round(multiples)) <= _MAX_JITTER) & (multiples > 0.5)
    return step if on_grid.mean() >= _MIN_SHARE_ON_GRID else None


def list_names(all_series: list[RateSeries]) -> str:
    """Returns the names of the first few series, for a message."""
    names = ", ".join(series.name[:80] for series in all_series[:_MAX_LISTED_SERIES])
    unlisted = len(all_series) - _MAX_LISTED_SERIES
    return f"{names} and {unlisted:,} more" if unlisted > 0 else names


def _stated_unit(series: RateSeries) -> RateUnit | None:
    return series.unit or find_rate_unit(series.quantity)


def _only_rises_or_restarts(values: Floats) -> bool:
    """A restart is rare, and loses over half of the total."""
    falls = np.diff(values) < 0
    return bool(falls.sum() <= len(falls) / 5 and (values[1:][falls] < values[:-1][falls] / 2).all())


def _may_be_load(series: RateSeries) -> bool:
    """Failures are a part of the requests in another series. Cells in req/s count requests under any other name."""
    if series.is_other_quantity or is_failures_name(series.quantity):
        return False
    if series.unit and series.has_formatted_cells:
        return "token" not in series.quantity.lower()
    return not is_other_quantity_name(series.quantity)


def _counts_failures(series: RateSeries, successes: RateSeries) -> bool:
    """Returns whether it holds the rest of the requests, in the same unit as the successes."""
    if series.is_other_quantity or not is_failures_name(series.quantity):
        return False
    if re.search("%|pct|percent|ratio|error.rate", series.quantity.lower()):
        return False
    return _stated_unit(series) == _stated_unit(successes)


def _may_overlap(load: list[RateSeries]) -> bool:
    """Returns whether one series may repeat another, as a statistic of it or in another unit."""
    if len(load) < 2:
        return False
    quantities = {series.quantity for series in load}
    units = {series.unit or find_rate_unit(series.name) for series in load}
    return any(is_derived_name(series.name) for series in load) or (len(quantities) > 1 and len(units) > 1)


def _select_by_name(file: TextFile, candidates: list[RateSeries], names: str) -> list[RateSeries]:
    """Returns the series that the user named. `names` are joined by +, and * in one stands for any text."""

    def matches(series: RateSeries, name: str) -> bool:
        pattern = "*".join(map(normalize_name, name.split("*")))
        texts = (series.name, series.quantity, series.label)
        return any(text and fnmatchcase(normalize_name(text), pattern) for text in texts)

    wanted = names.split("+")
    for name in wanted:
        if not any(matches(series, name) for series in candidates):
            cause = f"no series is called {name[:80]}; it has {list_names(candidates)}"
            raise file.error(None, f"--trace-columns: {cause}")
    return [series for series in candidates if any(matches(series, name) for name in wanted)]


def _drop_double_counts(load: list[RateSeries], layout: TraceLayout) -> list[RateSeries]:
    """A chart often shows a total beside its parts. Keeps the total, unless the parts are to be segments."""
    if len(load) < 2:
        return load
    totals = [series for series in load if _is_called_total(series)]
    if len(totals) != 1 and len(load) > 2:
        totals = _find_sums_of_the_others(load)
    if len(totals) != 1:
        return load
    if "segment" in layout.columns:
        return [series for series in load if series is not totals[0]]
    return totals


def _is_called_total(series: RateSeries) -> bool:
    words = (series.label or series.quantity).lower().replace("_", " ").split()
    if words[-1:] == ["total"] and "_total" in series.name:  # a Prometheus counter
        return False
    return any(normalize_name(word) in _TOTAL_WORDS for word in words) and "(" not in words[0]


def _find_sums_of_the_others(load: list[RateSeries]) -> list[RateSeries]:
    """Constant series prove nothing: 10, 20 and 30 may well be three services."""
    times_s = np.unique(np.concatenate([series.times_s for series in load]))
    sum_of_all = np.zeros(len(times_s))
    for series in load:
        np.add.at(sum_of_all, np.searchsorted(times_s, series.times_s), np.nan_to_num(series.values))
    sums = []
    for series in load:
        values = np.nan_to_num(series.values)
        sum_of_others = sum_of_all[np.searchsorted(times_s, series.times_s)] - values
        if np.ptp(values) > 0 and np.allclose(values, sum_of_others, rtol=_SUM_TOLERANCE):
            sums.append(series)
    return sums


# The replies of query APIs.


class _SeriesPage(NamedTuple):
    """One reply's part of a series, as it is in the JSON."""

    quantity: str
    label: str
    times: Sequence[Any]
    values: Sequence[Any]
    time_unit_s: float = 1.0  # of times that are numbers
    unit: RateUnit | None = None


class _QueryReplyFormat(NamedTuple):
    """A query API's reply, recognized by a pattern near its start."""

    name: str
    pattern: str
    read: Callable[[Any], Iterator[_SeriesPage]]


def read_query_reply(file: TextFile) -> list[RateSeries] | None:
    """Returns the series in a query API's JSON, or None if the file is not that. Pages of one query are joined."""
    opening = file.first_chunk()[:_OPENING_CHARS]
    reply_format = next((known for known in _QUERY_REPLY_FORMATS if re.search(known.pattern, opening)), None)
    if reply_format is None:
        return None
    series_by_name: dict[tuple[str, str], RateSeries] = {}
    for line, document in read_json_values(replace(file, limits=_QUERY_REPLY_LIMITS)):
        try:
            for page in reply_format.read(document):
                _append_page(series_by_name, page, line)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            raise file.error(line, f"it looks like {reply_format.name}, but cannot be read: {cause[:200]}") from None
        if len(series_by_name) > MAX_SERIES:
            raise file.error(line, TOO_MANY_SERIES)
    return list(series_by_name.values())


def _append_page(series_by_name: dict[tuple[str, str], RateSeries], page: _SeriesPage, line: int) -> None:
    if len(page.times) != len(page.values):
        raise ValueError("a series has more times than values, or fewer")
    times_s = np.array([_to_unix_time(time, page.time_unit_s) for time in page.times], np.float64)
    values = np.array([math.nan if value is None else float(value) for value in page.values], np.float64)
    if not np.isfinite(times_s).all():
        raise ValueError("a time is not a number")
    empty = RateSeries(page.quantity, np.empty(0), np.empty(0), lines=[], label=page.label, unit=page.unit)
    series = series_by_name.setdefault((page.quantity, page.label), empty)
    series.times_s = np.concatenate([series.times_s, times_s])
    series.values = np.concatenate([series.values, values])
    series.lines += [line] * len(values)


def _to_unix_time(time: Any, unit_s: float) -> float:
    if not isinstance(time, str):
        return float(time) * unit_s
    parsed = datetime.fromisoformat(time)
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


def _format_labels(labels: dict[str, Any]) -> str:
    pairs = [f'{name}="{value}"' for name, value in labels.items() if name != "__name__"]
    return "{" + ",".join(pairs) + "}" if pairs else ""


def _read_prometheus(document: Any) -> Iterator[_SeriesPage]:
    """Reads the reply to a range query, its `data`, or one result as promtool prints it."""
    data = document.get("data", document)
    if data.get("resultType", "matrix") != "matrix":
        raise ValueError("it holds one moment; ask /api/v1/query_range for rates over time")
    for result in data.get("result", [data]):
        points = result["values"]
        yield _SeriesPage(
            quantity=str(result["metric"].get("__name__", "value")),
            label=_format_labels(result["metric"]),
            times=[point[0] for point in points],
            values=[point[1] for point in points],
        )


def _read_cloudwatch_data(document: Any) -> Iterator[_SeriesPage]:
    for result in document["MetricDataResults"]:
        yield _SeriesPage(str(result.get("Label") or result["Id"]), "", result["Timestamps"], result["Values"])


def _read_cloudwatch_statistics(document: Any) -> Iterator[_SeriesPage]:
    """The sum of a metric that counts requests is each period's count. So is the sample count of any other metric."""
    points = document["Datapoints"]
    if not points:
        return
    name = str(document.get("Label", "value"))
    times = [point["Timestamp"] for point in points]
    unit = points[0].get("Unit", "Count")
    if unit == "Count/Second" and "Average" in points[0]:
        yield _SeriesPage(name, "", times, [point["Average"] for point in points], unit=PER_SECOND)
    elif unit in ("Count", "None") and "Sum" in points[0]:
        yield _SeriesPage(name, "", times, [point["Sum"] for point in points], unit=PER_INTERVAL)
    elif "SampleCount" in points[0] and unit not in ("Count", "None", "Count/Second"):
        yield _SeriesPage("SampleCount", name, times, [point["SampleCount"] for point in points], unit=PER_INTERVAL)
    else:
        raise ValueError("it has no Sum of a count; ask for --statistics Sum")


def _datadog_unit(units: Any) -> RateUnit | None:
    """Datadog gives a unit as a pair, such as request and second."""
    if not units or len(units) < 2 or not units[1]:
        return None
    return find_rate_unit(f"per {units[1]['name']}")


def _read_datadog_v1(document: Any) -> Iterator[_SeriesPage]:
    for series in document["series"]:
        query = str(series.get("expression") or series["metric"])
        points = series["pointlist"]
        yield _SeriesPage(
            quantity=query,
            label=str(series.get("scope", "")),
            times=[point[0] for point in points],
            values=[point[1] for point in points],
            time_unit_s=_MILLISECOND,
            unit=find_rate_unit(query) or _datadog_unit(series.get("unit")),
        )


def _read_datadog_v2(document: Any) -> Iterator[_SeriesPage]:
    reply = document["data"]["attributes"]
    for series, values in zip(reply["series"], reply["values"], strict=True):
        yield _SeriesPage(
            quantity=f"query{series.get('query_index', 0) + 1}",
            label=" ".join(series.get("group_tags") or ()),
            times=reply["times"],
            values=values,
            time_unit_s=_MILLISECOND,
            unit=_datadog_unit(series.get("unit")),
        )


def _read_grafana(document: Any) -> Iterator[_SeriesPage]:
    """Reads data frames, alone as the panel inspector shows them, or in the reply to a query."""
    document = document.get("response", document)
    if "results" not in document:
        yield from _read_grafana_frame(document)
        return
    for result in document["results"].values():
        for frame in result["frames"]:
            yield from _read_grafana_frame(frame)


def _read_grafana_frame(frame: Any) -> Iterator[_SeriesPage]:
    columns = list(zip(frame["schema"]["fields"], frame["data"]["values"], strict=True))
    times: list[Any] = next((values for field, values in columns if field.get("type") == "time"), [])
    executed = str(frame["schema"].get("meta", {}).get("executedQueryString", ""))
    query = executed.partition("\n")[0].removeprefix("Expr: ")
    for field, values in columns:
        if field.get("type") == "number":
            yield _SeriesPage(
                quantity=query or str(field["name"]),
                label=_format_labels(field.get("labels") or {}),
                times=times,
                values=values,
                time_unit_s=_MILLISECOND,
                unit=find_rate_unit(query) or find_rate_unit(str(field.get("config", {}).get("unit", ""))),
            )


_QUERY_REPLY_FORMATS = (
    _QueryReplyFormat("Grafana's data frames", r'"schema"\s*:\s*\{[\s\S]*"fields"\s*:\s*\[', _read_grafana),
    _QueryReplyFormat(
        "a reply of Prometheus", r'"resultType"\s*:|"metric"\s*:\s*\{[^{}]*\}\s*,\s*"values"\s*:', _read_prometheus
    ),
    _QueryReplyFormat("CloudWatch's metric data", r'"MetricDataResults"\s*:', _read_cloudwatch_data),
    _QueryReplyFormat("CloudWatch's metric statistics", r'"Datapoints"\s*:', _read_cloudwatch_statistics),
    _QueryReplyFormat("a reply of Datadog", r'"pointlist"\s*:', _read_datadog_v1),
    _QueryReplyFormat("a reply of Datadog", r'"timeseries_response"|"group_tags"\s*:', _read_datadog_v2),
)
