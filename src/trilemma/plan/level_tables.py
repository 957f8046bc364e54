"""Levels from a summary table, which has a row for each load. docs/twin.md lists the columns."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from scipy import special

from trilemma.analysis.opening import describe_unsupported_export
from trilemma.errors import InputError
from trilemma.files.columns import SmallTable
from trilemma.files.tables import normalize_name
from trilemma.files.text import FileLimits, TextFile
from trilemma.plan.evidence import MOST_FAILED, Evidence
from trilemma.plan.level_columns import LATENCIES, LOADS, MS_IN, NUMBERS, OURS, THEIRS, TableLayout, meaning_of, unit_in
from trilemma.plan.levels import Figures, Level
from trilemma.records.table import Floats
from trilemma.twin.settings import METRICS
from trilemma.units import counted
from trilemma.workload.distributions import ArrivalPattern, burstiness_to_arrival

LIMITS = FileLimits(file_bytes=50 * 10**6, row_bytes=10**6, rows=100_000)
_SERVER_COLUMNS = ("server", "serverid", "model", "modelid", "gpu", "engine", "engineversion", "precision", "tpsize")
_UNLIMITED = ("inf", "infinity")
_LOAD_WORDS = (*_UNLIMITED, "trace")
_USUAL_REQUESTS, _LIFETIMES, _MOST_IN_FLIGHT, _LONGEST = 200, 6.0, 20_000, 10**7
_USUAL_SPREAD = {"input": 0.1, "output": 0.3}  # equal outputs would end together, and send a closed loop in waves
_QUICKEST_TOKEN_MS, _MEAN_OVER_P99 = 0.1, 100
_FULL = 0.9  # of a client's limit on requests in flight, from which the limit sets the pace
_Row = dict[str, float]


def read_levels(
    path: Path,
    replicas: int,
    only: Mapping[str, str],
    decimal: str | None,
    most: int,
    layout: TableLayout | None = None,
) -> Evidence:
    """`most` requests in all are what a simulation of the levels should take."""
    layout = layout or TableLayout()
    file = TextFile(path, LIMITS)
    if form := describe_unsupported_export(file.opening(), with_tables=False):
        raise file.error(None, form)
    sheet = SmallTable(file, {*OURS, *THEIRS, *map(normalize_name, layout.columns.values())}, only, "--only")
    columns = _columns(sheet, layout)
    numbers = _numbers(sheet, columns, layout, decimal)
    _check_columns(sheet, numbers)
    texts = {name: [cell.strip().lower() for cell in sheet.cells(column)] for name, column in columns.items()}
    rows = {}
    for at, line in enumerate(sheet.lines):
        row = {name: float(values[at]) for name, values in numbers.items() if not np.isnan(values[at])}
        words = {name: cells[at] for name, cells in texts.items()}
        is_ramp = words.get("ramp_up_strategy") in ("linear", "exponential")
        if is_ramp or words.get("offered_rps") == "trace" or words.get("dataset_name") == "mooncake":
            file.notes.append(f"{path}: line {line} is left out, since a ramp or a trace has no one load.")
        else:
            rows[f"line {line}"] = (_as_our_row(row, words), row)
    evidence = levels_of(path, rows, replicas, most)
    evidence.notes[:0] = file.notes
    evidence.server.model = sheet.cells(columns["model"])[0].strip() if "model" in columns else None
    return evidence


def _as_our_row(row: _Row, words: Mapping[str, str]) -> str:
    """Works the totals and the load of a row of vLLM's or SGLang's into our columns. Gives its arrival pattern."""
    for side in ("input", "output"):
        if row.get(f"{side}_total") and row.get("completed"):
            row[f"{side}_mean"] = row[f"{side}_total"] / row["completed"]  # replies may stop short of the asked length
    if "requests" in row and "completed" in row:
        row.setdefault("errored", max(0, row["requests"] - row["completed"] - row.get("incomplete", 0)))
    if words.get("offered_rps") in _UNLIMITED:
        if everyone := row.get("requests") or row.get("completed"):
            row.setdefault("client_max_concurrency", everyone)
        return "closed"
    if "arrival" in words:
        return words["arrival"]
    if row.get("offered_rps") and row.get("client_max_concurrency"):
        row["most_in_flight"] = row["client_max_concurrency"]
    if row.get("offered_rps") and words.get("burstiness") in _UNLIMITED:
        return "constant"
    if row.get("offered_rps") and row.get("burstiness", 0) > 0:
        return burstiness_to_arrival(row["burstiness"])
    return ""


def levels_of(path: Path, rows: Mapping[str, tuple[str, _Row]], replicas: int, most: int) -> Evidence:
    """From each row's place in its file, its pattern of arrivals, and its figures under a table's column names."""
    evidence, bad = Evidence(str(path), replicas=replicas), list[str]()
    for place, (pattern, row) in rows.items():
        bad += [f"{place}, {name}" for name in _drop_impossible(row)]
        if row.get("completed") == 0 or row.get("errored", 0) > MOST_FAILED * _ended(row):
            evidence.failing.append(place)
            continue
        try:
            shape = _Shape(row, pattern.strip().lower(), replicas)
        except InputError as error:
            raise InputError(f"{path}, {place}: {error}") from None
        name = f"{path.name}:{place.rpartition(' ')[2]}"
        evidence.levels.append(shape.level(name, str(path), max(300, min(1500, most // len(rows)))))
        evidence.assumed += [text for text in shape.assumed if text not in evidence.assumed]
    if bad:
        evidence.notes.append(f"{path}: left out {counted(len(bad), 'impossible value')}: {'; '.join(bad[:3])}.")
    evidence.server.streams = any(name.startswith(("ttft", "tpot")) for _, row in rows.values() for name in row)
    return evidence


def _columns(sheet: SmallTable, layout: TableLayout) -> dict[str, str]:
    """The table's name for each column that it has. The user's choice comes first, then our names, then others'."""
    _check_one_server(sheet)
    found = {column: sheet.require(name, "--columns") for column, name in layout.columns.items()}
    candidates: dict[str, list[str]] = {}
    has_limit = sheet.find("max_concurrency") is not None
    for name in sheet.names:
        meaning = meaning_of(name)
        if meaning is None or name in found.values():
            continue
        # Beside max_concurrency, SGLang's concurrency is the mean that it measured.
        column = "concurrency_mean" if has_limit and normalize_name(name) == "concurrency" else meaning.column
        candidates.setdefault(column, []).append(name)
    for column, names in candidates.items():
        if column in found:
            continue
        with_units = [name for name in names if column in LATENCIES and _unit_of(name)]
        best = [name for name in names if normalize_name(name) in OURS] or with_units or names
        if any(sheet.cells(name) != sheet.cells(best[0]) for name in best):
            fix = f"remove one, or add --columns '{column}={best[0]}'"
            raise sheet.file.error(sheet.header_line, f"two columns give {column}, and they differ; {fix}")
        found[column] = best[0]
    return found


def _check_one_server(sheet: SmallTable) -> None:
    for position, name in enumerate(sheet.names):
        kinds = sorted({value.strip() for value in sheet.at(position)})
        if normalize_name(name) in _SERVER_COLUMNS and len(kinds) > 1:
            mixed = f"its rows are of {len(kinds)} servers ({name}: {', '.join(kinds[:4])[:200]})"
            raise sheet.file.error(None, f"{mixed}, and a twin is of one; add --only '{name}={kinds[0][:80]}'")


def _unit_of(name: str) -> str | None:
    meaning = meaning_of(name)
    return (meaning and meaning.unit) or unit_in(name)


def _numbers(
    sheet: SmallTable, columns: Mapping[str, str], layout: TableLayout, decimal: str | None
) -> dict[str, Floats]:
    """Latencies are in milliseconds. One without a unit is passed over if its metric has other columns."""
    units = {column: _unit_of(name) or layout.time_unit for column, name in columns.items() if column in LATENCIES}
    timed = {column.partition("_")[0] for column, unit in units.items() if unit}
    is_enough = "e2e" in timed or {"ttft", "tpot"} <= timed
    numbers = {}
    for column, name in columns.items():
        if column not in NUMBERS:
            continue
        if column not in LATENCIES:
            words = _LOAD_WORDS if column in ("offered_rps", "burstiness") else ()
            numbers[column] = sheet.numbers(name, decimal, also_blank=words)
        elif unit := units[column]:
            numbers[column] = sheet.numbers(name, decimal) * MS_IN[unit]
        elif is_enough and column not in layout.columns:
            sheet.file.notes.append(f"{sheet.file.path}: {name} is not read, since it has no unit; see --time-unit.")
        else:
            cause = f"{name} is {sheet.cells(name)[0][:60]!r}, and nothing gives its unit"
            raise sheet.file.error(sheet.lines[0], f"{cause}; add --time-unit ms or --time-unit s")
    return numbers


def _check_columns(sheet: SmallTable, numbers: Mapping[str, Floats]) -> None:
    needs = {
        "input_mean": ("input_mean", "input_max", "input_total"),
        "output_mean": ("output_mean", "output_max", "output_total"),
        "offered_rps or concurrency": LOADS,
        "ttft_mean_ms and tpot_mean_ms, or e2e_mean_ms": list(LATENCIES),
    }
    if absent := [what for what, names in needs.items() if not any(name in numbers for name in names)]:
        example = f"--columns {absent[0].split()[0]}=NAME"
        fix = f"if it has them under other names ({', '.join(sheet.names)[:200]}), say so, as in {example}"
        raise sheet.file.error(None, f"a table of load levels needs the columns {'; '.join(absent)}; {fix}")


def _ended(row: _Row) -> float:
    return row.get("errored", 0) + row.get("completed", math.inf)


def _drop_impossible(row: _Row) -> Iterator[str]:
    """Tools do write such values, as when one request's clock was wrong."""
    for name, value in list(row.items()):
        most = row.get(name.replace("_mean_", "_p99_"), math.inf) * _MEAN_OVER_P99 if "_mean_" in name else math.inf
        if value < 0 or (name in LATENCIES and not 0 < value < min(1e9, most if most > 0 else math.inf)):
            del row[name]
            yield name


class _Shape:
    """One row, as a load on one replica."""

    def __init__(self, row: _Row, pattern: str, replicas: int) -> None:
        self._row, self.assumed = row, list[str]()
        self._means = [self._mean(side) for side in ("input", "output")]
        figures: Figures = {key: row[name] for name, key in LATENCIES.items() if name in row}
        ttft, tpot, e2e = (figures.get(f"{metric}.mean") or figures.get(f"{metric}.p50") for metric in METRICS)
        if e2e and max(ttft or 0, tpot or 0) > 1.5 * e2e:
            raise InputError("its E2E is less than its TTFT or TPOT; all three must be in milliseconds")
        if (tpot or (e2e or math.inf) / self._means[1]) < _QUICKEST_TOKEN_MS:
            raise InputError(f"a token takes under {_QUICKEST_TOKEN_MS} ms here; times must be in milliseconds")
        self._life_ms = e2e or (
            ttft + (tpot or 0) * (self._means[1] - 1) if ttft and (tpot or self._means[1] < 2) else 0
        )
        if not self._life_ms:
            raise InputError("the row needs the mean or median of both TTFT and TPOT, or of E2E, in milliseconds")
        if not all(f"{side}_max" in row or f"{side}_std" in row for side in ("input", "output")):
            self.assumed.append("The table gives only mean lengths; inputs are taken to vary by 10%, outputs by 30%.")
            figures = {key: value for key, value in figures.items() if key.endswith((".mean", ".p50"))}
        self._figures, self._clients = figures, self._concurrency(pattern)
        self._rate = None if self._clients else (row.get("offered_rps") or row["achieved_rps"]) / replicas
        self._share = 1 / replicas
        if self._clients:
            self._share = max(1, round(self._clients / replicas)) / self._clients
            self._clients = round(self._clients * self._share)
        elif not pattern:
            self.assumed.append("Rows with a rate and no arrival column are taken as Poisson.")
        self._arrival = ArrivalPattern() if self._clients or not pattern else ArrivalPattern.parse(pattern)
        self._per_ms = self._clients / self._life_ms if self._clients else (self._rate or 0) / 1000
        if self._per_ms * self._life_ms > _MOST_IN_FLIGHT:
            raise InputError(f"it has over {_MOST_IN_FLIGHT:,} requests in flight; check its units, or give --replicas")

    def level(self, name: str, source: str, most: int) -> Level:
        """A long, steady stage is shortened. One that is only a few requests long is kept as it was, ends and all."""
        row, life_ms = self._row, self._life_ms
        completed = round(row.get("completed", _USUAL_REQUESTS) * self._share)
        short_ms = max(most / self._per_ms, _LIFETIMES * life_ms)
        cuts_off = row.get("incomplete", 0) > 0 and row.get("duration_s", 0) * 1000 > life_ms
        whole_ms = (
            row["duration_s"] * 1000 if cuts_off else completed / self._per_ms if "completed" in row else math.inf
        )
        whole = whole_ms <= 1.5 * short_ms
        count = math.ceil(self._per_ms * (whole_ms if whole else short_ms)) + (self._clients or 0) * cuts_off + 1
        draws = np.random.default_rng(1)
        inputs, outputs = (
            self._lengths(side, mean, count, draws) for side, mean in zip(("input", "output"), self._means, strict=True)
        )
        level = Level(name=name, source=source, inputs=inputs, outputs=outputs, requests=completed, rate=self._rate)
        level.measured, level.concurrency = dict(self._figures), self._clients
        if "cached_mean" in row:
            level.cached = np.round(inputs * row["cached_mean"] / inputs.mean())
        if self._rate:
            gaps = np.ones(count)
            if cv := self._arrival.cv:
                gaps = special.gammaincinv(cv**-2, _evenly(count, draws))
            level.sends_ms = (np.cumsum(gaps) - gaps[0]) / gaps.mean() / self._per_ms
        if not whole:
            in_flight = math.ceil(self._per_ms * life_ms)
            level.counted, level.most_requests = (round(2.5 * in_flight), count - in_flight), count
            level.rate = self._rate and min(self._rate, 1.1 * (row.get("achieved_rps") or math.inf) * self._share)
            return level
        level.cutoff_ms, level.most_requests = (whole_ms, 3 * count) if cuts_off else (math.inf, count)
        if row.get("achieved_rps"):
            level.measured["rate"] = row["achieved_rps"] * self._share
        return level

    def _mean(self, side: str) -> float:
        row = self._row
        low, high = row.get(f"{side}_min", math.nan), row.get(f"{side}_max", math.nan)
        mean = row.get(f"{side}_mean", (low + high) / 2)
        if not 0 <= mean <= _LONGEST or high > _LONGEST or low > high:
            raise InputError(f"expected {side}_mean from 0 to {_LONGEST:,}, and {side}_min no more than {side}_max")
        return max(1.0, mean)

    def _concurrency(self, pattern: str) -> int | None:
        """A client that could not send at its rate was a closed loop too."""
        row, offered = self._row, self._row.get("offered_rps")
        by_little = row.get("achieved_rps", 0) * self._life_ms / 1000
        limit = row.get("most_in_flight")
        if offered and limit and offered * self._life_ms / 1000 >= _FULL * limit:
            return max(1, round(min(limit, by_little or limit)))
        if offered and pattern != "closed":
            return max(1, round(by_little)) if by_little and row.get("sent_rps", offered) < 0.95 * offered else None
        if pattern not in ("", "closed") and row.get("achieved_rps"):
            return None
        clients = row.get("client_max_concurrency") or max(
            row.get("incomplete", 0), row.get("concurrency_mean", by_little)
        )
        if not clients:
            raise InputError("the row has no load; give it offered_rps or concurrency")
        return max(1, round(clients))

    def _lengths(self, side: str, mean: float, count: int, draws: np.random.Generator) -> Floats:
        row, shares = self._row, _evenly(count, draws)
        low, high = row.get(f"{side}_min", 0.0), row.get(f"{side}_max")
        if (deviation := row.get(f"{side}_std")) is not None:
            sigma = math.sqrt(math.log1p((deviation / mean) ** 2))
            values = np.clip(mean * np.exp(sigma * special.ndtri(shares) - sigma**2 / 2), low, high or _LONGEST)
        elif high is None:
            values = mean * (1 + _USUAL_SPREAD[side] * (2 * shares - 1))
        else:
            # A stage that is cut off leaves out its longest replies, so their mean is below the range's middle.
            centred = side == "output" and row.get("incomplete") and abs(2 * mean / (low + high or 1) - 1) < 0.1
            reach = min((high - low) / 2, mean - 1)
            values = ((low + high) / 2 if centred else mean) + reach * (2 * shares - 1)
        return np.asarray(np.maximum(1, np.round(values)))


def _evenly(count: int, draws: np.random.Generator) -> Floats:
    """Shares from 0 to 1 in a random order, spread evenly so that a short simulation has the right mean."""
    return (draws.permutation(count) + 0.5) / count
