"""What a worker knows about isolation between requests: each tenant's salt, seals and grants, and who holds what."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from trilemma.gateway.isolation.recent import RecentIds
from trilemma.gateway.isolation.salts import SaltSupport, salt_of
from trilemma.gateway.isolation.seals import Holder, Sealer, digest, holder_of
from trilemma.gateway.setup import ANY_POOL, Pool, Setup, Tenant

ANY_ID = "*"
_PREFIX_DIGITS = 16
_LEAVES_ITS_FOLDER = re.compile(r"(?i)(?:\.|%2e){2}|%25")


class TenantScope:
    """One tenant's share of the backends' accounts. A trusted tenant may name any stored thing."""

    def __init__(self, setup: Setup, tenant: Tenant, secret: str) -> None:
        self.tenant = tenant
        self.sealer = Sealer(secret, tenant.name)
        self.salt = salt_of(secret, tenant) if setup.needs_keys else None
        self.is_trusted = len(setup.tenants) == 1 or ANY_ID in tenant.stored_ids.get(ANY_POOL, ())
        self._secret = secret
        self._name_prefix = digest(secret, "name", tenant.name)[:_PREFIX_DIGITS]
        self._grants = {pool: _Grants.of(patterns) for pool, patterns in tenant.stored_ids.items()}

    def subdivided_salt(self, client_salt: str) -> str:
        return salt_of(self._secret, self.tenant, client_salt)

    def scoped_name(self, name: str) -> str:
        """Returns a name that a client chose in a form that no other tenant can produce."""
        return f"{self._name_prefix}-{name}"

    def granting_pools(self, stored_id: str) -> list[str]:
        """Returns the pools on which the tenant was granted this id. ANY_POOL stands for them all."""
        return [pool for pool, grants in self._grants.items() if grants.cover(stored_id)]


class _Grants(NamedTuple):
    ids: frozenset[str]
    prefixes: tuple[str, ...]

    @classmethod
    def of(cls, patterns: list[str]) -> "_Grants":
        prefixes = tuple(pattern[:-1] for pattern in patterns if pattern.endswith("*"))
        return cls(frozenset(patterns), prefixes)

    def cover(self, stored_id: str) -> bool:
        if stored_id in self.ids:
            return True
        return stored_id.startswith(self.prefixes) and not _LEAVES_ITS_FOLDER.search(stored_id)


class Isolation:
    """It is made anew when the settings or the secret change. `say` writes to the operator's log."""

    def __init__(self, setup: Setup, secret: str, say: Callable[[str], None], recent_ids: RecentIds) -> None:
        self.setup = setup
        self.recent_ids = recent_ids
        self.salt_support = SaltSupport()
        self._secret = secret if setup.needs_keys else ""  # an operator's new key must not void the ids
        self._say = say
        self._scopes: dict[str, TenantScope] = {}
        self._reported: set[str] = set()

    def scope_of(self, tenant: Tenant) -> TenantScope:
        scope = self._scopes.get(tenant.name)
        if scope is None or scope.tenant is not tenant:
            scope = self._scopes[tenant.name] = TenantScope(self.setup, tenant, self._secret)
        return scope

    @cached_property
    def holders(self) -> dict[str, Holder]:
        """Maps each backend's name to its tags."""
        return {
            backend.name: holder_of(self._secret, pool, backend)
            for pool in self.setup.pools
            for backend in pool.backends
        }

    def pools_serving(self, model: str) -> list[Pool]:
        """Returns the pools that can answer for a model, also with its smaller one."""
        pools = [pool for pool, _ in self.setup.pools_of(model)]
        if model in self.setup.models and (smaller := self.setup.models[model].smaller):
            pools += [pool for pool, _ in self.setup.pools_of(smaller) if pool not in pools]
        return pools

    def backends_at(self, holder: Holder, pools: list[Pool]) -> set[str]:
        """Returns the backend that made an id. If its pool is not among these, others at its address stand in."""
        names = {backend.name for pool in pools for backend in pool.backends}
        at_address = {name for name in names if self.holders[name].address == holder.address}
        return {name for name in at_address if self.holders[name] == holder} or at_address

    def report_unsalted(self, backend: str, field: str) -> None:
        if backend not in self._reported:
            self._reported.add(backend)
            self._say(f"Backend {backend} refuses {field}, so tenants share its prefix cache, if it has one.")
