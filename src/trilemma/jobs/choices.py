"""What a frontier chooses among: the settings that the user varies, or else the usual ones."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trilemma.errors import InputError, suggestion
from trilemma.jobs.blueprints import Architect
from trilemma.jobs.layout import Layout
from trilemma.jobs.option import Option
from trilemma.jobs.options import BY_KEY, POOL_OPTIONS, TIER_OPTIONS, keys_of
from trilemma.jobs.plan_values import AskedTechnique, Varied
from trilemma.jobs.predict import what_ifs
from trilemma.jobs.values import Shape, one_of
from trilemma.plan.deployment.rating import CALM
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
            layout = layout.changed(owner, **{key: None if text is None else _option(key).parse(text)})
        for name in self.without:
            layout = layout.without(name)
        return layout.using(*self.techniques)

    def as_keys(self, layout: Layout) -> dict[str, Any]:
        """Of trilemma.toml. None is one to take out."""
        keys: dict[str, Any] = {}
        for owner, key, text in self.settings:
            kind = "tiers" if owner in layout.tiers else "pools" if owner and layout.run["pools"] else None
            place = f"{kind}.{owner}.{key}" if kind else f"{BY_KEY[key].section}.{BY_KEY[key].file_key}"
            keys[place] = int(text) if text and text.isdigit() else text
        used = [own.text for own in layout.using(*self.techniques).techniques]
        return (
            keys
            | {f"pools.{name}": None for name in self.without}
            | ({"techniques.use": used} if self.techniques else {})
        )


def together(choices: Sequence[Choice]) -> Choice:
    words, *parts = zip(Choice(), *choices, strict=True)
    return Choice(" + ".join(filter(None, words)), *(tuple(itertools.chain(*own)) for own in parts))


class Space:
    """Each dimension is a list of choices, the plainest first."""

    def __init__(self, architect: Architect, layout: Layout) -> None:
        self._architect, self._layout, run = architect, layout, layout.run
        self.is_automatic = not run["vary"]
        tried = [Choice(name, techniques=own) for name, own in what_ifs(run)]
        others = self._switches() if self.is_automatic else map(self._varied, run["vary"])
        self._others = [[Choice(), *tried], *others]
        varied = [(owner, key) for own in self._others for owner, key, _ in own[-1].settings]
        if len(set(varied)) < len(varied):
            raise InputError(f"{run.place('vary')}: a setting is varied twice")

    @property
    def size(self) -> int:
        """At most."""
        fleets = max(len(self._fleets(own)) for own in self._others[0]) if self.is_automatic else 1
        return fleets * math.prod(map(len, self._others))

    def __iter__(self) -> Iterator[tuple["Fleet | None", Choice]]:
        for technique, *switches in itertools.product(*self._others):
            fleets: Sequence[Fleet | None] = (self.is_automatic and self._fleets(technique)) or [None]
            yield from ((fleet, together([*switches, technique])) for fleet in fleets)

    def choice_of(self, fleet: "Fleet | None", rest: Choice) -> Choice:
        if fleet is None:
            return rest._replace(words=rest.words or "as it is")
        if fleet.rule == "none":
            words, keys = counted(fleet.replicas, "fixed replica"), {"replicas": str(fleet.replicas), "warm_pool": None}
        else:
            words = f"{fleet.rule} from {counted(fleet.replicas, 'replica')}" + f" at {fleet.target}" * bool(
                fleet.target
            )
            words += ", fast" * fleet.fast + f", {fleet.warm:,} warm" * bool(fleet.warm)
            keys = {"replicas": None, "min_replicas": str(fleet.replicas)} | (_FAST if fleet.fast else {})
            keys |= ({"scale_target": fleet.target} if fleet.target else {}) | (
                {"warm_pool": str(fleet.warm)} if fleet.warm else {}
            )
        own = [
            (name, key, text)
            for name in self._layout.sized
            for key, text in ({"autoscale": fleet.rule} | keys).items()
            if text is not None or self._layout.pools[name].is_given(key)
        ]
        return together([Choice(words, tuple(own)), rest])

    def _fleets(self, technique: Choice) -> list["Fleet"]:
        """What the user stated stays, apart from the count, which keeps within their least and most."""
        layout, need = technique.on(self._layout), self._architect.need
        if (main := layout.main) is None:
            return []
        sharing = len(layout.sized) if all(own.replicas for own in layout.run["outages"]) else 1  # one may be left
        pool, rate_each = layout.pools[main], self._architect.rating(layout, main).full_rate * sharing
        least = pool["min_replicas"] if pool.is_given("min_replicas") else 1
        most = pool["max_replicas"] or max(least, math.ceil(_SPARE * (need.rate or 0) / rate_each) + 1 + self._lost)
        rules = (
            [pool["autoscale"]]
            if pool["autoscale"]
            else ["none", "reactive", "predictive", *["scheduled"] * bool(pool["schedule"])]
        )
        fleets = [Fleet("none", count) for count in _spread(max(1, least), most, _FIXED_COUNTS) if "none" in rules]
        targets = [None] if pool.is_given("scale_target") else [f"{CALM:.0%}", "40%"]
        paces = [False] if any(map(pool.is_given, _FAST)) else [False, True]
        warms = pool["price_warm_hour"] is not None and not pool.is_given("warm_pool")
        kept = _spread(least, max(least, most - 1), _KEPT_COUNTS)
        for rule, count in itertools.product((own for own in rules if own != "none"), kept):
            ways = itertools.product(*([[None], [False]] if rule == "scheduled" else [targets, paces]))
            sleepers = sorted({0, (most - count) * warms})
            fleets += [Fleet(rule, count, target, fast, warm) for target, fast in ways for warm in sleepers]
        return fleets

    @property
    def _lost(self) -> int:
        return max((own.replicas or 0 for own in self._layout.run["outages"]), default=0)

    def _switches(self) -> Iterator[list[Choice]]:
        layout = self._layout
        first = min((layout.rank_of(name) for name, own in layout.pools.items() if not own["small"]), default=0)
        later = [name for name, own in layout.pools.items() if not own["small"] and layout.rank_of(name) > first]
        yield from ([Choice(without=(name,)), Choice(name)] for name in later)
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
                _option(key).parse(text)
        except InputError as error:
            raise InputError(f"{layout.run.place('vary')}: {f'{owner}.' * bool(owner)}{name[:60]}: {error}") from None
        label = f"{owner}." * bool(owner) + name
        return [Choice(f"{label}={text}", tuple((own, key, text) for own in owners)) for text in texts]

    def _owners(self, owner: str | None, key: str) -> Sequence[str | None]:
        layout = self._layout
        if owner is not None and owner not in (parts := layout.pools | layout.tiers):
            raise InputError(f"there is no such pool or tier; {suggestion(owner, parts)}")
        known = TIER_OPTIONS if owner in layout.tiers else POOL_OPTIONS | ({} if owner else _OF_THE_RUN)
        single = [name for name, own in known.items() if own.shape is not Shape.MANY and name not in ("kind", "small")]
        if key not in single:
            raise InputError(f"it cannot be varied; {suggestion(key, single)}"[:300])
        if owner is None and key not in _OF_THE_RUN and not layout.sized:
            raise InputError("say of which pool, as in POOL.slots")
        if owner in layout.pools:
            layout.check_fits(str(owner), key)
        return [owner] if owner or key in _OF_THE_RUN else layout.sized


class Fleet(NamedTuple):
    """One way to come by the replicas. `replicas` is the fixed number, or the least."""

    rule: str
    replicas: int
    target: str | None = None
    fast: bool = False
    warm: int = 0


def _option(key: str) -> Option:
    return (BY_KEY | POOL_OPTIONS | TIER_OPTIONS)[key]


def _spread(low: int, high: int, most: int) -> list[int]:
    return sorted({round(own) for own in np.linspace(low, high, most).tolist()})
