"""Calls put together into turns and tasks, each one row of a table, so that the same statistics apply.

A turn lasts from its first call's start to its last call's end, tool time included. Its first output is that of its
last step, which is what a user sees. A task's latency is the sum of its turns': think time is the user's own.
"""

from dataclasses import replace

import numpy as np

from trilemma.judge.sample import Sample
from trilemma.prices.rates import PRICED_TOKENS
from trilemma.records.record import Failure
from trilemma.records.table import Floats, Mask, Table, code_of

_SUMMED = (*(f"{kind}_tokens" for kind in (*PRICED_TOKENS, "unexplained")), "cost", "calls")
_FIRSTS = ("ttft_ms", "first_answer_ms")


class _Groups:
    def __init__(self, table: Table, keys: Floats) -> None:
        self.table = table
        self._order = np.argsort(keys, kind="stable")
        _, firsts, self._of_row, self.sizes = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True
        )
        self._starts, self._by_start = np.cumsum(self.sizes) - self.sizes, np.argsort(firsts)
        self._firsts = firsts

    def reduce(self, operation: np.ufunc, values: Floats) -> Floats:
        return np.asarray(operation.reduceat(values[self._order], self._starts))

    def first(self, name: str) -> Floats:
        return self.table[name][self._firsts]

    def spread(self, per_group: Floats) -> Floats:
        return per_group[self._of_row]

    def rows(self, planned: Floats, **columns: Floats) -> Table:
        """One that lacks some of its `planned` rows, with no failure among the others, was cancelled."""
        table, cancelled = self.table, code_of(Failure.CANCELLED)
        failure = self.reduce(np.maximum, np.where(table["error"] == cancelled, 0.0, table["error"]))
        whole = self.reduce(np.add, table.ended_with(None).astype(np.float64)) == planned
        columns["error"] = np.where(failure > 0, failure, np.where(whole, 0.0, cancelled))
        for name in _SUMMED:
            unknown = np.isnan(self.reduce(np.fmax, table[name]))
            columns[name] = np.where(unknown, np.nan, self.reduce(np.add, np.nan_to_num(table[name])))
        columns["cost"] = self.reduce(np.add, table["cost"])
        columns |= {name: self.reduce(np.maximum, table[name]) for name in ("tokens_estimated", "reconnected", "end_s")}
        columns["gap_count"] = columns["gap_sum_ms"] = np.zeros(len(planned))
        columns = {name: self.first(name) for name in table.columns} | columns
        return replace(table, columns={name: values[self._by_start] for name, values in columns.items()})


def in_tasks(sample: Sample) -> Mask:
    return ~np.isnan(sample.table["turn"])


def turns_of(calls: Sample) -> Sample:
    more = {"cost": calls.per_request("cost"), "end_s": calls.end_s, "calls": np.ones(len(calls.table))}
    table = replace(calls.table, columns=calls.table.columns | more).select(in_tasks(calls))
    groups = _Groups(table, table["index"] * (table["turn"].max() + 1) + table["turn"])
    start_s = groups.first("start_s")
    in_last_step = table["step"] == groups.spread(groups.reduce(np.maximum, table["step"]))
    since_ms = np.where(in_last_step, (table["start_s"] - groups.spread(start_s)) * 1000, np.nan)
    firsts = {name: groups.reduce(np.fmin, since_ms + table[name]) for name in _FIRSTS}
    e2e_ms = (groups.reduce(np.maximum, table["end_s"]) - start_s) * 1000
    return Sample(groups.rows(groups.first("turn_calls"), e2e_ms=e2e_ms, **firsts), calls.manifest, calls)


def tasks_of(turns: Sample) -> Sample:
    groups = _Groups(turns.table, turns.table["index"])
    table = groups.rows(groups.first("turns"), e2e_ms=groups.reduce(np.add, turns.table["e2e_ms"]))
    return Sample(table, turns.manifest, turns)
