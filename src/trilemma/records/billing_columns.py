"""The columns for what replies said about their bills. A run has them only if some record needs them."""

from array import array
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from trilemma.records.billing import Billing

BILLING = "billing"  # a position in `billings`
STATED_USD = "stated_usd"
UNPRICED = "unpriced"  # a position in `unpriced`

_encode = msgspec.msgpack.Encoder().encode


class BillingColumns:
    """Equal billings share one entry. A stated charge differs for each request, so the entry has 0 in its place."""

    def __init__(self) -> None:
        self.billings: list[Billing | None] = [None]
        self._billing_codes: dict[bytes, int] = {}
        self._unpriced_codes: dict[tuple[str, ...], int] = {(): 0}
        self._cells = {name: (array("q"), array("d")) for name in (BILLING, STATED_USD, UNPRICED)}

    @property
    def unpriced(self) -> list[tuple[str, ...]]:
        return list(self._unpriced_codes)

    def add(
        self, billings: Sequence[Billing | None], unpriced: Sequence[tuple[str, ...] | None], first_row: int
    ) -> None:
        if any(billings):
            for row, billing in enumerate(billings, first_row):
                if billing is not None:
                    self._add_billing(billing, row)
        if any(unpriced):
            for row, names in enumerate(unpriced, first_row):
                if names:
                    self._set(UNPRICED, row, self._unpriced_codes.setdefault(names, len(self._unpriced_codes)))

    def columns(self, count: int) -> Iterator[tuple[str, NDArray[np.float64]]]:
        for name, (rows, values) in self._cells.items():
            if rows:
                column = np.full(count, np.nan if name == STATED_USD else 0.0)
                column[np.asarray(rows)] = values
                yield name, column

    def _add_billing(self, billing: Billing, row: int) -> None:
        if billing.usd is not None:
            self._set(STATED_USD, row, billing.usd)
            billing = replace(billing, usd=0.0)
        code = self._billing_codes.setdefault(_encode(billing), len(self.billings))
        if code == len(self.billings):
            self.billings.append(billing)
        self._set(BILLING, row, code)

    def _set(self, name: str, row: int, value: float) -> None:
        rows, values = self._cells[name]
        rows.append(row)
        values.append(value)
