"""Says what goes in a request's record when it or one of its tries ends."""

from trilemma.gateway.front.attempt import Attempt
from trilemma.gateway.messages import Fault
from trilemma.gateway.setup import Tenant
from trilemma.load.call import note_reply
from trilemma.records.record import Failure, Record
from trilemma.text import quote


def given_up(tenant: Tenant, waited_s: float, awaited_first: bool) -> tuple[Failure, str]:
    """One who left only after the target had passed was failed by us, and must not vanish from the figures."""
    limit_s = tenant.ttft_s if awaited_first and tenant.ttft_s else tenant.e2e_s
    if limit_s and waited_s > limit_s:
        return Failure.TIMEOUT, "the client left, having waited for longer than the target"
    return Failure.CANCELLED, "the client left"


def note_use(record: Record, attempt: Attempt, arrived_s: float, fault: Fault | None) -> None:
    """Notes the tokens to charge. A request that was cut short is estimated, and one that was refused is free."""
    reply = attempt.relay.reply
    if fault and fault.kind is not Failure.TIMEOUT and not reply.characters and not reply.usage.output:
        return
    if 0 < attempt.status < 300:
        note_reply(record, reply, int(arrived_s * 1e9))
        record.finish_reason = reply.finish_reason and quote(reply.finish_reason, attempt.destination.secrets)
    elif attempt.sent_s is not None and not attempt.status:
        record.input_tokens = record.asked_input_tokens
        record.tokens_estimated = True
    if record.input_tokens is not None:
        record.asked_input_tokens = None  # it was only our estimate
