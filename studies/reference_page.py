"""The results of the study of the reference deployment, as tables."""

import math
from collections.abc import Callable, Iterator

from studies.tools import machine, records, table

_SHARES: dict[str, Callable[[dict], bool]] = {
    "Reranked whole": lambda own: "rerank" in own.get("stages", ()) and "reranking" not in own.get("degraded", ""),
    "Cached": lambda own: own.get("outcome") in ("cached", "similar", "shared"),
    "To the small model": lambda own: own.get("outcome") == "small",
    "Overflowed to the provider": lambda own: own["route"].startswith("provider"),
    "Degraded": lambda own: own.get("degraded", "none") != "none",
    "Shed": lambda own: own["error"] == "shed",
}


def page(found: dict, plan: dict, result: dict, pack: dict, miss_share: float) -> Iterator[str]:
    prediction, report, (calm, burst) = plan["prediction"], pack["report"], _periods(result)
    yield (
        f"Measured on {machine()}. In the pilot, {miss_share:.0%} of the requests missed the cache, and "
        f"{found['SMALL_SHARE']} of those were easy. Their prompts had {found['INPUT'].replace('..', ' to ')} tokens, "
        f"reranking took {found['RERANKING']} and the other stages {found['STAGES']}. For that, `size` asks for "
        f"**{plan['replicas']['needed']} replicas** of the large model."
    )
    planned = {own["target"]: own for own in prediction["targets"]}
    rows = [
        (f"`{own['target']}`", _figure(planned[own["target"]], miss_share), _figure(own), own["verdict"])
        for own in report["targets"]
    ]
    yield table(("Target", "Predicted", "Measured", "Verdict"), rows)

    head = "Of all requests", "Predicted", "Measured", f"Calm, {len(calm):,} requests", f"In the burst, {len(burst):,}"
    guesses, periods = _predicted_shares(prediction, miss_share), (calm + burst, calm, burst)
    rows = [
        (name, f"{guesses[name]:.1%}", *(f"{sum(map(holds, own)) / len(own):.1%}" for own in periods))
        for name, holds in _SHARES.items()
    ]
    yield table(head, rows)

    misses = [[own for own in period if not own["error"] and not _SHARES["Cached"](own)] for period in periods]
    rows = []
    for metric, name in (("ttft", "TTFT"), ("e2e", "Total")):
        for statistic in ("p50", "p95"):
            span = prediction["ranges"]["latency_ms"][metric][statistic]
            guess = f"{prediction['latency_ms'][metric][statistic]:,.0f} ms"
            guess += f" ({span['low']:,.0f} to {span['high']:,.0f})" if span["high"] else ""
            seen = (_percentile([own[f"{metric}_ms"] for own in period], int(statistic[1:])) for period in misses)
            rows.append((f"{name} {statistic}", guess, *(f"{ms:,.0f} ms" for ms in seen)))
    yield table(("Of cache misses, at the gateway", "Predicted", "Measured", "Calm", "In the burst"), rows)

    checked = pack["verified"]
    holds = "recomputes" if checked["verified"] else "**does not recompute**"
    yield f"The evidence pack has {checked['files']} files, and `trilemma verify` {holds} it. It says:"
    yield f"> {checked['verdicts'][0]}"


def _periods(result: dict) -> tuple[list[dict], list[dict]]:
    """The gateway's records of the client's window, outside its burst and inside."""
    client, (burst,) = result["client"], result["client"]["bursts"]
    opens_s = client["started_unix"] + client["settings"]["warmup_s"] - result["gateway"]["started_unix"]
    periods: tuple[list[dict], list[dict]] = [], []
    rows = records("burst-gateway")
    routes = {own["request_id"]: own.get("route", "") for own in rows if own["phase"] == "inner"}
    for own in rows:
        if own["phase"] == "measure" and 0 <= (at_s := own["start_s"] - opens_s) < client["throughput"]["window_s"]:
            periods[burst["start_s"] <= at_s < burst["end_s"]].append(
                own | {"route": routes.get(own["request_id"], "")}
            )
    return periods


def _predicted_shares(prediction: dict, miss_share: float) -> dict[str, float]:
    deployment, each = prediction["deployment"], miss_share / prediction["requests"]["sent"]
    served = {name: own["served"] for name, own in deployment["components"].items()}
    reranked = prediction["requests"]["ok"] - deployment["reliefs"].get("no-reranking", 0)
    counts = (
        reranked,
        (1 - miss_share) / each,
        served["small"],
        served["provider"],
        deployment["degraded"],
        deployment["shed"],
    )
    return {name: count * each for name, count in zip(_SHARES, counts, strict=True)}


def _figure(target: dict, cost_scale: float = 1.0) -> str:
    """A predicted cost is of a miss, so it is spread over the hits too."""
    if target["target"].startswith("cost"):
        return f"${target['measured'] * cost_scale:.5f}"
    return f"{target['measured'] / 1000:.1f} s" if "burst" in target["target"] else f"{target['measured']:,.0f} ms"


def _percentile(values: list[float], percent: int) -> float:
    return sorted(values)[math.ceil(percent / 100 * len(values)) - 1]
