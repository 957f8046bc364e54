"""Runs against a twin, on its virtual clock."""

from trilemma.capacity.builder import build_scenario
from trilemma.jobs.keywords import entries_of
from trilemma.jobs.options import BY_KEY
from trilemma.jobs.settings import Settings
from trilemma.twin.fitted import FittedTwin
from trilemma.twin.levels import read_run_levels
from trilemma.twin.settings import Twin

_NOTHING = dict.fromkeys(("step_ms", "decode_ms", "context_ms", "prefill_ms", "attention_ms", "ttft_offset_ms"), 0.0)


def bare(**settings):
    """A twin that has only the times and limits that are given."""
    return Twin(**_NOTHING | {"max_sequences": None, "max_kv_tokens": None} | settings)


def slots(count):
    """With 11 tokens a reply, it is a queue of this many servers that each take 40 ms."""
    return bare(step_ms=2, ttft_offset_ms=18, turnaround_ms=18, max_sequences=count)


def scenario(twin, **settings):
    fitted = twin if isinstance(twin, FittedTwin) else FittedTwin(engine=twin)
    return build_scenario(fitted, Settings(entries_of(settings, BY_KEY)))


def summary(twin, **settings):
    return scenario(twin, **settings).run()[0]


def evidence(twin, name="run", assumed_replicas=1, **settings):
    planned = scenario(twin, **settings)
    return read_run_levels(planned.run()[1], planned.manifest, name, assumed_replicas, 1000)
