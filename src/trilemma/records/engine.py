"""What a self-hosted engine published about itself on its metrics and info routes."""

import msgspec

from trilemma.records.record import Count


class EngineInfo(msgspec.Struct, kw_only=True, frozen=True):
    """The settings of one replica. A setting that the server did not publish is None, which means unknown."""

    name: str | None = None
    version: str | None = None
    prefix_caching: bool | None = None
    kv_tokens: Count | None = None
    kv_dtype: str | None = None
    block_tokens: Count | None = None
    context_tokens: Count | None = None
    max_sequences: Count | None = None
    max_batch_tokens: Count | None = None
