"""Keeps a run under --max-spend: a request or a whole task is dealt only if its worst case still fits."""

from collections.abc import Mapping

from trilemma.pricing.charging import price_record
from trilemma.pricing.price_lists import Prices
from trilemma.records.record import TEMPLATE_TOKENS, Record
from trilemma.workload.requests import PlannedRequest

# Until a server has counted a prompt, allow for its chat template and for words that it splits.
_INPUT_MARGIN = 1.1


class Budget:
    """`prices` are each segment's, in their order."""

    def __init__(
        self, prices: Mapping[str | None, Prices | None], limit_usd: float | None, started_unix: float
    ) -> None:
        self._prices, self._limit, self._started_unix = prices, limit_usd, started_unix
        self._by_number = list(prices.values())
        self._reserved: dict[int, tuple[float, float]] = {}  # the worst case, and what a task has cost so far
        self._reserved_usd = 0.0
        self._overrun = 1.0
        self.committed_usd = self.spent_usd = 0.0

    def worst_case(self, request: PlannedRequest) -> float:
        if (prices := self._by_number[request.segment]) is None:
            return 0.0
        return sum(prices.ceiling(given * _INPUT_MARGIN + TEMPLATE_TOKENS, made) for given, made in request.sizes())

    def reserve(self, request: PlannedRequest) -> bool:
        if self._limit is None:
            return True
        worst = self.worst_case(request)
        if self.committed_usd + (self._reserved_usd + worst) * self._overrun > self._limit:
            return False
        self._reserved[request.index] = worst, 0.0
        self._reserved_usd += worst
        return True

    def release(self) -> None:
        """What was dealt and never sent will cost nothing."""
        self._reserved, self._reserved_usd = {}, 0.0

    @property
    def overcommitted(self) -> bool:
        """Requests cost more than was reserved for them, so those already dealt may pass the limit."""
        if self._limit is None or self._overrun == 1:
            return False
        return self.committed_usd + self._reserved_usd * self._overrun > self._limit * (1 + 1e-9)

    def settle(self, records: list[Record]) -> None:
        for record in records:
            prices = self._prices.get(record.segment)
            priced = price_record(prices, self._started_unix + record.start_s, record)
            if priced is not None:
                self._settle(record, priced.usd)

    def _settle(self, record: Record, cost: float) -> None:
        worst, earlier = self._reserved.pop(record.index, (0.0, 0.0))
        left = max(0.0, worst - earlier)
        self.spent_usd += cost
        # A provider may bill all of a reply that we gave up on, and a function may not say what it used.
        unsure = record.tokens_estimated if record.error else record.input_tokens is None
        cost_at_most = max(cost, left) if unsure else cost
        self.committed_usd += cost_at_most
        if worst:
            self._reserved_usd -= min(left, cost_at_most) if record.continues else left
            self._overrun = max(self._overrun, (min(earlier, worst) + cost) / worst)
            if record.continues:
                self._reserved[record.index] = worst, earlier + cost_at_most
