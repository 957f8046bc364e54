"""Chooses a run's prices and costs from the settings, and lays new targets, prices and facts over a stored run.

Prices come from the first of these that exists: the user's own, a named provider's list, the list of the provider
that the URL belongs to. A stored run's files never change; only the manifest that was read from them does.
"""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from trilemma.analysis.settings import AnalysisSettings
from trilemma.analysis.verdict import DeclaredFigure
from trilemma.config.schema import select_fields
from trilemma.errors import InputError
from trilemma.net.url import ApiAddress, Url
from trilemma.pricing.price_lists import ExtraPrices, Prices, StatedTier, list_prices
from trilemma.pricing.settings import BillSettings, PriceSettings
from trilemma.records.manifest import (
    Charge,
    Costs,
    DisclosedFact,
    Manifest,
    StoredSettings,
    merge_facts,
    require_disclosure,
)
from trilemma.records.record import normalize_tier, requested_tier

_WEEK_S = 7 * 24 * 3600.0
# These adjust a stored run's prices. Every other price setting replaces them.
_ADJUSTING_PRICES = select_fields(PriceSettings.discount, PriceSettings.tier_factor, PriceSettings.usage)
_REPLACING_PRICES = select_fields(PriceSettings, without=_ADJUSTING_PRICES)
_BILL_SETTING_BY_COST_FIELD = {
    "pay_for": BillSettings.pay_for,
    "replicas": BillSettings.replicas,
    "replica_hour": BillSettings.price_replica_hour,
    "replica_rate": BillSettings.replica_rate,
    "kwh": BillSettings.price_kwh,
    "replica_watts": BillSettings.replica_watts,
    "pue": BillSettings.pue,
    "monthly_requests": BillSettings.monthly_requests,
    "utilisation": BillSettings.utilisation,
}


def select_prices(
    settings: AnalysisSettings,
    url: Url | None,
    model: str | None,
    *,
    generates: bool = True,
    span_unix: tuple[float, float] | None = None,
    tier: object = None,
) -> Prices | None:
    """Returns the prices of a model at a URL, or None if none are known.

    `span_unix` and `tier` are the period and the service tier of a stored run. A new run's prices start now.
    """
    asked_tier = settings.requested_service_tier() or normalize_tier(tier)
    stated = stated_prices(settings, generates=generates)
    if stated:
        return stated.with_requested_tier(asked_tier)
    choices = settings.prices
    model = choices.model or model
    if model is None or not (is_hosted(url) or choices.provider):
        return None

    if choices.date:
        span_unix = (choices.date, choices.date)
    address = url.origin + url.path if url else ""
    service_tier = choices.tier or asked_tier
    if span_unix:
        start, end = span_unix
        prices = list_prices(
            model, url=address, provider=choices.provider, service_tier=service_tier, at_unix=start, span_s=end - start
        )
    else:
        prices = list_prices(
            model, url=address, provider=choices.provider, service_tier=service_tier, at_unix=time.time()
        )
    if prices is None:
        return None

    if choices.date:
        prices = replace(prices, entry=f"{prices.entry}, on {time.strftime('%Y-%m-%d', time.gmtime(choices.date))}")
    if choices.date or choices.model or choices.tier:
        # The user asks what the run would have cost, so the model that a reply names must not change the price.
        prices = replace(prices, listed=None)
    prices = prices.with_extras(extra_prices(settings)).with_requested_tier(normalize_tier(choices.tier), fixed=True)
    return prices.discounted(choices.discount)


def stated_prices(settings: AnalysisSettings, *, generates: bool = True) -> Prices | None:
    """Returns the user's own prices, if there are any. An API that `generates` output needs a price for it."""
    stated = settings.prices
    if stated.input is None:
        return None
    if generates and stated.output is None:
        raise InputError(f"{settings.display_name(PriceSettings.input)} needs --price-output too")
    base = StatedTier(-1, stated.input, stated.output or 0.0, stated.cached, stated.cache_write, stated.reasoning)
    long_context = [StatedTier(length, *prices).with_defaults_from(base) for length, prices in stated.above]
    return Prices.stated([base, *long_context]).with_extras(extra_prices(settings)).discounted(stated.discount)


def extra_prices(settings: AnalysisSettings) -> ExtraPrices | None:
    """Returns the user's prices for service tiers and for usage other than tokens."""
    return build_extra_prices(settings.prices.tier_factor, settings.prices.usage)


def build_extra_prices(
    tier_factors: Iterable[tuple[str, float]], usage_prices: Iterable[tuple[str, float]]
) -> ExtraPrices | None:
    """Returns these prices as one struct, or None if there are none."""
    extras = ExtraPrices(factors=dict(tier_factors), units=dict(usage_prices))
    return extras if extras.factors or extras.units else None


def is_hosted(url: Url | None) -> bool:
    """Returns whether a URL could be a provider's, which is so if it uses TLS and is not on this machine."""
    return url is not None and url.secure and not url.is_loopback


def is_provider_url(url: Url | None, stored_prices: Any) -> bool:
    """Returns whether a server is a provider's, by its host or because list prices were found for it."""
    if url is None:
        return False
    # In every stored version, only the name of the entry tells the user's own prices from list prices.
    has_list_prices = isinstance(stored_prices, dict) and not str(stored_prices.get("entry")).startswith("your")
    if has_list_prices and is_hosted(url):
        return True
    try:
        return ApiAddress.from_url(url, None).provider is not None
    except InputError:
        return False


def select_charges(settings: AnalysisSettings) -> list[Charge]:
    """Returns the costs other than tokens and replicas."""
    hosting = [replace(charge, hosting=True) for charge in settings.bill.hosting_cost]
    charges = [*settings.bill.indirect, *hosting]
    for name, count in Counter(charge.name for charge in charges).items():
        if count > 1:
            raise InputError(f"two costs are called {name}; give each a name of its own")
    return charges


def select_costs(settings: AnalysisSettings, *, from_a_provider: bool, stored: Costs | None = None) -> Costs | None:
    """Returns the terms of the monthly bill, with the settings over any stored ones, or None if all are defaults.

    Replicas are what is paid for once they have a price, unless the server is a provider's.
    """
    bill = settings.bill
    changes = {
        name: bill.value(setting) for name, setting in _BILL_SETTING_BY_COST_FIELD.items() if bill.is_set(setting)
    }
    charges = select_charges(settings)
    costs = replace(stored or Costs(), **changes).without_charges({charge.name for charge in charges})
    costs = replace(costs, charges=costs.charges + charges)
    could_host_before = stored is not None and stored.can_host
    if bill.pay_for is None and costs.can_host and not could_host_before:
        costs = replace(costs, pay_for="tokens" if from_a_provider else "replicas")

    needing_replica_price = select_fields(BillSettings.replica_rate, BillSettings.hosting_cost)
    if costs.pay_for == "replicas":
        needing_replica_price += select_fields(BillSettings.pay_for)
    unusable = bill.first_set(needing_replica_price)
    if unusable and not costs.can_host:
        raise InputError(f"{bill.display_name(unusable)} needs --price-replica-hour or --price-kwh too")
    unusable = bill.first_set([BillSettings.replica_watts, BillSettings.pue])
    if unusable and costs.kwh is None:
        raise InputError(f"{bill.display_name(unusable)} needs --price-kwh too")
    return None if costs == Costs() else costs


class StoredTargets(msgspec.Struct, frozen=True):
    """What a run is judged against, in the form in which it is stored."""

    targets: list[str] = []
    declared: list[str] = []
    margin: float | None = None

    def overriding(self, stored: "StoredTargets") -> "StoredTargets":
        """Returns these in place of the stored ones. What is empty here is kept, and declared figures add up."""
        declared = {DeclaredFigure.parse(text).figure: text for text in (*stored.declared, *self.declared)}
        return StoredTargets(self.targets or stored.targets, list(declared.values()), self.margin or stored.margin)


class ResolvedTerms(msgspec.Struct):
    """The prices, costs and disclosed facts that one run was given. An evidence pack stores them."""

    prices: dict[str, Any] | None
    segment_prices: list[dict[str, Any] | None]
    costs: Costs | None
    executor: dict[str, DisclosedFact]


class RunOverrides:
    """Lays new targets, prices and facts over the manifests of stored runs. Without any, it changes nothing.

    They come either from `settings`, or from the `targets` and `terms` that an evidence pack stored. The terms that
    each run gets are kept, so that a pack can apply them again without the settings.
    """

    def __init__(
        self,
        settings: AnalysisSettings | None = None,
        targets: StoredTargets | None = None,
        terms: Iterable[ResolvedTerms] = (),
    ) -> None:
        self._settings = settings
        self._stored_terms = iter(terms)
        self.targets = targets or StoredTargets()
        self.applied_terms: list[ResolvedTerms] = []
        self.replaced_targets: dict[str, None] = {}  # the stored targets that new ones replaced, in order
        self.reads_as_written = False  # for a pack that was made before a gateway's runs had gaps
        if settings:
            self.targets = StoredTargets(
                targets=[target.full_text for target in settings.slo.targets],
                declared=[figure.text for figure in settings.slo.declared],
                margin=settings.slo.margin,
            )

    def __call__(self, manifest: Manifest) -> Manifest:
        """Changes a manifest that was just read, and returns it."""
        targets = self.override_targets(StoredTargets(manifest.targets, manifest.declared, manifest.margin))
        manifest.targets = targets.targets
        manifest.declared = targets.declared
        manifest.margin = targets.margin
        terms = _resolve_terms(manifest, self._settings) if self._settings else next(self._stored_terms, None)
        if terms:
            manifest.prices = terms.prices
            manifest.costs = terms.costs
            manifest.executor = terms.executor
            for segment, prices in zip(manifest.segments, terms.segment_prices, strict=False):
                segment.prices = prices
            self.applied_terms.append(terms)
        return manifest

    def override_targets(self, stored: StoredTargets) -> StoredTargets:
        """Returns the targets to judge in place of the stored ones, and notes those that are replaced."""
        targets = self.targets.overriding(stored)
        self.replaced_targets |= dict.fromkeys(target for target in stored.targets if target not in targets.targets)
        return targets

    def without_costs(self) -> "RunOverrides":
        """Drops the settings of the monthly bill, which has no meaning across the many rates of a sweep."""
        if self._settings:
            self._settings = self._settings.without(*select_fields(BillSettings))
        return self


def _resolve_terms(manifest: Manifest, settings: AnalysisSettings) -> ResolvedTerms:
    executor = merge_facts(manifest.executor, settings.executor.facts())
    if settings.executor.strict:
        models = [segment.settings.model for segment in manifest.segments] or [manifest.settings.model]
        require_disclosure(executor, model_known=all(models))

    settings_by_segment = {segment.name: segment for segment in settings.segments}
    segment_prices = []
    for segment in manifest.segments:
        description = manifest.segment_settings(segment)
        segment_settings = settings_by_segment.get(segment.name, settings)
        segment_prices.append(_reprice(manifest, description, segment.prices, segment_settings))
    if manifest.segments:
        prices = manifest.prices
        original_prices = manifest.segments[0].prices
    else:
        prices = _reprice(manifest, manifest.settings, manifest.prices, settings)
        original_prices = manifest.prices

    from_a_provider = is_provider_url(_stored_url(manifest.settings), original_prices)
    costs = select_costs(settings, from_a_provider=from_a_provider, stored=manifest.costs)
    return ResolvedTerms(prices, segment_prices, costs, executor)


def _reprice(
    manifest: Manifest, description: StoredSettings, stored: dict[str, Any] | None, settings: AnalysisSettings
) -> Any:
    """Returns the prices of a run or a segment in their stored form. `description` is what the manifest says of it."""
    replacing = settings.first_set(_REPLACING_PRICES)
    if replacing is None:
        return _adjust_prices(manifest, stored, settings)
    span_unix = None
    if manifest.started_unix:
        span_unix = (manifest.started_unix, manifest.started_unix + (manifest.stopped_s or _WEEK_S))
    body = description.body
    prices = select_prices(
        settings,
        _stored_url(description),
        description.model,
        generates=description.api != "embeddings",
        span_unix=span_unix,
        tier=requested_tier(body) if isinstance(body, dict) else None,
    )
    if prices is None:
        needed = "--price-model" if settings.prices.provider else "--price-provider"
        raise settings.error(replacing, f"no list price is known for this run; give {needed} too")
    return msgspec.to_builtins(prices)


def _adjust_prices(manifest: Manifest, stored: dict[str, Any] | None, settings: AnalysisSettings) -> Any:
    """Returns stored prices with a new discount, or with more prices for tiers and usage, if any are given."""
    adjusting = settings.first_set(_ADJUSTING_PRICES)
    if adjusting is None:
        return stored
    if manifest.gateway:
        raise settings.error(adjusting, "a gateway's run needs new prices to go with it")
    try:
        prices = msgspec.convert(stored, Prices).with_extras(extra_prices(settings))
    except msgspec.ValidationError:
        return stored  # the run has no prices, or damaged ones, which its summary reports
    if settings.is_set(PriceSettings.discount):
        prices = prices.discounted(settings.prices.discount)
    return msgspec.to_builtins(prices)


def _stored_url(description: StoredSettings) -> Url | None:
    if description.url is None:
        return None
    try:
        return Url.parse(description.url)
    except InputError:
        return None
