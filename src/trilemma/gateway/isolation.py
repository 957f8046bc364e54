"""Keeps tenants apart on backends where they share one account. Start at `isolate_request`.

A request may name a stored object only if its tenant made it or was granted it, and it then goes only to the backend
that holds that object. `stored_ids.py` finds and seals the ids.

Each tenant also gets its own salt for the prefix cache. A server cannot be identified from its address or its list of
models, so the salt is sent until a server rejects it. A client can provoke errors, so the gateway believes such a
rejection only within narrow limits:

- Never from a server that has served this model with a salt.
- Only once the same request was served without the salt.
- Only for the tenant that sent it, and only for a while.
"""

import re
from collections import OrderedDict
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from trilemma.gateway.messages import Problem, ProblemError, StoredIdCreated, invalid_request
from trilemma.gateway.settings import ANY_POOL
from trilemma.gateway.setup import GatewaySetup, Pool, Tenant
from trilemma.gateway.stored_ids import (
    SEAL_MARK,
    FoundReferences,
    HolderTags,
    IdSealer,
    ReferenceRole,
    ReplyIdPaths,
    ReplySealer,
    RequestReference,
    StoredKind,
    UnsealedId,
    derive_hex,
    derive_holder_tags,
    find_references,
    find_reply_id_paths,
)
from trilemma.protocols.request import Fields

_SEAL_MARK_BYTES = SEAL_MARK.encode()
_CONVERSATION_FIELDS = ("previous_response_id", "conversation")
_REMOVED = object()  # in place of a top-level field that is not to be sent


class _ItemLabel(NamedTuple):
    """The id of an item that came whole. It goes only to the backend that made it."""

    reference: RequestReference
    unsealed: UnsealedId


def isolate_request(
    isolation: "Isolation", tenant: Tenant, api: str, model: str, fields: Fields, data: bytes
) -> "IsolatedRequest | None":
    """Checks the ids that a request names. Returns None if isolation has nothing to do for it.

    Raises ProblemError if it names what it may not use. `fields` are the top-level fields of the JSON in `data`, each
    still as bytes.
    """
    scope = isolation.get_scope(tenant)
    reply_paths = find_reply_id_paths(api, fields)
    if reply_paths and scope.is_trusted and sum(len(pool.backends) for pool in isolation.pools_serving(model)) < 2:
        reply_paths = None
    if scope.salt is None and reply_paths is None and _SEAL_MARK_BYTES not in data:
        return None
    request = IsolatedRequest(isolation, scope, api, model, reply_paths)
    if found := find_references(fields):
        request.check(found)
    return request


class IsolatedRequest:
    """What isolation changes in one request. `holders` are the only backends that may serve it; if empty, any may."""

    __slots__ = (
        *("_api", "_client_ids", "_fields", "_isolation", "_labels", "_model", "_pinned_by", "_reply_paths", "_route"),
        *("_salt_field", "_salts", "_scope", "_unsalted_route", "holders"),
    )

    def __init__(
        self, isolation: "Isolation", scope: "TenantScope", api: str, model: str, reply_paths: ReplyIdPaths | None
    ) -> None:
        self.holders: tuple[str, ...] = ()
        self._isolation = isolation
        self._scope = scope
        self._api = api
        self._model = model
        self._reply_paths = reply_paths
        self._pinned_by = ""
        self._fields: Fields = {}  # those that were decoded, as they are to be sent
        self._labels: list[_ItemLabel] = []
        self._salts: dict[str, str] = {}  # derived from the client's own, by field
        self._client_ids: dict[tuple[str, StoredKind], str] = {}  # so that a reply repeats an id as the client wrote it
        self._route: SaltRoute | None = None
        self._salt_field: str | None = None  # that the gateway added in this attempt
        self._unsalted_route: tuple[SaltRoute, str] | None = None  # and field, once a server seems to reject it

    def check(self, found: FoundReferences) -> None:
        """Checks each reference, and puts in it what a backend is to see."""
        self._fields = found.fields
        self._check_conversations_are_allowed()
        holdings: dict[HolderTags | tuple[str, ...], str] = {}
        for reference in found.references:
            if reference.role is ReferenceRole.SALT:
                self._subdivide_salt(reference)
            elif reference.role in (ReferenceRole.CHOSEN_NAME, ReferenceRole.SLOT):
                self._scope_name(reference)
            elif holding := self._check_id(reference):
                holdings.setdefault(holding, reference.path)
        for holding, path in holdings.items():
            self._pin(holding, path)

    def rewrite(self, fields: Fields, backend: str) -> None:
        """Changes one attempt's copy of the request's fields for that backend."""
        for reference, unsealed in self._labels:
            if unsealed.holder.address == self._address_tag(backend):
                reference.parent[reference.key] = unsealed.id
            else:
                reference.parent.pop(reference.key, None)
        for name, value in self._fields.items():
            if value is _REMOVED:
                fields.pop(name, None)
            else:
                fields[name] = Raw(msgspec.json.encode(value))

    def salt_fields(self, pool: Pool, backend: str, model: str, now_s: float) -> Fields:
        """Returns the fields to add to one attempt, once it is in the backend's own form."""
        route = SaltRoute(backend, self._api, model)
        self._route = route
        self._salt_field = None
        field = _choose_salt_field(pool, self._api)
        if field is None or self._scope.salt is None or self._unsalted_route == (route, field):
            return {}
        if self._isolation.salt_support.rejects(self._scope.tenant.name, route, now_s):
            return {}
        self._salt_field = field
        return {field: self._salts.get(field) or self._salts.get("cache_salt") or self._scope.salt}

    def drop_rejected_salt(self, status: int, error_body: bytes) -> bool:
        """Returns whether an attempt's error may be due to the salt alone. If so, the next attempt there has none."""
        route = self._route
        field = self._salt_field
        if route is None or field is None or field in self._salts:  # a client that sent one insists on it
            return False
        if self._isolation.salt_support.has_accepted(route) or not _may_reject_field(status, error_body, field):
            return False
        self._unsalted_route = (route, field)
        return True

    def note_served(self, now_s: float) -> None:
        """Learns from an attempt that has output, and lets go of the request's content."""
        self._fields = {}
        self._labels = []
        if self._route is None:
            return
        if self._salt_field:
            self._isolation.salt_support.note_accepted(self._route)
        elif self._unsalted_route and self._unsalted_route[0] == self._route:
            self._isolation.salt_support.note_rejected(self._scope.tenant.name, self._route, now_s)
            self._isolation.report_unsalted(self._route.backend, self._unsalted_route[1])

    def reply_sealer(self, backend: str) -> ReplySealer | None:
        """Returns what seals this backend's reply, or None if the reply can name no stored object."""
        holder = self._isolation.holders.get(backend) if self._reply_paths else None
        if self._reply_paths is None or holder is None:
            return None
        return ReplySealer(self._reply_paths, partial(self._client_id, holder))

    def explain_no_failover(self, problem: Problem) -> Problem:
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
                raise invalid_request(f"This key may not use {name}; send the whole conversation.", name)

    def _subdivide_salt(self, reference: RequestReference) -> None:
        """Replaces a client's salt by one within its tenant's part of the cache."""
        if self._scope.salt is None:
            return
        if reference.value in (None, ""):  # left in, it could override the tenant's
            self._remove(reference)
            return
        if not isinstance(reference.value, str):
            raise invalid_request(f"{reference.path} must be a text.", reference.path)
        salt = self._scope.subdivide_salt(reference.value)
        reference.parent[reference.key] = salt
        if reference.parent is self._fields:
            self._salts[str(reference.key)] = salt

    def _scope_name(self, reference: RequestReference) -> None:
        """Makes a name that the client chose its tenant's own, and removes a choice of llama.cpp's slot."""
        if self._scope.is_trusted or reference.value is None:
            return
        if reference.role is ReferenceRole.SLOT:
            self._remove(reference)
        elif isinstance(reference.value, list):
            reference.parent[reference.key] = [self._scope.scope_name(str(name)) for name in reference.value]
        else:
            reference.parent[reference.key] = self._scope.scope_name(str(reference.value))

    def _check_id(self, reference: RequestReference) -> HolderTags | tuple[str, ...] | None:
        """Returns the backend or the pools that the id binds the request to, if any."""
        scope = self._scope
        client_id = reference.value if isinstance(reference.value, str) else ""
        if unsealed := scope.sealer.unseal(client_id, reference.kind) or self._find_recent(client_id, reference.kind):
            self._client_ids[unsealed.id, reference.kind] = client_id
            reference.parent[reference.key] = unsealed.id
            if reference.role is ReferenceRole.LABEL:
                self._labels.append(_ItemLabel(reference, unsealed))
            return unsealed.holder if reference.role is ReferenceRole.REFERENCE else None
        if reference.role is ReferenceRole.CALL:
            return None
        pools = scope.granting_pools(client_id) if client_id else []
        if pools or scope.is_trusted:
            self._client_ids[client_id, reference.kind] = client_id
            is_bound = pools and ANY_POOL not in pools
            return tuple(pools) if is_bound else None
        if reference.role is ReferenceRole.LABEL:
            self._remove(reference)
            return None
        raise ProblemError(_unknown_id(reference.path))

    def _find_recent(self, backend_id: str, kind: StoredKind) -> UnsealedId | None:
        holder = self._isolation.recent_ids.find_holder(self._scope.tenant.name, backend_id, kind)
        return None if holder is None else UnsealedId(backend_id, holder)

    def _pin(self, holding: HolderTags | tuple[str, ...], path: str) -> None:
        """Narrows `holders` to the backends that hold one more object, or raises ProblemError if none is left."""
        pools = self._isolation.pools_serving(self._model)
        if not pools:
            return  # the dispatcher says that the model is unknown
        if isinstance(holding, HolderTags):
            backends = self._isolation.backends_at(holding, pools)
        else:
            backends = {backend.name for pool in pools if pool.name in holding for backend in pool.backends}
        if not backends:
            message = f"The backend that holds what {path} names is gone, or does not serve this model."
            raise ProblemError(Problem(400, "holder_gone", f"{message} Send the content itself.", param=path))
        if self.holders:
            backends.intersection_update(self.holders)
        if not backends:
            raise invalid_request(f"{self._pinned_by} and {path} name things that different backends hold.", path)
        self.holders = tuple(sorted(backends))
        self._pinned_by = self._pinned_by or path

    def _remove(self, reference: RequestReference) -> None:
        if reference.parent is self._fields:
            self._fields[str(reference.key)] = _REMOVED
        else:
            del reference.parent[reference.key]

    def _address_tag(self, backend: str) -> str | None:
        holder = self._isolation.holders.get(backend)
        return holder.address if holder else None

    def _client_id(self, holder: HolderTags, backend_id: str, kind: StoredKind) -> str:
        """Returns the id that the client sees for one in a reply."""
        if known := self._client_ids.get((backend_id, kind)):
            return known
        # A client knows a file that was made elsewhere by the backend's id, and matches citations against that.
        if kind is StoredKind.FILE and (self._scope.is_trusted or self._scope.granting_pools(backend_id)):
            return backend_id
        self._isolation.recent_ids.note(self._scope.tenant.name, backend_id, kind, holder)
        return self._scope.sealer.seal(backend_id, kind, holder)


def _unknown_id(path: str) -> Problem:
    """Returns the same words whether the object is another tenant's or does not exist."""
    message = f"What {path} names does not exist, or this key may not use it."
    advice = "A key may use the ids in its own replies, and those that the operator has granted it."
    return Problem(400, "unknown_id", f"{message} {advice}", param=path)


# What lasts between requests


ANY_ID = "*"
_PREFIX_DIGITS = 16
_LEAVES_ITS_FOLDER = re.compile(r"(?i)(?:\.|%2e){2}|%25")


class TenantScope:
    """One tenant's share of the backends' accounts. A trusted tenant may name any stored object."""

    def __init__(self, setup: GatewaySetup, tenant: Tenant, secret: str) -> None:
        self.tenant = tenant
        self.sealer = IdSealer(secret, tenant.name)
        self.salt = derive_salt(secret, tenant) if setup.needs_keys else None
        self.is_trusted = len(setup.tenants) == 1 or ANY_ID in tenant.stored_ids.get(ANY_POOL, ())
        self._secret = secret
        self._name_prefix = derive_hex(secret, "name", tenant.name)[:_PREFIX_DIGITS]
        self._grants = {pool: _IdGrants.parse(patterns) for pool, patterns in tenant.stored_ids.items()}

    def subdivide_salt(self, client_salt: str) -> str:
        """Returns the salt for the part of the tenant's cache that a client's own salt selects."""
        return derive_salt(self._secret, self.tenant, client_salt)

    def scope_name(self, name: str) -> str:
        """Returns a name that a client chose in a form that no other tenant can produce."""
        return f"{self._name_prefix}-{name}"

    def granting_pools(self, stored_id: str) -> list[str]:
        """Returns the pools on which the tenant was granted this id. ANY_POOL stands for them all."""
        return [pool for pool, grants in self._grants.items() if grants.covers(stored_id)]


class _IdGrants(NamedTuple):
    """The ids that the operator has granted a tenant, and the prefixes of more."""

    ids: frozenset[str]
    prefixes: tuple[str, ...]

    @classmethod
    def parse(cls, patterns: list[str]) -> "_IdGrants":
        """Reads the `stored_ids` of one pool, in which a last `*` makes a prefix."""
        prefixes = tuple(pattern[:-1] for pattern in patterns if pattern.endswith("*"))
        return cls(frozenset(patterns), prefixes)

    def covers(self, stored_id: str) -> bool:
        """Returns whether an id is granted. A path that climbs out of a granted folder is not."""
        if stored_id in self.ids:
            return True
        return stored_id.startswith(self.prefixes) and not _LEAVES_ITS_FOLDER.search(stored_id)


class Isolation:
    """What a worker knows about isolation between requests. It is made anew when the settings or the secret change."""

    def __init__(self, setup: GatewaySetup, secret: str, log: Callable[[str], None], recent_ids: "RecentIds") -> None:
        self.setup = setup
        self.recent_ids = recent_ids
        self.salt_support = SaltSupport()
        self._secret = secret if setup.needs_keys else ""  # an operator's new key must not void the ids
        self._log = log
        self._scopes: dict[str, TenantScope] = {}
        self._reported: set[str] = set()

    def get_scope(self, tenant: Tenant) -> TenantScope:
        """Returns the tenant's salt, sealer and grants."""
        scope = self._scopes.get(tenant.name)
        if scope is None or scope.tenant is not tenant:
            scope = TenantScope(self.setup, tenant, self._secret)
            self._scopes[tenant.name] = scope
        return scope

    @cached_property
    def holders(self) -> dict[str, HolderTags]:
        """Maps each backend's name to its tags."""
        return {
            backend.name: derive_holder_tags(self._secret, pool, backend)
            for pool in self.setup.pools
            for backend in pool.backends
        }

    def pools_serving(self, model: str) -> list[Pool]:
        """Returns the pools that can answer for a model, also with its smaller one."""
        pools = [pool for pool, _ in self.setup.find_pools(model)]
        smaller = self.setup.models[model].smaller if model in self.setup.models else None
        if smaller:
            pools += [pool for pool, _ in self.setup.find_pools(smaller) if pool not in pools]
        return pools

    def backends_at(self, holder: HolderTags, pools: list[Pool]) -> set[str]:
        """Returns the backend that made an id. If its pool is not among these, others at its address stand in."""
        names = {backend.name for pool in pools for backend in pool.backends}
        at_address = {name for name in names if self.holders[name].address == holder.address}
        return {name for name in at_address if self.holders[name] == holder} or at_address

    def report_unsalted(self, backend: str, field: str) -> None:
        """Logs, once for each backend, that it takes no salt."""
        if backend not in self._reported:
            self._reported.add(backend)
            self._log(f"Backend {backend} refuses {field}, so tenants share its prefix cache, if it has one.")


MAX_RECENT_IDS = 50_000
_MAX_RECENT_ID_LENGTH = 128


class RecentIds:
    """Remembers who made the latest stored objects, for clients that have an id without its seal.

    A provider's webhooks and logs, and a model's own text, carry such ids. Each worker has a copy, and `announce` tells
    the other workers of a new id.
    """

    def __init__(self, announce: Callable[[StoredIdCreated], None]) -> None:
        self._announce = announce
        self._created = OrderedDict[tuple[str, str], StoredIdCreated]()  # the oldest first

    def note(self, tenant: str, backend_id: str, kind: StoredKind, holder: HolderTags) -> None:
        """Notes an id in one of this worker's replies."""
        if (backend_id, kind) not in self._created and len(backend_id) <= _MAX_RECENT_ID_LENGTH:
            created = StoredIdCreated(tenant, backend_id, kind, holder.address, holder.pool)
            self.add(created)
            self._announce(created)

    def add(self, created: StoredIdCreated) -> None:
        """Keeps an id for the first tenant whose reply had it."""
        self._created.setdefault((created.id, created.kind), created)
        if len(self._created) > MAX_RECENT_IDS:
            self._created.popitem(last=False)

    def find_holder(self, tenant: str, backend_id: str, kind: StoredKind) -> HolderTags | None:
        """Returns the backend that holds the object, if this tenant made it."""
        created = self._created.get((backend_id, kind))
        if created is None or created.tenant != tenant:
            return None
        return HolderTags(created.address, created.pool)


# Salts for the prefix cache


_SALT_DIGITS = 32
_SALT_REJECTION_TTL_S = 600.0
_MAX_REMEMBERED_ROUTES = 100_000
_SALTED_APIS = ("chat", "completions", "embeddings", "responses", "anthropic")
_CACHE_KEY_APIS = ("chat", "responses")
_UNKNOWN_FIELD = re.compile(
    rb"(?i)(?:unknown|unrecogni[sz]ed|unexpected|unsupported|extra(?:neous)?|additional)[ _](?:\w+ ){0,2}"
    rb"(?:field|argument|param|propert|input|key|name)"
)


class SaltRoute(NamedTuple):
    """One model behind one API of one backend. Behind a proxy, each may be another server."""

    backend: str
    api: str
    model: str


def derive_salt(secret: str, tenant: Tenant, client_salt: str = "") -> str:
    """Returns the tenant's salt, or the part of it that a client's own salt selects."""
    if tenant.shared_cache:
        return derive_hex(secret, "shared salt", tenant.shared_cache, client_salt)[:_SALT_DIGITS]
    return derive_hex(secret, "salt", tenant.name, client_salt)[:_SALT_DIGITS]


def _choose_salt_field(pool: Pool, api: str) -> str | None:
    """Returns the field in which this pool takes a salt on this API."""
    apis = _CACHE_KEY_APIS if pool.salt_field == "prompt_cache_key" else _SALTED_APIS
    return pool.salt_field if api in apis else None


def _may_reject_field(status: int, body: bytes, field: str) -> bool:
    """Returns whether an error reads like that of a server that does not know the field."""
    return status in (400, 422) and (field.encode() in body or _UNKNOWN_FIELD.search(body) is not None)


class SaltSupport:
    """What one worker has seen of the servers' support for salts."""

    def __init__(self) -> None:
        self._accepted: set[SaltRoute] = set()
        self._rejected_until_s: dict[tuple[str, SaltRoute], float] = {}

    def has_accepted(self, route: SaltRoute) -> bool:
        return route in self._accepted

    def rejects(self, tenant: str, route: SaltRoute, now_s: float) -> bool:
        """Returns whether this tenant should send no salt on this route for the time being."""
        if not self._rejected_until_s or route in self._accepted:
            return False
        return now_s < self._rejected_until_s.get((tenant, route), now_s)

    def note_accepted(self, route: SaltRoute) -> None:
        """Notes that a request with a salt was served."""
        if len(self._accepted) < _MAX_REMEMBERED_ROUTES:
            self._accepted.add(route)

    def note_rejected(self, tenant: str, route: SaltRoute, now_s: float) -> None:
        """Notes that a request was served only without its salt."""
        if len(self._rejected_until_s) >= _MAX_REMEMBERED_ROUTES:
            self._rejected_until_s.clear()
        self._rejected_until_s[tenant, route] = now_s + _SALT_REJECTION_TTL_S
