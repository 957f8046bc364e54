"""The tables of an assistant's traffic: how it was answered, its stages, and what each technique saved or added."""

from collections.abc import Callable

from trilemma.judge.assistance import Assistance, Effect
from trilemma.report.columns import Piece, aside, labelled, table
from trilemma.text import printable
from trilemma.units import format_ms, format_share, format_usd

_WORDS = {
    "answered": "by the model",
    "small": "by the small model",
    "large": "by the large model",
    "escalated": "escalated",
    "sensitive": "sensitive",
    "cached": "cached",
    "similar": "cached by meaning",
    "shared": "shared in flight",
    "blocked": "blocked",
    "unanswered": "unanswered",
}
_NOTE = (
    "Means over all of the assistant's successes. What was added is measured. What was saved is an estimate, for the "
    "whole answer: what the cached one took, the large model's pace and prices, or the passages before reranking."
)


def outcome_facts(own: Assistance) -> list[Piece]:
    shares = [f"{format_share(count / own.requests, 2)} {_WORDS[name]}" for name, count in own.outcomes.items()]
    degraded = f"; {format_share(own.degraded / own.requests, 2)} degraded" * bool(own.degraded)
    return labelled([("Answers", f"{own.requests:,}: {', '.join(shares)}{degraded}")])


def stages_table(own: Assistance) -> list[Piece]:
    rows = [
        [
            printable(name),
            f"{stage.time_ms.count:,}",
            *(format_ms(ms or 0.0) for ms in (stage.start_ms, stage.time_ms.p50, stage.time_ms.p95)),
        ]
        for name, stage in own.stages.items()
    ]
    return table(("Assistant's stage", "Requests", "Starts at", "Takes, p50", "p95"), rows)


def effects_table(own: Assistance) -> list[Piece]:
    names = ("For each request", "Used in", "Time added", "Time saved", "Cost added", "Cost saved")
    rows = [[name.capitalize(), *_cells(effect)] for name, effect in own.effects.items()]
    return [*table(names, rows), aside(_NOTE)] if rows else []


def _cells(effect: Effect) -> list[str]:
    times = (signed(ms, format_ms) for ms in (effect.added_ms, effect.saved_ms))
    money = (signed(usd, format_usd) for usd in (effect.added_usd, effect.saved_usd))
    return [format_share(effect.changed / effect.requests, 2), *times, *money]


def signed(amount: float | None, show: Callable[[float], str]) -> str:
    return "unknown" if amount is None else "-" * (amount < 0) + show(abs(amount))
