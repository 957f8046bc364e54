"""Tables of cost: by unit, the month's bill, the other way of paying, tenants, and a provider's own bill."""

from collections.abc import Iterator

from trilemma.judge.bill import Cost, MonthlyBill
from trilemma.judge.summary import Summary
from trilemma.prices.invoice import Reconciliation
from trilemma.report.columns import Piece, aside, labelled, table
from trilemma.text import printable
from trilemma.units import counted, format_count, format_number, format_share, format_usd

WAYS = {"tokens": "By the token", "replicas": "On your replicas"}
_MOST_TENANTS = 50


def usd(value: float | None) -> str:
    return "" if value is None else format_usd(value)


def cost_facts(summary: Summary) -> Iterator[tuple[str, str]]:
    cost, bill = summary.cost_usd, summary.bill
    if cost.total is None or not (cost.spent or summary.requests.ok):
        if summary.requests.ok:
            fix = "give --price-input and --price-output, or --price-replica-hour"
            fix += "; fixed costs also need --monthly-requests, since the file has no rate" * (
                summary.throughput.requests.per_s is None
            )
            yield "Cost", f"unknown: {fix if summary.tokens.input is not None else 'no tokens were counted'}"
        return
    whole = {"a request": cost.per_request, "in the window": cost.total, "spent in all": cost.spent}
    judged = any(own.unit == "ms" for own in summary.targets) or summary.quality
    good = cost.per_good_request if judged and cost.per_good_request != cost.per_request else None
    units = {
        "a task": cost.per_task,
        "a request that met its target": good,
        "a million tokens": cost.per_million_tokens,
    }
    units["a million output tokens"] = cost.per_million_output_tokens
    for name, amounts in (("Cost", whole), ("", units)):
        if known := [f"{usd(value)} {what}" for what, value in amounts.items() if value is not None]:
            yield name, ", ".join(known)
    if bill:
        yield "", _month(bill, " a month") + ", counting those that fail" * bool(summary.requests.failed)
    yield "", f"at {cost.prices}"


def units_table(summary: Summary) -> list[Piece]:
    cost, bill = summary.cost_usd, summary.bill
    if cost.total is None:
        return labelled(cost_facts(summary))
    amounts = {
        "A request": cost.per_request,
        "A task": cost.per_task,
        "A request that met its target": cost.per_good_request if summary.targets else None,
        "A million tokens": cost.per_million_tokens,
        "A million output tokens": cost.per_million_output_tokens,
        "This run, with its warm-up": cost.spent,
    }
    month = [("A month", _month(bill))] if bill else []
    known = [(name, usd(value)) for name, value in amounts.items() if value is not None]
    return labelled([*month, *known, ("Priced at", cost.prices or "")])


def _month(bill: MonthlyBill, words: str = "") -> str:
    replicas = f" on {counted(bill.replicas, 'replica')}" if bill.replicas else ""
    used = "" if bill.capacity_used is None else f", at {format_share(bill.capacity_used, 2)} of capacity"
    return f"{usd(bill.month)}{words} for {format_count(bill.monthly_requests)} requests{replicas}{used}"


def has_details(bill: MonthlyBill) -> bool:
    """Whether the user gave more than token prices, and so wants the bill in a terminal too."""
    return bill.volume == "stated" or bill.alternative is not None or any(line.fixed for line in bill.lines)


def bill_table(bill: MonthlyBill) -> list[Piece]:
    rows = [
        [
            printable(line.name).capitalize(),
            usd(line.month),
            usd(line.month / bill.monthly_requests),
            f"{line.share:.1%}",
        ]
        for line in bill.lines
    ]
    total = ["Total", usd(bill.month), usd(bill.month / bill.monthly_requests), ""]
    return table(["The bill", "A month", "A request sent", "Share"], [*rows, total])


def what_if_table(bill: MonthlyBill) -> list[Piece]:
    if not bill.what_if:
        return []
    other = bill.alternative
    rows = [["As it is", usd(bill.month), "", usd(other.month if other else None)]] + [
        [
            own.change.capitalize(),
            usd(own.month),
            f"{own.month / (bill.month or 1) - 1:+.0%}",
            usd(own.alternative_month),
        ]
        for own in bill.what_if
    ]
    return table(["A month, if", WAYS[bill.pay_for], "Change", WAYS[other.pay_for] if other else ""], rows)


def break_even(bill: MonthlyBill) -> str | None:
    if (found := bill.break_even) is None:
        return None
    if found.monthly_requests is None:
        return "Hosting never beats these token prices: even a full replica costs more than its tokens would."
    at = (
        f"{format_count(found.monthly_requests)} requests a month ({format_number(found.requests_per_s or 0)} a second)"
    )
    text = f"Hosting beats the API from {at}, on {counted(found.replicas or 1, 'replica')}"
    text += "" if found.shown else ", if that many can be carried, which nothing here shows"
    if found.always_from and found.always_from > found.monthly_requests:
        return f"{text}. Further replicas tip it back at times, until {format_count(found.always_from)}."
    return f"{text}."


def shares_table(summary: Summary) -> list[Piece]:
    parts: list[tuple[str, int, Cost]] = [
        (name, own.requests.ok, own.cost_usd) for name, own in summary.segments.items()
    ]
    tenants = sorted(summary.tenants.items(), key=lambda own: -(own[1].bill_usd.total or 0))
    parts += [(f"@{name}", own.ok, own.bill_usd) for name, own in tenants[:_MOST_TENANTS]]
    rows = [
        [
            printable(name),
            f"{ok:,}",
            *map(usd, (c.per_request, c.per_task, c.per_good_request, c.per_million_tokens, c.month)),
        ]
        for name, ok, c in parts
        if c.total is not None
    ]
    names = [
        "Segment or @tenant" if tenants else "Segment",
        "Ok",
        "A request",
        "A task",
        "A good one",
        "1M tokens",
        "A month",
    ]
    more = [aside(f"The {_MOST_TENANTS} dearest of {len(tenants):,} tenants.")] * (len(tenants) > _MOST_TENANTS)
    return table(names, rows) + more


def billing_table(found: Reconciliation) -> list[Piece]:
    counts = {"Requests": "requests", "Input tokens": "input", "Cached": "cached", "Output tokens": "output"}
    rows = [
        [name, *("" if (n := getattr(side, key)) is None else f"{n:,.0f}" for side in (found.billed, found.counted))]
        for name, key in counts.items()
        if getattr(found.billed, key) is not None
    ]
    rows.append(["Cost", usd(found.billed.usd), usd(found.counted.usd)])
    where = f"{found.file}: {counted(found.rows, 'row')}" + f", {found.period}" * bool(found.period)
    facts = [("Finding", found.message), ("File", where), *(("", note) for note in found.notes)]
    return [*table(["The provider's bill", "Billed", "This run"], rows), *labelled(facts)]


def money_blocks(summary: Summary) -> Iterator[list[Piece]]:
    """For a terminal."""
    if summary.tenants:
        yield shares_table(summary)
    if (bill := summary.bill) and has_details(bill):
        yield bill_table(bill)
        yield [*what_if_table(bill), *map(aside, filter(None, [break_even(bill), *bill.assumed]))]
    if summary.billing_csv:
        yield billing_table(summary.billing_csv)
