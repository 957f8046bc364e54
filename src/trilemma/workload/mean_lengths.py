"""The mean lengths of a whole workload, which a short run of heavy-tailed replies would misjudge."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from trilemma.records.manifest import AskedLengths
from trilemma.records.sweeps import MeanLengths
from trilemma.records.table import Floats
from trilemma.workload.lengths import Lengths
from trilemma.workload.request import Request
from trilemma.workload.segments import USUAL_INPUT, Segment
from trilemma.workload.traffic import Traffic

_QUANTILES = 50_000


def mean_lengths(traffic: Traffic) -> MeanLengths | None:
    """What the average request asks for. None for tasks, whose later prompts depend on the replies."""
    if any(segment.has_tasks for segment in traffic.segments):
        return None
    rows = []
    for number, segment in enumerate(traffic.segments):
        sample = [request for request in traffic.sample if request.segment == number]
        input_tokens = _mean_input(segment, sample)
        output_tokens, squared_output = _output_moments(segment)
        context_tokens = input_tokens * output_tokens + squared_output / 2
        rows.append((input_tokens, output_tokens, squared_output, context_tokens))
    shares = [segment.share for segment in traffic.segments]
    return MeanLengths(*np.average(rows, axis=0, weights=shares).tolist())


def asked_output_lengths(traffic: Traffic) -> AskedLengths | None:
    """The mean and deviation of the output lengths that a steady rate asks for. None for any other load."""
    if not traffic.rate or (lengths := mean_lengths(traffic)) is None:
        return None
    variance = lengths.squared_output - lengths.output_tokens**2
    return AskedLengths(round(lengths.output_tokens, 6), round(math.sqrt(max(0.0, variance)), 6))


def _mean_input(segment: Segment, sample: Sequence[Request]) -> float:
    if segment.prompts and sample:
        return float(np.mean([request.input_tokens for request in sample]))
    return float(_quantiles(segment.input_tokens or USUAL_INPUT).mean()) * (segment.batch_size or 1)


def _output_moments(segment: Segment) -> tuple[float, float]:
    """The mean output length, and the mean of its square."""
    if not segment.generates:
        return 0.0, 0.0
    lengths = _quantiles(segment.output_tokens or segment.usual_output)
    if segment.prompts and segment.output_tokens is None:
        lengths = np.array([prompt.output_tokens or lengths.mean() for prompt in segment.prompts.prompts], np.float64)
    return float(lengths.mean()), float(np.square(lengths).mean())


def _quantiles(lengths: Lengths) -> Floats:
    """Evenly spaced quantiles of what `Lengths.draws` gives."""
    shares = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    if lengths.law is None:
        values = lengths.low - 0.5 + shares * (lengths.high - lengths.low + 1)
    elif lengths.law == "normal":
        values = lengths.centre + lengths.deviation * special.ndtri(shares)
    else:
        variance = math.log1p((lengths.deviation / lengths.centre) ** 2)
        values = lengths.centre * np.exp(math.sqrt(variance) * special.ndtri(shares) - variance / 2)
    return np.asarray(np.clip(np.round(values), lengths.low, lengths.high))
