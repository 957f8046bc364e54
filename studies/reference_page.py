"""Formats the results of the study of the reference deployment as Markdown."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from studies.tools import describe_machine, format_table, read_records


class PilotFindings(NamedTuple):
    """What the pilot run measured. All but `miss_share` describes the requests that missed the cache."""

    miss_rate: float
    miss_share: float
    easy_share: float
    input_tokens_p10: int
    input_tokens_p90: int
    stages_ms: float  # of all stages but reranking
    reranking_ms: float


def format_results(pilot: PilotFindings, plan: dict, burst: dict, report: dict, verification: dict) -> Iterator[str]:
    """Yields the paragraphs and tables of the page's results."""
    yield (
        f"The study ran on {describe_machine()}. In the pilot, {pilot.miss_share:.0%} of the requests missed the "
        f"cache, and {pilot.easy_share:.0%} of those were easy. Their prompts had {pilot.input_tokens_p10} to "
        f"{pilot.input_tokens_p90} input tokens. Reranking took {pilot.reranking_ms:.0f} ms, and the other stages took "
        f"{pilot.stages_ms:.0f} ms. For this traffic, `size` asks for **{plan['replicas']['needed']} replicas** of the "
        "large model."
    )
    prediction = plan["prediction"]
    calm_records, burst_records = _split_records(burst)
    yield _format_targets(prediction, report, pilot.miss_share)
    yield _format_shares(prediction, calm_records, burst_records, pilot.miss_share)
    yield _format_latencies(prediction, calm_records, burst_records)

    outcome = "confirms" if verification["verified"] else "**does not confirm**"
    yield f"The evidence pack has {verification['files']} files, and `trilemma verify` {outcome} it. Its verdict is:"
    yield f"> {verification['verdicts'][0]}"


def _split_records(run: dict) -> tuple[list[dict], list[dict]]:
    """Returns the gateway's records of the client's window: those outside the burst, and those inside it.

    Each record gains the route of its model call.
    """
    client = run["client"]
    (burst,) = client["bursts"]
    window_start_s = client["started_unix"] + client["settings"]["warmup_s"] - run["gateway"]["started_unix"]
    records = read_records("burst-gateway")
    routes = {record["request_id"]: record.get("route", "") for record in records if record["phase"] == "inner"}
    calm_records = []
    burst_records = []
    for record in records:
        time_s = record["start_s"] - window_start_s
        if record["phase"] != "measure" or not 0 <= time_s < client["throughput"]["window_s"]:
            continue
        record["route"] = routes.get(record["request_id"], "")
        if burst["start_s"] <= time_s < burst["end_s"]:
            burst_records.append(record)
        else:
            calm_records.append(record)
    return calm_records, burst_records


def _format_targets(prediction: dict, report: dict, miss_share: float) -> str:
    predicted = {target["target"]: target for target in prediction["targets"]}
    rows = []
    for target in report["targets"]:
        text = target["target"]
        # The predicted cost is that of a cache miss, so it is spread over the hits too.
        rows.append((f"`{text}`", _format_value(predicted[text], miss_share), _format_value(target), target["verdict"]))
    return format_table(("Target", "Predicted", "Measured", "Verdict"), rows)


def _format_value(target: dict, cost_scale: float = 1.0) -> str:
    value = target["measured"]
    if target["target"].startswith("cost"):
        return f"${value * cost_scale:.5f}"
    if target["target"].startswith("burst"):
        return f"{value / 1000:.1f} s"
    return f"{value:,.0f} ms"


def _is_cache_hit(record: dict) -> bool:
    return record.get("outcome") in ("cached", "similar", "shared")


def _is_fully_reranked(record: dict) -> bool:
    return "rerank" in record.get("stages", ()) and "reranking" not in record.get("degraded", "")


def _format_shares(prediction: dict, calm: list[dict], burst: list[dict], miss_share: float) -> str:
    deployment = prediction["deployment"]
    pools = deployment["components"]
    misses = prediction["requests"]["sent"]
    total = misses / miss_share  # the plan simulates only the misses
    reranked = prediction["requests"]["ok"] - deployment["reliefs"].get("no-reranking", 0)

    def row(name: str, predicted_count: float, applies_to: Callable[[dict], bool]) -> list[str]:
        measured = [len(list(filter(applies_to, records))) / len(records) for records in (calm + burst, calm, burst)]
        return [name, *(f"{share:.1%}" for share in (predicted_count / total, *measured))]

    rows = [
        row("Fully reranked", reranked, _is_fully_reranked),
        row("Answered from the cache", total - misses, _is_cache_hit),
        row("Sent to the small model", pools["small"]["served"], lambda record: record.get("outcome") == "small"),
        row("Sent to the provider", pools["provider"]["served"], lambda record: record["route"].startswith("provider")),
        row("Degraded", deployment["degraded"], lambda record: record.get("degraded", "none") != "none"),
        row("Shed", deployment["shed"], lambda record: record["error"] == "shed"),
    ]
    periods = (f"Outside the burst ({len(calm):,} requests)", f"In the burst ({len(burst):,} requests)")
    return format_table(("Share of all requests", "Predicted", "Measured", *periods), rows)


def _format_latencies(prediction: dict, calm: list[dict], burst: list[dict]) -> str:
    calm_misses = [record for record in calm if not record["error"] and not _is_cache_hit(record)]
    burst_misses = [record for record in burst if not record["error"] and not _is_cache_hit(record)]
    rows = []
    for metric, name in (("ttft", "TTFT"), ("e2e", "End-to-end")):
        for percent in (50, 95):
            statistic = f"p{percent}"
            predicted = f"{prediction['latency_ms'][metric][statistic]:,.0f} ms"
            bounds = prediction["ranges"]["latency_ms"][metric][statistic]
            if bounds["high"]:
                predicted += f" ({bounds['low']:,.0f} to {bounds['high']:,.0f})"
            row = [f"{name} {statistic}", predicted]
            for records in (calm_misses + burst_misses, calm_misses, burst_misses):
                measured_ms = _percentile([record[f"{metric}_ms"] for record in records], percent)
                row.append(f"{measured_ms:,.0f} ms")
            rows.append(row)
    titles = ("Latency of cache misses, at the gateway", "Predicted", "Measured", "Outside the burst", "In the burst")
    return format_table(titles, rows)


def _percentile(values: list[float], percent: int) -> float:
    return sorted(values)[math.ceil(percent / 100 * len(values)) - 1]
