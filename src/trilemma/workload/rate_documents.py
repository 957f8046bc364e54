"""Series as the query APIs of Prometheus, CloudWatch, Datadog and Grafana give them, in JSON."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from trilemma.tables.documents import documents
from trilemma.tables.files import Limits, TextFile
from trilemma.workload.rate_names import PER_INTERVAL, RateUnit, unit_in
from trilemma.workload.rate_series import MOST_SERIES, Series

LIMITS = Limits(file_bytes=200 * 10**6, row_bytes=200 * 10**6, rows=10**6)
_OPENING = 20_000
_MS = 1e-3


class _Points(NamedTuple):
    """`tick_s` is the unit of times that are numbers."""

    quantity: str
    label: str
    times: Sequence[Any]
    values: Sequence[Any]
    tick_s: float = 1.0
    unit: RateUnit | None = None


def series_in_json(file: TextFile) -> list[Series] | None:
    """None if the file is no such reply. Several replies, as the pages of one query, are joined."""
    opening = file.opening()[:_OPENING]
    known = next((form for form in _FORMS if re.search(form[1], opening)), None)
    if known is None:
        return None
    name, _, read = known
    found: dict[tuple[str, str], Series] = {}
    for line, document in documents(replace(file, limits=LIMITS)):
        try:
            for points in read(document):
                _add(found, points, line)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            raise file.error(line, f"it looks like {name}, but cannot be read: {cause[:200]}") from None
        if len(found) > MOST_SERIES:
            raise file.error(line, f"it passes the limit of {MOST_SERIES:,} series; add them up in the query")
    return list(found.values())


def _add(found: dict[tuple[str, str], Series], points: _Points, line: int) -> None:
    if len(points.times) != len(points.values):
        raise ValueError("a series has more times than values, or fewer")
    times_s = np.array([_seconds(time, points.tick_s) for time in points.times], np.float64)
    values = np.array([math.nan if value is None else float(value) for value in points.values], np.float64)
    if not np.isfinite(times_s).all():
        raise ValueError("a time is not a number")
    empty = Series(points.quantity, np.empty(0), np.empty(0), [], points.label, points.unit)
    series = found.setdefault((points.quantity, points.label), empty)
    series.times_s = np.concatenate([series.times_s, times_s])
    series.values = np.concatenate([series.values, values])
    series.lines += [line] * len(values)


def _seconds(time: Any, tick_s: float) -> float:
    if not isinstance(time, str):
        return float(time) * tick_s
    moment = datetime.fromisoformat(time)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _labels(labels: dict[str, Any]) -> str:
    pairs = [f'{name}="{value}"' for name, value in labels.items() if name != "__name__"]
    return "{" + ",".join(pairs) + "}" if pairs else ""


def _of_prometheus(document: Any) -> Iterator[_Points]:
    """The reply to a range query, its `data`, or one result as promtool prints it."""
    data = document.get("data", document)
    if data.get("resultType", "matrix") != "matrix":
        raise ValueError("it holds one moment; ask /api/v1/query_range for rates over time")
    for result in data.get("result", [data]):
        pairs = result["values"]
        name = str(result["metric"].get("__name__", "value"))
        yield _Points(name, _labels(result["metric"]), [pair[0] for pair in pairs], [pair[1] for pair in pairs])


def _of_metric_data(document: Any) -> Iterator[_Points]:
    for result in document["MetricDataResults"]:
        yield _Points(str(result.get("Label") or result["Id"]), "", result["Timestamps"], result["Values"])


def _of_metric_statistics(document: Any) -> Iterator[_Points]:
    """The sum of a metric that counts requests is each period's count. So is the sample count of any metric."""
    points = document["Datapoints"]
    if not points:
        return
    name = str(document.get("Label", "value"))
    times = [point["Timestamp"] for point in points]
    unit = points[0].get("Unit", "Count")
    if unit == "Count/Second" and "Average" in points[0]:
        yield _Points(name, "", times, [point["Average"] for point in points], unit=RateUnit(1.0))
    elif unit in ("Count", "None") and "Sum" in points[0]:
        yield _Points(name, "", times, [point["Sum"] for point in points], unit=PER_INTERVAL)
    elif "SampleCount" in points[0] and unit not in ("Count", "None", "Count/Second"):
        yield _Points("SampleCount", name, times, [point["SampleCount"] for point in points], unit=PER_INTERVAL)
    else:
        raise ValueError("it has no Sum of a count; ask for --statistics Sum")


def _datadog_unit(units: Any) -> RateUnit | None:
    """A pair such as request and second."""
    if not units or len(units) < 2 or not units[1]:
        return None
    return unit_in(f"per {units[1]['name']}")


def _of_datadog_v1(document: Any) -> Iterator[_Points]:
    for series in document["series"]:
        query = str(series.get("expression") or series["metric"])
        pairs = series["pointlist"]
        unit = unit_in(query) or _datadog_unit(series.get("unit"))
        times = [pair[0] for pair in pairs]
        yield _Points(query, str(series.get("scope", "")), times, [pair[1] for pair in pairs], _MS, unit)


def _of_datadog_v2(document: Any) -> Iterator[_Points]:
    reply = document["data"]["attributes"]
    for series, values in zip(reply["series"], reply["values"], strict=True):
        name = f"query{series.get('query_index', 0) + 1}"
        tags = " ".join(series.get("group_tags") or ())
        yield _Points(name, tags, reply["times"], values, _MS, _datadog_unit(series.get("unit")))


def _of_grafana(document: Any) -> Iterator[_Points]:
    """Data frames, alone as the panel inspector shows them, or in the reply to a query."""
    document = document.get("response", document)
    frames = [document]
    if "results" in document:
        frames = [frame for result in document["results"].values() for frame in result["frames"]]
    for frame in frames:
        columns = list(zip(frame["schema"]["fields"], frame["data"]["values"], strict=True))
        times: list[Any] = next((values for field, values in columns if field.get("type") == "time"), [])
        executed = str(frame["schema"].get("meta", {}).get("executedQueryString", ""))
        query = executed.partition("\n")[0].removeprefix("Expr: ")
        for field, values in columns:
            if field.get("type") == "number":
                unit = unit_in(query) or unit_in(str(field.get("config", {}).get("unit", "")))
                yield _Points(query or str(field["name"]), _labels(field.get("labels") or {}), times, values, _MS, unit)


_FORMS: tuple[tuple[str, str, Callable[[Any], Iterator[_Points]]], ...] = (
    ("Grafana's data frames", r'"schema"\s*:\s*\{[\s\S]*"fields"\s*:\s*\[', _of_grafana),
    ("a reply of Prometheus", r'"resultType"\s*:|"metric"\s*:\s*\{[^{}]*\}\s*,\s*"values"\s*:', _of_prometheus),
    ("CloudWatch's metric data", r'"MetricDataResults"\s*:', _of_metric_data),
    ("CloudWatch's metric statistics", r'"Datapoints"\s*:', _of_metric_statistics),
    ("a reply of Datadog", r'"pointlist"\s*:', _of_datadog_v1),
    ("a reply of Datadog", r'"timeseries_response"|"group_tags"\s*:', _of_datadog_v2),
)
