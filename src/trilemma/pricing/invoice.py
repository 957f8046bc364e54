"""Compares a provider's billing file with what a run counted.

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
from numpy.typing import NDArray

from trilemma.files.columns import Floats, SmallTable
from trilemma.files.tables import TableFile, normalize_name
from trilemma.files.text import FileLimits
from trilemma.units import format_usd

# The role that a column can have, with the names that providers give it, best first and separated by spaces.
INVOICE_COLUMNS = {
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

_INVOICE_LIMITS = FileLimits(file_bytes=200 * 10**6, row_bytes=10**6, rows=10**6)
_COUNT_ROLES = ("requests", "input", "uncached", "cached", "written", "written_1h", "output")
_TOLERANCE = 0.01
_HALF_CENT = 0.005
_CLOCK_SKEW_S = 5.0
_BUCKET_SIZES_S = (86_400, 3600, 60)

_RowMask = NDArray[np.bool_]


class UsageTotals(msgspec.Struct, kw_only=True):
    """The cost and the counts of a bill or of a run.

    `input` includes the cached and written tokens, and `written` includes those that are written for an hour.
    """

    usd: float | None = None
    requests: float | None = None
    input: float | None = None  # tokens, including those that are `cached` or `written`
    output: float | None = None  # tokens
    cached: float | None = None  # input tokens that were read from the cache
    written: float | None = None  # input tokens that were written to the cache
    written_1h: float | None = None  # the part of `written` that is kept for an hour


class Reconciliation(msgspec.Struct, kw_only=True):
    """How a provider's bill compares with a run."""

    file: str
    rows: int  # the file's rows that were used
    period: str | None  # the time that they cover, in words
    billed: UsageTotals  # according to the provider
    counted: UsageTotals  # according to the run's records
    difference_usd: float | None = None  # the billed cost less the counted cost
    billed_at_our_prices_usd: float | None = None  # what the billed tokens would cost at the run's prices
    finding: str = "unknown"  # `agrees`, `tokens_agree`, `other_prices`, `other_traffic`, `differs` or `unknown`
    message: str = ""  # the finding in words
    notes: list[str] = []  # what was left out or assumed in reading the file


class InvoiceOptions(NamedTuple):
    """What the user has said about a billing file."""

    columns: Mapping[str, str]  # from a role to the name of its column
    only: Mapping[str, str]  # the rows to keep have these values in these columns
    decimal: str | None = None
    date_order: str | None = None


def reconcile(
    path: Path,
    options: InvoiceOptions,
    span_unix: tuple[float, float] | None,
    models: Collection[str],
    counted: UsageTotals,
    price: Callable[[UsageTotals], float | None],
) -> Reconciliation:
    """Compares the bill's rows for the run's time and models with what the run `counted`.

    `price` returns what the bill's tokens would cost at the run's prices.
    """
    table, columns = _read_invoice(path, options)
    rows, period = _select_period(table, columns, options.date_order, span_unix)
    if "model" in columns and models and not options.only:
        rows = _select_models(table, columns["model"], models, rows)
    _check_currency(table, columns, rows)

    values = {
        role: table.numbers(columns[role], options.decimal, money=role == "cost")[rows]
        for role in ("cost", *_COUNT_ROLES)
        if role in columns
    }
    billed = _sum_usage(values, columns)
    amounts = values.get("cost", np.empty(0))
    blank_amounts = int(np.isnan(amounts).sum())
    if 0 < blank_amounts < len(amounts):
        table.file.notes.append(f"{path}: {blank_amounts:,} of the {len(amounts):,} rows have no amount.")

    result = Reconciliation(
        file=str(path), rows=int(rows.sum()), period=period, billed=billed, counted=counted, notes=table.file.notes
    )
    repriced_usd = price(billed) if billed.input is not None and billed.output is not None else None
    if repriced_usd is not None:
        result.billed_at_our_prices_usd = round(repriced_usd, 9)
    if billed.usd is not None and counted.usd is not None:
        result.difference_usd = round(billed.usd - counted.usd, 9)
    result.finding, result.message = _compare(billed, counted, repriced_usd, _max_rounding_usd(amounts))
    return result


def _read_invoice(path: Path, options: InvoiceOptions) -> tuple[SmallTable, dict[str, str]]:
    """Returns the table, and the name of the column for each role that it has."""
    wanted = {normalize_name(name) for name in options.columns.values()}
    for names in (*INVOICE_COLUMNS.values(), *options.columns.values()):
        wanted.update(map(normalize_name, names.split()))
    table = SmallTable(TableFile(path, _INVOICE_LIMITS), wanted, options.only, "--billing-only")
    columns = {}
    for role in INVOICE_COLUMNS:
        if name := _find_column(table, role, options.columns.get(role)):
            columns[role] = name
    if not any(role in columns for role in ("cost", "input", "uncached", "output")):
        raise table.file.error(
            table.header_line,
            f"expected a bill with a column of cost or of tokens, and it has {', '.join(table.names)[:200]}; "
            "name yours, as in --billing-columns cost=Total",
        )
    return table, columns


def _find_column(table: SmallTable, role: str, user_name: str | None) -> str | None:
    if user_name is None:
        return next(filter(None, map(table.find, INVOICE_COLUMNS[role].split())), None)
    if user_name.lower() == "none":
        return None
    return table.require(user_name, "--billing-columns")


def _select_period(
    table: SmallTable, columns: Mapping[str, str], date_order: str | None, span_unix: tuple[float, float] | None
) -> tuple[_RowMask, str | None]:
    """Returns the rows whose period overlaps the run, and the period that they cover."""
    if "start" not in columns or span_unix is None:
        reason = "it has no column of dates" if span_unix else "the run has no date"
        table.file.notes.append(f"{table.file.path}: {reason}, so all of its rows count.")
        return np.ones(len(table.lines), np.bool_), None
    starts = table.unix_times(columns["start"], date_order)
    ends = table.unix_times(columns["end"], date_order) if "end" in columns else starts + _bucket_size_s(starts)
    skew_s = np.where(ends == starts, _CLOCK_SKEW_S, 0.0)  # a single request has its time from the provider's clock
    run_start, run_end = span_unix
    rows = (starts - skew_s <= run_end) & (ends + skew_s > run_start)
    if not rows.any():
        run = _format_period(run_start, run_end)
        covered = _format_period(starts.min(), ends.max())
        raise table.file.error(None, f"no row is of the run's time, {run}: it covers {covered}; export that day")
    return rows, _format_period(starts[rows].min(), ends[rows].max())


def _bucket_size_s(starts: Floats) -> float:
    """Rows that all start on the day, hour or minute are totals for one. Others are single requests."""
    return next((size for size in _BUCKET_SIZES_S if not (starts % size).any()), 0)


def _format_period(start_unix: float, end_unix: float) -> str:
    start = datetime.fromtimestamp(start_unix, UTC)
    end = datetime.fromtimestamp(end_unix, UTC)
    return f"{start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M} UTC"


def _select_models(table: SmallTable, column: str, models: Collection[str], rows: _RowMask) -> _RowMask:
    """Returns those of `rows` that are for one of the run's models, or that name none."""
    cells = table.cells(column)
    run_models = set(map(_normalize_model, models))
    kept = rows & np.array([not cell.strip() or _normalize_model(cell) in run_models for cell in cells])
    if not kept.any():
        present = sorted({cell.strip() for cell in itertools.compress(cells, rows.tolist())})
        fix = f"add --billing-only '{column}={present[0][:80]}', or --billing-columns model=none"
        raise table.file.error(None, f"no row is of {', '.join(models)}: it has {', '.join(present)[:200]}; {fix}")
    if other_rows := int((rows & ~kept).sum()):
        table.file.notes.append(f"{table.file.path}: {other_rows:,} of that period's rows are of other models.")
    return np.asarray(kept)


def _normalize_model(name: str) -> str:
    """Removes a vendor, a snapshot's date, and the kind of token that a line item ends with."""
    model = name.partition(",")[0].strip().rpartition("/")[2]
    return normalize_name(re.sub(r"[-@ ]20\d\d-?\d\d-?\d\d$|-latest$", "", model))


def _check_currency(table: SmallTable, columns: Mapping[str, str], rows: _RowMask) -> None:
    """Refuses amounts in another currency than US dollars."""
    if "currency" not in columns or "cost" not in columns or "usd" in normalize_name(columns["cost"]):
        return
    currencies = {cell.strip().upper() for cell in itertools.compress(table.cells(columns["currency"]), rows.tolist())}
    if foreign := sorted(currencies - {"", "USD", "$"}):
        cause = f"it is in {foreign[0][:20]}, and prices here are in US dollars"
        raise table.file.error(None, f"{cause}; convert its amounts")


def _sum_usage(values: Mapping[str, Floats], columns: Mapping[str, str]) -> UsageTotals:
    """Adds up each role's values. Anthropic's input excludes cached and written tokens, so they are added to it."""
    sums = {role: float(np.nansum(column)) for role, column in values.items() if not np.isnan(column).all()}
    usage = UsageTotals(usd=sums.get("cost"), **{role: sums.get(role) for role in _COUNT_ROLES if role != "uncached"})
    if usage.written_1h:
        usage.written = (usage.written or 0) + usage.written_1h
    input_excludes_cache = "uncached" in columns or normalize_name(columns.get("cached", "")) == "cachereadinputtokens"
    uncached = sums.get("uncached", usage.input)
    if input_excludes_cache and uncached is not None:
        usage.input = uncached + (usage.cached or 0) + (usage.written or 0)
    return usage


def _max_rounding_usd(amounts: Floats) -> float:
    """Returns how far the sum may be off if every amount is in whole cents, and otherwise 0."""
    amounts = amounts[~np.isnan(amounts)]
    are_whole_cents = np.allclose(amounts, amounts.round(2), rtol=0, atol=1e-9)
    return _HALF_CENT * len(amounts) if are_whole_cents else 0.0


def _compare(
    billed: UsageTotals, counted: UsageTotals, repriced_usd: float | None, rounding_usd: float
) -> tuple[str, str]:
    """Returns the finding and its message. `repriced_usd` is the cost of the bill's tokens at the run's prices."""
    token_pairs = [
        (billed_tokens, counted_tokens or 0)
        for billed_tokens, counted_tokens in ((billed.input, counted.input), (billed.output, counted.output))
        if billed_tokens is not None
    ]
    tokens_agree = all(itertools.starmap(_is_close, token_pairs))
    amounts_agree = _is_close(billed.usd or 0, counted.usd or 0, rounding_usd)

    prices_checked = False
    if billed.usd is not None and repriced_usd is not None:
        prices_checked = True
        if not (tokens_agree and amounts_agree) and not _is_close(billed.usd, repriced_usd, rounding_usd):
            return "other_prices", (
                f"The bill's own tokens would cost {format_usd(repriced_usd)} at this run's prices, and it charges "
                f"{format_usd(billed.usd)}. Check the prices, a discount, a tier or tax."
            )
    if not tokens_agree:
        message = _describe_other_traffic(token_pairs)
        return "other_traffic", f"Its prices agree. {message}" if prices_checked else message
    if billed.usd is None or counted.usd is None:
        missing = "the file has no amounts" if billed.usd is None else "the run has no price"
        if token_pairs:
            return "tokens_agree", f"The tokens agree within 1%; {missing}."
        return "unknown", f"There is nothing to compare: {missing}."
    if not amounts_agree:
        amounts = f"The bill is {format_usd(billed.usd)}, and the run counted {format_usd(counted.usd)}."
        if token_pairs:
            return "differs", f"{amounts} Its tokens agree, so check cache hits and prices."
        return "differs", f"{amounts} It has no token counts to say why."
    if rounding_usd > 0.1 * counted.usd:
        return "unknown", "The bill is rounded to cents, which is too coarse to check a run this cheap."
    return "agrees", "The bill agrees within 1% and its rounding." if rounding_usd else "The bill agrees within 1%."


def _describe_other_traffic(token_pairs: list[tuple[float, float]]) -> str:
    billed_tokens = sum(billed for billed, _ in token_pairs)
    counted_tokens = sum(counted for _, counted in token_pairs)
    ratio = billed_tokens / (counted_tokens or 1)
    cause = "It may hold other traffic" if ratio >= 1 else "It may not be complete yet, or be of another key"
    return f"The bill has {ratio:.3g} times this run's tokens. {cause}; --billing-only picks rows."


def _is_close(left: float, right: float, slack: float = 0.0) -> bool:
    return abs(left - right) <= _TOLERANCE * max(left, right) + slack
