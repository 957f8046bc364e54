"""What a server said about itself during its runs. A fit takes that over what it could infer from the times."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trilemma.errors import InputError
from trilemma.plan.evidence import Evidence
from trilemma.plan.levels import Level

# A twin's setting, its name in EngineInfo, and its name in a message.
_SETTINGS = (
    ("prefix_cache", "prefix_caching", "prefix caching"),
    ("max_kv_tokens", "kv_tokens", "KV size"),
    ("block_tokens", "block_tokens", "block size"),
    ("max_context_tokens", "context_tokens", "context length"),
    ("max_sequences", "max_sequences", "limit on sequences"),
    ("max_batch_tokens", "max_batch_tokens", "limit on batch tokens"),
)
_SAME_KV_SIZE = 1.05  # an engine measures its free memory at each start, and finds a little more or less
_CLEARLY_MORE = 1.2
_LARGEST_SETTING = 10**9
_LEAST_HITS = 0.2  # of the tokens that repeat; with fewer, a cache is of no use to this traffic


@dataclass
class Published:
    """`settings` are the twin's, and `notes` say which published ones were not used."""

    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def published_settings(evidence: Sequence[Evidence], levels: Sequence[Level]) -> Published:
    """Returns the settings that the server published, and those that its counters prove."""
    published = Published(_from_counters(levels))
    for setting, name, label in _SETTINGS:
        value = _agreed_value(evidence, name, label)
        if value is None:
            continue
        if setting != "prefix_cache" and not 1 <= value <= _LARGEST_SETTING:
            continue
        most = _most_served(setting, levels)
        if most > _CLEARLY_MORE * value or (setting == "max_context_tokens" and most > value):
            published.notes.append(
                f"The server gave its {label} as {value:,}, and the runs reached {most:,}, so that is not used. "
                "If the URL was a fleet, give --replicas."
            )
        else:
            published.settings[setting] = value
    engines = _agreed_value(evidence, "data_parallel", "number of data-parallel engines") or 1
    if engines > 1:
        published.settings.pop("max_batch_tokens", None)  # each engine's, while the other limits are their sums
        published.notes.append(f"The server runs {engines:,} data-parallel engines, which the twin takes as one.")
    return published


def memory_hides_the_sequence_limit(levels: Sequence[Level]) -> bool:
    """Whether the server preempted in each of the fullest levels. Then it was memory that made their queues."""
    most = max(level.most_decoding for level in levels)
    return most > 0 and all(level.was_preempted for level in levels if level.most_decoding >= 0.9 * most)


def _agreed_value(evidence: Sequence[Evidence], name: str, label: str) -> Any:
    """Returns the value that the runs have for a field of EngineInfo, and stops if they are of different settings."""
    sources = {getattr(run.engine, name): run.source for run in evidence if run.engine}
    sources.pop(None, None)
    if not sources:
        return None
    low = min(sources)
    high = max(sources)
    tolerance = _SAME_KV_SIZE if name == "kv_tokens" else 1
    if high > tolerance * low:
        raise InputError(
            f"these are different servers, and a twin is of one: {sources[low]} has the {label} {_shown(low)}, and "
            f"{sources[high]} has {_shown(high)}. Fit each server's runs by themselves"
        )
    return low


def _shown(value: int | bool) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:,}"


def _most_served(setting: str, levels: Sequence[Level]) -> int:
    """Returns how much of a limit the runs are sure to have used."""
    longest = int(max((level.inputs + level.outputs).max() for level in levels))
    if setting == "max_context_tokens":
        return longest
    if setting == "max_kv_tokens":
        # A preempted request looks as if it still held its memory.
        return max([longest, *(level.most_kv_tokens for level in levels if not level.was_preempted)])
    if setting == "max_sequences":
        return max(level.most_decoding for level in levels)
    return 0


def _from_counters(levels: Sequence[Level]) -> dict[str, Any]:
    """Counted hits tell whether there is a prefix cache, and a preemption tells that KV memory was full."""
    settings: dict[str, Any] = {}
    hits = 0.0
    repeated = 0.0
    for level in levels:
        if level.cached is None:
            continue
        if level.shares_prefixes and level.shared is not None:
            hits += level.cached.sum()
            repeated += level.shared.sum()
        elif level.cached.sum() > _LEAST_HITS * level.inputs.sum():  # whole prompts were sent again
            hits += level.cached.sum()
            repeated += level.cached.sum()
    if repeated:
        settings["prefix_cache"] = bool(hits > _LEAST_HITS * repeated)

    full = [level.most_kv_tokens for level in levels if level.was_preempted and level.shared is None]
    if any(full):
        longest = int(max((level.inputs + level.outputs).max() for level in levels))
        settings["max_kv_tokens"] = max(longest, min(filter(None, full)))
    return settings
