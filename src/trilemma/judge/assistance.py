"""An assistant's requests: how they were answered, when each stage ran, and what each technique saved or added."""

import msgspec
import numpy as np

from trilemma.judge.sample import Sample
from trilemma.judge.statistics import Spread, spread_of
from trilemma.records.assisted import AMOUNTS, OUTCOMES, STAGE, STAGE_START, TECHNIQUES
from trilemma.records.table import Floats, Mask

_WHOLES = ("plugins", "synthesis", "scoring")


class StageTimes(msgspec.Struct):
    start_ms: float
    time_ms: Spread


class Effect(msgspec.Struct):
    """Means over the `requests` of assistants that succeeded, of which it changed `changed`."""

    requests: int
    changed: int
    added_ms: float | None
    saved_ms: float | None
    added_usd: float | None
    saved_usd: float | None


class Assistance(msgspec.Struct):
    requests: int
    degraded: int
    outcomes: dict[str, int]
    stages: dict[str, StageTimes]
    effects: dict[str, Effect]


def assistance_of(sample: Sample) -> Assistance | None:
    table = sample.table
    if "outcome" not in table.columns or not (rows := sample.sent & ~np.isnan(table["outcome"])).any():
        return None
    ok, stages = rows & sample.ok, {}
    for name in stage_names(sample):
        if (ran := ok & ~np.isnan(table[STAGE + name])).any():
            start_ms = round(float(np.median(table[STAGE_START + name][ran])), 3)
            stages[name] = StageTimes(start_ms, spread_of(np.sort(table[STAGE + name][ran])))
    counts = {str(name): int((rows & (table["outcome"] == code)).sum()) for name, code in OUTCOMES.items()}
    effects = {name: effect for name in TECHNIQUES if (effect := _effect_of(sample, name, ok))}
    return Assistance(
        int(rows.sum()),
        int((ok & sample.degraded).sum()),
        {name: count for name, count in counts.items() if count},
        dict(sorted(stages.items(), key=lambda own: own[1].start_ms)),
        effects,
    )


def stage_names(sample: Sample) -> list[str]:
    return [name.removeprefix(STAGE) for name in sample.table.columns if name.startswith(STAGE)]


def amounts_of(sample: Sample, technique: str, amount: str) -> Floats:
    """Of each request: 0 where the technique had no part, and NaN where the amount is unknown."""
    table = sample.table
    return np.where(np.isnan(table[f"{technique} added_ms"]), 0.0, table[f"{technique} {amount}"])


def before_the_model(sample: Sample, rows: Mask) -> tuple[float, str] | None:
    """How long these requests took to reach synthesis, and the longest stage before it."""
    table = sample.table
    if STAGE + "synthesis" not in table.columns or not rows.any():
        return None
    names = (own for own in stage_names(sample) if own not in _WHOLES)
    means = {name: float(np.nan_to_num(table[STAGE + name][rows]).mean()) for name in names}
    before_ms = float(np.nan_to_num(table[STAGE_START + "synthesis"][rows]).mean())
    return (before_ms, max(means, key=means.__getitem__)) if means else None


def _effect_of(sample: Sample, name: str, ok: Mask) -> Effect | None:
    if f"{name} added_ms" not in sample.table.columns or np.isnan(sample.table[f"{name} added_ms"][ok]).all():
        return None
    added_ms, saved_ms, added_usd, saved_usd = (amounts_of(sample, name, own)[ok] for own in AMOUNTS)
    changed = added_ms > 0 if name == "reranking" else (saved_ms != 0) | (np.nan_to_num(saved_usd) != 0)
    return Effect(
        int(ok.sum()),
        int(changed.sum()),
        _mean(added_ms),
        _mean(_filled(saved_ms)),
        *map(_mean, (added_usd, saved_usd)),
    )


def _filled(saved_ms: Floats) -> Floats:
    """What the large model would have taken is unknown until it has answered once. A few such are like the others."""
    unknown, known = np.isnan(saved_ms), np.nan_to_num(saved_ms) != 0
    return np.where(unknown, saved_ms[known].mean(), saved_ms) if 0 < unknown.sum() <= known.sum() else saved_ms


def _mean(values: Floats) -> float | None:
    return None if np.isnan(values).any() else float(f"{values.mean():.6g}")
