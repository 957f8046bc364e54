"""A file of several runs. They are of different loads, so their latencies are never blended."""

from collections.abc import Sequence

import msgspec

from trilemma.judge.bill import Cost
from trilemma.judge.judgement import Verdict, exit_code_of
from trilemma.judge.statistics import Spread
from trilemma.judge.summary import Summary
from trilemma.records.manifest import Notice


class Several(msgspec.Struct, kw_only=True):
    """Counts are totals. The verdict is the worst of the runs'."""

    verdict: Verdict | None
    exit_code: int
    source: str = "imported"
    run: str
    requests: dict[str, int | None]
    latency_ms: dict[str, Spread]
    tokens: dict[str, int | None]
    cost_usd: Cost
    runs: list[Summary]
    warnings: list[Notice]


def several_of(name: str, runs: Sequence[Summary]) -> Several:
    def total(group: str, key: str) -> float | None:
        values = [getattr(getattr(run, group), key) for run in runs]
        return None if None in values else sum(values)

    def counts(group: str, *keys: str) -> dict[str, int | None]:
        return {key: None if (found := total(group, key)) is None else int(found) for key in keys}

    verdict = min((run.verdict for run in runs if run.verdict), key=list(Verdict).index, default=None)
    places: dict[tuple[str, str], list[str]] = {}
    for number, run in enumerate(runs, 1):
        for own in run.warnings:
            places.setdefault((own.code, own.message), []).append(str(number))
    warnings = [
        Notice("several_runs", f"The file holds {len(runs)} runs, which are not blended; '{name}#1' is the first.")
    ]
    warnings += [
        Notice(code, f"Run {', '.join(numbers)}: " * (len(numbers) < len(runs)) + message)
        for (code, message), numbers in places.items()
    ]
    return Several(
        verdict=verdict,
        exit_code=exit_code_of(verdict) if any(run.requests.ok for run in runs) else 4,
        run=name,
        requests=counts("requests", "sent", "ok", "failed"),
        latency_ms={metric: Spread() for metric in runs[0].latency_ms},
        tokens=counts("tokens", "input", "output", "cached", "reasoning"),
        cost_usd=Cost(total=total("cost_usd", "total"), spent=total("cost_usd", "spent")),
        runs=list(runs),
        warnings=warnings,
    )
