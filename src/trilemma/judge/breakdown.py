"""Where requests' time went. Only what was measured or reported is named; the rest is `unattributed`."""

import msgspec
import numpy as np

from trilemma.judge.sample import Sample
from trilemma.judge.statistics import percentile
from trilemma.records.table import Floats

_OUTSIDE = {"held": "held_ms", "connect": "connect_ms", "tls": "tls_ms", "network": "rtt_ms"}
_INSIDE = {name: f"server_{name}_ms" for name in ("queue", "load", "prefill", "decode")}
_ROUNDING_MS, _CLOCK_DRIFT = 2.0, 0.002


class Slice(msgspec.Struct):
    """`mean_ms` is over all successes, so that the slices add up. The percentiles are of those that had it."""

    requests: int = 0
    mean_ms: float | None = None
    share: float | None = None
    p50_ms: float | None = None
    p99_ms: float | None = None


class Breakdown(msgspec.Struct):
    dns_ms: float | None  # of the one look-up before the run, which is in no request's time
    parts: dict[str, Slice]
    implausible: int  # requests for which the server reported more time than they took


def breakdown_of(sample: Sample) -> Breakdown:
    table, total = sample.table, sample.table["e2e_ms"][sample.ok]
    parts = {name: table[column][sample.ok] for name, column in (_OUTSIDE | _INSIDE).items()}
    named = _sum([parts[name] for name in _INSIDE])
    parts["server_other"] = np.maximum(0, table["server_total_ms"][sample.ok] - named)
    implausible = named + np.nan_to_num(parts["server_other"]) > total * (1 + _CLOCK_DRIFT) + _ROUNDING_MS
    for name in (*_INSIDE, "server_other"):
        parts[name] = np.where(implausible, np.nan, parts[name])
    parts["unattributed"] = total - _sum(list(parts.values()))
    slices = {name: _slice(values, total) for name, values in parts.items()}
    return Breakdown(sample.manifest.dns_ms, slices, int(implausible.sum()))


def _sum(columns: list[Floats]) -> Floats:
    return np.asarray(sum(np.where(np.isnan(values), 0.0, values) for values in columns))


def _slice(values: Floats, total: Floats) -> Slice:
    if not len(known := np.sort(values[~np.isnan(values)])):
        return Slice()
    share = round(float(known.sum() / total.sum()), 6) if total.any() else None
    mean = round(float(known.sum()) / len(total), 6)
    return Slice(len(known), mean, share, *(round(percentile(known, q), 6) for q in (0.5, 0.99)))
