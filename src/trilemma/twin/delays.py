"""The part of TTFT that passes outside the engine and differs between requests."""

import itertools
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from trilemma.records.table import Floats
from trilemma.twin.model import Twin

Amount = TypeVar("Amount", float, Floats)


def jitters(source: np.random.Generator, count: int) -> Floats:
    """Lognormal with a mean of 1, since such delays are mostly short and now and then long."""
    return source.lognormal(-0.5, 1.0, count)


def endless_jitters(seed: int) -> Iterator[float]:
    source = np.random.default_rng(seed)
    return itertools.chain.from_iterable(jitters(source, 1024).tolist() for _ in itertools.count())


def own_delays_ms(twin: Twin, input_tokens: Amount, draws: Amount) -> Amount:
    """The engine adds the part that depends on how busy it is."""
    return twin.ttft_token_ms * input_tokens + twin.ttft_jitter_ms * draws
