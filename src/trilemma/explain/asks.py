"""What a user types about stages: a change to try, and a stage's times."""

import math
import re
from statistics import NormalDist
from typing import NamedTuple

from trilemma import units
from trilemma.errors import InputError
from trilemma.judge.targets import Target

UNTIL = ("root", "first-token", "last-span")
_LONGEST_MS, _WIDEST = 86_400_000, 4.0
_CHANGES = "STAGE=0.5x, STAGE=20ms, STAGE=removed, STAGE=cached:40% or STAGE=beside:OTHER"
_TIMES = "NAME=20ms, NAME=10ms..50ms, NAME=p50:30ms,p99:200ms or NAME=mean:30ms,sd:10ms"


class Change(NamedTuple):
    """A `share` of the stage's spans take `instead_ms`, and if `free` cost nothing. The rest take `factor` as long."""

    text: str
    stage: str
    factor: float = 1.0
    share: float = 0.0
    instead_ms: float = 0.0
    free: bool = False
    beside: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Change":
        if found := re.fullmatch(r"\s*(.+?)\s*=\s*beside[: ]\s*(.+?)\s*", text[:1000]):
            return cls(text.strip(), found[1], beside=found[2])
        stage, _, how = (own.strip() for own in text.rpartition("="))
        change, (word, *figures) = cls(text.strip(), stage), re.split(r"\s*:\s*|(?<=cached) ", how.lower())
        try:
            if stage and word == "cached" and len(figures) in (1, 2):
                instead_ms = _ms(figures[1]) if figures[1:] else 0.0
                return change._replace(share=units.parse_share(figures[0]), instead_ms=instead_ms, free=True)
            if stage and word in ("removed", "remove") and not figures:
                return change._replace(share=1.0, free=True)
            if stage and word.endswith(("x", "\u00d7")) and not figures and units.parse_factor(word) <= 1000:
                return change._replace(factor=units.parse_factor(word))
            if stage and word[-1:].isalpha():
                return change._replace(share=1.0, instead_ms=_ms(how))
        except InputError:
            pass
        raise InputError(f"expected {_CHANGES}, not {text[:80]!r}")


class StageTimes(NamedTuple):
    """Even between `low_ms` and `high_ms`, or with a `sigma`, log-normal with the median `low_ms`."""

    name: str
    low_ms: float
    high_ms: float
    sigma: float = 0.0
    share: float = 1.0  # of the requests that have it

    @classmethod
    def parse(cls, text: str) -> "StageTimes":
        name, _, rest = (own.strip() for own in text.partition("="))
        parts = [own.strip().rpartition(":") for own in rest.lower().split(",")]
        given = {key.strip(): value for key, _, value in parts}
        if not name.isidentifier() or not rest or len(given) < len(parts):
            raise InputError(f"expected {_TIMES}, not {text[:80]!r}")
        share = units.parse_share(given.pop("share", "100%"))
        if set(given) == {""}:
            low, _, high = given[""].partition("..")
            if _ms(low) > _ms(high or low):
                raise InputError(f"{name}: a range goes from the lower time to the higher")
            return cls(name, _ms(low), _ms(high or low), share=share)
        median, sigma = _log_normal(name, {key: _ms(value) for key, value in given.items()})
        if sigma > _WIDEST:
            raise InputError(f"{name}: its times are too far apart for a log-normal law")
        return cls(name, median, median, sigma, share)


def with_its_metric(text: str) -> str:
    """A stage's limit may be written STAGE.p95<200ms, for STAGE:e2e.p95<200ms."""
    found = re.fullmatch(r"\s*(.+?)[.:]((?:p|tm)\d[\d.]*|mean|max)(\s*[<\u2264][^<]*)", text[:1000])
    try:
        Target.parse(text)
    except InputError:
        return f"{found[1]}:e2e.{found[2]}{found[3]}" if found else text
    return text


def _log_normal(name: str, given: dict[str, float]) -> tuple[float, float]:
    if set(given) == {"mean", "sd"} and given["mean"]:
        variance = math.log1p((given["sd"] / given["mean"]) ** 2)
        return given["mean"] / math.exp(variance / 2), math.sqrt(variance)
    if len(given) != 2 or not all(re.fullmatch(r"p[\d.]+", key) for key in given):
        raise InputError(f"expected {_TIMES}, with ,share:40% if only some requests have it")
    (low, fast), (high, slow) = sorted(
        (NormalDist().inv_cdf(Target.of_figure(f"e2e.{k}").share), v) for k, v in given.items()
    )
    if not 0 < fast <= slow or low == high:
        raise InputError(f"{name}: expected two percentiles with times above 0, of which the higher is the longer")
    sigma = math.log(slow / fast) / (high - low)
    return fast / math.exp(min(sigma, _WIDEST) * low), sigma


def _ms(text: str) -> float:
    if (ms := units.parse_seconds(text) * 1000) > _LONGEST_MS:
        raise InputError(f"expected a time of up to a day, not {text[:60]!r}")
    return ms
