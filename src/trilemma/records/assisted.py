"""The columns that only records of an assistant have. A run has those that some record of it gave a value."""

from array import array
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from trilemma.records.record import Check, Outcome, Phase, Record

TECHNIQUES, AMOUNTS = ("cache", "reranking", "routing"), ("added_ms", "saved_ms", "added_usd", "saved_usd")
STAGE, STAGE_START, MOST_STAGES = "stage ", "start of ", 200
CALLED = "called "  # before the sums over a request's calls to models
_COUNTS = tuple(f"{own}_tokens" for own in ("input", "output", "cached", "cache_write", "reasoning", "cache_write_1h"))
OUTCOMES = {own: code for code, own in enumerate(Outcome, 1)}
_CHECKS = {own: code for code, own in enumerate(Check)}
_OF_A_SCORE = ("case", "score", "missed", "truncated")  # as those of a golden set


class Assisted:
    def __init__(self) -> None:
        self._cells: dict[str, tuple[array[int], array[float]]] = {}
        self._stages, self.is_used = set[str](), False

    def add(self, batch: Sequence[Record], first_row: int) -> None:
        for row, record in enumerate(batch, first_row):
            if record.phase is Phase.INNER and self.is_used:  # it follows its request
                for name, amount in _use_of(record):
                    self._cells[CALLED + name][1][-1] += amount
            self.is_used |= record.outcome is not None
            for name, value in self._cells_of(record, row) if record.outcome else ():
                if name not in self._cells:
                    self._cells[name] = array("q"), array("d")
                self._cells[name][0].append(row)
                self._cells[name][1].append(np.nan if value is None else value)

    def columns(self, count: int) -> Iterator[tuple[str, NDArray[np.float64]]]:
        for name, (rows, values) in self._cells.items():
            column = np.full(count, np.nan)
            column[np.asarray(rows)] = values
            yield name, column

    def _cells_of(self, record: Record, row: int) -> Iterator[tuple[str, float | None]]:
        yield "outcome", OUTCOMES[record.outcome or Outcome.ANSWERED]
        yield from ((CALLED + name, 0.0) for name, _ in _use_of(record))
        for name, (start_ms, ms) in (record.stages or {}).items():
            if name in self._stages or len(self._stages) < MOST_STAGES:
                self._stages.add(name)
                yield from ((STAGE + name, ms), (STAGE_START + name, start_ms))
        for name, amounts in (record.effects or {}).items():
            if name in TECHNIQUES and len(amounts) == len(AMOUNTS):
                yield from zip((f"{name} {own}" for own in AMOUNTS), amounts, strict=True)
        if record.sampled:
            missed = _CHECKS[record.missed] if record.missed else None
            values = row, 0.0 if record.error else record.score, missed, record.finish_reason == "length"
            yield from zip(_OF_A_SCORE, values, strict=True)


def _use_of(call: Record) -> Iterator[tuple[str, float]]:
    yield from ((name, getattr(call, name) or 0) for name in _COUNTS)
    yield "requests", call.input_tokens is not None
    yield "estimates", call.tokens_estimated
