"""A pipeline's formula, from which of its stages run side by side.

Stages that fall into groups with no overlap between them are a sum. Groups that all overlap each other are a max. What
is neither is not series-parallel. Every formula is then tried on the traces, and is given only if it fits them.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from trilemma.explain.arrays import covered, opens
from trilemma.explain.columns import Floats, Ints, Mask
from trilemma.explain.formula import Joined, Term, evaluate, joined, leaves
from trilemma.explain.schedule import Schedule
from trilemma.explain.stages import Stage
from trilemma.explain.times import Times

TOLERANCE, TOLERANCE_MS, _LEAST_FIT = 0.05, 1.0, 0.75
_SELDOM, _DEEPEST = 0.005, 24


def arrangement(members: list[int], concurrent: Mask, triggers: Ints) -> Term | None:
    """Its names are the stages' numbers.

    A short stage may always be over before one in another branch starts, without being waited for. Where that spoils
    the form, only the order that ever held a stage up is kept, and `concurrent` is changed to match.
    """
    if len(members) == 1:
        return str(members[0])
    square = np.ix_(members, members)
    for attempt in range(2):
        for sign, linked in (("+", concurrent[square]), ("max", ~concurrent[square])):
            if len(groups := _groups(linked)) > 1:
                terms = [arrangement([members[at] for at in group], concurrent, triggers) for group in groups]
                known = [own for own in terms if own is not None]
                return joined("+" if sign == "+" else "max", known) if known == terms else None
        if not attempt:
            seen = concurrent[square]
            before = (triggers[square] > _SELDOM * triggers[:, members].sum(axis=0)) & ~seen
            for _ in range(len(members).bit_length()):
                before |= (before.astype(np.float32) @ before.astype(np.float32)) > 0
            concurrent[square] = seen | ~(before | before.T | np.eye(len(members), dtype=bool))
    concurrent[square] = seen
    return None


def _groups(linked: Mask) -> list[list[int]]:
    left, groups = np.ones(len(linked), bool), []
    while left.any():
        group = np.arange(len(linked)) == left.argmax()
        while ((grown := group | linked[group].any(axis=0)) != group).any():
            group = grown
        groups.append(np.flatnonzero(group).tolist())
        left &= ~group
    return groups


class Inference:
    """`term` is None if the root has no formula. `whole` names the stages whose inside has none, with the reason."""

    def __init__(self, stages: list[Stage], arranged: dict[int, Term | None], schedule: Schedule) -> None:
        self._stages, self._arranged, self._schedule = stages, arranged, schedule
        self._times = times = Times(schedule.spans, schedule.of, len(stages))
        self._own_ms, self._counts = np.bincount(times.entry, schedule.own) / 1000, np.bincount(times.entry)
        self._values: dict[str, Callable[[], Floats]] = {}
        self.whole: dict[int, str] = {}
        self.rounds: dict[str, list[int]] = {}  # stages that repeat side by side, and are one term together
        term = self._term(0)
        self.term = None if 0 in self.whole else term

    def values_ms(self, name: str | float) -> Floats:
        return self._values[name]() if isinstance(name, str) else np.full(len(self._schedule.tiers[0]), name)

    def own_ms(self, stage: int) -> Floats:
        return np.asarray(self._own_ms[self._times.of(stage)], np.float64)

    @property
    def fit(self) -> float:
        assert self.term is not None
        return self._fit(0, evaluate(self.term, self.values_ms, np.add, np.maximum))

    def _term(self, number: int) -> Term:
        stage, times = self._stages[number], self._times
        self._values[stage.identifier] = partial(times.in_each_trace, number)
        if number not in self._arranged:
            return stage.identifier
        if (arranged := self._arranged[number]) is None:
            self.whole[number] = "is not series-parallel"
            return stage.identifier
        if stage.depth > _DEEPEST:
            self.whole[number] = "lies too deep"
            return stage.identifier
        own_ms = times.in_each_trace(number, self._own_ms)

        def fits(term: Term) -> bool:
            inside: Floats = evaluate(term, lambda name: self._together(self._members(name)), np.add, np.maximum)
            return self._fit(number, own_ms + inside) >= _LEAST_FIT

        if not fits(arranged) and not fits(arranged := self._with_rounds_whole(arranged)):
            repeats = self._counts[times.of(number)].max() > 1
            self.whole[number] = "repeats with other times inside" if repeats else "follows no one order"
            return stage.identifier
        self._values[stage.own_identifier] = partial(times.in_each_trace, number, self._own_ms)
        return joined("+", [self._named(arranged), *[stage.own_identifier] * bool(own_ms.any())])

    def _named(self, term: Term) -> Term:
        if isinstance(term, Joined):
            return joined(term.sign, map(self._named, term.terms))
        if len(members := self._members(term)) == 1:
            return self._term(members[0])
        name = "_and_".join(self._stages[own].identifier for own in members[:3])
        while any(name in (own.identifier, own.own_identifier) for own in self._stages):
            name += "_"
        self._values[name], self.rounds[name] = partial(self._together, members), members
        return name

    def _with_rounds_whole(self, term: Term) -> Term:
        """The sum of each round's max is not the max of the sums."""
        if not isinstance(term, Joined):
            return term
        names = list(map(str, leaves(term)))
        if term.sign == "max" and any(self._counts[self._times.of(int(own))].max() > 1 for own in names):
            return " ".join(names)
        return Joined(term.sign, tuple(map(self._with_rounds_whole, term.terms)))

    def _together(self, members: list[int]) -> Floats:
        if len(members) == 1:
            return self._times.in_each_trace(members[0])
        spans, rows = self._schedule.spans, np.flatnonzero(np.isin(self._schedule.of, members))
        rows = rows[np.lexsort((spans.start[rows], spans.trace[rows]))]
        first, found = opens(spans.trace[rows]), np.zeros(len(self._schedule.tiers[0]))
        found[spans.trace[rows][first]] = covered(first, spans.start[rows], spans.end[rows]) / 1000
        return found

    def _fit(self, number: int, values_ms: Floats) -> float:
        traces, true_ms = self._times.trace[self._times.of(number)], self._times.ms[self._times.of(number)]
        return float(np.mean(abs(values_ms[traces] - true_ms) <= np.maximum(TOLERANCE_MS, TOLERANCE * true_ms)))

    @staticmethod
    def _members(name: str | float) -> list[int]:
        return list(map(int, str(name).split()))
