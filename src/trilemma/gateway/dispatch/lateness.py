"""Sheds requests that the gateway itself read too late, so that a worker that is out of CPU can catch up."""

from trilemma.gateway.dispatch.waits import USUAL_WAIT_S
from trilemma.gateway.problems import overloaded
from trilemma.gateway.setup import Tenant

READ_TOO_LATE = overloaded("gateway_overloaded", "The gateway was too busy to read this request in time.")
_HICCUP_S = 1.0  # a shorter delay is no proof of overload
_SHARE_OF_TARGET = 0.75


def is_read_too_late(tenant: Tenant, waited_s: float) -> bool:
    """Tells whether a request has used up the longest wait that its tenant allows before it could ask for a slot."""
    if waited_s <= _HICCUP_S:
        return False
    if tenant.max_wait_s is not None:
        return waited_s > tenant.max_wait_s
    if tenant.ttft_s:
        return waited_s > _SHARE_OF_TARGET * tenant.ttft_s
    return waited_s > USUAL_WAIT_S
