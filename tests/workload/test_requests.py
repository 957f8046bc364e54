"""Seeded arrivals, lengths and synthetic prompts."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trilemma.records.manifest import Window
from trilemma.workload.distributions import ArrivalPattern, LengthDistribution
from trilemma.workload.requests import SyntheticText
from trilemma.workload.traffic import Segment, Traffic

PROMPTS = SyntheticText(1, "salt")


@pytest.mark.parametrize(("pattern", "cv"), [("poisson", 1), ("constant", 0), ("gamma:2", 2), ("gamma:0.5", 0.5)])
def test_arrivals_have_the_asked_rate_and_burstiness(pattern, cv):
    gaps = np.diff(list(itertools.islice(ArrivalPattern.parse(pattern).offsets(20, seed=1), 50_000)))
    assert gaps.mean() == pytest.approx(0.05, rel=0.03)
    assert gaps.std() / gaps.mean() == pytest.approx(cv, abs=0.05)


def test_another_rate_leaves_lengths_alone_and_another_seed_does_not():
    def lengths(rate, seed):
        traffic = Traffic(
            rate=rate, seed=seed, window=Window(), segments=[Segment(input_tokens=LengthDistribution.parse("100..300"))]
        )
        return [request.input_tokens for request in itertools.islice(traffic.requests(), 2000)]

    assert lengths(1, 0) == lengths(50, 0) != lengths(1, 1)
    assert (min(lengths(1, 0)), max(lengths(1, 0))) == (100, 300)


@given(st.integers(0, 10**9), st.one_of(st.integers(1, 40), st.integers(1, 100_000)))
def test_a_prompt_has_one_word_for_each_token(index, tokens):
    assert len(PROMPTS.text(index, tokens).split()) == tokens


def test_no_two_prompts_share_a_cacheable_prefix_even_with_the_same_seed():
    texts = [prompts.text(index, 50) for prompts in (PROMPTS, SyntheticText(1, "other")) for index in range(5000)]
    assert len({tuple(text.split()[:8]) for text in texts}) == len(texts)
