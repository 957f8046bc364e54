"""Puts a conversation in the order that hosted APIs demand, which self-hosted engines never check."""

import hashlib
import re
from collections import defaultdict, deque

from trilemma.gateway.translation.adaptation import Adaptation, UnsupportedError
from trilemma.gateway.translation.cache_marks import MARK
from trilemma.gateway.translation.capabilities import Capabilities
from trilemma.gateway.translation.content import text_part
from trilemma.wire.ask import SYSTEM_ROLES, Fields

FILLER = "."  # stands where an API demands a turn or a text, and the client gave none
_NO_RESULT = "The tool gave no result."
_NO_OUTPUT = "The tool gave no output."
_MADE_ID_LENGTH = 9  # the only length that Mistral's models take


def has_tool_calls(messages: list[Fields]) -> bool:
    return any("tool_calls" in message for message in messages)


def paired_with_results(messages: list[Fields], capabilities: Capabilities, adaptation: Adaptation) -> list[Fields]:
    """Returns the messages with one result straight after each call, under an id that is valid and unique."""
    results, others = _matched_results(messages, adaptation)
    pattern = re.compile(capabilities.family.tool_id_pattern or capabilities.api.tool_id_pattern, re.ASCII)
    used_ids: set[str] = set()
    paired = []
    for message in others:
        paired.append(message)
        media: list[Fields] = []
        for call in message.get("tool_calls", ()):
            if call["id"] in used_ids or not pattern.fullmatch(call["id"]):
                call["id"] = _made_id(call["id"], used_ids)
                adaptation.note("tool_calls.id")
            used_ids.add(call["id"])
            result = results.get(id(call))
            if result is None:
                result = {"role": "tool", "content": [text_part(_NO_RESULT)]}
                adaptation.note("messages.tool_calls")
            result["tool_call_id"] = call["id"]
            if capabilities.api.name != "anthropic":
                media += [part for part in result["content"] if part.get("type") != "text"]
                result["content"] = [part for part in result["content"] if part.get("type") == "text"]
            if not result["content"] and capabilities.api.name in ("anthropic", "bedrock"):
                result["content"] = [text_part(_NO_OUTPUT)]
            paired.append(result)
        if media:
            paired.append({"role": "user", "content": media})
    return paired


def with_tools_as_text(messages: list[Fields], adaptation: Adaptation) -> list[Fields]:
    """Tells earlier calls and their results in words, for an API that takes them only beside tools it may call."""
    adaptation.note("messages.tool_calls")
    told = []
    for message in messages:
        if message["role"] == "tool":
            told.append(_result_as_text(message))
            continue
        for call in message.pop("tool_calls", ()):
            function = call["function"]
            part = text_part(f"Tool call {call['id']}: {function['name']}({function['arguments']})")
            if MARK in call:
                part[MARK] = call[MARK]
            message["content"].append(part)
        told.append(message)
    return told


def in_turns(messages: list[Fields], capabilities: Capabilities, adaptation: Adaptation) -> list[Fields]:
    """Returns the system's messages and then the turns, which begin with the user's and are never empty."""
    family = capabilities.family
    system = [message for message in messages if message["role"] in SYSTEM_ROLES]
    others = [message for message in messages if message["role"] not in SYSTEM_ROLES]
    if any(message["role"] not in SYSTEM_ROLES for message in messages[: len(system)]):
        adaptation.note("messages.order")
    if system and not (family.system_prompt and others):
        adaptation.note("messages.system")
        others = [message | {"role": "user"} for message in system] + others
        system = []
    turns = _merged(others)
    if not turns or turns[0]["role"] != "user":
        turns.insert(0, {"role": "user", "content": []})
    ordered: list[Fields] = []
    for turn in turns:
        if turn["role"] == "user" and ordered and ordered[-1]["role"] == "tool":
            if not turn["content"]:
                continue
            if not family.text_beside_tool_results:
                ordered.append({"role": "assistant", "content": [text_part(FILLER)]})
                adaptation.note("messages.order")
        if turn["role"] == "user" and _needs_text(turn, capabilities):
            turn["content"].append(text_part(FILLER))
            adaptation.note("messages.content")
        ordered.append(turn)
    if ordered[-1]["role"] == "assistant":
        _adapt_prefill(ordered[-1], capabilities)
    return [message for message in system if message["content"]] + ordered


def _matched_results(messages: list[Fields], adaptation: Adaptation) -> tuple[dict[int, Fields], list[Fields]]:
    """Returns each call's result, by the identity of the call, and the other messages."""
    waiting: dict[str, deque[Fields]] = defaultdict(deque)
    results = {}
    others: list[Fields] = []
    for message in messages:
        if message["role"] != "tool":
            others.append(message)
            calls = message.get("tool_calls", ())
            for call in calls:  # some models use the same ids in every turn
                waiting.pop(call["id"], None)
            for call in calls:
                waiting[call["id"]].append(call)
        elif candidates := waiting.get(message["tool_call_id"]):
            results[id(candidates.popleft())] = message
            if "tool_calls" not in others[-1]:
                adaptation.note("messages.order")
        else:
            others.append(_result_as_text(message))
            adaptation.note("messages.tool_call_id")
    return results, others


def _result_as_text(result: Fields) -> Fields:
    heading = text_part(f"Result of tool call {result['tool_call_id']}:")
    message = {"role": "user", "content": [heading, *result["content"]]}
    if MARK in result:
        message[MARK] = result[MARK]
    return message


def _made_id(given: str, used_ids: set[str]) -> str:
    """Returns the same id for the same history in every request, so that the prompt stays cached."""
    made = hashlib.sha256(f"{len(used_ids)} {given}".encode()).hexdigest()[:_MADE_ID_LENGTH]
    return _made_id(made, used_ids) if made in used_ids else made


def _merged(messages: list[Fields]) -> list[Fields]:
    """Joins a user's messages that follow each other, and leaves out an assistant's that are empty."""
    turns: list[Fields] = []
    for message in messages:
        if message["role"] == "assistant" and not (message["content"] or "tool_calls" in message):
            continue
        if not (turns and turns[-1]["role"] == message["role"] == "user"):
            turns.append(message)
            continue
        parts = turns[-1]["content"]
        if parts and MARK in turns[-1]:
            parts[-1][MARK] = turns[-1].pop(MARK)
        parts += message["content"]
        if MARK in message:
            turns[-1][MARK] = message[MARK]
    return turns


def _needs_text(turn: Fields, capabilities: Capabilities) -> bool:
    kinds = {part.get("type") for part in turn["content"]}
    return not kinds or (capabilities.api.name == "bedrock" and "file" in kinds and "text" not in kinds)


def _adapt_prefill(message: Fields, capabilities: Capabilities) -> None:
    if not capabilities.family.prefill:
        raise UnsupportedError("messages", "must not end with the assistant's, since this model cannot continue one")
    last = message["content"][-1]
    if last.get("type") == "text":
        last["text"] = last["text"].rstrip()  # Claude refuses white space there
