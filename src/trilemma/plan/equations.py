"""A level's mean step and mean TTFT as equations, which are quick and only roughly right.

Little's law gives a level's batch and its prefills from its rate and TPOT. The twin's step formula does the rest.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trilemma.plan.levels import Figures, Level
from trilemma.records.table import Floats
from trilemma.twin.settings import Batching, Twin

_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
QUEUED = 2.0  # TTFT this many times what the steps explain is waiting for room


class State(NamedTuple):
    """Of each level. What was not measured is NaN."""

    tpot: Floats
    ttft: Floats
    e2e: Floats
    per_ms: Floats


class Equations:
    def __init__(self, levels: Sequence[Level], twin: Twin) -> None:
        self.levels = levels
        self.inputs, self.outputs = np.array([level.lengths for level in levels]).T
        hits = [level.hits(twin)[level.typical] for level in levels]
        fresh = [level.inputs[level.typical] - own for level, own in zip(levels, hits, strict=True)]
        self._fresh = np.array([own.mean() for own in fresh])
        self._spread = np.array([np.quantile(own, _QUANTILES) for own in fresh]).T
        self._spread /= self._spread.mean(axis=0)
        self._pairs = np.array([(new * (old + new / 2)).mean() for new, old in zip(fresh, hits, strict=True)])
        self.context = np.array([level.context for level in levels])
        self.clients = np.array([level.concurrency or np.inf for level in levels])
        self._burstiness = np.array([level.burstiness for level in levels])
        self.requests = np.array([max(1, level.requests) for level in levels])
        self._decodes = self.outputs > 1.5
        self.measured = self.state_of([level.measured for level in levels])

    def state_of(self, figures: Sequence[Figures]) -> State:
        """From the same statistics as were measured, so that a simulation's compares with the measurement's."""
        return State(*np.array([_state(level, own) for level, own in zip(self.levels, figures, strict=True)]).T)

    def batch(self, twin: Twin, state: State) -> Floats:
        """The mean number of decoding requests that one of them finds, itself included."""
        others = state.per_ms * (self.outputs - 1) * self.step_of(state) * (1 - 1 / self.clients)
        batch: Floats = np.clip(others + self._burstiness, 1, twin.max_sequences or np.inf)
        return np.asarray(np.minimum(batch, np.maximum(1, (twin.max_kv_tokens or np.inf) / self.context)))

    def waits(self, twin: Twin, state: State) -> Floats:
        """Each level's time to its first token, or else its total time, over what steps and delays explain."""
        step, inside, outside = self.terms(twin, state)
        whole = state.e2e / (inside + outside + (self.outputs - 1) * step)
        return np.nan_to_num(np.where(np.isnan(state.ttft), whole, state.ttft / (inside + outside)), nan=np.inf)

    def step_of(self, state: State) -> Floats:
        guess = np.where(self._decodes, state.e2e / self.outputs, np.fmin(state.ttft, state.e2e) / 2)
        return np.nan_to_num(np.where(np.isnan(state.tpot), guess, state.tpot))

    def terms(self, twin: Twin, state: State) -> tuple[Floats, Floats, Floats]:
        """The mean step, and the parts of TTFT inside the engine and outside it."""
        batch, company = self.batch(twin, state), 1 - 1 / self.clients
        alone = twin.max_sequences == 1
        others = (batch - self._burstiness) * self._decodes * (batch > 1)
        busy = np.minimum(1, others)
        prompts = state.per_ms * self.step_of(state) * company * (not alone)
        prompts = prompts * np.where(self._decodes, np.maximum(self._burstiness, 1 - 1 / batch), 1)
        room = max(1.0, float(twin.max_batch_tokens or np.inf)) if twin.chunked_prefill else np.inf
        chunks = np.maximum(1, self._fresh / room)
        mixed = np.clip(prompts * chunks, 1e-9, 1)
        together = np.clip(prompts / mixed, 1 / chunks, twin.max_sequences or np.inf)

        def plain(rows: Floats) -> Floats:
            each = twin.decode_ms + twin.context_ms * self.context
            surplus = twin.prefill_ms * _hinge(rows - twin.free_tokens)
            return np.asarray(twin.step_ms + each * rows + twin.batch_ms * (np.sqrt(np.maximum(1, rows)) - 1) + surplus)

        def prefill(rows: Floats) -> Floats:
            tokens = _hinge(rows + together * self._fresh * self._spread - twin.free_tokens).mean(axis=0)
            tokens = tokens - _hinge(rows - twin.free_tokens)
            return np.asarray(
                twin.prefill_step_ms + twin.prefill_ms * tokens + twin.attention_ms * together * self._pairs
            )

        step = plain(batch) + mixed * prefill(batch) * (twin.batching is Batching.CONTINUOUS)
        own, between = plain(others) + prefill(others), plain(others)
        prefilling = np.clip(state.per_ms * own * company / together, 0, 1) * np.maximum(self._burstiness, mixed**4)
        inside = chunks * own + (prefilling * own + (1 - prefilling) * busy * between) / 2 * (not alone)
        fixed = twin.ttft_offset_ms + twin.ttft_jitter_ms + twin.batch_wait_ms * (twin.batching is Batching.DYNAMIC)
        lag = twin.ttft_request_ms * others + twin.ttft_steps * busy * step
        return step, inside, fixed + twin.ttft_token_ms * self.inputs + lag


def _state(level: Level, figures: Figures) -> tuple[float, float, float, float]:
    def central(metric: str) -> float:
        name = next((key for key in (f"{metric}.mean", f"{metric}.p50") if key in level.measured), "")
        return figures.get(name, np.nan)

    tpot, ttft, e2e, steps = central("tpot"), central("ttft"), central("e2e"), level.lengths[1] - 1
    if steps < 0.5:
        tpot, ttft = np.nan, e2e if np.isnan(ttft) else ttft
    elif np.isnan(tpot) and e2e > ttft:
        tpot = (e2e - ttft) / steps
    if np.isnan(e2e):
        e2e = ttft + np.nan_to_num(tpot) * steps
    rate = figures.get("rate", np.nan) if "rate" in level.measured else level.rate
    return tpot, ttft, e2e, rate / 1000 if rate else (level.concurrency or 1) / e2e


def _hinge(values: Floats) -> Floats:
    """max(0, x), rounded a little, as a batch that varies rounds it."""
    return np.asarray(np.logaddexp(0, values))
