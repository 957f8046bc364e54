"""What a run would send and cost, for the terminal."""

from rich.text import Text

from trilemma.report.columns import Piece, columns
from trilemma.report.forecast import Forecast, Outlay
from trilemma.text import printable
from trilemma.units import format_ms, format_number, format_usd


def dry_run(plan: Forecast) -> list[Piece]:
    rows: list[list[Text | str]] = [[Text(name, "bold") for name in ("", "Requests", "Price")]]
    if plan.most:
        rows.append(["At most", *_cells(plan.most)])
    else:
        rows += [["Warm-up", *_cells(plan.warmup)], ["Measured", *_cells(plan.measured)]]
    if plan.for_verdict:
        rows.append(["Fewest for a verdict", *_cells(plan.for_verdict)])
        rows += [[f"  {printable(need.target)}", *_cells(need)] for need in plan.targets]
    notes = ["No price is known: give --price-input and --price-output, or --model for a provider's list price."]
    if plan.per_request_usd is not None:
        notes = [
            f"A request costs about {format_usd(plan.per_request_usd)} at {plan.prices}.",
            "That is an estimate: the asked lengths, every reply at its limit, nothing cached.",
        ]
    if None in (plan.warmup.requests, plan.measured.requests):
        notes.append("In a closed loop the server's speed sets how many requests fit in a time; --max-spend bounds it.")
    if plan.budget_s:
        budget = format_ms(plan.budget_s * 1000)
        notes.append(f"The run sizes itself: it stops when every target is decided, or after {budget} (--budget).")
    elif plan.window_s and plan.measured.requests:
        rate = format_number(plan.measured.requests / plan.window_s)
        notes.append(f"The window lasts {format_number(plan.window_s)} s, at {rate} requests a second on average.")
    if plan.calls_per_request > 1:
        notes.append(f"A request here is a whole task, of {format_number(plan.calls_per_request, 2)} calls on average.")
    if plan.for_verdict:
        notes.append("A result near its limit, or a busy server, needs more than the fewest.")
    return [Text("DRY RUN: nothing was sent", "bold"), Text(), *columns(rows, right_from=1), Text(), *map(Text, notes)]


def _cells(outlay: Outlay) -> tuple[str, str]:
    return (
        "unknown" if outlay.requests is None else f"{outlay.requests:,}",
        "unknown" if outlay.usd is None else format_usd(outlay.usd),
    )
