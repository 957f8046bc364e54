"""The load that a deployment is simulated under."""

from pathlib import Path

from trilemma.analysis.targets import PRESETS
from trilemma.errors import InputError
from trilemma.jobs.blueprints import Architect
from trilemma.jobs.layout import Layout
from trilemma.jobs.scenario import scenario_of
from trilemma.jobs.settings import Settings
from trilemma.policy.autoscaling import DAY_S
from trilemma.twin.fitted import FittedTwin, read_twin
from trilemma.twin.settings import Twin
from trilemma.workload.distributions import BurstSpec, place_bursts

_HOUR_S, _AFTER_S, _ENOUGH_CALLS, _MOST_A_DAY = 3600.0, 600.0, 20_000, 1_000_000


def with_the_presets_burst(settings: Settings) -> Settings:
    takes_one = any(settings[key] for key in ("rate", "stages", "trace")) and not settings["requests"]
    if not settings["preset"] or settings["burst"] or not takes_one:
        return settings
    burst = PRESETS[settings["preset"]].burst
    return settings.changed({"burst": f"the preset's burst, {burst}"}, burst=[BurstSpec.parse(burst)])


def long_enough(settings: Settings) -> Settings:
    """Where the user chose no window, it is an hour, less for a heavy load, or a day for a schedule."""
    if any(settings[key] for key in ("duration", "requests", "trace", "stages")):
        return settings
    try:
        ends = [own.end_s for own in place_bursts(settings["burst"], None)[0]] if settings["burst"] else []
    except InputError as error:
        raise InputError(f"{settings.place('burst')}: {error}") from None
    ends += [own.at_s + (own.for_s or 0.0) for own in settings["outages"]]
    if has_a_schedule(settings) and 0 < (settings["rate"] or 0) <= _MOST_A_DAY / DAY_S:
        return settings.changed(duration=max([DAY_S, *(end_s + _AFTER_S for end_s in ends)]))
    usual_s = min(_HOUR_S, _ENOUGH_CALLS / settings["rate"]) if settings["rate"] else _AFTER_S
    return settings.changed(duration=round(max(60.0, usual_s, *(end_s + _AFTER_S for end_s in ends))))


def has_a_schedule(settings: Settings) -> bool:
    parts = [{field.name for field in entries} for _, entries in (*settings["pools"], *settings["tiers"])]
    return bool(settings["schedule"]) or any("schedule" in part for part in parts)


def reference_twin(twin: Path | None, layout: Layout) -> FittedTwin:
    """Returns the twin whose server counts the load: the command's, or else that of the first pool that has one."""
    paths = [twin, *(pool["twin"] for pool in layout.pools.values() if not pool["small"])]
    path = next(filter(None, paths), None)
    return read_twin(path) if path else FittedTwin(engine=Twin())


def architect_for(twin: Path | None, settings: Settings) -> tuple[Architect, Layout]:
    layout = Layout.of(settings)
    if twin is None and not settings["pools"]:
        raise InputError("name a twin, which `trilemma fit` writes, or describe pools that have their own speeds")
    fitted = reference_twin(twin, layout)
    return Architect(scenario_of(fitted, settings, deployed=True), fitted if twin else None), layout
