"""One run as another tool's file describes it, and its conversion to Trilemma's manifest, table and summary.

A figure that the file states is shown as it stands. If the file also has a record for every success, and the records
agree with those figures, they give the other statistics and the confidence intervals. A summary alone has no
intervals, so its targets stay undecided.
"""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from trilemma import __version__
from trilemma.analysis.run_view import RunView
from trilemma.analysis.sample import RequestSample
from trilemma.analysis.sections import BreakdownPart, CostSummary
from trilemma.analysis.statistics import Distribution, share_interval
from trilemma.analysis.summary import Summary, ThroughputRate, build_view, summarize_view
from trilemma.analysis.targets import LATENCIES, Target
from trilemma.analysis.variant import stated_figure
from trilemma.analysis.verdict import (
    Judgment,
    MissCause,
    MissingInput,
    Verdict,
    apply_declared,
    decide,
    decide_exit_code,
    is_judged_as_observed,
    mark_close_passes,
    overall_verdict,
    undecided_judgment,
)
from trilemma.errors import InputError
from trilemma.net.url import Url
from trilemma.pricing.monthly import MonthModel, build_bill, round_cost, unit_cost
from trilemma.protocols.failures import status_to_failure
from trilemma.records.manifest import NOT_DISCLOSED, DisclosedFact, Manifest, Notice, RateStage, RunEnding, Window
from trilemma.records.record import MAX_COUNT, Failure, Phase, Record
from trilemma.records.table import Table
from trilemma.text import quote
from trilemma.units import counted, format_number

JsonObject = dict[str, Any]
Statistics = dict[str, float]  # by Trilemma's names, such as "mean" and "p99", and also "min" and "std"
_MAX_STATED_VALUE = 1e11
_MEAN_TOLERANCE = 1e-3  # between a stated mean and that of the records


@dataclass(kw_only=True)
class ImportedRun:
    """One run from another tool's file. Whatever the file does not hold is None or empty."""

    tool: str
    interpolates: bool = True  # the tool interpolates its percentiles between ranks
    model: str | None = None
    url: str | None = None
    started_unix: float | None = None

    # The load.
    arrival: str | None = None
    rate: float | None = None
    concurrency: int | None = None
    varying_load: str | None = None  # describes a load that has no single rate or concurrency
    stages: list[RateStage] = field(default_factory=list)  # those of such a load, where they are known
    max_in_flight: int | None = None  # the client's limit on an open loop
    throttling_note: str | None = None  # describes how that limit kept the stated load from the server

    # The results.
    duration_s: float | None = None
    ok: int | None = None  # None for a file of records without a summary
    failed: int | None = None
    cancelled: int = 0
    lengths: dict[str, Statistics] = field(default_factory=dict)  # for "input" and "output", in tokens
    rates: dict[str, float | None] = field(default_factory=dict)  # "requests", "input_tokens", "output_tokens", "sent"
    mean_in_flight: float | None = None
    stated_latencies: dict[str, Statistics] = field(
        default_factory=dict
    )  # in ms, under the Trilemma metric that means the same
    records: list[Record] = field(default_factory=list)  # `start_s` is NaN where it is unknown
    absent_metrics: list[str] = field(default_factory=list)  # metrics that the records only seem to have
    notes: list[str] = field(default_factory=list)
    bias_note: str | None = None  # why the tool's figures make the server look better than it was

    def add_statistics(self, metric: str, source: JsonObject, keys: Mapping[str, str], scale: float = 1.0) -> None:
        """Reads a metric's statistics, each from its key in `keys`. Tools write all 0 for what they did not measure."""
        statistics = {}
        impossible = []
        for name, key in keys.items():
            value = get_signed(source, key)
            if value is None:
                continue
            if 0 <= value * scale < _MAX_STATED_VALUE:
                statistics[name] = value * scale
            else:
                impossible.append(name)
        if impossible:
            self.notes.append(f"Its {metric} has an impossible {', '.join(impossible)}, which is left out.")
        if any(statistics.values()):
            target = self.lengths if metric in ("input", "output") else self.stated_latencies
            target[metric] = statistics

    def sort_records(self) -> None:
        """Sorts the records by their start, and numbers them in that order."""
        self.records.sort(key=lambda record: record.start_s)
        for index, record in enumerate(self.records):
            record.index = index

    def rebase_starts(self, *, is_unix: bool) -> None:
        """Makes the records' starts count from the first. If any start is unknown, all become unknown."""
        starts = [record.start_s for record in self.records]
        first = math.nan if any(map(math.isnan, starts)) else min(starts, default=math.nan)
        for record in self.records:
            record.start_s -= first
        if is_unix and 1e9 < first < 1e10:
            self.started_unix = first

    def measured_successes(self) -> list[Record]:
        """Returns the records of the successful requests, without those of the warm-up."""
        return [record for record in self.records if record.error is None and record.phase is Phase.MEASURE]


# Checked access to the values in a file. Each function raises an InputError for a value of the wrong type.

_FAILURE_KEYWORDS = {
    "timeout": Failure.TIMEOUT,
    "timed out": Failure.TIMEOUT,
    "too many requests": Failure.QUOTA,
    "connect": Failure.CONNECT,
    "bad request": Failure.REJECTED,
    "unauthorized": Failure.AUTH,
}


def get_signed(source: JsonObject, key: str) -> float | None:
    """Returns a number that may be negative, or None if it is missing or not finite."""
    value = source.get(key)
    if value is None:
        return None
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,15}", value):  # LLMPerf writes NumPy's integers as text
        return float(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or (isinstance(value, int) and abs(value) > 1e30):
        raise InputError(f"expected a number under {key}, not {quote(str(value))[:60]!r}")
    return float(value) if math.isfinite(value) else None


def get_number(source: JsonObject, *keys: str, scale: float = 1.0) -> float | None:
    """Returns the scaled number under the first of these keys that has one. It must not be negative."""
    for key in keys:
        value = get_signed(source, key)
        if value is not None:
            if not 0 <= value * scale <= MAX_COUNT:
                raise InputError(f"{key} is {value:g}, which is not possible")
            return value * scale
    return None


def get_count(source: JsonObject, *keys: str) -> int | None:
    """Returns the number under the first of these keys that has one, rounded."""
    value = get_number(source, *keys)
    return None if value is None else round(value)


def get_text(source: JsonObject, *keys: str) -> str | None:
    """Returns the text under the first of these keys that has any, made safe to show."""
    return next((quote(source[key]) for key in keys if isinstance(source.get(key), str) and source[key].strip()), None)


def get_object(source: JsonObject, *path: str) -> JsonObject:
    """Returns the object at a path of keys. It is empty if there is none."""
    for key in path:
        value = source.get(key) or {}
        if not isinstance(value, dict):
            raise InputError(f"expected an object under {key}")
        source = value
    return source


def get_list(source: JsonObject, key: str) -> list[Any]:
    """Returns the list under a key. It is empty if there is none."""
    items = source.get(key) or []
    if not isinstance(items, list):
        raise InputError(f"expected a list under {key}")
    return items


def get_objects(source: JsonObject, key: str) -> list[JsonObject]:
    """Returns the list of objects under a key. It is empty if there is none."""
    items = source.get(key) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError(f"expected a list of objects under {key}")
    return items


def get_numbers(source: JsonObject, key: str) -> list[float]:
    """Returns the list of numbers under a key, with 0 for any that is missing."""
    return [get_number({key: value}, key) or 0.0 for value in get_list(source, key)]


def to_gaps_us(gaps: Any, key: str, scale: float) -> list[int]:
    """Converts a list of times to whole microseconds. `key` names the list in an error."""
    if isinstance(gaps, list):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            gaps_us = [round(gap * scale) for gap in gaps]
            if not gaps_us or (min(gaps_us) >= 0 and max(gaps_us) <= MAX_COUNT):
                return gaps_us
    raise InputError(f"expected times that are not negative under {key}")


def classify_failure(status: Any, message: str) -> Failure:
    """Returns the kind of a failure. Most files keep only a message, so an unknown kind is put down to the server."""
    if isinstance(status, int) and 300 <= status < 600:
        return status_to_failure(status)
    return _FAILURE_KEYWORDS.get(failure_keyword(message), Failure.SERVER_ERROR)


def failure_keyword(message: str) -> str:
    """Returns the words in an error message that give its kind of failure, or "" if it has none."""
    return next((keyword for keyword in _FAILURE_KEYWORDS if keyword in message.lower()), "")


# The conversion.


def imported_table(run: ImportedRun) -> Table:
    """Returns the run's records as a table. It is empty unless their counts match those of the file's summary."""
    if run.ok is None:
        return Table.from_records(run.records)
    measured = [record for record in run.records if record.phase is Phase.MEASURE]
    failures = [record for record in measured if record.error not in (None, Failure.CANCELLED)]
    counts_match = len(run.measured_successes()) == run.ok and (not run.failed or len(failures) == run.failed)
    return Table.from_records(run.records if counts_match else [])


def imported_manifest(run: ImportedRun, table: Table) -> Manifest:
    """Returns a manifest for the run. Its setting `lacks` names the metrics that must not be taken from the table."""
    starts_s = table["start_s"][table.in_phase(Phase.MEASURE)]
    if len(starts_s) and not np.isnan(starts_s).any():
        window = Window(warmup_s=float(starts_s.min()), requests=len(starts_s))
    else:
        window = Window(duration_s=run.duration_s)
    settings = {
        "tool": run.tool,
        "model": run.model,
        "rate": run.rate,
        "arrival": run.arrival,
        "url": strip_url_secrets(run.url) if run.url else None,
        "concurrency": run.concurrency,
        "trace": "that it replayed" if run.varying_load and not run.stages else None,
    }
    manifest = Manifest(
        trilemma_version=__version__,
        source="imported",
        started_unix=run.started_unix or 0.0,
        window=window,
        raw_settings={key: value for key, value in settings.items() if value},
        notices=[Notice("imported", note) for note in run.notes],
        stages=run.stages,
        ending=RunEnding.COMPLETE,
    )
    lacks = [*run.absent_metrics, *_disagreeing_metrics(run, RequestSample(table, manifest))]
    if lacks and len(table):
        manifest.raw_settings["lacks"] = lacks
    return manifest


def strip_url_secrets(url: str) -> str | None:
    """Returns a URL without any password or API key in it, or None if it is not a valid URL."""
    try:
        return str(Url.parse(url))
    except InputError:
        return None


def _disagreeing_metrics(run: ImportedRun, sample: RequestSample) -> Iterator[str]:
    """Yields the metrics whose mean in the records differs from the one that the file states."""
    for metric, statistics in run.stated_latencies.items():
        values_ms = sample.series(metric).astype(np.float64)
        if metric == "itl":
            values_ms /= 1000
        if not len(values_ms):
            continue
        mean_ms = values_ms.mean()
        if not math.isclose(mean_ms, statistics.get("mean", mean_ms), rel_tol=_MEAN_TOLERANCE):
            yield metric


def summarize_imported(
    run: ImportedRun, table: Table, manifest: Manifest, targets: Sequence[Target]
) -> tuple[Summary, RunView | None]:
    """Returns the run's summary and, if it has usable records, the view of them that charts and advice need."""
    view = build_view(table, manifest, targets)
    summary = summarize_view(view)
    if not len(table):
        _fill_counts_from_totals(summary, run)
        _fill_cost_from_totals(summary, run, view.calls)
    _overlay_stated_latencies(summary, run)
    _overlay_stated_throughput(summary, run)
    summary.breakdown.parts = {name: BreakdownPart() for name in summary.breakdown.parts}
    summary.generator.send_lag_ms = Distribution()
    summary.generator.held_ms = Distribution()

    summary.targets = [_judge_from_summary(judgment, summary, run) for judgment in summary.targets]
    if run.throttling_note:
        for judgment in summary.targets:
            if judgment.verdict is Verdict.PASS and judgment.parse_target().metric in LATENCIES:
                judgment.withhold(run.throttling_note)
    summary.warnings += [Notice("imported", note) for note in _caveats(run, view.calls)]
    summary.warnings += apply_declared(summary.targets, summary.declared)
    mark_close_passes(summary.targets, manifest.margin)
    summary.verdict = overall_verdict(summary.targets)
    has_no_success = not summary.requests.ok
    all_failed = has_no_success and bool(summary.requests.failed)
    summary.exit_code = decide_exit_code(summary.verdict, all_failed=all_failed, invalid=has_no_success)
    summary.disclosure |= _disclosure(run, summary, view.calls)
    return summary, view if len(table) else None


def _mean_length(run: ImportedRun, side: str) -> float | None:
    return run.lengths.get(side, {}).get("mean")


def _fill_counts_from_totals(summary: Summary, run: ImportedRun) -> None:
    """Sets the counts of requests and tokens for a run without records."""
    ok = run.ok or 0
    summary.requests.ok = ok
    summary.requests.failed = run.failed
    summary.requests.sent = None if run.failed is None else ok + run.failed
    summary.requests.cancelled = run.cancelled
    mean_input = _mean_length(run, "input")
    mean_output = _mean_length(run, "output")
    summary.tokens.input = None if mean_input is None else round(mean_input * ok)
    summary.tokens.output = None if mean_output is None else round(mean_output * ok)
    summary.tokens.per_request |= {"input": round_cost(mean_input), "output": round_cost(mean_output)}
    summary.warnings = [warning for warning in summary.warnings if warning.code != "nothing_measured"]


def _fill_cost_from_totals(summary: Summary, run: ImportedRun, empty_sample: RequestSample) -> None:
    """Sets the cost and the monthly bill for a run without records, from the mean lengths of its requests."""
    costs = empty_sample.spending.costs
    prices = (empty_sample.spending.prices or {}).get(None)
    mean_input = _mean_length(run, "input")
    mean_output = _mean_length(run, "output")
    max_input = run.lengths.get("input", {}).get("max", math.inf)
    request_usd = None
    if prices and any(0 <= rates.above_input < max_input for rates in prices.rates):
        summary.warnings.append(Notice("imported", "Tiered prices need each request's length, which a summary lacks."))
    elif prices and mean_input is not None and mean_output is not None:
        items = prices.itemized(empty_sample.manifest.started_unix, mean_input, mean_output)
        request_usd = {kind: float(usd) for kind, usd in items.items()}
    rate = run.rates.get("requests")
    month = MonthModel.from_load(costs, rate, rate, request_usd)
    is_priced = costs.has_replica_price if costs.pay_for == "replicas" else bool(request_usd)
    if not run.ok or not month or not is_priced:
        return
    summary.bill = build_bill(month, "stated" if costs.monthly_requests else "measured", rate)
    month_usd = month.total(costs.pay_for)
    total_usd = month_usd / month.requests * run.ok
    summary.cost_usd = CostSummary(
        total=round_cost(total_usd),
        per_request=unit_cost(total_usd, run.ok),
        prices=prices.entry if prices and costs.pay_for == "tokens" else "your replicas' costs",
        per_million_tokens=unit_cost(total_usd, ((mean_input or 0) + (mean_output or 0)) * run.ok / 1e6),
        per_million_output_tokens=unit_cost(total_usd, (mean_output or 0) * run.ok / 1e6),
        month=round_cost(month_usd),
    )


def _overlay_stated_latencies(summary: Summary, run: ImportedRun) -> None:
    """Replaces each latency statistic that the file states."""
    for metric in LATENCIES:
        computed = summary.latency_ms[metric]
        statistics = run.stated_latencies.get(metric, {})
        stated = {name: round(ms, 6) for name, ms in statistics.items() if name in computed.__struct_fields__}
        if stated:
            count = computed.count or (None if metric in ("tpot", "itl") else run.ok)
            summary.latency_ms[metric] = msgspec.structs.replace(computed, count=count, **stated)


def _overlay_stated_throughput(summary: Summary, run: ImportedRun) -> None:
    """Replaces each rate that the file states. Goodput keeps its share of the request rate."""
    throughput = summary.throughput
    computed_rate = throughput.requests.per_s
    goodput = throughput.goodput.per_s
    rates = dict(run.rates)
    if goodput and computed_rate:
        rates["goodput"] = goodput / computed_rate * (run.rates.get("requests") or computed_rate)
    elif goodput:
        rates["goodput"] = computed_rate
    for name in ("requests", "input_tokens", "output_tokens", "goodput"):
        per_s = rates.get(name)
        if per_s is not None:
            setattr(throughput, name, ThroughputRate(round(per_s, 6), round(per_s * 60, 6)))
    throughput.window_s = round(run.duration_s or throughput.window_s or 0, 6) or None


def _judge_from_summary(from_records: Judgment, summary: Summary, run: ImportedRun) -> Judgment:
    """Returns the judgment from the records if they gave a figure, and otherwise one from the file's summary."""
    if from_records.measured is not None and not from_records.declared:
        return from_records
    target = from_records.parse_target()
    judgment = undecided_judgment(target, "the file does not hold it")
    if target.metric == "cost" and summary.cost_usd.total is None and from_records.note == MissingInput.PRICE:
        judgment.note = from_records.note
    failed = summary.requests.failed
    sent = summary.requests.sent
    if target.figure == "errors" and failed is not None and sent:
        judgment.measured, judgment.low, judgment.high = share_interval(np.arange(sent) < failed)
        judgment.note = None
    else:
        judgment.measured = stated_figure(summary, target)
        if judgment.measured is None:
            return judgment
        side = "within" if target.is_met_by(judgment.measured) else "past"
        judgment.note = f"the file's figure is {side} the limit, but it has no values to give an interval"
    if is_judged_as_observed(target):
        judgment.low = judgment.high = judgment.measured
        judgment.note = None
    if judgment.low is not None and judgment.high is not None:
        judgment.verdict = decide(target, judgment.low, judgment.high)
    if judgment.verdict is Verdict.FAIL:
        judgment.cause = MissCause.UNEXPLAINED
        judgment.next_step = "A summary shows no cause. Save the tool's records too, or measure with `trilemma bench`."
    elif run.bias_note:
        judgment.withhold(run.bias_note)
    return judgment


def _caveats(run: ImportedRun, sample: RequestSample) -> Iterator[str]:
    if not len(sample.table):
        if run.records and not run.bias_note:
            yield f"Its {len(run.records):,} records do not match its summary's counts, so they are not used."
        if run.failed is None:
            yield "It does not say how many requests failed."
        if run.cancelled:
            yield f"Its figures leave out {counted(run.cancelled, 'request')} that had not ended, often the slowest."
    empty_replies = int((sample.table["output_tokens"][sample.ok] == 0).sum())
    if empty_replies:
        yield f"{empty_replies:,} of its successes had no output tokens; `trilemma bench` counts those as failures."


def _disclosure(run: ImportedRun, summary: Summary, sample: RequestSample) -> dict[str, DisclosedFact]:
    """Returns the facts about the method of measurement that differ from those of a Trilemma run."""
    facts: dict[str, str | None] = dict.fromkeys(("percentiles", "arrival", "concurrency", "warmup", "window"))
    percentile_rule = summary.disclosure["percentiles"].value
    if run.stated_latencies:
        tool_rule = "interpolated between ranks" if run.interpolates else "the value at a rank"
        others = f"; others, {percentile_rule}" if len(sample.table) else ""
        percentile_rule = f"the file's own where it states them ({tool_rule}){others}"
    facts["percentiles"] = percentile_rule

    if run.rate:
        facts["arrival"] = f"{run.arrival or 'open loop'}, {run.rate:.6g} requests/s"
    elif run.varying_load:
        facts["arrival"] = run.varying_load
    elif run.concurrency:
        facts["arrival"] = "closed loop"

    if sample.is_timed and len(sample.table):
        facts["concurrency"] = summary.disclosure["concurrency"].value.removeprefix("not limited; ")
    elif run.concurrency:
        facts["concurrency"] = f"{run.concurrency:,} at a time"

    requests = summary.requests
    if requests.warmup:
        facts["warmup"] = counted(requests.warmup, "request")
    window_s = summary.throughput.window_s
    request_count = counted(requests.sent or requests.ok, "request")
    facts["window"] = f"{format_number(window_s)} s, {request_count}" if window_s else request_count
    return {name: DisclosedFact(value, "run") if value else NOT_DISCLOSED for name, value in facts.items()}


def load_level_row(run: ImportedRun, summary: Summary, table: Table) -> tuple[str, dict[str, float]]:
    """Returns the run's arrival pattern, and its figures as a row of the table of load levels that `fit` reads."""
    row: dict[str, float | None] = {
        f"{metric}_{name}_ms": getattr(summary.latency_ms[metric], name)
        for metric in ("ttft", "tpot", "e2e")
        for name in ("mean", "p50", "p90", "p95", "p99")
    }
    for side in ("input", "output"):
        statistics = dict(run.lengths.get(side, {}))
        tokens = table[f"{side}_tokens"]
        tokens = tokens[table.ended_with(None) & (tokens >= 0)]
        if len(tokens):
            statistics |= {"mean": tokens.mean(), "min": tokens.min(), "max": tokens.max(), "std": tokens.std()}
        row |= {f"{side}_{name}": value for name, value in statistics.items() if not name.startswith("p")}
    row |= {
        "offered_rps": run.rate,
        "sent_rps": run.rates.get("sent"),
        "achieved_rps": summary.throughput.requests.per_s,
        "client_max_concurrency": run.concurrency,
        "concurrency_mean": run.mean_in_flight,
        "duration_s": run.duration_s,
        "completed": summary.requests.ok,
        "errored": summary.requests.failed,
        "incomplete": run.cancelled,
        "most_in_flight": run.max_in_flight,
    }
    pattern = run.arrival or ("closed" if run.concurrency else "")
    return pattern, {name: float(value) for name, value in row.items() if value is not None}
