"""Plans the stages of other lengths that a twin's fit needs. No clock or I/O.

Each is a count of requests with no warm-up, since a fit replays all of it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trilemma.plan.saturation import Saturation
from trilemma.plan.server_queue import ServerQueue
from trilemma.plan.stages import Stage, Step
from trilemma.plan.sweep_aim import Aim, Left, spent_s, start_up_s
from trilemma.records.manifest import Window
from trilemma.records.sweeps import Kind

_FIT_SHARE = 0.27
_LONGEST_INPUT, _MOST_REQUESTS = 16_000, 5000
_ALONE_WEIGHT = 0.4  # of a busy stage's time, since one request at a time varies little


class _Load(NamedTuple):
    label: str
    clients: int
    lengths: tuple[int, int]
    shared_prefix: float = 0.0


class FitPlanner:
    def __init__(self, aim: Aim, stages: Sequence[Stage], saturation: Saturation, server: ServerQueue) -> None:
        assert aim.fit_lengths is not None
        self._aim = aim
        self._lengths = aim.fit_lengths
        self._saturation = saturation
        self._server = server
        self._done = [stage for stage in stages if stage.kind is Kind.FIT and stage.complete]
        self._start_s = start_up_s(stages)
        self._share = _FIT_SHARE if aim.fewest else 1.0
        self._unspent_s = self._share * aim.budget_s - spent_s(stages, Kind.FIT)

    def next_step(self, left: Left) -> Step | None:
        tried = {stage.label for stage in self._done}
        wanted = [load for load in self._loads() if load.label not in tried]
        allowed_s = min(left.seconds, self._unspent_s)
        room_s = left.seconds if len(tried) < 2 else allowed_s  # without the first two there is no twin
        weights = sum(map(self._weight, wanted))
        for load in wanted:
            part = self._weight(load) / weights
            smaller = self._within(load, 1.5 * part * allowed_s)
            least = _least_requests(smaller)
            if self._seconds(smaller, least) >= room_s or least * self._longer(load) >= left.requests:
                continue
            spare_s = part * allowed_s - self._seconds(smaller, 0)
            affordable = self._share * part * left.requests / self._longer(load)
            count = max(least, min(spare_s / self._each_s(smaller), affordable, _MOST_REQUESTS))
            return Step(
                kind=Kind.FIT,
                label=load.label,
                concurrency=smaller.clients,
                lengths=load.lengths,
                shared_prefix=load.shared_prefix,
                window=Window(requests=int(count)),
            )
        return None

    def _loads(self) -> Iterator[_Load]:
        """Long prompts show prefill and KV memory, long replies the cost of context, and short prompts a request's."""
        input_tokens, output_tokens = self._lengths
        alone = self._aim.replicas
        many = min(self._aim.max_concurrency, max(2 * alone, self._saturation.concurrency or 1))
        name = "long-in"
        long_input = max(32, min(4 * input_tokens, max(_LONGEST_INPUT, 2 * input_tokens)))
        if any(stage.failed_share > 0.1 and str(stage.label).startswith("long-in") for stage in self._done):
            name = "longer-in"
            long_input = round(1.6 * input_tokens)
        short_input = max(8, input_tokens // 4)
        yield _Load(f"{name}-alone", alone, (long_input, _shortened(output_tokens, 4)))
        yield _Load(f"{name}-busy", max(2 * alone, many // 2), (long_input, output_tokens))
        if self._aim.prefixes:
            yield _Load("shared-prefix", alone, (long_input, _shortened(output_tokens, 4)), 0.8)
        yield _Load("short-in-alone", alone, (short_input, _shortened(output_tokens, 2)))
        yield _Load("short-in-busy", max(2 * alone, many // 4), (short_input, 3 * output_tokens))

    def _within(self, load: _Load, seconds: float) -> _Load:
        """With fewer clients, if that is needed to end in this time and saves much of it."""
        while load.clients >= 4 * self._aim.replicas:
            fewer = load._replace(clients=load.clients // 2)
            whole_s = self._seconds(load, _least_requests(load))
            if whole_s <= seconds or self._seconds(fewer, _least_requests(fewer)) > 0.8 * whole_s:
                break
            load = fewer
        return load

    def _weight(self, load: _Load) -> float:
        return _ALONE_WEIGHT if load.clients == self._aim.replicas else 1.0

    def _longer(self, load: _Load) -> float:
        """How many times as long as the workload's its prompts or its replies are."""
        return max(1.0, *(new / max(1, old) for new, old in zip(load.lengths, self._lengths, strict=True)))

    def _reply_s(self, load: _Load) -> float:
        queue = self._server.at(0.0)
        usual_s = queue.service_s_at(min(load.clients, queue.slots))
        first_token_s = self._server.alone.first_token_s
        if first_token_s is None or not self._lengths[1]:
            return usual_s * math.pow(self._longer(load), 0.8)
        prefill_s = first_token_s * max(1.0, load.lengths[0] / max(1, self._lengths[0]))
        return prefill_s + max(0.0, usual_s - first_token_s) * load.lengths[1] / self._lengths[1]

    def _each_s(self, load: _Load) -> float:
        """The time from one request's end to the next one's."""
        each_s = self._reply_s(load) / min(load.clients, self._server.slots)
        if load.clients == self._aim.replicas:
            return each_s
        return max(each_s, math.pow(self._longer(load), 0.8) / self._saturation.value)

    def _seconds(self, load: _Load, requests: int) -> float:
        """The last requests end with the server half empty."""
        return self._start_s + requests * self._each_s(load) + self._reply_s(load) / 2


def _least_requests(load: _Load) -> int:
    return max(4, 2 * load.clients)


def _shortened(output_tokens: int, factor: int) -> int:
    """A workload without output keeps none."""
    return max(8, output_tokens // factor) if output_tokens else 0
