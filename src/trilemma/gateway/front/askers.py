"""A chat request to an assistant, checked as far as its stages rely on it, and whose permissions it has."""

from typing import Annotated, Any

import msgspec

from trilemma.gateway.front.bodies import Body
from trilemma.gateway.front.degrading import plain
from trilemma.gateway.problems import Problem, ProblemError, invalid
from trilemma.gateway.setup import Setup, Tenant
from trilemma.pipeline.turn import MEDIA_PARTS, TEXT_PARTS, Asker
from trilemma.records.record import Failure
from trilemma.wire.ask import Fields
from trilemma.wire.documents import UNREADABLE

OUR_FIELD, ANY_GROUP, MOST_MESSAGES = "trilemma", "*", 10_000
_ROLES = frozenset(("system", "developer", "user", "assistant", "tool", "function"))
_Name = Annotated[str, msgspec.Meta(max_length=256)]
_Value = _Name | bool | int | float


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    groups: Annotated[list[_Name], msgspec.Meta(max_length=1000)] | None = None
    filter: Annotated[
        dict[_Name, _Value | Annotated[list[_Value], msgspec.Meta(max_length=1000)]], msgspec.Meta(max_length=32)
    ] = {}


class _Message(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None


def read(body: Body, tenant: Tenant, setup: Setup, *, is_guarded: bool) -> tuple[Fields, Asker]:
    try:
        fields = {name: plain(own) for name, own in body.fields.items()}
    except UNREADABLE:
        raise invalid("The request holds text that is not valid Unicode, or a number out of range.") from None
    options = _converted(fields.pop(OUR_FIELD, None) or {}, _Options, OUR_FIELD)
    _check_messages(fields["messages"], is_guarded=is_guarded)
    if "groups" in fields and tenant.groups:  # left unread, it would give this person the key's default groups
        raise invalid(f'Put groups inside the field {OUR_FIELD}, as in {{"{OUR_FIELD}": {{"groups": []}}}}.', "groups")
    allowed = set(tenant.groups)
    groups = set(tenant.default_groups if options.groups is None else options.groups)
    if setup.needs_keys and ANY_GROUP not in allowed and not groups <= allowed:
        message = f"This key is not in the group {min(groups - allowed)!r}."
        raise ProblemError(Problem(403, "group_refused", message, Failure.AUTH, param=OUR_FIELD))
    listed = ((name, own if isinstance(own, list) else [own]) for name, own in options.filter.items())
    where = {name: tuple(sorted(map(_text, values))) for name, values in listed}
    lowest = min(own.priority for own in setup.tenants.values()) if tenant.priority else 0
    return fields, Asker(tenant.name, frozenset(groups), where, tenant.priority > lowest)


def _check_messages(messages: Any, *, is_guarded: bool) -> None:
    """A role or a field in another spelling would pass the guardrail unread, and some servers take any."""
    checked = _converted(
        messages, Annotated[list[_Message], msgspec.Meta(min_length=1, max_length=MOST_MESSAGES)], "messages"
    )
    if any(own.role not in _ROLES for own in checked):
        raise invalid(f"A message's role must be one of {', '.join(sorted(_ROLES))}.", "messages")
    parts = [part for own in checked if isinstance(own.content, list) for part in own.content]
    if any(
        name != name.casefold() and name.casefold() in ("role", "content", "text", "type")
        for own in (*messages, *parts)
        for name in own
    ):
        raise invalid("Write the fields of a message in lower case.", "messages")
    if any(not isinstance(own.get(name, ""), str) for own in parts for name in ("type", "text", "refusal")):
        raise invalid("A part's type and text must be texts.", "messages")
    known = (*TEXT_PARTS, *MEDIA_PARTS)
    if is_guarded and any(own.get("type") not in known for own in parts):
        raise invalid(f"This assistant checks what it is sent, and reads parts of type {', '.join(known)}.", "messages")


def _converted(value: Any, kind: Any, name: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise invalid(f"{name} is not valid: {str(error)[:200]}.", name) from None


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
