"""Which documents a reader may see, and asked for."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from trilemma.pipeline.retrieval.passages import Reader
from trilemma.pipeline.retrieval.stored import Labels

_EVERY_TENANT, _EVERY_GROUP = "", None


class Access:
    def __init__(self, documents: Sequence[Labels]) -> None:
        self._tenants = _Holders([[own.tenant] for own in documents])
        self._groups = _Holders([own.groups or [_EVERY_GROUP] for own in documents])
        self._metadata = _Holders([own.metadata for own in documents])

    def visible(self, reader: Reader) -> NDArray[np.bool_]:
        mask = self._tenants.any_of({_EVERY_TENANT, reader.tenant})
        mask &= self._groups.any_of({_EVERY_GROUP, *reader.groups})
        for key, values in reader.where.items():
            mask &= self._metadata.any_of((key, value) for value in values)
        return mask


class _Holders:
    """For each mark, the documents that have it."""

    def __init__(self, documents: Sequence[Iterable[Hashable]]) -> None:
        holders = defaultdict(list)
        for number, marks in enumerate(documents):
            for mark in marks:
                holders[mark].append(number)
        self._holders = {mark: np.array(numbers, np.intp) for mark, numbers in holders.items()}
        self._count = len(documents)

    def any_of(self, marks: Iterable[Hashable]) -> NDArray[np.bool_]:
        mask = np.zeros(self._count, np.bool_)
        for mark in marks:
            if mark in self._holders:
                mask[self._holders[mark]] = True
        return mask
