"""Sets a run against its provider's billing CSV."""

import math
from pathlib import Path

import msgspec
import numpy as np

from trilemma.errors import InputError, suggestion
from trilemma.jobs.opened import Opened
from trilemma.judge.summary import Summary
from trilemma.prices.invoice import ROLES, Choices, Usage, reconcile
from trilemma.records.manifest import Notice

_TOKENS = {"input": "input", "output": "output", "cached": "cached", "written": "cache_write"}


def add_billing(opened: Opened[object], path: Path, choices: Choices) -> None:
    """Against every request that was sent, since a provider bills warm-up too."""
    summary, part = opened.result, opened.part
    if not isinstance(summary, Summary) or part is None:
        raise InputError("--billing-csv needs one run, with a record of each request")
    if role := next((role for role in choices.columns if role not in ROLES), None):
        raise InputError(f"--billing-columns: {role[:60]!r} is unknown; {suggestion(role, ROLES)}")
    samples, manifest = [own for own in (part.calls, part.cold) if own], part.calls.manifest
    costs = [own.spending.tokens for own in samples]
    counted = Usage(
        usd=None if costs[0] is None else round(sum(float(own.sum()) for own in costs if own is not None), 9),
        requests=sum(int(own.table.billed("requests").sum()) for own in samples),
        **{
            ours: sum(float(np.nansum(own.table.billed(f"{kind}_tokens"))) for own in samples)
            for ours, kind in _TOKENS.items()
        },
    )
    began = manifest.started_unix
    lasted = max(float(np.nanmax(own.end_s, initial=0.0)) for own in samples) or manifest.window.duration_s or 0.0
    entries = list((part.calls.spending.prices or {}).values())

    def price(billed: Usage) -> float | None:
        """Only if totals can be priced at all: this run's, broken out as far as the bill's, must give its own cost."""
        alike = {kind: None for kind in _TOKENS if getattr(billed, kind) is None}
        own = of_totals(msgspec.structs.replace(counted, **alike))
        return of_totals(billed) if own and math.isclose(own, counted.usd or 0, rel_tol=0.005) else None

    def of_totals(billed: Usage) -> float | None:
        """As requests of this run's mean length, so that a sum does not reach a higher tier."""
        if (
            not entries
            or any(other.entry != entries[0].entry for other in entries)
            or not billed.input
            or not counted.input
        ):
            return None
        count = billed.requests or billed.input / counted.input * (counted.requests or 1)
        totals = (billed.input, billed.output, billed.cached, billed.written, 0, billed.written_1h)
        return count * float(entries[0].cost(began, *((own or 0) / count for own in totals)))

    models = {own.settings.get("model") for own in (summary, *summary.segments.values())}
    span = (began, began + lasted) if began else None
    summary.billing_csv = found = reconcile(path, choices, span, sorted(filter(None, models)), counted, price)
    if found.finding not in ("agrees", "tokens_agree"):
        summary.warnings.append(Notice("bill_differs", f"{path}: {found.message}"))
