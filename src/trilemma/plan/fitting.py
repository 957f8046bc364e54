"""From evidence to a twin that says what it has seen, what it assumed and how wrong it was."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from trilemma import __version__
from trilemma.errors import InputError
from trilemma.plan import evidence as checks
from trilemma.plan.calibration import Calibration, calibrate, held_out
from trilemma.plan.equations import QUEUED
from trilemma.plan.evidence import Evidence
from trilemma.plan.level_runs import with_counting
from trilemma.plan.levels import Level
from trilemma.plan.published import memory_hides_the_sequence_limit, published_settings
from trilemma.twin.fitted import CACHE_NOT_SHOWN, FittedTwin, HeldOut, SeenRange
from trilemma.twin.settings import Twin
from trilemma.units import counted, format_share

WORK = 50_000  # the requests in one simulation of all levels, where the levels allow
MOST_LEVELS = 160
_WORST_ERRORS = {"speed": 0.3, "e2e.mean": 0.4, "ttft.mean": 0.6}  # for most stages
POOR_ERROR = 0.25
_MOST_REPEATED = 0.99


def fit(evidence: Sequence[Evidence], stated: Mapping[str, Any], *, one_length: bool = False) -> FittedTwin:
    checks.check_one_server(evidence)
    checks.check_enough(evidence, one_length=one_length)
    used = [own for own in evidence if own.levels]
    given = [level for own in used for level in own.levels]
    levels = given if len(given) <= MOST_LEVELS else [given[n * len(given) // MOST_LEVELS] for n in range(MOST_LEVELS)]
    checks.check_consistent(levels)
    _check_stated(levels, stated)
    published = published_settings(used, levels)
    known = published.settings | dict(stated)
    if "max_kv_tokens" in known and memory_hides_the_sequence_limit(levels):
        known.setdefault("max_sequences", None)
    found = calibrate(levels, known)
    errors, speeds = held_out(found)
    _check_explained(levels, speeds, errors)
    server = msgspec.structs.replace(
        used[0].server,
        model=next((own.server.model for own in used if own.server.model), None),
        simulated=any(own.server.simulated for own in used),
        streams=any(own.server.streams for own in used),
    )
    seen = _seen(found)
    assumed = [
        *_about_replicas(used),
        *(text for own in used for text in own.assumed),
        *published.notes,
        *_unknowns(found.twin, seen, known),
    ]
    if len(levels) < len(given):
        assumed.append(f"Of {len(given):,} stages, {MOST_LEVELS} evenly spaced ones stand for all.")
    return FittedTwin(
        trilemma_version=__version__,
        engine=_rounded(found.twin),
        server=with_counting(server, [row for own in used for row in own.lengths]),
        seen=seen,
        held_out=errors,
        replicas=used[0].replicas,
        sources=list(dict.fromkeys(own.source for own in used)),
        published=[name for name in published.settings if name not in stated],
        assumed=list(dict.fromkeys(assumed)),
    )


def _check_stated(levels: Sequence[Level], stated: Mapping[str, Any]) -> None:
    longest = int(max((level.inputs + level.outputs).max() for level in levels))
    for setting, flag in (("max_kv_tokens", "--max-kv-tokens"), ("max_context_tokens", "--max-context-tokens")):
        if stated.get(setting, longest) < longest:
            raise InputError(f"{flag} is less than a request that was served, of {longest:,} tokens; raise it")
    if stated.get("max_sequences", math.inf) < 0.9 * (most := max(level.most_decoding for level in levels)):
        raise InputError(
            f"--max-sequences is less than the {most} requests that ran at once; raise it, or give --replicas"
        )
    if stated.get("batching") == "static" and "max_sequences" not in stated:
        raise InputError("--batching static needs --max-sequences too, which is the size of a batch")


def poor_statistics(fitted: FittedTwin) -> list[str]:
    misses = fitted.held_out.statistics if fitted.held_out else {}
    return [key for key, miss in misses.items() if key.endswith(".mean") and miss.mean > POOR_ERROR]


def _check_explained(levels: Sequence[Level], speeds: np.typing.NDArray[np.float64], held: HeldOut) -> None:
    for key, most in _WORST_ERRORS.items():
        own = (
            np.expm1(np.nan_to_num(speeds)) if key == "speed" else [stage.errors.get(key, 0.0) for stage in held.stages]
        )
        errors = np.abs(own)
        if np.median(errors) <= most:
            continue
        worst = ", ".join(f"{levels[n].name} by {format_share(errors[n], 2)}" for n in np.argsort(-errors)[:3])
        raise InputError(
            f"no one server explains these stages: a twin of the others misses {worst}. If they are of several "
            "servers, or of several replicas, fit each by itself or give --replicas. Otherwise repeat those runs while "
            "nothing else uses the server, or add more with `trilemma sweep --twin`"
        )


def _seen(found: Calibration) -> SeenRange:
    twin, equations = found.twin, found.equations
    levels, batches = equations.levels, equations.batch(twin, equations.measured)
    batches = np.fmin(batches, [level.concurrency or np.inf for level in levels])

    def span(columns: list[np.typing.NDArray[np.float64]]) -> tuple[float, float]:
        lows, highs = np.array([np.quantile(column, (0.05, 0.95)) for column in columns]).T
        return round(float(lows.min())), round(float(highs.max()))

    inputs, outputs = np.median([level.lengths for level in levels], axis=0).round().tolist()
    return SeenRange(
        input_tokens=span([level.inputs for level in levels]),
        output_tokens=span([level.outputs for level in levels]),
        sequences=round(float(batches.max()), 1),
        kv_tokens=round(float((batches * equations.context).max())),
        saturation=bool((equations.waits(twin, equations.measured) > QUEUED).any()),
        prefix_sharing=any(level.shares_prefixes for level in levels),
        always_repeated=_always_repeated(levels),
        only_lengths=None if checks.has_other_lengths(levels) else (inputs, outputs),
    )


def _always_repeated(levels: Sequence[Level]) -> float:
    if not all(level.shares_prefixes for level in levels):
        return 0.0
    return round(min(_MOST_REPEATED, max(level.repeated_share for level in levels)), 2)


def _about_replicas(used: Sequence[Evidence]) -> Iterator[str]:
    for count in dict.fromkeys(own.replicas for own in used):
        if count == 1:
            yield "One replica served the load. If the URL was a fleet, give --replicas."
        else:
            yield f"{counted(count, 'replica')} served the load in equal shares, and the twin is one of them."


def _unknowns(twin: Twin, seen: SeenRange, stated: Mapping[str, Any]) -> Iterator[str]:
    if twin.max_sequences is None:
        yield f"No limit on sequences showed, up to {seen.sequences:,.0f}, so it is unknown (--max-sequences)."
    if twin.max_kv_tokens is None:
        yield f"No limit on KV memory showed, up to {seen.kv_tokens:,.0f} tokens, so it is unknown (--max-kv-tokens)."
    if twin.max_context_tokens is None:
        yield "The context length is unknown (--max-context-tokens)."
    if "max_batch_tokens" not in stated:
        yield f"A step takes up to {twin.max_batch_tokens:,} tokens, which load tests barely show (--max-batch-tokens)."
    if twin.prefix_cache is None and seen.prefix_sharing:
        yield "The stages' times do not show whether there is a prefix cache, so that is unknown (--prefix-cache)."
    elif twin.prefix_cache is None:
        yield CACHE_NOT_SHOWN
    if seen.only_lengths:
        yield "All stages had the same lengths, so the twin predicts no others."


def _rounded(twin: Twin) -> Twin:
    values = msgspec.structs.asdict(twin).items()
    return msgspec.structs.replace(twin, **{k: float(f"{v:.5g}") for k, v in values if isinstance(v, float)})
