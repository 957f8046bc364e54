"""How long a measured run lasts where its user did not say: it sizes itself if it has targets."""

import math
from dataclasses import replace

from trilemma.analysis.verdict import DEFAULT_TIME_BUDGET_S, WARMUP_SHARE, max_warmup_s
from trilemma.errors import InputError
from trilemma.jobs.settings import Settings
from trilemma.records.manifest import Window
from trilemma.workload.traffic import Traffic

_LENGTHS = ("duration", "requests")
_SHAPES = ("stages", "burst", "trace")


def budget_of(settings: Settings) -> float | None:
    """The longest that a run may send for while it sizes itself, or None if its length is fixed."""
    is_asked_for = settings.has_own("budget")  # the file's `sweep.budget` is a sweep's
    fixing = [key for key in _SHAPES if settings[key]]
    fixing += [key for key in _LENGTHS if settings.has_own(key) or (settings[key] and not is_asked_for)]
    totals = [target.text for target in settings["targets"] if target.name == "cost.total"]
    if not is_asked_for:
        if fixing or totals or not settings["targets"]:
            return None
        return float(settings["bench_budget"] or DEFAULT_TIME_BUDGET_S)
    flag = settings.place("budget")
    if fixing:
        raise InputError(f"{flag} is for a run that sizes itself, and {settings.place(fixing[0])} fixes its length")
    if totals:
        raise InputError(
            f"{totals[0]} depends on the run's length, so give --duration or --requests in place of {flag}"
        )
    if not settings["targets"]:
        raise InputError(f"{flag} needs a --target to decide; for a run of a fixed length, give --duration")
    return float(settings["budget"])


def sized_by_itself(traffic: Traffic, settings: Settings, budget_s: float) -> Traffic:
    """With the latest window that it can have. The run moves both of its ends forward as it goes."""
    warmup_s = settings["warmup"] if settings.is_given("warmup") else max_warmup_s(budget_s)
    if warmup_s >= budget_s:
        raise InputError(f"{settings.place('warmup')} leaves nothing of a budget of {budget_s:g} s; raise --budget")
    return replace(traffic, window=Window(warmup_s, budget_s - warmup_s), budget_s=budget_s)


def with_counted_warmup(traffic: Traffic, settings: Settings) -> Traffic:
    """A closed loop of a number of requests has no known length in time, so its default warm-up is a number too.

    It is at least one request for each client, so that the window does not open with all of them starting at once.
    """
    requests = traffic.window.requests
    if settings.is_given("warmup") or not traffic.concurrency or not requests:
        return traffic
    count = max(math.ceil(requests * WARMUP_SHARE), min(traffic.concurrency, requests))
    return replace(traffic, window=Window(requests=requests, warmup_requests=count))
