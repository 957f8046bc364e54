"""A chat request in another API's form. Fields that neither API is known to have pass through."""

from trilemma.errors import InputError
from trilemma.wire import ask as asks
from trilemma.wire.apis import APIS, nested
from trilemma.wire.ask import Ask, Fields

ANTHROPIC_OUTPUT = 4096  # it needs a limit, and a chat request may have none
_HINTS = (
    *("model", "stream", "stream_options", "user", "store", "metadata", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "reasoning_effort", "verbosity", "prediction", "modalities"),
)
_ONLY_GOOGLE = ("seed", "presence_penalty", "frequency_penalty")
# Leaving one of these out would change the answer's meaning or its shape.
_IMPOSSIBLE = ("logprobs", "top_logprobs", "logit_bias", "audio", "functions", "function_call", "web_search_options")


def translated(fields: Fields, dialect: str, model: str, *, stream: bool) -> Fields:
    """Raises InputError if the API cannot carry it."""
    fields = {name: value for name, value in fields.items() if value is not None and name not in _HINTS}
    refused = [name for name in _IMPOSSIBLE if fields.pop(name, None)] + ["n above 1"] * (fields.pop("n", 1) != 1)
    if refused:
        raise InputError(f"this model's back end cannot give {refused[0]}")
    is_google = dialect in ("gemini", "vertex")
    for name in () if is_google else _ONLY_GOOGLE:
        fields.pop(name, None)
    limits = [fields.pop(name) for name in ("max_tokens", "max_completion_tokens") if name in fields]
    one_at_a_time, messages, api = (
        fields.pop("parallel_tool_calls", True) is False,
        fields.pop("messages"),
        APIS[dialect],
    )
    try:
        ask = Ask(messages, 0, fields)
        body = api.fields(ask, stream)
        if limits or dialect == "anthropic":
            body = asks.merged(body, nested(api.length_field or "", min(limits, default=ANTHROPIC_OUTPUT)))
        if dialect == "anthropic":
            return _for_anthropic(body, one_at_a_time=one_at_a_time) | {"model": model}
        if api.adapt_to_model:
            api.adapt_to_model(body, ask, model)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        raise InputError("its messages, tools or response_format are not in the form of OpenAI's chat API") from None
    return body


def _for_anthropic(body: Fields, *, one_at_a_time: bool) -> Fields:
    if "temperature" in body:
        body["temperature"] = min(body["temperature"], 1)
    if one_at_a_time and body.get("tools") and body.get("tool_choice") != {"type": "none"}:
        body["tool_choice"] = body.get("tool_choice", {"type": "auto"}) | {"disable_parallel_tool_use": True}
    return body
