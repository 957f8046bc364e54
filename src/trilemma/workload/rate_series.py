"""The series of a dashboard's export: which of them are the load, and in what unit."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from trilemma.errors import InputError
from trilemma.tables.columns import Floats
from trilemma.tables.delimited import key_of
from trilemma.tables.files import TextFile
from trilemma.workload import rate_names
from trilemma.workload.rate_names import PER_INTERVAL, RUNNING_TOTAL, RateUnit
from trilemma.workload.trace_layout import Layout

MOST_SERIES = 1000
_TOTALS = ("total", "all", "sum", "overall")
_ROUNDING = 0.01


@dataclass
class Series:
    """One line of a chart. A value is NaN where the export has none.

    `quantity` names what is measured, and `label` tells series of one quantity apart. `lines` are the file's.
    """

    quantity: str
    times_s: Floats
    values: Floats
    lines: list[int]
    label: str = ""
    unit: RateUnit | None = None  # where the export states it apart from the name
    has_formatted_cells: bool = False
    is_other_quantity: bool = False  # its cells have a unit such as ms
    segment: str | None = None
    input_tokens: Floats | None = None  # the mean of a request
    output_tokens: Floats | None = None

    @property
    def name(self) -> str:
        return f"{self.quantity} {self.label}".strip()

    def error(self, file: TextFile, row: int, cause: str) -> InputError:
        return file.error(self.lines[row], f"{self.name[:200]} is {self.values[row]:.12g}{cause}")


def listed(series: list[Series]) -> str:
    names = ", ".join(one.name[:80] for one in series[:6])
    return names if len(series) <= 6 else f"{names} and {len(series) - 6:,} more"


def load_series(file: TextFile, found: list[Series], layout: Layout) -> list[Series]:
    """The series that add up to the load. A note names those that are left out."""
    found = [series for series in found if not np.isnan(series.values).all()]
    if not found:
        raise file.error(None, "it is a table of rates without a value")
    if "rate" in layout.columns:
        return _named(file, found, layout.columns["rate"])
    chosen = list(filter(_may_be_load, found))
    if not chosen:
        fix = "name one with --trace-columns rate=NAME, or add --trace-columns rate=none if each row is a request"
        raise file.error(found[0].lines[0], f"none of its series ({listed(found)}) counts requests; {fix}")
    chosen = [series for series in chosen if series.unit or rate_names.names_requests(series.quantity)] or chosen
    if all(rate_names.names_successes(series.quantity) for series in chosen):
        chosen += [series for series in found if _are_failures(series, chosen[0])]
    chosen = _without_double_counting(chosen, layout)
    quantities = {series.quantity for series in chosen}
    units = {series.unit or rate_names.unit_in(series.name) for series in chosen}
    has_views = any(rate_names.names_a_view(series.name) for series in chosen)
    if len(chosen) > 1 and (has_views or (len(quantities) > 1 and len(units) > 1)):
        fix = "name one with --trace-columns rate=NAME, or those to add up with rate=A+B"
        raise file.error(chosen[0].lines[0], f"its series ({listed(chosen)}) may count the same requests; {fix}")
    if left_out := [series for series in found if not any(series is kept for kept in chosen)]:
        file.notes.append(f"{file.path}: not read as load: {listed(left_out)}. --trace-columns rate=A+B picks series.")
    return chosen


def unit_of(file: TextFile, series: Series, layout: Layout) -> RateUnit:
    if unit := layout.rate_unit or series.unit or rate_names.unit_in(series.quantity):
        return unit
    if not series.label.startswith("/") and (unit := rate_names.unit_in(series.label)):
        return unit
    values = series.values[np.argsort(series.times_s)]
    values = values[~np.isnan(values)]
    if not (values % 1).any():
        if not rate_names.names_a_counter(series.name):
            if rate_names.names_a_count(series.name):
                return PER_INTERVAL
        elif _only_rises_or_restarts(values):
            return RUNNING_TOTAL
    choices = "s (requests per second), min, interval (each row's count) or total (a running total)"
    row = int(np.nanargmax(series.values))
    fix = f"add --trace-rate-unit {choices}. If each row is one request, add --trace-columns rate=none"
    raise series.error(file, row, f", and nothing gives its unit; {fix}")


def _only_rises_or_restarts(values: Floats) -> bool:
    falls = np.diff(values) < 0
    return bool(falls.sum() <= len(falls) / 5 and (values[1:][falls] < values[:-1][falls] / 2).all())


def _may_be_load(series: Series) -> bool:
    """Failures are a part of the requests in another series. Cells in req/s count requests under any other name."""
    if series.is_other_quantity or rate_names.names_failures(series.quantity):
        return False
    if series.unit and series.has_formatted_cells:
        return "token" not in series.quantity.lower()
    return not rate_names.names_another_quantity(series.quantity)


def _are_failures(series: Series, successes: Series) -> bool:
    """Whether it holds the rest of the requests, in the same unit as the successes."""
    if series.is_other_quantity or not rate_names.names_failures(series.quantity):
        return False
    if re.search("%|pct|percent|ratio|error.rate", series.quantity.lower()):
        return False
    unit = series.unit or rate_names.unit_in(series.quantity)
    return unit == (successes.unit or rate_names.unit_in(successes.quantity))


def _named(file: TextFile, found: list[Series], names: str) -> list[Series]:
    """`names` are joined by +, and * in one stands for any text."""

    def matches(series: Series, name: str) -> bool:
        pattern = "*".join(map(key_of, name.split("*")))
        texts = (series.name, series.quantity, series.label)
        return any(text and fnmatchcase(key_of(text), pattern) for text in texts)

    wanted = names.split("+")
    for name in wanted:
        if not any(matches(series, name) for series in found):
            raise file.error(None, f"--trace-columns: no series is called {name[:80]}; it has {listed(found)}")
    return [series for series in found if any(matches(series, name) for name in wanted)]


def _without_double_counting(chosen: list[Series], layout: Layout) -> list[Series]:
    """A chart often shows a total beside its parts. The total is kept, unless the parts are to be segments."""
    if len(chosen) < 2:
        return chosen
    totals = [series for series in chosen if _is_called_total(series)]
    if len(totals) != 1 and len(chosen) > 2:
        totals = _sums_of_the_others(chosen)
    if len(totals) != 1:
        return chosen
    if "segment" in layout.columns:
        return [series for series in chosen if series is not totals[0]]
    return totals


def _is_called_total(series: Series) -> bool:
    words = (series.label or series.quantity).lower().replace("_", " ").split()
    if words[-1:] == ["total"] and "_total" in series.name:
        return False
    return any(key_of(word) in _TOTALS for word in words) and "(" not in words[0]


def _sums_of_the_others(chosen: list[Series]) -> list[Series]:
    """Constant series prove nothing: 10, 20 and 30 may well be three services."""
    times_s = np.unique(np.concatenate([series.times_s for series in chosen]))
    whole = np.zeros(len(times_s))
    for series in chosen:
        np.add.at(whole, np.searchsorted(times_s, series.times_s), np.nan_to_num(series.values))
    found = []
    for series in chosen:
        values = np.nan_to_num(series.values)
        rest = whole[np.searchsorted(times_s, series.times_s)] - values
        if np.ptp(values) > 0 and np.allclose(values, rest, rtol=_ROUNDING):
            found.append(series)
    return found
