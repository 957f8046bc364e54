"""How much a run's requests slowed each other down, as they do in an engine that batches them.

Such an engine's step takes a fixed time, more for each request in the batch, and more for each prompt that it reads.
A plane through the requests' time per token tells these apart. The last two both grow with the load, and together
they are the share of a service that the batch causes. Batch size alone would miss most of the prompts' part, since
prompts arrive at the same rate whatever the batch is at that moment.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from trilemma.judge.needs import FEWEST
from trilemma.judge.sample import Sample
from trilemma.records.table import Floats

_SURE = 3.0  # standard errors
_LEAST_SPREAD = 1e-3  # of a predictor's mean; less is rounding


class Sharing(NamedTuple):
    """`share` and its upper end `most` are from 0 to 1. `stretches` say how each service differed by its company."""

    share: float
    most: float
    stretches: Floats


def sharing_of(calls: Sample, company: Floats, service_s: Floats, mean_batch: float) -> Sharing:
    """`company` is the mean batch of each measured success. Where the run shows no slowdown, the share is 0."""
    nothing = Sharing(0.0, 0.0, np.ones(len(service_s)))
    paces_s = calls.per_request("tpot")[calls.ok] / 1000
    is_paced = paces_s > 0
    known = is_paced & (calls.end_s[calls.ok] <= calls.recorded_until_s)  # later ones had company without a record
    if known.sum() < FEWEST:
        return nothing
    decoding_s = (calls.table["e2e_ms"] - calls.table["ttft_ms"])[calls.ok] / 1000
    mean_steps = float(np.maximum(1, decoding_s[is_paced] / paces_s[is_paced]).mean())
    paces_s = paces_s[known]
    steps = np.maximum(1, decoding_s[known] / paces_s)
    weights = steps / steps.sum()
    predictors = np.column_stack([company[known], _prompts_read(calls)[known] / steps])
    means = weights @ predictors
    spreads = predictors - means
    spreads[:, weights @ spreads**2 <= (_LEAST_SPREAD * means) ** 2] = 0
    influence = np.linalg.pinv(spreads.T @ (weights[:, None] * spreads)) @ (spreads.T * weights)
    mean_pace_s = float(weights @ paces_s)
    slower_s = paces_s - mean_pace_s
    fitted_s = spreads @ (influence @ slower_s)

    # One more request in the batch adds to each of another's steps, and its prompt is read once.
    to_share = np.array([mean_steps, 1.0]) * mean_batch / service_s.mean()
    share = float(to_share @ influence @ slower_s)
    error = math.sqrt(float(np.sum((to_share @ influence * (slower_s - fitted_s)) ** 2)))
    if share < max(_SURE * error, _LEAST_SPREAD):
        return nothing
    stretches = np.ones(len(service_s))
    stretches[known] = np.maximum(0.1, 1 + fitted_s / mean_pace_s)
    most = share + float(special.ndtri(1 - calls.tail)) * error
    return Sharing(min(1.0, share), min(1.0, most), stretches)


def _prompts_read(calls: Sample) -> Floats:
    """For each measured success, the others that began their output while it was decoding, in average prompts."""
    table = calls.table
    first_s = table["start_s"] + table["ttft_ms"] / 1000
    streamed = np.flatnonzero(~np.isnan(first_s))
    order = streamed[np.argsort(first_s[streamed])]
    fresh_tokens = np.fmax(1, table["input_tokens"] - np.nan_to_num(table["cached_tokens"]))
    read = np.append(0.0, np.cumsum(fresh_tokens[order] / fresh_tokens[order].mean()))
    # The prompts of one step get their first tokens together, before this request's decoding starts.
    before = np.searchsorted(first_s[order], first_s[calls.ok] + 1e-5)
    after = np.searchsorted(first_s[order], calls.end_s[calls.ok] + 1e-5)
    prompts: Floats = read[after] - read[np.minimum(before, after)]
    return prompts
