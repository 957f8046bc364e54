"""Isolates one request: checks the ids that it names, finds their backend, and rewrites it for each try."""

from functools import partial
from typing import NamedTuple

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from trilemma.gateway.isolation.references import Found, Place, Role, find_places
from trilemma.gateway.isolation.replies import Paths, ReplySealer, paths_of_reply
from trilemma.gateway.isolation.salts import Route, may_refuse_field, salt_field_of
from trilemma.gateway.isolation.seals import MARK, Holder, Kind, Unsealed
from trilemma.gateway.isolation.tenants import Isolation, TenantScope
from trilemma.gateway.problems import Problem, ProblemError, invalid
from trilemma.gateway.setup import ANY_POOL, Pool, Tenant
from trilemma.wire.ask import Fields

_MARK = MARK.encode()
_CONVERSATION_FIELDS = ("previous_response_id", "conversation")
_REMOVED = object()  # in place of a top-level field that is not to be sent


class _Label(NamedTuple):
    """The id of an item that came whole. It goes only to the backend that made it."""

    place: Place
    unsealed: Unsealed


def isolate(
    isolation: Isolation, tenant: Tenant, api: str, model: str, fields: Fields, data: bytes
) -> "IsolatedRequest | None":
    """Returns None if there is nothing to do. Raises ProblemError if the request names what it may not use.

    `fields` are the top-level fields of the JSON in `data`, each still as bytes.
    """
    scope = isolation.scope_of(tenant)
    reply_paths = paths_of_reply(api, fields)
    if reply_paths and scope.is_trusted and sum(len(pool.backends) for pool in isolation.pools_serving(model)) < 2:
        reply_paths = None
    if scope.salt is None and reply_paths is None and _MARK not in data:
        return None
    request = IsolatedRequest(isolation, scope, api, model, reply_paths)
    if found := find_places(fields):
        request.check(found)
    return request


class IsolatedRequest:
    """`holders` are the only backends that may serve it. If there are none, any may."""

    __slots__ = (
        *("_api", "_client_ids", "_fields", "_isolation", "_labels", "_model", "_pinned_by", "_reply_paths", "_route"),
        *("_salt_field", "_salts", "_scope", "_unsalted_route", "holders"),
    )

    def __init__(
        self, isolation: Isolation, scope: TenantScope, api: str, model: str, reply_paths: Paths | None
    ) -> None:
        self.holders: tuple[str, ...] = ()
        self._isolation = isolation
        self._scope = scope
        self._api = api
        self._model = model
        self._reply_paths = reply_paths
        self._pinned_by = ""
        self._fields: Fields = {}  # those that were decoded, as they are to be sent
        self._labels: list[_Label] = []
        self._salts: dict[str, str] = {}  # derived from the client's own, by field
        self._client_ids: dict[tuple[str, Kind], str] = {}  # so that a reply repeats an id as the client wrote it
        self._route: Route | None = None
        self._salt_field: str | None = None  # that the gateway added in this try
        self._unsalted_route: tuple[Route, str] | None = None  # and field, once a server seems to refuse it

    def check(self, found: Found) -> None:
        """Checks each place, and puts in it what a backend is to see."""
        self._fields = found.fields
        self._check_conversations_are_allowed()
        holdings: dict[Holder | tuple[str, ...], str] = {}
        for place in found.places:
            if place.role is Role.SALT:
                self._subdivide_salt(place)
            elif place.role in (Role.CHOSEN_NAME, Role.SLOT):
                self._scope_name(place)
            elif holding := self._check_id(place):
                holdings.setdefault(holding, place.path)
        for holding, path in holdings.items():
            self._pin(holding, path)

    def rewrite(self, fields: Fields, backend: str) -> None:
        """Changes one try's copy of the request's fields for that backend."""
        for place, unsealed in self._labels:
            if unsealed.holder.address == self._address_of(backend):
                place.parent[place.key] = unsealed.id
            else:
                place.parent.pop(place.key, None)
        for name, value in self._fields.items():
            if value is _REMOVED:
                fields.pop(name, None)
            else:
                fields[name] = Raw(msgspec.json.encode(value))

    def salt_for(self, pool: Pool, backend: str, model: str, now_s: float) -> Fields:
        """Returns the fields to add to one try, once it is in the backend's own form."""
        self._route = route = Route(backend, self._api, model)
        self._salt_field = None
        field = salt_field_of(pool, self._api)
        if field is None or self._scope.salt is None or self._unsalted_route == (route, field):
            return {}
        if self._isolation.salt_support.refuses(self._scope.tenant.name, route, now_s):
            return {}
        self._salt_field = field
        return {field: self._salts.get(field) or self._salts.get("cache_salt") or self._scope.salt}

    def retries_without_salt(self, status: int, refusal: bytes) -> bool:
        """Says whether the try's error may be due to the salt alone. If so, the next try there has none."""
        route = self._route
        field = self._salt_field
        if route is None or field is None or field in self._salts:  # a client that sent one insists on it
            return False
        if self._isolation.salt_support.has_accepted(route) or not may_refuse_field(status, refusal, field):
            return False
        self._unsalted_route = (route, field)
        return True

    def note_served(self, now_s: float) -> None:
        """Learns from a try that has output, and lets go of the request's content."""
        self._fields = {}
        self._labels = []
        if self._route is None:
            return
        if self._salt_field:
            self._isolation.salt_support.note_accepted(self._route)
        elif self._unsalted_route and self._unsalted_route[0] == self._route:
            self._isolation.salt_support.note_refused(self._scope.tenant.name, self._route, now_s)
            self._isolation.report_unsalted(self._route.backend, self._unsalted_route[1])

    def reply_sealer(self, backend: str) -> ReplySealer | None:
        holder = self._isolation.holders.get(backend) if self._reply_paths else None
        if self._reply_paths is None or holder is None:
            return None
        return ReplySealer(self._reply_paths, partial(self._client_id, holder))

    def explain(self, problem: Problem) -> Problem:
        """Adds to a backend's failure why no other backend took over."""
        if not self.holders or problem.status < 500:
            return problem
        cause = f"No other backend holds what {self._pinned_by} names."
        return replace(problem, message=f"{problem.message.rstrip('.')}. {cause}", param=self._pinned_by)

    def _check_conversations_are_allowed(self) -> None:
        if self._scope.tenant.stored_responses or len(self._isolation.setup.tenants) == 1:
            return
        for name in _CONVERSATION_FIELDS:
            if self._fields.get(name):
                raise invalid(f"This key may not use {name}; send the whole conversation.", name)

    def _subdivide_salt(self, place: Place) -> None:
        if self._scope.salt is None:
            return
        if place.value in (None, ""):  # left in, it could override the tenant's
            self._remove(place)
            return
        if not isinstance(place.value, str):
            raise invalid(f"{place.path} must be a text.", place.path)
        salt = self._scope.subdivided_salt(place.value)
        place.parent[place.key] = salt
        if place.parent is self._fields:
            self._salts[str(place.key)] = salt

    def _scope_name(self, place: Place) -> None:
        if self._scope.is_trusted or place.value is None:
            return
        if place.role is Role.SLOT:
            self._remove(place)
        elif isinstance(place.value, list):
            place.parent[place.key] = [self._scope.scoped_name(str(name)) for name in place.value]
        else:
            place.parent[place.key] = self._scope.scoped_name(str(place.value))

    def _check_id(self, place: Place) -> Holder | tuple[str, ...] | None:
        """Returns the backend or the pools that the id binds the request to, if any."""
        scope = self._scope
        client_id = place.value if isinstance(place.value, str) else ""
        if unsealed := scope.sealer.unseal(client_id, place.kind) or self._recently_made(client_id, place.kind):
            self._client_ids[unsealed.id, place.kind] = client_id
            place.parent[place.key] = unsealed.id
            if place.role is Role.LABEL:
                self._labels.append(_Label(place, unsealed))
            return unsealed.holder if place.role is Role.REFERENCE else None
        if place.role is Role.CALL:
            return None
        pools = scope.granting_pools(client_id) if client_id else []
        if pools or scope.is_trusted:
            self._client_ids[client_id, place.kind] = client_id
            is_bound = pools and ANY_POOL not in pools
            return tuple(pools) if is_bound else None
        if place.role is Role.LABEL:
            self._remove(place)
            return None
        raise ProblemError(_unknown_id(place.path))

    def _recently_made(self, backend_id: str, kind: Kind) -> Unsealed | None:
        holder = self._isolation.recent_ids.holder_of(self._scope.tenant.name, backend_id, kind)
        return None if holder is None else Unsealed(backend_id, holder)

    def _pin(self, holding: Holder | tuple[str, ...], path: str) -> None:
        pools = self._isolation.pools_serving(self._model)
        if not pools:
            return  # the dispatcher says that the model is unknown
        if isinstance(holding, Holder):
            backends = self._isolation.backends_at(holding, pools)
        else:
            backends = {backend.name for pool in pools if pool.name in holding for backend in pool.backends}
        if not backends:
            message = f"The backend that holds what {path} names is gone, or does not serve this model."
            raise ProblemError(Problem(400, "holder_gone", f"{message} Send the content itself.", param=path))
        if self.holders:
            backends.intersection_update(self.holders)
        if not backends:
            raise invalid(f"{self._pinned_by} and {path} name things that different backends hold.", path)
        self.holders = tuple(sorted(backends))
        self._pinned_by = self._pinned_by or path

    def _remove(self, place: Place) -> None:
        if place.parent is self._fields:
            self._fields[str(place.key)] = _REMOVED
        else:
            del place.parent[place.key]

    def _address_of(self, backend: str) -> str | None:
        holder = self._isolation.holders.get(backend)
        return holder and holder.address

    def _client_id(self, holder: Holder, backend_id: str, kind: Kind) -> str:
        if known := self._client_ids.get((backend_id, kind)):
            return known
        # A client knows a file that was made elsewhere by the backend's id, and matches citations against that.
        if kind is Kind.FILE and (self._scope.is_trusted or self._scope.granting_pools(backend_id)):
            return backend_id
        self._isolation.recent_ids.note(self._scope.tenant.name, backend_id, kind, holder)
        return self._scope.sealer.seal(backend_id, kind, holder)


def _unknown_id(path: str) -> Problem:
    """Returns the same words whether the thing is another tenant's or does not exist."""
    message = f"What {path} names does not exist, or this key may not use it."
    advice = "A key may use the ids in its own replies, and those that the operator has granted it."
    return Problem(400, "unknown_id", f"{message} {advice}", param=path)
