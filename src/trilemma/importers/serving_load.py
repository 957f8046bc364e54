"""The load of a run of vLLM's or SGLang's serving benchmark: a rate, a concurrency, a ramp or a trace."""

import contextlib
import itertools
import math

import numpy as np

from trilemma.importers.imported import Document, Imported, count, number, numbers, text
from trilemma.records.manifest import Stage
from trilemma.units import format_ms, format_share
from trilemma.workload.arrivals import pattern_of_burstiness

_RAMP_PIECES = 8
_WAIT_S = 0.01  # a shorter wait for a slot is the client's own overhead
_MOST_WAITING = 0.05


def read_load(run: Imported, document: Document) -> None:
    """Call it after the run's counts and latencies are read."""
    rate = _rate(document, "request_rate")
    limit = count(document, "max_concurrency")
    sent = (run.ok or 0) + (run.failed or 0)
    if strategy := text(document, "ramp_up_strategy"):
        _ramp(run, document, strategy, sent)
    elif text(document, "request_rate") == "trace" or text(document, "dataset_name") == "mooncake":
        _trace(run, "It replayed a trace")
    elif rate == math.inf and _left_over_time(run, document, limit, sent):
        _trace(run, "Its rate is given as infinite, but its requests left over time, as from a timed trace")
    elif rate == math.inf:
        run.concurrency = limit or sent or None
        return
    elif rate:
        run.rate = rate
        run.arrival = pattern_of_burstiness(_rate(document, "burstiness") or 1.0)
    if limit:
        _note_the_limit(run, document, limit)


def _rate(document: Document, key: str) -> float | None:
    """Infinity may be written as a number or as text."""
    value = document.get(key)
    if str(value).lower() in ("inf", "infinity"):
        return math.inf
    if not isinstance(value, str):
        return number(document, key)
    with contextlib.suppress(ValueError):
        return number({key: float(value)}, key)
    return None


def _ramp(run: Imported, document: Document, strategy: str, sent: int) -> None:
    """vLLM raises the rate with each request, not with time, so a ramp spends most of its time at low rates."""
    first = number(document, "ramp_up_start_rps")
    last = number(document, "ramp_up_end_rps")
    run.varying_load = f"a {strategy} ramp".replace("a e", "an e")
    if first and last and sent:
        run.varying_load += f" from {first:g} to {last:g} requests/s"
        spaced = np.geomspace if strategy == "exponential" else np.linspace
        start_s = 0.0
        for low, high in itertools.pairwise(spaced(first, last, _RAMP_PIECES + 1).tolist()):
            end_s = start_s + sent / _RAMP_PIECES / ((low + high) / 2)
            run.stages.append(Stage(round(start_s, 3), round(end_s, 3), round(low, 3), round(high, 3)))
            start_s = end_s
    run.notes.append(f"Its load was {run.varying_load}, so its figures blend those rates and hold for none of them.")


def _trace(run: Imported, evidence: str) -> None:
    run.varying_load = "a trace's recorded times"
    run.notes.append(f"{evidence}, so it has no one rate or concurrency.")


def _left_over_time(run: Imported, document: Document, limit: int | None, sent: int) -> bool:
    """vLLM's result does not say that it followed a trace's times. At an infinite rate, all are due at once."""
    half_s = (run.duration_s or 0) / 2
    starts = numbers(document, "start_times")
    waits = numbers(document, "queue_times")
    if len(waits) == len(starts) or not limit:
        due = [
            start - wait for start, wait in itertools.zip_longest(starts, waits[: len(starts)], fillvalue=0) if start
        ]
        if due:
            return max(due) - min(due) > max(1.0, half_s)
    if limit:
        return False
    if latencies := numbers(document, "latencies"):
        return not run.failed and max(latencies) < half_s
    peak = count(document, "max_concurrent_requests")
    return peak is not None and 0 < peak < (run.ok or sent) / 2


def _note_the_limit(run: Imported, document: Document, limit: int) -> None:
    run.notes.append(f"At most {limit:,} were in flight, and its latencies leave out the wait for a slot.")
    run.most_in_flight = limit
    waits = numbers(document, "queue_times")
    share = sum(wait > _WAIT_S for wait in waits) / max(1, len(waits))
    if share > _MOST_WAITING:
        run.held_back = (
            f"{format_share(share)} of its requests waited in the client, for up to {format_ms(max(waits) * 1000)}, "
            "which its latencies leave out"
        )
        run.notes.append(f"The server did not get the stated load: {run.held_back}.")
