"""The stages of one type of request: spans of one name under spans of one stage."""

import keyword
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from trilemma.errors import InputError
from trilemma.explain.arrays import opens, place_in_run, reach_before
from trilemma.explain.attributes import Role
from trilemma.explain.columns import Floats, Ints, Mask
from trilemma.explain.forest import Forest, matching

MOST_STAGES, MOST_BESIDE, FEWEST_TRACES = 2000, 100, 20
OTHERS = "(other)"
_MOST_PLACES, _LONGEST_LABEL = 5, 3  # place 0 is that of a name which is one stage


@dataclass
class Stage:
    """`label` is its name, with its parents' where that is not enough. `place` tells apart its uses in one parent."""

    name: str
    parent: int
    place: int = 0
    depth: int = 0
    children: list[int] = field(default_factory=list)
    label: str = ""
    identifier: str = ""
    own_identifier: str = ""
    is_model: bool = False  # a call that generates, or a part of one
    has_model: bool = False

    @property
    def numbered(self) -> str:
        return self.name + f"#{self.place}" * bool(self.place)


def stages_of(forest: Forest, name: str, models: Sequence[str], faults: Counter[str]) -> tuple[list[Stage], Ints]:
    """Parents come before their children. Also each span's stage."""
    spans, stages, of = forest.spans, [Stage(name, -1)], np.zeros(len(forest.spans), np.int64)
    width = len(forest.names) + 1
    for rows in forest.tiers[1:]:
        key = of[spans.parent[rows]] * width + spans.name[rows] + 1
        key = _with_rare_names_merged(key, width, MOST_STAGES - len(stages))
        faults["merged_names"] += int((key % width == 0).sum())
        found, which = np.unique(key * _MOST_PLACES + _places(forest, rows, key), return_inverse=True)
        of[rows] = which + len(stages)
        for own in found.tolist():
            (parent, code), place = divmod(own // _MOST_PLACES, width), own % _MOST_PLACES
            stages.append(Stage(forest.names[code - 1] if code else OTHERS, parent, place, stages[parent].depth + 1))
        if len(stages) > 2 * MOST_STAGES:
            raise InputError(f"{name} has over {2 * MOST_STAGES:,} different stages; leave some out with --ignore")
    begins = np.bincount(of, forest.spans.start - forest.spans.start[forest.spans.parent]) / np.bincount(of)
    for number in sorted(range(1, len(stages)), key=lambda own: (begins[own], stages[own].name)):
        stages[stages[number].parent].children.append(number)
    _name(stages)
    _find_models(stages, of, forest.spans.role, models)
    return stages, of


def _with_rare_names_merged(key: Ints, width: int, room: int) -> Ints:
    found, number, counts = np.unique(key, return_inverse=True, return_counts=True)
    order = np.lexsort((-counts, found // width))
    rare = np.zeros(len(found), bool)
    rare[order] = place_in_run(opens((found // width)[order])) >= MOST_BESIDE
    rare[np.argsort(np.where(rare, 0, -counts), kind="stable")[max(0, room) :]] = True
    return np.where(rare[number], key // width * width, key)


def _places(forest: Forest, rows: Ints, key: Ints) -> Ints:
    """A name that always comes the same few times in turn, and at times beside another, is a stage for each time."""
    spans = forest.spans
    parent, start, end = spans.parent[rows], spans.start[rows], spans.end[rows]
    order = np.lexsort((key, parent))
    first = opens(parent[order], key[order])
    if forest.count < FEWEST_TRACES or first.all():
        return np.zeros(len(rows), np.int64)
    place, times, on_itself = (np.zeros(len(rows), np.int64) for _ in range(3))
    place[order], times[order] = place_in_run(first), np.bincount(np.cumsum(first))[np.cumsum(first)]
    on_itself[order] = start[order] < reach_before(first, end[order])
    crowded: Mask = start < reach_before(opens(parent), end)
    crowded[:-1] |= (start[1:] < end[:-1]) & (parent[1:] == parent[:-1])
    number = np.unique(key, return_inverse=True)[1]
    most = np.zeros(number.max() + 1, np.int64)
    np.maximum.at(most, number, times)

    def share(flags: Ints | Mask) -> Floats:
        return np.bincount(number, flags) / np.bincount(number)

    split = (most < _MOST_PLACES) & (share(times == most[number]) > 0.95) & (share(on_itself) == 0)
    return np.where((split & (share(crowded) > 0.1) & (most > 1))[number], place + 1, 0)


def _name(stages: list[Stage]) -> None:
    paths: list[list[str]] = []
    for own in stages:
        paths.append([*(paths[own.parent][-2:] if own.parent >= 0 else ()), own.numbered])
    lengths = range(1, _LONGEST_LABEL + 1)
    uses = Counter("/".join(path[-length:]) for path in paths[1:] for length in lengths if length <= len(path))
    uses[stages[0].name] += 1
    labels = (
        next((label for length in lengths if uses[label := "/".join(path[-length:])] == 1), "/".join(path[-2:]))
        for path in paths
    )
    for own, label in zip(stages, _unique(labels, "#"), strict=True):
        own.label = label
    plain = [identifier_of(own.label) for own in stages]
    first = sorted(range(len(stages)), key=lambda number: plain[number] != stages[number].label)
    names = _unique([*(plain[number] for number in first), *(f"{plain[number]}_own" for number in first)], "_")
    for number, whole, own_time in zip(first, names, names[len(first) :], strict=False):
        stages[number].identifier, stages[number].own_identifier = whole, own_time


def identifier_of(label: str) -> str:
    letters = "".join(c if f"a{c}".isidentifier() else " " for c in unicodedata.normalize("NFKC", label))
    text = label if label.isascii() and label.isidentifier() else re.sub(" +", "_", letters.strip()) or "stage"
    return "_" * (not text.isidentifier()) + text + "_" * (keyword.iskeyword(text) or text == "max")


def _unique(names: Iterable[str], mark: str) -> list[str]:
    taken: dict[str, int] = {}
    for name in names:
        free = name
        while free in taken:
            taken[name] += 1
            free = f"{name}{mark}{taken[name]}"
        taken[free] = 1
    return list(taken)


def _find_models(stages: list[Stage], of: Ints, role: Ints, named: Sequence[str]) -> None:
    """A call that wraps another is orchestration, and so is a tool that runs inside a call."""
    calls, steps = (2 * np.bincount(of, role == own) > np.bincount(of) for own in (Role.MODEL, Role.STEP))
    said = matching([own.name for own in stages], named) | matching([own.label for own in stages], named)
    wraps = np.zeros(len(stages), bool)
    for number in range(len(stages) - 1, 0, -1):
        wraps[stages[number].parent] |= wraps[number] or calls[number]
    for number, own in enumerate(stages):
        inside = own.parent >= 0 and stages[own.parent].is_model and not steps[number]
        own.is_model = bool(said[number] or inside or (calls[number] and not wraps[number]))
    for own in reversed(stages):
        own.has_model = own.is_model or any(stages[child].has_model for child in own.children)
