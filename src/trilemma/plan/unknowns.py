"""What else a twin's unknown settings could mean for one load.

The engine runs without a prefix cache or a limit that it does not know. Where a load depends on one, it is simulated
again under the other assumption. Ranges then cover both runs, and a verdict stands only if both give it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from trilemma.analysis.sample import RequestSample
from trilemma.analysis.verdict import Judgement, Verdict
from trilemma.plan.extrapolation import NEAR, Count, unknown_limits_passed
from trilemma.records.manifest import Notice
from trilemma.twin.demand import Demand
from trilemma.twin.model import Twin
from trilemma.twin.stored import Fitted
from trilemma.units import format_share

CACHE_UNKNOWN = "prefix_cache_unknown"
CONTEXT_UNKNOWN = "context_length_unknown"
_SHORTEST_CONTEXT = 2048  # no model in service has less
_FEW_REPEATS = 0.01  # of the input


class Alternative(NamedTuple):
    """An engine that explains the twin's measurements as well as its own does."""

    engine: Twin
    unknown: str  # ends the sentence "it depends on ..."
    notice: Notice | None = None


def alternatives(fitted: Fitted, demand: Demand, sample: RequestSample, replicas: Count) -> Iterator[Alternative]:
    """Yields an engine for each unknown that this load depends on. `sample` is its run on the twin as it is."""
    if not sample.ok.any():
        return
    for alternative in (
        _with_a_cache(fitted, demand, sample),
        _with_the_limits_seen(fitted, sample, replicas),
        _with_a_short_context(fitted, sample),
    ):
        if alternative:
            yield alternative


def depends_on_the_cache(fitted: Fitted, demand: Demand, sample: RequestSample) -> bool:
    """Returns whether the twin's prefix cache is unknown, and matters to this load."""
    return bool(sample.ok.any()) and _with_a_cache(fitted, demand, sample) is not None


def with_a_cache(fitted: Fitted) -> Twin:
    """Returns the engine as it would be if the server has a prefix cache.

    If every stage of the fit repeated some of its input, that cache made prefill look quicker than it is.
    """
    twin = fitted.engine
    fresh_share = 1 - (fitted.seen.always_repeated if fitted.seen else 0.0)
    return replace(
        twin, prefix_cache=True, prefill_ms=twin.prefill_ms / fresh_share, attention_ms=twin.attention_ms / fresh_share
    )


def cover(judgement: Judgement, other: Judgement, unknown: str) -> None:
    """Widens a target's range to what it is under an alternative, and withholds a verdict that differs there."""
    if judgement.low is not None and other.low is not None:
        judgement.low = min(judgement.low, other.low)
    if judgement.high is not None and other.high is not None:
        judgement.high = max(judgement.high, other.high)
    if other.verdict is not judgement.verdict and not (judgement.verdict is Verdict.UNDECIDED and judgement.note):
        judgement.withhold(f"it depends on {unknown}")


def _with_a_cache(fitted: Fitted, demand: Demand, sample: RequestSample) -> Alternative | None:
    if fitted.engine.prefix_cache is not None:
        return None
    repeated = _repeated_share(demand, sample)
    if repeated > _FEW_REPEATS:
        cause = f"{format_share(repeated, 2)} of the input repeats"
    elif fitted.seen and fitted.seen.always_repeated > _FEW_REPEATS:
        cause = f"Every stage of the fit repeated up to {format_share(fitted.seen.always_repeated, 2)} of its input"
    else:
        return None
    message = (
        f"{cause}, and whether the server has a prefix cache is unknown. The figures assume none, and the ranges "
        "cover both. Fit runs with and without --shared-prefix, or give `fit` --prefix-cache or --no-prefix-cache."
    )
    return Alternative(with_a_cache(fitted), "whether the server has a prefix cache", Notice(CACHE_UNKNOWN, message))


def _repeated_share(demand: Demand, sample: RequestSample) -> float:
    """Returns the share of the input that a cache could hold: shared prefixes, histories and prompts that recur."""
    table = sample.table
    share = float(np.nansum(table["shared_tokens"][sample.ok]) / table["input_tokens"][sample.ok].sum())
    seen = set()
    recurring = 0
    if any(segment.prompts for segment in demand.traffic.segments):
        for _, request in zip(range(len(table)), demand.requests(), strict=False):
            if request.prompts and not request.salted:
                prompts = tuple(request.prompts)
                if prompts in seen:
                    recurring += 1
                seen.add(prompts)
    return min(1.0, max(share, recurring / len(table)))


def _with_the_limits_seen(fitted: Fitted, sample: RequestSample, replicas: Count) -> Alternative | None:
    """An unknown limit may lie just above the most that was seen. extrapolation.py has the warning for that."""
    passed = list(unknown_limits_passed(fitted, sample, replicas))
    if not passed:
        return None
    longest = int(np.nanmax(sample.table["input_tokens"] + sample.table["output_tokens"]))
    least = {"max_sequences": 1, "max_kv_tokens": longest}
    limits = {limit.setting: max(least[limit.setting], math.ceil(NEAR * limit.seen)) for limit in passed}
    unknown = f"how many {' and '.join(limit.what for limit in passed)} a replica can hold"
    return Alternative(replace(fitted.engine, **limits), unknown)


def _with_a_short_context(fitted: Fitted, sample: RequestSample) -> Alternative | None:
    seen = fitted.seen
    if seen is None or fitted.engine.max_context_tokens is not None:
        return None
    safe = max(_SHORTEST_CONTEXT, math.ceil(NEAR * (seen.input_tokens[1] + seen.output_tokens[1])))
    lengths = (sample.table["input_tokens"] + sample.table["output_tokens"])[sample.ok]
    if lengths.max() <= safe:
        return None
    message = (
        f"{format_share(float((lengths > safe).mean()), 2)} of the requests have over {safe:,} tokens, and the "
        "server's context length is unknown, so it may refuse them. Give `fit` --max-context-tokens."
    )
    engine = replace(fitted.engine, max_context_tokens=safe)
    return Alternative(engine, "the server's context length", Notice(CONTEXT_UNKNOWN, message))
