"""A trace made from rates over time. Each interval gets its number of requests, at random moments within it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trilemma.tables.columns import LARGEST_COUNT, Floats
from trilemma.tables.files import TextFile
from trilemma.units import counted, format_number
from trilemma.workload.rate_names import RateUnit
from trilemma.workload.rate_series import Series, listed, load_series, unit_of
from trilemma.workload.segments import MOST_SEGMENTS
from trilemma.workload.trace import Trace
from trilemma.workload.trace_layout import Layout
from trilemma.workload.trace_times import format_length

MOST_REQUESTS = 50_000_000
_MOST_CELLS = 20_000_000
_STEADY_ROWS = 5
_JITTER = 0.1  # of an interval, by which a poller's rows may be early or late
_LONGEST_HELD_S = 300.0  # as long as Prometheus itself keeps a series' last value
_LONGEST_S = 10 * 366 * 86_400


class Replay(NamedTuple):
    """`duration_s` is how much of the replay is needed, where that is not all of it."""

    speed: float = 1.0
    seed: int = 0
    duration_s: float | None = None


@dataclass
class _Grid:
    """The export's distinct times. `step_s` is None if they are not evenly spaced."""

    starts_s: Floats
    step_s: float | None

    @property
    def pauses_s(self) -> Floats:
        """From each row to the next. The last row lasts as long as a usual one."""
        pauses = np.diff(self.starts_s)
        return np.append(pauses, self.step_s or pauses[-1])

    @property
    def lengths_s(self) -> Floats:
        """The time that each row speaks for, which leaves out missing rows after it."""
        if self.step_s is None:
            return self.pauses_s
        return np.where(self.pauses_s > 1.5 * self.step_s, self.step_s, self.pauses_s)


def regular_step(times: Floats) -> float | None:
    """The interval of sorted, distinct times that lie on a grid, perhaps with rows missing."""
    pauses = np.diff(times)
    if not len(pauses):
        return None
    shortest = float(np.quantile(pauses, 0.1, method="lower"))
    step = float(np.median(pauses[pauses < 1.5 * shortest]))
    multiples = pauses / step
    on_grid = (np.abs(multiples - np.round(multiples)) <= _JITTER) & (multiples > 0.5)
    return step if on_grid.mean() >= 0.9 else None


def trace_of_rates(file: TextFile, found: list[Series], layout: Layout, replay: Replay) -> Trace:
    chosen = load_series(file, found, layout)
    units = [unit_of(file, series, layout) for series in chosen]
    grid = _grid_of(file, found, units)
    expected = np.array([_requests(file, series, unit, grid) for series, unit in zip(chosen, units, strict=True)])
    lengths_s = grid.lengths_s
    if any(unit.cumulative for unit in units):
        lengths_s = grid.pauses_s
    else:
        lengths_s = _fill_gaps(file, expected, grid, holds=all(unit.period_s for unit in units))
    expected = np.nan_to_num(expected)
    if not expected.sum() >= 0.5:
        raise file.error(None, f"its rates ({listed(chosen)}) add up to no request")
    _describe(file, chosen, units, grid, expected.sum(axis=0) / lengths_s)

    starts_s = grid.starts_s - grid.starts_s[np.flatnonzero(expected.sum(axis=0))[0]]
    if replay.duration_s is not None:
        later = np.flatnonzero((starts_s > replay.duration_s * replay.speed) & (expected.sum(axis=0) >= len(chosen)))
        if len(later):
            expected[:, later[0] + 1 :] = 0
    if not expected.sum() <= MOST_REQUESTS:
        fix = "check --trace-rate-unit, export a shorter time, or add --duration"
        raise file.error(None, f"it stands for {expected.sum():,.0f} requests, and the limit is 50 million; {fix}")
    times_s, cells = _arrivals(expected, starts_s, lengths_s, replay.seed)
    trace = Trace(str(file.path), times_s / replay.speed, speed=replay.speed, notes=file.notes, from_rates=True)
    trace.input_tokens = _lengths(file, chosen, [series.input_tokens for series in chosen], grid, cells)
    trace.output_tokens = _lengths(file, chosen, [series.output_tokens for series in chosen], grid, cells)
    if "segment" in layout.columns:
        _give_segments(file, trace, chosen, cells % len(chosen))
    return trace


def _grid_of(file: TextFile, found: list[Series], units: list[RateUnit]) -> _Grid:
    """`units` are those of the series that are the load."""
    starts_s = np.unique(np.concatenate([series.times_s for series in found]))
    if len(starts_s) < 2:
        raise file.error(None, "a table of rates needs two times or more; for one rate, give --rate")
    if np.ptp(starts_s) > _LONGEST_S:
        raise file.error(None, "its times are over ten years apart; check them, and --trace-time-unit")
    if len(starts_s) * len(units) > _MOST_CELLS:
        raise file.error(None, "it passes the limit of 20 million values; add its series up in the query")
    pauses_s = np.diff(starts_s)
    step_s = regular_step(starts_s)
    _check_steps(file, found, step_s, len(starts_s))
    if all(unit.period_s for unit in units):
        if step_s and np.median(pauses_s) > 1.5 * step_s:
            step_s = None  # a schedule, in which each rate holds until the next
    elif step_s is None and not (pauses_s % 60).any():
        step_s = float(np.gcd.reduce(pauses_s.astype(np.int64)))  # few counts, with the zeros left out
    return _Grid(starts_s, step_s)


def _check_steps(file: TextFile, found: list[Series], step_s: float | None, rows: int) -> None:
    """A series with a steady step of its own would seem to be missing from the others' rows."""
    for series in found:
        pauses_s = np.diff(np.unique(series.times_s))
        if not _STEADY_ROWS <= len(series.times_s) < rows or not len(pauses_s) or np.ptp(pauses_s) > 1e-3:
            continue
        if step_s is None or pauses_s[0] > 1.5 * step_s:
            fix = "export them at one step, joined by time"
            raise file.error(series.lines[0], f"{series.name[:200]} has other times than the other series; {fix}")


def _requests(file: TextFile, series: Series, unit: RateUnit, grid: _Grid) -> Floats:
    """The requests in each row of the grid, or NaN where the series says nothing."""
    if len(bad := np.flatnonzero((series.values < 0) | (series.values > 1e15))):
        raise series.error(file, int(bad[0]), "; expected a number of requests that is not negative")
    rows = np.searchsorted(grid.starts_s, series.times_s)
    order = np.argsort(rows, kind="stable")
    if len(repeats := np.flatnonzero(np.diff(rows[order]) == 0)):
        fix = "give each series a name, and export in UTC, since a change of daylight saving time repeats an hour"
        raise series.error(file, int(order[repeats[0] + 1]), f", at a time that it already has; {fix}")
    values = np.full(len(grid.starts_s), np.nan)
    values[rows] = series.values
    if unit.cumulative:
        return _increases(values, grid)
    if unit.period_s is None:
        return values
    return np.asarray(values / unit.period_s * grid.lengths_s)


def _increases(totals: Floats, grid: _Grid) -> Floats:
    """A total that falls was restarted from 0. What it gained over missing rows is spread over them."""
    known = np.flatnonzero(~np.isnan(totals))
    changes = np.diff(totals[known])
    gains = np.where(changes < 0, totals[known][1:], changes)
    so_far = np.interp(grid.starts_s, grid.starts_s[known], np.concatenate([[0.0], np.cumsum(gains)]))
    return np.append(np.diff(so_far), 0.0)


def _fill_gaps(file: TextFile, expected: Floats, grid: _Grid, *, holds: bool) -> Floats:
    """Gives each row's length. With `holds`, a row's rates go on through a short gap after it.

    Exporters leave out a count of 0, while a missing rate is usually a missed scrape.
    """
    lengths_s = grid.lengths_s
    known = np.flatnonzero(~np.isnan(expected).all(axis=0))
    if at_the_ends := len(lengths_s) - (known[-1] - known[0] + 1):
        file.notes.append(f"{file.path}: left out {counted(int(at_the_ends), 'row')} without a value at its ends.")
    gaps_s = np.diff(grid.starts_s[known]) - lengths_s[known[:-1]]
    is_gap = gaps_s > 1e-3
    is_held = is_gap & (gaps_s <= _LONGEST_HELD_S) & holds
    rows = known[:-1][is_held]
    expected[:, rows] *= 1 + gaps_s[is_held] / lengths_s[rows]
    lengths_s[rows] += gaps_s[is_held]
    for which, effect in ((is_held, "the rate before goes on"), (is_gap & ~is_held, "nothing is sent")):
        if which.any():
            gaps = f"{counted(int(which.sum()), 'gap')} of {format_length(gaps_s[which].sum())} in all"
            first = format_length(grid.starts_s[known[:-1][which][0]] - grid.starts_s[0])
            file.notes.append(f"{file.path}: it has {gaps}, the first after the row at {first}; there {effect}.")
    return lengths_s


def _describe(file: TextFile, chosen: list[Series], units: list[RateUnit], grid: _Grid, rates: Floats) -> None:
    subject = listed(chosen) if len(chosen) == 1 else f"the sum of {len(chosen):,} series ({listed(chosen)})"
    read_as = " and ".join(dict.fromkeys(map(str, units)))
    length = format_length(float(np.ptp(grid.starts_s) + grid.pauses_s[-1]))
    step = format_length(grid.step_s or float(np.median(grid.pauses_s)))
    file.notes.append(
        f"{file.path}: {subject} is read as {read_as} (--trace-rate-unit), over {length}, with a peak of "
        f"{format_number(float(rates.max()))} a second. Requests come at random within each row's {step}, so a "
        "shorter burst is not in the load; --burst adds one."
    )


def _arrivals(expected: Floats, starts_s: Floats, lengths_s: Floats, seed: int) -> tuple[Floats, NDArray[np.int32]]:
    """Each arrival's time, and its cell: its row times the number of series, plus its series.

    Fractions of a request carry over to later cells, so that the total is the table's.
    """
    series_count = len(expected)
    so_far = np.floor(np.cumsum(expected, axis=1) + _carries(series_count)[:, None])
    counts = np.diff(so_far, axis=1, prepend=0).astype(np.int64).T.ravel()
    if not counts.any():
        counts[np.argmax(expected.T.ravel())] = 1
    cells = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    times_s = np.random.default_rng(seed).random(len(cells))
    times_s *= lengths_s[cells // series_count]
    times_s += starts_s[cells // series_count]
    order = np.argsort(times_s, kind="stable")
    return times_s[order], cells[order]


def _carries(series_count: int) -> Floats:
    """Where each series starts between 0 and 1, so that many slow ones do not all send at once."""
    return (np.arange(series_count) + 0.5) / series_count


def _lengths(
    file: TextFile, chosen: list[Series], means: list[Floats | None], grid: _Grid, cells: NDArray[np.int32]
) -> NDArray[np.int32] | None:
    """Each request has its row's mean. A row without one takes it from the rows around it."""
    table = np.empty((len(grid.starts_s), len(chosen)))
    for column, (series, values) in enumerate(zip(chosen, means, strict=True)):
        if values is None:
            return None
        known = np.flatnonzero(np.isfinite(values) & (values > 0))
        if len(too_long := np.flatnonzero(np.isfinite(values) & (values > LARGEST_COUNT))):
            fix = "if the column holds totals, name it with --trace-columns input_total=NAME or output_total=NAME"
            raise file.error(
                series.lines[too_long[0]], f"a request would have {values[too_long[0]]:,.0f} tokens; {fix}"
            )
        if not len(known) and np.nansum(series.values) > 0:
            raise file.error(series.lines[0], f"{series.name[:200]} has requests, and no tokens in any row")
        known = known[np.argsort(series.times_s[known])]
        table[:, column] = np.interp(grid.starts_s, series.times_s[known], values[known]) if len(known) else 1
    return np.maximum(1, np.round(table)).astype(np.int32).ravel()[cells]


def _give_segments(file: TextFile, trace: Trace, chosen: list[Series], series_of: NDArray[np.int32]) -> None:
    names = [" ".join((series.segment or series.label or series.quantity).split()) for series in chosen]
    trace.segment_names = list(dict.fromkeys(names[number] for number in np.unique(series_of)))
    if len(trace.segment_names) > MOST_SEGMENTS or not all(name.isprintable() for name in trace.segment_names):
        raise file.error(None, f"expected at most {MOST_SEGMENTS} segments, each with a printable name")
    codes = {name: code for code, name in enumerate(trace.segment_names)}
    trace.segments = np.array([codes.get(name, 0) for name in names], np.int32)[series_of]
