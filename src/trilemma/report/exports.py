"""Results as CSV. What is unknown is blank, and no text can run as a spreadsheet's formula."""

import csv
import io
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from trilemma.judge.comparison import Comparison
from trilemma.judge.history import History
from trilemma.judge.parts import Part
from trilemma.judge.statistics import Spread
from trilemma.judge.summary import Summary
from trilemma.judge.targets import LATENCIES
from trilemma.plan.frontier import Candidate, Frontier
from trilemma.plan.size_result import Size
from trilemma.plan.sweep_result import SweepSummary
from trilemma.records.record import Failure, Outcome, Phase
from trilemma.report.names import when
from trilemma.text import printable

Row = dict[str, Any]
_BATCH = 10_000
_FIGURES = ("mean", "p50", "p90", "p95", "p99", "p999", "max", "tm50", "tm90", "tm99")
_OF_A_REQUEST = (
    *("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens", "tokens_estimated", "turn", "step"),
    *("send_lag_ms", "held_ms", "retries", "case", "score"),
)


def as_csv(rows: Sequence[Row]) -> Iterator[bytes]:
    names = list(dict.fromkeys(name for row in rows for name in row))
    return _lines(names, [[[row.get(name) for name in names] for row in rows]])


def summary_rows(summary: Summary) -> list[Row]:
    """The run's row has the columns that `trilemma fit` reads."""
    rows = [_of_a_run("run", summary.run or "", summary)]
    rows += [_of_a_run("segment", name, own) for name, own in summary.segments.items()]
    return rows + [
        {"scope": "tenant", "name": name, "verdict": own.verdict, "completed": own.ok, "errored": own.failed}
        | {"input_mean": own.input_tokens, "output_mean": own.output_tokens}
        | _latencies(own.latency_ms)
        | _costs(own.bill_usd)
        for name, own in summary.tenants.items()
    ]


def sweep_rows(sweep: SweepSummary) -> list[Row]:
    return [
        {
            "name": own.run,
            "kind": own.kind,
            "verdict": own.verdict,
            "offered_rps": own.rate,
            "concurrency": own.concurrency,
        }
        | {"achieved_rps": own.throughput_rps, "duration_s": own.window_s, "completed": own.ok, "errored": own.failed}
        | {"output_tokens_per_s": own.output_tokens_per_s, "usd_per_request": own.usd_each}
        | _latencies(own.latency_ms or {})
        for own in sweep.stages
    ]


def size_rows(size: Size) -> list[Row]:
    groups = {
        "replicas": size.replicas,
        "quota": size.quota,
        "units": size.units,
        "load": size.load,
        "usd": size.cost_usd,
    }
    figures = {
        f"{name}_{key}": value
        for name, own in groups.items()
        if own
        for key, value in msgspec.structs.asdict(own).items()
    }
    return [{"verdict": size.verdict} | figures]


def frontier_rows(found: Frontier) -> list[Row]:
    def row(own: Candidate) -> Row:
        listed = {"assumed": " | ".join(own.assumed), "misses": " ".join(miss.target for miss in own.misses)}
        figures = {name: value for name, value in msgspec.structs.asdict(own).items() if name != "choices"}
        choices = {key: " | ".join(value) if isinstance(value, list) else value for key, value in own.choices.items()}
        return figures | listed | {"recommended": own is found.recommended} | choices

    return list(map(row, found.candidates))


def comparison_rows(comparison: Comparison) -> list[Row]:
    return [
        {"figure": name, "first_run": comparison.sides[0].name, "second_run": own.name} | msgspec.structs.asdict(change)
        for own in comparison.comparisons
        for name, change in own.changes.items()
    ]


def history_rows(history: History) -> list[Row]:
    return [
        {"name": own.name, "label": own.label, "started": when(own.started_unix), "workload": series.workload}
        | {"verdict": own.verdict, "completed": own.ok, "errored": own.failed, "left_out": own.left_out}
        | {"changed": " ".join(shift.figure for shift in series.changes if shift.position == position)}
        | own.figures
        for series in history.series
        for position, own in enumerate(series.runs)
    ]


def requests_csv(run: Part) -> Iterator[bytes]:
    """In the order of their starts."""
    sample, table = run.calls, run.calls.table
    named: dict[str, Sequence[str | None]] = {"phase": list(Phase), "error": [None, *Failure]}
    named |= {
        "segment": table.segments or [None],
        "tenant": table.tenants or [None],
        "error_message": table.texts or [None],
    } | ({"route": table.routes} if sample.manifest.gateway else {})
    named |= {"outcome": [None, *Outcome]} if "outcome" in table.columns else {}
    numbers = {name: table[name] for name in ("index", "start_s")}
    numbers |= {"longest_gap_ms" if m == "itl" else f"{m}_ms": sample.per_request(m) for m in LATENCIES}
    numbers |= {"cost_usd": sample.per_request("cost")} | {n: table[n] for n in _OF_A_REQUEST if n in table.columns}
    if sample.manifest.gateway:
        numbers["client_fault"] = table["client_fault"]
    if sample.manifest.source == "imported":
        numbers = {
            name: values for name, values in numbers.items() if name not in ("send_lag_ms", "held_ms", "retries")
        }

    def batch(rows: slice) -> Iterable[Sequence[Any]]:
        count = len(table["index"][rows])
        codes = {n: np.nan_to_num(table[n][rows]) if n in table.columns else np.zeros(count) for n in named}
        texts = [[named[name][int(code)] for code in codes[name].tolist()] for name in named]
        return zip(*(values[rows].tolist() for values in numbers.values()), *texts, strict=True)

    return _lines([*numbers, *named], (batch(slice(at, at + _BATCH)) for at in range(0, len(table), _BATCH)))


def _of_a_run(scope: str, name: str, summary: Summary) -> Row:
    settings, rates, whole = summary.settings, summary.throughput, scope == "run"
    return (
        {
            "scope": scope,
            "name": name,
            "source": summary.source,
            "model": settings.get("model"),
            "verdict": summary.verdict,
        }
        | {"arrival": (settings.get("arrival") or "closed" * bool(settings.get("concurrency"))) if whole else None}
        | {
            "offered_rps": settings.get("rate") if whole else None,
            "concurrency": settings.get("concurrency") if whole else None,
        }
        | {
            "achieved_rps": rates.requests.per_s,
            "output_tokens_per_s": rates.output_tokens.per_s,
            "duration_s": rates.window_s,
        }
        | {"completed": summary.requests.ok, "errored": summary.requests.failed}
        | {f"{side}_mean": summary.tokens.per_request[side] for side in ("input", "output")}
        | _latencies(summary.latency_ms)
        | _costs(summary.cost_usd)
        | {"quality": summary.quality and summary.quality.score}
    )


def _latencies(latency_ms: dict[str, Spread]) -> Row:
    return {f"{metric}_{name}_ms": getattr(own, name) for metric, own in latency_ms.items() for name in _FIGURES}


def _costs(cost: msgspec.Struct) -> Row:
    return {f"usd_{name}": value for name, value in msgspec.structs.asdict(cost).items() if name != "prices"}


def _lines(header: Sequence[str], batches: Iterable[Iterable[Sequence[Any]]]) -> Iterator[bytes]:
    for rows in itertools.chain([[header]], batches):
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([_cell(value) for value in row] for row in rows)
        yield text.getvalue().encode()


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.12g}" if math.isfinite(value) else ""
    if not isinstance(value, str):
        return str(value).lower() if isinstance(value, bool) else value
    # Where lists are split at semicolons, a formula could start in the middle of a text.
    return ";".join(
        "'" * own.lstrip(' "').startswith(("=", "+", "-", "@")) + own for own in printable(value).split(";")
    )
