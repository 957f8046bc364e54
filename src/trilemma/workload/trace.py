"""A trace of production traffic, held as columns and replayed row by row.

`trace_files.py` reads one from a log of requests. `draw_trace`, here, makes one from rates over time: each interval
gets its number of requests, at random times within it.
"""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trilemma.files.columns import MAX_COUNT, Floats
from trilemma.files.text import TextFile
from trilemma.records.manifest import Burst
from trilemma.units import counted, format_number
from trilemma.workload.distributions import MAX_SEGMENTS
from trilemma.workload.rate_series import (
    MAX_STEP_RATIO,
    RateSeries,
    find_regular_step,
    list_names,
    resolve_unit,
    select_load_series,
)
from trilemma.workload.trace_layout import RateUnit, TraceLayout, format_span

Int32s = NDArray[np.int32]

MAX_DRAWN_REQUESTS = 50_000_000
TIME_TOLERANCE_S = 1e-3

_REPLAY_BATCH_ROWS = 1024
_BUSIEST_CANDIDATES = 2000
_MAX_GRID_CELLS = 20_000_000
_MAX_SERIES_VALUE = 1e15
_MAX_EXPORT_SPAN_S = 10 * 366 * 86_400
_MIN_STEADY_ROWS = 5
_MAX_HELD_GAP_S = 300.0  # as long as Prometheus itself keeps a series' last value


class TraceRow(NamedTuple):
    """One request of a trace. What the trace does not record is None."""

    due_s: float
    input_tokens: int | None
    output_tokens: int | None
    segment: str | None
    blocks: list[str] | None


@dataclass
class PrefixBlocks:
    """Each row's prefix block numbers. They stay text, since parsing them all would take longer than the rest."""

    text: bytearray  # all rows' lists, end to end
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    tokens: int  # in one block


@dataclass
class Trace:
    """Requests in the order of their times, which count from the first and are already divided by `speed`."""

    source: str
    times_s: Floats
    input_tokens: Int32s | None = None
    output_tokens: Int32s | None = None
    segments: Int32s | None = None  # positions in `segment_names`
    segment_names: list[str] = field(default_factory=list)
    blocks: PrefixBlocks | None = None
    speed: float = 1.0
    notes: list[str] = field(default_factory=list)
    without_bursts: "Trace | None" = None  # the trace that bursts were added to
    from_rates: bool = False  # its times were drawn to follow a table of rates

    def __len__(self) -> int:
        return len(self.times_s)

    @property
    def digest(self) -> str:
        """A hash that is the same for the same times and lengths, however the file was saved."""
        # Times count in units of 10 microseconds. The offset keeps round times away from the edge of rounding.
        ticks = np.round(self.times_s * self.speed * 1e5 + 0.05)
        columns = (ticks, self.input_tokens, self.output_tokens)
        return hashlib.sha256(b"".join(column.tobytes() for column in columns if column is not None)).hexdigest()[:16]

    def replay(self, warmup_s: float) -> Iterator[TraceRow]:
        """Yields the warm-up and then every row. The warm-up is the trace's own opening, with other prefix blocks."""
        span_s = float(self.times_s[-1])
        mean_gap_s = span_s / max(1, len(self) - 1)
        lap_s = max(1.0, span_s + mean_gap_s)
        for lap in range(math.ceil(warmup_s / lap_s)):
            rows = self._rows(lap * lap_s, f"warm-up {lap}:")
            yield from itertools.takewhile(lambda row: row.due_s < warmup_s, rows)
        yield from self._rows(warmup_s, "")

    def rows_before(self, time_s: float) -> int:
        """Returns the number of rows before this time."""
        return int(np.searchsorted(self.times_s, time_s))

    def peak_rate(self, rows: int | None = None) -> float:
        """Returns the most rows in any one second, among the first `rows`."""
        _, counts = np.unique(np.floor(self.times_s[:rows]), return_counts=True)
        return float(counts.max())

    def shares(self) -> list[float]:
        """Returns each segment's share of the rows."""
        return [] if self.segments is None else [int(count) / len(self) for count in np.bincount(self.segments)]

    def busiest_start_s(self, length_s: float, first_s: float, last_s: float) -> float:
        """Returns the start, from `first_s` to `last_s`, of the stretch of this length that has the most rows."""
        starts_s = np.linspace(first_s, last_s, _BUSIEST_CANDIDATES).round()
        return float(starts_s[np.argmax(self._count_rows(starts_s, starts_s + length_s))])

    def between(self, start_s: float, end_s: float) -> "Trace":
        """Returns a part of the trace, with its times counted from `start_s`."""
        rows = np.arange(self.rows_before(start_s), self.rows_before(end_s))
        return self._select(rows, self.times_s[rows] - start_s)

    def extra_rows(self, burst: Burst) -> int:
        """Returns the number of requests that a burst adds."""
        return round((burst.factor - 1) * int(self._count_rows(burst.start_s, burst.end_s)))

    def with_bursts(self, bursts: Sequence[Burst], seed: int) -> "Trace":
        """Returns the trace with more requests, which come at random times, copy any row, and share no prefix."""
        rng = np.random.default_rng(seed)
        added_s = np.concatenate([rng.uniform(burst.start_s, burst.end_s, self.extra_rows(burst)) for burst in bursts])
        times_s = np.concatenate([self.times_s, added_s])
        rows = np.concatenate([np.arange(len(self)), rng.integers(len(self), size=len(added_s))])
        order = np.argsort(times_s, kind="stable")
        trace = self._select(rows[order], times_s[order])
        if trace.blocks:
            is_original = order < len(self)
            trace.blocks.ends = np.where(is_original, trace.blocks.ends, trace.blocks.starts)
        return replace(trace, without_bursts=self)

    def _count_rows(self, starts_s: ArrayLike, ends_s: ArrayLike) -> NDArray[np.intp]:
        return np.asarray(np.searchsorted(self.times_s, ends_s) - np.searchsorted(self.times_s, starts_s))

    def _select(self, rows: NDArray[np.intp], times_s: Floats) -> "Trace":
        """Returns a trace of these rows, at new times."""
        blocks = None
        if self.blocks:
            blocks = replace(self.blocks, starts=self.blocks.starts[rows], ends=self.blocks.ends[rows])
        return replace(
            self,
            times_s=times_s,
            input_tokens=None if self.input_tokens is None else self.input_tokens[rows],
            output_tokens=None if self.output_tokens is None else self.output_tokens[rows],
            segments=None if self.segments is None else self.segments[rows],
            blocks=blocks,
        )

    def _rows(self, start_s: float, block_prefix: str) -> Iterator[TraceRow]:
        for first in range(0, len(self), _REPLAY_BATCH_ROWS):
            batch = slice(first, first + _REPLAY_BATCH_ROWS)
            times_s = (self.times_s[batch] + start_s).tolist()
            input_tokens = _values_or_none(self.input_tokens, batch)
            output_tokens = _values_or_none(self.output_tokens, batch)
            codes = _values_or_none(self.segments, batch)
            segments = (None if code is None else self.segment_names[code] for code in codes)
            blocks = (self._block_names(row, block_prefix) for row in itertools.count(first))
            yield from map(TraceRow, times_s, input_tokens, output_tokens, segments, blocks)

    def _block_names(self, row: int, prefix: str) -> list[str] | None:
        if self.blocks is None:
            return None
        text = self.blocks.text[self.blocks.starts[row] : self.blocks.ends[row]].decode()
        return [prefix + name for name in text.strip("[]").replace(",", " ").split()]


def _values_or_none(column: Int32s | None, rows: slice) -> Iterable[int | None]:
    values: Iterable[int | None] = itertools.repeat(None) if column is None else column[rows].tolist()
    return values


# A trace from rates over time.


class ReplayOptions(NamedTuple):
    """How a trace is to be replayed."""

    speed: float = 1.0
    seed: int = 0
    duration_s: float | None = None  # how much of the replay is needed, where that is not all of it


@dataclass
class _TimeGrid:
    """The distinct times of an export."""

    starts_s: Floats
    step_s: float | None  # None if they are not evenly spaced

    @property
    def pauses_s(self) -> Floats:
        """The time from each row to the next. The last row lasts as long as a usual one."""
        pauses_s = np.diff(self.starts_s)
        return np.append(pauses_s, self.step_s or pauses_s[-1])

    @property
    def lengths_s(self) -> Floats:
        """The time that each row covers, which leaves out any missing rows after it."""
        if self.step_s is None:
            return self.pauses_s
        return np.where(self.pauses_s > MAX_STEP_RATIO * self.step_s, self.step_s, self.pauses_s)


def draw_trace(file: TextFile, all_series: list[RateSeries], layout: TraceLayout, options: ReplayOptions) -> Trace:
    """Returns a trace whose requests follow the series of an export."""
    load = select_load_series(file, all_series, layout)
    units = [resolve_unit(file, series, layout) for series in load]
    grid = _build_grid(file, all_series, units)
    # The expected number of requests, by series and by row of the grid.
    expected = np.array([_count_requests(file, series, unit, grid) for series, unit in zip(load, units, strict=True)])
    if any(unit.cumulative for unit in units):
        lengths_s = grid.pauses_s
    else:
        lengths_s = _fill_gaps(file, expected, grid, hold_rates=all(unit.period_s for unit in units))
    expected = np.nan_to_num(expected)
    if not expected.sum() >= 0.5:
        raise file.error(None, f"its rates ({list_names(load)}) add up to no request")
    row_totals = expected.sum(axis=0)
    _note_how_read(file, load, units, grid, peak_rate=float((row_totals / lengths_s).max()))

    starts_s = grid.starts_s - grid.starts_s[np.flatnonzero(row_totals)[0]]
    if options.duration_s is not None:
        # The trace ends with the first row after the duration that is sure to have a request.
        later_rows = np.flatnonzero((starts_s > options.duration_s * options.speed) & (row_totals >= len(load)))
        if len(later_rows):
            expected[:, later_rows[0] + 1 :] = 0
    if not expected.sum() <= MAX_DRAWN_REQUESTS:
        fix = "check --trace-rate-unit, export a shorter time, or add --duration"
        raise file.error(None, f"it stands for {expected.sum():,.0f} requests, and the limit is 50 million; {fix}")
    times_s, cells = _draw_arrivals(expected, starts_s, lengths_s, options.seed)
    trace = Trace(
        str(file.path),
        times_s / options.speed,
        input_tokens=_request_lengths(file, load, [series.input_tokens for series in load], grid, cells),
        output_tokens=_request_lengths(file, load, [series.output_tokens for series in load], grid, cells),
        speed=options.speed,
        notes=file.notes,
        from_rates=True,
    )
    if "segment" in layout.columns:
        _assign_segments(file, trace, load, cells % len(load))
    return trace


def _build_grid(file: TextFile, all_series: list[RateSeries], load_units: list[RateUnit]) -> _TimeGrid:
    starts_s = np.unique(np.concatenate([series.times_s for series in all_series]))
    if len(starts_s) < 2:
        raise file.error(None, "a table of rates needs two times or more; for one rate, give --rate")
    if np.ptp(starts_s) > _MAX_EXPORT_SPAN_S:
        raise file.error(None, "its times are over ten years apart; check them, and --trace-time-unit")
    if len(starts_s) * len(load_units) > _MAX_GRID_CELLS:
        raise file.error(None, "it passes the limit of 20 million values; add its series up in the query")
    pauses_s = np.diff(starts_s)
    step_s = find_regular_step(starts_s)
    _check_same_step(file, all_series, step_s, len(starts_s))
    if all(unit.period_s for unit in load_units):
        if step_s and np.median(pauses_s) > MAX_STEP_RATIO * step_s:
            step_s = None  # a schedule, in which each rate holds until the next
    elif step_s is None and not (pauses_s % 60).any():
        step_s = float(np.gcd.reduce(pauses_s.astype(np.int64)))  # few counts, with the zeros left out
    return _TimeGrid(starts_s, step_s)


def _check_same_step(file: TextFile, all_series: list[RateSeries], step_s: float | None, grid_rows: int) -> None:
    """Refuses a series with a steady step of its own, which would seem to be missing from the others' rows."""
    for series in all_series:
        pauses_s = np.diff(np.unique(series.times_s))
        if not _MIN_STEADY_ROWS <= len(series.times_s) < grid_rows or not len(pauses_s):
            continue
        is_steady = np.ptp(pauses_s) <= TIME_TOLERANCE_S
        if is_steady and (step_s is None or pauses_s[0] > MAX_STEP_RATIO * step_s):
            fix = "export them at one step, joined by time"
            raise file.error(series.lines[0], f"{series.name[:200]} has other times than the other series; {fix}")


def _count_requests(file: TextFile, series: RateSeries, unit: RateUnit, grid: _TimeGrid) -> Floats:
    """Returns the requests in each row of the grid, or NaN where the series has no value."""
    invalid = np.flatnonzero((series.values < 0) | (series.values > _MAX_SERIES_VALUE))
    if len(invalid):
        raise series.error(file, int(invalid[0]), "; expected a number of requests that is not negative")
    rows = np.searchsorted(grid.starts_s, series.times_s)
    order = np.argsort(rows, kind="stable")
    repeats = np.flatnonzero(np.diff(rows[order]) == 0)
    if len(repeats):
        fix = "give each series a name, and export in UTC, since a change of daylight saving time repeats an hour"
        raise series.error(file, int(order[repeats[0] + 1]), f", at a time that it already has; {fix}")
    values = np.full(len(grid.starts_s), np.nan)
    values[rows] = series.values
    if unit.cumulative:
        return _counter_increases(values, grid)
    if unit.period_s is None:
        return values
    return np.asarray(values / unit.period_s * grid.lengths_s)


def _counter_increases(totals: Floats, grid: _TimeGrid) -> Floats:
    """A total that falls was restarted from 0. What it gained over missing rows is spread over them."""
    known = np.flatnonzero(~np.isnan(totals))
    changes = np.diff(totals[known])
    gains = np.where(changes < 0, totals[known][1:], changes)
    cumulative = np.interp(grid.starts_s, grid.starts_s[known], np.concatenate([[0.0], np.cumsum(gains)]))
    return np.append(np.diff(cumulative), 0.0)


def _fill_gaps(file: TextFile, expected: Floats, grid: _TimeGrid, *, hold_rates: bool) -> Floats:
    """Notes the gaps, and returns each row's length. With `hold_rates`, a row goes on through a short gap after it.

    Exporters leave out a count of 0, while a missing rate is usually a missed scrape. `expected` is changed in place.
    """
    lengths_s = grid.lengths_s
    known = np.flatnonzero(~np.isnan(expected).all(axis=0))
    if empty_end_rows := len(lengths_s) - (known[-1] - known[0] + 1):
        file.notes.append(f"{file.path}: left out {counted(int(empty_end_rows), 'row')} without a value at its ends.")
    rows_before_gaps = known[:-1]
    gaps_s = np.diff(grid.starts_s[known]) - lengths_s[rows_before_gaps]
    is_gap = gaps_s > TIME_TOLERANCE_S
    is_held = is_gap & (gaps_s <= _MAX_HELD_GAP_S) & hold_rates
    held_rows = rows_before_gaps[is_held]
    expected[:, held_rows] *= 1 + gaps_s[is_held] / lengths_s[held_rows]
    lengths_s[held_rows] += gaps_s[is_held]
    for selected, effect in ((is_held, "the rate before goes on"), (is_gap & ~is_held, "nothing is sent")):
        if selected.any():
            gaps = f"{counted(int(selected.sum()), 'gap')} of {format_span(gaps_s[selected].sum())} in all"
            first = format_span(grid.starts_s[rows_before_gaps[selected][0]] - grid.starts_s[0])
            file.notes.append(f"{file.path}: it has {gaps}, the first after the row at {first}; there {effect}.")
    return lengths_s


def _note_how_read(
    file: TextFile, load: list[RateSeries], units: list[RateUnit], grid: _TimeGrid, peak_rate: float
) -> None:
    subject = list_names(load)
    if len(load) > 1:
        subject = f"the sum of {len(load):,} series ({subject})"
    read_as = " and ".join(dict.fromkeys(map(str, units)))
    length = format_span(float(np.ptp(grid.starts_s) + grid.pauses_s[-1]))
    step = format_span(grid.step_s or float(np.median(grid.pauses_s)))
    file.notes.append(
        f"{file.path}: {subject} is read as {read_as} (--trace-rate-unit), over {length}, with a peak of "
        f"{format_number(peak_rate)} a second. Requests come at random within each row's {step}, so a "
        "shorter burst is not in the load; --burst adds one."
    )


def _draw_arrivals(expected: Floats, starts_s: Floats, lengths_s: Floats, seed: int) -> tuple[Floats, Int32s]:
    """Returns each arrival's time, and its cell: its row times the number of series, plus its series.

    Fractions of a request carry over to later rows, so that the total is the table's.
    """
    series_count = len(expected)
    # Each series starts with another fraction, so that many slow ones do not all send at once.
    initial_fractions = (np.arange(series_count) + 0.5) / series_count
    cumulative = np.floor(np.cumsum(expected, axis=1) + initial_fractions[:, None])
    counts = np.diff(cumulative, axis=1, prepend=0).astype(np.int64).T.ravel()
    if not counts.any():
        counts[np.argmax(expected.T.ravel())] = 1
    cells = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    times_s = np.random.default_rng(seed).random(len(cells))
    times_s *= lengths_s[cells // series_count]
    times_s += starts_s[cells // series_count]
    order = np.argsort(times_s, kind="stable")
    return times_s[order], cells[order]


def _request_lengths(
    file: TextFile, load: list[RateSeries], means_by_series: list[Floats | None], grid: _TimeGrid, cells: Int32s
) -> Int32s | None:
    """Gives each request its row's mean length. A row without one takes it from the rows around it."""
    table = np.ones((len(grid.starts_s), len(load)))
    for column, (series, means) in enumerate(zip(load, means_by_series, strict=True)):
        if means is None:
            return None
        too_long = np.flatnonzero(np.isfinite(means) & (means > MAX_COUNT))
        if len(too_long):
            row = too_long[0]
            fix = "if the column holds totals, name it with --trace-columns input_total=NAME or output_total=NAME"
            raise file.error(series.lines[row], f"a request would have {means[row]:,.0f} tokens; {fix}")
        known = np.flatnonzero(np.isfinite(means) & (means > 0))
        if len(known):
            known = known[np.argsort(series.times_s[known])]
            table[:, column] = np.interp(grid.starts_s, series.times_s[known], means[known])
        elif np.nansum(series.values) > 0:
            raise file.error(series.lines[0], f"{series.name[:200]} has requests, and no tokens in any row")
    return np.maximum(1, np.round(table)).astype(np.int32).ravel()[cells]


def _assign_segments(file: TextFile, trace: Trace, load: list[RateSeries], series_numbers: Int32s) -> None:
    """Makes a segment of each series that has a request. `series_numbers` has each request's position in `load`."""
    names = [" ".join((series.segment or series.label or series.quantity).split()) for series in load]
    trace.segment_names = list(dict.fromkeys(names[number] for number in np.unique(series_numbers)))
    if len(trace.segment_names) > MAX_SEGMENTS or not all(name.isprintable() for name in trace.segment_names):
        raise file.error(None, f"expected at most {MAX_SEGMENTS} segments, each with a printable name")
    codes = {name: code for code, name in enumerate(trace.segment_names)}
    trace.segments = np.array([codes.get(name, 0) for name in names], np.int32)[series_numbers]
