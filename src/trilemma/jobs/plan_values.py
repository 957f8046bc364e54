"""Parsers for the settings of a deployment."""

import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from trilemma import units
from trilemma.errors import InputError
from trilemma.jobs.option import parse_delay, parse_hourly
from trilemma.jobs.values import Share, count_within, one_of, parse_name, parse_path, parse_segment_share, within
from trilemma.policy.autoscaling import DAY_S, Pace, Shift
from trilemma.policy.balancing import MOST_REPLICAS
from trilemma.policy.ladder import Relief, Rung
from trilemma.twin.model import Batching

_Parser = Callable[[str], Any]
_share = units.parse_share
_part = within(_share, 1e-4, 0.99, "a share above 0%, up to 99%")
_some = within(_share, 1e-4, 1, "a share above 0%, up to 100%")
_factor = within(units.parse_factor, 0.05, 100, "a factor from 0.05 to 100")
_tokens = count_within(1, 10**7)
_replicas = count_within(1, MOST_REPLICAS)
# Each rung's amount, an example of it, and its default.
_AMOUNTS: dict[Relief, tuple[_Parser, str, float | None]] = {
    Relief.SMALLER_MODEL: (_some, "50%", 1.0),
    Relief.SHORTER_PROMPT: (_part, "30%", None),
    Relief.NO_TOOLS: (_tokens, "400", 0.0),
    Relief.CAP_OUTPUT: (_tokens, "128", None),
    Relief.CACHED_ANSWERS: (_some, "20%", None),
}
_MEASURED: dict[str, _Parser] = {"twin": parse_path, "price": parse_hourly}
# Each technique's figures, and those of which one must be given.
TECHNIQUES: dict[str, tuple[dict[str, _Parser], tuple[str, ...]]] = {
    "prompt-cache": ({"hit": _part, "prefix": _part, "discount": _share}, ("hit",)),
    "speculative": ({"acceptance": _share, "draft-tokens": count_within(1, 64), "draft-cost": _share, **_MEASURED}, ()),
    "continuous-batching": (
        {"batching": lambda text: Batching(one_of(*Batching)(text)), "sequences": count_within(1, 10**6), **_MEASURED},
        (),
    ),
    "quantization": ({"speedup": _factor, "prefill-speedup": _factor, "memory": _factor, **_MEASURED}, ()),
    "shorter-outputs": ({"by": _part, "cap": _tokens}, ("by", "cap")),
    "small-model": ({"share": _some}, ("share",)),
    "hardware": (_MEASURED, ("twin",)),
}


class AskedTechnique(NamedTuple):
    text: str
    name: str
    figures: dict[str, Any]


class AskedOutage(NamedTuple):
    """`what` is replicas, pool or region."""

    text: str
    what: str
    name: str | None
    replicas: int | None
    at_s: float
    for_s: float | None


class Varied(NamedTuple):
    """`owner` is a pool or a tier, if one was named."""

    owner: str | None
    key: str
    texts: list[str]


def whole_seconds(low: int, high: int) -> _Parser:
    def parse(text: str) -> int:
        seconds = round(units.parse_seconds(text), 6)
        if not low <= seconds <= high or seconds != int(seconds):
            raise InputError(f"expected whole seconds from {low}s to {high}s, not {text[:60]!r}")
        return int(seconds)

    return parse


def parse_startup(text: str) -> dict[str, float]:
    phases = [part.rpartition("=") for part in text.split(",")]
    named = {parse_name(name.strip()[:40] or "start-up"): parse_delay(time) for name, _, time in phases}
    if len(named) < len(phases) or len(phases) > 20:
        raise InputError("expected a time, or up to 20 phases with names of their own: image=40s,model-load=1m")
    return named


def parse_pressure(text: str) -> float:
    if not text.strip().endswith("%") or not 0 < (share := units.parse_number(text.strip()[:-1]) / 100) <= 100:
        raise InputError(f"expected a share above 0% with its sign, such as 90% or 150%, not {text[:60]!r}")
    return share


def parse_scale_target(text: str) -> Share:
    return parse_segment_share(text.strip().removesuffix("/s"))


def parse_pace(text: str) -> Pace:
    amounts, _, period = text.partition(" every ")
    words = [word.strip() for word in amounts.split(" or ")]
    shares, counts = ([word for word in words if ("%" in word) is wanted] for wanted in (True, False))
    if not period or len(shares) > 1 or len(counts) > 1:
        raise InputError(f"expected a pace such as '100% or 4 every 15s' or '1 every 60s', not {text[:60]!r}")
    share = max(0.01, round(parse_pressure(shares[0]), 2)) if shares else 0.0
    return Pace(int(_replicas(counts[0])) if counts else 0, share, whole_seconds(1, 1800)(period))


def parse_time_of_day(text: str) -> float:
    match = re.fullmatch(r"\s*(\d\d?):([0-5]\d)(?::([0-5]\d))?\s*", text)
    if not match or (seconds := int(match[1]) * 3600 + int(match[2]) * 60 + int(match[3] or 0)) > DAY_S:
        raise InputError(f"expected a time of day such as 08:30, not {text[:60]!r}")
    return seconds


def parse_shift(text: str) -> Shift:
    if not (match := re.fullmatch(r"\s*(\S+)\s+from\s+(\S+)\s+to\s+(\S+)\s*", text)):
        raise InputError(f"expected replicas and times of day, such as '8 from 08:00 to 18:00', not {text[:60]!r}")
    shift = Shift(int(_replicas(match[1])), parse_time_of_day(match[2]), parse_time_of_day(match[3]))
    if shift.from_s == shift.to_s:
        raise InputError(f"{text[:60]!r} ends when it begins")
    return shift


def parse_ladder(text: str) -> tuple[Rung, ...]:
    rungs: list[Rung] = []
    for step in text.split(",") if text.strip() not in ("", "none") else ():
        name, _, amount = step.strip().partition(" ")
        relief = Relief(one_of(*Relief)(name.replace("_", "-")))
        parse, example, usual = _AMOUNTS.get(relief, (None, "", 0.0))
        if (amount and not parse) or (not amount and usual is None):
            raise InputError(f"write {relief} {example}".strip() + f", not {step.strip()[:60]!r}")
        if any(own.relief in (relief, Relief.SHED) for own in rungs):
            raise InputError(f"{relief} " + ("comes twice" if relief in dict(rungs) else "cannot come after shed"))
        rungs.append(Rung(relief, parse(amount) if amount and parse else usual or 0.0))
    return tuple(rungs)


def parse_outage(text: str) -> AskedOutage:
    subject = r"(?:(\d+) replicas?(?: of (.+?))?|(pool|region) (.+?))"
    if not (match := re.fullmatch(rf"{subject} at (\S+)(?: for (\S+))?", text := " ".join(text[:300].split()))):
        examples = "'1 replica at 2m', '2 replicas of NAME at 2m', 'pool NAME at 2m for 5m' or 'region NAME at 2m'"
        raise InputError(f"expected {examples}, not {text[:60]!r}")
    count, length_s = int(_replicas(match[1])) if match[1] else None, parse_delay(match[6]) if match[6] else None
    return AskedOutage(text, match[3] or "replicas", match[2] or match[4], count, parse_delay(match[5]), length_s)


def parse_technique(text: str) -> AskedTechnique:
    try:
        name, *words = shlex.split(text) or [""]
    except ValueError:
        raise InputError(f"{text[:60]!r} has a quote that never ends") from None
    parsers, needed = TECHNIQUES[name := one_of(*TECHNIQUES)(name.replace("_", "-"))]
    figures = {}
    for key, _, value in (word.partition("=") for word in words):
        try:
            figures[key.replace("-", "_")] = parsers[one_of(*parsers)(key.replace("_", "-"))](value)
        except InputError as error:
            raise InputError(f"{name}: {key[:40]}: {error}") from None
    if needed and not any(key in figures for key in needed):
        raise InputError(f"{name} needs {' or '.join(f'{key}=' for key in needed)}")
    if "twin" in figures and (modelled := set(figures) - set(_MEASURED)):
        raise InputError(f"{name}: twin= holds its whole effect, so leave out {min(modelled)}=")
    shown = (f"twin={figures['twin'].name}" if word.startswith("twin=") else word for word in words)
    return AskedTechnique(parse_name(" ".join([name, *shown])[:200]), name, figures)


def beside(folder: Path, technique: str) -> str:
    """With its twin's name counted from this folder."""
    try:
        words = shlex.split(technique)
    except ValueError:
        return technique
    return shlex.join(f"twin={folder / own[5:]}" if re.match("twin=[^~]", own) else own for own in words)


def parse_varied(text: str) -> Varied:
    name, _, values = text.partition("=")
    owner, _, key = name.strip().rpartition(".")
    texts = list(dict.fromkeys(own.strip() for own in values.split(",")))
    if not key or not all(texts):
        raise InputError(f"expected a setting and its values, such as min-replicas=1,2,4, not {text[:60]!r}")
    return Varied(owner or None, key, texts)
