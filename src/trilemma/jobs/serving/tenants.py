"""[tenants.NAME] of a gateway's settings, and the targets that they are held to."""

from collections.abc import Mapping, Sequence
from typing import Any

from trilemma import units
from trilemma.errors import InputError, suggestion
from trilemma.gateway.front.askers import ANY_GROUP
from trilemma.gateway.setup import ANY_MODEL, ANY_POOL, NOBODY, Model, Pool, Tenant
from trilemma.jobs.option import parse_delay
from trilemma.jobs.serving.pool_prices import is_priced
from trilemma.jobs.serving.pools import parse_model
from trilemma.jobs.serving.sections import Section, given
from trilemma.jobs.serving.terms import terms_of
from trilemma.jobs.values import count_within, parse_name, within
from trilemma.judge.targets import TENANT, Target
from trilemma.pipeline.settings import Settings as Assistant

_weight = within(units.parse_factor, 0.001, 1000, "a weight from 0.001 to 1000")


def anyone(targets: Sequence[Target], max_wait_s: float | None) -> Tenant:
    return Tenant(name=NOBODY, max_wait_s=max_wait_s, **_limits(targets, None))


def own_targets(name: str, section: Section) -> list[Target]:
    return [target._replace(segment=TENANT + name) for target in section.many("targets", Target.parse)]


def tenant_of(name: str, section: Section, targets: Sequence[Target], max_wait_s: float | None) -> Tenant:
    """Its own TTFT target says how long it may wait, before the max_wait of all does."""
    own_limits, own_wait_s = _limits(targets, TENANT + name), section.get("max_wait", parse_delay)
    models = section.many("models", parse_model)
    if "models" in section and not models:
        raise section.error("models", "it is empty; leave it out to allow every model")
    groups = section.many("groups", parse_name)
    tenant = Tenant(
        name=name,
        regions=section.many("regions", parse_name),
        groups=groups,
        default_groups=_default_groups(section, groups),
        stored_ids=_stored_ids(section),
        shared_cache=section.get("shared_cache", parse_name),
        terms=terms_of(section, "budget", counts_in_flight=True),
        max_wait_s=max_wait_s if own_wait_s is None and "ttft_s" not in own_limits else own_wait_s,
        **_limits(targets, None) | own_limits,
        **given(
            models=tuple(models) or None,
            priority=section.whole("priority", count_within(0, 100)),
            weight=section.get("weight", _weight),
            stored_responses=section.switch("stored_responses"),
            exempt=section.switch("exempt"),
            max_output=section.whole("max_output", count_within(1, 10**7)),
        ),
    )
    section.done()
    return tenant


def check_tenant(
    tenant: Tenant,
    section: Section,
    pools: Sequence[Pool],
    models: dict[str, Model],
    assistants: Mapping[str, Assistant],
) -> None:
    names, regions = [name for pool in pools for name in pool.models], {pool.region for pool in pools if pool.region}
    names += [name for name in assistants if name != ANY_MODEL]
    for name in tenant.models:
        if not name.endswith("*") and name not in names and ANY_MODEL not in names:
            raise section.error("models", f"no pool serves {name!r}; {suggestion(name, dict.fromkeys(names))}")
    if stray := next((own for own in tenant.regions if own not in regions), None):
        raise section.error("regions", f"no pool has the region {stray!r}")
    pool_names = [pool.name for pool in pools]
    for name in tenant.stored_ids:
        if name != ANY_POOL and name not in pool_names:
            raise section.error("stored_ids", f"there is no pool {name[:80]!r}; {suggestion(name, pool_names)}")
    if not tenant.terms.budgets:
        return
    inner = {
        model for name, own in assistants.items() if name == ANY_MODEL or tenant.may_use(name) for model in own.models
    }
    smaller = {
        own.smaller for name, own in models.items() if (tenant.may_use(name) or name in inner) and not tenant.exempt
    }
    smaller |= inner
    unlisted = any(own.endswith("*") or own not in names for own in (*tenant.models, *inner))
    for pool in (own for own in pools if not tenant.regions or own.region in tenant.regions):
        reached = (
            own for own in pool.models if (unlisted if own == ANY_MODEL else tenant.may_use(own) or own in smaller)
        )
        if model := next((own for own in reached if not is_priced(pool, own)), None):
            fix = f"give pools.{pool.name} a price_input and a price_output, which may be 0"
            raise section.error(
                "budget", f"the price of {'its models' if model == ANY_MODEL else model} is unknown; {fix}"
            )


def _default_groups(section: Section, groups: list[str]) -> list[str]:
    default_groups = section.many("default_groups", parse_name)
    if ANY_GROUP in default_groups:
        raise section.error("default_groups", f'name each group; "{ANY_GROUP}" is only for groups')
    for group in default_groups:
        if group not in groups and ANY_GROUP not in groups:
            raise section.error("default_groups", f"{group!r} is not among this tenant's groups")
    return default_groups


def _stored_ids(section: Section) -> dict[str, list[str]]:
    """Reads a list of ids for every pool, or a table with a list for each pool."""
    if isinstance(section.raw("stored_ids"), dict):
        by_pool = section.section("stored_ids")
        return {pool: by_pool.many(pool, _parse_stored_id) for pool in section.pairs("stored_ids")}
    ids = section.many("stored_ids", _parse_stored_id)
    return {ANY_POOL: ids} if ids else {}


def _parse_stored_id(text: str) -> str:
    if not text or not text.isprintable() or "*" in text[:-1]:
        raise InputError(f'expected an id such as "vs_123", which may end in *, not {text[:60]!r}')
    return text


def _limits(targets: Sequence[Target], owner: str | None) -> dict[str, Any]:
    own = [target for target in targets if target.segment == owner and target.scope is None]
    limits = {f"{metric}_s": [t.limit / 1000 for t in own if t.metric == metric] for metric in ("ttft", "e2e")}
    return {name: min(found) for name, found in limits.items() if found}
