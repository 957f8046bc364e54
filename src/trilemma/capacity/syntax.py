"""Parses the small languages in a deployment's settings: start-up phases, paces, schedules, outages and techniques."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trilemma import units
from trilemma.config import values
from trilemma.config.values import CommaList, Count, Number, TimeSyntax, ValueSource, ValueType
from trilemma.errors import InputError
from trilemma.policy.autoscaling import DAY_S, ScalingPolicy, ScheduledMinimum
from trilemma.policy.backends import MAX_REPLICAS
from trilemma.policy.settings import NONZERO_SHARE, PARTIAL_SHARE, TOKEN_COUNT, parse_unbounded_share
from trilemma.twin.settings import Batching
from trilemma.workload.settings import ShareOrWeight

_MAX_STARTUP_PHASES = 20
_REPLICAS = Count(1, MAX_REPLICAS)
_FACTOR = Number("X", units.parse_factor, 0.05, 100, "a factor from 0.05 to 100")
_OUTAGE = re.compile(
    r"(?:(?P<replicas>\d+) replicas?(?: of (?P<pool>.+?))?|(?P<what>pool|region) (?P<name>.+?))"
    r" at (?P<at>\S+)(?: for (?P<length>\S+))?"
)


class TechniqueSyntax(NamedTuple):
    """The figures that a technique takes, and those of which it needs one."""

    figures: dict[str, ValueType[Any]]
    needs_one_of: tuple[str, ...] = ()


_MEASURED: dict[str, ValueType[Any]] = {"twin": values.PATH, "price": values.USD_PER_HOUR}
TECHNIQUES = {
    "prompt-cache": TechniqueSyntax(
        {"hit": PARTIAL_SHARE, "prefix": PARTIAL_SHARE, "discount": values.SHARE}, ("hit",)
    ),
    "speculative": TechniqueSyntax(
        {"acceptance": values.SHARE, "draft-tokens": Count(1, 64), "draft-cost": values.SHARE, **_MEASURED}
    ),
    "continuous-batching": TechniqueSyntax(
        {"batching": values.enum_choice("KIND", Batching), "sequences": Count(1, 10**6), **_MEASURED}
    ),
    "quantization": TechniqueSyntax({"speedup": _FACTOR, "prefill-speedup": _FACTOR, "memory": _FACTOR, **_MEASURED}),
    "shorter-outputs": TechniqueSyntax({"by": PARTIAL_SHARE, "cap": TOKEN_COUNT}, ("by", "cap")),
    "small-model": TechniqueSyntax({"share": NONZERO_SHARE}, ("share",)),
    "hardware": TechniqueSyntax(_MEASURED, ("twin",)),
}


class AskedTechnique(NamedTuple):
    """A technique as the user wrote it."""

    text: str
    name: str
    figures: dict[str, Any]


class AskedOutage(NamedTuple):
    """An outage as the user wrote it. `what` is replicas, pool or region."""

    text: str
    what: str
    name: str | None
    replicas: int | None
    at_s: float
    for_s: float | None


class Varied(NamedTuple):
    """A setting that `frontier` varies, and its values. `owner` is a pool or a tier, if one was named."""

    owner: str | None
    key: str
    texts: list[str]


class StartupType(ValueType[dict[str, float]]):
    """One start-up time, or a table of named phases."""

    def read(self, value: object, source: ValueSource) -> dict[str, float]:
        """Returns the seconds that each phase takes."""
        if isinstance(value, Mapping):
            return CommaList(self.metavar, self.parse).read(value, source)
        return TimeSyntax(self.parse).read(value, source)


class TechniqueType(ValueType[AskedTechnique]):
    """A technique. The path of its twin counts from the folder of its source."""

    def read(self, value: object, source: ValueSource) -> AskedTechnique:
        """Returns the technique."""
        technique = super().read(value, source)
        if "twin" in technique.figures:
            technique.figures["twin"] = Path(source.folder, technique.figures["twin"])
        return technique


class VariedType(ValueType[Varied]):
    """SETTING=A,B,... or a table of lists, in which a pool or a tier may have a table of its own."""

    def read_many(self, value: object, source: ValueSource) -> list[Varied]:
        """Returns each varied setting."""
        if not isinstance(value, Mapping):
            return super().read_many(value, source)
        varied = []
        for key, choices in value.items():
            if isinstance(choices, Mapping):
                varied += [self._read_choices(f"{key}.{name}", inner) for name, inner in choices.items()]
            else:
                varied.append(self._read_choices(key, choices))
        return varied

    def _read_choices(self, name: str, choices: object) -> Varied:
        listed = choices if isinstance(choices, list) else [choices]
        return self.parse(f"{name}={','.join(map(values.as_text, listed))}")


def parse_startup(text: str) -> dict[str, float]:
    """Parses `2m` or `image=40s,model-load=1m` into the seconds of each phase."""
    parts = text.split(",")
    phases = {}
    for part in parts:
        name, _, duration = part.rpartition("=")
        phases[values.parse_name(name.strip()[:40] or "start-up")] = values.DELAY.parse(duration)
    if len(phases) < len(parts) or len(parts) > _MAX_STARTUP_PHASES:
        raise InputError("expected a time, or up to 20 phases with names of their own: image=40s,model-load=1m")
    return phases


def parse_scale_target(text: str) -> ShareOrWeight:
    """Parses a share, a count, or a rate such as `12/s`."""
    return ShareOrWeight.parse(text.strip().removesuffix("/s"))


def parse_pace(text: str) -> ScalingPolicy:
    """Parses an autoscaler's limit on change, such as `100% or 4 every 15s`."""
    amounts, _, period = text.partition(" every ")
    words = [word.strip() for word in amounts.split(" or ")]
    shares = [word for word in words if "%" in word]
    counts = [word for word in words if "%" not in word]
    if not period or len(shares) > 1 or len(counts) > 1:
        raise InputError(f"expected a pace such as '100% or 4 every 15s' or '1 every 60s', not {text[:60]!r}")
    share = 0.0
    if shares:
        share = max(0.01, round(parse_unbounded_share(shares[0]), 2))  # Kubernetes takes whole percentages
    replicas = _REPLICAS.parse(counts[0]) if counts else 0
    return ScalingPolicy(replicas, share, values.whole_seconds(1, 1800).parse(period))


def parse_time_of_day(text: str) -> float:
    """Parses HH:MM or HH:MM:SS into seconds after midnight."""
    match = re.fullmatch(r"\s*(\d\d?):([0-5]\d)(?::([0-5]\d))?\s*", text)
    if match:
        seconds = int(match[1]) * 3600 + int(match[2]) * 60 + int(match[3] or 0)
        if seconds <= DAY_S:
            return seconds
    raise InputError(f"expected a time of day such as 08:30, not {text[:60]!r}")


def parse_shift(text: str) -> ScheduledMinimum:
    """Parses one entry of a schedule, such as `8 from 08:00 to 18:00`."""
    match = re.fullmatch(r"\s*(\S+)\s+from\s+(\S+)\s+to\s+(\S+)\s*", text)
    if not match:
        raise InputError(f"expected replicas and times of day, such as '8 from 08:00 to 18:00', not {text[:60]!r}")
    shift = ScheduledMinimum(_REPLICAS.parse(match[1]), parse_time_of_day(match[2]), parse_time_of_day(match[3]))
    if shift.from_s == shift.to_s:
        raise InputError(f"{text[:60]!r} ends when it begins")
    return shift


def parse_outage(text: str) -> AskedOutage:
    """Parses an outage of some replicas, of a pool or of a region."""
    text = " ".join(text[:300].split())
    match = _OUTAGE.fullmatch(text)
    if not match:
        examples = "'1 replica at 2m', '2 replicas of NAME at 2m', 'pool NAME at 2m for 5m' or 'region NAME at 2m'"
        raise InputError(f"expected {examples}, not {text[:60]!r}")
    return AskedOutage(
        text=text,
        what=match["what"] or "replicas",
        name=match["pool"] or match["name"],
        replicas=_REPLICAS.parse(match["replicas"]) if match["replicas"] else None,
        at_s=values.DELAY.parse(match["at"]),
        for_s=values.DELAY.parse(match["length"]) if match["length"] else None,
    )


def parse_technique(text: str) -> AskedTechnique:
    """Parses a technique's name and its figures, such as `prompt-cache hit=40%`."""
    try:
        name, *words = shlex.split(text) or [""]
    except ValueError:
        raise InputError(f"{text[:60]!r} has a quote that never ends") from None
    name = values.parse_choice(name.replace("_", "-"), TECHNIQUES)
    syntax = TECHNIQUES[name]
    figures = {}
    shown_words = [name]
    for word in words:
        key, _, value = word.partition("=")
        try:
            value_type = syntax.figures[values.parse_choice(key.replace("_", "-"), syntax.figures)]
            figures[key.replace("-", "_")] = value_type.parse(value)
        except InputError as error:
            raise InputError(f"{name}: {key[:40]}: {error}") from None
        shown_words.append(f"twin={figures['twin'].name}" if key == "twin" else word)
    if syntax.needs_one_of and not any(key in figures for key in syntax.needs_one_of):
        raise InputError(f"{name} needs {' or '.join(f'{key}=' for key in syntax.needs_one_of)}")
    modelled = set(figures) - set(_MEASURED)
    if "twin" in figures and modelled:
        raise InputError(f"{name}: twin= holds its whole effect, so leave out {min(modelled)}=")
    return AskedTechnique(values.parse_name(" ".join(shown_words)[:200]), name, figures)


def parse_varied(text: str) -> Varied:
    """Parses `SETTING=A,B,...` or `POOL.SETTING=A,B,...`."""
    name, _, choices = text.partition("=")
    owner, _, key = name.strip().rpartition(".")
    texts = list(dict.fromkeys(choice.strip() for choice in choices.split(",")))
    if not key or not all(texts):
        raise InputError(f"expected a setting and its values, such as min-replicas=1,2,4, not {text[:60]!r}")
    return Varied(owner or None, key, texts)
