"""A backend's slots: as they are given, from a sweep of it, or adaptive where there is a target to hold."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trilemma import units
from trilemma.errors import InputError
from trilemma.gateway.setup import USUAL_METRICS_PATH, Backend, Pool
from trilemma.jobs.serving.sections import Section
from trilemma.jobs.values import count_within, within
from trilemma.judge.targets import LATENCIES, Target
from trilemma.records.sweeps import SweepEnding, sweep_folder

_parse_reserved = within(units.parse_share, 0, 0.95, "a share from 0% to 95%")


def capacity_of(section: Section) -> dict[str, Any]:
    """Returns the fields of a pool that its `slots`, `sweep` and `reserved` set."""
    written = section.raw("slots")
    slots = None if written in ("adaptive", "unlimited") else section.whole("slots", _parse_slots)
    if sweep := section.file("sweep"):
        if "slots" in section:
            raise section.error("sweep", "it and slots exclude each other; remove one")
        slots = section.parsed("sweep", sweep, lambda text: slots_from_sweep(Path(text)))
    section.allow("metrics")
    reserved = section.get("reserved", _parse_reserved) or 0.0
    return {"slots": slots, "adapts": written == "adaptive", "reserved": reserved}


def with_admission(pools: Sequence[Pool], sections: Mapping[str, Section], targets: Sequence[Target]) -> list[Pool]:
    """Gives adaptive slots to the pools of replicas that state none, if there is a target on latency.

    A hosted API is left alone: its latency does not come from this gateway's load, and it says when to slow down.
    """
    has_target = any(target.metric in (*LATENCIES, "goodput") for target in targets)
    finished = []
    for pool in pools:
        section = sections[pool.name]
        is_stated = "slots" in section or "sweep" in section
        adapts = pool.adapts or (has_target and pool.kind == "replicas" and not is_stated)
        if pool.reserved and not (pool.slots or adapts):
            raise section.error("reserved", "it needs slots or sweep too, or a target on latency")
        path = section.get("metrics", _parse_metrics)
        backends = [_with_metrics(backend, pool, path) for backend in pool.backends]
        finished.append(replace(pool, adapts=adapts, backends=backends))
    return finished


def _with_metrics(backend: Backend, pool: Pool, path: str | None) -> Backend:
    if path == "none" or (path is None and pool.kind == "api"):
        return backend
    usual_path = backend.url.path.removesuffix("/v1") + USUAL_METRICS_PATH
    return replace(backend, metrics=replace(backend.url, path=path or usual_path))


def _parse_metrics(text: str) -> str:
    if text != "none" and not (text.startswith("/") and text.isascii() and text.isprintable() and " " not in text):
        raise InputError('expected a path such as "/metrics", or "none"')
    return text


def _parse_slots(text: str) -> float:
    try:
        return count_within(1, 10**6)(text)
    except InputError:
        expected = 'a number from 1 to 1,000,000, "adaptive" or "unlimited"'
        raise InputError(f"expected {expected}, not {text[:60]!r}") from None


def slots_from_sweep(path: Path) -> int:
    """Where throughput stops growing, or fewer if the sweep's targets break first.

    By Little's law the highest rate that meets them has a mean number in flight, and swings by about its root.
    """
    from trilemma.jobs.restating import Restater
    from trilemma.jobs.stored_sweep import recompute_sweep

    if (folder := sweep_folder(path)) is None:
        raise InputError(f"{path} is not a sweep; name a folder that `trilemma sweep` wrote")
    sweep = recompute_sweep(folder, Restater())
    if sweep.ending not in (SweepEnding.COMPLETE, SweepEnding.MAX_SPEND):
        raise InputError(f"{path} is a sweep that did not finish; the same command with --out {path} goes on with it")
    knee, rate = sweep.saturation.concurrency if sweep.saturation else None, sweep.max_rate.value
    limits = [knee / sweep.replicas] if knee else []
    timed = [(own.sent_rps, ms) for own in sweep.stages if own.latency_ms and (ms := own.latency_ms["e2e"].mean)]
    if rate and timed:
        in_flight = rate / sweep.replicas * min(timed, key=lambda own: abs(own[0] - rate))[1] / 1000
        limits.append(in_flight + math.sqrt(in_flight))
    if not limits:
        raise InputError(f"{path} found neither saturation nor a rate; run the sweep for longer")
    return max(1, math.ceil(min(limits)))
