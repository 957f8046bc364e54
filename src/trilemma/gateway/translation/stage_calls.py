"""Fits the short questions of an assistant's stages to whichever model may answer them."""

from trilemma.gateway.translation.capabilities import Capabilities
from trilemma.wire.ask import Fields

REASONING_ROOM = 2048  # tokens


def needs_reasoning_room(capabilities: Capabilities) -> bool:
    """Says whether the model may reason whatever it is told, and so use up a short limit before it answers."""
    if not capabilities.is_known:
        return capabilities.api.name in ("openai", "gemini")
    return capabilities.family.reasons_by_default and "none" not in capabilities.family.efforts


def fitted_stage_call(fields: Fields, capabilities: Capabilities) -> Fields:
    """Returns the call with as little reasoning as the model allows, and without what it may refuse."""
    api, family = capabilities
    fitted = dict(fields)
    if family.reasons_by_default:
        fitted["reasoning_effort"] = "none"
    if api.name == "openai" and not capabilities.is_known:
        fitted.pop("temperature", None)
    can_use_a_tool = api.name != "openai" and family.tools and family.forced_choices
    if not (family.structured_output or can_use_a_tool):  # a stage also asks for its format in words
        fitted.pop("response_format", None)
    return fitted
