"""Counts the tokens in the usage of OpenAI's chat and Responses APIs, wherever the servers that copy them put those."""

from typing import Any

import msgspec

from trilemma.wire.documents import Count, first_known
from trilemma.wire.reply import Usage, converted


class _Writes(msgspec.Struct, gc=False):
    ephemeral_1h_input_tokens: Count = None


class _Details(msgspec.Struct, gc=False):
    cached_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_write_tokens: Count = None
    cache_creation_tokens: Count = None
    cache_creation_input_tokens: Count = None
    cache_creation_token_details: _Writes | None = None
    reasoning_tokens: Count = None
    thinking_tokens: Count = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: Count = None
    input_tokens: Count = None
    completion_tokens: Count = None
    output_tokens: Count = None
    total_tokens: Count = None
    reasoning_tokens: Count = None
    cached_tokens: Count = None
    num_cached_tokens: Count = None
    prompt_cache_hit_tokens: Count = None
    cache_read_tokens: Count = None
    cache_write_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None
    cache_creation: _Writes | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


_PLAIN_FIELDS = frozenset(("prompt_tokens", "completion_tokens", "total_tokens"))
_NO_DETAILS = _Details()
_NO_WRITES = _Writes()


def update_usage(usage: Usage, fields: dict[str, Any]) -> None:
    """Takes in a reply's counts. Streamed counts are running totals, so the latest of each field stands."""
    reported = converted(fields, _Usage)
    if fields.keys() <= _PLAIN_FIELDS and reported.prompt_tokens and reported.completion_tokens:
        usage.input = reported.prompt_tokens
        usage.output = reported.completion_tokens
        usage.unexplained = max(0, (reported.total_tokens or 0) - usage.input - usage.output)
        return
    input_details = reported.prompt_tokens_details or reported.input_tokens_details or _NO_DETAILS
    output_details = reported.completion_tokens_details or reported.output_tokens_details or _NO_DETAILS
    input_tokens = reported.prompt_tokens or reported.input_tokens or 0
    output_tokens = reported.completion_tokens or reported.output_tokens or 0
    cached = _any_of(
        input_details.cached_tokens,
        input_details.cache_read_input_tokens,
        reported.cache_read_input_tokens,
        reported.cache_read_tokens,
        reported.prompt_cache_hit_tokens,
        reported.cached_tokens,
        reported.num_cached_tokens,
    )
    written = _any_of(
        input_details.cache_write_tokens,
        input_details.cache_creation_tokens,
        input_details.cache_creation_input_tokens,
        reported.cache_creation_input_tokens,
        reported.cache_write_tokens,
    )
    writes = input_details.cache_creation_token_details or reported.cache_creation or _NO_WRITES
    reasoning = _any_of(output_details.reasoning_tokens, output_details.thinking_tokens, reported.reasoning_tokens)

    # Proxies in front of Claude may count the cache beside the input, and xAI counts reasoning beside the output.
    in_cache = (cached or 0) + (written or 0)
    beyond = (reported.total_tokens or 0) - input_tokens - output_tokens
    has_anthropic_names = bool(reported.cache_read_input_tokens or reported.cache_creation_input_tokens)
    total_has_cache = beyond != reasoning and beyond in (in_cache, in_cache + (reasoning or 0))
    if in_cache and (total_has_cache or (has_anthropic_names and in_cache > input_tokens)):
        input_tokens += in_cache
        beyond -= in_cache
    if reasoning and (reasoning == beyond or (reported.reasoning_tokens or 0) > output_tokens > 0):
        output_tokens += reasoning

    # No request has 0 tokens in, and no output has 0 out: some servers send zeros for "not counted".
    usage.input = input_tokens or usage.input
    usage.output = output_tokens or usage.output
    usage.cached = first_known(cached, usage.cached)
    usage.cache_write = first_known(written, usage.cache_write)
    usage.cache_write_1h = writes.ephemeral_1h_input_tokens or usage.cache_write_1h
    usage.reasoning = first_known(reasoning, usage.reasoning)
    if reported.total_tokens and usage.input and usage.output:
        usage.unexplained = max(0, reported.total_tokens - usage.input - usage.output)


def _any_of(*spellings: int | None) -> int | None:
    """Returns the first count that is not 0. A server may write 0 under one name, and the count under another."""
    found = None
    for count in spellings:
        if count:
            return count
        if count is not None:
            found = 0
    return found
