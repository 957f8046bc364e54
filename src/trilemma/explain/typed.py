"""Made-up traces, from a formula and its stages' times. The stages are drawn independently."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from trilemma.errors import InputError, suggestion
from trilemma.explain.asks import StageTimes
from trilemma.explain.columns import Columns, Ints, Mask, Spans
from trilemma.explain.formula import Joined, Term, leaves, text_of
from trilemma.explain.stages import Stage

_TRACES, _MOST_SPANS, _LONGEST_MS = 20_000, 400_000, 86_400_000


class Typed:
    def __init__(self, term: Term, times: Sequence[StageTimes], seed: int) -> None:
        self._times, names = {own.name: own for own in times}, [own for own in leaves(term) if isinstance(own, str)]
        if lacking := next((own for own in names if own not in self._times), None):
            raise InputError(
                f"--formula has {lacking}, whose times are unknown; add --stage {lacking}=p50:30ms,p99:90ms"
            )
        if stray := next((own for own in self._times if own not in names), None):
            raise InputError(f"--stage {stray} is not in the formula; {suggestion(stray, dict.fromkeys(names))[:300]}")
        self._count = min(_TRACES, _MOST_SPANS // len(list(leaves(term))))
        self._draws, self._uses, self._pairs = np.random.default_rng(seed), Counter[str](), set[tuple[str, str]]()
        self._all = Counter(leaves(term))
        self._laid: dict[str, tuple[Ints, Ints, Mask]] = {}
        zero = np.zeros(self._count, np.int64)
        self._root = zero, self._lay(term, zero), zero == 0

    def spans(self) -> Spans:
        start, end, present = map(np.concatenate, zip(self._root, *self._laid.values(), strict=True))
        rows = np.flatnonzero(present)
        (name, trace), none = np.divmod(rows, self._count), np.full(len(rows), -1)
        columns = Columns(
            trace, none, name, start[rows], end[rows], none * 0, none * 0, none > 0, none < 0, none * 0, none, none
        )
        names, parents = ["(request)", *self._laid], np.where(name > 0, trace + 1, 0)
        return Spans(columns, rows + 1, parents, names, [""] * self._count, {}, np.zeros((0, 6)), [], {})

    def concurrent(self, stages: list[Stage]) -> Mask:
        return np.array([[(one.name, other.name) in self._pairs for other in stages] for one in stages])

    def _lay(self, term: Term, start: Ints) -> Ints:
        """Gives its end."""
        if not isinstance(term, Joined):
            return self._lay_one(term, start)
        end, branches = start, []
        for own in term.terms:
            before = len(self._laid)
            end = self._lay(own, end) if term.sign == "+" else np.maximum(end, self._lay(own, start))
            branches.append(list(self._laid)[before:])
        for ours, theirs in itertools.permutations(branches * (term.sign == "max"), 2):
            self._pairs.update(itertools.product(ours, theirs))
        return end

    def _lay_one(self, leaf: str | float, start: Ints) -> Ints:
        own = self._times[leaf] if isinstance(leaf, str) else StageTimes(f"{text_of(leaf)} ms", leaf, leaf)
        ms = self._draws.uniform(own.low_ms, own.high_ms, self._count) * self._draws.lognormal(
            0, own.sigma, self._count
        )
        present = self._draws.random(self._count) < own.share
        end: Ints = start + (np.minimum(ms, _LONGEST_MS) * 1000 * present).round().astype(np.int64)
        self._uses[own.name] += 1
        self._laid[own.name + f"#{self._uses[own.name]}" * (self._all[leaf] > 1)] = start, end, present
        return end
