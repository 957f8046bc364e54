"""A frontier for the terminal: the recommendation first, then what nothing beats."""

import json
import math
import re
from collections.abc import Iterator

from rich.text import Text

from trilemma.judge.judgement import Verdict
from trilemma.judge.targets import Target
from trilemma.plan.frontier import RESERVE, Candidate, Frontier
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
    if miss.target == RESERVE:
        return f"--headroom or --spares would have to be lower: with them, it needs {miss.measured:,.0f} replicas."
    target = Target.parse(miss.target)
    if miss.measured is None or math.isinf(miss.measured):
        return f"{miss.target} would have to go: too many requests fail."
    if target.admits(miss.measured):
        return f"{miss.target} was still not settled when the load ended."
    return f"{miss.target} would have to allow {target.show(miss.measured, 3)}."


def frontier_table(found: Frontier) -> list[Piece]:
    """Lists the frontier, the marked candidate, and the cheapest of each way to pay where it is on neither."""
    marked = found.recommended or found.nearest_miss
    assert marked
    beaten = [candidate for candidate in (marked, *_cheapest_each_way(found)) if not candidate.on_frontier]
    listing = list({id(candidate): candidate for candidate in (*found.frontier, *beaten)}.values())
    listing.sort(key=lambda candidate: candidate.month_usd)
    rows = [_row(candidate, found, is_marked=candidate is marked) for candidate in listing]
    names = ["The frontier", found.latency, "A month", "Burst held", "Off target", "Shed", "Degraded", "Replicas"]
    notes = [f"Nothing beats these on all three. Latency is over all of the load. A burst lasts {found.burst_s:g} s."]
    if beaten:
        notes.append("One in brackets is beaten, and is listed for comparison.")
    if any(miss.target == RESERVE for candidate in listing for miss in candidate.misses):
        notes.append("A plan that is short of replicas for its headroom and spares counts as missed.")
    if any(candidate.assumed for candidate in listing):
        notes.append("* It rests on an effect that was assumed, and not measured.")
    return [*table([*names, "Short by", "Targets"], rows), *map(aside, notes)]


def _cheapest_each_way(found: Frontier) -> Iterator[Candidate]:
    """Yields the cheapest of self-hosting and of APIs alone. It is the nearest miss where none meets the targets."""
    for way in ("replicas", "tokens"):
        group = [candidate for candidate in found.candidates if candidate.pays_for == way]
        if group and not any(candidate.on_frontier and candidate.meets for candidate in group):
            yield min(group, key=lambda candidate: candidate.excess)


def _row(candidate: Candidate, found: Frontier, *, is_marked: bool) -> list[Cell]:
    name = printable(candidate.name)
    if not candidate.on_frontier and not is_marked:
        name = f"({name})"
    if candidate.assumed:
        name += " *"
    latency = format_ms(candidate.latency_ms) if math.isfinite(candidate.latency_ms) else "fails"
    burst = burst_words(candidate, found)
    if candidate.has_unknown_speed:
        latency = burst = "unknown"
    shortfall = (candidate.replicas_needed or 0) - (candidate.replicas or 0)
    return [
        Text(f"> {name}", "bold") if is_marked else Text(f"  {name}"),
        latency,
        usd(candidate.month_usd) if math.isfinite(candidate.month_usd) else "unknown",
        burst,
        "" if candidate.has_unknown_speed else seconds(candidate.missed_s),
        format_share(candidate.shed_share, 2) if candidate.shed_share else "",
        format_share(candidate.degraded_share, 2) if candidate.degraded_share else "",
        "" if candidate.mean_replicas is None else format_number(candidate.mean_replicas),
        f"{shortfall:,}" if shortfall > 0 else "",
        _outcome(candidate),
    ]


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
    if candidate.has_unknown_speed:
        return "undecided"
    if not candidate.meets:
        return "missed"
    return "met" if candidate.verdict in (None, Verdict.PASS) else "undecided"


def _outcome(candidate: Candidate) -> Text:
    outcome = outcome_of(candidate)
    verdicts = {"met": Verdict.PASS, "undecided": Verdict.UNDECIDED, "missed": Verdict.FAIL}
    return Text(outcome, STYLES[verdicts[outcome]])
