"""How a small and a large model fared on the same prompts, from a file of results."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trilemma.errors import InputError
from trilemma.jobs.labelled_rows import LabelledRows, Wanted
from trilemma.tables.columns import Floats

_SIDES = {"small": ("small", "weak", "cheap"), "large": ("large", "strong", "big", "expensive")}
_SCORES = ("", "_score", "_correct", "_ok", "_model", "_model_score", "_model_correct")
_PROMPTS = ("prompt", "question", "query", "input", "text", "instruction")


class Results(NamedTuple):
    """`scores` and `costs` have the small model's row, then the large one's. Rows of a group are held out together."""

    prompts: list[str]
    scores: Floats
    costs: Floats | None
    groups: list[str]
    notes: list[str]


class Pricing(NamedTuple):
    """Of the small model and the large: a request's cost, or the price of a million tokens."""

    costs: tuple[float, float] | None = None
    prices: tuple[float, float] | None = None

    def of_requests(self, count: int) -> Floats | None:
        return np.repeat(np.array(self.costs)[:, None], count, 1) if self.costs else None


def read_results(source: Path, columns: Mapping[str, str | None], pricing: Pricing, decimal: str | None) -> Results:
    rows = LabelledRows(source, _wanted(columns))
    prompts, scores = rows.texts("prompt"), np.array([rows.numbers(side, decimal) for side in _SIDES])
    if (scores[0] > 1).any() != (scores[1] > 1).any():
        raise rows.file.error(None, "one model's scores run from 0 to 1, and the other's go higher; use one scale")
    costs = _costs(rows, pricing, decimal)
    is_spoilt = np.array(rows.truths("contaminated") if "contaminated" in rows else [False] * len(prompts), bool)
    is_blank = ~is_spoilt & (np.isnan(scores).any(0) | [not prompt for prompt in prompts])
    rows.note_left_out(np.flatnonzero(is_spoilt).tolist(), "marked as contaminated")
    rows.note_left_out(np.flatnonzero(is_blank).tolist(), "without a prompt or a score")
    if not len(kept := np.flatnonzero(~is_spoilt & ~is_blank)):
        raise rows.file.error(None, "no row is left that has a prompt and both scores")
    if costs is not None and len(unknown := kept[np.isnan(costs[:, kept]).any(0)]):
        fix = "fill it in, or give --small-cost and --large-cost"
        raise rows.file.error(rows.lines[unknown[0]], f"a cost or a count of tokens is missing; {fix}")
    groups = rows.texts("group") if "group" in rows else prompts
    costs = None if costs is None else costs[:, kept]
    return Results([prompts[at] for at in kept], scores[:, kept], costs, [groups[at] for at in kept], rows.file.notes)


def _wanted(columns: Mapping[str, str | None]) -> dict[str, Wanted]:
    wanted = {
        "prompt": Wanted(_PROMPTS, "--prompt-column", columns.get("prompt")),
        "group": Wanted((), "--group-column", columns.get("group"), is_required=False),
        "contaminated": Wanted(["contaminated"], is_required=False),
    }
    for side, words in _SIDES.items():
        names = [word + end for end in _SCORES for word in words] + [f"score_{word}" for word in words]
        wanted[side] = Wanted(names, f"--{side}-column", columns.get(side))
        for what, forms in (("cost", ("{}_cost", "{}_cost_usd", "cost_{}")), ("tokens", ("{}_tokens", "tokens_{}"))):
            wanted[f"{side}_{what}"] = Wanted([form.format(own) for form in forms for own in words], is_required=False)
    return wanted


def _costs(rows: LabelledRows, pricing: Pricing, decimal: str | None) -> Floats | None:
    if pricing.costs:
        return pricing.of_requests(len(rows.lines))
    roles = [f"{side}_{'tokens' if pricing.prices else 'cost'}" for side in _SIDES]
    if missing := [role for role in roles if role not in rows]:
        if pricing.prices or len(missing) == 1:
            raise InputError(
                f"{rows.file.path} has no column {missing[0]}; add it, or give --small-cost and --large-cost"
            )
        return None
    amounts = np.array([rows.numbers(role, decimal) for role in roles])
    return amounts * np.array(pricing.prices)[:, None] / 1e6 if pricing.prices else amounts
