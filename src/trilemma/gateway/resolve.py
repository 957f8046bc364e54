"""Turns a gateway's settings into its setup: it works out what follows from them, and checks tables against each other.

Every error names the key or the flag to change, so each function takes the settings as they were written. The structs
that it returns do not remember their sources, so a reload can compare them.
"""

import math
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from trilemma import units
from trilemma.analysis.overrides import is_hosted
from trilemma.analysis.targets import LATENCIES, TENANT_PREFIX, Target, check_segments, limits_latency, tightest_limits
from trilemma.assistant.settings import (
    ANY_MODEL,
    AssistantSettings,
    CacheSettings,
    ValkeyConnection,
    resolve_assistant,
)
from trilemma.config.schema import inherited_values
from trilemma.config.values import parse_choice
from trilemma.errors import InputError, needs_extra, suggestion
from trilemma.gateway.settings import (
    ANY_POOL,
    DEFAULT_BUDGETS_FILE,
    DEFAULT_KEYS_FILE,
    DIALECTS,
    OFF,
    GatewayLadderSettings,
    GatewaySettings,
    ListenerSettings,
    ModelSettings,
    PoolKind,
    PoolSettings,
    RecordingSettings,
    TenantSettings,
)
from trilemma.gateway.setup import (
    ANONYMOUS_TENANT,
    DEFAULT_METRICS_PATH,
    SERVED_APIS,
    Backend,
    BackendDialect,
    GatewaySetup,
    ListPriceLookup,
    Pool,
    Tenant,
)
from trilemma.loadgen.credentials import find_google_project
from trilemma.net.connection import build_tls_context
from trilemma.net.url import ApiAddress, Url, find_proxy
from trilemma.policy.backends import MAX_REPLICAS
from trilemma.policy.limits import Limits
from trilemma.policy.overload import DegradationStep
from trilemma.pricing.price_lists import ExtraPrices, Prices, StatedTier, list_prices
from trilemma.records.storage import SweepEnding, sweep_folder

_TRANSLATED_DIALECTS = DIALECTS[1:]


def resolve_setup(settings: GatewaySettings, file: Path | None, assistant_tables: Mapping[str, Any]) -> GatewaySetup:
    """Returns the setup for these settings. `assistant_tables` are the file's [assistants] as they were written."""
    targets = list(settings.targets)
    for name, tenant_settings in settings.tenants.items():
        targets += [Target.parse(text)._replace(segment=TENANT_PREFIX + name) for text in tenant_settings.targets]
    has_latency_target = any(target.metric in (*LATENCIES, "goodput") for target in targets)
    pools = [_resolve_pool(name, pool, has_latency_target=has_latency_target) for name, pool in settings.pools.items()]
    _check_models(settings, pools)
    assistants = _resolve_assistants(settings, pools, assistant_tables)

    server = settings.server.without_sources()
    records = settings.records.without_sources()
    keys = None
    if file:  # the default paths count from the file's folder too
        server = replace(server, budgets=server.budgets or str(file.parent / DEFAULT_BUDGETS_FILE))
        keys = settings.keys or str(file.parent / DEFAULT_KEYS_FILE)
        if not settings.is_set(RecordingSettings.folder):
            records = replace(records, folder=str(file.parent / records.folder))
    is_traced = settings.tracing.url or settings.tracing.record
    setup = GatewaySetup(
        **inherited_values(replace(settings, server=server, keys=keys, assistants=assistants), GatewaySetup),
        pools=pools,
        tenants=_resolve_tenants(settings, targets, assistants),
        targets=[target.full_text for target in targets],
        ladder=settings.ladder.build_config(settings.ladder.steps),
        records=records if records.enabled else None,
        tracing=settings.tracing.without_sources() if is_traced else None,
        valkey=settings.valkey.without_sources() if settings.valkey and settings.valkey.url else None,
    )
    for name, tenant_settings in settings.tenants.items():
        _check_tenant(tenant_settings, setup.tenants[name], setup)
    _check_ladder(settings.ladder, setup)
    _check_listener(settings, setup)
    try:
        check_segments(targets, setup.model_names, settings.tenants)
    except InputError as error:
        cause = str(error).replace("segment", "model").replace("this run", "this gateway")
        raise settings.error(GatewaySettings.targets, cause) from None
    return setup


# Pools


def resolve_addresses(settings: PoolSettings) -> list[ApiAddress]:
    """Returns the address of each of a pool's URLs."""
    urls = [*settings.url, *settings.urls]
    setting = PoolSettings.urls if settings.is_set(PoolSettings.urls) else PoolSettings.url
    if not 0 < len(urls) <= MAX_REPLICAS:
        raise settings.error(setting, f'expected 1 to {MAX_REPLICAS:,} backends, as in url = "http://localhost:8000"')
    try:
        addresses = [_resolve_address(url, settings.api) for url in urls]
        if addresses[0].api == "bedrock":
            with needs_extra("bedrock", "Bedrock"):
                import botocore  # noqa: F401
    except InputError as error:
        raise settings.error(setting, str(error)) from None
    if addresses[0].api not in (*SERVED_APIS, *DIALECTS):
        cause = "the gateway does not speak that API; end the URL at the host, for its OpenAI API"
        raise settings.error(setting, cause)
    kinds = {
        (address.api, address.provider, address.azure, address.base.secure, address.base.login) for address in addresses
    }
    if len(kinds) > 1:
        cause = "they share their keys, so they must be of one API, scheme and login; make two pools"
        raise settings.error(setting, cause)
    return addresses


def _resolve_address(url: Url, api: str | None) -> ApiAddress:
    address = ApiAddress.from_url(url, "chat" if api == "openai" else api)
    return address.in_project(find_google_project()) if address.api == "vertex" else address


def _resolve_pool(name: str, settings: PoolSettings, *, has_latency_target: bool) -> Pool:
    addresses = resolve_addresses(settings)
    address = addresses[0]
    kind = settings.kind or ("api" if address.provider or address.azure else "replicas")
    backends = [
        _build_backend(name, settings, kind, url, url_address)
        for url, url_address in zip([*settings.url, *settings.urls], addresses, strict=True)
    ]
    if len({backend.name for backend in backends}) < len(backends):
        raise settings.error(PoolSettings.urls, "one of them comes twice")
    models = _resolve_models(settings, address)
    _check_ca(settings)

    # A hosted API does not adapt by default: its latency does not come from our load, and it says when to slow down.
    slots_are_stated = settings.slots is not None or settings.sweep is not None
    is_adaptive = settings.slots == "adaptive" or (has_latency_target and kind == "replicas" and not slots_are_stated)
    slots = _resolve_slots(settings)
    if settings.reserved and not (slots or is_adaptive):
        raise settings.error(PoolSettings.reserved, "it needs slots or sweep too, or a target on latency")

    pricing = _resolve_pricing(settings, address.base, models)
    resolved = replace(settings, models=models, salt_field=_resolve_salt_field(settings, address, kind))
    pool = Pool(
        **inherited_values(resolved, Pool),
        name=name,
        backends=backends,
        kind=kind,
        dialect=_find_dialect(address),
        provider="azure" if address.azure else address.provider,
        rank=settings.rank or (1 if kind == "replicas" else 2),
        slots=slots,
        is_adaptive=is_adaptive,
        limits=Limits(requests=settings.quota_requests, tokens=settings.quota_tokens, budgets=dict(settings.spend_cap)),
        prices=pricing.prices,
        list_prices=pricing.list_prices,
        length_field="max_completion_tokens" if _is_openai_or_azure(address) else "max_tokens",
    )
    if settings.spend_cap:
        for model in models:
            if not _is_priced(pool, model):
                cause = f"the price of {model} is unknown; give price_input and price_output"
                raise settings.error(PoolSettings.spend_cap, cause)
    return pool


def _find_dialect(address: ApiAddress) -> BackendDialect:
    return cast(BackendDialect, address.api) if address.api in _TRANSLATED_DIALECTS else "openai"


def _is_openai_or_azure(address: ApiAddress) -> bool:
    return address.provider == "openai" or address.azure


def _build_backend(pool_name: str, settings: PoolSettings, kind: PoolKind, url: Url, address: ApiAddress) -> Backend:
    # A deployment in an Azure URL stands for whatever model is asked for.
    model = address.model if address.azure and address.model else "{model}"
    routes = {}
    for api in _resolve_apis(settings, address):
        api_address = address if address.api in _TRANSLATED_DIALECTS else address.for_api(api, url)
        routes[api] = (api_address.route(model, stream=False), api_address.route(model, stream=True))

    def resolve_page(path: str | None, default: Url | None) -> Url | None:
        if path is None:
            return default if kind == "replicas" else None
        return None if path == OFF else replace(address.base, path=path)

    path_in_name = "" if address.provider else url.path.rstrip("/").removesuffix("/v1")
    return Backend(
        name=f"{pool_name}@{url.authority}{path_in_name}",
        url=address.base,
        routes=routes,
        proxy=find_proxy(url, os.environ),
        models_url=None if address.api == "gemini" else address.models_url(),
        health_url=resolve_page(settings.health, address.models_url()),
        metrics_url=resolve_page(settings.metrics, address.server_page(DEFAULT_METRICS_PATH)),
    )


def _resolve_apis(settings: PoolSettings, address: ApiAddress) -> list[str]:
    """Returns the APIs that a backend is sent: those that the pool lists, or else all that it could serve."""
    if address.api == "anthropic":
        possible = ["chat", "anthropic"]
    elif address.api in _TRANSLATED_DIALECTS:
        possible = ["chat"]
    elif address.azure or address.provider:
        possible = [api for api in SERVED_APIS if api != "anthropic"]
    else:
        possible = list(SERVED_APIS)
    try:
        return [parse_choice(api, possible) for api in settings.apis] or possible
    except InputError as error:
        raise settings.error(PoolSettings.apis, str(error)) from None


def _resolve_models(settings: PoolSettings, address: ApiAddress) -> dict[str, str]:
    """Returns the backends' name for each name that clients use. The default is the URL's model, or any."""
    default = address.model if address.model and not address.azure else ANY_MODEL
    models = settings.models or {default: default}
    unknown = settings.families.keys() - {ANY_MODEL, *models.values()}
    if unknown and ANY_MODEL not in models:
        cause = f"{min(unknown)[:60]!r} is not the backend's name for one of the pool's models"
        raise settings.error(PoolSettings.families, cause)
    return models


def _resolve_salt_field(settings: PoolSettings, address: ApiAddress, kind: PoolKind) -> str | None:
    """Returns the field for tenants' cache salts. A server that may be vLLM or SGLang is offered theirs."""
    is_hosted_anthropic = address.api == "anthropic" and kind == "api"
    if settings.salt_field:
        field = settings.salt_field
    elif _is_openai_or_azure(address):
        field = "prompt_cache_key"
    elif address.provider or address.api in ("gemini", "vertex", "bedrock") or is_hosted_anthropic:
        field = OFF
    else:
        field = "cache_salt"
    return None if field == OFF or field in settings.drop else field


def _check_ca(settings: PoolSettings) -> None:
    if settings.ca:
        try:
            build_tls_context(settings.ca)
        except InputError as error:
            raise settings.error(PoolSettings.ca, str(error).removeprefix("--ca: ")) from None


def _resolve_slots(settings: PoolSettings) -> int | None:
    """Returns each backend's fixed number of slots, if it has one."""
    if settings.sweep is None:
        return settings.slots if isinstance(settings.slots, int) else None
    try:
        return _read_slots_from_sweep(Path(settings.sweep))
    except InputError as error:
        raise settings.error(PoolSettings.sweep, str(error)) from None


def _read_slots_from_sweep(path: Path) -> int:
    """Returns the concurrency at which throughput stops growing, or less if the sweep's targets break first.

    By Little's law, the highest rate that meets the targets has a mean number of requests in flight. That number swings
    by about its square root.
    """
    from trilemma.analysis.overrides import RunOverrides
    from trilemma.sweeps.summary import recompute_sweep

    folder = sweep_folder(path)
    if folder is None:
        raise InputError(f"{path} is not a sweep; name a folder that `trilemma sweep` wrote")
    sweep = recompute_sweep(folder, RunOverrides())
    if sweep.ending not in (SweepEnding.COMPLETE, SweepEnding.MAX_SPEND):
        raise InputError(f"{path} is a sweep that did not finish; the same command with --out {path} goes on with it")
    limits = []
    if sweep.saturation and sweep.saturation.concurrency:
        limits.append(sweep.saturation.concurrency / sweep.replicas)
    max_rate = sweep.max_rate.value
    rates_and_latencies = []
    for stage in sweep.stages:
        mean_ms = stage.latency_ms["e2e"].mean if stage.latency_ms else None
        if mean_ms:
            rates_and_latencies.append((stage.sent_rps, mean_ms))
    if max_rate and rates_and_latencies:
        _, e2e_ms = min(rates_and_latencies, key=lambda pair: abs(pair[0] - max_rate))
        in_flight = max_rate / sweep.replicas * e2e_ms / 1000
        limits.append(in_flight + math.sqrt(in_flight))
    if not limits:
        raise InputError(f"{path} found neither saturation nor a rate; run the sweep for longer")
    return max(1, math.ceil(min(limits)))


# Prices


class _PoolPricing(NamedTuple):
    """A pool's stated prices, or how to look up its list prices. It has neither if its price is unknown."""

    prices: Prices | None = None
    list_prices: ListPriceLookup | None = None


def _resolve_pricing(settings: PoolSettings, url: Url, models: Mapping[str, str]) -> _PoolPricing:
    """Works out how a pool is paid for: by the token or by the replica hour, and never both."""
    extras = None
    if settings.price_tier_factor or settings.price_usage:
        extras = ExtraPrices(factors=dict(settings.price_tier_factor), units=dict(settings.price_usage))
    if settings.price_input is not None and settings.price_output is not None:
        tier = StatedTier(
            above=-1,
            input=settings.price_input,
            output=settings.price_output,
            cached=settings.price_cached,
            cache_write=settings.price_cache_write,
            reasoning=settings.price_reasoning,
        )
        return _PoolPricing(prices=Prices.stated([tier]).with_extras(extras).discounted(settings.price_discount))

    has_list_prices = settings.replica_hour is None and (settings.price_provider or is_hosted(url))
    if extras and not has_list_prices:
        setting = PoolSettings.price_tier_factor if settings.price_tier_factor else PoolSettings.price_usage
        cause = "it needs prices for tokens; give price_input and price_output, or price_provider"
        raise settings.error(setting, cause)
    if settings.replica_hour is not None:
        free_tokens = Prices(f"{units.format_usd(settings.replica_hour)} a replica hour", Prices.flat(0, 0).rates)
        return _PoolPricing(prices=free_tokens)
    if not has_list_prices:
        return _PoolPricing()
    if settings.price_provider:
        _check_provider_lists(settings, [settings.price_model] if settings.price_model else list(models.values()))
    lookup = ListPriceLookup(
        provider=settings.price_provider, model=settings.price_model, discount=settings.price_discount, extras=extras
    )
    return _PoolPricing(list_prices=lookup)


def _check_provider_lists(settings: PoolSettings, models: Sequence[str]) -> None:
    """Checks that the pool's `price_provider` has a list price for each of these models."""
    for model in models:
        if model == ANY_MODEL:
            continue
        try:
            list_prices(model, url="", provider=settings.price_provider, at_unix=time.time(), span_s=0)
        except InputError as error:
            cause = str(error).partition(": ")[2].replace("--price-", "price_")
            raise settings.error(PoolSettings.price_provider, cause) from None


def _is_priced(pool: Pool, model: str) -> bool:
    """Returns whether a model's price is known. For any model, list prices are looked up when it is asked for."""
    if pool.list_prices is None or model == ANY_MODEL:
        return bool(pool.prices or pool.list_prices)
    return pool.list_prices.look_up(pool.backends[0].url, pool.models[model], time.time(), 0) is not None


# Assistants and tenants


def _resolve_assistants(
    settings: GatewaySettings, pools: Sequence[Pool], tables: Mapping[str, Any]
) -> dict[str, AssistantSettings]:
    chat_pools = [pool for pool in pools if "chat" in pool.backends[0].routes]
    chat_models = list(dict.fromkeys(model for pool in chat_pools for model in pool.models))
    valkey = None
    if settings.valkey and settings.valkey.url:
        valkey = ValkeyConnection(
            url=settings.valkey.url,
            password=settings.valkey.password,
            ca=settings.valkey.ca,
            prefix=settings.valkey.prefix,
            timeout_s=settings.valkey.timeout_s,
        )
    assistants = {}
    for name, assistant in settings.assistants.items():
        table = _describe_for_digest(assistant, tables.get(name, {}))
        assistants[name] = resolve_assistant(
            name, assistant, table=table, pools=pools, chat_models=chat_models, valkey=valkey
        )
    return assistants


def _describe_for_digest(assistant: AssistantSettings, table: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what an assistant's cache key is made from: its table, with the keys that flags stand for."""
    described = dict(table)
    if assistant.cache and assistant.cache.is_argument(CacheSettings.semantic):
        described["cache"] = {**table.get("cache", {}), "semantic": True}
    if assistant.is_argument(AssistantSettings.serial):
        described["serial"] = True
    return described


def _resolve_tenants(
    settings: GatewaySettings, targets: Sequence[Target], assistants: Mapping[str, AssistantSettings]
) -> dict[str, Tenant]:
    """Returns the tenants with their limits. A tenant's and a model's targets replace the gateway's on their metric."""
    by_segment: dict[str | None, list[Target]] = {}
    for target in filter(limits_latency, targets):
        by_segment.setdefault(target.segment, []).append(target)
    gateway_targets = by_segment.get(None, [])
    segment_by_model = _find_model_segments(by_segment.keys(), assistants)

    tenants = {}
    for name, tenant in (settings.tenants or {ANONYMOUS_TENANT: TenantSettings()}).items():
        tenant_segment = TENANT_PREFIX + name
        tenant_targets = by_segment.get(tenant_segment, [])
        common_targets = [*gateway_targets, *tenant_targets]
        latency_limits = {
            model: tightest_limits([*common_targets, *by_segment[segment]], [tenant_segment, segment])
            for model, segment in segment_by_model.items()
        }
        latency_limits[ANY_MODEL] = tightest_limits(common_targets, [tenant_segment])
        max_wait_s = tenant.max_wait_s
        if max_wait_s is None and not _list_limits_s(tenant_targets, "ttft"):
            max_wait_s = settings.max_wait_s
        tenants[name] = Tenant(
            **inherited_values(replace(tenant, max_wait_s=max_wait_s), Tenant),
            name=name,
            limits=Limits(
                requests=tenant.quota_requests,
                tokens=tenant.quota_tokens,
                in_flight=tenant.max_in_flight,
                budgets=dict(tenant.budget),
            ),
            ttft_s=min(_list_limits_s(tenant_targets, "ttft") or _list_limits_s(gateway_targets, "ttft"), default=None),
            e2e_s=min(_list_limits_s(tenant_targets, "e2e") or _list_limits_s(gateway_targets, "e2e"), default=None),
            latency_limits=latency_limits,
        )
    return tenants


def _find_model_segments(
    segments: Collection[str | None], assistants: Mapping[str, AssistantSettings]
) -> dict[str, str]:
    """Maps each model to the segment whose targets it is held to: its own, or else an assistant's that it serves."""
    segment_by_model = {segment: segment for segment in segments if segment and not segment.startswith(TENANT_PREFIX)}
    for name, assistant in assistants.items():
        if name in segments:
            for model in assistant.answering_models:
                segment_by_model.setdefault(model, name)
    return segment_by_model


def _list_limits_s(targets: Sequence[Target], metric: str) -> list[float]:
    return [target.limit / 1000 for target in targets if target.metric == metric]


# Checks across tables


def _check_models(settings: GatewaySettings, pools: Sequence[Pool]) -> None:
    """Checks that no pool takes every model by accident, and that each [models.NAME] names models that are served."""
    served = list(dict.fromkeys(model for pool in pools for model in pool.models))
    some_are_listed = any(model != ANY_MODEL for model in served)
    for pool in pools:
        pool_settings = settings.pools[pool.name]
        if some_are_listed and ANY_MODEL in pool.models and not pool_settings.is_set(PoolSettings.models):
            fix = 'list them, or write ["*"] for every name that no pool lists'
            cause = f"another pool has models, so this one needs them too; {fix}"
            raise pool_settings.error(PoolSettings.models, cause)
    for name, model in settings.models.items():
        for label, named in ((model.table_label, name), (model.display_name(ModelSettings.smaller), model.smaller)):
            if named is not None and named not in served and ANY_MODEL not in served:
                raise InputError(f"{label}: no pool serves {named[:80]!r}; {suggestion(named, served)}")
        if model.smaller == name:
            raise model.error(ModelSettings.smaller, "it must be another model")


def _check_tenant(settings: TenantSettings, tenant: Tenant, setup: GatewaySetup) -> None:
    """Checks that the models, regions and pools that a tenant names exist, and that its budget can be counted."""
    served = [model for pool in setup.pools for model in pool.models]
    served += [name for name in setup.assistants if name != ANY_MODEL]
    for model in tenant.models:
        if not model.endswith("*") and model not in served and ANY_MODEL not in served:
            cause = f"no pool serves {model!r}; {suggestion(model, dict.fromkeys(served))}"
            raise settings.error(TenantSettings.models, cause)
    for region in tenant.regions:
        if not any(pool.region == region for pool in setup.pools):
            raise settings.error(TenantSettings.regions, f"no pool has the region {region!r}")
    pool_names = [pool.name for pool in setup.pools]
    for name in tenant.stored_ids:
        if name != ANY_POOL and name not in pool_names:
            cause = f"there is no pool {name[:80]!r}; {suggestion(name, pool_names)}"
            raise settings.error(TenantSettings.stored_ids, cause)
    if not tenant.budget:
        return
    for pool, model in _find_reachable_models(tenant, setup, served):
        if not _is_priced(pool, model):
            subject = "its models" if model == ANY_MODEL else model
            fix = f"give pools.{pool.name} a price_input and a price_output, which may be 0"
            raise settings.error(TenantSettings.budget, f"the price of {subject} is unknown; {fix}")


def _find_reachable_models(tenant: Tenant, setup: GatewaySetup, served: Sequence[str]) -> Iterator[tuple[Pool, str]]:
    """Yields each pool and model that a tenant can be charged for: directly, through an assistant or by the ladder."""
    through_assistants = set()
    for name, assistant in setup.assistants.items():
        if name == ANY_MODEL or tenant.may_use(name):
            through_assistants.update(assistant.models)
    indirect = set(through_assistants)
    if not tenant.exempt:
        for name, model_settings in setup.models.items():
            if model_settings.smaller and (tenant.may_use(name) or name in through_assistants):
                indirect.add(model_settings.smaller)
    may_use_unlisted = any(name.endswith("*") or name not in served for name in (*tenant.models, *through_assistants))
    for pool in setup.pools:
        if tenant.regions and pool.region not in tenant.regions:
            continue
        for model in pool.models:
            is_reachable = may_use_unlisted if model == ANY_MODEL else tenant.may_use(model) or model in indirect
            if is_reachable:
                yield pool, model


def _check_ladder(ladder: GatewayLadderSettings, setup: GatewaySetup) -> None:
    """Checks that each step has something to act on."""
    steps = dict(ladder.steps)
    assistants = setup.assistants.values()
    if DegradationStep.NO_RERANKING in steps and not any(assistant.reranks for assistant in assistants):
        cause = "no-reranking needs an assistant with a plugin that reranks"
    elif DegradationStep.CACHED_ANSWERS in steps and not any(assistant.cache for assistant in assistants):
        cause = "cached-answers needs an assistant with a cache"
    elif steps and not any(pool.slots or pool.is_adaptive for pool in setup.pools):
        cause = "a ladder follows how full the slots are; give a target on latency, or a pool slots"
    elif DegradationStep.SMALLER_MODEL in steps and not any(model.smaller for model in setup.models.values()):
        cause = 'smaller-model needs one; under [models.NAME], write smaller = "OTHER"'
    else:
        return
    raise ladder.error(GatewayLadderSettings.steps, cause)


def _check_listener(settings: GatewaySettings, setup: GatewaySetup) -> None:
    """Checks that the gateway is not open to the network by accident, and is not its own backend."""
    if not (setup.allow_open or setup.needs_keys or setup.server.is_loopback):
        cause = "beyond loopback anyone could use it; add [tenants.NAME] and make keys, or give --allow-open"
        raise settings.error(ListenerSettings.host, cause)
    for pool in setup.pools:
        if any(_points_at_listener(backend.url, setup.server) for backend in pool.backends):
            cause = "that is the gateway's own address; give it another --port"
            raise settings.pools[pool.name].error(PoolSettings.url, cause)


def _points_at_listener(url: Url, server: ListenerSettings) -> bool:
    url_host = url.host.replace("localhost", "127.0.0.1")
    server_host = server.host.replace("localhost", "127.0.0.1")
    is_same_host = url_host == server_host or (url.is_loopback and server_host in ("0.0.0.0", "::"))
    return is_same_host and url.port == server.port
