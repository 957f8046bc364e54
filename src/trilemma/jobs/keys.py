"""Where a server's key comes from, and which header carries it."""

import os
import re
from typing import NamedTuple

from trilemma.errors import InputError
from trilemma.jobs.address import Address
from trilemma.jobs.settings import Settings

_USUAL = {
    "openai": ("OPENAI_API_KEY",),
    "azure": ("AZURE_OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY",),
    "gemini": ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    "bedrock": ("AWS_BEARER_TOKEN_BEDROCK",),
}
_HEADERS = {"azure": "api-key", "anthropic": "x-api-key", "gemini": "x-goog-api-key"}
_OPENAI_APIS = ("chat", "completions", "responses", "embeddings", "websocket")


class Key(NamedTuple):
    variable: str | None = None
    value: str = ""
    carriers: tuple[str, ...] = ()
    looked_in: str | None = None

    @property
    def headers(self) -> dict[str, str]:
        return {name: "Bearer " * (name == "authorization") + self.value for name in self.carriers}

    @property
    def advice(self) -> str:
        if self.variable:
            return f"The key came from {self.variable}; check it, or name another variable with --api-key-env."
        if self.looked_in is None:
            return "No key was found, and another server's is never sent; give this variant an api-key-env."
        return f"No key was found; put one in {self.looked_in}, or name its variable with --api-key-env."


def find_key(settings: Settings, address: Address) -> Key:
    return key_for(address, settings["api_key_env"], settings.place("api_key_env"), settings.default_key_variable)


def key_for(address: Address, named: str | None, place: str, first: str | None, *, to_loopback: bool = True) -> Key:
    """A provider's variable is set on many machines, so it goes only to that provider or to this machine."""
    url = address.base
    if named is not None and not os.environ.get(named, "").strip():
        shown = named if re.fullmatch(r"[A-Z_][A-Z0-9_]{0,40}", named) else "that name"
        raise InputError(
            f"{place}: no environment variable called {shown} is set; give the variable's name, not the key"
        )
    owner = (
        _style_of(address)
        if url.is_loopback and to_loopback
        else address.provider
        if url.secure and url.port == 443
        else None
    )
    for variable in [named] if named else filter(None, [first, *_USUAL.get(owner or "", ())]):
        if value := os.environ.get(variable, "").strip():
            if not (value.isascii() and value.isprintable()):
                raise InputError(f"the key in {variable} holds a line break or another odd character; set it again")
            return Key(variable, value, carriers_of(address))
    return Key(looked_in=first)


def carriers_of(address: Address) -> tuple[str, ...]:
    """Servers that copy Anthropic's API differ on which header they read."""
    also = ("authorization",) * (address.api == "anthropic" and address.provider is None)
    return _HEADERS.get(_style_of(address), "authorization"), *also


def _style_of(address: Address) -> str:
    return "azure" if address.azure else "openai" if address.api in _OPENAI_APIS else address.api
