"""The command `calibrate`: it fits the semantic cache to a false-hit rate, on labeled pairs of questions.

A logistic regression scores the pairs that pass the guards. The threshold is the lowest at which the false hits, scored
out of fold, stay within the rate at a one-sided 95% bound. The reported figures come from five outer folds around that
whole procedure, so no pair is judged by anything that was fitted on it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from trilemma import __version__
from trilemma.analysis.statistics import binomial_interval
from trilemma.analysis.verdict import Verdict, decide_exit_code
from trilemma.assistant.cache_matching import (
    FEATURES,
    CalibrationFile,
    compare_questions,
    passes_default_rule,
    read_calibration,
)
from trilemma.assistant.models import Embedder, Vector, load_embedder
from trilemma.assistant.settings import CalibrateSettings
from trilemma.assistant.training import (
    CacheHits,
    CalibrationResult,
    IntervalEstimate,
    LabeledPair,
    ProgressCallback,
    check_replaceable,
    embed_all,
    read_pairs,
)
from trilemma.records.manifest import Notice
from trilemma.records.storage import write_document
from trilemma.records.table import Floats, Ints, Mask
from trilemma.units import counted, format_share

CONFIDENCE = 0.95
_FOLDS = 5
_REPORTED_DUPLICATE_SHARES = (0.5, 0.2, 0.05)

# A threshold that gives less than this is of no use, and says nothing about the other thresholds.
_MIN_HITS = 30
_MIN_RECALL = 0.02

_PRIOR_WEIGHTS = {"closeness": 0.5, "cosine": 0.5, "any_weighty": -1.0}  # where few pairs leave the weights
_INTERCEPT_PENALTY = 0.1
_FEATURE_PENALTY = 3.0
_TOPIC_PENALTY = 2.0
_NEWTON_STEPS = 6
_MAX_THRESHOLD = 1e6


def calibrate(settings: CalibrateSettings, progress: ProgressCallback) -> CalibrationResult:
    """Fits a calibration, and writes its file only if the false-hit rate holds."""
    out = settings.out
    check_replaceable(out, read_calibration, "calibration")
    pairs, notes = read_pairs(settings)
    embedder = load_embedder(settings.embedder)
    vectors = embed_all((text for pair in pairs for text in (pair.a, pair.b)), embedder, progress)
    fit = fit_calibration(pairs, vectors, embedder, settings.false_hits)
    result = summarize_fit(pairs, fit, settings.false_hits, embedder.name)
    result.warnings += [Notice("file_note", note) for note in notes]
    if Verdict(result.verdict) is Verdict.PASS:
        write_document(out, fit.calibration)
        result.calibration_file = str(out)
    elif out.exists():
        result.warnings.append(Notice("older_file", f"{out} is an earlier calibration, and is left as it is."))
    return result


class CalibrationFit(NamedTuple):
    """A calibration, if any threshold holds the rate, and how it and the other ways to match did out of fold."""

    calibration: CalibrationFile | None
    accepted: dict[str, Mask]  # for each way to match, a flag for each pair
    passes_guards: Mask
    lowest_shown_rate: float | None  # the lowest false-hit rate that holds with confidence
    lowest_possible_rate: float | None  # the lowest that the pairs do not rule out


def summarize_fit(
    pairs: Sequence[LabeledPair], fit: CalibrationFit, false_hits: float, embedder: str
) -> CalibrationResult:
    """Returns the verdict on a false-hit rate, with the held-out figures."""
    labels = np.array([pair.is_duplicate for pair in pairs])
    held_out = {way: count_hits(fit.accepted[way], labels) for way in ("calibrated", "loose", "default", "cosine")}
    reachable = None if fit.lowest_shown_rate is None else math.ceil(fit.lowest_shown_rate * 1000) / 1000
    verdict, sentence = _decide_verdict(fit, held_out["calibrated"], false_hits, reachable)
    precisions = {}
    if verdict is Verdict.PASS:
        precisions = _precision_by_duplicate_share(held_out["calibrated"], labels)
    else:  # a few folds may have found a threshold by luck
        del held_out["calibrated"]
        del held_out["loose"]
    return CalibrationResult(
        verdict=verdict.value,
        exit_code=decide_exit_code(verdict),
        sentence=sentence,
        calibration_file=None,
        embedder=embedder,
        false_hits=false_hits,
        reachable=reachable,
        pairs=len(pairs),
        duplicates=int(labels.sum()),
        duplicates_past_guards=int((labels & fit.passes_guards).sum()),
        held_out=held_out,
        precision_by_duplicate_share=precisions,
        warnings=[],
    )


def count_hits(accepted: Mask, labels: Mask) -> CacheHits:
    """Returns the precision and the recall of one way to match."""
    hits = int(accepted.sum())
    true_hits = int((accepted & labels).sum())
    return CacheHits(
        hits=hits,
        false_hits=hits - true_hits,
        precision=IntervalEstimate.from_interval(binomial_interval(true_hits, hits)) if hits else None,
        recall=IntervalEstimate.from_interval(binomial_interval(true_hits, int(labels.sum()))),
    )


def _decide_verdict(
    fit: CalibrationFit, held_out: CacheHits, rate: float, reachable: float | None
) -> tuple[Verdict, str]:
    """Returns the verdict, and the sentence that explains it."""
    goal = f"false hits of at most {format_share(rate)}"
    if fit.calibration and held_out.precision and held_out.precision.high >= 1 - rate:
        finds = f"It finds {format_share(held_out.recall.value)} of duplicates."
        return Verdict.PASS, f"Calibrated for {goal}, with {CONFIDENCE:.0%} confidence. {finds}"
    advice = "No file was written."
    if reachable and rate < reachable < 1:
        advice += f" The lowest rate that they show is --false-hits {format_share(reachable)}."
    if fit.lowest_possible_rate is not None and fit.lowest_possible_rate > rate:
        return Verdict.FAIL, f"No threshold reaches {goal} on these pairs. {advice}"
    needed = counted(math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - rate)), "hit")
    why = f"that takes {needed} with no false one, or more with some, and {fit.passes_guards.sum():,} pass the guards"
    return Verdict.UNDECIDED, f"The pairs are too few to show {goal}: {why}. {advice}"


def _precision_by_duplicate_share(hits: CacheHits, labels: Mask) -> dict[str, float]:
    """Estimates the precision on other traffic. Half a false hit is assumed, since none seen does not mean none."""
    false_positive_rate = max(hits.false_hits, 0.5) / int((~labels).sum())
    recall = hits.recall.value
    return {
        f"{share:.0%}": recall * share / (recall * share + false_positive_rate * (1 - share))
        for share in _REPORTED_DUPLICATE_SHARES
    }


# The fit


class _PairFeatures(NamedTuple):
    """The pairs that pass the guards. The first column of `rows` is the intercept's."""

    rows: Floats
    labels: Mask
    is_same: Mask
    folds: Ints

    def select(self, mask: Mask) -> "_PairFeatures":
        """Returns some of the pairs."""
        return _PairFeatures(self.rows[mask], self.labels[mask], self.is_same[mask], self.folds[mask])

    def score(self, weights: Floats) -> Floats:
        """Returns each pair's score, which is infinite for the same words in the same order."""
        return np.where(self.is_same, np.inf, self.rows @ weights)


def fit_calibration(
    pairs: Sequence[LabeledPair], vectors: Mapping[str, Vector], embedder: Embedder, false_hits: float
) -> CalibrationFit:
    """Fits a calibration to all pairs, and tries the whole procedure on each fold from the other folds."""
    labels = np.array([pair.is_duplicate for pair in pairs])
    folds = _assign_folds(pairs)
    similarities = [compare_questions((a, vectors[a]), (b, vectors[b]), embedder) for a, b, _ in pairs]
    passes_guards = np.array([similarity is not None for similarity in similarities])
    candidates = [similarity for similarity in similarities if similarity]
    rows = np.array([np.r_[1, candidate.features, candidate.topic] for candidate in candidates])
    features = _PairFeatures(
        rows=rows.reshape(-1, 1 + len(FEATURES) + embedder.dimensions),
        labels=labels[passes_guards],
        is_same=np.array([candidate.is_same for candidate in candidates], bool),
        folds=folds[passes_guards],
    )
    rates = {"calibrated": false_hits, "loose": min(2 * false_hits, (1 + false_hits) / 2)}

    accepted = {way: np.zeros(len(pairs), bool) for way in rates}
    scores = np.zeros(len(rows))
    for fold in range(_FOLDS):
        is_held_out = features.folds == fold
        training = features.select(~is_held_out)
        scores[is_held_out] = features.select(is_held_out).score(_fit_weights(training))
        training_scores = _score_out_of_fold(training)
        for way, rate in rates.items():
            threshold = _find_threshold(training_scores, training.labels, rate)
            if threshold is not None:
                accepted[way][passes_guards & (folds == fold)] = scores[is_held_out] >= threshold
    cosines = np.array([vectors[a] @ vectors[b] for a, b, _ in pairs], np.float64)
    accepted["cosine"] = _accept_by_cosine(cosines, labels, folds, false_hits)
    accepted["default"] = np.array([pair is not None and passes_default_rule(pair) for pair in similarities])

    calibration = None
    strict = _find_threshold(scores, features.labels, rates["calibrated"])
    loose = _find_threshold(scores, features.labels, rates["loose"])
    if strict is not None and loose is not None:
        intercept, *weights = np.round(_fit_weights(features), 5).tolist()
        calibration = CalibrationFile(
            trilemma_version=__version__,
            embedder=embedder.name,
            false_hits=false_hits,
            pairs=len(pairs),
            threshold=min(strict - intercept, _MAX_THRESHOLD),
            loose_threshold=min(loose - intercept, _MAX_THRESHOLD),
            weights=dict(zip(FEATURES, weights, strict=False)),
            topic_weights=weights[len(FEATURES) :],
            probe=embedder.stored_probe,
        )
    shown, possible = _lowest_rates(scores, features.labels, duplicates=int(labels.sum()))
    return CalibrationFit(calibration, accepted, passes_guards, lowest_shown_rate=shown, lowest_possible_rate=possible)


def _accept_by_cosine(cosines: Floats, labels: Mask, folds: Ints, rate: float) -> Mask:
    """Applies the baseline, a plain threshold. It gets no margin for confidence, which would often leave it none."""
    accepted = np.zeros(len(cosines), bool)
    for fold in range(_FOLDS):
        is_held_out = folds == fold
        threshold = _find_threshold(cosines[~is_held_out], labels[~is_held_out], rate, with_confidence=False)
        if threshold is not None:
            accepted[is_held_out] = cosines[is_held_out] >= threshold
    return accepted


def _assign_folds(pairs: Sequence[LabeledPair]) -> Ints:
    """Keeps pairs that share a question in one fold, unless that would leave the folds far from even."""
    numbers: dict[str, int] = {}
    a, b = np.array([[numbers.setdefault(text, len(numbers)) for text in pair[:2]] for pair in pairs]).T
    links = sparse.coo_array((np.ones(len(pairs)), (a, b)), shape=(len(numbers), len(numbers)))
    groups = sparse.csgraph.connected_components(links, directed=False)[1][a]
    if np.bincount(groups).max() > len(pairs) / _FOLDS:
        groups = np.arange(len(pairs))
    folds: Ints = np.random.default_rng(0).permutation(int(groups.max()) + 1)[groups] % _FOLDS
    return folds


def _fit_weights(features: _PairFeatures) -> Floats:
    """Fits a logistic regression by Newton's method, with a ridge penalty toward the prior weights."""
    rows = features.rows[~features.is_same]
    labels = features.labels[~features.is_same]
    topics = rows.shape[1] - 1 - len(FEATURES)
    prior = np.r_[0, [_PRIOR_WEIGHTS.get(name, 0) for name in FEATURES], np.zeros(topics)]
    penalty = np.r_[_INTERCEPT_PENALTY, np.full(len(FEATURES), _FEATURE_PENALTY), np.full(topics, _TOPIC_PENALTY)]
    weights: Floats = np.zeros(rows.shape[1])
    for _ in range(_NEWTON_STEPS):
        probabilities = special.expit(rows @ weights)
        scaled = rows * np.sqrt(probabilities * (1 - probabilities))[:, None]
        gradient = rows.T @ (probabilities - labels) + penalty * (weights - prior)
        if len(rows) < len(penalty):  # the same step by Woodbury's identity, from the smaller system
            damped = scaled / penalty
            correction = np.linalg.solve(damped @ scaled.T + np.eye(len(rows)), damped @ gradient)
            weights -= gradient / penalty - damped.T @ correction
        else:
            weights -= np.linalg.solve(scaled.T @ scaled + np.diag(penalty), gradient)
    return weights


def _score_out_of_fold(features: _PairFeatures) -> Floats:
    scores = np.zeros(len(features.rows))
    for fold in np.unique(features.folds):
        is_held_out = features.folds == fold
        scores[is_held_out] = features.select(is_held_out).score(_fit_weights(features.select(~is_held_out)))
    return scores


def _count_by_threshold(scores: Floats, labels: Mask) -> tuple[Floats, Ints, Ints]:
    """Returns each possible threshold from the highest down, its hits, and the false ones among those."""
    negated_thresholds, ranks = np.unique(-scores, return_inverse=True)
    hits = np.bincount(ranks, minlength=len(negated_thresholds)).cumsum()
    false_hits = np.bincount(ranks[~labels], minlength=len(negated_thresholds)).cumsum()
    return -negated_thresholds, hits, false_hits


def _upper_bound(hits: Ints, false_hits: Ints) -> Floats:
    """Returns the one-sided Clopper-Pearson bound on the false-hit rate."""
    bounds = special.betaincinv(false_hits + 1, np.maximum(hits - false_hits, 1), CONFIDENCE)
    return np.where(false_hits < hits, bounds, 1)


def _find_threshold(scores: Floats, labels: Mask, rate: float, *, with_confidence: bool = True) -> float | None:
    """Returns the lowest threshold that keeps the false hits within the rate."""
    thresholds, hits, false_hits = _count_by_threshold(scores, labels)
    rates = _upper_bound(hits, false_hits) if with_confidence else false_hits / hits
    holds = rates <= rate
    return float(thresholds[holds][-1]) if holds.any() else None


def _lowest_rates(scores: Floats, labels: Mask, duplicates: int) -> tuple[float | None, float | None]:
    """Returns the lowest upper bound and the lowest lower bound on the false-hit rate, over the useful thresholds."""
    _, hits, false_hits = _count_by_threshold(scores, labels)
    is_useful = hits >= max(_MIN_HITS, _MIN_RECALL * duplicates)
    if not is_useful.any():
        return None, None
    hits = hits[is_useful]
    false_hits = false_hits[is_useful]
    lower_bounds = special.betaincinv(np.maximum(false_hits, 1), hits - false_hits + 1, 1 - CONFIDENCE)
    return float(_upper_bound(hits, false_hits).min()), float(np.where(false_hits, lower_bounds, 0).min())
