"""A provider's billing CSV, set against what a run counted.

A bill covers an account for whole hours or days, so it may hold other traffic. Where it has token counts, a
difference in traffic is told apart from a difference in price.
"""

import itertools
import re
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from trilemma.tables.columns import Floats
from trilemma.tables.delimited import key_of
from trilemma.tables.files import Limits, TextFile
from trilemma.tables.sheet import Sheet
from trilemma.units import format_usd

LIMITS = Limits(file_bytes=200 * 10**6, row_bytes=10**6, rows=10**6)
ROLES = {
    "cost": "amount_value cost_usd BilledCost lineItem/UnblendedCost CostInUsd CostInBillingCurrency PreTaxCost "
    "total_cost cost amount_usd amount spend usd",
    "currency": "amount_currency BillingCurrency BillingCurrencyCode lineItem/CurrencyCode currency",
    "start": "start_time_iso start_time ChargePeriodStart lineItem/UsageStartDate usage_start_time usage_start_date "
    "usage_date_utc usage_date timestamp created_at date day",
    "end": "end_time_iso end_time ChargePeriodEnd lineItem/UsageEndDate usage_end_time",
    "model": "model model_version model_id model_name line_item",
    "requests": "num_model_requests n_requests requests",
    "input": "input_tokens prompt_tokens n_context_tokens_total",
    "uncached": "usage_input_tokens_no_cache uncached_input_tokens",
    "cached": "input_cached_tokens usage_input_tokens_cache_read cache_read_input_tokens cached_tokens",
    "written": "usage_input_tokens_cache_write_5m cache_creation_input_tokens cache_write_tokens",
    "written_1h": "usage_input_tokens_cache_write_1h",
    "output": "output_tokens usage_output_tokens completion_tokens n_generated_tokens_total",
}
_COUNTS = ("requests", "input", "uncached", "cached", "written", "written_1h", "output")
_TOLERANCE, _CLOCK_SLACK_S, _DAY_S = 0.01, 5.0, 86_400


class Usage(msgspec.Struct, kw_only=True):
    """Input includes cached and written tokens, and `written` those for an hour."""

    usd: float | None = None
    requests: float | None = None
    input: float | None = None
    output: float | None = None
    cached: float | None = None
    written: float | None = None
    written_1h: float | None = None


class Reconciliation(msgspec.Struct, kw_only=True):
    file: str
    rows: int
    period: str | None
    billed: Usage
    counted: Usage
    difference_usd: float | None = None
    billed_at_our_prices_usd: float | None = None
    finding: str = "unknown"
    message: str = ""
    notes: list[str] = []


class Choices(NamedTuple):
    columns: Mapping[str, str]
    only: Mapping[str, str]
    decimal: str | None = None
    date_order: str | None = None


def reconcile(
    path: Path,
    choices: Choices,
    span_unix: tuple[float, float] | None,
    models: Collection[str],
    counted: Usage,
    price: Callable[[Usage], float | None],
) -> Reconciliation:
    """`price` gives what the bill's tokens would cost at the run's prices."""
    file = TextFile(path, LIMITS)
    wanted = {key_of(name) for names in (*ROLES.values(), *choices.columns.values()) for name in names.split()}
    sheet = Sheet(file, wanted | set(map(key_of, choices.columns.values())), choices.only, "--billing-only")
    names = {role: name for role in ROLES if (name := _column(sheet, role, choices.columns.get(role)))}
    if not {"cost", "input", "uncached", "output"} & set(names):
        raise file.error(
            sheet.header_line,
            f"expected a bill with a column of cost or of tokens, and it has {', '.join(sheet.names)[:200]}; "
            "name yours, as in --billing-columns cost=Total",
        )
    rows, period = _in_period(sheet, names, choices, span_unix)
    if "model" in names and models and not choices.only:
        rows = _of_models(sheet, names["model"], models, rows)
    if "currency" in names and "usd" not in key_of(names.get("cost", "usd")):
        used = {cell.strip().upper() for cell in itertools.compress(sheet.cells(names["currency"]), rows.tolist())}
        if others := sorted(used - {"", "USD", "$"}):
            raise file.error(None, f"it is in {others[0][:20]}, and prices here are in US dollars; convert its amounts")
    sums = {
        role: float(np.nansum(values))
        for role in ("cost", *_COUNTS)
        if role in names
        and not np.isnan(values := sheet.numbers(names[role], choices.decimal, money=role == "cost")[rows]).all()
    }
    billed = _usage(sums, apart="uncached" in names or key_of(names.get("cached", "")) == "cachereadinputtokens")
    result = Reconciliation(file=str(path), rows=int(rows.sum()), period=period, billed=billed, counted=counted)
    amounts = sheet.numbers(names["cost"], choices.decimal, money=True)[rows] if "cost" in names else np.empty(0)
    if 0 < (blank := int(np.isnan(amounts).sum())) < len(amounts):
        file.notes.append(f"{path}: {blank:,} of the {len(amounts):,} rows have no amount.")
    amounts = amounts[~np.isnan(amounts)]
    rounding = 0.005 * len(amounts) * bool(np.allclose(amounts, amounts.round(2), rtol=0, atol=1e-9))
    _conclude(result, price(billed) if billed.input is not None and billed.output is not None else None, rounding)
    result.notes = file.notes
    return result


def _column(sheet: Sheet, role: str, named: str | None) -> str | None:
    if named is not None:
        return None if named.lower() == "none" else sheet.require(named, "--billing-columns")
    return next((found for name in ROLES[role].split() if (found := sheet.find(name))), None)


def _usage(sums: dict[str, float], *, apart: bool) -> Usage:
    """Anthropic's input is `apart` from its cached and written tokens."""
    usage = Usage(usd=sums.get("cost"), **{role: sums.get(role) for role in _COUNTS if role != "uncached"})
    if usage.written_1h:
        usage.written = (usage.written or 0) + usage.written_1h
    if apart and (fresh := sums.get("uncached", usage.input)) is not None:
        usage.input = fresh + (usage.cached or 0) + (usage.written or 0)
    return usage


def _in_period(
    sheet: Sheet, names: Mapping[str, str], choices: Choices, span: tuple[float, float] | None
) -> tuple[np.typing.NDArray[np.bool_], str | None]:
    if "start" not in names or span is None:
        what = "it has no column of dates" if span else "the run has no date"
        sheet.file.notes.append(f"{sheet.file.path}: {what}, so all of its rows count.")
        return np.ones(len(sheet.lines), np.bool_), None
    starts = sheet.unix_times(names["start"], choices.date_order)
    ends = sheet.unix_times(names["end"], choices.date_order) if "end" in names else starts + _bucket_s(starts)
    slack = _CLOCK_SLACK_S * (ends == starts)
    if not (rows := (starts - slack <= span[1]) & (ends + slack > span[0])).any():
        covered = f"it covers {_period(starts.min(), ends.max())}"
        raise sheet.file.error(None, f"no row is of the run's time, {_period(*span)}: {covered}; export that day")
    return rows, _period(starts[rows].min(), ends[rows].max())


def _bucket_s(starts: Floats) -> float:
    """Rows that all start on the day, hour or minute are totals for one. Others are single requests."""
    return next((size for size in (_DAY_S, 3600, 60) if not (starts % size).any()), 0)


def _period(first: float, last: float) -> str:
    return " to ".join(f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M}" for at in (first, last)) + " UTC"


def _of_models(
    sheet: Sheet, column: str, models: Collection[str], rows: np.typing.NDArray[np.bool_]
) -> np.typing.NDArray[np.bool_]:
    def plain(name: str) -> str:
        """Without a vendor, a snapshot's date, or the kind of token that a line item ends with."""
        return key_of(
            re.sub(r"[-@ ]20\d\d-?\d\d-?\d\d$|-latest$", "", name.partition(",")[0].strip().rpartition("/")[2])
        )

    cells, ours = sheet.cells(column), set(map(plain, models))
    if not (kept := rows & np.array([not cell.strip() or plain(cell) in ours for cell in cells])).any():
        seen = sorted({cell.strip() for cell, row in zip(cells, rows, strict=True) if row})
        fix = f"add --billing-only '{column}={seen[0][:80]}', or --billing-columns model=none"
        raise sheet.file.error(None, f"no row is of {', '.join(models)}: it has {', '.join(seen)[:200]}; {fix}")
    if others := int((rows & ~kept).sum()):
        sheet.file.notes.append(f"{sheet.file.path}: {others:,} of that period's rows are of other models.")
    return np.asarray(kept)


def _conclude(result: Reconciliation, at_our_prices: float | None, rounding_usd: float) -> None:
    billed, counted = result.billed, result.counted

    def near(one: float, other: float, slack: float = 0.0) -> bool:
        return abs(one - other) <= _TOLERANCE * max(one, other) + slack

    pairs = [(b, c) for b, c in ((billed.input, counted.input), (billed.output, counted.output)) if b is not None]
    same_traffic = all(near(b, c or 0) for b, c in pairs)
    times = sum(b for b, _ in pairs) / (sum(c or 0 for _, c in pairs) or 1)
    result.billed_at_our_prices_usd = at_our_prices and round(at_our_prices, 9)
    if billed.usd is not None and counted.usd is not None:
        result.difference_usd = round(billed.usd - counted.usd, 9)
    same_cost = same_traffic and near(billed.usd or 0, counted.usd or 0, rounding_usd)
    if (
        not same_cost
        and billed.usd is not None
        and at_our_prices is not None
        and not near(billed.usd, at_our_prices, rounding_usd)
    ):
        result.finding = "other_prices"
        result.message = (
            f"The bill's own tokens would cost {format_usd(at_our_prices)} at this run's prices, and it charges "
            f"{format_usd(billed.usd)}. Check the prices, a discount, a tier or tax."
        )
    elif pairs and not same_traffic:
        result.finding = "other_traffic"
        cause = "It may hold other traffic" if times >= 1 else "It may not be complete yet, or be of another key"
        prices = "Its prices agree. " * (billed.usd is not None and at_our_prices is not None)
        result.message = (
            f"{prices}The bill has {times:.3g} times this run's tokens. {cause}; --billing-only picks rows."
        )
    elif result.difference_usd is None or billed.usd is None or counted.usd is None:
        result.finding = "tokens_agree" if pairs else "unknown"
        lack = "the file has no amounts" if billed.usd is None else "the run has no price"
        result.message = f"The tokens agree within 1%; {lack}." if pairs else f"There is nothing to compare: {lack}."
    elif rounding_usd > 0.1 * counted.usd and near(billed.usd, counted.usd, rounding_usd):
        result.message = "The bill is rounded to cents, which is too coarse to check a run this cheap."
    elif near(billed.usd, counted.usd, rounding_usd):
        result.finding, result.message = (
            "agrees",
            f"The bill agrees within 1%{' and its rounding' * bool(rounding_usd)}.",
        )
    else:
        result.finding = "differs"
        cause = "Its tokens agree, so check cache hits and prices" if pairs else "It has no token counts to say why"
        result.message = (
            f"The bill is {format_usd(billed.usd)}, and the run counted {format_usd(counted.usd)}. {cause}."
        )
