"""Derives each tenant's prefix-cache salt, and learns which servers refuse the field that carries it.

A server cannot be told from its address or its list of models, so the salt is sent until a server refuses it.
A client can provoke errors, so the gateway believes a refusal only within narrow limits:

- Never from a server that has served this model with a salt.
- Only once the same request was served without the salt.
- Only for the tenant that sent it, and only for a while.
"""

import re
from typing import NamedTuple

from trilemma.gateway.isolation.seals import digest
from trilemma.gateway.setup import Pool, Tenant

_DIGITS = 32
_REFUSAL_LASTS_S = 600.0
_MOST_REMEMBERED = 100_000
_SALTED_APIS = ("chat", "completions", "embeddings", "responses", "anthropic")
_CACHE_KEY_APIS = ("chat", "responses")
_UNKNOWN_FIELD = re.compile(
    rb"(?i)(?:unknown|unrecogni[sz]ed|unexpected|unsupported|extra(?:neous)?|additional)[ _](?:\w+ ){0,2}"
    rb"(?:field|argument|param|propert|input|key|name)"
)


class Route(NamedTuple):
    """One model behind one API of one backend. Behind a proxy, each may be another server."""

    backend: str
    api: str
    model: str


def salt_of(secret: str, tenant: Tenant, client_salt: str = "") -> str:
    """Returns the tenant's salt, or the part of it that a client's own salt selects."""
    if tenant.shared_cache:
        return digest(secret, "shared salt", tenant.shared_cache, client_salt)[:_DIGITS]
    return digest(secret, "salt", tenant.name, client_salt)[:_DIGITS]


def salt_field_of(pool: Pool, api: str) -> str | None:
    """Returns the field in which this pool takes a salt on this API."""
    apis = _CACHE_KEY_APIS if pool.salt_field == "prompt_cache_key" else _SALTED_APIS
    return pool.salt_field if api in apis else None


def may_refuse_field(status: int, body: bytes, field: str) -> bool:
    """Says whether an error reads like that of a server that does not know the field."""
    return status in (400, 422) and (field.encode() in body or _UNKNOWN_FIELD.search(body) is not None)


class SaltSupport:
    """What one worker has seen of the servers' support for salts."""

    def __init__(self) -> None:
        self._accepted: set[Route] = set()
        self._refused_until_s: dict[tuple[str, Route], float] = {}

    def has_accepted(self, route: Route) -> bool:
        return route in self._accepted

    def refuses(self, tenant: str, route: Route, now_s: float) -> bool:
        if not self._refused_until_s or route in self._accepted:
            return False
        return now_s < self._refused_until_s.get((tenant, route), now_s)

    def note_accepted(self, route: Route) -> None:
        if len(self._accepted) < _MOST_REMEMBERED:
            self._accepted.add(route)

    def note_refused(self, tenant: str, route: Route, now_s: float) -> None:
        if len(self._refused_until_s) >= _MOST_REMEMBERED:
            self._refused_until_s.clear()
        self._refused_until_s[tenant, route] = now_s + _REFUSAL_LASTS_S
