"""Rates that change: steps, ramps and bursts."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from trilemma.errors import InputError
from trilemma.records.manifest import Burst, Stage
from trilemma.units import parse_number, parse_rate, parse_seconds

HIGHEST_RATE = 1e6
MOST_STAGES = 200
CALM_BEFORE_S, CALM_AFTER_S = 30.0, 60.0


def parse_stages(text: str) -> list[Stage]:
    stages: list[Stage] = []
    for part in text.split(","):
        if not (match := re.fullmatch(r"\s*(\S.*?)(?:\.\.(.+?))?\s+for\s+(.+)", part)):
            raise InputError(f"expected stages such as '10 for 30s, 10..50 for 2m', not {part.strip()[:60]!r}")
        start_s, length_s = stages[-1].end_s if stages else 0.0, parse_seconds(match[3])
        rates = parse_rate(match[1]), parse_rate(match[2] or match[1])
        if match[2] and "/" in match[2] and "/" not in match[1]:  # 60..600/min
            rates = parse_rate(f"{match[1]}/{match[2].partition('/')[2]}"), rates[1]
        if not length_s or max(rates) > HIGHEST_RATE or len(stages) == MOST_STAGES:
            raise InputError(f"expected up to {MOST_STAGES} stages that each take time, at up to 1M requests a second")
        stages.append(Stage(start_s, start_s + length_s, *rates))
    if not requests_in(stages):
        raise InputError("every stage has a rate of 0")
    return stages


class AskedBurst(NamedTuple):
    factor: float
    length_s: float
    start_s: float | None

    @classmethod
    def parse(cls, text: str) -> "AskedBurst":
        match = re.fullmatch(r"\s*([\d.]+)\s*[xX\u00d7]\s+for\s+(.+?)(?:\s+(?:at|after)\s+(.+?))?\s*", text)
        burst = match and cls(
            parse_number(match[1]), parse_seconds(match[2]), parse_seconds(match[3]) if match[3] else None
        )
        if not burst or not burst.length_s or not 1 < burst.factor <= 1000:
            raise InputError(
                f"expected '10x for 60s' or '10x for 60s at 30s', with a factor above 1, up to 1000, not {text[:60]!r}"
            )
        return burst


def place_bursts(asked: Sequence[AskedBurst], duration_s: float | None) -> tuple[list[Burst], float]:
    """Also gives the window's length, which by default leaves time to see the recovery."""
    bursts: list[Burst] = []
    for factor, length_s, start_s in asked:
        free_s = bursts[-1].end_s if bursts else 0.0
        if start_s is None:
            calm_s = max(CALM_AFTER_S, length_s) if bursts else CALM_BEFORE_S
            start_s = free_s + min(calm_s, max(0.0, (duration_s or math.inf) - free_s - length_s) / 3)
        if start_s < free_s:
            raise InputError("the bursts overlap, or are out of order; give each a later start with 'at'")
        bursts.append(Burst(factor, start_s, start_s + length_s))
    last = bursts[-1]
    if duration_s is not None and last.end_s >= duration_s:
        raise InputError(f"the burst ends at {last.end_s:g} s, and the window at {duration_s:g} s; lengthen the window")
    return bursts, duration_s or last.end_s + max(CALM_AFTER_S, last.end_s - last.start_s)


def with_bursts(stages: Sequence[Stage], bursts: Sequence[Burst]) -> list[Stage]:
    spans: list[Stage | Burst] = [*stages, *bursts]
    edges = sorted({edge for span in spans for edge in (span.start_s, span.end_s)})
    pieces = []
    for start, end in itertools.pairwise(edges):
        stage = next(stage for stage in stages if stage.start_s <= start < stage.end_s)
        factor = next((burst.factor for burst in bursts if burst.start_s <= start < burst.end_s), 1.0)
        pieces.append(Stage(start, end, *(factor * _rate_at(stage, moment) for moment in (start, end))))
    if max(max(piece.rate_from, piece.rate_to) for piece in pieces) > HIGHEST_RATE:
        raise InputError("the burst's rate is above 1M requests a second")
    return pieces


def _rate_at(stage: Stage, moment_s: float) -> float:
    share = (moment_s - stage.start_s) / (stage.end_s - stage.start_s)
    return stage.rate_from + (stage.rate_to - stage.rate_from) * share


def requests_in(stages: Iterable[Stage]) -> float:
    return sum((stage.rate_from + stage.rate_to) / 2 * (stage.end_s - stage.start_s) for stage in stages)


def shaped(unit_offsets: Iterator[float], stages: Sequence[Stage], warmup_s: float) -> Iterator[float]:
    """Stretches a pattern of one request a second to follow the stages, so it keeps its burstiness.

    The first rate holds through the warm-up, and the last one after the window.
    """
    first, last = stages[0].rate_from, stages[-1]
    before, offset = 0.0, next(unit_offsets)
    for stage in (Stage(-warmup_s, 0.0, first, first), *stages):
        count, rate = requests_in([stage]), stage.rate_from
        while (into := max(0.0, offset - before)) < count - 1e-9:
            slope = (stage.rate_to - rate) / (stage.end_s - stage.start_s)
            elapsed = into and 2 * into / (rate + math.sqrt(max(0.0, rate * rate + 2 * slope * into)))
            yield warmup_s + stage.start_s + elapsed
            offset = next(unit_offsets)
        before += count
    for later in itertools.chain([offset], unit_offsets) if last.rate_to else ():
        yield warmup_s + last.end_s + max(0.0, later - before) / last.rate_to
