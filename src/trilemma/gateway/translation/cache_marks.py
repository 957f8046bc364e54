"""Carries a client's cache marks to the backend, in its form and as many as it allows."""

from trilemma.gateway.translation.adaptation import Adaptation
from trilemma.gateway.translation.capabilities import Capabilities
from trilemma.wire.ask import SYSTEM_ROLES, Fields

MARK = "cache_control"
_LIFETIMES = {"1h": "1h", "12h": "1h", "5m": "5m"}


def mark_on(holder: Fields) -> Fields | None:
    """Returns, in Anthropic's form, a mark that is in Anthropic's, Bedrock's or OpenAI's."""
    mark = holder.get(MARK) or holder.get("cachePoint") or holder.get("prompt_cache_breakpoint")
    if not isinstance(mark, dict):
        return None
    lifetime = _LIFETIMES.get(str(mark.get("ttl")))
    return {"type": "ephemeral", "ttl": lifetime} if lifetime else {"type": "ephemeral"}


def place_cache_marks(
    fields: Fields, messages: list[Fields], capabilities: Capabilities, adaptation: Adaptation
) -> None:
    """Puts each mark on a tool, a part, a call or a tool's result, under the key that the backend's API reads."""
    api, family = capabilities
    if whole_prompt := mark_on(fields):
        messages[-1][MARK] = whole_prompt
    fields.pop(MARK, None)
    system = [message for message in messages if message["role"] in SYSTEM_ROLES]
    turns = [message for message in messages if message["role"] not in SYSTEM_ROLES]
    in_tools = [tool for tool in fields.get("tools", ()) if MARK in tool]
    in_messages = [holder for message in (*system, *turns) for holder in _marked_in(message)]
    holders = []
    if "tools" in family.cache_marks:
        holders += in_tools
    if "messages" in family.cache_marks:
        holders += in_messages
    if len(holders) > api.max_cache_marks:  # the first is shared the most widely, and the last ones are the longest
        holders = [holders[0], *holders[1 - api.max_cache_marks :]]
    marks = [holder[MARK] for holder in holders]
    for holder in (*in_tools, *in_messages):
        del holder[MARK]
    if len(holders) < len(in_tools) + len(in_messages):
        adaptation.note(MARK)
    may_last_an_hour = family.hour_cache
    for holder, mark in zip(holders, marks, strict=True):
        lasts_an_hour = mark.get("ttl") == "1h"
        if lasts_an_hour and not may_last_an_hour:
            adaptation.note(f"{MARK}.ttl")
        may_last_an_hour = may_last_an_hour and lasts_an_hour  # a longer mark may not follow a shorter one
        lifetime = {"ttl": "1h"} if may_last_an_hour else {}
        if api.name == "bedrock":
            holder["cachePoint"] = {"type": "default"} | lifetime
        else:
            holder[MARK] = {"type": "ephemeral"} | lifetime


def _marked_in(message: Fields) -> list[Fields]:
    """Lists what is marked in a message. The mark of a whole message goes to its end."""
    blocks = [*message["content"], *message.get("tool_calls", ())]
    if message["role"] == "tool":
        for block in blocks:
            if MARK in block:
                message[MARK] = block.pop(MARK)
        return [message] if MARK in message else []
    if (mark := message.pop(MARK, None)) and blocks:
        blocks[-1][MARK] = mark
    return [block for block in blocks if MARK in block]
