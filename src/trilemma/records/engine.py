"""What a self-hosted engine published about itself on its metrics and info routes."""

import msgspec
from msgspec.structs import asdict, replace

from trilemma.records.record import LARGEST_COUNT, Count

_MOST_DIGITS = 20


class EngineInfo(msgspec.Struct, kw_only=True, frozen=True):
    """The settings of one replica. A setting that the server did not publish is None, which means unknown.

    A replica may hold `data_parallel` engines. `kv_tokens` and `max_sequences` are then their sums.
    """

    name: str | None = None
    version: str | None = None
    prefix_caching: bool | None = None
    kv_tokens: Count | None = None
    kv_dtype: str | None = None
    block_tokens: Count | None = None
    context_tokens: Count | None = None
    max_sequences: Count | None = None
    max_batch_tokens: Count | None = None
    data_parallel: Count | None = None

    def filled_from(self, other: "EngineInfo") -> "EngineInfo":
        """Takes the other's value for each setting that is unknown here."""
        return replace(other, **{name: value for name, value in asdict(self).items() if value is not None})


def as_count(value: object) -> int | None:
    """A positive whole number from a server's JSON or label. Engines write 0, -1 or None for "not set"."""
    if isinstance(value, str) and value.isdecimal() and len(value) <= _MOST_DIGITS:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return int(value) if 1 <= value <= LARGEST_COUNT else None
