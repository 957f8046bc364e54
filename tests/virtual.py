"""Makes simple twins, and runs loads against them on a virtual clock."""

from tests.settings import from_keywords
from trilemma.capacity.builder import build_scenario
from trilemma.twin.fitted import FittedTwin
from trilemma.twin.levels import read_run_levels
from trilemma.twin.settings import STEP_TIMES, Twin

_NO_TIMES_OR_LIMITS = dict.fromkeys((*STEP_TIMES, "ttft_offset_ms"), 0.0) | {
    "max_sequences": None,
    "max_kv_tokens": None,
}


def bare(**settings):
    """Returns a twin that has only the times and limits that are given."""
    return Twin(**_NO_TIMES_OR_LIMITS | settings)


def slots(count):
    """Returns a twin that, with 11 tokens a reply, is a queue of this many servers that each take 40 ms."""
    return bare(step_ms=2, ttft_offset_ms=18, turnaround_ms=18, max_sequences=count)


def scenario(twin, **keywords):
    """Returns the simulation of a load, which is given as the Python API's keywords."""
    fitted = twin if isinstance(twin, FittedTwin) else FittedTwin(engine=twin)
    return build_scenario(fitted, from_keywords(**keywords))


def summary(twin, **keywords):
    """Simulates a load and returns its summary."""
    return scenario(twin, **keywords).run()[0]


def training_data(twin, name="run", assumed_replicas=1, **keywords):
    """Simulates a load and returns its levels, as `fit` would read them."""
    planned = scenario(twin, **keywords)
    return read_run_levels(planned.run()[1], planned.manifest, name, assumed_replicas, max_requests=1000)
