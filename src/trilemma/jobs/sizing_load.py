"""The load that replicas are sized under. `size` and `frontier` both take it from here, so they simulate the same."""

from pathlib import Path

import numpy as np

from trilemma.analysis.steady_state import MIN_INDEPENDENT_PERIODS, mean_residual_time_s
from trilemma.capacity.simulator.rating import max_batch_size, saturation_rate
from trilemma.errors import InputError
from trilemma.jobs.deploying import has_a_schedule, long_enough, reference_twin
from trilemma.jobs.layout import Layout
from trilemma.jobs.scenario import scenario_of
from trilemma.jobs.settings import Settings
from trilemma.plan.size_load import Load, is_promised_throughput
from trilemma.plan.sizing import Reserve
from trilemma.policy.backends import Balancer
from trilemma.twin.demand import Mix
from trilemma.twin.fitted import FittedTwin

_OTHER_LOADS = ("stages", "burst", "trace", "concurrency")
_SHORTEST_WARMUP_S = 10.0
_SHORTEST_WINDOW_S = 60.0
_HOUR_S = 3600.0
_LONGEST_WINDOW_S = 4 * _HOUR_S
_USUAL_CALLS = 20_000
_FEWEST_CALLS = 10_000
_MOST_CALLS = 300_000
_WARMUP_PERIODS = 4  # a period is the mean time that a request in flight still has to run
_WINDOW_PERIODS = 2 * MIN_INDEPENDENT_PERIODS


def reserve_of(settings: Settings) -> Reserve:
    return Reserve(headroom=settings["headroom"], spares=settings["spares"])


def may_lengthen(settings: Settings) -> bool:
    """Returns whether the user left the length of the simulation to us."""
    return not settings["duration"] and not settings["requests"]


def sizing_load(twin: Path | None, settings: Settings) -> Settings:
    """Returns the settings with the promised rate, and with a warm-up and a window wherever the user chose none."""
    layout = Layout.of(settings)
    fitted = reference_twin(twin, layout)
    settings = with_the_promised_rate(fitted, settings)
    if settings["trace"]:
        return settings
    mix = _sample(fitted, settings).mix
    period_s = _period_s(fitted, mix, layout)
    calls_per_s = mix.per_s or (settings["concurrency"] or 1) / _idle_life_s(fitted, mix)
    longest_s = _MOST_CALLS / calls_per_s
    if not settings.is_given("warmup"):
        warmup_s = min(max(_SHORTEST_WARMUP_S, _WARMUP_PERIODS * period_s), longest_s, _LONGEST_WINDOW_S)
        settings = settings.changed(warmup=round(warmup_s, 3))
    if not may_lengthen(settings) or settings["stages"]:
        return settings
    if settings["burst"] or settings["outages"] or has_a_schedule(settings):
        return long_enough(settings)
    duration_s = max(
        _SHORTEST_WINDOW_S,
        min(_HOUR_S, _USUAL_CALLS / calls_per_s),
        _FEWEST_CALLS / calls_per_s,
        _WINDOW_PERIODS * period_s,
    )
    return settings.changed(duration=round(min(duration_s, longest_s, _LONGEST_WINDOW_S), 3))


def with_the_promised_rate(fitted: FittedTwin, settings: Settings) -> Settings:
    """Raises a steady load to what a throughput target promises, so that latency is judged there."""
    if any(settings[key] for key in _OTHER_LOADS):
        return settings
    if not any(is_promised_throughput(target) for target in settings["targets"]):
        if settings["rate"]:
            return settings
        raise InputError("say how much load there is: --rate, --trace, or a target such as 'throughput.tokens>1M/min'")
    load = _sample(fitted, settings.changed(rate=1.0))
    return settings.changed(rate=max(settings["rate"] or 0, load.promised / load.mix.calls_per_arrival))


def _sample(fitted: FittedTwin, settings: Settings) -> Load:
    """Returns the load with so short a window that no rate is too high for it."""
    brief = settings.changed(warmup=0.0, burst=None, requests=None, duration=0.001)
    return Load(scenario_of(fitted, brief, one_model=False, deployed=True))


def _idle_life_s(fitted: FittedTwin, mix: Mix) -> float:
    engine = fitted.engine
    life_ms = engine.ttft_offset_ms + engine.prefill_ms * mix.input_tokens + engine.step_ms * mix.output_tokens
    return max(1e-3, life_ms / 1000)


def _period_s(fitted: FittedTwin, mix: Mix, layout: Layout) -> float:
    """Returns how long the load remembers its past on a full replica, or on the slowest pool with a stated speed."""
    lives_s = [_idle_life_s(fitted, mix)]
    if saturation := saturation_rate(fitted, mix, Balancer.ROUND_ROBIN):
        room = (fitted.engine.max_kv_tokens or np.inf) / (mix.input_tokens + mix.output_tokens / 2)
        lives_s.append(min(max_batch_size(fitted, mix), room) / saturation)
    lives_s += [pool["tpot"] * mix.output_tokens for pool in layout.pools.values() if pool["tpot"]]
    outputs = np.array([max(1, call.output_tokens) for call in mix.calls], np.float64)
    return mean_residual_time_s(max(lives_s) * mix.calls_per_arrival * outputs / outputs.mean())
