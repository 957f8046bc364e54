"""Adapts a request's top-level settings: which fields it has, its limit on output, its sampling and its stops."""

import re
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec

from trilemma.gateway.translation import table
from trilemma.gateway.translation.adaptation import Adaptation, UnsupportedError
from trilemma.gateway.translation.capabilities import Capabilities
from trilemma.gateway.translation.rules import Sampling
from trilemma.wire.ask import Fields

LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
MAX_GATEWAY_STOPS = 32
MAX_STOP_LENGTH = 256
_PENALTIES = ("presence_penalty", "frequency_penalty")
_SAMPLING = ("temperature", "top_p", "top_k")
_OPENAI_STREAM_OPTIONS = frozenset(("include_usage", "include_obfuscation"))
_TEMPLATE_TOKEN = re.compile(r"<\|[\w.-]+\|>|</s>|<end_of_turn>|<eos>")
_TYPES: dict[str, Any] = {
    "temperature": Annotated[float, msgspec.Meta(ge=0)],
    "top_p": Annotated[float, msgspec.Meta(ge=0, le=1)],
    "top_k": float,
    "presence_penalty": Annotated[float, msgspec.Meta(ge=-2, le=2)],
    "frequency_penalty": Annotated[float, msgspec.Meta(ge=-2, le=2)],
    "seed": int,
    "stop": str | Annotated[list[str], msgspec.Meta(max_length=1000)],
    "parallel_tool_calls": bool,
    **dict.fromkeys(LIMIT_FIELDS, float),
}


def check_types(fields: Fields) -> None:
    """Refuses a setting whose value no API takes."""
    for name, kind in _TYPES.items():
        if name in fields:
            try:
                msgspec.convert(fields[name], kind)
            except msgspec.ValidationError as error:
                raise UnsupportedError(name, f"is not valid: {error}") from None


def keep_accepted(fields: Fields, capabilities: Capabilities, adaptation: Adaptation) -> Fields:
    """Returns the fields that the API has. Any other is dropped, unless the request cannot do without it."""
    api = capabilities.api
    accepted = {}
    for name, value in fields.items():
        if name in ("n", "best_of") and value == 1:  # some models refuse even that
            continue
        if name in api.fields or name in api.native_fields:
            accepted[name] = value
        elif name == "n":
            raise UnsupportedError(name, "above 1 is not supported by this model's backend")
        elif name in table.ESSENTIAL_FIELDS and (value or (name == "web_search_options" and value == {})):
            raise UnsupportedError(name, "is not supported by this model's backend")
        elif name == "modalities" and value not in (["text"], []):
            raise UnsupportedError(name, "other than text are not supported by this model's backend")
        else:
            adaptation.note(name)
    return accepted


def take_output_limit(fields: Fields, capabilities: Capabilities, adaptation: Adaptation) -> int | None:
    """Takes out the limit on output, under any of its names, and returns it within the model's range."""
    limits = {name: int(fields.pop(name)) for name in LIMIT_FIELDS if name in fields}
    if not limits:
        return None
    name = min(limits, key=limits.__getitem__)
    if limits[name] < 1 and capabilities.api.name != "anthropic":
        raise UnsupportedError(name, "must be 1 or more for this model's backend")
    most = capabilities.family.max_output_tokens
    if most is not None and limits[name] > most:
        adaptation.note(name)
        return most
    return limits[name]


def adapt_sampling(fields: Fields, capabilities: Capabilities, adaptation: Adaptation, *, reasons: bool) -> None:
    """Drops the sampling settings that the model refuses, and brings the others into its range."""
    api, family = capabilities
    is_fixed = family.sampling is Sampling.NEVER or (family.sampling is Sampling.WITHOUT_REASONING and reasons)
    if is_fixed:
        drop(fields, (*_SAMPLING, *_PENALTIES), adaptation)
        for name in ("logprobs", "top_logprobs", "logit_bias"):
            if fields.pop(name, None):
                raise UnsupportedError(name, "is not supported by this model while it reasons")
    if not family.penalties:
        drop(fields, _PENALTIES, adaptation)
    if "top_k" in fields:
        fields["top_k"] = int(fields["top_k"])
        if fields["top_k"] < 1 or (api.name == "bedrock" and not family.top_k_path):  # vLLM's -1 means no limit
            drop(fields, ["top_k"], adaptation)
    if not family.temperature_with_top_p and "temperature" in fields and "top_p" in fields:
        only_top_p_matters = fields["temperature"] == 1 and fields["top_p"] != 1
        drop(fields, ["temperature" if only_top_p_matters else "top_p"], adaptation)
    max_temperature = min(api.max_temperature, family.max_temperature)
    if fields.get("temperature", 0) > max_temperature:
        fields["temperature"] = max_temperature
        adaptation.note("temperature")
    if api.name == "gemini" and not -(2**31) <= fields.get("seed", 0) < 2**31:
        fields["seed"] %= 2**31
        adaptation.note("seed")


def adapt_stops(fields: Fields, capabilities: Capabilities, adaptation: Adaptation) -> None:
    """Sends the stop sequences that the model takes, and leaves the others for the gateway to apply."""
    if "stop" not in fields:
        return
    api, family = capabilities
    given = [fields["stop"]] if isinstance(fields["stop"], str) else fields["stop"]
    room = api.max_stop_sequences if family.stop_sequences and "stop" not in adaptation.refused else 0
    sent: list[str] = []
    for stop in filter(None, dict.fromkeys(given)):
        if len(sent) < room and (api.blank_stop_sequences or stop.strip()):
            sent.append(stop)
        elif not _TEMPLATE_TOKEN.fullmatch(stop):  # which another model never writes
            adaptation.stops.append(stop)
    if len(adaptation.stops) > MAX_GATEWAY_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in adaptation.stops):
        limits = f"{MAX_GATEWAY_STOPS} sequences of {MAX_STOP_LENGTH} characters"
        raise UnsupportedError("stop", f"may hold {limits} beyond those that this model takes")
    if sent != given:
        adaptation.note("stop")
        fields["stop"] = sent
    if not sent:
        del fields["stop"]


def drop(fields: Fields, names: Iterable[str], adaptation: Adaptation) -> None:
    for name in names:
        if name in fields:
            del fields[name]
            adaptation.note(name)


def openai_stream_options(options: Fields, adaptation: Adaptation) -> Fields:
    """Returns the options that OpenAI has. vLLM has more."""
    for name in options.keys() - _OPENAI_STREAM_OPTIONS:
        adaptation.note(f"stream_options.{name}")
    return {name: value for name, value in options.items() if name in _OPENAI_STREAM_OPTIONS}
