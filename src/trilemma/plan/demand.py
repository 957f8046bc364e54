"""Traffic as a twin takes it: lengths as its server counts them, and openings as chains of named pieces."""

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from trilemma.errors import InputError
from trilemma.records.manifest import Window
from trilemma.records.table import Floats
from trilemma.twin.prefixes import Chain
from trilemma.twin.stored import Server
from trilemma.workload.request import Request
from trilemma.workload.traffic import Traffic

MOST_REQUESTS, _OPENING_S = 3_000_000, 60.0
OPENING = "opening"  # names the piece that all of a segment's requests share


def check_size(count: float) -> None:
    if count > MOST_REQUESTS:
        raise InputError(f"a simulation may have up to {MOST_REQUESTS:,} requests; shorten it, or lower the load")


@dataclass
class Arrivals:
    """Single calls, as columns. Lengths are those asked for, and `batch_size` is 0 where there is none."""

    due_s: Floats
    inputs: Floats
    outputs: Floats
    segments: Floats
    shared: Floats
    batch_size: Floats
    chains: np.typing.NDArray[np.object_]

    def __len__(self) -> int:
        return len(self.due_s)

    def __getitem__(self, rows: slice | np.typing.NDArray[np.bool_]) -> "Arrivals":
        return Arrivals(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, more: "Arrivals") -> "Arrivals":
        return Arrivals(*(np.concatenate([getattr(own, field.name) for own in (self, more)]) for field in fields(self)))


class Demand:
    """It keeps what it has drawn, so that many simulations of it pay once. With `segment`, it is that one's alone."""

    def __init__(self, traffic: Traffic, server: Server, segment: int | None = None) -> None:
        self.traffic, self.server, self.segment, self.window = traffic, server, segment, traffic.window
        self.ratios = [
            (own.has_estimated_lengths and server.text_ratio) or server.token_ratio for own in traffic.segments
        ]
        self.share = 1.0 if segment is None else traffic.segments[segment].share
        self.concurrency = traffic.concurrency and max(1, round(traffic.concurrency * self.share))
        self.max_in_flight = traffic.max_in_flight and max(1, round(traffic.max_in_flight * self.share))
        self.has_tasks = any(own.has_tasks for own in traffic.segments)
        self.is_fixed = not (self.concurrency or self.max_in_flight or self.has_tasks)  # whatever the server does
        if self.window.requests and segment is not None:
            self.window = Window(self.window.warmup_s, None, max(1, round(self.window.requests * self.share)))
        check_size(sum(count or 0 for count in traffic.planned()) * self.share)
        self._drawn: Arrivals | None = None
        self.origin_s = 0.0  # of an excerpt's window, in the whole one's
        self._stream, self._ended = self.requests(), False

    def __reduce__(self) -> tuple[type["Demand"], tuple[Traffic, Server, int | None]]:
        return Demand, (self.traffic, self.server, self.segment)

    def requests(self) -> Iterator[Request]:
        """They end where a trace does."""
        lasting = itertools.takewhile(lambda request: request.due_s != math.inf, self.traffic.requests())
        return (request for request in lasting if self.segment in (None, request.segment))

    @cached_property
    def opening(self) -> Arrivals:
        """Of an open loop: its warm-up and its window."""
        window = self.window
        if window.duration_s is not None:
            return self.between(0.0, window.warmup_s + window.duration_s)
        count = len(self.between(0.0, window.warmup_s)) + (window.requests or 0)
        return self._draw(math.inf, count)[:count]

    @cached_property
    def opening_rate(self) -> float:
        """Calls a second at the start. It is 0 for a closed loop, which asks for none."""
        traffic = self.traffic
        if traffic.trace:
            span_s = max(1.0, min(_OPENING_S, *(own.start_s for own in traffic.bursts), traffic.trace.times_s[-1]))
            return (traffic.trace.calm or traffic.trace).rows_before(span_s) / span_s * self.share
        rate = traffic.stages[0].rate_from if traffic.stages else traffic.rate or 0.0
        return rate * self.share * traffic.typical.calls

    def between(self, start_s: float, end_s: float) -> Arrivals:
        drawn = self._draw(end_s, math.inf)
        return drawn[slice(*np.searchsorted(drawn.due_s, [start_s, end_s]).tolist())]

    def excerpt(self, count: int) -> "Demand":
        """Its busiest stretch of this many arrivals, of which the first tenth is a warm-up."""
        arrivals, part = self.opening, Demand(self.traffic, self.server, self.segment)
        first = int(np.argmin(arrivals.due_s[count:] - arrivals.due_s[:-count]))
        chosen = arrivals[first : first + count]
        part._drawn, part._ended = replace(chosen, due_s=chosen.due_s - chosen.due_s[0]), True
        part.window = Window(float(part._drawn.due_s[count // 10]), None, count)
        part.origin_s = float(chosen.due_s[count // 10]) - self.window.warmup_s
        part.opening_rate = count // 10 / (part.window.warmup_s or 1.0)
        return part

    def counted(self, arrivals: Arrivals) -> Floats:
        ratios: Floats = np.take(self.ratios, arrivals.segments.astype(np.intp))
        return np.maximum(1, np.round(arrivals.inputs * ratios + self.server.template_tokens))

    def chain(self, request: Request) -> list[tuple[Hashable, int]]:
        pieces: list[tuple[Hashable, int]] = []
        left = request.input_tokens
        for name in request.blocks or ():
            pieces.append((name, min(left, request.block_tokens)))
            left -= pieces[-1][1]
        if request.shared_tokens and not request.blocks:
            pieces.append(((OPENING, request.segment), request.shared_tokens))
        if request.prompts and not request.salted:
            pieces.append((hash(tuple(request.prompts)), left - request.shared_tokens))
        return [(name, round(tokens * self.ratios[request.segment])) for name, tokens in pieces if tokens > 0]

    def _draw(self, until_s: float, count: float) -> Arrivals:
        if self._drawn is None:
            self._drawn = self._of_a_plain_trace() or self._next(1)
        while not self._ended and len(self._drawn) < count and self._drawn.due_s[-1] < until_s:
            check_size(len(self._drawn))
            rate = (self.traffic.peak_rate or 1) * self.share
            wanted = min(count - len(self._drawn), (until_s - self._drawn.due_s[-1]) * rate)
            self._drawn += self._next(int(min(max(64, len(self._drawn)), wanted + 16)))
        return self._drawn

    def _next(self, count: int) -> Arrivals:
        requests = list(itertools.islice(self._stream, count))
        self._ended = len(requests) < count
        rows = [
            (r.due_s or 0.0, r.input_tokens, r.output_tokens, r.segment, r.shared_tokens, r.batch_size or 0)
            for r in requests
        ]
        chains: Iterator[Chain | None] = (
            self.chain(r) if r.shared_tokens or r.blocks or r.prompts else None for r in requests
        )
        due_s, inputs, outputs, segments, shared, sizes = np.array(rows, np.float64).reshape(-1, 6).T
        return Arrivals(due_s, inputs, outputs, segments, shared, sizes, np.fromiter(chains, object, len(requests)))

    def _of_a_plain_trace(self) -> Arrivals | None:
        """Its columns are arrays already, so only the warm-up is drawn."""
        trace, (segment, *others) = self.traffic.trace, self.traffic.segments
        if not trace or trace.input_tokens is None or trace.output_tokens is None or trace.blocks or others:
            return None
        if segment.prompts or segment.batch_size or segment.shared_prefix or not segment.generates:
            return None
        if not (trace.input_tokens.all() and trace.output_tokens.all()):
            return None
        warmup, zeros = self._next(self.traffic.planned()[0] or 0), np.zeros(len(trace))
        lengths = trace.input_tokens.astype(np.float64), trace.output_tokens.astype(np.float64)
        self._ended = True
        return warmup + Arrivals(
            trace.times_s + self.window.warmup_s, *lengths, zeros, zeros, zeros, np.full(len(trace), None)
        )
