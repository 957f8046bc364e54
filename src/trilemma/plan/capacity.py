"""What one replica gives when it is never idle. Where a limit is unknown, it is filled no further than was seen."""

import itertools
import math
from collections.abc import Iterator

import msgspec
import numpy as np

from trilemma.plan.demand import OPENING
from trilemma.plan.fleet import Fleet
from trilemma.plan.mix import Call, Mix, Work
from trilemma.policy.balancing import Balancer
from trilemma.records.table import Floats
from trilemma.twin.engine import Sequence
from trilemma.twin.stored import Fitted

_FEWEST_CALLS, _MOST_CALLS, _LIFETIMES = 2000, 40_000, 10
_USUAL_SEQUENCES = 1024


def capacity(fitted: Fitted, mix: Mix, balancer: Balancer) -> float:
    """Calls a second. Only prefix affinity brings a conversation, or a trace's block, back to where it is cached."""
    twin, slots = fitted.engine, slots_of(fitted, mix)
    calls = [call for call in mix.calls if twin.holds(call.input_tokens + call.output_tokens)]
    if not calls:
        return 0.0
    count = min(_MOST_CALLS, max(len(calls), _FEWEST_CALLS, _LIFETIMES * slots))
    endless = endless_calls(_interleaved(calls, slots), sticky=balancer is Balancer.PREFIX_AFFINITY)
    sequences = list(itertools.islice(endless, count))
    Fleet(msgspec.structs.replace(twin, max_sequences=slots)).serve(sequences, math.inf)
    # From first tokens, leaving out the opening, when every slot was free. The end has no drain to leave out.
    firsts = np.sort([own.first_ms for own in sequences if own.first_ms < math.inf])
    skipped = min(len(firsts) // 4, 2 * slots)
    skipped += (len(firsts) - 1 - skipped) % slots * (len(firsts) > 4 * slots)  # whole batches, if they go in waves
    span_ms = float(firsts[-1] - firsts[skipped]) if len(firsts) else 0.0
    return 1000 * (len(firsts) - 1 - skipped) / span_ms if span_ms else 0.0


def work_on(fitted: Fitted, mix: Mix) -> Work:
    """Roughly a call's share of a full replica's time, to find a trace's hardest minute by."""
    twin, slots = fitted.engine, slots_of(fitted, mix)

    def work(inputs: Floats, outputs: Floats) -> Floats:
        context = inputs + outputs / 2
        room = np.maximum(1 / slots, context / (twin.max_kv_tokens or np.inf))
        each = twin.step_ms * room + twin.decode_ms + twin.context_ms * context
        return np.asarray(inputs * (twin.prefill_ms + twin.attention_ms * inputs / 2) + outputs * each)

    return work


def slots_of(fitted: Fitted, mix: Mix) -> int:
    """Returns the most requests that a replica is given at once."""
    twin, seen = fitted.engine, fitted.seen
    if twin.max_sequences or seen is None:
        return twin.max_sequences or _USUAL_SEQUENCES
    by_memory = math.inf if twin.max_kv_tokens else seen.kv_tokens / (mix.input_tokens + mix.output_tokens / 2)
    return max(1, int(min(math.ceil(seen.sequences), by_memory)))


def _interleaved(calls: list[Call], slots: int) -> list[Call]:
    """A task's calls come one after another, with those of the other tasks between them."""
    tasks = itertools.accumulate(call.position == 0 for call in calls)
    keys = [(task // (2 * slots), call.position) for task, call in zip(tasks, calls, strict=True)]
    return [calls[number] for number in sorted(range(len(calls)), key=keys.__getitem__)]


def endless_calls(calls: list[Call], *, sticky: bool) -> Iterator[Sequence]:
    for lap in itertools.count():
        for call in calls:
            chain = [
                (name if common else (lap, name), tokens)
                for name, tokens in call.chain or ()
                if (common := isinstance(name, tuple) and name[0] == OPENING) or sticky
            ]
            yield Sequence(
                0.0,
                call.input_tokens,
                max(1, call.output_tokens),
                cached=call.cached,
                chain=None if call.cached else chain,
            )
