"""Ridge regression of what the large model gains on a question, and its scores for rows that it has not seen."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trilemma.pipeline.models.encoders import Embedder
from trilemma.pipeline.models.network import Vector
from trilemma.pipeline.routing.features import NAMES, features_of
from trilemma.pipeline.routing.stored import Trained
from trilemma.version import __version__

Floats = NDArray[np.float64]
Whole = NDArray[np.int64]
FOLDS = 5
# Against features of variance 1, and a vector whose variances add up to 1. Length is held back least.
_LENGTH_PULL, _TEXT_PULL, _VECTOR_PULL = 100.0, 1000.0, 60.0
_CUTS = 201


def rows_of(prompts: Sequence[str], vectors: Sequence[Vector]) -> Floats:
    return np.c_[[features_of(prompt) for prompt in prompts], vectors]  # type: ignore[no-any-return]


def folds_of(groups: Sequence[str], seed: int = 0) -> Whole:
    """A group stays whole. Each goes to the fold that is smallest so far."""
    numbers: dict[str, int] = {}
    members = np.array([numbers.setdefault(group, len(numbers)) for group in groups])
    counts, sizes, folds = np.bincount(members), [0] * FOLDS, np.zeros(len(numbers), np.int64)
    for group in np.random.default_rng(seed).permutation(len(numbers)):
        folds[group] = fold = sizes.index(min(sizes))
        sizes[fold] += counts[group]
    return np.take(folds, members)


def crossed(rows: Floats, gains: Floats, folds: Whole) -> Floats:
    """Each row's place, by a model that did not see it: the share of that model's own rows that score higher.

    Places compare across folds, as scores do not, since each fold's model has its own mean.
    """
    places = np.zeros(len(rows))
    for fold in np.unique(folds):
        unseen = folds == fold
        scores = rows @ _weights(rows[~unseen], gains[~unseen])
        seen = np.sort(scores[~unseen])
        places[unseen] = 1 - np.interp(scores[unseen], seen, np.linspace(0, 1, len(seen)))
    return places


def train(rows: Floats, gains: Floats, embedder: Embedder, large_share: float) -> Trained:
    weights = np.round(_weights(rows, gains), 9)
    return Trained(
        trilemma_version=__version__,
        embedder=embedder.name,
        rows=len(rows),
        large_share=large_share,
        text_weights=dict(zip(NAMES, weights.tolist(), strict=False)),
        vector_weights=weights[len(NAMES) :].tolist(),
        probe=np.round(embedder.probe.astype(np.float64), 5).tolist(),
        cuts=np.round(np.quantile(rows @ weights, np.linspace(0, 1, _CUTS)), 9).tolist(),
    )


def _weights(rows: Floats, gains: Floats) -> Floats:
    spreads, texts = rows.std(0), len(NAMES)
    spreads[texts:] = np.linalg.norm(spreads[texts:])
    spreads[spreads < 1e-4] = np.inf
    scaled = (rows - rows.mean(0)) / spreads
    pull = np.r_[_LENGTH_PULL, np.full(texts - 1, _TEXT_PULL), np.full(rows.shape[1] - texts, _VECTOR_PULL)]
    weights: Floats = np.linalg.solve(scaled.T @ scaled + np.diag(pull), scaled.T @ gains) / spreads
    return weights
