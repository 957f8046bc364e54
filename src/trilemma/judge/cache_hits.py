"""The cached share that a server's counters give, and what its uncertainty does to a cost."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from trilemma.judge.cache_counters import CACHEABLE, FILL, FILL_HIGH, FILL_LOW, FILL_MARGIN
from trilemma.judge.intervals import Interval
from trilemma.judge.needs import FEWEST
from trilemma.judge.sample import Sample
from trilemma.judge.targets import Statistic, Target
from trilemma.records.manifest import Notice
from trilemma.records.record import Phase
from trilemma.records.table import Floats
from trilemma.units import format_usd

_MATTERS = 0.05  # of a cost, or of the input
_COUNTED = "cached tokens are from the server's counters"
_UNCOUNTED = "the cached share is unknown, so no token is priced as cached"
_HOW_TO_COUNT = {
    "vLLM": "Start vLLM with --enable-prompt-tokens-details",
    "SGLang": "Start SGLang with --enable-cache-report",
}
_HOW_ELSE = "Have the server report cached tokens in its replies"


def counted_share(sample: Sample) -> Interval | None:
    """The share of the measured input that was cached. The bounds allow for other traffic, and not for chance."""
    return _share(sample, _fill(sample, by_chance=False))


def hits_interval(sample: Sample) -> Interval | None:
    """The figure of a `cache.hits` target, where the replies give no counts."""
    interval = _share(sample, _fill(sample, by_chance=True))
    if interval and sample.ok.sum() < FEWEST:
        return interval.joined(0.0, 1.0)
    return interval


def cost_interval(sample: Sample, target: Target, interval: Interval | None) -> Interval | None:
    """Widens a cost's interval by what the cached share may have been."""
    if interval is None:
        return None
    if target.statistic in (Statistic.PERCENTILE, Statistic.MAX):
        least, most = _factors_of_each(sample)
    else:
        counts_others = not sample.run.table.in_phase(Phase.MEASURE).all()
        least, most = _factors_of_sum(sample, by_chance=target.name != "cost.total" or counts_others)
    return interval.joined(interval.low * least, interval.high * most)


def cost_basis(sample: Sample) -> str | None:
    """Where the cached tokens in a cost came from, if not from the replies."""
    saving = _savings(sample)
    if saving is None or not saving.any() or _is_caching_off(sample):
        return None
    return _UNCOUNTED if np.isnan(sample.table[FILL][0]) else _COUNTED


def cache_note(sample: Sample, target: Target) -> str | None:
    """Labels a verdict that rests on the server's counters, or that lacks them."""
    if target.metric == "cost":
        return cost_basis(sample)
    share = counted_share(sample) if target.name == "cache.hits" else None
    if share is None:
        return None
    if _is_caching_off(sample):
        return "the server says that prefix caching is off"
    if share.high - share.low > _MATTERS:
        return "from the server's counters, which do not count these requests alone"
    return "from the server's counters"


def cache_warnings(sample: Sample) -> Iterator[Notice]:
    """Of a whole run."""
    if CACHEABLE not in sample.table.columns or not sample.ok.any():
        return
    engine = sample.manifest.engine
    fix = _HOW_TO_COUNT.get(str(engine and engine.name), _HOW_ELSE)
    unknown = counted_share(sample) is None
    least, most = _factors_of_sum(sample, by_chance=False)
    if most - least > _MATTERS and sample.cost is not None:
        cost = float(sample.cost[sample.ok].mean())
        cause = "The replies give no cached tokens, and the server's counters " + (
            "could not be used" if unknown else "do not count this run's requests alone"
        )
        yield Notice(
            "cached_share_unknown",
            f"{cause}, so a request costs anything from {format_usd(cost * least)} to {format_usd(cost * most)}. "
            f"{fix}, or measure one otherwise idle replica whose metrics can be read.",
        )
    elif unknown and engine and engine.prefix_caching and _may_be_resent(sample):
        yield Notice(
            "cached_share_unknown",
            "The server caches prefixes and does not say how much, so prompts that an earlier run sent may have come "
            f"from its cache, which flatters TTFT. {fix}, or add --salt-prompts.",
        )


def _is_caching_off(sample: Sample) -> bool:
    engine = sample.manifest.engine
    return engine is not None and engine.prefix_caching is False and sample.table[FILL_HIGH][0] == 0


def _may_be_resent(sample: Sample) -> bool:
    return bool(sample.settings.get("prompts")) and not sample.settings.get("salt_prompts")


def _fill(sample: Sample, *, by_chance: bool) -> Interval | None:
    """The share of these requests' cacheable tokens that was cached. Its value is NaN if nothing tells.

    The counters do not say whose the hits were, so a part of a run may have had as many or as few as the rest allows.
    """
    table = sample.table
    if CACHEABLE not in table.columns or not sample.ok.any():
        return None
    margin = float(table[FILL_MARGIN][0]) if by_chance else 0.0
    run = sample.run
    weight = float(table[CACHEABLE][sample.ok].sum()) / max(1.0, float(run.table[CACHEABLE][run.ok].sum()))
    if weight == 0:
        return None
    low = 1 - (1 - float(table[FILL_LOW][0]) + margin) / weight
    high = (float(table[FILL_HIGH][0]) + margin) / weight
    return Interval(float(table[FILL][0]), max(0.0, low), min(1.0, high))


def _share(sample: Sample, fill: Interval | None) -> Interval | None:
    if fill is None or np.isnan(fill.value):
        return None
    table = sample.table
    return fill.scaled(float(table[CACHEABLE][sample.ok].sum() / np.nansum(table["input_tokens"][sample.ok])))


def _savings(sample: Sample) -> Floats | None:
    if sample.spending.costs.pay_for != "tokens" or not len(sample.table):
        return None
    return sample.spending.cache_savings


def _calls_of(sample: Sample) -> Sample:
    """Turns and tasks have only the sum of their calls' costs, so the calls stand in for them."""
    if "cost" not in sample.table.columns:
        return sample
    run = sample.run
    return run.within(np.isin(run.table["index"], sample.table["index"]))


def _factors_of_sum(sample: Sample, *, by_chance: bool) -> tuple[float, float]:
    """The least and the most that the requests may have cost together, over what they are priced at."""
    if CACHEABLE not in sample.table.columns:
        return 1.0, 1.0
    calls = _calls_of(sample)
    saving = _savings(calls)
    fill = _fill(calls, by_chance=by_chance)
    if saving is None or fill is None or calls.cost is None or not calls.cost[calls.ok].any():
        return 1.0, 1.0
    cacheable = calls.table[CACHEABLE][calls.ok]
    per_token = saving[calls.ok] / np.maximum(1.0, cacheable)
    order = np.argsort(per_token)

    def saved(share: float, ranked: NDArray[np.intp]) -> float:
        """With that share of the tokens cached, taken in this order, since requests may have different prices."""
        tokens = np.append(0.0, np.cumsum(cacheable[ranked]))
        return float(np.interp(share * tokens[-1], tokens, np.append(0.0, np.cumsum(saving[calls.ok][ranked]))))

    cost = float(calls.cost[calls.ok].sum())
    uncached = cost + float(np.nan_to_num(fill.value) * saving[calls.ok].sum())
    ends = [uncached - saved(share, ranked) for share in (fill.low, fill.high) for ranked in (order, order[::-1])]
    return min(ends) / cost, max(ends) / cost


def _factors_of_each(sample: Sample) -> tuple[float, float]:
    """The counters do not say which requests hit, so any one may have had all of its hits, or none."""
    if CACHEABLE not in sample.table.columns:
        return 1.0, 1.0
    calls = _calls_of(sample)
    saving = _savings(calls)
    fill = _fill(calls, by_chance=False)
    if saving is None or fill is None or calls.cost is None or fill.high == 0:
        return 1.0, 1.0
    rows = calls.ok & (calls.cost > 0)
    saved_share = saving[rows] / calls.cost[rows]
    priced = float(np.nan_to_num(fill.value))
    changes = np.concatenate([priced * saved_share, (priced - 1) * saved_share])
    return 1 + float(changes.min(initial=0.0)), 1 + float(changes.max(initial=0.0))
