"""How a small and a large model fared on the same prompts, from a run of one golden set on each."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trilemma.errors import InputError
from trilemma.jobs.opened import open_folder
from trilemma.jobs.router_results import Pricing, Results
from trilemma.judge.quality import golden_rows
from trilemma.records.folder import RunReader
from trilemma.tables.columns import Floats
from trilemma.tables.delimited import key_of
from trilemma.units import counted
from trilemma.wire.ask import text_of
from trilemma.workload.prompt_files import PromptSet, read_prompts
from trilemma.workload.tokenizer import estimate_tokens


def results_of_runs(
    golden: Path, runs: tuple[Path, Path], columns: Mapping[str, str | None], pricing: Pricing
) -> Results:
    """A run stores no prompts, so they come from the golden set. A router sees only the user's last message."""
    if columns.get("small") or columns.get("large"):
        raise InputError("with --small-run the scores come from the runs; leave out --small-column and --large-column")
    cases = read_prompts(golden, estimate_tokens, columns.get("prompt"), golden=True)
    scores, costs = np.array([_outcomes(run, cases) for run in runs]).transpose(1, 0, 2)
    asked = [[text_of(own) for own in case.parts()[0] if own.get("role") == "user"] for case in cases.prompts]
    kept = np.flatnonzero(~np.isnan(scores).any(0) & [bool(own) for own in asked])
    if not len(kept):
        raise InputError(f"no case of {golden} has a scored answer in both runs; see `trilemma report` of each")
    if lost := len(asked) - len(kept):
        cases.notes.append(f"{golden}: left out {counted(lost, 'case')} without a scored answer in both runs.")
    prompts = [asked[at][-1] for at in kept]
    groups = _groups(cases, column, kept.tolist()) if (column := columns.get("group")) else prompts
    measured = None if np.isnan(costs[:, kept]).any() else costs[:, kept]
    stated = pricing.of_requests(len(kept))
    return Results(prompts, scores[:, kept], measured if stated is None else stated, groups, cases.notes)


def _outcomes(run: Path, cases: PromptSet) -> tuple[Floats, Floats]:
    """Each case's mean score and cost, or NaN. A failed request says nothing of how hard its question is."""
    reader = RunReader(run)
    settings = reader.manifest.settings
    if reader.manifest.segments or not settings.get("golden_cases"):
        raise InputError(f"{run} is not a run of one golden set; make it with `trilemma bench --golden {cases.source}`")
    if settings.get("prompts_digest") != cases.digest:
        raise InputError(f"{run} asked other prompts than {cases.source} holds now; name the file that it ran with")
    part = open_folder(reader.path, reader.manifest).part
    assert part
    sample, positions = part.calls, {cases.case_of(at): at for at in range(len(cases.prompts))}
    if not (rows := golden_rows(sample)).any():
        raise InputError(f"{run} has no scores; run `trilemma bench --golden {cases.source}` again, to its end")
    rows &= sample.ok & ~np.isnan(sample.table["score"])
    owners = np.array([positions.get(int(case), -1) for case in sample.table["case"][rows]], np.int64)
    if (owners < 0).any():
        raise InputError(f"the lines of {cases.source} have moved since {run}; name the file as it was then")
    counts = np.bincount(owners, minlength=len(positions))
    score, cost = (
        np.bincount(owners, values[rows], len(positions)) / np.where(counts, counts, np.nan)
        for values in (sample.table["score"], sample.per_request("cost"))
    )
    return score, cost


def _groups(cases: PromptSet, column: str, kept: list[int]) -> list[str]:
    rows = [{key_of(str(name)): value for name, value in cases.rows[at].items()} for at in kept]
    if not any(key_of(column) in row for row in rows):
        raise InputError(f"--group-column: {cases.source} has no column {column[:60]}")
    return [str(row.get(key_of(column), "")) for row in rows]
