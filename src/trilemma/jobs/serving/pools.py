"""[pools.NAME] of a gateway's settings."""

import os
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from trilemma import units
from trilemma.errors import InputError, needs_extra
from trilemma.gateway.front.bodies import LONGEST_MODEL
from trilemma.gateway.setup import ANY_MODEL, SERVED_APIS, Access, Backend, Pool
from trilemma.gateway.translation.capabilities import NO_FAMILY, is_family
from trilemma.jobs import cloud
from trilemma.jobs.address import Address
from trilemma.jobs.extras import DEEPEST
from trilemma.jobs.option import parse_span
from trilemma.jobs.serving.access import access_of
from trilemma.jobs.serving.capacity import capacity_of
from trilemma.jobs.serving.pool_prices import is_priced, price_fields
from trilemma.jobs.serving.sections import Section, given
from trilemma.jobs.serving.terms import terms_of
from trilemma.jobs.values import count_within, one_of, parse_name, within
from trilemma.net.tls import client_context
from trilemma.net.url import Url, proxy_for
from trilemma.policy.balancing import MOST_REPLICAS, Balancer
from trilemma.tables.documents import depth_of

DIALECTS = ("openai", "anthropic", "gemini", "vertex", "bedrock")
_TRANSLATED = DIALECTS[1:]
_some = within(units.parse_share, 0.01, 1, "a share from 1% to 100%")


def parse_model(text: str) -> str:
    if len(parse_name(text)) > LONGEST_MODEL:
        raise InputError(f"expected a name of up to {LONGEST_MODEL} characters")
    return text


def pool_of(name: str, section: Section, first_variable: str | None) -> tuple[Pool, Callable[[], Access]]:
    urls, addresses = _addresses(section)
    first, models = addresses[0], _models(section, addresses[0])
    dialect: Any = first.api if first.api in _TRANSLATED else "openai"
    kind: Literal["replicas", "api"] = "api" if first.provider or first.azure else "replicas"
    kind = "api" if (section.get("kind", one_of("replicas", "api")) or kind) == "api" else "replicas"
    health = section.get("health", _parse_health) or ("none" if kind == "api" else None)
    apis = _apis(section, first)
    backends = [_backend(name, *pair, apis, health) for pair in zip(urls, addresses, strict=True)]
    if len({backend.name for backend in backends}) < len(backends):
        raise section.error("urls", "one of them comes twice")
    proxies = [backend.proxy for backend in backends if backend.proxy]
    pool = Pool(
        name=name,
        backends=backends,
        kind=kind,
        dialect=dialect,
        models=models,
        rank=section.whole("rank", count_within(1, 100)) or (1 if kind == "replicas" else 2),
        terms=terms_of(section, "spend_cap", counts_in_flight=False),
        body=_body(section),
        drop=section.many("drop", parse_name),
        provider="azure" if first.azure else first.provider,
        families=_families(section, models),
        length_field="max_completion_tokens" if first.provider == "openai" or first.azure else "max_tokens",
        salt_field=_salt_field(section, first, kind),
        ca=_ca(section),
        **capacity_of(section),
        **price_fields(section, first.base, models),
        **given(
            standby=section.switch("standby"),
            region=section.get("region", parse_name),
            balancer=section.get("balancer", lambda text: Balancer(one_of(*Balancer)(text))),
            first_output_s=section.get("first_output_timeout", parse_span),
            stall_s=section.get("stall_timeout", parse_span),
            health_s=section.get("health_every", within(units.parse_seconds, 0.05, 3600, "a time from 50ms to 1h")),
            scale_target=section.get("scale_target", _some),
            min_replicas=section.whole("min_replicas", count_within(0, MOST_REPLICAS)),
            max_replicas=section.whole("max_replicas", count_within(1, MOST_REPLICAS)),
        ),
    )
    if pool.min_replicas > pool.max_replicas:
        raise section.error("min_replicas", "it is above max_replicas")
    if pool.terms.budgets and (model := next((own for own in models if not is_priced(pool, own)), None)):
        raise section.error("spend_cap", f"the price of {model} is unknown; give price_input and price_output")
    access = access_of(section, first, [*urls, *proxies], first_variable)
    section.done()
    return pool, access


def _addresses(section: Section) -> tuple[list[Url], list[Address]]:
    key, urls = "urls" if "urls" in section else "url", section.many("url", Url.parse) + section.many("urls", Url.parse)
    api = section.get("api", one_of(*DIALECTS, "chat"))
    if not 0 < len(urls) <= MOST_REPLICAS:
        raise section.error(key, f'expected 1 to {MOST_REPLICAS:,} back ends, as in url = "http://localhost:8000"')
    try:
        addresses = [Address.of(url, "chat" if api == "openai" else api) for url in urls]
        addresses = [own.in_project(cloud.google_project()) if own.api == "vertex" else own for own in addresses]
        if addresses[0].api == "bedrock":
            with needs_extra("bedrock", "Bedrock"):
                import botocore  # noqa: F401
    except InputError as error:
        raise section.error(key, str(error)) from None
    if addresses[0].api not in (*SERVED_APIS, *DIALECTS):
        raise section.error(key, "the gateway does not speak that API; end the URL at the host, for its OpenAI API")
    if len({(own.api, own.provider, own.azure, own.base.secure, own.base.login) for own in addresses}) > 1:
        raise section.error(key, "they share their keys, so they must be of one API, scheme and login; make two pools")
    return urls, addresses


def _apis(section: Section, address: Address) -> list[str]:
    possible = (
        ["chat", *["anthropic"] * (address.api == "anthropic")] if address.api in _TRANSLATED else list(SERVED_APIS)
    )
    if address.api not in _TRANSLATED and (address.azure or address.provider):
        possible.remove("anthropic")
    return section.many("apis", one_of(*possible)) or possible


def _backend(pool: str, url: Url, address: Address, apis: list[str], health: str | None) -> Backend:
    """A deployment in an Azure URL stands for whatever model is asked for."""
    owners = {api: address if address.api in _TRANSLATED else address.for_api(api, url) for api in apis}
    model = (address.model if address.azure else None) or "{model}"
    listing = address.listing() if address.api != "gemini" else None
    checked = (
        None
        if health == "none"
        else msgspec.structs.replace(address.base, path=health)
        if health
        else address.listing()
    )
    return Backend(
        name=f"{pool}@{url.authority}{url.path.rstrip('/').removesuffix('/v1') if address.provider is None else ''}",
        url=address.base,
        routes={api: (own.route(model, stream=False), own.route(model, stream=True)) for api, own in owners.items()},
        proxy=proxy_for(url, os.environ),
        listing=listing,
        health=checked,
    )


def _parse_health(text: str) -> str:
    if text != "none" and not (text.startswith("/") and text.isascii() and text.isprintable() and " " not in text):
        raise InputError('expected a path such as "/health", or "none"')
    return text


def _models(section: Section, address: Address) -> dict[str, str]:
    if not isinstance(section.raw("models"), dict):
        names = section.many("models", parse_model) or [(not address.azure and address.model) or ANY_MODEL]
        return {name: name for name in names}
    if dotted := next((name for name, own in section.pairs("models").items() if isinstance(own, dict)), None):
        raise section.error("models", f'put a name that has a dot in quotes, as in "{dotted[:60]}.1" = "..."')
    models = {
        section.parsed("models", name, parse_model): section.parsed("models", theirs, parse_model)
        for name, theirs in section.pairs("models").items()
    }
    if not models or models.get(ANY_MODEL, ANY_MODEL) != ANY_MODEL:
        raise section.error("models", 'expected names, as in { chat = "llama-8b" }; "*" can lead only to "*"')
    return models


def _families(section: Section, models: dict[str, str]) -> dict[str, str]:
    """Reads `family`: one for all of the pool's models, or a table by the backend's own names for them."""
    if not isinstance(section.raw("family"), dict):
        family = section.get("family", _parse_family)
        return {ANY_MODEL: family} if family else {}
    families = {name: section.parsed("family", text, _parse_family) for name, text in section.pairs("family").items()}
    unknown = families.keys() - {ANY_MODEL, *models.values()}
    if unknown and ANY_MODEL not in models:
        raise section.error("family", f"{min(unknown)[:60]!r} is not the backend's name for one of the pool's models")
    return families


def _parse_family(text: str) -> str:
    if text != NO_FAMILY and not is_family(text):
        examples = '"gpt-5.4" or "claude-haiku-4-5"'
        raise InputError(f'expected the name of a known model, such as {examples}, or "none", not {text[:60]!r}')
    return text


def _body(section: Section) -> dict[str, Any]:
    body = section.pairs("body")
    if depth_of(body) > DEEPEST or {"model", "stream", "messages"} & set(body):
        raise section.error("body", f"it may be nested {DEEPEST} deep, and cannot set model, stream or messages")
    return dict(msgspec.json.decode(msgspec.json.encode(body)))


def _salt_field(section: Section, address: Address, kind: str) -> str | None:
    fields = one_of("cache_salt", "prompt_cache_key", "prompt_cache_isolation_key", "none")
    field = section.get("salt_field", fields) or _usual_salt_field(address, kind)
    return None if field == "none" or field in section.many("drop", parse_name) else field


def _usual_salt_field(address: Address, kind: str) -> str:
    """Returns the field for tenants' cache salts. A server that may be vLLM or SGLang is offered theirs."""
    if address.provider == "openai" or address.azure:
        return "prompt_cache_key"
    if address.provider or address.api in ("gemini", "vertex", "bedrock"):
        return "none"
    if address.api == "anthropic" and kind == "api":
        return "none"
    return "cache_salt"


def _ca(section: Section) -> str | None:
    if ca := section.file("ca"):
        try:
            client_context(ca)
        except InputError as error:
            raise section.error("ca", str(error).removeprefix("--ca: ")) from None
    return ca
