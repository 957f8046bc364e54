"""A frontier for the terminal: the recommendation first, then what nothing beats."""

import json
import math
import re
from collections.abc import Iterator

from rich.text import Text

from trilemma.judge.judgement import Verdict
from trilemma.judge.targets import Target
from trilemma.plan.frontier import Candidate, Frontier
from trilemma.plan.screening import QUEUE, Miss
from trilemma.report.columns import Cell, Piece, aside, heading, listed, paragraphs, table
from trilemma.report.deployment import deployment_blocks, seconds
from trilemma.report.money import usd
from trilemma.report.scoreboard import next_steps, target_table
from trilemma.report.traffic_tables import STYLES
from trilemma.report.twin import SIMULATED
from trilemma.text import printable
from trilemma.units import counted, format_ms, format_number, format_share


def frontier_board(found: Frontier) -> list[Piece]:
    prediction, chosen = found.prediction, found.recommended or found.nearest_miss
    assert chosen and prediction.deployment
    top = Text.assemble(
        (f"{found.verdict.upper()}  ", STYLES[found.verdict]), heading(printable(frontier_sentence(found)))
    )
    return paragraphs(
        [
            [top, SIMULATED],
            listed("What would have to give", [what_gives(own) for own in chosen.misses]),
            target_table(prediction.targets, "Predicted", "Range"),
            next_steps(prediction.targets),
            listed("Its settings, for trilemma.toml", list(as_toml(chosen))),
            frontier_table(found),
            *deployment_blocks(prediction),
            listed("Assumed", prediction.deployment.assumed),
        ]
    )


def frontier_sentence(found: Frontier) -> str:
    among = counted(len(found.candidates), "candidate")
    if miss := found.nearest_miss:
        return f"None of {among} meets the targets. The nearest is {miss.name}, at {usd(miss.month_usd)} a month."
    best = found.recommended
    assert best
    text = f"Of {among}, the cheapest that meets the targets is {best.name}, at {usd(best.month_usd)} a month."
    unsettled = [own.full_name for own in found.prediction.targets if own.verdict is not Verdict.PASS]
    return text + f" That is as the twin has it, and does not settle {', '.join(unsettled[:3])}." * bool(unsettled)


def what_gives(miss: Miss) -> str:
    if miss.target == QUEUE:
        return "The load would have to be lower: a queue keeps growing."
    target = Target.parse(miss.target)
    if miss.measured is None or math.isinf(miss.measured):
        return f"{miss.target} would have to go: too many requests fail."
    if target.admits(miss.measured):
        return f"{miss.target} was still not settled when the load ended."
    return f"{miss.target} would have to allow {target.show(miss.measured, 3)}."


def frontier_table(found: Frontier) -> list[Piece]:
    marked = found.recommended or found.nearest_miss
    listing = sorted(
        [*found.frontier, *[marked] * (marked not in found.frontier)], key=lambda own: own.month_usd if own else 0
    )
    rows: list[list[Cell]] = [
        [
            Text(
                ("> " if own is marked else "  ") + printable(own.name) + " *" * bool(own.assumed),
                "bold" * (own is marked),
            ),
            "fails" if math.isinf(own.latency_ms) else format_ms(own.latency_ms),
            usd(own.month_usd) if math.isfinite(own.month_usd) else "unknown",
            burst_words(own, found),
            seconds(own.missed_s),
            *(format_share(share, 2) * bool(share) for share in (own.shed_share, own.degraded_share)),
            "" if own.mean_replicas is None else format_number(own.mean_replicas),
            _outcome(own),
        ]
        for own in listing
        if own
    ]
    names = [
        "The frontier",
        found.latency,
        "A month",
        "Burst held",
        "Off target",
        "Shed",
        "Degraded",
        "Replicas",
        "Targets",
    ]
    notes = [
        f"Nothing beats these on all three. Latency is over all of the load. A burst lasts {found.burst_s:g} s.",
        *["* It rests on an effect that was assumed, and not measured."] * any(own and own.assumed for own in listing),
    ]
    return [*table(names, rows), *map(aside, notes)]


def burst_words(candidate: Candidate, found: Frontier) -> str:
    held = candidate.burst_held
    return "none" if held == 1 else f"{held:g}x" + "+" * (held == found.highest_burst)


def as_toml(candidate: Candidate) -> Iterator[str]:
    """A pool's name may hold a dot; a section's and a key's do not."""
    sections: dict[str, list[str]] = {}
    for place, value in candidate.choices.items():
        section, _, key = place.rpartition(".")
        if value is None:
            yield f"# take out {place}"
            continue
        kind, _, name = section.partition(".")
        name = name if re.fullmatch(r"[\w-]*", name, re.ASCII) else json.dumps(name, ensure_ascii=False)
        sections.setdefault(f"[{kind}{f'.{name}' * bool(name)}]", []).append(
            f"{key} = {json.dumps(value, ensure_ascii=False)}"
        )
    for section, lines in sections.items():
        yield from (section, *lines)


def outcome_of(candidate: Candidate) -> str:
    if not candidate.meets:
        return "missed"
    return "met" if candidate.verdict in (None, Verdict.PASS) else "undecided"


def _outcome(candidate: Candidate) -> Text:
    verdict = (candidate.verdict or Verdict.PASS) if candidate.meets else Verdict.FAIL
    return Text(outcome_of(candidate), STYLES[verdict])
