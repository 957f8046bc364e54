"""A level is one load on one replica, with what was measured. It holds all that is needed to send it to a twin."""

from dataclasses import dataclass, field
from functools import cached_property
from math import inf, isnan
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from trilemma.analysis.statistics import PERCENTILES, percentile
from trilemma.records.table import Floats
from trilemma.twin.demand import draw_jitters
from trilemma.twin.engine import Chain, Fleet, Sequence
from trilemma.twin.settings import STATISTICS, Twin

Figures = dict[str, float]  # such as "ttft.p99" in milliseconds, and "rate" a second
_CLEAR_SHARE = 0.2


@dataclass(eq=False, kw_only=True)
class Level:
    """A closed loop has a `concurrency` and goes round its lengths. An open one has a time for each request.

    Requests count if their positions are within `counted` and they end by `cutoff_ms`. `cached` is what the
    server said it had cached; where it did not say, `shared` is what it could have. A request whose shared
    tokens open all the prompts of its segment has that segment's number in `openings`, and any other has NaN.
    """

    name: str
    source: str
    inputs: Floats
    outputs: Floats
    cached: Floats | None = None
    shared: Floats | None = None
    openings: Floats | None = None
    concurrency: int | None = None
    sends_ms: Floats | None = None
    most_requests: float = inf
    counted: tuple[int, float] = (0, inf)
    typical: slice = field(default_factory=lambda: slice(None))  # the requests whose lengths stand for it
    cutoff_ms: float = inf
    rate: float | None = None  # offered, a second
    requests: int
    most_decoding: int = 0  # seen at one moment, where records tell
    most_kv_tokens: int = 0  # likewise, without the tokens that requests may have shared
    was_preempted: bool = False  # by the server's own counter
    measured: Figures = field(default_factory=dict)

    @cached_property
    def lengths(self) -> tuple[float, float]:
        return float(self.inputs[self.typical].mean()), float(self.outputs[self.typical].mean())

    @cached_property
    def context(self) -> float:
        """Of a decoding request, on average over its steps."""
        inputs, outputs = self.inputs[self.typical], self.outputs[self.typical]
        steps = outputs - 1 + 1e-9
        return float(((inputs + outputs / 2) * steps).sum() / steps.sum())

    @cached_property
    def burstiness(self) -> float:
        """The squared coefficient of variation of the gaps between arrivals, up to Poisson's 1."""
        if self.sends_ms is None or len(gaps := np.diff(self.sends_ms)) < 2 or not gaps.any():
            return 1.0
        return min(1.0, float(gaps.var() / gaps.mean() ** 2))

    @cached_property
    def repeated_share(self) -> float:
        """The share of the input that a prefix cache could have held."""
        return 0.0 if self.shared is None else float(self.shared.sum() / self.inputs.sum())

    @property
    def shares_prefixes(self) -> bool:
        return self.repeated_share > _CLEAR_SHARE

    def chains(self, hits: list[int]) -> list[Chain | None]:
        """Names each request's cached opening, so that a replay keeps it in memory once."""
        if self.openings is None:
            return [None] * len(hits)
        pairs = zip(self.openings.tolist(), hits, strict=True)
        return [[(opening, hit)] if hit and not isnan(opening) else None for opening, hit in pairs]

    def hits(self, twin: Twin) -> Floats:
        known = self.cached if self.cached is not None else self.shared if twin.prefix_cache else None
        return np.zeros(len(self.inputs)) if known is None else np.minimum(known, self.inputs - 1)


class Replay(NamedTuple):
    """Of the requests that count. `draws` are their shares of the jitter."""

    figures: Figures
    ttft_ms: Floats
    draws: Floats
    work: int


def replay(level: Level, twin: Twin) -> Replay:
    draws = draw_jitters(np.random.default_rng(0), len(level.inputs))
    delays = twin.request_delay_ms(level.inputs, draws).tolist()
    inputs, outputs, hits = (column.astype(int).tolist() for column in (level.inputs, level.outputs, level.hits(twin)))
    chains = level.chains(hits)
    fleet, offset = Fleet(twin), twin.ttft_offset_ms
    if level.sends_ms is not None:
        sent = list(map(Sequence, (level.sends_ms + offset).tolist(), inputs, outputs, delays, hits, chains))
        fleet.serve(sent, level.cutoff_ms)
    else:
        sent = _in_a_closed_loop(level, fleet, offset, list(zip(inputs, outputs, delays, hits, chains, strict=True)))
    arrival, first, end, delay, tokens = (
        np.fromiter(map(attrgetter(name), sent), np.float64, len(sent))
        for name in ("arrival_ms", "first_ms", "end_ms", "delay_ms", "output_tokens")
    )
    start, positions = arrival - offset, np.arange(len(sent))
    rows = (positions >= level.counted[0]) & (positions < level.counted[1])
    rows &= (end + delay <= level.cutoff_ms) & np.isfinite(end)
    start, first, end, delay, tokens = (column[rows] for column in (start, first, end, delay, tokens))
    ttft, tpot = first + delay - start, ((end - first) / np.maximum(1, tokens - 1))[tokens > 1]
    figures = figures_of({"ttft": ttft, "tpot": tpot, "e2e": end + delay - start})
    if rows.any():
        span_ms = level.cutoff_ms if level.cutoff_ms < inf else float((end + delay).max() - start.min())
        figures["rate"] = 1000 * len(start) / span_ms
    return Replay(figures, ttft, np.resize(draws, len(sent))[rows], len(sent))


def figures_of(values: dict[str, Floats]) -> Figures:
    figures = {}
    for metric, column in values.items():
        if len(ordered := np.sort(column[~np.isnan(column)])):
            figures[f"{metric}.mean"] = float(ordered.mean())
            figures |= {f"{metric}.{name}": percentile(ordered, PERCENTILES[name]) for name in STATISTICS[1:]}
    return figures


def _in_a_closed_loop(
    level: Level, fleet: Fleet, offset_ms: float, requests: list[tuple[int, int, float, int, Chain | None]]
) -> list[Sequence]:
    sent: list[Sequence] = []

    def send(moment_ms: float) -> None:
        if len(sent) < level.most_requests:
            sent.append(Sequence(moment_ms + offset_ms, *requests[len(sent) % len(requests)]))
            fleet.send(sent[-1])

    for _ in range(level.concurrency or 1):
        send(0.0)
    while ended := fleet.next_end(level.cutoff_ms):
        send(ended[0])
    return sent
