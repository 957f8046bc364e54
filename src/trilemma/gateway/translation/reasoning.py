"""Reads how much reasoning a request wants, in any API's words, and says it in those of the model."""

from typing import Any, NamedTuple

from trilemma.gateway.translation.adaptation import Adaptation, UnsupportedError, expect
from trilemma.gateway.translation.capabilities import Capabilities
from trilemma.gateway.translation.rules import EFFORTS, Family, Reasoning
from trilemma.wire.ask import Fields

_BUDGETS = {"none": 0, "minimal": 1024, "low": 2048, "medium": 8192, "high": 24_576}
_MIN_CLAUDE_BUDGET = 1024
_CLAUDE = (Reasoning.CLAUDE_BUDGET, Reasoning.CLAUDE_ADAPTIVE)


class Wish(NamedTuple):
    """What the client asked for, and in which field. `thinking` is that field, if it was Anthropic's."""

    field: str
    effort: str
    thinking: Fields | None = None


class Setting(NamedTuple):
    """The fields to merge into the backend's request, and whether the model will then reason."""

    fields: Fields
    reasons: bool


def take_wish(fields: Fields, adaptation: Adaptation) -> Wish | None:
    """Takes out every field that is about reasoning. The first that states an effort counts."""
    wishes = []
    if "thinking" in fields:
        wishes.append(_wish_of_thinking(expect(fields.pop("thinking"), dict, "thinking")))
    if "reasoning_effort" in fields:
        wishes.append(Wish("reasoning_effort", _checked(fields.pop("reasoning_effort"), "reasoning_effort")))
    if isinstance(options := fields.get("reasoning"), dict) and options.get("effort"):
        wishes.append(Wish("reasoning", _checked(fields.pop("reasoning")["effort"], "reasoning.effort")))
    template = fields.get("chat_template_kwargs")
    if isinstance(template, dict):  # it stays, and is named as dropped
        switch = template.get("enable_thinking", template.get("thinking"))
        if isinstance(switch, bool):
            wishes.append(Wish("chat_template_kwargs", "medium" if switch else "none"))
    for wish in wishes[1:]:
        adaptation.note(wish.field)
    return wishes[0] if wishes else None


def setting_for(
    wish: Wish | None, capabilities: Capabilities, adaptation: Adaptation, *, limit: int | None, must_be_off: bool
) -> Setting:
    """Returns the model's nearest setting. Reasoning `must_be_off` where the rest of the request rules it out."""
    api, family = capabilities
    if api.name == "openai" and not capabilities.is_known and wish and wish.field == "reasoning_effort":
        return Setting({"reasoning_effort": wish.effort}, reasons=False)
    if api.name == "bedrock" and not capabilities.is_known and wish and wish.thinking:
        return Setting({"thinking": wish.thinking}, wish.effort != "none")
    if family.reasoning is Reasoning.NONE:
        if wish:
            adaptation.note(wish.field)
        return Setting({}, reasons=False)
    would_reason = wish.effort != "none" if wish else family.reasons_by_default
    if must_be_off and would_reason and "none" in family.efforts:
        adaptation.note(wish.field if wish else "reasoning_effort")
        return _setting(family, "none", limit)
    if wish is None:
        return Setting({}, family.reasons_by_default)
    if wish.thinking and _takes_thinking(capabilities, wish.thinking, limit):
        return Setting({"thinking": wish.thinking}, would_reason)
    effort = min(family.efforts, key=lambda level: _distance(level, wish.effort))
    setting = _setting(family, effort, limit)
    if effort != wish.effort or wish.thinking or setting.reasons != would_reason:
        adaptation.note(wish.field)
    return setting


def _takes_thinking(capabilities: Capabilities, thinking: Fields, limit: int | None) -> bool:
    """Says whether the model takes Anthropic's `thinking` field as it is."""
    family = capabilities.family
    if family.reasoning not in _CLAUDE:
        return False
    kind = thinking.get("type")
    if kind == "disabled":
        return "none" in family.efforts
    if kind == "enabled":
        budget = thinking.get("budget_tokens")
        fits = isinstance(budget, int) and budget >= _MIN_CLAUDE_BUDGET and (limit is None or budget < limit)
        return family.thinking_budget and fits
    return family.reasoning is Reasoning.CLAUDE_ADAPTIVE or not capabilities.is_known


def _wish_of_thinking(thinking: Fields) -> Wish:
    if thinking.get("type") in ("disabled", "between_tools"):
        return Wish("thinking", "none", thinking)
    budget = thinking.get("budget_tokens")
    if not isinstance(budget, int):
        return Wish("thinking", "medium", thinking)
    effort = next((level for level in ("low", "medium") if budget <= _BUDGETS[level]), "high")
    return Wish("thinking", effort, thinking)


def _checked(effort: Any, field: str) -> str:
    if effort not in EFFORTS:
        raise UnsupportedError(field, f"must be one of {', '.join(EFFORTS)}")
    return str(effort)


def _distance(level: str, wanted: str) -> tuple[int, int]:
    """Orders levels by how near they are. Of two as near the higher wins, so that some reasoning never becomes none."""
    return abs(EFFORTS.index(level) - EFFORTS.index(wanted)), -EFFORTS.index(level)


def _setting(family: Family, effort: str, limit: int | None) -> Setting:
    reasons = effort != "none"
    match family.reasoning:
        case Reasoning.OPENAI_EFFORT:
            return Setting({"reasoning_effort": effort}, reasons)
        case Reasoning.GEMINI_BUDGET:
            return Setting({"generationConfig": {"thinkingConfig": {"thinkingBudget": _BUDGETS[effort]}}}, reasons)
        case Reasoning.GEMINI_LEVEL:
            return Setting({"generationConfig": {"thinkingConfig": {"thinkingLevel": effort.upper()}}}, reasons)
        case Reasoning.NOVA_EFFORT if reasons:
            return Setting({"reasoningConfig": {"type": "enabled", "maxReasoningEffort": effort}}, reasons)
        case Reasoning.CLAUDE_ADAPTIVE if reasons:
            return Setting({"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}, reasons)
        case Reasoning.CLAUDE_BUDGET if reasons and limit and limit > _MIN_CLAUDE_BUDGET:
            budget = max(_MIN_CLAUDE_BUDGET, min(_BUDGETS[effort], limit // 2))  # the answer needs room too
            return Setting({"thinking": {"type": "enabled", "budget_tokens": budget}}, reasons)
        case Reasoning.CLAUDE_ADAPTIVE if family.reasons_by_default:
            return Setting({"thinking": {"type": "disabled"}}, reasons=False)
    return Setting({}, reasons=False)
