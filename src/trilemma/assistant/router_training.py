"""The command `router`: it trains the choice between a small and a large model on their results.

The router is a ridge regression of what the large model gains on a question. Every reported figure comes from five
folds, so no row is scored by a model that saw it. APGR is the share of the quality gap that is recovered, averaged over
all shares of calls to the large model; chance gives 0.5.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import special

from trilemma import __version__
from trilemma.analysis.statistics import Interval
from trilemma.analysis.verdict import TAIL_PROBABILITY, Verdict, decide_exit_code
from trilemma.assistant.models import Embedder, Vector, load_embedder
from trilemma.assistant.routing import FEATURES, RouterFile, extract_features, read_router
from trilemma.assistant.settings import RouterSettings
from trilemma.assistant.training import (
    IntervalEstimate,
    ModelResults,
    ProgressCallback,
    RouterCurvePoint,
    RouterFinding,
    RouterResult,
    RouterThreshold,
    check_replaceable,
    embed_all,
    read_model_results,
)
from trilemma.errors import InputError
from trilemma.records.manifest import Notice
from trilemma.records.storage import write_document
from trilemma.records.table import Floats, Ints, Mask
from trilemma.units import counted

MIN_PROMPTS = 50
_FOLDS = 5
_MIN_GROUPS_FOR_INTERVALS = 20
_CURVE_SHARES = np.arange(21) / 20
_CHANCE_APGR = 0.5
_RESAMPLES = 1000
_STORED_QUANTILES = 201

# Ridge penalties, against features of variance 1 and a vector whose variances add up to 1.
_LENGTH_PENALTY = 100.0
_TEXT_PENALTY = 1000.0
_VECTOR_PENALTY = 60.0
_MIN_DEVIATION = 1e-4  # a feature that varies less gets no weight


def train_router(settings: RouterSettings, progress: ProgressCallback) -> RouterResult:
    """Trains a router and writes its file, unless the prompts are too few or the large model is no better."""
    check_replaceable(settings.out, read_router, "router")
    data = read_model_results(settings)
    small, large = data.scores
    prompt_count = len(set(data.prompts))
    result = RouterResult(
        finding="too_few",
        sentence=f"{counted(prompt_count, 'prompt')} cannot train a router; give {MIN_PROMPTS} or more.",
        source=str(settings.results),
        embedder=settings.embedder,
        rows=len(small),
        held_out_by=settings.group_column,
        quality={"small": float(small.mean()), "large": float(large.mean())},
        scores_are_shares=bool(data.scores.max() <= 1),
        warnings=[Notice("file_note", note) for note in data.notes],
    )
    if prompt_count < MIN_PROMPTS:
        return _finish_without_router(result, Verdict.UNDECIDED, settings.out)
    if large.mean() <= small.mean():
        result.finding = "no_gap"
        result.sentence = (
            "The large model scores no better than the small one. Use the small one, or check the columns."
        )
        return _finish_without_router(result, Verdict.FAIL, settings.out)

    groups = _number_groups(data.groups, settings.group_column, result.warnings)
    gains = large - small
    embedder = load_embedder(settings.embedder)
    vectors = embed_all(data.prompts, embedder, progress)
    rows = build_feature_rows(data.prompts, [vectors[prompt] for prompt in data.prompts])
    ranks = rank_out_of_fold(rows, gains, assign_folds(data.groups))
    rankings = {
        "router": PromptRanking(ranks),
        "length": PromptRanking(-np.array([len(prompt) for prompt in data.prompts], float)),
        "random": PromptRanking(np.zeros(len(gains))),
    }

    apgr = estimate_apgr(rankings["router"], rankings["length"], gains, groups)
    result.finding, result.sentence = _describe_apgr(apgr)
    if result.finding != "beats_length":
        result.warnings.append(Notice(f"router_{result.finding}", result.sentence))
    if apgr:
        result.apgr = {name: IntervalEstimate.from_interval(interval) for name, interval in apgr._asdict().items()}
    result.curve = _build_curve(rankings, data)
    result.chosen = _choose_threshold(settings, ranks, data, groups)
    write_document(settings.out, fit_router(rows, gains, embedder, result.chosen.large_share))
    result.router_file = str(settings.out)
    return result


def _finish_without_router(result: RouterResult, verdict: Verdict, out: Path) -> RouterResult:
    result.exit_code = decide_exit_code(verdict)
    result.sentence += " No router was written."
    if out.exists():
        result.warnings.append(Notice("older_file", f"{out} is an earlier router, and is left as it is."))
    return result


def _number_groups(groups: list[str], column: str | None, warnings: list[Notice]) -> Ints:
    """Returns each row's group as a number. Too few groups are an error, or else earn a warning."""
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    values = f"{column} has {counted(len(numbers), 'value')}"
    if len(numbers) < _FOLDS:
        raise InputError(f"--group-column: {values}, and the folds need {_FOLDS}; name another column, or none")
    if len(numbers) < _MIN_GROUPS_FOR_INTERVALS:
        message = f"{values}. With under {_MIN_GROUPS_FOR_INTERVALS}, the intervals are too narrow."
        warnings.append(Notice("few_groups", message))
    return np.array([numbers[group] for group in groups])


def _describe_apgr(apgr: "ApgrEstimate | None") -> tuple[RouterFinding, str]:
    if apgr is None:
        return "unclear_gap", "The gap between the models is within noise, so the router cannot be judged. Add rows."
    figure = f"The router's APGR is {apgr.router.value:.2f}"
    if apgr.router.low <= _CHANCE_APGR:
        return "no_skill", f"{figure}: these rows do not show that it is better than choosing at random."
    length = f"sending the longest prompts to the large model ({apgr.length.value:.2f})"
    if apgr.over_length.low <= 0:
        return "beats_chance", f"{figure}: better than chance, but these rows do not show that it beats {length}."
    return "beats_length", f"{figure}: better than chance, and than {length}."


def _build_curve(rankings: Mapping[str, "PromptRanking"], data: ModelResults) -> list[RouterCurvePoint]:
    """Returns the mean quality and cost under each ranking, as more prompts go to the large model."""

    def means_by_share(values: Floats) -> list[dict[str, float]]:
        small, large = values
        curves = [
            small.mean() + ranking.sum_sent(large - small, _CURVE_SHARES) / len(small) for ranking in rankings.values()
        ]
        return [dict(zip(rankings, means, strict=True)) for means in np.transpose(curves).tolist()]

    qualities = means_by_share(data.scores)
    costs = [None] * len(_CURVE_SHARES) if data.costs is None else means_by_share(data.costs)
    return [RouterCurvePoint(*point) for point in zip(_CURVE_SHARES.tolist(), qualities, costs, strict=True)]


def _choose_threshold(settings: RouterSettings, ranks: Floats, data: ModelResults, groups: Ints) -> RouterThreshold:
    """Returns the share for the large model, with the held-out quality and cost at it."""
    share = settings.large_share
    if settings.keep_quality is not None:
        share = _lowest_share_keeping_quality(settings.keep_quality, ranks, data.scores, groups)
    is_sent = _is_sent_to_large(ranks, share)
    quality = _clustered_mean(np.where(is_sent, data.scores[1], data.scores[0]), groups)
    possible_quality = np.clip(quality, 0, max(1, data.scores.max())).tolist()
    return RouterThreshold(
        large_share=share,
        sent_to_large=float(is_sent.mean()),
        quality=IntervalEstimate(*possible_quality),
        cost_usd=None if data.costs is None else float(np.where(is_sent, data.costs[1], data.costs[0]).mean()),
    )


def _lowest_share_keeping_quality(kept_share: float, ranks: Floats, scores: Floats, groups: Ints) -> float:
    """Goes down from 100% until the quality is first in doubt, so that no lucky share further down is taken."""
    small, large = scores
    for percent in range(99, -1, -1):
        routed = np.where(_is_sent_to_large(ranks, percent / 100), large, small)
        if not _clustered_mean(routed - kept_share * large, groups).low >= 0:
            return (percent + 1) / 100
    return 0.0


def _is_sent_to_large(ranks: Floats, share: float) -> Mask:
    return (ranks < share) | (share == 1)


def _clustered_mean(values: Floats, groups: Ints) -> Interval:
    """Returns the mean, with a 95% confidence interval in which each group counts as one observation."""
    mean = float(values.mean())
    sums = np.bincount(groups, values - mean)
    standard_error = np.sqrt((sums**2).sum() * len(sums) / (len(sums) - 1)) / len(values)
    margin = float(special.stdtrit(len(sums) - 1, 1 - TAIL_PROBABILITY) * standard_error)
    return Interval(mean, mean - margin, mean + margin)


# The regression


def build_feature_rows(prompts: Sequence[str], vectors: Sequence[Vector]) -> Floats:
    """Returns a row for each prompt: its text features, and then its embedding."""
    rows: Floats = np.c_[[extract_features(prompt) for prompt in prompts], vectors]
    return rows


def assign_folds(groups: Sequence[str], seed: int = 0) -> Ints:
    """Returns each row's fold. A group stays whole, and goes to the fold that is smallest so far."""
    numbers: dict[str, int] = {}
    row_groups = np.array([numbers.setdefault(group, len(numbers)) for group in groups])
    group_sizes = np.bincount(row_groups)
    fold_sizes = [0] * _FOLDS
    group_folds = np.zeros(len(numbers), np.int64)
    for group in np.random.default_rng(seed).permutation(len(numbers)):
        fold = fold_sizes.index(min(fold_sizes))
        group_folds[group] = fold
        fold_sizes[fold] += group_sizes[group]
    return np.take(group_folds, row_groups)


def rank_out_of_fold(rows: Floats, gains: Floats, folds: Ints) -> Floats:
    """Ranks each row by a model that did not see it, as the share of that model's training rows that score higher.

    Unlike scores, ranks compare across folds, since each fold's model has its own mean.
    """
    ranks = np.zeros(len(rows))
    for fold in np.unique(folds):
        is_held_out = folds == fold
        scores = rows @ _fit_ridge(rows[~is_held_out], gains[~is_held_out])
        training_scores = np.sort(scores[~is_held_out])
        quantiles = np.linspace(0, 1, len(training_scores))
        ranks[is_held_out] = 1 - np.interp(scores[is_held_out], training_scores, quantiles)
    return ranks


def fit_router(rows: Floats, gains: Floats, embedder: Embedder, large_share: float) -> RouterFile:
    """Fits a router to all rows."""
    weights = np.round(_fit_ridge(rows, gains), 9)
    return RouterFile(
        trilemma_version=__version__,
        embedder=embedder.name,
        rows=len(rows),
        large_share=large_share,
        text_weights=dict(zip(FEATURES, weights.tolist(), strict=False)),
        vector_weights=weights[len(FEATURES) :].tolist(),
        probe=embedder.stored_probe,
        cuts=np.round(np.quantile(rows @ weights, np.linspace(0, 1, _STORED_QUANTILES)), 9).tolist(),
    )


def _fit_ridge(rows: Floats, gains: Floats) -> Floats:
    text_columns = len(FEATURES)
    vector_columns = rows.shape[1] - text_columns
    deviations = rows.std(0)
    deviations[text_columns:] = np.linalg.norm(deviations[text_columns:])
    deviations[deviations < _MIN_DEVIATION] = np.inf
    scaled = (rows - rows.mean(0)) / deviations
    penalty = np.r_[_LENGTH_PENALTY, np.full(text_columns - 1, _TEXT_PENALTY), np.full(vector_columns, _VECTOR_PENALTY)]
    weights: Floats = np.linalg.solve(scaled.T @ scaled + np.diag(penalty), scaled.T @ gains) / deviations
    return weights


# APGR


class PromptRanking:
    """An order in which prompts go to the large model: the lowest key first, and rows with the same key together."""

    def __init__(self, keys: Floats) -> None:
        self._ranks = np.unique(keys, return_inverse=True)[1]

    def sum_sent(self, values: Floats, shares: Floats) -> Floats:
        """Returns, for each share, the sum of `values` over the rows that go to the large model."""
        counts = np.r_[0, np.bincount(self._ranks).cumsum()]
        sums = np.r_[0, np.bincount(self._ranks, values).cumsum()]
        totals: Floats = np.interp(shares * counts[-1], counts, sums)
        return totals

    def apgr(self, gains: Floats, weights: Floats | Ints) -> float:
        """Returns the area under the share of the gap that is recovered, or NaN if there is no gap."""
        counts = np.bincount(self._ranks, weights)
        sums = np.bincount(self._ranks, weights * gains)
        gap = sums.sum()
        if gap <= 1e-9:
            return np.nan
        return float((sums.cumsum() - sums / 2) @ counts / counts.sum() / gap)


class ApgrEstimate(NamedTuple):
    """The APGR of the router and of the longest prompts first, and their difference."""

    router: Interval
    length: Interval
    over_length: Interval


def estimate_apgr(router: PromptRanking, length: PromptRanking, gains: Floats, groups: Ints) -> ApgrEstimate | None:
    """Bootstraps over whole groups, paired for both rankings. Returns None if the gap, APGR's divisor, is in doubt."""
    generator = np.random.default_rng(0)
    group_count = int(groups.max()) + 1
    resamples = []
    for _ in range(_RESAMPLES):
        weights = np.bincount(generator.integers(group_count, size=group_count), minlength=group_count)[groups]
        resamples.append((router.apgr(gains, weights), length.apgr(gains, weights)))
    router_resamples, length_resamples = np.array(resamples).T
    router_apgr = router.apgr(gains, np.ones(len(gains)))
    length_apgr = length.apgr(gains, np.ones(len(gains)))
    if np.isnan(router_apgr) or np.isnan(router_resamples).mean() > TAIL_PROBABILITY:
        return None

    def interval(value: float, samples: Floats) -> Interval:
        return Interval(value, *np.nanquantile(samples, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]).tolist())

    return ApgrEstimate(
        router=interval(router_apgr, router_resamples),
        length=interval(length_apgr, length_resamples),
        over_length=interval(router_apgr - length_apgr, router_resamples - length_resamples),
    )
