"""Measures the router's APGR over five splits, beside that of routing by prompt length.

usage: python -m benchmarks.routing DATA [VECTORS]

DATA is a folder with routing_gsm8k.jsonl.gz and routing_mmlu.jsonl.gz, made from RouteLLM's evaluation files, each with
prompt, weak, strong and contaminated, and MMLU with subject. Embedding them takes three minutes; VECTORS is a folder
that keeps the vectors. A split is five folds, so each row is scored once by a router that was trained without it.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.semantic_cache import embed_with_cache
from trilemma.assistant.models import load_embedder
from trilemma.assistant.router_training import (
    PromptRanking,
    assign_folds,
    build_feature_rows,
    estimate_apgr,
    rank_out_of_fold,
)
from trilemma.assistant.settings import DEFAULT_EMBEDDER, RouterSettings
from trilemma.assistant.training import read_model_results

SPLITS = 5


def measure(data, cache_folder, name, group=None):
    """Prints the APGR on one data set. With `group`, the folds hold out whole groups of that column."""
    results = read_model_results(RouterSettings(results=data / f"routing_{name}.jsonl.gz", group_column=group))
    vectors = embed_with_cache(results.prompts, load_embedder(DEFAULT_EMBEDDER), cache_folder / name)
    gains = results.scores[1] - results.scores[0]
    began = time.thread_time()
    rows = build_feature_rows(results.prompts, [vectors[prompt] for prompt in results.prompts])
    features_ms = 1000 * (time.thread_time() - began) / len(rows)
    by_length = PromptRanking(-np.array([len(prompt) for prompt in results.prompts], float))
    splits = [
        PromptRanking(rank_out_of_fold(rows, gains, assign_folds(results.groups, seed))) for seed in range(SPLITS)
    ]
    apgrs = [split.apgr(gains, np.ones(len(gains))) for split in splits]
    print(f"{name}, held out by {group or 'prompt'}: {len(rows):,} rows, features in {features_ms:.2f} ms each")
    spread = f"from {min(apgrs):.3f} to {max(apgrs):.3f}"
    print(f"  APGR {np.mean(apgrs):.3f}, {spread}. The first split, with 95% intervals:")
    groups = np.unique(np.array(results.groups, object), return_inverse=True)[1]
    for router, interval in estimate_apgr(splits[0], by_length, gains, groups)._asdict().items():
        print(f"  {router:12}{interval.value:.3f} ({interval.low:.3f} to {interval.high:.3f})")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(sys.argv[1])
        cache_folder = Path(sys.argv[2] if sys.argv[2:] else scratch)
        measure(data, cache_folder, "gsm8k")
        measure(data, cache_folder, "mmlu")
        measure(data, cache_folder, "mmlu", group="subject")
