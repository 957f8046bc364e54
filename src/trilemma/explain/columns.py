"""Spans as columns, so that a million are a few arrays. Times are whole microseconds."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trilemma.errors import InputError
from trilemma.explain.attributes import TRACE_NAME, Facts, Role, facts_of
from trilemma.explain.span import Span
from trilemma.explain.span_billing import billing_text

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
MOST_SPANS, LONGEST_NAME, _BATCH = 10_000_000, 200, 20_000
_LATEST_NS = 2**63 - 1
_ID = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b(?=[a-f]*\d)[0-9a-f]{16,}\b|(?<=/)\d+(?=[/?]|$)|(?<=\?)\S*=\S*",
    re.IGNORECASE,
)
_NO_PARENT = ("", "0" * 16)


class Codes(dict[Any, int]):
    """Numbers whatever it is asked for."""

    def __missing__(self, key: Any) -> int:
        self[key] = code = len(self)
        return code


@dataclass
class Columns:
    """`parent` is a row, or -1. `usage` is a row of the usage table, or -1. `first_token` is -1 where unknown."""

    trace: Ints
    parent: Ints
    name: Ints
    start: Ints
    end: Ints
    service: Ints
    kind: Ints
    failed: Mask
    waited: Mask  # else it has a length, and no place on any path
    role: Ints
    first_token: Ints  # after its own start
    usage: Ints

    def __len__(self) -> int:
        return len(self.trace)

    def take(self, rows: Ints | Mask) -> Self:
        """A span whose parent is not among them has none."""
        taken = type(self)(**{own.name: getattr(self, own.name)[rows] for own in fields(self)})
        place = np.full(len(self) + 1, -1)
        place[:-1][rows] = np.arange(len(taken))
        taken.parent = place[taken.parent]
        return taken


@dataclass
class Spans:
    """As they were read. `key` and `parent_key` stand for ids, and the second is 0 where there is no parent."""

    columns: Columns
    key: Ints
    parent_key: Ints
    names: list[str]
    trace_ids: list[str]
    groups: dict[int, str]  # by trace, the value of the attribute that was asked for
    usage: Floats  # the stated dollars, then the counts of `Facts`
    sellers: list[tuple[str, str]]  # for each row of that, the provider and the model
    titles: dict[int, str]  # by trace, where it has a name of its own
    billings: dict[int, str] = field(default_factory=dict)  # by row of `usage`, where it has a tier or other units


class Collector:
    def __init__(self, group_by: str | None = None) -> None:
        self._group_by, self._groups, self._titles = group_by, dict[int, str](), dict[int, str]()
        self._traces, self._names, self._services = Codes(), Codes(), Codes()
        self._waiting: list[Span] = []
        self._parts, self._usage = list[Ints](), list[Floats]()
        self._sellers, self._same = list[tuple[str, str]](), dict[tuple[str, str], tuple[str, str]]()
        self._billings: dict[int, str] = {}
        self._count = 0

    def add(self, spans: Iterable[Span]) -> None:
        self._waiting += spans
        if len(self._waiting) >= _BATCH:
            self._flush()

    def spans(self) -> Spans:
        self._flush()
        parts, self._parts = self._parts, []
        whole = (np.concatenate([part[number] for part in parts]) for number in range(len(parts[0])))
        key, parent_key, trace, name, start, end, service, kind, failed, placed, role, first_token, usage = whole
        names = Codes()
        name = np.array([names[stage_name(own)] for own in self._names], np.int64)[name]
        rest = (service, kind, failed > 0, placed > 0, role, first_token, usage)
        columns = Columns(trace, np.full(len(key), -1), name, start, end, *rest)
        tables = (list(names), list(self._traces), self._groups, np.concatenate(self._usage), self._sellers)
        return Spans(columns, key, parent_key, *tables, self._titles, self._billings)

    def _flush(self) -> None:
        spans, self._waiting = self._waiting, []
        if (count := self._count + len(spans)) > MOST_SPANS:
            raise InputError(f"the files pass the limit of {MOST_SPANS:,} spans; keep a part of them")
        self._count, traces, names, services = count, self._traces, self._names, self._services
        part = np.full((13, len(spans)), -1)
        part[0] = [hash((own.trace, own.id)) for own in spans]
        part[1] = [0 if own.parent in _NO_PARENT else hash((own.trace, own.parent)) for own in spans]
        part[2], part[3] = [traces[own.trace] for own in spans], [names[own.name] for own in spans]
        part[4] = [own.start_ns // 1000 if 0 <= own.start_ns < _LATEST_NS else -1 for own in spans]
        part[5] = [own.end_ns // 1000 if 0 < own.end_ns < _LATEST_NS else -1 for own in spans]
        part[6], part[7] = [services[own.service] for own in spans], [own.kind for own in spans]
        part[8], part[9], part[10] = [own.failed for own in spans], [own.placed for own in spans], 0
        told = {row: own.attributes for row, own in enumerate(spans) if own.attributes}
        self._note_facts(part, np.fromiter(told, np.int64), list(map(facts_of, told.values())))
        for row, attributes in told.items():
            if (billing := billing_text(attributes)) and part[12, row] >= 0:
                self._billings[int(part[12, row])] = sys.intern(billing)
        for key, found in ((self._group_by, self._groups), (TRACE_NAME, self._titles)):
            for row, attributes in told.items() if key else ():
                if (value := attributes.get(key or "")) is not None:
                    found.setdefault(traces[spans[row].trace], str(value)[:LONGEST_NAME])
        self._parts.append(part)

    def _note_facts(self, part: Ints, rows: Ints, facts: list[Facts]) -> None:
        numbers = np.array([own[3:] for own in facts], np.float64).reshape(-1, 7)
        part[10, rows], part[11, rows] = [own.role for own in facts], np.nan_to_num(numbers[:, 0] * 1e6, nan=-1).round()
        using = np.flatnonzero(~np.isnan(numbers[:, 1:4]).all(axis=1) | (part[10, rows] == Role.MODEL))
        part[12, rows[using]] = np.arange(len(using)) + len(self._sellers)
        self._usage.append(numbers[using, 1:])
        sellers = ((facts[at].provider, facts[at].model) for at in using.tolist())
        self._sellers += (self._same.setdefault(own, own) for own in sellers)


def stage_name(name: str) -> str:
    """Without the ids and queries that would make each request a stage of its own."""
    return _ID.sub("{id}", name[: 2 * LONGEST_NAME]).strip()[:LONGEST_NAME] or "(no name)"
