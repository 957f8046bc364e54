"""New targets, prices and facts for stored runs, in place of their own. The stored files never change."""

import contextlib
from collections.abc import Iterable
from typing import Any

import msgspec

from trilemma.errors import InputError
from trilemma.jobs.options import keys_of
from trilemma.jobs.pricing import amended, costs_for, is_a_providers, prices_for
from trilemma.jobs.settings import Settings
from trilemma.judge.declared import Declared
from trilemma.net.url import Url
from trilemma.prices.rates import Prices
from trilemma.records.billing import tier_asked_in
from trilemma.records.costs import Costs
from trilemma.records.disclosure import combined, refuse_gaps
from trilemma.records.manifest import Fact, Manifest

_AMENDING_KEYS = ("price_discount", "price_tier_factor", "price_usage")
_PRICE_KEYS = keys_of("prices", without=_AMENDING_KEYS)
_A_WEEK_S = 7 * 24 * 3600.0


class Aims(msgspec.Struct, frozen=True):
    """Where one is empty, the stored one stands. Declared figures add up."""

    targets: list[str] = []
    declared: list[str] = []
    margin: float | None = None

    def over(self, stored: "Aims") -> "Aims":
        declared = {Declared.parse(text).figure: text for text in (*stored.declared, *self.declared)}
        return Aims(self.targets or stored.targets, list(declared.values()), self.margin or stored.margin)


class Terms(msgspec.Struct):
    """One run's, as they were resolved."""

    prices: dict[str, Any] | None
    segment_prices: list[dict[str, Any] | None]
    costs: Costs | None
    executor: dict[str, Fact]


class Restater:
    """It notes the terms that it gives each run, so that an evidence pack can give them again without the settings."""

    def __init__(self, settings: Settings | None = None, aims: Aims | None = None, terms: Iterable[Terms] = ()) -> None:
        self._settings, self._earlier, self.given = settings, iter(terms), list[Terms]()
        self.aims, self.set_aside = aims or Aims(), dict[str, None]()
        self.reads_as_written = False  # for a pack that was made before a gateway's runs had gaps
        if settings:
            targets, declared = (
                [own.full_text for own in settings["targets"]],
                [own.text for own in settings["declared"]],
            )
            self.aims = Aims(targets, declared, settings["margin"])

    def without_costs(self) -> "Restater":
        """For a sweep, whose rates change what fixed costs come to."""
        if self._settings:
            self._settings = self._settings.changed(**dict.fromkeys(keys_of("bill", "replicas", "price_replica_hour")))
        return self

    def over(self, stored: Aims) -> Aims:
        aims = self.aims.over(stored)
        self.set_aside |= dict.fromkeys(own for own in stored.targets if own not in aims.targets)
        return aims

    def __call__(self, manifest: Manifest) -> Manifest:
        aims = self.over(Aims(manifest.targets, manifest.declared, manifest.margin))
        manifest.targets, manifest.declared, manifest.margin = aims.targets, aims.declared, aims.margin
        if terms := _terms(manifest, self._settings) if self._settings else next(self._earlier, None):
            manifest.prices, manifest.costs, manifest.executor = terms.prices, terms.costs, terms.executor
            for entry, prices in zip(manifest.segments, terms.segment_prices, strict=False):
                entry.prices = prices
            self.given.append(terms)
        return manifest


def _terms(manifest: Manifest, settings: Settings) -> Terms:
    executor, own = (
        combined(manifest.executor, settings.executor.facts()),
        {part.name: part for part in settings.segments},
    )
    if settings["strict"]:
        models = [entry.settings.get("model") for entry in manifest.segments] or [manifest.settings.get("model")]
        refuse_gaps(executor, model_known=all(models))
    segments = [
        _prices(manifest, manifest.settings | entry.settings, entry.prices, own.get(entry.name, settings))
        for entry in manifest.segments
    ]
    prices = manifest.prices if segments else _prices(manifest, manifest.settings, manifest.prices, settings)
    first = manifest.segments[0].prices if segments else manifest.prices
    costs = costs_for(settings, from_a_provider=is_a_providers(_url(manifest.settings), first), stored=manifest.costs)
    return Terms(prices, segments, costs, executor)


def _prices(manifest: Manifest, run: dict[str, Any], stored: dict[str, Any] | None, settings: Settings) -> Any:
    if not (asked := next(filter(settings.is_given, _PRICE_KEYS), None)):
        amending = next(filter(settings.is_given, _AMENDING_KEYS), None)
        if manifest.gateway and amending:
            raise InputError(f"{settings.place(amending)}: a gateway's run needs new prices to go with it")
        with contextlib.suppress(msgspec.ValidationError):  # the summary names the damage
            if amending:
                return msgspec.to_builtins(amended(msgspec.convert(stored, Prices), settings))
        return stored
    began, body = manifest.started_unix, run.get("body")
    prices = prices_for(
        settings,
        _url(run),
        run.get("model"),
        generates=run.get("api") != "embeddings",
        span_unix=(began, began + (manifest.stopped_s or _A_WEEK_S)) if began else None,
        tier=tier_asked_in(body) if isinstance(body, dict) else None,
    )
    if prices is None:
        needed = "--price-model" if settings["price_provider"] else "--price-provider"
        raise InputError(f"{settings.place(asked)}: no list price is known for this run; give {needed} too")
    return msgspec.to_builtins(prices)


def _url(run: dict[str, Any]) -> Url | None:
    with contextlib.suppress(InputError, KeyError):
        return Url.parse(run["url"])
    return None
