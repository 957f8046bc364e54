"""Flags for an engine's settings, which `sim` serves and `fit` takes as known."""

import argparse
from typing import Any

from trilemma.cli.parser import typed
from trilemma.jobs.values import count_within, one_of, within
from trilemma.twin.settings import Batching, Twin
from trilemma.units import parse_number

TIMES = {
    "step_ms": "the fixed time of a step",
    "prefill_ms": "for each prompt token in the step",
    "decode_ms": "for each decoding request",
    "context_ms": "for each context token of those",
    "attention_ms": "for each pair of a prompt token and one before it",
    "ttft_offset_ms": "before a request reaches the engine",
}
SCHEDULER = {
    "max_sequences": "requests running at once",
    "max_batch_tokens": "tokens in one step",
    "max_kv_tokens": "tokens in the KV cache",
    "max_context_tokens": "tokens in one request, input and output together",
    "block_tokens": "tokens in a block of the KV cache",
    "batching": ", ".join(Batching),
    "batch_wait_ms": "how long a dynamic batch waits to fill",
    "chunked_prefill": "split a long prompt over several steps",
    "prefix_cache": "keep prompts' openings",
}


def add_engine_flags(parser: argparse.ArgumentParser, title: str, abouts: dict[str, str], *, defaults: bool) -> None:
    group = parser.add_argument_group(title)
    for name, about in abouts.items():
        flag, usual = f"--{name.replace('_', '-')}", getattr(Twin(), name)
        about += f" (default: {str(usual).lower()})" * defaults
        if isinstance(usual, bool):
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=about)
        elif isinstance(usual, Batching):
            group.add_argument(
                flag, type=typed(lambda text: Batching(one_of(*Batching)(text))), metavar="KIND", help=about
            )
        elif name.endswith("_ms"):
            group.add_argument(
                flag, type=typed(within(_parse_ms, 0, 10**7, "milliseconds up to 10M")), metavar="MS", help=about
            )
        else:
            group.add_argument(flag, type=typed(count_within(1, 10**9)), metavar="N", help=about)


def given_engine(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in (*TIMES, *SCHEDULER) if (value := getattr(options, name, None)) is not None}


def _parse_ms(text: str) -> float:
    return parse_number(text.removesuffix("ms"))
