"""From two models' results to a router, with figures from rows that it was not trained on."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trilemma.errors import InputError
from trilemma.jobs.learning import Progress, embed_all
from trilemma.jobs.router_results import Results
from trilemma.pipeline.models import encoders
from trilemma.pipeline.routing import training
from trilemma.pipeline.routing.curves import CHANCE, Ranking, Skill, mean_of, skill_of
from trilemma.pipeline.routing.training import FOLDS, Floats, Whole
from trilemma.records.documents import write_document, write_whole
from trilemma.records.manifest import Notice
from trilemma.report.calibration import Estimate
from trilemma.report.pages.html import as_html
from trilemma.report.pages.router import router_page
from trilemma.report.router import Chosen, Finding, Point, Routed
from trilemma.units import counted

FEWEST_PROMPTS, _FEW_GROUPS = 50, 20
_SHARES = np.arange(21) / 20


class Goal(NamedTuple):
    """`keep_quality` is a share of the large model's, and comes before `large_share`."""

    large_share: float = 0.5
    keep_quality: float | None = None


class Job(NamedTuple):
    source: Path
    out: Path
    embedder: str
    goal: Goal
    group: str | None


def train_router(job: Job, results: Results, progress: Progress) -> Routed:
    (small, large), distinct = results.scores, len(set(results.prompts))
    found = Routed(
        finding="too_few",
        sentence=f"{counted(distinct, 'prompt')} cannot train a router; give {FEWEST_PROMPTS} or more.",
        source=str(job.source),
        embedder=job.embedder,
        rows=len(small),
        held_out_by=job.group,
        quality={"small": float(small.mean()), "large": float(large.mean())},
        scores_are_shares=bool(results.scores.max() <= 1),
        warnings=[Notice("file_note", note) for note in results.notes],
    )
    if distinct < FEWEST_PROMPTS:
        return _without_file(found, 3, job.out)
    if large.mean() <= small.mean():
        found.finding = "no_gap"
        found.sentence = "The large model scores no better than the small one. Use the small one, or check the columns."
        return _without_file(found, 1, job.out)

    groups = _numbered(results.groups, job.group, found.warnings)
    embedder, gains = encoders.embedder(job.embedder), large - small
    vectors = embed_all(results.prompts, embedder, progress)
    rows = training.rows_of(results.prompts, [vectors[prompt] for prompt in results.prompts])
    places = training.crossed(rows, gains, training.folds_of(results.groups))
    rankings = {"router": Ranking(places), "length": Ranking(-np.array([len(own) for own in results.prompts], float))}
    skill = skill_of(rankings["router"], rankings["length"], gains, groups)
    found.finding, found.sentence = _finding(skill)
    if found.finding != "beats_length":
        found.warnings.append(Notice(f"router_{found.finding}", found.sentence))
    found.apgr = {name: Estimate.of(own) for name, own in skill._asdict().items()} if skill else None
    found.curve = _curve(rankings | {"random": Ranking(np.zeros(len(gains)))}, results)
    found.chosen = _chosen(job.goal, places, results, groups)
    write_document(job.out, training.train(rows, gains, embedder, found.chosen.large_share))
    found.router_file = str(job.out)
    return found


def write_page(found: Routed, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    write_whole(path.resolve(), as_html(router_page(found)).encode())


def _without_file(found: Routed, exit_code: int, out: Path) -> Routed:
    found.exit_code, found.sentence = exit_code, f"{found.sentence} No router was written."
    if out.exists():
        found.warnings.append(Notice("older_file", f"{out} is an earlier router, and is left as it is."))
    return found


def _numbered(groups: list[str], column: str | None, warnings: list[Notice]) -> Whole:
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    values = f"{column} has {counted(len(numbers), 'value')}"
    if len(numbers) < FOLDS:
        raise InputError(f"--group-column: {values}, and the folds need {FOLDS}; name another column, or none")
    if len(numbers) < _FEW_GROUPS:
        warnings.append(Notice("few_groups", f"{values}. With under {_FEW_GROUPS}, the intervals are too narrow."))
    return np.array([numbers[group] for group in groups])


def _finding(skill: Skill | None) -> tuple[Finding, str]:
    if skill is None:
        return "unclear_gap", "The gap between the models is within noise, so the router cannot be judged. Add rows."
    figure = f"The router's APGR is {skill.router.value:.2f}"
    if skill.router.low <= CHANCE:
        return "no_skill", f"{figure}: these rows do not show that it is better than choosing at random."
    length = f"sending the longest prompts to the large model ({skill.length.value:.2f})"
    if skill.over_length.low <= 0:
        return "beats_chance", f"{figure}: better than chance, but these rows do not show that it beats {length}."
    return "beats_length", f"{figure}: better than chance, and than {length}."


def _curve(rankings: Mapping[str, Ranking], results: Results) -> list[Point]:
    def means(both: Floats) -> list[dict[str, float]]:
        small, large = both
        ways = [small.mean() + own.totals(large - small, _SHARES) / len(small) for own in rankings.values()]
        return [dict(zip(rankings, values, strict=True)) for values in np.transpose(ways).tolist()]

    costs = [None] * len(_SHARES) if results.costs is None else means(results.costs)
    return [Point(*own) for own in zip(_SHARES.tolist(), means(results.scores), costs, strict=True)]


def _chosen(goal: Goal, places: Floats, results: Results, groups: Whole) -> Chosen:
    def routed(both: Floats, share: float) -> Floats:
        values: Floats = np.where((places < share) | (share == 1), both[1], both[0])
        return values

    share = goal.large_share
    if goal.keep_quality is not None:
        # Down from 100% until the quality is first in doubt, so that no lucky share further down is taken.
        share, wanted = 1.0, goal.keep_quality * results.scores[1]
        while share and mean_of(routed(results.scores, lower := round(share - 0.01, 2)) - wanted, groups).low >= 0:
            share = lower
    sent = routed(np.repeat([[0.0], [1.0]], len(places), 1), share).mean()
    quality = mean_of(routed(results.scores, share), groups)
    bounded = np.clip(quality, 0, max(1, results.scores.max())).tolist()
    cost = None if results.costs is None else float(routed(results.costs, share).mean())
    return Chosen(share, float(sent), Estimate(*bounded), cost)
