"""What a frontier chooses among: the settings that the user varies, or else the usual ones."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trilemma.capacity.simulator.rating import DEFAULT_SCALE_TARGET
from trilemma.capacity.syntax import AskedTechnique, Varied
from trilemma.errors import InputError, suggestion
from trilemma.jobs.blueprints import Architect
from trilemma.jobs.layout import Layout
from trilemma.jobs.options import BY_KEY, POOL_OPTIONS, TIER_OPTIONS, keys_of
from trilemma.jobs.predict import what_ifs
from trilemma.jobs.settings import Settings
from trilemma.jobs.supplies import rule_of
from trilemma.jobs.values import one_of
from trilemma.plan.sizing import Reserve
from trilemma.units import counted

_OF_THE_RUN = {key: BY_KEY[key] for key in keys_of("admission", "ladder", "detect_after", "failover")}
_FIXED_COUNTS, _KEPT_COUNTS, _SPARE = 10, 5, 1.3
_FAST = {"average_over": "5s", "scale_up": "1000% or 100 every 15s"}


class Choice(NamedTuple):
    """`settings` are texts, by their owner (a pool, a tier, or None for the run) and key. None takes one out."""

    words: str = ""
    settings: tuple[tuple[str | None, str, str | None], ...] = ()
    without: tuple[str, ...] = ()
    techniques: tuple[AskedTechnique, ...] = ()

    def on(self, layout: Layout) -> Layout:
        for owner, key, text in self.settings:
            layout = layout.changed(owner, **{key: None if text is None else _option(key).option.type.parse(text)})
        return layout.without(*self.without).using(*self.techniques)

    def as_keys(self, layout: Layout) -> dict[str, Any]:
        """Of trilemma.toml. None is one to take out."""
        keys: dict[str, Any] = {}
        for owner, key, text in self.settings:
            kind = "tiers" if owner in layout.tiers else "pools" if owner and layout.run["pools"] else None
            place = f"{kind}.{owner}.{key}" if kind else f"{BY_KEY[key].section}.{BY_KEY[key].key}"
            keys[place] = int(text) if text and text.isdigit() else text
        keys |= {f"pools.{name}": None for name, _ in layout.run["pools"] if name in self.without}
        chosen = self.on(layout)
        if chosen.run["outages"] != layout.run["outages"]:
            keys["failures.outages"] = [outage.text for outage in chosen.run["outages"]] or None
        if self.techniques or chosen.techniques != layout.techniques:
            keys["techniques.use"] = [technique.text for technique in chosen.techniques] or None
        return keys


class Fleet(NamedTuple):
    """One way to come by the replicas."""

    rule: str
    target: str | None = None
    fast: bool = False
    warm: int = 0


class Family(NamedTuple):
    """Candidates that differ only in how many replicas they keep.

    With a `fleet`, the count that the sizing rule gives is one of them, beside `counts`. Without, there is one
    candidate, whose count the user chose or which has no replicas.
    """

    rest: Choice
    fleet: Fleet | None = None
    counts: tuple[int, ...] = ()
    is_optional: bool = False  # nobody asked for it, so nothing is said if it cannot be built


def together(choices: Sequence[Choice]) -> Choice:
    words, *parts = zip(Choice(), *choices, strict=True)
    return Choice(" + ".join(filter(None, words)), *(tuple(itertools.chain(*own)) for own in parts))


class Space:
    """Each dimension is a list of choices, the plainest first."""

    def __init__(self, architect: Architect, layout: Layout, reserve: Reserve) -> None:
        self._architect = architect
        self._layout = layout
        self._reserve = reserve
        run = layout.run
        self._is_automatic = not run["vary"]
        self._techniques = [Choice(), *(Choice(name, techniques=asked) for name, asked in what_ifs(run))]
        self._others = list(self._switches() if self._is_automatic else map(self._varied, run["vary"]))
        varied = [(owner, key) for choices in self._others for owner, key, _ in choices[-1].settings]
        if len(set(varied)) < len(varied):
            raise InputError(f"{run.place('vary')}: a setting is varied twice")

    @property
    def size(self) -> int:
        """About how many candidates there are, without building any."""
        each = len(self._techniques)
        if self._is_automatic and self._layout.main:
            families = (family for technique in self._techniques for family in self._usual(technique))
            each = sum(len(family.counts) + 1 for family in families)
        return each * math.prod(map(len, self._others))

    def __iter__(self) -> Iterator[Family]:
        for technique, *switches in itertools.product(self._techniques, *self._others):
            rest = together([*switches, technique])
            if self._is_automatic and self._layout.main:
                yield from self._usual(rest)
            else:
                yield self._as_stated(rest)
        for pools, technique in itertools.product(self._by_the_token_only(), self._techniques):
            yield Family(together([pools, technique]), is_optional=bool(technique.techniques))

    def self_hosted(self) -> Family | None:
        """Returns the plan as it is stated, without any pool that is paid by the token."""
        if not self._layout.main:
            return None
        return self._as_stated(Choice("self-hosted only", without=tuple(self._paid_by_the_token())))

    def choice_of(self, family: Family, count: int | None) -> Choice:
        fleet = family.fleet
        if fleet is None or count is None:
            return family.rest._replace(words=family.rest.words or "as it is")
        keys: dict[str, str | None] = {"autoscale": fleet.rule}
        if fleet.rule == "none":
            words = counted(count, "fixed replica")
            keys |= {"replicas": str(count), "warm_pool": None}
        else:
            words = f"{fleet.rule} from {counted(count, 'replica')}"
            keys |= {"replicas": None, "min_replicas": str(count)}
        if fleet.target:
            words += f" at {fleet.target}"
            keys["scale_target"] = fleet.target
        if fleet.fast:
            words += ", fast"
            keys |= _FAST
        if fleet.warm:
            words += f", {fleet.warm:,} warm"
            keys["warm_pool"] = str(fleet.warm)
        settings = [
            (name, key, text)
            for name in self._layout.sized
            for key, text in keys.items()
            if text is not None or self._layout.pools[name].is_given(key)
        ]
        return together([Choice(words, tuple(settings)), family.rest])

    def bounds_of(self, family: Family) -> tuple[int, int | None]:
        """Returns the least and the most replicas that the user allows."""
        layout = family.rest.on(self._layout)
        if layout.main is None:
            return 0, None
        pool = layout.pools[layout.main]
        least = pool["min_replicas"]
        if family.fleet and family.fleet.rule == "none":
            least = max(1, least, self._lost)
        return least, pool["max_replicas"]

    def _as_stated(self, rest: Choice) -> Family:
        """A count that the user neither stated nor varied is left to the sizing rule."""
        layout = rest.on(self._layout)
        if layout.main is None or layout.sized != self._layout.sized:
            return Family(rest)
        rule = rule_of(layout.pools[layout.main])
        keys = ("replicas", "warm_pool") if rule == "none" else ("min_replicas", "replicas")
        if any(layout.pools[name].is_given(key) for name in layout.sized for key in keys):
            return Family(rest)
        return Family(rest, Fleet(rule))

    def _usual(self, rest: Choice) -> Iterator[Family]:
        """What the user stated stays, apart from the count, which keeps within their least and most."""
        layout = Choice(techniques=rest.techniques).on(self._layout)
        assert layout.main
        pool = layout.pools[layout.main]
        rate_each = self._architect.rating(layout, layout.main).full_rate
        if all(outage.replicas for outage in layout.run["outages"]):  # else one pool may be left with all of the load
            rate_each *= len(layout.sized)
        least = pool["min_replicas"]
        at_the_peak = math.ceil(_SPARE * (self._architect.need.rate or 0) / rate_each) + 1 + self._lost
        most = pool["max_replicas"] or max(least, self._reserve.working(at_the_peak) + self._reserve.spares)
        rules = [pool["autoscale"]] if pool["autoscale"] else ["none", "reactive", "predictive"]
        if pool["schedule"] and not pool["autoscale"]:
            rules.append("scheduled")
        if "none" in rules:
            fewest = min(most, max(least, 1 + self._reserve.spares))
            yield Family(rest, Fleet("none"), _spread(fewest, most, _FIXED_COUNTS))
        warm_pools = [0]
        if pool["price_warm_hour"] is not None and not pool.is_given("warm_pool"):
            usually = math.ceil((self._architect.mix.per_s or 0) / rate_each)
            warm_pools.append(max(1, min(most, at_the_peak) - usually))
        floors = _spread(least, max(least, most - 1), _KEPT_COUNTS)
        for rule in rules:
            if rule != "none":
                yield from (Family(rest, fleet, floors) for fleet in _scaled_fleets(rule, pool, warm_pools))

    @property
    def _lost(self) -> int:
        return max((outage.replicas or 0 for outage in self._layout.run["outages"]), default=0)

    def _paid_by_the_token(self) -> list[str]:
        return [name for name, pool in self._layout.pools.items() if pool["kind"] != "replicas" and not pool["small"]]

    def _by_the_token_only(self) -> Iterator[Choice]:
        """Yields each API or serverless pool by itself, and all of them together."""
        names = self._paid_by_the_token()
        groups = [[name] for name in names]
        if len(names) > 1:
            groups.append(names)
        for group in groups:
            others = [name for name, pool in self._layout.pools.items() if name not in group and not pool["small"]]
            if others:
                yield Choice(f"{' + '.join(group)} only", without=tuple(others))

    def _switches(self) -> Iterator[list[Choice]]:
        layout = self._layout
        names = [name for name, pool in layout.pools.items() if not pool["small"]]
        first_rank = min(map(layout.rank_of, names), default=0)
        always = layout.sized or [name for name in names if layout.rank_of(name) == first_rank]
        for name in names:
            if name not in always:
                yield [Choice(without=(name,)), Choice(name)]
        if layout.run["ladder"]:
            yield [Choice(settings=((None, "ladder", None),)), Choice("the ladder")]

    def _varied(self, varied: Varied) -> list[Choice]:
        layout, (owner, name, texts) = self._layout, varied
        try:
            if owner is None and (name in layout.pools or (name == "ladder" and set(texts) <= {"on", "off"})):
                if name not in layout.pools and not layout.run["ladder"]:
                    raise InputError("the plan has none; give its steps with --ladder")
                off = Choice(f"no {name}", *([((None, name, None),)] if name not in layout.pools else [(), (name,)]))
                return [Choice(name) if one_of("on", "off")(own) == "on" else off for own in texts]
            key = name.replace("-", "_")
            owners = self._owners(owner, "autoscale" if key == "rule" else key)
            key = "autoscale" if key == "rule" else key
            for text in texts:
                _option(key).option.type.parse(text)
        except InputError as error:
            raise InputError(f"{layout.run.place('vary')}: {f'{owner}.' * bool(owner)}{name[:60]}: {error}") from None
        label = f"{owner}." * bool(owner) + name
        return [Choice(f"{label}={text}", tuple((own, key, text) for own in owners)) for text in texts]

    def _owners(self, owner: str | None, key: str) -> Sequence[str | None]:
        layout = self._layout
        if owner is not None and owner not in (parts := layout.pools | layout.tiers):
            raise InputError(f"there is no such pool or tier; {suggestion(owner, parts)}")
        known = TIER_OPTIONS if owner in layout.tiers else POOL_OPTIONS | ({} if owner else _OF_THE_RUN)
        single = [name for name, own in known.items() if not own.option.repeated and name not in ("kind", "small")]
        if key not in single:
            raise InputError(f"it cannot be varied; {suggestion(key, single)}"[:300])
        if owner is None and key not in _OF_THE_RUN and not layout.sized:
            raise InputError("say of which pool, as in POOL.slots")
        if owner in layout.pools:
            layout.check_fits(str(owner), key)
        return [owner] if owner or key in _OF_THE_RUN else layout.sized


def _scaled_fleets(rule: str, pool: Settings, warm_pools: list[int]) -> Iterator[Fleet]:
    targets: list[str | None] = [None]
    paces = [False]
    if rule != "scheduled" and not pool.is_given("scale_target"):
        targets = [f"{DEFAULT_SCALE_TARGET:.0%}", "40%"]
    if rule != "scheduled" and not any(map(pool.is_given, _FAST)):
        paces.append(True)
    for target, fast, warm in itertools.product(targets, paces, warm_pools):
        yield Fleet(rule, target, fast, warm)


def _option(key: str) -> Any:
    return (BY_KEY | POOL_OPTIONS | TIER_OPTIONS)[key]


def _spread(low: int, high: int, most: int) -> tuple[int, ...]:
    return tuple(sorted({round(count) for count in np.linspace(low, high, most).tolist()}))
