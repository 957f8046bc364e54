"""Looks up what a pool's backends accept for a model."""

import functools
import re
from typing import NamedTuple
from urllib.parse import unquote

from trilemma.gateway.setup import ANY_MODEL, Pool
from trilemma.gateway.translation import table
from trilemma.gateway.translation.rules import ApiRules, Family, Reasoning

NO_FAMILY = "none"  # as a pool's `family`, it says that its models' names mean nothing
_DEPLOYMENT = re.compile(r"/deployments/([^/]+)")


class Capabilities(NamedTuple):
    """What one model accepts through one API."""

    api: ApiRules
    family: Family

    @property
    def is_known(self) -> bool:
        return self.family is not self.api.unknown_family


class OutputTraits(NamedTuple):
    """A model's own limit on output, if known, and whether it may bill output that it does not stream."""

    max_output_tokens: int | None
    hides_reasoning: bool


_SELF_HOSTED = Capabilities(table.SELF_HOSTED, table.SELF_HOSTED.unknown_family)
_HOSTED = Capabilities(table.HOSTED, table.HOSTED.unknown_family)


def capabilities_of(pool: Pool, model: str) -> Capabilities:
    """Returns the table's rows for `model`, which is the backend's own name for it."""
    stated = pool.families.get(model) or pool.families.get(ANY_MODEL)
    names = [stated] if stated else _names_of(pool, model)
    if pool.dialect != "openai":
        return look_up(table.TRANSLATED_APIS[pool.dialect], names)
    if stated == NO_FAMILY:
        return _SELF_HOSTED
    if pool.provider in ("openai", "azure"):
        return look_up(table.AZURE if pool.provider == "azure" else table.OPENAI, names)
    # An engine may be given any name, such as gpt-4o, for the sake of its clients. So a name alone is weak evidence.
    openai = look_up(table.OPENAI, names)
    is_listed_reasoner = openai.family.reasoning is not Reasoning.NONE and model in pool.models.values()
    if openai.is_known and (stated or pool.kind == "api" or is_listed_reasoner):
        return openai
    return _HOSTED if pool.backends[0].url.host.endswith(table.HOSTED_DOMAINS) else _SELF_HOSTED


def output_traits(pool: Pool, model: str) -> OutputTraits:
    """Returns what a budget needs to know of `model`, which is the backend's own name for it."""
    capabilities = capabilities_of(pool, model)
    if not capabilities.is_known:
        return OutputTraits(None, hides_reasoning=pool.kind == "api")
    family = capabilities.family
    return OutputTraits(family.max_output_tokens, hides_reasoning=family.reasoning is not Reasoning.NONE)


def is_family(name: str) -> bool:
    """Tells whether the table has a row for a model of this name."""
    return any(_family_named(api, name) for api in (table.OPENAI, *table.TRANSLATED_APIS.values()))


def _names_of(pool: Pool, model: str) -> list[str]:
    """Lists the names that may tell the model's family, the most reliable first."""
    names = []
    if pool.list_prices and pool.list_prices.model:
        names.append(pool.list_prices.model)
    routes = pool.backends[0].routes.get("chat")
    if routes and (deployment := _DEPLOYMENT.search(routes[0].path)):
        names.append(unquote(deployment[1]))
    return [*names, model]


def look_up(api: ApiRules, names: list[str]) -> Capabilities:
    """Returns the rows for the first of these names of a model that the table knows."""
    for name in names:
        if family := _family_named(api, name):
            return Capabilities(api, family)
    return Capabilities(api, api.unknown_family)


@functools.lru_cache(maxsize=1024)
def _family_named(api: ApiRules, name: str) -> Family | None:
    return next((family for family in api.families if re.search(family.pattern, name.lower())), None)
