"""Where a line through several stages' scores crosses 0, and how sure that is.

Stages are independent runs, so their scatter about the line measures chance directly. That is much sharper than one
stage's own interval, which has to guess how long its requests stay alike. The constants were chosen on simulated
servers; benchmarks/sweep_coverage.py measures the result.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from trilemma.records.table import Floats

FEWEST_POINTS = 4
_PRIOR_STAGES, _WIDTHS_A_DEVIATION = 3, 6.5  # a stage's own interval, as a first guess of the scatter
_SHORTFALL = 0.35  # a short stage misses rare long queues, so it reads low by about this many deviations
_BEYOND = 0.25  # of the stages' span, past which the line is not trusted


class Crossing(NamedTuple):
    """An end is None where it lies too far beyond the stages. `scatter` is that of a stage's score."""

    value: float
    low: float | None
    high: float | None
    slope: float
    scatter: float


def crossing(loads: Floats, scores: Floats, seconds: Floats, widths: Floats) -> Crossing | None:
    """`widths` are those of the scores' own intervals."""
    if len(loads) < FEWEST_POINTS or not np.ptp(loads):
        return None
    weights = seconds / seconds.mean()
    centre, level = (float(np.average(values, weights=weights)) for values in (loads, scores))
    leverage = float(weights @ (loads - centre) ** 2)
    slope = float(weights @ ((loads - centre) * scores)) / leverage
    if slope <= 0:
        return None
    misses = scores - level - slope * (loads - centre)
    guess = float(np.median(widths * np.sqrt(weights))) / _WIDTHS_A_DEVIATION
    freedom = len(loads) - 2 + _PRIOR_STAGES
    scatter = math.sqrt((float(weights @ misses**2) + _PRIOR_STAGES * guess**2) / freedom)
    margin = _BEYOND * float(np.ptp(loads))
    grid = np.linspace(loads.min() - margin, loads.max() + margin, 600)
    line = level + _SHORTFALL * scatter + slope * (grid - centre)
    error = scatter * np.sqrt(1 / len(loads) + (grid - centre) ** 2 / leverage + (_SHORTFALL / 2) ** 2)
    reach = float(special.stdtrit(freedom, 0.975)) * error
    if not line[0] < 0 < line[-1]:
        return None
    surely_met, surely_missed = grid[line + reach < 0], grid[line - _SHORTFALL * scatter - reach > 0]
    low, high = (
        float(surely_met[-1]) if len(surely_met) else None,
        float(surely_missed[0]) if len(surely_missed) else None,
    )
    return Crossing(float(np.interp(0, line, grid)), low, high, slope, scatter)
