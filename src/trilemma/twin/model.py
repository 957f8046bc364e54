"""What describes one replica: the time of a step, the delays outside it, and the scheduler's limits.

    step = step_ms + decode_ms B + batch_ms (sqrt(B) - 1) + context_ms (their context tokens)
         + prefill_ms (B + prefill tokens - free_tokens, if above 0)
         + prefill_step_ms (if it prefills) + attention_ms (pairs of a prompt token and one before it)

B is the number of decoding requests. docs/twin.md gives the reason for each term.
"""

from enum import StrEnum
from math import inf
from typing import Annotated

import msgspec

_Time = Annotated[float, msgspec.Meta(ge=0, le=1e7)]
_Limit = Annotated[int, msgspec.Meta(ge=1, le=10**9)] | None
STEP_TIMES = ("step_ms", "decode_ms", "batch_ms", "context_ms", "prefill_ms", "prefill_step_ms", "attention_ms")
DELAYS = ("ttft_offset_ms", "ttft_token_ms", "ttft_request_ms", "ttft_steps")
LIMITS = ("max_sequences", "max_batch_tokens", "max_kv_tokens")


class Batching(StrEnum):
    CONTINUOUS = "continuous"  # requests join and leave between steps
    DYNAMIC = "dynamic"  # a batch starts when it is full or has waited long enough, and runs to its end
    STATIC = "static"  # a batch starts only when it is full


class Twin(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The defaults are made up, on the scale of a small model on one GPU.

    None is unknown. The engine runs without a limit or a prefix cache that is unknown, and plan/unknowns.py finds out
    what else they could mean for a prediction.
    """

    step_ms: _Time = 7.0
    decode_ms: _Time = 0.02
    batch_ms: _Time = 0.0
    context_ms: _Time = 0.00004
    prefill_ms: _Time = 0.03
    free_tokens: _Time = 0.0
    prefill_step_ms: _Time = 0.0
    attention_ms: _Time = 0.000001
    ttft_offset_ms: _Time = 10.0
    ttft_token_ms: _Time = 0.0
    ttft_request_ms: _Time = 0.0
    ttft_steps: _Time = 0.0
    ttft_jitter_ms: _Time = 0.0
    turnaround_ms: _Time = 0.0
    max_sequences: _Limit = 256
    max_batch_tokens: _Limit = 8192
    max_kv_tokens: _Limit = 400_000
    max_context_tokens: _Limit = None  # of one request, input and output together
    block_tokens: Annotated[int, msgspec.Meta(ge=1, le=10**9)] = 1  # KV memory is handed out and cached in blocks
    chunked_prefill: bool = True
    prefix_cache: bool | None = False
    batching: Batching = Batching.CONTINUOUS
    batch_wait_ms: _Time = 0.0

    def __post_init__(self) -> None:
        if self.batching is Batching.STATIC and self.max_sequences is None:
            raise ValueError("static batching needs max_sequences, which is the size of a batch")

    def slowed(self, factor: float) -> "Twin":
        """With every step, and the time for which a slot is held, this many times as long."""
        times = {name: getattr(self, name) * factor for name in (*STEP_TIMES, "turnaround_ms")}
        return msgspec.structs.replace(self, **times)

    @property
    def longest_request(self) -> float:
        """The most tokens that a request may have, input and output together."""
        return min(self.max_kv_tokens or inf, self.max_context_tokens or inf)

    @property
    def length_limit(self) -> str:
        """Names the limit behind `longest_request`, for a message."""
        what = "context length" if self.longest_request == self.max_context_tokens else "KV memory"
        return f"{what} of {self.longest_request:,} tokens"

    def holds(self, tokens: int) -> bool:
        """Whether a request of this many tokens, input and output together, can be served at all."""
        return tokens <= self.longest_request
