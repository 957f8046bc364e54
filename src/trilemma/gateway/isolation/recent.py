"""Remembers who made the latest stored things, for clients that have an id as the backend spelled it.

A provider's webhooks and logs, and a model's own text, carry ids without our seal.
"""

from collections import OrderedDict
from collections.abc import Callable

from trilemma.gateway.isolation.seals import Holder, Kind
from trilemma.gateway.messages import Made

MOST_RECENT_IDS = 50_000
_LONGEST_ID = 128


class RecentIds:
    """Each worker has a copy. `announce` tells the other workers of a new id."""

    def __init__(self, announce: Callable[[Made], None]) -> None:
        self._announce = announce
        self._makers = OrderedDict[tuple[str, str], Made]()  # the oldest first

    def note(self, tenant: str, backend_id: str, kind: Kind, holder: Holder) -> None:
        """Notes an id in one of this worker's replies."""
        if (backend_id, kind) not in self._makers and len(backend_id) <= _LONGEST_ID:
            made = Made(tenant, backend_id, kind, holder.address, holder.pool)
            self.add(made)
            self._announce(made)

    def add(self, made: Made) -> None:
        """Keeps an id for the first tenant whose reply had it."""
        self._makers.setdefault((made.id, made.kind), made)
        if len(self._makers) > MOST_RECENT_IDS:
            self._makers.popitem(last=False)

    def holder_of(self, tenant: str, backend_id: str, kind: Kind) -> Holder | None:
        """Returns the backend that holds the thing, if this tenant made it."""
        made = self._makers.get((backend_id, kind))
        if made is None or made.tenant != tenant:
            return None
        return Holder(made.address, made.pool)
