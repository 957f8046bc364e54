"""Levels from a summary table, which has a row for each load. docs/twin.md lists the columns."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from scipy import special

from trilemma.errors import InputError
from trilemma.plan.evidence import MOST_FAILED, Evidence
from trilemma.plan.levels import METRICS, STATISTICS, Figures, Level
from trilemma.records.table import Floats
from trilemma.tables.delimited import key_of
from trilemma.tables.files import Limits, TextFile
from trilemma.tables.sheet import Sheet
from trilemma.units import counted
from trilemma.workload.arrivals import Arrival

LIMITS = Limits(file_bytes=50 * 10**6, row_bytes=10**6, rows=100_000)
_LATENCIES = {f"{metric}_{name}_ms": f"{metric}.{name}" for metric in METRICS for name in STATISTICS}
_SIZES = [f"{side}_{part}" for side in ("input", "output") for part in ("mean", "min", "max", "std")]
_LOADS = ("offered_rps", "sent_rps", "achieved_rps", "client_max_concurrency", "concurrency_mean")
_NUMBERS = (*_LATENCIES, *_SIZES, *_LOADS, "duration_s", "completed", "incomplete", "errored", "cached_mean")
_OTHER_NAMES = {"input_tokens": "input_mean", "output_tokens": "output_mean", "concurrency": "client_max_concurrency"}
_OTHER_NAMES |= {"rate": "offered_rps", **{f"{metric}_ms": f"{metric}_mean_ms" for metric in METRICS}}
_KNOWN = {key_of(name): own for name, own in (_OTHER_NAMES | {name: name for name in (*_NUMBERS, "arrival")}).items()}
_SERVER_COLUMNS = ("server", "serverid", "model", "gpu", "engine", "engineversion", "precision", "tpsize")
_USUAL_REQUESTS, _LIFETIMES, _MOST_IN_FLIGHT, _LONGEST = 200, 6.0, 20_000, 10**7
_USUAL_SPREAD = {"input": 0.1, "output": 0.3}  # equal outputs would end together, and send a closed loop in waves
_QUICKEST_TOKEN_MS, _MEAN_OVER_P99 = 0.1, 100
_Row = dict[str, float]


def read_levels(path: Path, replicas: int, only: Mapping[str, str], decimal: str | None, most: int) -> Evidence:
    """`most` requests in all are what a simulation of the levels should take."""
    file = TextFile(path, LIMITS)
    sheet = Sheet(file, _KNOWN, only, "--only")
    columns = _columns(sheet)
    numbers = {name: sheet.numbers(columns[name], decimal) for name in _NUMBERS if name in columns}
    _check_columns(file, numbers)
    patterns = sheet.cells(columns["arrival"]) if "arrival" in columns else [""] * len(sheet.lines)
    rows = {
        f"line {line}": (pattern, {name: float(own[at]) for name, own in numbers.items() if not np.isnan(own[at])})
        for at, (line, pattern) in enumerate(zip(sheet.lines, patterns, strict=True))
    }
    evidence = levels_of(path, rows, replicas, most)
    evidence.notes[:0] = file.notes
    evidence.server.model = sheet.cells(columns["model"])[0].strip() if "model" in columns else None
    return evidence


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


def _columns(sheet: Sheet) -> dict[str, str]:
    """The table's own name for each column that it has."""
    found: dict[str, str] = {}
    for position, name in enumerate(sheet.names):
        key, values = key_of(name), sheet.at(position)
        if key in _SERVER_COLUMNS and len(kinds := sorted({value.strip() for value in values})) > 1:
            mixed = f"its rows are of {len(kinds)} servers ({name}: {', '.join(kinds[:4])[:200]})"
            raise sheet.file.error(None, f"{mixed}, and a twin is of one; add --only '{name}={kinds[0][:80]}'")
        if key in _KNOWN and _KNOWN[key] in found and sheet.at(sheet.names.index(found[_KNOWN[key]])) != values:
            raise sheet.file.error(sheet.header_line, f"two columns give {_KNOWN[key]}, and they differ; remove one")
        found.setdefault(_KNOWN.get(key, key), name)
    return found


def _check_columns(file: TextFile, numbers: Mapping[str, Floats]) -> None:
    needs = {
        "input_mean": ("input_mean", "input_max"),
        "output_mean": ("output_mean", "output_max"),
        "offered_rps or concurrency": _LOADS,
        "ttft_mean_ms and tpot_mean_ms, or e2e_mean_ms": list(_LATENCIES),
    }
    if absent := [what for what, names in needs.items() if not any(name in numbers for name in names)]:
        raise file.error(None, f"a table of load levels needs the columns {'; '.join(absent)}")


def _ended(row: _Row) -> float:
    return row.get("errored", 0) + row.get("completed", math.inf)


def _drop_impossible(row: _Row) -> Iterator[str]:
    """Tools do write such values, as when one request's clock was wrong."""
    for name, value in list(row.items()):
        most = row.get(name.replace("_mean_", "_p99_"), math.inf) * _MEAN_OVER_P99 if "_mean_" in name else math.inf
        if value < 0 or (name in _LATENCIES and not 0 < value < min(1e9, most if most > 0 else math.inf)):
            del row[name]
            yield name


class _Shape:
    """One row, as a load on one replica."""

    def __init__(self, row: _Row, pattern: str, replicas: int) -> None:
        self._row, self.assumed = row, list[str]()
        self._means = [self._mean(side) for side in ("input", "output")]
        figures: Figures = {key: row[name] for name, key in _LATENCIES.items() if name in row}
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
        self._arrival = Arrival() if self._clients or not pattern else Arrival.parse(pattern)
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
