"""A simulated deployment as tables: its own figures, its parts, its losses, what-ifs and a drill."""

import math
from collections.abc import Iterator, Mapping, Sequence

from rich.text import Text

from trilemma.judge.operation import Failover, Operation, Usage
from trilemma.judge.operation_targets import limit_in_words
from trilemma.plan.prediction import Drilled, Effect, Prediction
from trilemma.report.columns import Cell, Piece, aside, labelled, listed, table
from trilemma.report.money import usd
from trilemma.report.traffic_tables import STYLES
from trilemma.text import printable
from trilemma.units import format_ms, format_number, format_share

_DRILLED = {"lag_s": "Autoscale lag", "degraded_s": "Degraded in a burst", "missed_s": "Time off target"}
_LATENCIES = {"ttft.p50": "TTFT p50", "ttft.p95": "TTFT p95", "tpot.p50": "TPOT p50", "e2e.p95": "Total p95"}


def seconds(value: float | None) -> str:
    return "" if value is None else format_ms(value * 1000) if value else "0 s"


def deployment_blocks(prediction: Prediction) -> Iterator[list[Piece]]:
    if found := prediction.deployment:
        yield labelled(operation_facts(found, prediction.requests.sent or 0))
        yield components_table(found.components)
        yield failovers_table(found.failovers)
    yield techniques_list(prediction.techniques)
    yield what_if_table(prediction.what_if)


def operation_facts(found: Operation, sent: int) -> Iterator[tuple[str, str]]:
    def share(count: int) -> str:
        return f"{count:,} of {sent:,} requests ({format_share(count / (sent or 1), 2)})" if count else "none"

    yield "Limited by", limit_in_words(found)
    if found.lag_s is not None:
        worst = max(found.components.values(), key=lambda own: own.lag_s or 0.0)
        yield "Autoscale lag", f"{seconds(found.lag_s)} at worst, of which {seconds(worst.lag_starting_s)} is start-up"
    if found.missed_s is not None:
        span = f"between {found.missed[0][0]:,.0f} and {found.missed[-1][1]:,.0f} s" if found.missed else ""
        yield "Off target", f"{seconds(found.missed_s)}, {span}" if span else "never"
    steps = ", ".join(f"{count:,} {name}" for name, count in found.reliefs.items() if count)
    yield "Shed", share(found.shed)
    yield from [("Degraded", share(found.degraded) + f": {steps}" * bool(steps))] * bool(found.reliefs)
    if found.month_usd is not None:
        yield (
            "A month",
            usd(found.month_usd) + f", of which {usd(found.idle_month_usd)} is idle" * bool(found.idle_month_usd),
        )


def components_table(components: Mapping[str, Usage]) -> list[Piece]:
    def replicas(own: Usage) -> str:
        if own.most is None or own.fewest == own.most:
            return "" if own.most is None else f"{own.most:,}"
        return f"{own.fewest:,} to {own.most:,}"

    rows = [
        [
            printable(name),
            own.kind,
            "" if own.served is None else f"{own.served:,}",
            replicas(own),
            format_number(own.mean) if own.mean is not None and own.mean != own.most else "",
            "no room" if math.isinf(own.peak_use) else format_share(own.peak_use, 2),
            seconds(own.lag_s),
            *(f"{count:,}" * bool(count) for count in (own.refused, own.cold_starts)),
            usd(own.month_usd),
            usd(own.idle_month_usd),
        ]
        for name, own in components.items()
    ]
    names = ["Part", "Kind", "Served", "Ready", "Paid for", "Peak use", "Lag", "429s", "Cold starts", "A month", "Idle"]
    return table(names, rows)


def failovers_table(failovers: Sequence[Failover]) -> list[Piece]:
    rows = [
        [
            printable(own.outage),
            f"{own.lost:,}",
            f"{own.retried:,}",
            seconds(own.recovery_s) or "not seen",
            seconds(own.restored_s) or "never",
        ]
        for own in failovers
    ]
    return table(["Outage", "Failed through it", "Retried", "On target after", "Replicas back after"], rows)


def techniques_list(effects: Sequence[Effect]) -> list[Piece]:
    return listed("In use", [_basis(own) for own in effects])


def what_if_table(effects: Sequence[Effect]) -> list[Piece]:
    rows: list[list[Cell]] = [
        [
            printable(own.name),
            own.basis or "",
            Text(own.verdict, STYLES[own.verdict]) if own.verdict else "",
            *("" if (ms := own.latency_ms[name]) is None else format_ms(ms) for name in _LATENCIES),
            seconds(own.missed_s),
            *("" if value is None else format_number(value) for value in (own.replica_rate, own.replicas)),
            "" if own.needed is None else f"{own.needed:,}",
            usd(own.month_usd),
        ]
        for own in effects
    ]
    names = ["What if", "Effect", "Verdict", *_LATENCIES.values(), "Off target", "A replica/s", "Replicas"]
    names += ["Needed", "A month"]
    return [*table(names, rows), *(aside(_basis(own)) for own in effects if own.basis)]


def drill_table(figures: Mapping[str, Drilled]) -> list[Piece]:
    rows = [
        [_DRILLED[name], seconds(own.predicted) or "none", seconds(own.measured) or "none", _signed(own.error)]
        for name, own in figures.items()
    ]
    said = "The drill ran in real time on loopback, with simulated replicas. No real cluster was measured."
    return [*table(["Drill", "Predicted", "Measured", "Error"], rows), aside(said)]


def _basis(effect: Effect) -> str:
    return f"{effect.name}: {effect.basis}. {effect.because}"


def _signed(error: float | None) -> str:
    return "" if error is None else f"{error:+z.1%}"
