"""A deployment's pools and tiers, each with its settings, checked for what cannot go together."""

from dataclasses import dataclass, replace
from typing import Any

from trilemma.capacity.syntax import AskedOutage, AskedTechnique
from trilemma.errors import InputError
from trilemma.jobs.options import DEPLOYMENT_KEYS, POOL_OPTIONS, keys_of
from trilemma.jobs.settings import Settings

ONE_FLEET, MOST_PARTS = "fleet", 30
_OF_AN_ENGINE = ("speculative", "quantization", "continuous-batching", "hardware")
_OF_ANY = ("kind", "twin", "rank", "small", "region", "slots")
_BY_THE_TOKEN = (*_OF_ANY, "ttft", "tpot", *keys_of("prices"))
_QUOTA = ("quota_requests", "quota_tokens", "quota_window", "refusal_time")
_OF_KINDS = {
    "api": (*_BY_THE_TOKEN, *_QUOTA),
    "serverless": (*_BY_THE_TOKEN, "cold_start", "keep_warm", "max_replicas"),
    "replicas": (*_OF_ANY, *keys_of("fleet", "autoscale")),
}


def is_a_deployment(settings: Settings) -> bool:
    stated = any(
        settings.is_given(key) for key in DEPLOYMENT_KEYS if key not in ("startup", "detect_after", "failover")
    )
    judged = any(target.name in ("cost.idle", "shed", "degraded") for target in settings["targets"])
    return stated or judged or any(segment["priority"] for segment in settings.segments)


@dataclass(frozen=True)
class Layout:
    """A pool has the run's settings under its own. A tier has only its own."""

    run: Settings
    pools: dict[str, Settings]
    tiers: dict[str, Settings]
    techniques: tuple[AskedTechnique, ...]

    @classmethod
    def of(cls, run: Settings) -> "Layout":
        names = [name for name, _ in (*run["pools"], *run["tiers"])] + [ONE_FLEET] * (not run["pools"])
        place = run.place("pools" if run["pools"] else "tiers")
        if len(names) > MOST_PARTS:
            raise InputError(f"{place}: expected up to {MOST_PARTS} pools and tiers")
        if taken := next((name for name in names if [*names, "answer cache"].count(name) > 1), None):
            raise InputError(f"{place}: the name {taken} is taken; give each pool and tier a name of its own")
        pools = {name: _pool(run, name, entries) for name, entries in run["pools"] or [(ONE_FLEET, {})]}
        blank = Settings({}).changed(outages=run["outages"] or None)
        tiers = {name: blank.for_segment(name, entries) for name, entries in run["tiers"]}
        return cls(run, pools, tiers, tuple(run["techniques"]))

    @property
    def main(self) -> str | None:
        own = [name for name, pool in self.pools.items() if pool["kind"] == "replicas" and not pool["small"]]
        return min(own, key=self.rank_of, default=None)

    @property
    def sized(self) -> list[str]:
        """That one, and those that share the load with it."""
        own = [name for name, pool in self.pools.items() if pool["kind"] == "replicas" and not pool["small"]]
        return [name for name in own if self.rank_of(name) == self.rank_of(str(self.main))]

    def check_fits(self, name: str, key: str) -> None:
        _check_fits(self.pools[name], key, key)

    def rank_of(self, name: str) -> int:
        """Replicas come first and together. The other pools follow one by one, as they are listed."""
        pool = self.pools[name]
        return int(pool["rank"] or (1 if pool["kind"] == "replicas" else 101 + list(self.pools).index(name)))

    def changed(self, owner: str | None, **values: Any) -> "Layout":
        """Of a pool or a tier, or else of the run."""
        if owner is None:
            return replace(self, run=self.run.changed(**values))
        kind = "pools" if owner in self.pools else "tiers"
        parts = getattr(self, kind)
        return replace(self, **{kind: parts | {owner: parts[owner].changed(**values)}})

    def without(self, *names: str) -> "Layout":
        """Returns the layout without these pools, and without the outages and techniques that only they had."""
        if not names:
            return self
        rest = replace(self, pools={name: pool for name, pool in self.pools.items() if name not in names})
        outages = [outage for outage in self.run["outages"] if rest._has(outage) or not self._has(outage)]
        techniques = self.techniques
        if rest.main is None:
            techniques = tuple(technique for technique in techniques if technique.name not in _OF_AN_ENGINE)
        return replace(rest, run=self.run.changed(outages=outages), techniques=techniques)

    def with_a_fleet(self) -> "Layout":
        """Returns the layout with a pool of the command's twin, set by the run's settings, if it has no replicas."""
        if self.main is not None:
            return self
        name = ONE_FLEET
        while name in self.pools or name in self.tiers:
            name = f"own-{name}"
        return replace(self, pools={name: _pool(self.run, name, {})} | self.pools)

    def _has(self, outage: AskedOutage) -> bool:
        """Returns whether what an outage strikes is here."""
        if outage.what == "region":
            return any(pool["region"] == outage.name for pool in self.pools.values())
        return (outage.name or self.main) in (*self.pools, *self.tiers)

    def using(self, *techniques: AskedTechnique) -> "Layout":
        """Each takes the place of any earlier one of its name."""
        return replace(self, techniques=tuple({own.name: own for own in (*self.techniques, *techniques)}.values()))


def _pool(run: Settings, name: str, entries: Any) -> Settings:
    pool = run.for_segment(name, entries)
    entries = [field.name for field in entries]
    for key in entries:
        _check_fits(pool, key, pool.place(key))
    foreign = [key for key in POOL_OPTIONS if key in _OF_KINDS["replicas"] and key not in entries]
    return pool if pool["kind"] == "replicas" else pool.changed(**dict.fromkeys(foreign))


def _check_fits(pool: Settings, key: str, place: str) -> None:
    if key not in _OF_KINDS[pool["kind"]]:
        fits = " or ".join(own for own, keys in _OF_KINDS.items() if key in keys)
        raise InputError(f"{place} is for a pool of kind {fits}, and this one is of kind {pool['kind']}")
