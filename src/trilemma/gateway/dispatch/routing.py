"""Finds and remembers each request's lane under one set of settings. No clock or I/O."""

from collections.abc import Mapping

from trilemma.gateway.dispatch.fleet import Group
from trilemma.gateway.dispatch.lanes import Lane, held_by, lane_of, pinned
from trilemma.gateway.dispatch.tickets import Ticket
from trilemma.gateway.messages import Ask
from trilemma.gateway.setup import Setup, Tenant

_MOST_LANES = 4096


class Lanes:
    def __init__(self, setup: Setup, groups: Mapping[str, Group]) -> None:
        self._setup = setup
        self._groups = groups
        self._lanes: dict[tuple[str, str, str, bool], Lane] = {}

    def pin(self, ticket: Ticket) -> bool:
        """Keeps a ticket to its holders, and says whether any is left. What a smaller model made, it must continue."""
        ask = ticket.ask
        ticket.lane = self.of(ticket.tenant, ask, smaller=ticket.is_smaller)
        if not ticket.lane.ranks and ask.model in self._setup.models:
            ticket.is_smaller = True
            ticket.lane = self.of(ticket.tenant, ask, smaller=True)
        return bool(ticket.lane.ranks)

    def of(self, tenant: Tenant, ask: Ask, *, smaller: bool) -> Lane:
        """Returns the lane of the backends that hold what the request names, or the usual one."""
        lane = self.usual(tenant, ask, smaller=smaller)
        return held_by(lane, ask.holders) if ask.holders else lane

    def usual(self, tenant: Tenant, ask: Ask, *, smaller: bool) -> Lane:
        if (lane := self._lanes.get(key := (tenant.name, ask.api, ask.model, smaller))) is None:
            if len(self._lanes) >= _MOST_LANES:
                self._lanes.clear()
            lane = self._lanes[key] = lane_of(self._setup, self._groups, tenant, ask.api, ask.model, smaller=smaller)
        return pinned(lane, self._setup, ask.model) if ask.inner and ask.inner.is_pinned else lane
