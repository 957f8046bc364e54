"""The sections of a summary that describe a run without judging it.

Each is a struct, whose fields are JSON keys, with the function that fills it in: cost, quality,
the breakdown of time, the server's metrics, resources, an assistant's stages, gaps, and the disclosure.
"""

import math
import time

import msgspec
import numpy as np

from trilemma.analysis.measures import golden_rows, golden_set_size, score_cases
from trilemma.analysis.prefix_cache import cached_cost_basis
from trilemma.analysis.run_view import RunView
from trilemma.analysis.sample import TIME_ROUNDING_S, RequestSample, ThroughputMeter
from trilemma.analysis.statistics import Distribution, describe_column, percentile
from trilemma.analysis.targets import TENANT_PREFIX
from trilemma.pricing.charging import STATED_CHARGES
from trilemma.pricing.monthly import round_cost, unit_cost
from trilemma.records.manifest import EXECUTOR_FACTS, NOT_DISCLOSED, DisclosedFact, EngineInfo, RateStage
from trilemma.records.reading import Timeline
from trilemma.records.record import QualityCheck
from trilemma.records.table import (
    EFFECT_AMOUNTS,
    EFFECT_TECHNIQUES,
    OUTCOME_CODES,
    STAGE_PREFIX,
    STAGE_START_PREFIX,
    Floats,
    Mask,
    RecordingGapCause,
)
from trilemma.units import counted, format_number, format_usd

_MAX_MISSED_CASES = 20
_MAX_DISCLOSED_STAGES = 8
_CLIENT_TIME_COLUMNS = {"held": "held_ms", "connect": "connect_ms", "tls": "tls_ms", "network": "rtt_ms"}
_SERVER_PHASES = ("queue", "load", "prefill", "decode")
_SERVER_ROUNDING_MS = 2.0
_SERVER_CLOCK_DRIFT = 0.002


class CostSummary(msgspec.Struct):
    """What a run cost, in US dollars. The figures are null without prices."""

    total: float | None = None  # of the requests that started in the window
    per_request: float | None = None  # the mean of the successes
    spent: float | None = None  # on every request that was sent, including the warm-up
    prices: str | None = None  # where the prices came from
    per_task: float | None = None  # the mean of the tasks that succeeded
    per_good_request: float | None = None  # `total` over the requests that met every latency target
    per_million_tokens: float | None = None  # `total` over the successes' input and output tokens
    per_million_output_tokens: float | None = None  # `total` over the successes' output tokens
    month: float | None = None  # the monthly bill at this load


def summarize_cost(view: RunView) -> CostSummary:
    """Returns a view's cost in all and for each unit."""
    calls = view.calls
    if calls.cost is None:
        return CostSummary()
    total = float(calls.cost[calls.in_window].sum())
    spent = float(calls.cost.sum())
    if view.cold and view.cold.cost is not None:
        spent += float(view.cold.cost.sum())
    input_tokens = float(np.nansum(calls.table["input_tokens"][calls.ok]))
    output_tokens = float(np.nansum(calls.table["output_tokens"][calls.ok]))
    task_costs = view.tasks.series("cost") if view.tasks else np.empty(0)
    return CostSummary(
        total=round_cost(total),
        per_request=round_cost(float(calls.cost[calls.ok].mean())) if calls.ok.any() else None,
        spent=round_cost(spent),
        prices=_describe_prices(calls),
        per_task=round_cost(float(task_costs.mean())) if len(task_costs) else None,
        per_good_request=unit_cost(total, _count_good_requests(view)),
        per_million_tokens=unit_cost(total, (input_tokens + output_tokens) / 1e6),
        per_million_output_tokens=unit_cost(total, output_tokens / 1e6),
        month=round_cost(calls.spending.project_to_month(calls.cost)),
    )


def _describe_prices(sample: RequestSample) -> str:
    if sample.table.deployment:
        return "each pool's prices"
    spending = sample.spending
    costs = spending.costs
    prices = spending.prices or {}
    gateway = sample.manifest.gateway
    parts = []
    if costs.pay_for == "tokens":
        if STATED_CHARGES in (spending.by_kind or {}):
            parts.append("as the replies state it")
        if gateway and not prices:
            parts += dict.fromkeys(f"{route.pool}: {route.prices}" for route in gateway.routes.values() if route.prices)
        else:
            parts += dict.fromkeys(segment_prices.entry for segment_prices in prices.values())
    else:
        if costs.replica_hour is not None:
            parts.append(f"{format_usd(costs.replica_hour)} a replica hour")
        if costs.kwh is not None:
            parts.append(f"${costs.kwh:g} a kWh")
    if cache_basis := cached_cost_basis(sample):
        parts.append(cache_basis)
    if costs.charges:
        parts.append("with indirect costs")
    return "; ".join(parts)


def _count_good_requests(view: RunView) -> int | None:
    """Counts the successes within every latency limit that were not scored wrong. None if a limit cannot be checked.

    A tenant's requests are held to their segments' limits as well as to the tenant's.
    """
    whole = view.run if view.is_tenant and view.run else view
    tenant_targets = view.targets if view.is_tenant else []
    count = 0
    for leaf in whole.leaves:
        table = leaf.calls.table
        good = leaf.calls.within_limits([*leaf.targets, *tenant_targets])
        if good is None:
            return None
        if view.is_tenant:
            good &= table["tenant"] == table.tenants.index(str(view.name).removeprefix(TENANT_PREFIX))
        if "score" in table.columns:
            good &= ~(table["score"] < 1)
        count += int((good & leaf.calls.ok).sum())
    return count


class MissedCase(msgspec.Struct):
    """A case of a golden set that was not always answered right."""

    segment: str | None
    line: int  # its line in the golden set
    score: float  # the mean score of its answers, from 0 to 1


class QualitySummary(msgspec.Struct, kw_only=True):
    """How well a golden set was answered."""

    score: float | None  # the mean score over the cases, from 0 to 1; null if too many are unscored
    low: float  # the lower end of its 95% confidence interval
    high: float  # the upper end
    cases: int  # in the golden set
    cases_asked: int  # in the window
    answers: int  # requests that got an answer
    wrong: int  # answers that scored under 1
    failed: int  # requests that failed, which count as wrong in `score`
    unscored: int  # answers that could not be scored
    truncated: int  # wrong answers that stopped at the length limit
    missed_checks: dict[str, int]  # wrong answers by the check that failed, such as `exact` or `judge`
    missed_cases: list[MissedCase]  # the 20 worst


def summarize_quality(sample: RequestSample) -> QualitySummary | None:
    """Returns how well a golden set was answered, or None if no case was asked."""
    cases = score_cases(sample)
    if cases is None:
        return None
    table = sample.table
    rows = golden_rows(sample)
    interval = cases.interval()
    wrong = rows & sample.ok & (table["score"] < 1)
    check_counts = {check.value: int((table["missed"][wrong] == code).sum()) for code, check in enumerate(QualityCheck)}
    missed_cases = []
    if not sample.manifest.gateway:  # a gateway's cases are live requests, and no lines of a file
        for index in np.argsort(cases.scores, kind="stable")[:_MAX_MISSED_CASES]:
            if cases.scores[index] < 1:
                segment, line = cases.names[index]
                missed_cases.append(MissedCase(segment, line, round(float(cases.scores[index]), 6)))
    return QualitySummary(
        score=round(interval.value, 6) if interval else None,
        low=round(interval.low, 6) if interval else 0.0,
        high=round(interval.high, 6) if interval else 1.0,
        cases=golden_set_size(sample),
        cases_asked=len(cases.names),
        answers=int((rows & sample.ok).sum()),
        wrong=int(wrong.sum()),
        failed=int((rows & sample.failed).sum()),
        unscored=int(np.isnan(table["score"][rows]).sum()),
        truncated=int(table["truncated"][wrong].sum()),
        missed_checks={check: count for check, count in check_counts.items() if count},
        missed_cases=missed_cases,
    )


class BreakdownPart(msgspec.Struct):
    """One part of the requests' time. `mean_ms` is over all successes, and the percentiles over those that had it."""

    requests: int = 0  # the successes that had this part
    mean_ms: float | None = None
    share: float | None = None  # of the successes' total time
    p50_ms: float | None = None
    p99_ms: float | None = None


class TimeBreakdown(msgspec.Struct):
    """Where the requests' time went. Only what was measured or reported is named, and the rest is `unattributed`."""

    dns_ms: float | None  # of the one look-up before the run, which is in no request's time
    # By part: `held`, `connect`, `tls`, `network`, the server's `queue`, `load`, `prefill`, `decode` and
    # `server_other`, and `unattributed`. Their means add up to the mean total time.
    parts: dict[str, BreakdownPart]
    implausible: int  # requests for which the server reported more time than they took


def break_down_time(sample: RequestSample) -> TimeBreakdown:
    """Returns the parts of the measured successes' time."""
    table = sample.table
    total_ms = table["e2e_ms"][sample.ok]
    server_ms = {phase: table[f"server_{phase}_ms"][sample.ok] for phase in _SERVER_PHASES}
    named_ms = _sum_known(list(server_ms.values()))
    server_ms["server_other"] = np.maximum(0, table["server_total_ms"][sample.ok] - named_ms)
    reported_ms = named_ms + np.nan_to_num(server_ms["server_other"])
    implausible = reported_ms > total_ms * (1 + _SERVER_CLOCK_DRIFT) + _SERVER_ROUNDING_MS

    parts_ms = {name: table[column][sample.ok] for name, column in _CLIENT_TIME_COLUMNS.items()}
    parts_ms |= {name: np.where(implausible, np.nan, values_ms) for name, values_ms in server_ms.items()}
    parts_ms["unattributed"] = total_ms - _sum_known(list(parts_ms.values()))
    parts = {name: _summarize_part(values_ms, total_ms) for name, values_ms in parts_ms.items()}
    return TimeBreakdown(sample.manifest.dns_ms, parts, int(implausible.sum()))


def _sum_known(columns: list[Floats]) -> Floats:
    return np.asarray(sum(np.where(np.isnan(values), 0.0, values) for values in columns))


def _summarize_part(values_ms: Floats, total_ms: Floats) -> BreakdownPart:
    known_ms = np.sort(values_ms[~np.isnan(values_ms)])
    if not len(known_ms):
        return BreakdownPart()
    return BreakdownPart(
        requests=len(known_ms),
        mean_ms=round(float(known_ms.sum()) / len(total_ms), 6),
        share=round(float(known_ms.sum() / total_ms.sum()), 6) if total_ms.any() else None,
        p50_ms=round(percentile(known_ms, 0.5), 6),
        p99_ms=round(percentile(known_ms, 0.99), 6),
    )


class GaugeSummary(msgspec.Struct):
    """A gauge's readings in the window."""

    mean: float | None = None
    max: float | None = None


class ServerTime(msgspec.Struct):
    """The time that the server counted for one phase of its requests."""

    total_s: float | None = None
    mean_ms: float | None = None


class ServerSummary(msgspec.Struct):
    """The server's metrics in the window. They cover all of its traffic, and not only this run's."""

    running: GaugeSummary  # requests that the engine was serving
    waiting: GaugeSummary  # requests in the engine's queue
    kv_use: GaugeSummary  # the share of the KV cache that was in use
    time: dict[str, ServerTime]  # by phase: `queue`, `prefill`, `decode`, `ttft` and `itl`
    cache_hit_share: float | None  # the prefix cache's hits over its queries
    preemptions: int | None


def summarize_server(sample: RequestSample, timeline: Timeline) -> ServerSummary | None:
    """Returns the server's metrics, or None if the run did not read them."""
    if not sample.manifest.settings.metrics:
        return None

    def increase(name: str) -> float | None:
        counter = f"server_{name}_total"
        return timeline.increase(counter, *timeline.widen_to_readings(counter, *sample.window_s))

    times = {}
    for phase in ("queue", "prefill", "decode", "ttft", "itl"):
        seconds = increase(f"{phase}_s")
        mean_ms = None if seconds is None else _ratio(seconds * 1000, increase(f"{phase}_count"))
        times[phase] = ServerTime(total_s=_ratio(seconds, 1), mean_ms=mean_ms)
    preemptions = increase("preemptions")
    return ServerSummary(
        running=_summarize_gauge(sample, timeline, "server_running"),
        waiting=_summarize_gauge(sample, timeline, "server_waiting"),
        kv_use=_summarize_gauge(sample, timeline, "server_kv_use"),
        time=times,
        cache_hit_share=_ratio(increase("cache_hits"), increase("cache_queries")),
        preemptions=None if preemptions is None else round(preemptions),
    )


class Consumption(msgspec.Struct):
    """How much of a resource was used in the window. If that is unknown, `absent` says why."""

    total: float | None = None
    per_request: float | None = None
    per_token: float | None = None  # for each input or output token
    per_output_token: float | None = None
    absent: str | None = None


class ResourceSummary(msgspec.Struct, kw_only=True):
    """What a watched process and the GPUs used."""

    process: str | None  # the name or id that --process gave
    memory_bytes: GaugeSummary  # the sum of the resident sets of the process and its children
    gpu_memory_bytes: GaugeSummary
    cpu_s: Consumption
    gpu_s: Consumption  # the time for which the GPUs were busy
    gpu_energy_j: Consumption  # in joules, of the whole GPUs
    cpu_energy_j: Consumption  # in joules, of the whole processor packages


def summarize_resources(sample: RequestSample, timeline: Timeline) -> ResourceSummary | None:
    """Returns the resources that were used, or None if the run watched no process and no GPU."""
    manifest = sample.manifest
    if not manifest.settings.process and not manifest.settings.gpus:
        return None
    start_s, end_s = sample.window_s
    requests = input_tokens = output_tokens = 0.0
    if meter := ThroughputMeter.for_sample(sample):
        requests = float(meter.requests().mean()) * (end_s - start_s)
        input_tokens = float(meter.input_tokens().mean()) * (end_s - start_s)
        output_tokens = float(meter.output_tokens().mean()) * (end_s - start_s)

    def consumption(counter: str, source: str) -> Consumption:
        total = timeline.increase(counter, start_s, end_s)
        if total is None:
            return Consumption(absent=manifest.unwatched.get(source, "it was not readable throughout the window"))
        return Consumption(
            total=_ratio(total, 1),
            per_request=_ratio(total, requests),
            per_token=_ratio(total, input_tokens + output_tokens),
            per_output_token=_ratio(total, output_tokens),
        )

    return ResourceSummary(
        process=manifest.settings.process,
        memory_bytes=_summarize_gauge(sample, timeline, "process_memory_bytes"),
        gpu_memory_bytes=_summarize_gauge(sample, timeline, "gpu_memory_bytes"),
        cpu_s=consumption("process_cpu_s_total", source="process"),
        gpu_s=consumption("gpu_busy_s_total", source="gpu"),
        gpu_energy_j=consumption("gpu_energy_j_total", source="gpu"),
        cpu_energy_j=consumption("cpu_energy_j_total", source="rapl"),
    )


def client_busy_share(sample: RequestSample, timeline: Timeline) -> float | None:
    """Returns the share of the window for which the cores of the generator's machine were busy."""
    busy_s = timeline.increase("client_busy_s_total", *sample.window_s)
    return _ratio(busy_s, timeline.increase("client_core_s_total", *sample.window_s))


def _summarize_gauge(sample: RequestSample, timeline: Timeline, name: str) -> GaugeSummary:
    values = timeline.gauge_values(name, *sample.window_s)
    return GaugeSummary(round(float(values.mean()), 6), float(values.max())) if len(values) else GaugeSummary()


def _ratio(total: float | None, count: float | None) -> float | None:
    return None if total is None or not count else float(f"{total / count:.9g}")


class AssistantStageTimes(msgspec.Struct):
    """When a stage of an assistant usually began, and how long it took."""

    start_ms: float  # the median, from the start of the request
    time_ms: Distribution


class TechniqueImpact(msgspec.Struct):
    """What a technique added and saved, as means over the `requests` that succeeded. It affected `changed` of them."""

    requests: int
    changed: int
    added_ms: float | None  # as measured
    saved_ms: float | None  # an estimate
    added_usd: float | None  # as measured
    saved_usd: float | None  # an estimate


class AssistantSummary(msgspec.Struct):
    """How an assistant's requests were answered, when each stage ran, and what each technique did."""

    requests: int
    degraded: int  # successes that were answered in a degraded way
    outcomes: dict[str, int]  # requests by their record's `outcome`, such as `cached` or `escalated`
    stages: dict[str, AssistantStageTimes]
    effects: dict[str, TechniqueImpact]  # by technique: `cache`, `reranking` or `routing`


def summarize_assistant(sample: RequestSample) -> AssistantSummary | None:
    """Returns the figures of the requests that went to an assistant, or None if there were none."""
    table = sample.table
    if "outcome" not in table.columns:
        return None
    rows = sample.sent & ~np.isnan(table["outcome"])
    if not rows.any():
        return None
    ok = rows & sample.ok
    stages = {}
    for name in assistant_stage_names(sample):
        ran = ok & ~np.isnan(table[STAGE_PREFIX + name])
        if ran.any():
            start_ms = round(float(np.median(table[STAGE_START_PREFIX + name][ran])), 3)
            stages[name] = AssistantStageTimes(start_ms, describe_column(table[STAGE_PREFIX + name][ran]))
    outcomes = {str(name): int((rows & (table["outcome"] == code)).sum()) for name, code in OUTCOME_CODES.items()}
    impacts = {name: _technique_impact(sample, name, ok) for name in EFFECT_TECHNIQUES}
    return AssistantSummary(
        requests=int(rows.sum()),
        degraded=int((ok & sample.degraded).sum()),
        outcomes={name: count for name, count in outcomes.items() if count},
        stages={name: stages[name] for name in sorted(stages, key=lambda name: stages[name].start_ms)},
        effects={name: impact for name, impact in impacts.items() if impact},
    )


def assistant_stage_names(sample: RequestSample) -> list[str]:
    """Returns the names of the assistant's stages that have a column."""
    return [column.removeprefix(STAGE_PREFIX) for column in sample.table.columns if column.startswith(STAGE_PREFIX)]


def technique_amounts(sample: RequestSample, technique: str, amount: str) -> Floats:
    """Returns one of the `EFFECT_AMOUNTS` for each request: 0 where the technique had no part, and NaN if unknown."""
    table = sample.table
    return np.where(np.isnan(table[f"{technique} added_ms"]), 0.0, table[f"{technique} {amount}"])


def _technique_impact(sample: RequestSample, technique: str, ok: Mask) -> TechniqueImpact | None:
    column = f"{technique} added_ms"
    if column not in sample.table.columns or np.isnan(sample.table[column][ok]).all():
        return None
    added_ms, saved_ms, added_usd, saved_usd = (
        technique_amounts(sample, technique, amount)[ok] for amount in EFFECT_AMOUNTS
    )
    changed = added_ms > 0 if technique == "reranking" else (saved_ms != 0) | (np.nan_to_num(saved_usd) != 0)

    # What the large model would have taken is unknown until it has answered once. A few such are like the others.
    unknown = np.isnan(saved_ms)
    known = np.nan_to_num(saved_ms) != 0
    if 0 < unknown.sum() <= known.sum():
        saved_ms = np.where(unknown, saved_ms[known].mean(), saved_ms)

    return TechniqueImpact(
        requests=int(ok.sum()),
        changed=int(changed.sum()),
        added_ms=_mean_if_known(added_ms),
        saved_ms=_mean_if_known(saved_ms),
        added_usd=_mean_if_known(added_usd),
        saved_usd=_mean_if_known(saved_usd),
    )


def _mean_if_known(values: Floats) -> float | None:
    return None if np.isnan(values).any() else float(f"{values.mean():.6g}")


class GapSummary(msgspec.Struct):
    """A gap in a gateway's records. `recorded` of its requests have a record, and at least `missing` have none."""

    cause: RecordingGapCause
    from_unix: float
    to_unix: float
    recorded: int
    missing: int | None


def summarize_gaps(run: RequestSample) -> list[GapSummary]:
    """Returns the gaps in a gateway's records."""
    starts_s = run.table["start_s"][run.in_window]
    return [
        GapSummary(
            cause=gap.cause,
            from_unix=round(run.manifest.started_unix + gap.from_s, 3),
            to_unix=round(run.manifest.started_unix + gap.to_s, 3),
            recorded=int(np.searchsorted(starts_s, gap.to_s) - np.searchsorted(starts_s, gap.from_s)),
            missing=gap.missing,
        )
        for gap in run.coverage.gaps
    ]


def describe_gap(gap: GapSummary) -> str:
    """Says when a gap was, and how many records it lacks."""
    start = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(gap.from_unix))
    end = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(math.ceil(gap.to_unix)))
    text = f"from {start} to {end} UTC"
    if gap.missing:
        text += f", which lacks at least {counted(gap.missing, 'record')}"
    return text


def build_disclosure(sample: RequestSample) -> dict[str, DisclosedFact]:
    """Returns what every report discloses: what was measured, on what, under which load, and by which rule."""
    manifest = sample.manifest
    start_s, end_s = sample.window_s
    segments = manifest.segments if sample.segment is None else []
    models = [entry.settings.model for entry in segments] or [sample.settings.model]
    texts = {
        "model": ", ".join(dict.fromkeys(str(model) for model in models if model)),
        "concurrency": _describe_concurrency(sample),
        "arrival": _describe_arrivals(sample),
        "percentiles": "the value at rank ceil(q x n), of successes; a verdict counts a failure as infinitely slow",
        "warmup": f"{manifest.window.warmup_s:g} s, running into the window" if start_s else "none",
        "window": f"{format_number(end_s - start_s)} s, {counted(int(sample.sent.sum()), 'request')}",
    }
    facts = {name: DisclosedFact(text, "run") if text else NOT_DISCLOSED for name, text in texts.items()}
    executor = {name: manifest.executor.get(name, NOT_DISCLOSED) for name in EXECUTOR_FACTS}
    return {"model": facts["model"]} | executor | engine_facts(manifest.engine) | facts


def engine_facts(engine: EngineInfo | None) -> dict[str, DisclosedFact]:
    """Returns a recognized engine's settings. Only the server can tell them, so one that it hides is just unknown."""
    if engine is None or engine.name is None:
        return {}
    kv_cache = []
    if engine.kv_tokens:
        kv_cache.append(f"{engine.kv_tokens:,} tokens")
        if engine.block_tokens:
            kv_cache.append(f"in blocks of {engine.block_tokens:,}")
        if engine.data_parallel and engine.data_parallel > 1:
            kv_cache.append(f"over {engine.data_parallel:,} data-parallel engines")
    batch_limits = {"sequences": engine.max_sequences, "tokens": engine.max_batch_tokens}
    texts = {
        "kv_cache": ", ".join(kv_cache),
        "kv_dtype": engine.kv_dtype,
        "prefix_caching": {True: "on", False: "off", None: None}[engine.prefix_caching],
        "context_length": f"{engine.context_tokens:,} tokens" if engine.context_tokens else None,
        "batch_limits": ", ".join(f"{limit:,} {unit}" for unit, limit in batch_limits.items() if limit),
    }
    return {
        name: DisclosedFact(text, "server") if text else DisclosedFact("unknown", "none")
        for name, text in texts.items()
    }


def format_stage_rate(stage: RateStage) -> str:
    """Returns a stage's rate, or the two ends of its ramp."""
    if stage.rate_to == stage.rate_from:
        return f"{stage.rate_from:g}"
    return f"{stage.rate_from:g} to {stage.rate_to:g}"


def _describe_arrivals(sample: RequestSample) -> str | None:
    manifest = sample.manifest
    settings = manifest.settings
    if manifest.gateway:
        return "as it came to a gateway"
    if settings.trace_of_rates:
        return f"at random, following the rates in {settings.trace}, at {settings.speed}x speed"
    if settings.trace:
        return f"as recorded in {settings.trace}, at {settings.speed}x speed"

    seed = f"; seed {settings.seed}"
    is_single_call = np.isnan(sample.table["turn"])
    unit = "requests"
    if not is_single_call.all():
        unit = "requests or tasks" if is_single_call.any() else "tasks"
    if manifest.stages:
        stages = [f"{format_stage_rate(stage)} for {stage.end_s - stage.start_s:g} s" for stage in manifest.stages]
        listed = ", ".join(stages[:_MAX_DISCLOSED_STAGES])
        if len(stages) > _MAX_DISCLOSED_STAGES:
            listed += f" and {len(stages) - _MAX_DISCLOSED_STAGES} more stages"
        return f"{settings.arrival}, in {unit}/s: {listed}{seed}"
    if settings.rate:
        return f"{settings.arrival}, {settings.rate} {unit}/s{seed}"
    return f"closed loop: the next leaves when one ends{seed}" if settings.concurrency else None


def _describe_concurrency(sample: RequestSample) -> str:
    settings = sample.manifest.settings
    if sample.manifest.gateway:
        limit = "set by the gateway's admission, not counting its queue"
    elif settings.max_in_flight:
        limit = f"at most {settings.max_in_flight}"
    elif settings.concurrency:
        limit = f"{settings.concurrency} at a time"
    else:
        limit = "not limited"
    start_s, end_s = sample.window_s
    if end_s <= start_s:
        return limit
    sent_s = np.sort(np.clip(sample.sent_s, start_s, end_s))
    ended_s = np.sort(np.clip(sample.end_s, start_s, end_s))
    in_flight = np.arange(1, len(sent_s) + 1) - np.searchsorted(ended_s, sent_s + TIME_ROUNDING_S, side="right")
    mean = max(0.0, float(ended_s.sum() - sent_s.sum())) / (end_s - start_s)
    return f"{limit}; in flight {format_number(mean)} on average, {int(in_flight.max(initial=0)):,} at the peak"
