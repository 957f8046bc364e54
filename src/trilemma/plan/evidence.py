"""What a fit is given, and whether that can pin a twin down. A refusal names the run to add."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trilemma.errors import InputError
from trilemma.plan.levels import Level
from trilemma.records.manifest import EngineInfo
from trilemma.twin.settings import ServerProfile
from trilemma.units import counted

MOST_FAILED = 0.1
FEWEST_LEVELS = 4
_OTHER_LENGTH, _OTHER_LOAD, _ALIKE, _CONTRADICTION = 1.5, 2.0, 1.1, 1.5


class Lengths(NamedTuple):
    """Means, as asked for and as the server counted them. Those of the user's own text were asked for by estimate."""

    asked: float
    limit: float
    given: float
    made: float
    is_text: bool


@dataclass
class Evidence:
    """From one run, sweep or table. `failing` names the levels that were left out for their failures."""

    source: str
    levels: list[Level] = field(default_factory=list)
    replicas: int = 1
    server: ServerProfile = field(default_factory=ServerProfile)
    url: str | None = None
    engine: EngineInfo | None = None
    lengths: list[Lengths] = field(default_factory=list)  # input and output asked for, then counted
    failing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)


def check_one_server(evidence: Sequence[Evidence]) -> None:
    known: dict[str, tuple[str, str]] = {}
    for own in (own for own in evidence if own.levels):
        server = own.server
        facts = {name: fact.value for name, fact in server.executor.items()}
        facts |= {"model": server.model or "", "API": "generating" if server.generates else "embeddings"}
        for name, value in facts.items():
            if value and known.setdefault(name, (value, own.source))[0] != value:
                other, source = known[name]
                raise InputError(
                    f"these are different servers, and a twin is of one: {source} has the {name} {other[:80]}, and "
                    f"{own.source} has {value[:80]}. Fit each server's runs by themselves"
                )


def check_enough(evidence: Sequence[Evidence], *, one_length: bool) -> None:
    levels = [level for own in evidence for level in own.levels]
    failing = [f"{own.source} ({name})" for own in evidence for name in own.failing]
    command = f"trilemma bench {next((own.url for own in evidence if own.url), 'URL')}"
    left_out = f"over {MOST_FAILED:.0%} of the requests failed in {', '.join(failing[:3])}"
    left_out += f" and {len(failing) - 3} more" * (len(failing) > 3)
    if not levels:
        cause = f"{left_out}, and failures say nothing about speed" if failing else "no stage has enough requests"
        raise InputError(f"{cause}. Add a run that succeeds, such as: {command} --concurrency 1 --requests 30")
    given, made = (round(length) for length in np.median([level.lengths for level in levels], axis=0))
    generates = any(own.server.generates for own in evidence) and made > 1
    loads = [in_flight(level) for level in levels]
    higher = max(8, 4 * math.ceil(max(loads)) * evidence[0].replicas)

    def run(clients: int, given: int, made: int) -> str:
        return f"`{command} --concurrency {clients} --input-tokens {given}{f' --output-tokens {made}' * generates}`"

    lacks, runs = [], []
    if max(loads) < _OTHER_LOAD * max(1.0, min(loads)):
        lacks.append("one load, which cannot show how requests slow each other")
        runs.append(run(1 if min(loads) >= _OTHER_LOAD else higher, given, made))
    if not one_length and not has_other_lengths(levels):
        lacks.append("one length of prompt, which cannot tell the cost of a token from that of a request")
        other = 4 * given if given <= 1000 else given // 4
        runs += [run(clients, other, made) for clients in (1, max(8, math.ceil(max(loads)) * evidence[0].replicas))]
    if len(levels) + len(runs) < FEWEST_LEVELS:
        lacks = lacks or [f"only {counted(len(levels), 'stage')}, and {FEWEST_LEVELS} are needed to measure the error"]
        runs += [run(clients, given, 2 * made) for clients in (4, 2, 16)[: FEWEST_LEVELS - len(levels) - len(runs)]]
    if lacks:
        narrow = " For a twin of these lengths alone, add --one-length." * (len(lacks) == 1 and "length" in lacks[0])
        raise InputError(
            f"the data has {', and '.join(lacks)}{f'; {left_out}' * bool(failing)}. Add {' and '.join(runs)}. "
            f"`trilemma sweep --twin` runs all that a fit needs.{narrow}"
        )


def check_consistent(levels: Sequence[Level]) -> None:
    """No one server is much slower with no more load and no longer requests. One source's may drift."""
    sizes = np.array([(in_flight(level), level.context, level.lengths[0] / level.lengths[1]) for level in levels])
    sizes[:, 0] = np.maximum(sizes[:, 0], 1)
    step_ms = [level.measured.get("tpot.mean", math.nan) for level in levels]
    for slow, (level, own) in enumerate(zip(levels, step_ms, strict=True)):
        for quick in np.flatnonzero((sizes[slow] <= _ALIKE * sizes).all(axis=1)).tolist():
            other = levels[quick]
            comparable = level.concurrency == 1 or (level.concurrency and other.concurrency)
            if comparable and other.source != level.source and own > _CONTRADICTION * step_ms[quick]:
                raise InputError(
                    f"these look like different servers: {level.name} took {own:.3g} ms a token, and {other.name} "
                    f"{step_ms[quick]:.3g} ms under no less work. Fit each server's runs by themselves; if it is one "
                    "server, its speed changed, so repeat both runs while nothing else uses it"
                )


def has_other_lengths(levels: Sequence[Level]) -> bool:
    inputs = [level.lengths[0] for level in levels]
    return max(inputs) >= _OTHER_LENGTH * min(inputs)


def in_flight(level: Level) -> float:
    figures = level.measured
    ttft, tpot, e2e = (
        figures.get(f"{name}.mean") or figures.get(f"{name}.p50", 0.0) for name in ("ttft", "tpot", "e2e")
    )
    return level.concurrency or (level.rate or 0.0) * (e2e or ttft + tpot * (level.lengths[1] - 1)) / 1000
