"""Fits a calibration to labelled pairs, and tries the whole procedure on pairs that it has not seen."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special

from trilemma.pipeline.cache.calibration import Calibration
from trilemma.pipeline.cache.likeness import FEATURES, likeness_of, passes_rule
from trilemma.pipeline.models.encoders import Embedder
from trilemma.pipeline.models.network import Vector
from trilemma.version import __version__

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Whole = NDArray[np.int64]
CONFIDENCE, FOLDS = 0.95, 5
_FEWEST_HITS, _LEAST_RECALL = 30, 0.02  # a threshold that gives less is no use, and says nothing of the others
_EXPECTED = {"closeness": 0.5, "cosine": 0.5, "any_weighty": -1.0}  # where few pairs leave the weights
_PULL, _TOPIC_PULL, _STEPS = 3.0, 2.0, 6
_HIGHEST = 1e6


class Pair(NamedTuple):
    a: str
    b: str
    is_duplicate: bool


class Outlook(NamedTuple):
    """The lowest false-hit rate that holds with confidence, and the lowest that the pairs do not rule out."""

    shown: float | None
    possible: float | None


class Fit(NamedTuple):
    """`accepted` has a flag for each pair, by each way to match. None was fitted on the pair that it flags."""

    calibration: Calibration | None
    accepted: dict[str, Flags]
    outlook: Outlook
    past_guards: Flags


class _Table(NamedTuple):
    """The pairs that pass the guards. The first column of `rows` is the constant."""

    rows: Floats
    labels: Flags
    is_same: Flags
    folds: Whole

    def part(self, kept: Flags) -> "_Table":
        return _Table(self.rows[kept], self.labels[kept], self.is_same[kept], self.folds[kept])


def fit(pairs: Sequence[Pair], vectors: Mapping[str, Vector], embedder: Embedder, false_hits: float) -> Fit:
    labels, folds = np.array([pair.is_duplicate for pair in pairs]), _folds_of(pairs)
    found = [likeness_of((a, vectors[a]), (b, vectors[b]), embedder) for a, b, _ in pairs]
    passed, kept = np.array([own is not None for own in found]), [own for own in found if own]
    rows = np.array([np.r_[1, own.features, own.topic] for own in kept]).reshape(-1, 1 + len(FEATURES) + embedder.size)
    table = _Table(rows, labels[passed], np.array([own.is_same for own in kept], bool), folds[passed])
    rates = {"calibrated": false_hits, "loose": loose_rate(false_hits)}

    accepted = {name: np.zeros(len(pairs), bool) for name in (*rates, "cosine")}
    accepted["default"] = np.array([own is not None and passes_rule(own) for own in found])
    cosines, scores = np.array([vectors[a] @ vectors[b] for a, b, _ in pairs], np.float64), np.zeros(len(rows))
    for fold in range(FOLDS):
        unseen, seen = table.folds == fold, table.part(table.folds != fold)
        scores[unseen], seen_scores = _scores(table.part(unseen), _weights(seen)), _crossed_scores(seen)
        for name, rate in rates.items():
            if (threshold := _threshold(seen_scores, seen.labels, rate)) is not None:
                accepted[name][passed & (folds == fold)] = scores[unseen] >= threshold
        # The baseline gets no margin for confidence, which would often leave it no threshold at all.
        if (threshold := _threshold(cosines[folds != fold], labels[folds != fold], false_hits, sure=False)) is not None:
            accepted["cosine"][folds == fold] = cosines[folds == fold] >= threshold

    outlook = _outlook(scores, table.labels, int(labels.sum()))
    strict, loose = (_threshold(scores, table.labels, rate) for rate in rates.values())
    if strict is None or loose is None:
        return Fit(None, accepted, outlook, passed)
    constant, *weights = np.round(_weights(table), 5).tolist()
    calibration = Calibration(
        trilemma_version=__version__,
        embedder=embedder.name,
        false_hits=false_hits,
        pairs=len(pairs),
        threshold=min(strict - constant, _HIGHEST),
        loose_threshold=min(loose - constant, _HIGHEST),
        weights=dict(zip(FEATURES, weights, strict=False)),
        topic_weights=weights[len(FEATURES) :],
        probe=np.round(embedder.probe.astype(np.float64), 5).tolist(),
    )
    return Fit(calibration, accepted, outlook, passed)


def loose_rate(false_hits: float) -> float:
    return min(2 * false_hits, (1 + false_hits) / 2)


def _folds_of(pairs: Sequence[Pair]) -> Whole:
    """Pairs that share a question stay together, unless that would leave the folds far from even."""
    numbers: dict[str, int] = {}
    a, b = np.array([[numbers.setdefault(text, len(numbers)) for text in pair[:2]] for pair in pairs]).T
    links = sparse.coo_array((np.ones(len(pairs)), (a, b)), shape=(len(numbers), len(numbers)))
    groups = sparse.csgraph.connected_components(links, directed=False)[1][a]
    if np.bincount(groups).max() > len(pairs) / FOLDS:
        groups = np.arange(len(pairs))
    folds: Whole = np.random.default_rng(0).permutation(int(groups.max()) + 1)[groups] % FOLDS
    return folds


def _weights(table: _Table) -> Floats:
    """Logistic regression with a ridge, by Newton's steps."""
    rows, labels = table.rows[~table.is_same], table.labels[~table.is_same]
    topics = rows.shape[1] - 1 - len(FEATURES)
    expected = np.r_[0, [_EXPECTED.get(name, 0) for name in FEATURES], np.zeros(topics)]
    pull = np.r_[0.1, np.full(len(FEATURES), _PULL), np.full(topics, _TOPIC_PULL)]
    weights: Floats = np.zeros(rows.shape[1])
    for _ in range(_STEPS):
        chances = special.expit(rows @ weights)
        scaled = rows * np.sqrt(chances * (1 - chances))[:, None]
        slope = rows.T @ (chances - labels) + pull * (weights - expected)
        if len(rows) < len(pull):  # the same step by Woodbury's identity, from the smaller system
            eased = scaled / pull
            weights -= slope / pull - eased.T @ np.linalg.solve(eased @ scaled.T + np.eye(len(rows)), eased @ slope)
        else:
            weights -= np.linalg.solve(scaled.T @ scaled + np.diag(pull), slope)
    return weights


def _scores(table: _Table, weights: Floats) -> Floats:
    return np.where(table.is_same, np.inf, table.rows @ weights)


def _crossed_scores(table: _Table) -> Floats:
    scores = np.zeros(len(table.rows))
    for fold in np.unique(table.folds):
        own = table.folds == fold
        scores[own] = _scores(table.part(own), _weights(table.part(~own)))
    return scores


def _cuts(scores: Floats, labels: Flags) -> tuple[Floats, Whole, Whole]:
    """Each threshold from the highest down, with its hits and the false ones among them."""
    cuts, places = np.unique(-scores, return_inverse=True)
    hits, false = (np.bincount(own, minlength=len(cuts)).cumsum() for own in (places, places[~labels]))
    return -cuts, hits, false


def _highest_rate(hits: Whole, false: Whole) -> Floats:
    return np.where(false < hits, special.betaincinv(false + 1, np.maximum(hits - false, 1), CONFIDENCE), 1)


def _threshold(scores: Floats, labels: Flags, rate: float, *, sure: bool = True) -> float | None:
    cuts, hits, false = _cuts(scores, labels)
    holds = (_highest_rate(hits, false) if sure else false / hits) <= rate
    return float(cuts[holds][-1]) if holds.any() else None


def _outlook(scores: Floats, labels: Flags, duplicates: int) -> Outlook:
    _, hits, false = _cuts(scores, labels)
    if not (useful := hits >= max(_FEWEST_HITS, _LEAST_RECALL * duplicates)).any():
        return Outlook(None, None)
    hits, false = hits[useful], false[useful]
    lowest = np.where(false, special.betaincinv(np.maximum(false, 1), hits - false + 1, 1 - CONFIDENCE), 0)
    return Outlook(float(_highest_rate(hits, false).min()), float(lowest.min()))
