"""What the timeline says about the window: the server's own view, and the resources that were used."""

import msgspec
from msgspec.structs import replace

from trilemma.judge.sample import Sample
from trilemma.judge.throughput import Deliveries
from trilemma.records.manifest import Manifest
from trilemma.records.table import Table
from trilemma.records.timeline import Timeline

_STEPS = ("queue", "prefill", "decode", "ttft", "itl")
_CONSUMED = {
    "cpu_s": ("process_cpu_s_total", "process"),
    "gpu_s": ("gpu_busy_s_total", "gpu"),
    "gpu_energy_j": ("gpu_energy_j_total", "gpu"),
    "cpu_energy_j": ("cpu_energy_j_total", "rapl"),
}


class Level(msgspec.Struct):
    mean: float | None = None
    max: float | None = None


class ServerTime(msgspec.Struct):
    total_s: float | None = None
    mean_ms: float | None = None


class ServerView(msgspec.Struct):
    """It covers all of the server's traffic, and not only this run's."""

    running: Level
    waiting: Level
    kv_use: Level
    time: dict[str, ServerTime]
    cache_hit_share: float | None
    preemptions: int | None


class Consumption(msgspec.Struct):
    """If it is unknown, `absent` says why."""

    total: float | None = None
    per_request: float | None = None
    per_token: float | None = None
    per_output_token: float | None = None
    absent: str | None = None


class Resources(msgspec.Struct, kw_only=True):
    process: str | None
    memory_bytes: Level
    gpu_memory_bytes: Level
    cpu_s: Consumption
    gpu_s: Consumption
    gpu_energy_j: Consumption
    cpu_energy_j: Consumption


def server_view(sample: Sample, timeline: Timeline) -> ServerView | None:
    if not sample.manifest.settings.get("metrics"):
        return None

    def rise(name: str) -> float | None:
        counter = f"server_{name}_total"
        return timeline.rise(counter, *timeline.widened(counter, *sample.window_s))

    def time_of(step: str) -> ServerTime:
        seconds = rise(f"{step}_s")
        return ServerTime(_per(seconds, 1), _per(seconds and seconds * 1000, rise(f"{step}_count")))

    running, waiting, kv_use = (_level(sample, timeline, f"server_{name}") for name in ("running", "waiting", "kv_use"))
    preemptions = rise("preemptions")
    return ServerView(
        running=running,
        waiting=waiting,
        kv_use=kv_use,
        time={step: time_of(step) for step in _STEPS},
        cache_hit_share=_per(rise("cache_hits"), rise("cache_queries")),
        preemptions=None if preemptions is None else round(preemptions),
    )


def resources_of(sample: Sample, timeline: Timeline) -> Resources | None:
    manifest, (start, end) = sample.manifest, sample.window_s
    if not manifest.settings.get("process") and not manifest.settings.get("gpus"):
        return None
    requests = given = made = 0.0
    if deliveries := Deliveries.of(sample):
        rates = deliveries.requests(), deliveries.input_tokens(), deliveries.output_tokens()
        requests, given, made = (float(slices.mean()) * (end - start) for slices in rates)

    def consumption(counter: str, gauge: str) -> Consumption:
        if (total := timeline.rise(counter, start, end)) is None:
            return Consumption(absent=manifest.unwatched.get(gauge, "it was not readable throughout the window"))
        return Consumption(_per(total, 1), _per(total, requests), _per(total, given + made), _per(total, made))

    return Resources(
        process=manifest.settings.get("process"),
        memory_bytes=_level(sample, timeline, "process_memory_bytes"),
        gpu_memory_bytes=_level(sample, timeline, "gpu_memory_bytes"),
        **{name: consumption(*source) for name, source in _CONSUMED.items()},
    )


def with_power(table: Table, manifest: Manifest, timeline: Timeline) -> Manifest:
    """Where energy has a price and no stated power, with the power that was read during the window."""
    if (costs := manifest.costs) is None or not costs.lacks_power:
        return manifest
    start, end = Sample(table, manifest).window_s
    gpu, cpu = (timeline.rise(f"{part}_energy_j_total", start, end) for part in ("gpu", "cpu"))
    if (gpu is None and cpu is None) or end <= start:
        return manifest
    watts = ((gpu or 0) + (cpu or 0)) / (end - start) / costs.replicas
    return replace(manifest, costs=replace(costs, replica_watts=watts, watts_measured=True))


def client_busy_share(sample: Sample, timeline: Timeline) -> float | None:
    return _per(*(timeline.rise(f"client_{kind}_s_total", *sample.window_s) for kind in ("busy", "core")))


def _level(sample: Sample, timeline: Timeline, name: str) -> Level:
    values = timeline.levels(name, *sample.window_s)
    return Level(round(float(values.mean()), 6), float(values.max())) if len(values) else Level()


def _per(total: float | None, count: float | None) -> float | None:
    return None if total is None or not count else float(f"{total / count:.9g}")
