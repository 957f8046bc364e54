"""Keeps a run under --max-spend: a request is dealt only if its worst case still fits."""

from trilemma.prices.rates import Prices
from trilemma.records.record import Record
from trilemma.workload.traffic import Request

# Until a server has counted a prompt, allow for its chat template and for words that it splits.
_TEMPLATE_TOKENS = 64
_INPUT_MARGIN = 1.1


class Budget:
    def __init__(self, prices: Prices | None, limit_usd: float | None, started_unix: float) -> None:
        self._prices, self._limit, self._started_unix = prices, limit_usd, started_unix
        self._reserved: dict[int, float] = {}
        self._reserved_usd = 0.0
        self._overrun = 1.0
        self._committed_usd = self.spent_usd = 0.0

    def worst_case(self, request: Request) -> float:
        input_tokens = request.input_tokens * _INPUT_MARGIN + _TEMPLATE_TOKENS
        return self._prices.ceiling(input_tokens, request.output_tokens) if self._prices else 0.0

    def reserve(self, request: Request) -> bool:
        if self._limit is None:
            return True
        worst = self.worst_case(request)
        if self._committed_usd + (self._reserved_usd + worst) * self._overrun > self._limit:
            return False
        self._reserved[request.index] = worst
        self._reserved_usd += worst
        return True

    @property
    def overcommitted(self) -> bool:
        """Requests cost more than was reserved for them, so those already dealt may pass the limit."""
        if self._limit is None or self._overrun == 1:
            return False
        return self._committed_usd + self._reserved_usd * self._overrun > self._limit * (1 + 1e-9)

    def settle(self, records: list[Record]) -> None:
        if self._prices is None or not records:
            return
        rows = [
            (
                self._started_unix + record.start_s,
                *(record.input_tokens or 0, record.output_tokens or 0, record.cached_tokens or 0),
                *(record.cache_write_tokens or 0, record.reasoning_tokens or 0),
            )
            for record in records
        ]
        for record, cost in zip(records, self._prices.cost(*zip(*rows, strict=True)).tolist(), strict=True):
            worst = self._reserved.pop(record.index, 0.0)
            self.spent_usd += cost
            # A provider may bill all of a reply that we gave up on.
            self._committed_usd += max(cost, worst) if record.error and record.tokens_estimated else cost
            if worst:
                self._reserved_usd -= worst
                self._overrun = max(self._overrun, cost / worst)
