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
        self._last_request_id: str | None = None
        self._id_hashes = array("q")  # of each request, in the order of its cells
        self._stray_calls: dict[int, list[Record]] = {}  # by the hash of their request's id

    def add(self, batch: Sequence[Record], first_row: int) -> None:
        """Takes in a batch. A call usually follows its request, but a rotation may have put it in a later file."""
        for row, record in enumerate(batch, first_row):
            if record.outcome is not None:
                self._add_request(record, row)
            elif record.phase is Phase.INNER and self.is_used:
                if record.request_id == self._last_request_id:
                    self._add_call(record, -1)
                else:
                    self._stray_calls.setdefault(hash(record.request_id), []).append(record)

    def columns(self, count: int) -> Iterator[tuple[str, NDArray[np.float64]]]:
        self._place_stray_calls()
        for name, (rows, values) in self._cells.items():
            column = np.full(count, np.nan)
            column[np.asarray(rows)] = values
            yield name, column

    def _add_request(self, record: Record, row: int) -> None:
        self.is_used = True
        self._last_request_id = record.request_id
        self._id_hashes.append(hash(record.request_id))
        for name, value in self._cells_of(record, row):
            if name not in self._cells:
                self._cells[name] = array("q"), array("d")
            self._cells[name][0].append(row)
            self._cells[name][1].append(np.nan if value is None else value)

    def _add_call(self, call: Record, request_position: int) -> None:
        for name, amount in _use_of(call):
            self._cells[CALLED + name][1][request_position] += amount

    def _place_stray_calls(self) -> None:
        """Adds each to its request. One whose request is in a run that was not read belongs to none of these."""
        if not self._stray_calls:
            return
        for position, id_hash in enumerate(self._id_hashes):
            for call in self._stray_calls.pop(id_hash, ()):
                self._add_call(call, position)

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
