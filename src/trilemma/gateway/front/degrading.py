"""The ladder's steps that change a request, in whichever API it came. Each says whether it changed anything."""

import math
import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw

from trilemma.gateway.front.bodies import HEEDED_LENGTHS, LEAST_THINKING, LENGTH_FIELDS
from trilemma.policy.ladder import Relief, Rung
from trilemma.wire.ask import SYSTEM_ROLES, Fields, plain_text

_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call", "max_tool_calls")
_TOOL_IN_USE = re.compile(rb'"(?:tool_calls" ?: ?\[\s*\{|tool_use"|function_call_output"|tool_result")')
_SENTENCE_END = re.compile(r"[.!?](?=\s)|[\u3002\n]")


def degrade(fields: Fields, api: str, rungs: Sequence[Rung], short_prompt: str | None, length_field: str) -> list[str]:
    """A step leaves alone a request that it cannot make sense of, and the back end then judges that."""
    applied = []
    for relief, amount in rungs if api != "embeddings" else ():
        try:
            if (
                (relief is Relief.SHORTER_PROMPT and _shorten(fields, amount, short_prompt))
                or (relief is Relief.NO_TOOLS and _drop_tools(fields))
                or (relief is Relief.CAP_OUTPUT and _may_cap(fields, amount) and cap(fields, api, amount, length_field))
            ):
                applied.append(relief.value)
        except (LookupError, TypeError, ValueError, AttributeError):
            continue
    return applied


def cap(fields: Fields, api: str, most: float, length_field: str) -> bool:
    """Limits a request's output to `most` tokens, and says whether that is lower than the request's own limit."""
    given = [name for name in LENGTH_FIELDS if name in fields]
    own = length_field if api == "chat" else HEEDED_LENGTHS[api][0]
    heeded = own in given or (api == "chat" and "max_tokens" in given)
    limits = {name: plain(fields[name]) for name in given}
    if 0 in limits.values():  # some servers take it for no limit, and with `echo` it asks only to score the prompt
        most = 1 if plain(fields.get("echo")) else most
        limits = {name: limit or math.inf for name, limit in limits.items()}
    fields |= {name: int(most) for name, limit in limits.items() if limit > most}
    if not heeded:  # a limit under a name that this back end may ignore would be none
        fields[own] = int(min([most, *limits.values()]))
    return not limits or max(limits.values()) > most


def fit_thinking(fields: Fields, limit: int) -> None:
    """Lowers a budget for thinking to half of a lower limit on output, since Anthropic refuses one above that limit."""
    thinking = plain(fields["thinking"])
    if thinking["budget_tokens"] >= limit:
        fields["thinking"] = thinking | {"budget_tokens": max(LEAST_THINKING, limit // 2)}


def plain(value: Any) -> Any:
    return msgspec.json.decode(value) if isinstance(value, Raw) else value


def _may_cap(fields: Fields, most: float) -> bool:
    """Anthropic refuses a limit that is not above the budget for thinking."""
    return bool((plain(fields.get("thinking")) or {}).get("budget_tokens", 0) < most)


def _drop_tools(fields: Fields) -> bool:
    """Not where the client demands a call, or a task is already using them."""
    choice = plain(fields.get("tool_choice") or fields.get("function_call")) or "auto"
    optional = (choice.get("type") if isinstance(choice, dict) else choice) in ("auto", "none")
    history = msgspec.json.encode(fields.get("messages") or fields.get("input"))
    if not (plain(fields.get("tools") or fields.get("functions")) and optional) or _TOOL_IN_USE.search(history):
        return False
    for name in _TOOL_FIELDS:
        fields.pop(name, None)
    return True


def _shorten(fields: Fields, share: float, short_prompt: str | None) -> bool:
    """Only the first system prompt: later ones are often what was retrieved for this question."""
    for name in ("system", "instructions"):
        if content := plain(fields.get(name)):
            shorter = _shorter(content, share, short_prompt)
            fields[name] = shorter or content
            return bool(shorter)
    name = "messages" if "messages" in fields else "input"
    messages = msgspec.json.decode(fields[name], type=list[Raw])
    first = msgspec.json.decode(messages[0])
    if first.get("role") not in SYSTEM_ROLES or not (shorter := _shorter(first["content"], share, short_prompt)):
        return False
    fields[name] = Raw(msgspec.json.encode([first | {"content": shorter}, *messages[1:]]))
    return True


def _shorter(content: Any, share: float, short_prompt: str | None) -> str | None:
    """It is cut at the end of a sentence, or not at all."""
    text = content if isinstance(content, str) else "\n".join(plain_text(part) or "" for part in content)
    if short_prompt is not None:
        return short_prompt if len(short_prompt) < len(text) else None
    ends = [found.end() for found in _SENTENCE_END.finditer(text, 0, int(len(text) * (1 - share)) + 1)]
    return text[: ends[-1]].rstrip() or None if ends else None
