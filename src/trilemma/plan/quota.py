"""What a managed API needs: a quota, and provisioned units at the rates that its provider states."""

import math
from dataclasses import dataclass

import msgspec

from trilemma.twin.demand import MinuteFlow
from trilemma.twin.settings import Amount


@dataclass(frozen=True, kw_only=True)
class UnitTerms:
    """A unit gives `tokens_per_min` of input. An output token and a cached one count as their weights."""

    tokens_per_min: float
    output_weight: float = 1.0
    cached_weight: float = 0.0
    least: int = 1
    step: int = 1

    def weighted(self, given: Amount, made: Amount, cached_share: float) -> Amount:
        return given * (1 - cached_share * (1 - self.cached_weight)) + made * self.output_weight


class Quota(msgspec.Struct):
    """To ask for, with headroom."""

    requests_per_min: int
    input_tokens_per_min: int
    output_tokens_per_min: int
    tokens_per_min: int


class Units(msgspec.Struct):
    exact: float
    needed: int  # with headroom, in the steps in which units are sold
    weighted_tokens_per_min: float


def quota_for(load: MinuteFlow, headroom: float) -> Quota:
    requests, given, made = (_up(amount * (1 + headroom)) for amount in msgspec.structs.astuple(load))
    return Quota(requests, given, made, given + made)


def units_for(load: MinuteFlow, cached_share: float, terms: UnitTerms, headroom: float) -> Units:
    weighted = terms.weighted(load.input_tokens_per_min, load.output_tokens_per_min, cached_share)
    exact = weighted / terms.tokens_per_min
    needed = max(terms.least, _up(exact * (1 + headroom) / terms.step) * terms.step)
    return Units(round(exact, 6), needed, round(weighted, 3))


def _up(value: float) -> int:
    return math.ceil(round(value, 6))
