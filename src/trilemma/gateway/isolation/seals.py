"""Seals the id of a stored thing, so that the id itself says who owns the thing and which backend holds it.

A sealed id is the backend's id, a mark, the holder's tag and a MAC. The MAC also covers the tenant and the kind.
Nothing is stored, so a seal holds in every worker and gateway that has the same secret, for as long as the backend
keeps the thing. Clients keep sealed ids, so this format must not change.
"""

import hmac
import re
from enum import StrEnum
from typing import NamedTuple

from trilemma.gateway.setup import Backend, Pool

MARK = "_tri"
_ADDRESS_DIGITS = 8
_POOL_DIGITS = 4
_MAC_DIGITS = 20
_SEAL = re.compile(
    rf"{MARK}([0-9a-f]{{{_ADDRESS_DIGITS}}})([0-9a-f]{{{_POOL_DIGITS}}})([0-9a-f]{{{_MAC_DIGITS}}})",
)
_SEAL_LENGTH = len(MARK) + _ADDRESS_DIGITS + _POOL_DIGITS + _MAC_DIGITS


class Kind(StrEnum):
    """What an id names. Some servers let a model choose an item's id, so a seal holds for one kind only."""

    RESPONSE = "response"
    ITEM = "item"
    FILE = "file"
    CONTAINER = "container"
    AUDIO = "audio"
    EXTERNAL = "external"  # made outside the gateway, so it can only be granted


class Holder(NamedTuple):
    """Tags for a backend's address and its pool, which tell a client neither."""

    address: str
    pool: str


class Unsealed(NamedTuple):
    id: str
    holder: Holder


def digest(secret: str, *parts: str) -> str:
    """Returns an HMAC of the parts in hex. Only the last part may come from a client."""
    message = "\0".join(parts).encode(errors="surrogatepass")
    return hmac.digest(secret.encode(), message, "sha256").hex()


def holder_of(secret: str, pool: Pool, backend: Backend) -> Holder:
    address = digest(secret, "address", backend.url.origin + backend.url.path)
    return Holder(address[:_ADDRESS_DIGITS], digest(secret, "pool", pool.name)[:_POOL_DIGITS])


class Sealer:
    """Makes and checks one tenant's seals."""

    def __init__(self, secret: str, tenant: str) -> None:
        self._secret = secret
        self._tenant = tenant

    def seal(self, backend_id: str, kind: Kind, holder: Holder) -> str:
        return f"{backend_id}{MARK}{holder.address}{holder.pool}{self._mac(backend_id, kind, holder)}"

    def unseal(self, client_id: str, kind: Kind) -> Unsealed | None:
        """Returns None unless the id was sealed for this tenant, as this kind."""
        found = _SEAL.fullmatch(client_id[-_SEAL_LENGTH:])
        if found is None:
            return None
        backend_id = client_id[:-_SEAL_LENGTH]
        holder = Holder(found[1], found[2])
        if not hmac.compare_digest(found[3], self._mac(backend_id, kind, holder)):
            return None
        return Unsealed(backend_id, holder)

    def _mac(self, backend_id: str, kind: Kind, holder: Holder) -> str:
        return digest(self._secret, "seal", self._tenant, kind, *holder, backend_id)[:_MAC_DIGITS]
