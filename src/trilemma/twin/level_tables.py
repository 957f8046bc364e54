"""Reads load levels from a summary table, which has a row for each load.

The columns may have our names, vLLM's or SGLang's, or names that the user explains with `--columns`. A row has no
requests, so its level gets made-up ones with the row's lengths and arrival pattern.
"""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import special

from trilemma.analysis.opening import describe_unsupported_export
from trilemma.errors import InputError, suggestion
from trilemma.files.columns import SmallTable
from trilemma.files.tables import TableFile, normalize_name
from trilemma.files.text import FileLimits
from trilemma.records.table import Floats
from trilemma.twin.levels import MAX_FAILED_SHARE, Figures, Level, TrainingData, typical_ms
from trilemma.twin.settings import METRICS, STATISTICS, LevelTableSettings
from trilemma.units import counted
from trilemma.workload.distributions import ArrivalPattern, burstiness_to_arrival

LEVEL_TABLE_LIMITS = FileLimits(file_bytes=50 * 10**6, row_bytes=10**6, rows=100_000)

# The columns that are read, under our names.
_LATENCY_COLUMNS = {f"{metric}_{name}_ms": f"{metric}.{name}" for metric in METRICS for name in STATISTICS}
_LENGTH_COLUMNS = [f"{side}_{part}" for side in ("input", "output") for part in ("mean", "min", "max", "std", "total")]
_LOAD_COLUMNS = ("offered_rps", "sent_rps", "achieved_rps", "client_max_concurrency", "concurrency_mean")
_OTHER_NUMBERS = ("completed", "incomplete", "errored", "requests", "duration_s", "cached_mean", "burstiness")
_NUMBER_COLUMNS = (*_LATENCY_COLUMNS, *_LENGTH_COLUMNS, *_LOAD_COLUMNS, *_OTHER_NUMBERS)
_COLUMNS = (*_NUMBER_COLUMNS, "arrival", "ramp_up_strategy", "dataset_name", "model")

_SHORT_NAMES = {
    "input_tokens": "input_mean",
    "output_tokens": "output_mean",
    "concurrency": "client_max_concurrency",
    "rate": "offered_rps",
    "ttft_ms": "ttft_mean_ms",
    "tpot_ms": "tpot_mean_ms",
    "e2e_ms": "e2e_mean_ms",
}
_PEER_NAMES = {
    "input_mean": ("isl", "input_len", "input_length", "random_input_len", "prompt_tokens", "prompt_len"),
    "output_mean": ("osl", "output_len", "output_length", "random_output_len", "completion_tokens"),
    "input_total": ("total_input_tokens",),
    "output_total": ("total_output_tokens",),
    "offered_rps": ("request_rate", "qps", "rps"),
    "achieved_rps": ("request_throughput",),
    "client_max_concurrency": ("max_concurrency", "conc", "num_concurrent_requests", "users"),
    "duration_s": ("duration",),
    "errored": ("failed",),
    "requests": ("num_prompts",),
    "model": ("model_id",),
}
_BY_OUR_NAME = {normalize_name(name): _SHORT_NAMES.get(name, name) for name in (*_SHORT_NAMES, *_COLUMNS)}
_BY_PEER_NAME = {normalize_name(name): column for column, names in _PEER_NAMES.items() for name in names}
_SERVER_COLUMNS = ("server", "serverid", "model", "modelid", "gpu", "engine", "engineversion", "precision", "tpsize")

# A latency's name is a metric, with a statistic and a unit in any usual place.
_METRIC_PATTERNS = {
    "ttft": "ttft|timetofirsttoken",
    "tpot": "tpot|timeperoutputtoken",
    "e2e": "e2elatency|e2el|e2e|endtoendlatency|requestlatency|latency",
}
_STATISTIC_PATTERN = "mean|avg|average|median|p50|p90|p95|p99"
_STATISTIC_SYNONYMS = {"avg": "mean", "average": "mean", "median": "p50"}
_UNITS = {
    "ms": "ms",
    "millis": "ms",
    "milliseconds": "ms",
    "us": "us",
    "s": "s",
    "sec": "s",
    "secs": "s",
    "seconds": "s",
}
_UNIT_PATTERN = "|".join(_UNITS)
_MS_PER_UNIT = {"s": 1000.0, "ms": 1.0, "us": 1e-3}

_UNLIMITED = ("inf", "infinity")
_MIN_TOKEN_MS = 0.1
_MAX_LATENCY_MS = 1e9
_MAX_MEAN_OVER_P99 = 100
_MAX_TOKENS = 10**7
_MAX_IN_FLIGHT = 20_000
_FULL_CLIENT = 0.9  # of a client's limit on requests in flight, from which that limit sets the pace
_DEFAULT_REQUESTS = 200
_DEFAULT_SPREAD = {"input": 0.1, "output": 0.3}  # equal outputs would end together, and send a closed loop in waves
_MIN_REPLAY_LIFETIMES = 6.0
_MIN_REPLAY_REQUESTS = 300
_MAX_REPLAY_REQUESTS = 1500


class LevelRow(NamedTuple):
    """One row: its arrival pattern, which may be `closed` or empty, and its numbers under our names."""

    arrival: str
    values: dict[str, float]


def read_table_levels(path: Path, settings: LevelTableSettings, replicas: int, max_requests: int) -> TrainingData:
    """Returns the levels of a table. Together they have about `max_requests` for their replays."""
    user_names = _resolve_user_names(settings)
    file = TableFile(path, LEVEL_TABLE_LIMITS)
    problem = describe_unsupported_export(file.first_chunk(), with_tables=False)
    if problem:
        raise file.error(None, problem)
    header_words = {*_BY_OUR_NAME, *_BY_PEER_NAME, *map(normalize_name, user_names.values())}
    table = SmallTable(file, header_words, dict(settings.only), "--only")
    _check_one_server(table)
    names = _match_columns(table, user_names)
    numbers = _read_numbers(table, names, user_names, settings)
    _check_needed_columns(table, numbers)
    texts = {column: [cell.strip().lower() for cell in table.cells(name)] for column, name in names.items()}

    rows = {}
    for position, line in enumerate(table.lines):
        values = {column: float(cells[position]) for column, cells in numbers.items() if not np.isnan(cells[position])}
        words = {column: cells[position] for column, cells in texts.items()}
        is_ramp = words.get("ramp_up_strategy") in ("linear", "exponential")
        is_trace = words.get("offered_rps") == "trace" or words.get("dataset_name") == "mooncake"
        if is_ramp or is_trace:
            file.notes.append(f"{path}: line {line} is left out, since a ramp or a trace has no one load.")
        else:
            rows[line] = _translate_row(values, words)
    data = build_row_levels(path, rows, "line", replicas, max_requests)
    data.notes = file.notes + data.notes
    if "model" in names:
        data.server.model = table.cells(names["model"])[0].strip()
    return data


def build_row_levels(
    path: Path, rows: Mapping[int, LevelRow], row_noun: str, replicas: int, max_requests: int
) -> TrainingData:
    """Returns a level for each usable row. A message names a row by `row_noun` and its number, such as `line 3`."""
    data = TrainingData(str(path), replicas=replicas)
    impossible = []
    for number, row in rows.items():
        place = f"{row_noun} {number}"
        impossible += [f"{place}, {column}" for column in _drop_impossible_values(row.values)]
        if _mostly_failed(row.values):
            data.failing.append(place)
            continue
        try:
            builder = _RowLevelBuilder(row, replicas)
        except InputError as error:
            raise InputError(f"{path}, {place}: {error}") from None
        level_requests = max(_MIN_REPLAY_REQUESTS, min(_MAX_REPLAY_REQUESTS, max_requests // len(rows)))
        data.levels.append(builder.build(f"{path.name}:{number}", str(path), level_requests))
        data.assumed += [text for text in builder.assumed if text not in data.assumed]
    if impossible:
        count = counted(len(impossible), "impossible value")
        data.notes.append(f"{path}: left out {count}: {'; '.join(impossible[:3])}.")
    data.server.streams = any(column.startswith(("ttft", "tpot")) for row in rows.values() for column in row.values)
    return data


# Columns


def _parse_latency_name(name: str) -> tuple[str, str | None] | None:
    """Returns our column and the unit for a name such as `mean_ttft_ms`, or None if it is not a latency's."""
    statistic = f"({_STATISTIC_PATTERN})?"
    unit = f"({_UNIT_PATTERN})?"
    for metric, pattern in _METRIC_PATTERNS.items():
        match = re.fullmatch(f"{statistic}(?:{pattern}){unit}?{statistic}{unit}", normalize_name(name))
        if match:
            word = match[1] or match[3] or "mean"
            return f"{metric}_{_STATISTIC_SYNONYMS.get(word, word)}_ms", _UNITS.get(match[2] or match[4])
    return None


def _column_for(name: str) -> str | None:
    """Returns the column that a name stands for, if any."""
    latency = _parse_latency_name(name)
    if latency:
        return latency[0]
    key = normalize_name(name)
    return _BY_OUR_NAME.get(key) or _BY_PEER_NAME.get(key)


def _unit_of(name: str) -> str | None:
    """Returns the unit in a latency's name, or the one that any name ends in, as in `first token (s)`."""
    latency = _parse_latency_name(name)
    if latency and latency[1]:
        return latency[1]
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    return _UNITS.get(words[-1].lower()) if words else None


def _resolve_user_names(settings: LevelTableSettings) -> dict[str, str]:
    """Returns the table's name for each column that `--columns` gives."""
    user_names = {}
    for written, name in settings.columns:
        column = _column_for(written)
        if column is None:
            cause = f"{written[:40]!r} is not a column that is read; {suggestion(written, _COLUMNS)[:300]}"
            raise settings.error(LevelTableSettings.columns, cause)
        user_names[column] = name
    return user_names


def _check_one_server(table: SmallTable) -> None:
    for position, name in enumerate(table.names):
        servers = sorted({cell.strip() for cell in table.cells_at(position)})
        if normalize_name(name) in _SERVER_COLUMNS and len(servers) > 1:
            cause = f"its rows are of {len(servers)} servers ({name}: {', '.join(servers[:4])[:200]})"
            raise table.file.error(None, f"{cause}, and a twin is of one; add --only '{name}={servers[0][:80]}'")


def _match_columns(table: SmallTable, user_names: Mapping[str, str]) -> dict[str, str]:
    """Returns the table's name for each column that it has. The user's names come first, then ours, then peers'."""
    names = {column: table.require(name, "--columns") for column, name in user_names.items()}
    candidates: dict[str, list[str]] = {}
    for name in table.names:
        column = _column_for(name)
        if normalize_name(name) == "concurrency" and table.find("max_concurrency") is not None:
            column = "concurrency_mean"  # beside its limit, SGLang's concurrency is the mean that it measured
        if column and column not in names and name not in names.values():
            candidates.setdefault(column, []).append(name)
    for column, matches in candidates.items():
        ours = [name for name in matches if normalize_name(name) in _BY_OUR_NAME]
        with_units = [name for name in matches if column in _LATENCY_COLUMNS and _unit_of(name)]
        best = ours or with_units or matches
        if any(table.cells(name) != table.cells(best[0]) for name in best):
            advice = f"remove one, or add --columns '{column}={best[0]}'"
            raise table.file.error(table.header_line, f"two columns give {column}, and they differ; {advice}")
        names[column] = best[0]
    return names


def _read_numbers(
    table: SmallTable, names: Mapping[str, str], user_names: Mapping[str, str], settings: LevelTableSettings
) -> dict[str, Floats]:
    """Returns the columns of numbers, with latencies in ms. One without a unit is skipped if the others are enough."""
    units = {
        column: _unit_of(name) or settings.time_unit for column, name in names.items() if column in _LATENCY_COLUMNS
    }
    metrics_with_units = {column.partition("_")[0] for column, unit in units.items() if unit}
    has_enough = "e2e" in metrics_with_units or {"ttft", "tpot"} <= metrics_with_units
    numbers = {}
    for column, name in names.items():
        unit = units.get(column)
        if unit:
            numbers[column] = table.numbers(name, settings.decimal) * _MS_PER_UNIT[unit]
        elif column in _LATENCY_COLUMNS:
            if not has_enough or column in user_names:
                cause = f"{name} is {table.cells(name)[0][:60]!r}, and nothing gives its unit"
                raise table.file.error(table.lines[0], f"{cause}; add --time-unit ms or --time-unit s")
            table.file.notes.append(f"{table.file.path}: {name} is not read, since it has no unit; see --time-unit.")
        elif column in ("offered_rps", "burstiness"):
            numbers[column] = table.numbers(name, settings.decimal, also_blank=(*_UNLIMITED, "trace"))
        elif column in _NUMBER_COLUMNS:
            numbers[column] = table.numbers(name, settings.decimal)
    return numbers


def _check_needed_columns(table: SmallTable, numbers: Mapping[str, Floats]) -> None:
    needs = {
        "input_mean": ("input_mean", "input_max", "input_total"),
        "output_mean": ("output_mean", "output_max", "output_total"),
        "offered_rps or concurrency": _LOAD_COLUMNS,
        "ttft_mean_ms and tpot_mean_ms, or e2e_mean_ms": tuple(_LATENCY_COLUMNS),
    }
    missing = {need: columns for need, columns in needs.items() if not any(column in numbers for column in columns)}
    if missing:
        example = f"--columns {next(iter(missing.values()))[0]}=NAME"
        advice = f"if it has them under other names ({', '.join(table.names)[:200]}), say so, as in {example}"
        raise table.file.error(None, f"a table of load levels needs the columns {'; '.join(missing)}; {advice}")


# Rows


def _translate_row(values: dict[str, float], words: Mapping[str, str]) -> LevelRow:
    """Works the totals and the load of a row of vLLM's or SGLang's into our columns."""
    for side in ("input", "output"):
        if values.get(f"{side}_total") and values.get("completed"):  # replies may stop short of the requested length
            values[f"{side}_mean"] = values[f"{side}_total"] / values["completed"]
    if "requests" in values and "completed" in values:
        values.setdefault("errored", max(0, values["requests"] - values["completed"] - values.get("incomplete", 0)))

    arrival = ""
    if words.get("offered_rps") in _UNLIMITED:
        arrival = "closed"
        all_at_once = values.get("requests") or values.get("completed")
        if all_at_once:
            values.setdefault("client_max_concurrency", all_at_once)
    elif "arrival" in words:
        arrival = words["arrival"]
    elif values.get("offered_rps"):
        if values.get("client_max_concurrency"):
            values["most_in_flight"] = values["client_max_concurrency"]
        if words.get("burstiness") in _UNLIMITED:
            arrival = "constant"
        elif values.get("burstiness", 0) > 0:
            arrival = burstiness_to_arrival(values["burstiness"])
    return LevelRow(arrival, values)


def _drop_impossible_values(values: dict[str, float]) -> list[str]:
    """Removes impossible values and returns their columns. Tools do write them, as when a request's clock was wrong."""
    dropped = []
    for column, value in list(values.items()):
        is_possible = value >= 0
        if column in _LATENCY_COLUMNS:
            highest = _MAX_LATENCY_MS
            p99 = values.get(column.replace("_mean_", "_p99_"), 0)
            if "_mean_" in column and p99 > 0:
                highest = min(highest, _MAX_MEAN_OVER_P99 * p99)
            is_possible = 0 < value < highest
        if not is_possible:
            del values[column]
            dropped.append(column)
    return dropped


def _mostly_failed(values: Mapping[str, float]) -> bool:
    completed = values.get("completed", math.inf)
    errored = values.get("errored", 0)
    return completed == 0 or errored > MAX_FAILED_SHARE * (errored + completed)


class _RowLevelBuilder:
    """Turns one row into a load on one replica. It raises InputError if the row makes no sense."""

    def __init__(self, row: LevelRow, replicas: int) -> None:
        values = row.values
        arrival = row.arrival.strip().lower()
        self.assumed: list[str] = []
        self._values = values
        self._mean_input = self._mean_length("input")
        self._mean_output = self._mean_length("output")
        self._figures: Figures = {key: values[column] for column, key in _LATENCY_COLUMNS.items() if column in values}
        self._lifetime_ms = self._find_lifetime_ms()
        if not all(f"{side}_max" in values or f"{side}_std" in values for side in ("input", "output")):
            self.assumed.append("The table gives only mean lengths; inputs are taken to vary by 10%, outputs by 30%.")
            self._figures = {key: value for key, value in self._figures.items() if key.endswith((".mean", ".p50"))}

        self._concurrency: int | None = None
        self._rate: float | None = None
        self._arrival = ArrivalPattern()
        clients = self._find_clients(arrival)
        if clients:
            self._concurrency = max(1, round(clients / replicas))
            self._replica_share = self._concurrency / clients
            self._per_ms = self._concurrency / self._lifetime_ms
        else:
            self._rate = (values.get("offered_rps") or values["achieved_rps"]) / replicas
            self._replica_share = 1 / replicas
            self._per_ms = self._rate / 1000
            if arrival:
                self._arrival = ArrivalPattern.parse(arrival)
            else:
                self.assumed.append("Rows with a rate and no arrival column are taken as Poisson.")
        if self._per_ms * self._lifetime_ms > _MAX_IN_FLIGHT:
            raise InputError(f"it has over {_MAX_IN_FLIGHT:,} requests in flight; check its units, or give --replicas")

    def build(self, name: str, source: str, max_requests: int) -> Level:
        """Returns the level. A long, steady stage is shortened. A short one is kept whole, with its start and end."""
        values = self._values
        completed = round(values.get("completed", _DEFAULT_REQUESTS) * self._replica_share)
        duration_ms = values.get("duration_s", 0) * 1000
        was_cut_off = values.get("incomplete", 0) > 0 and duration_ms > self._lifetime_ms
        if not was_cut_off:
            duration_ms = completed / self._per_ms if "completed" in values else math.inf
        shortened_ms = max(max_requests / self._per_ms, _MIN_REPLAY_LIFETIMES * self._lifetime_ms)
        is_whole = duration_ms <= 1.5 * shortened_ms
        count = math.ceil(self._per_ms * (duration_ms if is_whole else shortened_ms)) + 1
        if was_cut_off:
            count += self._concurrency or 0

        level = self._make_up_requests(name, source, completed, count)
        achieved_rate = values.get("achieved_rps")
        if not is_whole:
            in_flight = math.ceil(self._per_ms * self._lifetime_ms)
            level.counted = (round(2.5 * in_flight), count - in_flight)
            if self._rate and achieved_rate:
                level.rate = min(self._rate, 1.1 * achieved_rate * self._replica_share)
            return level
        if was_cut_off:
            level.cutoff_ms = duration_ms
            level.max_requests = 3 * count
        if achieved_rate:
            level.measured["rate"] = achieved_rate * self._replica_share
        return level

    def _make_up_requests(self, name: str, source: str, completed: int, count: int) -> Level:
        random = np.random.default_rng(1)
        level = Level(
            name=name,
            source=source,
            requests=completed,
            measured=dict(self._figures),
            input_tokens=self._draw_lengths("input", self._mean_input, _even_quantiles(count, random)),
            output_tokens=self._draw_lengths("output", self._mean_output, _even_quantiles(count, random)),
            concurrency=self._concurrency,
            max_requests=count,
            rate=self._rate,
        )
        if "cached_mean" in self._values:
            level.cached_tokens = np.round(level.input_tokens * self._values["cached_mean"] / level.input_tokens.mean())
        if self._rate:
            gaps = np.ones(count)
            if self._arrival.cv:
                gaps = special.gammaincinv(self._arrival.cv**-2, _even_quantiles(count, random))
            level.send_ms = (np.cumsum(gaps) - gaps[0]) / gaps.mean() / self._per_ms
        return level

    def _mean_length(self, side: str) -> float:
        shortest = self._values.get(f"{side}_min", math.nan)
        longest = self._values.get(f"{side}_max", math.nan)
        mean = self._values.get(f"{side}_mean", (shortest + longest) / 2)
        if not 0 <= mean <= _MAX_TOKENS or longest > _MAX_TOKENS or shortest > longest:
            raise InputError(f"expected {side}_mean from 0 to {_MAX_TOKENS:,}, and {side}_min no more than {side}_max")
        return max(1.0, mean)

    def _find_lifetime_ms(self) -> float:
        """Returns the typical time that a request takes, once it has checked that the latencies agree."""
        ttft_ms, tpot_ms, e2e_ms = (typical_ms(self._figures, metric) for metric in METRICS)
        if e2e_ms and max(ttft_ms, tpot_ms) > 1.5 * e2e_ms:
            raise InputError("its E2E is less than its TTFT or TPOT; all three must be in milliseconds")
        token_ms = tpot_ms or e2e_ms / self._mean_output
        if 0 < token_ms < _MIN_TOKEN_MS:
            raise InputError(f"a token takes under {_MIN_TOKEN_MS} ms here; times must be in milliseconds")
        if e2e_ms:
            return e2e_ms
        if ttft_ms and (tpot_ms or self._mean_output < 2):
            return ttft_ms + tpot_ms * (self._mean_output - 1)
        raise InputError("the row needs the mean or median of both TTFT and TPOT, or of E2E, in milliseconds")

    def _find_clients(self, arrival: str) -> int | None:
        """Returns the concurrency of a closed loop, or None. A client that could not send at its rate was one too."""
        values = self._values
        offered_rate = values.get("offered_rps")
        in_flight = values.get("achieved_rps", 0) * self._lifetime_ms / 1000  # by Little's law
        limit = values.get("most_in_flight")
        if offered_rate and limit and offered_rate * self._lifetime_ms / 1000 >= _FULL_CLIENT * limit:
            return max(1, round(min(limit, in_flight or limit)))
        if offered_rate and arrival != "closed":
            fell_behind = values.get("sent_rps", offered_rate) < 0.95 * offered_rate
            return max(1, round(in_flight)) if in_flight and fell_behind else None
        if arrival not in ("", "closed") and values.get("achieved_rps"):
            return None
        clients = values.get("client_max_concurrency")
        if not clients:
            clients = max(values.get("incomplete", 0), values.get("concurrency_mean", in_flight))
        if not clients:
            raise InputError("the row has no load; give it offered_rps or concurrency")
        return max(1, round(clients))

    def _draw_lengths(self, side: str, mean: float, quantiles: Floats) -> Floats:
        """Returns lognormal lengths if the row has their deviation, and else uniform ones."""
        shortest = self._values.get(f"{side}_min", 0.0)
        longest = self._values.get(f"{side}_max")
        deviation = self._values.get(f"{side}_std")
        if deviation is not None:
            sigma = math.sqrt(math.log1p((deviation / mean) ** 2))
            lengths = mean * np.exp(sigma * special.ndtri(quantiles) - sigma**2 / 2)
            lengths = np.clip(lengths, shortest, longest or _MAX_TOKENS)
        elif longest is None:
            lengths = mean * (1 + _DEFAULT_SPREAD[side] * (2 * quantiles - 1))
        else:
            center = mean
            # A stage that is cut off leaves out its longest replies, so their mean is just below the range's middle.
            is_near_middle = abs(2 * mean / (shortest + longest or 1) - 1) < 0.1
            if side == "output" and self._values.get("incomplete") and is_near_middle:
                center = (shortest + longest) / 2
            lengths = center + min((longest - shortest) / 2, mean - 1) * (2 * quantiles - 1)
        return np.asarray(np.maximum(1, np.round(lengths)))


def _even_quantiles(count: int, random: np.random.Generator) -> Floats:
    """Returns quantiles in a random order, spread evenly so that a short simulation has the right mean."""
    return (random.permutation(count) + 0.5) / count
