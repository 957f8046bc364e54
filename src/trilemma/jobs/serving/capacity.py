"""A back end's slots, from a sweep of it."""

import math
from pathlib import Path

from trilemma.errors import InputError
from trilemma.records.sweeps import SweepEnding, sweep_folder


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
