"""When requests arrive and how long they are: arrival patterns, changing rates, lengths and pauses.

Each is parsed from the text of a setting, and gives a seeded iterator. Settings import this module, so it must not
import numpy.
"""

import contextlib
import itertools
import math
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from trilemma.errors import InputError
from trilemma.records.manifest import Burst, RateStage
from trilemma.units import parse_count, parse_number, parse_rate, parse_seconds

MIN_CV = 0.01
MAX_CV = 10.0
MAX_RATE = 1e6
MAX_STAGES = 200
MAX_BURST_FACTOR = 1000
MAX_SEGMENTS = 64
MAX_TOKENS = 10_000_000
MAX_PAUSE_S = 3600
# By default, how long the baseline rate runs before the first burst, and after each.
BEFORE_BURST_S = 30.0
AFTER_BURST_S = 60.0

_NO_BOUNDS = f"1..{MAX_TOKENS}"


class ArrivalPattern(msgspec.Struct, frozen=True):
    """Gamma-distributed gaps between requests. A coefficient of variation `cv` of 1 is Poisson, and 0 is constant."""

    cv: float = 1.0

    @classmethod
    def parse(cls, text: str) -> "ArrivalPattern":
        """Parses `poisson`, `constant` or `gamma:CV`."""
        name, _, cv = text.strip().lower().partition(":")
        if name == "poisson" and not cv:
            return cls(1.0)
        if name == "constant" and not cv:
            return cls(0.0)
        with contextlib.suppress(ValueError):
            if name == "gamma" and MIN_CV <= float(cv) <= MAX_CV:
                return cls(float(cv))
        raise InputError(
            f"expected poisson, constant or gamma:CV with CV from {MIN_CV} to {MAX_CV:g} "
            f"(gamma:2 is burstier than Poisson), not {text!r}"
        )

    def __str__(self) -> str:
        return {0.0: "constant", 1.0: "poisson"}.get(self.cv, f"gamma:{self.cv:g}")

    def offsets(self, rate: float, seed: int) -> Iterator[float]:
        """Yields the second at which each request is due, from 0. Another rate stretches the same pattern."""
        if self.cv == 0:
            return (number / rate for number in itertools.count())
        gamma = random.Random(seed).gammavariate
        shape = self.cv**-2
        gaps = (gamma(shape, 1 / shape) / rate for _ in itertools.count())
        return itertools.accumulate(gaps, initial=0.0)


def burstiness_to_arrival(burstiness: float) -> str:
    """Returns the `--arrival` value for vLLM's burstiness, which is the gamma shape. Infinity makes the gaps even."""
    if burstiness == 1:
        return "poisson"
    cv = burstiness**-0.5
    return "constant" if cv < MIN_CV else f"gamma:{cv:.3g}"


# Rates that change: steps, ramps and bursts.


def parse_stages(text: str) -> list[RateStage]:
    """Parses consecutive steps and ramps, such as `10 for 30s, 10..50 for 2m`."""
    stages: list[RateStage] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\S.*?)(?:\.\.(.+?))?\s+for\s+(.+)", part)
        if not match:
            raise InputError(f"expected stages such as '10 for 30s, 10..50 for 2m', not {part.strip()[:60]!r}")
        first_rate, last_rate, length = match.groups()
        length_s = parse_seconds(length)
        rate_from = parse_rate(first_rate)
        rate_to = parse_rate(last_rate or first_rate)
        if last_rate and "/" in last_rate and "/" not in first_rate:  # in 60..600/min, the unit is for both
            rate_from = parse_rate(f"{first_rate}/{last_rate.partition('/')[2]}")
        if not length_s or max(rate_from, rate_to) > MAX_RATE or len(stages) == MAX_STAGES:
            raise InputError(f"expected up to {MAX_STAGES} stages that each take time, at up to 1M requests a second")
        start_s = stages[-1].end_s if stages else 0.0
        stages.append(RateStage(start_s, start_s + length_s, rate_from, rate_to))
    if not expected_requests(stages):
        raise InputError("every stage has a rate of 0")
    return stages


def expected_requests(stages: Iterable[RateStage]) -> float:
    """Returns the mean number of requests in these stages."""
    return sum((stage.rate_from + stage.rate_to) / 2 * (stage.end_s - stage.start_s) for stage in stages)


def follow_stages(unit_offsets: Iterator[float], stages: Sequence[RateStage], warmup_s: float) -> Iterator[float]:
    """Stretches a pattern of one request a second to follow the stages, so that it keeps its burstiness.

    The first rate holds through the warm-up, and the last one after the window.
    """
    warmup = RateStage(-warmup_s, 0.0, stages[0].rate_from, stages[0].rate_from)
    requests_before = 0.0
    offset = next(unit_offsets)
    for stage in (warmup, *stages):
        count = expected_requests([stage])
        while (requests_into_stage := max(0.0, offset - requests_before)) < count - 1e-9:
            yield warmup_s + stage.start_s + _time_to_send(stage, requests_into_stage)
            offset = next(unit_offsets)
        requests_before += count
    last = stages[-1]
    if last.rate_to:
        for later in itertools.chain([offset], unit_offsets):
            yield warmup_s + last.end_s + max(0.0, later - requests_before) / last.rate_to


class BurstSpec(NamedTuple):
    """A burst as the user gave it: `factor` times the rate. Without `start_s`, `place_bursts` picks the start."""

    factor: float
    length_s: float
    start_s: float | None

    @classmethod
    def parse(cls, text: str) -> "BurstSpec":
        """Parses `10x for 60s` or `10x for 60s at 30s`."""
        match = re.fullmatch(r"\s*([\d.]+)\s*[xX\u00d7]\s+for\s+(.+?)(?:\s+(?:at|after)\s+(.+?))?\s*", text)
        if match:
            factor, length, start = match.groups()
            burst = cls(parse_number(factor), parse_seconds(length), parse_seconds(start) if start else None)
            if burst.length_s and 1 < burst.factor <= MAX_BURST_FACTOR:
                return burst
        raise InputError(
            "expected '10x for 60s' or '10x for 60s at 30s', "
            f"with a factor above 1, up to {MAX_BURST_FACTOR}, not {text[:60]!r}"
        )


def place_bursts(specs: Sequence[BurstSpec], duration_s: float | None) -> tuple[list[Burst], float]:
    """Returns the bursts with their starts, and the window's length, which by default shows the recovery."""
    bursts: list[Burst] = []
    for factor, length_s, start_s in specs:
        previous_end_s = bursts[-1].end_s if bursts else 0.0
        if start_s is None:
            default_gap_s = max(AFTER_BURST_S, length_s) if bursts else BEFORE_BURST_S
            spare_s = max(0.0, (duration_s or math.inf) - previous_end_s - length_s)
            start_s = previous_end_s + min(default_gap_s, spare_s / 3)
        if start_s < previous_end_s:
            raise InputError("the bursts overlap, or are out of order; give each a later start with 'at'")
        bursts.append(Burst(factor, start_s, start_s + length_s))
    last = bursts[-1]
    if duration_s is not None and last.end_s >= duration_s:
        raise InputError(f"the burst ends at {last.end_s:g} s, and the window at {duration_s:g} s; lengthen the window")
    return bursts, duration_s or last.end_s + max(AFTER_BURST_S, last.end_s - last.start_s)


def apply_bursts(stages: Sequence[RateStage], bursts: Sequence[Burst]) -> list[RateStage]:
    """Returns the stages split at the edges of the bursts, with the rates inside each burst multiplied."""
    edges: set[float] = set()
    spans: list[RateStage | Burst] = [*stages, *bursts]
    for span in spans:
        edges.update((span.start_s, span.end_s))
    pieces = []
    for start_s, end_s in itertools.pairwise(sorted(edges)):
        stage = next(stage for stage in stages if stage.start_s <= start_s < stage.end_s)
        factor = next((burst.factor for burst in bursts if burst.start_s <= start_s < burst.end_s), 1.0)
        pieces.append(RateStage(start_s, end_s, factor * _rate_at(stage, start_s), factor * _rate_at(stage, end_s)))
    if max(max(piece.rate_from, piece.rate_to) for piece in pieces) > MAX_RATE:
        raise InputError("the burst's rate is above 1M requests a second")
    return pieces


def _rate_at(stage: RateStage, time_s: float) -> float:
    progress = (time_s - stage.start_s) / (stage.end_s - stage.start_s)
    return stage.rate_from + (stage.rate_to - stage.rate_from) * progress


def _time_to_send(stage: RateStage, requests: float) -> float:
    """Solves `rate * t + slope * t**2 / 2 = requests` for t, in a form that also holds for a slope of 0."""
    if not requests:
        return 0.0
    rate = stage.rate_from
    slope = (stage.rate_to - rate) / (stage.end_s - stage.start_s)
    return 2 * requests / (rate + math.sqrt(max(0.0, rate * rate + 2 * slope * requests)))


# Lengths and pauses.


class LengthDistribution(msgspec.Struct, frozen=True):
    """Whole numbers from `low` to `high`, usually of tokens.

    They are uniform, unless their family is `normal` or `lognormal`. Then they have a mean and a standard deviation,
    and each draw is rounded and clipped to the bounds.
    """

    low: int
    high: int
    family: str | None = None
    mean: float = 0.0
    deviation: float = 0.0

    @classmethod
    def parse(cls, text: str) -> "LengthDistribution":
        """Parses `200`, `100..300`, or `normal:MEAN:SD` or `lognormal:MEAN:SD` with an optional `:LOW..HIGH`."""
        with contextlib.suppress(InputError, ValueError):
            lengths = cls._parse_distribution(text) if ":" in text else cls._parse_range(text)
            if 1 <= lengths.low <= lengths.high <= MAX_TOKENS:
                return lengths
        raise InputError(
            f"expected a count from 1 to {MAX_TOKENS:,} such as 200, a range such as 100..300, "
            f"or normal:MEAN:SD or lognormal:MEAN:SD with any bounds after it, not {text[:60]!r}"
        )

    @classmethod
    def _parse_range(cls, text: str) -> "LengthDistribution":
        low, dots, high = text.partition("..")
        return cls(parse_count(low), parse_count(high if dots else low))

    @classmethod
    def _parse_distribution(cls, text: str) -> "LengthDistribution":
        parts = text.strip().lower().split(":")
        if len(parts) == 3:
            parts.append(_NO_BOUNDS)
        family, mean, stdev, bounds_text = parts
        bounds = cls._parse_range(bounds_text)
        lengths = cls(bounds.low, bounds.high, family, parse_number(mean), parse_number(stdev))
        if family not in ("normal", "lognormal"):
            raise ValueError("an unknown distribution")
        if not bounds.low <= lengths.mean <= bounds.high or lengths.deviation > MAX_TOKENS:
            raise ValueError("a mean or a deviation out of bounds")
        return lengths

    def __str__(self) -> str:
        bounds = str(self.low) if self.low == self.high else f"{self.low}..{self.high}"
        if self.family is None:
            return bounds
        distribution = f"{self.family}:{self.mean:g}:{self.deviation:g}"
        return distribution if bounds == _NO_BOUNDS else f"{distribution}:{bounds}"

    @property
    def log_variance(self) -> float:
        """The variance of the logarithm, for a lognormal distribution with this mean and standard deviation."""
        return math.log1p((self.deviation / self.mean) ** 2)

    def draws(self, seed: int) -> Iterator[int]:
        """Yields lengths without end."""
        rng = random.Random(seed)
        if self.family is None:
            return (rng.randint(self.low, self.high) for _ in itertools.count())
        if self.family == "normal":
            values = (rng.gauss(self.mean, self.deviation) for _ in itertools.count())
        else:
            mu = math.log(self.mean) - self.log_variance / 2
            sigma = math.sqrt(self.log_variance)
            values = (rng.lognormvariate(mu, sigma) for _ in itertools.count())
        return (min(self.high, max(self.low, round(value))) for value in values)


class PauseDistribution(msgspec.Struct, frozen=True):
    """A user's think time or a tool's run time, uniform from `low_s` to `high_s`."""

    low_s: float = 0.0
    high_s: float = 0.0

    @classmethod
    def parse(cls, text: str) -> "PauseDistribution":
        """Parses `2s` or `1s..5s`."""
        low, dots, high = text.partition("..")
        pause = cls(parse_seconds(low), parse_seconds(high if dots else low))
        if not pause.low_s <= pause.high_s <= MAX_PAUSE_S:
            raise InputError(f"expected a time up to 1h such as 2s, or a range such as 1s..5s, not {text[:60]!r}")
        return pause

    def __str__(self) -> str:
        if self.low_s == self.high_s:
            return f"{self.low_s:g}s"
        return f"{self.low_s:g}s..{self.high_s:g}s"

    def draws(self, seed: int) -> Iterator[float]:
        """Yields pauses in seconds without end."""
        uniform = random.Random(seed).uniform
        return (uniform(self.low_s, self.high_s) for _ in itertools.count())
